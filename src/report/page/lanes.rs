//! The timeline: a lane for the critical path, one for each stream of some of the simulated devices, and beside those the
//! streams as a profile has them.

use super::{MAX_DEVICES, PageBuilder};
use crate::report::timeline::{CallTimeline, TimedInstruction};
use crate::report::{OrderedSet, group_by};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};
use tg_ir::graph::Origin;
use tg_ir::plan::Stream;
use tg_ir::units::Seconds;
use tg_runtime::profile::TimelineSpan;

/// Devices are shown until there are this many. Those with a program of their own go on to [`MAX_DEVICES`].
const USUAL_DEVICES: usize = 8;
/// The most bars in all lanes of all entries. Past its share, a lane's neighbouring bars are merged.
const MAX_BARS: usize = 100_000;
/// The timeline is this many ticks long.
const TICKS: f64 = 1e7;

/// What a bar says. The data list each distinct one once, and call it an activity.
#[derive(PartialEq, Eq, Hash)]
struct BarLabel {
    text: String,
    origin: Option<Origin>,
    /// An index into the page's collectives.
    collective: Option<usize>,
    /// The class that colours it.
    kind: &'static str,
}

/// One or more consecutive instructions of a lane, which are shown as the longest of them.
struct Bar {
    start: Seconds,
    end: Seconds,
    count: usize,
    /// The duration of the longest, which the other fields describe.
    longest: Seconds,
    label: BarLabel,
    is_critical: bool,
}

impl Bar {
    fn absorb(&mut self, next: Self) {
        self.end = self.end.max(next.end);
        self.count += next.count;
        if next.longest > self.longest {
            self.longest = next.longest;
            self.label = next.label;
            self.is_critical = next.is_critical;
        }
    }
}

struct TimelineLane {
    /// None for the critical path.
    rank: Option<usize>,
    name: String,
    bars: Vec<Bar>,
}

/// At most about `max_bars` bars, in order. None is longer than twice `length` over `max_bars` unless it is a single
/// instruction, so a bubble that is longer than that still shows.
fn merged(mut bars: Vec<Bar>, length: Seconds, max_bars: usize) -> Vec<Bar> {
    bars.sort_by(|a, b| a.start.0.total_cmp(&b.start.0));
    if bars.len() <= max_bars {
        return bars;
    }
    let max_duration = length * (2.0 / max_bars as f64);
    let mut merged: Vec<Bar> = Vec::new();
    for bar in bars {
        match merged.last_mut() {
            Some(last) if bar.end - last.start <= max_duration => last.absorb(bar),
            _ => merged.push(bar),
        }
    }
    merged
}

/// Four integers for each bar: the ticks since the last one ended, its length in ticks, the index of its label, and
/// twice its count plus one if it is critical.
fn encode(bars: Vec<Bar>, length: Seconds, labels: &mut OrderedSet<BarLabel>) -> Vec<i64> {
    let ticks = |time: Seconds| (time.0 / length.0 * TICKS).round() as i64;
    let mut encoded = Vec::new();
    let mut previous_end = 0;
    for bar in bars {
        let start = ticks(bar.start);
        let end = ticks(bar.end);
        let (label_index, _) = labels.insert_full(bar.label);
        let count_and_flag = 2 * bar.count as i64 + i64::from(bar.is_critical);
        encoded.extend([start - previous_end, end - start, label_index as i64, count_and_flag]);
        previous_end = end;
    }
    encoded
}

