//! The e-graph of one mesh axis, which holds every candidate that extraction may choose.
//!
//! A class is one value in one placement, and its nodes are the ways to get it: a form of the value, run locally on
//! classes of its operands, or a reshard. Each value has one more class, of the value in whichever placement it is made.
//! Every reshard starts from that, so the graph has a node for each target and not for each pair of placements:
//!
//! ```text
//! v2 on [a, _]  = contract(v0 on [a, _], v1 on [_, _])  =  reshard(v2)
//! v2 on [_, a]  = contract(v0 on [_, _], v1 on [_, a])  =  reshard(v2)
//! v2            = made(v2 on [a, _])                    =  made(v2 on [_, a])
//! ```
//!
//! The product of axes stays out of it: extraction joins one local node from each axis.
//!
//! | Module | Does |
//! | --- | --- |
//! | `seeds` | starts each axis's graph from what its constraints allow |
//! | `rules` | spreads placements from op to op, to a fixed point |
//! | `listing` | prints the graph |

mod listing;
mod rules;
mod seeds;

pub use seeds::saturate_axes;

use super::dedup::VariableGraph;
use super::placements::{PlacementId, PlacementTable};
use crate::cost::AxisSet;
use egg::{EGraph, Id, Language};
use tg_ir::layout::Placement;
use tg_ir::op::OpStrategy;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Term {
    /// Names the class of a variable's value in any placement.
    Value(usize),
    /// That value, as a class makes it.
    Made([Id; 1]),
    /// That value, brought to a placement.
    Reshard(PlacementId, [Id; 1]),
    /// A variable's strategy of this number, on its operands.
    Local { variable: usize, strategy: usize, operands: Vec<Id> },
}

impl Language for Term {
    type Discriminant = std::mem::Discriminant<Self>;

    fn discriminant(&self) -> Self::Discriminant {
        std::mem::discriminant(self)
    }

    fn matches(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Made(_), Self::Made(_)) => true,
            (Self::Reshard(ours, _), Self::Reshard(theirs, _)) => ours == theirs,
            (Self::Local { variable, strategy, .. }, Self::Local { variable: v, strategy: s, .. }) => {
                variable == v && strategy == s
            }
            _ => self == other,
        }
    }

    fn children(&self) -> &[Id] {
        match self {
            Self::Value(_) => &[],
            Self::Made(child) | Self::Reshard(_, child) => child,
            Self::Local { operands, .. } => operands,
        }
    }

    fn children_mut(&mut self) -> &mut [Id] {
        match self {
            Self::Value(_) => &mut [],
            Self::Made(child) | Self::Reshard(_, child) => child,
            Self::Local { operands, .. } => operands,
        }
    }
}

/// How one form of a variable runs along the axis.
#[derive(Clone, Debug)]
pub struct AxisStrategy {
    pub form: usize,
    pub strategy: OpStrategy,
    /// The factor that is split and its ranges, as the dimension and ranges of a placement.
    pub split: Option<PlacementId>,
    /// If it is routed, the same for the groups.
    pub routed_groups: Option<PlacementId>,
    pub operands: Vec<PlacementId>,
    pub result: PlacementId,
    pub source: StrategySource,
}

impl AxisStrategy {
    /// Its split of a factor, if it has one.
    pub fn split_of(&self, factor: usize, placements: &PlacementTable) -> Option<PlacementId> {
        self.split.into_iter().chain(self.routed_groups).find(|&split| placements[split].splits(factor))
    }
}

/// The seeds from which a strategy was first reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StrategySource {
    /// Those of the axis's dimension class of this rank.
    Class(usize),
    /// Those that cut within the pieces of these axes, which must then split the same factor.
    Nested(AxisSet),
    /// An earlier solution, or a factor that the constraints name.
    Given,
    Other,
}

pub struct AxisEGraph {
    terms: EGraph<Term, ()>,
    /// For each variable, the class of its value in any placement.
    value_classes: Vec<Id>,
    /// For each variable, what its local nodes stand for, in the order found.
    strategies: Vec<Vec<AxisStrategy>>,
    /// The classes that the rules have yet to be applied to.
    fresh: Vec<(usize, PlacementId)>,
}

