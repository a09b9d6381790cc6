//! Cuts an entry into the stages of a pipeline.
//!
//! The forward pass is cut where little crosses, so that stages take equal time and fit their memory. A backward op goes
//! with the forward op that it is the gradient of, a stored tensor lives on the first stage that uses it, and its update
//! goes there too. Whatever is used on another stage is sent to it, so a poor cut costs time but never a wrong result.

use super::{passes_on, varying, weights};
use std::collections::BTreeSet;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Phase;
use tg_ir::module::Entry;
use tg_ir::op::Op;

/// How many pairs of neighbouring cuts one search for the best cuts compares.
const PAIRS: usize = 20_000;
/// How many sizes of what crosses are tried as the most that may.
const WIDTHS: usize = 12;

/// The forward pass, in the order of the graph.
pub struct Line {
    /// Whether a value is on the line: it is of the forward pass, and depends on an input.
    pub is_on: Vec<bool>,
    /// The bytes that would cross a cut after each value.
    pub crossing: Vec<u64>,
}

/// What each value on a line adds to its stage: seconds for a turn, and bytes that are stored or kept for each turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub time: f64,
    pub stored: f64,
    pub kept: f64,
}

/// One stage's device.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// Relative to the device that loads are for.
    pub speed: f64,
    pub memory: f64,
    /// How many turns it keeps values of at once.
    pub in_flight: f64,
}

impl Line {
    pub fn of(entry: &Entry) -> Self {
        let (graph, is_varying) = (&entry.graph, varying(&entry.graph));
        let is_on = |(value, node): (ValueId, &Node)| {
            is_varying[value.index()] && node.phase == Phase::Forward && !node.operands.is_empty()
        };
        let is_on: Vec<bool> = graph.nodes().map(is_on).collect();
        let mut changes = vec![0i64; graph.len()];
        for (value, node) in graph.nodes().filter(|(value, _)| is_on[value.index()]) {
            let last = graph.users(value).find(|user| is_on[user.index()]).unwrap_or(value);
            changes[value.index()] += node.ty.bytes().0 as i64;
            changes[last.index()] -= node.ty.bytes().0 as i64;
        }
        let mut live = 0;
        let crossing = changes.iter().map(|change| {
            live += change;
            live as u64
        });
        Self { is_on, crossing: crossing.collect() }
    }

    fn values(&self) -> impl DoubleEndedIterator<Item = usize> + Clone + '_ {
        (0..self.is_on.len()).filter(|&value| self.is_on[value])
    }

    /// For a few limits on what may cross, least first: the values after which to cut. Between two products there is at
    /// most one, where least crosses, unless `stages` need more.
    pub fn places(&self, graph: &Graph, stages: usize) -> Vec<Vec<usize>> {
        let mut stretches: Vec<Vec<usize>> = vec![];
        for value in self.values() {
            if graph[ValueId::new(value)].op.is_matmul() {
                stretches.push(vec![]);
            }
            stretches.last_mut().into_iter().for_each(|stretch| stretch.push(value));
        }
        stretches.pop();
        // Of equals, the last value with several users, as a residual has, is in memory anyway.
        let merit = |&&value: &&usize| {
            (self.crossing[value], graph.users(ValueId::new(value)).filter(|user| self.is_on[user.index()]).count() < 2)
        };
        let mut all: Vec<usize> =
            stretches.iter().filter_map(|stretch| stretch.iter().rev().min_by_key(merit).copied()).collect();
        if all.len() + 1 < stages {
            all = self.values().collect();
            all.pop();
        }
        let widths: BTreeSet<u64> = all.iter().map(|&value| self.crossing[value]).collect();
        let within =
            |&width: &u64| all.iter().copied().filter(|&value| self.crossing[value] <= width).collect::<Vec<_>>();
        let mut lists: Vec<Vec<usize>> =
            widths.iter().map(within).filter(|list| list.len() + 1 >= stages).take(WIDTHS).collect();
        lists.extend((stages == 1 && lists.is_empty()).then(Vec::new));
        lists
    }
}

