//! Turns a band's scores into weights, in the registers where they lie.

use super::Block;
use crate::builder::{Element, Special, Value, Variable};
use crate::generators::chain::{shift, weights};
use crate::generators::fragments::Band;
use crate::generators::point::{Lanes, Point};
use crate::generators::span::is_inside;
use crate::maths::{rough_exp, small_exp};
use std::f64::consts::LOG2_E;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Cores, ExprKind, FusedLoop, Weighting};
use tg_ir::op::Elementwise;

/// What a thread has of a band: parts of two rows.
pub struct Rows<'k> {
    pub own: [Value<'k>; 2],
    points: [Point<'k>; 2],
    /// One for each output.
    pub sums: Vec<Band<'k>>,
    /// The greatest score of each row so far, and the lane's own part of its total.
    pub tops: Variable<'k>,
    pub totals: Variable<'k>,
}

/// The value that the lane whose number differs in the bits of `distance` has.
pub fn exchanged(value: Value<'_>, distance: u32) -> Value<'_> {
    let exchange = |word| value.k.special(Special::Exchange(distance), &[word], Element::I32.lanes(1));
    if distance == 0 { value } else { value.reinterpret(Element::I32).map_lanes(exchange).reinterpret(Element::F32) }
}

/// Joins what the four lanes of a row have.
pub fn joined<'k>(own: Value<'k>, step: impl Fn(Value<'k>, Value<'k>) -> Value<'k>) -> Value<'k> {
    [1, 2].into_iter().fold(own, |total, distance| step(total, exchanged(total, distance)))
}

/// The nearest position on the axis.
fn clamped<'k>(axis: &FusedLoop, position: Value<'k>, size: u32) -> Value<'k> {
    is_inside(axis, position, size).map_or(position, |inside| inside.select(position, axis.extent() - 1))
}

