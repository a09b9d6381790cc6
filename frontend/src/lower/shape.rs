//! Operations that move, repeat or reduce the elements of a tensor.

use super::value::{ExprValue, check_items};
use super::{EntryBuilder, check_size, one_or_list};
use crate::diagnostics::{EvalResult, refuse};
use tg_ir::ids::ValueId;
use tg_ir::op::{Elementwise, Op, Reduction, broadcast_shapes};
use tg_ir::types::{DType, TensorType};

/// The size in a reshape that is worked out from the others.
const INFERRED_SIZE: i64 = -1;

impl EntryBuilder {
    pub(super) fn reshape(&mut self, x: ValueId, shape: &[u64]) -> EvalResult<ValueId> {
        if self.ty(x).shape == shape { Ok(x) } else { self.derive(Op::Reshape, &[x], shape) }
    }

    /// Reshapes to sizes of which one may be -1.
    pub fn reshape_to(&mut self, x: ValueId, sizes: &ExprValue) -> EvalResult<ValueId> {
        let mut shape = Vec::new();
        let mut inferred_dims = Vec::new();
        for (dim, size) in one_or_list(sizes).iter().enumerate() {
            if *size == ExprValue::Int(INFERRED_SIZE) {
                inferred_dims.push(dim);
                shape.push(1);
            } else {
                shape.push(self.count(size, "a size")?);
            }
        }
        let mut ty = TensorType::new(self.ty(x).dtype, shape);
        check_size(&ty)?;
        let elements = self.ty(x).elements();
        let given = ty.elements();
        match inferred_dims[..] {
            [] if elements == given => {}
            [dim] if given > 0 && elements.is_multiple_of(given) => ty.shape[dim] = elements / given,
            [] | [_] => refuse!("{} has {elements} elements, which do not fill {}", self.ty(x), self.show(sizes)),
            _ => refuse!("only one size of {} may be -1", self.show(sizes)),
        }
        self.reshape(x, &ty.shape)
    }

    /// Leaves out dimensions of size 1.
    pub(super) fn squeeze(&mut self, x: ValueId, dims: &[usize]) -> EvalResult<ValueId> {
        self.reshape(x, &without(&self.ty(x).shape, dims))
    }

    pub(super) fn transpose(&mut self, x: ValueId, order: Vec<usize>) -> EvalResult<ValueId> {
        let shape: Vec<u64> = order.iter().map(|&dim| self.ty(x).shape[dim]).collect();
        if order.is_sorted() { Ok(x) } else { self.derive(Op::Transpose(order), &[x], shape) }
    }

    /// Transposes to `order`, or reverses the dimensions for `None`.
    pub fn transpose_to(&mut self, x: ValueId, order: &ExprValue) -> EvalResult<ValueId> {
        let mut axes = self.axes(x, order)?;
        if axes.len() != self.ty(x).rank() {
            refuse!("the order {} must name every axis of {}", self.show(order), self.ty(x));
        }
        if *order == ExprValue::None {
            axes.reverse();
        }
        self.transpose(x, axes)
    }

    pub fn broadcast(&mut self, x: ValueId, shape: &[u64]) -> EvalResult<ValueId> {
        let ty = self.ty(x);
        if broadcast_shapes(&ty.shape, shape).as_deref() != Some(shape) {
            refuse!("{ty} does not broadcast to {shape:?}");
        }
        if ty.shape == shape { Ok(x) } else { self.derive(Op::Map(Elementwise::Broadcast), &[x], shape) }
    }

    /// Joins tensors along an axis, or lists end to end.
    pub fn concat(&mut self, items: &ExprValue, axis: &ExprValue) -> EvalResult<ExprValue> {
        let items = self.list(items)?;
        if items.is_empty() {
            refuse!("there is nothing to join");
        }
        let lists: Option<Vec<&[ExprValue]>> = items.iter().map(ExprValue::as_list).collect();
        if let Some(lists) = lists
            && *axis == ExprValue::Int(0)
        {
            check_items(lists.iter().map(|list| list.len()).sum())?;
            return ExprValue::list(lists.concat());
        }
        self.concat_tensors(items, axis).map(ExprValue::Tensor)
    }

    fn concat_tensors(&mut self, items: &[ExprValue], axis: &ExprValue) -> EvalResult<ValueId> {
        let dtype = self.common_dtype(items)?;
        let mut tensors = Vec::new();
        for item in items {
            tensors.push(self.tensor_of(item, dtype)?);
        }
        let axis = self.axis(tensors[0], axis)?;
        let first = self.ty(tensors[0]);
        let mut shape = first.shape.clone();
        for &tensor in &tensors[1..] {
            let other = self.ty(tensor);
            if other.rank() != first.rank() || without(&other.shape, &[axis]) != without(&shape, &[axis]) {
                refuse!("{first} and {other} may differ only along axis {axis}");
            }
            shape[axis] = shape[axis].saturating_add(other.shape[axis]);
        }
        if let [only] = tensors[..] {
            return Ok(only);
        }
        self.derive(Op::Concat { axis }, &tensors, shape)
    }

