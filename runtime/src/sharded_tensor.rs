//! How a tensor lies on the devices, and the moves between that and one whole tensor on the host.

use crate::device::{ChunkConsumer, Executor, RuntimeDevice};
use crate::error::{Error, Result};
use crate::hosts::{LEADER, RankOwnership, World};
use crate::shard_map::{ShardMap, ShardRun};
use crate::sync::lock;
use crate::tensors::TensorReader;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::ptr::{NonNull, slice_from_raw_parts_mut};
use std::sync::{Arc, Mutex};
use tg_ir::layout::{IndexSet, Shard, even_chunk};
use tg_ir::plan::{Plan, Port, Program};
use tg_ir::types::{DType, Scalar, strides};

/// One device's copy of its shard.
struct DeviceShard {
    /// In the device's arena.
    offset: u64,
    map: Arc<ShardMap>,
    /// The elements of the shard that this device hands to the host. Devices with the same shard divide it between them.
    share: Range<u64>,
}

pub struct ShardedTensor {
    element_bytes: u64,
    /// By rank.
    shards: Vec<DeviceShard>,
    /// Taken for each chunk if different shards overlap, so that no two threads write an element at once.
    overlap_lock: Option<Mutex<()>>,
    /// Whether no element is on two devices.
    is_disjoint: bool,
}

/// The bytes of a whole tensor on the host, which the threads of several devices use at once.
pub struct HostBuffer(NonNull<[u8]>);

// SAFETY: it is only used by `ShardedTensor::download` and `bind_zero_copy`, whose callers vouch for that.
unsafe impl Sync for HostBuffer {}
// SAFETY: as above.
unsafe impl Send for HostBuffer {}

impl HostBuffer {
    pub fn for_output(bytes: &mut [u8]) -> Self {
        Self(bytes.into())
    }

    /// Bytes that will only be read.
    pub fn for_input(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

/// One device's copy of one element.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ElementCopy {
    rank: usize,
    bytes: Vec<u8>,
}

impl ElementCopy {
    /// The value and its bits, since two NaNs or two zeros may differ only in those.
    fn describe(&self, dtype: DType) -> String {
        let bits: String = self.bytes.iter().rev().map(|byte| format!("{byte:02x}")).collect();
        format!("{} (0x{bits})", Scalar::read(dtype, &self.bytes))
    }
}

impl ShardedTensor {
    /// `offset_in` gives the tensor's offset in the arena of a program.
    pub fn new(plan: &Plan, port: &Port, offset_in: impl Fn(&Program) -> u64) -> Self {
        let mut holders: HashMap<Shard, Vec<usize>> = HashMap::new();
        for rank in 0..plan.ranks.len() {
            // A rank that holds nothing of the tensor, as in another pipeline stage, has an empty shard.
            let shard = port.shard(&plan.mesh, rank).unwrap_or_else(|| Shard(vec![IndexSet::full(0)]));
            holders.entry(shard).or_default().push(rank);
        }
        let mut shards_by_rank = BTreeMap::new();
        for (shard, ranks) in &holders {
            let map = Arc::new(ShardMap::new(shard));
            for (replica, &rank) in ranks.iter().enumerate() {
                let offset = offset_in(plan.program(rank));
                let share = even_chunk(&(0..map.elements()), ranks.len(), replica);
                shards_by_rank.insert(rank, DeviceShard { offset, map: Arc::clone(&map), share });
            }
        }
        let shards: Vec<DeviceShard> = shards_by_rank.into_values().collect();
        let distinct_shards_overlap = holders.keys().map(Shard::elements).sum::<u64>() > port.ty.elements();
        Self {
            element_bytes: port.ty.dtype.size(),
            overlap_lock: distinct_shards_overlap.then(Mutex::default),
            is_disjoint: shards.iter().map(|shard| shard.map.elements()).sum::<u64>() == port.ty.elements(),
            shards,
        }
    }

    fn byte_range(&self, first: u64, elements: u64) -> Range<usize> {
        (first * self.element_bytes) as usize..((first + elements) * self.element_bytes) as usize
    }

    fn shard_bytes(&self, rank: usize) -> u64 {
        self.shards[rank].map.elements() * self.element_bytes
    }

    fn share_bytes(&self, rank: usize) -> u64 {
        let share = &self.shards[rank].share;
        (share.end - share.start) * self.element_bytes
    }

