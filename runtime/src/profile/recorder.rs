//! Adds up the timed commands of a session's calls.

use super::sensors::SensorReader;
use super::{DeviceProfile, Profile, ProfiledActivity, Sensors, TimelineSpan, VERSION};
use crate::device::{CallLog, TimedCommand};
use crate::error::Result;
use crate::hosts::World;
use crate::session::Session;
use crate::sync::lock;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Instant;
use tg_ir::graph::Origin;
use tg_ir::ids::{CollectiveId, KernelId};
use tg_ir::plan::{InstructionKind, Plan, Procedure, Stream};
use tg_ir::units::Seconds;

/// A timeline has this many of the last steps, or fewer if they have more spans than this; but at least one.
const MAX_TIMELINE_STEPS: usize = 4;
const MAX_TIMELINE_SPANS: usize = 100_000;

/// What the times of commands are added up by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum ActivityKey {
    Kernel(KernelId, Origin),
    Copy(Origin),
    Collective(CollectiveId),
}

impl ActivityKey {
    fn is_collective(self) -> bool {
        matches!(self, Self::Collective(_))
    }
}

#[derive(Clone, Copy, Default)]
struct ActivityTotals {
    runs: u64,
    time: Seconds,
    bytes: u64,
}

/// A span of a timeline, before activities have their numbers.
struct RecordedSpan {
    activity: ActivityKey,
    step: u64,
    stream: Stream,
    /// From the start of the step.
    start: Seconds,
    length: Seconds,
}

#[derive(Default)]
struct RankRecord {
    totals: BTreeMap<ActivityKey, ActivityTotals>,
    /// The spans of each of the last steps.
    timeline: VecDeque<Vec<RecordedSpan>>,
    sensor_readings: Vec<Sensors>,
}

impl RankRecord {
    fn add_call(&mut self, plan: &Plan, procedure: &Procedure, log: &CallLog, step: u64, step_start: Instant) {
        // A device's times count from the start of its own call, which comes after it has taken its inputs.
        let delay = Seconds(log.start.map_or(0.0, |start| (start - step_start).as_secs_f64()));
        let mut spans = Vec::with_capacity(log.commands.len());
        for command in &log.commands {
            let (activity, bytes) = activity_and_bytes(plan, procedure, command);
            let length = command.time.end - command.time.start;
            let totals = self.totals.entry(activity).or_default();
            // The copies and sums inside a collective are part of its time, but are no exchanges of their own.
            if bytes > 0 || !activity.is_collective() {
                totals.runs += 1;
            }
            totals.time += length;
            totals.bytes += bytes;
            let start = delay + command.time.start;
            spans.push(RecordedSpan { activity, step, stream: command.stream, start, length });
        }

        let steps_kept = (MAX_TIMELINE_SPANS / spans.len().max(1)).clamp(1, MAX_TIMELINE_STEPS);
        while self.timeline.len() >= steps_kept {
            self.timeline.pop_front();
        }
        self.timeline.push_back(spans);
    }

    fn mean_reading(&self, sensor: fn(&Sensors) -> Option<f64>) -> Option<f64> {
        let values: Vec<f64> = self.sensor_readings.iter().filter_map(sensor).collect();
        (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
    }
}

/// What a command counts as, and the bytes that it touched or sent.
fn activity_and_bytes(plan: &Plan, procedure: &Procedure, command: &TimedCommand) -> (ActivityKey, u64) {
    let instruction = &procedure.list(command.position.routine)[command.position.instruction];
    if let Some((collective, _)) = instruction.kind.collective() {
        return (ActivityKey::Collective(collective), command.sent.0);
    }
    match instruction.kind {
        InstructionKind::Launch { kernel, .. } => {
            let arguments = plan.kernels[kernel.index()].nest.arguments();
            let bytes = arguments.map(|(buffer, _)| buffer.elements * buffer.dtype.size()).sum();
            (ActivityKey::Kernel(kernel, instruction.origin), bytes)
        }
        // Each byte is read and written.
        InstructionKind::Copy { bytes, .. } => (ActivityKey::Copy(instruction.origin), 2 * bytes.0),
        _ => unreachable!("events are not timed, and calls are unrolled"),
    }
}

/// An activity's means over so many `steps`.
fn mean_activity(plan: &Plan, key: ActivityKey, totals: ActivityTotals, steps: f64) -> ProfiledActivity {
    let (name, origin, axes) = match key {
        ActivityKey::Kernel(id, origin) => (plan.kernels[id.index()].name.clone(), origin, vec![]),
        ActivityKey::Copy(origin) => ("copy".into(), origin, vec![]),
        ActivityKey::Collective(id) => {
            let collective = &plan.collectives[id.index()];
            (format!("{} {id}", collective.kind), collective.origin, collective.axes.clone())
        }
    };
    let ActivityTotals { runs, time, bytes } = totals;
    ProfiledActivity {
        name,
        at: origin.locate(&plan.files),
        runs: runs as f64 / steps,
        time_s: time * (1.0 / steps),
        bytes: bytes as f64 / steps,
        bytes_per_s: if time.0 > 0.0 { bytes as f64 / time.0 } else { 0.0 },
        axes,
    }
}

pub struct Recorder {
    entry: usize,
    steps: u64,
    total_time: Seconds,
    /// By rank, for this process's.
    records: BTreeMap<usize, RankRecord>,
    sensors: Option<SensorReader>,
}

impl Recorder {
    pub fn new(session: &mut Session, entry: usize) -> Self {
        session.enable_timing();
        let local_ranks = &session.ownership.local;
        let records = local_ranks.iter().map(|&rank| (rank, RankRecord::default())).collect();
        let sensors = session.gpu_ordinal(local_ranks[0]).and_then(|_| SensorReader::open());
        Self { entry, steps: 0, total_time: Seconds(0.0), records, sensors }
    }

