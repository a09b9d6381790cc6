//! The flags of `tg run`, `tg bench` and `tg-run`, and what they print. This module is internal.

mod allocator;
mod args;
mod commands;
mod data;
mod guard;
mod progress;
mod report;

pub use crate::embedded::params_to_read;
pub use crate::training::Replanner;
pub use allocator::OrExit;
pub use args::{DeviceArgs, RunArgs};
pub use commands::{bench, run};
pub use data::{BundledWeights, DataArgs};
pub use guard::{FileGuard, guard_plan};

use crate::error::{Error, Role, quoted};
use crate::file::read_plan;
use crate::session::{Session, entry_number};
use crate::training::checkpoint;
use clap::Parser;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use tg_ir::plan::Plan;

#[derive(Debug, thiserror::Error)]
pub enum CliError {
    #[error(transparent)]
    Runtime(#[from] Error),
    #[error("{0}")]
    Usage(String),
    #[error("the {role} are missing ({}): give --{role} PATH, or --random to make them up", quoted(names))]
    NoTensors { role: Role, names: Vec<String> },
    #[error(
        "the inputs have one more leading dimension than the entry takes; to feed its {0} batches, give --steps {0}"
    )]
    Batches(u64),
    #[error("cannot write to standard output: {0}")]
    Stdout(io::Error),
}

impl CliError {
    /// 2 for wrong usage, and otherwise 1.
    pub fn exit_status(&self) -> u8 {
        if matches!(self, Self::Usage(_) | Self::Runtime(Error::OnlyForGpus(_))) { 2 } else { 1 }
    }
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

/// Whether this process is one of several, and not their leader. The leader speaks for a whole job.
static IS_SILENCED: AtomicBool = AtomicBool::new(false);

fn silence_remarks(is_silenced: bool) {
    IS_SILENCED.store(is_silenced, Ordering::Relaxed);
}

fn is_silenced() -> bool {
    IS_SILENCED.load(Ordering::Relaxed)
}

/// Says something on standard error, where a failure has nowhere to be reported.
fn remark<T: std::fmt::Display>(text: T) {
    if !is_silenced() {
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
struct RunCommand {
    /// The .tgp file
    plan: PathBuf,
    #[command(flatten)]
    args: RunArgs,
    /// Time the calls, as `tg bench` does
    #[arg(long)]
    bench: bool,
}

impl RunCommand {
    fn execute(self) -> Result<(), CliError> {
        let mut guard = FileGuard::default();
        guard_plan(&mut guard, &self.plan)?;
        self.args.guard(&mut guard)?;
        let plan = read_plan(&self.plan)?;
        let bundled = BundledWeights::BesidePlan(self.plan);
        if self.bench { bench(plan, bundled, &self.args) } else { run(plan, bundled, &self.args, None) }
    }
}

/// The whole of `tg-run`.
pub fn main() -> ExitCode {
    match RunCommand::parse().execute() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::from(error.exit_status())
        }
    }
}
