//! Attention on a GPU. A block has its rows in shared memory, and brings the terms there a tile at a time. Each warp keeps
//! the scores and the sums of its rows in registers, as [`Band`]s, on any kind of core.
//!
//! ```text
//! stage the rows
//! for each tile of terms that they see
//!     wait for the tile, and start to copy the next
//!     multiply the scores                              products
//!     turn them into weights                           weights
//!     add the weighted values to the sums              products
//! store the sums
//! ```
//!
//! The loop is written twice: the tiles that all rows see in full need no test for each score.

mod products;
mod weights;

use super::chain::{Horizon, conclude, is_per_row};
use super::fragments::Band;
use super::point::{Lanes, Point};
use super::shared::{Layout, Shared};
use super::span::{Span, is_inside};
use crate::builder::{Builder, Element, Special, Value};
use tg_ir::kernel::{AttentionLoops, Cores, CudaFlashAttention, WARP_SIZE};
use tg_ir::types::DType;
use weights::{Rows, joined};

struct Block<'a, 'k> {
    k: &'k Builder,
    /// It is placed in the batch.
    point: Point<'k>,
    chain: &'a AttentionLoops,
    config: &'a CudaFlashAttention,
    dtype: DType,
    lane: Value<'k>,
    /// The warp's first row in the block.
    warp_row: Value<'k>,
}

pub fn generate(origin: &Point, chain: &AttentionLoops, config: &CudaFlashAttention) {
    let (k, digits) = (origin.k, config.digits(chain));
    let [batch, row, column] = k.task().digits(digits);
    // Causal blocks of later queries have more to do, so they start first.
    let row = if chain.seen_term == 0 { row.like(digits[1] - 1) - row } else { row };
    k.when(k.task().lt(digits.iter().product::<u64>()), || {
        let (point, dtype) = (origin.at(&chain.batch, batch), origin.dtype(chain.scores[0][1]));
        let (lane, warp_row) = (k.thread() % WARP_SIZE, k.warp() * (config.bands * CudaFlashAttention::BAND));
        Block { k, point, chain, config, dtype, lane, warp_row }.run(row * config.rows(), column * config.columns);
    });
}

