//! Translates kernel IR into LLVM IR, one instruction at a time, for any target.

use super::emitter::{EmitResult, LlvmEmitter};
use crate::builder::{
    ArithmeticOp, ComparePredicate, ElementType, KernelFunction, KernelInstruction, KernelInstructionId, KernelOp,
    ValueType,
};
use inkwell::attributes::AttributeLoc;
use inkwell::basic_block::BasicBlock;
use inkwell::types::{BasicType, VectorType};
use inkwell::values::{BasicValue, BasicValueEnum, InstructionOpcode, VectorValue};
use inkwell::{FloatPredicate, IntPredicate};
use tg_ir::plan::Kernel;
use tg_ir::types::Scalar;

const ALIGNMENT_IS_VALID: &str = "an alignment is a power of two";

/// Adds a kernel to the emitter's module.
pub fn define_kernel(emitter: &LlvmEmitter, kernel: &Kernel, function: &KernelFunction) -> EmitResult<()> {
    let llvm_function = emitter.target.declare_kernel(emitter, kernel)?;
    for (index, (_, is_stored)) in (0..).zip(kernel.nest.arguments()) {
        llvm_function.add_attribute(AttributeLoc::Param(index), emitter.enum_attribute("noalias", 0));
        if !is_stored {
            llvm_function.add_attribute(AttributeLoc::Param(index), emitter.enum_attribute("readonly", 0));
        }
    }
    emitter.builder.position_at_end(emitter.context.append_basic_block(llvm_function, ""));
    let mut translator = FunctionTranslator { emitter, function, values: vec![None; function.instructions.len()] };
    translator.emit_allocas()?;
    translator.emit_block(&function.body)?;
    emitter.builder.build_return(None)?;
    Ok(())
}

struct FunctionTranslator<'a, 'c> {
    emitter: &'a LlvmEmitter<'a, 'c>,
    function: &'a KernelFunction,
    /// The result of each instruction that has been emitted.
    values: Vec<Option<BasicValueEnum<'c>>>,
}

