//! Finds the **regions** of an entry: a large intermediate with all the ops that must run chunk by chunk with it.
//!
//! A region starts at an op whose result is several times the size of its operands, and spreads along one dimension through
//! all that is as large. It ends at the ops that reduce that again: their chunks are joined, or summed if they lack the
//! dimension. Small values on a way back into the region, such as the maximum of a softmax, belong to it too.

use super::blocks::block_length;
use crate::pipeline::batch_dim::{BatchDigit, BatchSplit};
use crate::pipeline::{ValueRole, value_roles};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::{Carry, Phase};
use tg_ir::module::Entry;
use tg_ir::op::Op;

/// The first op of a region has this many times the elements of each operand that has the dimension.
const MIN_EXPANSION: u64 = 3;
/// A value is as large as another if it has at least this share of its elements. Only the largest decide the peak.
const SHARE_OF_LARGE: u64 = 2;
const MAX_COUNT: u64 = 32;

/// Ops that run once for each chunk. A chunk is strided, as a micro-batch is.
pub struct ChunkLoop {
    pub count: u64,
    pub splits: BTreeMap<ValueId, BatchSplit>,
}

pub struct Region {
    pub main: ChunkLoop,
    /// Those that follow it, each for one sum.
    pub separate: Vec<ChunkLoop>,
    /// The values that are never whole.
    pub large: BTreeSet<ValueId>,
}

impl ChunkLoop {
    /// The values that are sums over the chunks.
    pub fn sums(&self) -> impl Iterator<Item = ValueId> {
        self.splits.iter().filter(|(_, split)| split.result.is_none()).map(|(&value, _)| value)
    }

    pub fn last(&self) -> ValueId {
        *self.splits.keys().next_back().expect("a loop has an op")
    }

    /// Whether each op gets its operands in the chunks that it needs, and no device holds a part of a run of them.
    fn is_consistent(&self, graph: &Graph) -> bool {
        let is_uncut = |node: &Node, digit: Option<BatchDigit>| {
            digit.is_none_or(|digit| block_length(node, digit.dim).is_multiple_of(digit.stride * self.count))
        };
        self.splits.iter().all(|(&value, split)| {
            let mut operands = graph[value].operands.iter().zip(&split.operands);
            is_uncut(&graph[value], split.result)
                && operands.all(|(&operand, &digit)| match self.splits.get(&operand) {
                    Some(made) => digit.is_some() && made.result == digit,
                    None => is_uncut(&graph[operand], digit),
                })
        })
    }
}

/// Each has at least `wanted` chunks if it can, and else as many as it can. No two share a value.
pub fn find_regions(entry: &Entry, wanted: u64) -> Vec<Region> {
    let graph = &entry.graph;
    let elements = |value: ValueId| graph[value].ty.elements();
    let expands = |node: &Node| {
        let is_small = |&operand: &ValueId| MIN_EXPANSION * elements(operand) <= node.ty.elements();
        match node.op {
            Op::Contract(_) => node.operands.iter().any(is_small),
            Op::Map(_) => node.operands.iter().all(is_small),
            _ => false,
        }
    };
    let roles = value_roles(graph);
    let seeds = graph.nodes().filter(|(value, node)| roles[value.index()] == ValueRole::Activation && expands(node));
    let seeds: Vec<ValueId> = seeds.map(|(value, _)| value).collect();
    let largest = seeds.iter().map(|&seed| elements(seed)).max().unwrap_or(0);

    let mut tracer = RegionTracer { graph, results: entry.results().collect(), seen: vec![false; graph.len()] };
    let mut regions: Vec<Region> = Vec::new();
    for seed in seeds.into_iter().filter(|&seed| elements(seed) * SHARE_OF_LARGE >= largest) {
        if !tracer.seen[seed.index()]
            && let Some(region) = best_loop(&graph[seed], wanted, |digit, count| tracer.trace(seed, digit, count))
            && regions.last().is_none_or(|earlier| region.main.splits.keys().all(|&value| value > earlier.main.last()))
        {
            regions.push(region);
        }
    }
    regions
}

