//! `tg diff`: what differs between two plans.

use super::table::Table;
use super::{Figures, abridged, alike, family, json, layout, ports};
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use tg_ir::plan::{Collective, Plan, Port};
use tg_ir::spelling::{printable, stem};

/// What stands for a thing that only the other plan has.
const ABSENT: &str = "-";

/// A tensor that the two plans do not have alike.
struct Relaid<'a> {
    role: &'static str,
    name: &'a str,
    /// In each plan that has it, its type and layout.
    sides: [Option<(String, String)>; 2],
}

/// Collectives of one entry, kind, size and group, of which the plans have different numbers.
struct Recounted<'a> {
    /// One of them, and its plan.
    sample: (&'a Plan, &'a Collective),
    counts: [usize; 2],
}

pub struct Difference<'a> {
    plans: [&'a Plan; 2],
    tensors: Vec<Relaid<'a>>,
    collectives: Vec<Recounted<'a>>,
}

/// Such as `+12%`, or `×3.1` for more than double.
pub fn change(before: f64, after: f64) -> String {
    match after / before {
        _ if before == after => "same".into(),
        ratio if !ratio.is_finite() => "new".into(),
        ratio if ratio >= 2.0 => format!("×{ratio:.1}"),
        ratio => format!("{:+.1}%", 100.0 * (ratio - 1.0)),
    }
}

/// Each tensor of a plan, under its role, its name and how many with both come before it, as in another entry.
fn keyed(plan: &Plan) -> BTreeMap<(&'static str, &str, usize), &Port> {
    let namesakes = alike(ports(plan), |&(role, port)| (role, &port.name));
    let numbered = namesakes.into_iter().flat_map(|ports| ports.into_iter().enumerate());
    numbered.map(|(number, (role, port))| ((role, port.name.as_str(), number), port)).collect()
}

impl<'a> Difference<'a> {
    pub fn new(before: &'a Plan, after: &'a Plan) -> Self {
        let (plans, tensors) = ([before, after], [before, after].map(keyed));
        let keys = tensors[0].keys().chain(tensors[1].keys().filter(|key| !tensors[0].contains_key(key)));
        // An axis that one plan divides spells the same shards otherwise.
        let lies_alike = |key: &&(&str, &str, usize)| {
            let (Some(a), Some(b)) = (tensors[0].get(*key), tensors[1].get(*key)) else { return false };
            let is_same = |rank| {
                a.layout.shard(&a.ty.shape, &before.mesh, rank) == b.layout.shard(&b.ty.shape, &after.mesh, rank)
            };
            let ranks = before.ranks.len();
            before.mesh.axes != after.mesh.axes
                && (ranks, &a.ty) == (after.ranks.len(), &b.ty)
                && (0..ranks).all(is_same)
        };
        let relaid = keys.filter(|key| !lies_alike(key)).map(|key| {
            let side =
                |side: usize| tensors[side].get(key).map(|port| (port.ty.to_string(), layout(plans[side], port)));
            Relaid { role: key.0, name: key.1, sides: [0, 1].map(side) }
        });
        // Lines are left out of the key, since an edit moves them.
        let all = [1, 0].into_iter().flat_map(|side| plans[side].collectives.iter().map(move |each| (side, each)));
        let groups = alike(all, |&(side, each)| {
            (&plans[side].entries[each.entry].name, each.kind, each.bytes, plans[side].mesh.group(0, &each.axes))
        });
        let recounted = groups.iter().map(|group| {
            let counts = [0, 1].map(|side| group.iter().filter(|each| each.0 == side).count());
            let more = || group.iter().filter(|each| each.0 == usize::from(counts[1] > counts[0]));
            let is_alone = |own: &&(usize, &Collective)| {
                group.iter().all(|other| other.0 == own.0 || other.1.reason != own.1.reason)
            };
            let sample = more().find(is_alone).or(more().next()).unwrap_or(&group[0]);
            Recounted { sample: (plans[sample.0], sample.1), counts }
        });
        let mut collectives: Vec<_> = recounted.filter(|each| each.counts[0] != each.counts[1]).collect();
        collectives.sort_by_key(|each| Reverse(each.sample.1.bytes * each.counts[0].abs_diff(each.counts[1]) as u64));
        Self { plans, tensors: relaid.filter(|each| each.sides[0] != each.sides[1]).collect(), collectives }
    }

    /// The name of each entry, and its number in each plan that has it.
    fn entries(&self) -> Vec<(&'a str, [Option<usize>; 2])> {
        let names =
            alike(self.plans.iter().flat_map(|plan| &plan.entries).map(|entry| entry.name.as_str()), |name| *name);
        let numbers = |name: &str| self.plans.map(|plan| plan.entries.iter().position(|entry| entry.name == name));
        names.iter().map(|names| (names[0], numbers(names[0]))).collect()
    }

