//! The table of elementwise functions, each with its signature, its cost and its meaning.

use crate::types::{DType, Reduction, Scalar};
use serde::{Deserialize, Serialize};

/// A function of one element of each operand. Integers wrap, and floats follow IEEE 754.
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
#[strum(serialize_all = "snake_case")]
pub enum Elementwise {
    /// The operand itself: all the work is in the result's larger shape.
    Broadcast,
    /// [`Scalar::cast`] to the result's type. It rounds even where the two types are the same.
    Cast,
    Neg,
    Abs,
    Exp,
    Log,
    Sqrt,
    Rsqrt,
    Tanh,
    Erf,
    Sin,
    Cos,
    /// Logical on bools and bitwise on integers, as are `And` and `Or`.
    Not,
    And,
    Or,
    Add,
    Sub,
    Mul,
    Div,
    /// Rounds down. An integer zero divisor gives 0.
    FloorDiv,
    /// Takes the divisor's sign. An integer zero divisor gives 0.
    Mod,
    /// C's `pow` on floats. On integers a negative exponent gives the truncated true power, and 0 for a zero base.
    Pow,
    /// NaN if either operand is, as is `Min`.
    Max,
    Min,
    Eq,
    Ne,
    Lt,
    Le,
    /// `select(condition, if_true, if_false)`.
    Select,
    /// `index(i, size, last)`: adds `size` to a negative `i`, then clamps to `0..=last`.
    Index,
    /// `hash(key, counter)`: output number `counter` of SplitMix64 seeded with `key`. Random numbers are made of it.
    Hash,
}

/// The operand types that a function takes.
#[derive(Clone, Copy)]
enum OperandTypes {
    Any,
    Numbers,
    Floats,
    Bits,
    Indices,
    Words,
}

impl OperandTypes {
    fn include(self, dtype: DType) -> bool {
        match self {
            Self::Any => true,
            Self::Numbers => dtype != DType::Bool,
            Self::Floats => dtype.is_float(),
            Self::Bits => !dtype.is_float(),
            Self::Indices => matches!(dtype, DType::I32 | DType::I64),
            Self::Words => dtype == DType::I64,
        }
    }
}

/// What the table says of one function.
struct FunctionInfo {
    arity: usize,
    operand_types: OperandTypes,
    /// Roughly how many arithmetic instructions one element takes.
    instructions: u32,
}

impl Elementwise {
    fn info(self) -> FunctionInfo {
        use Elementwise::*;
        let (arity, operand_types, instructions) = match self {
            Broadcast => (1, OperandTypes::Any, 0),
            Cast => (1, OperandTypes::Any, 1),
            Neg | Abs => (1, OperandTypes::Numbers, 1),
            Sqrt | Rsqrt => (1, OperandTypes::Floats, 4),
            Exp | Log | Tanh | Erf | Sin | Cos => (1, OperandTypes::Floats, 16),
            Not => (1, OperandTypes::Bits, 1),
            And | Or => (2, OperandTypes::Bits, 1),
            Add | Sub | Mul => (2, OperandTypes::Numbers, 1),
            Div => (2, OperandTypes::Floats, 4),
            FloorDiv | Mod => (2, OperandTypes::Numbers, 8),
            Pow => (2, OperandTypes::Numbers, 40),
            Max | Min | Eq | Ne | Lt | Le => (2, OperandTypes::Any, 1),
            Select => (3, OperandTypes::Any, 1),
            Index => (3, OperandTypes::Indices, 4),
            Hash => (2, OperandTypes::Words, 12),
        };
        FunctionInfo { arity, operand_types, instructions }
    }

    pub fn arity(self) -> usize {
        self.info().arity
    }

    pub fn instructions(self) -> u32 {
        self.info().instructions
    }

