//! Recognises a causal mask that is computed from positions, as exported models have it. The fused op is then told the
//! positions, so that every kernel skips the hidden tiles, and the search balances a split sequence.

use crate::simplify::builder::SimplifyingBuilder;
use tg_ir::ids::ValueId;
use tg_ir::op::{Attention, Elementwise, Op};
use tg_ir::types::{DType, Scalar, TensorType};

/// Gives the `operands` of an attention op that has no positions those that its mask implies, if that is causal.
pub fn read_causality(builder: &mut SimplifyingBuilder<Op>, operands: &mut [ValueId]) {
    if [Attention::LAST, Attention::POSITIONS].iter().any(|&own| !builder.is_filled_with(operands[own], Scalar::Int(0)))
    {
        return;
    }
    let queries = builder.ty(operands[Attention::Q]).shape[3];
    let keys = builder.ty(operands[Attention::K]).shape[2];
    let reader = MaskReader { builder, queries, keys };
    let Some(causality) = reader.causality(operands[Attention::MASK]) else { return };
    let [own, positions] =
        [queries, keys].map(|count| builder.add(Op::Iota, &[], TensorType::new(DType::I32, [count])));
    let lead = builder.constant(Scalar::Int((keys - queries) as i64), DType::I32);
    operands[Attention::LAST] = builder.map(Elementwise::Add, &[own, lead]);
    operands[Attention::POSITIONS] = positions;
    if let Causality::Alone = causality {
        operands[Attention::MASK] = builder.constant(Scalar::Int(1), DType::Bool);
    }
}

/// A mask that lets the last query see all keys, and each before it one fewer.
enum Causality {
    /// It does nothing else.
    Alone,
    WithOtherTests,
}

struct MaskReader<'a> {
    builder: &'a SimplifyingBuilder<Op>,
    queries: u64,
    keys: u64,
}

impl MaskReader<'_> {
    fn causality(&self, mask: ValueId) -> Option<Causality> {
        if self.queries < 2 || self.keys < self.queries {
            return None;
        }
        let (op, operands) = self.builder.definition(self.behind_views(mask))?;
        match (op, operands) {
            // A row that another test hid altogether would weigh all its keys alike under a finite bias, later ones too.
            (Op::Map(Elementwise::Select), &[test, kept, hidden]) => {
                let hides = self.constant(kept) == Some(0.0) && self.constant(hidden)? <= Attention::HIDDEN;
                self.causality(test).filter(|causality| hides && matches!(causality, Causality::Alone))
            }
            (Op::Map(Elementwise::And), &[left, right]) => {
                [(left, right), (right, left)].into_iter().find_map(|(test, other)| {
                    let causality = self.causality(test)?;
                    Some(if self.builder.is_filled_with(other, Scalar::Int(1)) {
                        causality
                    } else {
                        Causality::WithOtherTests
                    })
                })
            }
            (Op::Map(comparison @ (Elementwise::Le | Elementwise::Lt)), &[key, query]) => {
                let first_key = self.first_position(key, [1, self.keys])?;
                let last_seen =
                    self.first_position(query, [self.queries, 1])? - f64::from(*comparison == Elementwise::Lt);
                (last_seen - first_key == (self.keys - self.queries) as f64).then_some(Causality::Alone)
            }
            _ => None,
        }
    }

    fn last_two_sizes(&self, value: ValueId) -> [u64; 2] {
        let mut sizes = self.builder.ty(value).shape.iter().rev().copied();
        let last = sizes.next().unwrap_or(1);
        [sizes.next().unwrap_or(1), last]
    }

    /// Looks through what changes only the dimensions before those of the queries and the keys.
    fn behind_views(&self, value: ValueId) -> ValueId {
        match self.builder.definition(value) {
            Some((Op::Reshape | Op::Map(Elementwise::Broadcast), &[operand]))
                if self.last_two_sizes(operand) == self.last_two_sizes(value) =>
            {
                self.behind_views(operand)
            }
            _ => value,
        }
    }

    fn constant(&self, value: ValueId) -> Option<f64> {
        match self.builder.definition(value)? {
            (Op::Constant(number), _) => Some(number.as_f64()),
            _ => None,
        }
    }

    /// The first of a row or a column of consecutive integers.
    fn first_position(&self, value: ValueId, sizes: [u64; 2]) -> Option<f64> {
        let value = self.behind_views(value);
        let is_vector = self.last_two_sizes(value) == sizes && self.builder.ty(value).elements() == sizes[0] * sizes[1];
        is_vector.then(|| self.start_of_range(value))?
    }

    fn start_of_range(&self, value: ValueId) -> Option<f64> {
        let dtype = self.builder.ty(value).dtype;
        // A narrower type could wrap round.
        (!dtype.is_float() && dtype.size() >= 4).then_some(())?;
        match self.builder.definition(value)? {
            (Op::Iota, _) => Some(0.0),
            (Op::Reshape | Op::Map(Elementwise::Cast), &[operand]) => self.start_of_range(operand),
            (Op::Map(Elementwise::Add), &[range, offset]) if self.builder.ty(range) == self.builder.ty(value) => {
                let offset = self.constant(offset).filter(|offset| offset.abs() < f64::from(i32::MAX / 4))?;
                Some(self.start_of_range(range)? + offset)
            }
            _ => None,
        }
    }
}
