//! Moves between registers, and loads and stores.

use super::{Action, Decoded, Decoder, run};
use crate::machine::{AccessKind, Address, Register, WARP_SIZE, window};
use crate::ptx::{Class, Space, Type};

/// The widest access of one thread.
const MAX_ACCESS_BYTES: usize = 16;

/// The little-endian number in up to eight bytes.
#[inline]
pub fn from_bytes(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)),
    }
}

/// `mov`, which also packs a vector into a register and unpacks it.
pub fn register_move(d: &mut Decoder) -> Decoded<Action> {
    let ty = d.ty()?;
    let part = |count: usize| match count {
        1 | 2 | 4 if ty.class == Class::Bits && ty.bytes() >= count => {
            Ok(Type::scalar(ty.class, ty.bits / count as u32))
        }
        _ => Err(format!("cannot be split into {count} parts")),
    };
    if let Some(count) = d.vector_length(0) {
        let part = part(count)?;
        let (parts, whole) = (d.destination_vector(part, count)?, d.source(ty)?);
        Ok(run(move |warp, _, mask| {
            let whole = warp.registers[whole];
            for (index, &register) in (0..).zip(&parts) {
                warp.registers.write(register, mask, &whole.map(|value| value >> (index * part.bits)));
            }
            Ok(())
        }))
    } else if let Some(count) = d.vector_length(1) {
        let part = part(count)?;
        let (whole, parts) = (d.destination(ty)?, d.source_vector(part, count)?);
        Ok(run(move |warp, _, mask| {
            let mut packed = [0; WARP_SIZE];
            for (index, &register) in (0..).zip(&parts) {
                for (packed, &value) in packed.iter_mut().zip(&warp.registers[register]) {
                    *packed |= part.truncate(value) << (index * part.bits);
                }
            }
            warp.registers.write(whole, mask, &packed);
            Ok(())
        }))
    } else {
        d.compute(ty, [ty], |[value]| value)
    }
}

/// `cvta`, to and from generic addresses.
pub fn address_conversion(d: &mut Decoder) -> Decoded<Action> {
    let (to_space, ty) = (d.flag("to"), d.type_among(&["u64"])?);
    let offset = match d.space() {
        Space::Generic => return Err("needs a state space".into()),
        space if to_space => window(space).wrapping_neg(),
        space => window(space),
    };
    d.compute(ty, [ty], move |[address]| address.wrapping_add(offset))
}

/// Takes the modifiers that loads and stores share, and returns the space, element type and element count.
fn access(d: &mut Decoder) -> Decoded<(Space, Type, usize)> {
    d.ordering();
    d.cache_hints();
    let count = match d.any_of(&["v2", "v4"]) {
        Some("v2") => 2,
        Some(_) => 4,
        None => 1,
    };
    let ty = d.ty()?;
    if !(1..=MAX_ACCESS_BYTES).contains(&(ty.bytes() * count)) || ty.bits == 16 && ty.format().is_some() || ty.paired {
        return Err("is not known for this type".into());
    }
    Ok((d.space(), ty, count))
}

/// `ld` and `ldu`.
pub fn load(d: &mut Decoder) -> Decoded<Action> {
    let (space, ty, count) = access(d)?;
    d.any_of(&["ca", "cg", "cs", "lu", "cv"]);
    if space == Space::Global {
        d.flag("nc");
    }
    let size = ty.bytes() * count;
    let (destinations, address) = (d.destination_vector(ty, count)?, d.address(space, size)?);
    Ok(match ty.bytes() {
        1 => load_elements::<1>(destinations, address, ty),
        2 => load_elements::<2>(destinations, address, ty),
        4 => load_elements::<4>(destinations, address, ty),
        _ => load_elements::<8>(destinations, address, ty),
    })
}

/// Loads dominate the time of most kernels, so each element size has its own loop.
fn load_elements<const BYTES: usize>(destinations: Vec<Register>, address: Address, ty: Type) -> Action {
    let size = BYTES * destinations.len();
    run(move |warp, memories, mask| {
        let ty = Type::scalar(ty.class, 8 * BYTES as u32);
        warp.each_lane(mask, |warp, lane, thread| {
            let bytes = memories.load(address.locate(&warp.registers, lane, size)?, size, thread)?;
            for (&register, element) in destinations.iter().zip(bytes.as_chunks::<BYTES>().0) {
                warp.registers[register][lane] = ty.extend(from_bytes(element));
            }
            Ok(())
        })
    })
}

/// `st`
pub fn store(d: &mut Decoder) -> Decoded<Action> {
    let (space, ty, count) = access(d)?;
    d.any_of(&["wb", "cg", "cs", "wt"]);
    let size = ty.bytes() * count;
    let (address, sources) = (d.address(space, size)?, d.source_vector(ty, count)?);
    Ok(run(move |warp, memories, mask| {
        warp.each_lane(mask, |warp, lane, thread| {
            // Each element is written as eight bytes, of which the next element overwrites the excess.
            let mut bytes = [0; MAX_ACCESS_BYTES + 8];
            for (index, &register) in sources.iter().enumerate() {
                bytes[index * ty.bytes()..][..8].copy_from_slice(&warp.registers[register][lane].to_le_bytes());
            }
            memories.store(address.locate(&warp.registers, lane, size)?, &bytes[..size], thread, AccessKind::Plain)
        })
    }))
}
