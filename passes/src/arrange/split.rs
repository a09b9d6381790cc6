//! Cuts the sums of a nest that has too few results to keep its processor busy. One kernel sums each part, and a second joins
//! the parts in order and runs the epilogue. So a matmul's depth, attention's keys and a long row are all split alike, and
//! no result depends on which part ends first.

use super::{Halves, dense};
use crate::select::select;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Address, Expr, ExprKind, Loop, LoopRole, Nest, NestKind, Store};
use tg_ir::op::{Elementwise, Reduction};
use tg_ir::plan::Launch;
use tg_ir::types::{DType, Scalar};
use tg_topology::Processor;

/// The fewest terms that a part of a matmul or of attention has.
const LEAST_TERMS: u64 = 256;

/// The fewest elements that a CPU's task, or a GPU's block, of a part of a reduction reads.
const LEAST_ELEMENTS: u64 = 1 << 15;

/// How many parts would keep the processor busy, each with enough to do.
fn wanted_parts(nest: &Nest, processor: &Processor) -> Option<u64> {
    let (terms, results) = (nest.extent(LoopRole::Reduced), nest.fused_loop(nest.independent_loops()).extent());
    let (units, waves) = match (*processor, nest.kind()) {
        (Processor::Cpu { threads, .. }, NestKind::Rows) => (u64::from(threads), 4),
        (Processor::Cuda { multiprocessors, .. }, NestKind::Rows | NestKind::Matmul | NestKind::Attention) => {
            (multiprocessors.into(), 2)
        }
        _ => return None,
    };
    (terms >= 2 * LEAST_TERMS).then_some(())?;
    let busy = match select(nest, processor).launch(nest) {
        Launch::Cpu { tasks, .. } => tasks,
        Launch::Cuda { grid, .. } => grid.into_iter().map(u64::from).product(),
    };
    let most = match nest.kind() {
        NestKind::Rows => (terms.saturating_mul(results) / busy / LEAST_ELEMENTS).min(terms / 16),
        _ => terms / LEAST_TERMS,
    };
    (3 * busy <= 2 * units).then(|| (units * waves / busy).min(most))
}

pub fn split(nest: &Nest, processor: &Processor) -> Option<Halves> {
    let wanted = wanted_parts(nest, processor)?;
    let ([totals], reduced) = (&nest.passes()[..], nest.loops_of(&[LoopRole::Reduced])) else { return None };
    let (dependence, after) = (nest.dependence(), nest.needed(&nest.stored(), |expr| totals.contains(&expr)));
    let varies = |&number: &usize| {
        after.iter().any(|expr| dependence[expr.index()][number])
            || nest.stores.iter().any(|store| store.address.at.strides[number] != 0)
    };
    (!reduced.iter().any(varies)).then_some(())?;
    // Parts of whole tiles are best, and parts of whole vectors next.
    let cuts = |unit: u64| {
        let all = (2..=wanted).rev().flat_map(|parts| reduced.iter().map(move |&number| (number, parts)));
        let is_whole = |&(number, parts): &(usize, u64)| {
            nest.loops[number].extent.is_multiple_of(parts * if Some(&number) == reduced.last() { unit } else { 1 })
        };
        all.take_while(|cut| unit == 1 || 2 * cut.1 >= wanted).find(is_whole)
    };
    let (number, parts) = [64, 8, 1].into_iter().find_map(cuts)?;

    let mut first = nest.clone();
    first.loops[number].extent /= parts;
    let length = first.loops[number].extent as i64;
    first.affines_mut().for_each(|at| at.strides.insert(0, at.strides[number] * length));
    first.loops.insert(0, Loop { extent: parts, role: LoopRole::Parallel });
    first.stores.clear();
    let mut totals = totals.clone();
    if let Some(scores) = totals.iter().find_map(|total| scores_of(nest, *total))
        && !totals.iter().any(|total| matches!(nest.exprs[total.index()].kind, ExprKind::LogSumExp(_)))
    {
        totals.push(ExprId::new(first.exprs.len()));
        first.exprs.push(Expr { kind: ExprKind::LogSumExp(scores), dtype: DType::F32 });
    }
    for &value in &totals {
        let Expr { kind, dtype } = &mut first.exprs[value.index()];
        if let ExprKind::SoftmaxAverage { is_guarded, .. } = kind {
            *is_guarded = true;
        }
        *dtype = if matches!(kind, ExprKind::Reduce(..)) { dtype.widened() } else { DType::F32 };
        let (dtype, has_columns) = (*dtype, !matches!(kind, ExprKind::LogSumExp(_)));
        let loops =
            if has_columns { first.independent_loops() } else { first.loops_of(&[LoopRole::Parallel, LoopRole::Row]) };
        let address = dense(&mut first, &loops, dtype);
        first.stores.push(Store { address, value, add: false });
    }
    let second = join(nest, &first);
    Some([first, second])
}

