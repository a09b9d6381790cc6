//! Split-K: splits the reduction of a nest that has too few results to keep its processor busy.
//!
//! One kernel writes a partial result for each split, and a second combines those in order and runs the epilogue. There
//! are no atomics, so no result depends on which split ends first. A matmul's depth, a long row and attention's keys
//! (as in Flash-Decoding) are all split alike.

use super::fission::{KernelPair, add_workspace};
use crate::select::select;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Expr, ExprKind, Loop, LoopRole, Nest, NestKind, Store};
use tg_ir::op::{Elementwise, Reduction};
use tg_ir::plan::Launch;
use tg_ir::types::{DType, Scalar};
use tg_topology::Processor;

/// The fewest terms in a split of a matmul or of attention. No reduction of less than twice this is split.
const MIN_MATMUL_TERMS_PER_SPLIT: u64 = 256;
/// The fewest terms in a split of a row reduction.
const MIN_ROW_TERMS_PER_SPLIT: u64 = 16;
/// The fewest elements that a CPU's task, or a GPU's block, reads of a row reduction that is split.
const MIN_ELEMENTS_PER_BLOCK: u64 = 1 << 15;
/// How many tasks each thread of a CPU should get, and how many blocks each multiprocessor of a GPU.
const CPU_WAVES: u64 = 4;
const GPU_WAVES: u64 = 2;
/// What a split of the innermost loop should be a multiple of: whole tiles are best, and whole vectors next.
const SPLIT_GRANULARITIES: [u64; 3] = [64, 8, 1];

/// Which reduced loop is split, and how many ways.
#[derive(Clone, Copy)]
struct SplitK {
    loop_number: usize,
    splits: u64,
}

pub fn split_k(nest: &Nest, processor: &Processor) -> Option<KernelPair> {
    let wanted = wanted_splits(nest, processor)?;
    let Some(reductions) = splittable_reductions(nest) else {
        tracing::debug!(wanted, "no split-K: the kernel goes over its reduced loops again, or stores along them");
        return None;
    };
    let Some(split) = choose_split(nest, wanted) else {
        tracing::debug!(wanted, "no split-K: no reduced loop divides into that many splits or fewer");
        return None;
    };
    tracing::debug!(
        kind = ?nest.kind(),
        terms = nest.extent(LoopRole::Reduced),
        wanted,
        splits = split.splits,
        "split-K: the results alone would leave a third of the processor idle"
    );
    let producer = partial_kernel(nest, split, reductions);
    let consumer = combining_kernel(nest, &producer);
    Some(KernelPair { producer, consumer })
}

/// How many splits would keep the processor busy, each with enough to do.
fn wanted_splits(nest: &Nest, processor: &Processor) -> Option<u64> {
    // A unit is a thread or a multiprocessor, and a block is what it runs at a time.
    let (units, waves) = match (*processor, nest.kind()) {
        (Processor::Cpu { threads, .. }, NestKind::Reduction) => (u64::from(threads), CPU_WAVES),
        (Processor::Cuda { multiprocessors, .. }, NestKind::Reduction | NestKind::Matmul | NestKind::Attention) => {
            (u64::from(multiprocessors), GPU_WAVES)
        }
        _ => return None,
    };
    let terms = nest.extent(LoopRole::Reduced);
    if terms < 2 * MIN_MATMUL_TERMS_PER_SPLIT || nest.matmul(false).is_some_and(|matmul| matmul.depth_range.is_some()) {
        return None;
    }
    let blocks = match select(nest, processor).launch(nest) {
        Launch::Cpu { tasks, .. } => tasks,
        Launch::Cuda { grid, .. } => grid.into_iter().map(u64::from).product(),
    };
    let leaves_a_third_idle = 3 * blocks <= 2 * units;
    if !leaves_a_third_idle {
        return None;
    }
    let max_splits = if nest.kind() == NestKind::Reduction {
        let results = nest.fused_loop(nest.independent_loops()).extent();
        let elements_per_block = terms.saturating_mul(results) / blocks;
        (elements_per_block / MIN_ELEMENTS_PER_BLOCK).min(terms / MIN_ROW_TERMS_PER_SPLIT)
    } else {
        terms / MIN_MATMUL_TERMS_PER_SPLIT
    };
    Some((units * waves / blocks).min(max_splits))
}

