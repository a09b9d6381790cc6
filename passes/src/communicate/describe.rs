//! The record of each collective that a plan keeps: what it is called, how large it is and why it exists.

use super::expansion::OpExpansion;
use super::layout_of;
use super::reshard::ReshardAxes;
use super::sharded_op::{LOG_SUM_EXP_DIM, ShardedOp, ShardedValue};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::layout::{IndexSet, Mesh, Placement};
use tg_ir::module::{Module, StorageKind};
use tg_ir::op::{Elementwise, Op, RoutedOp, RoutingStep};
use tg_ir::plan::{Collective, CollectiveAlgorithm, CollectiveKind, RoutedRows};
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
        if let Op::Routed(routed) = sharded.op {
            return Self::of_routed(sharded, routed, mesh);
        }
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
                let reshard_axes = ReshardAxes::of(operand.layout, result.layout);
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

    fn of_routed(sharded: &ShardedOp<'_>, RoutedOp { step, routing }: &RoutedOp, mesh: &Mesh) -> Self {
        let result = sharded.result;
        let bytes_to_peer = match step {
            RoutingStep::Assign => (routing.capacity + 1) * DType::I32.size(),
            RoutingStep::Dispatch | RoutingStep::Combine => {
                let row_length: u64 = result.shard(mesh, 0).shape()[routing.row_rank..].iter().product();
                routing.expected_rows * row_length * result.ty.dtype.size()
            }
            RoutingStep::Ids | RoutingStep::Matmul(_) => 0,
        };
        Self {
            kind: CollectiveKind::AllToAll,
            axes: routing.axes(),
            bytes: Bytes(bytes_to_peer * routing.peers() * routing.peers()),
            algorithm: CollectiveAlgorithm::Library,
            layout_before: String::new(),
            layout_after: String::new(),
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
            routed_rows: match &graph[value].op {
                Op::Routed(RoutedOp { routing, .. }) => {
                    Some(RoutedRows { expected: routing.expected_rows, bound: routing.capacity, most: routing.rows })
                }
                _ => None,
            },
        }
    }

    /// Such as `FSDP all-gather of "up.weight" for the matmul at line 81, from [data, _] to [_, _]`.
    /// [`reason_describes`] and [`reason_names`] read it back.
    fn reason(&self, module: &Module, graph: &Graph, value: ValueId) -> String {
        let Self { layout_before, layout_after, .. } = self;
        let node = &graph[value];
        if node.op.attention().is_some() {
            return "all-gather of each shard's log-sum-exp for attention over sharded keys".into();
        }
        let operand = &graph[node.operands[0]];
        let subject = subject(module, graph, operand);
        if let Op::Routed(RoutedOp { step, .. }) = node.op {
            return match step {
                RoutingStep::Assign | RoutingStep::Ids => {
                    format!("all-to-all of the indices of {subject}, for routing")
                }
                RoutingStep::Dispatch => format!("dispatch of {subject} to its experts"),
                RoutingStep::Matmul(_) => "further rounds of a grouped matmul, if routing passes its bound".into(),
                RoutingStep::Combine => format!("combine of {subject} from its experts"),
            };
        }
        if let Op::Scan { .. } | Op::TopK { .. } = node.op {
            let summary = if let Op::Scan { .. } = node.op { "total" } else { "candidates" };
            let op = op_in_prose(graph, node);
            return format!("all-gather of each shard's {summary} for the {op} of {subject} in {layout_before}");
        }

        let consumer = first_consumer(graph, value);
        let is_fsdp = self.kind == CollectiveKind::AllGather
            && underlying_weight(module, graph, operand).is_some()
            && consumer.is_some_and(|consumer| is_data_parallel(module, graph, consumer, &self.axes));
        let collective = if is_fsdp { "FSDP all-gather" } else { self.kind_in_prose(node) };
        let purpose = match consumer {
            Some(consumer) => {
                format!("the {} at {}", op_in_prose(graph, consumer), consumer.origin.brief(&module.files))
            }
            None => "the entry's result".into(),
        };
        format!("{collective} of {subject} for {purpose}, from {layout_before} to {layout_after}")
    }

    fn kind_in_prose(&self, reshard: &Node) -> &'static str {
        match self.kind {
            CollectiveKind::AllReduce => "all-reduce",
            CollectiveKind::AllGather => "all-gather",
            CollectiveKind::ReduceScatter => "reduce-scatter",
            CollectiveKind::AllToAll => "all-to-all",
            CollectiveKind::Broadcast => "broadcast",
            CollectiveKind::Reduce => "reduce",
            CollectiveKind::Scatter => "scatter",
            CollectiveKind::Gather => "gather",
            CollectiveKind::Permute if has_halo(reshard, &self.axes) => "halo exchange",
            CollectiveKind::Permute => "permute",
        }
    }
}

