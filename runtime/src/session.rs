//! A plan that is loaded on its devices, with its params and state.

use crate::cpu::CpuExecutor;
use crate::cuda::CudaExecutor;
use crate::device::{CallLog, Executor, RuntimeDevice};
use crate::embedded;
use crate::error::{Error, Note, Result, Role};
use crate::hosts::{RankOwnership, World, read_u64};
use crate::options::Options;
use crate::range_checks::{HostMirrors, allocate_mirrors, check_after_call, check_before_call};
use crate::sharded_tensor::{HostBuffer, ShardedTensor};
use crate::sync::lock;
use crate::tensors::numbered::stack_names;
use crate::tensors::{Overlay, TensorReader, TensorSource, TensorView, find_all, zeros};
use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};
use tg_ir::module::StorageKind;
use tg_ir::plan::{Embedded, Plan, Port, ProgramTarget, StoredTensor};
use tg_ir::spelling::nearest;
use tg_ir::tensor::Tensor;
use tg_ir::units::Bytes;

/// The buffers for calling one entry again and again. See [`Session::prepare`].
#[derive(Clone, Debug)]
pub struct Call {
    entry: usize,
    inputs: Vec<(String, Tensor)>,
    /// The outputs, and then the tensors that are computed to be range-checked.
    fetched: Vec<(String, Tensor)>,
    output_count: usize,
}

impl Call {
    /// The bytes of an input, to be changed between runs.
    pub fn input_mut(&mut self, name: &str) -> Result<&mut [u8]> {
        let number = find_name("input", name, self.inputs.iter().map(|(name, _)| name.as_str()))?;
        let (_, tensor) = &mut self.inputs[number];
        Ok(&mut tensor.bytes)
    }

    /// The outputs of the last run, in the order that the entry declares them.
    pub fn outputs(&self) -> &[(String, Tensor)] {
        &self.fetched[..self.output_count]
    }

    /// Whether this has the tensors of one of the plan's entries.
    fn suits(&self, plan: &Plan) -> bool {
        let Some(signature) = plan.entries.get(self.entry) else { return false };
        match_ports(signature.inputs.iter(), &self.inputs) && match_ports(signature.fetched(), &self.fetched)
    }
}

/// The elements of the input of each number.
pub(crate) type InputBytes<'f, 'a> = &'f (dyn Fn(usize) -> &'a [u8] + Sync);

/// Whether `tensors` have the names and types of `ports`.
fn match_ports<'a>(ports: impl Iterator<Item = &'a Port>, tensors: &[(String, Tensor)]) -> bool {
    ports.map(|port| (&port.name, &port.ty)).eq(tensors.iter().map(|(name, tensor)| (name, &tensor.ty)))
}

/// The position of `name` among `names`. The error says `what` was looked for, and suggests the nearest.
fn find_name<'a>(what: &'static str, name: &str, names: impl Iterator<Item = &'a str> + Clone) -> Result<usize> {
    match names.clone().position(|known| known == name) {
        Some(number) => Ok(number),
        None => Err(Error::NoTensor { what, name: name.into(), nearest: nearest(name, names).map(Into::into) }),
    }
}

/// Where the inputs of an entry are, and what is fetched after it.
struct EntryTensors {
    inputs: Vec<ShardedTensor>,
    fetched: Vec<ShardedTensor>,
}

impl EntryTensors {
    fn new(plan: &Plan, entry: usize) -> Self {
        let signature = &plan.entries[entry];
        let mut inputs = Vec::new();
        for (number, port) in signature.inputs.iter().enumerate() {
            inputs.push(ShardedTensor::new(plan, port, |program| program.procedures[entry].inputs[number]));
        }
        let mut fetched = Vec::new();
        for (number, port) in signature.fetched().enumerate() {
            fetched.push(ShardedTensor::new(plan, port, |program| program.procedures[entry].outputs[number]));
        }
        Self { inputs, fetched }
    }

