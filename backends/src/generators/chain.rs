//! What attention's schedules share: which tiles to skip, and the softmax that is taken a tile at a time, after Milakov
//! and Gimelshein.

use super::point::Point;
use super::span::Span;
use crate::builder::{Element, Value};
use crate::maths::{exp, log};
use tg_ir::ids::ExprId;
use tg_ir::kernel::{AttentionLoops, Weighting};

/// The least or the greatest value of an i32 over a span.
fn extreme<'k>(point: &Point<'k>, expr: ExprId, span: Span<'_, 'k>, greatest: bool) -> Value<'k> {
    let (k, at) = (point.k, |offset: Value<'k>| point.at(span.axis, span.start + offset).value(expr));
    if point.nest.rises_along(expr, span.axis, span.size) {
        return at(if greatest { span.count - 1 } else { k.index(0) });
    }
    let found = k.variable(k.constant(Element::I32.lanes(1), if greatest { i32::MIN } else { i32::MAX }));
    k.for_each(span.count, |offset| {
        found.set(if greatest { found.get().at_least(at(offset)) } else { found.get().at_most(at(offset)) });
    });
    found.get()
}

/// How far some rows see, or from how far they are seen.
#[derive(Clone, Copy)]
pub struct Horizon<'k>(Option<Value<'k>>);

impl<'k> Horizon<'k> {
    pub fn of(point: &Point<'k>, chain: &AttentionLoops, rows: Span<'_, 'k>) -> Self {
        let own = 1 - chain.seen_term;
        Self(chain.seen.map(|seen| extreme(point, seen[own], rows, own == 1)))
    }

    /// How far all of some rows see, or from how far they are all seen.
    pub fn nearest(point: &Point<'k>, chain: &AttentionLoops, rows: Span<'_, 'k>) -> Self {
        let own = 1 - chain.seen_term;
        Self(chain.seen.map(|seen| extreme(point, seen[own], rows, own == 0)))
    }

    /// Of a nearest horizon: whether all of `terms` count for all of the rows, unless they always do.
    pub fn covers(self, point: &Point<'k>, chain: &AttentionLoops, terms: Span<'_, 'k>) -> Option<Value<'k>> {
        self.compare(point, chain, terms, chain.seen_term == 0)
    }

    /// Whether any of `terms` counts for any of the rows, unless they all do.
    pub fn reaches(self, point: &Point<'k>, chain: &AttentionLoops, terms: Span<'_, 'k>) -> Option<Value<'k>> {
        self.compare(point, chain, terms, chain.seen_term == 1)
    }

    /// Whether the least or the greatest of `terms` is on the right side.
    fn compare(
        self,
        point: &Point<'k>,
        chain: &AttentionLoops,
        terms: Span<'_, 'k>,
        greatest: bool,
    ) -> Option<Value<'k>> {
        let (rows, is_greater) = (self.0?, chain.seen_term == 1);
        let terms = extreme(point, chain.seen?[chain.seen_term], terms, greatest);
        Some(if is_greater { rows.le(terms) } else { terms.le(rows) })
    }
}

/// What scores are lowered by before their exponentials are taken, given the greatest so far. A NaN score is never the
/// greatest, but makes the total NaN.
pub fn shift(top: Value<'_>) -> Value<'_> {
    top.unless(top.eq(f64::NEG_INFINITY), 0.0)
}

/// What earlier sums are multiplied by when the greatest score rises from `old` to `new`.
pub fn decay<'k>(old: Value<'k>, new: Value<'k>) -> Value<'k> {
    exp(old - shift(new))
}

/// Defines a row's log total, if it is wanted, and gives what the row's sums are to be multiplied by, if anything.
pub fn conclude<'k>(
    point: &mut Point<'k>,
    chain: &AttentionLoops,
    top: Value<'k>,
    total: Value<'k>,
) -> Option<Value<'k>> {
    let Weighting::Softmax { is_guarded, log_total, .. } = chain.weighting else { return None };
    log_total.into_iter().for_each(|expr| point.define(expr, shift(top) + log(total)));
    Some(total.like(1.0) / if is_guarded { total.unless(total.eq(0.0), 1.0) } else { total })
}

/// The expressions that are evaluated for every score.
pub fn weights(chain: &AttentionLoops) -> Vec<ExprId> {
    match chain.weighting {
        Weighting::Softmax { scores, .. } => vec![scores],
        Weighting::Given => chain.outputs.iter().map(|output| output.weights).collect(),
    }
}

/// Whether a store is of a log total, which a row has one of.
pub fn is_per_row(chain: &AttentionLoops, value: ExprId) -> bool {
    matches!(chain.weighting, Weighting::Softmax { log_total: Some(own), .. } if own == value)
}
