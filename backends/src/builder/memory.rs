//! Typed access to memory, and mutable variables.

use super::KernelBuilder;
use super::kernel_ir::{Intrinsic, KernelOp};
use super::types::{ElementType, MemorySpace, ValueType};
use super::value::{IntoValue, KernelValue};

/// No access is assumed to be aligned to more bytes than this, unless [`Pointer::aligned`] says so.
const MAX_NATURAL_ALIGNMENT: u32 = 16;

/// Points at consecutive elements; or, with a vector of addresses, at one element for each lane.
#[derive(Clone, Copy)]
pub struct Pointer<'k> {
    address: KernelValue<'k>,
    element: ElementType,
    /// The bytes that the address is known to be a multiple of, if that is less than the size of what is accessed.
    alignment: Option<u32>,
}

impl<'k> Pointer<'k> {
    /// Each access is taken to be aligned to its own size, unless [`Self::aligned`] says otherwise.
    pub fn new(address: KernelValue<'k>, element: ElementType) -> Self {
        Self { address, element, alignment: None }
    }

    pub fn aligned(self, bytes: u32) -> Self {
        Self { alignment: Some(bytes), ..self }
    }

    /// The same address, as a naturally aligned pointer to another type.
    pub fn cast(self, element: ElementType) -> Self {
        Self::new(self.address, element)
    }

    pub fn address(self) -> KernelValue<'k> {
        self.address
    }

    /// This pointer, advanced by `index` elements.
    pub fn at(self, index: impl IntoValue<'k>) -> Self {
        let k = self.address.k;
        let index = index.into_value(k, k.index_type);
        if index.as_constant_index() == Some(0) {
            return self;
        }
        let ty = self.address.ty.element.vector(index.ty.lanes.max(self.address.ty.lanes));
        let address = k.push_value(KernelOp::PointerOffset(self.element), &[self.address, index], ty);
        Self { address, ..self }
    }

    /// The same pointer on a CPU, hidden from the optimiser. A loop that reads at many constant distances from it then
    /// keeps one register, where LLVM's strength reduction may make a pointer for each distance.
    pub fn opaque(self) -> Self {
        let address = self.address.k.intrinsic(Intrinsic::OpaquePointer, &[self.address], self.address.ty);
        Self { address, ..self }
    }

    fn access_alignment(self, lanes: u32) -> u32 {
        let is_whole_vector = self.address.ty.lanes == 1 && lanes.is_power_of_two();
        let natural = self.element.bytes() * if is_whole_vector { lanes } else { 1 };
        natural.min(self.alignment.unwrap_or(MAX_NATURAL_ALIGNMENT))
    }

    pub fn load(self, lanes: u32) -> KernelValue<'k> {
        self.masked_load(lanes, None)
    }

    /// Lanes that are masked off are not read, and give zero. A scalar mask becomes a branch.
    pub fn masked_load(self, lanes: u32, mask: Option<KernelValue<'k>>) -> KernelValue<'k> {
        let k = self.address.k;
        let ty = self.element.vector(lanes);
        let op = KernelOp::Load { alignment: self.access_alignment(lanes) };
        match mask {
            None => k.push_value(op, &[self.address], ty),
            Some(mask) if mask.ty.lanes == 1 => k.compute_if([mask], k.constant(ty, 0), || self.load(lanes)),
            Some(mask) => k.push_value(op, &[self.address, mask], ty),
        }
    }

    pub fn store(self, value: KernelValue<'k>) {
        self.masked_store(value, None);
    }

    /// Lanes that are masked off are not written. A scalar mask becomes a branch.
    pub fn masked_store(self, value: KernelValue<'k>, mask: Option<KernelValue<'k>>) {
        assert_eq!(value.ty.element, self.element, "a store changes the type");
        let k = self.address.k;
        let op = KernelOp::Store { alignment: self.access_alignment(value.ty.lanes) };
        match mask {
            None => {
                k.push(op, &[self.address, value], None);
            }
            Some(mask) if mask.ty.lanes == 1 => k.when(mask, || self.store(value)),
            Some(mask) => {
                k.push(op, &[self.address, value, mask], None);
            }
        }
    }

    /// Sets the first `count` elements, rounded up to whole vectors of `lanes`.
    pub fn fill(self, count: impl IntoValue<'k>, lanes: u32, number: f64) {
        let k = self.address.k;
        k.for_range(0, count, lanes.into(), |offset| {
            self.at(offset).store(k.constant(self.element.vector(lanes), number));
        });
    }

    pub fn prefetch_l2(self) {
        self.address.k.void_intrinsic(Intrinsic::Prefetch { into_l1: false }, &[self.address]);
    }

    pub fn prefetch_l1(self) {
        self.address.k.void_intrinsic(Intrinsic::Prefetch { into_l1: true }, &[self.address]);
    }
}

/// A value that can change, and outlive the block that sets it.
#[derive(Clone, Copy)]
pub struct KernelVariable<'k> {
    slot: Pointer<'k>,
    pub ty: ValueType,
}

impl<'k> KernelVariable<'k> {
    pub fn get(self) -> KernelValue<'k> {
        self.slot.load(self.ty.lanes)
    }

    pub fn set(self, value: KernelValue<'k>) {
        self.slot.store(value.splat(self.ty.lanes));
    }
}

impl KernelBuilder {
    /// Room for `count` values of `ty`. It becomes registers if all indices into it are constant.
    pub fn local_array(&self, ty: ValueType, count: u32) -> Pointer<'_> {
        let address =
            self.push_value(KernelOp::Alloca(ty, count), &[], ElementType::Pointer(MemorySpace::Local).scalar());
        Pointer::new(address, ty.element)
    }

    pub fn variable<'k>(&'k self, initial: KernelValue<'k>) -> KernelVariable<'k> {
        let variable = KernelVariable { slot: self.local_array(initial.ty, 1).aligned(1), ty: initial.ty };
        variable.set(initial);
        variable
    }
}
