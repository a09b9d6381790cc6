//! The calls on streams and events.

use std::ffi::{c_int, c_uint};

use super::{Code, Status, call};
use crate::failure::{DriverResult, Rule};
use crate::handles::{Handle, Out, put};
use crate::state::command::StreamCommand;
use crate::state::stream::{Event, Stream, StreamKind};
use crate::state::task_id::TaskId;
use crate::system::{Locked, System};

const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_BLOCKING_SYNC: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
/// The range of stream priorities, in which a lower number is more urgent.
const LEAST_PRIORITY: c_int = 0;
const GREATEST_PRIORITY: c_int = -5;
/// What every interval between two events measures. The emulator is never a source of timings.
const ELAPSED_MILLISECONDS: f32 = 1.0;

impl Locked {
    pub(super) fn synchronise_stream(&mut self, stream: Handle<Stream>) -> DriverResult {
        let end = self.end_of(stream)?;
        self.finish(&[end])
    }

    /// Answers a query about `task`. The first finds nothing done; later ones run what can be run without blocking.
    fn query(&mut self, task: Option<TaskId>) -> DriverResult {
        let Some(task) = task else { return Ok(()) };
        let repeated = self.tasks.note_query(task);
        while repeated && self.tasks.is_pending(task) {
            self.complete_remote_calls()?;
            if !self.tasks.any_ready() {
                break;
            }
            self.step()?;
        }
        if self.tasks.is_pending(task) { Err(Status::NOT_READY.into()) } else { self.finish(&[task]) }
    }
}

fn recorded_task(system: &System, event: Handle<Event>) -> DriverResult<Option<TaskId>> {
    system.events.get(event)?.recorded.map(|position| system.awaitable(position)).transpose()
}

fn create(system: &mut System, out: Out<Handle<Stream>>, flags: c_uint) -> DriverResult {
    Rule::InvalidCall.require(flags <= STREAM_NON_BLOCKING, "unknown flags")?;
    let kind = if flags == STREAM_NON_BLOCKING { StreamKind::NonBlocking } else { StreamKind::Blocking };
    put(out, system.streams.insert(Stream::new(system.current_context()?, kind)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle<Stream>>, flags: c_uint) -> Code {
    call("cuStreamCreate", |system| create(system, stream, flags))
}

/// A priority is only a hint, so the adversary is free to ignore it.
#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: Out<Handle<Stream>>, flags: c_uint, _priority: c_int) -> Code {
    call("cuStreamCreateWithPriority", |system| create(system, stream, flags))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(least: Out<c_int>, greatest: Out<c_int>) -> Code {
    call("cuCtxGetStreamPriorityRange", |system| {
        system.current_context()?;
        if least.is_some() {
            put(least, LEAST_PRIORITY)?;
        }
        if greatest.is_some() {
            put(greatest, GREATEST_PRIORITY)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle<Stream>) -> Code {
    call("cuStreamDestroy_v2", |system| {
        Rule::InvalidCapture
            .require(system.streams.remove(stream)?.capturing.is_none(), "the stream is still capturing")
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle<Stream>) -> Code {
    call("cuStreamSynchronize", |system| system.synchronise_stream(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle<Stream>) -> Code {
    call("cuStreamQuery", |system| {
        let (stream, _) = system.stream(stream)?;
        let &Stream { last, capturing, .. } = system.streams.get(stream)?;
        Rule::InvalidCapture.require(capturing.is_none(), "a capturing stream is queried")?;
        system.query(last)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle<Stream>, event: Handle<Event>, flags: c_uint) -> Code {
    call("cuStreamWaitEvent", |system| {
        Rule::NotEmulated.require(flags == 0, "an external event wait")?;
        // As on hardware, an event that has not been recorded yet holds nothing back.
        let recorded = system.events.get(event)?.recorded;
        system.enqueue_after(stream, StreamCommand::Marker, recorded).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle<Event>>, flags: c_uint) -> Code {
    call("cuEventCreate", |system| {
        Rule::NotEmulated.require(flags & !(EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING) == 0, "these event flags")?;
        let new =
            Event { context: system.current_context()?, timed: flags & EVENT_DISABLE_TIMING == 0, recorded: None };
        put(event, system.events.insert(new))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle<Event>) -> Code {
    call("cuEventDestroy_v2", |system| system.events.remove(event).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle<Event>, stream: Handle<Stream>) -> Code {
    call("cuEventRecord", |system| {
        system.same_context(
            ("the event", system.events.get(event)?.context),
            ("the stream", system.stream_context(stream)?),
        )?;
        system.events.get_mut(event)?.recorded = Some(system.enqueue(stream, StreamCommand::Marker)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle<Event>) -> Code {
    call("cuEventSynchronize", |system| recorded_task(system, event).and_then(|task| system.finish(task.as_slice())))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle<Event>) -> Code {
    call("cuEventQuery", |system| recorded_task(system, event).and_then(|task| system.query(task)))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle<Event>, end: Handle<Event>) -> Code {
    call("cuEventElapsedTime", |system| {
        for event in [start, end] {
            let timed = system.events.get(event)?.timed;
            let Some(task) = recorded_task(system, event)?.filter(|_| timed) else {
                return Err(Rule::InvalidCall.broken("an event is untimed or unrecorded"));
            };
            if system.tasks.is_pending(task) {
                return Err(Status::NOT_READY.into());
            }
        }
        put(milliseconds, ELAPSED_MILLISECONDS)
    })
}
