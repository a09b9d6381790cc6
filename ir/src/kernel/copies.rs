//! The operands that a GPU can move without its threads' help: by `cp.async`, through a tensor map, or in cuBLAS.

use super::{Address, ExprKind, FusedLoop, MatmulDim, MatmulLoops, Nest};
use crate::ids::ExprId;
use crate::types::DType;
use serde::{Deserialize, Serialize};

/// The bytes that one `cp.async` moves, to which a tensor map's addresses and strides are aligned too.
pub const CP_ASYNC_BYTES: u32 = 16;

/// The bytes of a line of a swizzled tile, which is one row of the banks of shared memory.
pub const SWIZZLE_BYTES: u32 = 128;

/// The arguments of `cuTensorMapEncodeTiled`, for elements of 16 bits and a swizzle of [`SWIZZLE_BYTES`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TmaDescriptor {
    pub buffer: usize,
    /// In bytes.
    pub offset: u64,
    /// Innermost first.
    pub dimensions: Vec<TmaDimension>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TmaDimension {
    pub extent: u64,
    /// In bytes.
    pub stride: u64,
    /// The extent of the box that one copy moves.
    pub size: u32,
    /// The operand's axis that it is part of, and how far one step moves along that. Its side counts as the columns.
    pub along: MatmulDim,
    pub step: u64,
}

/// A matmul with no prologue and no epilogue, as `cublasGemmStridedBatchedEx` takes it: in column-major order, so that the
/// nest's columns come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CublasGemm {
    /// Its m, n and k, and the size of the batch.
    pub extents: [u32; 4],
    /// A, B and C.
    pub matrices: [CublasMatrix; 3],
    pub is_tf32: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CublasMatrix {
    pub buffer: usize,
    pub dtype: DType,
    pub is_transposed: bool,
    /// In elements: where it starts, its leading dimension, and the distance to the next of the batch.
    pub offset: u64,
    pub pitch: u32,
    pub spacing: u64,
}

impl Nest {
    /// The load that is all there is to an operand, if each of its chunks `along` an axis is aligned, and masked as a whole.
    pub fn copyable(&self, operand: ExprId, along: &FusedLoop) -> Option<&Address> {
        let ExprKind::Load(address @ Address { lookup: None, .. }) = &self.exprs[operand.index()].kind else {
            return None;
        };
        let (buffer, inner) = (self.buffers[address.buffer], along.loops().last()?);
        let lanes = u64::from(CP_ASYNC_BYTES) / buffer.dtype.size();
        let others = address
            .at
            .strides
            .iter()
            .enumerate()
            .filter(|&(number, _)| number != inner && self.loops[number].extent > 1);
        let mut steps = others
            .map(|(_, stride)| stride.unsigned_abs())
            .chain([address.at.offset.unsigned_abs(), self.loops[inner].extent]);
        let is_aligned = buffer.alignment >= CP_ASYNC_BYTES.into() && steps.all(|step| step.is_multiple_of(lanes));
        let is_masked_alike = address.mask.is_none_or(|mask| !self.dependence()[mask.index()][inner]);
        (address.at.strides[inner] == 1 && is_aligned && is_masked_alike).then_some(address)
    }

    /// If a matmul's operand is copyable, whether that is along the depth or along its side.
    pub fn copied_along_depth(&self, product: &MatmulLoops, operand: usize) -> Option<bool> {
        let side = &product.sides[operand];
        [(true, &product.depth), (false, &side.axis)]
            .into_iter()
            .find_map(|(is_depth, axis)| self.copyable(side.operand, axis).map(|_| is_depth))
    }
}

