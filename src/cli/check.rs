//! `tg check`.

use super::flags::ModelFlags;
use super::{Outcome, Source, answer};
use std::path::PathBuf;

pub fn run(source: &Source, flags: &ModelFlags, inputs: &[PathBuf], json: bool) -> Outcome {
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
