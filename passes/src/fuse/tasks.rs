//! The result of fusion: what one device does for one entry, as a list of tasks on buffers that have no addresses yet.

use crate::communicate::ExchangeMode;
use std::sync::Arc;
use tg_ir::graph::Origin;
use tg_ir::ids::{AxisId, CollectiveId, SlotId, StorageId};
use tg_ir::kernel::Nest;
use tg_ir::plan::{Peer, ZERO_COPY_MIN_BYTES};
use tg_ir::units::Bytes;

/// How many of a loop's operands it writes. The last of those begins with its condition.
pub const LOOP_CARRIED: usize = 2;

/// The tasks of one entry on one device, in a valid order to run them in.
#[derive(Clone, Debug, Default)]
pub struct TaskList {
    pub buffers: Vec<TaskBuffer>,
    pub tasks: Vec<Task>,
    /// The number of the buffer of each input, and of each output.
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    /// Whether the device can use the caller's memory for large inputs and outputs.
    pub has_zero_copy_io: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct TaskBuffer {
    pub bytes: Bytes,
    pub kind: BufferKind,
}

/// What a buffer holds, which decides how long it lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferKind {
    /// It lives within one call.
    Temporary,
    /// A param or state.
    Storage(StorageId),
    /// The device's table of the numbers that differ among the devices of one program.
    Table,
}

/// An address in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferAddress {
    pub buffer: usize,
    /// In bytes.
    pub offset: u64,
    /// The slot of the device's table that holds a further offset.
    pub shift: Option<SlotId>,
}

#[derive(Clone, Debug)]
pub struct Task {
    pub kind: TaskKind,
    pub origin: Origin,
    /// What the source calls its result.
    pub name: Option<Arc<str>>,
}

#[derive(Clone, Debug)]
pub enum TaskKind {
    /// Each copy of the nest has its own run of arguments, of which the first are stored to, one by each store.
    Launch {
        nest: Nest,
        arguments: Vec<BufferAddress>,
    },
    Copy {
        from: BufferAddress,
        to: BufferAddress,
        bytes: Bytes,
    },
    /// All sends are from one buffer, and all receives are into another.
    Exchange {
        collective: CollectiveId,
        axes: Vec<AxisId>,
        sends: Vec<TaskTransfer>,
        receives: Vec<TaskTransfer>,
        mode: ExchangeMode,
        /// If it is ragged.
        counts: Option<BufferAddress>,
    },
    /// Repeats the tasks up to the next `EndWhile`, as a [`LocalLoop`](crate::communicate::LocalLoop) says. Its `operands`
    /// are all the buffers that those share with other tasks. They write the first two.
    While {
        operands: Vec<BufferAddress>,
        most_rounds: u64,
    },
    /// It lists the operands again, which keeps them live throughout.
    EndWhile {
        operands: Vec<BufferAddress>,
    },
}

/// One send or receive of an exchange.
#[derive(Clone, Copy, Debug)]
pub struct TaskTransfer {
    pub peer: Peer,
    pub address: BufferAddress,
    pub bytes: Bytes,
}

impl BufferAddress {
    /// The start of a buffer.
    pub fn start_of(buffer: usize) -> Self {
        Self { buffer, offset: 0, shift: None }
    }
}

impl TaskKind {
    /// Visits every address that the task uses.
    pub(super) fn for_each_address(&mut self, mut visit: impl FnMut(&mut BufferAddress)) {
        match self {
            Self::Launch { arguments, .. } => arguments.iter_mut().for_each(visit),
            Self::Copy { from, to, .. } => {
                visit(to);
                visit(from);
            }
            Self::Exchange { sends, receives, counts, .. } => {
                receives.iter_mut().chain(sends).map(|transfer| &mut transfer.address).chain(counts).for_each(visit);
            }
            Self::While { operands, .. } | Self::EndWhile { operands } => operands.iter_mut().for_each(visit),
        }
    }

    /// The buffers that the task uses, and whether it writes to them. A launch lists one for each argument, in order.
    pub fn buffers(&self) -> Vec<(usize, bool)> {
        match self {
            Self::Launch { nest, arguments } => {
                let mut buffers = Vec::with_capacity(arguments.len());
                for (number, argument) in arguments.iter().enumerate() {
                    let is_written = number % nest.buffers.len() < nest.stores.len();
                    buffers.push((argument.buffer, is_written));
                }
                buffers
            }
            Self::Copy { from, to, .. } => vec![(to.buffer, true), (from.buffer, false)],
            Self::While { operands, .. } | Self::EndWhile { operands } => {
                operands.iter().enumerate().map(|(number, operand)| (operand.buffer, number < LOOP_CARRIED)).collect()
            }
            Self::Exchange { sends, receives, counts, .. } => {
                let written = receives.first().map(|transfer| (transfer.address.buffer, true));
                let read = sends.first().map(|transfer| (transfer.address.buffer, false));
                written.into_iter().chain(read).chain(counts.map(|counts| (counts.buffer, false))).collect()
            }
        }
    }
}

impl TaskList {
    /// The number of the buffer that is the device's table.
    pub(super) const TABLE_BUFFER: usize = 0;

    /// The inputs and outputs that may be the caller's own memory, and so hold nothing else for the whole call: see
    /// [`ZERO_COPY_MIN_BYTES`].
    pub fn zero_copy_buffers(&self) -> impl Iterator<Item = usize> {
        let io_buffers = self.inputs.iter().chain(&self.outputs).copied();
        io_buffers.filter(|&buffer| self.has_zero_copy_io && self.buffers[buffer].bytes.0 >= ZERO_COPY_MIN_BYTES)
    }

    pub(crate) fn add_buffer(&mut self, bytes: Bytes, kind: BufferKind) -> usize {
        self.buffers.push(TaskBuffer { bytes, kind });
        self.buffers.len() - 1
    }
}
