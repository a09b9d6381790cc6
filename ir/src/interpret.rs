//! The reference interpreter: the meaning of a module, written to be plainly right.
//!
//! It computes floats in f64 and rounds only at a cast and where a result is stored. It ignores layouts and does not
//! use the ops' factors, so that it checks both.

use crate::check::CheckedTensor;
use crate::graph::Node;
use crate::ids::{StorageId, ValueId};
use crate::microbatch::Carry;
use crate::module::Entry;
use crate::op::{Attention, AttentionResult, Elementwise, MultiResultOp, Op, Subscripts};
use crate::tensor::Tensor;
use crate::types::{DType, Scalar, TensorType, for_each_index, strides};
use std::cmp::Ordering;
use std::collections::BTreeMap;

/// What one call gave.
#[derive(Debug)]
pub struct CallResult {
    pub outputs: Vec<Tensor>,
    /// For each output and then each write, the size of the numbers that it was computed from. Where they cancel, its
    /// rounding error is in proportion to this and not to its own size.
    pub scales: Vec<f64>,
    /// The number of the first check that failed, and the integer that is out of range. The results then mean nothing.
    pub failed_check: Option<(usize, i64)>,
}

/// Calls `entry`, or runs its first micro-batch if it has several. `storage` holds every tensor that it reads, and receives those that it writes.
pub fn call(entry: &Entry, inputs: &[Tensor], storage: &mut BTreeMap<StorageId, Tensor>) -> CallResult {
    let graph = &entry.graph;
    let mut uses: Vec<usize> = graph.nodes().map(|(value, _)| graph.users(value).count()).collect();
    entry.results().for_each(|result| uses[result.index()] += 1);
    let mut values: Vec<Vec<Scalar>> = Vec::with_capacity(graph.len());
    let mut scales = Vec::<f64>::with_capacity(graph.len());
    // The later results of an op that has been evaluated.
    let mut evaluated: BTreeMap<ValueId, Vec<Scalar>> = BTreeMap::new();
    for (value, node) in graph.nodes() {
        let operands: Vec<Array<'_>> =
            node.operands.iter().map(|&operand| Array::new(&graph[operand].ty, &values[operand.index()])).collect();
        let elements = match &node.op {
            Op::Input(number) => inputs[*number].scalars().collect(),
            Op::Read(stored) => storage[stored].scalars().collect(),
            Op::Result(own) => {
                if !evaluated.contains_key(&value) {
                    let all = evaluate_all(own.op, &operands);
                    let results = graph.results_with(value).into_iter();
                    evaluated.extend(results.map(|(result, value)| (value, all[result.index].clone())));
                }
                evaluated.remove(&value).expect("a node is among the results of its own op")
            }
            _ => evaluate(node, &operands),
        };
        let inherited = node.operands.iter().map(|operand| scales[operand.index()]);
        let inherited = match node.op {
            Op::Map(Elementwise::Mul) | Op::Contract(_) => inherited.map(|scale| scale.min(1.0)).product(),
            Op::Result(result) => match result.attention() {
                Some((_, AttentionResult::Output)) => scales[node.operands[Attention::V].index()],
                Some((_, AttentionResult::LogSumExp)) => 1.0,
                _ => scales[node.operands[Attention::OUTPUT_GRADIENT].index()],
            },
            Op::Map(Elementwise::Div) => scales[node.operands[0].index()] / largest(operands[1].elements).max(1.0),
            _ => inherited.fold(0.0, f64::max),
        };
        scales.push(largest(&elements).max(inherited));
        values.push(elements);
        for operand in &node.operands {
            uses[operand.index()] -= 1;
            if uses[operand.index()] == 0 {
                values[operand.index()] = Vec::new();
            }
        }
    }
    let tensor = |value: ValueId| Tensor::from_scalars(graph[value].ty.clone(), values[value.index()].iter().copied());
    let failed_check = entry.checks.iter().enumerate().find_map(|(number, check)| {
        let offender = match check.tensor {
            CheckedTensor::Input(input) => check.rule.offender(&inputs[input]),
            CheckedTensor::Stored(stored) => check.rule.offender(storage.get(&stored)?),
            CheckedTensor::Computed(value) => check.rule.offender(&tensor(value)),
        };
        Some((number, offender?))
    });
    storage.extend(entry.writes.iter().map(|&(stored, value)| (stored, tensor(value))));
    let outputs = entry.outputs.iter().map(|output| output.1);
    let scales = outputs.clone().chain(entry.writes.iter().map(|write| write.1)).map(|value| scales[value.index()]);
    CallResult { outputs: outputs.map(tensor).collect(), scales: scales.collect(), failed_check }
}

/// The greatest magnitude of the finite elements.
pub fn largest(elements: &[Scalar]) -> f64 {
    elements.iter().map(|element| element.as_f64().abs()).filter(|size| size.is_finite()).fold(0.0, f64::max)
}

