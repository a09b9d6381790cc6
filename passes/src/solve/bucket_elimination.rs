//! Exact minimisation over a region by bucket elimination, the rest of the assignment staying as it is.
//!
//! Each variable in its turn is minimised out of the tables that mention it, which leaves one table over its
//! neighbours. Then the choices are read off in the opposite order. A variable's **position** is its number in that
//! order, and a **pick** is an index into its candidates.

use std::cmp::Reverse;
use std::ops::Range;

use fastrand::Rng;

use super::assignment::ChoiceChange;
use super::budget::StepBudget;
use super::elimination_order::InteractionGraph;
use super::min_plus::{add_into, argmin, min_of_sums};
use super::network::CostNetwork;

/// A variable that may change.
pub struct FreeVariable {
    pub variable: usize,
    /// Its current choice, then the other candidates from the most promising down.
    pub candidates: Vec<usize>,
    /// The cost of each choice, candidate or not.
    pub costs: Vec<f64>,
}

/// The best candidates found for a region.
pub struct RegionMinimum {
    pub changes: Vec<ChoiceChange>,
    /// Whether no candidate was dropped, so that the result is the best of the whole region.
    pub is_exact: bool,
}

/// The position of a variable that is not in the region.
const OUTSIDE: usize = usize::MAX;

/// It keeps its buffers from one region to the next.
pub struct BucketEliminator<'a> {
    network: &'a CostNetwork,
    budget: &'a StepBudget,
    /// For each variable of the network, its index in the region being solved.
    positions: Vec<usize>,
    /// The entries of all tables of the region being solved.
    entries: Vec<f64>,
}

/// A cost over some variables of the region. It is in the bucket of the one that is eliminated first, which varies
/// fastest and is left out of `scope`.
struct BucketTable {
    /// The positions of the other variables, from the slowest to vary, which is the last to be eliminated.
    scope: Vec<usize>,
    /// Where it begins in [`BucketEliminator::entries`].
    start: usize,
}

impl BucketTable {
    /// The entries for all `size` candidates of the bucket's variable, given the picks of the others.
    fn row(&self, picks: &[usize], sizes: &[usize], size: usize) -> Range<usize> {
        let row = self.scope.iter().fold(0, |row, &position| row * sizes[position] + picks[position]);
        let start = self.start + size * row;
        start..start + size
    }
}

impl<'a> BucketEliminator<'a> {
    pub fn new(network: &'a CostNetwork, budget: &'a StepBudget) -> Self {
        Self { network, budget, positions: vec![OUTSIDE; network.variable_count()], entries: Vec::new() }
    }

    /// Minimises over `region`, taking at most about `max_steps` for any one variable.
    pub fn minimise(
        &mut self,
        mut region: Vec<FreeVariable>,
        choices: &[usize],
        max_steps: u64,
        rng: &mut Rng,
    ) -> RegionMinimum {
        region.retain(|free| free.candidates.len() > 1);
        let mut graph = self.interaction_graph(&region);
        let order = graph.elimination_order(max_steps, rng, self.budget);
        let is_exact = region.iter().zip(&graph.sizes).all(|(free, &size)| free.candidates.len() == size);

        // Variables that were narrowed to their current choice are outside from here on.
        let mut ordered = Vec::with_capacity(order.len());
        for index in order.into_iter().filter(|&index| graph.sizes[index] > 1) {
            let free = &mut region[index];
            let mut candidates = std::mem::take(&mut free.candidates);
            candidates.truncate(graph.sizes[index]);
            // Ties then go to the lowest choice.
            candidates.sort_unstable();
            ordered.push(FreeVariable { variable: free.variable, candidates, costs: std::mem::take(&mut free.costs) });
        }

        self.set_positions(&ordered);
        let picks = self.best_picks(&ordered, choices);
        self.clear_positions(&ordered);

        let mut changes = Vec::new();
        for (free, pick) in ordered.iter().zip(picks) {
            let choice = free.candidates[pick];
            if choice != choices[free.variable] {
                changes.push(ChoiceChange { variable: free.variable, choice });
            }
        }
        RegionMinimum { changes, is_exact }
    }

    fn set_positions(&mut self, region: &[FreeVariable]) {
        for (position, free) in region.iter().enumerate() {
            self.positions[free.variable] = position;
        }
    }

    fn clear_positions(&mut self, region: &[FreeVariable]) {
        for free in region {
            self.positions[free.variable] = OUTSIDE;
        }
    }

    fn interaction_graph(&mut self, region: &[FreeVariable]) -> InteractionGraph {
        self.set_positions(region);
        let mut adjacent = Vec::with_capacity(region.len());
        for free in region {
            let neighbours = &self.network.neighbours[free.variable];
            self.budget.spend(400 + 20 * neighbours.len());
            let positions = neighbours.iter().map(|neighbour| self.positions[neighbour.variable]);
            adjacent.push(positions.filter(|&position| position != OUTSIDE).collect());
        }
        self.clear_positions(region);
        InteractionGraph::new(adjacent, region.iter().map(|free| free.candidates.len()).collect())
    }

