//! Asks the CUDA driver what GPUs this machine has.

use super::library::{QueryError, call, open, string_in};
use libloading::Library;
use std::ffi::{c_char, c_int, c_uint};
use tg_ir::units::{Bandwidth, Bytes};

const CUDA_ERROR_STUB_LIBRARY: c_int = 34;
const CUDA_ERROR_NO_DEVICE: c_int = 100;

/// The size of the buffers that the driver writes names into.
const STRING_BYTES: c_int = 256;

/// What the driver says of one GPU.
pub(super) struct GpuProperties {
    pub name: String,
    pub bus_id: String,
    pub memory: Bytes,
    /// 80 for compute capability 8.0.
    pub capability: u32,
    pub multiprocessors: u32,
    /// The most shared memory that one block can opt in to.
    pub shared_bytes: Bytes,
    /// The peak clock of the multiprocessors, if the driver tells it.
    pub clock_hertz: Option<f64>,
    /// From the memory's clock and width, if the driver tells them.
    pub memory_bandwidth: Option<Bandwidth>,
}

/// Values of `CUdevice_attribute`.
#[derive(Clone, Copy)]
enum DeviceAttribute {
    ClockKilohertz = 13,
    Multiprocessors = 16,
    MemoryKilohertz = 36,
    MemoryBusBits = 37,
    CapabilityMajor = 75,
    CapabilityMinor = 76,
    SharedBytesOptIn = 97,
}

/// The GPUs that this process may use, in CUDA's order. There are none if there is no driver.
pub(super) fn gpus() -> Result<Vec<GpuProperties>, QueryError> {
    let Some(driver) = open("libcuda.so.1") else { return Ok(Vec::new()) };
    match call!(driver, cuInit(0 => c_uint)) {
        Err(QueryError::Failed { status: CUDA_ERROR_STUB_LIBRARY | CUDA_ERROR_NO_DEVICE, .. }) => return Ok(Vec::new()),
        result => result?,
    }
    let mut count = 0;
    call!(driver, cuDeviceGetCount(&mut count => *mut c_int))?;
    let mut gpus = Vec::new();
    for ordinal in 0..count {
        let mut handle = 0;
        call!(driver, cuDeviceGet(&mut handle => *mut c_int, ordinal => c_int))?;
        gpus.push(DriverDevice { driver, handle }.properties()?);
    }
    Ok(gpus)
}

/// A `CUdevice`.
#[derive(Clone, Copy)]
struct DriverDevice {
    driver: &'static Library,
    handle: c_int,
}

impl DriverDevice {
    fn properties(self) -> Result<GpuProperties, QueryError> {
        let Self { driver, handle } = self;
        let mut memory = 0;
        call!(driver, cuDeviceTotalMem_v2(&mut memory => *mut usize, handle => c_int))?;

        let mut name = [0u8; STRING_BYTES as usize];
        let buffer = name.as_mut_ptr().cast();
        call!(driver, cuDeviceGetName(buffer => *mut c_char, STRING_BYTES => c_int, handle => c_int))?;

        // Only NVML needs the address, and it is done without where a driver has none to give.
        let mut bus_id = [0u8; STRING_BYTES as usize];
        let buffer = bus_id.as_mut_ptr().cast();
        _ = call!(driver, cuDeviceGetPCIBusId(buffer => *mut c_char, STRING_BYTES => c_int, handle => c_int));

        let major = self.attribute(DeviceAttribute::CapabilityMajor)?;
        let minor = self.attribute(DeviceAttribute::CapabilityMinor)?;
        Ok(GpuProperties {
            name: string_in(&name),
            bus_id: string_in(&bus_id),
            memory: Bytes(memory as u64),
            capability: 10 * major + minor,
            multiprocessors: self.attribute(DeviceAttribute::Multiprocessors)?,
            shared_bytes: Bytes(self.attribute(DeviceAttribute::SharedBytesOptIn)?.into()),
            clock_hertz: self.optional_attribute(DeviceAttribute::ClockKilohertz).map(|kilohertz| kilohertz * 1e3),
            memory_bandwidth: self.memory_bandwidth(),
        })
    }

    fn attribute(self, attribute: DeviceAttribute) -> Result<u32, QueryError> {
        let Self { driver, handle } = self;
        let mut value = 0;
        call!(driver, cuDeviceGetAttribute(&mut value => *mut c_int, attribute as c_int => c_int, handle => c_int))?;
        Ok(value.unsigned_abs())
    }

    /// An attribute that a driver may refuse, or give as zero.
    fn optional_attribute(self, attribute: DeviceAttribute) -> Option<f64> {
        self.attribute(attribute).ok().filter(|&value| value > 0).map(f64::from)
    }

    fn memory_bandwidth(self) -> Option<Bandwidth> {
        let kilohertz = self.optional_attribute(DeviceAttribute::MemoryKilohertz)?;
        let bus_bits = self.optional_attribute(DeviceAttribute::MemoryBusBits)?;
        // The memory transfers on both edges of its clock.
        Some(Bandwidth(2.0 * kilohertz * 1e3 * bus_bits / 8.0))
    }
}
