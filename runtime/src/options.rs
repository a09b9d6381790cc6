//! How a plan is loaded.

use crate::hosts::World;
use std::sync::Arc;

/// How GPUs reach one another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum TransportKind {
    /// NCCL if it is installed, else peer copies between GPUs that allow them and host staging between the others
    #[default]
    Auto,
    /// NCCL's grouped sends and receives
    Nccl,
    /// Direct copies between GPUs
    Peer,
    /// Copies by way of pinned host memory
    Host,
}

/// How to load a plan. Write `Options { oversubscribe: true, ..Options::default() }`, since fields may be added.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Checks, whenever an output or a stored tensor is fetched, that all devices that hold an element agree on its
    /// bits. This reads every copy, so it is slow.
    pub check_replicas: bool,
    /// Only for GPUs.
    pub transport: TransportKind,
    /// Lets several devices of the plan share a GPU.
    pub oversubscribe: bool,
    /// Queues every kernel on a GPU by itself, instead of replaying CUDA graphs from the second call on.
    pub no_graphs: bool,
    /// Skips the verifier, so that a test can show what the verifier protects from.
    #[doc(hidden)]
    pub unverified: Option<Unverified>,
    /// The job that this process is one of. All must then make the same calls, and only the leader gets outputs.
    #[doc(hidden)]
    pub world: Option<Arc<World>>,
}

impl Options {
    /// Whether this process is alone, or leads its job.
    pub(crate) fn is_leader(&self) -> bool {
        self.world.as_ref().is_none_or(|world| world.is_leader())
    }
}

/// Consent to run a plan that has not been verified.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Unverified(());

impl Unverified {
    /// # Safety
    ///
    /// The plan must be valid, or be run on devices that catch its faults.
    pub unsafe fn new() -> Self {
        Self(())
    }
}
