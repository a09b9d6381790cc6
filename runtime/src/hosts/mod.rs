//! A job of several processes, which `mpirun` or `srun` has started. `docs/hosts.md` is the manual.
//!
//! Each process drives an equal run of the plan's devices. Process 0 leads: it alone gets outputs and writes files. Every
//! wait for another process has a deadline.

pub mod mpi;

use crate::error::{Error, Result};
use mpi::{Mpi, Request};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};
use tg_ir::plan::Plan;

/// The variables in which launchers give the number of processes. Open MPI's is first.
const LAUNCHERS: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
/// MPI counts in `int`s.
const LONGEST_MESSAGE: usize = 1 << 30;
/// The least upper bound on tags that MPI allows.
const MOST_TAG: usize = 32767;
/// A wait polls for this long before it begins to sleep between polls, so that processes may share a core.
const EAGER: Duration = Duration::from_micros(300);
const NAP: Duration = Duration::from_micros(30);

/// All the processes of a job, as one of them sees them.
pub struct World {
    mpi: Mpi,
    pub process: usize,
    pub processes: usize,
    /// The processes on this host, this one included.
    pub neighbours: Vec<usize>,
    pub timeout: Duration,
    is_threaded: bool,
}

impl std::fmt::Debug for World {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "process {} of {}", self.process, self.processes)
    }
}

/// Transfers that are under way, each with the other process.
#[derive(Default)]
pub struct Pending(Vec<(Request, usize)>);

/// Runs something that cannot be given a deadline, and ends the process if it takes longer than `timeout`.
pub fn within<T>(timeout: Duration, what: &str, work: impl FnOnce() -> T) -> T {
    let (done, watched) = channel::<()>();
    std::thread::scope(|scope| {
        _ = std::thread::Builder::new().spawn_scoped(scope, move || {
            if watched.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
                eprintln!(
                    "error: {what} did not end within {timeout:?}: another rank has stopped, or --timeout is too short"
                );
                std::process::exit(1);
            }
        });
        let _done = done;
        work()
    })
}

impl World {
    /// Joins the job, if a launcher has started this process as one of several. A process can do so only once.
    pub fn join(timeout: Duration) -> Result<Option<Self>> {
        static HAS_JOINED: AtomicBool = AtomicBool::new(false);
        let launched =
            LAUNCHERS.iter().find_map(|name| Some((*name, std::env::var(name).ok()?.parse::<usize>().ok()?)));
        let Some((launcher, expected @ 2..)) = launched else { return Ok(None) };
        let refuse =
            |cause: String| Error::Hosts(format!("{launcher} says that there are {expected} processes, but {cause}"));
        let is_open_mpi =
            launcher == LAUNCHERS[0] || launcher == LAUNCHERS[2] && std::env::var_os("PMIX_RANK").is_some();
        let mpi = Mpi::load(is_open_mpi).map_err(|cause| refuse(format!("they need an MPI library, and {cause}")))?;
        if HAS_JOINED.swap(true, Ordering::Relaxed) {
            return Err(refuse("this one has joined them before".into()));
        }
        // SAFETY: this is the first call.
        let is_threaded = within(timeout, "the start of MPI", || unsafe { mpi.init() });
        let [process, processes] = mpi.position();
        if processes != expected {
            return Err(refuse(format!(
                "MPI finds {processes}: use the library's own mpirun, or srun with --mpi=pmix or --mpi=pmi2"
            )));
        }
        let (name, mut world) =
            (mpi.host_name(), Self { mpi, process, processes, neighbours: vec![], timeout, is_threaded });
        let names = world.all_gather(name)?;
        world.neighbours = (0..processes).filter(|&other| names[other] == names[process]).collect();
        Ok(Some(world))
    }

    pub fn leads(&self) -> bool {
        self.process == 0
    }

    /// Ends this process's part, once all have come here.
    pub fn leave(self) -> Result<()> {
        self.all_gather(vec![])?;
        // SAFETY: the world is consumed.
        within(self.timeout, "the end of MPI", || unsafe { self.mpi.finalize() });
        Ok(())
    }

    /// Ends all processes.
    pub fn abort(&self, status: u8) -> ! {
        within(Duration::from_secs(10), "ending the job", || self.mpi.abort(status))
    }

    /// Starts a send or a receive. Those with one tag between two processes match in order. Tag 0 is the hosts' own.
    ///
    /// # Safety
    ///
    /// The bytes must be left to MPI until [`Self::finish`] has succeeded, and for good if it fails.
    pub unsafe fn post(&self, pending: &mut Pending, receives: bool, bytes: *mut [u8], peer: usize, tag: usize) {
        for start in (0..bytes.len()).step_by(LONGEST_MESSAGE) {
            let piece = std::ptr::slice_from_raw_parts_mut(
                bytes.cast::<u8>().wrapping_add(start),
                LONGEST_MESSAGE.min(bytes.len() - start),
            );
            // SAFETY: the caller vouches for the bytes.
            pending.0.push((unsafe { self.mpi.post(receives, piece, peer, tag) }, peer));
        }
    }

