//! Padding, and the sliding windows that convolutions and pooling are made of.

use super::value::ExprValue;
use super::{EntryBuilder, one_or_list};
use crate::diagnostics::{EvalResult, refuse};
use tg_ir::ids::ValueId;
use tg_ir::op::{Op, Reduction};
use tg_ir::types::{Scalar, TensorType};

/// The batch and the channels come before the spatial dimensions.
const FIRST_SPATIAL_AXIS: usize = 2;
const MAX_SPATIAL_RANK: usize = 3;

/// The elements that are added at the two ends of a dimension.
#[derive(Clone, Copy)]
struct EdgePadding {
    before: u64,
    after: u64,
}

/// The settings of a sliding window. Each is one value for all spatial dimensions, or a list with one for each.
pub struct WindowArguments<'v> {
    pub size: &'v ExprValue,
    pub stride: &'v ExprValue,
    pub pad: &'v ExprValue,
    pub dilation: &'v ExprValue,
}

impl EntryBuilder {
    /// Reads one amount for both ends of a dimension, or `[before, after]`.
    fn edge_padding(&self, value: &ExprValue) -> EvalResult<EdgePadding> {
        let (before, after) = match one_or_list(value) {
            [both] => (both, both),
            [before, after] => (before, after),
            _ => return self.expected("padding as `[before, after]`", value),
        };
        Ok(EdgePadding { before: self.count(before, "padding")?, after: self.count(after, "padding")? })
    }

    fn edge_paddings(&self, values: &[ExprValue]) -> EvalResult<Vec<EdgePadding>> {
        values.iter().map(|value| self.edge_padding(value)).collect()
    }

    /// Pads the last dimensions, one for each of `paddings`.
    fn pad_last_dims(&mut self, x: ValueId, paddings: &[EdgePadding], value: Scalar) -> EvalResult<ValueId> {
        let mut shape = self.shape(x);
        let mut before = vec![0; shape.len()];
        let first_padded = shape.len() - paddings.len();
        for (dim, padding) in (first_padded..).zip(paddings) {
            before[dim] = padding.before;
            shape[dim] = shape[dim].saturating_add(padding.before).saturating_add(padding.after);
        }
        if shape == self.ty(x).shape {
            return Ok(x);
        }
        self.derive(Op::Pad { before, value }, &[x], shape)
    }

    /// NumPy's `pad` with a constant `value`.
    pub fn pad(&mut self, x: ValueId, widths: &ExprValue, value: &ExprValue) -> EvalResult<ValueId> {
        let ty = self.ty(x);
        let paddings = match one_or_list(widths) {
            [ExprValue::Int(_), ..] => vec![self.edge_padding(widths)?; ty.rank()],
            [for_all_dims] => vec![self.edge_padding(for_all_dims)?; ty.rank()],
            per_dim if per_dim.len() == ty.rank() => self.edge_paddings(per_dim)?,
            _ => refuse!("{ty} needs a `[before, after]` for each dimension, not {}", self.show(widths)),
        };
        // The default of 0 must suit bools too, with which a number does not otherwise mix.
        let is_zero = *value == ExprValue::Int(0);
        let value = if is_zero { Scalar::Int(0).cast(ty.dtype) } else { self.element(value, ty.dtype)? };
        self.pad_last_dims(x, &paddings, value)
    }

    /// One value of the setting `what` for each spatial dimension of `ty`.
    fn per_spatial_dim(&self, ty: &TensorType, setting: &ExprValue, what: &str) -> EvalResult<Vec<ExprValue>> {
        let spatial_rank = ty.rank() - FIRST_SPATIAL_AXIS;
        match setting.as_list() {
            None => Ok(vec![setting.clone(); spatial_rank]),
            Some(list) if list.len() == spatial_rank => Ok(list.to_vec()),
            Some(_) => refuse!("{ty} has {spatial_rank} spatial dimension(s), but {what} is {}", self.show(setting)),
        }
    }

    fn positive_per_spatial_dim(&self, ty: &TensorType, setting: &ExprValue, what: &str) -> EvalResult<Vec<u64>> {
        let mut numbers = Vec::new();
        for item in self.per_spatial_dim(ty, setting, what)? {
            numbers.push(self.count(&item, what)?);
        }
        if numbers.iter().any(|number| !(1..=TensorType::MAX_ELEMENTS).contains(number)) {
            refuse!("{what} must be between 1 and 2^48, but is {}", self.show(setting));
        }
        Ok(numbers)
    }

    /// Pads with the identity of `reduction`, then turns each spatial dimension into two: (position, tap).
    pub fn windows(&mut self, x: ValueId, window: &WindowArguments<'_>, reduction: Reduction) -> EvalResult<ValueId> {
        let ty = self.ty(x).clone();
        let spatial_rank = ty.rank().saturating_sub(FIRST_SPATIAL_AXIS);
        if !(1..=MAX_SPATIAL_RANK).contains(&spatial_rank) {
            refuse!("expected a batch, channels and one to three spatial dimensions, found {ty}");
        }
        let sizes = self.positive_per_spatial_dim(&ty, window.size, "the window's size")?;
        let strides = self.positive_per_spatial_dim(&ty, window.stride, "`stride`")?;
        let dilations = self.positive_per_spatial_dim(&ty, window.dilation, "`dilation`")?;
        let paddings = self.edge_paddings(&self.per_spatial_dim(&ty, window.pad, "`pad`")?)?;

        let mut windowed = self.pad_last_dims(x, &paddings, reduction.identity(ty.dtype))?;
        for dim in 0..spatial_rank {
            // Each earlier spatial dimension has become two by now.
            let axis = FIRST_SPATIAL_AXIS + 2 * dim;
            let stride = strides[dim];
            let dilation = dilations[dim];
            let mut shape = self.shape(windowed);
            let dilated_size = (sizes[dim] - 1).saturating_mul(dilation).saturating_add(1);
            let Some(last_start) = shape[axis].checked_sub(dilated_size) else {
                let written_axis = FIRST_SPATIAL_AXIS + dim;
                let padded = shape[axis];
                refuse!("a window of {dilated_size} is wider than axis {written_axis} of {ty}, padded to {padded}");
            };
            let positions = last_start / stride + 1;
            shape.splice(axis..=axis, [positions, sizes[dim]]);
            windowed = self.derive(Op::Window { axis, stride, dilation }, &[windowed], shape)?;
        }
        Ok(windowed)
    }
}
