//! The `.tg` language. This crate is internal: its API may change in any release.
//!
//! `syntax` turns text into a tree. `elaborate` runs that tree at compile time: constants are computed, loops unrolled
//! and calls inlined, so that only operations on tensors remain, and `lower` appends those to the graph. Most builtins
//! are written in `.tg`, in `library/`. [`onnx`] and [`pytorch`] import models through the same library.

mod diagnostics;
mod elaborate;
pub mod limits;
mod lower;
pub mod models;
pub mod onnx;
mod pins;
pub mod pytorch;
mod source;
mod syntax;

pub use diagnostics::{Diagnostics, Problem};
pub use pins::{PinError, apply_pin_flags};

use tg_ir::module::Module;

/// What the command line may change about a program.
#[derive(Clone, Debug, Default)]
pub struct SourceOptions {
    /// The name and the text of each `-D NAME=VALUE`. Of two for one name, the later counts.
    pub defines: Vec<(String, String)>,
    /// The entries to compile; with none, all of them.
    pub entries: Vec<String>,
    /// What the builtin `config` reads.
    pub config: serde_json::Value,
    pub checkpoint: Option<std::sync::Arc<dyn Checkpoint>>,
}

/// What a program may ask about the weights of its folder.
pub trait Checkpoint: std::fmt::Debug + Send + Sync {
    fn tensor_names(&self) -> Vec<&str>;

    fn are_equal(&self, first: &str, second: &str) -> bool;

    /// The element type of its largest tensor.
    fn main_dtype(&self) -> Option<tg_ir::types::DType>;
}

/// Compiles the program `text`, which messages and origins call `name`.
///
/// ```
/// let text = "const N = 2; entry main(x: f32[N, 3]) { output y = sum(x, axis: 0); }";
/// let module = tg_frontend::compile("sum.tg", text, &Default::default())?;
/// let entry = &module.entries[0];
/// assert_eq!(entry.graph[entry.outputs[0].1].ty.to_string(), "f32[3]");
/// # Ok::<(), tg_frontend::Diagnostics>(())
/// ```
pub fn compile(name: &str, text: &str, options: &SourceOptions) -> Result<Module, Diagnostics> {
    let _span = tracing::info_span!("parse").entered();
    within_limits(name, text, || elaborate::program(&source::SourceMap::new(name, text, &options.defines), options))
}

/// The program as `tg fmt` lays it out, with the same kind of line ends. Only its syntax is checked.
///
/// ```
/// assert_eq!(tg_frontend::format("a.tg", "const N=[ 1,-2 ] ;")?, "const N = [1, -2];\n");
/// # Ok::<(), tg_frontend::Diagnostics>(())
/// ```
pub fn format(name: &str, text: &str) -> Result<String, Diagnostics> {
    within_limits(name, text, || {
        let source = source::SourceText::new(name, text);
        let arena = syntax::ast::AstArena::new();
        let (_, problems) = syntax::items(&arena, &source, source::SourceId::Program);
        if !problems.is_empty() {
            return Err(Diagnostics::new(problems));
        }
        let formatted = syntax::format::format(&source.text);
        Ok(if text.contains("\r\n") { formatted.replace('\n', "\r\n") } else { formatted })
    })
}

/// Does `work` on a deep stack, unless `text` is too large.
fn within_limits<T: Send>(
    name: &str,
    text: &str,
    work: impl FnOnce() -> Result<T, Diagnostics> + Send,
) -> Result<T, Diagnostics> {
    let refuse = |message: String| Diagnostics::from(Problem::unplaced(message, None));
    if text.len() > limits::SOURCE_BYTES {
        return Err(refuse(format!("{name} is larger than the limit of {} bytes", limits::SOURCE_BYTES)));
    }
    on_deep_stack(work).unwrap_or_else(|error| Err(refuse(format!("cannot start a thread to read {name}: {error}"))))
}

/// Elaboration recurses as deeply as the limits allow, whatever stack the caller has.
fn on_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> std::io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(limits::STACK_BYTES).spawn_scoped(scope, work)?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
