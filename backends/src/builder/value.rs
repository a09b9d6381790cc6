//! Values and their operators. A scalar that meets a vector is broadcast to every lane, and a Rust number takes the
//! element type of the value that it meets.

use super::KernelBuilder;
use super::kernel_ir::{ArithmeticOp, ComparePredicate, KernelInstructionId, KernelOp};
use super::types::{ElementType, ValueType};
use std::ops;
use tg_ir::types::Scalar;

/// Constant indices are folded only below this magnitude, where no sum or product can overflow an i32.
const FOLDING_LIMIT: u64 = 1 << 15;

#[derive(Clone, Copy)]
pub struct KernelValue<'k> {
    pub k: &'k KernelBuilder,
    pub(super) id: KernelInstructionId,
    pub ty: ValueType,
}

/// A value, or a number that can become a constant of any element type.
pub trait IntoValue<'k>: Copy {
    fn into_value(self, k: &'k KernelBuilder, element: ElementType) -> KernelValue<'k>;
}

impl<'k> IntoValue<'k> for KernelValue<'k> {
    fn into_value(self, _: &'k KernelBuilder, _: ElementType) -> Self {
        self
    }
}

impl<'k> IntoValue<'k> for Scalar {
    fn into_value(self, k: &'k KernelBuilder, element: ElementType) -> KernelValue<'k> {
        k.constant_vector(element, [self])
    }
}

macro_rules! impl_into_value {
    ($($number:ty => $variant:ident($wide:ty)),*) => {$(
        impl<'k> IntoValue<'k> for $number {
            fn into_value(self, k: &'k KernelBuilder, element: ElementType) -> KernelValue<'k> {
                k.constant_vector(element, [Scalar::$variant(self as $wide)])
            }
        }
    )*};
}

impl_into_value!(f64 => Float(f64), i32 => Int(i64), u32 => Int(i64), i64 => Int(i64), u64 => Int(i64));

macro_rules! impl_operators {
    ($($operator:ident $method:ident $op:ident),*) => {$(
        impl<'k, T: IntoValue<'k>> ops::$operator<T> for KernelValue<'k> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.binary(ArithmeticOp::$op, other)
            }
        }
    )*};
}

impl_operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
impl_operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl ShiftLeft, Shr shr ShiftRight);

impl ops::Neg for KernelValue<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        if self.ty.element.is_float() { self.unary(ArithmeticOp::Neg) } else { self.like(0) - self }
    }
}

impl ops::Not for KernelValue<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self ^ -1
    }
}

/// The conjunction of some conditions, or `None` if there are none.
pub fn all_of<'k>(conditions: impl IntoIterator<Item = KernelValue<'k>>) -> Option<KernelValue<'k>> {
    conditions.into_iter().reduce(|a, b| a & b)
}

impl<'k> KernelValue<'k> {
    /// As `full_like`: a number, or a value of the same element type, with at least this value's lanes.
    pub fn like(self, other: impl IntoValue<'k>) -> Self {
        let other = other.into_value(self.k, self.ty.element);
        other.splat(other.ty.lanes.max(self.ty.lanes))
    }

    /// The number, if this is a scalar constant of the index type.
    pub fn as_constant_index(self) -> Option<i64> {
        match &self.k.function.borrow().instructions[self.id.0].op {
            KernelOp::Constant(lanes) if self.ty == self.k.index_type.scalar() => Some(lanes[0].as_i64()),
            _ => None,
        }
    }

    pub fn is_constant(self) -> bool {
        matches!(self.k.function.borrow().instructions[self.id.0].op, KernelOp::Constant(_))
    }

    /// This value and another, broadcast to one type.
    pub fn broadcast_with(self, other: impl IntoValue<'k>) -> [Self; 2] {
        let other = self.like(other);
        assert_eq!(self.ty.element, other.ty.element, "operands differ in type");
        [self.splat(other.ty.lanes), other]
    }

    fn unary(self, op: ArithmeticOp) -> Self {
        self.k.push_value(KernelOp::Arithmetic(op), &[self], self.ty)
    }

    fn binary(self, op: ArithmeticOp, other: impl IntoValue<'k>) -> Self {
        let [a, b] = self.broadcast_with(other);
        match Self::fold_indices(op, a, b) {
            Some(folded) => folded,
            None => self.k.push_value(KernelOp::Arithmetic(op), &[a, b], a.ty),
        }
    }

