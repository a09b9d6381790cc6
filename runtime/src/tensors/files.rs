//! Tensors in files. Opening reads only headers; a file's kind is told from its contents, not from its name.

use super::npz::{self, NpzArray, NpzEntry};
use super::source::TensorSource;
use super::view::{TensorView, ViewData};
use super::{StoredFormat, folder, npy, numbered, safetensors};
use crate::error::{Error, Result, Role};
use crate::file::FileContents;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use tg_ir::encoding;
use tg_ir::plan::Port;
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, TensorType};

/// How much of a file is looked at to tell whether it is JSON.
const SNIFFED_BYTES: usize = 4096;
/// What `numpy.savez` calls the first array that is given without a name.
const UNNAMED_NPZ_ARRAY: &str = "arr_0";

/// The tensors in some safetensors, `.npy` and `.npz` files.
#[derive(Default)]
pub struct TensorFiles {
    files: Vec<OpenFile>,
    /// The index files that listed shards.
    indices: Vec<PathBuf>,
    tensors: BTreeMap<String, FileTensor>,
    /// What tg wrote into the header of a safetensors file among them.
    pub(crate) tg_metadata: Option<String>,
}

struct OpenFile {
    path: PathBuf,
    contents: Arc<FileContents>,
}

struct FileTensor {
    /// Its file's number.
    file: usize,
    /// The error says why the tensor cannot be used.
    format: Result<StoredFormat, String>,
    location: TensorLocation,
}

/// Where a tensor's elements are in its file.
enum TensorLocation {
    Safetensors { start: usize },
    Npy { start: usize },
    Npz(NpzEntry),
}

impl TensorFiles {
    /// Opens files, folders of them, and the `.index.json` files of sharded checkpoints.
    ///
    /// A `.npy` file holds the tensor that is named like the file. Of a folder, its `model.safetensors` is used if
    /// it has one, else its index, else all its safetensors files, else all its NumPy files.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let mut files = Self::default();
        for path in paths {
            let path = path.as_ref();
            let chosen = if path.is_dir() { folder::choose_files(path)? } else { vec![path.into()] };
            for path in chosen {
                files.add_file(&path, None)?;
            }
        }
        Ok(files)
    }

    /// The tensor of this name with the shape that it is stored in. Integers of a type that tg lacks become i64.
    pub fn as_stored(&self, role: Role, name: &str) -> Result<Tensor> {
        self.tensor(role, &Port::unplaced(name, self.stored_type(name)))
    }

    /// The files that opening `path` would read. A pipe is left unread.
    pub(crate) fn files_read_for(path: &Path) -> Vec<PathBuf> {
        if !path.is_file() && !path.is_dir() {
            return vec![path.into()];
        }
        let Ok(opened) = Self::open([path]) else { return vec![path.into()] };
        let config = Some(path.join(folder::CONFIG)).filter(|config| config.is_file());
        opened.files.into_iter().map(|file| file.path).chain(opened.indices).chain(config).collect()
    }

    /// A tensor that is missing or unusable gets some type, so that reading it reports the real fault.
    #[doc(hidden)]
    pub fn stored_type(&self, name: &str) -> TensorType {
        let format = self.tensors.get(name).and_then(|tensor| tensor.format.as_ref().ok());
        let dtype = format.and_then(|format| format.element.dtype()).unwrap_or(DType::I64);
        TensorType::new(dtype, format.map_or(&[][..], |format| &format.shape))
    }

    /// If there is one array in all and it has no name of its own, gives it this one.
    pub fn name_lone_array(&mut self, name: &str) {
        if self.tensors.len() != 1 {
            return;
        }
        let Some(only) = self.tensors.first_entry() else { return };
        let is_unnamed = match only.get().location {
            TensorLocation::Safetensors { .. } => false,
            TensorLocation::Npy { .. } => true,
            TensorLocation::Npz(_) => only.key() == UNNAMED_NPZ_ARRAY,
        };
        if is_unnamed {
            let tensor = only.remove();
            self.tensors.insert(name.into(), tensor);
        }
    }

    /// Adds a file's tensors. If it is a shard of a checkpoint, they are only those that are `indexed` as being in it.
    fn add_file(&mut self, path: &Path, indexed: Option<&BTreeSet<String>>) -> Result<()> {
        let contents = Arc::new(FileContents::open(path)?);
        if indexed.is_none() && is_json(path, &contents) {
            return self.add_shards(path, &encoding::decode(&contents).text);
        }
        let mut found = self.list_tensors(path, &contents).map_err(|cause| Error::read(path, cause))?;
        if let Some(indexed) = indexed {
            found.retain(|(name, _)| indexed.contains(name));
            if let Some(name) = indexed.iter().find(|name| found.iter().all(|(present, _)| present != *name)) {
                let cause = format!("it lacks `{name}`, which the checkpoint's index says it holds");
                return Err(Error::read(path, cause));
            }
        }
        self.files.push(OpenFile { path: path.into(), contents });
        for (name, tensor) in found {
            if let Some(other) = self.tensors.insert(name.clone(), tensor) {
                let other = self.files[other.file].path.display();
                return Err(Error::read(path, format!("it holds `{name}`, and so does {other}")));
            }
        }
        Ok(())
    }

    fn add_shards(&mut self, index_path: &Path, json: &str) -> Result<()> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, PathBuf>,
        }

        self.indices.push(index_path.into());
        let index: Index = serde_json::from_str(json).map_err(|error| {
            Error::read(index_path, format!("it is not the index of a sharded checkpoint: {error}"))
        })?;
        let mut names_by_shard: BTreeMap<PathBuf, BTreeSet<String>> = BTreeMap::new();
        for (name, shard) in index.weight_map {
            names_by_shard.entry(shard).or_default().insert(name);
        }
        for (shard, names) in names_by_shard {
            if !shard.components().all(|component| matches!(component, Component::Normal(_) | Component::CurDir)) {
                return Err(Error::read(index_path, format!("its shard {} is outside its folder", shard.display())));
            }
            let path = index_path.with_file_name(&shard);
            if !path.exists() {
                return Err(Error::read(index_path, format!("its shard {} is missing", shard.display())));
            }
            self.add_file(&path, Some(&names))?;
        }
        Ok(())
    }

    /// The tensors of the file that is to be added next, by name. It also takes note of the file's metadata.
    fn list_tensors(&mut self, path: &Path, contents: &Arc<FileContents>) -> Result<Vec<(String, FileTensor)>, String> {
        let file = self.files.len();
        let mut found = Vec::new();
        if contents.starts_with(npy::MAGIC) {
            let header = npy::read_header(&contents[..], contents.len() as u64)?;
            let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            let location = TensorLocation::Npy { start: header.bytes };
            found.push((name, FileTensor { file, format: header.format, location }));
        } else if safetensors::is_likely(contents) {
            let header = safetensors::read_header(contents)?;
            self.tg_metadata = header.tg_metadata;
            for safetensors::ListedTensor { name, format, start } in header.tensors {
                found.push((name, FileTensor { file, format, location: TensorLocation::Safetensors { start } }));
            }
        } else if contents.starts_with(npz::MAGIC) {
            for npz::ListedArray { name, format, entry } in npz::list(contents)? {
                found.push((name, FileTensor { file, format, location: TensorLocation::Npz(entry) }));
            }
        } else {
            return Err(describe_unknown_file(contents).into());
        }
        Ok(found)
    }
}

