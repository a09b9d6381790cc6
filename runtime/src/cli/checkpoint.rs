//! Checkpoints: all params and state as whole tensors, in one safetensors file. `docs/training.md` has the format.
//!
//! One file can be replaced by one rename, so a folder never holds half of a checkpoint, nor parts of two.

use super::CliError;
use crate::error::{Error, Result, Role, quoted};
use crate::file::UNFINISHED;
use crate::session::is_compilers;
use crate::tensors::{Batches, write_safetensors};
use crate::{Plan, Port, Session, TensorFiles, TensorSource, TensorView};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use tg_ir::module::StorageKind;

const FILE: &str = "checkpoint.safetensors";
pub const VERSION: u64 = 1;

/// How far a run has come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    /// The calls so far, those before any resumption included.
    pub steps: u64,
    /// Tells the run's batches from others.
    pub batches: String,
    /// How many of those have been used.
    pub batch: u64,
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u64,
    #[serde(flatten)]
    position: Position,
    /// What the model declares and the run had no value for.
    unused: BTreeSet<String>,
    /// See [`layouts`].
    layouts: String,
}

pub fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let hash = parts.into_iter().fold(Sha256::new(), Digest::chain_update).finalize();
    hash[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A digest of the number of batches, and of the first and the last. It is empty if there are none.
pub fn fingerprint(batches: &Batches) -> Result<String> {
    let Some(count) = batches.count() else { return Ok(String::new()) };
    let ends = [batches.get(0)?, batches.get(count - 1)?];
    let tensors = ends.iter().flat_map(BTreeMap::values).map(|tensor| &tensor.bytes[..]);
    Ok(digest(tensors.chain([&count.to_le_bytes()[..]])))
}

/// A digest that two plans share if the compiler's own state means the same in both.
pub fn layouts(plan: &Plan) -> String {
    let own: Vec<_> = plan.storage.iter().filter(|stored| is_compilers(&stored.port.name)).collect();
    digest([&serde_json::to_vec(&(&plan.mesh, own)).unwrap_or_default()[..]])
}

/// A checkpoint that suits a plan. As a source it lacks the state that is to start at zero.
pub struct Resumed {
    files: TensorFiles,
    header: Header,
    has_other_layouts: bool,
}

impl Resumed {
    /// `path` is a checkpoint's folder or its file.
    pub fn open(path: &Path, plan: &Plan) -> Result<Self, CliError> {
        let refuse = |cause: String| CliError::Resume { path: path.into(), cause };
        let file = if path.is_dir() { path.join(FILE) } else { path.into() };
        if !file.exists() {
            return Err(refuse(format!("there is no {}", file.display())));
        }
        let files = TensorFiles::open([file])?;
        let header = header(&files).map_err(refuse)?;
        let resumed = Self { has_other_layouts: header.layouts != layouts(plan), files, header };
        match resumed.difference(plan) {
            Some(difference) => Err(refuse(format!("it is a checkpoint of another model: {difference}"))),
            None => Ok(resumed),
        }
    }

    fn difference(&self, plan: &Plan) -> Option<String> {
        let ports = plan.storage.iter().map(|stored| &stored.port).filter(|port| !is_compilers(&port.name));
        let saved: BTreeSet<&str> = self.files.names().into_iter().filter(|name| !is_compilers(name)).collect();
        let (present, absent): (Vec<&Port>, _) = ports.clone().partition(|port| saved.contains(&*port.name));
        let mismatches: Vec<String> = present
            .into_iter()
            .filter_map(|port| {
                let (name, here, there) = (&port.name, &port.ty, self.files.ty(&port.name));
                let agrees = there.shape == here.shape && there.dtype.is_float() == here.dtype.is_float();
                (!agrees).then(|| format!("`{name}` is {there} there and {here} here"))
            })
            .collect();
        if let [first, rest @ ..] = &mismatches[..] {
            return Some(if rest.is_empty() {
                first.clone()
            } else {
                format!("{first}, and {} more differ", rest.len())
            });
        }
        let lacking = absent.iter().map(|port| &port.name).filter(|name| !self.header.unused.contains(*name));
        let lacking: Vec<String> = lacking.cloned().collect();
        if !lacking.is_empty() {
            return Some(format!("it lacks {}", quoted(&lacking)));
        }
        let declared: BTreeSet<&str> = ports.map(|port| &port.name).chain(&plan.unused).map(String::as_str).collect();
        let foreign: Vec<String> = saved.difference(&declared).map(ToString::to_string).collect();
        (!foreign.is_empty()).then(|| format!("it has {}, which this model does not declare", quoted(&foreign)))
    }

    pub fn position(&self) -> &Position {
        &self.header.position
    }

    /// The compiler's state that was saved and starts at zero all the same.
    pub fn reset(&self) -> Vec<String> {
        let names = self.files.names().into_iter().filter(|name| self.has_other_layouts && is_compilers(name));
        names.map(Into::into).collect()
    }

    /// The params that the saving run did not use and this plan does, which must come from elsewhere.
    pub fn missing<'a>(&self, plan: &'a Plan) -> Vec<&'a Port> {
        let params = plan.storage.iter().filter(|stored| stored.kind == StorageKind::Param);
        params.map(|param| &param.port).filter(|port| self.header.unused.contains(&port.name)).collect()
    }
}

