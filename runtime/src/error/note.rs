//! Warnings and remarks. The runtime hands them to its caller, and prints none itself.

use super::quoted;
use std::fmt;
use tg_ir::types::DType;

/// Something that the user should know, and that stops nothing. Its `Display` is one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Note {
    /// Tensors in the weights that the model does not declare.
    Undeclared(Vec<String>),
    /// Tensors that had another element type than the model's.
    Converted { names: Vec<String>, from: String, to: DType },
    /// A checkpoint was resumed that had taken `steps`. `next_batch` is given if the inputs have batches.
    #[non_exhaustive]
    Resumed { steps: u64, next_batch: Option<BatchNumber> },
    /// The params that come from the weights, because the resumed checkpoint lacks them.
    FilledFromWeights(Vec<String>),
    /// The compiler's own state, such as error feedback, that was saved under other layouts and so starts at zero.
    CompilerStateReset(Vec<String>),
    /// The run takes more steps than there are batches left, so it goes on from the first.
    #[non_exhaustive]
    BatchesRepeat { batches: u64, steps: u64 },
    /// The batch on which a step failed with [`Error::OutOfRange`](super::Error::OutOfRange).
    #[non_exhaustive]
    FailedBatch { step: u64, batch: BatchNumber },
    /// The checkpoint's folder could not be locked, because its file system has no locks.
    NoFileLocks,
    /// This state has become infinite, and was saved all the same.
    InfiniteState(String),
    #[doc(hidden)]
    Rebalancing { step: u64, reason: String },
}

/// One of the batches of a run's inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchNumber {
    /// Counted from 1.
    pub number: u64,
    /// How many batches there are.
    pub count: u64,
}

impl fmt::Display for BatchNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "batch {} of {}", self.number, self.count)
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Undeclared(names) => {
                write!(f, "warning: the weights hold tensors that the model does not declare: {}", quoted(names))
            }
            Self::Converted { names, from, to } => write!(f, "note: converted {} from {from} to {to}", quoted(names)),
            Self::Resumed { steps, next_batch: None } => write!(f, "resuming after step {steps}"),
            Self::Resumed { steps, next_batch: Some(batch) } => write!(f, "resuming after step {steps}, with {batch}"),
            Self::FilledFromWeights(names) => {
                write!(f, "note: the weights give only what the checkpoint lacks: {}", quoted(names))
            }
            Self::CompilerStateReset(names) => {
                write!(f, "note: the layouts are new, so the compiler's state starts at zero: {}", quoted(names))
            }
            Self::BatchesRepeat { batches, steps } => {
                write!(f, "note: the {batches} batches run out within {steps} steps, and then start again")
            }
            Self::FailedBatch { step, batch } => write!(f, "step {step} fails, on {batch}"),
            Self::NoFileLocks => {
                f.write_str("warning: this file system has no locks, so nothing keeps a second run out of the folder")
            }
            Self::InfiniteState(name) => write!(f, "warning: the state `{name}` has infinite elements"),
            Self::Rebalancing { step, reason } => write!(f, "rebalancing after step {step}: {reason}"),
        }
    }
}
