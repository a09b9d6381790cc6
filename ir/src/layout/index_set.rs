//! Sets of positions along one dimension, kept in a canonical form so that equal sets compare equal.

use crate::types::gcd;
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// A subset of `0..size`, as the sorted runs of its shortest period. Runs neither touch nor are empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct IndexSet {
    size: u64,
    period: u64,
    runs: Vec<(u64, u64)>,
}

impl IndexSet {
    /// Beyond this many runs, listing them is slow enough for the search to look for another way.
    pub const MANY_RUNS: u64 = 4096;

    pub fn full(size: u64) -> Self {
        Self { size, period: 1, runs: if size == 0 { vec![] } else { vec![(0, 1)] } }
    }

    pub fn interval(size: u64, range: Range<u64>) -> Self {
        Self::new(size, [range])
    }

    /// The union of `runs`, clipped to `0..size`.
    pub fn new(size: u64, runs: impl IntoIterator<Item = Range<u64>>) -> Self {
        Self::periodic(size, size.max(1), runs)
    }

    /// The union of `runs`, clipped to `0..period` and repeated. The period divides `size`.
    pub fn periodic(size: u64, period: u64, runs: impl IntoIterator<Item = Range<u64>>) -> Self {
        let clipped = runs.into_iter().map(|run| (run.start, run.end.min(period).min(size)));
        let mut runs: Vec<(u64, u64)> = clipped.filter(|(start, end)| start < end).collect();
        runs.sort_unstable();
        runs.dedup_by(|next, last| {
            let touches = next.0 <= last.1;
            if touches {
                last.1 = last.1.max(next.1);
            }
            touches
        });
        match runs[..] {
            [] => Self { size, period: 1, runs },
            [(0, end)] if end == period => Self::full(size),
            _ => Self { size, period, runs }.with_shortest_period(),
        }
    }

    fn with_shortest_period(mut self) -> Self {
        // A last run that wraps round into the first counts as one with it.
        let wraps = self.runs[0].0 == 0 && self.runs[self.runs.len() - 1].1 == self.period;
        let most = gcd((self.runs.len() - usize::from(wraps)) as u64, self.period);
        for repeats in (2..=most).rev().filter(|&repeats| most.is_multiple_of(repeats)) {
            let period = self.period / repeats;
            let runs = self.runs.iter().take_while(|run| run.0 < period).map(|run| (run.0, run.1.min(period)));
            let shorter = Self { size: self.period, period, runs: runs.collect() };
            if shorter.runs().map(|run| (run.start, run.end)).eq(self.runs.iter().copied()) {
                self = Self { size: self.size, ..shorter };
                break;
            }
        }
        self
    }

    /// Whether the set is in canonical form. One that was read from a file may not be.
    pub fn is_well_formed(&self) -> bool {
        self.period > 0
            && self.size.is_multiple_of(self.period)
            && *self == Self::periodic(self.size, self.period, self.pattern())
    }

