//! Schedules for NVIDIA GPUs.

use super::access::{Accesses, LONG_SUM, thin_loop};
use tg_ir::ids::ExprId;
use tg_ir::kernel::{
    Address, Affine, Cores, CudaSchedule, ExprKind, FusedLoop, LoopRole, Nest, NestKind, PointwiseOrReduction,
    WARP_SIZE,
};
use tg_ir::types::DType;
use tg_topology::Processor;

/// The widest load or store of one thread.
const ACCESS_BYTES: u64 = 16;

/// The smallest piece in which global memory is read.
const SECTOR_BYTES: u64 = 32;

const BLOCK_THREADS: u32 = 256;
const MOST_THREADS: u32 = 1024;

/// The threads that keep one multiprocessor's memory pipeline full.
const RESIDENT_THREADS: u64 = 1024;

/// The elements of a row that one thread may hold in registers from one pass to the next.
const KEPT_ELEMENTS: u64 = 64;

/// The vectors of a row that a thread should have, likeliest first.
const SHARES: [u64; 3] = [4, 2, 8];

/// With no more rows than this, a matmul takes as long as reading its other operand.
const FEW_ROWS: u64 = 4;

pub struct Gpu {
    pub capability: u32,
    pub multiprocessors: u64,
    pub shared_bytes: u64,
    pub tf32: bool,
}

/// Whether a position, a thread's number or an address could overflow 32 bits, the overhang of the last tile included.
pub fn needs_wide_indices(nest: &Nest) -> bool {
    let reach = |at: &Affine| {
        let spans =
            at.strides.iter().zip(&nest.loops).map(|(stride, each)| stride.unsigned_abs().saturating_mul(each.extent));
        spans.fold(at.offset.unsigned_abs(), u64::saturating_add)
    };
    let addresses = Accesses::new(nest).addresses().into_iter().map(|address| reach(&address.at));
    let buffers = nest.buffers.iter().map(|buffer| buffer.elements);
    let counts = [
        nest.fused_loop(nest.independent_loops()).extent(),
        nest.extent(LoopRole::Serial),
        nest.extent(LoopRole::Reduced),
    ];
    addresses.chain(buffers).chain(counts).any(|size| size > 1 << 29)
}

/// The most lanes that divide `axis` and let each of `addresses` that is contiguous along it be one access.
pub fn lanes(nest: &Nest, addresses: &[&Address], axis: &FusedLoop) -> u32 {
    let contiguous = addresses.iter().filter(|address| axis.runs(&address.at)[0].stride == 1);
    let widest = contiguous.map(|address| nest.buffers[address.buffer].dtype.size()).max();
    let most = widest.map_or(1, |size| (ACCESS_BYTES / size).min(8));
    let runs = addresses.iter().map(|address| axis.runs(&address.at)[0].extent);
    1 << runs.chain([axis.extent(), most]).map(u64::trailing_zeros).min().unwrap_or(0)
}

impl Gpu {
    pub fn of(processor: &Processor) -> Option<Self> {
        let Processor::Cuda { capability, multiprocessors, shared_bytes, tf32 } = *processor else { return None };
        Some(Self { capability, multiprocessors: multiprocessors.into(), shared_bytes: shared_bytes.0, tf32 })
    }

    /// The schedules for a nest, likeliest first.
    pub fn schedules(&self, nest: &Nest) -> Vec<CudaSchedule> {
        if let Some(chain) = nest.attention() {
            return self.flashes(nest, &chain).into_iter().map(CudaSchedule::FlashAttention).collect();
        }
        let accesses = Accesses::new(nest);
        match (nest.matmul(false), nest.matmul(true)) {
            (Some(straight), Some(swapped)) if straight.extents()[..2].iter().all(|&extent| extent > FEW_ROWS) => {
                let swap =
                    accesses.epilogue_cost(&swapped, WARP_SIZE) * 2.0 < accesses.epilogue_cost(&straight, WARP_SIZE);
                self.matmuls(nest, &accesses, if swap { &swapped } else { &straight }, swap)
            }
            _ => {
                let mut all: Vec<CudaSchedule> = Vec::new();
                for schedule in SHARES.map(|share| self.sweep(nest, &accesses, share)) {
                    all.extend(Some(schedule).filter(|schedule| !all.contains(schedule)));
                }
                all
            }
        }
    }

