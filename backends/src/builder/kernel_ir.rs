//! The kernel IR: a tree of structured blocks whose instructions work on scalars and vectors.
//!
//! Values are assigned once, and are visible in the rest of their block. What must outlive a block lives in an
//! `Alloca`, which LLVM turns back into registers. Integers wrap, and float arithmetic is exactly IEEE 754: nothing is
//! reassociated or contracted, so a result never depends on the lane or the loop that computes it.

use super::types::{ElementType, ValueType};
use tg_ir::types::Scalar;

#[derive(Clone, Debug, Default)]
pub struct KernelFunction {
    pub instructions: Vec<KernelInstruction>,
    pub body: Vec<KernelInstructionId>,
}

/// Names an instruction of a function, and its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelInstructionId(pub usize);

#[derive(Clone, Debug)]
pub struct KernelInstruction {
    pub op: KernelOp,
    pub operands: Vec<KernelInstructionId>,
    /// The type of the result, if there is one.
    pub ty: Option<ValueType>,
}

#[derive(Clone, Debug)]
pub enum KernelOp {
    /// One number for each lane.
    Constant(Vec<Scalar>),
    Arithmetic(ArithmeticOp),
    Compare(ComparePredicate),
    /// Takes a condition and two values.
    Select,
    /// Converts to the result's element type. Integers are signed; a float that is out of range gives poison.
    Convert,
    ZeroExtend,
    /// Reinterprets as a type of as many bits.
    Bitcast,
    /// Picks lanes from the concatenation of two operands of one type.
    ShuffleVector(Vec<u32>),
    /// A pointer plus an index that counts these elements. A vector of indices gives a vector of pointers.
    PointerOffset(ElementType),
    /// Takes a pointer and perhaps a mask; lanes that are masked off are zero. A vector of pointers gathers.
    Load {
        alignment: u32,
    },
    /// Takes a pointer, a value and perhaps a mask. A vector of pointers scatters.
    Store {
        alignment: u32,
    },
    /// The address of room for this many values of a type.
    Alloca(ValueType, u32),
    /// The address of a buffer of the nest.
    Buffer(usize),
    Intrinsic(Intrinsic),
    /// Runs a block if the operand is true.
    If(Vec<KernelInstructionId>),
    /// Runs `head`, which computes the operand. If that is true, runs `body` and starts again.
    While {
        head: Vec<KernelInstructionId>,
        body: Vec<KernelInstructionId>,
    },
}

/// Functions of integers or of floats, as their operands are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArithmeticOp {
    Add,
    Sub,
    Mul,
    /// Unsigned on integers, as is `Rem`.
    Div,
    Rem,
    SignedDiv,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    SignedShiftRight,
    Neg,
    Abs,
    CopySign,
    Sqrt,
    Floor,
    /// Ties go away from zero.
    Round,
    /// `a * b + c`, rounded once.
    Fma,
    /// IEEE 754's `maximumNumber`: the greater of two floats, or the one that is not NaN.
    MaximumNumber,
    /// IEEE 754's `maximum`: the greater of two floats, or NaN if either is.
    Maximum,
    /// Whether any lane is true.
    Any,
}

/// Signed on integers. Only `Ne` holds for NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ComparePredicate {
    Eq,
    Ne,
    Lt,
    Le,
}

/// What a target supplies in its own way, or not at all. The builder's method for each documents its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intrinsic {
    /// The address of a CPU task's scratch, or of a CUDA block's shared memory.
    ScratchBase,
    /// The index of the CPU task or of the CUDA block, as an i64.
    TaskIndex,

    // Only CPUs have these.
    /// Starts to bring the cache line at any address, valid or not, into L2 or into L1.
    Prefetch {
        into_l1: bool,
    },
    /// The operand itself, which LLVM then knows nothing about.
    OpaquePointer,

    // Only GPUs have the rest.
    /// The index of the thread in its block, as an i32.
    ThreadIndex,
    /// The index of the thread's warp in its block, as an i32 that the GPU knows to be uniform.
    WarpIndex,
    /// Which of the nest's copies the block belongs to, as an i32.
    CopyIndex,
    /// `elect.sync`, as an i32.
    ElectOne,
    /// `bar.sync`.
    Barrier,
    /// `shfl.sync.bfly` of an i32, with this lane mask.
    ShuffleXor(u32),
    /// `ex2.approx.ftz`.
    ApproxExp2,
    /// The i32 address of a pointer into shared memory.
    SharedAddress,
    /// `ldmatrix.x4`.
    Ldmatrix {
        transposed: bool,
    },
    /// `mma.sync` on fragments of this type, with F32 for tf32.
    Mma(ElementType),
    /// A batch of `wgmma.mma_async`, with its fence, commit and wait.
    Wgmma(WgmmaBatch),
    /// `cp.async` of 16 bytes.
    CpAsync,
    CpAsyncCommitGroup,
    /// `cp.async.wait_group`, with the number of groups that may stay in flight.
    CpAsyncWaitGroup(u32),
    /// `fence.proxy.async`.
    AsyncProxyFence,
    MbarrierInit,
    /// `mbarrier.arrive.expect_tx`, with the number of bytes.
    MbarrierArriveExpectTx(u32),
    /// A loop round `mbarrier.try_wait.parity`.
    MbarrierWait,
    /// The address of the TMA descriptor (tensor map) with this index, counted over all copies of the nest.
    TmaDescriptor(usize),
    /// `cp.async.bulk.tensor`.
    TmaLoad,
}

/// The options of some `wgmma` instructions that are committed as one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WgmmaBatch {
    pub element: ElementType,
    /// Whether A, if it is in shared memory, is contiguous along M instead of K.
    pub transpose_a: bool,
    /// Whether B is contiguous along N instead of K.
    pub transpose_b: bool,
    /// Whether the products are added to the accumulators, or replace them.
    pub accumulate: bool,
    /// How many batches may still be in flight afterwards. The accumulators must not be used until none is.
    pub pending: u32,
}
