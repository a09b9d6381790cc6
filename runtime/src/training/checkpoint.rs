//! Checkpoints: all params and state as whole tensors, in one safetensors file. `docs/training.md` has the format.
//!
//! One file can be replaced by one rename, so a folder never holds half of a checkpoint, nor parts of two.

use super::batches::Batches;
use crate::error::{Error, Result, ResumeError, Role, quoted};
use crate::file::FileId;
use crate::session::is_compiler_state;
use crate::tensors::numbered::part_name;
use crate::tensors::{TensorFiles, TensorSource, TensorView};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use tg_ir::layout::Layout;
use tg_ir::module::StorageKind;
use tg_ir::plan::{Holders, Plan, Port, StoredTensor, ValueDomain};
use tg_ir::types::TensorType;

pub const FILE_NAME: &str = "checkpoint.safetensors";
/// Version 1 differs only in its digest of the batches.
pub const VERSION: u64 = 2;

/// How far a run has come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunPosition {
    /// The calls so far, those before any resumption included.
    pub steps: u64,
    /// Tells the run's batches from others.
    #[serde(rename = "batches")]
    pub batches_digest: String,
    /// How many of those have been used.
    pub batch: u64,
}

#[derive(Serialize, Deserialize)]
pub struct CheckpointHeader {
    pub version: u64,
    #[serde(flatten)]
    pub position: RunPosition,
    /// What the model declares and the run had no value for.
    pub unused: BTreeSet<String>,
    /// See [`layouts_digest`].
    pub layouts: String,
}

impl CheckpointHeader {
    fn read(files: &TensorFiles) -> Result<Self, ResumeError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        fn malformed(error: serde_json::Error) -> ResumeError {
            ResumeError::MalformedHeader(error.to_string())
        }

        // The weights beside a plan have metadata of ours too, but it is no JSON object.
        let json = files.tg_metadata.as_deref().filter(|text| text.starts_with('{'));
        let json = json.ok_or(ResumeError::NotACheckpoint)?;
        // The version is read by itself, since a later one may have other fields.
        match serde_json::from_str::<Versioned>(json).map_err(malformed)?.version {
            1..=VERSION => serde_json::from_str(json).map_err(malformed),
            found => Err(ResumeError::UnknownVersion { found, newest: VERSION }),
        }
    }
}

/// A checkpoint's file, given that or its folder.
pub fn file_path(path: &Path) -> PathBuf {
    if path.is_dir() { path.join(FILE_NAME) } else { path.into() }
}

/// The first half of the SHA-256 of `parts` end to end, in hexadecimal.
pub fn short_sha256<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let hash = parts.into_iter().fold(Sha256::new(), Digest::chain_update).finalize();
    hash[..hash.len() / 2].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Version 1's digest of the batches, which is only of the first, the last and their number.
fn version_1_digest(batches: &Batches) -> Result<String> {
    let Some(count) = batches.count() else { return Ok(String::new()) };
    let first = batches.read_all_inputs(0)?;
    let last = batches.read_all_inputs(count - 1)?;
    let tensors = first.values().chain(last.values()).map(|tensor| &tensor.bytes[..]);
    Ok(short_sha256(tensors.chain([&count.to_le_bytes()[..]])))
}

/// A digest that two plans share if the compiler's own state means the same in both.
pub fn layouts_digest(plan: &Plan) -> String {
    // Checkpoints hold this digest, so what goes into it is spelt out here, and does not follow the fields of a port.
    #[derive(Serialize)]
    struct DigestedState<'a> {
        kind: StorageKind,
        port: DigestedPort<'a>,
    }
    #[derive(Serialize)]
    struct DigestedPort<'a> {
        name: &'a str,
        ty: &'a TensorType,
        layout: &'a Layout,
        holders: &'a Holders,
        index_bound: Option<i64>,
    }

    let mut states = Vec::new();
    for StoredTensor { kind, port } in plan.storage.iter().filter(|stored| is_compiler_state(&stored.port.name)) {
        let Port { name, ty, layout, holders, domain } = port;
        let index_bound = match domain {
            ValueDomain::Integers(interval) => interval.greatest.checked_add(1),
            _ => None,
        };
        states.push(DigestedState { kind: *kind, port: DigestedPort { name, ty, layout, holders, index_bound } });
    }
    let json = serde_json::to_vec(&(&plan.mesh, states)).unwrap_or_default();
    short_sha256([&json[..]])
}

/// The type of what is stored under each name: that of its first tensor, if tied params share the name.
pub fn stored_types(plan: &Plan) -> BTreeMap<String, TensorType> {
    let mut types = BTreeMap::new();
    for StoredTensor { port, .. } in &plan.storage {
        types.entry(port.name.clone()).or_insert_with(|| port.ty.clone());
    }
    types
}

/// The stored tensors that the model declares, without those that the compiler has added.
fn model_ports(plan: &Plan) -> impl Iterator<Item = &Port> {
    plan.storage.iter().map(|stored| &stored.port).filter(|port| !is_compiler_state(&port.name))
}

/// An open checkpoint that suits a plan. As a source it lacks the state that is to start at zero.
pub struct Checkpoint {
    /// As the caller gave it.
    path: PathBuf,
    pub file_id: Option<FileId>,
    files: TensorFiles,
    header: CheckpointHeader,
    has_other_layouts: bool,
}

