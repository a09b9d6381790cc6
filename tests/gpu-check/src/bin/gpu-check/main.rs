//! Runs a bundle's checks on this machine's GPUs, and prints one table.
//!
//! Each check has a process of its own, because a faulty kernel ruins its context and a deadlock never returns. The
//! small checks run side by side, and then each large one has the GPUs to itself, to be timed.

mod conformance;
mod peers;
mod plans;

use clap::Parser;
use peers::Peers;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{self, ExitCode, Stdio};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{env, fs, thread};
use tg_gpu_check::{Case, Error};
use tg_ir::units::Seconds;
use tg_runtime::TransportKind;
use tg_runtime::driver::{CudaDriver, CudaGpu};

const SANITIZER: &str = "compute-sanitizer";

/// Each check that runs has a CUDA context, of about half a gigabyte.
const MAX_SIDE_BY_SIDE: usize = 12;

/// Checks tg on this machine's NVIDIA GPUs
#[derive(Parser)]
struct Command {
    /// The bundle's folder
    bundle: PathBuf,
    /// Run only the checks whose names contain one of these
    only: Vec<String>,
    /// The seconds after which a check counts as hung
    #[arg(long, default_value_t = 300)]
    timeout: u64,
    /// Run the check of this number here, and print its row as JSON
    #[arg(long, hide = true)]
    number: Option<usize>,
}

pub struct Hardware {
    driver: CudaDriver,
    gpus: Vec<CudaGpu>,
    /// The time that anything takes in the emulator means nothing, so none is shown.
    emulated: bool,
}

impl Hardware {
    fn find() -> Result<Self, Error> {
        let driver = CudaDriver::open()?;
        let gpus: Vec<CudaGpu> = (0..driver.gpus).map(|ordinal| driver.gpu(ordinal)).collect::<Result<_, _>>()?;
        let emulated =
            gpus.first().ok_or("the checks need a GPU, and this machine has none")?.name.starts_with("Emulated");
        Ok(Self { driver, gpus, emulated })
    }

    fn describe(&self) -> String {
        let (version, driver) = (env!("CARGO_PKG_VERSION"), self.driver.version);
        let mut text = format!("tg {version}, driver for CUDA {}.{}\n", driver / 1000, driver % 1000 / 10);
        for gpu in &self.gpus {
            text += &format!("- {gpu}, compute capability {}.{}\n", gpu.capability / 10, gpu.capability % 10);
        }
        text + if self.emulated {
            "\nThese GPUs are emulated, so no times are shown.\n"
        } else {
            "\nTimes are medians of whole calls, with the passing of inputs and outputs.\n"
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Passed,
    Skipped,
    Failed,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    verdict: Verdict,
    timing: Option<Timing>,
    remark: String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Timing {
    measured: Seconds,
    predicted: Seconds,
}

impl Row {
    fn new(verdict: Verdict, remark: impl ToString) -> Self {
        Self { verdict, timing: None, remark: remark.to_string() }
    }
}

enum Check<'a> {
    Conformance(PathBuf),
    Plan(&'a Case, TransportKind),
    /// The same, under a tool of `compute-sanitizer`.
    Sanitized(&'a Case, &'static str),
}

impl<'a> Check<'a> {
    fn large_case(&self) -> Option<&'a Case> {
        match *self {
            Self::Plan(case, _) if case.large => Some(case),
            _ => None,
        }
    }

    fn name(&self) -> String {
        match self {
            Self::Conformance(folder) => format!("ptx {}", folder.file_name().unwrap_or_default().display()),
            Self::Sanitized(case, tool) => format!("{} {} {tool}", case.plan, case.entry),
            Self::Plan(case, TransportKind::Auto) => format!("{} {}", case.plan, case.entry),
            Self::Plan(case, transport) => format!("{} {} {transport:?}", case.plan, case.entry).to_lowercase(),
        }
    }

    fn run(&self, bundle: &Path, hardware: &Hardware) -> Row {
        let outcome = match self {
            Self::Conformance(folder) => conformance::check(folder, hardware),
            Self::Sanitized(case, _) => plans::check(bundle, case, TransportKind::Auto, hardware),
            Self::Plan(case, transport) => plans::check(bundle, case, *transport, hardware),
        };
        outcome.unwrap_or_else(|error| Row::new(Verdict::Failed, error))
    }
}

fn checks<'a>(bundle: &Path, cases: &'a [Case], has_sanitizer: bool) -> Result<Vec<Check<'a>>, Error> {
    use TransportKind::{Auto, Host, Nccl, Peer};
    let transports = |case: &Case| if case.devices == 1 { &[Auto][..] } else { &[Nccl, Peer, Host] };
    let plans =
        cases.iter().flat_map(|case| transports(case).iter().map(move |&transport| Check::Plan(case, transport)));
    let kernels = tg_gpu_emulator::conformance::cases(&bundle.join("conformance"))?;
    let sanitized = cases.iter().filter(|case| case.devices == 1 && !case.large && has_sanitizer);
    let sanitized = sanitized.flat_map(|case| ["memcheck", "racecheck"].map(|tool| Check::Sanitized(case, tool)));
    Ok(kernels.into_iter().map(Check::Conformance).chain(plans).chain(sanitized).collect())
}

