//! The text form of a module, which `docs/ir.md` describes. Reading what was printed gives an equal module.
//!
//! ```
//! let text = "tg-ir 1
//! entry main {
//!   input x: f32[2, 3]
//!   %x = input x : f32[2, 3]
//!   %total = reduce sum [1] %x : f32[2, 1]
//!   output y = %total
//! }";
//! let module = tg_ir::text::parse("sum.tgir", text)?;
//! assert_eq!(tg_ir::text::parse("again.tgir", &tg_ir::text::print(&module))?, module);
//! # Ok::<(), tg_ir::text::TextError>(())
//! ```

mod dot;
mod layouts;
pub mod lock;
mod ops;
mod parse;
mod print;
mod tokens;

pub use dot::dot;
pub use layouts::{layout, pin};
pub use ops::op;
pub use parse::parse;
pub use print::{print, rule};

/// The version of the text form, which its first line gives.
pub const VERSION: u32 = 1;

/// Why a text is not a module.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{file}:{line}: {message}")]
pub struct TextError {
    pub file: String,
    pub line: u32,
    pub message: String,
}

/// The items with commas between them.
pub(crate) fn commas<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
