//! cuBLAS, for the matmuls at which `tg tune` found it faster than tg's own kernels. The declarations follow `cublas_api.h`.

use super::driver::{CudaResult, CudaStream, DeviceMemory, PrimaryContext};
use crate::error::CudaError;
use cudarc::driver::sys::{CUdeviceptr, CUstream};
use libloading::Library;
use std::ffi::{c_int, c_longlong, c_void};
use std::sync::{Arc, LazyLock};
use tg_ir::kernel::{CublasGemm, CublasMatrix};
use tg_ir::types::DType;

type CublasHandle = *mut c_void;
type CublasStatus = c_int;

/// What NVIDIA recommends for Hopper. With a workspace of its own, a call allocates nothing and can be captured.
const WORKSPACE_BYTES: u64 = 32 << 20;

/// `CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION`: the partial sums of split-K are added in f32.
const FULL_REDUCTIONS: c_int = 16;
const COMPUTE_32F: c_int = 68;
const COMPUTE_32F_FAST_TF32: c_int = 77;
const DEFAULT_ALGORITHM: c_int = -1;

/// Values of `cudaDataType_t`.
const CUDA_R_32F: c_int = 0;
const CUDA_R_16F: c_int = 2;
const CUDA_R_16BF: c_int = 14;

/// A handle; both transposes; m, n and k; alpha; A and B, each with its type, pitch and spacing; beta; C likewise; the size
/// of the batch; the type to compute in; and the algorithm.
#[rustfmt::skip]
type GemmFn = unsafe extern "C" fn(
    CublasHandle, c_int, c_int, c_int, c_int, c_int, *const f32,
    CUdeviceptr, c_int, c_int, c_longlong, CUdeviceptr, c_int, c_int, c_longlong,
    *const f32, CUdeviceptr, c_int, c_int, c_longlong, c_int, c_int, c_int,
) -> CublasStatus;

struct CublasApi {
    create: unsafe extern "C" fn(*mut CublasHandle) -> CublasStatus,
    destroy: unsafe extern "C" fn(CublasHandle) -> CublasStatus,
    set_stream: unsafe extern "C" fn(CublasHandle, CUstream) -> CublasStatus,
    set_workspace: unsafe extern "C" fn(CublasHandle, CUdeviceptr, usize) -> CublasStatus,
    set_math_mode: unsafe extern "C" fn(CublasHandle, c_int) -> CublasStatus,
    gemm: GemmFn,
    _library: Library,
}

static API: LazyLock<Option<CublasApi>> = LazyLock::new(|| {
    // SAFETY: loading NVIDIA's library runs only its initialisers. Each type is that of the function in its header, and the
    // library stays loaded for good.
    unsafe {
        let library = ["libcublas.so.13", "libcublas.so.12"].into_iter().find_map(|name| Library::new(name).ok())?;
        Some(CublasApi {
            create: *library.get("cublasCreate_v2").ok()?,
            destroy: *library.get("cublasDestroy_v2").ok()?,
            set_stream: *library.get("cublasSetStream_v2").ok()?,
            set_workspace: *library.get("cublasSetWorkspace_v2").ok()?,
            set_math_mode: *library.get("cublasSetMathMode").ok()?,
            gemm: *library.get("cublasGemmStridedBatchedEx").ok()?,
            _library: library,
        })
    }
});

pub fn has_cublas() -> bool {
    API.is_some()
}

fn check(call: &'static str, status: CublasStatus) -> CudaResult {
    if status == 0 { Ok(()) } else { Err(CudaError::Call { call, cause: format!("cuBLAS status {status}") }) }
}

/// One matrix of a GEMM, as cuBLAS takes it.
struct CublasOperand {
    address: CUdeviceptr,
    data_type: c_int,
    leading_dimension: c_int,
    batch_stride: c_longlong,
    /// A `cublasOperation_t`.
    transpose: c_int,
}

impl CublasOperand {
    fn new(matrix: CublasMatrix, buffers: &[u64]) -> Self {
        let CublasMatrix { buffer, dtype, is_transposed, offset, leading_dimension: pitch, batch_stride: spacing } =
            matrix;
        Self {
            address: buffers[buffer].wrapping_add(offset.wrapping_mul(dtype.size())),
            data_type: match dtype {
                DType::F16 => CUDA_R_16F,
                DType::Bf16 => CUDA_R_16BF,
                _ => CUDA_R_32F,
            },
            leading_dimension: pitch as c_int,
            batch_stride: spacing as c_longlong,
            transpose: is_transposed.into(),
        }
    }
}

/// cuBLAS on one stream.
pub struct Cublas {
    api: &'static CublasApi,
    handle: CublasHandle,
    context: Arc<PrimaryContext>,
    workspace: DeviceMemory,
}

// SAFETY: a handle may be used from any thread, one at a time, and only the thread that holds its device does.
unsafe impl Send for Cublas {}

impl Cublas {
    /// Nothing, if cuBLAS is not installed or the GPU has no room for it. The context must be entered.
    pub fn new(context: &Arc<PrimaryContext>, stream: &CudaStream) -> CudaResult<Option<Self>> {
        let Some(api) = API.as_ref() else { return Ok(None) };
        let Some(workspace) = context.allocate(WORKSPACE_BYTES)? else { return Ok(None) };
        let mut handle = std::ptr::null_mut();
        // SAFETY: it writes one handle.
        if unsafe { (api.create)(&raw mut handle) } != 0 {
            return Ok(None);
        }
        let cublas = Self { api, handle, context: Arc::clone(context), workspace };
        // SAFETY: all are alive for as long as the handle is used. Setting the stream resets the workspace, so it comes first.
        unsafe {
            check("cublasSetStream", (api.set_stream)(handle, stream.handle))?;
            check(
                "cublasSetWorkspace",
                (api.set_workspace)(handle, cublas.workspace.handle, WORKSPACE_BYTES as usize),
            )?;
            check("cublasSetMathMode", (api.set_math_mode)(handle, FULL_REDUCTIONS))?;
        }
        Ok(Some(cublas))
    }

    /// `buffers` has the address of each buffer of the kernel's nest.
    pub fn gemm(&self, gemm: &CublasGemm, buffers: &[u64]) -> CudaResult {
        let [a, b, c] = gemm.matrices.map(|matrix| CublasOperand::new(matrix, buffers));
        let [m, n, k, batch] = gemm.extents.map(|extent| extent as c_int);
        let alpha = 1.0;
        let beta = 0.0;
        let compute = if gemm.is_tf32 { COMPUTE_32F_FAST_TF32 } else { COMPUTE_32F };
        // SAFETY: the only host memory is the two scalars, which are read before it returns.
        check("cublasGemmStridedBatchedEx", unsafe {
            (self.api.gemm)(
                self.handle,
                a.transpose,
                b.transpose,
                m,
                n,
                k,
                &alpha,
                a.address,
                a.data_type,
                a.leading_dimension,
                a.batch_stride,
                b.address,
                b.data_type,
                b.leading_dimension,
                b.batch_stride,
                &beta,
                c.address,
                c.data_type,
                c.leading_dimension,
                c.batch_stride,
                batch,
                compute,
                DEFAULT_ALGORITHM,
            )
        })
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: this is the handle's only owner.
            _ = unsafe { (self.api.destroy)(self.handle) };
        }
    }
}
