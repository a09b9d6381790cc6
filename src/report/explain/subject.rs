//! Matches what a user asks about against the names and source lines of a model.

use std::path::Path;
use tg_ir::graph::{Node, Origin};
use tg_ir::module::Module;
use tg_ir::op::Op;
use tg_ir::spelling::stem;

/// A tensor's name, `FILE:LINE`, `FILE:NODE` of an ONNX model, or a collective's id.
#[derive(Clone, Copy)]
pub(super) struct ExplainSubject<'a>(pub &'a str);

impl ExplainSubject<'_> {
    /// The number in an id such as `c3`, whether or not the plan has that many collectives.
    pub fn collective_index(self) -> Option<usize> {
        self.0.strip_prefix('c')?.parse().ok()
    }

    pub fn line_number(self) -> Option<u32> {
        self.0.rsplit(':').next()?.parse().ok()
    }

    /// Whether it is `name`, its stem, or a struct or array that that is part of.
    pub fn names(self, name: &str) -> bool {
        self.is_path_prefix_of(name) || self.is_path_prefix_of(&stem(name))
    }

    fn is_path_prefix_of(self, name: &str) -> bool {
        name.strip_prefix(self.0).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    /// Whether it is the line or the node of `origin`, perhaps after its file. The file needs no folder.
    pub fn locates(self, origin: Origin, files: &[String]) -> bool {
        let (file, position) = match origin.node(files) {
            Some(node) => (&files[0], node.to_string()),
            None => (&files[origin.file.index()], origin.line.to_string()),
        };
        let Some(prefix) = self.0.strip_suffix(&position) else { return false };
        if prefix.is_empty() {
            return true;
        }
        let Some(given) = prefix.strip_suffix(':') else { return false };
        given.is_empty() || Path::new(file).ends_with(given) || Path::new(given).ends_with(file)
    }
}

/// A node, under one of the names that a user may know it by.
#[derive(Clone, Copy)]
pub(super) struct NamedValue<'a> {
    pub entry: usize,
    pub name: Option<&'a str>,
    pub node: &'a Node,
}

impl NamedValue<'_> {
    pub fn is_named_by(&self, subject: ExplainSubject<'_>) -> bool {
        self.name.is_some_and(|name| subject.names(name))
    }

    pub fn is_constant(&self) -> bool {
        matches!(self.node.op, Op::Constant(_))
    }
}

/// Each node of a module, and once more for each output that it is under another name.
pub(super) fn named_values(module: &Module) -> Vec<NamedValue<'_>> {
    let mut values = Vec::new();
    for (index, entry) in module.entries.iter().enumerate() {
        for (_, node) in entry.graph.nodes() {
            let name = match node.op {
                Op::Read(storage) => Some(module.storage[storage.index()].name.as_str()),
                Op::Input(input) => Some(entry.inputs[input].name.as_str()),
                _ => node.name.as_deref(),
            };
            values.push(NamedValue { entry: index, name, node });
        }
        for (name, value) in &entry.outputs {
            let node = &entry.graph[*value];
            if node.name.as_deref() != Some(name) {
                values.push(NamedValue { entry: index, name: Some(name), node });
            }
        }
    }
    values
}
