//! Lowers `@`, `einsum` and attention.
//!
//! `@` and `einsum` follow NumPy. Both become a sequence of contractions of two operands each, in a greedy order.

use super::EntryBuilder;
use super::lookup::labels;
use super::shape::{index_dtype, without};
use super::value::ExprValue;
use crate::diagnostics::{EvalResult, refuse};
use crate::limits;
use std::collections::BTreeMap;
use tg_ir::ids::ValueId;
use tg_ir::op::{Attention, GroupedMatmul, MultiResultOp, Op, Reduction, Subscripts, broadcast_shapes};
use tg_ir::types::{DType, Scalar, TensorType};

/// An operand of an einsum: a tensor with a label for each dimension.
struct EinsumTerm {
    tensor: ValueId,
    labels: Vec<u8>,
}

/// The subscripts of one operand or of the result, as they are written.
struct WrittenLabels {
    letters: Vec<u8>,
    /// The number of letters before the `...`, if there is one.
    ellipsis: Option<usize>,
}

impl WrittenLabels {
    fn parse(text: &str) -> EvalResult<Self> {
        let letters = text.replacen("...", "", 1);
        if !letters.bytes().all(|letter| letter.is_ascii_alphabetic()) {
            refuse!("the term {text:?} may hold only letters and one `...`");
        }
        Ok(Self { letters: letters.into_bytes(), ellipsis: text.find("...") })
    }

    /// The labels of a result. With no `output`, NumPy's implicit mode applies: `...`, then the letters that the
    /// `inputs` use once, in alphabetical order.
    fn of_result(inputs: &str, output: Option<&str>) -> EvalResult<Self> {
        let uses = |letter: u8| inputs.bytes().filter(|&other| other == letter).count();
        let result = match output {
            Some(text) => Self::parse(text)?,
            None => Self { letters: alphabet().filter(|&letter| uses(letter) == 1).collect(), ellipsis: Some(0) },
        };
        for (position, &letter) in result.letters.iter().enumerate() {
            if uses(letter) == 0 || result.letters[..position].contains(&letter) {
                refuse!("the result's `{}` must appear once there, and in an operand", char::from(letter));
            }
        }
        Ok(result)
    }

    /// Puts `unused_letters` in the place of the `...`. They go in reverse, so that operands of different ranks line
    /// up at their last dimensions, as broadcasting needs.
    fn expand_ellipsis(mut self, unused_letters: &[u8]) -> Vec<u8> {
        if let Some(position) = self.ellipsis {
            self.letters.splice(position..position, unused_letters.iter().rev().copied());
        }
        self.letters
    }
}

/// The 52 letters that can label a dimension.
fn alphabet() -> impl Iterator<Item = u8> {
    (b'A'..=b'Z').chain(b'a'..=b'z')
}

/// The sizes before the last two.
fn batch_shape(ty: &TensorType) -> &[u64] {
    &ty.shape[..ty.rank().saturating_sub(2)]
}

impl EntryBuilder {
    /// The operands as tensors of one numeric type.
    fn contraction_operands(&mut self, operands: &[ExprValue]) -> EvalResult<Vec<ValueId>> {
        let dtype = self.common_dtype(operands)?;
        if dtype == DType::Bool {
            refuse!("expected numbers, found {}", self.show(&operands[0]); "convert bools with `cast`");
        }
        operands.iter().map(|operand| self.tensor_of(operand, dtype)).collect()
    }

