//! Starts the kernels of a stored value, which is the root of all that is later inlined into them.

use super::draft::{ElementAccess, ExprState, KernelDraft};
use super::indexing::{dims_from_factors, linearize, loop_variable, loop_variables};
use super::inline::{CheckedLookup, INDICES_OPERAND, TABLE_OPERAND, UPDATES_OPERAND};
use super::profitability::{MAX_FUSED_CONCAT_OPERANDS, joins_products, lone_product};
use super::{Fuser, PendingUse};
use crate::communicate::{LocalKernel, LocalOp, StridedAccess, StridedCopy};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::kernel::{Affine, ExprKind, Loop, LoopRole};
use tg_ir::op::{FactorKind, Factors, Op};

/// Whether each operand of a stored concatenation is written by a kernel of its own.
pub(super) fn has_kernel_per_operand(graph: &Graph<LocalOp>, concat: &Node<LocalOp>) -> bool {
    concat.operands.len() > MAX_FUSED_CONCAT_OPERANDS || joins_products(graph, concat)
}

impl Fuser<'_> {
    /// Adds a kernel that stores into `value` at the flat index `at`, and gives its number.
    pub(super) fn new_kernel(&mut self, value: ValueId, loops: Vec<Loop>, at: Affine) -> usize {
        self.kernels.push(KernelDraft::new(loops, value, at));
        self.kernels.len() - 1
    }

    /// Starts the kernels, if any, that put `value` in memory. It is row-major unless it has an `innermost_dim`.
    pub(super) fn start_kernels(&mut self, value: ValueId, innermost_dim: Option<usize>) {
        let node = &self.graph[value];
        match &node.op {
            LocalOp::Compute(Op::Input(_) | Op::Read(_)) => {}
            // A stored reshape is another name for its operand's buffer.
            LocalOp::Compute(Op::Reshape) => self.require_stored(node.operands[0]),
            LocalOp::Exchange { sends, .. } => {
                if !sends.is_empty() {
                    node.operands.iter().for_each(|&operand| self.require_stored(operand));
                }
            }
            LocalOp::Loop(_) => node.operands.iter().for_each(|&operand| self.require_stored(operand)),
            &LocalOp::Kernel(LocalKernel::TileMatmul { is_transposed, used }) => {
                self.start_tile_matmul(value, is_transposed, used)
            }
            &LocalOp::Kernel(LocalKernel::RaggedMatmul { used }) => self.start_ragged_matmul(value, used),
            LocalOp::Kernel(LocalKernel::MergeRuns) => self.start_merge_of_runs(value),
            // These stay whole only where the partitioner asks what is stored. Each keeps its operands in memory.
            LocalOp::Compute(Op::Grouped(_) | Op::ArgSort { .. }) => {
                node.operands.iter().for_each(|&operand| self.require_stored(operand));
            }
            LocalOp::Rearrange(moves) => {
                for copy in moves {
                    self.start_move(value, copy);
                }
            }
            LocalOp::Compute(op @ (Op::Scatter { .. } | Op::Scan { .. } | Op::TopK { .. })) => {
                self.start_ordered_kernel(value, op)
            }
            LocalOp::Compute(op) if let Some((attention, result)) = op.attention() => {
                self.start_attention_kernel(value, attention, result)
            }
            LocalOp::Compute(Op::Concat { axis }) if has_kernel_per_operand(self.graph, node) => {
                self.start_kernel_per_operand(value, *axis)
            }
            _ => return self.start_loop_kernel(value, innermost_dim),
        }
        assert!(innermost_dim.is_none(), "only a loop kernel can store in another order");
    }

    /// The usual case: a parallel loop for each dimension, in the order of memory, into which the value itself is
    /// inlined.
    fn start_loop_kernel(&mut self, value: ValueId, innermost_dim: Option<usize>) {
        let ty = &self.graph[value].ty;
        let mut extents = ty.shape.clone();
        if let Some(dim) = innermost_dim {
            extents[dim..].rotate_left(1);
        }
        let loops = parallel_loops(&extents);
        let mut dims = loop_variables(&loops);
        let at = linearize(loops.len(), &dims, &extents);
        if let Some(dim) = innermost_dim {
            dims[dim..].rotate_right(1);
        }
        let access = ElementAccess::at(loops.len(), dims, &ty.shape);

        let kernel = self.new_kernel(value, loops, at);
        let draft = &mut self.kernels[kernel];
        let expr = draft.push(ExprState::Pending(access), ty.dtype);
        draft.store.value = expr;
        draft.is_reordered = innermost_dim.is_some();
        self.inline_into_all(value, &[PendingUse { kernel, expr }]).expect("a value's own loops reach its operands");
    }

    /// A contiguous move needs no kernel, since `bufferize` makes it a copy.
    fn start_move(&mut self, value: ValueId, copy: &StridedCopy) {
        let node = &self.graph[value];
        self.require_stored(node.operands[copy.operand]);
        if !copy.is_contiguous() {
            let kernel = self.new_kernel(value, parallel_loops(&copy.extents), strided_index(&copy.to));
            self.kernels[kernel].store.value = self.load_move_source(kernel, node, copy, strided_index(&copy.from));
        }
    }

    /// Each operand of a concatenation is written straight into its slice of the result. A matmul stays where it is.
    fn start_kernel_per_operand(&mut self, value: ValueId, axis: usize) {
        let node = &self.graph[value];
        let mut start = 0;
        for &operand in &node.operands {
            let shape = &self.graph[operand].ty.shape;
            let loops = parallel_loops(shape);
            let mut dims = loop_variables(&loops);
            let access = ElementAccess::at(loops.len(), dims.clone(), shape);
            dims[axis].offset = start;
            start += shape[axis] as i64;
            let kernel = self.new_kernel(value, loops, linearize(shape.len(), &dims, &node.ty.shape));
            self.kernels[kernel].position = lone_product(self.graph, operand).unwrap_or(value);
            self.kernels[kernel].store.value = self.use_value(kernel, operand, access);
        }
    }

    /// A scatter, scan or top-k, in which order matters. The kernel has a loop for each of the op's factors.
    fn start_ordered_kernel(&mut self, value: ValueId, op: &Op) {
        let node = &self.graph[value];
        let types = self.graph.operand_types(node);
        let factors = Factors::of(op, &types, &node.ty);
        let mut loops = factor_loops(&factors, op.lookup_dim());
        let loop_count = loops.len();
        let mut factor_indices = loop_variables(&loops);
        if let Some(looked_up) = op.lookup_dim() {
            order_loops_as_updates(&mut loops, &mut factor_indices, &factors, looked_up);
        }
        let result_dims = dims_from_factors(loop_count, &factors.result, &factor_indices);
        let kernel = self.new_kernel(value, loops, linearize(loop_count, &result_dims, &node.ty.shape));

        let access = |operand: usize| {
            let dims = dims_from_factors(loop_count, &factors.operands[operand], &factor_indices);
            ElementAccess::at(loop_count, dims, &types[operand].shape)
        };
        if let Op::Scatter { add, .. } = op {
            let update = self.use_value(kernel, node.operands[UPDATES_OPERAND], access(UPDATES_OPERAND));
            // The kernel changes a copy of the base, which `bufferize` makes.
            self.require_stored(node.operands[TABLE_OPERAND]);
            let CheckedLookup { lookup, in_bounds } = self.look_up(kernel, node, op, access(INDICES_OPERAND));
            let store = &mut self.kernels[kernel].store;
            store.address.lookup = Some(lookup);
            store.address.mask = in_bounds;
            store.value = update;
            store.add = *add;
        } else {
            let element = self.use_value(kernel, node.operands[0], access(0));
            let kind = if let Op::Scan { .. } = op { ExprKind::Scan(element) } else { ExprKind::TopKIndex(element) };
            let draft = &mut self.kernels[kernel];
            draft.store.value = draft.expr(kind, node.ty.dtype);
        }
    }
}