    /// The result's type for these operands, or `None` if the function does not take them. `Cast` may have any
    /// result type, and gives its operand's here.
    pub fn result(self, operands: &[DType]) -> Option<DType> {
        let info = self.info();
        // All operands have one type, but for the condition of a select.
        let values = match (self, operands) {
            (Self::Select, [DType::Bool, branches @ ..]) => branches,
            (Self::Select, _) => return None,
            _ => operands,
        };
        let dtype = *values.first()?;
        let are_alike = values.iter().all(|&other| other == dtype);
        if operands.len() != info.arity || !info.operand_types.include(dtype) || !are_alike {
            return None;
        }
        let is_comparison = matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le);
        Some(if is_comparison { DType::Bool } else { dtype })
    }

    /// The function's meaning, for a result of type `dtype`. Floats are computed in f64, and only `Cast` rounds.
    pub fn apply(self, operands: &[Scalar], dtype: DType) -> Scalar {
        // A function of one operand ignores this.
        let second = operands[operands.len().min(2) - 1];
        match (self, operands[0]) {
            (Self::Broadcast, x) => x,
            (Self::Cast, x) => x.cast(dtype),
            (Self::Select, condition) => operands[if condition.as_i64() != 0 { 1 } else { 2 }],
            (Self::Index, i) => Scalar::Int(from_end(i.as_i64(), second.as_i64()).min(operands[2].as_i64()).max(0)),
            (_, Scalar::Float(x)) => self.on_floats(x, second.as_f64()),
            (_, Scalar::Int(x)) => Scalar::Int(wrap(self.on_integers(x, second.as_i64()), dtype)),
        }
    }

    fn on_floats(self, x: f64, y: f64) -> Scalar {
        use Elementwise::*;
        Scalar::Float(match self {
            Eq => return Scalar::Int((x == y).into()),
            Ne => return Scalar::Int((x != y).into()),
            Lt => return Scalar::Int((x < y).into()),
            Le => return Scalar::Int((x <= y).into()),
            Neg => -x,
            Abs => x.abs(),
            Exp => libm::exp(x),
            Log => libm::log(x),
            Sqrt => x.sqrt(),
            Rsqrt => x.sqrt().recip(),
            Tanh => libm::tanh(x),
            Erf => libm::erf(x),
            Sin => libm::sin(x),
            Cos => libm::cos(x),
            Add => x + y,
            Sub => x - y,
            Mul => x * y,
            Div => x / y,
            FloorDiv if y == 0.0 => x / y,
            FloorDiv => ((x - x % y) / y).round() - if signs_differ(x % y, y) { 1.0 } else { 0.0 },
            Mod => x % y + if signs_differ(x % y, y) { y } else { 0.0 },
            Pow => libm::pow(x, y),
            Max | Min if x.is_nan() || y.is_nan() => f64::NAN,
            Max => x.max(y),
            Min => x.min(y),
            Broadcast | Cast | Select | Index | Not | And | Or | Hash => unreachable!("{self} of floats"),
        })
    }

    fn on_integers(self, x: i64, y: i64) -> i64 {
        use Elementwise::*;
        match self {
            Neg => x.wrapping_neg(),
            Abs => x.wrapping_abs(),
            Not => !x,
            And => x & y,
            Or => x | y,
            Add => x.wrapping_add(y),
            Sub => x.wrapping_sub(y),
            Mul => x.wrapping_mul(y),
            FloorDiv | Mod if y == 0 => 0,
            FloorDiv => x.wrapping_div(y) - i64::from(truncation_rounds_up(x, y)),
            Mod => x.wrapping_rem(y) + if truncation_rounds_up(x, y) { y } else { 0 },
            Pow if y < 0 && x.unsigned_abs() != 1 => 0,
            Pow => wrapping_power(x, y),
            Max => x.max(y),
            Min => x.min(y),
            Eq => (x == y).into(),
            Ne => (x != y).into(),
            Lt => (x < y).into(),
            Le => (x <= y).into(),
            Hash => split_mix(x as u64, y as u64) as i64,
            _ => unreachable!("{self} of integers"),
        }
    }
}

/// Counts a negative index from the end of a dimension of `size`.
pub fn from_end(index: i64, size: i64) -> i64 {
    if index < 0 { index.wrapping_add(size) } else { index }
}

/// The increment and the two multipliers of SplitMix64 (Steele, Lea and Flood, 2014), whose shifts are 30, 27 and 31.
pub const SPLIT_MIX: [u64; 3] = [0x9e37_79b9_7f4a_7c15, 0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb];

/// The meaning of [`Elementwise::Hash`].
pub fn split_mix(key: u64, counter: u64) -> u64 {
    let state = key.wrapping_add(counter.wrapping_add(1).wrapping_mul(SPLIT_MIX[0]));
    let state = (state ^ (state >> 30)).wrapping_mul(SPLIT_MIX[1]);
    let state = (state ^ (state >> 27)).wrapping_mul(SPLIT_MIX[2]);
    state ^ (state >> 31)
}

/// Whether Rust's division, which rounds towards zero, gives one more than Python's, which rounds down.
fn truncation_rounds_up(dividend: i64, divisor: i64) -> bool {
    signs_differ(dividend.wrapping_rem(divisor) as f64, divisor as f64)
}

/// Square-and-multiply. It ignores the exponent's sign bit, which makes no difference to a base of 1 or -1.
fn wrapping_power(base: i64, exponent: i64) -> i64 {
    let mut power = 1i64;
    for bit in (0..i64::BITS - 1).rev() {
        power = power.wrapping_mul(power);
        if (exponent >> bit) & 1 == 1 {
            power = power.wrapping_mul(base);
        }
    }
    power
}

fn signs_differ(remainder: f64, divisor: f64) -> bool {
    remainder != 0.0 && (remainder < 0.0) != (divisor < 0.0)
}

fn wrap(n: i64, dtype: DType) -> i64 {
    match dtype {
        DType::I32 => (n as i32).into(),
        DType::I8 => (n as i8).into(),
        DType::U8 => (n as u8).into(),
        DType::Bool => n & 1,
        _ => n,
    }
}

impl Reduction {
    /// The function that joins two partial results.
    pub fn combiner(self) -> Elementwise {
        match self {
            Self::Sum | Self::Merge => Elementwise::Add,
            Self::Max => Elementwise::Max,
            Self::Min => Elementwise::Min,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integer_functions_agree_with_python() {
        use Elementwise::*;
        let cases = [
            (FloorDiv, -7, 2, -4),
            (FloorDiv, 7, -2, -4),
            (FloorDiv, 7, 0, 0),
            (Mod, -7, 2, 1),
            (Mod, 7, -2, -1),
            (Pow, -3, 3, -27),
            (Pow, -1, -3, -1),
            (Pow, 2, -1, 0),
            (Add, i32::MAX.into(), 1, i32::MIN.into()),
        ];
        for (function, x, y, expected) in cases {
            let got = function.apply(&[Scalar::Int(x), Scalar::Int(y)], DType::I32);
            assert_eq!(got, Scalar::Int(expected), "{function}({x}, {y})");
        }
    }

    #[test]
    fn float_division_agrees_with_python() {
        let apply = |function: Elementwise, x, y| function.apply(&[x, y].map(Scalar::Float), DType::F64).as_f64();
        assert_eq!(apply(Elementwise::FloorDiv, 1.0, 0.1), 9.0);
        assert_eq!(apply(Elementwise::FloorDiv, -7.5, 2.0), -4.0);
        assert_eq!(apply(Elementwise::Mod, -7.5, 2.0), 0.5);
    }

    #[test]
    fn hash_is_the_published_sequence() {
        assert_eq!([0, 1].map(|counter| split_mix(0, counter)), [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
    }
}
