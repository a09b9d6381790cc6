//! Initialisation, and what a device says about itself.

use std::ffi::{c_char, c_int, c_uint};

use tg_gpu_emulator::Architecture;

use super::{Code, Status, call};
use crate::failure::{DriverResult, Rule};
use crate::handles::{Out, put};
use crate::system::{System, enter};

impl System {
    pub fn device(&self, ordinal: c_int) -> DriverResult<usize> {
        usize::try_from(ordinal).ok().filter(|&index| index < self.devices.len()).ok_or(Status::INVALID_DEVICE.into())
    }

    pub(super) fn can_access_peer(&self, device: usize, peer: usize) -> bool {
        self.settings.peer_access && device != peer
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: c_uint) -> Code {
    enter("cuInit", |system| {
        Rule::InvalidCall.require(flags == 0, "the flags must be zero")?;
        system.initialised = !system.devices.is_empty();
        if system.initialised { Ok(()) } else { Err(Status::NO_DEVICE.into()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> Code {
    enter("cuDriverGetVersion", |system| put(version, system.settings.driver_version as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<c_int>) -> Code {
    call("cuDeviceGetCount", |system| put(count, system.devices.len() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) -> Code {
    call("cuDeviceGet", |system| put(device, system.device(ordinal)? as c_int))
}

/// Writes as much of `text` as fits, and a terminator.
///
/// # Safety
/// `out` must have room for `capacity` bytes.
unsafe fn put_text(out: *mut c_char, capacity: c_int, text: String) -> DriverResult {
    Rule::InvalidCall.require(!out.is_null() && capacity > 0, "there is no room for the text")?;
    let bytes: Vec<_> = text.bytes().take(capacity as usize - 1).chain([0]).collect();
    // SAFETY: the text has been cut to the capacity that the caller vouches for.
    unsafe { out.copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len()) };
    Ok(())
}

/// # Safety
/// See [`put_text`].
#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut c_char, capacity: c_int, device: c_int) -> Code {
    call("cuDeviceGetName", |system| {
        system.device(device)?;
        // SAFETY: the contract is the same.
        unsafe { put_text(name, capacity, format!("Emulated {} GPU", system.settings.architecture)) }
    })
}

/// # Safety
/// See [`put_text`].
#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetPCIBusId(id: *mut c_char, capacity: c_int, device: c_int) -> Code {
    call("cuDeviceGetPCIBusId", |system| {
        let bus = system.device(device)? + 1;
        // SAFETY: the contract is the same.
        unsafe { put_text(id, capacity, format!("0000:{bus:02X}:00.0")) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: c_int) -> Code {
    call("cuDeviceTotalMem_v2", |system| system.device(device).and_then(|_| put(bytes, system.settings.memory_bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(possible: Out<c_int>, device: c_int, peer: c_int) -> Code {
    call("cuDeviceCanAccessPeer", |system| {
        put(possible, system.can_access_peer(system.device(device)?, system.device(peer)?).into())
    })
}

/// The value of a `CUdevice_attribute`. Those that only describe speed are an A100's.
fn attribute(attribute: c_int, architecture: Architecture, device: usize) -> Option<usize> {
    /// The shared memory that the system keeps for each block.
    const RESERVED_SHARED_BYTES: usize = 1024;
    Some(match attribute {
        1 => Architecture::MAX_THREADS_PER_BLOCK as usize, // MAX_THREADS_PER_BLOCK
        2..=4 => Architecture::MAX_BLOCK[attribute as usize - 2] as usize, // MAX_BLOCK_DIM_X to _Z
        5..=7 => Architecture::MAX_GRID[attribute as usize - 5] as usize, // MAX_GRID_DIM_X to _Z
        8 => Architecture::DEFAULT_SHARED_BYTES,           // MAX_SHARED_MEMORY_PER_BLOCK
        10 => 32,                                          // WARP_SIZE
        12 | 82 => 1 << 16,                                // MAX_REGISTERS_PER_BLOCK, MAX_REGISTERS_PER_MULTIPROCESSOR
        13 => 1_410_000,                                   // CLOCK_RATE
        16 => 108,                                         // MULTIPROCESSOR_COUNT
        31 | 41 | 78 => 1, // CONCURRENT_KERNELS, UNIFIED_ADDRESSING, STREAM_PRIORITIES_SUPPORTED
        33 => device + 1,  // PCI_BUS_ID
        20 | 34 | 50 => 0, // COMPUTE_MODE, PCI_DEVICE_ID, PCI_DOMAIN_ID
        36 => 1_215_000,   // MEMORY_CLOCK_RATE
        37 => 5120,        // GLOBAL_MEMORY_BUS_WIDTH
        38 => 40 << 20,    // L2_CACHE_SIZE
        39 => 2048,        // MAX_THREADS_PER_MULTIPROCESSOR
        75 => architecture.0 as usize / 10, // COMPUTE_CAPABILITY_MAJOR
        76 => architecture.0 as usize % 10, // COMPUTE_CAPABILITY_MINOR
        81 => architecture.max_shared_bytes() + RESERVED_SHARED_BYTES, // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
        97 => architecture.max_shared_bytes(), // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        83 | 95 | 115 => 0, // MANAGED_MEMORY, COOPERATIVE_LAUNCH, MEMORY_POOLS_SUPPORTED
        _ => return None,
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<c_int>, which: c_int, device: c_int) -> Code {
    call("cuDeviceGetAttribute", |system| {
        let known = attribute(which, system.settings.architecture, system.device(device)?);
        put(value, known.ok_or_else(|| Rule::NotEmulated.broken(format_args!("device attribute {which}")))? as c_int)
    })
}
