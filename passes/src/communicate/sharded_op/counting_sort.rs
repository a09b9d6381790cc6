//! A stable counting sort of rows by a small key, which gives each row a **slot** and each slot its row.
//!
//! It works on chunks of the rows, with lookups and no scatter, so every step is parallel but for a short prefix sum.
//! All values here are i32.

use crate::communicate::fragment::FragmentBuilder;
use Elementwise::{Add, And, Eq, Le, Lt, Mul, Sub};
use tg_ir::ids::ValueId;
use tg_ir::op::{Elementwise, Op, Reduction};
use tg_ir::types::{DType, Scalar, TensorType};

/// The rows of a chunk are about the square root of all, within these bounds.
const CHUNK_ROWS: [u64; 2] = [16, 256];

pub(super) struct CountedRows {
    /// By chunk and row. A row whose key is the count of keys takes no part, and the last chunk is filled with those.
    pub keys: ValueId,
    /// By chunk and key.
    counts: ValueId,
    /// By key.
    pub totals: ValueId,
}

pub(super) struct PlacedRows {
    /// By chunk and row: its slot, or -1.
    pub slots: ValueId,
    /// By chunk and key.
    first_slots: ValueId,
}

impl FragmentBuilder<'_> {
    pub(super) fn count_rows(&mut self, keys: ValueId, key_count: u64) -> CountedRows {
        let row_count = self.builder.ty(keys).elements();
        let keys = self.builder.reshape(keys, [row_count]);
        let chunk = row_count.isqrt().next_power_of_two().clamp(CHUNK_ROWS[0], CHUNK_ROWS[1]);
        let chunks = row_count.div_ceil(chunk);
        let keys = self.pad_vector(keys, chunks * chunk, key_count as i64);
        let keys = self.builder.reshape(keys, [chunks, chunk]);
        let along_last = self.builder.reshape(keys, [chunks, 1, chunk]);
        let each_key = self.iota(key_count, DType::I32);
        let each_key = self.builder.reshape(each_key, [key_count, 1]);
        let has_key = self.builder.map(Eq, &[along_last, each_key]);
        let counts = self.reduce_away(Reduction::Sum, has_key, 2);
        CountedRows { keys, counts, totals: self.reduce_away(Reduction::Sum, counts, 0) }
    }

    /// Gives the rows of each key consecutive slots from its place in `starts`.
    pub(super) fn place_rows(&mut self, counted: &CountedRows, starts: ValueId) -> PlacedRows {
        let &CountedRows { keys, counts, totals } = counted;
        let [chunks, chunk] = self.builder.ty(keys).shape[..] else { unreachable!("the rows are in chunks") };
        let in_earlier_chunks = self.exclusive_prefix_sum(counts);
        let first_slots = self.builder.map(Add, &[in_earlier_chunks, starts]);

        // A row comes after the earlier ones of its chunk and key.
        let positions = self.iota(chunk, DType::I32);
        let own_position = self.builder.reshape(positions, [chunk, 1]);
        let own_key = self.builder.reshape(keys, [chunks, chunk, 1]);
        let along_last = self.builder.reshape(keys, [chunks, 1, chunk]);
        let is_earlier = self.builder.map(Lt, &[positions, own_position]);
        let is_alike = self.builder.map(Eq, &[along_last, own_key]);
        let is_ahead = self.builder.map(And, &[is_earlier, is_alike]);
        let ranks = self.reduce_away(Reduction::Sum, is_ahead, 2);
        let first_slot = self.gather("cz,ci->ci", first_slots, keys, &[chunks, chunk]);
        let slots = self.builder.map(Add, &[first_slot, ranks]);
        let takes_part = self.map_with_constant(Lt, keys, self.builder.ty(totals).elements());
        let none = self.builder.constant(Scalar::Int(-1), DType::I32);
        PlacedRows { slots: self.select(takes_part, slots, none), first_slots }
    }

    /// The row of each slot, or -1. The slots are in tiles of `tile_rows`, and `keys` has the one key of each tile. Each
    /// slot finds the chunk that its row is in, and then the row.
    pub(super) fn rows_of_slots(&mut self, placed: &PlacedRows, keys: ValueId, tile_rows: u64) -> ValueId {
        let &PlacedRows { slots, first_slots } = placed;
        let [chunks, chunk] = self.builder.ty(slots).shape[..] else { unreachable!("the rows are in chunks") };
        let tiles = self.builder.ty(keys).elements();
        let slot_count = tiles * tile_rows;
        let own = self.iota(slot_count, DType::I32);

        let of_tile = self.gather("cz,t->tc", first_slots, keys, &[tiles, chunks]);
        let of_tile = self.builder.reshape(of_tile, [tiles, 1, chunks]);
        let in_tiles = self.builder.reshape(own, [tiles, tile_rows, 1]);
        let has_begun = self.builder.map(Le, &[of_tile, in_tiles]);
        let begun = self.reduce_away(Reduction::Sum, has_begun, 2);
        let own_chunk = self.map_with_constant(Sub, begun, 1);
        let own_chunk = self.builder.reshape(own_chunk, [slot_count]);

        let candidates = self.gather("zi,s->si", slots, own_chunk, &[slot_count, chunk]);
        let own = self.builder.reshape(own, [slot_count, 1]);
        let is_found = self.builder.map(Eq, &[candidates, own]);
        let positions = self.iota(chunk, DType::I32);
        let none = self.builder.constant(Scalar::Int(-1), DType::I32);
        let found = self.select(is_found, positions, none);
        let position = self.reduce_away(Reduction::Max, found, 1);
        let chunk_start = self.map_with_constant(Mul, own_chunk, chunk);
        let row = self.builder.map(Add, &[chunk_start, position]);
        let is_empty = self.map_with_constant(Lt, position, 0);
        self.select(is_empty, none, row)
    }

    /// For each of `positions`, how many of the sorted `ends` it has reached.
    pub(super) fn count_reached(&mut self, ends: ValueId, positions: ValueId) -> ValueId {
        let shape = self.builder.ty(positions).shape.clone();
        let positions = self.builder.reshape(positions, [&shape[..], &[1]].concat());
        let has_ended = self.builder.map(Le, &[ends, positions]);
        self.reduce_away(Reduction::Sum, has_ended, shape.len())
    }

    /// Along the first dimension.
    pub(super) fn prefix_sum(&mut self, value: ValueId) -> ValueId {
        self.builder.add(Op::Scan { axis: 0 }, &[value], self.builder.ty(value).clone())
    }

    pub(super) fn exclusive_prefix_sum(&mut self, value: ValueId) -> ValueId {
        let inclusive = self.prefix_sum(value);
        self.builder.map(Sub, &[inclusive, value])
    }

    pub(super) fn pad_vector(&mut self, vector: ValueId, length: u64, fill: i64) -> ValueId {
        let pad = Op::Pad { before: vec![0], value: Scalar::Int(fill) };
        self.builder.add(pad, &[vector], TensorType::new(DType::I32, [length]))
    }
}
