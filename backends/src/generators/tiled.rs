//! The GPU matmul for any operands. A block's threads evaluate the next tiles of both into registers while they multiply
//! the current ones from shared memory.

use super::blocks::Block;
use super::cores::Sums;
use super::point::{Lanes, Point};
use super::span::is_inside;
use crate::builder::{Array, Element, Value, Variable};
use tg_ir::kernel::{Cores, MatmulLoops, TiledGemm};

/// A thread's share of the vectors of a rectangle, which are dealt out in row-major order.
struct Share<'k> {
    /// The thread's first line, and its offset in every line.
    line: Value<'k>,
    offset: Value<'k>,
    /// The distance from one of its lines to the next.
    spacing: u32,
    lines: u32,
}

impl<'k> Share<'k> {
    fn new(thread: Value<'k>, threads: u32, [lines, length]: [u32; 2], lanes: u32) -> Self {
        let vectors = length / lanes;
        Self { line: thread / vectors, offset: thread % vectors * lanes, spacing: threads / vectors, lines }
    }

    fn turns(&self) -> u32 {
        self.lines.div_ceil(self.spacing)
    }

    /// Whether the thread has a vector at all, if some threads have none.
    fn takes_part(&self) -> Option<Value<'k>> {
        (self.spacing > self.lines).then(|| self.line.lt(self.lines))
    }
}

/// One operand on its way to shared memory.
struct Stage<'a, 'k> {
    config: &'a TiledGemm,
    product: &'a MatmulLoops,
    operand: usize,
    share: Share<'k>,
    /// The vectors that have been read and not yet stored.
    registers: Vec<Variable<'k>>,
    /// The first of its two tiles.
    tiles: Array<'k>,
}

impl<'a, 'k> Stage<'a, 'k> {
    fn new(point: &Point<'k>, product: &'a MatmulLoops, config: &'a TiledGemm, operand: usize) -> Self {
        let (k, lanes) = (point.k, config.lanes[operand]);
        let element = if config.cores == Cores::Mma { Element::I16 } else { Element::F32 };
        let mut shape = [config.tile[2], config.tile[operand]];
        shape.rotate_left(usize::from(config.along_depth[operand]));
        let share = Share::new(k.thread(), config.threads(), shape, lanes);
        let registers = (0..share.turns()).map(|_| k.variable(k.constant(element.lanes(lanes), 0))).collect();
        let before: u32 = (0..operand).map(|other| config.staged(other)).map(|(lines, pitch)| 2 * lines * pitch).sum();
        Self { config, product, operand, share, registers, tiles: k.scratch(0, element).at(before) }
    }

    fn tile(&self, step: Value<'k>) -> Array<'k> {
        let (lines, pitch) = self.config.staged(self.operand);
        self.tiles.at(step % 2 * (lines * pitch))
    }

    /// Reads the tile at `corner` of the operand's side and at a `step` of the depth, with zeros outside the operand.
    fn fetch(&self, point: &Point<'k>, corner: Value<'k>, step: Value<'k>) {
        let (k, config, side) = (point.k, self.config, &self.product.sides[self.operand]);
        let mut spans = [
            (&self.product.depth, step * config.tile[2], config.tile[2]),
            (&side.axis, corner, config.tile[self.operand]),
        ];
        spans.rotate_left(usize::from(config.along_depth[self.operand]));
        let [(across, first, lines), (along, start, length)] = spans;
        for (turn, register) in (0u32..).zip(&self.registers) {
            let (line, offset) = (first + self.share.line + turn * self.share.spacing, start + self.share.offset);
            let guards = [self.share.takes_part(), is_inside(across, line, lines), is_inside(along, offset, length)];
            register.set(k.computed_if(guards.into_iter().flatten(), k.constant(register.ty, 0), || {
                let mut point = point.at(across, line).along(along, offset, Lanes::of(register.ty.lanes));
                if config.cores == Cores::Mma { point.bits(side.operand) } else { point.value(side.operand) }
            }));
        }
    }

    fn store(&self, step: Value<'k>) {
        let (share, (_, pitch), tile) = (&self.share, self.config.staged(self.operand), self.tile(step));
        let transposes = self.config.along_depth[self.operand] != self.config.is_depth_minor(self.operand);
        step.k.when_all(share.takes_part(), || {
            for (turn, register) in (0u32..).zip(&self.registers) {
                if transposes {
                    let column = tile.at(share.offset * pitch + share.line).at(turn * share.spacing);
                    (0..register.ty.lanes).for_each(|lane| column.at(lane * pitch).store(register.get().pick([lane])));
                } else {
                    tile.at(share.line * pitch + share.offset).at(turn * share.spacing * pitch).store(register.get());
                }
            }
        });
    }
}

pub fn generate(origin: &Point, product: &MatmulLoops, config: &TiledGemm) {
    Block::run(origin, product, [config.tile[0], config.tile[1]], |block| {
        let (k, point) = (origin.k, &block.point);
        let stages = [0, 1].map(|operand| Stage::new(point, product, config, operand));
        let fetch = |step| stages.iter().for_each(|stage| stage.fetch(point, block.corner[stage.operand], step));
        let store = |step| stages.iter().for_each(|stage| stage.store(step));
        let sums = Sums::new(k, config, point.dtype(product.sides[0].operand));
        let steps = product.depth.extent().div_ceil(config.tile[2].into());
        fetch(k.index(0));
        store(k.index(0));
        k.barrier();
        k.for_each(steps, |step| {
            let (next, more) = (step + 1, (step + 1).lt(steps));
            k.when(more, || fetch(next));
            sums.multiply(stages.each_ref().map(|stage| stage.tile(step)));
            k.when(more, || store(next));
            k.barrier();
        });
        let slab = k.scratch(0, Element::F32);
        k.for_range(0, config.tile[0], TiledGemm::SLAB.into(), |first| {
            sums.store_slab(first, slab);
            k.barrier();
            block.finish(slab, first, TiledGemm::SLAB, config.lanes[2], config.threads());
            k.barrier();
        });
    });
}
