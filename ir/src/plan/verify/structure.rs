//! Checks that the tables of a plan agree with one another, so that the other checks can index them freely.

use super::{Check, InvalidPlan, at, require};
use crate::check::CheckedTensor;
use crate::ids::{AxisId, EventId, RoutineId};
use crate::layout::{Layout, Mesh, Placement};
use crate::plan::{
    ArenaAddress, CodeImage, Exchange, Holders, Instruction, InstructionKind, Kernel, Launch, LibraryCall, Peer, Plan,
    Port,
};
use crate::plan::{InstructionPosition, Program, ProgramTarget, Signature, Stream};
use crate::tensor::Tensor;
use crate::types::TensorType;
use rustc_hash::FxHashSet;
use std::hash::Hash;

pub fn verify(plan: &Plan) -> Result<(), InvalidPlan> {
    at(|| "the mesh".into(), mesh(plan))?;
    let mut suitable = FxHashSet::default();
    let signatures = plan.entries.iter().flat_map(|entry| entry.inputs.iter().chain(entry.fetched()));
    for each in plan.storage.iter().map(|stored| &stored.port).chain(signatures) {
        at(|| format!("tensor `{}`", each.name), port(each, &plan.mesh, &mut suitable))?;
    }
    for entry in &plan.entries {
        at(|| format!("the checks of `{}`", entry.name), checks(plan, entry))?;
    }
    for each in &plan.embedded {
        at(|| format!("tensor `{}`", each.name), embedded(&each.tensor))?;
    }
    for (number, each) in plan.collectives.iter().enumerate() {
        let known = each.entry < plan.entries.len() && each.origin.file.index() < plan.files.len();
        let check = if known { axes(&each.axes, &plan.mesh) } else { Err("its entry or file does not exist".into()) };
        at(|| format!("collective {number}"), check)?;
    }
    for each in &plan.kernels {
        at(|| format!("kernel `{}`", each.name), kernel(each))?;
    }
    at(|| "the code".into(), code(plan))?;
    for (number, (each, ranks)) in plan.programs.iter().zip(plan.ranks_by_program()).enumerate() {
        at(|| format!("program {number}"), program(plan, each, &ranks))?;
        for (entry, procedure) in each.procedures.iter().enumerate() {
            for routine in procedure.lists() {
                let context = Context { plan, program: each, slots: plan.ranks[ranks[0]].table.len(), entry, routine };
                let mut recorded = FxHashSet::default();
                for (instruction, each) in procedure.list(routine).iter().enumerate() {
                    let check = context.instruction(each, &mut recorded);
                    at(|| plan.locate(entry, ranks[0], InstructionPosition { routine, instruction }), check)?;
                }
            }
        }
    }
    Ok(())
}

fn distinct<T: Hash + Eq>(items: impl IntoIterator<Item = T>) -> bool {
    let mut seen = FxHashSet::default();
    items.into_iter().all(|item| seen.insert(item))
}

fn checks(plan: &Plan, entry: &Signature) -> Check {
    for check in &entry.checks {
        let port = match &check.tensor {
            CheckedTensor::Input(number) => entry.inputs.get(*number),
            CheckedTensor::Stored(storage) => plan.storage.get(storage.index()).map(|stored| &stored.port),
            CheckedTensor::Computed(port) => Some(port),
        };
        require!(port.is_some_and(|port| port.ty.dtype.is_integer()), "one is of no tensor of integers");
        require!(check.rule.origin.file.index() < plan.files.len(), "the source file of one does not exist");
    }
    Ok(())
}

fn embedded(Tensor { ty, bytes }: &Tensor) -> Check {
    require!(ty.is_within_limits() && ty.bytes().0 == bytes.len() as u64, "it is {ty}, but has {} bytes", bytes.len());
    Ok(())
}

fn mesh(plan: &Plan) -> Check {
    let devices = plan.mesh.devices.len();
    let size = plan.mesh.axes.iter().try_fold(1usize, |size, axis| size.checked_mul(axis.size));
    require!(devices > 0 && size == Some(devices), "its axes do not multiply to its {devices} devices");
    require!(distinct(&plan.mesh.devices), "it lists a device twice");
    require!(plan.ranks.len() == devices, "it has {devices} devices and {} members", plan.ranks.len());
    require!(plan.ranks.iter().all(|member| member.program < plan.programs.len()), "a member has no program");
    Ok(())
}

fn axes(axes: &[AxisId], mesh: &Mesh) -> Check {
    require!(axes.iter().all(|axis| axis.index() < mesh.axes.len()), "it names an axis that the mesh lacks");
    require!(distinct(axes), "it names an axis twice");
    Ok(())
}

