//! The headline figures of a plan, each on the device where it is greatest.

use crate::Planned;
use tg_ir::plan::{InstructionKind, Plan};
use tg_ir::units::{Bytes, Flops, Seconds};
use tg_passes::cost::memory_traffic;

/// The figures of one call of one entry.
pub struct EntryFigures {
    pub time: Seconds,
    pub flops: Flops,
    pub peak_memory: Bytes,
    pub sent: Bytes,
}

impl EntryFigures {
    pub fn of(plan: &Plan, entry: usize) -> Self {
        // Ranks that share a program do the same arithmetic, so the first of each stands for all.
        let mut flops = Flops(0.0);
        for program in 0..plan.programs.len() {
            if let Some(rank) = plan.ranks.iter().position(|rank| rank.program == program) {
                flops = Flops(flops.0.max(plan.flops(entry, rank).0));
            }
        }
        Self {
            time: plan.entries[entry].predicted,
            flops,
            peak_memory: plan.programs.iter().map(|program| program.arena).max().unwrap_or_default(),
            sent: plan.most_sent(entry),
        }
    }
}

/// What one call of one entry asks of a device, besides arithmetic and communication.
#[derive(Default)]
pub struct DeviceLoad {
    pub launches: u64,
    /// What its kernels and its copies read and write.
    pub memory_traffic: Bytes,
}

impl DeviceLoad {
    pub fn greatest(plan: &Plan, entry: usize) -> Self {
        let of_kernels: Vec<Bytes> = plan.kernels.iter().map(|kernel| memory_traffic(&kernel.nest)).collect();
        let mut greatest = Self::default();
        for program in &plan.programs {
            let mut load = Self::default();
            for (instruction, count) in program.procedures[entry].instruction_counts() {
                match instruction.kind {
                    InstructionKind::Launch { kernel, .. } => {
                        load.launches += count;
                        load.memory_traffic += of_kernels[kernel.index()] * count;
                    }
                    InstructionKind::Copy { bytes, .. } => load.memory_traffic += bytes * (2 * count),
                    _ => {}
                }
            }
            greatest.launches = greatest.launches.max(load.launches);
            greatest.memory_traffic = greatest.memory_traffic.max(load.memory_traffic);
        }
        greatest
    }
}

/// The figures of one call of every entry.
#[derive(Default)]
pub struct PlanTotals {
    pub time: Seconds,
    pub peak_memory: Bytes,
    pub sent: Bytes,
}

impl PlanTotals {
    pub fn of(plan: &Plan) -> Self {
        let mut totals = Self::default();
        for entry in 0..plan.entries.len() {
            let figures = EntryFigures::of(plan, entry);
            totals.time += figures.time;
            totals.sent += figures.sent;
            // All entries share one arena.
            totals.peak_memory = figures.peak_memory;
        }
        totals
    }
}

impl Planned {
    /// The most that the arena of `rank` was allowed to be.
    pub(super) fn memory_capacity(&self, rank: usize) -> Bytes {
        tg_passes::reserve::arena_capacities(self.outline(), &self.topology, self.memory_limit)[rank]
    }
}
