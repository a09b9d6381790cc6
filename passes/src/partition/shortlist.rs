//! Which of an axis's candidates are worth combining with those of other axes.
//!
//! A value with ten ways on each of two axes has a hundred strategies, and each edge ten thousand prices. So on a large
//! graph each axis is first solved alone, several times: each time, the factors that the heavy ops have already been
//! split by are barred. That finds the best way to split by batch, then by sequence, then by features and so on, without
//! knowing those names. The axes are then solved together, over the ways that appeared.

use super::Family;
use super::egraph::Candidate;
use super::parts::{PartId, PartTable};
use super::shapes::Shape;
use super::strategies::Offered;
use super::trial::{Bench, Trial};
use crate::solve::{Effort, Solution, solve};
use tg_ir::layout::{Mesh, Placement};

/// A matmul with two batch dimensions has four factors, and attention's have five.
const ROUNDS: usize = 5;
const EFFORT: Effort = Effort(20_000_000);
/// How many times dearer a factor is once it has had its turn.
const BARRED: u64 = 1000;

/// For each variable, the candidates that it may take along one axis. A form with none listed may take any.
#[derive(Clone, Debug)]
pub struct Shortlist {
    candidates: Vec<Vec<Candidate>>,
    /// Whether those are all, or a variable may also cut the same factors within the pieces of earlier axes.
    is_settled: bool,
}

fn factor(candidate: &Candidate, table: &PartTable) -> Option<usize> {
    if let Placement::Split { dim, .. } = table[candidate.split?].part { Some(dim) } else { None }
}

impl Shortlist {
    /// Leaves every way open.
    pub fn open(bench: &Bench<'_>) -> Self {
        Self { candidates: vec![vec![]; bench.folded.variables.len()], is_settled: false }
    }

    /// Leaves whatever is not pinned replicated.
    pub fn replicated(bench: &Bench<'_>) -> Self {
        let ways = bench.folded.variables.iter().map(|variable| {
            let forms = variable
                .shardings
                .iter()
                .enumerate()
                .filter(|_| bench.folded.choices.values[variable.value].pin.is_none());
            let operands = |count| vec![PartId::REPLICATED; count];
            forms
                .map(|(form, sharding)| Candidate {
                    form,
                    split: None,
                    operands: operands(sharding.operands.len()),
                    result: PartId::REPLICATED,
                })
                .collect()
        });
        Self { candidates: ways.collect(), is_settled: true }
    }

    /// Keeps what a solution chose along `axis`. Forms that it did not choose are replicated.
    pub fn settled(bench: &Bench<'_>, trial: &Trial<'_>, solution: &Solution, axis: usize) -> Self {
        let mut this = Self::replicated(bench);
        for ((own, domain), &choice) in this.candidates.iter_mut().zip(&trial.domains).zip(&solution.choices) {
            if let Some(strategy) = domain.strategies.get(choice) {
                own.retain(|candidate| candidate.form != strategy.form);
                own.push(strategy.ways[axis].clone());
            }
        }
        this
    }

    /// The ways that appear when `axis` is solved alone. Stored tensors keep all theirs, since memory may need them.
    pub fn promising(bench: &mut Bench<'_>, shape: &Shape, mesh: &Mesh, axis: usize) -> Option<Self> {
        let mut this = Self { is_settled: false, ..Self::replicated(bench) };
        let mut others = vec![Self::replicated(bench); shape.axes.len()];
        others[axis].candidates.fill(vec![]);
        let Trial { domains, mut problem, .. } = bench.trial(shape, mesh.clone(), Family::Free, &others)?;
        problem.usages.clear();
        let variables = &bench.folded.variables;
        let is_heavy = |number: usize| variables[number].shardings[0].op.is_matmul();
        let has_heavy = (0..variables.len()).any(is_heavy);
        for _ in 0..ROUNDS {
            for (number, &choice) in solve(&problem, EFFORT)?.choices.iter().enumerate().take(variables.len()) {
                let Some(way) = domains[number].strategies.get(choice).map(|strategy| &strategy.ways[axis]) else {
                    continue;
                };
                if !this.candidates[number].contains(way) {
                    this.candidates[number].push(way.clone());
                }
                let alike = problem.variables[number].costs.iter_mut().zip(&domains[number].strategies);
                let alike =
                    alike.filter(|(_, other)| factor(&other.ways[axis], &bench.parts) == factor(way, &bench.parts));
                if is_heavy(number) || !has_heavy {
                    alike.for_each(|(cost, _)| *cost = cost.saturating_mul(BARRED).min(crate::solve::FORBIDDEN >> 4));
                }
            }
        }
        for (own, variable) in this.candidates.iter_mut().zip(variables) {
            let value = &bench.folded.choices.values[variable.value];
            if value.storage.is_some() || value.pin.is_some() {
                own.clear();
            }
        }
        Some(this)
    }

    /// What is left of `offered` for one form of a variable, unless the list leaves that form free.
    pub fn narrow<'a>(
        &'a self,
        variable: usize,
        form: usize,
        offered: &[Offered<'a>],
        table: &PartTable,
    ) -> Option<Vec<Offered<'a>>> {
        let listed = || self.candidates[variable].iter().filter(move |candidate| candidate.form == form);
        let is_nested = |(candidate, under): &&Offered<'_>| {
            !under.is_empty() && listed().any(|own| factor(own, table) == factor(candidate, table))
        };
        if listed().next().is_none() {
            return self.is_settled.then(|| offered.iter().copied().filter(|(_, under)| under.is_empty()).collect());
        }
        let nested = offered.iter().filter(|_| !self.is_settled).filter(is_nested).copied();
        Some(listed().map(|candidate| (candidate, &[][..])).chain(nested).collect())
    }
}
