//! What a CPU does under a schedule, counted as the selection counts it. The cost model turns the counts into time.

use super::access::Accesses;
use super::cpu::Cpu;
use tg_ir::kernel::{CpuFlashAttention, CpuSchedule, LoopRole, Nest, OperandPacking, Weighting};
use tg_ir::op::Elementwise;

/// The work of all of a kernel's tasks together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Effort {
    /// The cycles of a packed matmul's register tiles, on a core with two multiply-add units.
    pub tile_cycles: f64,
    /// All other instructions.
    pub instructions: f64,
}

impl Effort {
    pub fn of(nest: &Nest, vector_bytes: u32, schedule: &CpuSchedule) -> Self {
        let accesses = Accesses::new(nest);
        // Threads and caches shaped the schedule, but play no part in counting it.
        let cpu = Cpu { threads: 1, vector_bytes, l1: 0, l2: 0 };
        let lanes = vector_bytes / 4;
        let (swapped, packed) = match schedule {
            CpuSchedule::PackedGemm(packed) => (packed.swapped, Some(packed)),
            CpuSchedule::FlashAttention(blocked) => return Self::of_attention(nest, &accesses, &cpu, blocked),
            CpuSchedule::Gemv(streamed) => (streamed.swapped, None),
            CpuSchedule::PointwiseOrReduction { sweep, .. } => {
                let register = vector_bytes / accesses.dtypes().map(|dtype| dtype.size() as u32).fold(4, u32::max);
                let rows =
                    nest.loops.iter().filter(|each| each.role != LoopRole::Reduced).map(|each| each.extent as f64);
                let instructions = rows.product::<f64>() * accesses.row_cost(&sweep.along, register.min(sweep.lanes));
                return Self { tile_cycles: 0.0, instructions };
            }
        };
        let product = nest.matmul(swapped).expect("only a matmul has a matmul's schedule");
        let [m, n, k] = product.extents();
        let sources = packed.map_or([OperandPacking::AlongSide; 2], |packed| packed.sources);
        let [first, second] = [0, 1].map(|operand| cpu.element_cycles(&accesses, &product, operand, sources[operand]));
        // For each step of the depth. An operand is packed again for each block of the other side.
        let (cycles, instructions) = match packed {
            Some(packed) => {
                let (rows, columns) = (m * n.div_ceil(packed.block[1]), n * m.div_ceil(packed.block[0]));
                (cpu.step_cycles(packed.tile, m, n), first * rows as f64 + second * columns as f64)
            }
            None => (0.0, (second + m as f64 / f64::from(lanes)) * n as f64),
        };
        let (batch, epilogue) = (product.batch.extent() as f64, accesses.epilogue_cost(&product, lanes));
        Self {
            tile_cycles: batch * cycles * k as f64,
            instructions: batch * (instructions * k as f64 + epilogue * m as f64 * n as f64),
        }
    }

    /// As if no tile were skipped.
    fn of_attention(nest: &Nest, accesses: &Accesses, cpu: &Cpu, blocked: &CpuFlashAttention) -> Self {
        let chain = nest.attention().expect("only attention has its schedule");
        let [batch, rows, terms] = [&chain.batch, &chain.rows, &chain.terms].map(|axis| axis.extent() as f64);
        let depth =
            chain.scores.len() as u64 * chain.inner.extent() + chain.outputs.len() as u64 * chain.columns.extent();
        let (lanes, softmax) = (f64::from(blocked.lanes), f64::from(Elementwise::Exp.instructions() + 6));
        let weighing = if chain.weighting == Weighting::Given { 0.0 } else { softmax } + accesses.work() as f64;
        let packing = 2.0 * depth as f64 * (terms * (rows / blocked.block[0] as f64).ceil() + 2.0 * rows);
        let ([height, width, wide], columns) = (blocked.tile, blocked.pitch(&chain.columns));
        let scores = cpu.step_cycles([height, width], chain.rows.extent(), chain.terms.extent());
        let outputs = cpu.step_cycles([height, wide.min(columns)], chain.rows.extent(), columns);
        let steps = [chain.scores.len() as f64 * chain.inner.extent() as f64, chain.outputs.len() as f64 * terms];
        Self {
            tile_cycles: batch * (scores * steps[0] + outputs * steps[1]),
            instructions: batch * (rows * (terms / lanes).ceil() * weighing + packing / lanes),
        }
    }
}
