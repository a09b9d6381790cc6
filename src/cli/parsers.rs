//! Parsers for the values of flags. Clap puts each error after the name of its flag.

use tg_ir::quantity::Quantity;
use tg_ir::units::{Bytes, Seconds};

/// A size with a unit, a plain count of bytes, or one with the binary suffix K, M or G of nccl-tests.
pub fn byte_size(text: &str) -> Result<Bytes, String> {
    if text == "0" {
        return Ok(Bytes(0));
    }
    let with_unit = match text.chars().next_back() {
        Some('0'..='9') => format!("{text} B"),
        Some('K' | 'M' | 'G' | 'k' | 'm' | 'g') => text.to_uppercase() + "iB",
        _ => text.into(),
    };
    quantity(&with_unit)
}

pub fn duration(text: &str) -> Result<Seconds, String> {
    quantity(text)
}

fn quantity<Q: Quantity>(text: &str) -> Result<Q, String> {
    Q::read(text).map_err(|error| format!("{error}; {}", error.help))
}

/// `NAME=VALUE`, of `-D`.
pub fn definition(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

/// `ENTRY=N`, of `--calls`.
pub fn call_count(text: &str) -> Result<(String, u64), &'static str> {
    if let Some((entry, count)) = text.split_once('=')
        && let Ok(count @ 1..) = count.parse::<u64>()
    {
        return Ok((entry.into(), count));
    }
    Err("expected an entry's name, `=` and a positive whole number")
}

pub fn fraction(text: &str) -> Result<f64, &'static str> {
    match text.parse() {
        Ok(number) if (0.0..1.0).contains(&number) => Ok(number),
        _ => Err("expected a number from 0 to below 1"),
    }
}
