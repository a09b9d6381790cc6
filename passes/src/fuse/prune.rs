//! Dead code elimination within one launch.

use super::tasks::{BufferAddress, TaskKind};
use crate::Interner;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Address, Expr, ExprKind, Nest};

impl TaskKind {
    /// The launch of a nest, without the expressions and buffers that its stores do not need.
    pub(crate) fn pruned_launch(nest: &Nest, arguments: &[BufferAddress]) -> Self {
        let live_exprs = nest.needed(&nest.stored_exprs(), |_| false);
        let mut live_buffers = LiveBuffers::default();

        // The stores go first, since a launch has the arguments that it writes first.
        let mut stores = nest.stores.clone();
        for store in &mut stores {
            live_buffers.renumber(&mut store.address);
            for expr in store.address.operands_mut().chain([&mut store.value]) {
                *expr = rank_among(&live_exprs, *expr);
            }
        }
        let mut exprs: Vec<Expr> = live_exprs.iter().map(|expr| nest.exprs[expr.index()].clone()).collect();
        for expr in &mut exprs {
            for operand in expr.kind.operands_mut() {
                *operand = rank_among(&live_exprs, *operand);
            }
            if let ExprKind::Load(address) = &mut expr.kind {
                live_buffers.renumber(address);
            }
        }

        let buffers = live_buffers.old_numbers.iter().map(|&buffer| nest.buffers[buffer]).collect();
        Self::Launch {
            nest: Nest {
                buffers,
                loops: nest.loops.clone(),
                exprs,
                stores,
                copies: nest.copies,
                shard_visibility: nest.shard_visibility,
            },
            arguments: live_buffers.old_numbers.iter().map(|&buffer| arguments[buffer]).collect(),
        }
    }
}

/// The number that `expr` has once only the sorted `live_exprs` are left.
fn rank_among(live_exprs: &[ExprId], expr: ExprId) -> ExprId {
    ExprId::new(live_exprs.partition_point(|&other| other < expr))
}

/// Numbers buffers in the order of their first use.
#[derive(Default)]
struct LiveBuffers {
    numbering: Interner<usize>,
    old_numbers: Vec<usize>,
}

impl LiveBuffers {
    fn renumber(&mut self, address: &mut Address) {
        let (number, is_new) = self.numbering.insert_full(address.buffer);
        if is_new {
            self.old_numbers.push(address.buffer);
        }
        address.buffer = number;
    }
}
