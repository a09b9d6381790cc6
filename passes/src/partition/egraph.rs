//! The e-graph of layouts along one mesh axis.
//!
//! A class is one value in one layout. Its nodes are the ways to get it: `(in LAYOUT VALUE)`, which is the value brought
//! there by a change from whichever layout it was made in, and each form of the value run locally on classes of its
//! operands. Every factor that can be split is a seed, and three rules spread layouts from there to a fixed point.
//!
//! The product of axes stays out of the e-graph: extraction combines one node from each axis.

use super::fold::{Folded, Use};
use super::parts::{PartId, PartTable};
use super::pins::Declared;
use egg::{
    Applier, EGraph, ENodeOrVar, Id, Language, Pattern, PatternAst, Rewrite, Runner, SearchMatches, Searcher,
    SimpleScheduler, Subst, Symbol, Var,
};
use rustc_hash::FxHashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;
use tg_ir::layout::{IndexSet, Placement, ShardRanges, even_chunk};
use tg_ir::op::{DimMap, FactorKind, Op, OpStrategy};

/// A form takes no more ways from its neighbours once it has this many.
const MOST_WAYS: usize = 14;
/// A layout that gives one device this many times its fair share is good for one op, but is not spread further.
const LOPSIDED: f64 = 2.0;
/// A data axis does not cut a stored tensor of fewer elements than this into more pieces than that: it would save nothing.
const LEAST_SHARED: u64 = 1 << 18;
const MANY_PIECES: usize = 64;

/// The axis that an e-graph is for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Seeds {
    pub ways: usize,
    /// The sizes of other axes that cut a factor first, so that this one cuts each of their pieces.
    pub outer: Vec<usize>,
    /// For unlike devices, the proportions to cut by. With none, cuts are even.
    pub proportions: Vec<Vec<u64>>,
    pub declared: Option<Declared>,
    /// If the axis is to split the batch and nothing else of what has one: the size of the axes that may cut weights first.
    pub for_data: Option<usize>,
}

/// One way to run a form of a variable along the axis.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Candidate {
    pub form: usize,
    /// The split factor and its cut, as the `dim` and `cut` of a part.
    pub split: Option<PartId>,
    pub operands: Vec<PartId>,
    pub result: PartId,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Term {
    Value(usize),
    Layout(PartId),
    In([Id; 2]),
    /// A variable's candidate of this number, on its operands.
    Local(usize, usize, Vec<Id>),
}

impl Language for Term {
    type Discriminant = std::mem::Discriminant<Self>;

    fn discriminant(&self) -> Self::Discriminant {
        std::mem::discriminant(self)
    }

    fn matches(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::In(_), Self::In(_)) => true,
            (Self::Local(a, b, _), Self::Local(c, d, _)) => (a, b) == (c, d),
            _ => self == other,
        }
    }

    fn children(&self) -> &[Id] {
        match self {
            Self::In(children) => children,
            Self::Local(_, _, children) => children,
            _ => &[],
        }
    }

    fn children_mut(&mut self) -> &mut [Id] {
        match self {
            Self::In(children) => children,
            Self::Local(_, _, children) => children,
            _ => &mut [],
        }
    }
}

/// What the rules need to know, and the tables that terms refer to.
pub struct Context {
    folded: Arc<Folded>,
    pub parts: PartTable,
    /// For each variable, in the order found.
    pub candidates: Vec<Vec<Candidate>>,
    /// The classes that have been made since the rules last ran, and those that they are running on.
    fresh: Vec<Id>,
    frontier: Vec<Id>,
    /// A slice or a concatenation can leave a few devices with all of a value. To spread that would give ever more uneven
    /// cuts, which crowd out the good ones. So a cut is spread only if no device has more than this fraction.
    most_fraction: f64,
    /// The variables that take no more ways.
    closed: FxHashSet<usize>,
}

impl egg::Analysis<Term> for Context {
    type Data = ();

