//! What the runtime needs of a kind of device.
//!
//! Every device is driven by a host thread of its own. It touches only its own arena, and reaches the others through a
//! [`Transport`].

use crate::command_loop::ExchangeScratch;
use crate::commands::RankExchange;
use crate::error::{Error, Result};
use crate::sync::{WaitPolicy, lock};
use crate::thread_pool::ThreadPool;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Instant;
use tg_ir::ids::{EventId, KernelId};
use tg_ir::plan::{InstructionPosition, LibraryCall, Stream};
use tg_ir::units::{Bytes, Seconds};

/// Supplies one chunk of a write, given the chunk's distance from the start of the write.
pub type ChunkProducer<'a> = dyn Fn(u64, &mut [u8]) -> Result<()> + Sync + 'a;
/// Takes one chunk of a read, given the chunk's distance from the start of the read.
pub type ChunkConsumer<'a> = dyn Fn(u64, &[u8]) + Sync + 'a;

/// An arena, and two streams of work on it. Addresses are offsets into the arena.
///
/// The host's accesses are ordered with the compute stream. They come in chunks that split no element, in any order and
/// on any threads.
pub trait RuntimeDevice: Send {
    fn write(&mut self, offset: u64, bytes: u64, produce: &ChunkProducer) -> Result<()>;

    fn read(&mut self, offset: u64, bytes: u64, consume: &ChunkConsumer) -> Result<()>;

    fn clear(&mut self, offset: u64, bytes: u64) -> Result<()>;

    /// Offers the host's memory in the place of an input or output at `offset`, and tells whether the device takes it.
    ///
    /// # Safety
    ///
    /// The call must be the one in progress, and the memory must stay valid until it ends. Meanwhile nothing else may write
    /// it, nor read it if it is an output's.
    unsafe fn bind_zero_copy(&mut self, _offset: u64, _memory: *mut [u8]) -> bool {
        false
    }

    /// Whether the device has taken such memory in this call.
    fn is_zero_copy(&self, _offset: u64) -> bool {
        false
    }

    fn launch(&mut self, stream: Stream, kernel: KernelId, buffers: &[u64]) -> Result<()>;

    fn copy(&mut self, stream: Stream, from: u64, to: u64, bytes: u64) -> Result<()>;

    fn record(&mut self, stream: Stream, event: EventId) -> Result<()>;

    fn wait(&mut self, stream: Stream, event: EventId) -> Result<()>;

    /// Notes the time at which the stream comes here.
    fn timestamp(&mut self, stream: Stream) -> Result<()>;

    /// The timestamps so far, which must all have been passed, counted from the first.
    fn take_timestamps(&mut self) -> Result<Vec<Seconds>>;
}

/// Moves bytes between the arenas of devices of kind `D`.
pub trait Transport<D>: Send + Sync {
    /// Carries out one device's sends and receives, and counts the bytes that leave the device.
    fn exchange(&self, device: &mut D, stream: Stream, exchange: &RankExchange) -> Result<Bytes>;

    /// Waits until `stream` has come here, and reads numbers from the arena that say what to queue next.
    fn read_counts(&self, device: &mut D, stream: Stream, offset: u64, counts: &mut [i32]) -> Result<()>;

    /// Only a transport that has a library of collectives is given such commands.
    fn library_call(&self, _: &mut D, _: Stream, _: &LibraryCall) -> Result<Bytes> {
        unreachable!("library calls were replaced at load")
    }
}

/// Fills `counts` from the bytes that an arena has them in.
pub fn decode_counts(bytes: &[u8], counts: &mut [i32]) {
    for (count, bytes) in counts.iter_mut().zip(bytes.as_chunks().0) {
        *count = i32::from_le_bytes(*bytes);
    }
}

/// One command of a timed call.
#[derive(Clone, Debug)]
pub struct TimedCommand {
    pub position: InstructionPosition,
    pub stream: Stream,
    pub sent: Bytes,
    /// From the start of the device's call.
    pub time: Range<Seconds>,
}

