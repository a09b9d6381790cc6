//! The tensors that a file holds: their types, and where their elements are.

use super::error::{OnnxError, Result};
use super::proto;
use prost::bytes::Bytes;
use std::path::{Component, PathBuf};
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, TensorType};

/// A tensor of the model.
#[derive(Clone, Debug)]
pub struct Weight {
    pub name: String,
    pub ty: TensorType,
    pub data: WeightData,
}

/// Row-major, little-endian elements.
#[derive(Clone, Debug)]
pub enum WeightData {
    /// All of them, usually as a part of the model's own bytes.
    Inline(Bytes),
    /// `location` is relative to the model's folder and has no `..`. The file has not been looked at.
    External { location: PathBuf, offset: u64 },
}

/// The type that `TensorProto.DataType` numbers `code`. `what` names its owner, should it be refused.
pub fn element_type(code: i64, what: impl FnOnce() -> String) -> Result<DType> {
    let found = match code {
        1 => return Ok(DType::F32),
        2 => return Ok(DType::U8),
        3 => return Ok(DType::I8),
        6 => return Ok(DType::I32),
        7 => return Ok(DType::I64),
        9 => return Ok(DType::Bool),
        10 => return Ok(DType::F16),
        11 => return Ok(DType::F64),
        16 => return Ok(DType::Bf16),
        4 => "uint16",
        5 => "int16",
        8 => "string",
        12 => "uint32",
        13 => "uint64",
        14 | 15 => "complex",
        17..=20 | 24 => "float8",
        21 => "uint4",
        22 => "int4",
        23 => "float4",
        _ => &format!("number {code}"),
    };
    Err(OnnxError::Type { what: what(), found: found.into() })
}

impl Weight {
    /// One that does not come from the file.
    pub(super) fn given(name: &str, tensor: Tensor) -> Self {
        Self { name: name.into(), ty: tensor.ty, data: WeightData::Inline(tensor.bytes.into()) }
    }

    pub(super) fn new(name: &str, tensor: &proto::TensorProto) -> Result<Self> {
        let refuse = |fault: String| OnnxError::Tensor { name: name.into(), fault };
        let dtype = element_type(tensor.element_type.into(), || format!("the tensor {name:?}"))?;
        // A negative size becomes one that is beyond the limits.
        let ty = TensorType::new(dtype, tensor.dims.iter().map(|&size| size as u64).collect::<Vec<_>>());
        if !ty.is_within_limits() {
            return Err(refuse(format!("cannot have the shape {:?}", tensor.dims)));
        }
        let (data, length) = if tensor.is_external {
            external_data(&tensor.external).map_err(refuse)?
        } else {
            let bytes = inline_bytes(tensor, dtype);
            let length = bytes.len() as u64;
            (WeightData::Inline(bytes), Some(length))
        };
        let expected_length = ty.bytes().0;
        if let Some(length) = length
            && length != expected_length
        {
            return Err(refuse(format!("is {ty}, which takes {expected_length} bytes, but has {length}")));
        }
        Ok(Self { name: name.into(), ty, data })
    }
}

/// The elements, from `raw_data` or else from the field for their type.
fn inline_bytes(tensor: &proto::TensorProto, dtype: DType) -> Bytes {
    match dtype {
        _ if !tensor.raw.is_empty() => tensor.raw.clone(),
        DType::F32 => tensor.floats.iter().flat_map(|x| x.to_le_bytes()).collect(),
        DType::F64 => tensor.doubles.iter().flat_map(|x| x.to_le_bytes()).collect(),
        DType::I64 => tensor.int64s.iter().flat_map(|x| x.to_le_bytes()).collect(),
        _ => tensor.int32s.iter().flat_map(|x| x.to_le_bytes().into_iter().take(dtype.size() as usize)).collect(),
    }
}

/// Where the elements are, and their length if it is given. The error says what is wrong with the tensor.
fn external_data(entries: &[proto::StringStringEntryProto]) -> std::result::Result<(WeightData, Option<u64>), String> {
    let location = PathBuf::from(find_entry(entries, "location").ok_or("is external, but names no file")?);
    if !location.components().all(|component| matches!(component, Component::Normal(_) | Component::CurDir)) {
        return Err(format!("is in {location:?}, which is outside the model's folder"));
    }
    let offset = find_number(entries, "offset")?.unwrap_or(0);
    let length = find_number(entries, "length")?;
    Ok((WeightData::External { location, offset }, length))
}

fn find_entry<'m>(entries: &'m [proto::StringStringEntryProto], key: &str) -> Option<&'m str> {
    entries.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str())
}

fn find_number(entries: &[proto::StringStringEntryProto], key: &str) -> std::result::Result<Option<u64>, String> {
    let Some(text) = find_entry(entries, key) else { return Ok(None) };
    text.parse().map(Some).map_err(|_| format!("has the {key} {text:?}"))
}
