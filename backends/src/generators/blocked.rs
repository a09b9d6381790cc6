//! Attention on a CPU: two matmuls in register tiles, with a few rows of scores in L1 between them.
//!
//! ```text
//! for each block of rows
//!     find the terms that each tile of rows sees, and pack the rows of each score
//!     for each stretch of terms that the block sees
//!         pack the terms of each score in panels, and each output's values
//!         for each tile of rows that sees some
//!             multiply the scores, turn them into weights in place, and add the weighted values to the sums
//!     store the sums
//! ```

use super::chain::{Horizon, conclude, decay, is_per_row, shift, weights};
use super::operands::pack;
use super::point::Point;
use super::registers::Tile;
use super::span::Span;
use crate::builder::{Array, Element, Value};
use crate::maths::small_exp;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{AttentionLoops, CpuFlashAttention, ExprKind, FusedLoop, Weighting};
use tg_ir::types::gcd;

/// A score that is masked to this or less has no weight beside one that is not.
const HIDDEN: f64 = -1e30;

struct Block<'a, 'k> {
    /// It is placed in the batch.
    point: Point<'k>,
    chain: &'a AttentionLoops,
    config: &'a CpuFlashAttention,
    /// The regions of [`Blocked::regions`].
    rows: Vec<Array<'k>>,
    terms: Vec<Array<'k>>,
    values: Vec<Array<'k>>,
    sums: Vec<Array<'k>>,
    tiles: Vec<Array<'k>>,
    tops: Array<'k>,
    totals: Array<'k>,
    sights: Array<'k>,
}

pub fn generate(origin: &Point, chain: &AttentionLoops, config: &CpuFlashAttention) {
    let (k, count, mut start) = (origin.k, chain.rows.extent().div_ceil(config.block[0]), 0);
    let mut region = |size: &u64| {
        start += size;
        k.scratch((start - size) * 4, Element::F32)
    };
    let [rows, terms, values, sums, tiles, running] =
        config.regions(chain).map(|sizes| sizes.iter().map(&mut region).collect::<Vec<_>>());
    let [batch, block] = k.task().digits([chain.batch.extent(), count]);
    let (point, sights) = (origin.at(&chain.batch, batch), Array::new(running[2].pointer(), Element::I64));
    Block { point, chain, config, rows, terms, values, sums, tiles, tops: running[0], totals: running[1], sights }
        .run(Span::piece(&chain.rows, block * config.block[0], config.block[0]));
}

/// Joins the lanes of a vector until there are no more than `lanes`.
fn fold<'k>(mut value: Value<'k>, lanes: u32, step: impl Fn(Value<'k>, Value<'k>) -> Value<'k>) -> Value<'k> {
    while value.ty.lanes > lanes {
        let half = value.ty.lanes / 2;
        value = step(value.pick(0..half), value.pick(half..2 * half));
    }
    value
}

impl<'a, 'k> Block<'a, 'k> {
    fn run(&self, rows: Span<'_, 'k>) {
        let (k, chain, CpuFlashAttention { lanes, tile: [height, width, _], block: [_, stretch] }) =
            (self.point.k, self.chain, *self.config);
        self.sums.iter().for_each(|sums| sums.fill(rows.count * self.config.pitch(&chain.columns), lanes, 0.0));
        self.tops.fill(rows.count, lanes, f64::NEG_INFINITY);
        self.totals.fill(rows.count * lanes, lanes, 0.0);
        chain.scores.iter().zip(&self.rows).for_each(|(score, &to)| self.pack_lines(score[1], rows, &chain.inner, to));
        let tile = |row: Value<'k>| Span::piece(rows.axis, rows.start + row, height);
        let sight = |row: Value<'k>| self.sights.at(row / height * 2);
        let [first, end] = [chain.terms.extent(), 0].map(|initial| k.variable(k.index(initial)));
        k.for_range(0, rows.count, height, |row| {
            let own = self.sight(tile(row));
            (0..2).for_each(|end| sight(row).at(end).store(own[end as usize]));
            k.when(own[0].lt(own[1]), || {
                first.set(first.get().at_most(own[0]));
                end.set(end.get().at_least(own[1]));
            });
        });
        k.for_range(first.get(), end.get(), stretch, |start| {
            let end = end.get().at_most(start + stretch);
            k.for_range(start, end, width, |at| self.pack_panel(Span::piece(&chain.terms, at, width), at - start));
            k.for_range(0, rows.count, height, |row| {
                let (from, to) = (sight(row).load(1).at_least(start), sight(row).at(1).load(1).at_most(end));
                let terms = Span { axis: &chain.terms, start: from, count: to - from, size: stretch };
                k.when(from.lt(to), || self.add(tile(row), row, terms, from - start));
            });
        });
        self.finish(rows);
    }

