//! A GPU's transposing map. A block reads a square of each transposed load along its lines, and takes it out of shared memory
//! by columns, so that loads and stores both coalesce. A pitch of one more than the side keeps either free of bank conflicts.

use super::point::{Lanes, Point};
use super::span::is_inside;
use crate::builder::{Element, Value};
use tg_ir::kernel::{FusedLoop, PointwiseOrReduction};

pub fn generate<'k>(origin: &Point<'k>, sweep: &PointwiseOrReduction) {
    let (k, nest, side, lanes) = (origin.k, origin.nest, PointwiseOrReduction::TRANSPOSE_TILE, sweep.lanes);
    let (digits, pitch) = (sweep.transpose_tiles(nest), side + 1);
    let [remaining, across, along] = k.task().digits(digits);
    let point = origin.at(&nest.fused_loop(sweep.remaining(nest.independent_loops())), remaining);
    let axes = [nest.fused_loop(sweep.across), nest.fused_loop(sweep.along.iter().copied())];
    let (across, along) = ((&axes[0], across * side), (&axes[1], along * side));
    let squares = (0u32..).zip(&sweep.transposed).map(|(number, &expr)| {
        (expr, k.scratch((number * side * pitch * 4).into(), Element::held(origin.dtype(expr))))
    });
    let squares: Vec<_> = squares.collect();
    // Calls `body` with each of the thread's vectors, its line and its offset there.
    let visit = |lines: (&FusedLoop, Value<'k>),
                 within: (&FusedLoop, Value<'k>),
                 body: &dyn Fn(Point<'k>, Value<'k>, Value<'k>)| {
        let (vectors, is_present) = (side / lanes, k.task().lt(digits.iter().product::<u64>()));
        for first in (0..side).step_by((PointwiseOrReduction::TRANSPOSE_THREADS / vectors) as usize) {
            let (line, offset) = (k.thread() / vectors + first, k.thread() % vectors * lanes);
            let guards = [
                Some(is_present),
                is_inside(lines.0, lines.1 + line, side),
                is_inside(within.0, within.1 + offset, side),
            ];
            k.when_all(guards.into_iter().flatten(), || {
                body(
                    point.at(lines.0, lines.1 + line).along(within.0, within.1 + offset, Lanes::of(lanes)),
                    line,
                    offset,
                );
            });
        }
    };
    visit(along, across, &|mut point, line, offset| {
        for &(expr, square) in &squares {
            let vector = point.vector(expr);
            (0..lanes).for_each(|lane| square.at(line * pitch + offset).at(lane).store(vector.pick([lane])));
        }
    });
    k.barrier();
    visit(across, along, &|mut point, line, offset| {
        for &(expr, square) in &squares {
            let column: Vec<Value> =
                (0..lanes).map(|lane| square.at(offset * pitch + line).at(lane * pitch).load(1)).collect();
            point.define(expr, Value::join(&column));
        }
        point.store(&nest.stores);
    });
}
