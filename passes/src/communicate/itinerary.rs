//! The algorithms of collectives, each written once as a family of trees.
//!
//! An algorithm gives every member of a group a spanning tree of which it is the root, with a round for each edge. All
//! collectives follow from that. A block is gathered by sending it down its owner's tree, and reduced by sending it up,
//! with the rounds reversed. An all-reduce does the one and then the other, so each total is made by one member and all
//! replicas have its bits. In an all-to-all, a block takes the path from its owner to its receiver.
//!
//! The trees are those of Thakur, Rabenseifner and Gropp, "Optimization of Collective Communication Operations in MPICH"
//! (2005), and of Sanders, Speck and Träff, "Two-tree algorithms for full bandwidth broadcast, reduction and scan" (2009).

use std::ops::Range;
use tg_ir::layout::even_piece;
use tg_ir::plan::{CollectiveAlgorithm, LibraryOp};

/// An algorithm, and into how many chunks it cuts each block so that they follow one another down the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Method {
    pub algorithm: CollectiveAlgorithm,
    pub chunks: usize,
}

/// Elements that travel together.
#[derive(Clone, Debug)]
pub struct Parcel {
    /// Where they are, with all blocks laid end to end.
    pub elements: Range<u64>,
    /// The member that has them first or, in a reduction, that makes their total.
    pub owner: usize,
    /// In an all-to-all, the member that they are for.
    pub receiver: Option<usize>,
    chunk: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hop {
    pub from: usize,
    pub to: usize,
    pub parcel: usize,
}

/// Hops that happen at once, in sorted order.
#[derive(Clone, Debug)]
pub struct Round {
    pub hops: Vec<Hop>,
    /// Whether a receiver reduces what arrives with what it has.
    pub reduces: bool,
}

#[derive(Clone, Debug)]
pub struct Itinerary {
    pub parcels: Vec<Parcel>,
    pub rounds: Vec<Round>,
}

/// The parent of `number` in a binary tree over `0..size` whose root, 0, has one child and whose odd numbers are leaves.
fn binary_parent(number: usize, size: usize) -> usize {
    let bit = 1 << number.trailing_zeros();
    Some((number ^ bit) | (bit << 1)).filter(|&up| up < size).unwrap_or(number ^ bit)
}

/// For each member but `root`, its parent and the round in which that sends to it. In the `second` of two binary trees,
/// the leaves of the first are the inner nodes. `parties` has the members of each machine.
fn tree(
    algorithm: CollectiveAlgorithm,
    parties: &[Vec<usize>],
    size: usize,
    root: usize,
    second: bool,
) -> Vec<(usize, usize)> {
    let mut edges = vec![(root, 0); size];
    let at = |distance: usize| (root + distance) % size;
    for distance in 1..size {
        match algorithm {
            CollectiveAlgorithm::Ring => edges[at(distance)] = (at(distance - 1), distance - 1),
            CollectiveAlgorithm::Butterfly => {
                let round = distance.ilog2() as usize;
                let member = |distance| if size.is_power_of_two() { root ^ distance } else { at(distance) };
                edges[member(distance)] = (member(distance - (1 << round)), round);
            }
            CollectiveAlgorithm::Tree | CollectiveAlgorithm::DoubleBinaryTree => {
                let member = |number: usize| at(if second && number > 0 { number % (size - 1) + 1 } else { number });
                let ancestors = std::iter::successors(Some(distance), |&up| (up > 0).then(|| binary_parent(up, size)));
                edges[member(distance)] = (member(binary_parent(distance, size)), ancestors.count() - 2);
            }
            CollectiveAlgorithm::Direct | CollectiveAlgorithm::Hierarchical | CollectiveAlgorithm::Library => {}
        }
    }
    if algorithm == CollectiveAlgorithm::Hierarchical {
        // The member in the root's slot of each machine is its gateway, so that each NIC carries its share.
        let slot = parties.iter().find_map(|party| party.iter().position(|&member| member == root)).unwrap_or(0);
        for party in parties {
            let gateway = party[slot % party.len()];
            party.iter().filter(|&&member| member != gateway).for_each(|&member| edges[member] = (gateway, 1));
        }
    }
    edges
}

impl Itinerary {
    /// `blocks` has the length of each member's block; for an all-to-all, of what each sends to each; and for an
    /// all-reduce, of the one buffer.
    pub fn new(
        operation: LibraryOp,
        Method { algorithm, chunks }: Method,
        parties: &[Vec<usize>],
        blocks: &[u64],
    ) -> Self {
        let size: usize = parties.iter().map(Vec::len).sum();
        let trees = if algorithm == CollectiveAlgorithm::DoubleBinaryTree { 2 } else { 1 };
        let has_one_owner = matches!(algorithm, CollectiveAlgorithm::Tree | CollectiveAlgorithm::DoubleBinaryTree);
        let shared_out = |owner| even_piece(&(0..blocks[0]), size, owner).count() as u64;
        let blocks = match operation {
            LibraryOp::AllReduce if !has_one_owner => (0..size).map(shared_out).collect(),
            _ => blocks.to_vec(),
        };
        let (mut parcels, mut start) = (Vec::new(), 0);
        for (number, length) in blocks.into_iter().enumerate() {
            let (owner, receiver) =
                if operation == LibraryOp::AllToAll { (number / size, Some(number % size)) } else { (number, None) };
            let piece = |chunk| even_piece(&(start..start + length), trees * chunks, chunk);
            let all = (0..trees * chunks).map(|chunk| Parcel { elements: piece(chunk), owner, receiver, chunk });
            parcels.extend(all.filter(|parcel| !parcel.elements.is_empty()));
            start += length;
        }

        let forest: Vec<_> =
            (0..size * trees).map(|at| tree(algorithm, parties, size, at / trees, at % trees == 1)).collect();
        let mut down: Vec<Vec<Hop>> = Vec::new();
        for (parcel, &Parcel { owner, receiver, chunk, .. }) in parcels.iter().enumerate() {
            let edges = &forest[owner * trees + chunk % trees];
            let path = std::iter::successors(receiver, |&member| (member != owner).then_some(edges[member].0));
            for to in path.chain((0..size).filter(|_| receiver.is_none())).filter(|&member| member != owner) {
                let (from, round) = (edges[to].0, edges[to].1 + chunk / trees);
                down.resize(down.len().max(round + 1), vec![]);
                down[round].push(Hop { from, to, parcel });
            }
        }
        down.retain(|hops| !hops.is_empty());
        let reversed = |hops: &Vec<Hop>| hops.iter().map(|&hop| Hop { from: hop.to, to: hop.from, ..hop }).collect();
        let up =
            down.iter().rev().filter(|_| operation.reduces()).map(|hops| Round { hops: reversed(hops), reduces: true });
        let mut rounds: Vec<Round> = up.collect();
        if operation != LibraryOp::ReduceScatter {
            rounds.extend(down.into_iter().map(|hops| Round { hops, reduces: false }));
        }
        rounds.iter_mut().for_each(|round| round.hops.sort_unstable());
        Self { parcels, rounds }
    }