    pub fn finish(&self, pending: &mut Pending) -> Result<()> {
        let start = Instant::now();
        loop {
            pending.0.retain_mut(|(request, _)| !self.mpi.has_ended(request));
            match (pending.0.first(), start.elapsed()) {
                (None, _) => return Ok(()),
                (Some(&(_, peer)), waited) if waited > self.timeout => {
                    return Err(Error::Timeout { whom: format!("rank {peer}"), timeout: self.timeout });
                }
                (_, waited) if waited > EAGER => std::thread::sleep(NAP),
                _ => std::thread::yield_now(),
            }
        }
    }

    fn transfer(&self, receives: bool, mut bytes: Vec<u8>, peer: usize) -> Result<Vec<u8>> {
        let mut pending = Pending::default();
        // SAFETY: the bytes are not touched meanwhile, and are never freed if the transfer fails.
        unsafe { self.post(&mut pending, receives, &raw mut bytes[..], peer, 0) };
        self.finish(&mut pending).inspect_err(|_| std::mem::forget(std::mem::take(&mut bytes)))?;
        Ok(bytes)
    }

    pub fn send(&self, to: usize, bytes: Vec<u8>) -> Result<()> {
        self.transfer(false, (bytes.len() as u64).to_le_bytes().into(), to)?;
        self.transfer(false, bytes, to).map(drop)
    }

    pub fn receive(&self, from: usize) -> Result<Vec<u8>> {
        let length = self.transfer(true, vec![0; size_of::<u64>()], from)?;
        self.transfer(true, vec![0; number(&length) as usize], from)
    }

    /// The leader's bytes.
    pub fn broadcast(&self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        if !self.leads() {
            return self.receive(0);
        }
        (1..self.processes).try_for_each(|other| self.send(other, bytes.clone()))?;
        Ok(bytes)
    }

    /// For the leader, the bytes of each process; for the others, nothing.
    pub fn gather(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        if !self.leads() {
            return self.send(0, bytes).map(|()| vec![]);
        }
        [Ok(bytes)].into_iter().chain((1..self.processes).map(|other| self.receive(other))).collect()
    }

    /// The bytes of each process. It is for the few small things of a job's start and end.
    pub fn all_gather(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let all = self.gather(bytes)?;
        let lengths = self.broadcast(all.iter().flat_map(|own| (own.len() as u64).to_le_bytes()).collect())?;
        let mut joined = self.broadcast(all.concat())?.into_iter();
        Ok(lengths
            .chunks(size_of::<u64>())
            .map(|length| joined.by_ref().take(number(length) as usize).collect())
            .collect())
    }

    /// Fails unless all processes give the same bytes.
    pub fn agree(&self, what: &str, bytes: Vec<u8>) -> Result<()> {
        let all = self.all_gather(bytes)?;
        match all.iter().position(|own| *own != all[0]) {
            Some(other) => Err(Error::Hosts(format!("rank {other} and rank 0 do not have the same {what}"))),
            None => Ok(()),
        }
    }
}

/// A little-endian number of up to eight bytes.
pub fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// Which process drives each of a plan's ranks.
#[derive(Clone, Debug)]
pub struct Ownership {
    /// For each rank, its process and its place among that process's.
    pub owners: Vec<(usize, usize)>,
    /// The ranks of this process, by place.
    pub local: Vec<usize>,
}

impl Ownership {
    /// Devices go to processes in the order of their numbers, so that those of one machine stay together.
    pub fn new(plan: &Plan, world: Option<&World>) -> Result<Self> {
        let (devices, (process, processes)) = (plan.ranks.len(), world.map_or((0, 1), |it| (it.process, it.processes)));
        let (mut order, each): (Vec<usize>, _) = ((0..devices).collect(), devices / processes);
        if !devices.is_multiple_of(processes) {
            let advice = "start a number that divides it, or compile with --spread for as many devices";
            return Err(Error::Hosts(format!(
                "{processes} processes cannot share a plan for {devices} devices equally: {advice}"
            )));
        }
        if world.is_some() {
            order.sort_by_key(|&rank| plan.mesh.devices[rank]);
        }
        let mut owners = vec![(0, 0); devices];
        order.iter().enumerate().for_each(|(at, &rank)| owners[rank] = (at / each, at % each));
        Ok(Self { owners, local: order[process * each..][..each].into() })
    }

    /// Checks that the devices of a process can each use MPI by themselves.
    pub fn check_threads(&self, world: &World) -> Result<()> {
        let each = self.local.len();
        if each > 1 && !world.is_threaded || each * each > MOST_TAG {
            return Err(Error::Hosts(format!(
                "this MPI cannot serve {each} CPU devices in one process: start one for each"
            )));
        }
        Ok(())
    }

    /// The tag of the transfers from one rank to another.
    pub fn tag(&self, from: usize, to: usize) -> usize {
        1 + self.owners[from].1 * self.local.len() + self.owners[to].1
    }
}
