//! Normalizes flash attention's accumulators, and stores them straight from their fragments.

use super::{AttentionBlock, RowState, quad_all_reduce};
use crate::builder::KernelValue;
use crate::generators::attention::online_softmax::finish_row;
use crate::generators::attention::{log_sum_exp_stores, output_stores};
use crate::generators::cuda::mma_fragments::{MMA_N, QUAD};
use crate::generators::loop_range::bounds_check;
use crate::generators::point::{NestPoint, VectorLanes};

impl<'k> AttentionBlock<'_, 'k> {
    /// Stores the thread's share of its two rows.
    pub(super) fn epilogue(&self, state: &RowState<'k>) {
        let k = self.k;
        let attention = self.attention;
        let row_sums = quad_all_reduce(state.row_sum.get(), |a, b| a + b);
        for (half, row) in (0u32..).zip(state.rows) {
            k.when_all(bounds_check(&attention.rows, row, self.config.rows()), || {
                let mut point = self.point.at(&attention.rows, row);
                let row_max = state.row_max.get().lane(half);
                let normalizer = finish_row(&mut point, attention, row_max, row_sums.lane(half));
                // Only the thread that has the row's very first column stores its log-sum-exp.
                let has_first_column = (self.first_column + self.lane % QUAD).eq(0);
                k.when(has_first_column, || point.clone().store(log_sum_exp_stores(point.nest, attention)));
                self.store_row(&point, state, half, normalizer);
            });
        }
    }

    /// Stores the thread's pair of columns in each fragment of its upper or its lower row, together if they are
    /// aligned.
    fn store_row(
        &self,
        row_point: &NestPoint<'k>,
        state: &RowState<'k>,
        half: u32,
        normalizer: Option<KernelValue<'k>>,
    ) {
        let attention = self.attention;
        let [_, _, lanes] = self.config.lanes;
        for fragment in 0..self.config.columns / MMA_N {
            for index_in_pair in 0..2 / lanes {
                let column = self.first_column + self.lane % QUAD * 2 + (fragment * MMA_N + index_in_pair);
                self.k.when_all(bounds_check(&attention.columns, column, self.config.columns), || {
                    let mut point = row_point.vector_at(&attention.columns, column, VectorLanes::new(lanes));
                    let first_element = 2 * half + index_in_pair;
                    for (output, accumulators) in attention.outputs.iter().zip(&state.accumulators) {
                        let elements = accumulators.fragments[fragment as usize].get();
                        let mut result = elements.pick_lanes(first_element..first_element + lanes);
                        if let Some(deferred) = self.deferred_scale(output.weights) {
                            result = result * deferred.scale;
                        }
                        if let Some(normalizer) = normalizer {
                            result = result * normalizer;
                        }
                        point.define(output.expr, result);
                    }
                    point.store(output_stores(point.nest, attention));
                });
            }
        }
    }
}
