//! The graph of one machine.

use super::{Device, PhysicalLink, Processor};
use petgraph::graph::{NodeIndex, UnGraph};
use petgraph::visit::EdgeRef;

/// A vertex of a machine's graph.
pub type ComponentId = NodeIndex;

/// What a vertex is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ComponentKind {
    /// The device with this number in its machine.
    Device(usize),
    /// A PCIe switch, or all the NVSwitches together.
    Switch,
    /// A processor's PCIe root, and the memory behind it.
    HostBridge,
    Nic,
    /// Everything outside the machine.
    Network,
}

/// A vertex, with the name that people know it by.
#[derive(Clone, Debug, PartialEq)]
pub struct Component {
    pub kind: ComponentKind,
    pub name: String,
}

/// Devices, switches, host bridges and NICs, and the links between them.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub(super) graph: UnGraph<Component, PhysicalLink>,
    devices: Vec<Device>,
    device_components: Vec<ComponentId>,
    network: Option<ComponentId>,
}

impl Machine {
    /// The most devices in one machine.
    pub const MAX_DEVICES: usize = 1024;

    /// Adds a device, which is named for its number in the machine, as in `gpu3` or `cpu0`.
    pub fn add_device(&mut self, device: Device) -> ComponentId {
        let prefix = if matches!(device.processor, Processor::Cpu { .. }) { "cpu" } else { "gpu" };
        let slot = self.devices.len();
        let id = self.add(ComponentKind::Device(slot), format!("{prefix}{slot}"));
        self.devices.push(device);
        self.device_components.push(id);
        id
    }

    pub fn add_switch(&mut self, name: impl Into<String>) -> ComponentId {
        self.add(ComponentKind::Switch, name)
    }

    pub fn add_host_bridge(&mut self, name: impl Into<String>) -> ComponentId {
        self.add(ComponentKind::HostBridge, name)
    }

    /// Adds a NIC, with its link to the network if that is known. It is still to be connected inside the machine.
    pub fn add_nic(&mut self, name: impl Into<String>, port: Option<PhysicalLink>) -> ComponentId {
        let nic = self.add(ComponentKind::Nic, name);
        if let Some(port) = port {
            let network = self.network.unwrap_or_else(|| self.add(ComponentKind::Network, "network"));
            self.network = Some(network);
            self.connect(nic, network, port);
        }
        nic
    }

    fn add(&mut self, kind: ComponentKind, name: impl Into<String>) -> ComponentId {
        self.graph.add_node(Component { kind, name: name.into() })
    }

    pub fn connect(&mut self, a: ComponentId, b: ComponentId, link: PhysicalLink) {
        self.graph.add_edge(a, b, link);
    }

    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    pub fn devices_mut(&mut self) -> &mut [Device] {
        &mut self.devices
    }

    pub fn links_mut(&mut self) -> impl Iterator<Item = &mut PhysicalLink> {
        self.graph.edge_weights_mut()
    }

    /// The vertex of the device with this number.
    pub fn device_component(&self, slot: usize) -> ComponentId {
        self.device_components[slot]
    }

    pub fn component(&self, id: ComponentId) -> &Component {
        &self.graph[id]
    }

    pub fn components(&self) -> impl ExactSizeIterator<Item = (ComponentId, &Component)> {
        self.graph.node_indices().map(|id| (id, &self.graph[id]))
    }

    /// Every link, with its two ends.
    pub fn links(&self) -> impl Iterator<Item = (ComponentId, ComponentId, &PhysicalLink)> {
        self.graph.edge_references().map(|edge| (edge.source(), edge.target(), edge.weight()))
    }

    /// The links of one component, each with its far end.
    pub fn links_of(&self, id: ComponentId) -> impl Iterator<Item = (ComponentId, &PhysicalLink)> {
        self.graph.edges(id).map(|edge| (edge.target(), edge.weight()))
    }

    /// The link from a NIC to the network.
    pub fn port(&self, nic: ComponentId) -> Option<&PhysicalLink> {
        self.links_of(nic).find(|(neighbour, _)| Some(*neighbour) == self.network).map(|(_, link)| link)
    }

    pub(super) fn network(&self) -> Option<ComponentId> {
        self.network
    }
}
