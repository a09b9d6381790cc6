//! The vectors and threads of a GPU's pointwise or reduction kernel, and of its tiled transpose.
//!
//! A **team** is the threads that share the reduced loops of one vector, and join their totals at the end.

use super::{GpuSelector, MAX_F32_LANES, vector_lanes};
use crate::select::access::{AccessAnalysis, MAX_F32_SUM_TERMS, skinny_loop};
use tg_ir::kernel::{CudaSchedule, ExprKind, LoopRole, Nest, NestKind, PointwiseOrReduction, WARP_SIZE};

/// The smallest piece in which global memory is read.
const SECTOR_BYTES: u64 = 32;

/// The threads of a block, unless it has too little to do or one team needs more.
const BLOCK_THREADS: u32 = 256;

/// The most threads that CUDA allows in a block.
const MAX_BLOCK_THREADS: u32 = 1024;

/// The threads that keep one multiprocessor's memory pipeline full.
const RESIDENT_THREADS: u64 = 1024;

/// The vectors of a row that a thread should have, from the likeliest to be best. Each gives a candidate.
const TARGET_STEPS_PER_THREAD: [u64; 3] = [4, 2, 8];

/// The most vectors of a row that a thread holds in registers from one pass over it to the next.
const MAX_KEPT_STEPS: u64 = 8;

/// The most elements that a thread holds so, of all kept values together.
const MAX_KEPT_ELEMENTS: u64 = 64;

/// Keeping a value in registers costs no instruction, so any saving is enough.
const MIN_KEEP_SAVING: u64 = 1;

/// With an `across` loop, neighbouring threads take this many elements of the vectorised loops before they move across.
const ACROSS_CHUNK_ELEMENTS: u32 = 16;

/// Both loops of a tiled transpose must be this long, which fills half the side of a tile.
const MIN_TRANSPOSE_EXTENT: u64 = 16;

/// The size of a cell of a transpose's tile in shared memory.
const MAX_TRANSPOSED_ELEMENT_BYTES: u64 = 4;

/// The most loads of one kernel that get such a tile.
const MAX_TRANSPOSED_LOADS: usize = 8;

impl GpuSelector {
    /// The distinct schedules for a nest that needs no GEMM, from the one that is expected to be fastest.
    pub(super) fn pointwise_or_reductions(&self, nest: &Nest, accesses: &AccessAnalysis) -> Vec<CudaSchedule> {
        // The threads of a warp access memory together, as the lanes of a vector do.
        let along = accesses.vectorised_loops(WARP_SIZE);
        let axis = nest.fused_loop(along.iter().copied());
        let mut kernel = PointwiseOrReduction {
            lanes: vector_lanes(nest, &accesses.addresses(), &axis),
            chunk: 1,
            across: accesses.across_loop(&along),
            along,
            transposed: Vec::new(),
            kept: Vec::new(),
            wide_sums: false,
        };
        if let Some(transpose) = tiled_transpose(nest, accesses, &kernel) {
            return vec![CudaSchedule::TiledTranspose(transpose)];
        }

        if !kernel.is_within_rows(nest) {
            kernel.chunk = kernel.vectors(nest);
            if kernel.across.is_some() {
                kernel.chunk = kernel.chunk.min((ACROSS_CHUNK_ELEMENTS / kernel.lanes).into());
            }
        } else if nest.kind() == NestKind::Matmul {
            kernel.across = skinny_loop(nest);
        }
        kernel.kept = accesses.exprs_worth_keeping(MIN_KEEP_SAVING);

        let mut schedules = Vec::new();
        for target_steps in TARGET_STEPS_PER_THREAD {
            let team = self.team_size(nest, accesses, &kernel, target_steps);
            let schedule = with_team(nest, accesses, kernel.clone(), team);
            if !schedules.contains(&schedule) {
                schedules.push(schedule);
            }
        }
        schedules
    }

