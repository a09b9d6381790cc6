//! Values and their operators. A scalar that meets a vector is copied to every lane, and a Rust number takes the
//! element of the value that it meets.

use super::{Arithmetic, Builder, Comparison, Element, Id, Op, Special, Type};
use std::ops;
use tg_ir::types::Scalar;

#[derive(Clone, Copy)]
pub struct Value<'k> {
    pub k: &'k Builder,
    pub(super) id: Id,
    pub ty: Type,
}

/// A value, or a number that can become one.
pub trait Operand<'k>: Copy {
    fn into_value(self, k: &'k Builder, element: Element) -> Value<'k>;
}

impl<'k> Operand<'k> for Value<'k> {
    fn into_value(self, _: &'k Builder, _: Element) -> Self {
        self
    }
}

impl<'k> Operand<'k> for Scalar {
    fn into_value(self, k: &'k Builder, element: Element) -> Value<'k> {
        k.constants(element, [self])
    }
}

macro_rules! numbers {
    ($($number:ty => $variant:ident($wide:ty)),*) => {$(
        impl<'k> Operand<'k> for $number {
            fn into_value(self, k: &'k Builder, element: Element) -> Value<'k> {
                k.constants(element, [Scalar::$variant(self as $wide)])
            }
        }
    )*};
}

numbers!(f64 => Float(f64), i32 => Int(i64), u32 => Int(i64), i64 => Int(i64), u64 => Int(i64));

macro_rules! operators {
    ($($operator:ident $method:ident $arithmetic:ident),*) => {$(
        impl<'k, T: Operand<'k>> ops::$operator<T> for Value<'k> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.binary(Arithmetic::$arithmetic, other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl ShiftLeft, Shr shr ShiftRight);

impl ops::Neg for Value<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        if self.ty.element.is_float() { self.unary(Arithmetic::Neg) } else { self.like(0) - self }
    }
}

impl ops::Not for Value<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self ^ -1
    }
}

impl<'k> Value<'k> {
    /// A number, or a value of the same element, with at least this value's lanes.
    pub fn like(self, other: impl Operand<'k>) -> Self {
        let other = other.into_value(self.k, self.ty.element);
        other.splat(other.ty.lanes.max(self.ty.lanes))
    }

    /// The number, if this is a constant scalar position.
    pub fn known(self) -> Option<i64> {
        match &self.k.function.borrow().instructions[self.id.0].op {
            Op::Constant(lanes) if self.ty == self.k.index.lanes(1) => Some(lanes[0].as_i64()),
            _ => None,
        }
    }

    pub fn is_constant(self) -> bool {
        matches!(self.k.function.borrow().instructions[self.id.0].op, Op::Constant(_))
    }

    /// Both operands, with one type.
    fn pair(self, other: impl Operand<'k>) -> [Self; 2] {
        let other = self.like(other);
        assert_eq!(self.ty.element, other.ty.element, "operands differ in type");
        [self.splat(other.ty.lanes), other]
    }

    fn unary(self, arithmetic: Arithmetic) -> Self {
        self.k.value(Op::Arithmetic(arithmetic), &[self], self.ty)
    }

    /// Folds arithmetic on known positions, so that loops of one iteration disappear and unrolled indices are constant.
    pub fn binary(self, arithmetic: Arithmetic, other: impl Operand<'k>) -> Self {
        use Arithmetic::{Add, Div, Mul, Rem, Sub};
        let [a, b] = self.pair(other);
        let small = |value: Self| value.known().filter(|number| number.unsigned_abs() < 1 << 15);
        match (arithmetic, a.known(), b.known()) {
            (Add | Sub, _, Some(0)) | (Mul | Div, _, Some(1)) | (Mul | Div | Rem, Some(0), _) => a,
            (Add, Some(0), _) | (Mul, _, Some(0)) => b,
            (Rem, _, Some(1)) => a.like(0),
            _ => match (arithmetic, small(a), small(b)) {
                (Add, Some(x), Some(y)) => a.like(x + y),
                (Sub, Some(x), Some(y)) => a.like(x - y),
                (Mul, Some(x), Some(y)) => a.like(x * y),
                _ => self.k.value(Op::Arithmetic(arithmetic), &[a, b], a.ty),
            },
        }
    }

    fn compare(self, comparison: Comparison, other: impl Operand<'k>) -> Self {
        let operands = self.pair(other);
        self.k.value(Op::Compare(comparison), &operands, Element::Bool.lanes(operands[0].ty.lanes))
    }

    pub fn eq(self, other: impl Operand<'k>) -> Self {
        self.compare(Comparison::Eq, other)
    }

    pub fn ne(self, other: impl Operand<'k>) -> Self {
        self.compare(Comparison::Ne, other)
    }

    pub fn lt(self, other: impl Operand<'k>) -> Self {
        self.compare(Comparison::Lt, other)
    }

    pub fn le(self, other: impl Operand<'k>) -> Self {
        self.compare(Comparison::Le, other)
    }

    pub fn gt(self, other: impl Operand<'k>) -> Self {
        self.like(other).lt(self)
    }

    pub fn ge(self, other: impl Operand<'k>) -> Self {
        self.like(other).le(self)
    }

    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    /// `then` where this condition holds, and `otherwise` elsewhere.
    pub fn select(self, then: Self, otherwise: impl Operand<'k>) -> Self {
        let [then, otherwise] = then.splat(then.ty.lanes.max(self.ty.lanes)).pair(otherwise);
        self.k.value(Op::Select, &[self.splat(then.ty.lanes), then, otherwise], then.ty)
    }

