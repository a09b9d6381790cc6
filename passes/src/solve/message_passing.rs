//! Sequential tree-reweighted message passing (TRW-S). It moves cost between tables and variables without changing the
//! cost of any assignment, until the sum of the separate minima is a good lower bound.
//!
//! Any messages give a valid bound, so they are kept when prices change or a branch is undone.

use super::budget::StepBudget;
use super::min_plus::{add_into, argmin, fast_min, min_of, min_of_sums};
use super::network::{BLOCKED, ChoiceCosts, CostNetwork, Neighbour, is_blocked};

/// The relative error allowed for in a bound: some hundreds of roundings of its largest terms.
const ROUNDING: f64 = 256.0 * f64::EPSILON;

#[derive(Clone)]
pub struct MessagePassing<'a> {
    network: &'a CostNetwork,
    /// For each table, where the message to each of its ends starts in `messages`.
    message_starts: Vec<[usize; 2]>,
    messages: Vec<f64>,
    /// How much more than its variable's best choice each choice seemed to cost in the last pass.
    pub reduced_costs: ChoiceCosts,
    /// Scratch for what a variable sends into a table.
    outgoing: Vec<f64>,
}

/// The order in which a pass visits the variables.
#[derive(Clone, Copy)]
enum PassDirection {
    Forward,
    Backward,
}

impl PassDirection {
    fn is_later(self, other: usize, variable: usize) -> bool {
        match self {
            Self::Forward => other > variable,
            Self::Backward => other < variable,
        }
    }
}

/// Kahan-Babuška summation, since the error of a bound must not grow with the number of its terms.
#[derive(Default)]
struct CompensatedSum {
    sum: f64,
    /// What rounding has taken from `sum`.
    compensation: f64,
    /// The sum of the terms' absolute values.
    magnitude: f64,
}

impl CompensatedSum {
    fn add(&mut self, term: f64) {
        let sum = self.sum + term;
        self.compensation +=
            if self.sum.abs() >= term.abs() { (self.sum - sum) + term } else { (term - sum) + self.sum };
        self.sum = sum;
        self.magnitude += term.abs();
    }

    /// The sum, less the error that its terms may have.
    fn rounded_down(&self) -> f64 {
        self.sum + self.compensation - ROUNDING * self.magnitude
    }
}

impl<'a> MessagePassing<'a> {
    pub fn new(network: &'a CostNetwork) -> Self {
        let mut message_starts = Vec::with_capacity(network.tables.len());
        let mut length = 0;
        for table in &network.tables {
            let [row, column] = table.ends;
            message_starts.push([length, length + network.choice_count(row)]);
            length += network.choice_count(row) + network.choice_count(column);
        }
        Self {
            network,
            message_starts,
            messages: vec![0.0; length],
            reduced_costs: network.costs.clone(),
            outgoing: Vec::new(),
        }
    }

    /// Passes messages forward and backward, and returns a lower bound on the total under `costs`. Choices that
    /// cannot be part of a total of at most `cutoff` are blocked in `costs`, and the bound is for those that remain.
    pub fn iterate(&mut self, costs: &mut ChoiceCosts, cutoff: f64, budget: &StepBudget) -> f64 {
        let bound = self.pass(costs, PassDirection::Forward, f64::INFINITY, budget);
        if is_blocked(bound) || bound > cutoff {
            return bound;
        }
        // The bound never falls during a pass, so a reduced cost can be added to the bound of the pass before.
        let max_reduced_cost = (cutoff - bound) * (1.0 + ROUNDING);
        self.pass(costs, PassDirection::Backward, max_reduced_cost, budget)
    }

    /// Visits each variable, blocks its choices whose reduced cost is over `max_reduced_cost`, and sends messages to
    /// the neighbours that come later. Returns the bound.
    fn pass(
        &mut self,
        costs: &mut ChoiceCosts,
        direction: PassDirection,
        max_reduced_cost: f64,
        budget: &StepBudget,
    ) -> f64 {
        let network = self.network;
        let mut bound = CompensatedSum::default();
        for position in 0..network.variable_count() {
            let variable = match direction {
                PassDirection::Forward => position,
                PassDirection::Backward => network.variable_count() - 1 - position,
            };
            let neighbours = &network.neighbours[variable];
            let mut reduced_costs = std::mem::take(&mut self.reduced_costs[variable]);
            reduced_costs.copy_from_slice(&costs[variable]);
            for neighbour in neighbours {
                add_into(&mut reduced_costs, self.message_from(neighbour).iter().copied());
            }
            let least = min_of(&reduced_costs);
            for (reduced_cost, cost) in reduced_costs.iter_mut().zip(&mut costs[variable]) {
                *reduced_cost -= least;
                if is_blocked(*cost) || *reduced_cost > max_reduced_cost {
                    *reduced_cost = BLOCKED;
                    *cost = BLOCKED;
                }
            }
            budget.spend(30 + reduced_costs.len() * (4 + neighbours.len()));
            bound.add(least);

            if !is_blocked(least) {
                // The variable's costs are shared equally among the monotonic chains that pass through it. There are as
                // many of those as it has earlier neighbours or later ones, whichever is more.
                let later = neighbours.iter().filter(|neighbour| direction.is_later(neighbour.variable, variable));
                let later_count = later.clone().count();
                let chains = later_count.max(neighbours.len() - later_count).max(1);
                let share = 1.0 / chains as f64;
                for neighbour in later {
                    bound.add(self.send(neighbour, &reduced_costs, share, &mut costs[neighbour.variable], budget));
                }
            }
            self.reduced_costs[variable] = reduced_costs;
        }
        bound.rounded_down()
    }

