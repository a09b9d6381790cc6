//! An assignment with its cost and memory kept up to date, and the moves that change it.

use rustc_hash::FxHashMap;

use super::budget::StepBudget;
use super::memory::MemoryConstraints;
use super::network::{BLOCKED, CostNetwork, EXACT_BELOW, is_blocked};
use super::prices::MemoryPrices;
use super::segment_tree::ExcessTree;

/// When moves are ranked by memory for what they save, one that saves nothing counts as saving this. Costs are whole
/// numbers, so any real saving is more.
const NOMINAL_SAVING: f64 = 0.5;

/// A choice for every variable.
#[derive(Clone)]
pub struct Assignment<'a> {
    network: &'a CostNetwork,
    memory: &'a MemoryConstraints,
    budget: &'a StepBudget,
    pub choices: Vec<usize>,
    pub cost: f64,
    /// The bytes by which each row is over the limit.
    pub excess: ExcessTree,
}

/// Lower is better: an allowed assignment first, then the least overflow, then the least cost.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct AssignmentScore {
    /// `i128::MAX` if the assignment is forbidden.
    pub overflow: i128,
    pub cost: f64,
}

/// A new choice for a variable.
#[derive(Clone, Copy)]
pub struct ChoiceChange {
    pub variable: usize,
    pub choice: usize,
}

/// New choices for a connected set of variables.
pub struct CompoundMove {
    changes: Vec<ChoiceChange>,
    cost_change: f64,
    /// The change in the price of the memory held.
    charge_change: f64,
}

impl CompoundMove {
    pub fn lowers_priced_cost(&self) -> bool {
        self.cost_change + self.charge_change < 0.0
    }

    /// For a move that saves, the higher this is the less memory it takes for each unit saved.
    fn frugality(&self) -> f64 {
        self.charge_change / self.cost_change.min(-NOMINAL_SAVING)
    }
}

/// Changes that are being sorted into connected sets.
struct PendingChanges {
    by_variable: FxHashMap<usize, PendingChange>,
}

struct PendingChange {
    choice: usize,
    is_claimed: bool,
}

impl PendingChanges {
    fn new(changes: &[ChoiceChange]) -> Self {
        let pending = changes
            .iter()
            .map(|&ChoiceChange { variable, choice }| (variable, PendingChange { choice, is_claimed: false }));
        Self { by_variable: pending.collect() }
    }

    /// The new choice of a variable, if it has one. The first call adds the change to `component`.
    fn claim(&mut self, variable: usize, component: &mut Vec<ChoiceChange>) -> Option<usize> {
        let pending = self.by_variable.get_mut(&variable)?;
        if !pending.is_claimed {
            pending.is_claimed = true;
            component.push(ChoiceChange { variable, choice: pending.choice });
        }
        Some(pending.choice)
    }
}

impl<'a> Assignment<'a> {
    pub fn new(
        network: &'a CostNetwork,
        memory: &'a MemoryConstraints,
        budget: &'a StepBudget,
        choices: Vec<usize>,
    ) -> Self {
        budget.spend(10 * (network.variable_count() + network.tables.len()) + 2 * memory.scan_steps);
        let cost = network.total_cost(&choices);
        let excess = ExcessTree::new(&memory.excess(&choices));
        Self { network, memory, budget, choices, cost, excess }
    }

    pub fn score(&self) -> AssignmentScore {
        let overflow = if is_blocked(self.cost) { i128::MAX } else { self.excess.overflow() };
        AssignmentScore { overflow, cost: self.cost }
    }

    /// Whether it is allowed and within the limit.
    pub fn fits(&self) -> bool {
        self.score().overflow == 0
    }

    /// The moves that together turn this assignment into `other`.
    pub fn moves_to(&self, other: &Assignment, prices: &MemoryPrices) -> Vec<CompoundMove> {
        self.budget.spend(self.choices.len() + self.memory.row_count());
        let mut changes = Vec::new();
        for (variable, (&current, &choice)) in self.choices.iter().zip(&other.choices).enumerate() {
            if choice != current {
                changes.push(ChoiceChange { variable, choice });
            }
        }
        self.split_into_moves(&changes, prices)
    }

    /// Splits changes into moves that share no table, so that any of them can be made without the others.
    pub fn split_into_moves(&self, changes: &[ChoiceChange], prices: &MemoryPrices) -> Vec<CompoundMove> {
        let mut pending = PendingChanges::new(changes);
        changes.iter().filter_map(|change| self.grow_move(change.variable, &mut pending, prices)).collect()
    }