/// What `trace` finds along the first dimension of `node` that has enough chunks, or else along that which has most.
fn best_loop<T>(node: &Node, wanted: u64, mut trace: impl FnMut(BatchDigit, u64) -> Option<T>) -> Option<T> {
    let mut best: Option<(u64, T)> = None;
    for dim in 0..node.ty.rank() {
        let digit = BatchDigit { dim, stride: 1 };
        let length = block_length(node, dim);
        let mut counts: Vec<u64> = (2..=MAX_COUNT).filter(|&count| length.is_multiple_of(count)).collect();
        if counts.first().is_none_or(|&fewest| trace(digit, fewest).is_none()) {
            continue;
        }
        counts.sort_by_key(|&count| if count >= wanted { (false, count) } else { (true, MAX_COUNT - count) });
        let found = counts.into_iter().find_map(|count| Some((count, trace(digit, count)?)));
        best = best.into_iter().chain(found).min_by_key(|(count, _)| Reverse(*count));
        if best.as_ref().is_some_and(|(count, _)| *count >= wanted) {
            break;
        }
    }
    best.map(|(_, found)| found)
}

struct RegionTracer<'a> {
    graph: &'a Graph,
    results: BTreeSet<ValueId>,
    /// The large values that any attempt has reached. They start no other.
    seen: Vec<bool>,
}

impl RegionTracer<'_> {
    fn trace(&mut self, seed: ValueId, digit: BatchDigit, count: u64) -> Option<Region> {
        let graph = self.graph;
        let elements = graph[seed].ty.elements();
        let first = BatchSplit::from_result(graph, &graph[seed], digit, count)?;
        let mut sliced = graph[seed].operands.iter().zip(&first.operands).filter(|(_, digit)| digit.is_some());
        sliced.all(|(&operand, _)| MIN_EXPANSION * graph[operand].ty.elements() <= elements).then_some(())?;

        let is_large = |value: ValueId| graph[value].ty.elements() * SHARE_OF_LARGE >= elements;
        let mut main = ChunkLoop { count, splits: BTreeMap::new() };
        let mut large = BTreeSet::new();
        let mut pending = vec![(seed, first)];
        while let Some((value, split)) = pending.pop() {
            let node = &graph[value];
            if main.splits.contains_key(&value) {
                continue;
            }
            can_run_in_chunks(node, &split).then_some(())?;
            if let Some(digit) = split.result.filter(|_| is_large(value)) {
                self.seen[value.index()] = true;
                (!self.results.contains(&value)).then_some(())?;
                large.insert(value);
                for user in graph.users(value) {
                    pending.push((user, split_for_operand(graph, user, value, digit, count)?));
                }
            }
            for (&operand, digit) in node.operands.iter().zip(&split.operands) {
                let is_made_here = is_large(operand) && !graph[operand].operands.is_empty();
                let made = digit.filter(|_| is_made_here && !main.splits.contains_key(&operand));
                let split = made.and_then(|digit| BatchSplit::from_result(graph, &graph[operand], digit, count));
                pending.extend(split.map(|split| (operand, split)));
            }
            main.splits.insert(value, split);
        }
        add_ways_back(graph, &mut main)?;
        main.is_consistent(graph).then_some(Region { main, separate: Vec::new(), large })
    }
}

fn can_run_in_chunks(node: &Node, split: &BatchSplit) -> bool {
    let can_be_summed = matches!(node.op, Op::Contract(_) | Op::Reduce { .. }) && node.ty.dtype.is_float();
    node.op != Op::Carry(Carry::Accumulator) && (split.result.is_some() || can_be_summed)
}

