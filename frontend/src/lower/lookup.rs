//! Gathers and scatters, and the indices that they take.

use super::shape::{index_dtype, without};
use super::value::Value;
use super::{Builder, check_size};
use crate::diagnostics::{Outcome, refuse};
use tg_ir::check::{CheckedTensor, Interval, RangeCheck, RangeRule};
use tg_ir::ids::ValueId;
use tg_ir::op::{Elementwise, Op, Subscripts, from_end};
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
pub enum Mode {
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

/// Where a window of `window` elements among `size` may start. A negative start counts from the end.
fn allowed_starts(size: i64, window: i64) -> Vec<Interval> {
    match window {
        _ if window > size => vec![],
        0 | 1 => vec![Interval::new(-size, size - window)],
        _ => vec![Interval::new(0, size - window), Interval::new(-size, -window)],
    }
}

impl Builder {
    pub fn mode(&self, value: &Value) -> Outcome<Mode> {
        match value {
            Value::Text(text) if &**text == "raise" => Ok(Mode::Raise),
            Value::Text(text) if &**text == "clip" => Ok(Mode::Clip),
            Value::Text(text) if &**text == "drop" => Ok(Mode::Drop),
            _ => self.expected(r#""raise", "clip" or "drop" for `mode`"#, value),
        }
    }

    /// Makes a call fail unless each element of `value` is in one of the `intervals`, a list of `[least, greatest]`.
    pub fn check(&mut self, guarded: Option<ValueId>, value: ValueId, noun: &str, intervals: &Value) -> Outcome<()> {
        if !self.ty(value).dtype.is_integer() {
            return self.expected("integers", &Value::Tensor(value));
        }
        let mut allowed = Vec::new();
        for interval in self.list(intervals)? {
            let [least, greatest] = self.list(interval)? else { unreachable!("the library gives pairs") };
            let interval = Interval::new(self.integer(least, "a bound")?, self.integer(greatest, "a bound")?);
            allowed.extend((interval.least <= interval.greatest).then_some(interval));
        }
        let rule = RangeRule { noun: noun.into(), allowed, origin: self.origin };
        self.checks.push(PendingCheck { guarded, value, rule });
        Ok(())
    }

    /// Starts of windows of `window` elements in a dimension of `size`, counted from the front. Messages call one a `noun`.
    pub fn indices(&mut self, value: &Value, noun: &str, size: u64, window: u64, mode: Mode) -> Outcome<ValueId> {
        let last = size as i64 - window as i64;
        let ids = match value {
            Value::Int(index) => {
                let start = match (from_end(*index, size as i64), mode) {
                    (start, _) if (0..=last).contains(&start) => start,
                    (start, Mode::Clip) if last >= 0 => start.clamp(0, last),
                    (start, Mode::Drop) => start.clamp(-(window as i64), size as i64),
                    _ if window == 1 => refuse!("the index {index} is out of range for a size of {size}"),
                    _ => refuse!("{window} elements from {index} on are out of range for a size of {size}"),
                };
                return self.scalar(Scalar::Int(start), index_dtype(size));
            }
            Value::Tree(_) => return self.listed_indices(value, noun, size, window, mode),
            Value::Tensor(ids) if self.ty(*ids).dtype.is_integer() => *ids,
            _ => return self.expected("integer indices", value),
        };
        if mode != Mode::Drop && last < 0 && self.ty(ids).elements() > 0 {
            refuse!("{window} element(s) cannot be taken from a size of {size}");
        }
        let dtype = if self.ty(ids).dtype == DType::I64 { DType::I64 } else { index_dtype(size) };
        let wide = Value::Tensor(self.cast(value, dtype)?);
        let counted = if mode == Mode::Drop {
            let negative = self.elementwise(Elementwise::Lt, &[wide.clone(), Value::Int(0)])?;
            let wrapped = self.elementwise(Elementwise::Add, &[wide.clone(), Value::Int(size as i64)])?;
            self.elementwise(Elementwise::Select, &[negative, wrapped, wide])?
        } else {
            self.elementwise(Elementwise::Index, &[wide, Value::Int(size as i64), Value::Int(last)])?
        };
        let counted = self.tensor(&counted)?;
        if mode == Mode::Raise {
            let rule = RangeRule {
                noun: noun.into(),
                allowed: allowed_starts(size as i64, window as i64),
                origin: self.origin,
            };
            self.checks.push(PendingCheck { guarded: Some(counted), value: ids, rule });
        }
        Ok(counted)
    }

    fn listed_indices(&mut self, list: &Value, noun: &str, size: u64, window: u64, mode: Mode) -> Outcome<ValueId> {
        let rows = self.list(list)?.iter().map(|item| self.indices(item, noun, size, window, mode).map(Value::Tensor));
        let rows = rows.collect::<Outcome<Vec<_>>>()?;
        if rows.is_empty() {
            return self.iota(0, DType::I32);
        }
        let joined = self.stack(&Value::list(rows)?, &Value::Int(0))?;
        self.tensor(&joined)
    }

    /// The labels of a table, of indices into its `axis` and of the rows that they select, and the rows' type.
    fn rows(&self, table: ValueId, ids: ValueId, axis: usize) -> Outcome<([Vec<u8>; 3], TensorType)> {
        let (table, ids) = (self.ty(table), self.ty(ids));
        let ty = TensorType::new(table.dtype, spliced(&table.shape, axis, &ids.shape));
        check_size(&ty)?;
        let (table, ids) = (labels(b'a', table.rank()), labels(b'A', ids.rank()));
        let rows = spliced(&table, axis, &ids);
        Ok(([table, ids, rows], ty))
    }

    /// NumPy's `take`, for indices that are in range.
    pub fn gather(&mut self, table: ValueId, ids: ValueId, axis: usize) -> Outcome<ValueId> {
        let ([table_labels, id_labels, result], ty) = self.rows(table, ids, axis)?;
        self.add(Op::Gather(Subscripts { operands: vec![table_labels, id_labels], result }), &[table, ids], ty)
    }

    /// NumPy's `take_along_axis`, for indices that are in range. The other dimensions broadcast.
    pub fn gather_along(&mut self, x: ValueId, ids: ValueId, axis: usize) -> Outcome<ValueId> {
        let shapes = [self.shape(x), self.shape(ids)];
        let others = shapes.each_ref().map(|shape| without(shape, &[axis]));
        let rank = shapes[0].len();
        let Some(mut shape) = tg_ir::op::broadcast_shapes(&others[0], &others[1]).filter(|_| shapes[1].len() == rank)
        else {
            refuse!("{} and the indices {} may differ only along axis {axis}", self.ty(x), self.ty(ids));
        };
        shape.insert(axis, shapes[1][axis]);
        let repeated = shapes.map(|own| (0..rank).filter(|&dim| dim != axis && own[dim] != shape[dim]).collect());
        let [x_repeated, ids_repeated]: [Vec<usize>; 2] = repeated;
        let result = labels(b'a', rank);
        let operands = vec![without(&spliced(&result, axis, b"z"), &x_repeated), without(&result, &ids_repeated)];
        let tensors = [self.squeeze(x, &x_repeated)?, self.squeeze(ids, &ids_repeated)?];
        self.derive(Op::Gather(Subscripts { operands, result }), &tensors, shape)
    }

    /// Adds `rows` to those that `take` would select, or replaces them.
    pub fn scatter(&mut self, x: ValueId, ids: ValueId, rows: &Value, axis: usize, add: bool) -> Outcome<ValueId> {
        let (labels, ty) = self.rows(x, ids, axis)?;
        let rows = self.tensor_of(rows, ty.dtype)?;
        let rows = self.broadcast(rows, &ty.shape)?;
        let subscripts = Subscripts { result: labels[0].clone(), operands: labels.into() };
        self.derive(Op::Scatter { subscripts, add }, &[x, ids, rows], self.shape(x))
    }
}
