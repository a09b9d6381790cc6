//! Starting the kernels of a value that is kept in memory.

use super::Fuser;
use super::draft::{Argument, Draft, Term, Want, flatten, variable};
use super::inline::positions;
use crate::communicate::{LocalOp, Move};
use tg_ir::graph::Node;
use tg_ir::ids::{ExprId, ValueId};
use tg_ir::kernel::{Affine, ExprKind, Loop, LoopRole};
use tg_ir::op::{FactorKind, Factors, Op};

/// A concatenation of more operands than this gets a kernel for each, instead of testing each element against all.
pub const MOST_CHOICES: usize = 8;

fn parallel(extents: &[u64]) -> (Vec<Loop>, Vec<Affine>) {
    let loops: Vec<Loop> = extents.iter().map(|&extent| Loop { extent, role: LoopRole::Parallel }).collect();
    let variables = (0..loops.len()).map(|number| variable(&loops, number)).collect();
    (loops, variables)
}

impl Fuser<'_> {
    pub(super) fn begin(&mut self, value: ValueId, loops: Vec<Loop>, at: Affine) -> usize {
        self.kernels.push((value, Draft::new(loops, value, at)));
        self.kernels.len() - 1
    }

    /// Has the kernel of result `index` of the same op write `value` too, if the graph has that result earlier.
    pub(super) fn write_with(&mut self, value: ValueId, index: usize) -> bool {
        let mut results = self.graph.results_with(value).into_iter();
        let Some((_, first)) = results.find(|&(result, other)| result.index == index && other < value) else {
            return false;
        };
        if self.companions.contains_key(&first) {
            return false;
        }
        self.stored[first.index()] = true;
        self.companions.insert(first, value);
        true
    }

    /// Starts the kernels, if any, that put `value` in memory, perhaps with another dimension `last`.
    pub(super) fn store(&mut self, value: ValueId, last: Option<usize>) {
        let node = &self.graph[value];
        match &node.op {
            LocalOp::Compute(Op::Input(_) | Op::Read(_)) => {}
            LocalOp::Compute(Op::Reshape) => self.stored[node.operands[0].index()] = true,
            LocalOp::Exchange { sends, .. } => self.stored[node.operands[0].index()] |= !sends.is_empty(),
            LocalOp::Rearrange(moves) => moves.iter().for_each(|each| self.store_move(value, each)),
            LocalOp::Compute(op @ (Op::Scatter { .. } | Op::Scan { .. } | Op::TopK { .. })) => {
                self.store_in_order(value, op)
            }
            LocalOp::Compute(op) if let Some((attention, result)) = op.attention() => {
                self.store_attention(value, attention, result)
            }
            LocalOp::Compute(Op::Concat { axis }) if node.operands.len() > MOST_CHOICES => {
                self.store_each(value, *axis)
            }
            _ => {
                let (first, mut extents) = (last.unwrap_or(node.ty.rank()), node.ty.shape.clone());
                let turn = usize::from(last.is_some());
                extents[first..].rotate_left(turn);
                let (loops, mut dims) = parallel(&extents);
                let at = flatten(loops.len(), &dims, &extents);
                dims[first..].rotate_right(turn);
                let want = Want::at(loops.len(), dims, &node.ty.shape);
                let kernel = self.begin(value, loops, at);
                self.kernels[kernel].1.is_reordered = last.is_some();
                let term = self.kernels[kernel].1.push(Term::Wanted(want), node.ty.dtype);
                self.kernels[kernel].1.store.value = term;
                let inlined = self.inline_all(node, &[(kernel, term)]);
                assert!(inlined, "a value's own loops reach its operands");
            }
        }
    }

    fn store_move(&mut self, value: ValueId, each: &Move) {
        let node = &self.graph[value];
        self.stored[node.operands[each.operand].index()] = true;
        if !each.is_contiguous() {
            let at = |side: &crate::communicate::Strided| Affine { offset: side.offset, strides: side.strides.clone() };
            let kernel = self.begin(value, parallel(&each.extents).0, at(&each.to));
            self.kernels[kernel].1.store.value = self.load_move(kernel, node, each, at(&each.from));
        }
    }

    /// Loads the source of a move.
    pub(super) fn load_move(&mut self, kernel: usize, node: &Node<LocalOp>, each: &Move, at: Affine) -> ExprId {
        let source = node.operands[each.operand];
        self.stored[source.index()] = true;
        let argument =
            each.shift.map_or(Argument::Value(source), |shift| Argument::Shifted(source, shift, each.span()));
        let draft = &mut self.kernels[kernel].1;
        let load = draft.load(argument, at, None, None);
        draft.expr(load, node.ty.dtype)
    }

    fn store_each(&mut self, value: ValueId, axis: usize) {
        let node = &self.graph[value];
        let mut start = 0;
        for &operand in &node.operands {
            let shape = &self.graph[operand].ty.shape;
            let (loops, mut dims) = parallel(shape);
            let want = Want::at(loops.len(), dims.clone(), shape);
            dims[axis].offset = start;
            start += shape[axis] as i64;
            let kernel = self.begin(value, loops, flatten(shape.len(), &dims, &node.ty.shape));
            self.kernels[kernel].1.store.value = self.ask(kernel, operand, want);
        }
    }

    /// The ops in which order matters have a loop for each factor, but for the one that a scatter looks up.
    fn store_in_order(&mut self, value: ValueId, op: &Op) {
        let node = &self.graph[value];
        let types = self.graph.operand_types(node);
        let factors = Factors::of(op, &types, &node.ty);
        let to_loop = |(number, factor): (usize, &tg_ir::op::Factor)| match factor.kind {
            _ if op.looked_up() == Some(number) => Loop { extent: 1, role: LoopRole::Serial },
            FactorKind::Parallel | FactorKind::Windowed => Loop { extent: factor.size, role: LoopRole::Parallel },
            FactorKind::Combined => Loop { extent: factor.size, role: LoopRole::Reduced },
            FactorKind::Reduced(_) | FactorKind::Whole => Loop { extent: factor.size, role: LoopRole::Serial },
        };
        let mut loops: Vec<Loop> = factors.factors.iter().enumerate().map(to_loop).collect();
        let count = loops.len();
        let mut along: Vec<Affine> = (0..count).map(|number| variable(&loops, number)).collect();
        if let Some(dim) = op.looked_up() {
            // Updates take effect in their own row-major order, whatever order the indices have.
            let is_serial = |factor: &usize| loops[*factor].role == LoopRole::Serial && *factor != dim;
            let slots: Vec<usize> = (0..count).filter(is_serial).collect();
            let order =
                factors.operands[2].iter().filter_map(|map| slots.iter().copied().find(|&factor| map.uses(factor)));
            for (&slot, factor) in slots.iter().zip(order) {
                loops[slot].extent = factors.factors[factor].size;
                along[factor] = variable(&loops, slot);
            }
        }
        let want = |operand: usize| {
            Want::at(count, positions(count, &factors.operands[operand], &along), &types[operand].shape)
        };
        let kernel =
            self.begin(value, loops, flatten(count, &positions(count, &factors.result, &along), &node.ty.shape));
        let last = node.operands.len() - 1;
        let term = self.ask(kernel, node.operands[last], want(last));
        if let Op::Scatter { add, .. } = op {
            self.stored[node.operands[0].index()] = true;
            let (lookup, mask) = self.look_up(kernel, node, op, want(1));
            let store = &mut self.kernels[kernel].1.store;
            (store.address.lookup, store.address.mask, store.value, store.add) = (Some(lookup), mask, term, *add);
        } else {
            let draft = &mut self.kernels[kernel].1;
            let kind = if let Op::Scan { .. } = op { ExprKind::Scan(term) } else { ExprKind::TopKIndex(term) };
            draft.store.value = draft.expr(kind, node.ty.dtype);
        }
    }
}
