//! Loads and stores in any state space.

use std::ops::Range;

use super::address::{CONSTANT_WINDOW, Location};
use super::mbarriers::Mbarriers;
use super::shared::{AccessKind, SharedMemory};
use super::{Frame, GlobalMemory, Thread, WARP_SIZE};
use crate::ptx::Space;
use crate::{Check, Fault};

/// All the memory that a block can reach.
pub struct Memories<'a> {
    pub global: &'a mut GlobalMemory,
    pub shared: SharedMemory,
    pub mbarriers: Mbarriers,
    frame: &'a Frame,
    params: &'a [u8],
    /// The local memory of all threads, one after another, and which of its bytes are written.
    local: Vec<u8>,
    local_written: Vec<bool>,
}

/// The `length` bytes at `at`, in a space that has `size` bytes from address `origin`.
fn inside(at: Location, length: usize, origin: u64, size: usize) -> Result<Range<usize>, Fault> {
    let start = at.address.wrapping_sub(origin) as usize;
    if start.saturating_add(length) <= size {
        return Ok(start..start + length);
    }
    let space = at.space;
    // An address below the origin is reported as a negative offset.
    let start = start as i64;
    Err(Check::OutOfBounds.fault(format_args!("{length} bytes at {start} in a {space:?} space of {size} bytes")))
}

impl<'a> Memories<'a> {
    pub fn new(frame: &'a Frame, params: &'a [u8], global: &'a mut GlobalMemory, dynamic: usize, warps: usize) -> Self {
        let local_bytes = frame.local_bytes * warps * WARP_SIZE;
        Memories {
            global,
            shared: SharedMemory::new(frame, dynamic, warps),
            mbarriers: Mbarriers::default(),
            frame,
            params,
            local: vec![0; local_bytes],
            local_written: vec![false; local_bytes],
        }
    }

    /// Forgets the previous block.
    pub fn reset(&mut self) {
        self.shared.reset();
        self.mbarriers = Mbarriers::default();
        self.local_written.fill(false);
    }

    fn local_range(&self, at: Location, length: usize, thread: Thread) -> Result<Range<usize>, Fault> {
        let range = inside(at, length, 0, self.frame.local_bytes)?;
        let base = thread.index() * self.frame.local_bytes;
        Ok(base + range.start..base + range.end)
    }

    #[inline(always)]
    pub fn load(&mut self, at: Location, length: usize, thread: Thread) -> Result<&[u8], Fault> {
        match at.space {
            Space::Global | Space::Generic => self.global.read(at.address, length),
            Space::Shared => self.shared.read(at.address, length, thread),
            Space::Param => Ok(&self.params[inside(at, length, 0, self.params.len())?]),
            Space::Constant => {
                Ok(&self.frame.constants[inside(at, length, CONSTANT_WINDOW, self.frame.constants.len())?])
            }
            Space::Local => {
                let range = self.local_range(at, length, thread)?;
                if self.local_written[range.clone()].contains(&false) {
                    return Err(Check::UnwrittenRead.fault(format_args!("local memory at {}", at.address)));
                }
                Ok(&self.local[range])
            }
        }
    }

    #[inline]
    pub fn store(&mut self, at: Location, bytes: &[u8], thread: Thread, kind: AccessKind) -> Result<(), Fault> {
        match at.space {
            Space::Global | Space::Generic => self.global.write(at.address, bytes),
            Space::Shared => self.shared.write(at.address, bytes, thread, kind),
            Space::Param | Space::Constant => {
                Err(Check::OutOfBounds.fault("a store to a parameter or module variable, which are read-only"))
            }
            Space::Local => {
                let range = self.local_range(at, bytes.len(), thread)?;
                self.local[range.clone()].copy_from_slice(bytes);
                self.local_written[range].fill(true);
                Ok(())
            }
        }
    }
}
