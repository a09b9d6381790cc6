//! Rebuilds a machine's graph from a matrix of how each pair of its GPUs and NICs is connected, as nvidia-smi and NVML
//! report it.
//!
//! The matrix gives each pair's nearest common ancestor, which fixes the PCIe tree, except that an NVLink hides it. GPUs
//! with an NVLink are put under one host bridge unless their other connections or their CPU affinities say otherwise.

use crate::{ComponentId, ComponentKind, Device, GpuSpec, LinkKind, Machine, PhysicalLink};
use petgraph::unionfind::UnionFind;
use std::collections::BTreeMap;

/// The nearest thing above two PCIe devices, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::VariantArray)]
pub(crate) enum CommonAncestor {
    /// One PCIe switch.
    Switch,
    /// Several PCIe switches.
    Switches,
    HostBridge,
    /// One NUMA node, with several host bridges.
    NumaNode,
    /// The interconnect between NUMA nodes.
    System,
}

/// One cell of the matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Connection {
    Itself,
    NvLinks(u32),
    Pcie(CommonAncestor),
}

/// A symmetric matrix over a machine's GPUs and then its NICs.
#[derive(Debug)]
pub(crate) struct ConnectionMatrix {
    pub nic_names: Vec<String>,
    pub connections: Vec<Vec<Connection>>,
    /// For each row, the first of the cores that are near it, where that is known.
    pub first_cores: Vec<Option<u32>>,
}

/// A GPU in its slot.
#[derive(Clone)]
pub(crate) struct InstalledGpu {
    /// Its row of the table of GPUs, or the most similar.
    pub spec: GpuSpec,
    pub device: Device,
    pub slot: PhysicalLink,
}

impl From<GpuSpec> for InstalledGpu {
    fn from(spec: GpuSpec) -> Self {
        Self { spec, device: spec.device(), slot: spec.pcie() }
    }
}

impl ConnectionMatrix {
    pub fn gpu_count(&self) -> usize {
        self.connections.len() - self.nic_names.len()
    }

    /// The machine that has these GPUs, one for each of the matrix's.
    pub fn to_machine(&self, gpus: &[InstalledGpu]) -> Machine {
        let Some(widest_slot) = gpus.iter().map(|gpu| gpu.slot).max_by(PhysicalLink::compare_bandwidth) else {
            return Machine::default();
        };
        let mut tree = PcieTreeBuilder { machine: Machine::default(), widest_slot, name_counts: BTreeMap::new() };
        let mut subtrees = Vec::new();
        for gpu in gpus {
            let root = tree.machine.add_device(gpu.device.clone());
            subtrees.push(Subtree { row: subtrees.len(), root, uplink: gpu.slot });
        }
        for name in &self.nic_names {
            let root = tree.machine.add_nic(name, None);
            subtrees.push(Subtree { row: subtrees.len(), root, uplink: widest_slot });
        }

        // The tree grows from its leaves: at each level, the subtrees that meet there get a parent.
        let mut sets = UnionFind::new(self.connections.len());
        for &level in <CommonAncestor as strum::VariantArray>::VARIANTS {
            self.union_rows_that_meet(&mut sets, level);
            if level >= CommonAncestor::HostBridge {
                self.union_nvlink_peers(&mut sets, level);
            }
            let sibling_groups = group_by_set(subtrees, &sets);
            subtrees = sibling_groups.iter().filter_map(|siblings| tree.join(siblings, level)).collect();
        }

        let mut machine = tree.machine;
        self.add_nvlinks(&mut machine, gpus);
        machine
    }

    /// Each pair of rows `a < b`, with its connection.
    fn pairs(&self) -> impl Iterator<Item = (usize, usize, Connection)> {
        (0..self.connections.len()).flat_map(move |b| (0..b).map(move |a| (a, b, self.connections[b][a])))
    }

    /// Joins the sets of rows whose common ancestor is at `level` or below.
    fn union_rows_that_meet(&self, sets: &mut UnionFind<usize>, level: CommonAncestor) {
        for (a, b, connection) in self.pairs() {
            let meets = matches!(connection, Connection::Pcie(ancestor) if ancestor <= level);
            if meets || level == CommonAncestor::System {
                sets.union(a, b);
            }
        }
    }

    /// Joins the sets of GPUs that have an NVLink, unless some of their members are known not to meet at `level`.
    fn union_nvlink_peers(&self, sets: &mut UnionFind<usize>, level: CommonAncestor) {
        for (a, b, connection) in self.pairs() {
            if !matches!(connection, Connection::NvLinks(_)) || sets.equiv(a, b) || self.are_apart(a, b, level) {
                continue;
            }
            let with_a = self.rows_in_set(sets, a);
            let with_b = self.rows_in_set(sets, b);
            if !with_a.iter().any(|&left| with_b.iter().any(|&right| self.are_apart(left, right, level))) {
                sets.union(a, b);
            }
        }
    }

    fn rows_in_set(&self, sets: &UnionFind<usize>, row: usize) -> Vec<usize> {
        (0..self.connections.len()).filter(|&other| sets.equiv(row, other)).collect()
    }