struct Array<'a> {
    shape: &'a [u64],
    strides: Vec<u64>,
    elements: &'a [Scalar],
}

impl<'a> Array<'a> {
    fn new(ty: &'a TensorType, elements: &'a [Scalar]) -> Self {
        Self { shape: &ty.shape, strides: strides(&ty.shape), elements }
    }

    fn offset(&self, position: impl Fn(usize) -> u64) -> usize {
        self.strides.iter().enumerate().map(|(dim, stride)| position(dim) * stride).sum::<u64>() as usize
    }

    /// The element whose position in each dimension is given by `position`.
    fn at(&self, position: impl Fn(usize) -> u64) -> Scalar {
        self.elements[self.offset(position)]
    }

    /// The element that broadcasts to `index`.
    fn broadcast(&self, index: &[u64]) -> Scalar {
        self.at(|dim| if self.shape[dim] == 1 { 0 } else { index[dim + index.len() - self.shape.len()] })
    }

    /// The element at `index`, but at `position` along `axis`.
    fn along(&self, index: &[u64], axis: usize, position: u64) -> Scalar {
        self.at(|dim| if dim == axis { position } else { index[dim] })
    }
}

fn tabulate(shape: &[u64], mut element: impl FnMut(&[u64]) -> Scalar) -> Vec<Scalar> {
    let mut elements = Vec::with_capacity(shape.iter().product::<u64>() as usize);
    for_each_index(shape, |index| elements.push(element(index)));
    elements
}

/// The position that `index`, whose dimensions have `labels`, has along `label`.
fn labelled(index: &[u64], labels: &[u8], label: u8) -> Option<u64> {
    labels.iter().position(|&other| other == label).map(|dim| index[dim])
}

