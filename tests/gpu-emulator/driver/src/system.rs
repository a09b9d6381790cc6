//! The whole state of the virtual machine, behind one lock, and the frame in which every exported function runs.

use std::collections::HashMap;
use std::ffi::c_int;
use std::fs::File;
use std::io::Write;
use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tg_gpu_emulator::{Footprint, GlobalMemory};

use crate::VirtualGpus;
use crate::failure::{DriverResult, Rule};
use crate::handles::{Handle, Table};
use crate::state::context::{Context, Device, top_context};
use crate::state::module::{Function, LoadedModule};
use crate::state::nccl::Network;
use crate::state::nccl::call::PendingCall;
use crate::state::pinned::PinnedMemory;
use crate::state::stream::{Capture, Event, Executable, Graph, Stream};
use crate::state::task_id::TaskId;
use crate::state::tasks::Tasks;

/// How long a thread sleeps between two looks at what other processes have done.
const POLL_INTERVAL: Duration = Duration::from_micros(200);

pub struct System {
    pub settings: VirtualGpus,
    pub initialised: bool,
    pub devices: Vec<Device>,
    pub pinned: PinnedMemory,
    pub contexts: Table<Context>,
    pub modules: Table<LoadedModule>,
    pub functions: Table<Function>,
    pub streams: Table<Stream>,
    /// The default stream of each live context.
    pub legacy_streams: HashMap<Handle<Context>, Handle<Stream>>,
    pub events: Table<Event>,
    pub captures: Table<Capture>,
    pub graphs: Table<Graph>,
    pub executables: Table<Executable>,
    pub network: Network,
    pub tasks: Tasks,
    /// Counts calls and tasks, so that a waiting thread can tell whether anything is still happening.
    activity: u64,
    call_log: Option<File>,
}

impl System {
    fn new() -> std::io::Result<System> {
        let settings = VirtualGpus::from_environment()?;
        let call_log = settings.call_log.as_ref().map(|path| File::options().create(true).append(true).open(path));
        Ok(System {
            initialised: false,
            devices: (0..settings.count)
                .map(|index| Device { memory: GlobalMemory::new(index), primary: None })
                .collect(),
            pinned: PinnedMemory::default(),
            contexts: Table::default(),
            modules: Table::default(),
            functions: Table::default(),
            streams: Table::default(),
            legacy_streams: HashMap::new(),
            events: Table::default(),
            captures: Table::default(),
            graphs: Table::default(),
            executables: Table::default(),
            network: Network::default(),
            tasks: Tasks::new(settings.seed),
            activity: 0,
            call_log: call_log.transpose()?,
            settings,
        })
    }

    /// Tells waiting threads that something has happened. They get the lock only when the current call ends or waits,
    /// and so see its effects.
    pub fn note_activity(&mut self) {
        self.activity += 1;
        CHANGED.notify_all();
    }

    pub fn current_context(&self) -> DriverResult<Handle<Context>> {
        let live = top_context().filter(|&context| self.contexts.get(context).is_ok());
        live.ok_or_else(|| Rule::WrongContext.broken("no live context is current on this thread"))
    }

    pub fn current_device(&self) -> DriverResult<usize> {
        Ok(self.contexts.get(self.current_context()?)?.device)
    }

    /// Checks that two things, each given by its description and its context, belong together.
    pub fn same_context(&self, first: (&str, Handle<Context>), second: (&str, Handle<Context>)) -> DriverResult {
        let (first_name, first_context) = first;
        let (second_name, second_context) = second;
        if first_context == second_context {
            return Ok(());
        }
        let first = self.describe_context(first_context)?;
        let second = self.describe_context(second_context)?;
        Err(Rule::WrongContext.broken(format_args!("{first_name} has {first}, but {second_name} has {second}")))
    }

    fn describe_context(&self, context: Handle<Context>) -> DriverResult<String> {
        Ok(format!("context {:#x} on GPU {}", context.0, self.contexts.get(context)?.device))
    }

    /// The memory of the device that `address` belongs to.
    pub fn memory_at(&mut self, address: u64) -> DriverResult<&mut GlobalMemory> {
        match GlobalMemory::device_of(address).and_then(|device| self.devices.get_mut(device)) {
            Some(device) => Ok(&mut device.memory),
            None => Err(Rule::InvalidCall.broken(format_args!("{address:#x} is not a device address"))),
        }
    }

