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
//! The roles of its loops make a nest one of six [`Form`]s.

mod attention;
mod check;
mod config;
mod copies;
mod cpu;
mod cuda;
mod display;
mod evaluate;
mod loops;
mod pointwise_reduction;
mod prepacking;

pub use attention::{AttentionLoops, AttentionOutput, CpuFlashAttention, CudaFlashAttention, Weighting};
pub use config::{CpuSchedule, CudaSchedule, KernelConfig};
pub use copies::{CP_ASYNC_BYTES, CublasGemm, CublasMatrix, SWIZZLE_BYTES, TmaDescriptor, TmaDimension};
pub use cpu::{CACHE_LINE_BYTES, Gemv, OperandPacking, PackedGemm};
pub use cuda::{Cores, MultistageGemm, TiledGemm, WARP_SIZE, slab_pitch};
pub use loops::{FusedLoop, MatmulLoops, MatmulSide, StridedRun};
pub use pointwise_reduction::PointwiseOrReduction;
pub use prepacking::{MatmulDim, PrepackedDimension, PrepackedLayout, PrepackedRun};

use crate::ids::ExprId;
use crate::op::{Elementwise, Reduction};
use crate::types::{DType, Scalar};
use crate::units::Flops;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Nest {
    /// The kernel's arguments. One that is stored to overlaps no other. It may be loaded too, but only in a nest with
    /// one store, only at the address of that store, and not for an operand of a `Dot`.
    pub buffers: Vec<KernelBuffer>,
    /// Sorted by role and, within a role, outermost first. Every extent is at least 1; there may be no loops.
    pub loops: Vec<Loop>,
    /// Each refers only to earlier ones.
    pub exprs: Vec<Expr>,
    pub stores: Vec<Store>,
    /// One launch on a GPU may run the nest several times at once, each with buffers of its own.
    pub copies: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KernelBuffer {
    pub dtype: DType,
    /// Unmasked accesses stay below this many elements, and the kernel must touch nothing beyond.
    pub elements: u64,
    /// A power of two, in bytes, that divides the buffer's address: at least the element's size and at most 64.
    pub alignment: u64,
    /// If it is only a matmul's second operand, it may lie in [`Panels`]. Its load still counts in the row-major tensor.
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
    /// `Reduce`, `Dot`, `Scan` and `Ranked` run over all these loops together, in row-major order.
    Reduced,
    /// `Score` runs over these loops, for each iteration of the reduced ones.
    Inner,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NestKind {
    /// Only `Parallel` loops.
    Map,
    /// `Parallel` loops, at least one `Reduced` loop, and any number of `Reduce`s or else one `Scan`. A store whose
    /// address does not depend on the reduced loops has a value that does not, and happens once for each row.
    Rows,
    /// One `Dot`, whose operands are any expressions of loads, and at least one loop each of `Row`, `Column` and
    /// `Reduced`. What follows it is the epilogue; stores do not depend on the reduced loops.
    Matmul,
    /// `Parallel` loops, at least one `Serial` loop, and one store with a lookup.
    Scatter,
    /// `Parallel` loops, one `Serial` loop over the places, at least one `Reduced` loop, and a store of one `Ranked`.
    TopK,
    /// A matmul whose first operand is a function of other matmuls: see [`Chain`]. It has a loop of every role but
    /// `Serial`, and perhaps `Parallel`.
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
    /// The i32 position of the element whose place, as in [`crate::op::Op::TopK`], is the serial loop's variable.
    #[serde(rename = "Ranked")]
    TopKIndex(ExprId),
    /// The f32 sum over the inner loops of the products of two expressions, one of the rows and one of the reduced loops.
    Score(ExprId, ExprId),
    /// Whether one i32 is at most another. Where it is false, nothing is added to any total, so that a kernel may skip
    /// the point. One depends on the rows and the other on the reduced loops.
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
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Store {
    /// Only a scatter's has a lookup or a mask.
    pub address: Address,
    /// It has the buffer's type.
    pub value: ExprId,
    /// Adds to the element instead of replacing it. Only a scatter does.
    pub add: bool,
}

impl KernelBuffer {
    /// One that has its place in the arena to itself.
    pub fn whole(dtype: DType, elements: u64) -> Self {
        Self { dtype, elements, alignment: 64, prepacked_width: None }
    }
}

impl Address {
    /// The expressions that the address is computed from.
    pub fn operands(&self) -> impl Iterator<Item = ExprId> + use<> {
        self.lookup.map(|lookup| lookup.0).into_iter().chain(self.mask)
    }

    pub fn operands_mut(&mut self) -> impl Iterator<Item = &mut ExprId> {
        self.lookup.iter_mut().map(|lookup| &mut lookup.0).chain(&mut self.mask)
    }
}

impl ExprKind {
    pub fn operands_mut(&mut self) -> Vec<&mut ExprId> {
        match self {
            Self::Constant(_) | Self::Index(_) => vec![],
            Self::Load(address) => address.operands_mut().collect(),
            Self::Map(_, operands) => operands.iter_mut().collect(),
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
        let each = |(number, &buffer)| (buffer, self.stores.iter().any(|store| store.address.buffer == number));
        (0..self.copies).flat_map(move |_| self.buffers.iter().enumerate().map(each))
    }

    /// Every function of the loops.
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
        let mut key = self.clone();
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
        let has = |role| self.loops.iter().any(|each| each.role == role);
        match (has(LoopRole::Row), has(LoopRole::Serial), has(LoopRole::Reduced)) {
            _ if has(LoopRole::Inner) => NestKind::Attention,
            (true, _, _) => NestKind::Matmul,
            (_, true, true) => NestKind::TopK,
            (_, true, false) => NestKind::Scatter,
            (_, false, true) => NestKind::Rows,
            (_, false, false) => NestKind::Map,
        }
    }

    /// The number of iterations of all loops of one role.
    pub fn extent(&self, role: LoopRole) -> u64 {
        self.loops.iter().filter(|each| each.role == role).map(|each| each.extent).product()
    }

    /// The arithmetic of one launch: a multiply-add is two, and any other function of numbers one.
    pub fn flops(&self) -> Flops {
        let iterations = |depends: &dyn Fn(usize) -> bool| -> f64 {
            (0..self.loops.len())
                .filter(|&number| depends(number))
                .map(|number| self.loops[number].extent as f64)
                .product()
        };
        let counts = self.exprs.iter().zip(self.dependence()).map(|(expr, depends)| match expr.kind {
            ExprKind::Dot(..) | ExprKind::SoftmaxAverage { .. } => {
                2.0 * iterations(&|number| self.loops[number].role != LoopRole::Inner)
            }
            ExprKind::Score(..) => 2.0 * iterations(&|number| self.loops[number].role != LoopRole::Column),
            ExprKind::Reduce(..) | ExprKind::Scan(_) | ExprKind::TopKIndex(_) => iterations(&|_| true),
            ExprKind::Map(Elementwise::Cast | Elementwise::Select, _) => 0.0,
            ExprKind::Map(..) if expr.dtype != DType::Bool => iterations(&|number| depends[number]),
            _ => 0.0,
        });
        let added = if self.stores.iter().any(|store| store.add) { iterations(&|_| true) } else { 0.0 };
        Flops((counts.sum::<f64>() + added) * f64::from(self.copies))
    }

    /// For each expression, whether its value depends on each loop.
    pub fn dependence(&self) -> Vec<Vec<bool>> {
        let mut table: Vec<Vec<bool>> = Vec::with_capacity(self.exprs.len());
        for expr in &self.exprs {
            let operands = expr.kind.operands();
            let row = self.loops.iter().enumerate().map(|(number, each)| {
                let inherited = operands.iter().any(|operand| table[operand.index()][number]);
                match (&expr.kind, each.role) {
                    (ExprKind::Index(at) | ExprKind::Load(Address { at, .. }), _) => {
                        inherited || at.strides[number] != 0
                    }
                    (ExprKind::TopKIndex(_), LoopRole::Reduced) | (ExprKind::Score(..), LoopRole::Inner) => false,
                    (kind, LoopRole::Reduced) if kind.is_reduction() => false,
                    (ExprKind::Scan(_), LoopRole::Reduced) | (ExprKind::TopKIndex(_), LoopRole::Serial) => true,
                    _ => inherited,
                }
            });
            table.push(row.collect());
        }
        table
    }
}
