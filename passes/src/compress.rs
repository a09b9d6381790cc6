//! Compresses gradients before they are summed over devices. It changes results, so it is done only on request.
//!
//! Each device adds to its gradient what the last step's compression lost, its **error feedback** (Seide et al., 2014). To
//! give each device such a tensor of its own, a partial sum is seen as a **stack**, which has one more dimension for each
//! axis of the sum and is split along those. Only lowering can see it so, which is why this is no pass on modules.

use crate::pipeline::descendants;
use std::fmt;
use std::str::FromStr;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{AxisId, StorageId, ValueId};
use tg_ir::layout::{Layout, Mesh, Placement, ShardRanges};
use tg_ir::microbatch::Phase;
use tg_ir::module::{Entry, Module, Storage, StorageKind};
use tg_ir::op::{Elementwise, Op, Reduction, Subscripts};
use tg_ir::types::{DType, Scalar, TensorType};

/// A way to compress gradients, read from text such as `int8` or `top-k=0.01`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compression(Method);

/// A share is in millionths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Method {
    Bf16,
    Int8,
    TopK(u64),
    RandomK(u64),
}

const MILLION: u64 = 1_000_000;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "expected bf16, int8, top-k or random-k, the last two perhaps with a share above 0 and at most 1, as in top-k=0.01"
)]
pub struct CompressionError;

impl FromStr for Compression {
    type Err = CompressionError;

    fn from_str(text: &str) -> Result<Self, CompressionError> {
        let (name, share) = text.split_once('=').map_or((text, None), |(name, share)| (name, Some(share)));
        let millionths = || {
            let share = share.unwrap_or("0.01").parse::<f64>().ok().filter(|&share| share > 0.0 && share <= 1.0);
            share.map(|share| ((share * MILLION as f64).round() as u64).max(1)).ok_or(CompressionError)
        };
        Ok(Self(match (name, share) {
            ("bf16", None) => Method::Bf16,
            ("int8", None) => Method::Int8,
            ("top-k", _) => Method::TopK(millionths()?),
            ("random-k", _) => Method::RandomK(millionths()?),
            _ => return Err(CompressionError),
        }))
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Method::Bf16 => write!(f, "bf16"),
            Method::Int8 => write!(f, "int8"),
            Method::TopK(share) => write!(f, "top-k={}", share as f64 / MILLION as f64),
            Method::RandomK(share) => write!(f, "random-k={}", share as f64 / MILLION as f64),
        }
    }
}

/// A partitioned module with its gradients compressed, and with state for the error feedback.
pub fn compress(module: &Module, compression: Compression) -> Module {
    let (mesh, mut storage) = (module.placed_mesh().expect("the module is partitioned"), module.storage.clone());
    let rewrite = |entry: &Entry| {
        let (mut graph, mut values, mut writes) = (Graph::default(), Vec::<ValueId>::new(), Vec::new());
        for ((_, node), is_gradient) in entry.graph.nodes().zip(gradients(entry)) {
            let operands: Vec<ValueId> = node.operands.iter().map(|operand| values[operand.index()]).collect();
            let (graph, storage, writes) = (&mut graph, &mut storage, &mut writes);
            let mut writer = Writer { graph, storage, writes, mesh, like: node, compression };
            let compressed = is_gradient.then(|| writer.reduce(operands[0])).flatten();
            values.push(compressed.unwrap_or_else(|| graph.push(Node { operands, ..node.clone() })));
        }
        let mut entry = entry.with_graph(graph, |value| values[value.index()]);
        entry.writes.extend(writes);
        entry
    };
    let entries = module.entries.iter().map(rewrite).collect();
    Module { entries, storage, files: module.files.clone(), mesh: module.mesh.clone() }
}

