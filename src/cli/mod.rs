//! The command line: the commands, and how their failures become messages and exit statuses.

mod doctor;
mod explain;
mod flags;
mod format;
mod inspect;
mod opt;
mod plan;
mod stages;
mod tune;
mod verify;

use crate::rebalance::Rebalancer;
use crate::{Error, Model, topo};
use clap::{Args, CommandFactory, Parser, Subcommand};
use flags::{CompileFlags, ConstantInputs, ModelFlags};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use tg_ir::plan::Plan;
use tg_ir::units::Seconds;
use tg_runtime::cli::{CliError, OwnWeights, RunArgs};

/// Compiles a tensor program for one device into a plan for many
#[derive(Parser)]
#[command(name = "tg", version = doctor::version(), after_help = "Example:\n  tg run examples/mlp.tg -t cpu:2 --spread --random")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Parses a model and checks its types
    #[command(after_help = "Example:\n  tg check examples/gpt2.tg -D LAYERS=12")]
    Check {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        flags: ModelFlags,
        #[command(flatten)]
        constants: ConstantInputs,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Searches for the best partitioning and reports it; writes no code
    #[command(after_help = "Examples:\n  tg plan examples/mlp.tg -t dgx-h100 -D B=4096 -D D=4096 --html mlp.html\n  \
                            tg plan examples/mlp.tg -t dgx-h100 -D B=4096 -D D=4096 --sweep 1,8,32\n  \
                            tg plan examples/mlp.tg -t cpu:2 --spread --deny all_gather --write-lock mlp.lock")]
    Plan(plan::Report),
    /// Writes a plan that `tg run` and `tg-run` execute
    #[command(after_help = "Example:\n  tg compile examples/mlp.tg -t cpu:2 -o mlp.tgp")]
    Compile(plan::Compile),
    /// Runs a plan, or compiles a model and runs it
    #[command(after_help = "Example:\n  tg run mlp.tgp --weights mlp.safetensors --inputs x.npy -o y.npy")]
    Run {
        #[command(flatten)]
        running: Running,
        /// Plan again between steps if a device stays slower than planned, and that pays; for a model, not a plan
        #[arg(long, requires = "steps", conflicts_with = "locked")]
        rebalance: bool,
    },
    /// Compares a partitioned run with the reference interpreter: every output, every replica and all state
    #[command(after_help = "Example:\n  tg verify examples/mlp.tg -t cpu:3 --spread")]
    Verify(verify::Verify),
    /// Times calls after a warm-up, with the passing of inputs and outputs
    #[command(after_help = "Example:\n  tg bench examples/mlp.tg --random")]
    Bench(Running),
    /// Times the ways to run a model's kernels on this machine's GPU, and writes a profile for `tg compile --profile`
    #[command(
        after_help = "Example:\n  tg tune examples/gpt2.tg --entry forward -D T=bf16 -t dgx-h100:1 -o tuned.json"
    )]
    Tune(tune::Tune),
    /// Shows a model after any pass, or a plan, or the code of its kernels
    #[command(after_help = "Examples:\n  tg inspect examples/mlp.tg -t cpu:2 --spread --after partition\n  \
                            tg inspect examples/mlp.tg -t cpu:2 --spread --all -o dumps\n  \
                            tg inspect examples/pinned.tg -t dgx-h100 --emit egraph --value hidden\n  \
                            tg inspect examples/mlp.tg -t dgx-h100 --emit ptx,dot -o dumps")]
    Inspect(inspect::Inspect),
    /// Says why a plan is as it is, and what it would cost to do without a collective
    #[command(after_help = "Examples:\n  tg explain examples/pinned.tg -t dgx-h100\n  \
                            tg explain examples/pinned.tg -t dgx-h100 hidden\n  \
                            tg explain examples/pinned.tg -t dgx-h100 c0")]
    Explain(explain::Explain),
    /// Shows what differs between two plans: layouts, collectives, time and memory
    #[command(after_help = "Example:\n  tg diff old.tgp new.tgp")]
    Diff(explain::Diff),
    /// Runs named passes on a file of text IR
    #[command(after_help = "Example:\n  tg opt mlp.ir --passes simplify,partition -t cpu:2 --spread")]
    Opt(opt::Opt),
    /// Lists, shows and detects topologies, and predicts the time of collectives
    #[command(subcommand, after_help = "Example:\n  tg topo show -t dgx-h100:16")]
    Topo(topo::Command),
    /// Sets the indentation and spacing of .tg files
    #[command(after_help = "Examples:\n  tg fmt model.tg\n  tg fmt --check examples/mlp.tg")]
    Fmt(format::Format),
    /// Says what this machine has of the NVIDIA driver, NCCL, cuBLAS, MPI and ptxas
    #[command(after_help = "Example:\n  tg doctor")]
    Doctor {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Prints a script that completes commands and flags in a shell
    #[command(after_help = "Example:\n  tg completions bash > tg.bash")]
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
struct Source {
    /// A .tg or .onnx file
    model: PathBuf,
    /// Keep only this entry; may be repeated [default: all]
    #[arg(long = "entry", value_name = "NAME", value_delimiter = ',')]
    entries: Vec<String>,
}

#[derive(Args)]
struct Running {
    /// A .tgp plan, or a .tg or .onnx model to compile first
    file: PathBuf,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten, next_help_heading = "For a model")]
    flags: CompileFlags,
}

