//! A GPU's pointwise kernel with transposed loads, as a tiled transpose through shared memory.
//!
//! A block reads a square tile of each transposed load by rows, and takes it out of shared memory by columns, so that
//! global loads and stores both coalesce.

use super::shared_tile::{GlobalTile, TileEdge};
use crate::builder::{ElementType, KernelValue};
use crate::generators::F32_BYTES;
use crate::generators::loop_range::bounds_check;
use crate::generators::point::{NestPoint, VectorLanes};
use crate::generators::pointwise_reduction::{outer_axis, vector_axis};
use tg_ir::kernel::PointwiseOrReduction;

const TILE: u32 = PointwiseOrReduction::TRANSPOSE_TILE;

/// One element of padding keeps both rows and columns free of bank conflicts.
const PITCH: u32 = TILE + 1;

struct TransposeBlock<'k> {
    /// It has a position on the outer axis.
    point: NestPoint<'k>,
    lanes: u32,
    block_count: u64,
}

pub fn generate(origin: &NestPoint, config: &PointwiseOrReduction) {
    let k = origin.k;
    let nest = origin.nest;
    let lanes = config.lanes;
    let grid = config.transpose_tiles(nest);
    let [outer, across_tile, along_tile] = k.task_index().delinearize(grid);
    let point = origin.at(&outer_axis(nest, config), outer);
    let block = TransposeBlock { point, lanes, block_count: grid.iter().product() };
    let across = TileEdge { axis: &nest.fused_loop(config.across), start: across_tile * TILE };
    let along = TileEdge { axis: &vector_axis(nest, config), start: along_tile * TILE };

    let mut shared_tiles = Vec::new();
    for (index, &expr) in (0u64..).zip(&config.transposed) {
        let byte_offset = index * u64::from(TILE * PITCH) * F32_BYTES;
        shared_tiles.push(k.scratch(byte_offset, ElementType::for_compute(origin.dtype(expr))));
    }

    block.for_each_vector(GlobalTile { rows: along, columns: across }, |mut point, row, column| {
        for (&expr, shared) in config.transposed.iter().zip(&shared_tiles) {
            let vector = point.vector_value(expr);
            for lane in 0..lanes {
                shared.at(row * PITCH + column).at(lane).store(vector.lane(lane));
            }
        }
    });
    k.barrier();
    block.for_each_vector(GlobalTile { rows: across, columns: along }, |mut point, row, column| {
        for (&expr, shared) in config.transposed.iter().zip(&shared_tiles) {
            let mut elements = Vec::new();
            for lane in 0..lanes {
                elements.push(shared.at(column * PITCH + row).at(lane * PITCH).load(1));
            }
            point.define(expr, KernelValue::concat(&elements));
        }
        point.store_results();
    });
}

impl<'k> TransposeBlock<'k> {
    /// Calls `body` at each of the thread's vectors that is in bounds, with its row and its column in the tile.
    fn for_each_vector(
        &self,
        tile: GlobalTile<'_, 'k>,
        body: impl Fn(NestPoint<'k>, KernelValue<'k>, KernelValue<'k>),
    ) {
        let k = self.point.k;
        let GlobalTile { rows, columns } = tile;
        let vectors_per_row = TILE / self.lanes;
        let rows_per_pass = PointwiseOrReduction::TRANSPOSE_THREADS / vectors_per_row;
        let block_has_tile = k.task_index().lt(self.block_count);
        for first_row in (0..TILE).step_by(rows_per_pass as usize) {
            let row = k.thread_index() / vectors_per_row + first_row;
            let column = k.thread_index() % vectors_per_row * self.lanes;
            let guards = [
                Some(block_has_tile),
                bounds_check(rows.axis, rows.start + row, TILE),
                bounds_check(columns.axis, columns.start + column, TILE),
            ];
            k.when_all(guards.into_iter().flatten(), || {
                let row_point = self.point.at(rows.axis, rows.start + row);
                body(
                    row_point.vector_at(columns.axis, columns.start + column, VectorLanes::new(self.lanes)),
                    row,
                    column,
                );
            });
        }
    }
}
