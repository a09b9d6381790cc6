//! A plan's instructions as one device runs them: calls unrolled, tables applied, peers named by rank, and each
//! transfer joined with its other end. All of this is worked out once, at load.

use crate::substitute::{rooms, substitute};
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use tg_ir::ids::{AxisId, EventId, KernelId};
use tg_ir::plan::{
    ArenaAddress, InstructionKind, InstructionPosition, LibraryCall, Peer, Plan, Stream, Transfer, UnrolledInstruction,
};
use tg_ir::units::Bytes;

/// For each entry and each rank, its steps.
pub type Schedule = Vec<Vec<Vec<Step>>>;

#[derive(Debug)]
pub struct Step {
    pub stream: Stream,
    pub work: Work,
    /// The instruction that it is part of.
    pub position: InstructionPosition,
}

/// Addresses are offsets into the device's arena.
#[derive(Debug)]
pub enum Work {
    Launch {
        kernel: KernelId,
        buffers: Vec<u64>,
    },
    Copy {
        from: u64,
        to: u64,
        bytes: u64,
    },
    Exchange(Route),
    /// Its places are plain offsets.
    Library(LibraryCall),
    Record(EventId),
    Wait(EventId),
}

/// One device's part in an exchange. Transfers to itself have become copies.
#[derive(Debug)]
pub struct Route {
    pub rank: usize,
    /// The number of its step, which tells this exchange from the device's others in the entry.
    pub instruction: usize,
    pub axes: Vec<AxisId>,
    pub sends: Vec<Leg>,
    pub receives: Vec<Leg>,
}

/// A transfer between two devices.
#[derive(Clone, Copy, Debug)]
pub struct Leg {
    pub from: End,
    pub to: End,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct End {
    pub rank: usize,
    /// The rank's place in the group.
    pub member: usize,
    pub instruction: usize,
    pub stream: Stream,
    pub offset: u64,
    /// Where the bytes would be if the distinct ranges that the exchange sends, or receives, lay end to end.
    pub packed: u64,
}

/// Whether the transport makes library calls itself. If not, they become exchanges and kernels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Library {
    Present,
    Absent,
}

/// The steps of a verified plan, for the `local` ranks. Of a leg's end at another, only the rank and the member are known.
pub fn schedule(plan: &Plan, library: Library, local: &[usize]) -> Schedule {
    let entry = |entry| {
        let mut ranks: Vec<Vec<Step>> = plan.ranks.iter().map(|_| vec![]).collect();
        local.iter().for_each(|&rank| ranks[rank] = steps(plan, entry, rank, library));
        join(&mut ranks);
        ranks
    };
    (0..plan.entries.len()).map(entry).collect()
}

/// Every exchange of every rank.
pub fn routes(schedule: &Schedule) -> impl Iterator<Item = &Route> {
    let steps = schedule.iter().flatten().flatten();
    steps.filter_map(|step| if let Work::Exchange(route) = &step.work { Some(route) } else { None })
}

/// Appends the steps of one instruction of one rank.
pub struct Writer<'a> {
    pub plan: &'a Plan,
    pub rank: usize,
    pub line: &'a UnrolledInstruction<'a>,
    pub rooms: Range<u64>,
    steps: &'a mut Vec<Step>,
}

/// A member of the group, an offset and a number of bytes.
pub type Piece = (usize, u64, u64);

