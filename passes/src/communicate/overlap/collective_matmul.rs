//! The collective matmul: where a collective on the critical path feeds a matmul or follows it, both are divided into
//! chunks, so that one chunk is communicated while the next is computed.
//!
//! The chunked dimension is one of the result's that no axis shards, so no layout changes and every element is summed
//! as before.

use super::local_cost::{LocalCostModel, MatmulChunking};
use super::order::CollectiveOrder;
use crate::communicate::layout_of;
use crate::communicate::reshard_plan::ReshardPlanner;
use crate::cost::MIN_SAVING_OF_CHUNKS;
use rustc_hash::FxHashMap;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::module::Entry;
use tg_ir::op::{Op, Stride, Subscripts};
use tg_ir::plan::Stream;
use tg_ir::types::TensorType;

const CHUNK_COUNTS: [u64; 2] = [2, 4];

/// A matmul and a collective that are chunked together. The first of the two has no other user than the second.
#[derive(Clone, Copy)]
struct CollectiveMatmul {
    matmul: ValueId,
    collective: ValueId,
    chunking: MatmulChunking,
}

/// The matmul that a collective follows or feeds.
struct AdjacentMatmul<'a> {
    value: ValueId,
    /// Its labels for the dimensions of the tensor that the collective moves.
    moved_labels: &'a [u8],
    result_labels: &'a [u8],
}

/// The entry with its chunks, if any pay.
pub fn chunk_matmuls(
    entry: &Entry,
    order: &CollectiveOrder,
    planner: &mut ReshardPlanner<'_>,
    cost: LocalCostModel<'_>,
) -> Option<Entry> {
    // A matmul is chunked against one collective only: the last with which that pays.
    let mut pairs_by_matmul = FxHashMap::default();
    for start in &order.starts {
        if start.stream == Stream::Compute
            && let [collective] = start.values[..]
            && let Some(pair) = best_chunking(entry, collective, planner, cost)
        {
            pairs_by_matmul.insert(pair.matmul, pair);
        }
    }
    if pairs_by_matmul.is_empty() {
        return None;
    }
    let mut pairs_by_value = FxHashMap::default();
    for pair in pairs_by_matmul.values() {
        pairs_by_value.insert(pair.matmul, pair);
        pairs_by_value.insert(pair.collective, pair);
    }

    let mut graph = Graph::default();
    let mut new_values: Vec<ValueId> = Vec::with_capacity(entry.graph.len());
    for (value, node) in entry.graph.nodes() {
        let new_value = match pairs_by_value.get(&value) {
            None => {
                let operands = node.operands.iter().map(|operand| new_values[operand.index()]).collect();
                graph.push(Node { operands, ..node.clone() })
            }
            Some(&&pair) if value == pair.last() => {
                ChunkEmitter { old_graph: &entry.graph, new_values: &new_values, graph: &mut graph, pair }.emit()
            }
            // The first of the two is emitted with the second, and nothing reads this placeholder.
            Some(_) => value,
        };
        new_values.push(new_value);
    }
    Some(entry.with_graph(graph, |value| new_values[value.index()]))
}

impl CollectiveMatmul {
    fn last(self) -> ValueId {
        self.matmul.max(self.collective)
    }
}

/// The user of a value that has one use and is not a result.
fn only_user(entry: &Entry, value: ValueId) -> Option<ValueId> {
    let mut users = entry.graph.users(value);
    let user = users.next()?;
    let has_other_use = users.next().is_some() || entry.results().any(|result| result == value);
    if has_other_use { None } else { Some(user) }
}

fn adjacent_matmul(entry: &Entry, collective: ValueId) -> Option<AdjacentMatmul<'_>> {
    let graph = &entry.graph;
    let producer = graph[collective].operands[0];
    if let Op::Contract(subscripts) = &graph[producer].op
        && only_user(entry, producer).is_some()
    {
        let result_labels = &subscripts.result;
        return Some(AdjacentMatmul { value: producer, moved_labels: result_labels, result_labels });
    }
    let consumer = graph.users(collective).next()?;
    let Op::Contract(subscripts) = &graph[consumer].op else { return None };
    if only_user(entry, collective) != Some(consumer) {
        return None;
    }
    let side = graph[consumer].operands.iter().position(|&operand| operand == collective)?;
    Some(AdjacentMatmul {
        value: consumer,
        moved_labels: &subscripts.operands[side],
        result_labels: &subscripts.result,
    })
}

fn chunk_type(ty: &TensorType, dim: usize, chunks: u64) -> TensorType {
    let mut ty = ty.clone();
    ty.shape[dim] /= chunks;
    ty
}

