//! GEMV on a CPU: a matmul with very few rows, which is bound by memory and so packs nothing.
//!
//! A task walks down its columns of B, several rows of B at a time, and adds their multiples to accumulators that stay
//! in the L1 cache.

use crate::builder::{ElementType, KernelValue, Pointer};
use crate::generators::loop_range::LoopRange;
use crate::generators::point::NestPoint;
use tg_ir::kernel::{Gemv, MatmulLoops};

struct GemvTask<'a, 'k> {
    /// It has a position in the batch.
    point: NestPoint<'k>,
    matmul: &'a MatmulLoops,
    config: &'a Gemv,
    columns: LoopRange<'a, 'k>,
    /// All rows of the task's columns of C, in scratch.
    accumulators: Pointer<'k>,
}

pub fn generate(origin: &NestPoint, matmul: &MatmulLoops, config: &Gemv) {
    let k = origin.k;
    let [row_count, column_count, depth] = matmul.extents();
    let [_, b] = &matmul.sides;
    let [batch, column_block] =
        k.task_index().delinearize([matmul.batch.extent(), column_count.div_ceil(config.columns)]);
    let task = GemvTask {
        point: origin.at(&matmul.batch, batch),
        matmul,
        config,
        columns: LoopRange::tile(&b.axis, column_block * config.columns, config.columns),
        accumulators: k.scratch(0, ElementType::F32),
    };
    task.accumulators.fill(row_count * config.columns, config.lanes, 0.0);

    let unrolled_end = depth - depth % config.depth;
    k.for_range(0, unrolled_end, config.depth, |first_step| task.accumulate(first_step, config.depth));
    k.for_range(unrolled_end, depth, 1, |step| task.accumulate(step, 1));

    k.for_each(row_count, |row| task.epilogue(row));
}

impl<'k> GemvTask<'_, 'k> {
    /// Adds `step_count` steps of K, with one load and one store of each accumulator.
    fn accumulate(&self, first_step: KernelValue<'k>, step_count: u64) {
        let [a, b] = &self.matmul.sides;
        let steps: Vec<NestPoint> =
            (0..step_count).map(|step| self.point.at(&self.matmul.depth, first_step + step)).collect();
        let mut a_rows: Vec<Vec<KernelValue>> = Vec::new();
        for row in 0..a.axis.extent() {
            a_rows.push(steps.iter().map(|step| step.at(&a.axis, row).value(a.operand)).collect());
        }
        self.columns.for_each_vector(self.config.lanes, |offset, lanes| {
            let mut b_vectors = Vec::new();
            for step in &steps {
                b_vectors.push(step.vector_at(&b.axis, self.columns.start + offset, lanes).vector_value(b.operand));
            }
            for (row, a_scalars) in (0u64..).zip(&a_rows) {
                let mut partial = b_vectors[0] * a_scalars[0];
                for (b_vector, &a_scalar) in b_vectors.iter().zip(a_scalars).skip(1) {
                    partial = b_vector.fma(a_scalar, partial);
                }
                let accumulator = self.accumulators.at(offset + row * self.config.columns);
                accumulator.store(accumulator.load(lanes.count) + partial);
            }
        });
    }

    fn epilogue(&self, row: KernelValue<'k>) {
        let [a, b] = &self.matmul.sides;
        let row_point = self.point.at(&a.axis, row).hoist_invariants(&self.point.nest.stored_exprs());
        let accumulators = self.accumulators.at(row * self.config.columns);
        self.columns.for_each_vector(self.config.lanes, |offset, lanes| {
            let mut point = row_point.vector_at(&b.axis, self.columns.start + offset, lanes);
            point.define(self.matmul.dot, accumulators.at(offset).load(lanes.count));
            point.store_results();
        });
    }
}
