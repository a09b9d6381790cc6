//! Corrects the estimate of a config by how the estimates of like configs turned out.
//!
//! Estimates err alike on like configs. So one that disappoints sends the search to another kind of plan, and one that
//! overflows to configs with enough more room.

use super::config::{Config, MeshConfig};
use super::evaluate::{Evaluated, Freedom};

/// The weight of the belief that an estimate is right, beside that of 1 for the outcome of the very same config.
const PRIOR_WEIGHT: f64 = 0.25;

/// What each difference between two configs adds to their distance. An outcome weighs `exp(-distance)`.
const PER_DOUBLING_OF_AXIS: f64 = 0.15;
const PER_DOUBLING_OF_MICRO_BATCHES: f64 = 0.1;
const PER_DOUBLING_OF_VIRTUAL_STAGES: f64 = 0.2;
const OF_HAVING_STAGES: f64 = 1.0;
const OF_HAVING_MICRO_BATCHES: f64 = 0.4;
const OF_OTHER_CHOICE: f64 = 0.4;

#[derive(Clone, Copy, Debug)]
pub struct Correction {
    /// Factors on the estimates.
    pub time: f64,
    pub memory: f64,
    /// From 1, if nothing like the config has been simulated, down towards 0.
    pub uncertainty: f64,
}

impl Correction {
    pub fn of(config: &Config, plans: &[Evaluated]) -> Self {
        let mut total_weight = PRIOR_WEIGHT;
        let mut time_error = 0.0;
        let mut memory_error = 0.0;
        for plan in plans.iter().filter(|plan| plan.freedom == Freedom::Assigned) {
            let estimate = &plan.ranked.estimate;
            let weight = (-distance(config, &plan.ranked.config)).exp();
            total_weight += weight;
            time_error += weight * log_ratio(plan.score.time, estimate.time.0);
            memory_error += weight * log_ratio(plan.fullness, estimate.fullness);
        }
        Self {
            time: (time_error / total_weight).exp(),
            memory: (memory_error / total_weight).exp(),
            uncertainty: PRIOR_WEIGHT / total_weight,
        }
    }
}

fn log_ratio(actual: f64, estimated: f64) -> f64 {
    if actual > 0.0 && estimated > 0.0 { (actual / estimated).ln() } else { 0.0 }
}

fn doublings(a: u64, b: u64) -> f64 {
    (a as f64 / b as f64).log2().abs()
}

fn distance(a: &Config, b: &Config) -> f64 {
    let ways = |mesh: &MeshConfig, assignment: Option<usize>| {
        mesh.axes.iter().filter(|axis| axis.assignment == assignment).map(|axis| axis.size as u64).product()
    };
    let mut assignments: Vec<Option<usize>> =
        a.mesh.axes.iter().chain(&b.mesh.axes).map(|axis| axis.assignment).collect();
    assignments.sort_unstable();
    assignments.dedup();
    let mut distance = 0.0;
    for assignment in assignments {
        distance += PER_DOUBLING_OF_AXIS * doublings(ways(&a.mesh, assignment), ways(&b.mesh, assignment));
    }

    let [a, b] = [a.variant, b.variant];
    distance += PER_DOUBLING_OF_MICRO_BATCHES * doublings(a.shape.micro_batches, b.shape.micro_batches);
    distance += PER_DOUBLING_OF_VIRTUAL_STAGES * doublings(a.shape.virtual_stages, b.shape.virtual_stages);
    let differences = [
        ((a.shape.ranks > 1) != (b.shape.ranks > 1), OF_HAVING_STAGES),
        ((a.shape.micro_batches > 1) != (b.shape.micro_batches > 1), OF_HAVING_MICRO_BATCHES),
        (a.shape.schedule != b.shape.schedule, OF_OTHER_CHOICE),
        (a.remat != b.remat, OF_OTHER_CHOICE),
        (a.weights != b.weights, OF_OTHER_CHOICE),
    ];
    distance + differences.iter().filter(|(differs, _)| *differs).map(|(_, part)| part).sum::<f64>()
}
