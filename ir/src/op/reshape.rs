//! Finds the factors that the two shapes of a reshape have in common, which are those along which it can be sharded.
//!
//! Both shapes are walked from the front, taking off the greatest common divisor of their leading sizes. Where those have
//! nothing in common, the shapes share no factor until their running products meet again, but for a common last one.
//! So 12×8 to 16×6 is (4·3, 4·2) to (4·4, 3·2), of which only the first 4 and the last 2 are shared.

use crate::types::gcd;

pub(super) struct ReshapeFactors {
    pub factors: Vec<ReshapeFactor>,
    /// For each dimension of the operand, the numbers of its factors, outermost first.
    pub from: Vec<Vec<usize>>,
    /// The same for the result.
    pub to: Vec<Vec<usize>>,
}

pub(super) struct ReshapeFactor {
    pub size: u64,
    /// Whether it is in both shapes.
    pub is_shared: bool,
}

pub(super) fn factor_reshape(from_shape: &[u64], to_shape: &[u64]) -> ReshapeFactors {
    let mut factors = Vec::new();
    let mut from = PartlyFactoredShape::new(from_shape);
    let mut to = PartlyFactoredShape::new(to_shape);

    let is_empty = from_shape.contains(&0);
    while !is_empty
        && let Some(mut from_dim) = from.next_unfactored(0)
        && let Some(mut to_dim) = to.next_unfactored(0)
    {
        let mut common = gcd(from.remaining[from_dim], to.remaining[to_dim]);
        if common == 1 {
            let mut from_product = from.remaining[from_dim];
            let mut to_product = to.remaining[to_dim];
            while from_product != to_product {
                if from_product < to_product {
                    from_dim = from.next_unfactored(from_dim + 1).expect("the element counts are equal");
                    from_product *= from.remaining[from_dim];
                } else {
                    to_dim = to.next_unfactored(to_dim + 1).expect("the element counts are equal");
                    to_product *= to.remaining[to_dim];
                }
            }
            common = gcd(from.remaining[from_dim], to.remaining[to_dim]);
            from.take_unshared_through(from_dim, common, &mut factors);
            to.take_unshared_through(to_dim, common, &mut factors);
        }
        from.take_shared(from_dim, factors.len(), common);
        to.take_shared(to_dim, factors.len(), common);
        factors.push(ReshapeFactor { size: common, is_shared: true });
    }

    // Something is left only if the tensor is empty.
    for shape in [&mut from, &mut to] {
        for dim in 0..shape.remaining.len() {
            shape.take_unshared(dim, 1, &mut factors);
        }
    }
    ReshapeFactors { factors, from: from.factors, to: to.factors }
}

struct PartlyFactoredShape {
    /// For each dimension, the numbers of the factors that have been taken off its front.
    factors: Vec<Vec<usize>>,
    /// For each dimension, its size divided by those.
    remaining: Vec<u64>,
}

impl PartlyFactoredShape {
    fn new(shape: &[u64]) -> Self {
        Self { factors: vec![vec![]; shape.len()], remaining: shape.to_vec() }
    }

    /// The first dimension from `start` on of which something remains.
    fn next_unfactored(&self, start: usize) -> Option<usize> {
        (start..self.remaining.len()).find(|&dim| self.remaining[dim] != 1)
    }

    fn take_shared(&mut self, dim: usize, factor: usize, size: u64) {
        self.factors[dim].push(factor);
        self.remaining[dim] /= size;
    }

    /// Takes all but `kept` of a dimension, as a factor that the other shape lacks.
    fn take_unshared(&mut self, dim: usize, kept: u64, factors: &mut Vec<ReshapeFactor>) {
        if self.remaining[dim] != kept {
            self.factors[dim].push(factors.len());
            factors.push(ReshapeFactor { size: self.remaining[dim] / kept, is_shared: false });
            self.remaining[dim] = kept;
        }
    }

    /// Takes all of the dimensions before `last`, and all but `kept` of that one.
    fn take_unshared_through(&mut self, last: usize, kept: u64, factors: &mut Vec<ReshapeFactor>) {
        for dim in 0..last {
            self.take_unshared(dim, 1, factors);
        }
        self.take_unshared(last, kept, factors);
    }
}
