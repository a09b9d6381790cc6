//! The `.pt2` archive that `torch.export.save` writes: a zip file with a program's JSON and the bytes of its tensors. Nothing
//! in it is unpickled.

use crate::Error;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{Cursor, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
pub use tg_frontend::pytorch::ImportOptions;
use tg_frontend::pytorch::PytorchError;
use tg_frontend::pytorch::schema::TensorMeta;
use tg_ir::types::TensorType;
use tg_runtime::{FileContents, Port, TensorSource, TensorView};
use zip::{CompressionMethod, ZipArchive};

const PROGRAM: &str = "models/model.json";
/// Each folder of tensors, and the file in it that lists them.
const TENSOR_FOLDERS: [(&str, &str); 2] =
    [("data/weights/", "model_weights_config.json"), ("data/constants/", "model_constants_config.json")];
/// The most that is unpacked of a file of JSON.
const MAX_JSON_BYTES: u64 = 1 << 30;

pub fn is_archive(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("pt2"))
}

pub struct Archive {
    pub program: Vec<u8>,
    pub ties: BTreeMap<String, String>,
    /// None if the module was on the meta device.
    pub weights: Option<ArchiveWeights>,
}

#[derive(Deserialize)]
struct TensorList {
    config: indexmap::IndexMap<String, ListedTensor>,
}

#[derive(Deserialize, PartialEq)]
struct ListedTensor {
    path_name: String,
    use_pickle: bool,
    tensor_meta: Option<TensorMeta>,
}

struct StoredTensor {
    /// The file of its storage, in the archive.
    member: String,
    listed: ListedTensor,
    /// Where that file is in the archive, unless it is compressed.
    range: Option<Range<usize>>,
    /// Its elements, if they had to be unpacked or put in order.
    gathered: OnceLock<Vec<u8>>,
}

pub struct ArchiveWeights {
    path: PathBuf,
    contents: FileContents,
    tensors: BTreeMap<String, StoredTensor>,
}

type Zip<'a> = ZipArchive<Cursor<&'a [u8]>>;

fn open_zip(contents: &FileContents) -> Result<Zip<'_>, String> {
    ZipArchive::new(Cursor::new(&contents[..])).map_err(|error| error.to_string())
}

fn unpack(zip: &mut Zip<'_>, member: &str, max_bytes: u64) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let file = zip.by_name(member).map_err(|error| format!("{member}: {error}"))?;
    file.take(max_bytes).read_to_end(&mut bytes).map_err(|error| format!("{member}: {error}"))?;
    Ok(bytes)
}

impl Archive {
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::read(path, FileContents::open(path)?).map_err(|cause| Error::Pytorch {
            name: path.to_string_lossy().into(),
            cause: PytorchError::Malformed(cause).into(),
        })
    }

    fn read(path: &Path, contents: FileContents) -> Result<Self, String> {
        let mut zip = open_zip(&contents)?;
        // All is in one folder, named after the file as it was saved.
        let root = zip.file_names().flatten().find_map(|name| Some(name.strip_suffix(PROGRAM)?.to_string()));
        let root = root.ok_or(format!("it has no {PROGRAM}, which torch.export.save writes from PyTorch 2.9 on"))?;
        if unpack(&mut zip, &format!("{root}byteorder"), 8).is_ok_and(|order| order == b"big") {
            return Err("its tensors are big-endian".into());
        }
        let program = unpack(&mut zip, &format!("{root}{PROGRAM}"), MAX_JSON_BYTES)?;

        let mut tensors: BTreeMap<String, StoredTensor> = BTreeMap::new();
        let mut ties = BTreeMap::new();
        let mut names_by_member: BTreeMap<String, Vec<String>> = BTreeMap::new();
        let mut has_meta_tensors = false;
        for (folder, list) in TENSOR_FOLDERS {
            let json = unpack(&mut zip, &format!("{root}{folder}{list}"), MAX_JSON_BYTES)?;
            let list: TensorList = serde_json::from_slice(&json).map_err(|error| format!("{list}: {error}"))?;
            for (name, listed) in list.config {
                if listed.tensor_meta.as_ref().is_some_and(|meta| meta.device.kind == "meta") {
                    has_meta_tensors = true;
                    continue;
                }
                let member = format!("{root}{folder}{}", listed.path_name);
                let sharers = names_by_member.entry(member.clone()).or_default();
                if let Some(first) = sharers.iter().find(|&other| tensors[other].listed == listed) {
                    ties.insert(name, first.clone());
                    continue;
                }
                sharers.push(name.clone());
                let file = zip.by_name(&member).map_err(|error| format!("{member}: {error}"))?;
                let start = file.data_start().filter(|_| file.compression() == CompressionMethod::Stored);
                let range = start.map(|start| start as usize..start.saturating_add(file.size()) as usize);
                tensors.insert(name, StoredTensor { member, listed, range, gathered: OnceLock::new() });
            }
        }
        let has_weights = !has_meta_tensors && !tensors.is_empty();
        Ok(Self {
            program,
            ties,
            weights: has_weights.then(|| ArchiveWeights { path: path.into(), contents, tensors }),
        })
    }
}

