//! Matches the sends of the simulated ranks with their receives.
//!
//! Equal sends to peers that have one representative become one bundle. It leaves by its sender's links and arrives by
//! the representative's, as the mirror image of what that rank receives from the sender's class.

use super::fair_sharing::{Bundle, ChannelCrossing, SharedLinks};
use super::patterns::{ExchangePattern, PatternUse, TransferShape};
use super::{ListContext, RankInstruction};
use crate::cost::copy_time;
use rustc_hash::FxHashMap;
use std::ops::Range;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::LinkChannel;

/// One use of a bundle.
pub(super) struct Flow {
    pub bundle: usize,
    pub sender: RankInstruction,
    /// `None` if no receive matches, so that the flow never starts.
    pub receiver: Option<RankInstruction>,
}

impl Flow {
    /// The exchanges that wait for the flow.
    pub fn endpoints(&self) -> impl Iterator<Item = RankInstruction> + use<> {
        std::iter::once(self.sender).chain(self.receiver)
    }
}

/// The time that an exchange takes before its transfers are posted.
pub(super) struct ExchangeOverhead {
    pub exchange: RankInstruction,
    pub time: Seconds,
}

/// The exchanges of all simulated ranks.
#[derive(Default)]
pub(super) struct MatchedTransfers {
    pub bundles: Vec<Bundle>,
    /// For each bundle, the send by which it is matched with a receive.
    samples: Vec<SampleSend>,
    pub flows: Vec<Flow>,
    pub overheads: Vec<ExchangeOverhead>,
}

/// One of the sends of a bundle.
#[derive(Clone, Copy)]
struct SampleSend {
    peer: usize,
    /// How many earlier sends of the exchange go to that peer.
    earlier_sends: usize,
}

/// A pattern as one rank runs it.
struct ResolvedPattern {
    bundles: Range<usize>,
    overhead: Seconds,
}

/// The transfers from one rank to another, which match in order. Each is given by the index of its exchange.
struct TransferOrder {
    sends: Vec<usize>,
    receives: Vec<usize>,
}

#[derive(Clone, Copy)]
enum TransferDirection {
    Send,
    Receive,
}

/// What the sends of one bundle have in common.
#[derive(PartialEq, Eq, Hash)]
struct BundleKey {
    representative: usize,
    is_local: bool,
    bytes: Bytes,
    earlier_sends: usize,
}

/// The sends that have one [`BundleKey`].
struct BundledSends {
    first_peer: usize,
    count: f64,
}

impl MatchedTransfers {
    /// Adds the exchanges of `rank`, and the flows that it sends.
    pub fn add_rank(&mut self, context: &ListContext, rank: usize, links: &mut SharedLinks) {
        let mut resolved_patterns: FxHashMap<usize, ResolvedPattern> = FxHashMap::default();
        let mut orders_by_peer: FxHashMap<usize, TransferOrder> = FxHashMap::default();
        for &PatternUse { index, pattern } in &context.patterns.of_rank(context.plan, rank).exchanges {
            let resolved = resolved_patterns.entry(pattern).or_insert_with(|| {
                let pattern = &context.patterns.distinct[pattern];
                ResolvedPattern {
                    bundles: self.add_bundles(context, rank, pattern, links),
                    overhead: exchange_overhead(context, rank, pattern),
                }
            });
            let sender = RankInstruction { rank, index };
            self.overheads.push(ExchangeOverhead { exchange: sender, time: resolved.overhead });

            for bundle in resolved.bundles.clone() {
                let SampleSend { peer, earlier_sends } = self.samples[bundle];
                let order = orders_by_peer.entry(peer).or_insert_with(|| TransferOrder {
                    sends: transfer_sequence(context, rank, TransferDirection::Send, peer),
                    receives: transfer_sequence(context, peer, TransferDirection::Receive, rank),
                });
                let position = order.sends.partition_point(|&send| send < index) + earlier_sends;
                let receiving_rank = context.symmetry.representative[peer];
                let receiver =
                    order.receives.get(position).map(|&index| RankInstruction { rank: receiving_rank, index });
                self.flows.push(Flow { bundle, sender, receiver });
            }
        }
    }

