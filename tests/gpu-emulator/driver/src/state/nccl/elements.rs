//! NCCL's element types, and reductions over them.

use std::ffi::c_int;

use tg_gpu_emulator::{Format, Rounding};

use crate::failure::{DriverResult, Rule};

/// An `ncclDataType_t`. Integers are given by their size in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Signed(usize),
    Unsigned(usize),
    Float(Format),
}

/// An `ncclRedOp_t`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    Product,
    Max,
    Min,
}

fn numbered<T: Copy>(what: &str, number: c_int, known: &[T]) -> DriverResult<T> {
    known.get(number as usize).copied().ok_or_else(|| Rule::NotEmulated.broken(format_args!("{what} {number}")))
}

impl Reduction {
    pub fn numbered(number: c_int) -> DriverResult<Reduction> {
        numbered("reduction", number, &[Reduction::Sum, Reduction::Product, Reduction::Max, Reduction::Min])
    }

    /// Like NCCL's, the maximum and minimum drop NaN.
    fn of_floats(self, a: f64, b: f64) -> f64 {
        match self {
            Reduction::Sum => a + b,
            Reduction::Product => a * b,
            Reduction::Max => a.max(b),
            Reduction::Min => a.min(b),
        }
    }

    fn of_integers(self, a: i128, b: i128) -> i128 {
        match self {
            Reduction::Sum => a + b,
            Reduction::Product => a.wrapping_mul(b),
            Reduction::Max => a.max(b),
            Reduction::Min => a.min(b),
        }
    }
}

impl Element {
    pub fn numbered(number: c_int) -> DriverResult<Element> {
        let integers = [1, 4, 8].map(|bytes| [Element::Signed(bytes), Element::Unsigned(bytes)]);
        let floats = [Format::F16, Format::F32, Format::F64, Format::Bf16].map(Element::Float);
        numbered("data type", number, &[integers.as_flattened(), &floats].concat())
    }

    pub fn bytes(self) -> usize {
        match self {
            Element::Signed(bytes) | Element::Unsigned(bytes) => bytes,
            Element::Float(format) => format.bits() as usize / 8,
        }
    }

    /// Combines `other` into `total`, rounding to the element type as each hop of a ring does.
    pub fn reduce(self, reduction: Reduction, total: &mut [u8], other: &[u8]) {
        let (size, unused) = (self.bytes(), 64 - 8 * self.bytes());
        for (total, other) in total.chunks_mut(size).zip(other.chunks(size)) {
            let [a, b] =
                [&*total, other].map(|bytes| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)));
            let signed = |bits: u64| i128::from((bits << unused) as i64 >> unused);
            let result = match self {
                Element::Signed(_) => reduction.of_integers(signed(a), signed(b)) as u64,
                Element::Unsigned(_) => reduction.of_integers(a.into(), b.into()) as u64,
                Element::Float(format) => {
                    format.encode(reduction.of_floats(format.decode(a), format.decode(b)), Rounding::NearestEven)
                }
            };
            total.copy_from_slice(&result.to_le_bytes()[..size]);
        }
    }
}
