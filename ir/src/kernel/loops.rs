//! How a schedule sees a nest: loops flattened into axes, and expressions grouped into passes over a row.

use super::{Address, Affine, ExprKind, LoopRole, Nest};
use crate::ids::ExprId;

/// Some loops of a nest, counted through together in row-major order. An axis of no loops has one position.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FusedLoop {
    /// The number and the extent of each loop, outermost first.
    loops: Vec<(usize, u64)>,
}

/// Adjacent loops of an axis over which an address advances evenly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StridedRun {
    pub extent: u64,
    pub stride: i64,
}

impl FusedLoop {
    pub fn extent(&self) -> u64 {
        self.loops.iter().map(|each| each.1).product()
    }

    pub fn loops(&self) -> impl Iterator<Item = usize> + '_ {
        self.loops.iter().map(|each| each.0)
    }

    /// How `at` moves along the axis, innermost run first. There is at least one.
    pub fn runs(&self, at: &Affine) -> Vec<StridedRun> {
        let mut runs: Vec<StridedRun> = Vec::new();
        for &(number, extent) in self.loops.iter().rev().filter(|each| each.1 > 1) {
            let stride = at.strides[number];
            match runs.last_mut() {
                Some(run) if run.stride.checked_mul(run.extent as i64) == Some(stride) => run.extent *= extent,
                _ => runs.push(StridedRun { extent, stride }),
            }
        }
        if runs.is_empty() { vec![StridedRun { extent: 1, stride: 0 }] } else { runs }
    }

    /// The distance between the lanes of a vector that starts at a multiple of `lanes`, if it is always the same.
    pub fn stride(&self, at: &Affine, lanes: u32) -> Option<i64> {
        let runs = self.runs(at);
        (runs.len() == 1 || runs[0].extent.is_multiple_of(lanes.into())).then_some(runs[0].stride)
    }
}

impl Nest {
    pub fn fused_loop(&self, loops: impl IntoIterator<Item = usize>) -> FusedLoop {
        FusedLoop { loops: loops.into_iter().map(|number| (number, self.loops[number].extent)).collect() }
    }

    /// The numbers of the loops that have one of `roles`.
    pub fn loops_of(&self, roles: &[LoopRole]) -> Vec<usize> {
        (0..self.loops.len()).filter(|&number| roles.contains(&self.loops[number].role)).collect()
    }

    /// The numbers of the loops whose iterations may run in any order.
    pub fn independent_loops(&self) -> Vec<usize> {
        self.loops_of(&[LoopRole::Parallel, LoopRole::Row, LoopRole::Column])
    }

    /// The expressions that `roots` are computed from, roots included, in order. The search goes no further than an
    /// expression that is `known`, and leaves it out.
    pub fn needed(&self, roots: &[ExprId], known: impl Fn(ExprId) -> bool) -> Vec<ExprId> {
        let mut marked = vec![false; self.exprs.len()];
        let mut pending = roots.to_vec();
        while let Some(expr) = pending.pop() {
            if !known(expr) && !std::mem::replace(&mut marked[expr.index()], true) {
                pending.extend(self.exprs[expr.index()].kind.operands());
            }
        }
        (0..marked.len()).filter(|&number| marked[number]).map(ExprId::new).collect()
    }

    /// The `Reduce`s and `Dot`s that the stores need, grouped by the earliest pass over the row that can compute them.
    pub fn passes(&self) -> Vec<Vec<ExprId>> {
        let mut passes: Vec<Vec<ExprId>> = Vec::new();
        let mut ready = vec![0; self.exprs.len()];
        for expr in self.needed(&self.stored(), |_| false) {
            let kind = &self.exprs[expr.index()].kind;
            let pass = kind.operands().iter().map(|operand| ready[operand.index()]).max().unwrap_or(0);
            ready[expr.index()] = pass + usize::from(kind.is_reduction());
            if kind.is_reduction() {
                passes.resize(passes.len().max(pass + 1), Vec::new());
                passes[pass].push(expr);
            }
        }
        passes
    }

    /// The expressions that the stores use.
    pub fn stored(&self) -> Vec<ExprId> {
        self.stores.iter().flat_map(|store| store.address.operands().chain([store.value])).collect()
    }

    /// The addresses of those of `exprs` that are loads.
    pub fn loads<'a>(&'a self, exprs: &[ExprId]) -> Vec<&'a Address> {
        let address = |expr: &ExprId| match &self.exprs[expr.index()].kind {
            ExprKind::Load(address) => Some(address),
            _ => None,
        };
        exprs.iter().filter_map(address).collect()
    }

    /// The addresses that a matmul loads and stores after its `Dot`.
    pub fn epilogue_addresses(&self, product: &MatmulLoops) -> Vec<&Address> {
        let loads = self.loads(&self.needed(&self.stored(), |expr| expr == product.dot));
        loads.into_iter().chain(self.stores.iter().map(|store| &store.address)).collect()
    }

    /// The two sides of a matmul. The first is that of the `Row` loops, unless they are `swapped`.
    pub fn matmul(&self, swapped: bool) -> Option<MatmulLoops> {
        self.exprs.iter().enumerate().find_map(|(number, expr)| {
            let ExprKind::Dot(a, b) = expr.kind else { return None };
            let axis = |role| self.fused_loop(self.loops_of(&[role]));
            let mut sides = [(axis(LoopRole::Row), a), (axis(LoopRole::Column), b)]
                .map(|(axis, operand)| MatmulSide { axis, operand });
            sides.rotate_left(usize::from(swapped));
            Some(MatmulLoops {
                dot: ExprId::new(number),
                batch: axis(LoopRole::Parallel),
                sides,
                depth: axis(LoopRole::Reduced),
            })
        })
    }
}

impl ExprKind {
    /// Whether the expression has one value for a whole row.
    pub fn is_reduction(&self) -> bool {
        matches!(self, Self::Reduce(..) | Self::Dot(..) | Self::SoftmaxAverage { .. } | Self::LogSumExp(_))
    }
}

/// A matmul nest as a batch of matrix products.
#[derive(Clone, Debug)]
pub struct MatmulLoops {
    pub dot: ExprId,
    pub batch: FusedLoop,
    /// The rows and the columns of the result.
    pub sides: [MatmulSide; 2],
    pub depth: FusedLoop,
}

#[derive(Clone, Debug)]
pub struct MatmulSide {
    pub axis: FusedLoop,
    /// The operand of the `Dot` that depends on the axis.
    pub operand: ExprId,
}

impl MatmulLoops {
    /// The numbers of rows, of columns and of terms in each sum.
    pub fn extents(&self) -> [u64; 3] {
        [self.sides[0].axis.extent(), self.sides[1].axis.extent(), self.depth.extent()]
    }

    /// The number of blocks of a given size in the result, over the whole batch.
    pub fn blocks(&self, rows: u64, columns: u64) -> u64 {
        let [m, n, _] = self.extents();
        self.batch.extent() * m.div_ceil(rows) * n.div_ceil(columns)
    }
}
