//! How a queued command gets its dependencies, whether it is to run or is being captured into a graph.

use std::thread;

use crate::failure::{DriverResult, Rule};
use crate::handles::Handle;
use crate::state::command::StreamCommand;
use crate::state::context::Context;
use crate::state::stream::{
    Capture, CaptureMode, CapturedNode, GraphNode, QueuedCommand, Stream, StreamKind, StreamPosition,
};
use crate::state::task_id::TaskId;
use crate::system::System;

/// `CU_STREAM_LEGACY`, which the null stream also stands for.
const LEGACY: usize = 1;

impl System {
    /// The stream that a caller means by `handle`, and its context.
    pub fn stream(&self, mut handle: Handle<Stream>) -> DriverResult<(Handle<Stream>, Handle<Context>)> {
        if handle.0 <= LEGACY {
            handle = self.legacy_streams[&self.current_context()?];
        }
        Ok((handle, self.streams.get(handle)?.context))
    }

    /// The context of the stream that a caller means by `handle`.
    pub fn stream_context(&self, handle: Handle<Stream>) -> DriverResult<Handle<Context>> {
        let (_, context) = self.stream(handle)?;
        Ok(context)
    }

    /// Whether the stream that a caller means by `handle` takes part in a capture.
    pub fn is_capturing(&self, handle: Handle<Stream>) -> DriverResult<bool> {
        let (stream, _) = self.stream(handle)?;
        Ok(self.streams.get(stream)?.capturing.is_some())
    }

    /// Appends `command` to a stream.
    pub fn enqueue(&mut self, stream: Handle<Stream>, command: StreamCommand) -> DriverResult<StreamPosition> {
        self.enqueue_after(stream, command, None)
    }

    /// Appends `command` to a stream, to run once `after` has been reached too.
    pub fn enqueue_after(
        &mut self,
        stream: Handle<Stream>,
        command: StreamCommand,
        after: Option<StreamPosition>,
    ) -> DriverResult<StreamPosition> {
        let (stream, context) = self.stream(stream)?;
        let queued = QueuedCommand { context, stream, command };
        match (self.streams.get(stream)?.capturing, after) {
            (None, None) => self.submit(queued, None),
            (None, Some(StreamPosition::Task(task))) => self.submit(queued, Some(task)),
            // Waiting for a captured event is how a stream joins a capture.
            (None, Some(StreamPosition::Captured(awaited))) => {
                self.capture(awaited.capture, queued, vec![awaited.index])
            }
            (Some(last), None) => self.capture(last.capture, queued, vec![last.index]),
            (Some(_), Some(StreamPosition::Task(_))) => {
                Err(Rule::InvalidCapture.broken("a capturing stream waits for an event from outside the capture"))
            }
            (Some(last), Some(StreamPosition::Captured(awaited))) => {
                let same_capture = last.capture == awaited.capture;
                Rule::InvalidCapture.require(same_capture, "a stream waits for an event of another capture")?;
                self.capture(last.capture, queued, vec![last.index, awaited.index])
            }
        }
    }

    fn submit(&mut self, queued: QueuedCommand, after: Option<TaskId>) -> DriverResult<StreamPosition> {
        let handle = queued.stream;
        let stream = self.streams.get(handle)?;
        let mut dependencies: Vec<_> = stream.last.into_iter().chain(after).collect();
        for (_, other) in self.streams.iter() {
            let synchronises_implicitly = matches!(
                (stream.kind, other.kind),
                (StreamKind::Legacy, StreamKind::Blocking) | (StreamKind::Blocking, StreamKind::Legacy)
            );
            if other.context == queued.context && synchronises_implicitly {
                Rule::InvalidCapture
                    .require(other.capturing.is_none(), "the default stream would wait for a capture")?;
                dependencies.extend(other.last);
            }
        }
        let task = self.add_task(queued, dependencies)?;
        self.streams.get_mut(handle)?.last = Some(task);
        Ok(StreamPosition::Task(task))
    }

    /// Makes a task of a command. NCCL runs the calls on one communicator in order, whatever their streams.
    pub fn add_task(&mut self, queued: QueuedCommand, mut dependencies: Vec<TaskId>) -> DriverResult<TaskId> {
        let members: Vec<_> = match &queued.command {
            StreamCommand::Communicate(calls) => calls.iter().map(|call| call.member).collect(),
            _ => Vec::new(),
        };
        for &member in &members {
            dependencies.extend(self.network.members.get(member)?.last);
        }
        let task = self.tasks.add(queued, &dependencies);
        for member in members {
            self.network.members.get_mut(member)?.last = Some(task);
        }
        Ok(task)
    }

    /// Adds a node to a capture, in which the command's stream takes part from now on.
    pub fn capture(
        &mut self,
        handle: Handle<Capture>,
        queued: QueuedCommand,
        dependencies: Vec<usize>,
    ) -> DriverResult<StreamPosition> {
        let Ok(capture) = self.captures.get_mut(handle) else {
            return Err(Rule::InvalidCapture.broken("a stream waits for an event of a capture that has ended"));
        };
        let stream = self.streams.get_mut(queued.stream)?;
        Rule::InvalidCapture.require(stream.kind != StreamKind::Legacy, "the default stream cannot capture")?;
        let node = CapturedNode { capture: handle, index: capture.nodes.len() };
        stream.capturing = Some(node);
        capture.nodes.push(GraphNode { queued, dependencies });
        Ok(StreamPosition::Captured(node))
    }

    /// For calls that allocate or wait, which a capture's mode may forbid to its own thread or to all.
    pub fn forbid_during_capture(&self) -> DriverResult {
        let forbidden = self.captures.iter().any(|(_, capture)| match capture.mode {
            CaptureMode::Global => true,
            CaptureMode::ThreadLocal => capture.thread == thread::current().id(),
            CaptureMode::Relaxed => false,
        });
        Rule::InvalidCapture.require(!forbidden, "the mode of a capture in progress forbids this call")
    }

    /// The task that the host must wait for to reach `position`.
    pub fn awaitable(&self, position: StreamPosition) -> DriverResult<TaskId> {
        self.forbid_during_capture()?;
        match position {
            StreamPosition::Task(task) => Ok(task),
            StreamPosition::Captured(_) => {
                Err(Rule::InvalidCapture.broken("the host waits for work that was only captured"))
            }
        }
    }

    /// The task that finishes once all that is now in `stream` has.
    pub fn end_of(&mut self, stream: Handle<Stream>) -> DriverResult<TaskId> {
        let end = self.enqueue(stream, StreamCommand::Marker)?;
        self.awaitable(end)
    }
}
