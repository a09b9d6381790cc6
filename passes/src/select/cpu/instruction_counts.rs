//! What a CPU does under a schedule, counted as selection counts it. The cost model turns the counts into time.

use super::CpuSelector;
use super::flash_attention::packed_width;
use super::microkernel::RegisterTileShape;
use crate::select::access::AccessAnalysis;
use crate::select::{LHS, RHS};
use tg_ir::kernel::{
    CpuFlashAttention, CpuSchedule, Gemv, LoopRole, MatmulLoops, Nest, OperandPacking, PackedGemm,
    PointwiseOrReduction, Weighting,
};
use tg_ir::op::Elementwise;

/// The instructions that an online softmax spends on each vector of scores, besides its exponential.
const SOFTMAX_INSTRUCTIONS: u32 = 6;

/// The instructions that move one vector of an operand of attention to or from scratch: a load and a store.
const PACKING_INSTRUCTIONS: f64 = 2.0;

/// How many times a row of attention is counted as being moved so.
const MOVES_PER_ROW: f64 = 2.0;

/// The work of all of a kernel's tasks together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InstructionCounts {
    /// The cycles of a GEMM's register tiles, on a core with two multiply-add units.
    pub tile_cycles: f64,
    /// All other instructions.
    pub instructions: f64,
}

impl InstructionCounts {
    pub fn of(nest: &Nest, vector_bytes: u32, schedule: &CpuSchedule) -> Self {
        let counter = InstructionCounter {
            nest,
            accesses: AccessAnalysis::new(nest),
            // Threads and caches shaped the schedule, but play no part in counting it.
            cpu: CpuSelector { threads: 1, vector_bytes, l1_bytes: 0, l2_bytes: 0 },
        };
        match schedule {
            CpuSchedule::PointwiseOrReduction { tiling: kernel, .. } => counter.pointwise_or_reduction(kernel),
            CpuSchedule::PackedGemm(gemm) => counter.packed_gemm(gemm),
            CpuSchedule::Gemv(gemv) => counter.gemv(gemv),
            CpuSchedule::FlashAttention(flash) => counter.flash_attention(flash),
        }
    }
}

struct InstructionCounter<'a> {
    nest: &'a Nest,
    accesses: AccessAnalysis<'a>,
    cpu: CpuSelector,
}

impl InstructionCounter<'_> {
    fn pointwise_or_reduction(&self, kernel: &PointwiseOrReduction) -> InstructionCounts {
        let unreduced = self.nest.loops.iter().filter(|nest_loop| nest_loop.role != LoopRole::Reduced);
        let rows: f64 = unreduced.map(|nest_loop| nest_loop.extent as f64).product();
        // A vector that fills several registers takes an instruction for each.
        let lanes = self.cpu.lanes_of_widest_type(&self.accesses).min(kernel.lanes);
        InstructionCounts { tile_cycles: 0.0, instructions: rows * self.accesses.row_cost(&kernel.along, lanes) }
    }

    fn packed_gemm(&self, gemm: &PackedGemm) -> InstructionCounts {
        let matmul = self.matmul(gemm.swapped);
        let [m, n, _] = matmul.extents();
        let [tile_rows, tile_columns] = gemm.tile;
        let [block_rows, block_columns, _] = gemm.block;
        // An operand is packed again for each block of the other side.
        let lhs_elements = m * n.div_ceil(block_columns);
        let rhs_elements = n * m.div_ceil(block_rows);
        let lhs_fetch = self.cpu.fetch_cycles(&self.accesses, &matmul, LHS, gemm.packing[LHS]);
        let rhs_fetch = self.cpu.fetch_cycles(&self.accesses, &matmul, RHS, gemm.packing[RHS]);
        let per_depth_step = InstructionCounts {
            tile_cycles: self.cpu.cycles_per_depth_step(
                RegisterTileShape { rows: tile_rows, columns: tile_columns },
                m,
                n,
            ),
            instructions: lhs_fetch * lhs_elements as f64 + rhs_fetch * rhs_elements as f64,
        };
        self.whole_matmul(&matmul, per_depth_step)
    }

    fn gemv(&self, gemv: &Gemv) -> InstructionCounts {
        let matmul = self.matmul(gemv.swapped);
        let [m, n, _] = matmul.extents();
        let fetch = self.cpu.fetch_cycles(&self.accesses, &matmul, RHS, OperandPacking::AlongSide);
        let multiply_adds = m as f64 / f64::from(self.cpu.lanes());
        let per_depth_step = InstructionCounts { tile_cycles: 0.0, instructions: (fetch + multiply_adds) * n as f64 };
        self.whole_matmul(&matmul, per_depth_step)
    }

    fn matmul(&self, swapped: bool) -> MatmulLoops {
        self.nest.matmul(swapped).expect("only a matmul has a matmul's schedule")
    }

    /// The counts over the whole depth and the whole batch, with the epilogue.
    fn whole_matmul(&self, matmul: &MatmulLoops, per_depth_step: InstructionCounts) -> InstructionCounts {
        let [m, n, k] = matmul.extents().map(|extent| extent as f64);
        let batch = matmul.batch.extent() as f64;
        let epilogue = self.accesses.epilogue_cost(matmul, self.cpu.lanes());
        InstructionCounts {
            tile_cycles: batch * per_depth_step.tile_cycles * k,
            instructions: batch * (per_depth_step.instructions * k + epilogue * m * n),
        }
    }

    /// Counts as if causality skipped no tile.
    fn flash_attention(&self, flash: &CpuFlashAttention) -> InstructionCounts {
        let attention = self.nest.attention().expect("only attention has its schedule");
        let batch = attention.batch.extent() as f64;
        let rows = attention.rows.extent();
        let terms = attention.reduced.extent();
        let lanes = f64::from(flash.lanes);

        // The scores are a matmul over the inner loop, and the outputs one over the terms.
        let [tile_rows, tile_terms, tile_columns] = flash.tile;
        let columns = flash.pitch(&attention.columns);
        let score_tile = RegisterTileShape { rows: tile_rows, columns: tile_terms };
        let output_tile = RegisterTileShape { rows: tile_rows, columns: tile_columns.min(columns) };
        let score_steps = attention.scores.len() as f64 * attention.inner.extent() as f64;
        let output_steps = attention.outputs.len() as f64 * terms as f64;
        let score_cycles = self.cpu.cycles_per_depth_step(score_tile, rows, terms) * score_steps;
        let output_cycles = self.cpu.cycles_per_depth_step(output_tile, rows, columns) * output_steps;

        let softmax = match attention.weighting {
            Weighting::Given => 0.0,
            Weighting::Softmax { .. } => f64::from(Elementwise::Exp.instructions() + SOFTMAX_INSTRUCTIONS),
        };
        let score_vectors = rows as f64 * (terms as f64 / lanes).ceil();
        let weighting = score_vectors * (softmax + self.accesses.instructions_per_point() as f64);

        // The terms are packed again for each block of rows.
        let [block_rows, _] = flash.block;
        let row_blocks = (rows as f64 / block_rows as f64).ceil();
        let packed_lines = terms as f64 * row_blocks + MOVES_PER_ROW * rows as f64;
        let packing = PACKING_INSTRUCTIONS * packed_width(&attention) as f64 * packed_lines / lanes;

        InstructionCounts {
            tile_cycles: batch * (score_cycles + output_cycles),
            instructions: batch * (weighting + packing),
        }
    }
}
