//! Writes kernel IR in a way that reads like the kernel: values have operators, and control flow takes closures.
//!
//! Every call appends its instructions to the open block at once, so the order in which a generator evaluates its Rust
//! expressions is the order of the generated code. By convention the builder is called `k`, and `'k` is its lifetime.

mod cuda;
mod kernel_ir;
mod memory;
mod types;
mod value;

pub use cuda::WgmmaOperands;
pub use kernel_ir::{
    ArithmeticOp, ComparePredicate, Intrinsic, KernelFunction, KernelInstruction, KernelInstructionId, KernelOp,
    WgmmaBatch,
};
pub use memory::{KernelVariable, Pointer};
pub use types::{ElementType, MemorySpace, ValueType};
pub use value::{IntoValue, KernelValue, all_of};

use std::cell::RefCell;
use tg_ir::types::Scalar;

pub struct KernelBuilder {
    /// Its body is the innermost open block.
    function: RefCell<KernelFunction>,
    /// The type of loop positions and address offsets.
    index_type: ElementType,
    /// Whether the target has Ampere's instructions for rounding to bf16 and for a maximum that propagates NaN.
    pub is_ampere_or_later: bool,
}

impl KernelBuilder {
    pub fn new(index_type: ElementType, is_ampere_or_later: bool) -> Self {
        Self { function: RefCell::default(), index_type, is_ampere_or_later }
    }

    pub fn finish(self) -> KernelFunction {
        self.function.into_inner()
    }

    fn push(&self, op: KernelOp, operands: &[KernelValue], ty: Option<ValueType>) -> KernelInstructionId {
        let mut function = self.function.borrow_mut();
        let id = KernelInstructionId(function.instructions.len());
        let operands = operands.iter().map(|operand| operand.id).collect();
        function.instructions.push(KernelInstruction { op, operands, ty });
        function.body.push(id);
        id
    }

