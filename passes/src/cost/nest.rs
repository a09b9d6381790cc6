//! The time of a kernel of a plan.
//!
//! A CPU kernel is priced by the instructions of the schedule that it was given. A GPU kernel has the time that
//! `tg tune` measured. Without one it is priced by its nest alone, as a tuned library would run it, since no timings of tg's own GPU kernels have been fitted.

use super::kernel::{
    Product, Work, causal_share, elementwise_time, kernel_time, launch_time, matmul_rate, memory_time, overlapped,
};
use crate::select::Effort;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Address, AttentionLoops, ExprKind, KernelConfig, LoopRole, Nest};
use tg_ir::plan::{Kernel, Launch};
use tg_ir::types::DType;
use tg_ir::units::{Bytes, Flops, Seconds};
use tg_topology::{Device, Processor};

/// A kernel priced on one device, for all its launches.
#[derive(Clone, Debug)]
pub struct KernelCost<'a> {
    device: &'a Device,
    price: Price,
}

#[derive(Clone, Debug)]
enum Price {
    Fixed(Seconds),
    /// The time depends on which buffers are in the cache.
    Cpu {
        tiles: Seconds,
        instructions: Seconds,
        /// The bytes moved to and from each buffer.
        moved: Vec<f64>,
        /// How much longer it takes because its tasks do not fill the threads evenly.
        imbalance: f64,
    },
}

impl<'a> KernelCost<'a> {
    pub fn new(device: &'a Device, kernel: &Kernel) -> Self {
        let (nest, counts) = (&kernel.nest, count(&kernel.nest));
        let price = match (&kernel.config, kernel.launch, device.processor) {
            (
                KernelConfig::Cpu { vector_bytes, schedule },
                Launch::Cpu { tasks, .. },
                Processor::Cpu { threads, .. },
            ) => {
                let (effort, lanes) = (Effort::of(nest, *vector_bytes, schedule), f64::from(vector_bytes / 4));
                let rate = matmul_rate(device, DType::F32) * device.fitted.matmul_efficiency;
                let share = nest.attention().map_or(1.0, |chain| seen_share(nest, &chain));
                Price::Cpu {
                    // A cycle is two multiply-adds in every lane.
                    tiles: Flops(effort.tile_cycles * 4.0 * lanes * share) / rate,
                    instructions: elementwise_time(device, Flops(effort.instructions * lanes * share)),
                    moved: counts.moved,
                    imbalance: tasks.max(1).next_multiple_of(threads.max(1).into()) as f64 / tasks.max(1) as f64,
                }
            }
            _ => match device.timing(nest).filter(|timed| timed.config == kernel.config) {
                Some(timed) => Price::Fixed(timed.time),
                None => Price::Fixed(library_time(device, nest, &counts)),
            },
        };
        Self { device, price }
    }

    /// The time of one launch. `is_cold` tells, by its number, whether a buffer has left the cache since its last use.
    pub fn time(&self, is_cold: impl Fn(usize) -> bool) -> Seconds {
        let (tiles, instructions, moved, imbalance) = match &self.price {
            Price::Fixed(time) => return *time,
            Price::Cpu { tiles, instructions, moved, imbalance } => (*tiles, *instructions, moved, *imbalance),
        };
        let device = self.device;
        let bytes = |cold| moved.iter().enumerate().filter(|(n, _)| is_cold(*n) == cold).map(|(_, b)| b).sum::<f64>();
        let cold = Seconds(bytes(true) / (device.speeds.memory.0 * device.fitted.memory_efficiency));
        let busy = if tiles.0 > 0.0 {
            // Tiles wait while their operands are packed. The instructions of packing cover the traffic with the cache.
            overlapped(device, (tiles + instructions).0, cold.0)
        } else {
            instructions.max(cold + memory_time(device, bytes(false)))
        };
        launch_time(device) + busy * imbalance
    }
}

/// The least that any schedule of a nest must do.
struct Counts {
    /// The bytes moved to and from each buffer.
    moved: Vec<f64>,
    /// The operations besides a matmul's.
    flops: Flops,
    /// The type of a matmul's operands.
    dot: Option<DType>,
}

