//! The file of weights that `tg compile` writes beside the plan of an imported model.
//!
//! The plan holds a digest of its tensors, so that it never runs with another plan's. The file's header has the digest too,
//! so that tg replaces no file that it did not write, nor one that has been changed since.

use crate::error::{Error, Result, Role};
use crate::file::{StagedFile, destination, is_stream};
use crate::tensors::{TensorDigest, TensorFiles, TensorSource, find_all, stage_safetensors};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use tg_ir::module::StorageKind;
use tg_ir::plan::{Plan, Port, Sidecar};

/// What comes before the digest in the header.
const DIGEST_PREFIX: &str = "weights of a plan: ";

/// Where `tg compile` puts the weights that came with a model: a safetensors file, named like the plan and `.weights`. If the
/// plan is a link that has none beside it, they are beside the file that it leads to.
pub fn weights_beside(plan: &Path) -> PathBuf {
    let beside = plan.with_added_extension("weights");
    let follows_link = plan.is_symlink() && beside.symlink_metadata().is_err() && !is_stream(plan);
    if follows_link { destination(plan).with_added_extension("weights") } else { beside }
}

/// Nothing is beside a pipe or a device.
pub fn is_possible(plan: &Path) -> bool {
    !is_stream(plan)
}

/// What the file holds: the params, and the state to which `weights` give a value.
pub fn ports<'a>(plan: &'a Plan, weights: &dyn TensorSource) -> BTreeMap<&'a String, &'a Port> {
    let given: BTreeSet<&str> = weights.names().into_iter().collect();
    let copied =
        plan.storage.iter().filter(|stored| stored.kind == StorageKind::Param || given.contains(&*stored.port.name));
    copied.map(|stored| (&stored.port.name, &stored.port)).collect()
}

/// `ports` are in the order of their names.
fn digest(ports: &[&Port], weights: &dyn TensorSource) -> Result<String> {
    let views = find_all(weights, Role::Weights, ports.iter().copied(), &mut Vec::new())?;
    let mut digest = TensorDigest::default();
    for (port, view) in ports.iter().zip(views) {
        digest.add(port, &view.open(port)?, port.ty.elements())?;
    }
    Ok(digest.finish())
}

/// The digest of what `source` has for the tensors of `files`.
fn digest_of(files: &TensorFiles, source: &dyn TensorSource) -> Option<String> {
    let ports: Vec<Port> =
        files.names().into_iter().map(|name| Port::unplaced(name, files.stored_type(name))).collect();
    digest(&Vec::from_iter(&ports), source).ok()
}

/// The digest that a file's header gives, if tg wrote that.
fn recorded_digest(files: &TensorFiles) -> Option<&str> {
    files.tg_metadata.as_deref()?.strip_prefix(DIGEST_PREFIX)
}

/// Copies the params of the plan that is to be written at `path`, one at a time, and ties the plan to them. The caller
/// commits both files together.
pub fn stage(path: &Path, plan: &mut Plan, weights: &dyn TensorSource) -> Result<StagedFile> {
    let ports = ports(plan, weights);
    let digest = digest(&Vec::from_iter(ports.values().copied()), weights)?;
    let types = ports.values().map(|port| (port.name.clone(), port.ty.clone())).collect();
    let metadata = Some(format!("{DIGEST_PREFIX}{digest}"));
    let staged =
        stage_safetensors(&weights_beside(path), &types, metadata, |name| weights.tensor(Role::Weights, ports[name]));
    plan.sidecar = Sidecar::Digest(digest);
    staged
}

/// Whether nothing is lost if the file beside the plan at `path` is replaced by a copy of the model's `weights`.
pub fn is_replaceable(path: &Path, weights: Option<&dyn TensorSource>) -> bool {
    let beside = weights_beside(path);
    if !beside.is_file() {
        return false;
    }
    let Ok(files) = TensorFiles::open([beside]) else { return false };
    let Some(digest_now) = digest_of(&files, &files) else { return false };
    match (&files.tg_metadata, weights) {
        (Some(_), _) => recorded_digest(&files) == Some(&digest_now),
        // Beside a plan of format version 1 it has no digest, and may as well be the user's, unless it is such a copy.
        (None, Some(weights)) => digest_of(&files, weights) == Some(digest_now),
        (None, None) => false,
    }
}

/// The weights beside the plan that was read from `path`, if it has any there.
pub fn open(path: &Path, plan: &Plan) -> Result<Option<TensorFiles>> {
    let beside = weights_beside(path);
    let refuse = |cause: &str| Error::Sidecar { path: beside.clone(), cause: cause.into() };
    const NOT_THIS_PLANS: &str = "it is not the file that was written with this plan";
    match (&plan.sidecar, beside.exists()) {
        (Sidecar::None | Sidecar::Unverified { is_required: false }, false) => Ok(None),
        (_, false) => Err(refuse("there is no such file, and it must be moved together with the plan")),
        (Sidecar::None, true) => Err(refuse("no weights were written with this plan")),
        (Sidecar::Unverified { .. }, true) => {
            let files = TensorFiles::open([&beside])?;
            if recorded_digest(&files).is_some() { Err(refuse(NOT_THIS_PLANS)) } else { Ok(Some(files)) }
        }
        (Sidecar::Digest(expected), true) => {
            let files = TensorFiles::open([&beside])?;
            let is_intact = digest_of(&files, &files).as_ref() == Some(expected);
            if is_intact { Ok(Some(files)) } else { Err(refuse(NOT_THIS_PLANS)) }
        }
    }
}
