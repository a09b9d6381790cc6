//! Writes kernel IR in a way that reads like the kernel: values have operators, and control flow takes closures.

mod function;
mod memory;
mod value;

pub use function::{Arithmetic, Comparison, Element, Function, Groups, Id, Instruction, Op, Space, Special, Type};
pub use memory::{Array, Variable};
pub use value::{Operand, Value};

use std::cell::RefCell;
use tg_ir::types::Scalar;

pub struct Builder {
    /// Its body is the innermost open block.
    function: RefCell<Function>,
    /// The element of positions and addresses.
    index: Element,
    /// Whether the target has instructions that round to bf16 and that take a maximum with NaN, as Ampere does.
    pub is_ampere: bool,
}

impl Builder {
    pub fn new(index: Element, is_ampere: bool) -> Self {
        Self { function: RefCell::default(), index, is_ampere }
    }

    pub fn finish(self) -> Function {
        self.function.into_inner()
    }

    fn push(&self, op: Op, operands: &[Value], ty: Option<Type>) -> Id {
        let mut function = self.function.borrow_mut();
        let id = Id(function.instructions.len());
        function.instructions.push(Instruction { op, operands: operands.iter().map(|value| value.id).collect(), ty });
        function.body.push(id);
        id
    }

    fn value(&self, op: Op, operands: &[Value], ty: Type) -> Value<'_> {
        Value { k: self, id: self.push(op, operands, Some(ty)), ty }
    }

    /// The instructions that `fill` adds, as a block of their own.
    fn block<T>(&self, fill: impl FnOnce() -> T) -> (Vec<Id>, T) {
        let outer = std::mem::take(&mut self.function.borrow_mut().body);
        let result = fill();
        (std::mem::replace(&mut self.function.borrow_mut().body, outer), result)
    }

    pub fn constant<'k>(&'k self, ty: Type, number: impl Operand<'k>) -> Value<'k> {
        number.into_value(self, ty.element).splat(ty.lanes)
    }

    /// A vector of these numbers.
    pub fn constants(&self, element: Element, lanes: impl IntoIterator<Item = Scalar>) -> Value<'_> {
        let lanes: Vec<Scalar> = lanes.into_iter().collect();
        let ty = element.lanes(lanes.len() as u32);
        self.value(Op::Constant(lanes), &[], ty)
    }

    /// The vector 0, 1, 2 and so on.
    pub fn ramp(&self, ty: Type) -> Value<'_> {
        self.constants(ty.element, (0..ty.lanes).map(|lane| Scalar::Int(lane.into())))
    }

    /// A number, or an integer of any width, as a position or an address.
    pub fn index<'k>(&'k self, number: impl Operand<'k>) -> Value<'k> {
        number.into_value(self, self.index).to(self.index)
    }

    pub fn buffer(&self, number: usize) -> Value<'_> {
        self.value(Op::Buffer(number), &[], Element::Pointer(Space::Global).lanes(1))
    }

    /// The task's scratch or the block's shared memory, from a number of bytes on.
    pub fn scratch(&self, bytes: u64, element: Element) -> Array<'_> {
        let start = self.special(Special::Scratch, &[], Element::Pointer(Space::Scratch).lanes(1));
        Array::new(Array::new(start, Element::I8).at(bytes).pointer(), element)
    }

    pub fn task(&self) -> Value<'_> {
        self.index(self.special(Special::Task, &[], Element::I64.lanes(1)))
    }

    pub fn thread(&self) -> Value<'_> {
        self.index(self.special(Special::Thread, &[], Element::I32.lanes(1)))
    }

    pub fn warp(&self) -> Value<'_> {
        self.index(self.special(Special::Warp, &[], Element::I32.lanes(1)))
    }

    pub fn barrier(&self) {
        self.perform(Special::Barrier, &[]);
    }

    pub fn perform(&self, special: Special, operands: &[Value]) {
        self.push(Op::Special(special), operands, None);
    }

    pub fn special(&self, special: Special, operands: &[Value], ty: Type) -> Value<'_> {
        self.value(Op::Special(special), operands, ty)
    }

    pub fn when(&self, condition: Value, then: impl FnOnce()) {
        let (block, ()) = self.block(then);
        self.push(Op::If(block), &[condition], None);
    }

    /// Runs `then` if all the conditions hold. There may be none.
    pub fn when_all<'k>(&self, conditions: impl IntoIterator<Item = Value<'k>>, then: impl FnOnce()) {
        match conditions.into_iter().reduce(|a, b| a & b) {
            Some(condition) => self.when(condition, then),
            None => then(),
        }
    }

    /// The value that `compute` gives if all the conditions hold, and otherwise `fallback`.
    pub fn computed_if<'k>(
        &'k self,
        conditions: impl IntoIterator<Item = Value<'k>>,
        fallback: Value<'k>,
        compute: impl FnOnce() -> Value<'k>,
    ) -> Value<'k> {
        let result = self.variable(fallback);
        self.when_all(conditions, || result.set(compute()));
        result.get()
    }

    pub fn repeat_while<'k>(&self, condition: impl FnOnce() -> Value<'k>, body: impl FnOnce()) {
        let (head, condition) = self.block(condition);
        let (body, ()) = self.block(body);
        self.push(Op::While { head, body }, &[condition], None);
    }

    /// Runs `body` with `start`, `start + step` and so on, while that is below `end`.
    pub fn for_range<'k>(
        &'k self,
        start: impl Operand<'k>,
        end: impl Operand<'k>,
        step: u64,
        body: impl FnOnce(Value<'k>),
    ) {
        let (start, end) = (self.index(start), self.index(end));
        match start.known().zip(end.known()).map(|(start, end)| end - start) {
            Some(..=0) => {}
            Some(count) if count as u64 <= step => body(start),
            _ => {
                let position = self.variable(start);
                self.repeat_while(
                    || position.get().lt(end),
                    || {
                        body(position.get());
                        position.set(position.get() + step);
                    },
                );
            }
        }
    }

    /// Runs `body` with each number below `count`.
    pub fn for_each<'k>(&'k self, count: impl Operand<'k>, body: impl FnOnce(Value<'k>)) {
        self.for_range(0, count, 1, body);
    }

    /// Like [`Self::for_each`], with `copies` of the body in the loop.
    pub fn for_unrolled<'k>(&'k self, count: u64, copies: u64, mut body: impl FnMut(Value<'k>)) {
        let whole = count - count % copies.max(1);
        self.for_range(0, whole, copies, |first| (0..copies).for_each(|copy| body(first + copy)));
        self.for_range(whole, count, 1, body);
    }
}