    /// This value, with `other` in the lanes where `condition` holds.
    pub fn unless(self, condition: Self, other: impl Operand<'k>) -> Self {
        condition.select(self.like(other), self)
    }

    /// The lesser of the two. A NaN stays, and a NaN bound is ignored, as in `at_least`.
    pub fn at_most(self, bound: impl Operand<'k>) -> Self {
        let bound = self.like(bound);
        match self.known().zip(bound.known()) {
            Some((a, b)) => self.like(a.min(b)),
            None => self.unless(bound.lt(self), bound),
        }
    }

    pub fn at_least(self, bound: impl Operand<'k>) -> Self {
        self.unless(self.lt(bound), bound)
    }

    pub fn greater_number(self, other: Self) -> Self {
        self.binary(Arithmetic::GreaterNumber, other)
    }

    /// See [`Special::Exp2`]. Only a GPU has it.
    pub fn rough_exp2(self) -> Self {
        self.map_lanes(|lane| self.k.special(Special::Exp2, &[lane], lane.ty))
    }

    /// `self * factor + term`, rounded once.
    pub fn fma(self, factor: impl Operand<'k>, term: impl Operand<'k>) -> Self {
        let [a, b] = self.pair(factor);
        let [a, c] = a.pair(term);
        self.k.value(Op::Arithmetic(Arithmetic::Fma), &[a, a.like(b), c], a.ty)
    }

    pub fn abs(self) -> Self {
        if self.ty.element.is_float() { self.unary(Arithmetic::Abs) } else { self.unless(self.lt(0), -self) }
    }

    pub fn sqrt(self) -> Self {
        self.unary(Arithmetic::Sqrt)
    }

    pub fn floor(self) -> Self {
        self.unary(Arithmetic::Floor)
    }

    pub fn round(self) -> Self {
        self.unary(Arithmetic::Round)
    }

    pub fn copy_sign(self, from: Self) -> Self {
        self.binary(Arithmetic::CopySign, from)
    }

    pub fn signed_shift_right(self, bits: impl Operand<'k>) -> Self {
        self.binary(Arithmetic::SignedShiftRight, bits)
    }

    /// Whether any lane is true.
    pub fn any(self) -> Self {
        if self.ty.lanes == 1 {
            self
        } else {
            self.k.value(Op::Arithmetic(Arithmetic::Any), &[self], Element::Bool.lanes(1))
        }
    }

    /// The same number in another element. Integers are signed.
    pub fn to(self, element: Element) -> Self {
        if element == self.ty.element { self } else { self.k.value(Op::Convert, &[self], element.lanes(self.ty.lanes)) }
    }

    pub fn zero_extend(self, element: Element) -> Self {
        self.k.value(Op::ZeroExtend, &[self], element.lanes(self.ty.lanes))
    }

    /// The same bits, as however many lanes of `element` they fill.
    pub fn reinterpret(self, element: Element) -> Self {
        let lanes = self.ty.lanes * self.ty.element.bits() / element.bits();
        self.k.value(Op::Reinterpret, &[self], element.lanes(lanes))
    }

    /// The lanes `picks` of this vector followed by `other`.
    pub fn shuffle(self, other: impl Operand<'k>, picks: impl IntoIterator<Item = u32>) -> Self {
        let picks: Vec<u32> = picks.into_iter().collect();
        let operands = self.pair(other);
        if picks.iter().copied().eq(0..operands[0].ty.lanes) {
            return operands[0];
        }
        let ty = self.ty.element.lanes(picks.len() as u32);
        self.k.value(Op::Shuffle(picks), &operands, ty)
    }

    pub fn pick(self, lanes: impl IntoIterator<Item = u32>) -> Self {
        self.shuffle(self, lanes)
    }

    /// A scalar in every one of `lanes`. A vector must have that many already.
    pub fn splat(self, lanes: u32) -> Self {
        if self.ty.lanes == lanes {
            return self;
        }
        assert_eq!(self.ty.lanes, 1, "vectors differ in length");
        let op = self.k.function.borrow().instructions[self.id.0].op.clone();
        match op {
            Op::Constant(number) => self.k.constants(self.ty.element, number.repeat(lanes as usize)),
            _ => self.pick((0..lanes).map(|_| 0)),
        }
    }

    /// The first `count` lanes, followed by `filler` up to `lanes`.
    pub fn padded(self, count: u32, lanes: u32, filler: impl Operand<'k>) -> Self {
        self.shuffle(filler, (0..lanes).map(|lane| if lane < count { lane } else { self.ty.lanes }))
    }

    /// The lanes of all `parts`, which have one type, in order.
    pub fn join(parts: &[Self]) -> Self {
        let [_, _, ..] = parts else { return parts[0] };
        let [low, high] = [&parts[..parts.len().div_ceil(2)], &parts[parts.len().div_ceil(2)..]].map(Self::join);
        low.shuffle(high.padded(high.ty.lanes, low.ty.lanes, 0), 0..low.ty.lanes + high.ty.lanes)
    }

    /// Applies a function of scalars to each lane.
    pub fn map_lanes(self, function: impl Fn(Self) -> Self) -> Self {
        Self::join(&(0..self.ty.lanes).map(|lane| function(self.pick([lane]))).collect::<Vec<_>>())
    }

    /// The digits of this position in a mixed radix, slowest first. The first is not limited to its range.
    pub fn digits<const N: usize>(self, ranges: [u64; N]) -> [Self; N] {
        std::array::from_fn(|place| match (place, ranges[place], self / ranges[place + 1..].iter().product::<u64>()) {
            (_, 1, _) => self.like(0),
            (0, _, above) => above,
            (_, range, above) => above % range,
        })
    }
}
