//! How a warp holds the operands and the accumulators of MMA and WGMMA in its threads' registers.
//!
//! An accumulator **fragment** is 16×8 elements of C, of which each thread has four:
//!
//! ```text
//!                    column 2·(lane % 4)    the next column
//! row lane / 4       element 0              element 1
//! 8 rows on          element 2              element 3
//! ```
//!
//! So a row belongs to a **quad** of four neighbouring lanes, and two neighbouring fragments are, as they lie, the A
//! operand of another MMA. That is what keeps flash attention's weights in registers.
//!
//! Operands come from `ldmatrix.x4`, which loads 16 positions of M or N by 16 of K, or by 8 for tf32, into four
//! registers. That is the A operand of one MMA, or the B operands of two.

use crate::builder::{ElementType, KernelBuilder, KernelValue, KernelVariable, Pointer, WgmmaBatch, WgmmaOperands};
use tg_ir::kernel::WARP_SIZE;
use tg_ir::types::DType;

/// The shape of `mma.m16n8k16`.
pub const MMA_M: u32 = 16;
pub const MMA_N: u32 = 8;
pub const MMA_K: u32 = 16;

/// The rows of one `wgmma`, which the four warps of a warpgroup share.
pub const WGMMA_M: u32 = 64;

/// The lanes that share a row of a fragment.
pub const QUAD: u32 = 4;

/// The elements of an accumulator fragment that one thread holds.
pub const FRAGMENT_ELEMENTS: u32 = 4;

/// The positions of M or N that one `ldmatrix.x4` loads.
pub const LDMATRIX_SPAN: u32 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GemmOperand {
    A,
    B,
}

impl GemmOperand {
    pub const BOTH: [Self; 2] = [Self::A, Self::B];

    /// Its index in a configuration's arrays, where that is also the index of its side: M for A, and N for B.
    pub fn index(self) -> usize {
        self as usize
    }

    /// Of the two bits of the index of a register from `ldmatrix.x4`, says which picks the half of K and which the half
    /// of M or N. The registers of one MMA operand must be neighbours, or the assembler has to move them.
    pub fn quadrant<T>(self, high_bit: T, low_bit: T) -> OperandQuadrant<T> {
        match self {
            Self::A => OperandQuadrant { k_half: high_bit, side_half: low_bit },
            Self::B => OperandQuadrant { k_half: low_bit, side_half: high_bit },
        }
    }
}

/// One of the four 8×8 matrices of an `ldmatrix.x4`. Each field is 0 or 1.
pub struct OperandQuadrant<T> {
    pub k_half: T,
    pub side_half: T,
}

/// The type that tensor cores multiply for operands of `dtype`. F32 stands for tf32.
pub fn mma_element(dtype: DType) -> ElementType {
    match dtype {
        DType::F16 => ElementType::F16,
        DType::Bf16 => ElementType::Bf16,
        _ => ElementType::F32,
    }
}

/// The first or the second pair of a vector of four: one row of an accumulator fragment, or one MMA's B operand.
pub fn register_pair(registers: KernelValue<'_>, half: u32) -> KernelValue<'_> {
    registers.pick_lanes([2 * half, 2 * half + 1])
}

/// The accumulators of [`MMA_M`] rows, as fragments side by side. Configurations call it a band.
pub struct FragmentRow<'k> {
    pub fragments: Vec<KernelVariable<'k>>,
}

impl<'k> FragmentRow<'k> {
    pub fn zeros(k: &'k KernelBuilder, columns: u32) -> Self {
        let zeros = k.constant(ElementType::F32.vector(FRAGMENT_ELEMENTS), 0.0);
        Self { fragments: (0..columns / MMA_N).map(|_| k.variable(zeros)).collect() }
    }

    pub fn values(&self) -> Vec<KernelValue<'k>> {
        self.fragments.iter().map(|fragment| fragment.get()).collect()
    }

    /// Adds `a · b`, each from one `ldmatrix.x4`, to the 16 columns from `first_column` on. It takes two MMAs.
    pub fn mma(&self, element: ElementType, a: KernelValue<'k>, b: KernelValue<'k>, first_column: u32) {
        for half in 0..2 {
            let fragment = self.fragments[(first_column / MMA_N + half) as usize];
            fragment.set(a.k.mma(element, a, register_pair(b, half), fragment.get()));
        }
    }

    /// Has the warpgroup multiply some steps of K. Each of its warps gets its own rows of the result.
    pub fn wgmma(&self, batch: WgmmaBatch, steps: &[WgmmaOperands<'k>]) {
        let accumulators = KernelValue::concat(&self.values());
        let results = accumulators.k.wgmma(batch, accumulators, steps);
        for (index, fragment) in (0u32..).zip(&self.fragments) {
            let first = index * FRAGMENT_ELEMENTS;
            fragment.set(results.pick_lanes(first..first + FRAGMENT_ELEMENTS));
        }
    }

    /// Stores the accumulators in a matrix whose rows are `pitch` apart.
    pub fn store(&self, matrix: Pointer<'k>, pitch: u32) {
        let lane = matrix.address().k.thread_index() % WARP_SIZE;
        let thread_start = matrix.at(lane / QUAD * pitch + lane % QUAD * 2);
        for (index, fragment) in (0u32..).zip(&self.fragments) {
            for half in 0..2 {
                let row = half * MMA_M / 2;
                thread_start.at(row * pitch + index * MMA_N).store(register_pair(fragment.get(), half));
            }
        }
    }
}
