//! Pointwise and reduction kernels on a CPU. Each task takes some consecutive work items.

use super::transpose::load_transposed;
use crate::builder::{ElementType, KernelValue, Pointer};
use crate::generators::loop_range::LoopRange;
use crate::generators::point::{NestPoint, VectorLanes};
use crate::generators::pointwise_reduction::{RowGenerator, WorkItem, vector_axis};
use tg_ir::ids::ExprId;
use tg_ir::kernel::PointwiseOrReduction;

pub fn generate(origin: &NestPoint, config: &PointwiseOrReduction, items_per_task: u64) {
    let k = origin.k;
    let nest = origin.nest;
    let along_axis = vector_axis(nest, config);
    let across_axis = nest.fused_loop(config.across);
    let lanes = u64::from(config.lanes);
    let rows = RowGenerator { config, caches: caches_in_scratch(origin, config), team: None };

    let first_item = k.task_index() * items_per_task;
    let end_item = (first_item + items_per_task).at_most(config.items(nest));
    k.for_range(first_item, end_item, 1, |item_index| {
        let item = WorkItem::locate(origin, config, item_index);
        if config.is_within_rows(nest) {
            return rows.generate(item.point.at(&across_axis, item.across));
        }
        let chunk_length = config.chunk * lanes;
        let along = LoopRange::tile(&along_axis, item.chunk * chunk_length, chunk_length);
        if !config.transposed.is_empty() {
            let across = LoopRange::tile(&across_axis, item.across * lanes, lanes);
            return tiled_transpose(&item.point, config, along, across);
        }
        let point = item.point.at(&across_axis, item.across).hoist_invariants(&nest.stored_exprs());
        along.for_each_vector(config.lanes, |offset, vector| {
            rows.generate(point.vector_at(&along_axis, along.start + offset, vector));
        });
    });
}

/// Room for a whole row of each expression that one pass keeps for the next.
fn caches_in_scratch<'k>(origin: &NestPoint<'k>, config: &PointwiseOrReduction) -> Vec<Pointer<'k>> {
    let mut caches = Vec::new();
    let mut byte_offset = 0;
    for (&expr, bytes) in config.kept.iter().zip(config.kept_bytes(origin.nest)) {
        caches.push(origin.k.scratch(byte_offset, ElementType::for_compute(origin.dtype(expr))));
        byte_offset += bytes;
    }
    caches
}

/// A load that is contiguous `across`, and room for a square tile of it that is contiguous `along`.
struct TransposedLoad<'k> {
    expr: ExprId,
    tile: Pointer<'k>,
}

/// Runs a pointwise kernel over a strip that is at most one vector wide `across`, a square tile at a time.
fn tiled_transpose<'k>(
    point: &NestPoint<'k>,
    config: &PointwiseOrReduction,
    along: LoopRange<'_, 'k>,
    across: LoopRange<'_, 'k>,
) {
    let k = point.k;
    let size = config.lanes;
    let mut loads = Vec::new();
    for &expr in &config.transposed {
        let tile = k.local_array(ElementType::for_compute(point.dtype(expr)).vector(size), size);
        loads.push(TransposedLoad { expr, tile });
    }
    along.for_each_vector(size, |tile_start, along_lanes| {
        across.for_each_vector(size, |_, across_lanes| {
            for load in &loads {
                load.fill_tile(point, along, tile_start, across, across_lanes, size);
            }
        });
        k.for_each(across.count, |row| {
            let row_point = point.at(across.axis, across.start + row);
            let mut point = row_point.vector_at(along.axis, along.start + tile_start, along_lanes);
            for load in &loads {
                point.define(load.expr, load.tile.at(row * size).load(along_lanes.count));
            }
            point.store_results();
        });
    });
}

impl<'k> TransposedLoad<'k> {
    fn fill_tile(
        &self,
        point: &NestPoint<'k>,
        along: LoopRange<'_, 'k>,
        tile_start: KernelValue<'k>,
        across: LoopRange<'_, 'k>,
        across_lanes: VectorLanes,
        size: u32,
    ) {
        let rows = load_transposed(along, tile_start, size, |offset| {
            let mut point =
                point.at(along.axis, along.start + offset).vector_at(across.axis, across.start, across_lanes);
            point.vector_value(self.expr).padded(across_lanes.active, size, 0)
        });
        for (row, vector) in (0..across_lanes.active).zip(rows) {
            self.tile.at(row * size).store(vector);
        }
    }
}
