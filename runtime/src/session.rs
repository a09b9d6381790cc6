//! A plan that is loaded on its devices, with its params and state.

use crate::checks::{self, Watched};
use crate::cpu::CpuMachine;
use crate::cuda::CudaMachine;
use crate::device::{Device, Log, Machine};
use crate::embedded;
use crate::error::{Error, Note, Result, Role};
use crate::hosts::{Ownership, World, number};
use crate::options::Options;
use crate::pool::lock;
use crate::replicas::{Destination, Replicas};
use crate::tensors::{Overlay, Reader, TensorSource, find_all, zeros};
use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use tg_ir::module::StorageKind;
use tg_ir::plan::{Embedded, Plan, Port, ProgramTarget, Signature, StoredTensor};
use tg_ir::spelling::nearest;
use tg_ir::tensor::Tensor;
use tg_ir::units::Bytes;

/// The buffers for calling one entry again and again. See [`Session::prepare`].
#[derive(Clone, Debug)]
pub struct Call {
    entry: usize,
    inputs: Vec<(String, Tensor)>,
    /// The outputs, and then the tensors that are computed to be checked.
    fetched: Vec<(String, Tensor)>,
    outputs: usize,
}

impl Call {
    /// The bytes of an input, to be changed between runs.
    pub fn input_mut(&mut self, name: &str) -> Result<&mut [u8]> {
        let number = position("input", name, self.inputs.iter().map(|(name, _)| name.as_str()))?;
        Ok(&mut self.inputs[number].1.bytes)
    }

    /// The outputs of the last run, in the order that the entry declares them.
    pub fn outputs(&self) -> &[(String, Tensor)] {
        &self.fetched[..self.outputs]
    }
}

fn position<'a>(what: &'static str, name: &str, names: impl Iterator<Item = &'a str> + Clone) -> Result<usize> {
    let missing = || Error::NoTensor { what, name: name.into(), nearest: nearest(name, names.clone()).map(Into::into) };
    names.clone().position(|each| each == name).ok_or_else(missing)
}

/// Where the inputs of an entry are, and what is fetched after it.
struct Ports {
    inputs: Vec<Replicas>,
    fetched: Vec<Replicas>,
}

/// A loaded plan. Its entries share params and state, which stay on the devices from call to call.
pub struct Session {
    plan: Plan,
    machine: Box<dyn Machine>,
    storage: Vec<Replicas>,
    entries: Vec<Ports>,
    watched: Watched,
    /// Whether a call has written params or state from an index that was out of range.
    pub(crate) is_spoilt: bool,
    check_replicas: bool,
    world: Option<Arc<World>>,
    pub(crate) ownership: Ownership,
    pub(crate) logs: Vec<Mutex<Log>>,
    notes: Vec<Note>,
    /// Valid only during a run. It is kept here so that a run allocates nothing.
    destinations: Vec<Destination>,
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
        let mut notes = Vec::new();
        let embedded = embedded::resolve(&plan.embedded, weights, Role::Weights)?;
        let weights: &dyn TensorSource = &Overlay::<&dyn TensorSource>(&embedded, weights);
        let given: HashSet<&str> = weights.names().into_iter().filter(|name| !is_compilers(name)).collect();
        let is_read =
            |stored: &StoredTensor| stored.kind == StorageKind::Param || given.contains(stored.port.name.as_str());
        let read = plan.storage.iter().filter(|stored| is_read(stored));
        let views = find_all(weights, Role::Weights, read.map(|stored| &stored.port), &mut notes)?;
        let stored = plan.storage.iter().map(|stored| &stored.port.name);
        let declared: HashSet<&str> = stored.chain(&plan.unused).chain(embedded.keys()).map(String::as_str).collect();
        let undeclared = weights.names().into_iter().filter(|name| !declared.contains(name) && !is_compilers(name));
        let undeclared: Vec<String> = undeclared.map(Into::into).collect();
        notes.extend((!undeclared.is_empty()).then_some(Note::Undeclared(undeclared)));

        let ownership = Ownership::new(&plan, options.world.as_deref())?;
        let mut machine = open_devices(&plan, options, &ownership)?;
        machine.visit(&|rank, device| {
            let table: Vec<u8> = plan.ranks[rank].table.iter().flat_map(|value| value.to_le_bytes()).collect();
            device.write(plan.program(rank).table, table.len() as u64, &|at, chunk| {
                chunk.copy_from_slice(&table[at as usize..][..chunk.len()]);
                Ok(())
            })
        })?;
        let (mut views, mut storage) = (views.iter(), Vec::new());
        for (number, stored) in plan.storage.iter().enumerate() {
            let replicas = Replicas::new(&plan, &stored.port, |program| program.storage[number]);
            match is_read(stored).then(|| views.next()).flatten() {
                Some(view) => {
                    let reader = view.open(&stored.port)?;
                    machine.visit(&|rank, device| replicas.feed(rank, device, &reader))?;
                }
                None => machine.visit(&|rank, device| replicas.clear(rank, device))?,
            }
            storage.push(replicas);
        }

