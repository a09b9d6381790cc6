//! Reads a topology file. `docs/topologies.md` describes the format.

use super::error::Mistake;
use super::fields::{Field, Table};
use super::settings;
use std::ops::Range;
use tg_ir::units::Bandwidth;
use tg_topology::{Basis, ComponentId, ComponentKind, Device, GpuSpec, HostCpu, Interconnect, Link, LinkKind, Machine};
use tg_topology::{Processor, Server, Topology, TopologyError};
use toml::de::DeTable;

/// The version of the format.
pub const VERSION: usize = 1;

const WIRINGS: [&str; 4] = ["pcie", "pairs", "nvswitch", "custom"];

/// One device, as a file describes it.
#[derive(Clone)]
struct Described {
    device: Device,
    slot: Link,
    gpu: Option<GpuSpec>,
    span: Range<usize>,
}

/// The topology that `text` describes. It is called `name` unless it names itself.
pub(super) fn read(text: &str, name: &str) -> Result<Topology, Mistake> {
    let document = DeTable::parse(text).map_err(|error| {
        let help = "a topology is TOML, with units in quotes, or the output of `nvidia-smi topo -m`";
        Mistake::new(error.span().unwrap_or(0..0), error.message(), help)
    })?;
    let root = Table::root(&document);
    // A newer file may have keys that are unknown here, and its version explains them.
    if let Some(version) = root.get("version")
        && version.whole(1..=999)? != VERSION
    {
        let help = format!("this tg reads `version = {VERSION}`");
        return Err(version.mistake("this version of the format is unknown", help));
    }
    root.allow(&["version", "name", "machines"])?;
    root.require("version", &format!("version = {VERSION}"))?;
    let listed = root.require("machines", "[[machines]]")?;

    let (mut machines, mut spans) = (Vec::new(), Vec::new());
    for field in listed.items() {
        let table = field.table()?;
        table.allow(&["count", "devices", "wiring", "nics", "hosts", "switches", "links"])?;
        let devices = devices(&table)?;
        let copies = table.optional("count", |count| count.whole(1..=Topology::MAX_DEVICES / devices.len()))?;
        machines.push((machine(&table, &devices)?, copies.unwrap_or(1)));
        spans.push(devices.into_iter().map(|described| described.span).collect::<Vec<_>>());
    }
    let names: Vec<Machine> = machines.iter().map(|(machine, _)| machine.clone()).collect();
    Topology::new(root.optional("name", Field::text)?.unwrap_or(name), machines).map_err(|error| {
        let (design, device, problem) = match error {
            TopologyError::Disconnected { design, device } => {
                (design, device, "is disconnected from the other devices")
            }
            TopologyError::NoNetwork { design, device } => (design, device, "is disconnected from the other machines"),
            _ => return listed.mistake(&error, "list some machines, with no more devices than that in all"),
        };
        let name = &names[design].part(names[design].device_part(device)).name;
        Mistake::new(spans[design][device].clone(), format!("{name} {problem}"), error.help())
    })
}

