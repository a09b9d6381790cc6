//! From a module to its text.

use super::tokens::name;
use super::{VERSION, commas, layouts, ops};
use crate::check::{CheckedTensor, RangeRule};
use crate::graph::{Node, Origin};
use crate::ids::ValueId;
use crate::layout::{Layout, MeshAxis, Pin};
use crate::microbatch::{MicroBatching, Phase};
use crate::module::{Entry, Module, ModuleMesh};
use crate::op::Op;
use crate::types::TensorType;
use rustc_hash::FxHashMap;

/// A label of its own for each name: a repeated one gets `#2`, `#3` and so on, and a missing one is its number.
fn labels<'a>(sigil: &str, names: impl Iterator<Item = Option<&'a str>>) -> Vec<String> {
    let mut seen: FxHashMap<&str, usize> = FxHashMap::default();
    let label = |(number, text): (usize, Option<&'a str>)| match text {
        None => format!("{sigil}{number}"),
        Some(text) => match *seen.entry(text).and_modify(|count| *count += 1).or_insert(1) {
            1 => format!("{sigil}{}", name(text)),
            count => format!("{sigil}{}#{count}", name(text)),
        },
    };
    names.enumerate().map(label).collect()
}

/// The label of this number. A module that is not valid is printed too, since that is how its fault is found.
fn label(labels: &[String], number: usize) -> &str {
    labels.get(number).map_or("?", String::as_str)
}

fn at(origin: Origin) -> String {
    if origin.file.0 == 0 { format!("at {}", origin.line) } else { format!("at {}:{}", origin.file.0, origin.line) }
}

/// The rule of a check without its origin, such as `"label" in [[0, 9], [-100, -100]]`.
pub fn rule(rule: &RangeRule) -> String {
    let allowed = commas(rule.allowed.iter().map(|each| format!("[{}, {}]", each.least, each.greatest)));
    format!("{:?} in [{allowed}]", rule.noun)
}

pub(super) fn mesh_axes(module: &Module) -> &[MeshAxis] {
    match &module.mesh {
        None => &[],
        Some(ModuleMesh::Declared { axes, .. }) => axes,
        Some(ModuleMesh::Placed(mesh)) => &mesh.axes,
    }
}

pub(super) struct Printer<'a> {
    module: &'a Module,
    storage: Vec<String>,
}

/// The labels of one entry.
pub(super) struct Labels {
    inputs: Vec<String>,
    values: Vec<String>,
}

impl Labels {
    pub fn new(entry: &Entry) -> Self {
        Self {
            inputs: labels("", entry.inputs.iter().map(|input| Some(input.name.as_str()))),
            values: labels("%", entry.graph.nodes().map(|(_, node)| node.name.as_deref())),
        }
    }

    pub fn value(&self, value: ValueId) -> &str {
        label(&self.values, value.index())
    }
}

impl<'a> Printer<'a> {
    pub fn new(module: &'a Module) -> Self {
        Self { module, storage: labels("@", module.storage.iter().map(|stored| Some(stored.name.as_str()))) }
    }

    pub fn op(&self, op: &Op, labels: &Labels) -> String {
        match op {
            Op::Input(number) => format!("input {}", label(&labels.inputs, *number)),
            Op::Read(storage) => format!("read {}", label(&self.storage, storage.index())),
            _ => ops::op(op, mesh_axes(self.module)),
        }
    }

    /// A type with its pin and layout, if it has them.
    pub fn ty(&self, ty: &TensorType, pin: Option<&Pin>, layout: Option<&Layout>) -> String {
        let pin = pin.map_or(String::new(), |pin| format!(" on {}", layouts::pin(pin, mesh_axes(self.module))));
        let layout = match (layout, self.module.placed_mesh()) {
            (None, _) => String::new(),
            (Some(layout), Some(mesh)) => format!(" in {}", layouts::layout(layout, &ty.shape, mesh)),
            (Some(layout), None) => format!(" in {layout:?}"),
        };
        format!("{ty}{pin}{layout}")
    }

    /// What is done with each result, and the result.
    pub fn results(&self, entry: &'a Entry) -> impl Iterator<Item = (String, ValueId)> {
        let outputs = entry.outputs.iter().map(|(output, value)| (format!("output {}", name(output)), *value));
        let writes = entry.writes.iter();
        outputs
            .chain(writes.map(|(storage, value)| (format!("write {}", label(&self.storage, storage.index())), *value)))
    }

    fn node(&self, value: ValueId, node: &Node, labels: &Labels) -> String {
        let operands = commas(node.operands.iter().map(|&operand| labels.value(operand)));
        let call = format!("{} {operands}", self.op(&node.op, labels));
        let ty = self.ty(&node.ty, None, node.layout.as_ref());
        let phase = if node.phase == Phase::Forward { String::new() } else { format!(" phase {}", node.phase) };
        let stage = if node.stage == 0 { String::new() } else { format!(" stage {}", node.stage) };
        format!("  {} = {} : {ty}{phase}{stage} {}", labels.value(value), call.trim_end(), at(node.origin))
    }

    fn entry(&self, entry: &'a Entry, lines: &mut Vec<String>) {
        let labels = Labels::new(entry);
        let turns = entry
            .micro_batching
            .map_or(String::new(), |MicroBatching { count, schedule }| format!(" turns {count} \"{schedule}\""));
        lines.push(format!("\nentry {}{turns} {{", name(&entry.name)));
        for (input, label) in entry.inputs.iter().zip(&labels.inputs) {
            lines.push(format!(
                "  input {label}: {} {}",
                self.ty(&input.ty, input.pin.as_ref(), None),
                at(input.origin)
            ));
        }
        lines.extend(entry.graph.nodes().map(|(value, node)| self.node(value, node, &labels)));
        lines.extend(self.results(entry).map(|(result, value)| format!("  {result} = {}", labels.value(value))));
        for check in &entry.checks {
            let tensor = match check.tensor {
                CheckedTensor::Input(number) => self.op(&Op::Input(number), &labels),
                CheckedTensor::Stored(storage) => self.op(&Op::Read(storage), &labels),
                CheckedTensor::Computed(value) => labels.value(value).into(),
            };
            lines.push(format!("  check {tensor} {} {}", rule(&check.rule), at(check.rule.origin)));
        }
        lines.push("}".into());
    }
}

/// The text form of `module`.
pub fn print(module: &Module) -> String {
    let printer = Printer::new(module);
    let mut lines = vec![format!("tg-ir {VERSION}")];
    lines.extend(module.files.iter().map(|file| format!("file {file:?}")));
    let axes = commas(mesh_axes(module).iter().map(|axis| format!("{}: {}", name(&axis.name), axis.size)));
    lines.extend(module.mesh.as_ref().map(|mesh| match mesh {
        ModuleMesh::Declared { origin, .. } => format!("mesh {{{axes}}} {}", at(*origin)),
        ModuleMesh::Placed(mesh) => format!("mesh {{{axes}}} devices [{}]", commas(mesh.devices.iter().map(|id| id.0))),
    }));
    for (stored, label) in module.storage.iter().zip(&printer.storage) {
        let ty = printer.ty(&stored.ty, stored.pin.as_ref(), stored.layout.as_ref());
        lines.push(format!("{} {label}: {ty} {}", stored.kind, at(stored.origin)));
    }
    module.entries.iter().for_each(|entry| printer.entry(entry, &mut lines));
    lines.join("\n") + "\n"
}
