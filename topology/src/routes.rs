//! The links that a transfer crosses.
//!
//! Inside a machine a transfer takes the route with the least total time per byte. It is relayed by another device only
//! where there is no other way, because neither a peer copy nor shared memory does that by itself. Between machines it
//! leaves by its sender's NIC and arrives by its receiver's; devices share out the NICs that are equally near.

use super::{ComponentId, ComponentKind, DeviceLocation, Link, LinkKind, Machine, Topology};
use petgraph::graph::EdgeIndex;
use petgraph::visit::EdgeRef;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::OnceLock;
use tg_ir::ids::DeviceId;
use tg_ir::units::{Bandwidth, Seconds};

/// One direction of one link of a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Hop(u32);

impl Hop {
    pub fn reversed(self) -> Self {
        Self(self.0 ^ 1)
    }

    /// A number below twice the machine's count of links.
    pub fn index(self) -> usize {
        self.0 as usize
    }

    fn edge(self) -> EdgeIndex {
        EdgeIndex::new(self.index() / 2)
    }
}

/// One direction of one link of a topology: what transfers contend for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Channel {
    pub machine: usize,
    pub hop: Hop,
}

/// What a route offers a transfer that has it to itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Path {
    /// The datasheet rate of the narrowest link; infinite from a device to itself.
    pub bandwidth: Bandwidth,
    /// The rate of a long transfer.
    pub sustained: Bandwidth,
    pub latency: Seconds,
    /// The kind of the link that limits it; none from a device to itself.
    pub bottleneck: Option<LinkKind>,
    /// The [`Link::ramp`] of that link.
    pub ramp: Seconds,
}

impl Path {
    /// The path along these links.
    pub fn over<'a>(links: impl IntoIterator<Item = &'a Link>) -> Self {
        let (unlimited, instant) = (Bandwidth(f64::INFINITY), Seconds(0.0));
        let mut path =
            Self { bandwidth: unlimited, sustained: unlimited, latency: instant, bottleneck: None, ramp: instant };
        for link in links {
            path.latency += link.latency;
            path.bandwidth = Bandwidth(path.bandwidth.0.min(link.bandwidth.0));
            if link.sustained() < path.sustained {
                (path.sustained, path.bottleneck, path.ramp) = (link.sustained(), Some(link.kind), link.ramp);
            }
        }
        path
    }
}

impl Machine {
    pub fn link(&self, hop: Hop) -> &Link {
        &self.graph[hop.edge()]
    }

    /// Where a hop starts and where it ends.
    pub fn ends(&self, hop: Hop) -> (ComponentId, ComponentId) {
        let edge = &self.graph.raw_edges()[hop.edge().index()];
        if hop.0 & 1 == 0 { (edge.source(), edge.target()) } else { (edge.target(), edge.source()) }
    }

    /// The hops that leave `part`, each with its far end.
    fn hops_from(&self, part: ComponentId) -> impl Iterator<Item = (Hop, ComponentId)> {
        self.graph.edges(part).map(move |edge| {
            let forward = Hop(2 * edge.id().index() as u32);
            (if self.ends(forward).0 == part { forward } else { forward.reversed() }, edge.target())
        })
    }
}

/// How many devices relay a route, then the picoseconds that its links take, one after another, to pass a kilobyte.
type Distance = (u32, u64);

/// The best routes from one device: for each part that it reaches, the distance and the last hop.
struct Tree(Vec<Option<(Distance, Option<Hop>)>>);

impl Tree {
    /// Dijkstra's algorithm, which never passes through the network.
    fn grow(machine: &Machine, slot: usize) -> Self {
        let root = machine.device_part(slot);
        let mut best = vec![None; machine.parts().len()];
        let mut frontier = BinaryHeap::from([Reverse(((0, 0), root, None))]);
        while let Some(Reverse((distance, part, last))) = frontier.pop() {
            if best[part.index()].is_some() {
                continue;
            }
            best[part.index()] = Some((distance, last));
            let relays = u32::from(part != root && matches!(machine.part(part).kind, ComponentKind::Device(_)));
            for (hop, next) in machine.hops_from(part).filter(|(_, next)| Some(*next) != machine.network()) {
                let time = (1e15 / machine.link(hop).sustained().0).ceil() as u64;
                frontier.push(Reverse(((distance.0 + relays, time.saturating_add(distance.1)), next, Some(hop))));
            }
        }
        Self(best)
    }

    fn distance(&self, part: ComponentId) -> Option<Distance> {
        self.0[part.index()].map(|(distance, _)| distance)
    }

