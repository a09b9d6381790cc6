//! The [steps of expert parallelism](tg_ir::op::RoutedOp) on one rank: a routing table, all-to-alls that send only the
//! rows that exist, and a matmul that goes on in rounds for as long as any rank has [strays](crate::route).

use super::ShardedOp;
use crate::communicate::fragment::FragmentBuilder;
use crate::communicate::local_graph::{LocalLoop, LocalOp, LoopBody, PeerRange, RaggedMode};
use Elementwise::{Add, And, Eq, FloorDiv, Le, Lt, Min, Mod, Mul, Ne, Sub};
use std::ops::Range;
use std::sync::Arc;
use tg_ir::ids::{CollectiveId, StorageId, ValueId};
use tg_ir::layout::{IndexSet, ShardRanges};
use tg_ir::op::{Elementwise, GroupedMatmul, Op, Reduction, RoutedOp, Routing, RoutingStep, Stride};
use tg_ir::plan::{LibraryOp, Peer};
use tg_ir::types::{DType, Scalar, TensorType};

/// A further round has this part of the slots of the first, since its buffers are there beside those.
const FURTHER_ROUND_DIVISOR: u64 = 4;

/// What becomes of a row for which its peer has no slot left.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Overflow {
    /// It takes a free slot on another peer, as does a row that is in no group.
    Strays,
    Waits,
}

/// Where the rows of one round go. All are i32 vectors.
struct SlotAssignment {
    /// For each row, or -1.
    slots: ValueId,
    /// For each slot that is sent, or -1.
    rows: ValueId,
    /// For each slot that is received, the index of its row, or -1.
    ids: ValueId,
    /// The rows for each peer, those from each, and the former again.
    counts: ValueId,
    /// Whether any rank of the group has a row that has not reached its expert.
    has_overflow: ValueId,
}

#[derive(Clone, Copy)]
enum Direction {
    Dispatch,
    Combine,
}

/// A grouped matmul of this rank's groups.
#[derive(Clone, Copy)]
struct ExpertMatmul<'a> {
    form: GroupedMatmul,
    held: &'a IndexSet,
    routing: &'a Routing,
}