    /// Doubles a team until its loads coalesce, a row fits its registers, and the GPU has enough threads.
    fn team_size(
        &self,
        nest: &Nest,
        accesses: &AccessAnalysis,
        kernel: &PointwiseOrReduction,
        target_steps: u64,
    ) -> u32 {
        // A scan visits its row in order, in one thread.
        let has_scan = nest.exprs.iter().any(|expr| matches!(expr.kind, ExprKind::Scan(_)));
        if has_scan || nest.loops_of(&[LoopRole::Reduced]).is_empty() {
            return 1;
        }
        let vectors = team_count(nest, kernel);
        let steps = kernel.steps(nest);
        let is_within_rows = kernel.is_within_rows(nest);
        let max_team = if is_within_rows {
            MAX_BLOCK_THREADS
        } else {
            // The members of a team read far apart here, so a block must hold enough teams to use whole sectors.
            BLOCK_THREADS / vectors_per_sector(nest, accesses, kernel.lanes).min(vectors.next_power_of_two()) as u32
        };

        let mut team = 1;
        while team < max_team && u64::from(team) * 2 <= steps {
            let has_steps_to_spare = steps.div_ceil(team.into()) > target_steps;
            let is_gpu_underused = vectors * u64::from(team) < self.multiprocessors * RESIDENT_THREADS;
            let is_uncoalesced = is_within_rows && team < WARP_SIZE;
            let has_room_in_block = is_within_rows && team < BLOCK_THREADS;
            let should_grow = is_uncoalesced || (has_steps_to_spare && (is_gpu_underused || has_room_in_block));
            if !should_grow {
                break;
            }
            team *= 2;
        }
        team
    }
}

/// The number of vectors that are independent of one another, each of which gets a team.
fn team_count(nest: &Nest, kernel: &PointwiseOrReduction) -> u64 {
    kernel.items(nest) * kernel.chunk
}

/// How many vectors of the narrowest buffer fill a sector; at least one.
fn vectors_per_sector(nest: &Nest, accesses: &AccessAnalysis, lanes: u32) -> u64 {
    let sizes = accesses.addresses().into_iter().map(|address| nest.buffers[address.buffer].dtype.size());
    let narrowest = sizes.min().unwrap_or(1);
    (SECTOR_BYTES / (narrowest * u64::from(lanes))).max(1)
}

/// Settles what follows from the size of a team: the block, the precision of sums, and whether values stay in
/// registers.
fn with_team(nest: &Nest, accesses: &AccessAnalysis, mut kernel: PointwiseOrReduction, team: u32) -> CudaSchedule {
    let steps_per_thread = kernel.steps(nest).div_ceil(team.into());
    kernel.wide_sums = accesses.sums_f32() && steps_per_thread > MAX_F32_SUM_TERMS;
    if steps_per_thread > MAX_KEPT_STEPS
        || steps_per_thread * u64::from(kernel.lanes) * kernel.kept.len() as u64 > MAX_KEPT_ELEMENTS
    {
        kernel.kept.clear();
    }
    let all_threads = team_count(nest, &kernel) * u64::from(team);
    let block_threads = all_threads.next_power_of_two().clamp(WARP_SIZE.into(), BLOCK_THREADS.into()) as u32;
    CudaSchedule::PointwiseOrReduction { tiling: kernel, threads: team.max(block_threads), team }
}

/// `kernel` with its strided loads passed through tiles in shared memory, if it is a map that has any worth that.
fn tiled_transpose(
    nest: &Nest,
    accesses: &AccessAnalysis,
    kernel: &PointwiseOrReduction,
) -> Option<PointwiseOrReduction> {
    let across = kernel.across?;
    let axis = nest.fused_loop(kernel.along.iter().copied());
    if nest.kind() != NestKind::Pointwise || nest.loops[across].extent.min(axis.extent()) < MIN_TRANSPOSE_EXTENT {
        return None;
    }
    let mut transposed = accesses.transposable_loads(&axis, across);
    transposed.retain(|expr| nest.exprs[expr.index()].dtype.size() <= MAX_TRANSPOSED_ELEMENT_BYTES);
    transposed.truncate(MAX_TRANSPOSED_LOADS);
    if transposed.is_empty() {
        return None;
    }
    // A tile is filled in vectors across, and emptied in vectors of the same width along.
    let lanes_across = vector_lanes(nest, &nest.loads(&transposed), &nest.fused_loop([across]));
    let lanes = kernel.lanes.min(lanes_across).min(MAX_F32_LANES);
    Some(PointwiseOrReduction { transposed, lanes, ..kernel.clone() })
}
