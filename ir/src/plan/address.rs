//! Addresses in a device's arena.

use crate::ids::{BaseId, SlotId};
use serde::{Deserialize, Serialize};

/// An address in the arena: `offset`, plus as many bytes as the device's table has in the slot `shift`, plus, in a
/// routine, the call's `base`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ArenaAddress {
    pub offset: u64,
    pub shift: Option<SlotId>,
    pub base: Option<BaseId>,
}

impl ArenaAddress {
    pub const fn at(offset: u64) -> Self {
        Self { offset, shift: None, base: None }
    }

    /// The offset from the start of the arena, on the device that has `table` and in the call that gives `bases`.
    pub fn resolve(self, table: &[i64], bases: &[u64]) -> u64 {
        let base = self.base.map_or(0, |base| bases[base.index()]);
        let shift = self.shift.map_or(0, |slot| table[slot.index()]);
        self.offset.wrapping_add(base).wrapping_add_signed(shift)
    }
}
