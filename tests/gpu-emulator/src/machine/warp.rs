//! The state of one warp: its registers, and the asynchronous operations that it has begun and not yet waited for.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::paths::{PathState, Paths};
use super::{ALL_LANES, Mask, Register, Registers, Thread, WARP_SIZE, lanes};
use crate::{Check, Fault};

/// Asynchronous operations, which are committed in groups and waited for oldest first.
#[derive(Debug)]
pub struct Groups<T> {
    /// Each operation with the number of its group.
    pending: VecDeque<(u64, T)>,
    committed: u64,
    completed: u64,
}

impl<T> Default for Groups<T> {
    fn default() -> Self {
        Groups { pending: VecDeque::new(), committed: 0, completed: 0 }
    }
}

impl<T> Groups<T> {
    pub fn begin(&mut self, operation: T) {
        self.pending.push_back((self.committed, operation));
    }

    /// The number of the group that the next commit closes.
    pub fn open_group(&self) -> u64 {
        self.committed
    }

    pub fn is_complete(&self, group: u64) -> bool {
        group < self.completed
    }

    pub fn commit(&mut self) {
        self.committed += 1;
    }

    /// Completes all committed groups but the newest `keep`, and yields their operations.
    pub fn wait(&mut self, keep: u64) -> impl Iterator<Item = T> {
        self.completed = self.committed.saturating_sub(keep).max(self.completed);
        let count = self.pending.partition_point(|&(group, _)| group < self.completed);
        self.pending.drain(..count).map(|(_, operation)| operation)
    }
}

/// Shared bytes that an asynchronous operation has been reading since time `began`.
#[derive(Debug)]
pub struct AsyncRead {
    pub bytes: Range<usize>,
    pub began: u32,
}

/// Everything that a warp has in flight.
#[derive(Debug, Default)]
pub struct InFlight {
    /// The destinations of each lane's `cp.async`.
    pub copies: [Groups<Range<usize>>; WARP_SIZE],
    /// The sources of each lane's bulk stores.
    pub bulk_stores: [Groups<AsyncRead>; WARP_SIZE],
    /// The shared operands of `wgmma`.
    pub products: Groups<AsyncRead>,
    /// The registers that a `wgmma` is writing, each with its group in `products`.
    pub accumulators: FxHashMap<Register, u64>,
    /// Whether the warp has executed a `wgmma.fence`.
    pub fenced: bool,
}

pub struct Warp {
    pub index: usize,
    pub registers: Registers,
    /// The lanes that the block's size gives this warp.
    pub launched: Mask,
    /// The lanes that have not exited.
    pub alive: Mask,
    pub in_flight: InFlight,
    pub paths: Paths,
}

impl Warp {
    pub fn new(index: usize, block_threads: usize, registers: usize) -> Warp {
        let launched = ALL_LANES >> ((index + 1) * WARP_SIZE).saturating_sub(block_threads);
        let registers = Registers::new(registers);
        Warp { index, registers, launched, alive: 0, in_flight: InFlight::default(), paths: Paths::default() }
    }

    pub fn restart(&mut self) {
        self.alive = self.launched;
        self.in_flight = InFlight::default();
        self.paths.add(0, self.launched, PathState::Ready);
    }

    pub fn exit(&mut self, mask: Mask) -> Result<(), Fault> {
        if lanes(mask).any(|lane| !self.in_flight.bulk_stores[lane].pending.is_empty()) {
            return Err(Check::AsyncNotWaited.fault("a thread exits while its bulk store still reads shared memory"));
        }
        self.alive &= !mask;
        self.paths.wake(PathState::Parked);
        Ok(())
    }

    /// Runs `step` for each lane of `mask`, and says in a fault which thread it was.
    #[inline]
    pub fn each_lane(
        &mut self,
        mask: Mask,
        mut step: impl FnMut(&mut Warp, usize, Thread) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        for lane in lanes(mask) {
            let thread = Thread::new(self.index, lane);
            step(self, lane, thread).map_err(|fault| fault.within(format_args!("by {thread}")))?;
        }
        Ok(())
    }

    /// The low 32 bits of `register`, which must be the same in all lanes of `mask`.
    pub fn uniform(&self, register: Register, mask: Mask) -> Result<u32, Fault> {
        let mut values = lanes(mask).map(|lane| self.registers[register][lane] as u32);
        let first = values.next().unwrap_or(0);
        match values.find(|&value| value != first) {
            None => Ok(first),
            Some(other) => Err(Check::InvalidOperand.fault(format_args!("lanes pass both {first} and {other}"))),
        }
    }
}