impl<'c> FunctionTranslator<'_, 'c> {
    /// All allocas go in the entry block, since LLVM promotes only those to registers.
    fn emit_allocas(&mut self) -> EmitResult<()> {
        for (instruction, value) in self.function.instructions.iter().zip(&mut self.values) {
            if let KernelOp::Alloca(ty, count) = instruction.op {
                let mut allocated = self.emitter.value_type(ty);
                if count != 1 {
                    allocated = allocated.array_type(count).into();
                }
                *value = Some(self.emitter.builder.build_alloca(allocated, "")?.into());
            }
        }
        Ok(())
    }

    fn value_of(&self, id: KernelInstructionId) -> BasicValueEnum<'c> {
        self.values[id.0].expect("an operand has a result")
    }

    fn new_block(&self) -> BasicBlock<'c> {
        self.emitter.context.append_basic_block(self.emitter.current_function(), "")
    }

    fn emit_block(&mut self, block: &[KernelInstructionId]) -> EmitResult<()> {
        let builder = &self.emitter.builder;
        for id in block {
            let instruction = &self.function.instructions[id.0];
            match &instruction.op {
                KernelOp::Alloca(..) => {}
                KernelOp::If(body) => self.emit_conditional(instruction.operands[0], body, None)?,
                KernelOp::While { head, body } => {
                    let loop_header = self.new_block();
                    builder.build_unconditional_branch(loop_header)?;
                    builder.position_at_end(loop_header);
                    self.emit_block(head)?;
                    self.emit_conditional(instruction.operands[0], body, Some(loop_header))?;
                }
                _ => self.values[id.0] = self.emit_instruction(instruction)?,
            }
        }
        Ok(())
    }

    /// Runs `body` if the condition holds. Then it goes back to the loop's header if there is one, and otherwise on.
    fn emit_conditional(
        &mut self,
        condition: KernelInstructionId,
        body: &[KernelInstructionId],
        loop_header: Option<BasicBlock<'c>>,
    ) -> EmitResult<()> {
        let builder = &self.emitter.builder;
        let body_block = self.new_block();
        let exit_block = self.new_block();
        builder.build_conditional_branch(self.value_of(condition).into_int_value(), body_block, exit_block)?;
        builder.position_at_end(body_block);
        self.emit_block(body)?;
        builder.build_unconditional_branch(loop_header.unwrap_or(exit_block))?;
        builder.position_at_end(exit_block);
        Ok(())
    }

    /// Emits what is neither control flow nor an alloca, and gives its result if it has one.
    fn emit_instruction(&self, instruction: &KernelInstruction) -> EmitResult<Option<BasicValueEnum<'c>>> {
        let emitter = self.emitter;
        let operands: Vec<BasicValueEnum> = instruction.operands.iter().map(|&id| self.value_of(id)).collect();
        let ty = match instruction.op {
            KernelOp::Intrinsic(intrinsic) => return emitter.target.emit_intrinsic(emitter, intrinsic, &operands),
            KernelOp::Store { alignment } => {
                self.emit_store(&operands, alignment)?;
                return Ok(None);
            }
            _ => instruction.ty.expect("the other instructions have results"),
        };
        let cast = |opcode| emitter.builder.build_cast(opcode, operands[0], emitter.value_type(ty), "");
        let result = match &instruction.op {
            KernelOp::Constant(lanes) => emitter.constant(ty.element, lanes),
            KernelOp::Arithmetic(op) => self.emit_arithmetic(*op, self.operand_element(instruction), &operands)?,
            KernelOp::Compare(predicate) => {
                self.emit_compare(*predicate, self.operand_element(instruction), operands[0], operands[1])?
            }
            KernelOp::Select => self.emit_select(operands[0], operands[1], operands[2])?,
            KernelOp::Convert => cast(conversion_opcode(self.operand_element(instruction), ty.element))?,
            KernelOp::ZeroExtend => cast(InstructionOpcode::ZExt)?,
            KernelOp::Bitcast => cast(InstructionOpcode::BitCast)?,
            KernelOp::ShuffleVector(picks) => self.emit_shuffle(operands[0], operands[1], picks)?,
            KernelOp::PointerOffset(element) => emitter.pointer_offset(*element, operands[0], operands[1]),
            KernelOp::Load { alignment } => self.emit_load(ty, &operands, *alignment)?,
            KernelOp::Buffer(argument) => emitter.current_function().get_params()[*argument],
            op => unreachable!("{op:?} is emitted elsewhere"),
        };
        Ok(Some(result))
    }

    /// The element type of an instruction's first operand.
    fn operand_element(&self, instruction: &KernelInstruction) -> ElementType {
        let operand = &self.function.instructions[instruction.operands[0].0];
        operand.ty.expect("an operand has a result").element
    }

    fn emit_arithmetic(
        &self,
        op: ArithmeticOp,
        element: ElementType,
        operands: &[BasicValueEnum<'c>],
    ) -> EmitResult<BasicValueEnum<'c>> {
        use InstructionOpcode as Llvm;
        let is_float = element.is_float();
        let call = |name| self.emitter.intrinsic_value(name, &[operands[0].get_type()], operands);
        let opcode = match op {
            ArithmeticOp::Add if is_float => Llvm::FAdd,
            ArithmeticOp::Sub if is_float => Llvm::FSub,
            ArithmeticOp::Mul if is_float => Llvm::FMul,
            ArithmeticOp::Div if is_float => Llvm::FDiv,
            ArithmeticOp::Add => Llvm::Add,
            ArithmeticOp::Sub => Llvm::Sub,
            ArithmeticOp::Mul => Llvm::Mul,
            ArithmeticOp::Div => Llvm::UDiv,
            ArithmeticOp::Rem => Llvm::URem,
            ArithmeticOp::SignedDiv => Llvm::SDiv,
            ArithmeticOp::And => Llvm::And,
            ArithmeticOp::Or => Llvm::Or,
            ArithmeticOp::Xor => Llvm::Xor,
            ArithmeticOp::ShiftLeft => Llvm::Shl,
            ArithmeticOp::ShiftRight => Llvm::LShr,
            ArithmeticOp::SignedShiftRight => Llvm::AShr,
            ArithmeticOp::Neg => return self.emit_float_neg(operands[0]),
            ArithmeticOp::Abs => return call("fabs"),
            ArithmeticOp::CopySign => return call("copysign"),
            ArithmeticOp::Sqrt => return call("sqrt"),
            ArithmeticOp::Floor => return call("floor"),
            ArithmeticOp::Round => return call("round"),
            ArithmeticOp::Fma => return call("fma"),
            ArithmeticOp::MaximumNumber => return call("maximumnum"),
            ArithmeticOp::Maximum => return call("maximum"),
            ArithmeticOp::Any => return call("vector.reduce.or"),
        };
        self.emitter.builder.build_binop(opcode, operands[0], operands[1], "")
    }

    fn emit_float_neg(&self, operand: BasicValueEnum<'c>) -> EmitResult<BasicValueEnum<'c>> {
        let builder = &self.emitter.builder;
        Ok(match operand {
            BasicValueEnum::VectorValue(vector) => builder.build_float_neg(vector, "")?.into(),
            scalar => builder.build_float_neg(scalar.into_float_value(), "")?.into(),
        })
    }

    fn emit_compare(
        &self,
        predicate: ComparePredicate,
        element: ElementType,
        a: BasicValueEnum<'c>,
        b: BasicValueEnum<'c>,
    ) -> EmitResult<BasicValueEnum<'c>> {
        use BasicValueEnum::{FloatValue, VectorValue};
        let builder = &self.emitter.builder;
        let (on_floats, on_integers) = match predicate {
            ComparePredicate::Eq => (FloatPredicate::OEQ, IntPredicate::EQ),
            ComparePredicate::Ne => (FloatPredicate::UNE, IntPredicate::NE),
            ComparePredicate::Lt => (FloatPredicate::OLT, IntPredicate::SLT),
            ComparePredicate::Le => (FloatPredicate::OLE, IntPredicate::SLE),
        };
        Ok(match (a, b) {
            (VectorValue(a), VectorValue(b)) if element.is_float() => {
                builder.build_float_compare(on_floats, a, b, "")?.into()
            }
            (VectorValue(a), VectorValue(b)) => builder.build_int_compare(on_integers, a, b, "")?.into(),
            (FloatValue(a), FloatValue(b)) => builder.build_float_compare(on_floats, a, b, "")?.into(),
            _ => builder.build_int_compare(on_integers, a.into_int_value(), b.into_int_value(), "")?.into(),
        })
    }

    fn emit_select(
        &self,
        condition: BasicValueEnum<'c>,
        then: BasicValueEnum<'c>,
        otherwise: BasicValueEnum<'c>,
    ) -> EmitResult<BasicValueEnum<'c>> {
        let builder = &self.emitter.builder;
        match condition {
            BasicValueEnum::VectorValue(mask) => builder.build_select(mask, then, otherwise, ""),
            scalar => builder.build_select(scalar.into_int_value(), then, otherwise, ""),
        }
    }

    /// The kernel IR has no vectors of one lane, and LLVM shuffles no scalars, so this converts on the way in and out.
    fn emit_shuffle(
        &self,
        first: BasicValueEnum<'c>,
        second: BasicValueEnum<'c>,
        picks: &[u32],
    ) -> EmitResult<BasicValueEnum<'c>> {
        let emitter = self.emitter;
        let picks: Vec<BasicValueEnum> = picks.iter().map(|&pick| emitter.const_i32(pick)).collect();
        let first = self.as_vector(first)?;
        let second = self.as_vector(second)?;
        let shuffled =
            emitter.builder.build_shuffle_vector(first, second, VectorType::const_vector(&picks), "")?.into();
        if picks.len() == 1 { emitter.extract_lane(shuffled, 0) } else { Ok(shuffled) }
    }

    fn as_vector(&self, value: BasicValueEnum<'c>) -> EmitResult<VectorValue<'c>> {
        match value {
            BasicValueEnum::VectorValue(vector) => Ok(vector),
            scalar => self.emitter.build_vector(&[scalar]),
        }
    }

    fn emit_load(
        &self,
        ty: ValueType,
        operands: &[BasicValueEnum<'c>],
        alignment: u32,
    ) -> EmitResult<BasicValueEnum<'c>> {
        let emitter = self.emitter;
        let loaded_type = emitter.value_type(ty);
        if let [BasicValueEnum::PointerValue(pointer)] = *operands {
            let value = emitter.builder.build_load(loaded_type, pointer, "")?;
            let load = value.as_instruction_value().expect("a load is an instruction");
            load.set_alignment(alignment).expect(ALIGNMENT_IS_VALID);
            return Ok(value);
        }
        let pointer = operands[0];
        let name = if pointer.is_vector_value() { "masked.gather" } else { "masked.load" };
        let mask = self.mask_or_all_lanes(operands.get(1), ty.lanes).into_vector_value();
        let mask = emitter.target.load_mask(emitter, mask, ty.lanes * ty.element.bits() / 8)?;
        let arguments = [pointer, mask.into(), loaded_type.const_zero()];
        let call = emitter.call_intrinsic(name, &[loaded_type, pointer.get_type()], &arguments)?;
        call.set_alignment_attribute(AttributeLoc::Param(0), alignment);
        Ok(call.try_as_basic_value().unwrap_basic())
    }

    fn emit_store(&self, operands: &[BasicValueEnum<'c>], alignment: u32) -> EmitResult<()> {
        if let [BasicValueEnum::PointerValue(pointer), value] = *operands {
            self.emitter.builder.build_store(pointer, value)?.set_alignment(alignment).expect(ALIGNMENT_IS_VALID);
            return Ok(());
        }
        let pointer = operands[0];
        let value = operands[1];
        let name = if pointer.is_vector_value() { "masked.scatter" } else { "masked.store" };
        let mask = self.mask_or_all_lanes(operands.get(2), value.into_vector_value().get_type().get_size());
        let call =
            self.emitter.call_intrinsic(name, &[value.get_type(), pointer.get_type()], &[value, pointer, mask])?;
        call.set_alignment_attribute(AttributeLoc::Param(1), alignment);
        Ok(())
    }

    fn mask_or_all_lanes(&self, mask: Option<&BasicValueEnum<'c>>, lanes: u32) -> BasicValueEnum<'c> {
        match mask {
            Some(&mask) => mask,
            None => self.emitter.constant(ElementType::Bool, &vec![Scalar::Int(1); lanes as usize]),
        }
    }
}

fn conversion_opcode(from: ElementType, to: ElementType) -> InstructionOpcode {
    let widens = from.bits() < to.bits();
    match (from.is_float(), to.is_float()) {
        (true, true) if widens => InstructionOpcode::FPExt,
        (true, true) => InstructionOpcode::FPTrunc,
        (true, false) => InstructionOpcode::FPToSI,
        (false, true) => InstructionOpcode::SIToFP,
        (false, false) if widens => InstructionOpcode::SExt,
        (false, false) => InstructionOpcode::Trunc,
    }
}
