//! Flash attention on a GPU, after Dao's FlashAttention-2.
//!
//! A block holds its rows in shared memory, and brings the terms there a tile at a time. Each warp keeps the scores and
//! the accumulators of its rows in registers, laid out as MMA fragments even on SIMT cores.
//!
//! ```text
//! load the rows
//! for each tile of terms that they can see
//!     wait for the tile, and start to copy the next
//!     scores = rows · termsᵀ                           matmuls.rs
//!     turn the scores into weights                     softmax.rs
//!     accumulators += weights · values                 matmuls.rs
//! normalize and store the accumulators                 epilogue.rs
//! ```
//!
//! The loop's body is generated twice, since a tile that is wholly visible needs no test for each score. See
//! [`crate::generators::attention`] for what rows and terms are.

mod epilogue;
mod matmuls;
mod softmax;
mod tiles;

use super::cp_async::{TileOverrun, copy_tile_async};
use super::mma_fragments::{FragmentRow, MMA_M, QUAD};
use super::shared_tile::{GlobalTile, SharedTile, TileEdge};
use crate::builder::{ElementType, KernelBuilder, KernelValue, KernelVariable};
use crate::generators::attention::visibility::{TileVisibility, terms_are_keys};
use crate::generators::attention::{ScoreMatmul, score_matmuls, weight_exprs};
use crate::generators::loop_range::{LoopRange, bounds_check};
use crate::generators::point::NestPoint;
use matmuls::WeightedRows;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{AttentionLoops, Cores, CudaFlashAttention, FusedLoop, WARP_SIZE};
use tg_ir::types::DType;
use tiles::AttentionTiles;

struct AttentionBlock<'a, 'k> {
    k: &'k KernelBuilder,
    /// It has a position in the batch.
    point: NestPoint<'k>,
    attention: &'a AttentionLoops,
    config: &'a CudaFlashAttention,
    score_matmuls: Vec<ScoreMatmul>,
    /// The type of the matmuls' operands.
    dtype: DType,
    lane: KernelValue<'k>,
    /// The warp's first row, counted from the block's.
    warp_row: KernelValue<'k>,
    first_row: KernelValue<'k>,
    /// The block's first column of the outputs.
    first_column: KernelValue<'k>,
    tiles: AttentionTiles<'k>,
}

/// What a thread holds for 16 rows of its warp: a quarter of each of two rows, which are 8 apart.
struct RowState<'k> {
    rows: [KernelValue<'k>; 2],
    /// The points of those rows, where what the weights need of them has been computed.
    points: [NestPoint<'k>; 2],
    /// One for each output.
    accumulators: Vec<FragmentRow<'k>>,
    /// The online softmax's state, with a lane for each row: its maximum, and this thread's share of its sum.
    row_max: KernelVariable<'k>,
    row_sum: KernelVariable<'k>,
}

/// What the main loop carries from one tile of terms to the next.
struct MainLoopState<'k> {
    any_visible: Option<TileVisibility<'k>>,
    /// The first term of the current tile.
    term: KernelVariable<'k>,
    /// The byte offset of the current tile's stage of the software pipeline.
    stage_offset: KernelVariable<'k>,
    row_states: Vec<RowState<'k>>,
}

/// Whether the scores of a tile have to be tested one by one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TileMasking {
    /// All terms are in bounds, and the causal mask hides none of them.
    Unmasked,
    Masked,
}

pub fn generate(origin: &NestPoint, attention: &AttentionLoops, config: &CudaFlashAttention) {
    let k = origin.k;
    let grid = config.block_grid(attention);
    let [_, row_blocks, _] = grid;
    let [batch, mut row_block, column_block] = k.task_index().delinearize(grid);
    if terms_are_keys(attention) {
        // Under a causal mask the blocks of later queries have more to do, so they start first.
        row_block = row_block.like(row_blocks - 1) - row_block;
    }
    k.when(k.task_index().lt(grid.iter().product::<u64>()), || {
        let score_matmuls = score_matmuls(attention);
        let block = AttentionBlock {
            k,
            point: origin.at(&attention.batch, batch),
            attention,
            config,
            dtype: origin.dtype(score_matmuls[0].row_operand),
            score_matmuls,
            lane: k.thread_index() % WARP_SIZE,
            warp_row: k.warp_index() * (config.bands * MMA_M),
            first_row: row_block * config.rows(),
            first_column: column_block * config.columns,
            tiles: AttentionTiles::allocate(k, attention, config),
        };
        for row_state in block.main_loop() {
            block.epilogue(&row_state);
        }
    });
}

impl<'a, 'k> AttentionBlock<'a, 'k> {
    /// With two stages `cp.async` brings the next terms while the current ones are used. With one, the threads evaluate
    /// each tile just before they need it.
    fn is_double_buffered(&self) -> bool {
        self.config.stages > 1
    }

