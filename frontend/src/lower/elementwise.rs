//! Elementwise functions of tensors and literals. Literals alone give a constant.

use super::EntryBuilder;
use super::value::ExprValue;
use crate::diagnostics::{EvalResult, refuse};
use tg_autodiff::original;
use tg_ir::ids::ValueId;
use tg_ir::op::{Elementwise, Op, broadcast_shapes};
use tg_ir::types::{DType, TensorType};

impl EntryBuilder {
    /// The element type that `values` have together: that of the tensors, which must agree, or else of the literals.
    pub fn common_dtype(&self, values: &[ExprValue]) -> EvalResult<DType> {
        let dtypes: Vec<DType> = values.iter().map(|value| self.dtype(value)).collect::<EvalResult<_>>()?;
        let mut tensors = values.iter().zip(&dtypes).filter(|(value, _)| matches!(value, ExprValue::Tensor(_)));
        let Some((first, &dtype)) = tensors.next() else {
            return Ok(if dtypes.contains(&DType::F32) { DType::F32 } else { dtypes[0] });
        };
        for (other, &other_dtype) in tensors {
            if other_dtype != dtype {
                refuse!(
                    "the element types of {} and {} differ", self.show(first), self.show(other);
                    "two element types never mix: convert one with `cast`"
                );
            }
        }
        Ok(dtype)
    }

    pub fn elementwise(&mut self, function: Elementwise, operands: &[ExprValue]) -> EvalResult<ExprValue> {
        // The condition of a select is the only operand that has a type of its own.
        let mut data_operands = operands;
        if function == Elementwise::Select {
            if self.dtype(&operands[0])? != DType::Bool {
                return self.expected("bools for the condition", &operands[0]);
            }
            data_operands = &operands[1..];
        }
        let dtype = self.common_dtype(data_operands)?;
        if operands.iter().all(|operand| operand.literal().is_some()) {
            return self.fold_literals(function, operands, dtype);
        }

        let dtypes = operand_dtypes(function, operands.len(), dtype);
        let Some(result_dtype) = function.result(&dtypes) else {
            return self.refuse_dtype(function, data_operands, dtype);
        };
        let mut tensors = Vec::new();
        for (operand, dtype) in operands.iter().zip(dtypes) {
            tensors.push(self.tensor_of(operand, dtype)?);
        }
        let mut shape = Vec::new();
        for &tensor in &tensors {
            let Some(broadcast) = broadcast_shapes(&shape, &self.ty(tensor).shape) else {
                refuse!(
                    "the shapes of {} do not broadcast", self.show_all(operands);
                    "counted from the last dimension, sizes must be equal or 1"
                );
            };
            shape = broadcast;
        }
        self.add(Op::Map(function), &tensors, TensorType::new(result_dtype, shape)).map(ExprValue::Tensor)
    }

    fn show_all(&self, values: &[ExprValue]) -> String {
        values.iter().map(|value| self.show(value)).collect::<Vec<_>>().join(" and ")
    }

    /// The error for a `function` that is not defined on `dtype`.
    fn refuse_dtype(&self, function: Elementwise, operands: &[ExprValue], dtype: DType) -> EvalResult<ExprValue> {
        let found = self.show_all(operands);
        match function {
            Elementwise::Div if dtype.is_integer() => {
                refuse!("`/` does not divide integer tensors, here {found}"; "use `floor_divide`, or `cast` to a float")
            }
            Elementwise::And | Elementwise::Or | Elementwise::Not => refuse!(
                "expected bools or integers, found {found}";
                "`&`, `|` and `!` bind tighter than comparisons: write `(a < b) & (c < d)`"
            ),
            _ if dtype == DType::Bool => refuse!("expected numbers, found {found}"; "convert bools with `cast`"),
            _ => refuse!("expected floats, found {found}"; "convert with `cast(x, f32)`"),
        }
    }

