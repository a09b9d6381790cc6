//! The meaning of each op, one element at a time.

use super::array::ScalarArray;
use super::attention::{attention_backward, attention_forward};
use crate::graph::Node;
use crate::microbatch::Carry;
use crate::op::{Elementwise, GroupedMatmul, MultiResultOp, Op, Reduction, Stride, Subscripts};
use crate::types::{DType, Scalar, TensorType, for_each_index};
use std::cmp::Ordering;

/// The most operands that an elementwise function has.
const MAX_ARITY: usize = 3;

pub(super) fn evaluate(node: &Node, operands: &[ScalarArray<'_>]) -> Vec<Scalar> {
    let ty = &node.ty;
    match &node.op {
        Op::Input(_) | Op::Read(_) | Op::Result(_) => unreachable!("the caller supplies these"),
        Op::Routed(_) => unreachable!("no verified module has it"),
        Op::Constant(value) => vec![*value],
        Op::Iota => tabulate(&ty.shape, |index| Scalar::Int(index[0] as i64)),
        // Only the first micro-batch is run, so its index is zero and an accumulator has one term.
        Op::Carry(Carry::MicroBatchIndex) => vec![zero(ty.dtype)],
        Op::Reshape | Op::Pin(_) | Op::Reshard | Op::Carry(_) => operands[0].elements.to_vec(),
        Op::Map(function) => map(*function, operands, ty),
        Op::Reduce { reduction, axes } => reduce(*reduction, axes, &operands[0], ty),
        Op::Contract(subscripts) => contract(subscripts, &operands[0], &operands[1], ty),
        Op::Transpose(order) => transpose(order, &operands[0], ty),
        Op::Slice(strides) => slice(strides, &operands[0], ty),
        Op::Pad { before, value } => pad(before, *value, &operands[0], ty),
        Op::Concat { axis } => concat(*axis, operands, ty),
        Op::Window { axis, stride, dilation } => window(*axis, *stride, *dilation, &operands[0], ty),
        Op::Gather(subscripts) => gather(&TableLookup::new(&node.op, subscripts, operands), ty),
        Op::Scatter { subscripts, add } => {
            scatter(&TableLookup::new(&node.op, subscripts, operands), &operands[2], *add, ty.dtype)
        }
        Op::Scan { axis } => scan(*axis, &operands[0], ty.dtype),
        Op::TopK { axis } => positions_in_order(*axis, &operands[0], ty, ranking),
        Op::ArgSort { axis } => positions_in_order(*axis, &operands[0], ty, ascending),
        Op::Grouped(form) => grouped_matmul(*form, operands, ty),
    }
}

/// Every result of an op that has several.
pub(super) fn evaluate_all(op: MultiResultOp, operands: &[ScalarArray<'_>]) -> Vec<Vec<Scalar>> {
    let results = match op {
        MultiResultOp::Attention(attention) => attention_forward(attention, operands),
        MultiResultOp::AttentionBackward(attention) => attention_backward(attention, operands),
    };
    results.into_iter().map(|result| result.into_iter().map(Scalar::Float).collect()).collect()
}

fn zero(dtype: DType) -> Scalar {
    Scalar::Int(0).cast(dtype)
}

/// The tensor of `shape` that has `element` at each index.
fn tabulate(shape: &[u64], mut element: impl FnMut(&[u64]) -> Scalar) -> Vec<Scalar> {
    let mut elements = Vec::with_capacity(shape.iter().product::<u64>() as usize);
    for_each_index(shape, |index| elements.push(element(index)));
    elements
}

fn map(function: Elementwise, operands: &[ScalarArray<'_>], ty: &TensorType) -> Vec<Scalar> {
    let mut arguments = [zero(ty.dtype); MAX_ARITY];
    tabulate(&ty.shape, |index| {
        for (argument, operand) in arguments.iter_mut().zip(operands) {
            *argument = operand.broadcast(index);
        }
        function.apply(&arguments[..operands.len()], ty.dtype)
    })
}

fn reduce(reduction: Reduction, axes: &[usize], operand: &ScalarArray<'_>, ty: &TensorType) -> Vec<Scalar> {
    let result = ScalarArray::new(ty, &[]);
    let mut totals = vec![reduction.identity(ty.dtype); ty.elements() as usize];
    for_each_index(operand.shape, |index| {
        let total = &mut totals[result.offset(|dim| if axes.contains(&dim) { 0 } else { index[dim] })];
        *total = reduction.combiner().apply(&[*total, operand.at(|dim| index[dim])], ty.dtype);
    });
    totals
}

fn transpose(order: &[usize], operand: &ScalarArray<'_>, ty: &TensorType) -> Vec<Scalar> {
    let mut result_dim_of = vec![0; order.len()];
    for (result_dim, &operand_dim) in order.iter().enumerate() {
        result_dim_of[operand_dim] = result_dim;
    }
    tabulate(&ty.shape, |index| operand.at(|dim| index[result_dim_of[dim]]))
}

fn slice(strides: &[Stride], operand: &ScalarArray<'_>, ty: &TensorType) -> Vec<Scalar> {
    tabulate(&ty.shape, |index| {
        operand.at(|dim| strides[dim].start.wrapping_add_signed(strides[dim].step * index[dim] as i64))
    })
}

fn pad(before: &[u64], value: Scalar, operand: &ScalarArray<'_>, ty: &TensorType) -> Vec<Scalar> {
    tabulate(&ty.shape, |index| {
        let is_inside = (0..ty.rank()).all(|dim| (before[dim]..before[dim] + operand.shape[dim]).contains(&index[dim]));
        if is_inside { operand.at(|dim| index[dim] - before[dim]) } else { value }
    })
}

fn concat(axis: usize, operands: &[ScalarArray<'_>], ty: &TensorType) -> Vec<Scalar> {
    tabulate(&ty.shape, |index| {
        let mut operand = 0;
        let mut position = index[axis];
        while position >= operands[operand].shape[axis] {
            position -= operands[operand].shape[axis];
            operand += 1;
        }
        operands[operand].along(index, axis, position)
    })
}

fn window(axis: usize, stride: u64, dilation: u64, operand: &ScalarArray<'_>, ty: &TensorType) -> Vec<Scalar> {
    tabulate(&ty.shape, |index| {
        operand.at(|dim| match dim.cmp(&axis) {
            Ordering::Less => index[dim],
            Ordering::Equal => index[dim] * stride + index[dim + 1] * dilation,
            Ordering::Greater => index[dim + 1],
        })
    })
}

fn scan(axis: usize, operand: &ScalarArray<'_>, dtype: DType) -> Vec<Scalar> {
    let mut sums = operand.elements.to_vec();
    // In row-major order, the sum before each element is finished by the time that it is reached.
    for_each_index(operand.shape, |index| {
        if index[axis] > 0 {
            let offset = operand.offset(|dim| index[dim]);
            let previous = offset - operand.strides[axis] as usize;
            sums[offset] = Elementwise::Add.apply(&[sums[previous], sums[offset]], dtype);
        }
    });
    sums
}

fn positions_in_order(
    axis: usize,
    operand: &ScalarArray<'_>,
    ty: &TensorType,
    order: fn(&[Scalar]) -> Vec<usize>,
) -> Vec<Scalar> {
    let result = ScalarArray::new(ty, &[]);
    let mut positions = vec![zero(ty.dtype); ty.elements() as usize];
    for_each_index(&ty.shape, |index| {
        // Each row is sorted once, at its first element.
        if index[axis] != 0 {
            return;
        }
        let row: Vec<Scalar> = (0..operand.shape[axis]).map(|position| operand.along(index, axis, position)).collect();
        for (rank, position) in (0..ty.shape[axis]).zip(order(&row)) {
            let offset = result.offset(|dim| if dim == axis { rank } else { index[dim] });
            positions[offset] = Scalar::Int(position as i64);
        }
    });
    positions
}

/// The positions of `row` from its greatest element down. NaN is greatest, and a tie goes to the lower position.
pub(crate) fn ranking(row: &[Scalar]) -> Vec<usize> {
    let mut positions: Vec<usize> = (0..row.len()).collect();
    positions.sort_by(|&a, &b| compare(row[b], row[a]));
    positions
}

fn ascending(row: &[Scalar]) -> Vec<usize> {
    let mut positions: Vec<usize> = (0..row.len()).collect();
    positions.sort_by(|&a, &b| compare(row[a], row[b]));
    positions
}

/// NaN is greatest.
fn compare(a: Scalar, b: Scalar) -> Ordering {
    match (a, b) {
        (Scalar::Float(a), Scalar::Float(b)) => a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan())),
        (a, b) => a.as_i64().cmp(&b.as_i64()),
    }
}

fn grouped_matmul(form: GroupedMatmul, operands: &[ScalarArray<'_>], ty: &TensorType) -> Vec<Scalar> {
    let [x, ids, other] = operands else { unreachable!("the op is well typed") };
    let groups = if form == GroupedMatmul::Weights { ty.shape[0] } else { other.shape[0] };
    let columns = ty.shape[ty.rank() - 1];
    let result = ScalarArray::new(ty, &[]);
    let mut sums = vec![0.0; ty.elements() as usize];
    for_each_index(ids.shape, |row| {
        let Some(group) = u64::try_from(ids.broadcast(row).as_i64()).ok().filter(|&group| group < groups) else {
            return;
        };
        let row_of = |operand: &ScalarArray<'_>| {
            let own: Vec<u64> = row.iter().zip(operand.shape).map(|(&index, &size)| index % size).collect();
            operand.row(&own)
        };
        let y = if form == GroupedMatmul::Weights { row_of(other) } else { Vec::new() };
        for (step, factor) in (0..).zip(row_of(x)) {
            let start =
                if form == GroupedMatmul::Weights { result.row_start(&[group, step]) } else { result.row_start(row) };
            for column in 0..columns {
                sums[start + column as usize] += factor
                    * match form {
                        GroupedMatmul::Rows => other.broadcast(&[group, step, column]).as_f64(),
                        GroupedMatmul::TransposedRows => other.broadcast(&[group, column, step]).as_f64(),
                        GroupedMatmul::Weights => y[column as usize],
                    };
            }
        }
    });
    sums.into_iter().map(Scalar::Float).collect()
}

/// An index whose dimensions have einsum labels.
#[derive(Clone, Copy)]
struct LabelledIndex<'a> {
    index: &'a [u64],
    labels: &'a [u8],
}

impl LabelledIndex<'_> {
    /// The offset of this index in an array whose dimensions have `labels`. Along those that it lacks, it is at `default`.
    fn offset_in(self, array: &ScalarArray<'_>, labels: &[u8], default: u64) -> usize {
        array.offset(|dim| match self.labels.iter().position(|&label| label == labels[dim]) {
            Some(index_dim) => self.index[index_dim],
            None => default,
        })
    }
}

