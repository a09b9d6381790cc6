//! `tg topo time`: the predicted time of one collective over a whole topology.

use serde_json::json;
use std::io::{self, Write};
use tg_ir::quantity::Quantity;
use tg_ir::units::{Bandwidth, Bytes};
use tg_passes::cost::{self, Algorithm, Collective, Fabric};
use tg_topology::Topology;
use tg_topology::assignment::assign_devices;

/// The collectives, under the names that nccl-tests has for them too.
const COLLECTIVES: [(&str, Collective); 5] = [
    ("all_reduce", Collective::AllReduce),
    ("all_gather", Collective::AllGather),
    ("reduce_scatter", Collective::ReduceScatter),
    ("all_to_all", Collective::AllToAll),
    ("alltoall", Collective::AllToAll),
];

pub(super) fn collective(name: &str) -> Result<Collective, String> {
    let found = COLLECTIVES.iter().find(|(known, _)| *known == name.replace('-', "_"));
    found
        .map(|(_, collective)| *collective)
        .ok_or_else(|| "it may be all_reduce, all_gather, reduce_scatter or all_to_all".into())
}

/// A size with a unit, a plain count of bytes, or one with the binary suffix K, M or G of nccl-tests.
pub(crate) fn size(text: &str) -> Result<Bytes, String> {
    let spelt = match text.chars().next_back() {
        _ if text == "0" => return Ok(Bytes(0)),
        Some('0'..='9') => format!("{text} B"),
        Some('K' | 'M' | 'G' | 'k' | 'm' | 'g') => text.to_uppercase() + "iB",
        _ => text.into(),
    };
    Bytes::read(&spelt).map_err(|error| format!("{error}; {}", error.help))
}

pub(super) fn report(
    topology: &Topology,
    collective: Collective,
    bytes: Bytes,
    json: bool,
    out: &mut dyn Write,
) -> io::Result<()> {
    let devices: Vec<_> = topology.device_ids().collect();
    let fabric = Fabric::new(topology, &[assign_devices(topology, &devices, &[devices.len()], &[bytes])]);
    let (chosen, time) = fabric.library_time(collective, bytes);
    let timed = |algorithm| Some((algorithm, fabric.collective_time(collective, algorithm, bytes)?));
    let all = Algorithm::ALL.into_iter().filter_map(timed);
    let basis = cost::basis(topology);
    if json {
        let all: Vec<_> =
            all.map(|(algorithm, time)| json!({ "algorithm": algorithm.to_string(), "time_s": time })).collect();
        let report = json!({ "time_s": time, "algorithm": chosen.to_string(), "basis": basis, "algorithms": all });
        return writeln!(out, "{report}");
    }
    writeln!(out, "{time} ({chosen}) for {bytes} on {}\nPredicted from {basis}.", super::show::title(topology))?;
    if devices.len() > 1 {
        writeln!(out, "\n  algorithm        time   bytes/time")?;
        for (algorithm, time) in all {
            writeln!(out, "  {algorithm:9}{time:>12}{:>13}", Bandwidth(bytes.0 as f64 / time.0))?;
        }
    }
    Ok(())
}
