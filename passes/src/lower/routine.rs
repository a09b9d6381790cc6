//! Turns one device's graph into a list of instructions.

use crate::allocate::{Allocation, allocate};
use crate::communicate::{LocalEntry, Manner};
use crate::fuse::{Home, Job, Region, Work, fuse};
use crate::numbering::Numbering;
use crate::schedule::{Schedule, Step, schedule};
use crate::select::kernel;
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::{KernelId, StorageId};
use tg_ir::kernel::Nest;
use tg_ir::layout::Mesh;
use tg_ir::op::{Op, Reduction};
use tg_ir::plan::{
    ArenaAddress, Exchange, Instruction, InstructionKind, Kernel, LibraryCall, LibraryOp, Peer, Transfer,
};
use tg_ir::types::{DType, TensorType};
use tg_ir::units::Bytes;
use tg_topology::{Device, Processor};

/// The most bytes of terms that the runtime adds at a time, where it has no library.
const TERMS_AT_A_TIME: u64 = 4 << 20;

/// The kernels of a plan. Equal nests for one processor are one kernel.
pub struct Kernels {
    numbering: Numbering<(Nest, Processor)>,
    pub all: Vec<Kernel>,
}

impl Kernels {
    pub fn new() -> Self {
        Self { numbering: Numbering::new(), all: vec![] }
    }

    fn of(&mut self, nest: &Nest, device: &Device) -> KernelId {
        let (number, is_new) = self.numbering.number((nest.clone(), device.processor));
        if is_new {
            self.all.push(kernel(format!("k{number}_{:?}", nest.kind()).to_lowercase(), nest, device));
        }
        KernelId::new(number)
    }
}

/// A graph for which all is decided but its addresses.
pub struct Routine {
    pub work: Work,
    schedule: Schedule,
    pub allocation: Allocation,
}

/// Where a routine's own buffers begin, and where each stored tensor is.
pub struct Addresses<'a> {
    pub own: u64,
    pub stored: &'a dyn Fn(StorageId) -> ArenaAddress,
}

impl Routine {
    pub fn new(work: Work) -> Self {
        let schedule = schedule(&work);
        Self { allocation: allocate(&work, &schedule), work, schedule }
    }

    pub fn place(&self, region: &Region, addresses: &Addresses<'_>) -> ArenaAddress {
        let start = match self.work.buffers[region.buffer].home {
            Home::Call => ArenaAddress::at(addresses.own.saturating_add(self.allocation.offsets[region.buffer])),
            Home::Storage(stored) => (addresses.stored)(stored),
            Home::Table => ArenaAddress::at(0),
        };
        ArenaAddress { offset: start.offset.saturating_add(region.offset), shift: region.shift, base: start.base }
    }

    pub fn instructions(
        &self,
        addresses: &Addresses<'_>,
        mesh: &Mesh,
        device: &Device,
        kernels: &mut Kernels,
    ) -> Vec<Instruction> {
        let (work, place) = (&self.work, |region: &Region| self.place(region, addresses));
        let transfers = |list: &[(Peer, Region, Bytes)]| {
            list.iter().map(|&(peer, region, bytes)| Transfer { peer, place: place(&region), bytes }).collect()
        };
        let instructions = self.schedule.steps.iter().map(|&(stream, step, task)| {
            let action = match (step, &work.tasks[task].job) {
                (Step::Record(event), _) => InstructionKind::Record(event),
                (Step::Wait(event), _) => InstructionKind::Wait(event),
                (Step::Run, Job::Launch { nest, arguments }) => InstructionKind::Launch {
                    kernel: kernels.of(nest, device),
                    buffers: arguments.iter().map(place).collect(),
                },
                (Step::Run, Job::Copy { from, to, bytes }) => {
                    InstructionKind::Copy { from: place(from), to: place(to), bytes: *bytes }
                }
                (
                    Step::Run,
                    Job::Exchange { collective, axes, sends, receives, manner: Manner { library: Some(call), .. } },
                ) => {
                    let ((operation, dtype), size) = (*call, mesh.group_size(axes));
                    let elements = sends[0].2.0 / dtype.size() / operation.shares(size)[0];
                    let summed =
                        if operation == LibraryOp::AllReduce { elements.div_ceil(size as u64) } else { elements };
                    let origin = work.tasks[task].origin;
                    let adder = operation
                        .reduces()
                        .then(|| kernels.of(&adder(dtype, size as u64, summed, origin, &device.processor), device));
                    let (from, to) = (place(&sends[0].1), place(&receives[0].1));
                    let (collective, axes) = (*collective, axes.clone());
                    InstructionKind::Library(LibraryCall {
                        collective,
                        axes,
                        operation,
                        dtype,
                        elements,
                        from,
                        to,
                        adder,
                    })
                }
                (Step::Run, Job::Exchange { collective, axes, sends, receives, .. }) => {
                    InstructionKind::Exchange(Exchange {
                        collective: *collective,
                        axes: axes.clone(),
                        sends: transfers(sends),
                        receives: transfers(receives),
                    })
                }
            };
            Instruction { stream, kind: action, origin: work.tasks[task].origin }
        });
        instructions.collect()
    }
}

/// The nest of a [`LibraryCall::adder`], for a member that sums `terms` rows of so many `elements`.
fn adder(dtype: DType, terms: u64, elements: u64, origin: Origin, processor: &Processor) -> Nest {
    let row = elements.next_power_of_two().min(1 << (TERMS_AT_A_TIME / dtype.size() / terms).max(1).ilog2());
    let mut graph = Graph::default();
    let rows = graph.push(Node::new(Op::Input(0).into(), [], TensorType::new(dtype, [terms, row]), origin));
    let sum = Op::Reduce { reduction: Reduction::Merge, axes: vec![0] };
    let outputs = vec![graph.push(Node::new(sum.into(), [rows], TensorType::new(dtype, [1, row]), origin))];
    match fuse(&LocalEntry { graph, inputs: 1, outputs, writes: vec![], always_rounds: false }, processor)
        .tasks
        .remove(0)
        .job
    {
        Job::Launch { nest, .. } => nest,
        _ => unreachable!("a reduction is a kernel"),
    }
}
