//! The direct algorithm, which carries out any reshard.
//!
//! Each rank fetches exactly the elements that it lacks, straight from their owners. Partial results are fetched from
//! every rank that has one and reduced in the same order everywhere, so replicas end bit-identical. That is a
//! *one-shot* all-reduce. Where many ranks need the same large total, each reduces a slice of it and they then
//! all-gather the slices, which is a *two-shot* all-reduce.

use super::axes::ReshardAxes;
use super::halo::{LocalBox, Tile, is_most_of};
use crate::communicate::fragment::FragmentBuilder;
use crate::communicate::local_graph::{LocalOp, PeerRange};
use crate::communicate::strided_copy::{self, StridedCopy};
use crate::cost::{BYTES_WORTH_A_STEP, is_two_shot_reduction};
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::layout::{IndexSet, Layout, Mesh, Placement, Shard, ShardRanges, even_chunk};
use tg_ir::op::{Elementwise, Op, Reduction};
use tg_ir::plan::Peer;
use tg_ir::types::{DType, Scalar, TensorType};
use tg_ir::units::Bytes;

/// The imbalance of a dimension's slices is measured in steps of one part in this many. Smaller differences are ties.
const IMBALANCE_RESOLUTION: u64 = 32;

/// In the copies that make the result of an exchange, the operand that is the receive buffer.
const RECEIVED_OPERAND: usize = 0;
/// The operand that is the block which the rank keeps.
const KEPT_OPERAND: usize = 1;

/// The elements of a shard that one of its replicas reduces in a two-shot all-reduce. The earliest dimension that
/// divides about evenly is sliced, since its slices are the most nearly contiguous.
fn two_shot_slice(shard: &Shard, replicas: usize, replica: usize) -> Shard {
    let mut slice = shard.clone();
    let most_even = slice.0.iter_mut().min_by_key(|indices| {
        let padded_length = indices.len().next_multiple_of(replicas as u64);
        (padded_length * IMBALANCE_RESOLUTION).checked_div(indices.len())
    });
    if let Some(indices) = most_even {
        *indices = indices.members_at(even_chunk(&(0..indices.len()), replicas, replica));
    }
    slice
}

/// How the operand is sharded along one axis that data moves along.
struct OwnerAxis<'a> {
    axis: AxisId,
    dim: usize,
    ranges: &'a ShardRanges,
    /// Whether some element has several owners.
    overlaps: bool,
}

/// Says which rank of a group supplies each element of the operand.
struct ElementOwners<'a> {
    mesh: &'a Mesh,
    axes: Vec<OwnerAxis<'a>>,
}

impl<'a> ElementOwners<'a> {
    fn new(mesh: &'a Mesh, from: &'a Layout, group_axes: &[AxisId]) -> Self {
        let mut axes = Vec::new();
        for &axis in group_axes {
            if let Placement::Split { dim, ranges } = &from.0[axis.index()] {
                let overlaps = ranges.0.iter().map(IndexSet::len).sum::<u64>() > ranges.size();
                axes.push(OwnerAxis { axis, dim: *dim, ranges, overlaps });
            }
        }
        Self { mesh, axes }
    }

    /// The elements that `sender` supplies of those that `receiver` wants. Where shards overlap, the receiver's own
    /// copy comes first and then the lowest coordinate's.
    fn supplied(&self, sender: usize, receiver: usize, mut wanted: Shard) -> Shard {
        for &OwnerAxis { axis, dim, ranges, overlaps } in &self.axes {
            let sender_coordinate = self.mesh.coordinate(sender, axis);
            let receiver_coordinate = self.mesh.coordinate(receiver, axis);
            let indices = &mut wanted.0[dim];
            *indices = indices.intersection(&ranges.0[sender_coordinate]);
            if sender_coordinate != receiver_coordinate && overlaps && !indices.is_empty() {
                for preferred in ranges.0[..sender_coordinate].iter().chain([&ranges.0[receiver_coordinate]]) {
                    *indices = indices.intersection(&preferred.complement());
                }
            }
        }
        wanted
    }
}

/// One exchange within a group, as one rank sees it.
struct DirectExchange<'a> {
    axes: &'a [AxisId],
    held: &'a Shard,
    wanted: &'a Shard,
    /// The block that goes to each rank of the group.
    outgoing: Vec<Shard>,
    /// The block that comes from each.
    incoming: Vec<Shard>,
    /// The axes whose ranks each supply a separate partial result for what is wanted.
    partial_axes: &'a [AxisId],
}

/// The ranks of a group that one rank exchanges with, and how it names them.
struct ExchangePeers {
    group_rank: usize,
    group_size: usize,
    /// If every rank supplies something, all do the same, and each sends its own block to itself. Otherwise the
    /// exchange is between neighbours: peers are counted from the rank, and its own block, which is then most of the
    /// data, stays where it is. Either way, ranks come to have the same program.
    is_among_all: bool,
    receivers: Vec<usize>,
    senders: Vec<usize>,
}

