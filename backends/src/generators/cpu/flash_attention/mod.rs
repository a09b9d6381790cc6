//! Flash attention on a CPU: two matmuls in register tiles, with a few rows of scores in L1 between them.
//!
//! ```text
//! for each block of rows
//!     pack the rows, and find the range of terms that each tile of rows can see
//!     for each block of terms that any of them can see
//!         pack the terms in panels, and the values
//!         for each tile of rows that sees some of them
//!             scores = rows · termsᵀ
//!             turn the scores into weights, in place
//!             accumulators += weights · values
//!     normalize and store the accumulators
//! ```
//!
//! See [`crate::generators::attention`] for what rows and terms are.

mod softmax;
mod visible_terms;

use super::packing::BlockToPack;
use super::register_tile::{RegisterTile, ScratchMatrix, for_unrolled_steps};
use crate::builder::{ElementType, KernelBuilder, KernelValue, Pointer};
use crate::generators::F32_BYTES;
use crate::generators::attention::online_softmax::finish_row;
use crate::generators::attention::{ScoreMatmul, log_sum_exp_stores, output_stores, score_matmuls};
use crate::generators::loop_range::LoopRange;
use crate::generators::point::NestPoint;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{AttentionLoops, CpuFlashAttention, FusedLoop};
use tg_ir::types::gcd;
use visible_terms::TermInterval;

/// The configuration's sizes, by name.
#[derive(Clone, Copy)]
struct AttentionBlocking {
    lanes: u32,
    /// The rows of both matmuls' register tiles.
    tile_rows: u64,
    /// The width of the scores' register tile, and so of a panel of terms.
    tile_terms: u64,
    /// The width of the outputs' register tile.
    tile_columns: u64,
    block_rows: u64,
    block_terms: u64,
    /// The elements from one row to the next: of packed rows, of values and accumulators, and of scores.
    inner_pitch: u64,
    column_pitch: u64,
    score_pitch: u64,
}

/// The regions of scratch, in the order and with the sizes that the configuration gives.
struct AttentionScratch<'k> {
    /// For each score matmul, the block's rows, and the panels of a block of terms.
    packed_rows: Vec<Pointer<'k>>,
    packed_terms: Vec<Pointer<'k>>,
    /// For each output, the values of a block of terms, and the accumulators of the block's rows.
    packed_values: Vec<Pointer<'k>>,
    accumulators: Vec<Pointer<'k>>,
    /// One tile of rows of each score, which the weights of each output then replace.
    scores: Vec<Pointer<'k>>,
    /// The online softmax's state: a maximum for each row, and a vector of partial sums for each row.
    row_max: Pointer<'k>,
    row_sums: Pointer<'k>,
    /// For each tile of rows, the start and the end of the terms that it can see.
    visible_terms: Pointer<'k>,
}

/// A task, which has one block of rows.
struct AttentionTask<'a, 'k> {
    k: &'k KernelBuilder,
    /// It has a position in the batch.
    point: NestPoint<'k>,
    attention: &'a AttentionLoops,
    score_matmuls: Vec<ScoreMatmul>,
    blocking: AttentionBlocking,
    scratch: AttentionScratch<'k>,
    rows: LoopRange<'a, 'k>,
}

/// A tile of rows, and those of a block's terms that it can see.
#[derive(Clone, Copy)]
struct ScoreTile<'a, 'k> {
    rows: LoopRange<'a, 'k>,
    /// Where the rows start in their block.
    row_offset: KernelValue<'k>,
    terms: LoopRange<'a, 'k>,
    /// Where the terms start in their block.
    term_offset: KernelValue<'k>,
}

