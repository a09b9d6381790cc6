//! Finds attention however it was spelt: a contraction of values with the softmax of a scaled and masked contraction.
//!
//! It walks back from the second contraction, through casts that widen and reshapes that keep the last dimension. Every value
//! on the way must have no other use, or the scores would be computed after all. The only rounding that it passes is that
//! of the finished weights to the type of the values, which the kernels are free to make.

use super::{Builder, unfuse};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::op::{Attention, Elementwise, MultiResultOp, Op, Reduction, Subscripts};
use tg_ir::types::{DType, Scalar, TensorType};

/// What a row of scores gives that has no softmax.
#[derive(Clone, Copy, PartialEq)]
enum Guard {
    None,
    /// Zeros if all its scores are -inf.
    Blind,
    /// Zeros also if a score is NaN or +inf.
    AnyNan,
}

/// What is done to the scores besides scaling them.
#[derive(Clone, Copy)]
enum Mask {
    /// Those where the bool is not `keeps` are replaced by `fill`.
    Replace {
        flags: ValueId,
        keeps: bool,
        fill: f64,
    },
    Add(ValueId),
}

pub struct Found {
    /// The two contractions.
    scores: ValueId,
    average: ValueId,
    /// Which operand of the second is the weights.
    weights: usize,
    scale: f64,
    /// Last first, each with the shape that it is applied in.
    masks: Vec<(Mask, Vec<u64>)>,
    guard: Guard,
}

struct Walk<'a> {
    graph: &'a Graph,
    results: &'a [ValueId],
    /// The values that would disappear.
    inside: Vec<ValueId>,
}

impl<'a> Walk<'a> {
    fn constant(&self, value: ValueId) -> Option<f64> {
        match &self.graph[value].op {
            Op::Constant(number) => Some(number.as_f64()),
            Op::Map(Elementwise::Broadcast) | Op::Reshape => self.constant(self.graph[value].operands[0]),
            _ => None,
        }
    }

    /// The value behind casts to f32 and reshapes that keep the rows.
    fn behind(&mut self, value: ValueId) -> ValueId {
        self.behind_casts_to(DType::F32, value)
    }

    /// The same, and behind casts to `dtype`.
    fn behind_casts_to(&mut self, dtype: DType, mut value: ValueId) -> ValueId {
        loop {
            self.inside.push(value);
            let node = &self.graph[value];
            let may_pass = match node.op {
                Op::Reshape => true,
                Op::Map(Elementwise::Cast) => [dtype, DType::F32].contains(&node.ty.dtype),
                _ => false,
            };
            let is_alike =
                |from: &TensorType| from.dtype.widened() == DType::F32 && from.shape.last() == node.ty.shape.last();
            if !may_pass || !is_alike(&self.graph[node.operands[0]].ty) {
                return value;
            }
            value = node.operands[0];
        }
    }

    fn map<const N: usize>(&mut self, value: ValueId, function: Elementwise) -> Option<[ValueId; N]> {
        let node = &self.graph[self.behind(value)];
        (node.op == Op::Map(function)).then(|| node.operands[..].try_into().ok())?
    }

    /// The operand of a reduction of each row.
    fn reduced(&mut self, value: ValueId, reduction: Reduction) -> Option<ValueId> {
        let node = &self.graph[self.behind(value)];
        let axes = vec![node.ty.rank().checked_sub(1)?];
        (node.op == Op::Reduce { reduction, axes }).then(|| self.behind(node.operands[0]))
    }

    /// `x` and the condition, if `value` is `where(condition, constant, x)`.
    fn unless(&mut self, value: ValueId, constant: f64) -> Option<(ValueId, ValueId)> {
        let [condition, then, otherwise] = self.map(value, Elementwise::Select)?;
        (self.constant(then)? == constant).then_some((otherwise, condition))
    }

