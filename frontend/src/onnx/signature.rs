//! The types of a model's inputs, once `-D` has given sizes to their symbolic dimensions.

use super::error::{OnnxError, Result};
use super::tensors::element_type;
use super::{ENTRY, ImportOptions, proto};
use crate::diagnostics::suggestion;
use rustc_hash::FxHashSet;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use tg_ir::spelling::printable;
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, TensorType};

/// What an input of the ONNX graph becomes.
pub enum GraphInput {
    Input(TensorType),
    /// An input that `--const` has fixed.
    Constant(Tensor),
}

/// The size of each symbolic dimension.
type SymbolSizes = BTreeMap<String, u64>;

enum InputDimension {
    Fixed(u64),
    /// The name by which `-D` gives its size.
    Symbolic(String),
}

impl InputDimension {
    fn new(dim: &proto::DimensionProto, input: &str, axis: usize) -> Self {
        // Some exporters write a negative size, or the name `?`, for a size that is not known.
        match dim.size.map(u64::try_from) {
            Some(Ok(size)) => Self::Fixed(size),
            _ if dim.symbol.is_empty() || dim.symbol == "?" => Self::Symbolic(format!("{input}.{axis}")),
            _ => Self::Symbolic(dim.symbol.clone()),
        }
    }
}

impl fmt::Display for InputDimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Symbolic(symbol) => write!(f, "{symbol}"),
        }
    }
}

/// An input as the model declares it.
struct DeclaredInput<'m> {
    name: &'m str,
    dtype: DType,
    dims: Vec<InputDimension>,
}

impl<'m> DeclaredInput<'m> {
    fn new(info: &'m proto::ValueInfoProto) -> Result<Self> {
        let name = info.name.as_str();
        let what = || format!("the input {name:?}");
        let Some(ty) = info.ty.as_ref().and_then(|ty| ty.tensor.as_ref()) else {
            return Err(OnnxError::Type { what: what(), found: "sequence, map, optional or sparse tensor".into() });
        };
        let dtype = element_type(ty.element_type.into(), what)?;
        let Some(shape) = &ty.shape else {
            return Err(OnnxError::Type { what: what(), found: "tensor of unknown rank".into() });
        };
        let dims = shape.dims.iter().enumerate().map(|(axis, dim)| InputDimension::new(dim, name, axis)).collect();
        Ok(Self { name, dtype, dims })
    }

    /// The type, once all its symbols have `sizes`.
    fn tensor_type(&self, sizes: &SymbolSizes) -> TensorType {
        let mut shape = Vec::new();
        for dim in &self.dims {
            shape.push(match dim {
                InputDimension::Fixed(size) => *size,
                InputDimension::Symbolic(symbol) => sizes[symbol],
            });
        }
        TensorType::new(self.dtype, shape)
    }

    /// The `tensor` of a `--const`, in the declared element type. Its shape gives sizes to the symbols that have none.
    fn bind_constant(&self, tensor: &Tensor, sizes: &mut SymbolSizes) -> Result<Tensor> {
        if tensor.ty.rank() != self.dims.len() {
            return Err(self.mismatch(tensor));
        }
        for (dim, &size) in self.dims.iter().zip(&tensor.ty.shape) {
            if let InputDimension::Symbolic(symbol) = dim {
                sizes.entry(symbol.clone()).or_insert(size);
            }
        }
        let ty = self.tensor_type(sizes);
        if ty.shape != tensor.ty.shape || !self.can_convert(tensor) {
            return Err(self.mismatch(tensor));
        }
        if let Some(value) = tensor.scalars().find(|element| element.overflows(self.dtype)) {
            let fault = format!("holds {value}, which does not fit in {}", self.dtype);
            return Err(OnnxError::Tensor { name: self.name.into(), fault });
        }
        Ok(Tensor::from_scalars(ty, tensor.scalars()))
    }

    /// Floats may be rounded to another float type, but integers must keep their values.
    fn can_convert(&self, tensor: &Tensor) -> bool {
        if self.dtype.is_float() {
            return tensor.ty.dtype.is_float();
        }
        !tensor.ty.dtype.is_float() && tensor.scalars().all(|element| element.cast(self.dtype) == element)
    }

