//! One device of a plan on the CPU: its arena, and the threads that share out each kernel and each copy.

use super::arena::Arena;
use super::code::{CpuCode, KernelFn};
use super::prepacking::{PackDirection, PrepackedTensor};
use crate::device::{ChunkConsumer, ChunkProducer, FirstError, RuntimeDevice};
use crate::error::{Error, Result};
use crate::hosts::PendingTransfers;
use crate::thread_pool::ThreadPool;
use std::collections::HashMap;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::time::Instant;
use tg_ir::ids::{EventId, KernelId};
use tg_ir::plan::{Launch, Plan, Stream};
use tg_ir::units::Seconds;

#[derive(Clone, Copy)]
struct CpuKernel {
    function: KernelFn,
    tasks: u64,
}

/// A plan's kernels, and the code that they are in.
pub struct LoadedKernels {
    /// By id.
    kernels: Vec<CpuKernel>,
    max_buffers: usize,
    _code: Vec<CpuCode>,
}

impl LoadedKernels {
    pub fn load(plan: &Plan) -> Result<Self> {
        let code: Vec<CpuCode> = plan.code.iter().map(|code| CpuCode::load(&code.image)).collect::<Result<_, _>>()?;
        let mut code_of_kernel = HashMap::new();
        for (planned, loaded) in plan.code.iter().zip(&code) {
            code_of_kernel.extend(planned.kernels.iter().map(|&id| (id, loaded)));
        }
        let mut kernels = Vec::new();
        for (number, kernel) in plan.kernels.iter().enumerate() {
            let Launch::Cpu { tasks, .. } = kernel.launch else { return Err(Error::MixedTargets) };
            let function = code_of_kernel[&KernelId::new(number)].kernel(&kernel.name)?;
            kernels.push(CpuKernel { function, tasks });
        }
        let max_buffers = plan.kernels.iter().map(|kernel| kernel.nest.buffers.len()).max().unwrap_or(0);
        Ok(Self { kernels, max_buffers, _code: code })
    }
}

/// Where each thread's scratch is in the arena.
#[derive(Clone, Copy)]
pub struct ThreadScratch {
    /// That of the first thread.
    pub offset: u64,
    pub stride: u64,
}

/// A range of the arena that the caller's memory may stand in for.
struct ZeroCopySlot {
    range: Range<u64>,
    /// The address of that memory, once it is bound.
    host_address: Option<usize>,
}

pub struct CpuDevice {
    pub arena: Arc<Arena>,
    threads: ThreadPool,
    kernels: Arc<LoadedKernels>,
    scratch: ThreadScratch,
    /// The addresses of the buffers of the launch in progress.
    arguments: Vec<usize>,
    /// The MPI transfers of the exchange in progress.
    pub pending: PendingTransfers,
    timestamps: Vec<Instant>,
    prepacked: Vec<PrepackedTensor>,
    /// Those of the call in progress.
    zero_copy_slots: Vec<ZeroCopySlot>,
}

/// Divides `0..bytes` among threads, in chunks large enough for `memcpy` to stream and to pay for a wake-up.
fn for_each_chunk(threads: &mut ThreadPool, bytes: u64, body: impl Fn(Range<u64>) + Sync) {
    const CHUNK_BYTES: u64 = 1 << 20;
    threads.run(bytes.div_ceil(CHUNK_BYTES), |_, chunk| {
        body(chunk * CHUNK_BYTES..bytes.min((chunk + 1) * CHUNK_BYTES));
    });
}

impl CpuDevice {
    /// It reserves all that a call needs, so that a call allocates nothing.
    pub fn new(
        arena: Arc<Arena>,
        threads: ThreadPool,
        kernels: Arc<LoadedKernels>,
        scratch: ThreadScratch,
        prepacked: Vec<PrepackedTensor>,
        max_zero_copy_ranges: usize,
    ) -> Self {
        Self {
            arguments: Vec::with_capacity(kernels.max_buffers),
            zero_copy_slots: Vec::with_capacity(max_zero_copy_ranges),
            pending: PendingTransfers::default(),
            timestamps: Vec::new(),
            arena,
            threads,
            kernels,
            scratch,
            prepacked,
        }
    }

    /// Forgets the last call's memory, and lets the next bind its own to these `ranges`.
    pub fn reset_zero_copy(&mut self, ranges: &[Range<u64>]) {
        self.zero_copy_slots.clear();
        let slots = ranges.iter().map(|range| ZeroCopySlot { range: range.clone(), host_address: None });
        self.zero_copy_slots.extend(slots);
    }

    /// Copies from the arena of a device that has offered the bytes.
    pub fn pull(&mut self, source: &Arena, from: u64, to: u64, bytes: u64) {
        let from = source.bytes(from, &(0..bytes)).expose_provenance();
        let to = self.arena.bytes(to, &(0..bytes)).expose_provenance();
        self.copy_between_addresses(from, to, bytes);
    }

