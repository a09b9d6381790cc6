//! The values that have a name or come from a line: their layouts, their shards and the collectives that move them.

use super::subject::{ExplainSubject, NamedValue, named_values};
use super::{Explainer, Explanation};
use crate::report::collectives::{self, CollectiveTimes, RepeatedCollective};
use crate::report::phrases::{abridged, local_shape, repeated_name};
use crate::report::pins::PinTracer;
use crate::report::terminal::{Left, ReportTable, Right};
use crate::report::timeline::CallTimeline;
use crate::report::{group_by, json};
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use tg_ir::graph::Origin;
use tg_ir::spelling::{printable, stem};
use tg_passes::communicate::reason_names;

const MAX_ROWS: usize = 24;
const MAX_EXCERPTS: usize = 4;

/// A value and its repeats in other layers. The fields are the keys of its JSON.
#[derive(Serialize)]
struct ValueRow<'a> {
    entry: &'a str,
    name: &'a str,
    count: usize,
    at: String,
    op: String,
    #[serde(rename = "type")]
    ty: String,
    layout: String,
    local_shape: String,
    pinned: bool,
    #[serde(skip)]
    origin: Origin,
}

impl Explainer<'_> {
    /// None if no value and no collective answers to `subject`.
    pub(super) fn values(&self, subject: ExplainSubject<'_>, tracer: &PinTracer<'_>) -> Option<Explanation> {
        let module = tracer.partitioned;
        let mut values = named_values(module);
        values.retain(|value| {
            value.is_named_by(subject) || (subject.locates(value.node.origin, &module.files) && !value.is_constant())
        });
        let collectives = self.collectives_that_move(subject, &values);
        if values.is_empty() && collectives.is_empty() {
            return None;
        }
        let groups = group_by(values, |&NamedValue { entry, name, node }| {
            (entry, name.map(stem), node.origin, node.op.name(), &node.ty, &node.layout)
        });
        let mut rows = Vec::new();
        for group in &groups {
            rows.push(self.value_row(group, tracer)?);
        }

        let mut text = printable(subject.0) + "\n";
        let origins: BTreeSet<Origin> = rows.iter().map(|row| row.origin).collect();
        for origin in origins.into_iter().take(MAX_EXCERPTS) {
            text += &self.model_text.excerpt(origin);
        }
        for table in [self.value_table(&rows, &module.files), self.collective_table(&collectives)] {
            text += &table.truncated(MAX_ROWS, "--json lists").to_string();
        }
        if collectives.is_empty() {
            text += "\nNo collective is involved.";
        } else {
            text += "\nExplain a collective's id to see the plan without it.";
        }

        let ids = collectives.iter().flat_map(|repeated| &repeated.ids);
        let collectives_json: Value = ids.map(|&id| json::collective(self.planned.outline(), id)).collect();
        Some(Explanation { text, json: json!({ "values": rows, "collectives": collectives_json }), alternative: None })
    }

    fn value_row<'a>(&'a self, repeats: &[NamedValue<'a>], tracer: &PinTracer<'_>) -> Option<ValueRow<'a>> {
        let plan = self.planned.outline();
        let NamedValue { entry, name, node } = repeats[0];
        Some(ValueRow {
            entry: &plan.entries[entry].name,
            name: name.unwrap_or_default(),
            count: repeats.len(),
            at: tracer.partitioned.locate(node.origin),
            op: node.op.name(),
            ty: node.ty.to_string(),
            layout: tracer.layout_text(node),
            local_shape: local_shape(&node.ty, node.layout.as_ref()?, &plan.mesh),
            pinned: tracer.pin_of(entry, node).is_some(),
            origin: node.origin,
        })
    }

    fn value_table(&self, rows: &[ValueRow<'_>], files: &[String]) -> ReportTable {
        // With one entry its column stays empty, and so is left out.
        let shows_entry = self.planned.outline().entries.len() > 1;
        let titles = [if shows_entry { "entry" } else { "" }, "value", "at", "op", "type", "layout", "on a device", ""];
        let mut table = ReportTable::new(&titles.map(|title| (title, Left)));
        for row in rows {
            let entry = if shows_entry { row.entry } else { "" };
            let name = repeated_name(row.name, row.count);
            let line = row.origin.brief(files);
            let layout = abridged(&row.layout);
            let note = if row.pinned { "pinned" } else { "" };
            table.row(&[&entry, &name.trim(), &line, &row.op, &row.ty, &layout, &row.local_shape, &note]);
        }
        table
    }

    /// The collectives at the line of `subject`, and those that move one of the `values` that it names.
    fn collectives_that_move(
        &self,
        subject: ExplainSubject<'_>,
        values: &[NamedValue<'_>],
    ) -> Vec<RepeatedCollective<'_>> {
        let plan = self.planned.outline();
        let files = &self.planned.found.best.module.files;
        let names = values.iter().filter(|value| value.is_named_by(subject)).filter_map(|value| value.name);
        let names: BTreeSet<&str> = names.collect();

        let mut matching = Vec::new();
        for RepeatedCollective { mut ids, .. } in collectives::grouped(plan) {
            ids.retain(|id| {
                let collective = &plan.collectives[id.index()];
                subject.locates(collective.origin, files)
                    || names.iter().any(|name| reason_names(&collective.reason, name))
            });
            if !ids.is_empty() {
                matching.push(RepeatedCollective::new(plan, ids));
            }
        }
        matching
    }

    fn collective_table(&self, collectives: &[RepeatedCollective<'_>]) -> ReportTable {
        let plan = self.planned.outline();
        let mut table =
            ReportTable::new(&[("id", Left), ("collective", Left), ("time", Right), ("waiting", Right), ("why", Left)]);
        for of_entry in collectives.chunk_by(|a, b| a.first.entry == b.first.entry) {
            let times = CollectiveTimes::new(plan, &CallTimeline::simulate(self.planned, of_entry[0].first.entry));
            for repeated in of_entry {
                let time = times.sum(&repeated.ids);
                table.row(&[
                    &repeated.first_id(),
                    &repeated.title(plan),
                    &time.total,
                    &time.exposed,
                    &repeated.reason(),
                ]);
            }
        }
        table
    }
}
