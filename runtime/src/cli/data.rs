//! Where a command's weights and inputs come from.

use super::CliError;
use crate::session::entry_number;
use crate::tensors::Overlay;
use crate::{Plan, Port, Random, Role, TensorFiles, TensorSource, sidecar};
use clap::Args;
use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use tg_ir::module::StorageKind;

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
pub enum OwnWeights {
    OfModel(Option<Arc<dyn TensorSource>>),
    /// Those that `tg compile` may have left beside the plan at this path.
    BesidePlan(PathBuf),
}

impl DataArgs {
    /// The source of the plan's params and state. The `inputs` come first for those that the model declares as inputs.
    pub fn weights(
        &self,
        plan: &Plan,
        own: OwnWeights,
        inputs: &dyn TensorSource,
    ) -> Result<Rc<dyn TensorSource>, CliError> {
        let weights = match self.real_weights(plan, own)? {
            Some(weights) => weights,
            None => self.made_up(Role::Weights, &params_to_read(plan), Random::weights(self.seed))?,
        };
        with_optional_inputs(plan, weights, inputs)
    }

    /// Those of `--weights`, or else the model's or the plan's own.
    pub(super) fn real_weights(&self, plan: &Plan, own: OwnWeights) -> Result<Option<Rc<dyn TensorSource>>, CliError> {
        let ports = params_to_read(plan);
        Ok(match own {
            _ if !self.weights.is_empty() => Some(open(plan, &self.weights, &ports)?),
            OwnWeights::OfModel(weights) => weights.map(|shared| Rc::new(shared) as _),
            OwnWeights::BesidePlan(_) if ports.is_empty() => None,
            OwnWeights::BesidePlan(path) => sidecar::open(&path, plan)?.map(|files| Rc::new(files) as _),
        })
    }

    /// The source of the inputs of one of the plan's entries.
    pub fn inputs(&self, plan: &Plan, entry: &str) -> Result<Rc<dyn TensorSource>, CliError> {
        let ports: Vec<&Port> = plan.entries[entry_number(plan, entry)?].inputs.iter().collect();
        if self.inputs.is_empty() {
            self.made_up(Role::Inputs, &ports, Random::inputs(self.seed))
        } else {
            open(plan, &self.inputs, &ports)
        }
    }

    fn made_up(&self, role: Role, ports: &[&Port], random: Random) -> Result<Rc<dyn TensorSource>, CliError> {
        if self.random || ports.is_empty() {
            return Ok(Rc::new(random));
        }
        Err(CliError::NoTensors { role, names: ports.iter().map(|port| port.name.clone()).collect() })
    }
}

/// The params whose values are not in the plan.
pub fn params_to_read(plan: &Plan) -> Vec<&Port> {
    let embedded: HashSet<&String> = plan.embedded.iter().map(|each| &each.name).collect();
    let params = plan.storage.iter().filter(|stored| stored.kind == StorageKind::Param);
    params.map(|param| &param.port).filter(|port| !embedded.contains(&port.name)).collect()
}

/// Opens the files that are to give `ports`.
fn open(plan: &Plan, paths: &[PathBuf], ports: &[&Port]) -> Result<Rc<dyn TensorSource>, CliError> {
    let mut files = TensorFiles::open(paths)?;
    // A lone array stands for the one tensor that is needed, unless it is named like another that may be given.
    let state = plan.storage.iter().filter(|stored| stored.kind == StorageKind::State).map(|state| &state.port.name);
    let mut optional = state.chain(&plan.optional_inputs).chain(plan.embedded.iter().map(|each| &each.name));
    let names = files.names();
    if let ([only], false) = (ports, optional.any(|name| names == [name])) {
        files.name_lone_array(&only.name);
    }
    Ok(Rc::new(files))
}

/// `weights`, with what `inputs` has for the inputs that a model declares with a default.
pub(super) fn with_optional_inputs(
    plan: &Plan,
    weights: Rc<dyn TensorSource>,
    inputs: &dyn TensorSource,
) -> Result<Rc<dyn TensorSource>, CliError> {
    let names: HashSet<&str> = inputs.names().into_iter().collect();
    let given: HashSet<&String> = plan.optional_inputs.iter().filter(|name| names.contains(name.as_str())).collect();
    if given.is_empty() {
        return Ok(weights);
    }
    let embedded = plan.embedded.iter().filter(|each| given.contains(&each.name));
    let mut values: BTreeMap<_, _> = crate::embedded::resolve(embedded, inputs, Role::Inputs)?;
    for port in params_to_read(plan).into_iter().filter(|port| given.contains(&port.name)) {
        values.insert(port.name.clone(), inputs.tensor(Role::Inputs, port)?);
    }
    Ok(Rc::new(Overlay::<Rc<dyn TensorSource>>(Rc::new(values), weights)))
}