    /// The runs in a chunk that begins `at` bytes into a shard, each with its bytes within the chunk.
    fn runs_in_chunk(
        &self,
        rank: usize,
        at: u64,
        chunk_bytes: usize,
    ) -> impl Iterator<Item = (ShardRun, Range<usize>)> {
        let first = at / self.element_bytes;
        let runs = self.shards[rank].map.runs(first..first + chunk_bytes as u64 / self.element_bytes);
        runs.map(move |run| (run, self.byte_range(run.packed - first, run.length)))
    }

    pub fn clear(&self, rank: usize, device: &mut dyn RuntimeDevice) -> Result<()> {
        device.clear(self.shards[rank].offset, self.shard_bytes(rank))
    }

    /// Gives a device its shard, reading nothing else of the tensor.
    pub fn upload(&self, rank: usize, device: &mut dyn RuntimeDevice, tensor: &TensorReader) -> Result<()> {
        device.write(self.shards[rank].offset, self.shard_bytes(rank), &|at, chunk| {
            let mut first_read = None;
            let mut end = 0;
            for (run, within_chunk) in self.runs_in_chunk(rank, at, chunk.len()) {
                tensor.read(run.whole, &mut chunk[within_chunk])?;
                first_read.get_or_insert(run.whole);
                end = run.whole + run.length;
            }
            tensor.release(first_read.unwrap_or(0)..end);
            Ok(())
        })
    }

    /// Offers a device the part of `whole` that is its shard, if that is contiguous; and tells whether it was taken.
    ///
    /// # Safety
    ///
    /// As for [`RuntimeDevice::bind_zero_copy`], except that several devices may be offered an output, since they get
    /// disjoint parts.
    pub unsafe fn bind_zero_copy(
        &self,
        rank: usize,
        device: &mut dyn RuntimeDevice,
        whole: &HostBuffer,
        is_output: bool,
    ) -> bool {
        let DeviceShard { offset, map, .. } = &self.shards[rank];
        let Some(run) = map.runs(0..map.elements()).next().filter(|run| run.length == map.elements()) else {
            return false;
        };
        // Several devices would write the same elements of a replicated output.
        if is_output && !self.is_disjoint {
            return false;
        }
        let part = self.byte_range(run.whole, run.length);
        let start = whole.0.cast::<u8>().as_ptr().wrapping_add(part.start);
        if part.end > whole.0.len() || !start.addr().is_multiple_of(self.element_bytes as usize) {
            return false;
        }
        // SAFETY: the caller vouches for `whole`, and the part is inside it.
        unsafe { device.bind_zero_copy(*offset, slice_from_raw_parts_mut(start, part.len())) }
    }

    /// Copies a device's share of the tensor to the host.
    ///
    /// # Safety
    ///
    /// The bytes that `whole` was made from must be alive, and in use by nothing but this function for other ranks.
    pub unsafe fn download(&self, rank: usize, device: &mut dyn RuntimeDevice, whole: &HostBuffer) -> Result<()> {
        if device.is_zero_copy(self.shards[rank].offset) {
            return Ok(());
        }
        // SAFETY: the caller vouches for `whole`.
        self.read_share(rank, device, &|at, chunk| unsafe { self.scatter_chunk(rank, at, chunk, whole) })
    }

    fn read_share(&self, rank: usize, device: &mut dyn RuntimeDevice, consume: &ChunkConsumer) -> Result<()> {
        let DeviceShard { offset, share, .. } = &self.shards[rank];
        device.read(offset + share.start * self.element_bytes, self.share_bytes(rank), consume)
    }

    /// Copies a chunk that begins `at` bytes into a rank's share to its places in the whole tensor.
    ///
    /// # Safety
    ///
    /// As for [`Self::download`].
    unsafe fn scatter_chunk(&self, rank: usize, at: u64, chunk: &[u8], whole: &HostBuffer) {
        let _guard = self.overlap_lock.as_ref().map(lock);
        let within_shard = self.shards[rank].share.start * self.element_bytes + at;
        for (run, within_chunk) in self.runs_in_chunk(rank, within_shard, chunk.len()) {
            let from = &chunk[within_chunk];
            let to = self.byte_range(run.whole, run.length);
            assert!(to.end <= whole.0.len(), "a shard lies inside its tensor");
            // SAFETY: the range is in bounds, and either no other share has it or the lock is held.
            unsafe { whole.0.cast::<u8>().add(to.start).as_ptr().copy_from_nonoverlapping(from.as_ptr(), to.len()) };
        }
    }

