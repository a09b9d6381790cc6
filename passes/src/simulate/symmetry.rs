//! Finds the machines that are bound to behave alike, by colour refinement.
//!
//! A rank's first colour is its program and its place in its kind of machine. Each round mixes in the colours of the
//! ranks that share its machine and of those that it exchanges with, until no class splits any further.

use super::patterns::Patterns;
use rustc_hash::{FxHashMap, FxHashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use tg_ir::ids::AxisId;
use tg_ir::plan::{Peer, Plan};
use tg_topology::{DeviceLocation, Topology};

/// Classes that are still splitting after this many rounds are heading for one machine each, as along a chain of halos.
const MOST_ROUNDS: usize = 32;

pub(super) struct Symmetry {
    /// For each rank, the one that is played in its stead. All ranks of a machine have theirs in one machine.
    pub stand_in: Vec<usize>,
    /// For each rank, how many it is played for.
    pub alike: Vec<usize>,
}

impl Symmetry {
    /// Every rank stands for itself.
    pub fn none(ranks: usize) -> Self {
        Self { stand_in: (0..ranks).collect(), alike: vec![1; ranks] }
    }

    pub fn find(plan: &Plan, topology: &Topology, lists: &[Patterns]) -> Self {
        let places: Vec<DeviceLocation> = plan.mesh.devices.iter().map(|&device| topology.locate(device)).collect();
        if places.iter().all(|place| place.machine == places[0].machine) {
            return Self::none(places.len());
        }
        let ties = Ties::new(plan, lists, &places);
        let first = places.iter().zip(&plan.ranks).map(|(at, member)| digest((at.design, at.slot, member.program)));
        let mut colours: Vec<u64> = first.collect();
        let mut classes = 0;
        for _ in 0..MOST_ROUNDS {
            colours = ties.refine(&colours);
            let count = colours.iter().collect::<FxHashSet<_>>().len();
            if std::mem::replace(&mut classes, count) == count {
                return Self::of(&colours, &places);
            }
        }
        Self::none(places.len())
    }

    /// Plays, for each colour, its rank in the first machine that has one.
    fn of(colours: &[u64], places: &[DeviceLocation]) -> Self {
        let mut first = FxHashMap::default();
        for (rank, colour) in colours.iter().enumerate() {
            let best: &mut usize = first.entry(colour).or_insert(rank);
            if places[rank].machine < places[*best].machine {
                *best = rank;
            }
        }
        let stand_in: Vec<usize> = colours.iter().map(|colour| first[colour]).collect();
        let mut alike = vec![0; colours.len()];
        stand_in.iter().for_each(|&rank| alike[rank] += 1);
        Self { stand_in, alike }
    }
}

/// Whom each rank's timing depends on.
struct Ties<'a> {
    plan: &'a Plan,
    places: &'a [DeviceLocation],
    /// Ways of dividing the ranks into sets that affect all their members alike: for each rank, its set's number.
    divisions: Vec<Vec<usize>>,
    /// For each program, the peers of exchanges that do not involve a whole group.
    singled_out: Vec<FxHashSet<(&'a [AxisId], Peer)>>,
}

impl<'a> Ties<'a> {
    fn new(plan: &'a Plan, lists: &[Patterns<'a>], places: &'a [DeviceLocation]) -> Self {
        let mut divisions = vec![numbered(places.iter().map(|at| at.machine))];
        let exchanging = lists.iter().flat_map(|list| &list.distinct).map(|pattern| pattern.axes);
        let meeting = lists.iter().flat_map(|list| list.meetings.iter().flatten()).map(|meeting| meeting.1);
        for axes in exchanging.chain(meeting).collect::<FxHashSet<_>>() {
            let groups = numbered((0..places.len()).map(|rank| plan.mesh.peer(rank, axes, 0)));
            divisions.push(numbered(groups.iter().zip(places).map(|(group, at)| (group, at.machine))));
            divisions.push(groups);
        }
        let singled_out = (0..plan.programs.len()).map(|program| {
            let mut peers = FxHashSet::default();
            let used = lists.iter().flat_map(|list| {
                let numbers: FxHashSet<usize> = list.exchanges[program].iter().map(|(_, number)| *number).collect();
                numbers.into_iter().map(|number| &list.distinct[number])
            });
            for pattern in used {
                for side in [&pattern.sends, &pattern.receives] {
                    if side.counts.len() + 1 < plan.mesh.group_size(pattern.axes) {
                        peers.extend(side.counts.keys().map(|&peer| (pattern.axes, peer)));
                    }
                }
            }
            peers
        });
        Self { plan, places, divisions, singled_out: singled_out.collect() }
    }

    fn refine(&self, colours: &[u64]) -> Vec<u64> {
        let mut next = colours.to_vec();
        for sets in &self.divisions {
            let mut sums = vec![0u64; colours.len()];
            sets.iter().zip(colours).for_each(|(&set, &colour)| sums[set] = sums[set].wrapping_add(colour));
            next.iter_mut().zip(sets).for_each(|(colour, &set)| *colour = digest((*colour, sums[set])));
        }
        for (rank, colour) in next.iter_mut().enumerate() {
            for (axes, peer) in &self.singled_out[self.plan.ranks[rank].program] {
                let peer = peer.rank(&self.plan.mesh, rank, axes);
                *colour = digest((*colour, colours[peer], self.places[peer].machine == self.places[rank].machine));
            }
        }
        next
    }
}

/// Numbers the distinct keys from zero.
fn numbered<K: Hash + Eq>(keys: impl Iterator<Item = K>) -> Vec<usize> {
    let mut numbers = FxHashMap::default();
    let number = |key| {
        let unused = numbers.len();
        *numbers.entry(key).or_insert(unused)
    };
    keys.map(number).collect()
}

/// A hash that mixes well enough for sums of hashes to tell multisets apart.
fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
