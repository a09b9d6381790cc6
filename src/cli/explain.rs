//! `tg explain` and `tg diff`.

use super::flags::{CompileFlags, ConstantInputs, MeasuredSpeeds, with_progress};
use super::{Failure, Outcome, Source, answer, write};
use crate::report;
use crate::report::difference::Difference;
use crate::report::explain::{Explainer, Explanation, Solver};
use std::path::PathBuf;
use tg_ir::text;

#[derive(clap::Args)]
pub struct Explain {
    #[command(flatten)]
    source: Source,
    /// A tensor's name, FILE:LINE, or a collective's id such as c3 [default: what costs most]
    subject: Option<String>,
    #[command(flatten)]
    flags: CompileFlags,
    #[command(flatten)]
    constants: ConstantInputs,
    #[command(flatten)]
    speeds: MeasuredSpeeds,
    /// For a collective: write the decisions of the best plan without it, for --locked
    #[arg(long, value_name = "FILE", requires = "subject")]
    write_lock: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Explain {
    pub fn run(mut self) -> Outcome {
        self.flags.search.measured = self.speeds.profile.clone();
        let path = &self.source.model;
        let model = self.flags.model.open(path, &self.source.entries, &self.constants.inputs)?;
        let mut guard = self.flags.guard(path, &model, &self.constants.inputs)?;
        self.write_lock.iter().try_for_each(|file| guard.writes("--write-lock", file))?;
        let planned = self.flags.search.plan(&model)?;
        let explainer = Explainer { model: &model, planned: &planned, source: &report::source::Source::read(path) };
        let Explanation { text, json, alternative } = with_progress("solving again", |progress| {
            explainer.explain(self.subject.as_deref(), &mut Solver { options: self.flags.search.options(), progress })
        })?;
        answer(self.json, || json, || text)?;
        match (&self.write_lock, alternative) {
            (None, _) => Ok(()),
            (Some(file), Some(lock)) => write(file, text::lock::print(&lock).as_bytes()),
            (Some(_), None) => Err(Failure::Check(
                "no lock was written: that needs a collective, and a plan without it that keeps the pins and that a lock can bring back".into(),
            )),
        }
    }
}

#[derive(clap::Args)]
pub struct Diff {
    /// A plan that `tg compile` wrote
    before: PathBuf,
    /// Another
    after: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Diff {
    pub fn run(&self) -> Outcome {
        let (before, after) = (tg_runtime::read_plan(&self.before)?, tg_runtime::read_plan(&self.after)?);
        let difference = Difference::new(&before, &after);
        answer(self.json, || difference.json(), || difference.to_string())
    }
}
