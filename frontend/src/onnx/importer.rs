//! Goes through a model's nodes in order. Local functions are inlined, and an `If` becomes the branch that it takes.

use super::constant_folding::{ConstantFolder, ModelTensorKind};
use super::error::{OnnxError, Result};
use super::finish::{LoweredModel, finish};
use super::signature::{GraphInput, graph_inputs};
use super::tensors::Weight;
use super::{ImportOptions, ImportedModel, LATEST_OPSET, proto};
use crate::diagnostics::EvalError;
use crate::elaborate::library::BuiltinLibrary;
use crate::limits;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use tg_ir::graph::Origin;
use tg_ir::ids::{FileId, ValueId};
use tg_ir::module::Input;
use tg_ir::op::Op;
use tg_ir::tensor::Tensor;
use tg_ir::types::TensorType;

/// The one operator that is not written in `.tg`.
pub const IF: &str = "If";

/// Calls of local functions and branches of `If`s within each other.
const MAX_GRAPH_NESTING: usize = 64;

/// The domain of ONNX Runtime's own operators, and what their functions have in front of their names.
const MICROSOFT_DOMAIN: &str = "com.microsoft";
const MICROSOFT_PREFIX: &str = "Microsoft";

/// The name that the library's function for a node would have, if its domain is known.
pub fn function_name(node: &proto::NodeProto) -> Option<String> {
    if node.domain == MICROSOFT_DOMAIN {
        return Some(format!("{MICROSOFT_PREFIX}{}", node.operator));
    }
    (proto::is_standard(&node.domain) && !node.operator.starts_with(MICROSOFT_PREFIX)).then(|| node.operator.clone())
}

/// The operator of a function, with its domain unless that is the standard one.
pub fn operator_name(function: &str) -> String {
    function.strip_prefix(MICROSOFT_PREFIX).map_or(function.into(), |name| format!("{MICROSOFT_DOMAIN}.{name}"))
}

/// Operators are capitalised, and nothing else in the library is.
pub fn is_operator(library: &BuiltinLibrary<'_>, name: &str) -> bool {
    name == IF || name.starts_with(char::is_uppercase) && library.function(name).is_some()
}

pub type Attributes<'m> = BTreeMap<&'m str, &'m proto::AttributeProto>;

/// The model's graph, or one call of a function.
struct GraphScope<'m> {
    /// `None` is an optional input that was left out.
    values: FxHashMap<&'m str, Option<ValueId>>,
    attributes: Attributes<'m>,
    opset: i64,
    /// What goes before the names of its nodes.
    prefix: String,
}

impl<'m> GraphScope<'m> {
    /// The attributes of `node`. One that refers to an attribute which the caller has not given is left out.
    fn attributes_of(&self, node: &'m proto::NodeProto) -> Attributes<'m> {
        let mut attributes = Attributes::new();
        for attribute in &node.attributes {
            if attribute.reference.is_empty() {
                attributes.insert(attribute.name.as_str(), attribute);
            } else if let Some(&referenced) = self.attributes.get(attribute.reference.as_str()) {
                attributes.insert(attribute.name.as_str(), referenced);
            }
        }
        attributes
    }

    /// The value of an input. ONNX writes an empty name for one that is left out.
    fn optional(&self, name: &str) -> Result<Option<ValueId>> {
        if name.is_empty() {
            Ok(None)
        } else {
            self.values.get(name).copied().ok_or_else(|| OnnxError::Undefined(name.into()))
        }
    }

    fn required(&self, name: &str) -> Result<ValueId> {
        self.optional(name)?.ok_or_else(|| OnnxError::Undefined(name.into()))
    }
}

/// What identifies a local function.
#[derive(PartialEq, Eq, Hash)]
struct FunctionKey<'m> {
    domain: &'m str,
    name: &'m str,
    overload: &'m str,
}

/// The lifetimes are those of the model, the library and the reader of external data.
pub struct Importer<'m, 'a, 'r> {
    pub library: BuiltinLibrary<'a>,
    pub folder: ConstantFolder<'r>,
    pub inputs: Vec<Input>,
    functions: FxHashMap<FunctionKey<'m>, &'m proto::FunctionProto>,
    /// The model's name, then that of each node so far.
    files: Vec<String>,
    /// The graphs and functions that are being imported at once.
    depth: usize,
}

