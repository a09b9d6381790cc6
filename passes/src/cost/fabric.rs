//! A summary of the links among groups of devices that communicate at the same time.
//!
//! The network does not block, so every link belongs to one machine, and the load on it depends only on which of that
//! machine's devices belong together. Machines in which that is the same are visited once.

use super::load::{Limit, Load};
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use tg_ir::ids::{AxisId, DeviceId};
use tg_ir::layout::Mesh;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::assignment::ring_order;
use tg_topology::{Device, DeviceLocation, Link, LinkKind, Topology};

/// What the links offer to disjoint groups of equal size that all communicate at once.
#[derive(Clone, Debug, Default)]
pub struct Fabric {
    /// The members of a group.
    pub(super) size: usize,
    /// The most machines that a group spans.
    pub(super) machines: usize,
    /// The most members of a group in one machine.
    pub(super) neighbours: usize,
    /// The member with the slowest memory, whose overheads are taken for everyone's.
    pub(super) device: Option<Device>,
    pub(super) limits: Limits,
}

/// What limits each pattern of traffic.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Limits {
    /// Every member sends equally to all the others.
    pub spread: Limit,
    /// Every member sends to the next, in the order given.
    pub shift: Limit,
    /// The members in each machine pass data around the best rings through them.
    pub rings: Limit,
    /// The members in each machine share out one byte, and send it to another machine.
    pub exits: Limit,
    /// The members in each machine send to a switch that sums. Infinitely slow where there is none.
    pub reducing: Limit,
}

/// The members of one group in one machine.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Party {
    /// For each member, its slot and that of the next member of the group, unless that is in another machine.
    members: Vec<(usize, Option<usize>)>,
}

impl Fabric {
    pub fn new(topology: &Topology, groups: &[Vec<DeviceId>]) -> Self {
        let mut fabric = Self { size: groups.first().map_or(0, Vec::len), ..Self::default() };
        if fabric.size < 2 {
            return fabric;
        }
        // For each machine: one of its devices, the last group seen there, and its parties.
        let mut machines: BTreeMap<usize, (DeviceId, usize, Vec<Party>)> = BTreeMap::new();
        for (index, group) in groups.iter().enumerate() {
            let mut spanned = 0;
            for (&member, &next) in group.iter().zip(group.iter().cycle().skip(1)) {
                let (at, next) = (topology.locate(member), topology.locate(next));
                let (_, last, parties) = machines.entry(at.machine).or_insert((member, usize::MAX, Vec::new()));
                if std::mem::replace(last, index) != index {
                    parties.push(Party::default());
                    spanned += 1;
                }
                if let Some(party) = parties.last_mut() {
                    party.members.push((at.slot, (next.machine == at.machine).then_some(next.slot)));
                }
            }
            fabric.machines = fabric.machines.max(spanned);
        }
        let mut seen = FxHashSet::default();
        for (device, _, parties) in machines.values() {
            let at = topology.locate(*device);
            if seen.insert((at.design, parties)) {
                fabric.visit(topology, at, parties);
            }
        }
        fabric
    }

    /// Of all the groups of a mesh along `axes`.
    pub fn along(topology: &Topology, mesh: &Mesh, axes: &[AxisId]) -> Self {
        let devices = |ranks: Vec<usize>| ranks.into_iter().map(|rank| mesh.devices[rank]).collect();
        Self::new(topology, &mesh.groups(axes).into_iter().map(devices).collect::<Vec<_>>())
    }

