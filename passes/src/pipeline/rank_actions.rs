//! What each pipeline rank does in one call of an entry: its calls of segments, the sends and receives between them,
//! and how long it holds what passes from one segment to another.
//!
//! Boundary slots with the same producer and consumers form an **activation group**, and are allocated and sent
//! together. A rank holds one micro-batch's copy of a group in an **activation buffer**. How many of those are live at
//! once is what sets the memory of one pipeline schedule apart from another's.
//!
//! All that a rank sends and receives in a tick is one action, at the end of the tick. So the ranks cannot deadlock.

use super::phases::{PipelinePhase, SegmentKey};
use super::schedule_1f1b::Pipeline;
use super::segments::{BoundarySlot, SegmentedModule};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use tg_ir::module::Entry;

pub struct ActivationGroup {
    /// A slot that is not for each micro-batch is alone in its group.
    pub slots: Vec<usize>,
    pub is_per_micro_batch: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ActivationBuffer {
    pub group: usize,
    /// It is 0 for a group that has only one copy.
    pub micro_batch: u64,
}

impl ActivationBuffer {
    /// The buffer of a group's first micro-batch, or its only one.
    pub fn first_of(group: usize) -> Self {
        Self { group, micro_batch: 0 }
    }
}

/// A send or a receive.
#[derive(Clone, Copy, Debug)]
pub struct BufferTransfer {
    pub buffer: ActivationBuffer,
    /// The pipeline rank at the other end.
    pub peer: usize,
}

/// All that one rank sends and receives at the end of a tick.
#[derive(Clone, Debug)]
pub struct SendReceive {
    /// The phase of one of the tick's calls.
    pub after: PipelinePhase,
    pub sends: Vec<BufferTransfer>,
    pub receives: Vec<BufferTransfer>,
}

#[derive(Clone, Debug)]
pub enum RankAction {
    Call { segment: usize, micro_batch: u64 },
    SendReceive(SendReceive),
}

#[derive(Clone, Debug, Default)]
pub struct RankActions {
    pub actions: Vec<RankAction>,
    /// When each buffer is live. Action `n` is at time `n + 1`, after the inputs arrive and before the outputs leave.
    pub buffer_lifetimes: BTreeMap<ActivationBuffer, Range<usize>>,
}

impl RankActions {
    /// The time of the action that is added next.
    fn now(&self) -> usize {
        self.actions.len() + 1
    }

    /// Uses are recorded in the order of time.
    fn record_use(&mut self, buffer: ActivationBuffer, time: usize) {
        self.buffer_lifetimes.entry(buffer).or_insert(time..time).end = time + 1;
    }
}

/// The actions of all pipeline ranks in one call of an entry.
pub struct EntryActions {
    pub groups: Vec<ActivationGroup>,
    /// For each segment of the entry, by its number in the module, the groups that it reads or writes.
    pub groups_of_segment: BTreeMap<usize, Vec<usize>>,
    /// One for each pipeline rank.
    pub ranks: Vec<RankActions>,
}

/// A segment that runs in a tick, if the entry has it.
#[derive(Clone, Copy)]
struct ScheduledCall {
    key: SegmentKey,
    micro_batch: u64,
}

impl EntryActions {
    /// `entry` is the one with this number in the module that was taken apart.
    pub fn new(segmented: &SegmentedModule, entry_number: usize, entry: &Entry, pipeline_ranks: usize) -> Self {
        let mut segment_numbers = BTreeMap::new();
        for (number, segment) in segmented.segments.iter().enumerate() {
            if segment.entry == entry_number {
                segment_numbers.insert(segment.key, number);
            }
        }
        let groups = activation_groups(segmented, entry_number);
        let representatives: Vec<_> = groups.iter().map(|group| &segmented.slots[group.slots[0]]).collect();
        let groups_of_segment = groups_of_segment(&representatives, &segment_numbers);
        // An input or output has one copy, so it is the first slot of its group.
        let buffer_of_port: FxHashMap<usize, ActivationBuffer> = groups
            .iter()
            .enumerate()
            .map(|(number, group)| (group.slots[0], ActivationBuffer::first_of(number)))
            .collect();

        let mut builder = ActionsBuilder {
            representatives: &representatives,
            segment_numbers: &segment_numbers,
            groups_of_segment: &groups_of_segment,
            ranks: vec![RankActions::default(); pipeline_ranks],
        };
        let ports = &segmented.ports[entry_number];
        for slot in &ports.inputs {
            for holder in segmented.slots[*slot].port_holders() {
                builder.ranks[holder].record_use(buffer_of_port[slot], 0);
            }
        }
        for tick in ticks(&segment_numbers, entry, pipeline_ranks) {
            builder.add_tick(&tick);
        }
        let mut ranks = builder.ranks;
        for slot in &ports.outputs {
            for holder in segmented.slots[*slot].port_holders() {
                let end = ranks[holder].now();
                ranks[holder].record_use(buffer_of_port[slot], end);
            }
        }
        Self { groups, groups_of_segment, ranks }
    }
}

struct ActionsBuilder<'a> {
    /// For each group, one of its slots. All have the same producer and consumers.
    representatives: &'a [&'a BoundarySlot],
    segment_numbers: &'a BTreeMap<SegmentKey, usize>,
    groups_of_segment: &'a BTreeMap<usize, Vec<usize>>,
    ranks: Vec<RankActions>,
}