/// Whether `reason` may be that of the collective of `node`, in a partitioned graph. A plan keeps no other link to it.
pub fn reason_describes(reason: &str, module: &Module, graph: &Graph, node: &Node) -> bool {
    let Some(mesh) = module.placed_mesh() else { return false };
    let operand = &graph[node.operands[0]];
    let before = text::layout(layout_of(operand), &operand.ty.shape, mesh);
    let has_layouts = match node.op {
        Op::Reshard => {
            let after = text::layout(layout_of(node), &node.ty.shape, mesh);
            reason.ends_with(&format!(", from {before} to {after}"))
        }
        Op::Scan { .. } | Op::TopK { .. } => {
            reason.contains(&format!(" for the {} of ", op_in_prose(graph, node)))
                && reason.ends_with(&format!(" in {before}"))
        }
        _ => false,
    };
    has_layouts && reason.contains(&format!(" of {} ", subject(module, graph, operand)))
}

/// Whether `reason` is that of a collective that moves the value called `name`.
pub fn reason_names(reason: &str, name: &str) -> bool {
    reason.contains(&format!(" of {name:?} "))
}

/// What a reason calls the value that is moved.
fn subject(module: &Module, graph: &Graph, operand: &Node) -> String {
    match operand.name.as_deref().or_else(|| underlying_weight(module, graph, operand)) {
        Some(name) => format!("{name:?}"),
        None => format!("the {}'s result", op_in_prose(graph, operand)),
    }
}

fn op_in_prose(graph: &Graph, node: &Node) -> String {
    let is_window = |&operand: &ValueId| matches!(before_conversions(graph, &graph[operand]).op, Op::Window { .. });
    match &node.op {
        Op::Contract(_) if node.operands.iter().any(is_window) => "convolution".into(),
        Op::Contract(_) => "matmul".into(),
        Op::Grouped(_) | Op::Routed(RoutedOp { step: RoutingStep::Matmul(_), .. }) => "grouped matmul".into(),
        Op::Reduce { .. } => "reduction".into(),
        Op::TopK { .. } => "top-k".into(),
        op => op.name(),
    }
}

/// Whether the op gives its operand's elements again, in another layout, shape or type.
fn only_converts(op: &Op) -> bool {
    matches!(op, Op::Reshard | Op::Reshape | Op::Transpose(_) | Op::Map(Elementwise::Cast))
}

fn before_conversions<'a>(graph: &'a Graph, mut node: &'a Node) -> &'a Node {
    while only_converts(&node.op) {
        node = &graph[node.operands[0]];
    }
    node
}

/// The name of the param that the node reads, perhaps behind conversions.
fn underlying_weight<'a>(module: &'a Module, graph: &Graph, node: &Node) -> Option<&'a str> {
    let Op::Read(storage) = before_conversions(graph, node).op else { return None };
    let stored = &module.storage[storage.index()];
    if stored.kind == StorageKind::Param { Some(&stored.name) } else { None }
}

/// Whether the ranks along `axes` each apply a weight to data of their own. All-gathering it along those is FSDP.
fn is_data_parallel(module: &Module, graph: &Graph, consumer: &Node, axes: &[AxisId]) -> bool {
    let is_split =
        |node: &Node| axes.iter().all(|axis| matches!(layout_of(node).0[axis.index()], Placement::Split { .. }));
    let operands = consumer.operands.iter().map(|&operand| &graph[operand]);
    let has_split_data = operands.filter(|operand| underlying_weight(module, graph, operand).is_none()).any(is_split);
    (consumer.op.is_contraction() || matches!(consumer.op, Op::Gather(_))) && has_split_data && is_split(consumer)
}

/// Whether the node's shards overlap along one of `axes`.
fn has_halo(node: &Node, axes: &[AxisId]) -> bool {
    axes.iter().any(|axis| match &layout_of(node).0[axis.index()] {
        Placement::Split { ranges, .. } => ranges.0.iter().map(IndexSet::len).sum::<u64>() > ranges.held().len(),
        _ => false,
    })
}

/// How many elements of `moved` the first group along `axes` has between its ranks.
fn elements_in_group(moved: &TensorType, operand: ShardedValue<'_>, axes: &[AxisId], mesh: &Mesh) -> u64 {
    let mut layout = operand.layout.clone();
    for axis in axes {
        layout.0[axis.index()] = Placement::Replicated;
    }
    layout.shard(&moved.shape, mesh, 0).elements()
}

/// The earliest user of a value, looking through conversions.
fn first_consumer(graph: &Graph, mut value: ValueId) -> Option<&Node> {
    loop {
        // Users come latest first.
        value = graph.users(value).last()?;
        if !only_converts(&graph[value].op) {
            return Some(&graph[value]);
        }
    }
}
