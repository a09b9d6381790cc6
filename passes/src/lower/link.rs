//! Makes the procedure of an entry that has segments. Each segment is a routine, which finds the frames of its turn from
//! the bases of its call. The main list only calls those, and hands frames over.

use super::DeviceGraphs;
use super::program::Host;
use super::routine::{Addresses, Kernels, Routine};
use crate::allocate::pack;
use crate::pipeline::course::{Course, Frame, Stop};
use crate::pipeline::moments::Moment;
use crate::pipeline::segments::Segmented;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;
use tg_ir::graph::Origin;
use tg_ir::ids::{BaseId, CollectiveId, RoutineId};
use tg_ir::plan::{
    ALIGNMENT, ArenaAddress, Collective, CollectiveAlgorithm, CollectiveKind, Exchange, Instruction, InstructionKind,
    Peer, Procedure, Stream, Transfer,
};
use tg_ir::units::Bytes;

const EPOCHS: [&str; 3] = ["", " for each micro-batch", " after the last micro-batch"];

pub struct Link<'a> {
    graphs: &'a DeviceGraphs<'a>,
    whole: &'a Segmented,
    entry: usize,
    course: Course,
    /// The collective that the hand-overs of each epoch count as.
    collectives: [Option<(CollectiveId, Origin)>; 3],
}

/// Whether a moment is before, in or after the turns.
fn epoch(moment: Moment) -> usize {
    match moment {
        Moment::Before(_) | Moment::Clearing => 0,
        Moment::Turn(..) => 1,
        Moment::After(_) => 2,
    }
}

/// Where everything of one call lies on one device.
struct Memory {
    /// For each slot its parcel, its offset in a frame, and its size.
    slots: FxHashMap<usize, (usize, u64, Bytes)>,
    frames: FxHashMap<Frame, u64>,
    /// Where the own buffers of each routine begin.
    own: Vec<u64>,
    size: Bytes,
}

impl<'a> Link<'a> {
    /// Adds the collectives of the hand-overs to `all`.
    pub fn new(graphs: &'a DeviceGraphs<'a>, whole: &'a Segmented, entry: usize, all: &mut Vec<Collective>) -> Self {
        let course = Course::new(whole, entry, &graphs.source.entries[entry], graphs.mesh().stages());
        let mut sent: [BTreeMap<usize, Bytes>; 3] = Default::default();
        let bytes = |slot: usize| graphs.bytes(whole.storage_of(slot), 0);
        for stop in course.routes.iter().flat_map(|route| &route.stops) {
            let Stop::HandOver { after, sends, .. } = stop else { continue };
            for &((parcel, _), _) in sends {
                sent[epoch(*after)]
                    .entry(parcel)
                    .or_insert_with(|| course.parcels[parcel].iter().copied().map(bytes).sum());
            }
        }
        let describe = |epoch: usize| {
            let (&parcel, &most) = sent[epoch].iter().rev().max_by_key(|parcel| parcel.1)?;
            let largest = course.parcels[parcel].iter().copied().max_by_key(|&slot| bytes(slot))?;
            let stored = &whole.module.storage[whole.storage_of(largest).index()];
            all.push(Collective {
                entry,
                kind: CollectiveKind::Permute,
                axes: graphs.mesh().pipeline().into_iter().collect(),
                bytes: most,
                origin: stored.origin,
                reason: format!("stages hand over values such as {:?}{}", stored.name, EPOCHS[epoch]),
                algorithm: CollectiveAlgorithm::Direct,
                bucket: None,
            });
            Some((CollectiveId::new(all.len() - 1), stored.origin))
        };
        let collectives = [0, 1, 2].map(describe);
        Self { graphs, whole, entry, course, collectives }
    }

    fn is_per_turn(&self, parcel: usize) -> bool {
        self.whole.slots[self.course.parcels[parcel][0]].is_per_turn
    }

