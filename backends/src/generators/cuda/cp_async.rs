//! Copies a tile of an operand from global to shared memory with `cp.async`, with zeros where it is out of bounds or
//! masked.
//!
//! Eight neighbouring threads copy 128 consecutive bytes of a row, a chunk of 16 bytes each. The block covers the tile
//! in passes of that shape, which are all unrolled.

use super::shared_tile::{GlobalTile, SWIZZLE_PERIOD, SharedTile, TileEdge};
use crate::builder::{ElementType, KernelValue, all_of};
use crate::generators::loop_range::bounds_check;
use crate::generators::point::NestPoint;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Address, CP_ASYNC_BYTES, SWIZZLE_BYTES};

const THREADS_PER_ROW: u32 = SWIZZLE_BYTES / CP_ASYNC_BYTES;

/// The direction in which a whole tile may lie past the end of its axis, as when a main loop runs ahead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TileOverrun {
    Never,
    Rows,
    Columns,
}

/// The rows or the columns of a copy.
struct CopyDimension<'a, 'k> {
    edge: TileEdge<'a, 'k>,
    tile_size: u32,
    /// The positions that one pass of the block covers.
    pass_size: u32,
    /// The thread's position within a pass.
    thread_offset: KernelValue<'k>,
    /// The stride in global memory, if it is the same all along the axis.
    stride: Option<i64>,
    may_overrun: bool,
}

/// Starts to copy an operand that is a plain load of aligned chunks. The caller commits the group and waits for it.
pub fn copy_tile_async<'k>(
    point: &NestPoint<'k>,
    expr: ExprId,
    source: GlobalTile<'_, 'k>,
    destination: SharedTile<'k>,
    overrun: TileOverrun,
    threads: u32,
) {
    let k = point.k;
    let address = point.nest.cp_async_address(expr, source.columns.axis).expect("the operand is copyable");
    let rows = CopyDimension {
        edge: source.rows,
        tile_size: destination.rows,
        pass_size: threads / THREADS_PER_ROW,
        thread_offset: k.thread_index() / THREADS_PER_ROW,
        stride: uniform_stride(source.rows, address),
        may_overrun: overrun == TileOverrun::Rows,
    };
    let columns = CopyDimension {
        edge: source.columns,
        tile_size: destination.columns,
        pass_size: THREADS_PER_ROW * destination.chunk_elements(),
        thread_offset: k.thread_index() % THREADS_PER_ROW * destination.chunk_elements(),
        stride: uniform_stride(source.columns, address),
        may_overrun: overrun == TileOverrun::Columns,
    };
    let copy = AsyncTileCopy { point, address, destination, rows, columns };
    for pass_row in copy.rows.pass_offsets() {
        for pass_column in copy.columns.pass_offsets() {
            copy.copy_chunk(pass_row, pass_column);
        }
    }
}

fn uniform_stride(edge: TileEdge, address: &Address) -> Option<i64> {
    match edge.axis.runs(&address.at)[..] {
        [run] => Some(run.stride),
        _ => None,
    }
}

struct AsyncTileCopy<'a, 'k> {
    point: &'a NestPoint<'k>,
    address: &'a Address,
    destination: SharedTile<'k>,
    rows: CopyDimension<'a, 'k>,
    columns: CopyDimension<'a, 'k>,
}

impl<'k> AsyncTileCopy<'_, 'k> {
    fn point_at(&self, row: KernelValue<'k>, column: KernelValue<'k>) -> NestPoint<'k> {
        self.point.at(self.rows.edge.axis, row).at(self.columns.edge.axis, column)
    }

    /// Copies the thread's chunk of the pass that starts at a row and a column of the tile.
    fn copy_chunk(&self, pass_row: u32, pass_column: u32) {
        let k = self.point.k;
        let Self { rows, columns, .. } = self;
        let row = rows.first_position() + pass_row;
        let column = columns.first_position() + pass_column;

        // With a uniform stride, all of a thread's chunks are at constant distances from its first.
        let base_row = if rows.stride.is_some() { rows.first_position() } else { row };
        let base_column = if columns.stride.is_some() { columns.first_position() } else { column };
        let distance =
            rows.stride.unwrap_or(0) * i64::from(pass_row) + columns.stride.unwrap_or(0) * i64::from(pass_column);
        let source = self.point_at(base_row, base_column).pointer_to(self.address).at(distance);

        let in_bounds = all_of([rows.bounds_check(row), columns.bounds_check(column)].into_iter().flatten());
        let mask = self.address.mask.map(|mask| self.point_at(row, column).value(mask));
        let is_read = all_of([in_bounds, mask].into_iter().flatten());

        let destination = if pass_row.is_multiple_of(SWIZZLE_PERIOD) {
            self.destination.cursor(rows.thread_offset, columns.thread_offset).at(pass_row, pass_column)
        } else {
            self.destination.cursor(rows.thread_offset + pass_row, columns.thread_offset).at(0, pass_column)
        };
        let in_tile = [rows.tile_check(pass_row), columns.tile_check(pass_column)];
        k.when_all(in_tile.into_iter().flatten(), || {
            let whole_chunk = k.constant(ElementType::I32.scalar(), CP_ASYNC_BYTES);
            let source_bytes = is_read.map_or(whole_chunk, |is_read| is_read.select(whole_chunk, 0));
            k.cp_async(destination, source, source_bytes);
        });
    }
}

impl<'k> CopyDimension<'_, 'k> {
    fn pass_offsets(&self) -> impl Iterator<Item = u32> + use<> {
        (0..self.tile_size).step_by(self.pass_size as usize)
    }

    /// The position on the axis of the thread's chunk in the first pass.
    fn first_position(&self) -> KernelValue<'k> {
        self.edge.start + self.thread_offset
    }

    /// Whether a position is on the axis, unless it always is.
    fn bounds_check(&self, position: KernelValue<'k>) -> Option<KernelValue<'k>> {
        if self.may_overrun {
            return Some(position.lt(self.edge.axis.extent()));
        }
        bounds_check(self.edge.axis, position, self.tile_size)
    }

    /// Whether the thread's chunk is in the tile, if the pass overhangs it.
    fn tile_check(&self, pass_offset: u32) -> Option<KernelValue<'k>> {
        let overhangs = pass_offset + self.pass_size > self.tile_size;
        overhangs.then(|| self.thread_offset.lt(self.tile_size - pass_offset))
    }
}
