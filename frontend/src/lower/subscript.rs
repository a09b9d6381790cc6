//! `x[...]` on lists as in Python, on tensors as in NumPy, and on element types, where it makes a tensor type.

use super::shape::index_dtype;
use super::value::Value;
use super::{Builder, Mode, check_size, position};
use crate::diagnostics::{Outcome, refuse};
use crate::syntax::ast::Subscript;
use tg_ir::ids::ValueId;
use tg_ir::op::{Elementwise, Op, Stride, from_end};
use tg_ir::types::TensorType;

/// What subscripts pick out of a tensor.
struct Selection {
    /// The stride and the count for each dimension of the tensor.
    slices: Vec<(Stride, u64)>,
    /// The shape once single positions are dropped and `None`s inserted.
    shape: Vec<u64>,
    /// Indices that are not single constants, each with its dimension of `shape`.
    lookups: Vec<(usize, Value)>,
}

impl Builder {
    pub fn subscript(&mut self, value: &Value, subscripts: &[Subscript<Value>]) -> Outcome<Value> {
        match (value, value.as_list(), subscripts) {
            (Value::Tensor(x), ..) => {
                let start = self.graph.len();
                let part = self.select(*x, subscripts)?;
                self.fresh(&Value::Tensor(part), start)
            }
            (Value::DType(dtype), ..) => {
                let size = |subscript: &Subscript<Value>| match subscript {
                    Subscript::At(size) => self.count(size, "a size"),
                    _ => refuse!("a tensor type lists its sizes, as in `{dtype}[2, 3]`"),
                };
                let ty = TensorType::new(*dtype, subscripts.iter().map(size).collect::<Outcome<Vec<_>>>()?);
                check_size(&ty)?;
                Ok(Value::Type(ty.into()))
            }
            (_, Some(items), [Subscript::At(index)]) => Ok(items[self.item_number(items, index)?].clone()),
            (_, Some(items), [Subscript::Slice(bounds)]) => {
                let (Stride { start, step }, count) = self.stride(bounds, items.len() as u64)?;
                Value::list((0..count as i64).map(|at| items[(start as i64 + at * step) as usize].clone()))
            }
            (_, Some(_), _) => refuse!("a list takes one index or one slice"),
            _ => self.expected("a tensor or a list", value),
        }
    }

    pub fn item_number(&self, items: &[Value], index: &Value) -> Outcome<usize> {
        let index = self.integer(index, "an index into a list")?;
        match position(index, items.len() as u64) {
            Some(position) => Ok(position as usize),
            None => refuse!("the index {index} is out of range for a list of {}", items.len()),
        }
    }

    /// Python's `slice.indices`, as a stride and a count.
    fn stride(&self, bounds: &[Option<Value>; 3], size: u64) -> Outcome<(Stride, u64)> {
        let given = |at: usize| match &bounds[at] {
            None | Some(Value::None) => Ok(None),
            Some(bound @ Value::Tensor(_)) => refuse!(
                "the bounds of a slice must be constant, but one is {}", self.show(bound);
                "use `dynamic_slice(x, start, size: n, axis: a)`"
            ),
            Some(bound) => self.integer(bound, "a slice").map(Some),
        };
        let (size, step) = (size as i64, given(2)?.unwrap_or(1));
        if step == 0 {
            refuse!("the step of a slice cannot be 0");
        }
        let (first, last) = if step > 0 { (0, size) } else { (size - 1, -1) };
        let clamped = |bound: i64| from_end(bound, size).clamp(first.min(last), first.max(last));
        let (start, stop) = (given(0)?.map_or(first, clamped), given(1)?.map_or(last, clamped));
        let count = (((stop - start) * step.signum()).max(0) as u64).div_ceil(step.unsigned_abs());
        Ok((Stride { start: if count > 0 { start as u64 } else { 0 }, step: if count > 1 { step } else { 1 } }, count))
    }

