//! The grouped matmul of a mixture of experts: each row has an index, which picks the matrix that multiplies it.
//!
//! Rows are in any order and keep their dimensions `T`, so a batch or a sequence is split here as anywhere else. A device
//! sorts its own rows into groups. With `E` for the groups:
//!
//! | Form | Operands | Result |
//! | --- | --- | --- |
//! | rows | `x: [T.., K]`, `ids: [T..]`, `w: [E, K, N]` | `[T.., N]`: each row of `x` times `w[id]` |
//! | transposed rows | The same, with `w: [E, N, K]` | The same |
//! | weights | `x: [T.., M]`, `ids: [T..]`, `y: [T.., N]` | `[E, M, N]`: for each group, `xᵀ y` over its rows |
//!
//! The three are one another's gradients. `x` and `y` may be broadcast along `T`. A row whose index is out of range is in
//! no group: it gives zeros, and adds to no weight.

use super::factors::{DimMap, Factor, FactorKind, Factors};
use crate::types::{DType, Reduction, TensorType};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum GroupedMatmul {
    Rows,
    TransposedRows,
    Weights,
}

/// The numbers of an op's factors.
pub struct GroupedFactors {
    pub rows: std::ops::Range<usize>,
    pub groups: usize,
    /// The last dimension of `x`.
    pub of_x: usize,
    /// The last dimension of the result.
    pub of_result: usize,
}

impl GroupedMatmul {
    /// The numbers of the operands. The last is `w`, or `y`.
    pub const X: usize = 0;
    pub const IDS: usize = 1;
    pub const OTHER: usize = 2;

    pub fn of_rows(is_transposed: bool) -> Self {
        if is_transposed { Self::TransposedRows } else { Self::Rows }
    }

    /// As in every op, the first factors are the dimensions of the result.
    pub fn factor_numbers(self, row_rank: usize) -> GroupedFactors {
        match self {
            Self::Weights => GroupedFactors { groups: 0, of_x: 1, of_result: 2, rows: 3..3 + row_rank },
            _ => GroupedFactors { rows: 0..row_rank, of_result: row_rank, of_x: row_rank + 1, groups: row_rank + 2 },
        }
    }

    pub(super) fn suits(self, operands: &[&TensorType], result: &[u64]) -> bool {
        let [x, ids, other] = *operands else { return false };
        let row_length = |ty: &TensorType| {
            let (&length, rows) = ty.shape.split_last()?;
            let are_rows = rows.len() == ids.rank() && rows.iter().zip(&ids.shape).all(|(a, b)| a == b || *a == 1);
            are_rows.then_some(length)
        };
        let Some(length) = row_length(x) else { return false };
        let gives_rows_of = |columns: u64| result.split_last() == Some((&columns, &ids.shape));
        let fits = match (self, &other.shape[..], result) {
            (Self::Rows, &[_, depth, columns], _) | (Self::TransposedRows, &[_, columns, depth], _) => {
                depth == length && gives_rows_of(columns)
            }
            (Self::Weights, _, &[_, rows, columns]) => rows == length && row_length(other) == Some(columns),
            _ => false,
        };
        fits && x.dtype.widened() == DType::F32
    }

    pub(super) fn factors(self, operands: &[&TensorType], result: &TensorType) -> Factors {
        let [x, ids, other] = *operands else { unreachable!("the op is well typed") };
        let GroupedFactors { rows, groups, of_x, of_result } = self.factor_numbers(ids.rank());
        let is_weights = self == Self::Weights;
        let summed_sizes = if is_weights { ids.shape.clone() } else { vec![x.shape[ids.rank()], other.shape[0]] };
        let parallel = result.shape.iter().map(|&size| Factor { size, kind: FactorKind::Parallel });
        let summed = summed_sizes.into_iter().map(|size| Factor { size, kind: FactorKind::Reduced(Reduction::Sum) });

        let maps = |factors: &[usize]| factors.iter().map(|&factor| DimMap::Product(vec![factor])).collect::<Vec<_>>();
        let of_rows = |ty: &TensorType, last: usize| {
            let dims = rows.clone().zip(ty.shape.iter().zip(&ids.shape));
            let dims = dims.map(|(factor, (own, all))| DimMap::Product(if own == all { vec![factor] } else { vec![] }));
            dims.chain(maps(&[last])).collect::<Vec<_>>()
        };
        let of_other = match self {
            Self::Rows => maps(&[groups, of_x, of_result]),
            Self::TransposedRows => maps(&[groups, of_result, of_x]),
            Self::Weights => of_rows(other, of_result),
        };
        Factors {
            factors: parallel.chain(summed).collect(),
            operands: vec![of_rows(x, of_x), maps(&rows.clone().collect::<Vec<_>>()), of_other],
            result: maps(&(0..result.rank()).collect::<Vec<_>>()),
        }
    }
}
