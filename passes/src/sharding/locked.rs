//! What a lock prefers for each variable.

use super::dedup::VariableGraph;
use tg_ir::layout::{Layout, Placement};
use tg_ir::lock::{Lock, LockSubject};
use tg_ir::module::Module;
use tg_ir::op::Op;

/// To cut the right dimension otherwise than a lock does is one departure, and any other placement this many.
pub const OTHER_PLACEMENT: u32 = 4;

/// For each form of each variable, the layouts that the lock allows its result. With none, the lock does not know it.
pub struct LockedLayouts<'a>(Vec<Vec<Vec<&'a Layout>>>);

impl<'a> LockedLayouts<'a> {
    pub fn new(lock: &'a Lock, module: &Module, graph: &VariableGraph) -> Self {
        let mut layouts = Vec::with_capacity(graph.variables.len());
        for (number, variable) in graph.variables.iter().enumerate() {
            let value = graph.value(number);
            let entry = &module.entries[value.entry];
            let position = graph.values.fetched[value.entry].iter().position(|&fetched| fetched == variable.value);
            let output = position.and_then(|position| entry.outputs.get(position));
            let subject = |op: &Op| match (value.storage, op, output) {
                (Some(storage), ..) => LockSubject::stored(&module.storage[storage.index()]),
                (_, Op::Input(input), _) => LockSubject::Input(entry.inputs[*input].name.clone()),
                (_, _, Some((name, _))) => LockSubject::Output(name.clone()),
                _ => LockSubject::Op(op.name()),
            };
            let forms = value.forms.iter().map(|form| lock.layouts(&entry.name, &subject(&form.op), &value.ty));
            layouts.push(forms.collect());
        }
        Self(layouts)
    }

    pub fn of(&self, variable: usize, form: usize) -> &[&'a Layout] {
        &self.0[variable][form]
    }

    pub fn knows(&self, variable: usize) -> bool {
        self.0[variable].iter().any(|layouts| !layouts.is_empty())
    }
}

/// How far a placement is from that of a lock.
pub fn departures(ours: &Placement, locked: &Placement) -> u32 {
    match (ours, locked) {
        _ if ours == locked => 0,
        (Placement::Split { dim, .. }, Placement::Split { dim: locked_dim, .. }) if dim == locked_dim => 1,
        _ => OTHER_PLACEMENT,
    }
}