    fn memory(&self, host: &Host<'_>, routines: &[(usize, Routine)]) -> Memory {
        let route = &self.course.routes[self.graphs.mesh().stage(host.rank)];
        let (mut slots, mut sizes) = (FxHashMap::default(), FxHashMap::<usize, u64>::default());
        for &(parcel, _) in route.frames.keys().filter(|frame| frame.1 == 0) {
            let size = sizes.entry(parcel).or_default();
            for &slot in &self.course.parcels[parcel] {
                let bytes = self.graphs.bytes(self.whole.storage_of(slot), host.rank);
                slots.insert(slot, (parcel, *size, bytes));
                *size += bytes.0.next_multiple_of(ALIGNMENT);
            }
        }
        let mut calls: FxHashMap<usize, Range<usize>> = FxHashMap::default();
        for (stop, time) in route.stops.iter().zip(1..) {
            let Stop::Call { segment, .. } = stop else { continue };
            calls.entry(*segment).or_insert(time..time).end = time + 1;
        }
        // The routines of the turns take turns at one space, and each of the others has its own for its one call.
        let is_in_turns = |segment: usize| epoch(self.whole.segments[segment].1.moment) == 1;
        let mut spaces = vec![(Bytes(0), Range { start: usize::MAX, end: 0 })];
        let space = |(segment, routine): &(usize, Routine)| {
            let (size, time) = (routine.allocation.size, calls[segment].clone());
            if is_in_turns(*segment) {
                let (most, all) = &spaces[0];
                spaces[0] = (size.max(*most), time.start.min(all.start)..time.end.max(all.end));
                return 0;
            }
            spaces.push((size, time));
            spaces.len() - 1
        };
        let own: Vec<usize> = routines.iter().map(space).collect();
        let frames = route.frames.iter().map(|(frame, time)| (Bytes(sizes[&frame.0]), time.clone()));
        let packed = pack(frames.chain(spaces));
        let offset = |at: usize| host.shared.saturating_add(packed.offsets[at]);
        Memory {
            slots,
            frames: route.frames.keys().enumerate().map(|(at, &frame)| (frame, offset(at))).collect(),
            own: own.into_iter().map(|space| offset(route.frames.len() + space)).collect(),
            size: packed.size,
        }
    }

    /// The procedure that calls the routine of each segment, and the shared space that it takes.
    pub fn procedure(
        &self,
        host: &Host<'_>,
        routines: &[(usize, Routine)],
        kernels: &mut Kernels,
    ) -> (Procedure, Bytes) {
        let mesh = self.graphs.mesh();
        let memory = self.memory(host, routines);
        let address = |slot: usize, turn: u64| {
            let &(parcel, offset, _) = memory.slots.get(&slot)?;
            Some(memory.frames[&(parcel, turn)].saturating_add(offset))
        };
        let (mut procedure, mut callees) = (Procedure::default(), FxHashMap::default());
        for ((segment, routine), &own) in routines.iter().zip(&memory.own) {
            let based: Vec<usize> =
                self.course.touched[segment].iter().copied().filter(|&it| self.is_per_turn(it)).collect();
            let stored = |stored| {
                let Some(slot) = self.whole.slot_of(stored) else {
                    return ArenaAddress::at(host.storage[stored.index()]);
                };
                let (parcel, offset, _) = memory.slots[&slot];
                match based.iter().position(|&other| other == parcel) {
                    Some(base) => ArenaAddress { base: Some(BaseId::new(base)), ..ArenaAddress::at(offset) },
                    None => ArenaAddress::at(memory.frames[&(parcel, 0)].saturating_add(offset)),
                }
            };
            let list = routine.instructions(&Addresses { own, stored: &stored }, mesh, host.device, kernels);
            let nodes = self.whole.module.entries[*segment].graph.nodes();
            let origin = nodes.rev().map(|(_, node)| node.origin).next().expect("a segment has a node");
            callees.insert(*segment, (RoutineId::new(procedure.routines.len()), based, origin));
            procedure.routines.push(list);
            procedure.purposes.push(self.whole.segments[*segment].1.to_string());
        }
        let transfers = |frames: &[(Frame, usize)]| -> Vec<Transfer> {
            let slots = frames.iter().flat_map(|&((parcel, turn), device)| {
                self.course.parcels[parcel].iter().map(move |&slot| (slot, turn, Peer::Member(device)))
            });
            let transfer = |(slot, turn, peer)| {
                Some(Transfer { peer, place: ArenaAddress::at(address(slot, turn)?), bytes: memory.slots[&slot].2 })
            };
            slots.filter_map(transfer).filter(|transfer| transfer.bytes.0 > 0).collect()
        };
        let instruction = |stop: &Stop| {
            let (action, origin) = match stop {
                Stop::Call { segment, turn } => {
                    let (routine, based, origin) = &callees[segment];
                    let bases = based.iter().map(|&parcel| memory.frames[&(parcel, *turn)]).collect();
                    (InstructionKind::Call { routine: *routine, bases }, *origin)
                }
                Stop::HandOver { after, sends, receives } => {
                    let ((collective, origin), axes) =
                        (self.collectives[epoch(*after)]?, mesh.pipeline().into_iter().collect());
                    let (sends, receives) = (transfers(sends), transfers(receives));
                    if sends.is_empty() && receives.is_empty() {
                        return None;
                    }
                    (InstructionKind::Exchange(Exchange { collective, axes, sends, receives }), origin)
                }
            };
            Some(Instruction { stream: Stream::Compute, kind: action, origin })
        };
        procedure.instructions =
            self.course.routes[mesh.stage(host.rank)].stops.iter().filter_map(instruction).collect();
        let offsets = |slots: &Vec<usize>| slots.iter().map(|&slot| address(slot, 0).unwrap_or(0)).collect();
        [procedure.inputs, procedure.outputs] = self.whole.ports[self.entry].each_ref().map(offsets);
        (procedure, memory.size)
    }
}
