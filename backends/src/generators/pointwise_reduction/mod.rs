//! What a pointwise or reduction kernel does for one **row**: one position, or one vector of positions, of the
//! independent loops. CPUs and GPUs share this, and differ in how they hand out the rows.
//!
//! The nest runs as it is written. Reductions that depend on one another, as in a softmax, take one pass over the row
//! each, and a last pass stores the results that vary along it.

mod accumulator;
mod thread_team;
mod top_k;

pub use thread_team::ThreadTeam;

use super::loop_range::LoopRange;
use super::point::{NestPoint, VectorLanes};
use crate::builder::{ElementType, KernelValue, Pointer};
use accumulator::ReductionAccumulator;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{ExprKind, FusedLoop, LoopRole, Nest, NestKind, PointwiseOrReduction, Store};
use tg_ir::op::{Elementwise, Reduction};
use tg_ir::types::DType;

/// The unroll factor of a GPU's loop over a row, which lets one thread have several loads in flight.
const LOADS_IN_FLIGHT: u64 = 4;

/// The axis that the vectors run along.
pub fn vector_axis(nest: &Nest, config: &PointwiseOrReduction) -> FusedLoop {
    nest.fused_loop(config.along.iter().copied())
}

/// The independent loops that are neither `along` nor `across`.
pub fn outer_axis(nest: &Nest, config: &PointwiseOrReduction) -> FusedLoop {
    nest.fused_loop(config.remaining(nest.independent_loops()))
}

/// Where one of the schedule's items lies in the independent loops.
pub struct WorkItem<'k> {
    /// It has a position on the outer axis.
    pub point: NestPoint<'k>,
    /// The index of the item's chunk of vectors.
    pub chunk: KernelValue<'k>,
    /// Its position in the `across` loop, or the index of its vector there if loads are transposed.
    pub across: KernelValue<'k>,
}

impl<'k> WorkItem<'k> {
    pub fn locate(origin: &NestPoint<'k>, config: &PointwiseOrReduction, item_index: KernelValue<'k>) -> Self {
        let [outer, chunk, across] = item_index.delinearize(config.item_grid(origin.nest));
        Self { point: origin.at(&outer_axis(origin.nest, config), outer), chunk, across }
    }
}

pub struct RowGenerator<'a, 'k> {
    pub config: &'a PointwiseOrReduction,
    /// For each of the configuration's `kept` expressions, where one pass caches it for the later ones.
    pub caches: Vec<Pointer<'k>>,
    /// On a GPU, the threads that share the row.
    pub team: Option<ThreadTeam<'k>>,
}

/// An inclusive prefix sum under way.
struct RunningSum<'k> {
    scan: ExprId,
    term: ExprId,
    accumulator: ReductionAccumulator<'k>,
}

