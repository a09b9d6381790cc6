//! Makes the module from the graph as it was lowered: constants become scalars and iotas where they can and params
//! where they cannot, and whatever no output needs is dropped.

use super::error::{OnnxError, Result};
use super::host::{Host, Source, Stored};
use super::scalars::replaceable;
use super::{Data, ENTRY, Imported};
use crate::lower::PendingCheck;
use rustc_hash::{FxHashMap, FxHashSet};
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
enum Pattern {
    Splat(Scalar),
    /// 0, 1, 2, … in row-major order.
    Iota,
}

impl Pattern {
    fn of(tensor: &Tensor) -> Option<Self> {
        let first = tensor.scalars().next().unwrap_or(Scalar::Int(0).cast(tensor.ty.dtype));
        if tensor.scalars().all(|element| element == first) {
            return Some(Self::Splat(first));
        }
        let is_vector = tensor.ty.shape.contains(&tensor.ty.elements());
        let counts = tensor.scalars().zip(0..).all(|(element, position)| element == Scalar::Int(position));
        (is_vector && counts && matches!(tensor.ty.dtype, DType::I32 | DType::I64)).then_some(Self::Iota)
    }

    fn emit(self, graph: &mut Graph, ty: &TensorType, origin: Origin) -> ValueId {
        let (op, shape, view) = match self {
            Self::Splat(element) => (Op::Constant(element), vec![], Op::Map(Elementwise::Broadcast)),
            Self::Iota => (Op::Iota, vec![ty.elements()], Op::Reshape),
        };
        let source = graph.push(Node::new(op, [], TensorType::new(ty.dtype, shape), origin));
        if graph[source].ty == *ty { source } else { graph.push(Node::new(view, [source], ty.clone(), origin)) }
    }
}

/// A model as its operators have lowered it.
pub struct Lowered {
    pub graph: Graph,
    pub custom_gradients: CustomGradients,
    /// The model's name and those of its nodes.
    pub files: Vec<String>,
    pub inputs: Vec<Input>,
    pub outputs: Vec<(String, ValueId)>,
    pub checks: Vec<PendingCheck>,
}

/// Which values the module has, and which of those are written as patterns.
fn fold(lowered: &Lowered, host: &mut Host<'_>) -> Result<(Vec<bool>, FxHashMap<ValueId, Pattern>)> {
    let graph = &lowered.graph;
    let outputs = || lowered.outputs.iter().map(|output| output.1);
    let is_replaceable = replaceable(graph, &graph.needed_by(outputs()), host);
    let mut needed = vec![false; graph.len()];
    let mut patterns = FxHashMap::default();
    outputs().for_each(|output| needed[output.index()] = true);
    for (value, node) in graph.nodes().rev() {
        if !needed[value.index()] {
            continue;
        }
        let constant = if is_replaceable[value.index()] { None } else { host.value(graph, value, Source::Constants)? };
        match constant.and_then(Pattern::of) {
            Some(pattern) => {
                host.fix(graph, value);
                patterns.insert(value, pattern);
            }
            None => node.operands.iter().for_each(|operand| needed[operand.index()] = true),
        }
    }
    Ok((needed, patterns))
}

/// The checks that are left for each call. Those of lookups that were done while compiling are made now.
fn checks(lowered: &Lowered, needed: &[bool], host: &mut Host<'_>) -> Result<Vec<RangeCheck<ValueId>>> {
    let mut left = Vec::new();
    for pending in &lowered.checks {
        let live = pending.if_live(needed);
        let is_folded = live.is_some() && !needed[pending.value.index()];
        if is_folded || pending.guarded.is_some_and(|guarded| host.is_fixed(guarded)) {
            let indices = host.value(&lowered.graph, pending.value, Source::Trained)?;
            if let Some(offender) = indices.and_then(|indices| pending.rule.first_violation(indices)) {
                return Err(OnnxError::Invalid(pending.rule.broken_by(offender, &lowered.files).to_string()));
            }
        } else {
            left.extend(live);
        }
    }
    Ok(left)
}

