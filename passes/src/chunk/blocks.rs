//! Slices a sharded tensor into chunks, and joins them.
//!
//! The chunked dimension consists of **blocks** that no axis cuts, and a chunk has the same part of each block. So every
//! device has a part in every chunk, nothing is sent, and the layout of a chunk is that of the whole, scaled down.

use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::layout::{Layout, Placement};
use tg_ir::op::{Op, Stride};
use tg_ir::types::gcd;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockChunks {
    pub dim: usize,
    pub blocks: u64,
    pub count: u64,
}

/// The length of the longest equal blocks of a dimension that the node's layout, if it has one, does not cut.
pub fn block_length(node: &Node, dim: usize) -> u64 {
    let splits = node.layout.iter().flat_map(|layout| layout.splits(dim));
    let sets = splits.flat_map(|(_, ranges)| ranges.0.iter()).filter(|set| !set.is_full() && !set.is_empty());
    let cuts = sets.flat_map(|set| set.pattern().flat_map(|run| [run.start, run.end]).chain([set.period()]));
    cuts.fold(node.ty.shape[dim], gcd)
}

impl BlockChunks {
    /// The layout in which the chunked dimension has another size, and so many new ones follow it.
    fn scaled_layout(self, node: &Node, size: u64, inserted: usize) -> Option<Layout> {
        let placements = node.layout.as_ref()?.0.iter().map(|placement| match placement {
            Placement::Split { dim, ranges } if *dim == self.dim => {
                let ranges = ranges.map(|set| set.scaled(size).expect("no axis cuts a block"));
                Placement::Split { dim: *dim, ranges }
            }
            Placement::Split { dim, ranges } if *dim > self.dim => {
                Placement::Split { dim: dim + inserted, ranges: ranges.clone() }
            }
            other => other.clone(),
        });
        Some(Layout(placements.collect()))
    }

    /// A node like `whole`, with a result the size of one chunk.
    pub fn chunk_of(self, whole: &Node, operands: Vec<ValueId>) -> Node {
        let mut ty = whole.ty.clone();
        ty.shape[self.dim] /= self.count;
        let layout = self.scaled_layout(whole, ty.shape[self.dim], 0);
        Node { operands, ty, layout, ..whole.clone() }
    }

    /// A reshape of `operand`, which is like `node`, to have a dimension for its blocks and one for their elements.
    fn as_blocks(self, node: &Node, operand: ValueId) -> Node {
        let mut ty = node.ty.clone();
        ty.shape.splice(self.dim..=self.dim, [self.blocks, node.ty.shape[self.dim] / self.blocks]);
        let layout = self.scaled_layout(node, self.blocks, 1);
        Node { op: Op::Reshape, operands: vec![operand], ty, layout, name: None, ..node.clone() }
    }

    /// Appends chunk `number` of `value`, in the phase and on the stage of `user`.
    pub fn slice(self, graph: &mut Graph, value: ValueId, number: u64, user: &Node) -> ValueId {
        let whole = Node { phase: user.phase, stage: user.stage, name: None, ..graph[value].clone() };
        let in_blocks = graph.push(self.as_blocks(&whole, value));
        let chunk = self.chunk_of(&whole, Vec::new());
        let slice = self.as_blocks(&chunk, in_blocks);
        let mut strides = vec![Stride::WHOLE; slice.ty.rank()];
        strides[self.dim + 1].start = slice.ty.shape[self.dim + 1] * number;
        let slice = graph.push(Node { op: Op::Slice(strides), ..slice });
        graph.push(Node { op: Op::Reshape, operands: vec![slice], ..chunk })
    }

    /// Appends a value like `whole`, made of its chunks.
    pub fn concat(self, graph: &mut Graph, chunks: &[ValueId], whole: &Node) -> ValueId {
        let mut parts = Vec::with_capacity(chunks.len());
        for &chunk in chunks {
            parts.push(graph.push(self.as_blocks(&graph[chunk], chunk)));
        }
        let in_blocks = self.as_blocks(whole, parts[0]);
        let joined = graph.push(Node { op: Op::Concat { axis: self.dim + 1 }, operands: parts, ..in_blocks });
        graph.push(Node { op: Op::Reshape, operands: vec![joined], ..whole.clone() })
    }
}
