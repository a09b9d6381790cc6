//! The pipeline schedule: the order in which the ranks run the passes of their stages over the micro-batches.
//!
//! There is one algorithm, 1F1B: a rank runs some warm-up forward passes, and then alternates one forward and one
//! backward.
//!
//! | Schedule | Differs in that | Follows |
//! | --- | --- | --- |
//! | GPipe | the warm-up has all forward passes | Huang et al., 2019 |
//! | 1F1B | | PipeDream-Flush (Narayanan et al., 2021) |
//! | Interleaved 1F1B | a rank has several virtual stages, and a longer warm-up | Narayanan et al., 2021 |
//! | Zero-bubble | weight gradients are a pass of their own, which fills the bubbles | ZB-H1 (Qi et al., 2024) |
//!
//! Time is counted in **ticks**, in each of which a rank takes at most one action. What an action computes is sent at
//! the end of its tick, so all ranks agree on the order of their sends and receives, and none can deadlock.
//!
//! Interleaving closes the pipeline into a ring, in which no rank can run ahead of its neighbour. A short forward pass
//! would wait for a long backward one, so there a tick has room for one of each.
//!
//! Where sends run beside the computation, a tick only orders them, and takes no time of its own. What a rank receives at
//! the end of a tick can then travel during the next, if it is not needed there. So a tick with two passes is divided,
//! and a pipeline that flows one way at a time leaves a tick between a send and its use.

use super::schedule_dualpipe;
use std::collections::VecDeque;
use tg_ir::microbatch::{MicroBatching, PipelineSchedule, StagePlacement};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PipelinePass {
    Forward,
    Backward,
    /// If the schedule defers it, the part of a backward pass that no other stage waits for.
    WeightGradient,
}

/// One pass of one stage over one micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PipelineAction {
    pub pass: PipelinePass,
    pub stage: usize,
    pub micro_batch: u64,
}

/// What is to be scheduled.
#[derive(Clone, Copy, Debug)]
pub struct Pipeline {
    pub micro_batching: MicroBatching,
    pub placement: StagePlacement,
    /// The stages of each rank.
    pub virtual_stages: usize,
    pub has_backward: bool,
    /// Whether sends run beside the computation.
    pub overlaps_sends: bool,
}

impl Pipeline {
    /// For each tick, the actions that are taken in it, by rank.
    pub fn schedule(&self) -> Vec<Vec<PipelineAction>> {
        let is_v = self.micro_batching.schedule == PipelineSchedule::DualPipeV && self.virtual_stages <= 2;
        if is_v && self.has_backward {
            return schedule_dualpipe::schedule(self);
        }
        let pairs_passes =
            self.virtual_stages > 1 && self.has_backward && self.micro_batching.schedule == PipelineSchedule::OneFOneB;
        let ticks = self.one_f_one_b(pairs_passes);
        if !(pairs_passes && self.overlaps_sends) {
            return ticks;
        }
        let halves = ticks.into_iter().flat_map(|actions| -> [Vec<PipelineAction>; 2] {
            let (forward, backward) = actions.into_iter().partition(|action| action.pass == PipelinePass::Forward);
            [forward, backward]
        });
        halves.filter(|actions| !actions.is_empty()).collect()
    }

    fn one_f_one_b(&self, pairs_passes: bool) -> Vec<Vec<PipelineAction>> {
        let ranks = self.placement.ranks;
        let mut queues: Vec<ActionQueue> = (0..ranks).map(|rank| self.action_queue(rank)).collect();
        let mut progress = ScheduleProgress::new(ranks * self.virtual_stages);
        let flows_one_way = !self.has_backward || self.micro_batching.schedule == PipelineSchedule::GPipe;
        let leaves_a_tick = self.overlaps_sends && flows_one_way && self.virtual_stages == 1 && ranks > 1;
        let mut under_way: Vec<PipelineAction> = Vec::new();
        let mut ticks = Vec::new();
        loop {
            let mut actions = Vec::new();
            for queue in &queues {
                queue.plan_tick(&progress, pairs_passes, &mut actions);
            }
            // Should every rank be waiting for the pass that it plans next, each takes whichever is ready instead, so
            // that the schedule always finishes.
            if actions.is_empty() && under_way.is_empty() {
                for queue in &queues {
                    let backward = queue.ready(PipelinePass::Backward, &progress);
                    actions.extend(backward.or(queue.ready(PipelinePass::Forward, &progress)));
                }
            }
            if actions.is_empty() && under_way.is_empty() {
                return ticks;
            }
            tracing::trace!(tick = ticks.len(), ?actions);
            for action in &actions {
                queues[self.placement.rank_of(action.stage)].pop(action.pass);
            }
            let arrived = if leaves_a_tick { &std::mem::replace(&mut under_way, actions.clone()) } else { &actions };
            arrived.iter().for_each(|action| progress.record(action));
            ticks.extend(Some(actions).filter(|actions| !actions.is_empty()));
        }
    }