    pub fn length(&self, parcel: usize) -> u64 {
        self.parcels[parcel].elements.end - self.parcels[parcel].elements.start
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rounds, and the most elements that a member sends, in machines of four.
    fn figures(
        operation: LibraryOp,
        algorithm: CollectiveAlgorithm,
        chunks: usize,
        size: usize,
        blocks: &[u64],
    ) -> (usize, u64) {
        let parties: Vec<Vec<usize>> = (0..size).collect::<Vec<_>>().chunks(4).map(Into::into).collect();
        let itinerary = Itinerary::new(operation, Method { algorithm, chunks }, &parties, blocks);
        let mut sent = vec![0; size];
        itinerary
            .rounds
            .iter()
            .flat_map(|round| &round.hops)
            .for_each(|hop| sent[hop.from] += itinerary.length(hop.parcel));
        (itinerary.rounds.len(), sent.into_iter().max().unwrap())
    }

    #[test]
    fn all_reduces_take_the_steps_and_bytes_of_the_textbook() {
        let all_reduce = |algorithm, size| figures(LibraryOp::AllReduce, algorithm, 1, size, &[size as u64 * 100]);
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
        assert_eq!(figures(LibraryOp::AllGather, CollectiveAlgorithm::Ring, 8, 6, &blocks), (5 + 7, 800));
        assert_eq!(figures(LibraryOp::AllGather, CollectiveAlgorithm::Direct, 1, 6, &blocks), (1, 5 * 800));
    }
}