    /// The message that a neighbour's table has for the viewer.
    fn message_from(&self, neighbour: &Neighbour) -> &[f64] {
        let viewer = self.network.tables[neighbour.table].ends[neighbour.viewer_end];
        let start = self.message_starts[neighbour.table][neighbour.viewer_end];
        &self.messages[start..][..self.network.choice_count(viewer)]
    }

    /// Pushes a share of a variable's reduced costs through a table, and blocks the receiver's choices that no choice
    /// of the sender allows. Returns the constant that is taken out of the new message to make its least entry zero.
    fn send(
        &mut self,
        to: &Neighbour,
        reduced_costs: &[f64],
        share: f64,
        receiver_costs: &mut [f64],
        budget: &StepBudget,
    ) -> f64 {
        let table = &self.network.tables[to.table].costs;
        let starts = self.message_starts[to.table];
        let incoming = &self.messages[starts[to.viewer_end]..];
        self.outgoing.clear();
        self.outgoing.extend(reduced_costs.iter().zip(incoming).map(|(reduced, incoming)| share * reduced - incoming));

        // The message is a min-plus product of the table with what is sent. The table is read row by row, whichever
        // end sends.
        let message = &mut self.messages[starts[1 - to.viewer_end]..][..receiver_costs.len()];
        message.fill(BLOCKED);
        let mut steps = 30 + 2 * (reduced_costs.len() + receiver_costs.len());
        let sender_has_rows = to.viewer_end == 0;
        if sender_has_rows {
            for (row, &sent) in table.chunks_exact(receiver_costs.len()).zip(&self.outgoing) {
                if !is_blocked(sent) {
                    message.iter_mut().zip(row).for_each(|(value, cost)| *value = fast_min(*value, cost + sent));
                    steps += 3 + row.len() / 2;
                }
            }
        } else {
            let rows = table.chunks_exact(reduced_costs.len());
            for ((row, value), &cost) in rows.zip(&mut *message).zip(&*receiver_costs) {
                if !is_blocked(cost) {
                    *value = min_of_sums(row, &self.outgoing);
                    steps += 3 + row.len() / 2;
                }
            }
        }
        budget.spend(steps);

        let unblocked = message.iter().zip(&*receiver_costs).filter(|&(_, &cost)| !is_blocked(cost));
        let constant = unblocked.map(|(&value, _)| value).fold(BLOCKED, fast_min);
        for (value, cost) in message.iter_mut().zip(receiver_costs) {
            if is_blocked(*value) || is_blocked(*cost) {
                // What is blocked goes into the costs, which belong to one branch, so that the message suits any.
                *value = 0.0;
                *cost = BLOCKED;
            } else {
                *value -= constant;
            }
        }
        constant
    }

    /// Reads an assignment off the messages of the last iteration, each variable given those before it.
    pub fn decode(&self, costs: &ChoiceCosts, budget: &StepBudget) -> Vec<usize> {
        let network = self.network;
        let mut choices = Vec::with_capacity(costs.len());
        let mut totals = Vec::new();
        for (variable, neighbours) in network.neighbours.iter().enumerate() {
            totals.clone_from(&costs[variable]);
            let size = totals.len();
            budget.spend(20 + (10 + size) * neighbours.len());
            for neighbour in neighbours {
                if let Some(&decided) = choices.get(neighbour.variable) {
                    add_into(&mut totals, (0..size).map(|choice| network.pair_cost(neighbour, choice, decided)));
                } else {
                    add_into(&mut totals, self.message_from(neighbour).iter().copied());
                }
            }
            choices.push(argmin(&totals));
        }
        choices
    }
}
