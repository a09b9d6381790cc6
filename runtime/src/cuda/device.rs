//! One device of a plan on a GPU: its arena, its streams, and the pinned buffers through which the host reaches it.

use super::assignment::LoadedGpu;
use super::cublas::Cublas;
use super::driver::{CudaEvent, CudaStream, DeviceMemory, PinnedMemory};
use super::tma::{EncodedTensorMap, encode_tensor_map};
use crate::device::{ChunkConsumer, ChunkProducer, RuntimeDevice, decode_counts};
use crate::error::Result;
use std::sync::Arc;
use tg_ir::ids::{EventId, KernelId};
use tg_ir::plan::{ALIGNMENT, PerStream, Stream};
use tg_ir::units::Seconds;

/// The host fills or drains one staging buffer while the others are in flight.
const STAGING_BUFFERS: usize = 4;
/// Large enough for a copy to reach the bus's speed.
const MAX_STAGING_BYTES: u64 = 4 << 20;

struct StagingBuffer {
    memory: PinnedMemory,
    /// Recorded after the last copy that used the buffer.
    copied: CudaEvent,
}

impl StagingBuffer {
    /// The first bytes of the buffer, once its last copy has ended.
    fn wait_for_bytes(&mut self, bytes: u64) -> Result<&mut [u8]> {
        self.copied.synchronize()?;
        // SAFETY: callers ask for no more than the buffer has, and no copy is using it any longer.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.memory.handle.cast(), bytes as usize) })
    }
}

/// A part of a copy between host and device that fits in a staging buffer.
struct StagedChunk {
    /// From the start of the copy.
    at: u64,
    bytes: u64,
}

/// The parameters of the launch in progress. They are kept between launches, so that a launch allocates nothing.
#[derive(Default)]
struct LaunchParameters {
    buffers: Vec<u64>,
    tensor_maps: Vec<EncodedTensorMap>,
    /// The host's address of each of those, which is what the driver takes.
    pointers: Vec<usize>,
}

pub struct CudaDevice {
    pub gpu: Arc<LoadedGpu>,
    pub rank: usize,
    /// For the compute stream, if the plan has a use for it.
    cublas: Option<Cublas>,
    pub streams: Arc<PerStream<CudaStream>>,
    arena: DeviceMemory,
    events: Vec<CudaEvent>,
    timing_events: Vec<CudaEvent>,
    /// How many of those this call has recorded.
    timing_events_used: usize,
    staging: Vec<StagingBuffer>,
    staging_bytes: u64,
    /// The staging buffer that the next write uses, so that successive small writes do not wait for one another.
    next_staging: usize,
    parameters: LaunchParameters,
}

impl CudaDevice {
    pub fn new(gpu: Arc<LoadedGpu>, rank: usize, arena_bytes: u64, event_count: usize) -> Result<Self> {
        let context = &gpu.context;
        let _entered = context.enter()?;
        let free = context.free_bytes()?;
        // The driver aligns an allocation to 256 bytes at least, as a plan needs.
        let arena = context.allocate(arena_bytes)?.ok_or_else(|| gpu.too_little_memory(free))?;
        let streams = Arc::new(PerStream::try_new(|stream| context.stream(stream != Stream::Compute))?);
        let events = (0..event_count).map(|_| context.event()).collect::<Result<_, _>>()?;

        let staging_bytes = arena_bytes.next_multiple_of(ALIGNMENT).clamp(ALIGNMENT, MAX_STAGING_BYTES);
        let mut staging = Vec::new();
        for _ in 0..STAGING_BUFFERS {
            staging.push(StagingBuffer { memory: context.allocate_pinned(staging_bytes)?, copied: context.event()? });
        }
        let wants_cublas = gpu.kernels.iter().flatten().any(|kernel| kernel.cublas_gemm.is_some());
        let cublas = if wants_cublas { Cublas::new(context, &streams[Stream::Compute])? } else { None };
        Ok(Self {
            gpu,
            rank,
            cublas,
            streams,
            arena,
            events,
            timing_events: Vec::new(),
            timing_events_used: 0,
            staging,
            staging_bytes,
            next_staging: 0,
            parameters: LaunchParameters::default(),
        })
    }

    pub fn address(&self, offset: u64) -> u64 {
        self.arena.handle + offset
    }

    /// Reads `counts` once `stream` has come here. `wait` waits for that stream.
    pub fn read_counts(
        &mut self,
        stream: Stream,
        offset: u64,
        counts: &mut [i32],
        wait: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let bytes = (size_of_val(counts) as u64).min(self.staging_bytes);
        let staging = self.staging[0].wait_for_bytes(bytes)?.as_mut_ptr();
        // SAFETY: the buffer's last copy has ended, and it is not touched again before the stream has passed this one.
        unsafe { self.streams[stream].download(self.address(offset), staging, bytes) }?;
        wait(self)?;
        decode_counts(self.staging[0].wait_for_bytes(bytes)?, counts);
        Ok(())
    }

