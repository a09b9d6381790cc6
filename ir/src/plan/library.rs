//! Collectives on equal, contiguous shards, which are left to the devices' own library: NCCL.

use super::ArenaAddress;
use crate::ids::{AxisId, CollectiveId, KernelId};
use crate::layout::even_chunk;
use crate::types::DType;
use crate::units::Bytes;
use serde::{Deserialize, Serialize};

/// An operation in which every rank of a group takes part. A reduction is a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum LibraryOp {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
}

impl LibraryOp {
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter)
    }

    /// How many shards a rank of a group of `size` reads, and how many it writes.
    pub fn shard_counts(self, size: usize) -> [u64; 2] {
        match self {
            Self::AllReduce => [1, 1],
            Self::AllGather => [1, size as u64],
            Self::ReduceScatter => [size as u64, 1],
            Self::AllToAll => [size as u64; 2],
        }
    }

    /// The bytes of those, if a shard has so many `elements`.
    pub fn extents(self, dtype: DType, elements: u64, size: usize) -> [Bytes; 2] {
        self.shard_counts(size).map(|shards| Bytes(elements.saturating_mul(dtype.size()).saturating_mul(shards)))
    }
}

/// One of NCCL's collectives. All ranks of the group make equal calls in the same order, and each call ends only
/// when all have begun it. Its size does not grow with the group's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LibraryCall {
    pub collective: CollectiveId,
    pub axes: Vec<AxisId>,
    pub operation: LibraryOp,
    pub dtype: DType,
    /// Those of the whole buffer for an all-reduce, and otherwise of one rank's shard.
    pub elements: u64,
    pub from: ArenaAddress,
    pub to: ArenaAddress,
    /// For a reduction that runs where there is no library: a kernel that stores to its first buffer the sum of the rows
    /// of its second, which has a row for each rank. The runtime exchanges and adds a row's length at a time.
    pub adder: Option<KernelId>,
    /// For an all-to-all that sends only the first rows of each shard.
    #[serde(default)]
    pub ragged: Option<RaggedRows>,
}

/// The rows of an all-to-all's shards that exist. The rest of what is received stays as it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RaggedRows {
    /// An i32 for each rank of the group, with the rows that go to it, and then one with those that come from it. The
    /// two ends of a transfer must agree.
    pub counts: ArenaAddress,
    pub row_elements: u64,
    /// The count that predicted times and traffic assume.
    pub expected_rows: u64,
}

impl RaggedRows {
    /// The size of the counts in a group of `size`.
    pub fn count_bytes(size: usize) -> Bytes {
        Bytes(2 * size as u64 * DType::I32.size())
    }
}

impl LibraryCall {
    /// What a rank of a group of `size` reads, and what it writes.
    pub fn extents(&self, size: usize) -> [Bytes; 2] {
        self.operation.extents(self.dtype, self.elements, size)
    }

    /// The size as nccl-tests counts it: the larger of a rank's input and output.
    pub fn bytes(&self, size: usize) -> Bytes {
        let [read, written] = self.operation.extents(self.dtype, self.expected_elements(), size);
        read.max(written)
    }

    /// Those of `elements` that are expected to be sent.
    pub fn expected_elements(&self) -> u64 {
        self.ragged.map_or(self.elements, |rows| rows.expected_rows * rows.row_elements)
    }

    /// What a rank sends if each element goes straight to where it is needed. A ring sends as much.
    pub fn sent(&self, size: usize, group_rank: usize) -> Bytes {
        let peers = size as u64 - 1;
        let elements = if self.operation == LibraryOp::AllReduce {
            // A reduce-scatter sends all but the rank's own chunk, and an all-gather then sends that to every peer.
            let chunk = even_chunk(&(0..self.elements), size, group_rank);
            let chunk_elements = chunk.end - chunk.start;
            self.elements - chunk_elements + peers * chunk_elements
        } else {
            peers * self.expected_elements()
        };
        Bytes(elements * self.dtype.size())
    }
}
