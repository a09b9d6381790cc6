//! `x[...]` on lists as in Python, on tensors as in NumPy, and on element types, where it makes a tensor type.

use super::shape::index_dtype;
use super::value::ExprValue;
use super::{EntryBuilder, IndexedDim, OutOfRangeMode, check_size, position};
use crate::diagnostics::{EvalResult, refuse};
use crate::syntax::ast::{SliceBounds, Subscript};
use tg_ir::ids::ValueId;
use tg_ir::op::{Elementwise, Op, Stride, from_end};
use tg_ir::types::{DType, TensorType};

/// The positions that are taken from one dimension, or from a list.
#[derive(Clone, Copy, PartialEq)]
struct DimSlice {
    stride: Stride,
    count: u64,
}

impl DimSlice {
    fn whole(size: u64) -> Self {
        Self { stride: Stride::WHOLE, count: size }
    }
}

/// An index that is not a single constant, and so needs a gather. NumPy calls it an advanced index.
struct AdvancedIndex {
    /// A dimension of [`TensorSelection::shape`].
    axis: usize,
    indices: ExprValue,
}

/// What subscripts pick out of a tensor: a slice, then a reshape, then gathers.
#[derive(Default)]
struct TensorSelection {
    /// One for each dimension of the tensor.
    slices: Vec<DimSlice>,
    /// The shape once single positions are dropped and `None`s inserted.
    shape: Vec<u64>,
    advanced: Vec<AdvancedIndex>,
}

impl TensorSelection {
    /// Slices the next dimension, which stays in the result.
    fn keep_dim(&mut self, slice: DimSlice) {
        self.shape.push(slice.count);
        self.slices.push(slice);
    }
}

/// The number of runs of adjacent indices, between which stand slices, `...` or `None`.
fn count_index_runs(subscripts: &[Subscript<ExprValue>]) -> usize {
    let runs = subscripts.split(|subscript| !matches!(subscript, Subscript::At(index) if *index != ExprValue::None));
    runs.filter(|run| !run.is_empty()).count()
}

impl EntryBuilder {
    pub fn subscript(&mut self, value: &ExprValue, subscripts: &[Subscript<ExprValue>]) -> EvalResult<ExprValue> {
        match value {
            ExprValue::Tensor(x) => {
                let first_new_node = self.graph.len();
                let selected = self.subscript_tensor(*x, subscripts)?;
                self.fresh(&ExprValue::Tensor(selected), first_new_node)
            }
            ExprValue::DType(dtype) => self.tensor_type(*dtype, subscripts),
            _ => match value.as_list() {
                Some(items) => self.subscript_list(items, subscripts),
                None => self.expected("a tensor or a list", value),
            },
        }
    }

    /// The type `dtype[sizes]`.
    fn tensor_type(&self, dtype: DType, sizes: &[Subscript<ExprValue>]) -> EvalResult<ExprValue> {
        let mut shape = Vec::new();
        for subscript in sizes {
            let Subscript::At(size) = subscript else {
                refuse!("a tensor type lists its sizes, as in `{dtype}[2, 3]`");
            };
            shape.push(self.count(size, "a size")?);
        }
        let ty = TensorType::new(dtype, shape);
        check_size(&ty)?;
        Ok(ExprValue::Type(ty.into()))
    }

    fn subscript_list(&self, items: &[ExprValue], subscripts: &[Subscript<ExprValue>]) -> EvalResult<ExprValue> {
        match subscripts {
            [Subscript::At(index)] => Ok(items[self.item_number(items, index)?].clone()),
            [Subscript::Slice(bounds)] => {
                let DimSlice { stride, count } = self.resolve_slice(bounds, items.len() as u64)?;
                let positions = (0..count as i64).map(|index| stride.start as i64 + index * stride.step);
                ExprValue::list(positions.map(|position| items[position as usize].clone()))
            }
            _ => refuse!("a list takes one index or one slice"),
        }
    }

