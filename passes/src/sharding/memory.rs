//! The solver's estimate of memory: live intervals over the order of the values.

use super::dedup::VariableGraph;
use super::extract::Domain;
use super::layouts::{LayoutId, LayoutTable};
use super::strategies::MeshStrategy;
use super::values::Value;
use crate::solve::MemoryUsage;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use tg_ir::microbatch::{Carry, Phase};
use tg_ir::op::{Op, split_mix};

/// What a variable holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Held {
    /// A result that only one stage of a pipeline holds. In contrast, a stage keeps its share of the forward pass's
    /// values for about as many micro-batches as there are stages.
    ResultOnOneStage,
    Result,
    Operands,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Lifetime {
    variable: usize,
    held: Held,
    start: usize,
    end: usize,
}

/// How many values have each lifetime. It does not depend on the mesh.
#[derive(Clone, Debug)]
pub struct Lifetimes(BTreeMap<Lifetime, u64>);

impl Lifetimes {
    pub fn new(graph: &VariableGraph) -> Self {
        let values = &graph.values.values;
        let last_uses = last_uses(values);
        let loops = micro_batch_loops(values, graph.values.fetched.len());
        let mut lifetimes = Vec::new();
        let mut counted_storage = BTreeSet::new();
        for (number, value) in values.iter().enumerate() {
            let Some(variable) = graph.variable_of[number] else { continue };
            let until_last_use = last_uses[number] + 1;
            // What passes from one micro-batch to the next lives through them all.
            let in_loop = &loops[value.entry];
            let during = match (value.storage, value.op()) {
                (Some(storage), _) => counted_storage.insert(storage).then_some(0..values.len()),
                (_, Op::Reshape | Op::Pin(_)) => None,
                _ if value.is_chunkable => None,
                (_, Op::Carry(Carry::Accumulator)) => Some(in_loop.start..until_last_use),
                _ if value.phase == Phase::Setup && in_loop.contains(&last_uses[number]) => {
                    value.is_stored.then_some(number..in_loop.end)
                }
                (_, Op::Input(_)) => Some(values.partition_point(|other| other.entry < value.entry)..until_last_use),
                _ => value.is_stored.then_some(number..until_last_use),
            };
            let is_on_one_stage = value.storage.is_some()
                || !value.phase.is_per_micro_batch()
                || *value.op() == Op::Carry(Carry::Accumulator);
            let held = if is_on_one_stage { Held::ResultOnOneStage } else { Held::Result };
            lifetimes.extend(during.map(|Range { start, end }| Lifetime { variable, held, start, end }));
            // Whether an operand must be copied to another layout is not known here, so those of a matmul count again.
            if value.op().is_matmul() && value.forms[0].operands.iter().all(|&operand| !values[operand].is_chunkable) {
                lifetimes.push(Lifetime { variable, held: Held::Operands, start: number, end: number + 1 });
            }
        }
        Self::without_repeats(&lifetimes, values.len())
    }

    /// Keeps only the moments at which something has just come to life and what is live differs from every earlier
    /// such moment, so that repeated layers count once.
    fn without_repeats(lifetimes: &[Lifetime], length: usize) -> Self {
        // What is live is known by the sum of a hash of each.
        let mut changes = vec![0u64; length + 1];
        let mut is_birth = vec![false; length];
        for lifetime in lifetimes {
            let hash = split_mix(lifetime.held as u64, lifetime.variable as u64);
            changes[lifetime.start] = changes[lifetime.start].wrapping_add(hash);
            changes[lifetime.end] = changes[lifetime.end].wrapping_sub(hash);
            is_birth[lifetime.start] = true;
        }
        let mut live = 0u64;
        let mut seen = BTreeSet::new();
        let mut kept = Vec::new();
        for moment in 0..length {
            live = live.wrapping_add(changes[moment]);
            if is_birth[moment] && seen.insert(live) {
                kept.push(moment);
            }
        }
        let mut counts = BTreeMap::new();
        for lifetime in lifetimes {
            let start = kept.partition_point(|&moment| moment < lifetime.start);
            let end = kept.partition_point(|&moment| moment < lifetime.end);
            if start < end {
                *counts.entry(Lifetime { start, end, ..*lifetime }).or_default() += 1;
            }
        }
        Self(counts)
    }

    /// `scales` multiply each sample's bytes, so that one limit serves devices of unlike sizes.
    pub fn usages(&self, domains: &[Domain], layouts: &LayoutTable, scales: &[f64]) -> Vec<MemoryUsage> {
        let bytes_of = |&layout: &LayoutId| {
            layouts[layout].bytes.iter().zip(scales).map(|(bytes, scale)| bytes * scale).fold(0.0, f64::max)
        };
        let mut usages = Vec::with_capacity(self.0.len());
        for (lifetime, &count) in &self.0 {
            let held_by = |strategy: &MeshStrategy| match lifetime.held {
                Held::ResultOnOneStage => bytes_of(&strategy.result) / layouts.mesh.stages() as f64,
                Held::Result => bytes_of(&strategy.result),
                Held::Operands => strategy.operands.iter().map(bytes_of).sum(),
            };
            let choices = domains[lifetime.variable].choices();
            usages.push(MemoryUsage {
                variable: lifetime.variable,
                interval: lifetime.start as u64..lifetime.end as u64,
                bytes: choices.map(|choice| (choice.map_or(0.0, held_by) * count as f64) as u64).collect(),
            });
        }
        usages
    }
}

/// For each value, the last that reads its memory.
fn last_uses(values: &[Value]) -> Vec<usize> {
    let mut last_uses: Vec<usize> = (0..values.len()).collect();
    for (number, value) in values.iter().enumerate().rev().filter(|(_, value)| !value.is_write()) {
        let shares_memory = !value.is_stored || matches!(value.op(), Op::Reshape | Op::Pin(_));
        let until = if shares_memory { last_uses[number] } else { number };
        for &operand in value.forms.iter().flat_map(|form| &form.operands) {
            last_uses[operand] = last_uses[operand].max(until);
        }
    }
    last_uses
}

/// For each entry, the values that are computed for every micro-batch.
fn micro_batch_loops(values: &[Value], entries: usize) -> Vec<Range<usize>> {
    let mut loops = vec![0..0; entries];
    for (number, value) in values.iter().enumerate().filter(|(_, value)| value.runs > 1) {
        let so_far = &mut loops[value.entry];
        if so_far.end == 0 {
            so_far.start = number;
        }
        so_far.end = number + 1;
    }
    loops
}