impl PageBuilder<'_> {
    pub(super) fn timeline(&self, timeline: &CallTimeline<'_>) -> Value {
        let lanes = self.lanes(timeline);
        // A measured lane may run on past the predicted end.
        let bar_ends = lanes.iter().flat_map(|lane| &lane.bars).map(|bar| bar.end);
        let length = bar_ends.fold(timeline.simulation.time, Seconds::max);
        let bars_per_lane = (MAX_BARS / (lanes.len().max(1) * self.planned.outline().entries.len())).max(2);

        let mut labels = OrderedSet::default();
        let mut lanes_json = Vec::new();
        for TimelineLane { rank, name, bars } in lanes {
            let busy: Seconds = bars.iter().map(|bar| bar.end - bar.start).sum();
            let bars = encode(merged(bars, length, bars_per_lane), length, &mut labels);
            lanes_json.push(json!({ "rank": rank, "name": name, "busy": busy, "bars": bars }));
        }
        let mut activities = Vec::new();
        for BarLabel { text, origin, collective, kind } in labels {
            let site = origin.map(|origin| self.site(origin));
            activities.push(json!({ "text": text, "site": site, "collective": collective, "kind": kind }));
        }
        json!({ "ticks": TICKS, "length": length, "lanes": lanes_json, "activities": activities })
    }

    fn lanes(&self, timeline: &CallTimeline<'_>) -> Vec<TimelineLane> {
        let entry = timeline.entry;
        let bars = timeline.critical_path().map(|timed| self.predicted_bar(entry, timed)).collect();
        let mut lanes = vec![TimelineLane { rank: None, name: "critical path".into(), bars }];
        for rank in self.shown_ranks(timeline) {
            for stream in Stream::ALL {
                let on_stream = timeline.of_rank(rank).iter().filter(|timed| timed.instruction.stream == stream);
                let bars = on_stream.map(|timed| self.predicted_bar(entry, timed)).collect();
                lanes.push(TimelineLane { rank: Some(rank), name: stream.to_string(), bars });
                if let Some(bars) = self.measured_bars(entry, rank, stream) {
                    lanes.push(TimelineLane { rank: Some(rank), name: "measured".into(), bars });
                }
            }
        }
        lanes.retain(|lane| !lane.bars.is_empty());
        lanes
    }

    /// The first rank of each program, and then others as far as there is room.
    fn shown_ranks(&self, timeline: &CallTimeline<'_>) -> Vec<usize> {
        let by_program = group_by(timeline.ranks(), |&rank| self.planned.outline().ranks[rank].program);
        let mut shown: Vec<usize> = by_program.iter().map(|ranks| ranks[0]).take(MAX_DEVICES).collect();
        let others = by_program.iter().flat_map(|ranks| &ranks[1..]);
        shown.extend(others.take(USUAL_DEVICES.saturating_sub(by_program.len())));
        shown.sort_unstable();
        shown
    }

    fn predicted_bar(&self, entry: usize, timed: &TimedInstruction<'_>) -> Bar {
        let text = self.instruction_title(entry, timed);
        let collective = timed.collective().map(|id| self.collective_indices[id.index()]);
        let kind = if collective.is_some() {
            "collective"
        } else if text.starts_with("backward") || text.starts_with("gradients") {
            "backward"
        } else {
            "compute"
        };
        Bar {
            start: timed.start,
            end: timed.end,
            count: 1,
            longest: timed.duration(),
            label: BarLabel { text, origin: Some(timed.instruction.origin), collective, kind },
            is_critical: timed.is_critical,
        }
    }

    /// One stream of a rank's device in the last step of the profile, if that is of this entry. A profile counts all
    /// streams but the first as the communication stream.
    fn measured_bars(&self, entry: usize, rank: usize, stream: Stream) -> Option<Vec<Bar>> {
        let plan = self.planned.outline();
        let profile = self.profile.filter(|profile| profile.entry == plan.entries[entry].name)?;
        let device = profile.devices.iter().find(|profiled| profiled.device == plan.mesh.devices[rank])?;
        let &TimelineSpan(last_step, ..) = device.timeline.last()?;

        // A profile has only the text of each location.
        let mut origins = FxHashMap::default();
        for (instruction, _) in plan.program(rank).procedures[entry].instruction_counts() {
            origins.insert(instruction.origin.locate(&plan.files), instruction.origin);
        }
        let mut bars = Vec::new();
        for span in &device.timeline {
            let &TimelineSpan(step, is_on_communication_stream, activity_index, start, duration) = span;
            let recorded_on = if is_on_communication_stream { Stream::Communication } else { Stream::Compute };
            if step != last_step || recorded_on != stream {
                continue;
            }
            let Some(activity) = device.activity(span) else { continue };
            let label = BarLabel {
                text: activity.name.clone(),
                origin: origins.get(&activity.at).copied(),
                collective: None,
                kind: if activity_index < device.kernels.len() { "compute" } else { "collective" },
            };
            bars.push(Bar { start, end: start + duration, count: 1, longest: duration, label, is_critical: false });
        }
        Some(bars)
    }
}
