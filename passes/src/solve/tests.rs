//! The solver against enumeration and dynamic programming on seeded random problems.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::*;

const AMPLE: Effort = Effort(1_000_000_000);

/// The peak and cost of an assignment straight from the definitions, or `None` if it is forbidden.
fn evaluate(problem: &PairwiseProblem, choices: &[usize]) -> Option<(u128, u128)> {
    let alone = problem.variables.iter().zip(choices).map(|(variable, &choice)| variable.costs[choice]);
    let pairs = problem
        .edges
        .iter()
        .map(|Edge { ends: [u, v], costs }| costs[choices[*u] * problem.variables[*v].costs.len() + choices[*v]]);
    let cost = alone.chain(pairs).try_fold(0, |sum, term| (term < FORBIDDEN).then_some(sum + u128::from(term)))?;
    let held_at = |time: u64| {
        let live = problem.usages.iter().filter(|usage| usage.interval.contains(&time));
        live.map(|usage| u128::from(usage.bytes[choices[usage.variable]])).sum()
    };
    Some((problem.usages.iter().map(|usage| held_at(usage.interval.start)).max().unwrap_or(0), cost))
}

/// The bytes over the limit, then the cost.
fn score(problem: &PairwiseProblem, (peak, cost): (u128, u128)) -> (u128, u128) {
    (problem.limit.map_or(0, |limit| peak.saturating_sub(limit.into())), cost)
}

fn best_by_enumeration(problem: &PairwiseProblem) -> Option<(u128, u128)> {
    let sizes: Vec<usize> = problem.variables.iter().map(|variable| variable.costs.len()).collect();
    let assignment = |mut number: usize| -> Vec<usize> {
        let digit = |&size: &usize| {
            let digit = number % size;
            number /= size;
            digit
        };
        sizes.iter().map(digit).collect()
    };
    (0..sizes.iter().product())
        .filter_map(|number| evaluate(problem, &assignment(number)))
        .map(|v| score(problem, v))
        .min()
}

/// Up to seven variables of any density, with ties, forbidden costs, dictated choices and parallel edges.
fn small_problem(rng: &mut Rng) -> PairwiseProblem {
    let scale = [2, 10, 1000, 1_000_000_000_000][rng.usize(..4)];
    let forbidden_percent = [0, 0, 10, 35][rng.usize(..4)];
    let cost =
        |rng: &mut Rng| if rng.u32(..100) < forbidden_percent { FORBIDDEN + rng.u64(..2) } else { rng.u64(..scale) };
    let sizes: Vec<usize> = (0..rng.usize(2..=7)).map(|_| rng.usize(1..=4)).collect();
    let mut problem = PairwiseProblem::default();
    for (variable, &size) in sizes.iter().enumerate() {
        problem.variables.push(DecisionVariable { costs: (0..size).map(|_| cost(rng)).collect() });
        for _ in 0..rng.usize(..3) {
            let start = rng.u64(..6);
            let bytes = (0..size).map(|_| rng.u64(..20)).collect();
            problem.usages.push(MemoryUsage { variable, interval: start..start + rng.u64(..6), bytes });
        }
    }
    for _ in 0..rng.usize(..=3 * sizes.len()) {
        let u = rng.usize(..sizes.len());
        let v = (u + rng.usize(1..sizes.len())) % sizes.len();
        let dictated = rng.u32(..8) == 0;
        let entry = |i| if dictated && i / sizes[v] % sizes[v] != i % sizes[v] { FORBIDDEN } else { cost(rng) };
        problem.edges.push(Edge { ends: [u, v], costs: (0..sizes[u] * sizes[v]).map(entry).collect() });
    }
    problem
}

