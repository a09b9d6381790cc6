//! tg's own topology files, which `docs/topologies.md` describes. What is written reads back as the same topology.

mod fields;
mod read;
mod settings;
mod write;

pub(super) use read::read;
pub use write::to_toml;

/// The `version` of a topology file.
pub const FORMAT_VERSION: usize = 1;
