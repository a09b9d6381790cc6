//! Facts about processors that kernel schedules are built around.

use serde::{Deserialize, Serialize};

/// The bytes of a CPU's cache line. Every region of scratch starts at one.
pub const CACHE_LINE_BYTES: u64 = 64;

/// Accumulators, and whatever a CPU packs into scratch, are f32.
pub(super) const F32_BYTES: u32 = 4;

pub(super) const F32_PER_CACHE_LINE: u64 = CACHE_LINE_BYTES / F32_BYTES as u64;

/// The bytes of a bf16 or an f16.
pub(super) const HALF_BYTES: u32 = 2;

/// The threads of a CUDA warp.
pub const WARP_SIZE: u32 = 32;

/// The bytes that one `cp.async` moves, to which a TMA descriptor's addresses and strides are aligned too.
pub const CP_ASYNC_BYTES: u32 = 16;

/// The bytes of a line of a swizzled tile, which is one row of the banks of shared memory.
pub const SWIZZLE_BYTES: u32 = 128;

/// The padding after each line of a tile that is not swizzled. It puts eight consecutive lines in different banks.
pub(super) const BANK_PADDING_BYTES: u32 = 16;

/// The instructions with which a GPU multiplies matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
pub enum Cores {
    /// Multiply-adds in f32.
    #[serde(rename = "Plain")]
    #[strum(serialize = "plain")]
    Simt,
    /// `mma.sync`, by each warp for itself.
    #[serde(rename = "Tensor")]
    #[strum(serialize = "tensor")]
    Mma,
    /// Hopper's `wgmma`, by warpgroups of four warps with 16 rows each.
    #[serde(rename = "Grouped")]
    #[strum(serialize = "grouped")]
    Wgmma,
}

impl Cores {
    /// The bytes of an element in shared memory, unless it is tf32.
    pub fn element_bytes(self) -> u32 {
        if self == Self::Simt { F32_BYTES } else { HALF_BYTES }
    }
}
