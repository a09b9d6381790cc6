//! A thin layer over inkwell for types, constants, attributes and intrinsics, which the translation and the targets
//! share.

use super::LlvmTarget;
use crate::builder::{ElementType, MemorySpace, ValueType};
use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::builder::{Builder, BuilderError};
use inkwell::context::Context;
use inkwell::intrinsics::Intrinsic;
use inkwell::llvm_sys::core::LLVMBuildGEP2;
use inkwell::module::{Linkage, Module};
use inkwell::types::{AsTypeRef, BasicMetadataTypeEnum, BasicTypeEnum, VectorType};
use inkwell::values::{AsValueRef, BasicMetadataValueEnum, BasicValueEnum, CallSiteValue, FunctionValue, VectorValue};
use tg_ir::plan::Kernel;
use tg_ir::types::Scalar;

pub type EmitResult<T> = Result<T, BuilderError>;

pub struct LlvmEmitter<'a, 'c> {
    pub target: &'a dyn LlvmTarget,
    pub context: &'c Context,
    pub module: &'a Module<'c>,
    pub builder: Builder<'c>,
}

impl<'a, 'c> LlvmEmitter<'a, 'c> {
    pub fn new(target: &'a dyn LlvmTarget, context: &'c Context, module: &'a Module<'c>) -> Self {
        Self { target, context, module, builder: context.create_builder() }
    }

