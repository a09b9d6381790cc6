//! The choices that follow from how a nest's loads and stores move through memory, on any processor.

use tg_ir::ids::ExprId;
use tg_ir::kernel::{Address, Expr, ExprKind, FusedLoop, LoopRole, MatmulLoops, Nest};
use tg_ir::op::Reduction;
use tg_ir::types::DType;

/// The instructions that join the lanes of one vector.
const JOIN_COST: f64 = 8.0;

/// The instructions that find each lane's address where the lanes straddle several loops.
const STRADDLE_COST: f64 = 12.0;

/// A sum of f32 with more terms than this in one accumulator is done in f64.
pub const LONG_SUM: u64 = 512;

pub struct Accesses<'a> {
    nest: &'a Nest,
    dependence: Vec<Vec<bool>>,
    /// The expressions that the stores need.
    live: Vec<ExprId>,
    reduced: Vec<usize>,
}

impl<'a> Accesses<'a> {
    pub fn new(nest: &'a Nest) -> Self {
        let live = nest.needed(&nest.stored(), |_| false);
        Self { nest, dependence: nest.dependence(), live, reduced: nest.loops_of(&[LoopRole::Reduced]) }
    }

    /// The addresses of all loads and stores.
    pub fn addresses(&self) -> Vec<&'a Address> {
        let stores = self.nest.stores.iter().map(|store| &store.address);
        self.nest.loads(&self.live).into_iter().chain(stores).collect()
    }

    pub fn dtypes(&self) -> impl Iterator<Item = DType> {
        self.live.iter().map(|expr| self.nest.exprs[expr.index()].dtype)
    }

    /// Roughly how many instructions one point of the nest takes.
    pub fn work(&self) -> u64 {
        self.instructions(&self.live) + self.nest.stores.len() as u64
    }

    fn instructions(&self, exprs: &[ExprId]) -> u64 {
        let each = |expr: &ExprId| match &self.nest.exprs[expr.index()].kind {
            ExprKind::Constant(_) => 0,
            ExprKind::Map(function, _) => function.instructions().into(),
            _ => 1,
        };
        exprs.iter().map(each).sum()
    }

    fn depends(&self, expr: ExprId, mut loops: impl Iterator<Item = usize>) -> bool {
        loops.any(|number| self.dependence[expr.index()][number])
    }

    /// The instructions that load or store one vector.
    fn access_cost(&self, address: &Address, axis: &FusedLoop, lanes: u32) -> f64 {
        let looked_up = address.lookup.is_some_and(|lookup| self.depends(lookup.0, axis.loops()));
        match axis.stride(&address.at, lanes) {
            Some(-1..=1) if !looked_up => 1.0,
            Some(_) => f64::from(lanes),
            None => f64::from(lanes) + STRADDLE_COST,
        }
    }

    /// The instructions per element of computing `exprs` and doing `stores`, in vectors along `axis`.
    fn cost(&self, exprs: &[ExprId], stores: &[&Address], axis: &FusedLoop, lanes: u32) -> f64 {
        let loads: f64 = self.nest.loads(exprs).iter().map(|load| self.access_cost(load, axis, lanes)).sum();
        let stores: f64 = stores.iter().map(|store| 2.0 * self.access_cost(store, axis, lanes)).sum();
        let vectors = axis.extent().div_ceil(lanes.into());
        (self.instructions(exprs) as f64 + loads + stores) * vectors as f64 / axis.extent() as f64
    }

    /// The instructions that a sweep takes for each row, with vectors of `lanes` along `loops`.
    pub fn row_cost(&self, loops: &[usize], lanes: u32) -> f64 {
        let nest = self.nest;
        let (inner, outer): (Vec<ExprId>, Vec<ExprId>) =
            self.live.iter().partition(|&&expr| self.depends(expr, self.reduced.iter().copied()));
        let stores = nest.stores.iter().map(|store| &store.address);
        let (inner_stores, outer_stores): (Vec<_>, Vec<_>) =
            stores.partition(|store| self.reduced.iter().any(|&number| store.at.strides[number] != 0));
        let (row, totals) = (nest.extent(LoopRole::Reduced) as f64, nest.passes().concat().len() as f64);
        let axis = nest.fused_loop(loops.iter().copied());
        let once = match loops.first().is_some_and(|first| self.reduced.contains(first)) {
            true => self.cost(&outer, &outer_stores, &nest.fused_loop([]), 1) + JOIN_COST * totals,
            false => self.cost(&outer, &outer_stores, &axis, lanes),
        };
        once + row * self.cost(&inner, &inner_stores, &axis, lanes)
    }

    /// The loops that a sweep's vectors of `lanes` run along most cheaply.
    pub fn along(&self, lanes: u32) -> Vec<usize> {
        let nest = self.nest;
        let cost = |loops: &Vec<usize>| self.row_cost(loops, lanes);
        let scans = self.live.iter().any(|expr| matches!(nest.exprs[expr.index()].kind, ExprKind::Scan(_)));
        let groups = [nest.independent_loops(), if scans { Vec::new() } else { self.reduced.clone() }];
        let candidates = groups.iter().flat_map(|group| {
            let suffixes = (0..group.len()).rev().map(|start| group[start..].to_vec());
            suffixes.chain(group.iter().map(|&number| vec![number]))
        });
        candidates.min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap_or_default()
    }

    /// An independent loop that is contiguous for an access that jumps from lane to lane of `along`.
    pub fn across(&self, along: &[usize]) -> Option<usize> {
        let axis = self.nest.fused_loop(along.iter().copied());
        let jumping = self.addresses().into_iter().filter(|address| axis.runs(&address.at)[0].stride.abs() > 4);
        let others: Vec<usize> = self.nest.independent_loops().into_iter().filter(|n| !along.contains(n)).collect();
        jumping.into_iter().find_map(|address| others.iter().copied().find(|&n| address.at.strides[n].abs() == 1))
    }

    /// The loads that are contiguous along the loop `across` and not along `along`.
    pub fn transposable(&self, along: &FusedLoop, across: usize) -> Vec<ExprId> {
        let fits = |expr: &ExprId| match &self.nest.exprs[expr.index()] {
            Expr { kind: ExprKind::Load(Address { at, lookup: None, .. }), dtype } => {
                *dtype != DType::Bool && at.strides[across].abs() == 1 && along.runs(at)[0].stride.abs() > 1
            }
            _ => false,
        };
        self.live.iter().copied().filter(fits).collect()
    }

    /// The expressions that a pass over the row takes from an earlier one, if computing them again would take at least
    /// `worth` instructions.
    pub fn reused(&self, worth: u64) -> Vec<ExprId> {
        let nest = self.nest;
        let operands = |exprs: &[ExprId]| -> Vec<ExprId> {
            exprs.iter().flat_map(|expr| nest.exprs[expr.index()].kind.operands()).collect()
        };
        let fixed = |expr: ExprId| !self.depends(expr, self.reduced.iter().copied());
        let (mut computed, mut kept): (Vec<ExprId>, Vec<ExprId>) = (Vec::new(), Vec::new());
        for roots in nest.passes().iter().map(|totals| operands(totals)).chain([nest.stored()]) {
            let fresh = nest.needed(&roots, |expr| fixed(expr) || computed.contains(&expr));
            for expr in operands(&fresh).into_iter().chain(roots) {
                let again = nest.needed(&[expr], |other| fixed(other) || kept.contains(&other));
                let storable = nest.exprs[expr.index()].dtype != DType::Bool;
                if computed.contains(&expr) && storable && self.instructions(&again) >= worth {
                    kept.push(expr);
                }
            }
            computed.extend(fresh);
        }
        kept
    }

    /// Whether the nest sums values that are held in f32.
    pub fn sums_f32(&self) -> bool {
        self.live.iter().map(|expr| &self.nest.exprs[expr.index()]).any(|expr| {
            let sums = matches!(
                expr.kind,
                ExprKind::Reduce(Reduction::Sum | Reduction::Merge, _) | ExprKind::Dot(..) | ExprKind::Scan(_)
            );
            sums && expr.dtype.widened() == DType::F32
        })
    }

    /// The instructions per element of computing a matmul's operand in vectors along `axis`.
    pub fn operand_cost(&self, operand: ExprId, axis: &FusedLoop, lanes: u32) -> f64 {
        self.cost(&self.nest.needed(&[operand], |_| false), &[], axis, lanes)
    }

    /// The instructions per element of a matmul's epilogue, in vectors along its second side.
    pub fn epilogue_cost(&self, product: &MatmulLoops, lanes: u32) -> f64 {
        let exprs = self.nest.needed(&self.nest.stored(), |expr| expr == product.dot);
        let stores: Vec<&Address> = self.nest.stores.iter().map(|store| &store.address).collect();
        self.cost(&exprs, &stores, &product.sides[1].axis, lanes)
    }
}

/// The loop of a thin matmul's few rows, which should take turns at each line of the large operand.
pub fn thin_loop(nest: &Nest) -> Option<usize> {
    let thin =
        if nest.extent(LoopRole::Row) <= nest.extent(LoopRole::Column) { LoopRole::Row } else { LoopRole::Column };
    nest.loops_of(&[thin]).pop().filter(|&number| nest.loops[number].extent > 1)
}
