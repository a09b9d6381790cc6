//! The calls of the CUDA driver that tg uses, with owners for its handles.
//!
//! Whatever creates or uses a handle must run while its context is [entered](PrimaryContext::enter). Only what CUDA 12.0 has
//! is called, because cudarc resolves a symbol at its first use and panics if it is missing.

use crate::error::cuda::{CudaError, OLDEST_DRIVER};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{DriverError, result};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

pub type CudaResult<T = ()> = Result<T, CudaError>;

fn describe(status: CUresult) -> String {
    let error = DriverError(status);
    match (error.error_string(), error.error_name()) {
        (Ok(text), Ok(name)) => format!("{} ({})", text.to_string_lossy(), name.to_string_lossy()),
        _ => format!("CUDA error {}", status as u32),
    }
}

pub fn check(call: &'static str, status: CUresult) -> CudaResult {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(CudaError::Call { call, cause: describe(status) }) }
}

/// Calls the driver, and names the function in the error.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => { check(stringify!($function), sys::$function($($argument),*)) };
}

/// The value that a call writes through a pointer.
fn out_param<T>(mut value: T, call: impl FnOnce(*mut T) -> CudaResult) -> CudaResult<T> {
    call(&raw mut value).map(|()| value)
}

/// Proof that a recent enough driver is loaded and initialised.
#[derive(Clone, Copy, Debug)]
pub struct CudaDriver {
    /// 12080 is CUDA 12.8.
    pub version: u32,
    pub gpus: usize,
}

impl CudaDriver {
    pub fn open() -> CudaResult<Self> {
        let absent = |found: String| CudaError::NoDriver { found };
        // SAFETY: loading NVIDIA's library runs only its initialisers.
        if !unsafe { sys::is_culib_present() } {
            return Err(absent("none was found: libcuda.so.1 cannot be loaded".into()));
        }
        // SAFETY: this needs no initialisation, and writes one integer.
        let version = out_param(0, |version| unsafe { call!(cuDriverGetVersion(version)) });
        let version =
            version.map_err(|error| absent(format!("the libcuda that was found is not one: {error}")))? as u32;
        if version < OLDEST_DRIVER {
            return Err(CudaError::OldDriver { needed: OLDEST_DRIVER, found: version });
        }
        // SAFETY: the flags must be zero, and are.
        let gpus = match unsafe { sys::cuInit(0) } {
            CUresult::CUDA_ERROR_NO_DEVICE => 0,
            // SAFETY: it writes one integer.
            CUresult::CUDA_SUCCESS => out_param(0, |count| unsafe { call!(cuDeviceGetCount(count)) })? as usize,
            status => return Err(absent(format!("the one that was found does not start: {}", describe(status)))),
        };
        Ok(Self { version, gpus })
    }

    pub fn gpu(self, ordinal: usize) -> CudaResult<CudaGpu> {
        // SAFETY: it writes one handle, and refuses an ordinal that is out of range.
        let device = out_param(0, |device| unsafe { call!(cuDeviceGet(device, ordinal as i32)) })?;
        // SAFETY: it writes one integer about a device that exists.
        let get = |attribute| out_param(0, |value| unsafe { call!(cuDeviceGetAttribute(value, attribute, device)) });
        let major = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let capability = (10 * major + minor) as u32;
        let shared_bytes = get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as u32;
        let name = result::device::get_name(device)
            .map_err(|DriverError(status)| CudaError::Call { call: "cuDeviceGetName", cause: describe(status) })?;
        Ok(CudaGpu { ordinal, device, name, capability, shared_bytes })
    }
}

#[derive(Clone, Debug)]
pub struct CudaGpu {
    pub ordinal: usize,
    device: sys::CUdevice,
    pub name: String,
    /// 80 is compute capability 8.0.
    pub capability: u32,
    /// The most shared memory that a block can opt in to.
    pub shared_bytes: u32,
}

impl CudaGpu {
    /// Its PCI address, such as `0000:3b:00.0`, if the driver has one to give.
    pub(crate) fn pci_bus_id(&self) -> Option<CString> {
        type GetBusId = unsafe extern "C" fn(*mut c_char, c_int, sys::CUdevice) -> c_int;
        // No plan needs this function, so it is looked up here: cudarc would panic if it were missing.
        // SAFETY: the library was loaded before there was a `Gpu`, and the type is that of the function in `cuda.h`.
        let get_bus_id = unsafe { sys::culib().get::<GetBusId>("cuDeviceGetPCIBusId") }.ok()?;
        let mut text = [0u8; 256];
        // SAFETY: it writes at most so many bytes, about a device that exists.
        let status = unsafe { get_bus_id(text.as_mut_ptr().cast(), text.len() as c_int, self.device) };
        if status != CUresult::CUDA_SUCCESS as c_int {
            return None;
        }
        CStr::from_bytes_until_nul(&text).ok().map(Into::into)
    }
}

