//! The vectors and tasks of a CPU's pointwise or reduction kernel, which can run a nest of any kind.

use super::{CacheShare, CpuSelector};
use crate::select::access::{AccessAnalysis, MAX_F32_SUM_TERMS, skinny_loop};
use tg_ir::kernel::{CpuSchedule, FusedLoop, LoopRole, Nest, NestKind, PointwiseOrReduction};

/// The registers that a vector fills, which is how far the loop is unrolled.
const UNROLL: u32 = 2;

/// The same for a light reduction, whose latency needs more independent accumulators to hide it.
const LIGHT_REDUCTION_UNROLL: u32 = 4;

/// A reduction is light if a point takes fewer instructions than this.
const LIGHT_REDUCTION_INSTRUCTIONS: u64 = 48;

/// The cache lines of a transposed access that one item walks across.
const ACROSS_LINES: u64 = 64;

/// The side of the smallest square that is transposed in registers.
const MIN_TRANSPOSE_LANES: u32 = 4;

/// A value is kept for a later pass over the row if that saves this many instructions.
const MIN_KEEP_SAVING: u64 = 8;

/// The part of L2 that the values kept for a row may fill. If they need more, all are computed again.
const KEPT_SHARE_OF_L2: CacheShare = CacheShare::HALF;

impl CpuSelector {
    pub(super) fn pointwise_or_reduction(&self, nest: &Nest, accesses: &AccessAnalysis) -> CpuSchedule {
        let register_lanes = self.lanes_of_widest_type(accesses);
        let along = accesses.vectorised_loops(register_lanes);
        let axis = nest.fused_loop(along.iter().copied());
        let mut lanes = unrolled_lanes(nest, accesses, &axis, register_lanes);

        let across = accesses.across_loop(&along);
        let mut transposed = Vec::new();
        if let Some(across) = across
            && nest.kind() == NestKind::Pointwise
            && nest.loops[across].extent >= MIN_TRANSPOSE_LANES.into()
            && lanes >= MIN_TRANSPOSE_LANES
        {
            transposed = accesses.transposable_loads(&axis, across);
        }
        if !transposed.is_empty() {
            // A square is as many vectors as it has lanes, so unrolling would square the registers that it takes.
            lanes = lanes.min(register_lanes.max(MIN_TRANSPOSE_LANES));
        }

        let kept = accesses.exprs_worth_keeping(MIN_KEEP_SAVING);
        let mut kernel = PointwiseOrReduction { along, lanes, chunk: 1, across, transposed, kept, wide_sums: false };
        kernel.wide_sums = accesses.sums_f32() && kernel.steps(nest) > MAX_F32_SUM_TERMS;
        if kernel.kept_bytes(nest).iter().sum::<u64>() > KEPT_SHARE_OF_L2.bytes(self.l2_bytes) {
            kernel.kept.clear();
        }

        let points = nest.loops.iter().map(|nest_loop| nest_loop.extent).fold(1, u64::saturating_mul);
        let instructions = (points / u64::from(register_lanes)).saturating_mul(accesses.instructions_per_point());
        let tasks = self.task_count(instructions);
        if !kernel.is_within_rows(nest) {
            kernel.chunk = vectors_per_item(nest, &kernel, tasks);
        } else if nest.kind() == NestKind::Matmul {
            kernel.across = skinny_loop(nest);
        }
        CpuSchedule::PointwiseOrReduction { items: kernel.items(nest).div_ceil(tasks), tiling: kernel }
    }
}

/// The lanes of a vector along `axis`. It fills several registers, as long as no access loses its constant stride.
fn unrolled_lanes(nest: &Nest, accesses: &AccessAnalysis, axis: &FusedLoop, register_lanes: u32) -> u32 {
    let is_light_reduction =
        nest.extent(LoopRole::Reduced) > 1 && accesses.instructions_per_point() < LIGHT_REDUCTION_INSTRUCTIONS;
    let max_lanes = register_lanes * if is_light_reduction { LIGHT_REDUCTION_UNROLL } else { UNROLL };
    let addresses = accesses.addresses();
    let strided_count = |lanes| addresses.iter().filter(|address| axis.stride(&address.at, lanes).is_some()).count();

    let mut lanes = axis.extent().next_power_of_two().min(register_lanes.into()) as u32;
    while lanes < max_lanes && u64::from(lanes) * 2 <= axis.extent() && strided_count(lanes * 2) == strided_count(lanes)
    {
        lanes *= 2;
    }
    lanes
}

/// The vectors of one item, where they run along independent loops.
fn vectors_per_item(nest: &Nest, kernel: &PointwiseOrReduction, tasks: u64) -> u64 {
    let vectors = kernel.vectors(nest);
    if kernel.across.is_some() {
        return (ACROSS_LINES / u64::from(kernel.lanes)).clamp(1, vectors);
    }
    // The vectorised loops are cut only as far as the other loops have too few positions to give every task one.
    let [other_positions, ..] = kernel.item_grid(nest);
    vectors.div_ceil(tasks.div_ceil(other_positions))
}