impl ArchiveWeights {
    fn elements<'a>(&'a self, tensor: &'a StoredTensor) -> Result<(TensorType, &'a [u8]), String> {
        let meta = tensor.listed.tensor_meta.as_ref().filter(|_| !tensor.listed.use_pickle);
        let meta = meta.ok_or("it is pickled, as subclasses of Tensor are")?;
        let ty = meta.ty().map_err(|error| error.to_string())?;
        if let Some(gathered) = tensor.gathered.get() {
            return Ok((ty, gathered));
        }
        let strides = meta.strides().map_err(|error| error.to_string())?;
        let size = ty.dtype.size();
        let dims = || ty.shape.iter().copied().zip(strides.steps.iter().copied());
        let last =
            dims().fold(strides.offset, |at, (count, step)| at.saturating_add(step.saturating_mul(count.max(1) - 1)));
        let end = last.saturating_add(1).saturating_mul(size);

        let unpacked;
        let stored = tensor.range.clone().and_then(|range| self.contents.get(range));
        let storage = match stored {
            Some(storage) => storage,
            None => {
                unpacked = unpack(&mut open_zip(&self.contents)?, &tensor.member, end)?;
                &unpacked
            }
        };
        if (storage.len() as u64) < end {
            return Err(format!("it needs {end} bytes, and has {}", storage.len()));
        }
        let in_order = dims().rev().try_fold(1, |run, (count, step)| (count == 1 || step == run).then(|| run * count));
        if let Some(storage) = stored.filter(|_| in_order.is_some()) {
            return Ok((ty.clone(), &storage[(strides.offset * size) as usize..end as usize]));
        }
        let mut gathered = Vec::new();
        gathered.try_reserve_exact(ty.bytes().0 as usize).map_err(|error| error.to_string())?;
        for mut position in 0..ty.elements() {
            let mut at = strides.offset;
            for (count, step) in dims().rev() {
                at += position % count * step;
                position /= count;
            }
            gathered.extend_from_slice(&storage[(at * size) as usize..][..size as usize]);
        }
        Ok((ty.clone(), tensor.gathered.get_or_init(|| gathered)))
    }
}

impl TensorSource for ArchiveWeights {
    fn names(&self) -> Vec<&str> {
        let has_elements = |tensor: &StoredTensor| tensor.range.as_ref().is_none_or(|range| !range.is_empty());
        self.tensors.iter().filter(|(_, tensor)| has_elements(tensor)).map(|(name, _)| name.as_str()).collect()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>, tg_runtime::Error> {
        let Some(tensor) = self.tensors.get(&port.name) else { return Ok(None) };
        let (ty, bytes) = self.elements(tensor).map_err(|cause| tg_runtime::Error::Read {
            path: self.path.clone(),
            cause: format!("the tensor {:?}: {cause}", port.name),
        })?;
        Ok(Some(TensorView::within(&self.contents, &ty, bytes)))
    }
}

impl fmt::Debug for ArchiveWeights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} weights of {:?}", self.tensors.len(), self.path)
    }
}
