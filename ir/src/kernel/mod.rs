//! What a kernel computes (a [`Nest`]), and how a processor should run it.
//!
//! A nest is a set of loops, a list of expressions of the loop variables, and stores. Views have dissolved into the
//! strides of its loads. A row softmax of a 4×8 matrix is:
//!
//! ```text
//! loops  i0: 4 parallel, i1: 8 reduced
//! e0 = load b0[8*i0 + i1]     e3 = exp e2
//! e1 = reduce max e0          e4 = reduce sum e3
//! e2 = sub e0, e1             e5 = div e3, e4
//! store b1[8*i0 + i1] = e5
//! ```
//!
//! The roles of its loops make a nest one of the six kinds of [`NestKind`].

mod attention;
mod config;
mod cp_async;
mod cpu_gemm;
mod cublas;
mod cuda_gemm;
mod display;
mod evaluate;
mod flash_attention;
mod hardware;
mod launch;
mod loops;
mod pointwise_reduction;
mod prepacking;
mod tma;
mod well_formed;

pub use attention::{AttentionLoops, AttentionOutput, VisibilityTest, Weighting};
pub use config::{CpuSchedule, CudaSchedule, KernelConfig};
pub use cpu_gemm::{Gemv, OperandPacking, PackedGemm};
pub use cublas::{CublasGemm, CublasMatrix};
pub use cuda_gemm::{MultistageGemm, TiledGemm, epilogue_pitch};
pub use flash_attention::{CpuFlashAttention, CudaFlashAttention};
pub use hardware::{CACHE_LINE_BYTES, CP_ASYNC_BYTES, Cores, SWIZZLE_BYTES, WARP_SIZE};
pub use launch::Launch;
pub use loops::{FusedLoop, MatmulDim, MatmulLoops, MatmulSide, StridedRun};
pub use pointwise_reduction::PointwiseOrReduction;
pub use prepacking::{PrepackedDimension, PrepackedLayout, PrepackedRun};
pub use tma::{TmaDescriptor, TmaDimension};

use crate::ids::ExprId;
use crate::op::VisibleShare;
use crate::op::{Elementwise, Reduction};
use crate::types::{DType, Scalar};
use crate::units::Flops;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Nest {
    /// The kernel's arguments. One that is stored to overlaps no other. It may be loaded too, but only at the address
    /// of its store, and not for an operand of a `Dot`. All that an iteration stores is computed before any of it is stored.
    pub buffers: Vec<KernelBuffer>,
    /// Sorted by role and, within a role, outermost first. Every extent is at least 1; there may be no loops.
    pub loops: Vec<Loop>,
    /// Each refers only to earlier ones.
    pub exprs: Vec<Expr>,
    pub stores: Vec<Store>,
    /// One launch on a GPU may run the nest several times at once, each with buffers of its own.
    pub copies: u32,
    /// For a window or part of a causal sequence, the share of scores that the busiest device computes. For a
    /// `RaggedDot`, the share of its terms that is expected to be in range.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard_visibility: Option<VisibleShare>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KernelBuffer {
    pub dtype: DType,
    /// Unmasked accesses stay below this many elements, and the kernel must touch nothing beyond.
    pub elements: u64,
    /// A power of two, in bytes, that divides the buffer's address: at least the element's size and at most 64.
    pub alignment: u64,
    /// The panel width, if the buffer is a matmul's second operand and is stored in a [`PrepackedLayout`]. The address of
    /// its load still refers to the row-major tensor.
    #[serde(rename = "panel_width")]
    pub prepacked_width: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Loop {
    pub extent: u64,
    pub role: LoopRole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum LoopRole {
    /// Iterations are independent. In a matmul these are the batch loops.
    Parallel,
    /// Independent, and of the operands of `Dot` only the first depends on it.
    Row,
    /// Independent, and of the operands of `Dot` only the second depends on it.
    Column,
    /// Iterations take effect in order.
    Serial,
    /// `Reduce`, `Dot`, `Scan` and `TopKIndex` run over all these loops together, in row-major order.
    Reduced,
    /// `Score` runs over these loops, for each iteration of the reduced ones.
    Inner,
}

/// It displays as it is spelt in the names of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum NestKind {
    /// Only `Parallel` loops.
    #[strum(serialize = "map")]
    Pointwise,
    /// `Parallel` loops, at least one `Reduced` loop, and any number of `Reduce`s or else one `Scan`. A store whose
    /// address does not depend on the reduced loops has a value that does not, and happens once for each row.
    #[strum(serialize = "rows")]
    Reduction,
    /// One `Dot` or `RaggedDot`, whose operands are any expressions of loads, and at least one loop each of `Row`, `Column` and
    /// `Reduced`. What follows it is the epilogue; stores do not depend on the reduced loops.
    Matmul,
    /// `Parallel` loops, at least one `Serial` loop, and one store with a lookup.
    Scatter,
    /// `Parallel` loops, one `Serial` loop over the ranks 0..k, at least one `Reduced` loop, and a store of one `TopKIndex`.
    TopK,
    /// A matmul whose first operand is a function of other matmuls: see [`AttentionLoops`]. It has a loop of every role
    /// but `Serial`, and perhaps `Parallel`.
    Attention,
}

/// `offset` plus each loop variable times its stride.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Affine {
    pub offset: i64,
    /// One for each loop.
    pub strides: Vec<i64>,
}

