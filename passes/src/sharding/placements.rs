//! Numbers for placements. A split may have thousands of sets, so it is hashed and examined only once.

use crate::Interner;
use tg_ir::layout::{IndexSet, Placement, ShardRanges};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PlacementId(usize);

impl PlacementId {
    pub const REPLICATED: Self = Self(0);
}

#[derive(Clone, Debug)]
pub struct PlacementInfo {
    pub placement: Placement,
    /// Whether every position is somewhere.
    pub is_complete: bool,
    pub overlaps: bool,
    pub is_fragmented: bool,
    /// The greatest fraction of the dimension that one coordinate has.
    pub fraction: f64,
}

impl PlacementInfo {
    /// The dimension and its ranges, if it is a split.
    pub fn split(&self) -> Option<(usize, &ShardRanges)> {
        if let Placement::Split { dim, ranges } = &self.placement { Some((*dim, ranges)) } else { None }
    }

    pub fn is_split(&self) -> bool {
        self.split().is_some()
    }

    pub fn splits(&self, dim: usize) -> bool {
        self.split().is_some_and(|(split_dim, _)| split_dim == dim)
    }

    pub fn is_partial(&self) -> bool {
        matches!(self.placement, Placement::Partial(_))
    }

    pub fn is_partition(&self) -> bool {
        self.is_complete && !self.overlaps
    }
}

#[derive(Clone, Debug)]
pub struct PlacementTable {
    numbering: Interner<Placement>,
    infos: Vec<PlacementInfo>,
}

impl Default for PlacementTable {
    fn default() -> Self {
        let mut table = Self { numbering: Interner::default(), infos: Vec::new() };
        table.id(Placement::Replicated);
        table
    }
}

impl PlacementTable {
    pub fn id(&mut self, placement: Placement) -> PlacementId {
        let (number, is_new) = self.numbering.insert_full(placement.clone());
        if is_new {
            let mut info =
                PlacementInfo { placement, is_complete: true, overlaps: false, is_fragmented: false, fraction: 1.0 };
            if let Placement::Split { ranges, .. } = &info.placement {
                let held = ranges.held();
                let lengths = ranges.0.iter().map(IndexSet::len);
                info.is_complete = held.is_full();
                info.overlaps = lengths.clone().sum::<u64>() > held.len();
                info.is_fragmented = ranges.is_fragmented();
                info.fraction = lengths.max().unwrap_or(0) as f64 / ranges.size().max(1) as f64;
            }
            self.infos.push(info);
        }
        PlacementId(number)
    }
}

impl std::ops::Index<PlacementId> for PlacementTable {
    type Output = PlacementInfo;

    fn index(&self, id: PlacementId) -> &PlacementInfo {
        &self.infos[id.0]
    }
}
