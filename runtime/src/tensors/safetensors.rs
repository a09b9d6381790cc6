//! The header of a safetensors file: its length, then JSON that gives each tensor's type, shape and range of bytes.

use super::StoredFormat;
use super::element::{ElementKind, StoredElementType};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use std::io;
use tg_ir::types::TensorType;

const TYPES: [(Dtype, ElementKind); 13] = [
    (Dtype::F64, ElementKind::Float),
    (Dtype::F32, ElementKind::Float),
    (Dtype::F16, ElementKind::Float),
    (Dtype::BF16, ElementKind::BrainFloat),
    (Dtype::I64, ElementKind::Signed),
    (Dtype::I32, ElementKind::Signed),
    (Dtype::I16, ElementKind::Signed),
    (Dtype::I8, ElementKind::Signed),
    (Dtype::U64, ElementKind::Unsigned),
    (Dtype::U32, ElementKind::Unsigned),
    (Dtype::U16, ElementKind::Unsigned),
    (Dtype::U8, ElementKind::Unsigned),
    (Dtype::BOOL, ElementKind::Bool),
];

fn elements() -> impl Iterator<Item = (Dtype, StoredElementType)> {
    TYPES
        .into_iter()
        .map(|(dtype, kind)| (dtype, StoredElementType { kind, size: dtype.bitsize() / 8, big_endian: false }))
}

/// The header's length is a little-endian u64.
pub const LENGTH_BYTES: usize = size_of::<u64>();
/// The header is padded to this, so that the elements are aligned.
const HEADER_ALIGNMENT: usize = 8;
/// The key of the header's `__metadata__` under which tg keeps a text of its own.
const TG_METADATA_KEY: &str = "tg";

/// The format has no magic number, but its header opens with a brace, and the high bytes of its length are zero.
pub fn is_likely(file: &[u8]) -> bool {
    matches!(file, [_, _, _, _, _, 0, 0, 0, b'{', ..])
}

pub struct ListedTensor {
    pub name: String,
    /// The error says why the tensor cannot be used.
    pub format: Result<StoredFormat, String>,
    /// The offset of its elements in the file, which need not be aligned.
    pub start: usize,
}

pub struct SafetensorsHeader {
    pub tensors: Vec<ListedTensor>,
    pub tg_metadata: Option<String>,
}

/// Reads the header, and checks that the file has exactly the bytes that it lists.
pub fn read_header(file: &[u8]) -> Result<SafetensorsHeader, String> {
    let truncated = |needed: u64| format!("it is truncated: it has {} bytes and needs at least {needed}", file.len());
    let (length, rest) = file.split_first_chunk().ok_or_else(|| truncated(LENGTH_BYTES as u64))?;
    let length = u64::from_le_bytes(*length);
    let json = rest.get(..length as usize).ok_or_else(|| truncated(length.saturating_add(LENGTH_BYTES as u64)))?;
    // Deserialising checks that the ranges follow one another and have the sizes of their shapes.
    let metadata: Metadata =
        serde_json::from_slice(json).map_err(|error| format!("its header is malformed: {error}"))?;

    let data_start = LENGTH_BYTES + json.len();
    let present = file.len() - data_start;
    let listed = metadata.data_len();
    if present < listed {
        return Err(truncated(data_start.saturating_add(listed) as u64));
    }
    if present > listed {
        return Err(format!("it has {} bytes more than its header lists, so it is damaged", present - listed));
    }

    let mut tensors = Vec::new();
    for (name, info) in metadata.tensors() {
        let (offset, _) = info.data_offsets;
        tensors.push(ListedTensor { name, format: stored_format(info), start: data_start + offset });
    }
    let tg_metadata = metadata.metadata().as_ref().and_then(|texts| texts.get(TG_METADATA_KEY).cloned());
    Ok(SafetensorsHeader { tensors, tg_metadata })
}

fn stored_format(info: &TensorInfo) -> Result<StoredFormat, String> {
    let Some((_, element)) = elements().find(|(dtype, _)| *dtype == info.dtype) else {
        return Err(format!("its elements have the type {}, which tg cannot read", info.dtype));
    };
    Ok(StoredFormat { element, shape: info.shape.iter().map(|&size| size as u64).collect(), column_major: false })
}

/// What goes before the bytes of these tensors, in this order.
pub fn encode_header<'a>(
    tensors: impl Iterator<Item = (&'a String, &'a TensorType)>,
    tg_metadata: Option<String>,
) -> io::Result<Vec<u8>> {
    let mut infos = Vec::new();
    let mut start = 0;
    for (name, ty) in tensors {
        let (dtype, _) = elements().find(|(_, element)| *element == ty.dtype.into()).expect("the table has every type");
        let shape = ty.shape.iter().map(|&size| size as usize).collect();
        let end = start + ty.bytes().0 as usize;
        infos.push((name.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
        start = end;
    }
    let texts = tg_metadata.map(|text| [(TG_METADATA_KEY.into(), text)].into());
    let mut json = serde_json::to_vec(&Metadata::new(texts, infos).map_err(io::Error::other)?)?;
    json.resize(json.len().next_multiple_of(HEADER_ALIGNMENT), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
