//! A graph builder that simplifies each op as it is added, by the rules of `peephole`, and merges equal nodes.
//!
//! No op that it builds has an empty operand and a result that is not empty, so later passes meet an empty tensor only
//! as something to skip.

use rustc_hash::FxHashMap;
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::{FileId, ValueId};
use tg_ir::microbatch::Phase;
use tg_ir::op::{AsOp, Elementwise, MultiResultOp, Op, broadcast_shapes};
use tg_ir::types::{DType, Scalar, TensorType};

pub(crate) struct SimplifyingBuilder<O> {
    pub graph: Graph<O>,
    /// The origin and the phase of the nodes that are added next.
    pub origin: Origin,
    pub phase: Phase,
    /// The table of common subexpression elimination.
    known_values: FxHashMap<NodeKey, ValueId>,
}

/// All that decides a node's value.
#[derive(PartialEq, Eq, Hash)]
struct NodeKey {
    op: Op,
    operands: Vec<ValueId>,
    ty: TensorType,
}

impl<O> Default for SimplifyingBuilder<O> {
    fn default() -> Self {
        Self {
            graph: Graph::default(),
            origin: Origin { file: FileId(0), line: 0 },
            phase: Phase::Forward,
            known_values: FxHashMap::default(),
        }
    }
}

impl<O: AsOp> SimplifyingBuilder<O> {
    pub fn ty(&self, value: ValueId) -> &TensorType {
        &self.graph[value].ty
    }

    /// Adds a node as it is, or finds an equal one. Only an [`Op`] is merged: an exchange, for one, is not pure.
    pub fn push(&mut self, op: O, operands: &[ValueId], ty: TensorType) -> ValueId {
        let key = op.as_op().map(|op| NodeKey { op: op.clone(), operands: operands.into(), ty: ty.clone() });
        let append = || self.graph.push(Node { phase: self.phase, ..Node::new(op, operands, ty, self.origin) });
        match key {
            Some(key) => *self.known_values.entry(key).or_insert_with(append),
            None => append(),
        }
    }

    /// Adds the simplest form of a node.
    pub fn add(&mut self, op: Op, operands: &[ValueId], ty: TensorType) -> ValueId {
        match self.apply_peepholes(&op, operands, &ty) {
            Some(simpler) => simpler,
            None => self.push(op.into(), operands, ty),
        }
    }

    /// Adds every result of an op whose operands suit it.
    pub fn add_all(&mut self, op: MultiResultOp, operands: &[ValueId]) -> Vec<ValueId> {
        let mut values = Vec::new();
        for result in op.results() {
            let types: Vec<&TensorType> = operands.iter().map(|&operand| self.ty(operand)).collect();
            let ty = result.ty(&types).expect("the operands suit the op");
            values.push(self.add(Op::Result(result), operands, ty));
        }
        values
    }

    pub fn constant(&mut self, value: Scalar, dtype: DType) -> ValueId {
        self.push(Op::Constant(value.cast(dtype.widened())).into(), &[], TensorType::new(dtype, []))
    }

    /// A tensor of which every element is `value`.
    pub fn splat(&mut self, value: Scalar, ty: TensorType) -> ValueId {
        let constant = self.constant(value, ty.dtype);
        if ty.rank() == 0 { constant } else { self.push(Op::Map(Elementwise::Broadcast).into(), &[constant], ty) }
    }

    pub fn reshape(&mut self, value: ValueId, shape: impl Into<Vec<u64>>) -> ValueId {
        self.add(Op::Reshape, &[value], TensorType::new(self.ty(value).dtype, shape))
    }

    pub fn cast(&mut self, value: ValueId, dtype: DType) -> ValueId {
        self.add(Op::Map(Elementwise::Cast), &[value], TensorType::new(dtype, self.ty(value).shape.clone()))
    }

    /// Applies a function to operands that suit it and broadcast together.
    pub fn map(&mut self, function: Elementwise, operands: &[ValueId]) -> ValueId {
        let dtypes: Vec<DType> = operands.iter().map(|&operand| self.ty(operand).dtype).collect();
        let dtype = function.result(&dtypes).expect("the operands suit the function");
        let mut shape = Vec::new();
        for &operand in operands {
            shape = broadcast_shapes(&shape, &self.ty(operand).shape).expect("the operands broadcast together");
        }
        self.add(Op::Map(function), operands, TensorType::new(dtype, shape))
    }

    /// The op and the operands of a value, if it is made by an [`Op`].
    pub fn definition(&self, value: ValueId) -> Option<(&Op, &[ValueId])> {
        let node = &self.graph[value];
        Some((node.op.as_op()?, &node.operands))
    }

    /// Whether `value` is this constant, or a broadcast of it.
    pub fn is_filled_with(&self, value: ValueId, constant: Scalar) -> bool {
        match self.definition(value) {
            Some((Op::Map(Elementwise::Broadcast), &[source])) => self.is_filled_with(source, constant),
            Some((Op::Constant(scalar), _)) => *scalar == constant,
            _ => false,
        }
    }
}
