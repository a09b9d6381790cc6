//! Items: constants, structs, params, state, the mesh and entries.

use super::{Effects, Elaborator, Progress, every};
use crate::diagnostics::{Outcome, Stop, refuse};
use crate::lower::value::{Field, Record, Value};
use crate::source::Span;
use crate::syntax::ast::{self, Declaration, Expr, Function, Item, Name, Parameter, Passing, Struct};
use crate::{limits, pins};
use std::rc::Rc;
use tg_autodiff::original;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{StorageId, ValueId};
use tg_ir::layout::Pin;
use tg_ir::module::{Entry, Input, ModuleMesh, Storage, StorageKind};
use tg_ir::op::Op;

/// Declaring a tensor takes about as long as this many steps.
const STEPS_PER_LEAF: usize = 16;

impl From<pins::PinError> for Stop {
    fn from(error: pins::PinError) -> Self {
        Self::fault(error.to_string(), None)
    }
}

/// Which names the leaves of a type get.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Naming {
    Checkpoint,
    Source,
}

fn dotted(prefix: &str, name: &str) -> String {
    if prefix.is_empty() || name.is_empty() { format!("{prefix}{name}") } else { format!("{prefix}.{name}") }
}

impl<'a> Elaborator<'a> {
    /// The value of a definition: for a param or state, its type.
    pub(super) fn force(&mut self, number: usize) -> Outcome<Value> {
        let definition = &mut self.definitions[number];
        let (item, name) = (definition.item, definition.name);
        match &definition.progress {
            Progress::Done(value) => return Ok(value.clone()),
            Progress::Failed => return Err(Stop::Reported),
            Progress::Running => refuse!("`{}` is defined in terms of itself", name.text),
            Progress::Waiting => definition.progress = Progress::Running,
        }
        let outcome = self.in_frame(None, |this| {
            this.at(name.span, |this| match item {
                Item::Const(_, value) => this.constant(name, value, this.definitions[number].replacement),
                Item::Struct(record) if record.parameters.is_empty() => this.record(record, record.name.text.into()),
                Item::Struct(record) => this.signature(&record.parameters).map(|()| Value::Callable(number)),
                Item::Function(function) if function.body.is_none() && !name.span.in_library() => {
                    refuse!("the function `{}` has no body", name.text)
                }
                Item::Function(function) => this.signature(&function.parameters).map(|()| Value::Callable(number)),
                Item::Stored(kind, declaration) => this.stored(number, *kind, declaration),
                Item::Mesh(_, axes) => this.declare_mesh(axes).map(|()| Value::Nothing),
                Item::Entry(_) | Item::Broken => Ok(Value::Nothing),
            })
        });
        self.definitions[number].progress =
            outcome.as_ref().map_or(Progress::Failed, |value| Progress::Done(value.clone()));
        outcome
    }

