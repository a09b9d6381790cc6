//! A grouped matmul on one rank, after MegaBlocks (Gale et al., 2023): its rows are sorted by group into **tiles**, each of
//! one group and padded with zeros, and there are enough tiles for any routing.
//!
//! A **slot** is a row of a tile. The sort is a counting sort over chunks of the rows, with lookups and no scatter, so
//! every step is parallel but for two short prefix sums.

use crate::communicate::fragment::FragmentBuilder;
use crate::communicate::{LocalKernel, LocalOp};
use crate::cost::GroupTiling;
use Elementwise::{Add, And, Eq, FloorDiv, Le, Lt, Mul, Sub};
use tg_ir::ids::ValueId;
use tg_ir::layout::IndexSet;
use tg_ir::op::{Elementwise, GroupedMatmul, Op, Reduction, VisibleShare};
use tg_ir::types::{DType, Scalar, TensorType};

/// The rows of a chunk are about the square root of all, within these bounds.
const CHUNK_ROWS: [u64; 2] = [16, 256];

/// Where the rows go. All are i32.
struct Routing {
    /// For each slot its row, or -1.
    rows: ValueId,
    /// For each tile. It is at least the count of groups if the tile has no matrix.
    groups: ValueId,
    /// For each group, the slots of its tiles.
    starts: ValueId,
    ends: ValueId,
}