pub fn generate(origin: &NestPoint, attention: &AttentionLoops, config: &CpuFlashAttention) {
    let k = origin.k;
    let blocking = AttentionBlocking::of(attention, config);
    let scratch = AttentionScratch::allocate(k, attention, config);
    let row_blocks = attention.rows.extent().div_ceil(blocking.block_rows);
    let [batch, row_block] = k.task_index().delinearize([attention.batch.extent(), row_blocks]);
    let task = AttentionTask {
        k,
        point: origin.at(&attention.batch, batch),
        attention,
        score_matmuls: score_matmuls(attention),
        blocking,
        scratch,
        rows: LoopRange::tile(&attention.rows, row_block * blocking.block_rows, blocking.block_rows),
    };
    task.prologue();
    let visible = task.record_visible_terms();
    k.for_range(visible.start.get(), visible.end.get(), blocking.block_terms, |first_term| {
        let end_term = visible.end.get().at_most(first_term + blocking.block_terms);
        task.process_term_block(first_term, end_term);
    });
    k.for_each(task.rows.count, |row| task.epilogue(row));
}

impl AttentionBlocking {
    fn of(attention: &AttentionLoops, config: &CpuFlashAttention) -> Self {
        let [tile_rows, tile_terms, tile_columns] = config.tile;
        let [block_rows, block_terms] = config.block;
        Self {
            lanes: config.lanes,
            tile_rows,
            tile_terms,
            tile_columns,
            block_rows,
            block_terms,
            inner_pitch: config.pitch(&attention.inner),
            column_pitch: config.pitch(&attention.columns),
            score_pitch: config.score_pitch(),
        }
    }
}

impl<'k> AttentionScratch<'k> {
    fn allocate(k: &'k KernelBuilder, attention: &AttentionLoops, config: &CpuFlashAttention) -> Self {
        let mut byte_offset = 0;
        let [packed_rows, packed_terms, packed_values, accumulators, scores, row_state] =
            config.scratch_regions(attention).map(|region_sizes| {
                let mut regions = Vec::new();
                for elements in region_sizes {
                    regions.push(k.scratch(byte_offset, ElementType::F32));
                    byte_offset += elements * F32_BYTES;
                }
                regions
            });
        Self {
            packed_rows,
            packed_terms,
            packed_values,
            accumulators,
            scores,
            row_max: row_state[0],
            row_sums: row_state[1],
            visible_terms: row_state[2].cast(ElementType::I64),
        }
    }
}

impl<'a, 'k> AttentionTask<'a, 'k> {
    fn prologue(&self) {
        let AttentionBlocking { lanes, inner_pitch, column_pitch, .. } = self.blocking;
        for accumulators in &self.scratch.accumulators {
            accumulators.fill(self.rows.count * column_pitch, lanes, 0.0);
        }
        self.scratch.row_max.fill(self.rows.count, lanes, f64::NEG_INFINITY);
        self.scratch.row_sums.fill(self.rows.count * lanes, lanes, 0.0);
        for (score, &packed) in self.score_matmuls.iter().zip(&self.scratch.packed_rows) {
            self.whole_rows(score.row_operand, self.rows, &self.attention.inner).pack(packed, inner_pitch);
        }
    }