fn port<'a>(port: &'a Port, mesh: &Mesh, suitable: &mut FxHashSet<(&'a [u64], &'a Layout)>) -> Check {
    require!(port.ty.is_within_limits(), "{} is too large", port.ty);
    if suitable.insert((&port.ty.shape, &port.layout)) {
        require!(port.layout.suits(&port.ty.shape, mesh), "its layout does not suit {} on this mesh", port.ty);
        require!(port.layout.partial_reduction().is_none(), "its layout is partial");
        require!(port.layout.is_complete(), "some of its elements are on no device");
    }
    if let Holders::Stages(stages) = &port.holders {
        let axis = mesh.pipeline().ok_or("it is held by stages, and the mesh has no pipeline")?;
        require!(!stages.is_empty(), "no stage holds it");
        require!(stages.iter().all(|&stage| stage < mesh.size(axis)), "it is held by a stage that the mesh lacks");
        require!(
            port.layout.0[axis.index()] == Placement::Replicated,
            "it is both held by stages and split among them"
        );
    }
    Ok(())
}

fn kernel(kernel: &Kernel) -> Check {
    let is_symbol = kernel.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    require!(is_symbol && !kernel.name.is_empty(), "its name is not a symbol");
    let buffers = &kernel.nest.buffers;
    for (number, buffer) in buffers.iter().enumerate() {
        let alignment = buffer.alignment;
        let sensible = alignment.is_power_of_two() && (buffer.dtype.size()..=64).contains(&alignment);
        require!(sensible, "buffer {number} of {} cannot have an alignment of {alignment}", buffer.dtype);
        require!(buffer.elements <= TensorType::MAX_ELEMENTS, "buffer {number} is too large");
    }
    require!(kernel.nest.is_well_formed(), "its nest is malformed");
    require!(kernel.config.is_well_formed(), "its configuration is malformed");
    let matrices = kernel.library.iter().flat_map(|gemm| gemm.matrices.map(|matrix| matrix.buffer));
    let mut named = kernel.tma_descriptors.iter().map(|map| map.buffer).chain(matrices);
    require!(named.all(|buffer| buffer < buffers.len()), "it reads a buffer that it lacks");
    require!(
        kernel.tma_descriptors.iter().all(|map| (1..=5).contains(&map.dimensions.len())),
        "a tensor map has a bad rank"
    );
    let copies = if let Launch::Cuda { grid, .. } = kernel.launch { grid[2] } else { 1 };
    require!(kernel.nest.copies == copies, "it has {} copies, and its launch {copies}", kernel.nest.copies);
    if let Launch::Cuda { grid, block, .. } = kernel.launch {
        // These limits are the same for every compute capability.
        let within = |sizes: [u32; 3], most: [u32; 3]| (0..3).all(|dim| (1..=most[dim]).contains(&sizes[dim]));
        require!(within(grid, [i32::MAX as u32, 65535, 65535]), "no GPU launches a grid of {grid:?}");
        let fits = within(block, [1024, 1024, 64]) && block.iter().product::<u32>() <= 1024;
        require!(fits, "no GPU launches a block of {block:?}");
    }
    Ok(())
}

fn code(plan: &Plan) -> Check {
    require!(distinct(plan.kernels.iter().map(|kernel| &kernel.name)), "two kernels have one name");
    let mut images = vec![0; plan.kernels.len()];
    for code in &plan.code {
        for id in &code.kernels {
            let kernel = plan.kernels.get(id.index()).ok_or_else(|| format!("it holds {id}, which does not exist"))?;
            let agree = matches!(kernel.launch, Launch::Cpu { .. }) == matches!(code.image, CodeImage::Cpu { .. });
            require!(agree, "kernel `{}` is in an image for another kind of device", kernel.name);
            images[id.index()] += 1;
        }
    }
    for (kernel, count) in plan.kernels.iter().zip(images) {
        require!(count == 1 || plan.code.is_empty(), "kernel `{}` is in {count} images", kernel.name);
    }
    Ok(())
}

fn program(plan: &Plan, program: &Program, ranks: &[usize]) -> Check {
    require!(!ranks.is_empty(), "no device runs it");
    let slots = |rank: &usize| plan.ranks[*rank].table.len();
    require!(ranks.iter().all(|rank| slots(rank) == slots(&ranks[0])), "its members' tables differ in length");
    require!(!matches!(program.target, ProgramTarget::Cpu { threads: 0, .. }), "it has no threads");
    require!(program.storage.len() == plan.storage.len(), "it does not place each param and state once");
    for (id, panels) in &program.prepacked {
        let port = &plan.storage.get(id.index()).ok_or("it has panels for a tensor that does not exist")?.port;
        let suits = |&rank: &usize| port.shard(&plan.mesh, rank).is_some_and(|shard| panels.suits(shard.elements()));
        let is_on_cpu = matches!(program.target, ProgramTarget::Cpu { .. });
        require!(is_on_cpu && ranks.iter().all(suits), "its panels do not suit `{}`", port.name);
    }
    require!(program.procedures.len() == plan.entries.len(), "it does not have one procedure for each entry");
    for (procedure, entry) in program.procedures.iter().zip(&plan.entries) {
        let placed = procedure.inputs.len() == entry.inputs.len() && procedure.outputs.len() == entry.fetched().count();
        require!(placed, "it does not place each input and output of `{}` once", entry.name);
    }
    Ok(())
}

