//! Matches each send with its receive, once for each distinct sequence of programs in a group.
//!
//! What a program sends to one peer, or receives from it, is a **sequence** of transfers. Most peers get equal ones, so
//! sequences are interned, and each distinct pairing of sends with receives is compared only once.

use super::InvalidPlan;
use super::unrolled_list::{UnrolledList, UnrolledPosition};
use crate::ids::{AxisId, CollectiveId};
use crate::plan::{Exchange, InstructionKind, Peer, Transfer, UnrolledInstruction};
use crate::units::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, BTreeSet};

/// The two exchanges that a transfer joins.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MatchedTransfer {
    pub send: UnrolledPosition,
    pub receive: UnrolledPosition,
}

/// A transfer without its peer and its address, so that those of different peers often compare equal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct TransferSummary {
    /// The index of its exchange in the unrolled list.
    instruction: usize,
    /// How often the exchange has switched between absolute and relative peers. It orders the transfers to a peer that
    /// is named in both ways.
    switches: usize,
    collective: CollectiveId,
    bytes: Bytes,
}

impl TransferSummary {
    fn describe(&self) -> String {
        format!("{} bytes of {}", self.bytes.0, self.collective)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SequenceId(usize);

impl SequenceId {
    const EMPTY: Self = Self(0);
}

struct SequenceInterner {
    sequences: Vec<Vec<TransferSummary>>,
    ids: FxHashMap<Vec<TransferSummary>, SequenceId>,
}

impl SequenceInterner {
    fn new() -> Self {
        Self { sequences: vec![vec![]], ids: FxHashMap::default() }
    }

    fn intern(&mut self, sequence: Vec<TransferSummary>) -> SequenceId {
        *self.ids.entry(sequence).or_insert_with_key(|sequence| {
            self.sequences.push(sequence.clone());
            SequenceId(self.sequences.len() - 1)
        })
    }

    /// All the transfers with one peer, in the order in which they are written.
    fn merged(&self, PeerSequences { absolute, relative }: PeerSequences) -> Vec<TransferSummary> {
        let mut transfers = [&self.sequences[absolute.0][..], &self.sequences[relative.0]].concat();
        transfers.sort_by_key(|transfer| (transfer.instruction, transfer.switches));
        transfers
    }
}

/// The transfers with one peer, under each of the two ways to name it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PeerSequences {
    absolute: SequenceId,
    relative: SequenceId,
}

/// The sends, or the receives, of one program within one kind of group.
struct SequencesByPeer {
    /// By the number of a [`Peer::Member`].
    absolute: BTreeMap<usize, SequenceId>,
    /// By the steps of a [`Peer::Ahead`].
    relative: BTreeMap<usize, SequenceId>,
}

impl SequencesByPeer {
    /// `exchanges` gives the index of each exchange, its collective, and its sends or its receives.
    fn new<'a>(
        exchanges: impl Iterator<Item = (usize, CollectiveId, &'a [Transfer])>,
        group_size: usize,
        interner: &mut SequenceInterner,
    ) -> Self {
        let mut absolute: BTreeMap<usize, Vec<TransferSummary>> = BTreeMap::new();
        let mut relative: BTreeMap<usize, Vec<TransferSummary>> = BTreeMap::new();
        for (instruction, collective, transfers) in exchanges {
            let runs = transfers.chunk_by(|a, b| is_absolute(a.peer) == is_absolute(b.peer));
            for (switches, run) in runs.enumerate() {
                for transfer in run {
                    let sequence = match transfer.peer {
                        Peer::Member(group_rank) => absolute.entry(group_rank).or_default(),
                        Peer::Ahead(steps) => relative.entry(steps % group_size).or_default(),
                    };
                    sequence.push(TransferSummary { instruction, switches, collective, bytes: transfer.bytes });
                }
            }
        }
        Self {
            absolute: absolute.into_iter().map(|(peer, sequence)| (peer, interner.intern(sequence))).collect(),
            relative: relative.into_iter().map(|(steps, sequence)| (steps, interner.intern(sequence))).collect(),
        }
    }

