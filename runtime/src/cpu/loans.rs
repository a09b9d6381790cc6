//! Lets kernels work on the caller's inputs and outputs where they lie, in the place of a range of the arena.
//!
//! That changes nothing if the range belongs to one tensor alone, no access crosses its ends, no peer reads it, and it is
//! not written if it is an input. The compiler sees to that where it can, and this checks it at load.

use crate::steps::{Step, Work};
use std::ops::Range;
use tg_ir::plan::{Plan, Port};

/// The ranges of an entry's inputs and outputs that a rank's caller may supply.
pub fn lendable(plan: &Plan, entry: usize, rank: usize, steps: &[Step]) -> Vec<Range<u64>> {
    let (program, signature) = (plan.program(rank), &plan.entries[entry]);
    let range = |(port, &offset): (&Port, &u64)| {
        offset..offset + port.shard(&plan.mesh, rank).map_or(0, |shard| shard.elements()) * port.ty.dtype.size()
    };
    let procedure = &program.procedures[entry];
    let inputs = signature.inputs.iter().zip(&procedure.inputs).map(range);
    let ports: Vec<Range<u64>> = inputs.chain(signature.fetched().zip(&procedure.outputs).map(range)).collect();
    let stored: Vec<Range<u64>> = plan.storage.iter().map(|each| &each.port).zip(&program.storage).map(range).collect();
    let meet = |a: &Range<u64>, b: &Range<u64>| a.start < b.end && b.start < a.end;
    let is_lendable = |&(number, port): &(usize, &Range<u64>)| {
        let allows = |start: u64, bytes: u64, writes: bool| {
            let is_inside = port.start <= start && start + bytes <= port.end;
            !meet(port, &(start..start + bytes)) || is_inside && !(writes && number < signature.inputs.len())
        };
        let is_allowed = |step: &Step| match &step.work {
            Work::Launch { kernel, buffers } => {
                let mut all = plan.kernels[kernel.index()].nest.arguments().zip(buffers);
                all.all(|((buffer, writes), &start)| allows(start, buffer.elements * buffer.dtype.size(), writes))
            }
            Work::Copy { from, to, bytes } => allows(*from, *bytes, false) && allows(*to, *bytes, true),
            Work::Exchange(route) => {
                let sent = route.sends.iter().map(|leg| (leg.from.offset, leg.bytes));
                let mut all = sent.chain(route.receives.iter().map(|leg| (leg.to.offset, leg.bytes)));
                all.all(|(start, bytes)| !meet(port, &(start..start + bytes)))
            }
            Work::Library(_) => false,
            Work::Record(_) | Work::Wait(_) => true,
        };
        port.end - port.start >= tg_ir::plan::ZERO_COPY_MIN_BYTES
            && ports.iter().chain(&stored).filter(|other| meet(port, other)).count() == 1
            && steps.iter().all(is_allowed)
    };
    ports.iter().enumerate().filter(is_lendable).map(|(_, port)| port.clone()).collect()
}