/// For each value, whether it is the sum over devices of a matrix that the backward pass has made for an update alone.
fn gradients(entry: &Entry) -> Vec<bool> {
    let (graph, is_backward) = (&entry.graph, descendants(&entry.graph, |node| node.phase == Phase::Backward));
    let is_written = graph.needed_by(entry.writes.iter().map(|write| write.1));
    let multiplying = graph.nodes().filter(|(_, node)| {
        node.phase == Phase::Backward && (node.op.is_matmul() || matches!(node.op, Op::Scatter { .. }))
    });
    let is_passed_back = graph.needed_by(multiplying.flat_map(|(_, node)| node.operands.iter().copied()));
    let owes = |node: &Node| node.layout.as_ref().and_then(Layout::partial_reduction);
    let is_gradient = |(value, node): (ValueId, &Node)| {
        let (at, is_matrix) = (value.index(), node.ty.shape.iter().filter(|&&size| size > 1).count() > 1);
        let sums =
            node.op == Op::Reshard && owes(&graph[node.operands[0]]) == Some(Reduction::Sum) && owes(node).is_none();
        let is_narrow = node.ty.dtype.widened() == DType::F32;
        sums && is_matrix
            && is_narrow
            && node.ty.elements() > 0
            && is_backward[at]
            && is_written[at]
            && !is_passed_back[at]
    };
    graph.nodes().map(is_gradient).collect()
}

/// Writes what takes the place of one sum.
struct Writer<'a> {
    graph: &'a mut Graph,
    storage: &'a mut Vec<Storage>,
    writes: &'a mut Vec<(StorageId, ValueId)>,
    mesh: &'a Mesh,
    /// The change of layout that made the sum.
    like: &'a Node,
    compression: Compression,
}

/// A shape with a layout.
#[derive(Clone)]
struct Form {
    shape: Vec<u64>,
    layout: Layout,
}

impl Form {
    fn sized(&self, dim: usize, size: u64) -> Self {
        let mut shape = self.shape.clone();
        shape[dim] = size;
        Self { shape, layout: self.layout.clone() }
    }

    /// With `part` on each axis that cuts one of `dims`.
    fn joined(&self, dims: std::ops::Range<usize>, part: &Placement) -> Self {
        let join = |own: &Placement| {
            if matches!(own, Placement::Split { dim, .. } if dims.contains(dim)) { part.clone() } else { own.clone() }
        };
        Self { shape: self.shape.clone(), layout: Layout(self.layout.0.iter().map(join).collect()) }
    }

    /// With `leading` dimensions, which nothing cuts, in the place of the first `dropped`.
    fn led_by(&self, leading: &[u64], dropped: usize) -> Self {
        let shift = |part: &Placement| match part {
            Placement::Split { dim, cut } => Placement::Split { dim: dim + leading.len() - dropped, cut: cut.clone() },
            other => other.clone(),
        };
        Self {
            shape: [leading, &self.shape[dropped..]].concat(),
            layout: Layout(self.layout.0.iter().map(shift).collect()),
        }
    }
}