    /// The first of the terms that count for some rows, and their end, in whole panels.
    fn sight(&self, rows: Span<'_, 'k>) -> [Value<'k>; 2] {
        let (k, chain, width) = (self.point.k, self.chain, self.config.tile[1]);
        let [first, end] = [0, chain.terms.extent().next_multiple_of(width)].map(|at| k.variable(k.index(at)));
        // Moves one end of the terms inwards for as long as the panel there is hidden.
        let narrow = |from_end: bool, is_hidden: &dyn Fn(Span<'a, 'k>) -> Value<'k>| {
            let (edge, step) = if from_end { (end, -(width as i64)) } else { (first, width as i64) };
            let hides = || is_hidden(Span::piece(&chain.terms, edge.get() + step.min(0), width));
            let never = k.constant(Element::Bool.lanes(1), 0);
            k.repeat_while(|| k.computed_if([first.get().lt(end.get())], never, hides), || edge.set(edge.get() + step));
        };
        if chain.seen.is_some() {
            let horizon = Horizon::of(&self.point, chain, rows);
            let is_unseen = |terms| !horizon.reaches(&self.point, chain, terms).expect("not all are seen");
            [false, true].into_iter().for_each(|from_end| narrow(from_end, &is_unseen));
        }
        if let Some(scores) = self.masked_scores() {
            let (seen, furthest) = (end.get(), k.variable(first.get()));
            k.for_each(rows.count, |row| {
                let point = self.point.at(rows.axis, rows.start + row).hoisting(&[scores]);
                narrow(true, &|terms| self.is_masked(&point, scores, terms));
                // If all of a row is masked, the least masked scores share the weight.
                furthest.set(furthest.get().at_least(end.get().unless(end.get().eq(first.get()), seen)));
                end.set(seen);
            });
            end.set(furthest.get());
        }
        [first.get(), end.get().at_most(chain.terms.extent())]
    }

    /// The scores of a softmax, if a mask may hide some of them.
    fn masked_scores(&self) -> Option<ExprId> {
        let (Weighting::Softmax { scores, .. }, nest) = (self.chain.weighting, self.point.nest) else { return None };
        let is_given =
            |expr: ExprId| matches!(nest.exprs[expr.index()].kind, ExprKind::Score(..) | ExprKind::IsVisible(..));
        let is_mask = |expr: ExprId| {
            matches!(nest.exprs[expr.index()].kind, ExprKind::Load(_) | ExprKind::Index(_))
                && self.chain.terms.loops().any(|number| self.point.scope.depends(expr, number))
        };
        nest.needed(&[scores], is_given).into_iter().any(is_mask).then_some(scores)
    }

    /// Whether the mask hides all of `terms` from the row that `point` is at.
    fn is_masked(&self, point: &Point<'k>, scores: ExprId, terms: Span<'_, 'k>) -> Value<'k> {
        let hidden = point.k.variable(point.k.constant(Element::Bool.lanes(1), 1));
        terms.for_vectors(self.config.tile[1] as u32, |offset, lanes| {
            let mut point = point.along(terms.axis, terms.start + offset, lanes);
            point.define(self.chain.scores[0][0], point.k.constant(Element::F32.lanes(1), 0.0));
            let masked = point.vector(scores).padded(lanes.active, lanes.count, HIDDEN).le(HIDDEN);
            hidden.set(hidden.get() & !(!masked).any());
        });
        hidden.get()
    }

    fn pack_lines(&self, expr: ExprId, lines: Span<'_, 'k>, along: &FusedLoop, packed: Array<'k>) {
        let (spans, pitch) = ([lines, Span::whole(self.point.k, along)], self.config.pitch(along));
        pack(&self.point, expr, spans, self.config.lanes, false, &|line, offset| packed.at(line * pitch + offset));
    }

    /// Packs what the scores and the outputs need of some terms, which are at `offset` in their stretch.
    fn pack_panel(&self, terms: Span<'_, 'k>, offset: Value<'k>) {
        let (k, chain, CpuFlashAttention { lanes, tile: [_, width, _], .. }) = (self.point.k, self.chain, *self.config);
        for (score, packed) in chain.scores.iter().zip(&self.terms) {
            let (panel, inner) = (packed.at(offset * chain.inner.extent()), Span::whole(k, &chain.inner));
            if !terms.axis.extent().is_multiple_of(width) {
                // The scores past the end are never used, but what was in scratch could be slow to multiply.
                k.when(terms.count.lt(width), || panel.fill(width * chain.inner.extent(), lanes, 0.0));
            }
            pack(&self.point, score[2], [inner, terms], lanes, true, &|step, term| panel.at(step * width + term));
        }
        for (output, packed) in chain.outputs.iter().zip(&self.values) {
            self.pack_lines(
                output.values,
                terms,
                &chain.columns,
                packed.at(offset * self.config.pitch(&chain.columns)),
            );
        }
    }

    /// Adds some terms, which are at `offset` in their stretch, to the sums of some rows, which are at `row` in the block.
    fn add(&self, rows: Span<'_, 'k>, row: Value<'k>, terms: Span<'_, 'k>, offset: Value<'k>) {
        let (k, chain, CpuFlashAttention { tile: [_, width, wide], .. }) = (self.point.k, self.chain, *self.config);
        let ([inner, columns], pitch) =
            ([&chain.inner, &chain.columns].map(|axis| self.config.pitch(axis)), self.config.score_pitch());
        let depth = chain.inner.extent();
        rows.for_sizes(|count| {
            for ((scalars, panels), scores) in self.rows.iter().zip(&self.terms).zip(&self.tiles) {
                k.for_range(0, terms.count, width, |term| {
                    let operands = [(scalars.at(row * inner), inner), (panels.at((offset + term) * depth), width)];
                    self.product([count, width], operands, k.index(depth), depth).store(scores.at(term), pitch);
                });
            }
        });
        k.for_each(rows.count, |line| {
            self.weigh(&self.point.at(rows.axis, rows.start + line), row + line, line, terms)
        });
        rows.for_sizes(|count| {
            for ((sums, values), &weights) in self.sums.iter().zip(&self.values).zip(&self.tiles) {
                let add = |column: Value<'k>, size: u64| {
                    let operands = [(weights, pitch), (values.at(offset * columns + column), columns)];
                    let tile = self.product([count, size], operands, terms.count, gcd(terms.axis.extent(), width));
                    tile.add_matrix(sums.at(row * columns + column), columns);
                    tile.store(sums.at(row * columns + column), columns);
                };
                k.for_range(0, columns - columns % wide, wide, |column| add(column, wide));
                if !columns.is_multiple_of(wide) {
                    add(k.index(columns - columns % wide), columns % wide);
                }
            }
        });
    }

    /// The product of two matrices, each with its pitch, over a `depth` that is a multiple of `unit`.
    fn product(
        &self,
        [rows, columns]: [u64; 2],
        operands: [(Array<'k>, u64); 2],
        depth: Value<'k>,
        unit: u64,
    ) -> Tile<'k> {
        let ([(left, across), (right, down)], lanes) = (operands, self.config.lanes);
        let tile = Tile::zeros(self.point.k, rows, columns, lanes);
        tile.for_steps(depth, unit, |first, steps| {
            let (left, right) = (left.at(first).anchored(), right.at(first * down));
            for step in 0..steps {
                tile.add(
                    |row| left.at(row as u64 * across + step).load(1),
                    |at| right.at(step * down + at).load(lanes),
                );
            }
        });
        tile
    }

    /// Turns the scores of one row into weights. It is at `row` in the block, and at `line` in its tile.
    fn weigh(&self, point: &Point<'k>, row: Value<'k>, line: Value<'k>, terms: Span<'_, 'k>) {
        let (k, chain, lanes, width) = (point.k, self.chain, self.config.lanes, self.config.tile[1] as u32);
        let tiles: Vec<Array> = self.tiles.iter().map(|tile| tile.at(line * self.config.score_pitch())).collect();
        let (roots, old) = (weights(chain), self.tops.at(row).load(1));
        let (point, tops) = (point.hoisting(&roots), k.variable(old.splat(width)));
        terms.for_vectors(width, |offset, vector| {
            let mut point = point.along(terms.axis, terms.start + offset, vector);
            chain
                .scores
                .iter()
                .zip(&tiles)
                .for_each(|(own, tile)| point.define(own[0], tile.at(offset).load(vector.count)));
            for (&root, tile) in roots.iter().zip(&tiles) {
                tile.at(offset).store(point.vector(root));
                tops.set(tops.get().at_least(point.vector(root).padded(vector.active, width, f64::NEG_INFINITY)));
            }
        });
        if chain.weighting == Weighting::Given {
            return;
        }
        let (top, totals) = (fold(tops.get(), 1, Value::at_least), self.totals.at(row * lanes));
        if chain.terms.extent() > self.config.block[1] {
            let (factor, columns) = (decay(old, top), self.config.pitch(&chain.columns));
            let scale = |sums: Array<'k>| sums.store(sums.load(lanes) * factor);
            scale(totals);
            self.sums
                .iter()
                .for_each(|sums| k.for_range(0, columns, lanes.into(), |at| scale(sums.at(row * columns + at))));
        }
        let (lowered, total) = (shift(top), k.variable(totals.load(lanes)));
        terms.for_vectors(width, |offset, vector| {
            let weight = small_exp(tiles[0].at(offset).load(vector.count) - lowered);
            tiles[0].at(offset).store(weight);
            total.set(
                total.get() + fold(weight.padded(vector.active, vector.count.max(lanes), 0.0), lanes, |a, b| a + b),
            );
        });
        self.tops.at(row).store(top);
        totals.store(total.get());
    }

    fn finish(&self, rows: Span<'_, 'k>) {
        let (k, chain, lanes) = (self.point.k, self.chain, self.config.lanes);
        let stores =
            |per_row| self.point.nest.stores.iter().filter(move |store| is_per_row(chain, store.value) == per_row);
        k.for_each(rows.count, |row| {
            let mut point = self.point.at(rows.axis, rows.start + row);
            let total = fold(self.totals.at(row * lanes).load(lanes), 1, |a, b| a + b);
            let factor = conclude(&mut point, chain, self.tops.at(row).load(1), total);
            point.store(stores(true));
            Span::whole(k, &chain.columns).for_vectors(lanes, |column, vector| {
                let mut point = point.along(&chain.columns, column, vector);
                for (output, sums) in chain.outputs.iter().zip(&self.sums) {
                    let sums = sums.at(row * self.config.pitch(&chain.columns) + column).load(vector.count);
                    point.define(output.total, factor.map_or(sums, |factor| sums * factor));
                }
                point.store(stores(false));
            });
        });
    }
}
