//! The VJPs of ops that are linear in each operand, which are their transposes.

use crate::accumulator::Accumulator;
use crate::builder::Tracer;
use crate::error::AutodiffError;
use tg_ir::op::{Elementwise, GroupedMatmul, Op, Reduction, Stride, Subscripts};
use tg_ir::types::TensorType;

/// Adds to `accumulator` what operand `number` of `op` gets from `g`.
pub fn transpose<'b, 'g>(
    op: &Op,
    operands: &[Tracer<'b, 'g>],
    number: usize,
    g: Tracer<'b, 'g>,
    accumulator: &mut Accumulator<'b, 'g>,
) -> Result<(), AutodiffError> {
    let builder = g.builder;
    let ty = operands[number].ty();
    let g = if g.dtype() == ty.dtype { g } else { g.cast(ty.dtype) };
    let term = match op {
        Op::Map(Elementwise::Broadcast | Elementwise::Cast) | Op::Pin(_) => g,
        Op::Reduce { reduction: Reduction::Sum, .. } => g.broadcast(&ty.shape),
        Op::Contract(subscripts) => {
            // The gradient takes the operand's place, and the operand's labels become those of the result.
            let mut factors = operands.to_vec();
            factors[number] = g;
            let mut transposed = subscripts.clone();
            std::mem::swap(&mut transposed.operands[number], &mut transposed.result);
            builder.add(Op::Contract(transposed), &factors, ty)
        }
        Op::Grouped(form) => {
            accumulator.add_picked_rows(grouped_matmul(*form, operands, number, g));
            return Ok(());
        }
        Op::Reshape => g.reshape(&ty.shape),
        Op::Transpose(order) => {
            let mut inverse = order.clone();
            for (dim, &from) in order.iter().enumerate() {
                inverse[from] = dim;
            }
            g.transpose(inverse)
        }
        Op::Slice(strides) => {
            slice(g, strides, &ty.shape, accumulator);
            return Ok(());
        }
        Op::Pad { before, .. } => g.slice(before.iter().map(|&start| Stride { start, step: 1 }).collect(), ty.shape),
        &Op::Window { axis, stride, dilation } => {
            return windows(g, Windows { axis, stride, dilation, size: ty.shape[axis] }, accumulator);
        }
        Op::Gather(subscripts) => gather(g, subscripts, operands[1], ty, accumulator),
        // Front ends replace only at distinct positions, so every update reaches the result.
        Op::Scatter { subscripts, .. } if number == 2 => {
            let lookup =
                Subscripts { operands: subscripts.operands[..2].into(), result: subscripts.operands[2].clone() };
            builder.add(Op::Gather(lookup), &[g, operands[1]], ty)
        }
        Op::Scatter { add: true, .. } => g,
        Op::Scatter { add: false, .. } => {
            builder.add(op.clone(), &[g, operands[1], builder.zeros(&operands[2].ty())], ty)
        }
        Op::Scan { axis } => g.reverse(*axis).derive(op.clone(), ty.shape).reverse(*axis),
        _ => return Err(AutodiffError::NoRule(format!("`{}`", op.name()))),
    };
    accumulator.add(term);
    Ok(())
}

/// The gradient of a row has one for each of the op's rows, even where the operand is broadcast along them.
fn grouped_matmul<'b, 'g>(
    form: GroupedMatmul,
    operands: &[Tracer<'b, 'g>],
    number: usize,
    g: Tracer<'b, 'g>,
) -> Tracer<'b, 'g> {
    use GroupedMatmul::{Rows, TransposedRows, Weights};
    let [x, ids, other] = *operands else { unreachable!("the op is well typed") };
    let (transposed, left, right) = match (form, number == GroupedMatmul::X) {
        (Rows, true) => (TransposedRows, g, other),
        (TransposedRows, true) => (Rows, g, other),
        (Rows, false) => (Weights, x, g),
        (TransposedRows, false) => (Weights, g, x),
        (Weights, true) => (TransposedRows, other, g),
        (Weights, false) => (Rows, x, g),
    };
    let mut ty = operands[number].ty();
    if transposed != Weights {
        ty.shape[..ids.rank()].copy_from_slice(&ids.shape());
    }
    g.builder.add(Op::Grouped(transposed), &[left, ids, right], ty)
}