    fn make(_: &mut Layouts, _: &Term, _: Id) {}

    fn merge(&mut self, (): &mut (), (): ()) -> egg::DidMerge {
        egg::DidMerge(false, false)
    }
}

pub type Layouts = EGraph<Term, Context>;

fn class(layouts: &mut Layouts, variable: usize, part: PartId) -> Id {
    let children = [Term::Layout(part), Term::Value(variable)].map(|leaf| layouts.add(leaf));
    layouts.lookup(Term::In(children)).unwrap_or_else(|| {
        let class = layouts.add(Term::In(children));
        layouts.analysis.fresh.push(class);
        class
    })
}

/// Adds the node that runs a form in some way, and the classes of its operands and result.
fn add_way(layouts: &mut Layouts, variable: usize, form: usize, way: &OpStrategy) {
    let folded = layouts.analysis.folded.clone();
    let Some(parts) = folded.variables[variable].shardings[form].placements(way) else { return };
    let table = &mut layouts.analysis.parts;
    let split = if let OpStrategy::Split { factor, ranges: cut } = way {
        Some(table.id(Placement::split(*factor, cut.clone())))
    } else {
        None
    };
    let operands = parts.operands.into_iter().map(|part| table.id(part)).collect();
    let candidate = Candidate { form, split, operands, result: table.id(parts.result) };
    if split == Some(PartId::REPLICATED) || layouts.analysis.candidates[variable].contains(&candidate) {
        return;
    }
    let mut children = Vec::new();
    for (producers, &part) in folded.variables[variable].producers[form].iter().zip(&candidate.operands) {
        children.extend(producers.iter().map(|&producer| class(layouts, producer, part)));
    }
    let local = layouts.add(Term::Local(variable, layouts.analysis.candidates[variable].len(), children));
    let result = class(layouts, variable, candidate.result);
    layouts.union(result, local);
    layouts.analysis.candidates[variable].push(candidate);
}

fn has_room(layouts: &Layouts, variable: usize, form: usize) -> bool {
    !layouts.analysis.closed.contains(&variable)
        && layouts.analysis.candidates[variable].iter().filter(|candidate| candidate.form == form).count() < MOST_WAYS
}

/// A value that is wanted in a layout might be computed in it. Only views and pads work on overlapping shards: any
/// other op would repeat work, and widen the overlap that it needs in turn.
fn produce(layouts: &mut Layouts, folded: &Folded, variable: usize, part: PartId) {
    let known = layouts.analysis.parts[part].clone();
    for (form, sharding) in folded.variables[variable].shardings.iter().enumerate() {
        let only_moves = sharding.op.is_view() || matches!(sharding.op, Op::Pad { .. });
        if known.is_complete && (only_moves || !known.overlaps) && has_room(layouts, variable, form) {
            sharding.strategies(None, &known.part).iter().for_each(|way| add_way(layouts, variable, form, way));
        }
    }
}

/// A value that exists in a layout might be used in it.
fn consume(layouts: &mut Layouts, folded: &Folded, variable: usize, part: PartId) {
    let known = layouts.analysis.parts[part].clone();
    for &Use { variable: user, form, operand } in &folded.variables[variable].consumers {
        if known.is_complete && !known.overlaps && has_room(layouts, user, form) {
            for way in folded.variables[user].shardings[form].strategies(Some(operand), &known.part) {
                add_way(layouts, user, form, &way);
            }
        }
    }
}