impl std::fmt::Display for CudaGpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GPU {} ({})", self.ordinal, self.name)
    }
}

/// A GPU's primary context, which is the one that NCCL uses too.
#[derive(Debug)]
pub struct PrimaryContext {
    pub gpu: CudaGpu,
    handle: sys::CUcontext,
}

// SAFETY: the driver's functions may be called from any threads, and a context may be current on several at once.
unsafe impl Send for PrimaryContext {}
// SAFETY: as above.
unsafe impl Sync for PrimaryContext {}

/// Keeps a context current on this thread, and then puts back whichever was current before.
pub struct EnteredContext(PhantomData<*const ()>);

impl Drop for EnteredContext {
    fn drop(&mut self) {
        // SAFETY: this thread pushed a context, and the call writes one handle.
        _ = out_param(null_mut(), |popped| unsafe { call!(cuCtxPopCurrent_v2(popped)) });
    }
}

impl Drop for PrimaryContext {
    fn drop(&mut self) {
        // SAFETY: this balances the retain in `new`, and every handle of ours in the context holds it alive.
        _ = unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.gpu.device) };
    }
}

impl PrimaryContext {
    pub fn new(gpu: CudaGpu) -> CudaResult<Arc<Self>> {
        // SAFETY: it writes one handle.
        let handle = out_param(null_mut(), |context| unsafe { call!(cuDevicePrimaryCtxRetain(context, gpu.device)) })?;
        Ok(Arc::new(Self { gpu, handle }))
    }

    pub fn enter(&self) -> CudaResult<EnteredContext> {
        // SAFETY: the context is alive.
        unsafe { call!(cuCtxPushCurrent_v2(self.handle)) }.map(|()| EnteredContext(PhantomData))
    }

    pub fn free_bytes(&self) -> CudaResult<u64> {
        let _entered = self.enter()?;
        let mut total = 0;
        // SAFETY: it writes two sizes.
        out_param(0, |free| unsafe { call!(cuMemGetInfo_v2(free, &raw mut total)) }).map(|free| free as u64)
    }

    /// Lets this context reach the memory of another GPU's, and says whether the hardware allows that.
    pub fn enable_access(&self, peer: &Self) -> CudaResult<bool> {
        // SAFETY: it writes one integer about two devices that exist.
        if out_param(0, |can| unsafe { call!(cuDeviceCanAccessPeer(can, self.gpu.device, peer.gpu.device)) })? == 0 {
            return Ok(false);
        }
        let _entered = self.enter()?;
        // SAFETY: the peer is alive, and the flags must be zero.
        match unsafe { sys::cuCtxEnablePeerAccess(peer.handle, 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(true),
            CUresult::CUDA_ERROR_TOO_MANY_PEERS | CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED => Ok(false),
            status => check("cuCtxEnablePeerAccess", status).map(|()| true),
        }
    }

    fn owned<T: Copy>(self: &Arc<Self>, handle: T, destroy: unsafe fn(T) -> CUresult) -> OwnedHandle<T> {
        OwnedHandle { handle, context: Arc::clone(self), destroy }
    }

    /// The memory, unless there is too little of it.
    pub fn allocate(self: &Arc<Self>, bytes: u64) -> CudaResult<Option<DeviceMemory>> {
        let mut address = 0;
        // SAFETY: it writes one address. The size must not be zero.
        match unsafe { sys::cuMemAlloc_v2(&raw mut address, bytes.max(1) as usize) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(None),
            status => check("cuMemAlloc", status).map(|()| Some(self.owned(address, sys::cuMemFree_v2))),
        }
    }

    /// Page-locked host memory that every context can copy to and from.
    pub fn allocate_pinned(self: &Arc<Self>, bytes: u64) -> CudaResult<PinnedMemory> {
        let bytes = bytes.max(1) as usize;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE;
        // SAFETY: it writes one pointer, to a block of that size, which is then initialised.
        unsafe {
            let start = out_param(null_mut(), |start| call!(cuMemHostAlloc(start, bytes, flags)))?;
            start.cast::<u8>().write_bytes(0, bytes);
            Ok(self.owned(start, sys::cuMemFreeHost))
        }
    }

    /// A stream that does not synchronise with the default one. The blocks of one with high priority are scheduled first.
    pub fn stream(self: &Arc<Self>, is_high_priority: bool) -> CudaResult<CudaStream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let mut least = 0;
        // SAFETY: it writes two integers.
        let most = out_param(0, |most| unsafe { call!(cuCtxGetStreamPriorityRange(&raw mut least, most)) })?;
        let priority = if is_high_priority { most } else { least };
        // SAFETY: it writes one handle.
        let stream =
            out_param(null_mut(), |stream| unsafe { call!(cuStreamCreateWithPriority(stream, flags, priority)) })?;
        Ok(self.owned(stream, sys::cuStreamDestroy_v2))
    }

