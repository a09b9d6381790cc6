//! The **communicate** pass: turns a partitioned module into the graphs that devices run, with each change of layout
//! expanded into packing, exchanges and reductions.
//!
//! | Step | Module | Does |
//! | --- | --- | --- |
//! | choose | `choose` | picks the algorithm of each distinct change of layout |
//! | order | `order`, `chunk` | decides when each starts, with which others, and beside what computation |
//! | expand | `expansion`, `shard_op`, `reshard`, `regular`, `itinerary`, `relay` | works each distinct op out for each class of device |
//! | assemble | `assemble` | joins those fragments into a graph for each program |
//!
//! Devices for which all ops come out alike share a program, so the work on whole graphs follows the number of programs
//! and not of devices.

mod assemble;
mod choose;
mod chunk;
mod describe;
mod expansion;
mod fragment;
mod itinerary;
mod local;
mod moves;
mod order;
mod regular;
mod relay;
mod reshard;
mod shard_op;

pub use local::{LocalEntry, LocalOp, Manner, Move, Piece, Shift, Strided};
pub(crate) use reshard::{Role, Roles, reduces_in_pieces};

use crate::compress::Compression;
use crate::numbering::Numbering;
use assemble::{Outline, assemble};
use choose::{Chooser, Route};
use expansion::{Expansion, Lengths};
use order::{Order, order};
use shard_op::Placed;
use std::borrow::Cow;
use std::rc::Rc;
use tg_ir::graph::Node;
use tg_ir::ids::CollectiveId;
use tg_ir::layout::{Layout, Mesh};
use tg_ir::module::{Entry, Module};
use tg_ir::op::Op;
use tg_ir::plan::{Collective, CollectiveAlgorithm, Rank};
use tg_topology::Topology;

/// How much is done to hide communication. Each level adds to the one before, and may take more memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Overlap {
    None,
    /// Small collectives share an exchange. CPU devices go no further, since they run one instruction at a time.
    Buckets,
    /// A collective that does not grow runs beside the computation that does not need it.
    Reductions,
    /// Gathers start ahead of their use.
    Prefetches,
    /// A matmul is cut into chunks against a collective on the critical path.
    #[default]
    Chunks,
}

/// The choices that are left once a module is partitioned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tactics {
    /// Used wherever it applies, instead of the cost model's choice.
    pub algorithm: Option<CollectiveAlgorithm>,
    pub overlap: Overlap,
    pub compression: Option<Compression>,
}

pub struct Communicated {
    /// For each program, its graph of each entry.
    pub programs: Vec<Vec<LocalEntry>>,
    pub members: Vec<Rank>,
    pub collectives: Vec<Collective>,
}

fn layout_of(node: &Node) -> &Layout {
    node.layout.as_ref().expect("the module is partitioned")
}

/// An entry with the route of each value that is a collective, and their order.
struct Routed<'a> {
    entry: Cow<'a, Entry>,
    routes: Vec<Option<Rc<Route>>>,
    order: Order,
}

impl<'a> Routed<'a> {
    fn new(entry: Cow<'a, Entry>, chooser: &mut Chooser, mesh: &Mesh, topology: &Topology, overlap: Overlap) -> Self {
        let (graph, device) = (&entry.graph, topology.device(mesh.devices[0]));
        let route = |(_, node): (_, &Node)| {
            let source = node.operands.first().filter(|_| node.op == Op::Reshard)?;
            chooser.route(&node.ty, layout_of(&graph[*source]), layout_of(node))
        };
        let routes: Vec<_> = graph.nodes().map(route).collect();
        let order = order(&entry, &routes, mesh, device, overlap);
        match (overlap == Overlap::Chunks).then(|| chunk::chunk(&entry, &order, chooser, mesh, device)).flatten() {
            Some(chunked) => Self::new(Cow::Owned(chunked), chooser, mesh, topology, Overlap::Prefetches),
            None => Self { entry, routes, order },
        }
    }
}

