//! DualPipeV, the schedule that Sea AI Lab cut from DeepSeek's DualPipe (2025).
//!
//! A micro-batch goes down the ranks and comes back, so each rank has an **outward** and a **return** stage. In the steady
//! state a rank runs the forward pass of one together with the backward pass of the other, as a **pair**, and then a
//! weight-gradient pass, under which the results of the pair travel. A single rank needs no V: it pairs each forward pass
//! with the backward pass of the micro-batch before.

use super::schedule_1f1b::PipelinePass::{Backward, Forward, WeightGradient};
use super::schedule_1f1b::{Pipeline, PipelineAction, PipelinePass, ScheduleProgress};
use std::collections::{BTreeMap, VecDeque};

/// For each tick, the actions that are taken in it. Two of one rank are a pair.
pub(super) fn schedule(pipeline: &Pipeline) -> Vec<Vec<PipelineAction>> {
    let ranks = pipeline.placement.ranks;
    let count = pipeline.micro_batching.count;
    let stages = if ranks == 1 { pipeline.virtual_stages } else { 2 * ranks };
    let mut queues: Vec<_> = match stages {
        1 => vec![steps_of_one_stage(count)],
        _ => (0..ranks).map(|rank| steps_in_v(rank, ranks, count)).collect(),
    };
    let mut progress = ScheduleProgress::new(stages);
    let mut ticks = Vec::new();
    while queues.iter().any(|steps| !steps.is_empty()) {
        let ready = queues.iter_mut().filter_map(|steps| {
            steps.pop_front_if(|step: &mut Vec<_>| step.iter().all(|action| progress.is_ready(action)))
        });
        let actions: Vec<PipelineAction> = ready.flatten().collect();
        assert!(!actions.is_empty(), "the ranks of DualPipeV never all wait");
        actions.iter().for_each(|action| progress.record(action));
        ticks.push(actions);
    }
    ticks
}

fn steps_of_one_stage(count: u64) -> VecDeque<Vec<PipelineAction>> {
    let mut order = RankOrder { count, ..RankOrder::default() };
    order.run(&[(Forward, 0)]);
    for _ in 0..count {
        order.run_whole(&[(Forward, 0), (Backward, 0)]);
    }
    order.steps
}

fn steps_in_v(rank: usize, ranks: usize, count: u64) -> VecDeque<Vec<PipelineAction>> {
    let (outward, back) = (rank, 2 * ranks - 1 - rank);
    let later_ranks = ranks - 1 - rank;
    let mut order = RankOrder { count, ..RankOrder::default() };

    // The pipeline fills.
    for _ in 0..2 * later_ranks {
        order.run(&[(Forward, outward)]);
    }
    for _ in 0..=rank {
        order.run(&[(Forward, outward)]);
        order.run(&[(Forward, back)]);
    }
    for _ in 0..later_ranks {
        order.run_whole(&[(Backward, back)]);
        order.run(&[(Forward, back)]);
    }
    // With too few micro-batches for a steady state, the passes of those that are missing are left out.
    for _ in 0..(count as usize).saturating_sub(2 * ranks) + rank + 1 {
        order.run_whole(&[(Forward, outward), (Backward, back)]);
        order.run_whole(&[(Forward, back), (Backward, outward)]);
    }
    // It drains, and the last weight gradients are put off until there is nothing else to do.
    for _ in 0..later_ranks {
        order.run_whole(&[(Backward, back)]);
        order.run_whole(&[(Forward, back), (Backward, outward)]);
    }
    for number in 0..2 * (rank + 1) {
        order.run(&[(Backward, if number % 2 == 0 { back } else { outward })]);
        if number <= rank {
            order.run_weight_gradient();
        }
    }
    for _ in 0..later_ranks {
        order.run_weight_gradient();
        order.run(&[(Backward, outward)]);
    }
    while !order.deferred.is_empty() {
        order.run_weight_gradient();
    }
    order.steps
}

/// The steps of one rank so far. Each has the actions of one tick.
#[derive(Default)]
struct RankOrder {
    /// Of micro-batches.
    count: u64,
    steps: VecDeque<Vec<PipelineAction>>,
    /// For a pass of a stage, its next micro-batch.
    next: BTreeMap<(PipelinePass, usize), u64>,
    deferred: VecDeque<PipelineAction>,
}

impl RankOrder {
    fn run(&mut self, passes: &[(PipelinePass, usize)]) {
        let mut step = Vec::new();
        for &(pass, stage) in passes {
            let next = self.next.entry((pass, stage)).or_default();
            let action = PipelineAction { pass, stage, micro_batch: *next };
            if *next < self.count {
                *next += 1;
                step.push(action);
                self.deferred.extend((pass == Backward).then_some(PipelineAction { pass: WeightGradient, ..action }));
            }
        }
        if !step.is_empty() {
            self.steps.push_back(step);
        }
    }

    /// Runs passes of which one is backward, and then a weight-gradient pass.
    fn run_whole(&mut self, passes: &[(PipelinePass, usize)]) {
        self.run(passes);
        self.run_weight_gradient();
    }

    fn run_weight_gradient(&mut self) {
        self.steps.extend(self.deferred.pop_front().map(|action| vec![action]));
    }
}
