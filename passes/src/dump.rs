//! The listings that `tg inspect` and `tg opt` print after the passes between a partitioned module and a plan, and the
//! time that each of those takes.

use crate::allocate::allocate;
use crate::communicate::{CommunicationOptions, LocalEntry, LocalOp};
use crate::fuse::{BufferAddress, BufferKind, LOOP_CARRIED, Task, TaskKind, TaskList, TaskTransfer};
use crate::lower::{DeviceGraphs, ProgramAssignment};
use crate::schedule::{ScheduledOp, StreamOp, schedule};
use crate::select::{select, select_kernel};
use rustc_hash::FxHashSet;
use std::time::{Duration, Instant};
use tg_ir::graph::Origin;
use tg_ir::module::Module;
use tg_ir::text;
use tg_topology::{Device, Topology};

/// How much a listing of tasks shows, which is what has been decided by the pass that it follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TaskListingDetail {
    /// After fuse.
    Kernels,
    /// After select.
    Configurations,
    /// After schedule.
    Streams,
}

/// The graphs of a partitioned module's devices, or of `only_rank`.
pub fn list_device_graphs(graphs: &DeviceGraphs<'_>, only_rank: Option<usize>) -> String {
    list_programs(graphs, only_rank, |rank| {
        graphs.graphs_of_rank(rank).map(|graph| list_graph(graph.local, graphs.module())).collect()
    })
}

/// The tasks of a partitioned module's devices, or of `only_rank`.
pub fn list_tasks(
    graphs: &DeviceGraphs<'_>,
    topology: &Topology,
    only_rank: Option<usize>,
    detail: TaskListingDetail,
) -> String {
    let module = graphs.module();
    list_programs(graphs, only_rank, |rank| {
        let device = topology.device(module.devices()[rank]);
        let fused = graphs.tasks(rank, &device.processor).graphs;
        fused.iter().map(|tasks| TaskPrinter { module, device, tasks, detail }.listing()).collect()
    })
}

/// An op of a device's graph, without its operands.
pub fn local_op_text(op: &LocalOp) -> String {
    match op {
        LocalOp::Compute(op) => text::op(op, &[]),
        LocalOp::Kernel(kernel) => kernel.to_string(),
        LocalOp::Table(slot) => format!("table {slot}"),
        LocalOp::Rearrange(moves) => format!("rearrange {{ {} }}", comma_separated(moves)),
        LocalOp::Exchange { collective, sends, receives, .. } => {
            let sends = comma_separated(sends);
            let receives = comma_separated(receives);
            format!("exchange {collective} send {{ {sends} }} receive {{ {receives} }}")
        }
        LocalOp::Loop(local_loop) => {
            format!("further rounds {}, at most {}", local_loop.collective, local_loop.most_rounds)
        }
    }
}

fn comma_separated<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// The comment at the end of a line, which says where in the source it came from.
fn source_comment(origin: Origin, name: Option<&str>, module: &Module) -> String {
    let location = origin.brief(&module.files);
    match name {
        Some(name) => format!("  // {location} {name:?}"),
        None => format!("  // {location}"),
    }
}

/// Lists each program once, as its first rank has it. `bodies` gives the text of each of a rank's graphs.
fn list_programs(graphs: &DeviceGraphs<'_>, only_rank: Option<usize>, bodies: impl Fn(usize) -> Vec<String>) -> String {
    let ProgramAssignment { ranks, first_ranks } = graphs.assign_programs();
    let mut text = String::new();
    for (program, &first_rank) in first_ranks.iter().enumerate() {
        if only_rank.is_some_and(|rank| ranks[rank].program != program) {
            continue;
        }
        let its_ranks = (0..ranks.len()).filter(|&rank| ranks[rank].program == program);
        text += &format!("program {program} for ranks {}\n", comma_separated(its_ranks));
        for (graph, body) in graphs.graphs_of_rank(first_rank).zip(bodies(first_rank)) {
            text += &format!("entry {:?}\n{body}\n", graphs.module().entries[graph.number].name);
        }
    }
    text
}

fn list_graph(entry: &LocalEntry, module: &Module) -> String {
    let is_needed = entry.graph.needed_by(entry.roots());
    let mut text = String::new();
    for (value, node) in entry.graph.nodes().filter(|(value, _)| is_needed[value.index()]) {
        let op = local_op_text(&node.op);
        let operands = comma_separated(&node.operands);
        let comment = source_comment(node.origin, node.name.as_deref(), module);
        text += &format!("  {value}: {} = {op} ({operands}){comment}\n", node.ty);
    }
    for (storage, value) in &entry.writes {
        text += &format!("  write {:?} = {value}\n", module.storage[storage.index()].name);
    }
    text += &format!("  outputs ({})\n", comma_separated(&entry.outputs));
    text
}

