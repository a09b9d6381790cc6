//! The NCCL transport: a communicator for each group of the mesh, and one grouped call for each exchange.

use super::device::CudaDevice;
use super::driver::PrimaryContext;
use super::nccl_api::{Communicator, NcclApi, NcclCollective, UniqueId};
use super::transport::GpuTransport;
use crate::commands::{CommandKind, CommandLists, RankExchange};
use crate::device::Transport;
use crate::error::{Error, Result};
use crate::hosts::{World, with_watchdog};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tg_ir::ids::AxisId;
use tg_ir::layout::Mesh;
use tg_ir::plan::{LibraryCall, Plan, Stream};
use tg_ir::units::Bytes;

/// The ranks that differ only along some axes of the mesh. All processes order groups alike.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct ProcessGroup {
    axes: Vec<AxisId>,
    /// See [`Stream::Background`].
    is_background: bool,
    /// The one whose number in the group is 0.
    first_rank: usize,
}

impl ProcessGroup {
    fn containing(mesh: &Mesh, rank: usize, axes: &[AxisId], stream: Stream) -> Self {
        Self { axes: axes.into(), is_background: stream == Stream::Background, first_rank: mesh.peer(rank, axes, 0) }
    }
}

/// What is done within one group.
#[derive(Default)]
struct NcclGroupUse {
    /// The numbers in the group of each sender and its receiver.
    pairs: BTreeSet<(usize, usize)>,
    /// The distinct library calls, in the order of their first use.
    collectives: Vec<NcclCollective>,
}

/// A rank of this process, as one of a group.
struct LocalGroupRank<'a> {
    device: &'a CudaDevice,
    communicator: Communicator,
}

/// A rank's communicators, by their groups.
struct RankCommunicators {
    context: Arc<PrimaryContext>,
    by_group: BTreeMap<ProcessGroup, Communicator>,
}

pub struct NcclTransport {
    api: &'static NcclApi,
    mesh: Mesh,
    /// By rank, for this process's.
    communicators: BTreeMap<usize, RankCommunicators>,
    /// How long a call may take, if it depends on other processes.
    timeout: Option<Duration>,
    abandoned: AtomicBool,
}

impl NcclTransport {
    pub fn new(
        api: &'static NcclApi,
        plan: &Plan,
        devices: &[CudaDevice],
        commands: &CommandLists,
        world: Option<&World>,
    ) -> Result<Self> {
        let mesh = &plan.mesh;
        let mut communicators = BTreeMap::new();
        for device in devices {
            let context = Arc::clone(&device.gpu.context);
            communicators.insert(device.rank, RankCommunicators { context, by_group: BTreeMap::new() });
        }
        let timeout = world.map(|world| world.timeout);
        let mut transport = Self { api, mesh: mesh.clone(), communicators, timeout, abandoned: AtomicBool::new(false) };

        let mut groups = traffic_by_group(mesh, commands);
        let Some(world) = world else {
            for (group, traffic) in &groups {
                transport.add_group(group, traffic, devices, None)?;
            }
            return Ok(transport);
        };

        // Every rank of a group must join it, even one that sends nothing there.
        for (axes, stream) in collective_axes(plan) {
            for device in devices {
                groups.entry(ProcessGroup::containing(mesh, device.rank, axes, stream)).or_default();
            }
        }
        let ids = exchange_unique_ids(api, world, groups.keys(), devices)?;
        with_watchdog(world.timeout, "the start of NCCL", || {
            groups
                .iter()
                .try_for_each(|(group, traffic)| transport.add_group(group, traffic, devices, Some(ids[group])))
        })?;
        Ok(transport)
    }

    fn communicator(&self, rank: usize, axes: &[AxisId], stream: Stream) -> Communicator {
        self.communicators[&rank].by_group[&ProcessGroup::containing(&self.mesh, rank, axes, stream)]
    }

    /// Makes the communicators of a group's local ranks. It needs an `id` if there are other processes, and they must all
    /// add their groups in one order.
    fn add_group(
        &mut self,
        group: &ProcessGroup,
        traffic: &NcclGroupUse,
        devices: &[CudaDevice],
        id: Option<UniqueId>,
    ) -> Result<()> {
        let axes = &group.axes;
        let ranks = self.mesh.group(group.first_rank, axes);
        let local_devices: Vec<&CudaDevice> =
            ranks.iter().filter_map(|&rank| devices.iter().find(|device| device.rank == rank)).collect();
        // With no context current, NCCL would create one on GPU 0, which the plan may not use.
        let _entered = local_devices[0].gpu.context.enter()?;
        let communicators = match id {
            None => {
                let ordinals = local_devices.iter().map(|device| device.gpu.context.gpu.ordinal as c_int);
                self.api.init_all(&ordinals.collect::<Vec<_>>())?
            }
            Some(id) => {
                let joining =
                    local_devices.iter().map(|device| (self.mesh.group_rank(device.rank, axes), &*device.gpu.context));
                self.api.init_ranks(id, ranks.len(), &joining.collect::<Vec<_>>())?
            }
        };

        // They are recorded before their first use, so that they are closed even if that fails.
        let mut local_ranks = Vec::new();
        for (device, communicator) in local_devices.into_iter().zip(communicators) {
            if let Some(communicators) = self.communicators.get_mut(&device.rank) {
                communicators.by_group.insert(group.clone(), communicator);
            }
            local_ranks.push(LocalGroupRank { device, communicator });
        }
        self.warm_up(axes, &local_ranks, traffic).inspect_err(|_| self.abandon())
    }

