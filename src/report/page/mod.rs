//! `--html`: the report as one page that needs no network.
//!
//! This folder works out the page's data, whose shape `web/src/types.js` describes; the code in `web/src/` draws it. What
//! grows with the model or the cluster is deduplicated or merged here, so the page stays small. Users' text reaches the
//! page only as JSON strings, which the code only ever sets as text.

mod graph;
mod lanes;
mod machines;
mod memory;
mod passes;
mod repeats;
mod template;
mod tensors;

use super::bottlenecks::bottlenecks;
use super::collectives::{self, CollectiveTimes, RepeatedCollective};
use super::conflict::LayoutConflict;
use super::figures::{EntryFigures, PlanTotals};
use super::memory::ArenaUsage;
use super::model_text::ModelText;
use super::phrases::{plan_kind, strategy};
use super::pins::PinTracer;
use super::timeline::{CallTimeline, TimedInstruction};
use super::{OrderedSet, group_by, json};
use crate::{Error, Model, Planned};
use serde_json::{Value, json};
use std::cell::RefCell;
use std::cmp::Reverse;
use tg_ir::graph::Origin;
use tg_ir::plan::{InstructionKind, Plan};
use tg_passes::search::{Baseline, Strategy};
use tg_runtime::profile::Profile;

/// The most devices whose timeline and memory are shown.
const MAX_DEVICES: usize = 32;

/// What every part of the page's data draws on.
struct PageBuilder<'a> {
    model: &'a Model,
    planned: &'a Planned,
    profile: Option<&'a Profile>,
    tracer: PinTracer<'a>,
    collectives: Vec<RepeatedCollective<'a>>,
    /// For each collective of the plan, its index in `collectives`.
    collective_indices: Vec<usize>,
    /// The lines, or nodes of an ONNX model, that the data mention. The page calls them sites, and refers to them by
    /// their indices here. A selection is one of these.
    sites: RefCell<OrderedSet<Origin>>,
}

/// The whole page.
pub fn html(
    model: &Model,
    planned: &Planned,
    model_text: &ModelText,
    profile: Option<&Profile>,
) -> Result<String, Error> {
    let simplified = model.simplified()?;
    let tracer = PinTracer::new(&simplified, &planned.found.best.module);
    let collectives = collectives::grouped(planned.outline());
    let mut collective_indices = vec![0; planned.outline().collectives.len()];
    for (index, repeated) in collectives.iter().enumerate() {
        for id in &repeated.ids {
            collective_indices[id.index()] = index;
        }
    }
    let builder =
        PageBuilder { model, planned, profile, tracer, collectives, collective_indices, sites: RefCell::default() };
    Ok(template::fill(&builder.data(model_text)))
}

fn candidate_json(plan: &Plan, words: &Strategy, baseline: Option<Baseline>, fits: bool) -> Value {
    let PlanTotals { time, peak_memory, sent } = PlanTotals::of(plan);
    json!({
        "kind": plan_kind(baseline),
        "strategy": strategy(words, &plan.mesh),
        "time": time,
        "peak": peak_memory,
        "sent": sent,
        "fits": fits,
    })
}

