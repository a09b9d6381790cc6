//! Decides whether each value of an entry can be computed before the loop over micro-batches, in it, or only after it.
//!
//! There is one loop. So once an op needs all of the batch, as batch normalisation does, no matmul on the batch may
//! follow it: the entry is refused, since that matmul would run on the whole batch and micro-batching would save
//! nothing. But GPipe ends all forward passes before any backward pass begins. Under it the backward pass may use totals
//! of the forward pass, as it must for a loss that is no sum over the rows, such as one that balances experts.

use super::batch_dim::{BatchDigit, BatchSplit, trace_batch};
use super::dataflow::descendants;
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::{Phase, PipelineSchedule};
use tg_ir::module::Entry;
use tg_ir::op::Op;

/// An op needs the whole batch, and a matmul on the batch still has to come after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MixesBatch {
    pub origin: Origin,
}

/// The order of passes that an entry needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PassOrder {
    Any,
    ForwardPassesFirst,
}

impl PassOrder {
    pub fn allows(self, schedule: PipelineSchedule) -> bool {
        self == Self::Any || schedule == PipelineSchedule::GPipe
    }
}

/// When a value of the entry can be computed.
#[derive(Clone, Debug)]
pub enum Availability {
    /// Whole before the loop, or a slice at a time in it, whichever its users ask for.
    Anytime,
    PerMicroBatch(BatchSplit),
    /// As `Anytime`, but not before the backward pass, since it comes of totals of the forward pass.
    FromTotals {
        cause: Origin,
    },
    /// After the last micro-batch, because of the op at `cause`.
    AfterLoop {
        cause: Origin,
    },
}

impl Availability {
    /// Whether the value is a sum over the batch, to which each micro-batch adds a term.
    pub fn is_accumulated(&self) -> bool {
        matches!(self, Self::PerMicroBatch(BatchSplit { result: None, .. }))
    }
}

/// An operand that has the batch.
#[derive(Clone, Copy)]
struct BatchedOperand {
    number: usize,
    digit: BatchDigit,
    /// Whether it is computed in the loop, so that it cannot be sliced in any other way.
    is_in_loop: bool,
}

struct AvailabilityAnalysis<'a> {
    graph: &'a Graph,
    count: u64,
    order: PassOrder,
    batch_digits: Vec<Option<BatchDigit>>,
    /// For each value so far.
    availability: Vec<Availability>,
}

/// For each value of `entry`, when it can be computed if the batch is cut into `count` micro-batches.
pub fn analyse_availability(
    entry: &Entry,
    count: u64,
    inputs: &[Option<BatchDigit>],
) -> Result<(Vec<Availability>, PassOrder), MixesBatch> {
    let under = |order| analyse_under(entry, count, inputs, order).map(|availability| (availability, order));
    under(PassOrder::Any).or_else(|_| under(PassOrder::ForwardPassesFirst))
}

