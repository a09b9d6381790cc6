//! Finds the values that stay at the experts between one grouped matmul and the next, and so which rows must travel.
//!
//! An op is **row-wise** if each row of its result comes of the same row of its operands. It may then run on rows in any
//! order, wherever they are. It runs at the experts if it lies between two matmuls there, or makes less to send back.

use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Carry;
use tg_ir::module::Entry;
use tg_ir::op::{GroupedMatmul, Op, Stride};

const LOOKUP_INDICES: usize = 1;
const SCATTER_UPDATES: usize = 2;

/// Says which matmuls share a routing, and what else must hold for a value to share it. Routings go by numbers.
pub(super) trait Routings {
    /// That of a grouped matmul, if its rows travel.
    fn of_matmul(&self, matmul: ValueId) -> Option<usize>;

    /// One whose indices a lookup has.
    fn of_lookup(&self, lookup: ValueId) -> Option<usize>;

    fn row_shape(&self, routing: usize) -> &[u64];

    /// Whether a value could be computed in its slots.
    fn admits(&self, routing: usize, value: ValueId) -> bool;
}

/// The indices behind any reshards.
pub(super) fn source_of_ids(graph: &Graph, mut ids: ValueId) -> ValueId {
    while graph[ids].op == Op::Reshard {
        ids = graph[ids].operands[0];
    }
    ids
}

/// The operands of a grouped matmul that have rows, other than its indices.
pub(super) fn row_operands(form: GroupedMatmul) -> &'static [usize] {
    if form == GroupedMatmul::Weights { &[GroupedMatmul::X, GroupedMatmul::OTHER] } else { &[GroupedMatmul::X] }
}

/// The indices of a gather of whole rows, or of its gradient, such as that of the experts' biases.
pub(super) fn indices_of_row_lookup(node: &Node) -> Option<ValueId> {
    let (subscripts, rows) = match &node.op {
        Op::Gather(subscripts) => (subscripts, &subscripts.result),
        Op::Scatter { subscripts, add: true } => (subscripts, &subscripts.operands[SCATTER_UPDATES]),
        _ => return None,
    };
    let indices = &subscripts.operands[LOOKUP_INDICES];
    let is_by_rows = rows.starts_with(indices) && !indices.iter().any(|label| subscripts.operands[0].contains(label));
    is_by_rows.then(|| node.operands[LOOKUP_INDICES])
}

fn is_row_wise(node: &Node, operand: &Node, rows: &[u64]) -> bool {
    let row_rank = rows.len();
    node.ty.shape.starts_with(rows)
        && match &node.op {
            Op::Map(_) => node.ty.rank() == operand.ty.rank(),
            Op::Reshape | Op::Reshard | Op::Pin(_) | Op::Carry(Carry::SavedForBackward) => true,
            Op::Slice(strides) => strides[..row_rank].iter().all(|stride| *stride == Stride::WHOLE),
            Op::Transpose(order) => order[..row_rank].iter().copied().eq(0..row_rank),
            Op::Reduce { axes, .. } => axes.iter().all(|&axis| axis >= row_rank),
            Op::Concat { axis } => *axis >= row_rank,
            Op::Pad { before, .. } => before[..row_rank].iter().all(|&count| count == 0),
            _ => false,
        }
}

/// Each list has an item for each value.
pub(super) struct ExpertRegions {
    /// The routing in whose slots an op runs.
    pub runs_in: Vec<Option<usize>>,
    /// Whether its result is in slots, and is also wanted where its rows began.
    pub is_combined: Vec<bool>,
}

impl ExpertRegions {
    pub fn of(entry: &Entry, routings: &impl Routings) -> Self {
        let graph = &entry.graph;
        let candidates = candidates(graph, routings);
        let mut regions = Self { runs_in: vec![None; graph.len()], is_combined: vec![false; graph.len()] };
        for (value, node) in graph.nodes().rev() {
            let Some(routing) = candidates[value.index()] else { continue };
            let is_wanted = graph.users(value).any(|user| regions.takes_in_slots(graph, user, value) == Some(routing));
            if is_wanted || matches!(node.op, Op::Grouped(_) | Op::Scatter { .. }) {
                regions.runs_in[value.index()] = Some(routing);
            }
        }
        for (value, _) in graph.nodes() {
            if candidates[value.index()].is_some_and(|routing| regions.sends_less(graph, value, routing)) {
                regions.runs_in[value.index()] = candidates[value.index()];
            }
        }

        for (value, _) in graph.nodes() {
            let Some(routing) = regions.lies_in(graph, value) else { continue };
            let is_combined =
                graph.users(value).any(|user| regions.takes_in_slots(graph, user, value) != Some(routing));
            regions.is_combined[value.index()] = is_combined;
        }
        for value in entry.results() {
            regions.is_combined[value.index()] = regions.lies_in(graph, value).is_some();
        }
        regions
    }

    /// The routing in whose slots a value is made.
    pub fn lies_in(&self, graph: &Graph, value: ValueId) -> Option<usize> {
        self.runs_in[value.index()].filter(|_| has_rows(&graph[value].op))
    }

    /// The routing in whose slots `user` takes each of its uses of `operand`.
    fn takes_in_slots(&self, graph: &Graph, user: ValueId, operand: ValueId) -> Option<usize> {
        let node = &graph[user];
        let mut uses = (0..node.operands.len()).filter(|&number| node.operands[number] == operand);
        // Broadcasting to more dimensions would shift the rows.
        let keeps_rows = !matches!(node.op, Op::Map(_)) || node.ty.rank() == graph[operand].ty.rank();
        self.runs_in[user.index()].filter(|_| keeps_rows && uses.all(|number| takes_rows(&node.op, number)))
    }

