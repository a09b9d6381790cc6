//! From text to a module. Every node is type-checked as it is read; rules about the whole module are the verifier's.

use super::print::mesh_axes;
use super::tokens::{Read, Reader, Token};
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

/// A name, if there is one, and the number that tells it from others.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Label(Option<String>, u64);

/// The labels of one kind that have been defined, numbered in order.
struct Scope {
    sigil: &'static str,
    numbers: FxHashMap<Label, usize>,
}

impl Scope {
    fn new(sigil: &'static str) -> Self {
        Self { sigil, numbers: FxHashMap::default() }
    }

    fn label(&self, reader: &mut Reader<'_>) -> Read<(Label, String)> {
        if !self.sigil.is_empty() {
            reader.expect(self.sigil)?;
        }
        let written = format!("{}{:.100}", self.sigil, reader.peek());
        if self.sigil == "%" && reader.kind == Some(Token::Number) {
            return Ok((Label(None, reader.number()?), written));
        }
        let name = reader.name()?;
        Ok((Label(Some(name), if reader.take("#") { reader.number()? } else { 1 }), written))
    }

    /// Reads a new label, and gives its name.
    fn define(&mut self, reader: &mut Reader<'_>) -> Read<Option<String>> {
        let (label, written) = self.label(reader)?;
        match self.numbers.insert(label.clone(), self.numbers.len()) {
            None => Ok(label.0),
            Some(_) => reader.refuse(format!("{written} is defined twice")),
        }
    }

    /// Reads a label that is among the first `count`, and gives its number.
    fn find(&self, reader: &mut Reader<'_>, count: usize) -> Read<usize> {
        let (label, written) = self.label(reader)?;
        match self.numbers.get(&label) {
            Some(&number) if number < count => Ok(number),
            _ => reader.refuse(format!("{written} is not defined above")),
        }
    }
}

struct Parser<'a> {
    reader: Reader<'a>,
    module: Module,
    storage: Scope,
    /// The text itself, once something without an origin has been read.
    own_file: Option<FileId>,
}

/// Reads the module in `text`, which errors call `name`.
pub fn parse(name: &str, text: &str) -> Result<Module, TextError> {
    let mut reader = Reader::new(name, text);
    if !reader.take("tg-ir") {
        return reader.expected(&format!("`tg-ir {VERSION}` at the start of a module"));
    }
    let version: u64 = reader.number()?;
    if version != VERSION.into() {
        return reader.refuse(format!("the text has version {version}, but this tg reads version {VERSION}"));
    }
    let mut parser = Parser { reader, module: Module::default(), storage: Scope::new("@"), own_file: None };
    while parser.reader.take("file") {
        parser.module.files.push(parser.reader.name()?);
    }
    if parser.reader.take("mesh") {
        parser.module.mesh = Some(parser.mesh()?);
    }
    while !parser.reader.is_done() {
        if parser.reader.take("entry") { parser.entry()? } else { parser.stored()? }
    }
    Ok(parser.module)
}

