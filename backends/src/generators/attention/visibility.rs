//! Decides for a whole tile of scores whether causality, a window or segments hide all of it, or none of it.
//!
//! Each is made of tests like `key position <= query position`. Such a test can hold somewhere in a tile if it does for
//! the least of its left side and the greatest of its right, and holds everywhere if it does the other way round.

use crate::builder::{ElementType, KernelValue, all_of};
use crate::generators::loop_range::LoopRange;
use crate::generators::point::NestPoint;
use tg_ir::ids::ExprId;
use tg_ir::kernel::AttentionLoops;

/// Whether the terms are on the lesser side of the causal test, as keys are. Without one they count as such.
pub fn terms_are_keys(attention: &AttentionLoops) -> bool {
    attention.visibility.first().is_none_or(|test| test.is_lesser_reduced)
}

#[derive(Clone, Copy)]
enum Extremum {
    Min,
    Max,
}

/// A test of tiles of terms against one range of rows, whose sides of the comparisons are computed once.
pub struct TileVisibility<'k> {
    comparisons: Vec<TileComparison<'k>>,
}

struct TileComparison<'k> {
    row_bound: KernelValue<'k>,
    of_terms: ExprId,
    term_extremum: Extremum,
    are_terms_lesser: bool,
}

impl<'k> TileVisibility<'k> {
    /// Tests whether any of the terms may be visible to any of `rows`. It is `None` if all always are.
    pub fn any_visible(point: &NestPoint<'k>, attention: &AttentionLoops, rows: LoopRange<'_, 'k>) -> Option<Self> {
        Self::new(point, attention, rows, Extremum::Min, Extremum::Max)
    }

    /// Tests whether all of the terms are visible to all of `rows`. It is `None` if all always are.
    pub fn all_visible(point: &NestPoint<'k>, attention: &AttentionLoops, rows: LoopRange<'_, 'k>) -> Option<Self> {
        Self::new(point, attention, rows, Extremum::Max, Extremum::Min)
    }

    fn new(
        point: &NestPoint<'k>,
        attention: &AttentionLoops,
        rows: LoopRange<'_, 'k>,
        of_lesser: Extremum,
        of_greater: Extremum,
    ) -> Option<Self> {
        let mut comparisons = Vec::new();
        for test in &attention.visibility {
            comparisons.push(if test.is_lesser_reduced {
                let row_bound = extremum_over(point, test.greater, rows, of_greater);
                TileComparison { row_bound, of_terms: test.lesser, term_extremum: of_lesser, are_terms_lesser: true }
            } else {
                let row_bound = extremum_over(point, test.lesser, rows, of_lesser);
                TileComparison { row_bound, of_terms: test.greater, term_extremum: of_greater, are_terms_lesser: false }
            });
        }
        (!comparisons.is_empty()).then_some(Self { comparisons })
    }

    pub fn holds_for(&self, point: &NestPoint<'k>, terms: LoopRange<'_, 'k>) -> KernelValue<'k> {
        let outcomes = self.comparisons.iter().map(|comparison| {
            let term_bound = extremum_over(point, comparison.of_terms, terms, comparison.term_extremum);
            let row_bound = comparison.row_bound;
            if comparison.are_terms_lesser { term_bound.le(row_bound) } else { row_bound.le(term_bound) }
        });
        all_of(outcomes).expect("there is a comparison")
    }
}

/// The least or the greatest value of an i32 expression over a range.
fn extremum_over<'k>(
    point: &NestPoint<'k>,
    expr: ExprId,
    range: LoopRange<'_, 'k>,
    extremum: Extremum,
) -> KernelValue<'k> {
    let k = point.k;
    let value_at = |offset: KernelValue<'k>| point.at(range.axis, range.start + offset).value(expr);
    let is_monotonic = point.nest.is_monotonic_along(expr, range.axis, range.max_count);
    if is_monotonic {
        return match extremum {
            Extremum::Min => value_at(k.index(0)),
            Extremum::Max => value_at(range.count - 1),
        };
    }
    let identity = match extremum {
        Extremum::Min => i32::MAX,
        Extremum::Max => i32::MIN,
    };
    let best = k.variable(k.constant(ElementType::I32.scalar(), identity));
    k.for_each(range.count, |offset| match extremum {
        Extremum::Min => best.set(best.get().at_most(value_at(offset))),
        Extremum::Max => best.set(best.get().at_least(value_at(offset))),
    });
    best.get()
}
