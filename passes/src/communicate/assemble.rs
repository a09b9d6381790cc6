//! Joins the fragments of one rank into its graph of an entry, in the order that was decided for all ranks.

use super::bucket_exchange;
use super::expansion::{GraphFragment, OpExpansion};
use super::layout_of;
use super::local_graph::{LocalEntry, LocalOp};
use super::overlap::{CollectiveOrder, CollectiveStart};
use super::strided_copy::StridedCopy;
use rustc_hash::FxHashMap;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{CollectiveId, SlotId, ValueId};
use tg_ir::layout::Mesh;
use tg_ir::microbatch::Phase;
use tg_ir::module::Entry;
use tg_ir::op::Op;
use tg_ir::plan::Stream;
use tg_ir::types::TensorType;

/// An entry, and what all ranks have in common in running it.
pub struct ExpandedEntry<'a> {
    pub entry: &'a Entry,
    pub order: &'a CollectiveOrder,
    /// One for each value of the entry's graph.
    pub values: Vec<ExpandedValue>,
}

#[derive(Clone, Copy)]
pub struct ExpandedValue {
    /// The number of its op's expansion.
    pub expansion: usize,
    /// The collective that its exchanges name, if it has any.
    pub collective: CollectiveId,
}

struct GraphAssembler<'a> {
    expanded: &'a ExpandedEntry<'a>,
    expansions: &'a [OpExpansion],
    mesh: &'a Mesh,
    rank: usize,
    graph: Graph<LocalOp>,
    /// What each value of the partitioned graph has become, once it is appended.
    local_values: Vec<Option<ValueId>>,
    /// The grouped matmuls of one phase share the sorting of their rows.
    routing_steps: FxHashMap<(Phase, Op, Vec<ValueId>, TensorType), ValueId>,
}

/// A fragment that is being appended.
struct FragmentCursor {
    /// The value of the partitioned graph that it is for.
    value: ValueId,
    /// What its nodes have become so far.
    appended: Vec<ValueId>,
}

pub fn assemble(expanded: &ExpandedEntry<'_>, expansions: &[OpExpansion], mesh: &Mesh, rank: usize) -> LocalEntry {
    let ExpandedEntry { entry, order, .. } = expanded;
    let node_count = entry.graph.len();
    let local_values = vec![None; node_count];
    let mut assembler = GraphAssembler {
        expanded,
        expansions,
        mesh,
        rank,
        graph: Graph::default(),
        local_values,
        routing_steps: FxHashMap::default(),
    };

    // A collective is appended where it starts, and a deferred value where it is first needed.
    let mut is_moved = order.is_deferred.clone();
    for value in order.starts.iter().flat_map(|start| &start.values) {
        is_moved[value.index()] = true;
    }
    let mut starts = order.starts.iter().peekable();
    for (position, is_moved) in is_moved.into_iter().enumerate() {
        while let Some(start) = starts.next_if(|start| start.position == position) {
            assembler.start_collectives(start);
        }
        if !is_moved {
            assembler.local_value(ValueId::new(position));
        }
    }
    for start_after_last_node in starts {
        assembler.start_collectives(start_after_last_node);
    }

    let outputs = entry.fetched().map(|value| assembler.local_value(value)).collect();
    let writes = entry.writes.iter().map(|&(stored, value)| (stored, assembler.local_value(value))).collect();
    LocalEntry { graph: assembler.graph, inputs: entry.inputs.len(), outputs, writes, always_rounds: false }
}

