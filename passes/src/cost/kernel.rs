//! The time of one kernel: a roofline, with the launch and the waste of partly filled tiles and waves.

use tg_ir::types::DType;
use tg_ir::units::{Bandwidth, Bytes, FlopRate, Flops, Seconds};
use tg_topology::{Device, Processor};

/// What a kernel has to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    /// `batch` products of an `m`×`k` and a `k`×`n` matrix of `dtype`.
    Matmul { dtype: DType, batch: u64, m: u64, n: u64, k: u64 },
    /// `batch` tables of `rows`×`terms` scores, each of which takes part in `products` matmuls whose other side is `width`.
    /// Of the scores, `share` are not skipped.
    Attention { dtype: DType, batch: u64, rows: u64, terms: u64, width: u64, products: u32, share: f64 },
    /// One pass that reads and writes `bytes` in all, with `flops` on the plain cores.
    Stream { bytes: Bytes, flops: Flops },
}

/// The tiles of the result that a GPU's blocks may compute, shorter side first.
const GPU_TILES: [(u64, u64); 5] = [(128, 256), (128, 128), (64, 128), (64, 64), (16, 64)];

/// The side of the smallest square tile that reuses its operands enough to keep a multiprocessor busy.
const FULL_TILE_SIDE: f64 = 128.0;

/// The rows of attention that one block of a GPU takes.
const ATTENTION_ROWS: u64 = 64;

/// The instructions that scale, mask and weigh one score, where the exponential is an instruction and where it is not.
const SCORE_INSTRUCTIONS: [f64; 2] = [8.0, 32.0];

/// The share of `rows`×`terms` causal scores that are seen: all but a triangle on the shorter side. The filled part of
/// a cache is not known ahead, so it is taken to be full.
pub fn causal_share(rows: u64, terms: u64) -> f64 {
    1.0 - rows.min(terms).saturating_sub(ATTENTION_ROWS) as f64 / (2 * rows.max(terms).max(1)) as f64
}

/// A call that keeps the tensor cores busy for this long loses half of what a very long one does to the power limit.
const BURST: Seconds = Seconds(0.03);

/// A device as it is on average during a call of so much arithmetic.
pub fn under_load(device: &Device, flops: Flops) -> Device {
    let (mut loaded, busy) = (device.clone(), device.speeds.tensor.map_or(0.0, |rate| (flops / rate).0));
    loaded.fitted.matmul_efficiency *= 1.0 - (1.0 - device.fitted.sustained) * busy / (busy + BURST.0);
    loaded
}

/// The time of a kernel that does nothing.
pub fn launch_time(device: &Device) -> Seconds {
    device.fitted.launch
}

/// The time of a kernel, its launch included.
///
/// ```
/// use tg_ir::{topology::Gpu, types::DType};
/// use tg_passes::cost::{Work, kernel_time};
///
/// let work = Work::Matmul { dtype: DType::Bf16, batch: 1, m: 4096, n: 4096, k: 4096 };
/// let time = kernel_time(&Gpu::find("h100")?.device(), &work);
/// assert!((160e-6..200e-6).contains(&time.0));
/// # Ok::<(), tg_topology::TopologyError>(())
/// ```
pub fn kernel_time(device: &Device, work: &Work) -> Seconds {
    match *work {
        Work::Stream { bytes, flops } => {
            launch_time(device) + memory_time(device, bytes.0 as f64).max(elementwise_time(device, flops))
        }
        Work::Attention { dtype, batch, rows, terms, width, products, share } => {
            let (scores, instructions) = match device.processor {
                Processor::Cuda { multiprocessors, .. } => {
                    let blocks = batch.saturating_mul(rows.div_ceil(ATTENTION_ROWS)).max(multiprocessors.into());
                    (blocks as f64 * rows.next_multiple_of(16).min(ATTENTION_ROWS) as f64, SCORE_INSTRUCTIONS[0])
                }
                Processor::Cpu { vector_bytes, .. } => (
                    batch as f64 * rows.next_multiple_of((vector_bytes / 4).max(1).into()) as f64,
                    SCORE_INSTRUCTIONS[1],
                ),
            };
            // Attention never uses tf32.
            let peak = if dtype == DType::F32 { device.speeds.f32 } else { matmul_rate(device, dtype) };
            let (scores, rate) = (
                scores * terms as f64 * share,
                peak * device.fitted.matmul_efficiency * device.fitted.attention_efficiency,
            );
            let multiplying = Flops(scores * 2.0 * width as f64 * f64::from(products)) / rate;
            let weighing = elementwise_time(device, Flops(scores * instructions));
            // Some warps weigh their scores while others keep the tensor cores busy.
            let is_apart = peak > device.speeds.f32;
            let arithmetic =
                if is_apart { overlapped(device, multiplying.0, weighing.0) } else { multiplying + weighing };
            let bytes = batch as f64 * (rows + terms) as f64 * (width * dtype.size()) as f64 * f64::from(products);
            launch_time(device) + overlapped(device, arithmetic.0, memory_time(device, bytes).0)
        }
        Work::Matmul { dtype, batch, m, n, k } => {
            let product = Product { dtype, batch, m, n, k };
            let [batch, m, n, k] = [batch, m, n, k].map(|size| size as f64);
            product.time(device, batch * (m * k + k * n + m * n) * dtype.size() as f64)
        }
    }
}

