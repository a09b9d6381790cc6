//! Lays the axes of a mesh onto devices.
//!
//! Positions of the mesh are listed with the busiest axis varying fastest, and machines take consecutive runs of that
//! list, so the busiest axis is the last to cross the network. Inside a machine, matching positions to devices is a
//! quadratic assignment problem, solved by branch and bound: exactly for eight devices, and within a budget beyond.

use crate::{DeviceLocation, RouteCost, Topology};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use tg_ir::ids::DeviceId;
use tg_ir::units::Bytes;

/// The search may take enough steps to try every order of this many devices.
const EXACT_DEVICES: usize = 8;
const EXACT_STEPS: usize = 120_000;

/// The size of the transfer by which routes are compared. Latency then decides only between equally wide ones.
const REFERENCE_TRANSFER: Bytes = Bytes(4 << 20);

/// The weight of the busiest axis. Weights are integers so that equal problems can be recognised by their hash.
const FULL_WEIGHT: f64 = 1e6;

/// An order must be better by this share to count, so that rounding does not prefer a later one that is no better.
const ROUNDING_MARGIN: f64 = 1e-9;

/// The devices of a row-major mesh (last axis fastest) whose axes carry `traffic`. The busiest axis gets the fastest
/// links, and consecutive ranks of a group are joined by real links where that is possible. If `devices` holds more
/// than the mesh needs, the fastest are taken, and among equals the best connected.
///
/// # Panics
///
/// If `devices` holds fewer than the mesh needs.
pub fn assign_devices(
    topology: &Topology,
    devices: &[DeviceId],
    axis_sizes: &[usize],
    traffic: &[Bytes],
) -> Vec<DeviceId> {
    let mesh = TrafficMesh::new(axis_sizes, traffic);
    assert!(mesh.size <= devices.len(), "a mesh of {} cannot be placed on {} devices", mesh.size, devices.len());
    let mut assigned = vec![DeviceId(0); mesh.size];
    // Most machines of a cluster pose the same problem, which is solved once.
    let mut solutions = FxHashMap::default();
    let mut first_position = 0;
    for share in machine_shares(topology, devices, mesh.size) {
        let location = topology.locate(share.candidates[0]);
        let problem = AssignmentProblem {
            slots: share.candidates.iter().map(|&device| topology.locate(device).slot).collect(),
            required: share.required,
            traffic: mesh.traffic_among(first_position, share.taken),
        };
        let solution = solutions
            .entry((location.machine_type, problem))
            .or_insert_with_key(|(_, problem)| problem.solve(topology, location));
        for (position, &candidate) in (first_position..).zip(solution.iter()) {
            assigned[mesh.row_major_rank(position)] = share.candidates[candidate];
        }
        first_position += share.taken;
    }
    assigned
}

/// These slots of the machine of `location`, in the order of the best ring through them.
pub fn ring_order(topology: &Topology, location: DeviceLocation, slots: &[usize]) -> Vec<usize> {
    let mut traffic = TrafficMatrix::new();
    for position in 0..slots.len() {
        let is_last = position + 1 == slots.len();
        let is_neighbour = |earlier: usize| earlier + 1 == position || (is_last && earlier == 0);
        traffic.push((0..position).map(|earlier| u64::from(is_neighbour(earlier))).collect());
    }
    let problem = AssignmentProblem { slots: slots.to_vec(), required: 0, traffic };
    problem.solve(topology, location).into_iter().map(|candidate| slots[candidate]).collect()
}

/// For each position, its traffic with every earlier one.
type TrafficMatrix = Vec<Vec<u64>>;

/// A mesh whose positions are numbered with the busiest axis varying fastest.
struct TrafficMesh {
    size: usize,
    /// Busiest first. Axes of size one are left out.
    axes: Vec<TrafficAxis>,
}

struct TrafficAxis {
    size: usize,
    /// The distance between neighbours in row-major order.
    stride: usize,
    /// Its traffic as a share of the busiest axis's, out of [`FULL_WEIGHT`] and never zero.
    weight: u64,
}

impl TrafficAxis {
    /// The traffic between two coordinates. Half of an axis's goes around its rings, and half to all ranks of a group.
    fn traffic_between(&self, a: usize, b: usize) -> u64 {
        // In a ring of two, each is the other's neighbour on both sides.
        let adjacent_sides = u64::from((a + 1) % self.size == b) + u64::from((b + 1) % self.size == a);
        let to_every_peer = (2 * self.weight).div_ceil(self.size as u64 - 1);
        self.weight * adjacent_sides + to_every_peer
    }
}

