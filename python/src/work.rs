//! Runs Rust without the GIL, so that no failure ends the interpreter and Ctrl-C is heard.

use crate::Error;
use pyo3::prelude::*;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// That of a program's main thread on Linux, which the passes are tested on.
const STACK_BYTES: usize = 8 << 20;

fn caught<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(format!("this is a fault in tg; please report it with the model: {}", cause.unwrap_or("a panic")))
    })
}

/// For work that is short, or that borrows the caller's memory.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T, String> + Send) -> PyResult<T> {
    py.detach(|| caught(work)).map_err(Error::new_err)
}

/// A signal raises its exception at once. `work` is given a function to call now and then, at which it ends after that.
pub fn interruptible<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce(&dyn Fn()) -> Result<T, String> + Send + 'static,
) -> PyResult<T> {
    let is_abandoned = Arc::new(AtomicBool::new(false));
    let seen = Arc::clone(&is_abandoned);
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        let end_if_abandoned = || {
            if seen.load(Ordering::Relaxed) {
                resume_unwind(Box::new(()));
            }
        };
        _ = sender.send(caught(|| work(&end_if_abandoned)));
    })?;
    let receiver = Mutex::new(receiver);
    loop {
        if let Some(result) = py.detach(|| receiver.lock().ok()?.recv_timeout(SIGNAL_INTERVAL).ok()) {
            return result.map_err(Error::new_err);
        }
        py.check_signals().inspect_err(|_| is_abandoned.store(true, Ordering::Relaxed))?;
    }
}
