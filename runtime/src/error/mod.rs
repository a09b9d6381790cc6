//! What can go wrong when a plan is loaded or run, and what is only worth a remark.

mod code;
pub(crate) mod cuda;
mod note;
mod resume;

pub use code::CodeError;
pub use cuda::CudaError;
pub use note::{BatchNumber, Note};
pub use resume::ResumeError;

use std::path::{Path, PathBuf};
use std::{fmt, io};
use tg_ir::check::OutOfRange;
use tg_ir::ids::DeviceId;
use tg_ir::plan::{InvalidPlan, PlanFileError};
use tg_ir::types::{DType, TensorType};
use tg_ir::units::Bytes;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a tensor from the host is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Weights,
    Inputs,
}

/// Why a plan could not be loaded or run. Each message is complete in itself.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: String },
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: String },
    #[error("cannot load {}: {cause}", path.display())]
    PlanFile { path: PathBuf, cause: PlanFileError },
    #[error(transparent)]
    Invalid(#[from] InvalidPlan),
    #[error("the plan has no code: it was planned, but not compiled")]
    NoCode,
    #[error("the plan has both CPU and GPU devices, and the runtime drives only one kind at a time")]
    MixedTargets,
    #[error(transparent)]
    Code(#[from] CodeError),
    #[error("the plan has no entry `{name}`; it has {}", quoted(known))]
    NoEntry { name: String, known: Vec<String> },
    #[error("the plan has no {what} `{name}`{}", nearest_name_hint(nearest))]
    NoTensor { what: &'static str, name: String, nearest: Option<String> },
    #[error("the call was prepared for another plan")]
    ForeignCall,
    #[error("the {role} have no tensor `{name}` ({ty}){}", alternatives(nearest, present))]
    Missing { role: Role, name: String, ty: TensorType, nearest: Option<String>, present: Vec<String> },
    #[error("tensor `{name}` is {found}, and the model needs {needed}")]
    Mismatch { name: String, found: String, needed: TensorType },
    #[error("tensor `{name}` holds {value}, which does not fit in {dtype}")]
    DoesNotFit { name: String, value: String, dtype: DType },
    #[error(transparent)]
    OutOfRange(OutOfRange),
    #[error("an index was out of range in an earlier call, which left params or state wrong; load the plan again")]
    Spoilt,
    #[error("the {role} give `{name}` another value than the plan has for it; {}", contradiction_remedy(*role))]
    Contradiction { role: Role, name: String },
    #[error("cannot take the plan's weights from {}: {cause}; put its own there, or name the weights in --weights", path.display())]
    Sidecar { path: PathBuf, cause: String },
    #[error("the run has diverged: after step {step}, `{name}` has become {value}{}",
        if *is_kept { ", so the last checkpoint stays as it is" } else { ", so nothing is saved" })]
    Diverged { step: u64, name: String, value: &'static str, is_kept: bool },
    #[error("cannot resume from {}: {cause}", path.display())]
    #[non_exhaustive]
    Resume { path: PathBuf, cause: ResumeError },
    /// The folder to save to has a checkpoint that this run did not resume from.
    #[error(
        "{} holds the checkpoint of another run: give --resume to go on from it, --overwrite to replace it, or another folder",
        .0.display()
    )]
    FolderOccupied(PathBuf),
    /// The folder to save to is locked by another run, in this process or another.
    #[error("cannot write {}: another run is saving there", .0.display())]
    FolderLocked(PathBuf),
    /// A save was asked of a trainer without [`save_to`](crate::TrainerBuilder::save_to).
    #[error("a checkpoint cannot be saved, since no folder was given for it")]
    NoSaveFolder,
    #[error("input `{}` has {} batches, and `{}` has {}", names[0], counts[0], names[1], counts[1])]
    BatchCounts { names: [String; 2], counts: [u64; 2] },
    #[error("two params are stored as `{0}`, and their values now differ; give each a name of its own")]
    Untied(String),
    /// Several tensors are missing or do not match. The message has a line for each of the first few.
    #[error("{} tensors are missing or do not match:{}", .0.len(), indented_lines(.0))]
    Several(Vec<Error>),
    #[error("{what} needs {needed} of memory, and {}", available(*free))]
    Memory { what: String, needed: Bytes, free: Option<Bytes> },
    #[error("cannot start {threads} threads: {cause}")]
    Threads { threads: usize, cause: io::Error },
    #[error("the replicas of `{name}` differ: element {index:?} is {} on {} and {} on {}",
        values[0], devices[0], values[1], devices[1])]
    Replicas { name: String, index: Vec<u64>, devices: [DeviceId; 2], values: [String; 2] },
    #[error(transparent)]
    Cuda(#[from] CudaError),
    #[error("on {gpu}, {cause}")]
    Gpu { gpu: String, cause: CudaError },
    #[error("{0} applies only to a plan for GPUs, and this one is for CPUs")]
    OnlyForGpus(&'static str),
    #[error("{0}")]
    Hosts(String),
    #[error(
        "{whom} did not answer within {timeout:?}: it has stopped or failed, or waits for one that has, or --timeout is too short"
    )]
    Timeout { whom: String, timeout: std::time::Duration },
    #[error("{cause}\n  at {place}")]
    At { place: String, cause: Box<Error> },
    #[error("a device failed earlier, so the plan must be loaded again")]
    Abandoned,
}

impl Error {
    pub(crate) fn read(path: &Path, cause: impl fmt::Display) -> Self {
        Self::Read { path: path.into(), cause: cause.to_string() }
    }

    pub(crate) fn write(path: &Path, cause: impl fmt::Display) -> Self {
        Self::Write { path: path.into(), cause: cause.to_string() }
    }
}

/// How many items of a list a message shows.
const ITEMS_SHOWN: usize = 5;

/// The first few names in backticks, and how many more there are.
pub fn quoted(names: &[String]) -> String {
    let shown = names.iter().take(ITEMS_SHOWN).map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
    match names.len() {
        0 => "none".into(),
        1..=ITEMS_SHOWN => shown,
        count => format!("{shown} and {} more", count - ITEMS_SHOWN),
    }
}

fn contradiction_remedy(role: Role) -> &'static str {
    match role {
        Role::Weights => "the plan was compiled for that value, so run the model in its place, or change it there",
        Role::Inputs => "compile the model again with --const and these inputs",
    }
}

fn nearest_name_hint(nearest: &Option<String>) -> String {
    nearest.as_ref().map_or_else(String::new, |name| format!("; the nearest name is `{name}`"))
}

fn alternatives(nearest: &Option<String>, present: &[String]) -> String {
    if nearest.is_some() { nearest_name_hint(nearest) } else { format!("; they have {}", quoted(present)) }
}

fn indented_lines(errors: &[Error]) -> String {
    let mut lines: String = errors.iter().take(ITEMS_SHOWN).map(|error| format!("\n  {error}")).collect();
    if errors.len() > ITEMS_SHOWN {
        lines += &format!("\n  and {} more", errors.len() - ITEMS_SHOWN);
    }
    lines
}

fn available(free: Option<Bytes>) -> String {
    free.map_or_else(|| "the system refused it".into(), |free| format!("only {free} is free"))
}
