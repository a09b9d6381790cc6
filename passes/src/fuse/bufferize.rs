//! Bufferization: gives each stored value a buffer of its own, and lists the tasks in the order of the graph.
//!
//! Nothing is updated in place yet, so no task overwrites another value. `buffer_reuse` comes next.

use super::draft::{DraftArgument, KernelDraft};
use super::finish::finish;
use super::inline::TABLE_OPERAND;
use super::tasks::{BufferAddress, BufferKind, Task, TaskKind, TaskList, TaskTransfer};
use crate::Interner;
use crate::communicate::{LocalEntry, LocalLoop, LocalOp, PeerRange, StridedCopy};
use std::cmp::Reverse;
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::{StorageId, ValueId};
use tg_ir::kernel::KernelBuffer;
use tg_ir::op::Op;
use tg_ir::types::DType;
use tg_ir::units::Bytes;

/// The update of a param or state, which no task makes yet.
pub struct StorageWrite {
    pub storage_buffer: usize,
    /// The buffer that holds its new value.
    pub value_buffer: usize,
    pub origin: Origin,
}

pub fn bufferize(
    entry: &LocalEntry,
    mut kernels: Vec<KernelDraft>,
    is_stored: &[bool],
) -> (TaskList, Vec<StorageWrite>) {
    let mut bufferizer = Bufferizer::new(entry);
    for draft in kernels.iter_mut().filter(|draft| draft.position != draft.result) {
        // A view between a matmul and its concatenation may have been stored after all.
        let operands = draft.arguments.iter().filter_map(|argument| match *argument {
            DraftArgument::Value(value) if value != draft.result => Some(value),
            _ => None,
        });
        draft.position = operands.fold(draft.position, Ord::max);
    }
    kernels.sort_by_key(|draft| Reverse((draft.position, draft.result)));

    for (value, node) in entry.graph.nodes() {
        let mut kinds = Vec::new();
        if is_stored[value.index()] || matches!(node.op, LocalOp::Compute(Op::Input(_))) {
            bufferizer.assign_buffer(value);
            kinds = bufferizer.copies_and_exchanges(value);
        }
        while let Some(draft) = kernels.pop_if(|draft| draft.position == value) {
            bufferizer.assign_buffer(draft.result);
            kinds.push(bufferizer.launch(draft));
        }
        for kind in kinds {
            bufferizer.list.tasks.push(Task { kind, origin: node.origin, name: node.name.clone() });
        }
    }
    bufferizer.list.outputs = entry.outputs.iter().map(|&value| bufferizer.buffer_of(value)).collect();
    let writes = entry.writes.iter().map(|&(storage, value)| bufferizer.storage_write(storage, value)).collect();
    (bufferizer.list, writes)
}

/// A kernel's argument, as the launch passes it and as the nest declares it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct BoundArgument {
    address: BufferAddress,
    declared: KernelBuffer,
}

struct Bufferizer<'a> {
    graph: &'a Graph<LocalOp>,
    list: TaskList,
    /// The buffer of each value that has been given one.
    value_buffers: Vec<Option<usize>>,
}

impl<'a> Bufferizer<'a> {
    fn new(entry: &'a LocalEntry) -> Self {
        let mut list = TaskList::default();
        list.add_buffer(Bytes(0), BufferKind::Table);
        // An input's size is filled in when its node is met.
        list.inputs = (0..entry.inputs).map(|_| list.add_buffer(Bytes(0), BufferKind::Temporary)).collect();
        Self { graph: &entry.graph, list, value_buffers: vec![None; entry.graph.len()] }
    }

    fn buffer_of(&self, value: ValueId) -> usize {
        self.value_buffers[value.index()].expect("a value is stored before a task uses it")
    }

    fn assign_buffer(&mut self, value: ValueId) {
        let node = &self.graph[value];
        let bytes = node.ty.bytes();
        let buffer = match node.op {
            LocalOp::Compute(Op::Input(number)) => self.list.inputs[number],
            // It may have got its buffer with a kernel that writes it.
            _ if let Some(buffer) = self.value_buffers[value.index()] => buffer,
            LocalOp::Compute(Op::Read(storage)) => self.list.add_buffer(bytes, BufferKind::Storage(storage)),
            LocalOp::Compute(Op::Reshape) if bytes.0 > 0 => self.buffer_of(node.operands[0]),
            _ => self.list.add_buffer(bytes, BufferKind::Temporary),
        };
        self.value_buffers[value.index()] = Some(buffer);
        self.list.buffers[buffer].bytes = bytes;
    }

    /// The address of an element of a value. An empty task may name an operand that is not stored. It touches no
    /// memory, so the table's address will do.
    fn element_address(&self, value: ValueId, element: u64) -> BufferAddress {
        let buffer = self.value_buffers[value.index()].unwrap_or(TaskList::TABLE_BUFFER);
        BufferAddress { buffer, offset: element * self.graph[value].ty.dtype.size(), shift: None }
    }