    /// Adds a function that returns nothing, never unwinds and calls no library.
    pub fn add_void_function(&self, name: &str, parameters: &[ElementType], linkage: Linkage) -> FunctionValue<'c> {
        let parameters: Vec<BasicMetadataTypeEnum> =
            parameters.iter().map(|&parameter| self.scalar_type(parameter).into()).collect();
        let ty = self.context.void_type().fn_type(&parameters, false);
        let function = self.module.add_function(name, ty, Some(linkage));
        function.add_attribute(AttributeLoc::Function, self.enum_attribute("nounwind", 0));
        self.add_string_attribute(function, "no-builtins", "");
        function
    }

    pub fn add_string_attribute(&self, function: FunctionValue<'c>, key: &str, value: &str) {
        function.add_attribute(AttributeLoc::Function, self.context.create_string_attribute(key, value));
    }

    pub fn enum_attribute(&self, name: &str, value: u64) -> Attribute {
        self.context.create_enum_attribute(Attribute::get_named_enum_kind_id(name), value)
    }

    pub fn current_function(&self) -> FunctionValue<'c> {
        self.builder.get_insert_block().and_then(|block| block.get_parent()).expect("the builder is in a function")
    }

    pub fn scalar_type(&self, element: ElementType) -> BasicTypeEnum<'c> {
        match element {
            ElementType::Bool => self.context.bool_type().into(),
            ElementType::I8 => self.context.i8_type().into(),
            ElementType::I16 => self.context.i16_type().into(),
            ElementType::I32 => self.context.i32_type().into(),
            ElementType::I64 => self.context.i64_type().into(),
            ElementType::F16 => self.context.f16_type().into(),
            ElementType::Bf16 => self.context.bf16_type().into(),
            ElementType::F32 => self.context.f32_type().into(),
            ElementType::F64 => self.context.f64_type().into(),
            ElementType::Pointer(space) => self.context.ptr_type(self.target.address_space(space)).into(),
        }
    }

    pub fn value_type(&self, ty: ValueType) -> BasicTypeEnum<'c> {
        let scalar = self.scalar_type(ty.element);
        if ty.lanes == 1 { scalar } else { vector_type(scalar, ty.lanes).into() }
    }

    pub fn const_i32(&self, number: u32) -> BasicValueEnum<'c> {
        self.context.i32_type().const_int(number.into(), false).into()
    }

    /// A scalar if there is one lane, and otherwise a vector.
    pub fn constant(&self, element: ElementType, lanes: &[Scalar]) -> BasicValueEnum<'c> {
        if let [number] = lanes {
            return self.scalar_constant(element, *number);
        }
        let scalars: Vec<BasicValueEnum> = lanes.iter().map(|&number| self.scalar_constant(element, number)).collect();
        VectorType::const_vector(&scalars).into()
    }

    fn scalar_constant(&self, element: ElementType, number: Scalar) -> BasicValueEnum<'c> {
        match self.scalar_type(element) {
            BasicTypeEnum::FloatType(float) => float.const_float(number.as_f64()).into(),
            integer => {
                let width_mask = u64::MAX >> (u64::BITS - element.bits());
                integer.into_int_type().const_int(number.as_i64() as u64 & width_mask, false).into()
            }
        }
    }

    /// Calls `llvm.{name}`, which is overloaded on `types`.
    pub fn call_intrinsic(
        &self,
        name: &str,
        types: &[BasicTypeEnum<'c>],
        arguments: &[BasicValueEnum<'c>],
    ) -> EmitResult<CallSiteValue<'c>> {
        let intrinsic = Intrinsic::find(&format!("llvm.{name}"));
        let Some(function) = intrinsic.and_then(|intrinsic| intrinsic.get_declaration(self.module, types)) else {
            panic!("LLVM 22 has llvm.{name}");
        };
        let arguments: Vec<BasicMetadataValueEnum> = arguments.iter().map(|&argument| argument.into()).collect();
        self.builder.build_call(function, &arguments, "")
    }

    /// Calls an intrinsic that has a result, and gives that.
    pub fn intrinsic_value(
        &self,
        name: &str,
        types: &[BasicTypeEnum<'c>],
        arguments: &[BasicValueEnum<'c>],
    ) -> EmitResult<BasicValueEnum<'c>> {
        Ok(self.call_intrinsic(name, types, arguments)?.try_as_basic_value().unwrap_basic())
    }

    pub fn build_vector(&self, scalars: &[BasicValueEnum<'c>]) -> EmitResult<VectorValue<'c>> {
        let mut vector = vector_type(scalars[0].get_type(), scalars.len() as u32).get_poison();
        for (lane, &scalar) in (0..).zip(scalars) {
            vector = self.builder.build_insert_element(vector, scalar, self.const_i32(lane).into_int_value(), "")?;
        }
        Ok(vector)
    }

    pub fn extract_lane(&self, vector: BasicValueEnum<'c>, lane: u32) -> EmitResult<BasicValueEnum<'c>> {
        self.builder.build_extract_element(vector.into_vector_value(), self.const_i32(lane).into_int_value(), "")
    }

    /// The fields of a struct, as a vector. That is how an instruction with several result registers gives them.
    pub fn struct_to_vector(&self, registers: BasicValueEnum<'c>) -> EmitResult<BasicValueEnum<'c>> {
        let registers = registers.into_struct_value();
        let mut fields = Vec::new();
        for field in 0..registers.get_type().count_fields() {
            fields.push(self.builder.build_extract_value(registers, field, "")?);
        }
        Ok(self.build_vector(&fields)?.into())
    }

    /// `getelementptr`. Either operand may be a vector, which inkwell's own wrapper does not allow.
    pub fn pointer_offset(
        &self,
        element: ElementType,
        pointer: BasicValueEnum<'c>,
        index: BasicValueEnum<'c>,
    ) -> BasicValueEnum<'c> {
        let ty = self.scalar_type(element).as_type_ref();
        let mut index = index.as_value_ref();
        // SAFETY: all the handles are live and of one context, and one index into a sized type is always well formed.
        unsafe {
            let builder = self.builder.as_mut_ptr();
            BasicValueEnum::new(LLVMBuildGEP2(builder, ty, pointer.as_value_ref(), &mut index, 1, c"".as_ptr()))
        }
    }
}

/// The types of the parameters that point at a kernel's buffers.
pub fn buffer_parameters(kernel: &Kernel) -> Vec<ElementType> {
    vec![ElementType::Pointer(MemorySpace::Global); kernel.nest.arguments().count()]
}

fn vector_type(element: BasicTypeEnum<'_>, lanes: u32) -> VectorType<'_> {
    match element {
        BasicTypeEnum::FloatType(float) => float.vec_type(lanes),
        BasicTypeEnum::PointerType(pointer) => pointer.vec_type(lanes),
        integer => integer.into_int_type().vec_type(lanes),
    }
}