    fn selection(&self, ty: &TensorType, subscripts: &[Subscript<Value>]) -> Outcome<Selection> {
        let ellipses = subscripts.iter().filter(|subscript| matches!(subscript, Subscript::Ellipsis)).count();
        let new = subscripts.iter().filter(|subscript| matches!(subscript, Subscript::At(Value::None))).count();
        let given = subscripts.len() - ellipses - new;
        if given > ty.rank() {
            refuse!("{given} subscript(s) are too many for {ty}");
        }
        if ellipses > 1 {
            refuse!("`...` may appear only once");
        }
        let mut selection = Selection { slices: Vec::new(), shape: Vec::new(), lookups: Vec::new() };
        let implied = (ellipses == 0).then_some(&Subscript::Ellipsis);
        for subscript in subscripts.iter().chain(implied) {
            let sizes = &ty.shape[selection.slices.len()..];
            let kept = match subscript {
                Subscript::At(Value::None) => {
                    selection.shape.push(1);
                    vec![]
                }
                Subscript::At(Value::Int(index)) => {
                    let Some(start) = position(*index, sizes[0]) else {
                        refuse!("the index {index} is out of range for axis {} of {ty}", selection.slices.len());
                    };
                    selection.slices.push((Stride { start, step: 1 }, 1));
                    vec![]
                }
                Subscript::At(ids) => {
                    selection.lookups.push((selection.shape.len(), ids.clone()));
                    vec![(Stride::WHOLE, sizes[0])]
                }
                Subscript::Slice(bounds) => vec![self.stride(bounds, sizes[0])?],
                Subscript::Ellipsis => sizes[..ty.rank() - given].iter().map(|&size| (Stride::WHOLE, size)).collect(),
            };
            selection.shape.extend(kept.iter().map(|slice| slice.1));
            selection.slices.extend(kept);
        }
        Ok(selection)
    }

    pub(super) fn slice(&mut self, x: ValueId, slices: &[(Stride, u64)]) -> Outcome<ValueId> {
        let (strides, shape): (Vec<Stride>, Vec<u64>) = slices.iter().copied().unzip();
        let whole = shape == self.ty(x).shape && strides.iter().all(|&stride| stride == Stride::WHOLE);
        if whole { Ok(x) } else { self.derive(Op::Slice(strides), &[x], shape) }
    }

    fn select(&mut self, x: ValueId, subscripts: &[Subscript<Value>]) -> Outcome<ValueId> {
        let Selection { slices, shape, lookups } = self.selection(self.ty(x), subscripts)?;
        let sliced = self.slice(x, &slices)?;
        let mut x = self.reshape(sliced, &shape)?;
        let mut arrays = 0;
        for (axis, ids) in lookups.iter().rev() {
            let ids = self.indices(ids, "index", shape[*axis], 1, Mode::Raise)?;
            arrays += usize::from(self.ty(ids).rank() > 0);
            x = self.gather(x, ids, *axis)?;
        }
        // NumPy pairs several arrays of indices up, and moves the dimensions of separated ones to the front.
        let picks = |subscript: &Subscript<Value>| matches!(subscript, Subscript::At(index) if *index != Value::None);
        let groups = subscripts.split(|subscript| !picks(subscript)).filter(|group| !group.is_empty()).count();
        if arrays > 1 || arrays == 1 && groups > 1 {
            refuse!(
                "a tensor of indices goes only with slices and with single indices right next to it";
                "use `take` or `take_along_axis` for one axis at a time"
            );
        }
        Ok(x)
    }

    /// `x` after `x[subscripts] = value`.
    pub fn overwrite(&mut self, x: ValueId, subscripts: &[Subscript<Value>], value: &Value) -> Outcome<ValueId> {
        let Selection { slices, shape, lookups } = self.selection(self.ty(x), subscripts)?;
        if !lookups.is_empty() {
            refuse!("an assignment takes only constant subscripts"; "use `update` or `scatter_add`");
        }
        let patch = self.tensor_of(value, self.ty(x).dtype)?;
        let patch = self.broadcast(patch, &shape)?;
        let mut patch = self.reshape(patch, &slices.iter().map(|slice| slice.1).collect::<Vec<_>>())?;
        // The patch grows to full size one dimension at a time.
        let mut region = slices;
        for (axis, size) in self.shape(x).into_iter().enumerate() {
            let (stride, count) = std::mem::replace(&mut region[axis], (Stride::WHOLE, size));
            if (stride, count) != region[axis] {
                let mut ids = Value::Tensor(self.iota(count, index_dtype(size))?);
                if stride.step != 1 {
                    ids = self.elementwise(Elementwise::Mul, &[ids, Value::Int(stride.step)])?;
                }
                let ids = self.elementwise(Elementwise::Add, &[ids, Value::Int(stride.start as i64)])?;
                let (base, ids) = (self.slice(x, &region)?, self.tensor(&ids)?);
                patch = self.scatter(base, ids, &Value::Tensor(patch), axis, false)?;
            }
        }
        Ok(patch)
    }
}