    fn term_tile(&self, first_term: KernelValue<'k>) -> LoopRange<'a, 'k> {
        LoopRange::tile(&self.attention.reduced, first_term, self.config.reduced.into())
    }

    fn main_loop(&self) -> Vec<RowState<'k>> {
        let k = self.k;
        let attention = self.attention;
        let term_count = attention.reduced.extent();
        let rows = LoopRange::tile(&attention.rows, self.first_row, self.config.rows().into());
        let any_visible = TileVisibility::any_visible(&self.point, attention, rows);
        let all_visible = TileVisibility::all_visible(&self.point, attention, rows);

        let term = k.variable(self.skip_hidden_tiles(any_visible.as_ref(), k.index(0)));
        let stage_offset = k.variable(k.index(0));
        if self.is_double_buffered() {
            k.when(term.get().lt(term_count), || self.load_terms(term.get(), stage_offset.get()));
        }
        self.load_rows();
        let row_states = (0..self.config.bands).map(|index| self.new_row_state(index * MMA_M)).collect();
        let state = MainLoopState { any_visible, term, stage_offset, row_states };

        let may_need_masking = all_visible.is_some() || !term_count.is_multiple_of(self.config.reduced.into());
        k.while_loop(
            || term.get().lt(term_count),
            || {
                k.while_loop(
                    || self.is_unmasked(all_visible.as_ref(), term),
                    || self.process_tile(&state, TileMasking::Unmasked),
                );
                if may_need_masking {
                    k.when(term.get().lt(term_count), || self.process_tile(&state, TileMasking::Masked));
                }
            },
        );
        state.row_states
    }

    /// The start of the first tile from `first_term` on that the block can see, or else a term past the end.
    fn skip_hidden_tiles(
        &self,
        any_visible: Option<&TileVisibility<'k>>,
        first_term: KernelValue<'k>,
    ) -> KernelValue<'k> {
        let k = self.k;
        let term = k.variable(first_term);
        k.while_loop(
            || {
                k.short_circuit_and(term.get().lt(self.attention.reduced.extent()), || {
                    let tile = self.term_tile(term.get());
                    any_visible.map_or(k.boolean(false), |test| !test.holds_for(&self.point, tile))
                })
            },
            || term.set(term.get() + self.config.reduced),
        );
        term.get()
    }

    /// Whether the tile at `term` is [`TileMasking::Unmasked`].
    fn is_unmasked(&self, all_visible: Option<&TileVisibility<'k>>, term: KernelVariable<'k>) -> KernelValue<'k> {
        let k = self.k;
        let is_in_bounds = (term.get() + self.config.reduced).le(self.attention.reduced.extent());
        k.short_circuit_and(is_in_bounds, || {
            let tile = self.term_tile(term.get());
            all_visible.map_or(k.boolean(true), |test| test.holds_for(&self.point, tile))
        })
    }

    /// The whole head dimension, which the scores are summed over.
    fn inner_edge(&self) -> TileEdge<'a, 'k> {
        TileEdge { axis: &self.attention.inner, start: self.k.index(0) }
    }

    fn load_rows(&self) {
        let [inner_lanes, _, _] = self.config.lanes;
        let rows = TileEdge { axis: &self.attention.rows, start: self.first_row };
        let source = GlobalTile { rows, columns: self.inner_edge() };
        for (score, tile) in self.score_matmuls.iter().zip(&self.tiles.rows) {
            tile.fill_through_registers(&self.point, score.row_operand, source, inner_lanes, self.config.threads());
        }
    }

    /// Brings a tile of each score's terms, and of the values that have tiles of their own, into a stage.
    fn load_terms(&self, first_term: KernelValue<'k>, stage_offset: KernelValue<'k>) {
        let [inner_lanes, column_lanes, _] = self.config.lanes;
        let terms = TileEdge { axis: &self.attention.reduced, start: first_term };
        for (score, tile) in self.score_matmuls.iter().zip(&self.tiles.terms) {
            let source = GlobalTile { rows: terms, columns: self.inner_edge() };
            self.load_tile(score.term_operand, source, tile.offset_by(stage_offset), inner_lanes);
        }
        let columns = TileEdge { axis: &self.attention.columns, start: self.first_column };
        for (output, values) in self.attention.outputs.iter().zip(&self.tiles.values) {
            if !values.is_shared_with_terms {
                let source = GlobalTile { rows: terms, columns };
                self.load_tile(output.values, source, values.tile.offset_by(stage_offset), column_lanes);
            }
        }
        if self.is_double_buffered() {
            self.k.cp_async_commit_group();
        }
    }

    fn load_tile(&self, expr: ExprId, source: GlobalTile<'_, 'k>, destination: SharedTile<'k>, lanes: u32) {
        let threads = self.config.threads();
        if self.is_double_buffered() {
            copy_tile_async(&self.point, expr, source, destination, TileOverrun::Never, threads);
        } else {
            destination.fill_through_registers(&self.point, expr, source, lanes, threads);
        }
    }

    /// The state of the 16 rows that start `row_offset` after the warp's first.
    fn new_row_state(&self, row_offset: u32) -> RowState<'k> {
        let k = self.k;
        let attention = self.attention;
        let first_row = self.first_row + self.warp_row + row_offset;
        let rows = [0, MMA_M / 2].map(|offset| first_row + self.lane / QUAD + offset);
        let row_max = k.variable(k.constant(ElementType::F32.vector(2), f64::NEG_INFINITY));
        let row_sum = k.variable(k.constant(ElementType::F32.vector(2), 0.0));
        let accumulators = attention.outputs.iter().map(|_| FragmentRow::zeros(k, self.config.columns)).collect();
        let points = rows.map(|row| {
            let row = clamp_to_axis(&attention.rows, row, self.config.rows());
            self.point.at(&attention.rows, row).hoist_invariants(&weight_exprs(attention))
        });
        RowState { rows, points, accumulators, row_max, row_sum }
    }

    /// The body of the main loop.
    fn process_tile(&self, state: &MainLoopState<'k>, masking: TileMasking) {
        let stage_offset = state.stage_offset.get();
        let next_term = self.skip_hidden_tiles(state.any_visible.as_ref(), state.term.get() + self.config.reduced);
        self.acquire_tile(state, stage_offset, next_term);

        // For each score matmul, and for each 16 of the warp's rows.
        let mut scores: Vec<Vec<FragmentRow>> = Vec::new();
        for (&rows, terms) in self.tiles.rows.iter().zip(&self.tiles.terms) {
            scores.push(self.compute_scores(rows, terms.offset_by(stage_offset)));
        }

        // For each 16 of the warp's rows, and for each output.
        let mut weights: Vec<Vec<TileFragments>> = Vec::new();
        for (index, row_state) in state.row_states.iter().enumerate() {
            let first_term = state.term.get();
            let row_scores = scores.iter().map(|score| score[index].values()).collect();
            weights.push(self.scores_to_weights(row_state, first_term, row_scores, masking));
        }

        for (output, values) in self.tiles.values.iter().enumerate() {
            let mut rows = Vec::new();
            for (weights, row_state) in weights.iter().zip(&state.row_states) {
                rows.push(WeightedRows { weights: &weights[output], accumulators: &row_state.accumulators[output] });
            }
            self.accumulate_values(&rows, values.tile.offset_by(stage_offset));
        }
        state.term.set(next_term);
    }

    /// Makes the current tile of terms readable by all warps, and starts to copy the next if there is a stage for it.
    fn acquire_tile(&self, state: &MainLoopState<'k>, stage_offset: KernelValue<'k>, next_term: KernelValue<'k>) {
        let k = self.k;
        if self.is_double_buffered() {
            k.cp_async_wait_group(0);
        } else {
            // Every warp must have finished with the previous tile.
            k.barrier();
            self.load_terms(state.term.get(), stage_offset);
        }
        if self.config.cores == Cores::Wgmma {
            k.async_proxy_fence();
        }
        k.barrier();
        if self.is_double_buffered() {
            // The offset alternates between zero and the size of a stage.
            state.stage_offset.set(stage_offset ^ self.tiles.stage_bytes);
            let has_next = next_term.lt(self.attention.reduced.extent());
            k.when(has_next, || self.load_terms(next_term, state.stage_offset.get()));
        }
    }
}

/// A thread's share of 16 rows of a tile of scores or weights: a vector of four for each fragment.
type TileFragments<'k> = Vec<KernelValue<'k>>;

/// The nearest position on the axis, so that loads for a position that is out of bounds stay in their buffers.
fn clamp_to_axis<'k>(axis: &FusedLoop, position: KernelValue<'k>, tile_size: u32) -> KernelValue<'k> {
    match bounds_check(axis, position, tile_size) {
        Some(is_in_bounds) => is_in_bounds.select(position, axis.extent() - 1),
        None => position,
    }
}

/// Combines what the four lanes that share a row hold, and gives all of them the result.
fn quad_all_reduce<'k>(
    mut partial: KernelValue<'k>,
    combine: impl Fn(KernelValue<'k>, KernelValue<'k>) -> KernelValue<'k>,
) -> KernelValue<'k> {
    for lane_mask in [1, 2] {
        partial = combine(partial, partial.shuffle_xor(lane_mask));
    }
    partial
}