/// The version of ONNX's own operators in a list of imports.
fn standard_opset(opsets: &[proto::OperatorSetIdProto]) -> Result<Option<i64>> {
    match opsets.iter().find(|opset| proto::is_standard(&opset.domain)).map(|opset| opset.version) {
        Some(version) if version > LATEST_OPSET => Err(OnnxError::Opset(version)),
        version => Ok(version),
    }
}

/// Refuses two inputs, or two outputs, of one name.
fn check_distinct_names(infos: &[proto::ValueInfoProto]) -> Result<()> {
    let mut seen = FxHashSet::default();
    for info in infos {
        if !seen.insert(&info.name) {
            return Err(OnnxError::Repeated(info.name.clone()));
        }
    }
    Ok(())
}

pub fn import(
    name: &str,
    model: &proto::ModelProto,
    options: &ImportOptions,
    library: BuiltinLibrary<'_>,
    folder: ConstantFolder<'_>,
) -> Result<ImportedModel> {
    let graph = model.graph.as_ref().ok_or_else(|| OnnxError::Malformed("it has no graph".into()))?;
    if model.opsets.is_empty() || graph.outputs.is_empty() {
        return Err(OnnxError::Malformed("it names no opset, or has no output".into()));
    }
    let mut functions = FxHashMap::default();
    for function in &model.functions {
        let key = FunctionKey { domain: &function.domain, name: &function.name, overload: &function.overload };
        functions.insert(key, function);
    }
    let mut importer = Importer { library, folder, inputs: Vec::new(), functions, files: vec![name.into()], depth: 0 };
    importer.check_operators(graph)?;
    let opset = standard_opset(&model.opsets)?.unwrap_or(LATEST_OPSET);
    check_distinct_names(&graph.inputs)?;
    check_distinct_names(&graph.outputs)?;
    let inputs = graph_inputs(graph, options)?;

    // The inputs come second, so that one which `--const` has fixed hides the initializer that is its default.
    let mut scope =
        GraphScope { values: FxHashMap::default(), attributes: Attributes::new(), opset, prefix: String::new() };
    importer.import_initializers(graph, &mut scope, ModelTensorKind::Initializer, &options.initializers)?;
    for (name, input) in inputs {
        scope.values.insert(name, Some(importer.import_input(name, input)?));
    }
    let results = importer.import_graph(graph, &mut scope)?;
    importer.into_imported(graph, results)
}

impl<'m> Importer<'m, '_, '_> {
    /// Makes the module whose outputs, those of the main `graph`, are `results`.
    fn into_imported(self, graph: &proto::GraphProto, results: Vec<ValueId>) -> Result<ImportedModel> {
        let Self { mut library, folder, inputs, files, .. } = self;
        let outputs = graph.outputs.iter().map(|output| output.name.clone()).zip(results).collect();
        let required: FxHashSet<&String> = inputs.iter().map(|input| &input.name).collect();
        let declared = graph.inputs.iter().map(|input| &input.name);
        let optional_inputs = declared.filter(|name| !required.contains(name)).cloned().collect();

        let builder = library.builder();
        let checks = std::mem::take(&mut builder.checks);
        let custom_gradients = std::mem::take(&mut builder.custom_gradients);
        let lowered = LoweredModel { graph: builder.finish(), custom_gradients, files, inputs, outputs, checks };
        Ok(ImportedModel { optional_inputs, ..finish(lowered, folder)? })
    }

