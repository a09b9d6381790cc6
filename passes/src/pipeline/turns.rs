//! Cuts an entry's batch into micro-batches.
//!
//! What depends on both the batch and stored tensors is computed in **turns**, one micro-batch at a time. A sum over the
//! batch becomes a total over the turns, which is gradient accumulation. Everything else can be had whole or in parts,
//! whichever is asked for: a count of labels is made whole before the first turn, and a dropout mask a part at a time.

use super::batch::{self, Digit, Passage, part_type, passage};
use super::{descendants, is_fleeting, weights};
use crate::simplify::prune;
use rustc_hash::FxHashMap;
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::{Carry, MicroBatching, Phase};
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op, Reduction, Subscripts};
use tg_ir::types::{DType, Scalar, TensorType};

/// An op that needs the whole batch, where a matmul still has to come after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mixes(pub Origin);

/// When a value of the source can be had.
#[derive(Clone, Debug)]
enum Time {
    /// Before the turns, or a part at a time.
    Any,
    InTurns(Passage),
    /// After the turns, because of this op.
    After(Origin),
}

struct Cutter<'a> {
    source: &'a Graph,
    count: u64,
    graph: Graph,
    /// The origin and the phase of the nodes that are added next.
    origin: Origin,
    phase: Phase,
    whole: Vec<Option<ValueId>>,
    /// Each value as a turn sees it: a part, or all of it.
    parts: FxHashMap<(ValueId, Option<Digit>), ValueId>,
    times: Vec<Time>,
    known: FxHashMap<(Op, TensorType), ValueId>,
}

pub fn cut(entry: &Entry, turns: MicroBatching) -> Result<Entry, Mixes> {
    let source = &entry.graph;
    let Some((_, first)) = source.nodes().next() else { return Ok(entry.clone()) };
    let mut cutter = Cutter {
        source,
        count: turns.count,
        graph: Graph::default(),
        origin: first.origin,
        phase: Phase::Setup,
        whole: vec![None; source.len()],
        parts: FxHashMap::default(),
        times: times(entry, turns.count)?,
        known: FxHashMap::default(),
    };
    source.nodes().for_each(|(value, node)| cutter.visit(value, node));
    let results: FxHashMap<ValueId, ValueId> = entry.results().map(|result| (result, cutter.whole(result))).collect();
    let entry = Entry { micro_batching: Some(turns), ..entry.with_graph(cutter.graph, |result| results[&result]) };
    Ok(in_order_of_phases(&prune(&entry)))
}

fn times(entry: &Entry, count: u64) -> Result<Vec<Time>, Mixes> {
    let (graph, digits) = (&entry.graph, batch::follow(entry, count));
    // With nothing stored, there is nothing to do in turns but what comes of the inputs.
    let is_heavy = descendants(graph, |node| matches!(node.op, Op::Read(_)) || node.op.is_matmul());
    let (mut times, mut is_batched) =
        (Vec::<Time>::with_capacity(graph.len()), Vec::<bool>::with_capacity(graph.len()));
    for (value, node) in graph.nodes() {
        let digit = |at: usize| match &times[node.operands[at].index()] {
            Time::InTurns(passage) => passage.result.map(|digit| (at, digit, true)),
            Time::Any => digits[node.operands[at].index()].0.map(|digit| (at, digit, false)),
            Time::After(_) => None,
        };
        let mut known: Vec<_> = (0..node.operands.len()).filter_map(digit).collect();
        known.sort_by_key(|&(_, _, is_fixed)| !is_fixed);
        let agrees = |passage: &Passage| {
            known.iter().all(|&(at, digit, is_fixed)| !is_fixed || passage.operands[at] == Some(digit))
        };
        let passage =
            known.first().and_then(|&(at, digit, _)| passage(graph, node, Some(at), digit, count)).filter(agrees);
        // What a scatter adds to is not needed until the turns are over.
        let skipped =
            usize::from(matches!((&node.op, &passage), (Op::Scatter { .. }, Some(Passage { result: None, .. }))));
        let wait = node.operands[skipped..].iter().find_map(|&operand| match &times[operand.index()] {
            Time::After(cause) => Some(*cause),
            Time::InTurns(Passage { result: None, .. }) => Some(graph[operand].origin),
            _ => None,
        });
        let time = match (wait, passage) {
            (Some(cause), _) => Time::After(cause),
            (None, Some(passage)) if is_heavy[value.index()] => Time::InTurns(passage),
            _ if known.first().is_some_and(|first| first.2) => Time::After(node.origin),
            _ => Time::Any,
        };
        let has_batch =
            known.iter().any(|known| known.2) || node.operands.iter().any(|operand| is_batched[operand.index()]);
        if let (Time::After(cause), true) = (&time, has_batch && node.op.is_matmul()) {
            return Err(Mixes(*cause));
        }
        is_batched.push(matches!(time, Time::After(_)) && has_batch && node.ty.elements() >= count);
        times.push(time);
    }
    Ok(times)
}

