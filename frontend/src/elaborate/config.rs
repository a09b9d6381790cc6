//! The builtins by which a program reads a model's folder: its `config.json`, and the names of its tensors.

use super::Elaborator;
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
            (ExprValue::Bool(_), _) if !setting.is_boolean() && !setting.is_null() => "true or false",
            (ExprValue::Text(_), _) if !setting.is_string() && !setting.is_null() => "a string",
            (_, value) => return Ok(value),
        };
        refuse!("{} is {setting} in config.json, but must be {wanted}", keys.join("."))
    }

    pub(super) fn has_weight(&self, ending: &ExprValue) -> EvalResult<ExprValue> {
        let ending = self.text(ending)?;
        let mut names = self.options.iter().flat_map(|options| &options.weight_names);
        Ok(ExprValue::Bool(names.any(|name| name.ends_with(ending))))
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
