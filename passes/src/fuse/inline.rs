//! Writes the expressions that compute a value inside a kernel that reads it, once `legality` has found a plan.
//!
//! The value's operands become pending uses in turn, which are resolved when the pass comes to them.

use super::Fuser;
use super::draft::{DraftArgument, ElementAccess, KernelDraft};
use super::indexing::{constant_index, index_bounds};
use super::legality::InliningPlan;
use crate::communicate::{LocalOp, StridedCopy};
use tg_ir::check::Interval;
use tg_ir::graph::Node;
use tg_ir::ids::{ExprId, ValueId};
use tg_ir::kernel::{Affine, ExprKind};
use tg_ir::op::{Elementwise, Op, Reduction};
use tg_ir::types::{DType, Scalar, strides};

/// The operands of a gather or a scatter. A scatter's table is its base, and a gather has no updates.
pub const TABLE_OPERAND: usize = 0;
pub const INDICES_OPERAND: usize = 1;
pub const UPDATES_OPERAND: usize = 2;

/// What the indices of a gather or scatter add to an address.
pub struct CheckedLookup {
    /// As in [`tg_ir::kernel::Address`].
    pub lookup: (ExprId, i64),
    pub in_bounds: Option<ExprId>,
}

impl Fuser<'_> {
    /// The expression in `kernel` of the element of `node` at `access`.
    pub(super) fn inline(
        &mut self,
        kernel: usize,
        access: &ElementAccess,
        node: &Node<LocalOp>,
        plan: InliningPlan,
    ) -> ExprId {
        let InliningPlan { loops, mut operands, row_operand } = plan;
        if row_operand.is_some() && node.operands.iter().any(|&operand| self.is_weight(operand)) {
            self.kernels[kernel].multiplies_weights = true;
        }
        let dtype = node.ty.dtype;
        let draft = &mut self.kernels[kernel];
        draft.extend_loops(loops);
        match &node.op {
            LocalOp::Table(slot) => {
                draft.load(DraftArgument::Table(*slot), constant_index(draft.loops.len(), 0), dtype)
            }
            LocalOp::Rearrange(moves) => self.load_move_source(kernel, node, &moves[0], operands.remove(0).flat),
            LocalOp::Exchange { .. } | LocalOp::Loop(_) | LocalOp::Kernel(_) => unreachable!("it is never inlined"),
            LocalOp::Compute(Op::Constant(value)) => draft.constant(*value, dtype),
            LocalOp::Compute(Op::Iota) => draft.expr(ExprKind::Index(access.flat.clone()), dtype),
            LocalOp::Compute(Op::Pad { value, .. }) => self.select_operand(kernel, node, operands, Some(*value)),
            LocalOp::Compute(Op::Concat { .. }) => self.select_operand(kernel, node, operands, None),
            LocalOp::Compute(op @ Op::Gather(_)) => self.inline_gather(kernel, node, op, operands, access.mask),
            LocalOp::Compute(op) => {
                let mut operand_exprs = Vec::with_capacity(operands.len());
                for (&operand, operand_access) in node.operands.iter().zip(operands) {
                    operand_exprs.push(self.use_value(kernel, operand, operand_access));
                }
                apply_op(&mut self.kernels[kernel], op, &operand_exprs, row_operand, dtype)
            }
        }
    }

    /// Whether a value is a param or state, as it is or through views and casts.
    fn is_weight(&self, value: ValueId) -> bool {
        let node = &self.graph[value];
        match &node.op {
            LocalOp::Compute(Op::Read(_)) => true,
            LocalOp::Compute(op) if op.is_view() || *op == Op::Map(Elementwise::Cast) => {
                self.is_weight(node.operands[0])
            }
            _ => false,
        }
    }

    /// Loads the source of one of the moves of `node`, at the flat index `at`.
    pub(super) fn load_move_source(
        &mut self,
        kernel: usize,
        node: &Node<LocalOp>,
        copy: &StridedCopy,
        at: Affine,
    ) -> ExprId {
        let source = node.operands[copy.operand];
        self.require_stored(source);
        let argument = match copy.shift {
            Some(shift) => DraftArgument::Shifted { value: source, shift, elements: copy.source_span() },
            None => DraftArgument::Value(source),
        };
        self.kernels[kernel].load(argument, at, node.ty.dtype)
    }

    fn inline_gather(
        &mut self,
        kernel: usize,
        node: &Node<LocalOp>,
        op: &Op,
        mut operands: Vec<ElementAccess>,
        outer_mask: Option<ExprId>,
    ) -> ExprId {
        let CheckedLookup { lookup, in_bounds } = self.look_up(kernel, node, op, operands.remove(INDICES_OPERAND));
        let mask = self.kernels[kernel].and_masks(outer_mask, in_bounds);
        let table_access = ElementAccess { lookup: Some(lookup), mask, dims: None, ..operands.remove(TABLE_OPERAND) };
        let element = self.use_value(kernel, node.operands[TABLE_OPERAND], table_access);

        // A wild index gives zero. A masked load does that by itself, but the table may be inlined and not loaded.
        let draft = &mut self.kernels[kernel];
        let zero = draft.constant(Scalar::Int(0), node.ty.dtype);
        match in_bounds {
            Some(in_bounds) => draft.map(Elementwise::Select, &[in_bounds, element, zero], node.ty.dtype),
            None => element,
        }
    }

    /// The lookup of a gather or scatter, whose indices are read at `indices`.
    pub(super) fn look_up(
        &mut self,
        kernel: usize,
        node: &Node<LocalOp>,
        op: &Op,
        indices: ElementAccess,
    ) -> CheckedLookup {
        let table_shape = &self.graph[node.operands[TABLE_OPERAND]].ty.shape;
        let dim = op.lookup_dim().expect("the op is a gather or a scatter");
        let index = self.use_value(kernel, node.operands[INDICES_OPERAND], indices);
        let unbounded = Interval::new(i64::MIN, i64::MAX);
        CheckedLookup {
            lookup: (index, strides(table_shape)[dim] as i64),
            in_bounds: self.kernels[kernel].bounds_mask(index, unbounded, table_shape[dim]),
        }
    }

    /// The element of whichever operand of a pad or concatenation the index falls in, or else `fill`.
    fn select_operand(
        &mut self,
        kernel: usize,
        node: &Node<LocalOp>,
        accesses: Vec<ElementAccess>,
        fill: Option<Scalar>,
    ) -> ExprId {
        let dtype = node.ty.dtype;
        let mut selected = fill.map(|fill| self.kernels[kernel].constant(fill, dtype));
        for (&operand, access) in node.operands.iter().zip(accesses).rev() {
            let draft = &mut self.kernels[kernel];
            let OperandBounds { in_bounds, is_reachable } = test_bounds(draft, &access, &self.graph[operand].ty.shape);
            if !is_reachable {
                continue;
            }
            let mask = draft.and_masks(access.mask, in_bounds);
            let element = self.use_value(kernel, operand, ElementAccess { mask, ..access });
            selected = Some(match (in_bounds, selected) {
                (Some(in_bounds), Some(otherwise)) => {
                    self.kernels[kernel].map(Elementwise::Select, &[in_bounds, element, otherwise], dtype)
                }
                _ => element,
            });
        }
        selected.unwrap_or_else(|| self.kernels[kernel].constant(Scalar::Int(0), dtype))
    }
}