    fn figures(&self) -> Table {
        let mut table = Table::new("<<>>>", &["entry", "", "before", "after", "change"]);
        for (name, numbers) in self.entries() {
            let sides = [0, 1].map(|side| {
                let (time, own) =
                    (self.plans[side].entries[numbers[side]?].predicted, Figures::of(self.plans[side], numbers[side]?));
                let bytes = [own.peak, own.sent].map(|bytes| (bytes.0 as f64, bytes.to_string()));
                Some([&[(time.0, time.to_string()), (own.flops.0, own.flops.to_string())][..], &bytes].concat())
            });
            for (row, figure) in ["time", "work", "memory", "sent"].into_iter().enumerate() {
                let [before, after] = sides.each_ref().map(|side| side.as_ref().map(|figures| &figures[row]));
                let change = before.zip(after).map_or(String::new(), |(before, after)| change(before.0, after.0));
                let [before, after] = [before, after].map(|side| side.map_or(ABSENT, |figure| &figure.1));
                table.row(&[&if row == 0 { name } else { "" }, &figure, &before, &after, &change]);
            }
        }
        table
    }

    pub fn layouts(&self) -> Table {
        let mut table = Table::new("<<<<", &["", "tensor", "before", "after"]);
        for group in alike(&self.tensors, |each| (each.role, stem(each.name), &each.sides)) {
            let Relaid { role, name, sides } = group[0];
            let is_one_type = matches!(sides, [Some(before), Some(after)] if before.0 == after.0);
            let [before, after] = sides.each_ref().map(|side| match side {
                Some((_, layout)) if is_one_type => abridged(layout),
                Some((ty, layout)) => format!("{ty} in {}", abridged(layout)),
                None => ABSENT.into(),
            });
            table.row(&[role, &family(name, group.len()), &before, &after]);
        }
        table
    }

    pub fn collectives(&self) -> Table {
        let mut table = Table::new("<><>><", &["collective", "size", "over", "before", "after", "at"]);
        for Recounted { sample: (plan, each), counts } in &self.collectives {
            let entry =
                if plan.entries.len() > 1 { format!(" in {}", plan.entries[each.entry].name) } else { String::new() };
            let at = each.origin.locate(&plan.files) + &entry;
            table.row(&[&each.kind, &each.bytes, &plan.mesh.names(&each.axes), &counts[0], &counts[1], &at]);
        }
        table
    }

    pub fn json(&self) -> Value {
        let entry = |(name, numbers): (&str, [Option<usize>; 2])| {
            let [before, after] = [0, 1].map(|side| {
                let (time, own) =
                    (self.plans[side].entries[numbers[side]?].predicted, Figures::of(self.plans[side], numbers[side]?));
                Some(json!({ "time_s": time, "flops": own.flops, "peak_bytes": own.peak, "sent_bytes": own.sent }))
            });
            json!({ "name": name, "before": before, "after": after })
        };
        let tensor = |Relaid { role, name, sides }: &Relaid<'_>| {
            let [before, after] =
                sides.each_ref().map(|side| side.as_ref().map(|(ty, layout)| json!({ "type": ty, "layout": layout })));
            json!({ "role": role, "name": name, "before": before, "after": after })
        };
        let collective = |Recounted { sample: (plan, each), counts }: &Recounted<'_>| {
            let (entry, axes) = (&plan.entries[each.entry].name, json::axes(plan, each));
            json!({ "entry": entry, "kind": each.kind.to_string(), "bytes": each.bytes, "axes": axes, "before": counts[0], "after": counts[1] })
        };
        json!({
            "mesh": { "before": json::mesh(self.plans[0]), "after": json::mesh(self.plans[1]) },
            "entries": self.entries().into_iter().map(entry).collect::<Value>(),
            "tensors": self.tensors.iter().map(tensor).collect::<Value>(),
            "collectives": self.collectives.iter().map(collective).collect::<Value>(),
        })
    }
}

impl fmt::Display for Difference<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.plans[0] == self.plans[1] {
            return writeln!(f, "The plans are the same.");
        }
        for (side, plan) in ["before", "after "].into_iter().zip(self.plans) {
            let devices = super::some_of(plan.mesh.devices.iter().map(|device| device.0), 8);
            writeln!(f, "{side}  {}, mesh {} on devices {devices}", printable(&plan.topology), plan.mesh)?;
        }
        write!(f, "{}{}{}", self.figures(), self.layouts(), self.collectives())?;
        if self.tensors.is_empty() && self.collectives.is_empty() {
            writeln!(
                f,
                "\nThe layouts of params, state, inputs and outputs are the same, and so are the collectives."
            )?;
        }
        writeln!(f, "\nFigures are for one call, on the busiest device. Times are predicted.")
    }
}
