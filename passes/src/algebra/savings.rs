//! Weighs another form of a value against its present one, on one device.
//!
//! Only the difference counts: the terms that the new form brings in, against those that are left with no use. Both are
//! found by counting references, as in DAG-aware rewriting (Mishchenko et al., 2006).

use super::saturate::Saturated;
use super::terms::{Term, canonical, is_leaf, type_of};
use crate::cost::{OpCost, streaming_time};
use egg::Id;
use rustc_hash::FxHashMap;
use tg_ir::op::{Op, ShardingRule};
use tg_ir::units::Seconds;
use tg_topology::Device;

#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    pub added: Seconds,
    pub removed: Seconds,
}

struct Choice {
    term: Term,
    /// Of the term, and of all below it that the source has no other use for.
    private_time: Seconds,
}

/// One form for each class: at first the source's own, and the fastest for a class that rules added.
pub struct Choices<'a> {
    saturated: &'a Saturated<'a>,
    device: &'a Device,
    /// `None` while a class's form is being chosen, or if all its forms would make a cycle.
    chosen: FxHashMap<Id, Option<Choice>>,
    /// How many chosen forms that are needed use each class.
    references: FxHashMap<Id, usize>,
}

impl<'a> Choices<'a> {
    pub fn new(saturated: &'a Saturated<'a>, device: &'a Device) -> Self {
        let mut choices = Self { saturated, device, chosen: FxHashMap::default(), references: FxHashMap::default() };
        for (&class, term) in saturated.source.classes.iter().zip(&saturated.source_terms) {
            if !choices.chosen.contains_key(&class) {
                let choice = choices.priced(term.clone());
                choices.chosen.insert(class, choice);
            }
        }
        let results: Vec<Id> =
            saturated.source.entry.results().map(|result| saturated.source.classes[result.index()]).collect();
        choices.count_references(results, true, |_| {});
        choices
    }

    pub fn term(&self, class: Id) -> &Term {
        &self.chosen[&class].as_ref().expect("only a class with a form is used").term
    }

    pub fn is_needed(&self, class: Id) -> bool {
        self.references.get(&class).is_some_and(|&count| count > 0)
    }

    /// The forms of a class other than the chosen one.
    pub fn alternatives(&self, class: Id) -> Vec<Term> {
        let terms = &self.saturated.terms;
        terms[class].iter().map(|term| canonical(terms, term)).filter(|term| term != self.term(class)).collect()
    }

    /// The time of a term with all that only it needs. None if an operand has no form.
    pub fn private_time(&mut self, term: &Term) -> Option<Seconds> {
        let mut time = self.own_time(term);
        for &operand in &term.operands {
            let of_operand = self.choose(operand)?;
            if !self.saturated.terms[operand].data.is_shared {
                time += of_operand;
            }
        }
        Some(time)
    }

    fn priced(&mut self, term: Term) -> Option<Choice> {
        Some(Choice { private_time: self.private_time(&term)?, term })
    }

    /// Gives a class its fastest form unless it has one, and gives that form's private time.
    fn choose(&mut self, class: Id) -> Option<Seconds> {
        if !self.chosen.contains_key(&class) {
            self.chosen.insert(class, None);
            let terms = &self.saturated.terms;
            let priced = terms[class].iter().filter_map(|term| self.priced(canonical(terms, term)));
            let fastest = priced.min_by(|a, b| a.private_time.0.total_cmp(&b.private_time.0));
            self.chosen.insert(class, fastest);
        }
        self.chosen[&class].as_ref().map(|choice| choice.private_time)
    }

    /// What it would come to if a needed value of the source had another form. None if that form needs a later value.
    pub fn weigh(&mut self, class: Id, term: &Term) -> Option<Exchange> {
        self.private_time(term)?;
        let present = self.term(class).clone();
        let own_value = self.saturated.terms[class].data.source;
        let terms = &self.saturated.terms;
        let mut is_acyclic = true;
        let mut note = |used: Id| is_acyclic &= terms[used].data.source < own_value || is_leaf(terms, used);
        let added = self.own_time(term) + self.count_references(term.operands.clone(), true, &mut note);
        let mut removed = self.own_time(&present);
        if is_acyclic {
            removed += self.count_references(present.operands.clone(), false, |_| {});
            self.count_references(present.operands, true, |_| {});
        }
        self.count_references(term.operands.clone(), false, |_| {});
        is_acyclic.then_some(Exchange { added, removed })
    }

    /// Gives a value a form that has been weighed.
    pub fn take(&mut self, class: Id, term: Term) {
        self.count_references(term.operands.clone(), true, |_| {});
        self.count_references(self.term(class).operands.clone(), false, |_| {});
        let choice = self.priced(term);
        self.chosen.insert(class, choice);
    }

    /// Adds or removes a use of each class, and so on down from those that had none or are left with none. Gives the time
    /// of those.
    fn count_references(&mut self, mut pending: Vec<Id>, adds: bool, mut visit: impl FnMut(Id)) -> Seconds {
        let mut time = Seconds(0.0);
        while let Some(class) = pending.pop() {
            visit(class);
            let count = self.references.entry(class).or_default();
            *count = if adds { *count + 1 } else { *count - 1 };
            if *count == usize::from(adds) {
                let term = self.term(class);
                time += self.own_time(term);
                pending.extend(&term.operands);
            }
        }
        time
    }

    /// Fusion is not known yet, so an elementwise op counts as one pass over its result, with no launch.
    fn own_time(&self, term: &Term) -> Seconds {
        if term.operands.is_empty() || term.op.is_view() {
            return Seconds(0.0);
        }
        if let Op::Map(_) | Op::Pad { .. } | Op::Concat { .. } = term.op {
            return streaming_time(self.device, term.ty.bytes().0 as f64, 0.0);
        }
        let terms = &self.saturated.terms;
        let operands = term.operands.iter().map(|&operand| (type_of(terms, operand), &terms[operand].nodes[0].op));
        let rule = ShardingRule::new(&term.op, operands, &term.ty);
        OpCost::new(&rule, true, |_| true).whole_time(self.device, &rule)
    }
}
