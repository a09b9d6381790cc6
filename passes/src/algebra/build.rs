//! Adds terms for labelled tensors, with whatever reshapes and transposes they need.
//!
//! Each function gives `None` if its term cannot be had, as when it would have too many dimensions or elements. The rule
//! then does not apply.

use super::labels::{Label, Labelled};
use super::rewriter::Rewriter;
use super::terms::Term;
use crate::Interner;
use egg::Id;
use std::hash::Hash;
use tg_ir::op::{Elementwise, Op, Reduction, Stride, Subscripts};
use tg_ir::types::{DType, Scalar, TensorType};

/// Subscripts whose letters are in order of appearance, so that equal contractions are one term.
pub fn subscripts<L: Clone + Eq + Hash>(operands: &[&[L]], result: &[L]) -> Subscripts {
    let mut numbering = Interner::default();
    let mut letters = |labels: &[L]| -> Vec<u8> {
        let numbers = labels.iter().map(|label| numbering.insert_full(label.clone()).0);
        numbers.map(|number| (b'a'..=b'z').chain(b'A'..=b'Z').nth(number).unwrap_or(0)).collect()
    };
    Subscripts { operands: operands.iter().map(|labels| letters(labels)).collect(), result: letters(result) }
}

fn one_dim_each(labels: &[Label]) -> Vec<Vec<Label>> {
    labels.iter().map(|&label| vec![label]).collect()
}

/// Plain terms.
impl Rewriter<'_> {
    pub fn add(&mut self, op: Op, operands: &[Id], ty: TensorType) -> Option<Id> {
        let types: Vec<&TensorType> = operands.iter().map(|&operand| self.ty(operand)).collect();
        op.check(&types, &ty).ok()?;
        let class = self.terms.add(Term { op, ty, operands: operands.into(), when: self.when });
        self.terms[class].data.origin.get_or_insert(self.origin);
        Some(class)
    }

    pub fn reshape(&mut self, class: Id, shape: Vec<u64>) -> Option<Id> {
        let ty = TensorType::new(self.ty(class).dtype, shape);
        let mut operand = class;
        if let [Term { op: Op::Reshape, operands, when, .. }] = &self.terms[class].nodes[..]
            && *self.ty(class) != ty
            && self.can_reach(*when)
            && (self.terms[class].data.source.is_none() || *self.ty(operands[0]) == ty)
        {
            operand = operands[0];
        }
        if *self.ty(operand) == ty { Some(operand) } else { self.add(Op::Reshape, &[operand], ty) }
    }

    pub fn constant(&mut self, value: Scalar, dtype: DType) -> Option<Labelled> {
        let class = self.add(Op::Constant(value.cast(dtype.widened())), &[], TensorType::new(dtype, []))?;
        Some(Labelled { class, labels: Vec::new() })
    }
}

