//! One device of a plan on a GPU: its arena, its streams, and the pinned buffers through which the host reaches it.

use super::cublas::Cublas;
use super::driver::{Event, Memory, Pinned, Queue};
use super::placement::{Loaded, Site};
use super::tensor_map::{Encoded, encode};
use crate::device::{Device, Drain, Fill};
use crate::error::Result;
use std::sync::Arc;
use tg_ir::ids::{EventId, KernelId};
use tg_ir::plan::{ALIGNMENT, Stream};
use tg_ir::units::Seconds;

/// The host fills or drains one slot while the others are in flight.
const SLOTS: usize = 4;
/// Large enough for a copy to reach the bus's speed.
const SLOT_BYTES: u64 = 4 << 20;

/// One value for each stream of a plan.
#[derive(Debug)]
pub struct PerStream<T>([T; 2]);

impl<T> PerStream<T> {
    pub fn try_new<E>(mut make: impl FnMut(Stream) -> Result<T, E>) -> Result<Self, E> {
        Ok(Self([make(Stream::Compute)?, make(Stream::Communication)?]))
    }
}

impl<T> std::ops::Index<Stream> for PerStream<T> {
    type Output = T;

    fn index(&self, stream: Stream) -> &T {
        &self.0[usize::from(stream == Stream::Communication)]
    }
}

struct Slot {
    memory: Pinned,
    /// Recorded after the last copy that used the slot.
    copied: Event,
}

impl Slot {
    /// The first bytes of the slot, once its last copy has ended.
    fn settle(&mut self, bytes: u64) -> Result<&mut [u8]> {
        self.copied.synchronize()?;
        // SAFETY: callers ask for no more than the slot has, and no copy is using it any longer.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.memory.handle.cast(), bytes as usize) })
    }
}

pub struct CudaDevice {
    pub site: Arc<Site>,
    pub rank: usize,
    /// For the compute stream, if the plan has a use for it.
    cublas: Option<Cublas>,
    pub queues: Arc<PerStream<Queue>>,
    arena: Memory,
    events: Vec<Event>,
    /// Timed events, and how many of them this call has recorded.
    marks: (Vec<Event>, usize),
    slots: Vec<Slot>,
    slot_bytes: u64,
    /// The slot that the next write uses, so that successive small writes do not wait for one another.
    next_slot: usize,
    /// The buffers and the tensor maps of the launch in progress, and their addresses.
    arguments: (Vec<u64>, Vec<Encoded>, Vec<usize>),
}

impl CudaDevice {
    pub fn new(site: Arc<Site>, rank: usize, arena_bytes: u64, events: usize) -> Result<Self> {
        let context = &site.context;
        let _entered = context.enter()?;
        let free = context.free_bytes()?;
        // The driver aligns an allocation to 256 bytes at least, as a plan needs.
        let arena = context.allocate(arena_bytes)?.ok_or_else(|| site.too_little_memory(free))?;
        let queues = Arc::new(PerStream::try_new(|stream| context.queue(stream == Stream::Communication))?);
        let events = (0..events).map(|_| context.event()).collect::<Result<_, _>>()?;
        let slot_bytes = arena_bytes.next_multiple_of(ALIGNMENT).clamp(ALIGNMENT, SLOT_BYTES);
        let slot = |_| Ok(Slot { memory: context.allocate_pinned(slot_bytes)?, copied: context.event()? });
        let slots = (0..SLOTS).map(slot).collect::<Result<_>>()?;
        let (marks, arguments) = Default::default();
        let has_use = site.functions.iter().flatten().any(|loaded| loaded.library.is_some());
        let cublas = if has_use { Cublas::new(context, &queues[Stream::Compute])? } else { None };
        Ok(Self { site, rank, cublas, queues, arena, events, marks, slots, slot_bytes, next_slot: 0, arguments })
    }

    pub fn address(&self, offset: u64) -> u64 {
        self.arena.handle + offset
    }

    /// The start and the size of each chunk of a copy between host and device.
    fn chunks(&self, bytes: u64) -> impl Iterator<Item = (u64, u64)> + use<> {
        let most = self.slot_bytes;
        (0..bytes).step_by(most as usize).map(move |at| (at, most.min(bytes - at)))
    }
}

