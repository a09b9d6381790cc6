//! Chooses which values of the forward pass are kept for the backward pass, and has that compute the others again.
//!
//! Each copy stands just before its first use. Nothing merges duplicates of different phases after this.

use super::stages::bottlenecks;
use super::{is_fleeting, varying, weights};
use crate::numbering::Numbering;
use crate::simplify::prune;
use rustc_hash::FxHashMap;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::{Carry, Phase};
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op};

/// A chain of copies is broken at this length, by keeping a value.
const LONGEST_CHAIN: usize = 1000;

/// What the backward pass computes again. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Recompute {
    /// Only elementwise ops that fuse into its kernels.
    None,
    /// Tables of scores: products of two activations that are larger than both, and what is made of them.
    Attention,
    /// All but the results of matmuls, attention and reductions, and the sums of residuals.
    Selective,
    /// All but the input of each repeated block.
    Full,
}

/// For each value, whether the backward pass may use it as the forward pass left it.
pub fn kept(entry: &Entry, mode: Recompute) -> Vec<bool> {
    let (graph, is_varying, is_weight) = (&entry.graph, varying(&entry.graph), weights(&entry.graph));
    let is_forward = |value: &ValueId| graph[*value].phase == Phase::Forward;
    let (mut is_table, mut is_multiplied) = (vec![false; graph.len()], vec![false; graph.len()]);
    for (value, node) in graph.nodes().filter(|(value, _)| is_forward(value)) {
        let grows =
            |&operand: &ValueId| is_varying[operand.index()] && graph[operand].ty.elements() < node.ty.elements();
        let stays =
            |&operand: &ValueId| is_table[operand.index()] && graph[operand].ty.elements() == node.ty.elements();
        is_table[value.index()] = match node.op {
            Op::Contract(_) => node.operands.iter().all(grows),
            _ => node.operands.iter().any(stays),
        };
        for mut operand in node.operands.iter().copied().filter(|_| node.op.is_matmul()) {
            while graph[operand].op.is_view() {
                operand = graph[operand].operands[0];
            }
            is_multiplied[operand.index()] = true;
        }
    }
    let blocks = if mode == Recompute::Full { blocks(entry) } else { vec![] };
    let (mut kept, mut chains) = (Vec::<bool>::with_capacity(graph.len()), Vec::<usize>::with_capacity(graph.len()));
    for (value, node) in graph.nodes() {
        let is_whole = |operand: &&ValueId| is_varying[operand.index()] && graph[**operand].ty == node.ty;
        let is_residual = node.op == Op::Map(Elementwise::Add)
            && node.operands.iter().filter(is_whole).count() == 2
            && graph.users(value).filter(is_forward).count() > 1;
        let is_in_block =
            blocks.first().zip(blocks.last()).is_some_and(|(first, last)| (*first..*last).contains(&value));
        let chain = 1 + node.operands.iter().map(|operand| chains[operand.index()]).max().unwrap_or(0);
        kept.push(match &node.op {
            Op::Input(_) | Op::Read(_) | Op::Constant(_) | Op::Carry(Carry::SavedForBackward) => true,
            _ if node.phase != Phase::Forward || chain > LONGEST_CHAIN || blocks.binary_search(&value).is_ok() => true,
            op if op.is_view() || is_fleeting(graph, node) => false,
            // What is made of weights alone, or serves many layers, is made once.
            _ if !is_varying[value.index()] && !matches!(node.op, Op::Map(_)) || graph.users(value).count() > 16 => {
                true
            }
            Op::Map(Elementwise::Cast) if is_weight[value.index()] => true,
            _ if is_in_block || mode >= Recompute::Attention && is_table[value.index()] => false,
            // A matmul that was widened for the sake of its partial sums is kept as rounded, in half the memory.
            Op::Map(Elementwise::Cast) if node.ty.dtype.is_narrow() && is_widened_matmul(graph, node.operands[0]) => {
                true
            }
            Op::Map(_) | Op::Concat { .. } | Op::Pad { .. } => {
                let is_small = graph.users(value).any(|user| graph[user].ty.elements() >= 8 * node.ty.elements());
                is_residual
                    || is_multiplied[value.index()] && mode < Recompute::Selective
                    || is_small && is_varying[value.index()]
            }
            _ => true,
        });
        chains.push(if kept[value.index()] { 0 } else { chain });
    }
    kept
}

