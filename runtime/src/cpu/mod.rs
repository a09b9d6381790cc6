//! CPU devices: each is an arena in this process and a pool of threads.
//!
//! A device runs its instructions one after another, which a plan allows, so streams and events need no work.

mod arena;
pub mod code;
pub mod features;
mod loans;
mod panels;
mod relocate;
mod transports;

pub use arena::free_memory;

use crate::device::{Device, Drain, Failure, Fill, Log, Machine, Team, Visit, interpret};
use crate::error::{Error, Result};
use crate::hosts::{Ownership, Pending};
use crate::options::{Options, TransportKind};
use crate::pool::{Patience, Pool, cores, lock};
use crate::rendezvous::Rendezvous;
use crate::steps::{Library, Schedule, Step, schedule};
use crate::substitute::memory;
use arena::Arena;
use code::{CpuCode, KernelFn};
use panels::Panelled;
use std::collections::HashMap;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::{Arc, Mutex};
use std::time::Instant;
use tg_ir::ids::{EventId, KernelId};
use tg_ir::plan::{Launch, Plan, ProgramTarget, Stream};
use tg_ir::units::Seconds;
use transports::Link;

/// The functions of a plan's kernels, each with its number of tasks.
struct Kernels {
    functions: Vec<(KernelFn, u64)>,
    most_buffers: usize,
    _code: Vec<CpuCode>,
}

impl Kernels {
    fn load(plan: &Plan) -> Result<Self> {
        let code: Vec<CpuCode> = plan.code.iter().map(|code| CpuCode::load(&code.image)).collect::<Result<_, _>>()?;
        let holders = plan.code.iter().zip(&code);
        let holders: HashMap<_, _> =
            holders.flat_map(|(each, code)| each.kernels.iter().map(move |id| (id, code))).collect();
        let functions = plan.kernels.iter().enumerate().map(|(number, kernel)| {
            let Launch::Cpu { tasks, .. } = kernel.launch else { return Err(Error::MixedTargets) };
            Ok((holders[&KernelId::new(number)].kernel(&kernel.name)?, tasks))
        });
        let most_buffers = plan.kernels.iter().map(|kernel| kernel.nest.buffers.len()).max().unwrap_or(0);
        Ok(Self { functions: functions.collect::<Result<_>>()?, most_buffers, _code: code })
    }
}

struct CpuDevice {
    arena: Arc<Arena>,
    threads: Pool,
    kernels: Arc<Kernels>,
    /// The offset of the first thread's scratch, and the distance to the next one's.
    scratch: (u64, u64),
    /// The addresses of the buffers of the launch in progress.
    arguments: Vec<usize>,
    pending: Pending,
    marks: Vec<Instant>,
    panelled: Vec<Panelled>,
    /// For the call in progress, the ranges of the arena that may be replaced, each with the address that replaces it.
    loans: Vec<(Range<u64>, Option<usize>)>,
}

/// Divides `0..bytes` among threads, in chunks large enough for `memcpy` to stream and to pay for a wake-up.
fn in_chunks(threads: &mut Pool, bytes: u64, work: impl Fn(Range<u64>) + Sync) {
    const CHUNK: u64 = 1 << 20;
    threads.run(bytes.div_ceil(CHUNK), |_, chunk| work(chunk * CHUNK..bytes.min((chunk + 1) * CHUNK)));
}

impl CpuDevice {
    /// Copies from the arena of a device that has offered the bytes.
    fn fetch(&mut self, source: &Arena, from: u64, to: u64, bytes: u64) {
        let [from, to] =
            [(source, from), (&self.arena, to)].map(|(arena, at)| arena.bytes(at, &(0..bytes)).expose_provenance());
        self.copy_between(from, to, bytes);
    }

    fn copy_between(&mut self, from: usize, to: usize, bytes: u64) {
        in_chunks(&mut self.threads, bytes, |chunk| {
            let [from, to] = [from, to].map(|start| with_exposed_provenance_mut::<u8>(start + chunk.start as usize));
            // SAFETY: chunks are disjoint, and the verifier found that nothing else, the source included, overlaps the
            // destination or writes the source before this step ends.
            unsafe { to.copy_from_nonoverlapping(from, (chunk.end - chunk.start) as usize) };
        });
    }

