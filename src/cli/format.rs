//! `tg fmt`.

use super::{Failure, Outcome, print, remark};
use crate::Error;
use crate::files::read_source;
use std::path::{Path, PathBuf};
use tg_ir::spelling::printable;

#[derive(clap::Args)]
pub struct Format {
    /// The .tg files to rewrite, or - to go from standard input to standard output
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Change nothing: list the files that would change, and fail if there are any
    #[arg(long)]
    check: bool,
}

impl Format {
    /// Whether the file is formatted now.
    fn format(&self, path: &Path) -> Outcome<bool> {
        let (is_piped, name) = (path == "-", path.to_string_lossy());
        let text = read_source(if is_piped { "/dev/stdin".as_ref() } else { path }, "a .tg file")?;
        let formatted = tg_frontend::format(&name, &text)?;
        match (self.check, formatted == text) {
            (true, false) => return print(&(printable(&name) + "\n")).map(|()| false),
            (false, _) if is_piped => print(&formatted)?,
            (false, false) => tg_runtime::write_atomically(path, |file| file.write_all(formatted.as_bytes()))?,
            (_, true) => {}
        }
        Ok(true)
    }

    /// A file that does not parse is left as it is, and does not hold up the others.
    pub fn run(self) -> Outcome {
        let mut left = 0;
        for path in &self.files {
            match self.format(path) {
                Err(Failure::Compiler(Error::Source(diagnostics))) => {
                    remark(diagnostics.render().trim_end());
                    left += 1;
                }
                outcome => left += usize::from(!outcome?),
            }
        }
        if left == 0 { Ok(()) } else { Err(Failure::Check(format!("not formatted: {left} of {}", self.files.len()))) }
    }
}