fn header(files: &TensorFiles) -> Result<Header, String> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u64,
    }
    let text = files.remark.as_deref().ok_or("`--save` did not write it; to start from weights, use --weights")?;
    let malformed = |error| format!("its header is malformed: {error}");
    match serde_json::from_str::<Versioned>(text).map_err(malformed)?.version {
        VERSION => serde_json::from_str(text).map_err(malformed),
        other => Err(format!("it has format version {other}, and this version of tg reads only {VERSION}")),
    }
}

impl TensorSource for Resumed {
    fn names(&self) -> Vec<&str> {
        self.files.names()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        if self.has_other_layouts && is_compilers(&port.name) { Ok(None) } else { self.files.find(port) }
    }
}

/// The tensors of the first source, and of the second where the first has none.
pub struct Overlay<'a>(pub &'a dyn TensorSource, pub &'a dyn TensorSource);

impl TensorSource for Overlay<'_> {
    fn names(&self) -> Vec<&str> {
        self.0.names()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        self.0.find(port)?.map_or_else(|| self.1.find(port), |view| Ok(Some(view)))
    }
}

/// Writes checkpoints into one folder.
pub struct Saver {
    folder: PathBuf,
    /// The resumed checkpoint, if it has tensors that this plan does not use, and their names. They are passed on.
    inherited: Option<(TensorFiles, Vec<String>)>,
}

impl Saver {
    /// Makes the folder and checks that it can be written to, so that no run is wasted.
    pub fn new(folder: &Path) -> Result<Self> {
        let attempt = || {
            std::fs::create_dir_all(folder)?;
            tempfile::tempfile_in(folder)?;
            // A run that was killed in a save left a file as large as a checkpoint.
            for entry in folder.read_dir()? {
                let entry = entry?;
                if entry.file_name().to_string_lossy().starts_with(UNFINISHED) {
                    _ = std::fs::remove_file(entry.path());
                }
            }
            Ok::<_, std::io::Error>(Self { folder: folder.into(), inherited: None })
        };
        attempt().map_err(|error| Error::write(folder, error))
    }

    /// The steps of the checkpoint that a save would replace.
    pub fn existing(&self) -> Option<u64> {
        Some(header(&TensorFiles::open([self.folder.join(FILE)]).ok()?).ok()?.position.steps)
    }

    pub fn inherit(&mut self, Resumed { files, .. }: Resumed, plan: &Plan) {
        let (saved, used) = (BTreeSet::from_iter(files.names()), types(plan));
        let names = plan.unused.iter().filter(|name| saved.contains(name.as_str()) && !used.contains_key(*name));
        let names: Vec<String> = names.cloned().collect();
        self.inherited = (!names.is_empty()).then_some((files, names));
    }

    /// Only one tensor is in the host's memory at a time.
    pub fn save(&self, session: &mut Session, position: &Position) -> Result<()> {
        let (plan, mut types) = (session.plan(), types(session.plan()));
        if let Some((files, names)) = &self.inherited {
            types.extend(names.iter().map(|name| (name.clone(), files.ty(name))));
        }
        let unused = plan.unused.iter().filter(|name| !types.contains_key(*name)).cloned().collect();
        let header = Header { version: VERSION, position: position.clone(), unused, layouts: layouts(plan) };
        let path = self.folder.join(FILE);
        let remark = serde_json::to_string(&header).map_err(|error| Error::write(&path, error))?;
        write_safetensors(&path, &types, Some(remark), |name| match &self.inherited {
            Some((files, names)) if names.contains(name) => files.as_stored(Role::Weights, name),
            _ => session.stored_under(name),
        })
    }
}

/// The type of what is stored under each name: that of its first tensor.
pub fn types(plan: &Plan) -> BTreeMap<String, crate::TensorType> {
    plan.storage.iter().rev().map(|stored| (stored.port.name.clone(), stored.port.ty.clone())).collect()
}
