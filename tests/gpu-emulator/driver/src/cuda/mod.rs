//! The exported functions of `libcuda`, with the names, signatures and constants of `cuda.h`.

mod context;
mod cublas;
mod device;
mod graph;
mod memory;
mod module;
mod pinned;
mod status;
mod stream;
mod tensor_map;

pub use context::Context;
pub use graph::{Capture, Executable, Graph};
pub use module::{Function, LoadedModule};
pub use pinned::PinnedMemory;
use status::Status;

use crate::failure::Outcome;
use crate::system::{Locked, enter};

/// A `CUresult`.
type Code = std::ffi::c_int;

/// Runs the body of a function that needs `cuInit` to have succeeded.
fn call(name: &str, body: impl FnOnce(&mut Locked) -> Outcome) -> Code {
    enter(name, |system| if system.initialised { body(system) } else { Err(Status::NOT_INITIALIZED.into()) })
}
