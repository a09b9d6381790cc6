//! Moves the bytes of a tensor between row-major order, in which the host sees it, and the panels that it is stored in.

use super::arena::Arena;
use std::ops::Range;
use tg_ir::kernel::PrepackedLayout;
use tg_ir::plan::Plan;

pub struct Panelled {
    offset: u64,
    element_bytes: u64,
    panels: PrepackedLayout,
}

impl Panelled {
    pub fn all(plan: &Plan, rank: usize) -> Vec<Self> {
        let program = plan.program(rank);
        let each = program.prepacked.iter().map(|(id, panels)| Self {
            offset: program.storage[id.index()],
            element_bytes: plan.storage[id.index()].port.ty.dtype.size(),
            panels: panels.clone(),
        });
        each.collect()
    }

    /// Where the host takes the tensor to be.
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.panels.elements() * self.element_bytes
    }

    /// Copies `chunk`, which the host takes to be at `offset` in the arena, into the panels or out of them.
    ///
    /// # Safety
    ///
    /// Nothing else may write those elements meanwhile, nor read them if they are written.
    pub unsafe fn copy(&self, arena: &Arena, offset: u64, chunk: &mut [u8], inwards: bool) {
        let size = self.element_bytes as usize;
        let first = (offset - self.offset) / self.element_bytes;
        let all = arena.bytes(self.offset, &(0..self.panels.padded_elements() * self.element_bytes)).cast::<u8>();
        for strand in self.panels.strands(first..first + (chunk.len() / size) as u64) {
            let plain = &mut chunk[(strand.plain - first) as usize * size..][..strand.length as usize * size];
            let place =
                |number: usize| all.wrapping_add((strand.panelled + number as u64 * strand.stride) as usize * size);
            let copy = |(number, own): (usize, &mut [u8])| {
                let (from, to) =
                    if inwards { (own.as_mut_ptr(), place(number)) } else { (place(number), own.as_mut_ptr()) };
                // SAFETY: the verifier found that the panels give each element a place of its own among `all`.
                unsafe { to.copy_from_nonoverlapping(from, own.len()) }
            };
            // With its size a constant, an element is copied without a call.
            match (strand.stride, size) {
                (1, _) => copy((0, plain)),
                (_, 4) => plain.chunks_exact_mut(4).enumerate().for_each(copy),
                (_, 2) => plain.chunks_exact_mut(2).enumerate().for_each(copy),
                _ => plain.chunks_exact_mut(size).enumerate().for_each(copy),
            }
        }
    }
}
