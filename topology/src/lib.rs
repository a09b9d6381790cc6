//! The hardware that a plan runs on: devices, and the links between them.
//!
//! A topology is a list of machines joined by one non-blocking network. Each kind of machine is one graph, stored once
//! however many copies there are, and routes are found on demand, so 16,384 devices cost no more than eight. Every
//! device of a topology can reach every other.
//!
//! ```
//! use tg_ir::ids::DeviceId;
//! use tg_topology::Topology;
//!
//! let cluster = Topology::preset("dgx-h100:64")?;
//! assert_eq!(cluster.path(DeviceId(0), DeviceId(7)).bandwidth.to_string(), "450 GB/s");
//! assert_eq!(cluster.path(DeviceId(0), DeviceId(8)).bandwidth.to_string(), "50.0 GB/s");
//! # Ok::<(), tg_topology::TopologyError>(())
//! ```

pub mod assignment;
mod device;
mod gpus;
mod host;
mod link;
mod machine;
mod presets;
mod routes;
mod server;
#[cfg(test)]
mod tests;

pub use device::{Basis, Device, FittedConstants, InstructionSet, KernelTiming, Processor, Speeds};
pub use gpus::GpuSpec;
pub use host::HostCpu;
pub use link::{Link, LinkKind};
pub use machine::{Component, ComponentId, ComponentKind, Machine};
pub use presets::Preset;
pub use routes::{Channel, Hop, Path};
pub use server::{Interconnect, Server};

use routes::Routes;
use std::sync::Arc;
use tg_ir::ids::DeviceId;

/// Why a topology cannot be built.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TopologyError {
    #[error("there is no preset named {name:?}")]
    UnknownPreset { name: String, nearest: Option<&'static str> },
    #[error("there is no kind of GPU named {name:?}")]
    UnknownGpu { name: String, nearest: Option<&'static str> },
    #[error("{count:?} is not a number of devices from 1 to {most}")]
    DeviceCount { count: String, most: usize },
    /// `design` counts the kinds of machine, and `device` the devices of that machine, both from zero.
    #[error("device {device} of its machine is disconnected from the others")]
    Disconnected { design: usize, device: usize },
    #[error("device {device} of its machine cannot reach the network")]
    NoNetwork { design: usize, device: usize },
}

impl TopologyError {
    /// What the user might do about it.
    pub fn help(&self) -> String {
        match self {
            Self::UnknownPreset { nearest: Some(name), .. } | Self::UnknownGpu { nearest: Some(name), .. } => {
                format!("did you mean `{name}`?")
            }
            Self::UnknownPreset { .. } => format!("the presets are {}", Preset::ALL.map(|p| p.name).join(", ")),
            Self::UnknownGpu { .. } => format!("the kinds are {}", GpuSpec::ALL.map(|gpu| gpu.name).join(", ")),
            Self::DeviceCount { .. } => "give a whole number in that range, as in `cpu:4` or `dgx-h100:64`".into(),
            Self::Disconnected { .. } => "add a link from it to a switch, a host bridge or another device".into(),
            Self::NoNetwork { .. } => "with several machines, each needs a NIC that its devices can reach".into(),
        }
    }
}

/// Devices and the links between them. Clones share their data.
#[derive(Clone, Debug)]
pub struct Topology {
    name: String,
    designs: Arc<[Design]>,
    device_count: usize,
}

/// A run of identical machines.
#[derive(Debug)]
struct Design {
    machine: Machine,
    copies: usize,
    first_machine: usize,
    first_device: usize,
    routes: Routes,
}

/// Where a device sits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceLocation {
    /// Which kind of machine holds it. Machines of one design are wired alike.
    pub design: usize,
    /// Which machine holds it, counted over the whole topology.
    pub machine: usize,
    /// Its number among that machine's devices.
    pub slot: usize,
}

impl Topology {
    /// The most devices in a topology.
    pub const MAX_DEVICES: usize = tg_ir::layout::Mesh::MAX_DEVICES;

