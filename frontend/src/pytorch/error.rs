//! Why a program was refused.

use std::collections::{BTreeMap, BTreeSet};
use tg_ir::spelling::printable;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PytorchError {
    #[error("it is damaged, or is not a program of torch.export ({0})")]
    Malformed(String),
    #[error("it has version {0} of PyTorch's schema, and only version {known} is supported", known = super::schema::VERSION)]
    Version(u32),
    /// For each thing that is not supported, the lines that have it.
    #[error("it has what is not supported:{}", list(.0))]
    Unsupported(BTreeMap<String, BTreeSet<String>>),
    #[error("{}", printable(.0))]
    Invalid(String),
    #[error("{}: {}: {cause}", printable(line), printable(operator))]
    Node { line: String, operator: String, cause: Box<PytorchError> },
    #[error("cannot start a thread to import it: {0}")]
    Thread(std::io::Error),
}

pub type Result<T> = std::result::Result<T, PytorchError>;

pub fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(PytorchError::Invalid(message.into()))
}

impl From<crate::diagnostics::EvalError> for PytorchError {
    fn from(error: crate::diagnostics::EvalError) -> Self {
        Self::Invalid(if let crate::diagnostics::EvalError::Fault(fault) = error {
            fault.message
        } else {
            String::new()
        })
    }
}

fn list(unsupported: &BTreeMap<String, BTreeSet<String>>) -> String {
    let mut text = String::new();
    for (what, lines) in unsupported {
        let lines: Vec<&str> = lines.iter().map(String::as_str).collect();
        text += &format!("\n  {}", printable(&format!("{what}, at {}", lines.join(", "))));
    }
    text
}
