//! Extraction against brute force. The oracle tries every strategy of every value, and prices each value's changes of
//! layout by the cheapest tree that reaches them all, so it checks the hubs and the solver together.

use super::fold::Use;
use super::prices::{LayoutId, Prices};
use super::shapes::Shape;
use super::trial::{Bench, Trial};
use super::{Family, Options};
use crate::solve::Effort;
use std::collections::BTreeSet;
use tg_ir::layout::Mesh;
use tg_ir::types::for_each_index;
use tg_ir::units::Bytes;
use tg_topology::Topology;

/// The cheapest way to get all of `wanted`, each from a layout that is already `held`.
fn cheapest(prices: &mut Prices<'_>, is_stored: bool, held: &[LayoutId], wanted: &[LayoutId]) -> f64 {
    let missing: Vec<LayoutId> = wanted.iter().copied().filter(|layout| !held.contains(layout)).collect();
    let mut best = if missing.is_empty() { 0.0 } else { f64::INFINITY };
    for &next in &missing {
        let step = held.iter().map(|&from| prices.change_of(is_stored, from, next).0).fold(f64::INFINITY, f64::min);
        best = best.min(step + cheapest(prices, is_stored, &[held, &[next]].concat(), &missing));
    }
    best
}

/// The time, the peak memory and the choices of every assignment in which all that is needed is present.
fn every_plan(bench: &Bench<'_>, trial: &mut Trial<'_>) -> Vec<(f64, u64, Vec<usize>)> {
    let (folded, mut plans) = (&bench.folded, Vec::new());
    let counts: Vec<u64> = trial.domains.iter().map(|domain| domain.choices().count() as u64).collect();
    for_each_index(&counts, |choices| {
        let strategy = |variable: usize| trial.domains[variable].strategies.get(choices[variable] as usize);
        let mut time = 0.0;
        for (number, variable) in folded.variables.iter().enumerate() {
            let uses = variable.consumers.iter().filter_map(|each| Some((each, strategy(each.variable)?)));
            let wanted: Vec<LayoutId> = uses
                .filter(|(each, user)| user.form == each.form)
                .map(|(each, user)| user.operands[each.operand])
                .collect();
            let may_want = |each: &Use| {
                trial.domains[each.variable]
                    .strategies
                    .iter()
                    .filter(|user| user.form == each.form)
                    .map(|user| user.operands[each.operand])
                    .collect::<Vec<_>>()
            };
            let others: BTreeSet<LayoutId> =
                variable.consumers.iter().filter(|_| variable.consumers.len() > 1).flat_map(may_want).collect();
            time += match strategy(number) {
                Some(own) => {
                    // Several users may also share a layout on the way that none of them wants.
                    let stops = trial.domains[number]
                        .strategies
                        .iter()
                        .map(|other| other.result)
                        .filter(|_| variable.consumers.len() > 1);
                    let mut through = |stop| {
                        cheapest(
                            &mut trial.prices,
                            folded.is_stored(number),
                            &[own.result],
                            &[&wanted[..], &[stop]].concat(),
                        )
                    };
                    let direct = through(own.result);
                    own.time.0 + stops.chain(others).map(through).fold(direct, f64::min)
                }
                None if wanted.is_empty() => 0.0,
                None => return,
            };
        }
        let usages = &trial.problem.usages;
        let held_at = |moment| {
            usages
                .iter()
                .filter(|usage| usage.interval.contains(&moment))
                .map(|usage| usage.bytes[choices[usage.variable] as usize])
                .sum()
        };
        plans.push((
            time,
            usages.iter().map(|usage| held_at(usage.interval.start)).max().unwrap(),
            choices.iter().map(|&choice| choice as usize).collect(),
        ));
    });
    plans
}

/// Checks a program with no limit on memory, and under every limit that changes the best plan. Gives how many do.
fn check(source: &str, topology: &str) -> usize {
    let module = crate::simplify::simplify(&tg_frontend::compile("small.tg", source, &Default::default()).unwrap());
    let (topology, options) = (Topology::preset(topology).unwrap(), Options::default());
    let shape = Shape::first(&module, topology.device_count(), true).unwrap().remove(0);
    let mut bench = Bench::new(&module, &topology, &options);
    let mesh = Mesh { axes: shape.axes.clone(), devices: topology.device_ids().collect() };
    let mut trial = bench.trial(&shape, mesh, Family::Free, &[]).unwrap();
    let mut plans = every_plan(&bench, &mut trial);
    plans.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut limit, mut limits) = (u64::MAX, 0);
    while let Some(&(time, peak, _)) = plans.iter().find(|plan| plan.1 <= limit) {
        let solution = trial.solve(Bytes(limit), Effort(100_000_000)).unwrap();
        let found = plans.iter().find(|plan| solution.choices.starts_with(&plan.2)).unwrap().0;
        assert!(
            solution.peak <= limit.into() && (found - time).abs() <= 1e-10,
            "{found} against {time} within {limit}: {source}"
        );
        (limit, limits) = (peak - 1, limits + 1);
    }
    limits - 1
}

#[test]
fn extraction_is_optimal_with_and_without_a_memory_limit() {
    let programs = [
        "param w: f32[N, 4096]; entry main(x: f32[M, N] on [d, _]) { output y = relu(x @ w) on [_, _]; }",
        "entry main(x: f32[M, N] on [_, d], v: f32[N, 4096] on [d, _], w: f32[N, 4096]) { output a = x @ v on [_, d]; output b = x @ w on [d, _]; }",
        "entry main(x: f32[M, N] on [d, _]) { output y = x - max(x, axis: 0, keepdims: true) on [_, d]; }",
        "entry main(x: f32[M, N] on [d, _]) { output a = x on [_, d]; output b = exp(x) on [_, d]; output c = x + 1 on [d, _]; }",
        "entry main(x: f32[M, N] on [_, d], v: f32[N, 64] on [d, _], w: f32[64, M] on [_, d]) { output y = x @ v @ w on [_, d]; }",
    ];
    let mut limits = 0;
    for program in programs {
        for (m, n, devices) in [(8, 4096, 4), (4099, 1024, 3), (16384, 130, 8)] {
            limits += check(
                &format!("const M = {m}; const N = {n}; mesh {{ d: {devices} }} {program}"),
                &format!("dgx-a100:{devices}"),
            );
        }
    }
    assert!(limits >= 10, "only {limits} limits changed the best plan");
}