/// The element of a buffer to load or store.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    pub buffer: usize,
    pub at: Affine,
    /// An i32 or i64 that is added to `at`, times a stride.
    pub lookup: Option<(ExprId, i64)>,
    /// A bool. Where it is false the address may be wild: a load gives zero and a store does nothing.
    pub mask: Option<ExprId>,
}

/// Values of type bf16 and f16 are held in f32, and rounded only by `Cast` and by a store. The operands of a `Dot` of
/// such a type may be rounded to it too.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Expr {
    pub kind: ExprKind,
    pub dtype: DType,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ExprKind {
    Constant(Scalar),
    /// An i32 or i64.
    Index(Affine),
    Load(Address),
    Map(Elementwise, Vec<ExprId>),
    Reduce(Reduction, ExprId),
    /// The sum of the products of two f32, two bf16 or two f16 expressions, accumulated in f32.
    Dot(ExprId, ExprId),
    /// The inclusive running sum.
    Scan(ExprId),
    /// The i32 position of the element whose rank, as in [`crate::op::Op::TopK`], is the serial loop's variable.
    #[serde(rename = "Ranked")]
    TopKIndex(ExprId),
    /// The f32 sum over the inner loops of the products of two expressions, one of the rows and one of the reduced loops.
    Score(ExprId, ExprId),
    /// A test of causality, a window or a segment: whether one i32 is at most another. Where it is false nothing is accumulated, so a kernel may
    /// skip the point. One depends on the rows and the other on the reduced loops.
    #[serde(rename = "Seen")]
    IsVisible(ExprId, ExprId),
    /// The sum of `values` times the softmax of `scores`, which is zero where all scores are -inf if it `is_guarded`.
    #[serde(rename = "Average")]
    SoftmaxAverage {
        scores: ExprId,
        values: ExprId,
        is_guarded: bool,
    },
    /// The logarithm of the sum of the exponentials.
    #[serde(rename = "LogTotal")]
    LogSumExp(ExprId),
    /// A matmul's `Dot` over only the iterations of its one reduced loop from `start` up to `end`. Those i32 depend on
    /// the parallel loops alone, and each is a multiple of [`RAGGED_STEP`] or the loop's extent.
    RaggedDot {
        lhs: ExprId,
        rhs: ExprId,
        start: ExprId,
        end: ExprId,
    },
}

/// It is whole tiles of K for every GEMM.
pub const RAGGED_STEP: u64 = 64;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Store {
    /// Only that of a scatter or of a `RaggedDot` has a lookup or a mask. The latter's lookups are all distinct.
    pub address: Address,
    /// It has the buffer's type.
    pub value: ExprId,
    /// Adds to the element instead of replacing it. Only a scatter does.
    pub add: bool,
}

