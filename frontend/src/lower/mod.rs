//! Operations on values, each of which checks its operands in the user's terms and appends nodes to the graph.

mod contract;
mod copy;
mod elementwise;
mod entry;
mod gradient;
mod lookup;
mod shape;
mod subscript;
pub mod value;
mod window;

pub use lookup::{IndexedDim, OutOfRangeMode, PendingCheck};
pub use window::WindowArguments;

use crate::diagnostics::{EvalError, EvalResult, refuse};
use crate::limits;
use rustc_hash::FxHashMap;
use tg_autodiff::CustomGradients;
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Phase;
use tg_ir::op::{Op, from_end};
use tg_ir::types::{DType, Scalar, TensorType};
use value::ExprValue;

/// A message gives only the length of a list that consists of more values than this.
const MAX_SHOWN_VALUES: usize = 40;

/// The graph of one entry, while it is built.
pub struct EntryBuilder {
    pub graph: Graph,
    /// Where new nodes come from.
    pub origin: Origin,
    pub phase: Phase,
    /// The node of each scalar constant, which all its uses share.
    scalars: FxHashMap<(DType, Scalar), ValueId>,
    /// Where the gradient of each copy goes.
    pub custom_gradients: CustomGradients,
    /// The range checks so far, which must be taken before the graph is finished.
    pub checks: Vec<PendingCheck>,
    /// The nodes of all entries so far.
    nodes: usize,
}

impl EntryBuilder {
    pub fn new(origin: Origin) -> Self {
        Self {
            graph: Graph::default(),
            origin,
            phase: Phase::Forward,
            scalars: FxHashMap::default(),
            custom_gradients: CustomGradients::default(),
            checks: Vec::new(),
            nodes: 0,
        }
    }

    /// Hands over the graph and starts an empty one.
    pub fn finish(&mut self) -> Graph {
        self.scalars = FxHashMap::default();
        self.custom_gradients.clear();
        self.checks.clear();
        self.phase = Phase::Forward;
        std::mem::take(&mut self.graph)
    }

    /// Appends a node, within the limits on nodes and on sizes.
    pub fn add(&mut self, op: Op, operands: &[ValueId], ty: TensorType) -> EvalResult<ValueId> {
        self.nodes += 1;
        if self.nodes > limits::NODES {
            return Err(too_many_nodes());
        }
        check_size(&ty)?;
        let node = Node { phase: self.phase, ..Node::new(op, operands, ty, self.origin) };
        self.graph.add(node).map_err(|error| EvalError::fault(error.to_string(), None))
    }

    /// Appends a node with the element type of its first operand.
    fn derive(&mut self, op: Op, operands: &[ValueId], shape: impl Into<Vec<u64>>) -> EvalResult<ValueId> {
        self.add(op, operands, TensorType::new(self.ty(operands[0]).dtype, shape))
    }

    pub fn ty(&self, tensor: ValueId) -> &TensorType {
        &self.graph[tensor].ty
    }

    pub fn shape(&self, tensor: ValueId) -> Vec<u64> {
        self.ty(tensor).shape.clone()
    }

    fn scalar(&mut self, value: Scalar, dtype: DType) -> EvalResult<ValueId> {
        if let Some(&known) = self.scalars.get(&(dtype, value)) {
            return Ok(known);
        }
        let tensor = self.add(Op::Constant(value), &[], TensorType::new(dtype, []))?;
        self.scalars.insert((dtype, value), tensor);
        Ok(tensor)
    }

    /// The element type of a tensor, or the one that a literal has alone.
    pub fn dtype(&self, value: &ExprValue) -> EvalResult<DType> {
        match (value, value.literal()) {
            (ExprValue::Tensor(tensor), _) => Ok(self.ty(*tensor).dtype),
            (_, Some((_, dtype))) => Ok(dtype),
            _ => self.expected("a tensor or a number", value),
        }
    }

    /// A tensor, which a literal becomes.
    pub fn tensor(&mut self, value: &ExprValue) -> EvalResult<ValueId> {
        self.tensor_of(value, self.dtype(value)?)
    }

    /// A tensor of `dtype`, which a literal takes.
    pub fn tensor_of(&mut self, value: &ExprValue, dtype: DType) -> EvalResult<ValueId> {
        match value {
            ExprValue::Tensor(tensor) if self.ty(*tensor).dtype == dtype => Ok(*tensor),
            ExprValue::Tensor(_) => refuse!(
                "expected elements of type {dtype}, found {}", self.describe(value);
                "two element types never mix: convert with `cast(x, {dtype})`"
            ),
            _ => self.scalar(self.element(value, dtype)?, dtype),
        }
    }

    /// A literal as an element of `dtype`. For a narrow float it keeps the precision of f32.
    fn element(&self, value: &ExprValue, dtype: DType) -> EvalResult<Scalar> {
        let Some((scalar, literal_dtype)) = value.literal() else { return self.expected("a constant number", value) };
        let mixes_bool_and_number = (literal_dtype == DType::Bool) != (dtype == DType::Bool);
        let would_truncate = literal_dtype.is_float() && !dtype.is_float();
        if mixes_bool_and_number || would_truncate {
            refuse!(
                "{} does not mix with a tensor of {dtype}", self.describe(value);
                "convert the tensor with `cast(x, {literal_dtype})`"
            );
        }
        if dtype.is_integer() && scalar.cast(dtype) != scalar {
            refuse!("{scalar} does not fit in {dtype}"; "use a wider type, as in `cast(x, i64)`");
        }
        Ok(scalar.cast(dtype.widened()))
    }