fn split_for_operand(
    graph: &Graph,
    user: ValueId,
    operand: ValueId,
    digit: BatchDigit,
    count: u64,
) -> Option<BatchSplit> {
    let number = graph[user].operands.iter().position(|&each| each == operand)?;
    BatchSplit::from_operand(graph, &graph[user], number, digit, count)
}

/// Adds the values that both follow from the loop and lead into it. Fails if one cannot be had chunk by chunk, or if what
/// follows from the loop could not wait for its last op, where it all runs.
fn add_ways_back(graph: &Graph, chunks: &mut ChunkLoop) -> Option<()> {
    let first = chunks.splits.keys().next()?.index();
    let last = &graph[chunks.last()];
    let window = (first..=chunks.last().index()).map(ValueId::new);
    let mut leads_in = vec![false; window.clone().count()];
    for value in window.clone().rev() {
        if leads_in[value.index() - first] || chunks.splits.contains_key(&value) {
            let operands = graph[value].operands.iter().filter_map(|operand| operand.index().checked_sub(first));
            operands.for_each(|operand| leads_in[operand] = true);
        }
    }
    let mut follows = vec![false; leads_in.len()];
    for value in window {
        let node = &graph[value];
        let is_member = chunks.splits.contains_key(&value);
        let following = |operand: &ValueId| operand.index().checked_sub(first).is_some_and(|at| follows[at]);
        if !is_member && !node.operands.iter().any(following) {
            continue;
        }
        follows[value.index() - first] = true;
        let can_wait = node.phase == last.phase || (node.phase, last.phase) == (Phase::Forward, Phase::Backward);
        (can_wait && node.stage == last.stage).then_some(())?;
        if !is_member && leads_in[value.index() - first] {
            let chunked = |&operand: &ValueId| Some((operand, chunks.splits.get(&operand)?.result?));
            let (operand, digit) = node.operands.iter().find_map(chunked)?;
            let split = split_for_operand(graph, value, operand, digit, chunks.count)?;
            (split.result.is_some() && can_run_in_chunks(node, &split)).then_some(())?;
            chunks.splits.insert(value, split);
        }
    }
    Some(())
}

impl Region {
    /// Gives each sum that is larger than a chunk a loop of its own, along one of its own dimensions, if it can have one.
    pub fn separate_large_sums(&mut self, entry: &Entry) {
        let graph = &entry.graph;
        let largest = self.large.iter().map(|&value| graph[value].ty.elements()).max().unwrap_or(0);
        let is_large = |&sum: &ValueId| graph[sum].ty.elements() > largest / self.main.count;
        let loops = self.main.sums().filter(is_large).filter_map(|sum| {
            best_loop(&graph[sum], self.main.count, |digit, count| self.recomputation(graph, sum, digit, count))
        });
        self.separate = loops.collect();
    }

    /// The loop that makes chunks of `sum` from chunks of the large values.
    fn recomputation(&self, graph: &Graph, sum: ValueId, digit: BatchDigit, count: u64) -> Option<ChunkLoop> {
        let mut chunks = ChunkLoop { count, splits: BTreeMap::new() };
        let mut pending = vec![(sum, digit)];
        while let Some((value, digit)) = pending.pop() {
            if chunks.splits.contains_key(&value) {
                continue;
            }
            let split = BatchSplit::from_result(graph, &graph[value], digit, count)?;
            for (&operand, &digit) in graph[value].operands.iter().zip(&split.operands) {
                if self.large.contains(&operand) {
                    pending.push((operand, digit?));
                }
            }
            chunks.splits.insert(value, split);
        }
        // A transposed sum is joined as such, or it would be there twice.
        if let [user] = graph.users(sum).collect::<Vec<_>>()[..]
            && matches!(graph[user].op, Op::Transpose(_))
        {
            chunks.splits.insert(user, split_for_operand(graph, user, sum, digit, count)?);
        }
        chunks.is_consistent(graph).then_some(chunks)
    }
}
