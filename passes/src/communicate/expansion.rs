//! One distinct partitioned op on all devices.
//!
//! Most ops depend only on the extents of their shards, and not on where those lie. Devices are sorted into classes by
//! what does matter, and the op is worked out once for each class.

use super::choose::Route;
use super::fragment::Fragment;
use super::local::{LocalOp, Piece};
use super::shard_op::Placed;
use crate::numbering::Numbering;
use crate::simplify::Builder;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use tg_ir::graph::Node;
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::layout::{Layout, Mesh, ShardRanges, held_by};
use tg_ir::op::{Op, Stride};
use tg_ir::plan::CollectiveAlgorithm;

/// A fragment: its nodes, of which the first are the op's operands, its result and the length of its table.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Variant {
    pub nodes: Vec<Node<LocalOp>>,
    pub result: ValueId,
    slots: usize,
}

pub struct Expansion {
    pub variants: Vec<Variant>,
    /// For each class, its variant and its table.
    classes: Vec<(usize, Vec<i64>)>,
    /// For each rank, its class; empty if there is one.
    ranks: Vec<u32>,
    /// Where its table begins in the device's.
    pub first_slot: usize,
}

type Cuts = Vec<(AxisId, ShardRanges)>;

/// For some cuts of one dimension, the length that each rank has; none if all have the same.
#[derive(Default)]
pub struct Lengths(FxHashMap<Cuts, Option<Rc<[u64]>>>);

impl Lengths {
    fn of(&mut self, mesh: &Mesh, cuts: &[(AxisId, &ShardRanges)]) -> Option<Rc<[u64]>> {
        let size = cuts.first()?.1.size();
        let lengths =
            self.0.entry(cuts.iter().map(|&(axis, cut)| (axis, cut.clone())).collect()).or_insert_with(|| {
                let axes: Vec<AxisId> = cuts.iter().map(|cut| cut.0).collect();
                let lengths: Vec<u64> =
                    mesh.group(0, &axes).into_iter().map(|rank| held_by(mesh, rank, size, cuts).len()).collect();
                let differ = lengths.iter().any(|&length| length != lengths[0]);
                differ.then(|| (0..mesh.devices.len()).map(|rank| lengths[mesh.group_rank(rank, &axes)]).collect())
            });
        lengths.clone()
    }
}

fn cutting(layout: &Layout, dims: impl IntoIterator<Item = usize>) -> impl Iterator<Item = AxisId> {
    dims.into_iter().flat_map(|dim| layout.splits(dim)).map(|cut| cut.0)
}

/// The axes along which a device's own coordinate matters to a change of layout.
fn placing_change(from: &Layout, to: &Layout, rank: usize, by_library: bool) -> Vec<AxisId> {
    let changing: Vec<AxisId> =
        from.placements().filter(|(axis, part)| **part != to.0[axis.index()]).map(|it| it.0).collect();
    let recut = (0..rank).filter(|&dim| from.splits(dim) != to.splits(dim));
    let beside = cutting(from, recut).filter(|axis| !changing.contains(axis));
    beside.chain(changing.iter().copied().filter(|_| !by_library)).collect()
}

/// The axes along which a device's own coordinate matters to an op, beyond the extents that it gives.
fn placing(placed: &Placed<'_>, route: Option<&Route>) -> Vec<AxisId> {
    let (rank, first) = (placed.ty.rank(), placed.operands.first());
    let altered = |is_moved: &dyn Fn(usize) -> bool| {
        let (ty, from) = placed.operands[0];
        let is_kept =
            |dim: usize| ty.shape[dim] == placed.ty.shape[dim] && from.splits(dim) == placed.layout.splits(dim);
        let dims: Vec<usize> = (0..rank).filter(|&dim| is_moved(dim) || !is_kept(dim)).collect();
        cutting(from, dims.clone()).chain(cutting(placed.layout, dims)).collect()
    };
    match (placed.op, first, route) {
        (Op::Reshard, _, Some(route)) => (route.stages.iter())
            .flat_map(|stage| {
                placing_change(&stage.from, &stage.to, rank, stage.method.algorithm == CollectiveAlgorithm::Library)
            })
            .collect(),
        (Op::Reshard, Some((_, from)), None) => placing_change(from, placed.layout, rank, false),
        (Op::Input(_) | Op::Constant(_) | Op::Map(_) | Op::Reduce { .. } | Op::Contract(_), ..)
        | (Op::Reshape | Op::Transpose(_) | Op::Concat { .. }, ..) => vec![],
        (Op::Slice(strides), ..) => altered(&|dim| strides[dim] != Stride::WHOLE),
        (Op::Pad { before, .. }, ..) => altered(&|dim| before[dim] > 0),
        (Op::Gather(_) | Op::Scatter { .. }, Some((_, table)), _) => cutting(table, placed.op.looked_up()).collect(),
        _ => {
            let all = placed.operands.iter().copied().chain([(placed.ty, placed.layout)]);
            all.flat_map(|(ty, layout)| cutting(layout, 0..ty.rank())).collect()
        }
    }
}

