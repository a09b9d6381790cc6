//! Evaluates expressions.
//!
//! An operand's error is often held, and passed on with `?` only once its siblings have been evaluated too. That is
//! how each of them comes to report its own.

use super::{Elaborator, collect_all};
use crate::diagnostics::{EvalError, EvalResult, refuse};
use crate::lower::value::{ExprValue, ValueTree, check_items};
use crate::pins;
use crate::source::TextSpan;
use crate::syntax::ast::{BlockExpr, CallArgument, ExprRef, ExpressionKind, Name, PinExpr, SliceBounds, Subscript};
use tg_ir::op::{Elementwise, Op};
use tg_ir::types::DType;

/// What to do with corresponding leaves.
pub(super) type OnLeaves<'f, 'a> = &'f mut dyn FnMut(&mut Elaborator<'a>, &[ExprValue]) -> EvalResult<ExprValue>;

/// The constants that are built in, apart from the element types.
const CONSTANTS: [(&str, ExprValue); 3] =
    [("None", ExprValue::None), ("inf", ExprValue::Float(f64::INFINITY)), ("nan", ExprValue::Float(f64::NAN))];

/// The built-in words that are offered for a misspelt name.
const SUGGESTED_WORDS: [&str; 13] =
    ["None", "inf", "true", "false", "f32", "bf16", "f16", "f64", "i64", "i32", "i8", "u8", "bool"];

/// Copying this many bytes of a string takes about as long as a step.
const TEXT_BYTES_PER_STEP: usize = 32;

/// What a name that is not a variable refers to.
pub(super) enum Global {
    Definition(usize),
    Constant(ExprValue),
}

impl<'a> Elaborator<'a> {
    pub(super) fn eval(&mut self, expression: ExprRef<'a>) -> EvalResult<ExprValue> {
        self.at(expression.span, |this| this.eval_kind(expression))
    }

    /// Evaluates and converts, so that a value of the wrong kind is reported where it is written.
    pub(super) fn eval_as<T>(
        &mut self,
        expression: ExprRef<'a>,
        convert: impl FnOnce(&mut Self, ExprValue) -> EvalResult<T>,
    ) -> EvalResult<T> {
        self.at(expression.span, |this| this.eval_kind(expression).and_then(|value| convert(this, value)))
    }

    pub(super) fn eval_integer(&mut self, expression: ExprRef<'a>, what: &str) -> EvalResult<i64> {
        self.eval_as(expression, |this, value| this.builder.integer(&value, what))
    }

    fn eval_kind(&mut self, expression: ExprRef<'a>) -> EvalResult<ExprValue> {
        match &expression.kind {
            ExpressionKind::Int(number) => Ok(ExprValue::Int(*number)),
            ExpressionKind::Float(number) => Ok(ExprValue::Float(*number)),
            ExpressionKind::Bool(truth) => Ok(ExprValue::Bool(*truth)),
            ExpressionKind::Text(text) => {
                self.spend(text.len() / TEXT_BYTES_PER_STEP)?;
                Ok(ExprValue::Text((*text).into()))
            }
            ExpressionKind::Name(text) => self.eval_name(Name { text, span: expression.span }),
            ExpressionKind::List(items) => ExprValue::list(collect_all(items.iter().map(|item| self.eval(item)))?),
            ExpressionKind::Repeat(item, count) => self.eval_repeat(item, count),
            ExpressionKind::Unary(operator, operand) => self.eval_unary(operator.text, operand),
            ExpressionKind::Binary(first, rest) => self.eval_binary(first, rest),
            ExpressionKind::Comparison(first, rest) => self.eval_comparison(first, rest),
            ExpressionKind::Call(callee, arguments) => self.eval_call(callee, arguments, expression.span),
            ExpressionKind::Field(base, name) => self.eval_field(base, *name),
            ExpressionKind::Index(base, subscripts) => self.eval_index(base, subscripts),
            ExpressionKind::Pinned(value, pin) => {
                let value = self.eval(value)?;
                self.apply_pin(value, pin)
            }
            ExpressionKind::If(condition, then, otherwise) => self.eval_if(condition, then, otherwise.as_ref()),
        }
    }

