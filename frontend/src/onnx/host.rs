//! Computes small values of the graph while it is built, with the reference interpreter.
//!
//! Every node, shape arithmetic included, is first lowered like any other. A value is computed only when an operator
//! needs it as a constant or a result depends on it, and never from a large tensor.

use super::ReadExternal;
use super::error::{OnnxError, Result};
use super::tensors::{Data, Weight};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{StorageId, ValueId};
use tg_ir::module::Entry;
use tg_ir::op::Op;
use tg_ir::tensor::Tensor;

/// The most elements of a tensor that is read or computed here.
pub const SMALL: u64 = 4096;

/// What a value is computed from. One that has several sources has the greatest of their kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// Shapes and small constants.
    Constants,
    /// A small tensor that may have been trained. It is read only if it decides a shape, so that layers which differ
    /// only in their weights get the same nodes.
    Trained,
    Large,
    Input,
}

/// A tensor of the model, or one that `--const` gave.
pub struct Stored {
    pub weight: Weight,
    source: Source,
    /// Whether the user can give it by name: it is an initializer of the main graph, or an input.
    pub is_named: bool,
    /// Whether the module depends on its value.
    pub is_fixed: bool,
}

impl Stored {
    pub fn is_trained(&self) -> bool {
        self.source == Source::Trained
    }
}

pub struct Host<'r> {
    /// What each `Read` of the graph reads.
    pub stored: Vec<Stored>,
    /// The values whose sources have been fixed.
    fixed: FxHashSet<ValueId>,
    read_external: ReadExternal<'r>,
    sources: Vec<Source>,
    values: FxHashMap<ValueId, Tensor>,
}

impl<'r> Host<'r> {
    pub fn new(read_external: ReadExternal<'r>) -> Self {
        Self {
            stored: Vec::new(),
            fixed: FxHashSet::default(),
            read_external,
            sources: Vec::new(),
            values: FxHashMap::default(),
        }
    }

    pub fn store(&mut self, weight: Weight, is_initializer: bool, is_named: bool) -> StorageId {
        let trained = is_initializer && weight.ty.dtype.is_float() && weight.ty.elements() > 1;
        let source = if trained { Source::Trained } else { Source::Constants };
        self.stored.push(Stored { weight, source, is_named, is_fixed: false });
        StorageId::new(self.stored.len() - 1)
    }

    /// Takes note that the module depends on the elements of `value`, and so on those of all that it is computed from.
    pub fn fix(&mut self, graph: &Graph, value: ValueId) {
        let mut pending = vec![value];
        while let Some(next) = pending.pop() {
            if self.fixed.insert(next) {
                pending.extend(&graph[next].operands);
                if let Op::Read(stored) = graph[next].op {
                    self.stored[stored.index()].is_fixed = true;
                }
            }
        }
    }

    pub fn is_fixed(&self, value: ValueId) -> bool {
        self.fixed.contains(&value)
    }

    pub fn source(&mut self, graph: &Graph, value: ValueId) -> Source {
        while self.sources.len() <= value.index() {
            let node = &graph[ValueId::new(self.sources.len())];
            let own = match node.op {
                Op::Input(_) => Source::Input,
                _ if node.ty.elements() > SMALL => Source::Large,
                Op::Read(stored) => self.stored[stored.index()].source,
                _ => Source::Constants,
            };
            self.sources.push(node.operands.iter().map(|operand| self.sources[operand.index()]).fold(own, Ord::max));
        }
        self.sources[value.index()]
    }

    /// The elements of `value`, if it is computed from no more than `allowed`.
    pub fn value(&mut self, graph: &Graph, value: ValueId, allowed: Source) -> Result<Option<&Tensor>> {
        if self.source(graph, value) > allowed {
            return Ok(None);
        }
        let (mut pending, mut missing) = (vec![value], FxHashSet::default());
        while let Some(next) = pending.pop() {
            if !self.values.contains_key(&next) && missing.insert(next) {
                pending.extend(&graph[next].operands);
            }
        }
        let mut missing = Vec::from_iter(missing);
        missing.sort_unstable();
        for next in missing {
            let tensor = self.compute(&graph[next])?;
            self.values.insert(next, tensor);
        }
        Ok(self.values.get(&value))
    }

    fn compute(&self, node: &Node) -> Result<Tensor> {
        if let Op::Read(stored) = node.op {
            let weight = &self.stored[stored.index()].weight;
            let bytes = match &weight.data {
                Data::Inline(bytes) => bytes.to_vec(),
                Data::External { location, offset } => (self.read_external)(location, *offset, weight.ty.bytes().0)
                    .map_err(|cause| OnnxError::Tensor {
                        name: weight.name.clone(),
                        fault: format!("is needed to compile: {cause}"),
                    })?,
            };
            return Ok(Tensor { ty: weight.ty.clone(), bytes });
        }
        let inputs: Vec<Tensor> = node.operands.iter().map(|operand| self.values[operand].clone()).collect();
        let mut graph = Graph::default();
        let operands = inputs.iter().enumerate();
        let operands = operands
            .map(|(number, input)| graph.push(Node::new(Op::Input(number), [], input.ty.clone(), node.origin)))
            .collect();
        let result = graph.push(Node { operands, ..node.clone() });
        let entry = Entry { graph, outputs: vec![(String::new(), result)], ..Entry::default() };
        Ok(tg_ir::interpret::call(&entry, &inputs, &mut BTreeMap::new()).outputs.swap_remove(0))
    }
}
