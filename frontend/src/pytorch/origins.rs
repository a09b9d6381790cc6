//! The Python line and the module that a node came from.

use super::schema::Node;
use rustc_hash::FxHashMap;
use tg_ir::graph::Origin;
use tg_ir::ids::FileId;

/// The files of the module: the program's name, Python files, and the names of what has no line.
pub struct SourceFiles {
    pub names: Vec<String>,
    numbers: FxHashMap<String, FileId>,
}

impl SourceFiles {
    pub fn new(program: &str) -> Self {
        Self { names: vec![program.into()], numbers: FxHashMap::default() }
    }

    fn number(&mut self, name: &str) -> FileId {
        *self.numbers.entry(name.into()).or_insert_with(|| {
            self.names.push(name.into());
            FileId::new(self.names.len() - 1)
        })
    }

    pub fn without_line(&mut self, name: &str) -> Origin {
        Origin::of_node(self.number(name))
    }

    pub fn origin(&mut self, node: &Node) -> Origin {
        match user_line(node) {
            Some((file, line)) => Origin { file: self.number(file), line },
            None => self.without_line(module_path(node).unwrap_or(operator_name(node))),
        }
    }
}

/// Such as `aten.add.Tensor`.
pub fn operator_name(node: &Node) -> &str {
    node.target.strip_prefix("torch.ops.").unwrap_or(&node.target)
}

/// `FILE:LINE`, or the nearest to it that is known.
pub fn locate(node: &Node) -> String {
    match (user_line(node), module_path(node)) {
        (Some((file, line)), _) => format!("{file}:{line}"),
        (None, Some(path)) => format!("the module {path}"),
        (None, None) => "a line that was not recorded".into(),
    }
}

/// The innermost frame that is not PyTorch's own.
fn user_line(node: &Node) -> Option<(&str, u32)> {
    let frames = node.metadata.stack_trace.lines().rev().filter_map(|text| {
        let (file, rest) = text.trim_start().strip_prefix("File \"")?.rsplit_once("\", line ")?;
        Some((file, rest.split(',').next()?.parse().ok()?))
    });
    let is_of_pytorch = |file: &str| ["-packages/torch/", "-packages\\torch\\"].iter().any(|part| file.contains(part));
    frames.into_iter().find(|&(file, _)| !is_of_pytorch(file))
}

/// The stack is `KEY,PATH,TYPE` for each module, with `;` between them.
pub fn module_path(node: &Node) -> Option<&str> {
    node.metadata.nn_module_stack.rsplit(';').next()?.split(',').nth(1).filter(|path| !path.is_empty())
}
