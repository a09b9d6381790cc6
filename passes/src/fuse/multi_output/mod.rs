//! Multi-output fusion: merges two kernels that run over the same elements into one that has the results of both.
//!
//! Inlining gives a value with several uses a kernel of its own. So AdamW's two moments and its step are three kernels,
//! which read the gradient twice and the moments again, and a norm is one kernel for its statistics and one for its
//! result. Merged, they read each tensor once. No result changes by a bit, unless a sum runs in another order.
//!
//! This module picks the pairs, and the place where each merged kernel runs. `loops` lines up the loops of a pair, and
//! `nests` joins their expressions.

mod loops;
mod nests;

use super::bufferize::StorageWrite;
use super::tasks::{BufferKind, Task, TaskKind, TaskList};
use nests::{LaunchRef, merge_launches};
use tg_ir::kernel::{ExprKind, NestKind};

/// A kernel is tried with at most this many of the latest users of each of its buffers.
const USERS_TRIED: usize = 2;

/// With `keeps_sums`, no reduction or matmul is merged, so that the order of its sum does not depend on its neighbours.
pub fn merge_kernels(list: &mut TaskList, writes: &[StorageWrite], keeps_sums: bool) {
    let mut merger = KernelMerger::new(list, writes, keeps_sums);
    for number in 0..merger.tasks.len() {
        let mut position = number;
        while let Some(merged_at) = merger.merge_with_earlier(position) {
            position = merged_at;
        }
    }
    list.tasks = merger.tasks.into_iter().flatten().collect();
}

#[derive(Clone, Default)]
struct BufferUse {
    /// The positions of the tasks that read or write it, in order.
    users: Vec<usize>,
    writers: Vec<usize>,
    /// Whether it outlives the tasks.
    is_result: bool,
    /// If it is the new value of a stored tensor, that tensor's buffer.
    destination: Option<usize>,
    /// What it adds to the arena while it is live.
    temporary_bytes: u64,
    /// For a stored tensor, the buffer of its new value.
    successor: Option<usize>,
}

/// A task keeps its position, and one that has been merged into another leaves a gap.
struct KernelMerger {
    tasks: Vec<Option<Task>>,
    buffers: Vec<BufferUse>,
    /// For each position, how many matmuls and exchanges come before it. Neither ever moves.
    matmuls_before: Vec<usize>,
    exchanges_before: Vec<usize>,
    keeps_sums: bool,
}

impl KernelMerger {
    fn new(list: &mut TaskList, writes: &[StorageWrite], keeps_sums: bool) -> Self {
        let mut buffers = vec![BufferUse::default(); list.buffers.len()];
        for (usage, buffer) in buffers.iter_mut().zip(&list.buffers) {
            usage.temporary_bytes = if buffer.kind == BufferKind::Temporary { buffer.bytes.0 } else { 0 };
        }
        for &output in &list.outputs {
            buffers[output].is_result = true;
        }
        for write in writes {
            let usage = &mut buffers[write.value_buffer];
            usage.is_result = true;
            usage.destination = Some(write.storage_buffer);
            usage.temporary_bytes = 0;
            buffers[write.storage_buffer].successor = Some(write.value_buffer);
        }
        let mut merger =
            Self { tasks: Vec::new(), buffers, matmuls_before: vec![0], exchanges_before: vec![0], keeps_sums };
        for (position, task) in std::mem::take(&mut list.tasks).into_iter().enumerate() {
            let is_matmul = matches!(launch_kind(&task), Some(NestKind::Matmul | NestKind::Attention));
            let is_exchange = matches!(task.kind, TaskKind::Exchange { .. });
            merger.matmuls_before.push(merger.matmuls_before[position] + usize::from(is_matmul));
            merger.exchanges_before.push(merger.exchanges_before[position] + usize::from(is_exchange));
            merger.tasks.push(None);
            merger.put(position, task);
        }
        merger
    }

    fn task(&self, position: usize) -> &Task {
        self.tasks[position].as_ref().expect("the users of buffers are kept up to date")
    }

    fn put(&mut self, position: usize, task: Task) {
        let insert = |positions: &mut Vec<usize>| {
            if let Err(place) = positions.binary_search(&position) {
                positions.insert(place, position);
            }
        };
        for (buffer, writes) in task.kind.buffers() {
            insert(&mut self.buffers[buffer].users);
            if writes {
                insert(&mut self.buffers[buffer].writers);
            }
        }
        self.tasks[position] = Some(task);
    }

    fn take(&mut self, position: usize) -> Task {
        let task = self.tasks[position].take().expect("a task is taken once");
        for (buffer, _) in task.kind.buffers() {
            self.buffers[buffer].users.retain(|&user| user != position);
            self.buffers[buffer].writers.retain(|&writer| writer != position);
        }
        task
    }

    /// Gives the position of the merged kernel, if the one at `later` could be merged with one before it.
    fn merge_with_earlier(&mut self, later: usize) -> Option<usize> {
        if !self.can_merge(later) || launch_kind(self.task(later)) == Some(NestKind::Matmul) {
            return None;
        }
        let mut candidates = Vec::new();
        for (buffer, _) in self.task(later).kind.buffers() {
            let users = &self.buffers[buffer].users;
            candidates.extend(users[..users.partition_point(|&user| user < later)].iter().rev().take(USERS_TRIED));
        }
        candidates.sort_unstable();
        candidates.dedup();
        candidates.into_iter().rev().find_map(|earlier| self.merge(earlier, later))
    }

