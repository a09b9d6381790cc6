//! One device's curve of live memory, and what it holds at the peak.

use super::PageBuilder;
use crate::report::memory::{ArenaUsage, MemoryLevel};
use crate::report::timeline::CallTimeline;
use serde_json::{Value, json};
use tg_ir::module::StorageKind;
use tg_ir::units::Seconds;

/// The curve is downsampled to this many equal slots of time.
const TIME_SLOTS: f64 = 600.0;
const MAX_HOLDINGS: usize = 40;

/// Of the levels within one slot the highest is kept, and then the last, which lasts until the next slot that has any.
fn downsampled(levels: &[MemoryLevel], call_time: Seconds) -> Vec<MemoryLevel> {
    let slot = |level: &MemoryLevel| (level.time.0 / call_time.0 * TIME_SLOTS) as u64;
    let mut kept = Vec::new();
    for in_slot in levels.chunk_by(|a, b| slot(a) == slot(b)) {
        let highest = in_slot.iter().map(|level| level.bytes).max().unwrap_or_default();
        kept.push(MemoryLevel { time: in_slot[0].time, bytes: highest });
        let last = in_slot[in_slot.len() - 1];
        if last.bytes != highest {
            kept.push(last);
        }
    }
    kept
}

impl PageBuilder<'_> {
    pub(super) fn memory(&self, timeline: &CallTimeline<'_>, usage: &ArenaUsage<'_>) -> Value {
        let levels = downsampled(&usage.levels(), timeline.simulation.time);
        let peak_time = usage.peak_time();
        let mut holdings = Vec::new();
        for holding in usage.holdings_at(peak_time).iter().take(MAX_HOLDINGS) {
            holdings.push(json!({
                "what": usage.describe(holding, self.tracer.partitioned),
                "site": holding.origin.map(|origin| self.site(origin)),
                "bytes": holding.bytes,
            }));
        }
        json!({
            "rank": usage.rank,
            "arena": usage.arena(),
            "limit": self.planned.memory_capacity(usage.rank),
            "peak": peak_time,
            "params": usage.stored_bytes(StorageKind::Param),
            "state": usage.stored_bytes(StorageKind::State),
            "levels": levels.iter().map(|level| json!([level.time, level.bytes])).collect::<Value>(),
            "holdings": holdings,
        })
    }
}
