//! How a tensor lies on the devices, and the moves between that and one whole tensor on the host.

use crate::device::{Device, Drain, Machine};
use crate::error::{Error, Result};
use crate::hosts::{Ownership, World};
use crate::pool::lock;
use crate::shard::{Run, ShardMap};
use crate::tensors::Reader;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::ptr::{NonNull, slice_from_raw_parts_mut};
use std::sync::{Arc, Mutex};
use tg_ir::layout::{IndexSet, Shard, even_piece};
use tg_ir::plan::{Plan, Port, Program};
use tg_ir::types::{Scalar, strides};

/// One device's copy of its shard.
struct Replica {
    offset: u64,
    map: Arc<ShardMap>,
    /// The elements that this device hands to the host. Devices with the same shard divide it between them.
    share: Range<u64>,
}

pub struct Replicas {
    element_bytes: u64,
    ranks: Vec<Replica>,
    /// Taken for each chunk if different shards overlap, so that no two threads write an element at once.
    overlap: Option<Mutex<()>>,
    /// Whether no element is on two devices.
    is_disjoint: bool,
}

/// The bytes of a whole tensor, which the threads of several devices fill in at once.
pub struct Destination(NonNull<[u8]>);

// SAFETY: it is only written through, by `Replicas::collect`, whose callers vouch for that.
unsafe impl Sync for Destination {}
// SAFETY: as above.
unsafe impl Send for Destination {}

impl Destination {
    pub fn new(bytes: &mut [u8]) -> Self {
        Self(bytes.into())
    }