    fn route(&self, machine: &Machine, mut part: ComponentId) -> Vec<Hop> {
        let mut hops = Vec::new();
        while let Some((_, Some(hop))) = self.0[part.index()] {
            hops.push(hop);
            part = machine.ends(hop).0;
        }
        hops.reverse();
        hops
    }
}

/// The routes of one kind of machine.
#[derive(Debug)]
pub(super) struct Routes {
    /// By sender and then receiver, found when first asked for.
    inside: Vec<OnceLock<Vec<Vec<Hop>>>>,
    /// From each device to the network; empty where there is no way.
    exits: Vec<Vec<Hop>>,
}

impl Routes {
    pub fn new(machine: &Machine) -> Self {
        let slots = 0..machine.devices().len();
        let mut ports: Vec<_> = machine.network().into_iter().flat_map(|network| machine.hops_from(network)).collect();
        ports.sort();
        let mut users = vec![0; ports.len()];
        let exit = |slot| {
            let tree = (!ports.is_empty()).then(|| Tree::grow(machine, slot))?;
            let choices = ports.iter().enumerate().filter_map(|(i, port)| Some((tree.distance(port.1)?, users[i], i)));
            let (_, _, chosen) = choices.min()?;
            users[chosen] += 1;
            let (inward, nic) = ports[chosen];
            Some([tree.route(machine, nic), vec![inward.reversed()]].concat())
        };
        let exits = slots.clone().map(exit).map(Option::unwrap_or_default).collect();
        Self { inside: slots.map(|_| OnceLock::new()).collect(), exits }
    }

    pub fn first_disconnected(&self, machine: &Machine) -> Option<usize> {
        let cut_off = (1..self.inside.len()).find(|&slot| self.between(machine, 0, slot).is_empty())?;
        // If the first device has no links at all, it is the one to blame.
        Some(if machine.links_of(machine.device_part(0)).next().is_none() { 0 } else { cut_off })
    }

    pub fn first_without_exit(&self) -> Option<usize> {
        self.exits.iter().position(Vec::is_empty)
    }

    fn between(&self, machine: &Machine, from: usize, to: usize) -> &[Hop] {
        &self.inside[from].get_or_init(|| {
            let tree = Tree::grow(machine, from);
            (0..self.inside.len()).map(|slot| tree.route(machine, machine.device_part(slot))).collect()
        })[to]
    }
}

impl Topology {
    /// The hops from a device to the one in slot `to` of the same machine.
    pub fn hops_inside(&self, from: DeviceLocation, to: usize) -> &[Hop] {
        let design = &self.designs[from.design];
        design.routes.between(&design.machine, from.slot, to)
    }

    /// The hops from a device to the network.
    pub fn hops_out(&self, from: DeviceLocation) -> &[Hop] {
        &self.designs[from.design].routes.exits[from.slot]
    }

    /// The channels that a transfer crosses, in order.
    pub fn route(&self, from: DeviceId, to: DeviceId) -> impl Iterator<Item = Channel> {
        let (from, to) = (self.locate(from), self.locate(to));
        let (near, far) = if from.machine == to.machine {
            (self.hops_inside(from, to.slot), &[][..])
        } else {
            (self.hops_out(from), self.hops_out(to))
        };
        let near = near.iter().map(move |&hop| Channel { machine: from.machine, hop });
        near.chain(far.iter().rev().map(move |hop| Channel { machine: to.machine, hop: hop.reversed() }))
    }

    pub fn link(&self, channel: Channel) -> &Link {
        self.machine(channel.machine).link(channel.hop)
    }

    /// The bandwidth and latency from one device to another.
    pub fn path(&self, from: DeviceId, to: DeviceId) -> Path {
        Path::over(self.route(from, to).map(|channel| self.link(channel)))
    }

    /// Whether one device can address the other's memory, with no copy through the host or the network.
    pub fn peer_access(&self, from: DeviceId, to: DeviceId) -> bool {
        let (a, b) = (self.device(from), self.device(to));
        let over_pcie = a.pcie_peer_access && b.pcie_peer_access && a.kind == b.kind;
        self.route(from, to).enumerate().all(|(index, channel)| {
            let machine = self.machine(channel.machine);
            let relayed =
                index > 0 && matches!(machine.part(machine.ends(channel.hop).0).kind, ComponentKind::Device(_));
            match machine.link(channel.hop).kind {
                LinkKind::NvLink | LinkKind::NvSwitch | LinkKind::SharedMemory => !relayed,
                LinkKind::Pcie => over_pcie && !relayed,
                LinkKind::Socket | LinkKind::InfiniBand | LinkKind::Roce | LinkKind::Ethernet => false,
            }
        })
    }
}