    /// Gives a device its shards of the inputs, without a copy where it can use them as they lie.
    ///
    /// # Safety
    ///
    /// The inputs must stay borrowed until the call in progress ends.
    unsafe fn upload_inputs(
        &self,
        rank: usize,
        device: &mut dyn RuntimeDevice,
        ports: &[Port],
        inputs: InputBytes<'_, '_>,
    ) -> Result<()> {
        for (number, (sharded, port)) in self.inputs.iter().zip(ports).enumerate() {
            let bytes = inputs(number);
            // SAFETY: the caller vouches for the inputs, and a device never writes one that it takes.
            let is_bound = unsafe { sharded.bind_zero_copy(rank, device, &HostBuffer::for_input(bytes), false) };
            if !is_bound {
                sharded.upload(rank, device, &TensorReader::of_bytes(port, bytes))?;
            }
        }
        Ok(())
    }
}

/// A loaded plan. Its entries share params and state, which stay on the devices from call to call.
pub struct Session {
    plan: Plan,
    executor: Box<dyn Executor>,
    storage: Vec<ShardedTensor>,
    entries: Vec<EntryTensors>,
    mirrors: HostMirrors,
    /// Whether a call has written params or state from an index that was out of range.
    pub(crate) is_spoilt: bool,
    check_replicas: bool,
    world: Option<Arc<World>>,
    pub(crate) ownership: RankOwnership,
    /// By rank.
    pub(crate) logs: Vec<Mutex<CallLog>>,
    notes: Vec<Note>,
    /// Those of a call's fetched tensors and then of the mirrors. Valid only during a run, and kept here so that a run
    /// allocates nothing.
    host_buffers: Vec<HostBuffer>,
}

impl Session {
    /// Verifies the plan, sets up its devices, and gives each its shards of the params. State starts at zero,
    /// unless `weights` has a tensor of its name.
    pub fn load(plan: Plan, weights: &dyn TensorSource, options: &Options) -> Result<Self> {
        if options.unverified.is_none() {
            plan.verify()?;
        }
        if plan.code.is_empty() && !plan.kernels.is_empty() {
            return Err(Error::NoCode);
        }
        // Wrong weights are reported before any device is opened, which takes far longer.
        let mut notes = Vec::new();
        let embedded = embedded::resolve(&plan.embedded, weights, Role::Weights)?;
        let weights: Overlay<&dyn TensorSource> = Overlay { preferred: &embedded, fallback: weights };
        let initial_values = find_initial_values(&plan, &weights, &mut notes)?;
        let undeclared = undeclared_names(&plan, &weights, &embedded);
        if !undeclared.is_empty() {
            notes.push(Note::Undeclared(undeclared));
        }

        let ownership = RankOwnership::new(&plan, options.world.as_deref())?;
        let mut executor = open_executor(&plan, options, &ownership)?;
        executor.visit(&|rank, device| upload_table(&plan, rank, device))?;
        let mut storage = Vec::new();
        for (number, (stored, initial)) in plan.storage.iter().zip(&initial_values).enumerate() {
            let sharded = ShardedTensor::new(&plan, &stored.port, |program| program.storage[number]);
            match initial {
                Some(view) => {
                    let reader = view.open(&stored.port)?;
                    executor.visit(&|rank, device| sharded.upload(rank, device, &reader))?;
                }
                None => executor.visit(&|rank, device| sharded.clear(rank, device))?,
            }
            storage.push(sharded);
        }

        let entries: Vec<EntryTensors> = (0..plan.entries.len()).map(|entry| EntryTensors::new(&plan, entry)).collect();
        let mirrors = allocate_mirrors(&plan)?;
        let max_fetched = entries.iter().map(|entry| entry.fetched.len()).max().unwrap_or(0);
        let mut session = Self {
            host_buffers: Vec::with_capacity(max_fetched + mirrors.len()),
            logs: plan.ranks.iter().map(|_| Mutex::default()).collect(),
            check_replicas: options.check_replicas,
            world: options.world.clone(),
            is_spoilt: false,
            plan,
            executor,
            storage,
            entries,
            mirrors,
            ownership,
            notes,
        };
        session.refresh_mirrors()?;
        Ok(session)
    }

