//! Why a plan's machine code cannot run on this CPU.

use std::env::consts::ARCH;

/// Why machine code cannot run on this CPU.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CodeError {
    #[error("the plan's code is for {0} and this machine is {ARCH}; compile the model again for this machine")]
    Architecture(String),
    #[error("the plan's code needs {}, which this CPU lacks; compile the model again for this machine", .0.join(", "))]
    Features(Vec<String>),
    #[error("the plan's code is malformed: {0}")]
    Malformed(String),
    #[error("cannot map the plan's code: {0}")]
    Map(#[from] std::io::Error),
}

impl From<object::Error> for CodeError {
    fn from(error: object::Error) -> Self {
        Self::Malformed(error.to_string())
    }
}
