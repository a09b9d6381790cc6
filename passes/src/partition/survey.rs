//! What the [estimate](super::estimate) needs to know of an entry, whatever the recipe: its distinct ops, their times, and what
//! each kind of recomputation keeps.

use super::prices::streaming;
use super::strategies::{attention_time, flops_over, matmul};
use crate::Interner;
use crate::cost::{kernel_time, launch_time};
use crate::fuse::stored_values;
use crate::pipeline::batch_dim::{BatchLocation, batch_size, trace_batch};
use crate::pipeline::forward_chain::ForwardChain;
use crate::pipeline::remat_policy::{needed_by_backward, saved_values};
use crate::pipeline::stage_balance::StageCost;
use crate::pipeline::{RematPolicy, is_pass_through, weight_values};
use std::collections::BTreeSet;
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Phase;
use tg_ir::module::Entry;
use tg_ir::op::{Op, ShardingRule};
use tg_topology::Device;

/// A distinct op.
pub struct Kind {
    pub sharding: ShardingRule,
    /// Its factor that has the batch, and that which the tensor axis would split.
    pub batch: Option<usize>,
    pub tensor: Option<usize>,
    /// The bytes that it reads and writes in memory, and whether it has a kernel of its own.
    pub moved: f64,
    pub is_stored: bool,
}

/// An entry as the estimate sees it. The lists have an item for each value.
pub struct Survey {
    pub kinds: Vec<Kind>,
    pub kind_of: Vec<usize>,
    /// The bytes of the stored tensors that the value is the first to use.
    pub stored: Vec<f64>,
    /// The bytes of the activation that it is supposed to gather or reduce.
    pub exchanged: Vec<f64>,
}

/// What depends on the recomputation alone.
pub struct Recall {
    /// For each value, the bytes that are kept, and whether it is computed again.
    pub kept: Vec<f64>,
    pub again: Vec<bool>,
    /// How often each kind is computed in the forward pass and in all.
    pub counts: Vec<[f64; 2]>,
    /// The bytes that are exchanged in all, and in how many collectives.
    pub exchanged: [f64; 2],
}

impl Survey {
    /// With `has_batch`, the entry is that of the whole batch.
    pub fn of(entry: &Entry, chain: &ForwardChain, has_batch: bool) -> Self {
        let (graph, is_stored, is_weight) = (&entry.graph, stored_values(entry), weight_values(&entry.graph));
        let batches =
            if has_batch { trace_batch(entry, batch_size(entry)) } else { vec![BatchLocation::default(); graph.len()] };
        let (mut numbering, mut used, mut seen) = (Interner::default(), BTreeSet::new(), BTreeSet::new());
        let mut this = Self { kinds: vec![], kind_of: vec![], stored: vec![], exchanged: vec![] };
        let source = |mut value: ValueId, is_passed: &dyn Fn(&Op) -> bool| {
            while is_passed(&graph[value].op) {
                value = graph[value].operands[0];
            }
            value
        };
        for (value, node) in graph.nodes() {
            let bytes = |value: ValueId| graph[value].ty.bytes().0 as f64;
            let loaded =
                node.operands.iter().filter(|&&own| !node.op.is_view() && is_stored[source(own, &Op::is_view).index()]);
            let written = is_stored[value.index()] && !node.op.is_alias() && !node.operands.is_empty();
            let moved = loaded.map(|&own| bytes(own).min(bytes(value) * 64.0)).sum::<f64>()
                + if written { bytes(value) } else { 0.0 };
            let (weight, batch) =
                (node.operands.iter().position(|own| is_weight[own.index()]), batches[value.index()].factor);
            let op = if node.operands.is_empty() { &Op::Iota } else { &node.op };
            let (kind, is_new) =
                numbering.insert_full((op, graph.operand_types(node), &node.ty, batch, weight, moved as u64));
            if is_new {
                let sharding = graph.sharding_rule(node);
                let factors = &sharding.factors;
                let is_of_weight =
                    |&factor: &usize| weight.is_none_or(|at| factors.operands[at].iter().any(|map| map.uses(factor)));
                let others = (0..factors.factors.len()).filter(|&factor| Some(factor) != batch).filter(is_of_weight);
                let tensor = if op.attention().is_some() {
                    Some(1)
                } else {
                    others.max_by_key(|&factor| factors.factors[factor].size)
                };
                this.kinds.push(Kind { sharding, batch, tensor, moved, is_stored: written });
            }
            this.kind_of.push(kind);
            let weights = node.operands.iter().filter(|own| chain.contains(value) && is_weight[own.index()]);
            let fresh = weights.map(|&own| source(own, &is_pass_through)).filter(|&own| used.insert(own));
            this.stored.push(fresh.map(bytes).sum());
            let sides = weight
                .filter(|_| matches!(node.op, Op::Contract(_)))
                .map(|at| [source(node.operands[1 - at], &Op::is_view), value]);
            let smaller = sides.map(|[operand, result]| if bytes(result) < bytes(operand) { result } else { operand });
            this.exchanged.push(smaller.filter(|&own| seen.insert(own)).map_or(0.0, bytes));
        }
        this
    }

