//! Attention, the one fused primitive, and its gradients. None of them needs its matrix of scores in memory.
//!
//! With `B` for the batch, `G` for the heads of keys, `R` for the heads of queries that share each of those, `Q` and
//! `K` for the positions of queries and keys, and `D` for the width, the operands are:
//!
//! | Operand | Shape | Meaning |
//! | --- | --- | --- |
//! | queries | `[B, G, R, Q, D]` | |
//! | keys, values | `[B, G, K, D]` | |
//! | mask | broadcasts to `[B, G, R, Q, K]` | A bool that keeps a score, or a float that is added to it |
//! | last, positions | `[Q]` and `[K]`, or scalars | A query sees the keys whose position is at most its `last` |
//! | gradient | `[B, G, R, Q, D]` | Of the average. Only gradients have this and the next two |
//! | log total | `[B, G, R, Q, 1]` | What [`Gives::LogTotal`] gave |
//! | delta | `[B, G, R, Q, 1]` | The sum over `D` of the average times its gradient |
//!
//! A **score** is `scale` times the product of a query and a key, masked, and -inf for a key that is not seen. Causality
//! is given by two vectors and not by the mask, so that a kernel can skip a whole tile of scores by comparing two
//! numbers, wherever a shard lies.

use super::factors::{DimMap, Factor, FactorKind, Factors};
use super::{Reduction, broadcast_shapes};
use crate::types::{DType, Scalar, TensorType};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attention {
    pub gives: Gives,
    pub scale: Scalar,
    /// Whether a float mask of [`Self::HIDDEN`] or less takes the place of its score, so that a NaN there does not spread.
    pub mask_replaces: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Gives {
    /// The values weighted by the softmax of the scores. A query whose scores are all -inf gets zeros.
    Average,
    /// The same, but such a query gets NaN, as from a plain softmax.
    UnguardedAverage,
    /// The logarithm of the sum of the exponentials of each query's scores.
    LogTotal,
    ByQueries,
    ByKeys,
    ByValues,
}

impl Gives {
    pub fn is_gradient(self) -> bool {
        matches!(self, Self::ByQueries | Self::ByKeys | Self::ByValues)
    }

    /// Whether the result has a row for each key, and not for each query.
    pub fn is_of_keys(self) -> bool {
        matches!(self, Self::ByKeys | Self::ByValues)
    }

    /// The op on the same operands whose kernel can give this result too.
    pub fn leader(self) -> Option<Self> {
        match self {
            Self::LogTotal => Some(Self::Average),
            Self::ByValues => Some(Self::ByKeys),
            _ => None,
        }
    }

    /// How many matrix products it takes, beyond those that it shares with its leader.
    pub fn products(self) -> u32 {
        match self {
            Self::LogTotal => 0,
            Self::ByValues => 1,
            Self::Average | Self::UnguardedAverage => 2,
            Self::ByQueries | Self::ByKeys => 3,
        }
    }
}

impl Attention {
    /// A mask that is this low swallows any ordinary score that it is added to. It is -1e30 as an f32.
    pub const HIDDEN: f64 = -1e30f32 as f64;

    /// The numbers of the factors. The first two are the batch and the heads of keys.
    pub const REPEATS: usize = 2;
    pub const QUERIES: usize = 3;
    pub const KEYS: usize = 4;
    pub const WIDTH: usize = 5;

    /// The numbers of the operands that say which keys are seen.
    pub const MASK: usize = 3;
    pub const LAST: usize = 4;
    pub const POSITIONS: usize = 5;

    pub fn arity(&self) -> usize {
        if self.gives.is_gradient() { 9 } else { 6 }
    }

    /// The type of the result, if the operands suit the op.
    pub fn result(&self, operands: &[&TensorType]) -> Option<TensorType> {
        let [queries, keys, values, mask, last, positions, ref others @ ..] = *operands else { return None };
        let (&[b, g, r, q, d], &[_, _, k, _], dtype) = (&queries.shape[..], &keys.shape[..], queries.dtype) else {
            return None;
        };
        let (scores, totals) = ([b, g, r, q, k], TensorType::new(dtype.widened(), [b, g, r, q, 1]));
        let is_vector = |ty: &TensorType, size| ty.dtype == DType::I32 && (ty.rank() == 0 || ty.shape == [size]);
        let suits = dtype.is_float()
            && matches!(self.scale, Scalar::Float(_))
            && *keys == TensorType::new(dtype, [b, g, k, d])
            && values == keys
            && [DType::Bool, dtype.widened()].contains(&mask.dtype)
            && broadcast_shapes(&mask.shape, &scores).is_some_and(|shape| shape == scores)
            && is_vector(last, q)
            && is_vector(positions, k)
            && (others.is_empty() || others == [queries, &totals, &totals]);
        suits.then(|| match self.gives {
            Gives::LogTotal => totals,
            Gives::ByKeys | Gives::ByValues => keys.clone(),
            _ => queries.clone(),
        })
    }

    pub(super) fn factors(&self, operands: &[&TensorType]) -> Factors {
        let sizes = [&operands[0].shape[..4], &operands[1].shape[2..]].concat();
        let kind = |factor| match (factor, self.gives) {
            (Self::WIDTH, _) => FactorKind::Whole,
            (Self::REPEATS | Self::QUERIES, Gives::ByKeys | Gives::ByValues) | (Self::KEYS, Gives::ByQueries) => {
                FactorKind::Reduced(Reduction::Sum)
            }
            (Self::KEYS, gives) if !gives.is_gradient() => FactorKind::Combined,
            _ => FactorKind::Parallel,
        };
        // A dimension of size 1 is broadcast, or else has nothing to split.
        let maps = |ty: &TensorType, factors: &[usize]| -> Vec<DimMap> {
            let dims = ty.shape.iter().zip(&factors[factors.len() - ty.rank()..]);
            dims.map(|(&size, &factor)| DimMap::Product(if size == 1 { vec![] } else { vec![factor] })).collect()
        };
        let (of_queries, of_keys): (&[usize], &[usize]) = (&[0, 1, 2, 3, 5], &[0, 1, 4, 5]);
        let lists = [of_queries, of_keys, of_keys, &[0, 1, 2, 3, 4], &[3], &[4], of_queries, of_queries, of_queries];
        let result = self.result(operands).expect("the op is well typed");
        Factors {
            factors: sizes.iter().enumerate().map(|(factor, &size)| Factor { size, kind: kind(factor) }).collect(),
            operands: operands.iter().zip(lists).map(|(ty, factors)| maps(ty, factors)).collect(),
            result: maps(&result, if self.gives.is_of_keys() { of_keys } else { of_queries }),
        }
    }
}
