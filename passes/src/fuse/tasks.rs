//! What one device does for one entry, on buffers that have no addresses yet.

use super::draft::{Argument, Draft};
use crate::communicate::{LocalEntry, LocalOp, Manner, Piece};
use crate::numbering::Numbering;
use std::sync::Arc;
use tg_ir::graph::Origin;
use tg_ir::ids::{AxisId, CollectiveId, SlotId, StorageId, ValueId};
use tg_ir::kernel::{self, Nest};
use tg_ir::op::Op;
use tg_ir::plan::{Peer, ZERO_COPY_MIN_BYTES};
use tg_ir::types::DType;
use tg_ir::units::Bytes;

#[derive(Clone, Debug, Default)]
pub struct Work {
    pub buffers: Vec<Buffer>,
    pub tasks: Vec<Task>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    /// Whether the device can use the caller's memory for large inputs and outputs.
    pub lends: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub bytes: Bytes,
    pub home: Home,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// It lives within one call.
    Call,
    Storage(StorageId),
    Table,
}

/// An address in a buffer, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Region {
    pub buffer: usize,
    pub offset: u64,
    pub shift: Option<SlotId>,
}

#[derive(Clone, Debug)]
pub struct Task {
    pub job: Job,
    pub origin: Origin,
    /// What the source calls its result.
    pub name: Option<Arc<str>>,
}

#[derive(Clone, Debug)]
pub enum Job {
    /// The first arguments of each copy are stored to, one by each store.
    Launch {
        nest: Nest,
        arguments: Vec<Region>,
    },
    Copy {
        from: Region,
        to: Region,
        bytes: Bytes,
    },
    Exchange {
        collective: CollectiveId,
        axes: Vec<AxisId>,
        sends: Vec<(Peer, Region, Bytes)>,
        receives: Vec<(Peer, Region, Bytes)>,
        manner: Manner,
    },
}

impl Region {
    pub fn whole(buffer: usize) -> Self {
        Self { buffer, offset: 0, shift: None }
    }
}

impl Job {
    /// Every address that the job uses, and whether it writes there.
    pub fn regions_mut(&mut self) -> Vec<(&mut Region, bool)> {
        match self {
            Self::Launch { nest, arguments } => arguments
                .iter_mut()
                .zip(0..)
                .map(|(region, at)| (region, at % nest.buffers.len() < nest.stores.len()))
                .collect(),
            Self::Copy { from, to, .. } => vec![(to, true), (from, false)],
            Self::Exchange { sends, receives, .. } => receives
                .iter_mut()
                .map(|each| (&mut each.1, true))
                .chain(sends.iter_mut().map(|each| (&mut each.1, false)))
                .collect(),
        }
    }

    /// The buffers that the job uses, and whether it writes to them.
    pub fn buffers(&self) -> Vec<(usize, bool)> {
        match self {
            Self::Launch { nest, arguments } => arguments
                .iter()
                .zip(0..)
                .map(|(region, at)| (region.buffer, at % nest.buffers.len() < nest.stores.len()))
                .collect(),
            Self::Copy { from, to, .. } => vec![(to.buffer, true), (from.buffer, false)],
            Self::Exchange { sends, receives, .. } => {
                let first = |list: &[(Peer, Region, Bytes)], writes| list.first().map(|each| (each.1.buffer, writes));
                first(receives, true).into_iter().chain(first(sends, false)).collect()
            }
        }
    }
}

impl Work {
    /// The inputs and outputs that are to be left alone for the whole call: see [`LEAST_LENT`].
    pub fn lent(&self) -> impl Iterator<Item = usize> {
        let is_lent = |&buffer: &usize| self.lends && self.buffers[buffer].bytes.0 >= ZERO_COPY_MIN_BYTES;
        self.inputs.iter().chain(&self.outputs).copied().filter(is_lent)
    }

    pub(crate) fn add_buffer(&mut self, bytes: Bytes, home: Home) -> usize {
        self.buffers.push(Buffer { bytes, home });
        self.buffers.len() - 1
    }
}

/// A stored tensor's buffer, and the buffer that holds its new value.
pub struct Write {
    pub storage: usize,
    pub value: usize,
    pub origin: Origin,
}

