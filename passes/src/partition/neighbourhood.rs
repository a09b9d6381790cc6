//! The ways to get one value, each priced with all its neighbours left as the plan has them.

use super::egraph::{Candidate as Way, saturate};
use super::prices::{LayoutId, Prices};
use super::strategies::{AxisOffer, Strategy, strategies};
use super::trial::Bench;
use super::{Candidate, Options, listing};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::layout::Mesh;

use tg_ir::op::Op;
use tg_ir::text;
use tg_ir::units::Seconds;
use tg_topology::Topology;

pub struct Neighbourhood {
    /// The e-graph of each axis, cut down to the value and its operands.
    pub classes: String,
    /// One way from each of those graphs, where they go together. Cheapest first.
    pub alternatives: Vec<Alternative>,
}

pub struct Alternative {
    /// Such as `[a, _] = contract([a, _], [_, _])`.
    pub text: String,
    pub op: Seconds,
    /// To bring the operands from the layouts that they are made in. None if the plan has other operands.
    pub operands: Option<Seconds>,
    /// To bring the result to the layouts that it is used in.
    pub result: Seconds,
    pub is_chosen: bool,
}

/// The axes whose pieces an axis cuts, and its ways for each form of a value.
type Nested = (Vec<AxisId>, Vec<Vec<Way>>);

impl Alternative {
    pub fn total(&self) -> Option<Seconds> {
        Some(self.op + self.operands? + self.result)
    }
}

fn maker(graph: &Graph, value: ValueId) -> ValueId {
    std::iter::successors(Some(value), |&at| (graph[at].op == Op::Reshard).then(|| graph[at].operands[0]))
        .last()
        .unwrap_or(value)
}

/// `value` and its copies in other layouts, as far as an op or a result uses them.
fn used(graph: &Graph, results: &[ValueId], value: ValueId) -> Vec<ValueId> {
    let (copies, others): (Vec<ValueId>, Vec<_>) = graph.users(value).partition(|&user| graph[user].op == Op::Reshard);
    let own = (!others.is_empty() || results.contains(&value)).then_some(value);
    own.into_iter().chain(copies.into_iter().flat_map(|copy| used(graph, results, copy))).collect()
}

impl Candidate {
    /// For a value of this candidate's module. A constant has no choice.
    pub fn neighbourhood(
        &self,
        topology: &Topology,
        options: &Options,
        entry: usize,
        value: ValueId,
    ) -> Option<Neighbourhood> {
        let source = &*self.source;
        let (own, mut bench) = (&self.module.entries[entry], Bench::new(source, topology, options));
        let (graph, folded, value) = (&own.graph, bench.folded.clone(), maker(&own.graph, value));
        let (node, mesh): (&Node, &Mesh) = (&graph[value], self.module.placed_mesh()?);
        let is_like = |number: &usize| {
            let other = &folded.choices.values[*number];
            let types =
                |operands: &[usize]| operands.iter().map(|&at| &folded.choices.values[at].ty).collect::<Vec<_>>();
            let has_form =
                other.forms.iter().any(|form| form.op == node.op && types(&form.operands) == graph.operand_types(node));
            (other.entry, other.origin, &other.ty) == (entry, node.origin, &node.ty) && has_form
        };
        let alike = (0..folded.choices.values.len()).filter(is_like);
        let number = folded.variable_of[alike.min_by_key(|&at| folded.choices.values[at].name != node.name)?]?;
        let (variable, mut classes) = (&folded.variables[number], String::new());
        let shown =
            |other: usize| other == number || variable.producers.iter().flatten().any(|list| list.contains(&other));
        let mut lists: Vec<Vec<Nested>> = Vec::new();
        for (axis, named) in self.shape.axes.iter().enumerate() {
            // An axis may cut the pieces that one earlier axis has made, or that all of them have.
            let earlier: Vec<AxisId> = (0..axis).map(AxisId::new).collect();
            let unders = [vec![]]
                .into_iter()
                .chain(earlier.iter().map(|&one| vec![one]))
                .chain((axis > 1).then(|| earlier.clone()));
            let saturated = unders.map(|under| {
                let seeds = bench.seeds(&self.shape, mesh, axis, &under);
                let layouts = saturate(&folded, std::mem::take(&mut bench.parts), &seeds);
                classes.extend(under.is_empty().then(|| listing::egraph(&layouts, &folded, source, named, shown)));
                bench.parts = layouts.analysis.parts;
                (under, layouts.analysis.candidates)
            });
            lists.push(saturated.collect());
        }
        let offers = lists.iter().enumerate().map(|(axis, lists)| AxisOffer {
            lists: lists.iter().map(|(under, ways)| (under.clone(), &ways[..])).collect(),
            declared: self.shape.declared.get(axis).cloned(),
            shortlist: None,
            duty: self.shape.duty(axis),
        });
        let mut prices = Prices::new(mesh.clone(), topology, false);
        let all = strategies(&folded, number, &offers.collect::<Vec<_>>(), &mut bench.parts, &mut prices);
        let mut laid = |values: Vec<ValueId>| -> Vec<LayoutId> {
            let layout = |value: ValueId| {
                let parts = graph[value]
                    .layout
                    .iter()
                    .flat_map(|layout| &layout.0)
                    .map(|part| bench.parts.id(part.clone()))
                    .collect();
                prices.layout(&bench.parts, &graph[value].ty, parts)
            };
            values.into_iter().map(layout).collect()
        };
        let made = laid(node.operands.iter().map(|&operand| maker(graph, operand)).collect());
        let wanted = laid(used(graph, &own.results().collect::<Vec<_>>(), value));
        let chosen = (laid(node.operands.clone()), laid(vec![value])[0]);
        let alternative = |strategy: &Strategy| {
            let sharding = &variable.shardings[strategy.form];
            // A stored tensor's operand is what is written to it, which is no part of reading it.
            let (op, operands) =
                if node.operands.is_empty() { (&node.op, &[][..]) } else { (&sharding.op, &strategy.operands[..]) };
            let is_same_form =
                *op == node.op && sharding.operands.iter().take(operands.len()).eq(graph.operand_types(node));
            let fetching =
                made.iter().zip(operands).filter(|_| is_same_form).map(|(&from, &to)| prices.change(from, to)).sum();
            let result = wanted.iter().map(|&to| prices.change(strategy.result, to)).sum();
            let spelt = |(&layout, ty): (&LayoutId, &tg_ir::types::TensorType)| {
                text::layout(&prices[layout].layout, &ty.shape, mesh)
            };
            let arguments: Vec<String> = operands.iter().zip(&sharding.operands).map(spelt).collect();
            Alternative {
                text: format!("{} = {}({})", spelt((&strategy.result, &node.ty)), op.name(), arguments.join(", ")),
                op: strategy.time,
                operands: is_same_form.then_some(fetching),
                result,
                is_chosen: is_same_form && (operands, strategy.result) == (&chosen.0[..], chosen.1),
            }
        };
        let mut alternatives: Vec<Alternative> = all.iter().map(alternative).collect();
        let total = |each: &Alternative| each.total().map_or(f64::INFINITY, |total| total.0);
        alternatives.sort_by(|a, b| total(a).total_cmp(&total(b)).then(b.is_chosen.cmp(&a.is_chosen)));
        Some(Neighbourhood { classes, alternatives })
    }
}
