//! Hands the items of a sweep to a CPU's tasks or a GPU's threads.

use super::point::{Lanes, Point};
use super::row::Row;
use super::span::Span;
use super::team::Team;
use crate::builder::{Element, Value};
use tg_ir::kernel::{FusedLoop, PointwiseOrReduction};

/// The point of an item in the remaining loops, and its other two digits: the chunk, and the place in `across`.
fn locate<'k>(origin: &Point<'k>, sweep: &PointwiseOrReduction, item: Value<'k>) -> (Point<'k>, Value<'k>, Value<'k>) {
    let nest = origin.nest;
    let [remaining, chunk, across] = item.digits(sweep.digits(nest));
    (origin.at(&nest.fused_loop(sweep.remaining(nest.independent_loops())), remaining), chunk, across)
}

fn along(origin: &Point, sweep: &PointwiseOrReduction) -> FusedLoop {
    origin.nest.fused_loop(sweep.along.iter().copied())
}

pub fn on_cpu(origin: &Point, sweep: &PointwiseOrReduction, items: u64) {
    let (k, nest, along) = (origin.k, origin.nest, along(origin, sweep));
    let starts = sweep.kept_bytes(nest).into_iter().scan(0, |end, bytes| Some(std::mem::replace(end, *end + bytes)));
    let kept = sweep.kept.iter().zip(starts).map(|(&expr, start)| k.scratch(start, Element::held(origin.dtype(expr))));
    let row = Row { sweep, kept: kept.collect(), team: None };
    let first = k.task() * items;
    k.for_range(first, (first + items).at_most(sweep.items(nest)), 1, |item| {
        let (point, chunk, place) = locate(origin, sweep, item);
        let (across, lanes) = (nest.fused_loop(sweep.across), u64::from(sweep.lanes));
        if sweep.is_within_rows(nest) {
            return row.run(point.at(&across, place));
        }
        let span = Span::piece(&along, chunk * (sweep.chunk * lanes), sweep.chunk * lanes);
        if !sweep.transposed.is_empty() {
            return map_squares(&point, sweep, span, Span::piece(&across, place * lanes, lanes));
        }
        let point = point.at(&across, place).hoisting(&nest.stored());
        span.for_vectors(sweep.lanes, |offset, lanes| row.run(point.along(&along, span.start + offset, lanes)));
    });
}

/// Runs a map over a rectangle that is at most one vector `across`, a square at a time.
fn map_squares<'k>(point: &Point<'k>, sweep: &PointwiseOrReduction, along: Span<'_, 'k>, across: Span<'_, 'k>) {
    let (k, size) = (point.k, sweep.lanes);
    let square = |&expr| (expr, k.local(Element::held(point.dtype(expr)).lanes(size), size));
    let squares: Vec<_> = sweep.transposed.iter().map(square).collect();
    along.for_vectors(size, |first, lanes| {
        across.for_vectors(size, |_, lines| {
            for &(expr, square) in &squares {
                let read = |offset| {
                    let mut point = point.at(along.axis, along.start + offset).along(across.axis, across.start, lines);
                    point.vector(expr).padded(lines.active, size, 0)
                };
                let turned = along.read_transposed(first, size, read);
                (0..lines.active).zip(turned).for_each(|(line, vector)| square.at(line * size).store(vector));
            }
        });
        k.for_each(across.count, |line| {
            let mut point = point.at(across.axis, across.start + line).along(along.axis, along.start + first, lanes);
            squares.iter().for_each(|&(expr, square)| point.define(expr, square.at(line * size).load(lanes.count)));
            point.store(&point.nest.stores);
        });
    });
}

pub fn on_gpu(origin: &Point, sweep: &PointwiseOrReduction, threads: u32, size: u32) {
    let (k, nest) = (origin.k, origin.nest);
    let (within_rows, teams) = (sweep.is_within_rows(nest), threads / size);
    // Neighbouring threads take neighbouring vectors, so that their accesses coalesce.
    let (team, member, spacing) = match within_rows {
        true => (k.thread() / size, k.thread() % size, 1),
        false => (k.thread() % teams, k.thread() / teams, teams),
    };
    let number = k.task() * teams + team;
    let mut present = number.lt(sweep.items(nest) * sweep.chunk);
    let (point, chunk, place) = locate(origin, sweep, number / sweep.chunk);
    let mut point = point.at(&nest.fused_loop(sweep.across), place);
    if !within_rows {
        let vector = chunk * sweep.chunk + number % sweep.chunk;
        present = present & vector.lt(sweep.vectors(nest));
        point = point.along(&along(origin, sweep), vector * sweep.lanes, Lanes::of(sweep.lanes));
    }
    let share = sweep.steps(nest).div_ceil(size.into()) as u32;
    let kept = sweep.kept.iter().map(|&expr| k.local(Element::held(origin.dtype(expr)).lanes(sweep.lanes), share));
    let team = Team::new(size, spacing, member, present, sweep.exchange_bytes(nest, threads, size));
    Row { sweep, kept: kept.collect(), team: Some(team) }.run(point);
}
