//! Whether a value is worth inlining: the trade between a round trip through memory and computing it again.
//!
//! The rules look only at the graph and the drafts, never at the processor. A value that passes may still fail
//! `legality`.

use super::PendingUse;
use super::draft::{ElementAccess, KernelDraft};
use crate::communicate::{LocalKernel, LocalOp};
use InliningVerdict::{Inline, Store};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::kernel::LoopRole;
use tg_ir::op::{Elementwise, Op};

/// A concatenation of more operands than this gets a kernel for each, instead of testing each element against all.
pub const MAX_FUSED_CONCAT_OPERANDS: usize = 8;
/// A kernel takes in no more once it has this many expressions, which bounds its compile time and its arguments.
const MAX_KERNEL_EXPRS: usize = 256;
/// So many instructions for each element cost less than loading the element would.
const CHEAP_INSTRUCTIONS: u32 = 4;
/// A value that is made from nothing but indices in this many instructions, such as a causal mask, is never stored.
const CHEAP_GENERATOR_INSTRUCTIONS: u32 = 12;
/// An op that is not cheap may be evaluated this many times for each of its elements.
const MAX_EVALUATIONS_PER_ELEMENT: u64 = 2;
/// A reduction is not delayed past more matmuls than this, since its larger operands would stay live meanwhile.
const MAX_MATMULS_DELAYED_PAST: usize = 2;

/// Each with its reason, for the log.
#[derive(Clone, Copy)]
pub enum InliningVerdict {
    Inline(&'static str),
    Store(&'static str),
}

pub struct InliningHeuristics<'a> {
    graph: &'a Graph<LocalOp>,
    /// For each value that reads no tensor, the instructions that make one element from its index.
    generator_instructions: Vec<Option<u32>>,
    /// For each value, how many matmuls and attention ops come before it.
    matmuls_before: Vec<usize>,
}

impl<'a> InliningHeuristics<'a> {
    pub fn new(graph: &'a Graph<LocalOp>) -> Self {
        let mut generator_instructions = Vec::with_capacity(graph.len());
        let mut matmuls_before = Vec::with_capacity(graph.len());
        let mut matmuls = 0;
        for (_, node) in graph.nodes() {
            generator_instructions.push(instructions_to_generate(node, &generator_instructions));
            matmuls_before.push(matmuls);
            let is_grouped =
                matches!(node.op, LocalOp::Kernel(LocalKernel::TileMatmul { .. } | LocalKernel::RaggedMatmul { .. }));
            if is_grouped || matches!(&node.op, LocalOp::Compute(op) if op.is_matmul()) {
                matmuls += 1;
            }
        }
        Self { graph, generator_instructions, matmuls_before }
    }

    /// Judges a value that has at least one use.
    pub fn judge(&self, value: ValueId, uses: &[PendingUse], kernels: &[KernelDraft]) -> InliningVerdict {
        let node = &self.graph[value];
        let op = match &node.op {
            LocalOp::Table(_) | LocalOp::Compute(Op::Constant(_) | Op::Iota) => return Inline("it reads no tensor"),
            LocalOp::Compute(Op::Input(_) | Op::Read(_)) => return Store("it is in memory already"),
            LocalOp::Compute(op) if op.is_view() => return Inline("it is a view"),
            LocalOp::Compute(op) => op,
            LocalOp::Rearrange(moves) if moves.len() == 1 && moves[0].is_view() => return Inline("it is a view"),
            LocalOp::Rearrange(_) => return Store("it packs or unpacks a buffer"),
            LocalOp::Kernel(_) => return Store("the op needs a kernel of its own"),
            LocalOp::Exchange { .. } | LocalOp::Loop(_) => return Store("it is an exchange"),
        };
        if uses.iter().any(|pending| kernels[pending.kernel].exprs.len() >= MAX_KERNEL_EXPRS) {
            return Store("a consumer's kernel is full");
        }
        match op {
            Op::Pad { .. } => Inline("padding is only a mask"),
            Op::Concat { .. } => self.judge_concat(node, uses, kernels),
            Op::Map(_) if self.is_cheap_to_generate(value) => Inline("it is cheap to generate from indices"),
            Op::Map(Elementwise::Cast) if self.is_widening(node) => Inline("its operand is smaller to load"),
            Op::Map(_) | Op::Gather(_) | Op::Reduce { .. } | Op::Contract(_) => match uses {
                [only] => {
                    let consumer = &kernels[only.kernel];
                    self.judge_single_use(value, op, consumer, consumer.pending_access(only.expr))
                }
                _ => Store("it has several uses"),
            },
            _ => Store("the op needs a kernel of its own"),
        }
    }

    fn judge_concat(&self, node: &Node<LocalOp>, uses: &[PendingUse], kernels: &[KernelDraft]) -> InliningVerdict {
        let is_reread = uses.iter().any(|pending| {
            let consumer = &kernels[pending.kernel];
            consumer.rereads(consumer.pending_access(pending.expr))
        });
        let has_computed_operand =
            node.operands.iter().any(|&operand| matches!(self.graph[operand].op, LocalOp::Compute(Op::Map(_))));
        if is_reread && node.operands.iter().any(|&operand| self.is_received(operand)) {
            return Store("a matmul rereads it, and would test each element for whether it is in a halo");
        }
        if is_reread && has_computed_operand {
            // Computed operands would each need a kernel, and the matmul could not simply copy them.
            Store("a matmul rereads it, and its operands are computed")
        } else if node.operands.len() > MAX_FUSED_CONCAT_OPERANDS {
            Store("it joins too many operands")
        } else if joins_products(self.graph, node) {
            Store("the matmuls that it joins write straight into it")
        } else {
            Inline("it selects among few operands")
        }
    }

