//! The name by which streams, events and communicators refer to queued work.

/// Tasks are numbered in the order in which they were queued.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskId(pub(super) u64);
