//! What a sweep does at one position of the independent loops, for each form of nest.

use super::point::{Lanes, Point};
use super::span::Span;
use super::team::Team;
use crate::builder::{Arithmetic, Array, Element, Value, Variable};
use crate::maths;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Affine, ExprKind, LoopRole, NestKind, PointwiseOrReduction, Store};
use tg_ir::op::{Elementwise, Reduction};
use tg_ir::types::DType;

/// The copies of a GPU's loop over a row, which let one thread have several loads in flight.
const LOADS_IN_FLIGHT: u64 = 4;

pub struct Row<'a, 'k> {
    pub sweep: &'a PointwiseOrReduction,
    /// Where each of the sweep's kept expressions is saved.
    pub kept: Vec<Array<'k>>,
    /// On a GPU, the threads that share the row.
    pub team: Option<Team<'k>>,
}

/// A reduction under way, with a total for each lane.
struct Total<'k> {
    reduction: Reduction,
    /// The type of the arithmetic, which may be wider than that of the terms.
    dtype: DType,
    lanes: Variable<'k>,
}

impl<'k> Total<'k> {
    fn step(&self, a: Value<'k>, b: Value<'k>) -> Value<'k> {
        match (self.reduction, self.dtype) {
            (Reduction::Max, DType::F32) if a.k.is_ampere => a.binary(Arithmetic::Greater, b),
            _ => maths::apply(self.reduction.combiner(), &[a, b], self.dtype, self.dtype),
        }
    }

    /// The active lanes of `term`, and the identity in the others.
    fn fitted(&self, term: Value<'k>, lanes: Lanes) -> Value<'k> {
        let ty = self.lanes.ty;
        let term = if term.ty.element == Element::Bool { term.zero_extend(ty.element) } else { term.to(ty.element) };
        term.splat(lanes.count).padded(lanes.active, ty.lanes, self.reduction.identity(self.dtype))
    }

    fn add(&self, term: Value<'k>, lanes: Lanes) {
        self.lanes.set(self.step(self.lanes.get(), self.fitted(term, lanes)));
    }

    fn add_product(&self, a: Value<'k>, b: Value<'k>, lanes: Lanes) {
        self.lanes.set(self.fitted(a, lanes).fma(self.fitted(b, lanes), self.lanes.get()));
    }
}