    /// Joins tensors of one shape along a new axis. An item that is a list is stacked first.
    pub fn stack(&mut self, items: &ExprValue, axis: &ExprValue) -> EvalResult<ExprValue> {
        let leaves: Vec<ExprValue> = items.leaves().into_iter().cloned().collect();
        if leaves.is_empty() {
            refuse!("there is nothing to stack");
        }
        let axis = self.integer(axis, "an axis")?;
        // The type is chosen over all depths at once, so that a row of literals takes that of a tensor in another.
        let dtype = self.common_dtype(&leaves)?;
        self.stack_as(items, axis, dtype)
    }

    fn stack_as(&mut self, items: &ExprValue, axis: i64, dtype: DType) -> EvalResult<ExprValue> {
        let mut rows = Vec::new();
        let mut first_tensor = None;
        for item in self.list(items)? {
            let item = if item.as_tree().is_some() { self.stack_as(item, 0, dtype)? } else { item.clone() };
            let tensor = self.tensor_of(&item, dtype)?;
            let first = self.ty(*first_tensor.get_or_insert(tensor));
            let mut shape = self.shape(tensor);
            if first.shape != shape {
                refuse!("{first} and {} cannot be stacked, since their shapes differ", self.ty(tensor));
            }
            let Some(new_dim) = super::position(axis, shape.len() as u64 + 1) else {
                refuse!("axis {axis} is out of range for a stack of {first}");
            };
            shape.insert(new_dim as usize, 1);
            rows.push(ExprValue::Tensor(self.reshape(tensor, &shape)?));
        }
        self.concat(&ExprValue::list(rows)?, &ExprValue::Int(axis))
    }

    /// 0, 1, 2, … up to `size`, as a vector of `dtype`.
    pub fn iota(&mut self, size: u64, dtype: DType) -> EvalResult<ValueId> {
        if dtype.is_integer() || dtype == DType::Bool {
            // Refuses a type that cannot hold the last position.
            self.element(&ExprValue::Int(size.saturating_sub(1) as i64), dtype)?;
        }
        let counter = if dtype == DType::I64 { dtype } else { index_dtype(size) };
        let positions = self.add(Op::Iota, &[], TensorType::new(counter, [size]))?;
        self.cast(&ExprValue::Tensor(positions), dtype)
    }

    /// Reduces the sorted `axes` to size 1.
    pub(super) fn reduce(&mut self, reduction: Reduction, x: ValueId, axes: &[usize]) -> EvalResult<ValueId> {
        let mut shape = self.shape(x);
        for &axis in axes {
            shape[axis] = 1;
        }
        if axes.is_empty() { Ok(x) } else { self.derive(Op::Reduce { reduction, axes: axes.into() }, &[x], shape) }
    }

    /// Reduces one axis, a list of them or all, as NumPy does.
    pub fn reduce_over(
        &mut self,
        reduction: Reduction,
        x: ValueId,
        axis: &ExprValue,
        keepdims: &ExprValue,
    ) -> EvalResult<ValueId> {
        let axes = self.sorted_axes(x, axis)?;
        let ty = self.ty(x);
        if reduction != Reduction::Sum
            && let Some(empty) = axes.iter().find(|&&axis| ty.shape[axis] == 0)
        {
            refuse!("axis {empty} of {ty} is empty, so it has no extreme");
        }
        let reduced = self.reduce(reduction, x, &axes)?;
        if self.truth(keepdims, "`keepdims`")? { Ok(reduced) } else { self.squeeze(reduced, &axes) }
    }

    /// The cumulative sum along `axis`.
    pub fn scan(&mut self, x: ValueId, axis: usize) -> EvalResult<ValueId> {
        self.derive(Op::Scan { axis }, &[x], self.shape(x))
    }

    /// The positions of the `k` greatest elements along `axis`.
    pub fn top_positions(&mut self, x: ValueId, k: u64, axis: usize) -> EvalResult<ValueId> {
        let mut shape = self.shape(x);
        if k > shape[axis] {
            refuse!("k is {k}, but axis {axis} of {} has only {} elements", self.ty(x), shape[axis]);
        }
        shape[axis] = k;
        self.add(Op::TopK { axis }, &[x], TensorType::new(DType::I32, shape))
    }

    pub fn argsort(&mut self, x: ValueId, axis: usize) -> EvalResult<ValueId> {
        self.add(Op::ArgSort { axis }, &[x], TensorType::new(DType::I32, self.shape(x)))
    }
}

/// The narrowest index type that can count to `size`.
pub(super) fn index_dtype(size: u64) -> DType {
    if size > i32::MAX as u64 { DType::I64 } else { DType::I32 }
}

/// All items but those at `positions`.
pub(super) fn without<T: Copy>(items: &[T], positions: &[usize]) -> Vec<T> {
    let kept = (0..items.len()).filter(|position| !positions.contains(position));
    kept.map(|position| items[position]).collect()
}