impl TrafficMesh {
    fn new(sizes: &[usize], traffic: &[Bytes]) -> Self {
        let bytes = |axis: usize| traffic.get(axis).map_or(0, |bytes| bytes.0);
        // Among equally busy axes the last comes first, as in row-major order.
        let mut order: Vec<usize> = (0..sizes.len()).rev().filter(|&axis| sizes[axis] > 1).collect();
        order.sort_by_key(|&axis| Reverse(bytes(axis)));
        let busiest_bytes = order.first().map_or(1, |&axis| bytes(axis).max(1));
        let axes = order.into_iter().map(|axis| TrafficAxis {
            size: sizes[axis],
            stride: sizes[axis + 1..].iter().product(),
            weight: 1 + (FULL_WEIGHT * bytes(axis) as f64 / busiest_bytes as f64) as u64,
        });
        Self { size: sizes.iter().product(), axes: axes.collect() }
    }

    /// The coordinate of a position along each of `self.axes`.
    fn coordinates(&self, mut position: usize) -> impl Iterator<Item = usize> {
        self.axes.iter().map(move |axis| {
            let coordinate = position % axis.size;
            position /= axis.size;
            coordinate
        })
    }

    fn row_major_rank(&self, position: usize) -> usize {
        self.axes.iter().zip(self.coordinates(position)).map(|(axis, coordinate)| coordinate * axis.stride).sum()
    }

    /// Two positions talk only if they differ along exactly one axis.
    fn traffic_between(&self, a: usize, b: usize) -> u64 {
        let pairs = self.coordinates(a).zip(self.coordinates(b));
        let mut differing = self.axes.iter().zip(pairs).filter(|(_, (a, b))| a != b);
        match (differing.next(), differing.next()) {
            (Some((axis, (a, b))), None) => axis.traffic_between(a, b),
            _ => 0,
        }
    }

    /// The traffic among `count` positions from `first`.
    fn traffic_among(&self, first: usize, count: usize) -> TrafficMatrix {
        let mut matrix = Vec::new();
        for position in first..first + count {
            matrix.push((first..position).map(|earlier| self.traffic_between(position, earlier)).collect());
        }
        matrix
    }
}

/// What one machine gives to the mesh.
#[derive(Default)]
struct MachineShare {
    /// Fastest first.
    candidates: Vec<DeviceId>,
    /// How many of them the mesh takes.
    taken: usize,
    /// How many of the first must be among those, for being faster than the rest.
    required: usize,
}

/// Orders devices by their matmul rate, and then by their memory's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct DeviceSpeed {
    flops_per_s: u64,
    bytes_per_s: u64,
}

impl DeviceSpeed {
    fn of(topology: &Topology, device: DeviceId) -> Self {
        let speeds = &topology.device(device).speeds;
        Self { flops_per_s: speeds.tensor.unwrap_or(speeds.f32).0 as u64, bytes_per_s: speeds.memory.0 as u64 }
    }
}

/// The `needed` fastest devices, on as few machines as possible.
fn machine_shares(topology: &Topology, devices: &[DeviceId], needed: usize) -> Vec<MachineShare> {
    let mut fastest_first: Vec<_> = devices.iter().map(|&device| (DeviceSpeed::of(topology, device), device)).collect();
    fastest_first.sort_unstable_by_key(|&(speed, device)| (Reverse(speed), device));
    let Some(&(slowest_needed, _)) = fastest_first[..needed].last() else { return Vec::new() };

    // Every device that is faster than the slowest one needed must be used. Those that are as slow are optional.
    let mut by_machine: BTreeMap<usize, MachineShare> = BTreeMap::new();
    for &(speed, device) in fastest_first.iter().take_while(|(speed, _)| *speed >= slowest_needed) {
        let share = by_machine.entry(topology.locate(device).machine).or_default();
        share.candidates.push(device);
        if speed > slowest_needed {
            share.required += 1;
        }
    }

    // The optional ones come first from machines that are in use anyway, and then from the fullest.
    let mut shares: Vec<MachineShare> = by_machine.into_values().collect();
    shares.sort_by_key(|share| Reverse((share.required, share.candidates.len())));
    let mut unfilled = needed - shares.iter().map(|share| share.required).sum::<usize>();
    for share in &mut shares {
        share.taken = share.candidates.len().min(share.required + unfilled);
        unfilled -= share.taken - share.required;
    }
    shares.retain(|share| share.taken > 0);
    shares
}

