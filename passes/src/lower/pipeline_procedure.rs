//! Makes the procedure of an entry that has micro-batches or stages.
//!
//! Each segment is a routine, which is emitted once however many micro-batches there are. It finds the activation
//! buffers of its micro-batch from the bases that its call passes. The main list only calls routines, and sends and
//! receives buffers, in the order of the [rank's actions](crate::pipeline::rank_actions).

use super::arena::ArenaLayout;
use super::device_graphs::DeviceGraphs;
use super::routine::{DeviceRoutine, InstructionEmitter, RoutineAddresses, SizedProcedure};
use crate::allocate::{BufferRequest, pack};
use crate::pipeline::phases::PipelinePhase;
use crate::pipeline::rank_actions::{
    ActivationBuffer, BufferTransfer, EntryActions, RankAction, RankActions, SendReceive,
};
use crate::pipeline::segments::SegmentedModule;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use tg_ir::graph::Origin;
use tg_ir::ids::{BaseId, CollectiveId, RoutineId, StorageId};
use tg_ir::plan::{
    ALIGNMENT, ArenaAddress, Collective, CollectiveAlgorithm, CollectiveKind, Exchange, Instruction, InstructionKind,
    Peer, Procedure, Stream, Transfer,
};
use tg_ir::units::Bytes;

/// When a send happens, relative to the loop over micro-batches. A plan reports all sends of one period as one
/// collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum SendPeriod {
    Prologue,
    Loop,
    Epilogue,
}

impl SendPeriod {
    fn of(phase: PipelinePhase) -> Self {
        match phase {
            PipelinePhase::Prologue { .. } | PipelinePhase::ClearAccumulators => Self::Prologue,
            PipelinePhase::Loop { .. } => Self::Loop,
            PipelinePhase::Epilogue { .. } => Self::Epilogue,
        }
    }

    /// How the reason of its collective ends.
    fn suffix(self) -> &'static str {
        match self {
            Self::Prologue => "",
            Self::Loop => " for each micro-batch",
            Self::Epilogue => " after the last micro-batch",
        }
    }
}

/// The collective that the sends of one period count as.
#[derive(Clone, Copy)]
struct SendCollective {
    id: CollectiveId,
    origin: Origin,
}

/// What the procedures of all ranks for one entry have in common.
pub struct PipelinedEntry<'a> {
    graphs: &'a DeviceGraphs<'a>,
    segmented: &'a SegmentedModule,
    entry: usize,
    actions: EntryActions,
    /// One for each period in which anything is sent.
    collectives: BTreeMap<SendPeriod, SendCollective>,
}

/// Where a boundary slot is within an activation buffer of its group.
#[derive(Clone, Copy)]
struct SlotExtent {
    group: usize,
    offset: u64,
    bytes: Bytes,
}

/// Where everything of one call is in the arena of one rank.
struct PipelineWorkspace {
    /// The slots that the rank has.
    slots: FxHashMap<usize, SlotExtent>,
    buffer_offsets: FxHashMap<ActivationBuffer, u64>,
    /// For each routine, where its temporaries begin.
    temporaries: Vec<u64>,
    size: Bytes,
}

impl PipelineWorkspace {
    /// None if the rank does not have the slot.
    fn slot_offset(&self, slot: usize, micro_batch: u64) -> Option<u64> {
        let extent = self.slots.get(&slot)?;
        let buffer = ActivationBuffer { group: extent.group, micro_batch };
        Some(self.buffer_offsets[&buffer].saturating_add(extent.offset))
    }
}

/// How to call the routine of a segment.
struct SegmentCallee {
    routine: RoutineId,
    /// The groups whose buffers a call passes as its bases, in order.
    base_groups: Vec<usize>,
    origin: Origin,
}

impl<'a> PipelinedEntry<'a> {
    /// Adds the collectives of the entry's sends to `plan_collectives`.
    pub fn new(
        graphs: &'a DeviceGraphs<'a>,
        segmented: &'a SegmentedModule,
        entry: usize,
        plan_collectives: &mut Vec<Collective>,
    ) -> Self {
        let actions = EntryActions::new(segmented, entry, &graphs.source.entries[entry], graphs.mesh().stages());
        let mut pipelined = Self { graphs, segmented, entry, actions, collectives: BTreeMap::new() };
        for (period, groups) in pipelined.sent_groups() {
            let collective = pipelined.describe_sends(period, &groups);
            let id = CollectiveId::new(plan_collectives.len());
            pipelined.collectives.insert(period, SendCollective { id, origin: collective.origin });
            plan_collectives.push(collective);
        }
        pipelined
    }

    /// The activation groups that any rank sends in each period.
    fn sent_groups(&self) -> BTreeMap<SendPeriod, BTreeSet<usize>> {
        let mut sent: BTreeMap<SendPeriod, BTreeSet<usize>> = BTreeMap::new();
        for action in self.actions.ranks.iter().flat_map(|rank| &rank.actions) {
            let RankAction::SendReceive(exchange) = action else { continue };
            for send in &exchange.sends {
                sent.entry(SendPeriod::of(exchange.after)).or_default().insert(send.buffer.group);
            }
        }
        sent
    }

