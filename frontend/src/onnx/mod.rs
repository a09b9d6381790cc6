//! Imports ONNX models. It does no I/O, and reads the elements of small tensors only.
//!
//! Each operator is a function of its own name in `operators/`, written in `.tg` on top of the standard library.
//! `importer` goes through the nodes, inlining functions and choosing branches, and `call` passes a node's inputs and
//! attributes to its operator. `constant_folding` computes the values that decide shapes, `scalar_params` says which
//! small initializers stay params, and `finish` keeps what the outputs need.

mod call;
mod constant_folding;
mod error;
mod finish;
mod importer;
mod proto;
mod scalar_params;
mod signature;
mod tensors;

pub use error::OnnxError;
pub(crate) use finish::ConstantPattern;
pub use prost::bytes::Bytes;
pub use tensors::{Weight, WeightData};

use crate::elaborate::library::with_library;
use constant_folding::ConstantFolder;
use prost::Message;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use tg_ir::module::Module;
use tg_ir::plan::Embedded;
use tg_ir::tensor::Tensor;

/// The latest version of ONNX's operators whose meaning is known.
pub const LATEST_OPSET: i64 = 29;
/// The name of an imported model's one entry.
const ENTRY: &str = "main";

pub(crate) const OPERATORS: [&str; 8] = [
    include_str!("operators/elementwise.tg"),
    include_str!("operators/reduce.tg"),
    include_str!("operators/shape.tg"),
    include_str!("operators/index.tg"),
    include_str!("operators/windows.tg"),
    include_str!("operators/resize.tg"),
    include_str!("operators/layers.tg"),
    include_str!("operators/microsoft.tg"),
];

/// What the command line may change about a model.
#[derive(Clone, Debug, Default)]
pub struct ImportOptions {
    /// The name and the size of each symbolic dimension. One that has no name is called `INPUT.AXIS`.
    pub defines: Vec<(String, String)>,
    /// The entries that are asked for. There is only `main`.
    pub entries: Vec<String>,
    /// Inputs to replace by these values.
    pub constants: BTreeMap<String, Tensor>,
    /// Other values, of the same types, for initializers.
    pub initializers: BTreeMap<String, Tensor>,
}

#[derive(Clone, Debug)]
pub struct ImportedModel {
    pub module: Module,
    /// What [`tg_autodiff::differentiate`] needs to know besides, to train the model.
    pub custom_gradients: tg_autodiff::CustomGradients,
    /// One for each param of the module, in order.
    pub weights: Vec<Weight>,
    /// The files that hold external data, from the model's folder.
    pub external: BTreeSet<PathBuf>,
    /// The values that the module was made for, and those of its params of one element.
    pub embedded: Vec<Embedded>,
    /// The inputs that have a default or were fixed, and so are no inputs of the module.
    pub optional_inputs: Vec<String>,
}

/// Gives exactly the bytes at a location, an offset and a length of external data, or says why not.
pub type ReadExternal<'a> = &'a (dyn Fn(&Path, u64, u64) -> Result<Vec<u8>, String> + Sync);

/// Imports the model in `bytes`, which origins call `name`.
pub fn import(
    name: &str,
    bytes: Bytes,
    options: &ImportOptions,
    external: ReadExternal<'_>,
) -> Result<ImportedModel, OnnxError> {
    let _span = tracing::info_span!("import").entered();
    let imported = crate::on_deep_stack(|| {
        let model = proto::ModelProto::decode(bytes).map_err(|error| OnnxError::Malformed(error.to_string()))?;
        let folder = ConstantFolder::new(external);
        with_library(&OPERATORS, |library| importer::import(name, &model, options, library, folder))
    });
    imported.map_err(OnnxError::Thread)?
}

/// The names of the operators that are supported, sorted.
///
/// ```
/// assert!(tg_frontend::onnx::operators().contains(&"MatMul".into()));
/// ```
pub fn operators() -> Vec<String> {
    let mut names: Vec<String> = with_library(&OPERATORS, |library| {
        library
            .names()
            .chain([importer::IF])
            .filter(|name| importer::is_operator(&library, name))
            .map(importer::operator_name)
            .collect()
    });
    names.sort();
    names
}
