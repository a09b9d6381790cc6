//! A slice or a lookup moves ahead of whatever is pointwise along its dimension, so that only its rows are computed.
//!
//! An op is pointwise along a dimension if that is one parallel factor, which its operands have as a whole dimension or
//! not at all. The selection passes an op only if no other use needs the op's other rows. Those ops are its **cone**.

use crate::algebra::build::subscripts;
use crate::algebra::labels::{Label, Labelled};
use crate::algebra::rewriter::{Definition, Rewriter};
use crate::algebra::terms::{PhaseAndStage, Term};
use egg::Id;
use std::collections::BTreeMap;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::op::{DimMap, Elementwise, FactorKind, Factors, GroupedMatmul, Op, Stride};
use tg_ir::types::{TensorType, strides};

/// The fuel of one selection.
const MAX_CONE: usize = 512;
/// A selection moves if it takes at most one row in so many.
const MIN_SHRINKAGE: u64 = 2;

/// `count` of `size` rows.
struct Selection {
    size: u64,
    count: u64,
    rows: Rows,
}

enum Rows {
    Strided(Stride),
    /// A vector of indices.
    LookedUp(Id),
}

/// Where a tensor has the rows: within dimension `dim`, each with `inner` consecutive positions.
#[derive(Clone, Copy, PartialEq, Eq)]
struct RowPosition {
    dim: usize,
    inner: u64,
}

/// What the cone so far needs of a value.
struct Demand {
    /// None if two uses differ.
    position: Option<RowPosition>,
    uses: usize,
}

struct ConeValue {
    position: RowPosition,
    /// For each operand, where it has the rows, if it does.
    operands: Vec<Option<RowPosition>>,
}

pub fn slice_first(rewriter: &mut Rewriter<'_>, _: Id, term: &Term) -> Vec<Id> {
    let Op::Slice(strides) = &term.op else { return Vec::new() };
    let shape = rewriter.ty(term.operands[0]).shape.clone();
    let mut dims: Vec<usize> = (0..shape.len()).collect();
    dims.sort_by_key(|&dim| std::cmp::Reverse(shape[dim] / term.ty.shape[dim]));
    let sliced = dims.into_iter().find_map(|dim| {
        let selection = Selection { size: shape[dim], count: term.ty.shape[dim], rows: Rows::Strided(strides[dim]) };
        let selected = selection.of_cone(rewriter, term.operands[0], dim)?;
        let mut others = strides.clone();
        others[dim] = Stride::WHOLE;
        let is_done = *rewriter.ty(selected) == term.ty && others.iter().all(|stride| stride.step == 1);
        if is_done { Some(selected) } else { rewriter.add(Op::Slice(others), &[selected], term.ty.clone()) }
    });
    Vec::from_iter(sliced)
}

pub fn look_up_first(rewriter: &mut Rewriter<'_>, class: Id, term: &Term) -> Vec<Id> {
    Vec::from_iter(looked_up_first(rewriter, class, term))
}

fn looked_up_first(rewriter: &mut Rewriter<'_>, class: Id, term: &Term) -> Option<Id> {
    let root = rewriter.define_root(class, term)?;
    let [table, index] = &root.operands[..] else { return None };
    let positions = rewriter.labels.without(&table.labels, &root.result.labels);
    let size = rewriter.labels.size(&positions);
    let picked = if rewriter.labels.has_any(&table.labels, &index.labels) {
        let is_pointwise = |op: &Op| matches!(op, Op::Map(_) | Op::Contract(_));
        let definition = rewriter.private_definitions(table, is_pointwise).pop()?;
        batched_lookup(rewriter, &definition, &positions, index, &root.result.labels)?
    } else {
        let dim = term.op.lookup_dim()?;
        let count = rewriter.labels.size(&index.labels);
        let rows = Rows::LookedUp(rewriter.reshape(index.class, vec![count])?);
        let class = Selection { size, count, rows }.of_cone(rewriter, table.class, dim)?;
        let mut dims = rewriter.labels.dims(&table.labels, &rewriter.ty(table.class).shape.clone())?;
        dims[dim].clone_from(&index.labels);
        Labelled { class, labels: dims.concat() }
    };
    let picked = rewriter.zero_outside(&picked, index, size)?;
    rewriter.finish(&picked, &root.result)
}

