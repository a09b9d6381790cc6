//! NCCL's functions.
//!
//! The library is loaded here and not through cudarc, which never tries `libnccl.so.2`, the only name that NCCL's wheel
//! and its run-time packages have. The declarations follow `nccl.h`.

use super::driver::{CudaResult, PrimaryContext};
use crate::error::cuda::{CudaError, OLDEST_NCCL, format_nccl_version};
use cudarc::driver::sys::{CUdeviceptr, CUstream};
use libloading::Library;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;
use tg_ir::plan::{LibraryCall, LibraryOp};
use tg_ir::types::DType;
use tg_ir::units::Bytes;

/// An `ncclComm_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Communicator(*mut c_void);

// SAFETY: a communicator may be used from any thread, one at a time. Only the thread that holds its rank's device does.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

/// An `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// An `ncclResult_t`.
type NcclStatus = c_int;
const SUCCESS: NcclStatus = 0;
const IN_PROGRESS: NcclStatus = 7;
/// Values of `ncclDataType_t`. All that is not summed is moved as bytes.
const UINT8: c_int = 1;
const FLOAT16: c_int = 6;
const FLOAT32: c_int = 7;
const FLOAT64: c_int = 8;
const BFLOAT16: c_int = 9;
/// An `ncclRedOp_t`.
const SUM: c_int = 0;

/// `ncclSend` and `ncclRecv` take a buffer, a count, a type, a peer, a communicator and a stream.
type SendOrReceiveFn = unsafe extern "C" fn(CUdeviceptr, usize, c_int, c_int, Communicator, CUstream) -> NcclStatus;

/// `ncclAllReduce` and `ncclReduceScatter` take two buffers, a count, a type, a reduction, a communicator and a stream.
type ReduceFn =
    unsafe extern "C" fn(CUdeviceptr, CUdeviceptr, usize, c_int, c_int, Communicator, CUstream) -> NcclStatus;

/// What NCCL's choice of algorithm for a library call depends on, within one group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct NcclCollective {
    operation: LibraryOp,
    dtype: DType,
    /// The count that `nccl.h` asks for with this operation.
    elements: u64,
}

impl From<&LibraryCall> for NcclCollective {
    fn from(call: &LibraryCall) -> Self {
        Self { operation: call.operation, dtype: call.dtype, elements: call.elements }
    }
}

impl NcclCollective {
    /// What a rank reads, and what it writes.
    pub fn extents(self, group_size: usize) -> [Bytes; 2] {
        self.operation.extents(self.dtype, self.elements, group_size)
    }
}

pub struct NcclApi {
    /// 22703 is 2.27.3.
    pub version: u32,
    init_all: unsafe extern "C" fn(*mut Communicator, c_int, *const c_int) -> NcclStatus,
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> NcclStatus,
    init_rank: unsafe extern "C" fn(*mut Communicator, c_int, UniqueId, c_int) -> NcclStatus,
    destroy: unsafe extern "C" fn(Communicator) -> NcclStatus,
    abort: unsafe extern "C" fn(Communicator) -> NcclStatus,
    async_error: unsafe extern "C" fn(Communicator, *mut NcclStatus) -> NcclStatus,
    group_start: unsafe extern "C" fn() -> NcclStatus,
    group_end: unsafe extern "C" fn() -> NcclStatus,
    send: SendOrReceiveFn,
    receive: SendOrReceiveFn,
    all_reduce: ReduceFn,
    reduce_scatter: ReduceFn,
    all_gather: unsafe extern "C" fn(CUdeviceptr, CUdeviceptr, usize, c_int, Communicator, CUstream) -> NcclStatus,
    error_string: unsafe extern "C" fn(NcclStatus) -> *const c_char,
    _library: Library,
}

