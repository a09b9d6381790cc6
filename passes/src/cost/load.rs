//! How hard a pattern of traffic presses on the links of one machine.

use rustc_hash::FxHashMap;
use tg_ir::units::Seconds;
use tg_topology::{DeviceLocation, Hop, Machine, Topology};

/// What limits a pattern of traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Limit {
    /// The seconds that the busiest link takes for each byte that a member sends.
    pub per_byte: f64,
    /// The ramp of that link.
    pub ramp: Seconds,
    /// The latency of the longest route.
    pub latency: Seconds,
}

impl Limit {
    /// The limit when both patterns must finish, and they share no link.
    pub fn worst(self, other: Self) -> Self {
        let slower = if other.per_byte > self.per_byte { other } else { self };
        Self { latency: self.latency.max(other.latency), ..slower }
    }

    /// The limit when members send `factor` times as much.
    pub fn times(self, factor: f64) -> Self {
        Self { per_byte: self.per_byte * factor, ..self }
    }

    /// The time to pass `bytes`, without the latency. The root is what cutting a transfer into the best number of
    /// chunks leaves: smaller chunks fill the pipeline sooner, and each one costs a handshake.
    pub fn time(self, bytes: f64) -> Seconds {
        let at_full_rate = bytes * self.per_byte;
        Seconds(at_full_rate + (at_full_rate * self.ramp.0).sqrt())
    }
}

/// The bytes on each hop of a machine, for each byte that a member sends.
pub(super) struct Load<'a> {
    topology: &'a Topology,
    machine: &'a Machine,
    shares: FxHashMap<Hop, f64>,
    latency: Seconds,
}

impl<'a> Load<'a> {
    pub fn new(topology: &'a Topology, machine: usize) -> Self {
        Self { topology, machine: topology.machine(machine), shares: FxHashMap::default(), latency: Seconds(0.0) }
    }

    /// Adds traffic to another device of the machine.
    pub fn inside(&mut self, from: DeviceLocation, to: usize, share: f64) {
        let latency = self.add(self.topology.hops_inside(from, to).iter().copied(), share);
        self.latency = self.latency.max(latency);
    }

    /// Adds traffic to other machines, and as much coming back. The far half of a route is taken to mirror this one.
    pub fn outside(&mut self, from: DeviceLocation, share: f64) {
        let hops = self.topology.hops_out(from).iter();
        let latency = self.add(hops.clone().copied(), share) + self.add(hops.map(|hop| hop.reversed()), share);
        self.latency = self.latency.max(latency);
    }

    fn add(&mut self, hops: impl Iterator<Item = Hop>, share: f64) -> Seconds {
        let cross = |hop| {
            *self.shares.entry(hop).or_default() += share;
            self.machine.link(hop).latency
        };
        hops.map(cross).sum()
    }

    pub fn limit(&self) -> Limit {
        let limits = self.shares.iter().map(|(&hop, share)| {
            let link = self.machine.link(hop);
            Limit { per_byte: share / link.sustained().0, ramp: link.ramp, latency: self.latency }
        });
        limits.fold(Limit::default(), Limit::worst)
    }
}