impl FragmentBuilder<'_> {
    /// `held` has the groups that are this rank's.
    pub(super) fn grouped_matmul(
        &mut self,
        form: GroupedMatmul,
        operands: &[ValueId],
        held: &IndexSet,
        ty: TensorType,
    ) -> ValueId {
        let [x, ids, other] = operands[..] else { unreachable!("the op is well typed") };
        if operands.iter().any(|&operand| self.builder.ty(operand).elements() == 0) {
            return self.builder.splat(Scalar::Int(0), ty);
        }
        let row_shape = self.builder.ty(ids).shape.clone();
        let row_count = self.builder.ty(ids).elements();
        let tiling = GroupTiling::new(form, self.is_cpu, row_count, held.len(), held.size());
        let used_share = tiling.expected_tiles() / tiling.most_tiles() as f64;
        let ids = self.local_groups(ids, held);
        let depth = self.builder.ty(x).shape[row_shape.len()];
        let columns = ty.shape[ty.rank() - 1];
        let tiles = tiling.most_tiles();
        let tile_matmul = LocalOp::Kernel(LocalKernel::TileMatmul {
            is_transposed: form == GroupedMatmul::TransposedRows,
            used: VisibleShare::new(used_share),
        });
        let products_type = TensorType::new(ty.dtype, [row_count, columns]);

        if tiling.tile_rows == 1 {
            let whole = TensorType::new(self.dtype(x), [&row_shape[..], &[depth]].concat());
            let x = self.builder.add(Op::Map(Elementwise::Broadcast), &[x], whole);
            let x = self.builder.reshape(x, [tiles, 1, depth]);
            let products = self.builder.push(tile_matmul, &[x, ids, other], products_type);
            return self.builder.reshape(products, ty.shape);
        }

        // The rows that are in no group have tiles too, through which they get their zeros.
        let sorted_groups = held.len() + u64::from(form != GroupedMatmul::Weights);
        let routing = self.route(ids, sorted_groups, &tiling);
        let x = self.rows_in_slots(x, &row_shape, routing.rows);
        if form == GroupedMatmul::Weights {
            let y = self.rows_in_slots(other, &row_shape, routing.rows);
            let used = VisibleShare::new(used_share / held.len() as f64);
            let operands = [x, y, routing.starts, routing.ends];
            return self.builder.push(LocalOp::Kernel(LocalKernel::RaggedMatmul { used }), &operands, ty);
        }
        let x = self.builder.reshape(x, [tiles, tiling.tile_rows, depth]);
        let products = self.builder.push(tile_matmul, &[x, routing.groups, other, routing.rows], products_type);
        self.builder.reshape(products, ty.shape)
    }

    /// The indices as an i32 vector that counts this rank's groups, with their count for a row that is in none of them.
    fn local_groups(&mut self, ids: ValueId, held: &IndexSet) -> ValueId {
        let ids = self.builder.reshape(ids, [self.builder.ty(ids).elements()]);
        let ids = self.local_indices(ids, held);
        let [zero, count] =
            [0, held.len()].map(|number| self.builder.constant(Scalar::Int(number as i64), self.dtype(ids)));
        let is_from_start = self.builder.map(Le, &[zero, ids]);
        let is_before_end = self.builder.map(Lt, &[ids, count]);
        let is_held = self.builder.map(And, &[is_from_start, is_before_end]);
        let ids = self.select(is_held, ids, count);
        self.builder.cast(ids, DType::I32)
    }

    /// A matrix with the row of `value` for each slot. `value` may be broadcast along the rows.
    fn rows_in_slots(&mut self, value: ValueId, row_shape: &[u64], mut rows: ValueId) -> ValueId {
        let mut own_shape = self.builder.ty(value).shape.clone();
        let length = own_shape.pop().expect("it has rows");
        let own_count = own_shape.iter().product();
        let slots = self.builder.ty(rows).elements();
        if own_shape != row_shape {
            // They count from 1, so that the zero which an empty slot looks up becomes -1 again.
            let numbers = self.iota(own_count, DType::I32);
            let numbers = self.map_with_constant(Add, numbers, 1);
            let numbers = self.builder.reshape(numbers, own_shape);
            let numbers =
                self.builder.add(Op::Map(Elementwise::Broadcast), &[numbers], TensorType::new(DType::I32, row_shape));
            let numbers = self.builder.reshape(numbers, [row_shape.iter().product()]);
            let numbers = self.gather("z,s->s", numbers, rows, &[slots]);
            rows = self.map_with_constant(Sub, numbers, 1);
        }
        let matrix = self.builder.reshape(value, [own_count, length]);
        self.gather("zk,s->sk", matrix, rows, &[slots, length])
    }

    fn route(&mut self, ids: ValueId, group_count: u64, tiling: &GroupTiling) -> Routing {
        let row_count = self.builder.ty(ids).elements();
        let chunk = row_count.isqrt().next_power_of_two().clamp(CHUNK_ROWS[0], CHUNK_ROWS[1]);
        let chunks = row_count.div_ceil(chunk);
        let pad = Op::Pad { before: vec![0], value: Scalar::Int(group_count as i64) };
        let ids = self.builder.add(pad, &[ids], TensorType::new(DType::I32, [chunks * chunk]));
        let ids = self.builder.reshape(ids, [chunks, chunk]);
        let along_last = self.builder.reshape(ids, [chunks, 1, chunk]);

        // The rows of each group in each chunk, and from those the first slot of each.
        let groups = self.iota(group_count, DType::I32);
        let groups = self.builder.reshape(groups, [group_count, 1]);
        let is_in_group = self.builder.map(Eq, &[along_last, groups]);
        let counts = self.reduce_away(Reduction::Sum, is_in_group, 2);
        let totals = self.reduce_away(Reduction::Sum, counts, 0);
        let rounded_up = self.map_with_constant(Add, totals, tiling.tile_rows - 1);
        let tiles_of_group = self.map_with_constant(FloorDiv, rounded_up, tiling.tile_rows);
        let slots_of_group = self.map_with_constant(Mul, tiles_of_group, tiling.tile_rows);
        let ends = self.prefix_sum(slots_of_group);
        let starts = self.builder.map(Sub, &[ends, slots_of_group]);
        let so_far = self.prefix_sum(counts);
        let in_earlier_chunks = self.builder.map(Sub, &[so_far, counts]);
        let first_slots = self.builder.map(Add, &[in_earlier_chunks, starts]);

        // A row comes after the earlier ones of its chunk and group.
        let positions = self.iota(chunk, DType::I32);
        let own_position = self.builder.reshape(positions, [chunk, 1]);
        let own_group = self.builder.reshape(ids, [chunks, chunk, 1]);
        let is_earlier = self.builder.map(Lt, &[positions, own_position]);
        let is_alike = self.builder.map(Eq, &[along_last, own_group]);
        let is_ahead = self.builder.map(And, &[is_earlier, is_alike]);
        let ranks = self.reduce_away(Reduction::Sum, is_ahead, 2);
        let first_slot = self.gather("cz,ci->ci", first_slots, ids, &[chunks, chunk]);
        let slots = self.builder.map(Add, &[first_slot, ranks]);
        let has_group = self.map_with_constant(Lt, ids, group_count);
        let none = self.builder.constant(Scalar::Int(-1), DType::I32);
        let slots = self.select(has_group, slots, none);

        let tiles = tiling.most_tiles();
        let tile_starts = self.iota(tiles, DType::I32);
        let tile_starts = self.map_with_constant(Mul, tile_starts, tiling.tile_rows);
        let tile_starts = self.builder.reshape(tile_starts, [tiles, 1]);
        let has_ended = self.builder.map(Le, &[ends, tile_starts]);
        let groups = self.reduce_away(Reduction::Sum, has_ended, 1);

        let rows = self.rows_of_slots(slots, first_slots, groups, tiling.tile_rows);
        Routing { rows, groups, starts, ends }
    }

    /// The inverse of `slots`, which has the slot of each row or -1. Each slot finds the chunk that its row is in, and then the row.
    fn rows_of_slots(&mut self, slots: ValueId, first_slots: ValueId, groups: ValueId, tile_rows: u64) -> ValueId {
        let [chunks, chunk] = self.builder.ty(slots).shape[..] else { unreachable!("the rows are in chunks") };
        let tiles = self.builder.ty(groups).elements();
        let slot_count = tiles * tile_rows;
        let own = self.iota(slot_count, DType::I32);

        let of_tile = self.gather("cz,t->tc", first_slots, groups, &[tiles, chunks]);
        let of_tile = self.builder.reshape(of_tile, [tiles, 1, chunks]);
        let in_tiles = self.builder.reshape(own, [tiles, tile_rows, 1]);
        let has_begun = self.builder.map(Le, &[of_tile, in_tiles]);
        let begun = self.reduce_away(Reduction::Sum, has_begun, 2);
        let own_chunk = self.map_with_constant(Sub, begun, 1);
        let own_chunk = self.builder.reshape(own_chunk, [slot_count]);

        let candidates = self.gather("zi,s->si", slots, own_chunk, &[slot_count, chunk]);
        let own = self.builder.reshape(own, [slot_count, 1]);
        let is_found = self.builder.map(Eq, &[candidates, own]);
        let positions = self.iota(chunk, DType::I32);
        let none = self.builder.constant(Scalar::Int(-1), DType::I32);
        let found = self.select(is_found, positions, none);
        let position = self.reduce_away(Reduction::Max, found, 1);
        let chunk_start = self.map_with_constant(Mul, own_chunk, chunk);
        let row = self.builder.map(Add, &[chunk_start, position]);
        let is_empty = self.map_with_constant(Lt, position, 0);
        self.select(is_empty, none, row)
    }

    fn prefix_sum(&mut self, value: ValueId) -> ValueId {
        self.builder.add(Op::Scan { axis: 0 }, &[value], self.builder.ty(value).clone())
    }
}
