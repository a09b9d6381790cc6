//! The meaning of a nest, in f64: the reference that generated code is tested against.
//!
//! It takes one **row** at a time: one iteration of the outer loops, with every **point** of the reduced and inner loops.
//! Each expression is evaluated at all points of the row before the next one is.

use super::{Address, Affine, Expr, ExprKind, LoopRole, Nest, NestKind, PrepackedLayout, Store};
use crate::ids::ExprId;
use crate::interpret::{dot, log_sum_exp, ranking, softmax};
use crate::op::{Elementwise, Reduction};
use crate::types::{DType, Scalar, for_each_index};

impl Nest {
    /// Runs the nest on one vector of elements for each argument. It panics on an access outside a buffer.
    pub fn evaluate(&self, buffers: &mut [Vec<Scalar>]) {
        let Some((buffer, layout)) = self.prepacked_buffer() else {
            for buffers_of_copy in buffers.chunks_mut(self.buffers.len()) {
                self.evaluate_row_major(buffers_of_copy);
            }
            return;
        };
        // Addresses refer to the row-major tensor, so that stands in for the prepacked one while the nest runs.
        let prepacked = std::mem::take(&mut buffers[buffer]);
        buffers[buffer] = layout.offsets().map(|offset| prepacked[offset as usize]).collect();
        self.evaluate_row_major(buffers);
        buffers[buffer] = prepacked;
    }

    /// The number and the layout of the buffer that is prepacked, if one is.
    fn prepacked_buffer(&self) -> Option<(usize, PrepackedLayout)> {
        let matmul = self.matmul(false)?;
        let [_, rhs] = &matmul.sides;
        let address = self.plain_load(rhs.operand)?;
        let width = self.buffers[address.buffer].prepacked_width?;
        Some((address.buffer, PrepackedLayout::of(&matmul, address, width)?))
    }

    fn evaluate_row_major(&self, buffers: &mut [Vec<Scalar>]) {
        let extents: Vec<u64> = self.loops.iter().map(|level| level.extent).collect();
        let outer_loops = self.loops.iter().take_while(|level| level.role < LoopRole::Reduced).count();
        let (outer_extents, row_extents) = extents.split_at(outer_loops);
        for_each_index(outer_extents, |outer_index| {
            let mut points = Vec::new();
            for_each_index(row_extents, |index| points.push([outer_index, index].concat()));
            let mut row = RowEvaluator { nest: self, points, values: Vec::with_capacity(self.exprs.len()) };
            for expr in &self.exprs {
                row.values.push(row.evaluate(expr, buffers));
            }
            for store in &self.stores {
                row.store(store, &mut buffers[store.address.buffer]);
            }
        });
    }
}

struct RowEvaluator<'a> {
    nest: &'a Nest,
    /// The variables of all loops, at each point of the row.
    points: Vec<Vec<u64>>,
    /// For each expression so far, its value at each point.
    values: Vec<Vec<Scalar>>,
}

