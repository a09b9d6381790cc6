//! The collectives of a plan, grouped so that those of repeated layers count as one, and what each costs.

use super::group_by;
use super::phrases::{abridged, plural, short_list};
use super::timeline::CallTimeline;
use std::collections::BTreeMap;
use tg_ir::graph::Origin;
use tg_ir::ids::CollectiveId;
use tg_ir::plan::{Collective, Plan};
use tg_ir::spelling::stem;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::Topology;

/// The most kinds of link that are named for one collective.
const MAX_LINK_KINDS: usize = 4;

/// Collectives that differ only in the numbers in their tensors' names. There is at least one.
pub struct RepeatedCollective<'a> {
    pub ids: Vec<CollectiveId>,
    pub first: &'a Collective,
}

pub fn of_entry(plan: &Plan, entry: usize) -> impl Iterator<Item = CollectiveId> {
    (0..plan.collectives.len()).filter(move |&id| plan.collectives[id].entry == entry).map(CollectiveId::new)
}

/// Why a collective is there, without what tells one layer from the next.
#[derive(PartialEq, Eq, Hash)]
enum CollectiveCause {
    SourceLine {
        origin: Origin,
        reason: String,
    },
    /// Each layer of an ONNX model has nodes of its own, so this is the node's name and the reason, less their digits.
    OnnxNode(String),
}

impl CollectiveCause {
    fn of(plan: &Plan, collective: &Collective) -> Self {
        match collective.origin.node(&plan.files) {
            Some(node) => Self::OnnxNode(format!("{node}{}", collective.reason).replace(char::is_numeric, "")),
            None => Self::SourceLine { origin: collective.origin, reason: stem(&collective.reason) },
        }
    }
}

/// Every collective of the plan, with its repeats.
pub fn grouped(plan: &Plan) -> Vec<RepeatedCollective<'_>> {
    let groups = group_by((0..plan.collectives.len()).map(CollectiveId::new), |id| {
        let collective = &plan.collectives[id.index()];
        let Collective { entry, kind, bytes, axes, .. } = collective;
        (entry, kind, bytes, axes, CollectiveCause::of(plan, collective))
    });
    groups.into_iter().map(|ids| RepeatedCollective::new(plan, ids)).collect()
}

impl<'a> RepeatedCollective<'a> {
    pub fn new(plan: &'a Plan, ids: Vec<CollectiveId>) -> Self {
        Self { first: &plan.collectives[ids[0].index()], ids }
    }

    pub fn first_id(&self) -> CollectiveId {
        self.ids[0]
    }

    pub fn total_bytes(&self) -> Bytes {
        self.first.bytes * self.ids.len() as u64
    }

    pub fn reason(&self) -> String {
        if self.ids.len() > 1 { abridged(&stem(&self.first.reason)) } else { abridged(&self.first.reason) }
    }

    /// Such as `12 × all_reduce of 4.00 MiB over a`.
    pub fn title(&self, plan: &Plan) -> String {
        let Collective { kind, bytes, axes, .. } = self.first;
        let count = if self.ids.len() > 1 { format!("{} × ", self.ids.len()) } else { String::new() };
        format!("{count}{kind} of {bytes} over {}", plan.mesh.names(axes))
    }
}

/// What a collective costs in one call.
#[derive(Clone, Copy, Default)]
pub struct CollectiveTime {
    /// In its exchanges, on the device where that is longest.
    pub total: Seconds,
    /// On the critical path, and so not overlapped with compute.
    pub exposed: Seconds,
}

/// One for each of a plan's collectives; those of other entries than the timeline's are zero.
pub struct CollectiveTimes(Vec<CollectiveTime>);

impl CollectiveTimes {
    pub fn new(plan: &Plan, timeline: &CallTimeline<'_>) -> Self {
        let mut times = vec![CollectiveTime::default(); plan.collectives.len()];
        for rank in timeline.ranks() {
            let mut on_rank = vec![Seconds(0.0); times.len()];
            for timed in timeline.of_rank_inlined(rank) {
                if let Some(id) = timed.collective() {
                    on_rank[id.index()] += timed.duration();
                }
            }
            for (time, on_rank) in times.iter_mut().zip(on_rank) {
                time.total = time.total.max(on_rank);
            }
        }
        for timed in timeline.critical_path_inlined() {
            if let Some(id) = timed.collective() {
                times[id.index()].exposed += timed.duration();
            }
        }
        Self(times)
    }

    pub fn sum(&self, ids: &[CollectiveId]) -> CollectiveTime {
        let mut sum = CollectiveTime::default();
        for id in ids {
            sum.total += self.0[id.index()].total;
            sum.exposed += self.0[id.index()].exposed;
        }
        sum
    }
}

/// The devices of the first group of a collective.
pub fn group_devices(plan: &Plan, collective: &Collective) -> Vec<u32> {
    plan.mesh.group(0, &collective.axes).into_iter().map(|rank| plan.mesh.devices[rank].0).collect()
}

/// What limits the routes from the first device to the rest of its group, such as `nvswitch at 450 GB/s to 7 peers`.
pub fn describe_links(plan: &Plan, topology: &Topology, collective: &Collective) -> String {
    let mut peers_by_link = BTreeMap::<String, usize>::new();
    for rank in plan.mesh.group(0, &collective.axes) {
        let path = topology.path(plan.mesh.devices[0], plan.mesh.devices[rank]);
        if let Some(kind) = path.bottleneck {
            *peers_by_link.entry(format!("{kind} at {}", path.bandwidth)).or_default() += 1;
        }
    }
    let phrases = peers_by_link.iter().map(|(link, &count)| format!("{link} to {}", plural(count, "peer")));
    short_list(phrases, MAX_LINK_KINDS)
}

/// Such as `ring`, or `direct, in one exchange with c3`.
pub fn describe_algorithm(collective: &Collective) -> String {
    match collective.bucket {
        Some(bucket) => format!("{}, in one exchange with {bucket}", collective.algorithm),
        None => collective.algorithm.to_string(),
    }
}
