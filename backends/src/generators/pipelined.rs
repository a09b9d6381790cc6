//! The matmul for tensor cores. The operands' tiles arrive in a ring of stages in shared memory, several steps ahead of
//! their use, and one barrier a step frees the stage before.
//!
//! ```text
//! warps (Ampere)                                  groups (Hopper)
//! for each step of the depth                      for each step of the depth
//!     copy a later step with cp.async                 wait for the step's mbarrier
//!     for each quarter of the step                    start the step's wgmmas, and wait for the last step's
//!         before the last: wait, and barrier          barrier
//!         ldmatrix the next quarter                   one thread asks the tensor maps for a later step
//!         mma this one
//! ```

use super::blocks::Block;
use super::fragments::{Band, multiplied};
use super::point::Point;
use super::shared::{Layout, Shared};
use crate::builder::{Element, Groups, Special, Value, Variable};
use tg_ir::kernel::{Cores, MatmulDim, MatmulLoops, MultistageGemm, SWIZZLE_BYTES, TmaDescriptor, slab_pitch};

/// The products along the depth of one tile.
const QUARTERS: u32 = 4;

struct Matmul<'a, 'k> {
    block: &'a Block<'a, 'k>,
    config: &'a MultistageGemm,
    element: Element,
    /// Each operand's tile in the first stage.
    tiles: [Shared<'k>; 2],
    /// Where the warp's part starts in the block's tile, and its sums.
    corner: [Value<'k>; 2],
    bands: Vec<Band<'k>>,
    steps: u64,
}

pub fn generate(origin: &Point, product: &MatmulLoops, config: &MultistageGemm, maps: &[TmaDescriptor]) {
    Block::run(origin, product, config.tile, |block| {
        let (k, size) = (origin.k, [0, 1].map(|side| config.tile[side] / config.warps[side]));
        let tiles = [0, 1].map(|operand| {
            let (along_depth, is_wide) = (config.along_depth[operand], config.element_bytes == 4);
            let mut shape = [config.depth(), config.tile[operand]];
            shape.rotate_left(along_depth.into());
            Shared {
                start: k.scratch(u64::from(operand as u32 * config.tile[0] * SWIZZLE_BYTES), Element::I8),
                element: if is_wide { Element::F32 } else { Element::I16 },
                layout: if is_wide && !along_depth { Layout::SwizzledInPairs } else { Layout::Swizzled },
                lines: shape[0],
                length: shape[1],
            }
        });
        let warp = k.warp().digits(config.warps.map(u64::from));
        let matmul = Matmul {
            block,
            config,
            element: multiplied(origin.dtype(product.sides[0].operand)),
            tiles,
            corner: [0, 1].map(|side| warp[side] * size[side]),
            bands: (0..size[0] / 16).map(|_| Band::zeros(k, size[1])).collect(),
            steps: product.depth.extent().div_ceil(config.depth().into()),
        };
        if config.cores == Cores::Wgmma {
            matmul.in_groups(maps)
        } else {
            matmul.in_warps()
        }
        k.barrier();
        let (slab, pitch) = (k.scratch(0, Element::F32), slab_pitch(config.tile[1]));
        let own = slab.at(matmul.corner[0] * pitch + matmul.corner[1]);
        (0u32..).zip(&matmul.bands).for_each(|(number, band)| band.store(own.at(16 * number * pitch), pitch));
        k.barrier();
        block.finish(slab, k.index(0), config.tile[0], config.lanes, config.threads());
    });
}

impl<'k> Matmul<'_, 'k> {
    fn tile(&self, operand: usize, stage: Value<'k>) -> Shared<'k> {
        self.tiles[operand].moved(stage * self.config.stage_bytes())
    }

    fn after(&self, stage: Value<'k>) -> Value<'k> {
        (stage + 1).unless(stage.eq(self.config.stages - 1), 0)
    }

    fn in_warps(&self) {
        let (Block { point, product, corner, .. }, config, k) = (self.block, self.config, self.block.point.k);
        // Past the end of the depth it copies zeros, which is cheaper than a branch.
        let copy = |step: Value<'k>, stage: Value<'k>| {
            for (operand, side) in product.sides.iter().enumerate() {
                let (mut edges, along_depth) = (
                    [(&product.depth, step * config.depth()), (&side.axis, corner[operand])],
                    config.along_depth[operand],
                );
                edges.rotate_left(along_depth.into());
                self.tile(operand, stage).copy(
                    point,
                    side.operand,
                    edges,
                    [!along_depth, along_depth],
                    config.threads(),
                );
            }
            k.perform(Special::CommitCopies, &[]);
        };
        let wait = || {
            k.perform(Special::WaitForCopies(config.stages - 2), &[]);
            k.barrier();
        };
        let squares = |stage: Value<'k>, quarter: u32| -> Vec<Value<'k>> {
            let of = |operand: usize| {
                let (tile, sides) =
                    (self.tile(operand, stage), (0..config.tile[operand] / config.warps[operand]).step_by(16));
                sides.map(move |side| {
                    tile.square(operand, self.corner[operand], [side, quarter], config.along_depth[operand])
                })
            };
            of(0).chain(of(1)).collect()
        };
        (0..config.stages - 1).for_each(|step| copy(k.index(step), k.index(step)));
        wait();
        let [stage, free] = [0, config.stages - 1].map(|number| k.variable(k.index(number)));
        let ready: Vec<Variable> = squares(k.index(0), 0).into_iter().map(|square| k.variable(square)).collect();
        k.for_each(self.steps, |step| {
            for quarter in 0..QUARTERS {
                let present: Vec<Value> = ready.iter().map(|square| square.get()).collect();
                if quarter + 1 == QUARTERS {
                    wait();
                    free.set(stage.get());
                    stage.set(self.after(stage.get()));
                }
                ready
                    .iter()
                    .zip(squares(stage.get(), (quarter + 1) % QUARTERS))
                    .for_each(|(to, square)| to.set(square));
                if quarter == 0 {
                    copy(step + (config.stages - 1), free.get());
                }
                let (left, right) = present.split_at(self.bands.len());
                for (band, &left) in self.bands.iter().zip(left) {
                    right
                        .iter()
                        .enumerate()
                        .for_each(|(number, &right)| band.add_squares(self.element, left, right, number));
                }
            }
        });
        k.perform(Special::WaitForCopies(0), &[]);
    }

    fn in_groups(&self, maps: &[TmaDescriptor]) {
        let (config, k) = (self.config, self.block.point.k);
        let barrier = |stage: Value<'k>| k.scratch(config.barriers().into(), Element::I64).at(stage).pointer();
        let ask = |step: Value<'k>, stage: Value<'k>| {
            k.perform(Special::ExpectBytes(config.stage_bytes()), &[barrier(stage)]);
            maps.iter()
                .enumerate()
                .for_each(|(operand, map)| self.copy_boxes(operand, map, step, stage, barrier(stage)));
        };
        // The assembler knows that an elected lane is alone, and so needs no loop over the lanes' operands.
        let in_one_thread = |also: Option<Value<'k>>, body: &dyn Fn()| {
            k.when_all(also.into_iter().chain([self.corner[0].eq(0)]), || {
                k.when(k.special(Special::Elect, &[], Element::I32.lanes(1)).ne(0), body)
            });
        };
        in_one_thread(None, &|| {
            (0..config.stages).for_each(|stage| k.perform(Special::StartBarrier, &[barrier(k.index(stage))]));
            k.perform(Special::ShowToAsync, &[]);
            (0..self.steps.min((config.stages - 1).into())).for_each(|step| ask(k.index(step), k.index(step)));
        });
        k.barrier();
        let groups =
            Groups { element: self.element, transposed: config.along_depth.map(|it| !it), adds: true, pending: 1 };
        let [stage, free] = [0, config.stages - 1].map(|number| k.variable(k.index(number)));
        let parity = k.variable(k.constant(Element::I32.lanes(1), 0));
        k.for_each(self.steps, |step| {
            k.perform(Special::WaitForPhase, &[barrier(stage.get()), parity.get()]);
            let corners = [self.corner[0] / 64 * 64, k.index(0)];
            let pair = |quarter| {
                [0, 1].map(|own| self.tile(own, stage.get()).descriptor(corners[own], quarter, config.along_depth[own]))
            };
            self.bands[0].add_in_groups(groups, &(0..QUARTERS).map(pair).collect::<Vec<_>>());
            k.barrier();
            let later = step + (config.stages - 1);
            in_one_thread(Some(later.lt(self.steps)), &|| ask(later, free.get()));
            free.set(stage.get());
            stage.set(self.after(stage.get()));
            parity.set(parity.get().unless(stage.get().eq(0), parity.get() ^ 1));
        });
        self.bands[0].add_in_groups(Groups { pending: 0, ..groups }, &[]);
    }

    /// Asks for the boxes of an operand's tile: one for each block of its lines.
    fn copy_boxes(&self, operand: usize, map: &TmaDescriptor, step: Value<'k>, stage: Value<'k>, barrier: Value<'k>) {
        let (block, tile) = (self.block, self.tile(operand, stage));
        let extents = [block.product.batch.extent(), block.product.extents()[operand], block.product.depth.extent()];
        for along in (0..tile.length).step_by(self.config.depth() as usize) {
            let coordinates = map.dimensions.iter().map(|dimension| {
                let position = match dimension.along {
                    MatmulDim::Batch => block.batch,
                    MatmulDim::Columns => block.corner[operand] + along,
                    MatmulDim::Depth => step * self.config.depth(),
                } / dimension.step;
                // The outermost coordinate runs off the end, where the map gives zeros.
                let is_outermost = dimension.step * dimension.extent == extents[dimension.along as usize];
                (if is_outermost { position } else { position % dimension.extent }).to(Element::I32)
            });
            let to = tile.start.at(along * tile.element.bytes() * tile.lines).pointer();
            let operands: Vec<Value> =
                [to, block.point.scope.maps[operand], barrier].into_iter().chain(coordinates).collect();
            step.k.perform(Special::CopyBox, &operands);
        }
    }
}
