//! The times of the same work in PyTorch, from one run of `peers.py`.

use serde::Deserialize;
use std::path::Path;
use std::process::Command;
use tg_gpu_check::Case;
use tg_ir::units::Seconds;

/// A line that `peers.py` prints.
#[derive(Deserialize)]
struct PeerTime {
    work: String,
    peer: String,
    time_s: Seconds,
}

pub struct Peers {
    times: Vec<PeerTime>,
    /// Why any are missing.
    last_message: String,
}

/// The script's name for a case, if it has a peer for it.
fn work_of(case: &Case) -> Option<String> {
    case.peer.as_ref().map(|dtype| format!("{}:{dtype}", case.entry))
}

impl Peers {
    pub fn time(bundle: &Path, cases: &[&Case]) -> Self {
        let work: Vec<String> = cases.iter().copied().filter_map(work_of).collect();
        if work.is_empty() {
            return Self { times: Vec::new(), last_message: String::new() };
        }
        let output = match Command::new("python3").arg(bundle.join("peers.py")).args(work).output() {
            Ok(output) => output,
            Err(error) => return Self { times: Vec::new(), last_message: format!("python3: {error}") },
        };
        let stdout = String::from_utf8_lossy(&output.stdout);
        Self {
            times: stdout.lines().filter_map(|line| serde_json::from_str(line).ok()).collect(),
            last_message: String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or_default().into(),
        }
    }

    /// How a case that took `measured` compares with its peer, if it has one.
    pub fn remark(&self, case: &Case, measured: Seconds) -> Option<String> {
        let work = work_of(case)?;
        Some(match self.times.iter().find(|time| time.work == work) {
            Some(time) => format!("{:.2} times as fast as {}", time.time_s.0 / measured.0, time.peer),
            None => format!("no peer: {}", self.last_message),
        })
    }
}