/// What one slice wants of a value suggests a layout of all of it: the ranges of the other slices are cut in the same
/// proportions, and what is left goes with its neighbour. This is how a fused projection comes to be split by heads.
fn complete(layouts: &mut Layouts, folded: &Folded, variable: usize, part: PartId) {
    let known = layouts.analysis.parts[part].clone();
    let (Placement::Split { dim, ranges: cut }, false, false) = (&known.part, known.is_complete, known.overlaps) else {
        return;
    };
    let (held, size) = (cut.held(), cut.size());
    let Some(own) = held.as_interval().filter(|own| own.end - own.start >= cut.0.len() as u64) else { return };
    let mut ranges = vec![own];
    for each in &folded.variables[variable].consumers {
        let sharding = &folded.variables[each.variable].shardings[each.form];
        if let (Op::Slice(_), DimMap::Affine { offset, terms }) =
            (&sharding.op, &sharding.factors.operands[each.operand][*dim])
        {
            let range = *offset as u64..*offset as u64 + sharding.result.shape[*dim];
            if terms[0].1 == 1 && ranges.iter().all(|other| other.end <= range.start || range.end <= other.start) {
                ranges.push(range);
            }
        }
    }
    ranges.sort_by_key(|range| range.start);
    let mut runs: Vec<Vec<Range<u64>>> = vec![vec![]; cut.0.len()];
    for (number, range) in ranges.iter().enumerate() {
        let length = range.end - range.start;
        let piece = cut
            .try_map(|set| set.within(&held).scaled(length))
            .unwrap_or_else(|| ShardRanges::even(length, &[], cut.0.len()));
        let (first, last) =
            (if number == 0 { 0 } else { range.start }, ranges.get(number + 1).map_or(size, |next| next.start));
        let stretch = |at: u64| {
            if at == 0 {
                first
            } else if at == length {
                last
            } else {
                range.start + at
            }
        };
        for (runs, set) in runs.iter_mut().zip(piece.0.iter()) {
            runs.extend(set.runs().map(|run| stretch(run.start)..stretch(run.end)));
        }
    }
    let whole = layouts
        .analysis
        .parts
        .id(Placement::split(*dim, runs.into_iter().map(|runs| IndexSet::new(size, runs)).collect()));
    if layouts.analysis.parts[whole].fraction < LOPSIDED * known.fraction * size as f64 / held.len() as f64 {
        class(layouts, variable, whole);
    }
}

/// The right-hand side of a rule whose left is `(in ?layout ?value)`.
struct Spread(fn(&mut Layouts, &Folded, usize, PartId), [Var; 2]);

impl Applier<Term, Context> for Spread {
    fn apply_one(
        &self,
        layouts: &mut Layouts,
        eclass: Id,
        subst: &Subst,
        _: Option<&PatternAst<Term>>,
        _: Symbol,
    ) -> Vec<Id> {
        let [&Term::Layout(part), &Term::Value(variable)] = self.1.map(|var| &layouts[subst[var]].nodes[0]) else {
            unreachable!("`in` takes a layout and a value")
        };
        let (size, context) = (layouts.total_size(), &mut layouts.analysis);
        let known = &context.parts[part];
        let is_lopsided = matches!(known.part, Placement::Split { .. })
            && known.is_complete
            && !known.overlaps
            && known.fraction > context.most_fraction;
        if !is_lopsided {
            let folded = context.folded.clone();
            self.0(layouts, &folded, variable, part);
        }
        if layouts.total_size() > size { vec![eclass] } else { vec![] }
    }
}

/// The left-hand side of a rule. A class never changes its layout or its value, so each is searched only once.
struct Frontier(Pattern<Term>);

impl Searcher<Term, Context> for Frontier {
    fn search_eclass_with_limit(&self, layouts: &Layouts, class: Id, limit: usize) -> Option<SearchMatches<'_, Term>> {
        self.0.search_eclass_with_limit(layouts, class, limit)
    }

    fn search_with_limit(&self, layouts: &Layouts, _: usize) -> Vec<SearchMatches<'_, Term>> {
        layouts.analysis.frontier.iter().filter_map(|&class| self.search_eclass(layouts, layouts.find(class))).collect()
    }

    fn search(&self, layouts: &Layouts) -> Vec<SearchMatches<'_, Term>> {
        self.search_with_limit(layouts, usize::MAX)
    }

    fn vars(&self) -> Vec<Var> {
        self.0.vars()
    }
}

