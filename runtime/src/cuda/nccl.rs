//! The NCCL transport: a communicator for each group of the mesh, and one grouped call for each exchange.

use super::Link;
use super::device::CudaDevice;
use super::driver::Context;
use super::nccl_api::{Api, Communicator, UniqueId};
use crate::device::Transport;
use crate::error::{Error, Result};
use crate::hosts::{World, within};
use crate::steps::{Route, Schedule, Work};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tg_ir::ids::AxisId;
use tg_ir::layout::Mesh;
use tg_ir::plan::{LibraryCall, LibraryOp, Plan, Stream};
use tg_ir::types::DType;
use tg_ir::units::Bytes;

/// A rank's communicators, by the axes of their groups. Its number in each is its place in the group.
struct Endpoint {
    context: Arc<Context>,
    communicators: BTreeMap<Vec<AxisId>, Communicator>,
}

pub struct Nccl {
    api: &'static Api,
    mesh: Mesh,
    /// By rank, for this process's.
    endpoints: BTreeMap<usize, Endpoint>,
    /// How long a call may take, if it depends on other processes.
    timeout: Option<Duration>,
    abandoned: AtomicBool,
}

impl Nccl {
    pub fn new(
        api: &'static Api,
        plan: &Plan,
        devices: &[CudaDevice],
        schedule: &Schedule,
        world: Option<&World>,
    ) -> Result<Self> {
        let endpoint = |device: &CudaDevice| {
            (device.rank, Endpoint { context: Arc::clone(&device.site.context), communicators: [].into() })
        };
        let (mesh, endpoints, timeout) =
            (&plan.mesh, devices.iter().map(endpoint).collect(), world.map(|it| it.timeout));
        let mut nccl = Self { api, mesh: mesh.clone(), endpoints, timeout, abandoned: AtomicBool::new(false) };
        let mut groups = uses(mesh, schedule);
        let Some(world) = world else {
            groups.iter().try_for_each(|(group, uses)| nccl.add_group(group, uses, devices, None))?;
            return Ok(nccl);
        };
        // Every member of a group must join it, even one that sends nothing there.
        let instructions = plan.programs.iter().flat_map(|program| &program.procedures).flat_map(|own| own.counted());
        let kinds: BTreeSet<&[AxisId]> = instructions.filter_map(|(each, _)| Some(each.kind.collective()?.1)).collect();
        for (axes, device) in kinds.iter().flat_map(|axes| devices.iter().map(move |device| (axes, device))) {
            groups.entry((axes.to_vec(), mesh.group(device.rank, axes))).or_default();
        }
        let ids =
            share_ids(api, world, groups.keys().filter(|group| nccl.endpoints.contains_key(&group.1[0])), devices)?;
        within(world.timeout, "the start of NCCL", || {
            groups.iter().try_for_each(|(group, uses)| {
                nccl.add_group(group, uses, devices, Some(ids[&(group.0.clone(), group.1[0])]))
            })
        })?;
        Ok(nccl)
    }

    /// All processes must add their groups in one order.
    fn add_group(
        &mut self,
        (axes, ranks): &Group,
        uses: &Uses,
        devices: &[CudaDevice],
        id: Option<UniqueId>,
    ) -> Result<()> {
        let members: Vec<&CudaDevice> =
            ranks.iter().filter_map(|&rank| devices.iter().find(|it| it.rank == rank)).collect();
        // With no context current, NCCL would create one on GPU 0, which the plan may not use.
        let _entered = members[0].site.context.enter()?;
        let communicators = match id {
            None => {
                self.api.init_all(&members.iter().map(|it| it.site.context.gpu.ordinal as c_int).collect::<Vec<_>>())?
            }
            Some(id) => {
                let own = members.iter().map(|device| (self.mesh.group_rank(device.rank, axes), &*device.site.context));
                self.api.init_ranks(id, ranks.len(), &own.collect::<Vec<_>>())?
            }
        };
        let members: Vec<_> = members.iter().copied().zip(communicators).collect();
        for &(device, on) in &members {
            self.endpoints
                .entry(device.rank)
                .and_modify(|endpoint| _ = endpoint.communicators.insert(axes.clone(), on));
        }
        connect(self.api, &self.mesh, axes, &members, uses).inspect_err(|_| self.abandon())
    }
}

