//! MPI's functions, from whichever library the machine has. The declarations follow `mpi.h`.
//!
//! A handle is a pointer in Open MPI, and an `int` in MPICH and the libraries that keep to its binary interface. Both are
//! passed in a register, so a word serves for either. No array of handles is ever passed.

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use std::ffi::{OsString, c_char, c_int, c_void};

type MpiHandle = usize;

/// An `MPI_Request`. An `int` is written to, and read from, the start of the word.
#[derive(Default)]
#[repr(transparent)]
pub struct MpiRequest(MpiHandle);

#[derive(Clone, Copy)]
pub enum MessageDirection {
    Send,
    Receive,
}

/// `MPI_THREAD_MULTIPLE`, in both families.
const THREAD_MULTIPLE: c_int = 3;
const MPICH_COMM_WORLD: MpiHandle = 0x4400_0000;
const MPICH_BYTE: MpiHandle = 0x4c00_010d;
/// More than `MPI_MAX_PROCESSOR_NAME` in either family.
const MAX_NAME_BYTES: usize = 512;
/// MPICH's `MPI_MAX_LIBRARY_VERSION_STRING`, which is the greater.
const MAX_VERSION_BYTES: usize = 8192;

const MPICH_LIBRARIES: [&str; 2] = ["libmpi.so.12", "libmpich.so.12"];
const OPEN_MPI_LIBRARIES: [&str; 2] = ["libmpi.so.40", "libmpi.so"];

/// `MPI_Isend` and `MPI_Irecv` take a buffer, a count, a type, a peer, a tag, a communicator and a request.
type PostFn = unsafe extern "C" fn(*mut u8, c_int, MpiHandle, c_int, c_int, MpiHandle, *mut MpiRequest) -> c_int;
/// `MPI_Comm_rank` and `MPI_Comm_size`.
type QueryFn = unsafe extern "C" fn(MpiHandle, *mut c_int) -> c_int;

/// Errors are left fatal, as MPI has them by default, so no call returns one.
pub struct Mpi {
    world: MpiHandle,
    byte: MpiHandle,
    init: unsafe extern "C" fn(*mut c_int, *mut c_void, c_int, *mut c_int) -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
    abort: unsafe extern "C" fn(MpiHandle, c_int) -> c_int,
    comm_rank: QueryFn,
    comm_size: QueryFn,
    name: unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int,
    version: unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int,
    isend: PostFn,
    irecv: PostFn,
    test: unsafe extern "C" fn(*mut MpiRequest, *mut c_int, *mut [u64; 8]) -> c_int,
}

