//! A change of layout as a sequence of textbook collectives, each on blocks that lie end to end in a vector.
//!
//! The axes of a layout are independent, so they can change one after another: first those that only cut, then those that
//! reduce, so that the least is moved, and last those that gather.

use super::fragment::Fragment;
use super::itinerary::{Itinerary, Method};
use super::local::{LocalOp, Manner, Move, Piece, Strided};
use super::moves;
use std::rc::Rc;
use tg_ir::ids::{AxisId, CollectiveId, ValueId};
use tg_ir::layout::{Layout, Mesh, Placement, Shard};
use tg_ir::op::{Op, Reduction};
use tg_ir::plan::{CollectiveAlgorithm, LibraryOp, Peer};
use tg_ir::types::{DType, Scalar, TensorType};

/// The part of a change of layout in which all axes that change do the same.
#[derive(Clone, Debug)]
pub struct Stage {
    pub from: Layout,
    pub to: Layout,
    pub axes: Vec<AxisId>,
    /// None if nothing leaves a device, or if the sets that change hands overlap.
    pub operation: Option<LibraryOp>,
    pub method: Method,
    /// The members of a group in each machine, for a method that follows an itinerary.
    pub parties: Rc<[Vec<usize>]>,
}

/// The stages of a change, each to be carried out directly.
pub fn stages(from: &Layout, to: &Layout) -> Vec<Stage> {
    use LibraryOp::*;
    let operation = |before: &Placement, after: &Placement| match (before, after) {
        (Placement::Replicated, _) => None,
        (Placement::Partial(_), Placement::Split { .. }) => Some(ReduceScatter),
        (Placement::Partial(_), _) => Some(AllReduce),
        (_, Placement::Split { .. }) => Some(AllToAll),
        _ => Some(AllGather),
    };
    let (mut stages, mut now) = (Vec::new(), from.clone());
    for (turn, kind) in
        [None, Some(ReduceScatter), Some(AllReduce), Some(AllToAll), Some(AllGather), None].into_iter().enumerate()
    {
        let before = now.clone();
        for (axis, part) in now.0.iter_mut().enumerate().filter(|(axis, part)| **part != to.0[*axis]) {
            // A result is made partial last of all.
            let goal = if turn < 5 && matches!(to.0[axis], Placement::Partial(_)) {
                &Placement::Replicated
            } else {
                &to.0[axis]
            };
            if operation(part, goal) == kind {
                *part = goal.clone();
            }
        }
        let axes: Vec<AxisId> =
            before.placements().filter(|(axis, part)| **part != now.0[axis.index()]).map(|it| it.0).collect();
        let overlaps =
            |axis: &AxisId| matches!(&before.0[axis.index()], Placement::Split { cut, .. } if !cut.is_partition());
        let operation = kind.filter(|_| !axes.iter().any(overlaps));
        let method = Method { algorithm: CollectiveAlgorithm::Direct, chunks: 1 };
        if !axes.is_empty() {
            stages.push(Stage { from: before, to: now.clone(), axes, operation, method, parties: [].into() });
        }
    }
    stages
}

/// What the members of one group hold before a stage and after it.
pub struct Shards {
    pub operation: LibraryOp,
    pub held: Vec<Shard>,
    pub wanted: Vec<Shard>,
}

impl Shards {
    pub fn of(stage: &Stage, operation: LibraryOp, shape: &[u64], mesh: &Mesh, rank: usize) -> Self {
        let group = mesh.group(rank, &stage.axes);
        let [held, wanted] = [&stage.from, &stage.to].map(|layout| {
            // Where all have the same, one stands for them.
            let differ = stage.axes.iter().any(|axis| matches!(layout.0[axis.index()], Placement::Split { .. }));
            group[..if differ { group.len() } else { 1 }].iter().map(|&rank| layout.shard(shape, mesh, rank)).collect()
        });
        Self { operation, held, wanted }
    }

    /// The elements that pass from one member to another.
    fn piece(&self, from: usize, to: usize) -> Shard {
        let (held, wanted) = (&self.held[from % self.held.len()], &self.wanted[to % self.wanted.len()]);
        Shard(held.0.iter().zip(&wanted.0).map(|(held, wanted)| held.intersection(wanted)).collect())
    }

    /// The lengths that an [`Itinerary`] takes.
    pub fn blocks(&self) -> Vec<u64> {
        let pairs = (0..self.held.len()).flat_map(|from| (0..self.wanted.len()).map(move |to| (from, to)));
        pairs.map(|(from, to)| self.piece(from, to).elements()).collect()
    }

    /// A length that holds any block. In an all-to-all it is the least only if the members' cuts of one dimension give
    /// way to cuts of another.
    pub fn row(&self) -> u64 {
        let longest = |shards: &[Shard], dim: usize| shards.iter().map(|shard| shard.0[dim].len()).max().unwrap_or(0);
        (0..self.held[0].0.len()).map(|dim| longest(&self.held, dim).min(longest(&self.wanted, dim))).product()
    }
}

