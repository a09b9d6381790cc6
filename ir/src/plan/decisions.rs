//! Takes a [`Lock`] from a plan.

use super::Plan;
use crate::lock::{self, DecisionSource, Lock, LockedCollectives, LockedEntry};
use crate::module::Module;

impl Lock {
    /// The decisions of a partitioned module and its plan.
    pub fn of(module: &Module, plan: &Plan, strategy: String) -> Self {
        let entries = module.entries.iter().enumerate().map(|(number, entry)| LockedEntry {
            name: entry.name.clone(),
            values: lock::merge_layers(lock::value_layouts(entry)),
            collectives: count_collectives(plan, number),
        });
        Self {
            axes: module.placed_mesh().map_or(vec![], |mesh| mesh.axes.clone()),
            strategy,
            storage: lock::merge_layers(lock::storage_layouts(module)),
            entries: entries.collect(),
        }
    }
}

/// How many collectives of each kind, group and size an entry has, in the order of their first appearance.
fn count_collectives(plan: &Plan, entry: usize) -> Vec<LockedCollectives> {
    let mut counts: Vec<LockedCollectives> = Vec::new();
    for collective in plan.collectives.iter().filter(|collective| collective.entry == entry) {
        let single = LockedCollectives {
            kind: collective.kind,
            axes: collective.axes.iter().map(|axis| plan.mesh.axes[axis.index()].name.clone()).collect(),
            bytes: collective.bytes,
            count: 1,
            source: DecisionSource::Model(collective.origin),
        };
        match counts.iter_mut().find(|known| known.is_like(&single)) {
            Some(known) => known.count += 1,
            None => counts.push(single),
        }
    }
    counts
}
