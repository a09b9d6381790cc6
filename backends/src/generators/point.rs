//! Evaluates a nest's expressions at a point of its loops, or at a vector of points along one axis.
//!
//! A schedule only says where it is. An expression that does not depend on the vector's axis stays a scalar.

use crate::builder::{Builder, Element, Operand, Space, Special, Value};
use crate::maths;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{ExprKind, FusedLoop, KernelConfig, Nest, Store};
use tg_ir::op::Elementwise;
use tg_ir::plan::Kernel;
use tg_ir::types::DType;

/// What all points of one kernel share.
pub struct Scope<'k> {
    k: &'k Builder,
    nest: &'k Nest,
    dependence: Vec<Vec<bool>>,
    /// A CPU can mask the lanes of a contiguous access, and gains by loading more than it needs.
    pub is_cpu: bool,
    /// The addresses of the buffers and the tensor maps of the block's copy of the nest.
    pub buffers: Vec<Value<'k>>,
    pub maps: Vec<Value<'k>>,
}

impl<'k> Scope<'k> {
    pub fn new(k: &'k Builder, Kernel { nest, config, tma_descriptors: maps, .. }: &'k Kernel) -> Self {
        let own = |count: usize, parameter: &dyn Fn(usize) -> Value<'k>| {
            let is_own = |copy: u32| k.special(Special::Copy, &[], Element::I32.lanes(1)).eq(copy);
            let choose = |number| {
                (1..nest.copies).fold(parameter(number), |other, copy| {
                    other.unless(is_own(copy), parameter(copy as usize * count + number))
                })
            };
            (0..count).map(choose).collect()
        };
        let buffers = own(nest.buffers.len(), &|number| k.buffer(number));
        let maps = own(maps.len(), &|number| {
            k.special(Special::TensorMap(number), &[], Element::Pointer(Space::Local).lanes(1))
        });
        Self {
            k,
            nest,
            dependence: nest.dependence(),
            is_cpu: matches!(config, KernelConfig::Cpu { .. }),
            buffers,
            maps,
        }
    }

    pub fn depends(&self, expr: ExprId, number: usize) -> bool {
        self.dependence[expr.index()][number]
    }
}

/// The length of a vector. Only at the end of an axis are fewer than all of its lanes active.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lanes {
    pub count: u32,
    pub active: u32,
}

impl Lanes {
    /// The shortest vector that has this many active lanes.
    pub fn of(active: u32) -> Self {
        Self { count: active.next_power_of_two(), active }
    }
}

/// A position on an axis, and as many that follow it as there are lanes. It is a multiple of their count.
#[derive(Clone)]
pub struct Cursor<'k> {
    pub axis: FusedLoop,
    pub position: Value<'k>,
    pub lanes: Lanes,
}

/// A point remembers the values that it has computed, so it must not be used outside the block where it did.
#[derive(Clone)]
pub struct Point<'k> {
    pub k: &'k Builder,
    pub nest: &'k Nest,
    pub scope: &'k Scope<'k>,
    /// At most one has several lanes. A loop that is in none is at its start.
    pub cursors: Vec<Cursor<'k>>,
    values: Vec<Option<Value<'k>>>,
    /// What loads and casts were widened from, which saves rounding them again.
    narrow: Vec<Option<Value<'k>>>,
}

impl<'k> Point<'k> {
    pub fn origin(scope: &'k Scope<'k>) -> Self {
        let unknown = vec![None; scope.nest.exprs.len()];
        Self { k: scope.k, nest: scope.nest, scope, cursors: Vec::new(), values: unknown.clone(), narrow: unknown }
    }

    pub fn at(&self, axis: &FusedLoop, position: impl Operand<'k>) -> Self {
        self.along(axis, position, Lanes::of(1))
    }

    pub fn along(&self, axis: &FusedLoop, position: impl Operand<'k>, lanes: Lanes) -> Self {
        let mut point = self.clone();
        point.cursors.push(Cursor { axis: axis.clone(), position: self.k.index(position), lanes });
        point
    }

    pub fn lanes(&self) -> Lanes {
        self.cursors.iter().map(|cursor| cursor.lanes).find(|lanes| lanes.count > 1).unwrap_or(Lanes::of(1))
    }

    /// Whether a cursor gives the position of a loop.
    pub fn is_placed(&self, number: usize) -> bool {
        self.cursors.iter().any(|cursor| cursor.axis.loops().any(|other| other == number))
    }

    pub fn dtype(&self, expr: ExprId) -> DType {
        self.nest.exprs[expr.index()].dtype
    }

