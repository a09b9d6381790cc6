//! Loads NVIDIA's libraries and calls their functions.

use libloading::Library;
use std::ffi::{CStr, c_int};

/// A library that is installed but does not answer.
#[derive(Debug, thiserror::Error)]
pub(super) enum QueryError {
    #[error("NVIDIA's library has no function {0}")]
    Missing(&'static str),
    #[error("{function} failed with status {status}")]
    Failed { function: &'static str, status: c_int },
}

/// Calls a function of `$library` that returns a status, which is zero for success.
///
/// Every use must give the types that the library's header declares, and pointers that are valid for the call.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr => $type:ty),*)) => {{
        let function = stringify!($function);
        // SAFETY: the caller spells the function's type as its header does.
        let found = unsafe { $library.get::<unsafe extern "C" fn($($type),*) -> std::ffi::c_int>(function.as_bytes()) };
        match found {
            // SAFETY: the caller passes plain values, and pointers to its own locals, which the library does not keep.
            Ok(found) => match unsafe { found($($argument),*) } {
                0 => Ok(()),
                status => Err(QueryError::Failed { function, status }),
            },
            Err(_) => Err(QueryError::Missing(function)),
        }
    }};
}
pub(super) use call;

/// Loads one of NVIDIA's libraries for the rest of the process: they start threads, and cannot be unloaded safely.
pub(super) fn open(name: &str) -> Option<&'static Library> {
    // SAFETY: the initialisers of NVIDIA's libraries have no preconditions.
    let library = unsafe { Library::new(name) };
    Some(Box::leak(Box::new(library.ok()?)))
}

/// The C string that a library wrote into `buffer`.
pub(super) fn string_in(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().into_owned()
}