    /// A cluster with so many copies of each machine. Devices are numbered machine by machine.
    pub fn new(name: impl Into<String>, machines: Vec<(Machine, usize)>) -> Result<Self, TopologyError> {
        let networked = machines.len() > 1 || machines.iter().any(|(_, copies)| *copies > 1);
        let (mut first_machine, mut first_device) = (0, 0);
        let mut designs = Vec::new();
        for (design, (machine, copies)) in machines.into_iter().enumerate() {
            check_count(machine.devices().len(), Machine::MAX_DEVICES)?;
            let devices = check_count(machine.devices().len().saturating_mul(copies), Self::MAX_DEVICES)?;
            let routes = Routes::new(&machine);
            if let Some(device) = routes.first_disconnected(&machine) {
                return Err(TopologyError::Disconnected { design, device });
            }
            if let Some(device) = routes.first_without_exit().filter(|_| networked) {
                return Err(TopologyError::NoNetwork { design, device });
            }
            designs.push(Design { machine, copies, first_machine, first_device, routes });
            first_machine += copies;
            first_device += devices;
        }
        let device_count = check_count(first_device, Self::MAX_DEVICES)?;
        Ok(Self { name: name.into(), designs: designs.into(), device_count })
    }

    /// The first `count` devices alone. The last machine keeps all its switches and NICs.
    pub fn first(self, count: usize) -> Result<Self, TopologyError> {
        Ok(Self { device_count: check_count(count, self.device_count)?, ..self })
    }

    /// The same topology, with `change` made to every device.
    #[doc(hidden)]
    pub fn with_devices(self, change: impl Fn(&mut Device)) -> Self {
        let changed = |design: &Design| {
            let mut machine = design.machine.clone();
            machine.devices_mut().iter_mut().for_each(&change);
            Design { routes: Routes::new(&machine), machine, ..*design }
        };
        Self { designs: self.designs.iter().map(changed).collect(), ..self }
    }

    /// The same topology, with CPUs that have another instruction set and as many multiply-add units.
    pub fn with_instruction_set(self, set: InstructionSet) -> Self {
        self.with_devices(|device| {
            if let Processor::Cpu { vector_bytes, .. } = &mut device.processor {
                device.speeds.f32.0 *= f64::from(set.vector_bytes()) / f64::from(*vector_bytes);
                *vector_bytes = set.vector_bytes();
            }
        })
    }

    /// The same topology, with GPUs that may multiply f32 matrices in tf32.
    pub fn with_tf32(self) -> Self {
        self.with_devices(|device| {
            if let Processor::Cuda { tf32, .. } = &mut device.processor {
                *tf32 = true;
            }
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn device_count(&self) -> usize {
        self.device_count
    }

    pub fn device_ids(&self) -> impl ExactSizeIterator<Item = DeviceId> + use<> {
        (0..self.device_count).map(DeviceId::new)
    }

    pub fn device(&self, id: DeviceId) -> &Device {
        let at = self.locate(id);
        &self.designs[at.design].machine.devices()[at.slot]
    }

    pub fn locate(&self, id: DeviceId) -> DeviceLocation {
        let design = self.designs.partition_point(|design| design.first_device <= id.index()) - 1;
        let run = &self.designs[design];
        let (offset, size) = (id.index() - run.first_device, run.machine.devices().len());
        DeviceLocation { design, machine: run.first_machine + offset / size, slot: offset % size }
    }

    /// How many machines hold a device.
    pub fn machine_count(&self) -> usize {
        self.locate(DeviceId::new(self.device_count - 1)).machine + 1
    }

    /// Each kind of machine, with its number of copies.
    pub fn designs(&self) -> impl ExactSizeIterator<Item = (&Machine, usize)> {
        self.designs.iter().map(|design| (&design.machine, design.copies))
    }

    /// The wiring of the machine with this number.
    pub fn machine(&self, machine: usize) -> &Machine {
        &self.designs[self.designs.partition_point(|design| design.first_machine <= machine) - 1].machine
    }
}

fn check_count(count: usize, most: usize) -> Result<usize, TopologyError> {
    if (1..=most).contains(&count) {
        Ok(count)
    } else {
        Err(TopologyError::DeviceCount { count: count.to_string(), most })
    }
}
