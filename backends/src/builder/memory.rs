//! Typed access to memory, and mutable variables.

use super::{Builder, Element, Op, Operand, Space, Special, Type, Value};

/// Consecutive elements from an address on; or, with a vector of addresses, one element at each.
#[derive(Clone, Copy)]
pub struct Array<'k> {
    pointer: Value<'k>,
    element: Element,
    /// The bytes that the address is known to be a multiple of, if that is less than the size of what is accessed.
    alignment: Option<u32>,
}

impl<'k> Array<'k> {
    /// Each access is taken to be aligned to its own size, unless [`Self::aligned`] says otherwise.
    pub fn new(pointer: Value<'k>, element: Element) -> Self {
        Self { pointer, element, alignment: None }
    }

    pub fn aligned(self, bytes: u32) -> Self {
        Self { alignment: Some(bytes), ..self }
    }

    pub fn pointer(self) -> Value<'k> {
        self.pointer
    }

    /// The elements from `index` on.
    pub fn at(self, index: impl Operand<'k>) -> Self {
        let k = self.pointer.k;
        let index = index.into_value(k, k.index);
        if index.known() == Some(0) {
            return self;
        }
        let ty = self.pointer.ty.element.lanes(index.ty.lanes.max(self.pointer.ty.lanes));
        Self { pointer: k.value(Op::Offset(self.element), &[self.pointer, index], ty), ..self }
    }

    /// The same elements on a CPU. A loop that reads at many constant distances from them then keeps one pointer, where LLVM's
    /// strength reduction may make one for each distance.
    pub fn anchored(self) -> Self {
        Self { pointer: self.pointer.k.special(Special::Opaque, &[self.pointer], self.pointer.ty), ..self }
    }

    fn alignment(self, lanes: u32) -> u32 {
        let contiguous = if self.pointer.ty.lanes == 1 && lanes.is_power_of_two() { lanes } else { 1 };
        (self.element.bytes() * contiguous).min(self.alignment.unwrap_or(16))
    }

    pub fn load(self, lanes: u32) -> Value<'k> {
        self.load_where(lanes, None)
    }

    /// Lanes that are masked off are not read, and give zero.
    pub fn load_where(self, lanes: u32, mask: Option<Value<'k>>) -> Value<'k> {
        let (k, ty, op) = (self.pointer.k, self.element.lanes(lanes), Op::Load { alignment: self.alignment(lanes) });
        match mask {
            None => k.value(op, &[self.pointer], ty),
            Some(mask) if mask.ty.lanes == 1 => k.computed_if([mask], k.constant(ty, 0), || self.load(lanes)),
            Some(mask) => k.value(op, &[self.pointer, mask], ty),
        }
    }

    pub fn store(self, value: Value<'k>) {
        self.store_where(value, None);
    }

    pub fn store_where(self, value: Value<'k>, mask: Option<Value<'k>>) {
        assert_eq!(value.ty.element, self.element, "a store changes the type");
        let (k, op) = (self.pointer.k, Op::Store { alignment: self.alignment(value.ty.lanes) });
        match mask {
            Some(mask) if mask.ty.lanes == 1 => k.when(mask, || self.store(value)),
            _ => drop(k.push(op, &[self.pointer, value].into_iter().chain(mask).collect::<Vec<_>>(), None)),
        }
    }

    /// Sets the first `count` elements, or the few more that make whole vectors.
    pub fn fill(self, count: impl Operand<'k>, lanes: u32, number: f64) {
        let k = self.pointer.k;
        k.for_range(0, count, lanes.into(), |at| self.at(at).store(k.constant(self.element.lanes(lanes), number)));
    }

    pub fn prefetch(self) {
        self.pointer.k.perform(Special::Prefetch { near: false }, &[self.pointer]);
    }

    pub fn prefetch_near(self) {
        self.pointer.k.perform(Special::Prefetch { near: true }, &[self.pointer]);
    }
}

/// A value that can change, and outlive the block that sets it.
#[derive(Clone, Copy)]
pub struct Variable<'k> {
    place: Array<'k>,
    pub ty: Type,
}

impl<'k> Variable<'k> {
    pub fn get(self) -> Value<'k> {
        self.place.load(self.ty.lanes)
    }

    pub fn set(self, value: Value<'k>) {
        self.place.store(value.splat(self.ty.lanes));
    }
}

impl Builder {
    /// Room for `count` values of `ty`. It becomes registers if all indices into it are constant.
    pub fn local(&self, ty: Type, count: u32) -> Array<'_> {
        Array::new(self.value(Op::Local(ty, count), &[], Element::Pointer(Space::Local).lanes(1)), ty.element)
    }

    pub fn variable<'k>(&'k self, initial: Value<'k>) -> Variable<'k> {
        let variable = Variable { place: self.local(initial.ty, 1).aligned(1), ty: initial.ty };
        variable.set(initial);
        variable
    }
}
