//! The collective matmul: where a collective on the critical path feeds a matmul or follows it, both are divided into
//! chunks, so that one chunk is communicated while the next is computed.
//!
//! The chunked dimension is one of the result's, so every element is summed as before.

use super::local_cost::{LocalCostModel, MatmulChunking};
use super::order::CollectiveOrder;
use crate::chunk::blocks::{BlockChunks, block_length};
use crate::communicate::layout_of;
use crate::communicate::reshard_plan::ReshardPlanner;
use crate::cost::MIN_SAVING_OF_CHUNKS;
use rustc_hash::FxHashMap;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::module::Entry;
use tg_ir::op::{Op, Subscripts};
use tg_ir::types::gcd;

const CHUNK_COUNTS: [u64; 2] = [2, 4];

/// A matmul and a collective that are chunked together. If the matmul is the first, it has no other user.
#[derive(Clone, Copy)]
struct CollectiveMatmul {
    matmul: ValueId,
    collective: ValueId,
    chunking: MatmulChunking,
    blocks: u64,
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
        if start.is_exposed
            && let [collective] = start.values[..]
            && entry.graph[collective].op == Op::Reshard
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
                ChunkEmitter { entry, new_values: &mut new_values, graph: &mut graph, pair }.emit()
            }
            // The first of the two is emitted with the second, and nothing before that reads this placeholder.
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
    let consumer = graph.users(collective).min()?;
    let Op::Contract(subscripts) = &graph[consumer].op else { return None };
    let sides = graph[consumer].operands.iter().enumerate().filter(|&(_, &operand)| operand == collective);
    let [(side, _)] = sides.collect::<Vec<_>>()[..] else { return None };
    Some(AdjacentMatmul {
        value: consumer,
        moved_labels: &subscripts.operands[side],
        result_labels: &subscripts.result,
    })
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
    let source = &graph[reshard.operands[0]];
    let unchunked_transfer = planner.plan(&reshard.ty, from, to)?.time;
    let unchunked_time = cost.matmul_time(graph, matmul_node, None)? + unchunked_transfer;
    let mut concat_time = cost.copy_time(&graph[matmul.value.max(collective)]);
    if collective < matmul.value && only_user(entry, collective).is_none() {
        concat_time += cost.copy_time(reshard);
    }

    let mut best = None;
    let mut time_to_beat = unchunked_time - unchunked_transfer * MIN_SAVING_OF_CHUNKS;
    for (dim, &label) in matmul.moved_labels.iter().enumerate() {
        let Some(result_dim) = matmul.result_labels.iter().position(|&other| other == label) else { continue };
        let size = reshard.ty.shape[dim];
        // An operand of the matmul is split as its result is.
        let block =
            gcd(gcd(block_length(source, dim), block_length(reshard, dim)), block_length(matmul_node, result_dim));
        for chunks in CHUNK_COUNTS {
            if !block.is_multiple_of(chunks) {
                continue;
            }
            let chunking = MatmulChunking { label, chunks };
            let compute = cost.matmul_time(graph, matmul_node, Some(chunking))?;
            let in_blocks = BlockChunks { dim, blocks: size / block, count: chunks };
            let [before, after] = [source, reshard].map(|node| in_blocks.chunk_of(node, Vec::new()));
            let transfer = planner.plan(&after.ty, layout_of(&before), layout_of(&after))?.time;
            // One chunk passes through both; each of the others adds only the slower of the two.
            let pipelined = compute + transfer + compute.max(transfer) * (chunks - 1) as f64;
            let time = pipelined + concat_time + cost.launch_time();
            tracing::trace!(value = %collective, dim, chunks, %time, "timed a collective matmul");
            if time < time_to_beat {
                time_to_beat = time;
                best = Some((chunking, size / block));
            }
        }
    }

    let line = reshard.origin.line;
    let Some((chunking, blocks)) = best else {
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
    Some(CollectiveMatmul { matmul: matmul.value, collective, chunking, blocks })
}

/// Appends the chunks of one pair to the new graph.
struct ChunkEmitter<'a> {
    entry: &'a Entry,
    /// What each earlier value of the entry has become.
    new_values: &'a mut [ValueId],
    graph: &'a mut Graph,
    pair: CollectiveMatmul,
}

impl ChunkEmitter<'_> {
    /// Gives the concatenation of the chunks, which stands for the last of the pair.
    fn emit(&mut self) -> ValueId {
        let CollectiveMatmul { matmul, collective, chunking, .. } = self.pair;
        let old = &self.entry.graph;
        let Op::Contract(Subscripts { operands: operand_labels, result }) = &old[matmul].op else {
            unreachable!("it is a matmul")
        };
        let of_result = self.chunks_along(result).expect("the label is one of the result's");

        let mut results = Vec::new();
        let mut moved = Vec::new();
        let mut of_moved = None;
        for number in 0..chunking.chunks {
            let mut operands = Vec::new();
            for (&operand, labels) in old[matmul].operands.iter().zip(operand_labels) {
                operands.push(match self.chunks_along(labels) {
                    None => self.new_values[operand.index()],
                    // It is sliced before it moves.
                    Some(chunks) if operand == collective => {
                        let source = self.new_values[old[collective].operands[0].index()];
                        let slice = chunks.slice(self.graph, source, number, &old[collective]);
                        of_moved = Some(chunks);
                        moved.push(self.graph.push(chunks.chunk_of(&old[collective], vec![slice])));
                        moved[number as usize]
                    }
                    Some(chunks) => chunks.slice(self.graph, self.new_values[operand.index()], number, &old[matmul]),
                });
            }
            let mut chunk = self.graph.push(of_result.chunk_of(&old[matmul], operands));
            if collective > matmul {
                chunk = self.graph.push(of_result.chunk_of(&old[collective], vec![chunk]));
            }
            results.push(chunk);
        }
        if let Some(chunks) = of_moved.filter(|_| only_user(self.entry, collective).is_none()) {
            self.new_values[collective.index()] = chunks.concat(self.graph, &moved, &old[collective]);
        }
        of_result.concat(self.graph, &results, &old[self.pair.last()])
    }

    /// How a tensor with these labels is chunked, if it has the dimension.
    fn chunks_along(&self, labels: &[u8]) -> Option<BlockChunks> {
        let CollectiveMatmul { chunking, blocks, .. } = self.pair;
        let dim = labels.iter().position(|&label| label == chunking.label)?;
        Some(BlockChunks { dim, blocks, count: chunking.chunks })
    }
}
