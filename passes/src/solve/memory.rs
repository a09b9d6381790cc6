//! The memory limit as a list of constraints, or **rows**: one for each moment at which the limit could be passed and
//! at which the set of live usages is maximal. No other moment needs checking.

use std::ops::Range;

use super::budget::StepBudget;
use super::network::{BLOCKED, ChoiceCosts, CostNetwork, LiveBytesByChoice, is_blocked, merge_equal_intervals};
use super::segment_tree::ExcessTree;

pub struct MemoryConstraints {
    /// The bytes by which each row is over the limit when every usage is at its smallest. Usually negative.
    pub min_excess: Vec<i128>,
    /// For each variable, what it holds beyond its smallest.
    pub usages: Vec<Vec<ExtraBytes>>,
    /// The steps of one visit to every usage and row.
    pub scan_steps: usize,
}

/// The bytes that each choice of a variable holds over some rows, beyond the smallest choice.
pub struct ExtraBytes {
    pub rows: Range<usize>,
    pub bytes: Vec<i128>,
    /// The same as floats, for pricing.
    pub float_bytes: Vec<f64>,
}

/// The sum at each of `count` positions of values that each cover a range of them.
pub fn sum_over_ranges(count: usize, values: impl Iterator<Item = (Range<usize>, i128)>) -> Vec<i128> {
    // The differences between neighbouring sums are written first, and then added up.
    let mut sums = vec![0; count + 1];
    for (range, value) in values {
        sums[range.start] += value;
        sums[range.end] -= value;
    }
    sums.pop();
    for position in 1..count {
        sums[position] += sums[position - 1];
    }
    sums
}

/// Some times in rising order, which give intervals small coordinates.
pub struct Breakpoints {
    times: Vec<u64>,
}

impl Breakpoints {
    /// The times at which some interval starts or ends.
    pub fn new<'a>(intervals: impl Iterator<Item = &'a Range<u64>>) -> Self {
        let mut times: Vec<u64> = intervals.flat_map(|interval| [interval.start, interval.end]).collect();
        times.sort_unstable();
        times.dedup();
        Self { times }
    }

    pub fn len(&self) -> usize {
        self.times.len()
    }

    /// The positions of the times that lie in `interval`.
    pub fn positions(&self, interval: &Range<u64>) -> Range<usize> {
        let start = self.times.partition_point(|&time| time < interval.start);
        let end = self.times.partition_point(|&time| time < interval.end);
        start..end
    }
}

fn min_bytes(usage: &LiveBytesByChoice) -> i128 {
    usage.bytes.iter().copied().min().unwrap_or(0)
}

fn max_bytes(usage: &LiveBytesByChoice) -> i128 {
    usage.bytes.iter().copied().max().unwrap_or(0)
}

/// The positions at which the set of live ranges is maximal: one is about to end, and one has started since the last
/// such position.
fn maximal_positions(count: usize, ranges: &[Range<usize>]) -> Vec<usize> {
    let mut has_start = vec![false; count];
    let mut has_end = vec![false; count];
    for range in ranges {
        has_start[range.start] = true;
        has_end[range.end] = true;
    }
    let mut positions = Vec::new();
    let mut has_grown = false;
    for position in 0..count.saturating_sub(1) {
        has_grown |= has_start[position];
        if has_grown && has_end[position + 1] {
            positions.push(position);
            has_grown = false;
        }
    }
    positions
}

/// What one variable's choice adds to the rows, which are at `row_times`.
fn extra_bytes(usages: &[LiveBytesByChoice], row_times: &Breakpoints) -> Vec<ExtraBytes> {
    // These count their intervals in rows, so that usages that cover the same rows merge.
    let mut by_rows = Vec::new();
    for usage in usages {
        let rows = row_times.positions(&usage.interval);
        let smallest = min_bytes(usage);
        if !rows.is_empty() && smallest < max_bytes(usage) {
            let bytes = usage.bytes.iter().map(|bytes| bytes - smallest).collect();
            by_rows.push(LiveBytesByChoice { interval: rows.start as u64..rows.end as u64, bytes });
        }
    }
    merge_equal_intervals(&mut by_rows);
    let extras = by_rows.into_iter().map(|LiveBytesByChoice { interval, bytes }| ExtraBytes {
        rows: interval.start as usize..interval.end as usize,
        float_bytes: bytes.iter().map(|&bytes| bytes as f64).collect(),
        bytes,
    });
    extras.collect()
}

