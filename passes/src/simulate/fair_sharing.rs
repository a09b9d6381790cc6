//! A flow-level model of the links: transfers are fluids that share them.
//!
//! Flows of high priority are served first, and the others get what is left. Among equals the rates are max-min fair,
//! and are found by progressive filling: all rise together until a link is saturated, which freezes the rates of those
//! that cross it.

use super::LinkLoad;
use rustc_hash::FxHashMap;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::{LinkChannel, RouteCost, Topology};

/// Amounts that differ by less than this share are equal, so that rounding does not split simultaneous events.
const TOLERANCE: f64 = 1e-9;

/// Equal transfers that start together and end together.
pub(super) struct Bundle {
    /// The size of each.
    pub bytes: Bytes,
    pub crossings: Vec<ChannelCrossing>,
    pub path: RouteCost,
}

/// A channel that some of a bundle's transfers cross.
#[derive(Clone, Copy)]
pub(super) struct ChannelCrossing {
    /// From [`SharedLinks::channel_index`].
    pub channel: usize,
    /// How many cross it.
    pub transfers: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FlowPriority {
    High,
    Low,
}

/// A flow that has sent its last byte.
pub(super) struct SentFlow {
    pub flow: usize,
    /// The time since it started.
    pub sending_time: Seconds,
}

/// The links of the simulated machines, and the flows on them. Times are in seconds, and rates in bytes per second.
#[derive(Default)]
pub(super) struct SharedLinks {
    channel_indices: FxHashMap<LinkChannel, usize>,
    channels: Vec<ChannelState>,
    active_flows: Vec<ActiveFlow>,
    /// The time up to which the active flows have been advanced.
    now: f64,
    /// When the next flow ends, if none has started or ended since the rates were set.
    next_completion: Option<f64>,
}

struct ChannelState {
    channel: LinkChannel,
    capacity: f64,
    bytes_carried: f64,
    /// During progressive filling, the capacity that is not yet given out.
    spare_capacity: f64,
    /// During progressive filling, how many transfers cross it whose rates are still rising.
    unfrozen_transfers: f64,
}

struct ActiveFlow {
    flow: usize,
    bundle: usize,
    priority: FlowPriority,
    start_time: f64,
    /// What is left of each of the bundle's transfers, and the rate of each.
    remaining_bytes: f64,
    rate: f64,
}

impl SharedLinks {
    /// A small number for `channel`.
    pub fn channel_index(&mut self, topology: &Topology, channel: LinkChannel) -> usize {
        *self.channel_indices.entry(channel).or_insert_with(|| {
            self.channels.push(ChannelState {
                channel,
                capacity: topology.link(channel).sustained().0,
                bytes_carried: 0.0,
                spare_capacity: 0.0,
                unfrozen_transfers: 0.0,
            });
            self.channels.len() - 1
        })
    }

    /// Counts bytes in a channel's load that contend with no flow.
    pub fn add_uncontended(&mut self, topology: &Topology, channel: LinkChannel, bytes: f64) {
        if bytes > 0.0 {
            let index = self.channel_index(topology, channel);
            self.channels[index].bytes_carried += bytes;
        }
    }

    /// Starts a flow at the time last advanced to.
    pub fn start_flow(&mut self, flow: usize, bundle: usize, bundles: &[Bundle], priority: FlowPriority) {
        let bytes = bundles[bundle].bytes.0 as f64;
        for crossing in &bundles[bundle].crossings {
            self.channels[crossing.channel].bytes_carried += crossing.transfers * bytes;
        }
        let start_time = self.now;
        self.active_flows.push(ActiveFlow { flow, bundle, priority, start_time, remaining_bytes: bytes, rate: 0.0 });
        self.next_completion = None;
    }

    /// When the next flow sends its last byte; infinite if none is active. It sets the rates anew if they are stale.
    pub fn next_completion(&mut self, bundles: &[Bundle]) -> f64 {
        if let Some(time) = self.next_completion {
            return time;
        }
        for channel in &mut self.channels {
            channel.spare_capacity = channel.capacity;
        }
        self.fill_progressively(FlowPriority::High, bundles);
        self.fill_progressively(FlowPriority::Low, bundles);
        let times_left = self.active_flows.iter().map(|flow| flow.remaining_bytes / flow.rate);
        let time = self.now + times_left.fold(f64::INFINITY, f64::min);
        self.next_completion = Some(time);
        time
    }

    /// Gives the flows of one priority their max-min fair shares of the spare capacity.
    fn fill_progressively(&mut self, priority: FlowPriority, bundles: &[Bundle]) {
        let channels = &mut self.channels;
        let mut unfrozen: Vec<&mut ActiveFlow> =
            self.active_flows.iter_mut().filter(|flow| flow.priority == priority).collect();
        let mut rate = 0.0;
        while !unfrozen.is_empty() {
            for channel in channels.iter_mut() {
                channel.unfrozen_transfers = 0.0;
            }
            for flow in &unfrozen {
                for crossing in &bundles[flow.bundle].crossings {
                    channels[crossing.channel].unfrozen_transfers += crossing.transfers;
                }
            }

            // All rates rise by as much as the bottleneck allows.
            let mut increment = f64::INFINITY;
            for channel in channels.iter().filter(|channel| channel.unfrozen_transfers > 0.0) {
                increment = increment.min(channel.spare_capacity / channel.unfrozen_transfers);
            }
            rate += increment;
            for channel in channels.iter_mut() {
                let spare = channel.spare_capacity - increment * channel.unfrozen_transfers;
                channel.spare_capacity = if spare > channel.capacity * TOLERANCE { spare } else { 0.0 };
            }

            // A flow that crosses a saturated channel keeps the rate that it has reached.
            unfrozen.retain_mut(|flow| {
                flow.rate = rate;
                bundles[flow.bundle].crossings.iter().all(|crossing| channels[crossing.channel].spare_capacity > 0.0)
            });
        }
    }

    /// Moves on to `time`, which is no later than [`Self::next_completion`], and gives the flows that end then.
    pub fn advance_to(&mut self, time: f64) -> Vec<SentFlow> {
        let elapsed = time - self.now;
        self.now = time;
        // A flow has ended if it would within the rounding of the step and of the clock.
        let rounding = elapsed * TOLERANCE + time * f64::EPSILON;
        let mut sent = Vec::new();
        self.active_flows.retain_mut(|flow| {
            flow.remaining_bytes -= flow.rate * elapsed;
            let has_ended = flow.remaining_bytes <= flow.rate * rounding;
            if has_ended {
                sent.push(SentFlow { flow: flow.flow, sending_time: Seconds(time - flow.start_time) });
            }
            !has_ended
        });
        if !sent.is_empty() || self.next_completion == Some(time) {
            self.next_completion = None;
        }
        sent
    }

    /// What each channel has carried, busiest first.
    pub fn loads(&self) -> Vec<LinkLoad> {
        let mut loads: Vec<LinkLoad> = self.channels.iter().map(ChannelState::load).collect();
        loads.sort_by(|a, b| b.busy.0.total_cmp(&a.busy.0).then(a.channel.cmp(&b.channel)));
        loads
    }
}

impl ChannelState {
    fn load(&self) -> LinkLoad {
        LinkLoad {
            channel: self.channel,
            bytes: Bytes(self.bytes_carried.round() as u64),
            busy: Seconds(self.bytes_carried / self.capacity),
        }
    }
}