    pub fn steps(&self) -> u64 {
        self.steps
    }

    pub fn clear(&mut self) {
        self.steps = 0;
        self.total_time = Seconds(0.0);
        for record in self.records.values_mut() {
            *record = RankRecord::default();
        }
    }

    /// Adds the session's last call, which was this step.
    pub fn add_step(&mut self, session: &Session, step: u64, start: Instant, time: Seconds) {
        self.steps += 1;
        self.total_time += time;
        let plan = session.plan();
        for (&rank, record) in &mut self.records {
            let procedure = &plan.program(rank).procedures[self.entry];
            record.add_call(plan, procedure, &lock(&session.logs[rank]), step, start);
            if let (Some(sensors), Some(ordinal)) = (&self.sensors, session.gpu_ordinal(rank)) {
                record.sensor_readings.push(sensors.read(ordinal));
            }
        }
    }

    fn mean_step_time(&self) -> Seconds {
        self.total_time * (1.0 / self.steps.max(1) as f64)
    }

    fn device_profile(&self, plan: &Plan, rank: usize, record: &RankRecord) -> DeviceProfile {
        // Activities are numbered through the kernels and then the collectives, each with the most time first.
        let mut totals: Vec<_> = record.totals.iter().collect();
        totals.sort_by(|(_, a), (_, b)| b.time.0.total_cmp(&a.time.0));
        totals.sort_by_key(|(key, _)| key.is_collective());

        let mut numbers = HashMap::new();
        let mut kernels = Vec::new();
        let mut collectives = Vec::new();
        for (number, (&key, &totals)) in totals.into_iter().enumerate() {
            numbers.insert(key, number);
            let activity = mean_activity(plan, key, totals, self.steps.max(1) as f64);
            if key.is_collective() { collectives.push(activity) } else { kernels.push(activity) }
        }
        let mut timeline = Vec::new();
        for span in record.timeline.iter().flatten() {
            let is_communication = span.stream != Stream::Compute;
            timeline.push(TimelineSpan(span.step, is_communication, numbers[&span.activity], span.start, span.length));
        }

        let compute_s: Seconds = kernels.iter().map(|kernel| kernel.time_s).sum();
        DeviceProfile {
            device: plan.mesh.devices[rank],
            rank,
            memory_bytes: plan.program(rank).arena,
            compute_s,
            communication_s: collectives.iter().map(|collective| collective.time_s).sum(),
            idle_s: (self.mean_step_time() - compute_s).max(Seconds(0.0)),
            sensors: Sensors {
                utilisation: record.mean_reading(|reading| reading.utilisation),
                temperature_c: record.mean_reading(|reading| reading.temperature_c),
                power_w: record.mean_reading(|reading| reading.power_w),
            },
            kernels,
            collectives,
            timeline,
        }
    }

    /// In a job of several processes all must ask, and only the leader's has the devices.
    pub fn profile(&self, session: &Session, world: Option<&World>) -> Result<Profile> {
        let plan = session.plan();
        let mut devices: Vec<DeviceProfile> =
            self.records.iter().map(|(&rank, record)| self.device_profile(plan, rank, record)).collect();
        if let Some(world) = world {
            let messages = world.gather(serde_json::to_vec(&devices).unwrap_or_default())?;
            devices.clear();
            for json in messages {
                devices.extend(serde_json::from_slice::<Vec<DeviceProfile>>(&json).unwrap_or_default());
            }
        }
        devices.sort_by_key(|device| device.device);
        Ok(Profile {
            version: VERSION,
            entry: plan.entries[self.entry].name.clone(),
            topology: plan.topology.clone(),
            hardware: session.hardware(),
            mesh: plan.mesh.clone(),
            steps: self.steps,
            time_s: self.mean_step_time(),
            devices,
            definitions: plan.kernels.clone(),
        })
    }
}
