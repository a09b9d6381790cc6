//! The order in memory of a value that only kernels see, which is what XLA calls layout assignment.
//!
//! It is row-major, except that the dimension along which its consumers want to run is innermost. So images have their
//! channels last from one convolution to the next, and keys that a model transposes for attention stay as they were.

use super::draft::{ElementAccess, KernelDraft};
use super::indexing::{FusionObstacle, linearize};
use super::roots::has_kernel_per_operand;
use super::{Fuser, PendingUse};
use crate::communicate::LocalOp;
use tg_ir::graph::Node;
use tg_ir::ids::ValueId;
use tg_ir::kernel::{Affine, LoopRole};
use tg_ir::op::Op;

/// A shorter dimension does not fill vectors or cache lines.
const MIN_INNERMOST_EXTENT: u64 = 16;
/// How many elementwise ops and reshapes are searched for the matmul whose epilogue they are.
const MAX_EPILOGUE_SEARCH_DEPTH: usize = 15;

/// The loop along which a consumer would like a value to be contiguous, and the dimension in which that loop moves.
struct ContiguityPreference {
    loop_number: usize,
    dim: usize,
}

impl Fuser<'_> {
    /// The dimension of a value that should be innermost, if that changes its order. The uses are rewritten to match.
    pub(super) fn choose_innermost_dim(&mut self, value: ValueId, uses: &[PendingUse]) -> Option<usize> {
        if uses.iter().any(|&pending| self.is_contiguous_matmul_operand(pending)) || !self.can_store_in_any_order(value)
        {
            return None;
        }
        let shape = &self.graph[value].ty.shape;
        let innermost_dim = uses.iter().find_map(|&pending| self.preference(pending, shape))?.dim;
        // Every use must know its index in each dimension, before any is rewritten.
        for &pending in uses {
            self.dims_of_use(pending, shape)?;
        }

        for &pending in uses {
            // The depth of a matmul may be summed in any order, so its loops can follow the value's.
            if let Some(ContiguityPreference { loop_number, dim }) = self.preference(pending, shape)
                && dim == innermost_dim
                && self.kernels[pending.kernel].loops[loop_number].role == LoopRole::Reduced
            {
                self.kernels[pending.kernel].make_innermost(loop_number);
            }
        }
        for &pending in uses {
            let dims = self.dims_of_use(pending, shape).expect("they have just been found");
            let draft = &mut self.kernels[pending.kernel];
            draft.redirect_access(pending.expr, reordered_index(draft.loops.len(), dims, shape, innermost_dim));
        }
        self.log(value, "reordered", "a consumer wants another dimension to be contiguous");
        Some(innermost_dim)
    }

    /// Whether a use is by a matmul that is content with row-major order, and would lose by a change.
    fn is_contiguous_matmul_operand(&self, pending: PendingUse) -> bool {
        let access = self.access(pending);
        access.is_matmul_operand && self.preferred_loop(pending).is_some_and(|number| access.flat.strides[number] == 1)
    }

    fn can_store_in_any_order(&self, value: ValueId) -> bool {
        let node = &self.graph[value];
        let has_loop_per_dim = match &node.op {
            LocalOp::Compute(Op::Concat { .. }) => !has_kernel_per_operand(self.graph, node),
            LocalOp::Compute(Op::Map(_) | Op::Reduce { .. } | Op::Contract(_) | Op::Gather(_) | Op::Pad { .. }) => true,
            _ => false,
        };
        // The kernel of a batched matmul, such as a depthwise convolution, could not run along the batch.
        has_loop_per_dim && !is_batched_matmul(self.producer_behind_epilogue(value))
    }

    /// The node behind the elementwise ops and reshapes that end in `value`, which will likely share its kernel.
    fn producer_behind_epilogue(&self, value: ValueId) -> &Node<LocalOp> {
        let mut node = &self.graph[value];
        for _ in 0..MAX_EPILOGUE_SEARCH_DEPTH {
            if !matches!(node.op, LocalOp::Compute(Op::Map(_) | Op::Reshape)) {
                break;
            }
            let mut operands = node.operands.iter().map(|&operand| &self.graph[operand]);
            match operands.find(|operand| operand.ty.elements() == node.ty.elements()) {
                Some(operand) => node = operand,
                None => break,
            }
        }
        node
    }

    /// The index in each dimension that a use reads. Loops are split for that where they have to be.
    fn dims_of_use(&mut self, pending: PendingUse, shape: &[u64]) -> Option<Vec<Affine>> {
        loop {
            match self.access(pending).dims_in(&self.kernels[pending.kernel].loops, shape) {
                Ok(dims) => return Some(dims),
                Err(FusionObstacle::NeedsLoopSplit(split)) => self.kernels[pending.kernel].split_loop(split),
                Err(FusionObstacle::Illegal(_)) => return None,
            }
        }
    }

    /// What a use would like, unless it has that already or would gain little.
    fn preference(&mut self, pending: PendingUse, shape: &[u64]) -> Option<ContiguityPreference> {
        if self.access(pending).flat.strides[self.preferred_loop(pending)?] == 1 {
            return None;
        }
        let dims = self.dims_of_use(pending, shape)?;
        // That may have split loops, so the preferred one is found again.
        let loop_number = self.preferred_loop(pending)?;
        let dim = dims.iter().position(|index| index.strides[loop_number] == 1)?;
        let extent = self.kernels[pending.kernel].loops[loop_number].extent;
        (extent >= MIN_INNERMOST_EXTENT).then_some(ContiguityPreference { loop_number, dim })
    }

    /// The loop along which a consumer would like its reads to be contiguous, if it cares.
    fn preferred_loop(&self, pending: PendingUse) -> Option<usize> {
        let draft = &self.kernels[pending.kernel];
        let access = self.access(pending);
        if !access.is_matmul_operand {
            // A kernel that stores in another order passes that order on to its operands.
            let store_strides = &draft.store.address.at.strides;
            varying_loops(draft, access).find(|&number| draft.is_reordered && store_strides[number] == 1)
        } else if draft.has_loop(LoopRole::Inner) {
            // Attention runs along the head dimension.
            longest_varying_loop(draft, access, &[LoopRole::Inner, LoopRole::Column])
        } else if draft.multiplies_weights {
            longest_varying_loop(draft, access, &[LoopRole::Reduced])
        } else {
            None
        }
    }
}

fn varying_loops(draft: &KernelDraft, access: &ElementAccess) -> impl Iterator<Item = usize> {
    (0..draft.loops.len()).filter(|&number| access.flat.strides[number] != 0)
}

fn longest_varying_loop(draft: &KernelDraft, access: &ElementAccess, roles: &[LoopRole]) -> Option<usize> {
    varying_loops(draft, access)
        .filter(|&number| roles.contains(&draft.loops[number].role))
        .max_by_key(|&number| draft.loops[number].extent)
}

fn is_batched_matmul(node: &Node<LocalOp>) -> bool {
    let LocalOp::Compute(Op::Contract(subscripts)) = &node.op else { return false };
    let mut result_dims = subscripts.result.iter().zip(&node.ty.shape);
    result_dims.any(|(label, &size)| size > 1 && subscripts.operands.iter().all(|labels| labels.contains(label)))
}

/// The flat index of the element at `dims`, in a tensor that has `innermost_dim` moved to the end.
fn reordered_index(loop_count: usize, mut dims: Vec<Affine>, shape: &[u64], innermost_dim: usize) -> Affine {
    let mut shape = shape.to_vec();
    dims[innermost_dim..].rotate_left(1);
    shape[innermost_dim..].rotate_left(1);
    linearize(loop_count, &dims, &shape)
}
