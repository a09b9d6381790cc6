//! Benchmarks of the solver that extraction uses.
//!
//! `cargo bench --bench solver -- FILE [STEPS]` solves a contest problem from a `.json` or `.json.gz` file, checks the
//! solution against the file's own tables and prints its cost on the last line. Without arguments it prints the time
//! and the quality that each effort gives on synthetic transformers.

mod contest;
mod layers;

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use contest::Contest;
use cpu_time::ProcessTime;
use tg_passes::solve::{Effort, PairwiseProblem, lower_bound, solve};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A budget that grows with the problem, and stays well inside the contest's shortest time limit of a minute.
fn default_effort(problem: &PairwiseProblem) -> Effort {
    let entries: u64 = problem.edges.iter().map(|edge| 100 + edge.costs.len() as u64).sum();
    Effort((10_000 * entries).clamp(1_000_000_000, 12_000_000_000))
}

fn run_contest(path: &str, steps: Option<&String>) -> Result<()> {
    let (wall, cpu) = (Instant::now(), ProcessTime::try_now()?);
    let steps =
        steps.map(|steps| steps.parse().map_err(|_| format!("`{steps}` is not a number of steps"))).transpose()?;
    let contest = Contest::read(path)?;
    let problem = contest.to_problem()?;
    let effort = steps.map_or_else(|| default_effort(&problem), Effort);
    println!("{} nodes, {} edges, at most {} steps", problem.variables.len(), problem.edges.len(), effort.0);
    let solution = solve(&problem, effort).ok_or("found no solution without a forbidden cost")?;
    let (cost, peak) = contest.evaluate(&solution.choices);
    if (cost, peak) != (solution.cost, solution.peak) {
        return Err(format!("the solver misreports a solution of cost {cost} and peak {peak}").into());
    }
    if let Some(limit) = problem.limit {
        if peak > limit.into() {
            return Err(format!("found nothing within the limit of {limit}; the least peak was {peak}").into());
        }
        println!("feasible: peak {peak} of {limit}");
    }
    let (cpu, wall) = (cpu.try_elapsed()?.as_secs_f64(), wall.elapsed().as_secs_f64());
    println!("{cpu:.2} s of CPU time, {wall:.2} s of wall time, reading included");
    println!("cost ({}):\n{cost}", if solution.optimal { "proved optimal" } else { "not proved optimal" });
    Ok(())
}

/// Prints the CPU time at each effort and the cost over the least seen, starred where it is proved optimal.
fn compare_efforts(problem: &PairwiseProblem) -> Result<()> {
    let mut runs = Vec::new();
    for steps in [10_000_000, 100_000_000, 1_000_000_000] {
        let start = ProcessTime::try_now()?;
        let solution = solve(problem, Effort(steps)).ok_or("found no solution")?;
        runs.push((start.try_elapsed()?.as_secs_f64() * 1e3, solution));
    }
    let fits = |peak| problem.limit.is_none_or(|limit| peak <= limit.into());
    let least = runs.iter().filter(|run| fits(run.1.peak)).map(|run| run.1.cost).min().unwrap_or(u128::MAX) as f64;
    for (milliseconds, solution) in runs {
        let mark = if !fits(solution.peak) {
            "!"
        } else if solution.optimal {
            "*"
        } else {
            " "
        };
        print!(" | {milliseconds:6.1} ms {:.4}{mark}", solution.cost as f64 / least);
    }
    println!(" | {:.4}", lower_bound(problem, Effort(10_000_000)) as f64 / least);
    Ok(())
}

fn run_synthetic() -> Result<()> {
    println!("cost over the least found at 1e7, 1e8 and 1e9 steps (* proved, ! over the limit), then the bound at 1e7");
    let shapes = [(1, 1, false), (2, 2, false), (12, 1, false), (12, 2, false), (12, 3, false), (192, 2, false)];
    for (layers, axes, training) in shapes.into_iter().chain([(4, 1, true), (4, 2, true), (4, 3, true)]) {
        let mut problem = layers::problem(layers, axes, training);
        let choices = problem.variables.iter().map(|variable| variable.costs.len()).max().unwrap_or(0);
        let mut peak_under = |limit| {
            problem.limit = limit;
            solve(&problem, Effort(100_000_000)).map(|solution| solution.peak as u64).ok_or("found no solution")
        };
        let (least, free) = (peak_under(Some(0))?, peak_under(None)?);
        for (name, limit) in [("slack", 2 * free), ("tight", least.midpoint(free))] {
            problem.limit = Some(limit);
            let pass = if training { "training" } else { "forward" };
            print!("{pass:8} {:4} x {choices:3} {name}", problem.variables.len());
            compare_efforts(&problem)?;
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let outcome = match &arguments[..] {
        [] => run_synthetic(),
        [path] | [path, _] => run_contest(path, arguments.get(1)).map_err(|error| format!("{path}: {error}").into()),
        _ => Err("usage: cargo bench --bench solver -- [FILE [STEPS]]".into()),
    };
    if let Err(error) = &outcome {
        eprintln!("error: {error}");
    }
    ExitCode::from(u8::from(outcome.is_err()))
}
