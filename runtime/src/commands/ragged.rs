//! Exchanges whose sizes are data: see [`RaggedRows`](tg_ir::plan::RaggedRows).

use super::{PeerTransfer, RankExchange};

/// What makes an exchange ragged. Its transfers are as long as they could be, and have one peer each.
#[derive(Clone, Copy, Debug)]
pub struct RaggedExchange {
    /// The offset of the counts.
    pub counts: u64,
    pub group_size: usize,
    pub row_bytes: u64,
    /// The rows that stay on the device.
    pub own: PeerTransfer,
}

impl RaggedExchange {
    /// Cuts a transfer down to `rows`. A count is data, so it is kept within the range that was verified.
    pub fn shortened(&self, transfer: &PeerTransfer, rows: i32) -> PeerTransfer {
        let bytes = u64::try_from(rows).unwrap_or(0).saturating_mul(self.row_bytes);
        PeerTransfer { bytes: bytes.min(transfer.bytes), ..*transfer }
    }

    /// Cuts the transfers of `exchange` down to their `counts`, and drops those that are left empty.
    pub fn shorten(&self, exchange: &mut RankExchange, counts: &[i32]) {
        let (sent, received) = counts.split_at(self.group_size);
        for send in &mut exchange.sends {
            *send = self.shortened(send, sent[send.to.group_rank]);
        }
        for receive in &mut exchange.receives {
            *receive = self.shortened(receive, received[receive.from.group_rank]);
        }
        exchange.sends.retain(|send| send.bytes > 0);
        exchange.receives.retain(|receive| receive.bytes > 0);
    }
}
