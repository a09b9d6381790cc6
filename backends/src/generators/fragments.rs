//! The sums of a warp on tensor cores. A **fragment** is 16×8 of them, of which each thread has four:
//!
//! ```text
//!                    column 2·(lane % 4)    the next column
//! row lane / 4       element 0              element 1
//! 8 rows on          element 2              element 3
//! ```
//!
//! So a row belongs to four neighbouring lanes, and two fragments are, as they lie, the first operand of another product.
//! A **band** is a row of fragments.

use crate::builder::{Array, Builder, Element, Groups, Special, Value, Variable};
use tg_ir::kernel::WARP_SIZE;
use tg_ir::types::DType;

pub struct Band<'k>(pub Vec<Variable<'k>>);

/// The element that tensor cores multiply for operands of `dtype`. F32 stands for tf32.
pub fn multiplied(dtype: DType) -> Element {
    match dtype {
        DType::F16 => Element::F16,
        DType::Bf16 => Element::Bf16,
        _ => Element::F32,
    }
}

impl<'k> Band<'k> {
    pub fn zeros(k: &'k Builder, columns: u32) -> Self {
        Self((0..columns / 8).map(|_| k.variable(k.constant(Element::F32.lanes(4), 0.0))).collect())
    }

    pub fn values(&self) -> Vec<Value<'k>> {
        self.0.iter().map(|sum| sum.get()).collect()
    }

    /// Adds the product of two squares to the 16 columns of this `number`.
    pub fn add_squares(&self, element: Element, left: Value<'k>, right: Value<'k>, number: usize) {
        for (half, sum) in (0..).zip(&self.0[2 * number..][..2]) {
            let operands = [left, right.pick([2 * half, 2 * half + 1]), sum.get()];
            sum.set(left.k.special(Special::MultiplyMatrices(element), &operands, sum.ty));
        }
    }

    /// Has the warp's group multiply pairs of operands into its bands.
    pub fn add_in_groups(&self, groups: Groups, pairs: &[[Value<'k>; 2]]) {
        let sums = Value::join(&self.values());
        let sums =
            sums.k.special(Special::MultiplyInGroups(groups), &[&[sums], pairs.as_flattened()].concat(), sums.ty);
        (0u32..).zip(&self.0).for_each(|(number, sum)| sum.set(sums.pick(4 * number..4 * number + 4)));
    }

    /// Stores the band in a matrix whose rows are `pitch` apart.
    pub fn store(&self, matrix: Array<'k>, pitch: u32) {
        let lane = matrix.pointer().k.thread() % WARP_SIZE;
        let start = matrix.at(lane / 4 * pitch + lane % 4 * 2);
        for (number, sum) in (0u32..).zip(&self.0) {
            (0..2).for_each(|half| {
                start.at(half * 8 * pitch + number * 8).store(sum.get().pick([2 * half, 2 * half + 1]))
            });
        }
    }
}
