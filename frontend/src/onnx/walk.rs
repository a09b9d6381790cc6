//! Goes through a model's nodes in order. Local functions are inlined, and an `If` becomes the branch that it takes.

use super::error::{OnnxError, Result};
use super::finish::{Lowered, finish};
use super::host::Host;
use super::signature::{Argument, arguments};
use super::tensors::Weight;
use super::{Imported, LATEST_OPSET, Options, proto};
use crate::diagnostics::Stop;
use crate::elaborate::library::Library;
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

/// Operators are capitalised, and nothing else in the library is.
pub fn is_operator(library: &Library<'_>, name: &str) -> bool {
    name == IF || name.starts_with(char::is_uppercase) && library.function(name).is_some()
}

pub type Attributes<'m> = BTreeMap<&'m str, &'m proto::Attribute>;

/// The model's graph, or one call of a function.
struct Scope<'m> {
    /// `None` is an optional input that was left out.
    values: FxHashMap<&'m str, Option<ValueId>>,
    attributes: Attributes<'m>,
    opset: i64,
    /// What goes before the names of its nodes.
    prefix: String,
}

impl Scope<'_> {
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

pub struct Importer<'m, 'a, 'r> {
    pub library: Library<'a>,
    pub host: Host<'r>,
    pub inputs: Vec<Input>,
    functions: FxHashMap<[&'m str; 3], &'m proto::Function>,
    /// The model's name, then that of each node so far.
    files: Vec<String>,
    depth: usize,
}

/// The version of ONNX's own operators in a list of imports.
fn standard_opset(opsets: &[proto::Opset]) -> Result<Option<i64>> {
    match opsets.iter().find(|opset| proto::is_standard(&opset.domain)).map(|opset| opset.version) {
        Some(version) if version > LATEST_OPSET => Err(OnnxError::Opset(version)),
        version => Ok(version),
    }
}

pub fn import(
    name: &str,
    model: &proto::Model,
    options: &Options,
    library: Library<'_>,
    host: Host<'_>,
) -> Result<Imported> {
    let graph = model.graph.as_ref().ok_or_else(|| OnnxError::Malformed("it has no graph".into()))?;
    if model.opsets.is_empty() || graph.outputs.is_empty() {
        return Err(OnnxError::Malformed("it names no opset, or has no output".into()));
    }
    let functions = model.functions.iter().map(|each| ([&*each.domain, &each.name, &each.overload], each)).collect();
    let mut this = Importer { library, host, inputs: Vec::new(), functions, files: vec![name.into()], depth: 0 };
    this.check_operators(graph)?;
    let opset = standard_opset(&model.opsets)?.unwrap_or(LATEST_OPSET);
    let mut scope = Scope { values: FxHashMap::default(), attributes: Attributes::new(), opset, prefix: String::new() };
    for ports in [&graph.inputs, &graph.outputs] {
        let mut seen = FxHashSet::default();
        if let Some(port) = ports.iter().find(|port| !seen.insert(&port.name)) {
            return Err(OnnxError::Repeated(port.name.clone()));
        }
    }
    let arguments = arguments(graph, options)?;
    this.initializers(graph, &mut scope, Some(&options.initializers))?;
    for (name, argument) in arguments {
        scope.values.insert(name, Some(this.argument(name, argument)?));
    }
    let results = this.body(graph, &mut scope)?;
    let outputs = graph.outputs.iter().map(|port| port.name.clone()).zip(results).collect();
    let open: FxHashSet<&String> = this.inputs.iter().map(|input| &input.name).collect();
    let optional_inputs =
        graph.inputs.iter().map(|port| &port.name).filter(|name| !open.contains(name)).cloned().collect();
    let checks = std::mem::take(&mut this.library.build().checks);
    let custom_gradients = std::mem::take(&mut this.library.build().custom_gradients);
    let lowered = Lowered {
        graph: this.library.build().finish(),
        custom_gradients,
        files: this.files,
        inputs: this.inputs,
        outputs,
        checks,
    };
    Ok(Imported { optional_inputs, ..finish(lowered, this.host)? })
}

