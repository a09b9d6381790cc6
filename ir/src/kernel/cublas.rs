//! Recognises the matmuls that cuBLAS can run in place of a generated kernel.
//!
//! cuBLAS is column-major, so it is asked for the transposed product: its A is the nest's second operand, its B the
//! first, and its m counts the nest's columns.

use super::{Address, ExprKind, FusedLoop, Nest};
use crate::ids::ExprId;
use crate::op::Elementwise;
use crate::types::DType;
use serde::{Deserialize, Serialize};

/// cuBLAS takes extents and leading dimensions as C ints.
const MAX_INT: u64 = i32::MAX as u64;

/// A matmul with no prologue and no epilogue, as `cublasGemmStridedBatchedEx` takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CublasGemm {
    /// Its m, n and k, and the size of the batch.
    pub extents: [u32; 4],
    /// A, B and C.
    pub matrices: [CublasMatrix; 3],
    pub is_tf32: bool,
}

/// Distances are in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CublasMatrix {
    pub buffer: usize,
    pub dtype: DType,
    pub is_transposed: bool,
    pub offset: u64,
    /// The leading dimension.
    #[serde(rename = "pitch")]
    pub leading_dimension: u32,
    /// The distance to the next matrix of the batch.
    #[serde(rename = "spacing")]
    pub batch_stride: u64,
}

impl CublasGemm {
    pub fn of(nest: &Nest, is_tf32: bool) -> Option<Self> {
        let matmul = nest.matmul(false)?;
        let [store] = &nest.stores[..] else { return None };
        if nest.attention().is_some() || matmul.depth_range.is_some() || !is_bare_dot(nest, store.value, matmul.dot) {
            return None;
        }
        let [first, second] = &matmul.sides;
        let m = &second.axis;
        let n = &first.axis;
        let k = &matmul.depth;
        let batch = &matmul.batch;

        let a = CublasMatrix::of(nest, nest.plain_load(second.operand)?, m, k, batch)?;
        let b = CublasMatrix::of(nest, nest.plain_load(first.operand)?, k, n, batch)?;
        let c = CublasMatrix::of(nest, &store.address, m, n, batch)?;
        let has_supported_types = a.dtype == b.dtype && (c.dtype == a.dtype || c.dtype == DType::F32);
        let extents = [m, n, k, batch].map(FusedLoop::extent);
        if !has_supported_types || c.is_transposed || extents.iter().any(|&extent| extent > MAX_INT) {
            return None;
        }
        Some(Self {
            extents: extents.map(|extent| extent as u32),
            matrices: [a, b, c],
            is_tf32: is_tf32 && a.dtype == DType::F32,
        })
    }
}

impl CublasMatrix {
    /// The batch of `rows` × `columns` matrices at `address`, if they are column-major or row-major.
    fn of(nest: &Nest, address: &Address, rows: &FusedLoop, columns: &FusedLoop, batch: &FusedLoop) -> Option<Self> {
        if address.mask.is_some() {
            return None;
        }
        let column_major = leading_dimension(address, rows, columns);
        Some(Self {
            buffer: address.buffer,
            dtype: nest.buffers[address.buffer].dtype,
            is_transposed: column_major.is_none(),
            offset: u64::try_from(address.at.offset).ok()?,
            leading_dimension: column_major.or_else(|| leading_dimension(address, columns, rows))?,
            batch_stride: uniform_stride(address, batch)?,
        })
    }
}

/// Whether `stored` is the accumulator of `dot`, as it is or rounded once.
fn is_bare_dot(nest: &Nest, stored: ExprId, dot: ExprId) -> bool {
    match &nest.exprs[stored.index()].kind {
        ExprKind::Map(Elementwise::Cast, operands) => operands[0] == dot && nest.exprs[dot.index()].dtype == DType::F32,
        _ => stored == dot,
    }
}

/// The stride along `major`, if `address` is contiguous along `minor` and its lines do not overlap.
fn leading_dimension(address: &Address, minor: &FusedLoop, major: &FusedLoop) -> Option<u32> {
    // An axis of one position has no stride to speak of, so any will do.
    let leading = if major.extent() == 1 { minor.extent() } else { uniform_stride(address, major)? };
    let is_contiguous = minor.extent() == 1 || uniform_stride(address, minor) == Some(1);
    (is_contiguous && (minor.extent()..=MAX_INT).contains(&leading)).then_some(leading as u32)
}

/// The stride of `address` along `axis`, if it is the same everywhere and not negative.
fn uniform_stride(address: &Address, axis: &FusedLoop) -> Option<u64> {
    match axis.runs(&address.at)[..] {
        [run] => u64::try_from(run.stride).ok(),
        _ => None,
    }
}
