//! The typing rule of each op. Later passes index without checking, so whatever they rely on is checked here.

use super::{Elementwise, Op, Reduction, Stride, Subscripts};
use crate::microbatch::Carry;
use crate::types::{DType, Scalar, TensorType};
use std::collections::BTreeMap;

/// Why an op cannot give a result from its operands.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{op} of ({operands}) cannot give {result}: {rule}")]
pub struct TypeError {
    op: String,
    operands: String,
    result: TensorType,
    rule: &'static str,
}

/// A sort pads its axis, and then still counts in i32.
const MAX_SORTED: u64 = 1 << 30;

/// The error is the rule that is broken.
type RuleResult = Result<(), &'static str>;

fn require(holds: bool, rule: &'static str) -> RuleResult {
    if holds { Ok(()) } else { Err(rule) }
}

/// The shape that NumPy broadcasts two shapes to, if any.
pub fn broadcast_shapes(a: &[u64], b: &[u64]) -> Option<Vec<u64>> {
    let (longer, shorter) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = longer.to_vec();
    // Shapes line up at their last dimensions.
    for (size, &other) in shape.iter_mut().rev().zip(shorter.iter().rev()) {
        if *size == 1 {
            *size = other;
        } else if other != 1 && other != *size {
            return None;
        }
    }
    Some(shape)
}

impl Op {
    /// Checks that this op on operands of these types gives `result`.
    pub fn check(&self, operands: &[&TensorType], result: &TensorType) -> Result<(), TypeError> {
        self.check_rules(operands, result).map_err(|rule| TypeError {
            op: self.name(),
            operands: operands.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
            result: result.clone(),
            rule,
        })
    }

    /// Each step relies on those before it.
    fn check_rules(&self, operands: &[&TensorType], result: &TensorType) -> RuleResult {
        require(result.is_within_limits(), "a tensor has at most 16 dimensions and 2^48 elements")?;
        self.check_arity(operands.len())?;
        self.check_dtypes(operands, result.dtype)?;
        self.check_shapes(operands, &result.shape)
    }

    fn check_arity(&self, count: usize) -> RuleResult {
        let expected = match self {
            Self::Input(_) | Self::Read(_) | Self::Constant(_) | Self::Iota | Self::Carry(Carry::MicroBatchIndex) => 0,
            Self::Map(function) => function.arity(),
            Self::Contract(_) | Self::Gather(_) => 2,
            Self::Scatter { .. } | Self::Grouped(_) => 3,
            Self::Result(result) => result.op.arity(),
            Self::Concat { .. } => count.max(1),
            _ => 1,
        };
        require(count == expected, "the number of operands is wrong")
    }

    fn check_dtypes(&self, operands: &[&TensorType], result: DType) -> RuleResult {
        let dtypes: Vec<DType> = operands.iter().map(|operand| operand.dtype).collect();
        let holds = match self {
            Self::Input(_) | Self::Read(_) | Self::Map(Elementwise::Cast) => true,
            Self::Constant(value) => is_representable(*value, result),
            Self::Iota => is_index(result),
            Self::Map(function) => function.result(&dtypes) == Some(result),
            Self::Reduce { reduction: Reduction::Sum | Reduction::Merge, .. } | Self::Contract(_) => {
                accumulates_in(&dtypes, result) && result != DType::Bool
            }
            Self::Reduce { .. } | Self::Carry(Carry::Accumulator) => accumulates_in(&dtypes, result),
            Self::Carry(Carry::MicroBatchIndex) => result == DType::I32,
            Self::Pad { value, .. } => dtypes[0] == result && is_representable(*value, result),
            Self::Gather(_) => dtypes[0] == result && is_index(dtypes[1]),
            Self::Scatter { add, .. } => {
                dtypes[0] == result && is_index(dtypes[1]) && dtypes[2] == result && !(*add && result == DType::Bool)
            }
            Self::Scan { .. } => dtypes[0] == result && result != DType::Bool,
            Self::Result(op_result) => op_result.ty(operands).is_none_or(|ty| ty.dtype == result),
            Self::Grouped(_) => accumulates_in(&[dtypes[0], dtypes[2]], result) && is_index(dtypes[1]),
            Self::TopK { .. } | Self::ArgSort { .. } => result == DType::I32,
            _ => dtypes.iter().all(|&dtype| dtype == result),
        };
        require(holds, "the element types do not suit it")
    }

