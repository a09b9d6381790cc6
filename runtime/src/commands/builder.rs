//! Appends the commands of one instruction of one rank, and leaves out those that move nothing.

use super::ragged::RaggedExchange;
use super::{CommandKind, DeviceCommand, PeerTransfer, RankExchange, TransferEnd};
use std::collections::HashMap;
use tg_ir::ids::AxisId;
use tg_ir::plan::{InstructionPosition, LibraryCall, Plan, RaggedRows, Stream};

/// A range of this rank's arena, which is sent to one rank of a group or received from it.
#[derive(Clone, Copy)]
pub struct PeerArenaRange {
    /// The other rank's number in the group.
    pub peer: usize,
    pub offset: u64,
    pub bytes: u64,
}

pub struct CommandBuilder<'a> {
    pub plan: &'a Plan,
    pub rank: usize,
    pub stream: Stream,
    pub position: InstructionPosition,
    pub commands: &'a mut Vec<DeviceCommand>,
}

impl CommandBuilder<'_> {
    pub fn push(&mut self, kind: CommandKind) {
        if !matches!(kind, CommandKind::Copy { bytes: 0, .. }) {
            self.commands.push(DeviceCommand { stream: self.stream, kind, position: self.position });
        }
    }

    /// Each transfer has only this rank's end filled in.
    pub fn exchange(&mut self, axes: &[AxisId], mut sends: Vec<PeerArenaRange>, mut receives: Vec<PeerArenaRange>) {
        let group_rank = self.plan.mesh.group_rank(self.rank, axes);
        sends.retain(|range| range.bytes > 0);
        receives.retain(|range| range.bytes > 0);

        let sends_to_self = sends.extract_if(.., |range| range.peer == group_rank).collect::<Vec<_>>();
        let receives_from_self = receives.extract_if(.., |range| range.peer == group_rank).collect::<Vec<_>>();
        for (sent, received) in sends_to_self.iter().zip(receives_from_self) {
            self.push(CommandKind::Copy { from: sent.offset, to: received.offset, bytes: sent.bytes });
        }
        if !sends.is_empty() || !receives.is_empty() {
            self.push(CommandKind::Exchange(self.with_peers(axes, &sends, &receives)));
        }
    }

    /// NCCL has no call for it, so it is an exchange under every transport. The addresses are plain offsets.
    pub fn ragged_all_to_all(&mut self, call: &LibraryCall, rows: &RaggedRows) {
        let group_size = self.plan.mesh.group_size(&call.axes);
        let group_rank = self.plan.mesh.group_rank(self.rank, &call.axes);
        let bytes = call.elements * call.dtype.size();
        let shards_at = |start: u64| -> Vec<PeerArenaRange> {
            (0..group_size).map(|peer| PeerArenaRange { peer, offset: start + peer as u64 * bytes, bytes }).collect()
        };
        let mut sends = shards_at(call.from.offset);
        let mut receives = shards_at(call.to.offset);
        let mut own = self.outgoing_transfers(&call.axes, 0, &[sends.remove(group_rank)])[0];
        own.to.offset = receives.remove(group_rank).offset;
        let row_bytes = rows.row_elements * call.dtype.size();
        let ragged = Some(RaggedExchange { counts: rows.counts.offset, group_size, row_bytes, own });
        self.push(CommandKind::Exchange(RankExchange { ragged, ..self.with_peers(&call.axes, &sends, &receives) }));
    }

    /// The exchange that is pushed next.
    fn with_peers(&self, axes: &[AxisId], sends: &[PeerArenaRange], receives: &[PeerArenaRange]) -> RankExchange {
        let rank = self.rank;
        let id = self.commands.len();
        let sends = self.outgoing_transfers(axes, id, sends);
        let mut receives = self.outgoing_transfers(axes, id, receives);
        for transfer in &mut receives {
            std::mem::swap(&mut transfer.from, &mut transfer.to);
        }
        // Each device starts with the peer after it, so that they do not all read from the same one at once.
        receives.sort_by_key(|transfer| transfer.from.rank.wrapping_sub(rank));
        RankExchange { rank, id, axes: axes.into(), sends, receives, ragged: None, round: 0 }
    }

    /// A transfer from each of `ranges` to its peer.
    fn outgoing_transfers(&self, axes: &[AxisId], exchange: usize, ranges: &[PeerArenaRange]) -> Vec<PeerTransfer> {
        let Self { plan: Plan { mesh, .. }, rank, stream, .. } = *self;
        let group_rank = mesh.group_rank(rank, axes);
        let mut staging_offsets = HashMap::new();
        let mut staged_bytes = 0;
        let mut transfers = Vec::with_capacity(ranges.len());
        for &PeerArenaRange { peer, offset, bytes } in ranges {
            // A range that goes to several peers is staged once.
            let staging_offset = *staging_offsets.entry((offset, bytes)).or_insert(staged_bytes);
            if staging_offset == staged_bytes {
                staged_bytes += bytes;
            }
            let from = TransferEnd { rank, group_rank, exchange, stream, offset, staging_offset };
            let to = TransferEnd { rank: mesh.peer(rank, axes, peer), group_rank: peer, ..from };
            transfers.push(PeerTransfer { from, to, bytes });
        }
        transfers
    }
}
