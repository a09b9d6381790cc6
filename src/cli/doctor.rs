//! `tg doctor` and `--version`: what this build is, and what it finds on this machine.

use super::{Outcome, answer};
use crate::Topology;
use serde_json::json;
use tg_ir::spelling::printable;
use tg_runtime::doctor::{self, Finding};

pub fn version() -> String {
    let formats = format!(
        "{}, topology {}, lock {}",
        tg_runtime::cli::formats(),
        crate::topo::VERSION,
        tg_ir::text::lock::VERSION
    );
    let (tuning, text) = (crate::tune::VERSION, tg_ir::text::VERSION);
    format!(
        "{}\nLLVM {}\nformats: {formats}, tuning {tuning}, text IR {text}",
        env!("CARGO_PKG_VERSION"),
        tg_backends::llvm_version()
    )
}

fn cpu() -> Finding {
    let topology = Topology::preset("cpu:1").map_err(|error| error.to_string())?;
    let tg_topology::Processor::Cpu { threads, vector_bytes, .. } = topology.device(crate::DeviceId(0)).processor
    else {
        unreachable!("the preset is a CPU")
    };
    let features = tg_backends::Cpu::of(vector_bytes).features();
    match features.iter().find(|feature| !doctor::has_feature(feature)) {
        Some(feature) => Err(format!("it lacks {feature}")),
        None => Ok(format!("{threads} threads, with {}", features.join(", "))),
    }
}

/// All of it is optional for planning, so nothing that is missing is a failure.
pub fn run(is_json: bool) -> Outcome {
    let findings = [
        ("cpu", cpu(), "plans can be made here, and not run"),
        ("driver", doctor::driver(), "plans for GPUs can be made here, and not run"),
        ("nccl", doctor::nccl(), "GPUs of one machine exchange by copies instead"),
        ("cublas", doctor::cublas(), "tuned plans use tg's own matmuls instead"),
        ("mpi", doctor::mpi(), "it is needed only to run on several hosts"),
        ("ptxas", tg_backends::ptxas_version(), "the driver compiles a plan's PTX when it is loaded"),
    ];
    let field = |(name, finding, _): &(&str, Finding, _)| {
        let (Ok(detail) | Err(detail)) = finding;
        (name.to_string(), json!({ "found": finding.is_ok(), "detail": detail }))
    };
    let line = |(name, finding, otherwise): &(&str, Finding, &str)| match finding {
        Ok(detail) => format!("{name:8}found    {}\n", printable(detail)),
        Err(cause) => format!("{name:8}missing  {}\n{:17}{otherwise}\n", printable(cause), ""),
    };
    let text = || format!("tg {}\n\n{}", version(), findings.iter().map(line).collect::<String>());
    answer(is_json, || findings.iter().map(field).chain([("version".into(), version().into())]).collect(), text)
}
