//! Says on standard error what a long search is doing.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};
use tg_ir::layout::MeshAxis;

/// A search that has taken this long starts to say what it is doing.
const QUIET_TIME: Duration = Duration::from_secs(2);

/// Goes to the start of a terminal's line, and clears it.
const CLEAR_LINE: &str = "\r\x1b[K";

/// Runs `search`, and gives it a function to call with each mesh that it tries.
pub fn with_progress<T>(activity: &str, search: impl FnOnce(&mut dyn FnMut(&[MeshAxis])) -> T) -> T {
    let start = Instant::now();
    let is_terminal = stderr().is_terminal();
    let mut meshes_tried = 0;
    let result = search(&mut |axes| {
        meshes_tried += 1;
        if start.elapsed() > QUIET_TIME {
            let line = format!("{activity}: mesh {meshes_tried}, {}", MeshAxis::describe(axes));
            // On a terminal each line takes the place of the last.
            let text = if is_terminal { format!("{CLEAR_LINE}{line}") } else { line + "\n" };
            _ = stderr().write_all(text.as_bytes());
        }
    });
    if is_terminal && start.elapsed() > QUIET_TIME {
        _ = stderr().write_all(CLEAR_LINE.as_bytes());
    }
    result
}
