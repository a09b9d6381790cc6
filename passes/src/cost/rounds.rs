//! The time of one round of messages between given members of a group, over the links that they really cross.

use super::kernel::memory_time;
use rustc_hash::{FxHashMap, FxHashSet};
use tg_ir::ids::{AxisId, DeviceId};
use tg_ir::layout::Mesh;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::{Channel, Topology};

/// The first group along some axes, and the others that share its machines and do the same at the same time.
pub struct Rounds<'a> {
    topology: &'a Topology,
    groups: Vec<Vec<DeviceId>>,
}

impl<'a> Rounds<'a> {
    pub fn new(topology: &'a Topology, mesh: &Mesh, axes: &[AxisId]) -> Self {
        let machine = |rank: &usize| topology.locate(mesh.devices[*rank]).machine;
        let machines: FxHashSet<usize> = mesh.group(0, axes).iter().map(machine).collect();
        let leaders = (0..mesh.devices.len())
            .filter(|rank| machines.contains(&machine(rank)) && mesh.group_rank(*rank, axes) == 0);
        let devices = |leader| mesh.group(leader, axes).into_iter().map(|rank| mesh.devices[rank]).collect();
        Self { topology, groups: leaders.map(devices).collect() }
    }

    /// Each message has a sender, a receiver and a size. `passes` kernels then go over what a member has received.
    pub fn time(&self, messages: impl Iterator<Item = (usize, usize, Bytes)>, passes: u32) -> Seconds {
        let (topology, size) = (self.topology, self.groups[0].len());
        let (mut loads, mut latency) = (FxHashMap::<Channel, Bytes>::default(), Seconds(0.0));
        let (mut counts, mut received) = (vec![[0; 2]; size], vec![Bytes(0); size]);
        for (from, to, bytes) in messages {
            counts[from][0] += 1;
            counts[to][1] += 1;
            received[to] += bytes;
            latency = latency.max(topology.path(self.groups[0][from], self.groups[0][to]).latency);
            let channels = self.groups.iter().flat_map(|group| topology.route(group[from], group[to]));
            channels.for_each(|channel| *loads.entry(channel).or_default() += bytes);
        }
        let on_link = |(channel, bytes): (Channel, Bytes)| {
            let (link, at_full_rate) = (topology.link(channel), bytes / topology.link(channel).sustained());
            at_full_rate + Seconds((at_full_rate.0 * link.ramp.0).sqrt())
        };
        let (device, most) = (topology.device(self.groups[0][0]), received.into_iter().max().unwrap_or_default());
        device.fitted.exchange_launch
            + device.fitted.message_overhead * f64::from(counts.into_iter().flatten().max().unwrap_or(0))
            + latency
            + loads.into_iter().map(on_link).fold(Seconds(0.0), Seconds::max)
            + (device.fitted.launch + memory_time(device, 2.0 * most.0 as f64)) * f64::from(passes)
    }
}
