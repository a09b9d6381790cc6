//! What NVML reports: the links among GPUs.

use super::{GpuReport, ProbeError, call, open};
use libloading::Library;
use std::ffi::{CString, c_char, c_int, c_uint, c_void};

/// The nearest thing above two PCIe devices, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ancestor {
    /// One PCIe switch.
    Switch,
    /// Several PCIe switches.
    Switches,
    HostBridge,
    /// One NUMA node, with several host bridges.
    Node,
    /// The interconnect between NUMA nodes.
    System,
}

/// How one GPU is connected. The lists have an entry for every GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wiring {
    pub ancestors: Vec<Ancestor>,
    /// How many NVLinks run straight to each GPU.
    pub direct_nvlinks: Vec<u32>,
    /// How many NVLinks run to NVSwitches.
    pub switched_nvlinks: u32,
    /// The best generation and lane count of its slot.
    pub pcie: Option<(u32, u32)>,
}

type Handle = *mut c_void;

/// `NVML_NVLINK_MAX_LINKS`.
const MOST_NVLINKS: c_uint = 36;

/// `NVML_NVLINK_DEVICE_TYPE_SWITCH`.
const SWITCH: c_int = 2;

/// `nvmlPciInfo_t`.
#[repr(C)]
#[derive(Default)]
struct PciInfo {
    short_bus_id: [u8; 16],
    numbers: [c_uint; 5],
    bus_id: [u8; 32],
}

/// The wiring of each of `gpus`, or none if NVML is not installed.
pub fn wiring(gpus: &[GpuReport]) -> Result<Option<Vec<Wiring>>, ProbeError> {
    let Some(nvml) = open("libnvidia-ml.so.1") else { return Ok(None) };
    call!(nvml, nvmlInit_v2())?;
    let handles: Result<Vec<_>, _> = gpus.iter().map(|gpu| handle(nvml, &gpu.bus_id)).collect();
    let wiring = handles.and_then(|handles| handles.iter().map(|&gpu| connections(nvml, gpu, &handles)).collect());
    call!(nvml, nvmlShutdown())?;
    wiring.map(Some)
}

fn handle(nvml: &Library, bus_id: &str) -> Result<Handle, ProbeError> {
    let (bus_id, mut handle) = (CString::new(bus_id).unwrap_or_default(), std::ptr::null_mut());
    call!(nvml, nvmlDeviceGetHandleByPciBusId_v2(bus_id.as_ptr() => *const c_char, &mut handle => *mut Handle))?;
    Ok(handle)
}

fn connections(nvml: &Library, gpu: Handle, all: &[Handle]) -> Result<Wiring, ProbeError> {
    let ancestor = |&other: &Handle| {
        let mut level = 0;
        if other != gpu {
            call!(nvml, nvmlDeviceGetTopologyCommonAncestor(gpu => Handle, other => Handle, &mut level => *mut c_int))?;
        }
        Ok(match level {
            ..=10 => Ancestor::Switch,
            11..=20 => Ancestor::Switches,
            21..=30 => Ancestor::HostBridge,
            31..=40 => Ancestor::Node,
            _ => Ancestor::System,
        })
    };
    let (mut generation, mut lanes) = (0, 0);
    let slot = call!(nvml, nvmlDeviceGetMaxPcieLinkGeneration(gpu => Handle, &mut generation => *mut c_uint))
        .and(call!(nvml, nvmlDeviceGetMaxPcieLinkWidth(gpu => Handle, &mut lanes => *mut c_uint)));
    let mut wiring = Wiring {
        ancestors: all.iter().map(ancestor).collect::<Result<_, _>>()?,
        direct_nvlinks: vec![0; all.len()],
        switched_nvlinks: 0,
        pcie: (slot.is_ok() && generation > 0 && lanes > 0).then_some((generation, lanes)),
    };
    // A GPU answers questions about the NVLinks that it does not have with an error.
    for link in 0..MOST_NVLINKS {
        let (mut active, mut far_type, mut far) = (0, 0, PciInfo::default());
        let state = call!(nvml, nvmlDeviceGetNvLinkState(gpu => Handle, link => c_uint, &mut active => *mut c_int));
        if state.is_err() || active == 0 {
            continue;
        }
        let typed = call!(nvml, nvmlDeviceGetNvLinkRemoteDeviceType(gpu => Handle, link => c_uint, &mut far_type => *mut c_int));
        if typed.is_ok() && far_type == SWITCH {
            wiring.switched_nvlinks += 1;
            continue;
        }
        let peer =
            call!(nvml, nvmlDeviceGetNvLinkRemotePciInfo_v2(gpu => Handle, link => c_uint, &mut far => *mut PciInfo))
                .and_then(|()| handle(nvml, &super::text(&far.bus_id)));
        if let Some(peer) = peer.ok().and_then(|peer| all.iter().position(|&known| known == peer)) {
            wiring.direct_nvlinks[peer] += 1;
        }
    }
    Ok(wiring)
}
