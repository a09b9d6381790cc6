//! CPU devices: each is an arena in this process and a pool of threads.
//!
//! A device runs its instructions one after another, which a plan allows, so streams and events need no work.

mod arena;
pub mod code;
mod device;
pub mod features;
mod prepacking;
mod relocate;
mod transports;
mod zero_copy;

use crate::command_loop::run_commands;
use crate::commands::{CollectiveLibrary, CommandLists, device_memory, lower_plan};
use crate::device::{CallLog, DeviceThreads, DeviceVisitor, Executor};
use crate::error::{Error, Result};
use crate::hosts::RankOwnership;
use crate::options::{Options, TransportKind};
use crate::rendezvous::Rendezvous;
use crate::sync::{WaitPolicy, available_cores, lock};
use crate::thread_pool::ThreadPool;
use arena::Arena;
use device::{CpuDevice, LoadedKernels, ThreadScratch};
use prepacking::PrepackedTensor;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use tg_ir::plan::{Plan, ProgramTarget};
use tg_ir::units::Bytes;
use transports::CpuTransport;

pub struct CpuExecutor {
    devices: DeviceThreads<CpuDevice>,
    transport: CpuTransport,
    commands: CommandLists,
    /// For each entry and each rank, the ranges of the arena that the caller's memory may stand in for.
    zero_copy_ranges: Vec<Vec<Vec<Range<u64>>>>,
    hardware: String,
}

/// The threads of one device.
struct DeviceThreading {
    threads: usize,
    scratch: ThreadScratch,
}

/// The threading of each of the `local_ranks`, on this host's cores.
fn fit_threads_to_host(plan: &Plan, local_ranks: &[usize]) -> Result<Vec<DeviceThreading>> {
    let mut devices = Vec::new();
    for &rank in local_ranks {
        let ProgramTarget::Cpu { threads, scratch, scratch_bytes } = plan.program(rank).target else {
            return Err(Error::MixedTargets);
        };
        let scratch = ThreadScratch { offset: scratch, stride: scratch_bytes.0 };
        devices.push(DeviceThreading { threads: threads as usize, scratch });
    }
    // A plan that was made on a larger machine would only lose by running all its threads here.
    let planned: usize = devices.iter().map(|device| device.threads).sum();
    let cores = available_cores();
    for device in &mut devices {
        device.threads = (device.threads * cores / planned).clamp(1, device.threads);
    }
    Ok(devices)
}

impl CpuExecutor {
    pub fn open(plan: &Plan, options: &Options, ownership: &RankOwnership) -> Result<Self> {
        if options.transport != TransportKind::Auto {
            return Err(Error::OnlyForGpus("a choice of transport"));
        }
        if let Some(world) = &options.world {
            ownership.check_mpi_threads(world)?;
        }
        let local_ranks = &ownership.local;
        let kernels = Arc::new(LoadedKernels::load(plan)?);
        let arena_sizes: Vec<Bytes> =
            local_ranks.iter().map(|&rank| device_memory(plan, rank, CollectiveLibrary::Absent)).collect();
        let arenas = Arena::allocate_all(&arena_sizes)?;

        let threading = fit_threads_to_host(plan, local_ranks)?;
        let threads: usize = threading.iter().map(|device| device.threads).sum();
        let processes_on_host = options.world.as_ref().map_or(1, |world| world.processes_on_host.len());
        let wait_policy = WaitPolicy::for_threads(threads * processes_on_host);

        let commands = lower_plan(plan, CollectiveLibrary::Absent, local_ranks);
        let zero_copy_ranges = zero_copy::eligible_ranges(plan, &commands);
        let max_zero_copy_ranges = zero_copy_ranges.iter().flatten().map(Vec::len).max().unwrap_or(0);
        let mut devices = Vec::new();
        for ((&rank, arena), threading) in local_ranks.iter().zip(&arenas).zip(threading) {
            let device = CpuDevice::new(
                Arc::clone(arena),
                ThreadPool::new(threading.threads, wait_policy)?,
                Arc::clone(&kernels),
                threading.scratch,
                PrepackedTensor::all(plan, rank),
                max_zero_copy_ranges,
            );
            devices.push((rank, device));
        }
        let devices = DeviceThreads::new(devices, wait_policy)?;

        let ranks = plan.ranks.len();
        let hardware = match &options.world {
            Some(world) => format!("cpu:{ranks} in {} processes with {threads} threads each", world.processes),
            None => format!("cpu:{ranks} with {threads} threads"),
        };
        let transport = match options.world.clone() {
            Some(world) => CpuTransport::Mpi { world, ownership: ownership.clone() },
            None => CpuTransport::SharedMemory { arenas, rendezvous: Rendezvous::new(ranks, &commands, wait_policy) },
        };
        Ok(Self { devices, transport, commands, zero_copy_ranges, hardware })
    }
}

impl Executor for CpuExecutor {
    fn visit(&mut self, visitor: &DeviceVisitor) -> Result<()> {
        self.devices.run_on_all(|rank, device| visitor(rank, device))
    }

    fn call(
        &mut self,
        entry: usize,
        upload_inputs: &DeviceVisitor,
        download_outputs: &DeviceVisitor,
        logs: &[Mutex<CallLog>],
    ) -> Result<()> {
        self.devices.run_on_all(|rank, device| {
            let log = &mut *lock(&logs[rank]);
            device.reset_zero_copy(&self.zero_copy_ranges[entry][rank]);
            upload_inputs(rank, device).inspect_err(|_| self.transport.abandon())?;
            log.begin(device)?;
            log.sent = run_commands(&self.commands[entry][rank], device, &self.transport, log)?;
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
}