/// The named tensors that the module was made for, and the params of one element, which exporters use for constants.
fn embedded(graph: &Graph, needed: &[bool], host: &mut Host<'_>) -> Result<Vec<Embedded>> {
    let mut all = Vec::new();
    for (value, node) in graph.nodes() {
        let Op::Read(stored) = node.op else { continue };
        let Stored { weight, is_named, is_fixed, .. } = &host.stored[stored.index()];
        if *is_named && (*is_fixed || needed[value.index()] && node.ty.elements() == 1) {
            let (name, is_fixed) = (weight.name.clone(), *is_fixed);
            let tensor = host.value(graph, value, Source::Trained)?.cloned();
            all.extend(tensor.map(|tensor| Embedded { name, tensor, is_fixed }));
        }
    }
    Ok(all)
}

pub fn finish(lowered: Lowered, mut host: Host<'_>) -> Result<Imported> {
    let (needed, patterns) = fold(&lowered, &mut host)?;
    let mut checks = checks(&lowered, &needed, &mut host)?;
    let embedded = embedded(&lowered.graph, &needed, &mut host)?;
    let Lowered { graph: lowered, custom_gradients, files, mut inputs, outputs, .. } = lowered;

    let (mut kept_files, mut kept_origins) = (vec![files[0].clone()], FxHashMap::default());
    let mut keep = |origin: Origin| {
        *kept_origins.entry(origin).or_insert_with(|| {
            kept_files.push(files[origin.file.index()].clone());
            Origin::of_node(FileId::new(kept_files.len() - 1))
        })
    };
    inputs.iter_mut().for_each(|input| input.origin = keep(input.origin));
    let (mut graph, mut numbers) = (Graph::default(), vec![ValueId(0); lowered.len()]);
    let (mut storage, mut weights, mut names) = (Vec::new(), Vec::new(), FxHashSet::default());
    for (value, node) in lowered.nodes().filter(|(value, _)| needed[value.index()]) {
        let origin = keep(node.origin);
        if let Some(pattern) = patterns.get(&value) {
            numbers[value.index()] = pattern.emit(&mut graph, &node.ty, origin);
            continue;
        }
        let mut op = node.op.clone();
        if let Op::Read(stored) = &mut op {
            let mut weight = host.stored[stored.index()].weight.clone();
            // Branches and functions have scopes of their own, so a name may come twice.
            while !names.insert(weight.name.clone()) {
                weight.name += &format!(".{}", storage.len());
            }
            *stored = StorageId::new(storage.len());
            let (name, ty) = (weight.name.clone(), weight.ty.clone());
            storage.push(Storage { name, kind: StorageKind::Param, ty, origin, pin: None, layout: None });
            weights.push(weight);
        }
        let operands = node.operands.iter().map(|operand| numbers[operand.index()]).collect();
        numbers[value.index()] = graph.push(Node { op, operands, origin, ..node.clone() });
    }
    checks.iter_mut().for_each(|check| check.rule.origin = keep(check.rule.origin));
    let entry = Entry { name: ENTRY.into(), inputs, outputs, checks, ..Entry::default() };
    let entries = vec![entry.with_graph(graph, |value| numbers[value.index()])];
    let module = Module { files: kept_files, storage, entries, ..Module::default() };
    // A value that was folded is a constant, and has no gradient.
    let renumber = |value: ValueId| needed[value.index()].then(|| numbers[value.index()]);
    let unfolded = custom_gradients.iter().filter(|(copy, _)| !patterns.contains_key(copy));
    let custom_gradients =
        unfolded.filter_map(|(&copy, custom)| renumber(copy).zip(custom.renumbered(renumber))).collect();
    let external = host.stored.iter().filter_map(|stored| match &stored.weight.data {
        Data::External { location, .. } => Some(location.clone()),
        Data::Inline(_) => None,
    });
    Ok(Imported {
        module,
        custom_gradients,
        weights,
        external: external.collect(),
        embedded,
        optional_inputs: Vec::new(),
    })
}
