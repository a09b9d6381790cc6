//! CUDA devices, through a driver that is loaded only when a plan needs it. `docs/cuda.md` explains the choices.
//!
//! Each device has a host thread. One thread for all would be simpler, but a launch can block when a GPU's queue is
//! full, and would then block for ever if that GPU were in an NCCL kernel whose partner the thread had yet to launch.

mod assignment;
mod copies;
mod cublas;
mod device;
pub mod driver;
mod graphs;
mod nccl;
pub mod nccl_api;
pub mod ptx;
mod tma;
mod transport;

pub use cublas::has_cublas;

use crate::command_loop::run_commands;
use crate::commands::{CollectiveLibrary, CommandKind, CommandLists, DeviceCommand, fallback_scratch, lower_plan};
use crate::device::{CallLog, DeviceThreads, DeviceVisitor, Executor, RuntimeDevice};
use crate::error::{CudaError, Error, Result};
use crate::hosts::RankOwnership;
use crate::options::{Options, TransportKind};
use crate::sync::{WaitPolicy, lock};
use assignment::{GpuAssignment, LoadedGpu};
use copies::CopyTransport;
use device::CudaDevice;
use graphs::CapturedEntry;
use nccl::NcclTransport;
use nccl_api::NcclApi;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use tg_ir::ids::EventId;
use tg_ir::plan::{InstructionPosition, Plan, Stream};
use transport::GpuTransport;

/// What the thread of one rank owns.
struct RankState {
    device: CudaDevice,
    /// By entry, for those that have been captured.
    captured: BTreeMap<usize, CapturedEntry>,
}

pub struct CudaExecutor {
    transport: Box<dyn GpuTransport>,
    ranks: DeviceThreads<RankState>,
    commands: CommandLists,
    /// For each entry, how often it has been called untimed. There are none if CUDA graphs are turned off.
    call_counts: Option<Vec<u64>>,
    hardware: String,
    /// By rank, for this process's.
    gpu_ordinals: BTreeMap<usize, usize>,
    has_failed: bool,
}

impl CudaExecutor {
    pub fn open(plan: &Plan, options: &Options, ownership: &RankOwnership) -> Result<Self> {
        let local_ranks = &ownership.local;
        let assignment = GpuAssignment::new(plan, options, local_ranks)?;
        let library = choose_library(plan, options, local_ranks.len(), assignment.gpu_count())?;
        let gpus = assignment.load(plan, library)?;
        let hardware = describe_hardware(&gpus, options.world.as_ref().map_or(1, |world| world.processes));

        let mut commands = lower_plan(plan, library, local_ranks);
        let mut devices = Vec::new();
        let mut gpu_ordinals = BTreeMap::new();
        for (&rank, gpu) in local_ranks.iter().zip(&gpus) {
            let mut event_count = 0;
            for entry_commands in &mut commands {
                event_count = event_count.max(fork_and_join_streams(&mut entry_commands[rank]));
            }
            let scratch = fallback_scratch(plan, rank, library);
            let _entered = gpu.context.enter()?;
            let mut device = CudaDevice::new(Arc::clone(gpu), rank, scratch.end, event_count)?;
            // Kernels pass over the rows that a ragged exchange leaves out, which must then have been written once.
            let depends_on_data =
                commands.iter().flat_map(|ranks| &ranks[rank]).any(|each| each.kind.depends_on_data());
            let start = if depends_on_data { 0 } else { scratch.start };
            device.clear(start, scratch.end - start)?;
            devices.push(device);
            gpu_ordinals.insert(rank, gpu.context.gpu.ordinal);
        }

        let wait_policy = WaitPolicy::for_threads(devices.len());
        let transport: Box<dyn GpuTransport> = match library {
            CollectiveLibrary::Present => {
                Box::new(NcclTransport::new(NcclApi::get()?, plan, &devices, &commands, options.world.as_deref())?)
            }
            CollectiveLibrary::Absent => {
                Box::new(CopyTransport::new(&devices, &commands, options.transport, wait_policy)?)
            }
        };
        let ranks = devices.into_iter().map(|device| (device.rank, RankState { device, captured: BTreeMap::new() }));
        Ok(Self {
            transport,
            ranks: DeviceThreads::new(ranks, wait_policy)?,
            commands,
            call_counts: (!options.no_graphs).then(|| vec![0; plan.entries.len()]),
            hardware,
            gpu_ordinals,
            has_failed: false,
        })
    }

    /// Runs a task on every device's thread, in its context. After a failure, work may be left half queued, so nothing more
    /// is run.
    fn run_on_all(
        &mut self,
        task: impl Fn(usize, &mut RankState, &dyn GpuTransport, &CommandLists) -> Result<()> + Sync,
    ) -> Result<()> {
        if self.has_failed {
            return Err(Error::Abandoned);
        }
        let result = self.ranks.run_on_all(|rank, state| {
            let result = match state.device.gpu.context.enter() {
                Ok(_entered) => task(rank, state, &*self.transport, &self.commands),
                Err(cause) => Err(cause.into()),
            };
            let Err(error) = result else { return Ok(()) };
            self.transport.abandon();
            Err(match error {
                Error::Cuda(cause) => Error::Gpu { gpu: state.device.gpu.context.gpu.to_string(), cause },
                other => other,
            })
        });
        self.has_failed = result.is_err();
        result
    }

    /// Counts an untimed call of an entry, and tells whether its graphs are to be captured now. That is at the second,
    /// since an entry that is called once does not repay a graph.
    fn count_call(&mut self, entry: usize) -> bool {
        let Some(call_counts) = &mut self.call_counts else { return false };
        call_counts[entry] += 1;
        call_counts[entry] == 2
    }
}

