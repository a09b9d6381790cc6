//! How one dimension is shared out along one mesh axis.

use super::IndexSet;
use serde::{Deserialize, Serialize};
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

/// The positions along one dimension or factor that each coordinate of a mesh axis has.
#[derive(Clone, Debug, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ShardRanges(pub Arc<[IndexSet]>);

impl PartialEq for ShardRanges {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

/// An axis may have thousands of coordinates, and a few of them tell nearly all splits apart.
impl Hash for ShardRanges {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let first_two = &self.0[..self.0.len().min(2)];
        (self.0.len(), first_two, self.0.last()).hash(state);
    }
}

impl FromIterator<IndexSet> for ShardRanges {
    fn from_iter<I: IntoIterator<Item = IndexSet>>(sets: I) -> Self {
        Self(sets.into_iter().collect())
    }
}

/// Chunk `number` of `range`, divided into `chunks` whose sizes differ by at most one, larger first.
pub fn even_chunk(range: &Range<u64>, chunks: usize, number: usize) -> Range<u64> {
    let number = number as u64;
    let length = range.end - range.start;
    let small_size = length / chunks as u64;
    let large_chunks = length % chunks as u64;
    let start = range.start + number * small_size + number.min(large_chunks);
    start..start + small_size + u64::from(number < large_chunks)
}

impl ShardRanges {
    /// The even split of `size` along an axis of `axis_size`, inside axes of the `outer` sizes that split the same
    /// dimension. Each chunk that those make is shared out again.
    pub fn even(size: u64, outer: &[usize], axis_size: usize) -> Self {
        let mut chunks: Vec<Range<u64>> = std::iter::once(0..size).collect();
        for &count in outer {
            let mut smaller_chunks = Vec::new();
            for chunk in &chunks {
                smaller_chunks.extend((0..count).map(|number| even_chunk(chunk, count, number)));
            }
            chunks = smaller_chunks;
        }
        let sets = (0..axis_size).map(|coordinate| {
            let runs = chunks.iter().map(|chunk| even_chunk(chunk, axis_size, coordinate));
            IndexSet::new(size, runs)
        });
        sets.collect()
    }

    /// The size of the dimension.
    pub fn size(&self) -> u64 {
        self.0[0].size()
    }

    pub fn map(&self, change: impl FnMut(&IndexSet) -> IndexSet) -> Self {
        self.0.iter().map(change).collect()
    }

    pub fn try_map(&self, change: impl FnMut(&IndexSet) -> Option<IndexSet>) -> Option<Self> {
        self.0.iter().map(change).collect()
    }

    /// Whether some coordinate has too many runs for listing them to be cheap.
    pub fn is_fragmented(&self) -> bool {
        self.0.iter().any(|set| set.run_count() > IndexSet::MANY_RUNS)
    }

    /// The positions that some coordinate has.
    pub fn held(&self) -> IndexSet {
        // Sets of one period are united by one sort, which matters on a long axis.
        let mut non_empty = self.0.iter().filter(|set| !set.is_empty());
        if let Some(first) = non_empty.next()
            && non_empty.all(|set| set.period() == first.period())
        {
            return IndexSet::periodic(self.size(), first.period(), self.0.iter().flat_map(IndexSet::pattern));
        }
        self.0[1..].iter().fold(self.0[0].clone(), |union, set| union.union(set))
    }

    /// Whether every position belongs to exactly one coordinate.
    pub fn is_partition(&self) -> bool {
        self.0.iter().map(IndexSet::len).sum::<u64>() == self.size() && self.held().is_full()
    }

    /// Whether every coordinate has as many positions.
    pub(crate) fn has_equal_shards(&self) -> bool {
        self.0.iter().all(|set| set.len() == self.0[0].len())
    }
}