    /// The largest of the `groups` stands for all, by the sizes on rank 0, and its largest slot gives the name and the
    /// origin.
    fn describe_sends(&self, period: SendPeriod, groups: &BTreeSet<usize>) -> Collective {
        let group_bytes = |slots: &[usize]| slots.iter().map(|&slot| self.slot_bytes(slot, 0)).sum::<Bytes>();
        let slots_of_groups = groups.iter().map(|&group| &self.actions.groups[group].slots);
        let slots = slots_of_groups.rev().max_by_key(|slots| group_bytes(slots)).expect("some group is sent");
        let largest = slots.iter().copied().max_by_key(|&slot| self.slot_bytes(slot, 0)).expect("a group has a slot");
        let example = self.segmented.storage_of(largest);
        Collective {
            entry: self.entry,
            kind: CollectiveKind::Permute,
            axes: self.graphs.mesh().pipeline().into_iter().collect(),
            bytes: group_bytes(slots),
            origin: example.origin,
            reason: format!("pipeline stages send and receive values such as {:?}{}", example.name, period.suffix()),
            algorithm: CollectiveAlgorithm::Direct,
            bucket: None,
        }
    }

    fn slot_bytes(&self, slot: usize, rank: usize) -> Bytes {
        self.graphs.shard_bytes(self.segmented.storage_id_of(slot), rank)
    }

    fn actions_of(&self, rank: usize) -> &RankActions {
        &self.actions.ranks[self.graphs.mesh().stage(rank)]
    }

    /// The procedure of the rank whose `arena` this is. `routines` are those of its segments of the entry.
    pub fn procedure(
        &self,
        routines: &[DeviceRoutine],
        arena: &ArenaLayout,
        emitter: &mut InstructionEmitter<'_>,
    ) -> SizedProcedure {
        let workspace = self.lay_out_workspace(routines, arena);
        let mut procedure = Procedure::default();
        let mut callees = FxHashMap::default();
        for (routine, &temporaries) in routines.iter().zip(&workspace.temporaries) {
            let segment = routine.graph_number;
            let callee = self.callee(segment, RoutineId::new(procedure.routines.len()));
            let stored = |storage| self.address_in_routine(storage, &callee, arena, &workspace);
            procedure.routines.push(emitter.instructions(routine, &RoutineAddresses { temporaries, stored: &stored }));
            procedure.purposes.push(self.segmented.segments[segment].key.to_string());
            callees.insert(segment, callee);
        }

        for action in &self.actions_of(arena.rank).actions {
            match action {
                RankAction::Call { segment, micro_batch } => {
                    procedure.instructions.push(callees[segment].call(*micro_batch, &workspace));
                }
                RankAction::SendReceive(exchange) => procedure.instructions.extend(self.exchange(exchange, &workspace)),
            }
        }

        // The host never uses the offset of a port on a rank that does not hold it.
        let port_offset = |&slot: &usize| workspace.slot_offset(slot, 0).unwrap_or(0);
        let ports = &self.segmented.ports[self.entry];
        procedure.inputs = ports.inputs.iter().map(port_offset).collect();
        procedure.outputs = ports.outputs.iter().map(port_offset).collect();
        SizedProcedure { procedure, workspace: workspace.size }
    }

    /// Packs the rank's activation buffers and the temporaries of its routines, by their lifetimes.
    fn lay_out_workspace(&self, routines: &[DeviceRoutine], arena: &ArenaLayout) -> PipelineWorkspace {
        let rank_actions = self.actions_of(arena.rank);
        let mut slots = FxHashMap::default();
        let mut group_sizes: FxHashMap<usize, Bytes> = FxHashMap::default();
        let mut requests = Vec::new();
        for (buffer, lifetime) in &rank_actions.buffer_lifetimes {
            let group = buffer.group;
            let bytes = *group_sizes.entry(group).or_insert_with(|| self.lay_out_group(group, arena.rank, &mut slots));
            requests.push(BufferRequest { bytes, lifetime: lifetime.clone() });
        }
        let temporaries = self.request_temporaries(routines, rank_actions, &mut requests);

        let allocation = pack(&requests);
        let offset_of = |request: usize| arena.workspace_offset.saturating_add(allocation.offsets[request]);
        let buffers = rank_actions.buffer_lifetimes.keys().enumerate();
        PipelineWorkspace {
            slots,
            buffer_offsets: buffers.map(|(request, &buffer)| (buffer, offset_of(request))).collect(),
            temporaries: temporaries.into_iter().map(offset_of).collect(),
            size: allocation.size,
        }
    }

    /// Puts the slots of a group one after another, adds them to `extents`, and gives the size of a buffer of the
    /// group.
    fn lay_out_group(&self, group: usize, rank: usize, extents: &mut FxHashMap<usize, SlotExtent>) -> Bytes {
        let mut offset = 0;
        for &slot in &self.actions.groups[group].slots {
            let bytes = self.slot_bytes(slot, rank);
            extents.insert(slot, SlotExtent { group, offset, bytes });
            offset += bytes.0.next_multiple_of(ALIGNMENT);
        }
        Bytes(offset)
    }