impl RowEvaluator<'_> {
    /// The value of the next expression at each point.
    fn evaluate(&self, expr: &Expr, buffers: &[Vec<Scalar>]) -> Vec<Scalar> {
        let dtype = expr.dtype;
        match &expr.kind {
            ExprKind::Constant(value) => self.splat(*value),
            ExprKind::Index(at) => self.points.iter().map(|point| Scalar::Int(at.value_at(point))).collect(),
            ExprKind::Load(address) => self.load(address, &buffers[address.buffer], dtype),
            ExprKind::Map(function, operands) => self.map(*function, operands, dtype),
            ExprKind::Reduce(reduction, operand) => self.splat(reduce(*reduction, self.values_of(*operand), dtype)),
            ExprKind::Dot(lhs, rhs) => {
                let sum = dot(&self.along_reduced(*lhs), &self.along_reduced(*rhs));
                self.splat(Scalar::Float(sum))
            }
            ExprKind::RaggedDot { lhs, rhs, start, end } => {
                let [start, end] = [start, end].map(|&bound| self.values_of(bound)[0].as_i64() as usize);
                let sum = dot(&self.along_reduced(*lhs)[start..end], &self.along_reduced(*rhs)[start..end]);
                self.splat(Scalar::Float(sum))
            }
            ExprKind::Score(lhs, rhs) => {
                let products = self.map(Elementwise::Mul, &[*lhs, *rhs], dtype);
                let inner = self.inner_extent();
                products.chunks(inner).flat_map(|terms| vec![reduce(Reduction::Sum, terms, dtype); inner]).collect()
            }
            ExprKind::IsVisible(lesser, greater) => self.map(Elementwise::Le, &[*lesser, *greater], dtype),
            ExprKind::SoftmaxAverage { scores, values, is_guarded } => {
                let weights = softmax(&self.along_reduced(*scores), *is_guarded);
                self.splat(Scalar::Float(dot(&weights, &self.along_reduced(*values))))
            }
            ExprKind::LogSumExp(scores) => self.splat(Scalar::Float(log_sum_exp(&self.along_reduced(*scores)))),
            ExprKind::Scan(operand) => running_sums(self.values_of(*operand), dtype),
            ExprKind::TopKIndex(operand) => {
                let serial_loop = self.nest.loops.iter().position(|level| level.role == LoopRole::Serial);
                let rank = serial_loop.map_or(0, |number| self.points[0][number] as usize);
                self.splat(Scalar::Int(ranking(self.values_of(*operand))[rank] as i64))
            }
        }
    }

    fn values_of(&self, expr: ExprId) -> &[Scalar] {
        &self.values[expr.index()]
    }

    fn splat(&self, value: Scalar) -> Vec<Scalar> {
        vec![value; self.points.len()]
    }

    fn inner_extent(&self) -> usize {
        self.nest.extent(LoopRole::Inner) as usize
    }

    /// One value for each iteration of the reduced loops, of an expression that does not depend on the inner ones.
    fn along_reduced(&self, expr: ExprId) -> Vec<f64> {
        self.values_of(expr).iter().step_by(self.inner_extent()).map(|value| value.as_f64()).collect()
    }

    fn map(&self, function: Elementwise, operands: &[ExprId], dtype: DType) -> Vec<Scalar> {
        let mut results = Vec::with_capacity(self.points.len());
        for point in 0..self.points.len() {
            let arguments: Vec<Scalar> = operands.iter().map(|&operand| self.values_of(operand)[point]).collect();
            results.push(function.apply(&arguments, dtype));
        }
        results
    }

    fn load(&self, address: &Address, buffer: &[Scalar], dtype: DType) -> Vec<Scalar> {
        let zero = Scalar::Int(0).cast(dtype);
        let offsets = (0..self.points.len()).map(|point| self.resolve(address, point));
        offsets.map(|offset| offset.map_or(zero, |offset| buffer[offset])).collect()
    }

    fn store(&self, store: &Store, buffer: &mut [Scalar]) {
        let dtype = self.nest.buffers[store.address.buffer].dtype;
        // In any other kind of nest, stores do not depend on the reduced loops.
        let stored_points = if self.nest.kind() == NestKind::Reduction { usize::MAX } else { 1 };
        for point in (0..self.points.len()).take(stored_points) {
            let Some(offset) = self.resolve(&store.address, point) else { continue };
            let mut value = self.values_of(store.value)[point];
            if store.add {
                value = Elementwise::Add.apply(&[buffer[offset], value], dtype);
            }
            buffer[offset] = value.cast(dtype);
        }
    }

    /// The element that `address` names at one point of the row, unless it is masked off.
    fn resolve(&self, address: &Address, point: usize) -> Option<usize> {
        if address.mask.is_some_and(|mask| self.values_of(mask)[point].as_i64() == 0) {
            return None;
        }
        let mut offset = address.at.value_at(&self.points[point]);
        if let Some((index, stride)) = address.lookup {
            offset += self.values_of(index)[point].as_i64() * stride;
        }
        Some(offset as usize)
    }
}

fn reduce(reduction: Reduction, terms: &[Scalar], dtype: DType) -> Scalar {
    let combiner = reduction.combiner();
    terms.iter().fold(reduction.identity(dtype), |total, &term| combiner.apply(&[total, term], dtype))
}

fn running_sums(terms: &[Scalar], dtype: DType) -> Vec<Scalar> {
    let mut sums = Vec::with_capacity(terms.len());
    let mut sum = Reduction::Sum.identity(dtype);
    for &term in terms {
        sum = Elementwise::Add.apply(&[sum, term], dtype);
        sums.push(sum);
    }
    sums
}

impl Affine {
    fn value_at(&self, point: &[u64]) -> i64 {
        let terms = self.strides.iter().zip(point).map(|(stride, &position)| stride * position as i64);
        self.offset + terms.sum::<i64>()
    }
}
