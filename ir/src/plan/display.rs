//! The listing of a plan, for people to read. Names from the user are quoted and escaped.

use super::{
    ArenaAddress, Collective, Exchange, Holders, InstructionKind, Kernel, LibraryCall, Plan, Port, Procedure,
    Signature, Transfer,
};
use crate::check::CheckedTensor;
use crate::ids::KernelId;
use crate::text::{self, commas};
use std::collections::BTreeSet;
use std::fmt;

impl fmt::Display for ArenaAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "@{}", self.offset)?;
        if let Some(base) = self.base {
            write!(f, "+{base}")?;
        }
        if let Some(slot) = self.shift {
            write!(f, "+[{slot}]")?;
        }
        Ok(())
    }
}

impl fmt::Display for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} B {}", self.peer, self.bytes.0, self.address)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_listing(f, None)
    }
}

impl Plan {
    /// The numbers of all kernels, or of those that `only_rank` launches.
    pub fn kernels_of(&self, only_rank: Option<usize>) -> BTreeSet<usize> {
        let Some(rank) = only_rank else { return (0..self.kernels.len()).collect() };
        let instructions = self.program(rank).procedures.iter().flat_map(Procedure::instruction_counts);
        instructions.filter_map(|(instruction, _)| instruction.kind.kernel()).map(KernelId::index).collect()
    }

    /// The text of the whole plan, or of what `only_rank` has of it.
    pub fn listing(&self, only_rank: Option<usize>) -> String {
        fmt::from_fn(|f| self.write_listing(f, only_rank)).to_string()
    }

    fn write_listing(&self, f: &mut fmt::Formatter<'_>, only_rank: Option<usize>) -> fmt::Result {
        let devices: Vec<u32> = self.mesh.devices.iter().map(|device| device.0).collect();
        writeln!(f, "plan for {:?}: mesh {} on devices {devices:?}", self.topology, self.mesh)?;
        for stored in &self.storage {
            writeln!(f, "{} {}", stored.kind, self.port_text(&stored.port))?;
        }
        for entry in &self.entries {
            self.write_signature(f, entry)?;
        }
        for (number, collective) in self.collectives.iter().enumerate() {
            let Collective { kind, bytes, algorithm, reason, .. } = collective;
            let axes = self.mesh.names(&collective.axes);
            let source = collective.origin.locate(&self.files);
            writeln!(f, "c{number}: {kind} of {bytes} over {axes}, {algorithm}, at {source}: {reason}")?;
        }

        let shown_ranks = only_rank.map_or(0..self.ranks.len(), |rank| rank..rank + 1);
        let mut shown_programs = BTreeSet::new();
        for rank in shown_ranks {
            shown_programs.insert(self.ranks[rank].program);
            let table = &self.ranks[rank].table;
            if !table.is_empty() {
                writeln!(f, "table of rank {rank}: {table:?}")?;
            }
        }
        for number in shown_programs {
            self.write_program(f, number)?;
        }
        for number in self.kernels_of(only_rank) {
            let Kernel { name, nest, config, launch, library, .. } = &self.kernels[number];
            let library = if library.is_some() { "cuBLAS, or else " } else { "" };
            write!(f, "\nkernel {name}: {library}{config}\n  {launch}\n{nest:2}")?;
        }
        Ok(())
    }

    fn write_signature(&self, f: &mut fmt::Formatter<'_>, entry: &Signature) -> fmt::Result {
        writeln!(f, "entry {:?}: predicted to take {}", entry.name, entry.predicted)?;
        for port in &entry.inputs {
            writeln!(f, "  input {}", self.port_text(port))?;
        }
        for port in &entry.outputs {
            writeln!(f, "  output {}", self.port_text(port))?;
        }
        for check in &entry.checks {
            let tensor = match &check.tensor {
                CheckedTensor::Input(number) => format!("input {:?}", entry.inputs[*number].name),
                CheckedTensor::Stored(storage) => format!("{:?}", self.storage[storage.index()].port.name),
                CheckedTensor::Computed(port) => self.port_text(port),
            };
            let source = check.rule.origin.locate(&self.files);
            writeln!(f, "  check {tensor} {} at {source}", text::rule(&check.rule))?;
        }
        Ok(())
    }

    fn write_program(&self, f: &mut fmt::Formatter<'_>, number: usize) -> fmt::Result {
        let program = &self.programs[number];
        let ranks = commas((0..self.ranks.len()).filter(|&rank| self.ranks[rank].program == number));
        writeln!(f, "\nprogram {number} for ranks {ranks}: arena {} B, {:?}", program.arena.0, program.target)?;
        writeln!(f, "  storage at {:?}", program.storage)?;
        for (entry, procedure) in self.entries.iter().zip(&program.procedures) {
            let Procedure { inputs, outputs, .. } = procedure;
            writeln!(f, "  entry {:?}: inputs at {inputs:?}, outputs at {outputs:?}", entry.name)?;
            self.write_instructions(f, procedure)?;
        }
        Ok(())
    }

    fn write_instructions(&self, f: &mut fmt::Formatter<'_>, procedure: &Procedure) -> fmt::Result {
        for list in procedure.lists() {
            if let Some(routine) = list {
                let purpose = procedure.purposes.get(routine.index()).map_or("", String::as_str);
                writeln!(f, "  {routine} {purpose:?}")?;
            }
            for instruction in procedure.list(list) {
                let text = self.instruction_text(&instruction.kind);
                let source = instruction.origin.locate(&self.files);
                writeln!(f, "    {:<13} {text}  // {source}", instruction.stream)?;
            }
        }
        Ok(())
    }

    fn port_text(&self, port: &Port) -> String {
        let layout = text::layout(&port.layout, &port.ty.shape, &self.mesh);
        let stages = match &port.holders {
            Holders::All => String::new(),
            Holders::Stages(stages) => format!(" in stages {}", commas(stages)),
        };
        format!("{:?}: {} on {layout}{stages}", port.name, port.ty)
    }

    fn instruction_text(&self, kind: &InstructionKind) -> String {
        match kind {
            InstructionKind::Launch { kernel, buffers } => {
                format!("launch {}({})", self.kernels[kernel.index()].name, commas(buffers))
            }
            InstructionKind::Copy { from, to, bytes } => format!("copy {} B from {from} to {to}", bytes.0),
            InstructionKind::Exchange(Exchange { collective, sends, receives, .. }) => {
                format!("exchange {collective} send ({}) receive ({})", commas(sends), commas(receives))
            }
            InstructionKind::Library(LibraryCall {
                collective, operation, dtype, elements, from, to, ragged, ..
            }) => {
                let rows = ragged.map(|rows| format!(", in rows of {} counted at {}", rows.row_elements, rows.counts));
                let rows = rows.unwrap_or_default();
                format!("library {operation} {collective} of {elements} {dtype} from {from} to {to}{rows}")
            }
            InstructionKind::While { condition, length, most_rounds } => {
                format!("while {condition}, at most {most_rounds} times, the next {length}")
            }
            InstructionKind::Call { routine, bases } => format!("call {routine} ({})", commas(bases)),
            InstructionKind::Record(event) => format!("record {event}"),
            InstructionKind::Wait(event) => format!("wait {event}"),
        }
    }
}
