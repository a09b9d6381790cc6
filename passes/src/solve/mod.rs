//! A solver for pairwise cost problems under a memory limit: choose one option per variable so that the costs of the
//! choices and of the pairs add up to the least, while the bytes held at any time stay within the limit.
//!
//! It knows nothing of tensors. It is deterministic and single-threaded, and its budget counts steps. `presolve`
//! shrinks the problem, and `search` directs the rest: Lagrangian relaxation, large-neighbourhood search, and branch
//! and bound. `docs/solver.md` describes the method, and gives each file's job.

mod assignment;
mod branch_and_bound;
mod bucket_elimination;
mod budget;
mod context;
mod cutting_planes;
mod elimination_order;
mod local_search;
mod memory;
mod message_passing;
mod min_plus;
mod network;
mod presolve;
mod prices;
mod relaxation;
mod search;
mod segment_tree;
mod simplex;
#[cfg(test)]
mod tests;
mod tie_breaking;

use std::ops::Range;
use std::sync::Arc;

use budget::StepBudget;
use context::SearchContext;
use memory::MemoryConstraints;
use presolve::presolve;

/// A cost in any unit. Sums of costs are `u128`.
pub type Cost = u64;

/// A choice or a pair of choices that costs this much or more is never part of a solution.
pub const FORBIDDEN: Cost = 1_000_000_000_000_000_000;

/// One decision.
#[derive(Clone, Debug)]
pub struct DecisionVariable {
    /// The cost of each choice.
    pub costs: Vec<Cost>,
}

/// A cost on the choices of two different variables. Several edges may join one pair; their costs add.
#[derive(Clone, Debug)]
pub struct Edge {
    /// The two variables.
    pub ends: [usize; 2],
    /// One row per choice of `ends[0]`, one column per choice of `ends[1]`, row after row.
    pub costs: Arc<[Cost]>,
}

/// Memory that a variable holds for a while. A variable may have any number of usages.
#[derive(Clone, Debug)]
pub struct MemoryUsage {
    /// The variable whose choice decides the size.
    pub variable: usize,
    /// The times at which the memory is held.
    pub interval: Range<u64>,
    /// The size under each choice.
    pub bytes: Arc<[u64]>,
}

/// What to solve. Tables must have the sizes that their variables imply; anything else is a bug in the caller.
#[derive(Clone, Debug, Default)]
pub struct PairwiseProblem {
    /// The decisions. Numbering them along the flow of data helps the bounds converge.
    pub variables: Vec<DecisionVariable>,
    /// The pairwise costs.
    pub edges: Vec<Edge>,
    /// The memory held.
    pub usages: Vec<MemoryUsage>,
    /// The most bytes that may be held at any time.
    pub limit: Option<u64>,
}

/// One choice per variable, none of them forbidden.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Solution {
    /// The index of each variable's choice.
    pub choices: Vec<usize>,
    /// The exact sum of the costs.
    pub cost: u128,
    /// The most bytes held at one time.
    pub peak: u128,
    /// Whether it is proved that nothing within the limit costs less or, when `peak` is over the limit, that nothing
    /// has a lower peak. Never claimed for a cost of 2^53 or more.
    pub optimal: bool,
}

/// A budget of elementary steps. A step is about one table entry read, and takes about a nanosecond.
///
/// On 300 variables of 25 choices, 10^7 steps usually reach the optimum when the limit is slack, and 10^8 come within
/// a percent of it when the limit binds; with 125 choices allow ten times as many. Presolving and
/// looking for a first solution that fits are done whatever the budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Effort(pub u64);

/// Finds the cheapest solution it can within the limit, or else the solution of least peak that it met.
///
/// Returns `None` if it met no solution free of forbidden costs. Among equal solutions it leans to low choice indices:
/// no variable of the result can move alone to a lower index for free.
///
/// ```
/// use tg_passes::solve::{DecisionVariable, Edge, Effort, MemoryUsage, PairwiseProblem, solve};
///
/// let problem = PairwiseProblem {
///     variables: vec![DecisionVariable { costs: vec![1, 4] }, DecisionVariable { costs: vec![1, 2] }],
///     edges: vec![Edge { ends: [0, 1], costs: [0, 9, 9, 0].into() }],
///     usages: vec![MemoryUsage { variable: 0, interval: 0..1, bytes: [8, 4].into() }],
///     limit: Some(6),
/// };
/// let solution = solve(&problem, Effort(1_000_000)).unwrap();
/// assert_eq!((solution.choices, solution.cost, solution.optimal), (vec![1, 1], 6, true));
/// ```
pub fn solve(problem: &PairwiseProblem, effort: Effort) -> Option<Solution> {
    let _span = tracing::info_span!("solve", variables = problem.variables.len(), effort = effort.0).entered();
    let budget = StepBudget::new(effort);
    let presolved = presolve(problem, &budget)?;
    let memory = MemoryConstraints::new(&presolved.network, problem.limit, &budget);
    let found = search::run(SearchContext::new(&presolved.network, &memory, &budget))?;

    let mut choices = presolved.original_choices(&found.choices);
    tie_breaking::lower_indices(problem, &mut choices);
    let cost = problem.cost(&choices);
    let peak = problem.peak(&choices);
    Some(Solution { choices, cost, peak, optimal: found.is_proved && cost < network::EXACT_BELOW })
}

/// A cost that no solution within the limit goes below. It is `u128::MAX` when there is provably no such solution.
pub fn lower_bound(problem: &PairwiseProblem, effort: Effort) -> u128 {
    let budget = StepBudget::new(effort);
    let Some(presolved) = presolve(problem, &budget) else { return u128::MAX };
    let memory = MemoryConstraints::new(&presolved.network, problem.limit, &budget);
    search::lower_bound(SearchContext::new(&presolved.network, &memory, &budget))
}

impl PairwiseProblem {
    fn cost(&self, choices: &[usize]) -> u128 {
        let choice_costs = self.variables.iter().zip(choices).map(|(variable, &choice)| variable.costs[choice]);
        let edge_costs = self.edges.iter().map(|edge| self.edge_cost(edge, choices));
        choice_costs.chain(edge_costs).map(u128::from).sum()
    }

    fn edge_cost(&self, edge: &Edge, choices: &[usize]) -> Cost {
        let [row, column] = edge.ends;
        edge.costs[choices[row] * self.variables[column].costs.len() + choices[column]]
    }

    /// The usages that count against the limit; none if there is no limit.
    fn limited_usages(&self) -> impl Iterator<Item = &MemoryUsage> {
        self.usages.iter().filter(|usage| self.limit.is_some() && !usage.interval.is_empty())
    }

    fn peak(&self, choices: &[usize]) -> u128 {
        let mut changes = Vec::with_capacity(2 * self.usages.len());
        for usage in self.usages.iter().filter(|usage| !usage.interval.is_empty()) {
            let bytes = i128::from(usage.bytes[choices[usage.variable]]);
            changes.push((usage.interval.start, bytes));
            changes.push((usage.interval.end, -bytes));
        }
        // Intervals are half open. At one time the releases sort first, since they are negative.
        changes.sort_unstable();
        let mut held = 0;
        let mut peak = 0;
        for (_, change) in changes {
            held += change;
            peak = peak.max(held);
        }
        peak as u128
    }
}
