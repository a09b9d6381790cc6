//! The packed GEMM of a CPU, after Goto and van de Geijn: a micro-kernel sums a tile of C in registers, from a block of
//! A and a panel of B that are in the cache.
//!
//! ```text
//! for each block of C
//!     for each block of K
//!         pack A's block, unless it is read in place
//!         for each panel of columns
//!             pack B's panel, unless it is prepacked
//!             for each tile of rows
//!                 run the micro-kernel, prefetching meanwhile, and add to the block's accumulators
//!                 after the last block of K, run the epilogue
//! ```

mod micro_kernel;
mod operands;
mod prefetch;

use super::register_tile::{RegisterTile, ScratchMatrix};
use crate::builder::{ElementType, KernelValue, Pointer};
use crate::generators::loop_range::LoopRange;
use crate::generators::point::NestPoint;
use crate::generators::{F32_BYTES, MatmulBatch};
use micro_kernel::MicroKernel;
use operands::{BPanel, GemmBlocking, PackedOperands};
use prefetch::{PREFETCH_INTERVAL, PanelOrigin, Prefetcher, TileOrigin};
use tg_ir::kernel::{MatmulLoops, PackedGemm};

/// A block of C.
struct OutputBlock<'a, 'k> {
    operands: PackedOperands<'a, 'k>,
    rows: LoopRange<'a, 'k>,
    columns: LoopRange<'a, 'k>,
    /// Room in scratch for the block's partial sums, or for one tile's if K is a single block.
    accumulators: Pointer<'k>,
    /// The start and the end of the part of K that counts.
    depth_range: [KernelValue<'k>; 2],
}

/// One panel of B in one block of K, which every tile of the block's rows is multiplied by.
struct PanelIteration<'a, 'k> {
    depth: LoopRange<'a, 'k>,
    is_last_depth_block: KernelValue<'k>,
    columns: LoopRange<'a, 'k>,
    /// The panel's first column, counted from the block's.
    column_offset: KernelValue<'k>,
    b: BPanel<'k>,
    /// The column that follows the panel, wrapping round at the end of N.
    following_column: KernelValue<'k>,
    next_panel: PanelOrigin<'k>,
}

pub fn generate(origin: &NestPoint, matmul: &MatmulLoops, config: &PackedGemm) {
    let k = origin.k;
    let blocking = GemmBlocking::of(config);
    let [a, b] = &matmul.sides;
    let [a_elements, b_elements, _] = config.scratch_elements(matmul);
    let packed_a = k.scratch(0, ElementType::F32);
    let packed_b = k.scratch(a_elements * F32_BYTES, ElementType::F32);
    let accumulators = k.scratch((a_elements + b_elements) * F32_BYTES, ElementType::F32);

    let grid =
        [matmul.batch.extent(), a.axis.extent().div_ceil(blocking.block_m), b.axis.extent().div_ceil(blocking.block_n)];
    let first_block = k.task_index() * config.blocks;
    let end_block = (first_block + config.blocks).at_most(matmul.blocks(blocking.block_m, blocking.block_n));
    k.for_range(first_block, end_block, 1, |block_index| {
        let [batch, row_block, column_block] = block_index.delinearize(grid);
        let MatmulBatch { point, depth_range } = MatmulBatch::at(origin, matmul, batch);
        let block = OutputBlock {
            operands: PackedOperands { point, batch, matmul, config, blocking, packed_a, packed_b },
            rows: LoopRange::tile(&a.axis, row_block * blocking.block_m, blocking.block_m),
            columns: LoopRange::tile(&b.axis, column_block * blocking.block_n, blocking.block_n),
            accumulators,
            depth_range: depth_range.unwrap_or([k.index(0), k.index(matmul.depth.extent())]),
        };
        block.compute();
    });
}

impl<'a, 'k> OutputBlock<'a, 'k> {
    fn compute(&self) {
        let k = self.operands.point.k;
        let GemmBlocking { tile_m, tile_n, block_m, block_k, .. } = self.operands.blocking;
        let depth_axis = &self.operands.matmul.depth;
        let [start, end] = self.depth_range;
        if self.is_ragged() {
            k.when(start.eq(end), || self.store_empty_sums());
        }
        k.for_range(start, end, block_k, |first_step| {
            let mut depth = LoopRange::tile(depth_axis, first_step, block_k);
            if self.is_ragged() {
                depth.count = (end - first_step).at_most(block_k);
            }
            let is_last_depth_block = (first_step + block_k).ge(end);
            self.operands.prepare_a(self.rows, depth);
            k.for_range(0, self.columns.count, tile_n, |column_offset| {
                let panel = self.start_panel(depth, is_last_depth_block, column_offset);
                k.for_range(0, self.rows.count, tile_m, |row_offset| self.compute_tile(&panel, row_offset));
                if self.stores_whole_panels() {
                    let sums = ScratchMatrix { start: self.accumulators.at(column_offset * block_m), pitch: tile_n };
                    k.when(is_last_depth_block, || self.epilogue_by_columns(panel.columns, sums));
                }
            });
        });
    }