fn is_json(path: &Path, contents: &[u8]) -> bool {
    // Only the start is decoded, since the file may be gigabytes of weights.
    let start = encoding::decode(&contents[..contents.len().min(SNIFFED_BYTES)]).text;
    let looks_like_json =
        start.trim_start().starts_with('{') || path.extension().is_some_and(|extension| extension == "json");
    // A safetensors file starts with a length, whose first byte may be that of a brace.
    looks_like_json && !safetensors::is_likely(contents)
}

fn describe_unknown_file(contents: &[u8]) -> &'static str {
    match contents {
        [] => "it is empty",
        [0x1f, 0x8b, ..] => "it is compressed with gzip; decompress it first",
        [0x80, 2..=5, ..] => npz::PICKLE_REFUSAL,
        _ if contents.len() <= safetensors::LENGTH_BYTES => {
            "it is truncated, or it is not a safetensors, .npy or .npz file"
        }
        _ => "it is not a safetensors, .npy or .npz file",
    }
}

impl TensorSource for TensorFiles {
    fn names(&self) -> Vec<&str> {
        self.tensors.keys().map(String::as_str).collect()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        let Some(tensor) = self.tensors.get(&port.name) else { return numbered::find_stack(self, port) };
        let OpenFile { path, contents } = &self.files[tensor.file];
        let format =
            tensor.format.clone().map_err(|cause| Error::read(path, format!("tensor `{}`: {cause}", port.name)))?;
        let data = match tensor.location {
            TensorLocation::Safetensors { start } | TensorLocation::Npy { start } => ViewData::File { contents, start },
            TensorLocation::Npz(ref entry) => {
                ViewData::Npz(NpzArray { path, contents, entry, bytes: format.bytes().unwrap_or(u64::MAX) })
            }
        };
        Ok(Some(TensorView { format, data }))
    }
}
