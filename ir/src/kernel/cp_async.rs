//! Which operands a GPU can bring into shared memory by `cp.async`, without passing them through registers.

use super::{Address, CP_ASYNC_BYTES, ExprKind, FusedLoop, MatmulLoops, Nest};
use crate::ids::ExprId;

impl Nest {
    /// The address of `operand`, if that is a bare load whose chunks of [`CP_ASYNC_BYTES`] `along` an axis are
    /// contiguous, aligned, and each masked as a whole.
    pub fn cp_async_address(&self, operand: ExprId, along: &FusedLoop) -> Option<&Address> {
        let ExprKind::Load(address) = &self.exprs[operand.index()].kind else {
            return None;
        };
        let innermost = along.loops().last()?;
        let is_contiguous = address.at.strides[innermost] == 1;
        let is_masked_by_chunk = address.mask.is_none_or(|mask| !self.dependence()[mask.index()][innermost]);
        (is_contiguous
            && self.looks_up_by_batch(address)
            && is_masked_by_chunk
            && self.has_aligned_chunks(address, innermost))
        .then_some(address)
    }

    /// Whether every run of the loop `innermost` starts at a chunk's boundary, and is whole chunks long.
    fn has_aligned_chunks(&self, address: &Address, innermost: usize) -> bool {
        let buffer = self.buffers[address.buffer];
        let chunk = u64::from(CP_ASYNC_BYTES) / buffer.dtype.size();
        for (number, stride) in address.at.strides.iter().enumerate() {
            let moves_start = number != innermost && self.loops[number].extent > 1;
            if moves_start && !stride.unsigned_abs().is_multiple_of(chunk) {
                return false;
            }
        }
        buffer.alignment >= CP_ASYNC_BYTES.into()
            && address.lookup.is_none_or(|(_, stride)| stride.unsigned_abs().is_multiple_of(chunk))
            && address.at.offset.unsigned_abs().is_multiple_of(chunk)
            && self.loops[innermost].extent.is_multiple_of(chunk)
    }

    /// If `cp.async` can load a matmul's operand, whether that is along the depth or along its side.
    pub fn cp_async_along_depth(&self, matmul: &MatmulLoops, operand: usize) -> Option<bool> {
        let side = &matmul.sides[operand];
        if self.cp_async_address(side.operand, &matmul.depth).is_some() {
            Some(true)
        } else if self.cp_async_address(side.operand, &side.axis).is_some() {
            Some(false)
        } else {
            None
        }
    }
}
