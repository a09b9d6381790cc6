//! Gathers and scatters, and the indices that they take.

use super::shape::{index_dtype, without};
use super::value::ExprValue;
use super::{EntryBuilder, check_size};
use crate::diagnostics::{EvalResult, refuse};
use tg_ir::check::{CheckedTensor, Interval, RangeCheck, RangeRule};
use tg_ir::ids::ValueId;
use tg_ir::op::{Elementwise, Op, Subscripts, broadcast_shapes, from_end};
use tg_ir::types::{DType, Scalar, TensorType};

/// `count` labels, from `first` on.
pub(super) fn labels(first: u8, count: usize) -> Vec<u8> {
    (first..).take(count).collect()
}

/// `items` with the one at `axis` replaced by all of `others`.
fn spliced<T: Copy>(items: &[T], axis: usize, others: &[T]) -> Vec<T> {
    [&items[..axis], others, &items[axis + 1..]].concat()
}

/// What becomes of an index that is out of range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutOfRangeMode {
    /// The call fails. It is clipped too, since the host learns of it only around the call.
    Raise,
    Clip,
    /// It is left as it is, so that a scatter skips it.
    Drop,
}

/// A check that counts only if a result depends on `guarded`, so that dead code needs no weights and raises nothing.
pub struct PendingCheck {
    pub guarded: Option<ValueId>,
    pub value: ValueId,
    pub rule: RangeRule,
}

impl PendingCheck {
    /// The check, if it counts in a graph of which these values are `needed`.
    pub fn if_live(&self, needed: &[bool]) -> Option<RangeCheck<ValueId>> {
        let is_live = self.guarded.is_none_or(|guarded| needed[guarded.index()]);
        is_live.then(|| RangeCheck { tensor: CheckedTensor::Computed(self.value), rule: self.rule.clone() })
    }
}

/// The dimension that indices point into. Each index is the start of a window.
#[derive(Clone, Copy)]
pub struct IndexedDim<'a> {
    /// What messages call an index.
    pub noun: &'a str,
    pub size: u64,
    /// The number of elements that are taken from each index on.
    pub window: u64,
    pub mode: OutOfRangeMode,
}

impl IndexedDim<'_> {
    /// The last start at which the window fits. It is negative if there is none.
    fn last_start(self) -> i64 {
        self.size as i64 - self.window as i64
    }

    /// Where a window may start. A negative start counts from the end.
    fn allowed_starts(self) -> Vec<Interval> {
        let size = self.size as i64;
        let window = self.window as i64;
        match window {
            _ if window > size => vec![],
            0 | 1 => vec![Interval::new(-size, self.last_start())],
            // A window that starts just before the end would run over it, so there is a gap below 0.
            _ => vec![Interval::new(0, self.last_start()), Interval::new(-size, -window)],
        }
    }

    /// A constant index, counted from the front. It is checked now, not when the model runs.
    fn resolve_constant(self, index: i64) -> EvalResult<i64> {
        let Self { size, window, mode, .. } = self;
        let last_start = self.last_start();
        let start = from_end(index, size as i64);
        if (0..=last_start).contains(&start) {
            return Ok(start);
        }
        match mode {
            OutOfRangeMode::Clip if last_start >= 0 => Ok(start.clamp(0, last_start)),
            // It stays out of range, but comes near enough to fit the index type.
            OutOfRangeMode::Drop => Ok(start.clamp(-(window as i64), size as i64)),
            _ if window == 1 => refuse!("the index {index} is out of range for a size of {size}"),
            _ => refuse!("{window} elements from {index} on are out of range for a size of {size}"),
        }
    }
}

/// The labels and the type of `take(table, indices, axis)`, which its gather and its scatter share.
struct TakeSignature {
    table_labels: Vec<u8>,
    index_labels: Vec<u8>,
    row_labels: Vec<u8>,
    rows_type: TensorType,
}

/// The dimensions but `axis` in which `shape` is broadcast to `result_shape`.
fn broadcast_dims(shape: &[u64], result_shape: &[u64], axis: usize) -> Vec<usize> {
    (0..shape.len()).filter(|&dim| dim != axis && shape[dim] != result_shape[dim]).collect()
}

