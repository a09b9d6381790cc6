//! How a schedule sees a nest: loops fused into axes, and expressions grouped into passes over a row.

use super::{Address, Affine, ExprKind, LoopRole, Nest};
use crate::ids::ExprId;
use crate::op::Elementwise;
use crate::types::DType;
use serde::{Deserialize, Serialize};

/// Some loops of a nest, counted through together in row-major order as one axis. With no loops it has one position.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FusedLoop {
    /// Outermost first.
    loops: Vec<NumberedLoop>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct NumberedLoop {
    /// Its index in [`Nest::loops`].
    number: usize,
    extent: u64,
}

/// Adjacent loops of a [`FusedLoop`] over which an address advances evenly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StridedRun {
    pub extent: u64,
    pub stride: i64,
}

impl FusedLoop {
    pub fn extent(&self) -> u64 {
        self.loops.iter().map(|level| level.extent).product()
    }

    pub fn loops(&self) -> impl Iterator<Item = usize> + '_ {
        self.loops.iter().map(|level| level.number)
    }

    /// How `at` moves along the axis, innermost run first. There is at least one.
    pub fn runs(&self, at: &Affine) -> Vec<StridedRun> {
        let mut runs: Vec<StridedRun> = Vec::new();
        for &NumberedLoop { number, extent } in self.loops.iter().rev().filter(|level| level.extent > 1) {
            let stride = at.strides[number];
            match runs.last_mut() {
                // A loop continues the run inside it if one of its steps is as long as that whole run.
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
        let loops = loops.into_iter().map(|number| NumberedLoop { number, extent: self.loops[number].extent });
        FusedLoop { loops: loops.collect() }
    }

    /// All the loops of one role, as one axis.
    pub(super) fn fused_loop_of(&self, role: LoopRole) -> FusedLoop {
        self.fused_loop(self.loops_of(&[role]))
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
        let mut is_needed = vec![false; self.exprs.len()];
        let mut pending = roots.to_vec();
        while let Some(expr) = pending.pop() {
            if known(expr) || is_needed[expr.index()] {
                continue;
            }
            is_needed[expr.index()] = true;
            pending.extend(self.exprs[expr.index()].kind.operands());
        }
        (0..self.exprs.len()).filter(|&number| is_needed[number]).map(ExprId::new).collect()
    }

    /// The `Reduce`s and `Dot`s that the stores need, grouped by the earliest pass over the row that can compute them.
    pub fn reduction_passes(&self) -> Vec<Vec<ExprId>> {
        let mut passes: Vec<Vec<ExprId>> = Vec::new();
        // For each expression, the first pass that can use its value.
        let mut available_in = vec![0; self.exprs.len()];
        for expr in self.needed(&self.stored_exprs(), |_| false) {
            let kind = &self.exprs[expr.index()].kind;
            let pass = kind.operands().iter().map(|operand| available_in[operand.index()]).max().unwrap_or(0);
            if kind.is_reduction() {
                passes.resize(passes.len().max(pass + 1), Vec::new());
                passes[pass].push(expr);
                // A reduction is known only once its pass has seen the whole row.
                available_in[expr.index()] = pass + 1;
            } else {
                available_in[expr.index()] = pass;
            }
        }
        passes
    }

    /// The expressions that the stores use.
    pub fn stored_exprs(&self) -> Vec<ExprId> {
        self.stores.iter().flat_map(|store| store.address.operands().chain([store.value])).collect()
    }

    /// The addresses of those of `exprs` that are loads.
    pub fn loads<'a>(&'a self, exprs: &[ExprId]) -> Vec<&'a Address> {
        let mut addresses = Vec::new();
        for expr in exprs {
            if let ExprKind::Load(address) = &self.exprs[expr.index()].kind {
                addresses.push(address);
            }
        }
        addresses
    }

    /// The address of a matmul's operand, if that is a bare load, perhaps with a cast that changes no value.
    pub fn plain_load(&self, operand: ExprId) -> Option<&Address> {
        self.matrix_load(operand).filter(|address| address.lookup.is_none())
    }

    /// The same, but a lookup may pick a whole matrix for each position of the batch.
    pub fn matrix_load(&self, operand: ExprId) -> Option<&Address> {
        let expr = &self.exprs[operand.index()];
        match &expr.kind {
            ExprKind::Load(address) if expr.dtype.widened() == DType::F32 && self.looks_up_by_batch(address) => {
                Some(address)
            }
            ExprKind::Map(Elementwise::Cast, operands) if expr.dtype == DType::F32 => self.matrix_load(operands[0]),
            _ => None,
        }
    }

    /// Whether an address has no lookup, or one that depends on the parallel loops alone.
    pub(super) fn looks_up_by_batch(&self, address: &Address) -> bool {
        address.lookup.is_none_or(|(index, _)| {
            let depends_on = &self.dependence()[index.index()];
            self.loops.iter().zip(depends_on).all(|(level, &depends)| !depends || level.role == LoopRole::Parallel)
        })
    }

    /// The addresses that a matmul loads and stores after its `Dot`.
    pub fn epilogue_addresses(&self, matmul: &MatmulLoops) -> Vec<&Address> {
        let loads = self.loads(&self.needed(&self.stored_exprs(), |expr| expr == matmul.dot));
        loads.into_iter().chain(self.stores.iter().map(|store| &store.address)).collect()
    }

    /// The two sides of a matmul. The first is that of the `Row` loops, unless they are `swapped`.
    pub fn matmul(&self, swapped: bool) -> Option<MatmulLoops> {
        for (number, expr) in self.exprs.iter().enumerate() {
            let (lhs, rhs, depth_range) = match expr.kind {
                ExprKind::Dot(lhs, rhs) => (lhs, rhs, None),
                ExprKind::RaggedDot { lhs, rhs, start, end } => (lhs, rhs, Some([start, end])),
                _ => continue,
            };
            let rows = MatmulSide { axis: self.fused_loop_of(LoopRole::Row), operand: lhs };
            let columns = MatmulSide { axis: self.fused_loop_of(LoopRole::Column), operand: rhs };
            return Some(MatmulLoops {
                dot: ExprId::new(number),
                batch: self.fused_loop_of(LoopRole::Parallel),
                sides: if swapped { [columns, rows] } else { [rows, columns] },
                depth: self.fused_loop_of(LoopRole::Reduced),
                depth_range,
            });
        }
        None
    }
}

