//! Describes a topology in text and in JSON.

use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use std::io::{self, Write};
use tg_ir::ids::DeviceId;
use tg_passes::cost;
use tg_topology::{Device, GpuSpec, Link, Machine, Preset, Processor, Topology};

/// The text shows the matrix of this many devices at most.
const MOST_COLUMNS: usize = 16;

/// JSON has figures for every pair of devices, so it is refused beyond this many.
pub(super) const MOST_IN_JSON: usize = 16384;

pub(super) fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The topology's name and size.
pub(super) fn title(topology: &Topology) -> String {
    let (devices, machines) = (plural(topology.device_count(), "device"), plural(topology.machine_count(), "machine"));
    format!("{}: {devices} on {machines}", topology.name())
}

fn figures(device: &Device) -> String {
    let speeds = &device.speeds;
    let mut figures = vec![format!("{} at {}", device.memory, speeds.memory), format!("f32 {}", speeds.f32)];
    figures.extend(speeds.tensor.map(|rate| format!("tensor {rate}")));
    figures.push(match device.processor {
        Processor::Cpu { threads, .. } => plural(threads as usize, "thread"),
        Processor::Cuda { capability, .. } => format!("sm_{capability}"),
    });
    figures.extend(device.weight.map(|weight| format!("weight {weight}")));
    figures.join(", ")
}

/// Each distinct link of a machine, with how many there are.
pub(super) fn link_counts(machine: &Machine) -> Vec<(&Link, usize)> {
    let mut counts: Vec<(&Link, usize)> = Vec::new();
    for (_, _, link) in machine.links() {
        match counts.iter_mut().find(|(known, _)| {
            (known.kind, known.bandwidth, known.latency) == (link.kind, link.bandwidth, link.latency)
        }) {
            Some((_, count)) => *count += 1,
            None => counts.push((link, 1)),
        }
    }
    counts.sort_by(|a, b| b.0.bandwidth.0.total_cmp(&a.0.bandwidth.0));
    counts
}

pub(super) fn list(out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "Presets, for `-t NAME` or `-t NAME:DEVICES`")?;
    Preset::ALL.iter().try_for_each(|preset| writeln!(out, "  {:16}{}", preset.name, preset.summary()))?;
    writeln!(out, "\nKinds of GPU, for `--gpu` and for topology files")?;
    GpuSpec::ALL.iter().try_for_each(|gpu| writeln!(out, "  {:16}{}", gpu.name, figures(&gpu.device())))
}

pub(super) fn list_json() -> Value {
    let presets = Preset::ALL.map(|preset| json!({ "name": preset.name, "summary": preset.summary() }));
    json!({ "presets": presets, "gpus": GpuSpec::ALL.map(|gpu| device_json(&gpu.device())) })
}

pub(super) fn text(topology: &Topology, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{}\nPredicted times rest on {}.", title(topology), cost::basis(topology))?;
    for (machine, copies) in topology.designs() {
        writeln!(out, "\n{} with", plural(copies, "machine"))?;
        for run in machine.devices().chunk_by(|a, b| a == b) {
            writeln!(out, "{:>5} × {}: {}", run.len(), run[0].kind, figures(&run[0]))?;
        }
        for (link, count) in link_counts(machine) {
            writeln!(out, "{count:>5} × {} link: {}, {}", link.kind, link.bandwidth, link.latency)?;
        }
    }
    if topology.device_count() == 1 {
        return Ok(());
    }
    let shown = || topology.device_ids().take(MOST_COLUMNS);
    let part =
        if shown().len() < topology.device_count() { format!(", for the first {MOST_COLUMNS}") } else { String::new() };
    writeln!(out, "\nGB/s from device to device, one way{part}; * marks a pair without peer access")?;
    let header: String = shown().map(|to| format!("{:>6} ", to.0)).collect();
    writeln!(out, "    {}", header.trim_end())?;
    for from in shown() {
        let cell = |to| {
            let rate = topology.path(from, to).bandwidth.0 / 1e9;
            let decimals = if rate < 1.0 { 3 } else { usize::from(rate < 100.0) };
            let mark = if topology.peer_access(from, to) { ' ' } else { '*' };
            if from == to { format!("{:>6} ", "·") } else { format!("{rate:>6.decimals$}{mark}") }
        };
        writeln!(out, "{:>4}{}", from.0, shown().map(cell).collect::<String>().trim_end())?;
    }
    Ok(())
}

fn device_json(device: &Device) -> Value {
    let mut value = json!({
        "kind": device.kind,
        "memory_bytes": device.memory,
        "memory_bytes_per_s": device.speeds.memory,
        "f32_flops_per_s": device.speeds.f32,
        "tensor_flops_per_s": device.speeds.tensor,
        "weight": device.weight,
    });
    match device.processor {
        Processor::Cpu { threads, .. } => value["threads"] = threads.into(),
        Processor::Cuda { capability, .. } => value["capability"] = capability.into(),
    }
    value
}

/// A figure for every ordered pair of devices, computed a row at a time.
struct Pairs<'a, T>(&'a Topology, fn(&Topology, DeviceId, DeviceId) -> T);

impl<T: Serialize> Serialize for Pairs<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(topology, figure) = self;
        let row = |from| topology.device_ids().map(|to| figure(topology, from, to)).collect::<Vec<_>>();
        serializer.collect_seq(topology.device_ids().map(row))
    }
}

#[derive(Serialize)]
struct Description<'a> {
    name: &'a str,
    basis: String,
    devices: Vec<Value>,
    bandwidth: Pairs<'a, f64>,
    latency_s: Pairs<'a, f32>,
    peer_access: Pairs<'a, bool>,
}

pub(super) fn json(topology: &Topology, out: &mut dyn Write) -> io::Result<()> {
    let device = |id| {
        let mut value = device_json(topology.device(id));
        value["machine"] = topology.locate(id).machine.into();
        value
    };
    let description = Description {
        name: topology.name(),
        basis: cost::basis(topology),
        devices: topology.device_ids().map(device).collect(),
        bandwidth: Pairs(
            topology,
            |all, from, to| if from == to { 0.0 } else { all.path(from, to).bandwidth.0.round() },
        ),
        latency_s: Pairs(topology, |all, from, to| all.path(from, to).latency.0 as f32),
        peer_access: Pairs(topology, Topology::peer_access),
    };
    serde_json::to_writer(&mut *out, &description)?;
    writeln!(out)
}
