//! Goes through a program's nodes in order, and makes its module.

use super::aliases::{TensorId, TorchTensors, View};
use super::call::OperatorCall;
use super::error::{PytorchError, Result, invalid};
use super::operator::{Effect, Operator};
use super::origins::{SourceFiles, locate, module_path, operator_name};
use super::schema::{Argument, Graph, GraphModule, InputSpec, Node, OutputSpec, TensorMeta};
use super::{ImportOptions, SEED, output_names, positions};
use crate::elaborate::library::BuiltinLibrary;
use crate::lower::value::ExprValue;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use tg_autodiff::CustomGradient;
use tg_ir::ids::{StorageId, ValueId};
use tg_ir::module::{Entry, Input, Module, Storage, StorageKind};
use tg_ir::op::Op;
use tg_ir::types::{DType, TensorType};

/// These call a graph once, with the arguments that follow it.
const WITH_GRAD_MODE: &str = "higher_order.wrap_with_set_grad_enabled";
const WITH_AUTOCAST: &str = "higher_order.wrap_with_autocast";
/// These only repeat what is known of types and sizes.
const STATIC_CHECKS: [&str; 2] = ["aten._assert_tensor_metadata.default", "aten.sym_constrain_range_for_size.default"];
/// The arguments for which an operator's `running_` function gives new values.
const RUNNING_STATISTICS: [&str; 2] = ["running_mean", "running_var"];

#[derive(Clone, Copy)]
pub enum Binding {
    Tensor(TensorId),
    /// A symbolic size, as it was for the example inputs.
    Size(i64),
}

/// A graph that is being imported.
pub struct Scope<'p> {
    graph: &'p Graph,
    bindings: FxHashMap<&'p str, Binding>,
    has_gradients: bool,
}

impl Scope<'_> {
    pub fn binding(&self, name: &str) -> Result<Binding> {
        let size = || self.graph.sym_int_values.get(name)?.value().map(Binding::Size);
        match self.bindings.get(name).copied().or_else(size) {
            Some(binding) => Ok(binding),
            None => invalid(format!("{name:?} is used, but is a result that is not supported")),
        }
    }

    fn tensor(&self, argument: &Argument) -> Result<TensorId> {
        match argument.names()[..] {
            [Some(name)] if let Binding::Tensor(tensor) = self.binding(name)? => Ok(tensor),
            _ => invalid("a tensor is expected"),
        }
    }

    pub fn first_tensor(&self, node: &Node) -> Result<TensorId> {
        node.inputs.first().map_or_else(|| invalid("it has no argument"), |first| self.tensor(&first.arg))
    }
}

/// An input or a stored tensor.
#[derive(Clone, Copy)]
pub struct Leaf {
    pub tensor: TensorId,
    /// What it is when the call begins.
    pub initial: ValueId,
}

pub struct Importer<'a> {
    pub library: BuiltinLibrary<'a>,
    pub tensors: TorchTensors<'a>,
    pub files: SourceFiles,
    pub inputs: Vec<(Input, Leaf)>,
    pub storage: Vec<(Storage, Leaf)>,
    storage_numbers: FxHashMap<String, usize>,
    /// How many seeds nodes have been given.
    seed_count: i64,
}

pub fn import(
    name: &str,
    program: &GraphModule,
    options: &ImportOptions,
    library: BuiltinLibrary<'_>,
) -> Result<Module> {
    let mut unsupported = BTreeMap::new();
    find_unsupported(&program.graph, &library, &mut unsupported);
    if !unsupported.is_empty() {
        return Err(PytorchError::Unsupported(unsupported));
    }
    let mut importer = Importer {
        library,
        tensors: TorchTensors::default(),
        files: SourceFiles::new(name),
        inputs: Vec::new(),
        storage: Vec::new(),
        storage_numbers: FxHashMap::default(),
        seed_count: 0,
    };
    let mut scope = Scope { graph: &program.graph, bindings: FxHashMap::default(), has_gradients: true };
    importer.import_inputs(program, options, &mut scope)?;
    importer.import_nodes(&mut scope)?;
    let outputs = importer.import_outputs(program, options, &scope)?;
    // What the module itself writes is state. What an optimizer writes stays a param.
    for (stored, leaf) in &mut importer.storage {
        if importer.tensors.is_written(leaf.tensor) {
            stored.kind = StorageKind::State;
        }
    }
    let outputs = importer.pursue(&options.goal, outputs)?;
    importer.finish(options.goal.entry_name(), outputs)
}

