//! Writes a topology as a file that spells out every link.

use super::{file, settings};
use tg_ir::quantity::Quantity;
use tg_topology::{Basis, ComponentId, ComponentKind, Device, GpuSpec, Link, Machine, Processor, Topology};

/// The text of a topology file for `topology`. Its last machine is written whole, even if only part of it is in use.
pub fn to_toml(topology: &Topology) -> String {
    let mut lines = vec![format!("version = {}", file::VERSION), format!("name = {}", quoted(topology.name()))];
    for (machine, copies) in topology.designs() {
        lines.extend([
            String::new(),
            "[[machines]]".into(),
            format!("count = {copies}"),
            r#"wiring = "custom""#.into(),
        ]);
        for (key, kind) in [("hosts", ComponentKind::HostBridge), ("switches", ComponentKind::Switch)] {
            let names: Vec<_> = machine.parts().filter(|(_, p)| p.kind == kind).map(|(_, p)| quoted(&p.name)).collect();
            lines.extend((!names.is_empty()).then(|| format!("{key} = [{}]", names.join(", "))));
        }
        // A NIC whose port is unknown, as in the output of nvidia-smi, carries nothing and is left out.
        let nics = machine.parts().filter(|(_, part)| part.kind == ComponentKind::Nic);
        let (nics, ports): (Vec<ComponentId>, Vec<&Link>) =
            nics.filter_map(|(id, _)| Some((id, machine.port(id)?))).unzip();
        let ports = ports.chunk_by(|a, b| a == b).map(|run| format!("count = {}, {}", run.len(), link(run[0])));
        lines.extend(list("nics", ports.collect()));
        lines.extend(list("links", links(machine, &nics)));
        for run in machine.devices().chunk_by(|a, b| a == b) {
            lines.extend([String::new(), "[[machines.devices]]".into()]);
            lines.extend(device(run[0].clone(), run.len()));
        }
    }
    lines.join("\n") + "\n"
}

/// A TOML string. JSON's escapes are all valid there.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn list(key: &str, tables: Vec<String>) -> Option<String> {
    let rows: Vec<_> = tables.iter().map(|table| format!("    {{ {table} }},\n")).collect();
    (!rows.is_empty()).then(|| format!("{key} = [\n{}]", rows.concat()))
}

/// The links inside a machine. Equal links to one part are written together.
fn links(machine: &Machine, nics: &[ComponentId]) -> Vec<String> {
    let name = |id| match machine.part(id).kind {
        ComponentKind::Network => None,
        ComponentKind::Nic => nics.iter().position(|&nic| nic == id).map(|number| format!("\"nic{number}\"")),
        _ => Some(quoted(&machine.part(id).name)),
    };
    let mut stars: Vec<(Vec<String>, String, &Link)> = Vec::new();
    for (from, to, link) in machine.links().filter_map(|(from, to, link)| Some((name(from)?, name(to)?, link))) {
        match stars.iter_mut().find(|star| star.1 == to && star.2 == link) {
            Some(star) => star.0.push(from),
            None => stars.push((vec![from], to, link)),
        }
    }
    stars.into_iter().map(|(from, to, own)| format!("from = [{}], to = {to}, {}", from.join(", "), link(own))).collect()
}

fn link(link: &Link) -> String {
    let [own, usual] =
        [*link, Link::new(link.kind, link.bandwidth)].map(|mut link| settings::write(settings::link(&mut link)));
    let mut pairs = vec![format!("kind = \"{}\"", link.kind), format!("bandwidth = {:?}", link.bandwidth.written())];
    pairs.extend(own.into_iter().filter(|pair| !usual.contains(pair)));
    pairs.join(", ")
}

/// A GPU is written as its differences from a row of the table. A CPU device has no row, and is written in full,
/// except for speeds that are only typical.
fn device(mut device: Device, count: usize) -> Vec<String> {
    let figures = |device: &mut Device, with_speeds: bool| {
        let speeds = if with_speeds { settings::write(settings::speed(device)) } else { Vec::new() };
        [settings::write(settings::build(device)), speeds].concat()
    };
    let (kind, usual) = match device.processor {
        Processor::Cpu { .. } => ("cpu", Vec::new()),
        Processor::Cuda { capability, .. } => {
            let gpu = GpuSpec::find(&device.kind).unwrap_or_else(|_| GpuSpec::like(capability));
            (gpu.name, figures(&mut gpu.device(), true))
        }
    };
    let mut lines = vec![format!("kind = \"{kind}\""), format!("count = {count}")];
    lines.extend((device.kind != kind).then(|| format!("name = {}", quoted(&device.kind))));
    lines.extend(device.weight.map(|weight| format!("weight = {weight:?}")));
    lines.extend((device.basis == Basis::Measured).then(|| "measured = true".into()));
    let with_speeds = device.basis != Basis::Nominal;
    lines.extend(figures(&mut device, with_speeds).into_iter().filter(|line| !usual.contains(line)));
    lines
}
