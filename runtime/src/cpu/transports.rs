//! How CPU devices reach one another: through shared memory in one process, and through MPI in several.

use super::arena::Arena;
use super::device::CpuDevice;
use crate::commands::{PeerTransfer, RankExchange};
use crate::device::{Transport, decode_counts};
use crate::error::Result;
use crate::hosts::{MessageDirection, RankOwnership, World};
use crate::rendezvous::Rendezvous;
use std::sync::Arc;
use tg_ir::plan::Stream;
use tg_ir::units::Bytes;

pub enum CpuTransport {
    /// The receiver's threads copy each transfer once, from the sender's arena to their own.
    SharedMemory {
        arenas: Vec<Arc<Arena>>,
        rendezvous: Rendezvous,
    },
    Mpi {
        world: Arc<World>,
        ownership: RankOwnership,
    },
}

impl CpuTransport {
    pub fn name(&self) -> &'static str {
        match self {
            Self::SharedMemory { .. } => "shared memory",
            Self::Mpi { .. } => "mpi",
        }
    }

    /// Lets the other threads stop waiting for a device that has failed. Other processes are ended by the caller.
    pub fn abandon(&self) {
        if let Self::SharedMemory { rendezvous, .. } = self {
            rendezvous.abandon();
        }
    }
}

impl Transport<CpuDevice> for CpuTransport {
    fn exchange(&self, device: &mut CpuDevice, _: Stream, exchange: &RankExchange) -> Result<Bytes> {
        match self {
            Self::SharedMemory { arenas, rendezvous } => rendezvous.exchange(exchange, |receive| {
                device.pull(&arenas[receive.from.rank], receive.from.offset, receive.to.offset, receive.bytes);
                Ok(())
            }),
            Self::Mpi { world, ownership } => exchange_over_mpi(world, ownership, device, exchange),
        }
    }

    fn read_counts(&self, device: &mut CpuDevice, _: Stream, offset: u64, counts: &mut [i32]) -> Result<()> {
        // SAFETY: only this device writes to its arena, and it is borrowed.
        let bytes = unsafe { &*device.arena.bytes(offset, &(0..size_of_val(counts) as u64)) };
        decode_counts(bytes, counts);
        Ok(())
    }
}

fn exchange_over_mpi(
    world: &World,
    ownership: &RankOwnership,
    device: &mut CpuDevice,
    exchange: &RankExchange,
) -> Result<Bytes> {
    // The receives are posted first, so that MPI need not buffer what arrives.
    let receives = exchange.receives.iter().map(|receive| (MessageDirection::Receive, receive));
    let sends = exchange.sends.iter().map(|send| (MessageDirection::Send, send));
    for (direction, PeerTransfer { from, to, bytes }) in receives.chain(sends) {
        let (local, remote) = match direction {
            MessageDirection::Send => (from, to),
            MessageDirection::Receive => (to, from),
        };
        let buffer = device.arena.bytes(local.offset, &(0..*bytes));
        let peer = ownership.owners[remote.rank].process;
        let tag = ownership.mpi_tag(from.rank, to.rank);
        // SAFETY: the device does nothing else until the exchange ends, and if it fails the arena is never freed.
        unsafe { world.post(&mut device.pending, direction, buffer, peer, tag) };
    }
    if let Err(error) = world.wait_all(&mut device.pending) {
        // MPI may still read or write the arena.
        std::mem::forget(Arc::clone(&device.arena));
        return Err(error);
    }
    Ok(exchange.sends.iter().map(|send| Bytes(send.bytes)).sum())
}