impl Cutter<'_> {
    fn add(&mut self, op: Op, operands: &[ValueId], ty: TensorType) -> ValueId {
        let after = |&operand: &ValueId| match &self.graph[operand] {
            Node { op: Op::Carry(Carry::Accumulator), .. } => Phase::Update,
            node => node.phase,
        };
        let phase = if let Op::Constant(_) = op {
            Phase::Setup
        } else {
            operands.iter().map(after).fold(self.phase, Phase::max)
        };
        self.graph.push(Node { phase, ..Node::new(op, operands, ty, self.origin) })
    }

    /// A node without operands, of which the turns need only one.
    fn leaf(&mut self, op: Op, ty: TensorType) -> ValueId {
        if let Some(&known) = self.known.get(&(op.clone(), ty.clone())) {
            return known;
        }
        let phase = std::mem::replace(&mut self.phase, Phase::Forward);
        let value = self.add(op.clone(), &[], ty.clone());
        self.phase = phase;
        self.known.insert((op, ty), value);
        value
    }

    fn number(&mut self, number: u64, dtype: DType) -> ValueId {
        self.leaf(Op::Constant(Scalar::Int(number as i64).cast(dtype.widened())), TensorType::new(dtype, []))
    }

    fn turn(&mut self) -> ValueId {
        self.leaf(Op::Carry(Carry::MicroBatchIndex), TensorType::new(DType::I32, []))
    }

    fn zeros(&mut self, ty: TensorType) -> ValueId {
        let zero = self.number(0, ty.dtype);
        self.add(Op::Map(Elementwise::Broadcast), &[zero], ty)
    }

    /// What adds nothing to any number, not even to a negative zero.
    fn negative_zeros(&mut self, ty: TensorType) -> ValueId {
        let zero = Op::Constant(Reduction::Merge.identity(ty.dtype.widened()));
        let zero = self.leaf(zero, TensorType::new(ty.dtype, []));
        self.add(Op::Map(Elementwise::Broadcast), &[zero], ty)
    }

    /// Adds nodes in a phase, or in a later one if their operands are.
    fn during<T>(&mut self, phase: Phase, add: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.phase, phase);
        let result = add(self);
        self.phase = outer;
        result
    }

    fn named_like(&mut self, value: ValueId, node: &Node) -> ValueId {
        node.name.iter().for_each(|name| self.graph.name(value, name.clone()));
        value
    }

    fn visit(&mut self, value: ValueId, node: &Node) {
        self.origin = node.origin;
        let Time::InTurns(passage) = self.times[value.index()].clone() else {
            let mut operands: Vec<ValueId> = node.operands.iter().map(|&operand| self.whole(operand)).collect();
            // A total that was rounded to the type of its terms is not, if it is widened again.
            if let (Op::Map(Elementwise::Cast), Node { op: Op::Map(Elementwise::Cast), operands: rounded, .. }) =
                (&node.op, operands.first().map_or(node, |&operand| &self.graph[operand]))
                && matches!(&self.times[node.operands[0].index()], Time::InTurns(Passage { result: None, .. }))
                && self.graph[rounded[0]].ty == node.ty
            {
                operands[0] = rounded[0];
                self.whole[value.index()] = Some(operands[0]);
                return;
            }
            let whole = self.during(Phase::Setup, |this| this.add(node.op.clone(), &operands, node.ty.clone()));
            self.whole[value.index()] = Some(self.named_like(whole, node));
            return;
        };
        self.phase = if node.phase == Phase::Backward { Phase::Backward } else { Phase::Forward };
        let base = (matches!(node.op, Op::Scatter { .. }) && passage.result.is_none()).then(|| node.operands[0]);
        let operand = |(at, (&operand, &digit)): (usize, (&ValueId, &Option<Digit>))| match base {
            Some(_) if at == 0 => self.zeros(node.ty.clone()),
            _ => self.part(operand, digit),
        };
        let operands: Vec<ValueId> = node.operands.iter().zip(&passage.operands).enumerate().map(operand).collect();
        let part = self.add(node.op.clone(), &operands, part_type(&node.ty, passage.result, self.count));
        self.named_like(part, node);
        if passage.result.is_some() {
            self.parts.insert((value, passage.result), part);
            return;
        }
        let wide = TensorType::new(node.ty.dtype.widened(), node.ty.shape.clone());
        let mut total = self.add(Op::Carry(Carry::Accumulator), &[part], wide.clone());
        if wide != node.ty {
            total = self.add(Op::Map(Elementwise::Cast), &[total], node.ty.clone());
        }
        if let Some(base) = base.filter(|&base| !is_zeros(self.source, base)) {
            let base = self.whole(base);
            total = self.add(Op::Map(Elementwise::Add), &[base, total], node.ty.clone());
        }
        self.whole[value.index()] = Some(total);
    }

    /// The shape in which a digit is a dimension, with the labels of all dimensions and of the others.
    fn around(&self, ty: &TensorType, digit: Digit) -> (TensorType, [Vec<u8>; 2]) {
        let mut ty = ty.clone();
        let sizes = [ty.shape[digit.of] / self.count / digit.inner, self.count, digit.inner];
        ty.shape.splice(digit.of..=digit.of, sizes.into_iter().take(2 + usize::from(digit.inner > 1)));
        let all: Vec<u8> = (b'a'..).take(ty.rank()).collect();
        let others = all.iter().copied().filter(|&label| label != all[digit.of + 1]).collect();
        (ty, [all, others])
    }

    fn reshape(&mut self, value: ValueId, ty: TensorType) -> ValueId {
        if self.graph[value].ty == ty { value } else { self.add(Op::Reshape, &[value], ty) }
    }

    /// All of a value. If it is made in turns, each turn puts its part among zeros, and those are added up.
    fn whole(&mut self, value: ValueId) -> ValueId {
        if let Some(whole) = self.whole[value.index()] {
            return whole;
        }
        let Time::InTurns(Passage { result: Some(digit), .. }) = self.times[value.index()] else {
            unreachable!("any other value is made whole when it is visited")
        };
        let (node, part) = (&self.source[value], self.parts[&(value, Some(digit))]);
        let (opened, [all, others]) = self.around(&node.ty, digit);
        let whole = self.during(self.graph[part].phase, |this| {
            let mut rows = opened.clone();
            rows.shape.remove(digit.of + 1);
            let operands = [this.negative_zeros(opened.clone()), this.turn(), this.reshape(part, rows)];
            let subscripts = Subscripts { operands: vec![all.clone(), vec![], others], result: all };
            let placed = this.add(Op::Scatter { subscripts, add: false }, &operands, opened.clone());
            let total = this.add(Op::Carry(Carry::Accumulator), &[placed], opened);
            this.add(Op::Reshape, &[total], node.ty.clone())
        });
        *self.whole[value.index()].insert(whole)
    }

    /// A turn's part of a value, or all of one that does not depend on the turns.
    fn part(&mut self, value: ValueId, digit: Option<Digit>) -> ValueId {
        if let Some(&part) = self.parts.get(&(value, digit)) {
            return part;
        }
        let (source, outer) = (self.source, self.origin);
        let (node, ty) = (&source[value], part_type(&source[value].ty, digit, self.count));
        let passage = digit.and_then(|digit| passage(source, node, None, digit, self.count));
        self.origin = node.origin;
        let part = match (&node.op, digit, passage) {
            (Op::Constant(_) | Op::Iota, None, _) => self.leaf(node.op.clone(), ty),
            (Op::Iota, Some(digit), _) => self.positions(ty, digit),
            (_, None, _) if is_fleeting(source, node) => {
                let operands: Vec<ValueId> = node.operands.iter().map(|&operand| self.part(operand, None)).collect();
                self.add(node.op.clone(), &operands, ty)
            }
            (_, None, _) => self.kept(value),
            (_, _, Some(passage)) if !node.operands.is_empty() => {
                let operands: Vec<ValueId> = node
                    .operands
                    .iter()
                    .zip(passage.operands)
                    .map(|(&operand, digit)| self.part(operand, digit))
                    .collect();
                self.add(node.op.clone(), &operands, ty)
            }
            (_, Some(digit), _) => {
                let ((opened, [all, others]), whole) = (self.around(&node.ty, digit), self.kept(value));
                let operands = [self.reshape(whole, opened.clone()), self.turn()];
                let mut rows = opened;
                rows.shape.remove(digit.of + 1);
                let rows =
                    self.add(Op::Gather(Subscripts { operands: vec![all, vec![]], result: others }), &operands, rows);
                self.reshape(rows, ty)
            }
        };
        self.origin = outer;
        self.parts.insert((value, digit), part);
        self.named_like(part, node)
    }

    fn kept(&mut self, value: ValueId) -> ValueId {
        let whole = self.whole(value);
        self.during(Phase::Setup, |this| {
            this.add(Op::Carry(Carry::SavedForBackward), &[whole], this.source[value].ty.clone())
        })
    }

    /// The positions in a whole dimension of a turn's part of it.
    fn positions(&mut self, ty: TensorType, digit: Digit) -> ValueId {
        use Elementwise::{Add, Cast, FloorDiv, Mul};
        let scalar = TensorType::new(ty.dtype, []);
        let [inner, skipped] =
            [digit.inner, digit.inner * (self.count - 1)].map(|number| self.number(number, ty.dtype));
        let (places, turn) = (self.leaf(Op::Iota, ty.clone()), self.turn());
        let turn = self.add(Op::Map(Cast), &[turn], scalar.clone());
        let start = self.add(Op::Map(Mul), &[turn, inner], scalar);
        let mut positions = self.add(Op::Map(Add), &[places, start], ty.clone());
        if ty.shape[0] > digit.inner {
            let outer = self.add(Op::Map(FloorDiv), &[places, inner], ty.clone());
            let gaps = self.add(Op::Map(Mul), &[outer, skipped], ty.clone());
            positions = self.add(Op::Map(Add), &[positions, gaps], ty);
        }
        positions
    }
}

