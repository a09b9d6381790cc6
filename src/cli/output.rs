//! What commands print and write.

use super::CommandResult;
use std::io::{self, Write};
use std::path::Path;
use tg_runtime::StagedFile;
use tg_runtime::cli::CliError;

/// Prints a result. A reader that stops early, as `head` does, is no failure.
pub fn print(text: &str) -> CommandResult {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(CliError::Stdout(error).into()),
        _ => Ok(()),
    }
}

/// Prints `json` if that was asked for, or else `text`.
pub fn answer(is_json: bool, json: impl FnOnce() -> serde_json::Value, text: impl FnOnce() -> String) -> CommandResult {
    if !is_json {
        return print(&text());
    }
    let mut escaped = String::new();
    for character in format!("{:#}\n", json()).chars() {
        // JSON lets these controls stand in a string, but a terminal would obey them.
        if character.is_control() && character > '~' {
            escaped += &format!("\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    print(&escaped)
}

/// Says something on standard error, where a failure has nowhere to be reported.
pub fn remark(text: impl std::fmt::Display) {
    _ = writeln!(io::stderr(), "{text}");
}

/// Writes a whole file or none. The command's [`FileGuard`](tg_runtime::cli::Guard) must know of it.
pub fn write(path: &Path, bytes: &[u8]) -> CommandResult {
    Ok(prepare_write(path, bytes)?.commit()?)
}

/// Writes a temporary file, which takes the place of `path` when it is committed.
pub fn prepare_write(path: &Path, bytes: &[u8]) -> CommandResult<StagedFile> {
    Ok(StagedFile::new(path, |file| file.write_all(bytes))?)
}