    pub fn known(&self, expr: ExprId) -> Option<Value<'k>> {
        self.values[expr.index()]
    }

    /// Gives an expression its value. That is how those that span a row get theirs.
    pub fn define(&mut self, expr: ExprId, value: Value<'k>) {
        self.values[expr.index()] = Some(value);
    }

    /// The expressions that `roots` need and that are not known yet, in order.
    pub fn missing(&self, roots: &[ExprId]) -> Vec<ExprId> {
        self.nest.needed(roots, |expr| self.known(expr).is_some())
    }

    /// A copy that has computed those parts of `roots` which depend only on the loops that are placed.
    pub fn hoisting(&self, roots: &[ExprId]) -> Self {
        let mut point = self.clone();
        let open: Vec<usize> = (0..self.nest.loops.len()).filter(|&number| !self.is_placed(number)).collect();
        for expr in self.missing(roots) {
            let kind = &self.nest.exprs[expr.index()].kind;
            let ready = kind.operands().iter().all(|&operand| point.known(operand).is_some())
                && !(kind.is_reduction() || matches!(kind, ExprKind::Score(..)));
            if ready && !open.iter().any(|&number| self.scope.depends(expr, number)) {
                point.compute(expr);
            }
        }
        point
    }

    /// The value in [`Element::held`]: a scalar if it is the same in all lanes.
    pub fn value(&mut self, expr: ExprId) -> Value<'k> {
        self.missing(&[expr]).into_iter().for_each(|missing| self.compute(missing));
        self.known(expr).expect("it has just been computed")
    }

    /// The value in every lane.
    pub fn vector(&mut self, expr: ExprId) -> Value<'k> {
        self.value(expr).splat(self.lanes().count)
    }

    /// The value in [`Element::stored`].
    pub fn bits(&mut self, expr: ExprId) -> Value<'k> {
        let value = self.value(expr);
        self.narrow[expr.index()].unwrap_or_else(|| maths::narrow(value, self.dtype(expr)))
    }

    /// Computes an expression whose operands are known.
    fn compute(&mut self, expr: ExprId) {
        let (nest, dtype) = (self.nest, self.dtype(expr));
        let value = match &nest.exprs[expr.index()].kind {
            ExprKind::Constant(number) => self.k.constant(Element::held(dtype).lanes(1), *number),
            ExprKind::Index(at) => self.affine(at, Element::held(dtype)),
            ExprKind::Load(address) => {
                let bits = self.place(address, None).load();
                self.widened(expr, bits)
            }
            ExprKind::Map(Elementwise::Cast, operands) if matches!(dtype, DType::Bf16 | DType::F16) => {
                let exact = maths::cast(self.value(operands[0]), self.dtype(operands[0]), DType::F32);
                self.widened(expr, maths::narrow(exact, dtype))
            }
            ExprKind::Map(Elementwise::Le, operands) if self.is_alike_in_all_lanes(operands) => {
                self.value(operands[0]).pick([0]).le(self.value(operands[1]).pick([0]))
            }
            ExprKind::Map(function, operands) => {
                let arguments: Vec<Value> = operands.iter().map(|&operand| self.value(operand)).collect();
                let shortcut = match (function, &nest.exprs[operands[operands.len() - 1].index()].kind) {
                    (Elementwise::Pow, ExprKind::Constant(power)) if dtype.is_float() => {
                        maths::small_power(arguments[0], power.as_f64())
                    }
                    _ => None,
                };
                shortcut.unwrap_or_else(|| maths::apply(*function, &arguments, self.dtype(operands[0]), dtype))
            }
            ExprKind::IsVisible(a, b) => self.value(*a).le(self.value(*b)),
            kind => unreachable!("the schedule defines {kind:?}"),
        };
        self.define(expr, value);
    }

    /// Whether one of a position and a constant is at most the other either in all lanes or in none, as where a vector never
    /// straddles the pieces of a concatenation. A mask that is a scalar keeps an access whole.
    fn is_alike_in_all_lanes(&self, operands: &[ExprId]) -> bool {
        let (at, edge) = match [0, 1].map(|number| &self.nest.exprs[operands[number].index()].kind) {
            [ExprKind::Index(at), ExprKind::Constant(last)] => (at, last.as_i64().wrapping_add(1)),
            [ExprKind::Constant(first), ExprKind::Index(at)] => (at, first.as_i64()),
            _ => return false,
        };
        let lanes = self.lanes().count;
        let rises =
            self.cursors.iter().any(|cursor| cursor.lanes.count > 1 && cursor.axis.stride(at, lanes) == Some(1));
        rises && self.aligned_bits(at, [edge]) == lanes.trailing_zeros()
    }

    fn widened(&mut self, expr: ExprId, bits: Value<'k>) -> Value<'k> {
        let dtype = self.dtype(expr);
        self.narrow[expr.index()] = (dtype != DType::Bool).then_some(bits);
        maths::widen(bits, dtype)
    }

    /// Computes all the values before it stores any.
    pub fn store<'s>(&mut self, stores: impl IntoIterator<Item = &'s Store>) {
        let mut pending = Vec::new();
        for store in stores {
            let last = self.is_last_to_store(&store.address);
            let (place, dtype) = (self.place(&store.address, last), self.dtype(store.value));
            let bits = if store.add {
                let terms = [maths::widen(place.load(), dtype), self.value(store.value)];
                maths::narrow(maths::apply(Elementwise::Add, &terms, dtype, dtype), dtype)
            } else {
                self.bits(store.value)
            };
            pending.push((place, bits));
        }
        pending.into_iter().for_each(|(place, bits)| place.store(bits));
    }
}
