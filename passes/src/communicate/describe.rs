//! The record of each collective that a plan keeps: what it is called, how large it is and why it exists.

use super::expansion::OpExpansion;
use super::reshard::Roles;
use super::sharded_op::{LOG_SUM_EXP_DIM, ShardedOp, ShardedValue};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::layout::{Mesh, Placement};
use tg_ir::module::Module;
use tg_ir::op::Op;
use tg_ir::plan::{Collective, CollectiveAlgorithm, CollectiveKind};
use tg_ir::text;
use tg_ir::types::{DType, TensorType};
use tg_ir::units::Bytes;

/// What the collectives of all equal ops have in common.
pub struct CollectiveDescription {
    kind: CollectiveKind,
    axes: Vec<AxisId>,
    bytes: Bytes,
    algorithm: CollectiveAlgorithm,
    /// The layouts of the first operand and of the result, as text.
    layout_before: String,
    layout_after: String,
}

impl CollectiveDescription {
    /// That of an op whose expansion communicates.
    pub fn new(sharded: &ShardedOp<'_>, expansion: &OpExpansion, algorithm: CollectiveAlgorithm, mesh: &Mesh) -> Self {
        let operand = sharded.operands[0];
        let result = sharded.result;
        let mut kind = CollectiveKind::AllGather;
        let mut axes = sharded.summary_axes();
        let shards = mesh.group_size(&axes) as u64;
        // The whole of what is communicated, laid out like the first operand.
        let mut moved = operand.ty.clone();
        match sharded.op {
            Op::Scan { axis } => moved.shape[*axis] = shards,
            Op::TopK { axis } => moved.shape[*axis] = shards * result.ty.shape[*axis],
            op if op.attention().is_some() => {
                moved.shape[LOG_SUM_EXP_DIM] = shards;
                moved.dtype = DType::F32;
            }
            _ => {
                let reshard_axes = Roles::of(operand.layout, result.layout);
                kind = reshard_axes.kind(operand.layout, result.layout);
                axes = reshard_axes.group;
            }
        }

        let mut elements = elements_in_group(&moved, operand, &axes, mesh);
        if kind == CollectiveKind::Permute {
            // The layouts do not show whether a reshard within a dimension is among neighbours, but the sends do.
            if expansion.sends().all(|sends| sends.len() == mesh.group_size(&axes)) {
                kind = CollectiveKind::AllToAll;
            } else {
                let sent = expansion.sends().map(|sends| sends.iter().map(|send| send.elements).sum());
                elements = sent.max().unwrap_or(0);
            }
        }
        Self {
            kind,
            axes,
            bytes: Bytes(elements * moved.dtype.size()),
            algorithm,
            layout_before: text::layout(operand.layout, &operand.ty.shape, mesh),
            layout_after: text::layout(result.layout, &result.ty.shape, mesh),
        }
    }

    /// The record for `value` of `graph`, which is that of entry number `entry`.
    pub fn record(&self, module: &Module, entry: usize, graph: &Graph, value: ValueId) -> Collective {
        Collective {
            entry,
            kind: self.kind,
            axes: self.axes.clone(),
            bytes: self.bytes,
            origin: graph[value].origin,
            reason: self.reason(module, graph, value),
            algorithm: self.algorithm,
            bucket: None,
        }
    }

    fn reason(&self, module: &Module, graph: &Graph, value: ValueId) -> String {
        let Self { layout_before, layout_after, .. } = self;
        let node = &graph[value];
        if node.op.attention().is_some() {
            return "attention's keys are split, so it gathers each shard's log-sum-exp".into();
        }
        let operand = &graph[node.operands[0]];
        let subject = match &operand.name {
            Some(name) => format!("{name:?}"),
            None => format!("the result of {}", operand.op.name()),
        };
        if let Op::Scan { .. } | Op::TopK { .. } = node.op {
            return format!("{subject} is {layout_before}, so {} combines a summary of each shard", node.op.name());
        }
        let consumer = match first_consumer(graph, value) {
            Some(user) => format!("{} at {}", user.op.name(), user.origin.brief(&module.files)),
            None => "the entry's result".into(),
        };
        format!("{subject} is {layout_before}, but {consumer} needs {layout_after}")
    }
}

/// How many elements of `moved` the first group along `axes` has between its ranks.
fn elements_in_group(moved: &TensorType, operand: ShardedValue<'_>, axes: &[AxisId], mesh: &Mesh) -> u64 {
    let mut layout = operand.layout.clone();
    for axis in axes {
        layout.0[axis.index()] = Placement::Replicated;
    }
    layout.shard(&moved.shape, mesh, 0).elements()
}

/// The earliest user of a value, looking through any further reshards.
fn first_consumer(graph: &Graph, mut value: ValueId) -> Option<&Node> {
    loop {
        // Users come latest first.
        value = graph.users(value).last()?;
        if graph[value].op != Op::Reshard {
            return Some(&graph[value]);
        }
    }
}
