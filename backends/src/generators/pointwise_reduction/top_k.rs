//! Top-k by repeated selection, which needs no memory beyond the previous winner.
//!
//! Each of the k results takes two passes over the elements that rank below the previous one: a pass for the greatest
//! key, and a pass for the first position that has it.

use super::{RowGenerator, for_nested_loops};
use crate::builder::{ElementType, KernelValue, KernelVariable};
use crate::generators::point::NestPoint;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Affine, ExprKind, LoopRole, Nest};
use tg_ir::op::Reduction;
use tg_ir::types::DType;

struct TopKSearch<'k> {
    /// The expression whose values are ranked.
    operand: ExprId,
    /// The position of an element in its row.
    position: Affine,
    /// The key and the position of the previous result.
    previous_key: KernelVariable<'k>,
    previous_position: KernelVariable<'k>,
}

/// An element of the row, as one pass sees it.
struct TopKCandidate<'k> {
    key: KernelValue<'k>,
    position: KernelValue<'k>,
    /// Whether it ranks below the previous result, and so has not been picked yet.
    is_unpicked: KernelValue<'k>,
}

impl<'k> RowGenerator<'_, 'k> {
    pub(super) fn top_k(&self, row: &NestPoint<'k>) {
        let k = row.k;
        let nest = row.nest;
        let (result, operand) = find_top_k(nest);
        let key_dtype = if row.dtype(operand).size() == 8 { DType::I64 } else { DType::I32 };
        let (least_key, greatest_key) = key_dtype.limits();
        let lanes = row.lanes().count;
        let search = TopKSearch {
            operand,
            position: position_in_row(nest),
            previous_key: k.variable(k.constant(ElementType::for_compute(key_dtype).vector(lanes), greatest_key)),
            previous_position: k.variable(k.constant(ElementType::I32.vector(lanes), -1)),
        };
        for_nested_loops(row, &nest.loops_of(&[LoopRole::Serial]), &mut |mut row| {
            let best_key = self.reduce_candidates(&row, &search, Reduction::Max, key_dtype, |candidate| {
                candidate.is_unpicked.select(candidate.key, least_key)
            });
            let best_position = self.reduce_candidates(&row, &search, Reduction::Min, DType::I32, |candidate| {
                (candidate.is_unpicked & candidate.key.eq(best_key)).select(candidate.position, i32::MAX)
            });
            search.previous_key.set(best_key);
            search.previous_position.set(best_position);
            row.define(result, best_position);
            self.store_once_per_row(row, nest.stores.iter().collect());
        });
    }

    /// One pass over the row, which reduces the `term` of each element.
    fn reduce_candidates(
        &self,
        row: &NestPoint<'k>,
        search: &TopKSearch<'k>,
        reduction: Reduction,
        dtype: DType,
        term: impl Fn(TopKCandidate<'k>) -> KernelValue<'k>,
    ) -> KernelValue<'k> {
        let accumulator = self.new_accumulator(row, reduction, dtype);
        self.for_each_step(row, &[search.operand], &mut |mut point, _| {
            let key = sort_key(point.value(search.operand));
            let position = point.affine_value(&search.position, ElementType::I32);
            let is_less = key.lt(search.previous_key.get());
            let is_later_tie = key.eq(search.previous_key.get()) & position.gt(search.previous_position.get());
            let candidate = TopKCandidate { key, position, is_unpicked: is_less | is_later_tie };
            accumulator.accumulate(term(candidate), point.lanes());
        });
        self.finish_reduction(row, &accumulator, dtype)
    }
}

/// The nest's `TopKIndex` expression, and its operand.
fn find_top_k(nest: &Nest) -> (ExprId, ExprId) {
    for (index, expr) in nest.exprs.iter().enumerate() {
        if let ExprKind::TopKIndex(operand) = expr.kind {
            return (ExprId::new(index), operand);
        }
    }
    unreachable!("a top-k has a ranking")
}

/// The row-major position in the reduced loops.
fn position_in_row(nest: &Nest) -> Affine {
    let mut strides = vec![0; nest.loops.len()];
    let mut stride = 1;
    for index in nest.loops_of(&[LoopRole::Reduced]).into_iter().rev() {
        strides[index] = stride;
        stride *= nest.loops[index].extent as i64;
    }
    Affine { offset: 0, strides }
}

/// An integer that ranks as `value` does, with NaN above all, and the two zeros together.
fn sort_key(value: KernelValue<'_>) -> KernelValue<'_> {
    let (key_type, greatest_key) = match value.ty.element {
        ElementType::F32 => (ElementType::I32, i32::MAX.into()),
        ElementType::F64 => (ElementType::I64, i64::MAX),
        ElementType::Bool => return value.zero_extend(ElementType::I32),
        _ => return value,
    };
    let magnitude = value.abs().bitcast(key_type);
    let signed = magnitude.replace_if(value.lt(0.0), -magnitude);
    signed.replace_if(value.is_nan(), greatest_key)
}