/// Its axes and its ranks.
type Group = (Vec<AxisId>, Vec<usize>);

/// Makes an id for each group that this process `leads`, and gives those of all, by their axes and first ranks.
fn share_ids<'a>(
    api: &Api,
    world: &World,
    leads: impl Iterator<Item = &'a Group>,
    devices: &[CudaDevice],
) -> Result<BTreeMap<(Vec<AxisId>, usize), UniqueId>> {
    type Made = Vec<(Vec<AxisId>, usize, Vec<u8>)>;
    let _entered = devices[0].site.context.enter()?;
    let made: Made =
        leads.map(|(axes, ranks)| Ok((axes.clone(), ranks[0], api.unique_id()?.0.into()))).collect::<Result<_>>()?;
    let all = world.all_gather(serde_json::to_vec(&made).unwrap_or_default())?;
    let all = all.iter().flat_map(|bytes| serde_json::from_slice::<Made>(bytes).unwrap_or_default());
    Ok(all.filter_map(|(axes, first, id)| Some(((axes, first), UniqueId(id.try_into().ok()?)))).collect())
}

/// What is done within one group.
#[derive(Default)]
struct Uses {
    /// The members that send to one another.
    pairs: BTreeSet<(usize, usize)>,
    /// The distinct library calls, in the order of their first use.
    calls: Vec<(LibraryOp, DType, u64)>,
}

/// The uses of each group, as far as the local ranks have a part in them.
fn uses(mesh: &Mesh, schedule: &Schedule) -> BTreeMap<Group, Uses> {
    let mut groups: BTreeMap<_, Uses> = BTreeMap::new();
    for (rank, steps) in schedule.iter().flat_map(|ranks| ranks.iter().enumerate()) {
        for step in steps {
            match &step.work {
                Work::Exchange(Route { axes, sends, receives, .. }) => {
                    let pairs = sends.iter().chain(receives).map(|leg| (leg.from.member, leg.to.member));
                    groups.entry((axes, mesh.peer(rank, axes, 0))).or_default().pairs.extend(pairs);
                }
                &Work::Library(LibraryCall { ref axes, operation, dtype, elements, .. }) => {
                    let calls = &mut groups.entry((axes, mesh.peer(rank, axes, 0))).or_default().calls;
                    calls.extend(Some((operation, dtype, elements)).filter(|call| !calls.contains(call)));
                }
                _ => {}
            }
        }
    }
    groups.into_iter().map(|((axes, first), uses)| ((axes.clone(), mesh.group(first, axes)), uses)).collect()
}

/// Sends a byte between each pair of members, and rehearses each library call at its own size, on which NCCL's choice of
/// algorithm depends. NCCL sets a connection up when it is first used, which allocates memory and blocks until the peer
/// does the same. Neither belongs in a call, and still less in a capture. The arenas hold nothing yet.
fn connect(
    api: &Api,
    mesh: &Mesh,
    axes: &[AxisId],
    members: &[(&CudaDevice, Communicator)],
    uses: &Uses,
) -> Result<()> {
    let size = mesh.group_size(axes);
    let stream = |device: &CudaDevice| device.queues[Stream::Compute].handle;
    let extents = |&(operation, dtype, elements): &(LibraryOp, DType, u64)| operation.extents(dtype, elements, size);
    let needed = uses.calls.iter().map(extents).map(|[read, written]| read.0 + written.0).max().unwrap_or(0);
    let mut scratch = Vec::new();
    for (device, _) in members {
        let (context, queue) = (&device.site.context, &device.queues[Stream::Compute]);
        let _entered = context.enter()?;
        let memory = context.allocate(size as u64)?.ok_or_else(|| device.site.too_little_memory(0))?;
        queue.clear(memory.handle, size as u64)?;
        if needed > 0 {
            queue.clear(device.address(0), needed)?;
        }
        scratch.push(memory);
    }
    api.group(|| {
        for (&(device, on), memory) in members.iter().zip(&scratch) {
            let own = mesh.group_rank(device.rank, axes);
            for &(from, to) in &uses.pairs {
                if from == own {
                    api.send(on, to, memory.handle + from as u64, 1, stream(device))?;
                } else if to == own {
                    api.receive(on, from, memory.handle + from as u64, 1, stream(device))?;
                }
            }
        }
        Ok(())
    })?;
    for call in &uses.calls {
        api.group(|| {
            members.iter().try_for_each(|&(device, on)| {
                api.collective(on, size, *call, [0, extents(call)[0].0].map(|at| device.address(at)), stream(device))
            })
        })?;
    }
    for (device, _) in members {
        let _entered = device.site.context.enter()?;
        device.queues[Stream::Compute].synchronize()?;
    }
    Ok(())
}