/// A lookup that takes other rows at each position of the table, as `take_along_axis` does, passes one op.
fn batched_lookup(
    rewriter: &mut Rewriter<'_>,
    definition: &Definition,
    positions: &[Label],
    index: &Labelled,
    result: &[Label],
) -> Option<Labelled> {
    let mut operands = definition.operands.clone();
    for operand in &mut operands {
        if rewriter.labels.has_any(&operand.labels, positions) {
            *operand = rewriter.gather(operand, positions, index)?;
        }
    }
    let dtype = rewriter.dtype(&definition.result);
    match definition.op {
        // A cast to its operand's own type is there to round.
        Op::Map(Elementwise::Cast) if rewriter.dtype(&operands[0]) == dtype => None,
        Op::Map(Elementwise::Cast) => rewriter.cast(&operands[0], dtype),
        Op::Map(function) => rewriter.map(function, &Vec::from_iter(&operands)),
        _ => rewriter.contract([&operands[0], &operands[1]], result, dtype),
    }
}

impl Selection {
    /// The selection along `dim` of a value of the source, made as early as it can be. None if it would pass only views.
    fn of_cone(&self, rewriter: &mut Rewriter<'_>, class: Id, dim: usize) -> Option<Id> {
        (self.count * MIN_SHRINKAGE <= self.size).then_some(())?;
        let source = rewriter.source;
        let graph = &source.entry.graph;
        let last = rewriter.terms[class].data.source?;
        let cone = self.cone(rewriter, last, RowPosition { dim, inner: 1 });
        cone.keys().any(|&value| !graph[value].op.is_view()).then_some(())?;

        let own_origin = rewriter.origin;
        let mut selected: BTreeMap<ValueId, Id> = BTreeMap::new();
        for (&value, member) in &cone {
            let node = &graph[value];
            rewriter.origin = node.origin;
            let mut operands = Vec::with_capacity(node.operands.len());
            for (operand, position) in node.operands.iter().zip(&member.operands) {
                let whole = source.classes[operand.index()];
                operands.push(match (selected.get(operand), position) {
                    (Some(&known), _) => known,
                    (None, Some(position)) => self.of_whole(rewriter, whole, *position)?,
                    (None, None) => whole,
                });
            }
            let op = match &node.op {
                Op::Contract(own) => Op::Contract(subscripts(&[&own.operands[0], &own.operands[1]], &own.result)),
                op => op.clone(),
            };
            selected.insert(value, rewriter.add(op, &operands, self.narrowed(&node.ty, member.position))?);
        }
        rewriter.origin = own_origin;
        selected.get(&last).copied()
    }

    /// Goes from `last` towards the inputs, so that all uses of a value are known when it is reached.
    fn cone(&self, rewriter: &Rewriter<'_>, last: ValueId, position: RowPosition) -> BTreeMap<ValueId, ConeValue> {
        let graph = &rewriter.source.entry.graph;
        let mut cone = BTreeMap::new();
        let mut demands = BTreeMap::from([(last, Demand { position: Some(position), uses: 1 })]);
        while let Some((value, demand)) = demands.pop_last().filter(|_| cone.len() < MAX_CONE) {
            let node = &graph[value];
            let is_needed_whole = rewriter.source.is_result[value.index()] || graph.users(value).count() > demand.uses;
            if is_needed_whole || !rewriter.can_reach(PhaseAndStage { phase: node.phase, stage: node.stage }) {
                continue;
            }
            let Some(position) = demand.position else { continue };
            let Some(operands) = self.operand_positions(graph, node, position) else { continue };
            for (&operand, &position) in node.operands.iter().zip(&operands).filter(|(_, position)| position.is_some())
            {
                let demand = demands.entry(operand).or_insert(Demand { position, uses: 0 });
                demand.uses += 1;
                demand.position = demand.position.filter(|_| demand.position == position);
            }
            cone.insert(value, ConeValue { position, operands });
        }
        cone
    }