    fn copy_between_addresses(&mut self, from: usize, to: usize, bytes: u64) {
        for_each_chunk(&mut self.threads, bytes, |chunk| {
            let from = with_exposed_provenance_mut::<u8>(from + chunk.start as usize);
            let to = with_exposed_provenance_mut::<u8>(to + chunk.start as usize);
            // SAFETY: chunks are disjoint, and the verifier found that nothing else, the source included, overlaps the
            // destination or writes the source before this command ends.
            unsafe { to.copy_from_nonoverlapping(from, (chunk.end - chunk.start) as usize) };
        });
    }

    /// Where an offset in the arena is during this call.
    fn address(&self, offset: u64) -> usize {
        match self.zero_copy_slots.iter().find(|slot| slot.range.contains(&offset)) {
            Some(ZeroCopySlot { range, host_address: Some(start) }) => start + (offset - range.start) as usize,
            _ => self.arena.address(offset).expose_provenance(),
        }
    }
}

impl RuntimeDevice for CpuDevice {
    fn write(&mut self, offset: u64, bytes: u64, produce: &ChunkProducer) -> Result<()> {
        let first_error = FirstError::default();
        let prepacked = self.prepacked.iter().find(|tensor| tensor.contains(offset));
        for_each_chunk(&mut self.threads, bytes, |chunk| {
            if let Some(prepacked) = prepacked {
                let mut row_major = vec![0; (chunk.end - chunk.start) as usize];
                first_error.record(produce(chunk.start, &mut row_major));
                // SAFETY: chunks are disjoint, and peers read this arena only while the device is in an exchange.
                unsafe { prepacked.copy(&self.arena, offset + chunk.start, &mut row_major, PackDirection::Pack) };
            } else {
                // SAFETY: as above.
                let destination = unsafe { &mut *self.arena.bytes(offset, &chunk) };
                first_error.record(produce(chunk.start, destination));
            }
        });
        first_error.into_result()
    }

    fn read(&mut self, offset: u64, bytes: u64, consume: &ChunkConsumer) -> Result<()> {
        let prepacked = self.prepacked.iter().find(|tensor| tensor.contains(offset));
        for_each_chunk(&mut self.threads, bytes, |chunk| {
            if let Some(prepacked) = prepacked {
                let mut row_major = vec![0; (chunk.end - chunk.start) as usize];
                // SAFETY: only this device writes to its arena, and it is borrowed.
                unsafe { prepacked.copy(&self.arena, offset + chunk.start, &mut row_major, PackDirection::Unpack) };
                consume(chunk.start, &row_major);
            } else {
                // SAFETY: as above.
                consume(chunk.start, unsafe { &*self.arena.bytes(offset, &chunk) });
            }
        });
        Ok(())
    }

    unsafe fn bind_zero_copy(&mut self, offset: u64, memory: *mut [u8]) -> bool {
        let range = offset..offset + memory.len() as u64;
        let Some(slot) = self.zero_copy_slots.iter_mut().find(|slot| slot.range == range) else { return false };
        slot.host_address = Some(memory.expose_provenance());
        true
    }

    fn is_zero_copy(&self, offset: u64) -> bool {
        self.zero_copy_slots.iter().any(|slot| slot.range.start == offset && slot.host_address.is_some())
    }

    fn clear(&mut self, offset: u64, bytes: u64) -> Result<()> {
        self.write(offset, bytes, &|_, chunk| {
            chunk.fill(0);
            Ok(())
        })
    }

    fn launch(&mut self, _: Stream, kernel: KernelId, buffers: &[u64]) -> Result<()> {
        let CpuKernel { function, tasks } = self.kernels.kernels[kernel.index()];
        self.arguments.clear();
        for &offset in buffers {
            self.arguments.push(self.address(offset));
        }
        let scratch = self.scratch;
        self.threads.run(tasks, |thread, task| {
            let scratch = self.arena.address(scratch.offset + thread as u64 * scratch.stride);
            // SAFETY: the plan's code is trusted to keep to its nest, whose buffers the verifier found to be in the
            // arena, aligned and free of conflicts. No other thread has this scratch.
            unsafe { function(self.arguments.as_ptr().cast(), scratch, task) };
        });
        Ok(())
    }

    fn copy(&mut self, _: Stream, from: u64, to: u64, bytes: u64) -> Result<()> {
        self.copy_between_addresses(self.address(from), self.address(to), bytes);
        Ok(())
    }

    fn record(&mut self, _: Stream, _: EventId) -> Result<()> {
        Ok(())
    }

    fn wait(&mut self, _: Stream, _: EventId) -> Result<()> {
        Ok(())
    }

    fn timestamp(&mut self, _: Stream) -> Result<()> {
        self.timestamps.push(Instant::now());
        Ok(())
    }

    fn take_timestamps(&mut self) -> Result<Vec<Seconds>> {
        let timestamps = std::mem::take(&mut self.timestamps);
        Ok(timestamps.iter().map(|&time| Seconds((time - timestamps[0]).as_secs_f64())).collect())
    }
}
