//! Joins the fragments of one device into its graph of an entry, in the order that was decided for all devices.

use super::expansion::Expansion;
use super::layout_of;
use super::local::{LocalEntry, LocalOp, Manner, Move, Piece, Strided};
use super::order::{Order, Start};
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::{CollectiveId, SlotId, ValueId};
use tg_ir::layout::Mesh;
use tg_ir::module::Entry;
use tg_ir::op::{Op, Stride};
use tg_ir::plan::Stream;
use tg_ir::types::TensorType;

/// An entry, and what all devices have in common in running it.
pub struct Outline<'a> {
    pub entry: &'a Entry,
    pub order: &'a Order,
    /// For each value, the number of its expansion, and the collective that its exchanges name.
    pub steps: Vec<(usize, CollectiveId)>,
}

struct Assembler<'a> {
    outline: &'a Outline<'a>,
    expansions: &'a [Expansion],
    mesh: &'a Mesh,
    rank: usize,
    graph: Graph<LocalOp>,
    values: Vec<Option<ValueId>>,
}

/// A fragment that is being appended: the value that it is for, and what its nodes have become so far.
type Progress = (ValueId, Vec<ValueId>);

pub fn assemble(outline: &Outline, expansions: &[Expansion], mesh: &Mesh, rank: usize) -> LocalEntry {
    let Outline { entry, order, .. } = outline;
    let (graph, values) = (Graph::default(), vec![None; entry.graph.len()]);
    let mut this = Assembler { outline, expansions, mesh, rank, graph, values };
    let mut is_placed = order.is_deferred.clone();
    order.starts.iter().flat_map(|start| &start.values).for_each(|value| is_placed[value.index()] = true);
    let mut starts = order.starts.iter().peekable();
    for at in 0..=entry.graph.len() {
        while let Some(start) = starts.next_if(|start| start.at == at) {
            this.start(start);
        }
        if is_placed.get(at) == Some(&false) {
            this.demand(ValueId::new(at));
        }
    }
    let outputs = entry.fetched().map(|value| this.demand(value)).collect();
    let writes = entry.writes.iter().map(|&(stored, value)| (stored, this.demand(value))).collect();
    LocalEntry { graph: this.graph, inputs: entry.inputs.len(), outputs, writes, always_rounds: false }
}

