//! The flags and the work of `tg run`, `tg bench` and `tg-run`. This module is internal.

mod checkpoint;
mod job;
mod memory;
mod progress;
mod report;

pub use job::{Replanner, bench, run};
pub use memory::OrExit;

use crate::error::{Error, quoted};
use crate::session::entry_number;
use crate::{Options, Plan, Port, Random, Session, TensorFiles, TensorSource, TransportKind};
use clap::{Args, Parser};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tg_ir::module::StorageKind;

#[derive(Debug, thiserror::Error)]
pub enum CliError {
    #[error(transparent)]
    Runtime(#[from] Error),
    #[error("{0}")]
    Usage(String),
    #[error("the {role} are missing ({}): give --{role} PATH, or --random to make them up", quoted(names))]
    NoTensors { role: crate::Role, names: Vec<String> },
    #[error(
        "the inputs have one more leading dimension than the entry takes; to feed its {0} batches, give --steps {0}"
    )]
    Batches(u64),
    #[error("cannot resume from {}: {cause}", path.display())]
    Resume { path: PathBuf, cause: String },
    #[error("cannot write to standard output: {0}")]
    Stdout(io::Error),
}

impl CliError {
    /// 2 for wrong usage, and otherwise 1.
    pub fn exit_status(&self) -> u8 {
        if matches!(self, Self::Usage(_) | Self::Runtime(Error::OnlyForGpus(_))) { 2 } else { 1 }
    }
}

/// Where weights and inputs come from.
#[derive(Args, Clone, Debug, Default)]
pub struct DataArgs {
    /// The params: a .safetensors, .npz or .npy file, a folder, or a sharded checkpoint; may be repeated
    /// [default: those of an ONNX model]
    #[arg(long, value_name = "PATH")]
    pub weights: Vec<PathBuf>,
    /// The entry's inputs, in the same formats; may be repeated
    #[arg(long, value_name = "PATH")]
    pub inputs: Vec<PathBuf>,
    /// Make up the inputs unless there is --inputs, and the weights unless there are some
    #[arg(long)]
    pub random: bool,
    /// What --random's tensors depend on, besides their names
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

/// The weights that came with a model or a plan, if any. They are used unless there is `--weights`.
pub type OwnWeights = Option<Arc<dyn TensorSource>>;

impl DataArgs {
    /// The weights that `tg compile` left beside the plan at `path`.
    pub fn weights_beside(&self, path: &Path) -> Result<OwnWeights, CliError> {
        let beside = crate::weights_beside(path);
        Ok(if self.weights.is_empty() && beside.exists() { Some(Arc::new(TensorFiles::open([beside])?)) } else { None })
    }

    /// The source of the plan's params.
    pub fn weights(&self, plan: &Plan, own: OwnWeights) -> Result<Arc<dyn TensorSource>, CliError> {
        if let Some(own) = own.filter(|_| self.weights.is_empty()) {
            return Ok(own);
        }
        let params = plan.storage.iter().filter(|stored| stored.kind == StorageKind::Param);
        let ports = params.map(|param| &param.port).collect();
        self.open(crate::Role::Weights, &self.weights, ports, Random::weights(self.seed)).map(Arc::from)
    }

    /// The source of the inputs of one of the plan's entries.
    pub fn inputs(&self, plan: &Plan, entry: &str) -> Result<Box<dyn TensorSource>, CliError> {
        let ports = plan.entries[entry_number(plan, entry)?].inputs.iter().collect();
        self.open(crate::Role::Inputs, &self.inputs, ports, Random::inputs(self.seed))
    }

