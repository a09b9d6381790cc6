//! Steers the search from outside: towards the decisions of a lock, or away from one collective.
//!
//! Steering only adds costs to the solver's problem, so every plan stays legal and none is ruled out. Whoever steers
//! must therefore check what comes of it.

use super::choices::Value;
use super::extract::Domain;
use super::prices::{LayoutId, Prices};
use super::shapes::Shape;
use super::strategies::Strategy;
use super::trial::Bench;
use crate::communicate::ReshardAxes;
use crate::solve::{Cost, Edge, PairwiseProblem};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::sync::Arc;
use tg_ir::graph::{Node, Origin};
use tg_ir::ids::ValueId;

use tg_ir::layout::{Layout, Placement};
use tg_ir::lock::{Lock, LockSubject};
use tg_ir::module::{Entry, Module};
use tg_ir::op::Op;
use tg_ir::plan::CollectiveKind;
use tg_ir::units::Seconds;

/// What it costs, in the solver's picoseconds, to cut the right dimension otherwise than a lock does along one axis.
const RECUT: Cost = 50_000_000_000_000;
/// Any other departure along one axis costs this many times as much.
const DEPARTURE: Cost = 4;
/// A collective that is to be avoided costs this many times the time of the plan that has it.
const AVOIDANCE: f64 = 100.0;

#[derive(Clone, Debug, Default)]
pub enum Steering {
    #[default]
    Free,
    /// Tries only the lock's mesh, if that is one that the search could reach.
    Towards(Arc<Lock>),
    Around(Avoided),
}

/// A collective, and those that would only be the same one moved across a reshape or an elementwise op.
#[derive(Clone, Debug)]
pub struct Avoided {
    entry: usize,
    kind: CollectiveKind,
    elements: u64,
    /// Where the value that it moves is made.
    source: Origin,
    /// Where that value and its like are made.
    region: BTreeSet<Origin>,
    penalty: Seconds,
}

/// The collective, if any, that `user` causes by wanting in layout `to` a value that lies in `from`.
fn collective(user: &Op, from: &Layout, to: &Layout) -> Option<CollectiveKind> {
    let roles = ReshardAxes::of(from, to);
    match user {
        Op::Scan { axis } | Op::TopK { axis } if !to.splits(*axis).is_empty() => Some(CollectiveKind::AllGather),
        _ if roles.group.is_empty() => None,
        // Only the expansion tells these two apart.
        _ if roles.kind(from, to) == CollectiveKind::Permute => Some(CollectiveKind::AllToAll),
        _ => Some(roles.kind(from, to)),
    }
}

/// The node that made the operand of `node`, and the collective that `node` is, in a partitioned entry.
fn moved<'a>(entry: &'a Entry, node: &Node) -> Option<(&'a Node, CollectiveKind)> {
    let mut source = &entry.graph[*node.operands.first()?];
    let from = source.layout.as_ref()?;
    let kind = collective(&node.op, from, if node.op == Op::Reshard { node.layout.as_ref()? } else { from })?;
    while source.op == Op::Reshard {
        source = &entry.graph[source.operands[0]];
    }
    Some((source, kind))
}

impl Avoided {
    /// The collective that `value` is in an entry of `partitioned`, which was made of `simplified` and takes `time`.
    pub fn new(simplified: &Module, partitioned: &Module, entry: usize, value: ValueId, time: Seconds) -> Option<Self> {
        let own = &partitioned.entries[entry];
        let (source, kind) = moved(own, &own.graph[value])?;
        let (graph, elements) = (&simplified.entries[entry].graph, source.ty.elements());
        let passes_on = |node: &Node| node.op.is_view() || matches!(node.op, Op::Map(_) | Op::Pin(_));
        let seeds = graph.nodes().filter(|(_, node)| (node.origin, &node.ty) == (source.origin, &source.ty));
        let (mut pending, mut seen): (Vec<ValueId>, _) = (seeds.map(|(value, _)| value).collect(), BTreeSet::new());
        while let Some(value) = pending.pop() {
            if graph[value].ty.elements() == elements && seen.insert(value) {
                pending.extend(graph[value].operands.iter().filter(|_| passes_on(&graph[value])));
                pending.extend(graph.users(value).filter(|&user| passes_on(&graph[user])));
            }
        }
        let region = seen.into_iter().map(|value| graph[value].origin).chain([source.origin]).collect();
        Some(Self { entry, kind, elements, source: source.origin, region, penalty: time * AVOIDANCE })
    }

    /// Whether `after` lacks the collective that `before` has, and has not merely moved it.
    pub fn is_gone(&self, before: &Module, after: &Module) -> bool {
        let sources = |module: &Module| -> Vec<Origin> {
            let entry = &module.entries[self.entry];
            let all = entry.graph.nodes().filter_map(|(_, node)| moved(entry, node));
            let alike = all.filter(|(source, kind)| (*kind, source.ty.elements()) == (self.kind, self.elements));
            alike.map(|(source, _)| source.origin).filter(|origin| self.region.contains(origin)).collect()
        };
        !sources(after).contains(&self.source) && sources(after).len() < sources(before).len()
    }

