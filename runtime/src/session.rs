//! A plan that is loaded on its devices, with its params and state.

use crate::cpu::CpuMachine;
use crate::cuda::CudaMachine;
use crate::device::{Device, Log, Machine};
use crate::error::{Error, Note, Result, Role};
use crate::hosts::{Ownership, World, number};
use crate::options::Options;
use crate::pool::lock;
use crate::replicas::{Destination, Replicas};
use crate::tensors::{Reader, TensorSource, find_all, zeros};
use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use tg_ir::module::StorageKind;
use tg_ir::plan::{Plan, Port, Stored, Target};
use tg_ir::spelling::nearest;
use tg_ir::tensor::Tensor;
use tg_ir::units::Bytes;

/// The buffers for calling one entry again and again. See [`Session::prepare`].
#[derive(Clone, Debug)]
pub struct Call {
    entry: usize,
    inputs: Vec<(String, Tensor)>,
    outputs: Vec<(String, Tensor)>,
}

impl Call {
    /// The bytes of an input, to be changed between runs.
    pub fn input_mut(&mut self, name: &str) -> Result<&mut [u8]> {
        let number = position("input", name, self.inputs.iter().map(|(name, _)| name.as_str()))?;
        Ok(&mut self.inputs[number].1.bytes)
    }

    /// The outputs of the last run, in the order that the entry declares them.
    pub fn outputs(&self) -> &[(String, Tensor)] {
        &self.outputs
    }
}

fn position<'a>(what: &'static str, name: &str, names: impl Iterator<Item = &'a str> + Clone) -> Result<usize> {
    let missing = || Error::NoTensor { what, name: name.into(), nearest: nearest(name, names.clone()).map(Into::into) };
    names.clone().position(|each| each == name).ok_or_else(missing)
}

/// Where the inputs and outputs of an entry are.
struct Ports {
    inputs: Vec<Replicas>,
    outputs: Vec<Replicas>,
}

/// A loaded plan. Its entries share params and state, which stay on the devices from call to call.
pub struct Session {
    plan: Plan,
    machine: Box<dyn Machine>,
    storage: Vec<Replicas>,
    entries: Vec<Ports>,
    check_replicas: bool,
    world: Option<Arc<World>>,
    pub(crate) ownership: Ownership,
    pub(crate) logs: Vec<Mutex<Log>>,
    notes: Vec<Note>,
    /// Valid only during a run. It is kept here so that a run allocates nothing.
    destinations: Vec<Destination>,
}