    /// The scores, if `weights`, which multiply values of `dtype`, are their softmax.
    fn softmax(&mut self, weights: ValueId, dtype: DType) -> Option<(ValueId, Guard)> {
        let weights = self.behind_casts_to(dtype, weights);
        if let Some((plain, is_nan)) = self.unless(weights, 0.0) {
            let tested = self.map::<2>(is_nan, Elementwise::Ne)?.map(|operand| self.behind_casts_to(dtype, operand));
            (tested == [self.behind_casts_to(dtype, plain); 2]).then_some(())?;
            return Some((self.softmax(plain, dtype)?.0, Guard::AnyNan));
        }
        let [powers, total] = self.map(weights, Elementwise::Div)?;
        let [lowered] = self.map(powers, Elementwise::Exp)?;
        let [scores, top] = self.map(lowered, Elementwise::Sub)?;
        let (top, total, guard) = match (self.unless(top, 0.0), self.unless(total, 1.0)) {
            (Some((top, is_blind)), Some((total, same))) if is_blind == same => {
                let [tested, bound] = self.map(is_blind, Elementwise::Eq)?;
                (tested == top && self.constant(bound)? == f64::NEG_INFINITY).then_some((top, total, Guard::Blind))?
            }
            _ => (top, total, Guard::None),
        };
        let is_softmax = self.reduced(top, Reduction::Max)? == self.behind(scores)
            && self.reduced(total, Reduction::Sum)? == self.behind(powers);
        is_softmax.then_some((scores, guard))
    }

    /// Adds what is done between the first contraction and `value` to `found`.
    fn scores(&mut self, value: ValueId, found: &mut Found, depth: usize) -> Option<()> {
        let value = self.behind(value);
        let node = &self.graph[value];
        let onward = |this: &mut Self, scores: ValueId, found: &mut Found| {
            (depth > 0 && this.graph[scores].ty.shape == node.ty.shape)
                .then(|| this.scores(scores, found, depth - 1))?
        };
        match (&node.op, &node.operands[..]) {
            (Op::Contract(_), _) => {
                found.scores = value;
                Some(())
            }
            (Op::Map(function @ (Elementwise::Mul | Elementwise::Div)), &[a, b]) => {
                let is_first = *function == Elementwise::Mul && self.constant(a).is_some();
                let factor = self.constant(if is_first { a } else { b }).filter(|factor| factor.is_normal())?;
                found.scale *= if *function == Elementwise::Mul { factor } else { 1.0 / factor };
                onward(self, if is_first { b } else { a }, found)
            }
            // A scale that comes after a mask would scale that too.
            _ if found.scale != 1.0 => None,
            (Op::Map(Elementwise::Select), &[flags, then, otherwise]) => {
                let keeps = self.constant(otherwise).is_some();
                let fill =
                    self.constant(if keeps { otherwise } else { then }).filter(|&fill| fill <= Attention::HIDDEN)?;
                found.masks.push((Mask::Replace { flags, keeps, fill }, node.ty.shape.clone()));
                onward(self, if keeps { then } else { otherwise }, found)
            }
            (Op::Map(Elementwise::Add), &[a, b]) => [(a, b), (b, a)].into_iter().find_map(|(scores, bias)| {
                let before = (self.inside.len(), found.masks.len());
                found.masks.push((Mask::Add(bias), node.ty.shape.clone()));
                onward(self, scores, found).or_else(|| {
                    self.inside.truncate(before.0);
                    found.masks.truncate(before.1);
                    found.scale = 1.0;
                    None
                })
            }),
            _ => None,
        }
    }

    fn is_closed(&self, average: ValueId) -> bool {
        let stays_inside = |&value: &ValueId| {
            !self.results.contains(&value)
                && self.graph.users(value).all(|user| user == average || self.inside.contains(&user))
        };
        self.inside.iter().all(stays_inside)
    }
}

/// The attention that ends in the contraction `average`, if there is one.
pub fn find(graph: &Graph, results: &[ValueId], average: ValueId) -> Option<Found> {
    matches!(graph[average].op, Op::Contract(_)).then_some(())?;
    (0..2).find_map(|weights| {
        let mut walk = Walk { graph, results, inside: vec![] };
        let operand = graph[average].operands[weights];
        let (scores, guard) = walk.softmax(operand, graph[operand].ty.dtype)?;
        let mut found = Found { scores, average, weights, scale: 1.0, masks: vec![], guard };
        walk.scores(scores, &mut found, 6)?;
        (walk.is_closed(average) && found.sides(graph).is_some()).then_some(found)
    })
}

/// One of the two contractions, as a batch of products of a table's rows by its columns.
struct Side<'a> {
    subscripts: &'a Subscripts,
    /// The labels of the table, of which the first `batch` are the batch's.
    table: &'a [u8],
    batch: usize,
    /// The label that the table lacks.
    width: u8,
}

