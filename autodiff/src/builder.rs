//! Appends the backward pass to a graph. A [`Tracer`] has operators, so that a rule reads like its formula.
//!
//! Ops are appended in the order in which Rust evaluates the formula. An op that would change nothing is left out.

use crate::custom::{CustomGradient, CustomGradients, original};
use crate::error::AutodiffError;
use rustc_hash::FxHashMap;
use std::cell::{Cell, Ref, RefCell};
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Phase;
use tg_ir::op::{Elementwise, Op, Reduction, Stride, broadcast_shapes};
use tg_ir::types::{DType, Scalar, TensorType};

pub struct BackwardBuilder<'g> {
    graph: RefCell<&'g mut Graph>,
    custom: RefCell<&'g mut CustomGradients>,
    constants: RefCell<FxHashMap<(DType, Scalar), ValueId>>,
    /// The source line of the nodes that are added next.
    pub origin: Cell<Origin>,
    /// The length that the graph may reach.
    most_nodes: usize,
    /// The first type that was beyond the IR's limits. Formulas go on regardless, and [`Self::check`] reports it.
    oversized: RefCell<Option<TensorType>>,
}

/// A value of the graph that is being built.
#[derive(Clone, Copy)]
pub struct Tracer<'b, 'g> {
    pub builder: &'b BackwardBuilder<'g>,
    pub id: ValueId,
}

impl<'g> BackwardBuilder<'g> {
    pub fn new(graph: &'g mut Graph, custom: &'g mut CustomGradients, origin: Origin, most_added: usize) -> Self {
        Self {
            most_nodes: graph.len().saturating_add(most_added),
            graph: RefCell::new(graph),
            custom: RefCell::new(custom),
            constants: RefCell::default(),
            origin: Cell::new(origin),
            oversized: RefCell::default(),
        }
    }

    /// Whether all that was added so far is within the limits.
    pub fn check(&self) -> Result<(), AutodiffError> {
        if let Some(ty) = self.oversized.take() {
            return Err(AutodiffError::TensorTooLarge(ty));
        }
        if self.graph().len() > self.most_nodes { Err(AutodiffError::TooManyNodes) } else { Ok(()) }
    }

    pub fn graph(&self) -> Ref<'_, Graph> {
        Ref::map(self.graph.borrow(), |graph| &**graph)
    }

    pub fn custom_gradient(&self, value: ValueId) -> Option<CustomGradient> {
        self.custom.borrow().get(&value).cloned()
    }

    pub fn tensor(&self, id: ValueId) -> Tracer<'_, 'g> {
        Tracer { builder: self, id }
    }

    pub fn add(&self, op: Op, operands: &[Tracer<'_, 'g>], ty: TensorType) -> Tracer<'_, 'g> {
        if !ty.is_within_limits() {
            self.oversized.borrow_mut().get_or_insert_with(|| ty.clone());
        }
        let operands: Vec<ValueId> = operands.iter().map(|operand| operand.id).collect();
        let node = Node { phase: Phase::Backward, ..Node::new(op, operands, ty, self.origin.get()) };
        self.tensor(self.graph.borrow_mut().push(node))
    }

    /// A scalar. One of a narrow float type keeps the precision of f32, as a literal of the language does.
    pub fn constant(&self, value: Scalar, dtype: DType) -> Tracer<'_, 'g> {
        let value = value.cast(dtype.widened());
        let mut constants = self.constants.borrow_mut();
        let known = constants.entry((dtype, value));
        self.tensor(*known.or_insert_with(|| self.add(Op::Constant(value), &[], TensorType::new(dtype, [])).id))
    }

    pub fn zeros(&self, ty: &TensorType) -> Tracer<'_, 'g> {
        self.constant(Scalar::Int(0), ty.dtype).broadcast(&ty.shape)
    }

    /// The vector 0, 1, 2, … of an integer type.
    pub fn iota(&self, size: u64, dtype: DType) -> Tracer<'_, 'g> {
        let counter = if dtype == DType::I64 || size > i32::MAX as u64 { DType::I64 } else { DType::I32 };
        self.add(Op::Iota, &[], TensorType::new(counter, [size])).cast(dtype)
    }

    /// Applies a function to operands that suit it and broadcast together.
    pub fn map(&self, function: Elementwise, operands: &[Tracer<'_, 'g>]) -> Tracer<'_, 'g> {
        let dtypes: Vec<DType> = operands.iter().map(|operand| operand.dtype()).collect();
        let dtype = function.result(&dtypes).expect("a rule's operands suit their function");
        let mut shape = Vec::new();
        for operand in operands {
            shape = broadcast_shapes(&shape, &operand.shape()).expect("a rule's operands broadcast");
        }
        self.add(Op::Map(function), operands, TensorType::new(dtype, shape))
    }
}