    /// Adds requests for the temporaries of the routines, and gives the number of each routine's request.
    ///
    /// A routine has the same addresses in all its calls. So those of the loop, whose calls interleave, share one space
    /// for as long as the loop lasts. Each of the others has its own for its one call.
    fn request_temporaries(
        &self,
        routines: &[DeviceRoutine],
        rank_actions: &RankActions,
        requests: &mut Vec<BufferRequest>,
    ) -> Vec<usize> {
        let lifetimes = segment_lifetimes(rank_actions);
        let loop_request = requests.len();
        requests.push(BufferRequest { bytes: Bytes(0), lifetime: Range { start: usize::MAX, end: 0 } });
        let mut request_numbers = Vec::with_capacity(routines.len());
        for routine in routines {
            let bytes = routine.allocation.size;
            let lifetime = lifetimes[&routine.graph_number].clone();
            if self.segmented.segments[routine.graph_number].key.phase.is_in_loop() {
                let shared = &mut requests[loop_request];
                shared.bytes = shared.bytes.max(bytes);
                shared.lifetime.start = shared.lifetime.start.min(lifetime.start);
                shared.lifetime.end = shared.lifetime.end.max(lifetime.end);
                request_numbers.push(loop_request);
            } else {
                request_numbers.push(requests.len());
                requests.push(BufferRequest { bytes, lifetime });
            }
        }
        request_numbers
    }

    fn callee(&self, segment: usize, routine: RoutineId) -> SegmentCallee {
        let groups = self.actions.groups_of_segment[&segment].iter().copied();
        let base_groups = groups.filter(|&group| self.actions.groups[group].is_per_micro_batch).collect();
        let graph = &self.segmented.module.entries[segment].graph;
        let (_, last_node) = graph.nodes().next_back().expect("a segment has a node");
        SegmentCallee { routine, base_groups, origin: last_node.origin }
    }

    /// Where a routine finds a stored tensor of the source, or a boundary slot.
    fn address_in_routine(
        &self,
        storage: StorageId,
        callee: &SegmentCallee,
        arena: &ArenaLayout,
        workspace: &PipelineWorkspace,
    ) -> ArenaAddress {
        let Some(slot) = self.segmented.slot_of(storage) else { return arena.address_of(storage) };
        let extent = workspace.slots[&slot];
        match callee.base_groups.iter().position(|&group| group == extent.group) {
            Some(base) => ArenaAddress { base: Some(BaseId::new(base)), ..ArenaAddress::at(extent.offset) },
            None => ArenaAddress::at(workspace.slot_offset(slot, 0).expect("a rank has the slots of its segments")),
        }
    }

    /// None if all the shards that the rank would send and receive are empty.
    fn exchange(&self, exchange: &SendReceive, workspace: &PipelineWorkspace) -> Option<Instruction> {
        let sends = self.transfers(&exchange.sends, workspace);
        let receives = self.transfers(&exchange.receives, workspace);
        if sends.is_empty() && receives.is_empty() {
            return None;
        }
        let collective = self.collectives[&SendPeriod::of(exchange.after)];
        let axes = self.graphs.mesh().pipeline().into_iter().collect();
        let kind = InstructionKind::Exchange(Exchange { collective: collective.id, axes, sends, receives });
        Some(Instruction { stream: Stream::Compute, kind, origin: collective.origin })
    }

    /// One transfer for each slot of the buffers that is not empty.
    fn transfers(&self, buffers: &[BufferTransfer], workspace: &PipelineWorkspace) -> Vec<Transfer> {
        let mut transfers = Vec::new();
        for &BufferTransfer { buffer, peer } in buffers {
            for &slot in &self.actions.groups[buffer.group].slots {
                let offset = workspace.slot_offset(slot, buffer.micro_batch).expect("a rank has what it transfers");
                let bytes = workspace.slots[&slot].bytes;
                if bytes.0 > 0 {
                    transfers.push(Transfer { peer: Peer::Member(peer), address: ArenaAddress::at(offset), bytes });
                }
            }
        }
        transfers
    }
}

impl SegmentCallee {
    fn call(&self, micro_batch: u64, workspace: &PipelineWorkspace) -> Instruction {
        let buffers = self.base_groups.iter().map(|&group| ActivationBuffer { group, micro_batch });
        let bases = buffers.map(|buffer| workspace.buffer_offsets[&buffer]).collect();
        let kind = InstructionKind::Call { routine: self.routine, bases };
        Instruction { stream: Stream::Compute, kind, origin: self.origin }
    }
}

/// For each segment of a rank, the time from its first call to its last, on the clock of the activation buffers.
fn segment_lifetimes(rank_actions: &RankActions) -> FxHashMap<usize, Range<usize>> {
    let mut lifetimes: FxHashMap<usize, Range<usize>> = FxHashMap::default();
    for (action, time) in rank_actions.actions.iter().zip(1..) {
        if let RankAction::Call { segment, .. } = action {
            lifetimes.entry(*segment).or_insert(time..time).end = time + 1;
        }
    }
    lifetimes
}
