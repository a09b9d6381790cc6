//! The syntax tree. Types are expressions like any other. Expressions live in an arena, so that dropping a deep one
//! does not recurse.

use crate::source::TextSpan;

pub type AstArena<'a> = typed_arena::Arena<Expression<'a>>;
pub type ExprRef<'a> = &'a Expression<'a>;

/// What one text holds.
pub enum ParsedText<'a> {
    Items(Vec<AstItem<'a>>),
    Value(ExprRef<'a>),
    Pin(PinExpr<'a>),
}

#[derive(Clone, Copy)]
pub struct Name<'a> {
    pub text: &'a str,
    pub span: TextSpan,
}

pub enum AstItem<'a> {
    Const(Name<'a>, ExprRef<'a>),
    Struct(StructDecl<'a>),
    Stored(tg_ir::module::StorageKind, Declaration<'a>),
    Mesh(TextSpan, Vec<(Name<'a>, ExprRef<'a>)>),
    Function(FunctionDecl<'a>),
    Entry(FunctionDecl<'a>),
    /// The name of a built-in file.
    Import(Name<'a>),
    /// What was skipped after a syntax error.
    Broken,
}

impl<'a> AstItem<'a> {
    /// The name that the item defines. A mesh has its keyword for one.
    pub fn name(&self) -> Option<Name<'a>> {
        match self {
            Self::Const(name, _) => Some(*name),
            Self::Struct(record) => Some(record.name),
            Self::Stored(_, declaration) => Some(declaration.name),
            Self::Function(function) | Self::Entry(function) => Some(function.name),
            Self::Mesh(span, _) => Some(Name { text: "mesh", span: *span }),
            Self::Import(_) | Self::Broken => None,
        }
    }
}

pub struct StructDecl<'a> {
    pub name: Name<'a>,
    pub parameters: Vec<Parameter<'a>>,
    pub fields: Vec<Declaration<'a>>,
}

/// A param, a state or a field.
pub struct Declaration<'a> {
    pub name: Name<'a>,
    pub ty: ExprRef<'a>,
    pub from: Option<ExprRef<'a>>,
    pub pin: Option<PinExpr<'a>>,
}

pub struct FunctionDecl<'a> {
    pub name: Name<'a>,
    pub parameters: Vec<Parameter<'a>>,
    pub result: Option<ExprRef<'a>>,
    /// An intrinsic has none.
    pub body: Option<BlockExpr<'a>>,
}

pub struct Parameter<'a> {
    pub name: Name<'a>,
    pub mutable: bool,
    pub ty: Option<ExprRef<'a>>,
    pub pin: Option<PinExpr<'a>>,
    pub passing: Passing<'a>,
}

impl Parameter<'_> {
    /// Whether it can be given by position, as all can but those with a default.
    pub fn is_positional(&self) -> bool {
        !matches!(self.passing, Passing::Default(_))
    }

    pub fn is_required(&self) -> bool {
        matches!(self.passing, Passing::Required)
    }
}

/// How a call gives a parameter its argument.
#[derive(Clone, Copy)]
pub enum Passing<'a> {
    /// By position or by name.
    Required,
    /// `name?`: by position or by name, and `None` if left out.
    Optional,
    /// `name = default`: only by name.
    Default(ExprRef<'a>),
    /// `name...`: the list of all further positional arguments.
    Rest,
}

/// A sharding constraint as it is written, such as `[data, _, ?]`.
pub struct PinExpr<'a> {
    pub span: TextSpan,
    /// The axes of each dimension, or `None` for `?`.
    pub dims: Vec<Option<Vec<Name<'a>>>>,
}

pub struct BlockExpr<'a> {
    pub statements: Vec<AstStatement<'a>>,
    pub result: Option<ExprRef<'a>>,
}

pub enum AstStatement<'a> {
    Let {
        pattern: BindingPattern<'a>,
        ty: Option<ExprRef<'a>>,
        value: ExprRef<'a>,
    },
    Assign {
        place: ExprRef<'a>,
        value: ExprRef<'a>,
    },
    Output {
        name: Name<'a>,
        value: ExprRef<'a>,
    },
    For {
        pattern: BindingPattern<'a>,
        over: ExprRef<'a>,
        until: Option<ExprRef<'a>>,
        body: BlockExpr<'a>,
    },
    /// An `if` that no semicolon follows. As the last statement, it is the block's result.
    If(ExprRef<'a>),
    Effect(ExprRef<'a>),
    Empty,
    /// What was skipped after a syntax error.
    Broken,
}

pub enum BindingPattern<'a> {
    Name { name: Name<'a>, mutable: bool },
    List(TextSpan, Vec<BindingPattern<'a>>),
}

pub struct Expression<'a> {
    pub kind: ExpressionKind<'a>,
    pub span: TextSpan,
}

impl Expression<'_> {
    pub fn is_text(&self) -> bool {
        matches!(self.kind, ExpressionKind::Text(_))
    }

    /// Whether the expression is a literal, a list of them, or the name of an element type.
    pub fn is_literal(&self) -> bool {
        match &self.kind {
            ExpressionKind::Int(_) | ExpressionKind::Float(_) | ExpressionKind::Bool(_) | ExpressionKind::Text(_) => {
                true
            }
            ExpressionKind::Name(name) => name.parse::<tg_ir::types::DType>().is_ok(),
            ExpressionKind::List(items) => items.iter().all(|item| item.is_literal()),
            _ => false,
        }
    }
}

pub enum ExpressionKind<'a> {
    Int(i64),
    Float(f64),
    Bool(bool),
    Text(&'a str),
    Name(&'a str),
    List(Vec<ExprRef<'a>>),
    /// `[item; count]`.
    Repeat(ExprRef<'a>, ExprRef<'a>),
    Unary(Name<'a>, ExprRef<'a>),
    /// Operators of one precedence, applied from the left.
    Binary(ExprRef<'a>, Vec<(Name<'a>, ExprRef<'a>)>),
    Comparison(ExprRef<'a>, Vec<(Name<'a>, ExprRef<'a>)>),
    Call(ExprRef<'a>, Vec<CallArgument<'a, ExprRef<'a>>>),
    Field(ExprRef<'a>, Name<'a>),
    Index(ExprRef<'a>, Vec<Subscript<ExprRef<'a>>>),
    Pinned(ExprRef<'a>, PinExpr<'a>),
    If(ExprRef<'a>, BlockExpr<'a>, Option<BlockExpr<'a>>),
}

/// `value` or `label: value`, as it is written or once it is evaluated.
pub struct CallArgument<'a, T> {
    pub label: Option<Name<'a>>,
    pub value: T,
}

/// What stands between two commas of `x[...]`.
pub enum Subscript<T> {
    At(T),
    Slice(SliceBounds<T>),
    Ellipsis,
}

/// `start:stop:step`, any of which may be left out.
pub struct SliceBounds<T> {
    pub start: Option<T>,
    pub stop: Option<T>,
    pub step: Option<T>,
}

impl<T> SliceBounds<T> {
    /// A bare `:`.
    pub const WHOLE: Self = Self { start: None, stop: None, step: None };
}
