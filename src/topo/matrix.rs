//! Rebuilds a machine's graph from a table of how each pair of its GPUs and NICs is connected.
//!
//! The table gives each pair's nearest common ancestor, which fixes the PCIe tree, except that an NVLink hides it. GPUs
//! with an NVLink are put under one host bridge unless their other cells or their CPU affinities say otherwise.

use petgraph::unionfind::UnionFind;
use std::collections::BTreeMap;
use tg_runtime::probe::Ancestor;
use tg_topology::{ComponentId, ComponentKind, Device, GpuSpec, Link, LinkKind, Machine};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cell {
    Itself,
    NvLinks(u32),
    Pcie(Ancestor),
}

/// A symmetric table over a machine's GPUs and then its NICs.
#[derive(Debug)]
pub(super) struct Matrix {
    pub nics: Vec<String>,
    pub cells: Vec<Vec<Cell>>,
    /// For each row, the first of the cores that are near it, where that is known.
    pub first_cores: Vec<Option<u32>>,
}

/// A GPU in its slot.
#[derive(Clone)]
pub(super) struct Card {
    /// Its row of the table, or the most similar.
    pub gpu: GpuSpec,
    pub device: Device,
    pub slot: Link,
}

impl From<GpuSpec> for Card {
    fn from(gpu: GpuSpec) -> Self {
        Self { gpu, device: gpu.device(), slot: gpu.pcie() }
    }
}

impl Matrix {
    pub fn gpu_count(&self) -> usize {
        self.cells.len() - self.nics.len()
    }

    /// The machine with these cards, one for each GPU.
    pub fn machine(&self, cards: &[Card]) -> Machine {
        let mut machine = Machine::default();
        let slots = cards.iter().map(|card| card.slot);
        let Some(widest) = slots.max_by(|a, b| a.bandwidth.0.total_cmp(&b.bandwidth.0)) else { return machine };
        // The subtrees so far: a row in each, the part at its top, and the link that leads up from there.
        let mut tops: Vec<(usize, ComponentId, Link)> = Vec::new();
        tops.extend(
            cards.iter().enumerate().map(|(row, card)| (row, machine.add_device(card.device.clone()), card.slot)),
        );
        tops.extend((cards.len()..).zip(&self.nics).map(|(row, name)| (row, machine.add_nic(name, None), widest)));

        let mut sets = UnionFind::new(self.cells.len());
        let mut counts = BTreeMap::new();
        for level in [Ancestor::Switch, Ancestor::Switches, Ancestor::HostBridge, Ancestor::Node, Ancestor::System] {
            self.merge(&mut sets, level);
            let mut families: Vec<Vec<(usize, ComponentId, Link)>> = Vec::new();
            for top in tops {
                match families.iter_mut().find(|family| sets.equiv(family[0].0, top.0)) {
                    Some(family) => family.push(top),
                    None => families.push(vec![top]),
                }
            }
            let (prefix, up) = match level {
                Ancestor::Switch | Ancestor::Switches => ("pcie", widest),
                Ancestor::HostBridge => ("host", Link::between_sockets(&widest)),
                Ancestor::Node => ("numa", Link::between_sockets(&widest)),
                Ancestor::System => ("system", widest),
            };
            tops = Vec::new();
            for family in families {
                let is_host = |part| machine.part(part).kind == ComponentKind::HostBridge;
                match family[..] {
                    [only] if level != Ancestor::HostBridge => tops.push(only),
                    [(_, a, link), (_, b, _)] if level == Ancestor::System && is_host(a) && is_host(b) => {
                        machine.connect(a, b, link);
                    }
                    _ => {
                        let name = format!("{prefix}{}", counts.entry(prefix).and_modify(|n| *n += 1).or_insert(0));
                        let add =
                            if level == Ancestor::HostBridge { Machine::add_host_bridge } else { Machine::add_switch };
                        let parent = add(&mut machine, name);
                        for &(_, child, link) in &family {
                            machine.connect(
                                child,
                                parent,
                                if level == Ancestor::HostBridge { link.at_host() } else { link },
                            );
                        }
                        tops.push((family[0].0, parent, up));
                    }
                }
            }
        }
        self.add_nvlinks(&mut machine, cards);
        machine
    }

    fn pairs(&self) -> impl Iterator<Item = (usize, usize, Cell)> {
        let rows = self.cells.iter().enumerate();
        rows.flat_map(|(b, row)| row[..b].iter().enumerate().map(move |(a, &cell)| (a, b, cell)))
    }

    /// Joins the sets of rows that meet at `level` or below.
    fn merge(&self, sets: &mut UnionFind<usize>, level: Ancestor) {
        for (a, b, cell) in self.pairs() {
            if level == Ancestor::System || matches!(cell, Cell::Pcie(ancestor) if ancestor <= level) {
                sets.union(a, b);
            }
        }
        let apart = |a: usize, b: usize| {
            matches!(self.cells[a][b], Cell::Pcie(ancestor) if ancestor > level)
                || self.first_cores[a].zip(self.first_cores[b]).is_some_and(|(a, b)| a != b)
        };
        for (a, b, cell) in self.pairs().filter(|_| level >= Ancestor::HostBridge) {
            let set_of = |row| (0..self.cells.len()).filter(|&other| sets.equiv(row, other)).collect::<Vec<_>>();
            if matches!(cell, Cell::NvLinks(_)) && !sets.equiv(a, b) && !apart(a, b) {
                let (left, right) = (set_of(a), set_of(b));
                if !left.iter().any(|&a| right.iter().any(|&b| apart(a, b))) {
                    sets.union(a, b);
                }
            }
        }
    }

    /// Through NVSwitches, every pair is shown with all of a GPU's links: more in total than any GPU has.
    fn add_nvlinks(&self, machine: &mut Machine, cards: &[Card]) {
        let between_gpus = || self.pairs().filter(|&(_, b, _)| b < cards.len());
        if let Some((_, _, first @ Cell::NvLinks(count))) = between_gpus().next()
            && between_gpus().all(|(_, _, cell)| cell == first)
            && cards.len() > 2
            && count * (cards.len() as u32 - 1) > cards[0].gpu.nvlinks
        {
            let switch = machine.add_switch("nvswitch");
            for (slot, card) in cards.iter().enumerate() {
                machine.connect(machine.device_part(slot), switch, card.gpu.nvlink(LinkKind::NvSwitch, count));
            }
            return;
        }
        for (a, b, cell) in between_gpus() {
            if let Cell::NvLinks(count) = cell {
                let link = cards[a].gpu.nvlink(LinkKind::NvLink, count);
                machine.connect(machine.device_part(a), machine.device_part(b), link);
            }
        }
    }
}
