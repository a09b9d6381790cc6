//! Why a model was refused.

use std::collections::BTreeMap;
use tg_ir::spelling::printable;
use tg_ir::types::TensorType;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OnnxError {
    #[error("it is truncated, or it is not an ONNX model ({0})")]
    Malformed(String),
    #[error("it uses opset {0}, and the latest that is supported is {latest}", latest = super::LATEST_OPSET)]
    Opset(i64),
    /// The names of the nodes of each operator.
    #[error("it uses operators that are not supported:{}", list_operators(.0))]
    Operators(BTreeMap<String, Vec<String>>),
    #[error("{what} has the type {found}, which is not supported")]
    Type { what: String, found: String },
    #[error("some dimensions of its inputs have no size: give {}", list_flags("-D", .0, "=SIZE"))]
    Unbound(Vec<String>),
    #[error("{flag:?}: {fault}")]
    Flag { flag: String, fault: String },
    #[error("--const {name:?}: the tensor is {found}, but the input is {declared}")]
    ConstantType { name: String, found: TensorType, declared: String },
    #[error("the tensor {name:?} {fault}")]
    Tensor { name: String, fault: String },
    #[error("{0:?} is used, but nothing before it defines it")]
    Undefined(String),
    #[error("{0:?} is defined twice")]
    Repeated(String),
    #[error(
        "{what} must be known when compiling, but depends on the model's inputs: give {} with --inputs",
        list_flags("--const", inputs, "")
    )]
    NotConstant { what: String, inputs: Vec<String> },
    #[error("{0}")]
    Invalid(String),
    #[error("node {name:?} ({}): {cause}", printable(operator))]
    Node { name: String, operator: String, cause: Box<OnnxError> },
    #[error("cannot start a thread to import it: {0}")]
    Thread(std::io::Error),
}

pub type Result<T> = std::result::Result<T, OnnxError>;

/// The most nodes of an unsupported operator that the error names.
const MAX_SHOWN_NODES: usize = 4;

/// A line for each operator, with its first nodes.
fn list_operators(operators: &BTreeMap<String, Vec<String>>) -> String {
    let mut text = String::new();
    for (operator, nodes) in operators {
        let shown: Vec<String> = nodes.iter().take(MAX_SHOWN_NODES).map(|node| format!("{node:?}")).collect();
        text += &format!("\n  {}: {}", printable(operator), shown.join(", "));
        if nodes.len() > MAX_SHOWN_NODES {
            text += &format!(" and {} more", nodes.len() - MAX_SHOWN_NODES);
        }
    }
    text
}

/// Flags as they are typed into a shell.
fn list_flags(flag: &str, names: &[String], suffix: &str) -> String {
    let mut flags = Vec::new();
    for name in names {
        let needs_quotes = !name.chars().all(|c| c.is_alphanumeric() || "_./:-".contains(c));
        if needs_quotes {
            let escaped = printable(name).replace('\'', r"'\''");
            flags.push(format!("{flag} '{escaped}{suffix}'"));
        } else {
            flags.push(format!("{flag} {name}{suffix}"));
        }
    }
    flags.join(" ")
}
