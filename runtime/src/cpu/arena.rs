//! The memory of a CPU device.

use crate::error::{Error, Result};
use memmap2::{MmapOptions, MmapRaw};
use std::fs;
use std::ops::Range;
use std::sync::Arc;
use tg_ir::units::Bytes;

const HUGE_PAGE: usize = 2 << 20;

/// Pages of its own, which nothing touches before the device's threads do, so that they end up near those threads.
pub struct Arena {
    map: MmapRaw,
    start: usize,
    bytes: u64,
}

impl Arena {
    /// Linux grants more memory than it has, and kills a process that then uses it. So this asks first what is free.
    pub fn allocate(sizes: &[Bytes]) -> Result<Vec<Arc<Self>>> {
        let needed = Bytes(sizes.iter().fold(0, |total, size| size.0.saturating_add(total)));
        let refusal = |free| Error::Memory { what: "the plan".into(), needed, free };
        if let Some(free) = free_memory().filter(|&free| free < needed) {
            return Err(refusal(Some(free)));
        }
        sizes.iter().map(|size| Self::new(size.0).map(Arc::new).ok_or_else(|| refusal(None))).collect()
    }

    fn new(bytes: u64) -> Option<Self> {
        let slack = if bytes >= HUGE_PAGE as u64 { HUGE_PAGE } else { 1 };
        let map =
            MmapRaw::from(MmapOptions::new().len(usize::try_from(bytes).ok()?.checked_add(slack)?).map_anon().ok()?);
        let start = map.as_ptr().align_offset(slack);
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

/// What the system and the process's control groups have left, if they say.
pub fn free_memory() -> Option<Bytes> {
    let field = |text: &str, name: &str| -> Option<u64> {
        text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
    };
    let system = fs::read_to_string("/proc/meminfo").ok()?;
    let swap = field(&system, "SwapFree:").unwrap_or(0) << 10;
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let group = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let headroom = std::path::Path::new(group).ancestors().filter_map(|group| {
        let read = |file| fs::read_to_string(format!("/sys/fs/cgroup/{}/{file}", group.display())).ok();
        // Cached files make way, so only anonymous memory counts as used.
        Some(field(&read("memory.max")?, "")?.saturating_sub(field(&read("memory.stat")?, "anon ")?))
    });
    Some(Bytes(headroom.fold(field(&system, "MemAvailable:")? << 10, u64::min) + swap))
}
