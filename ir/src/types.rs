//! Element types, tensor types, scalars, and the reductions that combine them.

use crate::units::Bytes;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::hash::{Hash, Hasher};

/// The type of a tensor's elements. A bool is stored as one byte, 0 or 1.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum DType {
    F32,
    Bf16,
    F16,
    F64,
    I64,
    I32,
    I8,
    U8,
    Bool,
}

impl DType {
    /// Bytes per element.
    pub fn size(self) -> u64 {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::I8 | Self::U8 | Self::Bool => 1,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::Bf16 | Self::F16 | Self::F64)
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::I64 | Self::I32 | Self::I8 | Self::U8)
    }

    /// The type in which arithmetic on this one is done.
    pub fn widened(self) -> Self {
        if matches!(self, Self::Bf16 | Self::F16) { Self::F32 } else { self }
    }

    /// Whether it is a float of 16 bits.
    pub fn is_narrow(self) -> bool {
        self.widened() != self
    }

    /// The least and greatest value: the infinities, for a float.
    pub fn limits(self) -> (Scalar, Scalar) {
        let (least, greatest) = match self {
            Self::I64 => (i64::MIN, i64::MAX),
            Self::I32 => (i32::MIN.into(), i32::MAX.into()),
            Self::I8 => (i8::MIN.into(), i8::MAX.into()),
            Self::U8 => (0, u8::MAX.into()),
            Self::Bool => (0, 1),
            _ => return (Scalar::Float(f64::NEG_INFINITY), Scalar::Float(f64::INFINITY)),
        };
        (Scalar::Int(least), Scalar::Int(greatest))
    }
}

/// An element type and a static shape. Tensors are row-major.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TensorType {
    pub dtype: DType,
    pub shape: Vec<u64>,
}

impl TensorType {
    /// The greatest product of a shape's non-zero sizes. It keeps all arithmetic on sizes and strides inside `i64`.
    pub const MAX_ELEMENTS: u64 = 1 << 48;
    /// The most dimensions that a tensor may have.
    pub const MAX_RANK: usize = 16;

