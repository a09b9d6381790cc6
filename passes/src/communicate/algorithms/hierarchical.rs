//! The hierarchical algorithm: a block crosses the network once for each machine, and fans out inside it.

use super::spanning_tree::SpanningTree;
use std::collections::BTreeMap;
use std::rc::Rc;

/// The ranks of a group, divided into the subgroups that are the lower level of a hierarchy.
#[derive(Clone, Debug, Default)]
pub struct RankHierarchy {
    subgroups: Rc<[Vec<usize>]>,
}

impl RankHierarchy {
    /// A subgroup for each machine, given the machine of each rank.
    pub fn by_machine(machines: &[usize]) -> Self {
        let size = machines.len();
        let mut ranks_by_machine = BTreeMap::<usize, Vec<usize>>::new();
        for (rank, &machine) in machines.iter().enumerate() {
            ranks_by_machine.entry(machine).or_default().push(rank);
        }
        if ranks_by_machine.len() > 1 && ranks_by_machine.len() < size {
            return Self { subgroups: ranks_by_machine.into_values().collect() };
        }
        // Inside one machine, or with one rank in each, the network suggests no levels. They are made equal: √n of √n.
        let subgroup_size = (size - 1).isqrt() + 1;
        let ranks: Vec<usize> = (0..size).collect();
        Self { subgroups: ranks.chunks(subgroup_size).map(Vec::from).collect() }
    }

    pub fn group_size(&self) -> usize {
        self.subgroups.iter().map(Vec::len).sum()
    }
}

/// The root sends to one gateway in each subgroup, and the gateways then send to the rest of theirs.
pub fn spanning_tree(hierarchy: &RankHierarchy, root: usize) -> SpanningTree {
    let mut tree = SpanningTree::star(hierarchy.group_size(), root);
    // The gateway is the rank with the root's local rank, so that each NIC carries its share.
    let mut subgroups = hierarchy.subgroups.iter();
    let local_rank = subgroups.find_map(|ranks| ranks.iter().position(|&rank| rank == root)).unwrap_or(0);
    for ranks in hierarchy.subgroups.iter() {
        let gateway = ranks[local_rank % ranks.len()];
        for &rank in ranks.iter().filter(|&&rank| rank != gateway) {
            tree.set_parent(rank, gateway, 1);
        }
    }
    tree
}
