//! Finds the repeated layers of a program, as tandem repeats in its listing: stretches that follow one another and read
//! the same.

use rustc_hash::FxHashMap;

/// How many later occurrences of a signature are tried as the start of the next instance.
const PERIODS_TRIED: usize = 48;
/// A repeat is collapsed only if that saves this many nodes, so that the two halves of a small expression stay apart.
const MIN_SAVING: usize = 6;

/// A stretch of `period` positions, and the `saving` positions after it that repeat it.
struct TandemRepeat {
    period: usize,
    saving: usize,
}

/// For each position, the next one with the same signature.
fn next_occurrences(signatures: &[u64]) -> Vec<Option<usize>> {
    let mut next = vec![None; signatures.len()];
    let mut latest = FxHashMap::default();
    for (position, signature) in signatures.iter().enumerate().rev() {
        next[position] = latest.insert(signature, position);
    }
    next
}

/// The repeat that starts at `start` and saves most.
fn best_repeat(signatures: &[u64], next: &[Option<usize>], start: usize) -> Option<TandemRepeat> {
    let mut best: Option<TandemRepeat> = None;
    for again in std::iter::successors(next[start], |&later| next[later]).take(PERIODS_TRIED) {
        let period = again - start;
        // A multiple of a period that repeats can only save less.
        if best.as_ref().is_some_and(|best| period <= best.saving) {
            continue;
        }
        let saving = signatures[start..].iter().zip(&signatures[again..]).take_while(|(a, b)| a == b).count();
        if saving >= period.max(MIN_SAVING) {
            best = Some(TandemRepeat { period, saving });
        }
    }
    best
}

/// For each position, the one in the first instance of its repeat that stands for it.
fn collapse_one_level(signatures: &[u64]) -> Vec<usize> {
    let next = next_occurrences(signatures);
    let mut representatives: Vec<usize> = (0..signatures.len()).collect();
    let mut start = 0;
    while start < signatures.len() {
        let Some(TandemRepeat { period, saving }) = best_repeat(signatures, &next, start) else {
            start += 1;
            continue;
        };
        for offset in 0..saving {
            representatives[start + period + offset] = start + offset % period;
        }
        start += period + saving;
    }
    representatives
}

/// The positions that stand for themselves, in order.
pub fn kept_positions(representatives: &[usize]) -> Vec<usize> {
    (0..representatives.len()).filter(|&position| representatives[position] == position).collect()
}

/// For each position, the one that stands for it once repeats, and repeats within those, are collapsed.
pub fn representatives(signatures: &[u64]) -> Vec<usize> {
    let mut outer = collapse_one_level(signatures);
    let kept = kept_positions(&outer);
    if kept.len() < signatures.len() {
        let kept_signatures: Vec<u64> = kept.iter().map(|&position| signatures[position]).collect();
        let inner = representatives(&kept_signatures);
        for representative in &mut outer {
            let index_among_kept = kept.partition_point(|position| position < representative);
            *representative = kept[inner[index_among_kept]];
        }
    }
    outer
}

#[cfg(test)]
mod tests {
    #[test]
    fn repeats_and_repeats_within_them_collapse() {
        let inner = "abc".repeat(3);
        let text = format!("<{}>", format!("[{inner}]").repeat(4));
        let signatures: Vec<u64> = text.bytes().map(u64::from).collect();
        let representatives = super::representatives(&signatures);
        let kept: String = text.char_indices().filter(|&(at, _)| representatives[at] == at).map(|(_, c)| c).collect();
        assert_eq!(kept, "<[abc]>");
        assert!(representatives.iter().enumerate().all(|(at, &other)| signatures[at] == signatures[other]));
    }
}
