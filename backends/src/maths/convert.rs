//! Conversions between types, and between the form of a value in memory and in a register.

use crate::builder::{Element, Value};
use tg_ir::types::DType;

/// From [`Element::stored`] to [`Element::held`].
pub fn widen(bits: Value<'_>, dtype: DType) -> Value<'_> {
    match dtype {
        DType::Bf16 => (bits.zero_extend(Element::I32) << 16).reinterpret(Element::F32),
        DType::F16 => bits.reinterpret(Element::F16).to(Element::F32),
        DType::I8 => bits.to(Element::I32),
        DType::U8 => bits.zero_extend(Element::I32),
        DType::Bool => bits.ne(0),
        DType::F32 | DType::F64 | DType::I32 | DType::I64 => bits,
    }
}

/// From [`Element::held`] to [`Element::stored`]. Floats round to nearest even, and integers wrap.
pub fn narrow(value: Value<'_>, dtype: DType) -> Value<'_> {
    match dtype {
        DType::Bf16 if value.k.is_ampere => value.to(Element::Bf16).reinterpret(Element::I16),
        DType::Bf16 => {
            // LLVM would call a library for this.
            let bits = value.reinterpret(Element::I32);
            let rounded = bits + 0x7fff + ((bits >> 16) & 1);
            (rounded.unless(value.is_nan(), 0x7fc0_0000) >> 16).to(Element::I16)
        }
        DType::F16 => value.to(Element::F16).reinterpret(Element::I16),
        DType::I8 | DType::U8 => value.to(Element::I8),
        DType::Bool => value.zero_extend(Element::I8),
        DType::F32 | DType::F64 | DType::I32 | DType::I64 => value,
    }
}

/// [`tg_ir::types::Scalar::cast`].
pub fn cast(value: Value<'_>, from: DType, to: DType) -> Value<'_> {
    let held = Element::held(to);
    let (least, greatest) = to.limits();
    let (least, greatest) = (least.as_i64(), greatest.as_i64());
    match (from, to) {
        (_, DType::Bool) => value.ne(0),
        (DType::Bool, _) => value.select(value.k.constant(held.lanes(1), 1), 0),
        _ if to.is_float() => widen(narrow(value.to(held), to), to),
        _ if from.is_float() => {
            // One more than the greatest integer is a power of two, and so exact in any float.
            let above = value.ge(greatest as f64 + 1.0);
            let within = value.at_least(least as f64).unless(above | value.is_nan(), 0.0);
            within.to(held).unless(above, greatest)
        }
        _ if to == DType::I64 || to == from => value.to(held),
        _ => value.at_least(least).at_most(greatest).to(held),
    }
}