pub(super) fn parallel_loops(extents: &[u64]) -> Vec<Loop> {
    extents.iter().map(|&extent| Loop { extent, role: LoopRole::Parallel }).collect()
}

fn strided_index(side: &StridedAccess) -> Affine {
    Affine { offset: side.offset, strides: side.strides.clone() }
}

/// A loop for each factor. That of the factor which a scatter looks up has one iteration, since the lookup moves along
/// it.
fn factor_loops(factors: &Factors, looked_up: Option<usize>) -> Vec<Loop> {
    let mut loops = Vec::with_capacity(factors.factors.len());
    for (number, factor) in factors.factors.iter().enumerate() {
        loops.push(match factor.kind {
            _ if looked_up == Some(number) => Loop { extent: 1, role: LoopRole::Serial },
            FactorKind::Parallel | FactorKind::Windowed => Loop { extent: factor.size, role: LoopRole::Parallel },
            FactorKind::Combined => Loop { extent: factor.size, role: LoopRole::Reduced },
            FactorKind::Reduced(_) | FactorKind::Whole => Loop { extent: factor.size, role: LoopRole::Serial },
        });
    }
    loops
}

/// Permutes a scatter's serial loops, since its updates take effect in their own row-major order, whatever order the
/// indices have.
fn order_loops_as_updates(loops: &mut [Loop], factor_indices: &mut [Affine], factors: &Factors, looked_up: usize) {
    // Until they are permuted, a loop and its factor have the same number.
    let serial: Vec<usize> =
        (0..loops.len()).filter(|&number| loops[number].role == LoopRole::Serial && number != looked_up).collect();
    let in_update_order = factors.operands[UPDATES_OPERAND]
        .iter()
        .filter_map(|map| serial.iter().copied().find(|&factor| map.uses(factor)));
    for (&loop_number, factor) in serial.iter().zip(in_update_order) {
        loops[loop_number].extent = factors.factors[factor].size;
        factor_indices[factor] = loop_variable(loops, loop_number);
    }
}
