//! The builtins by which a program reads a model's folder: its `config.json`, and which tensors it has.

use super::Elaborator;
use crate::Checkpoint;
use crate::diagnostics::{EvalResult, refuse};
use crate::lower::value::ExprValue;
use serde_json::Value;

impl Elaborator<'_> {
    /// `path` is a key, or a list of the keys of nested objects.
    pub(super) fn config(&self, path: &ExprValue, default: &ExprValue) -> EvalResult<ExprValue> {
        let keys: Vec<&str> = path.leaves().into_iter().map(|key| self.text(key)).collect::<EvalResult<_>>()?;
        let whole = self.options.map(|options| &options.config);
        let Some(setting) = keys.iter().fold(whole, |object, key| object?.get(key)) else { return Ok(default.clone()) };
        // The default says what kind of value the setting is.
        let wanted = match (default, constant(setting)?) {
            (ExprValue::Int(_), ExprValue::Float(number)) if number == f64::from(number as i32) => {
                return Ok(ExprValue::Int(number as i64));
            }
            (ExprValue::Int(_) | ExprValue::Float(_), _) if !setting.is_number() && !setting.is_null() => "a number",
            (ExprValue::Bool(_), ExprValue::None) => return Ok(ExprValue::Bool(false)),
            (ExprValue::Bool(_), _) if !setting.is_boolean() => "true or false",
            (ExprValue::Text(_), _) if !setting.is_string() && !setting.is_null() => "a string",
            (_, value) => return Ok(value),
        };
        refuse!("{} is {setting} in config.json, but must be {wanted}", keys.join("."))
    }

    pub(super) fn has_weight(&self, ending: &ExprValue) -> EvalResult<ExprValue> {
        Ok(ExprValue::Bool(self.weight_ending_in(ending)?.is_some()))
    }

    pub(super) fn weights_differ(&self, first: &ExprValue, second: &ExprValue) -> EvalResult<ExprValue> {
        let both = self.weight_ending_in(first)?.zip(self.weight_ending_in(second)?);
        let differ = both
            .zip(self.checkpoint())
            .is_some_and(|((first, second), checkpoint)| !checkpoint.are_equal(first, second));
        Ok(ExprValue::Bool(differ))
    }

    pub(super) fn weights_dtype(&self, default: &ExprValue) -> ExprValue {
        self.checkpoint().and_then(Checkpoint::main_dtype).map_or_else(|| default.clone(), ExprValue::DType)
    }

    fn checkpoint(&self) -> Option<&dyn Checkpoint> {
        self.options?.checkpoint.as_deref()
    }

    fn weight_ending_in(&self, ending: &ExprValue) -> EvalResult<Option<&str>> {
        let ending = self.text(ending)?;
        Ok(self.checkpoint().into_iter().flat_map(Checkpoint::tensor_names).find(|name| name.ends_with(ending)))
    }
}

fn constant(setting: &Value) -> EvalResult<ExprValue> {
    Ok(match setting {
        Value::Null => ExprValue::None,
        Value::Bool(truth) => ExprValue::Bool(*truth),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => ExprValue::Int(integer),
            None => ExprValue::Float(number.as_f64().unwrap_or(f64::NAN)),
        },
        Value::String(text) => ExprValue::Text(text.as_str().into()),
        Value::Array(items) => ExprValue::list(items.iter().map(constant).collect::<EvalResult<Vec<_>>>()?)?,
        Value::Object(fields) => ExprValue::list(fields.keys().map(|key| ExprValue::Text(key.as_str().into())))?,
    })
}