/// The share of attention's scores that are not skipped.
fn seen_share(nest: &Nest, chain: &AttentionLoops) -> f64 {
    // Positions that are read from memory, as those of a shard are, may lie wholly below the diagonal.
    let is_load = |expr: ExprId| matches!(nest.exprs[expr.index()].kind, ExprKind::Load(_));
    let Some(seen) = chain.seen.filter(|seen| !nest.needed(seen, |_| false).into_iter().any(is_load)) else {
        return 1.0;
    };
    let dependence = nest.dependence();
    let [a, b] = seen
        .map(|expr| nest.fused_loop((0..nest.loops.len()).filter(|&number| dependence[expr.index()][number])).extent());
    causal_share(a, b)
}

fn library_time(device: &Device, nest: &Nest, counts: &Counts) -> Seconds {
    if let Some(chain) = nest.attention() {
        let [batch, rows, terms, width] =
            [&chain.batch, &chain.rows, &chain.terms, &chain.inner].map(|axis| axis.extent());
        let (dtype, products) =
            (nest.exprs[chain.scores[0][1].index()].dtype, (chain.scores.len() + chain.outputs.len()) as u32);
        return kernel_time(
            device,
            &Work::Attention { dtype, batch, rows, terms, width, products, share: seen_share(nest, &chain) },
        );
    }
    let copies = f64::from(nest.copies);
    let (bytes, flops) = (counts.moved.iter().sum::<f64>() * copies, counts.flops * copies);
    let Some(dtype) = counts.dot else {
        return kernel_time(device, &Work::Stream { bytes: Bytes(bytes as u64), flops });
    };
    let [batch, m, n, k] =
        [LoopRole::Parallel, LoopRole::Row, LoopRole::Column, LoopRole::Reduced].map(|role| nest.extent(role));
    Product { dtype, batch: batch * u64::from(nest.copies), m, n, k }.time(device, bytes)
        + elementwise_time(device, flops)
}

fn count(nest: &Nest) -> Counts {
    let dependence = nest.dependence();
    // How often something that depends on these loops is computed, if it is hoisted out of the others.
    let count = |depends: &dyn Fn(usize) -> bool| -> f64 {
        nest.loops.iter().enumerate().filter(|(number, _)| depends(*number)).map(|(_, l)| l.extent as f64).product()
    };
    let evaluations = |expr: usize| count(&|number| dependence[expr][number]);
    let accesses = |address: &Address| {
        count(&|number| address.at.strides[number] != 0 || address.operands().any(|e| dependence[e.index()][number]))
    };

    let (mut read, mut written) = (vec![0.0; nest.buffers.len()], vec![0.0; nest.buffers.len()]);
    let (mut flops, mut dot) = (0.0, None);
    for (number, expr) in nest.exprs.iter().enumerate() {
        match &expr.kind {
            ExprKind::Constant(_) => {}
            // Attention is priced as a whole.
            ExprKind::Score(..)
            | ExprKind::IsVisible(..)
            | ExprKind::SoftmaxAverage { .. }
            | ExprKind::LogSumExp(_) => {}
            ExprKind::Index(_) => flops += evaluations(number),
            ExprKind::Load(address) => read[address.buffer] += accesses(address),
            ExprKind::Map(function, _) => flops += evaluations(number) * f64::from(function.instructions()),
            ExprKind::Reduce(..) | ExprKind::Scan(_) | ExprKind::TopKIndex(_) => flops += count(&|_| true),
            ExprKind::Dot(operand, _) => dot = Some(nest.exprs[operand.index()].dtype),
        }
    }
    for store in &nest.stores {
        written[store.address.buffer] += accesses(&store.address) * if store.add { 2.0 } else { 1.0 };
    }
    // Overlapping windows and repeated loads find their elements in the cache.
    let moved = nest
        .buffers
        .iter()
        .zip(read.iter().zip(&written))
        .map(|(buffer, (read, written))| (read.min(buffer.elements as f64) + written) * buffer.dtype.size() as f64);
    Counts { moved: moved.collect(), flops: Flops(flops), dot }
}
