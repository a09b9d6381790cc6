//! Device memory, copies and fills.
//!
//! A call returns as early as the driver's documentation lets it. In particular, the forms without `Async` use the
//! default stream, and only those that read or write the host's memory in place wait for it.

use std::ffi::{c_uchar, c_uint, c_ushort, c_void};

use tg_gpu_emulator::GlobalMemory;

use super::{Code, Status, call};
use crate::failure::{DriverResult, Rule};
use crate::handles::{Handle, Out, put};
use crate::state::command::StreamCommand;
use crate::state::context::Context;
use crate::state::stream::Stream;
use crate::system::{Locked, System};

impl System {
    /// Checks that the bytes lie in one allocation on the device of `context`.
    pub fn check_owned(&mut self, context: Handle<Context>, address: u64, bytes: usize) -> DriverResult {
        self.memory_at(address)?.check_bounds(address, bytes)?;
        let device = self.contexts.get(context)?.device;
        let owner = GlobalMemory::device_of(address).unwrap_or_default();
        Rule::WrongContext.require(owner == device, format_args!("{address:#x} is on GPU {owner}, not on GPU {device}"))
    }

    fn free_bytes(&self) -> DriverResult<usize> {
        Ok(self.settings.memory_bytes - self.devices[self.current_device()?].memory.allocated_bytes())
    }

