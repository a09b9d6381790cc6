//! Sets of positions along one dimension, kept in a canonical form so that equal sets compare equal.
//!
//! A set is a pattern that repeats. The first two columns of a 1000×8 matrix, once that is flattened, are the run 0..2
//! with period 8, however many rows there are. Most operations work on one common period of their operands.

use crate::types::gcd;
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// Roughly how many steps of [`IndexSet::rank`] take the time of one step of [`IndexSet::intersection`].
const RANK_STEPS_PER_MERGE_STEP: u64 = 8;

/// A subset of `0..size`, as the sorted runs of its shortest period. Runs neither touch nor are empty.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct IndexSet {
    size: u64,
    period: u64,
    /// The start and end of each. Plans store them as pairs.
    runs: Vec<(u64, u64)>,
}

impl IndexSet {
    /// Beyond this many runs, listing them is slow enough for the search to look for another strategy.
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
        runs.dedup_by(|&mut (next_start, next_end), (_, last_end)| {
            let touches = next_start <= *last_end;
            if touches {
                *last_end = next_end.max(*last_end);
            }
            touches
        });
        match runs[..] {
            [] => Self { size, period: 1, runs },
            [(0, end)] if end == period => Self::full(size),
            _ => Self { size, period, runs }.with_shortest_period(),
        }
    }

    fn with_shortest_period(self) -> Self {
        // A last run that wraps round into the first counts as one with it.
        let (first_start, _) = self.runs[0];
        let (_, last_end) = self.runs[self.runs.len() - 1];
        let wraps = first_start == 0 && last_end == self.period;
        let run_count = self.runs.len() - usize::from(wraps);

        // A shorter pattern repeats a number of times that divides both the runs and the period.
        let most_repeats = gcd(run_count as u64, self.period);
        for repeats in (2..=most_repeats).rev().filter(|&repeats| most_repeats.is_multiple_of(repeats)) {
            let period = self.period / repeats;
            let first_runs = self.runs.iter().take_while(|&&(start, _)| start < period);
            let runs = first_runs.map(|&(start, end)| (start, end.min(period))).collect();
            let candidate = Self { size: self.period, period, runs };
            if candidate.runs().eq(self.pattern()) {
                return Self { size: self.size, ..candidate };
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
        // The empty and the full set have period 1. Their pattern is stretched to the limit, and not repeated.
        let stretch = if self.period == 1 { limit } else { 1 };
        let repeats = if self.period == 1 { limit.min(1) } else { limit / self.period };
        let repeated = (0..repeats).flat_map(move |repeat| {
            let base = repeat * self.period;
            self.pattern().map(move |run| base + run.start..base + run.end * stretch)
        });
        // The last run of one period may touch the first of the next.
        let mut repeated = repeated.peekable();
        std::iter::from_fn(move || {
            let mut run = repeated.next()?;
            while let Some(next) = repeated.next_if(|next| next.start == run.end) {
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
        // A set of period 1 is empty or full.
        if self.period == 1 || other.period == 1 {
            return if self.is_empty() || other.is_full() { self.clone() } else { other.clone() };
        }
        for (interval, repeated) in [(self, other), (other, self)] {
            if let [(start, end)] = interval.runs[..]
                && interval.period == interval.size
            {
                return repeated.clipped(start..end);
            }
        }
        let period = self.common_period(other);
        let mut our_runs = self.runs_below(period).peekable();
        let mut their_runs = other.runs_below(period).peekable();
        let mut runs = Vec::new();
        while let (Some(ours), Some(theirs)) = (our_runs.peek(), their_runs.peek()) {
            // Runs that do not meet give an empty range, which `periodic` drops.
            runs.push(ours.start.max(theirs.start)..ours.end.min(theirs.end));
            if ours.end < theirs.end {
                our_runs.next();
            } else {
                their_runs.next();
            }
        }
        Self::periodic(self.size, period, runs)
    }

    /// The members within `range`. It looks only at the periods that meet that.
    fn clipped(&self, range: Range<u64>) -> Self {
        let mut runs = Vec::new();
        for offset in (range.start / self.period..range.end.div_ceil(self.period)).map(|period| period * self.period) {
            let clip = |run: Range<u64>| (offset + run.start).max(range.start)..(offset + run.end).min(range.end);
            runs.extend(self.pattern().map(clip));
        }
        Self::new(self.size, runs)
    }

    /// How many runs the set has, at most.
    pub fn run_count(&self) -> u64 {
        if self.period == 1 { 1 } else { self.size / self.period * self.runs.len() as u64 }
    }

    /// The length of the intersection, usually in the time that the set with fewer runs takes.
    pub fn overlap(&self, other: &Self) -> u64 {
        let (few, many) = if self.run_count() <= other.run_count() { (self, other) } else { (other, self) };
        // Each rank goes through a whole pattern, so with two long ones it is quicker to walk along both.
        let rank_steps = few.run_count().saturating_mul(many.runs.len() as u64);
        if rank_steps / RANK_STEPS_PER_MERGE_STEP > many.run_count() {
            return self.intersection(other).len();
        }
        let period = self.common_period(other);
        let per_period: u64 = few.runs_below(period).map(|run| many.rank(run.end) - many.rank(run.start)).sum();
        per_period * (self.size / period)
    }

    pub fn union(&self, other: &Self) -> Self {
        let period = self.common_period(other);
        Self::periodic(self.size, period, self.runs_below(period).chain(other.runs_below(period)))
    }

    pub fn complement(&self) -> Self {
        let gap_starts = [0].into_iter().chain(self.pattern().map(|run| run.end));
        let gap_ends = self.pattern().map(|run| run.start).chain([self.period]);
        Self::periodic(self.size, self.period, gap_starts.zip(gap_ends).map(|(start, end)| start..end))
    }

    /// Where this set's members are in a shard that holds `superset`.
    pub fn within(&self, superset: &Self) -> Self {
        let period = self.common_period(superset);
        let runs = self.runs_below(period).map(|run| superset.rank(run.start)..superset.rank(run.end));
        Self::periodic(superset.len(), superset.rank(period).max(1), runs)
    }

    /// The members that are at `offsets` in a shard that holds this set.
    pub fn members_at(&self, offsets: Range<u64>) -> Self {
        let runs = self.runs().map(|run| {
            let run_offset = self.rank(run.start);
            let length = run.end - run.start;
            let start = offsets.start.saturating_sub(run_offset).min(length);
            let end = offsets.end.saturating_sub(run_offset).min(length);
            run.start + start..run.start + end
        });
        Self::new(self.size, runs)
    }

    /// The positions of a dimension viewed as (outer, size, inner) whose middle index is in this set.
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
        // Membership must depend on neither the outer index nor the inner one.
        let ignores_outer = (size * inner).is_multiple_of(self.period);
        let mut boundaries = self.runs.iter().flat_map(|&(start, end)| [start, end]).chain([self.period]);
        if !ignores_outer || !boundaries.all(|boundary| boundary.is_multiple_of(inner)) {
            return None;
        }
        let runs = self.pattern().map(|run| run.start / inner..run.end / inner);
        Some(Self::periodic(size, self.period / inner, runs))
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
