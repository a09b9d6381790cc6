//! Modules, their functions, and launches.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::Arc;

use tg_gpu_emulator::{Architecture, Kernel, Launch, Module};

use super::{Code, Status, call};
use crate::failure::{DriverResult, Rule};
use crate::handles::{Handle, Out, put};
use crate::state::command::StreamCommand;
use crate::state::module::{Function, LoadedModule};
use crate::state::stream::Stream;
use crate::system::System;

// Values of `CUfunction_attribute`.
const MAX_THREADS_PER_BLOCK: c_int = 0;
const SHARED_SIZE_BYTES: c_int = 1;
const LOCAL_SIZE_BYTES: c_int = 3;
const MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;
const PREFERRED_SHARED_MEMORY_CARVEOUT: c_int = 9;

/// How a cubin and a fat binary begin.
const BINARY_MAGIC: [&[u8]; 2] = [b"\x7fELF", b"\x50\xed\x55\xba"];

/// The newest PTX that a driver compiles. Its major number is four below CUDA's; the minor one lags from CUDA 12.6.
fn newest_ptx(driver_version: u32) -> (u32, u32) {
    let major = driver_version / 1000;
    let minor = driver_version % 1000 / 10;
    (major.saturating_sub(4), minor - u32::from(major == 12 && minor >= 6))
}

/// # Safety
/// `text` must be null or lead to a zero byte.
unsafe fn c_string<'a>(text: *const c_char) -> DriverResult<&'a [u8]> {
    Rule::InvalidCall.require(!text.is_null(), "a string is null")?;
    // SAFETY: the caller vouches for the terminator.
    Ok(unsafe { CStr::from_ptr(text) }.to_bytes())
}

fn load(system: &mut System, out: Out<Handle<LoadedModule>>, image: &[u8]) -> DriverResult {
    let context = system.current_context()?;
    if BINARY_MAGIC.iter().any(|magic| image.starts_with(magic)) {
        return Err(Status::NO_BINARY_FOR_GPU.into());
    }
    let module = Module::parse(&String::from_utf8_lossy(image)).map_err(|error| Rule::NotEmulated.broken(error))?;
    if module.version > newest_ptx(system.settings.driver_version) {
        return Err(Status::UNSUPPORTED_PTX_VERSION.into());
    }
    if !module.target.runs_on(system.settings.architecture) {
        return Err(Status::INVALID_PTX.into());
    }
    put(out, system.modules.insert(LoadedModule { context, module }))
}

/// # Safety
/// `image` must be PTX with a terminating zero, or a binary, whose header always has a zero byte.
#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn cuModuleLoadData(module: Out<Handle<LoadedModule>>, image: *const c_void) -> Code {
    // SAFETY: either kind of image has a zero byte.
    call("cuModuleLoadData", |system| load(system, module, unsafe { c_string(image.cast()) }?))
}

/// The options only tune the compiler or ask for its log, which stays empty.
///
/// # Safety
/// See [`cuModuleLoadData`].
#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadDataEx(
    module: Out<Handle<LoadedModule>>,
    image: *const c_void,
    _option_count: c_uint,
    _options: *mut c_int,
    _option_values: *mut *mut c_void,
) -> Code {
    // SAFETY: either kind of image has a zero byte.
    call("cuModuleLoadDataEx", |system| load(system, module, unsafe { c_string(image.cast()) }?))
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle<LoadedModule>) -> Code {
    call("cuModuleUnload", |system| {
        let queued = system.tasks.outstanding_in(system.modules.get(module)?.context);
        system.finish(&queued)?;
        system.functions.retain(|function| function.module != module);
        system.modules.remove(module).map(drop)
    })
}

/// # Safety
/// `name` must end with a zero byte.
#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn cuModuleGetFunction(
    out: Out<Handle<Function>>,
    module: Handle<LoadedModule>,
    name: *const c_char,
) -> Code {
    call("cuModuleGetFunction", |system| {
        // SAFETY: the caller vouches for the terminator.
        let name = String::from_utf8_lossy(unsafe { c_string(name) }?);
        let kernel = Arc::clone(system.modules.get(module)?.module.kernel(&name).map_err(|_| Status::NOT_FOUND)?);
        let known = system.functions.iter().find(|(_, function)| Arc::ptr_eq(&function.kernel, &kernel));
        let known = known.map(|(handle, _)| handle);
        put(out, known.unwrap_or_else(|| system.functions.insert(Function { module, kernel, shared_opt_in: None })))
    })
}

