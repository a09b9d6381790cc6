//! A graph builder that simplifies each op as it is added.
//!
//! No op that it builds has an empty operand and a result that is not empty, so later passes meet an empty tensor only
//! as something to skip.

use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::{FileId, ValueId};
use tg_ir::microbatch::Phase;
use tg_ir::op::{AsOp, AttentionResult, Elementwise, MultiResultOp, Op, Stride, broadcast_shapes};
use tg_ir::types::{DType, Scalar, TensorType, strides};

pub(crate) struct Builder<O> {
    pub graph: Graph<O>,
    /// The origin and the phase of the nodes that are added next.
    pub origin: Origin,
    pub phase: Phase,
    known: FxHashMap<(Op, Vec<ValueId>, TensorType), ValueId>,
}

impl<O> Default for Builder<O> {
    fn default() -> Self {
        Self {
            graph: Graph::default(),
            origin: Origin { file: FileId(0), line: 0 },
            phase: Phase::Forward,
            known: FxHashMap::default(),
        }
    }
}

impl<O: AsOp> Builder<O> {
    pub fn ty(&self, value: ValueId) -> &TensorType {
        &self.graph[value].ty
    }

    /// Adds a node as it is, or finds an equal one.
    pub fn push(&mut self, op: O, operands: &[ValueId], ty: TensorType) -> ValueId {
        let key = op.as_op().map(|op| (op.clone(), operands.into(), ty.clone()));
        let push = || self.graph.push(Node { phase: self.phase, ..Node::new(op, operands, ty, self.origin) });
        match key {
            Some(key) => *self.known.entry(key).or_insert_with(push),
            None => push(),
        }
    }

    pub fn add(&mut self, op: Op, operands: &[ValueId], ty: TensorType) -> ValueId {
        let simpler = self.without_empties(&op, operands, &ty).or_else(|| match &op {
            Op::Map(function) => self.simpler_map(*function, operands, &ty),
            _ => self.simpler_view(&op, *operands.first()?, &ty),
        });
        simpler.unwrap_or_else(|| self.push(op.into(), operands, ty))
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
        let shape =
            operands.iter().try_fold(vec![], |shape, &operand| broadcast_shapes(&shape, &self.ty(operand).shape));
        let (dtype, shape) = function.result(&dtypes).zip(shape).expect("the operands suit the function");
        self.add(Op::Map(function), operands, TensorType::new(dtype, shape))
    }

    pub fn definition(&self, value: ValueId) -> Option<(&Op, &[ValueId])> {
        Some((self.graph[value].op.as_op()?, &self.graph[value].operands))
    }

    /// Whether `value` is this constant, or a broadcast of it.
    pub fn is_filled_with(&self, value: ValueId, constant: Scalar) -> bool {
        match self.definition(value) {
            Some((Op::Map(Elementwise::Broadcast), &[source])) => self.is_filled_with(source, constant),
            definition => matches!(definition, Some((Op::Constant(own), _)) if *own == constant),
        }
    }

    fn without_empties(&mut self, op: &Op, operands: &[ValueId], ty: &TensorType) -> Option<ValueId> {
        let filled: Vec<ValueId> = operands.iter().copied().filter(|&value| self.ty(value).elements() > 0).collect();
        let fill = match op {
            Op::Input(_) | Op::Read(_) | Op::Pin(_) => return None,
            _ if ty.elements() == 0 => Scalar::Int(0),
            _ if filled.len() == operands.len() => return None,
            Op::Concat { .. } => return Some(self.add(op.clone(), &filled, ty.clone())),
            Op::Scatter { .. } => return Some(operands[0]),
            Op::Reduce { reduction, .. } => reduction.identity(ty.dtype),
            _ if matches!(op.attention(), Some((_, AttentionResult::LogSumExp))) => Scalar::Float(f64::NEG_INFINITY),
            Op::Pad { value, .. } => *value,
            _ => Scalar::Int(0),
        };
        Some(self.splat(fill, ty.clone()))
    }