fn check(problem: &PairwiseProblem, expected: Option<(u128, u128)>, seed: u64) {
    let solution = solve(problem, AMPLE);
    assert_eq!(solution.as_ref().map(|s| score(problem, (s.peak, s.cost))), expected, "seed {seed}");
    if let Some(solution) = solution {
        assert_eq!(evaluate(problem, &solution.choices), Some((solution.peak, solution.cost)), "seed {seed}");
        assert!(solution.optimal, "seed {seed}");
    }
    for effort in [Effort(0), Effort(30_000), AMPLE] {
        if let Some((0, cost)) = expected {
            assert!(lower_bound(problem, effort) <= cost, "seed {seed}");
        }
    }
    if let Some(hasty) = solve(problem, Effort(seed % 8 * 10_000)) {
        assert_eq!(evaluate(problem, &hasty.choices), Some((hasty.peak, hasty.cost)), "seed {seed}");
        assert!(!hasty.optimal || Some(score(problem, (hasty.peak, hasty.cost))) == expected, "seed {seed}");
    }
}

#[test]
fn small_problems_without_a_limit_are_exact() {
    for seed in 0..3000 {
        let problem = small_problem(&mut Rng::with_seed(seed));
        check(&problem, best_by_enumeration(&problem), seed);
    }
}

#[test]
fn small_problems_with_a_limit_are_exact_or_have_the_least_peak() {
    for seed in 0..5000 {
        let mut rng = Rng::with_seed(seed);
        let mut problem = small_problem(&mut rng);
        let unlimited_peak = solve(&problem, AMPLE).map_or(0, |solution| solution.peak as u64);
        problem.limit = Some(rng.u64(unlimited_peak / 2..=unlimited_peak));
        check(&problem, best_by_enumeration(&problem), seed);
    }
}

/// A chain in which every variable holds its memory all the time, and each edge may be forbidden off the diagonal.
fn chain(rng: &mut Rng, length: usize, size: usize) -> PairwiseProblem {
    let mut problem = PairwiseProblem { limit: Some(3 * length as u64), ..PairwiseProblem::default() };
    for variable in 0..length {
        let bytes: Arc<[u64]> = (0..size).map(|choice| rng.u64(..if choice == 0 { 4 } else { 12 })).collect();
        problem
            .variables
            .push(DecisionVariable { costs: bytes.iter().map(|bytes| 50 * (12 - bytes) + rng.u64(..300)).collect() });
        problem.usages.push(MemoryUsage { variable, interval: 0..1, bytes });
    }
    for variable in 1..length {
        let entry = |i| if i / size != i % size && rng.u32(..5) == 0 { FORBIDDEN } else { rng.u64(..200) };
        problem.edges.push(Edge { ends: [variable - 1, variable], costs: (0..size * size).map(entry).collect() });
    }
    problem
}

/// The least cost of a `chain`, by dynamic programming over the last choice and the bytes held so far.
fn best_of_chain(problem: &PairwiseProblem) -> u128 {
    let mut least = BTreeMap::from([((0, 0), 0)]);
    for (index, DecisionVariable { costs }) in problem.variables.iter().enumerate() {
        for ((last, held), so_far) in std::mem::take(&mut least) {
            for (choice, cost) in costs.iter().enumerate() {
                let edge_cost =
                    if index == 0 { 0 } else { problem.edges[index - 1].costs[last * costs.len() + choice] };
                let held = held + problem.usages[index].bytes[choice];
                if edge_cost < FORBIDDEN && Some(held) <= problem.limit {
                    let entry = least.entry((choice, held)).or_insert(u128::MAX);
                    *entry = (so_far + u128::from(cost + edge_cost)).min(*entry);
                }
            }
        }
    }
    least.into_values().min().unwrap()
}

#[test]
fn chains_too_long_to_enumerate_are_exact_under_a_limit() {
    for seed in 0..30 {
        let problem = chain(&mut Rng::with_seed(seed), 40, 6);
        check(&problem, Some((0, best_of_chain(&problem))), seed);
    }
}

