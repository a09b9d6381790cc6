//! **Chunking in time**: a large intermediate that is made and then reduced need never exist whole. The ops around it run
//! on one chunk of a dimension after another. The usual case is the logits under a cross-entropy, forward and backward.
//!
//! | Module | Does |
//! | --- | --- |
//! | `region` | finds the ops that must run chunk by chunk, by their factors |
//! | `unroll` | rewrites a partitioned entry to run them so |
//! | `blocks` | slices a sharded tensor into chunks, and joins them |
//!
//! The search leaves such intermediates out of its estimates of memory. Lowering then takes as few chunks as fit.

pub(crate) mod blocks;
mod region;
mod unroll;

use crate::fuse::stored_values;
use region::{Region, find_regions};
use std::fmt;
use tg_ir::graph::Node;
use tg_ir::module::{Entry, Module};
use tg_ir::units::Bytes;

/// Each chunk has launches of its own.
const COUNTS: [u64; 4] = [2, 4, 8, 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeChunks {
    /// The least, unless the dimension cannot be divided so far.
    pub count: u64,
    /// Whether a sum over the chunks that is larger than one of them, such as a weight's gradient, is made in chunks of its
    /// own. That takes no accumulator, but computes the intermediate again.
    pub recomputes: bool,
}

impl fmt::Display for TimeChunks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let again = if self.recomputes { ", and again for large sums" } else { "" };
        write!(f, "the largest intermediates are computed in {} or more chunks{again}", self.count)
    }
}

/// For each value, whether chunking could keep it from ever being whole.
pub(crate) fn chunkable_values(entry: &Entry) -> Vec<bool> {
    let mut is_chunkable = vec![false; entry.graph.len()];
    for value in find_regions(entry, COUNTS[0]).iter().flat_map(|region| &region.large) {
        is_chunkable[value.index()] = true;
    }
    is_chunkable
}

/// The ways to chunk a partitioned module, the fastest first, each with about the memory that it saves on a device.
pub fn chunking_options(module: &Module) -> Vec<(TimeChunks, Bytes)> {
    let mesh = module.placed_mesh().expect("the module is partitioned");
    let elements =
        |node: &Node| node.layout.as_ref().map_or(0, |layout| layout.shard(&node.ty.shape, mesh, 0).elements());
    let mut intermediate = 0;
    let mut accumulator = 0;
    for entry in &module.entries {
        let regions = find_regions(entry, COUNTS[0]);
        let is_stored = if regions.is_empty() { Vec::new() } else { stored_values(entry) };
        for region in &regions {
            let stored = region.large.iter().filter(|value| is_stored[value.index()]).map(|&value| &entry.graph[value]);
            intermediate = stored.map(|node| elements(node) * node.ty.dtype.size()).fold(intermediate, u64::max);
            let sums = region.main.sums().map(|value| &entry.graph[value]);
            accumulator = sums.map(|node| elements(node) * node.ty.dtype.widened().size()).fold(accumulator, u64::max);
        }
    }
    let mut options = Vec::new();
    for recomputes in [false, true] {
        for count in COUNTS.into_iter().filter(|count| !recomputes || accumulator > intermediate / count) {
            let kept = intermediate / count + if recomputes { 0 } else { accumulator };
            if kept < intermediate {
                options.push((TimeChunks { count, recomputes }, Bytes(intermediate - kept)));
            }
        }
    }
    options
}

/// A partitioned module with its chunks.
pub fn chunk_in_time(module: &Module, chunks: TimeChunks) -> Module {
    let _span = tracing::info_span!("chunk").entered();
    let chunked = |entry: &Entry| {
        let mut regions: Vec<Region> = find_regions(entry, chunks.count);
        if chunks.recomputes {
            regions.iter_mut().for_each(|region| region.separate_large_sums(entry));
        }
        unroll::unroll(entry, &regions)
    };
    Module {
        files: module.files.clone(),
        mesh: module.mesh.clone(),
        storage: module.storage.clone(),
        entries: module.entries.iter().map(chunked).collect(),
    }
}
