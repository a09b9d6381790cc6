//! Large-neighbourhood search: solve a random region of an assignment again, at random prices, and keep what helps.
//! When the result needs more memory than there is, room is bought wherever it is cheapest.
//!
//! All randomness comes from one generator with a fixed seed, so the order of the draws is part of the result.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::assignment::{Assignment, AssignmentScore, CompoundMove};
use super::context::{CandidateFilter, SearchContext};
use super::message_passing::MessagePassing;
use super::network::is_blocked;
use super::prices::MemoryPrices;

/// The search is stuck after going without progress for this many scans of the whole problem.
const STUCK_AFTER_SCANS: u64 = 50;

/// A gain counts as progress only if this many like it would catch up with the incumbent.
const GAINS_TO_CATCH_UP: f64 = 20.0;

/// The size of a region is drawn from these, and then doubled a random number of times.
const BASE_REGION_SIZES: Range<usize> = 4..8;

/// The steps for eliminating one variable of a region are this, doubled a random number of times.
const MIN_ELIMINATION_STEPS: u64 = 64;
const ELIMINATION_STEP_DOUBLINGS: Range<u32> = 0..10;

/// A step scales the best prices by a factor that is uniform from this to 2 more, and is zero where that is negative.
const LOWEST_PRICE_FACTOR: f64 = -0.3;

/// It also scales them by one of these.
const PRICE_SCALES: [f64; 4] = [0.1, 1.0, 1.0, 5.0];

/// One step in this many is a kick.
const STEPS_PER_KICK: u32 = 4;

/// The region of a kick has at least the kicked variable's neighbours, times a number drawn from these.
const KICK_REGION_FACTORS: Range<usize> = 2..16;

/// One in this many of the other steps tries only choices that fit.
const STEPS_PER_FITTING_STEP: u32 = 3;

/// How many times a repair raises the prices before it gives up, and how much each rise is of the one before.
const MAX_REPAIRS: usize = 6;
const REPAIR_RISE_GROWTH: f64 = 3.0;

/// The first rise is at most this share of the total price.
const FIRST_RISE_SHARE_OF_PRICES: f64 = 0.5;

/// Where there are no prices, it is at most that at which the overflow would cost this share of the assignment.
const FIRST_RISE_SHARE_OF_COST: f64 = 0.125;

/// A restart scales the best prices by a uniform factor up to this, doubled a random number of times.
const RESTART_PRICE_FACTOR: f64 = 0.25;
const RESTART_PRICE_DOUBLINGS: Range<u32> = 0..6;

/// The iterations of message passing in a restart are drawn from these.
const RESTART_ITERATIONS: Range<u32> = 1..12;

/// The steps for eliminating one variable in a restart.
const RESTART_ELIMINATION_STEPS: u64 = 4096;

/// One line of descent. It may be worse than the incumbent, which is how the search leaves a local minimum.
pub struct LocalSearch<'a> {
    current: Assignment<'a>,
    steps_since_progress: u64,
    /// The incumbent's score when this search last paused.
    last_incumbent: AssignmentScore,
}

impl<'a> LocalSearch<'a> {
    pub fn new(context: &SearchContext<'a>) -> Self {
        Self { current: context.incumbent.clone(), steps_since_progress: 0, last_incumbent: context.incumbent.score() }
    }

    /// Goes on until `deadline` steps are spent.
    pub fn run_until(&mut self, context: &mut SearchContext<'a>, deadline: u64) {
        let was_overtaken = context.incumbent.score() < self.last_incumbent;
        if was_overtaken {
            *self = Self::new(context);
        }
        while context.budget.spent() < deadline && !context.is_gap_closed() {
            if self.steps_since_progress > STUCK_AFTER_SCANS * context.scan_steps() {
                self.restart(context);
            }
            let spent_before = context.budget.spent();
            let next = random_step(context, &self.current);
            self.steps_since_progress += context.budget.spent() - spent_before;
            if let Some(next) = next
                && next.score() <= self.current.score()
            {
                self.accept(context, next);
            }
        }
        self.last_incumbent = context.incumbent.score();
    }