impl AxisEGraph {
    fn new(variables: usize) -> Self {
        let mut terms = EGraph::default();
        let value_classes = (0..variables).map(|variable| terms.add(Term::Value(variable))).collect();
        Self { terms, value_classes, strategies: vec![Vec::new(); variables], fresh: Vec::new() }
    }

    pub fn strategy(&self, variable: usize, number: usize) -> &AxisStrategy {
        &self.strategies[variable][number]
    }

    /// The numbers of the strategies of all local nodes that make a variable's value, in the order found.
    pub fn local_nodes(&self, variable: usize) -> Vec<usize> {
        let mut numbers = Vec::new();
        for term in self.terms[self.value_classes[variable]].iter() {
            let Term::Made([class]) = term else { continue };
            for term in self.terms[*class].iter() {
                if let Term::Local { strategy, .. } = term {
                    numbers.push(*strategy);
                }
            }
        }
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }

    /// The class of a variable's value in a placement.
    fn class(&mut self, variable: usize, placement: PlacementId) -> Id {
        let reshard = Term::Reshard(placement, [self.value_classes[variable]]);
        self.terms.lookup(reshard.clone()).unwrap_or_else(|| {
            self.fresh.push((variable, placement));
            self.terms.add(reshard)
        })
    }

    /// Adds the local node that runs a form under `strategy`, if the op allows that, with the classes around it.
    fn add_strategy(
        &mut self,
        context: &mut EGraphContext<'_>,
        (variable, form): (usize, usize),
        strategy: &OpStrategy,
        source: StrategySource,
    ) {
        let split = match strategy {
            OpStrategy::Split { factor, ranges } | OpStrategy::Routed { factor, ranges, .. } => {
                Some(context.placements.id(Placement::split(*factor, ranges.clone())))
            }
            _ => None,
        };
        let routed_groups = match (strategy, context.graph.rule(variable, form).grouped_factors()) {
            (OpStrategy::Routed { groups, .. }, Some(numbers)) => {
                Some(context.placements.id(Placement::split(numbers.groups, groups.clone())))
            }
            _ => None,
        };
        let is_same = |known: &AxisStrategy| {
            known.form == form
                && known.split == split
                && known.routed_groups == routed_groups
                && (split.is_some() || known.strategy == *strategy)
        };
        if split == Some(PlacementId::REPLICATED) || self.strategies[variable].iter().any(is_same) {
            return;
        }
        let variable_form = &context.graph.variables[variable].forms[form];
        let Some(placements) = variable_form.rule.placements(strategy) else { return };
        let operands: Vec<PlacementId> =
            placements.operands.into_iter().map(|placement| context.placements.id(placement)).collect();
        let result = context.placements.id(placements.result);

        let mut operand_classes = Vec::with_capacity(operands.len());
        for (producers, &placement) in variable_form.producers.iter().zip(&operands) {
            operand_classes.extend(producers.iter().map(|&producer| self.class(producer, placement)));
        }
        let number = self.strategies[variable].len();
        let local = self.terms.add(Term::Local { variable, strategy: number, operands: operand_classes });
        let class = self.class(variable, result);
        self.terms.union(class, local);
        let made = self.terms.add(Term::Made([class]));
        self.terms.union(self.value_classes[variable], made);
        self.strategies[variable].push(AxisStrategy {
            form,
            strategy: strategy.clone(),
            split,
            routed_groups,
            operands,
            result,
            source,
        });
    }

    fn form_strategies(&self, (variable, form): (usize, usize)) -> impl Iterator<Item = &AxisStrategy> {
        self.strategies[variable].iter().filter(move |strategy| strategy.form == form)
    }

    fn has_split(&self, variable: usize) -> bool {
        self.strategies[variable].iter().any(|strategy| strategy.split.is_some())
    }
}

/// What the terms of all axes refer to.
struct EGraphContext<'a> {
    graph: &'a VariableGraph,
    placements: &'a mut PlacementTable,
}
