//! `tg fmt`.

use super::output::{print, remark};
use super::{CommandError, CommandResult};
use crate::Error;
use crate::files::read_source;
use std::path::{Path, PathBuf};
use tg_ir::spelling::printable;

#[derive(clap::Args)]
pub struct FormatCommand {
    /// The .tg files to rewrite, or - to go from standard input to standard output
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Change nothing: list the files that would change, and fail if there are any
    #[arg(long)]
    check: bool,
}

impl FormatCommand {
    /// Whether the file is formatted now.
    fn format(&self, path: &Path) -> CommandResult<bool> {
        let is_piped = path == "-";
        let name = path.to_string_lossy();
        let text = read_source(if is_piped { "/dev/stdin".as_ref() } else { path }, "a .tg file")?;
        let formatted = tg_frontend::format(&name, &text)?;
        let is_changed = formatted != text;
        if self.check {
            if is_changed {
                print(&(printable(&name) + "\n"))?;
            }
            return Ok(!is_changed);
        }
        if is_piped {
            print(&formatted)?;
        } else if is_changed {
            tg_runtime::write_atomically(path, |file| file.write_all(formatted.as_bytes()))?;
        }
        Ok(true)
    }

    /// A file that does not parse is left as it is, and does not hold up the others.
    pub fn run(self) -> CommandResult {
        let mut unformatted = 0;
        for path in &self.files {
            match self.format(path) {
                Ok(true) => {}
                Ok(false) => unformatted += 1,
                Err(CommandError::Compiler(Error::Source(diagnostics))) => {
                    remark(diagnostics.render().trim_end());
                    unformatted += 1;
                }
                Err(error) => return Err(error),
            }
        }
        if unformatted > 0 {
            return Err(CommandError::Failed(format!("not formatted: {unformatted} of {}", self.files.len())));
        }
        Ok(())
    }
}
