//! Where a command's weights and inputs come from.

use super::CliError;
use crate::embedded::{params_to_read, with_optional_inputs};
use crate::error::Role;
use crate::session::entry_number;
use crate::sidecar;
use crate::tensors::{Random, SharedSource, TensorFiles, TensorSource};
use clap::Args;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use tg_ir::module::StorageKind;
use tg_ir::plan::{Plan, Port};

/// Where weights and inputs come from.
#[derive(Args, Clone, Debug, Default)]
pub struct DataArgs {
    /// The params, and any state: a .safetensors, .npz or .npy file, a folder, or a sharded checkpoint; may be repeated
    /// [default: those of an ONNX model]
    #[arg(long, value_name = "PATH")]
    pub weights: Vec<PathBuf>,
    /// The entry's inputs, in the same formats; may be repeated
    #[arg(long, value_name = "PATH")]
    pub inputs: Vec<PathBuf>,
    /// Make up the inputs unless there is --inputs, and the weights unless there are or should be some
    #[arg(long)]
    pub random: bool,
    /// What --random's tensors depend on, besides their names
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

/// The weights that came with a model or a plan. They are used unless there is `--weights`.
#[derive(Clone)]
pub enum BundledWeights {
    OfModel(Option<Arc<dyn TensorSource>>),
    /// Those that `tg compile` may have left beside the plan at this path.
    BesidePlan(PathBuf),
}

impl DataArgs {
    /// The source of the plan's params and state. The `inputs` come first for those that the model declares as inputs.
    pub fn weights(
        &self,
        plan: &Plan,
        bundled: BundledWeights,
        inputs: &dyn TensorSource,
    ) -> Result<SharedSource<'static>, CliError> {
        Ok(with_optional_inputs(plan, self.real_or_random_weights(plan, bundled)?, inputs)?)
    }

    pub(super) fn real_or_random_weights(
        &self,
        plan: &Plan,
        bundled: BundledWeights,
    ) -> Result<SharedSource<'static>, CliError> {
        match self.real_weights(plan, bundled)? {
            Some(weights) => Ok(weights),
            None => self.random_source(Role::Weights, &params_to_read(plan), Random::weights(self.seed)),
        }
    }

    /// Those of `--weights`, or else those that came with the model or the plan.
    pub(super) fn real_weights(
        &self,
        plan: &Plan,
        bundled: BundledWeights,
    ) -> Result<Option<SharedSource<'static>>, CliError> {
        let ports = params_to_read(plan);
        if !self.weights.is_empty() {
            return open_files(plan, &self.weights, &ports).map(Some);
        }
        Ok(match bundled {
            BundledWeights::OfModel(weights) => weights.map(|weights| Rc::new(weights) as SharedSource),
            BundledWeights::BesidePlan(_)
                if ports.is_empty() && !matches!(plan.sidecar, tg_ir::plan::Sidecar::Digest(_)) =>
            {
                None
            }
            BundledWeights::BesidePlan(path) => sidecar::open(&path, plan)?.map(|files| Rc::new(files) as SharedSource),
        })
    }

    /// The source of the inputs of one of the plan's entries.
    pub fn inputs(&self, plan: &Plan, entry: &str) -> Result<SharedSource<'static>, CliError> {
        let ports: Vec<&Port> = plan.entries[entry_number(plan, entry)?].inputs.iter().collect();
        if self.inputs.is_empty() {
            self.random_source(Role::Inputs, &ports, Random::inputs(self.seed))
        } else {
            open_files(plan, &self.inputs, &ports)
        }
    }

    /// Tensors are made up only with `--random`, or if none is needed.
    fn random_source(&self, role: Role, ports: &[&Port], random: Random) -> Result<SharedSource<'static>, CliError> {
        if self.random || ports.is_empty() {
            return Ok(Rc::new(random));
        }
        Err(CliError::NoTensors { role, names: ports.iter().map(|port| port.name.clone()).collect() })
    }
}

/// Opens the files that are to give `ports`.
fn open_files(plan: &Plan, paths: &[PathBuf], ports: &[&Port]) -> Result<SharedSource<'static>, CliError> {
    let mut files = TensorFiles::open(paths)?;
    // A lone array stands for the one tensor that is needed, unless it is named like another that may be given.
    let is_named_like_another = matches!(files.names()[..], [name] if is_optional_tensor(plan, name));
    if let [only] = ports
        && !is_named_like_another
    {
        files.name_lone_array(&only.name);
    }
    Ok(Rc::new(files))
}

/// Whether the plan takes a tensor of this name if it is given one, and does without otherwise.
fn is_optional_tensor(plan: &Plan, name: &str) -> bool {
    plan.storage.iter().any(|stored| stored.kind == StorageKind::State && stored.port.name == name)
        || plan.optional_inputs.iter().any(|input| input == name)
        || plan.embedded.iter().any(|embedded| embedded.name == name)
}