    /// Folds arithmetic on constant indices, so that loops of one iteration disappear and unrolled indices stay
    /// constant.
    fn fold_indices(op: ArithmeticOp, a: Self, b: Self) -> Option<Self> {
        use ArithmeticOp::{Add, Div, Mul, Rem, Sub};
        match (op, a.as_constant_index(), b.as_constant_index()) {
            (Add | Sub, _, Some(0)) | (Mul | Div, _, Some(1)) | (Mul | Div | Rem, Some(0), _) => Some(a),
            (Add, Some(0), _) | (Mul, _, Some(0)) => Some(b),
            (Rem, _, Some(1)) => Some(a.like(0)),
            (_, Some(x), Some(y)) if x.unsigned_abs().max(y.unsigned_abs()) < FOLDING_LIMIT => match op {
                Add => Some(a.like(x + y)),
                Sub => Some(a.like(x - y)),
                Mul => Some(a.like(x * y)),
                _ => None,
            },
            _ => None,
        }
    }

    fn compare(self, predicate: ComparePredicate, other: impl IntoValue<'k>) -> Self {
        let [a, b] = self.broadcast_with(other);
        self.k.push_value(KernelOp::Compare(predicate), &[a, b], ElementType::Bool.vector(a.ty.lanes))
    }

    pub fn eq(self, other: impl IntoValue<'k>) -> Self {
        self.compare(ComparePredicate::Eq, other)
    }

    pub fn ne(self, other: impl IntoValue<'k>) -> Self {
        self.compare(ComparePredicate::Ne, other)
    }

    pub fn lt(self, other: impl IntoValue<'k>) -> Self {
        self.compare(ComparePredicate::Lt, other)
    }

    pub fn le(self, other: impl IntoValue<'k>) -> Self {
        self.compare(ComparePredicate::Le, other)
    }

    pub fn gt(self, other: impl IntoValue<'k>) -> Self {
        self.like(other).lt(self)
    }

    pub fn ge(self, other: impl IntoValue<'k>) -> Self {
        self.like(other).le(self)
    }

    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    /// `then` where this condition holds, and `otherwise` elsewhere.
    pub fn select(self, then: Self, otherwise: impl IntoValue<'k>) -> Self {
        let then = then.splat(then.ty.lanes.max(self.ty.lanes));
        let [then, otherwise] = then.broadcast_with(otherwise);
        let condition = self.splat(then.ty.lanes);
        self.k.push_value(KernelOp::Select, &[condition, then, otherwise], then.ty)
    }

    /// This value, with `replacement` in the lanes where `condition` holds.
    pub fn replace_if(self, condition: Self, replacement: impl IntoValue<'k>) -> Self {
        condition.select(self.like(replacement), self)
    }

    /// The lesser of the two. A NaN value stays, and a NaN bound is ignored.
    pub fn at_most(self, bound: impl IntoValue<'k>) -> Self {
        let bound = self.like(bound);
        match (self.as_constant_index(), bound.as_constant_index()) {
            (Some(a), Some(b)) => self.like(a.min(b)),
            _ => self.replace_if(bound.lt(self), bound),
        }
    }

    /// The greater of the two. A NaN value stays, and a NaN bound is ignored.
    pub fn at_least(self, bound: impl IntoValue<'k>) -> Self {
        self.replace_if(self.lt(bound), bound)
    }

    /// The greater of two floats, or the one that is not NaN.
    pub fn maximum_number(self, other: Self) -> Self {
        self.binary(ArithmeticOp::MaximumNumber, other)
    }

    /// The greater of two floats, or NaN if either is.
    pub fn maximum(self, other: Self) -> Self {
        self.binary(ArithmeticOp::Maximum, other)
    }

    /// `self * factor + addend`, rounded once.
    pub fn fma(self, factor: impl IntoValue<'k>, addend: impl IntoValue<'k>) -> Self {
        let [a, b] = self.broadcast_with(factor);
        let [a, c] = a.broadcast_with(addend);
        self.k.push_value(KernelOp::Arithmetic(ArithmeticOp::Fma), &[a, a.like(b), c], a.ty)
    }

    pub fn abs(self) -> Self {
        if self.ty.element.is_float() { self.unary(ArithmeticOp::Abs) } else { self.replace_if(self.lt(0), -self) }
    }

    pub fn sqrt(self) -> Self {
        self.unary(ArithmeticOp::Sqrt)
    }

    pub fn floor(self) -> Self {
        self.unary(ArithmeticOp::Floor)
    }

    pub fn round(self) -> Self {
        self.unary(ArithmeticOp::Round)
    }

    pub fn copy_sign(self, from: Self) -> Self {
        self.binary(ArithmeticOp::CopySign, from)
    }

    pub fn signed_div(self, divisor: Self) -> Self {
        self.binary(ArithmeticOp::SignedDiv, divisor)
    }

