//! **Dimension classes**: the dimensions of all tensors that one split passes through without a reshard.
//!
//! They come of following factors through the graph with a union-find. In a transformer the batch, the sequence, the
//! hidden size, the heads, the MLP's width and the vocabulary each come out as a class, and have no names here.
//!
//! A reshape may merge dimensions or divide one, so a dimension is a product of **digits**, and it is digits that have
//! classes. If `[4, 512, 768]` is reshaped to `[2048, 12, 64]`, the rows of the matrix have the digits 4 and 512, and
//! every dimension of 768 that meets this one has the digits 12 and 64.
//!
//! | Module | Does |
//! | --- | --- |
//! | `groups` | joins the dimensions that are one factor of some op |
//! | `digits` | divides those into digits, and joins the digits |
//! | `kinds` | tells which classes are a batch, a weight's or an expert's, for the words of a strategy |

mod digits;
mod groups;
mod kinds;

pub use kinds::{ClassKind, ClassKinds};

use crate::Interner;
use groups::DimensionGroups;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Phase;
use tg_ir::module::Module;
use tg_ir::op::{DimMap, Factors, Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClassId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digit {
    pub class: ClassId,
    pub size: u64,
}

pub struct DimensionClasses {
    groups: DimensionGroups,
    /// For each group, the number of its list of digits.
    list_of_group: Vec<usize>,
    digit_lists: Interner<Vec<Digit>>,
    pub count: usize,
}

impl DimensionClasses {
    pub fn of(module: &Module) -> Self {
        let _span = tracing::info_span!("dimension_classes").entered();
        let groups = DimensionGroups::of(module);
        let (lists, count) = digits::digits_of_groups(&groups);
        let mut digit_lists = Interner::default();
        let list_of_group = lists.into_iter().map(|list| digit_lists.insert_full(list).0).collect();
        let mut classes = Self { groups, list_of_group, digit_lists, count };
        classes.merge_layers(module);
        classes
    }

    /// The digits of a value's dimension, outermost first. One of size 1 has none.
    pub fn digits(&self, entry: usize, value: ValueId, dim: usize) -> &[Digit] {
        &self.digit_lists[self.list_number(entry, value, dim)]
    }

    /// A number that two dimensions share if they have the same digits.
    pub fn list_number(&self, entry: usize, value: ValueId, dim: usize) -> usize {
        self.list_of_group[self.groups.group(entry, value, dim)]
    }

    /// Whether an input or a stored tensor goes into a value. The classes of any other mean nothing.
    pub fn has_data(&self, entry: usize, value: ValueId) -> bool {
        self.groups.has_data[entry][value.index()]
    }

    /// The digits of each of the `factors` of the op that computes `value`.
    pub fn factor_digits(&self, module: &Module, entry: usize, value: ValueId, factors: &Factors) -> Vec<&[Digit]> {
        let operands = module.entries[entry].graph[value].operands.iter().copied().zip(&factors.operands);
        let mut digits: Vec<&[Digit]> = vec![&[]; factors.factors.len()];
        for (tensor, maps) in
            operands.chain([(value, &factors.result)]).filter(|&(tensor, _)| self.has_data(entry, tensor))
        {
            for (dim, map) in maps.iter().enumerate() {
                if let DimMap::Product(product) = map
                    && let [factor] = product[..]
                {
                    digits[factor] = self.digits(entry, tensor, dim);
                }
            }
        }
        digits
    }

    /// Each layer has a class of its own for its heads and for its MLP's width. This joins the classes that are the same
    /// factors of the same matmuls, unless one matmul has both, as it does along a chain of square weights.
    fn merge_layers(&mut self, module: &Module) {
        let mut op_numbering = Interner::default();
        let mut appearances: Vec<BTreeSet<(usize, usize, usize)>> = vec![BTreeSet::new(); self.count];
        let mut companions: Vec<BTreeSet<ClassId>> = vec![BTreeSet::new(); self.count];
        for (number, entry) in module.entries.iter().enumerate() {
            let is_compared = |op: &Op| op.is_matmul() || op.lookup_dim().is_some() || matches!(op, Op::TopK { .. });
            for (value, node) in
                entry.graph.nodes().filter(|(_, node)| node.phase == Phase::Forward && is_compared(&node.op))
            {
                let types = entry.graph.operand_types(node);
                let digits = self.factor_digits(module, number, value, &Factors::of(&node.op, &types, &node.ty));
                let (op, _) = op_numbering.insert_full((&node.op, types));
                for (factor, of_factor) in digits.iter().enumerate() {
                    for (place, digit) in of_factor.iter().enumerate() {
                        appearances[digit.class.0].insert((op, factor, place));
                        companions[digit.class.0].extend(digits.iter().copied().flatten().map(|other| other.class));
                    }
                }
            }
        }

        let mut merged_by_appearance: FxHashMap<&BTreeSet<_>, Vec<Vec<ClassId>>> = FxHashMap::default();
        let mut representatives: Vec<ClassId> = (0..self.count).map(ClassId).collect();
        for class in (0..self.count).filter(|&class| !appearances[class].is_empty()) {
            let sets = merged_by_appearance.entry(&appearances[class]).or_default();
            match sets.iter_mut().find(|members| members.iter().all(|member| !companions[class].contains(member))) {
                Some(members) => {
                    representatives[class] = members[0];
                    members.push(ClassId(class));
                }
                None => sets.push(vec![ClassId(class)]),
            }
        }
        let mut merged_lists = Interner::default();
        let mut new_numbers = Vec::with_capacity(self.digit_lists.len());
        for list in &self.digit_lists {
            let merged: Vec<Digit> =
                list.iter().map(|&digit| Digit { class: representatives[digit.class.0], ..digit }).collect();
            new_numbers.push(merged_lists.insert_full(merged).0);
        }
        self.list_of_group.iter_mut().for_each(|list| *list = new_numbers[*list]);
        self.digit_lists = merged_lists;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tg_ir::op::Op;

    /// For each input, its dimensions as the letters of their classes with the sizes of their digits.
    fn classes_of_inputs(source: &str) -> Vec<String> {
        let module = crate::simplify::simplify(&tg_frontend::compile("small.tg", source, &Default::default()).unwrap());
        let classes = DimensionClasses::of(&module);
        let mut letters = Interner::default();
        let mut inputs: Vec<_> =
            module.entries[0].graph.nodes().filter(|(_, node)| matches!(node.op, Op::Input(_))).collect();
        inputs.sort_by_key(|(_, node)| node.op.clone());
        let mut spelt =
            |digit: &Digit| format!("{}{}", (b'a' + letters.insert_full(digit.class).0 as u8) as char, digit.size);
        let mut texts = Vec::new();
        for (value, node) in inputs {
            let dims =
                (0..node.ty.rank()).map(|dim| classes.digits(0, value, dim).iter().map(&mut spelt).collect::<String>());
            texts.push(dims.collect::<Vec<_>>().join(" "));
        }
        texts
    }

    #[test]
    fn a_reshape_divides_dimensions_into_digits() {
        let source = "entry main(x: f32[4, 6, 8], y: f32[24, 8], z: f32[24, 2, 4]) {
            output r = reshape(reshape(x, [24, 8]) + y, [24, 2, 4]) * z;
        }";
        assert_eq!(classes_of_inputs(source), ["a4 b6 c2d4", "a4b6 c2d4", "a4b6 c2 d4"]);
    }

    #[test]
    fn a_shared_iota_does_not_join_unrelated_dimensions() {
        let source =
            "entry main(x: f32[8], y: f32[8]) { let i = iota(8, dtype: f32); output a = x + i; output b = y + i; }";
        assert_eq!(classes_of_inputs(source), ["a8", "b8"]);
    }

    #[test]
    fn a_class_passes_through_slices() {
        let source = "entry main(x: f32[10], y: f32[8]) { output a = x[2:] + x[:-2] + y; }";
        assert_eq!(classes_of_inputs(source), ["a10", "a8"]);
    }

    #[test]
    fn like_layers_share_their_classes_but_one_matmul_keeps_its_two() {
        let source = "entry main(x: f32[3, 8], u: f32[8, 5], d: f32[5, 8], v: f32[8, 5], e: f32[5, 8]) {
            let h = x + relu(x @ u) @ d;
            output y = h + relu(h @ v) @ e;
        }";
        assert_eq!(classes_of_inputs(source), ["a3 b8", "b8 c5", "c5 b8", "b8 c5", "c5 b8"]);
        let chain = "entry main(x: f32[3, 8], a: f32[8, 8], b: f32[8, 8], c: f32[8, 8], d: f32[8, 8]) {
            output y = relu(relu(relu(x @ a) @ b) @ c) @ d;
        }";
        assert_eq!(classes_of_inputs(chain), ["a3 b8", "b8 c8", "c8 d8", "d8 c8", "c8 e8"]);
    }
}
