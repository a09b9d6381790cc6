//! The distinct exchanges of an instruction list. A model's layers repeat a few, so whatever costs time for each peer
//! is done once for each of those.

use rustc_hash::FxHashMap;
use tg_ir::ids::AxisId;
use tg_ir::layout::Mesh;
use tg_ir::plan::{Exchange, InstructionKind, Peer, Plan, Reach, Transfer, UnrolledInstruction};
use tg_ir::units::Bytes;

/// An exchange without its addresses.
pub(super) struct ExchangePattern<'a> {
    pub axes: &'a [AxisId],
    pub sends: TransferList,
    pub receives: TransferList,
}

/// The sends or the receives of an exchange.
pub(super) struct TransferList {
    pub transfers: Vec<TransferShape>,
    /// How many transfers name each peer.
    pub count_by_peer: FxHashMap<Peer, usize>,
}

/// A transfer without its address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct TransferShape {
    pub peer: Peer,
    pub bytes: Bytes,
}

/// An exchange in a program.
#[derive(Clone, Copy)]
pub(super) struct PatternUse {
    /// Its index among the program's instructions.
    pub index: usize,
    /// Its index in [`ListPatterns::distinct`].
    pub pattern: usize,
}

/// An instruction that a whole group begins together: a library call, or a call of a routine that communicates.
#[derive(Clone, Copy)]
pub(super) struct GroupCall<'a> {
    /// Its index among the program's instructions.
    pub index: usize,
    /// The mesh axes of the group.
    pub axes: &'a [AxisId],
}

/// One instruction list as one program has it.
pub(super) struct ProgramPatterns<'a> {
    pub instructions: &'a [UnrolledInstruction<'a>],
    pub exchanges: Vec<PatternUse>,
    pub group_calls: Vec<GroupCall<'a>>,
}

/// The communication of one instruction list, in all programs.
pub(super) struct ListPatterns<'a> {
    pub distinct: Vec<ExchangePattern<'a>>,
    pub programs: Vec<ProgramPatterns<'a>>,
}

/// What exchanges of one pattern have in common.
#[derive(PartialEq, Eq, Hash)]
struct PatternKey<'a> {
    axes: &'a [AxisId],
    sends: Vec<TransferShape>,
    receives: Vec<TransferShape>,
}

impl<'a> ListPatterns<'a> {
    /// `unrolled` has the list's instructions in each program, and `stage_axes` span a whole pipeline stage.
    pub fn new(
        plan: &Plan,
        unrolled: &'a [Vec<UnrolledInstruction<'a>>],
        reaches: &[Reach],
        stage_axes: &'a [AxisId],
    ) -> Self {
        let mut pattern_numbers = FxHashMap::default();
        let mut distinct = Vec::new();
        let mut programs = Vec::new();
        for instructions in unrolled {
            let mut exchanges = Vec::new();
            let mut group_calls = Vec::new();
            for (index, instruction) in instructions.iter().enumerate() {
                match &*instruction.kind {
                    InstructionKind::Library(call) => group_calls.push(GroupCall { index, axes: &call.axes }),
                    InstructionKind::Call { routine, .. } if reaches[routine.index()] == Reach::Stage => {
                        group_calls.push(GroupCall { index, axes: stage_axes });
                    }
                    InstructionKind::Exchange(exchange) => {
                        let key = PatternKey::new(&plan.mesh, exchange);
                        let pattern = *pattern_numbers.entry(key).or_insert_with_key(|key| {
                            distinct.push(key.to_pattern());
                            distinct.len() - 1
                        });
                        exchanges.push(PatternUse { index, pattern });
                    }
                    _ => {}
                }
            }
            programs.push(ProgramPatterns { instructions, exchanges, group_calls });
        }
        Self { distinct, programs }
    }

    /// The list as `rank` runs it.
    pub fn of_rank(&self, plan: &Plan, rank: usize) -> &ProgramPatterns<'a> {
        &self.programs[plan.ranks[rank].program]
    }
}

impl<'a> PatternKey<'a> {
    fn new(mesh: &Mesh, exchange: &'a Exchange) -> Self {
        let group_size = mesh.group_size(&exchange.axes);
        Self {
            axes: &exchange.axes,
            sends: exchange.sends.iter().map(|send| TransferShape::new(send, group_size)).collect(),
            receives: exchange.receives.iter().map(|receive| TransferShape::new(receive, group_size)).collect(),
        }
    }

    fn to_pattern(&self) -> ExchangePattern<'a> {
        ExchangePattern {
            axes: self.axes,
            sends: TransferList::new(&self.sends),
            receives: TransferList::new(&self.receives),
        }
    }
}

impl TransferShape {
    /// A relative peer is reduced to less than once round the group, so that each rank has one relative name.
    fn new(transfer: &Transfer, group_size: usize) -> Self {
        let peer = match transfer.peer {
            Peer::Ahead(steps) => Peer::Ahead(steps % group_size),
            absolute => absolute,
        };
        Self { peer, bytes: transfer.bytes }
    }
}

impl TransferList {
    fn new(transfers: &[TransferShape]) -> Self {
        let mut count_by_peer = FxHashMap::default();
        for transfer in transfers {
            *count_by_peer.entry(transfer.peer).or_default() += 1;
        }
        Self { transfers: transfers.to_vec(), count_by_peer }
    }

    /// How many of these transfers `rank` has with `other`, which they may name absolutely or relatively.
    pub fn count_between(&self, mesh: &Mesh, axes: &[AxisId], rank: usize, other: usize) -> usize {
        let other_group_rank = mesh.group_rank(other, axes);
        let is_in_group = mesh.peer(rank, axes, other_group_rank) == other;
        if !is_in_group {
            return 0;
        }
        let group_size = mesh.group_size(axes);
        let steps_ahead = (other_group_rank + group_size - mesh.group_rank(rank, axes)) % group_size;
        let names = [Peer::Member(other_group_rank), Peer::Ahead(steps_ahead)];
        names.iter().filter_map(|name| self.count_by_peer.get(name)).sum()
    }
}
