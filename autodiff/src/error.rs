//! Why a gradient cannot be taken.

use tg_ir::types::TensorType;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum AutodiffError {
    #[error("there is no entry {0:?}")]
    NoEntry(String),
    #[error("there is no output {0:?} to take as the loss")]
    NoOutput(String),
    #[error("the output {0:?} exists already")]
    OutputTaken(String),
    #[error("a module must be differentiated before it is partitioned")]
    Partitioned,
    #[error("the loss must be a float, but is {0}")]
    LossNotFloat(TensorType),
    #[error("the loss must be a scalar, but is {0}")]
    LossNotScalar(TensorType),
    #[error("the loss does not depend on what it is differentiated by")]
    Independent,
    #[error("the gradient of `attention` has no gradient of its own")]
    SecondDerivativeOfAttention,
    #[error("{0} has no gradient")]
    NoRule(String),
    #[error("the gradient needs {0}, which has too many dimensions or elements")]
    TensorTooLarge(TensorType),
    #[error("the gradient has too many operations")]
    TooManyNodes,
}
