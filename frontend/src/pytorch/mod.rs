//! Imports the programs of `torch.export`. It does no I/O, and reads no tensor.
//!
//! | Module | Job |
//! | --- | --- |
//! | `schema` | The JSON in which PyTorch serialises a program |
//! | `operator` | Finds the function of `operators/` that a node calls. Those are written in `.tg`, on top of ONNX's |
//! | `importer` | Goes through the nodes |
//! | `call` | Passes a node's arguments to its function, and checks the results against the types that PyTorch recorded |
//! | `aliases` | Follows views and in-place ops, so that the graph has neither |
//! | `positions` | Folds the lookups by which models build their masks |
//! | `origins` | Tells a node's Python line and module |
//! | `training` | Appends the backward pass, and an optimizer's step |

mod aliases;
mod call;
mod error;
mod importer;
mod operator;
mod origins;
mod output_names;
mod positions;
pub mod schema;
mod training;

pub use error::PytorchError;
pub use training::{Goal, ParamGroup, UpdateRule};

use crate::elaborate::library::with_library;
use std::collections::BTreeMap;
use tg_ir::module::Module;

/// The state from which random numbers follow. Each call that draws some adds 1 to it.
pub const SEED: &str = "random.seed";

const OPERATORS: [&str; 11] = [
    include_str!("operators/types.tg"),
    include_str!("operators/elementwise.tg"),
    include_str!("operators/views.tg"),
    include_str!("operators/shape.tg"),
    include_str!("operators/index.tg"),
    include_str!("operators/reduce.tg"),
    include_str!("operators/windows.tg"),
    include_str!("operators/layers.tg"),
    include_str!("operators/losses.tg"),
    include_str!("operators/backward.tg"),
    include_str!("operators/optimizers.tg"),
];

#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImportOptions {
    /// For a parameter or buffer that is the same tensor as an earlier one, the name of that.
    pub ties: BTreeMap<String, String>,
    /// One for each output of the program. Without them, the names follow from the structure that it returns.
    pub output_names: Vec<String>,
    pub goal: Goal,
}

/// Imports the program in `json`, which origins call `name`.
pub fn import(name: &str, json: &[u8], options: &ImportOptions) -> Result<Module, PytorchError> {
    let _span = tracing::info_span!("import").entered();
    let imported = crate::on_deep_stack(|| {
        let program = schema::Program::parse(json)?;
        let texts = [&crate::onnx::OPERATORS[..], &OPERATORS].concat();
        with_library(&texts, |library| importer::import(name, &program.graph_module, options, library))
    });
    imported.map_err(PytorchError::Thread)?
}
