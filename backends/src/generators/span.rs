//! A stretch of an axis, and the ways to cover it with vectors.

use super::point::Lanes;
use crate::builder::{Builder, Value};
use tg_ir::kernel::FusedLoop;

#[derive(Clone, Copy)]
pub struct Span<'a, 'k> {
    pub axis: &'a FusedLoop,
    pub start: Value<'k>,
    pub count: Value<'k>,
    /// The most that the count can be.
    pub size: u64,
}

impl<'a, 'k> Span<'a, 'k> {
    pub fn whole(k: &'k Builder, axis: &'a FusedLoop) -> Self {
        Self { axis, start: k.index(0), count: k.index(axis.extent()), size: axis.extent() }
    }

    /// The `size` positions from `start`, a multiple of it, or as many as the axis has left.
    pub fn piece(axis: &'a FusedLoop, start: Value<'k>, size: u64) -> Self {
        let count = match axis.extent() {
            extent if extent <= size => start.like(extent),
            extent if extent.is_multiple_of(size) => start.like(size),
            extent => (start.like(extent) - start).at_most(size),
        };
        Self { axis, start, count, size }
    }

    /// Calls `body` with the offset in the span and the lanes of each vector. The span starts at a multiple of `lanes`,
    /// and ends at one or at the end of the axis. There a shorter vector takes what is left.
    pub fn for_vectors(self, lanes: u32, mut body: impl FnMut(Value<'k>, Lanes)) {
        let (k, extent) = (self.start.k, self.axis.extent());
        let left = (extent % u64::from(lanes)) as u32;
        if extent >= lanes.into() {
            k.for_range(0, self.count - left, lanes.into(), |offset| {
                body(offset, Lanes::of(lanes));
            });
        }
        if left > 0 {
            let ends = (self.count.known() != Some(extent as i64)).then(|| (self.start + self.count).eq(extent));
            k.when_all(ends, || body(self.count - left, Lanes::of(left)));
        }
    }

    /// Calls `body` with each of `count` lines, and the offset and lanes of each vector of the span. If it has its full size,
    /// a multiple of `lanes`, its vectors are written out, so that what depends on them alone is computed once for all lines.
    pub fn for_lines(self, count: Value<'k>, lanes: u32, body: impl Fn(Value<'k>, Value<'k>, Lanes)) {
        let k = self.start.k;
        let any_length =
            || k.for_each(count, |line| self.for_vectors(lanes, |offset, lanes| body(line, offset, lanes)));

        self.for_sizes(|size| match size == self.size {
            true => k.for_each(count, |line| {
                (0..size).step_by(lanes as usize).for_each(|offset| body(line, k.index(offset), Lanes::of(lanes)));
            }),
            false => any_length(),
        });
    }

    /// Calls `body` with the count of a piece as a constant, which is less than its size at the end of the axis.
    pub fn for_sizes(self, body: impl Fn(u64)) {
        let (size, extent, left) = (self.size, self.axis.extent(), self.axis.extent() % self.size);
        for count in [size, left].into_iter().filter(|count| (1..=extent).contains(count)) {
            self.start.k.when_all((left > 0 && extent > size).then(|| self.count.eq(count)), || body(count));
        }
    }

    /// Reads a vector of `lanes` at each of as many offsets from `first` on, and gives the transpose of that square.
    /// Offsets past the end repeat the last one.
    pub fn read_transposed(
        self,
        first: Value<'k>,
        lanes: u32,
        read: impl Fn(Value<'k>) -> Value<'k>,
    ) -> Vec<Value<'k>> {
        let ragged = !self.axis.extent().is_multiple_of(lanes.into());
        let offset = |lane: u32| if ragged { (first + lane).at_most(self.count - 1) } else { first + lane };
        transpose((0..lanes).map(|lane| read(offset(lane))).collect())
    }
}

/// Whether a position lies on its axis, if tiles of `size` overhang it.
pub fn is_inside<'k>(axis: &FusedLoop, position: Value<'k>, size: u32) -> Option<Value<'k>> {
    (!axis.extent().is_multiple_of(size.into())).then(|| position.lt(axis.extent()))
}

/// Transposes a square of vectors: first each 4×4 block, with the shuffles that work within 128 bits, then the blocks.
pub fn transpose(mut rows: Vec<Value<'_>>) -> Vec<Value<'_>> {
    let lanes = rows.len() as u32;
    for _ in 0..2 {
        let zipped = |row: u32| {
            let first = (row / 4 * 4 + row % 4 / 2) as usize;
            let picks = (0..lanes).map(|lane| lane / 4 * 4 + row % 2 * 2 + lane % 4 / 2 + lane % 2 * lanes);
            rows[first].shuffle(rows[first + 2], picks)
        };
        rows = (0..lanes).map(zipped).collect();
    }
    for size in (2..lanes.ilog2()).map(|bit| 1 << bit) {
        let swapped = |row: u32| {
            let picks = (0..lanes).map(|lane| (lane & !size | row & size) + if lane & size == 0 { 0 } else { lanes });
            rows[(row & !size) as usize].shuffle(rows[(row | size) as usize], picks)
        };
        rows = (0..lanes).map(swapped).collect();
    }
    rows
}
