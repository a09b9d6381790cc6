//! The parts of PyTorch's `torch/_export/serde/schema.py` that the importer reads.

use super::error::{PytorchError, Result, invalid};
use serde::Deserialize;
use serde::de::IgnoredAny;
use std::collections::BTreeMap;
use tg_ir::types::{DType, TensorType};

/// The major version. A minor one only adds fields.
pub const VERSION: u32 = 8;
/// The number of `torch.strided`.
const STRIDED: u32 = 7;

#[derive(Deserialize)]
pub struct Program {
    pub graph_module: GraphModule,
}

impl Program {
    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            schema_version: Version,
        }
        #[derive(Deserialize)]
        struct Version {
            major: u32,
        }

        let malformed = |error: serde_json::Error| PytorchError::Malformed(error.to_string());
        match serde_json::from_slice::<Header>(json).map_err(malformed)?.schema_version.major {
            VERSION => serde_json::from_slice(json).map_err(malformed),
            other => Err(PytorchError::Version(other)),
        }
    }
}

#[derive(Deserialize)]
pub struct GraphModule {
    pub graph: Graph,
    pub signature: Signature,
    #[serde(default)]
    pub module_call_graph: Vec<ModuleCall>,
}

#[derive(Deserialize)]
pub struct ModuleCall {
    pub signature: Option<ModuleCallSignature>,
}

#[derive(Deserialize)]
pub struct ModuleCallSignature {
    /// The structure of the result, as JSON.
    pub out_spec: String,
}

#[derive(Deserialize)]
pub struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: BTreeMap<String, TensorMeta>,
    #[serde(default)]
    pub sym_int_values: BTreeMap<String, Size>,
}

impl Graph {
    pub fn meta(&self, name: &str) -> Result<&TensorMeta> {
        self.tensor_values.get(name).ok_or_else(|| PytorchError::Malformed(format!("{name:?} has no type")))
    }
}

#[derive(Deserialize)]
pub struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    #[serde(default)]
    pub metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub stack_trace: String,
    pub nn_module_stack: String,
}

#[derive(Deserialize)]
pub struct NamedArgument {
    pub name: String,
    pub arg: Argument,
}

#[derive(Deserialize)]
pub struct Named {
    pub name: String,
}

#[derive(Deserialize)]
pub struct Subgraph {
    pub graph: Graph,
}

/// One that is not finite is written as text.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Float {
    Number(f64),
    Text(String),
}

impl Float {
    pub fn value(&self) -> Result<f64> {
        match self {
            Self::Number(number) => Ok(*number),
            Self::Text(text) => text.parse().map_err(|_| PytorchError::Malformed(format!("{text:?} is no number"))),
        }
    }
}

#[derive(Deserialize)]
pub enum Argument {
    #[serde(rename = "as_none")]
    None(IgnoredAny),
    #[serde(rename = "as_tensor")]
    Tensor(Named),
    #[serde(rename = "as_tensors")]
    Tensors(Vec<Named>),
    #[serde(rename = "as_int")]
    Int(i64),
    #[serde(rename = "as_ints")]
    Ints(Vec<i64>),
    #[serde(rename = "as_float")]
    Float(Float),
    #[serde(rename = "as_floats")]
    Floats(Vec<Float>),
    #[serde(rename = "as_bool")]
    Bool(bool),
    #[serde(rename = "as_bools")]
    Bools(Vec<bool>),
    #[serde(rename = "as_string")]
    Text(String),
    #[serde(rename = "as_graph")]
    Graph(Box<Subgraph>),
    /// A number that a node computes.
    #[serde(rename = "as_name")]
    Symbol(String),
    #[serde(rename = "as_sym_int", alias = "as_sym_float", alias = "as_sym_bool", alias = "as_optional_tensor")]
    Wrapped(Box<Argument>),
    #[serde(rename = "as_optional_tensors", alias = "as_sym_ints", alias = "as_sym_floats", alias = "as_sym_bools")]
    List(Vec<Argument>),
    /// Such as a device or a complex number.
    #[serde(untagged)]
    Other(IgnoredAny),
}

