//! Asks NVML how the GPUs are wired: their slots, their places in the PCIe tree, and their NVLinks.

use super::driver::GpuProperties;
use super::library::{QueryError, call, open, string_in};
use crate::PhysicalLink;
use crate::matrix::CommonAncestor;
use libloading::Library;
use std::ffi::{CString, c_char, c_int, c_uint, c_void};

const NVML_NVLINK_MAX_LINKS: c_uint = 36;
const NVML_NVLINK_DEVICE_TYPE_SWITCH: c_int = 2;

/// How one GPU is connected. The lists have an entry for every GPU.
pub(super) struct GpuWiring {
    pub ancestors: Vec<CommonAncestor>,
    /// How many NVLinks run straight to each GPU.
    pub direct_nvlinks: Vec<u32>,
    /// How many NVLinks run to NVSwitches.
    pub switched_nvlinks: u32,
    /// Its PCIe link, at the best generation and lane count of its slot.
    pub slot: Option<PhysicalLink>,
}

/// `nvmlDevice_t`.
type Handle = *mut c_void;

/// `nvmlPciInfo_t`.
#[repr(C)]
#[derive(Default)]
struct PciInfo {
    short_bus_id: [u8; 16],
    numbers: [c_uint; 5],
    bus_id: [u8; 32],
}

/// The wiring of each of `gpus`, or none if NVML is not installed.
pub(super) fn wiring(gpus: &[GpuProperties]) -> Result<Option<Vec<GpuWiring>>, QueryError> {
    let Some(nvml) = open("libnvidia-ml.so.1") else { return Ok(None) };
    call!(nvml, nvmlInit_v2())?;
    // NVML is shut down even if a query fails.
    let wiring = query_all(nvml, gpus);
    call!(nvml, nvmlShutdown())?;
    wiring.map(Some)
}

fn query_all(nvml: &Library, gpus: &[GpuProperties]) -> Result<Vec<GpuWiring>, QueryError> {
    let mut handles = Vec::new();
    for gpu in gpus {
        handles.push(handle_at(nvml, &gpu.bus_id)?);
    }
    handles.iter().map(|&gpu| query_gpu(nvml, gpu, &handles)).collect()
}

fn handle_at(nvml: &Library, bus_id: &str) -> Result<Handle, QueryError> {
    let bus_id = CString::new(bus_id).unwrap_or_default();
    let mut handle = std::ptr::null_mut();
    call!(nvml, nvmlDeviceGetHandleByPciBusId_v2(bus_id.as_ptr() => *const c_char, &mut handle => *mut Handle))?;
    Ok(handle)
}

fn query_gpu(nvml: &Library, gpu: Handle, all_gpus: &[Handle]) -> Result<GpuWiring, QueryError> {
    let mut wiring = GpuWiring {
        slot: slot(nvml, gpu),
        ancestors: Vec::new(),
        direct_nvlinks: vec![0; all_gpus.len()],
        switched_nvlinks: 0,
    };
    for &other in all_gpus {
        wiring.ancestors.push(common_ancestor(nvml, gpu, other)?);
    }
    for link in (0..NVML_NVLINK_MAX_LINKS).filter(|&link| is_active(nvml, gpu, link)) {
        if leads_to_switch(nvml, gpu, link) {
            wiring.switched_nvlinks += 1;
        } else if let Ok(peer) = remote_gpu(nvml, gpu, link)
            && let Some(index) = all_gpus.iter().position(|&known| known == peer)
        {
            wiring.direct_nvlinks[index] += 1;
        }
    }
    Ok(wiring)
}

fn slot(nvml: &Library, gpu: Handle) -> Option<PhysicalLink> {
    let mut generation = 0;
    let mut lanes = 0;
    call!(nvml, nvmlDeviceGetMaxPcieLinkGeneration(gpu => Handle, &mut generation => *mut c_uint)).ok()?;
    call!(nvml, nvmlDeviceGetMaxPcieLinkWidth(gpu => Handle, &mut lanes => *mut c_uint)).ok()?;
    (generation > 0 && lanes > 0).then(|| PhysicalLink::pcie(generation, lanes))
}

fn common_ancestor(nvml: &Library, gpu: Handle, other: Handle) -> Result<CommonAncestor, QueryError> {
    // This is an `nvmlGpuTopologyLevel_t`, whose values go up in tens.
    let mut level = 0;
    if other != gpu {
        call!(nvml, nvmlDeviceGetTopologyCommonAncestor(gpu => Handle, other => Handle, &mut level => *mut c_int))?;
    }
    Ok(match level {
        ..=10 => CommonAncestor::Switch,
        11..=20 => CommonAncestor::Switches,
        21..=30 => CommonAncestor::HostBridge,
        31..=40 => CommonAncestor::NumaNode,
        _ => CommonAncestor::System,
    })
}

/// A GPU answers questions about the NVLinks that it does not have with an error.
fn is_active(nvml: &Library, gpu: Handle, link: c_uint) -> bool {
    let mut state = 0;
    let status = call!(nvml, nvmlDeviceGetNvLinkState(gpu => Handle, link => c_uint, &mut state => *mut c_int));
    status.is_ok() && state != 0
}

fn leads_to_switch(nvml: &Library, gpu: Handle, link: c_uint) -> bool {
    let mut kind = 0;
    let status =
        call!(nvml, nvmlDeviceGetNvLinkRemoteDeviceType(gpu => Handle, link => c_uint, &mut kind => *mut c_int));
    status.is_ok() && kind == NVML_NVLINK_DEVICE_TYPE_SWITCH
}

fn remote_gpu(nvml: &Library, gpu: Handle, link: c_uint) -> Result<Handle, QueryError> {
    let mut remote = PciInfo::default();
    call!(nvml, nvmlDeviceGetNvLinkRemotePciInfo_v2(gpu => Handle, link => c_uint, &mut remote => *mut PciInfo))?;
    handle_at(nvml, &string_in(&remote.bus_id))
}
