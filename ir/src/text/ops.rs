//! Ops with their attributes, printed and read.

use super::layouts;
use super::tokens::{Read, Reader};
use crate::layout::Axis;
use crate::op::{Attention, Op, Stride, Subscripts};
use crate::types::Scalar;

/// A NaN other than the usual one shows its bits.
fn scalar(value: Scalar) -> String {
    match value {
        Scalar::Float(x) if x.is_nan() && value != Scalar::Float(f64::NAN) => format!("nan({})", x.to_bits()),
        _ => value.to_string(),
    }
}

/// An op without its operands, such as `reduce sum [0, 2]`. A pin takes the names of the mesh's `axes`.
pub fn op(op: &Op, axes: &[Axis]) -> String {
    let attributes = match op {
        Op::Iota | Op::Map(_) | Op::Reshape | Op::Reshard | Op::Carry(_) => return op.name(),
        Op::Input(number) => number.to_string(),
        Op::Read(storage) => storage.0.to_string(),
        Op::Constant(value) => scalar(*value),
        Op::Reduce { reduction, axes } => format!("{reduction} {axes:?}"),
        Op::Contract(subscripts) | Op::Gather(subscripts) => format!("\"{subscripts}\""),
        Op::Scatter { subscripts, add } => format!("{} \"{subscripts}\"", if *add { "add" } else { "replace" }),
        Op::Transpose(order) => format!("{order:?}"),
        Op::Slice(strides) => {
            let (starts, steps): (Vec<u64>, Vec<i64>) =
                strides.iter().map(|stride| (stride.start, stride.step)).unzip();
            if steps.iter().all(|&step| step == 1) {
                format!("from {starts:?}")
            } else {
                format!("from {starts:?} step {steps:?}")
            }
        }
        Op::Pad { before, value } => format!("before {before:?} with {}", scalar(*value)),
        Op::Concat { axis } | Op::Scan { axis } | Op::TopK { axis } => format!("axis {axis}"),
        Op::Window { axis, stride, dilation } => format!("axis {axis} stride {stride} dilation {dilation}"),
        Op::Attention(Attention { gives, scale, mask_replaces }) => {
            format!("{gives} scale {}{}", scalar(*scale), if *mask_replaces { " replacing" } else { "" })
        }
        Op::Pin(pin) => layouts::pin(pin, axes),
    };
    format!("{} {attributes}", op.name())
}

impl Reader<'_> {
    fn scalar(&mut self) -> Read<Scalar> {
        if self.take("nan") {
            if !self.take("(") {
                return Ok(Scalar::Float(f64::NAN));
            }
            let bits = self.number()?;
            return self.expect(")").map(|()| Scalar::Float(f64::from_bits(bits)));
        }
        if self.peek().contains(['.', 'e', 'E', 'f']) {
            self.parsed("a number").map(Scalar::Float)
        } else {
            self.number().map(Scalar::Int)
        }
    }

    fn subscripts(&mut self) -> Read<Subscripts> {
        let text = self.name()?;
        Subscripts::parse(&text).map_or_else(|| self.refuse(format!("{text:?} is not like \"ik,kj->ij\"")), Ok)
    }

    fn strides(&mut self) -> Read<Vec<Stride>> {
        self.expect("from")?;
        let starts = self.numbers()?;
        let steps = if self.take("step") { self.numbers()? } else { vec![1; starts.len()] };
        if starts.len() != steps.len() {
            return self.refuse("a slice has as many steps as starts");
        }
        Ok(starts.into_iter().zip(steps).map(|(start, step)| Stride { start, step }).collect())
    }

    /// Any op but `input` and `read`, which refer to declarations.
    pub fn op(&mut self, axes: &[Axis]) -> Read<Op> {
        let name = self.name()?;
        Ok(match name.as_str() {
            "constant" => Op::Constant(self.scalar()?),
            "iota" => Op::Iota,
            "reduce" => Op::Reduce { reduction: self.parsed("`sum`, `max` or `min`")?, axes: self.numbers()? },
            "contract" => Op::Contract(self.subscripts()?),
            "reshape" => Op::Reshape,
            "transpose" => Op::Transpose(self.numbers()?),
            "slice" => Op::Slice(self.strides()?),
            "pad" => {
                let before = self.expect("before").and_then(|()| self.numbers())?;
                Op::Pad { before, value: self.expect("with").and_then(|()| self.scalar())? }
            }
            "concat" => Op::Concat { axis: self.labelled("axis")? },
            "window" => Op::Window {
                axis: self.labelled("axis")?,
                stride: self.labelled("stride")?,
                dilation: self.labelled("dilation")?,
            },
            "gather" => Op::Gather(self.subscripts()?),
            "scatter" => {
                let add = self.take("add");
                if !add && !self.take("replace") {
                    return self.expected("`add` or `replace`");
                }
                Op::Scatter { subscripts: self.subscripts()?, add }
            }
            "scan" => Op::Scan { axis: self.labelled("axis")? },
            "topk" => Op::TopK { axis: self.labelled("axis")? },
            "attention" => Op::Attention(Attention {
                gives: self.parsed("what attention gives, such as `average`")?,
                scale: self.expect("scale").and_then(|()| self.scalar())?,
                mask_replaces: self.take("replacing"),
            }),
            "pin" => Op::Pin(self.pin(axes)?),
            "reshard" => Op::Reshard,
            _ => match name.parse().map(Op::Map).or_else(|_| name.parse().map(Op::Carry)) {
                Ok(op) => op,
                Err(_) => return self.refuse(format!("there is no op {name:?}")),
            },
        })
    }
}
