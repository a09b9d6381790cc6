//! The dataflow graph. Nodes are only ever appended, after their operands, so their order is a valid one to run them in.

use crate::ids::{FileId, ValueId};
use crate::layout::Layout;
use crate::microbatch::Phase;
use crate::op::{AsOp, Op, OpResult, ShardingRule, TypeError};
use crate::types::TensorType;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Reversed};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// The line of the user's source that something came from. Code of the standard library has its caller's line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Origin {
    pub file: FileId,
    pub line: u32,
}

impl Origin {
    /// A node of a model that has no lines. The first file is the model, and the others are names of its nodes.
    pub fn of_node(name: FileId) -> Self {
        Self { file: name, line: 0 }
    }

    /// The name of the node, if this is one and not a line.
    pub fn node(self, files: &[String]) -> Option<&str> {
        (self.line == 0 && self.file.index() > 0).then(|| files[self.file.index()].as_str())
    }

    /// `FILE:LINE` or `FILE:NODE`, with any control characters escaped.
    pub fn locate(self, files: &[String]) -> String {
        crate::spelling::printable(&match self.node(files) {
            Some(node) => format!("{}:{node}", files[0]),
            None => format!("{}:{}", files[self.file.index()], self.line),
        })
    }

    /// `line LINE` or `node NODE`, where the file goes without saying; or else `FILE:LINE`.
    pub fn brief(self, files: &[String]) -> String {
        match self.node(files) {
            Some(node) => format!("node {}", crate::spelling::printable(node)),
            None if self.is_imported(files) => self.locate(files),
            None => format!("line {}", self.line),
        }
    }

    /// Whether it is in a file that the program imports, or in Python. Flags count as further files too.
    fn is_imported(self, files: &[String]) -> bool {
        self.file.index() > 0
            && files.get(self.file.index()).is_some_and(|file| file.ends_with(".tg") || file.ends_with(".py"))
    }
}

/// One result of an op applied to operands. `O` is [`Op`] for whole tensors; the graph of one device has a few more ops.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node<O = Op> {
    pub op: O,
    pub operands: Vec<ValueId>,
    pub ty: TensorType,
    pub origin: Origin,
    /// What the source calls the value, if anything.
    pub name: Option<Arc<str>>,
    /// Present once the module is partitioned.
    pub layout: Option<Layout>,
    pub phase: Phase,
    /// Its stage of the pipeline, if there is one.
    pub stage: u32,
}

impl<O> Node<O> {
    pub fn new(op: O, operands: impl Into<Vec<ValueId>>, ty: TensorType, origin: Origin) -> Self {
        Self { op, operands: operands.into(), ty, origin, name: None, layout: None, phase: Phase::Forward, stage: 0 }
    }
}

/// Edges run from a value to each use of it, and carry the operand's number.
#[derive(Clone, Debug)]
pub struct Graph<O = Op>(DiGraph<Node<O>, usize>);

impl<O> Default for Graph<O> {
    fn default() -> Self {
        Self(DiGraph::new())
    }
}

impl<O: PartialEq> PartialEq for Graph<O> {
    fn eq(&self, other: &Self) -> bool {
        self.nodes().eq(other.nodes())
    }
}

impl<O> std::ops::Index<ValueId> for Graph<O> {
    type Output = Node<O>;

    fn index(&self, value: ValueId) -> &Node<O> {
        &self.0[NodeIndex::from(value.0)]
    }
}

impl<O> Graph<O> {
    /// Appends a node whose operands are in the graph already, without checking types.
    pub fn push(&mut self, node: Node<O>) -> ValueId {
        let operands = node.operands.clone();
        let index = self.0.add_node(node);
        for (number, operand) in operands.into_iter().enumerate() {
            self.0.add_edge(operand.0.into(), index, number);
        }
        ValueId::new(index.index())
    }

    /// Names a value, unless it has a name.
    pub fn name(&mut self, value: ValueId, name: Arc<str>) {
        self.0[NodeIndex::from(value.0)].name.get_or_insert(name);
    }

    pub fn len(&self) -> usize {
        self.0.node_count()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (ValueId, &Node<O>)> + ExactSizeIterator {
        self.0.raw_nodes().iter().enumerate().map(|(index, node)| (ValueId::new(index), &node.weight))
    }

    /// The node of each use of `value`, latest first.
    pub fn users(&self, value: ValueId) -> impl Iterator<Item = ValueId> + '_ {
        self.0.neighbors(value.0.into()).map(|user| ValueId::new(user.index()))
    }

    pub fn operand_types(&self, node: &Node<O>) -> Vec<&TensorType> {
        node.operands.iter().map(|&operand| &self[operand].ty).collect()
    }

    /// For each value, whether one of `roots` is computed from it.
    pub fn needed_by(&self, roots: impl IntoIterator<Item = ValueId>) -> Vec<bool> {
        let mut needed = vec![false; self.len()];
        let mut search = Dfs::empty(Reversed(&self.0));
        search.stack.extend(roots.into_iter().map(|root| NodeIndex::from(root.0)));
        while let Some(index) = search.next(Reversed(&self.0)) {
            needed[index.index()] = true;
        }
        needed
    }
}

impl<O: AsOp> Graph<O> {
    /// The nodes that are results of the same application of an op as `value`, itself included, latest first. It is
    /// empty if the op has only one result.
    pub fn results_with(&self, value: ValueId) -> Vec<(OpResult, ValueId)> {
        let node = &self[value];
        let Some(Op::Result(own)) = node.op.as_op() else { return Vec::new() };
        let mut results = Vec::new();
        for user in self.users(node.operands[0]) {
            if let Some(&Op::Result(result)) = self[user].op.as_op()
                && result.op == own.op
                && self[user].operands == node.operands
            {
                results.push((result, user));
            }
        }
        // A node that takes one value as two operands is listed as its user twice.
        results.dedup();
        results
    }
}

impl Graph {
    /// Appends a node if it is well typed.
    pub fn add(&mut self, node: Node) -> Result<ValueId, TypeError> {
        node.op.check(&self.operand_types(&node), &node.ty)?;
        Ok(self.push(node))
    }

    pub fn sharding_rule(&self, node: &Node) -> ShardingRule {
        ShardingRule::new(
            &node.op,
            node.operands.iter().map(|&operand| (&self[operand].ty, &self[operand].op)),
            &node.ty,
        )
    }
}
