//! One collective: what it is, what it costs, why it is there and what it would cost to do without.

use super::alternatives::{AlternativePlan, AlternativeSearch};
use super::{Explainer, Explanation};
use crate::Error;
use crate::report::collectives::{self, CollectiveTimes};
use crate::report::conflict::LayoutConflict;
use crate::report::diff::PlanDiff;
use crate::report::figures::EntryFigures;
use crate::report::json;
use crate::report::phrases::{abridged, local_shape, percent, relative_change, short_list};
use crate::report::pins::{PinTracer, SourcePin};
use crate::report::terminal::{Left, ReportTable};
use crate::report::timeline::CallTimeline;
use serde_json::{Value, json};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::CollectiveId;
use tg_ir::layout::Mesh;
use tg_ir::module::ModuleMesh;
use tg_ir::units::{Bytes, Seconds};

/// The most changes of each kind that are shown of an alternative.
const MAX_CHANGES: usize = 6;
const MAX_LISTED_DEVICES: usize = 8;
const MAX_LISTED_REPEATS: usize = 4;

/// The facts about a collective, as the rows of a table and as JSON.
struct CollectiveFacts {
    table: ReportTable,
    json: Value,
}

impl CollectiveFacts {
    fn add_conflict(&mut self, conflict: &LayoutConflict, graph: &Graph, mesh: &Mesh) {
        let result = &graph[conflict.value];
        let operand = &graph[result.operands[0]];
        let before = shard_shape(operand, mesh);
        let after = shard_shape(result, mesh);
        self.table.row(&[&"tensor", &format!("{}; a device has {before} before and {after} after", operand.ty)]);
        for (label, demand) in [("made", &conflict.producer), ("needed", &conflict.consumer)] {
            self.table.row(&[&label, &demand.text]);
            for pin in &demand.pins {
                self.table.row(&[&"", &format!("near {}", pin.text)]);
            }
            self.json[label] = json!({ "demand": demand.text, "pins": pin_texts(&demand.pins) });
        }
    }
}

fn shard_shape(node: &Node, mesh: &Mesh) -> String {
    node.layout.as_ref().map_or(String::new(), |layout| local_shape(&node.ty, layout, mesh))
}

fn pin_texts(pins: &[SourcePin]) -> Vec<&str> {
    pins.iter().map(|pin| pin.text.as_str()).collect()
}

/// Such as `12.0 µs (3%)`.
fn time_and_share(time: Seconds, call_time: Seconds) -> String {
    format!("{time} ({})", percent(time.0, call_time.0))
}

/// Such as `4.00 MiB (+12.0%)`.
fn bytes_and_change(before: Bytes, after: Bytes) -> String {
    format!("{after} ({})", relative_change(before.0 as f64, after.0 as f64))
}

