//! A collective that a plan should do without, which is how `tg explain` finds what it would cost to avoid one.

use super::values::Value;
use crate::communicate::ReshardAxes;
use std::collections::BTreeSet;
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::ValueId;
use tg_ir::layout::Layout;
use tg_ir::module::{Entry, Module};
use tg_ir::op::Op;
use tg_ir::plan::CollectiveKind;

/// A collective, and those that would only be the same one moved across a reshape or an elementwise op.
#[derive(Clone, Debug)]
pub struct AvoidedCollective {
    entry: usize,
    kind: CollectiveKind,
    elements: u64,
    /// Where the value that it moves is made.
    source: Origin,
    /// Where that value and its like are made.
    region: BTreeSet<Origin>,
    /// How many such collectives the plan has that it was found in.
    count: usize,
}

impl AvoidedCollective {
    /// The collective that `value` is in an entry of `partitioned`, which was made of `source`.
    pub fn new(source: &Module, partitioned: &Module, entry: usize, value: ValueId) -> Option<Self> {
        let partitioned_entry = &partitioned.entries[entry];
        let (moved, kind) = moved_by(partitioned_entry, &partitioned_entry.graph[value])?;
        let region = region_around(&source.entries[entry].graph, moved);
        let mut avoided = Self { entry, kind, elements: moved.ty.elements(), source: moved.origin, region, count: 0 };
        avoided.count = avoided.sources_in(partitioned).len();
        Some(avoided)
    }

    /// Whether a partitioned module lacks the collective, and has not merely moved it.
    pub fn is_absent_from(&self, module: &Module) -> bool {
        let sources = self.sources_in(module);
        !sources.contains(&self.source) && sources.len() < self.count
    }

    /// Where each value is made that a partitioned module moves in this way.
    fn sources_in(&self, module: &Module) -> Vec<Origin> {
        let entry = &module.entries[self.entry];
        let collectives = entry.graph.nodes().filter_map(|(_, node)| moved_by(entry, node));
        let alike = collectives.filter(|(moved, kind)| *kind == self.kind && moved.ty.elements() == self.elements);
        alike.map(|(moved, _)| moved.origin).filter(|origin| self.region.contains(origin)).collect()
    }

    pub(super) fn concerns(&self, value: &Value) -> bool {
        value.entry == self.entry && value.ty.elements() == self.elements && self.region.contains(&value.origin)
    }

    /// Whether `user` causes it by wanting in layout `to` a value that it [concerns](Self::concerns) and that lies in `from`.
    pub(super) fn is_caused_by(&self, user: &Op, from: &Layout, to: &Layout) -> bool {
        collective_for(user, from, to) == Some(self.kind)
    }
}

fn collective_for(user: &Op, from: &Layout, to: &Layout) -> Option<CollectiveKind> {
    let axes = ReshardAxes::of(from, to);
    match user {
        Op::Scan { axis } | Op::TopK { axis } if !to.splits(*axis).is_empty() => Some(CollectiveKind::AllGather),
        _ if axes.group.is_empty() => None,
        // Only the expansion tells these two apart.
        _ if axes.kind(from, to) == CollectiveKind::Permute => Some(CollectiveKind::AllToAll),
        _ => Some(axes.kind(from, to)),
    }
}

/// The node that made the operand of `node`, and the collective that `node` is, in a partitioned entry.
fn moved_by<'a>(entry: &'a Entry, node: &Node) -> Option<(&'a Node, CollectiveKind)> {
    let mut source = &entry.graph[*node.operands.first()?];
    let from = source.layout.as_ref()?;
    let to = if node.op == Op::Reshard { node.layout.as_ref()? } else { from };
    let kind = collective_for(&node.op, from, to)?;
    while source.op == Op::Reshard {
        source = &entry.graph[source.operands[0]];
    }
    Some((source, kind))
}

/// The origins of `moved`, and of the values of its size that views and elementwise ops join to it.
fn region_around(graph: &Graph, moved: &Node) -> BTreeSet<Origin> {
    let passes_on = |node: &Node| node.op.is_view() || matches!(node.op, Op::Map(_) | Op::Pin(_));
    let copies = graph.nodes().filter(|(_, node)| node.origin == moved.origin && node.ty == moved.ty);
    let mut pending: Vec<ValueId> = copies.map(|(value, _)| value).collect();
    let mut seen = BTreeSet::new();
    while let Some(value) = pending.pop() {
        if graph[value].ty.elements() == moved.ty.elements() && seen.insert(value) {
            if passes_on(&graph[value]) {
                pending.extend(&graph[value].operands);
            }
            pending.extend(graph.users(value).filter(|&user| passes_on(&graph[user])));
        }
    }
    seen.into_iter().map(|value| graph[value].origin).chain([moved.origin]).collect()
}