    /// None unless the op is pointwise along the rows.
    fn operand_positions(&self, graph: &Graph, node: &Node, rows: RowPosition) -> Option<Vec<Option<RowPosition>>> {
        let types = graph.operand_types(node);
        match node.op {
            Op::Pin(_) | Op::Carry(_) | Op::Reshard => return None,
            _ if node.operands.is_empty() => return None,
            Op::Scatter { .. } if node.op.lookup_dim() == Some(rows.dim) => return None,
            // Its ids count the groups of the whole result.
            Op::Grouped(GroupedMatmul::Weights) if rows.dim == 0 => return None,
            Op::Reshape => return Some(vec![Some(self.before_reshape(&types[0].shape, &node.ty.shape, rows)?)]),
            _ => {}
        }
        let factors = Factors::of(&node.op, &types, &node.ty);
        let own_map = &factors.result[rows.dim];
        let DimMap::Product(product) = own_map else { return None };
        let [factor] = product[..] else { return None };
        (factors.factors[factor].kind == FactorKind::Parallel).then_some(())?;
        let mut positions = Vec::with_capacity(types.len());
        for maps in &factors.operands {
            let dim = maps.iter().position(|map| map.uses(factor));
            dim.is_none_or(|dim| maps[dim] == *own_map).then_some(())?;
            positions.push(dim.map(|dim| RowPosition { dim, ..rows }));
        }
        Some(positions)
    }

    /// None unless the rows lie within one dimension of the operand.
    fn before_reshape(&self, from: &[u64], to: &[u64], rows: RowPosition) -> Option<RowPosition> {
        let row_stride = strides(to)[rows.dim] * rows.inner;
        let dim_strides = strides(from);
        let has_rows = |&dim: &usize| {
            row_stride.is_multiple_of(dim_strides[dim])
                && (dim_strides[dim] * from[dim]).is_multiple_of(row_stride * self.size)
        };
        let dim = (0..from.len()).find(has_rows)?;
        Some(RowPosition { dim, inner: row_stride / dim_strides[dim] })
    }

    fn narrowed(&self, ty: &TensorType, position: RowPosition) -> TensorType {
        let mut ty = ty.clone();
        ty.shape[position.dim] = ty.shape[position.dim] / self.size * self.count;
        ty
    }

    /// Selects from a value that is computed whole.
    fn of_whole(&self, rewriter: &mut Rewriter<'_>, class: Id, position: RowPosition) -> Option<Id> {
        let whole = rewriter.ty(class).clone();
        let outer = whole.shape[position.dim] / self.size / position.inner;
        let mut ty = whole.clone();
        let sizes = [outer, self.size, position.inner];
        ty.shape.splice(position.dim..=position.dim, sizes.into_iter().filter(|&size| size > 1));
        let table = rewriter.reshape(class, ty.shape.clone())?;

        let dim = position.dim + usize::from(outer > 1);
        ty.shape[dim] = self.count;
        let selected = match self.rows {
            Rows::Strided(stride) => {
                let mut strides = vec![Stride::WHOLE; ty.rank()];
                strides[dim] = stride;
                rewriter.add(Op::Slice(strides), &[table], ty)?
            }
            Rows::LookedUp(indices) => {
                let labels: Vec<usize> = (0..ty.rank()).collect();
                let mut picked = labels.clone();
                picked[dim] = ty.rank();
                rewriter.add(Op::Gather(subscripts(&[&labels, &[ty.rank()]], &picked)), &[table, indices], ty)?
            }
        };
        rewriter.reshape(selected, self.narrowed(&whole, position).shape)
    }
}
