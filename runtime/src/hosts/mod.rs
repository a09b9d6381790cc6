//! A job of several processes, which `mpirun` or `srun` has started. `docs/hosts.md` is the manual.
//!
//! Each process drives an equal run of the plan's devices. Process 0 leads: it alone gets outputs and writes files. Every
//! wait for another process has a deadline.

pub mod mpi;
mod ownership;

pub use mpi::MessageDirection;
pub use ownership::RankOwnership;

use crate::error::{Error, Result};
use mpi::{Mpi, MpiRequest};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

pub const LEADER: usize = 0;

/// The variables in which launchers give the number of processes.
const OPEN_MPI_SIZE: &str = "OMPI_COMM_WORLD_SIZE";
const PMI_SIZE: &str = "PMI_SIZE";
const SLURM_SIZE: &str = "SLURM_STEP_NUM_TASKS";

/// MPI counts in `int`s.
const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// The least upper bound on tags that MPI allows.
const MAX_TAG: usize = 32767;
/// The tag of the hosts' own messages, as against the devices' transfers.
const HOST_TAG: usize = 0;
/// A wait polls for this long before it begins to sleep between polls, so that processes may share a core.
const BUSY_POLL_TIME: Duration = Duration::from_micros(300);
const POLL_INTERVAL: Duration = Duration::from_micros(30);
const ABORT_TIMEOUT: Duration = Duration::from_secs(10);

/// All the processes of a job, as one of them sees them.
pub struct World {
    mpi: Mpi,
    pub process: usize,
    pub processes: usize,
    /// This one included.
    pub processes_on_host: Vec<usize>,
    pub timeout: Duration,
    /// Whether several threads may call MPI at once.
    is_thread_safe: bool,
}

impl std::fmt::Debug for World {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "process {} of {}", self.process, self.processes)
    }
}

struct PendingTransfer {
    request: MpiRequest,
    /// The other process.
    peer: usize,
}

/// Sends and receives that are under way.
#[derive(Default)]
pub struct PendingTransfers(Vec<PendingTransfer>);

/// Runs something that cannot be given a deadline, and ends the process if it takes longer than `timeout`.
pub fn with_watchdog<T>(timeout: Duration, what: &str, work: impl FnOnce() -> T) -> T {
    let (done_sender, done_receiver) = channel::<()>();
    std::thread::scope(|scope| {
        _ = std::thread::Builder::new().spawn_scoped(scope, move || {
            if done_receiver.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
                eprintln!(
                    "error: {what} did not end within {timeout:?}: another rank has stopped, or --timeout is too short"
                );
                std::process::exit(1);
            }
        });
        // Dropping the sender lets the watchdog go, however the work ends.
        let _done_sender = done_sender;
        work()
    })
}

/// What the launcher that started this process says.
struct Launcher {
    variable: &'static str,
    processes: usize,
}

impl Launcher {
    fn from_environment() -> Option<Self> {
        [OPEN_MPI_SIZE, PMI_SIZE, SLURM_SIZE].into_iter().find_map(|variable| {
            let processes = std::env::var(variable).ok()?.parse().ok()?;
            Some(Self { variable, processes })
        })
    }

    /// Slurm starts Open MPI through PMIx, and MPICH through PMI-2.
    fn suggests_open_mpi(&self) -> bool {
        self.variable == OPEN_MPI_SIZE || (self.variable == SLURM_SIZE && std::env::var_os("PMIX_RANK").is_some())
    }

    fn refusal(&self, cause: &str) -> Error {
        Error::Hosts(format!("{} says that there are {} processes, but {cause}", self.variable, self.processes))
    }
}

impl World {
    /// Joins the job, if a launcher has started this process as one of several. A process can do so only once.
    pub fn join(timeout: Duration) -> Result<Option<Self>> {
        static HAS_JOINED: AtomicBool = AtomicBool::new(false);
        let Some(launcher) = Launcher::from_environment().filter(|launcher| launcher.processes > 1) else {
            return Ok(None);
        };
        let mpi = Mpi::load(launcher.suggests_open_mpi())
            .map_err(|cause| launcher.refusal(&format!("they need an MPI library, and {cause}")))?;
        if HAS_JOINED.swap(true, Ordering::Relaxed) {
            return Err(launcher.refusal("this one has joined them before"));
        }
        // SAFETY: this is the first call.
        let is_thread_safe = with_watchdog(timeout, "the start of MPI", || unsafe { mpi.init() });
        let process = mpi.world_rank();
        let processes = mpi.world_size();
        if processes != launcher.processes {
            return Err(launcher.refusal(&format!(
                "MPI finds {processes}: use the library's own mpirun, or srun with --mpi=pmix or --mpi=pmi2"
            )));
        }

        let host_name = mpi.host_name();
        let mut world = Self { mpi, process, processes, processes_on_host: vec![], timeout, is_thread_safe };
        let host_names = world.all_gather(host_name)?;
        world.processes_on_host = (0..processes).filter(|&other| host_names[other] == host_names[process]).collect();
        Ok(Some(world))
    }

