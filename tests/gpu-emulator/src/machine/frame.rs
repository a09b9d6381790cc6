//! The storage that a kernel needs: how many registers, and where its variables lie in each state space.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::Register;
use super::address::CONSTANT_WINDOW;
use crate::ptx::{Space, Variable};

/// The unused bytes after each shared variable, in which an overrun is caught; also the dynamic array's alignment.
const SHARED_GAP: usize = 1024;
/// The widest access that one lane can make to shared memory.
const WIDEST_ACCESS_BYTES: usize = 16;

/// What a read-only slot holds when a thread starts: a constant, or the value of a special register.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum InitialValue {
    Constant(u64),
    ThreadIndex(usize),
    BlockExtent(usize),
    BlockIndex(usize),
    GridExtent(usize),
    Lane,
    Warp,
    /// A mask of lanes, chosen by how they compare with the thread's own.
    LaneMask {
        below: bool,
        equal: bool,
        above: bool,
    },
    DynamicSharedBytes,
}

#[derive(Debug)]
pub struct Frame {
    pub registers: usize,
    pub initial_values: FxHashMap<InitialValue, Register>,
    pub params: Vec<Range<usize>>,
    pub static_shared: Vec<Range<usize>>,
    pub dynamic_shared_start: usize,
    /// The narrowest access that may reach shared memory, which is as finely as races need to be tracked.
    pub shared_granule: usize,
    pub local_bytes: usize,
    /// The module's `.const` and `.global` variables. Kernels may only read them.
    pub constants: Vec<u8>,
}

/// The bytes that `variable` takes if it starts at the first aligned address from `earliest` on.
fn range_from(earliest: usize, variable: &Variable) -> Range<usize> {
    let start = earliest.next_multiple_of(variable.alignment);
    start..start + variable.bytes.unwrap_or(variable.initial.len())
}

impl Frame {
    pub fn new() -> Frame {
        Frame {
            registers: 0,
            initial_values: FxHashMap::default(),
            params: Vec::new(),
            static_shared: Vec::new(),
            dynamic_shared_start: SHARED_GAP,
            shared_granule: WIDEST_ACCESS_BYTES,
            local_bytes: 0,
            constants: Vec::new(),
        }
    }

    /// Returns the address of `variable` in its own space. Arrays without a size must be allocated last.
    pub fn allocate(&mut self, variable: &Variable) -> u64 {
        match variable.space {
            Space::Shared if variable.bytes.is_none() => self.dynamic_shared_start as u64,
            Space::Shared => {
                // Starting one byte late leaves the variable no better aligned than it was declared.
                let range = range_from(self.dynamic_shared_start + 1, variable);
                self.dynamic_shared_start = (range.end + SHARED_GAP).next_multiple_of(SHARED_GAP);
                self.static_shared.push(range.clone());
                range.start as u64
            }
            Space::Param => {
                let range = range_from(self.param_bytes(), variable);
                self.params.push(range.clone());
                range.start as u64
            }
            Space::Local => {
                let range = range_from(self.local_bytes, variable);
                self.local_bytes = range.end;
                range.start as u64
            }
            Space::Global | Space::Constant | Space::Generic => {
                let range = range_from(self.constants.len(), variable);
                self.constants.resize(range.start, 0);
                self.constants.extend(&variable.initial);
                self.constants.resize(range.end, 0);
                CONSTANT_WINDOW + range.start as u64
            }
        }
    }

    pub fn param_bytes(&self) -> usize {
        self.params.last().map_or(0, |last| last.end)
    }
}
