//! Tensor cores are fed fastest by copies that need no thread's help, and those need both operands to be dense and aligned.
//! If just a small one is not, as the weights of a convolution are, a kernel of its own makes it so first.

use super::{Halves, dense};
use crate::select::Gpu;
use tg_ir::kernel::{ExprKind, LoopRole, Nest, NestKind, Store};
use tg_topology::Processor;

/// An operand is worth a kernel if each of its elements is used this often.
const LEAST_USES: u64 = 256;

pub fn stage(nest: &Nest, processor: &Processor) -> Option<Halves> {
    let (gpu, product) = (Gpu::of(processor)?, nest.matmul(false).filter(|_| nest.kind() == NestKind::Matmul)?);
    let copies = [0, 1].map(|operand| nest.copied_along_depth(&product, operand).is_some());
    let (own, extents) = (copies.iter().position(|copies| !copies)?, product.extents());
    let (side, value) = (&product.sides[own].axis, product.sides[own].operand);
    // The copy is to be no larger than the result.
    let is_small = extents[1 - own] >= LEAST_USES.max(extents[2]) && extents[2].is_multiple_of(8);
    (copies[1 - own] && is_small && extents[own] >= 16 && gpu.pipelines(nest, &product)).then_some(())?;

    let mut second = nest.clone();
    let loops: Vec<usize> = product.batch.loops().chain(side.loops()).chain(product.depth.loops()).collect();
    let address = dense(&mut second, &loops, nest.exprs[value.index()].dtype);
    let mut first = second.clone();
    for (number, each) in first.loops.iter_mut().enumerate() {
        (each.role, each.extent) = (LoopRole::Parallel, if loops.contains(&number) { each.extent } else { 1 });
    }
    first.stores = vec![Store { address: address.clone(), value, add: false }];
    second.exprs[value.index()].kind = ExprKind::Load(address);
    second.copied_along_depth(&product, own).map(|_| [first, second])
}
