//! Topologies that have a name: this host's processor, and NVIDIA's DGX systems.

use super::{GpuSpec, HostCpu, Interconnect, Link, LinkKind, Machine, Server, Topology, TopologyError};
use tg_ir::spelling::nearest;
use tg_ir::units::Bandwidth;

/// A named topology.
#[derive(Clone, Copy, Debug)]
pub struct Preset {
    pub name: &'static str,
    /// The kind of its eight GPUs, its count of InfiniBand NICs, and the Gb/s of each. None for the CPU.
    dgx: Option<(&'static str, usize, f64)>,
}

/// The hybrid cube mesh of a DGX-1 with V100s: pairs of GPUs, and how many NVLinks join them.
#[rustfmt::skip]
const CUBE_MESH: [(usize, usize, u32); 16] = [
    (0, 1, 1), (0, 2, 1), (0, 3, 2), (1, 2, 2), (1, 3, 1), (2, 3, 2),
    (4, 5, 1), (4, 6, 1), (4, 7, 2), (5, 6, 2), (5, 7, 1), (6, 7, 2),
    (0, 4, 2), (1, 5, 2), (2, 6, 1), (3, 7, 1),
];

const DGX_GPUS: usize = 8;

impl Preset {
    pub const ALL: [Self; 7] = [
        Self { name: "cpu", dgx: None },
        Self { name: "dgx1-v100", dgx: Some(("v100-32gb", 4, 100.0)) },
        Self { name: "dgx-a100", dgx: Some(("a100", 8, 200.0)) },
        Self { name: "dgx-a100-40gb", dgx: Some(("a100-40gb", 8, 200.0)) },
        Self { name: "dgx-h100", dgx: Some(("h100", 8, 400.0)) },
        Self { name: "dgx-h200", dgx: Some(("h200", 8, 400.0)) },
        Self { name: "dgx-b200", dgx: Some(("b200", 8, 400.0)) },
    ];

    pub fn find(name: &str) -> Result<Self, TopologyError> {
        Self::ALL.into_iter().find(|preset| preset.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            TopologyError::UnknownPreset { name: name.into(), nearest: nearest(name, Self::ALL.map(|p| p.name)) }
        })
    }

    /// One line for a list of presets.
    pub fn summary(&self) -> String {
        match self.dgx {
            Some((gpu, nics, rate)) => format!("{DGX_GPUS} × {gpu} and {nics} × {rate} Gb/s InfiniBand per machine"),
            None => "this machine's cores and memory, shared among the devices".into(),
        }
    }
}

impl Interconnect {
    /// The NVLinks among the first `count` GPUs of a DGX: a cube mesh for up to eight V100s, and otherwise switches.
    pub fn of_dgx(gpu: &GpuSpec, count: usize) -> Self {
        if gpu.capability >= 80 || count > DGX_GPUS {
            return Self::Switched(gpu.nvlink(LinkKind::NvSwitch, gpu.nvlinks));
        }
        let present = CUBE_MESH.into_iter().filter(|&(_, b, _)| b < count);
        Self::Direct(present.map(|(a, b, links)| (a, b, gpu.nvlink(LinkKind::NvLink, links))).collect())
    }
}

fn dgx(gpu: GpuSpec, nics: usize, gigabits: f64) -> Machine {
    let interconnect = Interconnect::of_dgx(&gpu, DGX_GPUS);
    let nics = Some((nics, Link::new(LinkKind::InfiniBand, Bandwidth(gigabits * 1e9 / 8.0))));
    Server { devices: vec![(gpu.device(), gpu.pcie()); DGX_GPUS], interconnect, nics }.build()
}

impl Topology {
    /// The topology `NAME` or `NAME:DEVICES`, on as many machines as that takes.
    pub fn preset(spec: &str) -> Result<Self, TopologyError> {
        let (name, count) = spec.split_once(':').map_or((spec, None), |(name, count)| (name, Some(count)));
        let preset = Preset::find(name)?;
        let (usual, most) =
            if preset.dgx.is_some() { (DGX_GPUS, Self::MAX_DEVICES) } else { (1, Machine::MAX_DEVICES) };
        let count = count.map_or(Ok(usual), |count| {
            let parsed = count.parse().ok().filter(|count| (1..=most).contains(count));
            parsed.ok_or_else(|| TopologyError::DeviceCount { count: count.into(), most })
        })?;
        let machines = match preset.dgx {
            Some((gpu, nics, gigabits)) => (dgx(GpuSpec::find(gpu)?, nics, gigabits), count.div_ceil(DGX_GPUS)),
            None => (HostCpu::this().machine(count), 1),
        };
        Self::new(format!("{}:{count}", preset.name), vec![machines])?.first(count)
    }
}