impl Expansion {
    pub fn new(
        placed: &Placed<'_>,
        route: Option<&Route>,
        mesh: &Mesh,
        known: &mut Lengths,
        first_slot: usize,
    ) -> Self {
        let mut axes = placing(placed, route);
        axes.sort_unstable();
        axes.dedup();
        let between = route.iter().flat_map(|route| &route.stages).map(|stage| (placed.ty, &stage.to));
        let tensors = placed.operands.iter().copied().chain([(placed.ty, placed.layout)]).chain(between);
        let mut lengths: Vec<Rc<[u64]>> = Vec::new();
        for cuts in tensors.flat_map(|(ty, layout)| (0..ty.rank()).map(|dim| layout.splits(dim))) {
            lengths.extend(known.of(mesh, &cuts).filter(|new| !lengths.iter().any(|old| Rc::ptr_eq(old, new))));
        }
        let mut this = Self { variants: vec![], classes: vec![], ranks: vec![], first_slot };
        let (mut classes, mut variants) = (FxHashMap::<Vec<u64>, u32>::default(), Numbering::new());
        let (is_uniform, mut key) = (axes.is_empty() && lengths.is_empty(), Vec::new());
        for rank in 0..if is_uniform { 1 } else { mesh.devices.len() } {
            key.clear();
            key.extend(lengths.iter().map(|lengths| lengths[rank]).chain([mesh.group_rank(rank, &axes) as u64]));
            if !classes.contains_key(&key) {
                classes.insert(key.clone(), this.classes.len() as u32);
                let (variant, table) = fragment(placed, route, mesh, rank);
                let (number, is_new) = variants.number(variant.clone());
                this.variants.extend(is_new.then_some(variant));
                this.classes.push((number, table));
            }
            this.ranks.extend((!is_uniform).then(|| classes[&key]));
        }
        this
    }

    /// The number of the variant of `rank`, and its table.
    pub fn of(&self, rank: usize) -> &(usize, Vec<i64>) {
        &self.classes[self.ranks.get(rank).map_or(0, |&class| class as usize)]
    }

    pub fn slots(&self) -> usize {
        self.variants.iter().map(|variant| variant.slots).max().unwrap_or(0)
    }

    /// What each variant sends, exchange by exchange.
    pub fn sends(&self) -> impl Iterator<Item = &[Piece]> {
        let nodes = self.variants.iter().flat_map(|variant| &variant.nodes);
        nodes.filter_map(|node| if let LocalOp::Exchange { sends, .. } = &node.op { Some(&sends[..]) } else { None })
    }
}

fn fragment(placed: &Placed<'_>, route: Option<&Route>, mesh: &Mesh, rank: usize) -> (Variant, Vec<i64>) {
    let mut fragment = Fragment { mesh, rank, builder: Builder::default(), table: vec![] };
    let result = match route {
        Some(route) => {
            let shape = placed.operands[0].1.shard(&placed.ty.shape, mesh, rank).shape();
            let operand =
                fragment.builder.add(Op::Input(0), &[], tg_ir::types::TensorType::new(placed.ty.dtype, shape));
            fragment.change(operand, &placed.ty.shape, &route.stages)
        }
        None => fragment.compute(placed),
    };
    let nodes = fragment.builder.graph.nodes().map(|(_, node)| node.clone()).collect();
    (Variant { nodes, result, slots: fragment.table.len() }, fragment.table)
}
