//! Evaluates a nest's expressions at a point of its iteration space, or at a vector of points along one axis.
//!
//! A schedule only says where it is. An expression that does not depend on the vector's axis stays a scalar.

mod addressing;

use crate::builder::{ElementType, IntoValue, KernelBuilder, KernelValue};
use crate::maths;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{ExprKind, FusedLoop, KernelConfig, Nest, Store};
use tg_ir::op::Elementwise;
use tg_ir::plan::Kernel;
use tg_ir::types::DType;

/// What all points of one kernel share.
pub struct KernelContext<'k> {
    k: &'k KernelBuilder,
    nest: &'k Nest,
    /// For each expression, whether it depends on each loop.
    dependence: Vec<Vec<bool>>,
    /// A CPU can mask the lanes of a contiguous access, and gains by loading more than it needs.
    is_cpu: bool,
    /// The addresses of the buffers of the block's copy of the nest.
    pub buffers: Vec<KernelValue<'k>>,
    /// The addresses of that copy's TMA descriptors.
    pub tma_descriptors: Vec<KernelValue<'k>>,
}

impl<'k> KernelContext<'k> {
    pub fn new(k: &'k KernelBuilder, kernel: &'k Kernel) -> Self {
        let nest = &kernel.nest;
        let buffers = arguments_of_this_copy(k, nest.copies, nest.buffers.len(), KernelBuilder::buffer);
        let tma_descriptors =
            arguments_of_this_copy(k, nest.copies, kernel.tma_descriptors.len(), KernelBuilder::tma_descriptor);
        let is_cpu = matches!(kernel.config, KernelConfig::Cpu { .. });
        Self { k, nest, dependence: nest.dependence(), is_cpu, buffers, tma_descriptors }
    }

    pub fn depends_on_loop(&self, expr: ExprId, loop_index: usize) -> bool {
        self.dependence[expr.index()][loop_index]
    }
}

/// A horizontally fused launch passes `count` arguments of one kind for each copy of the nest, one copy after another.
/// This selects those of the copy that the block belongs to.
fn arguments_of_this_copy<'k>(
    k: &'k KernelBuilder,
    copies: u32,
    count: usize,
    argument: fn(&'k KernelBuilder, usize) -> KernelValue<'k>,
) -> Vec<KernelValue<'k>> {
    let mut arguments = Vec::with_capacity(count);
    for index in 0..count {
        let mut selected = argument(k, index);
        for copy in 1..copies {
            let is_this_copy = k.copy_index().eq(copy);
            selected = selected.replace_if(is_this_copy, argument(k, copy as usize * count + index));
        }
        arguments.push(selected);
    }
    arguments
}

/// The length of a vector. Only at the end of an axis are fewer than all of its lanes active.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VectorLanes {
    /// A power of two.
    pub count: u32,
    pub active: u32,
}

impl VectorLanes {
    const SCALAR: Self = Self { count: 1, active: 1 };

    /// The shortest vector that has this many active lanes.
    pub fn new(active: u32) -> Self {
        Self { count: active.next_power_of_two(), active }
    }
}

/// A position on an axis, and as many that follow it as there are lanes. It is a multiple of their count.
#[derive(Clone)]
struct Coordinate<'k> {
    axis: FusedLoop,
    position: KernelValue<'k>,
    lanes: VectorLanes,
}

/// A point caches the values that it has computed, so it must not be used outside the block where it did.
#[derive(Clone)]
pub struct NestPoint<'k> {
    pub k: &'k KernelBuilder,
    pub nest: &'k Nest,
    pub context: &'k KernelContext<'k>,
    /// At most one has several lanes. A loop that is in none is at its start.
    coordinates: Vec<Coordinate<'k>>,
    /// The value of each expression that has been computed here.
    values: Vec<Option<KernelValue<'k>>>,
    /// The stored bits that loads and casts were widened from, which saves rounding them again.
    stored_bits: Vec<Option<KernelValue<'k>>>,
}

