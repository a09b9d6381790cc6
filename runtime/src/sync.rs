//! How the runtime's threads wait for one another.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

/// How a thread waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitPolicy {
    /// It has a core to itself, so it spins for a while before it sleeps.
    Spin,
    Sleep,
}

impl WaitPolicy {
    /// The policy for each of so many threads on this host.
    pub fn for_threads(threads: usize) -> Self {
        if threads <= available_cores() { Self::Spin } else { Self::Sleep }
    }
}

pub fn available_cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Ignores poisoning: no lock here guards anything that a panic could leave half done.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a value on cache lines of its own.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct CachePadded<T>(pub T);

impl<T> std::ops::Deref for CachePadded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// Lets threads wait for a condition on atomics. Notifying costs no system call unless somebody is asleep.
#[derive(Debug, Default)]
pub struct Signal {
    sleepers: AtomicUsize,
    mutex: Mutex<()>,
    wake: Condvar,
}

impl Signal {
    /// Long enough to bridge a kernel that runs on one thread, and several times what a wake-up costs.
    const SPIN_TIME: Duration = Duration::from_micros(500);
    /// Reading the clock costs more than a poll, so it is done only after this many.
    const POLLS_PER_YIELD: usize = 128;

    fn spin<T>(poll: &mut impl FnMut() -> Option<T>) -> Option<T> {
        let mut start = None;
        loop {
            for _ in 0..Self::POLLS_PER_YIELD {
                if let Some(found) = poll() {
                    return Some(found);
                }
                std::hint::spin_loop();
            }
            if start.get_or_insert_with(Instant::now).elapsed() > Self::SPIN_TIME {
                return None;
            }
            // The thread that is waited for may have been put on this core.
            thread::yield_now();
        }
    }

    /// Returns the first value that `poll` gives.
    pub fn wait<T>(&self, policy: WaitPolicy, mut poll: impl FnMut() -> Option<T>) -> T {
        if policy == WaitPolicy::Spin
            && let Some(found) = Self::spin(&mut poll)
        {
            return found;
        }
        let mut guard = lock(&self.mutex);
        self.sleepers.fetch_add(1, Relaxed);
        // With the fence in `notify`: either the poll sees the change, or the notifier sees the sleeper.
        fence(SeqCst);
        loop {
            if let Some(found) = poll() {
                self.sleepers.fetch_sub(1, Relaxed);
                return found;
            }
            guard = self.wake.wait(guard).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// To be called after making a condition true.
    pub fn notify(&self) {
        fence(SeqCst);
        if self.sleepers.load(Relaxed) > 0 {
            // A sleeper holds the mutex from its last poll until it sleeps, so after this it cannot miss the wake-up.
            drop(lock(&self.mutex));
            self.wake.notify_all();
        }
    }
}
