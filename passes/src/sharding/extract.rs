//! Extraction as a problem for the solver.
//!
//! egg's own extractor counts a shared value once for each use. Here each variable picks one strategy, or is absent if
//! no chosen form needs it, and pays for the reshards between it and its neighbours. A value with several users gets one
//! more variable, its **shared reshard**: the layouts that it is brought to once, for all of them to start from.
//!
//! Times and preferences are kept apart. The solver minimises their sum, in which one departure from a preference
//! outweighs any time, and what is reported is the time alone.

use super::avoided::AvoidedCollective;
use super::dedup::{Use, UseGroup, VariableGraph};
use super::layouts::{LayoutId, LayoutTable};
use super::overlap::Cover;
use super::reshards::{ReshardCost, ReshardCosts};
use super::strategies::MeshStrategy;
use crate::solve::{Cost, DecisionVariable, Edge, FORBIDDEN};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use tg_ir::units::Seconds;

/// A shared reshard keeps two layouts at once only while that gives it no more choices than this.
const MAX_SHARED_CHOICES: usize = 64;
/// The solver's costs are picoseconds.
const COSTS_PER_SECOND: f64 = 1e12;

pub fn cost_of(time: Seconds) -> Cost {
    ((time.0 * COSTS_PER_SECOND) as Cost).min(FORBIDDEN >> 8)
}

pub fn time_of(cost: u128) -> Seconds {
    Seconds(cost as f64 / COSTS_PER_SECOND)
}

/// A variable's strategies. The choice after the last, if it has one, is to be absent.
pub struct Domain {
    pub strategies: Vec<MeshStrategy>,
    pub may_be_absent: bool,
}

impl Domain {
    pub fn choices(&self) -> impl Iterator<Item = Option<&MeshStrategy>> + Clone {
        self.strategies.iter().map(Some).chain(self.may_be_absent.then_some(None))
    }
}

/// The layouts in which a value is at hand. They are equal if there is only one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeldLayouts {
    pub first: LayoutId,
    /// Resharded from the first.
    pub second: LayoutId,
}

impl HeldLayouts {
    fn only(layout: LayoutId) -> Self {
        Self { first: layout, second: layout }
    }
}

pub struct SharedReshard {
    pub variable: usize,
    /// One for each choice; none if the value is absent.
    pub held: Vec<Option<HeldLayouts>>,
}

/// Costs on the solver's variables, of which the first are those of the graph.
#[derive(Default)]
pub struct CostTables {
    pub variables: Vec<DecisionVariable>,
    pub edges: Vec<Edge>,
}

impl CostTables {
    /// Adds a table with a row for each choice of the first end. If both ends are one variable, its diagonal counts.
    fn add(&mut self, ends: [usize; 2], costs: Vec<Cost>) {
        if ends[0] != ends[1] {
            self.edges.push(Edge { ends, costs: costs.into() });
            return;
        }
        let totals = &mut self.variables[ends[0]].costs;
        let diagonal = costs.into_iter().step_by(totals.len() + 1);
        for (total, cost) in totals.iter_mut().zip(diagonal) {
            *total = (*total + cost).min(FORBIDDEN);
        }
    }

    pub fn edge_cost(&self, edge: &Edge, row: usize, column: usize) -> Cost {
        edge.costs[row * self.variables[edge.ends[1]].costs.len() + column]
    }

    pub fn total(&self, choices: &[usize]) -> u128 {
        let of_variables = self.variables.iter().zip(choices).map(|(variable, &choice)| variable.costs[choice]);
        let of_edges = self.edges.iter().map(|edge| self.edge_cost(edge, choices[edge.ends[0]], choices[edge.ends[1]]));
        of_variables.chain(of_edges).map(u128::from).sum()
    }
}

pub struct Extraction {
    pub times: CostTables,
    /// Counts of departures from what is preferred.
    pub departures: CostTables,
    /// For each use group that has several users.
    pub shared_reshards: Vec<Option<SharedReshard>>,
}