    /// Where an offset in the arena is during this call.
    fn address(&self, offset: u64) -> usize {
        match self.loans.iter().find(|loan| loan.0.contains(&offset)) {
            Some((range, Some(start))) => start + (offset - range.start) as usize,
            _ => self.arena.address(offset).expose_provenance(),
        }
    }
}

impl Device for CpuDevice {
    fn write(&mut self, offset: u64, bytes: u64, fill: &Fill) -> Result<()> {
        let (failure, panelled) = (Failure::default(), self.panelled.iter().find(|own| own.range().contains(&offset)));
        in_chunks(&mut self.threads, bytes, |chunk| {
            let Some(panelled) = panelled else {
                // SAFETY: chunks are disjoint, and peers read this arena only while the device is in an exchange.
                return failure.note(fill(chunk.start, unsafe { &mut *self.arena.bytes(offset, &chunk) }));
            };
            let mut plain = vec![0; (chunk.end - chunk.start) as usize];
            failure.note(fill(chunk.start, &mut plain));
            // SAFETY: as above.
            unsafe { panelled.copy(&self.arena, offset + chunk.start, &mut plain, true) };
        });
        failure.into_result()
    }

    fn read(&mut self, offset: u64, bytes: u64, drain: &Drain) -> Result<()> {
        let panelled = self.panelled.iter().find(|own| own.range().contains(&offset));
        in_chunks(&mut self.threads, bytes, |chunk| {
            let Some(panelled) = panelled else {
                // SAFETY: only this device writes to its arena, and it is borrowed.
                return drain(chunk.start, unsafe { &*self.arena.bytes(offset, &chunk) });
            };
            let mut plain = vec![0; (chunk.end - chunk.start) as usize];
            // SAFETY: as above.
            unsafe { panelled.copy(&self.arena, offset + chunk.start, &mut plain, false) };
            drain(chunk.start, &plain);
        });
        Ok(())
    }

    unsafe fn lend(&mut self, offset: u64, memory: *mut [u8]) -> bool {
        let loan = self.loans.iter_mut().find(|loan| loan.0 == (offset..offset + memory.len() as u64));
        loan.map(|loan| loan.1 = Some(memory.expose_provenance())).is_some()
    }

    fn has_borrowed(&self, offset: u64) -> bool {
        self.loans.iter().any(|loan| loan.0.start == offset && loan.1.is_some())
    }

    fn clear(&mut self, offset: u64, bytes: u64) -> Result<()> {
        self.write(offset, bytes, &|_, chunk| {
            chunk.fill(0);
            Ok(())
        })
    }

    fn launch(&mut self, _: Stream, kernel: KernelId, buffers: &[u64]) -> Result<()> {
        let ((function, tasks), (scratch, stride)) = (self.kernels.functions[kernel.index()], self.scratch);
        self.arguments.clear();
        buffers.iter().for_each(|&offset| self.arguments.push(self.address(offset)));
        self.threads.run(tasks, |thread, task| {
            let scratch = self.arena.address(scratch + thread as u64 * stride);
            // SAFETY: the plan's code is trusted to keep to its nest, whose buffers the verifier found to be in the
            // arena, aligned and free of conflicts. No other thread has this scratch.
            unsafe { function(self.arguments.as_ptr().cast(), scratch, task) };
        });
        Ok(())
    }

    fn copy(&mut self, _: Stream, from: u64, to: u64, bytes: u64) -> Result<()> {
        self.copy_between(self.address(from), self.address(to), bytes);
        Ok(())
    }

    fn record(&mut self, _: Stream, _: EventId) -> Result<()> {
        Ok(())
    }

    fn wait(&mut self, _: Stream, _: EventId) -> Result<()> {
        Ok(())
    }

    fn mark(&mut self, _: Stream) -> Result<()> {
        self.marks.push(Instant::now());
        Ok(())
    }

    fn take_marks(&mut self) -> Result<Vec<Seconds>> {
        let marks = std::mem::take(&mut self.marks);
        Ok(marks.iter().map(|&mark| Seconds((mark - marks[0]).as_secs_f64())).collect())
    }
}

pub struct CpuMachine {
    team: Team<CpuDevice>,
    link: Link,
    schedule: Schedule,
    /// For each entry and each rank.
    lendable: Vec<Vec<Vec<Range<u64>>>>,
    hardware: String,
}

