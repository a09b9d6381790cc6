//! Compression that sends only some elements of each row: the largest (top-k), or a random sample (random-k).

use super::builder::{CompressionBuilder, GradientStack};
use tg_ir::ids::ValueId;
use tg_ir::layout::Placement;
use tg_ir::op::{Elementwise, Op, Reduction, Subscripts};
use tg_ir::types::DType;

/// The einsum labels of a stack and of the elements that are taken from it. They differ only in the row's dimension.
struct SparseLabels {
    dense: Vec<u8>,
    sparse: Vec<u8>,
}

impl SparseLabels {
    fn of(stack: &GradientStack) -> Self {
        let sparse: Vec<u8> = (b'a'..).take(stack.shape.shape.len()).collect();
        let mut dense = sparse.clone();
        dense[stack.row_dim] = b'z';
        Self { dense, sparse }
    }
}

/// An operand of a gather or scatter, with the labels of its dimensions.
#[derive(Clone, Copy)]
struct LabelledValue<'a> {
    value: ValueId,
    labels: &'a [u8],
}

/// Elements that are taken out of a stack.
struct SparseSplit {
    taken: ValueId,
    /// The stack with zeros in their stead.
    rest: ValueId,
}

impl CompressionBuilder<'_> {
    /// Each rank sends the `k` elements of each row that are furthest from zero. Ranks pick different elements, so
    /// these are all-gathered with their indices, and each rank adds them up.
    pub(super) fn sum_top_k(&mut self, stack: &GradientStack, k: u64) -> ValueId {
        let labels = &SparseLabels::of(stack).sparse;
        let feedback = self.add_error_feedback(stack.value);
        let magnitudes = self.map(Elementwise::Abs, &[feedback.corrected]);
        let sparse_shape = stack.shape.resized(stack.row_dim, k);
        let indices = self.add_typed(Op::TopK { axis: stack.row_dim }, &[magnitudes], DType::I32, &sparse_shape);
        let split = self.take_from_rows(stack, feedback.corrected, LabelledValue { value: indices, labels }, k);
        self.write(feedback.residual, split.rest);

        let gathered_layout = stack.shape.unsharded(0..stack.depth(), &Placement::Replicated).layout;
        let all_indices = LabelledValue { value: self.reshard(indices, &gathered_layout), labels };
        let all_values = LabelledValue { value: self.reshard(split.taken, &gathered_layout), labels };
        self.densify(stack, all_indices, all_values)
    }

    /// All ranks pick the same `k` elements of each row, so those can be all-reduced and no indices are sent.
    pub(super) fn sum_random_k(&mut self, stack: &GradientStack, k: u64) -> ValueId {
        let labels = SparseLabels::of(stack).sparse;
        let depth = stack.depth();
        let indices = self.random_indices(stack.row_length(), k);
        let indices = LabelledValue { value: indices, labels: &[labels[stack.row_dim]] };
        let feedback = self.add_error_feedback(stack.value);
        let split = self.take_from_rows(stack, feedback.corrected, indices, k);
        self.write(feedback.residual, split.rest);

        let sparse_shape = stack.shape.resized(stack.row_dim, k);
        let partial = sparse_shape.unsharded(0..depth, &Placement::Partial(Reduction::Sum)).without_leading_dims(depth);
        let reduced = sparse_shape.unsharded(0..depth, &Placement::Replicated).without_leading_dims(depth);
        let partial_sums = self.add(Op::Reshape, &[split.taken], &partial);
        let sums = self.reshard(partial_sums, &reduced.layout);
        self.densify(stack, indices, LabelledValue { value: sums, labels: &labels[depth..] })
    }

    /// `k` evenly spaced indices of a row, from a start that is random in each step and the same on all ranks.
    fn random_indices(&mut self, row_length: u64, k: u64) -> ValueId {
        let step = self.new_state(DType::I64, &self.replicated(&[]));
        let one = self.i64_constant(1);
        // Each gradient has a counter of its own, whose number gives it a random stream of its own.
        let key = self.i64_constant(step.storage.index() as u64);
        let length = self.i64_constant(row_length);
        let spacing = self.i64_constant(row_length / k);
        let next_step = self.map(Elementwise::Add, &[step.value, one]);
        self.write(step.storage, next_step);

        let random = self.map(Elementwise::Hash, &[key, step.value]);
        let counter = self.add_typed(Op::Iota, &[], DType::I64, &self.replicated(&[k]));
        let start = self.map(Elementwise::Mod, &[random, length]);
        let offsets = self.map(Elementwise::Mul, &[counter, spacing]);
        let unwrapped = self.map(Elementwise::Add, &[offsets, start]);
        self.map(Elementwise::Mod, &[unwrapped, length])
    }

    /// Takes the `k` elements at `indices` out of each row of `dense`, which has the shape of the stack.
    fn take_from_rows(
        &mut self,
        stack: &GradientStack,
        dense: ValueId,
        indices: LabelledValue<'_>,
        k: u64,
    ) -> SparseSplit {
        let labels = SparseLabels::of(stack);
        let sparse_shape = stack.shape.resized(stack.row_dim, k);
        let gather =
            Subscripts { operands: vec![labels.dense.clone(), indices.labels.into()], result: labels.sparse.clone() };
        let taken = self.add(Op::Gather(gather), &[dense, indices.value], &sparse_shape);

        let zeros = self.zeros(&sparse_shape);
        let operands = vec![labels.dense.clone(), indices.labels.into(), labels.sparse];
        let scatter = Op::Scatter { subscripts: Subscripts { operands, result: labels.dense }, add: false };
        let rest = self.add(scatter, &[dense, indices.value, zeros], &stack.shape);
        SparseSplit { taken, rest }
    }

    /// Zeros in the shape of the gradient, to which `values` are added at `indices`.
    fn densify(&mut self, stack: &GradientStack, indices: LabelledValue<'_>, values: LabelledValue<'_>) -> ValueId {
        let depth = stack.depth();
        let shape = stack.shape.unsharded(0..depth, &Placement::Replicated).without_leading_dims(depth);
        let result = SparseLabels::of(stack).dense[depth..].to_vec();
        let operands = vec![result.clone(), indices.labels.into(), values.labels.into()];
        let scatter_add = Op::Scatter { subscripts: Subscripts { operands, result }, add: true };
        let zeros = self.zeros(&shape);
        self.add(scatter_add, &[zeros, indices.value, values.value], &shape)
    }
}
