//! The share of attention's scores that a kernel does not skip, under causality and a sliding window.
//!
//! The last query is taken to see the last key, as it does in a full cache. Segments are data, so they are taken to hide
//! nothing.

use super::kernel::{ATTENTION_BLOCK_ROWS, causal_share};
use std::ops::Range;
use tg_ir::layout::IndexSet;
use tg_ir::op::{Attention, ShardingRule};

/// Beyond this many runs, a device's positions are so interleaved that it sees what all of them together would.
const MAX_COUNTED_RUNS: u64 = 64;

/// Whether an op is attention whose queries and keys have positions.
pub fn is_causal(rule: &ShardingRule) -> bool {
    rule.op.attention().is_some()
        && [Attention::LAST, Attention::POSITIONS].iter().all(|&operand| rule.operands[operand].rank() > 0)
}

pub fn window_of(rule: &ShardingRule) -> Option<u32> {
    rule.op.attention().and_then(|(attention, _)| attention.window)
}

/// The share for a whole op, which is 1 unless it is causal attention.
pub fn whole_visible_share(rule: &ShardingRule) -> f64 {
    if !is_causal(rule) {
        return 1.0;
    }
    let factors = &rule.factors.factors;
    visible_share(window_of(rule), factors[Attention::QUERIES].size, factors[Attention::KEYS].size)
}

/// The share for the last so many queries of a sequence of so many keys.
pub fn visible_share(window: Option<u32>, queries: u64, keys: u64) -> f64 {
    let scores = (queries as f64 * keys as f64).max(1.0);
    causal_share(queries, keys) - behind_window(window, keys.saturating_sub(queries)..keys, 0..keys) / scores
}

/// The share for a device that has these of the queries and keys.
pub fn visible_share_of_shard(window: Option<u32>, queries: &IndexSet, keys: &IndexSet) -> f64 {
    let is_interleaved = queries.run_count().saturating_mul(keys.run_count()) > MAX_COUNTED_RUNS;
    if is_interleaved || queries.is_full() && keys.is_full() {
        return visible_share(window, queries.size(), keys.size());
    }
    let offset = keys.size().saturating_sub(queries.size());
    let mut visible = 0.0;
    for query_run in queries.runs() {
        let query_run = query_run.start + offset..query_run.end + offset;
        for key_run in keys.runs() {
            visible += up_to_diagonal(&query_run, &key_run, |side| causal_share(side, side));
            visible -= behind_window(window, query_run.clone(), key_run);
        }
    }
    visible / (queries.len() as f64 * keys.len() as f64).max(1.0)
}

/// The scores of a rectangle whose key is not after their query. The diagonal crosses a square of it, of which
/// `share_of_square` counts.
fn up_to_diagonal(queries: &Range<u64>, keys: &Range<u64>, share_of_square: impl Fn(u64) -> f64) -> f64 {
    let start = queries.start.max(keys.start);
    let end = queries.end.min(keys.end).max(start);
    let earlier_keys = start.min(keys.end) - keys.start;
    let later_queries = queries.end.saturating_sub(end);
    let side = (end - start) as f64;
    side * side * share_of_square(end - start)
        + side * earlier_keys as f64
        + later_queries as f64 * (keys.end - keys.start) as f64
}

/// The scores that a window has left behind. Blocks on its edge are computed whole, which widens it by half of one.
fn behind_window(window: Option<u32>, queries: Range<u64>, keys: Range<u64>) -> f64 {
    let Some(window) = window else { return 0.0 };
    let reach = u64::from(window) + ATTENTION_BLOCK_ROWS / 2;
    up_to_diagonal(&queries, &(keys.start + reach..keys.end + reach), |_| 0.5)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the scores one by one, with the last query seeing the last key.
    fn counted_share(queries: &IndexSet, keys: &IndexSet) -> f64 {
        let offset = keys.size() - queries.size();
        let visible: u64 = queries.runs().flatten().map(|query| keys.rank(query + offset + 1)).sum();
        visible as f64 / (queries.len() * keys.len()) as f64
    }

    #[test]
    fn a_shard_of_causal_attention_computes_what_it_can_see() {
        let set = |size, runs: &[(u64, u64)]| IndexSet::new(size, runs.iter().map(|&(start, end)| start..end));
        let shards = [
            (set(32768, &[(0, 8192)]), IndexSet::full(32768)),
            (set(32768, &[(24576, 32768)]), IndexSet::full(32768)),
            (set(32768, &[(0, 4096), (28672, 32768)]), IndexSet::full(32768)),
            (IndexSet::full(32768), set(32768, &[(8192, 16384)])),
            (set(32768, &[(16384, 32768)]), set(32768, &[(0, 16384)])),
            (set(32768, &[(0, 16384)]), set(32768, &[(16384, 32768)])),
            (set(8192, &[(0, 4096)]), set(32768, &[(20000, 32768)])),
        ];
        for (queries, keys) in shards {
            let share = visible_share_of_shard(None, &queries, &keys);
            let counted = counted_share(&queries, &keys);
            // Tiles on the diagonal are computed whole.
            assert!((counted - 1e-3..counted + 5e-3).contains(&share), "{share} for {counted}: {queries:?}, {keys:?}");
        }
    }

    #[test]
    fn a_window_computes_a_band() {
        let all = IndexSet::full(32768);
        let quarter = |number: u64| IndexSet::new(32768, std::iter::once(number * 8192..(number + 1) * 8192));
        for (queries, keys) in
            [(all.clone(), all.clone()), (quarter(2), all), (quarter(2), quarter(1)), (quarter(3), quarter(0))]
        {
            let in_window = |query: u64| keys.rank(query + 1) - keys.rank((query + 1).saturating_sub(4096));
            let counted = queries.runs().flatten().map(in_window).sum::<u64>() as f64;
            let counted = counted / (queries.len() * keys.len()) as f64;
            let share = visible_share_of_shard(Some(4096), &queries, &keys);
            assert!((counted - 1e-3..counted + 1e-2).contains(&share), "{share} for {counted}: {queries:?}, {keys:?}");
        }
    }
}
