//! `tg verify`.

use super::flags::CompileFlags;
use super::output::print;
use super::{CommandError, CommandResult, ModelArgs, parsers, usage};
use crate::verify::{ReferenceInterpreter, TensorComparison};
use serde_json::{Value, json};
use std::rc::Rc;
use tg_ir::spelling::printable;
use tg_runtime::cli::{BundledWeights, DataArgs, DeviceArgs, print_notes};
use tg_runtime::{Options, Session, TensorSource};

#[derive(clap::Args)]
pub struct VerifyCommand {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    flags: CompileFlags,
    /// Call the entries, in order, this many times
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    steps: u64,
    /// The error allowed, as a fraction of a tensor's largest magnitude [default: 1e-4; 4e-3 with f16; 3e-2 with bf16]
    #[arg(long, value_parser = parsers::fraction)]
    tolerance: Option<f64>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Tensors (what is not given is made up)")]
    data: DataArgs,
    #[command(flatten, next_help_heading = "GPUs")]
    devices: DeviceArgs,
}

/// The comparisons of an entry's latest call.
struct EntryComparisons {
    name: String,
    comparisons: Vec<TensorComparison>,
}

impl EntryComparisons {
    fn is_ok(&self) -> bool {
        self.comparisons.iter().all(TensorComparison::is_ok)
    }
}

impl VerifyCommand {
    pub fn run(&self) -> CommandResult {
        if self.flags.search.compress.is_some() {
            return usage("--compress changes the results, so they cannot be compared with the interpreter's");
        }
        let model = self.flags.model.open_to_run(&self.model.path, &self.model.entries, &self.data)?;
        let plan = self.flags.search.plan(&model)?.compile()?;
        let data = DataArgs { random: true, ..self.data.clone() };
        let mut inputs = Vec::new();
        for entry in &plan.entries {
            inputs.push(data.inputs(&plan, &entry.name)?);
        }
        let weights = data.weights(&plan, BundledWeights::OfModel(model.weights()), &*inputs[0])?;
        let mut session = Session::load(plan, &*weights, &Options { check_replicas: true, ..self.devices.options() })?;
        let mut reference = ReferenceInterpreter::new(&model, session.plan(), &*weights, self.tolerance)?;

        let mut results = Vec::new();
        for _ in 0..self.steps {
            results = compare_step(&mut reference, &mut session, &inputs)?;
            if !results.iter().all(EntryComparisons::is_ok) {
                break;
            }
        }
        print_notes(&mut session);
        print(&if self.json { json_report(&session, &results) } else { text_report(&session, &results) })?;
        verdict(&results)
    }
}

/// Calls each entry with its `inputs`, up to the first that fails.
fn compare_step(
    reference: &mut ReferenceInterpreter<'_>,
    session: &mut Session,
    inputs: &[Rc<dyn TensorSource>],
) -> CommandResult<Vec<EntryComparisons>> {
    let mut results = Vec::new();
    for (entry, inputs) in inputs.iter().enumerate() {
        let comparisons = reference.check(session, entry, &**inputs)?;
        results.push(EntryComparisons { name: session.plan().entries[entry].name.clone(), comparisons });
        if !results[entry].is_ok() {
            break;
        }
    }
    Ok(results)
}

fn verdict(results: &[EntryComparisons]) -> CommandResult {
    let comparisons = results.iter().flat_map(|result| &result.comparisons);
    let wrong = comparisons.clone().filter(|comparison| comparison.mismatch.is_some()).count();
    if wrong > 0 {
        return Err(CommandError::Failed(format!("{wrong} of the tensors differ from the reference interpreter's")));
    }
    let empty = comparisons.filter(|comparison| comparison.is_empty()).count();
    if empty > 0 {
        return Err(CommandError::Failed(format!(
            "{empty} of the comparisons are empty, since the interpreter's result is NaN with no finite element; \
             give --weights and --inputs for which the program is defined"
        )));
    }
    Ok(())
}

/// A param that is exactly as it should be, as one that is only read is, is not worth a line.
fn is_notable(comparison: &TensorComparison) -> bool {
    comparison.expected.role != "param" || comparison.error > 0.0 || !comparison.is_ok()
}

fn text_report(session: &Session, results: &[EntryComparisons]) -> String {
    let mut text = String::new();
    for EntryComparisons { name, comparisons } in results {
        text += &format!("entry {}\n", printable(name));
        for comparison in comparisons.iter().filter(|comparison| is_notable(comparison)) {
            let status = if comparison.mismatch.is_some() {
                "WRONG"
            } else if comparison.is_empty() {
                "EMPTY"
            } else {
                "ok"
            };
            text += &format!("  {status:5} {comparison}\n");
        }
    }
    if results.iter().all(EntryComparisons::is_ok) {
        let hardware = session.hardware();
        let collectives = session.plan().collectives.len();
        text += &format!(
            "All results match the interpreter's, on {hardware} with {collectives} collectives; all replicas agree.\n"
        );
    }
    text
}

fn comparison_json(comparison: &TensorComparison) -> Value {
    json!({
        "role": comparison.expected.role,
        "name": comparison.expected.name,
        "error": comparison.error,
        "allowed": comparison.expected.allowed,
        "ok": comparison.is_ok(),
    })
}

fn json_report(session: &Session, results: &[EntryComparisons]) -> String {
    let mut entries = Vec::new();
    for EntryComparisons { name, comparisons } in results {
        let tensors: Value = comparisons.iter().map(comparison_json).collect();
        entries.push(json!({ "name": name, "tensors": tensors }));
    }
    let object = json!({
        "ok": results.iter().all(EntryComparisons::is_ok),
        "hardware": session.hardware(),
        "transport": session.transport(),
        "sent_bytes": session.sent_bytes(),
        "entries": entries,
    });
    format!("{object:#}\n")
}