    fn check_shapes(&self, operands: &[&TensorType], result: &[u64]) -> RuleResult {
        let shape: &[u64] = operands.first().map_or(&[], |operand| &operand.shape);
        match self {
            Self::Input(_) | Self::Read(_) => Ok(()),
            Self::Constant(_) => require(result.is_empty(), "a constant is a scalar"),
            Self::Iota => require(result.len() == 1, "iota is a vector"),
            Self::Map(_) => check_broadcast(operands, result),
            Self::Reduce { axes, .. } => check_reduce(axes, shape, result),
            Self::Contract(subscripts) | Self::Gather(subscripts) | Self::Scatter { subscripts, .. } => {
                check_labels(subscripts, operands, result)?;
                require(self.is_described_by(subscripts), "the subscripts do not describe this op")
            }
            Self::Reshape => require(operands[0].elements() == result.iter().product(), "the element counts differ"),
            Self::Transpose(order) => check_transpose(order, shape, result),
            Self::Slice(strides) => check_slice(strides, shape, result),
            Self::Pad { before, .. } => check_pad(before, shape, result),
            Self::Concat { axis } => check_concat(*axis, operands, result),
            Self::Window { axis, stride, dilation } => check_window(*axis, *stride, *dilation, shape, result),
            Self::Scan { axis } => require(*axis < shape.len() && shape == result, "a scan keeps the shape"),
            Self::TopK { axis } => check_top_k(*axis, shape, result),
            Self::ArgSort { axis } => {
                let fits = shape == result && shape.get(*axis).is_some_and(|&size| size <= MAX_SORTED);
                require(fits, "a sort keeps the shape, and its axis has at most 2^30 elements")
            }
            Self::Grouped(form) => require(
                form.suits(operands, result),
                "the operands are not those of a grouped matmul of f32, bf16 or f16",
            ),
            Self::Result(op_result) => {
                let has_shape = op_result.ty(operands).is_some_and(|ty| ty.shape == result);
                require(has_shape, "the operands are not those of attention")
            }
            Self::Pin(pin) => {
                require(shape == result && pin.dims.len() == shape.len(), "a pin has one part per dimension")
            }
            Self::Carry(_) => require(shape == result, "it keeps the shape of its operand, or is a scalar"),
            Self::Routed(_) => Err("only lowering has this op"),
            Self::Reshard => require(shape == result, "a reshard keeps the shape"),
        }
    }

    /// Whether the labels are used as a contraction, a gather or a scatter uses them.
    fn is_described_by(&self, subscripts: &Subscripts) -> bool {
        let Subscripts { operands, result } = subscripts;
        let looked_up = self.lookup_dim().map(|dim| operands[0][dim]);

        // Only the label that is looked up may stand alone.
        let lists = operands.iter().chain([result]);
        for label in lists.clone().flatten() {
            let uses = lists.clone().filter(|list| list.contains(label)).count();
            if uses == 1 && Some(*label) != looked_up {
                return false;
            }
        }
        match self {
            Self::Gather(_) => is_lookup(looked_up, &operands[0], &operands[1], result),
            Self::Scatter { .. } => {
                is_lookup(looked_up, &operands[0], &operands[1], &operands[2]) && operands[0] == *result
            }
            _ => true,
        }
    }
}

fn is_index(dtype: DType) -> bool {
    matches!(dtype, DType::I32 | DType::I64)
}

/// A scalar of a narrow float type keeps the precision of f32.
fn is_representable(value: Scalar, dtype: DType) -> bool {
    value.cast(dtype.widened()) == value
}

/// Whether the operands have one type, and the result has that or its widened type.
fn accumulates_in(operands: &[DType], result: DType) -> bool {
    operands.iter().all(|&dtype| dtype == operands[0] && (result == dtype || result == dtype.widened()))
}

/// Whether the indices choose along a label that they lack, and `elements` has every other label of theirs and of the
/// table. `elements` is the result of a gather, or the updates of a scatter.
fn is_lookup(looked_up: Option<u8>, table: &[u8], indices: &[u8], elements: &[u8]) -> bool {
    let Some(looked_up) = looked_up else { return false };
    !indices.contains(&looked_up)
        && table.iter().chain(indices).all(|label| *label == looked_up || elements.contains(label))
}

/// Whether two shapes have an `axis`, and agree in all other dimensions.
fn agree_except_along(axis: usize, a: &[u64], b: &[u64]) -> bool {
    axis < a.len() && a.len() == b.len() && (0..a.len()).all(|dim| dim == axis || a[dim] == b[dim])
}

fn check_broadcast(operands: &[&TensorType], result: &[u64]) -> RuleResult {
    for operand in operands {
        let broadcast = broadcast_shapes(&operand.shape, result);
        require(broadcast.as_deref() == Some(result), "every operand must broadcast to the result")?;
    }
    Ok(())
}

