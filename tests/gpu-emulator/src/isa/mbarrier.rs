//! The `mbarrier` instructions. The state that an arrival returns is the number of its phase.

use super::{Action, Decoded, Decoder, run};
use crate::Fault;
use crate::machine::{AccessKind, Address, Memories, Progress, Thread, Warp};
use crate::ptx::{Space, Type};

pub const MBARRIER_BYTES: usize = 8;

/// The shared address of a lane's `mbarrier`. Using it counts as reading what `mbarrier.init` wrote.
pub fn locate(address: Address, warp: &Warp, lane: usize, memories: &mut Memories) -> Result<u64, Fault> {
    let at = address.locate_in(Space::Shared, &warp.registers, lane, MBARRIER_BYTES)?;
    memories.shared.read(at, MBARRIER_BYTES, Thread::new(warp.index, lane))?;
    Ok(at)
}

pub fn instruction(d: &mut Decoder) -> Decoded<Action> {
    let operation = d.one_of(&["init", "inval", "arrive", "expect_tx", "test_wait", "try_wait"])?;
    d.needs_architecture(if matches!(operation, "expect_tx" | "try_wait") { 90 } else { 80 })?;
    d.require(&["b64"])?;
    d.ordering();
    let space = d.space();
    match operation {
        "init" | "inval" => lifetime(d, space, operation == "init"),
        "arrive" | "expect_tx" => advance(d, space, operation == "arrive"),
        _ => wait(d, space, operation == "try_wait"),
    }
}

fn lifetime(d: &mut Decoder, space: Space, begins: bool) -> Decoded<Action> {
    let address = d.address(space, MBARRIER_BYTES)?;
    let arrivals = begins.then(|| d.source(Type::B32)).transpose()?;
    Ok(run(move |warp, memories, mask| {
        warp.each_lane(mask, |warp, lane, thread| {
            let at = address.locate_in(Space::Shared, &warp.registers, lane, MBARRIER_BYTES)?;
            memories.shared.write(at, &[u8::from(begins); MBARRIER_BYTES], thread, AccessKind::Plain)?;
            match arrivals {
                Some(arrivals) => memories.mbarriers.initialise(at, warp.registers[arrivals][lane] as u32),
                None => memories.mbarriers.invalidate(at),
            }
        })
    }))
}

fn advance(d: &mut Decoder, space: Space, arrives: bool) -> Decoded<Action> {
    let announces = !arrives || d.flag("expect_tx");
    let state = if arrives { d.destination(Type::B64)? } else { d.hidden("discarded") };
    let address = d.address(space, MBARRIER_BYTES)?;
    let (bytes, arrivals) =
        if announces { (d.source(Type::B32)?, None) } else { (d.constant(0), d.optional_source(Type::B32)?) };
    let arrivals = arrivals.unwrap_or_else(|| d.constant(arrives.into()));
    Ok(run(move |warp, memories, mask| {
        warp.each_lane(mask, |warp, lane, thread| {
            let at = locate(address, warp, lane, memories)?;
            let [arrivals, bytes] = [arrivals, bytes].map(|count| warp.registers[count][lane] as u32);
            let progress = Progress { arrivals, bytes: bytes.into(), copies: Vec::new() };
            warp.registers[state][lane] = memories.mbarriers.advance(at, progress, thread, &mut memories.shared)?;
            Ok(())
        })
    }))
}

fn wait(d: &mut Decoder, space: Space, suspends: bool) -> Decoded<Action> {
    let phase_type = if d.flag("parity") { Type::B32 } else { Type::B64 };
    let (complete, address) = (d.destination(Type::PREDICATE)?, d.address(space, MBARRIER_BYTES)?);
    let phase = d.source(phase_type)?;
    if suspends {
        // The time limit.
        d.optional_source(Type::B32)?;
    }
    Ok(Action::Poll(Box::new(move |warp, memories, mask| {
        let mut all = true;
        warp.each_lane(mask, |warp, lane, _| {
            let at = locate(address, warp, lane, memories)?;
            let done = memories.mbarriers.test(at, warp.registers[phase][lane], warp.index, &mut memories.shared)?;
            warp.registers[complete][lane] = done.into();
            all &= done;
            Ok(())
        })?;
        Ok(all)
    })))
}
