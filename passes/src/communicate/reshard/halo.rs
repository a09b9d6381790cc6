//! A reshard in which a rank keeps most of its shard, as in a halo exchange, copies none of what it keeps.
//!
//! What it sends are slices of the shard, and its result is a concatenation of a slice and of what it received. Fusion
//! dissolves both, so the kernel that needs the result reads the shard where it is and each halo where it landed.

use crate::communicate::fragment::FragmentBuilder;
use crate::cost::MOST_OF_A_SHARD;
use tg_ir::ids::ValueId;
use tg_ir::layout::Shard;
use tg_ir::op::{Op, Stride};
use tg_ir::types::TensorType;

pub fn is_most_of(part: &Shard, whole: &Shard) -> bool {
    part.elements() > 0 && part.elements() as f64 >= MOST_OF_A_SHARD * whole.elements() as f64
}

/// A part of a shard that has consecutive local indices in each dimension.
pub struct LocalBox {
    starts: Vec<u64>,
    pub shape: Vec<u64>,
}

impl LocalBox {
    /// None if the part is no box. It must not be empty.
    pub fn of(part: &Shard, whole: &Shard) -> Option<Self> {
        let mut starts = Vec::with_capacity(part.0.len());
        for (indices, held) in part.0.iter().zip(&whole.0) {
            let local = indices.within(held);
            starts.push(local.runs().next().filter(|_| local.run_count() == 1)?.start);
        }
        Some(Self { starts, shape: part.shape() })
    }
}

/// A box of the result, and the value that holds it.
pub struct Tile {
    pub place: LocalBox,
    pub value: ValueId,
}

impl FragmentBuilder<'_> {
    pub(super) fn slice_box(&mut self, value: ValueId, part: &LocalBox) -> ValueId {
        let strides = part.starts.iter().map(|&start| Stride { start, step: 1 }).collect();
        self.builder.add(Op::Slice(strides), &[value], TensorType::new(self.dtype(value), part.shape.clone()))
    }

    /// So many elements of a vector, from `start` on, in a shape.
    pub(super) fn slice_of_vector(&mut self, vector: ValueId, start: u64, shape: &[u64]) -> ValueId {
        let run = self.slice_box(vector, &LocalBox { starts: vec![start], shape: vec![shape.iter().product()] });
        self.builder.reshape(run, shape)
    }

    /// The boxes of a value, one after another in a vector.
    pub(super) fn pack_boxes(&mut self, value: ValueId, boxes: &[LocalBox]) -> ValueId {
        let mut vectors = Vec::with_capacity(boxes.len());
        for part in boxes {
            let slice = self.slice_box(value, part);
            vectors.push(self.builder.reshape(slice, [part.shape.iter().product()]));
        }
        self.concat(0, &vectors)
    }

    /// Joins the tiles of a grid, which have the same places in all dimensions before `dim`.
    pub(super) fn join_tiles(&mut self, tiles: &mut [Tile], dim: usize) -> ValueId {
        if let [only] = tiles {
            return only.value;
        }
        tiles.sort_by_key(|tile| tile.place.starts[dim]);
        let slabs = tiles.chunk_by_mut(|a, b| a.place.starts[dim] == b.place.starts[dim]);
        let slabs: Vec<ValueId> = slabs.map(|slab| self.join_tiles(slab, dim + 1)).collect();
        self.concat(dim, &slabs)
    }

    fn concat(&mut self, axis: usize, parts: &[ValueId]) -> ValueId {
        let mut ty = self.builder.ty(parts[0]).clone();
        ty.shape[axis] = parts.iter().map(|&part| self.builder.ty(part).shape[axis]).sum();
        self.builder.add(Op::Concat { axis }, parts, ty)
    }
}
