//! Adds up the timed steps of a session's calls.

use super::{Activity, DeviceProfile, Profile, Sensors, Span, VERSION};
use crate::error::Result;
use crate::hosts::World;
use crate::pool::lock;
use crate::probe::nvml::Monitor;
use crate::session::Session;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Instant;
use tg_ir::graph::Origin;
use tg_ir::ids::{CollectiveId, KernelId};
use tg_ir::plan::{InstructionKind, Plan, Stream};
use tg_ir::units::Seconds;

/// A timeline has this many of the last steps, or fewer if they have more spans than this; but at least one.
const MOST_STEPS: usize = 4;
const MOST_SPANS: usize = 100_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Subject {
    Kernel(KernelId, Origin),
    Copy(Origin),
    Collective(CollectiveId),
}

#[derive(Default)]
struct Tally {
    /// The runs, the time and the bytes of each.
    totals: BTreeMap<Subject, (u64, Seconds, u64)>,
    steps: VecDeque<Vec<(Subject, Span)>>,
    readings: Vec<Sensors>,
}

pub struct Recorder {
    entry: usize,
    steps: u64,
    time: Seconds,
    /// By rank, for this process's.
    tallies: BTreeMap<usize, Tally>,
    monitor: Option<Monitor>,
}

impl Recorder {
    pub fn new(session: &mut Session, entry: usize) -> Self {
        session.time_steps();
        let tallies = session.ownership.local.iter().map(|&rank| (rank, Tally::default())).collect();
        let monitor = session.gpu(session.ownership.local[0]).and_then(|_| Monitor::open());
        Self { entry, steps: 0, time: Seconds(0.0), tallies, monitor }
    }

    pub fn steps(&self) -> u64 {
        self.steps
    }

    pub fn clear(&mut self) {
        (self.steps, self.time) = (0, Seconds(0.0));
        self.tallies.values_mut().for_each(|tally| *tally = Tally::default());
    }

    /// Adds the session's last call, which was this step.
    pub fn note(&mut self, session: &Session, step: u64, began: Instant, time: Seconds) {
        (self.steps, self.time) = (self.steps + 1, self.time + time);
        let plan = session.plan();
        for (&rank, tally) in &mut self.tallies {
            let (log, procedure) = (lock(&session.logs[rank]), &plan.program(rank).procedures[self.entry]);
            let lead = Seconds(log.began.map_or(0.0, |own| (own - began).as_secs_f64()));
            let spans = log.steps.iter().map(|timed| {
                let instruction = &procedure.list(timed.position.routine)[timed.position.instruction];
                let (subject, bytes) = match (&instruction.kind, instruction.kind.collective()) {
                    (_, Some((id, _))) => (Subject::Collective(id), timed.sent.0),
                    (&InstructionKind::Launch { kernel, .. }, _) => {
                        let buffers = plan.kernels[kernel.index()].nest.arguments().map(|it| it.0);
                        (
                            Subject::Kernel(kernel, instruction.origin),
                            buffers.map(|it| it.elements * it.dtype.size()).sum(),
                        )
                    }
                    (InstructionKind::Copy { bytes, .. }, _) => (Subject::Copy(instruction.origin), 2 * bytes.0),
                    _ => unreachable!("events are not timed, and calls are unrolled"),
                };
                let (total, length) = (tally.totals.entry(subject).or_default(), timed.time.end - timed.time.start);
                // The copies and sums inside a collective are part of its time, but are no exchanges of their own.
                let is_run = bytes > 0 || !matches!(subject, Subject::Collective(_));
                *total = (total.0 + u64::from(is_run), total.1 + length, total.2 + bytes);
                (subject, Span(step, timed.stream == Stream::Communication, 0, lead + timed.time.start, length))
            });
            let spans: Vec<_> = spans.collect();
            while tally.steps.len() >= MOST_STEPS.min(MOST_SPANS / spans.len().max(1)).max(1) {
                tally.steps.pop_front();
            }
            tally.steps.push_back(spans);
            tally.readings.extend(self.monitor.as_ref().zip(session.gpu(rank)).map(|(monitor, gpu)| monitor.read(gpu)));
        }
    }