impl Transport<CudaDevice> for Nccl {
    fn exchange(&self, device: &mut CudaDevice, stream: Stream, route: &Route) -> Result<Bytes> {
        let (api, on) = (self.api, self.endpoints[&route.rank].communicators[&route.axes]);
        let (stream, mut sent) = (device.queues[stream].handle, Bytes(0));
        api.group(|| {
            for leg in &route.sends {
                api.send(on, leg.to.member, device.address(leg.from.offset), leg.bytes, stream)?;
                sent.0 += leg.bytes;
            }
            let mut receives = route.receives.iter();
            receives
                .try_for_each(|leg| api.receive(on, leg.from.member, device.address(leg.to.offset), leg.bytes, stream))
        })?;
        Ok(sent)
    }

    /// NCCL does not say what it sent, so the count is the call's own.
    fn library(&self, device: &mut CudaDevice, stream: Stream, call: &LibraryCall) -> Result<Bytes> {
        let (on, size) = (self.endpoints[&device.rank].communicators[&call.axes], self.mesh.group_size(&call.axes));
        let buffers = [call.from, call.to].map(|place| device.address(place.offset));
        self.api.collective(
            on,
            size,
            (call.operation, call.dtype, call.elements),
            buffers,
            device.queues[stream].handle,
        )?;
        Ok(call.sent(size, self.mesh.group_rank(device.rank, &call.axes)))
    }
}

impl Link for Nccl {
    fn name(&self) -> &'static str {
        "nccl"
    }

    fn is_capturable(&self) -> bool {
        true
    }

    /// NCCL's kernels spin until their peers arrive, so a blocking wait would never end if a peer had failed.
    fn finish(&self, rank: usize, device: &CudaDevice) -> Result<()> {
        let start = Instant::now();
        while !device.queues[Stream::Compute].is_idle()? {
            if let Some(timeout) = self.timeout.filter(|&timeout| start.elapsed() > timeout) {
                return Err(Error::Timeout { whom: format!("a peer of {}", self.mesh.devices[rank]), timeout });
            }
            if self.abandoned.load(Relaxed) {
                return Err(Error::Abandoned);
            }
            self.endpoints[&rank].communicators.values().try_for_each(|&on| self.api.poll(on))?;
            std::thread::yield_now();
        }
        Ok(())
    }

    fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
    }

    fn close(&mut self) {
        let (api, abort) = (self.api, *self.abandoned.get_mut());
        // Aborting one rank can wait for the others to be aborted, so each has a thread.
        std::thread::scope(|scope| {
            for Endpoint { context, communicators } in std::mem::take(&mut self.endpoints).into_values() {
                _ = std::thread::Builder::new().spawn_scoped(scope, move || {
                    let _entered = context.enter();
                    // SAFETY: the communicators are alive, nothing else is using them, and they are forgotten here.
                    communicators.into_values().for_each(|communicator| unsafe { api.close(communicator, abort) });
                });
            }
        });
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        self.close();
    }
}
