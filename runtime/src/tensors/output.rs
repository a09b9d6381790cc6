//! Writes tensors to a file in the format that its name asks for.

use super::element::Element;
use super::{npy, safetensors};
use crate::error::{Error, Result};
use crate::file::{Staged, check_writable, write_atomically};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, TensorType};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Safetensors,
    Npz,
    Npy,
}

/// A file to write tensors to: `.npz`, `.npy` for a single one, and safetensors under any other name.
///
/// NumPy has no bf16, so its formats get such a tensor as f32, which holds the same values.
#[derive(Clone, Debug)]
pub struct OutputFile {
    path: PathBuf,
    kind: Kind,
}

impl OutputFile {
    /// Checks what can be known before the tensors are computed, and writes nothing.
    pub fn new(path: &Path, tensors: usize) -> Result<Self> {
        let kind = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("npz") => Kind::Npz,
            Some("npy") => Kind::Npy,
            _ => Kind::Safetensors,
        };
        check_writable(path)?;
        let file = Self { path: path.into(), kind };
        file.check(tensors).map(|()| file)
    }

    fn check(&self, tensors: usize) -> Result<()> {
        if self.kind == Kind::Npy && tensors != 1 {
            let cause = format!("a .npy file holds one tensor and there are {tensors}; use .npz or .safetensors");
            return Err(Error::write(&self.path, cause));
        }
        Ok(())
    }

    /// Replaces the file, or else leaves it as it was.
    pub fn write(&self, tensors: &[(String, Tensor)]) -> Result<()> {
        self.check(tensors.len())?;
        write_atomically(&self.path, |file| match self.kind {
            Kind::Safetensors => {
                // With the widest elements first, every tensor is aligned.
                let mut sorted: Vec<_> = tensors.iter().collect();
                sorted.sort_by_key(|(_, tensor)| Reverse(tensor.ty.dtype.size()));
                file.write_all(&safetensors::header(sorted.iter().map(|(name, tensor)| (name, &tensor.ty)), None)?)?;
                sorted.iter().try_for_each(|(_, tensor)| file.write_all(&tensor.bytes))
            }
            Kind::Npz => {
                let mut archive = ZipWriter::new_stream(file);
                let options =
                    SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
                for (name, tensor) in tensors {
                    archive.start_file(format!("{name}.npy"), options)?;
                    write_npy(&mut archive, tensor)?;
                }
                Ok(archive.finish().map(drop)?)
            }
            Kind::Npy => write_npy(file, &tensors[0].1),
        })
    }
}

/// A file of tensors of these names and types, of which each is asked for only when its turn comes.
pub fn stage_safetensors(
    path: &Path,
    types: &BTreeMap<String, TensorType>,
    remark: Option<String>,
    mut fetch: impl FnMut(&String) -> Result<Tensor>,
) -> Result<Staged> {
    // With the widest elements first, every tensor is aligned.
    let mut sorted: Vec<_> = types.iter().collect();
    sorted.sort_by_key(|(_, ty)| Reverse(ty.dtype.size()));
    Staged::new(path, |file| {
        file.write_all(&safetensors::header(sorted.iter().copied(), remark)?)?;
        sorted.iter().try_for_each(|(name, _)| file.write_all(&fetch(name).map_err(io::Error::other)?.bytes))
    })
}

fn write_npy(file: &mut dyn Write, tensor: &Tensor) -> io::Result<()> {
    let widen = tensor.ty.dtype == DType::Bf16;
    file.write_all(&npy::header(Element::from(if widen { DType::F32 } else { tensor.ty.dtype }), &tensor.ty.shape))?;
    if !widen {
        return file.write_all(&tensor.bytes);
    }
    tensor.bytes.chunks(1 << 16).try_for_each(|chunk| {
        file.write_all(&chunk.as_chunks().0.iter().flat_map(|&[low, high]| [0, 0, low, high]).collect::<Vec<u8>>())
    })
}
