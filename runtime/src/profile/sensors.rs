//! Reads the GPUs' sensors from NVIDIA's management library, NVML. The declarations follow `nvml.h`.
//!
//! A profile does without whatever is missing: the library, one of its functions, or a GPU's sensor.

use super::Sensors;
use crate::cuda::driver::CudaDriver;
use libloading::Library;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

/// An `nvmlDevice_t`.
type NvmlDevice = *mut c_void;
/// An `nvmlReturn_t`.
type NvmlStatus = c_int;
const SUCCESS: NvmlStatus = 0;
/// `NVML_TEMPERATURE_GPU`.
const DIE_SENSOR: c_int = 0;

/// An `nvmlUtilization_t`, in percent.
#[derive(Default)]
#[repr(C)]
struct NvmlUtilization {
    cores: c_uint,
    memory: c_uint,
}

struct NvmlApi {
    init: unsafe extern "C" fn() -> NvmlStatus,
    shutdown: Option<unsafe extern "C" fn() -> NvmlStatus>,
    device_by_bus_id: Option<unsafe extern "C" fn(*const c_char, *mut NvmlDevice) -> NvmlStatus>,
    utilization: Option<unsafe extern "C" fn(NvmlDevice, *mut NvmlUtilization) -> NvmlStatus>,
    temperature: Option<unsafe extern "C" fn(NvmlDevice, c_int, *mut c_uint) -> NvmlStatus>,
    power: Option<unsafe extern "C" fn(NvmlDevice, *mut c_uint) -> NvmlStatus>,
}

static NVML: LazyLock<Option<NvmlApi>> = LazyLock::new(NvmlApi::load);

impl NvmlApi {
    fn load() -> Option<Self> {
        // SAFETY: loading NVIDIA's library runs only its initialisers.
        let library = unsafe { Library::new("libnvidia-ml.so.1") }.ok()?;
        // It starts threads, so it cannot be unloaded safely.
        let library: &Library = Box::leak(Box::new(library));
        // SAFETY: each type is that of the function in `nvml.h`, and the library stays loaded for good.
        unsafe {
            Some(Self {
                init: *library.get("nvmlInit_v2").ok()?,
                shutdown: library.get("nvmlShutdown").ok().map(|symbol| *symbol),
                device_by_bus_id: library.get("nvmlDeviceGetHandleByPciBusId_v2").ok().map(|symbol| *symbol),
                utilization: library.get("nvmlDeviceGetUtilizationRates").ok().map(|symbol| *symbol),
                temperature: library.get("nvmlDeviceGetTemperature").ok().map(|symbol| *symbol),
                power: library.get("nvmlDeviceGetPowerUsage").ok().map(|symbol| *symbol),
            })
        }
    }

    fn device(&self, bus_id: &CStr) -> Option<NvmlDevice> {
        let mut device = std::ptr::null_mut();
        // SAFETY: the id ends in a zero byte, and the call writes one handle.
        let status = unsafe { self.device_by_bus_id?(bus_id.as_ptr(), &raw mut device) };
        (status == SUCCESS).then_some(device)
    }

    /// The share of the time in which a kernel was running.
    fn utilisation(&self, device: NvmlDevice) -> Option<f64> {
        let mut percent = NvmlUtilization::default();
        // SAFETY: the handle is NVML's, and the call writes one structure.
        let status = unsafe { self.utilization?(device, &raw mut percent) };
        (status == SUCCESS).then(|| f64::from(percent.cores) / 100.0)
    }

    fn degrees_celsius(&self, device: NvmlDevice) -> Option<f64> {
        let mut degrees = 0;
        // SAFETY: the handle is NVML's, and the call writes one integer.
        let status = unsafe { self.temperature?(device, DIE_SENSOR, &raw mut degrees) };
        (status == SUCCESS).then(|| f64::from(degrees))
    }

    fn watts(&self, device: NvmlDevice) -> Option<f64> {
        let mut milliwatts = 0;
        // SAFETY: the handle is NVML's, and the call writes one integer.
        let status = unsafe { self.power?(device, &raw mut milliwatts) };
        (status == SUCCESS).then(|| f64::from(milliwatts) / 1e3)
    }
}

/// Keeps NVML initialised.
pub struct SensorReader {
    api: &'static NvmlApi,
    /// By CUDA's ordinal.
    devices: Vec<Option<NvmlDevice>>,
}

impl SensorReader {
    pub fn open() -> Option<Self> {
        let api = NVML.as_ref()?;
        let driver = CudaDriver::open().ok()?;
        // SAFETY: it takes nothing, and NVML counts how often it has been initialised.
        if unsafe { (api.init)() } != SUCCESS {
            return None;
        }
        // NVML numbers GPUs in its own way, so each is found by its PCI address.
        let mut devices = Vec::new();
        for ordinal in 0..driver.gpus {
            let bus_id = driver.gpu(ordinal).ok().and_then(|gpu| gpu.pci_bus_id());
            devices.push(bus_id.and_then(|bus_id| api.device(&bus_id)));
        }
        Some(Self { api, devices })
    }

    pub fn read(&self, ordinal: usize) -> Sensors {
        let Some(&Some(device)) = self.devices.get(ordinal) else { return Sensors::default() };
        Sensors {
            utilisation: self.api.utilisation(device),
            temperature_c: self.api.degrees_celsius(device),
            power_w: self.api.watts(device),
        }
    }
}

impl Drop for SensorReader {
    fn drop(&mut self) {
        if let Some(shutdown) = self.api.shutdown {
            // SAFETY: this balances the initialisation in `open`, and no handle is used after it.
            unsafe { shutdown() };
        }
    }
}
