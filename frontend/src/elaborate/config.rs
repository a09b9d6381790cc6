//! The builtins by which a program reads a model's folder: its `config.json`, and the names of its tensors.

use super::Elaborator;
use crate::diagnostics::EvalResult;
use crate::lower::value::ExprValue;
use serde_json::Value;

impl Elaborator<'_> {
    /// `path` is a key, or a list of the keys of nested objects.
    pub(super) fn config(&self, path: &ExprValue, default: &ExprValue) -> EvalResult<ExprValue> {
        let mut setting = self.options.map(|options| &options.config);
        for key in path.leaves() {
            let key = self.text(key)?;
            setting = setting.and_then(|object| object.get(key));
        }
        setting.map_or(Ok(default.clone()), constant)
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
