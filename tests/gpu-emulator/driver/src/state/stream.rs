//! Streams, events, and the graphs that are captured from streams.

use std::sync::Arc;
use std::thread::ThreadId;

use super::command::StreamCommand;
use super::context::Context;
use super::task_id::TaskId;
use crate::handles::Handle;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamKind {
    /// A context's default stream. It waits for the context's blocking streams, and they wait for it.
    Legacy,
    Blocking,
    NonBlocking,
}

pub struct Stream {
    pub context: Handle<Context>,
    pub kind: StreamKind,
    pub last: Option<TaskId>,
    /// The stream's last node in the capture that it takes part in.
    pub capturing: Option<CapturedNode>,
}

impl Stream {
    pub fn new(context: Handle<Context>, kind: StreamKind) -> Stream {
        Stream { context, kind, last: None, capturing: None }
    }
}

/// A command, and where it was queued.
#[derive(Clone)]
pub struct QueuedCommand {
    pub context: Handle<Context>,
    pub stream: Handle<Stream>,
    pub command: StreamCommand,
}

/// The point in a stream just after one command.
#[derive(Clone, Copy)]
pub enum StreamPosition {
    Task(TaskId),
    Captured(CapturedNode),
}

/// A node of a graph that is being captured.
#[derive(Clone, Copy)]
pub struct CapturedNode {
    pub capture: Handle<Capture>,
    pub index: usize,
}

pub struct Event {
    pub context: Handle<Context>,
    pub timed: bool,
    pub recorded: Option<StreamPosition>,
}

/// Nodes depend only on earlier ones. The first is a marker, and all others come after it.
pub struct GraphNode {
    pub queued: QueuedCommand,
    pub dependencies: Vec<usize>,
}

/// A `CUstreamCaptureMode`: which threads may not allocate or wait during the capture.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CaptureMode {
    /// No thread may.
    Global,
    /// The thread that began the capture may not.
    ThreadLocal,
    /// Every thread may.
    Relaxed,
}

pub struct Capture {
    /// The stream in which the capture began, and must end.
    pub origin: Handle<Stream>,
    pub mode: CaptureMode,
    pub thread: ThreadId,
    pub nodes: Vec<GraphNode>,
}

/// Every node that is not a marker comes before the last one.
pub struct Graph {
    pub nodes: Arc<[GraphNode]>,
}

pub struct Executable {
    pub nodes: Arc<[GraphNode]>,
    /// The end of the previous launch, which the next one waits for.
    pub last: Option<StreamPosition>,
}
