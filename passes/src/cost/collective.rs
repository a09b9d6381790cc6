//! The time of a collective under each algorithm.
//!
//! Each is a launch, the latencies of the steps that depend on one another, and the bytes on the busiest link. The
//! counts follow Thakur, Rabenseifner and Gropp, "Optimization of Collective Communication Operations in MPICH" (2005).

use super::Fabric;
use super::kernel::memory_time;
use super::load::Limit;
use std::fmt;
use tg_ir::plan::LibraryOp as Collective;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::Processor;

/// A way to carry out a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// Every member sends straight to every other. An all-reduce is a reduce-scatter and then an all-gather.
    Direct,
    /// Pieces travel around as many rings as the links allow.
    Ring,
    /// A chain inside each machine and a double binary tree between machines.
    Tree,
    /// The NVSwitches sum inside each machine, with a double binary tree between machines.
    Switch,
}

impl Algorithm {
    pub const ALL: [Self; 4] = [Self::Direct, Self::Ring, Self::Tree, Self::Switch];
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Ring => "ring",
            Self::Tree => "tree",
            Self::Switch => "switch",
        })
    }
}

impl Fabric {
    /// The time of `collective` under `algorithm`, if that algorithm can do it on these links. The size is counted as
    /// nccl-tests does: the larger of one member's input and output.
    pub fn collective_time(&self, collective: Collective, algorithm: Algorithm, bytes: Bytes) -> Option<Seconds> {
        let Some(device) = &self.device else { return (algorithm == Algorithm::Direct).then_some(Seconds(0.0)) };
        let (limits, bytes) = (&self.limits, bytes.0 as f64);
        let [size, machines, neighbours] = [self.size, self.machines, self.neighbours].map(|count| count as f64);
        let passes = if collective == Collective::AllReduce { 2.0 } else { 1.0 };
        let sent = bytes * (size - 1.0) / size;
        // A member's own piece crosses no link, but it is read and written.
        let own_piece = memory_time(device, 2.0 * bytes / size);

        // In a double binary tree a machine sends its data up once and down once; with two machines, half each way.
        let across = limits.exits.times(if self.machines > 2 { 2.0 } else { 1.0 });
        // Data passes up every level of the tree and down again, and each is one more stage of the pipeline to fill.
        let levels = 2.0 * machines.log2().ceil();
        let through_tree = |inside: Limit| {
            let ramp = (inside.ramp + across.ramp) * levels.max(1.0);
            across.latency * levels + Limit { ramp, ..inside.worst(across) }.time(bytes)
        };
        let moving = match (algorithm, collective) {
            (Algorithm::Direct, _) => {
                let exchanges = self.exchange_time(Bytes(sent as u64), self.size - 1) * passes;
                let sums = matches!(collective, Collective::AllReduce | Collective::ReduceScatter);
                let local =
                    if sums { device.fitted.launch + memory_time(device, bytes + bytes / size) } else { own_piece };
                return Some(exchanges + local);
            }
            (Algorithm::Ring, Collective::AllReduce | Collective::AllGather | Collective::ReduceScatter) => {
                let crossings = if self.machines > 1 { machines.min(size - 1.0) } else { 0.0 };
                let lap = limits.rings.latency * (size - 1.0 - crossings) + limits.exits.latency * crossings;
                let copy = if collective == Collective::AllReduce { Seconds(0.0) } else { own_piece };
                lap * passes + limits.rings.worst(limits.exits).time(sent * passes) + copy
            }
            (Algorithm::Tree, Collective::AllReduce) if self.machines > 1 => {
                let chain = limits.rings.latency * (2.0 * (neighbours - 1.0));
                chain + through_tree(limits.rings.times(2.0))
            }
            (Algorithm::Switch, Collective::AllReduce)
                if self.neighbours > 2 && limits.reducing.per_byte.is_finite() =>
            {
                // A member sends all its data to be summed, then its piece of the sum to be copied to all. It waits for
                // every neighbour before each.
                let inside = limits.reducing.times(1.0 + 1.0 / neighbours);
                inside.latency * (2.0 * neighbours) + through_tree(inside)
            }
            _ => return None,
        };
        Some(device.fitted.exchange_launch + moving)
    }

    /// The algorithm that the devices' own library would choose, and its time. That is the fastest of NCCL's on GPUs,
    /// where only an all-to-all is direct. CPU devices exchange directly.
    pub fn library_time(&self, collective: Collective, bytes: Bytes) -> (Algorithm, Seconds) {
        let timed = |algorithm| Some((algorithm, self.collective_time(collective, algorithm, bytes)?));
        let nccl = self.device.as_ref().is_some_and(|device| matches!(device.processor, Processor::Cuda { .. }));
        let offered = [Algorithm::Ring, Algorithm::Tree, Algorithm::Switch].into_iter().filter(|_| nccl);
        let fastest = offered.filter_map(timed).min_by(|a, b| a.1.0.total_cmp(&b.1.0));
        fastest.or_else(|| timed(Algorithm::Direct)).unwrap_or((Algorithm::Direct, Seconds(0.0)))
    }
}
