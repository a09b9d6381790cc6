//! Running out of memory, as a message and an exit status instead of an abort.

use std::alloc::{GlobalAlloc, Layout};
use std::io::Write;

/// An allocator that ends the process with status 1 when the one inside it fails.
pub struct OrExit<A>(pub A);

fn exit_if_null(block: *mut u8, bytes: usize) -> *mut u8 {
    if block.is_null() {
        // Neither of these allocates.
        _ = writeln!(std::io::stderr(), "error: out of memory: {bytes} more bytes could not be allocated");
        // SAFETY: it ends the process, and runs no handler that might need memory.
        unsafe { libc::_exit(1) }
    }
    block
}

// SAFETY: each call is passed on unchanged, and so is its result.
unsafe impl<A: GlobalAlloc> GlobalAlloc for OrExit<A> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        exit_if_null(unsafe { self.0.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        exit_if_null(unsafe { self.0.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        exit_if_null(unsafe { self.0.realloc(block, layout, size) }, size)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { self.0.dealloc(block, layout) }
    }
}
