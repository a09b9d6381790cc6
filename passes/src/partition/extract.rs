//! Extraction as a problem for the solver.
//!
//! egg's own extractor counts a shared value once for each use. Here each variable picks one strategy, or is absent if
//! no chosen form needs it, and pays for the changes of layout between it and its neighbours. A value with several
//! users gets one more variable, its **hub**: the layouts that it is brought to once, for all of them to start from.

use super::fold::{Fan, Folded, Use};
use super::prices::{LayoutId, Prices};
use super::strategies::Strategy;
use crate::solve::{self, Cost, Edge, FORBIDDEN, PairwiseProblem};
use std::collections::BTreeSet;
use tg_ir::units::Seconds;

/// A hub keeps two layouts at once only while that gives it no more choices than this.
const MOST_HUB_CHOICES: usize = 64;

/// A variable's strategies. The choice after the last, if it has one, is to be absent.
pub struct Domain {
    pub strategies: Vec<Strategy>,
    pub may_be_absent: bool,
    /// What each strategy costs beyond its time, to steer the search.
    pub penalties: Vec<Seconds>,
}

impl Domain {
    pub fn choices(&self) -> impl Iterator<Item = Option<&Strategy>> + Clone {
        self.strategies.iter().map(Some).chain(self.may_be_absent.then_some(None))
    }
}

/// The solver's costs are picoseconds.
pub fn cost(time: Seconds) -> Cost {
    ((time.0 * 1e12) as Cost).min(FORBIDDEN >> 8)
}

pub fn time(cost: u128) -> Seconds {
    Seconds(cost as f64 * 1e-12)
}

/// The layouts in which a value is at hand: none if it is absent.
pub type Holding = Option<[LayoutId; 2]>;

pub struct Hub {
    pub variable: usize,
    /// One for each choice.
    pub held: Vec<Holding>,
}

/// What decides the price of changing a value's layout, besides the layouts.
#[derive(Clone, Copy)]
struct Charge {
    runs: f64,
    is_stored: bool,
}

pub struct Extractor<'a, 'b> {
    pub folded: &'a Folded,
    pub domains: &'a [Domain],
    pub prices: &'a mut Prices<'b>,
}

impl Extractor<'_, '_> {
    /// The first variables of the problem are those of the folded graph. Also gives the hub of each fan that has one.
    pub fn problem(&mut self) -> (PairwiseProblem, Vec<Option<Hub>>) {
        let (mut problem, mut hubs) = (PairwiseProblem::default(), Vec::new());
        for (variable, domain) in self.folded.variables.iter().zip(self.domains) {
            let costs = domain
                .strategies
                .iter()
                .zip(&domain.penalties)
                .map(|(strategy, &penalty)| cost(strategy.time * variable.runs + penalty));
            problem
                .variables
                .push(solve::DecisionVariable { costs: costs.chain(domain.may_be_absent.then_some(0)).collect() });
        }
        for &Fan { ref producer, ref uses, runs } in &self.folded.fans {
            let value = Charge { runs, is_stored: self.folded.is_stored(*producer) };
            let users: Vec<&[Use]> = uses.chunk_by(|a, b| a.variable == b.variable).collect();
            let made: Vec<Holding> =
                self.domains[*producer].choices().map(|choice| Some([choice?.result; 2])).collect();
            let wants: Vec<Vec<Vec<LayoutId>>> = users.iter().map(|uses| self.wants(uses)).collect();
            let (source, held) = if users.len() == 1 {
                (*producer, made)
            } else {
                let held = self.hub(&made, &wants);
                let costs = held.iter().map(|holding| {
                    holding
                        .map_or(0, |[first, second]| cost(self.prices.change_of(value.is_stored, first, second) * runs))
                });
                problem.variables.push(solve::DecisionVariable { costs: costs.collect() });
                let firsts: Vec<Vec<LayoutId>> =
                    held.iter().map(|holding| holding.iter().map(|pair| pair[0]).collect()).collect();
                let hub = problem.variables.len() - 1;
                self.connect(&mut problem, [*producer, hub], &made, &firsts, value);
                (hub, held)
            };
            for (uses, wants) in users.iter().zip(&wants) {
                self.connect(&mut problem, [source, uses[0].variable], &held, wants, value);
            }
            hubs.push((users.len() > 1).then_some(Hub { variable: source, held }));
        }
        (problem, hubs)
    }

    /// For each choice of one user, the distinct layouts in which it wants the value.
    fn wants(&self, uses: &[Use]) -> Vec<Vec<LayoutId>> {
        let wanted = |choice: Option<&Strategy>| {
            let layout = |each: &Use| {
                choice.filter(|strategy| strategy.form == each.form).map(|strategy| strategy.operands[each.operand])
            };
            uses.iter().filter_map(layout).collect::<BTreeSet<_>>().into_iter().collect()
        };
        self.domains[uses[0].variable].choices().map(wanted).collect()
    }

    /// The choices of a hub: any one layout, perhaps with a second that two users may want.
    fn hub(&self, made: &[Holding], wants: &[Vec<Vec<LayoutId>>]) -> Vec<Holding> {
        let by_user: Vec<BTreeSet<LayoutId>> =
            wants.iter().map(|wants| wants.iter().flatten().copied().collect()).collect();
        let made_in: BTreeSet<LayoutId> = made.iter().flatten().map(|pair| pair[0]).collect();
        let wanted: BTreeSet<LayoutId> =
            by_user.iter().flatten().copied().filter(|&layout| self.prices[layout].is_complete).collect();
        let mut held: Vec<Holding> = made_in.union(&wanted).map(|&layout| Some([layout; 2])).collect();
        let shared: Vec<_> =
            wanted.iter().filter(|layout| by_user.iter().filter(|wants| wants.contains(layout)).count() > 1).collect();
        if held.len() * (1 + shared.len()) <= MOST_HUB_CHOICES {
            let pairs = made_in.union(&wanted).flat_map(|&first| shared.iter().map(move |&&second| [first, second]));
            held.extend(pairs.filter(|[first, second]| first != second).map(Some));
        }
        held.extend(made.contains(&None).then_some(None));
        held
    }

    /// Charges for getting what the second variable wants from what the first holds.
    fn connect(
        &mut self,
        problem: &mut PairwiseProblem,
        ends: [usize; 2],
        held: &[Holding],
        wants: &[Vec<LayoutId>],
        value: Charge,
    ) {
        let mut price = |holding: &Holding, wanted: &[LayoutId]| {
            let Some(pair) = holding else { return if wanted.is_empty() { 0 } else { FORBIDDEN } };
            let mut change = |to| {
                let first = self.prices.change_of(value.is_stored, pair[0], to).0;
                Seconds(if pair[0] == pair[1] { first } else { first.min(self.prices.change(pair[1], to).0) })
            };
            cost(wanted.iter().map(|&to| change(to)).sum::<Seconds>() * value.runs)
        };
        if ends[0] == ends[1] {
            for ((total, holding), wanted) in problem.variables[ends[0]].costs.iter_mut().zip(held).zip(wants) {
                *total = (*total + price(holding, wanted)).min(FORBIDDEN);
            }
        } else {
            let pairs = held.iter().flat_map(|holding| wants.iter().map(move |wanted| (holding, wanted)));
            problem.edges.push(Edge { ends, costs: pairs.map(|(holding, wanted)| price(holding, wanted)).collect() });
        }
    }
}
