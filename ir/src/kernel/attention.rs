//! How a schedule sees a nest of [`Form::Attention`](super::Form::Attention), and the schedules for it.
//!
//! Attention and its gradients all have one shape. A tile of **scores** is a matmul of rows by **terms**, a function of
//! the scores gives **weights**, and a second matmul adds the weighted terms to the result:
//!
//! | Result | Rows | Terms | Scores | Weights | What is weighted |
//! | --- | --- | --- | --- | --- | --- |
//! | average | queries | keys | q·k | softmax | v |
//! | by queries | queries | keys | q·k, g·v | the slope of the score | k |
//! | by keys | keys | queries | k·q, v·g | the slope of the score | q |
//! | by values | keys | queries | k·q | exp(score - log total) | g |

use super::{CACHE_LINE_BYTES, CP_ASYNC_BYTES, Cores, ExprKind, FusedLoop, LoopRole, Nest, SWIZZLE_BYTES, WARP_SIZE};
use crate::ids::ExprId;
use crate::op::Elementwise;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug)]
pub struct AttentionLoops {
    pub batch: FusedLoop,
    pub rows: FusedLoop,
    pub columns: FusedLoop,
    pub terms: FusedLoop,
    pub inner: FusedLoop,
    /// Each `Score`, its operand that depends on the rows, and that which depends on the terms.
    pub scores: Vec<[ExprId; 3]>,
    pub outputs: Vec<AttentionOutput>,
    pub weighting: Weighting,
    /// The operands of the `Seen`, if there is one, the lesser first.
    pub seen: Option<[ExprId; 2]>,
    /// Which of those two depends on the terms.
    pub seen_term: usize,
}

/// A `Dot` or an `Average`.
#[derive(Clone, Copy, Debug)]
pub struct AttentionOutput {
    pub total: ExprId,
    /// The weights of a `Dot`, or the scores of an `Average`.
    pub weights: ExprId,
    pub values: ExprId,
    /// The score whose terms are these very values, as in the gradients.
    pub same_as: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weighting {
    /// Each output has its own weights.
    Given,
    /// By the softmax of `scores`, for at most one output.
    Softmax { scores: ExprId, is_guarded: bool, log_total: Option<ExprId> },
}

impl Nest {
    pub fn attention(&self) -> Option<AttentionLoops> {
        let axis = |role| self.fused_loop(self.loops_of(&[role]));
        let (mut scores, mut outputs, mut seen) = (vec![], vec![], None);
        let (mut softmax, mut is_guarded, mut log_total) = (None, true, None);
        for (total, expr) in (0..).map(ExprId).zip(&self.exprs) {
            match expr.kind {
                ExprKind::Score(a, b) => scores.push([total, a, b]),
                ExprKind::IsVisible(a, b) => seen = Some([a, b]),
                ExprKind::Dot(weights, values) => {
                    outputs.push(AttentionOutput { total, weights, values, same_as: None })
                }
                ExprKind::SoftmaxAverage { scores, values, is_guarded: own } => {
                    outputs.push(AttentionOutput { total, weights: scores, values, same_as: None });
                    (softmax, is_guarded) = (Some(scores), own);
                }
                ExprKind::LogSumExp(scores) => (softmax, log_total) = (Some(scores), Some(total)),
                _ => {}
            }
        }
        scores.first()?;
        for output in &mut outputs {
            output.same_as = scores.iter().position(|score| self.are_one_table(score[2], output.values));
        }
        let (dependence, rows, terms) = (self.dependence(), axis(LoopRole::Row), axis(LoopRole::Reduced));
        let depends = |expr: ExprId, axis: &FusedLoop| axis.loops().any(|number| dependence[expr.index()][number]);
        Some(AttentionLoops {
            seen_term: seen.map_or(0, |[a, b]| usize::from(depends(b, &terms) || depends(a, &rows))),
            batch: axis(LoopRole::Parallel),
            columns: axis(LoopRole::Column),
            inner: axis(LoopRole::Inner),
            weighting: softmax.map_or(Weighting::Given, |scores| Weighting::Softmax { scores, is_guarded, log_total }),
            rows,
            terms,
            scores,
            outputs,
            seen,
        })
    }

    /// Whether `terms` loads along the inner loop what `values` loads along the columns.
    fn are_one_table(&self, terms: ExprId, values: ExprId) -> bool {
        let loops = [LoopRole::Inner, LoopRole::Column].map(|role| self.loops_of(&[role]));
        let kinds = [terms, values].map(|expr| &self.exprs[expr.index()].kind);
        let ([ExprKind::Load(terms), ExprKind::Load(values)], &[inner], &[column]) =
            (kinds, &loops[0][..], &loops[1][..])
        else {
            return false;
        };
        let mut turned = terms.clone();
        turned.at.strides.swap(inner, column);
        turned == *values
            && terms.mask.is_none()
            && terms.lookup.is_none()
            && self.loops[inner].extent == self.loops[column].extent
    }

