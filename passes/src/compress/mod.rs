//! Compresses gradients before they are summed over ranks. It changes results, so it is done only on request.
//!
//! Each rank adds to its gradient what the last step's compression lost, its **error feedback** (Seide et al., 2014).
//! To give each rank such a tensor of its own, a partial sum is seen as a **stack**, which has one more dimension for
//! each axis of the sum and is sharded along those. Only lowering can see it so, which is why this is no pass on
//! modules.

mod builder;
mod method;
mod quantize;
mod sparsify;

pub use method::{Compression, CompressionError};

use crate::pipeline::descendants;
use builder::{CompressionBuilder, GradientStack};
use method::CompressionMethod;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::layout::{Layout, Mesh, Placement, ShardRanges};
use tg_ir::microbatch::Phase;
use tg_ir::module::{Entry, Module, Storage};
use tg_ir::op::{Op, Reduction};
use tg_ir::types::DType;

/// A partitioned module with its gradients compressed, and with state for the error feedback.
pub fn compress(module: &Module, compression: Compression) -> Module {
    let _span = tracing::info_span!("compress").entered();
    let mesh = module.placed_mesh().expect("the module is partitioned");
    let mut storage = module.storage.clone();
    let entries = module.entries.iter().map(|entry| compress_entry(entry, mesh, compression, &mut storage)).collect();
    Module { entries, storage, files: module.files.clone(), mesh: module.mesh.clone() }
}

fn compress_entry(entry: &Entry, mesh: &Mesh, compression: Compression, storage: &mut Vec<Storage>) -> Entry {
    let mut graph = Graph::default();
    let mut new_values: Vec<ValueId> = Vec::with_capacity(entry.graph.len());
    let mut writes = Vec::new();
    for ((_, node), is_gradient_reduction) in entry.graph.nodes().zip(gradient_reductions(entry)) {
        let operands: Vec<ValueId> = node.operands.iter().map(|operand| new_values[operand.index()]).collect();
        let mut compressed = None;
        if is_gradient_reduction {
            let mut builder = CompressionBuilder {
                graph: &mut graph,
                storage,
                writes: &mut writes,
                mesh,
                replaced: node,
                compression,
            };
            compressed = builder.compressed_sum(operands[0]);
        }
        new_values.push(compressed.unwrap_or_else(|| graph.push(Node { operands, ..node.clone() })));
    }
    let mut entry = entry.with_graph(graph, |value| new_values[value.index()]);
    entry.writes.extend(writes);
    entry
}

/// For each value, whether it is the sum over ranks of a matrix that the backward pass has made for an update alone.
fn gradient_reductions(entry: &Entry) -> Vec<bool> {
    let graph = &entry.graph;
    let follows_backward = descendants(graph, |node| node.phase == Phase::Backward);
    let feeds_update = graph.needed_by(entry.writes.iter().map(|&(_, value)| value));
    // An activation's gradient goes on into a later matmul or scatter of the backward pass, and must stay exact.
    let backward_contractions = graph.nodes().filter(|(_, node)| {
        node.phase == Phase::Backward && (node.op.is_matmul() || matches!(node.op, Op::Scatter { .. }))
    });
    let is_backpropagated = graph.needed_by(backward_contractions.flat_map(|(_, node)| node.operands.iter().copied()));

    let mut is_gradient_reduction = Vec::with_capacity(graph.len());
    for (value, node) in graph.nodes() {
        let index = value.index();
        let is_weight_gradient = follows_backward[index] && feeds_update[index] && !is_backpropagated[index];
        is_gradient_reduction.push(is_weight_gradient && sums_over_ranks(graph, node) && is_compressible(node));
    }
    is_gradient_reduction
}

fn partial_reduction(node: &Node) -> Option<Reduction> {
    node.layout.as_ref().and_then(Layout::partial_reduction)
}

fn sums_over_ranks(graph: &Graph, node: &Node) -> bool {
    node.op == Op::Reshard
        && partial_reduction(&graph[node.operands[0]]) == Some(Reduction::Sum)
        && partial_reduction(node).is_none()
}

/// Whether the value is a matrix of floats that f32 holds. A vector, such as a bias, is too small to matter.
fn is_compressible(node: &Node) -> bool {
    let is_matrix = node.ty.shape.iter().filter(|&&size| size > 1).count() > 1;
    is_matrix && node.ty.dtype.widened() == DType::F32 && node.ty.elements() > 0
}

impl CompressionBuilder<'_> {
    /// The sum of a partial value, unless this compression would not make it smaller. In that case nothing is added.
    fn compressed_sum(&mut self, partial: ValueId) -> Option<ValueId> {
        let Compression(method) = self.compression;
        let Node { ty, layout, origin, .. } = self.replaced;
        let target = layout.as_ref()?;
        if method == CompressionMethod::Bf16 && ty.dtype != DType::F32 {
            tracing::debug!(line = origin.line, %ty, "not compressed: the gradient has 16 bits already");
            return None;
        }
        let stack = self.stack_partial_sums(partial)?;
        tracing::debug!(line = origin.line, %ty, row_length = stack.row_length(), "compressed by {}", self.compression);

        let sum = match method {
            CompressionMethod::Bf16 => self.round_to_bf16(&stack, &self.shape_of(partial)),
            CompressionMethod::Int8 => self.sum_as_int8(&stack, target),
            CompressionMethod::TopK(density) => self.sum_top_k(&stack, density.count_of(stack.row_length())),
            CompressionMethod::RandomK(density) => self.sum_random_k(&stack, density.count_of(stack.row_length())),
        };
        let sum = self.reshard(sum, target);
        Some(self.cast(sum, ty.dtype))
    }

    /// None if no dimension of the gradient is whole, or an axis of the sum has only one rank.
    fn stack_partial_sums(&mut self, partial: ValueId) -> Option<GradientStack> {
        let line = self.replaced.origin.line;
        let gradient = self.shape_of(partial);
        let whole_dims = (0..gradient.shape.len()).filter(|&dim| gradient.layout.splits(dim).is_empty());
        let Some(longest_dim) = whole_dims.max_by_key(|&dim| gradient.shape[dim]) else {
            tracing::debug!(line, "not compressed: every dimension of the gradient is sharded");
            return None;
        };
        let mut axes: Vec<AxisId> = Vec::new();
        for (axis, placement) in gradient.layout.placements() {
            if let Placement::Partial(_) = placement {
                axes.push(axis);
            }
        }
        let axis_sizes: Vec<u64> = axes.iter().map(|&axis| self.mesh.size(axis) as u64).collect();
        if axis_sizes.contains(&1) {
            tracing::debug!(line, "not compressed: an axis of the sum has one rank");
            return None;
        }

        let mut shape = gradient.with_leading_dims(&axis_sizes);
        for (dim, &axis) in axes.iter().enumerate() {
            let one_per_rank = ShardRanges::even(axis_sizes[dim], &[], self.mesh.size(axis));
            shape.layout.0[axis.index()] = Placement::split(dim, one_per_rank);
        }
        let stacked = self.add(Op::Reshape, &[partial], &shape);
        let value = self.cast(stacked, DType::F32);
        Some(GradientStack { value, shape, row_dim: axes.len() + longest_dim, axes })
    }
}
