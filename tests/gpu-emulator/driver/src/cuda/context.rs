//! Contexts: primary and created ones, each thread's stack of them, and peer access.

use std::ffi::{c_int, c_uint, c_void};

use super::{Code, Status, call};
use crate::failure::{DriverResult, Rule};
use crate::handles::{Handle, Out, put};
use crate::state::context::{CONTEXT_STACK, Context, PrimaryContext, top_context};
use crate::state::stream::{Stream, StreamKind};
use crate::system::{Locked, System};

impl System {
    fn create_context(&mut self, device: usize) -> Handle<Context> {
        let context = self.contexts.insert(Context { device, allocations: Vec::new(), peers: Vec::new() });
        let legacy_stream = self.streams.insert(Stream::new(context, StreamKind::Legacy));
        self.legacy_streams.insert(context, legacy_stream);
        context
    }

    pub fn retain_primary(&mut self, device: usize) -> Handle<Context> {
        if let Some(primary) = &mut self.devices[device].primary {
            primary.retain_count += 1;
            return primary.context;
        }
        let context = self.create_context(device);
        self.devices[device].primary = Some(PrimaryContext { context, retain_count: 1 });
        context
    }
}

impl Locked {
    pub fn synchronise_context(&mut self, context: Handle<Context>) -> DriverResult {
        self.forbid_during_capture()?;
        let capturing = self.streams.iter().any(|(_, stream)| stream.context == context && stream.capturing.is_some());
        Rule::InvalidCapture.require(!capturing, "the host waits for a context in which a stream is capturing")?;
        self.finish(&self.tasks.outstanding_in(context))
    }

    pub fn release_primary(&mut self, device: usize) -> DriverResult {
        let Some(primary) = &mut self.devices[device].primary else {
            return Err(Rule::InvalidCall.broken("the primary context is not retained"));
        };
        primary.retain_count -= 1;
        if primary.retain_count > 0 {
            return Ok(());
        }
        let context = primary.context;
        self.devices[device].primary = None;
        self.destroy_context(context)
    }

    /// Destroys a context and all that it owns.
    fn destroy_context(&mut self, handle: Handle<Context>) -> DriverResult {
        self.finish(&self.tasks.outstanding_in(handle))?;
        let context = self.contexts.remove(handle)?;
        for address in context.allocations {
            self.devices[context.device].memory.free(address);
        }
        self.legacy_streams.remove(&handle);
        self.streams.retain(|stream| stream.context != handle);
        self.events.retain(|event| event.context != handle);
        self.modules.retain(|module| module.context != handle);
        self.pinned.release_all(handle);
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle<Context>>, device: c_int) -> Code {
    call("cuDevicePrimaryCtxRetain", |system| {
        let device = system.device(device)?;
        put(context, system.retain_primary(device))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> Code {
    call("cuDevicePrimaryCtxRelease_v2", |system| {
        system.device(device).and_then(|device| system.release_primary(device))
    })
}

fn create(system: &mut System, out: Out<Handle<Context>>, device: c_int) -> DriverResult {
    let context = system.create_context(system.device(device)?);
    CONTEXT_STACK.with_borrow_mut(|stack| stack.push(context));
    put(out, context)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(context: Out<Handle<Context>>, _flags: c_uint, device: c_int) -> Code {
    call("cuCtxCreate_v2", |system| create(system, context, device))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v3(
    context: Out<Handle<Context>>,
    _affinities: *mut c_void,
    affinity_count: c_int,
    _flags: c_uint,
    device: c_int,
) -> Code {
    call("cuCtxCreate_v3", |system| {
        Rule::NotEmulated.require(affinity_count == 0, "execution affinity")?;
        create(system, context, device)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(context: Handle<Context>) -> Code {
    call("cuCtxDestroy_v2", |system| {
        let primary = system.devices[system.contexts.get(context)?.device].primary;
        Rule::InvalidCall.require(
            primary.is_none_or(|primary| primary.context != context),
            "a primary context is released, not destroyed",
        )?;
        CONTEXT_STACK.with_borrow_mut(|stack| stack.pop_if(|top| *top == context));
        system.destroy_context(context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle<Context>>) -> Code {
    call("cuCtxGetCurrent", |_| put(context, top_context().unwrap_or(Handle::NULL)))
}

fn push(system: &System, context: Handle<Context>) -> DriverResult {
    system.contexts.get(context)?;
    CONTEXT_STACK.with_borrow_mut(|stack| stack.push(context));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle<Context>) -> Code {
    call("cuCtxSetCurrent", |system| {
        CONTEXT_STACK.with_borrow_mut(Vec::pop);
        if context == Handle::NULL { Ok(()) } else { push(system, context) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle<Context>) -> Code {
    call("cuCtxPushCurrent_v2", |system| push(system, context))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<Handle<Context>>) -> Code {
    call("cuCtxPopCurrent_v2", |_| {
        let popped = CONTEXT_STACK
            .with_borrow_mut(Vec::pop)
            .ok_or_else(|| Rule::WrongContext.broken("no context is current"))?;
        if context.is_some() { put(context, popped) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<c_int>) -> Code {
    call("cuCtxGetDevice", |system| put(device, system.current_device()? as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Code {
    call("cuCtxSynchronize", |system| system.current_context().and_then(|context| system.synchronise_context(context)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxEnablePeerAccess(peer: Handle<Context>, flags: c_uint) -> Code {
    call("cuCtxEnablePeerAccess", |system| {
        Rule::InvalidCall.require(flags == 0, "the flags must be zero")?;
        if !system.can_access_peer(system.current_device()?, system.contexts.get(peer)?.device) {
            return Err(Status::PEER_ACCESS_UNSUPPORTED.into());
        }
        let current = system.current_context()?;
        let peers = &mut system.contexts.get_mut(current)?.peers;
        if peers.contains(&peer) {
            return Err(Status::PEER_ACCESS_ALREADY_ENABLED.into());
        }
        peers.push(peer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDisablePeerAccess(peer: Handle<Context>) -> Code {
    call("cuCtxDisablePeerAccess", |system| {
        let current = system.current_context()?;
        let removed = system.contexts.get_mut(current)?.peers.extract_if(.., |known| *known == peer).count();
        if removed > 0 { Ok(()) } else { Err(Status::PEER_ACCESS_NOT_ENABLED.into()) }
    })
}