    fn refresh_mirrors(&mut self) -> Result<()> {
        for (&number, mirror) in &mut self.mirrors {
            let sharded = &self.storage[number];
            let whole = HostBuffer::for_output(&mut mirror.bytes);
            // SAFETY: the mirror outlives the visit, and nothing else touches it meanwhile.
            self.executor.visit(&|rank, device| unsafe { sharded.download(rank, device, &whole) })?;
            if let Some(world) = &self.world {
                sharded.gather_to_leader(&mut *self.executor, world, &self.ownership, &mut mirror.bytes)?;
            }
        }
        Ok(())
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Calls an entry once, and returns its outputs in the order that it declares them.
    pub fn call(&mut self, entry: &str, inputs: &dyn TensorSource) -> Result<Vec<(String, Tensor)>> {
        let mut call = self.prepare(entry, inputs)?;
        self.run(&mut call)?;
        call.fetched.truncate(call.output_count);
        Ok(call.fetched)
    }

    /// Reads the inputs of an entry and makes room for its outputs, for [`Self::run`].
    pub fn prepare(&mut self, entry: &str, inputs: &dyn TensorSource) -> Result<Call> {
        let entry = entry_number(&self.plan, entry)?;
        self.check_optional_inputs(inputs)?;
        let signature = &self.plan.entries[entry];
        let views = find_all(inputs, Role::Inputs, &signature.inputs, &mut self.notes)?;
        let mut call = Call { entry, inputs: Vec::new(), fetched: Vec::new(), output_count: signature.outputs.len() };
        for (port, view) in signature.inputs.iter().zip(views) {
            call.inputs.push((port.name.clone(), view.read(port)?));
        }
        for port in signature.fetched() {
            call.fetched.push((port.name.clone(), zeros(port)?));
        }
        Ok(call)
    }

    /// An imported model's input that has a default is a param or a constant by now, so `inputs` may only repeat its value.
    fn check_optional_inputs(&mut self, inputs: &dyn TensorSource) -> Result<()> {
        let names: HashSet<&str> = inputs.names().into_iter().collect();
        let given: Vec<String> =
            self.plan.optional_inputs.iter().filter(|name| names.contains(name.as_str())).cloned().collect();
        for name in given {
            let tensor = if let Some(number) = self.plan.storage.iter().position(|stored| stored.port.name == name) {
                self.fetch_stored(number)?
            } else if let Some(constant) = self.plan.embedded.iter().find(|constant| constant.name == name) {
                constant.tensor.clone()
            } else {
                continue;
            };
            embedded::resolve([&Embedded { name, tensor, is_fixed: true }], inputs, Role::Inputs)?;
        }
        Ok(())
    }

    /// Passes the call's inputs to the devices, runs its entry and fetches its outputs. It allocates nothing, except
    /// that the second run of an entry on GPUs builds its graphs.
    ///
    /// An index out of range fails with [`Error::OutOfRange`]. If it was an input or a stored value, nothing has run. If it
    /// was computed, by an entry that writes params or state, those are wrong and all later use fails with [`Error::Spoilt`].
    pub fn run(&mut self, call: &mut Call) -> Result<()> {
        // The devices write into the call's tensors through raw pointers, so these must be the entry's.
        if !call.suits(&self.plan) {
            return Err(Error::ForeignCall);
        }
        let inputs = &call.inputs;
        self.run_on(call.entry, &|number| &inputs[number].1.bytes, &mut call.fetched)
    }

    /// Calls an entry on the bytes of its inputs where they lie, in the order that it declares them.
    #[doc(hidden)]
    pub fn call_in_place(&mut self, entry: &str, inputs: &[&[u8]]) -> Result<Vec<(String, Tensor)>> {
        let entry = entry_number(&self.plan, entry)?;
        let signature = &self.plan.entries[entry];
        if !signature.inputs.iter().map(|port| port.ty.bytes().0).eq(inputs.iter().map(|bytes| bytes.len() as u64)) {
            return Err(Error::ForeignCall);
        }
        let output_count = signature.outputs.len();
        let mut fetched =
            signature.fetched().map(|port| Ok((port.name.clone(), zeros(port)?))).collect::<Result<Vec<_>>>()?;
        self.run_on(entry, &|number| inputs[number], &mut fetched)?;
        fetched.truncate(output_count);
        Ok(fetched)
    }

    fn run_on(&mut self, entry: usize, inputs: InputBytes<'_, '_>, fetched: &mut [(String, Tensor)]) -> Result<()> {
        if self.is_spoilt {
            return Err(Error::Spoilt);
        }
        let is_leader = self.world.as_ref().is_none_or(|world| world.is_leader());
        check_before_call(&self.plan, entry, inputs, is_leader.then_some(&self.mirrors))?;
        self.execute(entry, inputs, fetched, is_leader)?;
        self.gather_results(entry, fetched)?;
        let ports = &self.plan.entries[entry].outputs;
        if is_leader && let Err(error) = check_after_call(&self.plan, entry, &fetched[ports.len()..]) {
            self.is_spoilt = self.plan.changes_storage(entry);
            return Err(error);
        }
        if self.check_replicas {
            for ((sharded, port), (_, tensor)) in self.entries[entry].fetched.iter().zip(ports).zip(fetched) {
                sharded.check_replicas(&mut *self.executor, &self.plan, port, &tensor.bytes)?;
            }
        }
        Ok(())
    }

    /// Runs a call on this process's devices. Only the leader's hand their results to the host here.
    fn execute(
        &mut self,
        entry: usize,
        inputs: InputBytes<'_, '_>,
        fetched: &mut [(String, Tensor)],
        is_leader: bool,
    ) -> Result<()> {
        let tensors = &self.entries[entry];
        self.host_buffers.clear();
        if is_leader {
            let results = fetched.iter_mut().map(|(_, tensor)| tensor).chain(self.mirrors.values_mut());
            self.host_buffers.extend(results.map(|tensor| HostBuffer::for_output(&mut tensor.bytes)));
        }
        let result = self.executor.call(
            entry,
            &|rank, device| {
                for (sharded, whole) in tensors.fetched.iter().zip(&self.host_buffers) {
                    // SAFETY: these are the call's outputs, which nothing else touches before the executor is done.
                    unsafe { sharded.bind_zero_copy(rank, device, whole, true) };
                }
                // SAFETY: the call is borrowed until the executor is done.
                unsafe { tensors.upload_inputs(rank, device, &self.plan.entries[entry].inputs, inputs) }
            },
            &|rank, device| {
                let mirrored = self.mirrors.keys().map(|&number| &self.storage[number]);
                for (sharded, whole) in tensors.fetched.iter().chain(mirrored).zip(&self.host_buffers) {
                    // SAFETY: nothing else touches the bytes of the host buffers before the executor is done.
                    unsafe { sharded.download(rank, device, whole) }?;
                }
                Ok(())
            },
            &self.logs,
        );
        result.map_err(|cause| self.locate_error(entry, cause))
    }

    /// Adds the instruction at which a device failed, if one did.
    fn locate_error(&self, entry: usize, cause: Error) -> Error {
        for (rank, log) in self.logs.iter().enumerate() {
            if let Some(position) = lock(log).failed_at {
                return Error::At { place: self.plan.locate(entry, rank, position), cause: cause.into() };
            }
        }
        cause
    }

    /// Brings the leader what the other processes hold of the call's fetched tensors and of the mirrors.
    fn gather_results(&mut self, entry: usize, fetched: &mut [(String, Tensor)]) -> Result<()> {
        let Some(world) = &self.world else { return Ok(()) };
        for (sharded, (_, tensor)) in self.entries[entry].fetched.iter().zip(fetched) {
            sharded.gather_to_leader(&mut *self.executor, world, &self.ownership, &mut tensor.bytes)?;
        }
        for (&number, mirror) in &mut self.mirrors {
            self.storage[number].gather_to_leader(&mut *self.executor, world, &self.ownership, &mut mirror.bytes)?;
        }
        Ok(())
    }

    /// The present value of a param or state.
    pub fn stored(&mut self, name: &str) -> Result<Tensor> {
        let names = self.plan.storage.iter().map(|stored| stored.port.name.as_str());
        let number = find_name("param or state", name, names)?;
        self.fetch_stored(number)
    }

    fn fetch_stored(&mut self, number: usize) -> Result<Tensor> {
        if self.is_spoilt {
            return Err(Error::Spoilt);
        }
        let port = &self.plan.storage[number].port;
        let sharded = &self.storage[number];
        let mut tensor = zeros(port)?;
        let whole = HostBuffer::for_output(&mut tensor.bytes);
        // SAFETY: the tensor outlives the visit, and nothing else touches it meanwhile.
        self.executor.visit(&|rank, device| unsafe { sharded.download(rank, device, &whole) })?;
        if let Some(world) = &self.world {
            // This is the request that the other processes wait for in `on_leader`.
            world.broadcast((number as u64).to_le_bytes().into())?;
            sharded.gather_to_leader(&mut *self.executor, world, &self.ownership, &mut tensor.bytes)?;
        }
        if self.check_replicas {
            sharded.check_replicas(&mut *self.executor, &self.plan, port, &tensor.bytes)?;
        }
        Ok(tensor)
    }

    /// Has the leader run `work`, in which it may fetch stored tensors. The other processes serve it meanwhile: it
    /// broadcasts the number of each tensor that it wants, and then an empty message.
    pub(crate) fn on_leader(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let Some(world) = self.world.clone() else { return work(self) };
        if world.is_leader() {
            work(self)?;
            world.broadcast(vec![])?;
            return Ok(());
        }
        loop {
            let request = world.broadcast(vec![])?;
            if request.is_empty() {
                return Ok(());
            }
            let sharded = &self.storage[read_u64(&request) as usize];
            sharded.gather_to_leader(&mut *self.executor, &world, &self.ownership, &mut [])?;
        }
    }

    /// Has every command of the calls that follow be timed, which slows them a little.
    pub(crate) fn enable_timing(&mut self) {
        for log in &self.logs {
            lock(log).is_timed = true;
        }
    }

    pub(crate) fn gpu_ordinal(&self, rank: usize) -> Option<usize> {
        self.executor.gpu_ordinal(rank)
    }

    /// Tells the leader what the ranks of the other processes sent in the last call.
    pub(crate) fn gather_sent_bytes(&mut self) -> Result<()> {
        const COUNT_BYTES: usize = size_of::<u64>();
        let Some(world) = &self.world else { return Ok(()) };
        let local_counts = self.ownership.local.iter().flat_map(|&rank| lock(&self.logs[rank]).sent.0.to_le_bytes());
        let counts_by_process = world.gather(local_counts.collect())?;
        if world.is_leader() {
            for (log, owner) in self.logs.iter().zip(&self.ownership.owners) {
                let count = &counts_by_process[owner.process][owner.local_index * COUNT_BYTES..][..COUNT_BYTES];
                lock(log).sent = Bytes(read_u64(count));
            }
        }
        Ok(())
    }

    /// The present value of all that is stored under a name. Tied params share one, and must then be equal.
    pub(crate) fn stored_with_ties(&mut self, name: &str) -> Result<Tensor> {
        let tensor = self.stored(name)?;
        let numbers = (0..self.storage.len()).filter(|&number| self.plan.storage[number].port.name == name);
        let tied: Vec<usize> = numbers.skip(1).collect();
        for number in tied {
            if !self.fetch_stored(number)?.scalars().eq(tensor.scalars()) {
                return Err(Error::Untied(name.into()));
            }
        }
        Ok(tensor)
    }

    /// Gives each state of the compiler's own for which `source` has a tensor that value.
    pub(crate) fn restore_compiler_state(&mut self, source: &dyn TensorSource) -> Result<()> {
        self.store_some(source, |stored| stored.kind == StorageKind::State && is_compiler_state(&stored.port.name))
    }

    /// Gives each param and state for which `source` has a tensor that value.
    #[doc(hidden)]
    pub fn store(&mut self, source: &dyn TensorSource) -> Result<()> {
        self.store_some(source, |_| true)
    }

    fn store_some(&mut self, source: &dyn TensorSource, is_wanted: impl Fn(&StoredTensor) -> bool) -> Result<()> {
        for (stored, sharded) in self.plan.storage.iter().zip(&self.storage) {
            let port = &stored.port;
            if is_wanted(stored) && source.find(port)?.is_some() {
                let reader = find_all(source, Role::Weights, [port], &mut self.notes)?[0].open(port)?;
                self.executor.visit(&|rank, device| sharded.upload(rank, device, &reader))?;
            }
        }
        self.refresh_mirrors()
    }

    /// For each rank, the bytes that it sent to other devices in the last call, as the transport counted them.
    pub fn sent_bytes(&self) -> Vec<Bytes> {
        self.logs.iter().map(|log| lock(log).sent).collect()
    }

    /// The transport in use: `shared memory`, `mpi`, `nccl`, `peer`, `host` or `peer and host`, or `none` on GPUs that exchange
    /// nothing.
    pub fn transport(&self) -> &'static str {
        self.executor.transport()
    }

