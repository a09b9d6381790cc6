//! The schedule of one collective under one algorithm: who sends which chunk to whom, in each round.

use super::hierarchical::{self, RankHierarchy};
use super::spanning_tree::SpanningTree;
use super::{binary_tree, butterfly, ring_all_reduce};
use std::ops::Range;
use tg_ir::layout::even_chunk;
use tg_ir::plan::{CollectiveAlgorithm, LibraryOp};

/// An algorithm, and into how many chunks it divides each block to pipeline them down the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AlgorithmChoice {
    pub algorithm: CollectiveAlgorithm,
    pub chunks: usize,
}

impl AlgorithmChoice {
    pub const DIRECT: Self = Self { algorithm: CollectiveAlgorithm::Direct, chunks: 1 };
    pub const LIBRARY: Self = Self { algorithm: CollectiveAlgorithm::Library, chunks: 1 };

    fn trees_per_root(self) -> usize {
        if self.algorithm == CollectiveAlgorithm::DoubleBinaryTree { 2 } else { 1 }
    }
}

/// Whether the algorithm all-reduces the whole buffer at one rank. Under the others, each rank reduces one block.
pub fn has_single_reducer(algorithm: CollectiveAlgorithm) -> bool {
    matches!(algorithm, CollectiveAlgorithm::Tree | CollectiveAlgorithm::DoubleBinaryTree)
}

/// Elements that travel together.
#[derive(Clone, Debug)]
pub struct CollectiveChunk {
    pub elements: u64,
    /// The rank that has them first or, in a reduction, that makes their total.
    pub owner: usize,
    /// In an all-to-all, the rank that they are for.
    pub receiver: Option<usize>,
    /// Which of the owner's trees they take.
    tree: usize,
    /// How many rounds after the first chunk of their block they set out.
    delay: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct ChunkSend {
    sender: usize,
    receiver: usize,
    chunk: usize,
}

/// All that one rank sends to another in one round.
#[derive(Clone, Copy)]
pub struct PeerMessage<'a> {
    pub sender: usize,
    pub receiver: usize,
    sends: &'a [ChunkSend],
}

impl PeerMessage<'_> {
    /// The numbers of its chunks, in the order in which they lie in it.
    pub fn chunks(&self) -> impl Iterator<Item = usize> {
        self.sends.iter().map(|send| send.chunk)
    }
}

/// Sends that happen at once.
#[derive(Clone, Debug)]
pub struct CollectiveRound {
    /// Sorted, so that those of one message are adjacent.
    sends: Vec<ChunkSend>,
    /// Whether a receiver reduces what arrives with what it has.
    pub reduces: bool,
}

impl CollectiveRound {
    fn new(mut sends: Vec<ChunkSend>, reduces: bool) -> Self {
        sends.sort_unstable();
        Self { sends, reduces }
    }

    pub fn messages(&self) -> impl Iterator<Item = PeerMessage<'_>> {
        let messages = self.sends.chunk_by(|a, b| a.sender == b.sender && a.receiver == b.receiver);
        messages.map(|sends| PeerMessage { sender: sends[0].sender, receiver: sends[0].receiver, sends })
    }
}

#[derive(Clone, Debug)]
pub struct CollectiveSchedule {
    pub collective: LibraryOp,
    /// In the order in which they lie, with all blocks laid end to end. None is empty.
    pub chunks: Vec<CollectiveChunk>,
    pub rounds: Vec<CollectiveRound>,
}

impl CollectiveSchedule {
    /// `block_lengths` has the length of each rank's block; for an all-to-all, of what each sends to each; and for an
    /// all-reduce, of the one buffer.
    pub fn new(
        collective: LibraryOp,
        choice: AlgorithmChoice,
        hierarchy: &RankHierarchy,
        block_lengths: &[u64],
    ) -> Self {
        let size = hierarchy.group_size();
        let chunks = if collective == LibraryOp::AllReduce && !has_single_reducer(choice.algorithm) {
            let buffer = 0..block_lengths[0];
            let owned: Vec<u64> = (0..size).map(|owner| even_length(&buffer, size, owner)).collect();
            divide_into_chunks(collective, choice, size, &owned)
        } else {
            divide_into_chunks(collective, choice, size, block_lengths)
        };
        let trees: Vec<_> = (0..size).map(|root| spanning_trees(choice.algorithm, hierarchy, root)).collect();
        let downward = sends_down_the_trees(&chunks, &trees);

        let mut rounds = Vec::new();
        if collective.reduces() {
            for sends in downward.iter().rev() {
                let upward =
                    sends.iter().map(|&send| ChunkSend { sender: send.receiver, receiver: send.sender, ..send });
                rounds.push(CollectiveRound::new(upward.collect(), true));
            }
        }
        if collective != LibraryOp::ReduceScatter {
            rounds.extend(downward.into_iter().map(|sends| CollectiveRound::new(sends, false)));
        }
        Self { collective, chunks, rounds }
    }

    pub fn message_elements(&self, message: &PeerMessage<'_>) -> u64 {
        message.chunks().map(|chunk| self.chunks[chunk].elements).sum()
    }

    /// Whether `rank` has a copy of the chunk, or a partial result for it, before the first round.
    pub fn starts_with(&self, rank: usize, chunk: &CollectiveChunk) -> bool {
        self.collective.reduces() || chunk.owner == rank
    }

    /// Whether the chunk is part of the result of `rank`.
    pub fn ends_with(&self, rank: usize, chunk: &CollectiveChunk) -> bool {
        match self.collective {
            LibraryOp::AllReduce | LibraryOp::AllGather => true,
            LibraryOp::ReduceScatter => chunk.owner == rank,
            LibraryOp::AllToAll => chunk.receiver == Some(rank),
        }
    }
}