/// The values through which all that the forward pass has made must go, one for each stretch between products that has any.
pub fn bottlenecks(entry: &Entry) -> Vec<ValueId> {
    let (graph, line) = (&entry.graph, Line::of(entry));
    let all = line.places(graph, 1).pop().unwrap_or_default();
    // Masks and the like, which serve every block, may go past.
    let is_narrow = |&value: &usize| 2 * line.crossing[value] < 3 * graph[ValueId::new(value)].ty.bytes().0;
    let is_shared =
        |value: &usize| graph.users(ValueId::new(*value)).filter(|user| line.is_on[user.index()]).count() > 1;
    let mut narrow: Vec<usize> = all.into_iter().filter(is_narrow).collect();
    let first_product = line.values().find(|&value| graph[ValueId::new(value)].op.is_matmul()).unwrap_or(0);
    let start = line
        .values()
        .take_while(|&value| value < first_product)
        .filter(is_narrow)
        .filter(is_shared)
        .min_by_key(|&value| (line.crossing[value], value));
    narrow.splice(0..0, start);
    narrow.into_iter().map(ValueId::new).collect()
}

/// The totals of `loads`, which has one for each value, up to and including each place and then the end, after a zero.
pub fn running(loads: &[Load], places: &[usize]) -> Vec<Load> {
    let (mut totals, mut start) = (vec![Load::default()], 0);
    for end in places.iter().map(|place| place + 1).chain([loads.len()]) {
        totals.push(loads[start..end].iter().fold(totals[totals.len() - 1], Load::plus));
        start = end;
    }
    totals
}

impl Load {
    pub fn plus(self, other: &Self) -> Self {
        Self { time: self.time + other.time, stored: self.stored + other.stored, kept: self.kept + other.kept }
    }

    pub fn minus(self, other: &Self) -> Self {
        Self { time: self.time - other.time, stored: self.stored - other.stored, kept: self.kept - other.kept }
    }
}

/// Where in `totals` each stage ends, so that the slowest are as fast as can be and, before that, none overflows.
pub fn balance(totals: &[Load], rooms: &[Room]) -> Vec<usize> {
    let (last, speeds) = (totals.len() - 1, rooms.iter().map(|room| room.speed).sum::<f64>());
    let (whole, reach) = (totals[last].time.max(f64::MIN_POSITIVE), (PAIRS / rooms.len()).isqrt() / 2 + 1);
    let cost = |load: Load, room: &Room| {
        let excess = (load.stored + load.kept * room.in_flight) / room.memory - 1.0;
        (load.time / room.speed * speeds / whole).powi(8) + 1e12 * excess.max(0.0).powi(2)
    };
    // For each stage, the places near its fair end, each with the least cost so far and the place before.
    let mut layers: Vec<Vec<(usize, f64, usize)>> = vec![vec![(0, 0.0, 0)]];
    let mut before: f64 = 0.0;
    for (number, room) in rooms.iter().enumerate() {
        before += room.speed;
        let (previous, latest) = (&layers[number], last - (rooms.len() - 1 - number));
        let earliest = if latest == last { last } else { previous[0].0 + 1 };
        let fair = totals.partition_point(|total| total.time < whole * before / speeds).clamp(earliest, latest);
        let best = |end: usize| {
            let starts = previous.iter().enumerate().filter(|(_, start)| start.0 < end);
            let costs = starts.map(|(at, start)| (end, start.1 + cost(totals[end].minus(&totals[start.0]), room), at));
            costs.min_by(|a, b| a.1.total_cmp(&b.1))
        };
        layers.push((fair.saturating_sub(reach).max(earliest)..=(fair + reach).min(latest)).filter_map(best).collect());
    }
    let (mut at, mut ends) = (0, vec![0; rooms.len()]);
    for (end, layer) in ends.iter_mut().zip(&layers[1..]).rev() {
        (*end, _, at) = layer[at];
    }
    ends
}

/// For each value on the line, the stage after the cuts that come before it.
pub fn by_cuts(line: &Line, cuts: &[usize]) -> Vec<Option<u32>> {
    let stage = |value: usize| line.is_on[value].then(|| cuts.partition_point(|&cut| cut < value) as u32);
    (0..line.is_on.len()).map(stage).collect()
}

/// For each value on the line, the latest stage so far that holds a stored tensor which the line has used.
pub fn by_homes(entry: &Entry, line: &Line, homes: &[Option<u32>]) -> Vec<Option<u32>> {
    let (graph, mut own, mut reached) = (&entry.graph, Vec::<Option<u32>>::new(), 0);
    let is_weight = weights(graph);
    let mut stages: Vec<Option<u32>> = Vec::with_capacity(graph.len());
    for (value, node) in graph.nodes() {
        own.push(match node.op {
            Op::Read(storage) if is_weight[value.index()] => homes[storage.index()],
            _ => node.operands.first().filter(|_| is_weight[value.index()]).and_then(|operand| own[operand.index()]),
        });
        let home = node.operands.iter().filter_map(|operand| own[operand.index()]).max().unwrap_or(0);
        if line.is_on[value.index()] && home > reached {
            // What came since the narrowest place after the last use of a stored tensor goes with this one.
            let uses_none = |&earlier: &usize| {
                graph[ValueId::new(earlier)].operands.iter().all(|operand| own[operand.index()].is_none())
            };
            let since = line.values().rev().skip_while(|&earlier| earlier >= value.index()).take_while(uses_none);
            let cut = since.min_by_key(|&earlier| line.crossing[earlier]).map_or(value.index(), |cut| cut + 1);
            stages[cut..].iter_mut().flatten().for_each(|stage| *stage = home);
            reached = home;
        }
        stages.push(line.is_on[value.index()].then_some(reached));
    }
    stages
}