fn output_values(node: &Node) -> Vec<Option<&str>> {
    node.outputs.iter().flat_map(Argument::names).collect()
}

/// Whether a node has nothing to do with sizes fixed: it computes one, or checks some.
fn is_static(node: &Node, graph: &Graph) -> bool {
    let is_size = |name: &Option<&str>| name.and_then(|name| graph.sym_int_values.get(name)?.value()).is_some();
    let outputs = output_values(node);
    STATIC_CHECKS.contains(&operator_name(node)) || !outputs.is_empty() && outputs.iter().all(is_size)
}

/// The graph that a node wraps, and its position among the node's arguments.
fn wrapped_graph(node: &Node) -> Option<(usize, &Graph)> {
    [WITH_GRAD_MODE, WITH_AUTOCAST].contains(&operator_name(node)).then_some(())?;
    node.inputs.iter().enumerate().find_map(|(position, input)| match &input.arg {
        Argument::Graph(inner) => Some((position, &inner.graph)),
        _ => None,
    })
}

fn find_unsupported(graph: &Graph, library: &BuiltinLibrary<'_>, found: &mut BTreeMap<String, BTreeSet<String>>) {
    let type_fault = |name: &str| graph.tensor_values.get(name)?.ty().err();
    // What follows from a value that is refused is not listed too.
    let mut tainted: BTreeSet<&str> = BTreeSet::new();
    for node in graph.nodes.iter().filter(|node| !is_static(node, graph)) {
        if let Some((_, inner)) = wrapped_graph(node) {
            find_unsupported(inner, library, found);
            continue;
        }
        let outputs: Vec<&str> = output_values(node).into_iter().flatten().collect();
        let mut inputs = node.inputs.iter().flat_map(|input| input.arg.names()).flatten();
        let follows = inputs.any(|name| tainted.contains(name));
        let wrong_type = outputs.first().and_then(|name| type_fault(name));
        let is_of_sizes = !outputs.iter().any(|name| graph.tensor_values.contains_key(*name));
        if wrong_type.is_some() || follows && is_of_sizes {
            tainted.extend(outputs);
        }
        let fault = match wrong_type {
            Some(fault) => (!follows).then(|| format!("{fault}, from {}", operator_name(node))),
            None if follows && is_of_sizes => None,
            None => Operator::of(node, library).err(),
        };
        if let Some(fault) = fault {
            found.entry(fault).or_default().insert(locate(node));
        }
    }
}

impl<'a> Importer<'a> {
    fn add_leaf(&mut self, op: Op, name: &str, ty: &TensorType, meta: Option<&TensorMeta>) -> Result<Leaf> {
        let builder = self.library.builder();
        let outer = std::mem::replace(&mut builder.origin, self.files.without_line(name));
        let initial = builder.add(op, &[], ty.clone())?;
        builder.graph.name(initial, name.into());
        builder.origin = outer;
        Ok(Leaf { tensor: self.tensors.add(initial, meta, None)?, initial })
    }

    pub fn add_input(&mut self, name: &str, ty: TensorType, meta: Option<&TensorMeta>) -> Result<Leaf> {
        let leaf = self.add_leaf(Op::Input(self.inputs.len()), name, &ty, meta)?;
        self.inputs.push((Input { name: name.into(), ty, origin: self.files.without_line(name), pin: None }, leaf));
        Ok(leaf)
    }

