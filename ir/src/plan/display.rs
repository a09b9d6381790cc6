//! The text of a plan, for people to read. Names from the user are quoted and escaped.

use super::{
    ArenaAddress, Collective, Exchange, Holders, Instruction, InstructionKind, Launch, LibraryCall, Plan, Port,
    Procedure, Program, Transfer,
};
use crate::check::CheckedTensor;
use crate::ids::KernelId;
use crate::text;
use std::collections::BTreeSet;
use std::fmt;

impl fmt::Display for ArenaAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "@{}", self.offset)?;
        self.base.map_or(Ok(()), |base| write!(f, "+{base}"))?;
        self.shift.map_or(Ok(()), |slot| write!(f, "+[{slot}]"))
    }
}

impl fmt::Display for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} B {}", self.peer, self.bytes.0, self.place)
    }
}

fn list<T: ToString>(items: &[T]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

impl Plan {
    fn port(&self, port: &Port) -> String {
        let stages = match &port.holders {
            Holders::All => String::new(),
            Holders::Stages(stages) => format!(" in stages {}", list(stages)),
        };
        format!("{:?}: {} on {}{stages}", port.name, port.ty, text::layout(&port.layout, &port.ty.shape, &self.mesh))
    }

    fn instruction(&self, instruction: &Instruction) -> String {
        match &instruction.kind {
            InstructionKind::Launch { kernel, buffers } => {
                format!("launch {}({})", self.kernels[kernel.index()].name, list(buffers))
            }
            InstructionKind::Copy { from, to, bytes } => format!("copy {} B from {from} to {to}", bytes.0),
            InstructionKind::Exchange(Exchange { collective, sends, receives, .. }) => {
                format!("exchange {collective} send ({}) receive ({})", list(sends), list(receives))
            }
            InstructionKind::Library(LibraryCall { collective, operation, dtype, elements, from, to, .. }) => {
                format!("library {operation} {collective} of {elements} {dtype} from {from} to {to}")
            }
            InstructionKind::Call { routine, bases } => format!("call {routine} ({})", list(bases)),
            InstructionKind::Record(event) => format!("record {event}"),
            InstructionKind::Wait(event) => format!("wait {event}"),
        }
    }

    fn write_program(&self, f: &mut fmt::Formatter<'_>, number: usize, program: &Program) -> fmt::Result {
        let ranks: Vec<usize> = (0..self.ranks.len()).filter(|&rank| self.ranks[rank].program == number).collect();
        writeln!(
            f,
            "\nprogram {number} for ranks {}: arena {} B, {:?}",
            list(&ranks),
            program.arena.0,
            program.target
        )?;
        writeln!(f, "  storage at {:?}", program.storage)?;
        for (entry, procedure) in self.entries.iter().zip(&program.procedures) {
            writeln!(
                f,
                "  entry {:?}: inputs at {:?}, outputs at {:?}",
                entry.name, procedure.inputs, procedure.outputs
            )?;
            for routine in procedure.lists() {
                if let Some(routine) = routine {
                    writeln!(
                        f,
                        "  {routine} {:?}",
                        procedure.purposes.get(routine.index()).map_or("", String::as_str)
                    )?;
                }
                for each in procedure.list(routine) {
                    let at = each.origin.locate(&self.files);
                    writeln!(f, "    {:<13} {}  // {at}", each.stream, self.instruction(each))?;
                }
            }
        }
        Ok(())
    }
}

impl Plan {
    /// The numbers of all kernels, or of those that `only` one rank launches.
    pub fn kernels_of(&self, only: Option<usize>) -> BTreeSet<usize> {
        let Some(rank) = only else { return (0..self.kernels.len()).collect() };
        let instructions = self.program(rank).procedures.iter().flat_map(Procedure::counted);
        instructions.filter_map(|(each, _)| each.kind.kernel()).map(KernelId::index).collect()
    }

    /// The text of the whole plan, or of what `only` one rank has of it.
    pub fn listing(&self, only: Option<usize>) -> String {
        fmt::from_fn(|f| self.write(f, only)).to_string()
    }

    fn write(&self, f: &mut fmt::Formatter<'_>, only: Option<usize>) -> fmt::Result {
        let devices: Vec<u32> = self.mesh.devices.iter().map(|device| device.0).collect();
        writeln!(f, "plan for {:?}: mesh {} on devices {devices:?}", self.topology, self.mesh)?;
        self.storage.iter().try_for_each(|stored| writeln!(f, "{} {}", stored.kind, self.port(&stored.port)))?;
        for entry in &self.entries {
            writeln!(f, "entry {:?}: predicted to take {}", entry.name, entry.predicted)?;
            entry.inputs.iter().try_for_each(|port| writeln!(f, "  input {}", self.port(port)))?;
            entry.outputs.iter().try_for_each(|port| writeln!(f, "  output {}", self.port(port)))?;
            for check in &entry.checks {
                let tensor = match &check.tensor {
                    CheckedTensor::Input(number) => format!("input {:?}", entry.inputs[*number].name),
                    CheckedTensor::Stored(storage) => format!("{:?}", self.storage[storage.index()].port.name),
                    CheckedTensor::Computed(port) => self.port(port).to_string(),
                };
                let rule = crate::text::rule(&check.rule);
                writeln!(f, "  check {tensor} {rule} at {}", check.rule.origin.locate(&self.files))?;
            }
        }
        for (number, each) in self.collectives.iter().enumerate() {
            let (axes, at) = (self.mesh.names(&each.axes), each.origin.locate(&self.files));
            let Collective { kind, bytes, algorithm, reason, .. } = each;
            writeln!(f, "c{number}: {kind} of {bytes} over {axes}, {algorithm}, at {at}: {reason}")?;
        }
        let shown = only.map_or(0..self.ranks.len(), |rank| rank..rank + 1);
        for rank in shown.clone().filter(|&rank| !self.ranks[rank].table.is_empty()) {
            writeln!(f, "table of rank {rank}: {:?}", self.ranks[rank].table)?;
        }
        for number in shown.map(|rank| self.ranks[rank].program).collect::<BTreeSet<_>>() {
            self.write_program(f, number, &self.programs[number])?;
        }
        let mut kernels = self.kernels_of(only).into_iter().map(|number| &self.kernels[number]);
        kernels.try_for_each(|kernel| {
            let library = if kernel.library.is_some() { "cuBLAS, or else " } else { "" };
            write!(f, "\nkernel {}: {library}{}\n  {}\n{:2}", kernel.name, kernel.config, kernel.launch, kernel.nest)
        })
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, None)
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu { tasks, scratch_bytes } => {
                write!(f, "tasks {tasks}, each with {} B of scratch", scratch_bytes.0)
            }
            Self::Cuda { grid, block, shared_bytes } => {
                write!(f, "blocks {grid:?}, each with {} threads and {shared_bytes} B of shared memory", block[0])
            }
        }
    }
}
