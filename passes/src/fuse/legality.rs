//! Whether a kernel's loops can index the operands of a value that it would inline, and how.
//!
//! Nothing here changes the kernel, since a value is inlined into all its consumers or into none. A reduction or a
//! matmul needs loops of its own, and the kernel must then still be one of the kinds in [`tg_ir::kernel::NestKind`].

use super::draft::{ElementAccess, KernelDraft};
use super::indexing::FusionObstacle::{self, Illegal};
use super::indexing::{constant_index, delinearize, dims_from_factors, linear_combination, linearize, loop_variable};
use crate::communicate::{LocalOp, StridedCopy};
use tg_ir::graph::Node;
use tg_ir::kernel::{Affine, Loop, LoopRole};
use tg_ir::op::{FactorKind, Factors, Op};
use tg_ir::types::{DType, TensorType};

/// A row that is reduced and then used again is kept in one kernel up to this length. Beyond it, a second pass would
/// miss the cache anyway, and a kernel of its own can spread that pass over more threads.
pub const MAX_FUSED_ROW_LENGTH: u64 = 1 << 18;

/// How a kernel would reach the operands of a value.
pub struct InliningPlan {
    /// The kernel's loops afterwards.
    pub loops: Vec<Loop>,
    pub operands: Vec<ElementAccess>,
    /// For a matmul, the operand that gives the rows.
    pub row_operand: Option<usize>,
}

/// How `draft` would compute the element of `node` at `access`.
pub fn plan_inlining(
    draft: &KernelDraft,
    access: &ElementAccess,
    node: &Node<LocalOp>,
    operand_types: &[&TensorType],
) -> Result<InliningPlan, FusionObstacle> {
    let operands = match &node.op {
        LocalOp::Table(_) | LocalOp::Compute(Op::Constant(_)) => Vec::new(),
        LocalOp::Compute(Op::Iota) => {
            // Its value will be its flat index, which must be the whole of the access.
            access.dims_in(&draft.loops, &node.ty.shape)?;
            Vec::new()
        }
        LocalOp::Compute(Op::Reshape) => vec![access.reshaped()],
        LocalOp::Compute(Op::Map(_)) if broadcasts_only_scalars(&node.ty, operand_types) => {
            elementwise_accesses(draft, access, &node.ty, operand_types)
        }
        LocalOp::Compute(op) => return plan_by_factors(draft, access, op, &node.ty, operand_types),
        LocalOp::Rearrange(moves) => vec![move_source_access(draft, access, &moves[0])?],
        LocalOp::Kernel(_) => return Err(Illegal("it has a kernel of its own")),
        LocalOp::Exchange { .. } | LocalOp::Loop(_) => return Err(Illegal("it is an exchange")),
    };
    Ok(InliningPlan { loops: draft.loops.clone(), operands, row_operand: None })
}

fn broadcasts_only_scalars(result: &TensorType, operand_types: &[&TensorType]) -> bool {
    operand_types.iter().all(|ty| ty.shape == result.shape || ty.elements() == 1)
}

/// Passes an access on as it is. This needs no index for each dimension, so it works behind any reshape or lookup.
fn elementwise_accesses(
    draft: &KernelDraft,
    access: &ElementAccess,
    result: &TensorType,
    operand_types: &[&TensorType],
) -> Vec<ElementAccess> {
    let loop_count = draft.loops.len();
    let mut accesses = Vec::with_capacity(operand_types.len());
    for ty in operand_types {
        if ty.shape == result.shape {
            accesses.push(access.clone());
        } else {
            let only_element = ElementAccess::at(loop_count, vec![constant_index(loop_count, 0); ty.rank()], &ty.shape);
            accesses.push(ElementAccess { is_matmul_operand: access.is_matmul_operand, ..only_element });
        }
    }
    accesses
}

/// The access to the source of a move that is a strided view.
fn move_source_access(
    draft: &KernelDraft,
    access: &ElementAccess,
    view: &StridedCopy,
) -> Result<ElementAccess, FusionObstacle> {
    let reshaped = access.reshaped();
    let dims = reshaped.dims_in(&draft.loops, &view.extents)?;
    let terms = dims.iter().zip(view.from.strides.iter().copied());
    Ok(ElementAccess { flat: linear_combination(draft.loops.len(), view.from.offset, terms), ..reshaped })
}