    /// Copies between any two devices. Unwritten bytes stay unwritten.
    pub fn copy(&mut self, to: u64, from: u64, bytes: usize) -> DriverResult {
        let snapshot = self.memory_at(from)?.snapshot(from, bytes)?;
        Ok(self.memory_at(to)?.restore(to, &snapshot)?)
    }

    /// Checks an access for races, as one by `task` or else by the host.
    pub fn check_footprint(&mut self, task: Option<TaskId>, what: &str, footprint: Footprint) -> DriverResult {
        if footprint.is_empty() || !self.settings.race_check {
            return Ok(());
        }
        self.tasks.record(task, what, footprint)
    }

    /// Checks for races on what has been touched on one device since its last check.
    pub fn check_races_on(&mut self, device: usize, task: Option<TaskId>, what: &str) -> DriverResult {
        let footprint = self.devices[device].memory.take_footprint();
        self.check_footprint(task, what, footprint)
    }

    /// Like [`Self::check_races_on`], for every device.
    pub fn check_races(&mut self, task: Option<TaskId>, what: &str) -> DriverResult {
        for device in 0..self.devices.len() {
            self.check_races_on(device, task, what)?;
        }
        Ok(())
    }

    /// Removes pending NCCL calls, and completes the tasks that then have none left.
    pub fn retire_calls(&mut self, finished: impl Fn(&PendingCall) -> bool) {
        let retired: Vec<_> = self.network.pending.extract_if(.., |pending| finished(pending)).collect();
        for PendingCall { task, .. } in retired {
            if self.network.pending.iter().all(|pending| pending.task != task) {
                self.tasks.complete(task);
            }
        }
    }
}

static SYSTEM: LazyLock<std::io::Result<Mutex<System>>> = LazyLock::new(|| System::new().map(Mutex::new));
static CHANGED: Condvar = Condvar::new();

/// The locked system. The lock is given up only inside [`Locked::wait_until`] and [`Locked::poll_until`].
pub struct Locked(Option<MutexGuard<'static, System>>);

impl Deref for Locked {
    type Target = System;

    fn deref(&self) -> &System {
        self.0.as_ref().expect("the lock is held outside waits")
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut System {
        self.0.as_mut().expect("the lock is held outside waits")
    }
}

/// Runs the body of the exported function `name`, and returns its status.
pub fn enter(name: &str, body: impl FnOnce(&mut Locked) -> DriverResult) -> c_int {
    let result = Locked::for_call(name).and_then(|mut system| body(&mut system));
    match result {
        Ok(()) => 0,
        Err(failure) => failure.deliver(name),
    }
}

impl Locked {
    fn for_call(name: &str) -> DriverResult<Locked> {
        let system =
            SYSTEM.as_ref().map_err(|error| Rule::InvalidCall.broken(format_args!("bad settings: {error}")))?;
        let mut system = system.lock().unwrap_or_else(PoisonError::into_inner);
        system.note_activity();
        if let Some(log) = &mut system.call_log {
            let written = log.write_all(format!("{name}\n").as_bytes());
            written.map_err(|error| Rule::InvalidCall.broken(format_args!("cannot write the call log: {error}")))?;
        }
        Ok(Locked(Some(system)))
    }

    /// Blocks until other host threads make `done` true. Returns false if they have all gone quiet instead.
    pub fn wait_until(&mut self, done: impl Fn(&System) -> bool) -> bool {
        while !done(self) {
            let seen = self.activity;
            let patience = self.settings.patience;
            self.0 = self.0.take().map(|guard| {
                let woken = CHANGED.wait_timeout_while(guard, patience, |system| system.activity == seen);
                let (guard, _) = woken.unwrap_or_else(PoisonError::into_inner);
                guard
            });
            if self.activity == seen {
                return false;
            }
        }
        true
    }

    /// Like [`Self::wait_until`], for what other processes do.
    pub fn poll_until(&mut self, done: impl Fn(&mut System) -> DriverResult<bool>) -> DriverResult<bool> {
        let start = Instant::now();
        while !done(self)? {
            if start.elapsed() > self.settings.patience {
                return Ok(false);
            }
            self.0 = self.0.take().map(|guard| {
                let (guard, _) = CHANGED.wait_timeout(guard, POLL_INTERVAL).unwrap_or_else(PoisonError::into_inner);
                guard
            });
        }
        Ok(true)
    }
}