    pub fn event(self: &Arc<Self>) -> CudaResult<CudaEvent> {
        self.event_with(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    pub fn timed_event(self: &Arc<Self>) -> CudaResult<CudaEvent> {
        self.event_with(sys::CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn event_with(self: &Arc<Self>, flags: sys::CUevent_flags) -> CudaResult<CudaEvent> {
        // SAFETY: it writes one handle.
        let event = out_param(null_mut(), |event| unsafe { call!(cuEventCreate(event, flags as u32)) })?;
        Ok(self.owned(event, sys::cuEventDestroy_v2))
    }

    /// Loads a cubin, or compiles PTX. The error has the first line of the compiler's log.
    pub fn load(self: &Arc<Self>, image: &[u8]) -> CudaResult<CudaModule> {
        use sys::CUjit_option::{CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
        const LOG_BYTES: usize = 1024;
        let image = [image, &[0]].concat();
        let mut log = [0u8; LOG_BYTES];
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        // The last byte of the log is held back, so that it always ends in a zero.
        let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), std::ptr::without_provenance_mut(LOG_BYTES - 1)];
        let mut module = null_mut();
        // SAFETY: the image ends in a zero byte, and the two options give a buffer and, by value, its size.
        let status = unsafe {
            let count = options.len() as u32;
            sys::cuModuleLoadDataEx(
                &raw mut module,
                image.as_ptr().cast(),
                count,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        };
        if status == CUresult::CUDA_SUCCESS {
            return Ok(self.owned(module, sys::cuModuleUnload));
        }
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        let cause = match log.lines().next() {
            Some(line) => format!("{}: {line}", describe(status)),
            None => describe(status),
        };
        Err(CudaError::Call { call: "cuModuleLoadDataEx", cause })
    }
}

/// A handle that is destroyed, in its context, when this is dropped.
#[derive(Debug)]
pub struct OwnedHandle<T: Copy> {
    pub handle: T,
    context: Arc<PrimaryContext>,
    destroy: unsafe fn(T) -> CUresult,
}

pub type DeviceMemory = OwnedHandle<sys::CUdeviceptr>;
pub type PinnedMemory = OwnedHandle<*mut c_void>;
/// A CUDA stream, as against one of the two streams of a plan.
pub type CudaStream = OwnedHandle<sys::CUstream>;
pub type CudaEvent = OwnedHandle<sys::CUevent>;
pub type CudaModule = OwnedHandle<sys::CUmodule>;
pub type GraphExec = OwnedHandle<sys::CUgraphExec>;

// SAFETY: handles are not tied to a thread, and the driver locks around their use.
unsafe impl<T: Copy> Send for OwnedHandle<T> {}
// SAFETY: as above.
unsafe impl<T: Copy> Sync for OwnedHandle<T> {}

impl<T: Copy> Drop for OwnedHandle<T> {
    fn drop(&mut self) {
        // After a kernel has faulted every call fails, and the driver frees everything with the context.
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: this is the handle's only owner, and `destroy` is the function for its kind.
            _ = unsafe { (self.destroy)(self.handle) };
        }
    }
}

/// A kernel and its launch configuration. It is valid while its module is loaded.
#[derive(Clone, Copy, Debug)]
pub struct CudaFunction {
    handle: sys::CUfunction,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
}

// SAFETY: as for `OwnedHandle`.
unsafe impl Send for CudaFunction {}
// SAFETY: as for `OwnedHandle`.
unsafe impl Sync for CudaFunction {}

impl CudaModule {
    /// Also makes a driver that loads lazily load the kernel now. Doing so at its first launch could wait for a running
    /// NCCL kernel, which in turn waits for that launch.
    pub fn function(&self, name: &str, grid: [u32; 3], block: [u32; 3], shared_bytes: u32) -> CudaResult<CudaFunction> {
        let name = CString::new(name).unwrap_or_default();
        // SAFETY: it writes one handle, and the name ends in a zero byte.
        let handle =
            out_param(null_mut(), |out| unsafe { call!(cuModuleGetFunction(out, self.handle, name.as_ptr())) })?;
        if shared_bytes > 0 {
            // Static and dynamic shared memory together may exceed 48 KiB only after this.
            let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is alive.
            unsafe { call!(cuFuncSetAttribute(handle, attribute, shared_bytes as i32)) }?;
        }
        Ok(CudaFunction { handle, grid, block, shared_bytes })
    }
}

impl CudaEvent {
    /// Both events must be timed, and have been passed.
    pub fn milliseconds_since(&self, start: &Self) -> CudaResult<f32> {
        // SAFETY: the events are alive, and it writes one float.
        out_param(0.0, |time| unsafe { call!(cuEventElapsedTime(time, start.handle, self.handle)) })
    }

    pub fn synchronize(&self) -> CudaResult {
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.handle)) }
    }
}

