//! What the runtime needs of a kind of device, and the interpreter that runs steps on one.
//!
//! Every device is driven by a host thread of its own. It touches only its own arena, and reaches the others through a
//! [`Transport`].

use crate::error::{Error, Result};
use crate::pool::{Patience, Pool, lock};
use crate::steps::{Route, Step, Work};
use std::ops::Range;
use std::sync::Mutex;
use std::time::Instant;
use tg_ir::ids::{EventId, KernelId};
use tg_ir::plan::{InstructionPosition, LibraryCall, Stream};
use tg_ir::units::{Bytes, Seconds};

/// Supplies one chunk of a write, given the chunk's distance from the start of the write.
pub type Fill<'a> = dyn Fn(u64, &mut [u8]) -> Result<()> + Sync + 'a;
/// Takes one chunk of a read, given the chunk's distance from the start of the read.
pub type Drain<'a> = dyn Fn(u64, &[u8]) + Sync + 'a;

/// An arena, and two streams of work on it. Addresses are offsets into the arena.
///
/// The host's accesses are ordered with the compute stream. They come in chunks that split no element, in any order and
/// on any threads.
pub trait Device: Send {
    fn write(&mut self, offset: u64, bytes: u64, fill: &Fill) -> Result<()>;
    fn read(&mut self, offset: u64, bytes: u64, drain: &Drain) -> Result<()>;
    fn clear(&mut self, offset: u64, bytes: u64) -> Result<()>;
    /// Offers the host's memory in the place of an input or output at `offset`, and tells whether the device takes it.
    ///
    /// # Safety
    ///
    /// The call must be the one in progress, and the memory must stay valid until it ends. Meanwhile nothing else may write
    /// it, nor read it if it is an output's.
    unsafe fn lend(&mut self, _offset: u64, _memory: *mut [u8]) -> bool {
        false
    }
    /// Whether the device has taken such memory in this call.
    fn has_borrowed(&self, _offset: u64) -> bool {
        false
    }
    fn launch(&mut self, stream: Stream, kernel: KernelId, buffers: &[u64]) -> Result<()>;
    fn copy(&mut self, stream: Stream, from: u64, to: u64, bytes: u64) -> Result<()>;
    fn record(&mut self, stream: Stream, event: EventId) -> Result<()>;
    fn wait(&mut self, stream: Stream, event: EventId) -> Result<()>;
    /// Notes the time at which the stream comes here.
    fn mark(&mut self, stream: Stream) -> Result<()>;
    /// The times of the marks so far, which have all been passed, from the first.
    fn take_marks(&mut self) -> Result<Vec<Seconds>>;
}

/// Moves bytes between the arenas of devices of kind `D`.
pub trait Transport<D>: Send + Sync {
    /// Carries out one device's part in an exchange, and counts the bytes that leave the device.
    fn exchange(&self, device: &mut D, stream: Stream, route: &Route) -> Result<Bytes>;

    /// Only a transport that has a library is given such steps.
    fn library(&self, _: &mut D, _: Stream, _: &LibraryCall) -> Result<Bytes> {
        unreachable!("library calls were replaced at load")
    }
}

/// One step of a timed call.
#[derive(Clone, Debug)]
pub struct Timed {
    pub position: InstructionPosition,
    pub stream: Stream,
    pub sent: Bytes,
    /// From the start of the device's call.
    pub time: Range<Seconds>,
}

/// What is known of one device's last call.
#[derive(Debug, Default)]
pub struct Log {
    pub sent: Bytes,
    /// The instruction at which it failed by itself.
    pub failed_at: Option<InstructionPosition>,
    /// Whether steps are to be timed; and if so, when the call began and how they went.
    pub is_timed: bool,
    pub began: Option<Instant>,
    pub steps: Vec<Timed>,
}

impl Log {
    pub fn begin(&mut self, device: &mut dyn Device) -> Result<()> {
        self.steps.clear();
        (self.failed_at, self.began) = (None, self.is_timed.then(Instant::now));
        if self.is_timed { device.mark(Stream::Compute) } else { Ok(()) }
    }