/// Runs one check in a process of its own.
fn isolate(command: &Command, number: usize, check: &Check) -> Result<Row, Error> {
    let mut child = process::Command::new(env::current_exe()?);
    if let Check::Sanitized(_, tool) = check {
        child = process::Command::new(SANITIZER);
        // The runtime tries a cubin first, and goes on if the driver refuses it.
        child.args(["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]).arg(env::current_exe()?);
    }
    child.arg(&command.bundle).arg(format!("--number={number}")).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = child.spawn()?;
    let pipes: [Box<dyn Read + Send>; 2] =
        [Box::new(child.stdout.take().ok_or("no pipe")?), Box::new(child.stderr.take().ok_or("no pipe")?)];
    let [stdout, stderr] = pipes.map(|pipe| thread::spawn(|| io::read_to_string(pipe).unwrap_or_default()));
    let start = Instant::now();
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if start.elapsed().as_secs() < command.timeout => thread::sleep(Duration::from_millis(5)),
            None => {
                child.kill()?;
                return Err(format!("it did not end in {} s", command.timeout).into());
            }
        }
    };
    let [stdout, stderr] = [stdout, stderr].map(|reader| reader.join().unwrap_or_default());
    // NCCL may print too.
    let row = stdout.lines().find_map(|line| serde_json::from_str(line).ok()).filter(|_| status.success());
    let findings: Vec<&str> = stdout.lines().filter_map(|line| line.strip_prefix("=========")).take(6).collect();
    Ok(row.ok_or_else(|| format!("{status}: {}{}", stderr.trim(), findings.concat()))?)
}

fn run_alone(command: &Command, number: usize, check: &Check) -> Row {
    isolate(command, number, check).unwrap_or_else(|error| Row::new(Verdict::Failed, error))
}

/// Runs numbered checks on several cores, and prints their rows in order.
fn run_side_by_side(
    command: &Command,
    checks: &[(usize, &Check)],
    print: &mut impl FnMut(&Check, Row) -> io::Result<()>,
) -> io::Result<()> {
    let queue = Mutex::new(checks.iter().enumerate());
    let take_next = || queue.lock().expect("no thread panics with the queue").next();
    thread::scope(|scope| {
        let (sender, finished) = mpsc::channel();
        for _ in 0..thread::available_parallelism()?.get().min(MAX_SIDE_BY_SIDE) {
            let sender = sender.clone();
            scope.spawn(move || {
                while let Some((position, &(number, check))) = take_next()
                    && sender.send((position, run_alone(command, number, check))).is_ok()
                {}
            });
        }
        drop(sender);
        let mut waiting = BTreeMap::new();
        let mut printed = 0;
        for (position, row) in finished {
            waiting.insert(position, row);
            while let Some(row) = waiting.remove(&printed) {
                print(checks[printed].1, row)?;
                printed += 1;
            }
        }
        Ok(())
    })
}

/// Whether no check failed.
fn run(command: &Command) -> Result<bool, Error> {
    let (hardware, list, mut out) = (Hardware::find()?, command.bundle.join("cases.json"), io::stdout());
    let list = fs::read(&list).map_err(|error| format!("cannot read {}: {error}", list.display()))?;
    let cases: Vec<Case> = serde_json::from_slice(&list)?;
    let has_sanitizer =
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(SANITIZER).is_file());
    let checks = checks(&command.bundle, &cases, has_sanitizer)?;
    if let Some(number) = command.number {
        let row = checks.get(number).ok_or("there is no such check")?.run(&command.bundle, &hardware);
        return Ok(writeln!(out, "{}", serde_json::to_string(&row)?).map(|()| true)?);
    }
    let is_wanted = |name: &str| command.only.is_empty() || command.only.iter().any(|part| name.contains(part));
    let wanted: Vec<(usize, &Check)> =
        checks.iter().enumerate().filter(|(_, check)| is_wanted(&check.name())).collect();
    let width = wanted.iter().map(|(_, check)| check.name().len()).max().ok_or("no check has such a name")?;
    writeln!(out, "{}", hardware.describe())?;
    if !has_sanitizer {
        writeln!(out, "{SANITIZER} is not on the PATH, so nothing is run under it.\n")?;
    }
    let mut line = |[name, result, time, predicted, remark]: [&str; 5]| {
        writeln!(out, "| {name:width$} | {result:7} | {time:>9} | {predicted:>9} | {remark} |")
    };
    line(["Check", "Result", "Measured", "Predicted", "Remark"])?;
    line(["---"; 5])?;
    let mut counts = [0; 3];
    let mut print = |check: &Check, row: Row| {
        counts[row.verdict as usize] += 1;
        let verdict = ["ok", "skipped", "FAILED"][row.verdict as usize];
        let measured = row.timing.map(|timing| timing.measured.to_string()).unwrap_or_default();
        let predicted = row.timing.map(|timing| timing.predicted.to_string()).unwrap_or_default();
        line([&check.name(), verdict, &measured, &predicted, &row.remark.replace(['\n', '|'], " ")])
    };

    let (large, small): (Vec<_>, Vec<_>) = wanted.into_iter().partition(|(_, check)| check.large_case().is_some());
    run_side_by_side(command, &small, &mut print)?;
    let timed: Vec<&Case> = large.iter().filter_map(|(_, check)| check.large_case()).collect();
    let peers = Peers::time(&command.bundle, if hardware.emulated { &[] } else { &timed });
    for ((number, check), case) in large.into_iter().zip(&timed) {
        let mut row = run_alone(command, number, check);
        if let Some(comparison) = row.timing.and_then(|timing| peers.remark(case, timing.measured)) {
            row.remark += &format!("; {comparison}");
        }
        print(check, row)?;
    }
    let [passed, skipped, failed] = counts;
    writeln!(out, "\n{passed} passed, {skipped} skipped, {failed} failed")?;
    Ok(failed == 0)
}

fn main() -> ExitCode {
    let outcome = run(&Command::parse()).inspect_err(|error| _ = writeln!(io::stderr(), "error: {error}"));
    if matches!(outcome, Ok(true)) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