impl PageBuilder<'_> {
    /// The index of `origin` among the sites, to which it is added if it is new.
    fn site(&self, origin: Origin) -> usize {
        let (index, _) = self.sites.borrow_mut().insert_full(origin);
        index
    }

    /// What an instruction does, in a few words.
    fn instruction_title(&self, entry: usize, timed: &TimedInstruction<'_>) -> String {
        let plan = self.planned.outline();
        if let Some(id) = timed.collective() {
            let collective = &plan.collectives[id.index()];
            return format!("{} of {}", collective.kind, collective.bytes);
        }
        match &timed.instruction.kind {
            InstructionKind::Launch { kernel, .. } => plan.kernels[kernel.index()].name.clone(),
            InstructionKind::Call { routine, .. } => {
                plan.program(timed.rank).procedures[entry].purposes[routine.index()].clone()
            }
            InstructionKind::While { .. } => "check for further rounds".into(),
            _ => "copy".into(),
        }
    }

    fn data(&self, model_text: &ModelText) -> Value {
        let plan = self.planned.outline();
        let timelines: Vec<_> =
            (0..plan.entries.len()).map(|entry| CallTimeline::simulate(self.planned, entry)).collect();
        let times: Vec<_> = timelines.iter().map(|timeline| CollectiveTimes::new(plan, timeline)).collect();
        let collectives: Value =
            self.collectives.iter().map(|repeated| self.collective(repeated, &times[repeated.first.entry])).collect();
        let entries: Value = timelines.iter().map(|timeline| self.entry(timeline)).collect();
        let tensor_data = self.tensors();
        // The sites are listed last, since all of the above add to them.
        let sites: Value = self.sites.borrow().iter().map(|&origin| self.site_json(origin, model_text)).collect();

        let found = &self.planned.found;
        let best = candidate_json(&found.best.plan, &found.best.strategy, found.best.baseline, true);
        let others =
            found.others.iter().map(|other| candidate_json(&other.plan, &other.strategy, other.baseline, other.fits));
        let candidates: Value = std::iter::once(best).chain(others).collect();
        let machines: Value =
            plan.mesh.devices.iter().map(|&device| self.planned.topology.locate(device).machine).collect();
        json!({
            "model": plan.files.first().map(|file| tg_ir::spelling::printable(file)),
            "headline": self.planned.headline(),
            "basis": plan.basis,
            "mesh": json::mesh(plan),
            "devices": plan.mesh.devices,
            "machines": machines,
            "source": model_text.lines,
            "sites": sites,
            "candidates": candidates,
            "collectives": collectives,
            "tensors": tensor_data.tensors,
            "cuts": tensor_data.sharded_dims,
            "entries": entries,
        })
    }

    fn site_json(&self, origin: Origin, model_text: &ModelText) -> Value {
        let files = &self.planned.outline().files;
        let is_in_model = origin.file.index() == 0 || origin.node(files).is_some();
        let name = if is_in_model { origin.brief(files) } else { origin.locate(files) };
        let shown_line = model_text.line(origin).map(|_| origin.line);
        json!({ "name": name, "line": shown_line })
    }

    fn collective(&self, repeated: &RepeatedCollective<'_>, times: &CollectiveTimes) -> Value {
        let plan = self.planned.outline();
        let first = repeated.first;
        let time = times.sum(&repeated.ids);
        let mut demands = Vec::new();
        if let Some(conflict) = LayoutConflict::find(&self.tracer, first) {
            for demand in [conflict.producer, conflict.consumer] {
                let pins: String = demand.pins.iter().map(|pin| format!(", near {}", pin.text)).collect();
                demands.push(demand.text + &pins);
            }
        }
        json!({
            "id": repeated.first_id().to_string(),
            "entry": first.entry,
            "site": self.site(first.origin),
            "title": repeated.title(plan),
            "axes": first.axes,
            "time": time.total,
            "exposed": time.exposed,
            "reason": repeated.reason(),
            "demands": demands,
            "algorithm": collectives::describe_algorithm(first),
            "links": collectives::describe_links(plan, &self.planned.topology, first),
        })
    }

    fn entry(&self, timeline: &CallTimeline<'_>) -> Value {
        let plan = self.planned.outline();
        let EntryFigures { time, flops, peak_memory, sent } = EntryFigures::of(plan, timeline.entry);
        let mut decisions = Vec::new();
        for bottleneck in bottlenecks(plan, &self.tracer, timeline) {
            decisions.push(json!({
                "site": self.site(bottleneck.origin),
                "collective": bottleneck.collective.map(|id| self.collective_indices[id.index()]),
                "time": bottleneck.time,
                "sentences": bottleneck.sentences,
            }));
        }
        let lines = timeline.critical_compute_by_line();
        let computing: Value = lines.iter().map(|line| json!([self.site(line.origin), line.time])).collect();
        let usages = self.memory_usages(timeline);
        json!({
            "name": plan.entries[timeline.entry].name,
            "time": time,
            "flops": flops,
            "peak": peak_memory,
            "sent": sent,
            "waiting": timeline.simulation.exposed_communication,
            "decisions": decisions,
            "computing": computing,
            "timeline": self.timeline(timeline),
            "memory": usages.iter().map(|usage| self.memory(timeline, usage)).collect::<Value>(),
            "graphs": self.graphs(timeline.entry, &usages[0]),
            "machines": self.machines(timeline),
        })
    }

    /// That of one rank for each program, the largest arena first.
    fn memory_usages<'t>(&'t self, timeline: &'t CallTimeline<'t>) -> Vec<ArenaUsage<'t>> {
        let plan = self.planned.outline();
        let by_program = group_by(timeline.ranks(), |&rank| plan.ranks[rank].program);
        let mut ranks: Vec<usize> = by_program.iter().map(|ranks| ranks[0]).collect();
        ranks.sort_by_key(|&rank| Reverse(plan.program(rank).arena));
        ranks.into_iter().take(MAX_DEVICES).map(|rank| ArenaUsage::of_rank(plan, timeline, rank)).collect()
    }
}
