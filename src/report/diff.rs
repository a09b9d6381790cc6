//! `tg diff`: what differs between two plans.

use super::figures::EntryFigures;
use super::phrases::{abridged, device_list, port_layout, relative_change, repeated_name};
use super::terminal::{Left, ReportTable, Right};
use super::{OrderedSet, group_by, host_tensors, json};
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use tg_ir::plan::{Collective, Plan, Port};
use tg_ir::spelling::{printable, stem};
use tg_ir::units::Bytes;

/// What stands for a thing that only the other plan has.
const ABSENT: &str = "-";
const MAX_LISTED_DEVICES: usize = 8;

pub struct PlanDiff<'a> {
    before: &'a Plan,
    after: &'a Plan,
    tensors: Vec<TensorChange<'a>>,
    collectives: Vec<CollectiveCountChange<'a>>,
}

#[derive(PartialEq, Eq, Hash)]
struct TypeAndLayout {
    ty: String,
    layout: String,
}

impl TypeAndLayout {
    fn of(plan: &Plan, port: &Port) -> Self {
        Self { ty: port.ty.to_string(), layout: port_layout(plan, port) }
    }

    fn json(&self) -> Value {
        json!({ "type": self.ty, "layout": self.layout })
    }
}

/// A tensor whose type or layout differs, or that only one plan has.
struct TensorChange<'a> {
    role: &'static str,
    name: &'a str,
    before: Option<TypeAndLayout>,
    after: Option<TypeAndLayout>,
}

impl TensorChange<'_> {
    /// The cell for `side`, which is `self.before` or `self.after`. The type is left out unless that changed.
    fn cell(&self, side: &Option<TypeAndLayout>) -> String {
        let Some(TypeAndLayout { ty, layout }) = side else { return ABSENT.into() };
        match (&self.before, &self.after) {
            (Some(before), Some(after)) if before.ty == after.ty => abridged(layout),
            _ => format!("{ty} in {}", abridged(layout)),
        }
    }
}

/// What matches a tensor of one plan with one of the other.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TensorKey<'a> {
    role: &'static str,
    name: &'a str,
    /// How many with this role and name come before it, as in another entry.
    occurrence: usize,
}

fn tensors_by_key(plan: &Plan) -> BTreeMap<TensorKey<'_>, &Port> {
    let mut ports = BTreeMap::new();
    for namesakes in group_by(host_tensors(plan), |tensor| (tensor.role, &tensor.port.name)) {
        for (occurrence, tensor) in namesakes.into_iter().enumerate() {
            ports.insert(TensorKey { role: tensor.role, name: &tensor.port.name, occurrence }, tensor.port);
        }
    }
    ports
}

fn tensor_changes<'a>(before: &'a Plan, after: &'a Plan) -> Vec<TensorChange<'a>> {
    let old_ports = tensors_by_key(before);
    let new_ports = tensors_by_key(after);
    let added = new_ports.keys().filter(|key| !old_ports.contains_key(key));
    let mut changes = Vec::new();
    for key in old_ports.keys().chain(added) {
        let old = old_ports.get(key);
        let new = new_ports.get(key);
        // A mesh that divides an axis of the other spells the same shards otherwise.
        if let (Some(old), Some(new)) = (old, new)
            && before.mesh.axes != after.mesh.axes
            && has_same_shards(before, old, after, new)
        {
            continue;
        }
        let change = TensorChange {
            role: key.role,
            name: key.name,
            before: old.map(|port| TypeAndLayout::of(before, port)),
            after: new.map(|port| TypeAndLayout::of(after, port)),
        };
        if change.before != change.after {
            changes.push(change);
        }
    }
    changes
}

fn has_same_shards(before: &Plan, old: &Port, after: &Plan, new: &Port) -> bool {
    if before.ranks.len() != after.ranks.len() || old.ty != new.ty {
        return false;
    }
    let shape = &old.ty.shape;
    (0..before.ranks.len())
        .all(|rank| old.layout.shard(shape, &before.mesh, rank) == new.layout.shard(shape, &after.mesh, rank))
}

