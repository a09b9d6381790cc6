//! A functional PTX emulator that is stricter than hardware. It is test equipment, and says nothing about speed.
//!
//! Text is parsed (`ptx`), names are resolved to registers and addresses (`symbols`), and each instruction is decoded
//! once into a closure (`isa`) over the state of a block (`machine`). The `scheduler` runs the closures a warp at a
//! time. Whatever the emulator does not know is an error, and so is behaviour that the PTX ISA leaves undefined: see
//! [`Check`].
//!
//! [`run`] is the short way in. [`Module`], [`Kernel`] and [`GlobalMemory`] are for callers that keep memory between
//! launches.

pub mod conformance;
mod counters;
mod error;
mod footprint;
mod host;
mod isa;
mod kernel;
mod launch;
mod machine;
mod number;
mod ptx;
mod scheduler;
mod symbols;
mod target;
mod tensor_map;

pub use counters::{Count, Counts};
pub use error::{Check, Error, Fault};
pub use footprint::Footprint;
pub use host::{Argument, run};
pub use kernel::{Kernel, Module};
pub use launch::Launch;
pub use machine::{GlobalMemory, Snapshot};
pub use number::{Format, Rounding};
pub use target::{Architecture, Target};
pub use tensor_map::TensorMap;