    /// The transfers that `group_rank` has with `peer`.
    fn with_peer(&self, group_rank: usize, peer: usize, group_size: usize) -> PeerSequences {
        let steps = (peer + group_size - group_rank) % group_size;
        PeerSequences {
            absolute: self.absolute.get(&peer).copied().unwrap_or(SequenceId::EMPTY),
            relative: self.relative.get(&steps).copied().unwrap_or(SequenceId::EMPTY),
        }
    }

    fn peers(&self, group_rank: usize, group_size: usize) -> impl Iterator<Item = usize> {
        let relative = self.relative.keys().map(move |steps| (group_rank + steps) % group_size);
        self.absolute.keys().copied().chain(relative)
    }
}

fn is_absolute(peer: Peer) -> bool {
    matches!(peer, Peer::Member(_))
}

/// The transfers of one program within one kind of group.
struct ProgramTransfers {
    sends: SequencesByPeer,
    receives: SequencesByPeer,
}

impl ProgramTransfers {
    fn new(
        instructions: &[UnrolledInstruction],
        axes: &[AxisId],
        group_size: usize,
        interner: &mut SequenceInterner,
    ) -> Self {
        let in_group = exchanges(instructions).filter(|(_, exchange)| exchange.axes == axes);
        let sends = in_group.clone().map(|(index, exchange)| (index, exchange.collective, &exchange.sends[..]));
        let receives = in_group.map(|(index, exchange)| (index, exchange.collective, &exchange.receives[..]));
        Self {
            sends: SequencesByPeer::new(sends, group_size, interner),
            receives: SequencesByPeer::new(receives, group_size, interner),
        }
    }

    fn has_only_relative_peers(&self) -> bool {
        self.sends.absolute.is_empty() && self.receives.absolute.is_empty()
    }
}

fn exchanges<'a>(instructions: &'a [UnrolledInstruction]) -> impl Iterator<Item = (usize, &'a Exchange)> + Clone {
    instructions.iter().enumerate().filter_map(|(index, instruction)| match &*instruction.kind {
        InstructionKind::Exchange(exchange) => Some((index, exchange)),
        _ => None,
    })
}

/// What one rank sends to another, and what that one receives from it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct RankPairTransfers {
    sender: usize,
    receiver: usize,
    sends: PeerSequences,
    receives: PeerSequences,
}

/// The transfers of one list, by group, program and peer.
pub struct TransferIndex<'a> {
    list: &'a UnrolledList<'a>,
    /// For each kind of group, the transfers of each program.
    by_axes: BTreeMap<&'a [AxisId], Vec<ProgramTransfers>>,
    interner: SequenceInterner,
}

impl<'a> TransferIndex<'a> {
    pub fn new(list: &'a UnrolledList) -> Self {
        let all_exchanges = list.by_program.iter().flat_map(|instructions| exchanges(instructions));
        let all_axes: BTreeSet<&[AxisId]> = all_exchanges.map(|(_, exchange)| &exchange.axes[..]).collect();
        let mut interner = SequenceInterner::new();
        let mut by_axes = BTreeMap::new();
        for axes in all_axes {
            let group_size = list.plan.mesh.group_size(axes);
            let mut programs = Vec::with_capacity(list.by_program.len());
            for instructions in &list.by_program {
                programs.push(ProgramTransfers::new(instructions, axes, group_size, &mut interner));
            }
            by_axes.insert(axes, programs);
        }
        Self { list, by_axes, interner }
    }

    /// The pairs of exchanges that a transfer joins, with each rank replaced by its representative.
    pub fn match_all(&self, representatives: &[usize]) -> Result<FxHashSet<MatchedTransfer>, InvalidPlan> {
        let mut matcher = TransferMatcher {
            index: self,
            representatives,
            checked: FxHashSet::default(),
            matches: FxHashSet::default(),
        };
        for (axes, programs) in &self.by_axes {
            for group in self.list.distinct_groups(axes, representatives) {
                matcher.match_group(&group, programs)?;
            }
        }
        Ok(matcher.matches)
    }