    /// The move of all pending changes that are connected to that of `seed`, found breadth first. `None` if an earlier
    /// move has them, or if it leads to something forbidden without removing more of that than it adds.
    fn grow_move(&self, seed: usize, pending: &mut PendingChanges, prices: &MemoryPrices) -> Option<CompoundMove> {
        let network = self.network;
        let mut changes = Vec::new();
        pending.claim(seed, &mut changes);
        let mut cost_before = 0.0;
        let mut cost_after = 0.0;
        let mut charge_change = 0.0;
        let mut visited = 0;
        while let Some(&ChoiceChange { variable, choice: new }) = changes.get(visited) {
            visited += 1;
            let old = self.choices[variable];
            let neighbours = &network.neighbours[variable];
            let usages = &self.memory.usages[variable];
            self.budget.spend(80 + 20 * (neighbours.len() + usages.len()));

            cost_before += network.costs[variable][old];
            cost_after += network.costs[variable][new];
            for usage in usages {
                charge_change += prices.over(&usage.rows) * (usage.float_bytes[new] - usage.float_bytes[old]);
            }
            for neighbour in neighbours {
                let old_partner = self.choices[neighbour.variable];
                let new_partner = pending.claim(neighbour.variable, &mut changes);
                // A table whose ends both change is counted once, from its lower end.
                if new_partner.is_none() || neighbour.variable > variable {
                    cost_before += network.pair_cost(neighbour, old, old_partner);
                    cost_after += network.pair_cost(neighbour, new, new_partner.unwrap_or(old_partner));
                }
            }
        }
        let is_allowed = !is_blocked(cost_after) || cost_after < cost_before - BLOCKED / 2.0;
        if changes.is_empty() || !is_allowed {
            return None;
        }
        Some(CompoundMove { changes, cost_change: cost_after - cost_before, charge_change })
    }

    /// Makes a move and turns it into its own reverse.
    fn toggle(&mut self, compound: &mut CompoundMove) {
        for change in &mut compound.changes {
            let old = self.choices[change.variable];
            for usage in &self.memory.usages[change.variable] {
                let growth = usage.bytes[change.choice] - usage.bytes[old];
                if growth != 0 {
                    self.budget.spend(100);
                    self.excess.add(usage.rows.clone(), growth);
                }
            }
            self.choices[change.variable] = change.choice;
            change.choice = old;
        }
        self.cost += compound.cost_change;
        // A running total this large may have been rounded, so it is summed afresh.
        if compound.cost_change.abs().max(self.cost) >= (EXACT_BELOW / 2) as f64 {
            self.budget.spend(10 * (self.network.variable_count() + self.network.tables.len()));
            self.cost = self.network.total_cost(&self.choices);
        }
        compound.cost_change = -compound.cost_change;
        compound.charge_change = -compound.charge_change;
    }

    /// Makes the moves that lower the priced cost, whatever they do to the peak.
    pub fn descend(&mut self, moves: Vec<CompoundMove>) {
        for mut compound in moves {
            if compound.lowers_priced_cost() {
                self.toggle(&mut compound);
            }
        }
    }

    /// Makes the moves that improve the score, as in a greedy knapsack: those that save the most for their memory
    /// first.
    pub fn fill_spare_memory(&mut self, mut moves: Vec<CompoundMove>) {
        moves.retain(|compound| {
            compound.cost_change < 0.0 || (compound.cost_change == 0.0 && compound.charge_change < 0.0)
        });
        moves.sort_by(|a, b| b.frugality().total_cmp(&a.frugality()));
        for mut compound in moves {
            let before = self.score();
            self.toggle(&mut compound);
            if self.score() > before {
                self.toggle(&mut compound);
            }
        }
    }

    /// The better of two mixtures of this assignment and `other`, one starting from each. It is no worse than `other`.
    pub fn crossover(&self, other: &Self, prices: &MemoryPrices) -> Self {
        let mut from_self = self.clone();
        from_self.relieve_overflow(from_self.moves_to(other, prices));
        from_self.fill_spare_memory(from_self.moves_to(other, prices));
        // That may have made room to take back some of what was given up to fit.
        from_self.fill_spare_memory(from_self.moves_to(self, prices));

        let mut from_other = other.clone();
        from_other.fill_spare_memory(from_other.moves_to(self, prices));
        if from_self.score() <= from_other.score() { from_self } else { from_other }
    }

    /// Makes moves that relieve the fullest row, the cheapest per byte first, until all fits or none helps.
    pub fn relieve_overflow(&mut self, mut moves: Vec<CompoundMove>) {
        while self.excess.overflow() > 0 {
            let row = self.excess.fullest_row();
            let overflow = self.excess.overflow();
            let mut helpful: Vec<(f64, usize)> = Vec::new();
            for (index, compound) in moves.iter().enumerate() {
                let freed = -self.growth_at(compound, row);
                if freed > 0 {
                    let cost_per_byte = compound.cost_change / freed.min(overflow) as f64;
                    helpful.push((cost_per_byte, index));
                }
            }
            if helpful.is_empty() {
                return;
            }
            helpful.sort_by(|(a, _), (b, _)| a.total_cmp(b));

            // The ranking is kept until half of the overflow is gone; then smaller moves may be the better buy.
            for (_, index) in helpful {
                let compound = &mut moves[index];
                let before = self.excess.overflow();
                self.toggle(compound);
                if self.excess.overflow() > before {
                    self.toggle(compound);
                }
                // Each move is tried once.
                compound.changes.clear();
                if self.excess.max_over(row..row + 1) <= overflow / 2 {
                    break;
                }
            }
            moves.retain(|compound| !compound.changes.is_empty());
        }
    }

    /// The change that a move makes to the bytes held at one row.
    fn growth_at(&self, compound: &CompoundMove, row: usize) -> i128 {
        let mut growth = 0;
        for &ChoiceChange { variable, choice } in &compound.changes {
            let usages = &self.memory.usages[variable];
            self.budget.spend(5 + 2 * usages.len());
            for usage in usages.iter().filter(|usage| usage.rows.contains(&row)) {
                growth += usage.bytes[choice] - usage.bytes[self.choices[variable]];
            }
        }
        growth
    }
}
