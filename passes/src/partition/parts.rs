//! Numbers for layouts along one axis. A cut may have thousands of sets, so it is hashed and examined only once.

use crate::Interner;
use tg_ir::layout::{IndexSet, Placement};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PartId(usize);

impl PartId {
    pub const REPLICATED: Self = Self(0);
}

#[derive(Clone, Debug)]
pub struct Known {
    pub part: Placement,
    /// Whether every position is somewhere.
    pub is_complete: bool,
    pub overlaps: bool,
    /// The greatest fraction of the dimension that one coordinate has.
    pub fraction: f64,
}

#[derive(Clone, Debug)]
pub struct PartTable {
    numbering: Interner<Placement>,
    known: Vec<Known>,
}

impl Default for PartTable {
    fn default() -> Self {
        let mut table = Self { numbering: Interner::default(), known: vec![] };
        table.id(Placement::Replicated);
        table
    }
}

impl PartTable {
    pub fn id(&mut self, part: Placement) -> PartId {
        let (number, is_new) = self.numbering.insert_full(part.clone());
        if is_new {
            let (is_complete, overlaps, fraction) = match &part {
                Placement::Split { ranges: cut, .. } => {
                    let (held, lengths) = (cut.held(), || cut.0.iter().map(IndexSet::len));
                    let most = lengths().max().unwrap_or(0);
                    (held.is_full(), lengths().sum::<u64>() > held.len(), most as f64 / cut.size().max(1) as f64)
                }
                _ => (true, false, 1.0),
            };
            self.known.push(Known { part, is_complete, overlaps, fraction });
        }
        PartId(number)
    }
}

impl std::ops::Index<PartId> for PartTable {
    type Output = Known;

    fn index(&self, id: PartId) -> &Known {
        &self.known[id.0]
    }
}
