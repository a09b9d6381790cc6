//! Finds the machines that are bound to behave alike, by colour refinement.
//!
//! A rank's first colour is its program and its slot in its kind of machine. Each round mixes in the colours of the
//! ranks that share its machine and of those that it exchanges with, until no class splits any further.

use super::patterns::ListPatterns;
use rustc_hash::{FxHashMap, FxHashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use tg_ir::ids::AxisId;
use tg_ir::plan::{Peer, Plan};
use tg_topology::{DeviceLocation, Topology};

/// Classes that are still splitting after this many rounds are heading for one machine each, as along a chain of halos.
const MAX_ROUNDS: usize = 32;

/// The classes of ranks that behave alike. One rank of each is simulated.
pub(super) struct Symmetry {
    /// For each rank, the one that is simulated in its stead. All ranks of a machine have theirs in one machine.
    pub representative: Vec<usize>,
    /// For each rank, how many it represents; zero if it is not simulated.
    pub class_size: Vec<usize>,
}

impl Symmetry {
    /// Every rank represents itself.
    pub fn none(ranks: usize) -> Self {
        Self { representative: (0..ranks).collect(), class_size: vec![1; ranks] }
    }

    pub fn find(plan: &Plan, topology: &Topology, lists: &[ListPatterns]) -> Self {
        let locations: Vec<DeviceLocation> = plan.mesh.devices.iter().map(|&device| topology.locate(device)).collect();
        if locations.iter().all(|location| location.machine == locations[0].machine) {
            return Self::none(locations.len());
        }
        let dependencies = RankDependencies::new(plan, lists, &locations);
        let mut colours = Vec::with_capacity(locations.len());
        for (location, rank) in locations.iter().zip(&plan.ranks) {
            colours.push(digest((location.machine_type, location.slot, rank.program)));
        }
        let mut previous_classes = 0;
        for _ in 0..MAX_ROUNDS {
            colours = dependencies.refine(&colours);
            let classes = colours.iter().collect::<FxHashSet<_>>().len();
            if classes == previous_classes {
                return Self::from_colours(&colours, &locations);
            }
            previous_classes = classes;
        }
        tracing::debug!(rounds = MAX_ROUNDS, "every rank is simulated, since their classes are still splitting");
        Self::none(locations.len())
    }

    /// Represents each colour by its rank in the first machine that has one.
    fn from_colours(colours: &[u64], locations: &[DeviceLocation]) -> Self {
        let mut rank_by_colour: FxHashMap<u64, usize> = FxHashMap::default();
        for (rank, &colour) in colours.iter().enumerate() {
            let best = rank_by_colour.entry(colour).or_insert(rank);
            if locations[rank].machine < locations[*best].machine {
                *best = rank;
            }
        }
        let representative: Vec<usize> = colours.iter().map(|colour| rank_by_colour[colour]).collect();
        let mut class_size = vec![0; colours.len()];
        for &rank in &representative {
            class_size[rank] += 1;
        }
        Self { representative, class_size }
    }
}

/// Whom each rank's timing depends on.
struct RankDependencies<'a> {
    plan: &'a Plan,
    locations: &'a [DeviceLocation],
    /// Ways of dividing the ranks into sets that affect all their ranks alike: the machines, the groups that
    /// communicate, and the part of a group in one machine. Each gives, for each rank, the number of its set.
    partitions: Vec<Vec<usize>>,
    /// For each program, the peers of exchanges that do not involve a whole group, with the axes of that group.
    point_to_point_peers: Vec<FxHashSet<(&'a [AxisId], Peer)>>,
}

impl<'a> RankDependencies<'a> {
    fn new(plan: &'a Plan, lists: &[ListPatterns<'a>], locations: &'a [DeviceLocation]) -> Self {
        let exchange_axes = lists.iter().flat_map(|list| &list.distinct).map(|pattern| pattern.axes);
        let programs = lists.iter().flat_map(|list| &list.programs);
        let call_axes = programs.flat_map(|program| &program.group_calls).map(|call| call.axes);
        let all_axes: FxHashSet<&[AxisId]> = exchange_axes.chain(call_axes).collect();

        let mut partitions = vec![number_distinct(locations.iter().map(|location| location.machine))];
        for axes in all_axes {
            let groups = number_distinct((0..locations.len()).map(|rank| plan.mesh.peer(rank, axes, 0)));
            let local_groups = groups.iter().zip(locations).map(|(group, location)| (group, location.machine));
            partitions.push(number_distinct(local_groups));
            partitions.push(groups);
        }
        let point_to_point_peers =
            (0..plan.programs.len()).map(|program| point_to_point_peers(plan, lists, program)).collect();
        Self { plan, locations, partitions, point_to_point_peers }
    }

    /// One round of colour refinement.
    fn refine(&self, colours: &[u64]) -> Vec<u64> {
        let mut refined = colours.to_vec();
        for sets in &self.partitions {
            // The sum of a set's colours stands for their multiset.
            let mut sums = vec![0u64; colours.len()];
            for (&set, &colour) in sets.iter().zip(colours) {
                sums[set] = sums[set].wrapping_add(colour);
            }
            for (colour, &set) in refined.iter_mut().zip(sets) {
                *colour = digest((*colour, sums[set]));
            }
        }
        for (rank, colour) in refined.iter_mut().enumerate() {
            for (axes, peer) in &self.point_to_point_peers[self.plan.ranks[rank].program] {
                let peer = peer.rank(&self.plan.mesh, rank, axes);
                let is_local = self.locations[peer].machine == self.locations[rank].machine;
                *colour = digest((*colour, colours[peer], is_local));
            }
        }
        refined
    }
}

fn point_to_point_peers<'a>(
    plan: &Plan,
    lists: &[ListPatterns<'a>],
    program: usize,
) -> FxHashSet<(&'a [AxisId], Peer)> {
    let mut peers = FxHashSet::default();
    for list in lists {
        let used: FxHashSet<usize> = list.programs[program].exchanges.iter().map(|exchange| exchange.pattern).collect();
        for number in used {
            let pattern = &list.distinct[number];
            for transfers in [&pattern.sends, &pattern.receives] {
                let involves_whole_group = transfers.count_by_peer.len() + 1 >= plan.mesh.group_size(pattern.axes);
                if !involves_whole_group {
                    peers.extend(transfers.count_by_peer.keys().map(|&peer| (pattern.axes, peer)));
                }
            }
        }
    }
    peers
}

/// Replaces each key by a number, counting the distinct keys from zero.
fn number_distinct<K: Hash + Eq>(keys: impl Iterator<Item = K>) -> Vec<usize> {
    let mut numbers = FxHashMap::default();
    keys.map(|key| {
        let unused = numbers.len();
        *numbers.entry(key).or_insert(unused)
    })
    .collect()
}

/// A hash that mixes well enough for sums of hashes to tell multisets apart.
fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
