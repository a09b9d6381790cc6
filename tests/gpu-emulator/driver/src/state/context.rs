//! Devices, their contexts, and each host thread's stack of contexts.

use std::cell::RefCell;

use tg_gpu_emulator::GlobalMemory;

use crate::handles::Handle;

pub struct Device {
    pub memory: GlobalMemory,
    pub primary: Option<PrimaryContext>,
}

#[derive(Clone, Copy)]
pub struct PrimaryContext {
    pub context: Handle<Context>,
    pub retain_count: usize,
}

pub struct Context {
    pub device: usize,
    pub allocations: Vec<u64>,
    /// The contexts whose memory this one may reach.
    pub peers: Vec<Handle<Context>>,
}

thread_local! {
    /// The last one is current.
    pub static CONTEXT_STACK: RefCell<Vec<Handle<Context>>> = const { RefCell::new(Vec::new()) };
}

/// The context at the top of this thread's stack. Another thread may have destroyed it.
pub fn top_context() -> Option<Handle<Context>> {
    CONTEXT_STACK.with_borrow(|stack| stack.last().copied())
}
