//! Reads whole files, and writes files so that a failure leaves the old contents.

use crate::error::{Error, Result};
use memmap2::{Mmap, UncheckedAdvice};
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::ops::{Deref, Range};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use tg_ir::plan::Plan;

/// The bytes of a file.
#[derive(Debug)]
pub enum Contents {
    Mapped(Mmap),
    /// From something that cannot be mapped, such as a pipe.
    Read(Vec<u8>),
}

impl Contents {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path).map_err(|error| Error::read(path, error))?;
        // SAFETY: the mapping is only ever read as plain bytes. Like every reader of checkpoints that are too large to
        // copy, this relies on the file not being cut short while it is open.
        let contents = match unsafe { Mmap::map(&file) } {
            Ok(map) if !map.is_empty() => Self::Mapped(map),
            _ => {
                let mut bytes = Vec::new();
                file.read_to_end(&mut bytes).map_err(|error| Error::read(path, error))?;
                Self::Read(bytes)
            }
        };
        if contents.starts_with(b"version https://git-lfs") {
            return Err(Error::read(path, "it is a Git LFS pointer and not the file itself; run `git lfs pull`"));
        }
        Ok(contents)
    }

    /// Stops these bytes from counting as the process's memory, until they are next read.
    pub fn release(&self, range: Range<usize>) {
        if let Self::Mapped(map) = self {
            // SAFETY: the pages of a shared, read-only mapping of a file come back with the same contents.
            // A refusal costs only memory.
            _ = unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len()) };
        }
    }
}

impl Deref for Contents {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map) => map,
            Self::Read(bytes) => bytes,
        }
    }
}

/// Reads and verifies a `.tgp` file.
pub fn read_plan(path: &Path) -> Result<Plan> {
    // What cannot be mapped may have no end, so its start is looked at first.
    let contents = if path.is_file() {
        Contents::open(path)?
    } else {
        Contents::Read(read_if_plan(path).map_err(|error| Error::read(path, error))?)
    };
    Plan::from_bytes(&contents).map_err(|cause| Error::PlanFile { path: path.into(), cause })
}

fn read_if_plan(path: &Path) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    (&mut file).take(64).read_to_end(&mut bytes)?;
    if Plan::has_magic(&bytes) {
        file.read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

/// Where `tg compile` puts the weights that came with a model: a safetensors file, named like the plan and `.weights`.
pub fn weights_beside(plan: &Path) -> PathBuf {
    plan.with_added_extension("weights")
}

/// How the name of a file begins while it is being written.
pub const UNFINISHED: &str = ".tg-unfinished-";

/// Has `write` fill a temporary file beside `path`, and renames it, so that `path` never holds half of anything.
///
/// A symbolic link is followed, and a device or a pipe is written to directly.
pub fn write_atomically(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let fill = |file: &File| {
        let mut buffered = BufWriter::new(file);
        write(&mut buffered)?;
        buffered.flush()
    };
    let attempt = || -> io::Result<()> {
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return fill(&File::options().write(true).open(path)?);
        }
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let permissions = old.map_or(Permissions::from_mode(0o666), |old| old.permissions());
        let folder = folder_of(&target)?;
        let temporary = tempfile::Builder::new().prefix(UNFINISHED).permissions(permissions).tempfile_in(folder)?;
        fill(temporary.as_file())?;
        temporary.as_file().sync_all()?;
        temporary.persist(&target).map_err(|error| error.error)?;
        // This makes the new name last through a power cut. Some file systems refuse it.
        _ = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(())
    };
    attempt().map_err(|error| Error::write(path, error))
}

/// The folder that a file at `path` would be in, which must exist.
pub fn folder_of(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if !folder.is_dir() {
        return Err(io::Error::new(io::ErrorKind::NotFound, format!("there is no folder {}", folder.display())));
    }
    Ok(folder)
}
