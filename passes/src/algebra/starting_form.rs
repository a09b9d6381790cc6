//! The form of a module that the search starts from.
//!
//! Configs are ranked, and micro-batches and stages cut, on one form of the module. A spelling that is many times too
//! slow or too large would mislead all of that. So a form that no sharding could make up for takes the source's place
//! first, and every closer choice is left to the solver.

use super::saturate::saturate;
use super::savings::Choices;
use super::terms::{Term, Terms};
use super::{Rewrite, RewriteOptions};
use crate::simplify::simplify_entry;
use egg::Id;
use rustc_hash::FxHashMap;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::module::{Entry, Module};

/// A form takes the source's place if what it removes takes this many times as long as what it adds.
const DECISIVE_GAIN: f64 = 2.0;
/// One rewrite may open the way for another so many times.
const MAX_PASSES: usize = 4;

/// A simplified module in that form, and the rewrites that led to it.
pub fn starting_form(module: &Module, options: RewriteOptions<'_>) -> (Module, Vec<Rewrite>) {
    let _span = tracing::info_span!("rewrite").entered();
    let mut module = module.clone();
    let mut taken = Vec::new();
    for entry in &mut module.entries {
        for _ in 0..MAX_PASSES {
            let Some(rewritten) = rewrite_once(entry, options, &mut taken) else { break };
            *entry = simplify_entry(&rewritten);
        }
    }
    (module, taken)
}

fn rewrite_once(entry: &Entry, options: RewriteOptions<'_>, taken: &mut Vec<Rewrite>) -> Option<Entry> {
    let saturated = saturate(entry, options, true);
    if saturated.rules.is_empty() {
        return None;
    }
    let mut choices = Choices::new(&saturated, options.device);
    let count = taken.len();
    // The last values go first, since their rewrites may leave earlier ones with no use.
    for (value, node) in entry.graph.nodes().rev() {
        let class = saturated.source.classes[value.index()];
        if saturated.terms[class].data.source != Some(value) || !choices.is_needed(class) {
            continue;
        }
        let mut best: Option<(f64, Term)> = None;
        for term in choices.alternatives(class) {
            let Some(exchange) = choices.weigh(class, &term) else { continue };
            let saving = exchange.removed.0 - exchange.added.0;
            let is_decisive = exchange.removed > exchange.added * DECISIVE_GAIN && saturated.rules.contains_key(&term);
            if is_decisive && best.as_ref().is_none_or(|(most, _)| saving > *most) {
                best = Some((saving, term));
            }
        }
        if let Some((_, term)) = best {
            let rule = saturated.rules[&term];
            tracing::debug!(entry = entry.name, line = node.origin.line, %rule, "the search starts from a rewritten form");
            taken.push(Rewrite { origin: node.origin, rule });
            choices.take(class, term);
        }
    }
    if taken.len() == count {
        return None;
    }

    let mut writer =
        GraphWriter { entry, terms: &saturated.terms, choices, graph: Graph::default(), values: FxHashMap::default() };
    for &class in &saturated.source.classes {
        if writer.choices.is_needed(class) {
            writer.write(class);
        }
    }
    Some(entry.with_graph(writer.graph, |result| writer.values[&saturated.source.classes[result.index()]]))
}

struct GraphWriter<'a> {
    entry: &'a Entry,
    terms: &'a Terms,
    choices: Choices<'a>,
    graph: Graph,
    values: FxHashMap<Id, ValueId>,
}

impl GraphWriter<'_> {
    fn write(&mut self, class: Id) -> ValueId {
        if let Some(&value) = self.values.get(&class) {
            return value;
        }
        let Term { op, ty, operands, when } = self.choices.term(class).clone();
        let operands: Vec<ValueId> = operands.into_iter().map(|operand| self.write(operand)).collect();
        let provenance = self.terms[class].data;
        let origin = provenance.origin.expect("whoever adds a class gives it an origin");
        let name = provenance.source.and_then(|value| self.entry.graph[value].name.clone());
        let value = self.graph.push(Node { name, phase: when.phase, ..Node::new(op, operands, ty, origin) });
        self.values.insert(class, value);
        value
    }
}
