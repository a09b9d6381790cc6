//! The text of a model, for quoting the line that a message is about.

use super::terminal::clipped;
use std::path::Path;
use tg_ir::graph::Origin;
use tg_ir::spelling::printable;

const MAX_EXCERPT_WIDTH: usize = 116;

/// It has no lines if the model is not text, or came through a pipe and so cannot be read again.
#[derive(Default)]
pub struct ModelText {
    pub lines: Vec<String>,
}

impl ModelText {
    pub fn read(path: &Path) -> Self {
        if !path.is_file() {
            return Self::default();
        }
        let text = crate::files::read_text(path, "a model").unwrap_or_default();
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        Self { lines: text.lines().map(|line| printable(&line.replace('\t', "    "))).collect() }
    }

    /// The line of `origin`, if that is in the model's own file, which is the first.
    pub fn line(&self, origin: Origin) -> Option<&str> {
        if origin.file.index() != 0 {
            return None;
        }
        let index = (origin.line as usize).checked_sub(1)?;
        self.lines.get(index).map(String::as_str)
    }

    /// The line with its number and a line end, or nothing.
    pub fn excerpt(&self, origin: Origin) -> String {
        match self.line(origin) {
            Some(line) => clipped(&format!("{:>5} | {}", origin.line, line.trim()), MAX_EXCERPT_WIDTH) + "\n",
            None => String::new(),
        }
    }
}