    /// Whether a value is smaller than operands that would be sent back only for it, as a sum of two gradients is.
    fn sends_less(&self, graph: &Graph, value: ValueId, routing: usize) -> bool {
        let node = &graph[value];
        let mut operands: Vec<ValueId> = node.operands.clone();
        operands.retain(|&operand| graph[operand].ty.elements() > 1);
        operands.dedup();
        let is_only_for_it = |&operand: &ValueId| {
            let mut users = graph.users(operand);
            self.lies_in(graph, operand) == Some(routing)
                && users.all(|user| user == value || self.takes_in_slots(graph, user, operand) == Some(routing))
        };
        operands.iter().all(is_only_for_it)
            && node.ty.bytes() < operands.iter().map(|&operand| graph[operand].ty.bytes()).sum()
    }
}

/// Whether an op that runs in slots has its result there.
fn has_rows(op: &Op) -> bool {
    !matches!(op, Op::Grouped(GroupedMatmul::Weights) | Op::Scatter { .. })
}

/// Whether an op that runs in slots wants this operand there.
pub(super) fn takes_rows(op: &Op, operand: usize) -> bool {
    match op {
        Op::Grouped(form) => row_operands(*form).contains(&operand),
        Op::Gather(_) => false,
        Op::Scatter { .. } => operand == SCATTER_UPDATES,
        _ => true,
    }
}

/// For each value, a routing in whose slots its op could run on some operand that is there already.
fn candidates(graph: &Graph, routings: &impl Routings) -> Vec<Option<usize>> {
    let mut candidates: Vec<Option<usize>> = Vec::with_capacity(graph.len());
    for (value, node) in graph.nodes() {
        let of_operand = |operand: ValueId| candidates[operand.index()].filter(|_| has_rows(&graph[operand].op));
        let candidate = match node.op {
            Op::Grouped(_) => routings.of_matmul(value),
            Op::Gather(_) => routings.of_lookup(value).filter(|&routing| routings.admits(routing, value)),
            Op::Scatter { .. } => {
                let updates = of_operand(node.operands[SCATTER_UPDATES]);
                routings.of_lookup(value).filter(|&routing| updates == Some(routing))
            }
            _ => node.operands.iter().find_map(|&operand| {
                let routing = of_operand(operand)?;
                let is_row_wise = is_row_wise(node, &graph[operand], routings.row_shape(routing));
                (is_row_wise && routings.admits(routing, value)).then_some(routing)
            }),
        };
        candidates.push(candidate);
    }
    candidates
}

/// What a grouped matmul would have to send, if all matmuls with its indices were routed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RowMoves {
    /// For each of its [`row_operands`] that is dispatched, how many matmuls share that. Otherwise zero.
    pub dispatch_sharers: [u8; 2],
    /// Whether its result is combined, or a later value for which it is the last matmul.
    pub is_combined: bool,
    /// Of any value that is made at the experts, how many dimensions its rows have. Otherwise zero.
    pub row_rank_at_experts: u8,
}

/// Before a module is sharded, a routing is known by its indices alone.
struct RoutingsByIds<'a>(&'a Graph);

impl Routings for RoutingsByIds<'_> {
    fn of_matmul(&self, matmul: ValueId) -> Option<usize> {
        Some(self.0[matmul].operands[GroupedMatmul::IDS].index())
    }

    fn of_lookup(&self, lookup: ValueId) -> Option<usize> {
        indices_of_row_lookup(&self.0[lookup]).map(ValueId::index)
    }

    fn row_shape(&self, routing: usize) -> &[u64] {
        &self.0[ValueId::new(routing)].ty.shape
    }

    fn admits(&self, _: usize, _: ValueId) -> bool {
        true
    }
}

/// For each value of an entry that is not yet sharded.
pub fn row_moves(entry: &Entry) -> Vec<RowMoves> {
    let graph = &entry.graph;
    let mut moves = vec![RowMoves::default(); graph.len()];
    if !graph.nodes().any(|(_, node)| matches!(node.op, Op::Grouped(_))) {
        return moves;
    }
    let regions = ExpertRegions::of(entry, &RoutingsByIds(graph));
    let mut last_matmuls: Vec<Option<ValueId>> = vec![None; graph.len()];
    for (value, node) in graph.nodes() {
        let Some(routing) = regions.runs_in[value.index()] else { continue };
        let mut last_matmul = node.operands.iter().filter_map(|operand| last_matmuls[operand.index()]).max();
        if let Op::Grouped(form) = node.op {
            last_matmul = Some(value);
            let shares =
                |&user: &ValueId| regions.runs_in[user.index()] == Some(routing) && graph[user].phase == node.phase;
            for (sharers, &number) in moves[value.index()].dispatch_sharers.iter_mut().zip(row_operands(form)) {
                let operand = node.operands[number];
                if regions.lies_in(graph, operand) != Some(routing) {
                    *sharers = graph.users(operand).filter(shares).count().try_into().unwrap_or(u8::MAX);
                }
            }
        }
        last_matmuls[value.index()] = last_matmul;
        if has_rows(&node.op) {
            moves[value.index()].row_rank_at_experts = graph[ValueId::new(routing)].ty.rank() as u8;
        }
        if let Some(matmul) = last_matmul.filter(|_| regions.is_combined[value.index()]) {
            moves[matmul.index()].is_combined = true;
        }
    }
    moves
}