    /// Starts again, in turn afresh and from the incumbent.
    fn restart(&mut self, context: &mut SearchContext<'a>) {
        context.offer(&self.current.crossover(&context.incumbent, &context.prices));
        let is_at_incumbent = self.current.score() == context.incumbent.score();
        tracing::trace!(afresh = is_at_incumbent, "local search is stuck, and restarts");
        self.current = if is_at_incumbent { fresh_assignment(context) } else { context.incumbent.clone() };
        self.steps_since_progress = 0;
    }

    fn accept(&mut self, context: &mut SearchContext<'a>, next: Assignment<'a>) {
        let gain = self.current.cost - next.cost;
        let lag = (next.cost - context.incumbent.cost).max(0.0);
        if next.score().overflow < self.current.score().overflow || GAINS_TO_CATCH_UP * gain > lag {
            self.steps_since_progress = 0;
        }
        context.offer(&next);
        self.current = next;
    }
}

/// An assignment that owes nothing to the incumbent: it is read off new messages, at random prices.
fn fresh_assignment<'a>(context: &mut SearchContext<'a>) -> Assignment<'a> {
    let SearchContext { network, memory, budget, .. } = *context;
    let doubling = f64::from(1 << context.rng.u32(RESTART_PRICE_DOUBLINGS));
    let prices = context.prices.scaled(doubling * context.rng.f64() * RESTART_PRICE_FACTOR);
    let mut costs = context.promising_costs().clone();
    prices.reprice(network, memory, &mut costs);

    let mut messages = MessagePassing::new(network);
    for _ in 0..context.rng.u32(RESTART_ITERATIONS) {
        if budget.left() > 0 {
            messages.iterate(&mut costs, f64::INFINITY, budget);
        }
    }
    let mut assignment = context.assignment(messages.decode(&costs, budget));
    context.descend_in_region(&mut assignment, &context.all_variables(), &prices, RESTART_ELIMINATION_STEPS);
    rebalance_memory(context, &mut assignment, RESTART_ELIMINATION_STEPS);
    assignment
}

/// Tries one random change to `start`, and returns where it leads, unless that is nowhere new.
fn random_step<'a>(context: &mut SearchContext<'a>, start: &Assignment<'a>) -> Option<Assignment<'a>> {
    let network = context.network;
    let variables = network.variable_count();
    context.budget.spend(20 * context.memory.row_count() + 4 * variables);
    let rng = &mut context.rng;
    let region_size = rng.usize(BASE_REGION_SIZES) << rng.u32(0..=variables.ilog2());
    let max_steps = MIN_ELIMINATION_STEPS << rng.u32(ELIMINATION_STEP_DOUBLINGS);
    let price_factor = (2.0 * rng.f64() + LOWEST_PRICE_FACTOR).max(0.0);
    let price_scale = PRICE_SCALES[rng.usize(..PRICE_SCALES.len())];
    let prices = context.prices.scaled(price_factor * price_scale);

    let mut next = start.clone();
    let region;
    if context.rng.u32(..STEPS_PER_KICK) == 0 {
        region = region_around_hub(context, region_size)?;
        kick(context, &mut next, &region, &prices, max_steps);
    } else {
        let seed = context.rng.usize(..variables);
        region = random_region(context, seed, region_size);
        if context.rng.u32(..STEPS_PER_FITTING_STEP) == 0 {
            let found = context.minimise_region(&next, &region, &prices, max_steps, CandidateFilter::Fitting);
            next.fill_spare_memory(found.moves);
            return Some(next);
        }
        context.descend_in_region(&mut next, &region, &prices, max_steps);
    }
    if next.choices == start.choices && next.fits() {
        return None;
    }
    context.relaxed.descend(context.relaxed.moves_to(&next, &context.prices));

    // Rebalancing visits everything. A change that does not pay at the best prices gets it only by lot, more often if
    // it is large.
    let pays = start.moves_to(&next, &context.prices).iter().any(CompoundMove::lowers_priced_cost);
    if pays || !start.fits() || (context.prices.total() > 0.0 && context.rng.usize(..variables) < region.len()) {
        // It gets about as many steps in all as the region had.
        let steps_per_variable = max_steps * region.len() as u64 / variables as u64;
        rebalance_memory(context, &mut next, MIN_ELIMINATION_STEPS + steps_per_variable);
    }
    Some(next.crossover(start, &context.prices))
}