    /// Checks the device's side of a transfer in `stream`, and says whether there is anything to transfer.
    fn prepare(&mut self, stream: Handle<Stream>, address: u64, bytes: usize) -> DriverResult<bool> {
        let context = self.stream_context(stream)?;
        if bytes > 0 {
            self.check_owned(context, address, bytes)?;
        }
        Ok(bytes > 0)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Code {
    call("cuMemGetInfo_v2", |system| put(free, system.free_bytes()?).and(put(total, system.settings.memory_bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(pointer: Out<u64>, bytes: usize) -> Code {
    call("cuMemAlloc_v2", |system| {
        system.forbid_during_capture()?;
        if !(1..=system.free_bytes()?).contains(&bytes) {
            return Err(if bytes == 0 { Status::INVALID_VALUE } else { Status::OUT_OF_MEMORY }.into());
        }
        let context = system.current_context()?;
        let device = system.current_device()?;
        let address = system.devices[device].memory.allocate(bytes);
        system.contexts.get_mut(context)?.allocations.push(address);
        put(pointer, address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Code {
    call("cuMemFree_v2", |system| {
        if address == 0 {
            return Ok(());
        }
        let owner = system.contexts.iter().find(|(_, context)| context.allocations.contains(&address));
        let (owner, _) =
            owner.ok_or_else(|| Rule::InvalidCall.broken(format_args!("no allocation starts at {address:#x}")))?;
        system.synchronise_context(owner)?;
        system.contexts.get_mut(owner)?.allocations.retain(|&other| other != address);
        system.memory_at(address)?.free(address);
        Ok(())
    })
}

/// Queues a copy to the device, in `stream` or else synchronously.
///
/// # Safety
/// `from` must point to `bytes` readable bytes.
unsafe fn upload(
    system: &mut Locked,
    to: u64,
    from: *const c_void,
    bytes: usize,
    stream: Option<Handle<Stream>>,
) -> DriverResult {
    let (queue, _) = system.stream(stream.unwrap_or(Handle::NULL))?;
    if !system.prepare(queue, to, bytes)? {
        return Ok(());
    }
    if system.pinned.contains(from as usize) {
        system.pinned.check(from as usize, bytes)?;
        system.enqueue(queue, StreamCommand::Upload { to, from_pinned: from as usize, bytes })?;
        return if stream.is_some() { Ok(()) } else { system.synchronise_stream(queue) };
    }
    Rule::InvalidCall.require(!from.is_null(), "the source is null")?;
    Rule::InvalidCapture.require(system.streams.get(queue)?.capturing.is_none(), "a copy from pageable memory")?;
    if stream.is_none() {
        system.synchronise_stream(queue)?;
    }
    // SAFETY: the caller vouches for the bytes.
    let staged = unsafe { std::slice::from_raw_parts(from.cast::<u8>(), bytes) }.to_vec();
    system.enqueue(queue, StreamCommand::Fill { to, pattern: staged, count: 1 }).map(drop)
}

/// Copies from the device. Only a copy to pinned memory in a `stream` is asynchronous.
///
/// # Safety
/// `to` must point to `bytes` writable bytes.
unsafe fn download(
    system: &mut Locked,
    to: *mut c_void,
    from: u64,
    bytes: usize,
    stream: Option<Handle<Stream>>,
) -> DriverResult {
    let queue = stream.unwrap_or(Handle::NULL);
    if !system.prepare(queue, from, bytes)? {
        return Ok(());
    }
    if system.pinned.contains(to as usize) {
        system.pinned.check(to as usize, bytes)?;
        if stream.is_some() {
            return system.enqueue(queue, StreamCommand::Download { to_pinned: to as usize, from, bytes }).map(drop);
        }
    }
    Rule::InvalidCall.require(!to.is_null(), "the destination is null")?;
    system.synchronise_stream(queue)?;
    let source = system.memory_at(from)?.read(from, bytes)?;
    // SAFETY: the caller vouches for the destination, which cannot overlap the emulator's own memory.
    unsafe { to.cast::<u8>().copy_from_nonoverlapping(source.as_ptr(), bytes) };
    system.check_races(None, "a copy to the host")
}

/// # Safety
/// See [`upload`].
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const c_void, bytes: usize) -> Code {
    // SAFETY: the contract is the same.
    call("cuMemcpyHtoD_v2", |system| unsafe { upload(system, to, from, bytes, None) })
}

/// # Safety
/// See [`upload`].
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: Handle<Stream>) -> Code {
    // SAFETY: the contract is the same.
    call("cuMemcpyHtoDAsync_v2", |system| unsafe { upload(system, to, from, bytes, Some(stream)) })
}

/// # Safety
/// See [`download`].
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut c_void, from: u64, bytes: usize) -> Code {
    // SAFETY: the contract is the same.
    call("cuMemcpyDtoH_v2", |system| unsafe { download(system, to, from, bytes, None) })
}

/// # Safety
/// See [`download`].
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: Handle<Stream>) -> Code {
    // SAFETY: the contract is the same.
    call("cuMemcpyDtoHAsync_v2", |system| unsafe { download(system, to, from, bytes, Some(stream)) })
}

/// A device address, with the context that is said to own it.
#[derive(Clone, Copy)]
struct OwnedAddress {
    address: u64,
    context: Handle<Context>,
}

fn copy_between(
    system: &mut System,
    to: OwnedAddress,
    from: OwnedAddress,
    bytes: usize,
    stream: Handle<Stream>,
) -> DriverResult {
    if bytes == 0 {
        return Ok(());
    }
    system.check_owned(to.context, to.address, bytes)?;
    system.check_owned(from.context, from.address, bytes)?;
    let disjoint = to.address.abs_diff(from.address) >= bytes as u64;
    Rule::InvalidCall.require(disjoint, "the source and the destination overlap")?;
    system.enqueue(stream, StreamCommand::Copy { to: to.address, from: from.address, bytes }).map(drop)
}

/// Attributes `address` to the peer of `context` that is on its device, or else to `context` itself.
fn find_owner(system: &System, context: Handle<Context>, address: u64) -> DriverResult<OwnedAddress> {
    let device = GlobalMemory::device_of(address);
    for &peer in &system.contexts.get(context)?.peers {
        if system.contexts.get(peer).is_ok_and(|peer| Some(peer.device) == device) {
            return Ok(OwnedAddress { address, context: peer });
        }
    }
    Ok(OwnedAddress { address, context })
}

/// A copy whose ends are on the stream's device, or on peers to which its context has been given access.
fn copy_within_reach(system: &mut System, to: u64, from: u64, bytes: usize, stream: Handle<Stream>) -> DriverResult {
    let context = system.stream_context(stream)?;
    let to = find_owner(system, context, to)?;
    let from = find_owner(system, context, from)?;
    copy_between(system, to, from, bytes, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoD_v2(to: u64, from: u64, bytes: usize) -> Code {
    call("cuMemcpyDtoD_v2", |system| copy_within_reach(system, to, from, bytes, Handle::NULL))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle<Stream>) -> Code {
    call("cuMemcpyDtoDAsync_v2", |system| copy_within_reach(system, to, from, bytes, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeer(
    to: u64,
    to_context: Handle<Context>,
    from: u64,
    from_context: Handle<Context>,
    bytes: usize,
) -> Code {
    call("cuMemcpyPeer", |system| {
        let to = OwnedAddress { address: to, context: to_context };
        let from = OwnedAddress { address: from, context: from_context };
        copy_between(system, to, from, bytes, Handle::NULL)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeerAsync(
    to: u64,
    to_context: Handle<Context>,
    from: u64,
    from_context: Handle<Context>,
    bytes: usize,
    stream: Handle<Stream>,
) -> Code {
    call("cuMemcpyPeerAsync", |system| {
        // The driver refuses to capture this call. A graph must use cuMemcpyDtoDAsync, with peer access enabled.
        let capturing = system.is_capturing(stream)?;
        Rule::InvalidCapture.require(!capturing, "cuMemcpyPeerAsync cannot be captured; cuMemcpyDtoDAsync can")?;
        let to = OwnedAddress { address: to, context: to_context };
        let from = OwnedAddress { address: from, context: from_context };
        copy_between(system, to, from, bytes, stream)
    })
}

fn fill(system: &mut System, to: u64, pattern: &[u8], count: usize, stream: Handle<Stream>) -> DriverResult {
    Rule::InvalidCall.require(to.is_multiple_of(pattern.len() as u64), "the destination is misaligned")?;
    if system.prepare(stream, to, count.saturating_mul(pattern.len()))? {
        system.enqueue(stream, StreamCommand::Fill { to, pattern: pattern.into(), count })?;
    }
    Ok(())
}

macro_rules! fills {
    ($($element:ty: $plain:ident, $in_stream:ident;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $plain(to: u64, value: $element, count: usize) -> Code {
            call(stringify!($plain), |system| fill(system, to, &value.to_le_bytes(), count, Handle::NULL))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $in_stream(to: u64, value: $element, count: usize, stream: Handle<Stream>) -> Code {
            call(stringify!($in_stream), |system| fill(system, to, &value.to_le_bytes(), count, stream))
        }
    )*};
}

fills! {
    c_uchar: cuMemsetD8_v2, cuMemsetD8Async;
    c_ushort: cuMemsetD16_v2, cuMemsetD16Async;
    c_uint: cuMemsetD32_v2, cuMemsetD32Async;
}