    fn action_queue(&self, rank: usize) -> ActionQueue {
        ActionQueue {
            rank,
            warmup: self.warmup(rank),
            forward: self.actions(rank, PipelinePass::Forward),
            backward: self.actions(rank, PipelinePass::Backward),
            weight_gradient: self.actions(rank, PipelinePass::WeightGradient),
        }
    }

    fn has_pass(&self, pass: PipelinePass) -> bool {
        match pass {
            PipelinePass::Forward => true,
            PipelinePass::Backward => self.has_backward,
            PipelinePass::WeightGradient => self.has_backward && self.micro_batching.schedule.defers_weight_gradients(),
        }
    }

    /// Micro-batches go in groups, each of which passes through all virtual stages before the next starts. A group
    /// smaller than the number of ranks would leave the pipeline idle.
    fn group_count(&self) -> u64 {
        (self.micro_batching.count / self.placement.ranks as u64).max(1)
    }

    /// All of a rank's actions of one pass, in order.
    fn actions(&self, rank: usize, pass: PipelinePass) -> VecDeque<PipelineAction> {
        let mut actions = VecDeque::new();
        if !self.has_pass(pass) {
            return actions;
        }
        let mut stages: Vec<usize> =
            self.placement.stages_of(rank, self.placement.ranks * self.virtual_stages).collect();
        if pass != PipelinePass::Forward {
            stages.reverse();
        }
        let count = self.micro_batching.count;
        let groups = self.group_count();
        for group in 0..groups {
            for &stage in &stages {
                for micro_batch in group * count / groups..(group + 1) * count / groups {
                    actions.push_back(PipelineAction { pass, stage, micro_batch });
                }
            }
        }
        actions
    }

    /// How many forward passes a rank runs before it begins to alternate: enough to stay busy until the first
    /// micro-batch has been to the last stage and back.
    fn warmup(&self, rank: usize) -> usize {
        let later_ranks = self.placement.ranks - 1 - rank;
        if self.micro_batching.schedule == PipelineSchedule::GPipe {
            usize::MAX
        } else if self.virtual_stages == 1 {
            later_ranks
        } else {
            let largest_group = self.micro_batching.count.div_ceil(self.group_count()) as usize;
            2 * later_ranks + (self.virtual_stages - 1) * largest_group
        }
    }
}

/// The actions that one rank has left, for each pass in order.
struct ActionQueue {
    rank: usize,
    warmup: usize,
    forward: VecDeque<PipelineAction>,
    backward: VecDeque<PipelineAction>,
    weight_gradient: VecDeque<PipelineAction>,
}

impl ActionQueue {
    /// Appends what the rank does in this tick, if anything.
    fn plan_tick(&self, progress: &ScheduleProgress, pairs_passes: bool, actions: &mut Vec<PipelineAction>) {
        let pass = self.next_pass();
        // A weight-gradient pass fills what would be a bubble.
        let Some(first) = self.ready(pass, progress).or(self.ready(PipelinePass::WeightGradient, progress)) else {
            return;
        };
        actions.push(first);

        let is_paired = pairs_passes && pass == PipelinePass::Forward && self.is_backward_due(self.forward.len() - 1);
        if is_paired && let Some(&second) = self.backward.front() {
            // The last stage starts a backward pass from its own forward pass, which it has just run.
            let follows_first = first.stage == progress.last_stage
                && second.stage == first.stage
                && second.micro_batch == first.micro_batch;
            if follows_first || progress.is_ready(&second) {
                actions.push(second);
            }
        }
    }

    fn next_pass(&self) -> PipelinePass {
        // Rank `r` has `r` fewer micro-batches in flight than rank 0, so it may defer `r` weight-gradient passes.
        if self.weight_gradient.len() > self.backward.len() + self.rank {
            PipelinePass::WeightGradient
        } else if self.is_backward_due(self.forward.len()) {
            PipelinePass::Backward
        } else {
            PipelinePass::Forward
        }
    }

    /// Whether a backward pass comes next once only so many forward passes are left.
    fn is_backward_due(&self, forward_left: usize) -> bool {
        let in_flight = self.backward.len().saturating_sub(forward_left);
        forward_left == 0 || in_flight > self.warmup
    }

    /// The next action of a pass, if what it needs has been computed.
    fn ready(&self, pass: PipelinePass, progress: &ScheduleProgress) -> Option<PipelineAction> {
        let next = match pass {
            PipelinePass::Forward => self.forward.front(),
            PipelinePass::Backward => self.backward.front(),
            PipelinePass::WeightGradient => self.weight_gradient.front(),
        };
        next.copied().filter(|action| progress.is_ready(action))
    }

    fn pop(&mut self, pass: PipelinePass) {
        match pass {
            PipelinePass::Forward => self.forward.pop_front(),
            PipelinePass::Backward => self.backward.pop_front(),
            PipelinePass::WeightGradient => self.weight_gradient.pop_front(),
        };
    }
}

/// For each stage, how many micro-batches it had finished when the tick began. A stage takes them in order.
pub(super) struct ScheduleProgress {
    last_stage: usize,
    forward_done: Vec<u64>,
    backward_done: Vec<u64>,
}

