//! The processor that tg is running on, read without timing anything, so that it is the same on every run.

use super::{Basis, Device, FittedConstants, Interconnect, Link, LinkKind, Machine, Processor, Server, Speeds};
use std::fs::read_to_string;
use tg_ir::units::{Bandwidth, Bytes, FlopRate, Seconds};

/// A host's cores and memory, which CPU devices share.
#[derive(Clone, Debug, PartialEq)]
pub struct HostCpu {
    pub cores: u32,
    pub vector_bytes: u32,
    /// The data caches of one core, then the one that all share.
    pub caches: [Bytes; 3],
    pub memory: Bytes,
    /// The f32 peak of one core.
    pub core_f32: FlopRate,
    /// The bytes that one core reads and writes per second in the shared cache.
    pub core_cache: Bandwidth,
    /// The bytes that one core reads and writes per second in memory.
    pub core_memory: Bandwidth,
    /// The same for all cores at once.
    pub total_memory: Bandwidth,
}

/// Fitted to tg's own kernels and runtime on an AMD EPYC (Zen 3).
const TUNING: FittedConstants = FittedConstants {
    launch: Seconds(0.3e-6),
    matmul_efficiency: 0.95,
    attention_efficiency: 1.0,
    sustained: 1.0,
    elementwise_efficiency: 0.42,
    memory_efficiency: 1.0,
    tile_overhead: Seconds(0.0),
    unhidden: 0.7,
    exchange_launch: Seconds(1.0e-6),
    message_overhead: Seconds(0.3e-6),
};

impl HostCpu {
    /// A host with these cores, at speeds typical of a server: two multiply-add units at 3 GHz, and memory that eight
    /// cores saturate.
    pub fn typical(cores: u32, vector_bytes: u32, memory: Bytes) -> Self {
        let core_memory = Bandwidth(20e9);
        Self {
            cores,
            vector_bytes,
            caches: [Bytes(32 << 10), Bytes(512 << 10), Bytes(16 << 20)],
            memory,
            core_f32: FlopRate(3e9 * 2.0 * 2.0 * f64::from(vector_bytes / 4)),
            core_cache: Bandwidth(50e9),
            core_memory,
            total_memory: core_memory * f64::from(cores.min(8)),
        }
    }

    /// The cores and memory that this process may use. What the system does not tell is taken as typical.
    pub fn this() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
        let mut host = Self::typical(cores, vector_bytes(), memory_limit().unwrap_or(Bytes(8 << 30)));
        for (level, size) in (0..8).filter_map(data_cache) {
            if let Some(cache) = host.caches.get_mut(level.wrapping_sub(1)) {
                *cache = size;
            }
        }
        host
    }

    /// One of `count` equal devices. It gets whole cores, or a fraction of one if there are too few.
    pub fn device(&self, count: usize) -> Device {
        let share = f64::from(self.cores) / count as f64;
        let cores = if share < 1.0 { share } else { share.floor() };
        let [l1_bytes, l2_bytes, shared] = self.caches;
        Device {
            kind: "cpu".into(),
            memory: Bytes(self.memory.0 / count as u64),
            processor: Processor::Cpu {
                threads: cores.max(1.0) as u32,
                vector_bytes: self.vector_bytes,
                l1_bytes,
                l2_bytes,
            },
            weight: None,
            speeds: Speeds {
                f32: self.core_f32 * cores,
                tensor: None,
                memory: Bandwidth((self.core_memory.0 * cores).min(self.total_memory.0 / count as f64)),
                cache_bytes: Bytes(shared.0 / count as u64),
                cache: self.core_cache * cores,
            },
            fitted: TUNING,
            basis: Basis::Nominal,
            pcie_peer_access: false,
            timed: Default::default(),
        }
    }

    /// The link between one of `count` equal devices and the memory that they talk through.
    pub fn link(&self, count: usize) -> Link {
        // The receiver makes the copy, and both reads and writes every byte of it.
        Link::new(LinkKind::SharedMemory, self.device(count).speeds.memory * 0.5)
    }

    /// This host as `count` equal devices.
    pub fn machine(&self, count: usize) -> Machine {
        let devices = vec![(self.device(count), self.link(count)); count];
        Server { devices, interconnect: Interconnect::Direct(Vec::new()), nics: None }.build()
    }
}

fn vector_bytes() -> u32 {
    std::cfg_select! {
        target_arch = "x86_64" => { if is_x86_feature_detected!("avx512bw") { 64 } else { 32 } }
        _ => { 16 }
    }
}

/// The installed memory, or the limit of this process's container if that is less.
fn memory_limit() -> Option<Bytes> {
    let table = read_to_string("/proc/meminfo").ok()?;
    let kib = table.lines().find_map(|line| line.strip_prefix("MemTotal:"))?.trim().strip_suffix(" kB")?;
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits = limits.into_iter().filter_map(|path| read_to_string(path).ok()?.trim().parse().ok());
    Some(Bytes(limits.fold(kib.parse::<u64>().ok()? << 10, u64::min)))
}

/// The level and size of the first core's cache with this index, unless it holds only instructions.
fn data_cache(index: usize) -> Option<(usize, Bytes)> {
    let field = |name| read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}")).ok();
    let kib: u64 = field("size")?.trim().strip_suffix('K')?.parse().ok()?;
    (field("type")?.trim() != "Instruction" && kib > 0)
        .then_some((field("level")?.trim().parse().ok()?, Bytes(kib << 10)))
}
