//! Algebraic rewriting in egg: which other ways there are to compute each value.
//!
//! Nothing is chosen here. Every form found goes into the e-graph of layouts, and extraction picks forms and layouts
//! together. Rules only look through a value that has one use, so the e-graph has no cycles and stays small.

use super::choices::Form;
use crate::Interner;
use egg::{
    Applier, EGraph, Id, Language, PatternAst, Rewrite, Runner, SearchMatches, Searcher, SimpleScheduler, Subst,
    Symbol, Var,
};
use std::collections::BTreeMap;
use std::time::Duration;
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Phase;
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op, Stride, Subscripts};
use tg_ir::types::{DType, TensorType};

/// Enough for every bracketing of a chain of four.
const ROUNDS: usize = 3;
/// A value takes no more forms once it has this many.
const MOST_FORMS: usize = 4;
/// A matmul with more columns than this is bound by arithmetic on any device.
const WIDEST_MERGE: u64 = 512;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Term {
    op: Op,
    ty: TensorType,
    operands: Vec<Id>,
    /// The phase and the stage. What is computed again in another is not the same term.
    when: (Phase, u32),
}

impl Language for Term {
    type Discriminant = std::mem::Discriminant<Op>;

    fn discriminant(&self) -> Self::Discriminant {
        std::mem::discriminant(&self.op)
    }

    fn matches(&self, other: &Self) -> bool {
        (&self.op, &self.ty, self.when, self.operands.len()) == (&other.op, &other.ty, other.when, other.operands.len())
    }

    fn children(&self) -> &[Id] {
        &self.operands
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.operands
    }
}

/// Notes for each class whether the source uses it more than once.
#[derive(Default)]
struct Sharing;

impl egg::Analysis<Term> for Sharing {
    type Data = bool;

    fn make(_: &mut Terms, _: &Term, _: Id) -> bool {
        false
    }

    fn merge(&mut self, is_shared: &mut bool, other: bool) -> egg::DidMerge {
        egg::merge_max(is_shared, other)
    }
}

type Terms = EGraph<Term, Sharing>;

/// A rule gives the terms that equal a term, adding their operands to the e-graph.
#[derive(Clone, Copy)]
struct Rule(fn(&mut Terms, &Term) -> Vec<Term>);

impl Searcher<Term, Sharing> for Rule {
    fn search_eclass_with_limit(&self, terms: &Terms, eclass: Id, _: usize) -> Option<SearchMatches<'_, Term>> {
        let may_match = |term: &Term| matches!(term.op, Op::Contract(_) | Op::Map(Elementwise::Add | Elementwise::Sub));
        terms[eclass].iter().any(may_match).then(|| SearchMatches { eclass, substs: vec![Subst::default()], ast: None })
    }

    fn vars(&self) -> Vec<Var> {
        vec![]
    }
}

impl Applier<Term, Sharing> for Rule {
    fn apply_one(&self, terms: &mut Terms, eclass: Id, _: &Subst, _: Option<&PatternAst<Term>>, _: Symbol) -> Vec<Id> {
        let mut changed = Vec::new();
        for term in terms[eclass].nodes.clone() {
            for equal in self.0(terms, &term) {
                if terms[eclass].len() < MOST_FORMS {
                    let added = terms.add(equal);
                    changed.extend(terms.union(eclass, added).then_some(eclass));
                }
            }
        }
        changed
    }
}

fn ty(terms: &Terms, class: Id) -> &TensorType {
    &terms[class].nodes[0].ty
}

/// The contractions in a class whose one use is `user`, in the same phase and stage.
fn contractions(terms: &Terms, class: Id, user: &Term) -> Vec<(Subscripts, [Id; 2])> {
    let contraction = |term: &Term| match &term.op {
        Op::Contract(subscripts)
            if !terms[class].data && term.when == user.when && ty(terms, term.operands[0]).dtype == term.ty.dtype =>
        {
            Some((subscripts.clone(), [term.operands[0], term.operands[1]]))
        }
        _ => None,
    };
    terms[class].iter().filter_map(contraction).collect()
}

/// A contraction of labelled operands. Its labels are renamed in order of appearance, so that equal ones are one term.
fn contract(terms: &Terms, operands: [(Id, &[u8]); 2], result: &[u8], dtype: DType, when: (Phase, u32)) -> Term {
    let labelled = || operands.iter().flat_map(|(class, labels)| labels.iter().zip(&ty(terms, *class).shape));
    let sizes: BTreeMap<&u8, &u64> = labelled().collect();
    let mut numbering = Interner::default();
    let letters: Vec<u8> = (b'a'..=b'z').chain(b'A'..=b'Z').collect();
    let mut rename = |labels: &[u8]| labels.iter().map(|&label| letters[numbering.insert_full(label).0]).collect();
    Term {
        op: Op::Contract(Subscripts {
            operands: operands.iter().map(|operand| rename(operand.1)).collect(),
            result: rename(result),
        }),
        ty: TensorType::new(dtype, result.iter().map(|label| *sizes[label]).collect::<Vec<_>>()),
        operands: operands.map(|operand| operand.0).into(),
        when,
    }
}

