//! The layout of a device's arena, its one allocation.
//!
//! In order, it holds the rank's table, the stored tensors, the workspace of a call, and on a CPU the threads' scratch.
//! Only one entry runs at a time, so all share the workspace. Sums saturate, so that an absurd model is refused for its
//! size.

use super::device_graphs::DeviceGraphs;
use std::collections::BTreeMap;
use tg_ir::ids::StorageId;
use tg_ir::kernel::PrepackedLayout;
use tg_ir::plan::{ALIGNMENT, ArenaAddress};
use tg_ir::types::DType;

/// Where the rank's table is.
pub const TABLE_OFFSET: u64 = 0;

/// The part of one rank's arena that lasts from call to call.
pub struct ArenaLayout {
    pub rank: usize,
    /// One for each stored tensor of the source. A tensor that the rank does not hold takes no space.
    pub storage_offsets: Vec<u64>,
    pub workspace_offset: u64,
}

impl ArenaLayout {
    pub fn new(
        graphs: &DeviceGraphs<'_>,
        rank: usize,
        table_length: usize,
        prepacked: &BTreeMap<StorageId, PrepackedLayout>,
    ) -> Self {
        let mut end = (table_length as u64 * DType::I64.size()).next_multiple_of(ALIGNMENT);
        let mut storage_offsets = Vec::with_capacity(graphs.source.storage.len());
        for (number, stored) in graphs.source.storage.iter().enumerate() {
            let storage = StorageId::new(number);
            let is_held = graphs.storage_holders(storage).include(graphs.mesh(), rank);
            let bytes = match prepacked.get(&storage) {
                Some(layout) => layout.padded_elements() * stored.ty.dtype.size(),
                None if is_held => graphs.shard_bytes(storage, rank).0,
                None => 0,
            };
            storage_offsets.push(end);
            end = end.saturating_add(bytes.next_multiple_of(ALIGNMENT));
        }
        Self { rank, storage_offsets, workspace_offset: end }
    }

    /// The address of a stored tensor of the source.
    pub fn address_of(&self, storage: StorageId) -> ArenaAddress {
        ArenaAddress::at(self.storage_offsets[storage.index()])
    }
}