impl<'k> Block<'_, 'k> {
    /// The band that starts at a row.
    pub(super) fn rows(&self, first: Value<'k>) -> Rows<'k> {
        let (k, chain, own) = (self.k, self.chain, [0, 8].map(|half| first + self.lane / 4 + half));
        let point =
            |row| self.point.at(&chain.rows, clamped(&chain.rows, row, self.config.rows())).hoisting(&weights(chain));
        let [tops, totals] =
            [f64::NEG_INFINITY, 0.0].map(|initial| k.variable(k.constant(Element::F32.lanes(2), initial)));
        let sums = chain.outputs.iter().map(|_| Band::zeros(k, self.config.columns)).collect();
        Rows { own, points: own.map(point), sums, tops, totals }
    }

    fn kind(&self, expr: ExprId) -> &ExprKind {
        &self.point.nest.exprs[expr.index()].kind
    }

    /// A product of an expression and a modest positive constant, taken apart.
    fn factored(&self, expr: ExprId) -> Option<(ExprId, f64)> {
        let ExprKind::Map(Elementwise::Mul, of) = self.kind(expr) else { return None };
        let ExprKind::Constant(scale) = self.kind(of[1]) else { return None };
        (1e-6..=1.0).contains(&scale.as_f64()).then_some((of[0], scale.as_f64()))
    }

    /// The `Score` and its scale, if that is all that happens to a score that is seen.
    fn only_scaled(&self, scores: ExprId) -> Option<(ExprId, f64)> {
        match self.kind(scores) {
            ExprKind::Map(Elementwise::Select, of) if matches!(self.kind(of[0]), ExprKind::IsVisible(..)) => {
                self.only_scaled(of[1])
            }
            _ => self.factored(scores).filter(|own| matches!(self.kind(own.0), ExprKind::Score(..))),
        }
    }

    /// Given weights without a last constant factor, which is applied once to the sums instead.
    pub(super) fn unscaled(&self, weights: ExprId) -> (ExprId, Option<f64>) {
        let factored = self.factored(weights).filter(|_| self.chain.weighting == Weighting::Given);
        factored.map_or((weights, None), |(rest, scale)| (rest, Some(scale)))
    }

    /// The exponential of weights that are about to be rounded to 16 bits.
    fn rough_weight(&self, point: &mut Point<'k>, power: ExprId, is_whole: bool) -> Value<'k> {
        if let ExprKind::Map(Elementwise::Sub, of) = self.kind(power)
            && let Some((score, scale)) = self.only_scaled(of[0]).filter(|_| is_whole)
        {
            return point.value(score).fma(scale * LOG2_E, point.value(of[1]) * -LOG2_E).rough_exp2();
        }
        rough_exp(point.value(power))
    }

    /// The fragments of each weight, from those of each score for the terms from `first` on. Unless they are `whole`, some
    /// may be unseen, or past the end.
    pub(super) fn weigh(
        &self,
        rows: &Rows<'k>,
        first: Value<'k>,
        mut scores: Vec<Vec<Value<'k>>>,
        is_whole: bool,
    ) -> Vec<Vec<Value<'k>>> {
        let (chain, size) = (self.chain, self.config.terms);
        let roots: Vec<ExprId> = weights(chain).into_iter().map(|own| self.unscaled(own).0).collect();
        let (is_given, is_rough) = (chain.weighting == Weighting::Given, self.config.cores != Cores::Simt);
        if let Some((_, scale)) = self.only_scaled(roots[0]).filter(|_| is_whole && is_rough && !is_given) {
            self.soften(rows, &mut scores[0], Some(scale));
            return scores;
        }
        // A lane has pairs of neighbouring terms, and can load what belongs to both at once.
        let (mut all, lanes) = (vec![vec![]; roots.len()], if is_whole && is_given { 2 } else { 1 });
        for fragment in 0..size / 8 {
            let evaluate = |element: u32| {
                let term = first + self.lane % 4 * 2 + (fragment * 8 + element % 2);
                let inside = is_inside(&chain.terms, term, size).filter(|_| !is_whole);
                let term = if is_whole { term } else { clamped(&chain.terms, term, size) };
                let mut point = rows.points[element as usize / 2].along(&chain.terms, term, Lanes::of(lanes));
                chain
                    .scores
                    .iter()
                    .zip(&scores)
                    .for_each(|(own, all)| point.define(own[0], all[fragment as usize].pick(element..element + lanes)));
                for expr in point.missing(&roots) {
                    match &point.nest.exprs[expr.index()].kind {
                        ExprKind::IsVisible(..) if is_whole => {
                            point.define(expr, self.k.constant(Element::Bool.lanes(1), 1))
                        }

                        ExprKind::Map(Elementwise::Exp, of) if is_rough => {
                            let power = self.rough_weight(&mut point, of[0], is_whole);
                            point.define(expr, power);
                        }
                        _ => {}
                    }
                }
                let nothing = if is_given { 0.0 } else { f64::NEG_INFINITY };
                let weights = roots.iter().map(|&root| point.value(root));
                weights.map(|weight| inside.map_or(weight, |inside| inside.select(weight, nothing))).collect::<Vec<_>>()
            };
            let parts: Vec<Vec<Value>> = (0..4).step_by(lanes as usize).map(evaluate).collect();
            for (root, all) in all.iter_mut().enumerate() {
                all.push(Value::join(&parts.iter().map(|own| own[root]).collect::<Vec<_>>()));
            }
        }
        if !is_given {
            self.soften(rows, &mut all[0], None);
        }
        all
    }

    /// Turns scores into exponentials, and brings the earlier totals and sums to their scale. If the scores are yet to be
    /// scaled, that costs no instruction of its own.
    fn soften(&self, Rows { sums, tops, totals, .. }: &Rows<'k>, scores: &mut [Value<'k>], scale: Option<f64>) {
        let exp = if self.config.cores == Cores::Simt { small_exp } else { rough_exp };
        let by_row = |fragment: &Value<'k>| [fragment.pick([0, 2]), fragment.pick([1, 3])];
        let own = scores.iter().flat_map(by_row).reduce(Value::greater_number).expect("a tile has scores");
        let top = tops.get().greater_number(joined(own, Value::greater_number) * scale.unwrap_or(1.0));
        let (factor, lowered) = (exp(tops.get() - shift(top)), shift(top).pick([0, 0, 1, 1]));
        for score in scores.iter_mut() {
            *score = match scale {
                Some(scale) => score.fma(scale * LOG2_E, lowered * -LOG2_E).rough_exp2(),
                None => exp(*score - lowered),
            };
        }
        tops.set(top);
        totals.set(scores.iter().flat_map(by_row).fold(totals.get() * factor, |total, term| total + term));
        sums.iter().flat_map(|band| &band.0).for_each(|sum| sum.set(sum.get() * factor.pick([0, 0, 1, 1])));
    }
}