    /// NumPy's `matmul`, as the einsum `...ik,...kj->...ij`.
    pub fn matmul(&mut self, operands: &[ExprValue; 2]) -> EvalResult<ValueId> {
        let tensors = self.contraction_operands(operands)?;
        let lhs = self.ty(tensors[0]);
        let rhs = self.ty(tensors[1]);
        if lhs.rank() == 0 || rhs.rank() == 0 {
            refuse!("`@` cannot multiply {lhs} by {rhs}"; "multiply by a scalar with `*`");
        }
        let lhs_batch = batch_shape(lhs);
        let rhs_batch = batch_shape(rhs);
        let columns = lhs.shape[lhs.rank() - 1];
        let rows = rhs.shape[rhs_batch.len()];
        if columns != rows {
            refuse!("`@` cannot multiply {lhs} by {rhs}: the inner sizes {columns} and {rows} differ");
        }
        let Some(batch) = broadcast_shapes(lhs_batch, rhs_batch) else {
            refuse!("`@` cannot multiply {lhs} by {rhs}: the batch dimensions do not broadcast");
        };

        // Batch dimensions line up at the end, so an operand of lower rank takes the last labels.
        let batch_labels = labels(b'A', batch.len());
        let lhs_batch_labels = &batch_labels[batch.len() - lhs_batch.len()..];
        let rhs_batch_labels = &batch_labels[batch.len() - rhs_batch.len()..];
        // A vector has only the contracted dimension.
        let row_label: &[u8] = if lhs.rank() > 1 { b"i" } else { b"" };
        let column_label: &[u8] = if rhs.rank() > 1 { b"j" } else { b"" };
        let terms = vec![
            EinsumTerm { tensor: tensors[0], labels: [lhs_batch_labels, row_label, b"k"].concat() },
            EinsumTerm { tensor: tensors[1], labels: [rhs_batch_labels, b"k", column_label].concat() },
        ];
        let result_labels = [&batch_labels, row_label, column_label].concat();
        self.contract(terms, &result_labels, lhs.dtype)
    }

    /// NumPy's `einsum`. If `widen_result`, a contraction of narrow floats is given as f32.
    pub fn einsum(&mut self, spec: &ExprValue, operands: &[ExprValue], widen_result: bool) -> EvalResult<ValueId> {
        let ExprValue::Text(spec) = spec else { return self.expected("subscripts such as \"ij,jk->ik\"", spec) };
        let spec = spec.replace(' ', "");
        let (inputs, output) = match spec.split_once("->") {
            Some((inputs, output)) => (inputs, Some(output)),
            None => (spec.as_str(), None),
        };
        let texts: Vec<&str> = inputs.split(',').collect();
        if texts.len() != operands.len() {
            refuse!("{spec:?} describes {} operand(s), but {} are given", texts.len(), operands.len());
        }
        if operands.len() > limits::EINSUM_OPERANDS {
            refuse!("there are too many operands: the limit is {}", limits::EINSUM_OPERANDS);
        }

        // Letters that the subscripts leave free stand for the dimensions of `...`.
        let unused_letters: Vec<u8> = alphabet().filter(|letter| !spec.as_bytes().contains(letter)).collect();
        let tensors = self.contraction_operands(operands)?;
        let mut terms = Vec::new();
        let mut result_ellipsis_rank = 0;
        for (text, tensor) in texts.into_iter().zip(tensors) {
            let written = WrittenLabels::parse(text)?;
            let ty = self.ty(tensor);
            let ellipsis_rank = match ty.rank().checked_sub(written.letters.len()) {
                Some(rank) if rank == 0 || written.ellipsis.is_some() => rank,
                _ => refuse!("the term {text:?} does not have one letter for each dimension of {ty}"),
            };
            if ellipsis_rank > unused_letters.len() {
                refuse!("there are more than 52 different dimensions");
            }
            result_ellipsis_rank = result_ellipsis_rank.max(ellipsis_rank);
            let labels = written.expand_ellipsis(&unused_letters[..ellipsis_rank]);
            terms.push(EinsumTerm { tensor, labels });
        }

        let written = WrittenLabels::of_result(inputs, output)?;
        if written.ellipsis.is_none() && result_ellipsis_rank > 0 {
            refuse!("the result of {spec:?} needs a `...` too");
        }
        let result_labels = written.expand_ellipsis(&unused_letters[..result_ellipsis_rank]);
        let operand_dtype = self.ty(terms[0].tensor).dtype;
        let result_dtype = if widen_result { operand_dtype.widened() } else { operand_dtype };
        self.contract(terms, &result_labels, result_dtype)
    }