    /// The function of the model that `node` calls, if it is not an operator.
    fn local_function(&self, node: &'m proto::NodeProto) -> Option<&'m proto::FunctionProto> {
        let key = FunctionKey { domain: &node.domain, name: &node.operator, overload: &node.overload };
        self.functions.get(&key).copied()
    }

    /// Refuses all the operators that are not supported at once, in every branch and every function that is called.
    fn check_operators(&self, graph: &'m proto::GraphProto) -> Result<()> {
        let mut pending = vec![&graph.nodes];
        let mut visited_functions = FxHashSet::default();
        let mut unsupported = BTreeMap::<String, Vec<String>>::new();
        while let Some(nodes) = pending.pop() {
            for node in nodes {
                for subgraph in node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref()) {
                    pending.push(&subgraph.nodes);
                }
                if let Some(function) = self.local_function(node) {
                    if visited_functions.insert(std::ptr::from_ref(function)) {
                        pending.push(&function.nodes);
                    }
                } else if !function_name(node).is_some_and(|name| is_operator(&self.library, &name)) {
                    let domain =
                        if proto::is_standard(&node.domain) { String::new() } else { format!("{}.", node.domain) };
                    unsupported.entry(domain + &node.operator).or_default().push(node.label().into());
                }
            }
        }
        if unsupported.is_empty() { Ok(()) } else { Err(OnnxError::Operators(unsupported)) }
    }

    /// Makes `name` the origin of what is added next. A model has no lines, so each node counts as a file.
    fn set_origin(&mut self, name: String) -> Result<()> {
        if self.files.len() > limits::NODES {
            return Err(OnnxError::Invalid(format!("the model has too many nodes: the limit is {}", limits::NODES)));
        }
        self.library.builder().origin = Origin::of_node(FileId::new(self.files.len()));
        self.files.push(name);
        Ok(())
    }

    /// Appends the node of an input or a weight.
    fn add_leaf_node(&mut self, op: Op, name: &str, ty: TensorType) -> Result<ValueId> {
        let builder = self.library.builder();
        let value = builder.add(op, &[], ty).map_err(|error| {
            let cause = if let EvalError::Fault(fault) = error { fault.message } else { String::new() };
            OnnxError::Tensor { name: name.into(), fault: format!("is refused: {cause}") }
        })?;
        builder.graph.name(value, name.into());
        Ok(value)
    }

    pub fn read_weight(&mut self, weight: Weight, kind: ModelTensorKind) -> Result<ValueId> {
        let name = weight.name.clone();
        let ty = weight.ty.clone();
        let stored = self.folder.store(weight, kind);
        self.add_leaf_node(Op::Read(stored), &name, ty)
    }

    fn import_input(&mut self, name: &str, input: GraphInput) -> Result<ValueId> {
        self.set_origin(name.into())?;
        match input {
            GraphInput::Constant(tensor) => self.read_weight(Weight::given(name, tensor), ModelTensorKind::FixedInput),
            GraphInput::Input(ty) => {
                let origin = self.library.builder().origin;
                self.inputs.push(Input { name: name.into(), ty: ty.clone(), origin, pin: None });
                self.add_leaf_node(Op::Input(self.inputs.len() - 1), name, ty)
            }
        }
    }

    /// Only the initializers of the main graph have names that the user knows, and may have `replacements`.
    fn import_initializers(
        &mut self,
        graph: &'m proto::GraphProto,
        scope: &mut GraphScope<'m>,
        kind: ModelTensorKind,
        replacements: &BTreeMap<String, Tensor>,
    ) -> Result<()> {
        if !graph.sparse_initializers.is_empty() {
            return Err(OnnxError::Type { what: "an initializer".into(), found: "sparse tensor".into() });
        }
        for tensor in &graph.initializers {
            self.set_origin(tensor.name.clone())?;
            let weight = match replacements.get(&tensor.name) {
                Some(given) => Weight::given(&tensor.name, given.clone()),
                None => Weight::new(&tensor.name, tensor)?,
            };
            scope.values.insert(&tensor.name, Some(self.read_weight(weight, kind)?));
        }
        Ok(())
    }

    /// Imports the nodes of `graph`, and gives its outputs.
    fn import_graph(&mut self, graph: &'m proto::GraphProto, scope: &mut GraphScope<'m>) -> Result<Vec<ValueId>> {
        self.import_nodes(&graph.nodes, scope)?;
        graph.outputs.iter().map(|output| scope.required(&output.name)).collect()
    }

