//! A tile of an operand in a GPU's shared memory, and the ways to fill it and to read it.
//!
//! A **swizzled** tile is cut into blocks of lines of 128 bytes, which is one row of the banks. A line has eight chunks of 16
//! bytes, and chunk `c` of line `l` lies in place `c ^ l % 8`:
//!
//! ```text
//! line 0    0 1 2 3 4 5 6 7
//! line 1    1 0 3 2 5 4 7 6
//! line 2    2 3 0 1 6 7 4 5
//! ```
//!
//! So eight threads meet no bank twice, whether they write one line or read one chunk of eight. Tensor maps and `wgmma` know
//! this layout too.

use super::point::{Lanes, Point};
use super::span::is_inside;
use crate::builder::{Array, Element, Special, Value};
use tg_ir::ids::ExprId;
use tg_ir::kernel::{CP_ASYNC_BYTES, FusedLoop, SWIZZLE_BYTES, WARP_SIZE};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// Each line is followed by a chunk of padding.
    Padded,
    Swizzled,
    /// Chunks move by `2 * (l % 4)`, for threads that read two chunks of each of four lines.
    SwizzledInPairs,
}

#[derive(Clone, Copy)]
pub struct Shared<'k> {
    /// Its bytes. If it is swizzled, they start at a multiple of eight lines.
    pub start: Array<'k>,
    pub element: Element,
    pub layout: Layout,
    pub lines: u32,
    pub length: u32,
}

/// An axis, and where on it a tile starts.
pub type Edge<'a, 'k> = (&'a FusedLoop, Value<'k>);

impl<'k> Shared<'k> {
    /// The same tile, some bytes on.
    pub fn moved(self, bytes: Value<'k>) -> Self {
        Self { start: self.start.at(bytes), ..self }
    }

