//! NumPy's `.npz` format: a zip archive of `.npy` files.

use super::{StoredFormat, npy};
use crate::error::{Error, Result};
use crate::file::FileContents;
use crate::host_memory::zeroed_bytes;
use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::Arc;
use zip::ZipArchive;
use zip::result::ZipError;

pub const MAGIC: &[u8] = b"PK";

/// `torch.save` writes a pickle, by itself or in a zip archive.
pub const PICKLE_REFUSAL: &str = "it is a Python pickle, such as torch.save writes; save the tensors as safetensors";

#[derive(Clone)]
struct SharedContents(Arc<FileContents>);

impl AsRef<[u8]> for SharedContents {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A `.npy` file inside an archive.
pub struct NpzEntry {
    archive: ZipArchive<Cursor<SharedContents>>,
    index: usize,
    header_bytes: usize,
}

pub struct ListedArray {
    pub name: String,
    /// The error says why the array cannot be used.
    pub format: Result<StoredFormat, String>,
    pub entry: NpzEntry,
}

/// Reads only the header of each array.
pub fn list(contents: &Arc<FileContents>) -> Result<Vec<ListedArray>, String> {
    fn damaged(error: ZipError) -> String {
        format!("it is a truncated or damaged .npz file: {error}")
    }

    let archive = ZipArchive::new(Cursor::new(SharedContents(Arc::clone(contents)))).map_err(damaged)?;
    let mut reader = archive.clone();
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let file = reader.by_index(index).map_err(damaged)?;
        let path = String::from_utf8_lossy(file.name_raw()).into_owned();
        if path.ends_with(".pkl") {
            return Err(PICKLE_REFUSAL.into());
        }
        // macOS adds a folder of metadata to the archives that it makes, with the names of the real files.
        let Some(name) = path.strip_suffix(".npy").filter(|_| !path.starts_with("__MACOSX/")) else { continue };
        let file_bytes = file.size();
        let header = npy::read_header(file, file_bytes).map_err(|cause| format!("{path}: {cause}"))?;
        let entry = NpzEntry { archive: archive.clone(), index, header_bytes: header.bytes };
        arrays.push(ListedArray { name: name.into(), format: header.format, entry });
    }
    Ok(arrays)
}

/// An array that is about to be read. It may be compressed, so it is read whole.
pub struct NpzArray<'a> {
    /// That of the archive.
    pub path: &'a Path,
    pub contents: &'a FileContents,
    pub entry: &'a NpzEntry,
    /// Those of its elements.
    pub bytes: u64,
}

impl NpzArray<'_> {
    pub fn extract(&self) -> Result<Vec<u8>> {
        let mut elements = zeroed_bytes(self.bytes, || format!("an array in {}", self.path.display()))?;
        self.read_into(&mut elements).map_err(|error| Error::read(self.path, format!("it is damaged: {error}")))?;
        self.contents.release(0..self.contents.len());
        Ok(elements)
    }

    fn read_into(&self, elements: &mut [u8]) -> io::Result<()> {
        let mut archive = self.entry.archive.clone();
        let mut file = archive.by_index(self.entry.index)?;
        io::copy(&mut file.by_ref().take(self.entry.header_bytes as u64), &mut io::sink())?;
        file.read_exact(elements)?;
        // The checksum is compared at the end.
        io::copy(&mut file, &mut io::sink())?;
        Ok(())
    }
}
