//! The time of a reshard: the collectives that it comes to, and the kernels that pack and unpack their buffers.
//!
//! The communicate pass selects each collective's algorithm by these same times.

use super::collective::LibraryAlgorithm;
use super::fabric::Fabric;
use super::op::streaming_time;
use super::roofline::launch_time;
use super::step::MAX_RING_STEPS;
use tg_ir::ids::AxisId;
use tg_ir::plan::LibraryOp;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::{Device, Processor};

/// On more devices the library is used wherever it can be, since a plan that lists every peer grows too large.
pub const MAX_LISTED_PEERS: usize = 64;
/// A more intricate algorithm replaces a plainer one only if it takes at most this fraction of the time.
pub const MAX_TIME_RATIO: f64 = 0.9;
/// Below this much extra traffic for a rank, a second step costs more in latency than it saves.
pub const BYTES_WORTH_A_STEP: Bytes = Bytes(64 << 10);
/// The same among GPUs, whose links carry more in the time of a launch.
const BYTES_WORTH_A_STEP_ON_GPUS: Bytes = Bytes(512 << 10);

/// A rank that keeps this share of its shard through a reshard does not copy it.
pub const MOST_OF_A_SHARD: f64 = 0.75;

/// Some axes of a mesh.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AxisSet(u64);

impl AxisSet {
    pub fn insert(&mut self, axis: AxisId) {
        self.0 |= 1 << axis.0;
    }

    pub fn contains(self, axis: AxisId) -> bool {
        self.0 >> axis.0 & 1 == 1
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn is_subset(self, other: Self) -> bool {
        self.0 & !other.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = AxisId> {
        let end = (u64::BITS - self.0.leading_zeros()) as usize;
        (0..end).map(AxisId::new).filter(move |&axis| self.contains(axis))
    }
}

impl FromIterator<AxisId> for AxisSet {
    fn from_iter<I: IntoIterator<Item = AxisId>>(axes: I) -> Self {
        Self(axes.into_iter().fold(0, |bits, axis| bits | 1 << axis.0))
    }
}

/// The links of a mesh.
pub trait MeshLinks {
    fn device_count(&self) -> usize;

    /// Those of the groups along `axes`.
    fn fabric(&mut self, axes: AxisSet) -> &Fabric;
}

/// A reshard between even shards, by what each axis does. The collectives run in the order of these fields.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TextbookReshard {
    /// Those of one device before the first collective.
    pub bytes: f64,
    pub reduce_scatter: AxisSet,
    pub all_reduce: AxisSet,
    pub all_to_all: AxisSet,
    pub all_gather: AxisSet,
}

impl TextbookReshard {
    /// Whether it only all-gathers or only reduce-scatters, along one axis that is short enough for ring attention.
    pub fn can_be_ring(&self, links: &mut impl MeshLinks) -> bool {
        let mut axes = self.all_gather.iter().chain(self.reduce_scatter.iter());
        let (Some(axis), None) = (axes.next(), axes.next()) else { return false };
        self.all_reduce.is_empty()
            && self.all_to_all.is_empty()
            && links.fabric(AxisSet::from_iter([axis])).group_size <= MAX_RING_STEPS
    }

    /// The time of its collectives.
    pub fn transfer_time(&self, links: &mut impl MeshLinks) -> Seconds {
        let devices = links.device_count();
        let steps = [
            (LibraryOp::ReduceScatter, self.reduce_scatter),
            (LibraryOp::AllReduce, self.all_reduce),
            (LibraryOp::AllToAll, self.all_to_all),
            (LibraryOp::AllGather, self.all_gather),
        ];
        let mut bytes = self.bytes;
        let mut time = Seconds(0.0);
        for (collective, axes) in steps.into_iter().filter(|(_, axes)| !axes.is_empty()) {
            let fabric = links.fabric(axes);
            if collective == LibraryOp::AllGather {
                bytes *= fabric.group_size as f64;
            }
            time += fabric.plain_collective_time(collective, Bytes(bytes as u64), devices);
            if collective == LibraryOp::ReduceScatter {
                bytes /= fabric.group_size as f64;
            }
        }
        time
    }
}

/// The time of a kernel that reads `bytes` and writes them in another order.
pub fn packing_time(device: &Device, bytes: f64) -> Seconds {
    launch_time(device) + streaming_time(device, 2.0 * bytes, 0.0)
}

/// Whether `replicas` ranks that each want the same `bytes` of a total of `partials` partial results should reduce a
/// slice each and then all-gather, instead of each fetching every partial result.
pub fn is_two_shot_reduction(bytes: Bytes, partials: usize, replicas: usize, worth_a_step: Bytes) -> bool {
    let partials = partials as f64;
    let replicas = replicas as f64;
    // What a rank receives, in multiples of the total's size.
    let one_shot_traffic = partials - 1.0;
    let two_shot_traffic = (partials - 1.0 + replicas - 1.0) / replicas;
    bytes.0 as f64 * (one_shot_traffic - two_shot_traffic) > worth_a_step.0 as f64
}

impl Fabric {
    fn is_among_gpus(&self) -> bool {
        matches!(self.slowest_device, Some(Device { processor: Processor::Cuda { .. }, .. }))
    }

    pub fn bytes_worth_a_step(&self) -> Bytes {
        if self.is_among_gpus() { BYTES_WORTH_A_STEP_ON_GPUS } else { BYTES_WORTH_A_STEP }
    }

    /// Whether an all-reduce of `bytes` is one exchange of whole buffers and one kernel.
    pub fn is_one_shot(&self, collective: LibraryOp, bytes: Bytes) -> bool {
        collective == LibraryOp::AllReduce
            && !is_two_shot_reduction(bytes, self.group_size, self.group_size, self.bytes_worth_a_step())
    }

    /// The time of a collective in which each rank fetches what it lacks straight from the owners.
    pub fn direct_collective_time(&self, collective: LibraryOp, bytes: Bytes) -> Seconds {
        match &self.slowest_device {
            Some(device) if self.is_one_shot(collective, bytes) => {
                let peers = self.group_size - 1;
                self.exchange_time(bytes * peers as u64, peers) + launch_time(device)
            }
            _ => self.collective_time(collective, LibraryAlgorithm::Direct, bytes).unwrap_or_default(),
        }
    }

    /// The time of a collective on even shards under the library or a direct exchange, whichever a mesh of so many
    /// `devices` would get.
    fn plain_collective_time(&self, collective: LibraryOp, bytes: Bytes, devices: usize) -> Seconds {
        if !self.is_among_gpus() {
            return self.direct_collective_time(collective, bytes);
        }
        let library = self.library_choice(collective, bytes).time;
        if devices > MAX_LISTED_PEERS {
            return library;
        }
        let direct = self.direct_collective_time(collective, bytes);
        if direct > library * MAX_TIME_RATIO { library } else { direct }
    }
}
