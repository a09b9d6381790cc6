//! Schedules for NVIDIA GPUs. A nest has several candidates, for `tg tune` to time.

mod flash_attention;
mod gemm;
mod pointwise_reduction;

use super::Selected;
use super::access::AccessAnalysis;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Address, Affine, Cores, CudaSchedule, FusedLoop, LoopRole, Nest, WARP_SIZE};
use tg_ir::types::DType;
use tg_topology::Processor;

/// The compute capability from which tg uses `mma.sync` and `cp.async`.
const AMPERE: u32 = 80;

/// The one compute capability that has WGMMA. tg uses TMA only with that.
const HOPPER: u32 = 90;

/// The widest load or store of one thread.
const MAX_ACCESS_BYTES: u64 = 16;

/// The most lanes of a thread's vector, however narrow they are.
const MAX_LANES: u64 = 8;

/// The lanes of f32 in one access. SIMT kernels stage their operands in shared memory as f32.
const MAX_F32_LANES: u32 = 4;

/// The largest size that is indexed in 32 bits. It leaves room for the overhang of the last tile.
const MAX_NARROW_INDEX: u64 = 1 << 29;

/// With no more rows than this, a matmul takes as long as reading its other operand, so it needs no tiles.
const MAX_GEMV_ROWS: u64 = 4;

/// A matmul's operands are swapped if that makes its epilogue more than this many times cheaper.
const MIN_EPILOGUE_GAIN_TO_SWAP: f64 = 2.0;

/// What selection needs to know about a GPU.
pub struct GpuSelector {
    capability: u32,
    multiprocessors: u64,
    shared_bytes: u64,
    tf32: bool,
}

impl GpuSelector {
    pub fn of(processor: &Processor) -> Option<Self> {
        let Processor::Cuda { capability, multiprocessors, shared_bytes, tf32 } = *processor else { return None };
        Some(Self { capability, multiprocessors: multiprocessors.into(), shared_bytes: shared_bytes.0, tf32 })
    }

    /// The schedules for a nest, from the one that is expected to be fastest.
    pub(super) fn schedules(&self, nest: &Nest) -> Selected<Vec<CudaSchedule>> {
        if let Some(attention) = nest.attention() {
            let schedules = self.flash_attentions(nest, &attention).into_iter().map(CudaSchedule::FlashAttention);
            return Selected { choice: schedules.collect(), reason: "the nest is attention" };
        }
        let accesses = AccessAnalysis::new(nest);
        let Some((straight, swapped)) = nest.matmul(false).zip(nest.matmul(true)) else {
            return Selected {
                choice: self.pointwise_or_reductions(nest, &accesses),
                reason: "the nest has no matmul",
            };
        };
        let [m, n, _] = straight.extents();
        if m.min(n) <= MAX_GEMV_ROWS && straight.depth_range.is_none() {
            let reason = "the matmul has so few rows that it is bound by memory";
            return Selected { choice: self.pointwise_or_reductions(nest, &accesses), reason };
        }
        // The epilogue's vectors run along the columns, so a result that is stored transposed wants the sides swapped.
        let swapped_cost = accesses.epilogue_cost(&swapped, WARP_SIZE);
        let straight_cost = accesses.epilogue_cost(&straight, WARP_SIZE);
        if swapped_cost * MIN_EPILOGUE_GAIN_TO_SWAP < straight_cost {
            self.gemms(nest, &accesses, &swapped, true)
        } else {
            self.gemms(nest, &accesses, &straight, false)
        }
    }

    /// The cores that multiply `operand` where neither WGMMA nor tf32 applies.
    fn cores_for(&self, nest: &Nest, operand: ExprId) -> Cores {
        let is_16_bit = matches!(nest.exprs[operand.index()].dtype, DType::Bf16 | DType::F16);
        if is_16_bit && self.capability >= AMPERE { Cores::Mma } else { Cores::Simt }
    }

    fn fits_shared_memory(&self, bytes: u32) -> bool {
        u64::from(bytes) <= self.shared_bytes
    }
}

/// Whether a position, a thread's number or an address could overflow 32 bits, the overhang of the last tile included.
pub fn needs_wide_indices(nest: &Nest) -> bool {
    let addresses = AccessAnalysis::new(nest).addresses();
    let offsets = addresses.iter().map(|address| offset_bound(nest, &address.at));
    let buffer_sizes = nest.buffers.iter().map(|buffer| buffer.elements);
    let trip_counts = [
        nest.fused_loop(nest.independent_loops()).extent(),
        nest.extent(LoopRole::Serial),
        nest.extent(LoopRole::Reduced),
    ];
    offsets.chain(buffer_sizes).chain(trip_counts).any(|size| size > MAX_NARROW_INDEX)
}

/// A bound on the magnitude of `at`, and of every partial sum of its terms, anywhere in the nest.
fn offset_bound(nest: &Nest, at: &Affine) -> u64 {
    let mut bound = at.offset.unsigned_abs();
    for (stride, nest_loop) in at.strides.iter().zip(&nest.loops) {
        bound = bound.saturating_add(stride.unsigned_abs().saturating_mul(nest_loop.extent));
    }
    bound
}

/// The most lanes that divide `axis` and let each of `addresses` that is contiguous along it be one access.
fn vector_lanes(nest: &Nest, addresses: &[&Address], axis: &FusedLoop) -> u32 {
    let contiguous = addresses.iter().filter(|address| axis.runs(&address.at)[0].stride == 1);
    let widest_element = contiguous.map(|address| nest.buffers[address.buffer].dtype.size()).max();
    let max_lanes = widest_element.map_or(1, |size| (MAX_ACCESS_BYTES / size).min(MAX_LANES));

    // A vector must not straddle the end of any address's innermost run, so the lanes are a power of two that divides
    // them all.
    let mut exponent = max_lanes.trailing_zeros().min(axis.extent().trailing_zeros());
    for address in addresses {
        exponent = exponent.min(axis.runs(&address.at)[0].extent.trailing_zeros());
    }
    1 << exponent
}

/// The lanes in which all the loads of a matmul's operand can be read along `axis`.
fn operand_lanes(nest: &Nest, operand: ExprId, axis: &FusedLoop) -> u32 {
    let prologue = nest.needed(&[operand], |_| false);
    vector_lanes(nest, &nest.loads(&prologue), axis)
}