impl ActionsBuilder<'_> {
    fn add_tick(&mut self, calls: &[ScheduledCall]) {
        let phase = calls[0].key.phase;
        let mut exchanges =
            vec![SendReceive { after: phase, sends: Vec::new(), receives: Vec::new() }; self.ranks.len()];
        for &call in calls {
            self.add_call(call, &mut exchanges);
        }
        if phase == PipelinePhase::FIRST_OF_EPILOGUE {
            for (group, slot) in self.representatives.iter().enumerate() {
                if is_loop_carried(slot) {
                    send_to_consumers(slot, ActivationBuffer::first_of(group), &mut exchanges);
                }
            }
        }
        for (rank, exchange) in self.ranks.iter_mut().zip(exchanges) {
            if exchange.sends.is_empty() && exchange.receives.is_empty() {
                continue;
            }
            for transfer in exchange.sends.iter().chain(&exchange.receives) {
                rank.record_use(transfer.buffer, rank.now());
            }
            rank.actions.push(RankAction::SendReceive(exchange));
        }
    }

    /// Adds a call to its rank, and the sends and receives of what it produces to `exchanges`, which has one for each
    /// rank.
    fn add_call(&mut self, call: ScheduledCall, exchanges: &mut [SendReceive]) {
        let Some(&segment) = self.segment_numbers.get(&call.key) else { return };
        let rank = &mut self.ranks[call.key.pipeline_rank];
        for &group in &self.groups_of_segment[&segment] {
            let slot = self.representatives[group];
            let micro_batch = if slot.is_per_micro_batch { call.micro_batch } else { 0 };
            let buffer = ActivationBuffer { group, micro_batch };
            rank.record_use(buffer, rank.now());
            if slot.producer == Some(call.key) && !is_loop_carried(slot) {
                send_to_consumers(slot, buffer, exchanges);
            }
        }
        rank.actions.push(RankAction::Call { segment, micro_batch: call.micro_batch });
    }
}

/// Whether every micro-batch updates the slot, as it does an accumulator. Such a slot is sent only once the loop is
/// over.
fn is_loop_carried(slot: &BoundarySlot) -> bool {
    !slot.is_per_micro_batch && slot.producer.is_some_and(|producer| producer.phase.is_in_loop())
}

/// Sends `buffer` from the rank that produces `slot` straight to each other rank that uses it, past any stages between.
fn send_to_consumers(slot: &BoundarySlot, buffer: ActivationBuffer, exchanges: &mut [SendReceive]) {
    let sender = slot.producer.expect("the host gives an input to each rank that uses it").pipeline_rank;
    for receiver in slot.consumer_ranks() {
        if receiver != sender {
            exchanges[sender].sends.push(BufferTransfer { buffer, peer: receiver });
            exchanges[receiver].receives.push(BufferTransfer { buffer, peer: sender });
        }
    }
}

