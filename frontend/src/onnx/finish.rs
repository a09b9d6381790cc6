//! Makes the module from the graph as it was lowered: constants become scalars and iotas where they can and params
//! where they cannot, and whatever no output needs is dropped.

use super::constant_folding::{ConstantFolder, ModelTensor, Provenance};
use super::error::{OnnxError, Result};
use super::scalar_params::replaceable;
use super::{ENTRY, ImportedModel, Weight, WeightData};
use crate::lower::PendingCheck;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::path::PathBuf;
use tg_autodiff::CustomGradients;
use tg_ir::check::RangeCheck;
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::{FileId, StorageId, ValueId};
use tg_ir::module::{Entry, Input, Module, Storage, StorageKind};
use tg_ir::op::{Elementwise, Op};
use tg_ir::plan::Embedded;
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, Scalar, TensorType};

/// A constant that needs no storage.
#[derive(Clone, Copy)]
pub enum ConstantPattern {
    Splat(Scalar),
    /// 0, 1, 2, … in row-major order.
    Iota,
}

impl ConstantPattern {
    pub fn of(tensor: &Tensor) -> Option<Self> {
        // An empty tensor is a splat of zero.
        let first = tensor.scalars().next().unwrap_or(Scalar::Int(0).cast(tensor.ty.dtype));
        if tensor.scalars().all(|element| element == first) {
            return Some(Self::Splat(first));
        }
        let is_vector = tensor.ty.shape.contains(&tensor.ty.elements());
        let is_index_type = matches!(tensor.ty.dtype, DType::I32 | DType::I64);
        let counts_from_zero = tensor.scalars().zip(0..).all(|(element, position)| element == Scalar::Int(position));
        (is_vector && is_index_type && counts_from_zero).then_some(Self::Iota)
    }

    /// Appends a scalar or an iota, and the broadcast or reshape that gives it the type `ty`.
    pub fn emit(self, graph: &mut Graph, ty: &TensorType, origin: Origin) -> ValueId {
        let (source, view) = match self {
            Self::Splat(element) => {
                let scalar = Node::new(Op::Constant(element), [], TensorType::new(ty.dtype, []), origin);
                (scalar, Op::Map(Elementwise::Broadcast))
            }
            Self::Iota => {
                let vector = Node::new(Op::Iota, [], TensorType::new(ty.dtype, [ty.elements()]), origin);
                (vector, Op::Reshape)
            }
        };
        let source = graph.push(source);
        if graph[source].ty == *ty { source } else { graph.push(Node::new(view, [source], ty.clone(), origin)) }
    }
}

/// A model as its operators have lowered it.
pub struct LoweredModel {
    pub graph: Graph,
    pub custom_gradients: CustomGradients,
    /// The model's name and those of its nodes.
    pub files: Vec<String>,
    pub inputs: Vec<Input>,
    pub outputs: Vec<(String, ValueId)>,
    pub checks: Vec<PendingCheck>,
}

/// Which values of the lowered graph the module has.
struct FoldedValues {
    needed: Vec<bool>,
    /// Those that are written as patterns, and so do not need their operands.
    patterns: FxHashMap<ValueId, ConstantPattern>,
}

/// Walks back from the outputs, so that the last value which is a pattern is folded, and all before it dropped.
fn fold_constants(lowered: &LoweredModel, folder: &mut ConstantFolder<'_>) -> Result<FoldedValues> {
    let graph = &lowered.graph;
    let outputs: Vec<ValueId> = lowered.outputs.iter().map(|&(_, value)| value).collect();
    let is_replaceable = replaceable(graph, &graph.needed_by(outputs.iter().copied()), folder);
    let mut needed = vec![false; graph.len()];
    for output in outputs {
        needed[output.index()] = true;
    }
    let mut patterns = FxHashMap::default();
    for (value, node) in graph.nodes().rev() {
        if !needed[value.index()] {
            continue;
        }
        if !is_replaceable[value.index()]
            && let Some(constant) = folder.evaluate(graph, value, Provenance::Constants)?
            && let Some(pattern) = ConstantPattern::of(constant)
        {
            folder.fix(graph, value);
            patterns.insert(value, pattern);
            continue;
        }
        for operand in &node.operands {
            needed[operand.index()] = true;
        }
    }
    Ok(FoldedValues { needed, patterns })
}

/// The checks that are left for each call. Those of lookups that were done while compiling are made now.
fn runtime_checks(
    lowered: &LoweredModel,
    needed: &[bool],
    folder: &mut ConstantFolder<'_>,
) -> Result<Vec<RangeCheck<ValueId>>> {
    let mut remaining = Vec::new();
    for pending in &lowered.checks {
        let live_check = pending.if_live(needed);
        let are_indices_folded = live_check.is_some() && !needed[pending.value.index()];
        let is_lookup_folded = pending.guarded.is_some_and(|guarded| folder.is_fixed(guarded));
        if !are_indices_folded && !is_lookup_folded {
            remaining.extend(live_check);
        } else if let Some(indices) = folder.evaluate(&lowered.graph, pending.value, Provenance::Trained)?
            && let Some(offender) = pending.rule.first_violation(indices)
        {
            return Err(OnnxError::Invalid(pending.rule.broken_by(offender, &lowered.files).to_string()));
        }
    }
    Ok(remaining)
}

