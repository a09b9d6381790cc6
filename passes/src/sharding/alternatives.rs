//! Reads a solved problem back: its e-graphs, and what the solver saw for each strategy of one value.

use super::extract::time_of;
use super::layouts::LayoutId;
use super::problem::{ShardingProblem, ShardingSolution};
use super::values::Value;
use crate::solve::{Cost, FORBIDDEN};
use tg_ir::graph::Graph;
use tg_ir::ids::ValueId;
use tg_ir::layout::Mesh;
use tg_ir::op::Op;
use tg_ir::text;
use tg_ir::types::TensorType;
use tg_ir::units::Seconds;

pub struct Neighbourhood {
    /// The e-graph of each axis, cut down to the value and its operands.
    pub classes: String,
    /// The strategies that the solver chose among, cheapest first.
    pub alternatives: Vec<Alternative>,
}

/// Times are for one run, with all other choices left as they are.
pub struct Alternative {
    /// Such as `[a, _] = contract([a, _], [_, _])`.
    pub text: String,
    pub op: Seconds,
    /// To bring the operands from the layouts that they are at hand in. None if the plan does not make them.
    pub operands: Option<Seconds>,
    /// To bring the result to the layouts that it is used in.
    pub result: Seconds,
    pub is_chosen: bool,
}

impl Alternative {
    pub fn total(&self) -> Option<Seconds> {
        Some(self.op + self.operands? + self.result)
    }
}

impl ShardingProblem {
    /// The text of the e-graph of each axis, for the variables that are shown. `mesh` has the names of the axes.
    pub fn egraph_listing(&self, mesh: &Mesh, is_shown: impl Fn(usize) -> bool) -> String {
        let prepared = &self.prepared;
        let listings = self.egraphs.iter().zip(&mesh.axes).map(|(egraph, axis)| {
            egraph.listing(&prepared.module, &prepared.graph, &self.layouts.placements, axis, &is_shown)
        });
        listings.collect()
    }

    /// For a value of the graph that `solution` gave an entry. A constant has no choice.
    pub fn neighbourhood(
        &self,
        solution: &ShardingSolution,
        mesh: &Mesh,
        entry: usize,
        partitioned: &Graph,
        value: ValueId,
    ) -> Option<Neighbourhood> {
        let graph = &self.prepared.graph;
        let variable = self.variable_of_node(solution, entry, partitioned, value)?;
        let producers = graph.variables[variable].forms.iter().flat_map(|form| form.producers.iter().flatten());
        let classes = self
            .egraph_listing(mesh, |other| other == variable || producers.clone().any(|&producer| producer == other));

        let choices = 0..self.domains[variable].strategies.len();
        let mut alternatives: Vec<Alternative> =
            choices.map(|choice| self.alternative(solution, mesh, variable, choice)).collect();
        let total = |alternative: &Alternative| alternative.total().map_or(f64::INFINITY, |total| total.0);
        alternatives.sort_by(|a, b| total(a).total_cmp(&total(b)).then(b.is_chosen.cmp(&a.is_chosen)));
        Some(Neighbourhood { classes, alternatives })
    }

    /// The variable that decided a node, or that decided what it is a reshard of.
    fn variable_of_node(
        &self,
        solution: &ShardingSolution,
        entry: usize,
        partitioned: &Graph,
        value: ValueId,
    ) -> Option<usize> {
        let graph = &self.prepared.graph;
        let mut node = &partitioned[value];
        while node.op == Op::Reshard {
            node = &partitioned[node.operands[0]];
        }
        let is_alike = |value: &Value| {
            value.entry == entry
                && value.origin == node.origin
                && value.ty.shape == node.ty.shape
                && value.forms.iter().any(|form| form.op == node.op)
        };
        let alike = graph.values.values.iter().zip(&graph.variable_of).filter(|(value, _)| is_alike(value));
        let variables = alike.filter_map(|(value, variable)| Some((value, (*variable)?)));
        let differences = |&(value, variable): &(&Value, usize)| {
            let chosen = self.chosen(solution, variable);
            let layout = chosen.map(|chosen| &self.layouts[chosen.result].layout);
            let operands = chosen.map(|chosen| &graph.rule(variable, chosen.form).operands[..]).unwrap_or_default();
            let has_operands = node.operands.is_empty() || operands.iter().eq(partitioned.operand_types(node));
            (layout != node.layout.as_ref(), !has_operands, value.name != node.name)
        };
        variables.min_by_key(differences).map(|(_, variable)| variable)
    }

    fn alternative(&self, solution: &ShardingSolution, mesh: &Mesh, variable: usize, choice: usize) -> Alternative {
        let graph = &self.prepared.graph;
        let times = &self.extraction.times;
        let mut incoming: Cost = 0;
        let mut outgoing: Cost = 0;
        for edge in &times.edges {
            let [source, user] = edge.ends;
            if user == variable {
                incoming = incoming.saturating_add(times.edge_cost(edge, solution.choices[source], choice));
            } else if source == variable {
                outgoing = outgoing.saturating_add(times.edge_cost(edge, choice, solution.choices[user]));
            }
        }
        let per_run = |cost: Cost| time_of(cost.into()) * (1.0 / graph.variables[variable].runs.max(1.0));

        let strategy = &self.domains[variable].strategies[choice];
        let form = &graph.value(variable).forms[strategy.form];
        let rule = graph.rule(variable, strategy.form);
        let spelt =
            |(&layout, ty): (&LayoutId, &TensorType)| text::layout(&self.layouts[layout].layout, &ty.shape, mesh);
        // A stored tensor's operand is what is written to it, which is no part of reading it.
        let arguments: Vec<String> =
            strategy.operands.iter().zip(&rule.operands).take(form.operands.len()).map(spelt).collect();
        Alternative {
            text: format!("{} = {}({})", spelt((&strategy.result, &rule.result)), form.op.name(), arguments.join(", ")),
            op: strategy.time,
            operands: (incoming < FORBIDDEN).then(|| per_run(incoming)),
            result: per_run(outgoing),
            is_chosen: choice == solution.choices[variable],
        }
    }
}