        let entries: Vec<Ports> = (0..plan.entries.len()).map(|entry| ports(&plan, entry)).collect();
        let watched = checks::watched(&plan)?;
        let most_fetched = entries.iter().map(|entry| entry.fetched.len()).max().unwrap_or(0);
        let mut session = Self {
            destinations: Vec::with_capacity(most_fetched + watched.len()),
            logs: plan.ranks.iter().map(|_| Mutex::default()).collect(),
            check_replicas: options.check_replicas,
            world: options.world.clone(),
            is_spoilt: false,
            plan,
            machine,
            storage,
            entries,
            watched,
            ownership,
            notes,
        };
        session.fetch_watched()?;
        Ok(session)
    }

    fn fetch_watched(&mut self) -> Result<()> {
        for (&number, tensor) in &mut self.watched {
            let whole = Destination::new(&mut tensor.bytes);
            // SAFETY: the tensor outlives the visit, and nothing else touches it meanwhile.
            self.machine.visit(&|rank, device| unsafe { self.storage[number].collect(rank, device, &whole) })?;
            if let Some(world) = &self.world {
                self.storage[number].gather(&mut *self.machine, world, &self.ownership, &mut tensor.bytes)?;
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
        call.fetched.truncate(call.outputs);
        Ok(call.fetched)
    }

    /// Reads the inputs of an entry and makes room for its outputs, for [`Self::run`].
    pub fn prepare(&mut self, entry: &str, inputs: &dyn TensorSource) -> Result<Call> {
        let entry = entry_number(&self.plan, entry)?;
        self.check_optional_inputs(inputs)?;
        let signature = &self.plan.entries[entry];
        let views = find_all(inputs, Role::Inputs, &signature.inputs, &mut self.notes)?;
        let inputs = signature.inputs.iter().zip(views).map(|(port, view)| Ok((port.name.clone(), view.read(port)?)));
        let fetched = signature.fetched().map(|port| Ok((port.name.clone(), zeros(port)?)));
        let outputs = signature.outputs.len();
        Ok(Call { entry, inputs: inputs.collect::<Result<_>>()?, fetched: fetched.collect::<Result<_>>()?, outputs })
    }

    /// An imported model's input that has a default is a param or a constant by now, so `inputs` may only repeat its value.
    fn check_optional_inputs(&mut self, inputs: &dyn TensorSource) -> Result<()> {
        let names: HashSet<&str> = inputs.names().into_iter().collect();
        let given = self.plan.optional_inputs.iter().filter(|name| names.contains(name.as_str()));
        for name in given.cloned().collect::<Vec<_>>() {
            let held = match self.plan.storage.iter().position(|stored| stored.port.name == name) {
                Some(number) => Some(self.fetch(number)?),
                None => self.plan.embedded.iter().find(|each| each.name == name).map(|each| each.tensor.clone()),
            };
            let fixed = held.map(|tensor| Embedded { name, tensor, is_fixed: true });
            embedded::resolve(&fixed, inputs, Role::Inputs)?;
        }
        Ok(())
    }

    /// Passes the call's inputs to the devices, runs its entry and fetches its outputs. It allocates nothing, except
    /// that the second run of an entry on GPUs builds its graphs.
    ///
    /// An index out of range fails with [`Error::OutOfRange`]. If it was an input or a stored value, nothing has run. If it
    /// was computed, by an entry that writes params or state, those are wrong and all later use fails with [`Error::Spoilt`].
    pub fn run(&mut self, call: &mut Call) -> Result<()> {
        if self.is_spoilt {
            return Err(Error::Spoilt);
        }
        let suits = |entry: &&Signature| fit(entry.inputs.iter(), &call.inputs) && fit(entry.fetched(), &call.fetched);
        self.plan.entries.get(call.entry).filter(suits).ok_or(Error::ForeignCall)?;
        let leads = self.world.as_ref().is_none_or(|world| world.leads());
        checks::before(&self.plan, call.entry, &call.inputs, leads.then_some(&self.watched))?;
        self.execute(call, leads)?;
        if leads {
            let verdict = checks::after(&self.plan, call.entry, &call.fetched[call.outputs..]);
            verdict.inspect_err(|_| self.is_spoilt = self.plan.changes_storage(call.entry))?;
        }
        if self.check_replicas {
            let ports = self.entries[call.entry].fetched.iter().zip(&self.plan.entries[call.entry].outputs);
            for ((replicas, port), (_, tensor)) in ports.zip(call.outputs()) {
                replicas.check(&mut *self.machine, &self.plan, port, &tensor.bytes)?;
            }
        }
        Ok(())
    }

    fn execute(&mut self, call: &mut Call, leads: bool) -> Result<()> {
        let ports = &self.entries[call.entry];
        self.destinations.clear();
        let tensors = call.fetched.iter_mut().map(|(_, tensor)| tensor).chain(self.watched.values_mut());
        self.destinations.extend(tensors.map(|tensor| Destination::new(&mut tensor.bytes)));
        let feed = |rank, device: &mut dyn Device| {
            for (replicas, whole) in ports.fetched.iter().zip(&self.destinations).filter(|_| leads) {
                // SAFETY: the destinations are the call's outputs, which nothing else touches before the machine is done.
                unsafe { replicas.lend(rank, device, whole, true) };
            }
            ports.inputs.iter().zip(&call.inputs).try_for_each(|(replicas, (name, tensor))| {
                // SAFETY: the inputs are borrowed for as long, and a device never writes one that it takes.
                let is_lent = unsafe { replicas.lend(rank, device, &Destination::of_input(&tensor.bytes), false) };
                if is_lent { Ok(()) } else { replicas.feed(rank, device, &Reader::plain(name, tensor)) }
            })
        };
        let collect = |rank, device: &mut dyn Device| {
            let all = ports.fetched.iter().chain(self.watched.keys().map(|&number| &self.storage[number]));
            let mut all = all.zip(&self.destinations).filter(|_| leads);
            // SAFETY: nothing else touches the bytes of the destinations before the machine is done.
            all.try_for_each(|(replicas, whole)| unsafe { replicas.collect(rank, device, whole) })
        };
        self.machine.call(call.entry, &feed, &collect, &self.logs).map_err(|cause| {
            match self.logs.iter().enumerate().find_map(|(rank, log)| Some((rank, lock(log).failed_at?))) {
                Some((rank, position)) => {
                    Error::At { place: self.plan.locate(call.entry, rank, position), cause: cause.into() }
                }
                None => cause,
            }
        })?;
        if let Some(world) = &self.world {
            let fetched = ports.fetched.iter().zip(call.fetched.iter_mut().map(|(_, tensor)| tensor));
            let watched = self.watched.iter_mut().map(|(&number, tensor)| (&self.storage[number], tensor));
            for (replicas, tensor) in fetched.chain(watched) {
                replicas.gather(&mut *self.machine, world, &self.ownership, &mut tensor.bytes)?;
            }
        }
        Ok(())
    }

    /// The present value of a param or state.
    pub fn stored(&mut self, name: &str) -> Result<Tensor> {
        self.fetch(position("param or state", name, self.plan.storage.iter().map(|each| each.port.name.as_str()))?)
    }

    fn fetch(&mut self, number: usize) -> Result<Tensor> {
        if self.is_spoilt {
            return Err(Error::Spoilt);
        }
        let (port, replicas) = (&self.plan.storage[number].port, &self.storage[number]);
        let mut tensor = zeros(port)?;
        let whole = Destination::new(&mut tensor.bytes);
        // SAFETY: the tensor outlives the visit, and nothing else touches it meanwhile.
        self.machine.visit(&|rank, device| unsafe { replicas.collect(rank, device, &whole) })?;
        if let Some(world) = &self.world {
            world.broadcast((number as u64).to_le_bytes().into())?;
            replicas.gather(&mut *self.machine, world, &self.ownership, &mut tensor.bytes)?;
        }
        if self.check_replicas {
            replicas.check(&mut *self.machine, &self.plan, port, &tensor.bytes)?;
        }
        Ok(tensor)
    }

    /// Has the leader run `work`, in which it may fetch stored tensors. The other processes serve it meanwhile.
    pub(crate) fn lead(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let Some(world) = self.world.clone() else { return work(self) };
        if world.leads() {
            return work(self).and_then(|()| world.broadcast(vec![]).map(drop));
        }
        while let request @ [_, ..] = &world.broadcast(vec![])?[..] {
            self.storage[number(request) as usize].gather(&mut *self.machine, &world, &self.ownership, &mut [])?;
        }
        Ok(())
    }

    /// Has every step of the calls that follow be timed, which slows them a little.
    pub(crate) fn time_steps(&mut self) {
        self.logs.iter().for_each(|log| lock(log).is_timed = true);
    }

    pub(crate) fn gpu(&self, rank: usize) -> Option<usize> {
        self.machine.gpu(rank)
    }

    /// Tells the leader what the ranks of the other processes sent in the last call.
    pub(crate) fn gather_counts(&mut self) -> Result<()> {
        let Some(world) = &self.world else { return Ok(()) };
        let own = self.ownership.local.iter().flat_map(|&rank| lock(&self.logs[rank]).sent.0.to_le_bytes());
        let all = world.gather(own.collect())?;
        for (log, &(process, place)) in self.logs.iter().zip(&self.ownership.owners).filter(|_| world.leads()) {
            lock(log).sent = Bytes(number(&all[process][8 * place..][..8]));
        }
        Ok(())
    }

    /// The present value of all that is stored under a name. Params may share one, and must then be equal.
    pub(crate) fn stored_under(&mut self, name: &str) -> Result<Tensor> {
        let tensor = self.stored(name)?;
        let twins = (0..self.storage.len()).filter(|&number| self.plan.storage[number].port.name == name).skip(1);
        for number in twins.collect::<Vec<_>>() {
            if !self.fetch(number)?.scalars().eq(tensor.scalars()) {
                return Err(Error::Untied(name.into()));
            }
        }
        Ok(tensor)
    }

    /// Gives each state of the compiler's own for which `source` has a tensor that value.
    pub(crate) fn restore(&mut self, source: &dyn TensorSource) -> Result<()> {
        for (StoredTensor { kind, port }, replicas) in self.plan.storage.iter().zip(&self.storage) {
            if *kind == StorageKind::State && is_compilers(&port.name) && source.find(port)?.is_some() {
                let reader = find_all(source, Role::Weights, [port], &mut self.notes)?[0].open(port)?;
                self.machine.visit(&|rank, device| replicas.feed(rank, device, &reader))?;
            }
        }
        self.fetch_watched()
    }

    /// For each rank, the bytes that it sent to other devices in the last call, as the transport counted them.
    pub fn sent_bytes(&self) -> Vec<Bytes> {
        self.logs.iter().map(|log| lock(log).sent).collect()
    }

    /// The transport in use: `shared memory`, `mpi`, `nccl`, `peer`, `host` or `peer and host`, or `none` on GPUs that exchange
    /// nothing.
    pub fn transport(&self) -> &'static str {
        self.machine.transport()
    }

    /// What the plan runs on, in a few words.
    pub fn hardware(&self) -> String {
        self.machine.hardware()
    }

    /// The warnings and remarks since this was last called. The runtime prints nothing itself.
    pub fn take_notes(&mut self) -> Vec<Note> {
        std::mem::take(&mut self.notes)
    }
}

