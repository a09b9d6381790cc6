//! The schedules of matmuls on a GPU: a multistage GEMM for operands that are bare loads, and a tiled one for any others.

use super::hardware::{BANK_PADDING_BYTES, Cores, F32_BYTES, SWIZZLE_BYTES, WARP_SIZE};
use super::{MatmulLoops, Nest, TmaDescriptor};
use serde::{Deserialize, Serialize};

const MBARRIER_BYTES: u32 = 8;

/// The f32 elements of padding, against bank conflicts, after each row of a result in shared memory.
const EPILOGUE_PADDING: u32 = 8;

/// A matmul on tensor cores whose operands arrive in a ring of swizzled tiles, while earlier ones are multiplied: by
/// `cp.async` for MMA, and by TMA for WGMMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MultistageGemm {
    /// See [`Nest::matmul`]. The epilogue's vectors run along the second side.
    pub swapped: bool,
    pub cores: Cores,
    /// 2, or 4 for tf32.
    pub element_bytes: u32,
    /// The rows and columns of a block's tile, both powers of two. It is one swizzled line deep.
    pub tile: [u32; 2],
    /// How many warps share the tile's rows, and its columns.
    pub warps: [u32; 2],
    /// The stages of the software pipeline, which are the tiles of each operand in the ring; at least 3.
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
        let [rows, columns] = self.tile;
        (rows + columns) * SWIZZLE_BYTES
    }

    /// Where the stages' mbarriers are: after the ring, in which the whole tile of the result later waits for its epilogue.
    pub fn mbarrier_offset(&self) -> u32 {
        let [rows, columns] = self.tile;
        let ring_bytes = self.stages * self.stage_bytes();
        let result_bytes = rows * epilogue_pitch(columns) * F32_BYTES;
        ring_bytes.max(result_bytes)
    }

    pub fn shared_bytes(&self) -> u32 {
        let mbarriers = if self.cores == Cores::Wgmma { self.stages } else { 0 };
        self.mbarrier_offset() + mbarriers * MBARRIER_BYTES
    }

    /// The TMA descriptors of the two operands, if the kernel uses WGMMA and TMA can load both.
    pub fn tma_descriptors(&self, nest: &Nest, matmul: &MatmulLoops) -> Option<[TmaDescriptor; 2]> {
        if self.cores != Cores::Wgmma {
            return None;
        }
        let [rows, columns] = self.tile;
        Some([TmaDescriptor::of(nest, matmul, 0, rows)?, TmaDescriptor::of(nest, matmul, 1, columns)?])
    }
}

/// The f32 elements from one row of a result in shared memory to the next.
pub fn epilogue_pitch(columns: u32) -> u32 {
    columns + EPILOGUE_PADDING
}

/// A matmul of any operands. Its threads evaluate the next tiles while they multiply those in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TiledGemm {
    /// See [`Nest::matmul`]. The epilogue's vectors run along the second side.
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
    pub const EPILOGUE_ROWS: u32 = 32;

    pub fn threads(&self) -> u32 {
        self.warps[0] * self.warps[1] * WARP_SIZE
    }

    /// Whether an operand's tile lies in shared memory with its depth contiguous.
    pub fn is_depth_minor(&self, operand: usize) -> bool {
        self.cores == Cores::Mma && self.along_depth[operand]
    }

    /// The number of lines of an operand's tile in shared memory, and the elements from one line to the next.
    pub fn shared_tile_shape(&self, operand: usize) -> (u32, u32) {
        let side = self.tile[operand];
        let [_, _, depth] = self.tile;
        let padding = BANK_PADDING_BYTES / self.cores.element_bytes();
        if self.is_depth_minor(operand) { (side, depth + padding) } else { (depth, side + padding) }
    }

    pub fn shared_bytes(&self) -> u32 {
        let mut stage_elements = 0;
        for operand in 0..2 {
            let (lines, pitch) = self.shared_tile_shape(operand);
            stage_elements += lines * pitch;
        }
        // The operands are double-buffered, and the epilogue then reuses their memory.
        let operand_bytes = 2 * stage_elements * self.cores.element_bytes();
        let [_, columns, _] = self.tile;
        let epilogue_bytes = Self::EPILOGUE_ROWS * epilogue_pitch(columns) * F32_BYTES;
        operand_bytes.max(epilogue_bytes)
    }
}
