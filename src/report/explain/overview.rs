//! The few decisions that cost most, and what fills memory at the peak.

use super::{Explainer, Explanation};
use crate::Planned;
use crate::report::collectives::{self, Timings};
use crate::report::conflict::{Pinned, Tracer};
use crate::report::course::Course;
use crate::report::memory::{Holding, Usage};
use crate::report::table::Table;
use crate::report::{abridged, percent, some_of};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use tg_ir::graph::{Node, Origin};
use tg_ir::ids::{AxisId, CollectiveId};
use tg_ir::layout::Placement;
use tg_ir::op::Op;
use tg_ir::spelling::{printable, stem};
use tg_ir::units::Seconds;

const MOST_DECISIONS: usize = 5;
/// Work that is evenly shared is the model's own cost, so it must not crowd out the collectives.
const MOST_PLAIN: usize = 2;
/// A decision that costs less than this share of the call is not worth a sentence.
const LEAST_SHARE: f64 = 0.01;
const MOST_HOLDINGS: usize = 8;

/// Something that holds up the end of a call.
pub struct Decision {
    pub time: Seconds,
    pub origin: Origin,
    pub collective: Option<CollectiveId>,
    pub sentences: Vec<String>,
}

fn near(pins: impl IntoIterator<Item = Pinned>) -> Option<String> {
    let pins: Vec<String> = pins.into_iter().map(|pin| pin.text).collect();
    (!pins.is_empty()).then(|| format!("Near it: {}.", pins.join("; ")))
}

/// How the largest op of a line is shared out, and whether devices repeat its work.
fn sharing(planned: &Planned, tracer: &Tracer<'_>, entry: usize, origin: Origin) -> (Vec<String>, bool) {
    let (graph, mesh) = (&tracer.partitioned.entries[entry].graph, &planned.outline().mesh);
    let works = |node: &Node| !(node.op.is_view() || node.operands.is_empty() || node.op == Op::Reshard);
    let size = |node: &Node| {
        graph.sharding_rule(node).factors.factors.iter().map(|factor| factor.size as f64).product::<f64>()
    };
    let here = graph.nodes().filter(|(_, node)| node.origin == origin && works(node));
    let Some((value, node)) = here.rev().max_by(|a, b| size(a.1).total_cmp(&size(b.1))) else { return (vec![], false) };
    let is_whole = |axis: &AxisId| {
        let nodes = node.operands.iter().map(|&operand| &graph[operand]).chain([node]);
        nodes
            .flat_map(|node| &node.layout)
            .all(|layout| !matches!(layout.0.get(axis.index()), Some(Placement::Split { .. })))
    };
    let whole: Vec<AxisId> = mesh.stage_axes().into_iter().filter(is_whole).collect();
    let gives = format!("Its largest op, {}, gives {} as {}", node.op.name(), node.ty, abridged(&tracer.layout(node)));
    let sentences = match mesh.group_size(&whole) {
        _ if mesh.devices.len() == 1 => vec![format!("Its largest op, {}, gives {}.", node.op.name(), node.ty)],
        1 => vec![format!("{gives}, and no device repeats another's work.")],
        count => {
            let repeated = format!("{gives}: {count} devices along {} each repeat the same work.", mesh.names(&whole));
            std::iter::once(repeated).chain(near(tracer.nearest_pins(entry, value, |_| true))).collect()
        }
    };
    (sentences, mesh.group_size(&whole) > 1)
}

/// The collectives and lines that take most of the critical path, dearest first.
pub fn costliest(planned: &Planned, tracer: &Tracer<'_>, course: &Course<'_>) -> Vec<Decision> {
    let (plan, entry) = (planned.outline(), course.entry);
    let (timings, groups, total) = (Timings::new(plan, course), collectives::groups(plan), course.simulation.time);
    let waits = groups.iter().map(|group| (timings.total(&group.ids).exposed, group.first.origin, Some(group)));
    let mut costs: Vec<_> = waits.chain(course.computing().into_iter().map(|(at, time)| (time, at, None))).collect();
    costs.sort_by(|a, b| b.0.0.total_cmp(&a.0.0));
    let mut plain = 0;
    let decisions =
        costs.into_iter().filter(|cost| cost.0 >= total * LEAST_SHARE).filter_map(|(time, origin, group)| {
            let (at, share) = (origin.brief(&plan.files), format!("{time} ({})", percent(time.0, total.0)));
            let sentences = match group {
                None => {
                    let (sentences, is_repeated) = sharing(planned, tracer, entry, origin);
                    plain += usize::from(!is_repeated);
                    if !is_repeated && plain > MOST_PLAIN {
                        return None;
                    }
                    [vec![format!("The kernels of {at} take {share}.")], sentences].concat()
                }
                Some(group) => {
                    let waits = format!("The call waits {share} for {} at {at} ({}).", group.title(plan), group.ids[0]);
                    let pins = tracer.conflict(group.first).map(|each| [each.made.pins, each.needed.pins].concat());
                    [waits, format!("It is there because {}.", group.reason())]
                        .into_iter()
                        .chain(pins.and_then(near))
                        .collect()
                }
            };
            Some(Decision { time, origin, collective: group.map(|group| group.ids[0]), sentences })
        });
    decisions.take(MOST_DECISIONS).collect()
}

