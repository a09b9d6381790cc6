//! How a warp multiplies two tiles in shared memory, and how its part of the result lies in its threads' registers.
//!
//! That part is a grid of **fragments**, in each of which a thread holds four sums. Thread `t` of the warp is in row
//! `t / 4` and column `t % 4` of the warp:
//!
//! ```text
//! plain cores: 32×16 elements in four fragments        tensor cores: 16×8 elements in one fragment
//!
//!                4·column .. 4·column + 4                            2·column   2·column + 1
//! 4·row + 0      fragment 0: sums 0 to 3               row           sum 0      sum 1
//! 4·row + 1      fragment 1: sums 0 to 3               row + 8       sum 2      sum 3
//! ...
//! ```

use super::fragments::multiplied;
use crate::builder::{Array, Builder, Element, Special, Value, Variable};
use tg_ir::kernel::{Cores, TiledGemm, WARP_SIZE, slab_pitch};
use tg_ir::types::DType;

/// The steps of the depth in one iteration of the plain cores' loop.
const UNROLL: u64 = 8;

pub struct Sums<'a, 'k> {
    k: &'k Builder,
    config: &'a TiledGemm,
    /// The element that the tensor cores multiply.
    element: Element,
    /// The thread's number in its warp.
    lane: Value<'k>,
    /// Where the warp's part starts in the tile, and its rows and columns.
    corner: [Value<'k>; 2],
    size: [u32; 2],
    fragments: Vec<Vec<Variable<'k>>>,
}

impl<'a, 'k> Sums<'a, 'k> {
    pub fn new(k: &'k Builder, config: &'a TiledGemm, operands: DType) -> Self {
        let size = [0, 1].map(|side| config.tile[side] / config.warps[side]);
        let warp = (k.thread() / WARP_SIZE).digits(config.warps.map(u64::from));
        let grid = if config.cores == Cores::Mma { [size[0] / 16, size[1] / 8] } else { [size[0] / 8, size[1] / 16] };
        let zeros = k.constant(Element::F32.lanes(4), 0.0);
        Self {
            k,
            config,
            element: multiplied(operands),
            lane: k.thread() % WARP_SIZE,
            corner: [0, 1].map(|side| warp[side] * size[side]),
            size,
            fragments: (0..grid[0]).map(|_| (0..grid[1]).map(|_| k.variable(zeros)).collect()).collect(),
        }
    }

    /// Adds the product of the operands' tiles.
    pub fn multiply(&self, tiles: [Array<'k>; 2]) {
        match self.config.cores {
            Cores::Simt => self.on_plain_cores(tiles),
            _ => (0..self.config.tile[2]).step_by(16).for_each(|step| self.on_tensor_cores(tiles, step)),
        }
    }

    fn on_plain_cores(&self, tiles: [Array<'k>; 2]) {
        let within = [self.lane / 4 * 4, self.lane % 4 * 4];
        self.k.for_unrolled(self.config.tile[2].into(), UNROLL, |step| {
            let [left, right] = [(0, 32), (1, 16)].map(|(side, span)| {
                let line = tiles[side].at(self.corner[side] + within[side]).at(step * self.config.staged(side).1);
                (0..self.size[side]).step_by(span).map(|start| line.at(start).load(4)).collect::<Vec<_>>()
            });
            let factors = left.iter().flat_map(|vector| (0..4).map(|lane| vector.pick([lane])));
            for (factor, sums) in factors.zip(&self.fragments) {
                sums.iter().zip(&right).for_each(|(sum, terms)| sum.set(terms.fma(factor, sum.get())));
            }
        });
    }

    fn on_tensor_cores(&self, tiles: [Array<'k>; 2], step: u32) {
        // Either operand is loaded in squares of 16, whose quarters are in the order in which `mma` takes them.
        let [left, right] = [0, 1].map(|side| {
            let (pitch, depth_minor) = (self.config.staged(side).1, self.config.is_depth_minor(side));
            let [along_side, along_depth] = if depth_minor { [pitch, 1] } else { [1, pitch] };
            let [high, low, line] = self.lane.digits([2, 2, 8]);
            let (deep, far) = if side == 0 { (high, low) } else { (low, high) };
            let start =
                tiles[side].at((self.corner[side] + far * 8) * along_side + deep * 8 * along_depth + line * pitch);
            let load = |first: u32| {
                let row = start.at(first * along_side + step * along_depth).pointer();
                self.k.special(Special::LoadMatrices { transposed: !depth_minor }, &[row], Element::I32.lanes(4))
            };
            (0..self.size[side]).step_by(16).map(load).collect::<Vec<_>>()
        });
        let right: Vec<Value> = right.iter().flat_map(|square| [square.pick([0, 1]), square.pick([2, 3])]).collect();
        for (&a, sums) in left.iter().zip(&self.fragments) {
            for (&b, sum) in right.iter().zip(sums) {
                sum.set(self.k.special(Special::MultiplyMatrices(self.element), &[a, b, sum.get()], sum.ty));
            }
        }
    }

    /// Stores the sums of the tile's rows from `first` on in a slab, if this warp has them.
    pub fn store_slab(&self, first: Value<'k>, slab: Array<'k>) {
        let (pitch, bands) = (slab_pitch(self.config.tile[1]), self.size[0] / TiledGemm::SLAB);
        let (rows, columns) = if self.config.cores == Cores::Mma { (1, 2) } else { (4, 4) };
        let start = slab.at(self.lane / 4 * (rows * pitch) + self.corner[1] + self.lane % 4 * columns);
        for (band, fragments) in (0u32..).zip(self.fragments.chunks(self.fragments.len() / bands as usize)) {
            self.k.when(first.eq(self.corner[0] + band * TiledGemm::SLAB), || {
                for (row, sums) in (0u32..).zip(fragments) {
                    for (column, sum) in (0u32..).zip(sums) {
                        match self.config.cores {
                            Cores::Simt => start.at(row * pitch + column * 16).store(sum.get()),
                            _ => (0..2).for_each(|half| {
                                let pair = sum.get().pick([2 * half, 2 * half + 1]);
                                start.at((row * 16 + half * 8) * pitch + column * 8).store(pair);
                            }),
                        }
                    }
                }
            });
        }
    }
}
