//! Loads and runs the plans that tg compiles.
//!
//! ```no_run
//! use tg_runtime::{Options, Session, TensorFiles, read_plan};
//!
//! let plan = read_plan("model.tgp".as_ref())?;
//! let weights = TensorFiles::open(["model.safetensors"])?;
//! let mut session = Session::load(plan, &weights, &Options::default())?;
//! for (name, tensor) in session.call("main", &TensorFiles::open(["inputs.npz"])?)? {
//!     println!("{name}: {}", tensor.ty);
//! }
//! # Ok::<(), tg_runtime::Error>(())
//! ```
//!
//! A [`Trainer`] calls an entry step after step over batches, and saves and resumes checkpoints.
//!
//! The runtime decides nothing: order, memory and communication are in the plan. A plan holds native code, and deserves
//! the trust that an executable does.
//!
//! Of a [`Plan`], only `to_bytes`, `from_bytes`, the `name`, `inputs`, `outputs` and `predicted` of its `entries`, and the
//! `name` and `ty` of each [`Port`] are promised. Its other fields belong to the compiler, and change with it.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod command_loop;
mod commands;
mod cpu;
mod cuda;
mod device;
#[doc(hidden)]
pub mod doctor;
#[doc(hidden)]
pub mod embedded;
mod error;
mod file;
mod host_memory;
mod hosts;
mod options;
#[doc(hidden)]
pub mod profile;
mod range_checks;
mod rendezvous;
mod session;
mod shard_map;
mod sharded_tensor;
#[doc(hidden)]
pub mod sidecar;
mod sync;
mod tensors;
mod thread_pool;
mod training;

#[doc(hidden)]
pub use cpu::code::{CpuCode, KernelFn};
#[doc(hidden)]
pub use cuda::{driver, has_cublas, ptx};
pub use error::{BatchNumber, CodeError, CudaError, Error, Note, ResumeError, Role};
pub use file::read_plan;
#[doc(hidden)]
pub use file::{FileContents, StagedFile, write_atomically};
#[doc(hidden)]
pub use hosts::World;
#[doc(hidden)]
pub use options::Unverified;
pub use options::{Options, TransportKind};
pub use session::{Call, Session};
pub use sidecar::weights_beside;
#[doc(hidden)]
pub use tensors::random_tensor;
pub use tensors::{OutputFile, Random, TensorFiles, TensorSource, TensorView};
pub use tg_ir::check::{Interval, OutOfRange};
pub use tg_ir::plan::{Plan, Port, ValueDomain};
pub use tg_ir::tensor::Tensor;
pub use tg_ir::types::{DType, Scalar, TensorType};
pub use tg_ir::units::Bytes;
pub use training::{Trainer, TrainerBuilder, TrainingEvent};