impl ExchangePeers {
    fn new(exchange: &DirectExchange<'_>, group_rank: usize) -> Self {
        let group_size = exchange.incoming.len();
        let [receivers, senders] = [&exchange.outgoing, &exchange.incoming].map(|blocks| ranks_with_blocks(blocks));
        if group_size == 1 || senders.len() < group_size {
            return Self::between_neighbours(exchange, group_rank);
        }
        Self { group_rank, group_size, is_among_all: true, receivers, senders }
    }

    fn between_neighbours(exchange: &DirectExchange<'_>, group_rank: usize) -> Self {
        let [mut receivers, mut senders] =
            [&exchange.outgoing, &exchange.incoming].map(|blocks| ranks_with_blocks(blocks));
        receivers.retain(|&peer| peer != group_rank);
        senders.retain(|&peer| peer != group_rank);
        Self { group_rank, group_size: exchange.incoming.len(), is_among_all: false, receivers, senders }
    }

    /// The ranges of a buffer that has the blocks of some peers one after another.
    fn consecutive_ranges(&self, peers: &[usize], blocks: &[Shard]) -> Vec<PeerRange> {
        let mut offset = 0;
        let mut ranges = Vec::with_capacity(peers.len());
        for &peer in peers {
            ranges.push(PeerRange { peer: self.address(peer), offset, elements: blocks[peer].elements() });
            offset += blocks[peer].elements();
        }
        ranges
    }

    fn address(&self, peer: usize) -> Peer {
        if self.is_among_all {
            Peer::Member(peer)
        } else {
            Peer::Ahead((peer + self.group_size - self.group_rank) % self.group_size)
        }
    }
}

fn ranks_with_blocks(blocks: &[Shard]) -> Vec<usize> {
    (0..blocks.len()).filter(|&peer| blocks[peer].elements() > 0).collect()
}

/// What an exchange sends from, and the range of it for each receiver.
struct SendBuffer {
    value: ValueId,
    sends: Vec<PeerRange>,
}

