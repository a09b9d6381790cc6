//! `tg topo time`: the predicted time of one collective over a whole topology.

use crate::report::topology::title;
use serde_json::{Value, json};
use std::io::{self, Write};
use tg_ir::plan::LibraryOp;
use tg_ir::units::{Bandwidth, Bytes, Seconds};
use tg_passes::cost::{self, Fabric, LibraryAlgorithm, LibraryChoice};
use tg_topology::Topology;
use tg_topology::assignment::assign_devices;

/// A collective, also under the name that nccl-tests has for it.
pub(super) fn parse_collective(name: &str) -> Result<LibraryOp, &'static str> {
    match name.replace('-', "_").as_str() {
        "all_reduce" => Ok(LibraryOp::AllReduce),
        "all_gather" => Ok(LibraryOp::AllGather),
        "reduce_scatter" => Ok(LibraryOp::ReduceScatter),
        "all_to_all" | "alltoall" => Ok(LibraryOp::AllToAll),
        _ => Err("it may be all_reduce, all_gather, reduce_scatter or all_to_all"),
    }
}

pub(super) struct CollectivePrediction<'a> {
    topology: &'a Topology,
    bytes: Bytes,
    /// The algorithm that a library would choose, and its time.
    chosen: LibraryAlgorithm,
    time: Seconds,
    /// Every algorithm that applies.
    algorithms: Vec<(LibraryAlgorithm, Seconds)>,
}

impl<'a> CollectivePrediction<'a> {
    pub fn new(topology: &'a Topology, collective: LibraryOp, bytes: Bytes) -> Self {
        let devices: Vec<_> = topology.device_ids().collect();
        let group = assign_devices(topology, &devices, &[devices.len()], &[bytes]);
        let fabric = Fabric::new(topology, &[group]);
        let LibraryChoice { algorithm: chosen, time } = fabric.library_choice(collective, bytes);
        let mut algorithms = Vec::new();
        for algorithm in LibraryAlgorithm::ALL {
            if let Some(time) = fabric.collective_time(collective, algorithm, bytes) {
                algorithms.push((algorithm, time));
            }
        }
        Self { topology, bytes, chosen, time, algorithms }
    }

    pub fn json(&self) -> Value {
        let algorithms = self
            .algorithms
            .iter()
            .map(|(algorithm, time)| json!({ "algorithm": algorithm.to_string(), "time_s": time }));
        json!({
            "time_s": self.time,
            "algorithm": self.chosen.to_string(),
            "basis": cost::basis(self.topology),
            "algorithms": algorithms.collect::<Value>(),
        })
    }

    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { topology, bytes, chosen, time, algorithms } = self;
        writeln!(out, "{time} ({chosen}) for {bytes} on {}", title(topology))?;
        writeln!(out, "Predicted from {}.", cost::basis(topology))?;
        if topology.device_count() > 1 {
            writeln!(out, "\n  algorithm        time   bytes/time")?;
            for (algorithm, time) in algorithms {
                writeln!(out, "  {algorithm:9}{time:>12}{:>13}", Bandwidth(bytes.0 as f64 / time.0))?;
            }
        }
        Ok(())
    }
}