    pub fn new(dtype: DType, shape: impl Into<Vec<u64>>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> Bytes {
        Bytes(self.elements() * self.dtype.size())
    }

    /// Whether the rank and the element count are within the limits above.
    pub fn is_within_limits(&self) -> bool {
        let product = self.shape.iter().try_fold(1u64, |product, &size| product.checked_mul(size.max(1)));
        self.rank() <= Self::MAX_RANK && product.is_some_and(|product| product <= Self::MAX_ELEMENTS)
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// The row-major strides of `shape`, in elements.
pub fn strides(shape: &[u64]) -> Vec<u64> {
    let mut strides = vec![1; shape.len()];
    for dim in (1..shape.len()).rev() {
        strides[dim - 1] = strides[dim] * shape[dim];
    }
    strides
}

/// Calls `visit` with every index of `shape`, in row-major order.
pub fn for_each_index(shape: &[u64], mut visit: impl FnMut(&[u64])) {
    let mut index = vec![0; shape.len()];
    for _ in 0..shape.iter().product::<u64>() {
        visit(&index);
        for (position, &size) in index.iter_mut().zip(shape).rev() {
            *position += 1;
            if *position < size {
                break;
            }
            *position = 0;
        }
    }
}

/// One element of any type: floats as `Float`, integers and bools as `Int`. Equality and order go by bits.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Scalar {
    Float(#[serde(with = "any_float")] f64),
    Int(i64),
}

/// JSON has no number for an infinity or a NaN, so there they are the strings `"inf"`, `"-inf"` and `"NaN"`.
mod any_float {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() && !value.is_finite() {
            serializer.collect_str(value)
        } else {
            serializer.serialize_f64(*value)
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Written {
            Number(f64),
            Text(String),
        }
        match Written::deserialize(deserializer)? {
            Written::Number(value) => Ok(value),
            Written::Text(text) => text.parse().map_err(D::Error::custom),
        }
    }
}

impl Scalar {
    pub fn as_f64(self) -> f64 {
        match self {
            Self::Float(x) => x,
            Self::Int(n) => n as f64,
        }
    }

    pub fn as_i64(self) -> i64 {
        match self {
            Self::Float(x) => x as i64,
            Self::Int(n) => n,
        }
    }

    /// The language's `cast`: floats round to nearest even, integers truncate and saturate, NaN gives 0, and a bool
    /// is whether the value differs from zero.
    pub fn cast(self, to: DType) -> Self {
        match (to, self) {
            (DType::F64, _) => Self::Float(self.as_f64()),
            (DType::F32, Self::Int(n)) => Self::Float((n as f32).into()),
            (DType::F32, Self::Float(x)) => Self::Float((x as f32).into()),
            // Narrow floats round by way of f32, as hardware does.
            (DType::Bf16, _) => Self::Float(bf16::from_f32(self.cast(DType::F32).as_f64() as f32).into()),
            (DType::F16, _) => Self::Float(f16::from_f32(self.cast(DType::F32).as_f64() as f32).into()),
            (DType::Bool, _) => Self::Int((self.as_f64() != 0.0).into()),
            _ => {
                let (least, greatest) = to.limits();
                Self::Int(self.as_i64().clamp(least.as_i64(), greatest.as_i64()))
            }
        }
    }

    /// Whether it is finite, and a cast to the float type `to` makes it infinite.
    pub fn overflows(self, to: DType) -> bool {
        self.as_f64().is_finite() && self.cast(to).as_f64().is_infinite()
    }

    /// Reads one little-endian element from `bytes`, which has the element's size.
    pub fn read(dtype: DType, bytes: &[u8]) -> Self {
        let mut word = [0; 8];
        word[..bytes.len()].copy_from_slice(bytes);
        let bits = u64::from_le_bytes(word);
        match dtype {
            DType::F64 => Self::Float(f64::from_bits(bits)),
            DType::F32 => Self::Float(f32::from_bits(bits as u32).into()),
            DType::Bf16 => Self::Float(bf16::from_bits(bits as u16).into()),
            DType::F16 => Self::Float(f16::from_bits(bits as u16).into()),
            DType::I64 | DType::U8 => Self::Int(bits as i64),
            DType::I32 => Self::Int((bits as i32).into()),
            DType::I8 => Self::Int((bits as i8).into()),
            DType::Bool => Self::Int((bits != 0).into()),
        }
    }

    /// Casts to `dtype` and writes the little-endian element to `bytes`, which has the element's size.
    pub fn write(self, dtype: DType, bytes: &mut [u8]) {
        let value = self.cast(dtype);
        let bits = match dtype {
            DType::F64 => value.as_f64().to_bits(),
            DType::F32 => (value.as_f64() as f32).to_bits().into(),
            DType::Bf16 => bf16::from_f64(value.as_f64()).to_bits().into(),
            DType::F16 => f16::from_f64(value.as_f64()).to_bits().into(),
            _ => value.as_i64() as u64,
        };
        bytes.copy_from_slice(&bits.to_le_bytes()[..bytes.len()]);
    }

    fn bits(self) -> (bool, u64) {
        match self {
            Self::Float(x) => (true, x.to_bits()),
            Self::Int(n) => (false, n as u64),
        }
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Scalar {}

impl PartialOrd for Scalar {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Scalar {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.bits().cmp(&other.bits())
    }
}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits().hash(state);
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(x) if x.is_nan() => f.write_str("nan"),
            Self::Float(x) => write!(f, "{x:?}"),
            Self::Int(n) => write!(f, "{n}"),
        }
    }
}

/// How many elements become one. Bools have no sum.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum Reduction {
    Sum,
    Max,
    Min,
    /// A sum that starts from -0.0, which leaves every number as it is. So one term among negative zeros keeps its bits.
    /// NumPy's sum starts from 0.0, and never gives -0.0.
    Merge,
}

impl Reduction {
    /// How the partial results of several devices become one.
    pub fn across_devices(self) -> Self {
        if self == Self::Sum { Self::Merge } else { self }
    }

    /// The result for no elements.
    pub fn identity(self, dtype: DType) -> Scalar {
        let (least, greatest) = dtype.limits();
        match self {
            Self::Sum => Scalar::Int(0).cast(dtype),
            Self::Merge => Scalar::Float(-0.0).cast(dtype),
            Self::Max => least,
            Self::Min => greatest,
        }
    }
}

/// The greatest common divisor; `gcd(0, n)` is `n`.
pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
