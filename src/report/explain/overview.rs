//! For each entry, its few bottlenecks and what fills memory at the peak.

use super::{Explainer, Explanation};
use crate::report::bottlenecks::{CriticalPathFinding, bottlenecks};
use crate::report::memory::ArenaUsage;
use crate::report::phrases::percent;
use crate::report::pins::PinTracer;
use crate::report::terminal::{Left, ReportTable, Right};
use crate::report::timeline::CallTimeline;
use serde_json::{Value, json};
use tg_ir::ids::DeviceId;
use tg_ir::plan::Signature;
use tg_ir::spelling::printable;
use tg_ir::units::{Bytes, Seconds};

const MAX_HOLDINGS: usize = 8;

struct EntryOverview<'a> {
    signature: &'a Signature,
    exposed_communication: Seconds,
    bottlenecks: Vec<CriticalPathFinding>,
    /// The device with the largest arena, which the rest is about.
    device: DeviceId,
    arena: Bytes,
    capacity: Bytes,
    /// What the arena holds at the peak, each with its description.
    holdings: Vec<(Bytes, String)>,
}

impl Explainer<'_> {
    pub(super) fn overview(&self, tracer: &PinTracer<'_>) -> Explanation {
        let plan = self.planned.outline();
        let mut text = self.planned.headline() + "\n";
        let mut entries = Vec::new();
        for entry in 0..plan.entries.len() {
            let overview = self.entry_overview(entry, tracer);
            text += &overview.time_text();
            text += &overview.memory_text();
            entries.push(overview.json(&plan.files));
        }
        Explanation { text, json: json!({ "entries": entries }), alternative: None }
    }

    fn entry_overview(&self, entry: usize, tracer: &PinTracer<'_>) -> EntryOverview<'_> {
        let plan = self.planned.outline();
        let timeline = CallTimeline::simulate(self.planned, entry);
        let usage = ArenaUsage::of_fullest_rank(plan, &timeline);
        let at_peak = usage.holdings_at(usage.peak_time());
        EntryOverview {
            signature: &plan.entries[entry],
            exposed_communication: timeline.simulation.exposed_communication,
            bottlenecks: bottlenecks(plan, tracer, &timeline),
            device: plan.mesh.devices[usage.rank],
            arena: usage.arena(),
            capacity: self.planned.memory_capacity(usage.rank),
            holdings: at_peak.iter().map(|held| (held.bytes, usage.describe(held, tracer.partitioned))).collect(),
        }
    }
}

impl EntryOverview<'_> {
    fn time_text(&self) -> String {
        let Signature { name, predicted, .. } = self.signature;
        let share = percent(self.exposed_communication.0, predicted.0);
        let mut text = format!("\nEntry {name:?} takes {predicted}, and waits for collectives for {share} of that.\n");
        for (index, bottleneck) in self.bottlenecks.iter().enumerate() {
            let sentences: Vec<String> = bottleneck.sentences.iter().map(|sentence| printable(sentence)).collect();
            text += &format!("  {}. {}\n", index + 1, sentences.join("\n     "));
        }
        text
    }

    fn memory_text(&self) -> String {
        let Self { device, arena, capacity, .. } = self;
        let mut table = ReportTable::new(&[("", Right), ("", Right), ("", Left)]);
        for (bytes, description) in &self.holdings {
            table.row(&[bytes, &percent(bytes.0 as f64, arena.0 as f64), description]);
        }
        let table = table.truncated(MAX_HOLDINGS, "--json lists");
        let name = &self.signature.name;
        format!(
            "\nOn {device} the plan takes {arena} of the {capacity} allowed. At the peak of {name:?} that is:\n{table:2}"
        )
    }

    fn json(&self, files: &[String]) -> Value {
        let bottlenecks = self.bottlenecks.iter().map(|bottleneck| {
            json!({
                "time_s": bottleneck.time,
                "at": bottleneck.origin.locate(files),
                "collective": bottleneck.collective.map(|id| id.to_string()),
                "text": bottleneck.sentences.join(" "),
            })
        });
        let holdings = self.holdings.iter().map(|(bytes, description)| json!({ "bytes": bytes, "what": description }));
        json!({
            "name": self.signature.name,
            "time_s": self.signature.predicted,
            "waiting_s": self.exposed_communication,
            "peak_bytes": self.arena,
            "limit_bytes": self.capacity,
            "decisions": bottlenecks.collect::<Value>(),
            "memory": holdings.collect::<Value>(),
        })
    }
}
