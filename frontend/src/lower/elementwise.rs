//! Elementwise functions of tensors and literals. Literals alone give a constant.

use super::Builder;
use super::value::Value;
use crate::diagnostics::{Outcome, refuse};
use tg_autodiff::original;
use tg_ir::ids::ValueId;
use tg_ir::op::{Elementwise, Op, broadcast_shapes};
use tg_ir::types::{DType, Scalar, TensorType};

impl Builder {
    /// The element type that `values` have together: that of the tensors, which must agree, or else of the literals.
    pub fn common_dtype(&self, values: &[Value]) -> Outcome<DType> {
        let dtypes = values.iter().map(|value| self.dtype(value)).collect::<Outcome<Vec<_>>>()?;
        let mut tensors = values.iter().zip(&dtypes).filter(|(value, _)| matches!(value, Value::Tensor(_)));
        let Some((first, &dtype)) = tensors.next() else {
            return Ok(if dtypes.contains(&DType::F32) { DType::F32 } else { dtypes[0] });
        };
        if let Some((other, _)) = tensors.find(|(_, other)| **other != dtype) {
            refuse!(
                "the element types of {} and {} differ", self.show(first), self.show(other);
                "two element types never mix: convert one with `cast`"
            );
        }
        Ok(dtype)
    }

    pub fn elementwise(&mut self, function: Elementwise, operands: &[Value]) -> Outcome<Value> {
        let (condition, alike) = operands.split_at(usize::from(function == Elementwise::Select));
        if let [condition] = condition
            && self.dtype(condition)? != DType::Bool
        {
            return self.expected("bools for the condition", condition);
        }
        let dtype = self.common_dtype(alike)?;
        if operands.iter().all(|operand| operand.literal().is_some()) {
            return self.fold(function, operands, dtype);
        }
        let dtypes = [vec![DType::Bool; condition.len()], vec![dtype; alike.len()]].concat();
        let Some(result) = function.result(&dtypes) else { return self.unsuited(function, alike, dtype) };
        let tensors = operands.iter().zip(dtypes).map(|(operand, dtype)| self.tensor_of(operand, dtype));
        let tensors = tensors.collect::<Outcome<Vec<_>>>()?;
        let mut shapes = tensors.iter().map(|&tensor| &self.ty(tensor).shape);
        let Some(shape) = shapes.try_fold(vec![], |shape, other| broadcast_shapes(&shape, other)) else {
            refuse!(
                "the shapes of {} do not broadcast", self.show_all(operands);
                "counted from the last dimension, sizes must be equal or 1"
            );
        };
        self.add(Op::Map(function), &tensors, TensorType::new(result, shape)).map(Value::Tensor)
    }

    fn show_all(&self, values: &[Value]) -> String {
        values.iter().map(|value| self.show(value)).collect::<Vec<_>>().join(" and ")
    }

    fn unsuited(&self, function: Elementwise, operands: &[Value], dtype: DType) -> Outcome<Value> {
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

    /// Constants are computed in i64 or f64.
    fn fold(&self, function: Elementwise, operands: &[Value], dtype: DType) -> Outcome<Value> {
        use Elementwise::*;
        let dtype = match dtype {
            DType::Bool => DType::Bool,
            DType::I32 if function == Div || function.result(&[DType::I64; 2][..function.arity().min(2)]).is_some() => {
                DType::I64
            }
            DType::I32 if function == Select => DType::I64,
            _ => DType::F64,
        };
        let dtypes: Vec<DType> =
            (0..operands.len()).map(|at| if function == Select && at == 0 { DType::Bool } else { dtype }).collect();
        let mut scalars = Vec::new();
        for (operand, &dtype) in operands.iter().zip(&dtypes) {
            if matches!(operand, Value::Bool(_)) != (dtype == DType::Bool) {
                refuse!("bools and numbers do not mix, here {}", self.show_all(operands));
            }
            scalars.push(self.element(operand, dtype)?);
        }
        if dtype == DType::I64 && function != Select {
            let (x, y) = (scalars[0].as_i64(), scalars[scalars.len() - 1].as_i64());
            check_integers(function, x, y)?;
            if function == Div {
                return Ok(Value::Int(x / y));
            }
        }
        let Some(result) = function.result(&dtypes) else { return self.unsuited(function, operands, dtype) };
        Ok(match function.apply(&scalars, result) {
            Scalar::Int(truth) if result == DType::Bool => Value::Bool(truth != 0),
            Scalar::Int(number) => Value::Int(number),
            Scalar::Float(number) => Value::Float(number),
        })
    }

    pub fn cast(&mut self, value: &Value, dtype: DType) -> Outcome<ValueId> {
        if let Some((scalar, _)) = value.literal() {
            return self.scalar(scalar.cast(dtype), dtype);
        }
        let tensor = self.tensor(value)?;
        let node = &self.graph[original(&self.graph, tensor)];
        // Only a computed narrow float may be held with more precision than its type has.
        let rounded =
            dtype.widened() == dtype || matches!(node.op, Op::Input(_) | Op::Read(_) | Op::Map(Elementwise::Cast));
        if node.ty.dtype == dtype && rounded {
            return Ok(tensor);
        }
        self.add(Op::Map(Elementwise::Cast), &[tensor], TensorType::new(dtype, self.shape(tensor)))
    }
}

/// Refuses arithmetic on integer constants that has no exact result.
fn check_integers(function: Elementwise, x: i64, y: i64) -> Outcome<()> {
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
