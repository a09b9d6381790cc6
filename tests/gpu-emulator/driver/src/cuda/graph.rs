//! Stream capture and graphs.
//!
//! A graph keeps only the dependencies that were captured, so its branches run in the adversary's order too.

use std::ffi::{c_int, c_ulonglong};
use std::sync::Arc;
use std::thread;

use super::{Code, call};
use crate::failure::{DriverResult, Rule};
use crate::handles::{Handle, Out, put};
use crate::state::command::StreamCommand;
use crate::state::stream::{Capture, CaptureMode, Executable, Graph, GraphNode, QueuedCommand, Stream, StreamPosition};

/// Reads a `CUstreamCaptureMode`.
fn capture_mode(value: c_int) -> DriverResult<CaptureMode> {
    match value {
        0 => Ok(CaptureMode::Global),
        1 => Ok(CaptureMode::ThreadLocal),
        2 => Ok(CaptureMode::Relaxed),
        _ => Err(Rule::InvalidCall.broken("unknown capture mode")),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle<Stream>, mode: c_int) -> Code {
    call("cuStreamBeginCapture_v2", |system| {
        let (stream, context) = system.stream(stream)?;
        let mode = capture_mode(mode)?;
        Rule::InvalidCapture.require(!system.is_capturing(stream)?, "the stream is already capturing")?;
        let thread = thread::current().id();
        let capture = system.captures.insert(Capture { origin: stream, mode, thread, nodes: Vec::new() });
        let root = QueuedCommand { context, stream, command: StreamCommand::Marker };
        system.capture(capture, root, Vec::new()).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle<Stream>, status: Out<c_int>) -> Code {
    call("cuStreamIsCapturing", |system| put(status, system.is_capturing(stream)?.into()))
}

/// Whether every node that is not a marker comes before the last one.
fn is_joined(nodes: &[GraphNode]) -> bool {
    // Nodes depend only on earlier ones, so one pass backwards finds all that the last one waits for.
    let mut precedes_last = vec![false; nodes.len()];
    for (index, node) in nodes.iter().enumerate().rev() {
        if precedes_last[index] || index + 1 == nodes.len() {
            for &dependency in &node.dependencies {
                precedes_last[dependency] = true;
            }
        } else if !matches!(node.queued.command, StreamCommand::Marker) {
            return false;
        }
    }
    true
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle<Stream>, graph: Out<Handle<Graph>>) -> Code {
    call("cuStreamEndCapture", |system| {
        let StreamPosition::Captured(end) = system.enqueue(stream, StreamCommand::Marker)? else {
            return Err(Rule::InvalidCapture.broken("the stream is not capturing"));
        };
        let Capture { origin, mode, thread, nodes } = system.captures.remove(end.capture)?;
        Rule::InvalidCapture.require(origin == stream, "the capture began in another stream")?;
        let may_end_here = mode == CaptureMode::Relaxed || thread == thread::current().id();
        Rule::InvalidCapture.require(may_end_here, "the capture began in another thread")?;
        Rule::InvalidCapture.require(is_joined(&nodes), "a forked stream has work that was never joined")?;
        for node in &nodes {
            system.streams.get_mut(node.queued.stream)?.capturing = None;
        }
        put(graph, system.graphs.insert(Graph { nodes: nodes.into() }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    executable: Out<Handle<Executable>>,
    graph: Handle<Graph>,
    flags: c_ulonglong,
) -> Code {
    /// `AUTO_FREE_ON_LAUNCH` and `USE_NODE_PRIORITY`, neither of which changes a result here.
    const HARMLESS: c_ulonglong = 1 | 8;
    call("cuGraphInstantiateWithFlags", |system| {
        Rule::NotEmulated.require(flags & !HARMLESS == 0, "these instantiation flags")?;
        let nodes = Arc::clone(&system.graphs.get(graph)?.nodes);
        put(executable, system.executables.insert(Executable { nodes, last: None }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(executable: Handle<Executable>, stream: Handle<Stream>) -> Code {
    call("cuGraphUpload", |system| system.executables.get(executable).and(system.stream(stream)).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle<Executable>, stream: Handle<Stream>) -> Code {
    call("cuGraphLaunch", |system| {
        let Executable { nodes, last } = system.executables.get(executable)?;
        let nodes = Arc::clone(nodes);
        let last = *last;
        system.same_context(("the graph", nodes[0].queued.context), ("the stream", system.stream_context(stream)?))?;
        let StreamPosition::Task(start) = system.enqueue_after(stream, StreamCommand::Marker, last)? else {
            return Err(Rule::InvalidCapture.broken("a graph is launched into a capturing stream"));
        };
        // The marker in the launching stream stands for the root node.
        let mut tasks = vec![start];
        for node in &nodes[1..] {
            let dependencies = node.dependencies.iter().map(|&index| tasks[index]).collect();
            tasks.push(system.add_task(node.queued.clone(), dependencies)?);
        }
        let end =
            system.enqueue_after(stream, StreamCommand::Marker, tasks.last().copied().map(StreamPosition::Task))?;
        system.executables.get_mut(executable)?.last = Some(end);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle<Graph>) -> Code {
    call("cuGraphDestroy", |system| system.graphs.remove(graph).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle<Executable>) -> Code {
    call("cuGraphExecDestroy", |system| system.executables.remove(executable).map(drop))
}
