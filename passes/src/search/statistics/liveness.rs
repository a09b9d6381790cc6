//! Which tensors of an entry are in memory at the moments that can be its peak.

use super::{ByPolicy, ValueFacts, behind_views};
use crate::pipeline::{RematPolicy, ValueRole};
use std::collections::BTreeMap;
use std::ops::Range;
use tg_ir::graph::Graph;
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Phase;
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op};

/// How many there are of each kind of tensor.
#[derive(Clone, Debug, Default)]
pub struct TensorCounts(BTreeMap<usize, f64>);

impl TensorCounts {
    pub fn add(&mut self, tensor: usize) {
        self.add_many(tensor, 1.0);
    }

    fn add_many(&mut self, tensor: usize, count: f64) {
        *self.0.entry(tensor).or_default() += count;
    }

    /// The sum over all of them of what `bytes_of` gives their kind.
    pub fn total(&self, bytes_of: impl Fn(usize) -> f64) -> f64 {
        self.0.iter().map(|(&tensor, count)| count * bytes_of(tensor)).sum()
    }
}

#[derive(Clone, Debug, Default)]
pub struct ActivationMemory {
    /// What one micro-batch keeps for its backward pass.
    pub saved: TensorCounts,
    /// All that is live when the most is, which is usually at the loss.
    pub at_peak: TensorCounts,
    /// The most that is live beside what is saved, in the middle of the last pass.
    pub in_layer: TensorCounts,
}

#[derive(Clone, Debug, Default)]
pub struct EntryMemory {
    pub trains: bool,
    /// The inputs and outputs, which are there for the whole batch.
    pub ports: TensorCounts,
    /// The weights that are cast before they are used, in the narrower type; and those that are used as they are stored.
    pub cast_weights: TensorCounts,
    pub plain_weights: TensorCounts,
    pub gradients: TensorCounts,
    /// The same in the type in which they are accumulated, as multiples of those.
    pub accumulators: TensorCounts,
    /// The operands of the matmuls that give those gradients, which the zero-bubble schedule keeps.
    pub gradient_operands: TensorCounts,
    pub activations: ByPolicy<ActivationMemory>,
}

impl EntryMemory {
    pub fn of(entry: &Entry, facts: &ValueFacts, tensors: &[usize], policies: &[RematPolicy]) -> Self {
        let graph = &entry.graph;
        let mut memory = Self { trains: entry.trains(), ..Self::default() };
        let mut is_port = vec![false; graph.len()];
        entry.fetched().for_each(|value| is_port[behind_views(graph, value).index()] = true);
        let mut is_gradient_operand = vec![false; graph.len()];
        for (value, node) in graph.nodes() {
            let at = value.index();
            is_port[at] |= matches!(node.op, Op::Input(_));
            if is_port[at] {
                memory.ports.add(tensors[at]);
            }
            if facts.is_weight[at] && node.phase == Phase::Forward {
                memory.add_weight(graph, value, tensors);
            }
            if node.phase == Phase::Backward && facts.roles[at] == ValueRole::Parameter && facts.is_stored[at] {
                if !node.op.is_alias() && reaches_update(graph, value, facts) {
                    memory.gradients.add(tensors[at]);
                    let dtype = node.ty.dtype;
                    memory.accumulators.add_many(tensors[at], dtype.widened().size() as f64 / dtype.size() as f64);
                }
                for operand in node.operands.iter().filter(|_| node.op.is_matmul()) {
                    is_gradient_operand[behind_views(graph, *operand).index()] = true;
                }
            }
        }
        (0..graph.len()).filter(|&at| is_gradient_operand[at]).for_each(|at| memory.gradient_operands.add(tensors[at]));
        for &policy in policies {
            memory.activations[policy as usize] = activation_memory(graph, facts, tensors, &is_port, policy);
        }
        memory
    }

    fn add_weight(&mut self, graph: &Graph, value: ValueId, tensors: &[usize]) {
        let is_narrowing = |cast: ValueId| {
            graph[cast].op == Op::Map(Elementwise::Cast)
                && graph[cast].ty.bytes() < graph[graph[cast].operands[0]].ty.bytes()
        };
        let mut forward_users = graph.users(value).filter(|&user| graph[user].phase == Phase::Forward);
        if is_narrowing(value) {
            self.cast_weights.add(tensors[value.index()]);
        } else if matches!(graph[value].op, Op::Read(_)) && forward_users.any(|user| !is_narrowing(user)) {
            self.plain_weights.add(tensors[value.index()]);
        }
    }
}

