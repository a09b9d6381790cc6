//! Writes a run's checkpoints, so that none replaces anything worth more than itself.

use super::checkpoint::{self, Checkpoint, CheckpointHeader, RunPosition};
use crate::error::{Error, Note, Result, Role};
use crate::file::{FileId, is_unfinished};
use crate::session::Session;
use crate::tensors::numbered::part_name;
use crate::tensors::{SharedSource, TensorFiles, count_not_finite, stage_safetensors};
use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use tg_ir::module::StorageKind;
use tg_ir::plan::{Plan, Port};
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, Scalar, TensorType};

/// A run's exclusive hold on a folder. The system lets go of it when the process ends, however that happens.
struct FolderLock {
    path: PathBuf,
    _file: File,
}

impl FolderLock {
    /// The lock is on a file, since NFS shares no lock on a folder between hosts.
    const FILE_NAME: &str = ".tg-lock";

    /// Returns nothing if another run holds the lock.
    fn try_take(folder: &Path, on_note: &mut dyn FnMut(Note)) -> io::Result<Option<Self>> {
        let path = folder.join(Self::FILE_NAME);
        loop {
            let file = File::options().create(true).append(true).open(&path)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) if error.kind() == io::ErrorKind::Unsupported => {
                    on_note(Note::NoFileLocks);
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
            // The last holder may have removed the file between the opening and the locking.
            if FileId::of(&path) == Some(FileId::from(&file.metadata()?)) {
                return Ok(Some(Self { path, _file: file }));
            }
        }
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

/// A locked folder whose checkpoint this run may replace.
pub struct SaveFolder {
    checkpoint_path: PathBuf,
    _lock: FolderLock,
}

impl SaveFolder {
    /// Makes the folder, locks it and checks that it can be written to, so that no run is wasted.
    pub fn claim(
        folder: &Path,
        resumed: Option<&Checkpoint>,
        overwrite: bool,
        on_note: &mut dyn FnMut(Note),
    ) -> Result<Self> {
        let cannot_write = |error: io::Error| Error::write(folder, error);
        fs::create_dir_all(folder).map_err(cannot_write)?;
        tempfile::tempfile_in(folder).map_err(cannot_write)?;
        let Some(lock) = FolderLock::try_take(folder, on_note).map_err(cannot_write)? else {
            return Err(Error::FolderLocked(folder.into()));
        };

        let checkpoint_path = folder.join(checkpoint::FILE_NAME);
        let is_resumed = resumed.is_some_and(|resumed| resumed.file_id == FileId::of(&checkpoint_path));
        if checkpoint_path.exists() && !is_resumed && !overwrite {
            return Err(Error::FolderOccupied(folder.into()));
        }
        // A run that was killed in a save left a file as large as a checkpoint.
        for entry in folder.read_dir().map_err(cannot_write)?.flatten() {
            if is_unfinished(&entry.file_name(), &checkpoint_path) {
                _ = fs::remove_file(entry.path());
            }
        }
        Ok(Self { checkpoint_path, _lock: lock })
    }
}

/// Writes checkpoints into one folder.
pub struct CheckpointSaver<'a> {
    folder: SaveFolder,
    /// What the run read its params and state from.
    initial: SharedSource<'a>,
    /// The tensors of the resumed checkpoint that this plan does not use. They are copied into each new one.
    passed_on: BTreeMap<String, TensorType>,
}

impl<'a> CheckpointSaver<'a> {
    pub fn new(folder: SaveFolder, initial: SharedSource<'a>, passed_on: BTreeMap<String, TensorType>) -> Self {
        Self { folder, initial, passed_on }
    }

    fn path(&self) -> &Path {
        &self.folder.checkpoint_path
    }

    fn read_initial(&self, name: &str, ty: &TensorType) -> Result<Tensor> {
        self.initial.tensor(Role::Weights, &Port::unplaced(name, ty.clone()))
    }

