//! A block's shared memory, with the history that finds races and reads that come too early.
//!
//! Memory is cut into cells as wide as the kernel's narrowest access. Accesses are aligned to their size, so each
//! covers whole cells. A cell remembers its last write and, for each warp, the last read since then.

use std::ops::Range;

use super::clocks::{Clocks, Stamp, Thread};
use super::{Frame, Mask, lanes};
use crate::{Check, Fault};

/// The kinds of access, which differ in what they may overlap.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AccessKind {
    Plain,
    Atomic,
    /// The bytes may not be touched until [`SharedMemory::land`] is called.
    Asynchronous,
}

#[derive(Debug, Clone, Copy, Default)]
struct Cell {
    write: Stamp,
    /// `None` until the cell is first written.
    write_kind: Option<AccessKind>,
    copies_in_flight: u16,
    /// The warps that have an entry in `SharedMemory::reads`.
    readers: Mask,
    /// The warps that stored the same value again, and so may read it without waiting for the first writer.
    repeaters: Mask,
}

pub struct SharedMemory {
    bytes: Vec<u8>,
    variables: Vec<Range<usize>>,
    cell_shift: u32,
    cells: Vec<Cell>,
    /// Indexed by cell, then by warp.
    reads: Vec<Stamp>,
    warps: usize,
    pub clocks: Clocks,
}

impl SharedMemory {
    pub fn new(frame: &Frame, dynamic_bytes: usize, warps: usize) -> SharedMemory {
        let mut variables = frame.static_shared.clone();
        if dynamic_bytes > 0 {
            variables.push(frame.dynamic_shared_start..frame.dynamic_shared_start + dynamic_bytes);
        }
        let size = variables.last().map_or(0, |last| last.end);
        let cells = size.div_ceil(frame.shared_granule);
        SharedMemory {
            bytes: vec![0; size],
            variables,
            cell_shift: frame.shared_granule.ilog2(),
            cells: vec![Cell::default(); cells],
            reads: vec![Stamp::default(); cells * warps],
            warps,
            clocks: Clocks::new(warps),
        }
    }

    /// Forgets the previous block.
    pub fn reset(&mut self) {
        self.cells.fill(Cell::default());
        self.clocks = Clocks::new(self.warps);
    }

    #[inline]
    pub fn locate(&self, address: u64, length: usize) -> Result<Range<usize>, Fault> {
        let range = address as usize..(address as usize).saturating_add(length);
        if self.variables.iter().any(|variable| variable.start <= range.start && range.end <= variable.end) {
            return Ok(range);
        }
        let variables = &self.variables;
        Err(Check::OutOfBounds.fault(format_args!("shared bytes {range:?} lie outside the variables {variables:?}")))
    }

    fn cells_of(&self, bytes: &Range<usize>) -> Range<usize> {
        bytes.start >> self.cell_shift..bytes.end >> self.cell_shift
    }

    #[cold]
    fn conflict(&self, check: Check, cell: usize, what: &str, other: Thread) -> Fault {
        let check = if other.is_copy_engine() { Check::AsyncNotWaited } else { check };
        check.fault(format_args!("shared byte {} {what} {other}", cell << self.cell_shift))
    }

    #[inline]
    pub fn read(&mut self, address: u64, length: usize, thread: Thread) -> Result<&[u8], Fault> {
        let range = self.locate(address, length)?;
        for index in self.cells_of(&range) {
            if !self.read_by_warp_already(index, thread) {
                self.note_read(index, thread);
                self.check_readable(index, thread, AccessKind::Plain)?;
            }
        }
        Ok(&self.bytes[range])
    }

    /// Whether several lanes of this warp have read the cell at this very time, so that one more changes nothing.
    #[inline]
    fn read_by_warp_already(&self, index: usize, thread: Thread) -> bool {
        let cell = &self.cells[index];
        let last = self.reads[index * self.warps + thread.agent()];
        last == self.clocks.stamp(thread.and_others())
            && cell.readers >> thread.agent() & 1 == 1
            && cell.copies_in_flight == 0
    }

    /// The value that an atomic operation is about to replace.
    pub fn read_atomically(&self, address: u64, length: usize, thread: Thread) -> Result<&[u8], Fault> {
        let range = self.locate(address, length)?;
        self.cells_of(&range).try_for_each(|index| self.check_readable(index, thread, AccessKind::Atomic))?;
        Ok(&self.bytes[range])
    }

