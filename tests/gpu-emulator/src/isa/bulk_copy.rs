//! `cp.async.bulk`: copies by the tensor memory accelerator, of plain bytes or of a box of a tensor.
//!
//! A load completes through an `mbarrier`; a store belongs to a group that its thread must wait for.

use super::mbarrier::{self, MBARRIER_BYTES};
use super::{Action, Decoded, Decoder, run};
use crate::machine::{AccessKind, Address, AsyncRead, Memories, Progress, Register, Thread, Warp, aligned};
use crate::ptx::{Space, Type};
use crate::tensor_map::{CHUNK_BYTES, Chunk};
use crate::{Check, Fault, TensorMap};

pub fn instruction(d: &mut Decoder) -> Decoded<Action> {
    d.needs_architecture(90)?;
    d.require(&["async"])?;
    if d.flag("commit_group") {
        return Ok(run(|warp, _, mask| {
            warp.each_lane(mask, |warp, lane, _| {
                warp.in_flight.bulk_stores[lane].commit();
                Ok(())
            })
        }));
    }
    if d.flag("wait_group") {
        d.flag("read");
        let keep = d.immediate()?;
        return Ok(run(move |warp, memories, mask| {
            warp.each_lane(mask, |warp, lane, thread| {
                let mut reads = warp.in_flight.bulk_stores[lane].wait(keep);
                reads.try_for_each(|read| memories.shared.finish_read(&read.bytes, read.began, thread))
            })
        }));
    }
    d.cache_hints();
    let rank = d.flag("tensor").then(|| rank(d)).transpose()?;
    match (d.space(), d.space()) {
        (Space::Shared, Space::Global) => load(d, rank),
        (Space::Global, Space::Shared) => store(d, rank),
        _ => Err("copies only between .global and .shared".into()),
    }
}

fn rank(d: &mut Decoder) -> Decoded<usize> {
    d.flag("tile");
    let rank = d.modifier(|word| word.strip_suffix('d')?.parse().ok());
    rank.filter(|rank| (1..=5).contains(rank)).ok_or_else(|| "needs a rank from .1d to .5d".into())
}

/// The operands that say which bytes are copied.
struct Extent {
    shared: Address,
    /// The global bytes, or the tensor map.
    global: Address,
    /// The coordinates of a box; none for plain bytes.
    corner: Vec<Register>,
    /// The number of plain bytes.
    size: Option<Register>,
}

impl Extent {
    fn decode(d: &mut Decoder, rank: Option<usize>, loads: bool) -> Decoded<Extent> {
        let destination = loads.then(|| d.address(Space::Shared, CHUNK_BYTES)).transpose()?;
        let (global, corner) = match rank {
            Some(rank) => d.tensor_address(rank)?,
            None => (d.address(Space::Global, CHUNK_BYTES)?, Vec::new()),
        };
        let shared = destination.map_or_else(|| d.address(Space::Shared, CHUNK_BYTES), Ok)?;
        Ok(Extent { shared, global, corner, size: rank.is_none().then(|| d.source(Type::B32)).transpose()? })
    }

    fn chunks(&self, warp: &Warp, lane: usize, memories: &mut Memories) -> Result<Vec<Chunk>, Fault> {
        let registers = &warp.registers;
        if let Some(size) = self.size {
            let size = aligned(Type::B32.truncate(registers[size][lane]), CHUNK_BYTES)? as usize;
            let shared = memories.shared.locate(self.shared.locate(registers, lane, CHUNK_BYTES)?.address, size)?;
            let global = self.global.locate(registers, lane, CHUNK_BYTES)?.address;
            let chunk = |at: usize| Chunk {
                shared: at,
                global: global.wrapping_add((at - shared.start) as u64),
                inside: CHUNK_BYTES,
            };
            return Ok(shared.clone().step_by(CHUNK_BYTES).map(chunk).collect());
        }
        let at = self.global.locate(registers, lane, TensorMap::ALIGNMENT)?;
        let map = TensorMap::decode(memories.load(at, TensorMap::BYTES, Thread::new(warp.index, lane))?)?;
        if map.extents.len() != self.corner.len() {
            return Err(Check::InvalidOperand.fault(format_args!("the tensor map has rank {}", map.extents.len())));
        }
        let corner: Vec<_> = self.corner.iter().map(|&at| i64::from(registers[at][lane] as i32)).collect();
        map.chunks(&corner, self.shared.locate(registers, lane, TensorMap::BOX_ALIGNMENT)?.address as usize)
    }
}

fn load(d: &mut Decoder, rank: Option<usize>) -> Decoded<Action> {
    d.require(&["mbarrier::complete_tx::bytes"])?;
    let (extent, barrier) = (Extent::decode(d, rank, true)?, d.address(Space::Shared, MBARRIER_BYTES)?);
    Ok(run(move |warp, memories, mask| {
        warp.each_lane(mask, |warp, lane, thread| {
            let mut progress = Progress::default();
            for Chunk { shared, global, inside } in extent.chunks(warp, lane, memories)? {
                let mut bytes = [0; CHUNK_BYTES];
                if inside > 0 {
                    bytes[..inside].copy_from_slice(memories.global.read(global, inside)?);
                }
                memories.shared.write(shared as u64, &bytes, thread, AccessKind::Asynchronous)?;
                progress.copies.push(shared..shared + CHUNK_BYTES);
                progress.bytes -= CHUNK_BYTES as i64;
            }
            let barrier = mbarrier::locate(barrier, warp, lane, memories)?;
            memories.mbarriers.advance(barrier, progress, thread, &mut memories.shared).map(drop)
        })
    }))
}

fn store(d: &mut Decoder, rank: Option<usize>) -> Decoded<Action> {
    d.require(&["bulk_group"])?;
    let extent = Extent::decode(d, rank, false)?;
    Ok(run(move |warp, memories, mask| {
        warp.each_lane(mask, |warp, lane, thread| {
            let began = memories.shared.clocks.tick();
            for Chunk { shared, global, inside } in extent.chunks(warp, lane, memories)? {
                if inside > 0 {
                    memories
                        .global
                        .write(global, &memories.shared.read(shared as u64, CHUNK_BYTES, thread)?[..inside])?;
                    warp.in_flight.bulk_stores[lane].begin(AsyncRead { bytes: shared..shared + CHUNK_BYTES, began });
                }
            }
            Ok(())
        })
    }))
}