    /// The position among `items` that `index` means, counted from the end if it is negative.
    pub fn item_number(&self, items: &[ExprValue], index: &ExprValue) -> EvalResult<usize> {
        let index = self.integer(index, "an index into a list")?;
        match position(index, items.len() as u64) {
            Some(position) => Ok(position as usize),
            None => refuse!("the index {index} is out of range for a list of {}", items.len()),
        }
    }

    /// A start, a stop or a step, unless it is left out.
    fn slice_bound(&self, bound: Option<&ExprValue>) -> EvalResult<Option<i64>> {
        match bound {
            None | Some(ExprValue::None) => Ok(None),
            Some(bound @ ExprValue::Tensor(_)) => refuse!(
                "the bounds of a slice must be constant, but one is {}", self.show(bound);
                "use `dynamic_slice(x, start, size: n, axis: a)`"
            ),
            Some(bound) => self.integer(bound, "a slice").map(Some),
        }
    }

    /// Python's `slice.indices`.
    fn resolve_slice(&self, bounds: &SliceBounds<ExprValue>, size: u64) -> EvalResult<DimSlice> {
        let size = size as i64;
        let step = self.slice_bound(bounds.step.as_ref())?.unwrap_or(1);
        if step == 0 {
            refuse!("the step of a slice cannot be 0");
        }
        // The stop is exclusive, so a slice that runs backwards stops at -1.
        let default_start = if step > 0 { 0 } else { size - 1 };
        let default_stop = if step > 0 { size } else { -1 };
        let lowest = default_start.min(default_stop);
        let highest = default_start.max(default_stop);
        let clamp = |bound: i64| from_end(bound, size).clamp(lowest, highest);
        let start = self.slice_bound(bounds.start.as_ref())?.map_or(default_start, clamp);
        let stop = self.slice_bound(bounds.stop.as_ref())?.map_or(default_stop, clamp);
        let distance = ((stop - start) * step.signum()).max(0) as u64;
        let count = distance.div_ceil(step.unsigned_abs());

        // A start or a step that has no effect is normalised, so that equal slices are equal ops.
        let start = if count > 0 { start as u64 } else { 0 };
        let step = if count > 1 { step } else { 1 };
        Ok(DimSlice { stride: Stride { start, step }, count })
    }

    fn resolve_subscripts(&self, ty: &TensorType, subscripts: &[Subscript<ExprValue>]) -> EvalResult<TensorSelection> {
        let mut ellipses = 0;
        let mut indexed_dims = 0;
        for subscript in subscripts {
            match subscript {
                Subscript::Ellipsis => ellipses += 1,
                Subscript::At(ExprValue::None) => {}
                Subscript::At(_) | Subscript::Slice(_) => indexed_dims += 1,
            }
        }
        if indexed_dims > ty.rank() {
            refuse!("{indexed_dims} subscript(s) are too many for {ty}");
        }
        if ellipses > 1 {
            refuse!("`...` may appear only once");
        }

        let mut selection = TensorSelection::default();
        // Dimensions that no subscript reaches are kept whole, as if `...` came last.
        let implied_ellipsis = (ellipses == 0).then_some(&Subscript::Ellipsis);
        for subscript in subscripts.iter().chain(implied_ellipsis) {
            let dim = selection.slices.len();
            match subscript {
                Subscript::At(ExprValue::None) => selection.shape.push(1),
                Subscript::At(ExprValue::Int(index)) => {
                    let Some(start) = position(*index, ty.shape[dim]) else {
                        refuse!("the index {index} is out of range for axis {dim} of {ty}");
                    };
                    selection.slices.push(DimSlice { stride: Stride { start, step: 1 }, count: 1 });
                }
                Subscript::At(indices) => {
                    selection.advanced.push(AdvancedIndex { axis: selection.shape.len(), indices: indices.clone() });
                    selection.keep_dim(DimSlice::whole(ty.shape[dim]));
                }
                Subscript::Slice(bounds) => selection.keep_dim(self.resolve_slice(bounds, ty.shape[dim])?),
                Subscript::Ellipsis => {
                    for &size in &ty.shape[dim..dim + ty.rank() - indexed_dims] {
                        selection.keep_dim(DimSlice::whole(size));
                    }
                }
            }
        }
        Ok(selection)
    }