    /// The size of each label, where a size of 1 broadcasts between operands.
    fn label_sizes(&self, terms: &[EinsumTerm]) -> EvalResult<BTreeMap<u8, u64>> {
        // Each size is kept with the type that gave it, for the message.
        let mut sizes: BTreeMap<u8, (u64, &TensorType)> = BTreeMap::new();
        for term in terms {
            let ty = self.ty(term.tensor);
            for (&label, &size) in term.labels.iter().zip(&ty.shape) {
                let name = char::from(label);
                // Within one operand, a repeated label is a diagonal, and nothing broadcasts.
                if (0..ty.rank()).any(|dim| term.labels[dim] == label && ty.shape[dim] != size) {
                    refuse!("the dimensions of {ty} that are labelled `{name}` differ in size");
                }
                match sizes.get(&label) {
                    None | Some((1, _)) => {
                        sizes.insert(label, (size, ty));
                    }
                    Some(&(known, _)) if size == known || size == 1 => {}
                    Some((known, other)) => refuse!("`{name}` has size {known} in {other}, but {size} in {ty}"),
                }
            }
        }
        Ok(sizes.into_iter().map(|(label, (size, _))| (label, size)).collect())
    }

    /// Multiplies `terms` and sums over every label that is not among `result_labels`.
    fn contract(&mut self, mut terms: Vec<EinsumTerm>, result_labels: &[u8], dtype: DType) -> EvalResult<ValueId> {
        // `Op::Contract` neither broadcasts nor takes diagonals, so both are done first.
        let sizes = self.label_sizes(&terms)?;
        for term in &mut terms {
            let shape = self.shape(term.tensor);
            let is_broadcast = |&dim: &usize| shape[dim] != sizes[&term.labels[dim]];
            let broadcast_dims: Vec<usize> = (0..shape.len()).filter(is_broadcast).collect();
            self.squeeze_term(term, &broadcast_dims)?;
            self.take_diagonals(term)?;
        }

        if self.needs_f32_operands(&terms, result_labels, dtype) {
            for term in &mut terms {
                term.tensor = self.cast(&ExprValue::Tensor(term.tensor), DType::F32)?;
            }
            let wide = self.contract(terms, result_labels, DType::F32)?;
            return self.cast(&ExprValue::Tensor(wide), dtype);
        }

        // A label that only one term has is summed before any multiplication.
        for index in 0..terms.len() {
            let needed = needed_labels(&terms, &[index], result_labels);
            let term = &mut terms[index];
            let is_private = |&dim: &usize| !needed.contains(&term.labels[dim]);
            let private_dims: Vec<usize> = (0..term.labels.len()).filter(is_private).collect();
            term.tensor = self.reduce(Reduction::Sum, term.tensor, &private_dims)?;
            self.squeeze_term(term, &private_dims)?;
        }

        while let Some(partner) = cheapest_partner(&terms, result_labels, &sizes) {
            let is_last = terms.len() == 2;
            let labels =
                if is_last { result_labels.to_vec() } else { needed_labels(&terms, &[0, partner], result_labels) };
            let rhs = terms.remove(partner);
            let lhs = &terms[0];
            let shape: Vec<u64> = labels.iter().map(|label| sizes[label]).collect();
            let subscripts = Subscripts { operands: vec![lhs.labels.clone(), rhs.labels], result: labels.clone() };
            let tensor =
                self.add(Op::Contract(subscripts), &[lhs.tensor, rhs.tensor], TensorType::new(dtype, shape))?;
            terms[0] = EinsumTerm { tensor, labels };
        }

        // Only an einsum of a single operand can still have its dimensions in another order.
        let EinsumTerm { tensor, labels } = &terms[0];
        let dim_of = |label: &u8| labels.iter().position(|other| other == label);
        self.transpose(*tensor, result_labels.iter().filter_map(dim_of).collect())
    }

    /// Whether the whole einsum must be computed in f32. The order of the sums is the compiler's choice, so no
    /// intermediate may overflow f16, or round a result that is to be wide.
    fn needs_f32_operands(&self, terms: &[EinsumTerm], result_labels: &[u8], result_dtype: DType) -> bool {
        let has_private_label =
            |index: usize| needed_labels(terms, &[index], result_labels).len() < terms[index].labels.len();
        let has_intermediates = match terms.len() {
            1 => false,
            2 => has_private_label(0) || has_private_label(1),
            _ => true,
        };
        let operand_dtype = self.ty(terms[0].tensor).dtype;
        let may_overflow = operand_dtype == DType::F16 && has_intermediates;
        // A single term has no `Op::Contract` that could widen it.
        let would_round = operand_dtype != result_dtype && (has_intermediates || terms.len() == 1);
        may_overflow || would_round
    }

