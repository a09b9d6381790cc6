//! The kernels of a grouped matmul whose rows are in tiles. Each is an ordinary batched matmul but for one thing: a
//! lookup picks the matrix of each tile, or the depth of each group is a range of the rows.

use super::Fuser;
use super::draft::ElementAccess;
use super::indexing::{constant_index, linearize, loop_variables};
use tg_ir::ids::{ExprId, ValueId};
use tg_ir::kernel::{Affine, ExprKind, Loop, LoopRole};
use tg_ir::op::{Elementwise, VisibleShare};
use tg_ir::types::{DType, Scalar};

const ROLES: [LoopRole; 4] = [LoopRole::Parallel, LoopRole::Row, LoopRole::Column, LoopRole::Reduced];

/// A kernel that has just its loops, and the variable of each.
struct BatchedMatmul {
    kernel: usize,
    batch: Affine,
    row: Affine,
    column: Affine,
    step: Affine,
}

impl Fuser<'_> {
    pub(super) fn start_tile_matmul(&mut self, value: ValueId, is_transposed: bool, used: VisibleShare) {
        let graph = self.graph;
        let node = &graph[value];
        let [tiles, groups, matrices, ref destinations @ ..] = node.operands[..] else {
            unreachable!("it has operands")
        };
        let [tile_count, tile_rows, depth] = graph[tiles].ty.shape[..] else { unreachable!("tiles are matrices") };
        let shape = &graph[matrices].ty.shape;
        let columns = node.ty.shape[1];
        let BatchedMatmul { kernel, batch, row, column, step } =
            self.start_batched_matmul(value, [tile_count, tile_rows, columns, depth]);
        if let &[destinations] = destinations {
            let slot = linearize(ROLES.len(), &[batch.clone(), row.clone()], &[tile_count, tile_rows]);
            let destination = self.element(kernel, destinations, vec![slot]);
            let draft = &mut self.kernels[kernel];
            let first = draft.constant(Scalar::Int(0), DType::I32);
            draft.store.address.mask = Some(draft.map(Elementwise::Le, &[first, destination], DType::Bool));
            draft.store.address.lookup = Some((destination, columns as i64));
            draft.store.address.at = column.clone();
        }

        let group = self.element(kernel, groups, vec![batch.clone()]);
        let draft = &mut self.kernels[kernel];
        let last_group = draft.constant(Scalar::Int(shape[0] as i64 - 1), DType::I32);
        let is_used = draft.map(Elementwise::Le, &[group, last_group], DType::Bool);
        let picked = draft.map(Elementwise::Min, &[group, last_group], DType::I32);

        let lhs = self.matmul_operand(kernel, tiles, vec![batch, row, step.clone()]);
        let within = if is_transposed { [column, step] } else { [step, column] };
        let dims = [&[constant_index(ROLES.len(), 0)], &within[..]].concat();
        let access = ElementAccess {
            lookup: Some((picked, (shape[1] * shape[2]) as i64)),
            dims: None,
            is_matmul_operand: true,
            ..ElementAccess::at(ROLES.len(), dims, shape)
        };
        let rhs = self.use_value(kernel, matrices, access);

        let dtype = node.ty.dtype;
        let draft = &mut self.kernels[kernel];
        draft.shard_visibility = Some(used);
        // Single rows suit the schedules of thin matmuls, which have no ragged form.
        draft.store.value = if tile_rows == 1 {
            let dot = draft.expr(ExprKind::Dot(lhs, rhs), dtype);
            let zero = draft.constant(Scalar::Int(0), dtype);
            draft.map(Elementwise::Select, &[is_used, dot, zero], dtype)
        } else {
            let start = draft.constant(Scalar::Int(0), DType::I32);
            let depth = draft.constant(Scalar::Int(depth as i64), DType::I32);
            let end = draft.map(Elementwise::Select, &[is_used, depth, start], DType::I32);
            draft.expr(ExprKind::RaggedDot { lhs, rhs, start, end }, dtype)
        };
    }

    pub(super) fn start_ragged_matmul(&mut self, value: ValueId, used: VisibleShare) {
        let graph = self.graph;
        let node = &graph[value];
        let [x, y, starts, ends, ref base @ ..] = node.operands[..] else { unreachable!("it has operands") };
        let [groups, rows, columns] = node.ty.shape[..] else { unreachable!("it gives matrices") };
        let BatchedMatmul { kernel, batch, row, column, step } =
            self.start_batched_matmul(value, [groups, rows, columns, graph[x].ty.shape[0]]);
        let lhs = self.matmul_operand(kernel, x, vec![step.clone(), row.clone()]);
        let rhs = self.matmul_operand(kernel, y, vec![step, column.clone()]);
        let [start, end] = [starts, ends].map(|bounds| self.element(kernel, bounds, vec![batch.clone()]));
        let base = base.first().map(|&base| self.element(kernel, base, vec![batch, row, column]));
        let draft = &mut self.kernels[kernel];
        draft.shard_visibility = Some(used);
        let dot = draft.expr(ExprKind::RaggedDot { lhs, rhs, start, end }, node.ty.dtype);
        draft.store.value = base.map_or(dot, |base| draft.map(Elementwise::Add, &[base, dot], node.ty.dtype));
    }

    /// It stores its results in order.
    fn start_batched_matmul(&mut self, value: ValueId, extents: [u64; 4]) -> BatchedMatmul {
        let loops: Vec<Loop> = extents.into_iter().zip(ROLES).map(|(extent, role)| Loop { extent, role }).collect();
        let variables = loop_variables(&loops);
        let kernel = self.new_kernel(value, loops, linearize(ROLES.len(), &variables[..3], &extents[..3]));
        let [batch, row, column, step] = variables.try_into().expect("there is a loop of each role");
        BatchedMatmul { kernel, batch, row, column, step }
    }

    /// An element of a value that is kept in memory.
    fn element(&mut self, kernel: usize, value: ValueId, dims: Vec<Affine>) -> ExprId {
        self.require_stored(value);
        self.use_value(kernel, value, ElementAccess::at(ROLES.len(), dims, &self.graph[value].ty.shape))
    }

    fn matmul_operand(&mut self, kernel: usize, value: ValueId, dims: Vec<Affine>) -> ExprId {
        self.require_stored(value);
        let access = ElementAccess::at(ROLES.len(), dims, &self.graph[value].ty.shape);
        self.use_value(kernel, value, ElementAccess { is_matmul_operand: true, ..access })
    }
}