    /// The block of `expr` that spans some rows and the whole of another axis.
    fn whole_rows<'s>(&'s self, expr: ExprId, rows: LoopRange<'s, 'k>, axis: &'s FusedLoop) -> BlockToPack<'s, 'k> {
        let columns = LoopRange::whole(self.k, axis);
        BlockToPack { point: &self.point, expr, rows, columns, lanes: self.blocking.lanes }
    }

    fn row_tile(&self, row_offset: KernelValue<'k>) -> LoopRange<'a, 'k> {
        LoopRange::tile(self.rows.axis, self.rows.start + row_offset, self.blocking.tile_rows)
    }

    /// The start of the terms that a tile of rows can see, which is followed by their end.
    fn visible_terms_entry(&self, row_offset: KernelValue<'k>) -> Pointer<'k> {
        self.scratch.visible_terms.at(row_offset / self.blocking.tile_rows * 2)
    }

    /// Records which terms each tile of rows can see, and gives the interval that covers them all.
    fn record_visible_terms(&self) -> TermInterval<'k> {
        let k = self.k;
        let hull = TermInterval::new(k, self.attention.reduced.extent(), 0);
        k.for_range(0, self.rows.count, self.blocking.tile_rows, |row_offset| {
            let visible = self.visible_terms(self.row_tile(row_offset));
            let start = visible.start.get();
            let end = visible.end.get().at_most(self.attention.reduced.extent());
            self.visible_terms_entry(row_offset).store(start);
            self.visible_terms_entry(row_offset).at(1).store(end);
            k.when(start.lt(end), || {
                hull.start.set(hull.start.get().at_most(start));
                hull.end.set(hull.end.get().at_least(end));
            });
        });
        hull
    }

    fn process_term_block(&self, first_term: KernelValue<'k>, end_term: KernelValue<'k>) {
        let k = self.k;
        let AttentionBlocking { tile_rows, tile_terms, block_terms, .. } = self.blocking;
        let term_axis = &self.attention.reduced;
        k.for_range(first_term, end_term, tile_terms, |term| {
            self.pack_panel(LoopRange::tile(term_axis, term, tile_terms), term - first_term);
        });
        k.for_range(0, self.rows.count, tile_rows, |row_offset| {
            let start = self.visible_terms_entry(row_offset).load(1).at_least(first_term);
            let end = self.visible_terms_entry(row_offset).at(1).load(1).at_most(end_term);
            let terms = LoopRange { axis: term_axis, start, count: end - start, max_count: block_terms };
            k.when(start.lt(end), || {
                let tile =
                    ScoreTile { rows: self.row_tile(row_offset), row_offset, terms, term_offset: start - first_term };
                tile.rows.specialize_on_count(|row_count| self.compute_scores(tile, row_count));
                k.for_each(tile.rows.count, |row| self.scores_to_weights(tile, row));
                tile.rows.specialize_on_count(|row_count| self.accumulate_values(tile, row_count));
            });
        });
    }

    /// Packs what the scores and the outputs need of one panel of terms, which is at `term_offset` in its block.
    fn pack_panel(&self, terms: LoopRange<'_, 'k>, term_offset: KernelValue<'k>) {
        let AttentionBlocking { lanes, tile_terms, column_pitch, .. } = self.blocking;
        let inner = LoopRange::whole(self.k, &self.attention.inner);
        let head_dim = inner.axis.extent();
        for (score, packed) in self.score_matmuls.iter().zip(&self.scratch.packed_terms) {
            let panel = packed.at(term_offset * head_dim);
            if !terms.axis.extent().is_multiple_of(tile_terms) {
                // The scores past the end are never used, but what was in scratch could be slow to multiply.
                self.k.when(terms.count.lt(tile_terms), || panel.fill(tile_terms * head_dim, lanes, 0.0));
            }
            let block =
                BlockToPack { point: &self.point, expr: score.term_operand, rows: inner, columns: terms, lanes };
            block.pack_transposing(panel, tile_terms);
        }
        for (output, packed) in self.attention.outputs.iter().zip(&self.scratch.packed_values) {
            let destination = packed.at(term_offset * column_pitch);
            self.whole_rows(output.values, terms, &self.attention.columns).pack(destination, column_pitch);
        }
    }

    /// The first matmul, of rows by terms.
    fn compute_scores(&self, tile: ScoreTile<'_, 'k>, row_count: u64) {
        let AttentionBlocking { lanes, tile_terms, inner_pitch, score_pitch, .. } = self.blocking;
        let AttentionScratch { packed_rows, packed_terms, scores, .. } = &self.scratch;
        let head_dim = self.attention.inner.extent();
        for ((rows, panels), scores) in packed_rows.iter().zip(packed_terms).zip(scores) {
            self.k.for_range(0, tile.terms.count, tile_terms, |term| {
                let a = ScratchMatrix { start: rows.at(tile.row_offset * inner_pitch), pitch: inner_pitch };
                let b = ScratchMatrix { start: panels.at((tile.term_offset + term) * head_dim), pitch: tile_terms };
                let registers = RegisterTile::zeros(self.k, row_count, tile_terms, lanes);
                self.micro_kernel(&registers, a, b, self.k.index(head_dim), head_dim);
                registers.store(ScratchMatrix { start: scores.at(term), pitch: score_pitch });
            });
        }
    }

    /// The second matmul, of weights by values.
    fn accumulate_values(&self, tile: ScoreTile<'_, 'k>, row_count: u64) {
        let AttentionBlocking { tile_columns, column_pitch, .. } = self.blocking;
        let leftover_columns = column_pitch % tile_columns;
        let full_tiles_end = column_pitch - leftover_columns;
        for output in 0..self.attention.outputs.len() {
            self.k.for_range(0, full_tiles_end, tile_columns, |column| {
                self.accumulate_columns(tile, output, row_count, column, tile_columns);
            });
            if leftover_columns > 0 {
                self.accumulate_columns(tile, output, row_count, self.k.index(full_tiles_end), leftover_columns);
            }
        }
    }

    /// One register tile of the second matmul.
    fn accumulate_columns(
        &self,
        tile: ScoreTile<'_, 'k>,
        output: usize,
        row_count: u64,
        column: KernelValue<'k>,
        column_count: u64,
    ) {
        let AttentionBlocking { lanes, tile_terms, score_pitch, .. } = self.blocking;
        let weights = ScratchMatrix { start: self.scratch.scores[output], pitch: score_pitch };
        let values = self.submatrix(self.scratch.packed_values[output], tile.term_offset, column);
        let registers = RegisterTile::zeros(self.k, row_count, column_count, lanes);
        self.micro_kernel(&registers, weights, values, tile.terms.count, gcd(tile.terms.axis.extent(), tile_terms));
        registers.add_matrix(self.submatrix(self.scratch.accumulators[output], tile.row_offset, column));
        registers.store(self.submatrix(self.scratch.accumulators[output], tile.row_offset, column));
    }

    /// The packed values or the accumulators, from a row and a column on.
    fn submatrix(&self, matrix: Pointer<'k>, row: KernelValue<'k>, column: KernelValue<'k>) -> ScratchMatrix<'k> {
        let pitch = self.blocking.column_pitch;
        ScratchMatrix { start: matrix.at(row * pitch + column), pitch }
    }

    /// Adds `a · b` to the registers, over a `depth` that is known to be a multiple of `depth_divisor`.
    fn micro_kernel(
        &self,
        registers: &RegisterTile<'k>,
        a: ScratchMatrix<'k>,
        b: ScratchMatrix<'k>,
        depth: KernelValue<'k>,
        depth_divisor: u64,
    ) {
        for_unrolled_steps(depth, depth_divisor, |first_step, step_count| {
            let a_start = a.start.at(first_step).opaque();
            let b_start = b.start.at(first_step * b.pitch);
            for step in 0..step_count {
                registers.add_outer_product(
                    |row| a_start.at(row * a.pitch + step).load(1),
                    |column| b_start.at(step * b.pitch + column).load(self.blocking.lanes),
                );
            }
        });
    }

    /// Normalizes and stores one row of the block.
    fn epilogue(&self, row: KernelValue<'k>) {
        let AttentionBlocking { lanes, column_pitch, .. } = self.blocking;
        let attention = self.attention;
        let nest = self.point.nest;
        let mut row_point = self.point.at(self.rows.axis, self.rows.start + row);
        let row_sum = self.scratch.row_sums.at(row * lanes).load(lanes).reduce_lanes(1, |a, b| a + b);
        let row_max = self.scratch.row_max.at(row).load(1);
        let normalizer = finish_row(&mut row_point, attention, row_max, row_sum);
        row_point.store(log_sum_exp_stores(nest, attention));

        LoopRange::whole(self.k, &attention.columns).for_each_vector(lanes, |column, vector| {
            let mut point = row_point.vector_at(&attention.columns, column, vector);
            for (output, accumulators) in attention.outputs.iter().zip(&self.scratch.accumulators) {
                let mut result = accumulators.at(row * column_pitch + column).load(vector.count);
                if let Some(normalizer) = normalizer {
                    result = result * normalizer;
                }
                point.define(output.expr, result);
            }
            point.store(output_stores(nest, attention));
        });
    }
}
