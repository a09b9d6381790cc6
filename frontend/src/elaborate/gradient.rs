//! `grad`, in reverse mode: one walk back from the loss, which appends ordinary ops to the graph.
//!
//! The rules of linear ops are in `lower::adjoint`, and all others in `library/gradients.tg`. Nodes are visited in the
//! reverse of their order, so repeated layers get repeated backward ops, each with the line of its forward op.

use super::Elaborator;
use crate::diagnostics::{Outcome, refuse};
use crate::lower::value::Value;
use crate::lower::{Link, Total};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use tg_ir::graph::Node;
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Phase;
use tg_ir::op::{Attention, Elementwise, MultiResultOp, Op, OpResult, Reduction};
use tg_ir::types::Scalar;

/// The state of one walk.
struct Walk {
    /// The values that change with one of those that a gradient is wanted for.
    varying: FxHashSet<ValueId>,
    /// The values that have been reached but not yet visited.
    totals: BTreeMap<ValueId, Total>,
}

impl Walk {
    /// The gradient so far of `x`, if it matters.
    fn total(&mut self, x: ValueId) -> Option<&mut Total> {
        self.varying.contains(&x).then(|| self.totals.entry(x).or_default())
    }
}

impl Elaborator<'_> {
    pub(super) fn grad(&mut self, loss: &Value, x: &Value) -> Outcome<Value> {
        let loss = self.loss(loss)?;
        let wanted = self.wanted(x)?;
        let outer = self.build.origin;
        self.build.phase = Phase::Backward;
        let gradients = self.walk(loss, &wanted);
        (self.build.origin, self.build.phase) = (outer, Phase::Update);
        let gradients = gradients?;
        if gradients.is_empty() {
            refuse!(
                "the loss does not depend on the current value of {}", self.build.describe(x);
                "an assignment or an operation makes a new value, which an earlier loss has not used; \
                 and no gradient passes through `stop_gradient`, integers or bools"
            );
        }
        self.map_leaves(std::slice::from_ref(x), &mut |this, leaf| {
            let leaf = this.build.tensor(&leaf[0])?;
            let gradient = match gradients.get(&leaf) {
                Some(&gradient) => gradient,
                None => this.build.zeros(&this.build.ty(leaf).clone())?,
            };
            this.build.copy(gradient).map(Value::Tensor)
        })
    }

    /// `y` with the gradient that `link` says, given the corresponding leaf of `x`. Only float tensors have one.
    pub(super) fn relink(&mut self, y: &Value, x: &Value, link: impl Fn(ValueId) -> Link) -> Outcome<Value> {
        self.map_leaves(&[y.clone(), x.clone()], &mut |this, leaves| match *leaves {
            [Value::Tensor(y), Value::Tensor(x)] if this.build.ty(y).dtype.is_float() => {
                this.build.linked_copy(y, link(x)).map(Value::Tensor)
            }
            _ => this.build.dtype(&leaves[0]).map(|_| leaves[0].clone()),
        })
    }

    fn loss(&self, loss: &Value) -> Outcome<ValueId> {
        let Value::Tensor(tensor) = *loss else { return self.build.expected("a scalar tensor for the loss", loss) };
        let ty = self.build.ty(tensor);
        if !ty.dtype.is_float() {
            refuse!("the loss must be a float, but is {ty}"; "integers and bools have no gradient");
        }
        if ty.rank() > 0 {
            refuse!("the loss must be a scalar, but is {ty}"; "reduce it with `sum` or `mean`");
        }
        Ok(tensor)
    }

    /// The float leaves of `x`.
    fn wanted(&self, x: &Value) -> Outcome<FxHashSet<ValueId>> {
        let mut wanted = FxHashSet::default();
        for leaf in x.leaves() {
            let Value::Tensor(tensor) = *leaf else { return self.build.expected("tensors to differentiate by", leaf) };
            wanted.extend(self.build.ty(tensor).dtype.is_float().then_some(tensor));
        }
        if wanted.is_empty() {
            refuse!("{} holds no floats to differentiate by", self.build.describe(x); "integers and bools have no gradient");
        }
        Ok(wanted)
    }

    fn varying(&mut self, loss: ValueId, wanted: &FxHashSet<ValueId>) -> Outcome<FxHashSet<ValueId>> {
        let between = wanted.iter().min().map_or(0, |first| first.index())..loss.index() + 1;
        self.spend(between.len() / 4)?;
        let mut varying = wanted.clone();
        for value in between.map(ValueId::new) {
            let node = &self.build.graph[value];
            let sources = match self.build.link(value) {
                None => &node.operands[..],
                Some(Link::Same(x) | Link::Rule { x, .. }) => std::slice::from_ref(x),
                Some(Link::Stopped) => &[],
            };
            if node.ty.dtype.is_float() && sources.iter().any(|source| varying.contains(source)) {
                varying.insert(value);
            }
        }
        Ok(varying)
    }

    /// The gradient of each of `wanted` that `loss` depends on.
    fn walk(&mut self, loss: ValueId, wanted: &FxHashSet<ValueId>) -> Outcome<FxHashMap<ValueId, ValueId>> {
        let mut walk = Walk { varying: self.varying(loss, wanted)?, totals: BTreeMap::new() };
        let one = self.build.cast(&Value::Int(1), self.build.ty(loss).dtype)?;
        self.give(&mut walk, loss, &Value::Tensor(one))?;
        let mut gradients = FxHashMap::default();
        while let Some((value, total)) = walk.totals.pop_last() {
            let node = self.build.graph[value].clone();
            // The line of a declaration computes nothing, so what is left to do for one keeps the last line met.
            if !node.operands.is_empty() {
                self.build.origin = node.origin;
            }
            let g = self.build.settle(total, value)?;
            gradients.extend(wanted.contains(&value).then_some((value, g)));
            match self.build.link(value).cloned() {
                None => self.through_op(&mut walk, value, &node, g)?,
                Some(Link::Same(x)) => self.give(&mut walk, x, &Value::Tensor(g))?,
                Some(Link::Rule { x, rule, saved }) if walk.varying.contains(&x) => {
                    let term = self.apply(&rule, [g, value, x].map(Value::Tensor).into_iter().chain(saved))?;
                    self.give(&mut walk, x, &term)?;
                }
                Some(_) => {}
            }
        }
        Ok(gradients)
    }

    fn give(&mut self, walk: &mut Walk, x: ValueId, term: &Value) -> Outcome<()> {
        let Some(total) = walk.total(x) else { return Ok(()) };
        let term = self.build.tensor(term)?;
        self.build.accumulate(total, x, term)
    }

    /// Hands `g`, the gradient of `value`, on to the operands of its node.
    fn through_op(&mut self, walk: &mut Walk, value: ValueId, node: &Node, g: ValueId) -> Outcome<()> {
        if !node.operands.iter().any(|operand| walk.varying.contains(operand)) {
            return Ok(());
        }
        match &node.op {
            Op::Map(function) if !matches!(function, Elementwise::Broadcast | Elementwise::Cast) => {
                let operand = |&operand: &ValueId| match self.build.graph[operand].op {
                    Op::Constant(Scalar::Float(number)) => Value::Float(number),
                    _ => Value::Tensor(operand),
                };
                let operands: Vec<Value> = node.operands.iter().map(operand).collect();
                let rule = self.rule(&function.to_string());
                let terms = self.apply(&rule, [g, value].map(Value::Tensor).into_iter().chain(operands))?;
                node.operands.iter().zip(terms.leaves()).try_for_each(|(&x, term)| self.give(walk, x, term))
            }
            Op::Reduce { reduction: reduction @ (Reduction::Max | Reduction::Min), axes } => {
                let (x, axes) = (node.operands[0], Value::list(axes.iter().map(|&axis| Value::Int(axis as i64)))?);
                let rule = self.rule(&format!("reduce_{reduction}"));
                let term = self.apply(&rule, [Value::Tensor(g), Value::Tensor(x), axes])?;
                self.give(walk, x, &term)
            }
            Op::Result(OpResult { op: MultiResultOp::Attention(Attention { scale, .. }), index: 0 }) => {
                let operands = Value::list(node.operands.iter().copied().map(Value::Tensor))?;
                let arguments = [Value::Tensor(g), Value::Tensor(value), operands, Value::Float(scale.as_f64())];
                let terms = self.apply(&self.rule("attention"), arguments)?;
                node.operands.iter().zip(terms.leaves()).try_for_each(|(&x, term)| self.give(walk, x, term))
            }
            Op::Result(_) => refuse!(
                "the gradient of `attention` has no gradient of its own";
                "for second derivatives, write attention with `softmax` and `@`"
            ),
            Op::Concat { axis } => {
                let mut start = 0;
                node.operands.iter().try_for_each(|&x| {
                    let count = self.build.ty(x).shape[*axis];
                    let part = self.build.part(g, *axis, start, count)?;
                    start += count;
                    self.give(walk, x, &Value::Tensor(part))
                })
            }
            _ => node.operands.iter().enumerate().try_for_each(|(number, &x)| {
                walk.total(x).map_or(Ok(()), |total| self.build.pull_back(node, number, g, total))
            }),
        }
    }

    fn rule(&self, op: &str) -> Value {
        Value::Callable(self.builtins[format!("_{op}_backward").as_str()])
    }

    /// Calls a rule as if from the library's `grad`, so that a passed limit is reported at the program's call of that.
    fn apply(&mut self, rule: &Value, arguments: impl IntoIterator<Item = Value>) -> Outcome<Value> {
        let site = self.definitions[self.builtins["grad"]].name.span;
        self.call(rule, arguments.into_iter().map(|argument| (None, argument)).collect(), site)
    }
}
