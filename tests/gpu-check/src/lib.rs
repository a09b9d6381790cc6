//! The layout of the bundle that `make gpu-check` builds. `docs/cuda.md` says how it is used.
//!
//! ```text
//! run, bin/                            the script and the binaries
//! peers.py                             the timed work in PyTorch
//! conformance/CASE/                    PTX from other compilers, with answers from NumPy
//! cases.json                           a list of `Case`s
//! plans/PLAN/smNN.tgp                  one for each compute capability
//! plans/PLAN/ENTRY.safetensors         the expected results
//! ```
//!
//! Weights and inputs are not stored: they are the runtime's random ones, from [`SEED`].

use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use tg_runtime::{Tensor, TensorType};

pub const SEED: u64 = 1;

pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// A call of one entry of one plan.
#[derive(Debug, Serialize, Deserialize)]
pub struct Case {
    pub plan: String,
    pub entry: String,
    pub devices: usize,
    /// The compute capabilities that there is a plan for, in rising order.
    pub capabilities: Vec<u32>,
    /// Large enough to time, and too large to emulate.
    pub large: bool,
    /// The type of element with which `peers.py` times an entry of this name, if it has one.
    pub peer: Option<String>,
    /// The outputs and state to compare, each with the greatest error that it may have.
    pub results: Vec<(String, f64)>,
}

impl Case {
    pub fn expected(&self, bundle: &Path) -> PathBuf {
        bundle.join(format!("plans/{}/{}.safetensors", self.plan, self.entry))
    }
}

pub fn plan_file(bundle: &Path, plan: &str, capability: u32) -> PathBuf {
    bundle.join(format!("plans/{plan}/sm{capability}.tgp"))
}

/// The elements that are compared: all of a small tensor's, and some from all over a large one.
pub fn sample(tensor: &Tensor) -> Tensor {
    const MOST: u64 = 1 << 16;
    let elements = tensor.ty.elements();
    let size = tensor.ty.dtype.size() as usize;
    // Steps of a large prime favour no row, column or lane.
    let position = |number: u64| if elements <= MOST { number } else { number * 2_147_483_647 % elements };
    let bytes = (0..elements.min(MOST)).flat_map(|number| &tensor.bytes[position(number) as usize * size..][..size]);
    Tensor { ty: TensorType::new(tensor.ty.dtype, [elements.min(MOST)]), bytes: bytes.copied().collect() }
}
