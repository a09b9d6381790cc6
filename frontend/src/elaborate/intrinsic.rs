//! The functions that the standard library declares without a body.

use super::Elaborator;
use crate::diagnostics::{Outcome, Stop, refuse};
use crate::lower::value::Value;
use crate::source::Span;
use crate::syntax::ast::Subscript;
use tg_autodiff::CustomGradient;
use tg_ir::op::{Elementwise, Reduction};
use tg_ir::types::DType;

impl<'a> Elaborator<'a> {
    /// `arguments` has one value for each parameter of the declaration.
    pub(super) fn intrinsic(&mut self, name: &str, arguments: &[Value], site: Span) -> Outcome<Value> {
        let function = match name {
            "floor_divide" => Some(Elementwise::FloorDiv),
            "maximum" => Some(Elementwise::Max),
            "minimum" => Some(Elementwise::Min),
            "where" => Some(Elementwise::Select),
            "cast" | "broadcast" => None,
            _ => name.trim_start_matches('_').parse().ok(),
        };
        if let Some(function) = function {
            return self.elementwise(function, arguments);
        }
        let first = &arguments[0];
        if name != "len" {
            self.spend(arguments.iter().map(Value::size).sum())?;
        }
        Ok(match (name, &arguments[1..]) {
            ("len", []) => Value::Int(self.length(first)?),
            ("shape", []) => {
                let sizes = match first {
                    Value::Tensor(tensor) => self.build.shape(*tensor),
                    _ => self.build.dtype(first).map(|_| Vec::new())?,
                };
                Value::list(sizes.into_iter().map(|size| Value::Int(size as i64)))?
            }
            ("dtype", []) => Value::DType(self.build.dtype(first)?),
            ("assert", [message, values]) => self.assert(first, message, values)?,
            ("is_selected", []) => match self.selected.get(self.text(first)?.as_str()) {
                Some(&is_selected) => Value::Bool(is_selected),
                None => refuse!("there is no entry {:?}", self.text(first)?),
            },
            ("map", [trees]) => {
                let trees = self.build.list(trees)?;
                if trees.is_empty() {
                    refuse!("there is nothing to map the function over");
                }
                // The function's own errors belong to its lines, not to a builtin.
                let own = self.frames.pop();
                let mapped = self.map_leaves(trees, &mut |this, leaves| {
                    this.call(first, leaves.iter().map(|leaf| (None, leaf.clone())).collect(), site)
                });
                self.frames.extend(own);
                mapped?
            }
            ("cast", [to]) => {
                let dtype = self.element_type(to)?;
                self.map_leaves(&arguments[..1], &mut |this, leaf| this.build.cast(&leaf[0], dtype).map(Value::Tensor))?
            }
            ("grad", [x]) => self.grad(first, x)?,
            ("stop_gradient", []) => self.with_gradient(first, first, |_, _| Ok(CustomGradient::Stop))?,
            ("_composite", [x, Value::Text(name), Value::Tree(saved)]) => {
                self.with_gradient(first, x, |build, x| {
                    Ok(CustomGradient::Composite { function: build.composite(name, x, &saved.items)?, x })
                })?
            }
            ("_leaves", []) => Value::list(first.leaves().into_iter().cloned())?,
            ("_is_tree", []) => Value::Bool(first.as_tree().is_some()),
            ("_is_constant", []) => Value::Bool(first.is_constant()),
            ("_common_dtype", []) => Value::DType(self.build.common_dtype(self.build.list(first)?)?),
            ("_integer", [what]) => Value::Int(self.build.integer(first, &self.text(what)?)?),
            ("_truncate", []) => match first.literal() {
                Some((number, _)) => Value::Int(number.as_i64()),
                None => return self.build.expected("a constant number", first),
            },
            ("_round_to_f32", []) => match first.literal() {
                Some((number, _)) => Value::Float(number.cast(DType::F32).as_f64()),
                None => return self.build.expected("a constant number", first),
            },
            ("_sizes", []) => Value::list(self.build.sizes(first)?.into_iter().map(|size| Value::Int(size as i64)))?,
            ("concat", [axis]) => self.build.concat(first, axis)?,
            ("stack", [axis]) => self.build.stack(first, axis)?,
            ("iota", [to]) => {
                Value::Tensor(self.build.iota(self.build.count(first, "a size")?, self.element_type(to)?)?)
            }
            ("einsum" | "_wide_einsum" | "_einsum_of_list", [operands]) => {
                let operands = self.build.list(operands)?;
                self.spend(operands.len().pow(2).saturating_mul(operands.len()).min(1 << 16))?;
                Value::Tensor(self.build.einsum(first, operands, name == "_wide_einsum")?)
            }
            ("_attend", [scale]) => self.build.attend(first, scale)?,
            ("_indices", [noun, size, window, mode]) => {
                let size = self.build.count(size, "a size")?;
                let window = self.build.count(window, "a size")?;
                let mode = self.build.mode(mode)?;
                Value::Tensor(self.build.indices(first, &self.text(noun)?, size, window, mode)?)
            }
            ("_check", [noun, intervals, guarded]) => {
                let value = self.build.tensor(first)?;
                let guarded = if let Value::Tensor(guarded) = guarded { Some(*guarded) } else { None };
                self.build.check(guarded, value, &self.text(noun)?, intervals)?;
                Value::Nothing
            }
            (_, others) => self.on_tensor(name, first, others)?,
        })
    }

