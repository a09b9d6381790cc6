//! The transports that need only the driver: peer copies, and staging through pinned host memory.
//!
//! The sender records that its bytes are ready, the receiver waits for that, copies and records that it has taken them,
//! and the sender waits for that. All four are queued on streams, and the host threads meet only to make sure that each
//! record is queued before the wait for it. No thread waits for a GPU.

use super::device::CudaDevice;
use super::driver::{CudaEvent, PinnedMemory, PrimaryContext};
use super::transport::GpuTransport;
use crate::commands::{CommandLists, PeerTransfer, RankExchange, exchanges};
use crate::device::Transport;
use crate::error::{CudaError, Result};
use crate::options::TransportKind;
use crate::rendezvous::Rendezvous;
use crate::sync::WaitPolicy;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use tg_ir::plan::{PerStream, Stream};
use tg_ir::units::Bytes;

/// What receivers need of a sending device.
struct CopySender {
    context: Arc<PrimaryContext>,
    arena_address: u64,
    /// One is enough: the sender's thread goes on only when every wait for it has been queued.
    ready: CudaEvent,
    staging: PerStream<PinnedMemory>,
}

/// From one device to another.
struct CopyChannel {
    /// Whether the bytes go by way of the host.
    is_staged: bool,
    /// In the receiver's context, for each of its streams.
    taken: PerStream<CudaEvent>,
}

/// By the ranks of the sender and the receiver.
type CopyChannels = BTreeMap<(usize, usize), CopyChannel>;

impl CopyChannel {
    fn new(sender: &Arc<PrimaryContext>, receiver: &Arc<PrimaryContext>, kind: TransportKind) -> Result<Self> {
        let is_same_gpu = Arc::ptr_eq(sender, receiver);
        let is_direct = kind != TransportKind::Host
            && (is_same_gpu || (receiver.enable_access(sender)? && sender.enable_access(receiver)?));
        if kind == TransportKind::Peer && !is_direct {
            return Err(CudaError::NoPeerAccess { from: sender.gpu.ordinal, to: receiver.gpu.ordinal }.into());
        }
        let _entered = receiver.enter()?;
        Ok(Self { is_staged: !is_direct, taken: PerStream::try_new(|_| receiver.event())? })
    }
}

fn all_sends(commands: &CommandLists) -> impl Iterator<Item = &PeerTransfer> {
    exchanges(commands).flat_map(|exchange| &exchange.sends)
}

/// The pinned memory that one stream of a rank needs for the largest of its exchanges that go by way of the host.
fn staging_bytes(commands: &CommandLists, channels: &CopyChannels, rank: usize, stream: Stream) -> u64 {
    let sends = all_sends(commands).filter(|send| send.from.rank == rank && send.from.stream == stream);
    let staged = sends.filter(|send| channels[&(rank, send.to.rank)].is_staged);
    staged.map(|send| send.from.staging_offset + send.bytes).max().unwrap_or(0)
}

pub struct CopyTransport {
    /// By rank.
    senders: Vec<CopySender>,
    channels: CopyChannels,
    rendezvous: Rendezvous,
}

impl CopyTransport {
    /// `devices` are those of all ranks, in order.
    pub fn new(
        devices: &[CudaDevice],
        commands: &CommandLists,
        kind: TransportKind,
        wait_policy: WaitPolicy,
    ) -> Result<Self> {
        let pairs: BTreeSet<_> = all_sends(commands).map(|send| (send.from.rank, send.to.rank)).collect();
        let mut channels = CopyChannels::new();
        for (from, to) in pairs {
            channels.insert((from, to), CopyChannel::new(&devices[from].gpu.context, &devices[to].gpu.context, kind)?);
        }
        let mut senders = Vec::new();
        for (rank, device) in devices.iter().enumerate() {
            let context = Arc::clone(&device.gpu.context);
            let _entered = context.enter()?;
            let staging =
                PerStream::try_new(|stream| context.allocate_pinned(staging_bytes(commands, &channels, rank, stream)))?;
            senders.push(CopySender { arena_address: device.address(0), ready: context.event()?, staging, context });
        }
        Ok(Self { senders, channels, rendezvous: Rendezvous::new(devices.len(), commands, wait_policy) })
    }

    fn channel(&self, transfer: &PeerTransfer) -> &CopyChannel {
        &self.channels[&(transfer.from.rank, transfer.to.rank)]
    }

    /// Where a transfer waits on the host, if it goes that way.
    fn staging_address(&self, transfer: &PeerTransfer) -> Option<*mut u8> {
        let from = &transfer.from;
        let buffer = self.senders[from.rank].staging[from.stream].handle.cast::<u8>();
        self.channel(transfer).is_staged.then(|| buffer.wrapping_add(from.staging_offset as usize))
    }
}

impl Transport<CudaDevice> for CopyTransport {
    fn exchange(&self, device: &mut CudaDevice, stream: Stream, exchange: &RankExchange) -> Result<Bytes> {
        let cuda_stream = &device.streams[stream];
        for (number, send) in exchange.sends.iter().enumerate() {
            // Bytes that go to several peers are staged once.
            if let Some(staging) = self.staging_address(send)
                && exchange.sends[..number].iter().all(|earlier| self.staging_address(earlier) != Some(staging))
            {
                // SAFETY: the buffer was sized for this transfer, and this stream waited for its last readers.
                unsafe { cuda_stream.download(device.address(send.from.offset), staging, send.bytes) }?;
            }
        }
        cuda_stream.record(&self.senders[exchange.rank].ready)?;

        let sent = self.rendezvous.exchange(exchange, |receive| {
            let sender = &self.senders[receive.from.rank];
            let to = device.address(receive.to.offset);
            cuda_stream.wait(&sender.ready)?;
            match self.staging_address(receive) {
                // SAFETY: the sender does not write the buffer again before the event that is recorded next.
                Some(staging) => unsafe { cuda_stream.upload(staging, to, receive.bytes) }?,
                None => {
                    cuda_stream.copy(&sender.context, sender.arena_address + receive.from.offset, to, receive.bytes)?
                }
            }
            Ok(cuda_stream.record(&self.channel(receive).taken[stream])?)
        })?;

        for send in &exchange.sends {
            cuda_stream.wait(&self.channel(send).taken[send.to.stream])?;
        }
        Ok(sent)
    }

    fn read_counts(&self, device: &mut CudaDevice, stream: Stream, offset: u64, counts: &mut [i32]) -> Result<()> {
        device.read_counts(stream, offset, counts, |device| self.synchronize(device, stream))
    }
}

impl GpuTransport for CopyTransport {
    fn name(&self) -> &'static str {
        let has_direct = self.channels.values().any(|channel| !channel.is_staged);
        let has_staged = self.channels.values().any(|channel| channel.is_staged);
        match (has_direct, has_staged) {
            (false, false) => "none",
            (true, false) => "peer",
            (false, true) => "host",
            (true, true) => "peer and host",
        }
    }

    /// An event that another GPU records can be captured only into one graph that spans both GPUs.
    fn is_capturable(&self) -> bool {
        false
    }

    /// Nothing is ever queued that waits for work which is not queued yet, so this ends even if a peer has failed.
    fn synchronize(&self, device: &CudaDevice, stream: Stream) -> Result<()> {
        Ok(device.streams[stream].synchronize()?)
    }

    fn abandon(&self) {
        self.rendezvous.abandon();
    }
}