#[derive(Clone, Copy)]
struct CollectiveInPlan<'a> {
    plan: &'a Plan,
    collective: &'a Collective,
    is_after: bool,
}

/// Collectives of one entry, kind, size and group, of which the plans have different numbers.
struct CollectiveCountChange<'a> {
    example: CollectiveInPlan<'a>,
    before: usize,
    after: usize,
}

impl CollectiveCountChange<'_> {
    fn changed_bytes(&self) -> Bytes {
        self.example.collective.bytes * self.before.abs_diff(self.after) as u64
    }
}

/// Largest first.
fn collective_changes<'a>(before: &'a Plan, after: &'a Plan) -> Vec<CollectiveCountChange<'a>> {
    let mut all = Vec::new();
    for (plan, is_after) in [(after, true), (before, false)] {
        all.extend(plan.collectives.iter().map(|collective| CollectiveInPlan { plan, collective, is_after }));
    }
    // Lines are left out of the key, since an edit moves them.
    let groups = group_by(all, |&CollectiveInPlan { plan, collective, .. }| {
        let ranks = plan.mesh.group(0, &collective.axes);
        (&plan.entries[collective.entry].name, collective.kind, collective.bytes, ranks)
    });

    let mut changes = Vec::new();
    for group in groups {
        let (new, old): (Vec<_>, Vec<_>) = group.into_iter().partition(|member| member.is_after);
        if new.len() == old.len() {
            continue;
        }
        // The best example is one that was added or removed: the other plan has none with its reason.
        let (more, fewer) = if new.len() > old.len() { (&new, &old) } else { (&old, &new) };
        let unmatched =
            more.iter().find(|member| fewer.iter().all(|other| other.collective.reason != member.collective.reason));
        let example = *unmatched.unwrap_or(&more[0]);
        changes.push(CollectiveCountChange { example, before: old.len(), after: new.len() });
    }
    changes.sort_by_key(|change| Reverse(change.changed_bytes()));
    changes
}

/// The figures of an entry, in each plan that has it.
struct EntryChange<'a> {
    name: &'a str,
    before: Option<EntryFigures>,
    after: Option<EntryFigures>,
}

fn figures_of(plan: &Plan, entry_name: &str) -> Option<EntryFigures> {
    let index = plan.entries.iter().position(|entry| entry.name == entry_name)?;
    Some(EntryFigures::of(plan, index))
}

fn figures_json(figures: &EntryFigures) -> Value {
    let EntryFigures { time, flops, peak_memory, sent } = figures;
    json!({ "time_s": time, "flops": flops, "peak_bytes": peak_memory, "sent_bytes": sent })
}

/// One figure, as a number to compare and as text to show.
struct ShownFigure {
    number: f64,
    text: String,
}

impl ShownFigure {
    fn new(number: f64, text: impl ToString) -> Self {
        Self { number, text: text.to_string() }
    }
}

type FigureSelector = fn(&EntryFigures) -> ShownFigure;

const FIGURE_ROWS: [(&str, FigureSelector); 4] = [
    ("time", |figures| ShownFigure::new(figures.time.0, figures.time)),
    ("work", |figures| ShownFigure::new(figures.flops.0, figures.flops)),
    ("memory", |figures| ShownFigure::new(figures.peak_memory.0 as f64, figures.peak_memory)),
    ("sent", |figures| ShownFigure::new(figures.sent.0 as f64, figures.sent)),
];

impl<'a> PlanDiff<'a> {
    pub fn new(before: &'a Plan, after: &'a Plan) -> Self {
        Self { before, after, tensors: tensor_changes(before, after), collectives: collective_changes(before, after) }
    }

