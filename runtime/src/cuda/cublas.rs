//! cuBLAS, for the matmuls at which `tg tune` found it faster than tg's own kernels. The declarations follow `cublas_api.h`.

use super::driver::{Context, Memory, Outcome, Queue};
use super::error::CudaError;
use cudarc::driver::sys::{CUdeviceptr, CUstream};
use libloading::Library;
use std::ffi::{c_int, c_longlong, c_void};
use std::sync::{Arc, LazyLock};
use tg_ir::kernel::{CublasGemm, CublasMatrix};
use tg_ir::types::DType;

type Handle = *mut c_void;
type Status = c_int;

/// What NVIDIA recommends for Hopper. With a workspace of its own, a call allocates nothing and can be captured.
const WORKSPACE_BYTES: u64 = 32 << 20;

/// `CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION`: the parts of a split depth are added in f32.
const FULL_REDUCTIONS: c_int = 16;
const COMPUTE_32F: c_int = 68;
const COMPUTE_32F_FAST_TF32: c_int = 77;
const DEFAULT_ALGORITHM: c_int = -1;

/// A handle; both transposes; m, n and k; alpha; A and B, each with its type, pitch and spacing; beta; C likewise; the size
/// of the batch; the type to compute in; and the algorithm.
#[rustfmt::skip]
type Multiply = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int, *const f32,
    CUdeviceptr, c_int, c_int, c_longlong, CUdeviceptr, c_int, c_int, c_longlong,
    *const f32, CUdeviceptr, c_int, c_int, c_longlong, c_int, c_int, c_int,
) -> Status;

struct Api {
    create: unsafe extern "C" fn(*mut Handle) -> Status,
    destroy: unsafe extern "C" fn(Handle) -> Status,
    set_stream: unsafe extern "C" fn(Handle, CUstream) -> Status,
    set_workspace: unsafe extern "C" fn(Handle, CUdeviceptr, usize) -> Status,
    set_math_mode: unsafe extern "C" fn(Handle, c_int) -> Status,
    multiply: Multiply,
    _library: Library,
}

static API: LazyLock<Option<Api>> = LazyLock::new(|| {
    // SAFETY: loading NVIDIA's library runs only its initialisers. Each type is that of the function in its header, and the
    // library stays loaded for good.
    unsafe {
        let library = ["libcublas.so.13", "libcublas.so.12"].into_iter().find_map(|name| Library::new(name).ok())?;
        Some(Api {
            create: *library.get("cublasCreate_v2").ok()?,
            destroy: *library.get("cublasDestroy_v2").ok()?,
            set_stream: *library.get("cublasSetStream_v2").ok()?,
            set_workspace: *library.get("cublasSetWorkspace_v2").ok()?,
            set_math_mode: *library.get("cublasSetMathMode").ok()?,
            multiply: *library.get("cublasGemmStridedBatchedEx").ok()?,
            _library: library,
        })
    }
});

pub fn has_cublas() -> bool {
    API.is_some()
}

fn check(call: &'static str, status: Status) -> Outcome {
    if status == 0 { Ok(()) } else { Err(CudaError::Call { call, cause: format!("cuBLAS status {status}") }) }
}

/// cuBLAS on one stream.
pub struct Cublas {
    api: &'static Api,
    handle: Handle,
    context: Arc<Context>,
    workspace: Memory,
}

// SAFETY: a handle may be used from any thread, one at a time, and only the thread that holds its device does.
unsafe impl Send for Cublas {}

impl Cublas {
    /// Nothing, if cuBLAS is not installed or the GPU has no room for it. The context must be entered.
    pub fn new(context: &Arc<Context>, queue: &Queue) -> Outcome<Option<Self>> {
        let Some(api) = API.as_ref() else { return Ok(None) };
        let (Some(workspace), mut handle) = (context.allocate(WORKSPACE_BYTES)?, std::ptr::null_mut()) else {
            return Ok(None);
        };
        // SAFETY: it writes one handle.
        if unsafe { (api.create)(&raw mut handle) } != 0 {
            return Ok(None);
        }
        let this = Self { api, handle, context: Arc::clone(context), workspace };
        // SAFETY: all are alive for as long as the handle is used. Setting the stream resets the workspace, so it comes first.
        unsafe {
            check("cublasSetStream", (api.set_stream)(handle, queue.handle))?;
            check("cublasSetWorkspace", (api.set_workspace)(handle, this.workspace.handle, WORKSPACE_BYTES as usize))?;
            check("cublasSetMathMode", (api.set_math_mode)(handle, FULL_REDUCTIONS))?;
        }
        Ok(Some(this))
    }

    /// `buffers` has the address of each buffer of the kernel's nest.
    pub fn multiply(&self, gemm: &CublasGemm, buffers: &[u64]) -> Outcome {
        let describe = |CublasMatrix { buffer, dtype, is_transposed, offset, pitch, spacing }: CublasMatrix| {
            let data_type = match dtype {
                DType::F16 => 2,
                DType::Bf16 => 14,
                _ => 0,
            };
            (
                buffers[buffer].wrapping_add(offset.wrapping_mul(dtype.size())),
                data_type,
                pitch as c_int,
                spacing as c_longlong,
                is_transposed.into(),
            )
        };
        let ([a, b, c], [m, n, k, batch]) = (gemm.matrices.map(describe), gemm.extents.map(|extent| extent as c_int));
        let compute = if gemm.is_tf32 { COMPUTE_32F_FAST_TF32 } else { COMPUTE_32F };
        // SAFETY: the only host memory is the two scalars, which are read before it returns.
        check("cublasGemmStridedBatchedEx", unsafe {
            (self.api.multiply)(
                self.handle,
                a.4,
                b.4,
                m,
                n,
                k,
                &1.0,
                a.0,
                a.1,
                a.2,
                a.3,
                b.0,
                b.1,
                b.2,
                b.3,
                &0.0,
                c.0,
                c.1,
                c.2,
                c.3,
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
