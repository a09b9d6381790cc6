//! Whether a nest or a configuration that was read from a file can be examined without a panic.

use super::{Address, Affine, CudaSchedule, ExprKind, KernelConfig, LoopRole, Nest, NestKind};
use crate::types::TensorType;

impl Nest {
    /// Its numbers refer to things that exist, its sizes do not overflow, and it has the sums that its form needs.
    pub fn is_well_formed(&self) -> bool {
        let points = self.loops.iter().try_fold(1u64, |points, each| points.checked_mul(each.extent));
        let is_affine = |at: &Affine| {
            at.strides.len() == self.loops.len()
                && at
                    .strides
                    .iter()
                    .zip(&self.loops)
                    .all(|(stride, each)| stride.unsigned_abs().saturating_mul(each.extent) < 1 << 56)
        };
        let is_address = |address: &Address| address.buffer < self.buffers.len() && is_affine(&address.at);
        let is_expr = |(number, expr): (usize, &super::Expr)| {
            expr.kind.operands().iter().all(|operand| operand.index() < number)
                && match &expr.kind {
                    ExprKind::Index(at) => is_affine(at),
                    ExprKind::Load(address) => is_address(address),
                    ExprKind::Map(_, operands) => !operands.is_empty(),
                    _ => true,
                }
        };
        points.is_some_and(|points| points > 0)
            && self.loops.is_sorted_by_key(|each| each.role)
            && (1..=u16::MAX.into()).contains(&self.copies)
            && self.buffers.iter().all(|buffer| buffer.elements <= TensorType::MAX_ELEMENTS)
            && self.exprs.iter().enumerate().all(is_expr)
            && self.stores.iter().all(|store| is_address(&store.address))
            && self.stored().iter().all(|expr| expr.index() < self.exprs.len())
            && match self.kind() {
                NestKind::Attention => self.attention().is_some(),
                NestKind::Matmul => {
                    self.matmul(false).is_some()
                        && self.attention().is_none()
                        && !self.loops_of(&[LoopRole::Reduced]).is_empty()
                }
                _ => self.matmul(false).is_none() && self.attention().is_none(),
            }
    }
}

impl KernelConfig {
    /// Whether it can be displayed. Nothing else is done with the configuration of a kernel that has its code.
    pub fn is_well_formed(&self) -> bool {
        match self {
            Self::Cuda { schedule: CudaSchedule::MultistageGemm(own), .. } => [2, 4].contains(&own.element_bytes),
            Self::Cuda { schedule: CudaSchedule::FlashAttention(own), .. } => own.warps.max(own.bands) <= 32,
            _ => true,
        }
    }
}
