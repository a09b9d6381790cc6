//! The text of a model, for quoting the line that a message is about.

use super::table::clipped;
use std::path::Path;
use tg_ir::graph::Origin;
use tg_ir::spelling::printable;

const WIDEST_EXCERPT: usize = 116;

/// It has no lines if the model has none, or came through a pipe and so cannot be read again.
#[derive(Default)]
pub struct Source {
    pub lines: Vec<String>,
}

impl Source {
    pub fn read(path: &Path) -> Self {
        let text = path.is_file().then(|| crate::files::read_text(path, "a model").ok()).flatten().unwrap_or_default();
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        Self { lines: text.lines().map(|line| printable(&line.replace('\t', "    "))).collect() }
    }

    /// The line with its number and a line end, or nothing.
    pub fn excerpt(&self, origin: Origin) -> String {
        let line = (origin.line as usize).checked_sub(1).filter(|_| origin.file.index() == 0);
        let text = line.and_then(|line| self.lines.get(line));
        text.map_or(String::new(), |text| {
            clipped(&format!("{:>5} | {}", origin.line, text.trim()), WIDEST_EXCERPT) + "\n"
        })
    }
}
