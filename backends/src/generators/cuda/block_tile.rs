//! What a GPU's GEMMs share: which tile of C a thread block computes, and how it runs the epilogue.

use super::mma_fragments::GemmOperand;
use super::shared_tile::{GlobalTile, TileEdge};
use crate::builder::{KernelValue, Pointer};
use crate::generators::MatmulBatch;
use crate::generators::loop_range::bounds_check;
use crate::generators::point::{NestPoint, VectorLanes};
use tg_ir::kernel::{MatmulLoops, MatmulSide, epilogue_pitch};

/// Grouped ordering, as `GROUP_SIZE_M` in Triton's matmul: consecutive blocks go down this many tiles before they move
/// to the next columns. Those that run at once then cover a square of C, and find one another's operands in L2.
const GROUP_SIZE_M: u64 = 8;

/// The rows of the epilogue whose loads a thread has in flight.
const EPILOGUE_UNROLL: u64 = 4;

pub struct BlockTile<'a, 'k> {
    /// It has a position in the batch.
    pub point: NestPoint<'k>,
    pub batch: KernelValue<'k>,
    pub matmul: &'a MatmulLoops,
    depth_range: Option<[KernelValue<'k>; 2]>,
    tile_m: u32,
    tile_n: u32,
    first_row: KernelValue<'k>,
    first_column: KernelValue<'k>,
}

impl<'a, 'k> BlockTile<'a, 'k> {
    /// Finds the block's tile, and calls `body` if it has one.
    pub fn run(origin: &NestPoint<'k>, matmul: &'a MatmulLoops, tile_m: u32, tile_n: u32, body: impl FnOnce(&Self)) {
        let k = origin.k;
        let [rows, columns, _] = matmul.extents();
        let tiles_m = rows.div_ceil(tile_m.into());
        let tiles_n = columns.div_ceil(tile_n.into());
        let [batch, tile_index] = k.task_index().delinearize([matmul.batch.extent(), tiles_m * tiles_n]);

        let full_height = GROUP_SIZE_M.min(tiles_m);
        let tiles_per_group = full_height * tiles_n;
        let group_top = tile_index / tiles_per_group * full_height;
        let index_in_group = tile_index % tiles_per_group;
        let group_height = if tiles_m.is_multiple_of(full_height) {
            group_top.like(full_height)
        } else {
            (group_top.like(tiles_m) - group_top).at_most(full_height)
        };
        let first_row = (group_top + index_in_group % group_height) * tile_m;
        let first_column = index_in_group / group_height * tile_n;

        k.when(k.task_index().lt(matmul.blocks(tile_m.into(), tile_n.into())), || {
            let MatmulBatch { point, depth_range } = MatmulBatch::at(origin, matmul, batch);
            body(&Self { point, depth_range, batch, matmul, tile_m, tile_n, first_row, first_column });
        });
    }

    /// The first of the tiles of K that count, and how many do.
    pub fn k_tiles(&self, tile_k: u32) -> (KernelValue<'k>, KernelValue<'k>) {
        let k = self.point.k;
        let all = self.matmul.depth.extent().div_ceil(tile_k.into());
        let Some([start, end]) = self.depth_range else { return (k.index(0), k.index(all)) };
        let first = (start + (tile_k - 1)) / tile_k;
        // Even where none counts the first is on the axis, since a main loop loads that ahead.
        (first.at_most(all - 1), (end + (tile_k - 1)) / tile_k - first)
    }

    pub fn side(&self, operand: GemmOperand) -> &'a MatmulSide {
        &self.matmul.sides[operand.index()]
    }

    /// Where the tile starts along M for A, or along N for B.
    pub fn start(&self, operand: GemmOperand) -> KernelValue<'k> {
        match operand {
            GemmOperand::A => self.first_row,
            GemmOperand::B => self.first_column,
        }
    }

    /// The block's tile of an operand, from a position of K on. Its rows run in the direction in which it is read.
    pub fn operand_tile(&self, operand: GemmOperand, first_k: KernelValue<'k>, is_k_major: bool) -> GlobalTile<'a, 'k> {
        let depth = TileEdge { axis: &self.matmul.depth, start: first_k };
        let side = TileEdge { axis: &self.side(operand).axis, start: self.start(operand) };
        if is_k_major { GlobalTile { rows: side, columns: depth } } else { GlobalTile { rows: depth, columns: side } }
    }

    /// Runs the epilogue on `row_count` rows of the tile from `row_offset` on, whose sums are in `staged` in shared
    /// memory. Neighbouring threads take neighbouring vectors, however the sums lay in their registers.
    pub fn epilogue(&self, staged: Pointer<'k>, row_offset: KernelValue<'k>, row_count: u32, lanes: u32, threads: u32) {
        let k = self.point.k;
        let row_axis = &self.side(GemmOperand::A).axis;
        let column_axis = &self.side(GemmOperand::B).axis;
        let vectors_per_row = self.tile_n / lanes;
        let rows_per_pass = threads / vectors_per_row;

        let staged_column = k.thread_index() % vectors_per_row * lanes;
        let column = self.first_column + staged_column;
        k.when_all(bounds_check(column_axis, column, self.tile_n), || {
            let column_point = self.point.vector_at(column_axis, column, VectorLanes::new(lanes));
            let column_point = column_point.hoist_invariants(&self.point.nest.stored_exprs());
            k.for_unrolled(row_count.div_ceil(rows_per_pass).into(), EPILOGUE_UNROLL, |pass| {
                let staged_row = pass * rows_per_pass + k.thread_index() / vectors_per_row;
                let row = self.first_row + row_offset + staged_row;
                let has_row = (rows_per_pass > row_count).then(|| staged_row.lt(row_count));
                let guards = [has_row, bounds_check(row_axis, row, self.tile_m)];
                k.when_all(guards.into_iter().flatten(), || {
                    let mut point = column_point.at(row_axis, row);
                    let sums = staged.at(staged_row * epilogue_pitch(self.tile_n) + staged_column).load(lanes);
                    point.define(self.matmul.dot, sums);
                    point.store_results();
                });
            });
        });
    }
}