/// Gives each stored value a buffer of its own, and lists the tasks in the order of the graph.
pub fn list(entry: &LocalEntry, mut kernels: Vec<(ValueId, Draft)>, stored: &[bool]) -> (Work, Vec<Write>) {
    let graph = &entry.graph;
    let mut work = Work::default();
    let table = work.add_buffer(Bytes(0), Home::Table);
    work.inputs = (0..entry.inputs).map(|_| work.add_buffer(Bytes(0), Home::Call)).collect();
    let mut buffers = vec![table; graph.len()];
    for (value, node) in graph.nodes() {
        let (bytes, element) = (node.ty.bytes(), node.ty.dtype.size());
        let own = match node.op {
            LocalOp::Compute(Op::Input(number)) => work.inputs[number],
            _ if !stored[value.index()] => continue,
            _ if buffers[value.index()] != table => buffers[value.index()],
            LocalOp::Compute(Op::Read(storage)) => work.add_buffer(bytes, Home::Storage(storage)),
            LocalOp::Compute(Op::Reshape) if bytes.0 > 0 => buffers[node.operands[0].index()],
            _ => work.add_buffer(bytes, Home::Call),
        };
        (buffers[value.index()], work.buffers[own].bytes) = (own, bytes);
        let at = |buffer: usize, elements: u64| Region { buffer, offset: elements * element, shift: None };
        let operand = |number: usize| buffers[node.operands[number].index()];
        let mut jobs = match &node.op {
            LocalOp::Compute(Op::Scatter { .. }) => vec![Job::Copy { from: at(operand(0), 0), to: at(own, 0), bytes }],
            LocalOp::Rearrange(moves) => (moves.iter().filter(|each| each.is_contiguous()))
                .map(|each| Job::Copy {
                    from: Region {
                        shift: each.shift.map(|shift| shift.slot),
                        ..at(operand(each.operand), each.from.offset as u64)
                    },
                    to: at(own, each.to.offset as u64),
                    bytes: Bytes(each.span() * element),
                })
                .collect(),
            LocalOp::Exchange { collective, axes, sends, receives, manner } => {
                let transfers = |pieces: &[Piece], buffer| {
                    pieces
                        .iter()
                        .map(|piece| (piece.peer, at(buffer, piece.offset), Bytes(piece.elements * element)))
                        .collect()
                };
                let (sends, receives) = (transfers(sends, operand(0)), transfers(receives, own));
                vec![Job::Exchange { collective: *collective, axes: axes.clone(), sends, receives, manner: *manner }]
            }
            _ => vec![],
        };
        while let Some((_, draft)) = kernels.pop_if(|kernel| kernel.0 == value) {
            if let (Some(_), Some(&Argument::Value(later))) = (&draft.companion, draft.arguments.get(1)) {
                buffers[later.index()] = work.add_buffer(graph[later].ty.bytes(), Home::Call);
            }
            jobs.push(launch(entry, draft, &buffers, table));
        }
        work.tasks.extend(jobs.into_iter().map(|job| Task { job, origin: node.origin, name: node.name.clone() }));
    }
    work.outputs = entry.outputs.iter().map(|value| buffers[value.index()]).collect();
    let write = |&(storage, value): &(StorageId, ValueId)| {
        let read = work.buffers.iter().position(|buffer| buffer.home == Home::Storage(storage));
        let storage = read.unwrap_or_else(|| work.add_buffer(graph[value].ty.bytes(), Home::Storage(storage)));
        Write { storage, value: buffers[value.index()], origin: graph[value].origin }
    };
    let writes = entry.writes.iter().map(write).collect();
    (work, writes)
}

fn launch(entry: &LocalEntry, draft: Draft, buffer_of: &[usize], table: usize) -> Job {
    let (mut numbering, mut arguments, mut buffers) = (Numbering::new(), Vec::new(), Vec::new());
    let (loops, exprs, stores) = draft.finish(|argument| {
        let described = match argument {
            Argument::Value(value) => {
                let ty = &entry.graph[value].ty;
                (Region::whole(buffer_of[value.index()]), kernel::KernelBuffer::whole(ty.dtype, ty.elements()))
            }
            Argument::Shifted(value, shift, span) => (
                Region { shift: Some(shift.slot), ..Region::whole(buffer_of[value.index()]) },
                kernel::KernelBuffer {
                    alignment: shift.alignment,
                    ..kernel::KernelBuffer::whole(entry.graph[value].ty.dtype, span)
                },
            ),
            Argument::Table(slot) => {
                let size = DType::I64.size();
                let region = Region { offset: u64::from(slot.0) * size, ..Region::whole(table) };
                (region, kernel::KernelBuffer { alignment: size, ..kernel::KernelBuffer::whole(DType::I64, 1) })
            }
        };
        let (number, is_new) = numbering.number(described);
        if is_new {
            arguments.push(described.0);
            buffers.push(described.1);
        }
        number
    });
    Job::Launch { nest: Nest { buffers, loops, exprs, stores, copies: 1 }, arguments }
}