    /// The size of the dimension.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn period(&self) -> u64 {
        self.period
    }

    /// The runs of the first period.
    pub fn pattern(&self) -> impl ExactSizeIterator<Item = Range<u64>> + Clone + '_ {
        self.runs.iter().map(|&(start, end)| start..end)
    }

    /// The number of members in each period.
    pub fn per_period(&self) -> u64 {
        self.runs.iter().map(|(start, end)| end - start).sum()
    }

    /// The number of members.
    pub fn len(&self) -> u64 {
        self.per_period() * (self.size / self.period)
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.len() == self.size
    }

    /// The maximal runs of consecutive members, in order.
    pub fn runs(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        self.runs_below(self.size)
    }

    /// The maximal runs below `limit`, which is a multiple of the period.
    fn runs_below(&self, limit: u64) -> impl Iterator<Item = Range<u64>> + '_ {
        // The empty and the full set have period 1, and are taken in one step.
        let scale = if self.period == 1 { limit } else { 1 };
        let periods = if self.period == 1 { limit.min(1) } else { limit / self.period };
        let shifted = move |base: u64| self.pattern().map(move |run| base + run.start..base + run.end * scale);
        let mut pieces = (0..periods).flat_map(move |number| shifted(number * self.period)).peekable();
        std::iter::from_fn(move || {
            let mut run = pieces.next()?;
            while let Some(next) = pieces.next_if(|next| next.start == run.end) {
                run.end = next.end;
            }
            Some(run)
        })
    }

    /// The set as one range, if its members are consecutive. The empty set is `0..0`.
    pub fn as_interval(&self) -> Option<Range<u64>> {
        let mut runs = self.runs();
        let first = runs.next().unwrap_or(0..0);
        runs.next().is_none().then_some(first)
    }

    /// How many members are below `position`: for a member, its position in a shard that holds this set.
    pub fn rank(&self, position: u64) -> u64 {
        let within = position % self.period;
        let partial: u64 = self.runs.iter().map(|&(start, end)| end.min(within).saturating_sub(start)).sum();
        position / self.period * self.per_period() + partial
    }

    pub fn contains(&self, position: u64) -> bool {
        position < self.size && self.pattern().any(|run| run.contains(&(position % self.period)))
    }

    fn common_period(&self, other: &Self) -> u64 {
        self.period / gcd(self.period, other.period) * other.period
    }

    pub fn intersection(&self, other: &Self) -> Self {
        if self.period == 1 || other.period == 1 {
            return if self.is_empty() || other.is_full() { self.clone() } else { other.clone() };
        }
        let period = self.common_period(other);
        let (mut ours, mut theirs) = (self.runs_below(period).peekable(), other.runs_below(period).peekable());
        let mut runs = Vec::new();
        while let (Some(a), Some(b)) = (ours.peek(), theirs.peek()) {
            runs.push(a.start.max(b.start)..a.end.min(b.end));
            if a.end < b.end {
                ours.next()
            } else {
                theirs.next()
            };
        }
        Self::periodic(self.size, period, runs)
    }

    /// How many runs the set has, at most.
    pub fn run_count(&self) -> u64 {
        if self.period == 1 { 1 } else { self.size / self.period * self.runs.len() as u64 }
    }

    /// The length of the intersection, usually in the time that the set with fewer runs takes.
    pub fn overlap(&self, other: &Self) -> u64 {
        let (few, many) = if self.run_count() <= other.run_count() { (self, other) } else { (other, self) };
        // Each rank goes through a whole pattern, so with two long ones it is quicker to walk along both.
        if few.run_count().saturating_mul(many.runs.len() as u64) / 8 > many.run_count() {
            return self.intersection(other).len();
        }
        let period = self.common_period(other);
        few.runs_below(period).map(|run| many.rank(run.end) - many.rank(run.start)).sum::<u64>() * (self.size / period)
    }

    pub fn union(&self, other: &Self) -> Self {
        let period = self.common_period(other);
        Self::periodic(self.size, period, self.runs_below(period).chain(other.runs_below(period)))
    }

    pub fn complement(&self) -> Self {
        let starts = [0].into_iter().chain(self.runs.iter().map(|run| run.1));
        let ends = self.runs.iter().map(|run| run.0).chain([self.period]);
        Self::periodic(self.size, self.period, starts.zip(ends).map(|(start, end)| start..end))
    }

    /// Where this set's members are in a shard that holds `superset`.
    pub fn within(&self, superset: &Self) -> Self {
        let period = self.common_period(superset);
        let runs = self.runs_below(period).map(|run| superset.rank(run.start)..superset.rank(run.end));
        Self::periodic(superset.len(), superset.rank(period).max(1), runs)
    }

    /// The members that are at `places` in a shard that holds this set.
    pub fn members_at(&self, places: Range<u64>) -> Self {
        let runs = self.runs().map(|run| {
            let (first, length) = (self.rank(run.start), run.end - run.start);
            let member = |place: u64| run.start + place.saturating_sub(first).min(length);
            member(places.start)..member(places.end)
        });
        Self::new(self.size, runs)
    }

    /// The positions of a dimension viewed as (outer, size, inner) whose middle part is in this set.
    pub fn expand(&self, outer: u64, inner: u64) -> Self {
        let runs = self.pattern().map(|run| run.start * inner..run.end * inner);
        Self::periodic(outer * self.size * inner, (self.period * inner).max(1), runs)
    }

    /// The set that [`Self::expand`] would make this one from, if there is one.
    pub fn contract(&self, outer: u64, inner: u64) -> Option<Self> {
        let size = self.size.checked_div(outer * inner)?;
        if self.period == 1 {
            return Some(Self::periodic(size, 1, self.pattern()));
        }
        let mut ends = self.runs.iter().flat_map(|&(start, end)| [start, end]).chain([self.period]);
        ((size * inner).is_multiple_of(self.period) && ends.all(|end| end.is_multiple_of(inner))).then(|| {
            Self::periodic(size, self.period / inner, self.pattern().map(|run| run.start / inner..run.end / inner))
        })
    }

    /// The same fractions of a dimension of another `size`, if they end on whole positions.
    pub fn scaled(&self, size: u64) -> Option<Self> {
        let common = gcd(self.size, size).max(1);
        Some(self.contract(1, self.size / common)?.expand(1, size / common))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every subset of 0..8, built from its members one by one.
    fn subset(bits: u32) -> IndexSet {
        IndexSet::new(8, members(bits).into_iter().map(|member| member..member + 1))
    }

    fn members(bits: u32) -> Vec<u64> {
        (0..8).filter(|member| bits >> member & 1 == 1).collect()
    }

    #[test]
    fn operations_agree_with_bit_masks() {
        for a in 0..256 {
            assert!(subset(a).is_well_formed());
            assert_eq!(subset(a).runs().flatten().collect::<Vec<_>>(), members(a));
            assert_eq!(subset(a).complement(), subset(!a));
            assert_eq!(subset(a).expand(3, 2).contract(3, 2), Some(subset(a)));
            for b in 0..256 {
                assert_eq!(subset(a).intersection(&subset(b)), subset(a & b));
                assert_eq!(subset(a).overlap(&subset(b)), (a & b).count_ones().into());
                assert_eq!(subset(a).union(&subset(b)), subset(a | b));
                let positions = (0..).zip(members(b)).filter(|(_, member)| a >> member & 1 == 1);
                let expected = IndexSet::new(b.count_ones().into(), positions.map(|(at, _)| at..at + 1));
                assert_eq!(subset(a & b).within(&subset(b)), expected);
            }
        }
    }

    #[test]
    fn a_repeating_set_stays_small() {
        let set = IndexSet::interval(8, 2..4).expand(1 << 30, 64);
        assert_eq!((set.period(), set.pattern().len(), set.len()), (512, 1, 128 << 30));
        assert_eq!(set.contract(1 << 30, 256), None);
    }
}
