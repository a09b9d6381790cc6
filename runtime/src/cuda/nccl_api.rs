//! NCCL's functions.
//!
//! The library is loaded here and not through cudarc, which never tries `libnccl.so.2`, the only name that NCCL's wheel
//! and its run-time packages have. The declarations follow `nccl.h`.

use super::driver::{Context, Outcome};
use super::error::{self, CudaError, OLDEST_NCCL};
use cudarc::driver::sys::{CUdeviceptr, CUstream};
use libloading::Library;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;
use tg_ir::plan::LibraryOp;
use tg_ir::types::DType;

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
type Status = c_int;
const SUCCESS: Status = 0;
const IN_PROGRESS: Status = 7;
/// The `ncclDataType_t` of bytes, as which all is moved that is not summed.
const UINT8: c_int = 1;
/// An `ncclRedOp_t`.
const SUM: c_int = 0;

/// `ncclSend` and `ncclRecv` take a buffer, a count, a type, a peer, a communicator and a stream.
type Move = unsafe extern "C" fn(CUdeviceptr, usize, c_int, c_int, Communicator, CUstream) -> Status;

/// `ncclAllReduce` and `ncclReduceScatter` take two buffers, a count, a type, a reduction, a communicator and a stream.
type Reduce = unsafe extern "C" fn(CUdeviceptr, CUdeviceptr, usize, c_int, c_int, Communicator, CUstream) -> Status;

pub struct Api {
    /// 22703 is 2.27.3.
    pub version: u32,
    init_all: unsafe extern "C" fn(*mut Communicator, c_int, *const c_int) -> Status,
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    init_rank: unsafe extern "C" fn(*mut Communicator, c_int, UniqueId, c_int) -> Status,
    destroy: unsafe extern "C" fn(Communicator) -> Status,
    abort: unsafe extern "C" fn(Communicator) -> Status,
    async_error: unsafe extern "C" fn(Communicator, *mut Status) -> Status,
    group_start: unsafe extern "C" fn() -> Status,
    group_end: unsafe extern "C" fn() -> Status,
    send: Move,
    receive: Move,
    all_reduce: Reduce,
    reduce_scatter: Reduce,
    all_gather: unsafe extern "C" fn(CUdeviceptr, CUdeviceptr, usize, c_int, Communicator, CUstream) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    _library: Library,
}