    /// Drops `dims`, which have size 1, with their labels.
    fn squeeze_term(&mut self, term: &mut EinsumTerm, dims: &[usize]) -> EvalResult<()> {
        term.tensor = self.squeeze(term.tensor, dims)?;
        term.labels = without(&term.labels, dims);
        Ok(())
    }

    /// Removes repeated labels. A diagonal is a gather: the repeat is indexed by an iota along the label's first use.
    fn take_diagonals(&mut self, term: &mut EinsumTerm) -> EvalResult<()> {
        let mut dim = 0;
        while dim < term.labels.len() {
            let Some(first_use) = term.labels[..dim].iter().position(|&label| label == term.labels[dim]) else {
                dim += 1;
                continue;
            };
            let shape = self.shape(term.tensor);
            let positions = self.iota(shape[dim], index_dtype(shape[dim]))?;
            let table_labels = labels(b'a', shape.len());
            let index_labels = vec![table_labels[first_use]];
            let result = without(&table_labels, &[dim]);
            let gather = Op::Gather(Subscripts { operands: vec![table_labels, index_labels], result });
            term.tensor = self.derive(gather, &[term.tensor, positions], without(&shape, &[dim]))?;
            term.labels.remove(dim);
        }
        Ok(())
    }

    /// Each row of `x` times the one of `matrices` that its index picks.
    pub fn grouped_matmul(
        &mut self,
        x: ValueId,
        ids: ValueId,
        matrices: ValueId,
        is_transposed: bool,
    ) -> EvalResult<ValueId> {
        let mut shape = self.shape(ids);
        shape.push(self.ty(matrices).shape[if is_transposed { 1 } else { 2 }]);
        self.derive(Op::Grouped(GroupedMatmul::of_rows(is_transposed)), &[x, ids, matrices], shape)
    }

    /// The output of attention and its log-sum-exp, which is dropped unless a gradient needs it.
    pub fn attend(
        &mut self,
        operands: &ExprValue,
        scale: &ExprValue,
        softcap: &ExprValue,
        window: &ExprValue,
    ) -> EvalResult<ExprValue> {
        let Some((scale, _)) = scale.literal() else { return self.expected("a number for `scale`", scale) };
        let mut tensors = Vec::new();
        for operand in self.list(operands)? {
            tensors.push(self.tensor(operand)?);
        }
        let attention = Attention {
            softcap: softcap.literal().map(|(cap, _)| Scalar::Float(cap.as_f64())),
            window: window.literal().map(|(window, _)| window.as_i64().min(i32::MAX.into()) as u32),
            has_segments: tensors.len() > Attention::FORWARD_OPERANDS,
            ..Attention::plain(scale.as_f64())
        };
        let mut results = Vec::new();
        for result in MultiResultOp::Attention(attention).results() {
            let types: Vec<_> = tensors.iter().map(|&tensor| self.ty(tensor)).collect();
            // Operands that do not suit the op are reported when it is added.
            let ty = result.ty(&types).unwrap_or_else(|| types[0].clone());
            results.push(ExprValue::Tensor(self.add(Op::Result(result), &tensors, ty)?));
        }
        ExprValue::list(results)
    }
}

/// The term whose contraction with the first leaves the fewest elements, unless the first is the only one.
fn cheapest_partner(terms: &[EinsumTerm], result_labels: &[u8], sizes: &BTreeMap<u8, u64>) -> Option<usize> {
    (1..terms.len()).min_by_key(|&partner| {
        let kept = needed_labels(terms, &[0, partner], result_labels);
        kept.iter().fold(1u64, |elements, label| elements.saturating_mul(sizes[label]))
    })
}

/// The labels of the `chosen` terms that the result or another term has too, and so cannot be summed over yet.
fn needed_labels(terms: &[EinsumTerm], chosen: &[usize], result_labels: &[u8]) -> Vec<u8> {
    let other_terms = (0..terms.len()).filter(|index| !chosen.contains(index));
    let is_used_elsewhere = |label: &u8| other_terms.clone().any(|index| terms[index].labels.contains(label));
    let mut needed = Vec::new();
    for &index in chosen {
        for label in &terms[index].labels {
            if !needed.contains(label) && (result_labels.contains(label) || is_used_elsewhere(label)) {
                needed.push(*label);
            }
        }
    }
    needed
}
