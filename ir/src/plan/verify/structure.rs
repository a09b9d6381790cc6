//! Checks that the tables of a plan agree with one another, so that the other checks can index them freely.

use super::{CheckResult, InvalidPlan, blame, require};
use crate::check::CheckedTensor;
use crate::ids::{AxisId, EventId, KernelId, RoutineId};
use crate::kernel::{KernelBuffer, TmaDescriptor};
use crate::layout::{Layout, Mesh, Placement};
use crate::plan::{
    ArenaAddress, CodeImage, Collective, Exchange, Holders, Instruction, InstructionKind, InstructionPosition, Kernel,
    Launch, LibraryCall, LibraryOp, Peer, Plan, Port, Program, ProgramTarget, Signature, Stream,
};
use crate::tensor::Tensor;
use crate::types::TensorType;
use rustc_hash::FxHashSet;
use std::hash::Hash;

// CUDA's limits on a launch, which are the same for every compute capability.
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_BLOCK_THREADS: u32 = 1024;

pub fn verify(plan: &Plan) -> Result<(), InvalidPlan> {
    blame(|| "the mesh".into(), check_mesh(plan))?;

    let stored_ports = plan.storage.iter().map(|stored| &stored.port);
    let entry_ports = plan.entries.iter().flat_map(|entry| entry.inputs.iter().chain(entry.fetched()));
    let mut checked_layouts = FxHashSet::default();
    for port in stored_ports.chain(entry_ports) {
        blame(|| format!("tensor `{}`", port.name), check_port(port, &plan.mesh, &mut checked_layouts))?;
    }
    for entry in &plan.entries {
        blame(|| format!("the checks of `{}`", entry.name), check_range_checks(plan, entry))?;
    }
    for embedded in &plan.embedded {
        blame(|| format!("tensor `{}`", embedded.name), check_embedded(&embedded.tensor))?;
    }
    for (number, collective) in plan.collectives.iter().enumerate() {
        blame(|| format!("collective {number}"), check_collective(plan, collective))?;
    }
    for kernel in &plan.kernels {
        blame(|| format!("kernel `{}`", kernel.name), check_kernel(kernel))?;
    }
    blame(|| "the code".into(), check_code(plan))?;

    for (number, (program, ranks)) in plan.programs.iter().zip(plan.ranks_by_program()).enumerate() {
        blame(|| format!("program {number}"), check_program(plan, program, &ranks))?;
        for (entry, procedure) in program.procedures.iter().enumerate() {
            for routine in procedure.lists() {
                ListVerifier { plan, program, rank: ranks[0], entry, routine }.verify()?;
            }
        }
    }
    check_background_collectives(plan)
}

/// The background stream has communicators of its own, so a collective must be on it everywhere or nowhere.
fn check_background_collectives(plan: &Plan) -> Result<(), InvalidPlan> {
    let mut in_background = vec![None; plan.collectives.len()];
    for procedure in plan.programs.iter().flat_map(|program| &program.procedures) {
        for (instruction, _) in procedure.instruction_counts() {
            let Some((id, _)) = instruction.kind.collective() else { continue };
            let is_here = instruction.stream == Stream::Background;
            if *in_background[id.index()].get_or_insert(is_here) != is_here {
                let fault = "only some of its instructions are on the background stream".into();
                return Err(InvalidPlan { entity: format!("collective {}", id.index()), fault });
            }
        }
    }
    Ok(())
}

fn check_collective(plan: &Plan, collective: &Collective) -> CheckResult {
    let has_entry = collective.entry < plan.entries.len();
    let has_file = collective.origin.file.index() < plan.files.len();
    require!(has_entry && has_file, "its entry or file does not exist");
    check_axes(&collective.axes, &plan.mesh)
}

fn are_distinct<T: Hash + Eq>(items: impl IntoIterator<Item = T>) -> bool {
    let mut seen = FxHashSet::default();
    items.into_iter().all(|item| seen.insert(item))
}

