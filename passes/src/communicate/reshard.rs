//! A change of layout, as one device carries it out directly.
//!
//! Each device fetches exactly the elements that it lacks, straight from their owners. Partial results are fetched from
//! every device that has one and reduced in the same order everywhere, so replicas end bit-identical. Where many
//! devices need the same total, each reduces a piece of it and they then swap pieces.

use super::fragment::Fragment;
use super::local::{LocalOp, Manner, Move, Piece};
use super::moves;
use tg_ir::ids::{AxisId, CollectiveId, ValueId};
use tg_ir::layout::{IndexSet, Layout, Mesh, Placement, Shard, ShardRanges, even_piece};
use tg_ir::op::{Elementwise, Op, Reduction};
use tg_ir::plan::{CollectiveKind, Peer};
use tg_ir::types::{DType, Scalar, TensorType};
use tg_ir::units::Bytes;

/// Below this much extra traffic for a device, a second step costs more in latency than it saves.
const WORTH_A_STEP: Bytes = Bytes(64 << 10);

/// What each mesh axis does in a change of layout.
#[derive(Clone, Debug, Default)]
pub struct Roles {
    /// Data moves along these.
    pub group: Vec<AxisId>,
    /// Those of the group along which partial results are reduced.
    pub reduced: Vec<AxisId>,
    /// Those of the reduced axes along which all devices want the same total.
    pub shared: Vec<AxisId>,
    /// Along these the result is partial and the operand is not.
    pub owed: Vec<AxisId>,
}

/// What one mesh axis does, along which the layouts differ: whether it belongs to each list of [`Roles`].
pub struct Role {
    pub moves: bool,
    pub is_reduced: bool,
    pub is_shared: bool,
    pub is_owed: bool,
}

impl Role {
    pub fn of(before: &Placement, after: &Placement) -> Self {
        let is_reduced = matches!(before, Placement::Partial(_));
        Self {
            moves: !matches!(before, Placement::Replicated),
            is_reduced,
            is_shared: is_reduced && !matches!(after, Placement::Split { .. }),
            is_owed: matches!(after, Placement::Partial(_)),
        }
    }
}

impl Roles {
    pub fn of(from: &Layout, to: &Layout) -> Self {
        let along = |has: fn(Role) -> bool| {
            let axes = from
                .placements()
                .zip(&to.0)
                .filter(|((_, before), after)| before != after && has(Role::of(before, after)));
            axes.map(|((axis, _), _)| axis).collect()
        };
        Self {
            group: along(|role| role.moves),
            reduced: along(|role| role.is_reduced),
            shared: along(|role| role.is_shared),
            owed: along(|role| role.is_owed),
        }
    }

    /// The usual name for the change.
    pub fn kind(&self, from: &Layout, to: &Layout) -> CollectiveKind {
        let dim = |layout: &Layout, axis: &AxisId| match layout.0[axis.index()] {
            Placement::Split { dim, .. } => Some(dim),
            _ => None,
        };
        let gathers = |axis: &AxisId| {
            dim(to, axis).is_none()
                && dim(from, axis).is_some_and(|dim| to.splits(dim).iter().all(|cut| from.splits(dim).contains(cut)))
        };
        let is_on_one = |layout: &Layout| {
            let has_one =
                |cut: &ShardRanges| cut.0.len() > 1 && cut.0.iter().filter(|set| !set.is_empty()).count() == 1;
            self.group
                .iter()
                .all(|axis| matches!(&layout.0[axis.index()], Placement::Split { cut, .. } if has_one(cut)))
        };
        match () {
            () if !self.shared.is_empty() => CollectiveKind::AllReduce,
            () if !self.reduced.is_empty() && is_on_one(to) => CollectiveKind::Reduce,
            () if !self.reduced.is_empty() => CollectiveKind::ReduceScatter,
            () if self.group.iter().all(gathers) && is_on_one(from) => CollectiveKind::Broadcast,
            () if self.group.iter().all(gathers) => CollectiveKind::AllGather,
            () if is_on_one(from) && !is_on_one(to) => CollectiveKind::Scatter,
            () if is_on_one(to) && !is_on_one(from) => CollectiveKind::Gather,
            () if self.group.iter().all(|axis| dim(from, axis) == dim(to, axis)) => CollectiveKind::Permute,
            () => CollectiveKind::AllToAll,
        }
    }
}

