//! Turns a draft, none of whose expressions is pending any more, into a nest in canonical form.
//!
//! Loops are sorted and coalesced, and expressions and buffers are numbered in the order in which the stores need them.
//! So kernels that do the same thing have equal nests, and are compiled once.

use super::draft::{DraftArgument, ExprState, KernelDraft};
use crate::Interner;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Address, Expr, ExprKind, Loop, LoopRole, Nest};
use tg_ir::op::Elementwise;

/// The nest of a draft, but for its buffers. `number_buffer` gives the final number of each argument that is used, and
/// is asked about those that are stored to first.
pub fn finish(mut draft: KernelDraft, number_buffer: impl FnMut(DraftArgument) -> usize) -> Nest {
    sort_loops(&mut draft);
    coalesce_loops(&mut draft);

    let mut stores = vec![draft.store.clone()];
    stores.extend(draft.further_results.iter().map(|result| result.store.clone()));
    let mut sorter = ExprSorter {
        draft: &draft,
        number_buffer,
        final_ids: vec![None; draft.exprs.len()],
        numbering: Interner::default(),
        exprs: Vec::new(),
    };
    for store in &mut stores {
        sorter.renumber_address(&mut store.address);
    }
    for store in &mut stores {
        store.value = sorter.final_id(store.value);
    }
    let exprs = sorter.exprs;
    Nest { buffers: Vec::new(), loops: draft.loops, exprs, stores, copies: 1, shard_visibility: draft.shard_visibility }
}

fn sort_loops(draft: &mut KernelDraft) {
    let order = draft.nesting_order();
    draft.for_each_index(|index| index.strides = order.iter().map(|&number| index.strides[number]).collect());
    draft.loops = order.iter().map(|&number| draft.loops[number]).collect();
}

/// Drops the loops of one iteration, and merges neighbours of one role where every index allows it.
fn coalesce_loops(draft: &mut KernelDraft) {
    for number in (0..draft.loops.len()).rev() {
        let Loop { extent, role } = draft.loops[number];
        let has_inner = draft.loops.get(number + 1).is_some_and(|inner| inner.role == role);
        let has_outer = number > 0 && draft.loops[number - 1].role == role;
        if extent == 1 {
            if has_inner || has_outer || role == LoopRole::Parallel {
                remove_loop(draft, number);
            } else {
                // The roles that a nest has decide its kind, so the last loop of a role stays.
                draft.for_each_index(|index| index.strides[number] = 0);
            }
        } else if has_inner && is_contiguous_with_inner(draft, number) {
            draft.loops[number + 1].extent *= extent;
            remove_loop(draft, number);
        }
    }
}

/// Whether, in every index, one step of a loop goes as far as a whole run of the next.
fn is_contiguous_with_inner(draft: &mut KernelDraft, number: usize) -> bool {
    let inner_extent = draft.loops[number + 1].extent as i64;
    let mut is_contiguous = true;
    draft.for_each_index(|index| {
        is_contiguous = is_contiguous && index.strides[number] == index.strides[number + 1] * inner_extent;
    });
    is_contiguous
}

fn remove_loop(draft: &mut KernelDraft, number: usize) {
    draft.loops.remove(number);
    draft.for_each_index(|index| {
        index.strides.remove(number);
    });
}

/// Lists the expressions depth first, so that each is defined before its uses, and merges equal ones.
struct ExprSorter<'a, F> {
    draft: &'a KernelDraft,
    number_buffer: F,
    /// For each expression of the draft that has been listed, its number in `exprs`.
    final_ids: Vec<Option<ExprId>>,
    numbering: Interner<Expr>,
    exprs: Vec<Expr>,
}

impl<F: FnMut(DraftArgument) -> usize> ExprSorter<'_, F> {
    fn renumber_address(&mut self, address: &mut Address) {
        address.buffer = (self.number_buffer)(self.draft.arguments[address.buffer]);
        for operand in address.operands_mut() {
            *operand = self.final_id(*operand);
        }
    }

    fn final_id(&mut self, draft_id: ExprId) -> ExprId {
        if let Some(id) = self.final_ids[draft_id.index()] {
            return id;
        }
        let draft = self.draft;
        let id = match &draft.exprs[draft_id.index()].state {
            ExprState::Pending(_) => unreachable!("every use is resolved before a kernel is finished"),
            ExprState::Alias(other) => self.final_id(*other),
            ExprState::Resolved(kind) => match redundantly_masked_load(draft, kind) {
                Some(load) => self.final_id(load),
                None => self.list(Expr { kind: kind.clone(), dtype: draft.dtype(draft_id) }),
            },
        };
        self.final_ids[draft_id.index()] = Some(id);
        id
    }

    /// Lists the operands of `expr`, which still have the draft's numbers, and then `expr` itself.
    fn list(&mut self, mut expr: Expr) -> ExprId {
        if let ExprKind::Load(address) = &mut expr.kind {
            self.renumber_address(address);
        } else {
            for operand in expr.kind.operands_mut() {
                *operand = self.final_id(*operand);
            }
        }
        let (number, is_new) = self.numbering.insert_full(expr.clone());
        if is_new {
            self.exprs.push(expr);
        }
        ExprId::new(number)
    }
}

/// The load in `select(mask, load, 0)`, if it has that same mask and so gives zero there anyway.
fn redundantly_masked_load(draft: &KernelDraft, kind: &ExprKind) -> Option<ExprId> {
    let ExprKind::Map(Elementwise::Select, operands) = kind else { return None };
    let [mask, load, fill] = operands[..] else { return None };
    let ExprKind::Load(address) = resolved_kind(draft, load)? else { return None };
    let ExprKind::Constant(fill) = resolved_kind(draft, fill)? else { return None };
    // Comparing bits keeps a fill of -0.0.
    (address.mask == Some(mask) && fill.as_f64().to_bits() == 0).then_some(load)
}

fn resolved_kind(draft: &KernelDraft, expr: ExprId) -> Option<&ExprKind> {
    match &draft.exprs[expr.index()].state {
        ExprState::Resolved(kind) => Some(kind),
        ExprState::Alias(other) => resolved_kind(draft, *other),
        ExprState::Pending(_) => None,
    }
}