fn analyse_under(
    entry: &Entry,
    count: u64,
    inputs: &[Option<BatchDigit>],
    order: PassOrder,
) -> Result<Vec<Availability>, MixesBatch> {
    let graph = &entry.graph;
    // What comes of the inputs alone, such as a mask or a count of labels, is cheap and may stay outside the loop.
    let depends_on_model = descendants(graph, |node| matches!(node.op, Op::Read(_)) || node.op.is_matmul());
    let mut analysis = AvailabilityAnalysis {
        graph,
        count,
        order,
        batch_digits: trace_batch(graph, count, inputs),
        availability: Vec::with_capacity(graph.len()),
    };
    // For each value, whether it comes after the loop and may still have the batch.
    let mut has_batch_after_loop: Vec<bool> = Vec::with_capacity(graph.len());
    for (value, node) in graph.nodes() {
        let batched = analysis.batched_operands(node);
        let has_operand_in_loop = batched.iter().any(|operand| operand.is_in_loop);
        let split = analysis.split_along(node, &batched);
        let total = node.operands.iter().find_map(|&operand| analysis.forward_total_in(operand));
        let availability = match (analysis.reason_to_wait(node, split.as_ref()), split) {
            (Some(cause), _) => Availability::AfterLoop { cause },
            (None, split) if let Some(cause) = total => match split {
                Some(split) if node.phase == Phase::Backward => Availability::PerMicroBatch(split),
                None if !has_operand_in_loop => Availability::FromTotals { cause },
                _ => Availability::AfterLoop { cause },
            },
            (None, Some(split)) if depends_on_model[value.index()] => Availability::PerMicroBatch(split),
            _ if has_operand_in_loop => {
                let line = node.origin.line;
                tracing::debug!(%value, op = node.op.name(), line, "needs the whole batch, so runs after the loop");
                Availability::AfterLoop { cause: node.origin }
            }
            _ => Availability::Anytime,
        };

        let mut keeps_batch = false;
        if let Availability::AfterLoop { cause } = availability {
            let reads_batch =
                has_operand_in_loop || node.operands.iter().any(|operand| has_batch_after_loop[operand.index()]);
            if reads_batch && node.op.is_matmul() {
                return Err(MixesBatch { origin: cause });
            }
            keeps_batch = reads_batch && node.ty.elements() >= count;
        }
        has_batch_after_loop.push(keeps_batch);
        analysis.availability.push(availability);
    }
    Ok(analysis.availability)
}

impl AvailabilityAnalysis<'_> {
    /// The operands that have the batch, with those that are computed in the loop first.
    fn batched_operands(&self, node: &Node) -> Vec<BatchedOperand> {
        let mut batched = Vec::new();
        for (number, operand) in node.operands.iter().enumerate() {
            let availability = &self.availability[operand.index()];
            let digit = match availability {
                Availability::PerMicroBatch(split) => split.result,
                Availability::Anytime => self.batch_digits[operand.index()],
                Availability::FromTotals { .. } | Availability::AfterLoop { .. } => None,
            };
            if let Some(digit) = digit {
                let is_in_loop = matches!(availability, Availability::PerMicroBatch(_));
                batched.push(BatchedOperand { number, digit, is_in_loop });
            }
        }
        batched.sort_by_key(|operand| !operand.is_in_loop);
        batched
    }

    /// The split along the first of the `batched` operands, if it takes every operand as the loop computes it.
    fn split_along(&self, node: &Node, batched: &[BatchedOperand]) -> Option<BatchSplit> {
        let first = batched.first()?;
        let split = BatchSplit::from_operand(self.graph, node, first.number, first.digit, self.count)?;
        for operand in batched {
            if operand.is_in_loop && split.operands[operand.number] != Some(operand.digit) {
                return None;
            }
        }
        Some(split)
    }

    /// The origin of a total that a value is or comes of, if the backward pass can have it.
    fn forward_total_in(&self, value: ValueId) -> Option<Origin> {
        let node = &self.graph[value];
        match &self.availability[value.index()] {
            Availability::FromTotals { cause } => Some(*cause),
            // The total of a scatter lacks its base until the loop has ended.
            _ if self.order == PassOrder::Any
                || node.phase != Phase::Forward
                || matches!(node.op, Op::Scatter { .. }) =>
            {
                None
            }
            availability => availability.is_accumulated().then_some(node.origin),
        }
    }

    /// The origin of the op that makes `node` wait for the end of the loop, if any does.
    fn reason_to_wait(&self, node: &Node, split: Option<&BatchSplit>) -> Option<Origin> {
        // A scatter that sums over the batch, as an embedding's gradient does, adds to its base only after the loop.
        let is_accumulating_scatter =
            matches!(node.op, Op::Scatter { .. }) && split.is_some_and(|split| split.result.is_none());
        let awaited = if is_accumulating_scatter { &node.operands[1..] } else { &node.operands[..] };
        for &operand in awaited {
            match &self.availability[operand.index()] {
                Availability::AfterLoop { cause } => return Some(*cause),
                _ if self.forward_total_in(operand).is_some() => {}
                availability if availability.is_accumulated() => return Some(self.graph[operand].origin),
                _ => {}
            }
        }
        None
    }
}