fn unknown_attribute(attribute: c_int) -> DriverResult {
    Err(Rule::NotEmulated.broken(format_args!("function attribute {attribute}")))
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(value: Out<c_int>, attribute: c_int, function: Handle<Function>) -> Code {
    call("cuFuncGetAttribute", |system| {
        let Function { kernel, shared_opt_in, .. } = system.functions.get(function)?;
        let default_dynamic = Architecture::DEFAULT_SHARED_BYTES.saturating_sub(kernel.static_shared_bytes());
        let known = match attribute {
            MAX_THREADS_PER_BLOCK => kernel.max_threads_per_block() as usize,
            SHARED_SIZE_BYTES => kernel.static_shared_bytes(),
            LOCAL_SIZE_BYTES => kernel.local_bytes(),
            MAX_DYNAMIC_SHARED_SIZE_BYTES => shared_opt_in.unwrap_or(default_dynamic),
            _ => return unknown_attribute(attribute),
        };
        put(value, known as c_int)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle<Function>, attribute: c_int, value: c_int) -> Code {
    call("cuFuncSetAttribute", |system| {
        let limit = system.settings.architecture.max_shared_bytes();
        let function = system.functions.get_mut(function)?;
        match attribute {
            MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                let bytes =
                    usize::try_from(value).ok().filter(|bytes| bytes + function.kernel.static_shared_bytes() <= limit);
                function.shared_opt_in = Some(bytes.ok_or(Status::INVALID_VALUE)?);
                Ok(())
            }
            PREFERRED_SHARED_MEMORY_CARVEOUT => Ok(()),
            _ => unknown_attribute(attribute),
        }
    })
}

/// # Safety
/// `arguments` must hold a pointer to the value of each parameter of `kernel`.
unsafe fn copy_arguments(kernel: &Kernel, arguments: *const *const u8) -> DriverResult<Vec<Vec<u8>>> {
    let mut values = Vec::new();
    for (index, size) in kernel.param_sizes().enumerate() {
        // SAFETY: the caller vouches for one pointer for each parameter.
        let value = if arguments.is_null() { std::ptr::null() } else { unsafe { *arguments.add(index) } };
        Rule::InvalidCall.require(!value.is_null(), format_args!("argument {index} is missing"))?;
        // SAFETY: the caller vouches that it leads to a value of the parameter's size.
        values.push(unsafe { std::slice::from_raw_parts(value, size) }.to_vec());
    }
    Ok(values)
}

/// # Safety
/// See [`copy_arguments`].
#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn cuLaunchKernel(
    function: Handle<Function>,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    dynamic_shared_bytes: c_uint,
    stream: Handle<Stream>,
    arguments: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Code {
    call("cuLaunchKernel", |system| {
        Rule::NotEmulated.require(extra.is_null(), "arguments passed through `extra`")?;
        let &Function { module, ref kernel, shared_opt_in } = system.functions.get(function)?;
        let owner = ("the function", system.modules.get(module)?.context);
        system.same_context(owner, ("the calling thread", system.current_context()?))?;
        system.same_context(owner, ("the stream", system.stream_context(stream)?))?;
        let launch = Launch {
            dynamic_shared_bytes: dynamic_shared_bytes as usize,
            shared_opt_in,
            device: Some(system.settings.architecture),
            ..Launch::new([grid_x, grid_y, grid_z], [block_x, block_y, block_z])
        };
        kernel.check_limits(&launch)?;
        // SAFETY: the contract is the same.
        let params = unsafe { copy_arguments(kernel, arguments.cast()) }?;
        let command = StreamCommand::Launch { module, kernel: Arc::clone(kernel), launch, params };
        system.enqueue(stream, command).map(drop)
    })
}
