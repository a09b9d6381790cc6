//! The core of a CPU's GEMM micro-kernel: a tile of C that stays in vector registers while each step of K adds an outer
//! product to it.

use crate::builder::{ElementType, KernelBuilder, KernelValue, KernelVariable, Pointer};

/// The steps of K in one iteration of the innermost loop.
const UNROLL: u64 = 4;

/// A row-major matrix of f32 in scratch.
#[derive(Clone, Copy)]
pub struct ScratchMatrix<'k> {
    pub start: Pointer<'k>,
    /// The elements from one row to the next.
    pub pitch: u64,
}

pub struct RegisterTile<'k> {
    lanes: u32,
    /// The vectors of each row.
    accumulators: Vec<Vec<KernelVariable<'k>>>,
}

impl<'k> RegisterTile<'k> {
    pub fn zeros(k: &'k KernelBuilder, rows: u64, columns: u64, lanes: u32) -> Self {
        let zeros = k.constant(ElementType::F32.vector(lanes), 0.0);
        let vectors_per_row = columns / u64::from(lanes);
        let mut accumulators = Vec::new();
        for _ in 0..rows {
            accumulators.push((0..vectors_per_row).map(|_| k.variable(zeros)).collect());
        }
        Self { lanes, accumulators }
    }

    /// The first column of each vector of a row.
    fn vector_columns(&self) -> impl Iterator<Item = u64> + use<> {
        (0..).step_by(self.lanes as usize).take(self.accumulators[0].len())
    }

    /// One step of K, given A's scalar in each row and B's vector at each column.
    pub fn add_outer_product(&self, load_a: impl Fn(u64) -> KernelValue<'k>, load_b: impl Fn(u64) -> KernelValue<'k>) {
        let b_vectors: Vec<KernelValue> = self.vector_columns().map(load_b).collect();
        for (row, accumulators) in (0u64..).zip(&self.accumulators) {
            let a = load_a(row).splat(self.lanes);
            for (accumulator, b) in accumulators.iter().zip(&b_vectors) {
                accumulator.set(b.fma(a, accumulator.get()));
            }
        }
    }

    pub fn add_matrix(&self, matrix: ScratchMatrix<'k>) {
        self.zip_with(matrix, |accumulator, pointer| accumulator.set(accumulator.get() + pointer.load(self.lanes)));
    }

    pub fn store(&self, matrix: ScratchMatrix<'k>) {
        self.zip_with(matrix, |accumulator, pointer| pointer.store(accumulator.get()));
    }

    fn zip_with(&self, matrix: ScratchMatrix<'k>, visit: impl Fn(KernelVariable<'k>, Pointer<'k>)) {
        for (row, accumulators) in (0u64..).zip(&self.accumulators) {
            for (column, &accumulator) in self.vector_columns().zip(accumulators) {
                visit(accumulator, matrix.start.at(row * matrix.pitch + column));
            }
        }
    }
}

/// The micro-kernel's loop over `count` steps of K. It calls `body` with the first step and the number of steps of each
/// iteration. `count` is known to be a multiple of `divisor`, which may make a remainder loop needless.
pub fn for_unrolled_steps<'k>(count: KernelValue<'k>, divisor: u64, body: impl Fn(KernelValue<'k>, u64)) {
    let k = count.k;
    if divisor.is_multiple_of(UNROLL) {
        return k.for_range(0, count, UNROLL, |first| body(first, UNROLL));
    }
    let unrolled_end = count - count % UNROLL;
    k.for_range(0, unrolled_end, UNROLL, |first| body(first, UNROLL));
    k.for_range(unrolled_end, count, 1, |first| body(first, 1));
}
