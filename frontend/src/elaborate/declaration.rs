//! Evaluates items: constants, structs, params, state and the mesh.
//!
//! A param, a state or an input may be a struct or an array. The module knows only its leaves, as tensors with
//! dotted names.

use super::{DefinitionState, Elaborator, collect_all};
use crate::diagnostics::{EvalError, EvalResult, refuse};
use crate::lower::value::{ExprValue, StructField, StructType, ValueTree};
use crate::source::TextSpan;
use crate::syntax::ast::{AstItem, Declaration, ExprRef, Name, Parameter, PinExpr, StructDecl};
use crate::{limits, pins};
use std::rc::Rc;
use tg_ir::ids::StorageId;
use tg_ir::layout::Pin;
use tg_ir::module::{Input, ModuleMesh, Storage, StorageKind};
use tg_ir::op::Op;
use tg_ir::types::TensorType;

/// Declaring a tensor takes about as long as this many steps.
const STEPS_PER_LEAF: usize = 16;

impl From<pins::PinError> for EvalError {
    fn from(error: pins::PinError) -> Self {
        Self::fault(error.to_string(), None)
    }
}

/// Which names the leaves of a type get.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LeafNaming {
    /// Those that `from` gives, for params and state.
    Checkpoint,
    /// Those of the fields, for inputs.
    Source,
}

/// A pin, and where it is written.
pub(super) struct WrittenPin {
    pub pin: Pin,
    pub span: TextSpan,
}

/// The state of a walk over a type that lists its tensors.
pub(super) struct LeafCollector<'l> {
    pub naming: LeafNaming,
    /// The pins on the declaration and on the fields around the present type, outermost first.
    pub enclosing_pins: Vec<WrittenPin>,
    pub leaves: &'l mut Vec<Input>,
}

/// `prefix.name`, where either may be empty.
pub(super) fn dotted(prefix: &str, name: &str) -> String {
    if prefix.is_empty() || name.is_empty() { format!("{prefix}{name}") } else { format!("{prefix}.{name}") }
}

impl<'a> Elaborator<'a> {
    /// The value of a definition, which is evaluated on first use. For a param or state, it is its type.
    pub(super) fn definition_value(&mut self, number: usize) -> EvalResult<ExprValue> {
        let definition = &mut self.definitions[number];
        let name = definition.name;
        match &definition.state {
            DefinitionState::Done(value) => return Ok(value.clone()),
            DefinitionState::Failed => return Err(EvalError::Reported),
            DefinitionState::Running => refuse!("`{}` is defined in terms of itself", name.text),
            DefinitionState::Waiting => definition.state = DefinitionState::Running,
        }
        let result = self.in_frame(None, |this| this.at(name.span, |this| this.eval_definition(number)));
        self.definitions[number].state = match &result {
            Ok(value) => DefinitionState::Done(value.clone()),
            Err(_) => DefinitionState::Failed,
        };
        result
    }

    fn eval_definition(&mut self, number: usize) -> EvalResult<ExprValue> {
        let definition = &self.definitions[number];
        let name = definition.name;
        match definition.item {
            AstItem::Const(_, default) => self.eval_constant(name, default, definition.replacement),
            AstItem::Struct(record) if record.parameters.is_empty() => self.struct_type(record, name.text.into()),
            AstItem::Struct(record) => {
                self.check_parameter_names(&record.parameters)?;
                Ok(ExprValue::Callable(number))
            }
            AstItem::Function(function) => {
                // Only the library may declare intrinsics.
                if function.body.is_none() && !name.span.in_library() {
                    refuse!("the function `{}` has no body", name.text);
                }
                self.check_parameter_names(&function.parameters)?;
                Ok(ExprValue::Callable(number))
            }
            AstItem::Stored(kind, declaration) => self.declare_storage(number, *kind, declaration),
            AstItem::Mesh(_, axes) => {
                self.declare_mesh(axes)?;
                Ok(ExprValue::Nothing)
            }
            AstItem::Entry(_) | AstItem::Import(_) | AstItem::Broken => Ok(ExprValue::Nothing),
        }
    }