fn devices(machine: &Table) -> Result<Vec<Described>, Mistake> {
    let listed = machine.require("devices", r#"devices = [{ kind = "h100", count = 8 }]"#)?;
    let mut groups = Vec::new();
    for field in listed.items() {
        let table = field.table()?;
        let count = table.optional("count", |count| count.whole(1..=Machine::MAX_DEVICES))?.unwrap_or(1);
        groups.push((gpu(&table)?, table, count));
    }
    if !(1..=Machine::MAX_DEVICES).contains(&groups.iter().map(|(_, _, count)| count).sum()) {
        let message = format!("a machine has from 1 to {} devices", Machine::MAX_DEVICES);
        return Err(listed.mistake(message, "list the devices of one machine here, and give the machine a `count`"));
    }
    let cpus = groups.iter().filter(|(gpu, ..)| gpu.is_none()).map(|(_, _, count)| count).sum();
    let mut devices = Vec::new();
    for (gpu, table, count) in groups {
        devices.extend(std::iter::repeat_n(device(&table, gpu, cpus)?, count));
    }
    Ok(devices)
}

/// The GPU that a device's `kind` names; none for `cpu`.
fn gpu(device: &Table) -> Result<Option<GpuSpec>, Mistake> {
    let field = device.require("kind", r#"kind = "h100""#)?;
    let kind = field.text()?;
    let kinds = std::iter::once("cpu").chain(GpuSpec::ALL.map(|gpu| gpu.name));
    let found = || GpuSpec::find(kind).map_err(|_| Mistake::unknown(field.span(), "kind of device", kind, kinds));
    (!kind.eq_ignore_ascii_case("cpu")).then(found).transpose()
}

/// A device of the table, or one of `cpus` shares of this host, with the figures that `table` changes.
fn device(table: &Table, gpu: Option<GpuSpec>, cpus: usize) -> Result<Described, Mistake> {
    let (mut device, mut slot) = match gpu {
        Some(gpu) => (gpu.device(), gpu.pcie()),
        None => {
            let host = HostCpu::this();
            (host.device(cpus), host.link(cpus))
        }
    };
    let own = vec!["kind", "count", "name", "weight", "slot", "measured"];
    let [build, speed] = [settings::build, settings::speed].map(|list| settings::keys(list(&mut device)));
    table.allow(&[own, build, speed].concat())?;

    settings::read(settings::build(&mut device), table)?;
    if let (Processor::Cpu { vector_bytes, .. }, Some(field)) = (device.processor, table.get("vector_bytes"))
        && !vector_bytes.is_power_of_two()
    {
        return Err(field.mistake("no processor has such vectors", "write 16 for NEON, 32 for AVX2 or 64 for AVX-512"));
    }
    if settings::read(settings::speed(&mut device), table)? {
        let measured = table.optional("measured", Field::flag)? == Some(true);
        device.basis = if measured { Basis::Measured } else { Basis::Stated };
    }
    device.kind = table.optional("name", Field::text)?.map_or(device.kind, String::from);
    device.weight = table.optional("weight", |weight| weight.real(0.001..=1000.0))?;
    slot.bandwidth = table.optional("slot", Field::quantity)?.unwrap_or(slot.bandwidth);
    Ok(Described { device, slot, gpu, span: table.span.clone() })
}

fn machine(table: &Table, devices: &[Described]) -> Result<Machine, Mistake> {
    // Taking PCIe for granted would silently leave out the NVLinks of such GPUs.
    if devices.iter().filter_map(|described| described.gpu).filter(|gpu| gpu.nvlinks > 0).count() > 1 {
        table.require("wiring", r#"wiring = "nvswitch"`, `"pairs"`, `"pcie"` or `"custom""#)?;
    }
    let interconnect = table.optional("wiring", |field| interconnect(field, devices))?;
    let mut machine = match interconnect.unwrap_or(Some(Interconnect::Direct(Vec::new()))) {
        Some(interconnect) => {
            if let Some(extra) = table.list("nics").get(1) {
                return Err(extra.mistake("these NICs are of a second kind", r#"that needs `wiring = "custom"`"#));
            }
            let nics = table.list("nics").pop().map(nics).transpose()?;
            let devices = devices.iter().map(|described| (described.device.clone(), described.slot)).collect();
            Server { devices, interconnect, nics }.build()
        }
        None => {
            let mut machine = Machine::default();
            for described in devices {
                machine.add_device(described.device.clone());
            }
            let groups = table.list("nics").into_iter().map(nics).collect::<Result<Vec<_>, _>>()?;
            for (number, port) in groups.into_iter().flat_map(|(count, port)| vec![port; count]).enumerate() {
                machine.add_nic(format!("nic{number}"), Some(port));
            }
            machine
        }
    };
    for field in table.list("hosts") {
        machine.add_host_bridge(unused_name(&machine, field)?);
    }
    for field in table.list("switches") {
        machine.add_switch(unused_name(&machine, field)?);
    }
    table.list("links").into_iter().try_for_each(|field| connect(&mut machine, &field.table()?))?;
    Ok(machine)
}

/// What `wiring` adds to the usual PCIe tree; none if there is to be no such tree.
fn interconnect(field: Field, devices: &[Described]) -> Result<Option<Interconnect>, Mistake> {
    let nvlink = |kind, devices: &[Described]| {
        let link = |described: &Described| match described.gpu {
            Some(gpu) if gpu.nvlinks > 0 => Ok(gpu.nvlink(kind, gpu.nvlinks)),
            _ => Err(field.mistake(format!("a {} has no NVLink", described.device.kind), r#"use `wiring = "pcie"`"#)),
        };
        let slower = |a: Link, b: Link| if b.bandwidth < a.bandwidth { b } else { a };
        devices[1..].iter().try_fold(link(&devices[0])?, |slowest, described| Ok(slower(slowest, link(described)?)))
    };
    Ok(match field.text()?.to_lowercase().as_str() {
        "pcie" => Some(Interconnect::Direct(Vec::new())),
        "pairs" => {
            let pair = |(i, pair)| Ok((2 * i, 2 * i + 1, nvlink(LinkKind::NvLink, pair)?));
            Some(Interconnect::Direct(devices.chunks_exact(2).enumerate().map(pair).collect::<Result<_, _>>()?))
        }
        "nvswitch" => Some(Interconnect::Switched(nvlink(LinkKind::NvSwitch, devices)?)),
        "custom" => None,
        _ => return Err(Mistake::unknown(field.span(), "wiring", field.text()?, WIRINGS)),
    })
}

fn nics(field: Field) -> Result<(usize, Link), Mistake> {
    let table = field.table()?;
    let port = link(&table, &["count"], true)?;
    Ok((table.optional("count", |count| count.whole(1..=Machine::MAX_DEVICES))?.unwrap_or(1), port))
}

/// The link in a table that may also have `other_keys`. It is of a kind that joins machines if it is a NIC's `port`.
fn link(table: &Table, other_keys: &[&str], port: bool) -> Result<Link, Mistake> {
    let optional = settings::keys(settings::link(&mut Link::pcie(3, 1)));
    table.allow(&[other_keys, &["kind", "bandwidth"], &optional].concat())?;
    let field = table.require("kind", if port { r#"kind = "infiniband""# } else { r#"kind = "pcie""# })?;
    let suits = |name: &&str| !port || name.parse().is_ok_and(LinkKind::is_network);
    let name = field.text()?;
    let kind = name.parse().ok().filter(|_| suits(&name)).ok_or_else(|| {
        let what = if port { "kind of network" } else { "kind of link" };
        Mistake::unknown(field.span(), what, name, LinkKind::NAMES.iter().copied().filter(suits))
    })?;
    let bandwidth: Bandwidth = table.require("bandwidth", r#"bandwidth = "400 Gb/s""#)?.quantity()?;
    let mut link = Link::new(kind, bandwidth);
    settings::read(settings::link(&mut link), table)?;
    Ok(link)
}

/// Adds a link from each part in `from` to the one in `to`.
fn connect(machine: &mut Machine, table: &Table) -> Result<(), Mistake> {
    let link = link(table, &["from", "to"], false)?;
    let to = part(machine, table.require("to", r#"to = "host0""#)?)?;
    for field in table.require("from", r#"from = ["gpu0", "gpu1"]"#)?.items() {
        let from = part(machine, field)?;
        if from == to {
            return Err(field.mistake("this link joins a part to itself", "name another part in `from` or `to`"));
        }
        if machine.links_of(from).any(|(far, known)| far == to && known.kind == link.kind) {
            let help = "a link carries both ways; write parallel links as one, with their total bandwidth";
            return Err(field.mistake(format!("these two parts already have a {} link", link.kind), help));
        }
        machine.connect(from, to, link);
    }
    Ok(())
}

fn part(machine: &Machine, field: Field) -> Result<ComponentId, Mistake> {
    let name = field.text()?;
    let parts = || machine.parts().filter(|(_, part)| part.kind != ComponentKind::Network);
    let found = parts().find(|(_, part)| part.name.eq_ignore_ascii_case(name)).map(|(id, _)| id);
    found.ok_or_else(|| Mistake::unknown(field.span(), "part", name, parts().map(|(_, part)| part.name.as_str())))
}

fn unused_name<'a>(machine: &Machine, field: Field<'a>) -> Result<&'a str, Mistake> {
    let name = field.text()?;
    match part(machine, field) {
        Ok(_) => Err(field.mistake(format!("there is already a part named {name:?}"), "give each its own name")),
        Err(_) => Ok(name),
    }
}
