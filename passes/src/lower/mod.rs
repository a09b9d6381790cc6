//! Runs the passes that follow partitioning, and puts their results together as a plan that lacks only its code.
//!
//! | Module | Does |
//! | --- | --- |
//! | `graphs` | makes the graphs that each device runs |
//! | `routine` | turns one of them into instructions |
//! | `program` | lays out an arena, and makes a device's procedures |
//! | `link` | makes a procedure out of the segments of a pipeline |
//! | `ports` | describes the tensors that the host sees |

mod graphs;
mod link;
mod ports;
mod program;
mod routine;

pub use graphs::{DeviceGraph, DeviceGraphs};

use crate::communicate::{Overlap, Tactics};
use crate::cost::basis;
use crate::simulate::simulate;
use program::Linker;
use tg_ir::module::Module;
use tg_ir::plan::CollectiveAlgorithm;
use tg_ir::plan::{Plan, ProgramTarget};
use tg_ir::units::Bytes;
use tg_topology::Topology;

/// Overlap adds no more to an arena than this many times the largest collective.
const MOST_IN_FLIGHT: u64 = 8;
/// NCCL's buffers for the peers of direct exchanges are seldom more than this.
const MOST_FOR_PEERS: Bytes = Bytes(6 << 30);

/// The plan of a partitioned module, with its predicted times.
pub fn lower(module: &Module, topology: &Topology, tactics: Tactics) -> Plan {
    lower_within(module, topology, tactics, &|plan| vec![Bytes(u64::MAX); plan.ranks.len()]).0
}

/// Like [`lower`], but gives up direct exchanges and as much overlap as it takes to keep each arena within what `capacities` gives its rank. If none is
/// enough, the plan is the smallest that was tried. It gives the tactics that it ended with too.
pub fn lower_within(
    module: &Module,
    topology: &Topology,
    mut tactics: Tactics,
    capacities: &dyn Fn(&Plan) -> Vec<Bytes>,
) -> (Plan, Tactics) {
    let excess = |plan: &Plan| {
        let over = |(rank, capacity): (usize, Bytes)| plan.program(rank).arena.0.saturating_sub(capacity.0);
        capacities(plan).into_iter().enumerate().map(over).max().unwrap_or(0)
    };
    let mut plan = untimed(module, topology, tactics);
    let is_on_cpus = matches!(plan.programs[0].target, ProgramTarget::Cpu { .. });
    // NCCL's own collectives need no buffers for each peer, as direct exchanges do.
    if !is_on_cpus && tactics.algorithm.is_none() && (1..=MOST_FOR_PEERS.0).contains(&excess(&plan)) {
        let by_library = Tactics { algorithm: Some(CollectiveAlgorithm::Library), ..tactics };
        let tried = (untimed(module, topology, by_library), by_library);
        (plan, tactics) = std::cmp::min_by_key((plan, tactics), tried, |each| excess(&each.0));
    }
    let most = tactics.overlap;
    for overlap in [Overlap::Reductions, Overlap::None].into_iter().filter(|&less| less < most) {
        let largest = plan.collectives.iter().map(|collective| collective.bytes.0).max().unwrap_or(0);
        if excess(&plan) == 0 || excess(&plan) > largest.saturating_mul(MOST_IN_FLIGHT) {
            break;
        } else if !is_on_cpus || overlap == Overlap::None {
            let less = Tactics { overlap, ..tactics };
            let tried = (untimed(module, topology, less), less);
            (plan, tactics) = std::cmp::min_by_key((plan, tactics), tried, |each| excess(&each.0));
        }
    }
    for entry in 0..plan.entries.len() {
        plan.entries[entry].predicted = simulate(&plan, entry, topology).time;
    }
    (plan, tactics)
}

fn untimed(module: &Module, topology: &Topology, tactics: Tactics) -> Plan {
    let graphs = DeviceGraphs::new(module, topology, tactics);
    let (mut linker, (members, firsts)) = (Linker::new(&graphs), graphs.members());
    let device = |rank: usize| topology.device(module.devices()[rank]);
    let programs =
        firsts.into_iter().map(|rank| linker.program(rank, device(rank), members[rank].table.len())).collect();
    let (storage, entries) = ports::ports(&graphs);
    let unused = module.storage.iter().filter(|storage| storage.layout.is_none());
    Plan {
        topology: topology.name().into(),
        basis: basis(topology),
        files: module.files.clone(),
        mesh: graphs.mesh().clone(),
        storage,
        unused: unused.map(|storage| storage.name.clone()).collect(),
        entries,
        collectives: linker.collectives,
        programs,
        ranks: members,
        kernels: linker.kernels.all,
        code: vec![],
        sidecar: Default::default(),
        embedded: vec![],
        optional_inputs: vec![],
    }
}
