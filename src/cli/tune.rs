//! `tg tune`.

use super::flags::{CompileFlags, ConstantInputs};
use super::{Outcome, Source, answer, remark, write};
use crate::tune::{Tuned, tune};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Tune {
    #[command(flatten)]
    source: Source,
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

fn line(tuned: &Tuned) -> String {
    let (first, best) = (&tuned.candidates[0], tuned.best().expect("a kernel has a candidate"));
    let winner = if best.uses_library { "cuBLAS".into() } else { best.config.to_string() };
    let library = tuned.cublas_s.map(|time| format!(", cuBLAS {time}")).unwrap_or_default();
    format!(
        "{}: {} with {winner} ({} tried; untuned {}{library})\n",
        tuned.name,
        best.time,
        tuned.candidates.len(),
        first.time_s
    )
}

impl Tune {
    pub fn run(self) -> Outcome {
        let Source { model: path, entries } = &self.source;
        let model = self.flags.model.open(path, entries, &self.constants.inputs)?;
        self.flags.guard(path, &model, &self.constants.inputs)?.writes("-o", &self.output)?;
        let planned = self.flags.search.plan(&model)?;
        let (mut done, count) = (0, planned.outline().kernels.len());
        let tuning = tune(&planned, &mut |tuned| {
            done += 1;
            remark(format_args!("timed {}, {done} of {count}", tuned.name));
        })?;
        if !tg_runtime::has_cublas() {
            remark("note: libcublas is not on the library path, so only tg's own kernels were timed");
        }
        let json = serde_json::to_value(&tuning).expect("a profile is plain data");
        write(&self.output, json.to_string().as_bytes())?;
        answer(
            self.json,
            || json,
            || format!("measured on {}\n{}", tuning.hardware, tuning.tuned.iter().map(line).collect::<String>()),
        )
    }
}
