//! A profile's timelines in the Trace Event Format, which Perfetto and Chrome open.

use super::{DeviceProfile, Profile, TimelineSpan};
use crate::error::Result;
use crate::file::write_atomically;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;

const MICROSECONDS_PER_SECOND: f64 = 1e6;

impl Profile {
    /// A device is a process and a stream a thread. Steps follow one another with no gap.
    pub(crate) fn write_trace(&self, path: &Path) -> Result<()> {
        let step_starts = self.step_starts();
        let mut events = Vec::new();
        for device in &self.devices {
            push_device_events(device, &step_starts, &mut events);
        }
        write_atomically(path, |file| Ok(serde_json::to_writer(file, &json!({ "traceEvents": events }))?))
    }

    /// For each step, the seconds that those before it took, each until its last span on any device ended.
    fn step_starts(&self) -> BTreeMap<u64, f64> {
        let mut step_lengths = BTreeMap::<u64, f64>::new();
        for &TimelineSpan(step, _, _, start, length) in self.devices.iter().flat_map(|device| &device.timeline) {
            let step_length = step_lengths.entry(step).or_default();
            *step_length = step_length.max((start + length).0);
        }
        let mut starts = BTreeMap::new();
        let mut elapsed = 0.0;
        for (step, length) in step_lengths {
            starts.insert(step, elapsed);
            elapsed += length;
        }
        starts
    }
}

fn push_device_events(device: &DeviceProfile, step_starts: &BTreeMap<u64, f64>, events: &mut Vec<Value>) {
    let pid = device.device.0 + 1;
    let compute_tid = 2 * pid + 1;
    let communication_tid = 2 * pid + 2;
    events.push(name_event("process_name", pid, 0, &device.device.to_string()));
    events.push(name_event("thread_name", pid, compute_tid, "compute"));
    events.push(name_event("thread_name", pid, communication_tid, "communication"));

    for span @ &TimelineSpan(step, is_communication, _, start, length) in &device.timeline {
        let Some(activity) = device.activity(span) else { continue };
        events.push(json!({
            "ph": "X",
            "name": activity.name,
            "pid": pid,
            "tid": if is_communication { communication_tid } else { compute_tid },
            "ts": (step_starts[&step] + start.0) * MICROSECONDS_PER_SECOND,
            "dur": length.0 * MICROSECONDS_PER_SECOND,
            "args": { "at": activity.at, "step": step },
        }));
    }
}

/// A metadata event that names a process or a thread.
fn name_event(kind: &str, pid: u32, tid: u32, name: &str) -> Value {
    json!({ "ph": "M", "name": kind, "pid": pid, "tid": tid, "args": { "name": name } })
}