impl<'k> Block<'_, 'k> {
    /// The tiles of [`Flash::tiles`], and the bytes from one stage to the next.
    fn tiles(&self) -> ([Vec<Shared<'k>>; 3], u32) {
        let (config, mut start) = (self.config, 0);
        let (element, layout) =
            if config.cores == Cores::Simt { (Element::F32, Layout::Padded) } else { (Element::I16, Layout::Swizzled) };
        let mut tile = |&[lines, length]: &[u32; 2]| {
            let own = start;
            start += config.tile_bytes([lines, length]);
            Shared { start: self.k.scratch(own.into(), Element::I8), element, layout, lines, length }
        };
        let shapes = config.tiles(self.chain);
        let stage = shapes[1..].concat().into_iter().map(|shape| config.tile_bytes(shape)).sum();
        (shapes.map(|shapes| shapes.iter().map(&mut tile).collect()), stage)
    }

    fn run(&self, row: Value<'k>, column: Value<'k>) {
        let (k, chain, config, threads) = (self.k, self.chain, self.config, self.config.threads());
        let (([rows, terms, values], stage_bytes), end) = (self.tiles(), chain.terms.extent());
        let (inner, columns, is_async) = ((&chain.inner, k.index(0)), (&chain.columns, column), config.stages > 1);
        let bring = |term: Value<'k>, stage: Value<'k>| {
            let scores = chain.scores.iter().zip(&terms).map(|(own, tile)| (own[2], tile, inner, config.lanes[0]));
            let outputs = chain
                .outputs
                .iter()
                .filter(|own| config.borrowed(chain, own).is_none())
                .zip(&values)
                .map(|(own, tile)| (own.values, tile, columns, config.lanes[1]));
            for (expr, tile, along, lanes) in scores.chain(outputs) {
                let (tile, edges) = (tile.moved(stage), [(&chain.terms, term), along]);
                if is_async {
                    tile.copy(&self.point, expr, edges, [false; 2], threads)
                } else {
                    tile.evaluate(&self.point, expr, edges, lanes, threads)
                }
            }
            if is_async {
                k.perform(Special::CommitCopies, &[]);
            }
        };
        let own = Span::piece(&chain.rows, row, config.rows().into());
        let (horizon, least) = (Horizon::of(&self.point, chain, own), Horizon::nearest(&self.point, chain, own));
        let tile = |term: Value<'k>| Span::piece(&chain.terms, term, config.terms.into());
        let never = k.constant(Element::Bool.lanes(1), 0);
        // The first tile that is seen, from `term` on.
        let seen_from = |term: Value<'k>| {
            let term = k.variable(term);
            let is_unseen = || horizon.reaches(&self.point, chain, tile(term.get())).map_or(never, |reaches| !reaches);
            k.repeat_while(
                || k.computed_if([term.get().lt(end)], never, is_unseen),
                || term.set(term.get() + config.terms),
            );
            term.get()
        };
        let (term, stage) = (k.variable(seen_from(k.index(0))), k.variable(k.index(0)));
        if is_async {
            k.when(term.get().lt(end), || bring(term.get(), stage.get()));
        }
        for (own, tile) in chain.scores.iter().zip(&rows) {
            tile.evaluate(&self.point, own[1], [(&chain.rows, row), inner], config.lanes[0], threads);
        }
        let bands: Vec<Rows> =
            (0..config.bands).map(|band| self.rows(row + self.warp_row + band * CudaFlashAttention::BAND)).collect();
        let step = |is_whole: bool| {
            let (own, next) = (stage.get(), seen_from(term.get() + config.terms));
            if is_async {
                k.perform(Special::WaitForCopies(0), &[]);
            } else {
                k.barrier();
                bring(term.get(), own);
            }
            if config.cores == Cores::Wgmma {
                k.perform(Special::ShowToAsync, &[]);
            }
            k.barrier();
            if is_async {
                stage.set(own ^ stage_bytes);
                k.when(next.lt(end), || bring(next, stage.get()));
            }
            let scores: Vec<Vec<Band>> =
                rows.iter().zip(&terms).map(|(&rows, terms)| self.scores(rows, terms.moved(own))).collect();
            let weigh = |(band, rows)| {
                self.weigh(
                    rows,
                    term.get(),
                    scores.iter().map(|own: &Vec<Band>| Band::values(&own[band])).collect(),
                    is_whole,
                )
            };
            let weights: Vec<Vec<Vec<Value>>> = bands.iter().enumerate().map(weigh).collect();
            let mut separate = values.iter();
            for (output, of) in chain.outputs.iter().enumerate() {
                let borrowed = config.borrowed(chain, of).map(|score| &terms[score]);
                let values = borrowed.or_else(|| separate.next()).expect("each output has a tile");
                let each = weights.iter().zip(&bands).map(|(weights, rows)| (&weights[output][..], &rows.sums[output]));
                self.add(&each.collect::<Vec<_>>(), values.moved(own));
            }
            term.set(next);
        };
        let is_whole = || {
            let is_seen = || least.covers(&self.point, chain, tile(term.get())).unwrap_or(!never);
            k.computed_if([(term.get() + config.terms).le(end)], never, is_seen)
        };
        k.repeat_while(
            || term.get().lt(end),
            || {
                k.repeat_while(is_whole, || step(true));
                if chain.seen.is_some() || !end.is_multiple_of(config.terms.into()) {
                    k.when(term.get().lt(end), || step(false));
                }
            },
        );
        bands.iter().for_each(|rows| self.finish(rows, column));
    }

    /// Stores the lane's part of its two rows of a band.
    fn finish(&self, rows: &Rows<'k>, first: Value<'k>) {
        let (k, chain, lanes) = (self.k, self.chain, self.config.lanes[2]);
        let stores =
            |per_row| self.point.nest.stores.iter().filter(move |store| is_per_row(chain, store.value) == per_row);
        let totals = joined(rows.totals.get(), |a, b| a + b);
        for (half, row) in (0..).zip(rows.own) {
            k.when_all(is_inside(&chain.rows, row, self.config.rows()), || {
                let mut point = self.point.at(&chain.rows, row);
                let factor = conclude(&mut point, chain, rows.tops.get().pick([half]), totals.pick([half]));
                k.when((first + self.lane % 4).eq(0), || point.clone().store(stores(true)));
                for (fragment, next) in
                    (0..self.config.columns / 8).flat_map(|at| (0..2 / lanes).map(move |next| (at, next)))
                {
                    let column = first + self.lane % 4 * 2 + (fragment * 8 + next);
                    k.when_all(is_inside(&chain.columns, column, self.config.columns), || {
                        let mut point = point.along(&chain.columns, column, Lanes::of(lanes));
                        for (output, sums) in chain.outputs.iter().zip(&rows.sums) {
                            let sum =
                                sums.0[fragment as usize].get().pick((0..lanes).map(|lane| 2 * half + next + lane));
                            let sum = self.unscaled(output.weights).1.map_or(sum, |scale| sum * scale);
                            point.define(output.total, factor.map_or(sum, |factor| sum * factor));
                        }
                        point.store(stores(false));
                    });
                }
            });
        }
    }
}
