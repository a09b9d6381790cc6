//! The transformations of tg and its cost model. This crate is internal: its API may change in any release.
//!
//! A module goes through [`simplify`] and [`partition`]. [`lower`] then runs [`communicate`], [`fuse`], [`arrange`],
//! [`select`], [`schedule`] and [`allocate`] to make a plan. [`cost`], [`simulate`] and [`solve`] serve
//! the search.

pub mod allocate;
pub mod arrange;
pub mod communicate;
pub mod compress;
pub mod cost;
pub mod domains;
pub mod dump;
pub mod fuse;
mod intervals;
pub mod lower;
mod numbering;
pub mod partition;
pub mod pipeline;
mod precision;
pub mod reserve;
pub mod schedule;
pub mod select;
pub mod simplify;
pub mod simulate;
pub mod solve;
