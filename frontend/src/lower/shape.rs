//! Operations that move, repeat or reduce the elements of a tensor.

use super::value::{Value, check_items};
use super::{Builder, check_size, one_or_list};
use crate::diagnostics::{Outcome, refuse};
use tg_ir::ids::ValueId;
use tg_ir::op::{Elementwise, Op, Reduction, broadcast_shapes};
use tg_ir::types::{DType, Scalar, TensorType};

impl Builder {
    pub(super) fn reshape(&mut self, x: ValueId, shape: &[u64]) -> Outcome<ValueId> {
        if self.ty(x).shape == shape { Ok(x) } else { self.derive(Op::Reshape, &[x], shape) }
    }

    /// Reshapes to sizes of which one may be -1.
    pub fn reshape_to(&mut self, x: ValueId, sizes: &Value) -> Outcome<ValueId> {
        let items = one_or_list(sizes);
        let free: Vec<usize> = (0..items.len()).filter(|&dim| items[dim] == Value::Int(-1)).collect();
        let size = |item: &Value| if *item == Value::Int(-1) { Ok(1) } else { self.count(item, "a size") };
        let mut ty = TensorType::new(self.ty(x).dtype, items.iter().map(size).collect::<Outcome<Vec<_>>>()?);
        check_size(&ty)?;
        let (elements, given) = (self.ty(x).elements(), ty.elements());
        match free[..] {
            [] if elements == given => {}
            [dim] if given > 0 && elements.is_multiple_of(given) => ty.shape[dim] = elements / given,
            [] | [_] => refuse!("{} has {elements} elements, which do not fill {}", self.ty(x), self.show(sizes)),
            _ => refuse!("only one size of {} may be -1", self.show(sizes)),
        }
        self.reshape(x, &ty.shape)
    }

    /// Leaves out dimensions of size 1.
    pub(super) fn squeeze(&mut self, x: ValueId, dims: &[usize]) -> Outcome<ValueId> {
        self.reshape(x, &without(&self.ty(x).shape, dims))
    }

    pub(super) fn transpose(&mut self, x: ValueId, order: Vec<usize>) -> Outcome<ValueId> {
        let shape: Vec<u64> = order.iter().map(|&dim| self.ty(x).shape[dim]).collect();
        if order.is_sorted() { Ok(x) } else { self.derive(Op::Transpose(order), &[x], shape) }
    }

    /// Transposes to `order`, or reverses the dimensions for `None`.
    pub fn transpose_to(&mut self, x: ValueId, order: &Value) -> Outcome<ValueId> {
        let mut axes = self.axes(x, order)?;
        if axes.len() != self.ty(x).rank() {
            refuse!("the order {} must name every axis of {}", self.show(order), self.ty(x));
        }
        if *order == Value::None {
            axes.reverse();
        }
        self.transpose(x, axes)
    }

    pub fn broadcast(&mut self, x: ValueId, shape: &[u64]) -> Outcome<ValueId> {
        let ty = self.ty(x);
        if broadcast_shapes(&ty.shape, shape).as_deref() != Some(shape) {
            refuse!("{ty} does not broadcast to {shape:?}");
        }
        if ty.shape == shape { Ok(x) } else { self.derive(Op::Map(Elementwise::Broadcast), &[x], shape) }
    }

    /// Joins tensors along an axis, or lists end to end.
    pub fn concat(&mut self, parts: &Value, axis: &Value) -> Outcome<Value> {
        let parts = self.list(parts)?;
        if parts.is_empty() {
            refuse!("there is nothing to join");
        }
        if let (Some(lists), Value::Int(0)) = (parts.iter().map(Value::as_list).collect::<Option<Vec<_>>>(), axis) {
            check_items(lists.iter().map(|list| list.len()).sum())?;
            return Value::list(lists.concat());
        }
        let dtype = self.common_dtype(parts)?;
        let tensors = parts.iter().map(|part| self.tensor_of(part, dtype)).collect::<Outcome<Vec<_>>>()?;
        let axis = self.axis(tensors[0], axis)?;
        let first = self.ty(tensors[0]);
        let mut shape = first.shape.clone();
        for other in tensors[1..].iter().map(|&other| self.ty(other)) {
            if other.rank() != first.rank() || without(&other.shape, &[axis]) != without(&shape, &[axis]) {
                refuse!("{first} and {other} may differ only along axis {axis}");
            }
            shape[axis] = shape[axis].saturating_add(other.shape[axis]);
        }
        Ok(Value::Tensor(if let [only] = tensors[..] {
            only
        } else {
            self.derive(Op::Concat { axis }, &tensors, shape)?
        }))
    }

