//! The gradients of the ops that are linear in each operand, and the sums that gradients are collected in.

use super::Builder;
use super::shape::without;
use super::value::Value;
use crate::diagnostics::Outcome;
use tg_ir::graph::Node;
use tg_ir::ids::ValueId;
use tg_ir::op::{Elementwise, Op, Reduction, Stride, Subscripts};
use tg_ir::types::{Scalar, TensorType};

/// The gradient of one value, from the uses that have been met so far.
#[derive(Default)]
pub struct Total {
    whole: Option<ValueId>,
    /// The gradients of slices that cut one axis only, each after that axis and its start. They are kept so that
    /// neighbours can be joined, which is less work than padding and adding each.
    pieces: Vec<(usize, u64, ValueId)>,
}

fn subscripts(operands: &[&Vec<u8>], result: &[u8]) -> Subscripts {
    Subscripts { operands: operands.iter().map(|&labels| labels.clone()).collect(), result: result.into() }
}

impl Builder {
    pub fn zeros(&mut self, ty: &TensorType) -> Outcome<ValueId> {
        let zero = self.cast(&Value::Int(0), ty.dtype)?;
        self.broadcast(zero, &ty.shape)
    }

    /// Adds `term` to the gradient of `x`, summed over the dimensions along which `x` was broadcast.
    pub fn accumulate(&mut self, total: &mut Total, x: ValueId, term: ValueId) -> Outcome<()> {
        let (ty, from) = (self.ty(x).clone(), self.shape(term));
        let added = from.len() - ty.rank();
        let is_repeated = |&dim: &usize| from[dim] != dim.checked_sub(added).map_or(1, |own| ty.shape[own]);
        let summed = self.reduce(Reduction::Sum, term, &(0..from.len()).filter(is_repeated).collect::<Vec<_>>())?;
        let term = self.reshape(summed, &ty.shape)?;
        total.whole = Some(match total.whole {
            Some(earlier) => self.add(Op::Map(Elementwise::Add), &[earlier, term], ty)?,
            None => term,
        });
        Ok(())
    }

    /// The gradient of `x`, once all its uses have been met.
    pub fn settle(&mut self, mut total: Total, x: ValueId) -> Outcome<ValueId> {
        let mut pieces = std::mem::take(&mut total.pieces);
        pieces.sort_unstable();
        let mut pieces = pieces.into_iter().peekable();
        while let Some((axis, start, first)) = pieces.next() {
            let (mut run, mut shape) = (vec![first], self.shape(first));
            while let Some((.., next)) = pieces.next_if(|piece| (piece.0, piece.1) == (axis, start + shape[axis])) {
                shape[axis] += self.ty(next).shape[axis];
                run.push(next);
            }
            let joined = if run.len() == 1 { first } else { self.derive(Op::Concat { axis }, &run, shape)? };
            let placed = self.place(joined, axis, start, self.ty(x).shape[axis])?;
            self.accumulate(&mut total, x, placed)?;
        }
        total.whole.map_or_else(|| self.zeros(&self.ty(x).clone()), Ok)
    }

    /// Adds to `total` what operand `number` of `node` gets from `g`, the gradient of the node's result.
    pub fn pull_back(&mut self, node: &Node, number: usize, g: ValueId, total: &mut Total) -> Outcome<()> {
        let x = node.operands[number];
        let ty = self.ty(x).clone();
        let g = if node.ty.dtype == ty.dtype { g } else { self.cast(&Value::Tensor(g), ty.dtype)? };
        let term = match &node.op {
            Op::Map(Elementwise::Broadcast | Elementwise::Cast) | Op::Pin(_) => g,
            Op::Reduce { reduction: Reduction::Sum, .. } => self.broadcast(g, &ty.shape)?,
            Op::Contract(Subscripts { operands, result }) => {
                let (mut tensors, mut labels) = (node.operands.clone(), [&operands[0], &operands[1]]);
                (tensors[number], labels[number]) = (g, result);
                self.add(Op::Contract(subscripts(&labels, &operands[number])), &tensors, ty)?
            }
            Op::Reshape => self.reshape(g, &ty.shape)?,
            Op::Transpose(order) => {
                let mut inverse = order.clone();
                order.iter().enumerate().for_each(|(dim, &from)| inverse[from] = dim);
                self.transpose(g, inverse)?
            }
            Op::Slice(strides) => {
                let is_cut = |&dim: &usize| (strides[dim], node.ty.shape[dim]) != (Stride::WHOLE, ty.shape[dim]);
                match (0..ty.rank()).filter(is_cut).collect::<Vec<_>>()[..] {
                    [axis] if strides[axis].step == 1 => {
                        total.pieces.push((axis, strides[axis].start, g));
                        return Ok(());
                    }
                    ref axes => {
                        axes.iter().try_fold(g, |g, &axis| self.unslice(g, axis, strides[axis], ty.shape[axis]))?
                    }
                }
            }
            Op::Pad { before, .. } => {
                let inner = before.iter().zip(&ty.shape).map(|(&start, &size)| (Stride { start, step: 1 }, size));
                self.slice(g, &inner.collect::<Vec<_>>())?
            }
            Op::Concat { .. } => unreachable!("the parts of a concatenation are cut in one go"),
            Op::Window { axis, stride, dilation } => {
                return self.unwindow(g, *axis, [*stride, *dilation], x, total);
            }
            Op::Gather(Subscripts { operands, result }) => {
                // The rows are added onto what other uses gave, as when an embedding is also the output layer.
                let wide = TensorType::new(ty.dtype.widened(), ty.shape);
                let base = match total.whole.take() {
                    Some(earlier) => self.cast(&Value::Tensor(earlier), wide.dtype)?,
                    None => self.zeros(&wide)?,
                };
                let rows = self.cast(&Value::Tensor(g), wide.dtype)?;
                let subscripts = subscripts(&[&operands[0], &operands[1], result], &operands[0]);
                let sums = self.add(Op::Scatter { subscripts, add: true }, &[base, node.operands[1], rows], wide)?;
                self.cast(&Value::Tensor(sums), ty.dtype)?
            }
            // The language replaces only at distinct positions, so every update reaches the result.
            Op::Scatter { subscripts: Subscripts { operands, .. }, .. } if number == 2 => {
                let subscripts = subscripts(&[&operands[0], &operands[1]], &operands[2]);
                self.add(Op::Gather(subscripts), &[g, node.operands[1]], ty)?
            }
            Op::Scatter { add: true, .. } => g,
            Op::Scatter { add: false, .. } => {
                let zeros = self.zeros(&self.ty(node.operands[2]).clone())?;
                self.add(node.op.clone(), &[g, node.operands[1], zeros], ty)?
            }
            Op::Scan { axis } => {
                let reversed = self.reverse(g, *axis)?;
                let sums = self.scan(reversed, *axis)?;
                self.reverse(sums, *axis)?
            }
            Op::Map(_) | Op::Reduce { .. } | Op::Result(_) => {
                unreachable!("the library has the rule of {}", node.op.name())
            }
            Op::Input(_) | Op::Read(_) | Op::Constant(_) | Op::Iota | Op::TopK { .. } | Op::Reshard | Op::Carry(_) => {
                unreachable!("no gradient passes through {}", node.op.name())
            }
        };
        self.accumulate(total, x, term)
    }