fn check_reduce(axes: &[usize], shape: &[u64], result: &[u64]) -> RuleResult {
    let are_axes_valid = axes.is_sorted_by(|a, b| a < b) && axes.iter().all(|&axis| axis < shape.len());
    let expected = shape.iter().enumerate().map(|(dim, size)| if axes.contains(&dim) { &1 } else { size });
    require(are_axes_valid && expected.eq(result), "the axes are sorted, and the result keeps them with size 1")
}

fn check_transpose(order: &[usize], shape: &[u64], result: &[u64]) -> RuleResult {
    let is_permutation = order.len() == shape.len() && (0..shape.len()).all(|dim| order.contains(&dim));
    let expected = order.iter().map(|&dim| &shape[dim]);
    require(is_permutation && expected.eq(result), "the order must permute the dimensions")
}

fn check_slice(strides: &[Stride], shape: &[u64], result: &[u64]) -> RuleResult {
    const RULE: &str = "every start and step must stay inside the operand";
    require(strides.len() == shape.len() && result.len() == shape.len(), RULE)?;
    for (dim, stride) in strides.iter().enumerate() {
        // Numbers from a file may be anything, and in i128 none of this overflows.
        let size = i128::from(shape[dim]);
        let count = i128::from(result[dim]);
        let first = i128::from(stride.start);
        let step = i128::from(stride.step);
        let last = first + step * (count - 1);
        // Even a slice that takes nothing has a bounded start and step, since later passes compute with them.
        require(step != 0 && step.abs().max(first) <= size.max(1), RULE)?;
        require(count == 0 || (first < size && (0..size).contains(&last)), RULE)?;
    }
    Ok(())
}

fn check_pad(before: &[u64], shape: &[u64], result: &[u64]) -> RuleResult {
    let fits = before.len() == shape.len()
        && result.len() == shape.len()
        && (0..shape.len()).all(|dim| before[dim].saturating_add(shape[dim]) <= result[dim]);
    require(fits, "the operand must lie inside the result")
}

fn check_concat(axis: usize, operands: &[&TensorType], result: &[u64]) -> RuleResult {
    const RULE: &str = "sizes must add up along the axis and agree elsewhere";
    require(operands.iter().all(|operand| agree_except_along(axis, &operand.shape, result)), RULE)?;
    let total: u128 = operands.iter().map(|operand| u128::from(operand.shape[axis])).sum();
    require(total == result[axis].into(), RULE)
}

fn check_window(axis: usize, stride: u64, dilation: u64, shape: &[u64], result: &[u64]) -> RuleResult {
    const RULE: &str = "every window must lie inside the operand";
    require(axis < shape.len() && result.len() == shape.len() + 1, RULE)?;
    require(shape[..axis] == result[..axis] && shape[axis + 1..] == result[axis + 2..], RULE)?;

    let windows = result[axis];
    let taps = result[axis + 1];
    let valid_steps = 1..=TensorType::MAX_ELEMENTS;
    require(valid_steps.contains(&stride) && valid_steps.contains(&dilation) && taps > 0, RULE)?;
    let last_window = windows.saturating_sub(1).saturating_mul(stride);
    let last_tap = (taps - 1).saturating_mul(dilation);
    require(windows == 0 || last_window.saturating_add(last_tap) < shape[axis], RULE)
}

fn check_top_k(axis: usize, shape: &[u64], result: &[u64]) -> RuleResult {
    let fits = agree_except_along(axis, shape, result) && result[axis] <= shape[axis] && shape[axis] <= i32::MAX as u64;
    require(fits, "k is at most the size of the axis, which fits i32")
}

fn check_labels(subscripts: &Subscripts, operands: &[&TensorType], result: &[u64]) -> RuleResult {
    require(subscripts.operands.len() == operands.len(), "each operand has one list of labels")?;
    let shapes = operands.iter().map(|operand| operand.shape.as_slice()).chain([result]);
    let mut sizes = BTreeMap::new();
    for (labels, shape) in subscripts.operands.iter().chain([&subscripts.result]).zip(shapes) {
        require(labels.len() == shape.len(), "each dimension has one label")?;
        for (dim, label) in labels.iter().enumerate() {
            require(label.is_ascii_alphabetic() && !labels[..dim].contains(label), "labels are distinct letters")?;
            require(*sizes.entry(label).or_insert(shape[dim]) == shape[dim], "equal labels must have equal sizes")?;
        }
    }
    Ok(())
}
