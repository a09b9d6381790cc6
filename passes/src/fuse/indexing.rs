//! Indices as affine functions of a kernel's loop variables.
//!
//! An element has either a **flat** index, which is its row-major position, or an index for each dimension. A reshape
//! keeps the flat index, and every other op is described by dimensions, so fusion converts between the two.

use tg_ir::check::Interval;
use tg_ir::kernel::{Affine, Loop};
use tg_ir::op::DimMap;
use tg_ir::types::strides;

/// Why an index cannot be followed from an op's result to its operands.
#[derive(Clone, Copy, Debug)]
pub enum FusionObstacle {
    /// It can, after this split.
    NeedsLoopSplit(LoopSplit),
    /// With the reason, for the log.
    Illegal(&'static str),
}

/// Strip-mining: one loop becomes an outer and an inner loop.
#[derive(Clone, Copy, Debug)]
pub struct LoopSplit {
    pub loop_number: usize,
    pub inner_extent: u64,
}

const NOT_AFFINE: FusionObstacle = FusionObstacle::Illegal("its indices are not affine in the consumer's loops");

pub fn constant_index(loop_count: usize, offset: i64) -> Affine {
    Affine { offset, strides: vec![0; loop_count] }
}

/// `offset` plus the sum of some indices, each times a coefficient.
pub fn linear_combination<'a>(
    loop_count: usize,
    offset: i64,
    terms: impl IntoIterator<Item = (&'a Affine, i64)>,
) -> Affine {
    let mut sum = constant_index(loop_count, offset);
    for (index, coefficient) in terms {
        sum.offset += index.offset * coefficient;
        for (total, stride) in sum.strides.iter_mut().zip(&index.strides) {
            *total += stride * coefficient;
        }
    }
    sum
}

/// The variable of one loop. That of a single iteration is plain zero, so that equal indices are written alike.
pub fn loop_variable(loops: &[Loop], number: usize) -> Affine {
    let mut variable = constant_index(loops.len(), 0);
    if loops[number].extent > 1 {
        variable.strides[number] = 1;
    }
    variable
}

pub fn loop_variables(loops: &[Loop]) -> Vec<Affine> {
    (0..loops.len()).map(|number| loop_variable(loops, number)).collect()
}

/// The least and greatest value of an index.
pub fn index_bounds(loops: &[Loop], index: &Affine) -> Interval {
    let mut bounds = Interval::new(index.offset, index.offset);
    for (kernel_loop, stride) in loops.iter().zip(&index.strides) {
        let reach = (kernel_loop.extent as i64 - 1) * stride;
        bounds.least += reach.min(0);
        bounds.greatest += reach.max(0);
    }
    bounds
}

/// The index in each dimension of one of an op's tensors, from the index along each factor of the op.
///
/// Reshapes do not come here, so a [`DimMap::Product`] has at most one factor.
pub fn dims_from_factors(loop_count: usize, maps: &[DimMap], factor_indices: &[Affine]) -> Vec<Affine> {
    let mut dims = Vec::with_capacity(maps.len());
    for map in maps {
        dims.push(match map {
            DimMap::Product(factors) => {
                linear_combination(loop_count, 0, factors.iter().map(|&factor| (&factor_indices[factor], 1)))
            }
            DimMap::Affine { offset, terms } => {
                let terms = terms.iter().map(|&(factor, step)| (&factor_indices[factor], step));
                linear_combination(loop_count, *offset, terms)
            }
        });
    }
    dims
}

/// The flat index of the element at `dims` in a tensor of `shape`.
pub fn linearize(loop_count: usize, dims: &[Affine], shape: &[u64]) -> Affine {
    let dim_strides = strides(shape).into_iter().map(|stride| stride as i64);
    linear_combination(loop_count, 0, dims.iter().zip(dim_strides))
}

/// The inverse of [`linearize`]. The result is affine only if each loop stays within one dimension.
pub fn delinearize(loops: &[Loop], flat: &Affine, shape: &[u64]) -> Result<Vec<Affine>, FusionObstacle> {
    let dim_strides: Vec<i64> = strides(shape).into_iter().map(|stride| stride as i64).collect();
    let mut dims = Vec::with_capacity(shape.len());
    for (dim_stride, &size) in dim_strides.iter().zip(shape) {
        dims.push(constant_index(loops.len(), flat.offset / dim_stride % size as i64));
    }

    for (loop_number, (kernel_loop, &stride)) in loops.iter().zip(&flat.strides).enumerate() {
        if stride == 0 || kernel_loop.extent == 1 {
            continue;
        }
        // A loop moves in the outermost dimension whose stride is no greater than its own, and by whole steps.
        let dim = dim_strides.iter().position(|&dim_stride| dim_stride <= stride.abs()).ok_or(NOT_AFFINE)?;
        if stride % dim_strides[dim] != 0 {
            return Err(NOT_AFFINE);
        }
        let step = (stride / dim_strides[dim]).unsigned_abs();
        if step * (kernel_loop.extent - 1) >= shape[dim] {
            // The loop carries into the next dimension out. If it does so at regular intervals, an inner loop can run
            // over this dimension and an outer one over the carries.
            let inner_extent = shape[dim] / step;
            if shape[dim].is_multiple_of(step) && inner_extent > 1 && kernel_loop.extent.is_multiple_of(inner_extent) {
                return Err(FusionObstacle::NeedsLoopSplit(LoopSplit { loop_number, inner_extent }));
            }
            return Err(NOT_AFFINE);
        }
        dims[dim].strides[loop_number] = stride / dim_strides[dim];
    }

    // Loops that each fit a dimension may still carry when they are added to one another and to the offset.
    for (index, &size) in dims.iter().zip(shape) {
        let bounds = index_bounds(loops, index);
        if bounds.least < 0 || bounds.greatest >= size as i64 {
            return Err(NOT_AFFINE);
        }
    }
    Ok(dims)
}