/// The named tensors that the module was made for, and the params of one element, which exporters use for constants.
fn embedded_tensors(graph: &Graph, needed: &[bool], folder: &mut ConstantFolder<'_>) -> Result<Vec<Embedded>> {
    let mut embedded = Vec::new();
    for (value, node) in graph.nodes() {
        let Op::Read(stored) = node.op else { continue };
        let stored = &folder.stored[stored.index()];
        let is_fixed = stored.is_fixed;
        let is_scalar_param = needed[value.index()] && node.ty.elements() == 1;
        if stored.is_named && (is_fixed || is_scalar_param) {
            let name = stored.weight.name.clone();
            if let Some(tensor) = folder.evaluate(graph, value, Provenance::Trained)? {
                embedded.push(Embedded { name, tensor: tensor.clone(), is_fixed });
            }
        }
    }
    Ok(embedded)
}

/// The files of the module: the model's name, and those of the nodes that are still the origin of something.
struct KeptOrigins<'l> {
    lowered_files: &'l [String],
    files: Vec<String>,
    renumbered: FxHashMap<Origin, Origin>,
}

impl<'l> KeptOrigins<'l> {
    fn new(lowered_files: &'l [String]) -> Self {
        Self { lowered_files, files: vec![lowered_files[0].clone()], renumbered: FxHashMap::default() }
    }

    /// What an origin of the lowered graph is in the module.
    fn keep(&mut self, origin: Origin) -> Origin {
        *self.renumbered.entry(origin).or_insert_with(|| {
            self.files.push(self.lowered_files[origin.file.index()].clone());
            Origin::of_node(FileId::new(self.files.len() - 1))
        })
    }
}

/// The params of the module, and the weight of each.
#[derive(Default)]
struct KeptParams {
    storage: Vec<Storage>,
    weights: Vec<Weight>,
    names: FxHashSet<String>,
}

impl KeptParams {
    fn add(&mut self, mut weight: Weight, origin: Origin) -> StorageId {
        let number = self.storage.len();
        // Branches and functions have scopes of their own, so a name may come twice.
        while !self.names.insert(weight.name.clone()) {
            weight.name += &format!(".{number}");
        }
        let name = weight.name.clone();
        let ty = weight.ty.clone();
        self.storage.push(Storage { name, kind: StorageKind::Param, ty, origin, pin: None, layout: None });
        self.weights.push(weight);
        StorageId::new(number)
    }
}

/// The custom gradients in terms of the module's values. A value that was folded is a constant, and has none.
fn renumber_gradients(lowered: &CustomGradients, folded: &FoldedValues, new_ids: &[ValueId]) -> CustomGradients {
    let renumber = |value: ValueId| folded.needed[value.index()].then(|| new_ids[value.index()]);
    let mut gradients = CustomGradients::default();
    for (&copy, gradient) in lowered {
        if !folded.patterns.contains_key(&copy)
            && let Some(new_copy) = renumber(copy)
            && let Some(gradient) = gradient.renumbered(renumber)
        {
            gradients.insert(new_copy, gradient);
        }
    }
    gradients
}

fn external_files(tensors: &[ModelTensor]) -> BTreeSet<PathBuf> {
    let mut files = BTreeSet::new();
    for tensor in tensors {
        if let WeightData::External { location, .. } = &tensor.weight.data {
            files.insert(location.clone());
        }
    }
    files
}

pub fn finish(lowered: LoweredModel, mut folder: ConstantFolder<'_>) -> Result<ImportedModel> {
    let folded = fold_constants(&lowered, &mut folder)?;
    let mut checks = runtime_checks(&lowered, &folded.needed, &mut folder)?;
    let embedded = embedded_tensors(&lowered.graph, &folded.needed, &mut folder)?;

    let mut origins = KeptOrigins::new(&lowered.files);
    let mut inputs = lowered.inputs;
    for input in &mut inputs {
        input.origin = origins.keep(input.origin);
    }
    let mut params = KeptParams::default();
    let mut graph = Graph::default();
    let mut new_ids = vec![ValueId(0); lowered.graph.len()];
    for (value, node) in lowered.graph.nodes() {
        if !folded.needed[value.index()] {
            continue;
        }
        let origin = origins.keep(node.origin);
        if let Some(pattern) = folded.patterns.get(&value) {
            new_ids[value.index()] = pattern.emit(&mut graph, &node.ty, origin);
            continue;
        }
        let op = match &node.op {
            Op::Read(stored) => Op::Read(params.add(folder.stored[stored.index()].weight.clone(), origin)),
            op => op.clone(),
        };
        let operands = node.operands.iter().map(|operand| new_ids[operand.index()]).collect();
        new_ids[value.index()] = graph.push(Node { op, operands, origin, ..node.clone() });
    }
    for check in &mut checks {
        check.rule.origin = origins.keep(check.rule.origin);
    }
    tracing::debug!(lowered = lowered.graph.len(), kept = graph.len(), "folded constants and dropped dead nodes");

    let entry = Entry { name: ENTRY.into(), inputs, outputs: lowered.outputs, checks, ..Entry::default() };
    let entries = vec![entry.with_graph(graph, |value| new_ids[value.index()])];
    Ok(ImportedModel {
        module: Module { files: origins.files, storage: params.storage, entries, ..Module::default() },
        custom_gradients: renumber_gradients(&lowered.custom_gradients, &folded, &new_ids),
        weights: params.weights,
        external: external_files(&folder.stored),
        embedded,
        optional_inputs: Vec::new(),
    })
}
