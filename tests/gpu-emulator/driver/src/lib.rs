//! Stand-ins for `libcuda`, `libcublas` and `libnccl` with any number of virtual GPUs, on which an unchanged program runs.
//!
//! One shared library plays all parts. [`VirtualGpus`] makes a command load it.
//!
//! Calls only queue work. It runs when the host waits, in a seeded order that keeps nothing but what streams and events
//! promise; `races` checks that those promises were enough.
//!
//! Each layer uses only those listed before it:
//! 1. `state` defines the objects behind the handles, and the graph of queued tasks.
//! 2. `system` holds them all behind one lock.
//! 3. `streams` queues commands, and `execution` runs them.
//! 4. `cuda` and `nccl` export the C functions.
//!
//! Conditions that a correct program can meet, such as too little memory, return the driver's own error codes. A bug
//! in the program is a *fault*: it is printed, and the process exits with [`FAULT_STATUS`], so no caller can overlook
//! it.

mod cuda;
mod execution;
mod failure;
mod handles;
mod nccl;
mod races;
mod settings;
mod state;
mod streams;
mod system;

pub use failure::FAULT_STATUS;
pub use settings::{VirtualGpus, call_counts};
pub use tg_gpu_emulator::Architecture;
