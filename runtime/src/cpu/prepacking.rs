//! Weight prepacking: moves a tensor between row-major order, in which the host sees it, and the layout in which the
//! matmul kernels read it.

use super::arena::Arena;
use tg_ir::kernel::PrepackedLayout;
use tg_ir::plan::Plan;

#[derive(Clone, Copy)]
pub enum PackDirection {
    /// From row-major order into the arena.
    Pack,
    Unpack,
}

pub struct PrepackedTensor {
    offset: u64,
    element_bytes: u64,
    layout: PrepackedLayout,
}

impl PrepackedTensor {
    pub fn all(plan: &Plan, rank: usize) -> Vec<Self> {
        let program = plan.program(rank);
        let tensors = program.prepacked.iter().map(|(id, layout)| Self {
            offset: program.storage[id.index()],
            element_bytes: plan.storage[id.index()].port.ty.dtype.size(),
            layout: layout.clone(),
        });
        tensors.collect()
    }

    /// Whether the host, which knows nothing of the padding, takes this offset to be in the tensor.
    pub fn contains(&self, offset: u64) -> bool {
        (self.offset..self.offset + self.layout.elements() * self.element_bytes).contains(&offset)
    }

    /// Packs or unpacks a row-major `chunk`, which the host takes to be at `offset` in the arena.
    ///
    /// # Safety
    ///
    /// Nothing else may write those elements meanwhile, nor read them if they are written.
    pub unsafe fn copy(&self, arena: &Arena, offset: u64, chunk: &mut [u8], direction: PackDirection) {
        let size = self.element_bytes as usize;
        let first = (offset - self.offset) / self.element_bytes;
        let packed_bytes = self.layout.padded_elements() * self.element_bytes;
        let packed_start = arena.bytes(self.offset, &(0..packed_bytes)).cast::<u8>();
        for run in self.layout.runs(first..first + (chunk.len() / size) as u64) {
            let row_major = &mut chunk[(run.row_major_offset - first) as usize * size..][..run.length as usize * size];
            let packed = packed_start.wrapping_add(run.prepacked_offset as usize * size);
            let stride_bytes = run.stride as usize * size;
            // SAFETY: the verifier found that the layout gives each element a place of its own among the packed bytes,
            // and the caller vouches for those.
            unsafe {
                // With its size a constant, an element is copied without a call.
                match (run.stride, size) {
                    (1, _) => copy_piece(row_major, packed, direction),
                    (_, 4) => copy_strided(row_major, 4, packed, stride_bytes, direction),
                    (_, 2) => copy_strided(row_major, 2, packed, stride_bytes, direction),
                    _ => copy_strided(row_major, size, packed, stride_bytes, direction),
                }
            }
        }
    }
}

/// # Safety
///
/// As for [`copy_piece`], at each multiple of `stride_bytes` from `packed` for which there is an element.
#[inline(always)]
unsafe fn copy_strided(
    row_major: &mut [u8],
    element_bytes: usize,
    packed: *mut u8,
    stride_bytes: usize,
    direction: PackDirection,
) {
    for (number, element) in row_major.chunks_exact_mut(element_bytes).enumerate() {
        // SAFETY: the caller vouches for the address.
        unsafe { copy_piece(element, packed.wrapping_add(number * stride_bytes), direction) };
    }
}

/// # Safety
///
/// As many bytes at `packed` as `row_major` has must be valid to write when packing, and to read when unpacking.
#[inline(always)]
unsafe fn copy_piece(row_major: &mut [u8], packed: *mut u8, direction: PackDirection) {
    let length = row_major.len();
    // SAFETY: the caller vouches for `packed`, which cannot overlap an exclusive borrow.
    unsafe {
        match direction {
            PackDirection::Pack => packed.copy_from_nonoverlapping(row_major.as_ptr(), length),
            PackDirection::Unpack => packed.copy_to_nonoverlapping(row_major.as_mut_ptr(), length),
        }
    }
}