impl FragmentBuilder<'_> {
    pub(super) fn routed_op(
        &mut self,
        sharded: &ShardedOp<'_>,
        routed: &RoutedOp,
        operands: &[ValueId],
        ty: TensorType,
    ) -> ValueId {
        let routing = &*routed.routing;
        let sections = routing.table_sections();
        let result = match (routed.step, operands) {
            (RoutingStep::Assign, &[ids]) => self.routing_table(routing, ids),
            (RoutingStep::Ids, &[table]) => self.section(table, sections.ids),
            (RoutingStep::Dispatch, &[x, table, ids]) => {
                let row_shape = self.builder.ty(ids).shape.clone();
                let length = ty.shape[routing.row_rank..].iter().product();
                let mut own_shape = vec![1; ty.rank() - self.builder.ty(x).rank()];
                own_shape.extend(&self.builder.ty(x).shape);
                let x = self.builder.reshape(x, [&own_shape[..routing.row_rank], &[length]].concat());
                let rows = self.section(table, sections.rows);
                let packed = self.rows_in_slots(x, &row_shape, rows);
                self.send_rows(routing, packed, table, Direction::Dispatch)
            }
            (RoutingStep::Combine, &[y, table]) => {
                let row_count: u64 = ty.shape[..routing.row_rank].iter().product();
                let length = ty.shape[routing.row_rank..].iter().product();
                let y = self.builder.reshape(y, [routing.slots(), length]);
                let returned = self.send_rows(routing, y, table, Direction::Combine);
                let slots = self.section(table, sections.slots.start..sections.slots.start + row_count);
                self.gather("zk,s->sk", returned, slots, &[row_count, length])
            }
            (RoutingStep::Matmul(form), &[x, table, other, ref base @ ..]) => {
                let held = &sharded.with_groups(form).shard(self.mesh, self.rank).0[0];
                self.routed_matmul(ExpertMatmul { form, held, routing }, [x, table, other], base.first().copied(), &ty)
            }
            _ => unreachable!("each step has its operands"),
        };
        self.builder.reshape(result, ty.shape)
    }

    fn routing_table(&mut self, routing: &Routing, ids: ValueId) -> ValueId {
        // Any index out of range becomes the count of groups, so that -1 is left to mean an empty slot.
        let ids = self.local_groups(ids, &IndexSet::full(routing.groups()));
        let ids = self.pad_vector(ids, routing.rows, -1);
        let destinations = self.owners(routing, ids);
        let SlotAssignment { slots, rows, ids, counts, has_overflow } =
            self.assign_slots(routing, ids, destinations, routing.capacity, Overflow::Strays);
        self.concat_vectors(&[counts, has_overflow, ids, rows, slots])
    }

    /// For each index, the rank of the group that has it, or else the count of those.
    fn owners(&mut self, routing: &Routing, ids: ValueId) -> ValueId {
        let mut owners = self.builder.constant(Scalar::Int(0), DType::I32);
        for (_, ranges) in &routing.owners {
            let coordinates = self.coordinates_with(ranges, ids);
            let outer = self.map_with_constant(Mul, owners, ranges.0.len() as u64);
            owners = self.builder.map(Add, &[outer, coordinates]);
        }
        let is_filled = self.is_not_negative(ids);
        let is_in_range = self.map_with_constant(Lt, ids, routing.groups());
        let has_owner = self.builder.map(And, &[is_filled, is_in_range]);
        let nobody = self.builder.constant(Scalar::Int(routing.peers() as i64), DType::I32);
        self.select(has_owner, owners, nobody)
    }

    /// The coordinate of an axis whose range has each index.
    fn coordinates_with(&mut self, ranges: &ShardRanges, ids: ValueId) -> ValueId {
        let ways = ranges.0.len() as u64;
        let block = ranges.0[0].runs().next().map_or(1, |run| run.end - run.start);
        let mut runs: Vec<(Range<u64>, u64)> = Vec::new();
        for (coordinate, set) in (0..).zip(ranges.0.iter()) {
            runs.extend(set.runs().map(|run| (run, coordinate)));
        }
        let is_dealt_in_blocks = runs.iter().all(|(run, coordinate)| {
            let number = run.start / block;
            (run.end - 1) / block == number && number % ways == *coordinate
        });
        if is_dealt_in_blocks {
            let blocks = self.map_with_constant(FloorDiv, ids, block);
            return self.map_with_constant(Mod, blocks, ways);
        }
        runs.sort_by_key(|(run, _)| std::cmp::Reverse(run.start));
        let mut coordinates = self.builder.constant(Scalar::Int(0), DType::I32);
        for (run, coordinate) in runs {
            let is_before_end = self.map_with_constant(Lt, ids, run.end);
            let coordinate = self.builder.constant(Scalar::Int(coordinate as i64), DType::I32);
            coordinates = self.select(is_before_end, coordinate, coordinates);
        }
        coordinates
    }

    /// Gives rows their slots, and tells each peer the indices of those that it will get. `ids` is -1 where there is no row.
    fn assign_slots(
        &mut self,
        routing: &Routing,
        ids: ValueId,
        destinations: ValueId,
        capacity: u64,
        overflow: Overflow,
    ) -> SlotAssignment {
        let peers = routing.peers();
        let row_count = self.builder.ty(ids).elements();
        let exists = self.is_not_negative(ids);
        let left_out = self.builder.constant(Scalar::Int(peers as i64 + 1), DType::I32);
        let keys = self.select(exists, destinations, left_out);
        let (receivers, excess) = self.receivers(keys, peers, capacity, overflow);
        let excess = self.section(excess, 0..peers);
        let has_excess = self.map_with_constant(Ne, excess, 0);
        let has_excess = self.reduce_away(Reduction::Max, has_excess, 0);

        let counted = self.count_rows(receivers, peers);
        let each_peer = self.iota(peers, DType::I32);
        let starts = self.map_with_constant(Mul, each_peer, capacity);
        let placed = self.place_rows(&counted, starts);
        let rows = self.rows_of_slots(&placed, each_peer, capacity);
        let slots = self.builder.reshape(placed.slots, [self.builder.ty(placed.slots).elements()]);
        let slots = self.section(slots, 0..row_count);

        // They count from 1, so that the zero which an empty slot looks up becomes -1 again.
        let from_one = self.map_with_constant(Add, ids, 1);
        let sent_ids = self.gather("z,s->s", from_one, rows, &[peers * capacity]);
        let sent_ids = self.map_with_constant(Sub, sent_ids, 1);
        let (ids, has_overflow) = self.trade_ids(routing, sent_ids, has_excess);
        let is_filled = self.is_not_negative(ids);
        let received = self.reduce_away(Reduction::Sum, is_filled, 1);
        let counts = self.concat_vectors(&[counted.totals, received, counted.totals]);
        SlotAssignment { slots, rows, ids: self.builder.reshape(ids, [peers * capacity]), counts, has_overflow }
    }

    /// The peer that each row is sent to, or `peers` for none; and for each key, the rows past its capacity. A key is a
    /// peer, `peers` for a row that has none, or one more where there is no row.
    fn receivers(&mut self, keys: ValueId, peers: u64, capacity: u64, overflow: Overflow) -> (ValueId, ValueId) {
        let counted = self.count_rows(keys, peers + 1);
        let each_key = self.iota(peers + 1, DType::I32);
        let is_peer = self.map_with_constant(Lt, each_key, peers);
        let is_peer = self.builder.cast(is_peer, DType::I32);
        let capacities = self.map_with_constant(Mul, is_peer, capacity);
        let kept = self.builder.map(Min, &[counted.totals, capacities]);
        let excess = self.builder.map(Sub, &[counted.totals, kept]);

        // The rows past the capacities are numbered from 0, key after key.
        let first_numbers = self.exclusive_prefix_sum(excess);
        let starts = self.builder.map(Sub, &[first_numbers, kept]);
        let numbers = self.place_rows(&counted, starts).slots;
        let shape = self.builder.ty(numbers).shape.clone();
        let first_number = self.gather("z,ci->ci", first_numbers, counted.keys, &shape);
        let is_past = self.builder.map(Le, &[first_number, numbers]);

        let nobody = self.builder.constant(Scalar::Int(peers as i64), DType::I32);
        let elsewhere = match overflow {
            Overflow::Waits => nobody,
            Overflow::Strays => {
                let free = self.builder.map(Sub, &[capacities, kept]);
                let ends_of_free = self.prefix_sum(free);
                self.count_reached(ends_of_free, numbers)
            }
        };
        let receivers = self.select(is_past, elsewhere, counted.keys);
        (self.builder.map(Min, &[receivers, nobody]), excess)
    }

    /// Sends each peer its part of `ids` and the scalar `flag`. Gives a row of indices from each, and the greatest flag.
    fn trade_ids(&mut self, routing: &Routing, ids: ValueId, flag: ValueId) -> (ValueId, ValueId) {
        let peers = routing.peers();
        let capacity = self.builder.ty(ids).elements() / peers;
        let ids = self.builder.reshape(ids, [peers, capacity]);
        let flags = self.builder.add(Op::Map(Elementwise::Broadcast), &[flag], TensorType::new(DType::I32, [peers, 1]));
        let both_type = TensorType::new(DType::I32, [peers, capacity + 1]);
        let both = self.builder.add(Op::Concat { axis: 1 }, &[ids, flags], both_type.clone());
        let whole = vec![PeerRange { peer: Peer::Ahead(0), offset: 0, elements: both_type.elements() }];
        let call = Some((LibraryOp::AllToAll, DType::I32));
        let exchange = LocalOp::unassigned_exchange(&routing.axes(), whole.clone(), whole, call);
        let both = self.builder.push(exchange, &[both], both_type);

        let flags = self.drop_leading(both, 1, capacity);
        let flag = self.reduce_away(Reduction::Max, flags, 0);
        let ids_type = TensorType::new(DType::I32, [peers, capacity]);
        (self.builder.add(Op::Slice(vec![Stride::WHOLE; 2]), &[both], ids_type), flag)
    }

    /// An all-to-all of the filled slots of a matrix. `counts` begins as [`SlotAssignment::counts`] does.
    fn send_rows(&mut self, routing: &Routing, matrix: ValueId, counts: ValueId, direction: Direction) -> ValueId {
        let ty = self.builder.ty(matrix).clone();
        // All ranks of the group have the same columns.
        if ty.elements() == 0 {
            return matrix;
        }
        let whole = vec![PeerRange { peer: Peer::Ahead(0), offset: 0, elements: ty.elements() }];
        let call = Some((LibraryOp::AllToAll, ty.dtype));
        let mut exchange = LocalOp::unassigned_exchange(&routing.axes(), whole.clone(), whole, call);
        if let LocalOp::Exchange { mode, .. } = &mut exchange {
            mode.ragged = Some(RaggedMode {
                first_count: if let Direction::Combine = direction { routing.peers() } else { 0 },
                row_elements: ty.shape[1],
                expected_rows: routing.expected_rows.min(ty.shape[0] / routing.peers()),
            });
        }
        self.builder.push(exchange, &[matrix, counts], ty)
    }

    fn routed_matmul(
        &mut self,
        matmul: ExpertMatmul<'_>,
        [x, table, other]: [ValueId; 3],
        base: Option<ValueId>,
        ty: &TensorType,
    ) -> ValueId {
        let routing = matmul.routing;
        let sections = routing.table_sections();
        let is_weights = matmul.form == GroupedMatmul::Weights;
        let x = self.as_matrix(x, routing.slots());
        let other = if is_weights { self.as_matrix(other, routing.slots()) } else { other };
        let columns = ty.shape[ty.rank() - 1];
        let has_rounds = routing.can_overflow() && columns > 0 && self.builder.ty(x).elements() > 0;
        let result_type = match is_weights {
            // A sum over many rounds is rounded once.
            true if has_rounds => TensorType::new(ty.dtype.widened(), ty.shape.clone()),
            true => ty.clone(),
            false => TensorType::new(ty.dtype, [routing.slots(), columns]),
        };
        let ids = self.section(table, sections.ids.clone());
        let mean_rows = (routing.rows * routing.peers()) as f64 / routing.groups() as f64;
        let operands: Vec<ValueId> = [x, ids, other].into_iter().chain(base).collect();
        let mut result = self.grouped_matmul(matmul.form, &operands, matmul.held, mean_rows, result_type);
        if has_rounds {
            let pending = self.section(table, sections.has_overflow.start..sections.ids.end);
            result = self.further_rounds(matmul, [result, pending, x, other]);
        }
        if self.dtype(result) == ty.dtype { result } else { self.builder.cast(result, ty.dtype) }
    }

    /// A loop that sends the strays on to their experts, some at a time. `pending` is a flag for whether there are any, and
    /// then the index in each slot.
    fn further_rounds(&mut self, matmul: ExpertMatmul<'_>, operands: [ValueId; 4]) -> ValueId {
        let routing = matmul.routing;
        let capacity = routing.capacity.div_ceil(FURTHER_ROUND_DIVISOR);
        let mut body = FragmentBuilder::new(self.mesh, self.rank, self.is_cpu);
        body.table = std::mem::take(&mut self.table);
        let in_body = std::array::from_fn(|number| {
            body.builder.add(Op::Read(StorageId::new(number)), &[], self.builder.ty(operands[number]).clone())
        });
        let carried = body.further_round(matmul, capacity, in_body);
        self.table = body.table;
        let nodes = body.builder.graph.nodes().map(|(_, node)| node.clone()).collect();
        let rounds = LocalLoop {
            collective: CollectiveId(0),
            first_slot: 0,
            most_rounds: routing.slots().div_ceil(capacity),
            body: Arc::new(LoopBody { nodes, carried }),
        };
        self.builder.push(LocalOp::Loop(rounds), &operands, self.builder.ty(operands[0]).clone())
    }

    /// Gives the new `result` and the new `pending`.
    fn further_round(
        &mut self,
        ExpertMatmul { form, held, routing }: ExpertMatmul<'_>,
        capacity: u64,
        [result, pending, x, other]: [ValueId; 4],
    ) -> [ValueId; 2] {
        let slots = routing.slots();
        let ids = self.section(pending, 1..1 + slots);
        let owners = self.owners(routing, ids);
        let own_rank = self.per_rank_scalar(self.group_rank(&routing.axes()) as i64, DType::I32);
        let is_home = self.builder.map(Eq, &[owners, own_rank]);
        let none = self.builder.constant(Scalar::Int(-1), DType::I32);
        let strays = self.select(is_home, none, ids);
        let round = self.assign_slots(routing, strays, owners, capacity, Overflow::Waits);

        let packed = self.rows_in_slots(x, &[slots], round.rows);
        let x = self.send_rows(routing, packed, round.counts, Direction::Dispatch);
        let arriving_rows = routing.peers() * capacity;
        let mean_rows = arriving_rows as f64 / held.len().max(1) as f64;
        let result_type = self.builder.ty(result).clone();
        let is_sent = self.is_not_negative(round.slots);
        let result = if form == GroupedMatmul::Weights {
            let packed = self.rows_in_slots(other, &[slots], round.rows);
            let y = self.send_rows(routing, packed, round.counts, Direction::Dispatch);
            self.grouped_matmul(form, &[x, round.ids, y, result], held, mean_rows, result_type)
        } else {
            let products_type = TensorType::new(result_type.dtype, [arriving_rows, result_type.shape[1]]);
            let products = self.grouped_matmul(form, &[x, round.ids, other], held, mean_rows, products_type);
            let returned = self.send_rows(routing, products, round.counts, Direction::Combine);
            let products = self.gather("zk,s->sk", returned, round.slots, &result_type.shape);
            let is_sent = self.builder.reshape(is_sent, [slots, 1]);
            self.select(is_sent, products, result)
        };
        let still_pending = self.select(is_sent, none, strays);
        [result, self.concat_vectors(&[round.has_overflow, still_pending])]
    }

    fn as_matrix(&mut self, value: ValueId, rows: u64) -> ValueId {
        self.builder.reshape(value, [rows, self.builder.ty(value).elements() / rows])
    }

    fn is_not_negative(&mut self, value: ValueId) -> ValueId {
        let zero = self.builder.constant(Scalar::Int(0), DType::I32);
        self.builder.map(Le, &[zero, value])
    }

    fn section(&mut self, vector: ValueId, range: Range<u64>) -> ValueId {
        let slice = Op::Slice(vec![Stride { start: range.start, step: 1 }]);
        self.builder.add(slice, &[vector], TensorType::new(DType::I32, [range.end - range.start]))
    }

    fn concat_vectors(&mut self, vectors: &[ValueId]) -> ValueId {
        let length: u64 = vectors.iter().map(|&vector| self.builder.ty(vector).elements()).sum();
        self.builder.add(Op::Concat { axis: 0 }, vectors, TensorType::new(DType::I32, [length]))
    }
}
