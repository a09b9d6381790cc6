//! Keeps a command from writing over a file that it reads, or over another that it writes.
//!
//! Every command tells one [`FileGuard`] of all its files before it does any work. Files are compared by what they are and not
//! by name, so links and `..` hide nothing.

use super::CliError;
use crate::file::{FileId, check_writable, destination};
use crate::sidecar::weights_beside;
use crate::tensors::TensorFiles;
use std::path::{Path, PathBuf};
use tg_ir::spelling::printable;

#[derive(Default)]
pub struct FileGuard {
    files: Vec<FileUse>,
}

struct FileUse {
    /// Such as `the model` or `--trace`.
    what: &'static str,
    path: PathBuf,
    identity: FileIdentity,
    is_written: bool,
}

#[derive(PartialEq)]
enum FileIdentity {
    Existing(FileId),
    New(PathBuf),
}

impl FileIdentity {
    /// A pipe or a device has none, since nothing is lost by writing to it.
    fn of(path: &Path) -> Option<Self> {
        if path.exists() { FileId::of(path).map(Self::Existing) } else { Some(Self::New(destination(path))) }
    }
}

impl FileGuard {
    pub fn reads(&mut self, what: &'static str, path: &Path) -> Result<(), CliError> {
        self.add(what, path, false)
    }

    /// `paths` are as for [`TensorFiles::open`], so each may stand for several files.
    pub fn reads_tensors(&mut self, what: &'static str, paths: &[PathBuf]) -> Result<(), CliError> {
        for file in paths.iter().flat_map(|path| TensorFiles::files_read_for(path)) {
            self.reads(what, &file)?;
        }
        Ok(())
    }

    /// A file that `flag` names, whose folder must be there.
    pub fn writes(&mut self, flag: &'static str, path: &Path) -> Result<(), CliError> {
        self.writes_with_folder(flag, path)?;
        Ok(check_writable(path)?)
    }

    /// A file whose folder the command makes if need be.
    pub fn writes_with_folder(&mut self, flag: &'static str, path: &Path) -> Result<(), CliError> {
        self.add(flag, path, true)
    }

    fn add(&mut self, what: &'static str, path: &Path, is_written: bool) -> Result<(), CliError> {
        let Some(identity) = FileIdentity::of(path) else { return Ok(()) };
        let new = FileUse { what, path: path.into(), identity, is_written };
        if let Some(old) = self.files.iter().find(|old| old.identity == new.identity && (old.is_written || is_written))
        {
            let message = if is_written { describe_conflict(&new, old) } else { describe_conflict(old, &new) };
            return Err(CliError::Usage(printable(&message)));
        }
        self.files.push(new);
        Ok(())
    }
}

fn describe_conflict(written: &FileUse, other: &FileUse) -> String {
    let flag = written.what;
    let path = written.path.display();
    if other.is_written {
        format!("{flag} and {} would both write {path}", other.what)
    } else {
        format!("{flag} {path} would replace {}, {}, which this command reads", other.what, other.path.display())
    }
}

/// Tells `guard` that a command reads the plan at `path`, to which its weights belong.
pub fn guard_plan(guard: &mut FileGuard, path: &Path) -> Result<(), CliError> {
    guard.reads("the plan", path)?;
    guard.reads("the plan's weights", &weights_beside(path))
}