    pub(super) fn check_parameter_names(&mut self, parameters: &'a [Parameter<'a>]) -> EvalResult<()> {
        self.check_distinct(parameters.iter().map(|parameter| parameter.name), "parameter")
    }

    /// The value of a `const`: the `replacement` that `-D` gives, or else its `default`.
    fn eval_constant(
        &mut self,
        name: Name<'a>,
        default: ExprRef<'a>,
        replacement: Option<ExprRef<'a>>,
    ) -> EvalResult<ExprValue> {
        let value = self.eval(replacement.unwrap_or(default))?;
        self.spend(value.size())?;
        if !value.is_constant() || value == ExprValue::Nothing {
            return self.builder.expected(&format!("a constant for `{}`", name.text), &value);
        }
        // Only a literal says what kind `-D` must give: any other default may be meaningless once it is replaced.
        match replacement {
            Some(replacement) if default.is_literal() => {
                let default = self.eval(default)?;
                self.at(replacement.span, |this| this.coerce_define(name.text, &default, value))
            }
            _ => Ok(value),
        }
    }

    /// The `value` of a `-D`, as the same kind of constant as the `default`.
    fn coerce_define(&self, name: &str, default: &ExprValue, value: ExprValue) -> EvalResult<ExprValue> {
        match (default, &value) {
            (ExprValue::Float(_), ExprValue::Int(number)) => Ok(ExprValue::Float(*number as f64)),
            (ExprValue::Bool(_), ExprValue::Int(number @ (0 | 1))) => Ok(ExprValue::Bool(*number == 1)),
            (ExprValue::Int(_), ExprValue::Float(_)) | (ExprValue::None, _) | (_, ExprValue::None) => Ok(value),
            _ if default.is_same_kind(&value) => Ok(value),
            _ => {
                let given = self.builder.describe(&value);
                refuse!("-D {name} gives {given} in place of {}", self.builder.describe(default))
            }
        }
    }

    fn declare_mesh(&mut self, written: &'a [(Name<'a>, ExprRef<'a>)]) -> EvalResult<()> {
        let mut axes = Vec::new();
        collect_all(written.iter().map(|(name, size)| {
            let size = self.eval_integer(size, "the size of a mesh axis")?;
            // The new axis is compared with each earlier one.
            self.spend(axes.len())?;
            self.at(name.span, |_| Ok(pins::add_axis(&mut axes, name.text, size)?))
        }))?;
        self.module.mesh = Some(ModuleMesh::Declared { axes, origin: self.builder.origin });
        Ok(())
    }

    /// Looks the axes of `pin` up in the mesh.
    pub(super) fn resolve_pin(&mut self, pin: &PinExpr<'a>) -> EvalResult<Pin> {
        self.at(pin.span, |this| {
            // The mesh may come later in the file.
            if let Some(mesh) = this.mesh {
                this.definition_value(mesh)?;
            }
            let axes = match &this.module.mesh {
                Some(ModuleMesh::Declared { axes, .. }) => Some(axes.as_slice()),
                _ => None,
            };
            Ok(pins::resolve(pin, axes)?)
        })
    }

    /// A tensor type, or a struct or array of them.
    pub(super) fn eval_type(&mut self, ty: ExprRef<'a>) -> EvalResult<ExprValue> {
        self.eval_as(ty, |this, ty| {
            this.spend(ty.size())?;
            for leaf in ty.leaves() {
                this.check_is_tensor_type(leaf)?;
            }
            Ok(ty)
        })
    }

    fn check_is_tensor_type(&self, value: &ExprValue) -> EvalResult<()> {
        match value {
            ExprValue::Type(_) => Ok(()),
            ExprValue::DType(dtype) => refuse!("`{dtype}` lacks a shape"; "a scalar is `{dtype}[]`"),
            ExprValue::Callable(number) if matches!(self.definitions[*number].item, AstItem::Struct(_)) => {
                let name = self.definitions[*number].name.text;
                refuse!("the struct `{name}` takes constants"; "write `{name}(...)`")
            }
            _ => self.builder.expected("a type", value),
        }
    }

    /// What the declaration of a field, a param or a state says, and its type.
    fn eval_declaration(&mut self, declaration: &'a Declaration<'a>) -> EvalResult<(StructField, ExprValue)> {
        let name = declaration.name;
        // Errors in the type and the pin are passed on only at the end, so that each clause reports its own.
        let ty = self.eval_type(declaration.ty);
        let pin = declaration.pin.as_ref().map(|pin| self.resolve_pin(pin)).transpose();
        let stored = match declaration.from {
            None => name.text.into(),
            Some(from) => self.eval_as(from, |this, from| match from {
                ExprValue::Text(text) => Ok(text),
                _ => this.builder.expected("a string", &from),
            })?,
        };
        let span = declaration.pin.as_ref().map_or(name.span, |pin| pin.span);
        let field = StructField { name: name.text.into(), stored, pin: pin?, span };
        Ok((field, ty?))
    }

    /// The type that a struct stands for, with its constants in scope.
    pub(super) fn struct_type(&mut self, record: &'a StructDecl<'a>, name: String) -> EvalResult<ExprValue> {
        self.check_distinct(record.fields.iter().map(|field| field.name), "field")?;
        let declarations = collect_all(record.fields.iter().map(|field| self.eval_declaration(field)))?;
        let (fields, types) = declarations.into_iter().unzip();
        ExprValue::tree(Some(Rc::new(StructType { name, fields })), types)
    }

    /// Counts the making of a dotted name against the limits.
    pub(super) fn spend_on_name(&mut self, name: &str) -> EvalResult<()> {
        self.spend(STEPS_PER_LEAF)?;
        if name.len() > limits::NAME_BYTES {
            return Err(EvalError::limit("the name of a tensor has too many bytes", limits::NAME_BYTES));
        }
        Ok(())
    }

    /// Lists the tensors of a type, each with its dotted name and all that the pins around it ask of it.
    pub(super) fn collect_leaves(
        &mut self,
        ty: &ExprValue,
        name: String,
        collector: &mut LeafCollector<'_>,
    ) -> EvalResult<()> {
        self.spend_on_name(&name)?;
        match ty {
            ExprValue::Type(ty) => self.collect_tensor(ty, name, collector),
            ExprValue::Tree(tree) => self.collect_items(tree, &name, collector),
            _ => Ok(()),
        }
    }

    fn collect_tensor(&mut self, ty: &TensorType, name: String, collector: &mut LeafCollector<'_>) -> EvalResult<()> {
        if name.is_empty() {
            refuse!("`from \"\"` leaves a tensor with no name");
        }
        // The innermost pin goes first, so that a conflict is reported at the outer one.
        let mut pin: Option<Pin> = None;
        for outer in collector.enclosing_pins.iter().rev() {
            let what = format!("`{name}`");
            let combined = self.at(outer.span, |_| Ok(pins::combine(&outer.pin, pin.as_ref(), &what, ty)?))?;
            pin = Some(combined);
        }
        collector.leaves.push(Input { name, ty: ty.clone(), origin: self.builder.origin, pin });
        Ok(())
    }

    fn collect_items(&mut self, tree: &ValueTree, name: &str, collector: &mut LeafCollector<'_>) -> EvalResult<()> {
        for (position, item) in tree.items.iter().enumerate() {
            let field = tree.record.as_ref().map(|record| &record.fields[position]);
            let key = match field {
                Some(field) if collector.naming == LeafNaming::Checkpoint => field.stored.to_string(),
                _ => tree.key(position),
            };
            let outer_pin_count = collector.enclosing_pins.len();
            let outer_origin = self.builder.origin;
            if let Some(field) = field {
                self.builder.origin = self.origin(field.span);
                if let Some(pin) = &field.pin {
                    collector.enclosing_pins.push(WrittenPin { pin: pin.clone(), span: field.span });
                }
            }
            self.collect_leaves(item, dotted(name, &key), collector)?;
            self.builder.origin = outer_origin;
            collector.enclosing_pins.truncate(outer_pin_count);
        }
        Ok(())
    }

    /// Adds the leaves of a param or state to the module's storage, and gives its type.
    fn declare_storage(
        &mut self,
        number: usize,
        kind: StorageKind,
        declaration: &'a Declaration<'a>,
    ) -> EvalResult<ExprValue> {
        let (field, ty) = self.eval_declaration(declaration)?;
        let enclosing_pins = Vec::from_iter(field.pin.map(|pin| WrittenPin { pin, span: field.span }));
        let mut leaves = Vec::new();
        let mut collector = LeafCollector { naming: LeafNaming::Checkpoint, enclosing_pins, leaves: &mut leaves };
        self.collect_leaves(&ty, field.stored.to_string(), &mut collector)?;

        self.definitions[number].first_leaf = self.module.storage.len();
        for Input { name, ty, origin, pin } in leaves {
            self.add_storage(Storage { name, kind, ty, origin, pin, layout: None })?;
        }
        Ok(ty)
    }

    /// Params of one shape may share a name, and are then loaded from the same tensor of a checkpoint.
    fn add_storage(&mut self, storage: Storage) -> EvalResult<()> {
        let number = self.module.storage.len();
        let first_of_name = *self.stored_names.entry(storage.name.clone()).or_insert(number);
        self.module.storage.push(storage);
        if first_of_name == number {
            return Ok(());
        }
        let first = &self.module.storage[first_of_name];
        let new = &self.module.storage[number];
        let are_both_params = first.kind == StorageKind::Param && new.kind == StorageKind::Param;
        if !are_both_params || first.ty.shape != new.ty.shape {
            refuse!(
                "the stored name {:?} is taken by the {} at {}",
                first.name, first.kind, self.module.locate(first.origin);
                "only params of one shape may share a name"
            );
        }
        Ok(())
    }

    /// Whether a definition is that of a param or a state.
    pub(super) fn is_stored(&self, number: usize) -> bool {
        matches!(self.definitions[number].item, AstItem::Stored(..))
    }

    /// The value that a param or state has now. The first use in an entry reads it.
    pub(super) fn stored_value(&mut self, number: usize) -> EvalResult<ExprValue> {
        if let Some(value) = self.effects.stored.get(&number) {
            return Ok(value.clone());
        }
        let ty = self.definition_value(number)?;
        // The leaves are visited in the order in which they were added to the storage.
        let mut next_leaf = self.definitions[number].first_leaf;
        let value = self.map_leaves(&[ty], &mut |this, _| {
            let read = Op::Read(StorageId::new(next_leaf));
            let Storage { name, ty, origin, .. } = this.module.storage[next_leaf].clone();
            next_leaf += 1;
            this.add_leaf_node(read, Input { name, ty, origin, pin: None })
        })?;
        self.effects.stored.insert(number, value.clone());
        Ok(value)
    }

    /// Appends the node of an input or a stored tensor, with the name and the origin of its declaration.
    pub(super) fn add_leaf_node(&mut self, op: Op, declared: Input) -> EvalResult<ExprValue> {
        let outer_origin = std::mem::replace(&mut self.builder.origin, declared.origin);
        let tensor = self.builder.add(op, &[], declared.ty)?;
        self.builder.origin = outer_origin;
        self.builder.graph.name(tensor, declared.name.into());
        Ok(ExprValue::Tensor(tensor))
    }
}