    /// Checks that the transfers of a pair of ranks agree one by one.
    fn check_pair(
        &self,
        pair: &RankPairTransfers,
        sends: &[TransferSummary],
        receives: &[TransferSummary],
    ) -> Result<(), InvalidPlan> {
        for (send, receive) in sends.iter().zip(receives) {
            if send.collective != receive.collective || send.bytes != receive.bytes {
                let receiver = self.locate(pair.receiver, receive);
                let fault = format!("it sends {} where {receiver} receives {}", send.describe(), receive.describe());
                return Err(InvalidPlan { entity: self.locate(pair.sender, send), fault });
            }
        }
        let devices = &self.list.plan.mesh.devices;
        if let Some(unmatched) = sends.get(receives.len()) {
            let fault = format!("{} never receives what it sends", devices[pair.receiver]);
            return Err(InvalidPlan { entity: self.locate(pair.sender, unmatched), fault });
        }
        if let Some(unmatched) = receives.get(sends.len()) {
            let fault = format!("{} never sends what it receives", devices[pair.sender]);
            return Err(InvalidPlan { entity: self.locate(pair.receiver, unmatched), fault });
        }
        Ok(())
    }

    fn locate(&self, rank: usize, transfer: &TransferSummary) -> String {
        self.list.locate(UnrolledPosition { rank, index: transfer.instruction })
    }
}

struct TransferMatcher<'a> {
    index: &'a TransferIndex<'a>,
    representatives: &'a [usize],
    /// The pairs that have been matched, in terms of representatives.
    checked: FxHashSet<RankPairTransfers>,
    matches: FxHashSet<MatchedTransfer>,
}

impl TransferMatcher<'_> {
    fn match_group(&mut self, group: &[usize], programs: &[ProgramTransfers]) -> Result<(), InvalidPlan> {
        let size = group.len();
        let transfers: Vec<&ProgramTransfers> =
            group.iter().map(|&rank| &programs[self.index.list.program_of(rank)]).collect();

        // A group that runs one program and names only relative peers looks the same from every rank.
        let is_uniform = group.iter().all(|&rank| self.representatives[rank] == self.representatives[group[0]]);
        let distinct_ranks = if is_uniform && transfers[0].has_only_relative_peers() { 1 } else { size };

        for (group_rank, ProgramTransfers { sends, receives }) in transfers.iter().enumerate().take(distinct_ranks) {
            // Receives are followed too, in order to find one for which nothing is sent.
            let outgoing = sends.peers(group_rank, size).map(|peer| (group_rank, peer));
            let incoming = receives.peers(group_rank, size).map(|peer| (peer, group_rank));
            for (from, to) in outgoing.chain(incoming) {
                self.match_pair(RankPairTransfers {
                    sender: group[from],
                    receiver: group[to],
                    sends: transfers[from].sends.with_peer(from, to, size),
                    receives: transfers[to].receives.with_peer(to, from, size),
                })?;
            }
        }
        Ok(())
    }

    fn match_pair(&mut self, pair: RankPairTransfers) -> Result<(), InvalidPlan> {
        let sender = self.representatives[pair.sender];
        let receiver = self.representatives[pair.receiver];
        if !self.checked.insert(RankPairTransfers { sender, receiver, ..pair }) {
            return Ok(());
        }
        let sends = self.index.interner.merged(pair.sends);
        let receives = self.index.interner.merged(pair.receives);
        self.index.check_pair(&pair, &sends, &receives)?;
        self.matches.extend(sends.iter().zip(&receives).map(|(send, receive)| MatchedTransfer {
            send: UnrolledPosition { rank: sender, index: send.instruction },
            receive: UnrolledPosition { rank: receiver, index: receive.instruction },
        }));
        Ok(())
    }
}