impl<'a> GraphAssembler<'a> {
    fn partitioned_node(&self, value: ValueId) -> &'a Node {
        &self.expanded.entry.graph[value]
    }

    fn expansion(&self, value: ValueId) -> &'a OpExpansion {
        &self.expansions[self.expanded.values[value.index()].expansion]
    }

    fn fragment(&self, value: ValueId) -> &'a GraphFragment {
        self.expansion(value).fragment_of(self.rank)
    }

    /// What a value has become. If it is not there yet it is appended, after those of its ancestors that are not.
    fn local_value(&mut self, wanted: ValueId) -> ValueId {
        // A chain of deferred values may be too long for recursion.
        let mut pending = vec![wanted];
        while let Some(&value) = pending.last() {
            let operands = &self.partitioned_node(value).operands;
            if let Some(&missing) = operands.iter().find(|operand| self.local_values[operand.index()].is_none()) {
                pending.push(missing);
                continue;
            }
            pending.pop();
            if self.local_values[value.index()].is_none() {
                self.append(value);
            }
        }
        self.local_values[wanted.index()].expect("it was just appended")
    }

    fn append(&mut self, value: ValueId) {
        let node = self.partitioned_node(value);
        // All inputs and reads of one type and layout share an expansion, which cannot say which of them this is.
        if let Op::Input(_) | Op::Read(_) = node.op {
            let shard = layout_of(node).shard(&node.ty.shape, self.mesh, self.rank);
            let ty = TensorType::new(node.ty.dtype, shard.shape());
            let local = self.graph.push(Node::new(node.op.clone().into(), [], ty, node.origin));
            self.define(value, local);
        } else {
            let cursor = self.begin_fragment(value);
            self.finish_fragment(cursor, Stream::Compute);
        }
    }

    fn define(&mut self, value: ValueId, local: ValueId) {
        if let Some(name) = &self.partitioned_node(value).name {
            self.graph.name(local, name.clone());
        }
        self.local_values[value.index()] = Some(local);
    }

    /// A cursor just past the nodes that stand for the operands.
    fn begin_fragment(&mut self, value: ValueId) -> FragmentCursor {
        let mut appended = Vec::with_capacity(self.fragment(value).nodes.len());
        for &operand in &self.partitioned_node(value).operands {
            appended.push(self.local_values[operand.index()].unwrap_or_else(|| self.local_value(operand)));
        }
        FragmentCursor { value, appended }
    }

    /// The next node of a fragment, with the operands, table slots, collective and stream that it has in this graph.
    fn next_node(&self, cursor: &FragmentCursor, stream: Stream) -> Option<Node<LocalOp>> {
        let template = self.fragment(cursor.value).nodes.get(cursor.appended.len())?;
        let first_slot = self.expansion(cursor.value).first_slot;
        let own_collective = self.expanded.values[cursor.value.index()].collective;
        let mut op = template.op.clone();
        match &mut op {
            LocalOp::Compute(_) | LocalOp::Kernel(_) => {}
            LocalOp::Table(slot) => *slot = SlotId::new(first_slot + slot.index()),
            LocalOp::Rearrange(copies) => {
                for shift in copies.iter_mut().flat_map(|copy| &mut copy.shift) {
                    shift.slot = SlotId::new(first_slot + shift.slot.index());
                }
            }
            LocalOp::Exchange { collective, mode, .. } => {
                *collective = own_collective;
                mode.stream = stream;
            }
            LocalOp::Loop(local_loop) => {
                local_loop.collective = own_collective;
                local_loop.first_slot = first_slot;
            }
        }
        let operands: Vec<ValueId> = template.operands.iter().map(|operand| cursor.appended[operand.index()]).collect();
        Some(Node::new(op, operands, template.ty.clone(), self.partitioned_node(cursor.value).origin))
    }

    fn finish_fragment(&mut self, mut cursor: FragmentCursor, stream: Stream) {
        let partitioned = self.partitioned_node(cursor.value);
        while let Some(node) = self.next_node(&cursor, stream) {
            cursor.appended.push(match (&partitioned.op, &node.op) {
                (Op::Grouped(_) | Op::Routed(_), LocalOp::Compute(op)) => {
                    let key = (partitioned.phase, op.clone(), node.operands.to_vec(), node.ty.clone());
                    *self.routing_steps.entry(key).or_insert_with(|| self.graph.push(node))
                }
                _ => self.graph.push(node),
            });
        }
        let result = self.fragment(cursor.value).result;
        self.define(cursor.value, cursor.appended[result.index()]);
    }

    /// Appends the nodes of a fragment up to its next exchange, and gives that without appending it.
    fn advance_to_exchange(&mut self, cursor: &mut FragmentCursor, stream: Stream) -> Option<Node<LocalOp>> {
        loop {
            let node = self.next_node(cursor, stream)?;
            if node.op.is_exchange() {
                return Some(node);
            }
            cursor.appended.push(self.graph.push(node));
        }
    }

    fn start_collectives(&mut self, start: &CollectiveStart) {
        let mut cursors: Vec<FragmentCursor> = start.values.iter().map(|&value| self.begin_fragment(value)).collect();
        if cursors.len() > 1 {
            self.exchange_as_bucket(&mut cursors, start.stream);
        }
        for cursor in cursors {
            let value = cursor.value;
            self.finish_fragment(cursor, start.stream);
            if start.position < value.index() {
                self.materialize_reduction(value);
            }
        }
    }

    /// Takes each fragment of a bucket past its exchange, by one exchange for all.
    fn exchange_as_bucket(&mut self, cursors: &mut [FragmentCursor], stream: Stream) {
        let mut waiting = Vec::new();
        let mut exchanges = Vec::new();
        for cursor in cursors {
            if let Some(exchange) = self.advance_to_exchange(cursor, stream) {
                exchanges.push(exchange);
                waiting.push(cursor);
            }
        }
        let results = bucket_exchange::append_as_one(&mut self.graph, self.mesh, &exchanges);
        for (cursor, result) in waiting.into_iter().zip(results) {
            cursor.appended.push(result);
        }
    }

    /// Has a reduction of received partial results made now, by copying its total. Otherwise it would be fused into a
    /// much later kernel, and all the partial results would stay live until then.
    fn materialize_reduction(&mut self, value: ValueId) {
        let local = self.local_value(value);
        let Node { ty, origin, .. } = &self.graph[local];
        let mut nodes = self.fragment(value).nodes.iter();
        let reduces = nodes.any(|node| matches!(node.op, LocalOp::Compute(Op::Reduce { .. } | Op::Map(_))));
        if reduces && ty.elements() > 0 {
            let copy = LocalOp::Rearrange(vec![StridedCopy::contiguous(0, 0, 0, ty.elements())]);
            let node = Node::new(copy, [local], ty.clone(), *origin);
            let materialized = self.graph.push(node);
            self.define(value, materialized);
        }
    }
}