/// What is known of one device's last call.
#[derive(Debug, Default)]
pub struct CallLog {
    pub sent: Bytes,
    /// The instruction at which it failed by itself.
    pub failed_at: Option<InstructionPosition>,
    /// Whether commands are to be timed. Only then are `start` and `commands` filled in.
    pub is_timed: bool,
    pub start: Option<Instant>,
    pub commands: Vec<TimedCommand>,
    pub scratch: ExchangeScratch,
}

impl CallLog {
    pub fn begin(&mut self, device: &mut dyn RuntimeDevice) -> Result<()> {
        self.commands.clear();
        self.failed_at = None;
        self.start = self.is_timed.then(Instant::now);
        if self.is_timed {
            device.timestamp(Stream::Compute)?;
        }
        Ok(())
    }

    /// The device must have ended its work.
    pub fn end(&mut self, device: &mut dyn RuntimeDevice) -> Result<()> {
        // The first timestamp is the call's. After it come the start and the end of each command.
        let timestamps = device.take_timestamps()?;
        for (number, command) in self.commands.iter_mut().enumerate() {
            command.time = timestamps[2 * number + 1]..timestamps[2 * number + 2];
        }
        Ok(())
    }
}

/// Something that the host does to the device of each rank.
pub type DeviceVisitor<'a> = dyn Fn(usize, &mut dyn RuntimeDevice) -> Result<()> + Sync + 'a;

/// The devices of a plan that this process drives, with its code loaded and a transport between them.
pub trait Executor: Send {
    /// Visits all devices at once.
    fn visit(&mut self, visitor: &DeviceVisitor) -> Result<()>;

    /// Has every device take its inputs, run an entry and hand over its outputs. There is a log for each rank.
    fn call(
        &mut self,
        entry: usize,
        upload_inputs: &DeviceVisitor,
        download_outputs: &DeviceVisitor,
        logs: &[Mutex<CallLog>],
    ) -> Result<()>;

    /// The hardware, in a few words.
    fn hardware(&self) -> String;

    fn transport(&self) -> &'static str;

    /// The driver's number for the GPU of one of its ranks.
    fn gpu_ordinal(&self, _rank: usize) -> Option<usize> {
        None
    }
}

/// Devices and the threads that drive them.
pub struct DeviceThreads<D> {
    threads: ThreadPool,
    /// Each with its rank.
    devices: Vec<(usize, Mutex<D>)>,
}

impl<D: Send> DeviceThreads<D> {
    pub fn new(devices: impl IntoIterator<Item = (usize, D)>, wait_policy: WaitPolicy) -> Result<Self> {
        let devices: Vec<_> = devices.into_iter().map(|(rank, device)| (rank, Mutex::new(device))).collect();
        Ok(Self { threads: ThreadPool::new(devices.len(), wait_policy)?, devices })
    }

    /// Runs `task` on all devices at once. The error is that of the device that failed by itself, if one did.
    pub fn run_on_all(&mut self, task: impl Fn(usize, &mut D) -> Result<()> + Sync) -> Result<()> {
        let first_error = FirstError::default();
        self.threads.run(self.devices.len() as u64, |_, index| {
            let (rank, device) = &self.devices[index as usize];
            first_error.record(task(*rank, &mut lock(device)));
        });
        first_error.into_result()
    }
}

/// The first error among concurrent tasks. [`Error::Abandoned`] is only the echo of another, so it gives way.
#[derive(Default)]
pub struct FirstError(Mutex<Option<Error>>);

impl FirstError {
    pub fn record(&self, result: Result<()>) {
        let Err(error) = result else { return };
        let mut first = lock(&self.0);
        if matches!(*first, None | Some(Error::Abandoned)) {
            *first = Some(error);
        }
    }

    pub fn into_result(self) -> Result<()> {
        lock(&self.0).take().map_or(Ok(()), Err)
    }
}
