//! Loaded modules and their functions.

use std::sync::Arc;

use tg_gpu_emulator::{Kernel, Module};

use super::context::Context;
use crate::handles::Handle;

pub struct LoadedModule {
    pub context: Handle<Context>,
    pub module: Module,
}

pub struct Function {
    pub module: Handle<LoadedModule>,
    pub kernel: Arc<Kernel>,
    /// The dynamic shared memory that the host has opted in to.
    pub shared_opt_in: Option<usize>,
}