    fn chunks(&self, bytes: u64) -> impl Iterator<Item = StagedChunk> + use<> {
        let chunk_bytes = self.staging_bytes;
        (0..bytes).step_by(chunk_bytes as usize).map(move |at| StagedChunk { at, bytes: chunk_bytes.min(bytes - at) })
    }
}

impl RuntimeDevice for CudaDevice {
    fn write(&mut self, offset: u64, bytes: u64, produce: &ChunkProducer) -> Result<()> {
        let stream = &self.streams[Stream::Compute];
        for chunk in self.chunks(bytes) {
            let address = self.address(offset + chunk.at);
            let staging = &mut self.staging[self.next_staging];
            produce(chunk.at, staging.wait_for_bytes(chunk.bytes)?)?;
            // SAFETY: the buffer is not touched again before its event has passed.
            unsafe { stream.upload(staging.memory.handle.cast(), address, chunk.bytes) }?;
            stream.record(&staging.copied)?;
            self.next_staging = (self.next_staging + 1) % STAGING_BUFFERS;
        }
        Ok(())
    }

    fn read(&mut self, offset: u64, bytes: u64, consume: &ChunkConsumer) -> Result<()> {
        let stream = &self.streams[Stream::Compute];
        let address = self.address(offset);
        let mut to_request = self.chunks(bytes).enumerate().peekable();
        for (number, chunk) in self.chunks(bytes).enumerate() {
            // Every free buffer gets a download before the host waits for the oldest.
            while let Some((ahead, request)) = to_request.next_if(|(ahead, _)| *ahead < number + STAGING_BUFFERS) {
                let staging = &self.staging[ahead % STAGING_BUFFERS];
                // SAFETY: the buffer has been consumed, earlier copies from it are on this stream, and it is not touched
                // again before its event has passed.
                unsafe { stream.download(address + request.at, staging.memory.handle.cast(), request.bytes) }?;
                stream.record(&staging.copied)?;
            }
            consume(chunk.at, self.staging[number % STAGING_BUFFERS].wait_for_bytes(chunk.bytes)?);
        }
        Ok(())
    }

    fn clear(&mut self, offset: u64, bytes: u64) -> Result<()> {
        if bytes > 0 {
            self.streams[Stream::Compute].clear(self.address(offset), bytes)?;
        }
        Ok(())
    }

    fn launch(&mut self, stream: Stream, kernel: KernelId, offsets: &[u64]) -> Result<()> {
        let kernel = self.gpu.kernels[kernel.index()].as_ref().expect("a GPU loads what its devices launch");
        let LaunchParameters { buffers, tensor_maps, pointers } = &mut self.parameters;
        buffers.clear();
        buffers.extend(offsets.iter().map(|offset| self.arena.handle.wrapping_add(*offset)));

        if let (Some(gemm), Some(cublas), Stream::Compute) = (&kernel.cublas_gemm, &self.cublas, stream) {
            for nest_buffers in buffers.chunks(kernel.buffers_per_nest) {
                cublas.gemm(gemm, nest_buffers)?;
            }
            return Ok(());
        }

        tensor_maps.clear();
        for nest_buffers in buffers.chunks(kernel.buffers_per_nest) {
            for descriptor in &kernel.tma_descriptors {
                tensor_maps.push(encode_tensor_map(descriptor, nest_buffers[descriptor.buffer])?);
            }
        }
        pointers.clear();
        pointers.extend(buffers.iter().map(|buffer| std::ptr::from_ref(buffer).expose_provenance()));
        pointers.extend(tensor_maps.iter().map(|map| std::ptr::from_ref(map).expose_provenance()));
        // SAFETY: the GPU keeps the module loaded, and the verifier counted one buffer for each parameter before the maps.
        Ok(unsafe { self.streams[stream].launch(&kernel.function, pointers) }?)
    }

    fn copy(&mut self, stream: Stream, from: u64, to: u64, bytes: u64) -> Result<()> {
        Ok(self.streams[stream].copy(&self.gpu.context, self.address(from), self.address(to), bytes)?)
    }

    fn record(&mut self, stream: Stream, event: EventId) -> Result<()> {
        Ok(self.streams[stream].record(&self.events[event.index()])?)
    }

    fn wait(&mut self, stream: Stream, event: EventId) -> Result<()> {
        Ok(self.streams[stream].wait(&self.events[event.index()])?)
    }

    fn timestamp(&mut self, stream: Stream) -> Result<()> {
        if self.timing_events_used == self.timing_events.len() {
            self.timing_events.push(self.gpu.context.timed_event()?);
        }
        let event = &self.timing_events[self.timing_events_used];
        self.timing_events_used += 1;
        Ok(self.streams[stream].record(event)?)
    }

    fn take_timestamps(&mut self) -> Result<Vec<Seconds>> {
        let events = &self.timing_events[..std::mem::take(&mut self.timing_events_used)];
        let mut timestamps = Vec::with_capacity(events.len());
        for event in events {
            timestamps.push(Seconds(f64::from(event.milliseconds_since(&events[0])?) / 1e3));
        }
        Ok(timestamps)
    }
}