/// The general case, which goes from the result's dimensions to the op's factors, and from those to each operand.
fn plan_by_factors(
    draft: &KernelDraft,
    access: &ElementAccess,
    op: &Op,
    result: &TensorType,
    operand_types: &[&TensorType],
) -> Result<InliningPlan, FusionObstacle> {
    // An op's first factors are the dimensions of its result.
    let mut factor_indices = access.dims_in(&draft.loops, &result.shape)?;
    let factors = Factors::of(op, operand_types, result);
    factor_indices.resize(factors.factors.len(), constant_index(draft.loops.len(), 0));

    let mut loops = draft.loops.clone();
    let mut row_operand = None;
    if let Op::Reduce { .. } | Op::Contract(_) = op {
        check_admits_reduction(draft, access)?;
        let reduced_factors: Vec<usize> = (0..factors.factors.len())
            .filter(|&factor| matches!(factors.factors[factor].kind, FactorKind::Reduced(_)))
            .collect();
        let sizes: Vec<u64> = reduced_factors.iter().map(|&factor| factors.factors[factor].size).collect();

        // Matmul kernels accumulate in f32. Any other contraction is a row reduction of elementwise products.
        let suits_matmul_kernels = matches!(op, Op::Contract(_)) && operand_types[0].dtype.widened() == DType::F32;
        let reduced_indices =
            if suits_matmul_kernels && let Some(matmul) = matmul_roles(draft, &factor_indices, &factors) {
                row_operand = Some(matmul.row_operand);
                add_matmul_loops(&mut loops, &matmul.roles, &access.flat, &sizes)?
            } else {
                add_row_reduction_loops(&mut loops, &access.flat, &sizes)?
            };
        for (factor, index) in reduced_factors.into_iter().zip(reduced_indices) {
            factor_indices[factor] = index;
        }
    }

    let mut operands = Vec::with_capacity(operand_types.len());
    for (maps, ty) in factors.operands.iter().zip(operand_types) {
        let dims = dims_from_factors(loops.len(), maps, &factor_indices);
        operands.push(ElementAccess {
            mask: access.mask,
            is_matmul_operand: access.is_matmul_operand || row_operand.is_some(),
            ..ElementAccess::at(loops.len(), dims, &ty.shape)
        });
    }
    Ok(InliningPlan { loops, operands, row_operand })
}

fn check_admits_reduction(draft: &KernelDraft, access: &ElementAccess) -> Result<(), FusionObstacle> {
    if draft.has_loop(LoopRole::Row) {
        Err(Illegal("its consumer's kernel has a matmul already"))
    } else if draft.has_loop(LoopRole::Serial) {
        Err(Illegal("its consumer is a scatter or a top-k"))
    } else if access.mask.is_some() {
        Err(Illegal("a reduction cannot be read under a mask"))
    } else {
        Ok(())
    }
}

/// The loops of several iterations on which an index does not depend.
fn broadcast_loops(loops: &[Loop], index: &Affine) -> Vec<usize> {
    (0..loops.len()).filter(|&number| loops[number].extent > 1 && index.strides[number] == 0).collect()
}

fn has_reduced_loop(loops: &[Loop]) -> bool {
    loops.iter().any(|kernel_loop| kernel_loop.role == LoopRole::Reduced)
}

/// Adds a reduced loop for each size, and at least one, and gives their variables.
fn add_reduced_loops(loops: &mut Vec<Loop>, sizes: &[u64]) -> Vec<Affine> {
    let first = loops.len();
    loops.extend(sizes.iter().map(|&extent| Loop { extent, role: LoopRole::Reduced }));
    loops.push(Loop { extent: 1, role: LoopRole::Reduced });
    (first..first + sizes.len()).map(|number| loop_variable(loops, number)).collect()
}

