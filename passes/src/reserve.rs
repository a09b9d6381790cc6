//! What a GPU's memory holds besides a plan's arena. `docs/partitioning.md` gives the figures with their sources.

use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use tg_ir::ids::AxisId;
use tg_ir::plan::{InstructionKind, LibraryOp, Peer, Plan};
use tg_ir::units::Bytes;
use tg_topology::{Device, Processor, Topology};

/// The CUDA context, with the plan's code and graphs.
const CONTEXT: Bytes = Bytes(600_000_000);
/// cuBLAS's kernels and its workspace.
const CUBLAS: Bytes = Bytes(150_000_000);
/// One NCCL communicator, with the buffers of its rings and trees.
const COMMUNICATOR: Bytes = Bytes(600_000_000);
/// NCCL's buffers for sends and receives with one peer in the same machine. Seven of them and their communicator make the
/// 3.3 GB of an all-to-all on eight H100s.
const NEAR_PEER: Bytes = Bytes(386_000_000);
/// The pool that a communicator's sends and receives over the network share: 32 channels of 16 chunks of 128 KiB, each way.
const NETWORK_POOL: Bytes = Bytes(128 << 20);
/// What each peer across the network has for itself, for small messages.
const FAR_PEER: Bytes = Bytes(2 << 20);
/// In an all-to-all of more devices than this, all of a device's machine is taken to be among its peers, since to look would
/// take quadratic time.
const MOST_COUNTED: usize = 64;

/// The most that an arena is likely to be allowed, before it is known how its plan communicates.
pub fn likely_capacity(device: &Device, communicators: usize, limit: Option<Bytes>) -> Bytes {
    left(device, CONTEXT + COMMUNICATOR * communicators as u64, limit)
}

/// For each rank, the most that its arena may be under the user's `limit`.
pub fn capacities(plan: &Plan, topology: &Topology, limit: Option<Bytes>) -> Vec<Bytes> {
    let needs: Vec<Needs<'_>> = (0..plan.programs.len()).map(|program| Needs::of(plan, program)).collect();
    let capacity = |rank: usize| {
        let device = topology.device(plan.mesh.devices[rank]);
        left(device, needs[plan.ranks[rank].program].reserve(plan, topology, rank), limit)
    };
    (0..plan.ranks.len()).map(capacity).collect()
}

fn left(device: &Device, reserve: Bytes, limit: Option<Bytes>) -> Bytes {
    let free = match device.processor {
        Processor::Cuda { .. } => Bytes(device.memory.0.saturating_sub(reserve.0)),
        Processor::Cpu { .. } => device.memory,
    };
    limit.map_or(free, |limit| limit.min(free))
}

/// What one program asks of NVIDIA's libraries.
#[derive(Default)]
struct Needs<'a> {
    has_cublas: bool,
    /// The runtime makes a communicator for each list of axes that a collective has.
    communicators: FxHashMap<&'a [AxisId], Peers>,
}

/// Those that a device sends to or receives from. NCCL's other collectives use only the communicator's own buffers.
#[derive(Default)]
struct Peers {
    is_all: bool,
    listed: FxHashSet<Peer>,
}

impl<'a> Needs<'a> {
    fn of(plan: &'a Plan, program: usize) -> Self {
        let mut needs = Self::default();
        for (instruction, _) in plan.programs[program].procedures.iter().flat_map(|procedure| procedure.counted()) {
            match &instruction.kind {
                InstructionKind::Launch { kernel, .. } => {
                    needs.has_cublas |= plan.kernels[kernel.index()].library.is_some()
                }
                InstructionKind::Exchange(exchange) => {
                    let peers = exchange.sends.iter().chain(&exchange.receives).map(|transfer| transfer.peer);
                    needs.communicators.entry(&exchange.axes).or_default().listed.extend(peers);
                }
                InstructionKind::Library(call) => {
                    needs.communicators.entry(&call.axes).or_default().is_all |= call.operation == LibraryOp::AllToAll;
                }
                _ => {}
            }
        }
        needs
    }

    fn reserve(&self, plan: &Plan, topology: &Topology, rank: usize) -> Bytes {
        let mesh = &plan.mesh;
        let machine = |rank: usize| topology.locate(mesh.devices[rank]).machine;
        let mut reserve = if self.has_cublas { CONTEXT + CUBLAS } else { CONTEXT };
        for (axes, peers) in &self.communicators {
            let own = machine(rank);
            let others = mesh.group_size(axes) - 1;
            let (near, all) = if peers.is_all && others > MOST_COUNTED {
                (topology.machine(own).devices().len().min(others + 1) - 1, others)
            } else {
                let mut ranks: BTreeSet<usize> = peers.listed.iter().map(|peer| peer.rank(mesh, rank, axes)).collect();
                ranks.extend(if peers.is_all { mesh.group(rank, axes) } else { Vec::new() });
                ranks.remove(&rank);
                (ranks.iter().filter(|&&peer| machine(peer) == own).count(), ranks.len())
            };
            reserve += COMMUNICATOR + NEAR_PEER * near as u64;
            if all > near {
                reserve += NETWORK_POOL + FAR_PEER * (all - near) as u64;
            }
        }
        reserve
    }
}