    /// What the plan runs on, in a few words.
    pub fn hardware(&self) -> String {
        self.executor.hardware()
    }

    /// The warnings and remarks since this was last called. The runtime prints nothing itself.
    pub fn take_notes(&mut self) -> Vec<Note> {
        std::mem::take(&mut self.notes)
    }
}

/// Whether a state belongs to the compiler, so that its value means nothing in a plan with other layouts.
pub(crate) fn is_compiler_state(name: &str) -> bool {
    name.starts_with("__")
}

pub(crate) fn entry_number(plan: &Plan, name: &str) -> Result<usize> {
    plan.entries.iter().position(|entry| entry.name == name).ok_or_else(|| Error::NoEntry {
        name: name.into(),
        known: plan.entries.iter().map(|entry| entry.name.clone()).collect(),
    })
}

/// For each stored tensor of the plan, its tensor in `weights`, or none if it is state that starts at zero.
fn find_initial_values<'a>(
    plan: &Plan,
    weights: &'a dyn TensorSource,
    notes: &mut Vec<Note>,
) -> Result<Vec<Option<TensorView<'a>>>> {
    let given: HashSet<&str> = weights.names().into_iter().filter(|name| !is_compiler_state(name)).collect();
    let is_read = |stored: &StoredTensor| stored.kind == StorageKind::Param || given.contains(&*stored.port.name);
    let ports = plan.storage.iter().filter(|stored| is_read(stored)).map(|stored| &stored.port);
    let mut views = find_all(weights, Role::Weights, ports, notes)?.into_iter();
    Ok(plan.storage.iter().map(|stored| if is_read(stored) { views.next() } else { None }).collect())
}