fn run_rules(layouts: Layouts) -> Layouts {
    let vars = ["?layout", "?value"].map(|name| name.parse().expect("a variable's name begins with `?`"));
    let mut pattern = PatternAst::default();
    let children = vars.map(|var| pattern.add(ENodeOrVar::Var(var)));
    pattern.add(ENodeOrVar::ENode(Term::In(children)));
    let rules =
        [("produce", Spread(produce, vars)), ("consume", Spread(consume, vars)), ("complete", Spread(complete, vars))];
    let rules = rules.map(|(name, spread)| {
        Rewrite::new(name, Frontier(Pattern::new(pattern.clone())), spread).expect("the variables are bound")
    });
    let spare = Context {
        parts: PartTable::default(),
        candidates: vec![],
        fresh: vec![],
        frontier: vec![],
        most_fraction: 1.0,
        closed: Default::default(),
        folded: layouts.analysis.folded.clone(),
    };
    let runner = Runner::<Term, Context>::new(spare).with_egraph(layouts).with_scheduler(SimpleScheduler);
    let runner = runner.with_hook(|Runner { egraph, .. }| {
        egraph.analysis.frontier = std::mem::take(&mut egraph.analysis.fresh);
        Ok(())
    });
    // The cap on ways bounds the e-graph, so the rules run to a fixed point.
    runner.with_iter_limit(usize::MAX).with_node_limit(usize::MAX).with_time_limit(Duration::MAX).run(&rules).egraph
}

/// Consecutive pieces in these proportions.
fn weighted(size: u64, proportions: &[u64]) -> ShardRanges {
    // Large pieces are kept to whole vectors.
    let grain = if size >= 256 * proportions.len() as u64 { 16 } else { 1 };
    let total: u128 = proportions.iter().map(|&share| u128::from(share)).sum();
    let boundary = |count: usize| {
        let before: u128 = proportions[..count].iter().map(|&share| u128::from(share)).sum();
        (((u128::from(size.div_ceil(grain)) * before + total / 2) / total) as u64 * grain).min(size)
    };
    (0..proportions.len()).map(|number| IndexSet::interval(size, boundary(number)..boundary(number + 1))).collect()
}

/// Saturates the e-graph of one axis. Its analysis then holds `parts` and each variable's candidates.
pub fn saturate(folded: &Arc<Folded>, parts: PartTable, seeds: &Seeds) -> Layouts {
    let candidates = vec![vec![]; folded.variables.len()];
    let shares =
        seeds.proportions.iter().map(|all| *all.iter().max().unwrap_or(&0) as f64 / all.iter().sum::<u64>() as f64);
    let fair = shares.fold(1.0 / seeds.ways as f64, f64::max);
    // Where there are only two or three devices, it is lopsided for one to have everything.
    let most_fraction = (LOPSIDED * fair * 1.1).min(fair.max(0.9) + 0.01);
    let context = Context {
        folded: folded.clone(),
        parts,
        candidates,
        fresh: vec![],
        frontier: vec![],
        most_fraction,
        closed: Default::default(),
    };
    let mut layouts = Layouts::new(context);
    let forms = || {
        (folded.variables.iter().enumerate()).flat_map(|(number, variable)| {
            variable.shardings.iter().enumerate().map(move |(form, sharding)| (number, form, sharding))
        })
    };
    // Pins go first, so that what follows from them is never crowded out.
    for (variable, form, sharding) in forms() {
        add_way(&mut layouts, variable, form, &OpStrategy::Replicated);
        let value = &folded.choices.values[folded.variables[variable].value];
        let fixed = seeds
            .declared
            .as_ref()
            .zip(value.pin.as_ref())
            .and_then(|(axis, pin)| axis.fixed(pin, &value.ty.shape, seeds.ways));
        for way in fixed.iter().flat_map(|part| sharding.strategies(None, part)) {
            add_way(&mut layouts, variable, form, &way);
        }
    }
    layouts = run_rules(layouts);
    if let Some(inner) = seeds.for_data {
        return saturate_for_data(layouts, folded, seeds.ways, inner);
    }
    let pieces = seeds.outer.iter().product::<usize>();
    for (variable, form, sharding) in forms() {
        let factors =
            || sharding.factors.factors.iter().enumerate().filter(|(_, factor)| factor.kind != FactorKind::Whole);
        let largest = factors().map(|(_, factor)| factor.size).max().unwrap_or(0);
        for (factor, size) in factors().map(|(number, factor)| (number, factor.size)) {
            let piece = even_chunk(&(0..size), pieces, 0).end;
            if piece > 1 && (size == largest || 2 * piece > seeds.ways as u64) {
                let weighted = seeds.proportions.iter().map(|proportions| weighted(size, proportions));
                let even = seeds.proportions.is_empty().then(|| ShardRanges::even(size, &seeds.outer, seeds.ways));
                for cut in even.into_iter().chain(weighted) {
                    add_way(&mut layouts, variable, form, &OpStrategy::Split { factor, ranges: cut });
                }
            }
        }
    }
    run_rules(layouts)
}