impl<'k> Row<'_, 'k> {
    pub fn run(&self, point: Point<'k>) {
        let nest = point.nest;
        match nest.kind() {
            NestKind::Map | NestKind::Scatter => self.if_present(&point, || {
                let serial = nest.loops_of(&[LoopRole::Serial]);
                for_loops(&point.hoisting(&nest.stored()), &serial, &mut |mut point| point.store(&nest.stores));
            }),
            NestKind::Rows | NestKind::Matmul => self.reduce(point),
            NestKind::TopK => self.rank(&point),
            NestKind::Attention => unreachable!("attention is never swept"),
        }
    }

    fn if_present(&self, point: &Point<'k>, then: impl FnOnce()) {
        point.k.when_all(self.team.as_ref().map(|team| team.present), then);
    }

    /// Does stores that do not depend on the reduced loops, in one thread.
    fn store_once(&self, mut point: Point<'k>, stores: Vec<&Store>) {
        point.k.when_all(self.team.as_ref().map(|team| team.present & team.member.eq(0)), || point.store(stores));
    }

    /// Calls `body` at each vector of the row that is this thread's, with the number of vectors before it.
    fn for_steps(&self, point: &Point<'k>, roots: &[ExprId], body: &mut dyn FnMut(Point<'k>, Value<'k>)) {
        let (k, nest, sweep) = (point.k, point.nest, self.sweep);
        let outer = sweep.remaining(nest.loops_of(&[LoopRole::Reduced]));
        let (along, lanes) = match sweep.is_within_rows(nest) {
            true => (nest.fused_loop(sweep.along.iter().copied()), sweep.lanes),
            false => (nest.fused_loop([]), 1),
        };
        self.if_present(point, || {
            let point = point.hoisting(roots);
            let Some(team) = &self.team else {
                let done = k.variable(k.index(0));
                return for_loops(&point, &outer, &mut |point| {
                    Span::whole(k, &along).for_vectors(lanes, |offset, lanes| {
                        body(point.along(&along, offset, lanes), done.get());
                        done.set(done.get() + 1);
                    });
                });
            };
            let (outer, steps, size) = (nest.fused_loop(outer), sweep.steps(nest), u64::from(team.size));
            let mut step = |done: Value<'k>| {
                let ranges = [outer.extent(), along.extent() / u64::from(lanes)];
                let [position, vector] = (done * size + team.member).digits(ranges);
                body(point.at(&outer, position).along(&along, vector * lanes, Lanes::of(lanes)), done);
            };
            // Kept values stay in registers only if every step is written out.
            k.for_unrolled(steps / size, if sweep.kept.is_empty() { LOADS_IN_FLIGHT } else { steps / size }, &mut step);
            if !steps.is_multiple_of(size) {
                k.when(team.member.lt(steps % size), || step(k.index(steps / size)));
            }
        });
    }

    /// One pass over the row. Of the kept expressions it reads those that are `saved`, and saves those that it computes.
    fn pass(&self, point: &Point<'k>, roots: &[ExprId], saved: &mut Vec<ExprId>, body: &dyn Fn(&mut Point<'k>)) {
        let earlier = saved.clone();
        self.for_steps(point, roots, &mut |mut point, done| {
            let slot = |number: usize| self.kept[number].at(done * self.sweep.lanes);
            let kept = || self.sweep.kept.iter().copied().enumerate();
            for (number, expr) in kept().filter(|(_, expr)| earlier.contains(expr)) {
                point.define(expr, slot(number).load(point.lanes().count));
            }
            body(&mut point);
            for (number, expr) in kept().filter(|(_, expr)| !earlier.contains(expr)) {
                if point.known(expr).is_some() {
                    slot(number).store(point.vector(expr));
                    saved.push(expr);
                }
            }
        });
    }

    fn total(&self, point: &Point<'k>, reduction: Reduction, terms: DType) -> Total<'k> {
        let dtype = match terms.widened() {
            DType::F32 if self.sweep.wide_sums && reduction.combiner() == Elementwise::Add => DType::F64,
            DType::Bool => DType::U8,
            other => other,
        };
        let lanes = if self.sweep.is_within_rows(point.nest) { self.sweep.lanes } else { point.lanes().count };
        let identity = point.k.constant(Element::held(dtype).lanes(lanes), reduction.identity(dtype));
        Total { reduction, dtype, lanes: point.k.variable(identity) }
    }

    /// The total of the whole row, as a value of type `dtype`.
    fn finish(&self, point: &Point<'k>, total: &Total<'k>, dtype: DType) -> Value<'k> {
        let mut value = total.lanes.get();
        while self.sweep.is_within_rows(point.nest) && value.ty.lanes > 1 {
            let half = value.ty.lanes / 2;
            value = total.step(value.pick(0..half), value.pick(half..2 * half));
        }
        let value = self.team.as_ref().map_or(value, |team| team.join(value, |a, b| total.step(a, b)));
        value.to(Element::held(dtype))
    }

    fn reduce(&self, mut point: Point<'k>) {
        let nest = point.nest;
        let kind = |expr: ExprId| &nest.exprs[expr.index()].kind;
        let mut saved = Vec::new();
        for exprs in nest.passes() {
            let start = |&expr: &ExprId| match *kind(expr) {
                ExprKind::Reduce(reduction, _) => self.total(&point, reduction, point.dtype(expr)),
                _ => self.total(&point, Reduction::Sum, DType::F32),
            };
            let totals: Vec<Total> = exprs.iter().map(start).collect();
            self.pass(&point, &exprs, &mut saved, &|point| {
                for (&expr, total) in exprs.iter().zip(&totals) {
                    match kind(expr).operands()[..] {
                        [a, b] => total.add_product(point.value(a), point.value(b), point.lanes()),
                        ref term => total.add(point.value(term[0]), point.lanes()),
                    }
                }
            });
            for (&expr, total) in exprs.iter().zip(&totals) {
                point.define(expr, self.finish(&point, total, point.dtype(expr)));
            }
        }

        let reduced = nest.loops_of(&[LoopRole::Reduced]);
        let (varying, once): (Vec<&Store>, Vec<&Store>) = nest.stores.iter().partition(|store| {
            reduced
                .iter()
                .any(|&number| store.address.at.strides[number] != 0 || point.scope.depends(store.value, number))
        });
        if !varying.is_empty() {
            let roots: Vec<ExprId> = varying.iter().map(|store| store.value).collect();
            let scan = point.missing(&roots).into_iter().find_map(|expr| match *kind(expr) {
                ExprKind::Scan(term) => Some((expr, term, self.total(&point, Reduction::Sum, point.dtype(expr)))),
                _ => None,
            });
            self.pass(&point, &roots, &mut saved, &|point| {
                if let Some((expr, term, total)) = &scan {
                    total.add(point.value(*term), point.lanes());
                    point.define(*expr, total.lanes.get().to(Element::held(point.dtype(*expr))));
                }
                point.store(varying.iter().copied());
            });
        }
        self.store_once(point, once);
    }

    /// Finds each place in two passes over the elements that rank below the previous place: one for the greatest key,
    /// and one for the first position that has it.
    fn rank(&self, point: &Point<'k>) {
        let (k, nest) = (point.k, point.nest);
        let ranked = nest.exprs.iter().enumerate().find_map(|(number, expr)| match expr.kind {
            ExprKind::TopKIndex(operand) => Some((ExprId::new(number), operand)),
            _ => None,
        });
        let (ranked, operand) = ranked.expect("a top-k has a ranking");
        let key_type = if point.dtype(operand).size() == 8 { DType::I64 } else { DType::I32 };
        let mut strides = vec![0; nest.loops.len()];
        nest.loops_of(&[LoopRole::Reduced]).into_iter().rev().fold(1, |stride, number| {
            strides[number] = stride;
            stride * nest.loops[number].extent as i64
        });
        let position = Affine { offset: 0, strides };

        let lanes = point.lanes().count;
        let (least, greatest) = key_type.limits();
        let last_key = k.variable(k.constant(Element::held(key_type).lanes(lanes), greatest));
        let last_position = k.variable(k.constant(Element::I32.lanes(lanes), -1));
        for_loops(point, &nest.loops_of(&[LoopRole::Serial]), &mut |mut point| {
            let search = |reduction, dtype, term: &dyn Fn(Value<'k>, Value<'k>, Value<'k>) -> Value<'k>| {
                let total = self.total(&point, reduction, dtype);
                self.for_steps(&point, &[operand], &mut |mut point, _| {
                    let (key, position) = (ordered(point.value(operand)), point.affine(&position, Element::I32));
                    let below = key.lt(last_key.get()) | key.eq(last_key.get()) & position.gt(last_position.get());
                    total.add(term(below, key, position), point.lanes());
                });
                self.finish(&point, &total, dtype)
            };
            let best = search(Reduction::Max, key_type, &|below, key, _| below.select(key, least));
            let first =
                search(Reduction::Min, DType::I32, &|below, key, at| (below & key.eq(best)).select(at, i32::MAX));
            last_key.set(best);
            last_position.set(first);
            point.define(ranked, first);
            self.store_once(point, nest.stores.iter().collect());
        });
    }
}

/// An integer that ranks as `value` does: NaN above all, and the two zeros together.
fn ordered(value: Value<'_>) -> Value<'_> {
    let (integer, greatest) = match value.ty.element {
        Element::F32 => (Element::I32, i32::MAX.into()),
        Element::F64 => (Element::I64, i64::MAX),
        Element::Bool => return value.zero_extend(Element::I32),
        _ => return value,
    };
    let magnitude = value.abs().reinterpret(integer);
    magnitude.unless(value.lt(0.0), -magnitude).unless(value.is_nan(), greatest)
}

/// Calls `body` inside `loops`, which are nested in order.
fn for_loops<'k>(point: &Point<'k>, loops: &[usize], body: &mut dyn FnMut(Point<'k>)) {
    let Some((&outermost, inner)) = loops.split_first() else { return body(point.clone()) };
    let axis = point.nest.fused_loop([outermost]);
    point.k.for_each(axis.extent(), |position| for_loops(&point.at(&axis, position), inner, body));
}