/// What a gather and a scatter have in common.
struct TableLookup<'a> {
    subscripts: &'a Subscripts,
    table: &'a ScalarArray<'a>,
    indices: &'a ScalarArray<'a>,
    /// The size of the dimension that is looked up.
    rows: u64,
}

impl<'a> TableLookup<'a> {
    fn new(op: &Op, subscripts: &'a Subscripts, operands: &'a [ScalarArray<'a>]) -> Self {
        let table = &operands[0];
        Self { subscripts, table, indices: &operands[1], rows: op.lookup_dim().map_or(0, |dim| table.shape[dim]) }
    }

    /// The offset in the table that belongs to an element of the result or of the updates, unless it is out of range.
    fn table_offset(&self, element: LabelledIndex<'_>) -> Option<usize> {
        let row = self.indices.elements[element.offset_in(self.indices, &self.subscripts.operands[1], 0)];
        let row = u64::try_from(row.as_i64()).ok().filter(|&row| row < self.rows)?;
        Some(element.offset_in(self.table, &self.subscripts.operands[0], row))
    }
}

fn gather(lookup: &TableLookup<'_>, ty: &TensorType) -> Vec<Scalar> {
    let labels = &lookup.subscripts.result;
    tabulate(&ty.shape, |index| match lookup.table_offset(LabelledIndex { index, labels }) {
        Some(offset) => lookup.table.elements[offset],
        None => zero(ty.dtype),
    })
}

fn scatter(lookup: &TableLookup<'_>, updates: &ScalarArray<'_>, add: bool, dtype: DType) -> Vec<Scalar> {
    let labels = &lookup.subscripts.operands[2];
    let mut elements = lookup.table.elements.to_vec();
    for_each_index(updates.shape, |index| {
        let Some(offset) = lookup.table_offset(LabelledIndex { index, labels }) else { return };
        let update = updates.at(|dim| index[dim]);
        elements[offset] = if add { Elementwise::Add.apply(&[elements[offset], update], dtype) } else { update };
    });
    elements
}

fn contract(subscripts: &Subscripts, lhs: &ScalarArray<'_>, rhs: &ScalarArray<'_>, ty: &TensorType) -> Vec<Scalar> {
    let lhs_labels = &subscripts.operands[0];
    let rhs_labels = &subscripts.operands[1];
    let mut contracted_labels = Vec::new();
    let mut contracted_shape = Vec::new();
    for (&label, &size) in lhs_labels.iter().zip(lhs.shape) {
        if !subscripts.result.contains(&label) {
            contracted_labels.push(label);
            contracted_shape.push(size);
        }
    }

    // An operand's offset is the sum of one for the result's element and one for the term, so the latter are listed once.
    let mut term_offsets = Vec::new();
    for_each_index(&contracted_shape, |index| {
        let term = LabelledIndex { index, labels: &contracted_labels };
        term_offsets.push((term.offset_in(lhs, lhs_labels, 0), term.offset_in(rhs, rhs_labels, 0)));
    });
    tabulate(&ty.shape, |index| {
        let element = LabelledIndex { index, labels: &subscripts.result };
        let lhs_start = element.offset_in(lhs, lhs_labels, 0);
        let rhs_start = element.offset_in(rhs, rhs_labels, 0);
        let pairs = term_offsets.iter().map(|&(a, b)| (lhs.elements[lhs_start + a], rhs.elements[rhs_start + b]));
        sum_of_products(pairs, ty.dtype)
    })
}

fn sum_of_products(pairs: impl Iterator<Item = (Scalar, Scalar)>, dtype: DType) -> Scalar {
    if dtype.is_float() {
        return Scalar::Float(pairs.fold(0.0, |sum, (a, b)| sum + a.as_f64() * b.as_f64()));
    }
    let mut sum = Scalar::Int(0);
    for (a, b) in pairs {
        let product = Elementwise::Mul.apply(&[a, b], dtype);
        sum = Elementwise::Add.apply(&[sum, product], dtype);
    }
    sum
}