/// Labelled tensors.
impl Rewriter<'_> {
    fn shape_of(&self, dims: &[Vec<Label>]) -> Vec<u64> {
        dims.iter().map(|dim| self.labels.size(dim)).collect()
    }

    /// The tensor with these dimensions. One whose labels it lacks has size 1.
    fn arrange(&mut self, tensor: &Labelled, dims: &[Vec<Label>]) -> Option<Id> {
        let own = self.labels.leaves(&tensor.labels);
        let mut present = Vec::with_capacity(dims.len());
        for dim in dims {
            let common = self.labels.common(dim, &own);
            if !common.is_empty() && !self.labels.has_all(&own, dim) {
                return None;
            }
            present.push(common);
        }
        let wanted = present.concat();
        let mut class = tensor.class;
        if wanted != own {
            let order = wanted.iter().map(|label| own.iter().position(|other| other == label));
            let order = order.collect::<Option<Vec<usize>>>()?;
            class = self.reshape(class, self.shape_of(&one_dim_each(&own)))?;
            let ty = TensorType::new(self.ty(class).dtype, self.shape_of(&one_dim_each(&wanted)));
            class = self.add(Op::Transpose(order), &[class], ty)?;
        }
        self.reshape(class, self.shape_of(&present))
    }

    /// The class that holds `tensor` as `like` is held: in its type, its order and its shape.
    pub fn finish(&mut self, tensor: &Labelled, like: &Labelled) -> Option<Id> {
        let ty = self.ty(like.class).clone();
        let tensor = self.cast(tensor, ty.dtype)?;
        let tensor = self.broadcast(&tensor, &like.labels)?;
        let class = self.arrange(&tensor, &one_dim_each(&self.labels.leaves(&like.labels)))?;
        self.reshape(class, ty.shape)
    }

    pub fn cast(&mut self, tensor: &Labelled, dtype: DType) -> Option<Labelled> {
        let ty = self.ty(tensor.class);
        if ty.dtype == dtype {
            return Some(tensor.clone());
        }
        let class = self.add(Op::Map(Elementwise::Cast), &[tensor.class], TensorType::new(dtype, ty.shape.clone()))?;
        Some(Labelled { class, labels: tensor.labels.clone() })
    }

    /// The tensor with all of `labels`, which has those that it has already.
    pub fn broadcast(&mut self, tensor: &Labelled, labels: &[Label]) -> Option<Labelled> {
        if self.labels.has_all(&tensor.labels, labels) {
            return Some(tensor.clone());
        }
        self.map_over(Elementwise::Broadcast, &[tensor], self.labels.leaves(labels))
    }

    /// A function other than a cast. The result has the order of the operand with the most labels.
    pub fn map(&mut self, function: Elementwise, operands: &[&Labelled]) -> Option<Labelled> {
        let largest = operands.iter().rev().max_by_key(|operand| self.labels.size(&operand.labels))?;
        let labels = operands.iter().fold(largest.labels.clone(), |all, each| self.labels.union(&all, &each.labels));
        self.map_over(function, operands, labels)
    }

    fn map_over(&mut self, function: Elementwise, operands: &[&Labelled], labels: Vec<Label>) -> Option<Labelled> {
        let dims = one_dim_each(&labels);
        let mut classes = Vec::with_capacity(operands.len());
        for operand in operands {
            // Operands line up at their last dimensions, so they need none before their first label.
            let first = dims.iter().position(|dim| self.labels.has_any(&operand.labels, dim));
            classes.push(self.arrange(operand, &dims[first.unwrap_or(dims.len())..])?);
        }
        let dtypes: Vec<DType> = operands.iter().map(|operand| self.dtype(operand)).collect();
        let ty = TensorType::new(function.result(&dtypes)?, self.shape_of(&dims));
        Some(Labelled { class: self.add(Op::Map(function), &classes, ty)?, labels })
    }

    /// Sums over all labels but the `kept` ones.
    pub fn sum(&mut self, tensor: &Labelled, kept: &[Label], dtype: DType) -> Option<Labelled> {
        let own = self.labels.leaves(&tensor.labels);
        let labels = self.labels.common(&own, kept);
        let axes: Vec<usize> = (0..own.len()).filter(|&axis| !labels.contains(&own[axis])).collect();
        if axes.is_empty() {
            return self.cast(tensor, dtype);
        }
        let dims = one_dim_each(&own);
        let operand = self.arrange(tensor, &dims)?;
        let mut ty = TensorType::new(dtype, self.shape_of(&dims));
        for &axis in &axes {
            ty.shape[axis] = 1;
        }
        Some(Labelled { class: self.add(Op::Reduce { reduction: Reduction::Sum, axes }, &[operand], ty)?, labels })
    }

    /// The product of two tensors, summed over all labels but the `kept` ones, in whose order the result is.
    pub fn contract(&mut self, operands: [&Labelled; 2], kept: &[Label], dtype: DType) -> Option<Labelled> {
        let [left, right] = operands;
        let left = self.sum(left, &self.labels.union(kept, &right.labels), self.dtype(left))?;
        let right = self.sum(right, &self.labels.union(kept, &left.labels), self.dtype(right))?;
        let all = self.labels.union(&left.labels, &right.labels);
        let labels = self.labels.common(kept, &all);
        if labels.len() == all.len() {
            let left = self.cast(&left, dtype)?;
            let right = self.cast(&right, dtype)?;
            return self.map_over(Elementwise::Mul, &[&left, &right], labels);
        }
        let left_labels = self.labels.leaves(&left.labels);
        let right_labels = self.labels.leaves(&right.labels);
        let classes =
            [self.arrange(&left, &one_dim_each(&left_labels))?, self.arrange(&right, &one_dim_each(&right_labels))?];
        let op = Op::Contract(subscripts(&[&left_labels, &right_labels], &labels));
        let ty = TensorType::new(dtype, self.shape_of(&one_dim_each(&labels)));
        Some(Labelled { class: self.add(op, &classes, ty)?, labels })
    }

    /// A dimension for each label, but one for all of `positions` together, and the number of that one.
    fn dims_around(&self, labels: &[Label], positions: &[Label]) -> (Vec<Vec<Label>>, usize) {
        let positions = self.labels.leaves(positions);
        let dim = self.labels.leaves(labels).iter().position(|label| positions.contains(label)).unwrap_or(0);
        let mut dims = one_dim_each(&self.labels.without(labels, &positions));
        dims.insert(dim, positions);
        (dims, dim)
    }

    /// The dimensions of what `index` picks from a table of `table_dims`, along dimension `dim`.
    fn picked_dims(&self, table_dims: &[Vec<Label>], dim: usize, index: &Labelled) -> Vec<Vec<Label>> {
        let mut dims = table_dims.to_vec();
        dims.splice(dim..=dim, one_dim_each(&self.labels.without(&index.labels, &table_dims.concat())));
        dims
    }

    /// The elements at which the labels `positions`, as one number, are `index`. It is zero where that is out of range.
    pub fn gather(&mut self, table: &Labelled, positions: &[Label], index: &Labelled) -> Option<Labelled> {
        self.labels.has_all(&table.labels, positions).then_some(())?;
        let (table_dims, dim) = self.dims_around(&table.labels, positions);
        let index_dims = one_dim_each(&self.labels.leaves(&index.labels));
        let dims = self.picked_dims(&table_dims, dim, index);
        let operands = [self.arrange(table, &table_dims)?, self.arrange(index, &index_dims)?];
        let op = Op::Gather(subscripts(&[&table_dims, &index_dims], &dims));
        let ty = TensorType::new(self.dtype(table), self.shape_of(&dims));
        Some(Labelled { class: self.add(op, &operands, ty)?, labels: dims.concat() })
    }

    /// Adds `updates` to the elements that [`Self::gather`] would give, or replaces those.
    pub fn scatter(
        &mut self,
        base: &Labelled,
        positions: &[Label],
        index: &Labelled,
        updates: &Labelled,
        add: bool,
    ) -> Option<Labelled> {
        self.labels.has_all(&base.labels, positions).then_some(())?;
        let (base_dims, dim) = self.dims_around(&base.labels, positions);
        let index_dims = one_dim_each(&self.labels.leaves(&index.labels));
        let update_dims = self.picked_dims(&base_dims, dim, index);
        let updates = self.broadcast(updates, &update_dims.concat())?;
        let operands =
            [self.arrange(base, &base_dims)?, self.arrange(index, &index_dims)?, self.arrange(&updates, &update_dims)?];
        let op = Op::Scatter { subscripts: subscripts(&[&base_dims, &index_dims, &update_dims], &base_dims), add };
        let ty = self.ty(operands[0]).clone();
        Some(Labelled { class: self.add(op, &operands, ty)?, labels: base_dims.concat() })
    }

    /// The elements at which `positions`, as one number, is `start` plus `offsets`.
    pub fn slice(&mut self, tensor: &Labelled, positions: &[Label], start: u64, offsets: &[Label]) -> Option<Labelled> {
        self.labels.has_all(&tensor.labels, positions).then_some(())?;
        let (mut dims, dim) = self.dims_around(&tensor.labels, positions);
        let operand = self.arrange(tensor, &dims)?;
        dims[dim] = offsets.into();
        let mut strides = vec![Stride::WHOLE; dims.len()];
        strides[dim].start = start;
        let ty = TensorType::new(self.dtype(tensor), self.shape_of(&dims));
        Some(Labelled { class: self.add(Op::Slice(strides), &[operand], ty)?, labels: dims.concat() })
    }

    /// The inverse of [`Self::slice`], with zeros around.
    pub fn pad(&mut self, tensor: &Labelled, positions: &[Label], start: u64, offsets: &[Label]) -> Option<Labelled> {
        self.labels.has_all(&tensor.labels, offsets).then_some(())?;
        let (mut dims, dim) = self.dims_around(&tensor.labels, offsets);
        let operand = self.arrange(tensor, &dims)?;
        dims[dim] = positions.into();
        let mut before = vec![0; dims.len()];
        before[dim] = start;
        let dtype = self.dtype(tensor);
        let op = Op::Pad { before, value: Scalar::Int(0).cast(dtype.widened()) };
        let ty = TensorType::new(dtype, self.shape_of(&dims));
        Some(Labelled { class: self.add(op, &[operand], ty)?, labels: dims.concat() })
    }

    /// Makes `tensor` zero where `index` is outside `0..size`, as the lookup that it stands for is.
    pub fn zero_outside(&mut self, tensor: &Labelled, index: &Labelled, size: u64) -> Option<Labelled> {
        if self.is_within(index.class, size) {
            return Some(tensor.clone());
        }
        let index = self.cast(index, DType::I64)?;
        let first = self.constant(Scalar::Int(0), DType::I64)?;
        let end = self.constant(Scalar::Int(size as i64), DType::I64)?;
        let is_above = self.map(Elementwise::Le, &[&first, &index])?;
        let is_below = self.map(Elementwise::Lt, &[&index, &end])?;
        let is_inside = self.map(Elementwise::And, &[&is_above, &is_below])?;
        let zero = self.constant(Scalar::Int(0), self.dtype(tensor))?;
        self.map(Elementwise::Select, &[&is_inside, tensor, &zero])
    }
}