/// Whether `sharers` devices that each want the same `bytes` of a total of `terms` partial results should reduce a piece
/// each and then swap, instead of each fetching every term.
pub fn reduces_in_pieces(bytes: Bytes, terms: usize, sharers: usize) -> bool {
    let (terms, sharers) = (terms as f64, sharers as f64);
    let saved = (terms - 1.0) - (terms - 1.0 + sharers - 1.0) / sharers;
    bytes.0 as f64 * saved > WORTH_A_STEP.0 as f64
}

/// The elements of a shard that `member` of `sharers` reduces. The earliest dimension that divides about evenly is cut,
/// since pieces of it are the most nearly contiguous.
fn share(shard: &Shard, sharers: usize, member: usize) -> Shard {
    let waste = |set: &IndexSet| (set.len().next_multiple_of(sharers as u64) * 32).checked_div(set.len());
    let mut piece = shard.clone();
    if let Some(set) = piece.0.iter_mut().min_by_key(|set| waste(set)) {
        *set = set.members_at(even_piece(&(0..set.len()), sharers, member));
    }
    piece
}

/// A split along an axis that data moves along.
struct Source<'a> {
    axis: AxisId,
    dim: usize,
    cut: &'a ShardRanges,
    overlaps: bool,
}

fn sources<'a>(from: &'a Layout, group: &[AxisId]) -> Vec<Source<'a>> {
    let source = |&axis: &AxisId| match &from.0[axis.index()] {
        Placement::Split { dim, cut } => {
            Some(Source { axis, dim: *dim, cut, overlaps: cut.0.iter().map(IndexSet::len).sum::<u64>() > cut.size() })
        }
        _ => None,
    };
    group.iter().filter_map(source).collect()
}

/// The elements that `sender` supplies of those that `receiver` wants. Where shards overlap, the receiver's own copy
/// comes first and then the lowest coordinate's.
fn supplied(sources: &[Source<'_>], mesh: &Mesh, [sender, receiver]: [usize; 2], mut wanted: Shard) -> Shard {
    for &Source { axis, dim, cut, overlaps } in sources {
        let (theirs, ours) = (mesh.coordinate(sender, axis), mesh.coordinate(receiver, axis));
        let set = &mut wanted.0[dim];
        *set = set.intersection(&cut.0[theirs]);
        if theirs != ours && overlaps && !set.is_empty() {
            for earlier in cut.0[..theirs].iter().chain([&cut.0[ours]]) {
                *set = set.intersection(&earlier.complement());
            }
        }
    }
    wanted
}

/// One step of communication within a group; `outgoing` and `incoming` have a piece for each member.
struct Step<'a> {
    axes: &'a [AxisId],
    held: &'a Shard,
    wanted: &'a Shard,
    outgoing: Vec<Shard>,
    incoming: Vec<Shard>,
    /// The axes whose members each supply a separate copy of what is wanted.
    copies: &'a [AxisId],
}

