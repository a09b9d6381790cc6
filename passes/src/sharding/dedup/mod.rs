//! Layer deduplication, so that each distinct layer is decided once.
//!
//! Values that play the same part in successive layers are tied into one **variable**, as are all reads and writes of
//! one stored tensor. Tied values have equal ops, types and pins, so a choice for one is valid for all: a poor tie
//! could cost speed, but never a wrong result.

mod ties;

use super::values::{Value, ValueGraph};
use crate::Interner;
use crate::cost::OpCost;
use tg_ir::microbatch::Phase;
use tg_ir::op::{Op, ShardingRule};

/// One decision of the solver.
#[derive(Clone, Debug)]
pub struct Variable {
    /// The first of its values.
    pub value: usize,
    /// How often its values are computed, in all the calls that the search counts.
    pub runs: f64,
    pub forms: Vec<VariableForm>,
    pub uses: Vec<Use>,
}

#[derive(Clone, Debug)]
pub struct VariableForm {
    /// That of a stored tensor has one operand: whatever is written to it.
    pub rule: ShardingRule,
    pub cost: OpCost,
    /// For each operand, the variables that supply it.
    pub producers: Vec<Vec<usize>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Use {
    pub variable: usize,
    pub form: usize,
    pub operand: usize,
}

/// All the uses of one value in one phase. They can share a reshard, and those of another phase cannot.
#[derive(Clone, Debug)]
pub struct UseGroup {
    pub producer: usize,
    /// Sorted.
    pub uses: Vec<Use>,
    /// How often values with just these uses are resharded for them.
    pub runs: f64,
}

#[derive(Clone, Debug)]
pub struct VariableGraph {
    pub values: ValueGraph,
    pub variables: Vec<Variable>,
    /// For each value but a constant, its variable.
    pub variable_of: Vec<Option<usize>>,
    pub use_groups: Vec<UseGroup>,
    /// For each value, its group in each phase that uses it.
    pub use_groups_of: Vec<Vec<(Phase, usize)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PhasedUse {
    phase: Phase,
    /// Those of the user, in one call.
    runs: u64,
    used_as: Use,
}

impl VariableGraph {
    /// `calls` says how often each entry is called.
    pub fn new(values: ValueGraph, calls: &[f64]) -> Self {
        let ties = ties::tie_values(&values);
        let mut numbering = Interner::default();
        let mut variables: Vec<Variable> = Vec::new();
        let mut variable_of = vec![None; values.values.len()];
        let mut uses_of: Vec<Vec<PhasedUse>> = vec![Vec::new(); values.values.len()];
        for (number, value) in values.values.iter().enumerate().filter(|(_, value)| !value.is_constant()) {
            let (variable, is_new) = numbering.insert_full(ties.find(number));
            if is_new {
                variables.push(Variable {
                    value: number,
                    runs: 0.0,
                    forms: forms_of(&values, value),
                    uses: Vec::new(),
                });
            }
            variable_of[number] = Some(variable);
            variables[variable].runs += calls[value.entry] * value.runs as f64;
            for (form, operands) in value.forms.iter().map(|form| &form.operands).enumerate() {
                for (operand, &source) in operands.iter().enumerate() {
                    let Some(producer) = variable_of[source] else { continue };
                    let used_as = Use { variable, form, operand };
                    uses_of[source].push(PhasedUse { phase: value.phase, runs: value.runs, used_as });
                    let producers = &mut variables[variable].forms[form].producers[operand];
                    if !producers.contains(&producer) {
                        producers.push(producer);
                        variables[producer].uses.push(used_as);
                    }
                }
            }
        }
        let mut graph = Self { values, variables, variable_of, use_groups: Vec::new(), use_groups_of: Vec::new() };
        graph.group_uses(uses_of, calls);
        graph
    }

    fn group_uses(&mut self, uses_of: Vec<Vec<PhasedUse>>, calls: &[f64]) {
        let mut numbering = Interner::default();
        for (value, mut all_uses) in uses_of.into_iter().enumerate() {
            all_uses.sort();
            all_uses.dedup();
            let mut groups = Vec::new();
            for in_phase in all_uses.chunk_by(|a, b| a.phase == b.phase) {
                let producer = self.variable_of[value].expect("the uses of constants are not listed");
                let mut uses: Vec<Use> = in_phase.iter().map(|phased| phased.used_as).collect();
                uses.sort();
                let (number, is_new) = numbering.insert_full((producer, uses.clone()));
                if is_new {
                    self.use_groups.push(UseGroup { producer, uses, runs: 0.0 });
                }
                self.use_groups[number].runs += calls[self.values.values[value].entry] * in_phase[0].runs as f64;
                groups.push((in_phase[0].phase, number));
            }
            self.use_groups_of.push(groups);
        }
    }

    /// The first value of a variable, which stands for all.
    pub fn value(&self, variable: usize) -> &Value {
        &self.values.values[self.variables[variable].value]
    }

    pub fn rule(&self, variable: usize, form: usize) -> &ShardingRule {
        &self.variables[variable].forms[form].rule
    }

    /// Every form of every variable, as their numbers.
    pub fn forms(&self) -> impl Iterator<Item = (usize, usize)> + '_ {
        let variables = self.variables.iter().enumerate();
        variables.flat_map(|(number, variable)| (0..variable.forms.len()).map(move |form| (number, form)))
    }
}

fn forms_of(values: &ValueGraph, value: &Value) -> Vec<VariableForm> {
    if value.storage.is_some() {
        let rule = ShardingRule::new(&Op::Reshard, [(&value.ty, &Op::Reshard)], &value.ty);
        return vec![VariableForm { cost: OpCost::new(&rule, false, |_| false), rule, producers: vec![Vec::new()] }];
    }
    let mut forms = Vec::with_capacity(value.forms.len());
    for (number, form) in value.forms.iter().enumerate() {
        let rule = values.sharding_rule(value, form);
        let cost = values.op_cost(value, number, &rule);
        forms.push(VariableForm { rule, cost, producers: vec![Vec::new(); form.operands.len()] });
    }
    forms
}