impl Api {
    /// The library stays loaded for good, because it leaves threads and exit handlers behind.
    pub fn get() -> Outcome<&'static Self> {
        static API: LazyLock<Result<Api, String>> = LazyLock::new(Api::load);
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
            let (get_version, mut version): (unsafe extern "C" fn(*mut c_int) -> Status, _) =
                (symbol!("ncclGetVersion"), 0);
            if get_version(&raw mut version) != SUCCESS || (version as u32) < OLDEST_NCCL {
                return Err(format!("the one that was found is {}", error::nccl(version as u32)));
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

    fn check(&self, call: &'static str, status: Status) -> Outcome {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for every value.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(CudaError::Call { call, cause: format!("{text}; --transport peer and --transport host need no NCCL") })
    }

    /// A communicator for each of these GPUs, of which none is listed twice.
    pub fn init_all(&self, ordinals: &[c_int]) -> Outcome<Vec<Communicator>> {
        let mut all = vec![Communicator(std::ptr::null_mut()); ordinals.len()];
        // SAFETY: both arrays have one element for each member.
        let status = unsafe { (self.init_all)(all.as_mut_ptr(), ordinals.len() as c_int, ordinals.as_ptr()) };
        self.check("ncclCommInitAll", status).map(|()| all)
    }

    pub fn unique_id(&self) -> Outcome<UniqueId> {
        let mut id = UniqueId([0; _]);
        // SAFETY: it writes one id.
        self.check("ncclGetUniqueId", unsafe { (self.unique_id)(&raw mut id) }).map(|()| id)
    }

    /// A communicator for each of some members of a group of `size`, each given with its context. It ends when the other
    /// processes have asked for theirs.
    pub fn init_ranks(&self, id: UniqueId, size: usize, members: &[(usize, &Context)]) -> Outcome<Vec<Communicator>> {
        let mut all = vec![Communicator(std::ptr::null_mut()); members.len()];
        let start = all.as_mut_ptr();
        self.group(|| {
            members.iter().enumerate().try_for_each(|(at, &(member, context))| {
                let _entered = context.enter()?;
                // SAFETY: it writes one handle, perhaps not before the group ends, which the array outlives.
                self.check("ncclCommInitRank", unsafe {
                    (self.init_rank)(start.add(at), size as c_int, id, member as c_int)
                })
            })
        })?;
        Ok(all)
    }

    /// Fails if a transfer has.
    pub fn poll(&self, on: Communicator) -> Outcome {
        let mut state = SUCCESS;
        // SAFETY: the communicator is alive, and the call writes one status.
        self.check("ncclCommGetAsyncError", unsafe { (self.async_error)(on, &raw mut state) })?;
        self.check("a transfer of NCCL", if state == IN_PROGRESS { SUCCESS } else { state })
    }

    /// # Safety
    ///
    /// Nothing may use the communicator again.
    pub unsafe fn close(&self, on: Communicator, abort: bool) {
        // SAFETY: the communicator is alive until here.
        _ = unsafe { (if abort { self.abort } else { self.destroy })(on) };
    }

    /// `count` is as `nccl.h` has it for each operation. The buffers do not overlap.
    pub fn collective(
        &self,
        on: Communicator,
        members: usize,
        (operation, dtype, count): (LibraryOp, DType, u64),
        [from, to]: [u64; 2],
        stream: CUstream,
    ) -> Outcome {
        let (bytes, count) = (count * dtype.size(), count as usize);
        // The verifier lets only floats be summed.
        let summed = match dtype {
            DType::F16 => 6,
            DType::F64 => 8,
            DType::Bf16 => 9,
            _ => 7,
        };
        // SAFETY: the communicator and the stream are alive, and the buffers are in the memory of their GPU.
        unsafe {
            match operation {
                LibraryOp::AllReduce => {
                    self.check("ncclAllReduce", (self.all_reduce)(from, to, count, summed, SUM, on, stream))
                }
                LibraryOp::ReduceScatter => {
                    self.check("ncclReduceScatter", (self.reduce_scatter)(from, to, count, summed, SUM, on, stream))
                }
                LibraryOp::AllGather => {
                    self.check("ncclAllGather", (self.all_gather)(from, to, bytes as usize, UINT8, on, stream))
                }
                LibraryOp::AllToAll => self.group(|| {
                    (0..members).try_for_each(|peer| {
                        self.send(on, peer, from + peer as u64 * bytes, bytes, stream)?;
                        self.receive(on, peer, to + peer as u64 * bytes, bytes, stream)
                    })
                }),
            }
        }
    }

    /// The transfers that `queue_transfers` asks for all proceed at once.
    pub fn group(&self, queue_transfers: impl FnOnce() -> Outcome) -> Outcome {
        // SAFETY: groups belong to a thread, and this one is ended below whatever happens in it.
        self.check("ncclGroupStart", unsafe { (self.group_start)() })?;
        let queued = queue_transfers();
        // SAFETY: this thread has started a group.
        queued.and(self.check("ncclGroupEnd", unsafe { (self.group_end)() }))
    }

    pub fn send(&self, on: Communicator, peer: usize, address: u64, bytes: u64, stream: CUstream) -> Outcome {
        // SAFETY: the communicator and the stream are alive, and the address is in the memory of their GPU.
        self.check("ncclSend", unsafe { (self.send)(address, bytes as usize, UINT8, peer as c_int, on, stream) })
    }

    pub fn receive(&self, on: Communicator, peer: usize, address: u64, bytes: u64, stream: CUstream) -> Outcome {
        // SAFETY: as for `send`.
        self.check("ncclRecv", unsafe { (self.receive)(address, bytes as usize, UINT8, peer as c_int, on, stream) })
    }
}