/// A tensor, or a number that takes the element type of the tensor that it meets.
pub trait Operand<'b, 'g> {
    fn beside(self, other: Tracer<'b, 'g>) -> Tracer<'b, 'g>;
}

impl<'b, 'g> Operand<'b, 'g> for Tracer<'b, 'g> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<'b, 'g> Operand<'b, 'g> for f64 {
    fn beside(self, other: Tracer<'b, 'g>) -> Tracer<'b, 'g> {
        other.builder.constant(Scalar::Float(self), other.dtype())
    }
}

impl<'b, 'g> Tracer<'b, 'g> {
    pub fn node(self) -> Node {
        self.builder.graph()[self.id].clone()
    }

    pub fn ty(self) -> TensorType {
        self.builder.graph()[self.id].ty.clone()
    }

    pub fn dtype(self) -> DType {
        self.builder.graph()[self.id].ty.dtype
    }

    pub fn shape(self) -> Vec<u64> {
        self.ty().shape
    }

    pub fn rank(self) -> usize {
        self.builder.graph()[self.id].ty.rank()
    }

    pub fn size(self, axis: usize) -> u64 {
        self.builder.graph()[self.id].ty.shape[axis]
    }

    /// The number, if this is a float constant.
    pub fn as_constant(self) -> Option<f64> {
        match self.builder.graph()[self.id].op {
            Op::Constant(Scalar::Float(number)) => Some(number),
            _ => None,
        }
    }

    /// An op of this one operand, with the same element type.
    pub fn derive(self, op: Op, shape: impl Into<Vec<u64>>) -> Self {
        self.builder.add(op, &[self], TensorType::new(self.dtype(), shape))
    }

    /// A copy, for derivatives of a higher order to find its gradient on.
    pub fn with_gradient(self, gradient: CustomGradient) -> Self {
        let source = original(&self.builder.graph(), self.id);
        let copy = self.builder.tensor(source).derive(Op::Reshape, self.shape());
        self.builder.custom.borrow_mut().insert(copy.id, gradient);
        copy
    }

    pub fn unary(self, function: Elementwise) -> Self {
        self.builder.map(function, &[self])
    }

    pub fn binary(self, function: Elementwise, other: impl Operand<'b, 'g>) -> Self {
        self.builder.map(function, &[self, other.beside(self)])
    }

    pub fn exp(self) -> Self {
        self.unary(Elementwise::Exp)
    }

    pub fn equals(self, other: impl Operand<'b, 'g>) -> Self {
        self.binary(Elementwise::Eq, other)
    }

    pub fn is_below(self, other: impl Operand<'b, 'g>) -> Self {
        self.binary(Elementwise::Lt, other)
    }

    pub fn is_above(self, other: impl Operand<'b, 'g>) -> Self {
        other.beside(self).is_below(self)
    }

    /// `if_true` where this bool holds, and `if_false` elsewhere.
    pub fn select(self, if_true: Self, if_false: Self) -> Self {
        self.builder.map(Elementwise::Select, &[self, if_true, if_false])
    }

    pub fn zero_unless(self, condition: Self) -> Self {
        condition.select(self, 0.0.beside(self))
    }

    pub fn zero_if(self, condition: Self) -> Self {
        condition.select(0.0.beside(self), self)
    }