    /// `[item; count]`.
    fn eval_repeat(&mut self, item: ExprRef<'a>, count: ExprRef<'a>) -> EvalResult<ExprValue> {
        let item = self.eval(item);
        let count = self.eval_as(count, |this, count| this.builder.count(&count, "a length"))? as usize;
        check_items(count)?;
        self.spend(count)?;
        ExprValue::list(vec![item?; count])
    }

    fn eval_unary(&mut self, operator: &str, operand: ExprRef<'a>) -> EvalResult<ExprValue> {
        let operand = self.eval(operand)?;
        match operator {
            "-" => self.elementwise(Elementwise::Neg, &[operand]),
            "!" => self.elementwise(Elementwise::Not, &[operand]),
            // `+x` computes nothing, but is a new value for `grad`.
            _ => self.fresh(operand, self.builder.graph.len()),
        }
    }

    fn eval_call(
        &mut self,
        callee: ExprRef<'a>,
        arguments: &'a [CallArgument<'a, ExprRef<'a>>],
        span: TextSpan,
    ) -> EvalResult<ExprValue> {
        let callee = self.eval(callee);
        let arguments = collect_all(arguments.iter().map(|argument| {
            let value = self.eval(argument.value)?;
            Ok(CallArgument { label: argument.label, value })
        }));
        self.call(&callee?, arguments?, span)
    }

    fn eval_field(&mut self, base: ExprRef<'a>, name: Name<'a>) -> EvalResult<ExprValue> {
        let base = self.eval(base)?;
        self.at(name.span, |this| {
            let (tree, position) = this.field_number(&base, name.text)?;
            Ok(tree.items[position].clone())
        })
    }

    fn eval_index(&mut self, base: ExprRef<'a>, subscripts: &'a [Subscript<ExprRef<'a>>]) -> EvalResult<ExprValue> {
        let base = self.eval(base);
        let subscripts = self.eval_subscripts(subscripts)?;
        let value = self.builder.subscript(&base?, &subscripts)?;
        // A slice of a list copies its items.
        if let [Subscript::Slice(_)] = subscripts.as_slice()
            && let Some(items) = value.as_list()
        {
            self.spend(items.len())?;
        }
        Ok(value)
    }

    /// Only the branch that is taken is evaluated.
    fn eval_if(
        &mut self,
        condition: ExprRef<'a>,
        then: &'a BlockExpr<'a>,
        otherwise: Option<&'a BlockExpr<'a>>,
    ) -> EvalResult<ExprValue> {
        let holds = self.eval_as(condition, |this, condition| match condition {
            ExprValue::Tensor(_) => refuse!(
                "`if` needs a constant condition, but this is {}", this.builder.show(&condition);
                "choose between tensors with `where(condition, a, b)`"
            ),
            _ => this.builder.truth(&condition, "the condition"),
        })?;
        if holds {
            return self.eval_block(then);
        }
        match otherwise {
            Some(otherwise) => self.eval_block(otherwise),
            None => Ok(ExprValue::Nothing),
        }
    }

    /// Looks a name up among the definitions that its file can see. The program's hide the library's, but not from
    /// the library itself, which alone sees the builtins that start with `_`.
    pub(super) fn resolve_global(&self, name: Name<'a>) -> EvalResult<Global> {
        let text = name.text;
        let is_in_library = name.span.in_library();
        if !is_in_library && let Some(&number) = self.globals.get(text) {
            return Ok(Global::Definition(number));
        }
        if (is_in_library || !text.starts_with('_'))
            && let Some(&number) = self.builtins.get(text)
        {
            return Ok(Global::Definition(number));
        }
        if let Some((_, value)) = CONSTANTS.into_iter().find(|(constant, _)| *constant == text) {
            return Ok(Global::Constant(value));
        }
        match text.parse::<DType>() {
            Ok(dtype) => Ok(Global::Constant(ExprValue::DType(dtype))),
            Err(_) => Err(self.unknown_name(text)),
        }
    }

    fn unknown_name(&self, name: &str) -> EvalError {
        let message = format!("unknown name `{name}`");
        if self.effects.output_names.contains(name) {
            let help = "an output is not a variable: bind the value with `let` first";
            return EvalError::fault(message, Some(help.into()));
        }
        let variables = self.frames.last().into_iter().flat_map(|frame| frame.declared.iter());
        let public_builtins = self.builtins.keys().filter(|name| !name.starts_with('_'));
        let known = variables.chain(self.globals.keys()).chain(public_builtins).copied().chain(SUGGESTED_WORDS);
        EvalError::unknown(message, name, known)
    }

    fn eval_name(&mut self, name: Name<'a>) -> EvalResult<ExprValue> {
        if let Some(variable) = self.variable(name.text) {
            return variable.value.clone().ok_or(EvalError::Reported);
        }
        match self.resolve_global(name)? {
            Global::Constant(value) => Ok(value),
            Global::Definition(number) if self.is_stored(number) => self.stored_value(number),
            Global::Definition(number) => self.definition_value(number),
        }
    }

    /// `value` as a struct, and the position in it of the field `name`.
    pub(super) fn field_number<'v>(&self, value: &'v ExprValue, name: &str) -> EvalResult<(&'v ValueTree, usize)> {
        if let Some(tree) = value.as_tree()
            && let Some(record) = &tree.record
        {
            let names = record.fields.iter().map(|field| field.name.as_str());
            let Some(position) = names.clone().position(|field| field == name) else {
                let message = format!("the struct {} has no field `{name}`", record.name);
                return Err(EvalError::unknown(message, name, names));
            };
            return Ok((tree, position));
        }
        if matches!(value, ExprValue::Tensor(_)) && ["shape", "dtype"].contains(&name) {
            refuse!("a tensor has no fields"; "write `{name}(x)`");
        }
        refuse!("{} has no field `{name}`: it is not a struct", self.builder.describe(value))
    }

