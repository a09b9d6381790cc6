//! What a GPU's matmuls share: which tile of the result a block has, and how it runs the epilogue.

use super::point::{Lanes, Point};
use super::span::is_inside;
use crate::builder::{Array, Value};
use tg_ir::kernel::{MatmulLoops, slab_pitch};

/// Consecutive blocks go down this many tiles before they move to the next columns. Those that run at once then cover a
/// square of the result, and find one another's operands in L2.
const GROUP: u64 = 8;

/// The rows of the epilogue whose loads a thread has in flight.
const ROWS_IN_FLIGHT: u64 = 4;

pub struct Block<'a, 'k> {
    /// It is placed in the batch.
    pub point: Point<'k>,
    pub batch: Value<'k>,
    pub product: &'a MatmulLoops,
    pub tile: [u32; 2],
    /// The tile's first row and column.
    pub corner: [Value<'k>; 2],
}

impl<'a, 'k> Block<'a, 'k> {
    /// Calls `body` if the block has a tile.
    pub fn run(origin: &Point<'k>, product: &'a MatmulLoops, tile: [u32; 2], body: impl FnOnce(&Self)) {
        let (k, [rows, columns]) = (origin.k, [0, 1].map(|side| product.extents()[side].div_ceil(tile[side].into())));
        let [batch, number] = k.task().digits([product.batch.extent(), rows * columns]);
        let most = GROUP.min(rows);
        let (first, within) = (number / (most * columns) * most, number % (most * columns));
        let height =
            if rows.is_multiple_of(most) { first.like(most) } else { (first.like(rows) - first).at_most(most) };
        let corner = [(first + within % height) * tile[0], within / height * tile[1]];
        k.when(k.task().lt(product.blocks(tile[0].into(), tile[1].into())), || {
            body(&Self { point: origin.at(&product.batch, batch), batch, product, tile, corner });
        });
    }

    /// Runs the epilogue on `count` rows of the tile from `first` on, whose sums are in a slab of shared memory. Neighbouring
    /// threads take neighbouring vectors, however the sums lay in their registers.
    pub fn finish(&self, slab: Array<'k>, first: Value<'k>, count: u32, lanes: u32, threads: u32) {
        let (k, [left, right], vectors) = (self.point.k, &self.product.sides, self.tile[1] / lanes);
        let (offset, spacing) = (k.thread() % vectors * lanes, threads / vectors);
        let column = self.corner[1] + offset;
        k.when_all(is_inside(&right.axis, column, self.tile[1]), || {
            let point = self.point.along(&right.axis, column, Lanes::of(lanes)).hoisting(&self.point.nest.stored());
            k.for_unrolled(count.div_ceil(spacing).into(), ROWS_IN_FLIGHT, |turn| {
                let line = turn * spacing + k.thread() / vectors;
                let row = self.corner[0] + first + line;
                k.when_all(
                    (spacing > count).then(|| line.lt(count)).into_iter().chain(is_inside(
                        &left.axis,
                        row,
                        self.tile[0],
                    )),
                    || {
                        let mut point = point.at(&left.axis, row);
                        point.define(self.product.dot, slab.at(line * slab_pitch(self.tile[1]) + offset).load(lanes));
                        point.store(&point.nest.stores);
                    },
                );
            });
        });
    }
}