impl ExprKind {
    /// Whether the expression has one value for a whole row.
    pub fn is_reduction(&self) -> bool {
        matches!(
            self,
            Self::Reduce(..)
                | Self::Dot(..)
                | Self::RaggedDot { .. }
                | Self::SoftmaxAverage { .. }
                | Self::LogSumExp(_)
        )
    }
}

/// The loops of a batched matmul: M and N are its two sides, and K its depth.
#[derive(Clone, Debug)]
pub struct MatmulLoops {
    pub dot: ExprId,
    pub batch: FusedLoop,
    /// The rows and the columns of the result.
    pub sides: [MatmulSide; 2],
    pub depth: FusedLoop,
    /// The start and the end of the part of the depth that counts, if the matmul is ragged.
    pub depth_range: Option<[ExprId; 2]>,
}

#[derive(Clone, Debug)]
pub struct MatmulSide {
    pub axis: FusedLoop,
    /// The operand of the `Dot` that depends on the axis.
    pub operand: ExprId,
}

impl MatmulLoops {
    /// M, N and K.
    pub fn extents(&self) -> [u64; 3] {
        let [rows, columns] = &self.sides;
        [rows.axis.extent(), columns.axis.extent(), self.depth.extent()]
    }

    /// The number of blocks of a given size in the result, over the whole batch.
    pub fn blocks(&self, rows: u64, columns: u64) -> u64 {
        let [m, n, _] = self.extents();
        self.batch.extent() * m.div_ceil(rows) * n.div_ceil(columns)
    }
}

/// An axis of one operand of a matmul.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MatmulDim {
    Batch,
    Columns,
    Depth,
}