    fn can_merge(&self, position: usize) -> bool {
        let task = self.task(position);
        let TaskKind::Launch { nest, arguments } = &task.kind else { return false };
        let has_kind = match nest.kind() {
            NestKind::Pointwise => true,
            NestKind::Reduction | NestKind::Matmul => !self.keeps_sums,
            _ => false,
        };
        has_kind
            && !nest.exprs.iter().any(|expr| matches!(expr.kind, ExprKind::Scan(_)))
            && arguments[..nest.stores.len()].iter().all(|result| self.buffers[result.buffer].writers.len() == 1)
    }

    fn merge(&mut self, earlier: usize, later: usize) -> Option<usize> {
        self.can_merge(earlier).then_some(())?;
        let position = [later, earlier].into_iter().find(|&position| match position == later {
            true => self.can_sink(earlier, later),
            false => self.can_hoist(earlier, later),
        })?;
        let is_needed = |buffer: usize| {
            let usage = &self.buffers[buffer];
            usage.is_result || usage.users.iter().any(|&user| user != earlier && user != later)
        };
        let launches = [earlier, later].map(|position| LaunchRef::of(&self.task(position).kind));
        let merged = merge_launches(launches, is_needed)?;
        self.keeps_updates_in_place(&merged).then_some(())?;

        let first = self.take(earlier);
        let second = self.take(later);
        tracing::debug!(line = second.origin.line, "merged with the kernel from line {}", first.origin.line);
        let named = if launch_kind(&first) == Some(NestKind::Matmul) { first } else { second };
        self.put(position, Task { kind: merged, ..named });
        Some(position)
    }

    fn is_used_between(&self, buffer: usize, earlier: usize, later: usize) -> bool {
        let users = &self.buffers[buffer].users;
        users.get(users.partition_point(|&user| user <= earlier)).is_some_and(|&user| user < later)
    }

    fn is_written_between(&self, buffer: usize, earlier: usize, later: usize) -> bool {
        self.buffers[buffer].writers.iter().any(|writer| (earlier + 1..later).contains(writer))
    }

    fn last_use(&self, buffer: usize) -> usize {
        let usage = &self.buffers[buffer];
        if usage.is_result { usize::MAX } else { usage.users.last().copied().unwrap_or(0) }
    }

    /// A kernel moves past a matmul only if that leaves no more memory live during it.
    fn is_worth_the_memory(&self, earlier: usize, later: usize, kept_longer: u64, freed: u64) -> bool {
        self.matmuls_before[later] == self.matmuls_before[earlier + 1] || kept_longer <= freed
    }

    /// Whether the earlier kernel could wait for the later.
    fn can_sink(&self, earlier: usize, later: usize) -> bool {
        let mut kept_longer = 0;
        let mut freed = 0;
        for (buffer, writes) in self.task(earlier).kind.buffers() {
            let usage = &self.buffers[buffer];
            let is_replaced_between = usage.successor.is_some_and(|new| self.is_written_between(new, earlier, later));
            if is_replaced_between || writes && self.is_used_between(buffer, earlier, later) {
                return false;
            }
            if writes {
                freed += usage.temporary_bytes;
            } else if self.last_use(buffer) < later {
                kept_longer += usage.temporary_bytes;
            }
        }
        // It may be what an exchange hides behind, and must then not wait for that exchange.
        let is_received_between = |&(buffer, _): &(usize, bool)| {
            let mut writers = self.buffers[buffer].writers.iter().filter(|&&writer| writer != later);
            writers.any(|&writer| self.exchanges_before[writer + 1] > self.exchanges_before[earlier + 1])
        };
        let is_small = |&(buffer, _): &(usize, bool)| self.buffers[buffer].temporary_bytes <= size_of::<f64>() as u64;
        launch_kind(self.task(earlier)) != Some(NestKind::Matmul)
            && !self.task(later).kind.buffers().iter().any(|used| is_received_between(used) && !is_small(used))
            && self.is_worth_the_memory(earlier, later, kept_longer, freed)
    }

    /// Whether the later kernel could run with the earlier. It passes no exchange, which it would hold up.
    fn can_hoist(&self, earlier: usize, later: usize) -> bool {
        let mut kept_longer = 0;
        let mut freed = 0;
        for (buffer, writes) in self.task(later).kind.buffers() {
            let usage = &self.buffers[buffer];
            let replaces_what_is_read = usage.destination.is_some_and(|old| self.is_used_between(old, earlier, later));
            if self.is_written_between(buffer, earlier, later) || writes && replaces_what_is_read {
                return false;
            }
            if writes {
                kept_longer += usage.temporary_bytes;
            } else if self.last_use(buffer) == later && !self.is_used_between(buffer, earlier, later) {
                freed += usage.temporary_bytes;
            }
        }
        self.exchanges_before[later] == self.exchanges_before[earlier]
            && self.is_worth_the_memory(earlier, later, kept_longer, freed)
    }

    /// Whether each stored tensor that a merged kernel updates is read only where its new value is written.
    fn keeps_updates_in_place(&self, merged: &TaskKind) -> bool {
        let LaunchRef { nest, arguments } = LaunchRef::of(merged);
        nest.stores.iter().all(|store| {
            let Some(old) = self.buffers[arguments[store.address.buffer].buffer].destination else { return true };
            nest.exprs.iter().all(|expr| match &expr.kind {
                ExprKind::Load(load) if arguments[load.buffer].buffer == old => load.at == store.address.at,
                _ => true,
            })
        })
    }
}

fn launch_kind(task: &Task) -> Option<NestKind> {
    match &task.kind {
        TaskKind::Launch { nest, .. } => Some(nest.kind()),
        _ => None,
    }
}