    pub fn is_leader(&self) -> bool {
        self.process == LEADER
    }

    /// Ends this process's part, once all have come here.
    pub fn leave(self) -> Result<()> {
        self.all_gather(vec![])?;
        // SAFETY: the world is consumed.
        with_watchdog(self.timeout, "the end of MPI", || unsafe { self.mpi.finalize() });
        Ok(())
    }

    /// Ends all processes.
    pub fn abort(&self, status: u8) -> ! {
        with_watchdog(ABORT_TIMEOUT, "ending the job", || self.mpi.abort(status))
    }

    /// Starts a send or a receive. Those with one tag between two processes match in order.
    ///
    /// # Safety
    ///
    /// The bytes must be left to MPI until [`Self::wait_all`] has succeeded, and for good if it fails.
    pub unsafe fn post(
        &self,
        pending: &mut PendingTransfers,
        direction: MessageDirection,
        bytes: *mut [u8],
        peer: usize,
        tag: usize,
    ) {
        for start in (0..bytes.len()).step_by(MAX_MESSAGE_BYTES) {
            let length = MAX_MESSAGE_BYTES.min(bytes.len() - start);
            let message = std::ptr::slice_from_raw_parts_mut(bytes.cast::<u8>().wrapping_add(start), length);
            // SAFETY: the caller vouches for the bytes.
            let request = unsafe { self.mpi.post(direction, message, peer, tag) };
            pending.0.push(PendingTransfer { request, peer });
        }
    }

    /// It polls, because MPI's own waits have no deadline.
    pub fn wait_all(&self, PendingTransfers(pending): &mut PendingTransfers) -> Result<()> {
        let start = Instant::now();
        loop {
            pending.retain_mut(|transfer| !self.mpi.has_ended(&mut transfer.request));
            let Some(oldest) = pending.first() else { return Ok(()) };
            let waited = start.elapsed();
            if waited > self.timeout {
                return Err(Error::Timeout { whom: format!("rank {}", oldest.peer), timeout: self.timeout });
            }
            if waited > BUSY_POLL_TIME {
                std::thread::sleep(POLL_INTERVAL);
            } else {
                std::thread::yield_now();
            }
        }
    }

    /// Sends `bytes` or receives into them, and gives them back.
    fn transfer(&self, direction: MessageDirection, mut bytes: Vec<u8>, peer: usize) -> Result<Vec<u8>> {
        let mut pending = PendingTransfers::default();
        // SAFETY: the bytes are not touched meanwhile, and are never freed if the transfer fails.
        unsafe { self.post(&mut pending, direction, &raw mut bytes[..], peer, HOST_TAG) };
        if let Err(error) = self.wait_all(&mut pending) {
            std::mem::forget(bytes);
            return Err(error);
        }
        Ok(bytes)
    }

    /// The length goes first, so that the receiver can make room.
    pub fn send(&self, to: usize, bytes: Vec<u8>) -> Result<()> {
        self.transfer(MessageDirection::Send, (bytes.len() as u64).to_le_bytes().into(), to)?;
        self.transfer(MessageDirection::Send, bytes, to)?;
        Ok(())
    }

    pub fn receive(&self, from: usize) -> Result<Vec<u8>> {
        let length = self.transfer(MessageDirection::Receive, vec![0; size_of::<u64>()], from)?;
        self.transfer(MessageDirection::Receive, vec![0; read_u64(&length) as usize], from)
    }

    /// The leader's bytes.
    pub fn broadcast(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        if !self.is_leader() {
            return self.receive(LEADER);
        }
        for other in 1..self.processes {
            self.send(other, bytes.clone())?;
        }
        Ok(bytes)
    }

    /// For the leader, the bytes of each process; for the others, nothing.
    pub fn gather(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        if !self.is_leader() {
            self.send(LEADER, bytes)?;
            return Ok(vec![]);
        }
        let mut messages = vec![bytes];
        for other in 1..self.processes {
            messages.push(self.receive(other)?);
        }
        Ok(messages)
    }

    /// The bytes of each process. It is for the few small things of a job's start and end.
    pub fn all_gather(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let gathered = self.gather(bytes)?;
        let lengths = gathered.iter().flat_map(|message| (message.len() as u64).to_le_bytes()).collect();
        let lengths = self.broadcast(lengths)?;
        let mut joined = self.broadcast(gathered.concat())?.into_iter();
        let mut messages = Vec::new();
        for length in lengths.chunks(size_of::<u64>()) {
            messages.push(joined.by_ref().take(read_u64(length) as usize).collect());
        }
        Ok(messages)
    }

    /// Fails unless all processes give the same bytes.
    pub fn check_agreement(&self, what: &str, bytes: Vec<u8>) -> Result<()> {
        let messages = self.all_gather(bytes)?;
        match messages.iter().position(|message| *message != messages[LEADER]) {
            Some(other) => Err(Error::Hosts(format!("rank {other} and rank 0 do not have the same {what}"))),
            None => Ok(()),
        }
    }
}

/// A little-endian number of up to eight bytes.
pub fn read_u64(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
