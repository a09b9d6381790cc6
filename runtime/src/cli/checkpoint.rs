//! Checkpoints: all params and state as whole tensors, in one safetensors file. `docs/training.md` has the format.
//!
//! One file can be replaced by one rename, so a folder never holds half of a checkpoint, nor parts of two.

use super::CliError;
use crate::error::{Result, Role, quoted};
use crate::file::FileId;
use crate::session::is_compilers;
use crate::tensors::Batches;
use crate::{Plan, Port, TensorFiles, TensorSource, TensorType, TensorView};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use tg_ir::layout::Layout;
use tg_ir::module::StorageKind;
use tg_ir::plan::{Holders, StoredTensor, ValueDomain};

pub const FILE: &str = "checkpoint.safetensors";
/// Version 1 differs only in its digest of the batches.
pub const VERSION: u64 = 2;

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
pub struct Header {
    pub version: u64,
    #[serde(flatten)]
    pub position: Position,
    /// What the model declares and the run had no value for.
    pub unused: BTreeSet<String>,
    /// See [`layouts`].
    pub layouts: String,
}

/// The file that `--resume` reads, given that or its folder.
pub fn file(path: &Path) -> PathBuf {
    if path.is_dir() { path.join(FILE) } else { path.into() }
}

pub fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let hash = parts.into_iter().fold(Sha256::new(), Digest::chain_update).finalize();
    hash[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The digest of version 1, which is only of the number of batches, the first and the last.
fn digest_of_ends(batches: &Batches) -> Result<String> {
    let Some(count) = batches.count() else { return Ok(String::new()) };
    let ends = [batches.get(0)?, batches.get(count - 1)?];
    let tensors = ends.iter().flat_map(BTreeMap::values).map(|tensor| &tensor.bytes[..]);
    Ok(digest(tensors.chain([&count.to_le_bytes()[..]])))
}

/// A digest that two plans share if the compiler's own state means the same in both.
pub fn layouts(plan: &Plan) -> String {
    // Checkpoints hold this digest, so what goes into it is spelt out here, and does not follow the fields of a port.
    #[derive(Serialize)]
    struct State<'a> {
        kind: StorageKind,
        port: Placed<'a>,
    }
    #[derive(Serialize)]
    struct Placed<'a> {
        name: &'a str,
        ty: &'a TensorType,
        layout: &'a Layout,
        holders: &'a Holders,
        index_bound: Option<i64>,
    }
    let mut own = Vec::new();
    for StoredTensor { kind, port } in plan.storage.iter().filter(|stored| is_compilers(&stored.port.name)) {
        let Port { name, ty, layout, holders, domain } = port;
        let index_bound =
            if let ValueDomain::Integers(interval) = domain { interval.greatest.checked_add(1) } else { None };
        own.push(State { kind: *kind, port: Placed { name, ty, layout, holders, index_bound } });
    }
    digest([&serde_json::to_vec(&(&plan.mesh, own)).unwrap_or_default()[..]])
}

/// A checkpoint that suits a plan. As a source it lacks the state that is to start at zero.
pub struct Resumed {
    pub file: Option<FileId>,
    files: TensorFiles,
    header: Header,
    has_other_layouts: bool,
}

impl Resumed {
    /// `path` is a checkpoint's folder or its file.
    pub fn open(path: &Path, plan: &Plan) -> Result<Self, CliError> {
        let refuse = |cause: String| CliError::Resume { path: path.into(), cause };
        let file = file(path);
        if !file.exists() {
            return Err(refuse(format!("there is no {}", file.display())));
        }
        let id = FileId::of(&file);
        let files = TensorFiles::open([file])?;
        let header = header(&files).map_err(refuse)?;
        let resumed = Self { has_other_layouts: header.layouts != layouts(plan), file: id, files, header };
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

    /// Whether the saved run had these `batches`, which have this `digest`.
    pub fn had(&self, batches: &Batches, digest: &str) -> Result<bool> {
        let saved = &self.header.position.batches;
        Ok(if self.header.version == 1 { *saved == digest_of_ends(batches)? } else { saved == digest })
    }

    /// The types of the saved tensors that the model declares and `plan` does not use.
    pub fn unused_by(&self, plan: &Plan) -> BTreeMap<String, TensorType> {
        let (saved, used) = (BTreeSet::from_iter(self.files.names()), types(plan));
        let names = plan.unused.iter().filter(|name| saved.contains(name.as_str()) && !used.contains_key(*name));
        names.filter(|name| !self.resets(name)).map(|name| (name.clone(), self.files.ty(name))).collect()
    }

    /// The first tensor of `plan` to which both this and `weights` give a value, and not the same.
    pub fn contradiction(&self, plan: &Plan, weights: &dyn TensorSource) -> Result<Option<String>> {
        let saved = BTreeSet::from_iter(self.files.names());
        let given = BTreeSet::from_iter(weights.names());
        for port in plan.storage.iter().map(|stored| &stored.port).filter(|port| !is_compilers(&port.name)) {
            let is_in_both = saved.contains(port.name.as_str()) && given.contains(port.name.as_str());
            if is_in_both && self.tensor(Role::Weights, port)? != weights.tensor(Role::Weights, port)? {
                return Ok(Some(port.name.clone()));
            }
        }
        Ok(None)
    }

    /// The compiler's state that was saved and starts at zero all the same.
    pub fn reset(&self) -> Vec<String> {
        self.files.names().into_iter().filter(|name| self.resets(name)).map(Into::into).collect()
    }

    fn resets(&self, name: &str) -> bool {
        self.has_other_layouts && is_compilers(name)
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
    let text = files.remark.as_deref().filter(|remark| remark.starts_with('{'));
    let text = text.ok_or("`--save` did not write it; to start from weights, use --weights")?;
    let malformed = |error| format!("its header is malformed: {error}");
    match serde_json::from_str::<Versioned>(text).map_err(malformed)?.version {
        1..=VERSION => serde_json::from_str(text).map_err(malformed),
        other => Err(format!("it has format version {other}, and this version of tg reads only 1 to {VERSION}")),
    }
}

impl TensorSource for Resumed {
    fn names(&self) -> Vec<&str> {
        self.files.names()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        if self.resets(&port.name) { Ok(None) } else { self.files.find(port) }
    }
}

/// The type of what is stored under each name: that of its first tensor.
pub fn types(plan: &Plan) -> BTreeMap<String, TensorType> {
    plan.storage.iter().rev().map(|stored| (stored.port.name.clone(), stored.port.ty.clone())).collect()
}
