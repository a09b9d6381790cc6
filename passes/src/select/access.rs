//! The choices that follow from how a nest's loads and stores move through memory, on any processor.
//!
//! All costs here are counts of instructions. A **row** is the points of the reduced loops at one position of the
//! others.

use super::{Costed, RHS, cheapest};
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Address, ExprKind, FusedLoop, LoopRole, MatmulLoops, Nest};
use tg_ir::op::Reduction;
use tg_ir::types::DType;

/// The instructions of a horizontal reduction, which joins the lanes of one vector.
const HORIZONTAL_REDUCTION_COST: f64 = 8.0;

/// The instructions that find each lane's address where the lanes straddle several loops.
const STRADDLE_COST: f64 = 12.0;

/// A store counts as this many loads of the same pattern.
const STORE_WEIGHT: f64 = 2.0;

/// An access whose lanes are further apart than this many elements makes poor use of each cache line.
const MAX_DENSE_STRIDE: i64 = 4;

/// A sum of f32 with more terms than this in one accumulator is done in f64.
pub const MAX_F32_SUM_TERMS: u64 = 512;

/// The loads, stores and arithmetic of one nest, to be costed under different vectorisations.
pub struct AccessAnalysis<'a> {
    nest: &'a Nest,
    /// For each expression and each loop, whether the expression varies with the loop.
    dependence: Vec<Vec<bool>>,
    /// The expressions that the stores need.
    live: Vec<ExprId>,
    reduced_loops: Vec<usize>,
}

impl<'a> AccessAnalysis<'a> {
    pub fn new(nest: &'a Nest) -> Self {
        Self {
            nest,
            dependence: nest.dependence(),
            live: nest.needed(&nest.stored_exprs(), |_| false),
            reduced_loops: nest.loops_of(&[LoopRole::Reduced]),
        }
    }

