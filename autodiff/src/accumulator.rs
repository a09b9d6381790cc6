//! The gradient of one value, summed over the uses that have been met so far.

use crate::builder::Tracer;
use tg_ir::op::Op;
use tg_ir::types::TensorType;

pub struct Accumulator<'b, 'g> {
    /// The value whose gradient this is.
    primal: Tracer<'b, 'g>,
    sum: Option<Tracer<'b, 'g>>,
    /// These wait so that neighbours can be concatenated, which is less work than padding and adding each.
    slices: Vec<SliceGradient<'b, 'g>>,
    /// The terms of grouped matmuls, with a row for each pick of an expert.
    picked_rows: Option<Tracer<'b, 'g>>,
}

/// The gradient of a slice that takes consecutive positions of one axis, and all of the others.
struct SliceGradient<'b, 'g> {
    axis: usize,
    start: u64,
    gradient: Tracer<'b, 'g>,
}

impl<'b, 'g> Accumulator<'b, 'g> {
    pub fn new(primal: Tracer<'b, 'g>) -> Self {
        Self { primal, sum: None, slices: Vec::new(), picked_rows: None }
    }

    /// Adds `term`, summed over the dimensions along which the value was broadcast.
    pub fn add(&mut self, term: Tracer<'b, 'g>) {
        let shape = self.primal.shape();
        let leading = term.rank() - shape.len();
        let mut broadcast_axes = Vec::new();
        for (axis, size) in term.shape().into_iter().enumerate() {
            let own_size = if axis < leading { 1 } else { shape[axis - leading] };
            if size != own_size {
                broadcast_axes.push(axis);
            }
        }
        let term = term.sum(&broadcast_axes).reshape(&shape);
        self.sum = Some(match self.sum {
            Some(earlier) => earlier + term,
            None => term,
        });
    }

    /// Like [`Self::add`], but such terms are added up before they are summed over the picks of a row. Under expert
    /// parallelism only their total then comes back from the experts.
    pub fn add_picked_rows(&mut self, term: Tracer<'b, 'g>) {
        match self.picked_rows {
            None => self.picked_rows = Some(term),
            Some(earlier) if earlier.shape() == term.shape() => self.picked_rows = Some(earlier + term),
            Some(_) => self.add(term),
        }
    }

    pub fn add_slice(&mut self, axis: usize, start: u64, gradient: Tracer<'b, 'g>) {
        self.slices.push(SliceGradient { axis, start, gradient });
    }

    /// Removes the sum so far, for a rule that can add onto it in one op.
    pub fn take_sum(&mut self) -> Option<Tracer<'b, 'g>> {
        self.sum.take()
    }

    /// The gradient, once all uses have been met.
    pub fn finish(mut self) -> Tracer<'b, 'g> {
        let builder = self.primal.builder;
        if let Some(term) = self.picked_rows {
            self.add(term);
        }
        let mut slices = std::mem::take(&mut self.slices);
        slices.sort_unstable_by_key(|slice| (slice.axis, slice.start, slice.gradient.id));
        let mut slices = slices.into_iter().peekable();
        while let Some(SliceGradient { axis, start, gradient }) = slices.next() {
            let mut neighbours = vec![gradient];
            let mut shape = gradient.shape();
            while let Some(next) = slices.next_if(|next| next.axis == axis && next.start == start + shape[axis]) {
                shape[axis] += next.gradient.size(axis);
                neighbours.push(next.gradient);
            }
            let joined = match neighbours[..] {
                [only] => only,
                _ => builder.add(Op::Concat { axis }, &neighbours, TensorType::new(gradient.dtype(), shape)),
            };
            self.add(joined.pad_to(axis, start, self.primal.size(axis)));
        }
        self.sum.unwrap_or_else(|| builder.zeros(&self.primal.ty()))
    }
}