/// Expands a partitioned module, whose mesh lies on `topology`.
pub fn communicate(module: &Module, topology: &Topology, tactics: Tactics) -> Communicated {
    let mesh = module.placed_mesh().expect("the module is partitioned");
    let mut chooser = Chooser::new(topology, mesh, tactics.algorithm);
    let overlap = if chooser.is_on_gpus() { tactics.overlap } else { tactics.overlap.min(Overlap::Buckets) };
    let routed =
        module.entries.iter().map(|entry| Routed::new(Cow::Borrowed(entry), &mut chooser, mesh, topology, overlap));
    let routed: Vec<Routed> = routed.collect();

    let (mut numbering, mut expansions, mut collectives) = (Numbering::new(), Vec::<Expansion>::new(), Vec::new());
    let (mut outlines, mut lengths, mut shown) = (Vec::new(), Lengths::default(), Vec::new());
    for (number, Routed { entry, routes, order }) in routed.iter().enumerate() {
        let graph = &entry.graph;
        let steps = graph.nodes().zip(routes).map(|((value, node), route)| {
            let operands = node.operands.iter().map(|&it| (&graph[it].ty, layout_of(&graph[it]))).collect();
            // Only a source's shape is expanded, so all sources of one type and layout are the same step.
            let op = if matches!(node.op, Op::Input(_) | Op::Read(_)) { &Op::Input(0) } else { &node.op };
            let placed = Placed { op, operands, ty: &node.ty, layout: layout_of(node) };
            let (step, is_new) = numbering.number(placed.clone());
            if is_new {
                shown.push(None);
                let first_slot = expansions.last().map_or(0, |last| last.first_slot + last.slots());
                expansions.push(Expansion::new(&placed, route.as_deref(), mesh, &mut lengths, first_slot));
            }
            let id = CollectiveId::new(collectives.len());
            if expansions[step].sends().next().is_some() {
                let algorithm = route.as_ref().map_or(CollectiveAlgorithm::Direct, |route| route.algorithm);
                let described =
                    describe::describe(module, (number, graph), value, &placed, &expansions[step], &mut shown[step]);
                collectives.push(Collective { algorithm, ..described });
            }
            (step, id)
        });
        let mut steps: Vec<(usize, CollectiveId)> = steps.collect();
        for start in &order.starts {
            let mut members = start.values.iter().map(|value| value.index()).collect::<Vec<_>>();
            members.retain(|&member| expansions[steps[member].0].sends().next().is_some());
            for &member in members.iter().skip(1) {
                collectives[steps[member].1.index()].bucket = Some(steps[members[0]].1);
                steps[member].1 = steps[members[0]].1;
            }
        }
        outlines.push(Outline { entry, order, steps });
    }

    let varying: Vec<&Expansion> = expansions.iter().filter(|expansion| expansion.variants.len() > 1).collect();
    let tabled: Vec<&Expansion> = expansions.iter().filter(|expansion| expansion.slots() > 0).collect();
    let slots = tabled.last().map_or(0, |last| last.first_slot + last.slots());
    let (mut numbering, mut programs, mut members) = (Numbering::new(), Vec::<Vec<LocalEntry>>::new(), Vec::new());
    for (rank, &device) in mesh.devices.iter().enumerate() {
        let variants: Vec<usize> = varying.iter().map(|expansion| expansion.of(rank).0).collect();
        let (program, is_new) = numbering.number((topology.device(device).processor, variants));
        if is_new {
            programs.push(outlines.iter().map(|outline| assemble(outline, &expansions, mesh, rank)).collect());
        }
        let mut table = vec![0; slots];
        for expansion in &tabled {
            let own = &expansion.of(rank).1;
            table[expansion.first_slot..][..own.len()].copy_from_slice(own);
        }
        members.push(Rank { program, table });
    }
    let always_rounds = programs.len() > 1;
    programs.iter_mut().flatten().for_each(|entry| entry.always_rounds = always_rounds);
    Communicated { programs, members, collectives }
}
