//! Computes small values of the graph while it is built, with the reference interpreter.
//!
//! Every node, shape arithmetic included, is first lowered like any other. A value is computed only when an operator
//! needs it as a constant or a result depends on it, and never from a large tensor.

use super::ReadExternal;
use super::error::{OnnxError, Result};
use super::tensors::{Weight, WeightData};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{StorageId, ValueId};
use tg_ir::module::Entry;
use tg_ir::op::Op;
use tg_ir::tensor::Tensor;

/// The most elements of a tensor that is read or computed here.
pub const MAX_FOLDED_ELEMENTS: u64 = 4096;

/// What a value is computed from. One that has several sources has the greatest of their provenances.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Provenance {
    /// Shapes and small constants.
    Constants,
    /// A small tensor that may have been trained. It is read only if it decides a shape, so that layers which differ
    /// only in their weights get the same nodes.
    Trained,
    /// A tensor of more than [`MAX_FOLDED_ELEMENTS`].
    Large,
    Input,
}

/// Where a tensor of the model is written.
#[derive(Clone, Copy, PartialEq)]
pub enum ModelTensorKind {
    /// An initializer of the main graph.
    Initializer,
    /// An initializer of a branch of an `If`.
    BranchInitializer,
    /// An attribute of a node, such as the value of a `Constant`.
    Attribute,
    /// An input that `--const` has fixed.
    FixedInput,
}

/// A tensor of the model, or one that `--const` gave.
pub struct ModelTensor {
    pub weight: Weight,
    provenance: Provenance,
    /// Whether the user can give it by name: it is an initializer of the main graph, or an input.
    pub is_named: bool,
    /// Whether the module depends on its value.
    pub is_fixed: bool,
}

impl ModelTensor {
    pub fn is_trained(&self) -> bool {
        self.provenance == Provenance::Trained
    }
}

pub struct ConstantFolder<'r> {
    /// What each `Read` of the graph reads.
    pub stored: Vec<ModelTensor>,
    /// The values whose sources have been fixed.
    fixed: FxHashSet<ValueId>,
    read_external: ReadExternal<'r>,
    /// That of each node, as far into the graph as has been asked.
    provenances: Vec<Provenance>,
    /// The values that have been computed.
    values: FxHashMap<ValueId, Tensor>,
}

impl<'r> ConstantFolder<'r> {
    pub fn new(read_external: ReadExternal<'r>) -> Self {
        Self {
            stored: Vec::new(),
            fixed: FxHashSet::default(),
            read_external,
            provenances: Vec::new(),
            values: FxHashMap::default(),
        }
    }

    /// Registers a tensor for an `Op::Read`.
    pub fn store(&mut self, weight: Weight, kind: ModelTensorKind) -> StorageId {
        let is_initializer = matches!(kind, ModelTensorKind::Initializer | ModelTensorKind::BranchInitializer);
        let is_named = matches!(kind, ModelTensorKind::Initializer | ModelTensorKind::FixedInput);
        let may_be_trained = is_initializer && weight.ty.dtype.is_float() && weight.ty.elements() > 1;
        let provenance = if may_be_trained { Provenance::Trained } else { Provenance::Constants };
        self.stored.push(ModelTensor { weight, provenance, is_named, is_fixed: false });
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

    pub fn provenance(&mut self, graph: &Graph, value: ValueId) -> Provenance {
        // The graph only grows, so the table is extended to the nodes that are new since the last call.
        while self.provenances.len() <= value.index() {
            let node = &graph[ValueId::new(self.provenances.len())];
            let mut provenance = match node.op {
                Op::Input(_) => Provenance::Input,
                _ if node.ty.elements() > MAX_FOLDED_ELEMENTS => Provenance::Large,
                Op::Read(stored) => self.stored[stored.index()].provenance,
                _ => Provenance::Constants,
            };
            for operand in &node.operands {
                provenance = provenance.max(self.provenances[operand.index()]);
            }
            self.provenances.push(provenance);
        }
        self.provenances[value.index()]
    }

    /// The elements of `value`, if it is computed from no more than `allowed`.
    pub fn evaluate(&mut self, graph: &Graph, value: ValueId, allowed: Provenance) -> Result<Option<&Tensor>> {
        if self.provenance(graph, value) > allowed {
            return Ok(None);
        }
        let mut pending = vec![value];
        let mut missing = FxHashSet::default();
        while let Some(next) = pending.pop() {
            if !self.values.contains_key(&next) && missing.insert(next) {
                pending.extend(&graph[next].operands);
            }
        }
        // Operands have lower ids than their users, so this is a topological order.
        let mut missing = Vec::from_iter(missing);
        missing.sort_unstable();
        for next in missing {
            let tensor = match graph[next].op {
                Op::Read(stored) => self.load(&self.stored[stored.index()].weight)?,
                _ => self.interpret(&graph[next]),
            };
            self.values.insert(next, tensor);
        }
        Ok(self.values.get(&value))
    }

    fn load(&self, weight: &Weight) -> Result<Tensor> {
        let bytes = match &weight.data {
            WeightData::Inline(bytes) => bytes.to_vec(),
            WeightData::External { location, offset } => {
                let read = (self.read_external)(location, *offset, weight.ty.bytes().0);
                read.map_err(|cause| OnnxError::Tensor {
                    name: weight.name.clone(),
                    fault: format!("is needed to compile: {cause}"),
                })?
            }
        };
        Ok(Tensor { ty: weight.ty.clone(), bytes })
    }

    /// Runs a node whose operands are known. The interpreter takes whole entries, so it gets one of just this node.
    fn interpret(&self, node: &Node) -> Tensor {
        let inputs: Vec<Tensor> = node.operands.iter().map(|operand| self.values[operand].clone()).collect();
        let mut graph = Graph::default();
        let mut operands = Vec::new();
        for (number, input) in inputs.iter().enumerate() {
            operands.push(graph.push(Node::new(Op::Input(number), [], input.ty.clone(), node.origin)));
        }
        let result = graph.push(Node { operands: operands.into_iter().collect(), ..node.clone() });
        let entry = Entry { graph, outputs: vec![(String::new(), result)], ..Entry::default() };
        tg_ir::interpret::call(&entry, &inputs, &mut BTreeMap::new()).outputs.swap_remove(0)
    }
}
