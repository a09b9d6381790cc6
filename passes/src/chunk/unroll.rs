//! Rewrites a partitioned entry to run its regions chunk by chunk.
//!
//! A region runs where its last op was, and what follows from its earlier ops waits until then.

use super::blocks::BlockChunks;
use super::region::{ChunkLoop, Region};
use crate::pipeline::batch_dim::BatchDigit;
use crate::simplify::prune_in_order;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Phase;
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op};
use tg_ir::types::{DType, TensorType};

/// `regions` are in the order of the graph, and each ends before the next begins.
pub fn unroll(entry: &Entry, regions: &[Region]) -> Entry {
    let old = &entry.graph;
    let mut unroller = Unroller { old, graph: Graph::default(), new_values: vec![None; old.len()] };
    let mut regions = regions.iter().peekable();
    let mut waiting = Vec::new();
    for (value, node) in old.nodes() {
        if let Some(region) = regions.next_if(|region| region.main.last() == value) {
            tracing::debug!(line = node.origin.line, chunks = region.main.count, "a region runs in chunks");
            for chunks in [&region.main].into_iter().chain(&region.separate) {
                unroller.run(chunks, &region.large, node.phase);
            }
            waiting.drain(..).for_each(|value| unroller.copy(value, node.phase));
        } else if regions.peek().is_some_and(|region| region.main.splits.contains_key(&value)) {
            continue;
        } else if node.operands.iter().any(|operand| unroller.new_values[operand.index()].is_none()) {
            waiting.push(value);
        } else {
            unroller.copy(value, node.phase);
        }
    }
    let Unroller { graph, new_values, .. } = unroller;
    prune_in_order(&entry.with_graph(graph, |value| new_values[value.index()].expect("no result is large")))
}

struct Unroller<'a> {
    old: &'a Graph,
    graph: Graph,
    /// For each value of the old graph that is there whole, what it has become.
    new_values: Vec<Option<ValueId>>,
}

impl Unroller<'_> {
    fn whole(&self, value: ValueId) -> ValueId {
        self.new_values[value.index()].expect("only a region needs its large values")
    }

    /// Appends a value as it is, unless a loop has made it.
    fn copy(&mut self, value: ValueId, phase: Phase) {
        if self.new_values[value.index()].is_some() {
            return;
        }
        let node = &self.old[value];
        let operands = node.operands.iter().map(|&operand| self.whole(operand)).collect();
        self.new_values[value.index()] = Some(self.graph.push(Node { operands, phase, ..node.clone() }));
    }

    fn blocks(&self, value: ValueId, digit: BatchDigit, count: u64) -> BlockChunks {
        BlockChunks { dim: digit.dim, blocks: self.old[value].ty.shape[digit.dim] / (digit.stride * count), count }
    }

    /// Appends a loop, and makes all its values whole but the `large`.
    fn run(&mut self, chunks: &ChunkLoop, large: &BTreeSet<ValueId>, phase: Phase) {
        // For each value its chunks so far, or for a sum its running totals.
        let mut made: BTreeMap<ValueId, Vec<ValueId>> = BTreeMap::new();
        for number in 0..chunks.count {
            let mut slices = FxHashMap::default();
            for (&value, split) in &chunks.splits {
                let mut node = Node { phase, ..self.old[value].clone() };
                for (position, &digit) in split.operands.iter().enumerate() {
                    let operand = node.operands[position];
                    node.operands[position] = match (made.get(&operand), digit) {
                        (Some(of_operand), _) => of_operand[number as usize],
                        (None, None) => self.whole(operand),
                        (None, Some(digit)) => *slices.entry((operand, digit)).or_insert_with(|| {
                            let whole = self.whole(operand);
                            self.blocks(operand, digit, chunks.count).slice(&mut self.graph, whole, number, &node)
                        }),
                    };
                }
                let so_far = made.entry(value).or_default();
                so_far.push(match split.result {
                    Some(digit) => {
                        let chunk = self.blocks(value, digit, chunks.count).chunk_of(&node, node.operands.clone());
                        self.graph.push(chunk)
                    }
                    None => self.accumulate(node, so_far.last().copied()),
                });
            }
        }
        for (value, parts) in made.into_iter().filter(|(value, _)| !large.contains(value)) {
            let whole = Node { phase, ..self.old[value].clone() };
            self.new_values[value.index()] = Some(match chunks.splits[&value].result {
                Some(digit) => self.blocks(value, digit, chunks.count).concat(&mut self.graph, &parts, &whole),
                None => self.cast(parts[parts.len() - 1], whole.ty.dtype),
            });
        }
    }

    /// Adds a term to a total, which has the widened type.
    fn accumulate(&mut self, term: Node, total: Option<ValueId>) -> ValueId {
        let wide = term.ty.dtype.widened();
        let term = self.graph.push(term);
        let term = self.cast(term, wide);
        let Some(total) = total else { return term };
        self.graph.push(Node { op: Op::Map(Elementwise::Add), operands: vec![total, term], ..self.graph[term].clone() })
    }

    fn cast(&mut self, value: ValueId, dtype: DType) -> ValueId {
        let node = &self.graph[value];
        if node.ty.dtype == dtype {
            return value;
        }
        let ty = TensorType::new(dtype, node.ty.shape.clone());
        self.graph.push(Node { op: Op::Map(Elementwise::Cast), operands: vec![value], ty, ..node.clone() })
    }
}
