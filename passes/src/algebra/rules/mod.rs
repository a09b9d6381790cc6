//! The algebraic rules. Each gives the classes that equal a term, and leaves it to others to say which is best.

mod attention;
mod indicators;
mod products;
mod selections;
mod siblings;
mod sparse;

use super::rewriter::Rewriter;
use super::terms::Term;
use egg::Id;
use tg_ir::op::{Elementwise, Op, Reduction};
use tg_ir::types::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Rule {
    SliceFirst,
    LookUpFirst,
    LookUpLast,
    SumFirst,
    Reassociate,
    FactorOut,
    Distribute,
    MoveScale,
    AbsorbProjections,
    Indicator,
    SparseUpdate,
    MergeSiblings,
}

impl Rule {
    /// What it does, for reports.
    pub fn description(self) -> &'static str {
        match self {
            Self::SliceFirst => "computes only the rows that a slice takes",
            Self::LookUpFirst => "computes only the rows that a lookup takes",
            Self::LookUpLast => "multiplies a table once, instead of each row that is looked up",
            Self::SumFirst => "sums before a matmul, instead of after it",
            Self::Reassociate => "multiplies a chain of matmuls in another order",
            Self::FactorOut => "adds the operands of two matmuls that share the other",
            Self::Distribute => "multiplies by each term of a sum, which is never formed",
            Self::MoveScale => "scales the result of a matmul, instead of its operand",
            Self::AbsorbProjections => "moves the projections of keys and values to the queries and the output",
            Self::Indicator => "turns a product with a one-hot or a mask into a lookup, a scatter or a slice",
            Self::SparseUpdate => "updates only the rows that change",
            Self::MergeSiblings => "runs narrow matmuls of one operand as one",
        }
    }

    /// Whether every element is computed by the same arithmetic as before. The others reorder sums, which can cancel,
    /// overflow or drop a NaN where the source does not.
    pub fn is_exact(self) -> bool {
        matches!(self, Self::SliceFirst | Self::LookUpFirst | Self::MergeSiblings)
    }

    /// Whether its form may be worth having though it is slower on one device, since it shards differently.
    pub(super) fn is_trade_off(self) -> bool {
        matches!(self, Self::Reassociate | Self::FactorOut | Self::MergeSiblings)
    }

    fn matches(self, op: &Op) -> bool {
        use Elementwise::{Add, Select, Sub};
        let is_sum = matches!(op, Op::Reduce { reduction: Reduction::Sum, .. });
        let is_contraction = matches!(op, Op::Contract(_));
        match self {
            Self::SliceFirst => matches!(op, Op::Slice(_)),
            Self::LookUpFirst => matches!(op, Op::Gather(_)),
            Self::SumFirst => is_sum,
            Self::LookUpLast | Self::Reassociate | Self::Distribute | Self::MoveScale | Self::MergeSiblings => {
                is_contraction
            }
            Self::FactorOut => matches!(op, Op::Map(Add | Sub)),
            Self::AbsorbProjections => op.attention().is_some(),
            Self::Indicator => is_sum || is_contraction,
            Self::SparseUpdate => matches!(op, Op::Map(Add | Sub | Select)),
        }
    }

    /// The classes that equal `term`, which is one of `class`.
    pub(super) fn apply(self, rewriter: &mut Rewriter<'_>, class: Id, term: &Term) -> Vec<Id> {
        if !self.matches(&term.op) {
            return Vec::new();
        }
        // Another order of sums has other intermediates, and f16 has too little range to be sure of those.
        let has_f16 = term.operands.iter().any(|&operand| rewriter.ty(operand).dtype == DType::F16);
        if has_f16 && !self.is_exact() && !matches!(self, Self::Indicator | Self::LookUpLast) {
            return Vec::new();
        }
        let rule = match self {
            Self::SliceFirst => selections::slice_first,
            Self::LookUpFirst => selections::look_up_first,
            Self::LookUpLast => products::look_up_last,
            Self::SumFirst => products::sum_first,
            Self::Reassociate => products::reassociate,
            Self::FactorOut => products::factor_out,
            Self::Distribute => products::distribute,
            Self::MoveScale => products::move_scale,
            Self::AbsorbProjections => attention::absorb_projections,
            Self::Indicator => indicators::remove_indicator,
            Self::SparseUpdate => sparse::update_sparsely,
            Self::MergeSiblings => siblings::merge_siblings,
        };
        rewriter.attempt(|rewriter| rule(rewriter, class, term))
    }
}

fn is_contraction(op: &Op) -> bool {
    matches!(op, Op::Contract(_))
}