#[derive(Debug, thiserror::Error, miette::Diagnostic)]
enum Failure {
    #[error(transparent)]
    #[diagnostic(transparent)]
    Compiler(Error),
    #[error(transparent)]
    Runtime(#[from] CliError),
    #[error("{0}")]
    Check(String),
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Compiler(error.into())
    }
}

type Outcome<T = ()> = Result<T, Failure>;

fn usage<T>(message: impl Into<String>) -> Outcome<T> {
    Err(CliError::Usage(message.into()).into())
}

/// Prints a result. A reader that stops early, as `head` does, is no failure.
fn print(text: &str) -> Outcome {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(CliError::Stdout(error).into()),
        _ => Ok(()),
    }
}

/// Prints `json` if that was asked for, or else `text`.
fn answer(is_json: bool, json: impl FnOnce() -> serde_json::Value, text: impl FnOnce() -> String) -> Outcome {
    if !is_json {
        return print(&text());
    }
    // JSON lets these controls stand in a string, but a terminal would obey them.
    let escaped = |c: char| if c.is_control() && c > '~' { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    print(&format!("{:#}\n", json()).chars().map(escaped).collect::<String>())
}

/// Says something on standard error, where a failure has nowhere to be reported.
fn remark(text: impl std::fmt::Display) {
    _ = writeln!(io::stderr(), "{text}");
}

/// Writes a whole file or none, and never over the file that it was made from.
fn write(path: &Path, bytes: &[u8], source: &Path) -> Outcome {
    spare(source, path)?;
    Ok(tg_runtime::write_atomically(path, |file| file.write_all(bytes))?)
}

fn spare(source: &Path, path: &Path) -> Outcome {
    if path.canonicalize().is_ok_and(|path| source.canonicalize().is_ok_and(|source| source == path)) {
        return usage(format!("the output would replace {source:?}"));
    }
    Ok(())
}

/// The plan in `path`, if that is a plan and not a model.
fn compiled(path: &Path, flags: &CompileFlags) -> Outcome<Option<Plan>> {
    let mut start = Vec::new();
    // A pipe can be read only once, so it is left to the reader of models.
    if path.is_file() {
        let read = std::fs::File::open(path).and_then(|file| file.take(64).read_to_end(&mut start));
        read.map_err(|cause| Error::Read { path: path.into(), cause })?;
    }
    if !Plan::has_magic(&start) && path.extension().is_none_or(|extension| extension != "tgp") {
        return Ok(None);
    }
    if flags.is_any_given() {
        return usage(format!(
            "{path:?} is already compiled, so -t, -D and the flags of the search cannot apply to it"
        ));
    }
    Ok(Some(tg_runtime::read_plan(path)?))
}

impl Running {
    /// A model is compiled with only the entry that will be called, so that it needs only that entry's weights.
    fn model(&self) -> Outcome<Model> {
        let mut model = self.flags.model.open(&self.file, self.run.entry.as_slice(), &self.run.data.inputs)?;
        let entries = &mut model.module.entries;
        if entries.len() > 1 {
            let names: Vec<String> = entries.iter().map(|entry| format!("{:?}", entry.name)).collect();
            entries.retain(|entry| entry.name == "main");
            if entries.is_empty() {
                return usage(format!("choose an entry with --entry; the model has {}", names.join(", ")));
            }
        }
        Ok(model)
    }

    fn plan(&self) -> Outcome<(Plan, OwnWeights)> {
        if let Some(plan) = compiled(&self.file, &self.flags)? {
            return Ok((plan, self.run.data.weights_beside(&self.file)?));
        }
        let model = self.model()?;
        Ok((self.flags.search.plan(&model)?.compile()?, model.weights()))
    }

    fn call(&self, action: fn(Plan, OwnWeights, &RunArgs) -> Result<(), CliError>) -> Outcome {
        for output in self.run.profile.iter().chain(&self.run.trace) {
            spare(&self.file, output)?;
        }
        let (plan, weights) = self.plan()?;
        Ok(action(plan, weights, &self.run)?)
    }

    fn rebalance(&self) -> Outcome {
        if compiled(&self.file, &self.flags)?.is_some() {
            return usage("--rebalance plans again, so it needs the model and not a compiled plan");
        }
        let (model, start) = (self.model()?, std::time::Instant::now());
        let planned = self.flags.search.plan(&model)?;
        let (plan, compiling) = (planned.compile()?, Seconds(start.elapsed().as_secs_f64()));
        let mut rebalancer = Rebalancer::new(&model, self.flags.search.options(), planned, compiling);
        Ok(tg_runtime::cli::run(plan, model.weights(), &self.run, Some(&mut rebalancer))?)
    }
}

fn check(source: &Source, flags: &ModelFlags, inputs: &[PathBuf], json: bool) -> Outcome {
    let module = flags.open(&source.model, &source.entries, inputs)?.module;
    let (mut lines, mut entries) = (String::new(), Vec::new());
    for entry in &module.entries {
        let inputs: Vec<_> = entry.inputs.iter().map(|input| (&input.name, &input.ty)).collect();
        let outputs: Vec<_> = entry.outputs.iter().map(|(name, value)| (name, &entry.graph[*value].ty)).collect();
        let [takes, gives] = [&inputs, &outputs]
            .map(|list| list.iter().map(|(name, ty)| format!("{name}: {ty}")).collect::<Vec<_>>().join(", "));
        lines += &(tg_ir::spelling::printable(&format!("entry {}({takes}) -> ({gives})", entry.name)) + "\n");
        let [inputs, outputs] = [inputs, outputs].map(|list| {
            let tensors = list.iter().map(
                |(name, ty)| serde_json::json!({ "name": name, "dtype": ty.dtype.to_string(), "shape": ty.shape }),
            );
            tensors.collect::<Vec<_>>()
        });
        entries.push(serde_json::json!({ "name": entry.name, "inputs": inputs, "outputs": outputs }));
    }
    answer(json, || serde_json::json!({ "entries": entries }), || lines)
}

/// The whole of `tg`.
pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Check { source, flags, constants, json } => check(&source, &flags, &constants.inputs, json),
        Command::Plan(command) => command.run(),
        Command::Compile(command) => command.run(),
        Command::Run { running, rebalance: true } => running.rebalance(),
        Command::Run { running, .. } => running.call(|plan, own, args| tg_runtime::cli::run(plan, own, args, None)),
        Command::Bench(running) => running.call(tg_runtime::cli::bench),
        Command::Verify(command) => command.run(),
        Command::Tune(command) => command.run(),
        Command::Inspect(command) => command.run(),
        Command::Explain(command) => command.run(),
        Command::Diff(command) => command.run(),
        Command::Opt(command) => command.run(),
        Command::Fmt(command) => command.run(),
        Command::Doctor { json } => doctor::run(json),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tg", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
        Command::Topo(command) => command.run().map_err(Failure::from),
    };
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    let status = if let Failure::Runtime(error) = &failure { error.exit_status() } else { 1 };
    match failure {
        Failure::Compiler(Error::Source(diagnostics)) => remark(diagnostics.render().trim_end()),
        Failure::Compiler(error @ (Error::Topology(_) | Error::Internal { .. })) => {
            _ = miette::set_hook(Box::new(|_| Box::new(miette::MietteHandlerOpts::new().wrap_lines(false).build())));
            remark(format_args!("{:?}", miette::Report::new(error)));
        }
        plain => remark(format_args!("error: {plain}")),
    }
    ExitCode::from(status)
}
