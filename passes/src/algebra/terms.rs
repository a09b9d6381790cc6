//! The language of the e-graph of forms, and what is known of each class.

use egg::{DidMerge, EGraph, Id, Language};
use tg_ir::graph::Origin;
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Phase;
use tg_ir::op::Op;
use tg_ir::types::TensorType;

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

/// Where a class comes from. It is set by whoever adds the class.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Provenance {
    /// The first value of the source that it is, if any is.
    pub source: Option<ValueId>,
    /// Whether the source has several uses for it, so that to rewrite one of them leaves it to be computed anyway.
    pub is_shared: bool,
    pub origin: Option<Origin>,
}

#[derive(Default)]
pub struct ProvenanceAnalysis;

impl egg::Analysis<Term> for ProvenanceAnalysis {
    type Data = Provenance;

    fn make(_: &mut Terms, _: &Term, _: Id) -> Provenance {
        Provenance::default()
    }

    fn merge(&mut self, own: &mut Provenance, other: Provenance) -> DidMerge {
        let are_both_sources = own.source.is_some() && other.source.is_some();
        let takes_other = other.source.is_some_and(|theirs| own.source.is_none_or(|ours| theirs < ours));
        let merged = Provenance {
            is_shared: own.is_shared || other.is_shared || are_both_sources,
            ..if takes_other || own.origin.is_none() { other } else { *own }
        };
        // No class's provenance depends on that of its operands, so there is nothing to pass on.
        *own = merged;
        DidMerge(false, false)
    }
}

pub type Terms = EGraph<Term, ProvenanceAnalysis>;

pub fn type_of(terms: &Terms, class: Id) -> &TensorType {
    &terms[class].nodes[0].ty
}

/// Whether a class is computed from no other, so that it can be had at any point.
pub fn is_leaf(terms: &Terms, class: Id) -> bool {
    terms[class].iter().all(|term| term.operands.is_empty())
}

/// The same term, with the classes of its operands as they are after unions.
pub fn canonical(terms: &Terms, term: &Term) -> Term {
    term.clone().map_children(|operand| terms.find(operand))
}