/// The nest's reductions, if it makes one pass over its reduced loops and nothing afterwards depends on those loops,
/// which the combining kernel does not have. That rules out a softmax, for one.
fn splittable_reductions(nest: &Nest) -> Option<Vec<ExprId>> {
    let [reductions] = <[Vec<ExprId>; 1]>::try_from(nest.reduction_passes()).ok()?;
    let epilogue = nest.needed(&nest.stored_exprs(), |expr| reductions.contains(&expr));
    let dependence = nest.dependence();
    for number in nest.loops_of(&[LoopRole::Reduced]) {
        if epilogue.iter().any(|expr| dependence[expr.index()][number])
            || nest.stores.iter().any(|store| store.address.at.strides[number] != 0)
        {
            return None;
        }
    }
    Some(reductions)
}

/// The most splits, up to `wanted`, that divide a reduced loop evenly.
fn choose_split(nest: &Nest, wanted: u64) -> Option<SplitK> {
    let reduced_loops = nest.loops_of(&[LoopRole::Reduced]);
    for granularity in SPLIT_GRANULARITIES {
        for splits in (2..=wanted).rev() {
            // A better granularity is not worth more than half of the splits.
            if granularity > 1 && 2 * splits < wanted {
                break;
            }
            for &loop_number in &reduced_loops {
                let is_innermost = reduced_loops.last() == Some(&loop_number);
                let divisor = if is_innermost { splits * granularity } else { splits };
                if nest.loops[loop_number].extent.is_multiple_of(divisor) {
                    return Some(SplitK { loop_number, splits });
                }
            }
        }
    }
    None
}

/// The nest that stores each reduction's partial result for each split. Its first loop runs over the splits.
fn partial_kernel(nest: &Nest, split: SplitK, mut reductions: Vec<ExprId>) -> Nest {
    let mut partial = nest.clone();
    let split_length = nest.loops[split.loop_number].extent / split.splits;
    partial.loops[split.loop_number].extent = split_length;
    for index in partial.affines_mut() {
        index.strides.insert(0, index.strides[split.loop_number] * split_length as i64);
    }
    partial.loops.insert(0, Loop { extent: split.splits, role: LoopRole::Parallel });

    // Partial softmax averages are combined by their log-sum-exps, so those are needed even if the program has no use
    // for them.
    if let Some(scores) = reductions.iter().find_map(|&reduction| averaged_scores(nest, reduction))
        && !reductions.iter().any(|&reduction| is_log_sum_exp(nest, reduction))
    {
        reductions.push(ExprId::new(partial.exprs.len()));
        partial.exprs.push(Expr { kind: ExprKind::LogSumExp(scores), dtype: DType::F32 });
    }

    partial.stores.clear();
    for reduction in reductions {
        let expr = &mut partial.exprs[reduction.index()];
        // A query may see no key of one split, and must not get a NaN from it.
        if let ExprKind::SoftmaxAverage { is_guarded, .. } = &mut expr.kind {
            *is_guarded = true;
        }
        // Partial results are not rounded to 16 bits.
        let dtype = if matches!(expr.kind, ExprKind::Reduce(..)) { expr.dtype.widened() } else { DType::F32 };
        expr.dtype = dtype;
        let result_loops = if is_log_sum_exp(&partial, reduction) {
            partial.loops_of(&[LoopRole::Parallel, LoopRole::Row])
        } else {
            partial.independent_loops()
        };
        let address = add_workspace(&mut partial, &result_loops, dtype);
        partial.stores.push(Store { address, value: reduction, add: false });
    }
    partial
}

fn averaged_scores(nest: &Nest, reduction: ExprId) -> Option<ExprId> {
    match nest.exprs[reduction.index()].kind {
        ExprKind::SoftmaxAverage { scores, .. } => Some(scores),
        _ => None,
    }
}

fn is_log_sum_exp(nest: &Nest, reduction: ExprId) -> bool {
    matches!(nest.exprs[reduction.index()].kind, ExprKind::LogSumExp(_))
}

