//! What a rule works with: the e-graph, the source, and a way to read terms by their labels.

use super::labels::{Label, LabelTable, Labelled};
use super::terms::{PhaseAndStage, Term, Terms, type_of};
use crate::intervals::value_intervals;
use egg::Id;
use std::cell::OnceCell;
use tg_ir::check::Interval;
use tg_ir::graph::Origin;
use tg_ir::module::Entry;
use tg_ir::op::{DimMap, Elementwise, Factors, Op};
use tg_ir::types::{DType, Scalar, TensorType};

/// A rule looks through at most this many views in a row.
const MAX_VIEWS: usize = 4;

/// The entry that the e-graph started from.
pub struct Source<'a> {
    pub entry: &'a Entry,
    /// For each value.
    pub classes: Vec<Id>,
    pub is_result: Vec<bool>,
    /// Whether a rewrite may move work to a later phase. It may not once remat has decided what is saved.
    pub crosses_phases: bool,
    pub intervals: OnceCell<Vec<Option<Interval>>>,
}

pub struct Rewriter<'a> {
    pub terms: &'a mut Terms,
    pub source: &'a Source<'a>,
    pub labels: LabelTable,
    /// Those of the terms that are added.
    pub when: PhaseAndStage,
    pub origin: Origin,
}

/// One way in which a labelled tensor is computed, by an op that is no mere view.
#[derive(Clone, Debug)]
pub struct Definition {
    pub op: Op,
    pub result: Labelled,
    /// Empty if the op's dimensions are not those of an einsum, as a slice's are not.
    pub operands: Vec<Labelled>,
    /// Whether it has no other use than that by which it was reached.
    pub is_private: bool,
}

