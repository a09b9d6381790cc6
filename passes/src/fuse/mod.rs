//! The **fuse** pass: groups a device's ops into kernels, by producer-consumer fusion.
//!
//! It visits each value once, last first, so it already knows every kernel that reads the value and at which indices.
//! The value is then **inlined**, which is to compute it inside all of those kernels, or else **stored**: kept in
//! memory and given a kernel of its own. So views dissolve into strides, elementwise chains join, a row reduction joins
//! what comes before and after it, and a matmul gains a prologue and an epilogue.
//!
//! | Module | Job |
//! | --- | --- |
//! | `profitability` | Whether inlining a value would repeat little enough work |
//! | `legality` | Whether a kernel's loops can index the value's operands, by the affine maps of `indexing` |
//! | `inline` | Writes the value's expressions into a kernel's `draft` |
//! | `roots`, `attention`, `grouped`, `merge_runs` | Start the kernels of a stored value |
//! | `multi_result` | Lets one kernel write several results of an op |
//! | `dimension_order` | Picks the dimension of a stored value that is innermost in memory |
//! | `finish` | Turns a draft into the loops, expressions and stores of a nest |
//! | `bufferize` | Gives each stored value a buffer, and lists the `tasks` |
//! | `multi_output`, `prune` | Merge kernels that run over the same elements |
//! | `buffer_reuse` | Lets tasks run in place |
//! | `loops` | Puts in the body of each loop |

mod attention;
mod buffer_reuse;
mod bufferize;
mod dimension_order;
mod draft;
mod finish;
mod grouped;
mod indexing;
mod inline;
mod legality;
mod loops;
mod merge_runs;
mod multi_output;
mod multi_result;
mod profitability;
mod prune;
mod roots;
mod tasks;

pub use loops::FusedBodies;
pub use tasks::{BufferAddress, BufferKind, LOOP_CARRIED, Task, TaskBuffer, TaskKind, TaskList, TaskTransfer};

use crate::communicate::{LocalEntry, LocalOp};
use draft::{DraftArgument, ElementAccess, ExprState, KernelDraft};
use indexing::FusionObstacle;
use legality::InliningPlan;
use profitability::{InliningHeuristics, InliningVerdict};
use rustc_hash::FxHashMap;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{ExprId, ValueId};
use tg_ir::microbatch::Carry;
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op};
use tg_ir::types::Scalar;
use tg_topology::Processor;

/// The kernels, copies and exchanges of one entry on one device.
pub fn fuse(entry: &LocalEntry, processor: &Processor, bodies: &mut FusedBodies) -> TaskList {
    let _span = tracing::info_span!("fuse").entered();
    let mut fuser = Fuser::new(&entry.graph);
    fuser.always_rounds = entry.always_rounds;
    fuser.logs_decisions = true;
    fuser.run(entry.roots());

    let (mut list, writes) = bufferize::bufferize(entry, fuser.kernels, &fuser.is_stored);
    list.has_zero_copy_io = matches!(processor, Processor::Cpu { .. });
    multi_output::merge_kernels(&mut list, &writes, entry.always_rounds);
    buffer_reuse::reuse_buffers(&mut list, writes);
    loops::insert_bodies(&mut list, entry, processor, bodies);
    list
}

/// Which values of a simplified entry would be kept in memory if it ran on one device.
pub(crate) fn stored_values(entry: &Entry) -> Vec<bool> {
    let mut graph = Graph::default();
    let mut roots: Vec<ValueId> = entry.results().collect();
    for (value, node) in entry.graph.nodes() {
        // No device runs these ops, so each gets a stand-in that fuses as its lowering would.
        let op = match node.op {
            Op::Pin(_) | Op::Reshard | Op::Carry(Carry::SavedForBackward) => Op::Reshape,
            Op::Carry(Carry::Accumulator) => Op::Map(Elementwise::Cast),
            Op::Carry(Carry::MicroBatchIndex) => Op::Constant(Scalar::Int(0)),
            _ => node.op.clone(),
        };
        graph.push(Node::new(LocalOp::Compute(op), node.operands.clone(), node.ty.clone(), node.origin));
        if matches!(node.op, Op::Carry(Carry::SavedForBackward | Carry::Accumulator)) {
            roots.push(value);
        }
    }
    let mut fuser = Fuser::new(&graph);
    fuser.run(roots);
    fuser.is_stored
}

/// A read of a value by a kernel, which is resolved when the pass comes to that value.
#[derive(Clone, Copy)]
struct PendingUse {
    /// A number in [`Fuser::kernels`].
    kernel: usize,
    /// The placeholder among that kernel's expressions.
    expr: ExprId,
}

struct Fuser<'a> {
    graph: &'a Graph<LocalOp>,
    heuristics: InliningHeuristics<'a>,
    /// In the order in which they were started, so those of later values come first.
    kernels: Vec<KernelDraft>,
    /// For each value that is yet to be visited, its uses so far.
    pending_uses: Vec<Vec<PendingUse>>,
    is_stored: Vec<bool>,
    /// For a result of an op that has several, the further results that its kernel writes, in the order of the graph.
    further_results: FxHashMap<ValueId, Vec<ValueId>>,
    /// See [`LocalEntry::always_rounds`].
    always_rounds: bool,
    /// False when the pass only estimates memory for the partitioner, since those decisions reach no plan.
    logs_decisions: bool,
}