    /// Whether `value` is a literal that can take the type `dtype`.
    pub fn fits(&self, value: &ExprValue, dtype: DType) -> bool {
        self.element(value, dtype).is_ok()
    }

    pub fn integer(&self, value: &ExprValue, what: &str) -> EvalResult<i64> {
        if let ExprValue::Int(number) = value {
            Ok(*number)
        } else {
            self.expected(&format!("a constant integer for {what}"), value)
        }
    }

    /// An integer that is not negative.
    pub fn count(&self, value: &ExprValue, what: &str) -> EvalResult<u64> {
        let number = self.integer(value, what)?;
        if number < 0 {
            refuse!("{what} cannot be negative, but is {number}");
        }
        Ok(number as u64)
    }

    pub fn truth(&self, value: &ExprValue, what: &str) -> EvalResult<bool> {
        if let ExprValue::Bool(truth) = value {
            Ok(*truth)
        } else {
            self.expected(&format!("a constant bool for {what}"), value)
        }
    }

    pub fn list<'v>(&self, value: &'v ExprValue) -> EvalResult<&'v [ExprValue]> {
        value.as_list().map_or_else(|| self.expected("a list", value), Ok)
    }

    /// A shape: a list of sizes, or one alone.
    pub fn sizes(&self, value: &ExprValue) -> EvalResult<Vec<u64>> {
        one_or_list(value).iter().map(|size| self.count(size, "a size")).collect()
    }

    /// A dimension of `tensor`, counted from the end if negative.
    pub fn axis(&self, tensor: ValueId, axis: &ExprValue) -> EvalResult<usize> {
        let axis = self.integer(axis, "an axis")?;
        let ty = self.ty(tensor);
        match position(axis, ty.rank() as u64) {
            Some(axis) => Ok(axis as usize),
            None => refuse!("axis {axis} is out of range for {ty}"),
        }
    }

    /// Distinct dimensions of `tensor`: one, a list, or all for `None`.
    fn axes(&self, tensor: ValueId, value: &ExprValue) -> EvalResult<Vec<usize>> {
        if *value == ExprValue::None {
            return Ok((0..self.ty(tensor).rank()).collect());
        }
        let mut axes = Vec::new();
        for item in one_or_list(value) {
            let axis = self.axis(tensor, item)?;
            if axes.contains(&axis) {
                refuse!("axis {axis} of {} appears twice in {}", self.ty(tensor), self.show(value));
            }
            axes.push(axis);
        }
        Ok(axes)
    }

    fn sorted_axes(&self, tensor: ValueId, value: &ExprValue) -> EvalResult<Vec<usize>> {
        let mut axes = self.axes(tensor, value)?;
        axes.sort_unstable();
        Ok(axes)
    }

    /// The error for a value of the wrong kind.
    pub fn expected<T>(&self, wanted: &str, found: &ExprValue) -> EvalResult<T> {
        if *found == ExprValue::Nothing {
            refuse!("expected {wanted}, found no value"; "a block's result is its last expression, without a `;`");
        }
        refuse!("expected {wanted}, found {}", self.describe(found))
    }

    /// A value in a few words, for messages.
    pub fn describe(&self, value: &ExprValue) -> String {
        let kind = match value {
            ExprValue::Bool(_) => "the bool ",
            ExprValue::Int(_) => "the integer ",
            ExprValue::Float(_) => "the float ",
            ExprValue::Text(_) => "the string ",
            ExprValue::DType(_) => "the element type ",
            ExprValue::Type(_) => "the type ",
            ExprValue::Tree(tree) if tree.record.is_some() => "the struct ",
            ExprValue::Tree(_) => "the list ",
            _ => "",
        };
        format!("{kind}{}", self.show(value))
    }

    /// A constant as it is written, and a tensor as its type.
    pub fn show(&self, value: &ExprValue) -> String {
        match value {
            ExprValue::Nothing => "no value".into(),
            ExprValue::None => "None".into(),
            ExprValue::Bool(truth) => truth.to_string(),
            ExprValue::Int(number) => number.to_string(),
            ExprValue::Float(number) => Scalar::Float(*number).to_string(),
            ExprValue::Text(text) => format!("{text:?}"),
            ExprValue::DType(dtype) => dtype.to_string(),
            ExprValue::Type(ty) => ty.to_string(),
            ExprValue::Callable(_) => "a function".into(),
            ExprValue::Tensor(tensor) => self.ty(*tensor).to_string(),
            ExprValue::Tree(tree) => match &tree.record {
                Some(record) => record.name.clone(),
                None if value.size() > MAX_SHOWN_VALUES => format!("[{} items]", tree.items.len()),
                None => {
                    let items: Vec<String> = tree.items.iter().map(|item| self.show(item)).collect();
                    format!("[{}]", items.join(", "))
                }
            },
        }
    }
}

pub fn too_many_nodes() -> EvalError {
    EvalError::limit("the unrolled program has too many operations", limits::NODES)
}

/// The position that `index` means among `size`, if it is in range.
pub fn position(index: i64, size: u64) -> Option<u64> {
    u64::try_from(from_end(index, size as i64)).ok().filter(|&position| position < size)
}

fn one_or_list(value: &ExprValue) -> &[ExprValue] {
    value.as_list().unwrap_or(std::slice::from_ref(value))
}

pub fn check_size(ty: &TensorType) -> EvalResult<()> {
    if ty.rank() > TensorType::MAX_RANK {
        refuse!("a tensor of {} dimensions has too many: the limit is {}", ty.rank(), TensorType::MAX_RANK);
    }
    if !ty.is_within_limits() {
        refuse!("{ty} has too many elements: the limit is 2^{}", TensorType::MAX_ELEMENTS.ilog2());
    }
    Ok(())
}