impl CpuMachine {
    pub fn open(plan: &Plan, options: &Options, ownership: &Ownership) -> Result<Self> {
        if options.transport != TransportKind::Auto {
            return Err(Error::OnlyForGpus("a choice of transport"));
        }
        options.world.iter().try_for_each(|world| ownership.check_threads(world))?;
        let kernels = Arc::new(Kernels::load(plan)?);
        let (ranks, local) = (plan.ranks.len(), &ownership.local);
        let arenas =
            Arena::allocate(&local.iter().map(|&rank| memory(plan, rank, Library::Absent)).collect::<Vec<_>>())?;
        let targets = local.iter().map(|&rank| match plan.program(rank).target {
            ProgramTarget::Cpu { threads, scratch, scratch_bytes } => {
                Ok((threads as usize, (scratch, scratch_bytes.0)))
            }
            ProgramTarget::Cuda { .. } => Err(Error::MixedTargets),
        });
        let mut targets: Vec<_> = targets.collect::<Result<_>>()?;
        // A plan that was made on a larger machine would only lose by running all its threads here.
        let (planned, cores) = (targets.iter().map(|target| target.0).sum::<usize>(), cores());
        targets.iter_mut().for_each(|(threads, _)| *threads = (*threads * cores / planned).clamp(1, *threads));
        let threads: usize = targets.iter().map(|target| target.0).sum();
        let patience = Patience::among(threads * options.world.as_ref().map_or(1, |world| world.neighbours.len()));

        let schedule = schedule(plan, Library::Absent, local);
        let of_entry = |(entry, all): (usize, &Vec<Vec<Step>>)| {
            all.iter().enumerate().map(|(rank, steps)| loans::lendable(plan, entry, rank, steps)).collect()
        };
        let lendable: Vec<Vec<Vec<_>>> = schedule.iter().enumerate().map(of_entry).collect();
        let most_loans = lendable.iter().flatten().map(Vec::len).max().unwrap_or(0);
        let devices = arenas.iter().zip(targets).zip(local).map(|((arena, (threads, scratch)), &rank)| {
            let (panelled, loans) = (Panelled::all(plan, rank), Vec::with_capacity(most_loans));
            let (arena, kernels) = (Arc::clone(arena), Arc::clone(&kernels));
            let arguments = Vec::with_capacity(kernels.most_buffers);
            let (pending, marks) = Default::default();
            Ok(CpuDevice {
                arena,
                threads: Pool::new(threads, patience)?,
                kernels,
                scratch,
                arguments,
                pending,
                marks,
                panelled,
                loans,
            })
        });
        let team = Team::new(local.iter().copied().zip(devices.collect::<Result<Vec<_>>>()?), patience)?;

        let (link, hardware) = match options.world.clone() {
            Some(world) => {
                let hardware = format!("cpu:{ranks} in {} processes with {threads} threads each", world.processes);
                (Link::Mpi { world, ownership: ownership.clone() }, hardware)
            }
            None => {
                let rendezvous = Rendezvous::new(ranks, &schedule, patience);
                (Link::SharedMemory { arenas, rendezvous }, format!("cpu:{ranks} with {threads} threads"))
            }
        };
        Ok(Self { team, link, schedule, lendable, hardware })
    }
}

impl Machine for CpuMachine {
    fn visit(&mut self, visit: &Visit) -> Result<()> {
        self.team.each(|rank, device| visit(rank, device))
    }

    fn call(&mut self, entry: usize, feed: &Visit, collect: &Visit, logs: &[Mutex<Log>]) -> Result<()> {
        self.team.each(|rank, device| {
            let log = &mut *lock(&logs[rank]);
            device.loans.clear();
            device.loans.extend(self.lendable[entry][rank].iter().map(|range| (range.clone(), None)));
            feed(rank, device).inspect_err(|_| self.link.abandon())?;
            log.begin(device)?;
            log.sent = interpret(&self.schedule[entry][rank], device, &self.link, log)?;
            log.end(device)?;
            collect(rank, device)
        })
    }

    fn hardware(&self) -> String {
        self.hardware.clone()
    }

    fn transport(&self) -> &'static str {
        if let Link::Mpi { .. } = self.link { "mpi" } else { "shared memory" }
    }
}
