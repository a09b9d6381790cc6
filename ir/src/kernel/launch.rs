//! How a kernel is called: the tasks and scratch, or the grid and shared memory, that follow from its configuration.

use super::hardware::F32_BYTES;
use super::{AttentionLoops, CpuSchedule, CudaSchedule, KernelConfig, MatmulLoops, Nest, PointwiseOrReduction};
use crate::units::Bytes;
use serde::{Deserialize, Serialize};

/// The most blocks along the x axis of a CUDA grid.
const MAX_GRID_X: u64 = i32::MAX as u64;

/// How a kernel is called. It takes one pointer for each argument of its nest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Launch {
    /// `extern "C" fn(buffers: *const *mut u8, scratch: *mut u8, task: u64)`, called once for each task in `0..tasks`,
    /// on any threads in any order. Scratch holds nothing from one task to the next.
    Cpu { tasks: u64, scratch_bytes: Bytes },
    /// The pointers are the kernel's parameters. `shared_bytes` is its dynamic shared memory.
    Cuda { grid: [u32; 3], block: [u32; 3], shared_bytes: u32 },
}

impl KernelConfig {
    /// How the kernel for `nest` must be called.
    pub fn launch(&self, nest: &Nest) -> Launch {
        match self {
            Self::Cpu { schedule, .. } => cpu_launch(schedule, nest),
            Self::Cuda { schedule, .. } => cuda_launch(schedule, nest),
        }
    }
}

fn cpu_launch(schedule: &CpuSchedule, nest: &Nest) -> Launch {
    match schedule {
        CpuSchedule::PointwiseOrReduction { tiling, items } => Launch::Cpu {
            tasks: tiling.items(nest).div_ceil(*items),
            scratch_bytes: Bytes(tiling.kept_bytes(nest).iter().sum()),
        },
        CpuSchedule::PackedGemm(gemm) => {
            let matmul = matmul_of(nest, gemm.swapped);
            let [block_rows, block_columns, _] = gemm.block;
            Launch::Cpu {
                tasks: matmul.blocks(block_rows, block_columns).div_ceil(gemm.blocks),
                scratch_bytes: f32_bytes(gemm.scratch_elements(&matmul).iter().sum()),
            }
        }
        CpuSchedule::Gemv(gemv) => {
            let matmul = matmul_of(nest, gemv.swapped);
            // A task has all the rows, and keeps their accumulators in scratch.
            let [rows, ..] = matmul.extents();
            Launch::Cpu { tasks: matmul.blocks(rows, gemv.columns), scratch_bytes: f32_bytes(rows * gemv.columns) }
        }
        CpuSchedule::FlashAttention(flash) => {
            let attention = attention_of(nest);
            Launch::Cpu {
                tasks: flash.tasks(&attention),
                scratch_bytes: f32_bytes(flash.scratch_regions(&attention).iter().flatten().sum()),
            }
        }
    }
}

fn cuda_launch(schedule: &CudaSchedule, nest: &Nest) -> Launch {
    match schedule {
        CudaSchedule::PointwiseOrReduction { tiling, threads, team } => {
            let vectors = tiling.items(nest) * tiling.chunk;
            let blocks = vectors.div_ceil((threads / team).into());
            cuda_grid(nest, blocks, *threads, 2 * tiling.cross_warp_reduction_bytes(nest, *threads, *team))
        }
        CudaSchedule::TiledTranspose(tiling) => {
            // One more element in each line keeps a tile's columns free of bank conflicts.
            let side = PointwiseOrReduction::TRANSPOSE_TILE;
            let shared_bytes = tiling.transposed.len() as u32 * side * (side + 1) * F32_BYTES;
            let blocks = tiling.transpose_tiles(nest).iter().product();
            cuda_grid(nest, blocks, PointwiseOrReduction::TRANSPOSE_THREADS, shared_bytes)
        }
        CudaSchedule::TiledGemm(gemm) => {
            let [rows, columns, _] = gemm.tile;
            let blocks = matmul_of(nest, gemm.swapped).blocks(rows.into(), columns.into());
            cuda_grid(nest, blocks, gemm.threads(), gemm.shared_bytes())
        }
        CudaSchedule::MultistageGemm(gemm) => {
            let [rows, columns] = gemm.tile;
            let blocks = matmul_of(nest, gemm.swapped).blocks(rows.into(), columns.into());
            cuda_grid(nest, blocks, gemm.threads(), gemm.shared_bytes())
        }
        CudaSchedule::FlashAttention(flash) => {
            let attention = attention_of(nest);
            let blocks = flash.block_grid(&attention).iter().product();
            cuda_grid(nest, blocks, flash.threads(), flash.shared_bytes(&attention))
        }
    }
}

/// Blocks are numbered along x, and spill into y where x has too few. The copies of the nest go along z.
fn cuda_grid(nest: &Nest, blocks: u64, threads: u32, shared_bytes: u32) -> Launch {
    let grid_y = blocks.div_ceil(MAX_GRID_X);
    let grid_x = blocks.div_ceil(grid_y);
    Launch::Cuda { grid: [grid_x as u32, grid_y as u32, nest.copies], block: [threads, 1, 1], shared_bytes }
}

fn matmul_of(nest: &Nest, swapped: bool) -> MatmulLoops {
    nest.matmul(swapped).expect("only a matmul has a matmul's schedule")
}

fn attention_of(nest: &Nest) -> AttentionLoops {
    nest.attention().expect("only attention has its schedule")
}

fn f32_bytes(elements: u64) -> Bytes {
    Bytes(elements * u64::from(F32_BYTES))
}
