//! MPI's functions, from whichever library the machine has. The declarations follow `mpi.h`.
//!
//! A handle is a pointer in Open MPI, and an `int` in MPICH and the libraries that keep to its binary interface. Both are
//! passed in a register, so a word serves for either. No array of handles is ever passed.

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use std::ffi::{OsString, c_char, c_int, c_void};

type Handle = usize;

/// An `MPI_Request`. An `int` is written to, and read from, the start of the word.
#[derive(Default)]
#[repr(transparent)]
pub struct Request(Handle);

/// `MPI_THREAD_MULTIPLE`, in both families.
const THREAD_MULTIPLE: c_int = 3;
/// MPICH's `MPI_COMM_WORLD` and `MPI_BYTE`.
const MPICH_HANDLES: [Handle; 2] = [0x4400_0000, 0x4c00_010d];
/// More than `MPI_MAX_PROCESSOR_NAME` in either family.
pub const NAME_BYTES: usize = 512;

/// `MPI_Isend` and `MPI_Irecv` take a buffer, a count, a type, a peer, a tag, a communicator and a request.
type Post = unsafe extern "C" fn(*mut u8, c_int, Handle, c_int, c_int, Handle, *mut Request) -> c_int;
type Ask = unsafe extern "C" fn(Handle, *mut c_int) -> c_int;

/// Errors are left fatal, as MPI has them by default, so no call returns one.
pub struct Mpi {
    world: Handle,
    byte: Handle,
    init: unsafe extern "C" fn(*mut c_int, *mut c_void, c_int, *mut c_int) -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
    abort: unsafe extern "C" fn(Handle, c_int) -> c_int,
    asks: [Ask; 2],
    name: unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int,
    version: unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int,
    posts: [Post; 2],
    test: unsafe extern "C" fn(*mut Request, *mut c_int, *mut [u64; 8]) -> c_int,
}

impl Mpi {
    /// The library stays loaded for good. `TG_MPI` names one; otherwise that of the launcher's family is tried first.
    pub fn load(is_open_mpi: bool) -> Result<Self, String> {
        let mut usual = ["libmpi.so.12", "libmpich.so.12", "libmpi.so.40", "libmpi.so"].map(OsString::from).to_vec();
        usual.rotate_left(if is_open_mpi { 2 } else { 0 });
        let names = std::env::var_os("TG_MPI").map_or(usual, |name| vec![name]);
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
            let global = |name: &str| library.get::<*mut c_void>(name).ok().map(|symbol| symbol.into_raw() as Handle);
            let [world, byte] =
                global("ompi_mpi_comm_world").zip(global("ompi_mpi_byte")).map_or(MPICH_HANDLES, Into::into);
            Ok(Self {
                world,
                byte,
                init: symbol!("MPI_Init_thread"),
                finalize: symbol!("MPI_Finalize"),
                abort: symbol!("MPI_Abort"),
                asks: [symbol!("MPI_Comm_rank"), symbol!("MPI_Comm_size")],
                name: symbol!("MPI_Get_processor_name"),
                version: symbol!("MPI_Get_library_version"),
                posts: [symbol!("MPI_Isend"), symbol!("MPI_Irecv")],
                test: symbol!("MPI_Test"),
            })
        }
    }

    /// The library's name and version. This alone may be asked before [`Self::init`].
    pub fn description(&self) -> String {
        // MPICH's `MPI_MAX_LIBRARY_VERSION_STRING`, which is the greater.
        let (mut text, mut length) = (vec![0u8; 8192], 0);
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

    /// This process's rank, and the number of processes.
    pub fn position(&self) -> [usize; 2] {
        self.asks.map(|ask| {
            let mut answer = 0;
            // SAFETY: it writes one integer.
            unsafe { ask(self.world, &raw mut answer) };
            answer as usize
        })
    }

    pub fn host_name(&self) -> Vec<u8> {
        let (mut name, mut length) = (vec![0; NAME_BYTES], 0);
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
    pub unsafe fn post(&self, receives: bool, bytes: *mut [u8], peer: usize, tag: usize) -> Request {
        let (mut request, [count, peer, tag]) = (Request::default(), [bytes.len(), peer, tag].map(|it| it as c_int));
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            self.posts[usize::from(receives)](bytes.cast(), count, self.byte, peer, tag, self.world, &raw mut request)
        };
        request
    }

    pub fn has_ended(&self, request: &mut Request) -> bool {
        let (mut has_ended, mut status) = (0, [0; 8]);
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