impl Fragment<'_> {
    /// This device's shard in layout `to` of a tensor of `shape`, whose shard in layout `from` is `value`.
    pub fn reshard(&mut self, value: ValueId, shape: &[u64], from: &Layout, to: &Layout) -> ValueId {
        let (mesh, rank, dtype) = (self.mesh, self.rank, self.builder.ty(value).dtype);
        let roles = Roles::of(from, to);
        let (terms, sharers) = (mesh.group_size(&roles.reduced), mesh.group_size(&roles.shared));
        let target = to.shard(shape, mesh, rank);
        // All devices must agree on this, so it goes by the shard of the first.
        let in_pieces = reduces_in_pieces(Bytes(to.shard(shape, mesh, 0).elements() * dtype.size()), terms, sharers);
        let wanted_by = |rank: usize| {
            let shard = to.shard(shape, mesh, rank);
            if in_pieces { share(&shard, sharers, mesh.group_rank(rank, &roles.shared)) } else { shard }
        };
        let (held, wanted, group) = (from.shard(shape, mesh, rank), wanted_by(rank), mesh.group(rank, &roles.group));
        let sources = sources(from, &roles.group);
        let supplied = |ends: [usize; 2], wanted| supplied(&sources, mesh, ends, wanted);
        let outgoing = group.iter().map(|&peer| supplied([rank, peer], wanted_by(peer))).collect();
        let incoming = group.iter().map(|&peer| supplied([peer, rank], wanted.clone())).collect();
        let step =
            Step { axes: &roles.group, held: &held, wanted: &wanted, outgoing, incoming, copies: &roles.reduced };
        let is_long = to.shard(shape, mesh, 0).elements() * dtype.size() > WORTH_A_STEP.0;
        let is_pair = group.len() == 2 && sharers == 2 && is_long && dtype.is_float();
        let mut value = match from.partial_reduction().filter(|_| terms > 1).map(Reduction::across_devices) {
            Some(Reduction::Merge) if is_pair => self.sum_of_pair(value, step),
            Some(reduction) => {
                let (terms, total) = (self.exchange(value, &step), TensorType::new(dtype, [1, wanted.elements()]));
                let total = self.builder.add(Op::Reduce { reduction, axes: vec![0] }, &[terms], total);
                self.builder.reshape(total, wanted.shape())
            }
            None => self.exchange(value, &step),
        };
        if in_pieces {
            let (outgoing, incoming) =
                (0..sharers).map(|member| (wanted.clone(), share(&target, sharers, member))).unzip();
            let step = Step { axes: &roles.shared, held: &wanted, wanted: &target, outgoing, incoming, copies: &[] };
            value = self.exchange(value, &step);
        }
        if let Some(reduction) = to.partial_reduction().filter(|_| !roles.owed.is_empty()) {
            let is_other = self.own_scalar(mesh.group_rank(rank, &roles.owed) as i64, DType::Bool);
            let identity = self.builder.constant(reduction.across_devices().identity(dtype), dtype);
            value = self.builder.map(Elementwise::Select, &[is_other, identity, value]);
        }
        value
    }

    /// Two terms have one sum in either order, so a device need not copy its own term into place. Only the bits of a NaN
    /// depend on the order, and those are made the same.
    fn sum_of_pair(&mut self, value: ValueId, mut step: Step<'_>) -> ValueId {
        let own = self.mesh.group_rank(self.rank, step.axes);
        for pieces in [&mut step.outgoing, &mut step.incoming] {
            pieces[own].0[0] = IndexSet::interval(pieces[own].0[0].size(), 0..0);
        }
        let (ours, theirs) =
            (self.select(value, step.held, step.wanted), self.exchange(value, &Step { copies: &[], ..step }));
        let ours = self.builder.reshape(ours, self.builder.ty(theirs).shape.clone());
        let sum = self.builder.map(Elementwise::Add, &[ours, theirs]);
        let (is_nan, nan) = (
            self.builder.map(Elementwise::Ne, &[sum, sum]),
            self.builder.constant(Scalar::Float(f64::NAN), self.builder.ty(sum).dtype),
        );
        self.builder.map(Elementwise::Select, &[is_nan, nan, sum])
    }

    /// What the step wants, or with several copies a matrix that has one in each row.
    fn exchange(&mut self, value: ValueId, step: &Step<'_>) -> ValueId {
        let (mesh, size) = (self.mesh, step.incoming.len());
        let own = mesh.group_rank(self.rank, step.axes);
        let members = |pieces: &[Shard]| (0..size).filter(|&member| pieces[member].elements() > 0).collect::<Vec<_>>();
        let (mut receivers, mut senders) = (members(&step.outgoing), members(&step.incoming));
        // Among all, every device does the same, its own piece included. Among neighbours, peers are counted from the
        // device, and its own piece, which is then most of the data, stays where it is.
        let among_all = size > 1 && senders.len() == size;
        let peer =
            |member: usize| if among_all { Peer::Member(member) } else { Peer::Ahead((member + size - own) % size) };
        if !among_all {
            receivers.retain(|&member| member != own);
            senders.retain(|&member| member != own);
        }
        let copies = mesh.group_size(step.copies) as u64;
        let shape = if copies > 1 { vec![copies, step.wanted.elements()] } else { step.wanted.shape() };
        let unpack = |member: usize, operand: usize, offset: u64| {
            let copy = mesh.group_rank(mesh.peer(self.rank, step.axes, member), step.copies) as u64;
            moves::unpack(&step.incoming[member], operand, offset, step.wanted, copy * step.wanted.elements())
        };
        let (mut receives, mut arrivals, mut received) = (Vec::new(), Vec::new(), 0);
        for &member in &senders {
            let elements = step.incoming[member].elements();
            receives.push(Piece { peer: peer(member), offset: received, elements });
            arrivals.extend(unpack(member, 0, received));
            received += elements;
        }
        let kept = if among_all { vec![] } else { unpack(own, 1, 0) };
        if kept.is_empty() && arrivals.len() == receives.len() && arrivals.iter().all(Move::is_contiguous) {
            for (receive, arrival) in receives.iter_mut().zip(&mut arrivals) {
                (receive.offset, arrival.from.offset) = (arrival.to.offset as u64, arrival.to.offset);
            }
        }
        let mut operands = vec![value];
        if !(receivers.is_empty() && senders.is_empty()) {
            let (packed, sends) = self.pack(value, step, receivers.iter().map(|&member| (member, peer(member))));
            let exchange = LocalOp::Exchange {
                collective: CollectiveId(0),
                axes: step.axes.into(),
                sends,
                receives,
                manner: Manner::PLAIN,
            };
            operands[0] =
                self.builder.push(exchange, &[packed], TensorType::new(self.builder.ty(value).dtype, [received]));
        }
        if !kept.is_empty() {
            let own_piece = self.select(value, step.held, &step.incoming[own]);
            if senders.is_empty() {
                return self.builder.reshape(own_piece, shape);
            }
            operands.push(own_piece);
        }
        self.rearrange(&operands, moves::merge([arrivals, kept].concat()), shape)
    }

    /// A value in which the piece for each receiver is contiguous, and where they are in it.
    fn pack(
        &mut self,
        value: ValueId,
        step: &Step<'_>,
        receivers: impl Iterator<Item = (usize, Peer)>,
    ) -> (ValueId, Vec<Piece>) {
        let (mut sends, mut departures, mut packed) = (Vec::<Piece>::new(), Vec::new(), 0);
        let mut in_place = Some(Vec::new());
        let mut last: Option<&Shard> = None;
        for (member, peer) in receivers {
            let piece = &step.outgoing[member];
            let elements = piece.elements();
            if last.replace(piece) != Some(piece) {
                departures.push(moves::merge(moves::pack(piece, step.held, packed)));
                packed += elements;
            }
            sends.push(Piece { peer, offset: packed - elements, elements });
            match (&departures[departures.len() - 1][..], &mut in_place) {
                ([only], Some(direct)) if only.is_contiguous() => {
                    direct.push(Piece { peer, offset: only.from.offset as u64, elements });
                }
                _ => in_place = None,
            }
        }
        match in_place {
            Some(direct) => (value, direct),
            None => (self.pick(value, departures.concat(), vec![packed]), sends),
        }
    }
}