    fn steer(&self, bench: &Bench<'_>, domains: &[Domain], prices: &Prices<'_>, problem: &mut PairwiseProblem) {
        let (folded, penalty) = (&bench.folded, super::extract::cost(self.penalty));
        let is_within = |value: &Value| {
            (value.entry, value.ty.elements()) == (self.entry, self.elements) && self.region.contains(&value.origin)
        };
        let fans = folded.choices.values.iter().zip(&folded.fans_of).filter(|(value, _)| is_within(value));
        for fan in fans.flat_map(|(_, fans)| fans).map(|fan| fan.1).collect::<BTreeSet<_>>() {
            let producer = folded.fans[fan].producer;
            for each in &folded.fans[fan].uses {
                let user = &folded.variables[each.variable].shardings[each.form].op;
                let mut known: FxHashMap<[LayoutId; 2], Cost> = FxHashMap::default();
                let mut price = |made: Option<&Strategy>, wanting: Option<&Strategy>| {
                    let Some((made, wanting)) = made.zip(wanting.filter(|own| own.form == each.form)) else { return 0 };
                    let [from, to] = [made.result, wanting.operands[each.operand]];
                    *known.entry([from, to]).or_insert_with(|| {
                        let kind = collective(user, &prices[from].layout, &prices[to].layout);
                        if kind == Some(self.kind) { penalty } else { 0 }
                    })
                };
                let (made, wanting) = (domains[producer].choices(), domains[each.variable].choices());
                if producer == each.variable {
                    let costs = problem.variables[producer].costs.iter_mut();
                    costs.zip(made).for_each(|(cost, choice)| *cost += price(choice, choice));
                } else {
                    let pairs = made.flat_map(|made| wanting.clone().map(move |wanting| (made, wanting)));
                    let costs = pairs.map(|(made, wanting)| price(made, wanting)).collect();
                    problem.edges.push(Edge { ends: [producer, each.variable], costs });
                }
            }
        }
    }
}

/// How far one layout is from another, counted axis by axis so that an axis that is solved alone is steered too.
fn distance(ours: &Layout, locked: &Layout) -> Cost {
    let along = |(ours, locked): (&Placement, &Placement)| match (ours, locked) {
        _ if ours == locked => 0,
        (Placement::Split { dim: a, .. }, Placement::Split { dim: b, .. }) if a == b => 1,
        _ => DEPARTURE,
    };
    ours.0.iter().zip(&locked.0).map(along).sum()
}

fn keep_to(lock: &Lock, bench: &Bench<'_>, domains: &[Domain], prices: &Prices<'_>, problem: &mut PairwiseProblem) {
    let (module, choices) = (bench.module, &bench.folded.choices);
    for ((variable, domain), own) in bench.folded.variables.iter().zip(domains).zip(&mut problem.variables) {
        let value = &choices.values[variable.value];
        let entry = &module.entries[value.entry];
        let output = choices.outputs[value.entry].iter().position(|&output| output == variable.value);
        let output = output.filter(|&output| output < entry.outputs.len());
        let subject = |op: &Op| match (value.storage, op, output) {
            (Some(storage), ..) => LockSubject::stored(&module.storage[storage.index()]),
            (_, Op::Input(input), _) => LockSubject::Input(entry.inputs[*input].name.clone()),
            (_, _, Some(output)) => LockSubject::Output(entry.outputs[output].0.clone()),
            _ => LockSubject::Op(op.name()),
        };
        let locked: Vec<Vec<&Layout>> =
            value.forms.iter().map(|form| lock.layouts(&entry.name, &subject(&form.op), &value.ty)).collect();
        // A form that the lock does not know is a departure only if it knows another, or if the value can be done without.
        let unknown =
            if domain.may_be_absent || locked.iter().any(|layouts| !layouts.is_empty()) { DEPARTURE } else { 0 };
        let apart = |strategy: &Strategy| {
            let ours = &prices[strategy.result].layout;
            locked[strategy.form].iter().map(|locked| distance(ours, locked)).min()
        };
        let distances: Vec<Option<Cost>> = domain.strategies.iter().map(apart).collect();
        let least = distances.iter().flatten().copied().min().unwrap_or(0);
        for (cost, distance) in own.costs.iter_mut().zip(distances) {
            *cost += RECUT * distance.map_or(unknown, |distance| distance - least);
        }
    }
}

impl Steering {
    pub(super) fn is_locked(&self) -> bool {
        matches!(self, Self::Towards(_))
    }

    /// That of a lock, or else `given`.
    pub(super) fn strategy(&self, given: super::Strategy) -> super::Strategy {
        if let Self::Towards(lock) = self { lock.strategy.parse().unwrap_or(given) } else { given }
    }

    /// The only shape to try, if there is one: one of `first`, perhaps with its axes divided.
    pub(super) fn shape(&self, first: &[Shape]) -> Option<Shape> {
        let Self::Towards(lock) = self else { return None };
        let devices: usize = lock.axes.iter().map(|axis| axis.size).product();
        let mut shapes: Vec<Shape> = first.iter().filter(|shape| shape.devices() == devices).cloned().collect();
        while let Some(shape) = shapes.pop() {
            if shape.axes == lock.axes {
                return Some(shape);
            }
            shapes.extend(shape.divided().into_iter().map(|(_, shape)| shape));
        }
        None
    }

    /// Adds to the costs of `problem`, whose first variables are those of `domains`.
    pub(super) fn steer(
        &self,
        bench: &Bench<'_>,
        domains: &[Domain],
        prices: &Prices<'_>,
        problem: &mut PairwiseProblem,
    ) {
        match self {
            Self::Towards(lock) if lock.axes == prices.mesh.axes => keep_to(lock, bench, domains, prices, problem),
            Self::Around(avoided) => avoided.steer(bench, domains, prices, problem),
            _ => {}
        }
    }
}