    fn is_ragged(&self) -> bool {
        self.operands.matmul.depth_range.is_some()
    }

    /// Whether each column goes to a place of its own, and the sums of a whole panel are in scratch. A column is then stored
    /// in one run, where tiles would write a few elements to each of many cache lines.
    fn stores_whole_panels(&self) -> bool {
        let PackedOperands { point, matmul, blocking, .. } = &self.operands;
        let mut lookups = point.nest.stores.iter().filter_map(|store| store.address.lookup);
        matmul.depth.extent() > blocking.block_k
            && lookups
                .any(|(index, _)| self.columns.axis.loops().any(|number| point.context.depends_on_loop(index, number)))
    }

    fn epilogue_by_columns(&self, columns: LoopRange<'_, 'k>, sums: ScratchMatrix<'k>) {
        let point = &self.operands.point;
        point.k.for_each(columns.count, |column| {
            let column_point =
                point.at(columns.axis, columns.start + column).hoist_invariants(&point.nest.stored_exprs());
            point.k.for_each(self.rows.count, |row| {
                let mut point = column_point.at(self.rows.axis, self.rows.start + row);
                point.define(self.operands.matmul.dot, sums.start.at(row * sums.pitch + column).load(1));
                point.store_results();
            });
        });
    }

    fn store_empty_sums(&self) {
        let tile_n = self.operands.blocking.tile_n;
        self.accumulators.fill(tile_n, self.operands.config.lanes, 0.0);
        self.operands.point.k.for_range(0, self.columns.count, tile_n, |column_offset| {
            let columns = LoopRange::tile(self.columns.axis, self.columns.start + column_offset, tile_n);
            self.epilogue(self.rows, columns, ScratchMatrix { start: self.accumulators, pitch: 0 });
        });
    }

    /// Gets a panel of B ready, and works out which comes after it, for the prefetcher.
    fn start_panel(
        &self,
        depth: LoopRange<'a, 'k>,
        is_last_depth_block: KernelValue<'k>,
        column_offset: KernelValue<'k>,
    ) -> PanelIteration<'a, 'k> {
        let GemmBlocking { tile_n, block_k, .. } = self.operands.blocking;
        let columns = LoopRange::tile(self.columns.axis, self.columns.start + column_offset, tile_n);
        let b = self.operands.prepare_b(depth, columns);

        // After a block's last panel comes its first panel in the next block of K, or else the next block of C.
        let is_last_panel = (column_offset + tile_n).ge(self.columns.count);
        let panel_end = columns.start + tile_n;
        let following_column = panel_end.replace_if(panel_end.ge(columns.axis.extent()), 0);
        let following_step = is_last_depth_block.select(depth.start.like(0), depth.start + block_k);
        let next_panel = PanelOrigin {
            step: is_last_panel.select(following_step, depth.start),
            column: (is_last_panel & !is_last_depth_block).select(self.columns.start, following_column),
        };
        PanelIteration { depth, is_last_depth_block, columns, column_offset, b, following_column, next_panel }
    }

