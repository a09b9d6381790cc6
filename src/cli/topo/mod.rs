//! The `tg topo` commands. Topologies themselves are read, written and detected by `tg_topology`.

mod measure;
#[cfg(test)]
mod tests;
mod time;

use super::parsers;
use crate::report::topology::{self as report, MAX_DEVICES_IN_JSON};
use measure::MeasureError;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use tg_ir::plan::LibraryOp;
use tg_ir::units::Bytes;
use tg_runtime::cli::{CliError, FileGuard};
use tg_topology::{DetectedMachine, LoadError, Topology, detect_machine, to_toml};
use time::CollectivePrediction;

#[derive(Debug, thiserror::Error, miette::Diagnostic)]
pub enum TopoError {
    #[error(transparent)]
    #[diagnostic(transparent)]
    Load(#[from] LoadError),
    #[error(transparent)]
    #[diagnostic(transparent)]
    Measure(#[from] MeasureError),
    #[error(transparent)]
    Write(#[from] tg_runtime::Error),
    #[error("cannot print")]
    Print(#[source] io::Error),
}

/// The options that name a topology.
#[derive(Clone, Debug, clap::Args)]
pub struct TopologyFlags {
    /// A preset (see `tg topo list`), a topology file, or the saved output of `nvidia-smi topo -m`
    #[arg(short, long, default_value = "cpu:1")]
    topology: String,
    /// The kind of the GPUs in the output of nvidia-smi, or the kind of each with commas between
    #[arg(long, value_name = "KIND")]
    gpu: Option<String>,
}

impl TopologyFlags {
    fn load(&self) -> Result<Topology, LoadError> {
        tg_topology::load(&self.topology, self.gpu.as_deref())
    }
}

/// The subcommands of `tg topo`.
#[derive(Clone, Debug, clap::Subcommand)]
pub enum TopoCommand {
    /// Lists the presets and the known kinds of GPU
    #[command(after_help = "Example:\n  tg topo list")]
    List {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Prints a topology's devices and links, and the bandwidth between each pair of devices
    #[command(after_help = "Examples:\n  tg topo show -t dgx-h100:16\n  tg topo show -t dgx-a100 --toml > mine.toml")]
    Show {
        #[command(flatten)]
        flags: TopologyFlags,
        /// Print one JSON object
        #[arg(long, group = "format")]
        json: bool,
        /// Print it as a topology file, to edit
        #[arg(long, group = "format")]
        toml: bool,
        /// Draw it, into FILE or else to standard output
        #[arg(long, group = "format", value_name = "FILE")]
        svg: Option<Option<PathBuf>>,
    },
    /// Writes a topology file for this machine: its GPUs if it has any, or else its processor
    #[command(after_help = "Example:\n  tg topo detect -o here.toml")]
    Detect {
        /// Describe the processor, as this many devices
        #[arg(long, value_name = "DEVICES")]
        cpu: Option<usize>,
        /// Time arithmetic, memory and links with small programs of tg's own; the machine should be idle
        #[arg(long)]
        measure: bool,
        /// Write to FILE instead of standard output
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Predicts the time of a collective over all of a topology's devices
    #[command(after_help = "Example:\n  tg topo time -t dgx-h100:64 all_reduce 1GiB")]
    Time {
        #[command(flatten)]
        flags: TopologyFlags,
        /// all_reduce, all_gather, reduce_scatter or all_to_all
        #[arg(value_parser = time::parse_collective)]
        collective: LibraryOp,
        /// The size of one device's whole buffer, as nccl-tests counts it: 1048576, 128M or "1 GiB"
        #[arg(value_parser = parsers::byte_size)]
        bytes: Bytes,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

impl TopoCommand {
    /// Tells `guard` of the command's files.
    pub fn guard(&self, guard: &mut FileGuard) -> Result<(), CliError> {
        match self {
            Self::Show { flags, svg: Some(Some(file)), .. } => {
                guard_topology(guard, &flags.topology)?;
                guard.writes("--svg", file)
            }
            _ => Ok(()),
        }
    }

    /// Carries out the command, with its results on standard output.
    pub fn run(&self) -> Result<(), TopoError> {
        self.run_to(&mut BufWriter::new(io::stdout().lock()))
    }

    /// Carries out the command, with its results in `out`. They are streamed, since the JSON of a cluster is large.
    fn run_to(&self, out: &mut dyn Write) -> Result<(), TopoError> {
        let printed = match self {
            Self::List { json: true } => writeln!(out, "{}", report::catalogue_json()),
            Self::List { json: false } => report::write_catalogue(out),
            Self::Show { flags, svg: Some(file), .. } => {
                return write_or_print(&report::to_svg(&flags.load()?), file.as_deref(), out);
            }
            Self::Show { flags, toml: true, .. } => out.write_all(to_toml(&flags.load()?).as_bytes()),
            Self::Show { flags, json: true, .. } => {
                let topology = flags.load()?;
                check_size_for_json(&topology)?;
                report::write_json(&topology, out)
            }
            Self::Show { flags, .. } => report::write_text(&flags.load()?, out),
            Self::Detect { cpu, measure, output } => {
                return write_or_print(&to_toml(&detect(*cpu, *measure)?), output.as_deref(), out);
            }
            Self::Time { flags, collective, bytes, json } => {
                let topology = flags.load()?;
                let prediction = CollectivePrediction::new(&topology, *collective, *bytes);
                if *json { writeln!(out, "{}", prediction.json()) } else { prediction.write_text(out) }
            }
        };
        flush(printed, out)
    }
}

fn check_size_for_json(topology: &Topology) -> Result<(), LoadError> {
    if topology.device_count() > MAX_DEVICES_IN_JSON {
        let message = format!("the matrices of more than {MAX_DEVICES_IN_JSON} devices are too large to print");
        return Err(LoadError::request(message, "use `--toml`, which describes each kind of machine once"));
    }
    Ok(())
}

fn detect(cpu_devices: Option<usize>, should_measure: bool) -> Result<Topology, TopoError> {
    let DetectedMachine { mut machine, is_wiring_assumed } = detect_machine(cpu_devices)?;
    if is_wiring_assumed {
        eprintln!("NVML is not installed, so the GPUs are taken to share one PCIe host bridge and to have no NVLinks");
    }
    if should_measure {
        machine = measure::calibrate(machine, &mut measure::median_call_time)?;
    }
    Ok(Topology::new("detected", vec![(machine, 1)]).map_err(LoadError::from)?)
}

/// Tells `guard` of the file that `-t` names, if it is no preset.
pub fn guard_topology(guard: &mut FileGuard, spec: &str) -> Result<(), CliError> {
    if Topology::preset(spec).is_ok() { Ok(()) } else { guard.reads("the topology", spec.as_ref()) }
}

/// Writes `text` to `file`, or to `out` if there is none.
fn write_or_print(text: &str, file: Option<&Path>, out: &mut dyn Write) -> Result<(), TopoError> {
    match file {
        Some(file) => Ok(tg_runtime::write_atomically(file, |out| out.write_all(text.as_bytes()))?),
        None => flush(out.write_all(text.as_bytes()), out),
    }
}

/// Ends what was `printed`. A reader that stops early, as `head` does, is no failure.
fn flush(printed: io::Result<()>, out: &mut dyn Write) -> Result<(), TopoError> {
    match printed.and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(TopoError::Print(error)),
        _ => Ok(()),
    }
}