impl<'k> NestPoint<'k> {
    /// The point at which no loop has a position yet.
    pub fn origin(context: &'k KernelContext<'k>) -> Self {
        let expr_count = context.nest.exprs.len();
        Self {
            k: context.k,
            nest: context.nest,
            context,
            coordinates: Vec::new(),
            values: vec![None; expr_count],
            stored_bits: vec![None; expr_count],
        }
    }

    /// This point, at a position of one more axis.
    pub fn at(&self, axis: &FusedLoop, position: impl IntoValue<'k>) -> Self {
        self.vector_at(axis, position, VectorLanes::SCALAR)
    }

    /// This point, at a vector of consecutive positions of one more axis.
    pub fn vector_at(&self, axis: &FusedLoop, position: impl IntoValue<'k>, lanes: VectorLanes) -> Self {
        let mut point = self.clone();
        point.coordinates.push(Coordinate { axis: axis.clone(), position: self.k.index(position), lanes });
        point
    }

    pub fn lanes(&self) -> VectorLanes {
        let vectorized = self.coordinates.iter().find(|coordinate| coordinate.lanes.count > 1);
        vectorized.map_or(VectorLanes::SCALAR, |coordinate| coordinate.lanes)
    }

    /// Whether a coordinate gives the position of a loop.
    fn has_position(&self, loop_index: usize) -> bool {
        self.coordinates.iter().any(|coordinate| coordinate.axis.loops().any(|other| other == loop_index))
    }