/// The nest that finishes `whole` from what `partial` stores. Its one reduced loop runs over the splits.
fn combining_kernel(whole: &Nest, partial: &Nest) -> Nest {
    // The independent loops come first in a nest. They stay, and the loop over the splits replaces all the others.
    let independent_count = whole.independent_loops().len();
    let mut combining = whole.clone();
    for index in combining.affines_mut() {
        index.strides.truncate(independent_count);
        index.strides.push(0);
    }
    combining.loops.truncate(independent_count);
    for kernel_loop in &mut combining.loops {
        kernel_loop.role = LoopRole::Parallel;
    }
    combining.loops.push(Loop { extent: partial.loops[0].extent, role: LoopRole::Reduced });
    combining.buffers.clone_from(&partial.buffers);

    let mut builder = CombinerBuilder::default();
    let mut partial_loads = vec![None; partial.exprs.len()];
    let mut log_sum_exp_load = None;
    for store in &partial.stores {
        // The loop over the splits was the first, and is now the last.
        let mut address = store.address.clone();
        address.at.strides.truncate(independent_count + 1);
        address.at.strides.rotate_left(1);
        let load = builder.push(ExprKind::Load(address), partial.exprs[store.value.index()].dtype);
        partial_loads[store.value.index()] = Some(load);
        if is_log_sum_exp(partial, store.value) {
            log_sum_exp_load.get_or_insert(load);
        }
    }
    let rescaling = log_sum_exp_load.map(|load| builder.softmax_rescaling(load));

    // Every expression is copied, with each reduction now over its partial results. That leaves the old terms dead.
    let mut new_ids: Vec<ExprId> = Vec::with_capacity(combining.exprs.len());
    for (Expr { mut kind, dtype }, partial_load) in combining.exprs.into_iter().zip(partial_loads) {
        for operand in kind.operands_mut() {
            *operand = new_ids[operand.index()];
        }
        let kind = builder.combine(kind, partial_load, rescaling);
        new_ids.push(builder.push(kind, dtype));
    }
    for store in &mut combining.stores {
        store.value = new_ids[store.value.index()];
    }
    Nest { exprs: builder.exprs, ..combining }
}

/// What merges softmaxes that were each normalised over one split.
#[derive(Clone, Copy)]
struct SoftmaxRescaling {
    /// The greatest of the splits' log-sum-exps.
    max: ExprId,
    /// For each split, `exp(its log-sum-exp - max)`.
    weight: ExprId,
    weight_sum: ExprId,
}

/// Writes the expressions of the combining kernel.
#[derive(Default)]
struct CombinerBuilder {
    exprs: Vec<Expr>,
}

impl CombinerBuilder {
    /// What takes the place of an expression, which is itself unless it is a reduction.
    fn combine(&mut self, kind: ExprKind, partial: Option<ExprId>, rescaling: Option<SoftmaxRescaling>) -> ExprKind {
        match (kind, partial, rescaling) {
            (ExprKind::Reduce(reduction, _), Some(partial), _) => ExprKind::Reduce(reduction, partial),
            (ExprKind::Dot(..), Some(partial), _) => ExprKind::Reduce(Reduction::Sum, partial),
            (ExprKind::LogSumExp(_), _, Some(rescaling)) => {
                let logarithm = self.map(Elementwise::Log, &[rescaling.weight_sum]);
                ExprKind::Map(Elementwise::Add, vec![rescaling.max, logarithm])
            }
            (ExprKind::SoftmaxAverage { is_guarded, .. }, Some(partial), Some(rescaling)) => {
                let weighted = self.map(Elementwise::Mul, &[rescaling.weight, partial]);
                let sum = self.push(ExprKind::Reduce(Reduction::Sum, weighted), DType::F32);
                // The heaviest split weighs 1, so this bound matters only if none has any weight.
                let divisor = if is_guarded { self.at_least(rescaling.weight_sum, 1.0) } else { rescaling.weight_sum };
                ExprKind::Map(Elementwise::Div, vec![sum, divisor])
            }
            (kind, ..) => kind,
        }
    }

    fn softmax_rescaling(&mut self, log_sum_exp: ExprId) -> SoftmaxRescaling {
        let max = self.push(ExprKind::Reduce(Reduction::Max, log_sum_exp), DType::F32);
        // It is -inf for a query that sees no key at all, and subtracting that would give NaN.
        let max = self.at_least(max, f32::MIN);
        let shifted = self.map(Elementwise::Sub, &[log_sum_exp, max]);
        let weight = self.map(Elementwise::Exp, &[shifted]);
        let weight_sum = self.push(ExprKind::Reduce(Reduction::Sum, weight), DType::F32);
        SoftmaxRescaling { max, weight, weight_sum }
    }

    fn push(&mut self, kind: ExprKind, dtype: DType) -> ExprId {
        self.exprs.push(Expr { kind, dtype });
        ExprId::new(self.exprs.len() - 1)
    }

    fn map(&mut self, function: Elementwise, operands: &[ExprId]) -> ExprId {
        self.push(ExprKind::Map(function, operands.into()), DType::F32)
    }

    fn at_least(&mut self, value: ExprId, bound: f32) -> ExprId {
        let bound = self.push(ExprKind::Constant(Scalar::Float(bound.into())), DType::F32);
        self.map(Elementwise::Max, &[value, bound])
    }
}
