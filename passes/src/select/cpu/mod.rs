//! Schedules for CPUs. There is one candidate for each nest.

mod flash_attention;
mod gemm;
mod gemv;
mod instruction_counts;
mod microkernel;
mod packing;
mod pointwise_reduction;

pub use instruction_counts::InstructionCounts;

use super::access::AccessAnalysis;
use super::{RHS, Selected};
use tg_ir::kernel::{CpuSchedule, MatmulLoops, Nest};
use tg_topology::Processor;

/// Operands are packed, and sums are held, as f32.
const F32_BYTES: u64 = 4;

/// The size of a register of each instruction set.
const NEON_BYTES: u32 = 16;
const AVX2_BYTES: u32 = 32;
const AVX512_BYTES: u32 = 64;

/// The vector instructions below which a task is not worth waking another thread for.
const MIN_TASK_INSTRUCTIONS: u64 = 1 << 14;

/// Having more tasks than threads evens out the load when one of them is delayed.
const TASKS_PER_THREAD: u64 = 4;

/// Up to this many rows, packing a matmul's other operand costs more than it saves, if that operand is best read along
/// the columns.
const MAX_GEMV_ROWS: u64 = 8;

/// The same, if that operand is best read along the depth, so that each element of the result is a dot product.
const MAX_DOT_PRODUCT_ROWS: u64 = 4;

/// What selection needs to know about a CPU device. The cache sizes are those of one core.
pub struct CpuSelector {
    threads: u64,
    pub vector_bytes: u32,
    l1_bytes: u64,
    l2_bytes: u64,
}

/// The share of a cache that one kind of data may fill.
#[derive(Clone, Copy)]
struct CacheShare {
    numerator: u64,
    denominator: u64,
}

impl CacheShare {
    const HALF: Self = Self { numerator: 1, denominator: 2 };
    const QUARTER: Self = Self { numerator: 1, denominator: 4 };

    fn bytes(self, cache_bytes: u64) -> u64 {
        cache_bytes * self.numerator / self.denominator
    }

    fn f32_elements(self, cache_bytes: u64) -> u64 {
        self.bytes(cache_bytes) / F32_BYTES
    }
}

/// Cuts `extent` into the fewest blocks of about `max_size`, as evenly as can be, and gives their size as a multiple
/// of `unit`.
fn balanced_block_size(extent: u64, max_size: u64, unit: u64) -> u64 {
    let units = extent.div_ceil(unit);
    let max_units_per_block = (max_size / unit).max(1);
    let blocks = units.div_ceil(max_units_per_block);
    units.div_ceil(blocks) * unit
}

impl CpuSelector {
    pub fn of(processor: &Processor) -> Option<Self> {
        let Processor::Cpu { threads, vector_bytes, l1_bytes, l2_bytes } = *processor else { return None };
        Some(Self {
            threads: threads.max(1).into(),
            vector_bytes: 1 << vector_bytes.clamp(NEON_BYTES, AVX512_BYTES).ilog2(),
            l1_bytes: l1_bytes.0,
            l2_bytes: l2_bytes.0,
        })
    }

    pub(super) fn schedule(&self, nest: &Nest) -> Selected<CpuSchedule> {
        if let Some(attention) = nest.attention() {
            let choice = CpuSchedule::FlashAttention(self.flash_attention(&attention));
            return Selected { choice, reason: "the nest is attention" };
        }
        let accesses = AccessAnalysis::new(nest);
        if let Some(straight) = nest.matmul(false)
            && let Some(swapped) = nest.matmul(true)
        {
            return self.matmul_schedule(nest, &accesses, &straight, &swapped);
        }
        Selected { choice: self.pointwise_or_reduction(nest, &accesses), reason: "the nest has no matmul" }
    }

    /// `straight` and `swapped` are the nest's matmul with its operands in either order.
    fn matmul_schedule(
        &self,
        nest: &Nest,
        accesses: &AccessAnalysis,
        straight: &MatmulLoops,
        swapped: &MatmulLoops,
    ) -> Selected<CpuSchedule> {
        if nest.buffers.iter().any(|buffer| buffer.prepacked_width.is_some()) {
            let gemm = self.packed_gemm(nest, accesses, straight, false).choice;
            return Selected { choice: CpuSchedule::PackedGemm(gemm), reason: "its weight is prepacked" };
        }

        // The skinny schedules want the shorter side of the result as their rows.
        let [m, n, _] = straight.extents();
        let has_fewer_columns = n < m;
        let skinny = if has_fewer_columns { swapped } else { straight };
        let [rows, columns, _] = skinny.extents();
        let may_be_skinny = straight.depth_range.is_none();
        if self.best_packing(accesses, skinny, RHS).is_along_depth {
            if may_be_skinny && rows <= MAX_DOT_PRODUCT_ROWS {
                let reason = "it has few rows, and the large operand is best read along the depth";
                return Selected { choice: self.pointwise_or_reduction(nest, accesses), reason };
            }
        } else if may_be_skinny && rows <= MAX_GEMV_ROWS {
            if columns < self.lanes().into() {
                let reason = "neither side of the result fills a vector";
                return Selected { choice: self.pointwise_or_reduction(nest, accesses), reason };
            }
            let reason = "it has few rows, and the large operand is best read along the columns";
            return Selected { choice: CpuSchedule::Gemv(self.gemv(skinny, has_fewer_columns)), reason };
        }

        let straight_gemm = self.packed_gemm(nest, accesses, straight, false);
        let swapped_gemm = self.packed_gemm(nest, accesses, swapped, true);
        let best = if swapped_gemm.cost < straight_gemm.cost { swapped_gemm } else { straight_gemm };
        Selected { choice: CpuSchedule::PackedGemm(best.choice), reason: "it has enough rows to pay for packing" }
    }

    /// The f32 lanes of a register.
    fn lanes(&self) -> u32 {
        self.vector_bytes / F32_BYTES as u32
    }

    /// The lanes of a register for the widest type of a nest. Types narrower than f32 count as f32.
    fn lanes_of_widest_type(&self, accesses: &AccessAnalysis) -> u32 {
        let widest = accesses.dtypes().map(|dtype| dtype.size()).fold(F32_BYTES, u64::max);
        self.vector_bytes / widest as u32
    }

    /// How many tasks so many vector instructions should be cut into.
    fn task_count(&self, instructions: u64) -> u64 {
        if self.threads == 1 {
            return 1;
        }
        (instructions / MIN_TASK_INSTRUCTIONS).clamp(1, self.threads * TASKS_PER_THREAD)
    }
}
