//! The state of a running kernel. It knows nothing of the instructions that change it.
//!
//! A missing barrier is found by the happens-before order of `clocks`, not by an unfortunate interleaving.

mod address;
mod barriers;
mod clocks;
mod frame;
mod global;
mod mbarriers;
mod paths;
mod registers;
mod shared;
mod spaces;
mod warp;

pub(crate) use address::{Address, aligned, window};
pub(crate) use barriers::{Arrival, Barriers};
pub(crate) use clocks::Thread;
pub(crate) use frame::{Frame, InitialValue};
pub use global::{GlobalMemory, Snapshot};
pub(crate) use mbarriers::Progress;
pub(crate) use paths::{Path, PathState};
pub(crate) use registers::{ALL_LANES, Lanes, Mask, POISON, Predicate, Register, Registers, WARP_SIZE, lanes};
pub(crate) use shared::AccessKind;
pub(crate) use spaces::Memories;
pub(crate) use warp::{AsyncRead, Warp};