    fn mismatch(&self, tensor: &Tensor) -> OnnxError {
        let dims: Vec<String> = self.dims.iter().map(ToString::to_string).collect();
        let declared = printable(&format!("{}[{}]", self.dtype, dims.join(", ")));
        OnnxError::ConstantType { name: self.name.into(), found: tensor.ty.clone(), declared }
    }
}

/// The error for a `flag` that names a `kind` of thing which is not among `known`.
fn unknown_name<'a>(flag: &str, name: &str, kind: &str, known: impl IntoIterator<Item = &'a str>) -> OnnxError {
    let help = suggestion(name, known).map(|help| format!("; {help}")).unwrap_or_default();
    let fault = printable(&format!("the model has no such {kind}{help}"));
    OnnxError::Flag { flag: format!("{flag} {name}"), fault }
}

/// Refuses an `--entry` or a `--const` that names nothing in the model.
fn check_flag_names(graph: &proto::GraphProto, options: &ImportOptions) -> Result<()> {
    if let Some(name) = options.entries.iter().find(|name| *name != ENTRY) {
        return Err(unknown_name("--entry", name, "entry", [ENTRY]));
    }
    let input_names: Vec<&str> = graph.inputs.iter().map(|input| input.name.as_str()).collect();
    for name in options.constants.keys() {
        if !input_names.contains(&name.as_str()) {
            return Err(unknown_name("--const", name, "input", input_names));
        }
    }
    Ok(())
}

/// The sizes that `-D` gives to `symbols`.
fn defined_sizes(defines: &[(String, String)], symbols: &BTreeSet<&str>) -> Result<SymbolSizes> {
    let mut sizes = SymbolSizes::new();
    for (name, text) in defines {
        if !symbols.contains(name.as_str()) {
            return Err(unknown_name("-D", name, "symbolic dimension", symbols.iter().copied()));
        }
        let Ok(size) = text.trim().parse() else {
            let fault = "the size of a dimension is a whole number, 0 or more".into();
            return Err(OnnxError::Flag { flag: format!("-D {name}={text}"), fault });
        };
        sizes.insert(name.clone(), size);
    }
    Ok(sizes)
}

/// The inputs of `graph`, but for those that an initializer supplies and `--const` does not replace.
pub fn graph_inputs<'m>(graph: &'m proto::GraphProto, options: &ImportOptions) -> Result<Vec<(&'m str, GraphInput)>> {
    check_flag_names(graph, options)?;
    let initialized: FxHashSet<&String> = graph.initializers.iter().map(|tensor| &tensor.name).collect();
    let mut declared = Vec::new();
    for input in &graph.inputs {
        if !initialized.contains(&input.name) || options.constants.contains_key(&input.name) {
            declared.push(DeclaredInput::new(input)?);
        }
    }
    let mut symbols = BTreeSet::new();
    for dim in declared.iter().flat_map(|input| &input.dims) {
        if let InputDimension::Symbolic(symbol) = dim {
            symbols.insert(symbol.as_str());
        }
    }

    // Every constant is bound before any type is made, since its shape may give a size to another input's symbol.
    let mut sizes = defined_sizes(&options.defines, &symbols)?;
    let mut constants = BTreeMap::new();
    for input in &declared {
        if let Some(tensor) = options.constants.get(input.name) {
            constants.insert(input.name, input.bind_constant(tensor, &mut sizes)?);
        }
    }
    symbols.retain(|symbol| !sizes.contains_key(*symbol));
    if !symbols.is_empty() {
        return Err(OnnxError::Unbound(symbols.into_iter().map(Into::into).collect()));
    }

    let mut inputs = Vec::new();
    for input in &declared {
        let bound = match constants.remove(input.name) {
            Some(tensor) => GraphInput::Constant(tensor),
            None => GraphInput::Input(input.tensor_type(&sizes)),
        };
        inputs.push((input.name, bound));
    }
    Ok(inputs)
}
