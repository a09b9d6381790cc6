//! What a CPU's matmul asks for while it multiplies: the next panel, and the next tile's epilogue.
//!
//! A burst of prefetches would stall the core, so a tile asks for a few lines in each **beat** of its steps.

use super::operands::Operands;
use super::span::Span;
use crate::builder::Value;
use tg_ir::kernel::{Address, CACHE_LINE_BYTES, FusedLoop, Nest, OperandPacking};

/// The steps of the depth in one beat.
pub const BEAT: u64 = 16;

/// The cache lines in a row that are asked for together.
const PIECE: u64 = 4;

/// More pieces than these in a beat would only wait for one another.
const MOST_PIECES: u64 = 16;

impl<'k> Operands<'_, 'k> {
    /// Calls `ask` with the number of each of a beat's share of `pieces`. Those of one beat lie far apart, since memory
    /// serves several streams faster than one.
    fn share(&self, pieces: u64, [tile, beat]: [Value<'k>; 2], ask: impl Fn(Value<'k>)) {
        let (tiles, beats) = (self.config.block[0].div_ceil(self.config.tile[0]), self.config.block[2].div_ceil(BEAT));
        let streams = pieces.div_ceil(tiles * beats).min(MOST_PIECES);
        let (length, number) = (pieces.div_ceil(streams), tile * beats + beat);
        // Where there are beats to spare, the pieces are spread over them.
        let rest = 1 << (tiles * beats / length).max(1).ilog2();
        self.point.k.when((number % rest).eq(0) & (number / rest).lt(length), || {
            (0..streams).for_each(|stream| ask(number / rest + stream * length));
        });
    }

    /// Asks for the share that a beat of a tile has of the panel at `column`, from `step` of the depth on.
    pub fn prefetch_panel(&self, when: [Value<'k>; 2], [step, column]: [Value<'k>; 2]) {
        let (nest, config, side) = (self.point.nest, self.config, &self.product.sides[1]);
        if let OperandPacking::InPlace | OperandPacking::Widened = config.sources[1] {
            let panel = self.stored_panel(step, column);
            let line = CACHE_LINE_BYTES / panel.1.size();
            return self.share((config.block[2] * config.tile[1]).div_ceil(PIECE * line), when, |piece| {
                (0..PIECE).for_each(|number| panel.0.at(piece * (PIECE * line)).at(number * line).prefetch());
            });
        }
        let mut spans = [(&self.product.depth, step, config.block[2]), (&side.axis, column, config.tile[1])];
        spans.rotate_left(usize::from(config.sources[1] == OperandPacking::AlongDepth));
        let [(across, first, lines), (along, start, length)] = spans;
        let loads = nest.loads(&nest.needed(&[side.operand], |_| false));
        for load in loads.into_iter().filter(|load| has_lines(nest, load, across, along)) {
            let (line, size) = (per_line(nest, load), length.min(PIECE * per_line(nest, load)));
            let ranges = [lines, length.div_ceil(size)];
            self.share(ranges[0] * ranges[1], when, |piece| {
                let [number, piece] = piece.digits(ranges);
                let start = self.point.at(across, first + number).at(along, start + piece * size).first(load);
                // A line of the operand need not start at one of the cache.
                let ends = (ranges[1] == 1).then_some(size - 1);
                (0..size).step_by(line as usize).chain(ends).for_each(|offset| start.at(offset).prefetch());
            });
        }
    }

    /// Asks for a beat's share of what the epilogue loads and stores in the tile at `row` and `column`. There are too many
    /// rows for the processor's own prefetcher to follow.
    pub fn prefetch_epilogue(&self, beat: Value<'k>, depth: Span<'_, 'k>, [row, column]: [Value<'k>; 2]) {
        let (nest, [height, width], [rows, columns]) = (self.point.nest, self.config.tile, &self.product.sides);
        let mut addresses = nest.epilogue_addresses(self.product);
        addresses.retain(|address| has_lines(nest, address, &rows.axis, &columns.axis));
        let (stretch, is_last) = (self.config.block[2], (depth.start + depth.count).eq(depth.axis.extent()));
        let share = height.div_ceil(stretch.min(depth.axis.extent()).div_ceil(BEAT));
        self.point.k.when(is_last & beat.lt(height.div_ceil(share)), || {
            self.point.k.for_each(share, |within| {
                let point = self.point.at(&rows.axis, row + beat * share + within);
                for address in addresses {
                    for offset in (0..width).rev().step_by(per_line(nest, address) as usize) {
                        point.at(&columns.axis, column + offset).first(address).prefetch();
                    }
                }
            });
        });
    }
}

/// Whether an access fills cache lines along one axis, and has others for each position across it.
fn has_lines(nest: &Nest, address: &Address, across: &FusedLoop, along: &FusedLoop) -> bool {
    let (across, along) = (across.runs(&address.at)[0], along.runs(&address.at)[0]);
    across.stride != 0 && along.stride == 1 && along.extent >= per_line(nest, address) && address.lookup.is_none()
}

/// The elements of an access's buffer in one cache line.
fn per_line(nest: &Nest, address: &Address) -> u64 {
    CACHE_LINE_BYTES / nest.buffers[address.buffer].dtype.size()
}
