//! Loops. While the tasks around one are fused and given their buffers it is a single task, so nothing moves into its
//! body or out of it. The body is fused by itself, and put in its place last.

use super::fuse;
use super::tasks::{BufferKind, Task, TaskKind, TaskList};
use crate::communicate::{LocalEntry, LocalLoop, LocalOp, LoopBody};
use rustc_hash::FxHashMap;
use std::sync::Arc;
use tg_ir::graph::Graph;
use tg_ir::ids::{SlotId, StorageId};
use tg_ir::types::DType;
use tg_topology::Processor;

/// The bodies that have been fused, since all layers and programs have the same few. They are known by their addresses, so
/// it is for the graphs of one plan.
#[derive(Default)]
pub struct FusedBodies(FxHashMap<(usize, Processor), TaskList>);

impl FusedBodies {
    fn of(&mut self, body: &Arc<LoopBody>, always_rounds: bool, processor: &Processor) -> &TaskList {
        self.0.entry((Arc::as_ptr(body).addr(), *processor)).or_insert_with(|| {
            let mut graph = Graph::default();
            for node in &body.nodes {
                graph.push(node.clone());
            }
            let writes = (0..).map(StorageId::new).zip(body.carried).collect();
            let entry = LocalEntry { graph, inputs: 0, outputs: Vec::new(), writes, always_rounds };
            fuse(&entry, processor, &mut Self::default())
        })
    }
}

/// `list` has the tasks of `entry`.
pub(super) fn insert_bodies(list: &mut TaskList, entry: &LocalEntry, processor: &Processor, bodies: &mut FusedBodies) {
    let mut loops = entry.graph.nodes().filter_map(|(_, node)| match &node.op {
        LocalOp::Loop(local_loop) => Some(local_loop),
        _ => None,
    });
    for task in std::mem::take(&mut list.tasks) {
        if let TaskKind::While { .. } = task.kind {
            let local_loop = loops.next().expect("each loop has one task, and they keep their order");
            append_loop(list, task, local_loop, bodies.of(&local_loop.body, entry.always_rounds, processor));
        } else {
            list.tasks.push(task);
        }
    }
}

fn append_loop(list: &mut TaskList, head: Task, local_loop: &LocalLoop, body: &TaskList) {
    let TaskKind::While { operands, .. } = &head.kind else { unreachable!("it is a loop") };
    let mut outer_buffers = Vec::with_capacity(body.buffers.len());
    for buffer in &body.buffers {
        outer_buffers.push(match buffer.kind {
            BufferKind::Storage(operand) => operands[operand.index()].buffer,
            BufferKind::Table => TaskList::TABLE_BUFFER,
            BufferKind::Temporary => list.add_buffer(buffer.bytes, buffer.kind),
        });
    }
    let end = Task { kind: TaskKind::EndWhile { operands: operands.clone() }, ..head.clone() };
    list.tasks.push(head);
    for task in &body.tasks {
        let mut kind = task.kind.clone();
        kind.for_each_address(|address| {
            if address.buffer == TaskList::TABLE_BUFFER {
                address.offset += local_loop.first_slot as u64 * DType::I64.size();
            }
            address.buffer = outer_buffers[address.buffer];
            address.shift = address.shift.map(|slot| SlotId::new(local_loop.first_slot + slot.index()));
        });
        if let TaskKind::Exchange { collective, .. } = &mut kind {
            *collective = local_loop.collective;
        }
        list.tasks.push(Task { kind, origin: end.origin, name: None });
    }
    list.tasks.push(end);
}