/// Makes the kernel a matmul whose epilogue is all that it did so far, and gives the indices along the depth.
fn add_matmul_loops(
    loops: &mut Vec<Loop>,
    roles: &[LoopRole],
    result_index: &Affine,
    depth_sizes: &[u64],
) -> Result<Vec<Affine>, FusionObstacle> {
    if has_reduced_loop(loops) {
        return Err(Illegal("a matmul's epilogue cannot reduce"));
    }
    if !broadcast_loops(loops, result_index).is_empty() {
        return Err(Illegal("a matmul's epilogue cannot broadcast its result"));
    }
    for (kernel_loop, &role) in loops.iter_mut().zip(roles) {
        kernel_loop.role = role;
    }
    // A matmul has a loop of each role even if one side is a vector.
    loops.push(Loop { extent: 1, role: LoopRole::Row });
    loops.push(Loop { extent: 1, role: LoopRole::Column });
    Ok(add_reduced_loops(loops, depth_sizes))
}

/// The indices along reduced factors of these sizes, for a reduction whose result is read at `result_index`.
///
/// If that result is broadcast, as the maximum in a softmax is, the loops that broadcast it must make up exactly one
/// row, and they become the reduced loops. All the reductions of a kernel share those.
fn add_row_reduction_loops(
    loops: &mut Vec<Loop>,
    result_index: &Affine,
    sizes: &[u64],
) -> Result<Vec<Affine>, FusionObstacle> {
    let row_loops = broadcast_loops(loops, result_index);
    if has_reduced_loop(loops) {
        let reduced_loops =
            (0..loops.len()).filter(|&number| loops[number].role == LoopRole::Reduced && loops[number].extent > 1);
        if !reduced_loops.eq(row_loops.iter().copied()) {
            return Err(Illegal("its consumer's kernel reduces along other loops"));
        }
    } else if row_loops.is_empty() {
        return Ok(add_reduced_loops(loops, sizes));
    }

    let row_extents: Vec<u64> = row_loops.iter().map(|&number| loops[number].extent).collect();
    let row_length: u64 = row_extents.iter().product();
    if row_length != sizes.iter().product::<u64>() {
        return Err(Illegal("it is broadcast over a row of another length"));
    }
    if row_length > MAX_FUSED_ROW_LENGTH {
        return Err(Illegal("its row is too long to stay in the cache"));
    }
    for &number in &row_loops {
        loops[number].role = LoopRole::Reduced;
    }
    let variables: Vec<Affine> = row_loops.iter().map(|&number| loop_variable(loops, number)).collect();
    delinearize(loops, &linearize(loops.len(), &variables, &row_extents), sizes)
}

struct MatmulRoles {
    row_operand: usize,
    /// One for each of the kernel's loops.
    roles: Vec<LoopRole>,
}

/// Sorts the kernel's loops into the batch, rows and columns of a contraction. There is no answer if all are the batch.
fn matmul_roles(draft: &KernelDraft, factor_indices: &[Affine], factors: &Factors) -> Option<MatmulRoles> {
    let sole_operands: Vec<Option<usize>> =
        (0..draft.loops.len()).map(|number| sole_operand_along(draft, number, factor_indices, factors)).collect();

    // The columns are the side along which the kernel's stores are closest together.
    let store_strides = &draft.store.address.at.strides;
    let (_, column_operand) = sole_operands
        .iter()
        .zip(store_strides)
        .filter_map(|(&operand, stride)| Some((stride.abs(), operand?)))
        .min()?;

    let roles = sole_operands.into_iter().map(|operand| match operand {
        None => LoopRole::Parallel,
        Some(operand) if operand == column_operand => LoopRole::Column,
        Some(_) => LoopRole::Row,
    });
    Some(MatmulRoles { row_operand: 1 - column_operand, roles: roles.collect() })
}

/// The operand of a contraction that varies along a loop, if just one does.
fn sole_operand_along(
    draft: &KernelDraft,
    loop_number: usize,
    factor_indices: &[Affine],
    factors: &Factors,
) -> Option<usize> {
    if draft.loops[loop_number].extent <= 1 {
        return None;
    }
    let factor = factor_indices.iter().position(|index| index.strides[loop_number] != 0)?;
    let is_in_first = factors.operands[0].iter().any(|map| map.uses(factor));
    let is_in_second = factors.operands[1].iter().any(|map| map.uses(factor));
    match (is_in_first, is_in_second) {
        (true, false) => Some(0),
        (false, true) => Some(1),
        _ => None,
    }
}
