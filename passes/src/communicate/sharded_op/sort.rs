//! A sort along a dimension that the rank has whole: a merge sort, whose every step is parallel in all its elements.

use crate::communicate::fragment::FragmentBuilder;
use crate::communicate::{LocalKernel, LocalOp};
use Elementwise::{And, Eq, Le, Lt, Ne, Not, Or};
use tg_ir::ids::ValueId;
use tg_ir::op::{Elementwise, Op, Reduction, Stride};
use tg_ir::types::{DType, Scalar, TensorType};

/// Runs up to this long are sorted by comparing all pairs.
const MAX_FIRST_RUN: u64 = 64;

impl FragmentBuilder<'_> {
    pub(super) fn argsort(&mut self, operand: ValueId, axis: usize) -> ValueId {
        let last = self.builder.ty(operand).rank() - 1;
        let keys = self.swap_dims(operand, axis, last);
        let shape = self.builder.ty(keys).shape.clone();
        let length = shape[last];
        let rows = self.builder.ty(keys).elements() / length;
        let dtype = match self.dtype(keys) {
            DType::Bool => DType::I32,
            dtype => dtype,
        };
        let keys = self.builder.cast(keys, dtype);
        let keys = self.builder.reshape(keys, [rows, length]);

        // The padding is the greatest key, and as the sort is stable it stays last.
        let runs = length.div_ceil(MAX_FIRST_RUN).next_power_of_two();
        let mut run = length.div_ceil(runs);
        let padded = runs * run;
        let greatest = if dtype.is_float() { Scalar::Float(f64::NAN) } else { dtype.limits().1 };
        let pad = Op::Pad { before: vec![0, 0], value: greatest };
        let mut keys = self.builder.add(pad, &[keys], TensorType::new(dtype, [rows, padded]));

        let positions = self.iota(padded, DType::I32);
        let all = TensorType::new(DType::I32, [rows, padded]);
        let mut positions = self.builder.add(Op::Map(Elementwise::Broadcast), &[positions], all);
        let mut is_first = true;
        while run <= padded {
            let in_runs = [rows * padded / run, run];
            [keys, positions] = [keys, positions].map(|value| self.builder.reshape(value, in_runs));
            let order = if is_first {
                self.order_by_counting(keys)
            } else {
                self.builder.push(
                    LocalOp::Kernel(LocalKernel::MergeRuns),
                    &[keys],
                    TensorType::new(DType::I32, in_runs),
                )
            };
            [keys, positions] = [keys, positions].map(|value| self.gather("rz,ri->ri", value, order, &in_runs));
            is_first = false;
            run *= 2;
        }

        let positions = self.builder.reshape(positions, [rows, padded]);
        let unpadded = TensorType::new(DType::I32, [rows, length]);
        let positions = self.builder.add(Op::Slice(vec![Stride::WHOLE; 2]), &[positions], unpadded);
        let positions = self.builder.reshape(positions, shape);
        self.swap_dims(positions, axis, last)
    }

    /// For each short row of `keys`, the positions of its elements in order. An element's rank is the count of those before it.
    fn order_by_counting(&mut self, keys: ValueId) -> ValueId {
        let [rows, length] = self.builder.ty(keys).shape[..] else { unreachable!("the keys are in rows") };
        let own = self.builder.reshape(keys, [rows, length, 1]);
        let other = self.builder.reshape(keys, [rows, 1, length]);
        let other_position = self.iota(length, DType::I32);
        let own_position = self.builder.reshape(other_position, [length, 1]);
        let is_earlier = self.builder.map(Lt, &[other_position, own_position]);
        let is_at_most = self.may_precede(other, own);
        let is_at_least = self.may_precede(own, other);
        let is_less = self.builder.map(Not, &[is_at_least]);
        let is_earlier_and_at_most = self.builder.map(And, &[is_earlier, is_at_most]);
        let is_before = self.builder.map(Or, &[is_less, is_earlier_and_at_most]);
        let ranks = self.reduce_away(Reduction::Sum, is_before, 2);

        let ranks = self.builder.reshape(ranks, [rows, 1, length]);
        let has_rank = self.builder.map(Eq, &[ranks, own_position]);
        let zero = self.builder.constant(Scalar::Int(0), DType::I32);
        let found = self.select(has_rank, other_position, zero);
        self.reduce_away(Reduction::Sum, found, 2)
    }

    fn may_precede(&mut self, first: ValueId, second: ValueId) -> ValueId {
        let is_at_most = self.builder.map(Le, &[first, second]);
        if !self.dtype(first).is_float() {
            return is_at_most;
        }
        let is_nan = self.builder.map(Ne, &[second, second]);
        self.builder.map(Or, &[is_at_most, is_nan])
    }

    pub(super) fn swap_dims(&mut self, value: ValueId, first: usize, second: usize) -> ValueId {
        let mut ty = self.builder.ty(value).clone();
        let mut order: Vec<usize> = (0..ty.rank()).collect();
        order.swap(first, second);
        ty.shape.swap(first, second);
        self.builder.add(Op::Transpose(order), &[value], ty)
    }
}
