//! Topologies as users meet them: the `tg topo` commands, and the files that `-t` reads.
//!
//! The readers live here and not beside [`Topology`], so that the runtime links no parser.

mod detect;
mod error;
mod fields;
mod file;
mod load;
mod matrix;
mod measure;
mod settings;
mod show;
mod smi;
mod svg;
#[cfg(test)]
mod tests;
mod text;
mod time;
mod write;

pub use error::Error;
pub(crate) use file::VERSION;
pub use load::{load, parse};
pub(crate) use svg::places;
pub use svg::to_svg;
pub(crate) use time::size;
pub use write::to_toml;

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use tg_ir::units::Bytes;
use tg_passes::cost::Collective;
use tg_runtime::cli::{CliError, Guard};
use tg_topology::Topology;

/// The options that name a topology.
#[derive(Clone, Debug, clap::Args)]
pub struct Choice {
    /// A preset (see `tg topo list`), a topology file, or the saved output of `nvidia-smi topo -m`
    #[arg(short, long, default_value = "cpu:1")]
    pub topology: String,
    /// The kind of the GPUs in the output of nvidia-smi, or the kind of each with commas between
    #[arg(long, value_name = "KIND")]
    pub gpu: Option<String>,
}

impl Choice {
    pub fn load(&self) -> Result<Topology, Error> {
        load(&self.topology, self.gpu.as_deref())
    }
}

/// The subcommands of `tg topo`.
#[derive(Clone, Debug, clap::Subcommand)]
pub enum Command {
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
        choice: Choice,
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
        choice: Choice,
        /// all_reduce, all_gather, reduce_scatter or all_to_all
        #[arg(value_parser = time::collective)]
        collective: Collective,
        /// The size of one device's whole buffer, as nccl-tests counts it: 1048576, 128M or "1 GiB"
        #[arg(value_parser = time::size)]
        bytes: Bytes,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

impl Command {
    /// Tells `guard` of the command's files.
    pub fn guard(&self, guard: &mut Guard) -> Result<(), CliError> {
        match self {
            Self::Show { choice, svg: Some(Some(file)), .. } => {
                guard_topology(guard, &choice.topology)?;
                guard.writes("--svg", file)
            }
            _ => Ok(()),
        }
    }

    /// Carries out the command, with its results on standard output.
    pub fn run(&self) -> Result<(), Error> {
        self.run_to(&mut BufWriter::new(io::stdout().lock()))
    }

    /// Carries out the command, with its results in `out`.
    pub fn run_to(&self, out: &mut dyn Write) -> Result<(), Error> {
        let printed = match self {
            Self::List { json: true } => writeln!(out, "{}", show::list_json()),
            Self::List { json: false } => show::list(out),
            Self::Show { choice, svg: Some(file), .. } => {
                return deliver(&to_svg(&choice.load()?), file.as_deref(), out);
            }
            Self::Show { choice, toml: true, .. } => return deliver(&to_toml(&choice.load()?), None, out),
            Self::Show { choice, json: true, .. } => {
                let topology = choice.load()?;
                if topology.device_count() > show::MOST_IN_JSON {
                    let message =
                        format!("the matrices of more than {} devices are too large to print", show::MOST_IN_JSON);
                    return Err(Error::request(message, "use `--toml`, which describes each kind of machine once"));
                }
                show::json(&topology, out)
            }
            Self::Show { choice, .. } => show::text(&choice.load()?, out),
            Self::Detect { cpu, measure, output } => {
                let machine = detect::machine(*cpu)?;
                let machine = if *measure { measure::calibrate(machine, &mut measure::run)? } else { machine };
                let topology = Topology::new("detected", vec![(machine, 1)])?;
                return deliver(&to_toml(&topology), output.as_deref(), out);
            }
            Self::Time { choice, collective, bytes, json } => {
                time::report(&choice.load()?, *collective, *bytes, *json, out)
            }
        };
        finish(printed, out)
    }
}

/// Tells `guard` of the file that `-t` names, if it is no preset.
pub fn guard_topology(guard: &mut Guard, spec: &str) -> Result<(), CliError> {
    if Topology::preset(spec).is_ok() { Ok(()) } else { guard.reads("the topology", spec.as_ref()) }
}

/// Writes `text` to `file`, or to `out` if there is none.
fn deliver(text: &str, file: Option<&Path>, out: &mut dyn Write) -> Result<(), Error> {
    match file {
        Some(file) => Ok(tg_runtime::write_atomically(file, |out| out.write_all(text.as_bytes()))?),
        None => finish(out.write_all(text.as_bytes()), out),
    }
}

/// A reader that stops early, as `head` does, is no failure.
fn finish(printed: io::Result<()>, out: &mut dyn Write) -> Result<(), Error> {
    match printed.and_then(|()| out.flush()) {
        Err(source) if source.kind() != io::ErrorKind::BrokenPipe => Err(Error::Io { action: "print".into(), source }),
        _ => Ok(()),
    }
}
