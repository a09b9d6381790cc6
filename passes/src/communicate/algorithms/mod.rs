//! The algorithms of collectives, each written once as a family of spanning trees.
//!
//! An algorithm gives every rank of a group a spanning tree of which it is the root, with a round for each edge. All
//! collectives follow from that. A block is all-gathered by sending it down its owner's tree, and reduce-scattered by
//! sending it up, with the rounds reversed. An all-reduce does the one and then the other, so each total is made by one
//! rank and all replicas have its bits. In an all-to-all, a block takes the path from its owner to its receiver.
//!
//! The trees are those of Thakur, Rabenseifner and Gropp, "Optimization of Collective Communication Operations in
//! MPICH" (2005), and of Sanders, Speck and Träff, "Two-tree algorithms for full bandwidth broadcast, reduction and
//! scan" (2009).
//!
//! All ranks here are group ranks: numbers from 0 within the group that runs the collective.

mod binary_tree;
mod butterfly;
mod collective_schedule;
mod hierarchical;
mod ring_all_reduce;
mod spanning_tree;

pub use collective_schedule::{AlgorithmChoice, CollectiveSchedule, PeerMessage, has_single_reducer};
pub use hierarchical::RankHierarchy;
