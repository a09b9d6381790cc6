//! The text of an e-graph of layouts.

use super::egraph::{Layouts, Term};
use super::fold::Folded;
use egg::Id;
use std::collections::BTreeMap;
use tg_ir::ids::DeviceId;
use tg_ir::layout::{Layout, Mesh, MeshAxis};
use tg_ir::module::Module;
use tg_ir::text;

/// Lists each shown value's classes, and under each class the local ops that give it. Any class can also be reached by a change
/// of layout from another of its value.
pub fn egraph(
    layouts: &Layouts,
    folded: &Folded,
    module: &Module,
    axis: &MeshAxis,
    is_shown: impl Fn(usize) -> bool,
) -> String {
    let mesh = Mesh { axes: vec![axis.clone()], devices: (0..axis.size).map(DeviceId::new).collect() };
    let value = |variable: usize| &folded.choices.values[folded.variables[variable].value];
    let meaning = |class: Id| {
        let children = layouts[class]
            .iter()
            .find_map(|term| if let Term::In(children) = term { Some(*children) } else { None })?;
        let [Term::Layout(part), Term::Value(variable)] = children.map(|child| &layouts[child].nodes[0]) else {
            return None;
        };
        let layout = Layout(vec![layouts.analysis.parts[*part].part.clone()]);
        Some((*variable, format!("v{variable} on {}", text::layout(&layout, &value(*variable).ty.shape, &mesh))))
    };
    let mut classes: BTreeMap<usize, Vec<String>> = BTreeMap::new();
    for (class, (variable, mut lines)) in layouts.classes().filter_map(|class| Some((class, meaning(class.id)?))) {
        for term in class.iter() {
            if let Term::Local(_, candidate, operands) = term {
                let op = value(variable).forms[layouts.analysis.candidates[variable][*candidate].form].op.name();
                let operands: Vec<String> = operands.iter().filter_map(|&operand| Some(meaning(operand)?.1)).collect();
                lines += &format!("\n    = {op}({})", operands.join(", "));
            }
        }
        classes.entry(variable).or_default().push(format!("  {lines}\n"));
    }
    let mut text = format!(
        "e-graph for {mesh}: {} classes, {} nodes\n",
        layouts.number_of_classes(),
        layouts.total_number_of_nodes()
    );
    for (variable, mut classes) in classes.into_iter().filter(|(variable, _)| is_shown(*variable)) {
        let (own, instances) =
            (value(variable), folded.variable_of.iter().filter(|&&own| own == Some(variable)).count());
        let name = own.name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
        classes.sort();
        text += &format!(
            "v{variable}{name}: {} at {}, {instances} ×\n{}",
            own.ty,
            module.locate(own.origin),
            classes.concat()
        );
    }
    text
}
