//! The instructions that only NVIDIA GPUs have, under their PTX names: thread indices, barriers, warp shuffles, tensor
//! cores (MMA and WGMMA), `cp.async`, mbarriers and TMA.

use super::KernelBuilder;
use super::kernel_ir::{Intrinsic, WgmmaBatch};
use super::memory::Pointer;
use super::types::{ElementType, MemorySpace};
use super::value::KernelValue;

/// The operands of one `wgmma`.
#[derive(Clone, Copy)]
pub struct WgmmaOperands<'k> {
    /// A matrix descriptor, or a fragment of four i32.
    pub a: KernelValue<'k>,
    /// A matrix descriptor.
    pub b: KernelValue<'k>,
}

impl KernelBuilder {
    /// The index of the thread in its block.
    pub fn thread_index(&self) -> KernelValue<'_> {
        self.index(self.intrinsic(Intrinsic::ThreadIndex, &[], ElementType::I32.scalar()))
    }

    /// The index of the thread's warp in its block, which the GPU knows to be the same in all its lanes.
    pub fn warp_index(&self) -> KernelValue<'_> {
        self.index(self.intrinsic(Intrinsic::WarpIndex, &[], ElementType::I32.scalar()))
    }

    /// Which of the nest's copies the block belongs to, as an i32.
    pub fn copy_index(&self) -> KernelValue<'_> {
        self.intrinsic(Intrinsic::CopyIndex, &[], ElementType::I32.scalar())
    }

    /// Whether this is the one lane of its warp that the GPU picks. All lanes must ask.
    pub fn elect_one(&self) -> KernelValue<'_> {
        self.intrinsic(Intrinsic::ElectOne, &[], ElementType::I32.scalar()).ne(0)
    }

    /// `__syncthreads`: waits for all threads of the block, and makes their stores to shared memory visible.
    pub fn barrier(&self) {
        self.void_intrinsic(Intrinsic::Barrier, &[]);
    }

    /// The i32 address of a pointer into shared memory.
    pub fn shared_address(&self, pointer: Pointer) -> KernelValue<'_> {
        self.intrinsic(Intrinsic::SharedAddress, &[pointer.address()], ElementType::I32.scalar())
    }

    /// Loads four 8×8 matrices of 16-bit elements, as four i32. Lane `t` points at row `t % 8` of matrix `t / 8`.
    pub fn ldmatrix(&self, row: Pointer, transposed: bool) -> KernelValue<'_> {
        self.intrinsic(Intrinsic::Ldmatrix { transposed }, &[row.address()], ElementType::I32.vector(4))
    }

    /// `a * b + c` for a 16×8 tile, on fragments of four i32, two i32 and four f32. F32 as `element` stands for tf32.
    pub fn mma(&self, element: ElementType, a: KernelValue, b: KernelValue, c: KernelValue) -> KernelValue<'_> {
        self.intrinsic(Intrinsic::Mma(element), &[a, b, c], c.ty)
    }

    /// Issues one `wgmma` for each step of K, commits them, waits as `batch` says, and gives the new accumulators.
    /// With no steps it only waits.
    pub fn wgmma<'k>(
        &'k self,
        batch: WgmmaBatch,
        accumulators: KernelValue<'k>,
        steps: &[WgmmaOperands<'k>],
    ) -> KernelValue<'k> {
        let mut operands = vec![accumulators];
        for step in steps {
            operands.extend([step.a, step.b]);
        }
        self.intrinsic(Intrinsic::Wgmma(batch), &operands, accumulators.ty)
    }

    /// Starts to fill 16 bytes of shared memory from global memory. The i32 `source_bytes` is 16, or 0 for zeros.
    pub fn cp_async(&self, destination: Pointer, source: Pointer, source_bytes: KernelValue) {
        self.void_intrinsic(Intrinsic::CpAsync, &[destination.address(), source.address(), source_bytes]);
    }

    /// Closes a group of the thread's `cp.async` copies.
    pub fn cp_async_commit_group(&self) {
        self.void_intrinsic(Intrinsic::CpAsyncCommitGroup, &[]);
    }

    /// Waits until at most `pending` of the thread's groups are in flight.
    pub fn cp_async_wait_group(&self, pending: u32) {
        self.void_intrinsic(Intrinsic::CpAsyncWaitGroup(pending), &[]);
    }

    /// Lets TMA and `wgmma` see what the thread has written to shared memory.
    pub fn async_proxy_fence(&self) {
        self.void_intrinsic(Intrinsic::AsyncProxyFence, &[]);
    }

    /// Makes an mbarrier expect one arrival in each phase.
    pub fn mbarrier_init(&self, mbarrier: Pointer) {
        self.void_intrinsic(Intrinsic::MbarrierInit, &[mbarrier.address()]);
    }

    /// Arrives at an mbarrier, and makes its phase wait for `bytes` of TMA loads too.
    pub fn mbarrier_arrive_expect_tx(&self, mbarrier: Pointer, bytes: u32) {
        self.void_intrinsic(Intrinsic::MbarrierArriveExpectTx(bytes), &[mbarrier.address()]);
    }

    /// Waits for the end of the phase that has this i32 parity.
    pub fn mbarrier_wait(&self, mbarrier: Pointer, parity: KernelValue) {
        self.void_intrinsic(Intrinsic::MbarrierWait, &[mbarrier.address(), parity]);
    }

    /// The address of one of the kernel's TMA descriptor arguments.
    pub fn tma_descriptor(&self, argument: usize) -> KernelValue<'_> {
        self.intrinsic(Intrinsic::TmaDescriptor(argument), &[], ElementType::Pointer(MemorySpace::Local).scalar())
    }

    /// Starts to copy the box at some i32 coordinates to shared memory. Its bytes count towards the mbarrier's phase.
    pub fn tma_load<'k>(
        &self,
        destination: Pointer<'k>,
        descriptor: KernelValue<'k>,
        mbarrier: Pointer<'k>,
        coordinates: &[KernelValue<'k>],
    ) {
        let mut operands = vec![destination.address(), descriptor, mbarrier.address()];
        operands.extend(coordinates);
        self.void_intrinsic(Intrinsic::TmaLoad, &operands);
    }
}

impl KernelValue<'_> {
    /// The butterfly shuffle: the value of the warp's thread whose index differs from this one's in the bits of
    /// `lane_mask`. It moves one 32-bit word at a time.
    pub fn shuffle_xor(self, lane_mask: u32) -> Self {
        let words = self.bitcast(ElementType::I32);
        let shuffled = words.map_lanes(|word| self.k.intrinsic(Intrinsic::ShuffleXor(lane_mask), &[word], word.ty));
        shuffled.bitcast(self.ty.element)
    }

    /// Two to the power of an f32, to about 22 bits, with zero for what would be denormal.
    pub fn approx_exp2(self) -> Self {
        self.map_lanes(|lane| self.k.intrinsic(Intrinsic::ApproxExp2, &[lane], lane.ty))
    }
}
