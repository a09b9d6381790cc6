//! What an expression evaluates to at compile time.
//!
//! A struct or array *type* is a tree whose leaves are tensor types, so types and values share their machinery.

use crate::diagnostics::{EvalError, EvalResult};
use crate::limits;
use crate::source::TextSpan;
use std::rc::Rc;
use tg_ir::ids::ValueId;
use tg_ir::layout::Pin;
use tg_ir::types::{DType, Scalar, TensorType};

#[derive(Clone, Debug, PartialEq)]
pub enum ExprValue {
    /// The result of a block that has none.
    Nothing,
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Rc<str>),
    DType(DType),
    Type(Rc<TensorType>),
    /// A function, or a struct that takes constants, by the number of its definition.
    Callable(usize),
    Tensor(ValueId),
    Tree(Rc<ValueTree>),
}

/// A list or a struct.
#[derive(Clone, Debug, PartialEq)]
pub struct ValueTree {
    /// Present for a struct.
    pub record: Option<Rc<StructType>>,
    pub items: Vec<ExprValue>,
    /// The number of items at all depths.
    size: usize,
    depth: usize,
}

#[derive(Debug, PartialEq)]
pub struct StructType {
    pub name: String,
    pub fields: Vec<StructField>,
}

/// What a declaration says apart from its type.
#[derive(Debug, PartialEq)]
pub struct StructField {
    pub name: String,
    /// Its name in a checkpoint.
    pub stored: Rc<str>,
    pub pin: Option<Pin>,
    pub span: TextSpan,
}

impl ValueTree {
    /// Whether the two have the same fields, or are lists of one length.
    pub fn is_like(&self, other: &Self) -> bool {
        if self.items.len() != other.items.len() {
            return false;
        }
        match (&self.record, &other.record) {
            (Some(a), Some(b)) => a.fields.iter().zip(&b.fields).all(|(a, b)| a.name == b.name),
            (None, None) => true,
            _ => false,
        }
    }

    /// The field's name or the item's number.
    pub fn key(&self, position: usize) -> String {
        self.record.as_ref().map_or_else(|| position.to_string(), |record| record.fields[position].name.clone())
    }
}

impl ExprValue {
    pub fn tree(record: Option<Rc<StructType>>, items: Vec<ExprValue>) -> EvalResult<Self> {
        let size = items.iter().map(Self::size).sum();
        let depth = items.iter().filter_map(Self::as_tree).map(|tree| tree.depth).max().unwrap_or(0) + 1;
        check_items(size)?;
        if depth > limits::NESTING {
            return Err(EvalError::limit("lists and structs nest too deeply", limits::NESTING));
        }
        Ok(Self::Tree(Rc::new(ValueTree { record, items, size, depth })))
    }

    pub fn list(items: impl IntoIterator<Item = ExprValue>) -> EvalResult<Self> {
        Self::tree(None, items.into_iter().collect())
    }

    /// The literal for an element of `dtype`.
    pub fn from_scalar(element: Scalar, dtype: DType) -> Self {
        match element {
            Scalar::Int(truth) if dtype == DType::Bool => Self::Bool(truth != 0),
            Scalar::Int(number) => Self::Int(number),
            Scalar::Float(number) => Self::Float(number),
        }
    }

    /// The number of values that this one consists of, itself included.
    pub fn size(&self) -> usize {
        1 + self.as_tree().map_or(0, |tree| tree.size)
    }

    pub fn as_tree(&self) -> Option<&ValueTree> {
        if let Self::Tree(tree) = self { Some(tree) } else { None }
    }

    pub fn as_list(&self) -> Option<&[ExprValue]> {
        self.as_tree().filter(|tree| tree.record.is_none()).map(|tree| tree.items.as_slice())
    }

    /// The values that are not trees, in the order in which they are written.
    pub fn leaves(&self) -> Vec<&ExprValue> {
        let mut leaves = Vec::new();
        let mut pending = vec![self];
        while let Some(value) = pending.pop() {
            match value.as_tree() {
                Some(tree) => pending.extend(tree.items.iter().rev()),
                None => leaves.push(value),
            }
        }
        leaves
    }

    pub fn is_constant(&self) -> bool {
        !self.leaves().iter().any(|leaf| matches!(leaf, Self::Tensor(_)))
    }

    /// A number or a bool, with the type that it has alone.
    pub fn literal(&self) -> Option<(Scalar, DType)> {
        match *self {
            Self::Bool(truth) => Some((Scalar::Int(truth.into()), DType::Bool)),
            Self::Int(number) => Some((Scalar::Int(number), DType::I32)),
            Self::Float(number) => Some((Scalar::Float(number), DType::F32)),
            _ => None,
        }
    }

    /// Whether both are integers, or both floats, and so on. Lists and structs count as one kind.
    pub fn is_same_kind(&self, other: &Self) -> bool {
        std::mem::discriminant(self) == std::mem::discriminant(other)
    }

    /// Equality of constants, under which 1 is 1.0.
    pub fn equals(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Int(a), Self::Float(b)) | (Self::Float(b), Self::Int(a)) => *a as f64 == *b,
            (Self::Tree(a), Self::Tree(b)) => a.is_like(b) && a.items.iter().zip(&b.items).all(|(a, b)| a.equals(b)),
            _ => self == other,
        }
    }
}

pub fn check_items(count: usize) -> EvalResult<()> {
    if count > limits::ITEMS {
        Err(EvalError::limit("a list or struct has too many items", limits::ITEMS))
    } else {
        Ok(())
    }
}