impl Mpi {
    /// The library stays loaded for good. `TG_MPI` names one; otherwise that of the launcher's family is tried first.
    pub fn load(is_open_mpi: bool) -> Result<Self, String> {
        let families =
            if is_open_mpi { [OPEN_MPI_LIBRARIES, MPICH_LIBRARIES] } else { [MPICH_LIBRARIES, OPEN_MPI_LIBRARIES] };
        let names: Vec<OsString> = match std::env::var_os("TG_MPI") {
            Some(name) => vec![name],
            None => families.as_flattened().iter().map(OsString::from).collect(),
        };
        // SAFETY: loading MPI runs only its initialisers. Its plug-ins look for its symbols, so those must be global.
        let library = names.iter().find_map(|name| unsafe { Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) }.ok());
        let library = library.ok_or_else(|| format!("none of {names:?} can be loaded; TG_MPI may give its path"))?;
        let library: &Library = Box::leak(Box::new(library));
        macro_rules! symbol {
            ($name:literal) => {
                *library.get($name).map_err(|_| concat!("the library that was found lacks ", $name))?
            };
        }
        // SAFETY: each type is that of the function in `mpi.h`, and Open MPI's handles are the addresses of its globals.
        unsafe {
            let global =
                |name: &str| library.get::<*mut c_void>(name).ok().map(|symbol| symbol.into_raw() as MpiHandle);
            let open_mpi_handles = global("ompi_mpi_comm_world").zip(global("ompi_mpi_byte"));
            let (world, byte) = open_mpi_handles.unwrap_or((MPICH_COMM_WORLD, MPICH_BYTE));
            Ok(Self {
                world,
                byte,
                init: symbol!("MPI_Init_thread"),
                finalize: symbol!("MPI_Finalize"),
                abort: symbol!("MPI_Abort"),
                comm_rank: symbol!("MPI_Comm_rank"),
                comm_size: symbol!("MPI_Comm_size"),
                name: symbol!("MPI_Get_processor_name"),
                version: symbol!("MPI_Get_library_version"),
                isend: symbol!("MPI_Isend"),
                irecv: symbol!("MPI_Irecv"),
                test: symbol!("MPI_Test"),
            })
        }
    }

    /// The library's name and version. This alone may be asked before [`Self::init`].
    pub fn description(&self) -> String {
        let mut text = vec![0u8; MAX_VERSION_BYTES];
        let mut length = 0;
        // SAFETY: the buffer is as long as any description.
        unsafe { (self.version)(text.as_mut_ptr().cast(), &raw mut length) };
        String::from_utf8_lossy(&text).split(['\0', '\n', ',']).next().unwrap_or_default().replace('\t', " ")
    }

    /// Says whether several threads may make calls at once.
    ///
    /// # Safety
    ///
    /// It must be called once, and before all else.
    pub unsafe fn init(&self) -> bool {
        let mut provided = 0;
        // SAFETY: MPI accepts null for the program's arguments, and writes one integer.
        unsafe { (self.init)(std::ptr::null_mut(), std::ptr::null_mut(), THREAD_MULTIPLE, &raw mut provided) };
        provided == THREAD_MULTIPLE
    }

    pub fn world_rank(&self) -> usize {
        self.query_world(self.comm_rank)
    }

    pub fn world_size(&self) -> usize {
        self.query_world(self.comm_size)
    }

    fn query_world(&self, query: QueryFn) -> usize {
        let mut answer = 0;
        // SAFETY: it writes one integer.
        unsafe { query(self.world, &raw mut answer) };
        answer as usize
    }

    pub fn host_name(&self) -> Vec<u8> {
        let mut name = vec![0; MAX_NAME_BYTES];
        let mut length = 0;
        // SAFETY: the buffer is longer than any name.
        unsafe { (self.name)(name.as_mut_ptr().cast(), &raw mut length) };
        name.truncate(length as usize);
        name
    }

    /// Starts a send or a receive of less than 2 GiB.
    ///
    /// # Safety
    ///
    /// The bytes must be left to MPI until the request has ended.
    pub unsafe fn post(&self, direction: MessageDirection, bytes: *mut [u8], peer: usize, tag: usize) -> MpiRequest {
        let post = match direction {
            MessageDirection::Send => self.isend,
            MessageDirection::Receive => self.irecv,
        };
        let count = bytes.len() as c_int;
        let mut request = MpiRequest::default();
        // SAFETY: the caller vouches for the bytes.
        unsafe { post(bytes.cast(), count, self.byte, peer as c_int, tag as c_int, self.world, &raw mut request) };
        request
    }

    pub fn has_ended(&self, request: &mut MpiRequest) -> bool {
        let mut has_ended = 0;
        let mut status = [0; 8];
        // SAFETY: the request is MPI's, and a status takes at most 24 bytes in either family.
        unsafe { (self.test)(request, &raw mut has_ended, &raw mut status) };
        has_ended != 0
    }

    /// # Safety
    ///
    /// No call may follow.
    pub unsafe fn finalize(&self) {
        // SAFETY: it takes nothing.
        unsafe { (self.finalize)() };
    }

    pub fn abort(&self, status: u8) -> ! {
        // SAFETY: it may be called at any time after the start.
        unsafe { (self.abort)(self.world, status.into()) };
        std::process::exit(status.into())
    }
}
