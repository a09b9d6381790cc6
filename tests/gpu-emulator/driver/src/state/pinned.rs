//! Page-locked host memory, which is the only host memory that queued work may refer to.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use super::context::Context;
use crate::failure::{DriverResult, Rule};
use crate::handles::Handle;

const PAGE_BYTES: usize = 4096;
/// Fills new buffers. It is a NaN in every float format, so reading one too early shows.
const FILLER: u8 = 0xff;

/// One allocation, which is freed when this is dropped.
struct Buffer {
    address: usize,
    layout: Layout,
    context: Handle<Context>,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: `allocate` made this allocation with this layout, and only this buffer owns it.
        unsafe { alloc::dealloc(self.address as *mut u8, self.layout) };
    }
}

#[derive(Default)]
pub struct PinnedMemory(BTreeMap<usize, Buffer>);

impl PinnedMemory {
    /// Returns `None` if the host has too little memory.
    pub fn allocate(&mut self, bytes: NonZeroUsize, context: Handle<Context>) -> Option<*mut u8> {
        let layout = Layout::from_size_align(bytes.get(), PAGE_BYTES).ok()?;
        // SAFETY: the size is not zero.
        let pointer = unsafe { alloc::alloc(layout) };
        if pointer.is_null() {
            return None;
        }
        // SAFETY: the allocation has just been made, with this size.
        unsafe { pointer.write_bytes(FILLER, bytes.get()) };
        let address = pointer as usize;
        self.0.insert(address, Buffer { address, layout, context });
        Some(pointer)
    }

    /// The context that allocated the buffer which starts at `address`.
    pub fn owner(&self, address: usize) -> Option<Handle<Context>> {
        self.0.get(&address).map(|buffer| buffer.context)
    }

    pub fn free(&mut self, address: usize) {
        self.0.remove(&address);
    }

    fn buffer_at(&self, address: usize) -> Option<&Buffer> {
        let (_, buffer) = self.0.range(..=address).next_back()?;
        (address < buffer.address + buffer.layout.size()).then_some(buffer)
    }

    pub fn contains(&self, address: usize) -> bool {
        self.buffer_at(address).is_some()
    }

    /// Checks that the bytes lie in one live buffer.
    pub fn check(&self, address: usize, length: usize) -> DriverResult {
        let room = self.buffer_at(address).map_or(0, |buffer| buffer.address + buffer.layout.size() - address);
        Rule::InvalidCall
            .require(length <= room, format_args!("{length} bytes at {address:#x} are not in live pinned memory"))
    }

    pub fn bytes(&mut self, address: usize, length: usize) -> DriverResult<&mut [u8]> {
        self.check(address, length)?;
        // SAFETY: the range is inside a live, initialised allocation. The driver's contract has the program keep off
        // it while a copy is in flight.
        Ok(unsafe { std::slice::from_raw_parts_mut(address as *mut u8, length) })
    }

    pub fn release_all(&mut self, context: Handle<Context>) {
        self.0.retain(|_, buffer| buffer.context != context);
    }
}
