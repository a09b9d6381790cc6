//! Encodes the tensor maps that Hopper's kernels take as parameters.

use super::driver::{Outcome, check};
use cudarc::driver::sys;
use tg_ir::kernel::TmaDescriptor;

/// The 128 opaque bytes of a `CUtensorMap`.
#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub struct Encoded([u8; 128]);

/// `buffer` is the address of the map's buffer.
pub fn encode(map: &TmaDescriptor, buffer: u64) -> Outcome<Encoded> {
    let (mut encoded, mut extents, mut strides, mut sizes) = (Encoded([0; 128]), [0; 5], [0; 5], [0; 5]);
    for (number, dimension) in map.dimensions.iter().enumerate() {
        (extents[number], strides[number], sizes[number]) = (dimension.extent, dimension.stride, dimension.size);
    }
    // SAFETY: it writes one map, and reads an entry of each array for each dimension, of which the verifier allows five. The
    // innermost has no stride. The address is only recorded.
    let status = unsafe {
        sys::cuTensorMapEncodeTiled(
            (&raw mut encoded).cast(),
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            map.dimensions.len() as u32,
            std::ptr::without_provenance_mut(buffer.wrapping_add(map.offset) as usize),
            extents.as_ptr(),
            strides[1..].as_ptr(),
            sizes.as_ptr(),
            [1; 5].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    check("cuTensorMapEncodeTiled", status).map(|()| encoded)
}
