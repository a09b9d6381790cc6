//! The schedules of matmuls on a GPU.

use super::{MatmulLoops, Nest, SWIZZLE_BYTES, TmaDescriptor};
use serde::{Deserialize, Serialize};

/// The threads of a CUDA warp.
pub const WARP_SIZE: u32 = 32;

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
    /// Hopper's `wgmma`, by groups of four warps with 16 rows each.
    #[serde(rename = "Grouped")]
    #[strum(serialize = "grouped")]
    Wgmma,
}

impl Cores {
    /// The bytes of an element in shared memory, unless it is tf32.
    pub fn element_bytes(self) -> u32 {
        if self == Self::Simt { 4 } else { 2 }
    }
}

/// A matmul on tensor cores whose operands arrive in a ring of swizzled tiles, while earlier ones are multiplied: by
/// `cp.async`, or for grouped cores through tensor maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MultistageGemm {
    /// See [`Nest::product`]. The epilogue's vectors run along the second side.
    pub swapped: bool,
    pub cores: Cores,
    /// 2, or 4 for tf32.
    pub element_bytes: u32,
    /// The rows and columns of a block's tile, both powers of two. It is one swizzled line deep.
    pub tile: [u32; 2],
    /// How many warps share the tile's rows, and its columns.
    pub warps: [u32; 2],
    /// The tiles of each operand in the ring; at least 3.
    pub stages: u32,
    /// For each operand, whether it is contiguous along the depth or along its side. In that case its side of the tile is
    /// whole lines.
    pub along_depth: [bool; 2],
    /// The lanes of a vector of the result.
    pub lanes: u32,
}

impl MultistageGemm {
    pub fn threads(&self) -> u32 {
        self.warps[0] * self.warps[1] * WARP_SIZE
    }

    pub fn depth(&self) -> u32 {
        SWIZZLE_BYTES / self.element_bytes
    }

    /// The bytes of both operands' tiles.
    pub fn stage_bytes(&self) -> u32 {
        (self.tile[0] + self.tile[1]) * SWIZZLE_BYTES
    }

    /// Where the stages' mbarriers are: after the ring, in which the whole tile of the result later waits for its epilogue.
    pub fn barriers(&self) -> u32 {
        (self.stages * self.stage_bytes()).max(self.tile[0] * slab_pitch(self.tile[1]) * 4)
    }

    pub fn shared_bytes(&self) -> u32 {
        self.barriers() + if self.cores == Cores::Wgmma { 8 * self.stages } else { 0 }
    }

    pub fn tensor_maps(&self, nest: &Nest, product: &MatmulLoops) -> Option<[TmaDescriptor; 2]> {
        let [a, b] = [0, 1].map(|operand| TmaDescriptor::of(nest, product, operand, self.tile[operand]));
        Some([a?, b?]).filter(|_| self.cores == Cores::Wgmma)
    }
}

/// The f32 elements from one row of a result in shared memory to the next.
pub fn slab_pitch(columns: u32) -> u32 {
    columns + 8
}

/// A matmul of any operands. Its threads evaluate the next tiles while they multiply those in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TiledGemm {
    /// See [`Nest::product`]. The epilogue's vectors run along the second side.
    pub swapped: bool,
    pub cores: Cores,
    /// The rows, columns and depth of a block's tile, all powers of two.
    pub tile: [u32; 3],
    /// How many warps share the tile's rows, and its columns.
    pub warps: [u32; 2],
    /// For each operand, whether it is read in vectors along the depth or along its side.
    pub along_depth: [bool; 2],
    /// The lanes of a vector of each operand and of the result. They divide the extent that they run along.
    pub lanes: [u32; 3],
}

impl TiledGemm {
    /// The rows of the result that pass through shared memory at a time, on their way to the epilogue.
    pub const SLAB: u32 = 32;

    pub fn threads(&self) -> u32 {
        self.warps[0] * self.warps[1] * WARP_SIZE
    }

    /// Whether an operand's tile lies in shared memory with its depth contiguous.
    pub fn is_depth_minor(&self, operand: usize) -> bool {
        self.cores == Cores::Mma && self.along_depth[operand]
    }

    /// The number of lines of an operand's tile in shared memory, and the elements from one line to the next. Sixteen
    /// bytes of padding put eight consecutive lines in different banks.
    pub fn staged(&self, operand: usize) -> (u32, u32) {
        let (side, depth) = (self.tile[operand], self.tile[2]);
        let (lines, length) = if self.is_depth_minor(operand) { (side, depth) } else { (depth, side) };
        (lines, length + 16 / self.cores.element_bytes())
    }

    pub fn shared_bytes(&self) -> u32 {
        let stage: u32 = [0, 1].map(|operand| self.staged(operand)).iter().map(|(lines, pitch)| lines * pitch).sum();
        (2 * stage * self.cores.element_bytes()).max(Self::SLAB * slab_pitch(self.tile[1]) * 4)
    }
}