fn evaluate(node: &Node, operands: &[Array<'_>]) -> Vec<Scalar> {
    let (shape, dtype) = (&node.ty.shape[..], node.ty.dtype);
    let result = Array::new(&node.ty, &[]);
    let zero = Scalar::Int(0).cast(dtype);
    let x = operands.first().unwrap_or(&result);
    match &node.op {
        Op::Input(_) | Op::Read(_) | Op::Result(_) => unreachable!("the caller supplies these"),
        Op::Constant(value) => vec![*value],
        Op::Iota => tabulate(shape, |index| Scalar::Int(index[0] as i64)),
        Op::Carry(Carry::MicroBatchIndex) => vec![zero],
        Op::Reshape | Op::Pin(_) | Op::Reshard | Op::Carry(_) => x.elements.to_vec(),
        Op::Map(function) => tabulate(shape, |index| {
            let mut arguments = [zero; 3];
            for (argument, operand) in arguments.iter_mut().zip(operands) {
                *argument = operand.broadcast(index);
            }
            function.apply(&arguments[..operands.len()], dtype)
        }),
        Op::Reduce { reduction, axes } => {
            let mut totals = tabulate(shape, |_| reduction.identity(dtype));
            for_each_index(x.shape, |index| {
                let total = &mut totals[result.offset(|dim| if axes.contains(&dim) { 0 } else { index[dim] })];
                *total = reduction.combiner().apply(&[*total, x.at(|dim| index[dim])], dtype);
            });
            totals
        }
        Op::Contract(subscripts) => contract(subscripts, operands, &result, dtype),
        Op::Transpose(order) => {
            let inverse: Vec<usize> = (0..order.len()).filter_map(|dim| order.iter().position(|&d| d == dim)).collect();
            tabulate(shape, |index| x.at(|dim| index[inverse[dim]]))
        }
        Op::Slice(steps) => tabulate(shape, |index| {
            x.at(|dim| steps[dim].start.wrapping_add_signed(steps[dim].step * index[dim] as i64))
        }),
        Op::Pad { before, value } => tabulate(shape, |index| {
            let inside = (0..shape.len()).all(|dim| (before[dim]..before[dim] + x.shape[dim]).contains(&index[dim]));
            if inside { x.at(|dim| index[dim] - before[dim]) } else { *value }
        }),
        Op::Concat { axis } => tabulate(shape, |index| {
            let (mut part, mut position) = (0, index[*axis]);
            while position >= operands[part].shape[*axis] {
                position -= operands[part].shape[*axis];
                part += 1;
            }
            operands[part].along(index, *axis, position)
        }),
        Op::Window { axis, stride, dilation } => tabulate(shape, |index| {
            x.at(|dim| match dim.cmp(axis) {
                Ordering::Less => index[dim],
                Ordering::Equal => index[dim] * stride + index[dim + 1] * dilation,
                Ordering::Greater => index[dim + 1],
            })
        }),
        Op::Gather(subscripts) => tabulate(shape, |index| {
            look_up(node, subscripts, operands, index, &subscripts.result).map_or(zero, |offset| x.elements[offset])
        }),
        Op::Scatter { subscripts, add } => {
            let mut elements = x.elements.to_vec();
            for_each_index(operands[2].shape, |index| {
                let update = operands[2].at(|dim| index[dim]);
                if let Some(at) = look_up(node, subscripts, operands, index, &subscripts.operands[2]) {
                    elements[at] = if *add { Elementwise::Add.apply(&[elements[at], update], dtype) } else { update };
                }
            });
            elements
        }
        Op::Scan { axis } => {
            let mut sums = x.elements.to_vec();
            for_each_index(shape, |index| {
                let at = x.offset(|dim| index[dim]);
                if index[*axis] > 0 {
                    sums[at] = Elementwise::Add.apply(&[sums[at - x.strides[*axis] as usize], sums[at]], dtype);
                }
            });
            sums
        }
        Op::TopK { axis } => {
            let mut positions = tabulate(shape, |_| zero);
            for_each_index(shape, |index| {
                if index[*axis] == 0 {
                    let row: Vec<Scalar> = (0..x.shape[*axis]).map(|at| x.along(index, *axis, at)).collect();
                    for (place, position) in (0..shape[*axis]).zip(ranking(&row)) {
                        let at = result.offset(|dim| if dim == *axis { place } else { index[dim] });
                        positions[at] = Scalar::Int(position as i64);
                    }
                }
            });
            positions
        }
    }
}

/// The positions of `row` from its greatest element down. NaN is greatest, and a tie goes to the lower position.
pub(crate) fn ranking(row: &[Scalar]) -> Vec<usize> {
    let mut positions: Vec<usize> = (0..row.len()).collect();
    positions.sort_by(|&a, &b| match (row[b], row[a]) {
        (Scalar::Float(b), Scalar::Float(a)) => b.partial_cmp(&a).unwrap_or(b.is_nan().cmp(&a.is_nan())),
        (b, a) => b.as_i64().cmp(&a.as_i64()),
    });
    positions
}

/// The offset in the table of a gather or scatter that belongs to `index`, unless the lookup is out of range.
fn look_up(
    node: &Node,
    subscripts: &Subscripts,
    operands: &[Array<'_>],
    index: &[u64],
    labels: &[u8],
) -> Option<usize> {
    let position = |operand: usize, dim: usize| labelled(index, labels, subscripts.operands[operand][dim]);
    let row = u64::try_from(operands[1].at(|dim| position(1, dim).unwrap_or(0)).as_i64()).ok()?;
    (row < operands[0].shape[node.op.looked_up()?]).then(|| operands[0].offset(|dim| position(0, dim).unwrap_or(row)))
}

fn contract(subscripts: &Subscripts, operands: &[Array<'_>], result: &Array<'_>, dtype: DType) -> Vec<Scalar> {
    let summed = |dim: &usize| !subscripts.result.contains(&subscripts.operands[0][*dim]);
    let (labels, sizes): (Vec<u8>, Vec<u64>) = (0..operands[0].shape.len())
        .filter(summed)
        .map(|dim| (subscripts.operands[0][dim], operands[0].shape[dim]))
        .unzip();
    let offsets = |index: &[u64], labels: &[u8]| {
        [0, 1].map(|at| operands[at].offset(|dim| labelled(index, labels, subscripts.operands[at][dim]).unwrap_or(0)))
    };
    let mut terms = Vec::new();
    for_each_index(&sizes, |index| terms.push(offsets(index, &labels)));
    tabulate(result.shape, |index| {
        let [a, b] = offsets(index, &subscripts.result);
        let pairs = terms.iter().map(|term| [operands[0].elements[a + term[0]], operands[1].elements[b + term[1]]]);
        if dtype.is_float() {
            Scalar::Float(pairs.fold(0.0, |sum, [a, b]| sum + a.as_f64() * b.as_f64()))
        } else {
            let add =
                |sum, pair: [Scalar; 2]| Elementwise::Add.apply(&[sum, Elementwise::Mul.apply(&pair, dtype)], dtype);
            pairs.fold(Scalar::Int(0), add)
        }
    })
}

/// The logarithm of the sum of the exponentials.
pub(crate) fn log_sum_exp(scores: &[f64]) -> f64 {
    let top = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let shift = if top == f64::NEG_INFINITY { 0.0 } else { top };
    shift + scores.iter().map(|score| (score - shift).exp()).sum::<f64>().ln()
}

/// The softmax of `scores`. If they are all -inf it is NaN, or zero if it `is_guarded`.
pub(crate) fn softmax(scores: &[f64], is_guarded: bool) -> Vec<f64> {
    if is_guarded && scores.iter().all(|&score| score == f64::NEG_INFINITY) {
        return vec![0.0; scores.len()];
    }
    let top = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - top).exp()).sum();
    scores.iter().map(|score| (score - top).exp() / total).collect()
}

/// Every result of an op that has several.
fn evaluate_all(op: MultiResultOp, operands: &[Array<'_>]) -> Vec<Vec<Scalar>> {
    let results = match op {
        MultiResultOp::Attention(attention) => attention_forward(attention, operands),
        MultiResultOp::AttentionBackward(attention) => attention_backward(attention, operands),
    };
    results.into_iter().map(|result| result.into_iter().map(Scalar::Float).collect()).collect()
}

impl Array<'_> {
    /// Where the row starts whose leading dimensions are at `index`.
    fn row_start(&self, index: &[u64]) -> usize {
        self.offset(|dim| index.get(dim).copied().unwrap_or(0))
    }

    /// The last dimension, with the others at `index`.
    fn row(&self, index: &[u64]) -> Vec<f64> {
        let length = self.shape[index.len()] as usize;
        self.elements[self.row_start(index)..][..length].iter().map(|element| element.as_f64()).collect()
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Adds `factor` times `row` to the start of `sums`.
fn add_scaled(sums: &mut [f64], factor: f64, row: &[f64]) {
    for (sum, term) in sums.iter_mut().zip(row) {
        *sum += factor * term;
    }
}

/// The index of a row of the keys or values that belongs with the row `query` of the queries.
fn key_row(query: &[u64], key: usize) -> [u64; 3] {
    [query[0], query[1], key as u64]
}

/// The masked score of each key, for one query.
fn attention_scores(attention: Attention, operands: &[Array<'_>], query: &[u64]) -> Vec<f64> {
    let keys = &operands[Attention::K];
    let query_row = operands[Attention::Q].row(query);
    let last = operands[Attention::LAST].broadcast(query).as_i64();
    let mut scores = Vec::new();
    for key in 0..keys.shape[2] {
        let product = attention.scale.as_f64() * dot(&query_row, &keys.row(&key_row(query, key as usize)));
        let is_visible = operands[Attention::POSITIONS].broadcast(&[key]).as_i64() <= last;
        scores.push(match operands[Attention::MASK].broadcast(&[query, &[key]].concat()) {
            _ if !is_visible => f64::NEG_INFINITY,
            Scalar::Float(fill) if attention.mask_replaces && fill <= Attention::HIDDEN => fill,
            Scalar::Float(bias) => product + bias,
            Scalar::Int(0) => f64::NEG_INFINITY,
            Scalar::Int(_) => product,
        });
    }
    scores
}

/// The output and the log-sum-exp.
fn attention_forward(attention: Attention, operands: &[Array<'_>]) -> Vec<Vec<f64>> {
    let queries = &operands[Attention::Q];
    let mut output = vec![0.0; queries.elements.len()];
    let mut log_sums = Vec::new();
    for_each_index(&queries.shape[..4], |query| {
        let scores = attention_scores(attention, operands, query);
        log_sums.push(log_sum_exp(&scores));
        for (key, weight) in softmax(&scores, attention.is_guarded).into_iter().enumerate() {
            let value = operands[Attention::V].row(&key_row(query, key));
            add_scaled(&mut output[queries.row_start(query)..], weight, &value);
        }
    });
    vec![output, log_sums]
}

/// dQ, dK and dV.
fn attention_backward(attention: Attention, operands: &[Array<'_>]) -> Vec<Vec<f64>> {
    let queries = &operands[Attention::Q];
    let keys = &operands[Attention::K];
    let mut dq = vec![0.0; queries.elements.len()];
    let mut dk = vec![0.0; keys.elements.len()];
    let mut dv = dk.clone();
    for_each_index(&queries.shape[..4], |query| {
        let scores = attention_scores(attention, operands, query);
        let query_row = queries.row(query);
        let output_gradient = operands[Attention::OUTPUT_GRADIENT].row(query);
        let log_sum = operands[Attention::LOG_SUM_EXP].row(query)[0];
        let delta = operands[Attention::DELTA].row(query)[0];
        let weights = if log_sum == f64::NEG_INFINITY {
            softmax(&scores, true)
        } else {
            scores.iter().map(|score| (score - log_sum).exp()).collect()
        };
        for (key, weight) in weights.into_iter().enumerate() {
            let key = key_row(query, key);
            let weight_gradient = dot(&output_gradient, &operands[Attention::V].row(&key));
            let score_gradient = weight * (weight_gradient - delta) * attention.scale.as_f64();
            add_scaled(&mut dq[queries.row_start(query)..], score_gradient, &keys.row(&key));
            add_scaled(&mut dk[keys.row_start(&key)..], score_gradient, &query_row);
            add_scaled(&mut dv[keys.row_start(&key)..], weight, &output_gradient);
        }
    });
    vec![dq, dk, dv]
}