    fn signature(&mut self, parameters: &'a [Parameter<'a>]) -> Outcome<()> {
        self.distinct(parameters.iter().map(|parameter| parameter.name), "parameter")
    }

    fn constant(&mut self, name: Name<'a>, written: Expr<'a>, replacement: Option<Expr<'a>>) -> Outcome<Value> {
        let value = self.eval(replacement.unwrap_or(written))?;
        self.spend(value.size())?;
        if !value.is_constant() || value == Value::Nothing {
            return self.build.expected(&format!("a constant for `{}`", name.text), &value);
        }
        // Only a literal says what kind `-D` must give: any other default may be meaningless once it is replaced.
        let Some(replacement) = replacement.filter(|_| written.is_literal()) else { return Ok(value) };
        let written = self.eval(written)?;
        self.at(replacement.span, |this| match (&written, &value) {
            (Value::Float(_), Value::Int(number)) => Ok(Value::Float(*number as f64)),
            (Value::Bool(_), Value::Int(number @ (0 | 1))) => Ok(Value::Bool(*number == 1)),
            (Value::Int(_), Value::Float(_)) | (Value::None, _) | (_, Value::None) => Ok(value),
            _ if std::mem::discriminant(&written) == std::mem::discriminant(&value) => Ok(value),
            _ => refuse!(
                "-D {} gives {} in place of {}",
                name.text,
                this.build.describe(&value),
                this.build.describe(&written)
            ),
        })
    }

    fn declare_mesh(&mut self, written: &'a [(Name<'a>, Expr<'a>)]) -> Outcome<()> {
        let mut axes = Vec::new();
        every(written.iter().map(|(name, size)| {
            let size = self.eval_as(size, |this, size| this.build.integer(&size, "the size of a mesh axis"))?;
            self.spend(axes.len())?;
            self.at(name.span, |_| Ok(pins::add_axis(&mut axes, name.text, size)?))
        }))?;
        self.module.mesh = Some(ModuleMesh::Declared { axes, origin: self.build.origin });
        Ok(())
    }

    pub(super) fn pin(&mut self, pin: &ast::Pin<'a>) -> Outcome<Pin> {
        self.at(pin.span, |this| {
            this.mesh.map(|mesh| this.force(mesh)).transpose()?;
            let axes = match &this.module.mesh {
                Some(ModuleMesh::Declared { axes, .. }) => Some(axes.as_slice()),
                _ => None,
            };
            Ok(pins::resolve(pin, axes)?)
        })
    }

    /// A tensor type, or a struct or array of them.
    fn eval_type(&mut self, ty: Expr<'a>) -> Outcome<Value> {
        self.eval_as(ty, |this, ty| {
            this.spend(ty.size())?;
            match ty.leaves().into_iter().find(|leaf| !matches!(leaf, Value::Type(_))) {
                None => Ok(ty),
                Some(Value::DType(dtype)) => refuse!("`{dtype}` lacks a shape"; "a scalar is `{dtype}[]`"),
                Some(Value::Callable(number)) if matches!(this.definitions[*number].item, Item::Struct(_)) => {
                    let name = this.definitions[*number].name.text;
                    refuse!("the struct `{name}` takes constants"; "write `{name}(...)`")
                }
                Some(other) => this.build.expected("a type", other),
            }
        })
    }

    fn field(&mut self, declaration: &'a Declaration<'a>) -> Outcome<(Field, Value)> {
        let Declaration { name, ty, from, pin } = declaration;
        let (ty, pin) = (self.eval_type(ty), pin.as_ref().map(|pin| self.pin(pin)).transpose());
        let stored = match from {
            None => name.text.into(),
            Some(from) => self.eval_as(from, |this, from| match from {
                Value::Text(text) => Ok(text),
                _ => this.build.expected("a string", &from),
            })?,
        };
        let span = declaration.pin.as_ref().map_or(name.span, |pin| pin.span);
        Ok((Field { name: name.text.into(), stored, pin: pin?, span }, ty?))
    }

    /// The type that a struct stands for, with its constants in scope.
    pub(super) fn record(&mut self, record: &'a Struct<'a>, name: String) -> Outcome<Value> {
        self.distinct(record.fields.iter().map(|field| field.name), "field")?;
        let (fields, types) = every(record.fields.iter().map(|field| self.field(field)))?.into_iter().unzip();
        Value::tree(Some(Rc::new(Record { name, fields })), types)
    }

    /// Lists the tensors of a type, each with its dotted name and all that the `pins` around it ask of it.
    fn leaves(
        &mut self,
        ty: &Value,
        name: String,
        naming: Naming,
        pins: &mut Vec<(Pin, Span)>,
        found: &mut Vec<Input>,
    ) -> Outcome<()> {
        self.spend(STEPS_PER_LEAF)?;
        if name.len() > limits::NAME_BYTES {
            return Err(Stop::limit("the name of a tensor has too many bytes", limits::NAME_BYTES));
        }
        if let Value::Type(ty) = ty {
            if name.is_empty() {
                refuse!("`from \"\"` leaves a tensor with no name");
            }
            let mut pin = None;
            for (outer, span) in pins.iter().rev() {
                pin = Some(self.at(*span, |_| Ok(pins::combine(outer, pin.as_ref(), &format!("`{name}`"), ty)?))?);
            }
            found.push(Input { name, ty: (**ty).clone(), origin: self.build.origin, pin });
        } else if let Some(tree) = ty.as_tree() {
            for (position, item) in tree.items.iter().enumerate() {
                let (field, around) = (tree.record.as_ref().map(|record| &record.fields[position]), pins.len());
                let key = match field {
                    Some(field) if naming == Naming::Checkpoint => field.stored.to_string(),
                    _ => tree.key(position),
                };
                pins.extend(field.and_then(|field| Some((field.pin.clone()?, field.span))));
                let outer = self.build.origin;
                self.build.origin = field.map_or(outer, |field| self.origin(field.span));
                self.leaves(item, dotted(&name, &key), naming, pins, found)?;
                self.build.origin = outer;
                pins.truncate(around);
            }
        }
        Ok(())
    }

    fn stored(&mut self, number: usize, kind: StorageKind, declaration: &'a Declaration<'a>) -> Outcome<Value> {
        let (Field { stored, pin, span, .. }, ty) = self.field(declaration)?;
        let mut leaves = Vec::new();
        let mut pins = Vec::from_iter(pin.map(|pin| (pin, span)));
        self.leaves(&ty, stored.to_string(), Naming::Checkpoint, &mut pins, &mut leaves)?;
        self.definitions[number].first_leaf = self.module.storage.len();
        for Input { name, ty, origin, pin } in leaves {
            let first = *self.stored_names.entry(name.clone()).or_insert(self.module.storage.len());
            self.module.storage.push(Storage { name, kind, ty, origin, pin, layout: None });
            let (other, new) = (&self.module.storage[first], self.module.storage.len() - 1);
            let both_params = kind == StorageKind::Param && other.kind == kind;
            if first != new && !(both_params && other.ty.shape == self.module.storage[new].ty.shape) {
                refuse!(
                    "the stored name {:?} is taken by the {} at {}",
                    other.name, other.kind, self.module.locate(other.origin);
                    "only params of one shape may share a name"
                );
            }
        }
        Ok(ty)
    }

    /// The value that a param or state has now. The first use in an entry reads it.
    pub(super) fn stored_value(&mut self, number: usize) -> Outcome<Value> {
        if let Some(value) = self.effects.stored.get(&number) {
            return Ok(value.clone());
        }
        let ty = self.force(number)?;
        let mut next = self.definitions[number].first_leaf;
        let value = self.map_leaves(&[ty], &mut |this, _| {
            let Storage { name, ty, origin, .. } = this.module.storage[next].clone();
            next += 1;
            this.source_node(Op::Read(StorageId::new(next - 1)), Input { name, ty, origin, pin: None })
        })?;
        self.effects.stored.insert(number, value.clone());
        Ok(value)
    }

    fn source_node(&mut self, op: Op, declared: Input) -> Outcome<Value> {
        let outer = std::mem::replace(&mut self.build.origin, declared.origin);
        let tensor = self.build.add(op, &[], declared.ty)?;
        self.build.origin = outer;
        self.build.graph.name(tensor, declared.name.into());
        Ok(Value::Tensor(tensor))
    }

    fn input(&mut self, parameter: &'a Parameter<'a>, inputs: &mut Vec<Input>) -> Outcome<Value> {
        let name = parameter.name.text;
        let (Some(ty), Passing::Required) = (parameter.ty, parameter.passing) else {
            refuse!("the input `{name}` needs a type, and takes no default"; "write, for example, `{name}: f32[2, 3]`");
        };
        let ty = self.eval_type(ty)?;
        let mut pins =
            Vec::from_iter(parameter.pin.as_ref().map(|pin| self.pin(pin).map(|own| (own, pin.span))).transpose()?);
        let mut next = inputs.len();
        self.leaves(&ty, name.into(), Naming::Source, &mut pins, inputs)?;
        self.map_leaves(&[ty], &mut |this, _| {
            next += 1;
            this.source_node(Op::Input(next - 1), inputs[next - 1].clone())
        })
    }

    pub(super) fn output(&mut self, name: String, value: &Value) -> Outcome<()> {
        self.spend(STEPS_PER_LEAF)?;
        if name.len() > limits::NAME_BYTES {
            return Err(Stop::limit("the name of a tensor has too many bytes", limits::NAME_BYTES));
        }
        if let Some(tree) = value.as_tree() {
            let mut items = tree.items.iter().enumerate();
            return items.try_for_each(|(position, item)| self.output(dotted(&name, &tree.key(position)), item));
        }
        let tensor = self.build.tensor(value)?;
        self.build.graph.name(tensor, name.as_str().into());
        self.effects.outputs.push((name, tensor));
        Ok(())
    }

    pub(super) fn entry(&mut self, entry: &'a Function<'a>) {
        self.build.finish();
        self.effects = Effects::default();
        let mut inputs = Vec::new();
        let outcome = self.in_frame(None, |this| {
            this.signature(&entry.parameters)?;
            for parameter in &entry.parameters {
                let value = this.at(parameter.name.span, |this| this.input(parameter, &mut inputs));
                this.declare(parameter.name.text, value.ok(), parameter.mutable);
            }
            let Some(body) = &entry.body else { return Ok(()) };
            if this.block(body)? == Value::Nothing {
                return Ok(());
            }
            let span = body.result.map_or(entry.name.span, |result| result.span);
            this.at(span, |_| refuse!("an entry has outputs, not a result"; "write `output name = value;`"))
        });
        if outcome.is_err() || !self.problems.is_empty() {
            return;
        }
        let pending = std::mem::take(&mut self.build.checks);
        let graph = self.build.finish();
        let mut writes = Vec::new();
        for (&number, value) in &self.effects.stored {
            for (storage, leaf) in (self.definitions[number].first_leaf..).map(StorageId::new).zip(value.leaves()) {
                match leaf {
                    Value::Tensor(tensor) if graph[original(&graph, *tensor)].op != Op::Read(storage) => {
                        writes.push((storage, *tensor))
                    }
                    _ => {}
                }
            }
        }
        let outputs = std::mem::take(&mut self.effects.outputs);
        let mut entry = Entry { name: entry.name.text.into(), inputs, graph, outputs, writes, ..Entry::default() };
        // A checked value may itself come of a lookup, whose check was made earlier.
        let unguarded = pending.iter().filter(|check| check.guarded.is_none()).map(|check| check.value);
        let needed = entry.graph.needed_by(entry.results().chain(unguarded));
        entry.checks = pending.iter().filter_map(|check| check.if_live(&needed)).collect();
        self.module.entries.push(without_dead_nodes(&entry));
    }
}

/// Drops copies, and what no result needs, so that a param is read only if it matters.
fn without_dead_nodes(entry: &Entry) -> Entry {
    let needed = entry.graph.needed_by(entry.results());
    let (mut graph, mut numbers) = (Graph::default(), vec![ValueId(0); needed.len()]);
    for (value, node) in entry.graph.nodes().filter(|(value, _)| needed[value.index()]) {
        let source = original(&entry.graph, value);
        if source != value {
            numbers[value.index()] = numbers[source.index()];
            node.name.iter().for_each(|name| graph.name(numbers[source.index()], name.clone()));
            continue;
        }
        let operands = node.operands.iter().map(|operand| numbers[operand.index()]).collect();
        numbers[value.index()] = graph.push(Node { operands, ..node.clone() });
    }
    entry.with_graph(graph, |value| numbers[value.index()])
}
