//! The local rules that the builder tries on each op. A rule gives a simpler value, or `None` if it does not apply.
//!
//! Operands have been simplified already, and a rule adds what it makes through the builder again, so one sweep over a
//! graph is enough. There are no algebraic identities here, such as `x * 1`.

use super::builder::SimplifyingBuilder;
use std::collections::BTreeSet;
use tg_ir::ids::ValueId;
use tg_ir::op::{AsOp, AttentionResult, Elementwise, Op, Stride};
use tg_ir::types::{Scalar, TensorType, strides};

impl<O: AsOp> SimplifyingBuilder<O> {
    pub(super) fn apply_peepholes(&mut self, op: &Op, operands: &[ValueId], ty: &TensorType) -> Option<ValueId> {
        if let Some(simpler) = self.fold_empty_tensors(op, operands, ty) {
            return Some(simpler);
        }
        match op {
            Op::Map(function) => self.simplify_elementwise(*function, operands, ty),
            _ => self.simplify_view(op, *operands.first()?, ty),
        }
    }

    /// Removes an op that has an empty result or an empty operand.
    fn fold_empty_tensors(&mut self, op: &Op, operands: &[ValueId], ty: &TensorType) -> Option<ValueId> {
        if matches!(op, Op::Input(_) | Op::Read(_) | Op::Pin(_)) {
            return None;
        }
        if ty.elements() == 0 {
            return Some(self.splat(Scalar::Int(0), ty.clone()));
        }
        if operands.iter().all(|&operand| self.ty(operand).elements() > 0) {
            return None;
        }
        let fill = match op {
            Op::Concat { .. } => {
                let mut others = operands.to_vec();
                others.retain(|&operand| self.ty(operand).elements() > 0);
                return Some(self.add(op.clone(), &others, ty.clone()));
            }
            // With no updates, the base is unchanged.
            Op::Scatter { .. } => return Some(operands[0]),
            Op::Reduce { reduction, .. } => reduction.identity(ty.dtype),
            Op::Pad { value, .. } => *value,
            _ if matches!(op.attention(), Some((_, AttentionResult::LogSumExp))) => Scalar::Float(f64::NEG_INFINITY),
            // A sum of no products, or a lookup in an empty table.
            _ => Scalar::Int(0),
        };
        Some(self.splat(fill, ty.clone()))
    }

    fn simplify_elementwise(
        &mut self,
        function: Elementwise,
        operands: &[ValueId],
        ty: &TensorType,
    ) -> Option<ValueId> {
        // An elementwise op broadcasts its operands itself.
        let sources: Vec<ValueId> = operands.iter().map(|&operand| self.behind_broadcast(operand)).collect();

        let constants: Option<Vec<Scalar>> = sources.iter().map(|&source| self.as_constant(source)).collect();
        if let Some(constants) = constants {
            return Some(self.splat(function.apply(&constants, ty.dtype), ty.clone()));
        }

        let is_identity_on_same_type = match function {
            Elementwise::Broadcast => true,
            // A kernel holds a 16-bit float in f32, so even a cast from that same type rounds it.
            Elementwise::Cast => ty.dtype.widened() == ty.dtype,
            _ => false,
        };
        if is_identity_on_same_type && self.ty(operands[0]) == ty {
            return Some(operands[0]);
        }

        if sources != operands {
            return Some(self.add(Op::Map(function), &sources, ty.clone()));
        }
        None
    }

    fn behind_broadcast(&self, value: ValueId) -> ValueId {
        match self.definition(value) {
            Some((Op::Map(Elementwise::Broadcast), &[source])) => source,
            _ => value,
        }
    }

    fn as_constant(&self, value: ValueId) -> Option<Scalar> {
        match self.definition(value)? {
            (Op::Constant(scalar), _) => Some(*scalar),
            _ => None,
        }
    }

    /// Turns an op that moves no element into a reshape, and two views of one kind into one.
    fn simplify_view(&mut self, op: &Op, operand: ValueId, ty: &TensorType) -> Option<ValueId> {
        if is_only_a_reshape(op, self.ty(operand), ty) {
            return Some(self.add(Op::Reshape, &[operand], ty.clone()));
        }
        if *op == Op::Reshape && self.ty(operand) == ty {
            return Some(operand);
        }
        let (first_op, &[source]) = self.definition(operand)? else { return None };
        let composed = match (first_op, op) {
            // Two reshapes stay if one would need an intermediate shape again.
            (Op::Reshape, Op::Reshape) if intermediate_shape(&self.ty(source).shape, &ty.shape).is_none() => {
                Op::Reshape
            }
            (Op::Transpose(first), Op::Transpose(second)) => {
                Op::Transpose(second.iter().map(|&dim| first[dim]).collect())
            }
            (Op::Slice(first), Op::Slice(second)) => Op::Slice(compose_slices(first, second, &ty.shape)),
            _ => return None,
        };
        Some(self.add(composed, &[source], ty.clone()))
    }
}

/// Whether an op leaves all the elements of its first operand in their row-major order, and adds none.
fn is_only_a_reshape(op: &Op, from: &TensorType, to: &TensorType) -> bool {
    match op {
        Op::Transpose(order) => order.iter().filter(|&&dim| from.shape[dim] != 1).is_sorted(),
        Op::Slice(strides) => {
            from == to && strides.iter().zip(&to.shape).all(|(stride, &size)| stride.step == 1 || size == 1)
        }
        Op::Pad { .. } | Op::Concat { .. } | Op::Reduce { .. } => from == to,
        // There is one position, or one tap.
        Op::Window { axis, .. } => from.elements() == to.elements() && to.shape[*axis..axis + 2].contains(&1),
        _ => false,
    }
}

/// The one slice that takes what `second` takes of what `first` takes, which has `shape`.
fn compose_slices(first: &[Stride], second: &[Stride], shape: &[u64]) -> Vec<Stride> {
    let mut composed = Vec::with_capacity(shape.len());
    for ((first, second), &size) in first.iter().zip(second).zip(shape) {
        composed.push(Stride {
            start: first.start.wrapping_add_signed(first.step * second.start as i64),
            step: if size == 1 { 1 } else { first.step * second.step },
        });
    }
    composed
}

/// A shape between two whose dimensions do not nest, such as 12×8 and 16×6, in which the dimensions that clash are one.
///
/// A reshape shares no factor across such dimensions, but two reshapes by way of that shape do, and the partitioner can
/// then move just the elements that change owner in between.
pub(super) fn intermediate_shape(from: &[u64], to: &[u64]) -> Option<Vec<u64>> {
    let elements: u64 = from.iter().product();
    if elements == 0 {
        return None;
    }
    // A row-major stride marks a boundary between dimensions. It nests if it divides, or is divided by, every other.
    let boundaries = [strides(from), strides(to), vec![1, elements]].concat();
    let mut nesting = BTreeSet::new();
    let mut has_clash = false;
    for &boundary in &boundaries {
        if boundaries.iter().all(|&other| boundary.is_multiple_of(other) || other.is_multiple_of(boundary)) {
            nesting.insert(boundary);
        } else {
            has_clash = true;
        }
    }
    if !has_clash || nesting.len() > TensorType::MAX_RANK {
        return None;
    }
    let outermost_first: Vec<u64> = nesting.into_iter().rev().collect();
    Some(outermost_first.windows(2).map(|pair| pair[0] / pair[1]).collect())
}
