//! Turns a row of scores into weights, in place in scratch.

use super::{AttentionBlocking, AttentionTask, ScoreTile};
use crate::builder::{KernelValue, KernelVariable, Pointer};
use crate::generators::attention::online_softmax::{rescale_factor, safe_max};
use crate::generators::attention::weight_exprs;
use crate::generators::loop_range::LoopRange;
use crate::maths::exp_of_nonpositive;
use tg_ir::kernel::Weighting;

impl<'k> AttentionTask<'_, 'k> {
    /// Evaluates the weights of one row of a tile, or else its logits and then a step of the online softmax.
    pub(super) fn scores_to_weights(&self, tile: ScoreTile<'_, 'k>, row_in_tile: KernelValue<'k>) {
        let AttentionBlocking { lanes, tile_terms, block_terms, score_pitch, .. } = self.blocking;
        let terms = tile.terms;
        let row_point = self.point.at(tile.rows.axis, tile.rows.start + row_in_tile);
        let row = tile.row_offset + row_in_tile;
        let score_rows: Vec<Pointer> =
            self.scratch.scores.iter().map(|scores| scores.at(row_in_tile * score_pitch)).collect();
        let weights = weight_exprs(self.attention);
        let old_max = self.scratch.row_max.at(row).load(1);
        let row_point = row_point.hoist_invariants(&weights);

        let width = tile_terms as u32;
        let lane_max = self.k.variable(old_max.splat(width));
        terms.for_each_vector(width, |offset, vector| {
            let mut point = row_point.vector_at(terms.axis, terms.start + offset, vector);
            for (score, score_row) in self.score_matmuls.iter().zip(&score_rows) {
                point.define(score.result, score_row.at(offset).load(vector.count));
            }
            for (&weight, score_row) in weights.iter().zip(&score_rows) {
                score_row.at(offset).store(point.vector_value(weight));
                let max_so_far = lane_max.get();
                let logits = point.vector_value(weight).padded(vector.active, width, f64::NEG_INFINITY);
                lane_max.set(max_so_far.at_least(logits));
            }
        });
        if self.attention.weighting == Weighting::Given {
            return;
        }

        let new_max = lane_max.get().reduce_lanes(1, KernelValue::at_least);
        let row_sums = self.scratch.row_sums.at(row * lanes);
        // If all terms fit in one block, nothing has been summed yet.
        if terms.axis.extent() > block_terms {
            self.rescale_row(row, row_sums, rescale_factor(old_max, new_max));
        }
        let subtracted = safe_max(new_max);
        let sums = self.k.variable(row_sums.load(lanes));
        self.exponentiate(score_rows[0], terms, subtracted, sums);
        self.scratch.row_max.at(row).store(new_max);
        row_sums.store(sums.get());
    }

    /// Multiplies a row's sums and its accumulators by `factor`.
    fn rescale_row(&self, row: KernelValue<'k>, row_sums: Pointer<'k>, factor: KernelValue<'k>) {
        let AttentionBlocking { lanes, column_pitch, .. } = self.blocking;
        let rescale = |vector: Pointer<'k>| vector.store(vector.load(lanes) * factor);
        rescale(row_sums);
        for accumulators in &self.scratch.accumulators {
            self.k.for_range(0, column_pitch, lanes.into(), |column| {
                rescale(accumulators.at(row * column_pitch + column));
            });
        }
    }

    /// Replaces each logit with `exp(logit - row_max)`, and adds that to `sums`.
    fn exponentiate(
        &self,
        logits: Pointer<'k>,
        terms: LoopRange<'_, 'k>,
        row_max: KernelValue<'k>,
        sums: KernelVariable<'k>,
    ) {
        let AttentionBlocking { lanes, tile_terms, .. } = self.blocking;
        terms.for_each_vector(tile_terms as u32, |offset, vector| {
            let weights = exp_of_nonpositive(logits.at(offset).load(vector.count) - row_max);
            logits.at(offset).store(weights);
            let sums_so_far = sums.get();
            let active_weights = weights.padded(vector.active, vector.count.max(lanes), 0.0);
            sums.set(sums_so_far + active_weights.reduce_lanes(lanes, |a, b| a + b));
        });
    }
}
