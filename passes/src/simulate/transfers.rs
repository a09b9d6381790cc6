//! Matches the sends of the played ranks with their receives.
//!
//! Equal sends to peers that have one stand-in become one bundle. It leaves by its sender's links and arrives by the
//! stand-in's, as the mirror image of what that rank receives from the sender's likes.

use super::patterns::{Pattern, Patterns, Side};
use super::sharing::Links;
use super::symmetry::Symmetry;
use crate::cost::memory_time;
use rustc_hash::FxHashMap;
use tg_ir::plan::Plan;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::{Channel, Path, Topology};

/// A line of a played rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Site {
    pub rank: usize,
    pub instruction: usize,
}

/// Equal transfers that start together and end together.
pub(super) struct Bundle {
    /// The size of each.
    pub bytes: Bytes,
    /// The channels that they cross, as numbered by [`Links`], with how many cross each.
    pub crossings: Vec<(usize, f64)>,
    pub path: Path,
    /// One of the receivers, and how many earlier sends of the exchange go to it.
    witness: (usize, usize),
}

/// One use of a bundle.
pub(super) struct Flow {
    pub bundle: usize,
    pub sender: Site,
    /// None if no receive matches.
    pub receiver: Option<Site>,
}

#[derive(Default)]
pub(super) struct Transfers {
    pub bundles: Vec<Bundle>,
    pub flows: Vec<Flow>,
    /// Each exchange, with the time that it takes before its transfers are posted.
    pub exchanges: Vec<(Site, Seconds)>,
}

pub(super) struct Matcher<'a> {
    pub plan: &'a Plan,
    pub topology: &'a Topology,
    pub patterns: &'a Patterns<'a>,
    pub symmetry: &'a Symmetry,
}

impl Matcher<'_> {
    /// Adds the exchanges of `rank`, and the flows that it sends.
    pub fn add(&self, rank: usize, links: &mut Links, transfers: &mut Transfers) {
        let mut resolved = FxHashMap::default();
        let mut pairs = FxHashMap::default();
        for &(instruction, number) in &self.patterns.exchanges[self.plan.ranks[rank].program] {
            let (bundles, overhead) = resolved.entry(number).or_insert_with(|| {
                let (first, pattern) = (transfers.bundles.len(), &self.patterns.distinct[number]);
                transfers.bundles.extend(self.bundles(rank, pattern, links));
                (first..transfers.bundles.len(), self.overhead(rank, pattern))
            });
            let sender = Site { rank, instruction };
            transfers.exchanges.push((sender, *overhead));
            for bundle in bundles.clone() {
                let (peer, earlier) = transfers.bundles[bundle].witness;
                let (sends, receives) = pairs.entry(peer).or_insert_with(|| {
                    (self.sequence(rank, peer, |p| &p.sends), self.sequence(peer, rank, |p| &p.receives))
                });
                let matching = receives.get(sends.partition_point(|&send| send < instruction) + earlier);
                let receiver = matching.map(|&instruction| Site { rank: self.symmetry.stand_in[peer], instruction });
                transfers.flows.push(Flow { bundle, sender, receiver });
            }
        }
    }

    /// The instruction of each transfer that `rank` has with `other` on one side of its exchanges, in order.
    fn sequence(&self, rank: usize, other: usize, side: for<'p> fn(&'p Pattern) -> &'p Side) -> Vec<usize> {
        let mut counts = vec![None; self.patterns.distinct.len()];
        let repeated = |&(instruction, number): &(usize, usize)| {
            let pattern = &self.patterns.distinct[number];
            let count = || side(pattern).count(&self.plan.mesh, pattern.axes, rank, other);
            std::iter::repeat_n(instruction, *counts[number].get_or_insert_with(count))
        };
        self.patterns.exchanges[self.plan.ranks[rank].program].iter().flat_map(repeated).collect()
    }

    /// The launch, the handling of each message, and the copies that the device makes to itself.
    fn overhead(&self, rank: usize, pattern: &Pattern) -> Seconds {
        let (mesh, device) = (&self.plan.mesh, self.topology.device(self.plan.mesh.devices[rank]));
        let own = pattern.sends.transfers.iter().filter(|(peer, _)| peer.rank(mesh, rank, pattern.axes) == rank);
        let messages = pattern.sends.transfers.len().max(pattern.receives.transfers.len()) - own.clone().count();
        device.fitted.exchange_launch
            + device.fitted.message_overhead * messages as f64
            + own.map(|(_, bytes)| memory_time(device, 2.0 * bytes.0 as f64)).sum()
    }

    fn bundles(&self, rank: usize, pattern: &Pattern, links: &mut Links) -> Vec<Bundle> {
        let (mesh, topology, symmetry) = (&self.plan.mesh, self.topology, self.symmetry);
        let locate = |rank: usize| topology.locate(mesh.devices[rank]);
        let here = locate(rank);
        let mut sent: FxHashMap<usize, usize> = FxHashMap::default();
        let mut counted = FxHashMap::default();
        for &(peer, bytes) in &pattern.sends.transfers {
            let peer = peer.rank(mesh, rank, pattern.axes);
            let earlier = *sent.entry(peer).and_modify(|count| *count += 1).or_default();
            if peer != rank {
                let key = (symmetry.stand_in[peer], locate(peer).machine == here.machine, bytes, earlier);
                counted.entry(key).or_insert((peer, 0.0)).1 += 1.0;
            }
        }
        let bundle = |((stand_in, _, bytes, earlier), (peer, count))| {
            let (from, to) = (mesh.devices[rank], mesh.devices[peer]);
            let arriving = count * symmetry.alike[rank] as f64 / symmetry.alike[stand_in] as f64;
            let crossings = topology.route(from, to).map(|channel| {
                if channel.machine == here.machine {
                    (links.number(topology, channel), count)
                } else {
                    (links.number(topology, Channel { machine: locate(stand_in).machine, ..channel }), arriving)
                }
            });
            Bundle { bytes, crossings: crossings.collect(), path: topology.path(from, to), witness: (peer, earlier) }
        };
        counted.into_iter().map(bundle).collect()
    }
}