fn undeclared_names(plan: &Plan, weights: &dyn TensorSource, embedded: &BTreeMap<String, Tensor>) -> Vec<String> {
    let stored = plan.storage.iter().map(|stored| &stored.port.name);
    let declared: HashSet<&str> = stored.chain(&plan.unused).chain(embedded.keys()).map(String::as_str).collect();
    let names = weights.names().into_iter();
    let is_declared = |name: &str| declared.contains(name) || stack_names(name).any(|stack| declared.contains(&*stack));
    names.filter(|name| !is_declared(name) && !is_compiler_state(name)).map(Into::into).collect()
}

fn open_executor(plan: &Plan, options: &Options, ownership: &RankOwnership) -> Result<Box<dyn Executor>> {
    let cpu_programs = plan.programs.iter().filter(|program| matches!(program.target, ProgramTarget::Cpu { .. }));
    match cpu_programs.count() {
        count if count == plan.programs.len() => Ok(Box::new(CpuExecutor::open(plan, options, ownership)?)),
        0 => Ok(Box::new(CudaExecutor::open(plan, options, ownership)?)),
        _ => Err(Error::MixedTargets),
    }
}

/// Ranks that share a program differ only in a table of numbers, such as where their shards begin.
fn upload_table(plan: &Plan, rank: usize, device: &mut dyn RuntimeDevice) -> Result<()> {
    let table: Vec<u8> = plan.ranks[rank].table.iter().flat_map(|value| value.to_le_bytes()).collect();
    device.write(plan.program(rank).table, table.len() as u64, &|at, chunk| {
        chunk.copy_from_slice(&table[at as usize..][..chunk.len()]);
        Ok(())
    })
}
