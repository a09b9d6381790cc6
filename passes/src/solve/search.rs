//! Directs the search. Three methods take turns, on slices of the budget that double: Lagrangian relaxation,
//! large-neighbourhood search, and branch and bound.

use super::branch_and_bound::BranchAndBound;
use super::context::SearchContext;
use super::local_search::LocalSearch;
use super::network::{EXACT_BELOW, is_blocked};
use super::relaxation::LagrangianRelaxation;

/// The scans of the whole problem that the relaxation gets before the other methods start, unless that is more than
/// half the budget.
const FIRST_RELAXATION_SCANS: u64 = 200;

/// The slice, in scans, from which the doubling starts.
const INITIAL_SLICE_SCANS: u64 = 20;

/// Converged prices are sought again if their bound is below this share of the incumbent's cost.
const RESTART_BELOW_BOUND_SHARE: f64 = 0.98;

/// That is done only in a slice of more scans than this.
const MIN_SCANS_FOR_RESTART: u64 = 300;

/// The search gives up once it has taken this many times the steps that finding the incumbent took.
const PATIENCE: u64 = 16;

/// The steps before which the search never gives up, on a problem that branching may finish and on any other.
const MIN_STEPS_IF_SMALL: u64 = 2_000_000_000;
const MIN_STEPS: u64 = 100_000_000;

/// A gap of less than this share of the cost is lost in rounding.
const NEGLIGIBLE_GAP: f64 = 1e-12;

/// A bound that is too large to be exact is lowered by this share before it is reported.
const INEXACT_BOUND_MARGIN: f64 = 1e-9;

/// The best allowed assignment that was found.
pub struct BestAssignment {
    pub choices: Vec<usize>,
    pub is_proved: bool,
}

/// `None` if every assignment that the search met was forbidden.
pub fn run(mut context: SearchContext) -> Option<BestAssignment> {
    let budget = context.budget;
    let scan_steps = context.scan_steps();
    let mut relaxation = LagrangianRelaxation::new(context.network);
    let first_steps = (budget.left() / 2).min(FIRST_RELAXATION_SCANS * scan_steps);
    relaxation.run_until(&mut context, budget.deadline_after(first_steps));
    relaxation.run_until_fit(&mut context);

    let mut local_search = LocalSearch::new(&context);
    // The tree is rooted late, so that it starts from more blocked choices and better prices.
    let mut tree: Option<BranchAndBound> = None;
    let mut slice = INITIAL_SLICE_SCANS * scan_steps;
    let mut is_proved = context.is_gap_closed();
    let reason = loop {
        if is_proved {
            break "the incumbent is proved optimal";
        }
        if let Some(reason) = reason_to_give_up(&context) {
            break reason;
        }
        // A slice doubles, up to half of what is left. It never falls to nothing.
        slice = slice.saturating_mul(2).min(budget.left() / 2).max(slice / 2 + 1);
        local_search.run_until(&mut context, budget.deadline_after(slice));

        if !context.is_gap_closed() && budget.left() > 0 {
            // Poor early assignments can mislead the cutting planes for good, so prices that leave a wide gap are
            // sought again.
            let is_affordable = slice.min(budget.left()) > MIN_SCANS_FOR_RESTART * scan_steps;
            let is_gap_wide = context.lower_bound < RESTART_BELOW_BOUND_SHARE * context.incumbent.cost;
            if is_affordable && is_gap_wide && relaxation.has_converged() {
                relaxation.restart();
            }
            relaxation.run_until(&mut context, budget.deadline_after(slice / 2));
        }
        is_proved = context.is_gap_closed()
            || tree.get_or_insert_with(|| BranchAndBound::new(&context)).explore(&mut context, slice);
    };

    let incumbent = context.incumbent;
    tracing::debug!(
        cost = incumbent.cost,
        lower_bound = context.lower_bound,
        overflow = incumbent.excess.overflow(),
        memory_rows = context.memory.row_count(),
        steps = budget.spent(),
        "the search ends: {reason}",
    );
    if is_blocked(incumbent.cost) {
        return None;
    }
    Some(BestAssignment { choices: incumbent.choices, is_proved })
}

fn reason_to_give_up(context: &SearchContext) -> Option<&'static str> {
    let min_steps = if context.is_small() { MIN_STEPS_IF_SMALL } else { MIN_STEPS };
    let is_gap_negligible =
        context.incumbent.fits() && context.lower_bound >= context.incumbent.cost * (1.0 - NEGLIGIBLE_GAP);
    if context.budget.left() == 0 {
        Some("the budget is spent")
    } else if context.budget.spent() >= min_steps.max(context.improved_at.saturating_mul(PATIENCE)) {
        Some("the incumbent has long stopped improving")
    } else if is_gap_negligible && !context.is_small() {
        Some("the gap that is left is lost in rounding")
    } else {
        None
    }
}

/// Spends the budget on the relaxation alone, and rounds its bound to a whole cost that nothing within the limit goes
/// below; `u128::MAX` if nothing fits.
pub fn lower_bound(mut context: SearchContext) -> u128 {
    let deadline = context.budget.deadline_after(u64::MAX);
    LagrangianRelaxation::new(context.network).run_until(&mut context, deadline);
    // The bound leaves out what cannot beat the incumbent, so it may be above the incumbent's cost.
    let mut bound = context.lower_bound;
    if context.incumbent.fits() {
        bound = bound.min(context.incumbent.cost);
    }
    if is_blocked(bound) {
        u128::MAX
    } else if bound < EXACT_BELOW as f64 {
        bound.ceil() as u128
    } else {
        (bound * (1.0 - INEXACT_BOUND_MARGIN)) as u128
    }
}
