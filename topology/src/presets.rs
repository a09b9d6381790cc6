//! Topologies that have a name: this host's processor, and NVIDIA's DGX systems.

use super::{GpuSpec, HostCpu, Interconnect, LinkKind, Machine, PhysicalLink, Server, Topology, TopologyError};
use tg_ir::spelling::nearest;
use tg_ir::units::Bandwidth;

/// A named topology.
#[derive(Clone, Copy, Debug)]
pub struct Preset {
    pub name: &'static str,
    /// None for the CPU.
    dgx: Option<DgxSystem>,
}

/// A machine with eight GPUs and some InfiniBand NICs.
#[derive(Clone, Copy, Debug)]
struct DgxSystem {
    gpu: &'static str,
    nic_count: usize,
    nic_gigabits_per_s: f64,
}

const DGX_GPUS: usize = 8;

/// The hybrid cube mesh of a DGX-1 with V100s: pairs of GPUs, and how many NVLinks join them.
#[rustfmt::skip]
const CUBE_MESH: [(usize, usize, u32); 16] = [
    (0, 1, 1), (0, 2, 1), (0, 3, 2), (1, 2, 2), (1, 3, 1), (2, 3, 2),
    (4, 5, 1), (4, 6, 1), (4, 7, 2), (5, 6, 2), (5, 7, 1), (6, 7, 2),
    (0, 4, 2), (1, 5, 2), (2, 6, 1), (3, 7, 1),
];

impl Preset {
    pub const ALL: [Self; 7] = [
        Self { name: "cpu", dgx: None },
        Self::dgx("dgx1-v100", DgxSystem { gpu: "v100-32gb", nic_count: 4, nic_gigabits_per_s: 100.0 }),
        Self::dgx("dgx-a100", DgxSystem { gpu: "a100", nic_count: 8, nic_gigabits_per_s: 200.0 }),
        Self::dgx("dgx-a100-40gb", DgxSystem { gpu: "a100-40gb", nic_count: 8, nic_gigabits_per_s: 200.0 }),
        Self::dgx("dgx-h100", DgxSystem { gpu: "h100", nic_count: 8, nic_gigabits_per_s: 400.0 }),
        Self::dgx("dgx-h200", DgxSystem { gpu: "h200", nic_count: 8, nic_gigabits_per_s: 400.0 }),
        Self::dgx("dgx-b200", DgxSystem { gpu: "b200", nic_count: 8, nic_gigabits_per_s: 400.0 }),
    ];

    const fn dgx(name: &'static str, system: DgxSystem) -> Self {
        Self { name, dgx: Some(system) }
    }

    pub fn names() -> Vec<&'static str> {
        Self::ALL.iter().map(|preset| preset.name).collect()
    }

    pub fn find(name: &str) -> Result<Self, TopologyError> {
        match Self::ALL.into_iter().find(|preset| preset.name.eq_ignore_ascii_case(name)) {
            Some(preset) => Ok(preset),
            None => Err(TopologyError::UnknownPreset { name: name.into(), nearest: nearest(name, Self::names()) }),
        }
    }

    /// One line for a list of presets.
    pub fn summary(&self) -> String {
        match self.dgx {
            Some(DgxSystem { gpu, nic_count, nic_gigabits_per_s }) => {
                format!("{DGX_GPUS} × {gpu} and {nic_count} × {nic_gigabits_per_s} Gb/s InfiniBand per machine")
            }
            None => "this machine's cores and memory, shared among the devices".into(),
        }
    }

    /// The count of devices that `text` gives, or with no text that of one machine.
    fn device_count(&self, text: Option<&str>) -> Result<usize, TopologyError> {
        let (default, max) = match self.dgx {
            Some(_) => (DGX_GPUS, Topology::MAX_DEVICES),
            None => (1, Machine::MAX_DEVICES),
        };
        let Some(text) = text else { return Ok(default) };
        match text.parse() {
            Ok(count) if (1..=max).contains(&count) => Ok(count),
            _ => Err(TopologyError::DeviceCount { count: text.into(), max }),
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

impl DgxSystem {
    fn machine(&self) -> Result<Machine, TopologyError> {
        let gpu = GpuSpec::find(self.gpu)?;
        let port = PhysicalLink::new(LinkKind::InfiniBand, Bandwidth(self.nic_gigabits_per_s * 1e9 / 8.0));
        let server = Server {
            devices: vec![(gpu.device(), gpu.pcie()); DGX_GPUS],
            interconnect: Interconnect::of_dgx(&gpu, DGX_GPUS),
            nics: Some((self.nic_count, port)),
        };
        Ok(server.build())
    }
}

impl Topology {
    /// The topology `NAME` or `NAME:DEVICES`, on as many machines as that takes.
    pub fn preset(spec: &str) -> Result<Self, TopologyError> {
        let (name, count) = match spec.split_once(':') {
            Some((name, count)) => (name, Some(count)),
            None => (spec, None),
        };
        let preset = Preset::find(name)?;
        let count = preset.device_count(count)?;
        let (machine, copies) = match preset.dgx {
            Some(system) => (system.machine()?, count.div_ceil(DGX_GPUS)),
            None => (HostCpu::detect().machine(count), 1),
        };
        Self::new(format!("{}:{count}", preset.name), vec![(machine, copies)])?.first(count)
    }
}
