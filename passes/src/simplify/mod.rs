//! The **simplify** pass: folds constants, merges duplicates, cancels views, recognises attention, cheapens
//! range checks and drops what no result needs.
//!
//! It also puts each input, stored tensor and constant just before its first use, so that repeated blocks have the
//! same form however their source was written.

mod checks;
mod peephole;
mod recognise;
mod unfuse;

pub(crate) use peephole::Builder;

use peephole::meeting_shape;

use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::module::{Entry, Module};
use tg_ir::op::Op;
use tg_ir::types::TensorType;

/// Simplifies a module that is not yet partitioned.
pub fn simplify(module: &Module) -> Module {
    let _span = tracing::info_span!("simplify").entered();
    let simplified = |entry: &Entry| {
        let entry = checks::cheapen(prune(&rewrite(entry, true, |_| None)));
        let results: Vec<ValueId> = entry.results().collect();
        let find = |value| recognise::find(&entry.graph, &results, value);
        if entry.graph.nodes().any(|(value, _)| find(value).is_some()) {
            prune(&rewrite(&entry, true, find))
        } else {
            entry
        }
    };
    Module { entries: module.entries.iter().map(simplified).collect(), ..module.clone() }
}

/// A simplified module with plain ops in the place of attention.
pub fn unfuse_attention(module: &Module) -> Module {
    Module {
        entries: module.entries.iter().map(|entry| prune(&rewrite(entry, false, |_| None))).collect(),
        ..module.clone()
    }
}

fn rewrite(entry: &Entry, fuses: bool, find: impl Fn(ValueId) -> Option<recognise::Found>) -> Entry {
    let mut builder = Builder::<Op>::default();
    let mut values: Vec<ValueId> = Vec::with_capacity(entry.graph.len());
    for (old, node) in entry.graph.nodes() {
        let operands: Vec<ValueId> = node.operands.iter().map(|operand| values[operand.index()]).collect();
        (builder.origin, builder.phase) = (node.origin, node.phase);
        let value = match (&node.op, find(old)) {
            (_, Some(found)) => found.build(&entry.graph, &values, &mut builder),
            (op, _)
                if let Some((attention, result)) = op.attention()
                    && !(fuses && unfuse::has_kernel(builder.ty(operands[0]))) =>
            {
                unfuse::attention(&mut builder, attention, result, &operands, node.ty.clone())
            }
            // An op's results are added together, so that one which is first wanted later is found here, where one
            // kernel writes them all. Those that nothing wants are pruned.
            (Op::Result(result), _) => builder.add_all(result.op, &operands)[result.index],
            (op, _) => add(&mut builder, op.clone(), &operands, node.ty.clone()),
        };
        if let Some(name) = &node.name {
            builder.graph.name(value, name.clone());
        }
        values.push(value);
    }
    entry.with_graph(builder.graph, |value| values[value.index()])
}

/// Adds a node in the form that partitions best.
fn add(builder: &mut Builder<Op>, op: Op, operands: &[ValueId], ty: TensorType) -> ValueId {
    if let (Op::Reshape, &[operand]) = (&op, operands) {
        let between = meeting_shape(&builder.ty(operand).shape, &ty.shape);
        let operand = between.map_or(operand, |shape| builder.reshape(operand, shape));
        return builder.reshape(operand, ty.shape);
    }
    builder.add(op, operands, ty)
}

/// Keeps the inputs and what the results need, with each node that has no operands moved to just before its first use.
pub(crate) fn prune(entry: &Entry) -> Entry {
    let needed = entry.graph.needed_by(entry.results());
    let mut graph = Graph::default();
    let mut values: Vec<Option<ValueId>> = vec![None; entry.graph.len()];
    let computed = entry.graph.nodes().filter(|(value, node)| needed[value.index()] && !node.operands.is_empty());
    let order = computed.flat_map(|(value, node)| node.operands.iter().copied().chain([value])).chain(entry.results());

    for value in order {
        if values[value.index()].is_none() {
            let node = &entry.graph[value];
            let operands = node.operands.iter().filter_map(|operand| values[operand.index()]).collect();
            values[value.index()] = Some(graph.push(Node { operands, ..node.clone() }));
        }
    }
    for (number, input) in entry.inputs.iter().enumerate() {
        if !graph.nodes().any(|(_, node)| node.op == Op::Input(number)) {
            graph.push(Node::new(Op::Input(number), [], input.ty.clone(), input.origin));
        }
    }
    entry.with_graph(graph, |value| values[value.index()].expect("every result was placed"))
}
