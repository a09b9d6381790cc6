//! Algebraic rewriting in egg: which other ways there are to compute each value.
//!
//! Nothing is chosen here. Every form found goes into the e-graph of layouts, and extraction picks forms and layouts
//! together. Rules only look through a value that has one use, so the e-graph has no cycles and stays small.

mod rules;
mod terms;

use egg::{Id, Language, Rewrite, Runner, SimpleScheduler};
use std::collections::BTreeMap;
use std::time::Duration;
use terms::{HasSeveralUses, LabelledOperand, PhaseAndStage, Rule, Term, Terms, contraction, type_of};
use tg_ir::ids::ValueId;
use tg_ir::module::Entry;
use tg_ir::op::Op;
use tg_ir::types::TensorType;

/// Enough for every bracketing of a chain of four.
const ROUNDS: usize = 3;

/// One way to compute a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Form {
    pub op: Op,
    pub operands: Vec<usize>,
}

/// A value and its forms, whose operands are numbers of earlier classes.
pub struct Class {
    pub ty: TensorType,
    pub forms: Vec<Form>,
    /// The value of the source that it is, or else that it is a step towards.
    pub source: ValueId,
    pub is_original: bool,
}

/// A value as the source computes it.
#[derive(Clone)]
struct SourceTerm {
    value: ValueId,
    class: Id,
    term: Term,
}

/// The classes of a simplified entry, and the class of each of its values.
pub fn equivalents(entry: &Entry, may_reassociate: bool) -> (Vec<Class>, Vec<usize>) {
    let mut terms = Terms::default();
    let sources = add_source(&mut terms, entry);
    let terms = saturate(terms, may_reassociate);

    let mut lister = ClassLister { terms: &terms, sources: BTreeMap::new(), numbers: BTreeMap::new(), classes: vec![] };
    for SourceTerm { value, class, term } in sources.iter().cloned() {
        let class = terms.find(class);
        let term = term.map_children(|operand| terms.find(operand));
        lister.sources.entry(class).or_insert(SourceTerm { value, class, term });
    }
    let mut numbers = Vec::with_capacity(sources.len());
    for source in &sources {
        numbers.push(lister.list(terms.find(source.class), source.value).expect("the source has no cycle"));
    }
    (lister.classes, numbers)
}

fn add_source(terms: &mut Terms, entry: &Entry) -> Vec<SourceTerm> {
    let mut sources: Vec<SourceTerm> = Vec::with_capacity(entry.graph.len());
    for (value, node) in entry.graph.nodes() {
        let operands: Vec<Id> = node.operands.iter().map(|operand| sources[operand.index()].class).collect();
        let when = PhaseAndStage { phase: node.phase, stage: node.stage };
        let term = match &node.op {
            Op::Contract(subscripts) => {
                let labelled =
                    [0, 1].map(|side| LabelledOperand { class: operands[side], labels: &subscripts.operands[side] });
                contraction(terms, labelled, &subscripts.result, node.ty.dtype, when)
            }
            op => Term { op: op.clone(), ty: node.ty.clone(), operands, when },
        };
        let class = terms.add(term.clone());
        terms[class].data |= entry.graph.users(value).count() > 1;
        sources.push(SourceTerm { value, class, term });
    }
    for result in entry.results() {
        terms[sources[result.index()].class].data = true;
    }
    sources
}

fn saturate(terms: Terms, may_reassociate: bool) -> Terms {
    let mut rules = vec![("merge-siblings", Rule(rules::merge_siblings))];
    if may_reassociate {
        rules.extend([("reassociate", Rule(rules::reassociate)), ("factor-out", Rule(rules::factor_out))]);
    }
    let rewrites: Vec<Rewrite<Term, HasSeveralUses>> = rules
        .into_iter()
        .map(|(name, rule)| Rewrite::new(name, rule, rule).expect("the rules have no variables"))
        .collect();
    let runner = Runner::<Term, HasSeveralUses>::new(HasSeveralUses).with_egraph(terms).with_scheduler(SimpleScheduler);
    runner.with_iter_limit(ROUNDS).with_node_limit(usize::MAX).with_time_limit(Duration::MAX).run(&rewrites).egraph
}

struct ClassLister<'a> {
    terms: &'a Terms,
    /// The first value of the source in each class that has one.
    sources: BTreeMap<Id, SourceTerm>,
    /// `None` while a class is being listed.
    numbers: BTreeMap<Id, Option<usize>>,
    classes: Vec<Class>,
}

impl ClassLister<'_> {
    /// Lists a class after its operands, leaving out any form that would make a cycle.
    fn list(&mut self, class: Id, towards: ValueId) -> Option<usize> {
        if let Some(&number) = self.numbers.get(&class) {
            return number;
        }
        self.numbers.insert(class, None);
        let source = self.sources.get(&class).cloned();
        let mut terms = self.terms[class].nodes.clone();
        terms.sort_by_key(|term| source.as_ref().is_none_or(|source| source.term != *term));
        let mut forms = Vec::with_capacity(terms.len());
        for term in terms {
            let operands: Option<Vec<usize>> = term.operands.iter().map(|&used| self.list(used, towards)).collect();
            forms.extend(operands.map(|operands| Form { op: term.op, operands }));
        }
        if forms.is_empty() {
            self.numbers.remove(&class);
            return None;
        }
        let number = self.classes.len();
        self.classes.push(Class {
            ty: type_of(self.terms, class).clone(),
            forms,
            is_original: source.is_some(),
            source: source.map_or(towards, |source| source.value),
        });
        self.numbers.insert(class, Some(number));
        Some(number)
    }
}
