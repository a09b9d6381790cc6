//! How CPU devices reach one another: through shared memory in one process, and through MPI in several.

use super::CpuDevice;
use super::arena::Arena;
use crate::device::Transport;
use crate::error::Result;
use crate::hosts::{Ownership, World};
use crate::rendezvous::Rendezvous;
use crate::steps::Route;
use std::sync::Arc;
use tg_ir::plan::Stream;
use tg_ir::units::Bytes;

pub(super) enum Link {
    /// The receiver's threads copy each transfer once, from the sender's arena to their own.
    SharedMemory {
        arenas: Vec<Arc<Arena>>,
        rendezvous: Rendezvous,
    },
    Mpi {
        world: Arc<World>,
        ownership: Ownership,
    },
}

impl Link {
    /// Lets the other threads stop waiting for a device that has failed. Other processes are ended by the caller.
    pub fn abandon(&self) {
        if let Self::SharedMemory { rendezvous, .. } = self {
            rendezvous.abandon();
        }
    }
}

impl Transport<CpuDevice> for Link {
    fn exchange(&self, device: &mut CpuDevice, _: Stream, route: &Route) -> Result<Bytes> {
        match self {
            Self::SharedMemory { arenas, rendezvous } => rendezvous.meet(route, |leg| {
                device.fetch(&arenas[leg.from.rank], leg.from.offset, leg.to.offset, leg.bytes);
                Ok(())
            }),
            Self::Mpi { world, ownership } => {
                for (receives, leg) in
                    route.receives.iter().map(|leg| (true, leg)).chain(route.sends.iter().map(|leg| (false, leg)))
                {
                    let (ours, theirs) = if receives { (leg.to, leg.from) } else { (leg.from, leg.to) };
                    let (bytes, peer) =
                        (device.arena.bytes(ours.offset, &(0..leg.bytes)), ownership.owners[theirs.rank].0);
                    // SAFETY: the device does nothing else until the exchange ends, and if it fails the arena is never freed.
                    unsafe {
                        world.post(
                            &mut device.pending,
                            receives,
                            bytes,
                            peer,
                            ownership.tag(leg.from.rank, leg.to.rank),
                        )
                    };
                }
                world.finish(&mut device.pending).inspect_err(|_| std::mem::forget(Arc::clone(&device.arena)))?;
                Ok(route.sends.iter().map(|leg| Bytes(leg.bytes)).sum())
            }
        }
    }
}
