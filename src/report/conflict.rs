//! Why a collective is there: the layout that its value is produced in, the one that it is needed in, and the pins that
//! are nearest to each.

use super::phrases::abridged;
use super::pins::{PinTracer, SourcePin};
use std::iter::successors;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::layout::Placement;
use tg_ir::op::Op;
use tg_ir::plan::Collective;
use tg_passes::communicate::reason_describes;

/// One side of a conflict.
pub struct LayoutDemand {
    pub text: String,
    pub pins: Vec<SourcePin>,
}

pub struct LayoutConflict {
    /// The node of the partitioned entry that communicates.
    pub value: ValueId,
    pub producer: LayoutDemand,
    pub consumer: LayoutDemand,
}

impl LayoutConflict {
    /// None if no node of the partitioned module answers to the collective's reason.
    pub fn find(tracer: &PinTracer<'_>, collective: &Collective) -> Option<Self> {
        let graph = &tracer.partitioned.entries.get(collective.entry)?.graph;
        let finder = ConflictFinder { tracer, collective, graph };
        let value = finder.communicating_value()?;
        let operands = &graph[value].operands;

        // A value that is replicated over the collective's group cannot be why this one is not.
        let producer_pins = tracer.nearest_pins(collective.entry, operands[0], |other| finder.is_sharded(other));
        let mut consumer_pins = tracer.nearest_pins(collective.entry, value, |other| !operands.contains(&other));
        consumer_pins.retain(|pin| !producer_pins.contains(pin));
        Some(Self {
            value,
            producer: LayoutDemand { text: finder.describe_producer(&graph[operands[0]]), pins: producer_pins },
            consumer: LayoutDemand { text: finder.describe_consumer(value), pins: consumer_pins },
        })
    }

    /// The pins near either side.
    pub fn pins(&self) -> Vec<SourcePin> {
        [&self.producer.pins[..], &self.consumer.pins].concat()
    }
}

struct ConflictFinder<'a> {
    tracer: &'a PinTracer<'a>,
    collective: &'a Collective,
    /// That of the collective's entry, after partitioning.
    graph: &'a Graph,
}

impl ConflictFinder<'_> {
    /// The node that the collective comes from. A plan keeps only its source line and its reason, so those are matched.
    fn communicating_value(&self) -> Option<ValueId> {
        let mut first_match = None;
        for (value, node) in self.graph.nodes() {
            if node.origin != self.collective.origin
                || node.operands.is_empty()
                || !reason_describes(&self.collective.reason, self.tracer.partitioned, self.graph, node)
            {
                continue;
            }
            // Values with no names may read alike, but the group's part of the right one has the collective's size.
            if self.bytes_in_group(node) == Some(self.collective.bytes.0) {
                return Some(value);
            }
            first_match = first_match.or(Some(value));
        }
        first_match
    }

    /// The size of what the collective's first group holds of the operand of `node`.
    fn bytes_in_group(&self, node: &Node) -> Option<u64> {
        let operand = &self.graph[node.operands[0]];
        let mut gathered = operand.layout.clone()?;
        for axis in &self.collective.axes {
            gathered.0[axis.index()] = Placement::Replicated;
        }
        let shard = gathered.shard(&operand.ty.shape, self.tracer.partitioned.placed_mesh()?, 0);
        Some(shard.elements() * node.ty.dtype.size())
    }

    /// Whether `value` is other than replicated along some axis of the collective.
    fn is_sharded(&self, value: ValueId) -> bool {
        let Some(layout) = &self.graph[value].layout else { return false };
        layout
            .placements()
            .any(|(axis, placement)| self.collective.axes.contains(&axis) && *placement != Placement::Replicated)
    }

    /// Such as `add at line 7`.
    fn op_and_line(&self, node: &Node) -> String {
        format!("{} at {}", node.op.name(), node.origin.brief(&self.tracer.partitioned.files))
    }

    /// A cast or a view of a weight has no name of its own, so it is called after what it comes from.
    fn value_name(&self, node: &Node) -> String {
        if let Some(name) = &node.name {
            return format!("{name:?}");
        }
        let mut ancestor = node;
        while let [operand] = ancestor.operands[..] {
            ancestor = &self.graph[operand];
            if let Some(name) = &ancestor.name {
                return format!("its result, from {name:?},");
            }
        }
        "its result".into()
    }

    fn describe_producer(&self, producer: &Node) -> String {
        let name = self.value_name(producer);
        let layout = abridged(&self.tracer.layout_text(producer));
        match producer.op {
            Op::Read(_) => format!("{name} is stored as {layout}"),
            Op::Input(_) => format!("{name} is passed in as {layout}"),
            Op::Reshard => format!("an earlier reshard leaves it as {layout}"),
            _ => format!("{} makes {name} as {layout}", self.op_and_line(producer)),
        }
    }

    fn describe_consumer(&self, value: ValueId) -> String {
        let node = &self.graph[value];
        if node.op != Op::Reshard {
            return format!("{} needs a summary of every shard", self.op_and_line(node));
        }
        let layout = abridged(&self.tracer.layout_text(node));
        if self.tracer.pin_of(self.collective.entry, node).is_some() {
            return format!("it is pinned as {layout}");
        }
        // One reshard may be the first of several.
        let downstream = successors(Some(value), |&value| self.graph.users(value).last());
        if let Some(user) = downstream.map(|user| &self.graph[user]).find(|user| user.op != Op::Reshard) {
            return format!("{} needs it as {layout}", self.op_and_line(user));
        }
        let writes = &self.tracer.partitioned.entries[self.collective.entry].writes;
        if writes.iter().any(|&(_, written)| written == value) {
            format!("it is stored as {layout}")
        } else {
            format!("it is passed out as {layout}")
        }
    }
}