impl Explainer<'_> {
    pub(super) fn overview(&self, tracer: &Tracer<'_>) -> Explanation {
        let plan = self.planned.outline();
        let (mut text, mut entries) = (self.planned.headline() + "\n", Vec::new());
        for (number, entry) in plan.entries.iter().enumerate() {
            let course = Course::of(self.planned, number);
            let waiting = course.simulation.exposed_communication;
            let share = percent(waiting.0, entry.predicted.0);
            text += &format!(
                "\nEntry {:?} takes {}, and waits for collectives for {share} of that.\n",
                entry.name, entry.predicted
            );
            let decisions = costliest(self.planned, tracer, &course);
            for (place, decision) in decisions.iter().enumerate() {
                let sentences: Vec<String> = decision.sentences.iter().map(|sentence| printable(sentence)).collect();
                text += &format!("  {}. {}\n", place + 1, sentences.join("\n     "));
            }
            let usage = Usage::of_fullest(plan, &course);
            let (device, holdings) = (plan.mesh.devices[usage.rank], usage.holdings(usage.peak()));
            let (arena, limit) = (usage.arena(), self.planned.limit(usage.rank));
            text += &format!(
                "\nOn {device} the plan takes {arena} of the {limit} allowed. At the peak of {:?} that is:\n",
                entry.name
            );
            let mut table = Table::new(">><", &[]);
            for holding in &holdings {
                table.row(&[
                    &holding.bytes,
                    &percent(holding.bytes.0 as f64, arena.0 as f64),
                    &self.planned.describe(number, holding),
                ]);
            }
            text += &format!("{:2}", table.shortened(MOST_HOLDINGS, ", which --json lists"));
            let decision = |each: &Decision| {
                let (at, id) = (each.origin.locate(&plan.files), each.collective.map(|id| id.to_string()));
                json!({ "time_s": each.time, "at": at, "collective": id, "text": each.sentences.join(" ") })
            };
            let holding = |each: &Holding| json!({ "bytes": each.bytes, "what": self.planned.describe(number, each) });
            entries.push(json!({
                "name": entry.name, "time_s": entry.predicted, "waiting_s": waiting, "peak_bytes": arena, "limit_bytes": limit,
                "decisions": decisions.iter().map(decision).collect::<Value>(),
                "memory": holdings.iter().map(holding).collect::<Value>(),
            }));
        }
        Explanation { text, json: json!({ "entries": entries }), alternative: None }
    }
}

impl Planned {
    /// The most that the arena of `rank` was allowed to be.
    pub(in crate::report) fn limit(&self, rank: usize) -> tg_ir::units::Bytes {
        tg_passes::reserve::capacities(self.outline(), &self.topology, self.memory_limit)[rank]
    }

    /// Such as `results at line 9 ("hidden")`.
    pub(in crate::report) fn describe(&self, entry: usize, holding: &Holding) -> String {
        let (module, Some(origin)) = (&self.found.best.module, holding.origin) else { return holding.what.clone() };
        let here =
            module.entries[entry].graph.nodes().filter(|(_, node)| node.origin == origin && !node.operands.is_empty());
        let is_held = |node: &Node| {
            let shard =
                node.layout.as_ref().map(|layout| layout.shard(&node.ty.shape, &self.outline().mesh, holding.rank));
            shard.is_some_and(|shard| holding.sizes.contains(&(shard.elements() * node.ty.dtype.size())))
        };
        let computed = here.filter(|(_, node)| node.name.is_some() && is_held(node));
        let names: BTreeSet<String> =
            computed.filter_map(|(_, node)| Some(format!("{:?}", stem(node.name.as_ref()?)))).collect();
        let names = if names.is_empty() { String::new() } else { format!(" ({})", some_of(names, 3)) };
        format!("{} at {}{names}", holding.what, origin.brief(&module.files))
    }
}
