//! The language from outside: programs go in, and values, graphs or messages come out.

mod gradients;
mod graphs;
mod manual;
mod onnx;
mod onnx_gradients;
mod refusals;
mod values;

use std::path::{Path, PathBuf};
use tg_frontend::SourceOptions;
use tg_ir::module::Module;

/// A path from the root of the workspace.
fn workspace(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap()
}

/// The name and text of each `.tg` file of a folder.
fn programs(folder: &str) -> Vec<(String, String)> {
    let paths = std::fs::read_dir(workspace(folder)).unwrap().map(|file| file.unwrap().path());
    let programs = paths.filter(|path| path.extension().is_some_and(|extension| extension == "tg"));
    let mut programs: Vec<_> =
        programs.map(|path| (path.file_stem().unwrap().display().to_string(), read(path))).collect();
    programs.sort();
    assert!(!programs.is_empty());
    programs
}

/// Compiles with `defines` such as `"B=2 T=bf16"`. The module must survive its text form.
fn compile(text: &str, defines: &str) -> Result<Module, String> {
    compile_entries(text, defines, &[])
}

fn compile_entries(text: &str, defines: &str, entries: &[&str]) -> Result<Module, String> {
    let entries = entries.iter().map(ToString::to_string).collect();
    let pairs = defines.split_whitespace().map(|define| define.split_once('=').unwrap());
    let options = SourceOptions {
        defines: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
        entries,
        ..Default::default()
    };
    let module = tg_frontend::compile("model.tg", text, &options).map_err(|errors| errors.render())?;
    assert_eq!(tg_ir::text::parse("printed", &tg_ir::text::print(&module)).as_ref(), Ok(&module));
    Ok(module)
}
