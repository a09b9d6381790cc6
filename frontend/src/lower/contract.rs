//! `@` and `einsum`, as contractions of two operands at a time, and attention.

use super::Builder;
use super::lookup::labels;
use super::shape::{index_dtype, without};
use super::value::Value;
use crate::diagnostics::{Outcome, refuse};
use crate::limits;
use std::collections::BTreeMap;
use tg_ir::ids::ValueId;
use tg_ir::op::{Attention, MultiResultOp, Op, Reduction, Subscripts};
use tg_ir::types::{DType, Scalar, TensorType};

/// A tensor with a label for each dimension.
struct Term {
    tensor: ValueId,
    labels: Vec<u8>,
}

/// The letters of one term of an einsum, and the position of its `...`.
fn read_term(text: &str) -> Outcome<(Vec<u8>, Option<usize>)> {
    let letters = text.replacen("...", "", 1);
    if !letters.bytes().all(|letter| letter.is_ascii_alphabetic()) {
        refuse!("the term {text:?} may hold only letters and one `...`");
    }
    Ok((letters.into_bytes(), text.find("...")))
}

fn letters() -> impl Iterator<Item = u8> {
    (b'A'..=b'Z').chain(b'a'..=b'z')
}

impl Builder {
    fn factors(&mut self, operands: &[Value]) -> Outcome<Vec<ValueId>> {
        let dtype = self.common_dtype(operands)?;
        if dtype == DType::Bool {
            refuse!("expected numbers, found {}", self.show(&operands[0]); "convert bools with `cast`");
        }
        operands.iter().map(|operand| self.tensor_of(operand, dtype)).collect()
    }

    pub fn matmul(&mut self, operands: &[Value; 2]) -> Outcome<ValueId> {
        let tensors = self.factors(operands)?;
        let (a, b) = (self.ty(tensors[0]), self.ty(tensors[1]));
        if a.rank() == 0 || b.rank() == 0 {
            refuse!("`@` cannot multiply {a} by {b}"; "multiply by a scalar with `*`");
        }
        let batches = [a, b].map(|ty| &ty.shape[..ty.rank().saturating_sub(2)]);
        let (columns, rows) = (a.shape[a.rank() - 1], b.shape[batches[1].len()]);
        if columns != rows {
            refuse!("`@` cannot multiply {a} by {b}: the inner sizes {columns} and {rows} differ");
        }
        let Some(batch) = tg_ir::op::broadcast_shapes(batches[0], batches[1]) else {
            refuse!("`@` cannot multiply {a} by {b}: the batch dimensions do not broadcast");
        };
        let batch = labels(b'A', batch.len());
        let own = batches.map(|own| &batch[batch.len() - own.len()..]);
        let (i, j) = (&b"i"[..a.rank().min(2) - 1], &b"j"[..b.rank().min(2) - 1]);
        let terms = vec![
            Term { tensor: tensors[0], labels: [own[0], i, b"k"].concat() },
            Term { tensor: tensors[1], labels: [own[1], b"k", j].concat() },
        ];
        self.contract(terms, &[&batch, i, j].concat(), a.dtype)
    }

