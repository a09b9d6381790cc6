//! A module as a Graphviz drawing.

use super::print::{EntryLabels, ModulePrinter};
use super::tokens::quote_name;
use crate::module::{Entry, Module};
use crate::op::Op;

/// Lines as one string of the DOT language, in which nothing of them has a special meaning.
fn quoted(lines: &[&str]) -> String {
    let escaped: Vec<String> = lines.iter().map(|line| escape(line)).collect();
    format!("\"{}\"", escaped.join("\\n"))
}

fn escape(line: &str) -> String {
    line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}

/// One cluster for each entry, and in it one box for each value. Reshards are filled.
pub fn dot(module: &Module) -> String {
    let printer = ModulePrinter::new(module);
    let mut lines = vec!["digraph {".to_string(), "  node [shape=box, fontname=monospace]".into()];
    for (number, entry) in module.entries.iter().enumerate() {
        push_cluster(&printer, number, entry, &mut lines);
    }
    lines.join("\n") + "\n}\n"
}

/// Node names are global in DOT, so each carries the `number` of its entry.
fn push_cluster<'a>(printer: &ModulePrinter<'a>, number: usize, entry: &'a Entry, lines: &mut Vec<String>) {
    let labels = EntryLabels::new(entry);
    lines.push(format!("  subgraph cluster_{number} {{"));
    lines.push(format!("    label={}", quoted(&[&quote_name(&entry.name)])));
    for (value, node) in entry.graph.nodes() {
        let definition = format!("{} = {}", labels.value(value), printer.op(&node.op, &labels));
        let label = quoted(&[&definition, &printer.ty(&node.ty, None, node.layout.as_ref())]);
        let style = if node.op == Op::Reshard { ", style=filled" } else { "" };
        lines.push(format!("    v{number}_{} [label={label}{style}]", value.0));
        for operand in &node.operands {
            lines.push(format!("    v{number}_{} -> v{number}_{}", operand.0, value.0));
        }
    }
    for (position, (result, value)) in printer.results(entry).enumerate() {
        lines.push(format!("    r{number}_{position} [label={}, shape=ellipse]", quoted(&[&result])));
        lines.push(format!("    v{number}_{} -> r{number}_{position}", value.0));
    }
    lines.push("  }".into());
}
