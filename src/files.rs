//! Reads files of text. No more is read than a limit allows, since a wrong path may name a checkpoint or a device.

use crate::{Error, onnx};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use tg_ir::encoding;
use tg_ir::plan::Plan;
use tg_ir::units::Bytes;

/// The size of text IR, a lock or a profile.
const MOST_BYTES: u64 = 256 << 20;

/// The text of a `.tg` file.
pub fn read_source(path: &Path, wanted: &'static str) -> Result<String, Error> {
    read(path, tg_frontend::limits::SOURCE_BYTES as u64, wanted)
}

/// The text of a file that tg wrote, which should be `wanted`.
pub fn read_text(path: &Path, wanted: &'static str) -> Result<String, Error> {
    read(path, MOST_BYTES, wanted)
}

fn read(path: &Path, most: u64, wanted: &'static str) -> Result<String, Error> {
    let unreadable = |cause| Error::Read { path: path.into(), cause };
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(most + 1).read_to_end(&mut bytes)).map_err(unreadable)?;
    let wrong = |found| Error::WrongFile { path: path.into(), found, wanted };
    if Plan::has_magic(&bytes) {
        return Err(wrong("a compiled plan"));
    }
    if onnx::is_onnx(path) {
        return Err(wrong("an ONNX model"));
    }
    if bytes.len() as u64 > most {
        return Err(unreadable(io::Error::other(format!(
            "it is larger than the limit of {} for {wanted}",
            Bytes(most)
        ))));
    }
    let decoded = encoding::decode(&bytes);
    if decoded.is_malformed {
        return Err(wrong("not UTF-8 text"));
    }
    Ok(decoded.text.into_owned())
}
