//! Ops with their attributes, printed and read.

use super::layouts;
use super::tokens::{TextResult, TokenReader};
use crate::layout::MeshAxis;
use crate::op::{Attention, Op, Stride, Subscripts};
use crate::types::Scalar;

/// Goes before the name of a result of attention that gives NaN for a query that sees nothing.
const UNGUARDED: &str = "unguarded_";

/// A NaN other than the usual one shows its bits.
fn scalar(value: Scalar) -> String {
    match value {
        Scalar::Float(x) if x.is_nan() && value != Scalar::Float(f64::NAN) => format!("nan({})", x.to_bits()),
        _ => value.to_string(),
    }
}

/// Steps are left out if all are 1.
fn slice_attributes(strides: &[Stride]) -> String {
    let starts: Vec<u64> = strides.iter().map(|stride| stride.start).collect();
    let steps: Vec<i64> = strides.iter().map(|stride| stride.step).collect();
    if steps.iter().all(|&step| step == 1) {
        format!("from {starts:?}")
    } else {
        format!("from {starts:?} step {steps:?}")
    }
}

/// An op without its operands, such as `reduce sum [0, 2]`. A pin takes the names of the mesh's `axes`.
pub fn op(op: &Op, axes: &[MeshAxis]) -> String {
    let attributes = match op {
        Op::Iota | Op::Map(_) | Op::Reshape | Op::Reshard | Op::Carry(_) | Op::Routed(_) => return op.name(),
        Op::Input(number) => number.to_string(),
        Op::Read(storage) => storage.0.to_string(),
        Op::Constant(value) => scalar(*value),
        Op::Reduce { reduction, axes } => format!("{reduction} {axes:?}"),
        Op::Contract(subscripts) | Op::Gather(subscripts) => format!("\"{subscripts}\""),
        Op::Scatter { subscripts, add } => format!("{} \"{subscripts}\"", if *add { "add" } else { "replace" }),
        Op::Grouped(form) => form.to_string(),
        Op::Transpose(order) => format!("{order:?}"),
        Op::Slice(strides) => slice_attributes(strides),
        Op::Pad { before, value } => format!("before {before:?} with {}", scalar(*value)),
        Op::Concat { axis } | Op::Scan { axis } | Op::TopK { axis } | Op::ArgSort { axis } => format!("axis {axis}"),
        Op::Window { axis, stride, dilation } => format!("axis {axis} stride {stride} dilation {dilation}"),
        Op::Result(result) => {
            let (attention, result) = result.attention().expect("the op is well formed");
            let guard = if attention.is_guarded { "" } else { UNGUARDED };
            let replacing = if attention.mask_replaces { " replacing" } else { "" };
            let softcap = attention.softcap.map(|cap| format!(" softcap {}", scalar(cap))).unwrap_or_default();
            let window = attention.window.map(|window| format!(" window {window}")).unwrap_or_default();
            let segments = if attention.has_segments { " segments" } else { "" };
            format!("{guard}{result} scale {}{replacing}{softcap}{window}{segments}", scalar(attention.scale))
        }
        Op::Pin(pin) => layouts::pin(pin, axes),
    };
    format!("{} {attributes}", op.name())
}

impl TokenReader<'_> {
    fn scalar(&mut self) -> TextResult<Scalar> {
        if self.take("nan") {
            if !self.take("(") {
                return Ok(Scalar::Float(f64::NAN));
            }
            let bits = self.number()?;
            self.expect(")")?;
            return Ok(Scalar::Float(f64::from_bits(bits)));
        }
        // A float has a point or an exponent, or is `inf`.
        if self.peek().contains(['.', 'e', 'E', 'f']) {
            self.parsed("a number").map(Scalar::Float)
        } else {
            self.number().map(Scalar::Int)
        }
    }

    fn subscripts(&mut self) -> TextResult<Subscripts> {
        let text = self.name()?;
        match Subscripts::parse(&text) {
            Some(subscripts) => Ok(subscripts),
            None => self.refuse(format!("{text:?} is not like \"ik,kj->ij\"")),
        }
    }

    fn strides(&mut self) -> TextResult<Vec<Stride>> {
        self.expect("from")?;
        let starts = self.numbers()?;
        let steps = if self.take("step") { self.numbers()? } else { vec![1; starts.len()] };
        if starts.len() != steps.len() {
            return self.refuse("a slice has as many steps as starts");
        }
        Ok(starts.into_iter().zip(steps).map(|(start, step)| Stride { start, step }).collect())
    }

    fn attention(&mut self) -> TextResult<Op> {
        let word = self.peek();
        let is_guarded = !word.starts_with(UNGUARDED);
        let Ok(result) = word.strip_prefix(UNGUARDED).unwrap_or(word).parse() else {
            return self.expected("a result of attention, such as `average`");
        };
        // So far the word has only been peeked at.
        self.name()?;
        self.expect("scale")?;
        let scale = self.scalar()?;
        let mask_replaces = self.take("replacing");
        let softcap = if self.take("softcap") { Some(self.scalar()?) } else { None };
        let window = if self.take("window") { Some(self.number()?) } else { None };
        let has_segments = self.take("segments");
        let attention =
            Attention { scale, softcap, window, has_segments, mask_replaces, is_guarded, shard_visibility: None };
        Ok(Op::of_attention(attention, result))
    }

    /// Any op but `input` and `read`, which refer to declarations.
    pub fn op(&mut self, axes: &[MeshAxis]) -> TextResult<Op> {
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
                self.expect("before")?;
                let before = self.numbers()?;
                self.expect("with")?;
                Op::Pad { before, value: self.scalar()? }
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
            "argsort" => Op::ArgSort { axis: self.labelled("axis")? },
            "grouped_matmul" => Op::Grouped(self.parsed("`rows`, `transposed_rows` or `weights`")?),
            "attention" => self.attention()?,
            "pin" => Op::Pin(self.pin(axes)?),
            "reshard" => Op::Reshard,
            _ => {
                if let Ok(function) = name.parse() {
                    Op::Map(function)
                } else if let Ok(carry) = name.parse() {
                    Op::Carry(carry)
                } else {
                    return self.refuse(format!("there is no op {name:?}"));
                }
            }
        })
    }
}
