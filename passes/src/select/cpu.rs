//! Schedules for CPUs.

use super::access::{Accesses, LONG_SUM, thin_loop};
use tg_ir::kernel::{
    AttentionLoops, CpuFlashAttention, CpuSchedule, Gemv, LoopRole, MatmulLoops, Nest, NestKind, PointwiseOrReduction,
};
use tg_topology::Processor;

/// The vector instructions below which a task is not worth waking another thread for.
const TASK_WORK: u64 = 1 << 14;

/// Having more tasks than threads evens out the load when one of them is delayed.
pub const TASKS_PER_THREAD: u64 = 4;

/// The lines of a transposed access that one item walks across.
const ACROSS_LINES: u64 = 64;

/// A value is kept for a later pass if that saves this many instructions.
const KEEP_WORTH: u64 = 8;

/// Up to these many rows, packing a matmul's other operand costs more than it saves: if that operand is read along its
/// side, and if along the depth.
const FEW_ROWS: [u64; 2] = [8, 4];

/// The rows of attention's register tiles.
const ATTENTION_ROWS: u64 = 6;

/// Longer stretches of terms save nothing that matters.
const ATTENTION_TERMS: u64 = 512;

pub struct Cpu {
    pub threads: u64,
    pub vector_bytes: u32,
    pub l1: u64,
    pub l2: u64,
}

/// Cuts `extent` into the fewest pieces of about `most`, and gives their size as a multiple of `unit`.
pub fn even_piece(extent: u64, most: u64, unit: u64) -> u64 {
    let units = extent.div_ceil(unit);
    units.div_ceil(units.div_ceil((most / unit).max(1))) * unit
}

impl Cpu {
    pub fn of(processor: &Processor) -> Option<Self> {
        let Processor::Cpu { threads, vector_bytes, l1_bytes, l2_bytes } = *processor else { return None };
        let vector_bytes = 1 << vector_bytes.clamp(16, 64).ilog2();
        Some(Self { threads: threads.max(1).into(), vector_bytes, l1: l1_bytes.0, l2: l2_bytes.0 })
    }

    pub fn schedule(&self, nest: &Nest) -> CpuSchedule {
        if let Some(chain) = nest.attention() {
            return CpuSchedule::FlashAttention(self.blocked(&chain));
        }
        let accesses = Accesses::new(nest);
        let (Some(straight), Some(swapped)) = (nest.matmul(false), nest.matmul(true)) else {
            return self.sweep(nest, &accesses);
        };
        if nest.buffers.iter().any(|buffer| buffer.prepacked_width.is_some()) {
            return CpuSchedule::PackedGemm(self.packed(nest, &accesses, &straight, false).0);
        }
        let [m, n, _] = straight.extents();
        let products = [straight, swapped];
        let thin = &products[usize::from(n < m)];
        let along_depth = self.reads_along_depth(&accesses, thin, 1).0;
        if m.min(n) <= FEW_ROWS[usize::from(along_depth)] {
            return match along_depth || m.max(n) < self.lanes().into() {
                true => self.sweep(nest, &accesses),
                false => CpuSchedule::Gemv(self.streamed(thin, n < m)),
            };
        }
        let [straight, swapped] =
            [false, true].map(|swap| self.packed(nest, &accesses, &products[usize::from(swap)], swap));
        CpuSchedule::PackedGemm(if swapped.1 < straight.1 { swapped.0 } else { straight.0 })
    }

    /// The f32 lanes of a register.
    pub fn lanes(&self) -> u32 {
        self.vector_bytes / 4
    }

    /// How many tasks `work` vector instructions should be cut into.
    pub fn tasks(&self, work: u64) -> u64 {
        if self.threads == 1 { 1 } else { (work / TASK_WORK).clamp(1, self.threads * TASKS_PER_THREAD) }
    }

