//! Translates kernel IR into LLVM IR, one instruction at a time, for any target.

use super::Target;
use crate::builder::{Arithmetic, Comparison, Element, Function, Id, Instruction, Op, Space, Type};
use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::builder::{Builder, BuilderError};
use inkwell::context::Context;
use inkwell::intrinsics::Intrinsic;
use inkwell::module::{Linkage, Module};
use inkwell::types::{BasicMetadataTypeEnum, BasicType, BasicTypeEnum, VectorType};
use inkwell::values::{
    BasicMetadataValueEnum, BasicValue, BasicValueEnum, CallSiteValue, FunctionValue, InstructionOpcode, VectorValue,
};
use inkwell::{FloatPredicate, IntPredicate};
use tg_ir::plan::Kernel;
use tg_ir::types::Scalar;

type Emitted<'c> = Result<BasicValueEnum<'c>, BuilderError>;

pub struct Emitter<'a, 'c> {
    target: &'a dyn Target,
    pub context: &'c Context,
    pub module: &'a Module<'c>,
    pub builder: Builder<'c>,
}

impl<'a, 'c> Emitter<'a, 'c> {
    pub fn new(target: &'a dyn Target, context: &'c Context, module: &'a Module<'c>) -> Self {
        Self { target, context, module, builder: context.create_builder() }
    }

    pub fn define(&self, kernel: &Kernel, function: &Function) -> Result<(), BuilderError> {
        let body = self.target.declare(self, kernel)?;
        for (number, (_, is_stored)) in kernel.nest.arguments().enumerate() {
            body.add_attribute(AttributeLoc::Param(number as u32), self.attribute("noalias", 0));
            if !is_stored {
                body.add_attribute(AttributeLoc::Param(number as u32), self.attribute("readonly", 0));
            }
        }
        self.builder.position_at_end(self.context.append_basic_block(body, ""));
        // Locals are made in the entry block, where LLVM looks for them.
        let local = |instruction: &Instruction| match instruction.op {
            Op::Local(ty, count) => {
                let ty = if count == 1 { self.ty(ty) } else { self.ty(ty).array_type(count).into() };
                self.builder.build_alloca(ty, "").map(|pointer| Some(pointer.into()))
            }
            _ => Ok(None),
        };
        let mut values = function.instructions.iter().map(local).collect::<Result<Vec<_>, _>>()?;
        self.block(function, &function.body, &mut values)?;
        self.builder.build_return(None).map(drop)
    }