    /// Adds the bundles that `rank` sends in an exchange, and returns their numbers.
    fn add_bundles(
        &mut self,
        context: &ListContext,
        rank: usize,
        pattern: &ExchangePattern,
        links: &mut SharedLinks,
    ) -> Range<usize> {
        let ListContext { plan, topology, symmetry, .. } = *context;
        let sender_machine = context.locate(rank).machine;
        let first_bundle = self.bundles.len();
        for (key, sends) in bundle_sends(context, rank, pattern) {
            // Every rank of the sender's class sends as many, and the receiver's class shares them out equally.
            let arriving =
                sends.count * symmetry.class_size[rank] as f64 / symmetry.class_size[key.representative] as f64;
            let receiver_machine = context.locate(key.representative).machine;
            let from = plan.mesh.devices[rank];
            let to = plan.mesh.devices[sends.first_peer];
            let crossings = topology.route(from, to).map(|channel| {
                if channel.machine == sender_machine {
                    ChannelCrossing { channel: links.channel_index(topology, channel), transfers: sends.count }
                } else {
                    let mirrored = LinkChannel { machine: receiver_machine, ..channel };
                    ChannelCrossing { channel: links.channel_index(topology, mirrored), transfers: arriving }
                }
            });
            self.bundles.push(Bundle {
                bytes: key.bytes,
                crossings: crossings.collect(),
                path: topology.path(from, to),
            });
            self.samples.push(SampleSend { peer: sends.first_peer, earlier_sends: key.earlier_sends });
        }
        first_bundle..self.bundles.len()
    }
}

/// Sorts what `rank` sends to other ranks in an exchange into bundles.
fn bundle_sends(context: &ListContext, rank: usize, pattern: &ExchangePattern) -> FxHashMap<BundleKey, BundledSends> {
    let sender_machine = context.locate(rank).machine;
    let mut sends_by_peer: FxHashMap<usize, usize> = FxHashMap::default();
    let mut bundles = FxHashMap::default();
    for &TransferShape { peer, bytes } in &pattern.sends.transfers {
        let peer = peer.rank(&context.plan.mesh, rank, pattern.axes);
        if peer == rank {
            continue;
        }
        let sends_to_peer = sends_by_peer.entry(peer).or_default();
        let key = BundleKey {
            representative: context.symmetry.representative[peer],
            is_local: context.locate(peer).machine == sender_machine,
            bytes,
            earlier_sends: *sends_to_peer,
        };
        *sends_to_peer += 1;
        bundles.entry(key).or_insert(BundledSends { first_peer: peer, count: 0.0 }).count += 1.0;
    }
    bundles
}

/// The index of the exchange of each transfer that `rank` has with `other` in one direction, in order.
fn transfer_sequence(context: &ListContext, rank: usize, direction: TransferDirection, other: usize) -> Vec<usize> {
    let patterns = context.patterns;
    let mut count_by_pattern = vec![None; patterns.distinct.len()];
    let mut sequence = Vec::new();
    for exchange in &patterns.of_rank(context.plan, rank).exchanges {
        let count = *count_by_pattern[exchange.pattern].get_or_insert_with(|| {
            let pattern = &patterns.distinct[exchange.pattern];
            let transfers = match direction {
                TransferDirection::Send => &pattern.sends,
                TransferDirection::Receive => &pattern.receives,
            };
            transfers.count_between(&context.plan.mesh, pattern.axes, rank, other)
        });
        sequence.extend(std::iter::repeat_n(exchange.index, count));
    }
    sequence
}

/// The launch, the handling of each message, and the copies that the device makes to itself.
fn exchange_overhead(context: &ListContext, rank: usize, pattern: &ExchangePattern) -> Seconds {
    let mesh = &context.plan.mesh;
    let device = context.topology.device(mesh.devices[rank]);
    let mut messages = pattern.sends.transfers.len().max(pattern.receives.transfers.len());
    let mut copying = Seconds(0.0);
    for send in &pattern.sends.transfers {
        if send.peer.rank(mesh, rank, pattern.axes) == rank {
            messages -= 1;
            copying += copy_time(device, send.bytes.0 as f64);
        }
    }
    device.fitted.exchange_launch + device.fitted.message_overhead * messages as f64 + copying
}
