//! What an op does to dimensions, said once. Sharding rules, work and loop nests are all derived from it.
//!
//! An op runs over a space of **factors**, as in Shardy's sharding rules, and each dimension of each operand and of the
//! result says which point of it belongs to a point of that space:
//!
//! | Op | Factors | Operands | Result |
//! | --- | --- | --- | --- |
//! | matmul | i, j parallel; k reduced | `(i, k)`, `(k, j)` | `(i, j)` |
//! | reshape 6×4 to 3×8 | a = 3, b = 2, c = 4 | `(ab, c)` | `(a, bc)` |
//! | `x[2:6]` | i = 4 | `(2 + i)` | `(i)` |
//! | concat of 3 and 5 | i = 8 | `(i)`, `(i - 3)` | `(i)` |
//! | window, stride 2 | p, tap | `(2p + tap)` | `(p, tap)` |
//!
//! To shard an op is to share out the values of one factor. A device then needs just the elements that its values
//! reach, and a tensor in which the factor does not appear is needed whole.

use super::reshape::factor_reshape;
use super::{Op, Reduction, Stride, Subscripts};
use crate::types::TensorType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FactorKind {
    /// Its values are independent.
    Parallel,
    /// Like `Parallel`, but they reach overlapping or spaced elements, so a device must take consecutive ones.
    Windowed,
    /// Splitting it leaves partial results.
    Reduced(Reduction),
    /// A device takes consecutive values, and the op combines a small summary from each device.
    Combined,
    /// It cannot be split.
    Whole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Factor {
    pub size: u64,
    pub kind: FactorKind,
}

/// The position in one dimension, as a function of the factors (given by number).
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DimMap {
    /// The row-major position in the product of these factors. With none, the dimension has size 1.
    Product(Vec<usize>),
    /// `offset` plus each factor times its step. Positions outside the dimension are not read.
    Affine { offset: i64, terms: Vec<(usize, i64)> },
}

impl DimMap {
    /// The dimension is this factor and nothing else.
    fn identity(factor: usize) -> Self {
        Self::Product(vec![factor])
    }

    /// The dimension has size 1.
    fn unit() -> Self {
        Self::Product(vec![])
    }

    fn strided(factor: usize, offset: i64, step: i64) -> Self {
        Self::Affine { offset, terms: vec![(factor, step)] }
    }

    pub fn uses(&self, factor: usize) -> bool {
        match self {
            Self::Product(factors) => factors.contains(&factor),
            Self::Affine { terms, .. } => terms.iter().any(|&(other, _)| other == factor),
        }
    }
}

/// An op's factors, and the map of every dimension. Those of the result are always products.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Factors {
    pub factors: Vec<Factor>,
    pub operands: Vec<Vec<DimMap>>,
    pub result: Vec<DimMap>,
}

impl Factors {
    /// Describes a well-typed op.
    pub fn of(op: &Op, operands: &[&TensorType], result: &TensorType) -> Self {
        // Most ops differ from an elementwise one in a few dimensions. Factor `d` starts as dimension `d` of the result.
        let mut factors = Self::elementwise(operands.len(), result);
        match op {
            Op::Input(_) | Op::Read(_) | Op::Constant(_) | Op::Iota | Op::Pin(_) | Op::Reshard | Op::Carry(_) => {}
            Op::Routed(_) => unreachable!("it is made from a sharding, and is not sharded again"),
            Op::Map(_) => factors.broadcast(operands),
            Op::Reduce { reduction, axes } => factors.reduce(*reduction, axes, operands[0]),
            Op::Contract(subscripts) | Op::Gather(subscripts) | Op::Scatter { subscripts, add: true } => {
                factors.einsum(subscripts, operands, FactorKind::Reduced(Reduction::Sum));
            }
            // The last update of an element wins, so the updates cannot be shared out.
            Op::Scatter { subscripts, add: false } => factors.einsum(subscripts, operands, FactorKind::Whole),
            Op::Reshape => return Self::of_reshape(&operands[0].shape, &result.shape),
            Op::Grouped(form) => return form.factors(operands, result),
            Op::Result(result) => return result.factors(operands),
            Op::Transpose(order) => factors.transpose(order),
            Op::Slice(strides) => factors.slice(strides, operands[0], result),
            Op::Pad { before, .. } => factors.pad(before, operands[0], result),
            Op::Concat { axis } => factors.concat(*axis, operands),
            Op::Window { axis, stride, dilation } => factors.window(*axis, *stride, *dilation),
            Op::Scan { axis } => factors.factors[*axis].kind = FactorKind::Combined,
            Op::ArgSort { axis } => factors.factors[*axis].kind = FactorKind::Whole,
            Op::TopK { axis } => factors.top_k(*axis, operands[0]),
        }
        factors
    }

    fn elementwise(operand_count: usize, result: &TensorType) -> Self {
        let identity: Vec<DimMap> = (0..result.rank()).map(DimMap::identity).collect();
        Self {
            factors: result.shape.iter().map(|&size| Factor { size, kind: FactorKind::Parallel }).collect(),
            operands: vec![identity.clone(); operand_count],
            result: identity,
        }
    }

    fn add_factor(&mut self, size: u64, kind: FactorKind) -> usize {
        self.factors.push(Factor { size, kind });
        self.factors.len() - 1
    }

    /// As in NumPy, an operand's dimensions line up with the last ones of the result.
    fn broadcast(&mut self, operands: &[&TensorType]) {
        for (maps, operand) in self.operands.iter_mut().zip(operands) {
            let first_dim = self.result.len() - operand.rank();
            let dims = (first_dim..).zip(&operand.shape);
            *maps = dims.map(|(dim, &size)| if size == 1 { DimMap::unit() } else { DimMap::identity(dim) }).collect();
        }
    }

