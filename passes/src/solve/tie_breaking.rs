//! The last word on ties: a variable moves to a lower choice index whenever that costs nothing and still fits.

use super::memory::{Breakpoints, sum_over_ranges};
use super::segment_tree::ExcessTree;
use super::{Edge, FORBIDDEN, MemoryUsage, PairwiseProblem};

/// Lowers indices one variable at a time until none can move. Neither the cost nor the overflow rises.
pub fn lower_indices(problem: &PairwiseProblem, choices: &mut [usize]) {
    let mut tie_breaker = TieBreaker::new(problem, choices);
    loop {
        let mut has_moved = false;
        for variable in 0..choices.len() {
            has_moved |= tie_breaker.lower_index(variable, choices);
        }
        if !has_moved {
            return;
        }
    }
}

/// Works on the original problem, in exact integers.
struct TieBreaker<'a> {
    problem: &'a PairwiseProblem,
    /// For each variable, its edges and its usages.
    edges: Vec<Vec<&'a Edge>>,
    usages: Vec<Vec<&'a MemoryUsage>>,
    breakpoints: Breakpoints,
    /// The bytes over the limit at each breakpoint.
    excess: ExcessTree,
}

impl<'a> TieBreaker<'a> {
    fn new(problem: &'a PairwiseProblem, choices: &[usize]) -> Self {
        let mut edges = vec![Vec::new(); choices.len()];
        for edge in &problem.edges {
            for end in edge.ends {
                edges[end].push(edge);
            }
        }
        let mut usages = vec![Vec::new(); choices.len()];
        for usage in problem.limited_usages() {
            usages[usage.variable].push(usage);
        }

        let breakpoints = Breakpoints::new(problem.limited_usages().map(|usage| &usage.interval));
        let live_ranges = problem.limited_usages().map(|usage| {
            let bytes = i128::from(usage.bytes[choices[usage.variable]]);
            (breakpoints.positions(&usage.interval), bytes)
        });
        let mut excess = ExcessTree::new(&sum_over_ranges(breakpoints.len(), live_ranges));
        excess.add(0..breakpoints.len(), -i128::from(problem.limit.unwrap_or(0)));
        Self { problem, edges, usages, breakpoints, excess }
    }

    /// Moves a variable to the lowest index that is no worse, and tells whether it moved.
    fn lower_index(&mut self, variable: usize, choices: &mut [usize]) -> bool {
        let current = choices[variable];
        let current_cost = self.local_cost(variable, choices);
        for lower in 0..current {
            choices[variable] = lower;
            if self.local_cost(variable, choices) > current_cost {
                continue;
            }
            let overflow = self.excess.overflow();
            self.resize_usages(variable, current, lower);
            if self.excess.overflow() <= overflow {
                return true;
            }
            self.resize_usages(variable, lower, current);
        }
        choices[variable] = current;
        false
    }

    /// The sum of the costs that depend on a variable; `u128::MAX` if one is forbidden.
    fn local_cost(&self, variable: usize, choices: &[usize]) -> u128 {
        let choice_cost = self.problem.variables[variable].costs[choices[variable]];
        let edge_costs = self.edges[variable].iter().map(|edge| self.problem.edge_cost(edge, choices));
        let mut sum = 0;
        for cost in std::iter::once(choice_cost).chain(edge_costs) {
            if cost >= FORBIDDEN {
                return u128::MAX;
            }
            sum += u128::from(cost);
        }
        sum
    }

    fn resize_usages(&mut self, variable: usize, old_choice: usize, new_choice: usize) {
        for usage in &self.usages[variable] {
            let growth = i128::from(usage.bytes[new_choice]) - i128::from(usage.bytes[old_choice]);
            self.excess.add(self.breakpoints.positions(&usage.interval), growth);
        }
    }
}