    fn push_value(&self, op: KernelOp, operands: &[KernelValue], ty: ValueType) -> KernelValue<'_> {
        KernelValue { k: self, id: self.push(op, operands, Some(ty)), ty }
    }

    fn intrinsic(&self, intrinsic: Intrinsic, operands: &[KernelValue], ty: ValueType) -> KernelValue<'_> {
        self.push_value(KernelOp::Intrinsic(intrinsic), operands, ty)
    }

    fn void_intrinsic(&self, intrinsic: Intrinsic, operands: &[KernelValue]) {
        self.push(KernelOp::Intrinsic(intrinsic), operands, None);
    }

    /// Collects the instructions that `fill` adds into a block of their own.
    fn nested_block<T>(&self, fill: impl FnOnce() -> T) -> (Vec<KernelInstructionId>, T) {
        let outer = std::mem::take(&mut self.function.borrow_mut().body);
        let result = fill();
        let inner = std::mem::replace(&mut self.function.borrow_mut().body, outer);
        (inner, result)
    }

    /// One number in every lane.
    pub fn constant<'k>(&'k self, ty: ValueType, number: impl IntoValue<'k>) -> KernelValue<'k> {
        number.into_value(self, ty.element).splat(ty.lanes)
    }

    pub fn constant_vector(&self, element: ElementType, lanes: impl IntoIterator<Item = Scalar>) -> KernelValue<'_> {
        let lanes: Vec<Scalar> = lanes.into_iter().collect();
        let ty = element.vector(lanes.len() as u32);
        self.push_value(KernelOp::Constant(lanes), &[], ty)
    }

    pub fn boolean(&self, truth: bool) -> KernelValue<'_> {
        self.constant(ElementType::Bool.scalar(), i32::from(truth))
    }

    /// The vector 0, 1, 2 and so on.
    pub fn iota(&self, ty: ValueType) -> KernelValue<'_> {
        self.constant_vector(ty.element, (0..ty.lanes).map(|lane| Scalar::Int(lane.into())))
    }

    pub fn index_type(&self) -> ElementType {
        self.index_type
    }

    /// Converts a number, or an integer of any width, to the index type.
    pub fn index<'k>(&'k self, number: impl IntoValue<'k>) -> KernelValue<'k> {
        number.into_value(self, self.index_type).to(self.index_type)
    }

    /// The address of one of the kernel's buffer arguments.
    pub fn buffer(&self, argument: usize) -> KernelValue<'_> {
        self.push_value(KernelOp::Buffer(argument), &[], ElementType::Pointer(MemorySpace::Global).scalar())
    }

    /// Points into the CPU task's scratch, or the CUDA block's shared memory.
    pub fn scratch(&self, byte_offset: u64, element: ElementType) -> Pointer<'_> {
        let base = self.intrinsic(Intrinsic::ScratchBase, &[], ElementType::Pointer(MemorySpace::Scratch).scalar());
        Pointer::new(base, ElementType::I8).at(byte_offset).cast(element)
    }

    /// The index of the CPU task, or of the CUDA block.
    pub fn task_index(&self) -> KernelValue<'_> {
        self.index(self.intrinsic(Intrinsic::TaskIndex, &[], ElementType::I64.scalar()))
    }

    pub fn when(&self, condition: KernelValue, then: impl FnOnce()) {
        let (block, ()) = self.nested_block(then);
        self.push(KernelOp::If(block), &[condition], None);
    }

    /// Runs `then` if all the conditions hold. With none, there is no branch.
    pub fn when_all<'k>(&self, conditions: impl IntoIterator<Item = KernelValue<'k>>, then: impl FnOnce()) {
        match all_of(conditions) {
            Some(condition) => self.when(condition, then),
            None => then(),
        }
    }

    /// The value that `compute` gives if all the conditions hold, and otherwise `fallback`.
    pub fn compute_if<'k>(
        &'k self,
        conditions: impl IntoIterator<Item = KernelValue<'k>>,
        fallback: KernelValue<'k>,
        compute: impl FnOnce() -> KernelValue<'k>,
    ) -> KernelValue<'k> {
        let result = self.variable(fallback);
        self.when_all(conditions, || result.set(compute()));
        result.get()
    }

    /// `first && second()`, which runs the code of `second` only if `first` holds.
    pub fn short_circuit_and<'k>(
        &'k self,
        first: KernelValue<'k>,
        second: impl FnOnce() -> KernelValue<'k>,
    ) -> KernelValue<'k> {
        self.compute_if([first], self.boolean(false), second)
    }

    pub fn while_loop<'k>(&self, condition: impl FnOnce() -> KernelValue<'k>, body: impl FnOnce()) {
        let (head, condition) = self.nested_block(condition);
        let (body, ()) = self.nested_block(body);
        self.push(KernelOp::While { head, body }, &[condition], None);
    }

    /// Runs `body` with `start`, `start + step` and so on, while that is below `end`. A loop that is known to run once,
    /// or never, is not a loop in the generated code.
    pub fn for_range<'k>(
        &'k self,
        start: impl IntoValue<'k>,
        end: impl IntoValue<'k>,
        step: u64,
        body: impl FnOnce(KernelValue<'k>),
    ) {
        let start = self.index(start);
        let end = self.index(end);
        if let (Some(known_start), Some(known_end)) = (start.as_constant_index(), end.as_constant_index()) {
            let length = known_end - known_start;
            if length <= 0 {
                return;
            }
            if length as u64 <= step {
                return body(start);
            }
        }
        let position = self.variable(start);
        self.while_loop(
            || position.get().lt(end),
            || {
                body(position.get());
                position.set(position.get() + step);
            },
        );
    }

    /// Runs `body` with each number below `count`.
    pub fn for_each<'k>(&'k self, count: impl IntoValue<'k>, body: impl FnOnce(KernelValue<'k>)) {
        self.for_range(0, count, 1, body);
    }

    /// Like [`Self::for_each`], unrolled `factor` times, with a remainder loop.
    pub fn for_unrolled<'k>(&'k self, count: u64, factor: u64, mut body: impl FnMut(KernelValue<'k>)) {
        let unrolled_end = count - count % factor.max(1);
        self.for_range(0, unrolled_end, factor, |first| {
            for offset in 0..factor {
                body(first + offset);
            }
        });
        self.for_range(unrolled_end, count, 1, body);
    }
}
