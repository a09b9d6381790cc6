//! Whether a nest or a configuration that was read from a file can be examined without a panic.

use super::hardware::{F32_BYTES, HALF_BYTES};
use super::{Address, Affine, CudaSchedule, ExprKind, KernelConfig, LoopRole, Nest, NestKind};
use crate::types::TensorType;

/// How far one loop may move an address. It leaves room in an i64 for the sum over all loops.
const MAX_LOOP_SPAN: u64 = 1 << 56;

/// Copies go along the z axis of a CUDA grid, which has no more room than this.
const MAX_COPIES: u32 = u16::MAX as u32;

/// A bound on the warps of a block and on the bands of a warp, which keeps their product small.
const MAX_WARPS_OR_BANDS: u32 = 32;

impl Nest {
    /// Its numbers refer to things that exist, its sizes do not overflow, and it has the matmuls that its kind needs.
    pub fn is_well_formed(&self) -> bool {
        let points = self.loops.iter().try_fold(1u64, |points, level| points.checked_mul(level.extent));
        points.is_some_and(|points| points > 0)
            && self.loops.is_sorted_by_key(|level| level.role)
            && (1..=MAX_COPIES).contains(&self.copies)
            && self.buffers.iter().all(|buffer| buffer.elements <= TensorType::MAX_ELEMENTS)
            && (0..self.exprs.len()).all(|number| self.is_valid_expr(number))
            && self.stores.iter().all(|store| self.is_valid_address(&store.address))
            && self.stored_exprs().iter().all(|expr| expr.index() < self.exprs.len())
            // This comes last, because it indexes by all the numbers that are checked above.
            && self.has_matmuls_of_its_kind()
    }

    fn is_valid_expr(&self, number: usize) -> bool {
        let kind = &self.exprs[number].kind;
        if kind.operands().iter().any(|operand| operand.index() >= number) {
            return false;
        }
        match kind {
            ExprKind::Index(at) => self.is_valid_affine(at),
            ExprKind::Load(address) => self.is_valid_address(address),
            ExprKind::Map(_, operands) => !operands.is_empty(),
            _ => true,
        }
    }

    fn is_valid_address(&self, address: &Address) -> bool {
        address.buffer < self.buffers.len() && self.is_valid_affine(&address.at)
    }

    fn is_valid_affine(&self, at: &Affine) -> bool {
        let mut strides = at.strides.iter().zip(&self.loops);
        at.strides.len() == self.loops.len()
            && strides.all(|(stride, level)| stride.unsigned_abs().saturating_mul(level.extent) < MAX_LOOP_SPAN)
    }

    fn has_matmuls_of_its_kind(&self) -> bool {
        match self.kind() {
            NestKind::Attention => self.attention().is_some(),
            NestKind::Matmul => {
                self.matmul(false).is_some() && self.attention().is_none() && self.has_loop(LoopRole::Reduced)
            }
            _ => self.matmul(false).is_none() && self.attention().is_none(),
        }
    }
}

impl KernelConfig {
    /// Whether it can be displayed. Nothing else is done with the configuration of a kernel that has its code.
    pub fn is_well_formed(&self) -> bool {
        let Self::Cuda { schedule, .. } = self else { return true };
        match schedule {
            CudaSchedule::MultistageGemm(gemm) => [HALF_BYTES, F32_BYTES].contains(&gemm.element_bytes),
            CudaSchedule::FlashAttention(flash) => flash.warps.max(flash.bands) <= MAX_WARPS_OR_BANDS,
            _ => true,
        }
    }
}
