//! Finds work in different streams that touches the same bytes with nothing to order it.
//!
//! No single order of the streams turns every missing event into a wrong answer. Comparing footprints under the
//! happens-before order finds them all in one run. That order is kept as vector clocks over *chains*: sequences of
//! tasks, each of which follows the one before. Streams would not do, because graphs replay outside theirs.

use tg_gpu_emulator::Footprint;

use crate::failure::{DriverResult, Rule};

/// For each chain, how many of its entries are known to have finished.
#[derive(Debug, Clone, Default)]
pub struct Clock(Vec<usize>);

impl Clock {
    fn get(&self, chain: usize) -> usize {
        self.0.get(chain).copied().unwrap_or(0)
    }

    fn advance(&mut self, chain: usize, count: usize) {
        self.0.resize(self.0.len().max(chain + 1), 0);
        self.0[chain] = self.0[chain].max(count);
    }

    pub fn merge(&mut self, other: &Clock) {
        other.0.iter().enumerate().rev().for_each(|(chain, &count)| self.advance(chain, count));
    }

    pub fn covers(&self, other: &Clock) -> bool {
        other.0.iter().enumerate().all(|(chain, &count)| count <= self.get(chain))
    }
}

#[derive(Default)]
struct Chain {
    length: usize,
    /// The last entries, which work may still race with: what each was, and what it touched.
    recent: Vec<(String, Footprint)>,
}

impl Chain {
    /// How many of the recent entries are among the first `count`.
    fn recent_among(&self, count: usize) -> usize {
        count.saturating_sub(self.length - self.recent.len())
    }
}

#[derive(Default)]
pub struct History(Vec<Chain>);

impl History {
    /// Checks an access that follows all that `clock` knows, and adds it to the history and to the clock.
    pub fn record(&mut self, clock: &mut Clock, what: String, footprint: Footprint) -> DriverResult {
        for (index, chain) in self.0.iter().enumerate() {
            for (other, touched) in &chain.recent[chain.recent_among(clock.get(index))..] {
                if let Some(address) = footprint.conflict(touched) {
                    return Err(Rule::StreamRace
                        .broken(format_args!("no event orders {what} and {other}, which both use {address:#x}")));
                }
            }
        }
        let index = (0..self.0.len()).find(|&index| clock.get(index) == self.0[index].length).unwrap_or(self.0.len());
        if index == self.0.len() {
            self.0.push(Chain::default());
        }
        let chain = &mut self.0[index];
        chain.length += 1;
        chain.recent.push((what, footprint));
        clock.advance(index, chain.length);
        Ok(())
    }

    /// Drops the entries that all of `clocks` know. Those must be the clocks of the host and of all unfinished work.
    pub fn forget<'c>(&mut self, clocks: impl Iterator<Item = &'c Clock> + Clone) {
        for (index, chain) in self.0.iter_mut().enumerate() {
            let known = clocks.clone().map(|clock| clock.get(index)).min().unwrap_or(0);
            chain.recent.drain(..chain.recent_among(known));
        }
    }
}