    fn slice(&mut self, x: ValueId, slices: &[DimSlice]) -> EvalResult<ValueId> {
        let strides: Vec<Stride> = slices.iter().map(|slice| slice.stride).collect();
        let shape: Vec<u64> = slices.iter().map(|slice| slice.count).collect();
        let is_whole = shape == self.ty(x).shape && strides.iter().all(|&stride| stride == Stride::WHOLE);
        if is_whole { Ok(x) } else { self.derive(Op::Slice(strides), &[x], shape) }
    }

    fn subscript_tensor(&mut self, x: ValueId, subscripts: &[Subscript<ExprValue>]) -> EvalResult<ValueId> {
        let TensorSelection { slices, shape, advanced } = self.resolve_subscripts(self.ty(x), subscripts)?;
        let sliced = self.slice(x, &slices)?;
        let mut selected = self.reshape(sliced, &shape)?;

        // The last axis goes first, since a gather renumbers the axes that follow its own.
        let mut index_arrays = 0;
        for AdvancedIndex { axis, indices } in advanced.iter().rev() {
            let indexed = IndexedDim { noun: "index", size: shape[*axis], window: 1, mode: OutOfRangeMode::Raise };
            let indices = self.indices(indices, indexed)?;
            if self.ty(indices).rank() > 0 {
                index_arrays += 1;
            }
            selected = self.gather(selected, indices, *axis)?;
        }

        // NumPy pairs several arrays of indices up, and moves the dimensions of separated ones to the front. One
        // gather after another would give something else, so those cases are refused.
        if index_arrays > 1 || index_arrays == 1 && count_index_runs(subscripts) > 1 {
            refuse!(
                "a tensor of indices goes only with slices and with single indices right next to it";
                "use `take` or `take_along_axis` for one axis at a time"
            );
        }
        Ok(selected)
    }

    /// `x` after `x[subscripts] = value`.
    pub fn overwrite(
        &mut self,
        x: ValueId,
        subscripts: &[Subscript<ExprValue>],
        value: &ExprValue,
    ) -> EvalResult<ValueId> {
        let TensorSelection { slices, shape, advanced } = self.resolve_subscripts(self.ty(x), subscripts)?;
        if !advanced.is_empty() {
            refuse!("an assignment takes only constant subscripts"; "use `update` or `scatter_add`");
        }
        let full_rank_shape: Vec<u64> = slices.iter().map(|slice| slice.count).collect();
        let mut patch = self.tensor_of(value, self.ty(x).dtype)?;
        patch = self.broadcast(patch, &shape)?;
        patch = self.reshape(patch, &full_rank_shape)?;

        // A scatter indexes one axis, so the patch grows to full size one dimension at a time: it is scattered into
        // the region of `x` that is whole along that dimension too.
        let mut region = slices;
        for (axis, size) in self.shape(x).into_iter().enumerate() {
            let slice = region[axis];
            if slice == DimSlice::whole(size) {
                continue;
            }
            region[axis] = DimSlice::whole(size);
            let positions = self.slice_positions(slice, size)?;
            let base = self.slice(x, &region)?;
            patch = self.scatter(base, positions, &ExprValue::Tensor(patch), axis, false)?;
        }
        Ok(patch)
    }

    /// The vector `start + step * iota(count)`, in a type that can index a dimension of `size`.
    fn slice_positions(&mut self, slice: DimSlice, size: u64) -> EvalResult<ValueId> {
        let Stride { start, step } = slice.stride;
        let mut offsets = ExprValue::Tensor(self.iota(slice.count, index_dtype(size))?);
        if step != 1 {
            offsets = self.elementwise(Elementwise::Mul, &[offsets, ExprValue::Int(step)])?;
        }
        let positions = self.elementwise(Elementwise::Add, &[offsets, ExprValue::Int(start as i64)])?;
        self.tensor(&positions)
    }
}
