//! What a strategy asks of each axis of its mesh.
//!
//! A duty only narrows the ways that the e-graph has found, by the factors that they split. The solver still chooses among
//! those that are left, and an op that has none of the kind keeps all that it has.

use super::egraph::Candidate;
use super::fold::Folded;
use super::parts::{PartId, PartTable};
use super::strategies::Offered;
use tg_ir::layout::Placement;
use tg_ir::microbatch::Carry;
use tg_ir::op::{Op, ShardingRule};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Duty {
    #[default]
    Free,
    /// Its devices have different stages, so nothing is split along it.
    Stages,
    /// Products split the batch. From `zero` 1 on stored tensors are split, from 2 on the totals of gradients, and at 3 the
    /// weights that are kept for computing.
    Data { zero: u8 },
    /// Products split the factor that picks one of several weights, and otherwise have their weights whole.
    Experts,
    /// Products split their weights, and use them as they lie.
    Tensor,
}

/// A factor that a contraction's result and both its operands have.
pub fn shared_factor(sharding: &ShardingRule) -> Option<usize> {
    let factors = &sharding.factors;
    let is_shared = |&factor: &usize| {
        factors.factors[factor].size > 1
            && factors.operands.iter().chain([&factors.result]).all(|maps| maps.iter().any(|map| map.uses(factor)))
    };
    (0..factors.factors.len()).find(is_shared).filter(|_| matches!(sharding.op, Op::Contract(_)))
}

impl Duty {
    pub fn narrow(
        self,
        folded: &Folded,
        variable: usize,
        form: usize,
        offered: &mut Vec<Offered<'_>>,
        table: &PartTable,
    ) {
        let (choices, variable) = (&folded.choices, &folded.variables[variable]);
        let (value, sharding) = (&choices.values[variable.value], &variable.shardings[form]);
        let weight = value.forms[form].operands.iter().position(|&operand| choices.weight(operand).is_some());
        let is_split = |part: PartId| matches!(table[part].part, Placement::Split { .. });
        let splits = |own: &Candidate, factor| {
            own.split.is_some_and(|split| matches!(table[split].part, Placement::Split { dim, .. } if dim == factor))
        };
        let is_matrix = value.ty.rank() > 1;
        let suits = |&(own, _): &Offered<'_>| match (self, &sharding.op, weight) {
            (Self::Free | Self::Stages, ..) => true,
            (Self::Tensor, Op::Contract(_), Some(weight)) => is_split(own.operands[weight]),
            (Self::Tensor, Op::Carry(Carry::SavedForBackward), Some(_)) => !is_matrix || is_split(own.result),
            (Self::Experts, Op::Contract(_), Some(weight)) => match shared_factor(sharding) {
                Some(factor) => splits(own, factor),
                None => own.split.is_some() && !is_split(own.operands[weight]),
            },
            (_, op, _) if op.is_matmul() => own.split.is_some(),
            // A stored tensor that has the batch, such as a cache, is offered only split.
            (Self::Data { zero }, ..) if value.storage.is_some() => {
                is_split(own.result) == (zero >= 1) || zero >= 1 && !is_matrix
            }
            (Self::Data { zero }, Op::Carry(Carry::Accumulator), _) => {
                !is_matrix || is_split(own.result) == (zero >= 2)
            }
            (Self::Data { zero }, Op::Carry(Carry::SavedForBackward), Some(_)) => is_split(own.result) == (zero >= 3),
            _ => true,
        };
        if offered.iter().any(suits) {
            offered.retain(suits);
        }
    }
}
