//! The time of one round of messages between given ranks of a group, over the links that they really cross.

use super::bottleneck::pipeline_fill_time;
use super::roofline::{copy_time, launch_time};
use rustc_hash::{FxHashMap, FxHashSet};
use tg_ir::ids::{AxisId, DeviceId};
use tg_ir::layout::Mesh;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::{LinkChannel, Topology};

/// Costs the rounds of the first group along some mesh axes.
pub struct RoundCostModel<'a> {
    topology: &'a Topology,
    /// That group, and then the others that share its machines and do the same at the same time.
    groups: Vec<Vec<DeviceId>>,
}

/// What one rank does in a round.
#[derive(Clone, Copy, Default)]
struct RankMessages {
    sends: u32,
    receives: u32,
    received_bytes: Bytes,
}

impl<'a> RoundCostModel<'a> {
    pub fn new(topology: &'a Topology, mesh: &Mesh, axes: &[AxisId]) -> Self {
        let machine_of = |rank: usize| topology.locate(mesh.devices[rank]).machine;
        let machines: FxHashSet<usize> = mesh.group(0, axes).into_iter().map(machine_of).collect();
        let mut groups = Vec::new();
        for leader in 0..mesh.devices.len() {
            if machines.contains(&machine_of(leader)) && mesh.group_rank(leader, axes) == 0 {
                groups.push(mesh.group(leader, axes).into_iter().map(|rank| mesh.devices[rank]).collect());
            }
        }
        Self { topology, groups }
    }

    /// Each message has a sender and a receiver, by their ranks in the group, and a size. Then `local_kernels` kernels
    /// each go over what a rank has received.
    pub fn time(&self, messages: impl Iterator<Item = (usize, usize, Bytes)>, local_kernels: u32) -> Seconds {
        let topology = self.topology;
        let first_group = &self.groups[0];
        let mut ranks = vec![RankMessages::default(); first_group.len()];
        let mut channel_bytes: FxHashMap<LinkChannel, Bytes> = FxHashMap::default();
        let mut latency = Seconds(0.0);
        for (from, to, bytes) in messages {
            ranks[from].sends += 1;
            ranks[to].receives += 1;
            ranks[to].received_bytes += bytes;
            latency = latency.max(topology.path(first_group[from], first_group[to]).latency);
            for group in &self.groups {
                for channel in topology.route(group[from], group[to]) {
                    *channel_bytes.entry(channel).or_default() += bytes;
                }
            }
        }

        let mut busiest_link_time = Seconds(0.0);
        for (channel, bytes) in channel_bytes {
            let link = topology.link(channel);
            let at_full_rate = bytes / link.sustained();
            busiest_link_time = busiest_link_time.max(at_full_rate + pipeline_fill_time(at_full_rate, link.ramp));
        }

        let device = topology.device(first_group[0]);
        let most_messages = ranks.iter().map(|rank| rank.sends.max(rank.receives)).max().unwrap_or(0);
        let most_received = ranks.iter().map(|rank| rank.received_bytes).max().unwrap_or_default();
        let kernel_time = launch_time(device) + copy_time(device, most_received.0 as f64);
        device.fitted.exchange_launch
            + device.fitted.message_overhead * f64::from(most_messages)
            + latency
            + busiest_link_time
            + kernel_time * f64::from(local_kernels)
    }
}
