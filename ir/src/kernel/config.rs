//! How a processor runs a nest. The select pass makes every choice here, and a back end only emits it.
//!
//! The methods derive what both must agree on: the number of tasks or blocks, and the layout of scratch and shared
//! memory. `docs/kernels.md` describes the schedules.

use super::{Blocked, Flash, Nest, Packed, Pipelined, Streamed, Sweep, Tiled};
use crate::plan::Launch;
use crate::units::Bytes;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Config {
    /// `vector_bytes` is the size of a register, which picks the instruction set.
    Cpu { vector_bytes: u32, schedule: CpuSchedule },
    /// Addresses are computed in 32 bits unless `wide_indices`.
    Cuda { wide_indices: bool, schedule: CudaSchedule },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CpuSchedule {
    /// Each task takes `items` consecutive items of the sweep.
    Sweep {
        sweep: Sweep,
        items: u64,
    },
    Packed(Packed),
    Streamed(Streamed),
    Blocked(Blocked),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CudaSchedule {
    /// A block has `threads`, of which each `team` shares the reduced loops of one vector. Both are powers of two.
    Sweep {
        sweep: Sweep,
        threads: u32,
        team: u32,
    },
    /// A map whose `transposed` loads pass through shared memory, a square of [`Sweep::SQUARE`] for each block.
    Squares(Sweep),
    Tiled(Tiled),
    Pipelined(Pipelined),
    Flash(Flash),
}

impl Config {
    /// How the kernel for `nest` must be called.
    pub fn launch(&self, nest: &Nest) -> Launch {
        let product = |swapped| nest.product(swapped).expect("only a matmul has a matmul's schedule");
        let chain = || nest.chain().expect("only attention has its schedule");
        match self {
            Self::Cpu { schedule, .. } => {
                let (tasks, scratch) = match schedule {
                    CpuSchedule::Sweep { sweep, items } => {
                        (sweep.items(nest).div_ceil(*items), sweep.kept_bytes(nest).iter().sum())
                    }
                    CpuSchedule::Packed(packed) => {
                        let product = product(packed.swapped);
                        let blocks = product.blocks(packed.block[0], packed.block[1]);
                        (blocks.div_ceil(packed.blocks), packed.scratch_elements(&product).iter().sum::<u64>() * 4)
                    }
                    CpuSchedule::Blocked(blocked) => {
                        (blocked.tasks(&chain()), blocked.regions(&chain()).concat().iter().sum::<u64>() * 4)
                    }
                    CpuSchedule::Streamed(streamed) => {
                        let product = product(streamed.swapped);
                        let rows = product.extents()[0];
                        (product.blocks(rows, streamed.columns), rows * streamed.columns * 4)
                    }
                };
                Launch::Cpu { tasks, scratch_bytes: Bytes(scratch) }
            }
            Self::Cuda { schedule, .. } => {
                let (blocks, threads, shared_bytes) = match schedule {
                    CudaSchedule::Sweep { sweep, threads, team } => {
                        let blocks = (sweep.items(nest) * sweep.chunk).div_ceil((threads / team).into());
                        (blocks, *threads, sweep.exchange_bytes(nest, *threads, *team) * 2)
                    }
                    CudaSchedule::Flash(flash) => {
                        (flash.digits(&chain()).iter().product(), flash.threads(), flash.shared_bytes(&chain()))
                    }
                    CudaSchedule::Squares(sweep) => {
                        let tiles = sweep.transposed.len() as u32 * Sweep::SQUARE * (Sweep::SQUARE + 1);
                        (sweep.squares(nest).iter().product(), Sweep::SQUARE_THREADS, tiles * 4)
                    }
                    CudaSchedule::Pipelined(own) => {
                        let blocks = product(own.swapped).blocks(own.tile[0].into(), own.tile[1].into());
                        (blocks, own.threads(), own.shared_bytes())
                    }
                    CudaSchedule::Tiled(tiled) => {
                        let blocks = product(tiled.swapped).blocks(tiled.tile[0].into(), tiled.tile[1].into());
                        (blocks, tiled.threads(), tiled.shared_bytes())
                    }
                };
                // Blocks are numbered along x, and spill into y where x has too few. Copies go along z.
                let rows = blocks.div_ceil(i32::MAX as u64);
                let grid = [blocks.div_ceil(rows) as u32, rows as u32, nest.copies];
                Launch::Cuda { grid, block: [threads, 1, 1], shared_bytes }
            }
        }
    }
}
