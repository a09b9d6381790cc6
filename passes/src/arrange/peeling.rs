//! Peels the edges off a kernel that reads a halo, so that its interior runs while the halo travels.
//!
//! Each load of a halo is masked by a test of an index. The interior is the box of iterations in which all those tests
//! fail. It becomes a launch that has no such load, and so does not wait for the exchange. The slabs around it follow.

use crate::fuse::{BufferAddress, Task, TaskKind, TaskList};
use rustc_hash::FxHashSet;
use std::ops::Range;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Affine, Expr, ExprKind, LoopRole, Nest, NestKind};
use tg_ir::op::Elementwise;
use tg_ir::plan::Stream;
use tg_ir::types::{DType, Scalar};
use tg_ir::units::Bytes;

/// A kernel over less than this takes about as long as the launches of its edges would.
pub const MIN_BYTES_TO_PEEL: Bytes = Bytes(32 << 20);

/// A range of each loop.
type IterationBox = Vec<Range<u64>>;

pub fn peel_halos(list: &mut TaskList) {
    // The buffers that the communication stream receives into, and that no kernel has waited for yet.
    let mut arriving = FxHashSet::default();
    for task in std::mem::take(&mut list.tasks) {
        let pieces = match &task.kind {
            TaskKind::Exchange { receives, mode, .. } => {
                arriving.extend(
                    receives.first().filter(|_| mode.stream != Stream::Compute).map(|each| each.address.buffer),
                );
                list.tasks.push(task);
                continue;
            }
            TaskKind::Launch { nest, arguments } if arguments.iter().any(|each| arriving.contains(&each.buffer)) => {
                peeled(nest, arguments, |buffer| arriving.contains(&arguments[buffer].buffer))
            }
            _ => None,
        };
        if !arriving.is_empty() {
            for (buffer, _) in task.kind.buffers() {
                arriving.remove(&buffer);
            }
        }
        match pieces {
            Some(pieces) => {
                tracing::debug!(
                    line = task.origin.line,
                    edges = pieces.len() - 1,
                    "its interior runs while a halo travels"
                );
                list.tasks.extend(pieces.into_iter().map(|kind| Task {
                    kind,
                    origin: task.origin,
                    name: task.name.clone(),
                }));
            }
            None => list.tasks.push(task),
        }
    }
}

/// The launch of the interior, and then those of the edges.
fn peeled(nest: &Nest, arguments: &[BufferAddress], is_arriving: impl Fn(usize) -> bool) -> Option<Vec<TaskKind>> {
    let is_large = nest.buffers.iter().any(|buffer| buffer.elements * buffer.dtype.size() >= MIN_BYTES_TO_PEEL.0 / 2);
    let stores_to_halo = nest.stores.iter().any(|store| is_arriving(store.address.buffer));
    (matches!(nest.kind(), NestKind::Pointwise | NestKind::Reduction) && is_large && !stores_to_halo).then_some(())?;
    let whole: IterationBox = nest.loops.iter().map(|each| 0..each.extent).collect();
    let mut interior = whole.clone();
    for expr in &nest.exprs {
        if let ExprKind::Load(address) = &expr.kind
            && is_arriving(address.buffer)
        {
            interior = box_without(nest, address.mask?, &interior)?;
        }
    }
    (2.0 * volume(&interior) > volume(&whole)).then_some(())?;

    let mut boxes = vec![interior.clone()];
    let mut left = whole;
    for (number, inside) in interior.into_iter().enumerate() {
        for edge in [left[number].start..inside.start, inside.end..left[number].end] {
            if !edge.is_empty() {
                boxes.push(with_range(&left, number, edge));
            }
        }
        left[number] = inside;
    }
    Some(boxes.iter().map(|part| TaskKind::pruned_launch(&restricted(nest, part), arguments)).collect())
}

fn volume(part: &IterationBox) -> f64 {
    part.iter().map(|range| (range.end - range.start) as f64).product()
}

fn with_range(part: &IterationBox, number: usize, range: Range<u64>) -> IterationBox {
    let mut changed = part.clone();
    changed[number] = range;
    changed
}