impl CudaStream {
    /// The event must be of this stream's context.
    pub fn record(&self, event: &CudaEvent) -> CudaResult {
        // SAFETY: both are alive.
        unsafe { call!(cuEventRecord(event.handle, self.handle)) }
    }

    /// Waits for the event's latest record so far, in any context. Recording it again later changes nothing here.
    pub fn wait(&self, event: &CudaEvent) -> CudaResult {
        // SAFETY: both are alive.
        unsafe { call!(cuStreamWaitEvent(self.handle, event.handle, 0)) }
    }

    pub fn synchronize(&self) -> CudaResult {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.handle)) }
    }

    pub fn is_idle(&self) -> CudaResult<bool> {
        // SAFETY: the stream is alive.
        match unsafe { sys::cuStreamQuery(self.handle) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuStreamQuery", status).map(|()| true),
        }
    }

    pub fn clear(&self, address: u64, bytes: u64) -> CudaResult {
        // SAFETY: no host memory is involved, and the driver checks the range.
        unsafe { call!(cuMemsetD8Async(address, 0, bytes as usize, self.handle)) }
    }

    /// Copies into this stream's context from any context.
    pub fn copy(&self, source: &PrimaryContext, from: u64, to: u64, bytes: u64) -> CudaResult {
        let destination = self.context.handle;
        let bytes = bytes as usize;
        // SAFETY: no host memory is involved, and the driver checks the ranges.
        unsafe {
            if source.handle == destination {
                call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle))
            } else {
                call!(cuMemcpyPeerAsync(to, destination, from, source.handle, bytes, self.handle))
            }
        }
    }

    /// # Safety
    ///
    /// The host's bytes must stay alive and unchanged until the stream has passed this point.
    pub unsafe fn upload(&self, from: *const u8, to: u64, bytes: u64) -> CudaResult {
        // SAFETY: the caller vouches for the host's bytes.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.cast(), bytes as usize, self.handle)) }
    }

    /// # Safety
    ///
    /// The host's bytes must stay alive and untouched until the stream has passed this point.
    pub unsafe fn download(&self, from: u64, to: *mut u8, bytes: u64) -> CudaResult {
        // SAFETY: the caller vouches for the host's bytes.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to.cast(), from, bytes as usize, self.handle)) }
    }

    /// # Safety
    ///
    /// The function's module must be loaded, and there must be the address of a value for each of its parameters. The
    /// values are copied before this returns.
    pub unsafe fn launch(&self, function: &CudaFunction, parameters: &mut [usize]) -> CudaResult {
        let CudaFunction { handle, grid: [gx, gy, gz], block: [bx, by, bz], shared_bytes } = *function;
        let parameters = parameters.as_mut_ptr().cast();
        // SAFETY: the caller vouches for the function and its parameters.
        unsafe {
            call!(cuLaunchKernel(handle, gx, gy, gz, bx, by, bz, shared_bytes, self.handle, parameters, null_mut()))
        }
    }

    /// Turns what `queue_work` puts on this stream, and on streams that fork from it and join it again, into a graph.
    pub fn capture<T, E: From<CudaError>>(
        &self,
        queue_work: impl FnOnce() -> Result<T, E>,
    ) -> Result<(GraphExec, T), E> {
        // In the global mode, this capture would forbid calls that other threads of the process are entitled to make.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive, and the capture is ended below on this thread, whatever the work returns.
        unsafe { call!(cuStreamBeginCapture_v2(self.handle, mode)) }?;
        let value = queue_work();
        // SAFETY: it writes one handle.
        let template = out_param(null_mut(), |graph| unsafe { call!(cuStreamEndCapture(self.handle, graph)) });
        let template = template.map(|graph| self.context.owned(graph, sys::cuGraphDestroy));
        // If the work failed, its error comes first, since it will have spoilt the capture too.
        let value = value?;
        let template = template?;
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY.0.into();
        // SAFETY: it writes one handle, to a graph that does not depend on the template.
        let graph =
            out_param(null_mut(), |out| unsafe { call!(cuGraphInstantiateWithFlags(out, template.handle, flags)) })?;
        let graph = self.context.owned(graph, sys::cuGraphExecDestroy);
        // SAFETY: both are alive. Uploading now leaves nothing for the first launch to allocate.
        unsafe { call!(cuGraphUpload(graph.handle, self.handle)) }?;
        Ok((graph, value))
    }

    pub fn launch_graph(&self, graph: &GraphExec) -> CudaResult {
        // SAFETY: both are alive.
        unsafe { call!(cuGraphLaunch(graph.handle, self.handle)) }
    }
}
