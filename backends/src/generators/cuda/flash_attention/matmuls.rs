//! Flash attention's two matmuls, with WGMMA, with MMA, and on SIMT cores.

use super::AttentionBlock;
use crate::builder::{ElementType, KernelValue, WgmmaBatch, WgmmaOperands};
use crate::generators::cuda::mma_fragments::{
    FragmentRow, GemmOperand, LDMATRIX_SPAN, MMA_K, MMA_M, MMA_N, QUAD, WGMMA_M, mma_element,
};
use crate::generators::cuda::shared_tile::SharedTile;
use crate::maths;
use tg_ir::kernel::Cores;

/// The steps of the head dimension that a SIMT thread loads at once.
const SIMT_K: u32 = 4;

/// The A operand and the accumulators of the second matmul, for 16 of a warp's rows.
pub struct WeightedRows<'a, 'k> {
    pub weights: &'a [KernelValue<'k>],
    pub accumulators: &'a FragmentRow<'k>,
}

impl<'k> AttentionBlock<'_, 'k> {
    /// The first matmul: the scores of each 16 of the warp's rows with a tile of terms. Only with MMA does a warp have
    /// more than 16 rows.
    pub(super) fn compute_scores(&self, rows: SharedTile<'k>, terms: SharedTile<'k>) -> Vec<FragmentRow<'k>> {
        let scores: Vec<FragmentRow> = (0..self.config.bands).map(|_| FragmentRow::zeros(self.k, terms.rows)).collect();
        match self.config.cores {
            Cores::Wgmma => self.scores_wgmma(rows, terms, &scores[0]),
            Cores::Mma => self.scores_mma(rows, terms, &scores),
            Cores::Simt => self.scores_simt(rows, terms, &scores[0]),
        }
        scores
    }

    fn scores_wgmma(&self, rows: SharedTile<'k>, terms: SharedTile<'k>, scores: &FragmentRow<'k>) {
        let a = rows.k_major(GemmOperand::A);
        let b = terms.k_major(GemmOperand::B);
        let mut steps = Vec::new();
        for k_step in 0..rows.columns / MMA_K {
            let warpgroup_row = self.warp_row / WGMMA_M * WGMMA_M;
            steps.push(WgmmaOperands {
                a: a.wgmma_descriptor(warpgroup_row, k_step),
                b: b.wgmma_descriptor(self.k.index(0), k_step),
            });
        }
        let element = mma_element(self.dtype);
        scores.wgmma(
            WgmmaBatch { element, transpose_a: false, transpose_b: false, accumulate: false, pending: 0 },
            &steps,
        );
    }

    fn scores_mma(&self, rows: SharedTile<'k>, terms: SharedTile<'k>, scores: &[FragmentRow<'k>]) {
        let a = rows.k_major(GemmOperand::A);
        let b = terms.k_major(GemmOperand::B);
        for k_step in 0..rows.columns / MMA_K {
            let a_fragments: Vec<KernelValue> =
                (0..self.config.bands).map(|index| a.load_fragment(self.warp_row, index * MMA_M, k_step)).collect();
            for index in 0..terms.rows / LDMATRIX_SPAN {
                let first_term = index * LDMATRIX_SPAN;
                let b_fragment = b.load_fragment(self.k.index(0), first_term, k_step);
                for (scores, &a_fragment) in scores.iter().zip(&a_fragments) {
                    scores.mma(mma_element(self.dtype), a_fragment, b_fragment, first_term);
                }
            }
        }
    }

    /// A thread computes the scores that MMA would give it: its two rows by its two terms of each fragment.
    fn scores_simt(&self, rows: SharedTile<'k>, terms: SharedTile<'k>, scores: &FragmentRow<'k>) {
        self.k.for_range(0, self.attention.inner.extent(), SIMT_K.into(), |first_k| {
            let load_row = |offset| rows.cursor(self.warp_row + self.lane / QUAD, first_k).at(offset, 0).load(SIMT_K);
            let load_term = |offset| terms.cursor(self.lane % QUAD * 2, first_k).at(offset, 0).load(SIMT_K);
            let upper_row = load_row(0);
            let lower_row = load_row(MMA_M / 2);
            for (index, fragment) in (0u32..).zip(&scores.fragments) {
                let even_term = load_term(index * MMA_N);
                let odd_term = load_term(index * MMA_N + 1);
                let mut sums = fragment.get();
                for step in 0..SIMT_K {
                    let step_of_second = SIMT_K + step;
                    let a = upper_row.shuffle_vector(lower_row, [step, step, step_of_second, step_of_second]);
                    let b = even_term.shuffle_vector(odd_term, [step, step_of_second, step, step_of_second]);
                    sums = a.fma(b, sums);
                }
                fragment.set(sums);
            }
        });
    }

    /// The second matmul: adds the weights times a tile of values to the accumulators, for each 16 of the warp's rows.
    pub(super) fn accumulate_values(&self, rows: &[WeightedRows<'_, 'k>], values: SharedTile<'k>) {
        match self.config.cores {
            Cores::Wgmma => self.values_wgmma(&rows[0], values),
            Cores::Mma => self.values_mma(rows, values),
            Cores::Simt => self.values_simt(&rows[0], values),
        }
    }

    /// Rounds two accumulator fragments of weights to 16 bits, which makes them the A operand of one step of K.
    fn weights_as_operand(&self, weights: &[KernelValue<'k>], k_step: u32) -> KernelValue<'k> {
        let first = 2 * k_step as usize;
        maths::narrow(KernelValue::concat(&weights[first..first + 2]), self.dtype).bitcast(ElementType::I32)
    }

    fn values_wgmma(&self, rows: &WeightedRows<'_, 'k>, values: SharedTile<'k>) {
        let b = values.mn_major(GemmOperand::B);
        let mut steps = Vec::new();
        for k_step in 0..values.rows / MMA_K {
            steps.push(WgmmaOperands {
                a: self.weights_as_operand(rows.weights, k_step),
                b: b.wgmma_descriptor(self.k.index(0), k_step),
            });
        }
        let element = mma_element(self.dtype);
        let batch = WgmmaBatch { element, transpose_a: false, transpose_b: true, accumulate: true, pending: 0 };
        rows.accumulators.wgmma(batch, &steps);
    }

    fn values_mma(&self, rows: &[WeightedRows<'_, 'k>], values: SharedTile<'k>) {
        let b = values.mn_major(GemmOperand::B);
        for k_step in 0..values.rows / MMA_K {
            let a_fragments: Vec<KernelValue> =
                rows.iter().map(|rows| self.weights_as_operand(rows.weights, k_step)).collect();
            for index in 0..values.columns / LDMATRIX_SPAN {
                let first_column = index * LDMATRIX_SPAN;
                let b_fragment = b.load_fragment(self.k.index(0), first_column, k_step);
                for (rows, &a_fragment) in rows.iter().zip(&a_fragments) {
                    rows.accumulators.mma(mma_element(self.dtype), a_fragment, b_fragment, first_column);
                }
            }
        }
    }

    /// A thread needs all weights of its two rows, so it takes those of each lane of its quad in turn, by a shuffle.
    fn values_simt(&self, rows: &WeightedRows<'_, 'k>, values: SharedTile<'k>) {
        for (term_fragment, &own_weights) in (0u32..).zip(rows.weights) {
            for lane_mask in 0..QUAD {
                let weights = if lane_mask == 0 { own_weights } else { own_weights.shuffle_xor(lane_mask) };
                let source_term = ((self.lane % QUAD) ^ lane_mask) * 2;
                let cursor = values.cursor(source_term, self.lane % QUAD * 2);
                for term in 0..2 {
                    let a = weights.pick_lanes([term, term, term + 2, term + 2]);
                    for (index, fragment) in (0u32..).zip(&rows.accumulators.fragments) {
                        let pair = cursor.at(term_fragment * MMA_N + term, index * MMA_N).load(2);
                        fragment.set(pair.pick_lanes([0, 1, 0, 1]).fma(a, fragment.get()));
                    }
                }
            }
        }
    }
}