/// Whether the library may make the reduction itself. NCCL's maximum and minimum drop NaN.
pub fn library_reduces(reduction: Option<Reduction>, dtype: DType) -> bool {
    reduction == Some(Reduction::Sum) && dtype.is_float()
}

impl Fragment<'_> {
    /// This device's shard after the stages, given its shard before them.
    pub fn change(&mut self, value: ValueId, shape: &[u64], stages: &[Stage]) -> ValueId {
        stages.iter().fold(value, |value, stage| match (stage.operation, stage.method.algorithm) {
            (None, _) | (_, CollectiveAlgorithm::Direct) => self.reshard(value, shape, &stage.from, &stage.to),
            (Some(operation), _) => {
                self.regular(value, stage, &Shards::of(stage, operation, shape, self.mesh, self.rank))
            }
        })
    }

    fn regular(&mut self, value: ValueId, stage: &Stage, shards: &Shards) -> ValueId {
        let (own, operation) = (self.mesh.group_rank(self.rank, &stage.axes), shards.operation);
        let (held, wanted) = (&shards.held[own % shards.held.len()], &shards.wanted[own % shards.wanted.len()]);
        let row = Some(shards.row()).filter(|_| stage.method.algorithm == CollectiveAlgorithm::Library);
        let (mut departures, mut end) = (Vec::new(), 0);
        for piece in (0..shards.wanted.len()).map(|member| shards.piece(own, member)) {
            departures.extend(moves::pack(&piece, held, end));
            let length = row.unwrap_or(piece.elements());
            // Any element will do to fill a row up, since nobody reads what becomes of it.
            if length > piece.elements() && held.elements() > 0 {
                let [from, to] = [(0, 0), ((end + piece.elements()) as i64, 1)]
                    .map(|(offset, step)| Strided { offset, strides: vec![step] });
                departures.push(Move { operand: 0, extents: vec![length - piece.elements()], from, to, shift: None });
            }
            end += length;
        }
        let packed = self.rearrange(&[value], moves::merge(departures), vec![end]);
        let reduction = stage.from.partial_reduction().filter(|_| operation.reduces());
        let arrived = match row {
            Some(0) => packed,
            Some(row) => self.by_library(packed, &stage.axes, operation, reduction, row),
            None => {
                let itinerary = Itinerary::new(operation, stage.method, &stage.parties, &shards.blocks());
                self.relay(packed, &stage.axes, (operation, reduction), &itinerary)
            }
        };
        let (mut arrivals, mut end) = (Vec::new(), 0);
        for piece in (0..shards.held.len()).map(|member| shards.piece(member, own)) {
            arrivals.extend(moves::unpack(&piece, 0, end, wanted, 0));
            end += row.unwrap_or(piece.elements());
        }
        self.rearrange(&[arrived], moves::merge(arrivals), wanted.shape())
    }

    /// A reduction that the library may not make is an all-to-all of the terms, and a kernel.
    fn by_library(
        &mut self,
        packed: ValueId,
        axes: &[AxisId],
        operation: LibraryOp,
        reduction: Option<Reduction>,
        row: u64,
    ) -> ValueId {
        let (size, dtype) = (self.mesh.group_size(axes), self.builder.ty(packed).dtype);
        match reduction.filter(|_| !library_reduces(reduction, dtype)) {
            None => {
                let [read, written] = operation.extents(dtype, row, size).map(|bytes| bytes.0 / dtype.size());
                let [sends, receives] =
                    [read, written].map(|elements| vec![Piece { peer: Peer::Ahead(0), offset: 0, elements }]);
                let manner = Manner { library: Some((operation, dtype)), ..Manner::PLAIN };
                let call =
                    LocalOp::Exchange { collective: CollectiveId(0), axes: axes.into(), sends, receives, manner };
                self.builder.push(call, &[packed], TensorType::new(dtype, [written]))
            }
            Some(_) if operation == LibraryOp::AllReduce => {
                let row = row.div_ceil(size as u64);
                let pad = Op::Pad { before: vec![0], value: Scalar::Int(0).cast(dtype.widened()) };
                let padded = self.builder.add(pad, &[packed], TensorType::new(dtype, [row * size as u64]));
                let total = self.by_library(padded, axes, LibraryOp::ReduceScatter, reduction, row);
                self.by_library(total, axes, LibraryOp::AllGather, None, row)
            }
            Some(reduction) => {
                let terms = self.by_library(packed, axes, LibraryOp::AllToAll, None, row);
                let terms = self.builder.reshape(terms, [size as u64, row]);
                let total = self.builder.add(
                    Op::Reduce { reduction: reduction.across_devices(), axes: vec![0] },
                    &[terms],
                    TensorType::new(dtype, [1, row]),
                );
                self.builder.reshape(total, [row])
            }
        }
    }
}