impl<'m> Importer<'m, '_, '_> {
    fn function(&self, node: &'m proto::Node) -> Option<&'m proto::Function> {
        self.functions.get(&[&*node.domain, &node.operator, &node.overload]).copied()
    }

    /// Refuses all the operators that are not supported at once.
    fn check_operators(&self, graph: &'m proto::Graph) -> Result<()> {
        let (mut pending, mut visited) = (vec![&graph.nodes], FxHashSet::default());
        let mut unsupported = BTreeMap::<String, Vec<String>>::new();
        while let Some(nodes) = pending.pop() {
            for node in nodes {
                pending.extend(node.attributes.iter().filter_map(|attribute| Some(&attribute.graph.as_ref()?.nodes)));
                let is_standard = proto::is_standard(&node.domain);
                if let Some(function) = self.function(node) {
                    pending.extend(visited.insert(std::ptr::from_ref(function)).then_some(&function.nodes));
                } else if !is_standard || !is_operator(&self.library, &node.operator) {
                    let domain = if is_standard { String::new() } else { format!("{}.", node.domain) };
                    unsupported.entry(domain + &node.operator).or_default().push(node.label().into());
                }
            }
        }
        if unsupported.is_empty() { Ok(()) } else { Err(OnnxError::Operators(unsupported)) }
    }

    /// Makes `name` the origin of what is added next.
    fn enter(&mut self, name: String) -> Result<()> {
        if self.files.len() > limits::NODES {
            return Err(OnnxError::Invalid(format!("the model has too many nodes: the limit is {}", limits::NODES)));
        }
        self.library.build().origin = Origin::of_node(FileId::new(self.files.len()));
        self.files.push(name);
        Ok(())
    }

    fn source(&mut self, op: Op, name: &str, ty: TensorType) -> Result<ValueId> {
        let build = self.library.build();
        let value = build.add(op, &[], ty).map_err(|stop| {
            let cause = if let Stop::Fault(fault) = stop { fault.message } else { String::new() };
            OnnxError::Tensor { name: name.into(), fault: format!("is refused: {cause}") }
        })?;
        build.graph.name(value, name.into());
        Ok(value)
    }

    pub fn read(&mut self, weight: Weight, is_initializer: bool, is_named: bool) -> Result<ValueId> {
        let (name, ty) = (weight.name.clone(), weight.ty.clone());
        let stored = self.host.store(weight, is_initializer, is_named);
        self.source(Op::Read(stored), &name, ty)
    }

    fn argument(&mut self, name: &str, argument: Argument) -> Result<ValueId> {
        self.enter(name.into())?;
        match argument {
            Argument::Constant(tensor) => self.read(Weight::given(name, tensor), false, true),
            Argument::Input(ty) => {
                let origin = self.library.build().origin;
                self.inputs.push(Input { name: name.into(), ty: ty.clone(), origin, pin: None });
                self.source(Op::Input(self.inputs.len() - 1), name, ty)
            }
        }
    }

    /// Only those of the main graph have names that the user knows, and may have `replacements`.
    fn initializers(
        &mut self,
        graph: &'m proto::Graph,
        scope: &mut Scope<'m>,
        replacements: Option<&BTreeMap<String, Tensor>>,
    ) -> Result<()> {
        if !graph.sparse_initializers.is_empty() {
            return Err(OnnxError::Type { what: "an initializer".into(), found: "sparse tensor".into() });
        }
        for tensor in &graph.initializers {
            self.enter(tensor.name.clone())?;
            let weight = match replacements.and_then(|all| all.get(&tensor.name)) {
                Some(given) => Weight::given(&tensor.name, given.clone()),
                None => Weight::new(&tensor.name, tensor)?,
            };
            scope.values.insert(&tensor.name, Some(self.read(weight, true, replacements.is_some())?));
        }
        Ok(())
    }

    fn body(&mut self, graph: &'m proto::Graph, scope: &mut Scope<'m>) -> Result<Vec<ValueId>> {
        self.nodes(&graph.nodes, scope)?;
        graph.outputs.iter().map(|port| scope.required(&port.name)).collect()
    }

    fn nodes(&mut self, nodes: &'m [proto::Node], scope: &mut Scope<'m>) -> Result<()> {
        const DEPTH: usize = 64;
        if self.depth > DEPTH {
            return Err(OnnxError::Invalid(format!("functions and branches nest too deeply: the limit is {DEPTH}")));
        }
        self.depth += 1;
        for node in nodes {
            let name = format!("{}{}", scope.prefix, node.label());
            self.node(node, &name, scope).map_err(|cause| match cause {
                OnnxError::Node { .. } => cause,
                _ => OnnxError::Node { name, operator: node.operator.clone(), cause: cause.into() },
            })?;
        }
        self.depth -= 1;
        Ok(())
    }

    fn node(&mut self, node: &'m proto::Node, name: &str, scope: &mut Scope<'m>) -> Result<()> {
        self.enter(name.into())?;
        let inputs = node.inputs.iter().map(|input| scope.optional(input)).collect::<Result<Vec<_>>>()?;
        let resolve = |attribute: &'m proto::Attribute| match attribute.reference.as_str() {
            "" => Some((attribute.name.as_str(), attribute)),
            reference => Some((attribute.name.as_str(), *scope.attributes.get(reference)?)),
        };
        let attributes: Attributes<'m> = node.attributes.iter().filter_map(resolve).collect();
        let results = match self.function(node) {
            Some(function) => {
                let defaults = function.defaults.iter().map(|default| (default.name.as_str(), default));
                let given = inputs.into_iter().chain(std::iter::repeat(None));
                let mut inner = Scope {
                    values: function.inputs.iter().map(String::as_str).zip(given).collect(),
                    attributes: defaults.chain(attributes).collect(),
                    opset: standard_opset(&function.opsets)?.unwrap_or(scope.opset),
                    prefix: format!("{name:.*}/", limits::NAME_BYTES),
                };
                self.nodes(&function.nodes, &mut inner)?;
                function.outputs.iter().map(|output| inner.required(output)).collect::<Result<_>>()?
            }
            None if node.operator == IF => self.branch(&inputs, &attributes, scope)?,
            None => self.operator(node, &inputs, &attributes, scope.opset)?,
        };
        for (number, output) in node.outputs.iter().enumerate().filter(|(_, output)| !output.is_empty()) {
            let missing = || OnnxError::Invalid(format!("its output {output:?} is not supported"));
            let value = *results.get(number).ok_or_else(missing)?;
            self.library.build().graph.name(value, output.as_str().into());
            scope.values.insert(output, Some(value));
        }
        Ok(())
    }

    fn branch(
        &mut self,
        inputs: &[Option<ValueId>],
        attributes: &Attributes<'m>,
        scope: &mut Scope<'m>,
    ) -> Result<Vec<ValueId>> {
        let malformed = || OnnxError::Invalid("it needs a condition of one element and two branches".into());
        let &[Some(condition)] = inputs else { return Err(malformed()) };
        let condition: Vec<_> = self.known(condition, "the condition")?.scalars().collect();
        let [condition] = condition[..] else { return Err(malformed()) };
        let taken = attributes.get(if condition.as_i64() != 0 { "then_branch" } else { "else_branch" });
        let graph = taken.and_then(|attribute| attribute.graph.as_ref()).ok_or_else(malformed)?;
        // What a branch defines hides the names around it only while it runs.
        let defined = graph
            .initializers
            .iter()
            .map(|tensor| &tensor.name)
            .chain(graph.nodes.iter().flat_map(|node| &node.outputs));
        let hidden: Vec<_> =
            defined.filter_map(|name| Some((name.as_str(), *scope.values.get(name.as_str())?))).collect();
        self.initializers(graph, scope, None)?;
        let results = self.body(graph, scope)?;
        scope.values.extend(hidden);
        Ok(results)
    }
}
