//! The kernel IR: a tree of structured blocks whose instructions work on scalars and vectors.
//!
//! Values are assigned once, and are visible in the rest of their block. What must outlive a block lives in a local,
//! which LLVM turns back into registers. Integers wrap, and float arithmetic is exactly IEEE 754: nothing is
//! reassociated or contracted, so a result never depends on the lane or the loop that computes it.

use tg_ir::types::{DType, Scalar};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Bool,
    I8,
    I16,
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
    Pointer(Space),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    /// The nest's buffers.
    Global,
    /// A CPU task's scratch, or a CUDA block's shared memory.
    Scratch,
    /// One thread's own, or a parameter.
    Local,
}

impl Element {
    /// The element that holds a value of `dtype` while it is computed with.
    pub fn held(dtype: DType) -> Self {
        match dtype {
            DType::F32 | DType::Bf16 | DType::F16 => Self::F32,
            DType::F64 => Self::F64,
            DType::I64 => Self::I64,
            DType::I32 | DType::I8 | DType::U8 => Self::I32,
            DType::Bool => Self::Bool,
        }
    }

    /// The element that holds a value of `dtype` in memory.
    pub fn stored(dtype: DType) -> Self {
        match dtype.size() {
            1 => Self::I8,
            2 => Self::I16,
            _ => Self::held(dtype),
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Bool => 1,
            Self::I8 => 8,
            Self::I16 | Self::F16 | Self::Bf16 => 16,
            Self::I32 | Self::F32 => 32,
            Self::I64 | Self::F64 | Self::Pointer(_) => 64,
        }
    }

    pub fn bytes(self) -> u32 {
        self.bits().div_ceil(8)
    }

    pub fn lanes(self, lanes: u32) -> Type {
        Type { element: self, lanes }
    }
}

/// A type of one lane is a scalar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type {
    pub element: Element,
    pub lanes: u32,
}

/// An instruction of a function, and its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id(pub usize);

#[derive(Clone, Debug)]
pub struct Instruction {
    pub op: Op,
    pub operands: Vec<Id>,
    /// The type of the result, if there is one.
    pub ty: Option<Type>,
}

#[derive(Clone, Debug)]
pub enum Op {
    /// One number for each lane.
    Constant(Vec<Scalar>),
    Arithmetic(Arithmetic),
    Compare(Comparison),
    /// Of a condition and two values.
    Select,
    /// To the result's element, by value. Integers are signed; a float that is out of range gives poison.
    Convert,
    ZeroExtend,
    /// To a type of as many bits.
    Reinterpret,
    /// Picks lanes from the concatenation of two operands of one type.
    Shuffle(Vec<u32>),
    /// A pointer plus an index that counts these elements. A vector of indices gives a vector of pointers.
    Offset(Element),
    /// Of a pointer and perhaps a mask; lanes that are masked off are zero. A vector of pointers gathers.
    Load {
        alignment: u32,
    },
    /// Of a pointer, a value and perhaps a mask. A vector of pointers scatters.
    Store {
        alignment: u32,
    },
    /// The address of room for this many values of a type.
    Local(Type, u32),
    /// The address of a buffer of the nest.
    Buffer(usize),
    Special(Special),
    /// Runs a block if the operand is true.
    If(Vec<Id>),
    /// Runs `head`, and then `body` and all over again if the operand, which `head` computes, is true.
    While {
        head: Vec<Id>,
        body: Vec<Id>,
    },
}

/// Functions of integers or of floats, as their operands are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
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
    /// The greater of two floats, or the one that is not NaN.
    GreaterNumber,
    /// The same, but NaN if either is.
    Greater,
    /// Whether any lane is true.
    Any,
}

/// Signed on integers. Only `Ne` holds for NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Eq,
    Ne,
    Lt,
    Le,
}

/// What a target supplies in its own way, or not at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Special {
    /// The address of [`Space::Scratch`].
    Scratch,
    /// The number of the CPU task or of the CUDA block, as an i64.
    Task,
    /// The number of the thread in its block, as an i32.
    Thread,
    /// Starts to bring the line at any address, valid or not, into L2, or into L1 if it is `near`.
    Prefetch {
        near: bool,
    },
    /// A pointer itself, which LLVM then knows nothing about.
    Opaque,
    /// Whether this is the one lane of its warp that the GPU picks, as an i32. All lanes must ask.
    Elect,
    /// Waits for all threads of the block, and makes their stores to shared memory visible.
    Barrier,
    /// The i32 of the warp's thread whose number differs from this one's in the given bits.
    Exchange(u32),
    /// `ldmatrix.x4`: four 8×8 matrices of 16-bit elements, as four i32. Thread `t` points at row `t % 8` of the
    /// matrix `t / 8`.
    LoadMatrices {
        transposed: bool,
    },
    /// `mma` of 16×8 sums on fragments of this element, with F32 for tf32: four i32 times two i32, plus four f32.
    MultiplyMatrices(Element),
    /// `wgmma` on a vector of sums, and then a pair of operands for each step: a descriptor or four i32, and a descriptor.
    MultiplyInGroups(Groups),
    /// The number of the thread's warp in its block, as an i32 that the GPU knows to be the same in all its lanes.
    Warp,
    /// Which of the nest's copies the block belongs to, as an i32.
    Copy,
    /// The address of the tensor map of this number, counted over all copies.
    TensorMap(usize),
    /// The i32 address of a pointer into shared memory.
    Address,
    /// Two to the power of an f32, to about 22 bits, with zero for what would be denormal.
    Exp2,
    /// Starts to copy 16 bytes to shared memory from global memory: an i32 number of them, 0 or 16, and then zeros.
    CopyChunk,
    /// Closes a group of the thread's copies; and waits until no more than so many groups are under way.
    CommitCopies,
    WaitForCopies(u32),
    /// Lets tensor maps and `wgmma` see what the thread has written to shared memory.
    ShowToAsync,
    /// Of an mbarrier: makes it await one arrival in each phase; arrives, and has it await these bytes too; waits for the end
    /// of the phase that has an i32 parity.
    StartBarrier,
    ExpectBytes(u32),
    WaitForPhase,
    /// Starts to copy a box to shared memory, given a tensor map, the mbarrier that awaits it, and its i32 coordinates.
    CopyBox,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Groups {
    pub element: Element,
    /// For each operand in shared memory, whether it is contiguous along its side.
    pub transposed: [bool; 2],
    /// Whether the products are added to the sums, or replace them.
    pub adds: bool,
    /// How many such batches may still be under way afterwards. The sums must not be used before none is.
    pub pending: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Function {
    pub instructions: Vec<Instruction>,
    pub body: Vec<Id>,
}
