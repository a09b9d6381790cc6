//! CUDA devices, through a driver that is loaded only when a plan needs it. `docs/cuda.md` explains the choices.
//!
//! Each device has a host thread. One thread for all would be simpler, but a launch can block when a GPU's queue is
//! full, and would then block for ever if that GPU were in an NCCL kernel whose partner the thread had yet to launch.

mod copies;
mod cublas;
mod device;
pub mod driver;
pub mod error;
mod nccl;
pub mod nccl_api;
mod placement;
pub mod ptx;
mod replay;
mod tensor_map;

pub use cublas::has_cublas;

use crate::device::{Device, Log, Machine, Team, Transport, Visit, interpret};
use crate::error::{Error, Result};
use crate::hosts::Ownership;
use crate::options::{Options, TransportKind};
use crate::pool::{Patience, lock};
use crate::steps::{Library, Schedule, Step, Work, schedule};
use crate::substitute::rooms;
use copies::Copies;
use device::CudaDevice;
use error::CudaError;
use nccl::Nccl;
use nccl_api::Api;
use placement::Site;
use replay::Replay;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use tg_ir::ids::EventId;
use tg_ir::plan::{Plan, Stream};

/// What a transport between GPUs does besides exchanges.
trait Link: Transport<CudaDevice> {
    fn name(&self) -> &'static str;
    /// Whether an exchange can be part of a graph of one device.
    fn is_capturable(&self) -> bool;
    /// Waits for the device's compute stream.
    fn finish(&self, rank: usize, device: &CudaDevice) -> Result<()>;
    /// Lets the other threads stop waiting for a device that has failed.
    fn abandon(&self);
    /// Ends whatever the transport still has running on the GPUs.
    fn close(&mut self) {}
}

struct Driven {
    device: CudaDevice,
    /// For each entry that has been captured.
    replays: BTreeMap<usize, Replay>,
}

pub struct CudaMachine {
    link: Box<dyn Link>,
    team: Team<Driven>,
    schedule: Schedule,
    /// For each entry, how often it has been called, if it is to be captured.
    calls: Option<Vec<u64>>,
    hardware: String,
    /// For each local rank, the number of its GPU.
    gpus: BTreeMap<usize, usize>,
    failed: bool,
}

impl CudaMachine {
    pub fn open(plan: &Plan, options: &Options, ownership: &Ownership) -> Result<Self> {
        let local = &ownership.local;
        let (sites, library) =
            placement::place(plan, options, local, |gpus| library(plan, options, local.len(), gpus))?;
        let gpus: BTreeMap<usize, &str> =
            sites.iter().map(|site| (site.context.gpu.ordinal, &*site.context.gpu.name)).collect();
        let names = gpus.values().copied().collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(" or ");
        let hardware = format!("{} × {names}", gpus.len() * options.world.as_ref().map_or(1, |world| world.processes));
        let gpus = local.iter().zip(&sites).map(|(&rank, site)| (rank, site.context.gpu.ordinal)).collect();

        let mut schedule = schedule(plan, library, local);
        let device = |(rank, site): (usize, &Arc<Site>)| {
            let events = schedule.iter_mut().map(|ranks: &mut Vec<_>| fork_and_join(&mut ranks[rank])).max();
            let (rooms, _entered) = (rooms(plan, rank, library), site.context.enter()?);
            let mut device = CudaDevice::new(Arc::clone(site), rank, rooms.end, events.unwrap_or(0))?;
            device.clear(rooms.start, rooms.end - rooms.start).map(|()| device)
        };
        let devices: Vec<CudaDevice> = local.iter().copied().zip(&sites).map(device).collect::<Result<_>>()?;
        let patience = Patience::among(devices.len());
        let link: Box<dyn Link> = match library {
            Library::Present => Box::new(Nccl::new(Api::get()?, plan, &devices, &schedule, options.world.as_deref())?),
            Library::Absent => Box::new(Copies::new(&devices, &schedule, options.transport, patience)?),
        };
        let driven = devices.into_iter().map(|device| (device.rank, Driven { device, replays: BTreeMap::new() }));
        let calls = (!options.no_graphs).then(|| vec![0; plan.entries.len()]);
        Ok(Self { link, team: Team::new(driven, patience)?, schedule, calls, hardware, gpus, failed: false })
    }

    /// Runs a job on every device's thread, in its context. After a failure, work may be left half queued.
    fn each(&mut self, job: impl Fn(usize, &mut Driven, &dyn Link, &Schedule) -> Result<()> + Sync) -> Result<()> {
        if self.failed {
            return Err(Error::Abandoned);
        }
        let outcome = self.team.each(|rank, driven| {
            let entered = driven.device.site.context.enter().map_err(Error::from);
            let outcome = entered.and_then(|_entered| job(rank, driven, &*self.link, &self.schedule));
            outcome.inspect_err(|_| self.link.abandon()).map_err(|error| match error {
                Error::Cuda(cause) => Error::Gpu { gpu: driven.device.site.context.gpu.to_string(), cause },
                other => other,
            })
        });
        self.failed = outcome.is_err();
        outcome
    }
}