/// Spreads a split of the inputs' batch as far as it goes, and then splits only what it has not reached. That keeps the
/// e-graph of an axis of thousands of devices small.
fn saturate_for_data(mut layouts: Layouts, folded: &Folded, ways: usize, inner: usize) -> Layouts {
    let values = || folded.variables.iter().map(|variable| &folded.choices.values[variable.value]).enumerate();
    for (variable, value) in values().filter(|(_, value)| matches!(value.op(), Op::Input(_))) {
        let (batch, turns) = folded.choices.batches[value.entry];
        if value.ty.shape.first() == Some(&batch) {
            let cut = ShardRanges::even(batch / turns, &[], ways).map(|set| set.expand(1, turns));
            add_way(&mut layouts, variable, 0, &OpStrategy::Split { factor: 0, ranges: cut });
        }
    }
    layouts = run_rules(layouts);
    for (variable, value) in values() {
        let own = &mut layouts.analysis.candidates[variable];
        if own.iter().any(|candidate| candidate.split.is_some()) && !value.forms[0].operands.is_empty()
            || value.storage.is_some() && own.len() > 1
        {
            layouts.analysis.closed.insert(variable);
        }
        if value.storage.is_some() && own.len() > 1 {
            own.retain(|candidate| candidate.split.is_some());
        }
    }
    let open: Vec<_> = values()
        .filter(|(variable, value)| value.storage.is_some() && !layouts.analysis.closed.contains(variable))
        .collect();
    for (variable, value) in open {
        for (factor, cut) in stored_cuts(&value.ty.shape, ways, inner) {
            add_way(&mut layouts, variable, 0, &OpStrategy::Split { factor, ranges: cut });
        }
    }
    run_rules(layouts)
}

/// How a data axis may cut a stored tensor. It cuts each of the `inner` pieces that the tensor axis could make, so that the
/// two never cross, in a layout or on the way between two.
fn stored_cuts(shape: &[u64], ways: usize, inner: usize) -> Vec<(usize, ShardRanges)> {
    let cuts = |outer: &[usize]| -> Vec<(usize, ShardRanges)> {
        let dims =
            shape.iter().enumerate().filter(|(_, size)| **size >= (ways * outer.iter().product::<usize>()) as u64);
        dims.take(2).map(|(dim, &size)| (dim, ShardRanges::even(size, outer, ways))).collect()
    };
    if shape.iter().product::<u64>() < LEAST_SHARED && ways * inner > MANY_PIECES {
        return vec![];
    }
    Some(cuts(&[inner])).filter(|cuts| !cuts.is_empty()).unwrap_or_else(|| cuts(&[]))
}