    /// The time of each kind, for `batch` of the whole batch's `of` sequences, on one of `tp` devices.
    pub fn times(&self, device: &Device, [batch, of]: [u64; 2], tp: u64) -> Vec<f64> {
        let time = |kind: &Kind| {
            let (sharding, size) = (&kind.sharding, |factor: usize| kind.sharding.factors.factors[factor].size);
            let extent = |factor| match Some(factor) {
                own if own == kind.batch => (u128::from(size(factor)) * u128::from(batch)).div_ceil(of.into()) as u64,
                own if own == kind.tensor => size(factor).div_ceil(tp),
                _ => size(factor),
            };
            let share: f64 = kind
                .batch
                .iter()
                .chain(&kind.tensor)
                .map(|&own| extent(own) as f64 / size(own).max(1) as f64)
                .product();
            match &sharding.op {
                Op::Contract(_) => kernel_time(device, &matmul(sharding, extent)),
                op if let Some((_, result)) = op.attention() => attention_time(device, result, sharding, extent),
                _ => {
                    streaming(device, kind.moved * share, flops_over(sharding, extent))
                        + launch_time(device) * f64::from(u8::from(kind.is_stored))
                }
            }
        };
        self.kinds.iter().map(time).map(|time| time.0).collect()
    }

    pub fn recall(&self, entry: &Entry, chain: &ForwardChain, mode: RematPolicy) -> Recall {
        let is_kept = saved_values(entry, mode);
        let is_needed = needed_by_backward(entry, &is_kept);
        let mut recall =
            Recall { kept: vec![], again: vec![], counts: vec![[0.0; 2]; self.kinds.len()], exchanged: [0.0; 2] };
        for (value, node) in entry.graph.nodes() {
            let (at, is_saved) = (value.index(), is_needed[value.index()] && chain.contains(value));
            let is_again = is_saved && !is_kept[at] && (node.op.is_matmul() || mode > RematPolicy::None);
            recall.kept.push(if is_saved && is_kept[at] { node.ty.bytes().0 as f64 } else { 0.0 });
            recall.again.push(is_again);
            let (runs, counts) = (1.0 + f64::from(u8::from(is_again)), &mut recall.counts[self.kind_of[at]]);
            if node.phase.is_per_micro_batch() && self.kinds[self.kind_of[at]].batch.is_some() {
                *counts = [counts[0] + f64::from(u8::from(node.phase == Phase::Forward)), counts[1] + runs];
            }
            if self.exchanged[at] > 0.0 {
                recall.exchanged = [recall.exchanged[0] + runs * self.exchanged[at], recall.exchanged[1] + runs];
            }
        }
        recall
    }

    /// What each value adds to its stage. A backward pass is taken to cost twice its forward pass.
    pub fn loads(&self, chain: &ForwardChain, times: &[f64], recall: &Recall, trains: bool) -> Vec<StageCost> {
        let passes = |at: usize| if trains { 3.0 + f64::from(u8::from(recall.again[at])) } else { 1.0 };
        let load = |at: usize| StageCost {
            time: times[self.kind_of[at]] * passes(at),
            weight_bytes: self.stored[at],
            activation_bytes: recall.kept[at],
        };
        (0..self.kind_of.len())
            .map(|at| if chain.contains(ValueId::new(at)) { load(at) } else { StageCost::default() })
            .collect()
    }
}