    /// Converts, or rounds a narrow float to its own type, since a computed one may be held with more precision.
    pub fn cast(self, dtype: DType) -> Self {
        let is_rounded = {
            let graph = self.builder.graph();
            let op = &graph[original(&graph, self.id)].op;
            !dtype.is_narrow() || matches!(op, Op::Input(_) | Op::Read(_) | Op::Map(Elementwise::Cast))
        };
        if self.dtype() == dtype && is_rounded {
            return self;
        }
        self.builder.add(Op::Map(Elementwise::Cast), &[self], TensorType::new(dtype, self.shape()))
    }

    /// A narrow float as f32, and anything else as it is.
    pub fn widened(self) -> Self {
        self.cast(self.dtype().widened())
    }

    pub fn reshape(self, shape: &[u64]) -> Self {
        if self.shape() == shape { self } else { self.derive(Op::Reshape, shape) }
    }

    pub fn broadcast(self, shape: &[u64]) -> Self {
        if self.shape() == shape { self } else { self.derive(Op::Map(Elementwise::Broadcast), shape) }
    }

    pub fn transpose(self, order: Vec<usize>) -> Self {
        let shape: Vec<u64> = order.iter().map(|&dim| self.size(dim)).collect();
        if order.is_sorted() { self } else { self.derive(Op::Transpose(order), shape) }
    }

    /// Reduces the sorted `axes` to size 1.
    pub fn reduce(self, reduction: Reduction, axes: &[usize]) -> Self {
        let mut shape = self.shape();
        for &axis in axes {
            shape[axis] = 1;
        }
        if axes.is_empty() { self } else { self.derive(Op::Reduce { reduction, axes: axes.into() }, shape) }
    }

    pub fn sum(self, axes: &[usize]) -> Self {
        self.reduce(Reduction::Sum, axes)
    }

    pub fn slice(self, strides: Vec<Stride>, shape: Vec<u64>) -> Self {
        let is_whole = shape == self.shape() && strides.iter().all(|&stride| stride == Stride::WHOLE);
        if is_whole { self } else { self.derive(Op::Slice(strides), shape) }
    }

    fn slice_along(self, axis: usize, stride: Stride, count: u64) -> Self {
        let mut strides = vec![Stride::WHOLE; self.rank()];
        strides[axis] = stride;
        let mut shape = self.shape();
        shape[axis] = count;
        self.slice(strides, shape)
    }

    /// `count` elements from `start` on, along `axis`.
    pub fn narrow(self, axis: usize, start: u64, count: u64) -> Self {
        self.slice_along(axis, Stride { start, step: 1 }, count)
    }

    pub fn reverse(self, axis: usize) -> Self {
        match self.size(axis) {
            0 | 1 => self,
            size => self.slice_along(axis, Stride { start: size - 1, step: -1 }, size),
        }
    }

    /// Puts this at `start` along `axis`, which zeros bring to `size`. What would lie beyond that is cut off.
    pub fn pad_to(self, axis: usize, start: u64, size: u64) -> Self {
        let kept = self.narrow(axis, 0, self.size(axis).min(size - start));
        if kept.size(axis) == size {
            return kept;
        }
        let mut before = vec![0; self.rank()];
        before[axis] = start;
        let mut shape = self.shape();
        shape[axis] = size;
        kept.derive(Op::Pad { before, value: Scalar::Float(0.0) }, shape)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<'b, 'g, O: Operand<'b, 'g>> std::ops::$trait<O> for Tracer<'b, 'g> {
            type Output = Self;

            fn $method(self, other: O) -> Self {
                self.binary(Elementwise::$trait, other)
            }
        }

        impl<'b, 'g> std::ops::$trait<Tracer<'b, 'g>> for f64 {
            type Output = Tracer<'b, 'g>;

            fn $method(self, other: Tracer<'b, 'g>) -> Self::Output {
                self.beside(other).binary(Elementwise::$trait, other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl std::ops::Neg for Tracer<'_, '_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Elementwise::Neg)
    }
}
