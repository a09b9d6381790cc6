//! What the three methods of the search share: the incumbent, the bound and the prices, and the means to solve a region
//! of an assignment again.

use fastrand::Rng;

use super::assignment::{Assignment, CompoundMove};
use super::bucket_elimination::{BucketEliminator, FreeVariable};
use super::budget::StepBudget;
use super::memory::MemoryConstraints;
use super::message_passing::MessagePassing;
use super::min_plus::argmin;
use super::network::{ChoiceCosts, CostNetwork, is_blocked};
use super::prices::MemoryPrices;

/// With no more variables than this, branch and bound has a fair chance of finishing.
const MAX_SMALL_VARIABLES: usize = 100;

/// The most steps that are shared out among the variables of one region.
const MAX_REGION_STEPS: u64 = 1 << 28;

/// However short the budget, it does not cut the steps for eliminating one variable below this.
const ALWAYS_AFFORDABLE_STEPS: u64 = 256;

/// Which choices of a variable are tried when a region is solved again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CandidateFilter {
    All,
    /// Only those that would not, alone, raise the overflow.
    Fitting,
}

/// How a region can be improved.
pub struct RegionMoves {
    pub moves: Vec<CompoundMove>,
    /// Whether every candidate was tried.
    pub is_exact: bool,
}

pub struct SearchContext<'a> {
    pub network: &'a CostNetwork,
    pub memory: &'a MemoryConstraints,
    pub budget: &'a StepBudget,
    pub messages: MessagePassing<'a>,
    eliminator: BucketEliminator<'a>,
    pub rng: Rng,
    /// The best prices so far.
    pub prices: MemoryPrices,
    /// The priced costs, blocked for the choices that are in no assignment that fits and is better than the incumbent.
    pub priced_costs: ChoiceCosts,
    /// Nothing that fits costs less than both this and the incumbent.
    pub lower_bound: f64,
    /// The best assignment so far.
    pub incumbent: Assignment<'a>,
    /// The steps spent when the incumbent last improved.
    pub improved_at: u64,
    /// The cheapest assignment found at the latest prices. It need not fit.
    pub relaxed: Assignment<'a>,
}

impl<'a> SearchContext<'a> {
    pub fn new(network: &'a CostNetwork, memory: &'a MemoryConstraints, budget: &'a StepBudget) -> Self {
        let greedy_choices = network.costs.iter().map(|costs| argmin(costs)).collect();
        let greedy = Assignment::new(network, memory, budget, greedy_choices);
        Self {
            network,
            memory,
            budget,
            messages: MessagePassing::new(network),
            eliminator: BucketEliminator::new(network, budget),
            rng: Rng::with_seed(0),
            prices: MemoryPrices::zero(memory),
            priced_costs: network.costs.clone(),
            lower_bound: 0.0,
            incumbent: greedy.clone(),
            improved_at: 0,
            relaxed: greedy,
        }
    }

    /// The steps of one **scan**, a visit to the whole problem. The search measures its slices of the budget in scans.
    pub fn scan_steps(&self) -> u64 {
        (self.network.scan_steps() + self.memory.scan_steps) as u64
    }

    /// The steps of blocking oversized choices and repricing the others.
    pub fn repricing_steps(&self) -> usize {
        10 * self.memory.scan_steps + 4 * self.network.choice_scan_steps()
    }

    pub fn is_small(&self) -> bool {
        self.network.variable_count() <= MAX_SMALL_VARIABLES
    }

    pub fn all_variables(&self) -> Vec<usize> {
        (0..self.network.variable_count()).collect()
    }

