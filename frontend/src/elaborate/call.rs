//! Calls, which are inlined, and the types that functions may declare.

use super::{CallSite, Elaborator};
use crate::diagnostics::{EvalError, EvalResult, refuse};
use crate::lower::value::ExprValue;
use crate::source::TextSpan;
use crate::syntax::ast::{AstItem, CallArgument, FunctionDecl, Name, Parameter, Passing, StructDecl};

/// Looking this many arguments up in one parameter takes about as long as a step.
const ARGUMENTS_PER_STEP: usize = 16;
/// The name of a struct that takes constants shows this many characters of them.
const MAX_SHOWN_CONSTANT_CHARS: usize = 100;

pub type EvaluatedArgument<'a> = CallArgument<'a, ExprValue>;

impl<'a> Elaborator<'a> {
    /// Inlines a call of a function, or makes the type of a struct that takes constants.
    pub(super) fn call(
        &mut self,
        callee: &ExprValue,
        arguments: Vec<EvaluatedArgument<'a>>,
        span: TextSpan,
    ) -> EvalResult<ExprValue> {
        let item = match callee {
            ExprValue::Callable(number) => Some(self.definitions[*number].item),
            _ => None,
        };
        match item {
            Some(AstItem::Function(function)) => {
                let given = self.match_arguments(function.name.text, &function.parameters, arguments)?;
                let call = CallSite { function: function.name, span };
                self.in_frame(Some(call), |this| this.inline_function(function, given, span))
            }
            Some(AstItem::Struct(record)) => {
                let given = self.match_arguments(record.name.text, &record.parameters, arguments)?;
                let call = CallSite { function: record.name, span };
                self.in_frame(Some(call), |this| this.instantiate_struct(record, given))
            }
            _ => refuse!("{} is not a function", self.builder.describe(callee)),
        }
    }

    fn instantiate_struct(
        &mut self,
        record: &'a StructDecl<'a>,
        given: Vec<Option<ExprValue>>,
    ) -> EvalResult<ExprValue> {
        let name = record.name.text;
        let constants = self.bind_parameters(name, &record.parameters, given)?;
        if let Some(tensor) = constants.iter().find(|value| !value.is_constant()) {
            return self.builder.expected(&format!("constants for `{name}`"), tensor);
        }
        let shown: Vec<String> = constants.iter().map(|value| self.builder.show(value)).collect();
        self.struct_type(record, format!("{name}({:.MAX_SHOWN_CONSTANT_CHARS$})", shown.join(", ")))
    }

    fn inline_function(
        &mut self,
        function: &'a FunctionDecl<'a>,
        given: Vec<Option<ExprValue>>,
        call_span: TextSpan,
    ) -> EvalResult<ExprValue> {
        let name = function.name;
        let arguments = self.bind_parameters(name.text, &function.parameters, given)?;
        let first_new_node = self.builder.graph.len();
        let mut result = match &function.body {
            Some(body) => self.eval_block(body)?,
            None => self.at(name.span, |this| this.intrinsic(name.text, &arguments, call_span))?,
        };

        // Apart from those that only rearrange trees, a builtin gives new values even if it has no work. What `grad`
        // takes to be one value then does not depend on the shapes.
        let program_calls_builtin = name.span.in_library() && !call_span.in_library();
        let only_rearranges = name.text == "map" || name.text == "concat" && result.as_tree().is_some();
        if program_calls_builtin && !only_rearranges && !result.is_constant() {
            result = self.fresh(result, first_new_node)?;
        }

        let Some(declared_type) = function.result else { return Ok(result) };
        self.eval_as(declared_type, |this, ty| this.conform(&result, &ty, &format!("the result of `{}`", name.text)))
    }

    /// `result`, with a copy for each leaf that comes before `first_new_node` or is a shared constant.
    pub(super) fn fresh(&mut self, result: ExprValue, first_new_node: usize) -> EvalResult<ExprValue> {
        self.map_leaves(&[result], &mut |this, leaf| this.builder.fresh(&leaf[0], first_new_node))
    }

