//! The **partition** pass: chooses a mesh, and a form and layout for every value of every entry.
//!
//! | Step | Module | Does |
//! | --- | --- | --- |
//! | prepare | `hybrid`, `strategy`, `recipe`, `estimate`, `duty` | tries micro-batches, stages and recomputation, with all that follows |
//! | rewrite | `algebra`, `choices` | finds equivalent forms of each value |
//! | fold | `fold` | ties the values of repeated blocks into variables |
//! | saturate | `egraph` | finds the ways to run each form along one mesh axis |
//! | combine | `shortlist`, `strategies`, `prices` | joins the promising ways of all axes, and prices them |
//! | extract | `extract`, `memory`, `trial` | has the solver pick a strategy for each variable |
//! | steer | `steering` | adds costs that keep to a lock, or that avoid a collective |
//! | search | `shapes`, `search` | does that for each promising mesh |
//! | judge | `finalists`, `refusal` | lowers the best few, and lets their arenas and the simulator decide |
//! | apply | `apply` | writes the module with its layouts |

mod algebra;
mod apply;
mod choices;
mod duty;
mod egraph;
mod estimate;
mod extract;
mod finalists;
mod fold;
mod hybrid;
mod listing;
mod memory;
mod neighbourhood;
#[cfg(test)]
mod oracle;
mod parts;
mod pins;
mod prices;
mod recipe;
mod refusal;
mod search;
mod shapes;
mod shortlist;
mod steering;
mod strategies;
mod strategy;
mod survey;
mod trial;

pub use hybrid::partition;
pub use refusal::PartitionError;
pub use steering::{Avoided, Steering};
pub use strategy::{Strategy, StrategyError};

use crate::communicate::{CommunicationOptions, Overlap};
use crate::compress::Compression;
use std::sync::Arc;
use tg_ir::ids::DeviceId;
use tg_ir::layout::MeshAxis;
use tg_ir::module::Module;
use tg_ir::plan::{CollectiveAlgorithm, Plan};
use tg_ir::units::Bytes;
use tg_topology::Topology;

/// What steers the search. Fields may be added, so end with `..Default::default()`.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Use every device, and share the arithmetic out among them, even where that is slower.
    pub spread: bool,
    /// The devices that may be used, if not all.
    pub devices: Option<Vec<DeviceId>>,
    /// The most that any device's arena may be, if that is less than its memory.
    pub memory_limit: Option<Bytes>,
    /// Forbids rewrites that change the order of a sum, other than by splitting it, and partial sums of 16 bits.
    pub exact_math: bool,
    /// How often entries are called, where that is not once. The search minimises the time of all calls together.
    pub calls: Vec<(String, u64)>,
    /// What is fixed of the kinds of parallelism, the micro-batches and the recomputation.
    pub strategy: Strategy,
    /// The algorithm of every collective to which it applies, instead of the cost model's choice.
    pub collective: Option<CollectiveAlgorithm>,
    /// Compresses gradients before they are summed over devices, which changes the results.
    pub compression: Option<Compression>,
    /// For comparisons with runs that hid less of their communication.
    #[doc(hidden)]
    pub overlap: Overlap,
    /// For tests: ignores costs, and extracts a random legal plan from this seed.
    #[doc(hidden)]
    pub scramble: Option<u64>,
    /// For `--locked` and `tg explain`.
    #[doc(hidden)]
    pub steering: Steering,
}

impl Options {
    fn calls_of(&self, entry: &str) -> f64 {
        self.calls.iter().rfind(|calls| calls.0 == entry).map_or(1.0, |calls| calls.1 as f64)
    }

    pub fn communication(&self) -> CommunicationOptions {
        CommunicationOptions { algorithm: self.collective, overlap: self.overlap, compression: self.compression }
    }
}

/// What limits the search for one plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Nothing but the pins.
    Free,
    /// Inputs are split along their first dimension, weights are replicated, and only sums are exchanged.
    DataParallel,
    /// Every matrix of weights is split, and used as it lies.
    TensorParallel,
}

/// A partitioned module, and its plan without code.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub family: Family,
    /// What it follows. The free search follows only what the user gave.
    pub strategy: Strategy,
    shape: shapes::Shape,
    /// What was partitioned: the module with its micro-batches, stages and recomputation.
    pub source: Arc<Module>,
    pub module: Module,
    /// Those with which the module was lowered to the plan.
    pub communication: CommunicationOptions,
    pub plan: Plan,
    /// Whether every device has the memory for its arena.
    pub fits: bool,
}

#[derive(Clone, Debug)]
pub struct Partitioned {
    pub best: Candidate,
    /// The other plans that were worked out in full, fastest first.
    pub others: Vec<Candidate>,
}

impl Candidate {
    /// The text of the e-graph of each axis of this candidate's mesh.
    pub fn egraphs(&self, topology: &Topology, options: &Options) -> String {
        let module = &*self.source;
        let bench = trial::Bench::new(module, topology, options);
        let of_axis = |(number, axis): (usize, &MeshAxis)| {
            let seeds = bench.seeds(&self.shape, &self.plan.mesh, number, &[]);
            listing::egraph(
                &egraph::saturate(&bench.folded, Default::default(), &seeds),
                &bench.folded,
                module,
                axis,
                |_| true,
            )
        };
        self.shape.axes.iter().enumerate().map(of_axis).collect()
    }
}

/// Checks that `devices` are some distinct devices of `topology`.
pub fn check_devices(devices: &[DeviceId], topology: &Topology) -> Result<(), PartitionError> {
    if let Some(&device) = devices.iter().find(|device| device.index() >= topology.device_count()) {
        return Err(PartitionError::NoSuchDevice { device, count: topology.device_count() });
    }
    let distinct = devices.iter().collect::<std::collections::BTreeSet<_>>().len();
    if distinct == 0 || distinct < devices.len() { Err(PartitionError::DeviceList) } else { Ok(()) }
}
