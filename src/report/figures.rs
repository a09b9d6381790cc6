//! The headline figures of a plan, each on the device where it is greatest.

use crate::Planned;
use tg_ir::plan::Plan;
use tg_ir::units::{Bytes, Flops, Seconds};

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