    pub fn signed_shift_right(self, bits: impl IntoValue<'k>) -> Self {
        self.binary(ArithmeticOp::SignedShiftRight, bits)
    }

    /// Whether any lane is true.
    pub fn any(self) -> Self {
        if self.ty.lanes == 1 {
            return self;
        }
        self.k.push_value(KernelOp::Arithmetic(ArithmeticOp::Any), &[self], ElementType::Bool.scalar())
    }

    /// The same number in another element type. Integers are signed.
    pub fn to(self, element: ElementType) -> Self {
        if element == self.ty.element {
            return self;
        }
        self.k.push_value(KernelOp::Convert, &[self], element.vector(self.ty.lanes))
    }

    pub fn zero_extend(self, element: ElementType) -> Self {
        self.k.push_value(KernelOp::ZeroExtend, &[self], element.vector(self.ty.lanes))
    }

    /// The same bits, as however many lanes of `element` they fill.
    pub fn bitcast(self, element: ElementType) -> Self {
        let lanes = self.ty.lanes * self.ty.element.bits() / element.bits();
        self.k.push_value(KernelOp::Bitcast, &[self], element.vector(lanes))
    }

    /// Picks lanes from the concatenation of this vector and `other`.
    pub fn shuffle_vector(self, other: impl IntoValue<'k>, picks: impl IntoIterator<Item = u32>) -> Self {
        let picks: Vec<u32> = picks.into_iter().collect();
        let [first, second] = self.broadcast_with(other);
        let is_identity = picks.iter().copied().eq(0..first.ty.lanes);
        if is_identity {
            return first;
        }
        let ty = self.ty.element.vector(picks.len() as u32);
        self.k.push_value(KernelOp::ShuffleVector(picks), &[first, second], ty)
    }

    pub fn pick_lanes(self, lanes: impl IntoIterator<Item = u32>) -> Self {
        self.shuffle_vector(self, lanes)
    }

    pub fn lane(self, lane: u32) -> Self {
        self.pick_lanes([lane])
    }

    /// Broadcasts a scalar to `lanes`. A vector must have that many already.
    pub fn splat(self, lanes: u32) -> Self {
        if self.ty.lanes == lanes {
            return self;
        }
        assert_eq!(self.ty.lanes, 1, "vectors differ in length");
        let op = self.k.function.borrow().instructions[self.id.0].op.clone();
        match op {
            KernelOp::Constant(number) => self.k.constant_vector(self.ty.element, number.repeat(lanes as usize)),
            _ => self.pick_lanes((0..lanes).map(|_| 0)),
        }
    }

    /// The first `count` lanes, followed by `filler` up to `lanes`.
    pub fn padded(self, count: u32, lanes: u32, filler: impl IntoValue<'k>) -> Self {
        let filler_lane = self.ty.lanes;
        self.shuffle_vector(filler, (0..lanes).map(|lane| if lane < count { lane } else { filler_lane }))
    }

    /// The lanes of all `pieces`, which have one type, in order.
    pub fn concat(pieces: &[Self]) -> Self {
        if pieces.len() < 2 {
            return pieces[0];
        }
        let (low, high) = pieces.split_at(pieces.len().div_ceil(2));
        let low = Self::concat(low);
        let high = Self::concat(high);
        // Both operands of a shuffle must have the same length.
        let padded_high = high.padded(high.ty.lanes, low.ty.lanes, 0);
        low.shuffle_vector(padded_high, 0..low.ty.lanes + high.ty.lanes)
    }

    /// Applies a function of scalars to each lane.
    pub fn map_lanes(self, function: impl Fn(Self) -> Self) -> Self {
        let results: Vec<Self> = (0..self.ty.lanes).map(|lane| function(self.lane(lane))).collect();
        Self::concat(&results)
    }

    /// A horizontal reduction: combines the two halves of the vector until at most `lanes` are left.
    pub fn reduce_lanes(mut self, lanes: u32, combine: impl Fn(Self, Self) -> Self) -> Self {
        while self.ty.lanes > lanes {
            let half = self.ty.lanes / 2;
            self = combine(self.pick_lanes(0..half), self.pick_lanes(half..2 * half));
        }
        self
    }

    /// The coordinates of this linear index in a row-major `shape`. The outermost one is not wrapped to its extent.
    pub fn delinearize<const N: usize>(self, shape: [u64; N]) -> [Self; N] {
        std::array::from_fn(|dimension| {
            let stride: u64 = shape[dimension + 1..].iter().product();
            let quotient = self / stride;
            if shape[dimension] == 1 {
                self.like(0)
            } else if dimension == 0 {
                quotient
            } else {
                quotient % shape[dimension]
            }
        })
    }
}