    fn sweep(&self, nest: &Nest, accesses: &Accesses) -> CpuSchedule {
        let register = self.vector_bytes / accesses.dtypes().map(|dtype| dtype.size() as u32).fold(4, u32::max);
        let along = accesses.along(register);
        let axis = nest.fused_loop(along.iter().copied());
        // Several registers at once hide the latency of a reduction, as long as they cost no access its regularity.
        let most = register * if nest.extent(LoopRole::Reduced) > 1 && accesses.work() < 48 { 4 } else { 2 };
        let regular = |lanes| accesses.addresses().iter().filter(|to| axis.stride(&to.at, lanes).is_some()).count();
        let mut lanes = register.min(axis.extent().next_power_of_two().min(64) as u32);
        while lanes < most && u64::from(lanes) * 2 <= axis.extent() && regular(lanes * 2) == regular(lanes) {
            lanes *= 2;
        }
        let (across, kept) = (accesses.across(&along), accesses.reused(KEEP_WORTH));
        let squares =
            across.filter(|&number| nest.kind() == NestKind::Map && nest.loops[number].extent >= 4 && lanes >= 4);
        let transposed = squares.map_or(Vec::new(), |across| accesses.transposable(&axis, across));
        let lanes = if transposed.is_empty() { lanes } else { lanes.min(register.max(4)) };
        let mut sweep = PointwiseOrReduction { along, lanes, chunk: 1, across, transposed, kept, wide_sums: false };
        sweep.wide_sums = accesses.sums_f32() && sweep.steps(nest) > LONG_SUM;
        if sweep.kept_bytes(nest).iter().sum::<u64>() > self.l2 / 2 {
            sweep.kept.clear();
        }
        let points: u64 = nest.loops.iter().map(|each| each.extent).fold(1, u64::saturating_mul);
        let tasks = self.tasks((points / u64::from(register)).saturating_mul(accesses.work()));
        if !sweep.is_within_rows(nest) {
            let (vectors, [remaining, ..]) = (sweep.vectors(nest), sweep.digits(nest));
            sweep.chunk = match across {
                Some(_) => (ACROSS_LINES / u64::from(lanes)).clamp(1, vectors),
                None => vectors.div_ceil(tasks.div_ceil(remaining)),
            };
        } else if nest.kind() == NestKind::Matmul {
            sweep.across = thin_loop(nest);
        }
        CpuSchedule::PointwiseOrReduction { items: sweep.items(nest).div_ceil(tasks), sweep }
    }

    fn blocked(&self, chain: &AttentionLoops) -> CpuFlashAttention {
        let (lanes, rows, terms) = (self.lanes(), chain.rows.extent(), chain.terms.extent());
        let widest = u64::from(lanes) * if self.vector_bytes == 32 { 2 } else { 4 };
        let tile = [rows.min(ATTENTION_ROWS), terms.next_power_of_two().clamp(lanes.into(), widest), widest];
        // The rows' and the terms' packed lines each take a quarter of L2, and a tile's scores half of L1.
        let line =
            chain.scores.len() as u64 * chain.inner.extent() + chain.outputs.len() as u64 * chain.columns.extent();
        let (lines, scores) = (self.l2 / 4 / 4 / line, self.l1 / 2 / 4 / tile[0] / chain.scores.len() as u64);
        // Causal blocks differ in work, so several threads need several blocks each. Each block packs the terms again.
        let tasks = if self.threads == 1 { 1 } else { self.threads * TASKS_PER_THREAD * 2 };
        let most = rows.div_ceil(tasks.div_ceil(chain.batch.extent())).max(8 * tile[0]).min(lines);
        let stretch = terms.div_ceil(tile[1]).min(lines.min(scores).min(ATTENTION_TERMS) / tile[1]).max(1) * tile[1];
        CpuFlashAttention { lanes, tile, block: [even_piece(rows, most, tile[0]), stretch] }
    }

    fn streamed(&self, product: &MatmulLoops, swapped: bool) -> Gemv {
        let [m, n, k] = product.extents();
        let lanes = self.lanes() * 2;
        let tasks = self.tasks(product.batch.extent().saturating_mul(n * k) / u64::from(self.lanes()) * (m + 1));
        let pieces = tasks.min(self.threads).div_ceil(product.batch.extent());
        let columns = even_piece(n, (self.l1 / 2 / 4 / m).min(n.div_ceil(pieces) + u64::from(lanes) - 1), lanes.into());
        Gemv { swapped, lanes, columns, depth: (if m <= 2 { 8 } else { 4 }).min(k) }
    }
}

/// The first of the cheapest choices, and its cost.
pub fn cheapest<T>(choices: impl Iterator<Item = T>, cost: impl Fn(&T) -> f64) -> (T, f64) {
    choices
        .map(|choice| (cost(&choice), choice))
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(cost, choice)| (choice, cost))
        .expect("there is a choice")
}
