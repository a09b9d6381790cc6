//! The GPU threads that share a row, and their all-reduce: by butterfly shuffles within a warp, and through shared
//! memory between warps.

use crate::builder::KernelValue;
use std::cell::Cell;
use tg_ir::kernel::WARP_SIZE;

pub struct ThreadTeam<'k> {
    /// A power of two.
    pub size: u32,
    /// The distance between the thread indices of consecutive ranks.
    thread_stride: u32,
    /// This thread's index in the team.
    pub rank: KernelValue<'k>,
    /// A team past the end of the rows has none. It still takes part in barriers and shuffles.
    pub has_row: KernelValue<'k>,
    /// The size of each of two buffers in shared memory. All-reduces alternate between them, so that each needs only
    /// one barrier.
    buffer_bytes: u32,
    next_buffer: Cell<u32>,
}

impl<'k> ThreadTeam<'k> {
    pub fn new(
        size: u32,
        thread_stride: u32,
        rank: KernelValue<'k>,
        has_row: KernelValue<'k>,
        buffer_bytes: u32,
    ) -> Self {
        Self { size, thread_stride, rank, has_row, buffer_bytes, next_buffer: Cell::new(0) }
    }

    /// Gives every thread the combination of all their values. Because the buffers alternate when the code is
    /// generated, the body of a loop must have an even number of all-reduces.
    pub fn all_reduce(
        &self,
        mut partial: KernelValue<'k>,
        combine: impl Fn(KernelValue<'k>, KernelValue<'k>) -> KernelValue<'k>,
    ) -> KernelValue<'k> {
        let k = partial.k;
        let ty = partial.ty;
        let threads_spanned = self.thread_stride * self.size;
        for bit in self.thread_stride.ilog2()..threads_spanned.min(WARP_SIZE).ilog2() {
            partial = combine(partial, partial.shuffle_xor(1 << bit));
        }

        // A group is a run of threads in which a team has one distinct partial result left.
        let group_threads = self.thread_stride.max(WARP_SIZE);
        if threads_spanned <= group_threads {
            return partial;
        }
        let buffer_index = self.next_buffer.replace(1 - self.next_buffer.get());
        let buffer = k.scratch((buffer_index * self.buffer_bytes).into(), ty.element);
        let stride = self.thread_stride;
        let slot = |group: KernelValue<'k>| buffer.at((group * stride + k.thread_index() % stride) * ty.lanes);
        let is_first_in_group = (k.thread_index() % group_threads).lt(stride);
        k.when(is_first_in_group, || slot(k.thread_index() / group_threads).store(partial));
        k.barrier();

        let group_count = threads_spanned / group_threads;
        let first_group = k.thread_index() / threads_spanned * group_count;
        let mut result = slot(first_group).load(ty.lanes);
        for group in 1..group_count {
            result = combine(result, slot(first_group + group).load(ty.lanes));
        }
        result
    }
}
