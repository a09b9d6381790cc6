//! The text of an e-graph.

use super::{AxisEGraph, Term};
use crate::sharding::dedup::VariableGraph;
use crate::sharding::placements::{PlacementId, PlacementTable};
use egg::Id;
use std::collections::BTreeMap;
use std::fmt::Write;
use tg_ir::ids::DeviceId;
use tg_ir::layout::{Layout, Mesh, MeshAxis};
use tg_ir::module::Module;
use tg_ir::text;

impl AxisEGraph {
    /// Lists the classes of each variable that `is_shown`, and under each class its nodes.
    pub fn listing(
        &self,
        module: &Module,
        graph: &VariableGraph,
        placements: &PlacementTable,
        axis: &MeshAxis,
        is_shown: impl Fn(usize) -> bool,
    ) -> String {
        let mesh = Mesh { axes: vec![axis.clone()], devices: (0..axis.size).map(DeviceId::new).collect() };
        let name_of = |class: Id| {
            let (variable, placement) = self.meaning(class)?;
            let layout = Layout(vec![placements[placement].placement.clone()]);
            Some(format!("v{variable} on {}", text::layout(&layout, &graph.value(variable).ty.shape, &mesh)))
        };
        let mut classes_by_variable: BTreeMap<usize, Vec<String>> = BTreeMap::new();
        for class in self.terms.classes() {
            let Some((variable, _)) = self.meaning(class.id).filter(|&(variable, _)| is_shown(variable)) else {
                continue;
            };
            let mut lines = format!("  {}\n", name_of(class.id).unwrap_or_default());
            for term in class.iter() {
                if let Term::Local { strategy, operands, .. } = term {
                    let op = graph.value(variable).forms[self.strategy(variable, *strategy).form].op.name();
                    let operands: Vec<String> = operands.iter().filter_map(|&operand| name_of(operand)).collect();
                    _ = writeln!(lines, "    = {op}({})", operands.join(", "));
                }
            }
            _ = writeln!(lines, "    = reshard(v{variable})");
            classes_by_variable.entry(variable).or_default().push(lines);
        }

        let class_count = self.terms.number_of_classes();
        let mut text =
            format!("e-graph for {mesh}: {class_count} classes, {} nodes\n", self.terms.total_number_of_nodes());
        for (variable, mut classes) in classes_by_variable {
            let value = graph.value(variable);
            let name = value.name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
            let instances = graph.variable_of.iter().filter(|&&other| other == Some(variable)).count();
            _ = writeln!(text, "v{variable}{name}: {} at {}, {instances} ×", value.ty, module.locate(value.origin));
            classes.sort();
            text += &classes.concat();
        }
        text
    }

    /// The variable and the placement of a class, which its reshard tells. That of a value in any placement has none.
    fn meaning(&self, class: Id) -> Option<(usize, PlacementId)> {
        self.terms[class].iter().find_map(|term| {
            let Term::Reshard(placement, [value]) = term else { return None };
            let variable = self.terms[*value].iter().find_map(|term| match term {
                Term::Value(variable) => Some(*variable),
                _ => None,
            })?;
            Some((variable, *placement))
        })
    }
}