/// Whether `tensors` have the names and types of `ports`.
fn fit<'a>(ports: impl Iterator<Item = &'a Port>, tensors: &[(String, Tensor)]) -> bool {
    ports.map(|port| (&port.name, &port.ty)).eq(tensors.iter().map(|(name, tensor)| (name, &tensor.ty)))
}

/// Whether a state belongs to the compiler, so that its value means nothing in a plan with other layouts.
pub(crate) fn is_compilers(name: &str) -> bool {
    name.starts_with("__")
}

pub(crate) fn entry_number(plan: &Plan, name: &str) -> Result<usize> {
    let names = || plan.entries.iter().map(|entry| entry.name.clone()).collect();
    let number = plan.entries.iter().position(|entry| entry.name == name);
    number.ok_or_else(|| Error::NoEntry { name: name.into(), known: names() })
}

fn open_devices(plan: &Plan, options: &Options, ownership: &Ownership) -> Result<Box<dyn Machine>> {
    match plan.programs.iter().filter(|program| matches!(program.target, ProgramTarget::Cpu { .. })).count() {
        cpus if cpus == plan.programs.len() => Ok(Box::new(CpuMachine::open(plan, options, ownership)?)),
        0 => Ok(Box::new(CudaMachine::open(plan, options, ownership)?)),
        _ => Err(Error::MixedTargets),
    }
}

fn ports(plan: &Plan, entry: usize) -> Ports {
    let input = |(at, port)| Replicas::new(plan, port, |program| program.procedures[entry].inputs[at]);
    let output = |(at, port)| Replicas::new(plan, port, |program| program.procedures[entry].outputs[at]);
    let signature = &plan.entries[entry];
    Ports {
        inputs: signature.inputs.iter().enumerate().map(input).collect(),
        fetched: signature.fetched().enumerate().map(output).collect(),
    }
}