    pub fn assignment(&self, choices: Vec<usize>) -> Assignment<'a> {
        Assignment::new(self.network, self.memory, self.budget, choices)
    }

    /// Makes `assignment` the incumbent if it is better.
    pub fn offer(&mut self, assignment: &Assignment<'a>) {
        if assignment.score() < self.incumbent.score() {
            self.incumbent = assignment.clone();
            self.improved_at = self.budget.spent();
            let overflow = assignment.excess.overflow();
            tracing::trace!(cost = assignment.cost, overflow, steps = self.improved_at, "new incumbent");
        }
    }

    /// The most that an assignment may cost to beat the incumbent on cost, since costs are whole numbers.
    pub fn cost_to_beat(&self) -> f64 {
        self.incumbent.cost - 1.0
    }

    /// Whether the bound proves that the incumbent is optimal.
    pub fn is_gap_closed(&self) -> bool {
        self.incumbent.fits() && self.lower_bound > self.cost_to_beat()
    }

    /// The costs with only those choices blocked that cannot improve on the incumbent. While that overflows, a choice
    /// that cannot fit may still lower the peak.
    pub fn promising_costs(&self) -> &ChoiceCosts {
        if self.incumbent.fits() { &self.priced_costs } else { &self.network.costs }
    }

    /// A variable's current choice, then those of the incumbent and the relaxed assignment, then the rest by rising
    /// reduced cost.
    pub fn candidates(&self, assignment: &Assignment, variable: usize, filter: CandidateFilter) -> Vec<usize> {
        let current = assignment.choices[variable];
        let costs = &self.promising_costs()[variable];
        let usages = &self.memory.usages[variable];
        let mut candidates = Vec::with_capacity(costs.len());
        candidates.extend((0..costs.len()).filter(|&choice| choice != current && !is_blocked(costs[choice])));
        if filter == CandidateFilter::Fitting {
            for usage in usages {
                self.budget.spend(50);
                let headroom = assignment.excess.overflow() - assignment.excess.max_over(usage.rows.clone());
                candidates.retain(|&choice| usage.bytes[choice] - usage.bytes[current] <= headroom);
            }
        }

        // No reduced cost is negative, so the known choices sort first.
        let known = [self.incumbent.choices[variable], self.relaxed.choices[variable]];
        let reduced_costs = &self.messages.reduced_costs[variable];
        let sort_key = |choice: usize| if known.contains(&choice) { -1.0 } else { reduced_costs[choice] };
        candidates.sort_by(|&a, &b| sort_key(a).total_cmp(&sort_key(b)));
        candidates.insert(0, current);
        self.budget.spend(100 + 20 * candidates.len() + usages.len() * (4 + costs.len()));
        candidates
    }

    /// The moves within a region that lower the priced cost the most. Eliminating one variable may take `max_steps`,
    /// or fewer if the budget is short.
    pub fn minimise_region(
        &mut self,
        assignment: &Assignment,
        region: &[usize],
        prices: &MemoryPrices,
        max_steps: u64,
        filter: CandidateFilter,
    ) -> RegionMoves {
        let affordable = self.budget.left().min(MAX_REGION_STEPS) / (2 * region.len() as u64 + 1);
        let max_steps = max_steps.min(affordable.max(ALWAYS_AFFORDABLE_STEPS));

        let mut is_inside = vec![false; self.network.variable_count()];
        for &variable in region {
            is_inside[variable] = true;
        }
        let mut free_variables = Vec::with_capacity(region.len());
        for &variable in region {
            let mut costs = self.network.costs[variable].clone();
            prices.charge(self.memory, variable, &mut costs);
            let mut candidates = self.candidates(assignment, variable, filter);
            self.drop_forbidden_by_outside(assignment, variable, &is_inside, &mut candidates);
            free_variables.push(FreeVariable { variable, candidates, costs });
        }

        let minimum = self.eliminator.minimise(free_variables, &assignment.choices, max_steps, &mut self.rng);
        RegionMoves { moves: assignment.split_into_moves(&minimum.changes, prices), is_exact: minimum.is_exact }
    }

    /// Drops the candidates that a neighbour outside the region forbids. The current choice always stays.
    fn drop_forbidden_by_outside(
        &self,
        assignment: &Assignment,
        variable: usize,
        is_inside: &[bool],
        candidates: &mut Vec<usize>,
    ) {
        let current = assignment.choices[variable];
        for neighbour in &self.network.neighbours[variable] {
            if is_inside[neighbour.variable] {
                continue;
            }
            let partner = assignment.choices[neighbour.variable];
            self.budget.spend(2 * candidates.len());
            candidates
                .retain(|&choice| choice == current || !is_blocked(self.network.pair_cost(neighbour, choice, partner)));
        }
    }

    /// Lowers the priced cost of an assignment within a region, whatever that does to its peak.
    pub fn descend_in_region(
        &mut self,
        assignment: &mut Assignment,
        region: &[usize],
        prices: &MemoryPrices,
        max_steps: u64,
    ) {
        let found = self.minimise_region(assignment, region, prices, max_steps, CandidateFilter::All);
        assignment.descend(found.moves);
    }
}
