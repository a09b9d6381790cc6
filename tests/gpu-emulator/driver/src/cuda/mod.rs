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

use status::Status;

use crate::failure::DriverResult;
use crate::system::{Locked, enter};

/// A `CUresult`.
type Code = std::ffi::c_int;

/// Runs the body of a function that needs `cuInit` to have succeeded.
fn call(name: &str, body: impl FnOnce(&mut Locked) -> DriverResult) -> Code {
    enter(name, |system| if system.initialised { body(system) } else { Err(Status::NOT_INITIALIZED.into()) })
}
