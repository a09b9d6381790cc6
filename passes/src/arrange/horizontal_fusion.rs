//! Horizontal fusion: joins launches of one kernel that lie close together and do not depend on one another, such as the
//! projections of keys and of values, or the updates of like weights. One launch of twice the blocks fills a GPU better, and starts once.
//!
//! The later launch moves up to the earlier, and becomes one more of its [`Nest::copies`].

use crate::fuse::{Task, TaskKind, TaskList};
use tg_ir::kernel::{Nest, NestKind};

/// A launch moves ahead of no more than this many others, since its result is then live for longer.
const MAX_LAUNCHES_OVERTAKEN: usize = 2;

/// A kernel has a parameter for each buffer of each copy.
const MAX_COPIES: u32 = 4;

/// Over more elements than this, a pointwise or reduction kernel fills a GPU by itself, and its launch hardly counts.
const MAX_ELEMENTS_OF_SMALL: u64 = 1 << 22;

/// The same for the result of a matmul. Two of those live at once would also undo chunking in time.
const MAX_ELEMENTS_OF_PRODUCT: u64 = 1 << 24;

pub fn fuse_horizontally(list: &mut TaskList) {
    for task in std::mem::take(&mut list.tasks) {
        if let TaskKind::Launch { arguments: more_arguments, .. } = &task.kind
            && let Some(sibling) = find_sibling(&list.tasks, &task.kind)
            && let Task { kind: TaskKind::Launch { nest, arguments }, origin, .. } = &mut list.tasks[sibling]
        {
            nest.copies += 1;
            arguments.extend(more_arguments);
            tracing::debug!(
                name = task.name.as_deref(),
                line = task.origin.line,
                copies = nest.copies,
                "horizontal fusion: joins the independent launch of the same kernel from line {}",
                origin.line
            );
        } else {
            list.tasks.push(task);
        }
    }
}

/// The launch among `earlier` that `task` can join.
fn find_sibling(earlier: &[Task], task: &TaskKind) -> Option<usize> {
    let TaskKind::Launch { nest, .. } = task else { return None };
    let is_small = nest.buffers.iter().all(|buffer| buffer.elements <= MAX_ELEMENTS_OF_SMALL);
    let is_worthwhile = match nest.kind() {
        NestKind::Matmul => {
            nest.stores.iter().all(|store| nest.buffers[store.address.buffer].elements <= MAX_ELEMENTS_OF_PRODUCT)
        }
        NestKind::Pointwise | NestKind::Reduction => is_small,
        _ => false,
    };
    if !is_worthwhile {
        return None;
    }
    for (number, candidate) in earlier.iter().enumerate().rev().take(MAX_LAUNCHES_OVERTAKEN + 1) {
        // Nothing moves past a copy or an exchange.
        let TaskKind::Launch { nest: candidate_nest, .. } = &candidate.kind else { return None };
        if has_hazard(&candidate.kind, task) {
            return None;
        }
        if candidate_nest.copies < MAX_COPIES && is_same_kernel(candidate_nest, nest) {
            return Some(number);
        }
    }
    None
}

/// Whether either task writes a buffer that the other uses.
fn has_hazard(first: &TaskKind, second: &TaskKind) -> bool {
    let second_buffers = second.buffers();
    for (buffer, writes) in first.buffers() {
        if second_buffers.iter().any(|&(other, other_writes)| other == buffer && (writes || other_writes)) {
            return true;
        }
    }
    false
}

/// Whether two nests are equal but for their numbers of copies.
fn is_same_kernel(first: &Nest, second: &Nest) -> bool {
    first.loops == second.loops
        && first.buffers == second.buffers
        && first.exprs == second.exprs
        && first.stores == second.stores
}
