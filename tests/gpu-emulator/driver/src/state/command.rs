//! What a stream can be asked to do.

use std::fmt;
use std::sync::Arc;

use tg_gpu_emulator::{Kernel, Launch};

use super::module::LoadedModule;
use super::nccl::call::NcclCall;
use crate::handles::Handle;

/// Host addresses are looked up when the command runs, so a buffer that was freed too early is a fault and not a crash.
#[derive(Clone)]
pub enum StreamCommand {
    /// Only orders other commands.
    Marker,
    Launch {
        module: Handle<LoadedModule>,
        kernel: Arc<Kernel>,
        launch: Launch,
        params: Vec<Vec<u8>>,
    },
    /// Repeats `pattern` `count` times. With a count of one, this is a copy that was staged from pageable memory.
    Fill {
        to: u64,
        pattern: Vec<u8>,
        count: usize,
    },
    Upload {
        to: u64,
        from_pinned: usize,
        bytes: usize,
    },
    Download {
        to_pinned: usize,
        from: u64,
        bytes: usize,
    },
    Copy {
        to: u64,
        from: u64,
        bytes: usize,
    },
    /// The NCCL calls that one group made on one stream.
    Communicate(Vec<NcclCall>),
}

impl fmt::Display for StreamCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            StreamCommand::Marker => write!(f, "an event"),
            StreamCommand::Launch { kernel, .. } => write!(f, "kernel `{}`", kernel.name()),
            StreamCommand::Fill { count: 2.., .. } => write!(f, "a fill"),
            StreamCommand::Fill { .. } | StreamCommand::Upload { .. } => write!(f, "a copy from the host"),
            StreamCommand::Download { .. } => write!(f, "a copy to the host"),
            StreamCommand::Copy { .. } => write!(f, "a device copy"),
            StreamCommand::Communicate(_) => write!(f, "an NCCL group"),
        }
    }
}
