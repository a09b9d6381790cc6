//! The text of the stages between a partitioned module and a plan.

use crate::allocate::allocate;
use crate::communicate::{LocalEntry, LocalOp, Tactics};
use crate::fuse::{Home, Job, Region, Task, Work};
use crate::lower::{DeviceGraph, DeviceGraphs};
use crate::schedule::{Step, schedule};
use crate::select::{kernel, select};
use rustc_hash::FxHashSet;
use std::time::{Duration, Instant};
use tg_ir::module::Module;
use tg_ir::plan::Peer;
use tg_ir::text;
use tg_ir::units::Bytes;
use tg_topology::{Device, Topology};

/// How much has been decided about tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    Kernels,
    Configurations,
    Streams,
}

fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// `bodies` gives the text of each of a rank's graphs.
fn each_entry(graphs: &DeviceGraphs<'_>, only: Option<usize>, bodies: impl Fn(usize) -> Vec<String>) -> String {
    let ((members, firsts), mut text) = (graphs.members(), String::new());
    for (number, &first) in
        firsts.iter().enumerate().filter(|(number, _)| only.is_none_or(|rank| members[rank].program == *number))
    {
        let ranks = (0..members.len()).filter(|&rank| members[rank].program == number);
        text += &format!("program {number} for ranks {}\n", list(ranks));
        for (DeviceGraph { number, .. }, body) in graphs.of(first).zip(bodies(first)) {
            text += &format!("entry {:?}\n{body}\n", graphs.module().entries[number].name);
        }
    }
    text
}

/// An op of a device's graph, without its operands.
pub fn local_op(op: &LocalOp) -> String {
    match op {
        LocalOp::Compute(op) => text::op(op, &[]),
        LocalOp::Table(slot) => format!("table {slot}"),
        LocalOp::Rearrange(moves) => format!("rearrange {{ {} }}", list(moves)),
        LocalOp::Exchange { collective, sends, receives, .. } => {
            format!("exchange {collective} send {{ {} }} receive {{ {} }}", list(sends), list(receives))
        }
    }
}

/// The graphs of a partitioned module's devices, or of `only` one rank.
pub fn graphs(graphs: &DeviceGraphs<'_>, only: Option<usize>) -> String {
    let module = graphs.module();
    let body = |entry: &LocalEntry| -> String {
        let needed = entry.graph.needed_by(entry.roots());
        let lines = entry.graph.nodes().filter(|(value, _)| needed[value.index()]).map(|(value, node)| {
            let op = local_op(&node.op);
            let name = node.name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
            format!(
                "  {value}: {} = {op} ({})  // {}{name}\n",
                node.ty,
                list(&node.operands),
                node.origin.brief(&module.files)
            )
        });
        let writes = entry
            .writes
            .iter()
            .map(|(storage, value)| format!("  write {:?} = {value}\n", module.storage[storage.index()].name));
        lines.chain(writes).chain([format!("  outputs ({})\n", list(&entry.outputs))]).collect()
    };
    each_entry(graphs, only, |rank| graphs.of(rank).map(|graph| body(graph.local)).collect())
}

/// The tasks of a partitioned module's devices, or of `only` one rank.
pub fn tasks(graphs: &DeviceGraphs<'_>, topology: &Topology, only: Option<usize>, detail: Detail) -> String {
    let module = graphs.module();
    let body = |work: &Work, device: &Device| {
        let region = |region: &Region| {
            let buffer = match work.buffers[region.buffer].home {
                Home::Call => format!("t{}", region.buffer),
                Home::Storage(storage) => format!("{:?}", module.storage[storage.index()].name),
                Home::Table => "table".into(),
            };
            let offset = if region.offset == 0 { String::new() } else { format!("+{}", region.offset) };
            format!("{buffer}{offset}{}", region.shift.map(|slot| format!("+[{slot}]")).unwrap_or_default())
        };
        let transfers = |all: &[(Peer, Region, Bytes)]| {
            list(all.iter().map(|(peer, at, bytes)| format!("{peer}: {} B {}", bytes.0, region(at))))
        };
        let task = |Task { job, origin, name }: &Task| {
            let comment = format!(
                "  // {}{}",
                origin.brief(&module.files),
                name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default()
            );
            match job {
                Job::Launch { nest, arguments } => {
                    let config = if detail == Detail::Kernels {
                        String::new()
                    } else {
                        format!(" as {}", kernel(String::new(), nest, device).config)
                    };
                    format!("launch ({}){config}{comment}\n{nest:6}", list(arguments.iter().map(region)))
                }
                Job::Copy { from, to, bytes } => {
                    format!("copy {} B from {} to {}{comment}\n", bytes.0, region(from), region(to))
                }
                Job::Exchange { collective, sends, receives, .. } => {
                    format!(
                        "exchange {collective} send ({}) receive ({}){comment}\n",
                        transfers(sends),
                        transfers(receives)
                    )
                }
            }
        };
        let step = |&(stream, step, number): &(_, Step, usize)| match step {
            Step::Run => format!("  {stream}: {}", task(&work.tasks[number])),
            Step::Record(event) => format!("  {stream}: record {event}\n"),
            Step::Wait(event) => format!("  {stream}: wait {event}\n"),
        };
        let body: String = match detail {
            Detail::Streams => schedule(work).steps.iter().map(step).collect(),
            _ => work.tasks.iter().map(|each| format!("  {}", task(each))).collect(),
        };
        let [inputs, outputs] = [&work.inputs, &work.outputs]
            .map(|buffers| list(buffers.iter().map(|&buffer| region(&Region::whole(buffer)))));
        format!("  inputs ({inputs})\n{body}  outputs ({outputs})\n")
    };
    each_entry(graphs, only, |rank| {
        let device = topology.device(module.devices()[rank]);
        graphs.works(rank, &device.processor).0.iter().map(|work| body(work, device)).collect()
    })
}

/// How long communicate, fuse, select, schedule and allocate take on a partitioned module.
pub fn times(module: &Module, topology: &Topology, tactics: Tactics) -> [Duration; 5] {
    let (mut times, mut last) = ([Duration::ZERO; 5], Instant::now());
    let mut lap = |pass: usize| times[pass] += std::mem::replace(&mut last, Instant::now()).elapsed();
    let graphs = DeviceGraphs::new(module, topology, tactics);
    lap(0);
    for rank in graphs.members().1 {
        let device = module.devices()[rank];
        for work in graphs.works(rank, &topology.device(device).processor).0 {
            lap(1);
            let nests = work
                .tasks
                .iter()
                .filter_map(|task| if let Job::Launch { nest, .. } = &task.job { Some(nest) } else { None });
            for nest in nests.collect::<FxHashSet<_>>() {
                std::hint::black_box(select(nest, &topology.device(device).processor));
            }
            lap(2);
            let schedule = schedule(&work);
            lap(3);
            std::hint::black_box(allocate(&work, &schedule));
            lap(4);
        }
    }
    times
}