    /// The element at an offset in a line, each of which is a value plus a constant. Constant lines are a multiple of the
    /// swizzle's period, and the two parts of the offset have no bit in common.
    pub fn at(self, [line, offset]: [Value<'k>; 2], [down, along]: [u32; 2]) -> Array<'k> {
        let (byte, more) = (offset * self.element.bytes(), along * self.element.bytes());
        let (own, fixed) = if self.layout == Layout::Padded {
            let pitch = self.length * self.element.bytes() + CP_ASYNC_BYTES;
            (line * pitch + byte, down * pitch + more)
        } else {
            let turn = if self.layout == Layout::Swizzled { line % 8 } else { line % 4 * 2 };
            let within = (byte % SWIZZLE_BYTES) ^ (turn * CP_ASYNC_BYTES) ^ (more % SWIZZLE_BYTES);
            (
                (byte / SWIZZLE_BYTES * self.lines + line) * SWIZZLE_BYTES + within,
                (more / SWIZZLE_BYTES * self.lines + down) * SWIZZLE_BYTES,
            )
        };
        Array::new(self.start.at(own).at(fixed).pointer(), self.element)
    }

    /// Starts to copy a [copyable](tg_ir::kernel::Nest::copyable) operand, with zeros outside it. `is_open` says for the lines
    /// and for their direction whether the whole tile may lie past the end.
    pub fn copy(self, point: &Point<'k>, expr: ExprId, edges: [Edge<'_, 'k>; 2], is_open: [bool; 2], threads: u32) {
        let (k, lanes, per_line) = (point.k, CP_ASYNC_BYTES / self.element.bytes(), SWIZZLE_BYTES / CP_ASYNC_BYTES);
        let address = point.nest.copyable(expr, edges[1].0).expect("the operand is copyable");
        let (own, sizes, spacing) =
            ([k.thread() / per_line, k.thread() % per_line * lanes], [self.lines, self.length], threads / per_line);
        let strides =
            edges.map(|(axis, _)| if let [run] = axis.runs(&address.at)[..] { Some(run.stride) } else { None });
        for down in (0..self.lines).step_by(spacing as usize) {
            for along in (0..self.length).step_by((per_line * lanes) as usize) {
                let (more, reach) = ([down, along], [spacing, per_line * lanes]);
                let places = [0, 1].map(|side| edges[side].1 + own[side] + more[side]);
                let at = |places: [Value<'k>; 2]| point.at(edges[0].0, places[0]).at(edges[1].0, places[1]);
                // Along an even stride, all of a thread's chunks are at constant distances from its first.
                let firsts =
                    [0, 1].map(|side| if strides[side].is_some() { edges[side].1 + own[side] } else { places[side] });
                let from = at(firsts)
                    .first(address)
                    .at((0..2).map(|side| strides[side].unwrap_or(0) * i64::from(more[side])).sum::<i64>());
                let inside = (0..2).filter_map(|side| match is_open[side] {
                    true => Some(places[side].lt(edges[side].0.extent())),
                    false => is_inside(edges[side].0, places[side], sizes[side]),
                });
                let present = inside.chain(address.mask.map(|mask| at(places).value(mask))).reduce(|a, b| a & b);
                let whole = k.constant(Element::I32.lanes(1), CP_ASYNC_BYTES);
                let to = if down.is_multiple_of(8) {
                    self.at(own, more)
                } else {
                    self.at([own[0] + down, own[1]], [0, along])
                };
                let has_chunk = (0..2)
                    .filter(|&side| more[side] + reach[side] > sizes[side])
                    .map(|side| own[side].lt(sizes[side] - more[side]));
                k.when_all(has_chunk, || {
                    let bytes = present.map_or(whole, |present| present.select(whole, 0));
                    k.perform(Special::CopyChunk, &[to.pointer(), from.pointer(), bytes]);
                });
            }
        }
    }

    /// Evaluates an operand into the tile, in vectors of `lanes`, with zeros outside it.
    pub fn evaluate(
        self,
        point: &Point<'k>,
        expr: ExprId,
        [across, along]: [Edge<'_, 'k>; 2],
        lanes: u32,
        threads: u32,
    ) {
        let (k, vectors) = (point.k, self.length / lanes);
        let count = self.lines * vectors;
        k.for_unrolled(count.div_ceil(threads).into(), if lanes >= 4 { 4 } else { 1 }, |turn| {
            let number = turn * threads + k.thread();
            k.when_all((!count.is_multiple_of(threads)).then(|| number.lt(count)), || {
                let (line, offset) = (number / vectors, number % vectors * lanes);
                let guards = [
                    is_inside(across.0, across.1 + line, self.lines),
                    is_inside(along.0, along.1 + offset, self.length),
                ];
                let value =
                    k.computed_if(guards.into_iter().flatten(), k.constant(self.element.lanes(lanes), 0), || {
                        let mut point =
                            point.at(across.0, across.1 + line).along(along.0, along.1 + offset, Lanes::of(lanes));
                        if self.element == Element::F32 { point.value(expr) } else { point.bits(expr) }
                    });
                self.at([line, offset], [0, 0]).store(value);
            });
        });
    }

    /// A **square** of four registers: 16 positions of a side, from `corner` plus `side` on, by two chunks of the depth, from
    /// number `step` of such pairs on. It is the first operand of one `mma`, or the second operands of two.
    pub fn square(self, operand: usize, corner: Value<'k>, [side, step]: [u32; 2], along_depth: bool) -> Value<'k> {
        let (k, lanes) = (corner.k, CP_ASYNC_BYTES / self.element.bytes());
        let (lane, ty) = (k.thread() % WARP_SIZE, Element::I32.lanes(4));
        // The registers of one operand must be neighbours, or the assembler has to move them.
        let [high, low, within] = lane.digits([2, 2, 8]);
        let (deep, far) = if operand == 0 { (high, low) } else { (low, high) };
        let row = match (along_depth, self.element) {
            (true, _) => self.at([corner + far * 8 + within, deep * lanes], [side, 2 * step * lanes]),
            (false, Element::I16) => self.at([deep * 8 + within, corner + far * 8], [16 * step, side]),
            // `ldmatrix` transposes only elements of 16 bits.
            (false, _) => {
                let word = |number: u32| {
                    let (deep, far) = if operand == 0 { (number / 2, number % 2) } else { (number % 2, number / 2) };
                    self.at([lane % 4, corner + lane / 4], [8 * step + deep * 4, side + far * 8]).load(1)
                };
                return Value::join(&[0, 1, 2, 3].map(word)).reinterpret(Element::I32);
            }
        };
        k.special(Special::LoadMatrices { transposed: !along_depth }, &[row.pointer()], ty)
    }

    /// What tells `wgmma` of the operand that starts at `corner` of a side, a multiple of 64, at a `step` of 16 of the depth.
    pub fn descriptor(self, corner: Value<'k>, step: u32, along_depth: bool) -> Value<'k> {
        const SWIZZLE_OF_128_BYTES: u64 = 1 << 62;
        let (block, byte) = (self.lines * SWIZZLE_BYTES, step * 2 * CP_ASYNC_BYTES);
        let (start, fixed, between_blocks) = match along_depth {
            true => (corner * SWIZZLE_BYTES, byte / SWIZZLE_BYTES * block + byte % SWIZZLE_BYTES, 0),
            false => (corner / 64 * block, step * 16 * SWIZZLE_BYTES, block),
        };
        // Its fields count chunks: the address, the distance between blocks, and that between groups of eight lines.
        let address = corner.k.special(Special::Address, &[self.start.at(start).pointer()], Element::I32.lanes(1));
        let low = (address >> 4 & 0x3fff) + (fixed / CP_ASYNC_BYTES + ((between_blocks / CP_ASYNC_BYTES) << 16));
        low.zero_extend(Element::I64) | (SWIZZLE_OF_128_BYTES | u64::from(8 * SWIZZLE_BYTES / CP_ASYNC_BYTES) << 32)
    }
}
