//! Chooses the cuts of the forward chain so that the stages fit their memory and the slowest is as fast as it can be.
//!
//! It is dynamic programming over the end of each stage. To keep that quick for deep models, a stage may end only
//! within a window around the point where it would get its fair share of the time.

use tg_ir::ids::ValueId;

/// About how many pairs of a stage's start and end one search compares. It sets the width of the windows.
const MAX_COMPARED_PAIRS: usize = 20_000;
/// The stages' times are raised to this power and summed. That approximates their maximum, and still evens out the
/// others.
const TIME_EXPONENT: i32 = 8;
/// The weight of a stage's excess memory, which is to outweigh any imbalance of time.
const OVERFLOW_WEIGHT: f64 = 1e12;

/// What some values of the forward chain cost the stage that has them.
#[derive(Clone, Copy, Debug, Default)]
pub struct StageCost {
    /// Seconds for one micro-batch.
    pub time: f64,
    /// The bytes of weights, with their gradients and optimizer state.
    pub weight_bytes: f64,
    /// The bytes that each micro-batch in flight saves for its backward pass.
    pub activation_bytes: f64,
}

/// What the device of one stage offers.
#[derive(Clone, Copy, Debug)]
pub struct StageBudget {
    /// Relative to the device that the costs are for.
    pub speed: f64,
    /// In bytes.
    pub memory: f64,
    /// How many micro-batches it holds activations of at once.
    pub in_flight: f64,
}

impl StageCost {
    pub fn plus(self, other: &Self) -> Self {
        Self {
            time: self.time + other.time,
            weight_bytes: self.weight_bytes + other.weight_bytes,
            activation_bytes: self.activation_bytes + other.activation_bytes,
        }
    }

    pub fn minus(self, other: &Self) -> Self {
        Self {
            time: self.time - other.time,
            weight_bytes: self.weight_bytes - other.weight_bytes,
            activation_bytes: self.activation_bytes - other.activation_bytes,
        }
    }

    /// The ratio of the memory that the stage needs to what it has.
    pub fn memory_ratio(&self, budget: &StageBudget) -> f64 {
        (self.weight_bytes + self.activation_bytes * budget.in_flight) / budget.memory
    }
}

/// The prefix sums of `costs`, which has an item for each value: zero, the cost up to and including each of the `cuts`,
/// and the cost of all.
pub fn prefix_costs(costs: &[StageCost], cuts: &[ValueId]) -> Vec<StageCost> {
    let mut total = StageCost::default();
    let mut prefixes = vec![total];
    let mut start = 0;
    for end in cuts.iter().map(|cut| cut.index() + 1).chain([costs.len()]) {
        total = costs[start..end].iter().fold(total, StageCost::plus);
        prefixes.push(total);
        start = end;
    }
    prefixes
}

/// The best way to have a stage end at one point.
#[derive(Clone, Copy)]
struct StageEnd {
    /// An index into the prefix sums.
    end: usize,
    /// The sum of the penalties of this stage and those before it.
    penalty: f64,
    /// Which of the previous stage's ends it follows.
    predecessor: usize,
}

struct StageBalancer<'a> {
    prefixes: &'a [StageCost],
    total_time: f64,
    total_speed: f64,
}

/// For each stage, the index into `prefixes` at which it ends. `prefixes` has at least one step for each of the
/// `budgets`.
pub fn balance_stages(prefixes: &[StageCost], budgets: &[StageBudget]) -> Vec<usize> {
    let chain_end = prefixes.len() - 1;
    let total_time = prefixes[chain_end].time.max(f64::MIN_POSITIVE);
    let total_speed: f64 = budgets.iter().map(|budget| budget.speed).sum();
    let balancer = StageBalancer { prefixes, total_time, total_speed };
    let window_radius = (MAX_COMPARED_PAIRS / budgets.len()).isqrt() / 2 + 1;

    // Row `n + 1` has the possible ends of stage `n`, in order. Row 0 is the start of the chain.
    let mut table = vec![vec![StageEnd { end: 0, penalty: 0.0, predecessor: 0 }]];
    let mut speed_so_far = 0.0;
    for (stage, budget) in budgets.iter().enumerate() {
        speed_so_far += budget.speed;
        let previous_ends = &table[stage];
        // No stage may be empty, and the last must finish the chain.
        let later_stages = budgets.len() - 1 - stage;
        let latest = chain_end - later_stages;
        let earliest = if later_stages == 0 { chain_end } else { previous_ends[0].end + 1 };

        let fair_time = total_time * speed_so_far / total_speed;
        let fair_end = prefixes.partition_point(|prefix| prefix.time < fair_time).clamp(earliest, latest);
        let window = fair_end.saturating_sub(window_radius).max(earliest)..=(fair_end + window_radius).min(latest);
        let ends = window.filter_map(|end| balancer.best_way_to_end(end, previous_ends, budget)).collect();
        table.push(ends);
    }

    // The last stage has one possible end, from which the predecessors lead back.
    let mut ends = vec![0; budgets.len()];
    let mut chosen = 0;
    for stage in (0..budgets.len()).rev() {
        let stage_end = table[stage + 1][chosen];
        ends[stage] = stage_end.end;
        chosen = stage_end.predecessor;
    }
    ends
}

impl StageBalancer<'_> {
    fn best_way_to_end(&self, end: usize, previous_ends: &[StageEnd], budget: &StageBudget) -> Option<StageEnd> {
        let starts = previous_ends.iter().enumerate().filter(|(_, previous)| previous.end < end);
        let ways = starts.map(|(predecessor, previous)| {
            let cost = self.prefixes[end].minus(&self.prefixes[previous.end]);
            StageEnd { end, penalty: previous.penalty + self.penalty(cost, budget), predecessor }
        });
        ways.min_by(|a, b| a.penalty.total_cmp(&b.penalty))
    }

    /// It is 1 for a stage that fits and takes its fair share of the time.
    fn penalty(&self, cost: StageCost, budget: &StageBudget) -> f64 {
        let relative_time = cost.time / budget.speed * self.total_speed / self.total_time;
        let overflow = (cost.memory_ratio(budget) - 1.0).max(0.0);
        relative_time.powi(TIME_EXPONENT) + OVERFLOW_WEIGHT * overflow.powi(2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOMY: StageBudget = StageBudget { speed: 1.0, memory: f64::INFINITY, in_flight: 1.0 };

    /// The ends of the stages of a chain of twelve equal layers.
    fn ends(budgets: &[StageBudget]) -> Vec<usize> {
        let layer = StageCost { time: 1.0, weight_bytes: 10.0, activation_bytes: 1.0 };
        let cuts: Vec<ValueId> = (0..11).map(ValueId::new).collect();
        balance_stages(&prefix_costs(&[layer; 12], &cuts), budgets)
    }

    #[test]
    fn equal_devices_get_equal_stages() {
        assert_eq!(ends(&[ROOMY; 3]), [4, 8, 12]);
    }

    #[test]
    fn a_faster_device_gets_a_longer_stage() {
        assert_eq!(ends(&[StageBudget { speed: 3.0, ..ROOMY }, ROOMY]), [9, 12]);
    }

    #[test]
    fn fitting_the_activations_in_flight_comes_before_equal_time() {
        assert_eq!(ends(&[StageBudget { memory: 70.0, ..ROOMY }, ROOMY]), [6, 12]);
        assert_eq!(ends(&[StageBudget { memory: 70.0, in_flight: 7.0, ..ROOMY }, ROOMY]), [4, 12]);
    }
}
