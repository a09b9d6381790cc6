//! The host's memory: how much of it is free, and large blocks whose allocation may fail.

use crate::error::{Error, Result};
use std::alloc::{Layout, alloc_zeroed};
use std::fs;
use std::path::Path;
use tg_ir::units::Bytes;

pub const HUGE_PAGE_BYTES: usize = 2 << 20;
/// The unit of `/proc/meminfo`.
const KIB: u64 = 1024;

/// What the system and the process's control groups have left, if they say.
pub fn free_memory() -> Option<Bytes> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let swap = number_after(&meminfo, "SwapFree:").unwrap_or(0) * KIB;
    let mut available = number_after(&meminfo, "MemAvailable:")? * KIB;

    // The limit of every control group above the process's own applies to it too.
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let cgroup = cgroups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    for headroom in Path::new(cgroup).ancestors().filter_map(cgroup_headroom) {
        available = available.min(headroom);
    }
    Some(Bytes(available + swap))
}

/// The bytes left under a control group's limit, if it has one.
fn cgroup_headroom(cgroup: &Path) -> Option<u64> {
    let folder = format!("/sys/fs/cgroup/{}", cgroup.display());
    let limit = number_after(&fs::read_to_string(format!("{folder}/memory.max")).ok()?, "")?;
    // Cached files make way, so only anonymous memory counts as used.
    let used = number_after(&fs::read_to_string(format!("{folder}/memory.stat")).ok()?, "anon ")?;
    Some(limit.saturating_sub(used))
}

/// The number that follows `prefix` on the first line that starts with it.
fn number_after(text: &str, prefix: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(prefix))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// Zeros, or an error that names `what` they were for, where `vec!` would abort the process.
///
/// Large blocks come from the system already zero, so their pages are first touched by whoever fills them.
pub fn zeroed_bytes(length: u64, what: impl FnOnce() -> String) -> Result<Vec<u8>> {
    try_allocate_zeroed(length).ok_or_else(|| Error::Memory { what: what(), needed: Bytes(length), free: None })
}

fn try_allocate_zeroed(length: u64) -> Option<Vec<u8>> {
    if length == 0 {
        return Some(Vec::new());
    }
    let layout = Layout::array::<u8>(usize::try_from(length).ok()?).ok()?;
    // SAFETY: the size is not zero.
    let start = unsafe { alloc_zeroed(layout) };
    if start.is_null() {
        return None;
    }
    advise_huge_pages(start, layout.size());
    // SAFETY: the block is initialised, and has the layout that `Vec<u8>` would give it.
    Some(unsafe { Vec::from_raw_parts(start, layout.size(), layout.size()) })
}

/// Kernels write large outputs in place, a few bytes of each row at a time, and small pages would overflow the TLB.
fn advise_huge_pages(start: *mut u8, length: usize) {
    let skipped = start.align_offset(HUGE_PAGE_BYTES);
    let aligned_length = length.saturating_sub(skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    if aligned_length > 0 {
        // SAFETY: the pages are the block's own, and the advice changes none of their contents.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(start.wrapping_add(skipped).cast(), aligned_length, libc::MADV_HUGEPAGE)
        };
    }
}