/// Whether the update reads a value's memory, directly or through what is fused into it.
fn reaches_update(graph: &Graph, value: ValueId, facts: &ValueFacts) -> bool {
    graph.users(value).any(|user| {
        let is_fused = !facts.is_stored[user.index()] || graph[user].op.is_alias();
        graph[user].phase == Phase::Update || (is_fused && reaches_update(graph, user, facts))
    })
}

/// The moments at which an activation takes memory.
struct LiveInterval {
    value: usize,
    during: Range<usize>,
    is_saved: bool,
}

fn activation_memory(
    graph: &Graph,
    facts: &ValueFacts,
    tensors: &[usize],
    is_port: &[bool],
    policy: RematPolicy,
) -> ActivationMemory {
    let mut intervals = live_intervals(graph, facts, policy);
    intervals.retain(|interval| !is_port[interval.value] && !facts.is_chunkable[interval.value]);
    let last_pass =
        if graph.nodes().any(|(_, node)| node.phase == Phase::Backward) { Phase::Backward } else { Phase::Forward };
    let in_last_pass: Vec<usize> =
        graph.nodes().filter(|(_, node)| node.phase == last_pass).map(|(value, _)| value.index()).collect();
    let middle = in_last_pass.get(in_last_pass.len() / 4).zip(in_last_pass.get(in_last_pass.len() * 3 / 4));

    let fullest = |moments: Range<usize>, counts_saved: bool| {
        let counted = intervals.iter().filter(|interval| counts_saved || !interval.is_saved);
        let mut changes = vec![0i128; graph.len() + 1];
        for interval in counted.clone() {
            let bytes = i128::from(graph[ValueId::new(interval.value)].ty.bytes().0);
            changes[interval.during.start] += bytes;
            changes[interval.during.end] -= bytes;
        }
        (1..changes.len()).for_each(|moment| changes[moment] += changes[moment - 1]);
        let moment = moments.max_by_key(|&moment| changes[moment]).unwrap_or(0);
        let mut live = TensorCounts::default();
        counted
            .filter(|interval| interval.during.contains(&moment))
            .for_each(|interval| live.add(tensors[interval.value]));
        live
    };
    let mut saved = TensorCounts::default();
    intervals.iter().filter(|interval| interval.is_saved).for_each(|interval| saved.add(tensors[interval.value]));
    let in_layer = fullest(middle.map_or(0..0, |(&start, &end)| start..end + 1), false);
    ActivationMemory { saved, at_peak: fullest(0..graph.len(), true), in_layer }
}

/// A recomputed value lives twice: in the forward pass, and from its first use in the backward pass to its last.
fn live_intervals(graph: &Graph, facts: &ValueFacts, policy: RematPolicy) -> Vec<LiveInterval> {
    let mut last_forward_use: Vec<usize> = (0..graph.len()).collect();
    let mut backward_uses: Vec<Option<Range<usize>>> = vec![None; graph.len()];
    let mut intervals = Vec::new();
    for (value, node) in graph.nodes().rev() {
        let at = value.index();
        let is_saved = facts.is_saved[at][policy as usize];
        let is_recomputed = facts.is_recomputed[at][policy as usize];
        let has_memory = (facts.is_stored[at] || is_saved) && !node.op.is_alias();
        // What even the least remat recomputes is fused into its user in the backward pass.
        let has_memory_again = has_memory && !facts.is_recomputed[at][RematPolicy::None as usize];
        let last_use = backward_uses[at].as_ref().map_or(0, |uses| uses.end - 1).max(last_forward_use[at]);
        if has_memory && facts.roles[at] == ValueRole::Activation {
            let end = if is_recomputed { last_forward_use[at] } else { last_use } + 1;
            intervals.push(LiveInterval { value: at, during: at..end, is_saved });
            if let Some(uses) = backward_uses[at].clone().filter(|_| is_recomputed && has_memory_again) {
                intervals.push(LiveInterval { value: at, during: uses, is_saved: false });
            }
        }

        // An op that is fused reads its operands when its users run.
        let reads_in_backward = match backward_uses[at].clone() {
            _ if node.phase == Phase::Backward => Some(at..if has_memory { at } else { last_use } + 1),
            Some(uses) if is_recomputed && has_memory_again => Some(uses.start..uses.start + 1),
            uses => uses.filter(|_| is_recomputed),
        };
        for operand in node.operands.iter().map(|operand| operand.index()) {
            if node.phase != Phase::Backward {
                last_forward_use[operand] =
                    last_forward_use[operand].max(if has_memory { at } else { last_forward_use[at] });
            }
            if let Some(reads) = &reads_in_backward {
                let uses = backward_uses[operand].get_or_insert(reads.clone());
                *uses = uses.start.min(reads.start)..uses.end.max(reads.end);
            }
        }
    }
    intervals
}
