//! A kernel while it is being put together, from its store backwards.
//!
//! An operand starts as a pending expression, which later becomes a load or an alias of the inlined computation. So,
//! unlike a nest's, a draft's expressions are in no particular order. Every index has one stride for each loop.

use super::indexing::{FusionObstacle, LoopSplit, delinearize, linearize};
use crate::communicate::RankOffset;
use tg_ir::check::Interval;
use tg_ir::ids::{ExprId, SlotId, ValueId};
use tg_ir::kernel::{Address, Affine, ExprKind, Loop, LoopRole, Store};
use tg_ir::op::Elementwise;
use tg_ir::op::VisibleShare;
use tg_ir::types::{DType, Scalar};

/// What a kernel's argument points at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DraftArgument {
    Value(ValueId),
    /// Some elements of a value, from an offset that the device's table gives.
    Shifted {
        value: ValueId,
        shift: RankOffset,
        elements: u64,
    },
    Table(SlotId),
}

/// Which element of a value a kernel reads, as a function of its loops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ElementAccess {
    /// The row-major index.
    pub flat: Affine,
    /// The index in each dimension, unless a reshape has lost it.
    pub dims: Option<Vec<Affine>>,
    /// As in [`Address`].
    pub lookup: Option<(ExprId, i64)>,
    pub mask: Option<ExprId>,
    /// Whether it feeds a matmul or attention, so that whatever is inlined here joins the prologue.
    pub is_matmul_operand: bool,
}

impl ElementAccess {
    /// The element at `dims` of a tensor of `shape`.
    pub fn at(loop_count: usize, dims: Vec<Affine>, shape: &[u64]) -> Self {
        let flat = linearize(loop_count, &dims, shape);
        Self { flat, dims: Some(dims), lookup: None, mask: None, is_matmul_operand: false }
    }

    /// The same element, in a tensor of any shape.
    pub fn reshaped(&self) -> Self {
        Self { flat: self.flat.clone(), dims: None, ..*self }
    }

    /// Whether both read the same element for the same purpose, even if only one knows its dimensions.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        self.flat == other.flat
            && self.lookup == other.lookup
            && self.mask == other.mask
            && self.is_matmul_operand == other.is_matmul_operand
    }

    /// The index in each dimension of `shape`.
    pub fn dims_in(&self, loops: &[Loop], shape: &[u64]) -> Result<Vec<Affine>, FusionObstacle> {
        if self.lookup.is_some() {
            return Err(FusionObstacle::Illegal("it is read through a lookup"));
        }
        if let Some(dims) = &self.dims {
            return Ok(dims.clone());
        }
        // Where its mask is false a flat index may be out of bounds, and then says nothing of the dimensions.
        if self.mask.is_some() {
            return Err(FusionObstacle::Illegal("it is read under a mask, through a reshape"));
        }
        delinearize(loops, &self.flat, shape)
    }
}

#[derive(Clone, Debug)]
pub struct DraftExpr {
    pub state: ExprState,
    pub dtype: DType,
}

#[derive(Clone, Debug)]
pub enum ExprState {
    /// Not yet decided: it will be loaded or computed.
    Pending(ElementAccess),
    /// An address's buffer is a number in [`KernelDraft::arguments`].
    Resolved(ExprKind),
    Alias(ExprId),
}

/// A later result of the same op that a kernel writes besides its first.
#[derive(Clone, Debug)]
pub struct FurtherResult {
    pub value: ValueId,
    pub store: Store,
}

#[derive(Clone, Debug)]
pub struct KernelDraft {
    pub loops: Vec<Loop>,
    pub exprs: Vec<DraftExpr>,
    pub arguments: Vec<DraftArgument>,
    /// The value that `store` writes.
    pub result: ValueId,
    /// The value at whose position in the graph it runs. That is the result, unless it makes only a part of that.
    pub position: ValueId,
    pub store: Store,
    pub further_results: Vec<FurtherResult>,
    /// Whether it is a matmul by a param or state.
    pub multiplies_weights: bool,
    /// Whether it stores its result in another order than row-major.
    pub is_reordered: bool,
    pub shard_visibility: Option<VisibleShare>,
}