    /// Sends a byte between each pair of ranks, and rehearses each library call at its own size, on which NCCL's choice of
    /// algorithm depends. NCCL sets a connection up when it is first used, which allocates memory and blocks until the peer
    /// does the same. Neither belongs in a call, and still less in a capture. The arenas hold nothing yet.
    fn warm_up(&self, axes: &[AxisId], local_ranks: &[LocalGroupRank], traffic: &NcclGroupUse) -> Result<()> {
        let api = self.api;
        let group_size = self.mesh.group_size(axes);

        // A collective is rehearsed at the start of the arena, with its result after its operand. The single bytes have a
        // buffer of their own, with one for each sender.
        let extents = traffic.collectives.iter().map(|collective| collective.extents(group_size));
        let arena_bytes = extents.map(|[read, written]| read.0 + written.0).max().unwrap_or(0);
        let mut byte_buffers = Vec::new();
        for LocalGroupRank { device, .. } in local_ranks {
            let _entered = device.gpu.context.enter()?;
            let buffer = device.gpu.context.allocate(group_size as u64)?;
            let buffer = buffer.ok_or_else(|| device.gpu.too_little_memory(0))?;
            device.streams[Stream::Compute].clear(buffer.handle, group_size as u64)?;
            if arena_bytes > 0 {
                device.streams[Stream::Compute].clear(device.address(0), arena_bytes)?;
            }
            byte_buffers.push(buffer);
        }

        api.group(|| {
            for (&LocalGroupRank { device, communicator }, buffer) in local_ranks.iter().zip(&byte_buffers) {
                let group_rank = self.mesh.group_rank(device.rank, axes);
                let stream = device.streams[Stream::Compute].handle;
                for &(from, to) in &traffic.pairs {
                    let address = buffer.handle + from as u64;
                    if from == group_rank {
                        api.send(communicator, to, address, 1, stream)?;
                    } else if to == group_rank {
                        api.receive(communicator, from, address, 1, stream)?;
                    }
                }
            }
            Ok(())
        })?;
        for &collective in &traffic.collectives {
            let [operand_bytes, _] = collective.extents(group_size);
            api.group(|| {
                for &LocalGroupRank { device, communicator } in local_ranks {
                    let from = device.address(0);
                    let to = device.address(operand_bytes.0);
                    api.collective(
                        communicator,
                        group_size,
                        collective,
                        from,
                        to,
                        device.streams[Stream::Compute].handle,
                    )?;
                }
                Ok(())
            })?;
        }
        for LocalGroupRank { device, .. } in local_ranks {
            let _entered = device.gpu.context.enter()?;
            device.streams[Stream::Compute].synchronize()?;
        }
        Ok(())
    }
}

/// The axes of the groups of all the plan's collectives, with their streams.
fn collective_axes(plan: &Plan) -> BTreeSet<(&[AxisId], Stream)> {
    let procedures = plan.programs.iter().flat_map(|program| &program.procedures);
    let instructions = procedures.flat_map(|procedure| procedure.instruction_counts());
    instructions.filter_map(|(instruction, _)| Some((instruction.kind.collective()?.1, instruction.stream))).collect()
}

/// Makes an id for each of the `groups` whose first rank is this process's, and returns the ids of all processes.
fn exchange_unique_ids<'a>(
    api: &NcclApi,
    world: &World,
    groups: impl Iterator<Item = &'a ProcessGroup>,
    devices: &[CudaDevice],
) -> Result<BTreeMap<ProcessGroup, UniqueId>> {
    type IdList = Vec<(ProcessGroup, Vec<u8>)>;
    let _entered = devices[0].gpu.context.enter()?;
    let mut made = IdList::new();
    for group in groups.filter(|group| devices.iter().any(|device| device.rank == group.first_rank)) {
        let UniqueId(bytes) = api.unique_id()?;
        made.push((group.clone(), bytes.into()));
    }
    let mut ids = BTreeMap::new();
    for json in world.all_gather(serde_json::to_vec(&made).unwrap_or_default())? {
        for (group, bytes) in serde_json::from_slice::<IdList>(&json).unwrap_or_default() {
            if let Ok(bytes) = bytes.try_into() {
                ids.insert(group, UniqueId(bytes));
            }
        }
    }
    Ok(ids)
}