    fn import_nodes(&mut self, nodes: &'m [proto::NodeProto], scope: &mut GraphScope<'m>) -> Result<()> {
        if self.depth > MAX_GRAPH_NESTING {
            let message = format!("functions and branches nest too deeply: the limit is {MAX_GRAPH_NESTING}");
            return Err(OnnxError::Invalid(message));
        }
        self.depth += 1;
        for node in nodes {
            let name = format!("{}{}", scope.prefix, node.label());
            // An error names the innermost node only, whose prefix says how it was reached.
            self.import_node(node, &name, scope).map_err(|cause| match cause {
                OnnxError::Node { .. } => cause,
                _ => OnnxError::Node { name, operator: node.operator.clone(), cause: cause.into() },
            })?;
        }
        self.depth -= 1;
        Ok(())
    }

    fn import_node(&mut self, node: &'m proto::NodeProto, name: &str, scope: &mut GraphScope<'m>) -> Result<()> {
        self.set_origin(name.into())?;
        let inputs = node.inputs.iter().map(|input| scope.optional(input)).collect::<Result<Vec<_>>>()?;
        let attributes = scope.attributes_of(node);
        let results = match self.local_function(node) {
            Some(function) => self.inline_function(function, name, inputs, attributes, scope.opset)?,
            None if node.operator == IF => self.import_if(&inputs, &attributes, scope)?,
            None => self.call_operator(node, &inputs, &attributes, scope.opset)?,
        };
        for (number, output) in node.outputs.iter().enumerate() {
            // An optional output that is not wanted has no name.
            if output.is_empty() {
                continue;
            }
            let Some(&value) = results.get(number) else {
                return Err(OnnxError::Invalid(format!("its output {output:?} is not supported")));
            };
            self.library.builder().graph.name(value, output.as_str().into());
            scope.values.insert(output, Some(value));
        }
        Ok(())
    }

    /// Imports the body of a local function for the node named `caller`, and gives its outputs.
    fn inline_function(
        &mut self,
        function: &'m proto::FunctionProto,
        caller: &str,
        inputs: Vec<Option<ValueId>>,
        attributes: Attributes<'m>,
        caller_opset: i64,
    ) -> Result<Vec<ValueId>> {
        let default_attributes = function.defaults.iter().map(|default| (default.name.as_str(), default));
        // The caller may leave out inputs at the end.
        let padded_inputs = inputs.into_iter().chain(std::iter::repeat(None));
        let mut scope = GraphScope {
            values: function.inputs.iter().map(String::as_str).zip(padded_inputs).collect(),
            attributes: default_attributes.chain(attributes).collect(),
            opset: standard_opset(&function.opsets)?.unwrap_or(caller_opset),
            prefix: format!("{caller:.*}/", limits::NAME_BYTES),
        };
        self.import_nodes(&function.nodes, &mut scope)?;
        function.outputs.iter().map(|output| scope.required(output)).collect()
    }

    /// Imports the branch that an `If` takes, and gives its outputs. The condition must be known when compiling.
    fn import_if(
        &mut self,
        inputs: &[Option<ValueId>],
        attributes: &Attributes<'m>,
        scope: &mut GraphScope<'m>,
    ) -> Result<Vec<ValueId>> {
        let malformed = || OnnxError::Invalid("it needs a condition of one element and two branches".into());
        let &[Some(condition)] = inputs else { return Err(malformed()) };
        let condition: Vec<_> = self.require_constant(condition, "the condition")?.scalars().collect();
        let [condition] = condition[..] else { return Err(malformed()) };
        let taken = if condition.as_i64() != 0 { "then_branch" } else { "else_branch" };
        let graph = attributes.get(taken).and_then(|attribute| attribute.graph.as_ref()).ok_or_else(malformed)?;
        tracing::debug!(node = self.files.last(), taken, "resolved an If, whose condition is a constant");

        // What a branch defines hides the names around it only while it runs.
        let initializer_names = graph.initializers.iter().map(|tensor| &tensor.name);
        let output_names = graph.nodes.iter().flat_map(|node| &node.outputs);
        let mut shadowed = Vec::new();
        for name in initializer_names.chain(output_names) {
            if let Some(&value) = scope.values.get(name.as_str()) {
                shadowed.push((name.as_str(), value));
            }
        }
        self.import_initializers(graph, scope, ModelTensorKind::BranchInitializer, &BTreeMap::new())?;
        let results = self.import_graph(graph, scope)?;
        scope.values.extend(shadowed);
        Ok(results)
    }
}