impl Writer<'_> {
    fn form(&self, value: ValueId) -> Form {
        let Node { ty, layout, .. } = &self.graph[value];
        Form { shape: ty.shape.clone(), layout: layout.clone().expect("the module is partitioned") }
    }

    fn add(&mut self, op: Op, operands: &[ValueId], dtype: DType, form: &Form) -> ValueId {
        let (ty, layout) = (TensorType::new(dtype, form.shape.clone()), Some(form.layout.clone()));
        self.graph.push(Node { op, operands: operands.into(), ty, layout, ..self.like.clone() })
    }

    /// An op that keeps the element type of its first operand.
    fn alter(&mut self, op: Op, operands: &[ValueId], form: &Form) -> ValueId {
        self.add(op, operands, self.graph[operands[0]].ty.dtype, form)
    }

    /// A function whose result is like its first operand.
    fn map(&mut self, function: Elementwise, operands: &[ValueId]) -> ValueId {
        self.alter(Op::Map(function), operands, &self.form(operands[0]))
    }

    fn cast(&mut self, value: ValueId, dtype: DType) -> ValueId {
        if self.graph[value].ty.dtype == dtype {
            value
        } else {
            self.add(Op::Map(Elementwise::Cast), &[value], dtype, &self.form(value))
        }
    }

    fn reshard(&mut self, value: ValueId, layout: &Layout) -> ValueId {
        let form = self.form(value);
        if form.layout == *layout {
            value
        } else {
            self.alter(Op::Reshard, &[value], &Form { layout: layout.clone(), ..form })
        }
    }

    fn whole(&self, shape: &[u64]) -> Form {
        Form { shape: shape.into(), layout: Layout::replicated(self.mesh) }
    }

    fn number(&mut self, number: Scalar, dtype: DType) -> ValueId {
        self.add(Op::Constant(number.cast(dtype)), &[], dtype, &self.whole(&[]))
    }

    fn zeros(&mut self, form: &Form) -> ValueId {
        let zero = self.number(Scalar::Int(0), DType::F32);
        self.alter(Op::Map(Elementwise::Broadcast), &[zero], form)
    }

    /// New state of the compiler's own, and its value.
    fn state(&mut self, dtype: DType, form: &Form) -> (StorageId, ValueId) {
        let (id, ty) = (StorageId::new(self.storage.len()), TensorType::new(dtype, form.shape.clone()));
        let number = self.storage.iter().filter(|stored| stored.name.starts_with("__")).count();
        let (name, layout) = (format!("__{}.{number}", self.compression), Some(form.layout.clone()));
        self.storage.push(Storage { name, kind: StorageKind::State, ty, origin: self.like.origin, pin: None, layout });
        (id, self.add(Op::Read(id), &[], dtype, form))
    }

    /// Has `squeeze` compress an f32 value with its feedback. That gives its result, and what it has lost.
    fn with_feedback<T>(&mut self, value: ValueId, squeeze: impl FnOnce(&mut Self, ValueId) -> (T, ValueId)) -> T {
        let (id, feedback) = self.state(DType::F32, &self.form(value));
        let corrected = self.map(Elementwise::Add, &[value, feedback]);
        let (result, lost) = squeeze(self, corrected);
        self.writes.push((id, lost));
        result
    }

    /// The sum of a partial value, unless this compression would not make it smaller.
    fn reduce(&mut self, partial: ValueId) -> Option<ValueId> {
        let (form, dtype, target) = (self.form(partial), self.like.ty.dtype, self.like.layout.clone()?);
        let axes: Vec<AxisId> =
            form.layout.placements().filter(|(_, part)| matches!(part, Placement::Partial(_))).map(|it| it.0).collect();
        let sizes: Vec<u64> = axes.iter().map(|&axis| self.mesh.size(axis) as u64).collect();
        let mut stack = form.led_by(&sizes, 0);
        for (dim, &axis) in axes.iter().enumerate() {
            stack.layout.0[axis.index()] =
                Placement::split(dim, ShardRanges::even(sizes[dim], &[], sizes[dim] as usize));
        }
        let (depth, uncut) = (axes.len(), (0..form.shape.len()).filter(|&dim| form.layout.splits(dim).is_empty()));
        let along = depth + uncut.max_by_key(|&dim| form.shape[dim])?;
        let count = |share: u64| (stack.shape[along] * share).div_ceil(MILLION);
        if sizes.contains(&1) || self.compression.0 == Method::Bf16 && dtype != DType::F32 {
            return None;
        }
        let terms = self.alter(Op::Reshape, &[partial], &stack);
        let terms = self.cast(terms, DType::F32);
        let sum = match self.compression.0 {
            Method::Bf16 => self.with_feedback(terms, |this, terms| {
                let narrow = this.cast(terms, DType::Bf16);
                let kept = this.cast(narrow, DType::F32);
                (this.alter(Op::Reshape, &[narrow], &form), this.map(Elementwise::Sub, &[terms, kept]))
            }),
            Method::Int8 => self.in_bytes(terms, &axes, along, &target),
            Method::TopK(share) => self.largest(terms, depth, along, count(share)),
            Method::RandomK(share) => self.sampled(terms, depth, along, count(share)),
        };
        let sum = self.reshard(sum, &target);
        Some(self.cast(sum, dtype))
    }

    /// An f32 value in another layout, to which it goes as bytes with a scale for each row along one dimension.
    fn send_bytes(&mut self, value: ValueId, along: usize, to: &Form) -> ValueId {
        use Elementwise::{Abs, Add, Div, Lt, Max, Mul, Select, Sub};
        let rows = |form: &Form, part| form.joined(along..along + 1, part).sized(along, 1);
        let [bytes, scale] = self.with_feedback(value, |this, value| {
            let [top, least, zero, down, up] = [127.0, f32::MIN_POSITIVE.into(), 0.0, -0.5, 0.5]
                .map(|number| this.number(Scalar::Float(number), DType::F32));
            let (form, size) = (this.form(value), this.map(Abs, &[value]));
            let greatest = Op::Reduce { reduction: Reduction::Max, axes: vec![along] };
            let greatest = this.alter(greatest, &[size], &rows(&form, &Placement::Partial(Reduction::Max)));
            let greatest = this.reshard(greatest, &rows(&form, &Placement::Replicated).layout);
            let scale = this.map(Div, &[greatest, top]);
            let scale = this.map(Max, &[scale, least]);
            let (steps, is_negative) =
                (this.map(Div, &[value, scale]), this.add(Op::Map(Lt), &[value, zero], DType::Bool, &form));
            let half = this.add(Op::Map(Select), &[is_negative, down, up], DType::F32, &form);
            let nearest = this.map(Add, &[steps, half]);
            let bytes = this.cast(nearest, DType::I8);
            let kept = this.cast(bytes, DType::F32);
            let kept = this.map(Mul, &[kept, scale]);
            ([bytes, scale], this.map(Sub, &[value, kept]))
        });
        let (bytes, scale) =
            (self.reshard(bytes, &to.layout), self.reshard(scale, &rows(to, &Placement::Replicated).layout));
        let wide = self.cast(bytes, DType::F32);
        self.map(Mul, &[wide, scale])
    }

    /// Each device sums a piece of all terms, and the sum is compressed again if it has to be gathered.
    fn in_bytes(&mut self, terms: ValueId, axes: &[AxisId], along: usize, target: &Layout) -> ValueId {
        let (depth, stack) = (axes.len(), self.form(terms));
        let target = Form { shape: stack.shape[depth..].into(), layout: target.clone() };
        let mut pieces = target.clone();
        if pieces.layout.0[axes[0].index()] == Placement::Replicated && pieces.layout.splits(along - depth).is_empty() {
            pieces.layout.0[axes[0].index()] =
                Placement::split(along - depth, ShardRanges::even(stack.shape[along], &[], self.mesh.size(axes[0])));
        }
        let terms = self.send_bytes(terms, along, &pieces.led_by(&stack.shape[..depth], 0));
        let summing = Op::Reduce { reduction: Reduction::Sum, axes: (0..depth).collect() };
        let sum = self.alter(summing, &[terms], &pieces.led_by(&vec![1; depth], 0));
        let sum = self.alter(Op::Reshape, &[sum], &pieces);
        if pieces.layout == target.layout { sum } else { self.send_bytes(sum, along - depth, &target) }
    }

    /// Takes some elements out of each row: gives them, and the rest. `ids` has the dimensions with these labels.
    fn pick(&mut self, terms: ValueId, along: usize, ids: ValueId, id_labels: &[u8]) -> (ValueId, ValueId) {
        let (stack, [rows, picked]) = (self.form(terms), labels(self.graph[terms].ty.rank(), along));
        let count = self.graph[ids].ty.shape[id_labels.iter().position(|&label| label == picked[along]).unwrap_or(0)];
        let (operands, few) = (vec![rows.clone(), id_labels.into()], stack.sized(along, count));
        let values = self.alter(
            Op::Gather(Subscripts { operands: operands.clone(), result: picked.clone() }),
            &[terms, ids],
            &few,
        );
        let (subscripts, zeros) =
            (Subscripts { operands: [operands, vec![picked]].concat(), result: rows }, self.zeros(&few));
        (values, self.alter(Op::Scatter { subscripts, add: false }, &[terms, ids, zeros], &stack))
    }

    /// Zeros like one term of a stack, to which `values` are added.
    fn spread(&mut self, stack: &Form, depth: usize, along: usize, [ids, values]: [(ValueId, Vec<u8>); 2]) -> ValueId {
        let [rows, _] = labels(stack.shape.len(), along);
        let (result, form) =
            (rows[depth..].to_vec(), stack.joined(0..depth, &Placement::Replicated).led_by(&[], depth));
        let (subscripts, zeros) =
            (Subscripts { operands: vec![result.clone(), ids.1, values.1], result }, self.zeros(&form));
        self.alter(Op::Scatter { subscripts, add: true }, &[zeros, ids.0, values.0], &form)
    }

    /// Each device sends the `count` elements of each row that are furthest from zero, with their places.
    fn largest(&mut self, terms: ValueId, depth: usize, along: usize, count: u64) -> ValueId {
        let (stack, [_, picked]) = (self.form(terms), labels(self.graph[terms].ty.rank(), along));
        let sent = self.with_feedback(terms, |this, terms| {
            let sizes = this.map(Elementwise::Abs, &[terms]);
            let ids = this.add(Op::TopK { axis: along }, &[sizes], DType::I32, &stack.sized(along, count));
            let (values, rest) = this.pick(terms, along, ids, &picked);
            ([ids, values], rest)
        });
        let gathered =
            sent.map(|own| (self.reshard(own, &stack.joined(0..depth, &Placement::Replicated).layout), picked.clone()));
        self.spread(&stack, depth, along, gathered)
    }

    /// All devices sum the same `count` evenly spaced elements of each row, from a start that is random in each step.
    fn sampled(&mut self, terms: ValueId, depth: usize, along: usize, count: u64) -> ValueId {
        use Elementwise::{Add, Hash, Mod, Mul};
        let (stack, [_, picked]) = (self.form(terms), labels(self.graph[terms].ty.rank(), along));
        let (id, step) = self.state(DType::I64, &self.whole(&[]));
        let [one, key, size, stride] = [1, id.index() as u64, stack.shape[along], stack.shape[along] / count]
            .map(|number| self.number(Scalar::Int(number as i64), DType::I64));
        let next = self.map(Add, &[step, one]);
        self.writes.push((id, next));
        let (random, places) =
            (self.map(Hash, &[key, step]), self.add(Op::Iota, &[], DType::I64, &self.whole(&[count])));
        let (start, places) = (self.map(Mod, &[random, size]), self.map(Mul, &[places, stride]));
        let places = self.map(Add, &[places, start]);
        let ids = self.map(Mod, &[places, size]);
        let values = self.with_feedback(terms, |this, terms| this.pick(terms, along, ids, &picked[along..=along]));
        let [owed, summed] = [Placement::Partial(Reduction::Sum), Placement::Replicated]
            .map(|part| stack.sized(along, count).joined(0..depth, &part).led_by(&[], depth));
        let values = self.alter(Op::Reshape, &[values], &owed);
        let values = self.reshard(values, &summed.layout);
        self.spread(&stack, depth, along, [(ids, vec![picked[along]]), (values, picked[depth..].into())])
    }
}

/// The labels of a stack, and of what is picked from it along one dimension.
fn labels(rank: usize, along: usize) -> [Vec<u8>; 2] {
    let picked: Vec<u8> = (b'a'..).take(rank).collect();
    [(0..rank).map(|dim| if dim == along { b'z' } else { picked[dim] }).collect(), picked]
}