    pub fn kind(&self, expr: ExprId) -> &'k ExprKind {
        &self.nest.exprs[expr.index()].kind
    }

    pub fn dtype(&self, expr: ExprId) -> DType {
        self.nest.exprs[expr.index()].dtype
    }

    pub fn is_computed(&self, expr: ExprId) -> bool {
        self.values[expr.index()].is_some()
    }

    /// Gives an expression its value. That is how a schedule supplies reductions and matmuls.
    pub fn define(&mut self, expr: ExprId, value: KernelValue<'k>) {
        self.values[expr.index()] = Some(value);
    }

    /// The expressions that `roots` need and that have not been computed yet, in order.
    pub fn uncomputed(&self, roots: &[ExprId]) -> Vec<ExprId> {
        self.nest.needed(roots, |expr| self.is_computed(expr))
    }

    /// Loop-invariant code motion: a copy of this point that has computed those parts of `roots` which depend only on
    /// the loops that have a position.
    pub fn hoist_invariants(&self, roots: &[ExprId]) -> Self {
        let mut point = self.clone();
        let inner_loops: Vec<usize> = (0..self.nest.loops.len()).filter(|&index| !self.has_position(index)).collect();
        for expr in self.uncomputed(roots) {
            let kind = self.kind(expr);
            let is_defined_by_schedule = kind.is_reduction() || matches!(kind, ExprKind::Score(..));
            let has_operands = kind.operands().iter().all(|&operand| point.is_computed(operand));
            let varies = inner_loops.iter().any(|&index| self.context.depends_on_loop(expr, index));
            if has_operands && !is_defined_by_schedule && !varies {
                point.compute(expr);
            }
        }
        point
    }

    /// The value in [`ElementType::for_compute`]: a scalar if it is the same in all lanes.
    pub fn value(&mut self, expr: ExprId) -> KernelValue<'k> {
        for needed in self.uncomputed(&[expr]) {
            self.compute(needed);
        }
        self.values[expr.index()].expect("it has just been computed")
    }

    /// The value, broadcast to every lane.
    pub fn vector_value(&mut self, expr: ExprId) -> KernelValue<'k> {
        self.value(expr).splat(self.lanes().count)
    }

    /// The value in [`ElementType::for_storage`].
    pub fn storage_value(&mut self, expr: ExprId) -> KernelValue<'k> {
        let value = self.value(expr);
        match self.stored_bits[expr.index()] {
            Some(bits) => bits,
            None => maths::narrow(value, self.dtype(expr)),
        }
    }

    /// Computes an expression whose operands have been computed.
    fn compute(&mut self, expr: ExprId) {
        let dtype = self.dtype(expr);
        let value = match self.kind(expr) {
            ExprKind::Constant(number) => self.k.constant(ElementType::for_compute(dtype).scalar(), *number),
            ExprKind::Index(affine) => self.affine_value(affine, ElementType::for_compute(dtype)),
            ExprKind::Load(address) => {
                let bits = self.memory_access(address, None).load();
                self.widen_and_remember(expr, bits)
            }
            ExprKind::Map(Elementwise::Cast, operands) if matches!(dtype, DType::Bf16 | DType::F16) => {
                let single = maths::cast(self.value(operands[0]), self.dtype(operands[0]), DType::F32);
                self.widen_and_remember(expr, maths::narrow(single, dtype))
            }
            ExprKind::Map(Elementwise::Le, operands) if self.is_uniform_comparison(operands[0], operands[1]) => {
                let lesser = self.value(operands[0]).lane(0);
                let greater = self.value(operands[1]).lane(0);
                lesser.le(greater)
            }
            ExprKind::Map(function, operands) => self.apply_elementwise(*function, operands, dtype),
            ExprKind::IsVisible(lesser, greater) => self.value(*lesser).le(self.value(*greater)),
            kind => unreachable!("the schedule defines {kind:?}"),
        };
        self.define(expr, value);
    }

    fn apply_elementwise(&mut self, function: Elementwise, operands: &[ExprId], dtype: DType) -> KernelValue<'k> {
        let arguments: Vec<KernelValue> = operands.iter().map(|&operand| self.value(operand)).collect();
        if function == Elementwise::Pow
            && dtype.is_float()
            && let ExprKind::Constant(exponent) = self.kind(operands[1])
            && let Some(power) = maths::small_power(arguments[0], exponent.as_f64())
        {
            return power;
        }
        maths::apply(function, &arguments, self.dtype(operands[0]), dtype)
    }

    /// Whether `lesser <= greater`, of an index and a constant, holds either in all lanes or in none, as where a vector
    /// never straddles the pieces of a concatenation. It matters because a scalar mask keeps an access whole.
    fn is_uniform_comparison(&self, lesser: ExprId, greater: ExprId) -> bool {
        // The boundary is the first index at which the answer changes.
        let (index, boundary) = match (self.kind(lesser), self.kind(greater)) {
            (ExprKind::Index(index), ExprKind::Constant(last)) => (index, last.as_i64().wrapping_add(1)),
            (ExprKind::Constant(first), ExprKind::Index(index)) => (index, first.as_i64()),
            _ => return false,
        };
        let lanes = self.lanes().count;
        let counts_lanes = self
            .coordinates
            .iter()
            .any(|coordinate| coordinate.lanes.count > 1 && coordinate.axis.stride(index, lanes) == Some(1));
        counts_lanes && self.common_trailing_zeros(index, Some(boundary)) == lanes.trailing_zeros()
    }

    fn widen_and_remember(&mut self, expr: ExprId, bits: KernelValue<'k>) -> KernelValue<'k> {
        let dtype = self.dtype(expr);
        // A loaded bool may be any byte but zero, and is stored as 1.
        self.stored_bits[expr.index()] = if dtype == DType::Bool { None } else { Some(bits) };
        maths::widen(bits, dtype)
    }

    /// Performs all of the nest's stores.
    pub fn store_results(&mut self) {
        self.store(&self.nest.stores);
    }

    /// Computes all the values before it stores any.
    pub fn store<'s>(&mut self, stores: impl IntoIterator<Item = &'s Store>) {
        let mut pending = Vec::new();
        for store in stores {
            let is_last_writer = self.is_last_writer(&store.address);
            let access = self.memory_access(&store.address, is_last_writer);
            let bits = if store.add {
                let dtype = self.dtype(store.value);
                let old = maths::widen(access.load(), dtype);
                let update = self.value(store.value);
                maths::narrow(maths::apply(Elementwise::Add, &[old, update], dtype, dtype), dtype)
            } else {
                self.storage_value(store.value)
            };
            pending.push((access, bits));
        }
        for (access, bits) in pending {
            access.store(bits);
        }
    }
}