impl KernelBuffer {
    /// The alignment of a buffer that is not a view into another, and the most that any kernel relies on.
    pub const MAX_ALIGNMENT: u64 = 64;

    /// A buffer that has an allocation in the arena to itself.
    pub fn whole(dtype: DType, elements: u64) -> Self {
        Self { dtype, elements, alignment: Self::MAX_ALIGNMENT, prepacked_width: None }
    }
}

impl Address {
    /// The expressions that the address is computed from.
    pub fn operands(&self) -> impl Iterator<Item = ExprId> + use<> {
        self.lookup.map(|(index, _)| index).into_iter().chain(self.mask)
    }

    pub fn operands_mut(&mut self) -> impl Iterator<Item = &mut ExprId> {
        self.lookup.iter_mut().map(|(index, _)| index).chain(&mut self.mask)
    }
}

impl ExprKind {
    pub fn operands_mut(&mut self) -> Vec<&mut ExprId> {
        match self {
            Self::Constant(_) | Self::Index(_) => vec![],
            Self::Load(address) => address.operands_mut().collect(),
            Self::Map(_, operands) => operands.iter_mut().collect(),
            Self::RaggedDot { lhs, rhs, start, end } => vec![lhs, rhs, start, end],
            Self::Reduce(_, a) | Self::Scan(a) | Self::TopKIndex(a) | Self::LogSumExp(a) => vec![a],
            Self::Dot(a, b)
            | Self::Score(a, b)
            | Self::IsVisible(a, b)
            | Self::SoftmaxAverage { scores: a, values: b, .. } => {
                vec![a, b]
            }
        }
    }

    pub fn operands(&self) -> Vec<ExprId> {
        match self {
            Self::Constant(_) | Self::Index(_) => vec![],
            Self::Load(address) => address.operands().collect(),
            Self::Map(_, operands) => operands.clone(),
            Self::RaggedDot { lhs, rhs, start, end } => vec![*lhs, *rhs, *start, *end],
            Self::Reduce(_, operand) | Self::Scan(operand) | Self::TopKIndex(operand) | Self::LogSumExp(operand) => {
                vec![*operand]
            }
            Self::Dot(a, b)
            | Self::Score(a, b)
            | Self::IsVisible(a, b)
            | Self::SoftmaxAverage { scores: a, values: b, .. } => {
                vec![*a, *b]
            }
        }
    }
}

impl Nest {
    /// The buffers of all copies, in the order in which a launch gives them, and whether each is stored to.
    pub fn arguments(&self) -> impl Iterator<Item = (KernelBuffer, bool)> {
        (0..self.copies).flat_map(move |_| {
            self.buffers.iter().enumerate().map(move |(number, &buffer)| (buffer, self.is_stored_to(number)))
        })
    }

    fn is_stored_to(&self, buffer: usize) -> bool {
        self.stores.iter().any(|store| store.address.buffer == buffer)
    }

    /// Every affine function of the loop variables: those of indices, of loads and of stores.
    pub fn affines_mut(&mut self) -> impl Iterator<Item = &mut Affine> {
        let of_exprs = self.exprs.iter_mut().filter_map(|expr| match &mut expr.kind {
            ExprKind::Index(at) | ExprKind::Load(Address { at, .. }) => Some(at),
            _ => None,
        });
        of_exprs.chain(self.stores.iter_mut().map(|store| &mut store.address.at))
    }

    /// The nest under which its timings are kept. An infinite or NaN constant takes the same time whichever it is, and
    /// tuning files of version 1 do not say which.
    pub fn timing_key(&self) -> Self {
        let mut key = Self { shard_visibility: None, ..self.clone() };
        for expr in &mut key.exprs {
            if let ExprKind::Constant(Scalar::Float(value)) = &mut expr.kind
                && !value.is_finite()
            {
                *value = f64::NAN;
            }
        }
        key
    }

