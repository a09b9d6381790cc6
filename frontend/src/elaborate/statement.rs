//! Blocks, variables and loops, which are unrolled.

use super::{Elaborator, LocalVariable};
use crate::diagnostics::{EvalError, EvalResult, refuse};
use crate::lower::value::ExprValue;
use crate::syntax::ast::{AstStatement, BindingPattern, BlockExpr, ExprRef, Name, Subscript};

impl<'a> Elaborator<'a> {
    pub(super) fn variable(&mut self, name: &str) -> Option<&mut LocalVariable> {
        self.frame().variables.get_mut(name)?.last_mut()
    }

    /// Declares a variable, which is poisoned if it has no `value`.
    pub(super) fn declare(&mut self, name: &'a str, value: Option<ExprValue>, mutable: bool) {
        let frame = self.frame();
        frame.variables.entry(name).or_default().push(LocalVariable { value, mutable });
        frame.declared.push(name);
    }

    /// Does `work`, then forgets the variables that it declared.
    fn scoped<T>(&mut self, work: impl FnOnce(&mut Self) -> EvalResult<T>) -> EvalResult<T> {
        let outer = self.frame().declared.len();
        let result = self.deeper(work);
        let frame = self.frame();
        for name in frame.declared.drain(outer..) {
            frame.variables.get_mut(name).and_then(Vec::pop);
        }
        result
    }

    pub(super) fn eval_block(&mut self, block: &'a BlockExpr<'a>) -> EvalResult<ExprValue> {
        self.scoped(|this| {
            let mut has_failed = false;
            let mut last_value = ExprValue::Nothing;
            for statement in &block.statements {
                // Past a syntax error, names and types are not to be trusted.
                if matches!(statement, AstStatement::Broken) {
                    return Err(EvalError::Reported);
                }
                this.steps += 1;
                // The program goes on after an error, to find others. A builtin does not, since its later
                // statements rely on its checks of the arguments.
                match this.eval_statement(statement) {
                    Ok(value) => last_value = value,
                    Err(error) if this.halted || this.is_in_builtin() => return Err(error),
                    Err(_) => has_failed = true,
                }
            }
            let result = match block.result {
                Some(result) => this.eval(result),
                None => Ok(last_value),
            };
            if has_failed { Err(EvalError::Reported) } else { result }
        })
    }

    fn is_in_builtin(&mut self) -> bool {
        self.frame().call.is_some_and(|call| call.function.span.in_library())
    }

    /// Only an `if` has a value.
    fn eval_statement(&mut self, statement: &'a AstStatement<'a>) -> EvalResult<ExprValue> {
        match statement {
            AstStatement::If(conditional) => return self.eval(conditional),
            AstStatement::Effect(expression) => {
                self.eval(expression)?;
            }
            AstStatement::Empty | AstStatement::Broken => {}
            AstStatement::Let { pattern, ty, value } => {
                let value = self.eval_as(value, |this, value| this.check_let_value(value, *ty));
                self.bind(pattern, value.ok())?;
            }
            AstStatement::Assign { place, value } => {
                // The left-hand side reports its errors even if the value has failed.
                let value = self.eval(value);
                self.at(place.span, |this| {
                    let lvalue = this.eval_lvalue(place)?;
                    this.assign(lvalue, &value?)
                })?;
            }
            AstStatement::Output { name, value } => self.eval_output(*name, value)?,
            AstStatement::For { pattern, over, until, body } => self.unroll_loop(pattern, over, *until, body)?,
        }
        Ok(ExprValue::Nothing)
    }

    fn check_let_value(&mut self, value: ExprValue, declared_type: Option<ExprRef<'a>>) -> EvalResult<ExprValue> {
        if value == ExprValue::Nothing {
            return self.builder.expected("a value", &value);
        }
        let Some(declared_type) = declared_type else { return Ok(value) };
        let ty = self.eval(declared_type)?;
        self.conform(&value, &ty, "the value")
    }

    fn eval_output(&mut self, name: Name<'a>, value: ExprRef<'a>) -> EvalResult<()> {
        let value = self.eval(value);
        self.at(name.span, |this| {
            if this.frames.len() > 1 {
                refuse!("only an entry has outputs"; "a function gives its last expression as its result");
            }
            if !this.effects.output_names.insert(name.text) {
                refuse!("the output `{}` is given twice", name.text);
            }
            this.add_output(name.text.into(), &value?)
        })
    }

    /// Declares the names of `pattern`. If no value fits it they are poisoned, so that their uses report nothing more.
    fn bind(&mut self, pattern: &'a BindingPattern<'a>, value: Option<ExprValue>) -> EvalResult<()> {
        let mut is_bound = value.is_some();
        match pattern {
            BindingPattern::Name { name, mutable } => {
                if let Some(value) = &value {
                    self.name_tensor(*name, value);
                }
                self.declare(name.text, value, *mutable);
            }
            BindingPattern::List(span, subpatterns) => {
                let items = self.at(*span, |this| this.unpack(value, subpatterns.len()));
                is_bound = items.is_ok();
                let mut items = items.unwrap_or_default().into_iter();
                for subpattern in subpatterns {
                    is_bound &= self.bind(subpattern, items.next()).is_ok();
                }
            }
        }
        if is_bound { Ok(()) } else { Err(EvalError::Reported) }
    }

    /// The items of a list that must have `count` of them.
    fn unpack(&self, value: Option<ExprValue>, count: usize) -> EvalResult<Vec<ExprValue>> {
        let value = value.ok_or(EvalError::Reported)?;
        match value.as_list() {
            Some(items) if items.len() == count => Ok(items.to_vec()),
            _ => self.builder.expected(&format!("{count} values"), &value),
        }
    }

    /// Names a tensor's node after the program's variable, for listings and reports.
    pub(super) fn name_tensor(&mut self, name: Name<'a>, value: &ExprValue) {
        if let ExprValue::Tensor(tensor) = value
            && !name.span.in_library()
            && name.text.len() <= crate::limits::NAME_BYTES
        {
            self.builder.graph.name(*tensor, name.text.into());
        }
    }

    /// `for pattern in over..until`, or with no `until`, a loop over the items of a list or the rows of a tensor.
    fn unroll_loop(
        &mut self,
        pattern: &'a BindingPattern<'a>,
        over: ExprRef<'a>,
        until: Option<ExprRef<'a>>,
        body: &'a BlockExpr<'a>,
    ) -> EvalResult<()> {
        let (indices, sequence) = match until {
            Some(until) => {
                let start = self.eval_integer(over, "a range");
                let end = self.eval_integer(until, "a range");
                (start?..end?, None)
            }
            None => self.eval_as(over, |this, sequence| Ok((0..this.length(&sequence)?, Some(sequence))))?,
        };
        for index in indices {
            let item = self.at(over.span, |this| match &sequence {
                Some(sequence) => this.builder.subscript(sequence, &[Subscript::At(ExprValue::Int(index))]),
                None => Ok(ExprValue::Int(index)),
            })?;
            self.scoped(|this| {
                this.bind(pattern, Some(item))?;
                this.eval_block(body)
            })?;
        }
        Ok(())
    }

    /// The number of items of a list, or the first size of a tensor.
    pub(super) fn length(&self, value: &ExprValue) -> EvalResult<i64> {
        match (value, value.as_list()) {
            (_, Some(items)) => Ok(items.len() as i64),
            (ExprValue::Tensor(tensor), _) if self.builder.ty(*tensor).rank() > 0 => {
                Ok(self.builder.ty(*tensor).shape[0] as i64)
            }
            _ => self.builder.expected("a list", value),
        }
    }
}