/// Prints the tasks of one graph.
struct TaskPrinter<'a> {
    module: &'a Module,
    device: &'a Device,
    tasks: &'a TaskList,
    detail: TaskListingDetail,
}

impl TaskPrinter<'_> {
    fn listing(&self) -> String {
        let mut text = format!("  inputs ({})\n", self.whole_buffers(&self.tasks.inputs));
        if self.detail == TaskListingDetail::Streams {
            for ScheduledOp { stream, op, task } in schedule(self.tasks).ops {
                text += &match op {
                    StreamOp::Run => format!("  {stream}: {}", self.task(&self.tasks.tasks[task])),
                    StreamOp::Record(event) => format!("  {stream}: record {event}\n"),
                    StreamOp::Wait(event) => format!("  {stream}: wait {event}\n"),
                };
            }
        } else {
            for task in &self.tasks.tasks {
                text += &format!("  {}", self.task(task));
            }
        }
        text += &format!("  outputs ({})\n", self.whole_buffers(&self.tasks.outputs));
        text
    }

    /// One or more whole lines.
    fn task(&self, task: &Task) -> String {
        let comment = source_comment(task.origin, task.name.as_deref(), self.module);
        match &task.kind {
            TaskKind::Launch { nest, arguments } => {
                let arguments = comma_separated(arguments.iter().map(|region| self.region(region)));
                let config = match self.detail {
                    TaskListingDetail::Kernels => String::new(),
                    _ => format!(" as {}", select_kernel(String::new(), nest, self.device).config),
                };
                // A nest takes the width as its indent.
                format!("launch ({arguments}){config}{comment}\n{nest:6}")
            }
            TaskKind::Copy { from, to, bytes } => {
                format!("copy {} B from {} to {}{comment}\n", bytes.0, self.region(from), self.region(to))
            }
            TaskKind::Exchange { collective, sends, receives, .. } => {
                let sends = self.transfers(sends);
                let receives = self.transfers(receives);
                format!("exchange {collective} send ({sends}) receive ({receives}){comment}\n")
            }
            TaskKind::While { operands, most_rounds, .. } => {
                format!("while {}, at most {most_rounds} times{comment}\n", self.region(&operands[LOOP_CARRIED - 1]))
            }
            TaskKind::EndWhile { .. } => "end\n".into(),
        }
    }

    fn transfers(&self, messages: &[TaskTransfer]) -> String {
        comma_separated(
            messages
                .iter()
                .map(|TaskTransfer { peer, address, bytes }| format!("{peer}: {} B {}", bytes.0, self.region(address))),
        )
    }

    fn whole_buffers(&self, buffers: &[usize]) -> String {
        comma_separated(buffers.iter().map(|&buffer| self.region(&BufferAddress::start_of(buffer))))
    }

    fn region(&self, region: &BufferAddress) -> String {
        let mut text = match self.tasks.buffers[region.buffer].kind {
            BufferKind::Temporary => format!("t{}", region.buffer),
            BufferKind::Storage(storage) => format!("{:?}", self.module.storage[storage.index()].name),
            BufferKind::Table => "table".into(),
        };
        if region.offset != 0 {
            text += &format!("+{}", region.offset);
        }
        if let Some(table_slot) = region.shift {
            text += &format!("+[{table_slot}]");
        }
        text
    }
}

/// How long communicate, fuse, select, schedule and allocate take on a partitioned module, in that order.
pub fn pass_times(module: &Module, topology: &Topology, communication: CommunicationOptions) -> [Duration; 5] {
    let mut communicate_time = Duration::ZERO;
    let mut fuse_time = Duration::ZERO;
    let mut select_time = Duration::ZERO;
    let mut schedule_time = Duration::ZERO;
    let mut allocate_time = Duration::ZERO;
    let graphs = timed(&mut communicate_time, || DeviceGraphs::new(module, topology, communication));
    for rank in graphs.assign_programs().first_ranks {
        let processor = &topology.device(module.devices()[rank]).processor;
        for tasks in timed(&mut fuse_time, || graphs.tasks(rank, processor)).graphs {
            let mut distinct_nests = FxHashSet::default();
            for task in &tasks.tasks {
                if let TaskKind::Launch { nest, .. } = &task.kind
                    && distinct_nests.insert(nest)
                {
                    timed(&mut select_time, || select(nest, processor));
                }
            }
            let schedule = timed(&mut schedule_time, || schedule(&tasks));
            timed(&mut allocate_time, || allocate(&tasks, &schedule));
        }
    }
    [communicate_time, fuse_time, select_time, schedule_time, allocate_time]
}

/// Runs `pass`, even if nothing uses its result, and adds the time that it takes to `total`.
fn timed<T>(total: &mut Duration, pass: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = std::hint::black_box(pass());
    *total += start.elapsed();
    result
}
