//! The exported functions of `libnccl`, with the names, signatures and constants of `nccl.h`.
//!
//! The stand-in assumes the least that NCCL promises. A send is never buffered. Creating a communicator, and the first
//! use of each connection, block the host until the other ranks do the same, so one thread that drives several ranks
//! must use a group.

mod calls;
mod communicators;
mod groups;

use std::ffi::{c_char, c_int};

use crate::handles::{Handle, Out, put};
use crate::state::nccl::INVALID_USAGE;
use crate::state::nccl::communicator::Member;
use crate::system::enter;

/// An `ncclResult_t`.
type Code = c_int;

/// NCCL 2.27.0.
const VERSION: c_int = 22_700;

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: Out<c_int>) -> Code {
    enter("ncclGetVersion", |_| put(version, VERSION))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: Code) -> *const c_char {
    match code {
        0 => c"no error",
        INVALID_USAGE => c"invalid usage",
        _ => c"an error that the emulator never returns",
    }
    .as_ptr()
}

/// The only error that the stand-in returns has one cause.
#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_member: Handle<Member>) -> *const c_char {
    c"two ranks of a communicator are on the same GPU".as_ptr()
}
