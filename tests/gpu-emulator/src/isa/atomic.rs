//! `atom` and `red`.

use super::float::Mode;
use super::transfer::from_bytes;
use super::{Action, Decoded, Decoder, elementwise, run};
use crate::machine::AccessKind;
use crate::ptx::{Space, Type};
use crate::{Check, Format};

/// Combines two integers of a type.
pub type Combine = fn(Type, u64, u64) -> u64;

/// The operations that atomics share with `redux`.
pub fn reduction(name: &str) -> Option<Combine> {
    Some(match name {
        "add" => |_, a, b| a.wrapping_add(b),
        "min" => |ty, a, b| ty.integer(a).min(ty.integer(b)) as u64,
        "max" => |ty, a, b| ty.integer(a).max(ty.integer(b)) as u64,
        "and" => |_, a, b| a & b,
        "or" => |_, a, b| a | b,
        "xor" => |_, a, b| a ^ b,
        _ => return None,
    })
}

fn integer_update(name: &str) -> Option<Combine> {
    match name {
        "exch" | "cas" => Some(|_, _, new| new),
        "inc" => Some(|ty, old, limit| if old >= ty.truncate(limit) { 0 } else { old + 1 }),
        "dec" => Some(|ty, old, limit| if old == 0 || old > ty.truncate(limit) { limit } else { old - 1 }),
        _ => reduction(name),
    }
}

pub fn read_modify_write(d: &mut Decoder) -> Decoded<Action> {
    d.ordering();
    d.cache_hints();
    let (space, ty) = (d.space(), d.ty()?);
    if ty.bits < 16 {
        return Err("is not defined for this type".into());
    }
    if ty.format().is_some() {
        d.require(if ty.bits == 16 { &["add", "noftz"] } else { &["add"] })?;
    }
    let (name, update) = match ty.format() {
        Some(_) => ("add", None),
        None => d.modifier(|name| Some((name, Some(integer_update(name)?)))).ok_or("needs a known operation")?,
    };
    let destination = if d.opcode == "atom" { d.destination(ty)? } else { d.hidden("discarded") };
    let (size, address) = (ty.bytes(), d.address(space, ty.bytes())?);
    let expected = (name == "cas").then(|| d.source(ty)).transpose()?;
    let operand = d.source(ty)?;
    Ok(run(move |warp, memories, mask| {
        warp.each_lane(mask, |warp, lane, thread| {
            let registers = &mut warp.registers;
            let at = address.locate(registers, lane, size)?;
            let old = from_bytes(match at.space {
                Space::Shared => memories.shared.read_atomically(at.address, size, thread)?,
                Space::Global => memories.global.read(at.address, size)?,
                other => return Err(Check::OutOfBounds.fault(format_args!("an atomic in the {other:?} space"))),
            });
            let operand = registers[operand][lane];
            let new = match update {
                _ if expected.is_some_and(|expected| ty.truncate(registers[expected][lane]) != old) => old,
                Some(update) => update(ty, old, operand),
                None => float_sum(ty, at.space, [old, operand]),
            };
            registers[destination][lane] = old;
            memories.store(at, &new.to_le_bytes()[..size], thread, AccessKind::Atomic)
        })
    }))
}

fn float_sum(ty: Type, space: Space, operands: [u64; 2]) -> u64 {
    let format = ty.format().unwrap_or(Format::F32);
    // The f32 adder in front of global memory flushes subnormal numbers.
    let mode = Mode { flushes: format == Format::F32 && space == Space::Global, ..Mode::plain(format) };
    elementwise(ty, operands, |[a, b]| mode.finish(mode.read(a) + mode.read(b)))
}