/// The largest part of a box, cut along one parallel loop, in which a mask is known to be false.
fn box_without(nest: &Nest, mask: ExprId, part: &IterationBox) -> Option<IterationBox> {
    let ExprKind::Map(function, operands) = &nest.exprs[mask.index()].kind else { return None };
    if *function == Elementwise::And {
        let parts = operands.iter().filter_map(|&operand| box_without(nest, operand, part));
        return parts.max_by(|a, b| volume(a).total_cmp(&volume(b)));
    }
    let margin = margin(&nest.exprs, &nest.exprs[mask.index()].kind)?;
    let mut cuts = Vec::new();
    for number in nest.loops_of(&[LoopRole::Parallel]).into_iter().filter(|&number| margin.strides[number] != 0) {
        // The greatest margin changes by the stride with each iteration that is cut from the end where it is.
        let excess = bounds(&margin, part).1;
        let cut = if excess < 0 { 0 } else { excess as u64 / margin.strides[number].unsigned_abs() + 1 };
        let Range { start, end } = part[number];
        if cut < end - start {
            cuts.push(with_range(
                part,
                number,
                if margin.strides[number] > 0 { start..end - cut } else { start + cut..end },
            ));
        }
    }
    cuts.into_iter().max_by(|a, b| volume(a).total_cmp(&volume(b)))
}

/// For a comparison of an index with a constant, the function of the loops that is at least 0 where it holds.
fn margin(exprs: &[Expr], test: &ExprKind) -> Option<Affine> {
    let ExprKind::Map(Elementwise::Le, operands) = test else { return None };
    match (&exprs[operands[0].index()].kind, &exprs[operands[1].index()].kind) {
        (ExprKind::Constant(least), ExprKind::Index(index)) => {
            Some(Affine { offset: index.offset.checked_sub(least.as_i64())?, strides: index.strides.clone() })
        }
        (ExprKind::Index(index), ExprKind::Constant(greatest)) => Some(Affine {
            offset: greatest.as_i64().checked_sub(index.offset)?,
            strides: index.strides.iter().map(|stride| -stride).collect(),
        }),
        _ => None,
    }
}

/// The least and the greatest value of a function in a box.
fn bounds(function: &Affine, part: &IterationBox) -> (i128, i128) {
    let mut least = i128::from(function.offset);
    let mut greatest = least;
    for (&stride, range) in function.strides.iter().zip(part) {
        let ends = [range.start, range.end - 1].map(|end| i128::from(stride) * i128::from(end));
        least += ends[0].min(ends[1]);
        greatest += ends[0].max(ends[1]);
    }
    (least, greatest)
}

/// The nest over a box of its iterations, with the tests that are decided there folded away.
fn restricted(nest: &Nest, part: &IterationBox) -> Nest {
    let mut nest = nest.clone();
    for (own, range) in nest.loops.iter_mut().zip(part) {
        own.extent = range.end - range.start;
    }
    for index in nest.affines_mut() {
        index.offset += index.strides.iter().zip(part).map(|(stride, range)| stride * range.start as i64).sum::<i64>();
    }
    let whole: IterationBox = nest.loops.iter().map(|each| 0..each.extent).collect();

    // For each expression, the earlier one that it has turned out to equal, or else itself.
    let mut equal: Vec<ExprId> = Vec::with_capacity(nest.exprs.len());
    for number in 0..nest.exprs.len() {
        let (earlier, [expr, ..]) = nest.exprs.split_at_mut(number) else { unreachable!("it is in range") };
        for operand in expr.kind.operands_mut() {
            *operand = equal[operand.index()];
        }
        equal.push(fold(earlier, expr, &whole).unwrap_or(ExprId::new(number)));
    }
    for store in &mut nest.stores {
        store.value = equal[store.value.index()];
    }
    nest
}

/// Simplifies an expression in place, or gives an earlier one that it equals.
fn fold(earlier: &[Expr], expr: &mut Expr, whole: &IterationBox) -> Option<ExprId> {
    let truth = |test: ExprId| match earlier[test.index()].kind {
        ExprKind::Constant(value) => Some(value.as_i64() != 0),
        _ => None,
    };
    if let Some(margin) = margin(earlier, &expr.kind) {
        let (least, greatest) = bounds(&margin, whole);
        if least >= 0 || greatest < 0 {
            expr.kind = ExprKind::Constant(Scalar::Int((least >= 0).into()));
        }
        return None;
    }
    match &mut expr.kind {
        ExprKind::Map(Elementwise::Select, operands) => Some(operands[if truth(operands[0])? { 1 } else { 2 }]),
        ExprKind::Map(Elementwise::And, operands) if expr.dtype == DType::Bool => {
            (0..2).find_map(|side| Some(operands[if truth(operands[side])? { 1 - side } else { side }]))
        }
        ExprKind::Load(address) => {
            if truth(address.mask?)? {
                address.mask = None;
            } else {
                expr.kind = ExprKind::Constant(Scalar::Int(0).cast(expr.dtype.widened()));
            }
            None
        }
        _ => None,
    }
}