    /// Brings the shares of the other processes to the leader, which has downloaded its own into `whole`.
    pub fn gather_to_leader(
        &self,
        executor: &mut dyn Executor,
        world: &World,
        ownership: &RankOwnership,
        whole: &mut [u8],
    ) -> Result<()> {
        if world.is_leader() {
            self.receive_shares(world, ownership, whole)
        } else {
            self.send_shares(executor, world, ownership)
        }
    }

    fn receive_shares(&self, world: &World, ownership: &RankOwnership, whole: &mut [u8]) -> Result<()> {
        let whole = HostBuffer::for_output(whole);
        for (rank, owner) in ownership.owners.iter().enumerate() {
            if owner.process != LEADER && !self.shards[rank].share.is_empty() {
                let share = world.receive(owner.process)?;
                // SAFETY: the bytes are borrowed for as long.
                unsafe { self.scatter_chunk(rank, 0, &share, &whole) };
            }
        }
        Ok(())
    }

    fn send_shares(&self, executor: &mut dyn Executor, world: &World, ownership: &RankOwnership) -> Result<()> {
        // The leader receives them in the order of their ranks.
        let mut shares = BTreeMap::new();
        for &rank in &ownership.local {
            shares.insert(rank, Mutex::new(vec![0; self.share_bytes(rank) as usize]));
        }
        executor.visit(&|rank, device| {
            self.read_share(rank, device, &|at, chunk| {
                lock(&shares[&rank])[at as usize..][..chunk.len()].copy_from_slice(chunk)
            })
        })?;
        for (&rank, share) in &shares {
            if !self.shards[rank].share.is_empty() {
                world.send(LEADER, std::mem::take(&mut lock(share)))?;
            }
        }
        Ok(())
    }

    /// Checks that every device's copy of every element has the bits that it has in `whole`.
    pub fn check_replicas(&self, executor: &mut dyn Executor, plan: &Plan, port: &Port, whole: &[u8]) -> Result<()> {
        if self.is_disjoint {
            return Ok(());
        }
        let Some(element) = self.first_differing_element(executor, whole)? else { return Ok(()) };
        let copies = self.copies_of(executor, element)?;
        let first = &copies[0];
        let other = copies.iter().find(|copy| copy.bytes != first.bytes).unwrap_or(first);
        let shape = &port.ty.shape;
        Err(Error::Replicas {
            name: port.name.clone(),
            index: strides(shape).iter().zip(shape).map(|(stride, size)| element / stride % size).collect(),
            devices: [first, other].map(|copy| plan.mesh.devices[copy.rank]),
            values: [first, other].map(|copy| copy.describe(port.ty.dtype)),
        })
    }

    fn first_differing_element(&self, executor: &mut dyn Executor, whole: &[u8]) -> Result<Option<u64>> {
        let first: Mutex<Option<u64>> = Mutex::default();
        self.for_each_run(executor, |_, run, held| {
            let expected = &whole[self.byte_range(run.whole, run.length)];
            if held != expected {
                let equal_bytes = held.iter().zip(expected).take_while(|(a, b)| a == b).count();
                let element = run.whole + equal_bytes as u64 / self.element_bytes;
                let mut first = lock(&first);
                *first = Some(first.map_or(element, |first| first.min(element)));
            }
        })?;
        Ok(*lock(&first))
    }

    /// In the order of their ranks.
    fn copies_of(&self, executor: &mut dyn Executor, element: u64) -> Result<Vec<ElementCopy>> {
        let copies = Mutex::new(Vec::new());
        self.for_each_run(executor, |rank, run, held| {
            if (run.whole..run.whole + run.length).contains(&element) {
                let bytes = held[self.byte_range(element - run.whole, 1)].to_vec();
                lock(&copies).push(ElementCopy { rank, bytes });
            }
        })?;
        let mut copies = std::mem::take(&mut *lock(&copies));
        copies.sort_unstable();
        Ok(copies)
    }

    /// Shows `inspect` each run of each rank's shard, with its bytes.
    fn for_each_run(&self, executor: &mut dyn Executor, inspect: impl Fn(usize, ShardRun, &[u8]) + Sync) -> Result<()> {
        executor.visit(&|rank, device| {
            device.read(self.shards[rank].offset, self.shard_bytes(rank), &|at, chunk| {
                for (run, within_chunk) in self.runs_in_chunk(rank, at, chunk.len()) {
                    inspect(rank, run, &chunk[within_chunk]);
                }
            })
        })
    }
}