    fn reduce(&mut self, reduction: Reduction, axes: &[usize], operand: &TensorType) {
        for &axis in axes {
            self.factors[axis] = Factor { size: operand.shape[axis], kind: FactorKind::Reduced(reduction) };
            self.result[axis] = DimMap::unit();
        }
    }

    /// Gives each label a factor. Those that the result lacks are of kind `contracted`.
    fn einsum(&mut self, subscripts: &Subscripts, operands: &[&TensorType], contracted: FactorKind) {
        let mut label_of_factor = subscripts.result.clone();
        for (number, operand) in operands.iter().enumerate() {
            let mut maps = Vec::with_capacity(operand.rank());
            for (&label, &size) in subscripts.operands[number].iter().zip(&operand.shape) {
                let factor = match label_of_factor.iter().position(|&known| known == label) {
                    Some(factor) => factor,
                    None => {
                        label_of_factor.push(label);
                        self.add_factor(size, contracted)
                    }
                };
                maps.push(DimMap::identity(factor));
            }
            self.operands[number] = maps;
        }
    }

    fn transpose(&mut self, order: &[usize]) {
        for (result_dim, &operand_dim) in order.iter().enumerate() {
            self.operands[0][operand_dim] = DimMap::identity(result_dim);
        }
    }

    fn slice(&mut self, strides: &[Stride], operand: &TensorType, result: &TensorType) {
        for (dim, &Stride { start, step }) in strides.iter().enumerate() {
            if step != 1 || operand.shape[dim] != result.shape[dim] {
                self.operands[0][dim] = DimMap::strided(dim, start as i64, step);
            }
            if step != 1 {
                self.factors[dim].kind = FactorKind::Windowed;
            }
        }
    }

    fn pad(&mut self, before: &[u64], operand: &TensorType, result: &TensorType) {
        for (dim, &padding) in before.iter().enumerate() {
            if operand.shape[dim] != result.shape[dim] {
                self.operands[0][dim] = DimMap::strided(dim, -(padding as i64), 1);
            }
        }
    }

    fn concat(&mut self, axis: usize, operands: &[&TensorType]) {
        let mut start = 0;
        for (maps, operand) in self.operands.iter_mut().zip(operands) {
            maps[axis] = DimMap::strided(axis, -start, 1);
            start += operand.shape[axis] as i64;
        }
    }

    /// The position and the tap are two dimensions of the result, and together one of the operand.
    fn window(&mut self, axis: usize, stride: u64, dilation: u64) {
        let position = axis;
        let tap = axis + 1;
        self.factors[position].kind = FactorKind::Windowed;
        self.factors[tap].kind = FactorKind::Whole;
        let terms = vec![(position, stride as i64), (tap, dilation as i64)];
        self.operands[0].splice(position..=tap, [DimMap::Affine { offset: 0, terms }]);
    }

    /// The k results cannot be shared out. The candidates can, since the best of all are among the best of each device.
    fn top_k(&mut self, axis: usize, operand: &TensorType) {
        self.factors[axis].kind = FactorKind::Whole;
        let candidates = self.add_factor(operand.shape[axis], FactorKind::Combined);
        self.operands[0][axis] = DimMap::identity(candidates);
    }

    fn of_reshape(from: &[u64], to: &[u64]) -> Self {
        let reshape = factor_reshape(from, to);
        let factors = reshape.factors.into_iter().map(|factor| Factor {
            size: factor.size,
            kind: if factor.is_shared { FactorKind::Parallel } else { FactorKind::Whole },
        });
        Self {
            factors: factors.collect(),
            operands: vec![reshape.from.into_iter().map(DimMap::Product).collect()],
            result: reshape.to.into_iter().map(DimMap::Product).collect(),
        }
    }

    /// The products of the sizes before and after `factor` in a dimension that is the product of `factors`.
    pub fn outer_and_inner_sizes(&self, factors: &[usize], factor: usize) -> (u64, u64) {
        let index = factors.iter().position(|&other| other == factor).expect("the factor is in the product");
        (self.product_of(&factors[..index]), self.product_of(&factors[index + 1..]))
    }

    fn product_of(&self, factors: &[usize]) -> u64 {
        factors.iter().map(|&factor| self.factors[factor].size).product()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(from: &[u64], to: &[u64], expected: &str) {
        let factors = Factors::of_reshape(from, to);
        let show = |maps: &[DimMap]| {
            let dims = maps.iter().map(|map| {
                let DimMap::Product(list) = map else { panic!("a reshape has only products") };
                let name = |&factor: &usize| match factors.factors[factor] {
                    Factor { size, kind: FactorKind::Whole } => format!("!{size}"),
                    Factor { size, .. } => size.to_string(),
                };
                list.iter().map(name).collect::<Vec<_>>().join("*")
            });
            dims.collect::<Vec<_>>().join(", ")
        };
        assert_eq!(format!("{} -> {}", show(&factors.operands[0]), show(&factors.result)), expected);
    }

    #[test]
    fn reshapes_share_all_the_factors_that_they_can() {
        check(&[6, 4], &[3, 8], "3*2, 4 -> 3, 2*4");
        check(&[2, 1, 5], &[10], "2, , 5 -> 2*5");
        check(&[12, 8], &[16, 6], "4*!3, !4*2 -> 4*!4, !3*2");
        check(&[0, 3], &[5, 0], "!0, !3 -> !5, !0");
    }
}
