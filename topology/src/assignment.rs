//! Lays the axes of a mesh onto devices.
//!
//! Positions of the mesh are listed with the busiest axis varying fastest, and machines take consecutive runs of that
//! list, so the busiest axis is the last to cross the network. Inside a machine, matching positions to devices is a
//! quadratic assignment problem, solved by branch and bound: exactly for eight devices, and within a budget beyond.

use crate::{DeviceLocation, Path, Topology};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use tg_ir::ids::DeviceId;
use tg_ir::units::Bytes;

/// Enough steps to try every order of eight devices.
const SEARCH_STEPS: usize = 120_000;

/// The size of the transfer by which routes are compared. Latency then decides only between equally wide ones.
const PROBE: Bytes = Bytes(4 << 20);

/// The devices of a row-major mesh (last axis fastest) whose axes carry `traffic`. The busiest axis gets the fastest
/// links, and consecutive members of a group are joined by real links where that is possible. If `devices` holds more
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
    let mesh = Mesh::new(axis_sizes, traffic);
    assert!(mesh.size <= devices.len(), "a mesh of {} cannot be placed on {} devices", mesh.size, devices.len());
    let mut placed = vec![DeviceId(0); mesh.size];
    let mut solved = FxHashMap::default();
    let mut start = 0;
    for offer in offers(topology, devices, mesh.size) {
        let any = topology.locate(offer.devices[0]);
        let slots: Vec<usize> = offer.devices.iter().map(|&device| topology.locate(device).slot).collect();
        let flows = mesh.flows(start, offer.taken);
        let order = solved
            .entry((any.design, slots, offer.required, flows))
            .or_insert_with_key(|(_, slots, required, flows)| assign(topology, any, slots, *required, flows));
        for (rank, &choice) in (start..).zip(order.iter()) {
            placed[mesh.position(rank)] = offer.devices[choice];
        }
        start += offer.taken;
    }
    placed
}

/// These slots of the machine that holds `any`, in the order of the best ring through them.
pub fn ring_order(topology: &Topology, any: DeviceLocation, slots: &[usize]) -> Vec<usize> {
    let last = slots.len().saturating_sub(1);
    let flow = |a: usize, b: usize| u64::from(a == b + 1 || (a, b) == (last, 0));
    let flows: Flows = (0..slots.len()).map(|a| (0..a).map(|b| flow(a, b)).collect()).collect();
    assign(topology, any, slots, 0, &flows).into_iter().map(|choice| slots[choice]).collect()
}

/// For each position, its traffic with every earlier one.
type Flows = Vec<Vec<u64>>;

/// A mesh whose positions are ranked with the busiest axis varying fastest.
struct Mesh {
    size: usize,
    /// Busiest first.
    axes: Vec<Axis>,
}

struct Axis {
    size: usize,
    /// The distance between neighbours in row-major order.
    stride: usize,
    /// Its traffic as a share of the busiest axis's, in millionths and never zero.
    weight: u64,
}

impl Mesh {
    fn new(sizes: &[usize], traffic: &[Bytes]) -> Self {
        let bytes = |axis: usize| traffic.get(axis).map_or(0, |bytes| bytes.0);
        let mut order: Vec<usize> = (0..sizes.len()).rev().filter(|&axis| sizes[axis] > 1).collect();
        order.sort_by_key(|&axis| Reverse(bytes(axis)));
        let most = order.first().map_or(1, |&axis| bytes(axis).max(1));
        let axes = order.into_iter().map(|axis| Axis {
            size: sizes[axis],
            stride: sizes[axis + 1..].iter().product(),
            weight: 1 + (1e6 * bytes(axis) as f64 / most as f64) as u64,
        });
        Self { size: sizes.iter().product(), axes: axes.collect() }
    }

    fn coordinates(&self, mut rank: usize) -> impl Iterator<Item = (&Axis, usize)> {
        self.axes.iter().map(move |axis| {
            let coordinate = rank % axis.size;
            rank /= axis.size;
            (axis, coordinate)
        })
    }

    fn position(&self, rank: usize) -> usize {
        self.coordinates(rank).map(|(axis, coordinate)| coordinate * axis.stride).sum()
    }

    /// The traffic among `count` ranks from `start`. Half of an axis's goes around its rings, and half to all members.
    fn flows(&self, start: usize, count: usize) -> Flows {
        let flow = |a, b| {
            let mut differing = self.coordinates(a).zip(self.coordinates(b)).filter(|(a, b)| a.1 != b.1);
            match (differing.next(), differing.next()) {
                (Some(((axis, a), (_, b))), None) => {
                    let sides = u64::from((a + 1) % axis.size == b) + u64::from((b + 1) % axis.size == a);
                    axis.weight * sides + (2 * axis.weight).div_ceil(axis.size as u64 - 1)
                }
                _ => 0,
            }
        };
        (start..start + count).map(|a| (start..a).map(|b| flow(a, b)).collect()).collect()
    }
}