    /// Bytes that will only be read.
    pub fn of_input(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

impl Replicas {
    pub fn new(plan: &Plan, port: &Port, offset: impl Fn(&Program) -> u64) -> Self {
        let mut holders: HashMap<Shard, Vec<usize>> = HashMap::new();
        for rank in 0..plan.ranks.len() {
            let nothing = || Shard(vec![IndexSet::full(0)]);
            holders.entry(port.shard(&plan.mesh, rank).unwrap_or_else(nothing)).or_default().push(rank);
        }
        let mut ranks = Vec::new();
        for (shard, holders) in &holders {
            let map = Arc::new(ShardMap::new(shard));
            ranks.extend(holders.iter().enumerate().map(|(number, &rank)| {
                let share = even_piece(&(0..map.elements()), holders.len(), number);
                (rank, Replica { offset: offset(plan.program(rank)), map: Arc::clone(&map), share })
            }));
        }
        ranks.sort_unstable_by_key(|(rank, _)| *rank);
        let overlap = holders.keys().map(Shard::elements).sum::<u64>() > port.ty.elements();
        let is_disjoint = ranks.iter().map(|own| own.1.map.elements()).sum::<u64>() == port.ty.elements();
        let ranks = ranks.into_iter().map(|(_, replica)| replica).collect();
        Self { element_bytes: port.ty.dtype.size(), ranks, overlap: overlap.then(Mutex::default), is_disjoint }
    }

    fn bytes(&self, first: u64, elements: u64) -> Range<usize> {
        (first * self.element_bytes) as usize..((first + elements) * self.element_bytes) as usize
    }

    /// The runs in a chunk that begins `at` bytes into a shard, each with its bytes within the chunk.
    fn runs(&self, rank: usize, at: u64, chunk_bytes: usize) -> impl Iterator<Item = (Run, Range<usize>)> {
        let first = at / self.element_bytes;
        let runs = self.ranks[rank].map.runs(first..first + chunk_bytes as u64 / self.element_bytes);
        runs.map(move |run| (run, self.bytes(run.packed - first, run.length)))
    }

    pub fn clear(&self, rank: usize, device: &mut dyn Device) -> Result<()> {
        device.clear(self.ranks[rank].offset, self.ranks[rank].map.elements() * self.element_bytes)
    }

    /// Gives a device its shard, reading nothing else of the tensor.
    pub fn feed(&self, rank: usize, device: &mut dyn Device, tensor: &Reader) -> Result<()> {
        let Replica { offset, map, .. } = &self.ranks[rank];
        device.write(*offset, map.elements() * self.element_bytes, &|at, chunk| {
            let mut span: Option<Range<u64>> = None;
            for (run, within) in self.runs(rank, at, chunk.len()) {
                tensor.read(run.whole, &mut chunk[within])?;
                span = Some(span.map_or(run.whole, |span| span.start)..run.whole + run.length);
            }
            tensor.release(span.unwrap_or_default());
            Ok(())
        })
    }

    /// Offers a device the part of `whole` that is its shard, if that lies in one piece; and tells whether it was taken.
    ///
    /// # Safety
    ///
    /// As for [`Device::lend`], except that several devices may be offered an output, since they get disjoint parts.
    pub unsafe fn lend(&self, rank: usize, device: &mut dyn Device, whole: &Destination, is_output: bool) -> bool {
        let Replica { offset, map, .. } = &self.ranks[rank];
        let Some(run) = map.runs(0..map.elements()).next().filter(|run| run.length == map.elements()) else {
            return false;
        };
        let within = self.bytes(run.whole, run.length);
        let start = whole.0.cast::<u8>().as_ptr().wrapping_add(within.start);
        let suits = within.end <= whole.0.len() && start.addr().is_multiple_of(self.element_bytes as usize);
        // SAFETY: the caller vouches for `whole`, and the part is inside it.
        suits
            && (self.is_disjoint || !is_output)
            && unsafe { device.lend(*offset, slice_from_raw_parts_mut(start, within.len())) }
    }

    /// Copies a device's share of the tensor to the host.
    ///
    /// # Safety
    ///
    /// The bytes that `whole` was made from must be alive, and in use by nothing but this function for other ranks.
    pub unsafe fn collect(&self, rank: usize, device: &mut dyn Device, whole: &Destination) -> Result<()> {
        if device.has_borrowed(self.ranks[rank].offset) {
            return Ok(());
        }
        // SAFETY: the caller vouches for `whole`.
        self.read_share(rank, device, &|at, chunk| unsafe { self.put(rank, at, chunk, whole) })
    }

    fn read_share(&self, rank: usize, device: &mut dyn Device, drain: &Drain) -> Result<()> {
        let Replica { offset, share, .. } = &self.ranks[rank];
        device.read(offset + share.start * self.element_bytes, (share.end - share.start) * self.element_bytes, drain)
    }

    /// Puts in its place a chunk that begins `at` bytes into a rank's share.
    ///
    /// # Safety
    ///
    /// As for [`Self::collect`].
    unsafe fn put(&self, rank: usize, at: u64, chunk: &[u8], whole: &Destination) {
        let _alone = self.overlap.as_ref().map(lock);
        for (run, within) in self.runs(rank, self.ranks[rank].share.start * self.element_bytes + at, chunk.len()) {
            let (from, to) = (&chunk[within], self.bytes(run.whole, run.length));
            assert!(to.end <= whole.0.len(), "a shard lies inside its tensor");
            // SAFETY: the range is in bounds, and either no other share has it or the lock is held.
            unsafe { whole.0.cast::<u8>().add(to.start).as_ptr().copy_from_nonoverlapping(from.as_ptr(), to.len()) };
        }
    }

    /// Brings the shares of the other processes to the leader, which has collected its own into `whole`.
    pub fn gather(
        &self,
        machine: &mut dyn Machine,
        world: &World,
        ownership: &Ownership,
        whole: &mut [u8],
    ) -> Result<()> {
        let shared = |rank: &usize| !self.ranks[*rank].share.is_empty();
        if world.leads() {
            let whole = Destination::new(whole);
            for rank in (0..self.ranks.len()).filter(shared).filter(|&rank| ownership.owners[rank].0 > 0) {
                let share = world.receive(ownership.owners[rank].0)?;
                // SAFETY: the bytes are borrowed for as long.
                unsafe { self.put(rank, 0, &share, &whole) };
            }
            return Ok(());
        }
        let room = |&rank: &usize| {
            (rank, Mutex::new(vec![0; self.bytes(0, self.ranks[rank].share.end - self.ranks[rank].share.start).end]))
        };
        let shares: BTreeMap<usize, Mutex<Vec<u8>>> = ownership.local.iter().map(room).collect();
        machine.visit(&|rank, device| {
            self.read_share(rank, device, &|at, chunk| {
                lock(&shares[&rank])[at as usize..][..chunk.len()].copy_from_slice(chunk)
            })
        })?;
        shares
            .iter()
            .filter(|(rank, _)| shared(rank))
            .try_for_each(|(_, share)| world.send(0, std::mem::take(&mut lock(share))))
    }

    /// Checks that every device's copy of every element has the bits that it has in `whole`.
    pub fn check(&self, machine: &mut dyn Machine, plan: &Plan, port: &Port, whole: &[u8]) -> Result<()> {
        if self.is_disjoint {
            return Ok(());
        }
        let size = self.element_bytes as usize;
        let first: Mutex<Option<u64>> = Mutex::default();
        self.scan(machine, |_, run, held| {
            let expected = &whole[self.bytes(run.whole, run.length)];
            if held != expected {
                let same = held.iter().zip(expected).take_while(|(a, b)| a == b).count();
                let (mut first, element) = (lock(&first), run.whole + (same / size) as u64);
                *first = Some(first.map_or(element, |first| first.min(element)));
            }
        })?;
        let Some(element) = *lock(&first) else { return Ok(()) };

        let copies = Mutex::new(Vec::new());
        self.scan(machine, |rank, run, held| {
            if (run.whole..run.whole + run.length).contains(&element) {
                lock(&copies).push((rank, held[self.bytes(element - run.whole, 1)].to_vec()));
            }
        })?;
        let mut copies = lock(&copies);
        copies.sort_unstable();
        let pair = [&copies[0], copies.iter().find(|copy| copy.1 != copies[0].1).unwrap_or(&copies[0])];
        let shape = &port.ty.shape;
        Err(Error::Replicas {
            name: port.name.clone(),
            index: strides(shape).iter().zip(shape).map(|(stride, size)| element / stride % size).collect(),
            devices: pair.map(|(rank, _)| plan.mesh.devices[*rank]),
            values: pair.map(|(_, bytes)| {
                let bits: String = bytes.iter().rev().map(|byte| format!("{byte:02x}")).collect();
                format!("{} (0x{bits})", Scalar::read(port.ty.dtype, bytes))
            }),
        })
    }

    /// Shows `inspect` each run of each rank's shard.
    fn scan(&self, machine: &mut dyn Machine, inspect: impl Fn(usize, Run, &[u8]) + Sync) -> Result<()> {
        machine.visit(&|rank, device| {
            let Replica { offset, map, .. } = &self.ranks[rank];
            device.read(*offset, map.elements() * self.element_bytes, &|at, chunk| {
                self.runs(rank, at, chunk.len()).for_each(|(run, within)| inspect(rank, run, &chunk[within]));
            })
        })
    }
}