impl Checkpoint {
    /// `path` is a checkpoint's folder or its file.
    pub fn open(path: &Path, plan: &Plan) -> Result<Self> {
        let file = file_path(path);
        if !file.exists() {
            return Err(Error::Resume { path: path.into(), cause: ResumeError::NotFound(file) });
        }
        let file_id = FileId::of(&file);
        let files = TensorFiles::open([file])?;
        let header = CheckpointHeader::read(&files).map_err(|cause| Error::Resume { path: path.into(), cause })?;
        let has_other_layouts = header.layouts != layouts_digest(plan);
        let checkpoint = Self { path: path.into(), file_id, files, header, has_other_layouts };
        match checkpoint.difference_from(plan) {
            Some(difference) => Err(checkpoint.refusal(ResumeError::OtherModel(difference))),
            None => Ok(checkpoint),
        }
    }

    pub fn refusal(&self, cause: ResumeError) -> Error {
        Error::Resume { path: self.path.clone(), cause }
    }

    fn saved_names(&self) -> BTreeSet<&str> {
        self.files.names().into_iter().collect()
    }

    /// What shows that this is a checkpoint of another model, if anything does.
    fn difference_from(&self, plan: &Plan) -> Option<String> {
        let mut saved = self.saved_names();
        saved.retain(|name| !is_compiler_state(name));

        let mut mismatches = Vec::new();
        let mut lacking = Vec::new();
        for Port { name, ty: needed, .. } in model_ports(plan) {
            if saved.contains(name.as_str()) {
                // The width of the elements may differ, since a run may go on in another precision.
                let found = self.files.stored_type(name);
                if found.shape != needed.shape || found.dtype.is_float() != needed.dtype.is_float() {
                    mismatches.push(format!("`{name}` is {found} there and {needed} here"));
                }
            } else if !self.header.unused.contains(name) {
                lacking.push(name.clone());
            }
        }
        match &mismatches[..] {
            [] => {}
            [only] => return Some(only.clone()),
            [first, rest @ ..] => return Some(format!("{first}, and {} more differ", rest.len())),
        }
        if !lacking.is_empty() {
            return Some(format!("it lacks {}", quoted(&lacking)));
        }

        let used = model_ports(plan).map(|port| &port.name);
        let declared: BTreeSet<&str> = used.chain(&plan.unused).map(String::as_str).collect();
        let undeclared: Vec<String> = saved.difference(&declared).map(ToString::to_string).collect();
        if !undeclared.is_empty() {
            return Some(format!("it has {}, which this model does not declare", quoted(&undeclared)));
        }
        None
    }

    pub fn position(&self) -> &RunPosition {
        &self.header.position
    }

    /// Whether the saved run had these `batches`, which have this `digest`.
    pub fn has_same_batches(&self, batches: &Batches, digest: &str) -> Result<bool> {
        let saved = &self.header.position.batches_digest;
        Ok(if self.header.version == 1 { *saved == version_1_digest(batches)? } else { saved == digest })
    }

    /// The types of the saved tensors that the model declares and `plan` does not use.
    pub fn unused_by(&self, plan: &Plan) -> BTreeMap<String, TensorType> {
        let saved = self.saved_names();
        let used = stored_types(plan);
        let mut types = BTreeMap::new();
        for name in &plan.unused {
            if saved.contains(name.as_str()) && !used.contains_key(name) && !self.is_reset(name) {
                types.insert(name.clone(), self.files.stored_type(name));
            }
        }
        types
    }

    /// The first tensor of `plan` to which both this and `weights` give a value, and not the same.
    pub fn first_conflict(&self, plan: &Plan, weights: &dyn TensorSource) -> Result<Option<String>> {
        let saved = self.saved_names();
        let given = BTreeSet::from_iter(weights.names());
        for port in model_ports(plan) {
            let is_given = given.contains(port.name.as_str()) || given.contains(&*part_name(&port.name, 0));
            let is_in_both = saved.contains(port.name.as_str()) && is_given;
            if is_in_both && self.tensor(Role::Weights, port)? != weights.tensor(Role::Weights, port)? {
                return Ok(Some(port.name.clone()));
            }
        }
        Ok(None)
    }

    /// The compiler's state that was saved and starts at zero all the same.
    pub fn reset_state(&self) -> Vec<String> {
        self.files.names().into_iter().filter(|name| self.is_reset(name)).map(Into::into).collect()
    }

    fn is_reset(&self, name: &str) -> bool {
        self.has_other_layouts && is_compiler_state(name)
    }

    /// The params that the saved run did not use and this plan does, which must come from elsewhere.
    pub fn missing_params(&self, plan: &Plan) -> Vec<String> {
        let params = plan.storage.iter().filter(|stored| stored.kind == StorageKind::Param);
        params.map(|param| &param.port.name).filter(|name| self.header.unused.contains(*name)).cloned().collect()
    }
}

impl TensorSource for Checkpoint {
    fn names(&self) -> Vec<&str> {
        self.files.names()
    }

    fn find(&self, port: &Port) -> Result<Option<TensorView<'_>>> {
        if self.is_reset(&port.name) { Ok(None) } else { self.files.find(port) }
    }
}
