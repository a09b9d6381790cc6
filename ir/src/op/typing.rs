//! The typing rule of each op. Later stages index without checking, so whatever they rely on is checked here.

use super::{Elementwise, Op, Reduction, Subscripts};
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

type Checked = Result<(), &'static str>;

fn require(holds: bool, rule: &'static str) -> Checked {
    if holds { Ok(()) } else { Err(rule) }
}

/// The shape that NumPy broadcasts two shapes to, if any.
pub fn broadcast_shapes(a: &[u64], b: &[u64]) -> Option<Vec<u64>> {
    let rank = a.len().max(b.len());
    let size = |shape: &[u64], dim: usize| (dim + shape.len()).checked_sub(rank).map_or(1, |dim| shape[dim]);
    (0..rank)
        .map(|dim| match (size(a, dim), size(b, dim)) {
            (1, size) | (size, 1) => Some(size),
            (first, second) => (first == second).then_some(first),
        })
        .collect()
}

impl Op {
    /// Checks that this op on operands of these types gives `result`.
    pub fn check(&self, operands: &[&TensorType], result: &TensorType) -> Result<(), TypeError> {
        require(result.is_within_limits(), "a tensor has at most 16 dimensions and 2^48 elements")
            .and_then(|()| self.check_arity(operands.len()))
            .and_then(|()| self.check_dtypes(operands, result.dtype))
            .and_then(|()| self.check_shapes(operands, &result.shape))
            .map_err(|rule| TypeError {
                op: self.name(),
                operands: operands.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
                result: result.clone(),
                rule,
            })
    }

    fn check_arity(&self, count: usize) -> Checked {
        let expected = match self {
            Self::Input(_) | Self::Read(_) | Self::Constant(_) | Self::Iota | Self::Carry(Carry::MicroBatchIndex) => 0,
            Self::Map(function) => function.arity(),
            Self::Contract(_) | Self::Gather(_) => 2,
            Self::Scatter { .. } => 3,
            Self::Result(result) => result.op.arity(),
            Self::Concat { .. } => count.max(1),
            _ => 1,
        };
        require(count == expected, "the number of operands is wrong")
    }

    fn check_dtypes(&self, operands: &[&TensorType], result: DType) -> Checked {
        let dtypes: Vec<DType> = operands.iter().map(|operand| operand.dtype).collect();
        let is_index = |dtype| matches!(dtype, DType::I32 | DType::I64);
        let fits = |value: Scalar| value.cast(result.widened()) == value;
        let accumulates =
            || dtypes.iter().all(|&dtype| dtype == dtypes[0] && [dtype, dtype.widened()].contains(&result));
        let holds = match self {
            Self::Input(_) | Self::Read(_) | Self::Map(Elementwise::Cast) => true,
            Self::Constant(value) => fits(*value),
            Self::Iota => is_index(result),
            Self::Map(function) => function.result(&dtypes) == Some(result),
            Self::Reduce { reduction: Reduction::Sum | Reduction::Merge, .. } | Self::Contract(_) => {
                accumulates() && result != DType::Bool
            }
            Self::Reduce { .. } | Self::Carry(Carry::Accumulator) => accumulates(),
            Self::Carry(Carry::MicroBatchIndex) => result == DType::I32,
            Self::Pad { value, .. } => dtypes[0] == result && fits(*value),
            Self::Gather(_) => dtypes[0] == result && is_index(dtypes[1]),
            Self::Scatter { add, .. } => {
                dtypes[0] == result && is_index(dtypes[1]) && dtypes[2] == result && !(*add && result == DType::Bool)
            }
            Self::Scan { .. } => dtypes[0] == result && result != DType::Bool,
            Self::Result(own) => own.ty(operands).is_none_or(|ty| ty.dtype == result),
            Self::TopK { .. } => result == DType::I32,
            _ => dtypes.iter().all(|&dtype| dtype == result),
        };
        require(holds, "the element types do not suit it")
    }

