//! Fused attention and its backward op, after Dao's FlashAttention-2. Neither needs its matrix of scores in memory.
//!
//! With `B` for the batch, `G` for the heads of keys, `R` for the heads of queries that share each of those, `Q` and
//! `K` for the positions of queries and keys, and `D` for the head dimension, the operands are:
//!
//! | Operand | Shape | Meaning |
//! | --- | --- | --- |
//! | queries | `[B, G, R, Q, D]` | |
//! | keys, values | `[B, G, K, D]` | |
//! | mask | broadcasts to `[B, G, R, Q, K]` | A bool that keeps a score, or a float that is added to it |
//! | last, positions | `[Q]` or `[B, Q]`, and `[K]`; or scalars | A query sees the keys whose position is at most its `last` |
//! | output gradient | `[B, G, R, Q, D]` | Only the backward op has this and the next two |
//! | log-sum-exp | `[B, G, R, Q, 1]` | The second result of the forward op |
//! | delta | `[B, G, R, Q, 1]` | The sum over `D` of the output times its gradient |
//! | segments | `[B, Q]` and `[B, K]` | The last two operands, if it has them. A query sees only keys of its own segment |
//!
//! A **score** is `scale` times the dot product of a query and a key, capped, masked, and -inf for a key that is not visible.
//! Causality is given by two vectors and not by the mask, so that a kernel can skip a whole tile of scores by comparing
//! two numbers, wherever a shard lies.

use super::factors::{DimMap, Factor, FactorKind, Factors};
use super::typing::broadcast_shapes;
use crate::types::{DType, Reduction, Scalar, TensorType};
use serde::{Deserialize, Serialize};

/// The attributes that the forward and the backward op share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attention {
    pub scale: Scalar,
    /// With a soft cap `c`, a score `s` becomes `c * tanh(s / c)`.
    pub softcap: Option<Scalar>,
    /// A query sees only so many positions, up to its `last`.
    pub window: Option<u32>,
    pub has_segments: bool,
    /// Whether a float mask of [`Self::HIDDEN`] or less takes the place of its score, so that a NaN there does not spread.
    pub mask_replaces: bool,
    /// Whether a query whose scores are all -inf gets an output of zeros. If not it gets NaN, as from a plain softmax.
    pub is_guarded: bool,
    /// Only in a device's own graph, and only for a window or part of a causal sequence. It changes no result.
    pub shard_visibility: Option<VisibleShare>,
}

/// The share of its scores that a kernel does not skip, for the cost model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VisibleShare(u16);

impl VisibleShare {
    pub fn new(share: f64) -> Self {
        Self((share * f64::from(u16::MAX)).round() as u16)
    }

