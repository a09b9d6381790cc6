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
use tg_runtime::{Port, Random, Tensor, TensorSource, TensorType, TensorView};

pub const SEED: u64 = 1;

pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// Random params. The timed models keep their activations as params too, under `activations`, so that nothing crosses the
/// bus. Those have variance 1: at the scale of weights, a layer would add nothing that a comparison could see.
pub struct Params;

impl TensorSource for Params {
    fn names(&self) -> Vec<&str> {
        Vec::new()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>, tg_runtime::Error> {
        static ACTIVATIONS: Random = Random::inputs(SEED);
        static WEIGHTS: Random = Random::weights(SEED);
        if port.name.starts_with("activations.") { ACTIVATIONS.find(port) } else { WEIGHTS.find(port) }
    }
}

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
    pub results: Vec<Tolerance>,
}

/// How far an output or a state may be from what is expected.
#[derive(Debug, Serialize, Deserialize)]
pub struct Tolerance {
    pub name: String,
    /// The greatest error of one element.
    pub absolute: f64,
    /// The norm of the errors over that of the tensor. This finds faults among elements that are far below the largest.
    pub relative_norm: Option<f64>,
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
