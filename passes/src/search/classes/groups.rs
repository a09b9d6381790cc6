//! Joins into **groups** the dimensions that are one and the same factor of some op, and notes how other ops relate them.

use crate::Interner;
use crate::pipeline::values_with_data;
use petgraph::unionfind::UnionFind;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use tg_ir::ids::ValueId;
use tg_ir::module::{Entry, Module};
use tg_ir::op::{DimMap, Factors, GroupedMatmul, Op};

/// A dimension that is the row-major product of others.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Product {
    pub whole: usize,
    pub parts: Vec<usize>,
}

pub struct DimensionGroups {
    /// For each entry and value, the slot of its first dimension.
    first_slots: Vec<Vec<usize>>,
    group_of_slot: Vec<usize>,
    /// For each entry and value, whether an input or a stored tensor goes into it. Any other value joins nothing, since
    /// one iota or mask may serve dimensions that have only their size in common.
    pub has_data: Vec<Vec<bool>>,
    /// For each group.
    pub sizes: Vec<u64>,
    pub products: Vec<Product>,
    /// Pairs of which one is a slice, a padding or the windows of the other.
    pub shifted: Vec<[usize; 2]>,
}

/// A slot is a dimension of one tensor, or a factor that is no whole dimension.
struct SlotJoiner {
    slots: UnionFind<usize>,
    sizes: Vec<u64>,
    products: Vec<Product>,
    shifted: Vec<[usize; 2]>,
}

impl DimensionGroups {
    pub fn of(module: &Module) -> Self {
        let mut joiner =
            SlotJoiner { slots: UnionFind::new(0), sizes: Vec::new(), products: Vec::new(), shifted: Vec::new() };
        let storage_slots: Vec<usize> =
            module.storage.iter().map(|storage| joiner.add_slots(&storage.ty.shape)).collect();
        let has_data: Vec<Vec<bool>> = module.entries.iter().map(|entry| values_with_data(&entry.graph)).collect();
        let entries = module.entries.iter().zip(&has_data);
        let first_slots = entries.map(|(entry, has_data)| joiner.add_entry(entry, has_data, &storage_slots)).collect();

        let mut numbering = Interner::default();
        let mut sizes = Vec::new();
        let mut group_of_slot = Vec::with_capacity(joiner.sizes.len());
        for (slot, &size) in joiner.sizes.iter().enumerate() {
            let (group, is_new) = numbering.insert_full(joiner.slots.find_mut(slot));
            sizes.extend(is_new.then_some(size));
            group_of_slot.push(group);
        }
        let product_of_groups = |product: &Product| Product {
            whole: group_of_slot[product.whole],
            parts: product.parts.iter().map(|&part| group_of_slot[part]).collect(),
        };
        let products: BTreeSet<Product> = joiner.products.iter().map(product_of_groups).collect();
        let shifted: BTreeSet<[usize; 2]> =
            joiner.shifted.iter().map(|pair| pair.map(|slot| group_of_slot[slot])).collect();
        Self {
            first_slots,
            group_of_slot,
            has_data,
            sizes,
            products: Vec::from_iter(products),
            shifted: Vec::from_iter(shifted),
        }
    }

    pub fn group(&self, entry: usize, value: ValueId, dim: usize) -> usize {
        self.group_of_slot[self.first_slots[entry][value.index()] + dim]
    }
}

impl SlotJoiner {
    /// Gives the first of the new slots.
    fn add_slots(&mut self, sizes: &[u64]) -> usize {
        let first = self.sizes.len();
        for &size in sizes {
            self.slots.new_set();
            self.sizes.push(size);
        }
        first
    }

    fn join_dims(&mut self, first: usize, other_first: usize, rank: usize) {
        for dim in 0..rank {
            self.slots.union(first + dim, other_first + dim);
        }
    }

    /// Gives the first slot of each value.
    fn add_entry(&mut self, entry: &Entry, has_data: &[bool], storage_slots: &[usize]) -> Vec<usize> {
        let graph = &entry.graph;
        let mut first_slots: Vec<usize> = Vec::with_capacity(graph.len());
        // The grouped matmuls that have the same indices have the same experts.
        let mut slots_of_groups = FxHashMap::default();
        for (value, node) in graph.nodes() {
            let with_data = node.operands.iter().enumerate().filter(|(_, operand)| has_data[operand.index()]);
            let keeps_shape = matches!(node.op, Op::Map(_) | Op::Reshard | Op::Pin(_) | Op::Carry(_))
                && with_data.clone().all(|(_, &operand)| graph[operand].ty.shape == node.ty.shape);
            let mut operand_slots = with_data.clone().map(|(_, operand)| first_slots[operand.index()]);
            // Most ops are elementwise, and need no slots of their own.
            let first = match (&node.op, operand_slots.next()) {
                (Op::Read(storage), _) => storage_slots[storage.index()],
                (_, Some(first)) if keeps_shape => {
                    operand_slots.for_each(|other| self.join_dims(first, other, node.ty.rank()));
                    first
                }
                _ => {
                    let first = self.add_slots(&node.ty.shape);
                    if has_data[value.index()] && !node.operands.is_empty() {
                        let factors = Factors::of(&node.op, &graph.operand_types(node), &node.ty);
                        let operands = with_data
                            .map(|(number, operand)| (first_slots[operand.index()], &factors.operands[number][..]));
                        self.join_factors(&factors, &Vec::from_iter(operands.chain([(first, &factors.result[..])])));
                    }
                    first
                }
            };
            first_slots.push(first);
            if let Op::Grouped(form) = node.op {
                let with_groups =
                    if form == GroupedMatmul::Weights { value } else { node.operands[GroupedMatmul::OTHER] };
                let slot = first_slots[with_groups.index()];
                let known =
                    *slots_of_groups.entry((node.operands[GroupedMatmul::IDS], self.sizes[slot])).or_insert(slot);
                self.slots.union(known, slot);
            }
        }
        for &(storage, value) in entry.writes.iter().filter(|(_, value)| has_data[value.index()]) {
            self.join_dims(storage_slots[storage.index()], first_slots[value.index()], graph[value].ty.rank());
        }
        first_slots
    }

    /// `tensors` has the first slot and the maps of each of an op's tensors.
    fn join_factors(&mut self, factors: &Factors, tensors: &[(usize, &[DimMap])]) {
        let sizes: Vec<u64> = factors.factors.iter().map(|factor| factor.size).collect();
        let first_factor = self.add_slots(&sizes);
        for &(first, maps) in tensors {
            for (slot, map) in (first..).zip(maps) {
                match map {
                    DimMap::Product(product) => {
                        let parts =
                            product.iter().filter(|&&factor| sizes[factor] > 1).map(|factor| first_factor + factor);
                        match parts.collect::<Vec<_>>() {
                            parts if parts.len() > 1 => self.products.push(Product { whole: slot, parts }),
                            parts => parts.into_iter().for_each(|part| _ = self.slots.union(slot, part)),
                        }
                    }
                    DimMap::Affine { terms, .. } => {
                        let (position, _) = terms[0];
                        self.shifted.push([slot, first_factor + position]);
                    }
                }
            }
        }
    }
}
