//! The innermost loops of the packed GEMM, which add one segment of K to a register tile.

use super::operands::{ARows, BPanel};
use super::prefetch::PREFETCH_INTERVAL;
use crate::builder::KernelValue;
use crate::generators::cpu::register_tile::{RegisterTile, for_unrolled_steps};
use crate::generators::loop_range::LoopRange;
use std::ops::Range;
use tg_ir::kernel::CACHE_LINE_BYTES;
use tg_ir::types::gcd;

/// A panel that only one tile uses is read from this many places at once.
const STREAMS: u64 = 8;

/// How far ahead each of those streams is prefetched.
const STREAM_PREFETCH_BYTES: u64 = 1024;

pub struct MicroKernel<'a, 'k> {
    pub tile: &'a RegisterTile<'k>,
    pub segment: LoopRange<'a, 'k>,
    /// Both operands start at the segment's first step.
    pub a: ARows<'k>,
    pub b: BPanel<'k>,
    pub tile_n: u64,
    pub lanes: u32,
}

impl<'k> MicroKernel<'_, 'k> {
    /// Takes the steps in order, and calls `prefetch` with the first step of each prefetch interval.
    pub fn run(&self, prefetch: impl Fn(KernelValue<'k>)) {
        let k = self.segment.start.k;
        // Every segment's length is a multiple of this.
        let divisor = gcd(self.segment.axis.extent(), self.segment.max_count);
        k.for_range(0, self.segment.count, PREFETCH_INTERVAL, |interval_start| {
            prefetch(interval_start);
            let interval_length = if divisor.is_multiple_of(PREFETCH_INTERVAL) {
                interval_start.like(PREFETCH_INTERVAL)
            } else {
                (self.segment.count - interval_start).at_most(PREFETCH_INTERVAL)
            };
            for_unrolled_steps(interval_length, divisor, |first, count| {
                self.add_steps(interval_start + first, 0..count)
            });
        });
    }

    /// Takes a step from each of several pieces of the panel in turn, since only the speed of memory matters. The
    /// segment is the whole of K.
    pub fn run_streaming(&self) {
        let k = self.segment.start.k;
        let depth = self.segment.axis.extent();
        let stream_steps = depth / STREAMS;
        let stream_elements = stream_steps * self.tile_n;
        let lead_elements = STREAM_PREFETCH_BYTES / self.b.dtype.size();
        let line_elements = CACHE_LINE_BYTES / self.b.dtype.size();
        k.for_each(stream_steps, |step| {
            // Near its end, a stream prefetches its own beginning in the next panel.
            let ahead = step * self.tile_n + lead_elements;
            let is_past_end = ahead.ge(stream_elements);
            let in_next_panel = ahead + (depth - stream_steps) * self.tile_n;
            let prefetched = self.b.at(ahead.replace_if(is_past_end, in_next_panel)).pointer;
            for stream in 0..STREAMS {
                for column in (0..self.tile_n).step_by(line_elements as usize) {
                    prefetched.at(stream * stream_elements + column).prefetch_l1();
                }
                let stream_start = stream * stream_steps;
                self.add_steps(step, stream_start..stream_start + 1);
            }
        });
        k.for_range(stream_steps * STREAMS, self.segment.count, 1, |step| self.add_steps(step, 0..1));
    }

    /// Adds the steps that are at constant `offsets` from `base`, unrolled.
    fn add_steps(&self, base: KernelValue<'k>, offsets: Range<u64>) {
        let a = self.a.at_step(base);
        let b = self.b.at(base * self.tile_n);
        for step in offsets {
            self.tile
                .add_outer_product(|row| a.load(row, step), |column| b.load(step * self.tile_n + column, self.lanes));
        }
    }
}
