//! One collective: what it is, what it costs, why it is there and what it would cost to do without.

use super::alternatives::{Alternative, Solver};
use super::{Explainer, Explanation};
use crate::Error;
use crate::report::collectives::{self, Timings};
use crate::report::conflict::{Demand, Tracer};
use crate::report::course::Course;
use crate::report::difference::{Difference, change};
use crate::report::table::Table;
use crate::report::{Figures, abridged, json, local_shape, percent, some_of};
use serde_json::{Value, json};
use tg_ir::ids::CollectiveId;
use tg_ir::module::ModuleMesh;

/// The most changes of each kind that are shown of an alternative.
const MOST_CHANGES: usize = 6;

impl Explainer<'_> {
    pub(super) fn collective(
        &self,
        id: CollectiveId,
        tracer: &Tracer<'_>,
        solver: &mut Solver<'_>,
    ) -> Result<Explanation, Error> {
        let plan = self.planned.outline();
        let own = &plan.collectives[id.index()];
        let timings = Timings::new(plan, &Course::of(self.planned, own.entry));
        let (timing, members) = (timings.total(&[id]), collectives::members(plan, own));
        let (links, algorithm) = (collectives::links(plan, &self.planned.topology, own), collectives::algorithm(own));
        let mut facts = Table::new("<<", &[]);
        let groups = match plan.ranks.len() / members.len() {
            1 => String::new(),
            count => format!(", and {} more groups like it", count - 1),
        };
        facts.row(&[&"group", &format!("devices {}{groups}", some_of(&members, 8))]);
        facts.row(&[&"links", &links]);
        facts.row(&[&"algorithm", &algorithm]);
        let waited = |exposed: tg_ir::units::Seconds| {
            format!("{exposed} ({})", percent(exposed.0, plan.entries[own.entry].predicted.0))
        };
        facts.row(&[&"time", &format!("{}, of which the call waits for {}", timing.time, waited(timing.exposed))]);
        if let Some(group) =
            collectives::groups(plan).iter().find(|group| group.ids.len() > 1 && group.ids.contains(&id))
        {
            let (ids, all) = (some_of(&group.ids, 4), waited(timings.total(&group.ids).exposed));
            facts.row(&[&"repeats", &format!("as {ids}; the call waits for {all} in all")]);
        }
        let mut object = json::collective(plan, id);
        (object["time_s"], object["exposed_s"]) = (json!(timing.time), json!(timing.exposed));
        (object["group"], object["links"], object["algorithm"]) = (json!(members), json!(links), json!(algorithm));
        let mut alternatives = Vec::new();
        if let Some(conflict) = tracer.conflict(own) {
            let graph = &tracer.partitioned.entries[own.entry].graph;
            let [from, to] = [graph[conflict.value].operands[0], conflict.value].map(|value| {
                let node = &graph[value];
                node.layout.as_ref().map_or(String::new(), |layout| local_shape(&node.ty, layout, &plan.mesh))
            });
            let ty = &graph[graph[conflict.value].operands[0]].ty;
            facts.row(&[&"tensor", &format!("{ty}; a device has {from} before and {to} after")]);
            for (side, demand) in [("made", &conflict.made), ("needed", &conflict.needed)] {
                let Demand { text, pins } = demand;
                facts.row(&[&side, text]);
                pins.iter().for_each(|pin| facts.row(&[&"", &format!("near {}", pin.text)]));
                object[side] =
                    json!({ "demand": text, "pins": pins.iter().map(|pin| pin.text.as_str()).collect::<Value>() });
            }
            alternatives = solver.alternatives(self.model, self.planned, own.entry, &conflict)?;
        } else {
            facts.row(&[&"why", &abridged(&own.reason)]);
        }
        let (over, at) = (plan.mesh.names(&own.axes), own.origin.locate(&plan.files));
        let mut text = format!("{id}: {} of {} over {over}, at {at}\n", own.kind, own.bytes);
        text += &format!("{}\n{facts:2}", self.source.excerpt(own.origin));
        alternatives.iter().for_each(|each| text += &self.alternative(each, own.entry));
        object["alternatives"] = alternatives.iter().filter_map(|each| self.alternative_json(each)).collect();
        let alternative = alternatives.into_iter().find_map(|each| each.lock);
        Ok(Explanation { text, json: json!({ "collective": object }), alternative })
    }

    fn alternative(&self, Alternative { without, planned, .. }: &Alternative, entry: usize) -> String {
        let pins: Vec<&str> = without.iter().map(|pin| pin.text.as_str()).collect();
        let heading = match &self.model.module.mesh {
            _ if !pins.is_empty() => format!("\nSolved again without it, and without {}", pins.join(" and ")),
            Some(ModuleMesh::Declared { .. }) => "\nSolved again without it, keeping all pins".into(),
            _ => "\nSolved again without it".to_string(),
        };
        let Some(planned) = planned else {
            return format!("{heading}:\n  no plan was found that lacks it and fits.\n");
        };
        let plans = [self.planned.outline(), planned.outline()];
        let ([before, after], times) =
            (plans.map(|plan| Figures::of(plan, entry)), plans.map(|plan| plan.entries[entry].predicted));
        let mesh = if plans[0].mesh.axes == plans[1].mesh.axes {
            String::new()
        } else {
            format!("  mesh {}\n", plans[1].mesh)
        };
        let bytes = |before: tg_ir::units::Bytes, after: tg_ir::units::Bytes| {
            format!("{after} ({})", change(before.0 as f64, after.0 as f64))
        };
        let (memory, sent) = (bytes(before.peak, after.peak), bytes(before.sent, after.sent));
        let figures = format!("time {} ({}), memory {memory}, sent {sent}", times[1], change(times[0].0, times[1].0));
        let difference = Difference::new(plans[0], plans[1]);
        let [layouts, collectives] = [difference.layouts(), difference.collectives()]
            .map(|table| table.shortened(MOST_CHANGES, ", which --json lists"));
        format!("{heading}:\n{mesh}  {figures}\n{layouts:2}{collectives:2}")
    }

    fn alternative_json(&self, Alternative { without, planned, .. }: &Alternative) -> Option<Value> {
        let plan = planned.as_ref()?.outline();
        let mut object = json::totals(plan);
        object["without"] = without.iter().map(|pin| pin.text.as_str()).collect();
        object["changes"] = Difference::new(self.planned.outline(), plan).json();
        Some(object)
    }
}
