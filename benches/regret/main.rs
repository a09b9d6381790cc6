//! The search's **regret**: the predicted time of its plan over that of the best rival, which is the same search held to
//! a strategy or to pins. A regret above 1 is a plan that the cost model prefers and that the free search missed.
//!
//! `cargo bench --bench regret -- [--only TEXT] [--rivals N] [--rows] [--seed N]`

mod rivals;
mod workloads;

use clap::Parser;
use rivals::{Rival, random_pins, random_strategy, recipes};
use std::collections::HashSet;
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;
use tg::{Error, Model, ModelOptions, Planned, SearchOptions, Topology};
use tg_ir::units::Seconds;
use tg_passes::search::PartitionError;
use workloads::{WORKLOADS, Workload};

/// The search makes a great many small allocations.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Rivals are drawn at most this many times for each that is wanted, since many are refused or repeat.
const DRAWS_PER_RIVAL: usize = 50;

#[derive(Parser)]
struct Args {
    /// Only the workloads that have this text in their name
    #[arg(long, default_value = "")]
    only: String,
    /// How many rivals with a plan each workload meets
    #[arg(long, default_value_t = 40)]
    rivals: usize,
    /// Print every rival, and how long it took to plan
    #[arg(long)]
    rows: bool,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Cargo passes it
    #[arg(long, hide = true)]
    bench: bool,
}

fn time_of(planned: &Planned) -> Seconds {
    planned.outline().entries[0].predicted
}

fn plan(workload: &Workload, topology: &Topology, rival: &Rival) -> Result<Planned, Error> {
    let constants = workload.constants.iter().flat_map(|list| list.split(' ')).filter_map(|item| item.split_once('='));
    let mut defines: Vec<(String, String)> = Vec::new();
    for (name, value) in constants {
        defines.retain(|(earlier, _)| earlier != name);
        defines.push((name.into(), value.into()));
    }
    let Rival { strategy, mesh, pins } = rival.clone();
    let options = ModelOptions { defines, entries: vec![workload.entry.into()], mesh, pins, ..ModelOptions::default() };
    let model = Model::open(Path::new(env!("CARGO_MANIFEST_DIR")).join(workload.model), &options)?;
    let strategy = strategy.parse().map_err(|fault| PartitionError::Strategy(format!("{fault}")))?;
    model.plan(topology, &SearchOptions { strategy, ..SearchOptions::default() })
}

/// Prints the workload's row, and gives its regret.
fn regret(workload: &Workload, args: &Args) -> f64 {
    let topology = tg::open_topology(workload.topology, None).expect("the topology is valid");
    let free =
        plan(workload, &topology, &Rival::default()).unwrap_or_else(|error| panic!("{}: {error}", workload.name));
    let devices = topology.device_count() as u64;
    let mut rng = fastrand::Rng::with_seed(args.seed);
    let random = (0..args.rivals * DRAWS_PER_RIVAL).map(|draw| match draw % 3 {
        0 => random_pins(&mut rng, devices, free.outline()),
        _ => random_strategy(&mut rng, devices),
    });

    let mut seen = HashSet::from([Rival::default()]);
    let mut planned: Vec<(Seconds, Rival)> = Vec::new();
    for rival in recipes(devices).into_iter().chain(random).filter(|rival| seen.insert(rival.clone())) {
        let start = Instant::now();
        let outcome = plan(workload, &topology, &rival);
        if args.rows {
            let time = outcome.as_ref().map_or_else(|error| error.to_string(), |found| time_of(found).to_string());
            let time = time.lines().next().unwrap_or_default();
            println!("  {}, {rival}, planned in {:.1?}: {time}", workload.name, start.elapsed());
        }
        match outcome {
            Ok(found) => planned.push((time_of(&found), rival)),
            Err(error @ Error::Internal { .. }) => panic!("{} with {rival}: {error}", workload.name),
            Err(_) => {}
        }
        if planned.len() == args.rivals {
            break;
        }
    }
    let (best_time, best) = planned.iter().min_by(|a, b| a.0.0.total_cmp(&b.0.0)).expect("some rival has a plan");
    let time = time_of(&free);
    let regret = time.0 / best_time.0;
    println!("{:26}{devices:>8}{:>8}{time:>10}{best_time:>10}{regret:>8.3}  {best}", workload.name, planned.len());
    regret
}

fn main() {
    let args = Args::parse();
    println!("Times are predicted.");
    println!(
        "{:26}{:>8}{:>8}{:>10}{:>10}{:>8}  best rival",
        "workload", "devices", "rivals", "search", "rival", "regret"
    );
    let open = Mutex::new(WORKLOADS.iter().filter(|workload| workload.name.contains(&args.only)));
    let regrets = Mutex::new(Vec::new());
    let next = || open.lock().expect("no thread panics").next();
    let work = || {
        while let Some(workload) = next() {
            let regret = regret(workload, &args);
            regrets.lock().expect("no thread panics").push(regret);
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..cores).for_each(|_| _ = scope.spawn(work)));

    let regrets = regrets.into_inner().expect("no thread panics");
    let worst = regrets.iter().copied().fold(0.0, f64::max);
    let mean = (regrets.iter().map(|regret| regret.ln()).sum::<f64>() / regrets.len() as f64).exp();
    println!("{} workloads: the worst regret is {worst:.3}, and the geometric mean {mean:.3}", regrets.len());
}