struct Context<'a> {
    plan: &'a Plan,
    program: &'a Program,
    slots: usize,
    entry: usize,
    routine: Option<RoutineId>,
}

impl Context<'_> {
    fn instruction(&self, instruction: &Instruction, recorded: &mut FxHashSet<EventId>) -> Check {
        require!(instruction.origin.file.index() < self.plan.files.len(), "its source file does not exist");
        if let Some((id, group)) = instruction.kind.collective() {
            let collective = self.plan.collectives.get(id.index());
            require!(collective.is_some_and(|each| each.entry == self.entry), "the entry has no {id}");
            axes(group, &self.plan.mesh)?;
        }
        let procedure = &self.program.procedures[self.entry];
        match &instruction.kind {
            InstructionKind::Launch { kernel, buffers } => {
                let kernel = self.plan.kernels.get(kernel.index()).ok_or_else(|| format!("{kernel} does not exist"))?;
                self.launch(kernel, buffers)?;
            }
            InstructionKind::Copy { from, to, .. } => self.places([from, to])?,
            InstructionKind::Exchange(exchange) => self.exchange(exchange)?,
            InstructionKind::Library(call) => self.library(call)?,
            InstructionKind::Call { routine, .. } => {
                require!(self.routine.is_none(), "a routine cannot make a call");
                require!(instruction.stream == Stream::Compute, "a call must be on the compute stream");
                require!(routine.index() < procedure.routines.len(), "the procedure has no {routine}");
            }
            InstructionKind::Record(event) => {
                let most = procedure.list(self.routine).len();
                require!(event.index() < most, "events are numbered from 0, so {event} cannot exist");
                require!(recorded.insert(*event), "{event} is recorded twice");
            }
            InstructionKind::Wait(event) => {
                require!(recorded.contains(event), "it waits for {event}, which is not recorded")
            }
        }
        Ok(())
    }

    fn places<'p>(&self, places: impl IntoIterator<Item = &'p ArenaAddress>) -> Check {
        for ArenaAddress { shift, base, .. } in places {
            if let Some(slot) = shift {
                require!(slot.index() < self.slots, "the table has no {slot}");
            }
            require!(base.is_none() || self.routine.is_some(), "it uses a base outside a routine");
        }
        Ok(())
    }

    fn launch(&self, kernel: &Kernel, buffers: &[ArenaAddress]) -> Check {
        let (name, wanted) = (&kernel.name, kernel.nest.buffers.len() * kernel.nest.copies as usize);
        require!(buffers.len() == wanted, "kernel `{name}` takes {wanted} buffers and is given {}", buffers.len());
        match (kernel.launch, self.program.target) {
            (Launch::Cpu { scratch_bytes: needed, .. }, ProgramTarget::Cpu { scratch_bytes, .. }) => {
                require!(needed <= scratch_bytes, "kernel `{name}` needs {needed} of scratch and has {scratch_bytes}");
            }
            (Launch::Cuda { .. }, ProgramTarget::Cuda { .. }) => {}
            _ => return Err(format!("kernel `{name}` is for another kind of device")),
        }
        self.places(buffers)
    }

    fn library(&self, call: &LibraryCall) -> Check {
        let (members, operation) = (self.plan.mesh.group_size(&call.axes), call.operation);
        require!(call.elements > 0 && members > 1, "it has nothing to send");
        require!(call.adder.is_some() == operation.reduces(), "a library call has an adder if and only if it reduces");
        if let Some(id) = call.adder {
            let adder = self.plan.kernels.get(id.index()).ok_or_else(|| format!("{id} does not exist"))?;
            self.launch(adder, &[ArenaAddress::at(0); 2])?;
            let [sum, rows] = [0, 1].map(|number| adder.nest.buffers[number]);
            let suits = sum.elements > 0 && sum.elements.checked_mul(members as u64) == Some(rows.elements);
            let is_of_type = call.dtype.is_float() && [sum.dtype, rows.dtype] == [call.dtype; 2];
            require!(suits && is_of_type, "kernel `{}` does not add {members} rows of {}", adder.name, call.dtype);
        }
        self.places([&call.from, &call.to])
    }

    fn exchange(&self, exchange: &Exchange) -> Check {
        let members = self.plan.mesh.group_size(&exchange.axes);
        for transfer in exchange.sends.iter().chain(&exchange.receives) {
            require!(transfer.bytes.0 > 0, "a transfer is empty");
            let (Peer::Member(number) | Peer::Ahead(number)) = transfer.peer;
            let most = if matches!(transfer.peer, Peer::Member(_)) { members - 1 } else { members };
            require!(number <= most, "a group of {members} has no {:?}", transfer.peer);
            self.places([&transfer.place])?;
        }
        Ok(())
    }
}
