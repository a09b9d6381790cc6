//! Typed access to TOML values that remembers where each one stands, so that every error can point at its line.

use crate::load_error::{ParseError, ParseResult};
use std::ops::{Range, RangeInclusive};
use tg_ir::quantity::Quantity;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

pub(super) struct TomlTable<'a> {
    entries: &'a DeTable<'a>,
    pub span: Range<usize>,
}

/// A value of a file, and the key that it stands under.
#[derive(Clone, Copy)]
pub(super) struct TomlField<'a> {
    key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> TomlTable<'a> {
    pub fn root(document: &'a Spanned<DeTable<'a>>) -> Self {
        Self { entries: document.get_ref(), span: 0..0 }
    }

    /// Refuses the first key of the file that is not one of `known`.
    pub fn deny_unknown_keys(&self, known: &[&str]) -> ParseResult<()> {
        let unknown = self.entries.keys().filter(|key| !known.contains(&key.get_ref().as_ref()));
        match unknown.min_by_key(|key| key.span().start) {
            Some(key) => Err(ParseError::unknown(key.span(), "key", key.get_ref(), known.iter().copied())),
            None => Ok(()),
        }
    }

    pub fn get(&self, key: &'a str) -> Option<TomlField<'a>> {
        self.entries.get(key).map(|value| TomlField { key, value })
    }

    /// The value of `key`, or an error that suggests adding `example`.
    pub fn require(&self, key: &'a str, example: &str) -> ParseResult<TomlField<'a>> {
        self.get(key).ok_or_else(|| {
            let message = format!("`{key}` is missing");
            ParseError::new(self.span.clone(), message, format!("add `{example}`"))
        })
    }

    /// The table's `count`, from 1 to `max`. It is 1 if it is not given.
    pub fn count(&self, max: usize) -> ParseResult<usize> {
        match self.get("count") {
            Some(count) => count.integer(1..=max),
            None => Ok(1),
        }
    }

    /// The items of the list under `key`, which may be absent.
    pub fn list(&self, key: &'a str) -> Vec<TomlField<'a>> {
        self.get(key).map(TomlField::items).unwrap_or_default()
    }
}

impl<'a> TomlField<'a> {
    pub fn span(self) -> Range<usize> {
        self.value.span()
    }

    pub fn error(self, message: impl ToString, help: impl Into<String>) -> ParseError {
        ParseError::new(self.span(), message, help)
    }

    fn expected(self, what: &str, example: &str) -> ParseError {
        let key = self.key;
        self.error(format!("`{key}` must be {what}"), format!("write it like `{key} = {example}`"))
    }

    /// The items of a list. Anything else is a list of one.
    pub fn items(self) -> Vec<Self> {
        match self.value.get_ref() {
            DeValue::Array(items) => items.iter().map(|value| Self { value, ..self }).collect(),
            _ => vec![self],
        }
    }

    pub fn table(self) -> ParseResult<TomlTable<'a>> {
        match self.value.get_ref().as_table() {
            Some(entries) => Ok(TomlTable { entries, span: self.span() }),
            None => Err(self.expected("a table", "{ ... }")),
        }
    }

    /// A string that is safe to print.
    pub fn text(self) -> ParseResult<&'a str> {
        match self.value.get_ref().as_str() {
            Some(text) if text.trim().is_empty() || text.contains(char::is_control) => {
                Err(self.expected("text, with no control characters", "\"name\""))
            }
            Some(text) => Ok(text.trim()),
            None => Err(self.expected("a string", "\"...\"")),
        }
    }

    pub fn boolean(self) -> ParseResult<bool> {
        self.value.get_ref().as_bool().ok_or_else(|| self.expected("true or false", "true"))
    }

    fn number(self) -> Option<f64> {
        match self.value.get_ref() {
            DeValue::Integer(digits) => Some(i64::from_str_radix(digits.as_str(), digits.radix()).ok()? as f64),
            DeValue::Float(digits) => digits.as_str().parse().ok(),
            _ => None,
        }
    }

    /// A whole number in `range`. It may be written as a float, such as `8.0`.
    pub fn integer(self, range: RangeInclusive<usize>) -> ParseResult<usize> {
        let (min, max) = range.into_inner();
        match self.number() {
            Some(number) if number.fract() == 0.0 && (min as f64..=max as f64).contains(&number) => Ok(number as usize),
            _ => Err(self.expected(&format!("a whole number from {min} to {max}"), &min.to_string())),
        }
    }

    pub fn float(self, range: RangeInclusive<f64>) -> ParseResult<f64> {
        match self.number() {
            Some(number) if range.contains(&number) => Ok(number),
            _ => Err(self.expected(&format!("a number from {} to {}", range.start(), range.end()), "0.8")),
        }
    }

    /// A number with its unit, such as `"32 GB/s"`.
    pub fn quantity<Q: Quantity>(self) -> ParseResult<Q> {
        let key = self.key;
        if let Some(text) = self.value.get_ref().as_str() {
            return Q::read(text).map_err(|error| self.error(format!("`{key}`: {error}"), error.help));
        }
        let example = format!("\"{}\"", Q::EXAMPLE);
        if self.number().is_some() {
            return Err(self.error(format!("`{key}` has no unit"), format!("write it like {example}")));
        }
        Err(self.expected("a number and a unit, in quotes", &example))
    }
}
