//! Describes a topology in text, in JSON and as a picture.

mod describe;
mod svg;
#[cfg(test)]
mod tests;
mod tree;

pub use describe::{MAX_DEVICES_IN_JSON, catalogue_json, title, write_catalogue, write_json, write_text};
pub use svg::to_svg;
pub(super) use tree::TreeLayout;