impl Extraction {
    fn add_variable(&mut self, times: Vec<Cost>) -> usize {
        self.departures.variables.push(DecisionVariable { costs: vec![0; times.len()] });
        self.times.variables.push(DecisionVariable { costs: times });
        self.times.variables.len() - 1
    }
}

/// What decides the cost of a use group's reshards, besides the layouts.
#[derive(Clone, Copy)]
struct ReshardContext {
    runs: f64,
    is_in_memory: bool,
    cover: Cover,
}

pub struct Extractor<'a> {
    pub graph: &'a VariableGraph,
    pub domains: &'a [Domain],
    /// For each use group.
    pub covers: &'a [Cover],
    pub layouts: &'a LayoutTable,
    pub reshards: &'a mut ReshardCosts,
}

impl Extractor<'_> {
    pub fn extraction(&mut self) -> Extraction {
        let mut extraction =
            Extraction { times: CostTables::default(), departures: CostTables::default(), shared_reshards: Vec::new() };
        for (variable, domain) in self.graph.variables.iter().zip(self.domains) {
            let times =
                domain.choices().map(|choice| choice.map_or(0, |strategy| cost_of(strategy.time * variable.runs)));
            extraction.add_variable(times.collect());
        }
        for (group, &cover) in self.graph.use_groups.iter().zip(self.covers) {
            let shared = self.add_use_group(&mut extraction, group, cover);
            extraction.shared_reshards.push(shared);
        }
        extraction
    }

    fn add_use_group(&mut self, extraction: &mut Extraction, group: &UseGroup, cover: Cover) -> Option<SharedReshard> {
        let is_in_memory = self.graph.values.is_in_memory(self.graph.variables[group.producer].value);
        let context = ReshardContext { runs: group.runs, is_in_memory, cover };
        let choices = self.domains[group.producer].choices();
        let made: Vec<Option<HeldLayouts>> = choices.map(|choice| Some(HeldLayouts::only(choice?.result))).collect();
        let users: Vec<&[Use]> = group.uses.chunk_by(|a, b| a.variable == b.variable).collect();
        let wants: Vec<Vec<Vec<LayoutId>>> = users.iter().map(|uses| self.wants(uses)).collect();
        if let [uses] = users[..] {
            self.connect(extraction, [group.producer, uses[0].variable], &made, &wants[0], context);
            return None;
        }

        let held = self.shared_choices(&made, &wants);
        let mut second_reshards = Vec::with_capacity(held.len());
        for layouts in &held {
            let cost = layouts.map(|held| self.reshards.cost(self.layouts, held.first, held.second, is_in_memory));
            second_reshards.push(cost.unwrap_or_default());
        }
        let variable = extraction
            .add_variable(second_reshards.iter().map(|cost| cost_of(cost.exposed(cover) * group.runs)).collect());
        extraction.departures.variables[variable].costs =
            second_reshards.iter().map(|cost| cost.is_irregular.into()).collect();
        let firsts: Vec<Vec<LayoutId>> =
            held.iter().map(|layouts| layouts.iter().map(|held| held.first).collect()).collect();
        self.connect(extraction, [group.producer, variable], &made, &firsts, context);
        for (uses, wants) in users.iter().zip(&wants) {
            self.connect(extraction, [variable, uses[0].variable], &held, wants, context);
        }
        Some(SharedReshard { variable, held })
    }

    /// For each choice of one user, the distinct layouts in which it wants the value.
    fn wants(&self, uses: &[Use]) -> Vec<Vec<LayoutId>> {
        let mut wants = Vec::new();
        for choice in self.domains[uses[0].variable].choices() {
            let layout =
                |used: &Use| Some(choice.filter(|strategy| strategy.form == used.form)?.operands[used.operand]);
            let mut layouts: Vec<LayoutId> = uses.iter().filter_map(layout).collect();
            layouts.sort_unstable();
            layouts.dedup();
            wants.push(layouts);
        }
        wants
    }

    /// Any one layout, perhaps with a second that two users may want.
    fn shared_choices(&self, made: &[Option<HeldLayouts>], wants: &[Vec<Vec<LayoutId>>]) -> Vec<Option<HeldLayouts>> {
        let by_user: Vec<BTreeSet<LayoutId>> =
            wants.iter().map(|wants| wants.iter().flatten().copied().collect()).collect();
        let wanted: BTreeSet<LayoutId> =
            by_user.iter().flatten().copied().filter(|&layout| self.layouts[layout].is_complete).collect();
        let mut firsts = wanted.clone();
        firsts.extend(made.iter().flatten().map(|held| held.first));
        let is_shared = |layout: &LayoutId| by_user.iter().filter(|wants| wants.contains(layout)).count() > 1;
        let seconds: Vec<LayoutId> = wanted.into_iter().filter(is_shared).collect();

        let mut held: Vec<Option<HeldLayouts>> = firsts.iter().map(|&first| Some(HeldLayouts::only(first))).collect();
        if firsts.len() * (1 + seconds.len()) <= MAX_SHARED_CHOICES {
            for &first in &firsts {
                let others = seconds.iter().filter(|&&second| second != first);
                held.extend(others.map(|&second| Some(HeldLayouts { first, second })));
            }
        }
        if made.contains(&None) {
            held.push(None);
        }
        held
    }

    /// Charges for getting what the second variable wants from what the first holds.
    fn connect(
        &mut self,
        extraction: &mut Extraction,
        ends: [usize; 2],
        held: &[Option<HeldLayouts>],
        wants: &[Vec<LayoutId>],
        context: ReshardContext,
    ) {
        let mut times = Vec::with_capacity(held.len() * wants.len());
        let mut irregular = Vec::new();
        for layouts in held {
            for wanted in wants {
                let Some(layouts) = layouts else {
                    times.push(if wanted.is_empty() { 0 } else { FORBIDDEN });
                    continue;
                };
                let mut time = Seconds(0.0);
                for &to in wanted {
                    let cost = self.cheaper_reshard(*layouts, to, context);
                    time += cost.exposed(context.cover);
                    irregular.extend(cost.is_irregular.then_some(times.len()));
                }
                times.push(cost_of(time * context.runs));
            }
        }
        if !irregular.is_empty() {
            let mut departures = vec![0; times.len()];
            irregular.into_iter().for_each(|entry| departures[entry] = 1);
            extraction.departures.add(ends, departures);
        }
        extraction.times.add(ends, times);
    }

    fn cheaper_reshard(&mut self, held: HeldLayouts, to: LayoutId, context: ReshardContext) -> ReshardCost {
        let from_first = self.reshards.cost(self.layouts, held.first, to, context.is_in_memory);
        if held.second == held.first {
            return from_first;
        }
        let from_second = self.reshards.cost(self.layouts, held.second, to, true);
        if from_second.exposed(context.cover) < from_first.exposed(context.cover) { from_second } else { from_first }
    }

    /// Counts a departure wherever a pair of strategies would need the collective.
    pub fn prefer_to_avoid(&self, avoided: &AvoidedCollective, departures: &mut CostTables) {
        let graph = self.graph;
        let concerned =
            graph.values.values.iter().zip(&graph.use_groups_of).filter(|(value, _)| avoided.concerns(value));
        let groups: BTreeSet<usize> = concerned.flat_map(|(_, groups)| groups).map(|&(_, group)| group).collect();
        for group in groups.into_iter().map(|group| &graph.use_groups[group]) {
            for used in &group.uses {
                let user = &graph.rule(used.variable, used.form).op;
                let mut known: FxHashMap<[LayoutId; 2], bool> = FxHashMap::default();
                let mut counts = Vec::new();
                for made in self.domains[group.producer].choices() {
                    for wanting in self.domains[used.variable].choices() {
                        let strategies = made.zip(wanting.filter(|strategy| strategy.form == used.form));
                        let is_caused = strategies.is_some_and(|(made, wanting)| {
                            *known.entry([made.result, wanting.operands[used.operand]]).or_insert_with_key(
                                |&[from, to]| {
                                    avoided.is_caused_by(user, &self.layouts[from].layout, &self.layouts[to].layout)
                                },
                            )
                        });
                        counts.push(is_caused.into());
                    }
                }
                departures.add([group.producer, used.variable], counts);
            }
        }
    }
}