fn check_range_checks(plan: &Plan, entry: &Signature) -> CheckResult {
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

fn check_embedded(Tensor { ty, bytes }: &Tensor) -> CheckResult {
    require!(ty.is_within_limits() && ty.bytes().0 == bytes.len() as u64, "it is {ty}, but has {} bytes", bytes.len());
    Ok(())
}

fn check_mesh(plan: &Plan) -> CheckResult {
    let devices = plan.mesh.devices.len();
    let size = plan.mesh.axes.iter().try_fold(1usize, |size, axis| size.checked_mul(axis.size));
    require!(devices > 0 && size == Some(devices), "its axes do not multiply to its {devices} devices");
    require!(are_distinct(&plan.mesh.devices), "it lists a device twice");
    require!(plan.ranks.len() == devices, "it has {devices} devices and {} ranks", plan.ranks.len());
    require!(plan.ranks.iter().all(|rank| rank.program < plan.programs.len()), "a rank has no program");
    Ok(())
}

fn check_axes(axes: &[AxisId], mesh: &Mesh) -> CheckResult {
    require!(axes.iter().all(|axis| axis.index() < mesh.axes.len()), "it names an axis that the mesh lacks");
    require!(are_distinct(axes), "it names an axis twice");
    Ok(())
}

fn check_port<'a>(
    port: &'a Port,
    mesh: &Mesh,
    checked_layouts: &mut FxHashSet<(&'a [u64], &'a Layout)>,
) -> CheckResult {
    require!(port.ty.is_within_limits(), "{} is too large", port.ty);
    // Checking a layout takes time in proportion to the mesh, and the layers of a model have the same few.
    if checked_layouts.insert((&port.ty.shape, &port.layout)) {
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

fn check_kernel(kernel: &Kernel) -> CheckResult {
    let is_symbol = kernel.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    require!(is_symbol && !kernel.name.is_empty(), "its name is not a symbol");

    let buffers = &kernel.nest.buffers;
    for (number, &KernelBuffer { dtype, elements, alignment, .. }) in buffers.iter().enumerate() {
        let is_in_range = (dtype.size()..=KernelBuffer::MAX_ALIGNMENT).contains(&alignment);
        require!(
            is_in_range && alignment.is_power_of_two(),
            "buffer {number} of {dtype} cannot have an alignment of {alignment}"
        );
        require!(elements <= TensorType::MAX_ELEMENTS, "buffer {number} is too large");
    }
    require!(kernel.nest.is_well_formed(), "its nest is malformed");
    require!(kernel.config.is_well_formed(), "its configuration is malformed");

    let tma_buffers = kernel.tma_descriptors.iter().map(|descriptor| descriptor.buffer);
    let cublas_buffers = kernel.library.iter().flat_map(|gemm| gemm.matrices.map(|matrix| matrix.buffer));
    require!(tma_buffers.chain(cublas_buffers).all(|buffer| buffer < buffers.len()), "it reads a buffer that it lacks");
    for descriptor in &kernel.tma_descriptors {
        require!(
            (1..=TmaDescriptor::MAX_RANK).contains(&descriptor.dimensions.len()),
            "a TMA descriptor has a bad rank"
        );
    }
    check_launch_shape(kernel)
}

fn check_launch_shape(kernel: &Kernel) -> CheckResult {
    let copies = match kernel.launch {
        Launch::Cuda { grid: [_, _, grid_z], .. } => grid_z,
        Launch::Cpu { .. } => 1,
    };
    require!(kernel.nest.copies == copies, "it has {} copies, and its launch {copies}", kernel.nest.copies);
    if let Launch::Cuda { grid, block, .. } = kernel.launch {
        require!(is_within(grid, MAX_GRID), "no GPU launches a grid of {grid:?}");
        let fits = is_within(block, MAX_BLOCK) && block.iter().product::<u32>() <= MAX_BLOCK_THREADS;
        require!(fits, "no GPU launches a block of {block:?}");
    }
    Ok(())
}

fn is_within(sizes: [u32; 3], limits: [u32; 3]) -> bool {
    sizes.iter().zip(limits).all(|(size, limit)| (1..=limit).contains(size))
}

fn check_code(plan: &Plan) -> CheckResult {
    require!(are_distinct(plan.kernels.iter().map(|kernel| &kernel.name)), "two kernels have one name");
    let mut image_counts = vec![0; plan.kernels.len()];
    for code in &plan.code {
        for id in &code.kernels {
            let kernel = plan.kernels.get(id.index()).ok_or_else(|| format!("it holds {id}, which does not exist"))?;
            let is_same_target =
                matches!(kernel.launch, Launch::Cpu { .. }) == matches!(code.image, CodeImage::Cpu { .. });
            require!(is_same_target, "kernel `{}` is in an image for another kind of device", kernel.name);
            image_counts[id.index()] += 1;
        }
    }
    for (kernel, count) in plan.kernels.iter().zip(image_counts) {
        require!(count == 1 || plan.code.is_empty(), "kernel `{}` is in {count} images", kernel.name);
    }
    Ok(())
}

fn check_program(plan: &Plan, program: &Program, ranks: &[usize]) -> CheckResult {
    require!(!ranks.is_empty(), "no device runs it");
    let slot_count = plan.ranks[ranks[0]].table.len();
    for &rank in ranks {
        require!(plan.ranks[rank].table.len() == slot_count, "its ranks' tables differ in length");
    }
    require!(!matches!(program.target, ProgramTarget::Cpu { threads: 0, .. }), "it has no threads");
    require!(program.storage.len() == plan.storage.len(), "it does not place each param and state once");

    let is_on_cpu = matches!(program.target, ProgramTarget::Cpu { .. });
    for (id, layout) in &program.prepacked {
        let port = &plan.storage.get(id.index()).ok_or("it has panels for a tensor that does not exist")?.port;
        for &rank in ranks {
            let suits = port.shard(&plan.mesh, rank).is_some_and(|shard| layout.suits(shard.elements()));
            require!(is_on_cpu && suits, "its panels do not suit `{}`", port.name);
        }
    }

    require!(program.procedures.len() == plan.entries.len(), "it does not have one procedure for each entry");
    for (procedure, entry) in program.procedures.iter().zip(&plan.entries) {
        let has_inputs = procedure.inputs.len() == entry.inputs.len();
        let has_outputs = procedure.outputs.len() == entry.fetched().count();
        require!(has_inputs && has_outputs, "it does not place each input and output of `{}` once", entry.name);
    }
    Ok(())
}

/// Checks the instructions of a main list or of a routine.
struct ListVerifier<'a> {
    plan: &'a Plan,
    program: &'a Program,
    /// A rank that runs the program.
    rank: usize,
    entry: usize,
    routine: Option<RoutineId>,
}

impl ListVerifier<'_> {
    fn verify(&self) -> Result<(), InvalidPlan> {
        let mut recorded = FxHashSet::default();
        for (index, instruction) in self.program.procedures[self.entry].list(self.routine).iter().enumerate() {
            let position = InstructionPosition { routine: self.routine, instruction: index };
            let result = self.check_instruction(instruction, &mut recorded).and_then(|()| self.check_loop(index));
            blame(|| self.plan.locate(self.entry, self.rank, position), result)?;
        }
        Ok(())
    }

    fn check_instruction(&self, instruction: &Instruction, recorded: &mut FxHashSet<EventId>) -> CheckResult {
        require!(instruction.origin.file.index() < self.plan.files.len(), "its source file does not exist");
        if let Some((id, axes)) = instruction.kind.collective() {
            let collective = self.plan.collectives.get(id.index());
            require!(collective.is_some_and(|collective| collective.entry == self.entry), "the entry has no {id}");
            check_axes(axes, &self.plan.mesh)?;
        }
        let procedure = &self.program.procedures[self.entry];
        match &instruction.kind {
            InstructionKind::Launch { kernel, buffers } => self.check_launch(self.kernel(*kernel)?, buffers)?,
            InstructionKind::Copy { from, to, .. } => self.check_addresses([from, to])?,
            InstructionKind::Exchange(exchange) => self.check_exchange(exchange)?,
            InstructionKind::Library(call) => self.check_library_call(call)?,
            InstructionKind::While { condition, .. } => self.check_addresses([condition])?,
            InstructionKind::Call { routine, .. } => {
                require!(self.routine.is_none(), "a routine cannot make a call");
                require!(routine.index() < procedure.routines.len(), "the procedure has no {routine}");
            }
            InstructionKind::Record(event) => {
                // A list has no more events than instructions, which bounds the tables that are indexed by event.
                let most_events = procedure.list(self.routine).len();
                require!(event.index() < most_events, "events are numbered from 0, so {event} cannot exist");
                require!(recorded.insert(*event), "{event} is recorded twice");
            }
            InstructionKind::Wait(event) => {
                require!(recorded.contains(event), "it waits for {event}, which is not recorded");
            }
        }
        Ok(())
    }

    /// A body may run any number of times, so nothing outside it may count on its events or its transfers.
    fn check_loop(&self, index: usize) -> CheckResult {
        let list = &self.program.procedures[self.entry].list(self.routine)[index..];
        let InstructionKind::While { length, .. } = list[0].kind else { return Ok(()) };
        let whole = list.get(..=length).ok_or("its body runs past the end of the list")?;
        require!(whole.iter().all(|each| each.stream == Stream::Compute), "a loop is on the compute stream");
        let may_repeat = |each: &Instruction| {
            matches!(
                each.kind,
                InstructionKind::Launch { .. } | InstructionKind::Copy { .. } | InstructionKind::Library(_)
            )
        };
        require!(whole[1..].iter().all(may_repeat), "a loop has only launches, copies and library calls");
        Ok(())
    }

    fn kernel(&self, id: KernelId) -> Result<&Kernel, String> {
        self.plan.kernels.get(id.index()).ok_or_else(|| format!("{id} does not exist"))
    }

    fn check_addresses<'p>(&self, addresses: impl IntoIterator<Item = &'p ArenaAddress>) -> CheckResult {
        for ArenaAddress { shift, base, .. } in addresses {
            if let Some(slot) = shift {
                require!(slot.index() < self.plan.ranks[self.rank].table.len(), "the table has no {slot}");
            }
            require!(base.is_none() || self.routine.is_some(), "it uses a base outside a routine");
        }
        Ok(())
    }

    fn check_launch(&self, kernel: &Kernel, buffers: &[ArenaAddress]) -> CheckResult {
        let name = &kernel.name;
        let wanted = kernel.nest.buffers.len() * kernel.nest.copies as usize;
        require!(buffers.len() == wanted, "kernel `{name}` takes {wanted} buffers and is given {}", buffers.len());
        match (kernel.launch, self.program.target) {
            (Launch::Cpu { scratch_bytes: needed, .. }, ProgramTarget::Cpu { scratch_bytes, .. }) => {
                require!(needed <= scratch_bytes, "kernel `{name}` needs {needed} of scratch and has {scratch_bytes}");
            }
            (Launch::Cuda { .. }, ProgramTarget::Cuda { .. }) => {}
            _ => return Err(format!("kernel `{name}` is for another kind of device")),
        }
        self.check_addresses(buffers)
    }

    fn check_library_call(&self, call: &LibraryCall) -> CheckResult {
        let group_size = self.plan.mesh.group_size(&call.axes);
        require!(call.elements > 0 && group_size > 1, "it has nothing to send");
        let reduces = call.operation.reduces();
        require!(call.adder.is_some() == reduces, "a library call has an adder if and only if it reduces");
        if let Some(id) = call.adder {
            let adder = self.kernel(id)?;
            // The runtime chooses the addresses, so any two will do here.
            self.check_launch(adder, &[ArenaAddress::at(0); 2])?;
            let sum = adder.nest.buffers[0];
            let rows = adder.nest.buffers[1];
            let has_sizes = sum.elements > 0 && sum.elements.checked_mul(group_size as u64) == Some(rows.elements);
            let has_types = call.dtype.is_float() && sum.dtype == call.dtype && rows.dtype == call.dtype;
            require!(
                has_sizes && has_types,
                "kernel `{}` does not add {group_size} rows of {}",
                adder.name,
                call.dtype
            );
        }
        if let Some(rows) = &call.ragged {
            require!(call.operation == LibraryOp::AllToAll, "only an all-to-all can be ragged");
            let has_rows = call.elements.is_multiple_of(rows.row_elements);
            require!(has_rows && rows.expected_rows <= call.elements / rows.row_elements, "its shards lack its rows");
            self.check_addresses([&rows.counts])?;
        }
        self.check_addresses([&call.from, &call.to])
    }

    fn check_exchange(&self, exchange: &Exchange) -> CheckResult {
        let group_size = self.plan.mesh.group_size(&exchange.axes);
        for transfer in exchange.sends.iter().chain(&exchange.receives) {
            require!(transfer.bytes.0 > 0, "a transfer is empty");
            let exists = match transfer.peer {
                Peer::Member(group_rank) => group_rank < group_size,
                Peer::Ahead(steps) => steps <= group_size,
            };
            require!(exists, "a group of {group_size} has no {:?}", transfer.peer);
            self.check_addresses([&transfer.address])?;
        }
        Ok(())
    }
}