impl Writer<'_> {
    pub fn push(&mut self, work: Work) {
        if !matches!(work, Work::Copy { bytes: 0, .. }) {
            self.steps.push(Step { stream: self.line.stream, work, position: self.line.position });
        }
    }

    /// Each leg has only its own end filled in.
    pub fn exchange(&mut self, axes: &[AxisId], sends: Vec<Piece>, receives: Vec<Piece>) {
        let (mesh, rank, stream) = (&self.plan.mesh, self.rank, self.line.stream);
        let own = mesh.group_rank(rank, axes);
        let [(kept, sends), (arriving, receives)] = [sends, receives]
            .map(|all| all.into_iter().filter(|piece| piece.2 > 0).partition::<Vec<_>, _>(|piece| piece.0 == own));
        for ((_, from, bytes), (_, to, _)) in kept.into_iter().zip(arriving) {
            self.push(Work::Copy { from, to, bytes });
        }
        let instruction = self.steps.len();
        let legs = |pieces: Vec<Piece>, orient: fn(End, End) -> (End, End)| -> Vec<Leg> {
            let (mut ranges, mut next) = (HashMap::new(), 0);
            let leg = |(member, offset, bytes): Piece| {
                let packed = *ranges.entry((offset, bytes)).or_insert_with(|| {
                    next += bytes;
                    next - bytes
                });
                let ours = End { rank, member: own, instruction, stream, offset, packed };
                let (from, to) = orient(ours, End { rank: mesh.peer(rank, axes, member), member, ..ours });
                Leg { from, to, bytes }
            };
            pieces.into_iter().map(leg).collect()
        };
        let (sends, mut receives) =
            (legs(sends, |ours, theirs| (ours, theirs)), legs(receives, |ours, theirs| (theirs, ours)));
        // Each device starts with the peer after it, so that they do not all read from the same one at once.
        receives.sort_by_key(|leg| leg.from.rank.wrapping_sub(rank));
        if !sends.is_empty() || !receives.is_empty() {
            self.push(Work::Exchange(Route { rank, instruction, axes: axes.into(), sends, receives }));
        }
    }
}

fn steps(plan: &Plan, entry: usize, rank: usize, library: Library) -> Vec<Step> {
    let (mut steps, rooms) = (Vec::new(), rooms(plan, rank, library));
    for line in &plan.program(rank).procedures[entry].unrolled(None, |_| true) {
        let mut writer = Writer { plan, rank, line, rooms: rooms.clone(), steps: &mut steps };
        let at = |place: &ArenaAddress| place.resolve(&plan.ranks[rank].table, line.bases);
        match &*line.kind {
            InstructionKind::Launch { kernel, buffers } => {
                writer.push(Work::Launch { kernel: *kernel, buffers: buffers.iter().map(at).collect() });
            }
            InstructionKind::Copy { from, to, bytes } => {
                writer.push(Work::Copy { from: at(from), to: at(to), bytes: bytes.0 })
            }
            InstructionKind::Exchange(exchange) => {
                let member = |peer: Peer| peer.member(&plan.mesh, rank, &exchange.axes);
                let piece =
                    |&Transfer { peer, place, bytes: Bytes(bytes) }: &Transfer| (member(peer), at(&place), bytes);
                let [sends, receives] =
                    [&exchange.sends, &exchange.receives].map(|all| all.iter().map(piece).collect());
                writer.exchange(&exchange.axes, sends, receives);
            }
            InstructionKind::Library(call) => {
                let call = LibraryCall {
                    from: ArenaAddress::at(at(&call.from)),
                    to: ArenaAddress::at(at(&call.to)),
                    ..call.clone()
                };
                match library {
                    Library::Present => writer.push(Work::Library(call)),
                    Library::Absent => substitute(&mut writer, &call),
                }
            }
            InstructionKind::Record(event) => writer.push(Work::Record(*event)),
            InstructionKind::Wait(event) => writer.push(Work::Wait(*event)),
            InstructionKind::Call { .. } => unreachable!("every routine is inlined"),
        }
    }
    steps
}

/// Fills in the far end of each leg. Transfers between two devices match in order.
fn join(ranks: &mut [Vec<Step>]) {
    fn routes(ranks: &mut [Vec<Step>]) -> impl Iterator<Item = &mut Route> {
        let steps = ranks.iter_mut().flatten();
        steps.filter_map(|step| if let Work::Exchange(route) = &mut step.work { Some(route) } else { None })
    }
    let pair = |leg: &Leg| (leg.from.rank, leg.to.rank);
    let [mut sending, mut receiving]: [HashMap<_, VecDeque<End>>; 2] = Default::default();
    for route in routes(ranks) {
        route.sends.iter().for_each(|leg| sending.entry(pair(leg)).or_default().push_back(leg.from));
        route.receives.iter().for_each(|leg| receiving.entry(pair(leg)).or_default().push_back(leg.to));
    }
    let next = |ends: &mut HashMap<_, VecDeque<End>>, leg: &Leg| ends.get_mut(&pair(leg)).and_then(VecDeque::pop_front);
    for route in routes(ranks) {
        route.sends.iter_mut().for_each(|leg| leg.to = next(&mut receiving, leg).unwrap_or(leg.to));
        route.receives.iter_mut().for_each(|leg| leg.from = next(&mut sending, leg).unwrap_or(leg.from));
    }
}
