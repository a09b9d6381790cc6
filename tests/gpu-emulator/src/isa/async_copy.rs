//! `cp.async`: copies from global to shared memory that a thread waits for in groups.
//!
//! The bytes move at once, and touching them is a fault until the thread has waited. They then count as written by
//! that thread, so other threads need a barrier as well.

use super::{Action, Decoded, Decoder, run};
use crate::Check;
use crate::machine::{AccessKind, lanes};
use crate::ptx::{Space, Type};

pub fn instruction(d: &mut Decoder) -> Decoded<Action> {
    d.needs_architecture(80)?;
    d.require(&["async"])?;
    let (commits, keep) = match d.one_of(&["ca", "cg", "commit_group", "wait_group", "wait_all"])? {
        "ca" => return copy(d, &[4, 8, 16]),
        "cg" => return copy(d, &[16]),
        "commit_group" => (true, u64::MAX),
        "wait_group" => (false, d.immediate()?),
        _ => (true, 0),
    };
    Ok(run(move |warp, memories, mask| {
        if commits {
            lanes(mask).for_each(|lane| warp.in_flight.copies[lane].commit());
        }
        warp.each_lane(mask, |warp, lane, thread| {
            warp.in_flight.copies[lane].wait(keep).for_each(|bytes| memories.shared.land(&bytes, thread));
            Ok(())
        })
    }))
}

fn copy(d: &mut Decoder, sizes: &[u64]) -> Decoded<Action> {
    d.cache_hints();
    if (d.space(), d.space()) != (Space::Shared, Space::Global) {
        return Err("copies only from .global to .shared".into());
    }
    let (destination, source) = (d.address(Space::Shared, 16)?, d.address(Space::Global, 16)?);
    let size = d.immediate().ok().filter(|size| sizes.contains(size)).ok_or(format!("copies one of {sizes:?} bytes"))?
        as usize;
    d.touches_shared(size);
    d.accesses.iter_mut().for_each(|access| access.1 = size);
    let ignored = d.at_predicate().then(|| d.predicate()).transpose()?;
    let source_size = d.optional_source(Type::B32)?;
    Ok(run(move |warp, memories, mask| {
        let ignored = ignored.map_or(0, |ignored| warp.registers.truth(ignored));
        warp.each_lane(mask, |warp, lane, thread| {
            let registers = &warp.registers;
            let present = source_size.map_or(size, |register| registers[register][lane] as u32 as usize);
            if present > size {
                return Err(Check::InvalidOperand.fault(format_args!("{present} source bytes for a copy of {size}")));
            }
            let mut bytes = [0; 16];
            if present > 0 && ignored >> lane & 1 == 0 {
                let from = source.locate(registers, lane, size)?;
                bytes[..present].copy_from_slice(memories.load(from, present, thread)?);
            }
            let to = destination.locate(registers, lane, size)?.address;
            memories.shared.write(to, &bytes[..size], thread, AccessKind::Asynchronous)?;
            warp.in_flight.copies[lane].begin(to as usize..to as usize + size);
            Ok(())
        })
    }))
}