    fn open(
        &self,
        role: crate::Role,
        paths: &[PathBuf],
        ports: Vec<&Port>,
        random: Random,
    ) -> Result<Box<dyn TensorSource>, CliError> {
        if paths.is_empty() && (self.random || ports.is_empty()) {
            return Ok(Box::new(random));
        }
        if paths.is_empty() {
            return Err(CliError::NoTensors { role, names: ports.iter().map(|port| port.name.clone()).collect() });
        }
        let mut files = TensorFiles::open(paths)?;
        if let [only] = ports[..] {
            files.name_lone_array(&only.name);
        }
        Ok(Box::new(files))
    }
}

/// How a plan for GPUs is run.
#[derive(Args, Clone, Debug, Default)]
pub struct DeviceArgs {
    /// How GPUs reach one another
    #[arg(long, value_enum, default_value_t)]
    pub transport: TransportKind,
    /// Let the plan's devices share the GPUs that there are, to check a plan for more of them
    #[arg(long)]
    pub oversubscribe: bool,
    /// Queue each GPU kernel by itself instead of replaying CUDA graphs
    #[arg(long)]
    pub no_graphs: bool,
}

impl DeviceArgs {
    pub fn options(&self) -> Options {
        let Self { transport, oversubscribe, no_graphs } = *self;
        Options { transport, oversubscribe, no_graphs, ..Options::default() }
    }
}

/// The flags of `run` and of `bench`.
#[derive(Args, Clone, Debug, Default)]
pub struct RunArgs {
    /// The entry to call [default: the only one, or `main`]
    #[arg(long, value_name = "NAME")]
    pub entry: Option<String>,
    #[command(flatten)]
    pub data: DataArgs,
    /// Write the last call's outputs here: .safetensors, .npz, or .npy for a single one
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Call the entry this many times, each with the next batch of any input that has one more leading dimension
    /// [default: once, or for about two seconds when timing]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub steps: Option<u64>,
    /// Write all params and state to DIR/checkpoint.safetensors after the last step
    #[arg(long, value_name = "DIR")]
    pub save: Option<PathBuf>,
    /// Also save after every N steps
    #[arg(long, value_name = "N", requires = "save", value_parser = clap::value_parser!(u64).range(1..))]
    pub save_every: Option<u64>,
    /// Start from the params and state that --save wrote, on any topology
    #[arg(long, value_name = "DIR")]
    pub resume: Option<PathBuf>,
    /// Write the time of each kernel and collective, for `tg compile --profile`
    #[arg(long, value_name = "FILE.json")]
    pub profile: Option<PathBuf>,
    /// Write the timeline of the last steps, for Perfetto
    #[arg(long, value_name = "FILE.json")]
    pub trace: Option<PathBuf>,
    /// Under mpirun or srun: end the job if a rank does not answer for this long
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = seconds)]
    pub timeout: Duration,
    /// Print the results as one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub devices: DeviceArgs,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse::<f64>().ok().filter(|&seconds| seconds > 0.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("expected a positive number of seconds")
}

/// The entry that is asked for, else the only one, else `main`.
pub fn choose_entry<'a>(plan: &'a Plan, name: Option<&str>) -> Result<&'a str, CliError> {
    let number = match name {
        Some(name) => entry_number(plan, name)?,
        None if plan.entries.len() == 1 => 0,
        None => entry_number(plan, "main").map_err(|_| {
            let names: Vec<String> = plan.entries.iter().map(|entry| entry.name.clone()).collect();
            CliError::Usage(format!("choose an entry with --entry; the plan has {}", quoted(&names)))
        })?,
    };
    Ok(&plan.entries[number].name)
}

/// Prints the session's warnings and remarks to standard error.
pub fn print_notes(session: &mut Session) {
    session.take_notes().iter().for_each(remark);
}

/// Whether this process is one of several, and not their leader.
static FOLLOWS: AtomicBool = AtomicBool::new(false);

/// Says something on standard error, where a failure has nowhere to be reported. The leader speaks for a whole job.
fn remark(text: impl std::fmt::Display) {
    if !FOLLOWS.load(Ordering::Relaxed) {
        _ = writeln!(io::stderr(), "{text}");
    }
}

/// The versions of the files that the runtime reads and writes.
pub fn formats() -> String {
    format!(
        "plan {}, checkpoint {}, profile {}",
        tg_ir::plan::FORMAT_VERSION,
        checkpoint::VERSION,
        crate::profile::VERSION
    )
}

/// Runs a plan that `tg compile` wrote
#[derive(Parser)]
#[command(
    name = "tg-run",
    version = format!("{}\nformats: {}", env!("CARGO_PKG_VERSION"), formats()),
    after_help = "\
Examples:
  tg-run model.tgp --weights model.safetensors --inputs in.npz -o out.npz
  tg-run model.tgp --random --bench"
)]
struct Command {
    /// The .tgp file
    plan: PathBuf,
    #[command(flatten)]
    args: RunArgs,
    /// Time the calls, as `tg bench` does
    #[arg(long)]
    bench: bool,
}

/// The whole of `tg-run`.
pub fn main() -> ExitCode {
    let command = Command::parse();
    let action = if command.bench { bench } else { |plan, own, args: &RunArgs| run(plan, own, args, None) };
    let Command { plan: path, args, .. } = &command;
    match crate::read_plan(path)
        .map_err(CliError::from)
        .and_then(|plan| action(plan, args.data.weights_beside(path)?, args))
    {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::from(error.exit_status())
        }
    }
}