impl MemoryConstraints {
    pub fn new(network: &CostNetwork, limit: Option<u64>, budget: &StepBudget) -> Self {
        let limit = i128::from(limit.unwrap_or(u64::MAX));
        let all_usages = network.usages.iter().flatten();
        budget.spend(200 * all_usages.clone().count());
        let breakpoints = Breakpoints::new(all_usages.clone().map(|usage| &usage.interval));
        let ranges: Vec<Range<usize>> =
            all_usages.clone().map(|usage| breakpoints.positions(&usage.interval)).collect();
        let min_live =
            sum_over_ranges(breakpoints.len(), ranges.iter().cloned().zip(all_usages.clone().map(min_bytes)));
        let max_live = sum_over_ranges(breakpoints.len(), ranges.iter().cloned().zip(all_usages.map(max_bytes)));

        let mut row_positions = maximal_positions(breakpoints.len(), &ranges);
        row_positions.retain(|&position| max_live[position] > limit);
        let row_times =
            Breakpoints { times: row_positions.iter().map(|&position| breakpoints.times[position]).collect() };
        let min_excess: Vec<i128> = row_positions.iter().map(|&position| min_live[position] - limit).collect();

        let usages: Vec<Vec<ExtraBytes>> =
            network.usages.iter().map(|usages| extra_bytes(usages, &row_times)).collect();
        let usage_steps: usize = usages.iter().flatten().map(|usage| 10 + usage.bytes.len()).sum();
        Self { scan_steps: 4 * min_excess.len() + usage_steps, min_excess, usages }
    }

    pub fn row_count(&self) -> usize {
        self.min_excess.len()
    }

    /// The bytes by which each row is over the limit, when `bytes_of` gives the size of each usage of each variable.
    fn excess_with(&self, bytes_of: impl Fn(usize, &ExtraBytes) -> i128) -> Vec<i128> {
        let bytes_of = &bytes_of;
        let ranges = self.usages.iter().enumerate().flat_map(|(variable, usages)| {
            usages.iter().map(move |usage| (usage.rows.clone(), bytes_of(variable, usage)))
        });
        let mut excess = sum_over_ranges(self.row_count(), ranges);
        for (excess, min_excess) in excess.iter_mut().zip(&self.min_excess) {
            *excess += min_excess;
        }
        excess
    }

    /// The bytes by which each row is over the limit.
    pub fn excess(&self, choices: &[usize]) -> Vec<i128> {
        self.excess_with(|variable, usage| usage.bytes[choices[variable]])
    }

    /// Blocks the choices that would pass the limit by more than `allowance` even if all else were at its smallest
    /// unblocked size. Returns an overflow that no unblocked assignment goes below.
    pub fn block_oversized(&self, costs: &mut ChoiceCosts, allowance: i128) -> i128 {
        let least_excess = ExcessTree::new(&self.excess_with(|variable, usage| usage.min_unblocked(&costs[variable])));
        for (costs, usages) in costs.iter_mut().zip(&self.usages) {
            // All are worked out before any choice is blocked, since that could raise another usage's smallest size.
            let mut allowed_bytes = Vec::with_capacity(usages.len());
            for usage in usages {
                let headroom = allowance.saturating_sub(least_excess.max_over(usage.rows.clone()));
                allowed_bytes.push(headroom.saturating_add(usage.min_unblocked(costs)));
            }
            for (usage, allowed) in usages.iter().zip(allowed_bytes) {
                for (cost, &bytes) in costs.iter_mut().zip(&usage.bytes) {
                    if bytes > allowed {
                        *cost = BLOCKED;
                    }
                }
            }
        }
        least_excess.overflow()
    }
}

impl ExtraBytes {
    /// The smallest size among the choices that the variable's `costs` do not block.
    fn min_unblocked(&self, costs: &[f64]) -> i128 {
        let unblocked = self.bytes.iter().zip(costs).filter(|&(_, &cost)| !is_blocked(cost));
        unblocked.map(|(&bytes, _)| bytes).min().unwrap_or(0)
    }
}