impl NcclApi {
    /// The library stays loaded for good, because it leaves threads and exit handlers behind.
    pub fn get() -> CudaResult<&'static Self> {
        static API: LazyLock<Result<NcclApi, String>> = LazyLock::new(NcclApi::load);
        API.as_ref().map_err(|found| CudaError::NoNccl { found: found.clone() })
    }

    fn load() -> Result<Self, String> {
        // SAFETY: loading NVIDIA's library runs only its initialisers.
        let library = ["libnccl.so.2", "libnccl.so"].into_iter().find_map(|name| unsafe { Library::new(name) }.ok());
        let library = library.ok_or("none was found: libnccl.so.2 is not on the library path")?;
        macro_rules! symbol {
            ($name:literal) => {
                *library.get($name).map_err(|_| concat!("the libnccl that was found lacks ", $name))?
            };
        }
        // SAFETY: each type is that of the function in `nccl.h`, and the library outlives the pointers.
        unsafe {
            let get_version: unsafe extern "C" fn(*mut c_int) -> NcclStatus = symbol!("ncclGetVersion");
            let mut version = 0;
            if get_version(&raw mut version) != SUCCESS || (version as u32) < OLDEST_NCCL {
                return Err(format!("the one that was found is {}", format_nccl_version(version as u32)));
            }
            Ok(Self {
                version: version as u32,
                init_all: symbol!("ncclCommInitAll"),
                unique_id: symbol!("ncclGetUniqueId"),
                init_rank: symbol!("ncclCommInitRank"),
                destroy: symbol!("ncclCommDestroy"),
                abort: symbol!("ncclCommAbort"),
                async_error: symbol!("ncclCommGetAsyncError"),
                group_start: symbol!("ncclGroupStart"),
                group_end: symbol!("ncclGroupEnd"),
                send: symbol!("ncclSend"),
                receive: symbol!("ncclRecv"),
                all_reduce: symbol!("ncclAllReduce"),
                reduce_scatter: symbol!("ncclReduceScatter"),
                all_gather: symbol!("ncclAllGather"),
                error_string: symbol!("ncclGetErrorString"),
                _library: library,
            })
        }
    }

    fn check(&self, call: &'static str, status: NcclStatus) -> CudaResult {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for every value.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(CudaError::Call { call, cause: format!("{text}; --transport peer and --transport host need no NCCL") })
    }

    /// A communicator for each of these GPUs, of which none is listed twice.
    pub fn init_all(&self, ordinals: &[c_int]) -> CudaResult<Vec<Communicator>> {
        let mut communicators = vec![Communicator(std::ptr::null_mut()); ordinals.len()];
        // SAFETY: both arrays have one element for each rank.
        let status = unsafe { (self.init_all)(communicators.as_mut_ptr(), ordinals.len() as c_int, ordinals.as_ptr()) };
        self.check("ncclCommInitAll", status).map(|()| communicators)
    }

    pub fn unique_id(&self) -> CudaResult<UniqueId> {
        let mut id = UniqueId([0; _]);
        // SAFETY: it writes one id.
        self.check("ncclGetUniqueId", unsafe { (self.unique_id)(&raw mut id) }).map(|()| id)
    }

    /// A communicator for each of the `joining` ranks of a group of `size`, each given by its number in the group and its
    /// context. It ends when the other processes have asked for theirs.
    pub fn init_ranks(
        &self,
        id: UniqueId,
        size: usize,
        joining: &[(usize, &PrimaryContext)],
    ) -> CudaResult<Vec<Communicator>> {
        let mut communicators = vec![Communicator(std::ptr::null_mut()); joining.len()];
        let start = communicators.as_mut_ptr();
        self.group(|| {
            for (index, &(group_rank, context)) in joining.iter().enumerate() {
                let _entered = context.enter()?;
                // SAFETY: it writes one handle, perhaps not before the group ends, which the array outlives.
                let status = unsafe { (self.init_rank)(start.add(index), size as c_int, id, group_rank as c_int) };
                self.check("ncclCommInitRank", status)?;
            }
            Ok(())
        })?;
        Ok(communicators)
    }

    /// Fails if a transfer has.
    pub fn check_async_error(&self, communicator: Communicator) -> CudaResult {
        let mut state = SUCCESS;
        // SAFETY: the communicator is alive, and the call writes one status.
        self.check("ncclCommGetAsyncError", unsafe { (self.async_error)(communicator, &raw mut state) })?;
        self.check("a transfer of NCCL", if state == IN_PROGRESS { SUCCESS } else { state })
    }

    /// # Safety
    ///
    /// Nothing may use the communicator again.
    pub unsafe fn close(&self, communicator: Communicator, abort: bool) {
        let close = if abort { self.abort } else { self.destroy };
        // SAFETY: the communicator is alive until here.
        _ = unsafe { close(communicator) };
    }

    /// The buffers do not overlap.
    pub fn collective(
        &self,
        communicator: Communicator,
        group_size: usize,
        collective: NcclCollective,
        from: CUdeviceptr,
        to: CUdeviceptr,
        stream: CUstream,
    ) -> CudaResult {
        let NcclCollective { operation, dtype, elements } = collective;
        let bytes = elements * dtype.size();
        let count = elements as usize;
        // The verifier lets only floats be summed.
        let summed = match dtype {
            DType::F16 => FLOAT16,
            DType::F64 => FLOAT64,
            DType::Bf16 => BFLOAT16,
            _ => FLOAT32,
        };
        // SAFETY: the communicator and the stream are alive, and the buffers are in the memory of their GPU.
        unsafe {
            match operation {
                LibraryOp::AllReduce => {
                    self.check("ncclAllReduce", (self.all_reduce)(from, to, count, summed, SUM, communicator, stream))
                }
                LibraryOp::ReduceScatter => self.check(
                    "ncclReduceScatter",
                    (self.reduce_scatter)(from, to, count, summed, SUM, communicator, stream),
                ),
                LibraryOp::AllGather => self
                    .check("ncclAllGather", (self.all_gather)(from, to, bytes as usize, UINT8, communicator, stream)),
                LibraryOp::AllToAll => self.group(|| {
                    for peer in 0..group_size {
                        self.send(communicator, peer, from + peer as u64 * bytes, bytes, stream)?;
                        self.receive(communicator, peer, to + peer as u64 * bytes, bytes, stream)?;
                    }
                    Ok(())
                }),
            }
        }
    }

    /// The transfers that `queue_transfers` asks for all proceed at once.
    pub fn group(&self, queue_transfers: impl FnOnce() -> CudaResult) -> CudaResult {
        // SAFETY: groups belong to a thread, and this one is ended below whatever happens in it.
        self.check("ncclGroupStart", unsafe { (self.group_start)() })?;
        let queued = queue_transfers();
        // SAFETY: this thread has started a group.
        queued.and(self.check("ncclGroupEnd", unsafe { (self.group_end)() }))
    }

    pub fn send(
        &self,
        communicator: Communicator,
        peer: usize,
        address: u64,
        bytes: u64,
        stream: CUstream,
    ) -> CudaResult {
        // SAFETY: the communicator and the stream are alive, and the address is in the memory of their GPU.
        self.check("ncclSend", unsafe {
            (self.send)(address, bytes as usize, UINT8, peer as c_int, communicator, stream)
        })
    }

    pub fn receive(
        &self,
        communicator: Communicator,
        peer: usize,
        address: u64,
        bytes: u64,
        stream: CUstream,
    ) -> CudaResult {
        // SAFETY: as for `send`.
        self.check("ncclRecv", unsafe {
            (self.receive)(address, bytes as usize, UINT8, peer as c_int, communicator, stream)
        })
    }
}
