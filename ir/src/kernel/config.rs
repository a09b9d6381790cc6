//! How a processor runs a nest. The select pass makes every choice here, and a back end only emits it.
//!
//! The methods derive what both must agree on: the number of tasks or blocks, and the layout of scratch and shared
//! memory. `docs/kernels.md` describes the schedules.

use super::{Blocked, Flash, Nest, Pipelined, Product, Role, Tiled, WARP};
use crate::ids::ExprId;
use crate::plan::Launch;
use crate::units::Bytes;
use serde::{Deserialize, Serialize};
use std::fmt;

/// The bytes of a CPU's cache line. Every region of scratch starts at one.
pub const LINE: u64 = 64;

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

/// Runs a nest of any form as it is written, in vectors, with one pass over the row for each stage of reductions.
///
/// The independent loops are cut into **items**. From the slowest digit of an item's number to the fastest, it names a
/// position of the remaining loops, a chunk of `along`, and a position of `across`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Sweep {
    /// The loops that vectors run along, flattened: either independent ones or reduced ones.
    pub along: Vec<usize>,
    /// A power of two. A vector may fill several registers, which unrolls the loop.
    pub lanes: u32,
    /// The vectors of one item. It is 1 unless they run along independent loops.
    pub chunk: u64,
    /// An independent loop whose iterations share cache lines.
    pub across: Option<usize>,
    /// Loads that a map reads in vectors along `across`, and transposes in squares. If there are any, a CPU's item has
    /// a vector of `across` instead of one position, and there are at least four lanes.
    pub transposed: Vec<ExprId>,
    /// Expressions that one pass over the row saves for the later ones.
    pub kept: Vec<ExprId>,
    /// Sums of f32 accumulate in f64, because they are long.
    pub wide_sums: bool,
}

/// A CPU matmul that sums a tile of the result in registers, from blocks of its operands that are in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Packed {
    /// See [`Nest::product`]. Vectors run along the second side.
    pub swapped: bool,
    /// The lanes of one register.
    pub lanes: u32,
    /// The rows and columns of the register tile; the columns are a multiple of `lanes`.
    pub tile: [u64; 2],
    /// The rows, columns and depth of a block: multiples of the tile's rows and columns, and of `segment`. A first operand
    /// that is packed needs a multiple of `lanes` in the direction in which it is read, or else the whole of it.
    pub block: [u64; 3],
    pub sources: [Source; 2],
    /// The steps of the depth that lie together in each row of the first operand.
    pub segment: u64,
    /// The blocks of the result that one task computes.
    pub blocks: u64,
}

/// How an operand gets to a CPU's register tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Source {
    /// It is packed into scratch, and read for that in vectors along the depth, or along its side.
    AlongDepth,
    AlongSide,
    /// A first operand of f32 that is contiguous along the depth, or a second one that is stored in panels.
    InPlace,
    /// Stored panels are copied into scratch as f32.
    Widened,
}

/// A CPU matmul of very few rows, which reads the second operand once, in the order in which it lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Streamed {
    /// See [`Nest::product`]. Vectors run along the second side.
    pub swapped: bool,
    pub lanes: u32,
    /// The columns of one task, a multiple of `lanes`.
    pub columns: u64,
    /// How many terms are added to a sum each time it is read from scratch.
    pub depth: u64,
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

impl Sweep {
    pub const SQUARE: u32 = 32;
    pub const SQUARE_THREADS: u32 = 128;

    /// The range of each digit of the number of a GPU's square: the remaining loops, `across` and `along`.
    pub fn squares(&self, nest: &Nest) -> [u64; 3] {
        let [across, along] = [nest.axis(self.across), nest.axis(self.along.iter().copied())];
        [
            self.digits(nest)[0],
            across.extent().div_ceil(Self::SQUARE.into()),
            along.extent().div_ceil(Self::SQUARE.into()),
        ]
    }

    /// Whether vectors run along reduced loops, so that their lanes are parts of one row.
    pub fn is_within_rows(&self, nest: &Nest) -> bool {
        self.along.first().is_some_and(|&number| nest.loops[number].role == Role::Reduced)
    }

    /// The number of vectors that cover `along`.
    pub fn vectors(&self, nest: &Nest) -> u64 {
        nest.axis(self.along.iter().copied()).extent().div_ceil(self.lanes.into())
    }

    /// Those of `loops` that are neither `along` nor `across`.
    pub fn remaining(&self, loops: Vec<usize>) -> Vec<usize> {
        loops.into_iter().filter(|&number| !self.along.contains(&number) && self.across != Some(number)).collect()
    }

    /// The range of each digit of an item's number, slowest first.
    pub fn digits(&self, nest: &Nest) -> [u64; 3] {
        let chunks = if self.is_within_rows(nest) { 1 } else { self.vectors(nest).div_ceil(self.chunk) };
        let across =
            nest.axis(self.across).extent().div_ceil(if self.transposed.is_empty() { 1 } else { self.lanes.into() });
        [nest.axis(self.remaining(nest.independent_loops())).extent(), chunks, across]
    }

    pub fn items(&self, nest: &Nest) -> u64 {
        self.digits(nest).iter().product()
    }

    /// The number of vectors in one pass over a row.
    pub fn steps(&self, nest: &Nest) -> u64 {
        let outer = nest.axis(self.remaining(nest.loops_of(&[Role::Reduced]))).extent();
        outer * if self.is_within_rows(nest) { self.vectors(nest) } else { 1 }
    }

