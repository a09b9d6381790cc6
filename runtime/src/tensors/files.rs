//! Tensors in files. Opening reads only headers; a file's kind is told from its contents, not from its name.

use super::folder::choose;
use super::{Data, Format, TensorSource, TensorView, npy, safetensors, zeroed};
use crate::error::{Error, Result, Role};
use crate::file::Contents;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Cursor, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use tg_ir::encoding;
use tg_ir::plan::Port;
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, TensorType};
use zip::ZipArchive;

/// How much of a file is looked at to tell whether it is JSON.
const SNIFFED_BYTES: usize = 4096;

/// The tensors in some safetensors, `.npy` and `.npz` files.
#[derive(Default)]
pub struct TensorFiles {
    files: Vec<File>,
    /// Those that listed shards.
    indices: Vec<PathBuf>,
    tensors: BTreeMap<String, Stored>,
    /// What tg wrote into the header of a safetensors file among them.
    pub(crate) remark: Option<String>,
}

struct File {
    path: PathBuf,
    contents: Arc<Contents>,
}

struct Stored {
    file: usize,
    /// The error says why the tensor cannot be used.
    format: Result<Format, String>,
    location: Location,
}

enum Location {
    /// The offset of the elements in a safetensors file.
    Listed(usize),
    /// Their offset in a `.npy` file.
    Alone(usize),
    Archive {
        archive: Archive,
        index: usize,
        header: usize,
    },
}

#[derive(Clone)]
struct SharedContents(Arc<Contents>);

impl AsRef<[u8]> for SharedContents {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

type Archive = ZipArchive<Cursor<SharedContents>>;

/// A `.npy` file inside a `.npz` file.
pub struct Member<'a> {
    file: &'a File,
    archive: &'a Archive,
    index: usize,
    header: usize,
    bytes: u64,
}

impl Member<'_> {
    pub fn extract(&self) -> Result<Vec<u8>> {
        let mut bytes = zeroed(self.bytes, || format!("an array in {}", self.file.path.display()))?;
        let mut read = || -> io::Result<()> {
            let mut archive = self.archive.clone();
            let mut member = archive.by_index(self.index)?;
            io::copy(&mut member.by_ref().take(self.header as u64), &mut io::sink())?;
            member.read_exact(&mut bytes)?;
            // The checksum is compared at the end.
            io::copy(&mut member, &mut io::sink()).map(drop)
        };
        read().map_err(|error| Error::read(&self.file.path, format!("it is damaged: {error}")))?;
        self.file.contents.release(0..self.file.contents.len());
        Ok(bytes)
    }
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
            let chosen = if path.is_dir() { choose(path)? } else { vec![path.into()] };
            chosen.iter().try_for_each(|path| files.add(path, None))?;
        }
        Ok(files)
    }

    /// The tensor of this name with the shape that it is stored in. Integers of a type that tg lacks become i64.
    pub fn as_stored(&self, role: Role, name: &str) -> Result<Tensor> {
        self.tensor(role, &Port::unplaced(name, self.ty(name)))
    }

    /// The files that opening `path` would read. A pipe is left unread.
    pub(crate) fn behind(path: &Path) -> Vec<PathBuf> {
        let Some(opened) = (path.is_file() || path.is_dir()).then(|| Self::open([path]).ok()).flatten() else {
            return vec![path.into()];
        };
        let config = Some(path.join(super::folder::CONFIG)).filter(|config| config.is_file());
        opened.files.into_iter().map(|file| file.path).chain(opened.indices).chain(config).collect()
    }

    pub(crate) fn ty(&self, name: &str) -> TensorType {
        let format = self.tensors.get(name).and_then(|stored| stored.format.as_ref().ok());
        let dtype = format.and_then(|format| format.element.dtype()).unwrap_or(DType::I64);
        TensorType::new(dtype, format.map_or(&[][..], |format| &format.shape))
    }

    /// If there is one array in all and it has no name of its own, gives it this one.
    pub fn name_lone_array(&mut self, name: &str) {
        let is_unnamed = |(name, stored): (&String, &Stored)| match stored.location {
            Location::Listed(_) => false,
            Location::Alone(_) => true,
            Location::Archive { .. } => name == "arr_0",
        };
        if self.tensors.len() == 1 && self.tensors.iter().all(is_unnamed) {
            self.tensors = self.tensors.pop_first().map(|(_, stored)| (name.into(), stored)).into_iter().collect();
        }
    }

    /// Adds a file's tensors: only the `listed` ones, if it is a shard of a checkpoint.
    fn add(&mut self, path: &Path, listed: Option<&BTreeSet<String>>) -> Result<()> {
        let contents = Arc::new(Contents::open(path)?);
        // Only the start is decoded to tell JSON by, since the file may be gigabytes of weights.
        let start = encoding::decode(&contents[..contents.len().min(SNIFFED_BYTES)]).text;
        let is_json =
            start.trim_start().starts_with('{') || path.extension().is_some_and(|extension| extension == "json");
        if listed.is_none() && is_json && !safetensors::is_likely(&contents) {
            return self.add_shards(path, &encoding::decode(&contents).text);
        }
        let mut found = list(path, &contents, &mut self.remark).map_err(|cause| Error::read(path, cause))?;
        if let Some(listed) = listed {
            found.retain(|(name, ..)| listed.contains(name));
            if let Some(name) = listed.iter().find(|name| found.iter().all(|each| each.0 != **name)) {
                return Err(Error::read(
                    path,
                    format!("it lacks `{name}`, which the checkpoint's index says it holds"),
                ));
            }
        }
        let file = self.files.len();
        self.files.push(File { path: path.into(), contents });
        for (name, format, location) in found {
            if let Some(other) = self.tensors.insert(name.clone(), Stored { file, format, location }) {
                let other = self.files[other.file].path.display();
                return Err(Error::read(path, format!("it holds `{name}`, and so does {other}")));
            }
        }
        Ok(())
    }

    fn add_shards(&mut self, index: &Path, json: &str) -> Result<()> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, PathBuf>,
        }
        let malformed = |error| Error::read(index, format!("it is not the index of a sharded checkpoint: {error}"));
        self.indices.push(index.into());
        let mut shards: BTreeMap<PathBuf, BTreeSet<String>> = BTreeMap::new();
        for (name, shard) in serde_json::from_str::<Index>(json).map_err(malformed)?.weight_map {
            shards.entry(shard).or_default().insert(name);
        }
        for (shard, names) in shards {
            let path = index.with_file_name(&shard);
            if !shard.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
                return Err(Error::read(index, format!("its shard {} is outside its folder", shard.display())));
            }
            if !path.exists() {
                return Err(Error::read(index, format!("its shard {} is missing", shard.display())));
            }
            self.add(&path, Some(&names))?;
        }
        Ok(())
    }
}