impl<'k> RowGenerator<'_, 'k> {
    pub fn generate(&self, row: NestPoint<'k>) {
        match row.nest.kind() {
            NestKind::Pointwise | NestKind::Scatter => self.pointwise(&row),
            NestKind::Reduction | NestKind::Matmul => self.reduction(row),
            NestKind::TopK => self.top_k(&row),
            NestKind::Attention => unreachable!("attention has schedules of its own"),
        }
    }

    /// A scatter is a pointwise kernel inside its serial loops.
    fn pointwise(&self, row: &NestPoint<'k>) {
        self.if_row_exists(row, || {
            let hoisted = row.hoist_invariants(&row.nest.stored_exprs());
            let serial_loops = row.nest.loops_of(&[LoopRole::Serial]);
            for_nested_loops(&hoisted, &serial_loops, &mut |mut point| point.store_results());
        });
    }

    fn reduction(&self, mut row: NestPoint<'k>) {
        let nest = row.nest;
        let mut cached = Vec::new();
        for reductions in nest.reduction_passes() {
            self.reduction_pass(&mut row, &reductions, &mut cached);
        }

        let reduced_loops = nest.loops_of(&[LoopRole::Reduced]);
        let mut element_stores = Vec::new();
        let mut row_stores = Vec::new();
        for store in &nest.stores {
            let varies_along_row = reduced_loops
                .iter()
                .any(|&index| store.address.at.strides[index] != 0 || row.context.depends_on_loop(store.value, index));
            if varies_along_row {
                element_stores.push(store);
            } else {
                row_stores.push(store);
            }
        }
        if !element_stores.is_empty() {
            self.store_pass(&row, &element_stores, &mut cached);
        }
        self.store_once_per_row(row, row_stores);
    }

    /// Computes some independent reductions in one pass over the row, and defines them in `row`.
    fn reduction_pass(&self, row: &mut NestPoint<'k>, reductions: &[ExprId], cached: &mut Vec<ExprId>) {
        let mut accumulators = Vec::new();
        for &expr in reductions {
            accumulators.push(match *row.kind(expr) {
                ExprKind::Reduce(reduction, _) => self.new_accumulator(row, reduction, row.dtype(expr)),
                // The dot product of a thin matmul.
                _ => self.new_accumulator(row, Reduction::Sum, DType::F32),
            });
        }
        self.pass_over_row(row, reductions, cached, &|point| {
            for (&expr, accumulator) in reductions.iter().zip(&accumulators) {
                let operands = point.kind(expr).operands();
                if let [a, b] = operands[..] {
                    accumulator.accumulate_product(point.value(a), point.value(b), point.lanes());
                } else {
                    accumulator.accumulate(point.value(operands[0]), point.lanes());
                }
            }
        });
        for (&expr, accumulator) in reductions.iter().zip(&accumulators) {
            let result = self.finish_reduction(row, accumulator, row.dtype(expr));
            row.define(expr, result);
        }
    }

    /// The last pass over the row, which also computes the prefix sum if the stores need one.
    fn store_pass(&self, row: &NestPoint<'k>, stores: &[&Store], cached: &mut Vec<ExprId>) {
        let roots: Vec<ExprId> = stores.iter().map(|store| store.value).collect();
        let running_sum = self.start_running_sum(row, &roots);
        self.pass_over_row(row, &roots, cached, &|point| {
            if let Some(RunningSum { scan, term, accumulator }) = &running_sum {
                accumulator.accumulate(point.value(*term), point.lanes());
                point.define(*scan, accumulator.partials().to(ElementType::for_compute(point.dtype(*scan))));
            }
            point.store(stores.iter().copied());
        });
    }

    fn start_running_sum(&self, row: &NestPoint<'k>, roots: &[ExprId]) -> Option<RunningSum<'k>> {
        for scan in row.uncomputed(roots) {
            if let ExprKind::Scan(term) = *row.kind(scan) {
                let accumulator = self.new_accumulator(row, Reduction::Sum, row.dtype(scan));
                return Some(RunningSum { scan, term, accumulator });
            }
        }
        None
    }

    fn new_accumulator(
        &self,
        row: &NestPoint<'k>,
        reduction: Reduction,
        term_dtype: DType,
    ) -> ReductionAccumulator<'k> {
        let dtype = match term_dtype.widened() {
            DType::F32 if self.config.wide_sums && reduction.combiner() == Elementwise::Add => DType::F64,
            DType::Bool => DType::U8,
            other => other,
        };
        let lanes = if self.config.is_within_rows(row.nest) { self.config.lanes } else { row.lanes().count };
        ReductionAccumulator::new(row.k, reduction, dtype, lanes)
    }

    /// Combines the partial results of the lanes and the threads that share the row into a value of type `dtype`.
    fn finish_reduction(
        &self,
        row: &NestPoint<'k>,
        accumulator: &ReductionAccumulator<'k>,
        dtype: DType,
    ) -> KernelValue<'k> {
        let mut result = accumulator.partials();
        if self.config.is_within_rows(row.nest) {
            result = result.reduce_lanes(1, |a, b| accumulator.combine(a, b));
        }
        if let Some(team) = &self.team {
            result = team.all_reduce(result, |a, b| accumulator.combine(a, b));
        }
        result.to(ElementType::for_compute(dtype))
    }

    /// Runs `body` at each vector of the row. Of the `kept` expressions, it reads those that an earlier pass has
    /// `cached`, and caches those that `body` computes.
    fn pass_over_row(
        &self,
        row: &NestPoint<'k>,
        roots: &[ExprId],
        cached: &mut Vec<ExprId>,
        body: &dyn Fn(&mut NestPoint<'k>),
    ) {
        let cached_earlier = cached.clone();
        self.for_each_step(row, roots, &mut |mut point, step| {
            for (&expr, cache) in self.config.kept.iter().zip(&self.caches) {
                if cached_earlier.contains(&expr) {
                    point.define(expr, cache.at(step * self.config.lanes).load(point.lanes().count));
                }
            }
            body(&mut point);
            for (&expr, cache) in self.config.kept.iter().zip(&self.caches) {
                if !cached_earlier.contains(&expr) && point.is_computed(expr) {
                    cache.at(step * self.config.lanes).store(point.vector_value(expr));
                    cached.push(expr);
                }
            }
        });
    }

    /// Calls `body` at each of this thread's vectors of the row, with the number of those that came before it. What
    /// `roots` need that is constant along the row is computed first.
    fn for_each_step(
        &self,
        row: &NestPoint<'k>,
        roots: &[ExprId],
        body: &mut dyn FnMut(NestPoint<'k>, KernelValue<'k>),
    ) {
        let nest = row.nest;
        let outer_loops = self.config.remaining(nest.loops_of(&[LoopRole::Reduced]));
        // If each lane has a row of its own, no reduced loop is vectorized.
        let loops = if self.config.is_within_rows(nest) {
            ReducedLoops { outer_loops, vector_axis: vector_axis(nest, self.config), lanes: self.config.lanes }
        } else {
            ReducedLoops { outer_loops, vector_axis: nest.fused_loop([]), lanes: 1 }
        };
        self.if_row_exists(row, || {
            let row = row.hoist_invariants(roots);
            match &self.team {
                Some(team) => loops.walk_in_team(&row, self.config, team, body),
                None => loops.walk_alone(&row, body),
            }
        });
    }

    fn if_row_exists(&self, row: &NestPoint<'k>, then: impl FnOnce()) {
        match &self.team {
            Some(team) => row.k.when(team.has_row, then),
            None => then(),
        }
    }

    /// Performs stores that do not depend on the reduced loops, in one thread.
    fn store_once_per_row(&self, mut row: NestPoint<'k>, stores: Vec<&Store>) {
        match &self.team {
            Some(team) => row.k.when(team.has_row & team.rank.eq(0), || row.store(stores)),
            None => row.store(stores),
        }
    }
}