    /// The scratch that each kept expression takes on a CPU.
    pub fn kept_bytes(&self, nest: &Nest) -> Vec<u64> {
        let elements = self.steps(nest) * u64::from(self.lanes);
        let size = |expr: &ExprId| nest.exprs[expr.index()].dtype.size().max(4);
        self.kept.iter().map(|expr| (elements * size(expr)).next_multiple_of(LINE)).collect()
    }

    /// The size of each of the two regions of shared memory through which the warps of a team join their totals.
    pub fn exchange_bytes(&self, nest: &Nest, threads: u32, team: u32) -> u32 {
        // The members of a team are neighbours if the lanes are parts of one row, and otherwise as far apart as can be.
        match self.is_within_rows(nest) {
            true if team > WARP => threads / WARP * 8,
            false if team > 1 && threads > WARP => {
                threads / WARP.max(threads / team) * (threads / team) * self.lanes * 8
            }
            _ => 0,
        }
    }
}

impl Packed {
    /// The distance between rows of the first operand's block. The padding spreads them over the cache's sets.
    pub fn pitch(&self) -> u64 {
        (self.block[2].div_ceil(16) | 1) * 16
    }

    /// The f32 elements of scratch for the first operand's block, the second's panel, and the sums.
    pub fn scratch_elements(&self, product: &Product) -> [u64; 3] {
        let [rows, columns, depth] = self.block;
        let summed = if product.depth.extent() > depth { columns } else { self.tile[1] };
        let left = if self.sources[0] == Source::InPlace { 1 } else { rows + u64::from(self.lanes) };
        let right = if self.sources[1] == Source::InPlace { 0 } else { depth.next_multiple_of(self.lanes.into()) };
        [left * self.pitch(), right * self.tile[1], rows * summed].map(|count| count.next_multiple_of(LINE / 4))
    }

    /// Whether each stored panel is used by one tile, at one go, so that only the speed of memory matters.
    pub fn streams(&self, product: &Product) -> bool {
        let [m, _, k] = product.extents();
        self.sources[1] == Source::InPlace && m <= self.tile[0] && k <= self.segment
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let swap = |swapped| if swapped { ", swapped" } else { "" };
        match self {
            Self::Cpu { schedule: CpuSchedule::Sweep { sweep, items }, .. } => {
                write!(f, "{sweep}, {items} items a task")
            }
            Self::Cpu { schedule: CpuSchedule::Packed(packed), .. } => {
                let Packed { tile: [mr, nr], block: [m, n, k], .. } = packed;
                write!(f, "packed matmul, tile {mr}x{nr}, block {m}x{n}x{k}{}", swap(packed.swapped))?;
                let unpacked =
                    ["rows", "panels"].into_iter().zip(packed.sources).filter(|each| each.1 == Source::InPlace);
                unpacked.into_iter().try_for_each(|(what, _)| write!(f, ", {what} in place"))
            }
            Self::Cpu { schedule: CpuSchedule::Streamed(streamed), .. } => {
                write!(f, "streamed matmul, {} columns a task{}", streamed.columns, swap(streamed.swapped))
            }
            Self::Cpu { schedule: CpuSchedule::Blocked(Blocked { tile: [mr, nr, _], block: [m, n], .. }), .. } => {
                write!(f, "blocked attention, tile {mr}x{nr}, block {m}x{n}")
            }
            Self::Cuda { schedule: CudaSchedule::Flash(flash), .. } => {
                write!(
                    f,
                    "flash attention, {} cores, tile {}x{}x{}, {} warps",
                    flash.cores,
                    flash.rows(),
                    flash.terms,
                    flash.columns,
                    flash.warps
                )
            }
            Self::Cuda { schedule: CudaSchedule::Sweep { sweep, threads, team }, .. } => {
                write!(f, "{sweep}, {threads} threads in teams of {team}")
            }
            Self::Cuda { schedule: CudaSchedule::Squares(sweep), .. } => write!(f, "{sweep}"),
            Self::Cuda { schedule: CudaSchedule::Pipelined(own), .. } => {
                let (Pipelined { cores, tile: [m, n], stages, .. }, k) = (own, own.depth());
                let tf32 = if own.element_bytes == 4 { " in tf32" } else { "" };
                write!(
                    f,
                    "pipelined matmul, {cores} cores{tf32}, tile {m}x{n}x{k}, {stages} stages{}",
                    swap(own.swapped)
                )
            }
            Self::Cuda { schedule: CudaSchedule::Tiled(tiled), .. } => {
                let Tiled { cores, tile: [m, n, k], warps: [rows, columns], .. } = tiled;
                write!(
                    f,
                    "tiled matmul, {cores} cores, tile {m}x{n}x{k}, warps {rows}x{columns}{}",
                    swap(tiled.swapped)
                )
            }
        }
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("sweep")?;
        if !self.along.is_empty() {
            write!(f, ", {} lanes along", self.lanes)?;
            self.along.iter().try_for_each(|number| write!(f, " i{number}"))?;
        }
        self.across.iter().try_for_each(|number| write!(f, ", across i{number}"))?;
        self.transposed.iter().try_for_each(|expr| write!(f, ", transposes {expr}"))?;
        self.kept.iter().try_for_each(|expr| write!(f, ", keeps {expr}"))?;
        f.write_str(if self.wide_sums { ", f64 sums" } else { "" })
    }
}