    fn is_received(&self, value: ValueId) -> bool {
        let node = &self.graph[value];
        match &node.op {
            LocalOp::Exchange { .. } => true,
            LocalOp::Compute(Op::Reshape | Op::Slice(_) | Op::Concat { .. }) => self.is_received(node.operands[0]),
            _ => false,
        }
    }

    fn judge_single_use(
        &self,
        value: ValueId,
        op: &Op,
        consumer: &KernelDraft,
        access: &ElementAccess,
    ) -> InliningVerdict {
        if consumer.rereads(access) {
            return Store("a matmul's prologue would compute each element many times");
        }
        match op {
            Op::Reduce { .. } | Op::Contract(_) => {
                if self.would_extend_live_ranges(value, consumer.position) {
                    Store("its larger operands would stay live across several matmuls")
                } else if consumer.has_scan() {
                    Store("a scan shares its kernel with no reduction")
                } else {
                    Inline("its only consumer becomes its epilogue")
                }
            }
            Op::Gather(_)
                if self.has_computed_table(value) && self.would_extend_live_ranges(value, consumer.position) =>
            {
                Store("its table would stay live across several matmuls")
            }
            Op::Map(Elementwise::Add) if self.is_running_sum(value, consumer.position) => {
                Store("both its terms would stay live across several matmuls")
            }
            Op::Map(function) if function.instructions() <= CHEAP_INSTRUCTIONS => Inline("it is cheaper than a load"),
            _ if evaluations(consumer, access) > MAX_EVALUATIONS_PER_ELEMENT * self.graph[value].ty.elements() => {
                Store("its consumer would compute each element many times")
            }
            _ => Inline("its only consumer repeats little work"),
        }
    }

    fn is_cheap_to_generate(&self, value: ValueId) -> bool {
        self.generator_instructions[value.index()].is_some_and(|count| count <= CHEAP_GENERATOR_INSTRUCTIONS)
    }

    fn is_widening(&self, cast: &Node<LocalOp>) -> bool {
        self.graph[cast.operands[0]].ty.dtype.size() < cast.ty.dtype.size()
    }

    fn has_computed_table(&self, gather: ValueId) -> bool {
        let mut table = &self.graph[self.graph[gather].operands[0]];
        while matches!(&table.op, LocalOp::Compute(op) if op.is_view() || *op == Op::Map(Elementwise::Cast)) {
            table = &self.graph[table.operands[0]];
        }
        !table.operands.is_empty()
    }

    /// Whether a value adds a term to a sum of earlier ones, long before the sum is needed.
    fn is_running_sum(&self, value: ValueId, consumer: ValueId) -> bool {
        let node = &self.graph[value];
        let is_large_temporary = |&operand: &ValueId| {
            let operand = &self.graph[operand];
            operand.ty == node.ty && !operand.operands.is_empty()
        };
        self.matmuls_before[consumer.index()] > self.matmuls_before[value.index() + 1] + MAX_MATMULS_DELAYED_PAST
            && node.operands.iter().all(is_large_temporary)
    }

    /// An inlined value is computed only when its consumer runs, and its operands stay live until then.
    fn would_extend_live_ranges(&self, value: ValueId, consumer: ValueId) -> bool {
        let node = &self.graph[value];
        self.matmuls_before[consumer.index()] > self.matmuls_before[value.index() + 1] + MAX_MATMULS_DELAYED_PAST
            && node.operands.iter().any(|&operand| self.graph[operand].ty.elements() > node.ty.elements())
    }
}

/// The matmul that a value is, or is a view of, if nothing else uses it.
pub fn lone_product(graph: &Graph<LocalOp>, value: ValueId) -> Option<ValueId> {
    graph.users(value).nth(1).is_none().then_some(())?;
    match graph[value].op {
        LocalOp::Compute(Op::Contract(_)) => Some(value),
        LocalOp::Compute(Op::Reshape | Op::Transpose(_)) => lone_product(graph, graph[value].operands[0]),
        _ => None,
    }
}

pub fn joins_products(graph: &Graph<LocalOp>, concat: &Node<LocalOp>) -> bool {
    concat.operands.iter().all(|&operand| lone_product(graph, operand).is_some())
}

/// The instructions that make an element of `node` and of all that it depends on, unless that reads a tensor.
fn instructions_to_generate(node: &Node<LocalOp>, earlier: &[Option<u32>]) -> Option<u32> {
    let mut total = match &node.op {
        LocalOp::Compute(Op::Map(function)) => function.instructions(),
        LocalOp::Compute(Op::Iota | Op::Constant(_)) | LocalOp::Table(_) => 0,
        LocalOp::Compute(op) if op.is_view() => 0,
        _ => return None,
    };
    for operand in &node.operands {
        total = total.saturating_add(earlier[operand.index()]?);
    }
    Some(total)
}

/// How often a kernel evaluates an access, given that it is hoisted out of the inner loops in which it is invariant.
fn evaluations(draft: &KernelDraft, access: &ElementAccess) -> u64 {
    let mut count: u64 = 1;
    let mut is_hoisted = true;
    for number in draft.nesting_order().into_iter().rev() {
        let kernel_loop = draft.loops[number];
        // Attention evaluates its rows before it runs over the reduced loops and the columns.
        if access.is_matmul_operand && matches!(kernel_loop.role, LoopRole::Reduced | LoopRole::Column) {
            continue;
        }
        let lookup_may_vary = access.lookup.is_some() && kernel_loop.role != LoopRole::Reduced;
        let is_invariant = kernel_loop.extent == 1 || (access.flat.strides[number] == 0 && !lookup_may_vary);
        is_hoisted &= is_invariant;
        if !is_hoisted {
            count = count.saturating_mul(kernel_loop.extent);
        }
    }
    count
}
