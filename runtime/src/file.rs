//! Reads whole files, and writes files so that a failure leaves the old contents.

use crate::error::{Error, Result};
use memmap2::{Mmap, UncheckedAdvice};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::ops::{Deref, Range};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use tempfile::NamedTempFile;
use tg_ir::plan::Plan;

/// The bytes of a file.
#[derive(Debug)]
pub enum FileContents {
    Mapped(Mmap),
    /// From something that cannot be mapped, such as a pipe.
    Read(Vec<u8>),
}

impl FileContents {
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

impl Deref for FileContents {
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
        FileContents::open(path)?
    } else {
        FileContents::Read(read_if_plan(path).map_err(|error| Error::read(path, error))?)
    };
    Plan::from_bytes(&contents).map_err(|cause| Error::PlanFile { path: path.into(), cause })
}

fn read_if_plan(path: &Path) -> io::Result<Vec<u8>> {
    /// More than the magic number takes.
    const SNIFFED_BYTES: u64 = 64;
    let mut file = File::open(path)?;
    let mut bytes = Vec::new();
    (&mut file).take(SNIFFED_BYTES).read_to_end(&mut bytes)?;
    if Plan::has_magic(&bytes) {
        file.read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

/// What a regular file is, under whichever name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    pub fn of(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().filter(Metadata::is_file).as_ref().map(Self::from)
    }
}

impl From<&Metadata> for FileId {
    fn from(metadata: &Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }
}

/// The absolute path with no links that a write to `path` would reach, even if that or its folders are not there yet.
pub fn destination(path: &Path) -> PathBuf {
    resolve_links(&std::path::absolute(path).unwrap_or_else(|_| path.into()), 0)
}

fn resolve_links(path: &Path, links_followed: u32) -> PathBuf {
    /// As many as Linux follows.
    const MAX_LINKS: u32 = 40;
    if let Ok(canonical) = path.canonicalize() {
        return canonical;
    }
    // Some of the path does not exist, so its last component is resolved by hand, in what its folder resolves to.
    let Some(folder) = path.parent() else { return path.into() };
    let mut resolved = resolve_links(folder, links_followed);
    if links_followed < MAX_LINKS
        && let Ok(target) = path.read_link()
    {
        return resolve_links(&resolved.join(target), links_followed + 1);
    }
    match path.components().next_back() {
        Some(Component::ParentDir) => _ = resolved.pop(),
        name => resolved.extend(name),
    }
    resolved
}

/// Whether `path` is written to in place: a pipe, a device, or an open descriptor such as `/dev/stdout`, whose file the shell
/// has already emptied if that was meant.
pub fn is_stream(path: &Path) -> bool {
    let is_descriptor =
        ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"].iter().any(|name| path.starts_with(name));
    is_descriptor || fs::metadata(path).is_ok_and(|old| !old.is_file())
}

/// Refuses a path at which no file can be put.
pub fn check_writable(path: &Path) -> Result<()> {
    if path.is_dir() {
        return Err(Error::write(path, "it is a folder"));
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if !folder.is_dir() {
        return Err(Error::write(path, format!("there is no folder {}", folder.display())));
    }
    Ok(())
}

/// How the name of a file begins while it is being written. It has the start of its final name.
fn unfinished_prefix(target: &Path) -> String {
    format!(".tg-unfinished-{:.32}-", target.file_name().unwrap_or_default().to_string_lossy())
}

/// Whether a file of this name beside `target` is a write to it that never ended.
pub fn is_unfinished(name: &OsStr, target: &Path) -> bool {
    name.to_string_lossy().starts_with(&unfinished_prefix(target))
}

/// A file that is whole under a temporary name beside its destination, and vanishes unless it is committed. A command that
/// writes several files stages all before it commits any.
#[must_use]
pub struct StagedFile {
    path: PathBuf,
    /// A device or a pipe has none, since it has been written to directly.
    pending: Option<PendingRename>,
}

struct PendingRename {
    temporary: NamedTempFile,
    /// What it is to replace.
    target: PathBuf,
}

impl StagedFile {
    /// Has `write` fill the file. A symbolic link is followed.
    pub fn new(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Self> {
        check_writable(path)?;
        match write_beside(path, write) {
            Ok(pending) => Ok(Self { path: path.into(), pending }),
            // What `write` passes on from elsewhere is no fault of this file.
            Err(error) => Err(error.downcast().unwrap_or_else(|error| Error::write(path, error))),
        }
    }

    /// Gives the file its name, by one rename.
    pub fn commit(self) -> Result<()> {
        let Some(PendingRename { temporary, target }) = self.pending else { return Ok(()) };
        temporary.persist(&target).map_err(|error| Error::write(&self.path, error.error))?;
        // This makes the new name last through a power cut. Some file systems refuse it.
        _ = File::open(target.with_file_name("")).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

fn write_beside(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<Option<PendingRename>> {
    /// What any new file gets, before the umask.
    const NEW_FILE_MODE: u32 = 0o666;
    if is_stream(path) {
        write_buffered(&File::options().append(true).open(path)?, write)?;
        return Ok(None);
    }
    let target = destination(path);
    let permissions = fs::metadata(path).map_or(Permissions::from_mode(NEW_FILE_MODE), |old| old.permissions());
    let temporary = tempfile::Builder::new()
        .prefix(&unfinished_prefix(&target))
        .permissions(permissions)
        .tempfile_in(target.with_file_name(""))?;
    write_buffered(temporary.as_file(), write)?;
    temporary.as_file().sync_all()?;
    Ok(Some(PendingRename { temporary, target }))
}

fn write_buffered(file: &File, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut buffered = BufWriter::new(file);
    write(&mut buffered)?;
    buffered.flush()
}

/// Has `write` fill a file, so that `path` never holds half of anything.
pub fn write_atomically(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    StagedFile::new(path, write)?.commit()
}