    /// The device must have ended its work.
    pub fn end(&mut self, device: &mut dyn Device) -> Result<()> {
        let marks = device.take_marks()?;
        self.steps.iter_mut().enumerate().for_each(|(at, step)| step.time = marks[2 * at + 1]..marks[2 * at + 2]);
        Ok(())
    }
}

/// Runs steps, or queues them if the device is asynchronous, and counts the bytes sent.
pub fn interpret<D: Device>(
    steps: &[Step],
    device: &mut D,
    transport: &dyn Transport<D>,
    log: &mut Log,
) -> Result<Bytes> {
    let mut total = Bytes(0);
    for &Step { stream, ref work, position } in steps {
        let is_timed = log.is_timed && !matches!(work, Work::Record(_) | Work::Wait(_));
        if is_timed {
            device.mark(stream)?;
        }
        let sent = match work {
            Work::Launch { kernel, buffers } => device.launch(stream, *kernel, buffers).map(|()| Bytes(0)),
            Work::Copy { from, to, bytes } => device.copy(stream, *from, *to, *bytes).map(|()| Bytes(0)),
            Work::Exchange(route) => transport.exchange(device, stream, route),
            Work::Library(call) => transport.library(device, stream, call),
            Work::Record(event) => device.record(stream, *event).map(|()| Bytes(0)),
            Work::Wait(event) => device.wait(stream, *event).map(|()| Bytes(0)),
        };
        let sent =
            sent.inspect_err(|error| log.failed_at = (!matches!(error, Error::Abandoned)).then_some(position))?;
        if is_timed {
            device.mark(stream)?;
            log.steps.push(Timed { position, stream, sent, time: Range::default() });
        }
        total += sent;
    }
    Ok(total)
}

/// Something that the host does to the device of each rank.
pub type Visit<'a> = dyn Fn(usize, &mut dyn Device) -> Result<()> + Sync + 'a;

/// The devices of a plan that this process drives, with its code loaded and a transport between them.
pub trait Machine: Send {
    /// Visits all devices at once.
    fn visit(&mut self, visit: &Visit) -> Result<()>;
    /// Has every device take its inputs, run an entry and hand over its outputs. There is a log for each rank.
    fn call(&mut self, entry: usize, feed: &Visit, collect: &Visit, logs: &[Mutex<Log>]) -> Result<()>;
    /// The hardware, in a few words.
    fn hardware(&self) -> String;
    fn transport(&self) -> &'static str;
    /// The driver's number for the GPU of one of its ranks.
    fn gpu(&self, _rank: usize) -> Option<usize> {
        None
    }
}

/// Devices and the threads that drive them.
pub struct Team<D> {
    threads: Pool,
    /// Each with its rank.
    devices: Vec<(usize, Mutex<D>)>,
}

impl<D: Send> Team<D> {
    pub fn new(devices: impl Iterator<Item = (usize, D)>, patience: Patience) -> Result<Self> {
        let devices: Vec<_> = devices.map(|(rank, device)| (rank, Mutex::new(device))).collect();
        Ok(Self { threads: Pool::new(devices.len(), patience)?, devices })
    }

    /// Runs `job` on all devices at once. The error is that of the device that failed by itself, if one did.
    pub fn each(&mut self, job: impl Fn(usize, &mut D) -> Result<()> + Sync) -> Result<()> {
        let (devices, failure) = (&self.devices, Failure::default());
        let task = |_, place: u64| {
            let (rank, device) = &devices[place as usize];
            failure.note(job(*rank, &mut lock(device)));
        };
        self.threads.run(devices.len() as u64, task);
        failure.into_result()
    }
}

/// The first error among concurrent tasks.
#[derive(Default)]
pub struct Failure(Mutex<Option<Error>>);

impl Failure {
    pub fn note(&self, result: Result<()>) {
        if let Err(error) = result
            && let slot @ (None | Some(Error::Abandoned)) = &mut *lock(&self.0)
        {
            *slot = Some(error);
        }
    }

    pub fn into_result(self) -> Result<()> {
        lock(&self.0).take().map_or(Ok(()), Err)
    }
}