    pub fn kind(&self) -> NestKind {
        if self.has_loop(LoopRole::Inner) {
            return NestKind::Attention;
        }
        if self.has_loop(LoopRole::Row) {
            return NestKind::Matmul;
        }
        match (self.has_loop(LoopRole::Serial), self.has_loop(LoopRole::Reduced)) {
            (true, true) => NestKind::TopK,
            (true, false) => NestKind::Scatter,
            (false, true) => NestKind::Reduction,
            (false, false) => NestKind::Pointwise,
        }
    }

    fn has_loop(&self, role: LoopRole) -> bool {
        self.loops.iter().any(|level| level.role == role)
    }

    /// The number of iterations of all loops of one role.
    pub fn extent(&self, role: LoopRole) -> u64 {
        self.loops.iter().filter(|level| level.role == role).map(|level| level.extent).product()
    }

    /// The arithmetic of one launch: a multiply-add is two, and any other function of numbers one.
    pub fn flops(&self) -> Flops {
        let exprs = self.exprs.iter().zip(self.dependence());
        let mut flops: f64 = exprs.map(|(expr, depends_on)| self.expr_flops(expr, &depends_on)).sum();
        let is_scatter_add = self.stores.iter().any(|store| store.add);
        flops += if is_scatter_add { self.iterations(|_| true) } else { 0.0 };
        Flops(flops * f64::from(self.copies))
    }

    /// The arithmetic of one expression, which `depends_on` some of the loops.
    fn expr_flops(&self, expr: &Expr, depends_on: &[bool]) -> f64 {
        match expr.kind {
            // Of attention's two matmuls, the scores do not run over the columns, nor the output over the inner loops.
            ExprKind::Dot(..) | ExprKind::SoftmaxAverage { .. } => {
                2.0 * self.iterations(|number| self.loops[number].role != LoopRole::Inner)
            }
            ExprKind::RaggedDot { .. } => {
                2.0 * self.iterations(|_| true) * self.shard_visibility.map_or(1.0, VisibleShare::get)
            }
            ExprKind::Score(..) => 2.0 * self.iterations(|number| self.loops[number].role != LoopRole::Column),
            ExprKind::Reduce(..) | ExprKind::Scan(_) | ExprKind::TopKIndex(_) => self.iterations(|_| true),
            ExprKind::Map(Elementwise::Cast | Elementwise::Select, _) => 0.0,
            // A function counts once for each distinct value, as if hoisted out of the other loops.
            ExprKind::Map(..) if expr.dtype != DType::Bool => self.iterations(|number| depends_on[number]),
            _ => 0.0,
        }
    }

    /// The product of the extents of the loops whose numbers pass `is_counted`.
    fn iterations(&self, is_counted: impl Fn(usize) -> bool) -> f64 {
        let counted = (0..self.loops.len()).filter(|&number| is_counted(number));
        counted.map(|number| self.loops[number].extent as f64).product()
    }

    /// For each expression, whether its value depends on each loop.
    pub fn dependence(&self) -> Vec<Vec<bool>> {
        let mut table: Vec<Vec<bool>> = Vec::with_capacity(self.exprs.len());
        for expr in &self.exprs {
            let operands = expr.kind.operands();
            let mut depends_on = Vec::with_capacity(self.loops.len());
            for (number, level) in self.loops.iter().enumerate() {
                let through_operands = operands.iter().any(|operand| table[operand.index()][number]);
                depends_on.push(match (&expr.kind, level.role) {
                    (ExprKind::Index(at) | ExprKind::Load(Address { at, .. }), _) => {
                        through_operands || at.strides[number] != 0
                    }
                    // These have one value for all iterations of the loops that they run over.
                    (ExprKind::TopKIndex(_), LoopRole::Reduced) | (ExprKind::Score(..), LoopRole::Inner) => false,
                    (kind, LoopRole::Reduced) if kind.is_reduction() => false,
                    // These vary along the loop even if their operand does not.
                    (ExprKind::Scan(_), LoopRole::Reduced) | (ExprKind::TopKIndex(_), LoopRole::Serial) => true,
                    _ => through_operands,
                });
            }
            table.push(depends_on);
        }
        table
    }
}
