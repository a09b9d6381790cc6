//! The collectives that a reshard can amount to.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum CollectiveKind {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    /// In these four, one rank of the group has everything before, or after.
    Broadcast,
    Reduce,
    Scatter,
    Gather,
    /// Moves only some elements, such as a halo, between some devices.
    Permute,
}