/// The reduced loops of a row, as scalar loops round a vectorized axis.
struct ReducedLoops {
    outer_loops: Vec<usize>,
    vector_axis: FusedLoop,
    lanes: u32,
}

impl ReducedLoops {
    /// A CPU task takes every vector of the row, in order.
    fn walk_alone<'k>(&self, row: &NestPoint<'k>, body: &mut dyn FnMut(NestPoint<'k>, KernelValue<'k>)) {
        let k = row.k;
        let step = k.variable(k.index(0));
        for_nested_loops(row, &self.outer_loops, &mut |point| {
            LoopRange::whole(k, &self.vector_axis).for_each_vector(self.lanes, |offset, lanes| {
                body(point.vector_at(&self.vector_axis, offset, lanes), step.get());
                step.set(step.get() + 1);
            });
        });
    }

    /// The threads of a team take the row's vectors round-robin.
    fn walk_in_team<'k>(
        &self,
        row: &NestPoint<'k>,
        config: &PointwiseOrReduction,
        team: &ThreadTeam<'k>,
        body: &mut dyn FnMut(NestPoint<'k>, KernelValue<'k>),
    ) {
        let k = row.k;
        let outer_axis = row.nest.fused_loop(self.outer_loops.iter().copied());
        let shape = [outer_axis.extent(), self.vector_axis.extent() / u64::from(self.lanes)];
        let team_size = u64::from(team.size);
        let mut take_step = |step: KernelValue<'k>| {
            let [outer, vector] = (step * team_size + team.rank).delinearize(shape);
            let point = row.at(&outer_axis, outer);
            body(point.vector_at(&self.vector_axis, vector * self.lanes, VectorLanes::new(self.lanes)), step);
        };

        let vector_count = config.steps(row.nest);
        let full_steps = vector_count / team_size;
        let leftover_vectors = vector_count % team_size;
        // Cached values stay in registers only if the loop is fully unrolled.
        let unroll_factor = if config.kept.is_empty() { LOADS_IN_FLIGHT } else { full_steps };
        k.for_unrolled(full_steps, unroll_factor, &mut take_step);
        if leftover_vectors > 0 {
            k.when(team.rank.lt(leftover_vectors), || take_step(k.index(full_steps)));
        }
    }
}

/// Calls `body` inside `loops`, which are nested in order.
fn for_nested_loops<'k>(point: &NestPoint<'k>, loops: &[usize], body: &mut dyn FnMut(NestPoint<'k>)) {
    let Some((&outermost, inner_loops)) = loops.split_first() else {
        return body(point.clone());
    };
    let axis = point.nest.fused_loop([outermost]);
    point.k.for_each(axis.extent(), |position| for_nested_loops(&point.at(&axis, position), inner_loops, body));
}