    /// Gives each parameter its argument, or none where the default applies.
    fn match_arguments(
        &mut self,
        function: &str,
        parameters: &'a [Parameter<'a>],
        arguments: Vec<EvaluatedArgument<'a>>,
    ) -> EvalResult<Vec<Option<ExprValue>>> {
        self.spend(parameters.len() * (1 + arguments.len() / ARGUMENTS_PER_STEP))?;
        let mut positional = Vec::new();
        let mut labelled = Vec::new();
        for CallArgument { label, value } in arguments {
            match label {
                Some(label) => labelled.push((label, value)),
                None => positional.push(value),
            }
        }
        let mut given = match_positional(function, parameters, positional)?;
        for (label, value) in labelled {
            self.at(label.span, |_| match_labelled(function, parameters, label, value, &mut given))?;
        }
        for (parameter, argument) in parameters.iter().zip(&given) {
            if argument.is_none() && parameter.is_required() {
                refuse!("`{function}` needs an argument for `{}`", parameter.name.text);
            }
        }
        Ok(given)
    }

    /// Declares the parameters one by one, so that a type or a default can use those before it. Gives their values.
    fn bind_parameters(
        &mut self,
        function: &str,
        parameters: &'a [Parameter<'a>],
        given: Vec<Option<ExprValue>>,
    ) -> EvalResult<Vec<ExprValue>> {
        let mut values = Vec::new();
        for (parameter, argument) in parameters.iter().zip(given) {
            let value = self.parameter_value(function, parameter, argument)?;
            self.declare(parameter.name.text, Some(value.clone()), parameter.mutable);
            values.push(value);
        }
        Ok(values)
    }

    /// The argument or else the default, with the parameter's type and pin applied.
    fn parameter_value(
        &mut self,
        function: &str,
        parameter: &'a Parameter<'a>,
        argument: Option<ExprValue>,
    ) -> EvalResult<ExprValue> {
        let mut value = match (argument, parameter.passing) {
            (Some(value), _) => value,
            (None, Passing::Default(default)) => self.eval(default)?,
            (None, _) => ExprValue::None,
        };
        let is_left_out = value == ExprValue::None && !parameter.is_required();
        if is_left_out {
            return Ok(value);
        }
        if let Some(ty) = parameter.ty {
            let ty = self.eval(ty)?;
            value = self.conform(&value, &ty, &format!("`{}` of `{function}`", parameter.name.text))?;
        }
        match &parameter.pin {
            Some(pin) => self.apply_pin(value, pin),
            None => Ok(value),
        }
    }

    /// Checks `value` against a type, which a literal takes. An element type alone allows any shape, and constants.
    pub(super) fn conform(&mut self, value: &ExprValue, ty: &ExprValue, what: &str) -> EvalResult<ExprValue> {
        self.spend(1)?;
        let builder = &mut self.builder;
        match (value, ty) {
            (ExprValue::Tree(tree), ExprValue::Tree(types)) if tree.is_like(types) => {
                let mut items = Vec::new();
                for (position, (item, ty)) in tree.items.iter().zip(&types.items).enumerate() {
                    items.push(self.conform(item, ty, &format!("{what}, at `{}`,", tree.key(position)))?);
                }
                ExprValue::tree(types.record.clone(), items)
            }
            (ExprValue::Tensor(tensor), ExprValue::Type(ty)) if builder.ty(*tensor) == &**ty => Ok(value.clone()),
            (ExprValue::Tensor(tensor), ExprValue::DType(dtype)) if builder.ty(*tensor).dtype == *dtype => {
                Ok(value.clone())
            }
            (_, ExprValue::Type(ty)) if ty.rank() == 0 && builder.fits(value, ty.dtype) => {
                // Equal constants share a node, but each of these must have a gradient of its own.
                let scalar = builder.tensor_of(value, ty.dtype)?;
                builder.copy(scalar).map(ExprValue::Tensor)
            }
            (ExprValue::Int(number), ExprValue::DType(dtype)) if dtype.is_float() => {
                Ok(ExprValue::Float(*number as f64))
            }
            (_, ExprValue::DType(dtype)) if builder.fits(value, *dtype) => Ok(value.clone()),
            (_, ExprValue::Tree(_) | ExprValue::Type(_) | ExprValue::DType(_)) => {
                refuse!("{what} must be {}, but is {}", builder.show(ty), builder.describe(value))
            }
            _ => builder.expected(&format!("a type for {what}"), ty),
        }
    }
}

/// For each parameter, the one of `arguments` that it takes by position.
fn match_positional(
    function: &str,
    parameters: &[Parameter<'_>],
    arguments: Vec<ExprValue>,
) -> EvalResult<Vec<Option<ExprValue>>> {
    let count = arguments.len();
    let mut remaining = arguments.into_iter();
    let mut given = Vec::with_capacity(parameters.len());
    for parameter in parameters {
        given.push(match parameter.passing {
            Passing::Required | Passing::Optional => remaining.next(),
            Passing::Rest => Some(ExprValue::list(remaining.by_ref())?),
            Passing::Default(_) => None,
        });
    }
    if remaining.len() == 0 {
        return Ok(given);
    }
    let taken = count - remaining.len();
    let message = format!("`{function}` takes {taken} argument(s) by position, but {count} are given");
    let first_default = parameters.iter().find(|parameter| !parameter.is_positional());
    let help = first_default.map(|default| format!("defaults are passed by name, as in `{}: ...`", default.name.text));
    Err(EvalError::fault(message, help))
}

/// Puts `value` into the slot of `given` that belongs to the parameter named `label`.
fn match_labelled(
    function: &str,
    parameters: &[Parameter<'_>],
    label: Name<'_>,
    value: ExprValue,
    given: &mut [Option<ExprValue>],
) -> EvalResult<()> {
    let names = parameters.iter().map(|parameter| parameter.name.text);
    let Some(position) = names.clone().position(|name| name == label.text) else {
        return Err(EvalError::unknown(format!("`{function}` has no parameter `{}`", label.text), label.text, names));
    };
    if given[position].replace(value).is_some() {
        refuse!("`{}` is given twice", label.text);
    }
    Ok(())
}
