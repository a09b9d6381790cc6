//! How the operands of a CPU's GEMM reach its microkernel, packed into scratch or read in place, and at what cost.

use super::{CpuSelector, F32_BYTES};
use crate::select::LHS;
use crate::select::access::AccessAnalysis;
use tg_ir::kernel::{MatmulLoops, Nest, OperandPacking};
use tg_ir::types::DType;

/// The instructions per vector that transposing a square of vectors takes.
const TRANSPOSE_COST: f64 = 3.0;

/// What a core waits for the outer caches.
const CACHE_CYCLES_PER_BYTE: f64 = 0.08;

/// The share of that wait which is left if nothing is copied, since the tiles go on meanwhile.
pub(super) const UNHIDDEN_SHARE: f64 = 0.25;

/// The size of an element of a prepacked weight that has to be widened: a bf16 or an f16.
const NARROW_FLOAT_BYTES: f64 = 2.0;

/// The instructions that widen one vector to f32 and store it.
const WIDENING_COST: f64 = 2.0;

/// A left operand is read in place only in segments that pay for finding each row.
const MIN_SEGMENT: u64 = 16;

/// Rows that lie a multiple of this many bytes apart crowd into a few sets of the caches.
const ALIASING_PITCH_BYTES: u64 = 4096;

/// Up to this many rows, a left operand is read in place however they crowd.
const MAX_ALIASED_ROWS: u64 = 16;

/// Up to this many columns of the result, the left operand is read too seldom for crowding to matter.
const MAX_COLUMNS_FOR_ALIASED_ROWS: u64 = 256;

/// The cheaper direction in which to read an operand for packing.
pub(super) struct PackingDirection {
    /// Otherwise it is read along its side of the result.
    pub is_along_depth: bool,
    pub cycles_per_element: f64,
}

impl PackingDirection {
    pub fn packing(&self) -> OperandPacking {
        if self.is_along_depth { OperandPacking::AlongDepth } else { OperandPacking::AlongSide }
    }
}

/// The steps of the depth that lie together in each row of a left operand that is read in place.
#[derive(Clone, Copy)]
pub(super) enum ContiguousDepth {
    All,
    /// Those of the innermost loop, such as the channels of a convolution's image.
    Segment(u64),
}

impl CpuSelector {
    pub(super) fn best_packing(
        &self,
        accesses: &AccessAnalysis,
        matmul: &MatmulLoops,
        operand: usize,
    ) -> PackingDirection {
        let side = &matmul.sides[operand];
        let mut along_depth = accesses.operand_cost(side.operand, &matmul.depth, self.lanes());
        let mut along_side = accesses.operand_cost(side.operand, &side.axis, self.lanes());
        // Packed, the left operand is contiguous along the depth and the right one along its side. Reading either in
        // the other direction takes a transpose.
        let transposing = TRANSPOSE_COST / f64::from(self.lanes());
        if operand == LHS {
            along_side += transposing;
        } else {
            along_depth += transposing;
        }
        PackingDirection {
            is_along_depth: along_depth < along_side,
            cycles_per_element: along_depth.min(along_side) + CACHE_CYCLES_PER_BYTE * F32_BYTES as f64,
        }
    }

    /// The cycles that it takes to have one element of an operand ready for a block.
    pub(super) fn fetch_cycles(
        &self,
        accesses: &AccessAnalysis,
        matmul: &MatmulLoops,
        operand: usize,
        packing: OperandPacking,
    ) -> f64 {
        match packing {
            OperandPacking::InPlace => CACHE_CYCLES_PER_BYTE * F32_BYTES as f64 * UNHIDDEN_SHARE,
            OperandPacking::Widened => {
                let waiting = CACHE_CYCLES_PER_BYTE * NARROW_FLOAT_BYTES * UNHIDDEN_SHARE;
                waiting + WIDENING_COST / f64::from(self.lanes())
            }
            OperandPacking::AlongDepth | OperandPacking::AlongSide => {
                self.best_packing(accesses, matmul, operand).cycles_per_element
            }
        }
    }
}

/// How the left operand can be read where it lies, in blocks of up to `block_depth`. `None` if it is to be packed.
pub(super) fn lhs_in_place(nest: &Nest, matmul: &MatmulLoops, block_depth: u64) -> Option<ContiguousDepth> {
    let lhs = &matmul.sides[LHS];
    let address = nest.matrix_load(lhs.operand)?;
    if nest.buffers[address.buffer].dtype != DType::F32 {
        return None;
    }
    let innermost = matmul.depth.loops().last()?;
    let dependence = nest.dependence();
    let is_masked = |number: usize| address.mask.is_some_and(|mask| dependence[mask.index()][number]);
    if address.at.strides[innermost] != 1 || is_masked(innermost) {
        return None;
    }

    // Rows that share a few sets of the cache evict one another before they are used again, and packing spreads them
    // out. A block that is as deep as the aliasing pitch covers all the sets anyway.
    let [m, n, _] = matmul.extents();
    let row_pitch = lhs.axis.runs(&address.at)[0].stride.unsigned_abs();
    let rows_alias = row_pitch.is_multiple_of(ALIASING_PITCH_BYTES / F32_BYTES);
    let is_reused = m > MAX_ALIASED_ROWS && n > MAX_COLUMNS_FOR_ALIASED_ROWS;
    if rows_alias && is_reused && block_depth * F32_BYTES < ALIASING_PITCH_BYTES {
        return None;
    }

    if matmul.depth.runs(&address.at).len() == 1 && !matmul.depth.loops().any(is_masked) {
        return Some(ContiguousDepth::All);
    }
    let segment = nest.loops[innermost].extent;
    (MIN_SEGMENT..=block_depth).contains(&segment).then_some(ContiguousDepth::Segment(segment))
}
