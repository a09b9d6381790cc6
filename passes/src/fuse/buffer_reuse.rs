//! Buffer reuse: lets a task run in place, with its result in the buffer of an operand that nothing else needs, and
//! puts the new values of params and state straight into their own buffers wherever the old ones are no longer read.
//!
//! Buffers that only have disjoint lifetimes are left to `allocate`, which overlaps them in the arena.

use super::bufferize::StorageWrite;
use super::tasks::{BufferAddress, BufferKind, LOOP_CARRIED, Task, TaskBuffer, TaskKind, TaskList};
use tg_ir::graph::Origin;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Address, ExprKind, LoopRole, Nest, NestKind};
use tg_ir::units::Bytes;

/// The end of the live range of a buffer that outlives every task.
const END_OF_CALL: usize = usize::MAX;

/// Afterwards the tasks also make every one of `writes`.
pub fn reuse_buffers(list: &mut TaskList, mut writes: Vec<StorageWrite>) {
    let mut reuse = BufferReuse::new(list, &writes);
    for (number, task) in list.tasks.iter_mut().enumerate() {
        reuse.visit(number, task, &list.buffers);
    }
    list.tasks.retain(|task| !matches!(task.kind, TaskKind::Copy { from, to, .. } if from == to));
    for buffer in result_buffers(list, &mut writes) {
        *buffer = reuse.replacements[*buffer];
    }

    writes.retain(|write| write.value_buffer != write.storage_buffer && list.buffers[write.storage_buffer].bytes.0 > 0);
    save_old_values(list, &mut writes);
    for write in writes {
        tracing::debug!(line = write.origin.line, "a new value could not be made in its stored tensor, so is copied");
        append_copy(list, write.value_buffer, write.storage_buffer, write.origin);
    }
}

/// Each table has a row for each buffer.
struct BufferReuse {
    /// One more than the number of the last task that uses it.
    live_until: Vec<usize>,
    /// If it holds the new value of a param or state, that tensor's buffer.
    destination: Vec<Option<usize>>,
    /// Whether it is a param or state that gets a new value.
    is_updated: Vec<bool>,
    /// Whether it is the result of a task that has been visited.
    is_defined: Vec<bool>,
    /// The buffer that is used in its place, which is itself at first.
    replacements: Vec<usize>,
}

impl BufferReuse {
    fn new(list: &TaskList, writes: &[StorageWrite]) -> Self {
        let count = list.buffers.len();
        let mut reuse = Self {
            live_until: vec![0; count],
            destination: vec![None; count],
            is_updated: vec![false; count],
            is_defined: vec![false; count],
            replacements: (0..count).collect(),
        };
        for (number, task) in list.tasks.iter().enumerate() {
            for (buffer, _) in task.kind.buffers() {
                reuse.live_until[buffer] = number + 1;
            }
        }
        for write in writes {
            reuse.destination[write.value_buffer] = Some(write.storage_buffer);
            reuse.is_updated[write.storage_buffer] = true;
            reuse.live_until[write.value_buffer] = END_OF_CALL;
        }
        for buffer in list.outputs.iter().copied().chain(list.zero_copy_buffers()) {
            reuse.live_until[buffer] = END_OF_CALL;
        }
        // What a loop starts from is best made where its result goes.
        for (number, tasks) in list.tasks.windows(LOOP_CARRIED + 1).enumerate() {
            if let (TaskKind::Copy { from, to, .. }, TaskKind::While { .. }) =
                (&tasks[0].kind, &tasks[LOOP_CARRIED].kind)
                && reuse.live_until[from.buffer] == number + 1
            {
                reuse.destination[from.buffer] = reuse.destination[to.buffer];
            }
        }
        reuse
    }

    fn visit(&mut self, number: usize, task: &mut Task, buffers: &[TaskBuffer]) {
        // Several tasks may write one value, as with a scatter. The first of them decides where it goes.
        let mut defined = task.kind.buffers();
        defined.retain(|&(buffer, writes)| writes && !self.is_defined[buffer]);
        self.apply_replacements(&mut task.kind);
        // Stored tensors are given out first, so that no other result takes what one of them needs.
        defined.sort_by_key(|&(result, _)| self.destination[result].is_none());
        for (result, _) in defined {
            self.is_defined[result] = true;
            let Some(reused) = self.find_reusable(number, &task.kind, result, buffers) else { continue };
            tracing::debug!(
                name = task.name.as_deref(),
                line = task.origin.line,
                "buffer {result} reuses buffer {reused}"
            );
            self.replacements[result] = reused;
            self.live_until[reused] = self.live_until[result];
            self.apply_replacements(&mut task.kind);
            if let TaskKind::Launch { nest, arguments } = &mut task.kind {
                merge_aliased_argument(nest, arguments, reused);
            }
        }
    }

    fn apply_replacements(&self, task: &mut TaskKind) {
        task.for_each_address(|address| address.buffer = self.replacements[address.buffer]);
    }

    /// A buffer that can hold `result`. The stored tensor that it updates is best, since that saves a copy.
    fn find_reusable(&self, number: usize, task: &TaskKind, result: usize, buffers: &[TaskBuffer]) -> Option<usize> {
        let bytes = buffers[result].bytes;
        if let Some(storage) = self.destination[result]
            && self.is_free(storage, number, task, (result, bytes))
        {
            return Some(storage);
        }
        for (operand, _) in task.buffers().into_iter().filter(|&(_, writes)| !writes) {
            // A stored tensor's buffer goes only to a copy that is then changed in place, such as a KV cache's.
            let is_donatable = buffers[operand].kind == BufferKind::Temporary
                || (self.is_updated[operand] && matches!(task, TaskKind::Copy { .. }));
            let fits = buffers[operand].bytes == bytes;
            if is_donatable && fits && self.is_free(operand, number, task, (result, bytes)) {
                return Some(operand);
            }
        }
        None
    }