/// The traffic of each group, as far as the local ranks have a part in it.
fn traffic_by_group(mesh: &Mesh, lists: &CommandLists) -> BTreeMap<ProcessGroup, NcclGroupUse> {
    let mut groups: BTreeMap<ProcessGroup, NcclGroupUse> = BTreeMap::new();
    for (rank, commands) in lists.iter().flat_map(|ranks| ranks.iter().enumerate()) {
        for command in commands {
            match &command.kind {
                CommandKind::Exchange(RankExchange { axes, sends, receives, .. }) => {
                    let traffic = groups.entry(ProcessGroup::containing(mesh, rank, axes, command.stream)).or_default();
                    for transfer in sends.iter().chain(receives) {
                        traffic.pairs.insert((transfer.from.group_rank, transfer.to.group_rank));
                    }
                }
                CommandKind::Library(call) => {
                    let traffic =
                        groups.entry(ProcessGroup::containing(mesh, rank, &call.axes, command.stream)).or_default();
                    let collective = NcclCollective::from(call);
                    if !traffic.collectives.contains(&collective) {
                        traffic.collectives.push(collective);
                    }
                }
                _ => {}
            }
        }
    }
    groups
}

impl Transport<CudaDevice> for NcclTransport {
    fn exchange(&self, device: &mut CudaDevice, stream: Stream, exchange: &RankExchange) -> Result<Bytes> {
        let communicator = self.communicator(exchange.rank, &exchange.axes, stream);
        let stream = device.streams[stream].handle;
        let mut sent = Bytes(0);
        self.api.group(|| {
            for send in &exchange.sends {
                let address = device.address(send.from.offset);
                self.api.send(communicator, send.to.group_rank, address, send.bytes, stream)?;
                sent += Bytes(send.bytes);
            }
            for receive in &exchange.receives {
                let address = device.address(receive.to.offset);
                self.api.receive(communicator, receive.from.group_rank, address, receive.bytes, stream)?;
            }
            Ok(())
        })?;
        Ok(sent)
    }

    fn read_counts(&self, device: &mut CudaDevice, stream: Stream, offset: u64, counts: &mut [i32]) -> Result<()> {
        device.read_counts(stream, offset, counts, |device| self.synchronize(device, stream))
    }

    /// NCCL does not say what it sent, so the count is the call's own.
    fn library_call(&self, device: &mut CudaDevice, stream: Stream, call: &LibraryCall) -> Result<Bytes> {
        let communicator = self.communicator(device.rank, &call.axes, stream);
        let group_size = self.mesh.group_size(&call.axes);
        let from = device.address(call.from.offset);
        let to = device.address(call.to.offset);
        self.api.collective(communicator, group_size, call.into(), from, to, device.streams[stream].handle)?;
        Ok(call.sent(group_size, self.mesh.group_rank(device.rank, &call.axes)))
    }
}

impl GpuTransport for NcclTransport {
    fn name(&self) -> &'static str {
        "nccl"
    }

    fn is_capturable(&self) -> bool {
        true
    }

    /// NCCL's kernels spin until their peers arrive, so a blocking wait would never end if a peer had failed.
    fn synchronize(&self, device: &CudaDevice, stream: Stream) -> Result<()> {
        let start = Instant::now();
        while !device.streams[stream].is_idle()? {
            if let Some(timeout) = self.timeout.filter(|&timeout| start.elapsed() > timeout) {
                return Err(Error::Timeout { whom: format!("a peer of {}", self.mesh.devices[device.rank]), timeout });
            }
            if self.abandoned.load(Relaxed) {
                return Err(Error::Abandoned);
            }
            for &communicator in self.communicators[&device.rank].by_group.values() {
                self.api.check_async_error(communicator)?;
            }
            std::thread::yield_now();
        }
        Ok(())
    }

    fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
    }

    fn close(&mut self) {
        let api = self.api;
        let must_abort = *self.abandoned.get_mut();
        // Aborting one rank can wait for the others to be aborted, so each has a thread.
        std::thread::scope(|scope| {
            for RankCommunicators { context, by_group } in std::mem::take(&mut self.communicators).into_values() {
                _ = std::thread::Builder::new().spawn_scoped(scope, move || {
                    let _entered = context.enter();
                    for communicator in by_group.into_values() {
                        // SAFETY: the communicator is alive, nothing else is using it, and it is forgotten here.
                        unsafe { api.close(communicator, must_abort) };
                    }
                });
            }
        });
    }
}

impl Drop for NcclTransport {
    fn drop(&mut self) {
        self.close();
    }
}
