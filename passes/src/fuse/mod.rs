//! The **fuse** pass: groups a device's ops into kernels.
//!
//! It visits each value once, last first, when it knows every kernel that wants it and at which positions. The value is
//! then computed inside those kernels, if their loops can reach its operands and little work is repeated, or else it is
//! kept in memory and gets a kernel of its own. So views dissolve into strides, elementwise chains join, a row
//! reduction joins what comes before and after it, and a matmul gains an epilogue.

mod attention;
mod draft;
mod inline;
mod order;
mod reuse;
mod roots;
mod tasks;

pub use tasks::{Buffer, Home, Job, Region, Task, Work};

use crate::communicate::{LocalEntry, LocalOp};
use draft::{Argument, Draft, Obstacle, Term, Want};
use rustc_hash::FxHashMap;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{ExprId, ValueId};
use tg_ir::kernel::{ExprKind, LoopRole};
use tg_ir::microbatch::Carry;
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op};
use tg_ir::types::Scalar;
use tg_topology::Processor;

/// A kernel takes in no more once it has this many terms, which bounds its compile time and its arguments.
const MOST_TERMS: usize = 256;
/// Instructions per element that cost less than loading the element would.
const CHEAP: u32 = 4;
/// A value that is made from nothing but positions in this many instructions, such as a mask, is never kept.
const CHEAP_TO_GENERATE: u32 = 12;
/// A sum is not put off past more matmuls than this, since its larger operands would be kept meanwhile.
const MOST_OVERTAKING: usize = 2;

struct Fuser<'a> {
    graph: &'a Graph<LocalOp>,
    /// Each with the value that it stores.
    kernels: Vec<(ValueId, Draft)>,
    /// For each value, the kernels and terms that want it.
    requests: Vec<Vec<(usize, ExprId)>>,
    stored: Vec<bool>,
    /// For each value that reads no tensor, the instructions that make it.
    generated: Vec<Option<u32>>,
    /// For each value, how many matmuls and attention ops come before it.
    products: Vec<usize>,
    /// For a result of an op that has several, a later one that its kernel writes too.
    companions: FxHashMap<ValueId, ValueId>,
    /// See [`LocalEntry::always_rounds`].
    always_rounds: bool,
}

/// The kernels, copies and exchanges of one entry on one device.
pub fn fuse(entry: &LocalEntry, processor: &Processor) -> Work {
    let fuser = Fuser::run(&entry.graph, entry.roots(), entry.always_rounds);
    let (mut work, writes) = tasks::list(entry, fuser.kernels, &fuser.stored);
    work.lends = matches!(processor, Processor::Cpu { .. });
    reuse::reuse_buffers(&mut work, writes);
    work
}

/// Which values of a simplified entry would be kept in memory if it ran on one device.
pub(crate) fn stored_values(entry: &Entry) -> Vec<bool> {
    let mut graph = Graph::default();
    for (_, node) in entry.graph.nodes() {
        let op = match node.op {
            Op::Pin(_) | Op::Reshard | Op::Carry(Carry::SavedForBackward) => Op::Reshape,
            Op::Carry(Carry::Accumulator) => Op::Map(Elementwise::Cast),
            Op::Carry(Carry::MicroBatchIndex) => Op::Constant(Scalar::Int(0)),
            _ => node.op.clone(),
        };
        graph.push(Node::new(LocalOp::Compute(op), node.operands.clone(), node.ty.clone(), node.origin));
    }
    let carried = entry
        .graph
        .nodes()
        .filter(|(_, node)| matches!(node.op, Op::Carry(Carry::SavedForBackward | Carry::Accumulator)));
    Fuser::run(&graph, entry.results().chain(carried.map(|(value, _)| value)), false).stored
}

impl<'a> Fuser<'a> {
    fn run(graph: &'a Graph<LocalOp>, results: impl Iterator<Item = ValueId>, always_rounds: bool) -> Self {
        let mut generated: Vec<Option<u32>> = Vec::with_capacity(graph.len());
        for (_, node) in graph.nodes() {
            let own = match &node.op {
                LocalOp::Compute(Op::Map(function)) => Some(function.instructions()),
                LocalOp::Compute(op) if !(op.is_view() || matches!(op, Op::Iota | Op::Constant(_))) => None,
                LocalOp::Compute(_) | LocalOp::Table(_) => Some(0),
                _ => None,
            };
            let add = |total: Option<u32>, operand: &ValueId| Some(total?.saturating_add(generated[operand.index()]?));
            generated.push(node.operands.iter().fold(own, add));
        }
        let is_product = |node: &Node<LocalOp>| matches!(&node.op, LocalOp::Compute(op) if op.is_matmul());
        let before =
            |count: &mut usize, (_, node)| Some(std::mem::replace(count, *count + usize::from(is_product(node))));
        let mut this = Self {
            graph,
            products: graph.nodes().scan(0, before).collect(),
            kernels: vec![],
            requests: vec![vec![]; graph.len()],
            stored: vec![false; graph.len()],
            generated,
            companions: FxHashMap::default(),
            always_rounds,
        };
        results.for_each(|result| this.stored[result.index()] = true);
        graph.nodes().rev().for_each(|(value, node)| this.visit(value, node));
        this
    }

    fn visit(&mut self, value: ValueId, node: &Node<LocalOp>) {
        let requests = std::mem::take(&mut self.requests[value.index()]);
        let is_exchange = matches!(node.op, LocalOp::Exchange { .. });
        let is_stored = self.stored[value.index()];
        if !is_stored
            && (requests.is_empty() || self.is_worth_inlining(value, &requests) && self.inline_all(node, &requests))
        {
            return;
        }
        self.stored[value.index()] = true;
        let last = if is_stored { None } else { self.reorder(value, &requests) };
        for (kernel, term) in requests {
            let Want { flat, lookup, mask, .. } = self.want(kernel, term).clone();
            let draft = &mut self.kernels[kernel].1;
            draft.terms[term.index()].0 = Term::Done(draft.load(Argument::Value(value), flat, lookup, mask));
        }
        if node.ty.elements() > 0 || is_exchange {
            self.store(value, last);
        }
    }

