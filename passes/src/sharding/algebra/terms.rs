//! The language of the e-graph of forms, and how a rule that is a plain function runs in egg.

use crate::Interner;
use egg::{Applier, EGraph, Id, Language, PatternAst, SearchMatches, Searcher, Subst, Symbol, Var};
use std::collections::BTreeMap;
use tg_ir::microbatch::Phase;
use tg_ir::op::{Elementwise, Op, Subscripts};
use tg_ir::types::{DType, TensorType};

/// A value takes no more forms once it has this many.
const MAX_FORMS: usize = 4;

/// What is computed again in another phase or stage is not the same term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PhaseAndStage {
    pub phase: Phase,
    pub stage: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term {
    pub op: Op,
    pub ty: TensorType,
    pub operands: Vec<Id>,
    pub when: PhaseAndStage,
}

impl Language for Term {
    type Discriminant = std::mem::Discriminant<Op>;

    fn discriminant(&self) -> Self::Discriminant {
        std::mem::discriminant(&self.op)
    }

    fn matches(&self, other: &Self) -> bool {
        self.op == other.op
            && self.ty == other.ty
            && self.when == other.when
            && self.operands.len() == other.operands.len()
    }

    fn children(&self) -> &[Id] {
        &self.operands
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.operands
    }
}

/// The analysis that notes for each class whether the source uses it more than once.
#[derive(Default)]
pub struct HasSeveralUses;

impl egg::Analysis<Term> for HasSeveralUses {
    type Data = bool;

    fn make(_: &mut Terms, _: &Term, _: Id) -> bool {
        false
    }

    fn merge(&mut self, has_several_uses: &mut bool, other: bool) -> egg::DidMerge {
        egg::merge_max(has_several_uses, other)
    }
}

pub type Terms = EGraph<Term, HasSeveralUses>;

pub fn type_of(terms: &Terms, class: Id) -> &TensorType {
    &terms[class].nodes[0].ty
}

/// An operand of a contraction, with a label for each dimension.
#[derive(Clone, Copy)]
pub struct LabelledOperand<'a> {
    pub class: Id,
    pub labels: &'a [u8],
}

/// A contraction. Its labels are renamed in order of appearance, so that equal ones are one term.
pub fn contraction(
    terms: &Terms,
    operands: [LabelledOperand<'_>; 2],
    result: &[u8],
    dtype: DType,
    when: PhaseAndStage,
) -> Term {
    let mut sizes: BTreeMap<&u8, &u64> = BTreeMap::new();
    for operand in operands {
        sizes.extend(operand.labels.iter().zip(&type_of(terms, operand.class).shape));
    }
    let shape: Vec<u64> = result.iter().map(|label| *sizes[label]).collect();

    let letters: Vec<u8> = (b'a'..=b'z').chain(b'A'..=b'Z').collect();
    let mut numbering = Interner::default();
    let mut rename = |labels: &[u8]| labels.iter().map(|&label| letters[numbering.insert_full(label).0]).collect();
    let subscripts = Subscripts {
        operands: operands.iter().map(|operand| rename(operand.labels)).collect(),
        result: rename(result),
    };
    Term {
        op: Op::Contract(subscripts),
        ty: TensorType::new(dtype, shape),
        operands: operands.map(|operand| operand.class).into(),
        when,
    }
}

/// Gives the terms that equal a term, and adds their operands to the e-graph.
#[derive(Clone, Copy)]
pub struct Rule(pub fn(&mut Terms, &Term) -> Vec<Term>);

impl Searcher<Term, HasSeveralUses> for Rule {
    fn search_eclass_with_limit(&self, terms: &Terms, eclass: Id, _: usize) -> Option<SearchMatches<'_, Term>> {
        let may_match = |term: &Term| matches!(term.op, Op::Contract(_) | Op::Map(Elementwise::Add | Elementwise::Sub));
        terms[eclass].iter().any(may_match).then(|| SearchMatches { eclass, substs: vec![Subst::default()], ast: None })
    }

    fn vars(&self) -> Vec<Var> {
        Vec::new()
    }
}

impl Applier<Term, HasSeveralUses> for Rule {
    fn apply_one(&self, terms: &mut Terms, eclass: Id, _: &Subst, _: Option<&PatternAst<Term>>, _: Symbol) -> Vec<Id> {
        let mut changed = Vec::new();
        for term in terms[eclass].nodes.clone() {
            for equal in self.0(terms, &term) {
                if terms[eclass].len() < MAX_FORMS {
                    let added = terms.add(equal);
                    changed.extend(terms.union(eclass, added).then_some(eclass));
                }
            }
        }
        changed
    }
}