    pub(super) fn eval_subscripts(
        &mut self,
        subscripts: &'a [Subscript<ExprRef<'a>>],
    ) -> EvalResult<Vec<Subscript<ExprValue>>> {
        collect_all(subscripts.iter().map(|subscript| self.eval_subscript(subscript)))
    }

    fn eval_subscript(&mut self, subscript: &'a Subscript<ExprRef<'a>>) -> EvalResult<Subscript<ExprValue>> {
        match subscript {
            Subscript::At(index) => self.eval(index).map(Subscript::At),
            Subscript::Slice(bounds) => {
                let start = self.eval_optional(bounds.start);
                let stop = self.eval_optional(bounds.stop);
                let step = self.eval_optional(bounds.step);
                Ok(Subscript::Slice(SliceBounds { start: start?, stop: stop?, step: step? }))
            }
            Subscript::Ellipsis => Ok(Subscript::Ellipsis),
        }
    }

    fn eval_optional(&mut self, expression: Option<ExprRef<'a>>) -> EvalResult<Option<ExprValue>> {
        expression.map(|expression| self.eval(expression)).transpose()
    }

    /// `value on written`: a sharding constraint on each leaf.
    pub(super) fn apply_pin(&mut self, value: ExprValue, written: &PinExpr<'a>) -> EvalResult<ExprValue> {
        let pin = self.resolve_pin(written)?;
        self.at(written.span, |this| {
            this.map_leaves(&[value], &mut |this, leaf| {
                let tensor = this.builder.tensor(&leaf[0])?;
                let ty = this.builder.ty(tensor).clone();
                let checked_pin = pins::combine(&pin, None, "the value", &ty)?;
                this.builder.add(Op::Pin(checked_pin), &[tensor], ty).map(ExprValue::Tensor)
            })
        })
    }

    /// Operators of one precedence, applied from the left.
    fn eval_binary(&mut self, first: ExprRef<'a>, rest: &'a [(Name<'a>, ExprRef<'a>)]) -> EvalResult<ExprValue> {
        let mut left = self.eval(first);
        for (operator, right) in rest {
            let right = self.eval(right);
            left = self.at(operator.span, |this| this.apply_binary(operator.text, [left?, right?]));
        }
        left
    }

    fn apply_binary(&mut self, operator: &str, operands: [ExprValue; 2]) -> EvalResult<ExprValue> {
        let function = match operator {
            "+" => Elementwise::Add,
            "-" => Elementwise::Sub,
            "*" => Elementwise::Mul,
            "/" => Elementwise::Div,
            "%" => Elementwise::Mod,
            "&" => Elementwise::And,
            "|" => Elementwise::Or,
            "@" => return self.builder.matmul(&operands).map(ExprValue::Tensor),
            _ => unreachable!("the grammar has no operator `{operator}`"),
        };
        self.elementwise(function, &operands)
    }

    /// As in Python, `a < b < c` chains, which NumPy refuses for arrays.
    fn eval_comparison(&mut self, first: ExprRef<'a>, rest: &'a [(Name<'a>, ExprRef<'a>)]) -> EvalResult<ExprValue> {
        let expressions = std::iter::once(first).chain(rest.iter().map(|&(_, operand)| operand));
        let operands = collect_all(expressions.map(|operand| self.eval(operand)))?;
        let mut all_hold = true;
        for ((operator, _), pair) in rest.iter().zip(operands.windows(2)) {
            match self.at(operator.span, |this| this.compare(operator.text, &pair[0], &pair[1]))? {
                ExprValue::Bool(holds) => all_hold &= holds,
                value if rest.len() == 1 => return Ok(value),
                _ => refuse!(
                    "comparisons of tensors do not chain";
                    "`&` and `|` bind tighter than comparisons: write `(a < b) & (c < d)`"
                ),
            }
        }
        Ok(ExprValue::Bool(all_hold))
    }

    fn compare(&mut self, operator: &str, left: &ExprValue, right: &ExprValue) -> EvalResult<ExprValue> {
        // The IR has no `>` or `>=`, so those swap their operands.
        let (function, operands) = match operator {
            "==" => (Elementwise::Eq, [left, right]),
            "!=" => (Elementwise::Ne, [left, right]),
            "<" => (Elementwise::Lt, [left, right]),
            "<=" => (Elementwise::Le, [left, right]),
            ">" => (Elementwise::Lt, [right, left]),
            ">=" => (Elementwise::Le, [right, left]),
            _ => unreachable!("the grammar has no comparison `{operator}`"),
        };
        // Constants of one kind, such as two shapes, are equal or not as a whole, and so is anything with `None`.
        if matches!(function, Elementwise::Eq | Elementwise::Ne) {
            self.spend(left.size() + right.size())?;
            let has_none = *left == ExprValue::None || *right == ExprValue::None;
            if has_none || left.is_same_kind(right) && left.is_constant() && right.is_constant() {
                let are_equal = left.equals(right);
                return Ok(ExprValue::Bool(if function == Elementwise::Eq { are_equal } else { !are_equal }));
            }
        }
        self.elementwise(function, &operands.map(ExprValue::clone))
    }

    /// Applies `work` to corresponding leaves of trees that are alike, as JAX's `tree_map` does. A value that is no
    /// tree goes with every leaf.
    pub(super) fn map_leaves(&mut self, values: &[ExprValue], work: OnLeaves<'_, 'a>) -> EvalResult<ExprValue> {
        self.spend(values.len())?;
        let mut trees = values.iter().filter_map(|value| Some((value, value.as_tree()?)));
        let Some((first, first_tree)) = trees.next() else { return work(self, values) };
        for (other, other_tree) in trees {
            if !first_tree.is_like(other_tree) {
                refuse!(
                    "{} and {} are not alike", self.builder.describe(first), self.builder.describe(other);
                    "structs must have the same fields, and lists the same length"
                );
            }
        }
        let mut items = Vec::with_capacity(first_tree.items.len());
        for position in 0..first_tree.items.len() {
            let child = |value: &ExprValue| value.as_tree().map_or(value, |tree| &tree.items[position]).clone();
            let children: Vec<ExprValue> = values.iter().map(child).collect();
            items.push(self.deeper(|this| this.map_leaves(&children, work))?);
        }
        ExprValue::tree(first_tree.record.clone(), items)
    }

    pub(super) fn elementwise(&mut self, function: Elementwise, operands: &[ExprValue]) -> EvalResult<ExprValue> {
        self.map_leaves(operands, &mut |this, leaves| this.builder.elementwise(function, leaves))
    }
}
