//! Reads files of text. No more is read than a limit allows, since a wrong path may name a checkpoint or a device.

use crate::{Error, onnx, pytorch};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use tg_ir::encoding;
use tg_ir::plan::Plan;
use tg_ir::units::Bytes;

/// The greatest size of text IR, a lock or a profile.
const MAX_BYTES: u64 = 256 << 20;

/// The text of a `.tg` file.
pub fn read_source(path: &Path, wanted: &'static str) -> Result<String, Error> {
    read(path, tg_frontend::limits::SOURCE_BYTES as u64, wanted)
}

/// The text of a file that tg wrote, which should be `wanted`.
pub fn read_text(path: &Path, wanted: &'static str) -> Result<String, Error> {
    read(path, MAX_BYTES, wanted)
}

fn read(path: &Path, max_bytes: u64, wanted: &'static str) -> Result<String, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(max_bytes + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::Read { path: path.into(), cause })?;
    // A file of the wrong kind is named as such, even if it is too large as well.
    if Plan::has_magic(&bytes) {
        return Err(wrong_file(path, "a compiled plan", wanted));
    }
    if onnx::is_onnx(path) {
        return Err(wrong_file(path, "an ONNX model", wanted));
    }
    if pytorch::is_archive(path) {
        return Err(wrong_file(path, "a program of torch.export", wanted));
    }
    if bytes.len() as u64 > max_bytes {
        let cause = format!("it is larger than the limit of {} for {wanted}", Bytes(max_bytes));
        return Err(Error::Read { path: path.into(), cause: io::Error::other(cause) });
    }
    let decoded = encoding::decode(&bytes);
    if decoded.is_malformed {
        return Err(wrong_file(path, "not UTF-8 text", wanted));
    }
    Ok(decoded.text)
}

fn wrong_file(path: &Path, found: &'static str, wanted: &'static str) -> Error {
    Error::WrongFile { path: path.into(), found, wanted }
}
