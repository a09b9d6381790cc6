//! Pointwise and reduction kernels on a GPU. Each team of threads takes one row, or one vector of rows; in a pointwise
//! kernel a team is a single thread.

use crate::builder::ElementType;
use crate::generators::point::{NestPoint, VectorLanes};
use crate::generators::pointwise_reduction::{RowGenerator, ThreadTeam, WorkItem, vector_axis};
use tg_ir::kernel::PointwiseOrReduction;

pub fn generate(origin: &NestPoint, config: &PointwiseOrReduction, threads: u32, team_size: u32) {
    let k = origin.k;
    let nest = origin.nest;
    let vectors_are_within_rows = config.is_within_rows(nest);
    let teams_per_block = threads / team_size;

    // Neighbouring threads take neighbouring vectors, so that their accesses coalesce. So they are in one team if the
    // vectors run along the row, and otherwise in different teams.
    let team_in_block;
    let rank;
    let thread_stride;
    if vectors_are_within_rows {
        team_in_block = k.thread_index() / team_size;
        rank = k.thread_index() % team_size;
        thread_stride = 1;
    } else {
        team_in_block = k.thread_index() % teams_per_block;
        rank = k.thread_index() / teams_per_block;
        thread_stride = teams_per_block;
    }

    // A work item has a team for each vector of its chunk.
    let team_index = k.task_index() * teams_per_block + team_in_block;
    let mut has_row = team_index.lt(config.items(nest) * config.chunk);
    let item = WorkItem::locate(origin, config, team_index / config.chunk);
    let mut row = item.point.at(&nest.fused_loop(config.across), item.across);
    if !vectors_are_within_rows {
        let vector = item.chunk * config.chunk + team_index % config.chunk;
        has_row = has_row & vector.lt(config.vectors(nest));
        row = row.vector_at(&vector_axis(nest, config), vector * config.lanes, VectorLanes::new(config.lanes));
    }

    // What one pass keeps for the next stays in the registers of the thread that computed it.
    let vectors_per_thread = config.steps(nest).div_ceil(team_size.into()) as u32;
    let mut caches = Vec::new();
    for &expr in &config.kept {
        caches
            .push(k.local_array(ElementType::for_compute(origin.dtype(expr)).vector(config.lanes), vectors_per_thread));
    }
    let team = ThreadTeam::new(
        team_size,
        thread_stride,
        rank,
        has_row,
        config.cross_warp_reduction_bytes(nest, threads, team_size),
    );
    RowGenerator { config, caches, team: Some(team) }.generate(row);
}