impl Parser<'_> {
    fn origin(&mut self) -> Read<Origin> {
        let (reader, files) = (&mut self.reader, &mut self.module.files);
        if !reader.take("at") {
            let file = *self.own_file.get_or_insert_with(|| {
                files.push(reader.file.into());
                FileId::new(files.len() - 1)
            });
            return Ok(Origin { file, line: reader.line });
        }
        let first = reader.number()?;
        let (file, line) = if reader.take(":") { (FileId(first), reader.number()?) } else { (FileId(0), first) };
        if file.index() < files.len() {
            Ok(Origin { file, line })
        } else {
            reader.refuse(format!("{file} is not declared"))
        }
    }

    fn mesh(&mut self) -> Read<ModuleMesh> {
        let reader = &mut self.reader;
        let (axes, count) = reader.axes()?;
        if !reader.take("devices") {
            return Ok(ModuleMesh::Declared { axes, origin: self.origin()? });
        }
        let devices = reader.list("[]", |reader| reader.number().map(DeviceId))?;
        if devices.len() != count as usize || devices.iter().collect::<FxHashSet<_>>().len() != devices.len() {
            return reader.refuse(format!("the mesh needs {count} different devices"));
        }
        Ok(ModuleMesh::Placed(Mesh { axes, devices }))
    }

    fn pin(&mut self, ty: &TensorType) -> Read<Option<Pin>> {
        match self.reader.take("on").then(|| self.reader.pin(mesh_axes(&self.module))).transpose()? {
            Some(pin) if pin.dims.len() != ty.rank() => self.reader.refuse(format!("the pin does not suit {ty}")),
            pin => Ok(pin),
        }
    }

    fn layout(&mut self, ty: &TensorType) -> Read<Option<Layout>> {
        match (self.reader.take("in"), self.module.placed_mesh()) {
            (false, _) => Ok(None),
            (true, Some(mesh)) => self.reader.layout(&ty.shape, mesh).map(Some),
            (true, None) => self.reader.refuse("a layout needs a mesh with `devices`"),
        }
    }

    fn stored(&mut self) -> Read<()> {
        let kind = self.reader.parsed("`param`, `state` or `entry`")?;
        let (name, ty) = (self.storage.define(&mut self.reader)?.unwrap_or_default(), self.reader.ty()?);
        let (pin, layout, origin) = (self.pin(&ty)?, self.layout(&ty)?, self.origin()?);
        self.module.storage.push(Storage { name, kind, ty, origin, pin, layout });
        Ok(())
    }

    fn storage(&mut self) -> Read<StorageId> {
        self.storage.find(&mut self.reader, self.module.storage.len()).map(StorageId::new)
    }

    fn entry(&mut self) -> Read<()> {
        let mut entry = Entry { name: self.reader.name()?, ..Entry::default() };
        if self.reader.take("turns") {
            let (count, schedule) = (self.reader.number()?, self.reader.name()?);
            let schedule =
                schedule.parse().or_else(|_| self.reader.refuse(format!("there is no schedule {schedule:?}")))?;
            entry.micro_batching = Some(MicroBatching { count, schedule });
        }
        let (mut inputs, mut values) = (Scope::new(""), Scope::new("%"));
        self.reader.expect("{")?;
        while !self.reader.take("}") {
            let assigned = |reader: &mut Reader<'_>| {
                reader.expect("=").and_then(|()| values.find(reader, entry.graph.len())).map(ValueId::new)
            };
            if self.reader.take("input") {
                let (name, ty) = (inputs.define(&mut self.reader)?.unwrap_or_default(), self.reader.ty()?);
                entry.inputs.push(Input { name, pin: self.pin(&ty)?, origin: self.origin()?, ty });
            } else if self.reader.take("output") {
                entry.outputs.push((self.reader.name()?, assigned(&mut self.reader)?));
            } else if self.reader.take("write") {
                let (storage, value) = (self.storage()?, assigned(&mut self.reader)?);
                self.as_declared(&entry.graph[value].ty, &self.module.storage[storage.index()].ty)?;
                entry.writes.push((storage, value));
            } else if self.reader.take("check") {
                let check = self.check(&entry, &inputs, &values)?;
                entry.checks.push(check);
            } else if self.reader.peek() == "%" {
                let node = self.node(&entry, &inputs, &mut values)?;
                entry.graph.add(node).or_else(|error| self.reader.refuse(error))?;
            } else {
                return self.reader.expected("`input`, a value, `output`, `write`, `check` or `}`");
            }
        }
        self.module.entries.push(entry);
        Ok(())
    }

    fn check(&mut self, entry: &Entry, inputs: &Scope, values: &Scope) -> Read<RangeCheck<ValueId>> {
        let tensor = if self.reader.take("input") {
            CheckedTensor::Input(inputs.find(&mut self.reader, entry.inputs.len())?)
        } else if self.reader.take("read") {
            CheckedTensor::Stored(self.storage()?)
        } else {
            CheckedTensor::Computed(ValueId::new(values.find(&mut self.reader, entry.graph.len())?))
        };
        let noun = self.reader.name()?;
        self.reader.expect("in")?;
        let allowed = self.reader.list("[]", |reader| match reader.numbers()?[..] {
            [least, greatest] if least <= greatest => Ok(Interval { least, greatest }),
            _ => reader.refuse("an interval is its least and its greatest integer, as in [0, 9]"),
        })?;
        Ok(RangeCheck { tensor, rule: RangeRule { noun, allowed, origin: self.origin()? } })
    }

    fn node(&mut self, entry: &Entry, inputs: &Scope, values: &mut Scope) -> Read<Node> {
        let name = values.define(&mut self.reader)?.map(Into::into);
        self.reader.expect("=")?;
        let op = if self.reader.take("input") {
            Op::Input(inputs.find(&mut self.reader, entry.inputs.len())?)
        } else if self.reader.take("read") {
            Op::Read(self.storage()?)
        } else {
            self.reader.op(mesh_axes(&self.module))?
        };
        let operand = |reader: &mut Reader<'_>| values.find(reader, entry.graph.len()).map(ValueId::new);
        let operands = if self.reader.peek() == "%" { self.reader.separated(",", operand)? } else { Vec::new() };
        let ty = self.reader.ty()?;
        match op {
            Op::Input(number) => self.as_declared(&ty, &entry.inputs[number].ty)?,
            Op::Read(storage) => self.as_declared(&ty, &self.module.storage[storage.index()].ty)?,
            _ => {}
        }
        let layout = self.layout(&ty)?;
        let phase = if self.reader.take("phase") { self.reader.parsed("a phase")? } else { Phase::Forward };
        let stage = if self.reader.take("stage") { self.reader.number()? } else { 0 };
        Ok(Node { op, operands, name, layout, phase, stage, origin: self.origin()?, ty })
    }

    fn as_declared(&self, ty: &TensorType, declared: &TensorType) -> Read<()> {
        if ty == declared {
            Ok(())
        } else {
            self.reader.refuse(format!("the value is {ty}, but {declared} is declared"))
        }
    }
}