fn activation_groups(segmented: &SegmentedModule, entry: usize) -> Vec<ActivationGroup> {
    let mut groups: Vec<ActivationGroup> = Vec::new();
    let mut group_numbers = FxHashMap::default();
    for (number, slot) in segmented.slots.iter().enumerate().filter(|(_, slot)| slot.entry == entry) {
        let mut group = groups.len();
        if slot.is_per_micro_batch {
            group = *group_numbers.entry((slot.producer, &slot.consumers)).or_insert(group);
        }
        if group == groups.len() {
            groups.push(ActivationGroup { slots: Vec::new(), is_per_micro_batch: slot.is_per_micro_batch });
        }
        groups[group].slots.push(number);
    }
    groups
}

fn groups_of_segment(
    representatives: &[&BoundarySlot],
    segment_numbers: &BTreeMap<SegmentKey, usize>,
) -> BTreeMap<usize, Vec<usize>> {
    let mut groups: BTreeMap<usize, Vec<usize>> =
        segment_numbers.values().map(|&number| (number, Vec::new())).collect();
    for (group, slot) in representatives.iter().enumerate() {
        for key in slot.producer.iter().chain(&slot.consumers) {
            groups.entry(segment_numbers[key]).or_default().push(group);
        }
    }
    groups
}

/// The calls of each tick: one tick for each phase before the loop, then the pipeline schedule, then one for each phase
/// after.
fn ticks(
    segment_numbers: &BTreeMap<SegmentKey, usize>,
    entry: &Entry,
    pipeline_ranks: usize,
) -> Vec<Vec<ScheduledCall>> {
    let mut phases: BTreeSet<PipelinePhase> = segment_numbers.keys().map(|key| key.phase).collect();
    // Accumulators are sent at the end of this round, even if no rank computes anything in it.
    phases.insert(PipelinePhase::FIRST_OF_EPILOGUE);

    let mut ticks = Vec::new();
    for &phase in phases.range(..=PipelinePhase::ClearAccumulators) {
        ticks.push(calls_on_every_rank(phase, pipeline_ranks));
    }
    if let Some(micro_batching) = entry.micro_batching {
        let virtual_stages = last_stage(&phases) / pipeline_ranks + 1;
        let pipeline = Pipeline { micro_batching, ranks: pipeline_ranks, virtual_stages, has_backward: entry.trains() };
        let schedule = pipeline.schedule();
        tracing::debug!(entry = entry.name, ?pipeline, ticks = schedule.len(), "pipeline schedule");
        for actions in schedule {
            let mut calls = Vec::with_capacity(actions.len());
            for action in actions {
                let phase = PipelinePhase::Loop { pass: action.pass, stage: action.stage };
                let key = SegmentKey { phase, pipeline_rank: action.stage % pipeline_ranks };
                calls.push(ScheduledCall { key, micro_batch: action.micro_batch });
            }
            ticks.push(calls);
        }
    }
    for &phase in phases.range(PipelinePhase::FIRST_OF_EPILOGUE..) {
        ticks.push(calls_on_every_rank(phase, pipeline_ranks));
    }
    ticks
}

fn calls_on_every_rank(phase: PipelinePhase, pipeline_ranks: usize) -> Vec<ScheduledCall> {
    let keys = (0..pipeline_ranks).map(|pipeline_rank| SegmentKey { phase, pipeline_rank });
    keys.map(|key| ScheduledCall { key, micro_batch: 0 }).collect()
}

fn last_stage(phases: &BTreeSet<PipelinePhase>) -> usize {
    let mut last = 0;
    for phase in phases {
        if let PipelinePhase::Loop { stage, .. } = *phase {
            last = last.max(stage);
        }
    }
    last
}