type Found = (String, Result<Format, String>, Location);

fn list(path: &Path, contents: &Arc<Contents>, remark: &mut Option<String>) -> Result<Vec<Found>, String> {
    if contents.starts_with(npy::MAGIC) {
        let header = npy::read_header(&contents[..], contents.len() as u64)?;
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(vec![(name, header.format, Location::Alone(header.bytes))])
    } else if safetensors::is_likely(contents) {
        let listed;
        (listed, *remark) = safetensors::list(contents)?;
        Ok(listed.into_iter().map(|each| (each.name, each.format, Location::Listed(each.start))).collect())
    } else if contents.starts_with(b"PK") {
        list_archive(contents)
    } else {
        Err(match &contents[..] {
            [] => "it is empty",
            [0x1f, 0x8b, ..] => "it is compressed with gzip; decompress it first",
            [0x80, 2..=5, ..] => PICKLE,
            short if short.len() <= 8 => "it is truncated, or it is not a safetensors, .npy or .npz file",
            _ => "it is not a safetensors, .npy or .npz file",
        }
        .into())
    }
}

const PICKLE: &str = "it is a Python pickle, such as torch.save writes; save the tensors as safetensors";

fn list_archive(contents: &Arc<Contents>) -> Result<Vec<Found>, String> {
    let damaged = |error| format!("it is a truncated or damaged .npz file: {error}");
    let archive = ZipArchive::new(Cursor::new(SharedContents(Arc::clone(contents)))).map_err(damaged)?;
    let (mut reader, mut found) = (archive.clone(), Vec::new());
    for index in 0..archive.len() {
        let member = reader.by_index(index).map_err(damaged)?;
        let (path, size) = (String::from_utf8_lossy(member.name_raw()).into_owned(), member.size());
        if path.ends_with(".pkl") {
            return Err(PICKLE.into());
        }
        if let Some(name) = path.strip_suffix(".npy").filter(|_| !path.starts_with("__MACOSX/")) {
            let header = npy::read_header(member, size).map_err(|cause| format!("{path}: {cause}"))?;
            let location = Location::Archive { archive: archive.clone(), index, header: header.bytes };
            found.push((name.into(), header.format, location));
        }
    }
    Ok(found)
}

impl TensorSource for TensorFiles {
    fn names(&self) -> Vec<&str> {
        self.tensors.keys().map(String::as_str).collect()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        let Some(stored) = self.tensors.get(&port.name) else { return Ok(None) };
        let file = &self.files[stored.file];
        let unusable = |cause| Error::read(&file.path, format!("tensor `{}`: {cause}", port.name));
        let format = stored.format.clone().map_err(unusable)?;
        let data = match stored.location {
            Location::Listed(start) | Location::Alone(start) => Data::File(&file.contents, start),
            Location::Archive { ref archive, index, header } => {
                Data::Archived(Member { file, archive, index, header, bytes: format.bytes().unwrap_or(u64::MAX) })
            }
        };
        Ok(Some(TensorView { format, data }))
    }
}
