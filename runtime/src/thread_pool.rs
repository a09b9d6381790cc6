//! Persistent threads that share out the numbered tasks of one parallel loop at a time, with work stealing.
//!
//! Each thread starts with its own range of the tasks, so that successive kernels keep the same rows in the same cache,
//! and then steals from the far end of the others'. A loop ends when its tasks are done, not when all threads have looked
//! at it: a thread that the system has put aside delays nobody.

use crate::error::{Error, Result};
use crate::sync::{CachePadded, Signal, WaitPolicy};
use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use tg_ir::layout::even_chunk;

/// Called with the number of a thread and that of a task.
type LoopBody<'a> = dyn Fn(usize, u64) + Sync + 'a;

/// A thread's unclaimed tasks, in one word so that both ends move atomically: the first in the low half, and the end in
/// the high half.
#[derive(Default)]
struct TaskRange(AtomicU64);

impl TaskRange {
    const END_SHIFT: u32 = 32;
    const MAX_TASKS: u64 = u32::MAX as u64;

    fn unpack(word: u64) -> Range<u64> {
        word & Self::MAX_TASKS..word >> Self::END_SHIFT
    }

    /// Releases the loop's body to whichever thread claims one of these tasks.
    fn publish(&self, tasks: Range<u64>) {
        self.0.store(tasks.start | tasks.end << Self::END_SHIFT, Release);
    }

    /// The range's owner claims from its front, and the other threads steal from its back.
    fn claim(&self, is_owner: bool) -> Option<u64> {
        let claimed = self.0.fetch_update(Acquire, Relaxed, |word| {
            if Self::unpack(word).is_empty() {
                return None;
            }
            Some(if is_owner { word + 1 } else { word - (1 << Self::END_SHIFT) })
        });
        let before = Self::unpack(claimed.ok()?);
        Some(if is_owner { before.start } else { before.end - 1 })
    }
}

struct PoolState {
    wait_policy: WaitPolicy,
    /// Read only by a thread that has claimed a task and not yet reported it done.
    body: UnsafeCell<*const LoopBody<'static>>,
    /// One for each thread.
    unclaimed: Box<[CachePadded<TaskRange>]>,
    unfinished: CachePadded<AtomicU64>,
    /// How many loops have been posted.
    generation: CachePadded<AtomicU64>,
    closed: AtomicBool,
    posted: Signal,
    finished: Signal,
}

// SAFETY: `body` points to a `Sync` closure. It is written only while no task is unfinished, and read only while one is.
unsafe impl Sync for PoolState {}
// SAFETY: as above.
unsafe impl Send for PoolState {}

/// Unwinding out of a task would free a body that others are running, or leave its owner waiting for ever.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

impl PoolState {
    /// Runs tasks until none is left to claim.
    fn run_tasks(&self, thread: usize) {
        let guard = AbortOnUnwind;
        let mut done = 0;
        for owner in (thread..self.unclaimed.len()).chain(0..thread) {
            while let Some(task) = self.unclaimed[owner].claim(owner == thread) {
                // SAFETY: the claim acquired the body that the task belongs to, and `ThreadPool::run_shared` neither
                // returns nor posts another before the task is reported below.
                unsafe { (**self.body.get())(thread, task) };
                done += 1;
            }
        }
        std::mem::forget(guard);
        if done > 0 && self.unfinished.fetch_sub(done, AcqRel) == done {
            self.finished.notify();
        }
    }

    fn worker_loop(&self, thread: usize) {
        let mut seen = 0;
        while !self.closed.load(Relaxed) {
            self.run_tasks(thread);
            seen = self.posted.wait(self.wait_policy, || {
                let generation = self.generation.load(Acquire);
                (generation != seen || self.closed.load(Relaxed)).then_some(generation)
            });
        }
    }
}

/// The thread that calls [`Self::run`] is thread 0 of the pool.
pub struct ThreadPool {
    state: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
}

impl ThreadPool {
    pub fn new(threads: usize, wait_policy: WaitPolicy) -> Result<Self> {
        let idle: &LoopBody = &|_, _| ();
        let state = PoolState {
            wait_policy,
            body: UnsafeCell::new(idle),
            unclaimed: (0..threads).map(|_| CachePadded::default()).collect(),
            unfinished: CachePadded::default(),
            generation: CachePadded::default(),
            closed: AtomicBool::new(false),
            posted: Signal::default(),
            finished: Signal::default(),
        };
        // The pool exists before its workers do, so that dropping it ends them if a later one cannot be started.
        let mut pool = Self { state: Arc::new(state), workers: Vec::new() };
        for number in 1..threads {
            let state = Arc::clone(&pool.state);
            let worker = thread::Builder::new().name("tg".into()).spawn(move || state.worker_loop(number));
            pool.workers.push(worker.map_err(|cause| Error::Threads { threads, cause })?);
        }
        Ok(pool)
    }

    /// Calls `body` once for each task in `0..tasks`. Tasks may wait for one another if there is a thread for each.
    pub fn run(&mut self, tasks: u64, body: impl Fn(usize, u64) + Sync) {
        if tasks == 1 || self.workers.is_empty() {
            for task in 0..tasks {
                body(0, task);
            }
            return;
        }
        for first in (0..tasks).step_by(TaskRange::MAX_TASKS as usize) {
            self.run_shared((tasks - first).min(TaskRange::MAX_TASKS), &|thread, task| body(thread, first + task));
        }
    }

    fn run_shared(&mut self, tasks: u64, body: &LoopBody<'_>) {
        let state = &*self.state;
        // SAFETY: no task is unfinished, so nobody reads the cell. Only the lifetime is changed, and this function does
        // not return before every use of the body has ended.
        unsafe { *state.body.get() = std::mem::transmute::<*const LoopBody<'_>, *const LoopBody<'static>>(body) };
        state.unfinished.store(tasks, Relaxed);
        for (thread, range) in state.unclaimed.iter().enumerate() {
            range.publish(even_chunk(&(0..tasks), state.unclaimed.len(), thread));
        }
        state.generation.fetch_add(1, Release);
        state.posted.notify();
        state.run_tasks(0);
        state.finished.wait(state.wait_policy, || (state.unfinished.load(Acquire) == 0).then_some(()));
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.state.closed.store(true, Relaxed);
        self.state.posted.notify();
        for worker in self.workers.drain(..) {
            // A worker cannot have panicked without aborting the process.
            _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_exactly_once() {
        for (threads, policy) in [(1, WaitPolicy::Sleep), (2, WaitPolicy::Spin), (5, WaitPolicy::Sleep)] {
            let mut pool = ThreadPool::new(threads, policy).unwrap();
            for tasks in (0..2000).map(|round| round % 23) {
                let counts: Vec<AtomicU64> = (0..tasks).map(|_| AtomicU64::new(0)).collect();
                pool.run(tasks, |thread, task| _ = counts[task as usize].fetch_add((thread < threads).into(), Relaxed));
                assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn tasks_may_wait_for_one_another() {
        let mut pool = ThreadPool::new(7, WaitPolicy::Sleep).unwrap();
        let barrier = std::sync::Barrier::new(7);
        let leaders = AtomicU64::new(0);
        for _ in 0..100 {
            pool.run(7, |_, _| _ = leaders.fetch_add(barrier.wait().is_leader().into(), Relaxed));
        }
        assert_eq!(leaders.into_inner(), 100);
    }
}