pub fn is_zeros(graph: &Graph, value: ValueId) -> bool {
    match &graph[value].op {
        Op::Constant(number) => number.as_f64() == 0.0,
        Op::Map(Elementwise::Broadcast) | Op::Reshard => is_zeros(graph, graph[value].operands[0]),
        _ => false,
    }
}

/// Sorts the nodes by phase, once what no turn needs has been put off until after them.
fn in_order_of_phases(entry: &Entry) -> Entry {
    let source = &entry.graph;
    let is_needed =
        source.needed_by(source.nodes().filter(|(_, node)| node.phase.is_per_micro_batch()).map(|(value, _)| value));
    let phase = |value: ValueId| match &source[value] {
        Node { op: Op::Constant(_), .. } => Phase::Setup,
        node if is_needed[value.index()] => node.phase,
        _ => Phase::Update,
    };
    let mut order: Vec<ValueId> = source.nodes().map(|(value, _)| value).collect();
    order.sort_by_key(|&value| phase(value));
    let (mut graph, mut values) = (Graph::default(), order.clone());
    for value in order {
        let operands = source[value].operands.iter().map(|operand| values[operand.index()]).collect();
        values[value.index()] = graph.push(Node { operands, phase: phase(value), ..source[value].clone() });
    }
    prune(&entry.with_graph(graph, |value| values[value.index()]))
}

/// For an entry without turns: keeps each weight, once it has its type to compute in, from its first use to its last.
pub fn keep_weights(entry: &Entry) -> Entry {
    let (source, is_weight) = (&entry.graph, weights(&entry.graph));
    let (mut graph, mut values, mut kept) = (Graph::default(), Vec::<ValueId>::new(), FxHashMap::default());
    for (_, node) in source.nodes() {
        let is_use = node.phase.is_per_micro_batch()
            && !matches!(node.op, Op::Pin(_) | Op::Scatter { .. })
            && (node.op != Op::Map(Elementwise::Cast) || is_fleeting(source, node));
        let operand = |&operand: &ValueId| {
            let (own, new) = (&source[operand], values[operand.index()]);
            if !(is_use && is_weight[operand.index()]) || is_fleeting(source, own) {
                return new;
            }
            *kept.entry(operand).or_insert_with(|| {
                graph.push(Node::new(Op::Carry(Carry::SavedForBackward), [new], own.ty.clone(), node.origin))
            })
        };
        let operands = node.operands.iter().map(operand).collect();
        values.push(graph.push(Node { operands, ..node.clone() }));
    }
    entry.with_graph(graph, |value| values[value.index()])
}
