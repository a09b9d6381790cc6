//! The objects that the stand-ins keep between calls. They refer to one another only by handle, and know nothing of
//! the `System` that holds them.

pub mod command;
pub mod context;
pub mod module;
pub mod nccl;
pub mod pinned;
pub mod stream;
pub mod task_id;
pub mod tasks;