    /// The best pick for each variable of a region that is in its order of elimination.
    fn best_picks(&mut self, region: &[FreeVariable], choices: &[usize]) -> Vec<usize> {
        self.entries.clear();
        let sizes: Vec<usize> = region.iter().map(|free| free.candidates.len()).collect();
        let mut buckets: Vec<Vec<BucketTable>> = region.iter().map(|_| Vec::new()).collect();
        let mut picks = vec![0; region.len()];

        for position in 0..region.len() {
            self.copy_tables(position, region, choices, &mut buckets[position]);
            let mut scope: Vec<usize> = buckets[position].iter().flat_map(|table| &table.scope).copied().collect();
            scope.sort_unstable_by_key(|&other| Reverse(other));
            scope.dedup();
            // The new table goes to the bucket of whichever of its variables is eliminated next.
            if let Some(&next) = scope.last() {
                let start = self.entries.len();
                self.minimise_out(&buckets[position], &scope, &sizes, sizes[position], &mut picks);
                scope.pop();
                buckets[next].push(BucketTable { scope, start });
            }
        }

        // Going back, all else that a bucket mentions has been picked.
        let mut totals = Vec::new();
        for position in (0..region.len()).rev() {
            totals.clear();
            totals.resize(sizes[position], 0.0);
            for table in &buckets[position] {
                add_into(&mut totals, self.entries[table.row(&picks, &sizes, sizes[position])].iter().copied());
            }
            picks[position] = argmin(&totals);
        }
        picks
    }

    /// Adds to a variable's bucket its own costs, with those of its tables that leave the region, and its tables with
    /// variables that are eliminated later.
    fn copy_tables(
        &mut self,
        position: usize,
        region: &[FreeVariable],
        choices: &[usize],
        bucket: &mut Vec<BucketTable>,
    ) {
        let network = self.network;
        let FreeVariable { variable, candidates, costs } = &region[position];
        let start = self.entries.len();
        self.entries.extend(candidates.iter().map(|&choice| costs[choice]));
        bucket.push(BucketTable { scope: Vec::new(), start });

        let neighbours = &network.neighbours[*variable];
        for neighbour in neighbours {
            let row = |partner| candidates.iter().map(move |&choice| network.pair_cost(neighbour, choice, partner));
            let other = self.positions[neighbour.variable];
            if other == OUTSIDE {
                add_into(&mut self.entries[start..], row(choices[neighbour.variable]));
            } else if other > position {
                bucket.push(BucketTable { scope: vec![other], start: self.entries.len() });
                for &partner in &region[other].candidates {
                    self.entries.extend(row(partner));
                }
            }
        }
        self.budget.spend(neighbours.len() * (10 + candidates.len()) + 2 * (self.entries.len() - start));
    }

    /// Appends the table over `scope` of the least sum of a bucket's tables over the `size` candidates of its variable.
    /// `picks` is scratch.
    fn minimise_out(
        &mut self,
        bucket: &[BucketTable],
        scope: &[usize],
        sizes: &[usize],
        size: usize,
        picks: &mut [usize],
    ) {
        let Some((&innermost, outer)) = scope.split_last() else { return };
        // The tables that do not vary with the innermost variable are summed outside its loop.
        let (varying, invariant): (Vec<&BucketTable>, Vec<&BucketTable>) =
            bucket.iter().partition(|table| table.scope.last() == Some(&innermost));
        for &position in scope {
            picks[position] = 0;
        }
        let mut invariant_sums = vec![0.0; size];
        let mut sums = vec![0.0; size];
        let mut varying_starts = Vec::new();
        loop {
            invariant_sums.fill(0.0);
            for table in &invariant {
                add_into(&mut invariant_sums, self.entries[table.row(picks, sizes, size)].iter().copied());
            }
            varying_starts.clear();
            varying_starts.extend(varying.iter().map(|table| table.row(picks, sizes, size).start));

            for pick in 0..sizes[innermost] {
                let row = |start: usize| &self.entries[start + pick * size..][..size];
                // The first varying table is added in the same pass that takes the minimum.
                let least = if varying_starts.len() == 1 {
                    min_of_sums(&invariant_sums, row(varying_starts[0]))
                } else {
                    sums.copy_from_slice(&invariant_sums);
                    for &start in &varying_starts[1..] {
                        add_into(&mut sums, row(start).iter().copied());
                    }
                    min_of_sums(&sums, row(varying_starts[0]))
                };
                self.entries.push(least);
            }
            self.budget.spend((4 + size / 2) * (2 * bucket.len() + varying.len() * sizes[innermost]));
            if !next_combination(outer, sizes, picks) {
                return;
            }
        }
    }
}

/// Advances the picks of the variables at `positions` as an odometer, the last fastest. False after the last
/// combination.
fn next_combination(positions: &[usize], sizes: &[usize], picks: &mut [usize]) -> bool {
    let Some(digit) = positions.iter().rposition(|&position| picks[position] + 1 < sizes[position]) else {
        return false;
    };
    picks[positions[digit]] += 1;
    for &position in &positions[digit + 1..] {
        picks[position] = 0;
    }
    true
}