    fn sweep(&self, nest: &Nest, accesses: &Accesses, wanted: u64) -> CudaSchedule {
        let along = accesses.along(WARP_SIZE);
        let across = accesses.across(&along);
        let addresses = accesses.addresses();
        let (row_loops, axis) = (nest.loops_of(&[LoopRole::Reduced]), nest.fused_loop(along.iter().copied()));
        let lanes = lanes(nest, &addresses, &axis);
        let mut sweep = PointwiseOrReduction {
            along,
            lanes,
            chunk: 1,
            across,
            transposed: Vec::new(),
            kept: Vec::new(),
            wide_sums: false,
        };
        if let Some(across) =
            across.filter(|&number| nest.kind() == NestKind::Map && nest.loops[number].extent.min(axis.extent()) >= 16)
        {
            let is_narrow = |expr: &ExprId| nest.exprs[expr.index()].dtype.size() <= 4;
            let transposed: Vec<ExprId> =
                accesses.transposable(&axis, across).into_iter().filter(is_narrow).take(8).collect();
            if !transposed.is_empty() {
                let lanes = lanes.min(self::lanes(nest, &nest.loads(&transposed), &nest.fused_loop([across]))).min(4);
                return CudaSchedule::TiledTranspose(PointwiseOrReduction { transposed, lanes, ..sweep });
            }
        }
        let within_rows = sweep.is_within_rows(nest);
        if !within_rows {
            let vectors = sweep.vectors(nest);
            sweep.chunk = if across.is_some() { u64::from(16 / lanes).min(vectors) } else { vectors };
        } else if nest.kind() == NestKind::Matmul {
            sweep.across = thin_loop(nest);
        }
        let (vectors, steps) = (sweep.items(nest) * sweep.chunk, sweep.steps(nest));
        let scans = nest.exprs.iter().any(|expr| matches!(expr.kind, ExprKind::Scan(_)));

        // A team grows until its loads coalesce, a row fits its registers, and the GPU has enough threads.
        let narrowest = addresses.iter().map(|address| nest.buffers[address.buffer].dtype.size()).min().unwrap_or(1);
        let sector = (SECTOR_BYTES / (narrowest * u64::from(lanes))).clamp(1, vectors.next_power_of_two()) as u32;
        let most = if within_rows { MOST_THREADS } else { BLOCK_THREADS / sector };
        let mut team = 1;
        while !scans && !row_loops.is_empty() && team < most && u64::from(team) * 2 <= steps {
            let share = steps.div_ceil(team.into());
            let idle = vectors * u64::from(team) < self.multiprocessors * RESIDENT_THREADS && share > wanted;
            if !(idle || within_rows && (team < WARP_SIZE || team < BLOCK_THREADS && share > wanted)) {
                break;
            }
            team *= 2;
        }
        let needed = (vectors * u64::from(team)).next_power_of_two().clamp(WARP_SIZE.into(), BLOCK_THREADS.into());
        let share = steps.div_ceil(team.into());
        sweep.wide_sums = accesses.sums_f32() && share > LONG_SUM;
        sweep.kept = accesses.reused(1);
        if share > 8 || share * u64::from(lanes) * sweep.kept.len() as u64 > KEPT_ELEMENTS {
            sweep.kept.clear();
        }
        CudaSchedule::PointwiseOrReduction { sweep, threads: team.max(needed as u32), team }
    }

    pub fn cores(&self, nest: &Nest, operand: ExprId) -> Cores {
        let narrow = matches!(nest.exprs[operand.index()].dtype, DType::Bf16 | DType::F16);
        if narrow && self.capability >= 80 { Cores::Mma } else { Cores::Simt }
    }
}