    /// NumPy's `einsum`. If `wide`, a product of narrow floats is given as f32.
    pub fn einsum(&mut self, spec: &Value, operands: &[Value], wide: bool) -> Outcome<ValueId> {
        let Value::Text(spec) = spec else { return self.expected("subscripts such as \"ij,jk->ik\"", spec) };
        let spec = spec.replace(' ', "");
        let (inputs, output) = spec.split_once("->").map_or((spec.as_str(), None), |(left, right)| (left, Some(right)));
        let texts: Vec<&str> = inputs.split(',').collect();
        if texts.len() != operands.len() {
            refuse!("{spec:?} describes {} operand(s), but {} are given", texts.len(), operands.len());
        }
        if operands.len() > limits::EINSUM_OPERANDS {
            refuse!("there are too many operands: the limit is {}", limits::EINSUM_OPERANDS);
        }
        // Letters that the subscripts leave free stand for the dimensions of `...`, the last one first.
        let spare: Vec<u8> = letters().filter(|letter| !spec.as_bytes().contains(letter)).collect();
        let (mut terms, mut widest) = (Vec::new(), 0);
        for (text, tensor) in texts.into_iter().zip(self.factors(operands)?) {
            let ((mut labels, ellipsis), ty) = (read_term(text)?, self.ty(tensor));
            match (ty.rank().checked_sub(labels.len()), ellipsis) {
                (Some(0), _) => {}
                (Some(hidden), Some(at)) if hidden <= spare.len() => {
                    labels.splice(at..at, spare[..hidden].iter().rev().copied());
                    widest = widest.max(hidden);
                }
                (Some(_), Some(_)) => refuse!("there are more than 52 different dimensions"),
                _ => refuse!("the term {text:?} does not have one letter for each dimension of {ty}"),
            }
            terms.push(Term { tensor, labels });
        }
        let uses = |letter: &u8| inputs.bytes().filter(|other| other == letter).count();
        let (mut result, ellipsis) = match output {
            Some(text) => read_term(text)?,
            None => (letters().filter(|letter| uses(letter) == 1).collect(), Some(0)),
        };
        if let Some(at) = (0..result.len()).find(|&at| uses(&result[at]) == 0 || result[..at].contains(&result[at])) {
            refuse!("the result's `{}` must appear once there, and in an operand", char::from(result[at]));
        }
        match ellipsis {
            Some(at) => drop(result.splice(at..at, spare[..widest].iter().rev().copied())),
            None if widest > 0 => refuse!("the result of {spec:?} needs a `...` too"),
            None => {}
        }
        let dtype = self.ty(terms[0].tensor).dtype;
        self.contract(terms, &result, if wide { dtype.widened() } else { dtype })
    }

    /// The size of each label, where a size of 1 broadcasts between operands.
    fn label_sizes(&self, terms: &[Term]) -> Outcome<BTreeMap<u8, u64>> {
        let mut sizes: BTreeMap<u8, (u64, &TensorType)> = BTreeMap::new();
        for term in terms {
            let ty = self.ty(term.tensor);
            for (&label, &size) in term.labels.iter().zip(&ty.shape) {
                let name = char::from(label);
                if term.labels.iter().zip(&ty.shape).any(|other| *other.0 == label && *other.1 != size) {
                    refuse!("the dimensions of {ty} that are labelled `{name}` differ in size");
                }
                match sizes.get(&label) {
                    None | Some((1, _)) => drop(sizes.insert(label, (size, ty))),
                    Some(&(known, _)) if size == known || size == 1 => {}
                    Some((known, other)) => refuse!("`{name}` has size {known} in {other}, but {size} in {ty}"),
                }
            }
        }
        Ok(sizes.into_iter().map(|(label, (size, _))| (label, size)).collect())
    }

