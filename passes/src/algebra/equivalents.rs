//! Lists the forms of each value that are worth the solver's time, with each class after the operands of all its forms.

use super::RewriteOptions;
use super::rules::Rule;
use super::saturate::{Saturated, saturate};
use super::savings::Choices;
use super::terms::{Term, is_leaf, type_of};
use egg::Id;
use rustc_hash::FxHashMap;
use tg_ir::graph::Origin;
use tg_ir::ids::ValueId;
use tg_ir::module::Entry;
use tg_ir::op::Op;
use tg_ir::types::TensorType;

/// On one device, a form may take this many times as long as what it replaces: less, unless it is a trade-off.
const MAX_TIME_RATIO: f64 = 0.9;
const MAX_TIME_RATIO_OF_TRADE_OFF: f64 = 8.0;

/// One way to compute a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Form {
    pub op: Op,
    pub operands: Vec<usize>,
    /// The rule that made it another form of a value of the source.
    pub rule: Option<Rule>,
}

/// A value and its forms, whose operands are numbers of earlier classes.
pub struct Class {
    pub ty: TensorType,
    pub forms: Vec<Form>,
    /// The value of the source that it is, or else that it is a step towards.
    pub source: ValueId,
    pub is_original: bool,
    pub origin: Origin,
}

/// The classes of a simplified entry, and the class of each of its values.
pub fn equivalents(entry: &Entry, options: RewriteOptions<'_>) -> (Vec<Class>, Vec<usize>) {
    let saturated = saturate(entry, options, false);
    let mut lister = ClassLister {
        saturated: &saturated,
        choices: (!saturated.rules.is_empty()).then(|| Choices::new(&saturated, options.device)),
        keeps_all: options.keeps_all,
        numbers: FxHashMap::default(),
        classes: Vec::with_capacity(entry.graph.len()),
    };
    let mut numbers = Vec::with_capacity(entry.graph.len());
    for (value, _) in entry.graph.nodes() {
        numbers.push(lister.list(saturated.source.classes[value.index()], value).expect("the source has no cycle"));
    }
    (lister.classes, numbers)
}

/// For each value of an entry, whether some choice of forms does without its op.
pub fn rewritable_values(entry: &Entry, options: RewriteOptions<'_>) -> Vec<bool> {
    let (classes, class_of) = equivalents(entry, options);
    let mut is_required = vec![false; classes.len()];
    for result in entry.results() {
        is_required[class_of[result.index()]] = true;
    }
    for (number, Class { forms, .. }) in classes.iter().enumerate().rev() {
        for operand in &forms[0].operands {
            is_required[*operand] |= is_required[number] && forms.iter().all(|form| form.operands.contains(operand));
        }
    }
    class_of.into_iter().map(|class| !is_required[class] || classes[class].forms.len() > 1).collect()
}

struct ClassLister<'a> {
    saturated: &'a Saturated<'a>,
    /// None if no rule applied.
    choices: Option<Choices<'a>>,
    keeps_all: bool,
    /// `None` while a class is being listed.
    numbers: FxHashMap<Id, Option<usize>>,
    classes: Vec<Class>,
}

impl ClassLister<'_> {
    /// Lists a class after its operands, leaving out any form that would make a cycle.
    fn list(&mut self, class: Id, towards: ValueId) -> Option<usize> {
        if let Some(&number) = self.numbers.get(&class) {
            return number;
        }
        let provenance = self.saturated.terms[class].data;
        if provenance.source > Some(towards) && !is_leaf(&self.saturated.terms, class) {
            return None;
        }
        self.numbers.insert(class, None);
        let mut forms = Vec::new();
        for (number, term) in self.worthwhile_terms(class).into_iter().enumerate() {
            let rule = self.saturated.rules.get(&term).copied().filter(|_| number > 0 && provenance.source.is_some());
            let operands: Option<Vec<usize>> = term.operands.iter().map(|&used| self.list(used, towards)).collect();
            forms.extend(operands.map(|operands| Form { op: term.op, operands, rule }));
        }
        if forms.is_empty() {
            self.numbers.remove(&class);
            return None;
        }
        let number = self.classes.len();
        self.classes.push(Class {
            ty: type_of(&self.saturated.terms, class).clone(),
            forms,
            is_original: provenance.source.is_some(),
            source: provenance.source.unwrap_or(towards),
            origin: provenance.origin.expect("whoever adds a class gives it an origin"),
        });
        self.numbers.insert(class, Some(number));
        Some(number)
    }

    /// The source's own term comes first, or else the fastest.
    fn worthwhile_terms(&mut self, class: Id) -> Vec<Term> {
        let source = self.saturated.terms[class].data.source;
        let Some(choices) = &mut self.choices else {
            return Vec::from_iter(source.map(|value| self.saturated.source_terms[value.index()].clone()));
        };
        let first = choices.term(class).clone();
        let mut terms = Vec::new();
        for term in choices.alternatives(class) {
            let times = match source {
                Some(_) => choices.weigh(class, &term).map(|exchange| (exchange.added, exchange.removed)),
                None => choices.private_time(&term).zip(choices.private_time(&first)),
            };
            // A term that no rule is known for is the one that its class began with.
            let is_trade_off = match self.saturated.rules.get(&term).or(self.saturated.rules.get(&first)) {
                Some(rule) => rule.is_trade_off(),
                None => false,
            };
            let most = if is_trade_off { MAX_TIME_RATIO_OF_TRADE_OFF } else { MAX_TIME_RATIO };
            if times.is_some_and(|(own, other)| self.keeps_all || own < other * most) {
                terms.push(term);
            }
        }
        terms.insert(0, first);
        terms
    }
}
