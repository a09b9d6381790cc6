//! Conversions between types, and between the form of a value in memory and in a register.

use crate::builder::{ElementType, KernelValue};
use tg_ir::types::DType;

/// A bf16 is the upper half of an f32.
const BF16_SHIFT: u32 = 16;

const F32_QUIET_NAN_BITS: u32 = 0x7fc0_0000;

/// From [`ElementType::for_storage`] to [`ElementType::for_compute`].
pub fn widen(bits: KernelValue<'_>, dtype: DType) -> KernelValue<'_> {
    match dtype {
        DType::Bf16 => (bits.zero_extend(ElementType::I32) << BF16_SHIFT).bitcast(ElementType::F32),
        DType::F16 => bits.bitcast(ElementType::F16).to(ElementType::F32),
        DType::I8 => bits.to(ElementType::I32),
        DType::U8 => bits.zero_extend(ElementType::I32),
        DType::Bool => bits.ne(0),
        DType::F32 | DType::F64 | DType::I32 | DType::I64 => bits,
    }
}

/// From [`ElementType::for_compute`] to [`ElementType::for_storage`]. Floats round to nearest even, and integers wrap.
pub fn narrow(value: KernelValue<'_>, dtype: DType) -> KernelValue<'_> {
    match dtype {
        DType::Bf16 if value.k.is_ampere_or_later => value.to(ElementType::Bf16).bitcast(ElementType::I16),
        DType::Bf16 => round_to_bf16_in_integers(value),
        DType::F16 => value.to(ElementType::F16).bitcast(ElementType::I16),
        DType::I8 | DType::U8 => value.to(ElementType::I8),
        DType::Bool => value.zero_extend(ElementType::I8),
        DType::F32 | DType::F64 | DType::I32 | DType::I64 => value,
    }
}

/// Where there is no instruction for this, LLVM would call a library.
fn round_to_bf16_in_integers(value: KernelValue<'_>) -> KernelValue<'_> {
    const JUST_UNDER_HALF: u32 = 0x7fff;
    let bits = value.bitcast(ElementType::I32);
    // Adding the last bit that is kept makes a tie carry only if that bit is odd.
    let rounded = bits + JUST_UNDER_HALF + ((bits >> BF16_SHIFT) & 1);
    (rounded.replace_if(value.is_nan(), F32_QUIET_NAN_BITS) >> BF16_SHIFT).to(ElementType::I16)
}

/// [`tg_ir::types::Scalar::cast`]. A cast to an integer saturates, and makes zero of NaN.
pub fn cast(value: KernelValue<'_>, from: DType, to: DType) -> KernelValue<'_> {
    let element = ElementType::for_compute(to);
    if to == DType::Bool {
        return value.ne(0);
    }
    if from == DType::Bool {
        return value.select(value.k.constant(element.scalar(), 1), 0);
    }
    if to.is_float() {
        return widen(narrow(value.to(element), to), to);
    }
    let (least, greatest) = to.limits();
    let least = least.as_i64();
    let greatest = greatest.as_i64();
    if from.is_float() {
        // One more than the greatest integer is a power of two, and so exact in any float.
        let overflows = value.ge(greatest as f64 + 1.0);
        let in_range = value.at_least(least as f64).replace_if(overflows | value.is_nan(), 0.0);
        return in_range.to(element).replace_if(overflows, greatest);
    }
    if to == DType::I64 || to == from {
        return value.to(element);
    }
    value.at_least(least).at_most(greatest).to(element)
}
