//! A range of a fused loop, and the ways to cover it with vectors, including the partial vector at the loop's end.

use super::point::VectorLanes;
use crate::builder::{KernelBuilder, KernelValue};
use tg_ir::kernel::FusedLoop;

#[derive(Clone, Copy)]
pub struct LoopRange<'a, 'k> {
    pub axis: &'a FusedLoop,
    pub start: KernelValue<'k>,
    pub count: KernelValue<'k>,
    /// The greatest that `count` can be.
    pub max_count: u64,
}

impl<'a, 'k> LoopRange<'a, 'k> {
    pub fn whole(k: &'k KernelBuilder, axis: &'a FusedLoop) -> Self {
        Self { axis, start: k.index(0), count: k.index(axis.extent()), max_count: axis.extent() }
    }

    /// The `size` positions from `start`, which is a multiple of `size`, or as many as the axis has left.
    pub fn tile(axis: &'a FusedLoop, start: KernelValue<'k>, size: u64) -> Self {
        let extent = axis.extent();
        let count = if extent <= size {
            start.like(extent)
        } else if extent.is_multiple_of(size) {
            start.like(size)
        } else {
            (start.like(extent) - start).at_most(size)
        };
        Self { axis, start, count, max_count: size }
    }

    /// Calls `body` with the offset in the range and the lanes of each vector. The range starts at a multiple of
    /// `lanes`, and ends at one or at the end of the axis. There a shorter vector takes the remainder.
    pub fn for_each_vector(self, lanes: u32, mut body: impl FnMut(KernelValue<'k>, VectorLanes)) {
        let k = self.start.k;
        let extent = self.axis.extent();
        let remainder = (extent % u64::from(lanes)) as u32;
        if extent >= lanes.into() {
            k.for_range(0, self.count - remainder, lanes.into(), |offset| body(offset, VectorLanes::new(lanes)));
        }
        if remainder > 0 {
            let is_whole_axis = self.count.as_constant_index() == Some(extent as i64);
            let reaches_end = if is_whole_axis { None } else { Some((self.start + self.count).eq(extent)) };
            k.when_all(reaches_end, || body(self.count - remainder, VectorLanes::new(remainder)));
        }
    }

    /// Calls `body` with each of `rows` rows, and with the offset and the lanes of each vector of the range.
    ///
    /// `max_count` is a multiple of `lanes`. The vectors of a full tile are unrolled, so that what depends on them
    /// alone is computed once for all rows.
    pub fn for_each_row_and_vector(
        self,
        rows: KernelValue<'k>,
        lanes: u32,
        body: impl Fn(KernelValue<'k>, KernelValue<'k>, VectorLanes),
    ) {
        let k = self.start.k;
        self.specialize_on_count(|count| {
            k.for_each(rows, |row| {
                if count == self.max_count {
                    for offset in (0..count).step_by(lanes as usize) {
                        body(row, k.index(offset), VectorLanes::new(lanes));
                    }
                } else {
                    self.for_each_vector(lanes, |offset, vector| body(row, offset, vector));
                }
            });
        });
    }

    /// Calls `body` with the count of a tile as a constant: once for a full tile, and once for the partial one at the
    /// end of the axis. If the axis has both kinds, a branch picks between them.
    pub fn specialize_on_count(self, body: impl Fn(u64)) {
        let extent = self.axis.extent();
        let remainder = extent % self.max_count;
        let has_both_kinds = remainder > 0 && extent > self.max_count;
        for count in [self.max_count, remainder] {
            if has_both_kinds {
                self.start.k.when(self.count.eq(count), || body(count));
            } else if (1..=extent).contains(&count) {
                body(count);
            }
        }
    }
}

/// The check that a position lies on its axis, or `None` if tiles of `tile_size` never overhang the axis.
pub fn bounds_check<'k>(axis: &FusedLoop, position: KernelValue<'k>, tile_size: u32) -> Option<KernelValue<'k>> {
    if axis.extent().is_multiple_of(tile_size.into()) {
        return None;
    }
    Some(position.lt(axis.extent()))
}