    /// The tasks of a value that are not kernels. They come before its kernels.
    fn copies_and_exchanges(&mut self, value: ValueId) -> Vec<TaskKind> {
        let node = &self.graph[value];
        match &node.op {
            LocalOp::Compute(Op::Scatter { .. }) => {
                let from = self.element_address(node.operands[TABLE_OPERAND], 0);
                vec![TaskKind::Copy { from, to: self.element_address(value, 0), bytes: node.ty.bytes() }]
            }
            LocalOp::Rearrange(moves) => {
                let contiguous = moves.iter().filter(|copy| copy.is_contiguous());
                contiguous.map(|copy| self.contiguous_copy(value, node, copy)).collect()
            }
            LocalOp::Exchange { collective, axes, sends, receives, mode } => vec![TaskKind::Exchange {
                collective: *collective,
                axes: axes.clone(),
                sends: self.transfers(node.operands[0], sends),
                receives: self.transfers(value, receives),
                mode: *mode,
                counts: mode.ragged.map(|ragged| self.element_address(node.operands[1], ragged.first_count)),
            }],
            LocalOp::Loop(local_loop) => self.loop_tasks(value, local_loop),
            _ => Vec::new(),
        }
    }

    /// The loop changes copies of the operands that it carries. `buffer_reuse` drops a copy of what nothing else needs.
    fn loop_tasks(&mut self, value: ValueId, local_loop: &LocalLoop) -> Vec<TaskKind> {
        let values = &self.graph[value].operands;
        let mut operands: Vec<BufferAddress> = values.iter().map(|&operand| self.element_address(operand, 0)).collect();
        let state = self.list.add_buffer(self.graph[values[1]].ty.bytes(), BufferKind::Temporary);
        let mut tasks = Vec::new();
        for (operand, buffer) in operands.iter_mut().zip([self.buffer_of(value), state]) {
            let to = BufferAddress::start_of(buffer);
            tasks.push(TaskKind::Copy {
                from: std::mem::replace(operand, to),
                to,
                bytes: self.list.buffers[buffer].bytes,
            });
        }
        tasks.push(TaskKind::While { operands, most_rounds: local_loop.most_rounds });
        tasks
    }

    fn contiguous_copy(&self, value: ValueId, node: &Node<LocalOp>, copy: &StridedCopy) -> TaskKind {
        let source = self.element_address(node.operands[copy.operand], copy.from.offset as u64);
        TaskKind::Copy {
            from: BufferAddress { shift: copy.shift.map(|shift| shift.slot), ..source },
            to: self.element_address(value, copy.to.offset as u64),
            bytes: Bytes(copy.source_span() * node.ty.dtype.size()),
        }
    }

    fn transfers(&self, value: ValueId, ranges: &[PeerRange]) -> Vec<TaskTransfer> {
        let element_size = self.graph[value].ty.dtype.size();
        let mut transfers = Vec::with_capacity(ranges.len());
        for range in ranges {
            let address = self.element_address(value, range.offset);
            transfers.push(TaskTransfer { peer: range.peer, address, bytes: Bytes(range.elements * element_size) });
        }
        transfers
    }

    fn launch(&mut self, draft: KernelDraft) -> TaskKind {
        for result in &draft.further_results {
            self.assign_buffer(result.value);
        }
        // Arguments that differ in the draft can be one here, since a reshape shares its operand's buffer.
        let mut numbering = Interner::default();
        let mut arguments = Vec::new();
        let mut buffers = Vec::new();
        let mut nest = finish(draft, |argument| {
            let bound = self.bind(argument);
            let (number, is_new) = numbering.insert_full(bound);
            if is_new {
                arguments.push(bound.address);
                buffers.push(bound.declared);
            }
            number
        });
        nest.buffers = buffers;
        TaskKind::Launch { nest, arguments }
    }

    fn bind(&self, argument: DraftArgument) -> BoundArgument {
        match argument {
            DraftArgument::Value(value) => {
                let ty = &self.graph[value].ty;
                BoundArgument {
                    address: BufferAddress::start_of(self.buffer_of(value)),
                    declared: KernelBuffer::whole(ty.dtype, ty.elements()),
                }
            }
            DraftArgument::Shifted { value, shift, elements } => {
                let dtype = self.graph[value].ty.dtype;
                BoundArgument {
                    address: BufferAddress { buffer: self.buffer_of(value), offset: 0, shift: Some(shift.slot) },
                    declared: KernelBuffer { alignment: shift.alignment, ..KernelBuffer::whole(dtype, elements) },
                }
            }
            DraftArgument::Table(slot) => {
                let slot_size = DType::I64.size();
                BoundArgument {
                    address: BufferAddress {
                        buffer: TaskList::TABLE_BUFFER,
                        offset: u64::from(slot.0) * slot_size,
                        shift: None,
                    },
                    declared: KernelBuffer { alignment: slot_size, ..KernelBuffer::whole(DType::I64, 1) },
                }
            }
        }
    }

    fn storage_write(&mut self, storage: StorageId, value: ValueId) -> StorageWrite {
        let node = &self.graph[value];
        let kind = BufferKind::Storage(storage);
        // A tensor that the entry writes but never reads has no buffer yet.
        let storage_buffer = match self.list.buffers.iter().position(|buffer| buffer.kind == kind) {
            Some(buffer) => buffer,
            None => self.list.add_buffer(node.ty.bytes(), kind),
        };
        StorageWrite { storage_buffer, value_buffer: self.buffer_of(value), origin: node.origin }
    }
}