impl Session {
    /// Verifies the plan, sets up its devices, and gives each its shards of the params. State starts at zero.
    pub fn load(plan: Plan, weights: &dyn TensorSource, options: &Options) -> Result<Self> {
        if options.unverified.is_none() {
            plan.verify()?;
        }
        if plan.code.is_empty() && !plan.kernels.is_empty() {
            return Err(Error::NoCode);
        }
        let mut notes = Vec::new();
        let params = plan.storage.iter().filter(|stored| stored.kind == StorageKind::Param);
        let views = find_all(weights, Role::Weights, params.clone().map(|param| &param.port), &mut notes)?;
        let declared: HashSet<&str> =
            plan.storage.iter().map(|stored| &stored.port.name).chain(&plan.unused).map(String::as_str).collect();
        let undeclared = weights.names().into_iter().filter(|name| !declared.contains(name) && !is_compilers(name));
        let undeclared: Vec<String> = undeclared.map(Into::into).collect();
        notes.extend((!undeclared.is_empty()).then_some(Note::Undeclared(undeclared)));

        let ownership = Ownership::new(&plan, options.world.as_deref())?;
        let mut machine = open_devices(&plan, options, &ownership)?;
        machine.visit(&|rank, device| {
            let table: Vec<u8> = plan.members[rank].table.iter().flat_map(|value| value.to_le_bytes()).collect();
            device.write(plan.program(rank).table, table.len() as u64, &|at, chunk| {
                chunk.copy_from_slice(&table[at as usize..][..chunk.len()]);
                Ok(())
            })
        })?;
        let (mut views, mut storage) = (views.iter(), Vec::new());
        for (number, stored) in plan.storage.iter().enumerate() {
            let replicas = Replicas::new(&plan, &stored.port, |program| program.storage[number]);
            match (stored.kind == StorageKind::Param).then(|| views.next()).flatten() {
                Some(view) => {
                    let reader = view.open(&stored.port)?;
                    machine.visit(&|rank, device| replicas.feed(rank, device, &reader))?;
                }
                None => machine.visit(&|rank, device| replicas.clear(rank, device))?,
            }
            storage.push(replicas);
        }

        let entries: Vec<Ports> = (0..plan.entries.len()).map(|entry| ports(&plan, entry)).collect();
        let destinations = Vec::with_capacity(entries.iter().map(|entry| entry.outputs.len()).max().unwrap_or(0));
        let (logs, check_replicas) = (plan.members.iter().map(|_| Mutex::default()).collect(), options.check_replicas);
        let world = options.world.clone();
        Ok(Self { plan, machine, storage, entries, check_replicas, world, ownership, logs, notes, destinations })
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Calls an entry once, and returns its outputs in the order that it declares them.
    pub fn call(&mut self, entry: &str, inputs: &dyn TensorSource) -> Result<Vec<(String, Tensor)>> {
        let mut call = self.prepare(entry, inputs)?;
        self.run(&mut call)?;
        Ok(call.outputs)
    }

    /// Reads the inputs of an entry and makes room for its outputs, for [`Self::run`].
    pub fn prepare(&mut self, entry: &str, inputs: &dyn TensorSource) -> Result<Call> {
        let entry = entry_number(&self.plan, entry)?;
        let signature = &self.plan.entries[entry];
        let views = find_all(inputs, Role::Inputs, &signature.inputs, &mut self.notes)?;
        let inputs = signature.inputs.iter().zip(views).map(|(port, view)| Ok((port.name.clone(), view.read(port)?)));
        let outputs = signature.outputs.iter().map(|port| Ok((port.name.clone(), zeros(port)?)));
        Ok(Call { entry, inputs: inputs.collect::<Result<_>>()?, outputs: outputs.collect::<Result<_>>()? })
    }

    /// Passes the call's inputs to the devices, runs its entry and fetches its outputs. It allocates nothing, except
    /// that the second run of an entry on GPUs builds its graphs.
    pub fn run(&mut self, call: &mut Call) -> Result<()> {
        let fits = |ports: &[Port], tensors: &[(String, Tensor)]| {
            ports.iter().map(|port| (&port.name, &port.ty)).eq(tensors.iter().map(|(name, tensor)| (name, &tensor.ty)))
        };
        let signature = self.plan.entries.get(call.entry);
        let signature =
            signature.filter(|entry| fits(&entry.inputs, &call.inputs) && fits(&entry.outputs, &call.outputs));
        let (signature, ports) = (signature.ok_or(Error::ForeignCall)?, &self.entries[call.entry]);
        self.destinations.clear();
        self.destinations.extend(call.outputs.iter_mut().map(|(_, tensor)| Destination::new(&mut tensor.bytes)));
        let leads = self.world.as_ref().is_none_or(|world| world.leads());
        let feed = |rank, device: &mut dyn Device| {
            for (replicas, whole) in ports.outputs.iter().zip(&self.destinations).filter(|_| leads) {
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
            let mut outputs = ports.outputs.iter().zip(&self.destinations).filter(|_| leads);
            // SAFETY: the destinations are the call's outputs, which nothing else touches before the machine is done.
            outputs.try_for_each(|(replicas, whole)| unsafe { replicas.collect(rank, device, whole) })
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
            for (replicas, (_, tensor)) in ports.outputs.iter().zip(&mut call.outputs) {
                replicas.gather(&mut *self.machine, world, &self.ownership, &mut tensor.bytes)?;
            }
        }
        if self.check_replicas {
            for ((replicas, port), (_, tensor)) in ports.outputs.iter().zip(&signature.outputs).zip(&call.outputs) {
                replicas.check(&mut *self.machine, &self.plan, port, &tensor.bytes)?;
            }
        }
        Ok(())
    }

    /// The present value of a param or state.
    pub fn stored(&mut self, name: &str) -> Result<Tensor> {
        self.fetch(position("param or state", name, self.plan.storage.iter().map(|each| each.port.name.as_str()))?)
    }

    fn fetch(&mut self, number: usize) -> Result<Tensor> {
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

    /// Gives each state for which `source` has a tensor that value.
    pub(crate) fn restore(&mut self, source: &dyn TensorSource) -> Result<()> {
        for (Stored { kind, port }, replicas) in self.plan.storage.iter().zip(&self.storage) {
            if *kind == StorageKind::State && source.find(port)?.is_some() {
                let reader = find_all(source, Role::Weights, [port], &mut self.notes)?[0].open(port)?;
                self.machine.visit(&|rank, device| replicas.feed(rank, device, &reader))?;
            }
        }
        Ok(())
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
    match plan.programs.iter().filter(|program| matches!(program.target, Target::Cpu { .. })).count() {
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
        outputs: signature.outputs.iter().enumerate().map(output).collect(),
    }
}
