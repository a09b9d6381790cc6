//! Depth-first branch and bound, which makes small problems exact. Each node is bounded by message passing under
//! prices of its own, and by the smallest memory that its open choices can hold.

use super::context::SearchContext;
use super::message_passing::MessagePassing;
use super::network::{BLOCKED, ChoiceCosts, is_blocked};
use super::prices::MemoryPrices;

/// The most iterations of message passing that are spent on one node.
const MAX_ITERATIONS: usize = 4;

/// The most numbers that the open nodes may hold together. A tree that deep would never be finished.
const MAX_OPEN_ENTRIES: usize = 1 << 23;

/// Branching gets this many times a slice of the budget on a small problem, and a slice over this on any other.
const SLICE_FACTOR: u64 = 3;

pub struct BranchAndBound<'a> {
    /// A stack.
    open_nodes: Vec<BranchNode>,
    messages: MessagePassing<'a>,
}

#[derive(Clone)]
struct BranchNode {
    /// Blocked for the choices that this node excludes.
    priced_costs: ChoiceCosts,
    prices: MemoryPrices,
}

/// How much deciding a variable matters. The fields are compared in order.
#[derive(PartialEq, PartialOrd)]
struct BranchingPriority {
    /// The price of the memory that its choice decides.
    charge_at_stake: f64,
    /// That memory itself, while nothing fits.
    bytes_at_stake: f64,
    neighbours: usize,
}

impl<'a> BranchAndBound<'a> {
    pub fn new(context: &SearchContext<'a>) -> Self {
        let root = BranchNode { priced_costs: context.promising_costs().clone(), prices: context.prices.clone() };
        Self { open_nodes: vec![root], messages: context.messages.clone() }
    }

    /// Goes on for its share of `slice` steps. Returns whether the tree is finished, which proves the incumbent
    /// optimal.
    pub fn explore(&mut self, context: &mut SearchContext<'a>, slice: u64) -> bool {
        let steps = if context.is_small() { slice.saturating_mul(SLICE_FACTOR) } else { slice / SLICE_FACTOR };
        let deadline = context.budget.deadline_after(steps);
        let node_entries = context.network.choice_scan_steps() + context.memory.row_count();
        while context.budget.spent() < deadline && self.open_nodes.len() * node_entries <= MAX_OPEN_ENTRIES {
            let Some(mut node) = self.open_nodes.pop() else { break };
            context.budget.spend(4 * node_entries);
            let Some(guess) = self.bound(context, &mut node) else { continue };
            if let Some(variable) = node.branching_variable(context) {
                self.branch(node, variable, guess[variable]);
            } else {
                let choices = (0..guess.len()).map(|variable| node.open_choices(variable).next().unwrap_or(0));
                context.offer(&context.assignment(choices.collect()));
            }
        }
        self.open_nodes.is_empty()
    }

    /// Splits a node into one where `variable` has a certain choice, which is explored first, and one where it has any
    /// other. That choice is the `guess` if it is still open.
    fn branch(&mut self, mut node: BranchNode, variable: usize, guess: usize) {
        let choice = node.open_choices(variable).min_by_key(|&choice| choice != guess).expect("it is undecided");
        let mut with_choice = node.clone();
        with_choice.priced_costs[variable].fill(BLOCKED);
        with_choice.priced_costs[variable][choice] = node.priced_costs[variable][choice];
        node.priced_costs[variable][choice] = BLOCKED;
        self.open_nodes.push(node);
        self.open_nodes.push(with_choice);
    }

    /// Blocks what it can in a node and returns a guess at its best assignment, or `None` if the node is pruned.
    fn bound(&mut self, context: &mut SearchContext<'a>, node: &mut BranchNode) -> Option<Vec<usize>> {
        let SearchContext { network, memory, budget, .. } = *context;
        let mut guess = Vec::new();
        for _ in 0..MAX_ITERATIONS {
            // An improvement may overflow by as much as the incumbent does.
            let allowance = context.incumbent.score().overflow;
            budget.spend(context.repricing_steps());
            let least_overflow = memory.block_oversized(&mut node.priced_costs, allowance);
            if least_overflow > allowance {
                return None;
            }

            // While the overflow might still fall, no cost is too high.
            let cost_decides = least_overflow == allowance;
            let cutoff =
                if cost_decides { context.cost_to_beat() + node.prices.refund(memory, allowance) } else { BLOCKED };
            node.prices.reprice(network, memory, &mut node.priced_costs);
            let bound = self.messages.iterate(&mut node.priced_costs, cutoff, budget);
            if is_blocked(bound) || bound > cutoff {
                return None;
            }

            guess = self.messages.decode(&node.priced_costs, budget);
            context.offer(&context.assignment(guess.clone()));
            if !cost_decides {
                break;
            }
            // The prices aim at a bound that would prune the node.
            let excess: Vec<i128> = memory.excess(&guess).iter().map(|excess| excess - allowance).collect();
            node.prices = node.prices.subgradient_step(&excess, cutoff + 1.0 - bound);
        }
        Some(guess)
    }
}

impl BranchNode {
    fn open_choices(&self, variable: usize) -> impl Iterator<Item = usize> {
        let costs = &self.priced_costs[variable];
        (0..costs.len()).filter(move |&choice| !is_blocked(costs[choice]))
    }

    /// The first of the undecided variables that matter most; `None` at a leaf.
    fn branching_variable(&self, context: &SearchContext) -> Option<usize> {
        let mut best: Option<(usize, BranchingPriority)> = None;
        for variable in 0..self.priced_costs.len() {
            let is_undecided = self.open_choices(variable).nth(1).is_some();
            if !is_undecided {
                continue;
            }
            let priority = self.priority(context, variable);
            if best.as_ref().is_none_or(|(_, highest)| priority > *highest) {
                best = Some((variable, priority));
            }
        }
        best.map(|(variable, _)| variable)
    }

    fn priority(&self, context: &SearchContext, variable: usize) -> BranchingPriority {
        let mut charge = 0.0;
        let mut bytes = 0.0;
        for usage in &context.memory.usages[variable] {
            let mut largest: f64 = 0.0;
            let mut smallest = f64::INFINITY;
            for choice in self.open_choices(variable) {
                largest = largest.max(usage.float_bytes[choice]);
                smallest = smallest.min(usage.float_bytes[choice]);
            }
            let spread = largest - smallest;
            charge += spread * self.prices.over(&usage.rows);
            bytes += spread;
        }
        BranchingPriority {
            charge_at_stake: charge,
            bytes_at_stake: if context.incumbent.fits() { 0.0 } else { bytes },
            neighbours: context.network.neighbours[variable].len(),
        }
    }
}
