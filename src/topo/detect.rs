//! Describes the machine that tg is running on.

use super::Error;
use super::matrix::{Card, Cell, Matrix};
use tg_ir::units::FlopRate;
use tg_runtime::probe::{self, Ancestor, GpuReport, ProbeError, Wiring};
use tg_topology::{Basis, GpuSpec, HostCpu, Link, Machine, Processor, TopologyError};

/// This machine's GPUs, or its processor if it has none. With `cpus`, it is its processor as that many devices.
pub(super) fn machine(cpus: Option<usize>) -> Result<Machine, Error> {
    let unanswered = |error: ProbeError| {
        Error::request(error, "check that `nvidia-smi` works, or pass `--cpu 1` to describe the processor instead")
    };
    let reports = if cpus.is_some() { Vec::new() } else { probe::gpus().map_err(unanswered)? };
    if reports.is_empty() {
        return match (cpus.unwrap_or(1), Machine::MAX_DEVICES) {
            (count, most) if (1..=most).contains(&count) => Ok(HostCpu::this().machine(count)),
            (count, most) => Err(TopologyError::DeviceCount { count: count.to_string(), most }.into()),
        };
    }
    let wiring = probe::wiring(&reports).map_err(unanswered)?;
    if wiring.is_none() && reports.len() > 1 {
        eprintln!("NVML is not installed, so the GPUs are taken to share one PCIe host bridge and to have no NVLinks");
    }
    Ok(assemble(&reports, wiring.as_deref()))
}

pub(super) fn assemble(reports: &[GpuReport], wiring: Option<&[Wiring]>) -> Machine {
    let cell = |a: usize, b: usize| match wiring {
        _ if a == b => Cell::Itself,
        None => Cell::Pcie(Ancestor::HostBridge),
        Some(wiring) => {
            match wiring[a].direct_nvlinks[b] + wiring[a].switched_nvlinks.min(wiring[b].switched_nvlinks) {
                0 => Cell::Pcie(wiring[a].ancestors[b]),
                count => Cell::NvLinks(count),
            }
        }
    };
    let rows = 0..reports.len();
    let cells = rows.clone().map(|a| rows.clone().map(|b| cell(a, b)).collect()).collect();
    let slot = |number: usize| wiring?[number].pcie.map(|(generation, lanes)| Link::pcie(generation, lanes));
    let cards: Vec<_> = reports.iter().enumerate().map(|(number, report)| card(report, slot(number))).collect();
    Matrix { nics: Vec::new(), cells, first_cores: vec![None; reports.len()] }.machine(&cards)
}

/// A GPU of the table keeps its datasheet's speeds. Another's follow from its clocks and from the most similar row.
fn card(report: &GpuReport, slot: Option<Link>) -> Card {
    let GpuReport { capability, multiprocessors, shared_bytes, .. } = *report;
    let known = GpuSpec::find(&report.name).ok();
    let Card { gpu, mut device, slot: usual } = known.unwrap_or_else(|| GpuSpec::like(capability)).into();
    if known.is_none() {
        let speeds = &mut device.speeds;
        let lanes = if capability <= 80 { 64.0 } else { 128.0 };
        let f32 = report.hertz.map_or(speeds.f32, |hertz| FlopRate(2.0 * lanes * f64::from(multiprocessors) * hertz));
        // Past the last data-centre row come graphics chips, whose tensor cores are far smaller.
        let tensor_ratio = if capability >= 120 { 2.0 } else { speeds.tensor.unwrap_or(speeds.f32).0 / speeds.f32.0 };
        (speeds.f32, speeds.tensor) = (f32, Some(f32 * tensor_ratio));
        speeds.memory = report.memory_bandwidth.unwrap_or(speeds.memory);
        device.kind = report.name.replace(char::is_control, " ");
        device.pcie_peer_access = !report.name.contains("GeForce");
        device.basis = Basis::Stated;
    }
    device.memory = report.memory;
    device.processor = Processor::Cuda { capability, multiprocessors, shared_bytes, tf32: false };
    Card { gpu, device, slot: slot.unwrap_or(usual) }
}