    /// Whether task `number` may write a result of so many bytes to `buffer`.
    fn is_free(&self, buffer: usize, number: usize, task: &TaskKind, result: (usize, Bytes)) -> bool {
        let is_dead = self.live_until[buffer] <= number;
        let is_last_use = self.live_until[buffer] == number + 1;
        is_dead || (is_last_use && can_run_in_place(task, buffer, result))
    }
}

/// Whether a task could put a result in a `buffer` that it reads.
fn can_run_in_place(task: &TaskKind, buffer: usize, (result, bytes): (usize, Bytes)) -> bool {
    match task {
        TaskKind::Copy { from, bytes: copied, .. } => *from == BufferAddress::start_of(buffer) && *copied == bytes,
        TaskKind::Launch { nest, arguments } => {
            let stores_to = |wanted: usize| {
                nest.stores.iter().map(|store| &store.address).find(|store| arguments[store.buffer].buffer == wanted)
            };
            let store = stores_to(result).expect("a launch stores its results");
            matches!(nest.kind(), NestKind::Pointwise | NestKind::Reduction | NestKind::Matmul)
                && stores_to(buffer).is_none()
                && writes_whole_buffer(nest, store)
                && !races_with_its_team(nest, store)
                && reads_only_where_it_stores(nest, arguments, buffer, store)
        }
        TaskKind::Exchange { .. } | TaskKind::While { .. } | TaskKind::EndWhile { .. } => false,
    }
}

/// One thread stores what a row has once. Others of its team may still be loading for their stores along that row.
fn races_with_its_team(nest: &Nest, store: &Address) -> bool {
    let reduced_loops = nest.loops_of(&[LoopRole::Reduced]);
    let is_along_row = |address: &Address| reduced_loops.iter().any(|&number| address.at.strides[number] != 0);
    !is_along_row(store) && nest.stores.iter().any(|other| is_along_row(&other.address))
}

fn writes_whole_buffer(nest: &Nest, store: &Address) -> bool {
    let mut elements = 1;
    for (kernel_loop, &stride) in nest.loops.iter().zip(&store.at.strides) {
        if stride != 0 {
            elements *= kernel_loop.extent;
        }
    }
    elements == nest.buffers[store.buffer].elements
}

/// Whether each element of `buffer` is loaded only by the iteration that stores the same element of the result.
fn reads_only_where_it_stores(nest: &Nest, arguments: &[BufferAddress], buffer: usize, store: &Address) -> bool {
    // A matmul runs its prologue many times for each element, but its epilogue once.
    let prologue = match nest.matmul(false) {
        Some(matmul) => nest.needed(&[matmul.dot], |_| false),
        None => Vec::new(),
    };
    for (number, expr) in nest.exprs.iter().enumerate() {
        let ExprKind::Load(load) = &expr.kind else { continue };
        if arguments[load.buffer].buffer != buffer {
            continue;
        }
        let is_same_element = arguments[load.buffer] == BufferAddress::start_of(buffer)
            && nest.buffers[load.buffer] == nest.buffers[store.buffer]
            && load.at == store.at
            && load.lookup.is_none()
            && load.mask.is_none();
        if !is_same_element || prologue.contains(&ExprId::new(number)) {
            return false;
        }
    }
    true
}

/// A buffer that a nest stores to must overlap no other, so an argument that now aliases `reused` is merged with it.
fn merge_aliased_argument(nest: &mut Nest, arguments: &mut Vec<BufferAddress>, reused: usize) {
    let mut of_reused = (0..arguments.len()).filter(|&number| arguments[number].buffer == reused);
    let (Some(stored), Some(alias)) = (of_reused.next(), of_reused.next()) else { return };
    arguments.remove(alias);
    nest.buffers.remove(alias);
    for expr in &mut nest.exprs {
        let ExprKind::Load(load) = &mut expr.kind else { continue };
        if load.buffer == alias {
            load.buffer = stored;
        } else if load.buffer > alias {
            load.buffer -= 1;
        }
    }
}

/// The buffers of the outputs, and of the new values of stored tensors.
fn result_buffers<'a>(list: &'a mut TaskList, writes: &'a mut [StorageWrite]) -> impl Iterator<Item = &'a mut usize> {
    list.outputs.iter_mut().chain(writes.iter_mut().map(|write| &mut write.value_buffer))
}

/// Copies aside each old value that a write will overwrite but that is itself a result, as when two states are swapped.
fn save_old_values(list: &mut TaskList, writes: &mut [StorageWrite]) {
    for number in 0..writes.len() {
        let StorageWrite { storage_buffer, origin, .. } = writes[number];
        if !result_buffers(list, writes).any(|buffer| *buffer == storage_buffer) {
            continue;
        }
        let saved = list.add_buffer(list.buffers[storage_buffer].bytes, BufferKind::Temporary);
        append_copy(list, storage_buffer, saved, origin);
        for buffer in result_buffers(list, writes) {
            if *buffer == storage_buffer {
                *buffer = saved;
            }
        }
    }
}

fn append_copy(list: &mut TaskList, from: usize, to: usize, origin: Origin) {
    let copy = TaskKind::Copy {
        from: BufferAddress::start_of(from),
        to: BufferAddress::start_of(to),
        bytes: list.buffers[to].bytes,
    };
    list.tasks.push(Task { kind: copy, origin, name: None });
}
