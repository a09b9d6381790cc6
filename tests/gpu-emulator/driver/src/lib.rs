//! Stand-ins for `libcuda`, `libcublas` and `libnccl` with any number of virtual GPUs, on which an unchanged program runs.
//!
//! One shared library plays all parts. [`VirtualGpus`] makes a command load it.
//!
//! Calls only queue work (`tasks`). It runs when the host waits, in a seeded order that keeps nothing but what streams
//! and events promise; `races` checks that those promises were enough.
//!
//! Conditions that a correct program can meet, such as too little memory, return the driver's own error codes. A bug
//! in the program is a *fault*: it is printed, and the process exits with [`FAULT_STATUS`], so no caller can overlook
//! it.

mod cuda;
mod failure;
mod handles;
mod nccl;
mod races;
mod settings;
mod streams;
mod system;
mod tasks;
mod work;

pub use failure::FAULT_STATUS;
pub use settings::{VirtualGpus, call_counts};
pub use tg_gpu_emulator::Architecture;
