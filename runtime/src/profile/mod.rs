//! What `--profile` and `--trace` record. `docs/profiles.md` has the format.

mod recorder;
mod sensors;
mod trace;

pub(crate) use recorder::Recorder;

use crate::error::Result;
use crate::file::write_atomically;
use serde::{Deserialize, Serialize};
use std::path::Path;
use tg_ir::ids::{AxisId, DeviceId};
use tg_ir::layout::Mesh;
use tg_ir::plan::Kernel;
use tg_ir::units::{Bytes, Seconds};

pub const VERSION: u64 = 2;

/// Times and counts are means for one step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Profile {
    pub version: u64,
    pub entry: String,
    pub topology: String,
    pub hardware: String,
    pub mesh: Mesh,
    pub steps: u64,
    pub time_s: Seconds,
    pub devices: Vec<DeviceProfile>,
    /// What the cost model needs to price each kernel.
    pub definitions: Vec<Kernel>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceProfile {
    pub device: DeviceId,
    pub rank: usize,
    pub memory_bytes: Bytes,
    /// In kernels and copies; in exchanges, waiting included; and the rest of the step's time outside kernels and copies.
    pub compute_s: Seconds,
    pub communication_s: Seconds,
    pub idle_s: Seconds,
    #[serde(flatten)]
    pub sensors: Sensors,
    /// Those that take the most time come first. Copies count as a kernel.
    pub kernels: Vec<ProfiledActivity>,
    pub collectives: Vec<ProfiledActivity>,
    /// The last steps.
    pub timeline: Vec<TimelineSpan>,
}

/// What NVML says of a GPU, where it is installed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Sensors {
    pub utilisation: Option<f64>,
    pub temperature_c: Option<f64>,
    pub power_w: Option<f64>,
}

/// All runs of one kernel from one line, or of one collective.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProfiledActivity {
    pub name: String,
    pub at: String,
    pub runs: f64,
    pub time_s: Seconds,
    /// What a kernel's buffers hold, or what a collective sends; and that over the time.
    pub bytes: f64,
    pub bytes_per_s: f64,
    /// Those of a collective's group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub axes: Vec<AxisId>,
}

/// The step, whether it is on the communication stream, its number among the device's kernels and then its collectives,
/// and its start from that of the step, and its length.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TimelineSpan(pub u64, pub bool, pub usize, pub Seconds, pub Seconds);

impl DeviceProfile {
    pub fn activity(&self, span: &TimelineSpan) -> Option<&ProfiledActivity> {
        let TimelineSpan(_, _, number, ..) = *span;
        self.kernels.get(number).or_else(|| self.collectives.get(number - self.kernels.len()))
    }
}

impl Profile {
    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        write_atomically(path, |file| Ok(serde_json::to_writer(file, self)?))
    }
}
