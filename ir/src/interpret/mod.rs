//! The reference interpreter: the meaning of a module, written to be plainly right.
//!
//! It computes floats in f64 and rounds only at a cast and where a result is stored. It ignores layouts and does not
//! use the ops' factors, so that it checks both.

mod array;
mod attention;
mod ops;

pub(crate) use attention::{dot, log_sum_exp, softmax};
pub(crate) use ops::ranking;

use crate::check::CheckedTensor;
use crate::graph::{Graph, Node};
use crate::ids::{StorageId, ValueId};
use crate::module::Entry;
use crate::op::{Attention, AttentionResult, Elementwise, Op};
use crate::tensor::Tensor;
use crate::types::Scalar;
use array::ScalarArray;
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

/// Calls `entry`, or runs its first micro-batch if it has several. `storage` holds every tensor that it reads, and
/// receives those that it writes.
pub fn call(entry: &Entry, inputs: &[Tensor], storage: &mut BTreeMap<StorageId, Tensor>) -> CallResult {
    let mut interpreter = GraphInterpreter::new(entry);
    for (value, node) in entry.graph.nodes() {
        let elements = match node.op {
            Op::Input(number) => inputs[number].scalars().collect(),
            Op::Read(stored) => storage[&stored].scalars().collect(),
            _ => interpreter.evaluate(value, node),
        };
        interpreter.define(node, elements);
    }

    // Checks see stored tensors as they were when the call began, so they come before the writes.
    let failed_check = first_failed_check(entry, inputs, storage, &interpreter);
    let mut outputs = Vec::new();
    let mut scales = Vec::new();
    for &(_, value) in &entry.outputs {
        outputs.push(interpreter.tensor(value));
        scales.push(interpreter.scales[value.index()]);
    }
    for &(stored, value) in &entry.writes {
        storage.insert(stored, interpreter.tensor(value));
        scales.push(interpreter.scales[value.index()]);
    }
    CallResult { outputs, scales, failed_check }
}

fn first_failed_check(
    entry: &Entry,
    inputs: &[Tensor],
    storage: &BTreeMap<StorageId, Tensor>,
    interpreter: &GraphInterpreter,
) -> Option<(usize, i64)> {
    for (number, check) in entry.checks.iter().enumerate() {
        let offender = match check.tensor {
            CheckedTensor::Input(input) => check.rule.first_violation(&inputs[input]),
            CheckedTensor::Stored(stored) => storage.get(&stored).and_then(|tensor| check.rule.first_violation(tensor)),
            CheckedTensor::Computed(value) => check.rule.first_violation(&interpreter.tensor(value)),
        };
        if let Some(offender) = offender {
            return Some((number, offender));
        }
    }
    None
}

/// The greatest magnitude of the finite elements.
pub fn max_finite_magnitude(elements: &[Scalar]) -> f64 {
    elements.iter().map(|element| element.as_f64().abs()).filter(|size| size.is_finite()).fold(0.0, f64::max)
}

/// The values of a graph, as far as it has been run.
struct GraphInterpreter<'a> {
    graph: &'a Graph,
    /// A value is emptied after its last use, or a large model would not fit in memory.
    values: Vec<Vec<Scalar>>,
    remaining_uses: Vec<usize>,
    /// For each value, what [`CallResult::scales`] describes.
    scales: Vec<f64>,
    /// The later results of an op that has been evaluated.
    pending_results: BTreeMap<ValueId, Vec<Scalar>>,
}

impl<'a> GraphInterpreter<'a> {
    fn new(entry: &'a Entry) -> Self {
        let graph = &entry.graph;
        let mut remaining_uses: Vec<usize> = graph.nodes().map(|(value, _)| graph.users(value).count()).collect();
        for result in entry.results() {
            remaining_uses[result.index()] += 1;
        }
        Self {
            graph,
            values: Vec::with_capacity(graph.len()),
            remaining_uses,
            scales: Vec::with_capacity(graph.len()),
            pending_results: BTreeMap::new(),
        }
    }

    fn operands(&self, node: &Node) -> Vec<ScalarArray<'_>> {
        let operands = node.operands.iter();
        operands.map(|&operand| ScalarArray::new(&self.graph[operand].ty, &self.values[operand.index()])).collect()
    }

    fn evaluate(&mut self, value: ValueId, node: &Node) -> Vec<Scalar> {
        let Op::Result(op_result) = node.op else { return ops::evaluate(node, &self.operands(node)) };
        if !self.pending_results.contains_key(&value) {
            let all_results = ops::evaluate_all(op_result.op, &self.operands(node));
            for (result, sibling) in self.graph.results_with(value) {
                self.pending_results.insert(sibling, all_results[result.index].clone());
            }
        }
        self.pending_results.remove(&value).expect("a node is among the results of its own op")
    }

    /// Gives the next node its `elements`, and frees the operands that it was the last to use.
    fn define(&mut self, node: &Node, elements: Vec<Scalar>) {
        self.scales.push(max_finite_magnitude(&elements).max(self.inherited_scale(node)));
        self.values.push(elements);
        for operand in &node.operands {
            self.remaining_uses[operand.index()] -= 1;
            if self.remaining_uses[operand.index()] == 0 {
                self.values[operand.index()] = Vec::new();
            }
        }
    }

    /// The size to which the rounding errors of a node's operands are in proportion, once they have passed through it.
    fn inherited_scale(&self, node: &Node) -> f64 {
        let scales: Vec<f64> = node.operands.iter().map(|operand| self.scales[operand.index()]).collect();
        match node.op {
            // A small factor or a large divisor shrinks an error. Growth shows in the result's own size.
            Op::Map(Elementwise::Mul) | Op::Contract(_) => scales.iter().map(|scale| scale.min(1.0)).product(),
            Op::Grouped(_) => scales[0].min(1.0) * scales[2].min(1.0),
            Op::Map(Elementwise::Div) => {
                scales[0] / max_finite_magnitude(&self.values[node.operands[1].index()]).max(1.0)
            }
            Op::Result(result) => match result.attention() {
                Some((_, AttentionResult::Output)) => scales[Attention::V],
                Some((_, AttentionResult::LogSumExp)) => 1.0,
                _ => scales[Attention::OUTPUT_GRADIENT],
            },
            _ => scales.into_iter().fold(0.0, f64::max),
        }
    }

    /// A value, rounded to its type.
    fn tensor(&self, value: ValueId) -> Tensor {
        Tensor::from_scalars(self.graph[value].ty.clone(), self.values[value.index()].iter().copied())
    }
}