    /// Adds a function that returns nothing, never unwinds and calls no library.
    pub fn procedure(&self, name: &str, parameters: &[Element], linkage: Linkage) -> FunctionValue<'c> {
        let parameters: Vec<BasicMetadataTypeEnum> = parameters.iter().map(|each| self.element(*each).into()).collect();
        let ty = self.context.void_type().fn_type(&parameters, false);
        let function = self.module.add_function(name, ty, Some(linkage));
        function.add_attribute(AttributeLoc::Function, self.attribute("nounwind", 0));
        self.annotate(function, "no-builtins", "");
        function
    }

    pub fn annotate(&self, function: FunctionValue<'c>, key: &str, value: &str) {
        function.add_attribute(AttributeLoc::Function, self.context.create_string_attribute(key, value));
    }

    pub fn attribute(&self, name: &str, value: u64) -> Attribute {
        self.context.create_enum_attribute(Attribute::get_named_enum_kind_id(name), value)
    }

    /// The function that is being written.
    pub fn function(&self) -> FunctionValue<'c> {
        self.builder.get_insert_block().and_then(|block| block.get_parent()).expect("the builder is in a function")
    }

    pub fn element(&self, element: Element) -> BasicTypeEnum<'c> {
        match element {
            Element::Bool => self.context.bool_type().into(),
            Element::I8 => self.context.i8_type().into(),
            Element::I16 => self.context.i16_type().into(),
            Element::I32 => self.context.i32_type().into(),
            Element::I64 => self.context.i64_type().into(),
            Element::F16 => self.context.f16_type().into(),
            Element::Bf16 => self.context.bf16_type().into(),
            Element::F32 => self.context.f32_type().into(),
            Element::F64 => self.context.f64_type().into(),
            Element::Pointer(space) => self.context.ptr_type(self.target.address_space(space)).into(),
        }
    }

    pub fn ty(&self, ty: Type) -> BasicTypeEnum<'c> {
        if ty.lanes == 1 { self.element(ty.element) } else { vector_type(self.element(ty.element), ty.lanes).into() }
    }

    pub fn i32(&self, number: u32) -> BasicValueEnum<'c> {
        self.context.i32_type().const_int(number.into(), false).into()
    }

    /// Calls `llvm.{name}`, which is overloaded on `types`.
    pub fn intrinsic(
        &self,
        name: &str,
        types: &[BasicTypeEnum<'c>],
        arguments: &[BasicValueEnum<'c>],
    ) -> Result<CallSiteValue<'c>, BuilderError> {
        let function =
            Intrinsic::find(&format!("llvm.{name}")).and_then(|each| each.get_declaration(self.module, types));
        let arguments: Vec<BasicMetadataValueEnum> = arguments.iter().map(|&argument| argument.into()).collect();
        self.builder.build_call(function.unwrap_or_else(|| panic!("LLVM 22 has llvm.{name}")), &arguments, "")
    }

    /// Calls an intrinsic that has a result.
    pub fn call(&self, name: &str, types: &[BasicTypeEnum<'c>], arguments: &[BasicValueEnum<'c>]) -> Emitted<'c> {
        Ok(self.intrinsic(name, types, arguments)?.try_as_basic_value().unwrap_basic())
    }

    /// A vector of these scalars.
    pub fn vector(&self, lanes: &[BasicValueEnum<'c>]) -> Result<VectorValue<'c>, BuilderError> {
        let empty = vector_type(lanes[0].get_type(), lanes.len() as u32).get_poison();
        lanes.iter().zip(0..).try_fold(empty, |vector, (&scalar, lane)| {
            self.builder.build_insert_element(vector, scalar, self.i32(lane).into_int_value(), "")
        })
    }

    pub fn lane(&self, vector: BasicValueEnum<'c>, lane: u32) -> Emitted<'c> {
        self.builder.build_extract_element(vector.into_vector_value(), self.i32(lane).into_int_value(), "")
    }

    fn block(
        &self,
        function: &Function,
        block: &[Id],
        values: &mut [Option<BasicValueEnum<'c>>],
    ) -> Result<(), BuilderError> {
        for id in block {
            let instruction = &function.instructions[id.0];
            let new_block = || self.context.append_basic_block(self.function(), "");
            let (head, body) = match &instruction.op {
                Op::Local(..) => continue,
                Op::If(body) => (None, body),
                Op::While { head, body } => {
                    let start = new_block();
                    self.builder.build_unconditional_branch(start)?;
                    self.builder.position_at_end(start);
                    self.block(function, head, values)?;
                    (Some(start), body)
                }
                _ => {
                    let operand = |id: &Id| values[id.0].expect("an operand has a result");
                    let operands: Vec<BasicValueEnum> = instruction.operands.iter().map(operand).collect();
                    let first = instruction.operands.first().and_then(|id| function.instructions[id.0].ty);
                    values[id.0] = self.instruction(instruction, first, &operands)?;
                    continue;
                }
            };
            let condition = values[instruction.operands[0].0].expect("a condition has a result").into_int_value();
            let (inside, after) = (new_block(), new_block());
            self.builder.build_conditional_branch(condition, inside, after)?;
            self.builder.position_at_end(inside);
            self.block(function, body, values)?;
            self.builder.build_unconditional_branch(head.unwrap_or(after))?;
            self.builder.position_at_end(after);
        }
        Ok(())
    }

    /// Emits what is neither control flow nor a local. `first` is the type of the first operand.
    fn instruction(
        &self,
        instruction: &Instruction,
        first: Option<Type>,
        operands: &[BasicValueEnum<'c>],
    ) -> Result<Option<BasicValueEnum<'c>>, BuilderError> {
        let ty = match (&instruction.op, instruction.ty) {
            (Op::Special(special), _) => return self.target.special(self, *special, operands),
            (Op::Store { alignment }, _) => return self.store(operands, *alignment).map(|()| None),
            (_, ty) => ty.expect("the other instructions have results"),
        };
        let from = first.unwrap_or(ty).element;
        let cast = |opcode| self.builder.build_cast(opcode, operands[0], self.ty(ty), "");
        let result = match &instruction.op {
            Op::Constant(lanes) => Ok(self.constant(ty.element, lanes)),
            Op::Arithmetic(arithmetic) => self.arithmetic(*arithmetic, from.is_float(), operands),
            Op::Compare(comparison) => self.compare(*comparison, from.is_float(), operands[0], operands[1]),
            Op::Select => match operands[0] {
                BasicValueEnum::VectorValue(mask) => self.builder.build_select(mask, operands[1], operands[2], ""),
                condition => self.builder.build_select(condition.into_int_value(), operands[1], operands[2], ""),
            },
            Op::Convert => cast(match (from.is_float(), ty.element.is_float(), from.bits() < ty.element.bits()) {
                (true, true, true) => InstructionOpcode::FPExt,
                (true, true, false) => InstructionOpcode::FPTrunc,
                (true, false, _) => InstructionOpcode::FPToSI,
                (false, true, _) => InstructionOpcode::SIToFP,
                (false, false, true) => InstructionOpcode::SExt,
                (false, false, false) => InstructionOpcode::Trunc,
            }),
            Op::ZeroExtend => cast(InstructionOpcode::ZExt),
            Op::Reinterpret => cast(InstructionOpcode::BitCast),
            Op::Shuffle(picks) => self.shuffle(operands, picks),
            Op::Offset(element) => Ok(self.offset(*element, operands[0], operands[1])),
            Op::Load { alignment } => self.load(ty, operands, *alignment),
            Op::Buffer(number) => Ok(self.function().get_params()[*number]),
            op => unreachable!("{op:?} is emitted elsewhere"),
        };
        result.map(Some)
    }

    fn constant(&self, element: Element, lanes: &[Scalar]) -> BasicValueEnum<'c> {
        let scalar = |number: &Scalar| match self.element(element) {
            BasicTypeEnum::FloatType(float) => float.const_float(number.as_f64()).as_basic_value_enum(),
            integer => {
                let bits = number.as_i64() as u64 & u64::MAX >> (64 - element.bits());
                integer.into_int_type().const_int(bits, false).into()
            }
        };
        match lanes {
            [number] => scalar(number),
            _ => VectorType::const_vector(&lanes.iter().map(scalar).collect::<Vec<_>>()).into(),
        }
    }

    fn arithmetic(&self, arithmetic: Arithmetic, float: bool, operands: &[BasicValueEnum<'c>]) -> Emitted<'c> {
        use InstructionOpcode as Llvm;
        let call = |name| self.call(name, &[operands[0].get_type()], operands);
        let either = |on_floats, on_integers| if float { on_floats } else { on_integers };
        let opcode = match arithmetic {
            Arithmetic::Add => either(Llvm::FAdd, Llvm::Add),
            Arithmetic::Sub => either(Llvm::FSub, Llvm::Sub),
            Arithmetic::Mul => either(Llvm::FMul, Llvm::Mul),
            Arithmetic::Div => either(Llvm::FDiv, Llvm::UDiv),
            Arithmetic::Rem => Llvm::URem,
            Arithmetic::SignedDiv => Llvm::SDiv,
            Arithmetic::And => Llvm::And,
            Arithmetic::Or => Llvm::Or,
            Arithmetic::Xor => Llvm::Xor,
            Arithmetic::ShiftLeft => Llvm::Shl,
            Arithmetic::ShiftRight => Llvm::LShr,
            Arithmetic::SignedShiftRight => Llvm::AShr,
            Arithmetic::Neg => {
                return Ok(match operands[0] {
                    BasicValueEnum::VectorValue(vector) => self.builder.build_float_neg(vector, "")?.into(),
                    scalar => self.builder.build_float_neg(scalar.into_float_value(), "")?.into(),
                });
            }
            Arithmetic::Abs => return call("fabs"),
            Arithmetic::CopySign => return call("copysign"),
            Arithmetic::Sqrt => return call("sqrt"),
            Arithmetic::Floor => return call("floor"),
            Arithmetic::Round => return call("round"),
            Arithmetic::Fma => return call("fma"),
            Arithmetic::GreaterNumber => return call("maximumnum"),
            Arithmetic::Greater => return call("maximum"),
            Arithmetic::Any => return call("vector.reduce.or"),
        };
        self.builder.build_binop(opcode, operands[0], operands[1], "")
    }

    fn compare(
        &self,
        comparison: Comparison,
        float: bool,
        a: BasicValueEnum<'c>,
        b: BasicValueEnum<'c>,
    ) -> Emitted<'c> {
        use BasicValueEnum::{FloatValue, VectorValue};
        let (on_floats, on_integers) = match comparison {
            Comparison::Eq => (FloatPredicate::OEQ, IntPredicate::EQ),
            Comparison::Ne => (FloatPredicate::UNE, IntPredicate::NE),
            Comparison::Lt => (FloatPredicate::OLT, IntPredicate::SLT),
            Comparison::Le => (FloatPredicate::OLE, IntPredicate::SLE),
        };
        Ok(match (a, b) {
            (VectorValue(a), VectorValue(b)) if float => self.builder.build_float_compare(on_floats, a, b, "")?.into(),
            (VectorValue(a), VectorValue(b)) => self.builder.build_int_compare(on_integers, a, b, "")?.into(),
            (FloatValue(a), FloatValue(b)) => self.builder.build_float_compare(on_floats, a, b, "")?.into(),
            _ => self.builder.build_int_compare(on_integers, a.into_int_value(), b.into_int_value(), "")?.into(),
        })
    }

    fn shuffle(&self, operands: &[BasicValueEnum<'c>], picks: &[u32]) -> Emitted<'c> {
        let vector = |value| match value {
            BasicValueEnum::VectorValue(vector) => Ok(vector),
            scalar => self.vector(&[scalar]),
        };
        let mask = VectorType::const_vector(&picks.iter().map(|&pick| self.i32(pick)).collect::<Vec<_>>());
        let picked = self.builder.build_shuffle_vector(vector(operands[0])?, vector(operands[1])?, mask, "")?.into();
        if picks.len() == 1 { self.lane(picked, 0) } else { Ok(picked) }
    }

    pub fn offset(
        &self,
        element: Element,
        pointer: BasicValueEnum<'c>,
        index: BasicValueEnum<'c>,
    ) -> BasicValueEnum<'c> {
        use inkwell::types::AsTypeRef;
        use inkwell::values::AsValueRef;
        let (ty, mut index) = (self.element(element).as_type_ref(), index.as_value_ref());
        // SAFETY: all the handles are live and of one context, and one index into a sized type is always well formed.
        // inkwell's own wrapper takes no vectors.
        unsafe {
            let builder = self.builder.as_mut_ptr();
            let gep = inkwell::llvm_sys::core::LLVMBuildGEP2(
                builder,
                ty,
                pointer.as_value_ref(),
                &mut index,
                1,
                c"".as_ptr(),
            );
            BasicValueEnum::new(gep)
        }
    }

    fn load(&self, ty: Type, operands: &[BasicValueEnum<'c>], alignment: u32) -> Emitted<'c> {
        let (loaded, pointer) = (self.ty(ty), operands[0]);
        if let [BasicValueEnum::PointerValue(pointer)] = *operands {
            let value = self.builder.build_load(loaded, pointer, "")?;
            value.as_instruction_value().expect("a load is an instruction").set_alignment(alignment).expect(ALIGNED);
            return Ok(value);
        }
        let name = if pointer.is_vector_value() { "masked.gather" } else { "masked.load" };
        let mask = self.mask(operands.get(1), ty.lanes).into_vector_value();
        let mask = self.target.load_mask(self, mask, ty.lanes * ty.element.bits() / 8)?;
        let arguments = [pointer, mask.into(), loaded.const_zero()];
        let call = self.intrinsic(name, &[loaded, pointer.get_type()], &arguments)?;
        call.set_alignment_attribute(AttributeLoc::Param(0), alignment);
        Ok(call.try_as_basic_value().unwrap_basic())
    }

    fn store(&self, operands: &[BasicValueEnum<'c>], alignment: u32) -> Result<(), BuilderError> {
        if let [BasicValueEnum::PointerValue(pointer), value] = *operands {
            self.builder.build_store(pointer, value)?.set_alignment(alignment).expect(ALIGNED);
            return Ok(());
        }
        let (pointer, value) = (operands[0], operands[1]);
        let name = if pointer.is_vector_value() { "masked.scatter" } else { "masked.store" };
        let arguments = [value, pointer, self.mask(operands.get(2), value.into_vector_value().get_type().get_size())];
        let call = self.intrinsic(name, &[value.get_type(), pointer.get_type()], &arguments)?;
        call.set_alignment_attribute(AttributeLoc::Param(1), alignment);
        Ok(())
    }

    fn mask(&self, mask: Option<&BasicValueEnum<'c>>, lanes: u32) -> BasicValueEnum<'c> {
        mask.copied().unwrap_or_else(|| self.constant(Element::Bool, &vec![Scalar::Int(1); lanes as usize]))
    }

    /// The elements of the parameters that point at a kernel's buffers.
    pub fn buffer_parameters(kernel: &Kernel) -> Vec<Element> {
        vec![Element::Pointer(Space::Global); kernel.nest.arguments().count()]
    }
}

const ALIGNED: &str = "an alignment is a power of two";

fn vector_type(element: BasicTypeEnum<'_>, lanes: u32) -> VectorType<'_> {
    match element {
        BasicTypeEnum::FloatType(float) => float.vec_type(lanes),
        BasicTypeEnum::PointerType(pointer) => pointer.vec_type(lanes),
        integer => integer.into_int_type().vec_type(lanes),
    }
}