impl Explainer<'_> {
    pub(super) fn collective(
        &self,
        id: CollectiveId,
        tracer: &PinTracer<'_>,
        search: &mut AlternativeSearch<'_>,
    ) -> Result<Explanation, Error> {
        let plan = self.planned.outline();
        let collective = &plan.collectives[id.index()];
        let mut facts = self.cost_facts(id);
        let mut alternatives = Vec::new();
        if let Some(conflict) = LayoutConflict::find(tracer, collective) {
            facts.add_conflict(&conflict, &tracer.partitioned.entries[collective.entry].graph, &plan.mesh);
            alternatives = search.alternatives(self.model, self.planned, collective.entry, &conflict)?;
        } else {
            facts.table.row(&[&"why", &abridged(&collective.reason)]);
        }

        let axes = plan.mesh.names(&collective.axes);
        let location = collective.origin.locate(&plan.files);
        let mut text = format!("{id}: {} of {} over {axes}, at {location}\n", collective.kind, collective.bytes);
        text += &format!("{}\n{:2}", self.model_text.excerpt(collective.origin), facts.table);
        for alternative in &alternatives {
            text += &self.alternative_text(alternative, collective.entry);
        }
        facts.json["alternatives"] =
            alternatives.iter().filter_map(|alternative| self.alternative_json(alternative)).collect();
        let lock = alternatives.into_iter().find_map(|alternative| alternative.lock);
        Ok(Explanation { text, json: json!({ "collective": facts.json }), alternative: lock })
    }

    /// The collective's group, links, algorithm and time.
    fn cost_facts(&self, id: CollectiveId) -> CollectiveFacts {
        let plan = self.planned.outline();
        let collective = &plan.collectives[id.index()];
        let call_time = plan.entries[collective.entry].predicted;
        let times = CollectiveTimes::new(plan, &CallTimeline::simulate(self.planned, collective.entry));
        let time = times.sum(&[id]);
        let devices = collectives::group_devices(plan, collective);
        let links = collectives::describe_links(plan, &self.planned.topology, collective);
        let algorithm = collectives::describe_algorithm(collective);

        let mut group = format!("devices {}", short_list(&devices, MAX_LISTED_DEVICES));
        let group_count = plan.ranks.len() / devices.len();
        if group_count > 1 {
            group += &format!(", and {} more groups like it", group_count - 1);
        }
        let mut table = ReportTable::new(&[("", Left), ("", Left)]);
        table.row(&[&"group", &group]);
        table.row(&[&"links", &links]);
        table.row(&[&"algorithm", &algorithm]);
        let exposed = time_and_share(time.exposed, call_time);
        table.row(&[&"time", &format!("{}, of which the call waits for {exposed}", time.total)]);
        if let Some(repeated) = collectives::grouped(plan).iter().find(|repeated| repeated.ids.contains(&id))
            && repeated.ids.len() > 1
        {
            let ids = short_list(&repeated.ids, MAX_LISTED_REPEATS);
            let exposed = time_and_share(times.sum(&repeated.ids).exposed, call_time);
            table.row(&[&"repeats", &format!("as {ids}; the call waits for {exposed} in all")]);
        }

        let mut json = json::collective(plan, id);
        json["time_s"] = json!(time.total);
        json["exposed_s"] = json!(time.exposed);
        json["group"] = json!(devices);
        json["links"] = json!(links);
        json["algorithm"] = json!(algorithm);
        CollectiveFacts { table, json }
    }

    fn alternative_text(&self, alternative: &AlternativePlan, entry: usize) -> String {
        let mut text = String::from("\nSolved again without it");
        if !alternative.removed_pins.is_empty() {
            text += &format!(", and without {}", pin_texts(&alternative.removed_pins).join(" and "));
        } else if matches!(self.model.module.mesh, Some(ModuleMesh::Declared { .. })) {
            text += ", keeping all pins";
        }
        text += ":\n";
        let Some(planned) = &alternative.planned else {
            return text + "  no plan was found that lacks it and fits.\n";
        };

        let original = self.planned.outline();
        let plan = planned.outline();
        if plan.mesh.axes != original.mesh.axes {
            text += &format!("  mesh {}\n", plan.mesh);
        }
        let before = EntryFigures::of(original, entry);
        let after = EntryFigures::of(plan, entry);
        let time_change = relative_change(before.time.0, after.time.0);
        let memory = bytes_and_change(before.peak_memory, after.peak_memory);
        let sent = bytes_and_change(before.sent, after.sent);
        text += &format!("  time {} ({time_change}), memory {memory}, sent {sent}\n", after.time);

        let diff = PlanDiff::new(original, plan);
        for table in [diff.layout_table(), diff.collective_table()] {
            text += &format!("{:2}", table.truncated(MAX_CHANGES, "--json lists"));
        }
        text
    }

    fn alternative_json(&self, alternative: &AlternativePlan) -> Option<Value> {
        let plan = alternative.planned.as_ref()?.outline();
        let mut object = json::totals(plan);
        object["without"] = pin_texts(&alternative.removed_pins).into();
        object["changes"] = PlanDiff::new(self.planned.outline(), plan).json();
        Some(object)
    }
}
