//! The element types that files hold, which are more than the language's, and the conversions between them.
//!
//! A float converts to any float, rounding as the language's `cast` does, unless that would make it infinite. An integer
//! converts to any integer type that holds its value. Nothing else converts.

use half::{bf16, f16};
use std::fmt;
use strum::VariantArray;
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, Scalar};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElementKind {
    Float,
    BrainFloat,
    Signed,
    Unsigned,
    Bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredElementType {
    pub kind: ElementKind,
    /// In bytes.
    pub size: usize,
    pub big_endian: bool,
}

/// A stored value that the type to which it is converted cannot hold.
pub struct OutOfTypeRange {
    pub value: String,
    pub dtype: DType,
}

impl From<DType> for StoredElementType {
    fn from(dtype: DType) -> Self {
        let kind = match dtype {
            DType::F64 | DType::F32 | DType::F16 => ElementKind::Float,
            DType::Bf16 => ElementKind::BrainFloat,
            DType::I64 | DType::I32 | DType::I8 => ElementKind::Signed,
            DType::U8 => ElementKind::Unsigned,
            DType::Bool => ElementKind::Bool,
        };
        Self { kind, size: dtype.size() as usize, big_endian: false }
    }
}

impl fmt::Display for StoredElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = match self.kind {
            ElementKind::Float => "f",
            ElementKind::BrainFloat => "bf",
            ElementKind::Signed => "i",
            ElementKind::Unsigned => "u",
            ElementKind::Bool => return f.write_str("bool"),
        };
        write!(f, "{prefix}{}", self.size * 8)
    }
}

impl StoredElementType {
    /// The language's type for these values, whatever their byte order.
    pub fn dtype(self) -> Option<DType> {
        DType::VARIANTS.iter().copied().find(|&dtype| Self { big_endian: false, ..self } == dtype.into())
    }

    pub fn converts_to(self, dtype: DType) -> bool {
        match self.kind {
            ElementKind::Float | ElementKind::BrainFloat => dtype.is_float(),
            ElementKind::Signed | ElementKind::Unsigned => dtype.is_integer(),
            ElementKind::Bool => dtype == DType::Bool,
        }
    }

    /// Fills `out` with the first elements of `stored`.
    pub fn convert(self, stored: &[u8], to: Self, out: &mut [u8]) -> Result<(), OutOfTypeRange> {
        // Any byte but zero is a true bool in a file, and kernels expect 1.
        if self == to && self.kind != ElementKind::Bool {
            out.copy_from_slice(&stored[..out.len()]);
            return Ok(());
        }
        let dtype = to.dtype().expect("tensors convert only to the language's types");
        match (self.dtype().filter(|_| !self.big_endian), dtype) {
            (Some(DType::F32), DType::Bf16) => {
                map_elements(stored, out, |x| bf16::from_f32(f32::from_le_bytes(x)).to_le_bytes())
            }
            (Some(DType::F32), DType::F16) => {
                map_elements(stored, out, |x| f16::from_f32(f32::from_le_bytes(x)).to_le_bytes())
            }
            (Some(DType::Bf16), DType::F32) => map_elements(stored, out, |[low, high]| [0, 0, low, high]),
            (Some(DType::F16), DType::F32) => {
                map_elements(stored, out, |x| f16::from_le_bytes(x).to_f32().to_le_bytes())
            }
            (Some(DType::Bool), _) => map_elements(stored, out, |[x]| [u8::from(x != 0)]),
            _ => {
                for (stored, out) in stored.chunks_exact(self.size).zip(out.chunks_exact_mut(to.size)) {
                    let value = self.value(stored, dtype);
                    value.map_err(|value| OutOfTypeRange { value: value.to_string(), dtype })?.write(dtype, out);
                }
            }
        }
        // An infinity in the result may have been stored as one. Only then are the stored values looked at again.
        if not_finite(dtype, out) > 0 {
            let mut values =
                stored.chunks_exact(self.size).take(out.len() / to.size).flat_map(|element| self.value(element, dtype));
            if let Some(value) = values.find(|value| value.overflows(dtype)) {
                return Err(OutOfTypeRange { value: value.to_string(), dtype });
            }
        }
        Ok(())
    }

    /// One element, unless it is an integer that does not fit in `dtype`.
    fn value(self, stored: &[u8], dtype: DType) -> Result<Scalar, i128> {
        let mut word = [0; 8];
        word[..self.size].copy_from_slice(stored);
        if self.big_endian {
            word[..self.size].reverse();
        }
        // Shifting the unused bits out and back in extends the sign.
        let unused_bits = 64 - 8 * self.size;
        let value = match (self.kind, self.dtype()) {
            (ElementKind::Float | ElementKind::BrainFloat, Some(float)) => {
                return Ok(Scalar::read(float, &word[..self.size]));
            }
            (ElementKind::Signed, _) => i128::from(i64::from_le_bytes(word) << unused_bits >> unused_bits),
            _ => u64::from_le_bytes(word).into(),
        };
        let (least, greatest) = dtype.limits();
        let fits = (least.as_i64().into()..=greatest.as_i64().into()).contains(&value);
        if fits { Ok(Scalar::Int(value as i64)) } else { Err(value) }
    }
}

/// How many elements are infinite or NaN.
pub fn count_not_finite(tensor: &Tensor) -> usize {
    not_finite(tensor.ty.dtype, &tensor.bytes)
}

fn not_finite(dtype: DType, bytes: &[u8]) -> usize {
    fn count<const SIZE: usize>(bytes: &[u8], is_finite: impl Fn([u8; SIZE]) -> bool) -> usize {
        bytes.as_chunks().0.iter().filter(|&&element| !is_finite(element)).count()
    }
    match dtype {
        DType::F64 => count(bytes, |x| f64::from_le_bytes(x).is_finite()),
        DType::F32 => count(bytes, |x| f32::from_le_bytes(x).is_finite()),
        DType::Bf16 => count(bytes, |x| bf16::from_le_bytes(x).is_finite()),
        DType::F16 => count(bytes, |x| f16::from_le_bytes(x).is_finite()),
        _ => 0,
    }
}

/// The conversions that whole checkpoints go through, in loops that the compiler vectorises.
fn map_elements<const FROM: usize, const TO: usize>(
    stored: &[u8],
    out: &mut [u8],
    convert: impl Fn([u8; FROM]) -> [u8; TO],
) {
    for (stored, out) in stored.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        *out = convert(*stored);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_convert_as_the_language_casts_them_unless_they_overflow() {
        let floats = [DType::F64, DType::F32, DType::Bf16, DType::F16];
        for (from, to) in floats.into_iter().flat_map(|from| floats.map(|to| (from, to))) {
            for value in [0.0, -0.0, 1.0 / 3.0, -1e-7, 1e-41, 65519.0, 65520.0, 1e39, f64::NEG_INFINITY, 1.003_906_25] {
                let mut stored = vec![0; from.size() as usize];
                let mut out = vec![0; to.size() as usize];
                Scalar::Float(value).write(from, &mut stored);
                let converted = StoredElementType::from(from).convert(&stored, to.into(), &mut out);
                let before = Scalar::Float(value).cast(from);
                let after = before.cast(to);
                let overflows = before.as_f64().is_finite() && !after.as_f64().is_finite();
                assert_eq!(converted.is_err(), overflows, "{value} {from} {to}");
                assert!(overflows || Scalar::read(to, &out) == after, "{value} {from} {to}");
            }
        }
    }
}
