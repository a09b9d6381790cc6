//! The vocabulary that the stages of tg share. This crate is internal: its API may change in any release.

pub mod check;
pub mod encoding;
pub mod graph;
pub mod ids;
pub mod interpret;
pub mod kernel;
pub mod layout;
pub mod lock;
pub mod microbatch;
pub mod module;
pub mod op;
pub mod plan;
pub mod quantity;
pub mod spelling;
pub mod tensor;
pub mod text;
pub mod types;
pub mod units;
pub mod verify;
