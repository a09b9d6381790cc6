//! From text to a module. Every node is type-checked as it is read; rules about the whole module are the verifier's.

use super::layouts::ParsedMeshAxes;
use super::print::mesh_axes;
use super::tokens::{TextResult, Token, TokenReader};
use super::{TextError, VERSION};
use crate::check::{CheckedTensor, Interval, RangeCheck, RangeRule};
use crate::graph::{Node, Origin};
use crate::ids::{DeviceId, FileId, StorageId, ValueId};
use crate::layout::{Layout, Mesh, Pin};
use crate::microbatch::{MicroBatching, Phase};
use crate::module::{Entry, Input, Module, ModuleMesh, Storage};
use crate::op::Op;
use crate::types::TensorType;
use rustc_hash::{FxHashMap, FxHashSet};

const VALUE_SIGIL: &str = "%";
const STORAGE_SIGIL: &str = "@";
const INPUT_SIGIL: &str = "";

/// What the text calls a value, an input or a stored tensor.
#[derive(Clone, PartialEq, Eq, Hash)]
enum TextLabel {
    /// `%7`. Only a value may have no name.
    Numbered(u64),
    /// `%x`, which is occurrence 1, or `%x#2`.
    Named { name: String, occurrence: u64 },
}

/// The labels of one kind that have been defined, numbered in order.
struct LabelScope {
    sigil: &'static str,
    numbers: FxHashMap<TextLabel, usize>,
}

impl LabelScope {
    fn new(sigil: &'static str) -> Self {
        Self { sigil, numbers: FxHashMap::default() }
    }

    /// Reads a label, and gives it with its spelling for errors.
    fn read_label(&self, reader: &mut TokenReader<'_>) -> TextResult<(TextLabel, String)> {
        if !self.sigil.is_empty() {
            reader.expect(self.sigil)?;
        }
        let spelling = format!("{}{:.100}", self.sigil, reader.peek());
        if self.sigil == VALUE_SIGIL && reader.kind == Some(Token::Number) {
            return Ok((TextLabel::Numbered(reader.number()?), spelling));
        }
        let name = reader.name()?;
        let occurrence = if reader.take("#") { reader.number()? } else { 1 };
        Ok((TextLabel::Named { name, occurrence }, spelling))
    }

    /// Reads a new label, and gives its name.
    fn define(&mut self, reader: &mut TokenReader<'_>) -> TextResult<Option<String>> {
        let (label, spelling) = self.read_label(reader)?;
        if self.numbers.insert(label.clone(), self.numbers.len()).is_some() {
            return reader.refuse(format!("{spelling} is defined twice"));
        }
        match label {
            TextLabel::Numbered(_) => Ok(None),
            TextLabel::Named { name, .. } => Ok(Some(name)),
        }
    }

    /// Reads a label that is among the first `count`, and gives its number. A node's own label is defined before its
    /// operands are read, and the count keeps it from being one of them.
    fn find(&self, reader: &mut TokenReader<'_>, count: usize) -> TextResult<usize> {
        let (label, spelling) = self.read_label(reader)?;
        match self.numbers.get(&label) {
            Some(&number) if number < count => Ok(number),
            _ => reader.refuse(format!("{spelling} is not defined above")),
        }
    }
}

/// An entry as far as it has been read, with its labels.
struct PartialEntry {
    entry: Entry,
    inputs: LabelScope,
    values: LabelScope,
}

impl PartialEntry {
    fn input(&self, reader: &mut TokenReader<'_>) -> TextResult<usize> {
        self.inputs.find(reader, self.entry.inputs.len())
    }

    fn value(&self, reader: &mut TokenReader<'_>) -> TextResult<ValueId> {
        self.values.find(reader, self.entry.graph.len()).map(ValueId::new)
    }
}

struct ModuleParser<'a> {
    reader: TokenReader<'a>,
    module: Module,
    storage: LabelScope,
    /// The text itself as a source file, once something without an origin has been read.
    text_file: Option<FileId>,
}