    /// `count` elements from `start` on, along `axis`.
    pub fn part(&mut self, x: ValueId, axis: usize, start: u64, count: u64) -> Outcome<ValueId> {
        self.slice_along(x, axis, Stride { start, step: 1 }, count)
    }

    fn slice_along(&mut self, x: ValueId, axis: usize, stride: Stride, count: u64) -> Outcome<ValueId> {
        let mut slices: Vec<_> = self.ty(x).shape.iter().map(|&size| (Stride::WHOLE, size)).collect();
        slices[axis] = (stride, count);
        self.slice(x, &slices)
    }

    fn reverse(&mut self, x: ValueId, axis: usize) -> Outcome<ValueId> {
        match self.ty(x).shape[axis] {
            0 | 1 => Ok(x),
            size => self.slice_along(x, axis, Stride { start: size - 1, step: -1 }, size),
        }
    }

    /// `x` from `start` on along `axis`, which zeros bring to `size`. What would lie beyond that is cut off.
    fn place(&mut self, x: ValueId, axis: usize, start: u64, size: u64) -> Outcome<ValueId> {
        let x = self.part(x, axis, 0, self.ty(x).shape[axis].min(size - start))?;
        let mut margins = vec![[0; 2]; self.ty(x).rank()];
        margins[axis] = [start, size - start - self.ty(x).shape[axis]];
        self.pad_with(x, &margins, Scalar::Float(0.0))
    }

    /// Merges `axis` with the next, so that the rows start `step` apart and have zeros between them.
    fn space_out(&mut self, x: ValueId, axis: usize, step: u64) -> Outcome<ValueId> {
        let x = if self.ty(x).shape[axis] > 1 { self.place(x, axis + 1, 0, step)? } else { x };
        let mut shape = self.shape(x);
        shape[axis] *= shape[axis + 1];
        self.reshape(x, &without(&shape, &[axis + 1]))
    }

    /// Puts the elements of a slice back where they were among `size`.
    fn unslice(&mut self, mut g: ValueId, axis: usize, stride: Stride, size: u64) -> Outcome<ValueId> {
        let (mut start, step, mut shape) = (stride.start, stride.step.unsigned_abs(), self.shape(g));
        if stride.step < 0 {
            start -= step * shape[axis].saturating_sub(1);
            g = self.reverse(g, axis)?;
        }
        if step > 1 {
            shape.insert(axis + 1, 1);
            let rows = self.reshape(g, &shape)?;
            g = self.space_out(rows, axis, step)?;
        }
        self.place(g, axis, start, size)
    }

    /// Adds overlapping windows up, a few taps at a time: as many as lie side by side within one stride.
    fn unwindow(&mut self, g: ValueId, axis: usize, steps: [u64; 2], x: ValueId, total: &mut Total) -> Outcome<()> {
        let shape = self.shape(g);
        let width = |[stride, dilation]: [u64; 2]| if dilation == 1 { stride } else { 1 };
        let ([stride, dilation], taps) = (steps, shape[axis + 1]);
        // Positions and taps play the same part, so they change places if that gives fewer terms.
        if shape[axis].div_ceil(width([dilation, stride])) < taps.div_ceil(width(steps)) {
            let mut order: Vec<usize> = (0..shape.len()).collect();
            order.swap(axis, axis + 1);
            let swapped = self.transpose(g, order)?;
            return self.unwindow(swapped, axis, [dilation, stride], x, total);
        }
        for first in (0..taps).step_by(width(steps) as usize) {
            let block = self.part(g, axis + 1, first, width(steps).min(taps - first))?;
            let spaced = self.space_out(block, axis, stride)?;
            let placed = self.place(spaced, axis, first * dilation, self.ty(x).shape[axis])?;
            self.accumulate(total, x, placed)?;
        }
        Ok(())
    }
}
