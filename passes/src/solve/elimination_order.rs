//! A greedy order for bucket elimination, in which no variable takes more than a given number of steps.
//!
//! Variables go cheapest first. When even the cheapest would take too many steps, it or one of its neighbours is
//! **narrowed**: it loses the less promising half of its candidates, or all but its current choice. So any region can
//! be solved: what has a small treewidth in full, and what has a large one in part.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fastrand::Rng;
use rustc_hash::FxHashSet;

use super::budget::StepBudget;

/// A variable with more neighbours than this is never cheap to eliminate, so its cost is not worked out.
const MAX_DEGREE: usize = 16;

/// Eliminating a variable with at most this many neighbours raises no other's degree.
const HARMLESS_DEGREE: usize = 2;

/// In this many fifths of all orders, narrowing fixes a variable outright. In the others it halves the candidates. The
/// two reach different assignments, so both get their turn.
const FIFTHS_THAT_FIX: u32 = 2;

/// The lots by which a variable is picked for narrowing are below this.
const LOTS: u64 = 1024;

/// Which variables of a region share a table, as elimination goes on. Variables are numbered within the region.
pub struct InteractionGraph {
    /// May still list variables that are gone.
    adjacent: Vec<Vec<usize>>,
    degrees: Vec<usize>,
    /// How many candidates each variable has left.
    pub sizes: Vec<usize>,
    /// Whether it has been eliminated, or narrowed to one candidate.
    is_gone: Vec<bool>,
    /// Each has its lower end first.
    edges: FxHashSet<[usize; 2]>,
}

/// Variables are taken from the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct EliminationKey {
    /// It is false for those that can go at once and widen nothing, so that they go first.
    is_deferred: bool,
    steps: u64,
}

impl InteractionGraph {
    pub fn new(adjacent: Vec<Vec<usize>>, sizes: Vec<usize>) -> Self {
        let mut edges = FxHashSet::default();
        for (variable, others) in adjacent.iter().enumerate() {
            edges.extend(others.iter().filter(|&&other| variable < other).map(|&other| [variable, other]));
        }
        let degrees = adjacent.iter().map(Vec::len).collect();
        Self { is_gone: vec![false; sizes.len()], adjacent, degrees, sizes, edges }
    }

    /// Finds an order in which no variable takes more than `max_steps`, shrinking [`Self::sizes`] where it must.
    pub fn elimination_order(&mut self, max_steps: u64, rng: &mut Rng, budget: &StepBudget) -> Vec<usize> {
        let mut keys: Vec<EliminationKey> =
            (0..self.sizes.len()).map(|variable| self.key(variable, max_steps)).collect();
        // A variable is pushed again when its key changes, and its stale entries are skipped.
        let mut heap: BinaryHeap<Reverse<(EliminationKey, usize)>> =
            keys.iter().copied().zip(0..).map(Reverse).collect();
        let mut order = Vec::with_capacity(keys.len());
        // The variables whose keys may have changed.
        let mut affected = Vec::new();
        let fixes_outright = rng.u32(..5) < FIFTHS_THAT_FIX;

        while let Some(Reverse((key, cheapest))) = heap.pop() {
            if self.is_gone[cheapest] || key != keys[cheapest] {
                continue;
            }
            self.forget_gone_neighbours(cheapest);
            if key.steps <= max_steps || self.degrees[cheapest] == 0 {
                order.push(cheapest);
                self.list_neighbours(cheapest, &mut affected);
                self.connect_all(&affected);
                budget.spend(5 * affected.len() * affected.len());
                self.remove(cheapest, &affected);
            } else {
                let narrowed = self.pick_for_narrowing(cheapest, rng);
                self.list_neighbours(narrowed, &mut affected);
                self.sizes[narrowed] = if fixes_outright { 1 } else { self.sizes[narrowed].div_ceil(2) };
                if self.sizes[narrowed] == 1 {
                    self.remove(narrowed, &affected);
                } else {
                    affected.push(narrowed);
                }
            }

            budget.spend(100 + 60 * affected.len());
            for &variable in &affected {
                let key = self.key(variable, max_steps);
                // The cheapest has just been popped, so it goes back even if its key is the same.
                if key != keys[variable] || variable == cheapest {
                    keys[variable] = key;
                    heap.push(Reverse((key, variable)));
                }
            }
        }
        order
    }

    fn key(&mut self, variable: usize, max_steps: u64) -> EliminationKey {
        let steps = self.elimination_steps(variable);
        EliminationKey { is_deferred: self.degrees[variable] > HARMLESS_DEGREE || steps > max_steps, steps }
    }

    /// The steps that eliminating a variable would take: one for each combination of its and its neighbours'
    /// candidates.
    fn elimination_steps(&mut self, variable: usize) -> u64 {
        if self.degrees[variable] > MAX_DEGREE {
            return u64::MAX;
        }
        self.forget_gone_neighbours(variable);
        let neighbour_sizes = self.adjacent[variable].iter().map(|&other| self.sizes[other] as u64);
        neighbour_sizes.fold(self.sizes[variable] as u64, u64::saturating_mul)
    }

    fn forget_gone_neighbours(&mut self, variable: usize) {
        self.adjacent[variable].retain(|&other| !self.is_gone[other]);
    }

    /// Overwrites `neighbours` with those of a variable that are not gone.
    fn list_neighbours(&self, variable: usize, neighbours: &mut Vec<usize>) {
        neighbours.clear();
        neighbours.extend(self.adjacent[variable].iter().filter(|&&other| !self.is_gone[other]));
    }

    fn remove(&mut self, variable: usize, neighbours: &[usize]) {
        self.is_gone[variable] = true;
        for &neighbour in neighbours {
            self.degrees[neighbour] -= 1;
        }
    }

    /// Which of a variable and its neighbours to narrow: by lot, favouring those with many neighbours and candidates.
    fn pick_for_narrowing(&self, variable: usize, rng: &mut Rng) -> usize {
        let choices = self.adjacent[variable].iter().copied().chain([variable]);
        let picked = choices.max_by_key(|&other| (self.degrees[other] * self.sizes[other]) as u64 * rng.u64(1..LOTS));
        picked.unwrap_or(variable)
    }

    /// Adds the fill-in edges among the neighbours of an eliminated variable, which now share a table.
    fn connect_all(&mut self, variables: &[usize]) {
        for (index, &a) in variables.iter().enumerate() {
            for &b in &variables[..index] {
                if self.edges.insert([a.min(b), a.max(b)]) {
                    self.adjacent[a].push(b);
                    self.adjacent[b].push(a);
                    self.degrees[a] += 1;
                    self.degrees[b] += 1;
                }
            }
        }
    }
}
