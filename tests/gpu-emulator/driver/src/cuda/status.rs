//! The error codes that the stand-in returns, and their names.

use std::ffi::{CStr, c_char};

use super::Code;
use crate::failure::{DriverResult, Failure};
use crate::handles::{Out, put};
use crate::system::enter;

#[derive(Clone, Copy)]
pub struct Status {
    code: Code,
    name: &'static str,
    description: &'static CStr,
}

macro_rules! statuses {
    ($($name:ident = $code:literal, $description:literal;)*) => {
        impl Status {
            $(pub const $name: Status = Status {
                code: $code,
                name: concat!("CUDA_ERROR_", stringify!($name), "\0"),
                description: $description,
            };)*
            const ALL: &[Status] =
                &[Status { code: 0, name: "CUDA_SUCCESS\0", description: c"no error" }, $(Status::$name),*];
        }
    };
}

statuses! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"the driver is not initialised";
    NO_DEVICE = 100, c"there is no CUDA device";
    INVALID_DEVICE = 101, c"no device has this ordinal";
    NO_BINARY_FOR_GPU = 209, c"the image has no code that this device can run";
    PEER_ACCESS_UNSUPPORTED = 217, c"these devices have no peer access";
    INVALID_PTX = 218, c"the PTX cannot be compiled for this device";
    UNSUPPORTED_PTX_VERSION = 222, c"the PTX is newer than the driver";
    NOT_FOUND = 500, c"no symbol has this name";
    NOT_READY = 600, c"the work has not finished";
    PEER_ACCESS_ALREADY_ENABLED = 704, c"peer access is already enabled";
    PEER_ACCESS_NOT_ENABLED = 705, c"peer access is not enabled";
}

impl From<Status> for Failure {
    fn from(status: Status) -> Failure {
        Failure::Code(status.code)
    }
}

fn describe(code: Code, out: Out<*const c_char>, text: fn(&Status) -> *const c_char) -> DriverResult {
    let status = Status::ALL.iter().find(|status| status.code == code);
    put(out, status.map_or(std::ptr::null(), text))?;
    status.map(drop).ok_or(Status::INVALID_VALUE.into())
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: Code, name: Out<*const c_char>) -> Code {
    enter("cuGetErrorName", |_| describe(code, name, |status| status.name.as_ptr().cast()))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: Code, description: Out<*const c_char>) -> Code {
    enter("cuGetErrorString", |_| describe(code, description, |status| status.description.as_ptr()))
}