impl TmaDescriptor {
    /// The map whose boxes make up tiles of an operand that are `size` along its side, and one swizzled line deep.
    pub fn of(nest: &Nest, product: &MatmulLoops, operand: usize, size: u32) -> Option<Self> {
        let (side, line, along_depth) =
            (&product.sides[operand], SWIZZLE_BYTES / 2, nest.copied_along_depth(product, operand)?);
        let address =
            nest.plain_load(side.operand).filter(|address| address.mask.is_none() && address.at.offset >= 0)?;
        let axes = [
            (&product.depth, MatmulDim::Depth, line),
            (&side.axis, MatmulDim::Columns, if along_depth { size } else { line }),
            (&product.batch, MatmulDim::Batch, 1),
        ];
        let mut dimensions = Vec::new();
        for (axis, along, size) in axes {
            let (runs, mut step) = (axis.runs(&address.at), 1);
            (runs.len() == 1 || runs[0].extent.is_multiple_of(size.into())).then_some(())?;
            for run in runs {
                if along != MatmulDim::Batch || run.stride != 0 {
                    let stride = u64::try_from(run.stride).ok().filter(|stride| (1..1 << 39).contains(stride))? * 2;
                    let size = if step == 1 { size } else { 1 };
                    dimensions.push(TmaDimension { extent: run.extent, stride, size, along, step });
                }
                step *= run.extent;
            }
            (step < 1 << 30).then_some(())?;
        }
        dimensions.sort_by_key(|dimension| dimension.stride);
        (dimensions.len() <= 5).then_some(Self {
            buffer: address.buffer,
            offset: address.at.offset as u64 * 2,
            dimensions,
        })
    }
}

impl CublasGemm {
    pub fn of(nest: &Nest, is_tf32: bool) -> Option<Self> {
        let (product, [store]) = (nest.matmul(false).filter(|_| nest.attention().is_none())?, &nest.stores[..]) else {
            return None;
        };
        let ([rows, columns], depth) = (&product.sides, &product.depth);
        let matrix = |address: &Address, [down, across]: [&FusedLoop; 2]| {
            let stride = |axis: &FusedLoop| match axis.runs(&address.at)[..] {
                [run] => u64::try_from(run.stride).ok(),
                _ => None,
            };
            let pitch = |[down, across]: [&FusedLoop; 2]| {
                let pitch = if across.extent() == 1 { down.extent() } else { stride(across)? };
                ((down.extent() == 1 || stride(down)? == 1) && pitch >= down.extent())
                    .then_some(i32::try_from(pitch).ok()? as u32)
            };
            let (is_transposed, pitch) =
                pitch([down, across]).map(|it| (false, it)).or_else(|| Some((true, pitch([across, down])?)))?;
            let (buffer, offset) =
                (address.buffer, u64::try_from(address.at.offset).ok().filter(|_| address.mask.is_none())?);
            Some(CublasMatrix {
                buffer,
                dtype: nest.buffers[buffer].dtype,
                is_transposed,
                offset,
                pitch,
                spacing: stride(&product.batch)?,
            })
        };
        let [a, b, c] = [
            matrix(nest.plain_load(columns.operand)?, [&columns.axis, depth])?,
            matrix(nest.plain_load(rows.operand)?, [depth, &rows.axis])?,
            matrix(&store.address, [&columns.axis, &rows.axis])?,
        ];
        let is_plain = match &nest.exprs[store.value.index()].kind {
            ExprKind::Map(crate::op::Elementwise::Cast, from) => {
                from[0] == product.dot && nest.exprs[from[0].index()].dtype == DType::F32
            }
            _ => store.value == product.dot,
        };
        let suits = a.dtype == b.dtype && [a.dtype, DType::F32].contains(&c.dtype) && !c.is_transposed;
        let extents = [&columns.axis, &rows.axis, depth, &product.batch].map(FusedLoop::extent);
        (is_plain && suits && extents.iter().all(|&extent| extent < 1 << 31)).then(|| Self {
            extents: extents.map(|extent| extent as u32),
            matrices: [a, b, c],
            is_tf32: is_tf32 && a.dtype == DType::F32,
        })
    }
}
