//! Address operands, and the windows through which generic addresses reach each state space.

use super::{Register, Registers};
use crate::ptx::Space;
use crate::{Check, Fault};

const WINDOW_BYTES: u64 = 1 << 32;
/// Where the module's variables are. Like global memory, they have the same address in their space and generically.
pub const CONSTANT_WINDOW: u64 = 4 * WINDOW_BYTES;

/// What `cvta` adds to an address in `space` to make it generic.
pub fn window(space: Space) -> u64 {
    match space {
        Space::Generic | Space::Global | Space::Constant => 0,
        Space::Shared => WINDOW_BYTES,
        Space::Local => 2 * WINDOW_BYTES,
        Space::Param => 3 * WINDOW_BYTES,
    }
}

#[inline]
pub fn aligned(address: u64, alignment: usize) -> Result<u64, Fault> {
    if address & (alignment as u64 - 1) == 0 {
        return Ok(address);
    }
    Err(Check::Misaligned.fault(format_args!("address {address:#x} is not a multiple of {alignment}")))
}

/// An operand `[base + offset]` in a state space.
#[derive(Debug, Clone, Copy)]
pub struct Address {
    pub space: Space,
    pub base: Register,
    pub offset: u64,
    /// The bits that the base register has.
    pub width_mask: u64,
}

/// An address in a space other than the generic one.
#[derive(Debug, Clone, Copy)]
pub struct Location {
    pub space: Space,
    pub address: u64,
}

impl Address {
    /// Where this operand points in one lane. It must be a multiple of `alignment`.
    #[inline]
    pub fn locate(&self, registers: &Registers, lane: usize, alignment: usize) -> Result<Location, Fault> {
        let address = aligned(registers[self.base][lane].wrapping_add(self.offset) & self.width_mask, alignment)?;
        let space = match (self.space, address / WINDOW_BYTES) {
            (Space::Generic, 1) => Space::Shared,
            (Space::Generic, 2) => Space::Local,
            (Space::Generic, 3) => Space::Param,
            (Space::Generic | Space::Global, 4) => Space::Constant,
            (Space::Generic, _) => Space::Global,
            (space, _) => return Ok(Location { space, address }),
        };
        Ok(Location { space, address: address - window(space) })
    }

    /// As `locate`, for an operand that must point into `space`.
    pub fn locate_in(&self, space: Space, registers: &Registers, lane: usize, alignment: usize) -> Result<u64, Fault> {
        let Location { space: found, address } = self.locate(registers, lane, alignment)?;
        if found == space {
            return Ok(address);
        }
        Err(Check::OutOfBounds.fault(format_args!("{address:#x} is in the {found:?} space, not the {space:?} space")))
    }
}