fn scores_of(nest: &Nest, total: ExprId) -> Option<ExprId> {
    match nest.exprs[total.index()].kind {
        ExprKind::SoftmaxAverage { scores, .. } | ExprKind::LogSumExp(scores) => Some(scores),
        _ => None,
    }
}

/// Writes the expressions that join the parts.
struct Joiner(Vec<Expr>);

impl Joiner {
    fn push(&mut self, kind: ExprKind, dtype: DType) -> ExprId {
        self.0.push(Expr { kind, dtype });
        ExprId::new(self.0.len() - 1)
    }

    fn map(&mut self, function: Elementwise, operands: &[ExprId]) -> ExprId {
        self.push(ExprKind::Map(function, operands.into()), DType::F32)
    }

    fn at_least(&mut self, value: ExprId, bound: f32) -> ExprId {
        let bound = self.push(ExprKind::Constant(Scalar::Float(bound.into())), DType::F32);
        self.map(Elementwise::Max, &[value, bound])
    }

    /// From the parts' log totals: what they are lowered by, the weight of each part, and the sum of the weights.
    fn weights(&mut self, logs: ExprId) -> [ExprId; 3] {
        let top = self.push(ExprKind::Reduce(Reduction::Max, logs), DType::F32);
        let top = self.at_least(top, f32::MIN);
        let lowered = self.map(Elementwise::Sub, &[logs, top]);
        let weight = self.map(Elementwise::Exp, &[lowered]);
        [top, weight, self.push(ExprKind::Reduce(Reduction::Sum, weight), DType::F32)]
    }
}

/// The nest that finishes `whole` from what `first` stores. Its one reduced loop runs over the parts.
fn join(whole: &Nest, first: &Nest) -> Nest {
    let (count, mut second) = (whole.independent_loops().len(), whole.clone());
    second.affines_mut().for_each(|at| drop(at.strides.splice(count.., [0])));
    second.loops.iter_mut().for_each(|each| each.role = LoopRole::Parallel);
    second.loops.splice(count.., [Loop { role: LoopRole::Reduced, ..first.loops[0] }]);
    second.buffers.clone_from(&first.buffers);
    let mut joiner = Joiner(vec![]);
    let load = |Store { address, value, .. }: &Store| {
        let mut address: Address = address.clone();
        address.at.strides.truncate(count + 1);
        address.at.strides.rotate_left(1);
        (*value, joiner.push(ExprKind::Load(address), first.exprs[value.index()].dtype))
    };
    let parts: Vec<(ExprId, ExprId)> = first.stores.iter().map(load).collect();
    let logs = parts.iter().find(|part| matches!(first.exprs[part.0.index()].kind, ExprKind::LogSumExp(_)));
    let weights = logs.map(|logs| joiner.weights(logs.1));
    let mut renamed: Vec<ExprId> = Vec::new();
    for (number, Expr { mut kind, dtype }) in (0..).map(ExprId).zip(std::mem::take(&mut second.exprs)) {
        kind.operands_mut().into_iter().for_each(|operand| *operand = renamed[operand.index()]);
        let part = parts.iter().find(|part| part.0 == number).map(|part| part.1);
        let kind = match (kind, part, weights) {
            (ExprKind::Reduce(reduction, _), Some(part), _) => ExprKind::Reduce(reduction, part),
            (ExprKind::Dot(..), Some(part), _) => ExprKind::Reduce(Reduction::Sum, part),
            (ExprKind::LogSumExp(_), _, Some([top, _, total])) => {
                ExprKind::Map(Elementwise::Add, vec![top, joiner.map(Elementwise::Log, &[total])])
            }
            (ExprKind::SoftmaxAverage { is_guarded, .. }, Some(part), Some([_, weight, total])) => {
                let term = joiner.map(Elementwise::Mul, &[weight, part]);
                let sum = joiner.push(ExprKind::Reduce(Reduction::Sum, term), DType::F32);
                // The heaviest part weighs 1, unless none has any weight.
                ExprKind::Map(Elementwise::Div, vec![sum, if is_guarded { joiner.at_least(total, 1.0) } else { total }])
            }
            (kind, ..) => kind,
        };
        renamed.push(joiner.push(kind, dtype));
    }
    second.stores.iter_mut().for_each(|store| store.value = renamed[store.value.index()]);
    Nest { exprs: joiner.0, ..second }
}