#[test]
fn a_long_chain_fits_at_any_effort_and_comes_close_at_a_modest_one() {
    let problem = chain(&mut Rng::with_seed(1), 300, 5);
    let best = best_of_chain(&problem);
    assert!(solve(&problem, Effort(0)).unwrap().peak <= 900);
    let solution = solve(&problem, Effort(50_000_000)).unwrap();
    assert!(solution.peak <= 900 && solution.cost * 1000 <= best * 1002, "{} for {best}", solution.cost);
    assert_eq!(solve(&problem, Effort(50_000_000)), Some(solution));
    assert!((best * 99 / 100..=best).contains(&lower_bound(&problem, Effort(50_000_000))));
}

#[test]
fn a_long_chain_that_cannot_fit_gets_its_least_peak() {
    let mut problem = chain(&mut Rng::with_seed(2), 300, 5);
    problem.edges.iter_mut().for_each(|edge| edge.costs = edge.costs.iter().map(|&cost| cost.min(200)).collect());
    let least: u64 = problem.usages.iter().filter_map(|usage| usage.bytes.iter().min()).sum();
    for limit in [0, least - 1] {
        problem.limit = Some(limit);
        assert_eq!(solve(&problem, Effort(20_000_000)).unwrap().peak, least.into());
        assert_eq!(lower_bound(&problem, Effort(0)), u128::MAX);
    }
}

#[test]
fn a_planted_solution_is_found_in_a_graph_too_wide_to_eliminate() {
    let mut rng = Rng::with_seed(3);
    let count = 200;
    let size = 12;
    let planted: Vec<usize> = (0..count).map(|_| rng.usize(..size)).collect();
    let mut problem = PairwiseProblem::default();
    for u in 0..count {
        problem.variables.push(DecisionVariable { costs: vec![1; size] });
        for _ in 0..4 {
            let v = (u + rng.usize(1..count)) % count;
            let entry = |i| if i == planted[u] * size + planted[v] { 0 } else { rng.u64(..40) };
            problem.edges.push(Edge { ends: [u, v], costs: (0..size * size).map(entry).collect() });
        }
    }
    let solution = solve(&problem, AMPLE).unwrap();
    assert_eq!((solution.cost, solution.optimal), (count as u128, true));
}

#[test]
fn no_variable_can_move_to_a_lower_index_for_free() {
    for seed in 0..1000 {
        let mut rng = Rng::with_seed(seed);
        let problem = PairwiseProblem { limit: rng.bool().then_some(40), ..small_problem(&mut rng) };
        let Some(Solution { choices, cost, peak, .. }) = solve(&problem, AMPLE) else { continue };
        for (variable, lower) in (0..choices.len()).flat_map(|v| (0..choices[v]).map(move |lower| (v, lower))) {
            let mut moved = choices.clone();
            moved[variable] = lower;
            let worse = |value| score(&problem, value) > score(&problem, (peak, cost));
            assert!(evaluate(&problem, &moved).is_none_or(worse), "seed {seed}");
        }
    }
}

#[test]
fn nothing_to_choose() {
    let nothing = Solution { choices: Vec::new(), cost: 0, peak: 0, optimal: true };
    assert_eq!(solve(&PairwiseProblem::default(), Effort(0)), Some(nothing));
    let no_choice =
        PairwiseProblem { variables: vec![DecisionVariable { costs: Vec::new() }], ..PairwiseProblem::default() };
    assert_eq!((solve(&no_choice, AMPLE), lower_bound(&no_choice, AMPLE)), (None, u128::MAX));
}

#[test]
fn sums_may_pass_64_bits() {
    let usage = |variable| MemoryUsage { variable, interval: 0..u64::MAX, bytes: [u64::MAX, u64::MAX / 32].into() };
    let problem = PairwiseProblem {
        variables: vec![DecisionVariable { costs: vec![1, FORBIDDEN - 1] }; 30],
        usages: (0..30).map(usage).collect(),
        limit: Some(u64::MAX),
        ..PairwiseProblem::default()
    };
    let solution = solve(&problem, Effort(10_000_000)).unwrap();
    assert_eq!((solution.cost, solution.peak), (30 * u128::from(FORBIDDEN - 1), 30 * u128::from(u64::MAX / 32)));
    assert!(lower_bound(&problem, Effort(1_000_000)) <= solution.cost);
}