    /// Joins tensors of one shape along a new axis. An item that is a list is stacked first.
    pub fn stack(&mut self, parts: &Value, axis: &Value) -> Outcome<Value> {
        let leaves: Vec<Value> = parts.leaves().into_iter().cloned().collect();
        if leaves.is_empty() {
            refuse!("there is nothing to stack");
        }
        self.stack_as(parts, self.integer(axis, "an axis")?, self.common_dtype(&leaves)?)
    }

    fn stack_as(&mut self, parts: &Value, axis: i64, dtype: DType) -> Outcome<Value> {
        let (mut rows, mut first) = (Vec::new(), None);
        for part in self.list(parts)? {
            let part = if part.as_tree().is_some() { self.stack_as(part, 0, dtype)? } else { part.clone() };
            let part = self.tensor_of(&part, dtype)?;
            let (first, mut shape) = (self.ty(*first.get_or_insert(part)), self.shape(part));
            if first.shape != shape {
                refuse!("{first} and {} cannot be stacked, since their shapes differ", self.ty(part));
            }
            let Some(at) = super::position(axis, shape.len() as u64 + 1) else {
                refuse!("axis {axis} is out of range for a stack of {first}");
            };
            shape.insert(at as usize, 1);
            rows.push(Value::Tensor(self.reshape(part, &shape)?));
        }
        self.concat(&Value::list(rows)?, &Value::Int(axis))
    }

    /// One amount for both sides of a dimension, or `[before, after]`.
    fn margins(&self, value: &Value) -> Outcome<[u64; 2]> {
        match one_or_list(value) {
            [both] => Ok([self.count(both, "padding")?; 2]),
            [before, after] => Ok([self.count(before, "padding")?, self.count(after, "padding")?]),
            _ => self.expected("padding as `[before, after]`", value),
        }
    }

    /// Pads the last dimensions, one for each of `margins`.
    pub(super) fn pad_with(&mut self, x: ValueId, margins: &[[u64; 2]], value: Scalar) -> Outcome<ValueId> {
        let mut shape = self.shape(x);
        let mut before = vec![0; shape.len()];
        for (dim, margin) in (shape.len() - margins.len()..).zip(margins) {
            before[dim] = margin[0];
            shape[dim] = shape[dim].saturating_add(margin[0]).saturating_add(margin[1]);
        }
        if shape == self.ty(x).shape { Ok(x) } else { self.derive(Op::Pad { before, value }, &[x], shape) }
    }

    pub fn pad(&mut self, x: ValueId, widths: &Value, value: &Value) -> Outcome<ValueId> {
        let ty = self.ty(x);
        let margins = match one_or_list(widths) {
            [Value::Int(_), ..] => vec![self.margins(widths)?; ty.rank()],
            [all] => vec![self.margins(all)?; ty.rank()],
            each if each.len() == ty.rank() => each.iter().map(|pair| self.margins(pair)).collect::<Outcome<_>>()?,
            _ => refuse!("{ty} needs a `[before, after]` for each dimension, not {}", self.show(widths)),
        };
        let is_zero = *value == Value::Int(0);
        let value = if is_zero { Scalar::Int(0).cast(ty.dtype) } else { self.element(value, ty.dtype)? };
        self.pad_with(x, &margins, value)
    }