impl<'a> Side<'a> {
    /// `of_keys` and `of_queries` are the labels of the other two tensors.
    fn new(subscripts: &'a Subscripts, table: &'a [u8], of_keys: &[u8], of_queries: &[u8]) -> Option<Self> {
        let (key, rows) = table.split_last()?;
        let batch = rows.iter().take_while(|label| of_keys.contains(label)).count();
        let width = *of_keys.iter().find(|label| !table.contains(label))?;
        let fits = of_keys.contains(key) && of_keys.len() == batch + 2 && of_queries.len() == rows.len() + 1;
        (fits && rows.iter().chain([&width]).all(|label| of_queries.contains(label))).then_some(Self {
            subscripts,
            table,
            batch,
            width,
        })
    }

    fn of_keys(&self) -> Vec<u8> {
        [&self.table[..self.batch], &[self.table[self.table.len() - 1], self.width]].concat()
    }

    fn of_queries(&self) -> Vec<u8> {
        [&self.table[..self.table.len() - 1], &[self.width]].concat()
    }
}

fn reorder(builder: &mut Builder<Op>, value: ValueId, from: &[u8], to: &[u8]) -> ValueId {
    let order: Vec<usize> = to.iter().filter_map(|label| from.iter().position(|own| own == label)).collect();
    let ty = TensorType::new(
        builder.ty(value).dtype,
        order.iter().map(|&dim| builder.ty(value).shape[dim]).collect::<Vec<_>>(),
    );
    builder.add(Op::Transpose(order), &[value], ty)
}

/// A mask that broadcasts to `from`, as one that broadcasts to `to`, which has as many elements. It is expanded only where
/// dimensions that it has and lacks are merged.
fn refit(builder: &mut Builder<Op>, mask: ValueId, from: &[u64], to: &[u64]) -> ValueId {
    let TensorType { dtype, shape } = builder.ty(mask).clone();
    let mut own = [vec![1; from.len() - shape.len()], shape].concat();
    let (mut fitted, mut starts) = (to.to_vec(), [0, 0]);
    let product = |sizes: &[u64]| sizes.iter().product::<u64>();
    for end in 1..=from.len() {
        let Some(other) = (0..=to.len()).find(|&other| product(&to[..other]) == product(&from[..end])) else {
            continue;
        };
        if product(&own[starts[0]..end]) == 1 {
            fitted[starts[1]..other].fill(1);
        } else {
            own[starts[0]..end].copy_from_slice(&from[starts[0]..end]);
        }
        starts = [end, other];
    }
    let expanded = builder.add(Op::Map(Elementwise::Broadcast), &[mask], TensorType::new(dtype, own));
    builder.reshape(expanded, fitted)
}