    pub fn stored(&self, name: &str) -> Option<Leaf> {
        self.storage_numbers.get(name).map(|&number| self.storage[number].1)
    }

    pub fn add_stored(
        &mut self,
        name: &str,
        kind: StorageKind,
        ty: TensorType,
        meta: Option<&TensorMeta>,
    ) -> Result<Leaf> {
        if self.storage_numbers.insert(name.into(), self.storage.len()).is_some() {
            return invalid(format!("two tensors are named {name:?}"));
        }
        let leaf = self.add_leaf(Op::Read(StorageId::new(self.storage.len())), name, &ty, meta)?;
        let origin = self.files.without_line(name);
        self.storage.push((Storage { name: name.into(), kind, ty, origin, pin: None, layout: None }, leaf));
        Ok(leaf)
    }

    pub fn next_seed(&mut self) -> Result<ExprValue> {
        let seed = match self.stored(SEED) {
            Some(seed) => seed,
            None => self.add_stored(SEED, StorageKind::State, TensorType::new(DType::I64, []), None)?,
        };
        self.seed_count += 1;
        Ok(ExprValue::list([ExprValue::Tensor(seed.initial), ExprValue::Int(self.seed_count)])?)
    }

    fn import_inputs<'p>(
        &mut self,
        program: &'p GraphModule,
        options: &ImportOptions,
        scope: &mut Scope<'p>,
    ) -> Result<()> {
        for (spec, argument) in program.signature.input_specs.iter().zip(&program.graph.inputs) {
            let Argument::Tensor(placeholder) = argument else { continue };
            let meta = program.graph.meta(&placeholder.name)?;
            let name = if let InputSpec::Stored { name } = spec { name } else { &placeholder.name };
            let ty = meta.ty().or_else(|fault| invalid(format!("{name:?} has {fault}, which is not supported")))?;
            let tensor = match spec {
                InputSpec::Stored { .. } if ty.elements() == 0 => {
                    self.library.builder().origin = self.files.without_line(name);
                    let empty = self.library.builder().zeros(&ty)?;
                    self.tensors.add(empty, Some(meta), None)?
                }
                InputSpec::Stored { .. } => {
                    let name = options.ties.get(name).unwrap_or(name);
                    match self.stored(name) {
                        Some(known) => known.tensor,
                        None => self.add_stored(name, StorageKind::Param, ty, Some(meta))?.tensor,
                    }
                }
                InputSpec::UserInput {} | InputSpec::ConstantInput {} => self.add_input(name, ty, Some(meta))?.tensor,
                InputSpec::Other(_) => {
                    return invalid(format!("the input {name:?} is of a kind that is not supported"));
                }
            };
            scope.bindings.insert(&placeholder.name, Binding::Tensor(tensor));
        }
        Ok(())
    }

    fn import_nodes(&mut self, scope: &mut Scope<'_>) -> Result<()> {
        let graph = scope.graph;
        for node in graph.nodes.iter().filter(|node| !is_static(node, graph)) {
            self.library.builder().origin = self.files.origin(node);
            let results = self.import_node(node, scope).map_err(|cause| match cause {
                PytorchError::Node { .. } => cause,
                _ => {
                    PytorchError::Node { line: locate(node), operator: operator_name(node).into(), cause: cause.into() }
                }
            })?;
            for (name, result) in output_values(node).into_iter().zip(results) {
                scope.bindings.extend(name.zip(result));
            }
        }
        Ok(())
    }

    /// Gives what the node's outputs are, as far as they are supported.
    fn import_node(&mut self, node: &Node, scope: &Scope<'_>) -> Result<Vec<Option<Binding>>> {
        if let Some((position, graph)) = wrapped_graph(node) {
            return self.inline(node, position, graph, scope);
        }
        let operator = Operator::of(node, &self.library).map_err(PytorchError::Invalid)?;
        let metas: Vec<Option<&TensorMeta>> =
            output_values(node).into_iter().map(|name| scope.graph.tensor_values.get(name?)).collect();
        let types: Vec<TensorType> = metas.iter().flatten().map(|meta| meta.ty()).collect::<Result<_>>()?;
        let call = Rc::new(self.prepare_call(operator, node, &types, scope)?);
        let is_empty = !types.is_empty() && types.iter().all(|ty| ty.elements() == 0);
        let first_check = self.library.builder().checks.len();
        let results = if is_empty { vec![ExprValue::None; metas.len()] } else { self.invoke(&call)? };

        let mut bindings = Vec::new();
        for (number, (result, meta)) in results.iter().zip(metas).enumerate() {
            let value = match meta.map(TensorMeta::ty).transpose()? {
                Some(ty) if ty.elements() == 0 => self.library.builder().zeros(&ty)?,
                _ if *result == ExprValue::None => {
                    bindings.push(None);
                    continue;
                }
                Some(ty) => self.conformed(result, &ty)?,
                // A number that was read from a tensor.
                None => self.library.builder().tensor(result)?,
            };
            let value = positions::folded(self.library.builder(), value, first_check);
            if let Some(path) = module_path(node) {
                self.library.builder().graph.name(value, path.into());
            }
            bindings.push(Some(Binding::Tensor(self.bind_result(node, &call, number, value, meta, scope)?)));
        }
        self.update_running_statistics(node, &call, scope)?;
        Ok(bindings)
    }

    /// The tensor that the result of this `number` is: a new one, a view, or the argument that it is written to.
    fn bind_result(
        &mut self,
        node: &Node,
        call: &Rc<OperatorCall<'a>>,
        number: usize,
        mut value: ValueId,
        meta: Option<&TensorMeta>,
        scope: &Scope<'_>,
    ) -> Result<TensorId> {
        let mut view = None;
        if let (Effect::View | Effect::InPlace, Some(meta)) = (call.operator.effect, meta) {
            let base = scope.first_tensor(node)?;
            let old = self.read(base)?;
            if call.operator.effect == Effect::InPlace {
                if !scope.has_gradients {
                    value = self.library.builder().copy_with_gradient(value, CustomGradient::Identity(old))?;
                }
                self.write(base, value)?;
                return Ok(base);
            }
            let name = call.operator.function.name.text;
            let may_copy = ["view_reshape", "view_to", "view_dropout", "view_feature_dropout"].contains(&name);
            let must_copy =
                node.inputs.iter().any(|input| input.name == "copy" && matches!(input.arg, Argument::Bool(true)));
            let is_view = !may_copy || self.is_reshape_of(value, old) && self.tensors.has_memory_of(base, meta)?;
            if is_view && !must_copy && meta.ty()?.elements() > 0 {
                let is_detached = name == "view_detach" || !scope.has_gradients && value != old;
                view = Some(View { base, call: Rc::clone(call), result: number, is_detached });
            }
        }
        if view.as_ref().map_or(!scope.has_gradients, |view| view.is_detached) {
            value = self.library.builder().copy_with_gradient(value, CustomGradient::Stop)?;
        }
        self.tensors.add(value, meta, view)
    }

    fn update_running_statistics(&mut self, node: &Node, call: &OperatorCall<'a>, scope: &Scope<'_>) -> Result<()> {
        let Some(operator) = call.operator.companion("running", &self.library) else { return Ok(()) };
        let updates = self.invoke(&OperatorCall { operator, arguments: call.arguments.clone() })?;
        let statistics = node.inputs.iter().filter(|input| RUNNING_STATISTICS.contains(&input.name.as_str()));
        for (input, update) in statistics.zip(updates) {
            let value = self.library.builder().tensor(&update)?;
            self.write(scope.tensor(&input.arg)?, value)?;
        }
        Ok(())
    }

    fn inline(
        &mut self,
        node: &Node,
        position: usize,
        graph: &Graph,
        outer: &Scope<'_>,
    ) -> Result<Vec<Option<Binding>>> {
        let has_gradients = match node.inputs[0].arg {
            Argument::Bool(is_enabled) if operator_name(node) == WITH_GRAD_MODE => is_enabled,
            _ => outer.has_gradients,
        };
        let mut scope = Scope { graph, bindings: FxHashMap::default(), has_gradients };
        let given = node.inputs[position + 1..].iter().flat_map(|input| input.arg.names());
        for (inner, given) in graph.inputs.iter().flat_map(Argument::names).zip(given) {
            if let Some((inner, given)) = inner.zip(given) {
                scope.bindings.insert(inner, outer.binding(given)?);
            }
        }
        self.import_nodes(&mut scope)?;
        Ok(graph.outputs.iter().flat_map(Argument::names).map(|name| scope.binding(name?).ok()).collect())
    }

    /// The outputs that are tensors, and then the new value of each input that was written, as `NAME.updated`.
    fn import_outputs(
        &mut self,
        program: &GraphModule,
        options: &ImportOptions,
        scope: &Scope<'_>,
    ) -> Result<Vec<(String, ValueId)>> {
        let names =
            if options.output_names.is_empty() { output_names::of(program) } else { options.output_names.clone() };
        let mut names = names.into_iter().chain((0..).map(|number| format!("output_{number}")));
        let mut outputs = Vec::new();
        let mut mutations = Vec::new();
        for (spec, argument) in program.signature.output_specs.iter().zip(&program.graph.outputs) {
            let value =
                if let [Some(_)] = argument.names()[..] { self.argument(argument, scope)? } else { ExprValue::None };
            let value = if let ExprValue::Tensor(value) = value { Some(value) } else { None };
            let written = match spec {
                OutputSpec::UserOutput {} => {
                    outputs.extend(names.next().zip(value));
                    continue;
                }
                OutputSpec::StoredMutation { name } => self.stored(options.ties.get(name).unwrap_or(name)),
                OutputSpec::UserInputMutation { user_input_name } => {
                    self.inputs.iter().find(|(input, _)| input.name == *user_input_name).map(|&(_, leaf)| leaf)
                }
                OutputSpec::Other(_) => None,
            };
            let Some(mutation) = written.zip(value) else {
                return invalid("an output is of a kind that is not supported");
            };
            mutations.push(mutation);
        }
        for (leaf, value) in mutations {
            self.write(leaf.tensor, value)?;
        }
        for (input, leaf) in self.inputs.clone() {
            if self.tensors.is_written(leaf.tensor) {
                outputs.push((format!("{}.updated", input.name), self.read(leaf.tensor)?));
            }
        }
        Ok(outputs)
    }

    fn finish(mut self, name: &str, outputs: Vec<(String, ValueId)>) -> Result<Module> {
        let mut writes = Vec::new();
        for number in 0..self.storage.len() {
            let leaf = self.storage[number].1;
            if self.tensors.is_written(leaf.tensor) {
                writes.push((StorageId::new(number), self.read(leaf.tensor)?));
            }
        }
        let inputs = std::mem::take(&mut self.inputs).into_iter().map(|(input, _)| input).collect();
        let mut entry = Entry { name: name.into(), inputs, outputs, writes, ..Entry::default() };
        if let Some(&number) = self.storage_numbers.get(SEED) {
            let seed = self.storage[number].1.initial;
            if self.library.builder().graph.needed_by(entry.results())[seed.index()] {
                self.library.builder().origin = self.storage[number].0.origin;
                entry.writes.push((StorageId::new(number), self.call_on_tensors("_next_seed", &[seed])?));
            }
        }
        let entries = vec![self.library.builder().finish_entry(entry)];
        let storage = self.storage.into_iter().map(|(stored, _)| stored).collect();
        Ok(Module { files: self.files.names, storage, entries, ..Module::default() })
    }
}
