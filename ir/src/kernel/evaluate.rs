//! The meaning of a nest, in f64: the reference that generated code is tested against.

use super::{Address, Affine, ExprKind, LoopRole, Nest, NestKind, PrepackedLayout};
use crate::ids::ExprId;
use crate::interpret::{log_sum_exp, ranking, softmax};
use crate::op::{Elementwise, Reduction};
use crate::types::{Scalar, for_each_index};

impl Nest {
    /// Runs the nest on one vector of elements for each argument. It panics on an access outside a buffer.
    pub fn evaluate(&self, buffers: &mut [Vec<Scalar>]) {
        let Some((buffer, panels)) = self.panels() else {
            return buffers.chunks_mut(self.buffers.len()).for_each(|own| self.evaluate_plain(own));
        };
        let stored = std::mem::take(&mut buffers[buffer]);
        buffers[buffer] = panels.places().map(|place| stored[place as usize]).collect();
        self.evaluate_plain(buffers);
        buffers[buffer] = stored;
    }

    /// The buffer that lies in panels, if one does.
    fn panels(&self) -> Option<(usize, PrepackedLayout)> {
        let product = self.matmul(false)?;
        let address = self.plain_load(product.sides[1].operand)?;
        Some((address.buffer, PrepackedLayout::of(&product, address, self.buffers[address.buffer].prepacked_width?)?))
    }

    fn evaluate_plain(&self, buffers: &mut [Vec<Scalar>]) {
        let extents: Vec<u64> = self.loops.iter().map(|each| each.extent).collect();
        let outer = self.loops.iter().take_while(|each| each.role < LoopRole::Reduced).count();
        let form = self.kind();
        for_each_index(&extents[..outer], |row| {
            let mut points = Vec::new();
            for_each_index(&extents[outer..], |inner| points.push([row, inner].concat()));
            let mut values: Vec<Vec<Scalar>> = Vec::with_capacity(self.exprs.len());
            for number in 0..self.exprs.len() {
                values.push(self.evaluate_row(number, &points, &values, buffers));
            }
            for store in &self.stores {
                let dtype = self.buffers[store.address.buffer].dtype;
                for (number, point) in
                    points.iter().enumerate().take(if form == NestKind::Rows { usize::MAX } else { 1 })
                {
                    if let Some(at) = store.address.resolve(point, number, &values) {
                        let (element, value) =
                            (&mut buffers[store.address.buffer][at], values[store.value.index()][number]);
                        let value = if store.add { Elementwise::Add.apply(&[*element, value], dtype) } else { value };
                        *element = value.cast(dtype);
                    }
                }
            }
        });
    }

    /// One expression's value at every point of a row, given those of the earlier expressions.
    fn evaluate_row(
        &self,
        expr: usize,
        points: &[Vec<u64>],
        values: &[Vec<Scalar>],
        buffers: &[Vec<Scalar>],
    ) -> Vec<Scalar> {
        let dtype = self.exprs[expr].dtype;
        let each = |value: &dyn Fn(usize, &[u64]) -> Scalar| -> Vec<Scalar> {
            points.iter().enumerate().map(|(number, point)| value(number, point)).collect()
        };
        let running = |reduction: Reduction, terms: &[Scalar]| -> Vec<Scalar> {
            let step = |total: &mut Scalar, term: &Scalar| {
                *total = reduction.combiner().apply(&[*total, *term], dtype);
                Some(*total)
            };
            terms.iter().scan(reduction.identity(dtype), step).collect()
        };
        let total = |reduction, terms: &[Scalar]| vec![running(reduction, terms)[points.len() - 1]; points.len()];
        let map = |function: Elementwise, operands: &[ExprId]| {
            each(&|number, _| {
                let arguments: Vec<Scalar> = operands.iter().map(|operand| values[operand.index()][number]).collect();
                function.apply(&arguments, dtype)
            })
        };
        let inner = self.extent(LoopRole::Inner) as usize;
        // One for each iteration of the reduced loops.
        let terms =
            |of: &ExprId| values[of.index()].iter().step_by(inner).map(|term| term.as_f64()).collect::<Vec<_>>();
        let dot = |a: &[f64], b: &[f64]| vec![Scalar::Float(a.iter().zip(b).map(|(a, b)| a * b).sum()); points.len()];
        match &self.exprs[expr].kind {
            ExprKind::Constant(value) => vec![*value; points.len()],
            ExprKind::Index(at) => each(&|_, point| Scalar::Int(at.at(point))),
            ExprKind::Load(address) => each(&|number, point| {
                address
                    .resolve(point, number, values)
                    .map_or(Scalar::Int(0).cast(dtype), |at| buffers[address.buffer][at])
            }),
            ExprKind::Map(function, operands) => map(*function, operands),
            ExprKind::Reduce(reduction, operand) => total(*reduction, &values[operand.index()]),
            ExprKind::Dot(a, b) => dot(&terms(a), &terms(b)),
            ExprKind::Score(a, b) => {
                let products = map(Elementwise::Mul, &[*a, *b]);
                products
                    .chunks(inner)
                    .flat_map(|terms| vec![running(Reduction::Sum, terms)[inner - 1]; inner])
                    .collect()
            }
            ExprKind::IsVisible(a, b) => map(Elementwise::Le, &[*a, *b]),
            ExprKind::SoftmaxAverage { scores, values, is_guarded } => {
                dot(&softmax(&terms(scores), *is_guarded), &terms(values))
            }
            ExprKind::LogSumExp(scores) => vec![Scalar::Float(log_sum_exp(&terms(scores))); points.len()],
            ExprKind::Scan(operand) => running(Reduction::Sum, &values[operand.index()]),
            ExprKind::TopKIndex(operand) => {
                let serial = self.loops.iter().position(|each| each.role == LoopRole::Serial);
                let place = serial.map_or(0, |serial| points[0][serial] as usize);
                vec![Scalar::Int(ranking(&values[operand.index()])[place] as i64); points.len()]
            }
        }
    }
}

impl Affine {
    fn at(&self, point: &[u64]) -> i64 {
        self.offset + self.strides.iter().zip(point).map(|(stride, &position)| stride * position as i64).sum::<i64>()
    }
}

impl Address {
    /// The element at the point of this `number` in its row, unless it is masked off.
    fn resolve(&self, point: &[u64], number: usize, values: &[Vec<Scalar>]) -> Option<usize> {
        let value = |expr: ExprId| values[expr.index()][number].as_i64();
        let looked_up = || self.lookup.map_or(0, |(index, stride)| value(index) * stride);
        self.mask.is_none_or(|mask| value(mask) != 0).then(|| (self.at.at(point) + looked_up()) as usize)
    }
}
