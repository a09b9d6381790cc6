//! The tile of sums that a CPU keeps in registers: each step adds a scalar for each row times a vector for each column.

use crate::builder::{Array, Builder, Element, Value, Variable};

/// The steps in one iteration of the innermost loop.
const UNROLL: u64 = 4;

pub struct Tile<'k> {
    k: &'k Builder,
    lanes: u32,
    sums: Vec<Vec<Variable<'k>>>,
}

impl<'k> Tile<'k> {
    pub fn zeros(k: &'k Builder, rows: u64, columns: u64, lanes: u32) -> Self {
        let zeros = k.constant(Element::F32.lanes(lanes), 0.0);
        let row = |_| (0..columns / u64::from(lanes)).map(|_| k.variable(zeros)).collect();
        Self { k, lanes, sums: (0..rows).map(row).collect() }
    }

    fn columns(&self) -> impl Iterator<Item = u64> + use<> {
        (0..).step_by(self.lanes as usize).take(self.sums[0].len())
    }

    /// One step, with the scalar of each row and the vector at each column.
    pub fn add(&self, factor: impl Fn(usize) -> Value<'k>, term: impl Fn(u64) -> Value<'k>) {
        let terms: Vec<Value> = self.columns().map(term).collect();
        for (row, sums) in self.sums.iter().enumerate() {
            let factor = factor(row).splat(self.lanes);
            sums.iter().zip(&terms).for_each(|(sum, term)| sum.set(term.fma(factor, sum.get())));
        }
    }

    /// Calls `steps` with the first step and the number of steps of each iteration, to cover `count`, which is a multiple
    /// of `unit`.
    pub fn for_steps(&self, count: Value<'k>, unit: u64, steps: impl Fn(Value<'k>, u64)) {
        let ragged = !unit.is_multiple_of(UNROLL);
        let whole = if ragged { count - count % UNROLL } else { count };
        self.k.for_range(0, whole, UNROLL, |first| steps(first, UNROLL));
        if ragged {
            self.k.for_range(whole, count, 1, |first| steps(first, 1));
        }
    }

    /// Visits each sum with its place in a matrix whose rows are `pitch` apart.
    fn each(&self, matrix: Array<'k>, pitch: u64, visit: impl Fn(Variable<'k>, Array<'k>)) {
        for (row, sums) in (0u64..).zip(&self.sums) {
            self.columns().zip(sums).for_each(|(column, &sum)| visit(sum, matrix.at(row * pitch + column)));
        }
    }

    pub fn add_matrix(&self, matrix: Array<'k>, pitch: u64) {
        self.each(matrix, pitch, |sum, place| sum.set(sum.get() + place.load(self.lanes)));
    }

    pub fn store(&self, matrix: Array<'k>, pitch: u64) {
        self.each(matrix, pitch, |sum, place| place.store(sum.get()));
    }
}
