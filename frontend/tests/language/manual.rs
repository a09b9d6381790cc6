//! The manual says what the source does.

use crate::{compile, read, workspace};
use tg_frontend::limits;

/// The files of the standard library, in the manual's order.
const LIBRARY: [&str; 10] =
    ["elementwise", "reduce", "contract", "shape", "index", "random", "layers", "gradients", "optimizers", "constants"];

/// A table of the public definitions of one file, under its title.
fn table(text: &str) -> String {
    let title = text.lines().next().unwrap().trim_start_matches("// ");
    let (mut table, mut comment) = (format!("### {title}\n\n| Builtin | Meaning |\n| --- | --- |\n"), Vec::new());
    for line in text.lines() {
        let function = line.strip_prefix("fn ").map(|rest| rest.split_inclusive(')').next().unwrap());
        let name = function.or(line.strip_prefix("const ").and_then(|rest| rest.split(' ').next()));
        if let Some(name) = name.filter(|name| !name.starts_with('_')) {
            assert!(!comment.is_empty(), "{name} has no `///` comment");
            table += &format!("| `{name}` | {} |\n", comment.join(" "));
        }
        match line.strip_prefix("/// ") {
            Some(words) => comment.push(words),
            None => comment.clear(),
        }
    }
    table
}

/// With `INSTA_UPDATE=always`, this rewrites the tables.
#[test]
fn the_tables_of_builtins_are_those_of_the_library() {
    assert_eq!(std::fs::read_dir(workspace("frontend/library")).unwrap().count(), LIBRARY.len());
    let tables = LIBRARY.map(|file| table(&read(workspace(&format!("frontend/library/{file}.tg")))));
    let (path, start, end) = (workspace("docs/language.md"), "<!-- builtins -->\n", "<!-- end of builtins -->");
    let manual = read(&path);
    let (before, after) = (manual.split_once(start).unwrap().0, manual.split_once(end).unwrap().1);
    let fresh = format!("{before}{start}\n{}\n{end}{after}", tables.join("\n"));
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        std::fs::write(&path, &fresh).unwrap();
    }
    assert!(read(&path) == fresh, "docs/language.md is stale: run this test with INSTA_UPDATE=always");
}

fn examples(page: &str, language: &str) -> Vec<String> {
    let page = read(workspace(page));
    let fence = format!("```{language}\n");
    let examples: Vec<String> =
        page.split(&fence).skip(1).map(|rest| rest.split_once("```").unwrap().0.into()).collect();
    assert!(!examples.is_empty());
    examples
}

#[test]
fn the_examples_are_right() {
    for example in examples("docs/language.md", "tg") {
        compile(&example, "").unwrap_or_else(|errors| panic!("{errors}"));
    }
    for example in examples("docs/ir.md", "tgir") {
        assert_eq!(tg_ir::text::print(&tg_ir::text::parse("example", &example).unwrap()), example);
    }
}

#[test]
fn the_limits_are_stated() {
    use limits::*;
    let manual = read(workspace("docs/limits.md")).replace(',', "");
    let sizes =
        [SOURCE_BYTES, TOKENS, NESTING, CALL_DEPTH, EVALUATION_DEPTH, NODES, ITEMS, NAME_BYTES, EINSUM_OPERANDS];
    for limit in sizes.map(|size| size as u64).into_iter().chain([STEPS, DEVICES]) {
        assert!(manual.contains(&format!("| {limit} |")), "{limit}");
    }
}

#[test]
fn every_elementwise_function_is_listed() {
    use strum::VariantArray;
    let page = read(workspace("docs/ir.md"));
    for function in tg_ir::op::Elementwise::VARIANTS {
        assert!(page.contains(&format!("`{function}`")), "{function}");
    }
}