    /// Whether a position is known never to fall within pieces of `size` of an axis: it is a loop's variable plus things that
    /// stay fixed.
    pub fn rises_along(&self, expr: ExprId, axis: &FusedLoop, size: u64) -> bool {
        match &self.exprs[expr.index()].kind {
            ExprKind::Index(at) => {
                let runs = axis.runs(at);
                runs[0].stride >= 0 && (runs.len() == 1 || runs[0].extent.is_multiple_of(size))
            }
            ExprKind::Map(Elementwise::Add, terms) => terms.iter().all(|&term| self.rises_along(term, axis, size)),
            _ => axis.loops().all(|number| !self.dependence()[expr.index()][number]),
        }
    }
}

/// Attention on a CPU. Vectors run along the terms for the scores, and along the columns for the outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CpuFlashAttention {
    pub lanes: u32,
    /// The register tiles: their rows, the terms of the scores' and the columns of the outputs'. The last two are `lanes`
    /// times a power of two.
    pub tile: [u64; 3],
    /// The rows of a task and the terms that it takes at a time, both multiples of the tile's.
    pub block: [u64; 2],
}

impl CpuFlashAttention {
    pub fn tasks(&self, chain: &AttentionLoops) -> u64 {
        chain.batch.extent() * chain.rows.extent().div_ceil(self.block[0])
    }

    /// The distance between the packed lines of `axis`.
    pub fn pitch(&self, axis: &FusedLoop) -> u64 {
        axis.extent().next_multiple_of(self.lanes.into())
    }

    /// The distance between the rows of a tile's scores. The padding spreads them over the cache's sets.
    pub fn score_pitch(&self) -> u64 {
        self.block[1] + CACHE_LINE_BYTES / 4
    }

    /// The f32 elements of scratch for each score's rows and terms; each output's values and sums; each tile of scores or
    /// weights; and the running maxima, the running totals and the terms that each tile sees.
    pub fn regions(&self, chain: &AttentionLoops) -> [Vec<u64>; 6] {
        let ([rows, terms], inner, columns) = (self.block, self.pitch(&chain.inner), self.pitch(&chain.columns));
        let (scores, outputs) = (chain.scores.len(), chain.outputs.len());
        let sizes = [
            vec![rows * inner; scores],
            vec![terms * inner; scores],
            vec![terms * columns; outputs],
            vec![rows * columns; outputs],
            vec![self.tile[0] * self.score_pitch(); scores.max(outputs)],
            vec![rows, rows * u64::from(self.lanes), rows / self.tile[0] * 4],
        ];
        sizes.map(|sizes| sizes.into_iter().map(|size| size.next_multiple_of(CACHE_LINE_BYTES / 4)).collect())
    }
}

/// Attention on a GPU, after Dao's FlashAttention-2: each warp has some rows, whose scores never leave its registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CudaFlashAttention {
    pub cores: Cores,
    pub warps: u32,
    /// The bands of [`Self::BAND`] rows that each warp has. Only tensor cores have more than one.
    pub bands: u32,
    /// The terms and the columns of a block's tiles: multiples of 16, or of 8 on plain cores.
    pub terms: u32,
    pub columns: u32,
    /// With 2, `cp.async` brings the next terms while the present ones are used. With 1, the threads evaluate them.
    pub stages: u32,
    /// The lanes in which operands are evaluated along the inner loops and along the columns, and results written.
    pub lanes: [u32; 3],
}

impl CudaFlashAttention {
    pub const BAND: u32 = 16;

    pub fn threads(&self) -> u32 {
        self.warps * WARP_SIZE
    }

    pub fn rows(&self) -> u32 {
        self.warps * self.bands * Self::BAND
    }

    /// The range of each digit of a block's number: the batch, the rows and the columns.
    pub fn digits(&self, chain: &AttentionLoops) -> [u64; 3] {
        let columns = chain.columns.extent().div_ceil(self.columns.into());
        [chain.batch.extent(), chain.rows.extent().div_ceil(self.rows().into()), columns]
    }

    /// The score whose tile of terms serves as an output's values too.
    pub fn borrowed(&self, chain: &AttentionLoops, output: &AttentionOutput) -> Option<usize> {
        output.same_as.filter(|_| chain.inner.extent().next_multiple_of(16) == self.columns.into())
    }

    /// The lines, and the elements of each, of the tiles in shared memory: of each score's rows, of each score's terms, and
    /// of the values that are not borrowed.
    pub fn tiles(&self, chain: &AttentionLoops) -> [Vec<[u32; 2]>; 3] {
        let (inner, scores) = (chain.inner.extent().next_multiple_of(16) as u32, chain.scores.len());
        [
            vec![[self.rows(), inner]; scores],
            vec![[self.terms, inner]; scores],
            chain
                .outputs
                .iter()
                .filter(|own| self.borrowed(chain, own).is_none())
                .map(|_| [self.terms, self.columns])
                .collect(),
        ]
    }

    /// The bytes of a tile. Tensor cores have it swizzled. On plain ones, a chunk of padding after each line puts eight of
    /// them in different banks.
    pub fn tile_bytes(&self, [lines, length]: [u32; 2]) -> u32 {
        lines
            * if self.cores == Cores::Simt {
                4 * length + CP_ASYNC_BYTES
            } else {
                (2 * length).next_multiple_of(SWIZZLE_BYTES)
            }
    }

    pub fn shared_bytes(&self, chain: &AttentionLoops) -> u32 {
        let [rows, terms, values] =
            self.tiles(chain).map(|all| all.into_iter().map(|tile| self.tile_bytes(tile)).sum::<u32>());
        rows + self.stages * (terms + values)
    }
}