impl Found {
    /// Both contractions, which operand of the first has the keys, and the sizes of attention's factors.
    fn sides<'a>(&self, graph: &'a Graph) -> Option<([Side<'a>; 2], usize, [u64; 6])> {
        let (first, second) = (&graph[self.scores], &graph[self.average]);
        let (Op::Contract(scores), Op::Contract(average)) = (&first.op, &second.op) else { return None };
        let keys = usize::from(!scores.operands[0].contains(scores.result.last()?));
        let sides = [
            Side::new(scores, &scores.result, &scores.operands[keys], &scores.operands[1 - keys])?,
            Side::new(average, &average.operands[self.weights], &average.operands[1 - self.weights], &average.result)?,
        ];
        let sizes = |side: &Side<'_>, node: &Node, table: &TensorType, operand: usize| {
            let ((count, rows), of_keys) = (table.shape.split_last()?, &graph[node.operands[operand]].ty);
            let halves = |dims: &[u64]| dims.split_last().map_or([1, 1], |(&last, rest)| [rest.iter().product(), last]);
            let ([b, g], [r, q]) = (halves(&rows[..side.batch]), halves(&rows[side.batch..]));
            let width =
                of_keys.shape[side.subscripts.operands[operand].iter().position(|&label| label == side.width)?];
            Some(([b, g, r, q, *count, width], of_keys.dtype))
        };
        let (own, dtype) = sizes(&sides[0], first, &first.ty, keys)?;
        let (other, same) = sizes(&sides[1], second, &graph[second.operands[self.weights]].ty, 1 - self.weights)?;
        let agrees = own[0] * own[1] == other[0] * other[1] && own[4..] == other[4..] && dtype == same;
        let queries = TensorType::new(dtype, [own[0], own[1], own[2], own[3], own[5]]);
        (agrees && dtype.is_float() && unfuse::has_kernel(&queries)).then_some((sides, keys, own))
    }

    /// Adds the op. `values` has the new number of each value of `graph`.
    pub fn build(&self, graph: &Graph, values: &[ValueId], builder: &mut Builder<Op>) -> ValueId {
        let ([first, second], keys, [b, g, r, q, k, d]) = self.sides(graph).expect("it was checked when it was found");
        let mut operand = |of: ValueId, side: &Side<'_>, number: usize, labels: Vec<u8>, shape: &[u64]| {
            let ordered = reorder(
                builder,
                values[graph[of].operands[number].index()],
                &side.subscripts.operands[number],
                &labels,
            );
            builder.reshape(ordered, shape)
        };
        let queries = operand(self.scores, &first, 1 - keys, first.of_queries(), &[b, g, r, q, d]);
        let keys = operand(self.scores, &first, keys, first.of_keys(), &[b, g, k, d]);
        let own_values = operand(self.average, &second, 1 - self.weights, second.of_keys(), &[b, g, k, d]);
        let (mask, zero) = (self.mask(values, builder, &[b, g, r, q, k]), builder.constant(Scalar::Int(0), DType::I32));
        let replaces = self.masks.iter().any(|mask| matches!(mask.0, Mask::Replace { .. }));
        let attention = Attention {
            is_guarded: self.guard != Guard::None,
            scale: Scalar::Float(self.scale),
            mask_replaces: replaces && builder.ty(mask).dtype != DType::Bool,
        };
        let operands = [queries, keys, own_values, mask, zero, zero];
        let [mut average, log_sum_exp] = builder.add_all(MultiResultOp::Attention(attention), &operands)[..] else {
            unreachable!("attention has two results")
        };
        if self.guard == Guard::AnyNan {
            // The log-sum-exp is below +inf unless the row's softmax is NaN.
            let infinity = builder.constant(Scalar::Float(f64::INFINITY), DType::F32);
            let is_defined = builder.map(Elementwise::Lt, &[log_sum_exp, infinity]);
            let nothing = builder.constant(Scalar::Float(0.0), builder.ty(average).dtype);
            average = builder.map(Elementwise::Select, &[is_defined, average, nothing]);
        }
        let (result, labels) = (&graph[self.average].ty, &second.subscripts.result);
        let size = |label: &u8| labels.iter().position(|own| own == label).map(|dim| result.shape[dim]);
        let average = builder.reshape(average, second.of_queries().iter().filter_map(size).collect::<Vec<_>>());
        let average = reorder(builder, average, &second.of_queries(), labels);
        if builder.ty(average) == result { average } else { builder.cast(average, result.dtype) }
    }

    /// All the masks as one: bools if they only hide scores, and otherwise what they add or put in a score's place.
    fn mask(&self, values: &[ValueId], builder: &mut Builder<Op>, table: &[u64]) -> ValueId {
        let only_hides = self.masks.iter().all(|mask| matches!(mask.0, Mask::Replace { fill: f64::NEG_INFINITY, .. }));
        let mut all = None;
        for (mask, shape) in self.masks.iter().rev() {
            let (Mask::Replace { flags: own, .. } | Mask::Add(own)) = *mask;
            let own = refit(builder, values[own.index()], shape, table);
            let joined =
                |builder: &mut Builder<Op>, function, own| all.map_or(own, |all| builder.map(function, &[all, own]));
            all = Some(match *mask {
                Mask::Add(_) => {
                    let bias = builder.cast(own, DType::F32);
                    joined(builder, Elementwise::Add, bias)
                }
                Mask::Replace { keeps, .. } if only_hides => {
                    let kept = if keeps { own } else { builder.map(Elementwise::Not, &[own]) };
                    joined(builder, Elementwise::And, kept)
                }
                Mask::Replace { keeps, fill, .. } => {
                    let [zero, fill] = [0.0, fill].map(|number| builder.constant(Scalar::Float(number), DType::F32));
                    let mut operands = [own, all.unwrap_or(zero), fill];
                    operands[1..].rotate_left(usize::from(!keeps));
                    builder.map(Elementwise::Select, &operands)
                }
            });
        }
        all.unwrap_or_else(|| builder.constant(Scalar::Int(1), DType::Bool))
    }
}