impl Device for CudaDevice {
    fn write(&mut self, offset: u64, bytes: u64, fill: &Fill) -> Result<()> {
        for (at, length) in self.chunks(bytes) {
            let (address, queue) = (self.address(offset + at), &self.queues[Stream::Compute]);
            let slot = &mut self.slots[self.next_slot];
            fill(at, slot.settle(length)?)?;
            // SAFETY: the slot is not touched again before its event has passed.
            unsafe { queue.upload(slot.memory.handle.cast(), address, length) }?;
            queue.record(&slot.copied)?;
            self.next_slot = (self.next_slot + 1) % SLOTS;
        }
        Ok(())
    }

    fn read(&mut self, offset: u64, bytes: u64, drain: &Drain) -> Result<()> {
        let (mut requests, address) = (self.chunks(bytes).enumerate().peekable(), self.address(offset));
        for (number, (at, length)) in self.chunks(bytes).enumerate() {
            while let Some((ahead, (at, length))) = requests.next_if(|(ahead, _)| *ahead < number + SLOTS) {
                let (slot, queue) = (&self.slots[ahead % SLOTS], &self.queues[Stream::Compute]);
                // SAFETY: the slot has been drained, earlier copies from it are on this stream, and it is not touched
                // again before its event has passed.
                unsafe { queue.download(address + at, slot.memory.handle.cast(), length) }?;
                queue.record(&slot.copied)?;
            }
            drain(at, self.slots[number % SLOTS].settle(length)?);
        }
        Ok(())
    }

    fn clear(&mut self, offset: u64, bytes: u64) -> Result<()> {
        if bytes > 0 {
            self.queues[Stream::Compute].clear(self.address(offset), bytes)?;
        }
        Ok(())
    }

    fn launch(&mut self, stream: Stream, kernel: KernelId, buffers: &[u64]) -> Result<()> {
        let loaded = self.site.functions[kernel.index()].as_ref().expect("a site loads what its devices launch");
        let (Loaded { function, buffers: count, maps, library }, (values, encoded, addresses)) =
            (loaded, &mut self.arguments);
        values.clear();
        values.extend(buffers.iter().map(|offset| self.arena.handle.wrapping_add(*offset)));
        if let (Some(gemm), Some(cublas), Stream::Compute) = (library, &self.cublas, stream) {
            return Ok(values.chunks(*count).try_for_each(|copy| cublas.multiply(gemm, copy))?);
        }
        encoded.clear();
        for (copy, map) in values.chunks(*count).flat_map(|copy| maps.iter().map(move |map| (copy, map))) {
            encoded.push(encode(map, copy[map.buffer])?);
        }
        addresses.clear();
        addresses.extend(values.iter().map(|value| std::ptr::from_ref(value).expose_provenance()));
        addresses.extend(encoded.iter().map(|map| std::ptr::from_ref(map).expose_provenance()));
        // SAFETY: the site keeps the module loaded, and the verifier counted one buffer for each parameter before the maps.
        Ok(unsafe { self.queues[stream].launch(function, addresses) }?)
    }

    fn copy(&mut self, stream: Stream, from: u64, to: u64, bytes: u64) -> Result<()> {
        Ok(self.queues[stream].copy(&self.site.context, self.address(from), self.address(to), bytes)?)
    }

    fn record(&mut self, stream: Stream, event: EventId) -> Result<()> {
        Ok(self.queues[stream].record(&self.events[event.index()])?)
    }

    fn wait(&mut self, stream: Stream, event: EventId) -> Result<()> {
        Ok(self.queues[stream].wait(&self.events[event.index()])?)
    }

    fn mark(&mut self, stream: Stream) -> Result<()> {
        let (events, used) = &mut self.marks;
        if *used == events.len() {
            events.push(self.site.context.timed_event()?);
        }
        *used += 1;
        Ok(self.queues[stream].record(&events[*used - 1])?)
    }

    fn take_marks(&mut self) -> Result<Vec<Seconds>> {
        let events = &self.marks.0[..std::mem::take(&mut self.marks.1)];
        events.iter().map(|event| Ok(Seconds(f64::from(event.milliseconds_since(&events[0])?) / 1e3))).collect()
    }
}