/// The quadratic assignment problem of one machine.
#[derive(PartialEq, Eq, Hash)]
struct AssignmentProblem {
    /// The slots of the candidate devices.
    slots: Vec<usize>,
    /// How many of the first candidates must be used.
    required: usize,
    traffic: TrafficMatrix,
}

impl AssignmentProblem {
    /// For each position, the index of a candidate in the machine of `location`, so that heavy traffic gets fast routes.
    fn solve(&self, topology: &Topology, location: DeviceLocation) -> Vec<usize> {
        let mut distances: Vec<Vec<f64>> = Vec::new();
        for &slot in &self.slots {
            let from = DeviceLocation { slot, ..location };
            distances.push(self.slots.iter().map(|&to| distance(topology, from, to)).collect());
        }
        let in_order = (0..self.traffic.len()).collect();
        let mut below_diagonal = distances.iter().enumerate().flat_map(|(index, row)| &row[..index]);
        let shortest = below_diagonal.clone().copied().fold(f64::INFINITY, f64::min);
        if below_diagonal.all(|&distance| distance == shortest) {
            return in_order;
        }

        // Counting only the excess over the best route makes the cost so far a tight bound.
        for distance in distances.iter_mut().flatten() {
            *distance -= shortest;
        }
        let mut search = AssignmentSearch {
            problem: self,
            excess_distances: distances,
            chosen: Vec::new(),
            best: in_order,
            best_cost: f64::INFINITY,
            steps_left: EXACT_STEPS * EXACT_DEVICES / self.slots.len().max(EXACT_DEVICES),
        };
        search.extend(0.0);
        search.best
    }
}

/// The time of a transfer between two devices of a machine. It is squared, so that one slow link costs more than several
/// middling ones: a collective waits for its slowest.
fn distance(topology: &Topology, from: DeviceLocation, to: usize) -> f64 {
    let machine = topology.machine(from.machine);
    let path = RouteCost::over(topology.hops_inside(from, to).iter().map(|&hop| machine.link(hop)));
    (path.latency + REFERENCE_TRANSFER / path.sustained).0.powi(2)
}

struct AssignmentSearch<'a> {
    problem: &'a AssignmentProblem,
    excess_distances: Vec<Vec<f64>>,
    /// The candidate at each position so far.
    chosen: Vec<usize>,
    best: Vec<usize>,
    best_cost: f64,
    steps_left: usize,
}

impl AssignmentSearch<'_> {
    /// Tries the candidates for the next position, cheapest first. `cost` is that of the positions so far.
    fn extend(&mut self, cost: f64) {
        let AssignmentProblem { slots, required, traffic } = self.problem;
        let positions_left = traffic.len() - self.chosen.len();
        if positions_left == 0 {
            self.best.clone_from(&self.chosen);
            self.best_cost = cost;
            return;
        }
        // Once only enough positions are left for the required candidates, no other may be tried.
        let required_left = required - self.chosen.iter().filter(|&candidate| candidate < required).count();
        let eligible = if required_left == positions_left { *required } else { slots.len() };
        let unused = (0..eligible).filter(|candidate| !self.chosen.contains(candidate));
        let mut branches: Vec<_> = unused.map(|candidate| (cost + self.added_cost(candidate), candidate)).collect();
        branches.sort_by(|(a, _), (b, _)| a.total_cmp(b));
        for (cost, candidate) in branches {
            if cost >= self.best_cost * (1.0 - ROUNDING_MARGIN) || self.steps_left == 0 {
                return;
            }
            self.steps_left -= 1;
            self.chosen.push(candidate);
            self.extend(cost);
            self.chosen.pop();
        }
    }

    /// The cost of the next position's traffic with the earlier ones, if `candidate` takes it.
    fn added_cost(&self, candidate: usize) -> f64 {
        let traffic = &self.problem.traffic[self.chosen.len()];
        let distances = &self.excess_distances[candidate];
        traffic.iter().zip(&self.chosen).map(|(&weight, &earlier)| weight as f64 * distances[earlier]).sum()
    }
}
