//! The calls that allocate and free page-locked host memory.

use std::ffi::{c_uint, c_void};
use std::num::NonZeroUsize;

use super::{Code, Status, call};
use crate::failure::{DriverResult, Rule};
use crate::handles::{Out, put};
use crate::system::{Locked, System};

fn allocate(system: &mut System, out: Out<*mut c_void>, bytes: usize) -> DriverResult {
    system.forbid_during_capture()?;
    let context = system.current_context()?;
    let Some(bytes) = NonZeroUsize::new(bytes) else {
        return put(out, std::ptr::null_mut());
    };
    let pointer = system.pinned.allocate(bytes, context).ok_or(Status::OUT_OF_MEMORY)?;
    put(out, pointer.cast())
}

fn free(system: &mut Locked, address: usize) -> DriverResult {
    let Some(context) = system.pinned.owner(address) else {
        return Err(Rule::InvalidCall.broken(format_args!("no pinned buffer starts at {address:#x}")));
    };
    system.synchronise_context(context)?;
    system.pinned.free(address);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(pointer: Out<*mut c_void>, bytes: usize, flags: c_uint) -> Code {
    call("cuMemHostAlloc", |system| {
        // The flags are PORTABLE, DEVICEMAP and WRITECOMBINED.
        Rule::InvalidCall.require(flags < 8, "unknown flags")?;
        allocate(system, pointer, bytes)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(pointer: Out<*mut c_void>, bytes: usize) -> Code {
    call("cuMemAllocHost_v2", |system| allocate(system, pointer, bytes))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(pointer: *mut c_void) -> Code {
    call("cuMemFreeHost", |system| if pointer.is_null() { Ok(()) } else { free(system, pointer as usize) })
}
