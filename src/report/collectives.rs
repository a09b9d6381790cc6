//! The collectives of a plan, gathered so that those of repeated blocks count as one, and what each costs.

use super::course::Course;
use super::{abridged, alike, some_of};
use std::collections::BTreeMap;
use tg_ir::ids::CollectiveId;
use tg_ir::plan::{Collective, Plan};
use tg_ir::spelling::stem;
use tg_ir::units::Seconds;
use tg_topology::Topology;

/// Collectives that differ only in the numbers in their tensors' names.
pub struct Group<'a> {
    pub ids: Vec<CollectiveId>,
    pub first: &'a Collective,
}

pub fn of_entry(plan: &Plan, entry: usize) -> impl Iterator<Item = CollectiveId> {
    (0..plan.collectives.len()).filter(move |&id| plan.collectives[id].entry == entry).map(CollectiveId::new)
}

pub fn groups(plan: &Plan) -> Vec<Group<'_>> {
    let key = |id: &CollectiveId| {
        let each = &plan.collectives[id.index()];
        // Each layer of an ONNX model has nodes of its own.
        let cause = match each.origin.node(&plan.files) {
            Some(node) => (None, format!("{node}{}", each.reason).replace(char::is_numeric, "")),
            None => (Some(each.origin), stem(&each.reason)),
        };
        (each.entry, each.kind, each.bytes, &each.axes, cause)
    };
    let groups = alike((0..plan.collectives.len()).map(CollectiveId::new), key);
    groups.into_iter().map(|ids| Group { first: &plan.collectives[ids[0].index()], ids }).collect()
}

impl Group<'_> {
    pub fn reason(&self) -> String {
        abridged(&if self.ids.len() > 1 { stem(&self.first.reason) } else { self.first.reason.clone() })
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
pub struct Timing {
    /// In its exchanges, on the device where that is longest.
    pub time: Seconds,
    /// On the critical path.
    pub exposed: Seconds,
}

/// One for each of a plan's collectives; those of other entries than the course's are zero.
pub struct Timings(Vec<Timing>);

impl Timings {
    pub fn new(plan: &Plan, course: &Course<'_>) -> Self {
        let mut all = vec![Timing::default(); plan.collectives.len()];
        for rank in course.ranks() {
            let mut own = vec![Seconds(0.0); all.len()];
            for span in course.in_detail(rank) {
                span.collective().into_iter().for_each(|id| own[id.index()] += span.time());
            }
            all.iter_mut().zip(own).for_each(|(timing, own)| timing.time = timing.time.max(own));
        }
        for span in course.critical_in_detail() {
            span.collective().into_iter().for_each(|id| all[id.index()].exposed += span.time());
        }
        Self(all)
    }

    pub fn total(&self, ids: &[CollectiveId]) -> Timing {
        let timings = || ids.iter().map(|id| self.0[id.index()]);
        Timing { time: timings().map(|each| each.time).sum(), exposed: timings().map(|each| each.exposed).sum() }
    }
}

/// The devices of the first group of a collective.
pub fn members(plan: &Plan, collective: &Collective) -> Vec<u32> {
    plan.mesh.group(0, &collective.axes).into_iter().map(|rank| plan.mesh.devices[rank].0).collect()
}

/// What limits the routes from the first device to the rest of its group, such as `nvswitch at 450 GB/s to 7 peers`.
pub fn links(plan: &Plan, topology: &Topology, collective: &Collective) -> String {
    let mut peers = BTreeMap::<String, usize>::new();
    for rank in plan.mesh.group(0, &collective.axes) {
        let path = topology.path(plan.mesh.devices[0], plan.mesh.devices[rank]);
        if let Some(kind) = path.bottleneck {
            *peers.entry(format!("{kind} at {}", path.bandwidth)).or_default() += 1;
        }
    }
    some_of(peers.iter().map(|(link, &count)| format!("{link} to {count} peer{}", if count > 1 { "s" } else { "" })), 4)
}

/// Such as `ring`, or `direct, in one exchange with c3`.
pub fn algorithm(collective: &Collective) -> String {
    let Collective { algorithm, bucket, .. } = collective;
    bucket.map_or(algorithm.to_string(), |bucket| format!("{algorithm}, in one exchange with {bucket}"))
}
