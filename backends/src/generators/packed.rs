//! The CPU matmul, after Goto and van de Geijn: a tile of the result is summed in registers, from a block of the first
//! operand and a panel of the second that are in the cache.
//!
//! ```text
//! for each block of the result
//!     for each stretch of the depth
//!         pack the first operand's rows, unless they are read in place
//!         for each panel of columns
//!             pack the second operand's panel, unless it is stored so
//!             for each tile of rows
//!                 multiply, prefetching meanwhile, and add to the block's sums
//!                 after the last stretch, run the epilogue
//! ```

use super::operands::{Operands, Panel, Rows};
use super::point::Point;
use super::prefetch::BEAT;
use super::registers::Tile;
use super::span::Span;
use crate::builder::{Array, Element, Value};
use tg_ir::kernel::{CACHE_LINE_BYTES, MatmulLoops, PackedGemm};
use tg_ir::types::gcd;

/// A panel that only one tile uses is read from this many places at once, each this many bytes ahead.
const STREAMS: u64 = 8;
const STREAM_LEAD: u64 = 1024;

pub fn generate(origin: &Point, product: &MatmulLoops, config: &PackedGemm) {
    let (k, [m, n, _], [rows, columns, _]) = (origin.k, product.extents(), config.block);
    let [left_size, right_size, _] = config.scratch_elements(product);
    let [left, right, sums] = [0, left_size, left_size + right_size].map(|start| k.scratch(start * 4, Element::F32));
    let first = k.task() * config.blocks;
    k.for_range(first, (first + config.blocks).at_most(product.blocks(rows, columns)), 1, |number| {
        let [batch, row, column] = number.digits([product.batch.extent(), m.div_ceil(rows), n.div_ceil(columns)]);
        let operands = Operands { point: origin.at(&product.batch, batch), batch, product, config, left, right };
        let rows = Span::piece(&product.sides[0].axis, row * rows, rows);
        block(&operands, rows, Span::piece(&product.sides[1].axis, column * columns, columns), sums);
    });
}

fn block<'k>(operands: &Operands<'_, 'k>, rows: Span<'_, 'k>, columns: Span<'_, 'k>, sums: Array<'k>) {
    let (k, product, config) = (operands.point.k, operands.product, operands.config);
    let (total, [height, width], stretch) = (product.depth.extent(), config.tile, config.block[2]);
    k.for_range(0, total, stretch, |start| {
        let (depth, last) = (Span::piece(&product.depth, start, stretch), (start + stretch).ge(total));
        operands.prepare_rows(rows, depth);
        k.for_range(0, columns.count, width, |offset| {
            let own = Span::piece(columns.axis, columns.start + offset, width);
            let panel = operands.panel(depth, own);
            // After a block's last panel comes the first of the next stretch, or else of the next block.
            let (wraps, after) = ((offset + width).ge(columns.count), own.start + width);
            let after = after.unless(after.ge(columns.axis.extent()), 0);
            let next_step = wraps.select(last.select(start.like(0), start + stretch), start);
            let next_panel = [next_step, (wraps & !last).select(columns.start, after)];
            k.for_range(0, rows.count, height, |row| {
                let tile = Span::piece(rows.axis, rows.start + row, height);
                let sums = if total > stretch { sums.at(offset * config.block[0] + row * width) } else { sums };
                let ends = (row + height).ge(rows.count);
                let next_tile = [ends.select(rows.start, tile.start + height), ends.select(after, own.start)];
                let prefetch = |beat| {
                    operands.prefetch_panel([row / height, beat], next_panel);
                    operands.prefetch_epilogue(beat, depth, next_tile);
                };
                tile.for_sizes(|count| {
                    let registers = Tile::zeros(k, count, width, config.lanes);
                    k.for_range(0, depth.count, config.segment, |step| {
                        let segment = Span::piece(depth.axis, start + step, config.segment);
                        let (left, right) = (operands.rows([rows, depth], [row, step], count), panel.at(step * width));
                        match config.streams(product) {
                            true => in_streams(&registers, config, segment, &left, right),
                            false => {
                                in_beats(&registers, config, segment, &left, right, |at| prefetch((step + at) / BEAT))
                            }
                        }
                    });
                    k.when(start.gt(0), || registers.add_matrix(sums, width));
                    registers.store(sums, width);
                });
                k.when(last, || {
                    own.for_lines(tile.count, config.lanes, |line, offset, lanes| {
                        let mut point = operands.point.at(rows.axis, tile.start + line);
                        point = point.along(own.axis, own.start + offset, lanes);
                        point.define(product.dot, sums.at(line * width).at(offset).load(lanes.count));
                        point.store(&point.nest.stores);
                    });
                });
            });
        });
    });
}

/// Adds the steps from `first` on that are at `offsets` from it.
fn add<'k>(
    (tile, config): (&Tile<'k>, &PackedGemm),
    (left, right): (&Rows<'k>, Panel<'k>),
    first: Value<'k>,
    offsets: impl Iterator<Item = u64>,
) {
    let (left, right) = (left.from(first), right.at(first * config.tile[1]));
    for step in offsets {
        tile.add(|row| left(row, step), |column| right.vector(step * config.tile[1] + column, config.lanes));
    }
}

/// Calls `prefetch` with the first step of each beat.
fn in_beats<'k>(
    tile: &Tile<'k>,
    config: &PackedGemm,
    segment: Span<'_, 'k>,
    left: &Rows<'k>,
    right: Panel<'k>,
    prefetch: impl Fn(Value<'k>),
) {
    let unit = gcd(segment.axis.extent(), config.segment);
    segment.start.k.for_range(0, segment.count, BEAT, |start| {
        prefetch(start);
        let count = if unit.is_multiple_of(BEAT) { start.like(BEAT) } else { (segment.count - start).at_most(BEAT) };
        tile.for_steps(count, unit, |first, steps| add((tile, config), (left, right), start + first, 0..steps));
    });
}

/// The segment is the whole depth.
fn in_streams<'k>(tile: &Tile<'k>, config: &PackedGemm, segment: Span<'_, 'k>, left: &Rows<'k>, right: Panel<'k>) {
    let (k, length, width) = (segment.start.k, segment.axis.extent() / STREAMS, config.tile[1]);
    let (lead, line) = (STREAM_LEAD / right.1.size(), CACHE_LINE_BYTES / right.1.size());
    k.for_each(length, |step| {
        // Near its end, a stream asks for its beginning in the next panel.
        let ahead = step * width + lead;
        let ahead = right.at(ahead.unless(ahead.ge(length * width), ahead + (segment.axis.extent() - length) * width));
        for stream in 0..STREAMS {
            let asks = (0..width).step_by(line as usize);
            asks.for_each(|offset| ahead.0.at(stream * length * width + offset).prefetch_near());
            add((tile, config), (left, right), step, [stream * length].into_iter());
        }
    });
    k.for_range(length * STREAMS, segment.count, 1, |step| add((tile, config), (left, right), step, 0..1));
}