fn plain_store(buffer: usize, at: Affine, value: ExprId) -> Store {
    Store { address: Address { buffer, at, lookup: None, mask: None }, value, add: false }
}

impl KernelDraft {
    /// A kernel that stores into `result` at the flat index `at`. Its store is yet to be given an expression.
    pub fn new(loops: Vec<Loop>, result: ValueId, at: Affine) -> Self {
        Self {
            loops,
            exprs: Vec::new(),
            arguments: vec![DraftArgument::Value(result)],
            result,
            position: result,
            store: plain_store(0, at, ExprId(0)),
            further_results: Vec::new(),
            multiplies_weights: false,
            is_reordered: false,
            shard_visibility: None,
        }
    }

    /// Has the kernel also store `expr` into `value`, at the flat index `at`.
    pub fn add_further_result(&mut self, value: ValueId, at: Affine, expr: ExprId) {
        let buffer = self.argument_number(DraftArgument::Value(value));
        self.further_results.push(FurtherResult { value, store: plain_store(buffer, at, expr) });
    }

    pub fn has_loop(&self, role: LoopRole) -> bool {
        self.loops.iter().any(|kernel_loop| kernel_loop.role == role)
    }

    pub fn has_scan(&self) -> bool {
        self.exprs.iter().any(|expr| matches!(expr.state, ExprState::Resolved(ExprKind::Scan(_))))
    }

    /// Whether the kernel reads each element many times. A matmul does so with both operands, but attention reads the
    /// operand that gives the rows of its scores only once.
    pub fn rereads(&self, access: &ElementAccess) -> bool {
        access.is_matmul_operand
            && (!self.varies_along(&access.flat, LoopRole::Inner) || self.varies_along(&access.flat, LoopRole::Reduced))
    }

    fn varies_along(&self, index: &Affine, role: LoopRole) -> bool {
        self.loops.iter().zip(&index.strides).any(|(kernel_loop, &stride)| kernel_loop.role == role && stride != 0)
    }

    pub fn dtype(&self, expr: ExprId) -> DType {
        self.exprs[expr.index()].dtype
    }

    pub fn pending_access(&self, expr: ExprId) -> &ElementAccess {
        match &self.exprs[expr.index()].state {
            ExprState::Pending(access) => access,
            _ => unreachable!("a use is resolved only once"),
        }
    }

    pub fn push(&mut self, state: ExprState, dtype: DType) -> ExprId {
        self.exprs.push(DraftExpr { state, dtype });
        ExprId::new(self.exprs.len() - 1)
    }

    /// Adds an expression, or finds an equal one, so that equal masks make equivalent accesses.
    pub fn expr(&mut self, kind: ExprKind, dtype: DType) -> ExprId {
        for (number, known) in self.exprs.iter().enumerate() {
            if known.dtype == dtype && matches!(&known.state, ExprState::Resolved(other) if *other == kind) {
                return ExprId::new(number);
            }
        }
        self.push(ExprState::Resolved(kind), dtype)
    }

    pub fn map(&mut self, function: Elementwise, operands: &[ExprId], dtype: DType) -> ExprId {
        self.expr(ExprKind::Map(function, operands.into()), dtype)
    }

    pub fn constant(&mut self, value: Scalar, dtype: DType) -> ExprId {
        self.expr(ExprKind::Constant(value.cast(dtype.widened())), dtype)
    }

    /// The conjunction of two masks, of which `None` is always true.
    pub fn and_masks(&mut self, first: Option<ExprId>, second: Option<ExprId>) -> Option<ExprId> {
        match (first, second) {
            (Some(first), Some(second)) => Some(self.map(Elementwise::And, &[first, second], DType::Bool)),
            _ => first.or(second),
        }
    }

