//! The functions that the standard library declares without a body.

use super::Elaborator;
use crate::diagnostics::{EvalError, EvalResult, refuse};
use crate::lower::value::ExprValue;
use crate::lower::{IndexedDim, WindowArguments};
use crate::source::TextSpan;
use crate::syntax::ast::{CallArgument, SliceBounds, Subscript};
use tg_autodiff::CustomGradient;
use tg_ir::ids::ValueId;
use tg_ir::op::{Elementwise, Reduction};
use tg_ir::types::{DType, Scalar};

/// The most steps that choosing the order of an einsum is charged.
const MAX_EINSUM_STEPS: usize = 1 << 16;

impl<'a> Elaborator<'a> {
    /// `arguments` has one value for each parameter of the declaration.
    pub(super) fn intrinsic(
        &mut self,
        name: &str,
        arguments: &[ExprValue],
        call_span: TextSpan,
    ) -> EvalResult<ExprValue> {
        if let Some(function) = elementwise_intrinsic(name) {
            return self.elementwise(function, arguments);
        }
        // All but `len` may look at every item of their arguments.
        if name != "len" {
            self.spend(arguments.iter().map(ExprValue::size).sum())?;
        }
        let first = &arguments[0];
        match (name, &arguments[1..]) {
            // Questions that are answered at compile time.
            ("len", []) => self.length(first).map(ExprValue::Int),
            ("shape", []) => self.shape_of(first),
            ("dtype", []) => self.builder.dtype(first).map(ExprValue::DType),
            ("assert", [message, values]) => self.assert(first, message, values),
            ("is_selected", []) => self.is_entry_selected(first),
            ("config", [default]) => self.config(first, default),
            ("has_weight", []) => self.has_weight(first),
            ("weights_differ", [second]) => self.weights_differ(first, second),
            ("weights_dtype", []) => Ok(self.weights_dtype(first)),
            ("_leaves", []) => ExprValue::list(first.leaves().into_iter().cloned()),
            ("_is_tree", []) => Ok(ExprValue::Bool(first.as_tree().is_some())),
            ("_is_constant", []) => Ok(ExprValue::Bool(first.is_constant())),
            ("_common_dtype", []) => self.builder.common_dtype(self.builder.list(first)?).map(ExprValue::DType),
            ("_integer", [what]) => self.builder.integer(first, self.text(what)?).map(ExprValue::Int),
            ("_truncate", []) => Ok(ExprValue::Int(self.number(first)?.as_i64())),
            ("_round_to_f32", []) => Ok(ExprValue::Float(self.number(first)?.cast(DType::F32).as_f64())),
            ("_sizes", []) => list_of_sizes(&self.builder.sizes(first)?),

            // Functions of each leaf of a tree.
            ("map", [trees]) => self.map_function(first, trees, call_span),
            ("cast", [to]) => {
                let dtype = self.element_type(to)?;
                self.map_leaves(&arguments[..1], &mut |this, leaf| {
                    this.builder.cast(&leaf[0], dtype).map(ExprValue::Tensor)
                })
            }
            ("grad", [x]) => self.grad(first, x),
            ("stop_gradient", []) => self.with_gradient(first, first, |_, _| Ok(CustomGradient::Stop)),
            ("_composite", [x, ExprValue::Text(name), ExprValue::Tree(saved)]) => {
                self.with_gradient(first, x, |builder, x| {
                    let function = builder.composite(name, x, &saved.items)?;
                    Ok(CustomGradient::Composite { function, x })
                })
            }

            // Operations whose first argument need not be a tensor.
            ("concat", [axis]) => self.builder.concat(first, axis),
            ("stack", [axis]) => self.builder.stack(first, axis),
            ("iota", [dtype]) => {
                let size = self.builder.count(first, "a size")?;
                let dtype = self.element_type(dtype)?;
                self.builder.iota(size, dtype).map(ExprValue::Tensor)
            }
            ("einsum" | "_wide_einsum" | "_einsum_of_list", [operands]) => {
                let operands = self.builder.list(operands)?;
                // The greedy choice of an order takes cubic time.
                self.spend(operands.len().saturating_pow(3).min(MAX_EINSUM_STEPS))?;
                self.builder.einsum(first, operands, name == "_wide_einsum").map(ExprValue::Tensor)
            }
            ("_attend", [scale, softcap, window]) => self.builder.attend(first, scale, softcap, window),
            ("_indices", [noun, size, window, mode]) => {
                let size = self.builder.count(size, "a size")?;
                let window = self.builder.count(window, "a size")?;
                let mode = self.builder.mode(mode)?;
                let noun = self.text(noun)?;
                self.builder.indices(first, IndexedDim { noun, size, window, mode }).map(ExprValue::Tensor)
            }
            ("_check", [noun, intervals, guarded]) => {
                let value = self.builder.tensor(first)?;
                let guarded = if let ExprValue::Tensor(guarded) = guarded { Some(*guarded) } else { None };
                let noun = self.text(noun)?;
                self.builder.check(guarded, value, noun, intervals)?;
                Ok(ExprValue::Nothing)
            }
            (_, others) => self.tensor_intrinsic(name, first, others),
        }
    }

