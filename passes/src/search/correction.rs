//! Corrects the estimate of a config by how the estimates of like configs turned out.
//!
//! Estimates err alike on like configs. So one that disappoints sends the search to another kind of plan, and one that
//! overflows to configs with enough more room.

use super::config::{Config, ConfigAxis, MeshConfig};
use super::context::SearchContext;
use super::evaluate::{Evaluated, Freedom};
use super::words::Parallelism;

/// The weight of the belief that an estimate is right, beside that of 1 for the outcome of the very same config.
const PRIOR_WEIGHT: f64 = 0.25;
/// The solver sees less of what is fused and overlapped, so a plan usually takes this share of its time.
const USUAL_SOLVER_ERROR: f64 = 0.88;

/// What each difference between two configs adds to their distance. An outcome weighs `exp(-distance)`.
const PER_DOUBLING_OF_KIND: f64 = 0.22;
const PER_DOUBLING_OF_ASSIGNMENT: f64 = 0.06;
const PER_DOUBLING_OF_MICRO_BATCHES: f64 = 0.1;
const PER_DOUBLING_OF_VIRTUAL_STAGES: f64 = 0.2;
const OF_HAVING_STAGES: f64 = 1.0;
const OF_HAVING_OTHER_LINKS: f64 = 1.0;
const OF_HAVING_MICRO_BATCHES: f64 = 0.4;
const OF_OTHER_CHOICE: f64 = 0.4;

#[derive(Clone, Copy, Debug)]
pub struct Correction {
    /// Factors on the estimates.
    pub time: f64,
    pub memory: f64,
    /// A factor on the solver's time.
    pub solver_time: f64,
    /// From 1, if nothing like the config has been solved, down towards 0.
    pub uncertainty: f64,
}

/// A config that the solver has had.
pub struct SolvedConfig {
    pub config: Config,
    /// The solver's time over the estimate.
    pub ratio: f64,
}

impl Correction {
    /// `solved` are all the configs that the solver has had, whether they became `plans` or not.
    pub fn of(context: &SearchContext<'_>, config: &Config, plans: &[Evaluated], solved: &[SolvedConfig]) -> Self {
        let mut total_weight = PRIOR_WEIGHT;
        let mut time_error = 0.0;
        let mut memory_error = 0.0;
        // The solver errs alike on all configs of a module.
        let mut solver_weight = PRIOR_WEIGHT;
        let mut solver_error = PRIOR_WEIGHT * USUAL_SOLVER_ERROR.ln();
        for plan in plans.iter().filter(|plan| plan.freedom == Freedom::Assigned) {
            let estimate = &plan.ranked.estimate;
            let weight = (-distance(context, config, &plan.ranked.config)).exp();
            total_weight += weight;
            time_error += weight * log_ratio(plan.score.time, estimate.time.0);
            memory_error += weight * log_ratio(plan.wanted_fullness, estimate.fullness);
            if plan.wanted_fullness <= 1.0 {
                solver_weight += 1.0;
                solver_error += log_ratio(plan.score.time, plan.solver_time.0);
            }
        }
        let solver_error = solver_error / solver_weight;
        let mut familiarity = 0.0;
        let mut solved_weight = total_weight;
        let mut solved_error = time_error;
        for other in solved {
            let weight = (-distance(context, config, &other.config)).exp();
            familiarity += weight;
            // One that was too slow to be worth lowering tells something too.
            if plans.iter().all(|plan| plan.ranked.config != other.config) {
                solved_weight += weight;
                solved_error += weight * (log_ratio(other.ratio, 1.0) + solver_error);
            }
        }
        Self {
            time: (solved_error / solved_weight).exp(),
            memory: (memory_error / total_weight).exp(),
            solver_time: solver_error.exp(),
            uncertainty: PRIOR_WEIGHT / (PRIOR_WEIGHT + familiarity),
        }
    }
}

fn log_ratio(actual: f64, estimated: f64) -> f64 {
    if actual > 0.0 && estimated > 0.0 { (actual / estimated).ln() } else { 0.0 }
}

fn doublings(a: u64, b: u64) -> f64 {
    (a as f64 / b as f64).log2().abs()
}

/// The doublings by which two meshes differ in the devices that they give to each value of `key`.
fn mesh_doublings<K: PartialEq>(a: &MeshConfig, b: &MeshConfig, key: impl Fn(&ConfigAxis) -> K) -> f64 {
    let ways = |mesh: &MeshConfig, wanted: &K| {
        mesh.axes.iter().filter(|axis| key(axis) == *wanted).map(|axis| axis.size as u64).product()
    };
    let mut keys = Vec::new();
    for own in a.axes.iter().chain(&b.axes).map(&key) {
        if !keys.contains(&own) {
            keys.push(own);
        }
    }
    keys.iter().map(|key| doublings(ways(a, key), ways(b, key))).sum()
}

fn distance(context: &SearchContext<'_>, a: &Config, b: &Config) -> f64 {
    // To split the batch or the context does the same to weights and to memory.
    let kind = |axis: &ConfigAxis| {
        let words = context.assignment(axis)?.words;
        Some((words.parallelism.map(|parallelism| parallelism == Parallelism::Tensor), words.splits_experts))
    };
    let mut distance = PER_DOUBLING_OF_KIND * mesh_doublings(&a.mesh, &b.mesh, kind);
    distance += PER_DOUBLING_OF_ASSIGNMENT * mesh_doublings(&a.mesh, &b.mesh, |axis| axis.assignment);

    let has_other_links = a.mesh.favours_weights != b.mesh.favours_weights;
    let [a, b] = [a.variant, b.variant];
    distance += PER_DOUBLING_OF_MICRO_BATCHES * doublings(a.shape.micro_batches, b.shape.micro_batches);
    distance += PER_DOUBLING_OF_VIRTUAL_STAGES * doublings(a.shape.virtual_stages, b.shape.virtual_stages);
    let differences = [
        ((a.shape.ranks > 1) != (b.shape.ranks > 1), OF_HAVING_STAGES),
        ((a.shape.micro_batches > 1) != (b.shape.micro_batches > 1), OF_HAVING_MICRO_BATCHES),
        (a.shape.schedule != b.shape.schedule, OF_OTHER_CHOICE),
        (has_other_links, OF_HAVING_OTHER_LINKS),
        (a.remat != b.remat, OF_OTHER_CHOICE),
        (a.weights != b.weights, OF_OTHER_CHOICE),
    ];
    distance + differences.iter().filter(|(differs, _)| *differs).map(|(_, part)| part).sum::<f64>()
}