impl Argument {
    /// The names of the values in it, with none for each item that is not a value.
    pub fn names(&self) -> Vec<Option<&str>> {
        match self {
            Self::Tensor(Named { name }) | Self::Symbol(name) => vec![Some(name)],
            Self::Tensors(tensors) => tensors.iter().map(|tensor| Some(tensor.name.as_str())).collect(),
            Self::Wrapped(inner) => inner.names(),
            Self::List(items) => items.iter().flat_map(Self::names).collect(),
            _ => vec![None],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub enum Size {
    #[serde(rename = "as_int")]
    Fixed(i64),
    /// Its `hint` is what it was for the example inputs.
    #[serde(rename = "as_expr")]
    Symbolic { expr_str: String, hint: Option<Box<Size>> },
}

impl Size {
    /// None if it depends on data. PyTorch names such symbols `u0`, `u1` and so on.
    pub fn value(&self) -> Option<i64> {
        match self {
            Self::Fixed(size) => Some(*size),
            Self::Symbolic { expr_str, .. } if expr_str.contains("Symbol('u") => None,
            Self::Symbolic { hint, .. } => hint.as_ref()?.value(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct TensorMeta {
    dtype: u32,
    sizes: Vec<Size>,
    strides: Vec<Size>,
    storage_offset: Size,
    layout: u32,
    pub device: Device,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Device {
    #[serde(rename = "type")]
    pub kind: String,
}

/// Where a tensor's elements are in PyTorch's storage.
#[derive(Clone, Debug, Default)]
pub struct Strides {
    pub steps: Vec<u64>,
    pub offset: u64,
}

fn counts(sizes: &[Size]) -> Result<Vec<u64>> {
    let count = |size: &Size| match size.value() {
        Some(size) => u64::try_from(size).map_err(|_| PytorchError::Malformed(format!("a size is {size}"))),
        None => invalid("a shape that depends on data"),
    };
    sizes.iter().map(count).collect()
}

impl TensorMeta {
    pub fn ty(&self) -> Result<TensorType> {
        let dtype = match self.dtype {
            1 => DType::U8,
            2 => DType::I8,
            4 => DType::I32,
            5 => DType::I64,
            6 => DType::F16,
            7 => DType::F32,
            8 => DType::F64,
            12 => DType::Bool,
            13 => DType::Bf16,
            3 => return invalid("the element type int16"),
            9..=11 => return invalid("complex numbers"),
            28 | 34 | 35 => return invalid("unsigned integers of more than 8 bits"),
            29..=33 => return invalid("floats of 8 bits"),
            other => return invalid(format!("the element type of number {other}")),
        };
        if self.layout != STRIDED {
            return invalid("a sparse tensor");
        }
        let ty = TensorType::new(dtype, counts(&self.sizes)?);
        crate::lower::check_size(&ty)?;
        Ok(ty)
    }

    pub fn strides(&self) -> Result<Strides> {
        if self.strides.len() != self.sizes.len() {
            return Err(PytorchError::Malformed("a tensor has not one stride for each size".into()));
        }
        Ok(Strides { steps: counts(&self.strides)?, offset: counts(std::slice::from_ref(&self.storage_offset))?[0] })
    }
}

#[derive(Deserialize)]
pub struct Signature {
    pub input_specs: Vec<InputSpec>,
    pub output_specs: Vec<OutputSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputSpec {
    UserInput {},
    ConstantInput {},
    #[serde(rename = "parameter", alias = "buffer", alias = "tensor_constant")]
    Stored {
        #[serde(rename = "parameter_name", alias = "buffer_name", alias = "tensor_constant_name")]
        name: String,
    },
    #[serde(untagged)]
    Other(IgnoredAny),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputSpec {
    #[serde(alias = "loss_output")]
    UserOutput {},
    #[serde(rename = "buffer_mutation", alias = "parameter_mutation")]
    StoredMutation {
        #[serde(rename = "buffer_name", alias = "parameter_name")]
        name: String,
    },
    UserInputMutation {
        user_input_name: String,
    },
    #[serde(untagged)]
    Other(IgnoredAny),
}