impl EntryBuilder {
    /// Reads the argument `mode`.
    pub fn mode(&self, value: &ExprValue) -> EvalResult<OutOfRangeMode> {
        match value {
            ExprValue::Text(text) if &**text == "raise" => Ok(OutOfRangeMode::Raise),
            ExprValue::Text(text) if &**text == "clip" => Ok(OutOfRangeMode::Clip),
            ExprValue::Text(text) if &**text == "drop" => Ok(OutOfRangeMode::Drop),
            _ => self.expected(r#""raise", "clip" or "drop" for `mode`"#, value),
        }
    }

    /// Makes a call fail unless each element of `value` is in one of the `intervals`, a list of `[least, greatest]`.
    pub fn check(
        &mut self,
        guarded: Option<ValueId>,
        value: ValueId,
        noun: &str,
        intervals: &ExprValue,
    ) -> EvalResult<()> {
        if !self.ty(value).dtype.is_integer() {
            return self.expected("integers", &ExprValue::Tensor(value));
        }
        let mut allowed = Vec::new();
        for interval in self.list(intervals)? {
            let [least, greatest] = self.list(interval)? else { unreachable!("the library gives pairs") };
            let interval = Interval::new(self.integer(least, "a bound")?, self.integer(greatest, "a bound")?);
            if interval.least <= interval.greatest {
                allowed.push(interval);
            }
        }
        let rule = RangeRule { noun: noun.into(), allowed, origin: self.origin };
        self.checks.push(PendingCheck { guarded, value, rule });
        Ok(())
    }

    /// Turns a constant, a list or a tensor into indices that count from the front of `dim`, as its mode says.
    pub fn indices(&mut self, value: &ExprValue, dim: IndexedDim<'_>) -> EvalResult<ValueId> {
        match value {
            ExprValue::Int(index) => {
                let start = dim.resolve_constant(*index)?;
                self.scalar(Scalar::Int(start), index_dtype(dim.size))
            }
            ExprValue::Tree(_) => self.listed_indices(value, dim),
            ExprValue::Tensor(tensor) if self.ty(*tensor).dtype.is_integer() => self.computed_indices(*tensor, dim),
            _ => self.expected("integer indices", value),
        }
    }

    fn computed_indices(&mut self, given: ValueId, dim: IndexedDim<'_>) -> EvalResult<ValueId> {
        let IndexedDim { noun, size, window, mode } = dim;
        if mode != OutOfRangeMode::Drop && dim.last_start() < 0 && self.ty(given).elements() > 0 {
            refuse!("{window} element(s) cannot be taken from a size of {size}");
        }
        // Indices of i64 are never narrowed, since one that is out of range could wrap into range.
        let dtype = if self.ty(given).dtype == DType::I64 { DType::I64 } else { index_dtype(size) };
        let widened = ExprValue::Tensor(self.cast(&ExprValue::Tensor(given), dtype)?);
        let size = ExprValue::Int(size as i64);
        let from_front = if mode == OutOfRangeMode::Drop {
            // `Elementwise::Index` clips, which would make a scatter write what it is to skip.
            let is_negative = self.elementwise(Elementwise::Lt, &[widened.clone(), ExprValue::Int(0)])?;
            let wrapped = self.elementwise(Elementwise::Add, &[widened.clone(), size])?;
            self.elementwise(Elementwise::Select, &[is_negative, wrapped, widened])?
        } else {
            self.elementwise(Elementwise::Index, &[widened, size, ExprValue::Int(dim.last_start())])?
        };
        let from_front = self.tensor(&from_front)?;
        if mode == OutOfRangeMode::Raise {
            let rule = RangeRule { noun: noun.into(), allowed: dim.allowed_starts(), origin: self.origin };
            self.checks.push(PendingCheck { guarded: Some(from_front), value: given, rule });
        }
        Ok(from_front)
    }

    fn listed_indices(&mut self, list: &ExprValue, dim: IndexedDim<'_>) -> EvalResult<ValueId> {
        let mut rows = Vec::new();
        for item in self.list(list)? {
            rows.push(ExprValue::Tensor(self.indices(item, dim)?));
        }
        if rows.is_empty() {
            return self.iota(0, DType::I32);
        }
        let stacked = self.stack(&ExprValue::list(rows)?, &ExprValue::Int(0))?;
        self.tensor(&stacked)
    }

    fn take_signature(&self, table: ValueId, indices: ValueId, axis: usize) -> EvalResult<TakeSignature> {
        let table = self.ty(table);
        let indices = self.ty(indices);
        let rows_type = TensorType::new(table.dtype, spliced(&table.shape, axis, &indices.shape));
        check_size(&rows_type)?;
        let table_labels = labels(b'a', table.rank());
        let index_labels = labels(b'A', indices.rank());
        let row_labels = spliced(&table_labels, axis, &index_labels);
        Ok(TakeSignature { table_labels, index_labels, row_labels, rows_type })
    }

    /// NumPy's `take`, for indices that are in range.
    pub fn gather(&mut self, table: ValueId, indices: ValueId, axis: usize) -> EvalResult<ValueId> {
        let take = self.take_signature(table, indices, axis)?;
        let subscripts = Subscripts { operands: vec![take.table_labels, take.index_labels], result: take.row_labels };
        self.add(Op::Gather(subscripts), &[table, indices], take.rows_type)
    }

    /// NumPy's `take_along_axis`, for indices that are in range. The other dimensions broadcast.
    pub fn gather_along(&mut self, table: ValueId, indices: ValueId, axis: usize) -> EvalResult<ValueId> {
        let table_shape = self.shape(table);
        let index_shape = self.shape(indices);
        let other_dims = broadcast_shapes(&without(&table_shape, &[axis]), &without(&index_shape, &[axis]));
        let mut shape = match other_dims {
            Some(shape) if index_shape.len() == table_shape.len() => shape,
            _ => refuse!("{} and the indices {} may differ only along axis {axis}", self.ty(table), self.ty(indices)),
        };
        shape.insert(axis, index_shape[axis]);

        // A gather broadcasts an operand along the labels that it lacks, so such dimensions are squeezed out.
        let table_broadcast = broadcast_dims(&table_shape, &shape, axis);
        let index_broadcast = broadcast_dims(&index_shape, &shape, axis);
        let result = labels(b'a', shape.len());
        // The indexed dimension is the one whose label the result does not have.
        let table_labels = without(&spliced(&result, axis, b"z"), &table_broadcast);
        let index_labels = without(&result, &index_broadcast);
        let table = self.squeeze(table, &table_broadcast)?;
        let indices = self.squeeze(indices, &index_broadcast)?;
        let subscripts = Subscripts { operands: vec![table_labels, index_labels], result };
        self.derive(Op::Gather(subscripts), &[table, indices], shape)
    }

    /// Adds `rows` to those that `take` would select, or replaces them.
    pub fn scatter(
        &mut self,
        table: ValueId,
        indices: ValueId,
        rows: &ExprValue,
        axis: usize,
        add: bool,
    ) -> EvalResult<ValueId> {
        let take = self.take_signature(table, indices, axis)?;
        let rows = self.tensor_of(rows, take.rows_type.dtype)?;
        let rows = self.broadcast(rows, &take.rows_type.shape)?;
        let result = take.table_labels.clone();
        let operands = vec![take.table_labels, take.index_labels, take.row_labels];
        let scatter = Op::Scatter { subscripts: Subscripts { operands, result }, add };
        self.derive(scatter, &[table, indices, rows], self.shape(table))
    }

    /// Writes `patch` into `table` along `axis`, at `indices` that have a row for each row of the first dimension.
    pub fn replace_in_rows(
        &mut self,
        table: ValueId,
        indices: ValueId,
        patch: ValueId,
        axis: usize,
    ) -> EvalResult<ValueId> {
        let result = labels(b'a', self.ty(table).rank());
        let operands = vec![result.clone(), vec![result[0], b'A'], spliced(&result, axis, b"A")];
        let scatter = Op::Scatter { subscripts: Subscripts { operands, result }, add: false };
        self.derive(scatter, &[table, indices, patch], self.shape(table))
    }
}
