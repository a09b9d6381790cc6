//! The order in memory of a value that only kernels see. It is row-major, except that the dimension along which its readers
//! want to run comes last. So images have their channels last from one convolution to the next, and keys that a model
//! transposes for attention stay as they were.

use super::Fuser;
use super::draft::{Draft, Obstacle, Want, flatten};
use super::roots::MOST_CHOICES;
use crate::communicate::LocalOp;
use tg_ir::ids::{ExprId, ValueId};
use tg_ir::kernel::{Affine, LoopRole};
use tg_ir::op::{Elementwise, Op};

/// A shorter dimension does not fill vectors or cache lines.
const SHORTEST_LAST: u64 = 16;

/// The place in memory of the element at `dims`, if the dimension `last` comes last.
pub fn place(loops: usize, dims: &[Affine], shape: &[u64], last: usize) -> Affine {
    let (mut dims, mut shape) = (dims.to_vec(), shape.to_vec());
    dims[last..].rotate_left(1);
    shape[last..].rotate_left(1);
    flatten(loops, &dims, &shape)
}

/// The loop along which a kernel would like to find what it wants.
fn preferred_loop(draft: &Draft, want: &Want) -> Option<usize> {
    let moving = (0..draft.loops.len()).filter(|&number| want.flat.strides[number] != 0);
    let longest = |roles: &[LoopRole]| {
        let own = moving.clone().filter(|&number| roles.contains(&draft.loops[number].role));
        own.max_by_key(|&number| draft.loops[number].extent)
    };
    match want.for_dot {
        true if draft.has(LoopRole::Inner) => longest(&[LoopRole::Inner, LoopRole::Column]),
        true => longest(&[LoopRole::Reduced]).filter(|_| draft.has_weights),
        false => moving.clone().find(|&number| draft.is_reordered && draft.store.address.at.strides[number] == 1),
    }
}

impl Fuser<'_> {
    /// Whether a value is a param or state, as it is or through views and casts.
    pub(super) fn is_weight(&self, value: ValueId) -> bool {
        let node = &self.graph[value];
        match &node.op {
            LocalOp::Compute(op) if op.is_view() || *op == Op::Map(Elementwise::Cast) => {
                self.is_weight(node.operands[0])
            }
            op => matches!(op, LocalOp::Compute(Op::Read(_))),
        }
    }

    /// Whether the kernel of a value can store it in any order. That of a batch of matmuls, such as a depthwise convolution,
    /// could not run along the batch.
    fn takes_any_order(&self, value: ValueId) -> bool {
        let is_free = |op: &Op| match op {
            Op::Concat { .. } => self.graph[value].operands.len() <= MOST_CHOICES,
            _ => matches!(op, Op::Map(_) | Op::Reduce { .. } | Op::Contract(_) | Op::Gather(_) | Op::Pad { .. }),
        };
        let source = |&value: &ValueId| {
            let node = &self.graph[value];
            let is_alike = |operand: &ValueId| self.graph[*operand].ty.elements() == node.ty.elements();
            let passes = matches!(node.op, LocalOp::Compute(Op::Map(_) | Op::Reshape));
            node.operands.iter().copied().find(is_alike).filter(|_| passes)
        };
        let first = &self.graph[std::iter::successors(Some(value), source).take(16).last().unwrap_or(value)];
        let is_batched = matches!(&first.op, LocalOp::Compute(Op::Contract(labels))
            if labels.result.iter().zip(&first.ty.shape).any(|(label, &size)| size > 1 && labels.operands.iter().all(|own| own.contains(label))));
        matches!(&self.graph[value].op, LocalOp::Compute(op) if is_free(op)) && !is_batched
    }

    /// The position in each dimension that a request wants. Loops are split for that where they have to be.
    fn positions_of(&mut self, (kernel, term): (usize, ExprId), shape: &[u64]) -> Option<Vec<Affine>> {
        loop {
            match self.want(kernel, term).positions(&self.kernels[kernel].1.loops, shape) {
                Ok(dims) => return Some(dims),
                Err(Obstacle::Split(number, inner)) => self.kernels[kernel].1.split_loop(number, inner),
                Err(Obstacle::Final) => return None,
            }
        }
    }

    /// The loop that a request would like to run along, and the dimension that it moves in.
    fn preference(&mut self, request: (usize, ExprId), shape: &[u64]) -> Option<(usize, usize)> {
        let find = |this: &Self| preferred_loop(&this.kernels[request.0].1, this.want(request.0, request.1));
        find(self).filter(|&number| self.want(request.0, request.1).flat.strides[number] != 1)?;
        let (dims, number) = (self.positions_of(request, shape)?, find(self)?);
        let dim = dims.iter().position(|position| position.strides[number] == 1)?;
        (self.kernels[request.0].1.loops[number].extent >= SHORTEST_LAST).then_some((number, dim))
    }

    /// The dimension of a value that should come last, if that changes its order. The requests then want it so.
    pub(super) fn reorder(&mut self, value: ValueId, requests: &[(usize, ExprId)]) -> Option<usize> {
        let shape = &self.graph[value].ty.shape;
        let is_content = |&(kernel, term): &(usize, ExprId)| {
            let want = self.want(kernel, term);
            want.for_dot
                && preferred_loop(&self.kernels[kernel].1, want).is_some_and(|number| want.flat.strides[number] == 1)
        };
        (!requests.iter().any(is_content) && self.takes_any_order(value)).then_some(())?;
        let last = requests.iter().find_map(|&request| self.preference(request, shape))?.1;
        requests.iter().try_for_each(|&request| self.positions_of(request, shape).map(drop))?;
        for &(kernel, term) in requests {
            // The depth of a matmul may be summed in any order.
            if let Some((number, _)) = self.preference((kernel, term), shape).filter(|own| own.1 == last)
                && self.kernels[kernel].1.loops[number].role == LoopRole::Reduced
            {
                self.kernels[kernel].1.make_innermost(number);
            }
        }
        for &(kernel, term) in requests {
            let dims = self.positions_of((kernel, term), shape).expect("they have just been found");
            let draft = &mut self.kernels[kernel].1;
            draft.move_want(term, place(draft.loops.len(), &dims, shape, last));
        }
        Some(last)
    }
}