    /// Whether two rows meet only above `level`, or are near different cores.
    fn are_apart(&self, a: usize, b: usize, level: CommonAncestor) -> bool {
        if matches!(self.connections[a][b], Connection::Pcie(ancestor) if ancestor > level) {
            return true;
        }
        matches!((self.first_cores[a], self.first_cores[b]), (Some(a), Some(b)) if a != b)
    }

    fn gpu_pairs(&self) -> impl Iterator<Item = (usize, usize, Connection)> {
        self.pairs().filter(|&(_, b, _)| b < self.gpu_count())
    }

    /// How many NVLinks each GPU has to NVSwitches, if the machine has those.
    ///
    /// Through NVSwitches, every pair is shown with all of a GPU's links: more in total than any GPU has.
    fn switched_nvlinks(&self, gpus: &[InstalledGpu]) -> Option<u32> {
        let (_, _, Connection::NvLinks(count)) = self.gpu_pairs().next()? else { return None };
        let is_uniform = self.gpu_pairs().all(|(_, _, connection)| connection == Connection::NvLinks(count));
        let shown_per_gpu = count * (gpus.len() as u32 - 1);
        (is_uniform && gpus.len() > 2 && shown_per_gpu > gpus[0].spec.nvlinks).then_some(count)
    }

    fn add_nvlinks(&self, machine: &mut Machine, gpus: &[InstalledGpu]) {
        if let Some(count) = self.switched_nvlinks(gpus) {
            let switch = machine.add_switch("nvswitch");
            for (slot, gpu) in gpus.iter().enumerate() {
                machine.connect(machine.device_component(slot), switch, gpu.spec.nvlink(LinkKind::NvSwitch, count));
            }
            return;
        }
        for (a, b, connection) in self.gpu_pairs() {
            if let Connection::NvLinks(count) = connection {
                let link = gpus[a].spec.nvlink(LinkKind::NvLink, count);
                machine.connect(machine.device_component(a), machine.device_component(b), link);
            }
        }
    }
}

/// A part of the PCIe tree that has no parent yet.
#[derive(Clone, Copy)]
struct Subtree {
    /// The row of one of its leaves.
    row: usize,
    root: ComponentId,
    /// The link from its root to the parent that it will get.
    uplink: PhysicalLink,
}

/// The subtrees whose rows are in one set, for each set in the order of its first subtree.
fn group_by_set(subtrees: Vec<Subtree>, sets: &UnionFind<usize>) -> Vec<Vec<Subtree>> {
    let mut groups: Vec<Vec<Subtree>> = Vec::new();
    for subtree in subtrees {
        match groups.iter_mut().find(|group| sets.equiv(group[0].row, subtree.row)) {
            Some(group) => group.push(subtree),
            None => groups.push(vec![subtree]),
        }
    }
    groups
}

struct PcieTreeBuilder {
    machine: Machine,
    /// No tool reports the links above the slots, so their widths are derived from this.
    widest_slot: PhysicalLink,
    /// How many components have a name with each prefix.
    name_counts: BTreeMap<&'static str, usize>,
}

impl PcieTreeBuilder {
    /// Joins the subtrees that meet at `level`, and gives the result unless it has no single root.
    fn join(&mut self, siblings: &[Subtree], level: CommonAncestor) -> Option<Subtree> {
        let is_host_level = level == CommonAncestor::HostBridge;
        // Everything hangs from some host bridge, but a switch is needed only where subtrees meet.
        if let [only] = *siblings
            && !is_host_level
        {
            return Some(only);
        }
        // Two sockets are linked directly.
        if let [a, b] = *siblings
            && level == CommonAncestor::System
            && self.is_host_bridge(a.root)
            && self.is_host_bridge(b.root)
        {
            self.machine.connect(a.root, b.root, a.uplink);
            return None;
        }

        let (prefix, uplink) = match level {
            CommonAncestor::Switch | CommonAncestor::Switches => ("pcie", self.widest_slot),
            CommonAncestor::HostBridge => ("host", PhysicalLink::between_sockets(&self.widest_slot)),
            CommonAncestor::NumaNode => ("numa", PhysicalLink::between_sockets(&self.widest_slot)),
            CommonAncestor::System => ("system", self.widest_slot),
        };
        let name = self.next_name(prefix);
        let root = if is_host_level { self.machine.add_host_bridge(name) } else { self.machine.add_switch(name) };
        for child in siblings {
            let link = if is_host_level { child.uplink.at_host() } else { child.uplink };
            self.machine.connect(child.root, root, link);
        }
        Some(Subtree { row: siblings[0].row, root, uplink })
    }

    fn is_host_bridge(&self, id: ComponentId) -> bool {
        self.machine.component(id).kind == ComponentKind::HostBridge
    }

    fn next_name(&mut self, prefix: &'static str) -> String {
        let count = self.name_counts.entry(prefix).or_default();
        let name = format!("{prefix}{count}");
        *count += 1;
        name
    }
}