impl<'a> Fuser<'a> {
    fn new(graph: &'a Graph<LocalOp>) -> Self {
        Self {
            graph,
            heuristics: InliningHeuristics::new(graph),
            kernels: Vec::new(),
            pending_uses: vec![Vec::new(); graph.len()],
            is_stored: vec![false; graph.len()],
            further_results: FxHashMap::default(),
            always_rounds: false,
            logs_decisions: false,
        }
    }

    fn run(&mut self, roots: impl IntoIterator<Item = ValueId>) {
        for root in roots {
            self.require_stored(root);
        }
        for (value, _) in self.graph.nodes().rev() {
            self.visit(value);
        }
    }

    /// Rules out inlining a value that is yet to be visited.
    fn require_stored(&mut self, value: ValueId) {
        self.is_stored[value.index()] = true;
    }

    fn visit(&mut self, value: ValueId) {
        let node = &self.graph[value];
        let uses = std::mem::take(&mut self.pending_uses[value.index()]);
        let mut innermost_dim = None;
        if self.is_stored[value.index()] {
            self.log(value, "stored", "it is a root, or another task needs it in memory");
        } else if uses.is_empty() || self.try_inline(value, &uses) {
            return;
        } else {
            // Only kernels see this value, so it need not be row-major.
            self.is_stored[value.index()] = true;
            innermost_dim = self.choose_innermost_dim(value, &uses);
        }

        for pending in uses {
            self.kernels[pending.kernel].resolve_as_load(pending.expr, DraftArgument::Value(value));
        }
        // An exchange that receives nothing may still have something to send.
        if node.ty.elements() > 0 || node.op.communicates() {
            self.start_kernels(value, innermost_dim);
        }
    }

    /// Inlines `value` into all its uses, if that is both profitable and legal.
    fn try_inline(&mut self, value: ValueId, uses: &[PendingUse]) -> bool {
        let verdict = match self.heuristics.judge(value, uses, &self.kernels) {
            InliningVerdict::Inline(reason) => match self.inline_into_all(value, uses) {
                Ok(()) => InliningVerdict::Inline(reason),
                Err(obstacle) => InliningVerdict::Store(obstacle),
            },
            store => store,
        };
        match verdict {
            InliningVerdict::Inline(reason) => self.log(value, "inlined", reason),
            InliningVerdict::Store(reason) => self.log(value, "stored", reason),
        }
        matches!(verdict, InliningVerdict::Inline(_))
    }

    /// Computes `value` inside every kernel that uses it, or else inside none, and then says why not.
    fn inline_into_all(&mut self, value: ValueId, uses: &[PendingUse]) -> Result<(), &'static str> {
        let node = &self.graph[value];
        let plans = self.plan_all(node, uses)?;
        for (&pending, plan) in uses.iter().zip(plans) {
            let access = self.access(pending).clone();
            let mut computed = self.inline(pending.kernel, &access, node, plan);
            let draft = &mut self.kernels[pending.kernel];
            if self.always_rounds && has_excess_precision(node) {
                computed = draft.map(Elementwise::Cast, &[computed], node.ty.dtype);
            }
            draft.exprs[pending.expr.index()].state = ExprState::Alias(computed);
        }
        Ok(())
    }

    /// A plan for each use. Loops are split where that helps, and stay split even if inlining then fails.
    fn plan_all(&mut self, node: &Node<LocalOp>, uses: &[PendingUse]) -> Result<Vec<InliningPlan>, &'static str> {
        let operand_types = self.graph.operand_types(node);
        let mut plans = Vec::with_capacity(uses.len());
        while let Some(&pending) = uses.get(plans.len()) {
            match legality::plan_inlining(&self.kernels[pending.kernel], self.access(pending), node, &operand_types) {
                Ok(plan) => plans.push(plan),
                Err(FusionObstacle::NeedsLoopSplit(split)) => {
                    self.kernels[pending.kernel].split_loop(split);
                    // Earlier plans may be for the same kernel, whose loops have now changed.
                    plans.clear();
                }
                Err(FusionObstacle::Illegal(reason)) => return Err(reason),
            }
        }
        Ok(plans)
    }

    fn access(&self, pending: PendingUse) -> &ElementAccess {
        self.kernels[pending.kernel].pending_access(pending.expr)
    }

    /// A placeholder in `kernel` for an element of `value`. Equal accesses share one, and so count as a single use.
    fn use_value(&mut self, kernel: usize, value: ValueId, access: ElementAccess) -> ExprId {
        let draft = &mut self.kernels[kernel];
        let uses = &mut self.pending_uses[value.index()];
        for pending in uses.iter() {
            if pending.kernel == kernel && draft.pending_access(pending.expr).is_equivalent(&access) {
                return pending.expr;
            }
        }
        let expr = draft.push(ExprState::Pending(access), self.graph[value].ty.dtype);
        uses.push(PendingUse { kernel, expr });
        expr
    }

    fn log(&self, value: ValueId, decision: &str, reason: &str) {
        if self.logs_decisions {
            let node = &self.graph[value];
            tracing::debug!(%value, name = node.name.as_deref(), line = node.origin.line, "{decision}: {reason}");
        }
    }
}

/// Whether a kernel that computes the node would go on with more bits than its type has.
fn has_excess_precision(node: &Node<LocalOp>) -> bool {
    let does_arithmetic = match &node.op {
        LocalOp::Compute(Op::Map(Elementwise::Broadcast | Elementwise::Cast)) => false,
        LocalOp::Compute(Op::Map(_) | Op::Reduce { .. } | Op::Contract(_)) => true,
        _ => false,
    };
    does_arithmetic && node.ty.dtype.widened() != node.ty.dtype
}
