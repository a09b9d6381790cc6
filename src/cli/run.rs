//! `tg run` and `tg bench`, which take a plan or a model.

use super::flags::CompileFlags;
use super::{CommandResult, usage};
use crate::rebalance::Rebalancer;
use crate::{Error, Model};
use clap::Args;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Instant;
use tg_ir::plan::Plan;
use tg_ir::units::Seconds;
use tg_runtime::cli::{BundledWeights, CliError, FileGuard, RunArgs, guard_plan};

#[derive(Args)]
pub struct RunCommandArgs {
    /// A .tgp plan, or a model to compile first
    file: PathBuf,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten, next_help_heading = "For a model")]
    flags: CompileFlags,
}

/// How much of a file is read to tell a plan from a model. It is more than the magic number takes.
const SNIFFED_BYTES: u64 = 64;

/// The plan in `path`, if that is a plan and not a model.
pub fn read_if_plan(path: &Path, flags: &CompileFlags) -> CommandResult<Option<Plan>> {
    let mut start = Vec::new();
    // A pipe can be read only once, so it is left to the reader of models.
    if path.is_file() {
        let read = std::fs::File::open(path).and_then(|file| file.take(SNIFFED_BYTES).read_to_end(&mut start));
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

impl RunCommandArgs {
    /// A model is compiled with only the entry that will be called, so that it needs only that entry's weights.
    fn model(&self) -> CommandResult<Model> {
        let mut model = self.flags.model.open_to_run(&self.file, self.run.entry.as_slice(), &self.run.data)?;
        self.run.guard(&mut self.flags.guard(&self.file, &model, &[])?)?;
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

    fn plan(&self) -> CommandResult<(Plan, BundledWeights)> {
        if let Some(plan) = read_if_plan(&self.file, &self.flags)? {
            let mut guard = FileGuard::default();
            guard_plan(&mut guard, &self.file)?;
            self.run.guard(&mut guard)?;
            return Ok((plan, BundledWeights::BesidePlan(self.file.clone())));
        }
        let model = self.model()?;
        Ok((self.flags.search.plan(&model)?.compile()?, BundledWeights::OfModel(model.weights())))
    }

    pub fn call(&self, action: fn(Plan, BundledWeights, &RunArgs) -> Result<(), CliError>) -> CommandResult {
        let (plan, weights) = self.plan()?;
        Ok(action(plan, weights, &self.run)?)
    }

    pub fn rebalance(&self) -> CommandResult {
        if read_if_plan(&self.file, &self.flags)?.is_some() {
            return usage("--rebalance plans again, so it needs the model and not a compiled plan");
        }
        let model = self.model()?;
        let start = Instant::now();
        let planned = self.flags.search.plan(&model)?;
        let plan = planned.compile()?;
        let compile_time = Seconds(start.elapsed().as_secs_f64());
        let mut rebalancer = Rebalancer::new(&model, self.flags.search.options(), planned, compile_time);
        Ok(tg_runtime::cli::run(plan, BundledWeights::OfModel(model.weights()), &self.run, Some(&mut rebalancer))?)
    }
}