    /// Computes a function of literals, whose common type is `literal_dtype`.
    fn fold_literals(
        &self,
        function: Elementwise,
        operands: &[ExprValue],
        literal_dtype: DType,
    ) -> EvalResult<ExprValue> {
        let dtype = folding_dtype(function, literal_dtype);
        let dtypes = operand_dtypes(function, operands.len(), dtype);
        let mut scalars = Vec::new();
        for (operand, &dtype) in operands.iter().zip(&dtypes) {
            if matches!(operand, ExprValue::Bool(_)) != (dtype == DType::Bool) {
                refuse!("bools and numbers do not mix, here {}", self.show_all(operands));
            }
            scalars.push(self.element(operand, dtype)?);
        }
        if dtype == DType::I64 && function != Elementwise::Select {
            // A unary function has its one operand as both.
            let x = scalars[0].as_i64();
            let y = scalars[scalars.len() - 1].as_i64();
            check_integers(function, x, y)?;
            // The IR has no `/` of integers. That of constants is exact, as has just been checked.
            if function == Elementwise::Div {
                return Ok(ExprValue::Int(x / y));
            }
        }
        let Some(result_dtype) = function.result(&dtypes) else { return self.refuse_dtype(function, operands, dtype) };
        Ok(ExprValue::from_scalar(function.apply(&scalars, result_dtype), result_dtype))
    }

    pub fn cast(&mut self, value: &ExprValue, dtype: DType) -> EvalResult<ValueId> {
        if let Some((scalar, _)) = value.literal() {
            return self.scalar(scalar.cast(dtype), dtype);
        }
        let tensor = self.tensor(value)?;
        let node = &self.graph[original(&self.graph, tensor)];
        // Only a computed narrow float may be held with more precision than its type has.
        let is_rounded =
            dtype.widened() == dtype || matches!(node.op, Op::Input(_) | Op::Read(_) | Op::Map(Elementwise::Cast));
        if node.ty.dtype == dtype && is_rounded {
            return Ok(tensor);
        }
        self.add(Op::Map(Elementwise::Cast), &[tensor], TensorType::new(dtype, self.shape(tensor)))
    }
}

/// Refuses arithmetic on integer constants that has no exact result.
fn check_integers(function: Elementwise, x: i64, y: i64) -> EvalResult<()> {
    use Elementwise::*;
    let fits = match function {
        Div if y == 0 => refuse!("{x} / 0 divides by zero"),
        Div if x.wrapping_rem(y) != 0 => {
            refuse!("{x} / {y} is not exact"; "use `floor_divide({x}, {y})`, or make one of them a float")
        }
        Pow if y < 0 => refuse!("the integer {x} has no power {y}"; "make the base a float"),
        Pow => x.unsigned_abs() <= 1 || u32::try_from(y).is_ok_and(|y| x.checked_pow(y).is_some()),
        Div | FloorDiv => (x, y) != (i64::MIN, -1),
        Neg | Abs => x != i64::MIN,
        Add => x.checked_add(y).is_some(),
        Sub => x.checked_sub(y).is_some(),
        Mul => x.checked_mul(y).is_some(),
        _ => true,
    };
    if !fits {
        refuse!("this arithmetic on {x} and {y} overflows 64 bits");
    }
    Ok(())
}

/// The type of each of `count` operands: `dtype`, but for the condition of a select.
fn operand_dtypes(function: Elementwise, count: usize, dtype: DType) -> Vec<DType> {
    let mut dtypes = vec![dtype; count];
    if function == Elementwise::Select {
        dtypes[0] = DType::Bool;
    }
    dtypes
}

/// Constants are computed in 64 bits. Integers stay integers where `function` is defined on them.
fn folding_dtype(function: Elementwise, literal_dtype: DType) -> DType {
    let integer_operands = &[DType::I64; 2][..function.arity().min(2)];
    let takes_integers =
        matches!(function, Elementwise::Div | Elementwise::Select) || function.result(integer_operands).is_some();
    match literal_dtype {
        DType::Bool => DType::Bool,
        DType::I32 if takes_integers => DType::I64,
        _ => DType::F64,
    }
}