    #[inline]
    fn check_readable(&self, index: usize, thread: Thread, access: AccessKind) -> Result<(), Fault> {
        let cell = &self.cells[index];
        if cell.copies_in_flight > 0 {
            return Err(self.conflict(Check::AsyncNotWaited, index, "is read during a copy by", cell.write.thread));
        }
        let Some(write_kind) = cell.write_kind else {
            return Err(Check::UnwrittenRead.fault(format_args!("shared byte {}", index << self.cell_shift)));
        };
        let both_atomic = write_kind == AccessKind::Atomic && access == AccessKind::Atomic;
        if self.clocks.ordered(cell.write, thread) || both_atomic || cell.repeaters >> thread.agent() & 1 == 1 {
            return Ok(());
        }
        Err(self.conflict(Check::DataRace, index, "is read with no barrier after the write by", cell.write.thread))
    }

    #[inline]
    fn note_read(&mut self, index: usize, thread: Thread) {
        let readers = &mut self.cells[index].readers;
        let warp = thread.agent();
        let last = &mut self.reads[index * self.warps + warp];
        let alone = *readers >> warp & 1 == 0 || self.clocks.ordered(*last, thread);
        *last = self.clocks.stamp(if alone { thread } else { thread.and_others() });
        *readers |= 1 << warp;
    }

    pub fn write(&mut self, address: u64, bytes: &[u8], thread: Thread, kind: AccessKind) -> Result<(), Fault> {
        let range = self.locate(address, bytes.len())?;
        let asynchronous = kind == AccessKind::Asynchronous;
        for index in self.cells_of(&range) {
            let cell = self.cells[index];
            let both_atomic = kind == AccessKind::Atomic && cell.write_kind == Some(AccessKind::Atomic);
            let unordered = cell.write_kind.is_some() && !self.clocks.ordered(cell.write, thread) && !both_atomic;
            if cell.copies_in_flight > 0 && (!asynchronous || cell.write.thread == thread) {
                return Err(self.conflict(
                    Check::AsyncNotWaited,
                    index,
                    "is written during a copy by",
                    cell.write.thread,
                ));
            }
            if unordered || cell.copies_in_flight > 0 {
                // Compilers let threads that hold the same value all store it. Only a different value is a race.
                let start = index << self.cell_shift;
                let width = 1 << self.cell_shift;
                if kind == AccessKind::Atomic || self.bytes[start..][..width] != bytes[start - range.start..][..width] {
                    let what = "is written with no barrier after the write by";
                    return Err(self.conflict(Check::DataRace, index, what, cell.write.thread));
                }
                self.note_read(index, thread);
                self.cells[index].repeaters |= 1 << thread.agent();
                self.cells[index].copies_in_flight += u16::from(asynchronous);
                continue;
            }
            let mut reads = lanes(cell.readers).map(|warp| self.reads[index * self.warps + warp]);
            if let Some(read) = reads.find(|&read| !self.clocks.ordered(read, thread)) {
                return Err(self.conflict(
                    Check::DataRace,
                    index,
                    "is written with no barrier after a read by",
                    read.thread,
                ));
            }
            let write = self.clocks.stamp(thread);
            self.cells[index] =
                Cell { write, write_kind: Some(kind), copies_in_flight: asynchronous.into(), ..Cell::default() };
        }
        self.bytes[range].copy_from_slice(bytes);
        Ok(())
    }

    /// Completes an asynchronous write, which from now on counts as made by `thread`.
    pub fn land(&mut self, bytes: &Range<usize>, thread: Thread) {
        let cells = self.cells_of(bytes);
        let write = self.clocks.stamp(thread);
        for cell in &mut self.cells[cells] {
            cell.copies_in_flight -= 1;
            cell.write = write;
        }
    }

    /// Completes an asynchronous read that began at time `began`: nothing may have been written since.
    pub fn finish_read(&mut self, bytes: &Range<usize>, began: u32, thread: Thread) -> Result<(), Fault> {
        for index in self.cells_of(bytes) {
            let write = self.cells[index].write;
            if write.time >= began {
                let what = "was still being read asynchronously when it was overwritten by";
                return Err(self.conflict(Check::AsyncNotWaited, index, what, write.thread));
            }
            self.note_read(index, thread);
        }
        Ok(())
    }
}