impl FragmentBuilder<'_> {
    /// This rank's shard in layout `to` of a tensor of `shape`, whose shard in layout `from` is `value`.
    pub fn reshard_directly(&mut self, value: ValueId, shape: &[u64], from: &Layout, to: &Layout) -> ValueId {
        self.reshard_in_few_steps(value, shape, from, to, BYTES_WORTH_A_STEP)
    }

    /// The same, with a second step for a reduction only if that saves a rank more traffic than `worth_a_step`.
    pub(super) fn reshard_in_few_steps(
        &mut self,
        value: ValueId,
        shape: &[u64],
        from: &Layout,
        to: &Layout,
        worth_a_step: Bytes,
    ) -> ValueId {
        let mesh = self.mesh;
        let dtype = self.dtype(value);
        let axes = ReshardAxes::of(from, to);
        let partials = mesh.group_size(&axes.reduced);
        let replicas = mesh.group_size(&axes.all_reduced);
        // All ranks must agree on the variant, so it goes by the shard of the first.
        let result_bytes = Bytes(to.shard(shape, mesh, 0).elements() * dtype.size());
        let is_two_shot = is_two_shot_reduction(result_bytes, partials, replicas, worth_a_step);
        let wanted_by = |rank: usize| {
            let shard = to.shard(shape, mesh, rank);
            if is_two_shot { two_shot_slice(&shard, replicas, mesh.group_rank(rank, &axes.all_reduced)) } else { shard }
        };

        let held = from.shard(shape, mesh, self.rank);
        let wanted = wanted_by(self.rank);
        let group = mesh.group(self.rank, &axes.group);
        let owners = ElementOwners::new(mesh, from, &axes.group);
        let exchange = DirectExchange {
            axes: &axes.group,
            held: &held,
            wanted: &wanted,
            outgoing: group.iter().map(|&peer| owners.supplied(self.rank, peer, wanted_by(peer))).collect(),
            incoming: group.iter().map(|&peer| owners.supplied(peer, self.rank, wanted.clone())).collect(),
            partial_axes: &axes.reduced,
        };

        let is_large_pair = group.len() == 2 && replicas == 2 && result_bytes > BYTES_WORTH_A_STEP;
        let reduction = from.partial_reduction().filter(|_| partials > 1);
        let mut result = match reduction.map(Reduction::across_devices) {
            Some(Reduction::Merge) if is_large_pair && dtype.is_float() => self.sum_with_one_peer(value, exchange),
            Some(reduction) => self.exchange_and_reduce(value, &exchange, reduction),
            None => match self.exchange_halos(value, &exchange) {
                Some(result) => result,
                None => self.exchange(value, &exchange),
            },
        };
        if is_two_shot {
            result = self.all_gather_slices(result, &wanted, &to.shard(shape, mesh, self.rank), &axes.all_reduced);
        }
        match to.partial_reduction() {
            Some(reduction) if !axes.made_partial.is_empty() => {
                self.make_partial(result, reduction, &axes.made_partial)
            }
            _ => result,
        }
    }

    /// None unless the rank keeps most of its shard, and all blocks are boxes.
    fn exchange_halos(&mut self, value: ValueId, exchange: &DirectExchange<'_>) -> Option<ValueId> {
        let group_rank = self.group_rank(exchange.axes);
        let kept = &exchange.incoming[group_rank];
        (is_most_of(kept, exchange.held) && is_most_of(kept, exchange.wanted)).then_some(())?;
        let peers = ExchangePeers::between_neighbours(exchange, group_rank);
        let boxes = |blocks: &[Shard], ranks: &[usize], whole: &Shard| -> Option<Vec<LocalBox>> {
            ranks.iter().map(|&rank| LocalBox::of(&blocks[rank], whole)).collect()
        };
        let sent = boxes(&exchange.outgoing, &peers.receivers, exchange.held)?;
        let received = boxes(&exchange.incoming, &peers.senders, exchange.wanted)?;
        let place = LocalBox::of(kept, exchange.wanted)?;
        let mut tiles = vec![Tile { place, value: self.slice_box(value, &LocalBox::of(kept, exchange.held)?) }];

        if !sent.is_empty() || !received.is_empty() {
            let sends = peers.consecutive_ranges(&peers.receivers, &exchange.outgoing);
            let receives = peers.consecutive_ranges(&peers.senders, &exchange.incoming);
            let packed = if sent.is_empty() { value } else { self.pack_boxes(value, &sent) };
            let ty = TensorType::new(self.dtype(value), [receives.iter().map(|range| range.elements).sum()]);
            let op = LocalOp::unassigned_exchange(exchange.axes, sends, receives.clone(), None);
            let landed = self.builder.push(op, &[packed], ty);
            for (range, place) in receives.iter().zip(received) {
                tiles.push(Tile { value: self.slice_of_vector(landed, range.offset, &place.shape), place });
            }
        }
        Some(self.join_tiles(&mut tiles, 0))
    }

    fn exchange_and_reduce(&mut self, value: ValueId, exchange: &DirectExchange<'_>, reduction: Reduction) -> ValueId {
        let total_type = TensorType::new(self.dtype(value), [1, exchange.wanted.elements()]);
        let partials = self.exchange(value, exchange);
        let total = self.builder.add(Op::Reduce { reduction, axes: vec![0] }, &[partials], total_type);
        self.builder.reshape(total, exchange.wanted.shape())
    }

    /// Two floats have one sum in either order, so a rank need not copy its own partial sum into a matrix of both.
    fn sum_with_one_peer(&mut self, value: ValueId, mut exchange: DirectExchange<'_>) -> ValueId {
        let group_rank = self.group_rank(exchange.axes);
        for blocks in [&mut exchange.outgoing, &mut exchange.incoming] {
            // One empty dimension empties the block that the rank would send to itself.
            let first_dim = &mut blocks[group_rank].0[0];
            *first_dim = IndexSet::interval(first_dim.size(), 0..0);
        }
        exchange.partial_axes = &[];
        let local = self.extract(value, exchange.held, exchange.wanted);
        let received = self.exchange(value, &exchange);
        let local = self.builder.reshape(local, self.builder.ty(received).shape.clone());
        let sum = self.builder.map(Elementwise::Add, &[local, received]);

        // Only the bits of a NaN depend on the order, so both ranks replace it by the same one.
        let is_nan = self.builder.map(Elementwise::Ne, &[sum, sum]);
        let nan = self.builder.constant(Scalar::Float(f64::NAN), self.dtype(sum));
        self.select(is_nan, nan, sum)
    }

    /// The second shot: `value` is this rank's `slice` of the `total` that all ranks along `axes` want.
    fn all_gather_slices(&mut self, value: ValueId, slice: &Shard, total: &Shard, axes: &[AxisId]) -> ValueId {
        let replicas = self.mesh.group_size(axes);
        let exchange = DirectExchange {
            axes,
            held: slice,
            wanted: total,
            outgoing: vec![slice.clone(); replicas],
            incoming: (0..replicas).map(|replica| two_shot_slice(total, replicas, replica)).collect(),
            partial_axes: &[],
        };
        self.exchange(value, &exchange)
    }

    /// The first rank along `axes` keeps the value, and the others hold the reduction's identity.
    fn make_partial(&mut self, value: ValueId, reduction: Reduction, axes: &[AxisId]) -> ValueId {
        let dtype = self.dtype(value);
        let is_not_first = self.per_rank_scalar(self.group_rank(axes) as i64, DType::Bool);
        let identity = self.builder.constant(reduction.across_devices().identity(dtype), dtype);
        self.select(is_not_first, identity, value)
    }

    /// What the exchange wants or, with several partial results, a matrix that has one in each row.
    fn exchange(&mut self, value: ValueId, exchange: &DirectExchange<'_>) -> ValueId {
        let peers = ExchangePeers::new(exchange, self.group_rank(exchange.axes));
        let partials = self.mesh.group_size(exchange.partial_axes) as u64;
        let shape = if partials > 1 { vec![partials, exchange.wanted.elements()] } else { exchange.wanted.shape() };

        let mut receives = Vec::new();
        let mut copies = Vec::new();
        let mut received_elements = 0;
        for &sender in &peers.senders {
            let elements = exchange.incoming[sender].elements();
            receives.push(PeerRange { peer: peers.address(sender), offset: received_elements, elements });
            copies.extend(self.unpack_block(exchange, sender, RECEIVED_OPERAND, received_elements));
            received_elements += elements;
        }
        let kept_copies =
            if peers.is_among_all { vec![] } else { self.unpack_block(exchange, peers.group_rank, KEPT_OPERAND, 0) };

        // If the result is nothing but contiguous blocks, each is received in its final position, and no copy remains.
        if kept_copies.is_empty() && copies.len() == receives.len() && copies.iter().all(StridedCopy::is_contiguous) {
            for (receive, copy) in receives.iter_mut().zip(&mut copies) {
                receive.offset = copy.to.offset as u64;
                copy.from.offset = copy.to.offset;
            }
        }

        let mut operands = vec![value];
        if !peers.receivers.is_empty() || !peers.senders.is_empty() {
            let buffer = self.pack_for_peers(value, exchange, &peers);
            let op = LocalOp::unassigned_exchange(exchange.axes, buffer.sends, receives, None);
            let ty = TensorType::new(self.dtype(value), [received_elements]);
            operands[RECEIVED_OPERAND] = self.builder.push(op, &[buffer.value], ty);
        }
        if !kept_copies.is_empty() {
            let kept = self.extract(value, exchange.held, &exchange.incoming[peers.group_rank]);
            if peers.senders.is_empty() {
                return self.builder.reshape(kept, shape);
            }
            operands.push(kept);
            copies.extend(kept_copies);
        }
        self.rearrange(&operands, strided_copy::coalesce(copies), shape)
    }

    /// The copies that put the block of `sender`, which is in `operand` from `offset` on, in its row of the result.
    fn unpack_block(
        &self,
        exchange: &DirectExchange<'_>,
        sender: usize,
        operand: usize,
        offset: u64,
    ) -> Vec<StridedCopy> {
        let sender_rank = self.mesh.peer(self.rank, exchange.axes, sender);
        let row = self.mesh.group_rank(sender_rank, exchange.partial_axes) as u64;
        let row_start = row * exchange.wanted.elements();
        strided_copy::unpack(&exchange.incoming[sender], operand, offset, exchange.wanted, row_start)
    }

    /// A buffer in which each receiver's block is contiguous. That is `value` itself if they all are already.
    fn pack_for_peers(&mut self, value: ValueId, exchange: &DirectExchange<'_>, peers: &ExchangePeers) -> SendBuffer {
        let mut copies_by_block: Vec<Vec<StridedCopy>> = Vec::new();
        let mut packed_elements = 0;
        let mut packed_sends = Vec::new();
        let mut in_place_sends = Vec::new();
        let mut previous_block = None;
        for &receiver in &peers.receivers {
            let block = &exchange.outgoing[receiver];
            let elements = block.elements();
            // Receivers in a row that get the same block, as in an all-gather, share one packed copy of it.
            if previous_block != Some(block) {
                let copies = strided_copy::pack(block, exchange.held, packed_elements);
                copies_by_block.push(strided_copy::coalesce(copies));
                packed_elements += elements;
                previous_block = Some(block);
            }
            let peer = peers.address(receiver);
            packed_sends.push(PeerRange { peer, offset: packed_elements - elements, elements });
            if let Some([copy]) = copies_by_block.last().map(Vec::as_slice)
                && copy.is_contiguous()
            {
                in_place_sends.push(PeerRange { peer, offset: copy.from.offset as u64, elements });
            }
        }
        if in_place_sends.len() == packed_sends.len() {
            return SendBuffer { value, sends: in_place_sends };
        }
        let packed = self.rearrange_at_rank_offsets(value, copies_by_block.concat(), vec![packed_elements]);
        SendBuffer { value: packed, sends: packed_sends }
    }
}
