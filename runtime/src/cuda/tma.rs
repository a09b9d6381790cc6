//! Encodes the tensor maps that Hopper's kernels take as parameters, which describe their TMA loads.

use super::driver::{CudaResult, check};
use cudarc::driver::sys;
use tg_ir::kernel::TmaDescriptor;

/// The most dimensions that a tensor map can have.
const MAX_RANK: usize = 5;

/// The 128 opaque bytes of a `CUtensorMap`.
#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub struct EncodedTensorMap([u8; 128]);

/// `buffer` is the address of the map's buffer.
pub fn encode_tensor_map(map: &TmaDescriptor, buffer: u64) -> CudaResult<EncodedTensorMap> {
    let mut encoded = EncodedTensorMap([0; _]);
    let mut extents = [0; MAX_RANK];
    let mut strides = [0; MAX_RANK];
    let mut box_sizes = [0; MAX_RANK];
    let element_strides = [1; MAX_RANK];
    for (number, dimension) in map.dimensions.iter().enumerate() {
        extents[number] = dimension.extent;
        strides[number] = dimension.stride;
        box_sizes[number] = dimension.box_size;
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
            box_sizes.as_ptr(),
            element_strides.as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    };
    check("cuTensorMapEncodeTiled", status).map(|()| encoded)
}
