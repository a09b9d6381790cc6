//! Elaborates an entry into a graph, with its inputs, outputs, writes to storage and range checks.

use super::declaration::{LeafCollector, LeafNaming, WrittenPin, dotted};
use super::{Elaborator, EntryEffects};
use crate::diagnostics::{EvalResult, refuse};
use crate::lower::value::ExprValue;
use crate::syntax::ast::{FunctionDecl, Parameter, Passing};
use tg_autodiff::original;
use tg_ir::graph::Graph;
use tg_ir::ids::{StorageId, ValueId};
use tg_ir::module::{Entry, Input};
use tg_ir::op::Op;

impl<'a> Elaborator<'a> {
    /// Adds an entry to the module, unless the program has an error so far.
    pub(super) fn elaborate_entry(&mut self, function: &'a FunctionDecl<'a>) {
        // An item, or an entry that failed, may have left nodes behind.
        self.builder.finish();
        self.effects = EntryEffects::default();
        let result = self.in_frame(None, |this| this.eval_entry(function));
        if let Ok(inputs) = result
            && self.problems.is_empty()
        {
            let entry = self.finish_entry(function.name.text, inputs);
            tracing::debug!(entry = entry.name, nodes = entry.graph.len(), total_steps = self.steps, "elaborated");
            self.module.entries.push(entry);
        }
    }

    /// Declares the inputs, which it returns, and runs the body.
    fn eval_entry(&mut self, function: &'a FunctionDecl<'a>) -> EvalResult<Vec<Input>> {
        self.check_parameter_names(&function.parameters)?;
        let mut inputs = Vec::new();
        for parameter in &function.parameters {
            let value = self.at(parameter.name.span, |this| this.declare_input(parameter, &mut inputs));
            self.declare(parameter.name.text, value.ok(), parameter.mutable);
        }
        let Some(body) = &function.body else { return Ok(inputs) };
        if self.eval_block(body)? == ExprValue::Nothing {
            return Ok(inputs);
        }
        let span = body.result.map_or(function.name.span, |result| result.span);
        self.at(span, |_| refuse!("an entry has outputs, not a result"; "write `output name = value;`"))
    }

    /// Appends the leaves of `parameter` to `inputs`, and gives its value.
    fn declare_input(&mut self, parameter: &'a Parameter<'a>, inputs: &mut Vec<Input>) -> EvalResult<ExprValue> {
        let name = parameter.name.text;
        let (Some(ty), Passing::Required) = (parameter.ty, parameter.passing) else {
            refuse!("the input `{name}` needs a type, and takes no default"; "write, for example, `{name}: f32[2, 3]`");
        };
        let ty = self.eval_type(ty)?;
        let mut enclosing_pins = Vec::new();
        if let Some(written) = &parameter.pin {
            enclosing_pins.push(WrittenPin { pin: self.resolve_pin(written)?, span: written.span });
        }
        let mut next_input = inputs.len();
        let mut collector = LeafCollector { naming: LeafNaming::Source, enclosing_pins, leaves: inputs };
        self.collect_leaves(&ty, name.into(), &mut collector)?;
        self.map_leaves(&[ty], &mut |this, _| {
            let number = next_input;
            next_input += 1;
            this.add_leaf_node(Op::Input(number), inputs[number].clone())
        })
    }

    /// Makes each leaf of `value` an output, under its dotted name.
    pub(super) fn add_output(&mut self, name: String, value: &ExprValue) -> EvalResult<()> {
        self.spend_on_name(&name)?;
        if let Some(tree) = value.as_tree() {
            for (position, item) in tree.items.iter().enumerate() {
                self.add_output(dotted(&name, &tree.key(position)), item)?;
            }
            return Ok(());
        }
        let tensor = self.builder.tensor(value)?;
        self.builder.graph.name(tensor, name.as_str().into());
        self.effects.outputs.push((name, tensor));
        Ok(())
    }

    fn finish_entry(&mut self, name: &str, inputs: Vec<Input>) -> Entry {
        let writes = self.storage_writes(&self.builder.graph);
        let outputs = std::mem::take(&mut self.effects.outputs);
        self.builder.finish_entry(Entry { name: name.into(), inputs, outputs, writes, ..Entry::default() })
    }

    /// The stored tensors that no longer hold what was read from them, with their new values.
    fn storage_writes(&self, graph: &Graph) -> Vec<(StorageId, ValueId)> {
        let mut writes = Vec::new();
        for (&definition, value) in &self.effects.stored {
            let first_leaf = self.definitions[definition].first_leaf;
            for (offset, leaf) in value.leaves().into_iter().enumerate() {
                let storage = StorageId::new(first_leaf + offset);
                if let ExprValue::Tensor(tensor) = *leaf
                    && graph[original(graph, tensor)].op != Op::Read(storage)
                {
                    writes.push((storage, tensor));
                }
            }
        }
        writes
    }
}
