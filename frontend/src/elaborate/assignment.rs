//! Assignment to a variable, a param or a state, or to a field, an item or a slice of one.
//!
//! Values never change. An assignment makes a new value of the same type, and the name then stands for that.

use super::expression::Global;
use super::{Elaborator, LocalVariable};
use crate::diagnostics::{EvalError, EvalResult, refuse};
use crate::lower::value::ExprValue;
use crate::syntax::ast::{ExprRef, ExpressionKind, Name, Subscript};
use std::rc::Rc;
use tg_ir::types::TensorType;

/// The left-hand side of an assignment.
pub(super) struct LValue<'a> {
    root: Name<'a>,
    /// The numbers of the fields and items that lead from the root to the value.
    path: Vec<usize>,
    value: ExprValue,
    /// The slice of the value, a tensor, that is assigned, if not all of it.
    subscripts: Option<Vec<Subscript<ExprValue>>>,
}

impl LValue<'_> {
    /// Moves on to a field or an item of the value, which is a tree.
    fn descend(mut self, position: usize) -> Self {
        let tree = self.value.as_tree().expect("only trees have fields and items");
        self.value = tree.items[position].clone();
        self.path.push(position);
        self
    }
}

impl<'a> Elaborator<'a> {
    pub(super) fn eval_lvalue(&mut self, expression: ExprRef<'a>) -> EvalResult<LValue<'a>> {
        match &expression.kind {
            ExpressionKind::Name(text) => self.root_lvalue(Name { text, span: expression.span }),
            ExpressionKind::Field(base, name) => {
                let base = self.eval_base_lvalue(base)?;
                let (_, position) = self.field_number(&base.value, name.text)?;
                Ok(base.descend(position))
            }
            ExpressionKind::Index(base, subscripts) => {
                let subscripts = self.eval_subscripts(subscripts)?;
                let base = self.eval_base_lvalue(base)?;
                if matches!(base.value, ExprValue::Tensor(_)) {
                    return Ok(LValue { subscripts: Some(subscripts), ..base });
                }
                let [Subscript::At(index)] = subscripts.as_slice() else {
                    refuse!("only one item of a list can be assigned at a time");
                };
                let position = self.builder.item_number(self.builder.list(&base.value)?, index)?;
                Ok(base.descend(position))
            }
            _ => refuse!("only a variable, a param or a state, or a field or element of one, can be assigned"),
        }
    }

    /// What stands before a `.` or a `[`.
    fn eval_base_lvalue(&mut self, base: ExprRef<'a>) -> EvalResult<LValue<'a>> {
        let lvalue = self.at(base.span, |this| this.eval_lvalue(base))?;
        if lvalue.subscripts.is_some() {
            refuse!("write all subscripts of a tensor in one pair of brackets");
        }
        Ok(lvalue)
    }

    fn root_lvalue(&mut self, root: Name<'a>) -> EvalResult<LValue<'a>> {
        let name = root.text;
        let value = match self.variable(name) {
            Some(LocalVariable { mutable: true, value }) => value.clone().ok_or(EvalError::Reported)?,
            Some(_) => refuse!(
                "`{name}` cannot be assigned, since it is not `mut`";
                "declare it as `mut {name}`; an argument or loop item is a copy, \
                 so assign to a param or state by its name"
            ),
            None => match self.resolve_global(root)? {
                Global::Definition(number) if self.is_stored(number) => self.stored_value(number)?,
                _ => refuse!("`{name}` is a constant, and cannot be assigned"),
            },
        };
        Ok(LValue { root, path: Vec::new(), value, subscripts: None })
    }

    pub(super) fn assign(&mut self, lvalue: LValue<'a>, value: &ExprValue) -> EvalResult<()> {
        let LValue { root, path, value: old, subscripts } = lvalue;
        let nodes_before = self.builder.graph.len();
        let new = match (&old, subscripts) {
            (ExprValue::Tensor(tensor), Some(subscripts)) => {
                ExprValue::Tensor(self.builder.overwrite(*tensor, &subscripts, value)?)
            }
            _ => self.coerce_assigned(&old, value)?,
        };
        // A variable only names a value, but a param or state holds one of its own, so it copies an earlier node.
        let is_stored = self.variable(root.text).is_none();
        let first_new_node = if is_stored { nodes_before } else { 0 };
        let new = self.fresh(new, first_new_node)?;
        if path.is_empty() {
            self.name_tensor(root, &new);
        }
        self.store(root.text, &path, new)
    }

    /// Puts `new` at `path` in the variable, param or state `root`.
    fn store(&mut self, root: &str, path: &[usize], new: ExprValue) -> EvalResult<()> {
        let variable = self.frames.last_mut().and_then(|frame| frame.variables.get_mut(root)?.last_mut());
        let root_slot = match variable {
            Some(variable) => variable.value.as_mut(),
            None => self.globals.get(root).and_then(|number| self.effects.stored.get_mut(number)),
        };
        let mut slot = root_slot.ok_or(EvalError::Reported)?;
        for &position in path {
            let ExprValue::Tree(tree) = slot else { unreachable!("a path leads through trees") };
            // Trees are copied on write, which takes a step for each item.
            if Rc::strong_count(tree) > 1 {
                self.steps += tree.items.len() as u64;
            }
            slot = &mut Rc::make_mut(tree).items[position];
        }
        *slot = new;
        Ok(())
    }

    /// `new` with the type of `old`. A literal fills a tensor, and a constant may become a scalar.
    fn coerce_assigned(&mut self, old: &ExprValue, new: &ExprValue) -> EvalResult<ExprValue> {
        self.spend(1)?;
        let builder = &mut self.builder;
        match (old, new) {
            (ExprValue::Tree(old_tree), ExprValue::Tree(new_tree)) if old_tree.is_like(new_tree) => {
                let mut items = Vec::new();
                for (old_item, new_item) in old_tree.items.iter().zip(&new_tree.items) {
                    items.push(self.coerce_assigned(old_item, new_item)?);
                }
                ExprValue::tree(old_tree.record.clone(), items)
            }
            (ExprValue::Tree(_), _) if new.literal().is_some() => {
                self.map_leaves(std::slice::from_ref(old), &mut |this, leaf| this.coerce_assigned(&leaf[0], new))
            }
            (ExprValue::Tensor(a), ExprValue::Tensor(b)) if builder.ty(*a) == builder.ty(*b) => Ok(new.clone()),
            (ExprValue::Tensor(tensor), _) if new.literal().is_some() => {
                let TensorType { dtype, shape } = builder.ty(*tensor).clone();
                let scalar = builder.tensor_of(new, dtype)?;
                builder.broadcast(scalar, &shape).map(ExprValue::Tensor)
            }
            // This lets a sum start as `let mut total = 0.0`.
            (_, ExprValue::Tensor(tensor))
                if builder.ty(*tensor).rank() == 0 && builder.fits(old, builder.ty(*tensor).dtype) =>
            {
                Ok(new.clone())
            }
            (ExprValue::Float(_), ExprValue::Int(number)) => Ok(ExprValue::Float(*number as f64)),
            _ if old.is_same_kind(new) && !matches!(old, ExprValue::Tree(_) | ExprValue::Tensor(_)) => Ok(new.clone()),
            _ => refuse!(
                "cannot assign {} in place of {}", builder.describe(new), builder.describe(old);
                "assignment keeps the type; `let` declares a new variable, which may have the same name"
            ),
        }
    }
}