/// Scatters the rows of `g` into a table of type `ty`. They are summed in f32, since one row may be looked up many times.
fn gather<'b, 'g>(
    g: Tracer<'b, 'g>,
    lookup: &Subscripts,
    indices: Tracer<'b, 'g>,
    ty: TensorType,
    accumulator: &mut Accumulator<'b, 'g>,
) -> Tracer<'b, 'g> {
    let wide = TensorType::new(ty.dtype.widened(), ty.shape);
    // The rows are added onto what other uses gave, as when an embedding is also the output layer.
    let base = match accumulator.take_sum() {
        Some(earlier) => earlier.widened(),
        None => g.builder.zeros(&wide),
    };
    let mut subscripts = lookup.clone();
    subscripts.operands.push(lookup.result.clone());
    subscripts.result.clone_from(&lookup.operands[0]);
    g.builder.add(Op::Scatter { subscripts, add: true }, &[base, indices, g.widened()], wide).cast(ty.dtype)
}

/// Puts the elements of a slice back where they were in a tensor of `shape`.
fn slice<'b, 'g>(mut g: Tracer<'b, 'g>, strides: &[Stride], shape: &[u64], accumulator: &mut Accumulator<'b, 'g>) {
    let sliced_axes: Vec<usize> =
        (0..shape.len()).filter(|&axis| strides[axis] != Stride::WHOLE || g.size(axis) != shape[axis]).collect();
    if let [axis] = sliced_axes[..]
        && strides[axis].step == 1
    {
        return accumulator.add_slice(axis, strides[axis].start, g);
    }
    for axis in sliced_axes {
        let mut start = strides[axis].start;
        let step = strides[axis].step.unsigned_abs();
        if strides[axis].step < 0 {
            start -= step * g.size(axis).saturating_sub(1);
            g = g.reverse(axis);
        }
        if step > 1 {
            let mut rows_of_one = g.shape();
            rows_of_one.insert(axis + 1, 1);
            g = space_out(g.reshape(&rows_of_one), axis, step);
        }
        g = g.pad_to(axis, start, shape[axis]);
    }
    accumulator.add(g);
}

/// Merges `axis` with the next, so that the rows start `step` apart and have zeros between them.
fn space_out<'b, 'g>(rows: Tracer<'b, 'g>, axis: usize, step: u64) -> Tracer<'b, 'g> {
    let padded = if rows.size(axis) > 1 { rows.pad_to(axis + 1, 0, step) } else { rows };
    let mut shape = padded.shape();
    let row_length = shape.remove(axis + 1);
    shape[axis] *= row_length;
    padded.reshape(&shape)
}

/// A window op, whose result has positions along `axis` and taps along the next.
#[derive(Clone, Copy)]
struct Windows {
    axis: usize,
    stride: u64,
    dilation: u64,
    /// That of the operand's axis.
    size: u64,
}

impl Windows {
    /// How many taps lie side by side within one stride, so that they overlap those of no other window.
    fn taps_at_once(self) -> u64 {
        if self.dilation == 1 { self.stride } else { 1 }
    }
}

/// Adds overlapping windows up (col2im), a few taps at a time.
fn windows<'b, 'g>(
    mut g: Tracer<'b, 'g>,
    mut op: Windows,
    accumulator: &mut Accumulator<'b, 'g>,
) -> Result<(), AutodiffError> {
    let axis = op.axis;
    // Positions and taps play the same part, so they change places if that gives fewer terms.
    let swapped = Windows { stride: op.dilation, dilation: op.stride, ..op };
    if g.size(axis).div_ceil(swapped.taps_at_once()) < g.size(axis + 1).div_ceil(op.taps_at_once()) {
        let mut order: Vec<usize> = (0..g.rank()).collect();
        order.swap(axis, axis + 1);
        g = g.transpose(order);
        op = swapped;
    }
    let taps = g.size(axis + 1);
    for first in (0..taps).step_by(op.taps_at_once() as usize) {
        let some_taps = g.narrow(axis + 1, first, op.taps_at_once().min(taps - first));
        accumulator.add(space_out(some_taps, axis, op.stride).pad_to(axis, first * op.dilation, op.size));
        // A huge window has more terms than any graph may.
        g.builder.check()?;
    }
    Ok(())
}
