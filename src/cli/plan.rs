//! `tg plan` and `tg compile`.

use super::flags::{CompileFlags, ConstantInputs, MeasuredSpeeds, with_progress};
use super::{Failure, Outcome, Source, answer, stage};
use crate::report::gates::Gates;
use crate::report::sweep::Sweep;
use crate::{Model, Planned, report};
use clap::Args;
use std::path::{Path, PathBuf};
use tg_ir::plan::Plan;
use tg_ir::text;
use tg_runtime::cli::{Guard, params_to_read};
use tg_runtime::{Staged, sidecar, weights_beside};

#[derive(Args)]
struct Planning {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    flags: CompileFlags,
    #[command(flatten)]
    constants: ConstantInputs,
    #[command(flatten)]
    speeds: MeasuredSpeeds,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Write a report as one page that needs no network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the plan's decisions, for --locked
    #[arg(long, value_name = "FILE")]
    write_lock: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Gates")]
    gates: Gates,
}

#[derive(Args)]
pub struct Report {
    /// Plan for each of these counts of devices, such as 8,16,32, and compare them
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    #[arg(conflicts_with_all = ["gates", "html", "write_lock", "locked", "devices", "profile"])]
    sweep: Vec<u32>,
    #[command(flatten)]
    planning: Planning,
}

#[derive(Args)]
pub struct Compile {
    /// The plan to write; the weights of an ONNX model go into FILE.tgp.weights
    #[arg(short, long, value_name = "FILE.tgp")]
    output: PathBuf,
    #[command(flatten)]
    planning: Planning,
}

/// Tells `guard` of a plan and its weights, and refuses to put those in the place of a file that tg did not write.
fn guard_plan(guard: &mut Guard, path: &Path, model: &Model) -> Outcome {
    guard.writes("-o", path)?;
    let beside = weights_beside(path);
    let is_ours = sidecar::is_replaceable(path, model.weights().as_deref());
    if sidecar::is_possible(path) && (is_ours || model.has_weights_to_copy()) {
        guard.writes("-o", &beside)?;
        if beside.symlink_metadata().is_ok() && !is_ours {
            let advice = "move it, or give the plan another name";
            return Err(Failure::Check(format!(
                "the plan's weights would replace {beside:?}, which tg did not write or cannot tell that it did; {advice}"
            )));
        }
    }
    Ok(())
}

/// Stages a plan and, beside it, the weights that came with its model. If there are none, it gives the path of any that an
/// earlier plan left there.
fn stage_plan(files: &mut Vec<Staged>, path: &Path, mut plan: Plan, model: &Model) -> Outcome<Option<PathBuf>> {
    let weights = model.weights().filter(|_| sidecar::is_possible(path) && !params_to_read(&plan).is_empty());
    if let Some(weights) = &weights {
        files.push(sidecar::stage(path, &mut plan, &**weights)?);
    }
    files.push(stage(path, &plan.to_bytes())?);
    Ok((weights.is_none() && sidecar::is_replaceable(path, None)).then(|| weights_beside(path)))
}

/// The summary, fitted to the terminal if it goes to one, with a line left for the prompt.
fn summary(planned: &Planned) -> String {
    match terminal_size::terminal_size_of(std::io::stdout()) {
        Some((columns, lines)) => planned.summary(columns.0.into(), lines.0.saturating_sub(1).into()),
        None => planned.to_string(),
    }
}

impl Planning {
    fn open(&self) -> Outcome<Model> {
        Ok(self.flags.model.open(&self.source.model, &self.source.entries, &self.constants.inputs)?)
    }

    /// A plan that breaks a gate is reported, but neither it nor its lock is written. No file is replaced before all are ready.
    fn run(&self, output: Option<&Path>) -> Outcome {
        let (path, model) = (&self.source.model, self.open()?);
        let mut guard = self.flags.guard(path, &model, &self.constants.inputs)?;
        output.iter().try_for_each(|output| guard_plan(&mut guard, output, &model))?;
        self.html.iter().try_for_each(|file| guard.writes("--html", file))?;
        self.write_lock.iter().try_for_each(|file| guard.writes("--write-lock", file))?;

        let (planned, source) = (self.flags.search.plan(&model)?, report::source::Source::read(path));
        let mut files = Vec::new();
        if let Some(file) = &self.html {
            let page = report::page::html(&model, &planned, &source, self.flags.search.profile()?.as_ref())?;
            files.push(stage(file, page.as_bytes())?);
        }
        let broken = self.gates.broken(&planned, &source);
        if let Some(lock) = self.write_lock.as_ref().filter(|_| broken.is_empty()) {
            files.push(stage(lock, text::lock::print(&planned.lock()).as_bytes())?);
        }
        let stale = match output.filter(|_| broken.is_empty()) {
            Some(output) => stage_plan(&mut files, output, planned.compile()?, &model)?,
            None => None,
        };
        files.into_iter().try_for_each(Staged::commit)?;
        if let Some(stale) = stale {
            std::fs::remove_file(&stale)
                .map_err(|cause| Failure::Check(format!("cannot remove the old weights {stale:?}: {cause}")))?;
        }
        answer(self.json, || planned.json(), || summary(&planned))?;
        if broken.is_empty() { Ok(()) } else { Err(Failure::Check(broken.join("error: ").trim_end().into())) }
    }
}

impl Compile {
    pub fn run(mut self) -> Outcome {
        self.planning.flags.search.measured = self.planning.speeds.profile.clone();
        self.planning.run(Some(&self.output))
    }
}

impl Report {
    pub fn run(mut self) -> Outcome {
        self.planning.flags.search.measured = self.planning.speeds.profile.clone();
        if self.sweep.is_empty() {
            return self.planning.run(None);
        }
        let (model, search, mut sweep) = (self.planning.open()?, &self.planning.flags.search, Sweep::default());
        let counts: std::collections::BTreeSet<usize> = self.sweep.iter().map(|&count| count as usize).collect();
        let topologies = counts.into_iter().map(|count| search.topology_of(count)).collect::<Result<Vec<_>, _>>()?;
        for topology in topologies {
            let (count, options) = (topology.device_count(), search.options());
            let planned = with_progress(&format!("{count} devices"), |progress| {
                model.plan_with_progress(&topology, &options, progress)
            });
            sweep.add(count, planned)?;
        }
        answer(self.planning.json, || sweep.json(), || sweep.to_string())?;
        if sweep.has_fit() {
            Ok(())
        } else {
            Err(Failure::Check("the model fits on none of these counts of devices".into()))
        }
    }
}
