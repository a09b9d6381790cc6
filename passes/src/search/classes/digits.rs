//! Divides groups of dimensions into digits, and joins the digits into classes.
//!
//! A digit is known by its **outer size**, the product of the digits before it. Reshapes pass those sizes between a
//! product and its parts until nothing changes. Where two reshapes disagree, as 2 × 3 and 3 × 2 do, the first holds.

use super::groups::{DimensionGroups, Product};
use super::{ClassId, Digit};
use crate::Interner;
use petgraph::unionfind::UnionFind;

/// For each group, the outer sizes of its digits, in rising order. Each divides the next.
struct OuterSizes<'a> {
    groups: &'a DimensionGroups,
    of_group: Vec<Vec<u64>>,
}

impl OuterSizes<'_> {
    /// Says whether that gave the group a new digit.
    fn insert(&mut self, group: usize, outer: u64) -> bool {
        let size = self.groups.sizes[group];
        let known = &mut self.of_group[group];
        let Err(position) = known.binary_search(&outer) else { return false };
        let next = known.get(position).copied().unwrap_or(size);
        let fits =
            position > 0 && outer < size && outer.is_multiple_of(known[position - 1]) && next.is_multiple_of(outer);
        if fits {
            known.insert(position, outer);
        }
        fits
    }

    /// Each part of a product, with the product of the sizes of those before it.
    fn parts(&self, product: &Product) -> Vec<(usize, u64)> {
        let mut outer: u64 = 1;
        let mut parts = Vec::with_capacity(product.parts.len());
        for &part in &product.parts {
            parts.push((part, outer));
            outer = outer.saturating_mul(self.groups.sizes[part]);
        }
        parts
    }

    /// Says whether anything changed.
    fn reconcile(&mut self, product: &Product) -> bool {
        let mut has_changed = false;
        for (part, before) in self.parts(product) {
            for outer in self.of_group[part].clone() {
                has_changed |= self.insert(product.whole, before * outer);
            }
            for outer in self.of_group[product.whole].clone().into_iter().filter(|outer| outer.is_multiple_of(before)) {
                has_changed |= self.insert(part, outer / before);
            }
        }
        has_changed
    }
}

/// The digits of each group, and the number of classes.
pub fn digits_of_groups(groups: &DimensionGroups) -> (Vec<Vec<Digit>>, usize) {
    let undivided = groups.sizes.iter().map(|&size| if size > 1 { vec![1] } else { Vec::new() });
    let mut outer_sizes = OuterSizes { groups, of_group: undivided.collect() };
    while groups.products.iter().fold(false, |has_changed, product| outer_sizes.reconcile(product) | has_changed) {}

    let mut first_digits = Vec::with_capacity(groups.sizes.len());
    let mut digit_count = 0;
    for outers in &outer_sizes.of_group {
        first_digits.push(digit_count);
        digit_count += outers.len();
    }
    let digit =
        |group: usize, outer: u64| Some(first_digits[group] + outer_sizes.of_group[group].binary_search(&outer).ok()?);
    let mut pairs = Vec::new();
    for product in &groups.products {
        for (part, before) in outer_sizes.parts(product) {
            let outers = outer_sizes.of_group[part].iter();
            pairs.extend(outers.map(|&outer| digit(part, outer).zip(digit(product.whole, before * outer))));
        }
    }
    // An even split of a slice is nearly one of the whole, or one of the same heads if the whole is a fused projection.
    pairs.extend(groups.shifted.iter().map(|&[whole, part]| digit(whole, 1).zip(digit(part, 1))));
    let mut classes = UnionFind::new(digit_count);
    for (digit, other) in pairs.into_iter().flatten() {
        classes.union(digit, other);
    }

    let mut numbering = Interner::default();
    let mut lists = Vec::with_capacity(groups.sizes.len());
    for (group, outers) in outer_sizes.of_group.iter().enumerate() {
        let mut list = Vec::with_capacity(outers.len());
        for (place, outer) in outers.iter().enumerate() {
            let class = ClassId(numbering.insert_full(classes.find_mut(first_digits[group] + place)).0);
            list.push(Digit { class, size: outers.get(place + 1).unwrap_or(&groups.sizes[group]) / outer });
        }
        lists.push(list);
    }
    (lists, numbering.len())
}
