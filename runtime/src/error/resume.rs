//! Why a checkpoint cannot be resumed.

use super::quoted;
use std::path::PathBuf;

/// The cause of an [`Error::Resume`](super::Error::Resume).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ResumeError {
    /// There is no checkpoint file at this path.
    #[error("there is no {}", .0.display())]
    NotFound(PathBuf),
    /// The file holds tensors, but no checkpoint's header.
    #[error("`--save` did not write it; to start from weights, use --weights")]
    NotACheckpoint,
    #[error("its header is malformed: {0}")]
    MalformedHeader(String),
    /// The format version is not one that this release reads.
    #[error("it has format version {found}, and this version of tg reads only 1 to {newest}")]
    #[non_exhaustive]
    UnknownVersion { found: u64, newest: u64 },
    /// Its tensors are not those of the plan. The text describes the first difference.
    #[error("it is a checkpoint of another model: {0}")]
    OtherModel(String),
    /// The plan needs these params, which the saved run did not use, and no weights were given.
    #[error("its run did not use {}, which this entry needs; give --weights", quoted(.0))]
    NeedsWeights(Vec<String>),
    /// The checkpoint has every param, and the weights that were given too have another value for this tensor.
    #[error("it has all the params, and --weights gives `{0}` another value; leave one out")]
    ConflictingWeights(String),
}
