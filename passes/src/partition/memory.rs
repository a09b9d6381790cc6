//! The solver's estimate of memory: live intervals over the order of the values.

use super::extract::Domain;
use super::fold::Folded;
use super::prices::{LayoutId, Prices};
use crate::solve::MemoryUsage;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use tg_ir::microbatch::{Carry, Phase};
use tg_ir::op::{Op, split_mix};

/// What a variable holds: its result, or its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Held {
    /// A result that only one stage of a pipeline holds. In contrast, a stage keeps its share of the forward pass's values for
    /// about as many turns as there are stages.
    ByOneStage,
    Result,
    Operands,
}

/// How many times a variable holds something over an interval. It does not depend on the mesh.
#[derive(Clone, Debug)]
pub struct Lifetimes(BTreeMap<(usize, Held, u64, u64), u64>);

impl Lifetimes {
    pub fn new(folded: &Folded) -> Self {
        let values = &folded.choices.values;
        let mut last_use: Vec<usize> = (0..values.len()).collect();
        for (number, value) in values.iter().enumerate().rev().filter(|(_, value)| !value.is_write()) {
            let shares_memory = !value.is_stored || matches!(value.op(), Op::Reshape | Op::Pin(_));
            let until = if shares_memory { last_use[number] } else { number };
            value
                .forms
                .iter()
                .flat_map(|form| &form.operands)
                .for_each(|&operand| last_use[operand] = last_use[operand].max(until));
        }
        // For each entry, the values that are computed in turns. What passes from one turn to the next lives through all.
        let mut turns = vec![0..0; folded.choices.outputs.len()];
        for (number, value) in values.iter().enumerate().filter(|(_, value)| value.turns > 1) {
            turns[value.entry] =
                if turns[value.entry].is_empty() { number } else { turns[value.entry].start }..number + 1;
        }
        let (mut all, mut counted) = (Vec::new(), BTreeSet::new());
        for (number, value) in values.iter().enumerate() {
            let Some(variable) = folded.variable_of[number] else { continue };
            let during = match (value.storage, value.op()) {
                (Some(storage), _) => counted.insert(storage).then_some(0..values.len()),
                (_, Op::Reshape | Op::Pin(_)) => None,
                (_, Op::Carry(Carry::Accumulator)) => Some(turns[value.entry].start..last_use[number] + 1),
                _ if value.phase == Phase::Setup && turns[value.entry].contains(&last_use[number]) => {
                    value.is_stored.then_some(number..turns[value.entry].end)
                }
                (_, Op::Input(_)) => {
                    Some(values.partition_point(|other| other.entry < value.entry)..last_use[number] + 1)
                }
                _ => value.is_stored.then_some(number..last_use[number] + 1),
            };
            let is_spread = value.storage.is_some()
                || !value.phase.is_per_micro_batch()
                || *value.op() == Op::Carry(Carry::Accumulator);
            all.extend(
                during.map(|during| (variable, if is_spread { Held::ByOneStage } else { Held::Result }, during)),
            );
            // Whether an operand must be copied to another layout is not known here, so those of a contraction count again.
            all.extend(value.op().is_matmul().then_some((variable, Held::Operands, number..number + 1)));
        }
        Self::without_repeats(&all, values.len())
    }

    /// Keeps only the moments at which something has just come to life and what is live differs from every earlier
    /// such moment, so that repeated blocks count once.
    fn without_repeats(all: &[(usize, Held, Range<usize>)], length: usize) -> Self {
        let (mut changes, mut is_birth) = (vec![0u64; length + 1], vec![false; length]);
        for (variable, held, during) in all {
            let key = split_mix(*held as u64, *variable as u64);
            (changes[during.start], is_birth[during.start]) = (changes[during.start].wrapping_add(key), true);
            changes[during.end] = changes[during.end].wrapping_sub(key);
        }
        let (mut live, mut seen) = (0u64, BTreeSet::new());
        let is_kept = |&moment: &usize| {
            live = live.wrapping_add(changes[moment]);
            is_birth[moment] && seen.insert(live)
        };
        let kept: Vec<usize> = (0..length).filter(is_kept).collect();
        let mut counts = BTreeMap::new();
        for (variable, held, during) in all {
            let [start, end] =
                [during.start, during.end].map(|moment| kept.partition_point(|&other| other < moment) as u64);
            if start < end {
                *counts.entry((*variable, *held, start, end)).or_default() += 1;
            }
        }
        Self(counts)
    }

    /// `weights` scale each sample's bytes, so that one limit serves devices of unlike sizes.
    pub fn usages(&self, domains: &[Domain], prices: &Prices<'_>, weights: &[f64]) -> Vec<MemoryUsage> {
        let bytes = |&layout: &LayoutId| {
            prices[layout].bytes.iter().zip(weights).map(|(bytes, weight)| bytes * weight).fold(0.0, f64::max)
        };
        let stages = prices.mesh.stages() as f64;
        let usage = |(&(variable, held, start, end), &count): (&(usize, Held, u64, u64), &u64)| {
            let each = domains[variable].choices().map(|choice| match (choice, held) {
                (None, _) => 0.0,
                (Some(strategy), Held::ByOneStage) => bytes(&strategy.result) / stages,
                (Some(strategy), Held::Result) => bytes(&strategy.result),
                (Some(strategy), Held::Operands) => strategy.operands.iter().map(bytes).sum(),
            });
            MemoryUsage {
                variable,
                interval: start..end,
                bytes: each.map(|bytes| (bytes * count as f64) as u64).collect(),
            }
        };
        self.0.iter().map(usage).collect()
    }
}