    fn simpler_map(&mut self, function: Elementwise, operands: &[ValueId], ty: &TensorType) -> Option<ValueId> {
        // An elementwise op broadcasts its operands itself.
        let unbroadcast = |&operand: &ValueId| match self.definition(operand) {
            Some((Op::Map(Elementwise::Broadcast), &[source])) => source,
            _ => operand,
        };
        let sources: Vec<ValueId> = operands.iter().map(unbroadcast).collect();
        let constant = |&operand: &ValueId| match self.definition(operand)? {
            (Op::Constant(value), _) => Some(*value),
            _ => None,
        };
        let constants: Option<Vec<Scalar>> = sources.iter().map(constant).collect();
        if let Some(constants) = constants {
            return Some(self.splat(function.apply(&constants, ty.dtype), ty.clone()));
        }
        let changes_nothing = match function {
            Elementwise::Broadcast => true,
            Elementwise::Cast => ty.dtype.widened() == ty.dtype,
            _ => false,
        };
        if changes_nothing && self.ty(operands[0]) == ty {
            return Some(operands[0]);
        }
        (sources != operands).then(|| self.add(Op::Map(function), &sources, ty.clone()))
    }

    fn simpler_view(&mut self, op: &Op, operand: ValueId, ty: &TensorType) -> Option<ValueId> {
        let from = self.ty(operand).clone();
        let only_reshapes = match op {
            Op::Transpose(order) => order.iter().filter(|&&dim| from.shape[dim] != 1).is_sorted(),
            Op::Slice(strides) => from == *ty && strides.iter().zip(&ty.shape).all(|(s, &n)| s.step == 1 || n == 1),
            Op::Pad { .. } | Op::Concat { .. } | Op::Reduce { .. } => from == *ty,
            Op::Window { axis, .. } => from.elements() == ty.elements() && ty.shape[*axis..axis + 2].contains(&1),
            _ => false,
        };
        let (op, source) = match (op, self.definition(operand)) {
            _ if only_reshapes => (Op::Reshape, operand),
            (Op::Reshape, _) if from == *ty => return Some(operand),
            (Op::Reshape, Some((Op::Reshape, &[source])))
                if meeting_shape(&self.ty(source).shape, &ty.shape).is_none() =>
            {
                (Op::Reshape, source)
            }
            (Op::Transpose(second), Some((Op::Transpose(first), &[source]))) => {
                (Op::Transpose(second.iter().map(|&dim| first[dim]).collect()), source)
            }
            (Op::Slice(second), Some((Op::Slice(first), &[source]))) => {
                let compose = |((first, second), &size): ((&Stride, &Stride), &u64)| Stride {
                    start: first.start.wrapping_add_signed(first.step * second.start as i64),
                    step: if size == 1 { 1 } else { first.step * second.step },
                };
                (Op::Slice(first.iter().zip(second).zip(&ty.shape).map(compose).collect()), source)
            }
            _ => return None,
        };
        Some(self.add(op, &[source], ty.clone()))
    }
}

/// A shape between two whose dimensions do not nest, such as 12×8 and 16×6, in which the dimensions that clash are one.
/// A reshape shares no factor across such dimensions, but two reshapes by way of that shape do, and the partitioner can
/// then move just the elements that change owner in between.
pub(super) fn meeting_shape(from: &[u64], to: &[u64]) -> Option<Vec<u64>> {
    let elements: u64 = from.iter().product();
    let all = [strides(from), strides(to), vec![1, elements]].concat();
    let nests = |ours: &u64| all.iter().all(|&theirs| ours.is_multiple_of(theirs) || theirs.is_multiple_of(*ours));
    let kept: BTreeSet<u64> = all.iter().copied().filter(nests).collect();
    let sizes = kept.iter().rev().zip(kept.iter().rev().skip(1)).map(|(outer, inner)| outer / inner);
    let is_plain = elements == 0 || all.iter().all(nests) || kept.len() > TensorType::MAX_RANK;
    (!is_plain).then(|| sizes.collect())
}
