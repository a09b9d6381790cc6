//! The CPU matmul for very few rows. A task walks down its columns of the second operand, several lines at a time,
//! and adds their multiples to sums that stay in the L1 cache.

use super::point::Point;
use super::span::Span;
use crate::builder::{Element, Value};
use tg_ir::kernel::{Gemv, MatmulLoops};

pub fn generate<'k>(origin: &Point<'k>, product: &MatmulLoops, config: &Gemv) {
    let (k, [left, right], [m, n, depth]) = (origin.k, &product.sides, product.extents());
    let [batch, block] = k.task().digits([product.batch.extent(), n.div_ceil(config.columns)]);
    let point = origin.at(&product.batch, batch);
    let columns = Span::piece(&right.axis, block * config.columns, config.columns);
    let sums = k.scratch(0, Element::F32);
    sums.fill(m * config.columns, config.lanes, 0.0);

    let add_lines = |first: Value<'k>, count: u64| {
        let lines: Vec<Point> = (0..count).map(|line| point.at(&product.depth, first + line)).collect();
        let factors_of = |row: u64| lines.iter().map(|line| line.at(&left.axis, row).value(left.operand)).collect();
        let factors: Vec<Vec<Value>> = (0..m).map(factors_of).collect();
        columns.for_vectors(config.lanes, |offset, lanes| {
            let read = |line: &Point<'k>| line.along(&right.axis, columns.start + offset, lanes).vector(right.operand);
            let terms: Vec<Value> = lines.iter().map(read).collect();
            for (row, factors) in (0..m).zip(&factors) {
                let later = terms.iter().zip(factors).skip(1);
                let partial = later.fold(terms[0] * factors[0], |partial, (term, &factor)| term.fma(factor, partial));
                let sum = sums.at(offset + row * config.columns);
                sum.store(sum.load(lanes.count) + partial);
            }
        });
    };
    let whole = depth - depth % config.depth;
    k.for_range(0, whole, config.depth, |first| add_lines(first, config.depth));
    k.for_range(whole, depth, 1, |first| add_lines(first, 1));

    k.for_each(m, |row| {
        let (point, sums) = (point.at(&left.axis, row).hoisting(&point.nest.stored()), sums.at(row * config.columns));
        columns.for_vectors(config.lanes, |offset, lanes| {
            let mut point = point.along(columns.axis, columns.start + offset, lanes);
            point.define(product.dot, sums.at(offset).load(lanes.count));
            point.store(&point.nest.stores);
        });
    });
}
