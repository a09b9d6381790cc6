//! A grouped matmul on one rank, after MegaBlocks (Gale et al., 2023): its rows are sorted by group into **tiles**, each of
//! one group and padded with zeros, and there are enough tiles for any routing.
//!
//! A **slot** is a row of a tile here.

use crate::communicate::fragment::FragmentBuilder;
use crate::communicate::{LocalKernel, LocalOp};
use crate::cost::GroupTiling;
use Elementwise::{Add, And, FloorDiv, Le, Lt, Mul, Sub};
use tg_ir::ids::ValueId;
use tg_ir::layout::IndexSet;
use tg_ir::op::{Elementwise, GroupedMatmul, Op, VisibleShare};
use tg_ir::types::{DType, Scalar, TensorType};

/// Where the rows go. All are i32.
struct TiledRows {
    /// For each slot its row, or -1.
    rows: ValueId,
    /// For each tile. It is at least the count of groups if the tile has no matrix.
    groups: ValueId,
    /// For each group, the slots of its tiles.
    starts: ValueId,
    ends: ValueId,
}

impl FragmentBuilder<'_> {
    /// `held` has the groups that are this rank's, each of which is expected to get `mean_rows`. The
    /// gradient of the weights is added to a fourth operand, if there is one.
    pub(super) fn grouped_matmul(
        &mut self,
        form: GroupedMatmul,
        operands: &[ValueId],
        held: &IndexSet,
        mean_rows: f64,
        ty: TensorType,
    ) -> ValueId {
        let [x, ids, other, ref base @ ..] = operands[..] else { unreachable!("the op is well typed") };
        if ty.elements() == 0 || operands.iter().any(|&operand| self.builder.ty(operand).elements() == 0) {
            return base.first().copied().unwrap_or_else(|| self.builder.splat(Scalar::Int(0), ty));
        }
        let row_shape = self.builder.ty(ids).shape.clone();
        let row_count = self.builder.ty(ids).elements();
        let tiling = GroupTiling::new(form, self.is_cpu, row_count, held.len(), mean_rows);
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
        let tiled = self.sort_into_tiles(ids, sorted_groups, &tiling);
        let x = self.rows_in_slots(x, &row_shape, tiled.rows);
        if form == GroupedMatmul::Weights {
            let y = self.rows_in_slots(other, &row_shape, tiled.rows);
            let used = VisibleShare::new(used_share / held.len() as f64);
            let operands = [&[x, y, tiled.starts, tiled.ends], base].concat();
            return self.builder.push(LocalOp::Kernel(LocalKernel::RaggedMatmul { used }), &operands, ty);
        }
        let x = self.builder.reshape(x, [tiles, tiling.tile_rows, depth]);
        let products = self.builder.push(tile_matmul, &[x, tiled.groups, other, tiled.rows], products_type);
        self.builder.reshape(products, ty.shape)
    }

    /// The indices as an i32 vector that counts this rank's groups, with their count for a row that is in none of them.
    pub(super) fn local_groups(&mut self, ids: ValueId, held: &IndexSet) -> ValueId {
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
    pub(super) fn rows_in_slots(&mut self, value: ValueId, row_shape: &[u64], mut rows: ValueId) -> ValueId {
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

    fn sort_into_tiles(&mut self, ids: ValueId, group_count: u64, tiling: &GroupTiling) -> TiledRows {
        let counted = self.count_rows(ids, group_count);
        let rounded_up = self.map_with_constant(Add, counted.totals, tiling.tile_rows - 1);
        let tiles_of_group = self.map_with_constant(FloorDiv, rounded_up, tiling.tile_rows);
        let slots_of_group = self.map_with_constant(Mul, tiles_of_group, tiling.tile_rows);
        let ends = self.prefix_sum(slots_of_group);
        let starts = self.builder.map(Sub, &[ends, slots_of_group]);
        let placed = self.place_rows(&counted, starts);

        let tile_starts = self.iota(tiling.most_tiles(), DType::I32);
        let tile_starts = self.map_with_constant(Mul, tile_starts, tiling.tile_rows);
        let groups = self.count_reached(ends, tile_starts);
        TiledRows { rows: self.rows_of_slots(&placed, groups, tiling.tile_rows), groups, starts, ends }
    }
}
