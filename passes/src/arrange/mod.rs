//! The **arrange** pass: fits a device's kernels, and the weights that they read, to its processor.
//!
//! Fusion makes kernels without knowing the processor. These rewrites of them do know it, and run in this order:
//!
//! | Module | On | Does |
//! | --- | --- | --- |
//! | `weight_prepacking` | CPUs | Stores weights in the order in which matmuls read them |
//! | `peeling` | GPUs | Runs the interior of a kernel while its halo travels |
//! | `operand_packing` | GPUs | Gives a small matmul operand a dense copy, so that it can be fetched asynchronously |
//! | `split_k` | both | Splits a long reduction that would leave much of the processor idle |
//! | `horizontal_fusion` | GPUs | Runs neighbouring launches of one kernel as one |
//!
//! Operand packing and split-K each replace a launch by two, which is the job of `fission`.

mod fission;
mod horizontal_fusion;
mod operand_packing;
mod peeling;
mod split_k;
mod weight_prepacking;

pub(crate) use peeling::MIN_BYTES_TO_PEEL;

use crate::fuse::TaskList;
use std::collections::BTreeMap;
use tg_ir::ids::StorageId;
use tg_ir::kernel::PrepackedLayout;
use tg_topology::Processor;

/// Arranges all that one device does, and tells which of the first `storage_count` stored tensors it wants prepacked.
pub fn arrange(
    lists: &mut [TaskList],
    storage_count: usize,
    processor: &Processor,
) -> BTreeMap<StorageId, PrepackedLayout> {
    let _span = tracing::info_span!("arrange").entered();
    let prepacked = match processor {
        Processor::Cpu { .. } => weight_prepacking::prepack_weights(lists, storage_count, processor),
        Processor::Cuda { .. } => BTreeMap::new(),
    };
    for list in lists {
        peeling::peel_halos(list);
        fission::split_launches(list, "operand packing", |nest| operand_packing::pack_operand(nest, processor));
        fission::split_launches(list, "split-K", |nest| split_k::split_k(nest, processor));
        if matches!(processor, Processor::Cuda { .. }) {
            horizontal_fusion::fuse_horizontally(list);
        }
    }
    prepacked
}
