//! Compression that sends every element in fewer bits: as bf16, or as int8 with an absmax scale for each row.

use super::builder::{CompressionBuilder, GradientStack, ShardedShape};
use tg_ir::ids::ValueId;
use tg_ir::layout::{Layout, Placement, ShardRanges};
use tg_ir::op::{Elementwise, Op, Reduction};
use tg_ir::types::DType;

/// What the largest magnitude of a row is quantised to.
const INT8_MAX: f64 = 127.0;

struct QuantizedRows {
    /// Of int8.
    levels: ValueId,
    /// What one level is worth in each row.
    scales: ValueId,
}

/// One element for each row of `shape`, with `placement` on the axes that shard the rows.
fn per_row(shape: &ShardedShape, row_dim: usize, placement: &Placement) -> ShardedShape {
    shape.unsharded(row_dim..row_dim + 1, placement).resized(row_dim, 1)
}

impl CompressionBuilder<'_> {
    /// The partial sums rounded to bf16, in their `partial` shape again, for an ordinary reduction.
    pub(super) fn round_to_bf16(&mut self, stack: &GradientStack, partial: &ShardedShape) -> ValueId {
        let feedback = self.add_error_feedback(stack.value);
        let rounded = self.cast(feedback.corrected, DType::Bf16);
        let sent = self.cast(rounded, DType::F32);
        let partial_sums = self.add(Op::Reshape, &[rounded], partial);
        let lost = self.map(Elementwise::Sub, &[feedback.corrected, sent]);
        self.write(feedback.residual, lost);
        partial_sums
    }

    /// The sum in layout `target`. Levels with different scales cannot be added on the way, so each rank is sent a
    /// slice of every partial sum and adds those in f32. The sum is quantised again if it then has to be all-gathered.
    pub(super) fn sum_as_int8(&mut self, stack: &GradientStack, target: &Layout) -> ValueId {
        let depth = stack.depth();
        let gradient_row_dim = stack.row_dim - depth;
        let target = ShardedShape { shape: stack.shape.shape[depth..].into(), layout: target.clone() };
        let mut scattered = target.clone();
        let first_axis = stack.axes[0];
        let is_all_reduce = target.layout.0[first_axis.index()] == Placement::Replicated;
        if is_all_reduce && target.layout.splits(gradient_row_dim).is_empty() {
            let ranges = ShardRanges::even(stack.row_length(), &[], self.mesh.size(first_axis));
            scattered.layout.0[first_axis.index()] = Placement::split(gradient_row_dim, ranges);
        }

        let scattered_stack = scattered.with_leading_dims(&stack.shape.shape[..depth]);
        let partial_sums = self.reshard_as_int8(stack.value, stack.row_dim, &scattered_stack);
        let sum_over_stack = Op::Reduce { reduction: Reduction::Sum, axes: (0..depth).collect() };
        let sum = self.add(sum_over_stack, &[partial_sums], &scattered.with_leading_dims(&vec![1; depth]));
        let sum = self.add(Op::Reshape, &[sum], &scattered);
        if scattered.layout == target.layout { sum } else { self.reshard_as_int8(sum, gradient_row_dim, &target) }
    }

    /// An f32 value in another layout, to which it travels quantised.
    fn reshard_as_int8(&mut self, value: ValueId, row_dim: usize, to: &ShardedShape) -> ValueId {
        let feedback = self.add_error_feedback(value);
        let quantized = self.quantize(feedback.corrected, row_dim);
        let sent = self.dequantize(&quantized);
        let lost = self.map(Elementwise::Sub, &[feedback.corrected, sent]);
        self.write(feedback.residual, lost);

        let levels = self.reshard(quantized.levels, &to.layout);
        let scales = self.reshard(quantized.scales, &per_row(to, row_dim, &Placement::Replicated).layout);
        self.dequantize(&QuantizedRows { levels, scales })
    }

    fn quantize(&mut self, value: ValueId, row_dim: usize) -> QuantizedRows {
        let shape = self.shape_of(value);
        let max_level = self.f32_constant(INT8_MAX);
        let least_scale = self.f32_constant(f32::MIN_POSITIVE.into());
        let zero = self.f32_constant(0.0);
        let minus_half = self.f32_constant(-0.5);
        let plus_half = self.f32_constant(0.5);

        // If a row is sharded, its ranks agree on one scale by an all-reduce.
        let magnitudes = self.map(Elementwise::Abs, &[value]);
        let row_max = Op::Reduce { reduction: Reduction::Max, axes: vec![row_dim] };
        let absmax = self.add(row_max, &[magnitudes], &per_row(&shape, row_dim, &Placement::Partial(Reduction::Max)));
        let absmax = self.reshard(absmax, &per_row(&shape, row_dim, &Placement::Replicated).layout);
        let scales = self.map(Elementwise::Div, &[absmax, max_level]);
        // A row of zeros must not be divided by zero.
        let scales = self.map(Elementwise::Max, &[scales, least_scale]);

        // A cast truncates, so adding a half away from zero makes it round to nearest.
        let scaled = self.map(Elementwise::Div, &[value, scales]);
        let is_negative = self.add_typed(Op::Map(Elementwise::Lt), &[value, zero], DType::Bool, &shape);
        let half =
            self.add_typed(Op::Map(Elementwise::Select), &[is_negative, minus_half, plus_half], DType::F32, &shape);
        let biased = self.map(Elementwise::Add, &[scaled, half]);
        QuantizedRows { levels: self.cast(biased, DType::I8), scales }
    }

    fn dequantize(&mut self, quantized: &QuantizedRows) -> ValueId {
        let levels = self.cast(quantized.levels, DType::F32);
        self.map(Elementwise::Mul, &[levels, quantized.scales])
    }
}
