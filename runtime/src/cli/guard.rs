//! Keeps a command from writing over a file that it reads, or over another that it writes.
//!
//! Every command tells one [`Guard`] of all its files before it does any work. Files are compared by what they are and not
//! by name, so links and `..` hide nothing.

use super::CliError;
use crate::TensorFiles;
use crate::file::{FileId, destination};
use std::path::{Path, PathBuf};
use tg_ir::spelling::printable;

#[derive(Default)]
pub struct Guard {
    files: Vec<Use>,
}

struct Use {
    /// Such as `the model` or `--trace`.
    what: &'static str,
    path: PathBuf,
    place: Place,
    is_written: bool,
}

#[derive(PartialEq)]
enum Place {
    Existing(FileId),
    New(PathBuf),
}

impl Place {
    /// A pipe or a device has none, since nothing is lost by writing to it.
    fn of(path: &Path) -> Option<Self> {
        if path.exists() { FileId::of(path).map(Self::Existing) } else { Some(Self::New(destination(path))) }
    }
}

impl Guard {
    pub fn reads(&mut self, what: &'static str, path: &Path) -> Result<(), CliError> {
        self.add(what, path, false)
    }

    /// `paths` are as for [`TensorFiles::open`], so each may stand for several files.
    pub fn reads_tensors(&mut self, what: &'static str, paths: &[PathBuf]) -> Result<(), CliError> {
        paths.iter().flat_map(|path| TensorFiles::behind(path)).try_for_each(|file| self.reads(what, &file))
    }

    /// A file that `flag` names, whose folder must be there.
    pub fn writes(&mut self, flag: &'static str, path: &Path) -> Result<(), CliError> {
        self.writes_with_folder(flag, path)?;
        Ok(crate::file::check_writable(path)?)
    }

    /// A file whose folder the command makes if need be.
    pub fn writes_with_folder(&mut self, flag: &'static str, path: &Path) -> Result<(), CliError> {
        self.add(flag, path, true)
    }

    fn add(&mut self, what: &'static str, path: &Path, is_written: bool) -> Result<(), CliError> {
        let Some(place) = Place::of(path) else { return Ok(()) };
        let new = Use { what, path: path.into(), place, is_written };
        if let Some(old) = self.files.iter().find(|old| old.place == new.place && (old.is_written || is_written)) {
            let (writer, other) = if is_written { (&new, old) } else { (old, &new) };
            let (flag, path) = (writer.what, writer.path.display());
            return Err(CliError::Usage(printable(&if other.is_written {
                format!("{flag} and {} would both write {path}", other.what)
            } else {
                format!(
                    "{flag} {path} would replace {}, {}, which this command reads",
                    other.what,
                    other.path.display()
                )
            })));
        }
        self.files.push(new);
        Ok(())
    }
}
