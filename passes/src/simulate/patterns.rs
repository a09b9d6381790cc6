//! The distinct exchanges of a list. A model's layers repeat a few, so whatever costs time for each peer is done once
//! for each of those.

use rustc_hash::FxHashMap;
use tg_ir::ids::AxisId;
use tg_ir::layout::Mesh;
use tg_ir::plan::{InstructionKind, Peer, Plan, Reach, Transfer, UnrolledInstruction};
use tg_ir::units::Bytes;

/// An exchange without its addresses.
pub(super) struct Pattern<'a> {
    pub axes: &'a [AxisId],
    pub sends: Side,
    pub receives: Side,
}

/// The sends or the receives of an exchange.
pub(super) struct Side {
    pub transfers: Vec<(Peer, Bytes)>,
    /// How many transfers name each peer.
    pub counts: FxHashMap<Peer, usize>,
}

pub(super) struct Patterns<'a> {
    pub distinct: Vec<Pattern<'a>>,
    /// For each program, the line and the pattern of each exchange.
    pub exchanges: Vec<Vec<(usize, usize)>>,
    /// For each program, the lines that a whole group begins together, each with the axes of that group.
    pub meetings: Vec<Vec<(usize, &'a [AxisId])>>,
    /// For each program, what it runs.
    pub lines: &'a [Vec<UnrolledInstruction<'a>>],
}

impl<'a> Patterns<'a> {
    /// `stage` has the axes of a whole stage.
    pub fn new(plan: &Plan, lines: &'a [Vec<UnrolledInstruction<'a>>], reaches: &[Reach], stage: &'a [AxisId]) -> Self {
        let mut numbers = FxHashMap::default();
        let mut patterns = Self { distinct: Vec::new(), exchanges: Vec::new(), meetings: Vec::new(), lines };
        for program in lines {
            let meeting = |(number, line): (usize, &'a UnrolledInstruction)| match &*line.kind {
                InstructionKind::Library(call) => Some((number, &call.axes[..])),
                InstructionKind::Call { routine, .. } if reaches[routine.index()] == Reach::Stage => {
                    Some((number, stage))
                }
                _ => None,
            };
            patterns.meetings.push(program.iter().enumerate().filter_map(meeting).collect());
            let mut exchanges = Vec::new();
            for (place, line) in program.iter().enumerate() {
                let InstructionKind::Exchange(exchange) = &*line.kind else { continue };
                let size = plan.mesh.group_size(&exchange.axes);
                let key = (&exchange.axes[..], outline(&exchange.sends, size), outline(&exchange.receives, size));
                let number = numbers.entry(key).or_insert_with_key(|(axes, sends, receives)| {
                    patterns.distinct.push(Pattern { axes, sends: Side::new(sends), receives: Side::new(receives) });
                    patterns.distinct.len() - 1
                });
                exchanges.push((place, *number));
            }
            patterns.exchanges.push(exchanges);
        }
        patterns
    }
}

/// The peers and sizes of `transfers` in a group of `size`, with no more than one lap of steps ahead.
fn outline(transfers: &[Transfer], size: usize) -> Vec<(Peer, Bytes)> {
    let reduced = |peer| if let Peer::Ahead(steps) = peer { Peer::Ahead(steps % size) } else { peer };
    transfers.iter().map(|transfer| (reduced(transfer.peer), transfer.bytes)).collect()
}

impl Side {
    fn new(transfers: &[(Peer, Bytes)]) -> Self {
        let mut counts = FxHashMap::default();
        transfers.iter().for_each(|(peer, _)| *counts.entry(*peer).or_default() += 1);
        Self { transfers: transfers.to_vec(), counts }
    }

    /// How many of these transfers `rank` has with `other`.
    pub fn count(&self, mesh: &Mesh, axes: &[AxisId], rank: usize, other: usize) -> usize {
        let (member, size) = (mesh.group_rank(other, axes), mesh.group_size(axes));
        if mesh.peer(rank, axes, member) != other {
            return 0;
        }
        let names = [Peer::Member(member), Peer::Ahead((member + size - mesh.group_rank(rank, axes)) % size)];
        names.iter().filter_map(|name| self.counts.get(name)).sum()
    }
}