    /// Multiplies one tile of rows by a panel. `row_offset` counts from the block's first row.
    fn compute_tile(&self, panel: &PanelIteration<'a, 'k>, row_offset: KernelValue<'k>) {
        let k = self.operands.point.k;
        let GemmBlocking { tile_m, tile_n, block_m, block_k, .. } = self.operands.blocking;
        let rows = LoopRange::tile(self.rows.axis, self.rows.start + row_offset, tile_m);
        let mut partial_sums = ScratchMatrix { start: self.accumulators, pitch: tile_n };
        if panel.depth.axis.extent() > block_k {
            partial_sums.start = self.accumulators.at(panel.column_offset * block_m + row_offset * tile_n);
        }
        let is_last_tile = (row_offset + tile_m).ge(self.rows.count);
        let next_tile = TileOrigin {
            row: is_last_tile.select(self.rows.start, rows.start + tile_m),
            column: is_last_tile.select(panel.following_column, panel.columns.start),
        };
        let prefetcher = Prefetcher {
            operands: &self.operands,
            depth: panel.depth,
            row_offset,
            next_panel: panel.next_panel,
            next_tile,
        };

        rows.specialize_on_count(|row_count| {
            let tile = self.multiply(panel, row_offset, row_count, &prefetcher);
            k.when(panel.depth.start.gt(self.depth_range[0]), || tile.add_matrix(partial_sums));
            tile.store(partial_sums);
        });
        if !self.stores_whole_panels() {
            k.when(panel.is_last_depth_block, || self.epilogue(rows, panel.columns, partial_sums));
        }
    }

    /// Runs the micro-kernel over a block of K, in segments within which each row of A is contiguous.
    fn multiply(
        &self,
        panel: &PanelIteration<'a, 'k>,
        row_offset: KernelValue<'k>,
        row_count: u64,
        prefetcher: &Prefetcher<'_, 'k>,
    ) -> RegisterTile<'k> {
        let k = self.operands.point.k;
        let PackedOperands { matmul, config, blocking, .. } = self.operands;
        let tile = RegisterTile::zeros(k, row_count, blocking.tile_n, config.lanes);
        k.for_range(0, panel.depth.count, config.segment, |step_offset| {
            let mut segment = LoopRange::tile(panel.depth.axis, panel.depth.start + step_offset, config.segment);
            if self.is_ragged() {
                segment.count = (panel.depth.count - step_offset).at_most(config.segment);
            }
            let micro_kernel = MicroKernel {
                tile: &tile,
                segment,
                a: self.operands.a_rows(self.rows, row_offset, row_count, panel.depth, step_offset),
                b: panel.b.at(step_offset * blocking.tile_n),
                tile_n: blocking.tile_n,
                lanes: config.lanes,
            };
            if config.is_bandwidth_bound(matmul) {
                micro_kernel.run_streaming();
            } else {
                micro_kernel.run(|step| prefetcher.prefetch((step_offset + step) / PREFETCH_INTERVAL));
            }
        });
        tile
    }

    fn epilogue(&self, rows: LoopRange<'_, 'k>, columns: LoopRange<'_, 'k>, sums: ScratchMatrix<'k>) {
        columns.for_each_row_and_vector(rows.count, self.operands.config.lanes, |row, offset, lanes| {
            let row_point = self.operands.point.at(rows.axis, rows.start + row);
            let mut point = row_point.vector_at(columns.axis, columns.start + offset, lanes);
            point.define(self.operands.matmul.dot, sums.start.at(row * sums.pitch).at(offset).load(lanes.count));
            point.store_results();
        });
    }
}
