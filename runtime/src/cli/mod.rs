//! The flags and the work of `tg run`, `tg bench` and `tg-run`. This module is internal.

mod checkpoint;
mod data;
mod guard;
mod job;
mod memory;
mod progress;
mod report;
mod saver;
mod stack;

pub use data::{DataArgs, OwnWeights, params_to_read};
pub use guard::Guard;
pub use job::{Replanner, bench, run};
pub use memory::OrExit;

use crate::error::{Error, quoted};
use crate::file::destination;
use crate::session::entry_number;
use crate::{Options, Plan, Session, TransportKind};
use clap::{Args, Parser};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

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
    #[error(
        "{} holds the checkpoint of another run: give --resume to go on from it, --overwrite to replace it, or another folder",
        .0.display()
    )]
    Occupied(PathBuf),
    #[error("cannot write to standard output: {0}")]
    Stdout(io::Error),
}

impl CliError {
    /// 2 for wrong usage, and otherwise 1.
    pub fn exit_status(&self) -> u8 {
        if matches!(self, Self::Usage(_) | Self::Runtime(Error::OnlyForGpus(_))) { 2 } else { 1 }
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
    /// Write the outputs here: .safetensors, .npz, or .npy for a single one. They are the last step's, or those of all
    /// batches if the entry changes no param or state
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
    /// Let --save replace a checkpoint that this run did not resume from
    #[arg(long, requires = "save")]
    pub overwrite: bool,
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

impl RunArgs {
    /// Tells `guard` of the files that a run reads and writes, other than its model or plan.
    pub fn guard(&self, guard: &mut Guard) -> Result<(), CliError> {
        guard.reads_tensors("the inputs", &self.data.inputs)?;
        let saved = self.save.as_ref().map(|folder| folder.join(checkpoint::FILE));
        saved.iter().try_for_each(|file| guard.writes_with_folder("--save", file))?;
        let mut new_folder = self.save.iter().filter(|folder| !folder.exists());
        new_folder.try_for_each(|folder| guard.writes_with_folder("--save", folder))?;
        // A run may save over the checkpoint that it resumes.
        let is_saved = |file: &PathBuf| saved.as_ref().is_some_and(|saved| destination(saved) == destination(file));
        if let Some(file) = self.resume.as_deref().map(checkpoint::file).filter(|file| !is_saved(file)) {
            guard.reads("the checkpoint", &file)?;
        }
        guard.reads_tensors("the weights", &self.data.weights)?;
        for (flag, path) in [("-o", &self.output), ("--profile", &self.profile), ("--trace", &self.trace)] {
            path.iter().try_for_each(|path| guard.writes(flag, path))?;
        }
        Ok(())
    }
}

/// Tells `guard` that a command reads the plan at `path`, to which its weights belong.
pub fn guard_plan(guard: &mut Guard, path: &Path) -> Result<(), CliError> {
    guard.reads("the plan", path)?;
    guard.reads("the plan's weights", &crate::weights_beside(path))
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
    let Command { plan: path, args, bench: is_timed } = Command::parse();
    let attempt = || {
        let mut guard = Guard::default();
        guard_plan(&mut guard, &path)?;
        args.guard(&mut guard)?;
        let (plan, own) = (crate::read_plan(&path)?, OwnWeights::BesidePlan(path.clone()));
        if is_timed { bench(plan, own, &args) } else { run(plan, own, &args, None) }
    };
    match attempt() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::from(error.exit_status())
        }
    }
}