/// `(a b) c = a (b c)` and its mirror image, for any subscripts.
fn reassociate(terms: &mut Terms, term: &Term) -> Vec<Term> {
    let Op::Contract(outer) = &term.op else { return vec![] };
    let mut equal = Vec::new();
    for side in 0..2 {
        for (inner, classes) in contractions(terms, term.operands[side], term) {
            // The inner labels, in the outer contraction's terms. Those that it sums over get numbers that no letter has.
            let translate = |label: &u8| {
                inner.result.iter().position(|own| own == label).map_or(label | 0x80, |dim| outer.operands[side][dim])
            };
            let labels = [0, 1].map(|operand| inner.operands[operand].iter().map(translate).collect::<Vec<u8>>());
            let (far, near, other) = (&labels[side], &labels[1 - side], &outer.operands[1 - side]);
            let mut pair = [(classes[1 - side], &near[..]), (term.operands[1 - side], other)];
            pair.rotate_left(side);
            let all = pair[0].1.iter().chain(pair[1].1.iter().filter(|label| !pair[0].1.contains(label)));
            let kept: Vec<u8> =
                all.copied().filter(|label| far.contains(label) || outer.result.contains(label)).collect();
            let joined = contract(terms, pair, &kept, ty(terms, classes[0]).dtype, term.when);
            let sums = kept.len() < near.len() + other.iter().filter(|label| !near.contains(label)).count();
            if sums && joined.ty.is_within_limits() {
                let mut pair = [(classes[side], &far[..]), (terms.add(joined), &kept)];
                pair.rotate_left(side);
                equal.push(contract(terms, pair, &outer.result, term.ty.dtype, term.when));
            }
        }
    }
    equal
}

/// `a w ± b w = (a ± b) w`.
fn factor_out(terms: &mut Terms, term: &Term) -> Vec<Term> {
    let is_sum = matches!(term.op, Op::Map(Elementwise::Add | Elementwise::Sub));
    if !is_sum || term.operands.iter().any(|&operand| *ty(terms, operand) != term.ty) {
        return vec![];
    }
    let mut equal = Vec::new();
    for (subscripts, first) in contractions(terms, term.operands[0], term) {
        for (_, second) in contractions(terms, term.operands[1], term).into_iter().filter(|other| other.0 == subscripts)
        {
            for side in (0..2).filter(|&side| first[1 - side] == second[1 - side]) {
                let mut operands = first.to_vec();
                let ty = ty(terms, first[side]).clone();
                operands[side] = terms.add(Term { ty, operands: vec![first[side], second[side]], ..term.clone() });
                equal.push(Term { op: Op::Contract(subscripts.clone()), operands, ..term.clone() });
            }
        }
    }
    equal
}

/// `x v` and `x w` are slices of `x [v w]`, where `v` and `w` are stored tensors. They must be narrow enough for reading
/// `x` to be what takes the time, and smaller than it, so that reading it once saves more than joining them costs.
fn merge_siblings(terms: &mut Terms, term: &Term) -> Vec<Term> {
    let (Op::Contract(subscripts), &[shared, own]) = (&term.op, &term.operands[..]) else { return vec![] };
    let is_free = |label: &u8| !subscripts.operands[0].contains(label);
    let Some(axis) = subscripts.operands[1].iter().rposition(is_free) else { return vec![] };
    let is_sibling = |other: &Term| {
        let is_weight = |class: Id| matches!(terms[class].nodes[0].op, Op::Read(_));
        let agrees = |dim: usize| dim == axis || ty(terms, other.operands[1]).shape[dim] == ty(terms, own).shape[dim];
        (&other.op, other.ty.dtype, other.when) == (&term.op, term.ty.dtype, term.when)
            && terms.find(other.operands[0]) == terms.find(shared)
            && is_weight(other.operands[1])
            && (0..ty(terms, own).rank()).all(agrees)
    };
    let users = terms[shared].parents().flat_map(|user| &terms[user].nodes);
    let mut weights: Vec<Id> = users.filter(|other| is_sibling(other)).map(|other| other.operands[1]).collect();
    weights.sort();
    weights.dedup();
    let width = |weights: &[Id]| weights.iter().map(|&weight| ty(terms, weight).shape[axis]).sum::<u64>();
    let mut joined = ty(terms, own).clone();
    joined.shape[axis] = width(&weights);
    let place = weights.iter().position(|&weight| weight == own);
    let Some(place) = place.filter(|_| {
        weights.len() > 1 && joined.shape[axis] <= WIDEST_MERGE && joined.elements() < ty(terms, shared).elements()
    }) else {
        return vec![];
    };
    let dim = subscripts
        .result
        .iter()
        .position(|&label| label == subscripts.operands[1][axis])
        .expect("a free label is kept");
    let (mut strides, mut wide) = (vec![Stride::WHOLE; term.ty.rank()], term.ty.clone());
    (strides[dim].start, wide.shape[dim]) = (width(&weights[..place]), joined.shape[axis]);
    if !wide.is_within_limits() {
        return vec![];
    }
    let joined = terms.add(Term { op: Op::Concat { axis }, ty: joined, operands: weights, when: term.when });
    let product = terms.add(Term { ty: wide, operands: vec![shared, joined], ..term.clone() });
    vec![Term { op: Op::Slice(strides), operands: vec![product], ..term.clone() }]
}

