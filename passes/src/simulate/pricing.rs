//! How long each device spends on the instructions whose time does not depend on what others are doing.

use crate::cost::{Fabric, KernelCost, launch_time, memory_time, under_load};
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;
use tg_ir::ids::AxisId;
use tg_ir::plan::{InstructionKind, Plan, Port, UnrolledInstruction};
use tg_ir::units::{Flops, Seconds};
use tg_topology::{Device, Processor, Topology};

pub(super) struct Pricer<'a> {
    plan: &'a Plan,
    topology: &'a Topology,
    /// For each program, the arithmetic of one call.
    flops: Vec<Flops>,
    fabrics: FxHashMap<&'a [AxisId], Fabric>,
    priced: Vec<Priced<'a>>,
}

/// Lines that have been priced on a device, with the time of each.
type Priced<'a> = (&'a [UnrolledInstruction<'a>], &'a Device, Rc<[Seconds]>);

impl<'a> Pricer<'a> {
    pub fn new(plan: &'a Plan, entry: usize, topology: &'a Topology) -> Self {
        let first = |program| plan.ranks.iter().position(|member| member.program == program);
        let flops = (0..plan.programs.len())
            .map(|program| first(program).map_or(Flops(0.0), |rank| plan.flops(entry, rank)))
            .collect();
        Self { plan, topology, flops, fabrics: FxHashMap::default(), priced: Vec::new() }
    }

    /// The time of each line of `rank`; zero for exchanges, events and calls of routines.
    pub fn durations(&mut self, rank: usize, lines: &'a [UnrolledInstruction]) -> Rc<[Seconds]> {
        let device = self.topology.device(self.plan.mesh.devices[rank]);
        if let Some(known) = self.priced.iter().find(|priced| std::ptr::eq(priced.0, lines) && priced.1 == device) {
            return Rc::clone(&known.2);
        }
        let times = self.price(rank, &under_load(device, self.flops[self.plan.ranks[rank].program]), lines);
        self.priced.push((lines, device, Rc::clone(&times)));
        times
    }

    fn price(&mut self, rank: usize, device: &Device, lines: &'a [UnrolledInstruction]) -> Rc<[Seconds]> {
        let (plan, program) = (self.plan, self.plan.program(rank));
        // Params and state are next used a whole call later, so they stay in the cache only if everything does.
        let evicted = program.storage.iter().filter(|_| program.arena > device.speeds.cache_bytes);
        let cold: FxHashSet<u64> = evicted.copied().collect();
        let mut costs = FxHashMap::default();
        let duration = |line: &'a UnrolledInstruction| match &*line.kind {
            InstructionKind::Launch { kernel, buffers } => costs
                .entry(*kernel)
                .or_insert_with(|| KernelCost::new(device, &plan.kernels[kernel.index()]))
                .time(|buffer| buffers[buffer].base.is_none() && cold.contains(&buffers[buffer].offset)),
            InstructionKind::Copy { bytes, .. } => launch_time(device) + memory_time(device, 2.0 * bytes.0 as f64),
            InstructionKind::Library(call) => {
                let along = || Fabric::along(self.topology, &plan.mesh, &call.axes);
                let fabric = self.fabrics.entry(&call.axes).or_insert_with(along);
                fabric.library_time(call.operation, call.bytes(plan.mesh.group_size(&call.axes))).1
            }
            InstructionKind::Exchange(_)
            | InstructionKind::Record(_)
            | InstructionKind::Wait(_)
            | InstructionKind::Call { .. } => Seconds(0.0),
        };
        lines.iter().map(duration).collect()
    }
}

/// The time that CPU devices take to start a call, and to copy their shards of its inputs in and of its outputs out.
/// The first device has the largest shards.
pub(super) fn boundary_time(plan: &Plan, entry: usize, topology: &Topology) -> Seconds {
    let device = topology.device(plan.mesh.devices[0]);
    if matches!(device.processor, Processor::Cuda { .. }) {
        return Seconds(0.0);
    }
    let copy = |port: &Port| {
        let elements = port.shard(&plan.mesh, 0).map_or(0, |shard| shard.elements());
        memory_time(device, 2.0 * (elements * port.ty.dtype.size()) as f64)
    };
    let signature = &plan.entries[entry];
    let meeting = if plan.ranks.len() > 1 { device.fitted.exchange_launch } else { Seconds(0.0) };
    meeting + signature.inputs.iter().chain(signature.fetched()).map(copy).sum()
}