/// The entry with a stage for every node, given those of the line. `homes` gains those of the stored tensors that it reads.
pub fn assign(entry: &Entry, line: &Line, mut stages: Vec<Option<u32>>, homes: &mut [Option<u32>]) -> Entry {
    let graph = &entry.graph;
    follow_backward(entry, line, &mut stages);
    let from_users = |stages: &mut [Option<u32>], is_final: bool| {
        for (value, node) in graph.nodes().rev().filter(|(_, node)| !matches!(node.op, Op::Constant(_))) {
            let users = graph.users(value).filter_map(|user| stages[user.index()]);
            let own = if node.phase == Phase::Backward { users.max() } else { users.min() };
            stages[value.index()] = stages[value.index()].or(own).or(is_final.then_some(0));
        }
    };
    from_users(&mut stages, false);
    for (value, node) in graph.nodes().filter(|(_, node)| node.phase != Phase::Forward) {
        let size =
            |operand: &&ValueId| (graph[**operand].ty.elements(), stages[operand.index()].map(std::cmp::Reverse));
        let largest = node.operands.iter().max_by_key(size).and_then(|operand| stages[operand.index()]);
        stages[value.index()] = stages[value.index()].or(largest);
    }
    from_users(&mut stages, true);
    let mut staged = Graph::default();
    for (value, node) in graph.nodes() {
        let mut stage = stages[value.index()].unwrap_or(0);
        if let Op::Read(storage) = node.op {
            stage = *homes[storage.index()].get_or_insert(stage);
        }
        // Whatever came before, a pass goes through the stages one way.
        let own_phase = node
            .operands
            .iter()
            .map(|&operand| &staged[operand])
            .filter(|own: &&Node| own.phase == node.phase && !own.operands.is_empty());
        stage = match node.phase {
            Phase::Forward if entry.micro_batching.is_some() => own_phase.map(|own| own.stage).fold(stage, u32::max),
            Phase::Backward if entry.micro_batching.is_some() => own_phase.map(|own| own.stage).fold(stage, u32::min),
            _ => stage,
        };
        staged.push(Node { stage, ..node.clone() });
    }
    entry.with_graph(staged, |value| value)
}

/// Gives a backward op the stage of the forward op that it seems to be the gradient of: the last one that used what it uses,
/// before those whose gradients it is given.
fn follow_backward(entry: &Entry, line: &Line, stages: &mut [Option<u32>]) {
    let (graph, is_weight) = (&entry.graph, weights(&entry.graph));
    let mut uses: Vec<Vec<usize>> = vec![vec![]; graph.len()];
    for (value, node) in graph.nodes().rev() {
        if line.is_on[value.index()] {
            uses[value.index()].push(value.index());
            let told = node.operands.iter().filter(|operand| line.is_on[operand.index()] || is_weight[operand.index()]);
            told.for_each(|operand| uses[operand.index()].push(value.index()));
        } else if is_weight[value.index()] && passes_on(&node.op) {
            let own = uses[value.index()].clone();
            uses[node.operands[0].index()].extend(own);
        }
    }
    let mut places: Vec<Option<usize>> = vec![None; graph.len()];
    for (value, node) in graph.nodes().filter(|(_, node)| node.phase == Phase::Backward) {
        if is_weight[value.index()] && passes_on(&node.op) {
            uses[value.index()] = uses[node.operands[0].index()].clone();
            continue;
        }
        let bound = node.operands.iter().filter_map(|operand| places[operand.index()]).min();
        let latest = |operand: &ValueId| {
            uses[operand.index()].iter().copied().filter(|&at| bound.is_none_or(|bound| at <= bound)).max()
        };
        places[value.index()] = node.operands.iter().filter_map(latest).chain(bound).min();
        stages[value.index()] = places[value.index()].and_then(|place| stages[place]);
    }
}
