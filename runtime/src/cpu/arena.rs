//! The memory of a CPU device.

use crate::error::{Error, Result};
use crate::host_memory::{HUGE_PAGE_BYTES, free_memory};
use memmap2::{MmapOptions, MmapRaw};
use std::ops::Range;
use std::sync::Arc;
use tg_ir::units::Bytes;

/// Pages of its own, which nothing touches before the device's threads do, so that they end up near those threads.
pub struct Arena {
    map: MmapRaw,
    /// The offset in the mapping at which the arena is aligned.
    start: usize,
    bytes: u64,
}

impl Arena {
    /// Linux grants more memory than it has, and kills a process that then uses it. So this asks first what is free.
    pub fn allocate_all(sizes: &[Bytes]) -> Result<Vec<Arc<Self>>> {
        let needed = Bytes(sizes.iter().fold(0, |total, size| size.0.saturating_add(total)));
        let refusal = |free| Error::Memory { what: "the plan".into(), needed, free };
        if let Some(free) = free_memory().filter(|&free| free < needed) {
            return Err(refusal(Some(free)));
        }
        sizes.iter().map(|size| Self::map(size.0).map(Arc::new).ok_or_else(|| refusal(None))).collect()
    }

    fn map(bytes: u64) -> Option<Self> {
        // A large arena starts on a huge page. The slack for that also keeps the mapping from being empty.
        let alignment = if bytes >= HUGE_PAGE_BYTES as u64 { HUGE_PAGE_BYTES } else { 1 };
        let length = usize::try_from(bytes).ok()?.checked_add(alignment)?;
        let map = MmapRaw::from(MmapOptions::new().len(length).map_anon().ok()?);
        let start = map.as_ptr().align_offset(alignment);
        // A kernel without huge pages refuses, which costs only speed.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Some(Self { map, start, bytes })
    }

    pub fn address(&self, offset: u64) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.start).wrapping_add(offset as usize)
    }

    /// The bytes `within` a buffer at `offset`.
    pub fn bytes(&self, offset: u64, within: &Range<u64>) -> *mut [u8] {
        assert!(offset + within.end <= self.bytes, "the verifier keeps accesses inside the arena");
        std::ptr::slice_from_raw_parts_mut(self.address(offset + within.start), (within.end - within.start) as usize)
    }
}
