//! A reduction under way, with a partial result in each lane.

use crate::builder::{ElementType, KernelBuilder, KernelValue, KernelVariable};
use crate::generators::point::VectorLanes;
use crate::maths;
use tg_ir::op::Reduction;
use tg_ir::types::DType;

pub struct ReductionAccumulator<'k> {
    reduction: Reduction,
    /// The type of the arithmetic, which may be wider than that of the terms.
    dtype: DType,
    partials: KernelVariable<'k>,
}

impl<'k> ReductionAccumulator<'k> {
    pub fn new(k: &'k KernelBuilder, reduction: Reduction, dtype: DType, lanes: u32) -> Self {
        let identity = k.constant(ElementType::for_compute(dtype).vector(lanes), reduction.identity(dtype));
        Self { reduction, dtype, partials: k.variable(identity) }
    }

    pub fn partials(&self) -> KernelValue<'k> {
        self.partials.get()
    }

    pub fn combine(&self, a: KernelValue<'k>, b: KernelValue<'k>) -> KernelValue<'k> {
        if self.reduction == Reduction::Max && self.dtype == DType::F32 && a.k.is_ampere_or_later {
            return a.maximum(b);
        }
        maths::apply(self.reduction.combiner(), &[a, b], self.dtype, self.dtype)
    }

    pub fn accumulate(&self, term: KernelValue<'k>, lanes: VectorLanes) {
        let partials = self.partials.get();
        let term = self.pad_with_identity(term, lanes);
        self.partials.set(self.combine(partials, term));
    }

    pub fn accumulate_product(&self, a: KernelValue<'k>, b: KernelValue<'k>, lanes: VectorLanes) {
        let a = self.pad_with_identity(a, lanes);
        let b = self.pad_with_identity(b, lanes);
        self.partials.set(a.fma(b, self.partials.get()));
    }

    /// The active lanes of `term` in the accumulator's type, with the reduction's identity in the other lanes.
    fn pad_with_identity(&self, term: KernelValue<'k>, lanes: VectorLanes) -> KernelValue<'k> {
        let ty = self.partials.ty;
        let term =
            if term.ty.element == ElementType::Bool { term.zero_extend(ty.element) } else { term.to(ty.element) };
        term.splat(lanes.count).padded(lanes.active, ty.lanes, self.reduction.identity(self.dtype))
    }
}