    /// The addresses of all loads and stores.
    pub fn addresses(&self) -> Vec<&'a Address> {
        let mut addresses = self.nest.loads(&self.live);
        addresses.extend(self.store_addresses());
        addresses
    }

    fn store_addresses(&self) -> impl Iterator<Item = &'a Address> + use<'a> {
        self.nest.stores.iter().map(|store| &store.address)
    }

    /// The types of the values that the nest computes.
    pub fn dtypes(&self) -> impl Iterator<Item = DType> {
        self.live.iter().map(|expr| self.nest.exprs[expr.index()].dtype)
    }

    /// Roughly how many instructions one point of the nest takes.
    pub fn instructions_per_point(&self) -> u64 {
        self.instructions(&self.live) + self.nest.stores.len() as u64
    }

    fn instructions(&self, exprs: &[ExprId]) -> u64 {
        let mut count = 0;
        for &expr in exprs {
            count += match self.kind(expr) {
                ExprKind::Constant(_) => 0,
                ExprKind::Map(function, _) => u64::from(function.instructions()),
                _ => 1,
            };
        }
        count
    }

    fn kind(&self, expr: ExprId) -> &'a ExprKind {
        &self.nest.exprs[expr.index()].kind
    }

    fn depends_on(&self, expr: ExprId, mut loops: impl Iterator<Item = usize>) -> bool {
        loops.any(|number| self.dependence[expr.index()][number])
    }

    fn varies_within_row(&self, expr: ExprId) -> bool {
        self.depends_on(expr, self.reduced_loops.iter().copied())
    }

    /// The instructions that load or store one vector: one if it is a broadcast, contiguous or reversed, and otherwise
    /// one for each lane.
    fn access_cost(&self, address: &Address, axis: &FusedLoop, lanes: u32) -> f64 {
        let is_indirect = address.lookup.is_some_and(|(index, _)| self.depends_on(index, axis.loops()));
        match axis.stride(&address.at, lanes) {
            Some(-1..=1) if !is_indirect => 1.0,
            Some(_) => f64::from(lanes),
            None => f64::from(lanes) + STRADDLE_COST,
        }
    }

    /// The instructions per element of computing `exprs` and doing `stores`, in vectors along `axis`.
    fn element_cost(&self, exprs: &[ExprId], stores: &[&Address], axis: &FusedLoop, lanes: u32) -> f64 {
        let loads = self.nest.loads(exprs);
        let loading: f64 = loads.iter().map(|load| self.access_cost(load, axis, lanes)).sum();
        let storing: f64 = stores.iter().map(|store| STORE_WEIGHT * self.access_cost(store, axis, lanes)).sum();
        let vector_cost = self.instructions(exprs) as f64 + loading + storing;
        // A partly filled vector costs as much as a full one.
        let vectors = axis.extent().div_ceil(lanes.into());
        vector_cost * vectors as f64 / axis.extent() as f64
    }

    /// The instructions that a pointwise or reduction kernel takes for each row, with vectors of `lanes` along `loops`.
    pub fn row_cost(&self, loops: &[usize], lanes: u32) -> f64 {
        let nest = self.nest;
        // What does not vary within a row is hoisted out of the reduced loops.
        let (inner_exprs, hoisted_exprs): (Vec<ExprId>, Vec<ExprId>) =
            self.live.iter().partition(|&&expr| self.varies_within_row(expr));
        let (inner_stores, hoisted_stores): (Vec<&Address>, Vec<&Address>) = self
            .store_addresses()
            .partition(|store| self.reduced_loops.iter().any(|&number| store.at.strides[number] != 0));

        let axis = nest.fused_loop(loops.iter().copied());
        let is_within_rows = loops.first().is_some_and(|first| self.reduced_loops.contains(first));
        let hoisted_cost = if is_within_rows {
            // All lanes belong to one row, so the hoisted part is scalar, and each reduction ends by joining its lanes.
            let reductions: usize = nest.reduction_passes().iter().map(Vec::len).sum();
            let scalar_cost = self.element_cost(&hoisted_exprs, &hoisted_stores, &nest.fused_loop([]), 1);
            scalar_cost + HORIZONTAL_REDUCTION_COST * reductions as f64
        } else {
            self.element_cost(&hoisted_exprs, &hoisted_stores, &axis, lanes)
        };
        let row_length = nest.extent(LoopRole::Reduced) as f64;
        hoisted_cost + row_length * self.element_cost(&inner_exprs, &inner_stores, &axis, lanes)
    }

    /// The loops along which a pointwise or reduction kernel runs its vectors of `lanes` most cheaply: one loop or
    /// several innermost ones, of either the independent loops or the reduced ones.
    pub fn vectorised_loops(&self, lanes: u32) -> Vec<usize> {
        let independent_loops = self.nest.independent_loops();
        // A scan visits its row in order, so its lanes must be different rows.
        let has_scan = self.live.iter().any(|&expr| matches!(self.kind(expr), ExprKind::Scan(_)));
        let reduced_loops: &[usize] = if has_scan { &[] } else { &self.reduced_loops };

        let mut candidates: Vec<&[usize]> = Vec::new();
        for group in [&independent_loops[..], reduced_loops] {
            candidates.extend((0..group.len()).rev().map(|start| &group[start..]));
            candidates.extend(group.chunks(1));
        }
        let costed = candidates.into_iter().map(|loops| Costed { choice: loops, cost: self.row_cost(loops, lanes) });
        cheapest(costed).map_or(Vec::new(), |best| best.choice.to_vec())
    }

    /// An independent loop that is contiguous for an access that jumps from lane to lane of the loops `along`. Running
    /// its iterations together uses the rest of each cache line that the access touches.
    pub fn across_loop(&self, along: &[usize]) -> Option<usize> {
        let axis = self.nest.fused_loop(along.iter().copied());
        let mut other_loops = self.nest.independent_loops();
        other_loops.retain(|number| !along.contains(number));
        self.addresses()
            .into_iter()
            .filter(|address| axis.runs(&address.at)[0].stride.abs() > MAX_DENSE_STRIDE)
            .find_map(|address| other_loops.iter().copied().find(|&number| address.at.strides[number].abs() == 1))
    }

    /// The loads that are contiguous along the loop `across` and not along `along`.
    pub fn transposable_loads(&self, along: &FusedLoop, across: usize) -> Vec<ExprId> {
        let mut loads = Vec::new();
        for &expr in &self.live {
            let ExprKind::Load(Address { at, lookup: None, .. }) = self.kind(expr) else { continue };
            let is_bool = self.nest.exprs[expr.index()].dtype == DType::Bool;
            if !is_bool && at.strides[across].abs() == 1 && along.runs(at)[0].stride.abs() > 1 {
                loads.push(expr);
            }
        }
        loads
    }

    /// The expressions that a pass over the row should take from an earlier one, because computing them again would
    /// take at least `min_saving` instructions.
    pub fn exprs_worth_keeping(&self, min_saving: u64) -> Vec<ExprId> {
        let nest = self.nest;
        // Each pass computes the terms of its reductions, and a last one what is stored.
        let mut roots_by_pass: Vec<Vec<ExprId>> =
            nest.reduction_passes().iter().map(|pass| self.operands(pass)).collect();
        roots_by_pass.push(nest.stored_exprs());

        let mut computed: Vec<ExprId> = Vec::new();
        let mut kept: Vec<ExprId> = Vec::new();
        for roots in roots_by_pass {
            let fresh = nest.needed(&roots, |expr| !self.varies_within_row(expr) || computed.contains(&expr));
            for expr in self.operands(&fresh).into_iter().chain(roots) {
                if !computed.contains(&expr) || nest.exprs[expr.index()].dtype == DType::Bool {
                    continue;
                }
                let recomputed = nest.needed(&[expr], |other| !self.varies_within_row(other) || kept.contains(&other));
                if self.instructions(&recomputed) >= min_saving {
                    kept.push(expr);
                }
            }
            computed.extend(fresh);
        }
        kept
    }

    fn operands(&self, exprs: &[ExprId]) -> Vec<ExprId> {
        exprs.iter().flat_map(|&expr| self.kind(expr).operands()).collect()
    }

    /// Whether the nest sums values that are held in f32.
    pub fn sums_f32(&self) -> bool {
        self.live.iter().any(|&expr| {
            let is_sum = matches!(
                self.kind(expr),
                ExprKind::Reduce(Reduction::Sum | Reduction::Merge, _) | ExprKind::Dot(..) | ExprKind::Scan(_)
            );
            is_sum && self.nest.exprs[expr.index()].dtype.widened() == DType::F32
        })
    }

    /// The instructions per element of computing a matmul's operand in vectors along `axis`.
    pub fn operand_cost(&self, operand: ExprId, axis: &FusedLoop, lanes: u32) -> f64 {
        let prologue = self.nest.needed(&[operand], |_| false);
        self.element_cost(&prologue, &[], axis, lanes)
    }

    /// The instructions per element of a matmul's epilogue, in vectors along its columns.
    pub fn epilogue_cost(&self, matmul: &MatmulLoops, lanes: u32) -> f64 {
        let epilogue = self.nest.needed(&self.nest.stored_exprs(), |expr| expr == matmul.dot);
        let stores: Vec<&Address> = self.store_addresses().collect();
        self.element_cost(&epilogue, &stores, &matmul.sides[RHS].axis, lanes)
    }
}

/// The loop over a skinny matmul's few rows. Its iterations should run together, since they all read the same cache
/// lines of the large operand.
pub fn skinny_loop(nest: &Nest) -> Option<usize> {
    let has_fewer_rows = nest.extent(LoopRole::Row) <= nest.extent(LoopRole::Column);
    let role = if has_fewer_rows { LoopRole::Row } else { LoopRole::Column };
    let innermost = nest.loops_of(&[role]).pop()?;
    (nest.loops[innermost].extent > 1).then_some(innermost)
}