    /// Takes the machine that holds `any` into account.
    fn visit(&mut self, topology: &Topology, any: DeviceLocation, parties: &[Party]) {
        let machine = topology.machine(any.machine);
        let at = |slot| DeviceLocation { slot, ..any };
        let [mut spread, mut shift, mut rings, mut exits] = [(); 4].map(|()| Load::new(topology, any.machine));
        let (limits, peers) = (&mut self.limits, (self.size - 1) as f64);
        for Party { members } in parties {
            let slots: Vec<usize> = members.iter().map(|(slot, _)| *slot).collect();
            let remote = self.size.saturating_sub(slots.len());
            self.neighbours = self.neighbours.max(slots.len());
            for &(slot, next) in members {
                let device = &machine.devices()[slot];
                if self.device.as_ref().is_none_or(|slowest| device.speeds.memory < slowest.speeds.memory) {
                    self.device = Some(device.clone());
                }
                slots.iter().for_each(|&peer| spread.inside(at(slot), peer, 1.0 / peers));
                match next {
                    Some(next) => shift.inside(at(slot), next, 1.0),
                    None => shift.outside(at(slot), 1.0),
                }
                if remote > 0 {
                    spread.outside(at(slot), remote as f64 / peers);
                    exits.outside(at(slot), 1.0 / slots.len() as f64);
                }
                limits.reducing = limits.reducing.worst(reducing_limit(topology, at(slot)));
            }
            let ring = ring_order(topology, any, &slots);
            let steps = || ring.iter().copied().zip(ring.iter().copied().cycle().skip(1));
            match meshed_limit(topology, any, &slots, steps()) {
                Some(limit) => limits.rings = limits.rings.worst(limit),
                None => steps().for_each(|(from, to)| rings.inside(at(from), to, 1.0)),
            }
        }
        limits.spread = limits.spread.worst(spread.limit());
        limits.shift = limits.shift.worst(shift.limit());
        limits.rings = limits.rings.worst(rings.limit());
        limits.exits = limits.exits.worst(exits.limit());
    }

    /// One grouped step in which each member sends `sent` bytes in all, spread over `peers` other members, and receives
    /// as much. With fewer peers than the group offers, they are taken to be its neighbours in the group's order.
    pub fn exchange_time(&self, sent: Bytes, peers: usize) -> Seconds {
        let Some(device) = self.device.as_ref().filter(|_| peers > 0) else { return Seconds(0.0) };
        let time = |limit: Limit| limit.latency + limit.time(sent.0 as f64);
        let breadth = if peers + 1 >= self.size { 1.0 } else { (peers - 1) as f64 / (self.size - 2) as f64 };
        device.fitted.exchange_launch
            + device.fitted.message_overhead * peers as f64
            + time(self.limits.spread) * breadth
            + time(self.limits.shift) * (1.0 - breadth)
    }
}

fn reducing_limit(topology: &Topology, at: DeviceLocation) -> Limit {
    let machine = topology.machine(at.machine);
    match machine.links_of(machine.device_part(at.slot)).find(|(_, link)| link.reduces) {
        Some((_, link)) => Limit {
            per_byte: 1.0 / (link.bandwidth.0 * Link::REDUCING_EFFICIENCY),
            ramp: link.ramp,
            latency: link.latency * 2.0,
        },
        None => Limit { per_byte: f64::INFINITY, ..Limit::default() },
    }
}

/// The limit on rings through `slots`, if one ring's `steps` are all direct NVLinks. Several rings then run side by
/// side, until the member with the fewest NVLinks to the others has none left.
fn meshed_limit(
    topology: &Topology,
    any: DeviceLocation,
    slots: &[usize],
    steps: impl Iterator<Item = (usize, usize)>,
) -> Option<Limit> {
    let direct = |from, to| match topology.hops_inside(DeviceLocation { slot: from, ..any }, to) {
        [hop] => Some(topology.machine(any.machine).link(*hop)).filter(|link| link.kind == LinkKind::NvLink),
        _ => None,
    };
    let limits = steps.map(|(from, to)| {
        let link = direct(from, to)?;
        let total: f64 = slots.iter().filter_map(|&peer| direct(from, peer)).map(|link| link.sustained().0).sum();
        Some(Limit { per_byte: 1.0 / total, ramp: link.ramp, latency: link.latency })
    });
    limits.into_iter().try_fold(Limit::default(), |worst, limit| Some(worst.worst(limit?)))
}
