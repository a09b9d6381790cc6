//! Names in messages: made safe to print, and suggested where one is misspelt.

use std::cmp::Ordering;
use std::collections::BTreeSet;

/// The least similarity, from 0 to 1, at which a candidate is worth suggesting by itself.
const MIN_SIMILARITY: f64 = 0.5;

/// How many candidates [`nearest_few`] gives.
const MOST_SUGGESTIONS: usize = 3;

/// `text` with its control characters escaped, so that it cannot move a terminal's cursor.
pub fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// `text` with each number between dots replaced by `*`, as in `blocks.*.up`.
pub fn stem(text: &str) -> String {
    let segments = text.split('.').map(|segment| if segment.parse::<u64>().is_ok() { "*" } else { segment });
    segments.collect::<Vec<_>>().join(".")
}

struct RatedName<'a> {
    name: &'a str,
    similarity: f64,
}

impl RatedName<'_> {
    /// Ties go by the alphabet, so that a message does not depend on the order of the candidates.
    fn best_first(&self, other: &Self) -> Ordering {
        other.similarity.total_cmp(&self.similarity).then(self.name.cmp(other.name))
    }
}

fn similarity(lowercase_name: &str, candidate: &str) -> f64 {
    strsim::normalized_damerau_levenshtein(lowercase_name, &candidate.to_lowercase())
}

/// The candidate most like `name`, if any is close enough to be worth suggesting.
///
/// ```
/// assert_eq!(tg_ir::spelling::nearest("sofmax", ["sum", "softmax"]), Some("softmax"));
/// assert_eq!(tg_ir::spelling::nearest("q", ["sum", "softmax"]), None);
/// ```
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let wanted = name.to_lowercase();
    let rated = candidates.into_iter().map(|name| RatedName { name, similarity: similarity(&wanted, name) });
    let best = rated.min_by(RatedName::best_first)?;
    (best.similarity >= MIN_SIMILARITY).then_some(best.name)
}

/// The few candidates most like `name`, however unlike it they are. A dotted one is as like it as its best segment.
///
/// ```
/// let near = tg_ir::spelling::nearest_few("wieght", ["x", "blocks.0.weight", "y", "blocks.1.weight", "height"]);
/// assert_eq!(near[..2], ["blocks.0.weight", "height"]);
/// ```
pub fn nearest_few<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let wanted = name.to_lowercase();
    let mut rated = Vec::new();
    for name in candidates {
        let similarities = name.split('.').chain([name]).map(|text| similarity(&wanted, text));
        rated.push(RatedName { name, similarity: similarities.fold(0.0, f64::max) });
    }
    rated.sort_by(RatedName::best_first);
    // The same weight of several layers would crowd out the other suggestions.
    let mut stems = BTreeSet::new();
    let names = rated.into_iter().map(|candidate| candidate.name);
    names.filter(|name| stems.insert(stem(name))).take(MOST_SUGGESTIONS).collect()
}