/// The sizes of a batched matmul.
pub(super) struct Product {
    pub dtype: DType,
    pub batch: u64,
    pub m: u64,
    pub n: u64,
    pub k: u64,
}

impl Product {
    /// The time of a kernel that computes this product and moves `bytes`, its launch included.
    pub fn time(&self, device: &Device, bytes: f64) -> Seconds {
        if [self.batch, self.m, self.n].contains(&0) {
            return launch_time(device);
        }
        let rate = matmul_rate(device, self.dtype) * device.fitted.matmul_efficiency;
        let arithmetic = match device.processor {
            Processor::Cuda { multiprocessors, .. } => self.tiled(device, rate, multiprocessors.into()),
            Processor::Cpu { vector_bytes, .. } => self.vectorised(rate, (vector_bytes / 4).into()),
        };
        launch_time(device) + overlapped(device, arithmetic, memory_time(device, bytes).0)
    }

    /// The seconds of arithmetic under the best tile. Tiles run in waves, one to a multiprocessor, and a partly filled
    /// tile or wave takes as long as a full one. Too few tiles may share out `k`, at the price of a kernel to add up.
    fn tiled(&self, device: &Device, rate: FlopRate, multiprocessors: u64) -> f64 {
        let (short, long) = (self.m.min(self.n), self.m.max(self.n));
        let per_element = 2.0 * self.k as f64 * multiprocessors as f64 / rate.0;
        let time = |(rows, columns): (u64, u64)| {
            let tiles = self.batch.saturating_mul(short.div_ceil(rows)).saturating_mul(long.div_ceil(columns));
            let area = (rows * columns) as f64;
            // A tile loads `rows + columns` operands for `area` products, so small ones wait for shared memory.
            let starvation = (FULL_TILE_SIDE * (rows + columns) as f64 / (2.0 * area)).max(1.0);
            let busy = per_element * area * starvation;
            let overhead = device.fitted.tile_overhead.0 * (area / (FULL_TILE_SIDE * FULL_TILE_SIDE));
            if tiles > multiprocessors {
                tiles.div_ceil(multiprocessors) as f64 * (busy + overhead)
            } else {
                busy.min(busy / (multiprocessors / tiles) as f64 + launch_time(device).0) + overhead
            }
        };
        GPU_TILES.map(time).into_iter().fold(f64::INFINITY, f64::min)
    }

    /// The seconds of arithmetic on a CPU, where a partly filled vector takes as long as a full one.
    fn vectorised(&self, rate: FlopRate, lanes: u64) -> f64 {
        let columns = self.n.next_multiple_of(lanes.max(1));
        2.0 * self.batch as f64 * self.m as f64 * columns as f64 * self.k as f64 / rate.0
    }
}

/// The peak rate of the units that multiply matrices of `dtype`.
pub(super) fn matmul_rate(device: &Device, dtype: DType) -> FlopRate {
    let plain = device.speeds.f32;
    match (dtype, device.processor) {
        (DType::Bf16, Processor::Cuda { capability: ..80, .. }) => plain,
        (DType::Bf16 | DType::F16, _) => device.speeds.tensor.unwrap_or(plain),
        // Graphics chips have two f64 units to a multiprocessor's 128 f32 ones.
        (DType::F64, Processor::Cuda { capability: 86..=89 | 120.., .. }) => plain * (1.0 / 64.0),
        (DType::F32, Processor::Cuda { capability: 80.., tf32: true, .. }) => {
            device.speeds.tensor.map_or(plain, |rate| rate * 0.5)
        }
        (DType::F32, _) => plain,
        _ => plain * 0.5,
    }
}

/// The time of instructions outside a matmul's tiles, counted once for every element.
pub(super) fn elementwise_time(device: &Device, flops: Flops) -> Seconds {
    flops / (device.speeds.f32 * device.fitted.elementwise_efficiency)
}

/// The time of a matmul's arithmetic and its memory traffic together.
pub(super) fn overlapped(device: &Device, arithmetic: f64, traffic: f64) -> Seconds {
    Seconds(arithmetic.max(traffic) + arithmetic.min(traffic) * device.fitted.unhidden)
}

/// The time to read or write `bytes`, from the cache if they fit in it.
pub(crate) fn memory_time(device: &Device, bytes: f64) -> Seconds {
    let speeds = &device.speeds;
    let Bandwidth(rate) = if bytes <= speeds.cache_bytes.0 as f64 { speeds.cache } else { speeds.memory };
    Seconds(bytes / (rate * device.fitted.memory_efficiency))
}
