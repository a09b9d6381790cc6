//! Descriptors for Hopper's Tensor Memory Accelerator (TMA), which copies a whole box of a tensor into shared memory.
//!
//! CUDA calls a descriptor a tensor map. The runtime encodes it at load, when the arena's address is known.

use super::hardware::{HALF_BYTES, SWIZZLE_BYTES};
use super::{Affine, FusedLoop, MatmulDim, MatmulLoops, Nest};
use serde::{Deserialize, Serialize};

/// The elements of one swizzled line.
const LINE_ELEMENTS: u32 = SWIZZLE_BYTES / HALF_BYTES;

/// A stride in bytes must be below 2^40. This is the same bound in elements.
const STRIDE_LIMIT: u64 = 1 << 39;

/// A bound on the extent of an axis, which keeps the coordinates of its boxes in i32.
const EXTENT_LIMIT: u64 = 1 << 30;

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
    #[serde(rename = "size")]
    pub box_size: u32,
    /// The operand's axis that it is part of, and how far one step moves along that. Its side counts as the columns.
    /// With none, it runs over the matrices among which the operand's lookup picks.
    pub along: Option<MatmulDim>,
    pub step: u64,
}

impl TmaDescriptor {
    /// The most dimensions that a descriptor may have.
    pub const MAX_RANK: usize = 5;

    /// The descriptor whose boxes make up tiles of an operand that are `size` along its side, and one swizzled line deep.
    pub fn of(nest: &Nest, matmul: &MatmulLoops, operand: usize, size: u32) -> Option<Self> {
        let side = &matmul.sides[operand];
        let is_along_depth = nest.cp_async_along_depth(matmul, operand)?;
        let address = nest.matrix_load(side.operand)?;
        if address.mask.is_some() || address.at.offset < 0 {
            return None;
        }

        // A box is one swizzled line in the contiguous direction. If that is the side, a tile takes several boxes.
        let side_box = if is_along_depth { size } else { LINE_ELEMENTS };
        let mut dimensions = dimensions_of(&matmul.depth, MatmulDim::Depth, &address.at, LINE_ELEMENTS)?;
        dimensions.extend(dimensions_of(&side.axis, MatmulDim::Columns, &address.at, side_box)?);
        dimensions.extend(dimensions_of(&matmul.batch, MatmulDim::Batch, &address.at, 1)?);
        if let Some((_, stride)) = address.lookup {
            let stride = u64::try_from(stride).ok().filter(|stride| (1..STRIDE_LIMIT).contains(stride))?;
            let extent = nest.buffers[address.buffer].elements.checked_sub(address.at.offset as u64)?.div_ceil(stride);
            let stride = stride * u64::from(HALF_BYTES);
            dimensions.push(TmaDimension { extent, stride, box_size: 1, along: None, step: 1 });
        }
        if dimensions.len() > Self::MAX_RANK {
            return None;
        }
        dimensions.sort_by_key(|dimension| dimension.stride);
        Some(Self { buffer: address.buffer, offset: address.at.offset as u64 * u64::from(HALF_BYTES), dimensions })
    }
}

/// One dimension for each strided run that `at` makes along `axis`, if TMA can follow them in boxes of `box_size`.
fn dimensions_of(axis: &FusedLoop, along: MatmulDim, at: &Affine, box_size: u32) -> Option<Vec<TmaDimension>> {
    let runs = axis.runs(at);
    // A box lies within the innermost run, and cannot continue into the next.
    if runs.len() > 1 && !runs[0].extent.is_multiple_of(box_size.into()) {
        return None;
    }
    let mut dimensions = Vec::new();
    let mut step = 1;
    for run in runs {
        let is_broadcast_over_batch = along == MatmulDim::Batch && run.stride == 0;
        if !is_broadcast_over_batch {
            let stride = u64::try_from(run.stride).ok()?;
            if !(1..STRIDE_LIMIT).contains(&stride) {
                return None;
            }
            dimensions.push(TmaDimension {
                extent: run.extent,
                stride: stride * u64::from(HALF_BYTES),
                box_size: if step == 1 { box_size } else { 1 },
                along: Some(along),
                step,
            });
        }
        step *= run.extent;
    }
    (step < EXTENT_LIMIT).then_some(dimensions)
}