/// A region that starts at the better connected end of a random table. Variables with many neighbours are the ones that
/// elimination holds fixed, so they are the ones to kick.
fn region_around_hub(context: &mut SearchContext, min_size: usize) -> Option<Vec<usize>> {
    let network = context.network;
    let table = context.rng.choice(&network.tables)?;
    let hub = table.ends.into_iter().max_by_key(|&variable| network.neighbours[variable].len())?;
    let size = network.neighbours[hub].len() * context.rng.usize(KICK_REGION_FACTORS);
    Some(random_region(context, hub, size.max(min_size)))
}

/// Up to `size` variables around `seed`, which comes first. Growth is in random order, to vary the shape.
fn random_region(context: &mut SearchContext, seed: usize, size: usize) -> Vec<usize> {
    let mut region = Vec::new();
    let mut frontier = vec![seed];
    let mut seen = FxHashSet::from_iter([seed]);
    while region.len() < size && !frontier.is_empty() {
        let variable = frontier.swap_remove(context.rng.usize(..frontier.len()));
        let neighbours = &context.network.neighbours[variable];
        context.budget.spend(20 + 15 * neighbours.len());
        for neighbour in neighbours {
            if seen.insert(neighbour.variable) {
                frontier.push(neighbour.variable);
            }
        }
        region.push(variable);
    }
    region
}

/// Forces the first variable of a region to another choice, and lets the rest adapt.
fn kick<'a>(
    context: &mut SearchContext<'a>,
    assignment: &mut Assignment<'a>,
    region: &[usize],
    prices: &MemoryPrices,
    max_steps: u64,
) {
    let hub = region[0];
    let candidates = context.candidates(assignment, hub, CandidateFilter::All);
    if candidates.len() <= 1 {
        return;
    }
    // The first candidate is the current choice. Drawing twice favours the more promising of the others.
    let last = context.rng.usize(1..candidates.len());
    let mut choices = assignment.choices.clone();
    choices[hub] = candidates[context.rng.usize(1..=last)];

    let mut kicked = context.assignment(choices);
    context.descend_in_region(&mut kicked, &region[1..], prices, max_steps);
    if !is_blocked(kicked.cost) {
        context.descend_in_region(&mut kicked, region, prices, max_steps);
        *assignment = kicked;
    }
}

/// Makes a changed assignment fit again, and spends what memory it has to spare.
fn rebalance_memory(context: &mut SearchContext, assignment: &mut Assignment, max_steps: u64) {
    let all_variables = context.all_variables();
    let total_price = context.prices.total();

    // Ever higher prices on the rows that overflow bring out the moves that relieve them.
    let mut prices = context.prices.clone();
    let mut rise = total_price * context.rng.f64() * FIRST_RISE_SHARE_OF_PRICES;
    for _ in 0..MAX_REPAIRS {
        let overflow = assignment.excess.overflow();
        if overflow == 0 || context.budget.left() == 0 {
            break;
        }
        if rise == 0.0 {
            rise = context.rng.f64() * (assignment.cost + 1.0) / overflow as f64 * FIRST_RISE_SHARE_OF_COST;
        }
        context.budget.spend(2 * context.memory.scan_steps);
        prices = prices.raised(&context.memory.excess(&assignment.choices), rise);
        let found = context.minimise_region(assignment, &all_variables, &prices, max_steps, CandidateFilter::All);
        assignment.relieve_overflow(found.moves);
        rise *= REPAIR_RISE_GROWTH;
    }

    // Lower prices bring out the moves that trade memory for cost.
    if total_price > 0.0 && context.budget.left() > 0 {
        let prices = context.prices.scaled(context.rng.f64());
        let found = context.minimise_region(assignment, &all_variables, &prices, max_steps, CandidateFilter::Fitting);
        assignment.fill_spare_memory(found.moves);
    }
}
