//! The timeline: a lane for the critical path, one for each stream of some of the simulated devices, and beside those the
//! streams as a profile has them.

use super::Page;
use crate::report::alike;
use crate::report::course::{Course, Span};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};
use tg_ir::graph::Origin;
use tg_ir::plan::{InstructionKind, Stream};
use tg_ir::units::Seconds;

/// Devices are shown until there are this many. Those with a program of their own go on to the larger number.
const USUAL_DEVICES: usize = 8;
pub const MOST_DEVICES: usize = 32;
/// The most bars in all lanes of all entries. Past its share, a lane's neighbours are merged.
const MOST_BARS: usize = 100_000;
/// The timeline is this many ticks long.
const TICKS: f64 = 1e7;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Activity {
    text: String,
    origin: Option<Origin>,
    /// The number of its group of collectives.
    group: Option<usize>,
    kind: &'static str,
}

/// Consecutive spans of one lane, which are shown as the longest of them.
#[derive(Clone)]
struct Bar {
    start: Seconds,
    end: Seconds,
    longest: (Seconds, Activity, bool),
    count: usize,
}

struct Lane {
    rank: Option<usize>,
    name: String,
    bars: Vec<Bar>,
}

/// At most about `most` bars. None is longer than twice the whole over `most` unless it is a single span, so a wait
/// that is longer than that still shows.
fn merged(mut bars: Vec<Bar>, whole: Seconds, most: usize) -> Vec<Bar> {
    let grain = if bars.len() > most { whole * (2.0 / most as f64) } else { Seconds(-1.0) };
    bars.sort_by(|a, b| a.start.0.total_cmp(&b.start.0));
    bars.dedup_by(|next, bar| {
        let joins = next.end - bar.start <= grain;
        if joins {
            (bar.end, bar.count) = (bar.end.max(next.end), bar.count + 1);
            bar.longest = if next.longest.0 > bar.longest.0 { next.longest.clone() } else { bar.longest.clone() };
        }
        joins
    });
    bars
}

impl Page<'_> {
    /// What a span does, in a few words.
    pub(super) fn activity(&self, entry: usize, span: &Span<'_>) -> String {
        let plan = self.planned.outline();
        match (&span.instruction.kind, span.collective()) {
            (_, Some(id)) => format!("{} of {}", plan.collectives[id.index()].kind, plan.collectives[id.index()].bytes),
            (InstructionKind::Launch { kernel, .. }, _) => plan.kernels[kernel.index()].name.clone(),
            (InstructionKind::Call { routine, .. }, _) => {
                plan.program(span.rank).procedures[entry].purposes[routine.index()].clone()
            }
            _ => "copy".into(),
        }
    }

    fn predicted<'s>(&self, entry: usize, spans: impl Iterator<Item = &'s Span<'s>>) -> Vec<Bar> {
        let bar = |span: &Span<'_>| {
            let (text, group) = (self.activity(entry, span), span.collective().map(|id| self.group_of[id.index()]));
            let is_backward = text.starts_with("backward") || text.starts_with("gradients");
            let kind = if group.is_some() {
                "collective"
            } else if is_backward {
                "backward"
            } else {
                "compute"
            };
            let activity = Activity { text, origin: Some(span.instruction.origin), group, kind };
            Bar { start: span.start, end: span.end, longest: (span.time(), activity, span.is_critical), count: 1 }
        };
        spans.map(bar).collect()
    }

    /// One stream of a rank's device in the last step of the profile, if that is of this entry.
    fn measured(&self, entry: usize, rank: usize, stream: Stream) -> Option<Vec<Bar>> {
        let plan = self.planned.outline();
        let profile = self.profile.filter(|profile| profile.entry == plan.entries[entry].name)?;
        let device = profile.devices.iter().find(|own| own.device == plan.mesh.devices[rank])?;
        let instructions = plan.program(rank).procedures[entry].counted();
        let origins: FxHashMap<String, Origin> =
            instructions.map(|(each, _)| (each.origin.locate(&plan.files), each.origin)).collect();
        let (last, is_second) = (device.timeline.last()?.0, stream == Stream::Communication);
        let bars = device.timeline.iter().filter(|span| (span.0, span.1) == (last, is_second)).filter_map(|span| {
            let (own, kind) =
                (device.activity(span)?, if span.2 < device.kernels.len() { "compute" } else { "collective" });
            let activity =
                Activity { text: own.name.clone(), origin: origins.get(&own.at).copied(), group: None, kind };
            Some(Bar { start: span.3, end: span.3 + span.4, longest: (span.4, activity, false), count: 1 })
        });
        Some(bars.collect())
    }

    fn lanes(&self, course: &Course<'_>) -> Vec<Lane> {
        let (plan, entry) = (self.planned.outline(), course.entry);
        let programs = alike(&course.simulation.devices, |device| plan.ranks[device.rank].program);
        let others = programs.iter().flat_map(|same| &same[1..]).take(USUAL_DEVICES.saturating_sub(programs.len()));
        let mut ranks: Vec<usize> =
            programs.iter().map(|same| &same[0]).take(MOST_DEVICES).chain(others).map(|own| own.rank).collect();
        ranks.sort_unstable();
        let mut lanes =
            vec![Lane { rank: None, name: "critical path".into(), bars: self.predicted(entry, course.critical()) }];
        for (rank, stream) in
            ranks.into_iter().flat_map(|rank| [(rank, Stream::Compute), (rank, Stream::Communication)])
        {
            let spans = course.of_rank(rank).iter().filter(|span| span.instruction.stream == stream);
            lanes.push(Lane { rank: Some(rank), name: stream.to_string(), bars: self.predicted(entry, spans) });
            lanes.extend(self.measured(entry, rank, stream).map(|bars| Lane {
                rank: Some(rank),
                name: "measured".into(),
                bars,
            }));
        }
        lanes.retain(|lane| !lane.bars.is_empty());
        lanes
    }

    pub(super) fn timeline(&self, course: &Course<'_>) -> Value {
        let lanes = self.lanes(course);
        let whole =
            lanes.iter().flat_map(|lane| &lane.bars).map(|bar| bar.end).fold(course.simulation.time, Seconds::max);
        let most = MOST_BARS / (lanes.len().max(1) * self.planned.outline().entries.len());
        let (mut numbers, mut activities) = (FxHashMap::default(), Vec::new());
        let lane = |Lane { rank, name, bars }: Lane| {
            let (busy, mut flat, mut last): (Seconds, Vec<i64>, _) =
                (bars.iter().map(|bar| bar.end - bar.start).sum(), vec![], 0);
            for Bar { start, end, longest: (_, activity, is_critical), count } in merged(bars, whole, most.max(2)) {
                let activity = *numbers.entry(activity).or_insert_with_key(|Activity { text, origin, group, kind }| {
                    activities.push(json!({ "text": text, "site": origin.map(|at| self.site(at)), "collective": group, "kind": kind }));
                    activities.len() as i64 - 1
                });
                let [start, end] = [start, end].map(|time| (time.0 / whole.0 * TICKS).round() as i64);
                flat.extend([start - last, end - start, activity, 2 * count as i64 + i64::from(is_critical)]);
                last = end;
            }
            json!({ "rank": rank, "name": name, "busy": busy, "bars": flat })
        };
        let lanes: Value = lanes.into_iter().map(lane).collect();
        json!({ "ticks": TICKS, "length": whole, "lanes": lanes, "activities": activities })
    }
}