impl Rewriter<'_> {
    pub fn ty(&self, class: Id) -> &TensorType {
        type_of(self.terms, class)
    }

    pub fn dtype(&self, tensor: &Labelled) -> DType {
        self.ty(tensor.class).dtype
    }

    /// Whether a rewrite may take in what is computed `when`.
    pub fn can_reach(&self, when: PhaseAndStage) -> bool {
        when == self.when || self.source.crosses_phases && when.phase <= self.when.phase
    }

    /// Gives the term that is being rewritten a new label for each dimension.
    pub fn define_root(&mut self, class: Id, term: &Term) -> Option<Definition> {
        let labels = term.ty.shape.iter().flat_map(|&size| self.labels.fresh(size)).collect();
        self.define(Labelled { class, labels }, term, true)
    }

    fn define(&mut self, result: Labelled, term: &Term, is_private: bool) -> Option<Definition> {
        let dims = self.labels.dims(&result.labels, &term.ty.shape)?;
        let types: Vec<&TensorType> = term.operands.iter().map(|&operand| self.ty(operand)).collect();
        let factors = Factors::of(&term.op, &types, &term.ty);
        let operands = self.label_operands(term, &factors, dims).unwrap_or_default();
        Some(Definition { op: term.op.clone(), result, operands, is_private })
    }

    fn label_operands(&mut self, term: &Term, factors: &Factors, dims: Vec<Vec<Label>>) -> Option<Vec<Labelled>> {
        let mut of_factors: Vec<Option<Vec<Label>>> = vec![None; factors.factors.len()];
        for (map, labels) in factors.result.iter().zip(dims) {
            if let DimMap::Product(product) = map
                && let [factor] = product[..]
            {
                of_factors[factor] = Some(labels);
            }
        }
        let mut operands = Vec::with_capacity(term.operands.len());
        for (&class, maps) in term.operands.iter().zip(&factors.operands) {
            let mut labels = Vec::new();
            for map in maps {
                let DimMap::Product(product) = map else { return None };
                for &factor in product {
                    let size = factors.factors[factor].size;
                    labels.extend_from_slice(of_factors[factor].get_or_insert_with(|| self.labels.fresh(size)));
                }
            }
            operands.push(Labelled { class, labels });
        }
        Some(operands)
    }

    /// The ways in which a tensor is computed by an op that `is_wanted`, behind any reshapes and transposes.
    pub fn definitions(&mut self, tensor: &Labelled, is_wanted: impl Fn(&Op) -> bool + Copy) -> Vec<Definition> {
        let mut found = Vec::new();
        self.find_definitions(tensor, is_wanted, true, MAX_VIEWS, &mut found);
        found
    }

    /// Only those that would be left with no use if `tensor` had none.
    pub fn private_definitions(
        &mut self,
        tensor: &Labelled,
        is_wanted: impl Fn(&Op) -> bool + Copy,
    ) -> Vec<Definition> {
        if self.terms[tensor.class].data.is_shared {
            return Vec::new();
        }
        let mut found = self.definitions(tensor, is_wanted);
        found.retain(|definition| definition.is_private);
        found
    }

    fn find_definitions(
        &mut self,
        tensor: &Labelled,
        is_wanted: impl Fn(&Op) -> bool + Copy,
        was_private: bool,
        views_left: usize,
        found: &mut Vec<Definition>,
    ) {
        let is_private = was_private && !self.terms[tensor.class].data.is_shared;
        for number in 0..self.terms[tensor.class].len() {
            let term = &self.terms[tensor.class].nodes[number];
            let is_view = matches!(term.op, Op::Reshape | Op::Transpose(_));
            let is_at_hand = term.operands.is_empty() || self.can_reach(term.when);
            let leads_on = is_view && views_left > 0 && self.has_behind_views(term.operands[0], is_wanted, views_left);
            if !is_at_hand || !leads_on && !is_wanted(&term.op) {
                continue;
            }
            let term = term.clone();
            let operand = match term.op {
                Op::Reshape => Some(Labelled { class: term.operands[0], labels: tensor.labels.clone() }),
                Op::Transpose(_) => self.define(tensor.clone(), &term, is_private).map(|view| view.operands[0].clone()),
                _ => {
                    found.extend(self.define(tensor.clone(), &term, is_private));
                    None
                }
            };
            if let Some(operand) = operand {
                self.find_definitions(&operand, is_wanted, is_private, views_left - 1, found);
            }
        }
    }

    /// To look through a transpose may split labels, so that is done only where it leads to something.
    pub fn has_behind_views(&self, class: Id, is_wanted: impl Fn(&Op) -> bool + Copy, views_left: usize) -> bool {
        self.terms[class].iter().any(|term| match term.op {
            Op::Reshape | Op::Transpose(_) => {
                views_left > 0 && self.has_behind_views(term.operands[0], is_wanted, views_left - 1)
            }
            _ => is_wanted(&term.op),
        })
    }

    pub fn is_defined_by(&self, class: Id, is_wanted: impl Fn(&Op) -> bool + Copy) -> bool {
        self.has_behind_views(class, is_wanted, MAX_VIEWS)
    }

    /// The value of all elements, if the class is a constant or a view of one.
    pub fn fill_of(&self, class: Id) -> Option<Scalar> {
        let mut class = class;
        for _ in 0..=MAX_VIEWS {
            let term = &self.terms[class].nodes[0];
            match term.op {
                Op::Constant(value) => return Some(value),
                Op::Reshape | Op::Transpose(_) | Op::Map(Elementwise::Broadcast) => class = term.operands[0],
                _ => return None,
            }
        }
        None
    }

    pub fn is_filled_with(&self, class: Id, number: f64) -> bool {
        self.fill_of(class).is_some_and(|value| value.as_f64() == number)
    }

    /// Whether all of a class's integers are known to be in `0..size`.
    pub fn is_within(&self, class: Id, size: u64) -> bool {
        let intervals = self.source.intervals.get_or_init(|| value_intervals(&self.source.entry.graph));
        let interval = self.terms[class].data.source.and_then(|value| intervals[value.index()]);
        interval.is_some_and(|interval| interval.least >= 0 && (interval.greatest as u64) < size)
    }

    /// Runs one try of a rule, and forgets the labels that it split.
    pub fn attempt<T>(&mut self, rewrite: impl FnOnce(&mut Self) -> T) -> T {
        let labels = self.labels.clone();
        let outcome = rewrite(self);
        self.labels = labels;
        outcome
    }
}