    fn want(&self, kernel: usize, term: ExprId) -> &Want {
        match &self.kernels[kernel].1.terms[term.index()].0 {
            Term::Wanted(want) => want,
            _ => unreachable!("a request is met once"),
        }
    }

    /// Computes `node` inside every kernel that wants it, or inside none.
    fn inline_all(&mut self, node: &Node<LocalOp>, requests: &[(usize, ExprId)]) -> bool {
        let operands = self.graph.operand_types(node);
        let routes = loop {
            let route = |&(kernel, term): &(usize, ExprId)| {
                inline::route(&self.kernels[kernel].1, self.want(kernel, term), node, &operands)
                    .map_err(|obstacle| (kernel, obstacle))
            };
            match requests.iter().map(route).collect::<Result<Vec<_>, _>>() {
                Ok(routes) => break routes,
                Err((kernel, Obstacle::Split(number, inner))) => self.kernels[kernel].1.split_loop(number, inner),
                Err((_, Obstacle::Final)) => return false,
            }
        };
        for (&(kernel, term), route) in requests.iter().zip(routes) {
            let want = self.want(kernel, term).clone();
            let mut computed = self.inline(kernel, &want, node, route);
            if self.always_rounds && is_kept_wide(node) {
                computed = self.kernels[kernel].1.map(Elementwise::Cast, &[computed], node.ty.dtype);
            }
            self.kernels[kernel].1.terms[term.index()].0 = Term::Same(computed);
        }
        true
    }

    fn is_worth_inlining(&self, value: ValueId, requests: &[(usize, ExprId)]) -> bool {
        let node = &self.graph[value];
        let drafts = || requests.iter().map(|&(kernel, _)| &self.kernels[kernel].1);
        let has_room = drafts().all(|draft| draft.terms.len() < MOST_TERMS);
        let op = match &node.op {
            LocalOp::Table(_) | LocalOp::Compute(Op::Constant(_) | Op::Iota | Op::Reshape) => return true,
            LocalOp::Rearrange(moves) => return matches!(&moves[..], [only] if only.is_view()),
            LocalOp::Exchange { .. } => return false,
            LocalOp::Compute(op) => op,
        };
        let (draft, want) = (&self.kernels[requests[0].0].1, self.want(requests[0].0, requests[0].1));
        let is_single = has_room && requests.len() == 1 && !draft.reads_often(want);
        let widens = || self.graph[node.operands[0]].ty.dtype.size() < node.ty.dtype.size();
        let is_repeated = || evaluations(draft, want) > 2 * node.ty.elements();
        let is_hoarding = || {
            self.products[self.kernels[requests[0].0].0.index()] > self.products[value.index() + 1] + MOST_OVERTAKING
                && node.operands.iter().any(|&operand| self.graph[operand].ty.elements() > node.ty.elements())
        };
        match op {
            _ if op.is_view() => true,
            // Computed pieces would each need a kernel, and their reader could not simply copy them.
            Op::Concat { .. }
                if drafts().zip(requests).any(|(draft, own)| draft.reads_often(self.want(own.0, own.1)))
                    && node.operands.iter().any(|&it| matches!(self.graph[it].op, LocalOp::Compute(Op::Map(_)))) =>
            {
                false
            }
            Op::Pad { .. } | Op::Concat { .. } => has_room && node.operands.len() <= roots::MOST_CHOICES,
            Op::Map(_) if self.generated[value.index()].is_some_and(|cost| cost <= CHEAP_TO_GENERATE) => has_room,
            Op::Map(Elementwise::Cast) if widens() => has_room,
            Op::Map(function) => is_single && (function.instructions() <= CHEAP || !is_repeated()),
            Op::Gather(_) => is_single && !is_repeated(),
            // A scan is alone in its kernel.
            Op::Reduce { .. } | Op::Contract(_) => {
                is_single
                    && !is_hoarding()
                    && !draft.terms.iter().any(|term| matches!(term.0, Term::Done(ExprKind::Scan(_))))
            }
            _ => false,
        }
    }
}

/// Whether a kernel that computes the node would go on with more bits than its type has.
fn is_kept_wide(node: &Node<LocalOp>) -> bool {
    let computes = match &node.op {
        LocalOp::Compute(op @ (Op::Map(_) | Op::Reduce { .. } | Op::Contract(_))) => {
            !op.is_view() && *op != Op::Map(Elementwise::Cast)
        }
        _ => false,
    };
    computes && node.ty.dtype.widened() != node.ty.dtype
}

/// How often a kernel works out what it wants, given that work moves out of the inner loops that it does not depend on.
fn evaluations(draft: &Draft, want: &Want) -> u64 {
    let mut order: Vec<usize> = (0..draft.loops.len()).collect();
    order.sort_by_key(|&number| draft.loops[number].role);
    let is_hoisted = |number: &&usize| {
        let each = draft.loops[**number];
        each.extent == 1
            || want.flat.strides[**number] == 0 && (want.lookup.is_none() || each.role == LoopRole::Reduced)
    };
    // Attention evaluates its rows before it runs over the terms and the columns.
    order.retain(|&number| !want.for_dot || !matches!(draft.loops[number].role, LoopRole::Reduced | LoopRole::Column));
    order.iter().rev().skip_while(is_hoisted).fold(1, |count, &number| count.saturating_mul(draft.loops[number].extent))
}