    /// The intrinsics whose `first` argument is a tensor, which a literal becomes.
    fn tensor_intrinsic(&mut self, name: &str, first: &ExprValue, others: &[ExprValue]) -> EvalResult<ExprValue> {
        let builder = &mut self.builder;
        let x = builder.tensor(first)?;
        let result = match (name, others) {
            ("_axis", [axis]) => return Ok(ExprValue::Int(builder.axis(x, axis)? as i64)),
            ("_slice", [start, size, axis]) => {
                let stop = ExprValue::Int(builder.integer(start, "a start")? + builder.integer(size, "a size")?);
                let bounds = SliceBounds { start: Some(start.clone()), stop: Some(stop), step: None };
                return self.slice_along(first, x, axis, bounds);
            }
            ("_stride", [start, stop, step, axis]) => {
                let bounds =
                    SliceBounds { start: Some(start.clone()), stop: Some(stop.clone()), step: Some(step.clone()) };
                return self.slice_along(first, x, axis, bounds);
            }
            ("reshape", [sizes]) => builder.reshape_to(x, sizes),
            ("transpose", [order]) => builder.transpose_to(x, order),
            ("broadcast", [sizes]) => builder.broadcast(x, &builder.sizes(sizes)?),
            ("pad", [widths, value]) => builder.pad(x, widths, value),
            ("_reduce_sum", [axis, keepdims]) => builder.reduce_over(Reduction::Sum, x, axis, keepdims),
            ("_reduce_max", [axis, keepdims]) => builder.reduce_over(Reduction::Max, x, axis, keepdims),
            ("_reduce_min", [axis, keepdims]) => builder.reduce_over(Reduction::Min, x, axis, keepdims),
            ("_scan", [axis]) => builder.scan(x, builder.axis(x, axis)?),
            ("_ascending", [axis]) => builder.argsort(x, builder.axis(x, axis)?),
            (
                "_grouped_matmul",
                [ExprValue::Tensor(ids), ExprValue::Tensor(matrices), ExprValue::Bool(is_transposed)],
            ) => builder.grouped_matmul(x, *ids, *matrices, *is_transposed),
            ("_top_positions", [k, axis]) => builder.top_positions(x, builder.count(k, "`k`")?, builder.axis(x, axis)?),
            ("_sum_windows", [size, stride, pad, dilation]) => {
                builder.windows(x, &WindowArguments { size, stride, pad, dilation }, Reduction::Sum)
            }
            ("_max_windows", [size, stride, pad, dilation]) => {
                builder.windows(x, &WindowArguments { size, stride, pad, dilation }, Reduction::Max)
            }
            ("_gather", [ExprValue::Tensor(indices), axis]) => builder.gather(x, *indices, builder.axis(x, axis)?),
            ("_gather_along", [ExprValue::Tensor(indices), axis]) => {
                builder.gather_along(x, *indices, builder.axis(x, axis)?)
            }
            ("_scatter", [ExprValue::Tensor(indices), rows, axis, ExprValue::Bool(add)]) => {
                builder.scatter(x, *indices, rows, builder.axis(x, axis)?, *add)
            }
            ("_replace_in_rows", [ExprValue::Tensor(indices), ExprValue::Tensor(patch), axis]) => {
                builder.replace_in_rows(x, *indices, *patch, builder.axis(x, axis)?)
            }
            _ => unreachable!("the library declares and calls `{name}` as it is implemented"),
        };
        result.map(ExprValue::Tensor)
    }

