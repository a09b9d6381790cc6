//! Decides for a whole tile of scores whether a causal mask hides all of it, or none of it.
//!
//! The mask is `key position <= query position`. Some of a tile is visible if that holds for its least key and its
//! greatest query, and all of it is if that holds for its greatest key and its least query.

use crate::builder::{ElementType, KernelValue};
use crate::generators::loop_range::LoopRange;
use crate::generators::point::NestPoint;
use tg_ir::ids::ExprId;
use tg_ir::kernel::AttentionLoops;

/// Whether the terms are on the lesser side of the mask's comparison, as keys are. Without a mask they count as such.
pub fn terms_are_keys(attention: &AttentionLoops) -> bool {
    attention.reduced_position == 0
}

#[derive(Clone, Copy)]
enum Extremum {
    Min,
    Max,
}

/// A test of tiles of terms against one range of rows, whose side of the comparison is computed once.
#[derive(Clone, Copy)]
pub struct CausalTileTest<'k> {
    row_bound: KernelValue<'k>,
    term_position: ExprId,
    term_extremum: Extremum,
    terms_are_keys: bool,
}

impl<'k> CausalTileTest<'k> {
    /// Tests whether any of the terms is visible to any of `rows`. It is `None` if there is no causal mask.
    pub fn any_visible(point: &NestPoint<'k>, attention: &AttentionLoops, rows: LoopRange<'_, 'k>) -> Option<Self> {
        Self::new(point, attention, rows, Extremum::Min, Extremum::Max)
    }

    /// Tests whether all of the terms are visible to all of `rows`. It is `None` if there is no causal mask.
    pub fn all_visible(point: &NestPoint<'k>, attention: &AttentionLoops, rows: LoopRange<'_, 'k>) -> Option<Self> {
        Self::new(point, attention, rows, Extremum::Max, Extremum::Min)
    }

    fn new(
        point: &NestPoint<'k>,
        attention: &AttentionLoops,
        rows: LoopRange<'_, 'k>,
        key_extremum: Extremum,
        query_extremum: Extremum,
    ) -> Option<Self> {
        let [key_position, query_position] = attention.causal_positions?;
        Some(if terms_are_keys(attention) {
            let row_bound = extremum_over(point, query_position, rows, query_extremum);
            Self { row_bound, term_position: key_position, term_extremum: key_extremum, terms_are_keys: true }
        } else {
            let row_bound = extremum_over(point, key_position, rows, key_extremum);
            Self { row_bound, term_position: query_position, term_extremum: query_extremum, terms_are_keys: false }
        })
    }

    pub fn holds_for(self, point: &NestPoint<'k>, terms: LoopRange<'_, 'k>) -> KernelValue<'k> {
        let term_bound = extremum_over(point, self.term_position, terms, self.term_extremum);
        if self.terms_are_keys { term_bound.le(self.row_bound) } else { self.row_bound.le(term_bound) }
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
