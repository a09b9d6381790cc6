//! The types of the kernel IR: scalars, pointers, and short vectors of either.

use tg_ir::types::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElementType {
    Bool,
    I8,
    I16,
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
    Pointer(MemorySpace),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemorySpace {
    /// The nest's buffers.
    Global,
    /// A CPU task's scratch, or a CUDA block's shared memory.
    Scratch,
    /// Memory that is private to one thread, or a kernel parameter.
    Local,
}

impl ElementType {
    /// The type that holds a value of `dtype` in a register, for arithmetic.
    pub fn for_compute(dtype: DType) -> Self {
        match dtype {
            DType::F32 | DType::Bf16 | DType::F16 => Self::F32,
            DType::F64 => Self::F64,
            DType::I64 => Self::I64,
            DType::I32 | DType::I8 | DType::U8 => Self::I32,
            DType::Bool => Self::Bool,
        }
    }

    /// The type that holds a value of `dtype` in memory.
    pub fn for_storage(dtype: DType) -> Self {
        match dtype.size() {
            1 => Self::I8,
            2 => Self::I16,
            _ => Self::for_compute(dtype),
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

    pub fn scalar(self) -> ValueType {
        self.vector(1)
    }

    pub fn vector(self, lanes: u32) -> ValueType {
        ValueType { element: self, lanes }
    }
}

/// A type of one lane is a scalar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueType {
    pub element: ElementType,
    pub lanes: u32,
}