    fn entries(&self) -> Vec<EntryChange<'a>> {
        let entries = self.before.entries.iter().chain(&self.after.entries);
        let names: OrderedSet<&str> = entries.map(|entry| entry.name.as_str()).collect();
        let mut changes = Vec::new();
        for name in names {
            changes.push(EntryChange {
                name,
                before: figures_of(self.before, name),
                after: figures_of(self.after, name),
            });
        }
        changes
    }

    fn figure_table(&self) -> ReportTable {
        let mut table =
            ReportTable::new(&[("entry", Left), ("", Left), ("before", Right), ("after", Right), ("change", Right)]);
        for entry in self.entries() {
            for (row, (label, select)) in FIGURE_ROWS.into_iter().enumerate() {
                let name = if row == 0 { entry.name } else { "" };
                let before = entry.before.as_ref().map(select);
                let after = entry.after.as_ref().map(select);
                let change = match (&before, &after) {
                    (Some(before), Some(after)) => relative_change(before.number, after.number),
                    _ => String::new(),
                };
                let before = before.map_or(ABSENT.into(), |figure| figure.text);
                let after = after.map_or(ABSENT.into(), |figure| figure.text);
                table.row(&[&name, &label, &before, &after, &change]);
            }
        }
        table
    }

    pub fn layout_table(&self) -> ReportTable {
        let mut table = ReportTable::new(&[("", Left), ("tensor", Left), ("before", Left), ("after", Left)]);
        for group in group_by(&self.tensors, |change| (change.role, stem(change.name), &change.before, &change.after)) {
            let change = group[0];
            let name = repeated_name(change.name, group.len());
            table.row(&[&change.role, &name, &change.cell(&change.before), &change.cell(&change.after)]);
        }
        table
    }

    pub fn collective_table(&self) -> ReportTable {
        let mut table = ReportTable::new(&[
            ("collective", Left),
            ("size", Right),
            ("over", Left),
            ("before", Right),
            ("after", Right),
            ("at", Left),
        ]);
        for CollectiveCountChange { example, before, after } in &self.collectives {
            let CollectiveInPlan { plan, collective, .. } = example;
            let mut location = collective.origin.locate(&plan.files);
            if plan.entries.len() > 1 {
                location += &format!(" in {}", plan.entries[collective.entry].name);
            }
            let axes = plan.mesh.names(&collective.axes);
            table.row(&[&collective.kind, &collective.bytes, &axes, before, after, &location]);
        }
        table
    }

    pub fn json(&self) -> Value {
        let entries = self.entries().into_iter().map(|entry| {
            json!({
                "name": entry.name,
                "before": entry.before.as_ref().map(figures_json),
                "after": entry.after.as_ref().map(figures_json),
            })
        });
        let tensors = self.tensors.iter().map(|change| {
            json!({
                "role": change.role,
                "name": change.name,
                "before": change.before.as_ref().map(TypeAndLayout::json),
                "after": change.after.as_ref().map(TypeAndLayout::json),
            })
        });
        let collectives = self.collectives.iter().map(|change| {
            let CollectiveInPlan { plan, collective, .. } = change.example;
            json!({
                "entry": plan.entries[collective.entry].name,
                "kind": collective.kind.to_string(),
                "bytes": collective.bytes,
                "axes": json::axes(plan, collective),
                "before": change.before,
                "after": change.after,
            })
        });
        json!({
            "mesh": { "before": json::mesh(self.before), "after": json::mesh(self.after) },
            "entries": entries.collect::<Value>(),
            "tensors": tensors.collect::<Value>(),
            "collectives": collectives.collect::<Value>(),
        })
    }
}

impl fmt::Display for PlanDiff<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.before == self.after {
            return writeln!(f, "The plans are the same.");
        }
        for (label, plan) in [("before", self.before), ("after", self.after)] {
            let devices = device_list(&plan.mesh, MAX_LISTED_DEVICES);
            writeln!(f, "{label:6}  {}, mesh {} on devices {devices}", printable(&plan.topology), plan.mesh)?;
        }
        write!(f, "{}{}{}", self.figure_table(), self.layout_table(), self.collective_table())?;
        if self.tensors.is_empty() && self.collectives.is_empty() {
            writeln!(
                f,
                "\nThe layouts of params, state, inputs and outputs are the same, and so are the collectives."
            )?;
        }
        writeln!(f, "\nFigures are for one call, on the busiest device. Times are predicted.")
    }
}