impl ScheduleProgress {
    pub fn new(stages: usize) -> Self {
        Self { last_stage: stages - 1, forward_done: vec![0; stages], backward_done: vec![0; stages] }
    }

    pub fn is_ready(&self, action: &PipelineAction) -> bool {
        let PipelineAction { pass, stage, micro_batch } = *action;
        match pass {
            PipelinePass::Forward => stage == 0 || self.forward_done[stage - 1] > micro_batch,
            PipelinePass::Backward if stage == self.last_stage => self.forward_done[stage] > micro_batch,
            PipelinePass::Backward => self.backward_done[stage + 1] > micro_batch,
            PipelinePass::WeightGradient => self.backward_done[stage] > micro_batch,
        }
    }

    pub fn record(&mut self, action: &PipelineAction) {
        match action.pass {
            PipelinePass::Forward => self.forward_done[action.stage] += 1,
            PipelinePass::Backward => self.backward_done[action.stage] += 1,
            // No action waits for one.
            PipelinePass::WeightGradient => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use PipelineSchedule::{DualPipeV, GPipe, OneFOneB, ZeroBubble};

    fn ticks(
        schedule: PipelineSchedule,
        count: usize,
        ranks: usize,
        virtual_stages: usize,
    ) -> Vec<Vec<PipelineAction>> {
        let micro_batching = MicroBatching { count: count as u64, schedule };
        let placement = schedule.placement(ranks);
        Pipeline { micro_batching, placement, virtual_stages, has_backward: true, overlaps_sends: false }.schedule()
    }

    #[test]
    fn every_action_is_taken_once_for_any_count_of_micro_batches() {
        for (schedule, passes) in [(GPipe, 2), (OneFOneB, 2), (ZeroBubble, 3), (DualPipeV, 3)] {
            for ranks in 1..=6 {
                for virtual_stages in 1..=3 {
                    for count in 2..=14 {
                        if schedule == DualPipeV && virtual_stages == 1 && ranks > 1 {
                            continue;
                        }
                        let mut actions = ticks(schedule, count, ranks, virtual_stages).concat();
                        actions.sort_by_key(|action| (action.pass, action.stage, action.micro_batch));
                        actions.dedup();
                        let expected = passes * ranks * virtual_stages * count;
                        assert_eq!(actions.len(), expected, "{schedule} {ranks} {virtual_stages} {count}");
                    }
                }
            }
        }
    }

    /// With passes of equal length, the papers give bubbles of 2 (p - 1) passes, and of p - 1 for ZB-H1.
    #[test]
    fn bubbles_are_as_long_as_published() {
        for (p, m) in [(2, 4), (4, 8), (8, 32)] {
            assert_eq!(ticks(GPipe, m, p, 1).len(), 2 * m + 2 * (p - 1));
            assert_eq!(ticks(OneFOneB, m, p, 1).len(), 2 * m + 2 * (p - 1));
            assert_eq!(ticks(ZeroBubble, m, p, 1).len(), 3 * m + (p - 1));
        }
    }

    /// A tick waits for its slowest rank, and a backward pass takes twice as long as a forward one.
    fn duration(tick: &[PipelineAction], ranks: usize) -> usize {
        let mut busy = vec![0; ranks];
        for action in tick {
            busy[action.stage % ranks] += if action.pass == PipelinePass::Forward { 1 } else { 2 };
        }
        busy.into_iter().max().unwrap()
    }

    /// Narayanan et al. give (m v + p - 1) (F + B).
    #[test]
    fn interleaving_loses_nothing_to_unequal_passes() {
        for (p, m, v) in [(2, 4, 2), (4, 8, 3), (8, 32, 3), (5, 10, 4)] {
            let time: usize = ticks(OneFOneB, m, p, v).iter().map(|tick| duration(tick, p)).sum();
            assert_eq!(time, 3 * (m * v + p - 1));
        }
    }

    /// DeepSeek gives 2 p + 1 stages' activations for p devices.
    #[test]
    fn the_v_holds_as_many_activations_as_published() {
        for (p, m) in [(2, 8), (4, 10), (8, 40)] {
            let mut held = vec![0; p];
            let mut peak = 0;
            for action in ticks(DualPipeV, m, p, 2).concat() {
                let rank = DualPipeV.placement(p).rank_of(action.stage);
                held[rank] += i32::from(action.pass == PipelinePass::Forward);
                held[rank] -= i32::from(action.pass == PipelinePass::Backward);
                peak = peak.max(held[rank]);
            }
            assert_eq!(peak, 2 * p as i32 + 1);
        }
    }

    #[test]
    fn one_f_one_b_has_no_more_micro_batches_in_flight_than_there_are_stages() {
        let mut in_flight = 0;
        let mut peak = 0;
        for action in ticks(OneFOneB, 16, 4, 1).concat().iter().filter(|action| action.stage == 0) {
            in_flight += if action.pass == PipelinePass::Forward { 1 } else { -1 };
            peak = peak.max(in_flight);
        }
        assert_eq!(peak, 4);
    }
}