fn even_length(range: &Range<u64>, parts: usize, number: usize) -> u64 {
    let part = even_chunk(range, parts, number);
    part.end - part.start
}

fn divide_into_chunks(
    collective: LibraryOp,
    choice: AlgorithmChoice,
    group_size: usize,
    block_lengths: &[u64],
) -> Vec<CollectiveChunk> {
    let trees = choice.trees_per_root();
    let chunks_per_block = trees * choice.chunks;
    let is_all_to_all = collective == LibraryOp::AllToAll;
    let mut chunks = Vec::new();
    for (block, &length) in block_lengths.iter().enumerate() {
        let owner = if is_all_to_all { block / group_size } else { block };
        let receiver = is_all_to_all.then_some(block % group_size);
        for number in 0..chunks_per_block {
            let elements = even_length(&(0..length), chunks_per_block, number);
            if elements > 0 {
                chunks.push(CollectiveChunk { elements, owner, receiver, tree: number % trees, delay: number / trees });
            }
        }
    }
    chunks
}

fn spanning_trees(algorithm: CollectiveAlgorithm, hierarchy: &RankHierarchy, root: usize) -> Vec<SpanningTree> {
    let size = hierarchy.group_size();
    match algorithm {
        CollectiveAlgorithm::Direct | CollectiveAlgorithm::Library => vec![SpanningTree::star(size, root)],
        CollectiveAlgorithm::Ring => vec![ring_all_reduce::spanning_tree(size, root)],
        CollectiveAlgorithm::Butterfly => vec![butterfly::spanning_tree(size, root)],
        CollectiveAlgorithm::Hierarchical => vec![hierarchical::spanning_tree(hierarchy, root)],
        CollectiveAlgorithm::Tree => vec![binary_tree::first_tree(size, root)],
        CollectiveAlgorithm::DoubleBinaryTree => {
            vec![binary_tree::first_tree(size, root), binary_tree::second_tree(size, root)]
        }
    }
}

/// The rounds that take each chunk from its owner to its receiver, or to everyone. `trees` is indexed by root.
fn sends_down_the_trees(chunks: &[CollectiveChunk], trees: &[Vec<SpanningTree>]) -> Vec<Vec<ChunkSend>> {
    let mut rounds: Vec<Vec<ChunkSend>> = Vec::new();
    for (number, chunk) in chunks.iter().enumerate() {
        let tree = &trees[chunk.owner][chunk.tree];
        let send_to = |receiver: usize| {
            let edge = tree.edge_to(receiver);
            let round = edge.round + chunk.delay;
            if rounds.len() <= round {
                rounds.resize(round + 1, vec![]);
            }
            rounds[round].push(ChunkSend { sender: edge.parent, receiver, chunk: number });
        };
        match chunk.receiver {
            Some(receiver) => tree.path_to_root(receiver).for_each(send_to),
            None => tree.receivers().for_each(send_to),
        }
    }
    rounds.retain(|sends| !sends.is_empty());
    rounds
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rounds, and the most elements that a rank sends, in machines of four.
    fn rounds_and_traffic(
        collective: LibraryOp,
        choice: AlgorithmChoice,
        size: usize,
        block_lengths: &[u64],
    ) -> (usize, u64) {
        let machines: Vec<usize> = (0..size).map(|rank| rank / 4).collect();
        let schedule =
            CollectiveSchedule::new(collective, choice, &RankHierarchy::by_machine(&machines), block_lengths);
        let mut sent = vec![0; size];
        for message in schedule.rounds.iter().flat_map(CollectiveRound::messages) {
            sent[message.sender] += schedule.message_elements(&message);
        }
        (schedule.rounds.len(), sent.into_iter().max().unwrap())
    }

    fn all_reduce(algorithm: CollectiveAlgorithm, size: usize) -> (usize, u64) {
        rounds_and_traffic(LibraryOp::AllReduce, AlgorithmChoice { algorithm, chunks: 1 }, size, &[size as u64 * 100])
    }

    #[test]
    fn all_reduces_take_the_steps_and_bytes_of_the_textbook() {
        assert_eq!(all_reduce(CollectiveAlgorithm::Ring, 16), (2 * 15, 2 * 1500));
        assert_eq!(all_reduce(CollectiveAlgorithm::Butterfly, 16), (2 * 4, 2 * 1500));
        assert_eq!(all_reduce(CollectiveAlgorithm::Butterfly, 11), (2 * 4, 2 * 1000));
        assert_eq!(all_reduce(CollectiveAlgorithm::Hierarchical, 16), (2 * 2, 2 * 1500));
        // An inner node sends the buffer up once and down twice. With two trees, each is inner for only half of it.
        assert_eq!(all_reduce(CollectiveAlgorithm::Tree, 16), (2 * 4, 3 * 1600));
        assert_eq!(all_reduce(CollectiveAlgorithm::DoubleBinaryTree, 16), (2 * 4, 2 * 1600));
    }

    #[test]
    fn a_chunked_broadcast_is_a_pipeline() {
        let blocks = [0, 0, 800, 0, 0, 0];
        let ring = AlgorithmChoice { algorithm: CollectiveAlgorithm::Ring, chunks: 8 };
        assert_eq!(rounds_and_traffic(LibraryOp::AllGather, ring, 6, &blocks), (5 + 7, 800));
        assert_eq!(rounds_and_traffic(LibraryOp::AllGather, AlgorithmChoice::DIRECT, 6, &blocks), (1, 5 * 800));
    }
}
