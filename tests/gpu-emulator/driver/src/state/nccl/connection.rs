//! The connections between the ranks of a communicator.

/// A connection is made when it is first used. The calls on one connection are matched in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum NcclConnection {
    /// The one that all collectives use.
    AllRanks,
    /// For sends and receives in one direction.
    Pair { from: usize, to: usize },
}