    /// Only a few copies of one tensor are in the host's memory at a time.
    pub fn save(&self, session: &mut Session, position: &RunPosition, notes: &mut Vec<Note>) -> Result<()> {
        let plan = session.plan();
        let mut saved_types = checkpoint::stored_types(plan);
        let names_read = self.widen_to_initial_types(&mut saved_types)?;
        saved_types.extend(self.passed_on.clone());
        let header = CheckpointHeader {
            version: checkpoint::VERSION,
            position: position.clone(),
            unused: plan.unused.iter().filter(|name| !saved_types.contains_key(*name)).cloned().collect(),
            layouts: checkpoint::layouts_digest(plan),
        };
        let header = serde_json::to_string(&header).map_err(|error| Error::write(self.path(), error))?;

        let staged = stage_safetensors(self.path(), &saved_types, Some(header), |name| {
            let saved_type = &saved_types[name];
            if self.passed_on.contains_key(name) {
                return self.read_initial(name, saved_type);
            }
            let current = session.stored_with_ties(name)?;
            if count_not_finite(&current) > 0 {
                let initial = if names_read.contains(name) {
                    self.read_initial(name, &current.ty)?
                } else {
                    Tensor::zeros(current.ty.clone())
                };
                notes.extend(self.check_divergence(session.plan(), name, &initial, &current, position.steps)?);
            }
            if current.ty == *saved_type {
                return Ok(current);
            }
            let wide = self.read_initial(name, saved_type)?;
            let narrowed = self.read_initial(name, &current.ty)?;
            Ok(merge_changes(wide, &narrowed, &current))
        })?;
        staged.commit()
    }

    /// Widens the type of each tensor that was read from a wider one, so that a save loses none of the bits that the run
    /// was given. Returns the names of the tensors that were read at all, and did not start at zero.
    fn widen_to_initial_types(&self, types: &mut BTreeMap<String, TensorType>) -> Result<BTreeSet<String>> {
        let given: BTreeSet<&str> = self.initial.names().into_iter().collect();
        let mut names_read = BTreeSet::new();
        let is_given = |name: &str| given.contains(name) || given.contains(&*part_name(name, 0));
        for (name, ty) in types.iter_mut().filter(|(name, _)| is_given(name)) {
            let view = self.initial.find(&Port::unplaced(name, ty.clone()))?;
            let Some(view) = view.filter(|view| view.shape() == ty.shape) else { continue };
            if let Some(read_as) = view.dtype() {
                ty.dtype = common_dtype(ty.dtype, read_as);
            }
            names_read.insert(name.clone());
        }
        Ok(names_read)
    }

    /// Refuses a tensor that has become NaN since it was read, or a param that has become infinite. State may be infinite by
    /// design, as a running maximum is, so that is refused only where it would take the place of finite state.
    fn check_divergence(
        &self,
        plan: &Plan,
        name: &str,
        initial: &Tensor,
        current: &Tensor,
        step: u64,
    ) -> Result<Option<Note>> {
        let mut has_new_infinity = false;
        for (before, now) in initial.scalars().map(Scalar::as_f64).zip(current.scalars().map(Scalar::as_f64)) {
            if now.is_nan() && !before.is_nan() {
                return Err(self.divergence(step, name, "NaN"));
            }
            has_new_infinity |= now.is_infinite() && before.is_finite();
        }
        if !has_new_infinity {
            return Ok(None);
        }
        let is_param = plan.storage.iter().any(|stored| stored.port.name == name && stored.kind == StorageKind::Param);
        let last_saved = TensorFiles::open([self.path()]).and_then(|files| files.as_stored(Role::Weights, name));
        if is_param || last_saved.is_ok_and(|saved| count_not_finite(&saved) == 0) {
            return Err(self.divergence(step, name, "infinite"));
        }
        Ok(Some(Note::InfiniteState(name.into())))
    }

    fn divergence(&self, step: u64, name: &str, value: &'static str) -> Error {
        Error::Diverged { step, name: name.into(), value, is_kept: self.path().exists() }
    }
}

/// The type in which a tensor is saved that is `computed` in one type and was `read` from another. An integer is never read
/// with loss.
fn common_dtype(computed: DType, read: DType) -> DType {
    if !computed.is_float() || computed == read {
        return computed;
    }
    match computed.size().cmp(&read.size()) {
        Ordering::Less => read,
        // Neither of f16 and bf16 holds all values of the other.
        Ordering::Equal => DType::F32,
        Ordering::Greater => computed,
    }
}

/// The `wide` tensor that was read, with those elements replaced in which `current` differs from its `narrowed` form.
fn merge_changes(mut wide: Tensor, narrowed: &Tensor, current: &Tensor) -> Tensor {
    let dtype = wide.ty.dtype;
    let elements = wide.bytes.chunks_exact_mut(dtype.size() as usize);
    for ((element, before), now) in elements.zip(narrowed.scalars()).zip(current.scalars()) {
        if before != now {
            now.write(dtype, element);
        }
    }
    wide
}
