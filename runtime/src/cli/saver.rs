//! Writes a run's checkpoints, so that none replaces anything worth more than itself.

use super::checkpoint::{FILE, Header, Position, Resumed, VERSION, layouts, types};
use super::{CliError, remark};
use crate::error::{Error, Result, Role};
use crate::file::{FileId, is_unfinished};
use crate::tensors::{count_not_finite, stage_safetensors};
use crate::{DType, Plan, Port, Scalar, Session, Tensor, TensorFiles, TensorSource, TensorType};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use tg_ir::module::StorageKind;

/// A run's exclusive hold on a folder. The system lets go of it when the process ends, however that happens.
struct FolderLock {
    path: PathBuf,
    _file: File,
}

impl FolderLock {
    /// The lock is on a file, since NFS shares no lock on a folder between hosts.
    const NAME: &str = ".tg-lock";

    fn take(folder: &Path) -> io::Result<Self> {
        let path = folder.join(Self::NAME);
        loop {
            let file = File::options().create(true).append(true).open(&path)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Err(io::Error::other("another run is saving there")),
                Err(TryLockError::Error(error)) if error.kind() == io::ErrorKind::Unsupported => {
                    remark("warning: this file system has no locks, so nothing keeps a second run out of the folder");
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
            // The last holder may have removed the file between the opening and the locking.
            if FileId::of(&path) == Some(FileId::from(&file.metadata()?)) {
                return Ok(Self { path, _file: file });
            }
        }
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

/// Writes checkpoints into one folder.
pub struct Saver {
    path: PathBuf,
    _lock: FolderLock,
    /// What the run read its params and state from.
    source: Rc<dyn TensorSource>,
    /// The tensors of the resumed checkpoint that this plan does not use. They are passed on.
    inherited: BTreeMap<String, TensorType>,
}

impl Saver {
    /// Makes the folder, locks it and checks that it can be written to, so that no run is wasted.
    pub fn new(folder: &Path, resumed: Option<&Resumed>, overwrites: bool) -> Result<Self, CliError> {
        let attempt = || {
            fs::create_dir_all(folder)?;
            tempfile::tempfile_in(folder)?;
            FolderLock::take(folder)
        };
        let lock = attempt().map_err(|error| Error::write(folder, error))?;
        let path = folder.join(FILE);
        let is_own = resumed.is_some_and(|resumed| resumed.file == FileId::of(&path));
        if path.exists() && !is_own && !overwrites {
            return Err(CliError::Occupied(folder.into()));
        }
        // A run that was killed in a save left a file as large as a checkpoint.
        for entry in folder.read_dir().map_err(|error| Error::write(folder, error))?.flatten() {
            if is_unfinished(&entry.file_name(), &path) {
                _ = fs::remove_file(entry.path());
            }
        }
        Ok(Self { path, _lock: lock, source: Rc::new(BTreeMap::new()), inherited: BTreeMap::new() })
    }

    /// Takes note of where the tensors of `plan` came from.
    pub fn read_from(&mut self, source: Rc<dyn TensorSource>, resumed: Option<&Resumed>, plan: &Plan) {
        self.source = source;
        self.inherited = resumed.map(|resumed| resumed.unused_by(plan)).unwrap_or_default();
    }

    /// Only a few copies of one tensor are in the host's memory at a time.
    pub fn save(&self, session: &mut Session, position: &Position) -> Result<()> {
        let plan = session.plan();
        let given: BTreeSet<&str> = self.source.names().into_iter().collect();
        let mut types = types(plan);
        let mut was_read = BTreeSet::new();
        for (name, ty) in types.iter_mut().filter(|(name, _)| given.contains(name.as_str())) {
            let view = self.source.find(&Port::unplaced(name, ty.clone()))?.filter(|view| view.shape() == ty.shape);
            if let Some(view) = view {
                ty.dtype = view.dtype().map_or(ty.dtype, |read| holding_both(ty.dtype, read));
                was_read.insert(name.clone());
            }
        }
        types.extend(self.inherited.clone());
        let unused = plan.unused.iter().filter(|name| !types.contains_key(*name)).cloned().collect();
        let header = Header { version: VERSION, position: position.clone(), unused, layouts: layouts(plan) };
        let text = serde_json::to_string(&header).map_err(|error| Error::write(&self.path, error))?;

        let read =
            |name: &String, ty: &TensorType| self.source.tensor(Role::Weights, &Port::unplaced(name, ty.clone()));
        let staged = stage_safetensors(&self.path, &types, Some(text), |name| {
            if self.inherited.contains_key(name) {
                return read(name, &types[name]);
            }
            let now = session.stored_under(name)?;
            if count_not_finite(&now) > 0 {
                let then = if was_read.contains(name) { read(name, &now.ty)? } else { Tensor::zeros(now.ty.clone()) };
                self.check_finite(session.plan(), name, &then, &now, position.steps)?;
            }
            if now.ty == types[name] {
                Ok(now)
            } else {
                Ok(with_changes(read(name, &types[name])?, &read(name, &now.ty)?, &now))
            }
        });
        staged?.commit()
    }

    /// Refuses a tensor that has become NaN since it was read, or a param that has become infinite. State may be infinite by
    /// design, as a running maximum is, so that is refused only where it would take the place of finite state.
    fn check_finite(&self, plan: &Plan, name: &str, then: &Tensor, now: &Tensor, step: u64) -> Result<()> {
        let pairs = || then.scalars().map(Scalar::as_f64).zip(now.scalars().map(Scalar::as_f64));
        let diverged = |value| Err(Error::Diverged { step, name: name.into(), value, is_kept: self.path.exists() });
        if pairs().any(|(then, now)| now.is_nan() && !then.is_nan()) {
            return diverged("NaN");
        }
        if !pairs().any(|(then, now)| now.is_infinite() && then.is_finite()) {
            return Ok(());
        }
        let is_param = plan.storage.iter().any(|stored| stored.port.name == name && stored.kind == StorageKind::Param);
        let saved = TensorFiles::open([&self.path]).and_then(|files| files.as_stored(Role::Weights, name));
        if is_param || saved.is_ok_and(|saved| count_not_finite(&saved) == 0) {
            return diverged("infinite");
        }
        remark(format_args!("warning: the state `{name}` has infinite elements"));
        Ok(())
    }
}

/// The type in which a tensor is saved that is computed in `own` and was read as `read`. An integer is never read with loss.
fn holding_both(own: DType, read: DType) -> DType {
    match own.size().cmp(&read.size()) {
        _ if !own.is_float() || own == read => own,
        std::cmp::Ordering::Less => read,
        std::cmp::Ordering::Equal => DType::F32,
        std::cmp::Ordering::Greater => own,
    }
}

/// The `wide` tensor that was read, with those elements replaced in which `now` differs from its `narrowed` form.
fn with_changes(mut wide: Tensor, narrowed: &Tensor, now: &Tensor) -> Tensor {
    let dtype = wide.ty.dtype;
    let elements = wide.bytes.chunks_exact_mut(dtype.size() as usize);
    for ((element, then), now) in elements.zip(narrowed.scalars()).zip(now.scalars()) {
        if then != now {
            now.write(dtype, element);
        }
    }
    wide
}