/// What one machine gives to the mesh.
struct Offer {
    /// The candidates, fastest first.
    devices: Vec<DeviceId>,
    /// How many of them the mesh takes.
    taken: usize,
    /// How many of the first must be among those, for being faster than the rest.
    required: usize,
}

/// The `needed` fastest devices, on as few machines as possible.
fn offers(topology: &Topology, devices: &[DeviceId], needed: usize) -> Vec<Offer> {
    let speed = |device| {
        let speeds = &topology.device(device).speeds;
        (speeds.tensor.unwrap_or(speeds.f32).0 as u64, speeds.memory.0 as u64)
    };
    let mut ranked: Vec<_> = devices.iter().map(|&device| (Reverse(speed(device)), device)).collect();
    ranked.sort_unstable();
    let Some(&(slowest, _)) = ranked[..needed].last() else { return Vec::new() };
    let mut machines = BTreeMap::new();
    for &(speed, device) in ranked.iter().take_while(|(speed, _)| *speed <= slowest) {
        let empty = Offer { devices: Vec::new(), taken: 0, required: 0 };
        let offer = machines.entry(topology.locate(device).machine).or_insert(empty);
        offer.devices.push(device);
        offer.required += usize::from(speed < slowest);
    }
    let mut offers: Vec<Offer> = machines.into_values().collect();
    offers.sort_by_key(|offer| Reverse((offer.required, offer.devices.len())));
    let mut open = needed - offers.iter().map(|offer| offer.required).sum::<usize>();
    for offer in &mut offers {
        offer.taken = offer.devices.len().min(offer.required + open);
        open -= offer.taken - offer.required;
    }
    offers.retain(|offer| offer.taken > 0);
    offers
}

/// For each position of `flows`, an index into `slots`, such that heavy flows get fast routes and the first `required`
/// slots are all used.
fn assign(topology: &Topology, any: DeviceLocation, slots: &[usize], required: usize, flows: &Flows) -> Vec<usize> {
    let machine = topology.machine(any.machine);
    // Squared, so that one slow link costs more than several middling ones: a collective waits for its slowest.
    let distance = |from, to| {
        let hops = topology.hops_inside(DeviceLocation { slot: from, ..any }, to);
        let path = Path::over(hops.iter().map(|&hop| machine.link(hop)));
        (path.latency + PROBE / path.sustained).0.powi(2)
    };
    let distances: Vec<Vec<f64>> = slots.iter().map(|&a| slots.iter().map(|&b| distance(a, b)).collect()).collect();
    let apart = distances.iter().enumerate().flat_map(|(a, row)| &row[..a]);
    let nearest = apart.clone().copied().fold(f64::INFINITY, f64::min);
    let in_order = (0..flows.len()).collect();
    if apart.into_iter().all(|&distance| distance == nearest) {
        return in_order;
    }
    // Counting only the excess over the best route makes the cost so far a tight bound.
    let excess = distances.iter().map(|row| row.iter().map(|distance| distance - nearest).collect()).collect();
    let steps = SEARCH_STEPS * 8 / slots.len().max(8);
    let mut search = Search { flows, excess, required, chosen: Vec::new(), best: (f64::INFINITY, in_order), steps };
    search.extend(0.0);
    search.best.1
}

struct Search<'a> {
    flows: &'a Flows,
    excess: Vec<Vec<f64>>,
    required: usize,
    chosen: Vec<usize>,
    best: (f64, Vec<usize>),
    steps: usize,
}

impl Search<'_> {
    /// Tries the devices for the next position, cheapest first.
    fn extend(&mut self, cost: f64) {
        let Some(flows) = self.flows.get(self.chosen.len()) else {
            self.best = (cost, self.chosen.clone());
            return;
        };
        let missing = self.required - self.chosen.iter().filter(|&&choice| choice < self.required).count();
        let candidates =
            if missing == self.flows.len() - self.chosen.len() { self.required } else { self.excess.len() };
        let added = |choice: usize| -> f64 {
            flows.iter().zip(&self.chosen).map(|(&flow, &other)| flow as f64 * self.excess[choice][other]).sum()
        };
        let free = (0..candidates).filter(|choice| !self.chosen.contains(choice));
        let mut options: Vec<_> = free.map(|choice| (cost + added(choice), choice)).collect();
        options.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (cost, choice) in options {
            // The margin keeps rounding from preferring a later order that is really no better.
            if cost >= self.best.0 * (1.0 - 1e-9) || self.steps == 0 {
                return;
            }
            self.steps -= 1;
            self.chosen.push(choice);
            self.extend(cost);
            self.chosen.pop();
        }
    }
}
