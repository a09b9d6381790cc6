//! Writes tensors to a file in the format that its name asks for.

use super::{npy, safetensors};
use crate::error::{Error, Result};
use crate::file::{StagedFile, check_writable, write_atomically};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, TensorType};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OutputFormat {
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
    format: OutputFormat,
}

impl OutputFile {
    /// Checks what can be known before the tensors are computed, and writes nothing.
    pub fn new(path: &Path, tensors: usize) -> Result<Self> {
        let format = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("npz") => OutputFormat::Npz,
            Some("npy") => OutputFormat::Npy,
            _ => OutputFormat::Safetensors,
        };
        check_writable(path)?;
        let file = Self { path: path.into(), format };
        file.check_count(tensors)?;
        Ok(file)
    }

    fn check_count(&self, tensors: usize) -> Result<()> {
        if self.format == OutputFormat::Npy && tensors != 1 {
            let cause = format!("a .npy file holds one tensor and there are {tensors}; use .npz or .safetensors");
            return Err(Error::write(&self.path, cause));
        }
        Ok(())
    }

    /// Replaces the file, or else leaves it as it was.
    pub fn write(&self, tensors: &[(String, Tensor)]) -> Result<()> {
        self.check_count(tensors.len())?;
        write_atomically(&self.path, |file| match self.format {
            OutputFormat::Safetensors => write_safetensors(file, tensors),
            OutputFormat::Npz => write_npz(file, tensors),
            OutputFormat::Npy => {
                let (_, only) = &tensors[0];
                write_npy(file, only)
            }
        })
    }
}

fn write_safetensors(file: &mut dyn Write, tensors: &[(String, Tensor)]) -> io::Result<()> {
    // With the widest elements first, every tensor is aligned.
    let mut sorted: Vec<_> = tensors.iter().collect();
    sorted.sort_by_key(|(_, tensor)| Reverse(tensor.ty.dtype.size()));
    file.write_all(&safetensors::encode_header(sorted.iter().map(|(name, tensor)| (name, &tensor.ty)), None)?)?;
    for (_, tensor) in sorted {
        file.write_all(&tensor.bytes)?;
    }
    Ok(())
}

/// A file of tensors of these names and types, of which each is asked for only when it is to be written.
pub fn stage_safetensors(
    path: &Path,
    types: &BTreeMap<String, TensorType>,
    tg_metadata: Option<String>,
    mut fetch: impl FnMut(&String) -> Result<Tensor>,
) -> Result<StagedFile> {
    // With the widest elements first, every tensor is aligned.
    let mut sorted: Vec<_> = types.iter().collect();
    sorted.sort_by_key(|(_, ty)| Reverse(ty.dtype.size()));
    StagedFile::new(path, |file| {
        file.write_all(&safetensors::encode_header(sorted.iter().copied(), tg_metadata)?)?;
        for (name, _) in &sorted {
            file.write_all(&fetch(name).map_err(io::Error::other)?.bytes)?;
        }
        Ok(())
    })
}

fn write_npz(file: &mut dyn Write, tensors: &[(String, Tensor)]) -> io::Result<()> {
    let mut archive = ZipWriter::new_stream(file);
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, tensor) in tensors {
        archive.start_file(format!("{name}.npy"), options)?;
        write_npy(&mut archive, tensor)?;
    }
    archive.finish()?;
    Ok(())
}

fn write_npy(file: &mut dyn Write, tensor: &Tensor) -> io::Result<()> {
    const WIDENED_CHUNK_BYTES: usize = 1 << 16;
    if tensor.ty.dtype != DType::Bf16 {
        npy::write_header(file, tensor.ty.dtype.into(), &tensor.ty.shape)?;
        return file.write_all(&tensor.bytes);
    }
    npy::write_header(file, DType::F32.into(), &tensor.ty.shape)?;
    for chunk in tensor.bytes.chunks(WIDENED_CHUNK_BYTES) {
        // A bf16 is the high half of the f32 that has its value.
        let (elements, _) = chunk.as_chunks();
        let widened: Vec<u8> = elements.iter().flat_map(|&[low, high]| [0, 0, low, high]).collect();
        file.write_all(&widened)?;
    }
    Ok(())
}
