//! Interning: numbers distinct keys from 0, in the order in which they are first seen.

use rustc_hash::FxHashMap;
use std::hash::Hash;

#[derive(Clone, Debug)]
pub struct Numbering<T>(FxHashMap<T, usize>);

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T: Hash + Eq> Numbering<T> {
    pub fn new() -> Self {
        Self::default()
    }

    /// The key's number, and whether it is new.
    pub fn number(&mut self, key: T) -> (usize, bool) {
        let next = self.0.len();
        let number = *self.0.entry(key).or_insert(next);
        (number, number == next)
    }
}