    /// `value[:, ..., :, bounds]` with the bounds at `axis`, where `tensor` is the node of `value`.
    fn slice_along(
        &mut self,
        value: &ExprValue,
        tensor: ValueId,
        axis: &ExprValue,
        bounds: SliceBounds<ExprValue>,
    ) -> EvalResult<ExprValue> {
        let axis = self.builder.axis(tensor, axis)?;
        let mut subscripts: Vec<_> = (0..axis).map(|_| Subscript::Slice(SliceBounds::WHOLE)).collect();
        subscripts.push(Subscript::Slice(bounds));
        self.builder.subscript(value, &subscripts)
    }

    fn shape_of(&self, value: &ExprValue) -> EvalResult<ExprValue> {
        if let ExprValue::Tensor(tensor) = value {
            return list_of_sizes(&self.builder.ty(*tensor).shape);
        }
        // A literal is a scalar, and anything else is refused here.
        self.builder.dtype(value)?;
        list_of_sizes(&[])
    }

    fn is_entry_selected(&self, name: &ExprValue) -> EvalResult<ExprValue> {
        let name = self.text(name)?;
        match self.selected.get(name) {
            Some(&is_selected) => Ok(ExprValue::Bool(is_selected)),
            None => refuse!("there is no entry {name:?}"),
        }
    }

    /// Calls `function` on corresponding leaves of `trees`.
    fn map_function(&mut self, function: &ExprValue, trees: &ExprValue, call_span: TextSpan) -> EvalResult<ExprValue> {
        let trees = self.builder.list(trees)?;
        if trees.is_empty() {
            refuse!("there is nothing to map the function over");
        }
        // The function's own errors belong to its lines, not to a builtin, so the frame of `map` is set aside.
        let map_frame = self.frames.pop();
        let mapped = self.map_leaves(trees, &mut |this, leaves| {
            let arguments = leaves.iter().map(|leaf| CallArgument { label: None, value: leaf.clone() }).collect();
            this.call(function, arguments, call_span)
        });
        self.frames.extend(map_frame);
        mapped
    }

    fn number(&self, value: &ExprValue) -> EvalResult<Scalar> {
        match value.literal() {
            Some((number, _)) => Ok(number),
            None => self.builder.expected("a constant number", value),
        }
    }

    fn element_type(&self, value: &ExprValue) -> EvalResult<DType> {
        if let ExprValue::DType(dtype) = value {
            Ok(*dtype)
        } else {
            self.builder.expected("an element type such as `f32`", value)
        }
    }

    pub(super) fn text<'v>(&self, value: &'v ExprValue) -> EvalResult<&'v str> {
        if let ExprValue::Text(text) = value { Ok(text) } else { self.builder.expected("a string", value) }
    }

    /// Fails unless `condition` holds, with `values` in the place of each `{}` of `message`.
    fn assert(&self, condition: &ExprValue, message: &ExprValue, values: &ExprValue) -> EvalResult<ExprValue> {
        if self.builder.truth(condition, "the condition")? {
            return Ok(ExprValue::Nothing);
        }
        let template = self.text(message)?;
        let mut values = self.builder.list(values)?.iter();
        let mut filled = String::new();
        for segment in template.split_inclusive("{}") {
            if let Some(text) = segment.strip_suffix("{}")
                && let Some(value) = values.next()
            {
                filled += text;
                filled += &self.builder.show(value);
            } else {
                filled += segment;
            }
        }
        Err(EvalError::fault(filled, None))
    }
}

/// The elementwise function that an intrinsic stands for. Most have the name that the IR gives them.
fn elementwise_intrinsic(name: &str) -> Option<Elementwise> {
    match name {
        "floor_divide" => Some(Elementwise::FloorDiv),
        "maximum" => Some(Elementwise::Max),
        "minimum" => Some(Elementwise::Min),
        "where" => Some(Elementwise::Select),
        // These are elementwise in the IR, but take a type or a shape here.
        "cast" | "broadcast" => None,
        _ => name.trim_start_matches('_').parse().ok(),
    }
}

fn list_of_sizes(sizes: &[u64]) -> EvalResult<ExprValue> {
    ExprValue::list(sizes.iter().map(|&size| ExprValue::Int(size as i64)))
}
