//! `tg check`.

use super::flags::{ConstantInputs, ModelFlags};
use super::output::answer;
use super::{CommandResult, ModelArgs};
use serde_json::{Value, json};
use tg_ir::module::Entry;
use tg_ir::spelling::printable;
use tg_ir::types::TensorType;

#[derive(clap::Args)]
pub struct CheckCommand {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    flags: ModelFlags,
    #[command(flatten)]
    constants: ConstantInputs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl CheckCommand {
    pub fn run(&self) -> CommandResult {
        let model = self.flags.open(&self.model.path, &self.model.entries, &self.constants.inputs)?;
        let entries = &model.module.entries;
        answer(
            self.json,
            || json!({ "entries": entries.iter().map(entry_json).collect::<Value>() }),
            || entries.iter().map(entry_line).collect(),
        )
    }
}

fn inputs(entry: &Entry) -> impl Iterator<Item = (&String, &TensorType)> {
    entry.inputs.iter().map(|input| (&input.name, &input.ty))
}

fn outputs(entry: &Entry) -> impl Iterator<Item = (&String, &TensorType)> {
    entry.outputs.iter().map(|(name, value)| (name, &entry.graph[*value].ty))
}

fn entry_line(entry: &Entry) -> String {
    let declaration = |(name, ty)| format!("{name}: {ty}");
    let inputs: Vec<String> = inputs(entry).map(declaration).collect();
    let outputs: Vec<String> = outputs(entry).map(declaration).collect();
    printable(&format!("entry {}({}) -> ({})", entry.name, inputs.join(", "), outputs.join(", "))) + "\n"
}

fn entry_json(entry: &Entry) -> Value {
    let inputs: Value = inputs(entry).map(tensor_json).collect();
    let outputs: Value = outputs(entry).map(tensor_json).collect();
    json!({ "name": entry.name, "inputs": inputs, "outputs": outputs })
}

fn tensor_json((name, ty): (&String, &TensorType)) -> Value {
    json!({ "name": name, "dtype": ty.dtype.to_string(), "shape": ty.shape })
}