    fn check_shapes(&self, operands: &[&TensorType], result: &[u64]) -> Checked {
        let shape: &[u64] = operands.first().map_or(&[], |operand| &operand.shape);
        let rank = shape.len();
        let alike_but = |shape: &[u64], axis: usize| {
            axis < result.len()
                && shape.len() == result.len()
                && (0..shape.len()).all(|dim| dim == axis || shape[dim] == result[dim])
        };
        match self {
            Self::Input(_) | Self::Read(_) => Ok(()),
            Self::Constant(_) => require(result.is_empty(), "a constant is a scalar"),
            Self::Iota => require(result.len() == 1, "iota is a vector"),
            Self::Map(_) => require(
                operands.iter().all(|operand| broadcast_shapes(&operand.shape, result).as_deref() == Some(result)),
                "every operand must broadcast to the result",
            ),
            Self::Reduce { axes, .. } => require(
                axes.is_sorted_by(|a, b| a < b)
                    && axes.iter().all(|&axis| axis < rank)
                    && (0..rank).map(|dim| if axes.contains(&dim) { &1 } else { &shape[dim] }).eq(result),
                "the axes are sorted, and the result keeps them with size 1",
            ),
            Self::Contract(subscripts) | Self::Gather(subscripts) | Self::Scatter { subscripts, .. } => {
                check_labels(subscripts, operands, result)?;
                self.check_label_use(subscripts)
            }
            Self::Reshape => require(operands[0].elements() == result.iter().product(), "the element counts differ"),
            Self::Transpose(order) => require(
                order.len() == rank
                    && (0..rank).all(|dim| order.contains(&dim))
                    && order.iter().map(|&dim| &shape[dim]).eq(result),
                "the order must permute the dimensions",
            ),
            Self::Slice(strides) => require(
                strides.len() == rank
                    && result.len() == rank
                    && (0..rank).all(|dim| {
                        let (first, step) = (i128::from(strides[dim].start), i128::from(strides[dim].step));
                        let inside = |index: i128| (0..i128::from(shape[dim])).contains(&index);
                        let last = first + step * (i128::from(result[dim]) - 1);
                        let modest = step != 0 && step.abs().max(first) <= i128::from(shape[dim].max(1));
                        modest && (result[dim] == 0 || inside(first) && inside(last))
                    }),
                "every start and step must stay inside the operand",
            ),
            Self::Pad { before, .. } => require(
                before.len() == rank
                    && result.len() == rank
                    && (0..rank).all(|dim| before[dim].saturating_add(shape[dim]) <= result[dim]),
                "the operand must lie inside the result",
            ),
            Self::Concat { axis } => require(
                operands.iter().all(|operand| alike_but(&operand.shape, *axis))
                    && operands.iter().map(|operand| u128::from(operand.shape[*axis])).sum::<u128>()
                        == result[*axis].into(),
                "sizes must add up along the axis and agree elsewhere",
            ),
            Self::Window { axis, stride, dilation } => {
                let fits = || {
                    let reach = |count: u64, step: u64| count.saturating_sub(1).saturating_mul(step);
                    let last = reach(result[*axis], *stride).saturating_add(reach(result[axis + 1], *dilation));
                    let steps = 1..=TensorType::MAX_ELEMENTS;
                    steps.contains(stride)
                        && steps.contains(dilation)
                        && result[axis + 1] > 0
                        && (result[*axis] == 0 || last < shape[*axis])
                };
                require(
                    *axis < rank
                        && result.len() == rank + 1
                        && shape[..*axis] == result[..*axis]
                        && shape[axis + 1..] == result[axis + 2..]
                        && fits(),
                    "every window must lie inside the operand",
                )
            }
            Self::Scan { axis } => require(*axis < rank && shape == result, "a scan keeps the shape"),
            Self::TopK { axis } => require(
                alike_but(shape, *axis) && result[*axis] <= shape[*axis] && shape[*axis] <= i32::MAX as u64,
                "k is at most the size of the axis, which fits i32",
            ),
            Self::Result(own) => require(
                own.ty(operands).is_some_and(|ty| ty.shape == result),
                "the operands are not those of attention",
            ),
            Self::Pin(pin) => require(shape == result && pin.dims.len() == rank, "a pin has one part per dimension"),
            Self::Carry(_) => require(shape == result, "it keeps the shape of its operand, or is a scalar"),
            Self::Reshard => require(shape == result, "a change of layout keeps the shape"),
        }
    }

    fn check_label_use(&self, subscripts: &Subscripts) -> Checked {
        let Subscripts { operands, result } = subscripts;
        let lists = || operands.iter().chain([result]);
        let looked_up = self.looked_up().map(|dim| operands[0][dim]);
        let uses = |label: &u8| lists().filter(|list| list.contains(label)).count();
        let within = |list: &[u8], other: &[u8]| list.iter().all(|l| other.contains(l) || Some(*l) == looked_up);
        let shared = lists().flatten().all(|label| uses(label) > 1 || Some(*label) == looked_up);
        let looks_up = |others: &[u8]| {
            looked_up.is_some_and(|label| !operands[1].contains(&label))
                && within(&operands[0], others)
                && within(&operands[1], others)
        };
        let holds = match self {
            Self::Gather(_) => looks_up(result),
            Self::Scatter { .. } => looks_up(&operands[2]) && operands[0] == *result,
            _ => true,
        };
        require(shared && holds, "the subscripts do not describe this op")
    }
}

fn check_labels(subscripts: &Subscripts, operands: &[&TensorType], result: &[u64]) -> Checked {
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
