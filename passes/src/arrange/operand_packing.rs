//! Packs a small operand of a GPU's matmul into a dense copy.
//!
//! Tensor cores are fed fastest by asynchronous copies (`cp.async` or TMA), and those need both operands to be dense
//! and aligned. If just a small one is not, as the weights of a convolution are not, a kernel of its own makes it so
//! first.

use super::fission::{KernelPair, add_workspace};
use crate::select::GpuSelector;
use tg_ir::kernel::{ExprKind, LoopRole, MatmulLoops, Nest, NestKind, Store};
use tg_topology::Processor;

/// An operand is worth a kernel if each of its elements is used this often.
const MIN_USES_PER_ELEMENT: u64 = 256;
/// An operand must have this many rows or columns to be worth a tile of the tensor cores.
const MIN_SIDE_EXTENT: u64 = 16;
/// The depth must be a multiple of this many elements, for each row of the copy to be aligned for `cp.async`.
const DEPTH_ALIGNMENT: u64 = 8;

pub fn pack_operand(nest: &Nest, processor: &Processor) -> Option<KernelPair> {
    let gpu = GpuSelector::of(processor)?;
    if nest.kind() != NestKind::Matmul {
        return None;
    }
    let matmul = nest.matmul(false)?;
    let side = only_uncopyable_side(nest, &matmul)?;
    if matmul.depth_range.is_some() || !is_worth_packing(&matmul, side) || !gpu.supports_multistage_gemm(nest, &matmul)
    {
        return None;
    }

    // The copy has the depth innermost.
    let operand = matmul.sides[side].operand;
    let operand_loops: Vec<usize> =
        matmul.batch.loops().chain(matmul.sides[side].axis.loops()).chain(matmul.depth.loops()).collect();
    let mut consumer = nest.clone();
    let address = add_workspace(&mut consumer, &operand_loops, nest.exprs[operand.index()].dtype);

    // The producer is the operand's prologue, run once for each element.
    let mut producer = consumer.clone();
    for (number, kernel_loop) in producer.loops.iter_mut().enumerate() {
        kernel_loop.role = LoopRole::Parallel;
        if !operand_loops.contains(&number) {
            kernel_loop.extent = 1;
        }
    }
    producer.stores = vec![Store { address: address.clone(), value: operand, add: false }];

    consumer.exprs[operand.index()].kind = ExprKind::Load(address);
    is_copyable(&consumer, &matmul, side).then_some(KernelPair { producer, consumer })
}

fn is_copyable(nest: &Nest, matmul: &MatmulLoops, side: usize) -> bool {
    nest.cp_async_along_depth(matmul, side).is_some()
}

/// The side whose operand cannot be copied asynchronously, if the other's can.
fn only_uncopyable_side(nest: &Nest, matmul: &MatmulLoops) -> Option<usize> {
    match (is_copyable(nest, matmul, 0), is_copyable(nest, matmul, 1)) {
        (false, true) => Some(0),
        (true, false) => Some(1),
        _ => None,
    }
}

fn is_worth_packing(matmul: &MatmulLoops, side: usize) -> bool {
    let side_extent = matmul.sides[side].axis.extent();
    let uses_per_element = matmul.sides[1 - side].axis.extent();
    let depth = matmul.depth.extent();
    let is_no_larger_than_result = depth <= uses_per_element;
    uses_per_element >= MIN_USES_PER_ELEMENT
        && is_no_larger_than_result
        && depth.is_multiple_of(DEPTH_ALIGNMENT)
        && side_extent >= MIN_SIDE_EXTENT
}
