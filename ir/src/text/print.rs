//! From a module to its text.

use super::tokens::quote_name;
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
fn unique_labels<'a>(sigil: &str, names: impl Iterator<Item = Option<&'a str>>) -> Vec<String> {
    let mut occurrences: FxHashMap<&str, usize> = FxHashMap::default();
    let mut labels = Vec::new();
    for (number, name) in names.enumerate() {
        let Some(name) = name else {
            labels.push(format!("{sigil}{number}"));
            continue;
        };
        let occurrence = occurrences.entry(name).or_default();
        *occurrence += 1;
        labels.push(match *occurrence {
            1 => format!("{sigil}{}", quote_name(name)),
            occurrence => format!("{sigil}{}#{occurrence}", quote_name(name)),
        });
    }
    labels
}

/// The label of this number. A module that is not valid is printed too, since that is how its fault is found.
fn label(labels: &[String], number: usize) -> &str {
    labels.get(number).map_or("?", String::as_str)
}

/// The first file goes without saying.
fn at(origin: Origin) -> String {
    if origin.file.0 == 0 { format!("at {}", origin.line) } else { format!("at {}:{}", origin.file.0, origin.line) }
}

/// The rule of a check without its origin, such as `"label" in [[0, 9], [-100, -100]]`.
pub fn rule(rule: &RangeRule) -> String {
    let allowed = commas(rule.allowed.iter().map(|interval| format!("[{}, {}]", interval.least, interval.greatest)));
    format!("{:?} in [{allowed}]", rule.noun)
}

pub(super) fn mesh_axes(module: &Module) -> &[MeshAxis] {
    match &module.mesh {
        None => &[],
        Some(ModuleMesh::Declared { axes, .. }) => axes,
        Some(ModuleMesh::Placed(mesh)) => &mesh.axes,
    }
}

pub(super) struct ModulePrinter<'a> {
    module: &'a Module,
    /// The label of each param and state.
    storage: Vec<String>,
}

/// The labels of one entry.
pub(super) struct EntryLabels {
    inputs: Vec<String>,
    values: Vec<String>,
}

impl EntryLabels {
    pub fn new(entry: &Entry) -> Self {
        Self {
            inputs: unique_labels("", entry.inputs.iter().map(|input| Some(input.name.as_str()))),
            values: unique_labels("%", entry.graph.nodes().map(|(_, node)| node.name.as_deref())),
        }
    }

    pub fn value(&self, value: ValueId) -> &str {
        label(&self.values, value.index())
    }
}

impl<'a> ModulePrinter<'a> {
    pub fn new(module: &'a Module) -> Self {
        Self { module, storage: unique_labels("@", module.storage.iter().map(|stored| Some(stored.name.as_str()))) }
    }

    pub fn op(&self, op: &Op, labels: &EntryLabels) -> String {
        match op {
            Op::Input(number) => format!("input {}", label(&labels.inputs, *number)),
            Op::Read(storage) => format!("read {}", label(&self.storage, storage.index())),
            _ => ops::op(op, mesh_axes(self.module)),
        }
    }

    /// A type with its pin and layout, if it has them.
    pub fn ty(&self, ty: &TensorType, pin: Option<&Pin>, layout: Option<&Layout>) -> String {
        let mut text = ty.to_string();
        if let Some(pin) = pin {
            text += " on ";
            text += &layouts::pin(pin, mesh_axes(self.module));
        }
        if let Some(layout) = layout {
            text += " in ";
            text += &match self.module.placed_mesh() {
                Some(mesh) => layouts::layout(layout, &ty.shape, mesh),
                None => format!("{layout:?}"),
            };
        }
        text
    }

    /// What is done with each result, and the result.
    pub fn results(&self, entry: &'a Entry) -> impl Iterator<Item = (String, ValueId)> {
        let outputs = entry.outputs.iter().map(|(name, value)| (format!("output {}", quote_name(name)), *value));
        let writes = entry.writes.iter().map(|&(storage, value)| {
            let label = label(&self.storage, storage.index());
            (format!("write {label}"), value)
        });
        outputs.chain(writes)
    }

    fn node(&self, value: ValueId, node: &Node, labels: &EntryLabels) -> String {
        let operands = commas(node.operands.iter().map(|&operand| labels.value(operand)));
        let call = format!("{} {operands}", self.op(&node.op, labels));
        let ty = self.ty(&node.ty, None, node.layout.as_ref());
        let phase = if node.phase == Phase::Forward { String::new() } else { format!(" phase {}", node.phase) };
        let stage = if node.stage == 0 { String::new() } else { format!(" stage {}", node.stage) };
        format!("  {} = {} : {ty}{phase}{stage} {}", labels.value(value), call.trim_end(), at(node.origin))
    }

    fn push_entry(&self, entry: &'a Entry, lines: &mut Vec<String>) {
        let labels = EntryLabels::new(entry);
        let micro_batching = match entry.micro_batching {
            Some(MicroBatching { count, schedule }) => format!(" turns {count} \"{schedule}\""),
            None => String::new(),
        };
        lines.push(format!("\nentry {}{micro_batching} {{", quote_name(&entry.name)));
        for (input, label) in entry.inputs.iter().zip(&labels.inputs) {
            let ty = self.ty(&input.ty, input.pin.as_ref(), None);
            lines.push(format!("  input {label}: {ty} {}", at(input.origin)));
        }
        for (value, node) in entry.graph.nodes() {
            lines.push(self.node(value, node, &labels));
        }
        for (result, value) in self.results(entry) {
            lines.push(format!("  {result} = {}", labels.value(value)));
        }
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

fn mesh_line(mesh: &ModuleMesh) -> String {
    match mesh {
        ModuleMesh::Declared { axes, origin } => format!("mesh {} {}", layouts::mesh_axes(axes), at(*origin)),
        ModuleMesh::Placed(mesh) => {
            let devices = commas(mesh.devices.iter().map(|device| device.0));
            format!("mesh {} devices [{devices}]", layouts::mesh_axes(&mesh.axes))
        }
    }
}

/// The text form of `module`.
pub fn print(module: &Module) -> String {
    let printer = ModulePrinter::new(module);
    let mut lines = vec![format!("tg-ir {VERSION}")];
    for file in &module.files {
        lines.push(format!("file {file:?}"));
    }
    if let Some(mesh) = &module.mesh {
        lines.push(mesh_line(mesh));
    }
    for (stored, label) in module.storage.iter().zip(&printer.storage) {
        let ty = printer.ty(&stored.ty, stored.pin.as_ref(), stored.layout.as_ref());
        lines.push(format!("{} {label}: {ty} {}", stored.kind, at(stored.origin)));
    }
    for entry in &module.entries {
        printer.push_entry(entry, &mut lines);
    }
    lines.join("\n") + "\n"
}