    fn device(&self, plan: &Plan, rank: usize, tally: &Tally) -> DeviceProfile {
        let steps = self.steps.max(1) as f64;
        let mut subjects: Vec<_> = tally.totals.iter().collect();
        let is_collective = |subject: &Subject| matches!(subject, Subject::Collective(_));
        subjects.sort_by(|a, b| is_collective(a.0).cmp(&is_collective(b.0)).then(b.1.1.0.total_cmp(&a.1.1.0)));
        let activity = |&(subject, &(runs, time, bytes)): &(&Subject, &(u64, Seconds, u64))| {
            let (name, origin, axes) = match *subject {
                Subject::Kernel(id, origin) => (plan.kernels[id.index()].name.clone(), origin, vec![]),
                Subject::Copy(origin) => ("copy".into(), origin, vec![]),
                Subject::Collective(id) => {
                    let own = &plan.collectives[id.index()];
                    (format!("{} {id}", own.kind), own.origin, own.axes.clone())
                }
            };
            let (at, bytes_per_s) =
                (origin.locate(&plan.files), if time.0 > 0.0 { bytes as f64 / time.0 } else { 0.0 });
            Activity {
                name,
                at,
                runs: runs as f64 / steps,
                time_s: time * (1.0 / steps),
                bytes: bytes as f64 / steps,
                bytes_per_s,
                axes,
            }
        };
        let (kernels, collectives) = subjects.split_at(subjects.partition_point(|each| !is_collective(each.0)));
        let [kernels, collectives]: [Vec<Activity>; 2] =
            [kernels, collectives].map(|own| own.iter().map(activity).collect());
        let [compute_s, communication_s]: [Seconds; 2] =
            [&kernels, &collectives].map(|own| own.iter().map(|it| it.time_s).sum());
        let numbers: HashMap<Subject, usize> =
            subjects.iter().enumerate().map(|(number, each)| (*each.0, number)).collect();
        let numbered = |&(subject, span): &(Subject, Span)| Span(span.0, span.1, numbers[&subject], span.3, span.4);
        let mean = |of: fn(&Sensors) -> Option<f64>| {
            let all: Vec<f64> = tally.readings.iter().filter_map(of).collect();
            (!all.is_empty()).then(|| all.iter().sum::<f64>() / all.len() as f64)
        };
        DeviceProfile {
            device: plan.mesh.devices[rank],
            rank,
            memory_bytes: plan.program(rank).arena,
            compute_s,
            communication_s,
            idle_s: (self.time * (1.0 / steps) - compute_s).max(Seconds(0.0)),
            sensors: Sensors {
                utilisation: mean(|it| it.utilisation),
                temperature_c: mean(|it| it.temperature_c),
                power_w: mean(|it| it.power_w),
            },
            kernels,
            collectives,
            timeline: tally.steps.iter().flatten().map(numbered).collect(),
        }
    }

    /// In a job of several processes all must ask, and only the leader's has the devices.
    pub fn profile(&self, session: &Session, world: Option<&World>) -> Result<Profile> {
        let plan = session.plan();
        let mut devices: Vec<DeviceProfile> =
            self.tallies.iter().map(|(&rank, tally)| self.device(plan, rank, tally)).collect();
        if let Some(world) = world {
            let all = world.gather(serde_json::to_vec(&devices).unwrap_or_default())?;
            devices =
                all.iter().flat_map(|bytes| serde_json::from_slice::<Vec<_>>(bytes).unwrap_or_default()).collect();
        }
        devices.sort_by_key(|device| device.device);
        Ok(Profile {
            version: VERSION,
            entry: plan.entries[self.entry].name.clone(),
            topology: plan.topology.clone(),
            hardware: session.hardware(),
            mesh: plan.mesh.clone(),
            steps: self.steps,
            time_s: self.time * (1.0 / self.steps.max(1) as f64),
            devices,
            definitions: plan.kernels.clone(),
        })
    }
}