/// Whether NCCL serves the plan, where this process has so many devices on so many GPUs.
fn library(plan: &Plan, options: &Options, devices: usize, gpus: usize) -> Result<Library> {
    let transport = match (options.transport, &options.world) {
        (transport, None) => transport,
        (TransportKind::Auto | TransportKind::Nccl, _) => TransportKind::Nccl,
        _ => return Err(Error::Hosts("GPUs of several processes can reach one another only through NCCL".into())),
    };
    let is_there = match transport {
        TransportKind::Nccl if gpus < devices => return Err(CudaError::SharedGpus { devices, gpus }.into()),
        TransportKind::Nccl => Api::get().map(|_| true)?,
        TransportKind::Auto => gpus == devices,
        TransportKind::Peer | TransportKind::Host => false,
    };
    let sends = options.world.is_some() || (0..plan.entries.len()).any(|entry| plan.most_sent(entry).0 > 0);
    Ok(if is_there && sends && Api::get().is_ok() { Library::Present } else { Library::Absent })
}

/// Makes the communication stream start after the inputs are written, and the compute stream end after it. Returns the
/// number of events that the steps then use.
fn fork_and_join(steps: &mut Vec<Step>) -> usize {
    let recorded = steps.iter().filter_map(|step| if let Work::Record(event) = step.work { Some(event) } else { None });
    let events = recorded.max().map_or(0, |last| last.index() + 1);
    let Some(&Step { position, .. }) = steps.iter().find(|step| step.stream != Stream::Compute) else { return events };
    let order = |first, then, event| {
        [(first, Work::Record(EventId::new(event))), (then, Work::Wait(EventId::new(event)))]
            .map(|(stream, work)| Step { stream, work, position })
    };
    steps.splice(..0, order(Stream::Compute, Stream::Communication, events));
    steps.extend(order(Stream::Communication, Stream::Compute, events + 1));
    events + 2
}

impl Machine for CudaMachine {
    fn visit(&mut self, visit: &Visit) -> Result<()> {
        self.each(|rank, Driven { device, .. }, link, _| visit(rank, device).and_then(|()| link.finish(rank, device)))
    }

    fn call(&mut self, entry: usize, feed: &Visit, collect: &Visit, logs: &[Mutex<Log>]) -> Result<()> {
        // The steps of a graph cannot be timed.
        let is_timed = lock(&logs[0]).is_timed;
        let calls = self
            .calls
            .as_mut()
            .filter(|_| !is_timed)
            .map(|calls| &mut calls[entry])
            .map(|calls| std::mem::replace(calls, *calls + 1));
        // An entry that is called once does not repay a graph. All devices build theirs before any launches one,
        // because building allocates, and an allocation can wait for a peer that is spinning in an NCCL kernel.
        if calls == Some(1) {
            self.each(|rank, Driven { device, replays }, link, schedule| {
                replays.insert(entry, Replay::capture(&schedule[entry][rank], device, link)?);
                Ok(())
            })?;
        }
        self.each(|rank, Driven { device, replays }, link, schedule| {
            feed(rank, device)?;
            let log = &mut *lock(&logs[rank]);
            log.begin(device)?;
            log.sent = match replays.get(&entry).filter(|_| !is_timed) {
                Some(replay) => replay.run(&schedule[entry][rank], device, link, log)?,
                None => interpret(&schedule[entry][rank], device, link, log)?,
            };
            link.finish(rank, device)?;
            log.end(device)?;
            collect(rank, device)
        })
    }

    fn hardware(&self) -> String {
        self.hardware.clone()
    }

    fn transport(&self) -> &'static str {
        self.link.name()
    }

    fn gpu(&self, rank: usize) -> Option<usize> {
        self.gpus.get(&rank).copied()
    }
}

impl Drop for CudaMachine {
    fn drop(&mut self) {
        // NCCL keeps a communicator for as long as a graph that uses it exists, so the graphs go first.
        _ = self.team.each(|_, driven| {
            driven.replays.clear();
            Ok(())
        });
        self.link.close();
        // After a failure, copies may still be in flight from memory that is about to be freed.
        _ = self.team.each(|_, Driven { device, .. }| {
            let _entered = device.site.context.enter()?;
            let [compute, communication] =
                [Stream::Compute, Stream::Communication].map(|at| device.queues[at].synchronize());
            Ok(compute.and(communication)?)
        });
    }
}