    /// Pads with the identity of `reduction`, then turns each dimension after the second into (position, tap).
    pub fn windows(&mut self, x: ValueId, settings: [&Value; 4], reduction: Reduction) -> Outcome<ValueId> {
        let ty = self.ty(x).clone();
        if !(3..=5).contains(&ty.rank()) {
            refuse!("expected a batch, channels and one to three spatial dimensions, found {ty}");
        }
        let spatial = ty.rank() - 2;
        let each = |value: &Value, what: &str| match value.as_list() {
            None => Ok(vec![value.clone(); spatial]),
            Some(list) if list.len() == spatial => Ok(list.to_vec()),
            Some(_) => refuse!("{ty} has {spatial} spatial dimension(s), but {what} is {}", self.show(value)),
        };
        let positive = |value: &Value, what: &str| -> Outcome<Vec<u64>> {
            let numbers = each(value, what)?.iter().map(|item| self.count(item, what)).collect::<Outcome<Vec<_>>>()?;
            if numbers.iter().any(|number| !(1..=TensorType::MAX_ELEMENTS).contains(number)) {
                refuse!("{what} must be between 1 and 2^48, but is {}", self.show(value));
            }
            Ok(numbers)
        };
        let [size, stride, pad, dilation] = settings;
        let (sizes, strides) = (positive(size, "the window's size")?, positive(stride, "`stride`")?);
        let dilations = positive(dilation, "`dilation`")?;
        let margins = each(pad, "`pad`")?.iter().map(|item| self.margins(item)).collect::<Outcome<Vec<_>>>()?;
        let mut x = self.pad_with(x, &margins, reduction.identity(ty.dtype))?;
        for dim in 0..spatial {
            let (axis, stride, dilation) = (2 + 2 * dim, strides[dim], dilations[dim]);
            let mut shape = self.shape(x);
            let reach = (sizes[dim] - 1).saturating_mul(dilation).saturating_add(1);
            let Some(slack) = shape[axis].checked_sub(reach) else {
                refuse!("a window of {reach} is wider than axis {} of {ty}, padded to {}", 2 + dim, shape[axis]);
            };
            shape.splice(axis..=axis, [slack / stride + 1, sizes[dim]]);
            x = self.derive(Op::Window { axis, stride, dilation }, &[x], shape)?;
        }
        Ok(x)
    }

    pub fn iota(&mut self, size: u64, dtype: DType) -> Outcome<ValueId> {
        if dtype.is_integer() || dtype == DType::Bool {
            self.element(&Value::Int(size.saturating_sub(1) as i64), dtype)?;
        }
        let counter = if dtype == DType::I64 { dtype } else { index_dtype(size) };
        let positions = self.add(Op::Iota, &[], TensorType::new(counter, [size]))?;
        self.cast(&Value::Tensor(positions), dtype)
    }

    /// Reduces the sorted `axes` to size 1.
    pub(super) fn reduce(&mut self, reduction: Reduction, x: ValueId, axes: &[usize]) -> Outcome<ValueId> {
        let mut shape = self.shape(x);
        axes.iter().for_each(|&axis| shape[axis] = 1);
        if axes.is_empty() { Ok(x) } else { self.derive(Op::Reduce { reduction, axes: axes.into() }, &[x], shape) }
    }

    /// Reduces one axis, a list of them or all, as NumPy does.
    pub fn reduce_over(&mut self, reduction: Reduction, x: ValueId, axis: &Value, keep: &Value) -> Outcome<ValueId> {
        let axes = self.sorted_axes(x, axis)?;
        if let Some(empty) = axes.iter().find(|&&axis| self.ty(x).shape[axis] == 0 && reduction != Reduction::Sum) {
            refuse!("axis {empty} of {} is empty, so it has no extreme", self.ty(x));
        }
        let reduced = self.reduce(reduction, x, &axes)?;
        if self.truth(keep, "`keepdims`")? { Ok(reduced) } else { self.squeeze(reduced, &axes) }
    }

    pub fn scan(&mut self, x: ValueId, axis: usize) -> Outcome<ValueId> {
        self.derive(Op::Scan { axis }, &[x], self.shape(x))
    }

    /// The positions of the `k` greatest elements along `axis`.
    pub fn top_positions(&mut self, x: ValueId, k: u64, axis: usize) -> Outcome<ValueId> {
        let mut shape = self.shape(x);
        if k > shape[axis] {
            refuse!("k is {k}, but axis {axis} of {} has only {} elements", self.ty(x), shape[axis]);
        }
        shape[axis] = k;
        self.add(Op::TopK { axis }, &[x], TensorType::new(DType::I32, shape))
    }
}

/// The narrowest index type that can count to `size`.
pub(super) fn index_dtype(size: u64) -> DType {
    if size > i32::MAX as u64 { DType::I64 } else { DType::I32 }
}

/// All items but those at `positions`.
pub(super) fn without<T: Copy>(items: &[T], positions: &[usize]) -> Vec<T> {
    (0..items.len()).filter(|at| !positions.contains(at)).map(|at| items[at]).collect()
}
