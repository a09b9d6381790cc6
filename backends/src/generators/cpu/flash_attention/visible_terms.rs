//! Finds the terms that a tile of rows can see, so that the panels which a causal mask, an explicit mask or a very
//! negative bias hides at either end are skipped.

use super::AttentionTask;
use crate::builder::{ElementType, KernelBuilder, KernelValue, KernelVariable};
use crate::generators::attention::visibility::TileVisibility;
use crate::generators::loop_range::LoopRange;
use crate::generators::point::NestPoint;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{ExprKind, Weighting};

/// A logit that is masked to this or less has no weight beside one that is not.
const MASKED_LOGIT: f64 = -1e30;

/// A half-open interval of terms.
#[derive(Clone, Copy)]
pub struct TermInterval<'k> {
    pub start: KernelVariable<'k>,
    pub end: KernelVariable<'k>,
}

#[derive(Clone, Copy)]
enum IntervalEdge {
    Start,
    End,
}

impl<'k> TermInterval<'k> {
    pub fn new(k: &'k KernelBuilder, start: u64, end: u64) -> Self {
        Self { start: k.variable(k.index(start)), end: k.variable(k.index(end)) }
    }
}

impl<'a, 'k> AttentionTask<'a, 'k> {
    /// The terms that count for any of `rows`, in whole panels. So the interval may end past the last term.
    pub(super) fn visible_terms(&self, rows: LoopRange<'_, 'k>) -> TermInterval<'k> {
        let padded_terms = self.attention.reduced.extent().next_multiple_of(self.blocking.tile_terms);
        let interval = TermInterval::new(self.k, 0, padded_terms);
        if let Some(any_visible) = TileVisibility::any_visible(&self.point, self.attention, rows) {
            for edge in [IntervalEdge::Start, IntervalEdge::End] {
                self.trim_hidden_panels(interval, edge, |panel| !any_visible.holds_for(&self.point, panel));
            }
        }
        if let Some(logits) = self.maskable_logits() {
            self.trim_masked_panels(interval, rows, logits);
        }
        interval
    }

    /// Moves one edge of the interval inwards for as long as the panel there is hidden.
    fn trim_hidden_panels(
        &self,
        interval: TermInterval<'k>,
        edge: IntervalEdge,
        is_hidden: impl Fn(LoopRange<'a, 'k>) -> KernelValue<'k>,
    ) {
        let k = self.k;
        let width = self.blocking.tile_terms;
        let (position, step) = match edge {
            IntervalEdge::Start => (interval.start, width as i64),
            IntervalEdge::End => (interval.end, -(width as i64)),
        };
        k.while_loop(
            || {
                k.short_circuit_and(interval.start.get().lt(interval.end.get()), || {
                    // The last panel starts one step before the end.
                    let panel_start = position.get() + step.min(0);
                    is_hidden(LoopRange::tile(&self.attention.reduced, panel_start, width))
                })
            },
            || position.set(position.get() + step),
        );
    }

    /// Moves the end of the interval back over the panels that the mask hides from all of `rows`.
    fn trim_masked_panels(&self, interval: TermInterval<'k>, rows: LoopRange<'_, 'k>, logits: ExprId) {
        let TermInterval { start, end } = interval;
        let causal_end = end.get();
        let furthest_end = self.k.variable(start.get());
        self.k.for_each(rows.count, |row| {
            let row_point = self.point.at(rows.axis, rows.start + row).hoist_invariants(&[logits]);
            self.trim_hidden_panels(interval, IntervalEdge::End, |panel| self.is_masked(&row_point, logits, panel));
            // If all of a row is masked, its least masked logits share the weight, so none of it can be skipped.
            let furthest_so_far = furthest_end.get();
            let row_end = end.get().replace_if(end.get().eq(start.get()), causal_end);
            furthest_end.set(furthest_so_far.at_least(row_end));
            end.set(causal_end);
        });
        end.set(furthest_end.get());
    }

    /// The logits of a softmax, if something besides the scores and the causal mask varies along the terms.
    fn maskable_logits(&self) -> Option<ExprId> {
        let Weighting::Softmax { scores: logits, .. } = self.attention.weighting else {
            return None;
        };
        let point = &self.point;
        let is_excluded = |expr| matches!(point.kind(expr), ExprKind::Score(..) | ExprKind::IsVisible(..));
        for expr in point.nest.needed(&[logits], is_excluded) {
            let is_input = matches!(point.kind(expr), ExprKind::Load(_) | ExprKind::Index(_));
            if is_input && self.attention.reduced.loops().any(|index| point.context.depends_on_loop(expr, index)) {
                return Some(logits);
            }
        }
        None
    }

    /// Whether the mask hides all of `terms` from one row. It evaluates the logits as if the scores were zero.
    fn is_masked(&self, row_point: &NestPoint<'k>, logits: ExprId, terms: LoopRange<'_, 'k>) -> KernelValue<'k> {
        let k = self.k;
        let all_masked = k.variable(k.boolean(true));
        terms.for_each_vector(self.blocking.tile_terms as u32, |offset, lanes| {
            let mut point = row_point.vector_at(terms.axis, terms.start + offset, lanes);
            point.define(self.score_matmuls[0].result, k.constant(ElementType::F32.scalar(), 0.0));
            let is_masked = point.vector_value(logits).padded(lanes.active, lanes.count, MASKED_LOGIT).le(MASKED_LOGIT);
            let masked_so_far = all_masked.get();
            let any_unmasked = (!is_masked).any();
            all_masked.set(masked_so_far & !any_unmasked);
        });
        all_masked.get()
    }
}
