//! `tg verify`.

use super::flags::CompileFlags;
use super::{Failure, Outcome, Source, print, usage};
use crate::verify::{Comparison, Reference};
use serde_json::json;
use tg_ir::spelling::printable;
use tg_runtime::cli::{DataArgs, DeviceArgs, OwnWeights, print_notes};
use tg_runtime::{Options, Session};

#[derive(clap::Args)]
pub struct Verify {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    flags: CompileFlags,
    /// Call the entries, in order, this many times
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    steps: u64,
    /// The error allowed, as a fraction of a tensor's largest magnitude [default: 1e-4; 4e-3 with f16; 3e-2 with bf16]
    #[arg(long, value_parser = fraction)]
    tolerance: Option<f64>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Tensors (what is not given is made up)")]
    data: DataArgs,
    #[command(flatten, next_help_heading = "GPUs")]
    devices: DeviceArgs,
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number| (0.0..1.0).contains(number)).ok_or("expected a number from 0 to below 1")
}

impl Verify {
    pub fn run(&self) -> Outcome {
        if self.flags.search.compress.is_some() {
            return usage("--compress changes the results, so they cannot be compared with the interpreter's");
        }
        let model = self.flags.model.open_to_run(&self.source.model, &self.source.entries, &self.data)?;
        let plan = self.flags.search.plan(&model)?.compile()?;
        let data = DataArgs { random: true, ..self.data.clone() };
        let inputs = plan.entries.iter().map(|entry| data.inputs(&plan, &entry.name)).collect::<Result<Vec<_>, _>>()?;
        let weights = data.weights(&plan, OwnWeights::OfModel(model.weights()), &*inputs[0])?;
        let mut session = Session::load(plan, &*weights, &Options { check_replicas: true, ..self.devices.options() })?;
        let mut reference = Reference::new(&model, session.plan(), &*weights, self.tolerance)?;
        // For each entry, the comparisons of its latest call.
        let mut results: Vec<(&str, Vec<Comparison>)> =
            model.module.entries.iter().map(|entry| (&entry.name[..], vec![])).collect();
        let mut failed = 0;
        for entry in (0..self.steps).flat_map(|_| 0..model.module.entries.len()) {
            results[entry].1 = reference.check(&mut session, entry, &*inputs[entry])?;
            failed = results[entry].1.iter().filter(|comparison| !comparison.is_ok()).count();
            if failed > 0 {
                results.truncate(entry + 1);
                break;
            }
        }
        print_notes(&mut session);
        print(&if self.json { self::json(&session, &results, failed) } else { text(&session, &results, failed) })?;
        let wrong = results.iter().flat_map(|result| &result.1).filter(|comparison| comparison.wrong.is_some()).count();
        match (wrong, failed) {
            (0, 0) => Ok(()),
            (0, empty) => Err(Failure::Check(format!(
                "{empty} of the comparisons are empty, since the interpreter's result is NaN with no finite element; \
                 give --weights and --inputs for which the program is defined"
            ))),
            _ => Err(Failure::Check(format!("{wrong} of the tensors differ from the reference interpreter's"))),
        }
    }
}

/// A param that is exactly as it should be, as one that is only read is, is not worth a line.
fn is_notable(comparison: &&Comparison) -> bool {
    comparison.expected.role != "param" || comparison.error > 0.0 || !comparison.is_ok()
}

fn text(session: &Session, results: &[(&str, Vec<Comparison>)], failed: usize) -> String {
    let mut text = String::new();
    for (entry, comparisons) in results {
        text += &format!("entry {}\n", printable(entry));
        for comparison in comparisons.iter().filter(is_notable) {
            let verdict = match (comparison.wrong, comparison.is_empty()) {
                (Some(_), _) => "WRONG",
                (None, true) => "EMPTY",
                (None, false) => "ok   ",
            };
            text += &format!("  {verdict} {comparison}\n");
        }
    }
    let (plan, hardware) = (session.plan(), session.hardware());
    if failed == 0 {
        text += &format!(
            "All results match the interpreter's, on {hardware} with {} collectives; all replicas agree.\n",
            plan.collectives.len()
        );
    }
    text
}

fn json(session: &Session, results: &[(&str, Vec<Comparison>)], failed: usize) -> String {
    let tensor = |comparison @ Comparison { expected, error, .. }: &Comparison| json!({ "role": expected.role, "name": expected.name, "error": error, "allowed": expected.allowed, "ok": comparison.is_ok() });
    let entries = results.iter().map(
        |(name, comparisons)| json!({ "name": name, "tensors": comparisons.iter().map(tensor).collect::<Vec<_>>() }),
    );
    let object = json!({
        "ok": failed == 0,
        "hardware": session.hardware(),
        "transport": session.transport(),
        "sent_bytes": session.sent_bytes(),
        "entries": entries.collect::<Vec<_>>(),
    });
    format!("{object:#}\n")
}