    /// The mask of `index` being in `0..size`, leaving out the tests that its `bounds` make needless.
    pub fn bounds_mask(&mut self, index: ExprId, bounds: Interval, size: u64) -> Option<ExprId> {
        let dtype = self.dtype(index);
        let mut lower_test = None;
        if bounds.least < 0 {
            let zero = self.constant(Scalar::Int(0), dtype);
            lower_test = Some(self.map(Elementwise::Le, &[zero, index], DType::Bool));
        }
        let mut upper_test = None;
        if bounds.greatest >= size as i64 {
            let last = self.constant(Scalar::Int(size as i64 - 1), dtype);
            upper_test = Some(self.map(Elementwise::Le, &[index, last], DType::Bool));
        }
        self.and_masks(lower_test, upper_test)
    }

    fn argument_number(&mut self, argument: DraftArgument) -> usize {
        if let Some(number) = self.arguments.iter().position(|&known| known == argument) {
            return number;
        }
        self.arguments.push(argument);
        self.arguments.len() - 1
    }

    /// A load with no lookup and no mask.
    pub fn load(&mut self, argument: DraftArgument, at: Affine, dtype: DType) -> ExprId {
        let buffer = self.argument_number(argument);
        self.expr(ExprKind::Load(Address { buffer, at, lookup: None, mask: None }), dtype)
    }

    pub fn resolve_as_load(&mut self, pending: ExprId, argument: DraftArgument) {
        let buffer = self.argument_number(argument);
        let access = self.pending_access(pending);
        let address = Address { buffer, at: access.flat.clone(), lookup: access.lookup, mask: access.mask };
        self.exprs[pending.index()].state = ExprState::Resolved(ExprKind::Load(address));
    }

    /// Has a pending expression read from another flat index.
    pub fn redirect_access(&mut self, pending: ExprId, flat: Affine) {
        if let ExprState::Pending(access) = &mut self.exprs[pending.index()].state {
            access.flat = flat;
            access.dims = None;
        }
    }

    /// Visits every function of the loops, which is what a change to the loops has to rewrite.
    pub fn for_each_index(&mut self, mut visit: impl FnMut(&mut Affine)) {
        for expr in &mut self.exprs {
            match &mut expr.state {
                ExprState::Pending(access) => {
                    access.dims.iter_mut().flatten().for_each(&mut visit);
                    visit(&mut access.flat);
                }
                ExprState::Resolved(ExprKind::Index(at) | ExprKind::Load(Address { at, .. })) => visit(at),
                ExprState::Resolved(_) | ExprState::Alias(_) => {}
            }
        }
        visit(&mut self.store.address.at);
        for result in &mut self.further_results {
            visit(&mut result.store.address.at);
        }
    }

    /// Replaces the loops by `loops`, of which the first are the present ones, perhaps with new roles.
    pub fn extend_loops(&mut self, loops: Vec<Loop>) {
        self.for_each_index(|index| index.strides.resize(loops.len(), 0));
        self.loops = loops;
    }

    pub fn split_loop(&mut self, split: LoopSplit) {
        let LoopSplit { loop_number, inner_extent } = split;
        self.for_each_index(|index| {
            let outer_stride = index.strides[loop_number] * inner_extent as i64;
            index.strides.insert(loop_number, outer_stride);
        });
        let Loop { extent, role } = self.loops[loop_number];
        self.loops[loop_number].extent = inner_extent;
        self.loops.insert(loop_number, Loop { extent: extent / inner_extent, role });
    }

    pub fn make_innermost(&mut self, loop_number: usize) {
        self.for_each_index(|index| index.strides[loop_number..].rotate_left(1));
        self.loops[loop_number..].rotate_left(1);
    }

    /// The numbers of the loops in the order of a nest: by role, and within a role as they are now.
    pub fn nesting_order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.loops.len()).collect();
        order.sort_by_key(|&number| self.loops[number].role);
        order
    }
}
