//! The e-graph around one value, with what each op strategy for it would cost.

use super::Explainer;
use super::subject::ExplainSubject;
use crate::Error;
use crate::report::phrases::abridged;
use crate::report::terminal::{Left, ReportTable, Right};
use tg_ir::ids::ValueId;
use tg_ir::module::Module;
use tg_ir::op::Op;
use tg_ir::units::Seconds;

/// The chosen op strategy is listed even if it is not among this many cheapest.
const MAX_STRATEGIES: usize = 24;

/// The entry and the first value that `subject` names. For a line, that is its first matmul or else its first value.
fn find_value(module: &Module, subject: ExplainSubject<'_>) -> Option<(usize, ValueId)> {
    let mut first_of_line = None;
    for (index, entry) in module.entries.iter().enumerate() {
        for (value, node) in entry.graph.nodes() {
            let is_computed = !matches!(node.op, Op::Constant(_) | Op::Reshard);
            if is_computed && subject.locates(node.origin, &module.files) {
                if matches!(node.op, Op::Contract(_)) {
                    return Some((index, value));
                }
                first_of_line = first_of_line.or(Some((index, value)));
            } else if node.name.as_ref().is_some_and(|name| subject.names(name))
                || entry.outputs.iter().any(|(name, output)| *output == value && subject.names(name))
            {
                return Some((index, value));
            }
        }
    }
    first_of_line
}

fn time_or_dash(time: Option<Seconds>) -> String {
    time.map_or("-".into(), |time| time.to_string())
}

impl Explainer<'_> {
    /// What `tg inspect --emit egraph --value SUBJECT` prints.
    pub fn egraph(&self, subject: &str) -> Result<String, Error> {
        let best = &self.planned.found.best;
        let Some((entry, value)) = find_value(&best.module, ExplainSubject(subject)) else {
            return Err(Error::Unknown(self.why_not_found(ExplainSubject(subject), false)));
        };
        let Some(neighbourhood) = best.neighbourhood(entry, value) else {
            return Err(Error::Unknown(format!("{subject:?} is a constant, so it has no layouts to choose from")));
        };
        let mut table = ReportTable::new(&[
            ("", Left),
            ("op strategy", Left),
            ("op", Right),
            ("operands", Right),
            ("result", Right),
            ("total", Right),
        ]);
        for (index, strategy) in neighbourhood.alternatives.iter().enumerate() {
            if index < MAX_STRATEGIES || strategy.is_chosen {
                let mark = if strategy.is_chosen { "*" } else { "" };
                let operands = time_or_dash(strategy.operands);
                let total = time_or_dash(strategy.total());
                table.row(&[&mark, &abridged(&strategy.text), &strategy.op, &operands, &strategy.result, &total]);
            }
        }
        let node = &best.module.entries[entry].graph[value];
        let ty = &node.ty;
        let location = best.module.locate(node.origin);
        let classes = &neighbourhood.classes;
        let count = neighbourhood.alternatives.len();
        let mesh = &best.plan.mesh;
        Ok(format!(
            "{classes}\n{subject:?}: {ty} at {location} has {count} op strategies on mesh {mesh}\n{table}\n\
             * is the chosen op strategy. Times are the search's estimates for one run of the op, and for resharding its\n\
             operands and result if all else stays as it is. An op strategy with other operands has no total.\n"
        ))
    }
}