    fn on_tensor(&mut self, name: &str, first: &Value, others: &[Value]) -> Outcome<Value> {
        let build = &mut self.build;
        let x = build.tensor(first)?;
        Ok(Value::Tensor(match (name, others) {
            ("_axis", [axis]) => return Ok(Value::Int(build.axis(x, axis)? as i64)),
            ("_slice", [start, size, axis]) => {
                let stop = Value::Int(build.integer(start, "a start")? + build.integer(size, "a size")?);
                return self.on_tensor("_stride", first, &[start.clone(), stop, Value::None, axis.clone()]);
            }
            ("_stride", [start, stop, step, axis]) => {
                let mut subscripts: Vec<_> =
                    (0..build.axis(x, axis)?).map(|_| Subscript::Slice([None, None, None])).collect();
                subscripts.push(Subscript::Slice([start, stop, step].map(|bound| Some(bound.clone()))));
                return build.subscript(first, &subscripts);
            }
            ("reshape", [sizes]) => build.reshape_to(x, sizes)?,
            ("transpose", [order]) => build.transpose_to(x, order)?,
            ("broadcast", [sizes]) => build.broadcast(x, &build.sizes(sizes)?)?,
            ("pad", [widths, value]) => build.pad(x, widths, value)?,
            ("_reduce_sum", [axis, keep]) => build.reduce_over(Reduction::Sum, x, axis, keep)?,
            ("_reduce_max", [axis, keep]) => build.reduce_over(Reduction::Max, x, axis, keep)?,
            ("_reduce_min", [axis, keep]) => build.reduce_over(Reduction::Min, x, axis, keep)?,
            ("_scan", [axis]) => build.scan(x, build.axis(x, axis)?)?,
            ("_top_positions", [k, axis]) => build.top_positions(x, build.count(k, "`k`")?, build.axis(x, axis)?)?,
            ("_sum_windows", [a, b, c, d]) => build.windows(x, [a, b, c, d], Reduction::Sum)?,
            ("_max_windows", [a, b, c, d]) => build.windows(x, [a, b, c, d], Reduction::Max)?,
            ("_gather", [Value::Tensor(ids), axis]) => build.gather(x, *ids, build.axis(x, axis)?)?,
            ("_gather_along", [Value::Tensor(ids), axis]) => build.gather_along(x, *ids, build.axis(x, axis)?)?,
            ("_scatter", [Value::Tensor(ids), rows, axis, Value::Bool(add)]) => {
                build.scatter(x, *ids, rows, build.axis(x, axis)?, *add)?
            }
            _ => unreachable!("the library declares and calls `{name}` as it is implemented"),
        }))
    }

    fn element_type(&self, value: &Value) -> Outcome<DType> {
        if let Value::DType(dtype) = value {
            Ok(*dtype)
        } else {
            self.build.expected("an element type such as `f32`", value)
        }
    }

    fn text(&self, value: &Value) -> Outcome<String> {
        if let Value::Text(text) = value { Ok(text.to_string()) } else { self.build.expected("a string", value) }
    }

    fn assert(&self, condition: &Value, message: &Value, values: &Value) -> Outcome<Value> {
        if self.build.truth(condition, "the condition")? {
            return Ok(Value::Nothing);
        }
        let template = self.text(message)?;
        let mut shown = self.build.list(values)?.iter().map(|value| self.build.show(value));
        let fill = |piece: &str| match (piece.strip_suffix("{}"), shown.next()) {
            (Some(text), Some(value)) => format!("{text}{value}"),
            _ => piece.into(),
        };
        Err(Stop::fault(template.split_inclusive("{}").map(fill).collect(), None))
    }
}