/// Such as `8 × NVIDIA H100`. Every process is taken to have as many GPUs as this one.
fn describe_hardware(gpus: &[Arc<LoadedGpu>], processes: usize) -> String {
    let ordinals: BTreeSet<usize> = gpus.iter().map(|gpu| gpu.context.gpu.ordinal).collect();
    let names: BTreeSet<&str> = gpus.iter().map(|gpu| gpu.context.gpu.name.as_str()).collect();
    format!("{} × {}", ordinals.len() * processes, Vec::from_iter(names).join(" or "))
}

/// Whether NCCL serves the plan, where this process has so many devices on so many GPUs.
fn choose_library(plan: &Plan, options: &Options, devices: usize, gpus: usize) -> Result<CollectiveLibrary> {
    let transport = match (options.transport, &options.world) {
        (transport, None) => transport,
        (TransportKind::Auto | TransportKind::Nccl, _) => TransportKind::Nccl,
        _ => return Err(Error::Hosts("GPUs of several processes can reach one another only through NCCL".into())),
    };
    let may_use_nccl = match transport {
        TransportKind::Nccl if gpus < devices => return Err(CudaError::SharedGpus { devices, gpus }.into()),
        TransportKind::Nccl => {
            // It was asked for, so its absence is an error even if the plan sends nothing.
            NcclApi::get()?;
            true
        }
        TransportKind::Auto => gpus == devices,
        TransportKind::Peer | TransportKind::Host => false,
    };
    let communicates = options.world.is_some() || (0..plan.entries.len()).any(|entry| plan.most_sent(entry).0 > 0);
    let uses_nccl = may_use_nccl && communicates && NcclApi::get().is_ok();
    Ok(if uses_nccl { CollectiveLibrary::Present } else { CollectiveLibrary::Absent })
}

/// Makes the other streams start after the inputs are written, and the compute stream end after them. Returns the
/// number of events that the commands then use.
fn fork_and_join_streams(commands: &mut Vec<DeviceCommand>) -> usize {
    let mut event_count = 0;
    for command in commands.iter() {
        if let CommandKind::Record(event) = command.kind {
            event_count = event_count.max(event.index() + 1);
        }
    }
    for stream in Stream::ALL.into_iter().filter(|&stream| stream != Stream::Compute) {
        let Some(&DeviceCommand { position, .. }) = commands.iter().find(|command| command.stream == stream) else {
            continue;
        };
        commands.splice(..0, stream_dependency(Stream::Compute, stream, EventId::new(event_count), position));
        commands.extend(stream_dependency(stream, Stream::Compute, EventId::new(event_count + 1), position));
        event_count += 2;
    }
    event_count
}

/// The commands that make the stream `then` wait for the stream `first`.
fn stream_dependency(first: Stream, then: Stream, event: EventId, position: InstructionPosition) -> [DeviceCommand; 2] {
    [
        DeviceCommand { stream: first, kind: CommandKind::Record(event), position },
        DeviceCommand { stream: then, kind: CommandKind::Wait(event), position },
    ]
}

impl Executor for CudaExecutor {
    fn visit(&mut self, visitor: &DeviceVisitor) -> Result<()> {
        self.run_on_all(|rank, RankState { device, .. }, transport, _| {
            visitor(rank, device)?;
            transport.synchronize(device, Stream::Compute)
        })
    }

    fn call(
        &mut self,
        entry: usize,
        upload_inputs: &DeviceVisitor,
        download_outputs: &DeviceVisitor,
        logs: &[Mutex<CallLog>],
    ) -> Result<()> {
        // The commands inside a graph cannot be timed.
        let is_timed = lock(&logs[0]).is_timed;
        // All devices build their graphs before any launches one, because building allocates, and an allocation can wait
        // for a peer that is spinning in an NCCL kernel.
        if !is_timed && self.count_call(entry) {
            self.run_on_all(|rank, RankState { device, captured }, transport, commands| {
                captured.insert(entry, CapturedEntry::capture(&commands[entry][rank], device, transport)?);
                Ok(())
            })?;
        }
        self.run_on_all(|rank, RankState { device, captured }, transport, commands| {
            let commands = &commands[entry][rank];
            upload_inputs(rank, device)?;
            let log = &mut *lock(&logs[rank]);
            log.begin(device)?;
            log.sent = match captured.get(&entry) {
                Some(captured) if !is_timed => captured.replay(commands, device, transport, log)?,
                _ => run_commands(commands, device, transport, log)?,
            };
            transport.synchronize(device, Stream::Compute)?;
            log.end(device)?;
            download_outputs(rank, device)
        })
    }

    fn hardware(&self) -> String {
        self.hardware.clone()
    }

    fn transport(&self) -> &'static str {
        self.transport.name()
    }

    fn gpu_ordinal(&self, rank: usize) -> Option<usize> {
        self.gpu_ordinals.get(&rank).copied()
    }
}

impl Drop for CudaExecutor {
    fn drop(&mut self) {
        // NCCL keeps a communicator for as long as a graph that uses it exists, so the graphs go first.
        _ = self.ranks.run_on_all(|_, state| {
            state.captured.clear();
            Ok(())
        });
        self.transport.close();
        // After a failure, copies may still be in flight from memory that is about to be freed.
        _ = self.ranks.run_on_all(|_, RankState { device, .. }| {
            let _entered = device.gpu.context.enter()?;
            let results: Vec<_> = device.streams.values().map(|stream| stream.synchronize()).collect();
            Ok(results.into_iter().collect::<Result<(), _>>()?)
        });
    }
}
