//! The types of a model's inputs, once `-D` has given sizes to their symbolic dimensions.

use super::error::{OnnxError, Result};
use super::tensors::element_type;
use super::{Options, proto};
use crate::diagnostics::suggestion;
use std::collections::BTreeMap;
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, TensorType};

pub enum Argument {
    Input(TensorType),
    /// An input that `--const` has fixed.
    Constant(Tensor),
}

/// A size, or the name by which `-D` gives it.
type Dimension = std::result::Result<u64, String>;

struct Declared<'m> {
    name: &'m str,
    dtype: DType,
    dims: Vec<Dimension>,
}

impl<'m> Declared<'m> {
    fn new(port: &'m proto::Port) -> Result<Self> {
        let what = || format!("the input {:?}", port.name);
        let unsupported = |found: &str| OnnxError::Type { what: what(), found: found.into() };
        let ty = port.ty.as_ref().and_then(|ty| ty.tensor.as_ref());
        let ty = ty.ok_or_else(|| unsupported("sequence, map, optional or sparse tensor"))?;
        let dtype = element_type(ty.element_type.into(), what)?;
        let shape = ty.shape.as_ref().ok_or_else(|| unsupported("tensor of unknown rank"))?;
        let dims = shape.dims.iter().enumerate().map(|(axis, dim)| match dim.size.map(u64::try_from) {
            Some(Ok(size)) => Ok(size),
            _ if ["", "?"].contains(&dim.symbol.as_str()) => Err(format!("{}.{axis}", port.name)),
            _ => Err(dim.symbol.clone()),
        });
        Ok(Self { name: &port.name, dtype, dims: dims.collect() })
    }

    /// `tensor` in the declared element type. Its shape gives sizes to the symbols that have none.
    fn fix(&self, tensor: &Tensor, sizes: &mut BTreeMap<String, u64>) -> Result<Tensor> {
        let mut size =
            |dim: &Dimension, found: u64| dim.clone().unwrap_or_else(|name| *sizes.entry(name).or_insert(found));
        let shape: Vec<u64> = self.dims.iter().zip(&tensor.ty.shape).map(|(dim, &found)| size(dim, found)).collect();
        let converts = tensor.ty.dtype.is_float() == self.dtype.is_float()
            && (self.dtype.is_float() || tensor.scalars().all(|element| element.cast(self.dtype) == element));
        if converts && shape == tensor.ty.shape && shape.len() == self.dims.len() {
            if let Some(value) = tensor.scalars().find(|element| element.overflows(self.dtype)) {
                let fault = format!("holds {value}, which does not fit in {}", self.dtype);
                return Err(OnnxError::Tensor { name: self.name.into(), fault });
            }
            return Ok(Tensor::from_scalars(TensorType::new(self.dtype, shape), tensor.scalars()));
        }
        let dims: Vec<String> =
            self.dims.iter().map(|dim| dim.clone().map_or_else(|name| name, |n| n.to_string())).collect();
        let declared = tg_ir::spelling::printable(&format!("{}[{}]", self.dtype, dims.join(", ")));
        Err(OnnxError::ConstantType { name: self.name.into(), found: tensor.ty.clone(), declared })
    }
}

fn unknown<'a>(flag: &str, name: &str, kind: &str, known: impl IntoIterator<Item = &'a str>) -> OnnxError {
    let help = suggestion(name, known).map(|help| format!("; {help}")).unwrap_or_default();
    let fault = tg_ir::spelling::printable(&format!("the model has no such {kind}{help}"));
    OnnxError::Flag { flag: format!("{flag} {name}"), fault }
}

/// The inputs of `graph`, but for those that an initializer supplies and `--const` does not replace.
pub fn arguments<'m>(graph: &'m proto::Graph, options: &Options) -> Result<Vec<(&'m str, Argument)>> {
    if let Some(name) = options.entries.iter().find(|name| *name != super::ENTRY) {
        return Err(unknown("--entry", name, "entry", [super::ENTRY]));
    }
    let names = graph.inputs.iter().map(|port| port.name.as_str());
    if let Some(name) = options.constants.keys().find(|name| !names.clone().any(|known| known == *name)) {
        return Err(unknown("--const", name, "input", names));
    }
    let supplied: rustc_hash::FxHashSet<&String> = graph.initializers.iter().map(|tensor| &tensor.name).collect();
    let open =
        graph.inputs.iter().filter(|port| !supplied.contains(&port.name) || options.constants.contains_key(&port.name));
    let declared = open.map(Declared::new).collect::<Result<Vec<_>>>()?;
    let mut symbols: Vec<&str> =
        declared.iter().flat_map(|input| &input.dims).filter_map(|dim| Some(dim.as_ref().err()?.as_str())).collect();
    symbols.sort_unstable();
    symbols.dedup();

    let mut sizes = BTreeMap::new();
    for (name, text) in &options.defines {
        if !symbols.contains(&name.as_str()) {
            return Err(unknown("-D", name, "symbolic dimension", symbols));
        }
        let fault = "the size of a dimension is a whole number, 0 or more".into();
        let size = text.trim().parse().map_err(|_| OnnxError::Flag { flag: format!("-D {name}={text}"), fault })?;
        sizes.insert(name.clone(), size);
    }
    let fixed = declared
        .iter()
        .map(|input| options.constants.get(input.name).map(|tensor| input.fix(tensor, &mut sizes)).transpose());
    let fixed = fixed.collect::<Result<Vec<_>>>()?;
    symbols.retain(|symbol| !sizes.contains_key(*symbol));
    if !symbols.is_empty() {
        return Err(OnnxError::Unbound(symbols.into_iter().map(Into::into).collect()));
    }
    let argument = |(input, fixed): (&Declared<'m>, Option<Tensor>)| {
        let shape: Vec<u64> = input.dims.iter().map(|dim| dim.clone().unwrap_or_else(|name| sizes[&name])).collect();
        (input.name, fixed.map_or(Argument::Input(TensorType::new(input.dtype, shape)), Argument::Constant))
    };
    Ok(declared.iter().zip(fixed).map(argument).collect())
}