/// The best way to chunk a collective with the matmul before or after it, if that pays.
fn best_chunking(
    entry: &Entry,
    collective: ValueId,
    planner: &mut ReshardPlanner<'_>,
    cost: LocalCostModel<'_>,
) -> Option<CollectiveMatmul> {
    let graph = &entry.graph;
    let matmul = adjacent_matmul(entry, collective)?;
    let matmul_node = &graph[matmul.value];
    let reshard = &graph[collective];
    let from = layout_of(&graph[reshard.operands[0]]);
    let to = layout_of(reshard);
    let unchunked_time = cost.matmul_time(graph, matmul_node, None)? + planner.plan(&reshard.ty, from, to)?.time;
    let concat_time = cost.copy_time(&graph[matmul.value.max(collective)]);

    let mut best = None;
    let mut time_to_beat = unchunked_time * (1.0 - MIN_SAVING_OF_CHUNKS);
    for (dim, &label) in matmul.moved_labels.iter().enumerate() {
        let is_sharded = !from.splits(dim).is_empty() || !to.splits(dim).is_empty();
        if is_sharded || !matmul.result_labels.contains(&label) {
            continue;
        }
        for chunks in CHUNK_COUNTS {
            if !reshard.ty.shape[dim].is_multiple_of(chunks) {
                continue;
            }
            let chunking = MatmulChunking { label, chunks };
            let compute = cost.matmul_time(graph, matmul_node, Some(chunking))?;
            let transfer = planner.plan(&chunk_type(&reshard.ty, dim, chunks), from, to)?.time;
            // One chunk passes through both; each of the others adds only the slower of the two.
            let pipelined = compute + transfer + compute.max(transfer) * (chunks - 1) as f64;
            let time = pipelined + concat_time + cost.launch_time();
            tracing::trace!(value = %collective, dim, chunks, %time, "timed a collective matmul");
            if time < time_to_beat {
                time_to_beat = time;
                best = Some(chunking);
            }
        }
    }

    let line = reshard.origin.line;
    let Some(chunking) = best else {
        tracing::debug!(value = %collective, line, %unchunked_time, "not chunked: too little would be saved");
        return None;
    };
    tracing::debug!(
        value = %collective,
        line,
        chunks = chunking.chunks,
        time = %time_to_beat,
        %unchunked_time,
        "chunked against the matmul at line {}",
        matmul_node.origin.line,
    );
    Some(CollectiveMatmul { matmul: matmul.value, collective, chunking })
}

/// Appends the chunks of one pair to the new graph.
struct ChunkEmitter<'a> {
    old_graph: &'a Graph,
    /// What each earlier value of the old graph has become.
    new_values: &'a [ValueId],
    graph: &'a mut Graph,
    pair: CollectiveMatmul,
}

impl ChunkEmitter<'_> {
    /// Gives the concatenation of the chunks, which stands for the last of the pair.
    fn emit(&mut self) -> ValueId {
        let CollectiveMatmul { matmul, collective, chunking } = self.pair;
        let matmul_node = &self.old_graph[matmul];
        let Op::Contract(Subscripts { operands: operand_labels, result }) = &matmul_node.op else {
            unreachable!("it is a matmul")
        };
        let result_dim = self.chunked_dim(result).expect("the label is one of the result's");

        let mut chunks = Vec::new();
        for number in 0..chunking.chunks {
            let mut operands = Vec::new();
            for (&operand, labels) in matmul_node.operands.iter().zip(operand_labels) {
                operands.push(self.operand_chunk(operand, labels, number));
            }
            let mut chunk = self.graph.push(self.chunk_of(matmul, result_dim, operands));
            if collective > matmul {
                chunk = self.graph.push(self.chunk_of(collective, result_dim, vec![chunk]));
            }
            chunks.push(chunk);
        }
        let last = self.old_graph[self.pair.last()].clone();
        self.graph.push(Node { op: Op::Concat { axis: result_dim }, operands: chunks, ..last })
    }

    fn chunked_dim(&self, labels: &[u8]) -> Option<usize> {
        labels.iter().position(|&label| label == self.pair.chunking.label)
    }

    /// A node like that of `value`, with a result the size of one chunk.
    fn chunk_of(&self, value: ValueId, dim: usize, operands: Vec<ValueId>) -> Node {
        let node = &self.old_graph[value];
        Node { operands, ty: chunk_type(&node.ty, dim, self.pair.chunking.chunks), ..node.clone() }
    }

    /// What chunk `number` of the matmul reads of an operand. If that is the collective, it is sliced before it moves.
    fn operand_chunk(&mut self, operand: ValueId, labels: &[u8], number: u64) -> ValueId {
        let Some(dim) = self.chunked_dim(labels) else { return self.new_values[operand.index()] };
        let is_collective = operand == self.pair.collective;
        let whole = if is_collective { self.old_graph[operand].operands[0] } else { operand };

        let chunk = self.chunk_of(whole, dim, vec![self.new_values[whole.index()]]);
        let mut strides = vec![Stride::WHOLE; labels.len()];
        strides[dim].start = chunk.ty.shape[dim] * number;
        let slice = self.graph.push(Node { op: Op::Slice(strides), name: None, ..chunk });
        if is_collective { self.graph.push(self.chunk_of(operand, dim, vec![slice])) } else { slice }
    }
}