/// Reads the module in `text`, which errors call `name`.
pub fn parse(name: &str, text: &str) -> Result<Module, TextError> {
    let mut reader = TokenReader::new(name, text);
    if !reader.take("tg-ir") {
        return reader.expected(&format!("`tg-ir {VERSION}` at the start of a module"));
    }
    let version: u64 = reader.number()?;
    if version != VERSION.into() {
        return reader.refuse(format!("the text has version {version}, but this tg reads version {VERSION}"));
    }
    let storage = LabelScope::new(STORAGE_SIGIL);
    ModuleParser { reader, module: Module::default(), storage, text_file: None }.module()
}

impl ModuleParser<'_> {
    fn module(mut self) -> TextResult<Module> {
        while self.reader.take("file") {
            self.module.files.push(self.reader.name()?);
        }
        if self.reader.take("mesh") {
            self.module.mesh = Some(self.mesh()?);
        }
        while !self.reader.is_done() {
            if self.reader.take("entry") {
                let entry = self.entry()?;
                self.module.entries.push(entry);
            } else {
                let storage = self.storage_declaration()?;
                self.module.storage.push(storage);
            }
        }
        Ok(self.module)
    }

    /// `at LINE` or `at FILE:LINE`. Without either, the origin is the present line of the text itself.
    fn origin(&mut self) -> TextResult<Origin> {
        if !self.reader.take("at") {
            let file = *self.text_file.get_or_insert_with(|| {
                self.module.files.push(self.reader.file.into());
                FileId::new(self.module.files.len() - 1)
            });
            return Ok(Origin { file, line: self.reader.line });
        }
        let first_number = self.reader.number()?;
        let origin = if self.reader.take(":") {
            Origin { file: FileId(first_number), line: self.reader.number()? }
        } else {
            Origin { file: FileId(0), line: first_number }
        };
        if origin.file.index() >= self.module.files.len() {
            return self.reader.refuse(format!("{} is not declared", origin.file));
        }
        Ok(origin)
    }

    fn mesh(&mut self) -> TextResult<ModuleMesh> {
        let ParsedMeshAxes { axes, device_count } = self.reader.mesh_axes()?;
        if !self.reader.take("devices") {
            return Ok(ModuleMesh::Declared { axes, origin: self.origin()? });
        }
        let devices = self.reader.list("[]", |reader| reader.number().map(DeviceId))?;
        let distinct: FxHashSet<&DeviceId> = devices.iter().collect();
        if devices.len() != device_count as usize || distinct.len() != devices.len() {
            return self.reader.refuse(format!("the mesh needs {device_count} different devices"));
        }
        Ok(ModuleMesh::Placed(Mesh { axes, devices }))
    }

    fn optional_pin(&mut self, ty: &TensorType) -> TextResult<Option<Pin>> {
        if !self.reader.take("on") {
            return Ok(None);
        }
        let pin = self.reader.pin(mesh_axes(&self.module))?;
        if pin.dims.len() != ty.rank() {
            return self.reader.refuse(format!("the pin does not suit {ty}"));
        }
        Ok(Some(pin))
    }

    fn optional_layout(&mut self, ty: &TensorType) -> TextResult<Option<Layout>> {
        if !self.reader.take("in") {
            return Ok(None);
        }
        let Some(mesh) = self.module.placed_mesh() else {
            return self.reader.refuse("a layout needs a mesh with `devices`");
        };
        self.reader.layout(&ty.shape, mesh).map(Some)
    }

    fn storage_declaration(&mut self) -> TextResult<Storage> {
        let kind = self.reader.parsed("`param`, `state` or `entry`")?;
        let name = self.storage.define(&mut self.reader)?.unwrap_or_default();
        let ty = self.reader.ty()?;
        let pin = self.optional_pin(&ty)?;
        let layout = self.optional_layout(&ty)?;
        let origin = self.origin()?;
        Ok(Storage { name, kind, ty, origin, pin, layout })
    }

    fn storage_reference(&mut self) -> TextResult<StorageId> {
        self.storage.find(&mut self.reader, self.module.storage.len()).map(StorageId::new)
    }

    fn entry(&mut self) -> TextResult<Entry> {
        let name = self.reader.name()?;
        let micro_batching = self.optional_micro_batching()?;
        let mut partial = PartialEntry {
            entry: Entry { name, micro_batching, ..Entry::default() },
            inputs: LabelScope::new(INPUT_SIGIL),
            values: LabelScope::new(VALUE_SIGIL),
        };
        self.reader.expect("{")?;
        while !self.reader.take("}") {
            self.statement(&mut partial)?;
        }
        Ok(partial.entry)
    }

    fn optional_micro_batching(&mut self) -> TextResult<Option<MicroBatching>> {
        if !self.reader.take("turns") {
            return Ok(None);
        }
        let count = self.reader.number()?;
        let name = self.reader.name()?;
        let Ok(schedule) = name.parse() else { return self.reader.refuse(format!("there is no schedule {name:?}")) };
        Ok(Some(MicroBatching { count, schedule }))
    }

    fn statement(&mut self, partial: &mut PartialEntry) -> TextResult<()> {
        if self.reader.take("input") {
            let name = partial.inputs.define(&mut self.reader)?.unwrap_or_default();
            let ty = self.reader.ty()?;
            let pin = self.optional_pin(&ty)?;
            let origin = self.origin()?;
            partial.entry.inputs.push(Input { name, ty, origin, pin });
        } else if self.reader.take("output") {
            let name = self.reader.name()?;
            self.reader.expect("=")?;
            let value = partial.value(&mut self.reader)?;
            partial.entry.outputs.push((name, value));
        } else if self.reader.take("write") {
            let storage = self.storage_reference()?;
            self.reader.expect("=")?;
            let value = partial.value(&mut self.reader)?;
            self.require_declared_type(&partial.entry.graph[value].ty, &self.module.storage[storage.index()].ty)?;
            partial.entry.writes.push((storage, value));
        } else if self.reader.take("check") {
            let check = self.range_check(partial)?;
            partial.entry.checks.push(check);
        } else if self.reader.peek() == VALUE_SIGIL {
            let node = self.node(partial)?;
            if let Err(type_error) = partial.entry.graph.add(node) {
                return self.reader.refuse(type_error);
            }
        } else {
            return self.reader.expected("`input`, a value, `output`, `write`, `check` or `}`");
        }
        Ok(())
    }

    fn range_check(&mut self, partial: &PartialEntry) -> TextResult<RangeCheck<ValueId>> {
        let tensor = if self.reader.take("input") {
            CheckedTensor::Input(partial.input(&mut self.reader)?)
        } else if self.reader.take("read") {
            CheckedTensor::Stored(self.storage_reference()?)
        } else {
            CheckedTensor::Computed(partial.value(&mut self.reader)?)
        };
        let noun = self.reader.name()?;
        self.reader.expect("in")?;
        let allowed = self.reader.list("[]", |reader| match reader.numbers()?[..] {
            [least, greatest] if least <= greatest => Ok(Interval { least, greatest }),
            _ => reader.refuse("an interval is its least and its greatest integer, as in [0, 9]"),
        })?;
        Ok(RangeCheck { tensor, rule: RangeRule { noun, allowed, origin: self.origin()? } })
    }

    fn node(&mut self, partial: &mut PartialEntry) -> TextResult<Node> {
        let name = partial.values.define(&mut self.reader)?.map(Into::into);
        self.reader.expect("=")?;
        let op = if self.reader.take("input") {
            Op::Input(partial.input(&mut self.reader)?)
        } else if self.reader.take("read") {
            Op::Read(self.storage_reference()?)
        } else {
            self.reader.op(mesh_axes(&self.module))?
        };
        let has_operands = self.reader.peek() == VALUE_SIGIL;
        let operands = if has_operands { self.reader.separated(",", |reader| partial.value(reader))? } else { vec![] };

        let ty = self.reader.ty()?;
        match op {
            Op::Input(number) => self.require_declared_type(&ty, &partial.entry.inputs[number].ty)?,
            Op::Read(storage) => self.require_declared_type(&ty, &self.module.storage[storage.index()].ty)?,
            _ => {}
        }
        let layout = self.optional_layout(&ty)?;
        let phase = if self.reader.take("phase") { self.reader.parsed("a phase")? } else { Phase::Forward };
        let stage = if self.reader.take("stage") { self.reader.number()? } else { 0 };
        let origin = self.origin()?;
        Ok(Node { op, operands, ty, origin, name, layout, phase, stage })
    }

    fn require_declared_type(&self, ty: &TensorType, declared: &TensorType) -> TextResult<()> {
        if ty != declared {
            return self.reader.refuse(format!("the value is {ty}, but {declared} is declared"));
        }
        Ok(())
    }
}