fn is_widened_matmul(graph: &Graph, value: ValueId) -> bool {
    let node = &graph[value];
    matches!(node.op, Op::Contract(_)) && graph[node.operands[0]].ty.dtype != node.ty.dtype
}

/// The values between repeated blocks, first and last included. Without repeats, every bottleneck is one.
fn blocks(entry: &Entry) -> Vec<ValueId> {
    let (graph, narrow) = (&entry.graph, bottlenecks(entry));
    let mut numbering = Numbering::new();
    let kind = |pair: &[ValueId]| {
        let between = (pair[0].index() + 1..=pair[1].index()).map(|value| &graph[ValueId::new(value)]);
        numbering
            .number(between.filter(|node| node.op.is_matmul()).map(|node| (&node.op, &node.ty)).collect::<Vec<_>>())
            .0
    };
    let kinds: Vec<usize> = narrow.windows(2).map(kind).collect();
    let repeats =
        |period: usize| (0..kinds.len() - period).filter(|&at| kinds[at] == kinds[at + period]).collect::<Vec<_>>();
    let best = (1..(kinds.len() / 2).min(64) + 1)
        .map(|period| (repeats(period), period))
        .rev()
        .max_by_key(|best| best.0.len());
    let Some((places, period)) = best.filter(|(places, period)| places.len() >= *period) else { return narrow };
    // They are counted back from the last, since the first block may begin otherwise.
    let last = places[places.len() - 1] + period + 1;
    let mut ends: Vec<ValueId> = narrow[..=last].iter().rev().step_by(period).copied().collect();
    ends.reverse();
    ends
}

struct Copier<'a> {
    source: &'a Graph,
    graph: Graph,
    is_kept: Vec<bool>,
    is_varying: Vec<bool>,
    values: Vec<ValueId>,
    copies: FxHashMap<(ValueId, u32), ValueId>,
}

impl Copier<'_> {
    /// A value as the backward pass of a stage has it. What a stage receives, it keeps.
    fn recalled(&mut self, value: ValueId, stage: u32) -> ValueId {
        let node = &self.source[value];
        if self.is_kept[value.index()] || node.stage != stage && self.is_varying[value.index()] {
            return self.values[value.index()];
        }
        if let Some(&copy) = self.copies.get(&(value, stage)) {
            return copy;
        }
        let operands = node.operands.iter().map(|&operand| self.recalled(operand, stage)).collect();
        let copy = self.graph.push(Node { operands, phase: Phase::Backward, stage, ..node.clone() });
        *self.copies.entry((value, stage)).or_insert(copy)
    }
}

/// For each value of the forward pass, whether the backward pass uses it, as it was kept or by computing it again.
pub fn needed(entry: &Entry, is_kept: &[bool]) -> Vec<bool> {
    let mut needed = vec![false; entry.graph.len()];
    for (value, node) in entry.graph.nodes().rev() {
        if node.phase == Phase::Backward || needed[value.index()] && !is_kept[value.index()] {
            node.operands
                .iter()
                .for_each(|&operand| needed[operand.index()] |= entry.graph[operand].phase == Phase::Forward);
        }
    }
    needed
}

pub fn recompute(entry: &Entry, mode: Recompute) -> Entry {
    let (source, is_kept) = (&entry.graph, kept(entry, mode));
    let is_needed = needed(entry, &is_kept);
    let (graph, copies) = Default::default();
    let mut copier = Copier { source, graph, is_kept, is_varying: varying(source), values: vec![], copies };
    for (value, node) in source.nodes() {
        let operand = |&operand: &ValueId| match node.phase {
            Phase::Backward => copier.recalled(operand, node.stage),
            _ => copier.values[operand.index()],
        };
        let operands = node.operands.iter().map(operand).collect();
        let mut new = copier.graph.push(Node { operands, ..node.clone() });
        // A sum is finished before it is kept, or both passes would have to finish it.
        let sums = node.op.is_matmul() || matches!(node.op, Op::Reduce { .. } | Op::Gather(_));
        if sums && is_needed[value.index()] && copier.is_kept[value.index()] {
            new =
                copier.graph.push(Node { op: Op::Carry(Carry::SavedForBackward), operands: vec![new], ..node.clone() });
        }
        copier.values.push(new);
    }
    prune(&entry.with_graph(copier.graph, |value| copier.values[value.index()]))
}
