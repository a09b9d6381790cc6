//! Lagrangian relaxation: the memory limit is replaced by prices, and each round solves the priced problem as well as
//! it can. That raises the lower bound, offers assignments, and gives the cutting planes their next plane.

use super::context::{CandidateFilter, SearchContext};
use super::cutting_planes::CuttingPlanes;
use super::message_passing::MessagePassing;
use super::network::{CostNetwork, is_blocked};
use super::prices::MemoryPrices;

/// The rounds that are run whatever the budget, as long as nothing fits.
const ROUNDS_TO_FIT: usize = 16;

/// The most iterations of message passing in one round.
const MAX_ITERATIONS: usize = 6;

/// Message passing has converged when an iteration raises the bound by no more than this share.
const MIN_BOUND_GAIN: f64 = 1e-6;

/// A round at converged prices has stalled if it leaves this share of the gap.
const STALLED_GAP_SHARE: f64 = 0.99;

/// The messages have strayed if they give less than this share of the best bound.
const STRAYED_BOUND_SHARE: f64 = 0.95;

/// The steps for eliminating one variable in a round with prices.
const PRICED_ELIMINATION_STEPS: u64 = 256;

/// Without prices an exact elimination is a proof, so the steps start from this and grow fourfold in each round.
const UNPRICED_ELIMINATION_STEPS: u64 = 64;

/// They stop growing after this many rounds.
const MAX_GROWING_ROUNDS: usize = 12;

pub struct LagrangianRelaxation<'a> {
    cutting_planes: CuttingPlanes,
    /// The messages that gave the lower bound. Extreme prices leave traces that take many iterations to fade, so a
    /// round whose bound falls far short is followed by a return to these.
    best_messages: MessagePassing<'a>,
    has_strayed: bool,
    rounds: usize,
}

impl<'a> LagrangianRelaxation<'a> {
    pub fn new(network: &'a CostNetwork) -> Self {
        Self {
            cutting_planes: CuttingPlanes::default(),
            best_messages: MessagePassing::new(network),
            has_strayed: false,
            rounds: 0,
        }
    }

    pub fn has_converged(&self) -> bool {
        self.cutting_planes.has_converged
    }

    /// Forgets the planes, and looks for prices from zero again.
    pub fn restart(&mut self) {
        self.cutting_planes = CuttingPlanes::default();
        self.has_strayed = true;
    }

    /// Runs at least one round, and more until the prices and the bound stop moving or `deadline` steps are spent.
    pub fn run_until(&mut self, context: &mut SearchContext<'a>, deadline: u64) {
        loop {
            let gap_before = gap(context);
            let had_converged = self.has_converged();
            self.round(context);
            let has_stalled = had_converged && self.has_converged() && gap(context) >= STALLED_GAP_SHARE * gap_before;
            if context.is_gap_closed() || has_stalled || context.budget.spent() >= deadline {
                return;
            }
        }
    }

    /// Runs a few more rounds, whatever the budget, if the incumbent is forbidden or higher prices may yet make it fit.
    pub fn run_until_fit(&mut self, context: &mut SearchContext<'a>) {
        while self.rounds < ROUNDS_TO_FIT {
            let is_allowed = !is_blocked(context.incumbent.cost);
            if is_allowed && (context.incumbent.fits() || self.has_converged()) {
                return;
            }
            self.round(context);
        }
    }

    /// Solves the problem at the trial prices as well as it can, and learns what it can from the result.
    fn round(&mut self, context: &mut SearchContext<'a>) {
        self.rounds += 1;
        let prices = self.cutting_planes.trial_prices(context.memory.row_count());
        self.raise_bound(context, &prices);
        tracing::trace!(round = self.rounds, total_price = prices.total(), bound = context.lower_bound, "relaxed");
        if context.is_gap_closed() {
            return;
        }
        let mut assignment = context.assignment(context.messages.decode(&context.priced_costs, context.budget));
        context.offer(&assignment);
        if context.is_gap_closed() {
            return;
        }

        // Decoding is greedy, so its result is improved by elimination, and by what earlier assignments did better.
        let is_unpriced = prices.total() == 0.0;
        let max_steps = if is_unpriced {
            UNPRICED_ELIMINATION_STEPS << (2 * self.rounds.min(MAX_GROWING_ROUNDS))
        } else {
            PRICED_ELIMINATION_STEPS
        };
        let all_variables = context.all_variables();
        let found = context.minimise_region(&assignment, &all_variables, &prices, max_steps, CandidateFilter::All);
        assignment.descend(found.moves);
        context.offer(&assignment);
        assignment.descend(assignment.moves_to(&context.relaxed, &prices));
        assignment.descend(assignment.moves_to(&context.incumbent, &prices));
        context.offer(&assignment);
        if found.is_exact && is_unpriced {
            // Nothing is cheaper, even without the limit.
            context.lower_bound = context.lower_bound.max(assignment.cost);
        }
        context.offer(&assignment.crossover(&context.incumbent, &prices));

        if is_blocked(assignment.cost) {
            // A forbidden assignment is no plane, so the prices have nothing to move by.
            self.cutting_planes.has_converged = true;
        } else {
            self.cutting_planes.advance(assignment.cost, &context.memory.excess(&assignment.choices), context.budget);
            context.prices = self.cutting_planes.best_prices(context.memory.row_count());
        }
        context.relaxed = assignment;
    }

    /// Reprices the choices that are still open, passes messages, and blocks the choices that the bound rules out.
    fn raise_bound(&mut self, context: &mut SearchContext<'a>, prices: &MemoryPrices) {
        let SearchContext { network, memory, budget, .. } = *context;
        budget.spend(context.repricing_steps());
        let nothing_open_fits =
            is_blocked(context.lower_bound) || memory.block_oversized(&mut context.priced_costs, 0) > 0;
        prices.reprice(network, memory, &mut context.priced_costs);
        if self.has_strayed {
            context.messages.clone_from(&self.best_messages);
        }

        let bound = if nothing_open_fits { f64::INFINITY } else { pass_messages(context, prices) };
        if bound > context.lower_bound {
            context.lower_bound = bound;
            self.best_messages.clone_from(&context.messages);
        }
        self.has_strayed = bound < STRAYED_BOUND_SHARE * context.lower_bound && !self.has_converged();

        if is_blocked(context.lower_bound) && !context.incumbent.fits() {
            // Nothing fits. Rising prices now lead towards the least peak, for which any choice may be needed.
            context.priced_costs.clone_from(&network.costs);
            prices.reprice(network, memory, &mut context.priced_costs);
            context.messages.iterate(&mut context.priced_costs, f64::INFINITY, budget);
        }
    }
}

fn gap(context: &SearchContext) -> f64 {
    (context.incumbent.cost - context.lower_bound).abs()
}

/// Passes messages over the priced costs until the bound stops rising, and returns the Lagrangian bound.
fn pass_messages(context: &mut SearchContext, prices: &MemoryPrices) -> f64 {
    let cutoff = if context.incumbent.fits() { context.cost_to_beat() } else { f64::INFINITY };
    let refund = prices.refund(context.memory, 0);
    let mut bound = f64::NEG_INFINITY;
    for _ in 0..MAX_ITERATIONS {
        let previous = bound;
        bound = context.messages.iterate(&mut context.priced_costs, cutoff + refund, context.budget) - refund;
        let has_converged = bound - previous <= MIN_BOUND_GAIN * bound;
        if is_blocked(bound) || bound > cutoff || has_converged || context.budget.left() == 0 {
            break;
        }
    }
    bound
}