impl<'a> Assembler<'a> {
    fn nodes(&self, value: ValueId) -> &'a super::expansion::Variant {
        let expansion = &self.expansions[self.outline.steps[value.index()].0];
        &expansion.variants[expansion.of(self.rank).0]
    }

    /// Appends a value unless it is there, after those of its sources that are not.
    fn demand(&mut self, wanted: ValueId) -> ValueId {
        let mut pending = vec![wanted];
        while let Some(&value) = pending.last() {
            let node = &self.outline.entry.graph[value];
            if let Some(&missing) = node.operands.iter().find(|operand| self.values[operand.index()].is_none()) {
                pending.push(missing);
                continue;
            }
            pending.pop();
            if self.values[value.index()].is_some() {
                continue;
            }
            if let Op::Input(_) | Op::Read(_) = node.op {
                let ty =
                    TensorType::new(node.ty.dtype, layout_of(node).shard(&node.ty.shape, self.mesh, self.rank).shape());
                let local = self.push(node.op.clone().into(), &[], ty, node.origin);
                self.define(value, local);
            } else {
                let progress = self.begin(value);
                self.finish(progress, Stream::Compute);
            }
        }
        self.values[wanted.index()].expect("it was just appended")
    }

    fn push(&mut self, op: LocalOp, operands: &[ValueId], ty: TensorType, origin: Origin) -> ValueId {
        self.graph.push(Node::new(op, operands, ty, origin))
    }

    fn define(&mut self, value: ValueId, local: ValueId) {
        self.outline.entry.graph[value].name.iter().for_each(|name| self.graph.name(local, name.clone()));
        self.values[value.index()] = Some(local);
    }

    fn begin(&mut self, value: ValueId) -> Progress {
        let operands = self.outline.entry.graph[value].operands.iter();
        (value, operands.map(|&operand| self.values[operand.index()].unwrap_or_else(|| self.demand(operand))).collect())
    }

    /// The next node of a fragment, as it is to be appended.
    fn next(&self, (value, locals): &Progress, stream: Stream) -> Option<Node<LocalOp>> {
        let (template, (expansion, id)) =
            (self.nodes(*value).nodes.get(locals.len())?, self.outline.steps[value.index()]);
        let relocate = |slot: &mut SlotId| *slot = SlotId::new(self.expansions[expansion].first_slot + slot.index());
        let mut op = template.op.clone();
        match &mut op {
            LocalOp::Compute(_) => {}
            LocalOp::Table(slot) => relocate(slot),
            LocalOp::Rearrange(moves) => {
                moves.iter_mut().flat_map(|it| &mut it.shift).for_each(|it| relocate(&mut it.slot))
            }
            LocalOp::Exchange { collective, manner, .. } => (*collective, manner.stream) = (id, stream),
        }
        let operands: Vec<ValueId> = template.operands.iter().map(|operand| locals[operand.index()]).collect();
        Some(Node::new(op, operands, template.ty.clone(), self.outline.entry.graph[*value].origin))
    }

    fn finish(&mut self, mut progress: Progress, stream: Stream) {
        while let Some(node) = self.next(&progress, stream) {
            progress.1.push(self.graph.push(node));
        }
        self.define(progress.0, progress.1[self.nodes(progress.0).result.index()]);
    }

    fn start(&mut self, start: &Start) {
        let mut members: Vec<Progress> = start.values.iter().map(|&value| self.begin(value)).collect();
        if members.len() > 1 {
            let mut exchanges = Vec::new();
            for (number, progress) in members.iter_mut().enumerate() {
                while let Some(node) = self.next(progress, start.stream) {
                    if let LocalOp::Exchange { .. } = node.op {
                        exchanges.push((number, node));
                        break;
                    }
                    progress.1.push(self.graph.push(node));
                }
            }
            let (numbers, exchanges): (Vec<usize>, Vec<_>) = exchanges.into_iter().unzip();
            numbers.into_iter().zip(self.merge(&exchanges)).for_each(|(number, result)| members[number].1.push(result));
        }
        for progress in members {
            let value = progress.0;
            self.finish(progress, start.stream);
            if start.at < value.index() {
                self.keep(value);
            }
        }
    }

    /// Has a reduction of received terms made now, and not inside a much later kernel until which they would be kept.
    fn keep(&mut self, value: ValueId) {
        let reduces = |node: &Node<LocalOp>| matches!(node.op, LocalOp::Compute(Op::Reduce { .. } | Op::Map(_)));
        let local = self.demand(value);
        let Node { ty, origin, .. } = self.graph[local].clone();
        if ty.elements() > 0 && self.nodes(value).nodes.iter().any(reduces) {
            let [from, to] = [(); 2].map(|()| Strided { offset: 0, strides: vec![1] });
            let all = Move { operand: 0, extents: vec![ty.elements()], from, to, shift: None };
            let kept = self.push(LocalOp::Rearrange(vec![all]), &[local], ty, origin);
            self.define(value, kept);
        }
    }

    /// Appends one exchange that does the work of several, and gives the result of each.
    fn merge(&mut self, exchanges: &[Node<LocalOp>]) -> Vec<ValueId> {
        let [Node { op: LocalOp::Exchange { collective, axes, manner, .. }, ty, origin, .. }, _, ..] = exchanges else {
            return exchanges.iter().map(|only| self.graph.push(only.clone())).collect();
        };
        let (size, origin, Manner { library, .. }) = (self.mesh.group_size(axes), *origin, *manner);
        // A library's buffer may have a row for each member, and those of a bucket lie side by side.
        let [rows_in, rows_out] = library.map_or([1; 2], |(operation, _)| operation.shares(size));
        let matrix = |rows: u64, elements: u64| TensorType::new(ty.dtype, [rows, elements / rows]);
        let (mut operands, mut all_sends, mut all_receives, mut read, mut written) = (vec![], vec![], vec![], 0, 0);
        for node in exchanges {
            let LocalOp::Exchange { sends, receives, .. } = &node.op else { unreachable!("only exchanges are merged") };
            all_sends.extend(sends.iter().map(|&piece| Piece { offset: piece.offset + read, ..piece }));
            all_receives.extend(receives.iter().map(|&piece| Piece { offset: piece.offset + written, ..piece }));
            written += node.ty.elements();
            if !sends.is_empty() {
                let elements = self.graph[node.operands[0]].ty.elements();
                operands.push(self.push(Op::Reshape.into(), &node.operands, matrix(rows_in, elements), node.origin));
                read += elements;
            }
        }
        if library.is_some() {
            all_sends = vec![Piece { elements: read, ..all_sends[0] }];
            all_receives = vec![Piece { elements: written, ..all_receives[0] }];
        }
        let operand = match operands[..] {
            [] => exchanges[0].operands[0],
            [only] => only,
            _ => self.push(Op::Concat { axis: 1 }.into(), &operands, matrix(rows_in, read), origin),
        };
        let (collective, axes, manner) = (*collective, axes.clone(), *manner);
        let exchange = LocalOp::Exchange { collective, axes, sends: all_sends, receives: all_receives, manner };
        let (merged, mut start) = (self.push(exchange, &[operand], matrix(rows_out, written), origin), 0);
        let result = |node: &Node<LocalOp>| {
            let slice = Op::Slice(vec![Stride::WHOLE, Stride { start, step: 1 }]);
            start += node.ty.elements() / rows_out;
            let columns = self.push(slice.into(), &[merged], matrix(rows_out, node.ty.elements()), node.origin);
            self.push(Op::Reshape.into(), &[columns], node.ty.clone(), node.origin)
        };
        exchanges.iter().map(result).collect()
    }
}
