//! What an op does to dimensions, said once. Sharding rules, work and loop nests are all derived from it.
//!
//! An op runs over a space of **factors**, and each dimension of each operand and of the result says which point of it
//! belongs to a point of that space:
//!
//! | Op | Factors | Operands | Result |
//! | --- | --- | --- | --- |
//! | matmul | i, j parallel; k reduced | `(i, k)`, `(k, j)` | `(i, j)` |
//! | reshape 6×4 to 3×8 | a = 3, b = 2, c = 4 | `(ab, c)` | `(a, bc)` |
//! | `x[2:6]` | i = 4 | `(2 + i)` | `(i)` |
//! | concat of 3 and 5 | i = 8 | `(i)`, `(i - 3)` | `(i)` |
//! | window, stride 2 | p, tap | `(2p + tap)` | `(p, tap)` |
//!
//! To split an op is to share out the values of one factor. A device then needs just the elements that its values
//! reach, and a tensor in which the factor does not appear is needed whole.

use super::{Op, Reduction, Subscripts};
use crate::types::{TensorType, gcd};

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
    pub fn uses(&self, factor: usize) -> bool {
        match self {
            Self::Product(factors) => factors.contains(&factor),
            Self::Affine { terms, .. } => terms.iter().any(|term| term.0 == factor),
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

fn one(factor: usize) -> DimMap {
    DimMap::Product(vec![factor])
}

impl Factors {
    /// Describes a well-typed op.
    pub fn of(op: &Op, operands: &[&TensorType], result: &TensorType) -> Self {
        let rank = result.rank();
        let mut this = Self {
            factors: result.shape.iter().map(|&size| Factor { size, kind: FactorKind::Parallel }).collect(),
            operands: vec![(0..rank).map(one).collect(); operands.len()],
            result: (0..rank).map(one).collect(),
        };
        let shifted = |dim: usize, offset: i64, step: i64| DimMap::Affine { offset, terms: vec![(dim, step)] };
        let resized = |dim: &usize| operands[0].shape[*dim] != result.shape[*dim];
        match op {
            Op::Input(_) | Op::Read(_) | Op::Constant(_) | Op::Iota | Op::Pin(_) | Op::Reshard | Op::Carry(_) => {}
            Op::Map(_) => {
                for (maps, operand) in this.operands.iter_mut().zip(operands) {
                    let dims = operand.shape.iter().zip(rank - operand.rank()..);
                    let map = |(&size, dim)| if size == 1 { DimMap::Product(vec![]) } else { one(dim) };
                    *maps = dims.map(map).collect();
                }
            }
            Op::Reduce { reduction, axes } => {
                for &axis in axes {
                    this.factors[axis] =
                        Factor { size: operands[0].shape[axis], kind: FactorKind::Reduced(*reduction) };
                    this.result[axis] = DimMap::Product(vec![]);
                }
            }
            Op::Contract(subscripts) | Op::Gather(subscripts) | Op::Scatter { subscripts, add: true } => {
                this.label(subscripts, operands, FactorKind::Reduced(Reduction::Sum));
            }
            Op::Scatter { subscripts, add: false } => this.label(subscripts, operands, FactorKind::Whole),
            Op::Reshape => return Self::of_reshape(&operands[0].shape, &result.shape),
            Op::Result(result) => return result.factors(operands),
            Op::Transpose(order) => (0..rank).for_each(|dim| this.operands[0][order[dim]] = one(dim)),
            Op::Slice(strides) => {
                for dim in (0..rank).filter(|dim| resized(dim) || strides[*dim].step != 1) {
                    this.operands[0][dim] = shifted(dim, strides[dim].start as i64, strides[dim].step);
                    if strides[dim].step != 1 {
                        this.factors[dim].kind = FactorKind::Windowed;
                    }
                }
            }
            Op::Pad { before, .. } => {
                (0..rank)
                    .filter(resized)
                    .for_each(|dim| this.operands[0][dim] = shifted(dim, -(before[dim] as i64), 1));
            }
            Op::Concat { axis } => {
                let mut start = 0;
                for (maps, operand) in this.operands.iter_mut().zip(operands) {
                    maps[*axis] = shifted(*axis, -start, 1);
                    start += operand.shape[*axis] as i64;
                }
            }
            Op::Window { axis, stride, dilation } => {
                this.factors[*axis].kind = FactorKind::Windowed;
                this.factors[axis + 1].kind = FactorKind::Whole;
                let terms = vec![(*axis, *stride as i64), (axis + 1, *dilation as i64)];
                this.operands[0].splice(*axis..axis + 2, [DimMap::Affine { offset: 0, terms }]);
            }
            Op::Scan { axis } => this.factors[*axis].kind = FactorKind::Combined,
            Op::TopK { axis } => {
                this.factors[*axis].kind = FactorKind::Whole;
                this.operands[0][*axis] = one(this.add(operands[0].shape[*axis], FactorKind::Combined));
            }
        }
        this
    }

    fn add(&mut self, size: u64, kind: FactorKind) -> usize {
        self.factors.push(Factor { size, kind });
        self.factors.len() - 1
    }

    /// Gives each label a factor; those that the result lacks are of kind `inner`.
    fn label(&mut self, subscripts: &Subscripts, operands: &[&TensorType], inner: FactorKind) {
        let mut labels = subscripts.result.clone();
        for (number, operand) in operands.iter().enumerate() {
            let maps = subscripts.operands[number].iter().zip(&operand.shape).map(|(label, &size)| {
                one(labels.iter().position(|known| known == label).unwrap_or_else(|| {
                    labels.push(*label);
                    self.add(size, inner)
                }))
            });
            self.operands[number] = maps.collect();
        }
    }

    /// Walks both shapes from the front, taking off what their leading sizes have in common. Where they have nothing
    /// in common the two sides share no factor until their running products meet again, but for a common last one.
    fn of_reshape(from: &[u64], to: &[u64]) -> Self {
        let mut this = Self::default();
        let mut left = [from.to_vec(), to.to_vec()];
        let mut maps = [vec![vec![]; from.len()], vec![vec![]; to.len()]];
        let front = |sizes: &[u64], after: usize| (after..sizes.len()).find(|&dim| sizes[dim] != 1);
        while let (false, Some(a), Some(b)) = (from.contains(&0), front(&left[0], 0), front(&left[1], 0)) {
            let mut ends = [a, b];
            let mut common = gcd(left[0][a], left[1][b]);
            if common == 1 {
                let mut products = [left[0][a], left[1][b]];
                while products[0] != products[1] {
                    let side = usize::from(products[1] < products[0]);
                    ends[side] = front(&left[side], ends[side] + 1).expect("the element counts are equal");
                    products[side] *= left[side][ends[side]];
                }
                common = gcd(left[0][ends[0]], left[1][ends[1]]);
                for side in 0..2 {
                    for dim in 0..=ends[side] {
                        let kept = if dim == ends[side] { common } else { 1 };
                        if left[side][dim] != kept {
                            maps[side][dim].push(this.add(left[side][dim] / kept, FactorKind::Whole));
                            left[side][dim] = kept;
                        }
                    }
                }
            }
            let factor = this.add(common, FactorKind::Parallel);
            for side in 0..2 {
                maps[side][ends[side]].push(factor);
                left[side][ends[side]] /= common;
            }
        }
        for side in 0..2 {
            for dim in (0..left[side].len()).filter(|&dim| left[side][dim] != 1) {
                maps[side][dim].push(this.add(left[side][dim], FactorKind::Whole));
            }
        }
        let [from, to] = maps.map(|dims| dims.into_iter().map(DimMap::Product).collect());
        Self { operands: vec![from], result: to, ..this }
    }

    /// The products of the sizes before and after `factor` in a dimension that is the product of `factors`.
    pub fn around(&self, factors: &[usize], factor: usize) -> (u64, u64) {
        let at = factors.iter().position(|&other| other == factor).expect("the factor is in the product");
        let size = |part: &[usize]| part.iter().map(|&factor| self.factors[factor].size).product();
        (size(&factors[..at]), size(&factors[at + 1..]))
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
