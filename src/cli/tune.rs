//! `tg tune`.

use super::flags::{CompileFlags, ConstantInputs};
use super::output::{answer, remark, write};
use super::{CommandResult, ModelArgs};
use crate::tune::{TunedKernel, TuningProfile, tune};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct TuneCommand {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    flags: CompileFlags,
    #[command(flatten)]
    constants: ConstantInputs,
    /// Where to write the profile
    #[arg(short, long, value_name = "FILE.json")]
    output: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn kernel_line(kernel: &TunedKernel) -> String {
    let best = kernel.best().expect("a kernel has a candidate");
    let winner = if best.uses_library { "cuBLAS".into() } else { best.config.to_string() };
    let mut notes = format!("{} tried; untuned {}", kernel.candidates.len(), kernel.candidates[0].time_s);
    if let Some(time) = kernel.cublas_s {
        notes += &format!(", cuBLAS {time}");
    }
    format!("{}: {} with {winner} ({notes})\n", kernel.name, best.time)
}

fn text_report(tuning: &TuningProfile) -> String {
    let lines: String = tuning.tuned.iter().map(kernel_line).collect();
    format!("measured on {}\n{lines}", tuning.hardware)
}

impl TuneCommand {
    pub fn run(self) -> CommandResult {
        let ModelArgs { path, entries } = &self.model;
        let model = self.flags.model.open(path, entries, &self.constants.inputs)?;
        self.flags.guard(path, &model, &self.constants.inputs)?.writes("-o", &self.output)?;
        let planned = self.flags.search.plan(&model)?;
        let count = planned.outline().kernels.len();
        let mut done = 0;
        let tuning = tune(&planned, &mut |tuned| {
            done += 1;
            remark(format_args!("timed {}, {done} of {count}", tuned.name));
        })?;
        if !tg_runtime::has_cublas() {
            remark("note: libcublas is not on the library path, so only tg's own kernels were timed");
        }
        let json = serde_json::to_value(&tuning).expect("a profile is plain data");
        write(&self.output, json.to_string().as_bytes())?;
        answer(self.json, || json, || text_report(&tuning))
    }
}
