//! Finds repeated blocks by their structure, so that the search decides each distinct block once.
//!
//! Values that play the same part in successive blocks are tied into one **variable**, as are all reads and writes of
//! one stored tensor. Tied values have equal ops, types and pins, so a choice for one is valid for all: a poor fold
//! could cost speed, but never a wrong result.

use super::choices::{Choices, Value};
use crate::Interner;
use petgraph::unionfind::UnionFind;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use tg_ir::microbatch::Phase;
use tg_ir::op::{Op, ShardingRule};

/// How many of the commonest distances between like values are tried as the length of a block.
const PERIODS_TRIED: usize = 24;
/// Fewer values than this are searched as they are, since that is quick and each is then free to differ.
const WORTH_FOLDING: usize = 48;

/// Blocks shorter than this are tied in pairs, since the best plan may alternate, as columns and rows do along a chain.
const SHORT_BLOCK: usize = 32;

/// One decision of the search.
#[derive(Clone, Debug)]
pub struct Variable {
    /// The first of its values.
    pub value: usize,
    /// How often its values are computed, in all the calls that the search counts.
    pub runs: f64,
    /// One for each form. That of a stored tensor has one operand: whatever is written to it.
    pub shardings: Vec<ShardingRule>,
    /// For each form and operand, the variables that supply it.
    pub producers: Vec<Vec<Vec<usize>>>,
    pub consumers: Vec<Use>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Use {
    pub variable: usize,
    pub form: usize,
    pub operand: usize,
}

#[derive(Clone, Debug)]
pub struct Folded {
    pub choices: Choices,
    pub variables: Vec<Variable>,
    /// For each value but a constant, its variable.
    pub variable_of: Vec<Option<usize>>,
    pub fans: Vec<Fan>,
    /// For each value, its fan in each phase that uses it. Each phase changes its layout for itself.
    pub fans_of: Vec<Vec<(Phase, usize)>>,
}

/// A variable and all the uses of one of its values in one phase.
#[derive(Clone, Debug)]
pub struct Fan {
    pub producer: usize,
    pub uses: Vec<Use>,
    /// How often values with just these uses are computed.
    pub runs: f64,
}

/// A use, with the phase and the count by which uses are sorted into fans.
type Sorted = (Phase, u64, Use);

impl Folded {
    /// Whether a variable's values are in memory as they are, so that they can be sent without a kernel to store them.
    pub fn is_stored(&self, variable: usize) -> bool {
        let mut value = &self.choices.values[self.variables[variable].value];
        while !value.is_stored && value.op().is_alias() {
            value = &self.choices.values[value.forms[0].operands[0]];
        }
        value.is_stored
    }
}

/// `calls` says how often each entry is called.
pub fn fold(choices: Choices, calls: &[f64]) -> Folded {
    let values = &choices.values;
    let ties = ties(&choices);
    let (mut numbering, mut variables) = (Interner::default(), Vec::<Variable>::new());
    let mut variable_of = vec![None; values.len()];
    let mut uses: Vec<Vec<(Phase, u64, Use)>> = vec![vec![]; values.len()];
    for (number, value) in values.iter().enumerate().filter(|(_, value)| !value.is_constant()) {
        let (variable, is_new) = numbering.insert_full(ties.find(number));
        if is_new {
            let shardings: Vec<ShardingRule> = match value.storage {
                Some(_) => vec![ShardingRule::new(&Op::Reshard, [(&value.ty, &Op::Reshard)], &value.ty)],
                None => value.forms.iter().map(|form| choices.sharding(value, form)).collect(),
            };
            let producers = shardings.iter().map(|sharding| vec![vec![]; sharding.operands.len()]).collect();
            variables.push(Variable { value: number, runs: 0.0, shardings, producers, consumers: vec![] });
        }
        variable_of[number] = Some(variable);
        variables[variable].runs += calls[value.entry] * value.turns as f64;
        for (form, operands) in value.forms.iter().map(|form| &form.operands).enumerate() {
            for (operand, &source) in operands.iter().enumerate() {
                let (Some(producer), each) = (variable_of[source], Use { variable, form, operand }) else { continue };
                uses[source].push((value.phase, value.turns, each));
                if !variables[variable].producers[form][operand].contains(&producer) {
                    variables[variable].producers[form][operand].push(producer);
                    variables[producer].consumers.push(each);
                }
            }
        }
    }
    let (mut numbering, mut fans) = (Interner::default(), Vec::new());
    let fans_of = |((mut uses, variable), value): ((Vec<Sorted>, &Option<usize>), &Value)| {
        uses.sort();
        uses.dedup();
        let fan = |uses: &[Sorted]| {
            let ((phase, turns, _), producer) = (uses[0], (*variable)?);
            let uses: Vec<Use> = uses.iter().map(|each| each.2).collect();
            let (number, is_new) = numbering.insert_full((producer, uses.clone()));
            fans.extend(is_new.then_some(Fan { producer, uses, runs: 0.0 }));
            fans[number].runs += calls[value.entry] * turns as f64;
            Some((phase, number))
        };
        uses.chunk_by(|a, b| a.0 == b.0).filter_map(fan).collect()
    };
    let fans_of = uses.into_iter().zip(&variable_of).zip(values).map(fans_of).collect();
    Folded { choices, variables, variable_of, fans, fans_of }
}

/// Numbers the values so that two have the same number if one choice would do for both.
fn likenesses(choices: &Choices, values: &[&Value]) -> Vec<usize> {
    let mut numbering = Interner::default();
    let likeness = |value: &&Value| {
        let forms = value.forms.iter().map(|form| {
            let operand = |&operand: &usize| {
                let source = &choices.values[operand];
                (
                    &source.ty,
                    if let Op::Constant(constant) = source.op() { Some(constant.as_f64().is_normal()) } else { None },
                )
            };
            let op = if let Op::Read(_) | Op::Input(_) = form.op { None } else { Some(form.op.clone()) };
            (op, form.operands.iter().map(operand).collect::<Vec<_>>())
        });
        let flags = [value.storage.is_some(), value.is_stored, value.is_required, value.has_exact_parts];
        numbering
            .insert_full((
                value.entry,
                value.phase,
                value.ty.clone(),
                value.pin.clone(),
                flags,
                forms.collect::<Vec<_>>(),
            ))
            .0
    };
    values.iter().map(likeness).collect()
}

/// The backward pass of a pipeline makes masks and positions again, some once for each stage, which would hide the period of
/// the blocks. For each such value, this gives the first that is made in the same way.
fn remade(choices: &Choices) -> BTreeMap<usize, usize> {
    let values = &choices.values;
    if values.iter().all(|value| value.stage == 0) {
        return BTreeMap::new();
    }
    let likeness = likenesses(choices, &values.iter().collect::<Vec<_>>());
    // For each value that no data goes into, the first that is made in the same way.
    let (mut recipes, mut firsts) = (FxHashMap::default(), Vec::<Option<usize>>::new());
    for (number, value) in values.iter().enumerate() {
        let has_data = matches!(value.op(), Op::Input(_) | Op::Read(_)) && value.ty.rank() > 0;
        let operands: Option<Vec<usize>> = value.forms[0].operands.iter().map(|&operand| firsts[operand]).collect();
        firsts.push(
            operands
                .filter(|_| !has_data)
                .map(|operands| *recipes.entry((likeness[number], operands)).or_insert(number)),
        );
    }
    let is_remade = |value: &Value| value.phase == Phase::Backward && !value.is_constant() && value.storage.is_none();
    let all = firsts.into_iter().enumerate().filter(|(number, _)| is_remade(&values[*number]));
    all.filter_map(|(number, first)| Some((number, first?))).collect()
}

fn ties(choices: &Choices) -> UnionFind<usize> {
    let values = &choices.values;
    let mut ties = UnionFind::new(values.len());
    let mut first_of_storage = FxHashMap::default();
    for (number, storage) in values.iter().enumerate().filter_map(|(number, value)| Some((number, value.storage?))) {
        ties.union(*first_of_storage.entry(storage).or_insert(number), number);
    }
    let remade = remade(choices);
    remade.iter().for_each(|(&number, &first)| _ = ties.union(first, number));
    // Constants are shared between blocks at random, and writes follow their stored tensors, so both are left out.
    let is_listed =
        |number: &usize| !values[*number].is_constant() && !values[*number].is_write() && !remade.contains_key(number);
    let sequence: Vec<usize> = (0..values.len()).filter(is_listed).collect();
    if sequence.len() < WORTH_FOLDING {
        return ties;
    }
    let likeness = likenesses(choices, &sequence.iter().map(|&number| &values[number]).collect::<Vec<_>>());
    let operands: Vec<Vec<usize>> = (sequence.iter())
        .map(|&number| {
            values[number]
                .forms
                .iter()
                .flat_map(|form| &form.operands)
                .filter_map(|operand| sequence.binary_search(operand).ok())
                .collect()
        })
        .collect();
    let mut is_taken = vec![false; sequence.len()];
    let periods = likely_periods(&likeness);
    loop {
        // A value repeats if the one a block later is like it, and so are its operands, or if they are a block later.
        let repeats = |at: usize, period: usize| {
            !(is_taken[at] || is_taken[at + period])
                && likeness[at] == likeness[at + period]
                && operands[at]
                    .iter()
                    .zip(&operands[at + period])
                    .all(|(&ours, &theirs)| likeness[theirs] == likeness[ours] || theirs == ours + period)
        };
        let mut runs: Vec<(usize, usize, usize, usize)> = Vec::new();
        for &period in &periods {
            let mut start = 0;
            for at in (0..=sequence.len() - period).filter(|&at| at == sequence.len() - period || !repeats(at, period))
            {
                // The first block stays apart, to meet whatever comes before it.
                let block = if period < SHORT_BLOCK { 2 * period } else { period };
                runs.extend(
                    (at - start >= period + block).then(|| (start + period, at - start - block, block, period)),
                );
                start = at + 1;
            }
        }
        let longest = runs.iter().max_by_key(|&&(start, length, block, _)| (length, usize::MAX - block, start));
        let Some(&(start, length, block, period)) = longest else { return ties };
        (start..start + length).for_each(|at| _ = ties.union(sequence[at], sequence[at + block]));
        is_taken[start - period..start + length + block].fill(true);
    }
}

/// The commonest distances from a value to the next like it.
fn likely_periods(likeness: &[usize]) -> Vec<usize> {
    let (mut last, mut votes) = (FxHashMap::default(), BTreeMap::<usize, usize>::new());
    for (at, kind) in likeness.iter().enumerate() {
        if let Some(before) = last.insert(kind, at) {
            *votes.entry(at - before).or_default() += 1;
        }
    }
    let mut periods: Vec<usize> = votes.keys().copied().collect();
    // A long block has few instances, so each vote counts for the values that it would cover.
    periods.sort_by_key(|period| std::cmp::Reverse((votes[period] - 1) * period));
    periods.truncate(PERIODS_TRIED);
    periods
}