    fn contract(&mut self, mut terms: Vec<Term>, result: &[u8], dtype: DType) -> Outcome<ValueId> {
        let sizes = self.label_sizes(&terms)?;
        for term in &mut terms {
            let shape = self.shape(term.tensor);
            let repeated: Vec<usize> = (0..shape.len()).filter(|&dim| shape[dim] != sizes[&term.labels[dim]]).collect();
            self.drop_dims(term, &repeated)?;
            self.take_diagonals(term)?;
        }
        // The order of the sums is the compiler's choice, so no intermediate of it may overflow, or round what is to be wide.
        let own_dtype = self.ty(terms[0].tensor).dtype;
        let sums_alone = |at: usize| needed_labels(&terms, &[at], result).len() < terms[at].labels.len();
        let has_intermediates = terms.len() > 2 || terms.len() == 2 && (sums_alone(0) || sums_alone(1));
        if own_dtype == DType::F16 && has_intermediates || own_dtype != dtype && (has_intermediates || terms.len() == 1)
        {
            for term in &mut terms {
                term.tensor = self.cast(&Value::Tensor(term.tensor), DType::F32)?;
            }
            let wide = self.contract(terms, result, DType::F32)?;
            return self.cast(&Value::Tensor(wide), dtype);
        }
        for at in 0..terms.len() {
            let needed = needed_labels(&terms, &[at], result);
            let term = &mut terms[at];
            let own: Vec<usize> = (0..term.labels.len()).filter(|&dim| !needed.contains(&term.labels[dim])).collect();
            term.tensor = self.reduce(Reduction::Sum, term.tensor, &own)?;
            self.drop_dims(term, &own)?;
        }
        // The first term takes the partner that leaves the smallest product.
        let elements = |labels: &[u8]| labels.iter().fold(1u64, |product, label| product.saturating_mul(sizes[label]));
        while let Some((partner, kept)) = (1..terms.len())
            .map(|at| (at, needed_labels(&terms, &[0, at], result)))
            .min_by_key(|pair| elements(&pair.1))
        {
            let other = terms.remove(partner);
            let labels = if terms.len() == 1 { result.to_vec() } else { kept };
            let ty = TensorType::new(dtype, labels.iter().map(|label| sizes[label]).collect::<Vec<_>>());
            let subscripts =
                Subscripts { operands: vec![terms[0].labels.clone(), other.labels], result: labels.clone() };
            terms[0] =
                Term { tensor: self.add(Op::Contract(subscripts), &[terms[0].tensor, other.tensor], ty)?, labels };
        }
        let order = result.iter().filter_map(|label| terms[0].labels.iter().position(|own| own == label)).collect();
        self.transpose(terms[0].tensor, order)
    }

    fn drop_dims(&mut self, term: &mut Term, dims: &[usize]) -> Outcome<()> {
        *term = Term { tensor: self.squeeze(term.tensor, dims)?, labels: without(&term.labels, dims) };
        Ok(())
    }

    /// Looks each repeated label up at the position of its first use.
    fn take_diagonals(&mut self, term: &mut Term) -> Outcome<()> {
        let first = |labels: &[u8], dim: usize| labels[..dim].iter().position(|label| *label == labels[dim]);
        while let Some((dim, first)) = (0..term.labels.len()).find_map(|dim| Some((dim, first(&term.labels, dim)?))) {
            let shape = self.shape(term.tensor);
            let positions = self.iota(shape[dim], index_dtype(shape[dim]))?;
            let all = labels(b'a', shape.len());
            let subscripts =
                Subscripts { result: without(&all, &[dim]), operands: vec![all.clone(), vec![all[first]]] };
            term.tensor = self.derive(Op::Gather(subscripts), &[term.tensor, positions], without(&shape, &[dim]))?;
            term.labels.remove(dim);
        }
        Ok(())
    }
}

/// The labels of the `chosen` terms that the result or another term has too.
fn needed_labels(terms: &[Term], chosen: &[usize], result: &[u8]) -> Vec<u8> {
    let elsewhere = |label: &u8| (0..terms.len()).any(|at| !chosen.contains(&at) && terms[at].labels.contains(label));
    let mut needed = Vec::new();
    for label in chosen.iter().flat_map(|&at| &terms[at].labels) {
        if !needed.contains(label) && (result.contains(label) || elsewhere(label)) {
            needed.push(*label);
        }
    }
    needed
}

impl Builder {
    /// The output of attention and its log-sum-exp, which is dropped unless a gradient needs it.
    pub fn attend(&mut self, operands: &Value, scale: &Value) -> Outcome<Value> {
        let Some((scale, _)) = scale.literal() else { return self.expected("a number for `scale`", scale) };
        let operands = self.list(operands)?.to_vec();
        let operands: Vec<ValueId> = operands.iter().map(|operand| self.tensor(operand)).collect::<Outcome<_>>()?;
        let attention = Attention { scale: Scalar::Float(scale.as_f64()), mask_replaces: false, is_guarded: true };
        let mut results = Vec::new();
        for result in MultiResultOp::Attention(attention).results() {
            let types: Vec<_> = operands.iter().map(|&operand| self.ty(operand)).collect();
            // Operands that do not suit the op are reported when it is added.
            let ty = result.ty(&types).unwrap_or_else(|| types[0].clone());
            results.push(Value::Tensor(self.add(Op::Result(result), &operands, ty)?));
        }
        Value::list(results)
    }
}