struct OperandBounds {
    /// The mask of the iterations that fall within the operand, unless all do.
    in_bounds: Option<ExprId>,
    /// False if none does, as when a slice takes only another operand of a concatenation.
    is_reachable: bool,
}

fn test_bounds(draft: &mut KernelDraft, access: &ElementAccess, shape: &[u64]) -> OperandBounds {
    let mut in_bounds = None;
    let mut is_reachable = true;
    for (index, &size) in access.dims.iter().flatten().zip(shape) {
        let bounds = index_bounds(&draft.loops, index);
        let fits_i32 = bounds.least > i32::MIN.into() && bounds.greatest.max(size as i64) < i32::MAX.into();
        let index_expr = draft.expr(ExprKind::Index(index.clone()), if fits_i32 { DType::I32 } else { DType::I64 });
        let dim_in_bounds = draft.bounds_mask(index_expr, bounds, size);
        in_bounds = draft.and_masks(in_bounds, dim_in_bounds);
        is_reachable &= bounds.greatest >= 0 && bounds.least < size as i64;
    }
    OperandBounds { in_bounds, is_reachable }
}

/// The expression of an elementwise op, reduction, contraction or view, given those of its operands.
fn apply_op(draft: &mut KernelDraft, op: &Op, operands: &[ExprId], row_operand: Option<usize>, dtype: DType) -> ExprId {
    match (op, row_operand) {
        (Op::Contract(_), Some(rows)) => draft.expr(ExprKind::Dot(operands[rows], operands[1 - rows]), dtype),
        (Op::Contract(_), None) => {
            let product = draft.map(Elementwise::Mul, operands, draft.dtype(operands[0]));
            reduce(draft, Reduction::Sum, product, dtype)
        }
        (Op::Reduce { reduction, .. }, _) => reduce(draft, *reduction, operands[0], dtype),
        (Op::Map(function), _) if !op.is_view() => draft.map(*function, operands, dtype),
        // All that a view does is in its operand's access.
        _ => operands[0],
    }
}

/// A reduction to `dtype`, which may be wider than its terms.
fn reduce(draft: &mut KernelDraft, reduction: Reduction, mut term: ExprId, dtype: DType) -> ExprId {
    if draft.dtype(term) != dtype {
        term = draft.map(Elementwise::Cast, &[term], dtype);
    }
    draft.expr(ExprKind::Reduce(reduction, term), dtype)
}
