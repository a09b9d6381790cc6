//! The file of weights that `tg compile` writes beside the plan of an imported model.
//!
//! The plan holds a digest of its tensors, so that it never runs with another plan's. The file's header has the digest too,
//! so that tg replaces no file that it did not write, nor one that has been changed since.

use crate::error::{Error, Result, Role};
use crate::file::{Staged, read_plan};
use crate::tensors::{Digest, TensorFiles, TensorSource, find_all, stage_safetensors};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use tg_ir::module::StorageKind;
use tg_ir::plan::{Plan, Port, Sidecar};

/// What comes before the digest in the header.
const MARK: &str = "weights of a plan: ";

/// Where `tg compile` puts the weights that came with a model: a safetensors file, named like the plan and `.weights`.
pub fn weights_beside(plan: &Path) -> PathBuf {
    plan.with_added_extension("weights")
}

fn params(plan: &Plan) -> BTreeMap<&String, &Port> {
    let params = plan.storage.iter().filter(|stored| stored.kind == StorageKind::Param);
    params.map(|param| (&param.port.name, &param.port)).collect()
}

/// `ports` are in the order of their names.
fn digest(ports: &[&Port], weights: &dyn TensorSource) -> Result<String> {
    let views = find_all(weights, Role::Weights, ports.iter().copied(), &mut Vec::new())?;
    let mut digest = Digest::default();
    for (port, view) in ports.iter().zip(views) {
        digest.add(port, &view.open(port)?, port.ty.elements())?;
    }
    Ok(digest.finish())
}

fn digest_of_file(files: &TensorFiles) -> Option<String> {
    let ports: Vec<Port> = files.names().into_iter().map(|name| Port::unplaced(name, files.ty(name))).collect();
    digest(&Vec::from_iter(&ports), files).ok()
}

/// The digest that a file's header gives, if tg wrote that.
fn mark(files: &TensorFiles) -> Option<&str> {
    files.remark.as_deref()?.strip_prefix(MARK)
}

/// Copies the params of the plan that is to be written at `path`, one at a time, and ties the plan to them. The caller
/// commits both files together.
pub fn stage(path: &Path, plan: &mut Plan, weights: &dyn TensorSource) -> Result<Staged> {
    let ports = params(plan);
    let digest = digest(&Vec::from_iter(ports.values().copied()), weights)?;
    let types = ports.values().map(|port| (port.name.clone(), port.ty.clone())).collect();
    let remark = Some(format!("{MARK}{digest}"));
    let staged =
        stage_safetensors(&weights_beside(path), &types, remark, |name| weights.tensor(Role::Weights, ports[name]));
    plan.sidecar = Sidecar::Digest(digest);
    staged
}

/// Whether tg wrote the file that is beside the plan at `path`.
pub fn is_ours(path: &Path) -> bool {
    let beside = weights_beside(path);
    let Some(files) = beside.is_file().then(|| TensorFiles::open([beside]).ok()).flatten() else { return false };
    if files.remark.is_some() {
        return mark(&files).is_some_and(|marked| digest_of_file(&files).as_deref() == Some(marked));
    }
    // The sidecar of a plan of format version 1 has no mark, so it is known by holding just that plan's params.
    let Some(old) = path.is_file().then(|| read_plan(path).ok()).flatten() else { return false };
    old.sidecar == Sidecar::Unverified { is_required: true } && params(&old).into_keys().eq(files.names())
}

/// The weights beside the plan that was read from `path`, if it has any there.
pub fn open(path: &Path, plan: &Plan) -> Result<Option<TensorFiles>> {
    let beside = weights_beside(path);
    let refuse = |cause: &str| Error::Sidecar { path: beside.clone(), cause: cause.into() };
    const FOREIGN: &str = "it is not the file that was written with this plan";
    match (&plan.sidecar, beside.exists()) {
        (Sidecar::None | Sidecar::Unverified { is_required: false }, false) => Ok(None),
        (_, false) => Err(refuse("there is no such file, and it must be moved together with the plan")),
        (Sidecar::None, true) => Err(refuse(FOREIGN)),
        (Sidecar::Unverified { .. }, true) => {
            let files = TensorFiles::open([&beside])?;
            if mark(&files).is_some() { Err(refuse(FOREIGN)) } else { Ok(Some(files)) }
        }
        (Sidecar::Digest(expected), true) => {
            let files = TensorFiles::open([&beside])?;
            let is_own = digest_of_file(&files).as_ref() == Some(expected);
            if is_own { Ok(Some(files)) } else { Err(refuse(FOREIGN)) }
        }
    }
}
