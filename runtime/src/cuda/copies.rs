//! The transports that need only the driver: peer copies, and staging through pinned host memory.
//!
//! The sender records that its bytes are ready, the receiver waits for that, copies and records that it has taken them,
//! and the sender waits for that. All four are queued on streams, and the host threads meet only to make sure that each
//! record is queued before the wait for it. No thread waits for a GPU.

use super::Link;
use super::device::{CudaDevice, PerStream};
use super::driver::{Context, Event, Pinned};
use super::error::CudaError;
use crate::device::Transport;
use crate::error::Result;
use crate::options::TransportKind;
use crate::pool::Patience;
use crate::rendezvous::Rendezvous;
use crate::steps::{Leg, Route, Schedule, routes};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use tg_ir::plan::Stream;
use tg_ir::units::Bytes;

struct Sender {
    context: Arc<Context>,
    arena: u64,
    /// One is enough: the sender's thread goes on only when every wait for it has been queued.
    ready: Event,
    staging: PerStream<Pinned>,
}

/// From one device to another.
struct Channel {
    staged: bool,
    /// In the receiver's context, for each of its streams.
    taken: PerStream<Event>,
}

pub struct Copies {
    senders: Vec<Sender>,
    channels: BTreeMap<(usize, usize), Channel>,
    rendezvous: Rendezvous,
}

impl Copies {
    pub fn new(devices: &[CudaDevice], schedule: &Schedule, kind: TransportKind, patience: Patience) -> Result<Self> {
        let legs = || routes(schedule).flat_map(|route| &route.sends);
        let mut channels = BTreeMap::new();
        for (from, to) in legs().map(|leg| (leg.from.rank, leg.to.rank)).collect::<BTreeSet<_>>() {
            let (sender, receiver) = (&devices[from].site.context, &devices[to].site.context);
            let direct = kind != TransportKind::Host
                && (Arc::ptr_eq(sender, receiver)
                    || receiver.enable_access(sender)? && sender.enable_access(receiver)?);
            if kind == TransportKind::Peer && !direct {
                return Err(CudaError::NoPeerAccess { from: sender.gpu.ordinal, to: receiver.gpu.ordinal }.into());
            }
            let _entered = receiver.enter()?;
            channels.insert((from, to), Channel { staged: !direct, taken: PerStream::try_new(|_| receiver.event())? });
        }
        let sender = |(rank, device): (usize, &CudaDevice)| {
            let context = Arc::clone(&device.site.context);
            let _entered = context.enter()?;
            let staging = PerStream::try_new(|stream| {
                let ours = legs().filter(|leg| (leg.from.rank, leg.from.stream) == (rank, stream));
                let staged = ours.filter(|leg| channels[&(rank, leg.to.rank)].staged);
                context.allocate_pinned(staged.map(|leg| leg.from.packed + leg.bytes).max().unwrap_or(0))
            })?;
            Ok(Sender { arena: device.address(0), ready: context.event()?, staging, context })
        };
        let senders = devices.iter().enumerate().map(sender).collect::<Result<_>>()?;
        Ok(Self { senders, channels, rendezvous: Rendezvous::new(devices.len(), schedule, patience) })
    }

    fn channel(&self, leg: &Leg) -> &Channel {
        &self.channels[&(leg.from.rank, leg.to.rank)]
    }

    /// Where a transfer waits on the host, if it goes that way.
    fn stage(&self, leg: &Leg) -> Option<*mut u8> {
        let buffer = self.senders[leg.from.rank].staging[leg.from.stream].handle.cast::<u8>();
        self.channel(leg).staged.then(|| buffer.wrapping_add(leg.from.packed as usize))
    }
}

impl Transport<CudaDevice> for Copies {
    fn exchange(&self, device: &mut CudaDevice, stream: Stream, route: &Route) -> Result<Bytes> {
        let queue = &device.queues[stream];
        for (number, leg) in route.sends.iter().enumerate() {
            // Bytes that go to several peers are staged once.
            if let Some(stage) = self.stage(leg)
                && route.sends[..number].iter().all(|earlier| self.stage(earlier) != Some(stage))
            {
                // SAFETY: the buffer was sized for this transfer, and this stream waited for its last readers.
                unsafe { queue.download(device.address(leg.from.offset), stage, leg.bytes) }?;
            }
        }
        queue.record(&self.senders[route.rank].ready)?;
        let sent = self.rendezvous.meet(route, |leg| {
            let (sender, to) = (&self.senders[leg.from.rank], device.address(leg.to.offset));
            queue.wait(&sender.ready)?;
            match self.stage(leg) {
                // SAFETY: the sender does not write the buffer again before the event that is recorded next.
                Some(stage) => unsafe { queue.upload(stage, to, leg.bytes) }?,
                None => queue.copy(&sender.context, sender.arena + leg.from.offset, to, leg.bytes)?,
            }
            Ok(queue.record(&self.channel(leg).taken[stream])?)
        })?;
        route.sends.iter().try_for_each(|leg| queue.wait(&self.channel(leg).taken[leg.to.stream]))?;
        Ok(sent)
    }
}

impl Link for Copies {
    fn name(&self) -> &'static str {
        match [false, true].map(|staged| self.channels.values().any(|channel| channel.staged == staged)) {
            [false, false] => "none",
            [true, false] => "peer",
            [false, true] => "host",
            [true, true] => "peer and host",
        }
    }

    /// An event that another GPU records can be captured only into one graph that spans both GPUs.
    fn is_capturable(&self) -> bool {
        false
    }

    /// Nothing is ever queued that waits for work which is not queued yet, so this ends even if a peer has failed.
    fn finish(&self, _: usize, device: &CudaDevice) -> Result<()> {
        Ok(device.queues[Stream::Compute].synchronize()?)
    }

    fn abandon(&self) {
        self.rendezvous.abandon();
    }
}
