//! `tg doctor` and `--version`: what this build is, and what it finds on this machine.

use super::CommandResult;
use super::output::answer;
use serde_json::{Value, json};
use tg_ir::spelling::printable;
use tg_runtime::doctor::{self, Finding};
use tg_topology::{HostCpu, Processor};

pub fn version() -> String {
    let formats = [
        tg_runtime::cli::formats().to_string(),
        format!("topology {}", tg_topology::FORMAT_VERSION),
        format!("lock {}", tg_ir::text::lock::VERSION),
        format!("tuning {}", crate::tune::VERSION),
        format!("text IR {}", tg_ir::text::VERSION),
    ];
    format!("{}\nLLVM {}\nformats: {}", env!("CARGO_PKG_VERSION"), tg_backends::llvm_version(), formats.join(", "))
}

/// Something that tg can use if the machine has it.
struct OptionalComponent {
    name: &'static str,
    finding: Finding,
    if_missing: &'static str,
}

fn find_cpu() -> Finding {
    let Processor::Cpu { threads, vector_bytes, .. } = HostCpu::detect().device(1).processor else {
        unreachable!("the host is a CPU")
    };
    let features = tg_backends::CpuTarget::of(vector_bytes).features();
    match features.iter().find(|feature| !doctor::has_feature(feature)) {
        Some(feature) => Err(format!("it lacks {feature}")),
        None => Ok(format!("{threads} threads, with {}", features.join(", "))),
    }
}

/// All of it is optional for planning, so nothing that is missing is a failure.
pub fn run(is_json: bool) -> CommandResult {
    let component = |name, finding, if_missing| OptionalComponent { name, finding, if_missing };
    let components = [
        component("cpu", find_cpu(), "plans can be made here, and not run"),
        component("driver", doctor::driver(), "plans for GPUs can be made here, and not run"),
        component("nccl", doctor::nccl(), "GPUs of one machine exchange by copies instead"),
        component("cublas", doctor::cublas(), "tuned plans use tg's own matmuls instead"),
        component("mpi", doctor::mpi(), "it is needed only to run on several hosts"),
        component("ptxas", tg_backends::ptxas_version(), "the driver compiles a plan's PTX when it is loaded"),
    ];
    answer(is_json, || json_report(&components), || text_report(&components))
}

fn text_report(components: &[OptionalComponent]) -> String {
    let mut text = format!("tg {}\n\n", version());
    for OptionalComponent { name, finding, if_missing } in components {
        text += &match finding {
            Ok(detail) => format!("{name:8}found    {}\n", printable(detail)),
            Err(cause) => format!("{name:8}missing  {}\n{:17}{if_missing}\n", printable(cause), ""),
        };
    }
    text
}

fn json_report(components: &[OptionalComponent]) -> Value {
    let mut object = json!({});
    for OptionalComponent { name, finding, .. } in components {
        let (Ok(detail) | Err(detail)) = finding;
        object[name] = json!({ "found": finding.is_ok(), "detail": detail });
    }
    object["version"] = version().into();
    object
}