/// A value and its forms, whose operands are numbers of earlier classes.
pub struct Class {
    pub ty: TensorType,
    pub forms: Vec<Form>,
    /// The value of the source that it is, or else that it is a step towards.
    pub source: ValueId,
    pub is_original: bool,
}

/// The classes of a simplified entry, and the class of each of its values.
pub fn equivalents(entry: &Entry, may_reassociate: bool) -> (Vec<Class>, Vec<usize>) {
    let mut terms = Terms::default();
    let mut originals: Vec<(Id, Term)> = Vec::with_capacity(entry.graph.len());
    for (value, node) in entry.graph.nodes() {
        let operands: Vec<Id> = node.operands.iter().map(|operand| originals[operand.index()].0).collect();
        let when = (node.phase, node.stage);
        let term = match &node.op {
            Op::Contract(labels) => contract(
                &terms,
                [0, 1].map(|at| (operands[at], &labels.operands[at][..])),
                &labels.result,
                node.ty.dtype,
                when,
            ),
            op => Term { op: op.clone(), ty: node.ty.clone(), operands, when },
        };
        let class = terms.add(term.clone());
        terms[class].data |= entry.graph.users(value).count() > 1;
        originals.push((class, term));
    }
    entry.results().for_each(|result| terms[originals[result.index()].0].data = true);
    let rules = [
        ("merge-siblings", Rule(merge_siblings), true),
        ("reassociate", Rule(reassociate), may_reassociate),
        ("factor-out", Rule(factor_out), may_reassociate),
    ];
    let rules: Vec<Rewrite<Term, Sharing>> = (rules.into_iter().filter(|rule| rule.2))
        .map(|(name, rule, _)| Rewrite::new(name, rule, rule).expect("the rules have no variables"))
        .collect();
    let runner = Runner::<Term, Sharing>::new(Sharing).with_egraph(terms).with_scheduler(SimpleScheduler);
    let terms =
        runner.with_iter_limit(ROUNDS).with_node_limit(usize::MAX).with_time_limit(Duration::MAX).run(&rules).egraph;
    let mut lister = Lister { terms: &terms, written: BTreeMap::new(), numbers: BTreeMap::new(), classes: vec![] };
    for (value, (class, term)) in originals.iter().enumerate() {
        lister
            .written
            .entry(terms.find(*class))
            .or_insert((ValueId::new(value), term.clone().map_children(|id| terms.find(id))));
    }
    let numbers = (originals.iter().enumerate())
        .map(|(value, (class, _))| {
            lister.list(terms.find(*class), ValueId::new(value)).expect("the source's own forms have no cycle")
        })
        .collect();
    (lister.classes, numbers)
}

struct Lister<'a> {
    terms: &'a Terms,
    /// The value and the form that the source has in a class.
    written: BTreeMap<Id, (ValueId, Term)>,
    /// `None` while a class is being listed.
    numbers: BTreeMap<Id, Option<usize>>,
    classes: Vec<Class>,
}

impl Lister<'_> {
    /// Lists a class after its operands, leaving out any form that would make a cycle.
    fn list(&mut self, class: Id, towards: ValueId) -> Option<usize> {
        if let Some(&number) = self.numbers.get(&class) {
            return number;
        }
        self.numbers.insert(class, None);
        let written = self.written.get(&class).cloned();
        let mut terms = self.terms[class].nodes.clone();
        terms.sort_by_key(|term| written.as_ref().is_none_or(|(_, own)| own != term));
        let form = |term: Term| {
            let operands = term.operands.iter().map(|&operand| self.list(operand, towards)).collect::<Option<_>>()?;
            Some(Form { op: term.op, operands })
        };
        let forms: Vec<Form> = terms.into_iter().filter_map(form).collect();
        if forms.is_empty() {
            self.numbers.remove(&class);
            return None;
        }
        let source = written.as_ref().map_or(towards, |written| written.0);
        self.classes.push(Class { ty: ty(self.terms, class).clone(), forms, source, is_original: written.is_some() });
        self.numbers.insert(class, Some(self.classes.len() - 1));
        Some(self.classes.len() - 1)
    }
}