    pub fn get(self) -> f64 {
        f64::from(self.0) / f64::from(u16::MAX)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum AttentionResult {
    /// The values weighted by the softmax of the scores.
    #[strum(serialize = "average")]
    Output,
    /// The logarithm of the sum of the exponentials of each query's scores.
    #[strum(serialize = "log_total")]
    LogSumExp,
    #[strum(serialize = "by_queries")]
    DQ,
    #[strum(serialize = "by_keys")]
    DK,
    #[strum(serialize = "by_values")]
    DV,
}

impl AttentionResult {
    /// The results of each op, in order.
    pub const FORWARD: [Self; 2] = [Self::Output, Self::LogSumExp];
    pub const BACKWARD: [Self; 3] = [Self::DQ, Self::DK, Self::DV];

    /// Its index among the results of its op.
    pub fn index(self) -> usize {
        match self {
            Self::Output | Self::DQ => 0,
            Self::LogSumExp | Self::DK => 1,
            Self::DV => 2,
        }
    }

    pub fn is_gradient(self) -> bool {
        Self::BACKWARD.contains(&self)
    }

    /// Whether the result has a row for each key, and not for each query. The results of one op that agree in this come
    /// from one kernel, as in FlashAttention-2.
    pub fn is_per_key(self) -> bool {
        matches!(self, Self::DK | Self::DV)
    }

    /// The earlier result whose kernel writes this one too.
    pub fn written_with(self) -> Option<Self> {
        match self {
            Self::LogSumExp => Some(Self::Output),
            Self::DV => Some(Self::DK),
            Self::Output | Self::DQ | Self::DK => None,
        }
    }

    /// How many matmuls it takes, beyond those of the result that it is [written with](Self::written_with).
    pub fn matmuls(self) -> u32 {
        match self {
            Self::LogSumExp => 0,
            Self::DV => 1,
            Self::Output => 2,
            Self::DQ | Self::DK => 3,
        }
    }
}

impl Attention {
    /// A mask that is this low swallows any ordinary score that it is added to. It is -1e30 as an f32.
    pub const HIDDEN: f64 = -1e30f32 as f64;

    /// The numbers of the factors.
    pub const BATCH: usize = 0;
    pub const KEY_HEADS: usize = 1;
    pub const REPEATS: usize = 2;
    pub const QUERIES: usize = 3;
    pub const KEYS: usize = 4;
    pub const HEAD_DIM: usize = 5;

    /// The numbers of the operands.
    pub const Q: usize = 0;
    pub const K: usize = 1;
    pub const V: usize = 2;
    pub const MASK: usize = 3;
    pub const LAST: usize = 4;
    pub const POSITIONS: usize = 5;
    pub const OUTPUT_GRADIENT: usize = 6;
    pub const LOG_SUM_EXP: usize = 7;
    pub const DELTA: usize = 8;

    /// Without the segments.
    pub const FORWARD_OPERANDS: usize = 6;
    pub const BACKWARD_OPERANDS: usize = 9;

    /// Guarded attention with this scale, and with nothing else.
    pub fn plain(scale: f64) -> Self {
        Self {
            scale: Scalar::Float(scale),
            softcap: None,
            window: None,
            has_segments: false,
            mask_replaces: false,
            is_guarded: true,
            shard_visibility: None,
        }
    }

    pub fn segment_operand_count(&self) -> usize {
        if self.has_segments { 2 } else { 0 }
    }

    /// The numbers of the segments of the queries and of the keys, among so many operands.
    pub fn segment_operands(&self, operand_count: usize) -> Option<[usize; 2]> {
        self.has_segments.then(|| [operand_count - 2, operand_count - 1])
    }

    /// The type of a result, if the operands suit the op.
    pub(super) fn result_type(&self, result: AttentionResult, operands: &[&TensorType]) -> Option<TensorType> {
        let (operands, segments) = operands.split_at(operands.len().checked_sub(self.segment_operand_count())?);
        let [queries, keys, values, mask, last, positions, ref backward @ ..] = *operands else { return None };
        let &[b, g, r, q, d] = &queries.shape[..] else { return None };
        let &[_, _, k, _] = &keys.shape[..] else { return None };
        let dtype = queries.dtype;
        let scores = [b, g, r, q, k];
        let per_query = TensorType::new(dtype.widened(), [b, g, r, q, 1]);
        let segment_types = [q, k].map(|count| TensorType::new(DType::I32, [b, count]));
        let suits = dtype.is_float()
            && matches!(self.scale, Scalar::Float(_))
            && self.softcap.is_none_or(|cap| matches!(cap, Scalar::Float(cap) if cap > 0.0 && cap.is_finite()))
            && self.window.is_none_or(|window| (1..=i32::MAX as u32).contains(&window))
            && *keys == TensorType::new(dtype, [b, g, k, d])
            && values == keys
            && [DType::Bool, dtype.widened()].contains(&mask.dtype)
            && broadcast_shapes(&mask.shape, &scores).is_some_and(|shape| shape == scores)
            && (holds_positions(last, q) || *last == segment_types[0])
            && holds_positions(positions, k)
            && segments.iter().zip(&segment_types).all(|(&given, wanted)| given == wanted)
            && (backward.is_empty() || backward == [queries, &per_query, &per_query]);
        suits.then(|| match result {
            AttentionResult::Output | AttentionResult::DQ => queries.clone(),
            AttentionResult::LogSumExp => per_query,
            AttentionResult::DK | AttentionResult::DV => keys.clone(),
        })
    }

    pub(super) fn factors(&self, result: AttentionResult, operands: &[&TensorType]) -> Factors {
        const PER_QUERY: &[usize] =
            &[Attention::BATCH, Attention::KEY_HEADS, Attention::REPEATS, Attention::QUERIES, Attention::HEAD_DIM];
        const PER_KEY: &[usize] = &[Attention::BATCH, Attention::KEY_HEADS, Attention::KEYS, Attention::HEAD_DIM];
        const PER_SCORE: &[usize] =
            &[Attention::BATCH, Attention::KEY_HEADS, Attention::REPEATS, Attention::QUERIES, Attention::KEYS];
        const OF_OPERANDS: [&[usize]; Attention::BACKWARD_OPERANDS] = [
            PER_QUERY,
            PER_KEY,
            PER_KEY,
            PER_SCORE,
            &[Attention::BATCH, Attention::QUERIES],
            &[Attention::KEYS],
            PER_QUERY,
            PER_QUERY,
            PER_QUERY,
        ];
        const OF_SEGMENTS: [&[usize]; 2] =
            [&[Attention::BATCH, Attention::QUERIES], &[Attention::BATCH, Attention::KEYS]];

        let of_operands = OF_OPERANDS[..operands.len() - self.segment_operand_count()].iter().chain(&OF_SEGMENTS);
        let sizes = operands[Self::Q].shape[..4].iter().chain(&operands[Self::K].shape[2..]);
        let ty = self.result_type(result, operands).expect("the op is well typed");
        Factors {
            factors: sizes
                .enumerate()
                .map(|(factor, &size)| Factor { size, kind: factor_kind(factor, result) })
                .collect(),
            operands: operands.iter().zip(of_operands).map(|(ty, factors)| dim_maps(ty, factors)).collect(),
            result: dim_maps(&ty, if result.is_per_key() { PER_KEY } else { PER_QUERY }),
        }
    }
}

/// Whether `ty` has a position for each of `count` queries or keys, or one for them all.
fn holds_positions(ty: &TensorType, count: u64) -> bool {
    ty.dtype == DType::I32 && (ty.rank() == 0 || ty.shape == [count])
}

fn factor_kind(factor: usize, result: AttentionResult) -> FactorKind {
    use AttentionResult::{DK, DQ, DV, LogSumExp, Output};
    match (factor, result) {
        (Attention::HEAD_DIM, _) => FactorKind::Whole,
        (Attention::REPEATS | Attention::QUERIES, DK | DV) | (Attention::KEYS, DQ) => {
            FactorKind::Reduced(Reduction::Sum)
        }
        // The softmax needs the log-sum-exp of all keys, which the backward op is given and the forward op must find.
        (Attention::KEYS, Output | LogSumExp) => FactorKind::Combined,
        _ => FactorKind::Parallel,
    }
}

/// The maps of a tensor whose dimensions are the last of `factors`. One of size 1 is broadcast, or has nothing to split.
fn dim_maps(ty: &TensorType, factors: &[usize]) -> Vec<DimMap> {
    let dims = ty.shape.iter().zip(&factors[factors.len() - ty.rank()..]);
    dims.map(|(&size, &factor)| DimMap::Product(if size == 1 { vec![] } else { vec![factor] })).collect()
}
